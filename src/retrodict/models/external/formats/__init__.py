"""The readers behind `Output`, one for each kind of file."""
