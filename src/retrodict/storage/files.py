"""Atomic file writes, and checks of paths and format versions."""

import errno
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from retrodict.errors import InputError, StorageError

# Virus scanners and indexers open a new file briefly, and Windows then refuses to rename it.
RENAME_DELAYS_SECONDS = (0.02, 0.1, 0.4) if os.name == "nt" else ()


def validate_path(value: object, name: str) -> Path:
    """Return the public argument `name` as a path, or raise `InputError`."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or "\0" in text:
        raise InputError(f"{name} must be a path, as a str or a pathlib.Path, not {value!r:.80}.")
    return Path(text)


def create_directory(directory: Path) -> None:
    """Create `directory` and its parents, or raise `StorageError`."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        message = f"Cannot use {directory} as a directory: {error.strerror}."
        raise StorageError(message, error.errno) from None


def require_writable(directory: Path) -> None:
    """Create `directory`, and raise `StorageError` unless a file can be written in it."""
    create_directory(directory)
    try:
        with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        message = f"Cannot write in {directory}: {error.strerror}. Choose another directory."
        raise StorageError(message, error.errno) from None


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turn an `OSError` into a `StorageError` that names `path`."""
    try:
        yield
    except OSError as error:
        message = f"Cannot write {path}: {str(error.strerror or error).rstrip('.')}."
        if error.errno in (errno.EACCES, errno.EBUSY) and os.path.isfile(path):
            message += " If another program such as Excel has it open, close it there."
        raise StorageError(message, error.errno) from None


def flush_file(path: Path) -> None:
    """Force the content of `path` to the disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def rename_file(source: Path, target: Path) -> None:
    """Rename `source`, replacing any `target`."""
    for delay in RENAME_DELAYS_SECONDS:
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(delay)
    return os.replace(source, target)


def require_not_directory(path: Path) -> None:
    """Raise `IsADirectoryError` if `path` is a directory."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds."""
    create_directory(path.parent)
    temporary_path = path.parent / f".{path.name}.{os.getpid()}.part"
    try:
        with explain_write_errors(path):
            require_not_directory(path)
            yield temporary_path
            flush_file(temporary_path)
            rename_file(temporary_path, path)
    finally:
        with suppress(OSError):  # a read-only file system refuses even if the file is absent
            temporary_path.unlink()


def remove_partial_files(directory: Path) -> None:
    """Remove what a killed writer left in `directory`. No other may be writing there."""
    for path in directory.glob(".*.part"):
        if path.suffixes[-2:-1] and path.suffixes[-2][1:].isdigit():
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def require_format(path: Path, version: object, max_version: int) -> None:
    """Raise `InputError` unless `version` is an integer from 1 to `max_version`."""
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} was not written by retrodict: it has no format version.")
    if version > max_version:
        raise InputError(
            f"{path} has format version {version}, and this retrodict reads up to {max_version}. "
            "Upgrade retrodict."
        )
