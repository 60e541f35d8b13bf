"""Vectors of which each process holds consecutive rows, as a NumPy array."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.vector_space import HostBasis, KrylovBasis, VectorSpace

if TYPE_CHECKING:
    from retrodict.numerics.partition.collectives import Communicator


class PartitionedSpace(VectorSpace):
    """Process r holds the rows from `boundaries[r]` to `boundaries[r + 1]` of each vector.

    A reduction gives the same bits on every process, so all take the same branches.
    """

    device: Any = None  # the JAX device that holds the rows; None for NumPy

    def __init__(self, boundaries: tuple[int, ...], communicator: "Communicator") -> None:
        self.boundaries, self.communicator, self.rank = boundaries, communicator, communicator.rank
        self.rows = slice(*boundaries[self.rank : self.rank + 2])
        self.row_count, self.process_count = self.rows.stop - self.rows.start, len(boundaries) - 1

    def sum_parts(self, values: Array) -> Floats:
        """Return the sum over the processes of the small array `values`."""
        return self.communicator.gather_values(values).sum(axis=0)

    def find_max(self, value: Array) -> float:
        """Return the maximum over the processes of the scalar `value`."""
        return float(self.communicator.gather_values(value).max())

    def get_dimension(self, vector: Array) -> int:
        return self.boundaries[-1]

    def has_nonzero(self, vector: Array) -> bool:
        return bool(self.find_max(vector.any()))

    def compute_norm(self, vector: Array) -> np.floating:
        return np.sqrt(float(self.sum_parts(vector @ vector)))

    def create_basis(self, vector_count: int, length: int) -> KrylovBasis:
        return HostBasis(vector_count, length, self.compute_norm, self.sum_parts)

    def concatenate_vectors(self, vectors: list[Array]) -> Array:
        """Return `vectors`, joined end to end."""
        return np.concatenate(vectors)

    def add_halos(self, vector: Array, width: int, exchanges_values: bool = True) -> Array:
        """Return `vector` with `width` more rows from each neighbouring process.

        Those rows are zero unless it `exchanges_values`.
        """
        if not width:
            return vector
        before: Floats = np.zeros(width)
        after = before
        if exchanges_values:
            before = self.communicator.shift_values(vector[-width:], 1)
            after = self.communicator.shift_values(vector[:width], -1)
        has_before, has_after = self.rank > 0, self.rank + 1 < self.process_count
        return self.concatenate_vectors([*[before] * has_before, vector, *[after] * has_after])

    def remove_halos(self, vector: Array, width: int) -> Array:
        """Return this process's rows of `vector`, which has halos of `width` rows."""
        start = width * (self.rank > 0)
        return vector[start : start + self.row_count] if width else vector

    def run_in_order(self, advance: Callable[[Array], Array], initial: Array, offset: int) -> None:
        """Call `advance` on each process in turn, with what it returned on the previous one.

        The ranks increase if `offset` is 1, and decrease if it is −1. The first gets `initial`.
        """
        position, carry = range(self.process_count)[::offset].index(self.rank), initial
        for turn in range(self.process_count):
            carry = self.communicator.shift_values(carry, offset) if turn else carry
            carry = advance(carry) if turn == position else carry
