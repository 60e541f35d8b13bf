"""The root of a dense correlation matrix: its Cholesky factor."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import scipy

from retrodict.errors import InputError
from retrodict.numerics.arrays import Floats
from retrodict.probability.roots import DifferentiableRoot, InvalidRoot, Root, RootFamily
from retrodict.probability.variogram import JITTER, Variogram

PANEL_ROWS = 32  # in each block of a dense Cholesky factor
LOG_DISTANCE_STEP = 1e-5  # for the derivative of a kernel, which is a scalar function
MAX_SPECTRAL_SLOPE = 14.0  # among the eigenvalues above `JITTER`, for a very smooth kernel


def factorise_correlations(correlations: Floats, owner: str) -> Floats:
    """Return the lower Cholesky factor of `correlations` plus `JITTER`, overwriting the input.

    `owner` is the prior's name, for the error message.
    """
    correlations.flat[:: len(correlations) + 1] += JITTER
    factor, failed_order = scipy.linalg.lapack.dpotrf(correlations.T, lower=True, overwrite_a=True)
    if failed_order:
        raise InputError(
            f"{owner}'s kernel is not positive definite, so it is no covariance: it gives some "
            f"combination of the first {failed_order} points a negative variance."
        )
    return factor


class PanelRoot(Root):
    """The lower triangular `factor`, stored as row blocks without its zeros.

    BLAS multiplies blocks this small without a copy.
    """

    def __init__(self, factor: Floats) -> None:
        self._panels = [
            factor[i : i + PANEL_ROWS, : i + PANEL_ROWS].copy()
            for i in range(0, len(factor), PANEL_ROWS)
        ]

    def apply_matrix(self, columns: Floats) -> Floats:
        rows = np.ascontiguousarray(columns.T)
        return np.hstack([rows[:, : panel.shape[1]] @ panel.T for panel in self._panels]).T

    def apply_transpose(self, columns: Floats) -> Floats:
        rows, total = np.ascontiguousarray(columns.T), np.zeros(columns.shape[::-1])
        for panel in self._panels:
            height, end = panel.shape
            total[:, :end] += rows[:, end - height : end] @ panel
        return total.T

    def solve_matrix(self, columns: Floats) -> Floats:
        z = np.empty(columns.shape)
        for panel in self._panels:
            start, end = panel.shape[1] - len(panel), panel.shape[1]
            rhs = columns[start:end] - panel[:, :start] @ z[:start]
            z[start:end] = scipy.linalg.solve_triangular(
                panel[:, start:], rhs, lower=True, check_finite=False
            )
        return z

    def solve_transpose(self, columns: Floats) -> Floats:
        solution = columns.copy()
        for panel in reversed(self._panels):
            start, end = panel.shape[1] - len(panel), panel.shape[1]
            solution[start:end] = scipy.linalg.solve_triangular(
                panel[:, start:], solution[start:end], "T", lower=True
            )
            solution[:start] -= panel[:, :start].T @ solution[start:end]
        return solution


@dataclass(frozen=True, eq=False)
class _KernelRoot(DifferentiableRoot):
    """The Cholesky `factor` of a correlation matrix, whose derivatives are computed on request."""

    factor: Floats
    differentiate_matrix: Callable[[], Floats]  # returns shape (lengths, size, size)

    @property
    def log_determinant(self) -> float:
        return float(np.log(self.factor.diagonal()).sum())

    def apply_matrix(self, columns: Floats) -> Floats:
        return self.factor @ columns

    def apply_transpose(self, columns: Floats) -> Floats:
        return self.factor.T @ columns

    def solve_matrix(self, columns: Floats) -> Floats:
        return scipy.linalg.lapack.dtrtrs(self.factor, columns, lower=True)[0]

    def solve_transpose(self, columns: Floats) -> Floats:
        return scipy.linalg.lapack.dtrtrs(self.factor, columns, lower=True, trans=1)[0]

    @cached_property
    def _log_derivatives(self) -> Floats:
        """S⁻¹ dS for each length: the lower triangle of S⁻¹ dC S⁻ᵀ, with half its diagonal."""
        derivatives = []
        for matrix in self.differentiate_matrix():
            whitened = np.tril(scipy.linalg.lapack.dsygst(matrix.T, self.factor, lower=True)[0])
            whitened.flat[:: len(whitened) + 1] /= 2
            derivatives.append(whitened)
        return np.array(derivatives)

    def apply_derivatives(self, columns: Floats, product: Floats) -> Floats:
        return self.factor @ (self._log_derivatives @ columns)


class KernelFamily(RootFamily):
    """The roots of `variogram` at the rows of `points`, whose axes are those of the lengths."""

    def __init__(self, variogram: Variogram, points: Floats) -> None:
        self._nu, self._size = variogram.smoothness, len(points)
        self._kernel, self._owner = variogram.kernel, variogram.owner
        # A grid has few distinct offsets, and the Bessel function is slow.
        offsets = np.abs(points[:, None] - points).reshape(-1, points.shape[1])
        unit = 1e-14 * (offsets.max() or 1.0)
        keys = np.zeros(len(offsets), np.int64)
        for column in offsets.T:
            ranks = np.unique(np.round(column / unit), return_inverse=True)[1]
            keys = np.unique(keys * len(offsets) + ranks, return_inverse=True)[1]
        self._squared_offsets = offsets[np.unique(keys, return_index=True)[1]] ** 2
        self._offset_indices = keys.reshape(self._size, self._size)

    @property
    def factor_elements(self) -> int:
        return 2 * self._size**2

    @property
    def max_spectral_slope(self) -> float:
        dimension = self._squared_offsets.shape[1]
        return min(max(2 * (self._nu or np.inf), dimension), MAX_SPECTRAL_SLOPE)

    def _build_root(self, lengths: Floats) -> DifferentiableRoot:
        squares = self._squared_offsets / lengths**2
        correlations = np.asarray(self._kernel(np.sqrt(squares.sum(axis=1))), float)
        try:
            factor = factorise_correlations(correlations[self._offset_indices], self._owner)
        except InputError:
            return InvalidRoot(len(lengths))
        return _KernelRoot(factor, partial(self._differentiate_correlations, lengths))

    def _differentiate_correlations(self, lengths: Floats) -> Floats:
        """Return the correlations' derivatives in each log(length), (lengths, size, size)."""
        squares = self._squared_offsets / lengths**2
        distances = np.sqrt(squares.sum(axis=1))
        nearer, farther = (
            np.asarray(self._kernel(distances * np.exp(sign * LOG_DISTANCE_STEP)), float)
            for sign in (-1, 1)
        )
        fractions = squares.T / np.maximum(distances**2, 1e-300) if len(lengths) > 1 else [[1.0]]
        return ((nearer - farther) / (2 * LOG_DISTANCE_STEP) * fractions)[:, self._offset_indices]
