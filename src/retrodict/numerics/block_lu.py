"""Sparse LU of a matrix of small blocks, as loops that XLA compiles into the calling kernel.

The ordering, the fill and the list of block updates depend on the pattern alone, and are found
once. The pivots are the diagonal blocks and are never exchanged, so callers check the solution.
"""

from functools import cached_property, reduce
from typing import Self

import jax.numpy as jnp
import numpy as np
import qdldl
import scipy.sparse as sp

from retrodict.numerics.arrays import Array, Ints
from retrodict.numerics.kernel_loops import get_row, materialise_arrays, run_loop, set_row, sum_rows

MAX_ROW_COUNT = 10_000  # beyond which even the analysis may be slow
MAX_BLOCK_SIZE = 3  # since pivots are inverted by cofactors
MAX_UPDATE_COUNT = 2**21  # of blocks in one factorisation, beyond which SuperLU is about as fast


def _compute_determinant(matrix: list[list[Array]]) -> Array:
    """Return the determinant of the nested list `matrix`."""
    if not matrix:
        return 1.0
    return reduce(jnp.add, (a * _compute_cofactor(matrix, 0, j) for j, a in enumerate(matrix[0])))


def _compute_cofactor(matrix: list[list[Array]], row: int, column: int) -> Array:
    """Return the cofactor of the entry at `row` and `column` of the nested list `matrix`."""
    minor = [r[:column] + r[column + 1 :] for r in matrix[:row] + matrix[row + 1 :]]
    return (-1) ** (row + column) * _compute_determinant(minor)


def _invert_block(block: Array) -> Array:
    """Return the inverse of the small square `block`, which is not finite if it is singular."""
    indices = range(len(block))
    matrix = [[block[i, j] for j in indices] for i in indices]
    adjugate = jnp.array([[_compute_cofactor(matrix, j, i) for j in indices] for i in indices])
    return adjugate * (1 / _compute_determinant(matrix))


def _multiply(left: Array, right: Array) -> Array:
    """Return `left @ right` with the inner axis unrolled, which XLA fuses unlike a `dot`."""
    products = (left[..., i, None] * right[..., i, None, :] for i in range(left.shape[-1]))
    return reduce(jnp.add, products)


