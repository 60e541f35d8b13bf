"""Long vectors on disk, as Zarr arrays in a directory that a run and its workers share."""

import os
import platform
import secrets
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from retrodict.errors import InputError, StorageError
from retrodict.numerics.arrays import Array, Floats
from retrodict.storage.files import flush_file, rename_file

DIRECTORY_NAME = "snapshots"
FORMAT_VERSION = 1
CHUNK_ELEMENTS = 2**17  # in one file
FLUSH_THREAD_COUNT = 8  # since a file system commits concurrent flushes together

MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]


def replace_nonfinite(values: Floats) -> Floats:
    """Return `values` with zero for non-finite entries, such as undefined derivatives."""
    return values if np.isfinite(values.sum()) else np.nan_to_num(values, posinf=0, neginf=0)


@contextmanager
def _convert_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to a `StorageError` that names the directory of `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write in {path.parent}: {error.strerror or error}. Free some space if the "
            "disk is full; with out=, the same call then resumes.",
            error.errno,
        ) from None


@dataclass(frozen=True)
class StoredArray:
    """An array of shape (vectors, length). It holds no NaN, since a lost chunk reads as NaN."""

    path: Path
    shape: tuple[int, int]
    owner: object = field(default=None, compare=False)  # keeps a temporary directory alive

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredArray, (self.path, self.shape)

    def create(self) -> None:
        """Create the Zarr array, without chunks."""
        import zarr

        with _convert_write_errors(self.path):
            zarr.create_array(
                self.path,
                shape=self.shape,
                chunks=(1, min(CHUNK_ELEMENTS, self.shape[1])),
                dtype="<f8",
                zarr_format=3,
                fill_value=np.nan,
                # `read` relies on this layout. The digits of a solution do not compress.
                chunk_key_encoding={"name": "default", "separator": "/"},
                serializer={"name": "bytes", "configuration": {"endian": "little"}},
                filters=None,
                compressors=None,
                attributes={"format_version": FORMAT_VERSION},
            )

    def write(self, vectors: slice, entries: slice, values: Floats) -> None:
        """Write `values` to the given slices. Concurrent writers must not share a chunk."""
        import zarr

        with _convert_write_errors(self.path):
            zarr.open_array(self.path, mode="r+")[vectors, entries] = values

    def write_rows(self, vector: int, start: int, values: Floats) -> None:
        """Write `values` to `vector` from entry `start`, with zero for any that is not finite.

        It bypasses Zarr, so that processes may write disjoint entries of one chunk at once.
        """
        chunk_size, stop = min(CHUNK_ELEMENTS, self.shape[1]), start + len(values)
        values = np.ascontiguousarray(replace_nonfinite(values), "<f8")
        flags = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)
        with _convert_write_errors(self.path):
            os.makedirs(directory := f"{self.path}/c/{vector}", exist_ok=True)
            for chunk in range(start // chunk_size, -(-stop // chunk_size)):
                first, end = max(start, chunk * chunk_size), (chunk + 1) * chunk_size
                with open(os.open(f"{directory}/{chunk}", flags, 0o666), "wb") as file:
                    file.seek(8 * (first - chunk * chunk_size))
                    file.write(values[first - start : end - start].data)
                    file.truncate(8 * chunk_size)

    def read(self, vectors: Sequence[int], entries: slice, out: Floats) -> None:
        """Read `entries` of `vectors` into `out`, bypassing Zarr, which copies entire chunks."""
        chunk_size = min(CHUNK_ELEMENTS, self.shape[1])
        try:
            for vector, row in zip(vectors, out, strict=True):
                for chunk in range(entries.start // chunk_size, -(-entries.stop // chunk_size)):
                    first = max(entries.start, chunk * chunk_size)
                    end = (chunk + 1) * chunk_size
                    destination = row[first - entries.start : end - entries.start]
                    with open(f"{self.path}/c/{vector}/{chunk}", "rb") as file:
                        file.seek(8 * (first - chunk * chunk_size))
                        if file.readinto(destination) != destination.nbytes:
                            raise OSError(0, "it is truncated")
        except OSError as error:
            raise StorageError(
                f"Cannot read {self.path}: {error.strerror}. It must stay as it is while a run or "
                "a reduced model uses it. To keep a model, use its .save.",
                error.errno,
            ) from None

    def delete(self) -> None:
        """Remove the array from the disk."""
        shutil.rmtree(self.path, ignore_errors=True)

    @property
    def is_complete(self) -> bool:
        """Whether every chunk exists and has its full size."""
        chunk_size = min(CHUNK_ELEMENTS, self.shape[1])
        chunks = np.ndindex(self.shape[0], -(-self.shape[1] // chunk_size))
        try:
            return all(
                os.stat(f"{self.path}/c/{i}/{j}").st_size == 8 * chunk_size for i, j in chunks
            )
        except OSError:
            return False


class WritableVector(Protocol):
    """A vector that other processes or a device hold, and write to the disk themselves."""

    def __len__(self) -> int: ...

    def write_vector(self, array: StoredArray, vector_index: int) -> None:
        """Write this vector as the vector `vector_index` of `array`."""


def _map_serially(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Return `function(item)` for each of `items`, computed in this process."""
    return [function(item) for item in items]


class ArrayStore:
    """Arrays under `parent`, or in a temporary directory that is removed after its last use.

    `map_items(function, items)` distributes work on the arrays.
    """

    device: Any = None  # the JAX device of the blocks that it reads; None for NumPy
    device_block_elements = 0  # the approximate size of a task there

    def __init__(self, parent: Path | None) -> None:
        self.map_items: MapFunction = _map_serially
        self.is_temporary = parent is None
        if parent is None:
            _remove_orphans(Path(tempfile.gettempdir()), "retrodict-")
            self.directory = Path(tempfile.mkdtemp(prefix=f"retrodict-{_format_owner()}-"))
            _remove_on_collection(self, self.directory)
        else:
            self.directory = parent.resolve() / DIRECTORY_NAME
            _remove_orphans(self.directory, ".")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"map_items": _map_serially}

    def close(self) -> None:
        """Stop using workers, and remove the snapshots of a temporary store."""
        self.map_items = _map_serially
        for path in self.directory.glob("*.zarr") if self.is_temporary else ():
            shutil.rmtree(path, ignore_errors=True)

    def require_visible(self) -> None:
        """Raise `InputError` unless this process can access the directory."""
        if not self.directory.is_dir():
            raise InputError(
                f"A worker cannot see {self.directory}. Set out= to a directory on a file system "
                "that all workers share, and do not move it during the run."
            )

    def get_array(self, name: str, shape: tuple[int, int]) -> StoredArray:
        """Return a handle to the array `name`, which need not exist."""
        return StoredArray(self.directory / f"{name}.zarr", shape, self)

    def create_scratch_array(self, shape: tuple[int, int]) -> StoredArray:
        """Return a new array that is deleted when its handle is garbage-collected."""
        array = StoredArray(
            self.directory / f".{_format_owner()}-{secrets.token_hex(8)}.part", shape, self
        )
        _remove_on_collection(array, array.path)
        array.create()
        return array

    def read_block(self, columns: Sequence[tuple[StoredArray, int]], rows: slice) -> Array:
        """Return `rows` of `columns`, each an array and a vector's index; shape (rows, columns)."""
        out, end = np.empty((len(columns), rows.stop - rows.start)), 0
        for array, group in groupby(columns, key=lambda column: column[0]):
            indices = [index for _, index in group]
            array.read(indices, rows, out[end : (end := end + len(indices))])
        return out.T

    def hold_blocks(self, array: StoredArray, blocks: Iterable[Array]) -> bool:
        """Keep the consecutive row `blocks` of the scratch `array` in memory, or return False."""
        return False

    def delete_array(self, array: StoredArray) -> None:
        """Remove `array`."""
        array.delete()

    def save(self, name: str, vectors: Sequence[Floats | WritableVector]) -> None:
        """Write `vectors` as the array `name`, atomically and durably."""
        target = self.get_array(name, (len(vectors), len(vectors[0])))
        array = self.create_scratch_array(target.shape)
        for i, vector in enumerate(vectors):
            if isinstance(vector, np.ndarray):
                array.write_rows(i, 0, vector)
            else:
                vector.write_vector(array, i)
        with _convert_write_errors(target.path):
            with ThreadPoolExecutor(FLUSH_THREAD_COUNT) as executor:
                list(executor.map(flush_file, filter(Path.is_file, array.path.rglob("*"))))
            if not target.is_complete:  # it is complete if a solve was repeated
                target.delete()
                rename_file(array.path, target.path)


def _format_owner(pid: int | str = "") -> str:
    """Return a file name component for this machine and `pid`, by default this process."""
    return f"{zlib.crc32(_get_machine_identifier().encode()):08x}-{pid or os.getpid()}"


def _get_machine_identifier() -> str:
    """Return the host name and any PID namespace, since containers may share a host name."""
    with suppress(OSError):
        return platform.node() + os.readlink("/proc/self/ns/pid")
    return platform.node()


def _remove_orphans(directory: Path, prefix: str) -> None:
    """Remove the entries with `prefix` whose owner was a process on this machine that has ended."""
    import psutil

    for path in directory.glob(f"{prefix}{_format_owner('*')}-*"):
        pid = path.name.removeprefix(prefix).split("-")[1]
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(path, ignore_errors=True)


def _remove_on_collection(owner: object, path: Path) -> None:
    """Remove `path` when `owner` is garbage-collected, or at exit."""
    weakref.finalize(owner, _remove_directory, path, os.getpid())


def _remove_directory(path: Path, pid: int) -> None:
    """Remove `path` if this is the process `pid`."""
    if pid == os.getpid():  # a forked child must not remove it
        shutil.rmtree(path, ignore_errors=True)
