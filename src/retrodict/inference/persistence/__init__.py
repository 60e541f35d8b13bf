"""The output directory of a run: its checkpoint, its saved result, and recovery."""
