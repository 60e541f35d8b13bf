"""Substitution with a banded Cholesky factor for many right-hand sides, by matrix products.

LAPACK's `dpbtrs` reads the whole factor once for each column. Cut into blocks of the bandwidth, the
factor is block bidiagonal, and each block is applied to all the columns at once.
"""

import numpy as np
from numpy.lib.stride_tricks import as_strided
from scipy.linalg.blas import dgemm, dtrsm

from retrodict.numerics.arrays import Floats

MIN_COLUMNS, MIN_BANDWIDTH = 6, 16  # below either, the overhead of the calls exceeds the gain


class BlockedCholesky:
    """The Cholesky factor in LAPACK's lower band storage `factor`, shape (1 + bandwidth, size)."""

    def __init__(self, factor: Floats) -> None:
        width, size = len(factor) - 1, factor.shape[1]
        block_count = -(-size // width)
        # With this padding, a view with a stride of one less reads zeros outside the band.
        columns = np.zeros((block_count * width, 2 * width))
        columns[:size, : width + 1], columns[size:, 0] = factor.T, 1
        column_stride, item_stride = columns.strides
        panels = as_strided(
            columns,
            (block_count, width, 2 * width),
            (width * column_stride, column_stride - item_stride, item_stride),
        )
        self._diagonal, self._subdiagonal = (
            list(np.ascontiguousarray(blocks).transpose(0, 2, 1))
            for blocks in (panels[..., :width], panels[..., width:])
        )

    def solve_columns(self, rhs: Floats) -> Floats:
        """Return the solution for each column of `rhs`, shape (size, count)."""
        diagonal, subdiagonal = self._diagonal, self._subdiagonal
        solution = np.zeros((len(diagonal) * len(diagonal[0]), rhs.shape[1]))
        solution[: len(rhs)] = rhs
        # BLAS overwrites each block in place, as the transposed matrix in column-major order.
        blocks = list(solution.reshape(len(diagonal), -1, rhs.shape[1]).transpose(0, 2, 1))
        for k, block in enumerate(blocks):
            if k:
                dgemm(-1.0, blocks[k - 1], subdiagonal[k - 1], 1.0, block, 0, 1, 1)
            dtrsm(1.0, diagonal[k], block, 1, 1, 1, 0, 1)
        for k in reversed(range(len(blocks))):
            if k + 1 < len(blocks):
                dgemm(-1.0, blocks[k + 1], subdiagonal[k], 1.0, blocks[k], 0, 0, 1)
            dtrsm(1.0, diagonal[k], blocks[k], 1, 1, 0, 0, 1)
        return solution[: len(rhs)]
