"""The model interfaces and their implementations."""
