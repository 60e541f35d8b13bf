"""Tensor-product cubic splines on equally spaced nodes, evaluated in NumPy or JAX."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import get_backend

# Row k holds the coefficients of fractionᵏ in the four B-splines that are non-zero on an interval.
BASIS = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6
NOT_A_KNOT = np.array([1.0, -4, 6, -4, 1])  # the jump of the third derivative at a node


class UniformSpline:
    """The C² interpolant of `values`, shape (*node counts, columns), on the unit box.

    Each axis needs at least four nodes. Beyond the box, the outermost cubics continue.
    """

    def __init__(self, values: Floats) -> None:
        self._node_counts, coefficients = values.shape[:-1], values
        for axis, node_count in enumerate(self._node_counts):
            product = np.tensordot(_build_fit_matrix(node_count), coefficients, (1, axis))
            coefficients = np.moveaxis(product, 0, axis)
        self._coefficients = np.ascontiguousarray(coefficients)

    def _gather_coefficients(self, intervals: Sequence[Array]) -> Array:
        """Return the coefficients that act on `intervals`, shape (..., 4, ..., 4, columns)."""
        xp, stencil = get_backend(intervals[0]).xp, (4,) * len(intervals)
        if xp is np:
            axes = tuple(range(len(intervals)))
            windows = sliding_window_view(self._coefficients, stencil, axes)[tuple(intervals)]
            return np.moveaxis(windows, np.ndim(intervals[0]), -1)
        from jax import lax

        sizes, rank = (*stencil, self._coefficients.shape[-1]), intervals[0].ndim
        numbers = lax.GatherDimensionNumbers(
            tuple(range(rank, rank + len(sizes))), (), tuple(range(len(stencil)))
        )
        starts = xp.stack(intervals, axis=-1)
        return lax.gather(self._coefficients, starts, numbers, sizes, mode="promise_in_bounds")

    def evaluate_points(self, coordinates: Sequence[Array]) -> Array:
        """Return the columns, shape (..., columns), at finite `coordinates`: an array per axis."""
        xp, intervals, weights = get_backend(coordinates[0]).xp, [], []
        for coordinate, node_count in zip(coordinates, self._node_counts, strict=True):
            scaled = coordinate * (node_count - 1)
            intervals.append(xp.clip(scaled, 0, node_count - 2).astype(np.int32))
            f = (scaled - intervals[-1])[..., None]
            weights.append(BASIS[0] + f * (BASIS[1] + f * (BASIS[2] + f * BASIS[3])))
        values = self._gather_coefficients(intervals)
        for axis, weight in enumerate(weights):
            trailing_count = len(weights) - axis
            shape = weight.shape + (1,) * trailing_count
            values = (weight.reshape(shape) * values).sum(axis=-1 - trailing_count)
        return values


def _build_fit_matrix(node_count: int) -> Floats:
    """Return the matrix from the values at `node_count` nodes to the B-splines' coefficients."""
    size = node_count + 2
    matrix = (np.eye(size, k=-1) + 4 * np.eye(size) + np.eye(size, k=1)) / 6
    matrix[[0, -1]] = 0
    matrix[0, :5] = matrix[-1, -5:] = NOT_A_KNOT
    return np.linalg.inv(matrix)[:, 1:-1]
