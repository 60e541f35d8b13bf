"""Warm starts for a residual model, taken only from completed batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

from retrodict.numerics.arrays import Flags, Floats, Ints
from retrodict.numerics.guesses import Guess, extrapolate_state

MAX_SOLUTIONS = 64
MIN_SEPARATION = 0.3  # in prior standard deviations


class Solution(NamedTuple):
    """A solve of a residual model, with its sensitivities if it has `dy`."""

    x: Floats
    y: Floats
    dy: Floats | None  # (data, dim)
    states: Any  # the columns u and any du/dx, as a `Matrix`

    @classmethod
    def from_columns(cls, x: Floats, outputs: Floats, states: Any) -> Self:
        """Return the solution at `x` whose `outputs` are the columns y and any dy/dx."""
        return cls(x, outputs[:, 0], outputs[:, 1:] if outputs.shape[1] > 1 else None, states)

    @property
    def state(self) -> Any:
        """The column u."""
        from retrodict.storage.row_blocks import select_columns

        return select_columns(self.states, slice(1))

    def predict_state(self, x: Floats) -> Guess:
        """Return a linear prediction of the state at `x`, deferred if the states are on disk."""
        step = (x - self.x)[: self.states.shape[1] - 1]
        if isinstance(self.states, np.ndarray):
            return extrapolate_state(self.states[:, 0], self.states[:, 1:] @ step)
        from retrodict.storage.deferred_state import DeferredState

        return DeferredState(self.states, np.r_[1, 0 * step], np.r_[0, step])


class WarmStarts:
    """Linear predictions from the nearest of the latest solutions."""

    def __init__(self, coordinates: Callable[[Floats], Floats]) -> None:
        self._coordinates = coordinates
        self._solutions: deque[Solution] = deque(maxlen=MAX_SOLUTIONS)
        self.is_enabled = True
        self.default_state: Floats | None = None  # the initial state while there are no solutions
        self.predict: Callable[[Floats], Iterable[Guess]] | None = None  # NaN for no guess
        self._solution_coordinates: Floats | None = None  # cached; None if out of date

    def _compute_coordinates(self, x: Floats) -> Floats:
        """Return the finite coordinates of `x`, shape (count, dim), that define distances."""
        return np.nan_to_num(self._coordinates(x), posinf=9.0, neginf=-9.0)

    def copy_from(self, other: "WarmStarts") -> None:
        """Take the solutions and the settings of `other`, as a worker takes those of the run."""
        vars(self).update(vars(other))

    def add_solutions(self, solutions: Iterable[Solution]) -> None:
        """Add `solutions`, evicting the oldest beyond `MAX_SOLUTIONS`."""
        self._solutions.extend(solutions)
        self._solution_coordinates = None

    @contextmanager
    def disable_guesses(self) -> Iterator[None]:
        """Within the context, solve from the initial state, as a direct call of the model does."""
        was_enabled, self.is_enabled = self.is_enabled, False
        try:
            yield
        finally:
            self.is_enabled = was_enabled

    def is_nearest_in(
        self, x: Floats, candidates: list[Floats], solved_points: list[Floats]
    ) -> Flags:
        """Return a mask of the rows of `x` whose nearest point is one of `candidates`.

        The other points are `solved_points` and those of the stored solutions.
        """
        points = np.array(
            [*candidates, *solved_points, *(solution.x for solution in self._solutions)]
        )
        distances = scipy.spatial.distance.cdist(
            self._compute_coordinates(x), self._compute_coordinates(points)
        )
        return distances.argmin(axis=1) < len(candidates)

    def select_separated(self, x: Floats, max_count: int) -> Ints:
        """Return the indices of up to `max_count` rows of `x` that are far from all other points.

        Each is more than `MIN_SEPARATION` from the stored solutions and the rows selected before
        it.
        """
        coordinates = self._compute_coordinates(x)
        occupied = [self._compute_coordinates(s.x[None])[0] for s in self._solutions]
        indices: list[int] = []
        for i in range(len(x)):
            if len(indices) < max_count and all(
                np.linalg.norm(coordinates[i] - other) > MIN_SEPARATION for other in occupied
            ):
                indices.append(i)
                occupied.append(coordinates[i])
        return np.array(indices, np.intp)

    def predict_states(self, x: Floats) -> list[Guess]:
        """Return a guess of the state at each row of `x`; None where there is none."""
        if not (self.is_enabled and len(x)):
            return [None] * len(x)
        if self.predict is None and not self._solutions:
            return [self.default_state] * len(x)
        predicted = [None] * len(x) if self.predict is None else self.predict(x)
        return [
            u
            if callable(u) or (u is not None and np.isfinite(u.sum()))
            else self._predict_from_nearest(point)
            for u, point in zip(predicted, x, strict=True)
        ]

    def _predict_from_nearest(self, x: Floats) -> Guess:
        """Return the prediction at `x` from the nearest solution, or else `default_state`."""
        if not self._solutions:
            return self.default_state
        if self._solution_coordinates is None:
            self._solution_coordinates = self._compute_coordinates(
                np.array([solution.x for solution in self._solutions])
            )
        distances = scipy.spatial.distance.cdist(
            self._compute_coordinates(x[None]), self._solution_coordinates
        )
        return self._solutions[int(distances.argmin())].predict_state(x)
