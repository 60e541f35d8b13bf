"""The model of a PEST case: its templates, its commands and its instruction files."""
