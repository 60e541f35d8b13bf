"""The operations on state-sized vectors that Krylov methods need, for NumPy arrays.

A subclass may hold only some rows of each vector, or hold them on a GPU.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from scipy.linalg.blas import daxpy

from retrodict.numerics.arrays import Array, Floats


class KrylovBasis(Protocol):
    """Vectors in single precision, which are indexed from 0."""

    def set_vector(self, index: int, vector: Array, norm: float) -> None:
        """Store `vector` / `norm` at `index`."""

    def get_vector(self, index: int) -> Array:
        """Return the vector at `index` in double precision."""

    def orthogonalise_vector(self, index: int) -> tuple[Floats, float]:
        """Subtract from the vector at `index` its projections on those before it.

        Return the projections, shape (index,), and the norm of the remainder.
        """

    def normalise_vector(self, index: int, norm: float) -> None:
        """Divide the vector at `index` by `norm`."""

    def combine_vectors(self, weights: Floats, scale: float) -> Array:
        """Return `scale` times the combination of the first vectors with `weights`."""


class VectorSpace:
    """Vectors that are whole NumPy arrays."""

    def get_dimension(self, vector: Array) -> int:
        """Return the length of the whole vector, of which this process holds `vector`."""
        return len(vector)

    def convert_vector(self, values: Any) -> Array:
        """Return the array-like `values` as a vector of floats."""
        return np.asarray(values, float)

    def create_vector(self, length: int, value: float) -> Array:
        """Return a vector with `length` entries in this process, all equal to `value`."""
        return np.full(length, value) if value else np.zeros(length)

    def has_nonzero(self, vector: Array) -> bool:
        """Return whether any entry of `vector` is not zero."""
        return bool(vector.any())

    def compute_norm(self, vector: Array) -> np.floating:
        """Return the Euclidean norm of `vector`."""
        return np.linalg.norm(vector)

    def add_multiple(self, vector: Array, factor: float, direction: Array) -> Array:
        """Return `vector` + `factor` × `direction` as a new vector."""
        return daxpy(direction, vector.copy(), a=factor)

    def create_basis(self, vector_count: int, length: int) -> KrylovBasis:
        """Return storage for `vector_count` vectors with `length` entries in this process."""
        return HostBasis(vector_count, length, self.compute_norm)


class HostBasis:
    """A `KrylovBasis` in a NumPy array. `sum_parts` adds an array over the processes."""

    def __init__(
        self,
        vector_count: int,
        length: int,
        compute_norm: Callable[[Floats], np.floating],
        sum_parts: Callable[[Floats], Floats] = np.asarray,
    ) -> None:
        self._vectors = np.empty((vector_count, length), np.float32)
        self._compute_norm, self._sum_parts = compute_norm, sum_parts

    def set_vector(self, index: int, vector: Floats, norm: float) -> None:
        np.divide(vector, norm, out=self._vectors[index], casting="same_kind")

    def get_vector(self, index: int) -> Floats:
        return self._vectors[index].astype(float)

    def orthogonalise_vector(self, index: int) -> tuple[Floats, float]:
        vector, previous = self._vectors[index], self._vectors[:index]
        projections = self._sum_parts(previous @ vector).astype(np.float32, copy=False)
        vector -= projections @ previous
        return projections, float(self._compute_norm(vector))

    def normalise_vector(self, index: int, norm: float) -> None:
        self._vectors[index] /= np.float32(norm)

    def combine_vectors(self, weights: Floats, scale: float) -> Floats:
        return np.multiply(np.float32(weights) @ self._vectors[: len(weights)], scale, dtype=float)


HOST_SPACE = VectorSpace()
