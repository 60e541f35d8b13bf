"""Arrays of draws that are memory-mapped once they are too large for memory."""

import errno
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import IO

import numpy as np

from retrodict.errors import StorageError
from retrodict.numerics.arrays import MAX_CACHE_ELEMENTS, Floats

MAX_IN_MEMORY_ELEMENTS = 2**25  # of one array
MAX_CHUNK_ELEMENTS = 2**22  # of one read or write


@dataclass(frozen=True)
class ScratchAllocator:
    """Allocates arrays (chains, draws, ...). A large one maps an unnamed file in `directory`."""

    directory: Path | None = None

    def allocate_array(self, shape: tuple[int, ...]) -> Floats:
        """Return an uninitialised float64 array of `shape`. Raise `StorageError` on a full disk."""
        if prod(shape) <= MAX_IN_MEMORY_ELEMENTS:
            return np.empty(shape)
        try:
            with tempfile.TemporaryFile(dir=self.directory) as file:
                _allocate_file(file, 8 * prod(shape))
                return np.asarray(np.memmap(file, float, "w+", shape=shape))
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise MemoryError(f"cannot map an array of shape {shape}") from error
            raise StorageError(
                f"The draws need {8 * prod(shape) / 1e9:.1f} GB more in "
                f"{self.directory or tempfile.gettempdir()}: {error.strerror}. Free some space, or "
                "give out= a directory that has it.",
                error.errno,
            ) from None

    def concatenate_draws(
        self, arrays: Sequence[Floats], function: Callable[[Floats], Floats] = np.asarray
    ) -> Floats:
        """Return `function` of each of `arrays`, concatenated along the draw axis.

        `function` is applied to chunks of draws, and must preserve their shape.
        """
        chain_count, _, *trailing_shape = arrays[0].shape
        result = self.allocate_array(
            (chain_count, sum(array.shape[1] for array in arrays), *trailing_shape)
        )
        end = 0
        for array in arrays:
            for chunk in iter_draw_chunks(array):
                result[:, end : (end := end + chunk.shape[1])] = function(chunk)
                release_pages(result)
        return result


def _allocate_file(file: IO[bytes], byte_count: int) -> None:
    """Reserve disk blocks. A write to a sparse mapping on a full disk would raise SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        try:
            return os.posix_fallocate(file.fileno(), 0, byte_count)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise
    for offset in range(0, byte_count, MAX_CHUNK_ELEMENTS):
        file.write(bytes(min(MAX_CHUNK_ELEMENTS, byte_count - offset)))
    return file.flush()


def release_pages(array: Floats) -> None:
    """Drop the resident pages of a memory-mapped `array`. A later read loads them again."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)


def iter_draw_chunks(x: Floats) -> Iterator[Floats]:
    """Yield consecutive chunks of `x` along its second axis, releasing pages after each."""
    chunk_length = max(1, MAX_CHUNK_ELEMENTS * x.shape[1] // max(x.size, 1))
    for start in range(0, x.shape[1], chunk_length):
        yield x[:, start : start + chunk_length]
        release_pages(x)


def iter_scalar_chunks(x: Floats) -> Iterator[Floats]:
    """Yield cache-sized chunks of `x` (chains, draws, dim) along its last axis, in order."""
    draw_count = max(x.shape[0] * x.shape[1], 1)
    read_width = max(1, 4 * MAX_CHUNK_ELEMENTS // draw_count)
    chunk_width = max(1, MAX_CACHE_ELEMENTS // draw_count)
    for start in range(0, x.shape[2], read_width):
        block = x[..., start : start + read_width]
        block = (
            block
            if x.size <= MAX_IN_MEMORY_ELEMENTS
            else ScratchAllocator().concatenate_draws([block])
        )
        for i in range(0, block.shape[2], chunk_width):
            yield block[..., i : i + chunk_width]