class BlockLU:
    """Traceable A = L D U for matrices with blocks at the block `rows` and `columns`, with repeats.

    A has `count` block rows. The factors are one array of blocks: the strict triangle of L by
    columns, that of U by rows, and the inverses of D.
    """

    def __init__(self, rows: Ints, columns: Ints, count: int, block_size: int) -> None:
        self._count = count
        graph = sp.csc_matrix((np.ones(len(rows)), (rows, columns)), (count, count))
        graph = graph + graph.T
        dominant = sp.triu(sp.diags(np.ravel(graph.sum(axis=0)) + 1) - graph, format="csc")
        # The Cholesky factor of this M-matrix has the same fill, in minimum degree order.
        lower, _, self._order = qdldl.Solver(dominant, upper=True).factors()
        lower.sort_indices()
        self._positions = np.argsort(self._order)
        self._starts, self._degrees = lower.indptr, np.diff(lower.indptr).astype(np.int64)
        # Each entry of the triangle lies in the column of a pivot, and in a later row.
        self._pivots, self._later = np.repeat(np.arange(count), self._degrees), lower.indices
        self._entry_indices = self._find_blocks(self._positions[rows], self._positions[columns])
        self.factor_shape = 2 * len(self._later) + count, block_size, block_size

    @classmethod
    def from_pattern(cls, rows: Ints, columns: Ints, count: int, block_size: int) -> Self | None:
        """Return the solver, or None if the blocks or the factors are too large for it."""
        if block_size > MAX_BLOCK_SIZE or count > MAX_ROW_COUNT:
            return None
        solver = cls(rows, columns, count, block_size)
        return solver if (solver._degrees**2).sum() <= MAX_UPDATE_COUNT else None

    def _find_blocks(self, rows: Ints, columns: Ints) -> Ints:
        """Return the indices in the factors of the blocks at the reordered `rows` and `columns`."""
        keys = np.minimum(rows, columns).astype(np.int64) * self._count + np.maximum(rows, columns)
        index, size = (
            np.searchsorted(self._pivots * self._count + self._later, keys),
            len(self._later),
        )
        return np.select([rows > columns, rows < columns], [index, size + index], 2 * size + rows)

    @cached_property
    def _updates(self) -> tuple[Ints, Ints]:
        """The start of each pivot's updates, and rows of the indices (left, right, target)."""
        counts = self._degrees[self._pivots]
        left = np.repeat(np.arange(len(counts)), counts)
        offsets = np.arange(len(left)) - np.repeat(np.cumsum(counts) - counts, counts)
        right = self._starts[self._pivots[left]] + offsets
        target = self._find_blocks(self._later[left], self._later[right])
        starts = np.r_[0, np.cumsum(self._degrees**2)]
        return starts.astype(np.uint32), np.column_stack([left, right, target]).astype(np.uint32)

    def factorise_blocks(self, blocks: Array) -> Array:
        """Return the factors for `blocks`, shape (entries, block_size, block_size)."""
        size, starts = len(self._later), self._starts.astype(np.uint32)
        update_starts, updates = self._updates

        def eliminate_pivot(k: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            """Return the matrix, L, D U and the inverses of D after pivot `k` is eliminated."""
            matrix, lower, upper, inverses = state
            inverse = _invert_block(get_row(matrix, 2 * size + k))

            def copy_entry(j: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
                """Return L and D U with their entries `j`."""
                left, right = _multiply(get_row(matrix, j), inverse), get_row(matrix, size + j)
                return set_row(pair[0], j, left), set_row(pair[1], j, right)

            def update_block(j: Array, matrix: Array) -> Array:
                """Return `matrix` after update `j`, which is in place since it reads copies."""
                left, right, target = get_row(updates, j)
                product = _multiply(get_row(lower, left), get_row(upper, right))
                return set_row(matrix, target, get_row(matrix, target) - product)

            inverses = set_row(inverses, k, inverse)
            if not size:
                return matrix, lower, upper, inverses
            span = get_row(starts, k), get_row(starts, k + 1)
            lower, upper = run_loop(*span, copy_entry, (lower, upper))
            span = get_row(update_starts, k), get_row(update_starts, k + 1)
            return run_loop(*span, update_block, matrix), lower, upper, inverses

        matrix = sum_rows(blocks, self._entry_indices, self.factor_shape[0])
        lower, inverses = (jnp.zeros((n, *blocks.shape[1:])) for n in (size, self._count))
        _, lower, upper, inverses = run_loop(
            0, self._count, eliminate_pivot, (matrix, lower, lower, inverses)
        )
        return jnp.concatenate([lower, _multiply(inverses[self._pivots], upper), inverses])

    def compute_determinant_sign(self, factors: Array) -> Array:
        """Return the sign of the determinant of the matrix with `factors`."""
        inverses = factors[-self._count :].transpose(1, 2, 0)
        return jnp.sign(_compute_determinant(list(map(list, inverses)))).prod()

    def solve_columns(self, factors: Array, rhs: Array, is_transposed: bool = False) -> Array:
        """Return the solution for `rhs`, shape (count, block_size, columns)."""
        size = len(self._later)
        lower, upper = np.arange(2 * size).reshape(2, size)[:: -1 if is_transposed else 1]

        def multiply_blocks(blocks: Array, values: Array) -> Array:
            """Return `blocks`, or their transposes, times `values`."""
            return _multiply(blocks.swapaxes(-1, -2) if is_transposed else blocks, values)

        def substitute_values(values: Array, *indices: Ints) -> Array:
            """Return `values` after an update for each of `indices` (block, source, target)."""
            steps = np.column_stack(indices).astype(np.uint32)

            def subtract_product(j: Array, values: Array) -> Array:
                """Return `values` after update `j`, which is in place since it reads a copy."""
                block, source, target = get_row(steps, j)
                known = materialise_arrays(get_row(values, source))
                product = multiply_blocks(get_row(factors, block), known)
                return set_row(values, target, get_row(values, target) - product)

            return run_loop(0, size, subtract_product, values) if size else values

        values = substitute_values(rhs[self._order], lower, self._pivots, self._later)
        values = multiply_blocks(factors[2 * size :], values)
        values = substitute_values(values, upper[::-1], self._later[::-1], self._pivots[::-1])
        return values[self._positions]
