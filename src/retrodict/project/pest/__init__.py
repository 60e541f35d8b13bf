"""PEST control files, and the files that they name, to a `Problem`."""
