"""Project files and their tables, read into a `Problem`."""
