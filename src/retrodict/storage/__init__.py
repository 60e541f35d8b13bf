"""Atomic files, the checkpoint, and arrays that are too large for memory."""
