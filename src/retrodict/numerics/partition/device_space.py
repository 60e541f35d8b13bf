"""Vectors and Krylov bases on a device of JAX. Only scalars and projections leave it."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.partition.collectives import Communicator
from retrodict.numerics.partition.space import PartitionedSpace
from retrodict.numerics.vector_space import KrylovBasis


class DeviceSpace(PartitionedSpace):
    """A `PartitionedSpace` whose rows are on `device`."""

    def __init__(
        self, boundaries: tuple[int, ...], communicator: Communicator, device: Any
    ) -> None:
        super().__init__(boundaries, communicator)
        self.device = device

    def convert_vector(self, values: Any) -> Array:
        array = values if isinstance(values, jax.Array) else np.asarray(values, float)
        return jax.device_put(array, self.device).astype(float)

    def create_vector(self, length: int, value: float) -> Array:
        return self._fill_array((length,), value, float)

    def _fill_array(self, shape: tuple[int, ...], value: float, dtype: Any) -> Array:
        """Return an array of `value`, which never passes through the default device."""
        with jax.default_device(self.device):
            return jax.device_put(jnp.full(shape, value, dtype), self.device)

    def compute_norm(self, vector: Array) -> np.floating:
        return np.sqrt(float(self.sum_parts(_sum_squares(vector))))

    def add_multiple(self, vector: Array, factor: float, direction: Array) -> Array:
        return _add_multiple(vector, factor, direction)

    def concatenate_vectors(self, vectors: list[Array]) -> Array:
        return jnp.concatenate(vectors)

    def create_basis(self, vector_count: int, length: int) -> KrylovBasis:
        return _DeviceBasis(self._fill_array((vector_count, length), 0.0, np.float32), self)


class _DeviceBasis:
    """A `KrylovBasis` in one buffer, which is updated in place.

    Every operation reads all of `vectors`, whose unused rows are zero, so it is compiled once.
    """

    def __init__(self, vectors: Array, space: DeviceSpace) -> None:
        self._vectors, self._space = vectors, space

    def _pad_weights(self, weights: Floats) -> Floats:
        """Return `weights`, with a zero for each further vector of the buffer."""
        padded = np.zeros(len(self._vectors), np.float32)
        padded[: len(weights)] = weights
        return padded

    def set_vector(self, index: int, vector: Array, norm: float) -> None:
        self._vectors = _set_row(self._vectors, index, vector, norm)

    def get_vector(self, index: int) -> Array:
        return _get_row(self._vectors, index)

    def orthogonalise_vector(self, index: int) -> tuple[Floats, float]:
        projections = self._space.sum_parts(_project_row(self._vectors, index))[:index]
        weights = self._pad_weights(np.r_[-projections, 1])
        remainder = _combine_rows(self._vectors, weights, 1.0)
        self.set_vector(index, remainder, 1.0)
        return projections, float(self._space.compute_norm(remainder))

    def normalise_vector(self, index: int, norm: float) -> None:
        self.set_vector(index, self.get_vector(index), norm)

    def combine_vectors(self, weights: Floats, scale: float) -> Array:
        return _combine_rows(self._vectors, self._pad_weights(weights), float(scale))


@jax.jit
def _sum_squares(vector: Array) -> Array:
    """Return the squared Euclidean norm of `vector`."""
    return (vector * vector).sum()


@jax.jit
def _add_multiple(vector: Array, factor: float, direction: Array) -> Array:
    """Return `vector` + `factor` × `direction`."""
    return vector + factor * direction


@partial(jax.jit, donate_argnums=0)
def _set_row(vectors: Array, index: int, vector: Array, norm: float) -> Array:
    """Return `vectors` with `vector` / `norm` as its row `index`."""
    row = (vector / norm).astype(vectors.dtype)
    return jax.lax.dynamic_update_index_in_dim(vectors, row, index, 0)


@jax.jit
def _get_row(vectors: Array, index: int) -> Array:
    """Return row `index` of `vectors` in double precision."""
    return vectors[index].astype(float)


# These two use no matrix product, for which a GPU would round single precision to 10 bits.
@jax.jit
def _project_row(vectors: Array, index: int) -> Array:
    """Return the inner product of each row of `vectors` with row `index`."""
    return (vectors * vectors[index]).sum(axis=1, dtype=float)


@jax.jit
def _combine_rows(vectors: Array, weights: Array, scale: float) -> Array:
    """Return `scale` times the sum of the rows of `vectors` with `weights`."""
    return scale * (weights[:, None] * vectors).sum(axis=0, dtype=float)
