"""Paths as a PEST file spells them: with either separator, and in any letter case."""

import os
from pathlib import Path, PureWindowsPath

from retrodict.errors import InputError, format_names


def is_absolute_path(typed_path: str) -> bool:
    """Return whether `typed_path` has a root or a drive, on any operating system."""
    return bool(PureWindowsPath(typed_path).anchor)


def resolve_path(directory: Path, typed_path: str) -> Path:
    """Return `typed_path` from `directory`, with each existing part in its letter case on disk.

    An exact match is preferred. Raises `InputError` if there are several others.
    """
    path = directory
    for part in Path(typed_path.replace("\\", "/")).parts:
        if not os.path.lexists(path / part):
            try:
                matches = sorted(name for name in os.listdir(path) if name.lower() == part.lower())
            except (OSError, ValueError):
                matches = []
            if len(matches) > 1:
                raise InputError(
                    f"{typed_path} matches {format_names(matches)} in {path}, which differ only in "
                    "letter case. Write the name exactly."
                )
            part = matches[0] if matches else part
        path /= part
    return Path(os.path.normpath(path))
