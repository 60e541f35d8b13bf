"""The maps from a reduced model's coefficients to the state of the full model."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from retrodict.evaluation.warm_starts import Guess
from retrodict.numerics.arrays import Floats
from retrodict.reduction.archive import ArchiveReader, KeyTable
from retrodict.reduction.parts import StateMap
from retrodict.storage.deferred_state import DeferredState
from retrodict.storage.row_blocks import Matrix, RowBlockMatrix, select_columns


class LinearStateMap(StateMap):
    """u = `basis` a."""

    KEYS: ClassVar[KeyTable] = {"basis": "basis"}

    def __init__(self, basis: Floats) -> None:
        self._basis = basis

    @property
    def size(self) -> int:
        return len(self._basis)

    @property
    def basis(self) -> Floats:
        return self._basis

    def reconstruct_states(self, a: Floats) -> Floats:
        return a @ self._basis.T


class AffineStateMap(LinearStateMap):
    """u = `mean` + `basis` a."""

    KEYS: ClassVar[KeyTable] = {"mean": "mean", "basis": "basis"}

    def __init__(self, mean: Floats, basis: Floats) -> None:
        super().__init__(basis)
        self._mean = mean

    @property
    def mean(self) -> Floats:
        return self._mean

    def reconstruct_states(self, a: Floats) -> Floats:
        return self._mean + super().reconstruct_states(a)


NO_STATE = AffineStateMap(np.empty(0), np.empty((0, 0)))


@dataclass(frozen=True, eq=False)
class FrameStateMap(StateMap):
    """u = frame [1, a], where the columns of `frame` are the mean and the basis, maybe on disk."""

    KEYS: ClassVar[KeyTable] = {"mean": "mean", "basis": "basis"}

    frame: Matrix  # (unknowns, 1 + modes)

    @property
    def size(self) -> int:
        return len(self.frame)

    @property
    def mean(self) -> Floats:
        return np.asarray(select_columns(self.frame, slice(1)))[:, 0]

    @property
    def basis(self) -> Matrix:
        return select_columns(self.frame, slice(1, None))

    def compute_frame_weights(self, a: Floats) -> Floats:
        """Return [1, a] for each row of `a`, shape (count, 1 + modes)."""
        return np.column_stack([np.ones(len(a)), a])

    def build_deferred_state(self, a: Floats) -> Guess:
        """Return the state for the coefficients `a` of one solve, lazily if on disk."""
        weights = np.r_[1, a]
        is_on_disk = isinstance(self.frame, RowBlockMatrix)
        return DeferredState(self.frame, weights) if is_on_disk else self.frame @ weights

    def reconstruct_states(self, a: Floats) -> Floats:
        return np.asarray(self.frame @ self.compute_frame_weights(a).T).T

    def reconstruct_columns(self, a: Floats) -> Matrix:
        return self.frame @ self.compute_frame_weights(a[np.isfinite(a).all(axis=1)]).T

    def build_guesses(self, a: Floats) -> list[Guess]:
        """Return the state for each row of `a` as a full solver's guess, lazily if on disk."""
        if not isinstance(self.frame, RowBlockMatrix):
            return list(self.reconstruct_states(a))
        return [self.build_deferred_state(row) if np.isfinite(row).all() else None for row in a]

    @classmethod
    def read_entries(cls, reader: ArchiveReader) -> Self:
        fields = reader.read_fields(cls.KEYS)
        return cls(np.column_stack([fields["mean"], fields["basis"]]))
