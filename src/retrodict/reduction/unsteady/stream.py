"""Incremental POD of snapshots that arrive in blocks."""

import numpy as np

from retrodict.numerics.arrays import Floats

MIN_SINGULAR_VALUE = 3e-8  # relative to the largest: the resolution of a Gram matrix
MAX_COLUMNS = 384


class IncrementalPod:
    """Compresses snapshots to `columns` with the same leading left singular vectors and values.

    Blocks have shape (components, rows, count). Each block is normalised, and each component is
    scaled by its norm in the first block where it is not zero.
    """

    def __init__(self, component_count: int, row_count: int) -> None:
        self._columns = np.empty((component_count * row_count, 0))
        self._component_scales = np.zeros((component_count, 1, 1))
        self._shape = component_count, row_count, -1

    @property
    def columns(self) -> Floats:
        """The compressed snapshots in their original units, shape (components, rows, count)."""
        if not self._columns.size:
            return np.zeros((*self._shape[:2], 1))
        return self._columns.reshape(self._shape) * np.where(
            self._component_scales > 0, self._component_scales, 1
        )

    def scale_snapshots(self, factor: float) -> None:
        """Multiply the weight of all snapshots so far by `factor`."""
        self._columns = factor * self._columns

    def add_block(self, block: Floats) -> None:
        """Add the snapshots in `block`, unless it is zero or not finite."""
        norms = np.sqrt(np.einsum("oij,oij->o", block, block))[:, None, None]
        if not 0 < norms.sum() < np.inf:
            return
        self._component_scales = np.where(self._component_scales > 0, self._component_scales, norms)
        scales = np.where(self._component_scales > 0, self._component_scales, 1)
        block = block / (scales * np.linalg.norm(norms / scales))
        stacked = np.hstack([self._columns, block.reshape(len(self._columns), -1)])
        values, vectors = np.linalg.eigh(stacked.T @ stacked)
        self._columns = (
            stacked @ vectors[:, values > MIN_SINGULAR_VALUE**2 * values[-1]][:, -MAX_COLUMNS:]
        )
