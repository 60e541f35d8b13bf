"""A sparse root of a correlation matrix at any points: Vecchia's, in groups (Guinness 2018).

The points are ordered from coarse to fine, in compact blocks. The values of a block are their
kriging estimates from the nearest earlier points, plus errors with the conditional covariance.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy

from retrodict.errors import InputError
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.neighbours import (
    find_preceding_neighbours,
    order_coarse_to_fine,
    split_into_clusters,
)
from retrodict.numerics.resource_limits import require_allocation
from retrodict.probability.kernel_root import factorise_correlations
from retrodict.probability.roots import Root
from retrodict.probability.variogram import Variogram

FIRST_BLOCK_SIZE, BLOCK_SIZE = 1024, 64
COLUMN_BATCH_SIZE = 64  # columns that share one pass over the blocks
PROBE_COUNT = 32  # columns of the correlation matrix that are compared with the kernel
# Numbers of neighbours to try in turn, each with the largest error that accepts it.
MAX_ERROR_BY_NEIGHBOUR_COUNT = {30: 0.03, 60: 0.05, 120: 0.05}


class _Block(NamedTuple):
    """The values at `indices` are `matrix` @ (the values at `neighbours`, then their own z)."""

    indices: Ints
    neighbours: Ints
    matrix: Floats  # the kriging weights, then the Cholesky factor of the conditional covariance

    @property
    def weights(self) -> Floats:
        return self.matrix[:, : len(self.neighbours)]

    def solve_factor(self, columns: Floats, trans: str) -> Floats:
        """Return the inverse of the Cholesky factor @ `columns`; transposed if `trans` is "T"."""
        factor = self.matrix[:, len(self.neighbours) :]
        return scipy.linalg.solve_triangular(factor, columns, trans, True, check_finite=False)


class VecchiaRoot(Root):
    """The root of `variogram` at the rows of `points`, each with `neighbour_count` neighbours.

    Positions are in units of the length. There must be over `FIRST_BLOCK_SIZE` points.
    """

    def __init__(self, variogram: Variogram, points: Floats, neighbour_count: int) -> None:
        groups = _group_points(points, neighbour_count)
        require_allocation(
            sum(8 * len(own) * (len(own) + len(neighbours)) for own, neighbours in groups),
            f"{variogram.owner}'s covariance at {len(points):,} points",
            "Use fewer, or rd.PilotPoints.",
        )
        variogram.compute_correlations(points[groups[0][0][:BLOCK_SIZE]])  # validates the kernel
        self._blocks: list[_Block] = []
        for indices, neighbours in groups:
            count, positions = len(neighbours), points[np.concatenate([neighbours, indices])]
            correlations = variogram.fast_kernel(scipy.spatial.distance.cdist(positions, positions))
            factor = factorise_correlations(correlations, variogram.owner)
            matrix = np.array(factor[count:], order="F")
            if count:
                matrix[:, :count] = scipy.linalg.blas.dtrsm(
                    1.0, factor[:count, :count], matrix[:, :count], side=1, lower=True
                )
            self._blocks.append(_Block(indices, neighbours, matrix))

    def apply_matrix(self, columns: Floats) -> Floats:
        return _map_batches(self._apply_in_place, columns)

    def _apply_in_place(self, values: Floats) -> None:
        """Replace the columns `values` by S @ `values`."""
        for indices, neighbours, matrix in self._blocks:
            values[indices] = matrix @ values.take(np.concatenate([neighbours, indices]), axis=0)

    def apply_transpose(self, columns: Floats) -> Floats:
        return _map_batches(self._apply_transpose_in_place, columns)

    def _apply_transpose_in_place(self, values: Floats) -> None:
        """Replace the columns `values` by Sᵀ @ `values`."""
        for indices, neighbours, matrix in reversed(self._blocks):
            product = matrix.T @ values[indices]
            values[neighbours] += product[: len(neighbours)]
            values[indices] = product[len(neighbours) :]

    def solve_matrix(self, columns: Floats) -> Floats:
        return _map_batches(self._solve_in_place, columns)

    def _solve_in_place(self, values: Floats) -> None:
        """Replace the columns `values` by S⁻¹ @ `values`."""
        for block in reversed(self._blocks):
            errors = values[block.indices] - block.weights @ values[block.neighbours]
            values[block.indices] = block.solve_factor(errors, "N")

    def solve_transpose(self, columns: Floats) -> Floats:
        return _map_batches(self._solve_transpose_in_place, columns)

    def _solve_transpose_in_place(self, values: Floats) -> None:
        """Replace the columns `values` by S⁻ᵀ @ `values`."""
        for block in self._blocks:
            values[block.indices] = solution = block.solve_factor(values[block.indices], "T")
            values[block.neighbours] -= block.weights.T @ solution


def build_sparse_root(variogram: Variogram, points: Floats) -> VecchiaRoot:
    """Return the sparsest root whose correlations are measured to be near those of `variogram`.

    Raises `InputError` if there is none.
    """
    probes = np.random.default_rng(0).choice(len(points), PROBE_COUNT, replace=False)
    unit_columns = np.zeros((len(points), PROBE_COUNT))
    unit_columns[probes, np.arange(PROBE_COUNT)] = 1
    for neighbour_count, max_error in MAX_ERROR_BY_NEIGHBOUR_COUNT.items():
        root = VecchiaRoot(variogram, points, neighbour_count)
        expected = variogram.fast_kernel(scipy.spatial.distance.cdist(points, points[probes]))
        error = np.abs(root.apply_matrix(root.apply_transpose(unit_columns)) - expected).max()
        if error <= max_error:
            return root
        del root
    raise InputError(
        f"At {len(points):,} points, {variogram.owner}'s sparse approximation misses the kernel's "
        f"correlations by up to {error:.2g}, and the limit is {max_error}. Use a rougher kernel, "
        "such as kernel=1.5, or fewer points."
    )


def _group_points(points: Floats, neighbour_count: int) -> list[tuple[Ints, Ints]]:
    """Return the rows of `points` in each block, with the earlier rows on which it depends."""
    coarse_to_fine, rng = order_coarse_to_fine(points), np.random.default_rng(0)
    blocks, start = [coarse_to_fine[:FIRST_BLOCK_SIZE]], FIRST_BLOCK_SIZE
    while start < len(points):
        clusters = split_into_clusters(points, coarse_to_fine[start : 2 * start], BLOCK_SIZE)
        blocks += [clusters[index] for index in rng.permutation(len(clusters))]
        start *= 2
    order = np.concatenate(blocks)
    nearest = find_preceding_neighbours(points[order], FIRST_BLOCK_SIZE, neighbour_count)
    groups = [(blocks[0], order[:0])]
    for start, stop in pairwise(np.cumsum(list(map(len, blocks)))):
        ranks = np.unique(nearest[start - FIRST_BLOCK_SIZE : stop - FIRST_BLOCK_SIZE])
        groups.append((order[start:stop], order[ranks[ranks < start]]))
    return groups


def _map_batches(update: Callable[[Floats], None], columns: Floats) -> Floats:
    """Return a copy of `columns` after `update`, which overwrites a batch of them at a time."""
    result = np.empty(columns.shape, order="F")
    for start in range(0, columns.shape[1], COLUMN_BATCH_SIZE):
        batch = slice(start, start + COLUMN_BATCH_SIZE)
        update(values := np.array(columns[:, batch], float, order="C"))
        result[:, batch] = values
    return result
