"""Square roots S of a field's correlation matrix S Sᵀ, at one length or at any."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.caches import DropsCaches

MAX_CACHED_ELEMENTS = 2**25  # in the factors of one family's recent roots
MIN_CACHED_ROOTS, MAX_CACHED_ROOTS = 8, 256


class Root(ABC):
    """A square matrix S. Its methods take `columns` of shape (size, count)."""

    checkpoint_namespace = ""  # as that of `Prior`

    @abstractmethod
    def apply_matrix(self, columns: Floats) -> Floats:
        """Return S @ `columns`."""

    @abstractmethod
    def apply_transpose(self, columns: Floats) -> Floats:
        """Return Sᵀ @ `columns`."""

    @abstractmethod
    def solve_matrix(self, columns: Floats) -> Floats:
        """Return S⁻¹ @ `columns`."""

    @abstractmethod
    def solve_transpose(self, columns: Floats) -> Floats:
        """Return S⁻ᵀ @ `columns`."""


class DifferentiableRoot(Root):
    """A root whose dependence on the correlation lengths is known."""

    @property
    @abstractmethod
    def log_determinant(self) -> Floats | float:
        """log |det S|, up to a constant that does not depend on the lengths; several if stacked."""

    @abstractmethod
    def apply_derivatives(self, columns: Floats, product: Floats) -> Floats:
        """Return dS/d log(length) @ `columns` for each length, shape (lengths, size, count).

        `product` is S @ `columns`.
        """


@dataclass(frozen=True)
class InvalidRoot(DifferentiableRoot):
    """The root at `length_count` lengths that define no correlation. Every result is NaN."""

    length_count: int

    @property
    def log_determinant(self) -> float:
        return np.nan

    def apply_matrix(self, columns: Floats) -> Floats:
        return np.full(columns.shape, np.nan)

    apply_transpose = solve_matrix = solve_transpose = apply_matrix

    def apply_derivatives(self, columns: Floats, product: Floats) -> Floats:
        return np.full((self.length_count, *columns.shape), np.nan)


class RootFamily(DropsCaches, ABC):
    """The roots of one kind of correlation on one set of points, as a function of the lengths."""

    @property
    @abstractmethod
    def factor_elements(self) -> int:
        """About the number of array elements that one root holds."""

    @property
    @abstractmethod
    def max_spectral_slope(self) -> float:
        """The largest derivative of an eigenvalue's logarithm in the length's logarithm."""

    @abstractmethod
    def _build_root(self, lengths: Floats) -> DifferentiableRoot:
        """Return the root at the positive `lengths`, shape (1,) or (dimension,)."""

    @cached_property
    def _get_cached_root(self) -> Callable[[tuple[float, ...]], DifferentiableRoot]:
        count = MAX_CACHED_ELEMENTS // self.factor_elements
        cache = lru_cache(int(np.clip(count, MIN_CACHED_ROOTS, MAX_CACHED_ROOTS)))
        return cache(lambda lengths: self._build_root(np.array(lengths)))

    def get_root(self, lengths: Floats) -> DifferentiableRoot:
        """Return the root at `lengths`, shape (1,) or (dimension,). Recent roots are cached."""
        key = tuple(lengths.tolist())
        is_valid = all(1e-50 < length < 1e50 for length in key)
        return self._get_cached_root(key) if is_valid else InvalidRoot(len(key))

    def stack_roots(self, lengths: Floats) -> DifferentiableRoot | None:
        """Return one root that applies row i of `lengths` to column i of its argument.

        Returns None unless that is faster than a call of `get_root` for each row.
        """
        return None


def apply_to_rows(operation: Callable[[Floats], Floats], rows: Array) -> Array:
    """Return the linear `operation` on columns, applied to `rows` of shape (..., size)."""
    size = rows.shape[-1]
    if not isinstance(rows, np.ndarray):  # a JAX tracer, which only the dense methods pass
        return rows @ operation(np.eye(size)).T
    if not rows.size:
        return rows
    return operation(rows.reshape(-1, size).T).T.reshape(rows.shape)


def build_rotation(angle: Floats, dimension: int) -> Floats:
    """Return the matrix whose rows are the directions of the lengths; `angle` is in degrees."""
    rotation = np.eye(dimension)
    if angle:
        cos, sin = np.cos(np.radians(angle)), np.sin(np.radians(angle))
        rotation[:2, :2] = [[cos, sin], [-sin, cos]]
    return rotation
