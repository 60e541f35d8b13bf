"""Correlation matrices C = R Rᵀ of named scalars: dense, or of low rank plus a diagonal."""

from abc import ABC, abstractmethod
from functools import cached_property
from hashlib import blake2b

import numpy as np
import scipy

from retrodict.numerics.arrays import Array, Floats, Ints, factorise_covariance


class Correlation(ABC):
    """A correlation matrix with a square root R. Its methods take `rows` of shape (..., size)."""

    size: int
    log_determinant: float  # of R
    _defining_values: Floats

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the numbers that define the matrix, rounded to hide round-off."""
        rounded = np.round(self._defining_values, 8) + 0.0  # the sum removes the sign of zero
        return blake2b(rounded.tobytes(), digest_size=16).hexdigest()

    @abstractmethod
    def select_entries(self, indices: Ints) -> "Correlation":
        """Return the correlation of the entries `indices`, in that order."""

    @abstractmethod
    def apply_root(self, rows: Array) -> Array:
        """Return R applied to each of `rows`."""

    @abstractmethod
    def apply_root_transposed(self, rows: Array) -> Array:
        """Return Rᵀ applied to each of `rows`."""

    @abstractmethod
    def solve_root(self, rows: Array) -> Array:
        """Return R⁻¹ applied to each of `rows`."""

    @abstractmethod
    def solve_root_transposed(self, rows: Array) -> Array:
        """Return R⁻ᵀ applied to each of `rows`."""


class DenseCorrelation(Correlation):
    """The correlation of `covariance`, whose root is its Cholesky factor.

    Raises `InputError`, beginning with `description`, unless it is symmetric positive definite.
    """

    def __init__(self, covariance: Floats, description: str) -> None:
        factor = factorise_covariance(covariance, description)
        sd = np.sqrt(np.diag(covariance))
        self._defining_values, self._factor = covariance / sd / sd[:, None], factor / sd[:, None]
        self.size, self._description = len(sd), description
        self.log_determinant = float(np.log(np.diag(self._factor)).sum())

    @cached_property
    def _inverse(self) -> Floats:
        return scipy.linalg.solve_triangular(self._factor, np.eye(self.size), lower=True)

    def select_entries(self, indices: Ints) -> Correlation:
        return DenseCorrelation(self._defining_values[np.ix_(indices, indices)], self._description)

    def apply_root(self, rows: Array) -> Array:
        return rows @ self._factor.T

    def apply_root_transposed(self, rows: Array) -> Array:
        return rows @ self._factor

    def solve_root(self, rows: Array) -> Array:
        return rows @ self._inverse.T

    def solve_root_transposed(self, rows: Array) -> Array:
        return rows @ self._inverse


class LowRankCorrelation(Correlation):
    """(1 − `nugget`) WᵀW + `nugget` I, where W = `deviations` has columns of unit length.

    The root is symmetric. W has shape (count, size), and a product costs O(count · size).
    """

    def __init__(self, deviations: Floats, nugget: float) -> None:
        self._deviations, self._nugget, self.size = deviations, nugget, deviations.shape[1]
        _, singular_values, self._basis = np.linalg.svd(deviations, full_matrices=False)
        self._scales = np.sqrt(nugget + (1 - nugget) * singular_values**2)  # along `_basis`
        complement_size = self.size - len(self._scales)
        self.log_determinant = np.log(self._scales).sum() + complement_size * np.log(nugget) / 2

    @property
    def _defining_values(self) -> Floats:  # type: ignore[override]
        return np.append(self._deviations, np.log(self._nugget))

    def select_entries(self, indices: Ints) -> Correlation:
        return LowRankCorrelation(self._deviations[:, indices], self._nugget)

    def _apply_power(self, rows: Array, power: int) -> Array:
        """Return R to the `power`, applied to each of `rows`."""
        complement_scale = self._nugget ** (power / 2)
        coefficients = rows @ self._basis.T * (self._scales**power - complement_scale)
        return complement_scale * rows + coefficients @ self._basis

    def apply_root(self, rows: Array) -> Array:
        return self._apply_power(rows, 1)

    def solve_root(self, rows: Array) -> Array:
        return self._apply_power(rows, -1)

    apply_root_transposed, solve_root_transposed = apply_root, solve_root
