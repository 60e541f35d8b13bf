"""Replacing a set of files so that a directory never holds both old and new ones."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from retrodict.errors import StorageError
from retrodict.storage.files import (
    create_directory,
    explain_write_errors,
    flush_file,
    rename_file,
    require_not_directory,
)

Writer = Callable[[Path], None]
FALLBACK_PREFIX = "new-result"


def replace_files(
    directory: Path, writers: Mapping[str, Writer], old_names: Iterable[str] = ()
) -> None:
    """Write the files of `writers` in `directory`, and remove the others among `old_names`.

    The first file is replaced atomically, after all other old files have left and before any
    other new one arrives. The last is the first to leave and the last to arrive. So after a kill
    all files match the first, and the set is complete if the last exists.

    If an old file cannot be replaced, all stay, and the `StorageError` names a subdirectory that
    holds the new ones.
    """
    create_directory(directory)
    workspace = directory / f".files.{secrets.randbits(32)}.part"
    staging, backup = workspace / "new", workspace / "old"
    try:
        for name, write_file in writers.items():
            with explain_write_errors(directory / name):
                staging.mkdir(parents=True, exist_ok=True)
                write_file(staging / name)
                flush_file(staging / name)
        first_name, *other_names = writers
        outgoing_names = [
            name
            for name in dict.fromkeys([*reversed(other_names), *old_names])
            if name != first_name and os.path.lexists(directory / name)
        ]
        try:
            _require_replaceable(directory, [first_name, *outgoing_names])
            _swap_files(directory, staging, backup, list(writers), outgoing_names)
        except StorageError as error:
            if not (staging / first_name).exists():
                raise
            fallback = _keep_staged_files(directory, staging)
            message = f"{error} Nothing was replaced, and the new files are in {fallback}."
            raise StorageError(message, error.errno) from None
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def _require_replaceable(directory: Path, names: Sequence[str]) -> None:
    """Raise `StorageError` if any of `names` is a directory or cannot be renamed."""
    for path in (directory / name for name in names):
        with explain_write_errors(path), suppress(FileNotFoundError):
            require_not_directory(path)
            rename_file(path, path)  # changes nothing, but Windows refuses if the file is open


def _swap_files(
    directory: Path, staging: Path, backup: Path, new_names: list[str], outgoing_names: list[str]
) -> None:
    """Move the old files to `backup`, and the files in `staging` to `directory`.

    After an exception, roll back if the first file is not yet replaced, and otherwise finish.
    """
    first_name = new_names[0]
    try:
        for name in outgoing_names:
            with explain_write_errors(directory / name):
                backup.mkdir(exist_ok=True)
                rename_file(directory / name, backup / name)
        _move_files(staging, directory, new_names)
    except BaseException:  # also Ctrl-C
        if (staging / first_name).exists():
            _move_files(backup, directory, outgoing_names[::-1])
        else:
            _move_files(staging, directory, new_names)
        raise


def _move_files(source: Path, target: Path, names: Sequence[str]) -> None:
    """Move those of `names` that are in `source`, in order."""
    for name in names:
        if os.path.lexists(source / name):
            with explain_write_errors(target / name):
                rename_file(source / name, target / name)


def _keep_staged_files(directory: Path, staging: Path) -> Path:
    """Rename `staging` to an unused subdirectory of `directory`, and return that."""
    candidates = (directory / f"{FALLBACK_PREFIX}-{number}" for number in count(1))
    fallback = next(path for path in candidates if not os.path.lexists(path))
    with explain_write_errors(fallback):
        rename_file(staging, fallback)
    return fallback
