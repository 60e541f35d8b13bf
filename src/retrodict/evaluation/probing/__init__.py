"""Detection of a changed model when a run is resumed."""
