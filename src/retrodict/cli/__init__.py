"""The `retrodict` command."""

from retrodict.cli.commands import main

__all__ = ["main"]
