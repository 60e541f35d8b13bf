"""netCDF-4 files, through Python's file objects, so that HDF5 itself never opens or locks one.

After one of its writes fails, HDF5 cannot close the file, and crashes the interpreter when it
tries again. So HDF5 writes to a file object that never fails, and the error is raised afterwards.
"""

import io
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from retrodict.errors import StorageError

if TYPE_CHECKING:
    import xarray as xr

MAX_METADATA_BYTES = 2**20  # a larger write is array data, which HDF5 does not read back


class DeferredErrorFile(io.RawIOBase):
    """Wraps `file`. The first `OSError` goes to `error`, and later writes go to memory."""

    def __init__(self, file: io.FileIO) -> None:
        self._file, self._position, self._size = file, 0, 0
        self._unwritten: list[tuple[int, bytes]] = []  # offset and content
        self.error: OSError | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move to `offset` from `whence`, and return the position."""
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def write(self, buffer: Any) -> int:
        content = remaining = memoryview(buffer).cast("B")
        try:
            self._file.seek(self._position)
            while remaining and self.error is None:
                remaining = remaining[self._file.write(remaining) :]
        except OSError as error:
            self.error = self.error or error.with_traceback(None)
        if self.error is not None and len(content) <= MAX_METADATA_BYTES:
            self._unwritten.append((self._position, bytes(content)))
        self._position += len(content)
        self._size = max(self._size, self._position)
        return len(content)

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer`, also from what could not be written, and return its length."""
        target, start = memoryview(buffer).cast("B"), self._position
        self._file.seek(start)
        target[:] = self._file.read(len(target)).ljust(len(target), b"\0")
        self._position += len(target)
        for offset, content in self._unwritten:
            first, last = max(offset, start), min(offset + len(content), self._position)
            if first < last:
                target[first - start : last - start] = content[first - offset : last - offset]
        return len(target)

    def truncate(self, size: int | None = None) -> int:
        """Set and return the size. An error is stored, not raised."""
        self._size = self._position if size is None else size
        try:
            self._file.truncate(self._size)
        except OSError as error:
            self.error = self.error or error.with_traceback(None)
        return self._size


@contextmanager
def open_netcdf(path: Path) -> Iterator["xr.DataTree"]:
    """Yield the lazily loaded groups of `path`, also on a file system without locks."""
    import xarray as xr

    try:
        file = path.open("rb")
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.", error.errno) from None
    with file, xr.open_datatree(file, engine="h5netcdf") as tree:
        yield tree


def write_netcdf(tree: "xr.DataTree", path: Path) -> None:
    """Write the root of `tree` and its children to `path`, or raise `OSError`."""
    # Python raises KeyboardInterrupt only in the main thread, where it too would fail a write.
    with io.FileIO(path, "w+") as file, ThreadPoolExecutor(1) as executor:
        target = DeferredErrorFile(file)
        failure = executor.submit(_write_groups, tree, target).exception()
    if error := target.error or failure:
        raise error


def _write_groups(tree: "xr.DataTree", target: DeferredErrorFile) -> None:
    """Write the root of `tree` and its children to `target`."""
    import h5netcdf  # type: ignore[import-untyped]
    from xarray.backends import H5NetCDFStore

    with h5netcdf.File(target, "w") as root:
        for name, node in [("", tree), *tree.children.items()]:
            group = root.create_group(name) if name else root
            node.to_dataset().dump_to_store(H5NetCDFStore(group, mode="w"))
