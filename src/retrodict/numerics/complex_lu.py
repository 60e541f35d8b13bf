"""LU in complex arithmetic for the real form of complex equations. It is several times faster."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from retrodict.numerics.arrays import Array, Flags, Floats
from retrodict.numerics.linear import SINGULAR, DirectSolver, Operator, SolverChoice

MIN_UNKNOWNS = 1000  # real ones; below this, a real band solver is as fast
PIVOT_THRESHOLD = 0.1  # a diagonal pivot may be this fraction of its column's largest entry
LINEARITY_TOLERANCE = 1e-13  # of a row's sum of magnitudes


@dataclass(frozen=True)
class _Solver:
    """A `solve` function with the attribute `transposed`, as the result of a `LinearSolver`."""

    solve: Callable[[Floats], Floats]
    transposed: Callable[[Floats], Floats]

    def __call__(self, rhs: Floats) -> Floats:
        return self.solve(rhs)


@dataclass(frozen=True, eq=False)
class ComplexLU:
    """A `LinearSolver` whose unknowns in `imaginary_mask` are the imaginary parts of the others.

    Both sets are in the same order. A matrix that is not complex-linear, as for a function of |u|,
    is factorised in real arithmetic.
    """

    imaginary_mask: Flags

    def __call__(self, matrix: Operator) -> _Solver:
        matrix = sp.csr_array(matrix)
        columns = matrix[:, np.flatnonzero(~self.imaginary_mask)]
        complex_matrix = self._join_parts(columns)
        row_scales = abs(complex_matrix).sum(axis=1)
        if not self._is_equivalent(matrix, complex_matrix, row_scales):
            real_factors = DirectSolver(matrix)(matrix)
            return _Solver(real_factors.solve, real_factors.transposed)
        try:
            # Scaled rows keep the pivots of boundary values on the diagonal, and so limit the fill.
            factors = splu(
                sp.csc_array(sp.diags_array(1 / row_scales) @ complex_matrix),
                permc_spec="MMD_AT_PLUS_A",
                diag_pivot_thresh=PIVOT_THRESHOLD,
                options={"SymmetricMode": True},
            )
        except RuntimeError:
            return _Solver(SINGULAR.solve, SINGULAR.transposed)
        return _Solver(
            lambda rhs: self._split_parts(factors.solve(self._join_parts(rhs) / row_scales)),
            lambda rhs: self._split_parts(factors.solve(self._join_parts(rhs), "H") / row_scales),
        )

    def _is_equivalent(self, matrix: Operator, complex_matrix: Operator, scales: Floats) -> bool:
        """Return whether the two matrices agree on a vector, relative to positive row `scales`."""
        vector = np.cos(np.arange(matrix.shape[0]) ** 2.0)
        with np.errstate(invalid="ignore"):
            errors = self._join_parts(matrix @ vector) - complex_matrix @ self._join_parts(vector)
        return bool((np.abs(errors) < LINEARITY_TOLERANCE * scales).all())

    def _join_parts(self, rows: Array) -> Array:
        """Return the complex vector or matrix whose parts are the real `rows`."""
        return rows[~self.imaginary_mask] + 1j * rows[self.imaginary_mask]

    def _split_parts(self, values: Array) -> Floats:
        """Return the real vector of the parts of the complex `values`."""
        parts = np.empty(len(self.imaginary_mask))
        parts[~self.imaginary_mask], parts[self.imaginary_mask] = values.real, values.imag
        return parts


def choose_complex_solver(imaginary_mask: Flags) -> SolverChoice:
    """Return the default `solver` of equations with imaginary parts in `imaginary_mask`."""
    is_complex = 2 * imaginary_mask.sum() == len(imaginary_mask)
    is_large = len(imaginary_mask) >= MIN_UNKNOWNS
    return ComplexLU(imaginary_mask) if is_complex and is_large else "direct"
