"""What differs between operating systems and file systems: processes, commands and locks."""
