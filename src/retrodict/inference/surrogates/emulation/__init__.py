"""Emulators of a slow black box, and the design of its runs."""
