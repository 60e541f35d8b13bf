"""An `ArrayStore` whose row blocks are JAX arrays, so that a reduction runs on a GPU."""

import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from retrodict.numerics.arrays import Array
from retrodict.numerics.partition import device_blocks
from retrodict.storage.store import ArrayStore, StoredArray

DEFAULT_MEMORY_BYTES = 2**32  # of a device that reports no limit
CACHE_FRACTION = 0.3  # of the device's memory, for whole vectors
BLOCK_FRACTION = 0.15  # for the inputs of one task, whose temporary arrays are a few times as large


class DeviceStore(ArrayStore):
    """Keeps the vectors that it reads on `device`, as far as they fit, until it is closed.

    A scratch array that fits is written to disk only if it is read after that, or pickled.
    """

    def __init__(self, parent: Path | None, device: Any) -> None:
        super().__init__(parent)
        memory_bytes = (device.memory_stats() or {}).get("bytes_limit", DEFAULT_MEMORY_BYTES)
        self.device, self.device_block_elements = device, int(BLOCK_FRACTION * memory_bytes / 8)
        self._max_cached_elements = CACHE_FRACTION * memory_bytes / 8
        self._vectors: dict[Path, dict[int, Array]] = {}
        self._unwritten_arrays: dict[Path, StoredArray] = {}

    def __getstate__(self) -> dict[str, Any]:
        self._write_scratch_arrays()
        return super().__getstate__() | {"device": None, "_vectors": {}}

    def _has_room(self, element_count: int) -> bool:
        """Return whether `element_count` more numbers fit in the cache."""
        cached = sum(len(v) for vectors in [*self._vectors.values()] for v in vectors.values())
        return cached + element_count <= self._max_cached_elements

    def _write_scratch_arrays(self) -> None:
        """Move the arrays that are only on the device to the disk."""
        for path, array in list(self._unwritten_arrays.items()):
            for index, vector in self._vectors.get(path, {}).items():
                array.write_rows(index, 0, np.asarray(vector))
            self._evict_array(path)

    def _evict_array(self, path: Path) -> None:
        """Free the device memory of the array at `path`."""
        self._vectors.pop(path, None)
        self._unwritten_arrays.pop(path, None)

    def _read_vector(self, array: StoredArray, index: int, rows: slice) -> Array:
        """Return `rows` of the vector `index` of `array` on the device, and cache it if it fits."""
        vectors, length = self._vectors.setdefault(array.path, {}), array.shape[1]
        if index not in vectors:
            has_room = self._has_room(length)
            values = super().read_block([(array, index)], slice(0, length) if has_room else rows)
            vector = jax.device_put(values[:, 0], self.device)
            if not has_room:
                return vector
            vectors[index] = vector
        return device_blocks.slice_rows(vectors[index], rows)

    def read_block(self, columns: Sequence[tuple[StoredArray, int]], rows: slice) -> Array:
        if self.device is None:
            self._write_scratch_arrays()
            return super().read_block(columns, rows)
        if not columns:
            return jax.device_put(np.empty((rows.stop - rows.start, 0)), self.device)
        return device_blocks.join_columns([self._read_vector(*column, rows) for column in columns])

    def hold_blocks(self, array: StoredArray, blocks: Iterable[Array]) -> bool:
        if self.device is None or not self._has_room(array.shape[0] * array.shape[1]):
            return False
        parts = [device_blocks.split_columns(jax.device_put(b, self.device)) for b in blocks]
        vectors = (jax.numpy.concatenate(pieces) for pieces in zip(*parts, strict=True))
        self._vectors[array.path] = dict(enumerate(vectors))
        self._unwritten_arrays[array.path] = StoredArray(array.path, array.shape)
        weakref.finalize(array, self._evict_array, array.path)
        return True

    def delete_array(self, array: StoredArray) -> None:
        self._evict_array(array.path)
        super().delete_array(array)

    def close(self) -> None:
        self.device = None
        for path in self._vectors.keys() - self._unwritten_arrays.keys():
            self._evict_array(path)
        super().close()
