"""The Gauss–Newton loop, which advances a batch of descents so that model solves come in batches.

A method implements `DescentBatch`, and `run_descents` drives it. If the method also implements
`MergeableBatch`, `find_distinct_minima` merges the descents that meet and reports the best point.

A checkpoint finds a stored solve by the bytes of its point. A change to a method's arithmetic, or
to the order of its rows, therefore invalidates users' checkpoints.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from retrodict.numerics.arrays import Flags, Floats, Ints


class RankedPoint(Protocol):
    """The part of a descent's point that the loop uses to rank and merge it."""

    energy: float
    hit_count: int  # starts that reached this point


@dataclass(eq=False)
class Optimum:
    """The final or current point of a descent with dense Jacobians."""

    z: Floats
    energy: float
    root: Floats  # R, with RᵀR the energy's Gauss–Newton Hessian
    hit_count: int  # starts that reached this point
    is_converged: bool


TrialT = TypeVar("TrialT")
PointT = TypeVar("PointT", bound=RankedPoint)


class DescentBatch(ABC, Generic[TrialT]):
    """The state of one descent for each start, and the four phases of a method's iteration.

    Each phase applies to `active_rows`, the indices of the running descents in the order in which
    the model is solved for them. The loop removes rows, and only `propose_steps` may reorder them.
    """

    def __init__(self, valid_mask: Flags) -> None:
        """Activate the starts at which the model succeeds; `valid_mask` has shape (starts,)."""
        self.start_count = len(valid_mask)
        self.active_rows: Ints = np.flatnonzero(valid_mask)

    @abstractmethod
    def propose_steps(self) -> None:
        """Compute each active descent's next step, and its predicted decrease of the energy."""

    @abstractmethod
    def apply_stop_test(self, best_energy: float) -> Flags:
        """Record which descents have converged, and return the mask of those that must stop.

        The mask has the shape of `active_rows`. `best_energy` is the lowest energy of all descents,
        or infinite if they minimise different objectives.
        """

    @abstractmethod
    def evaluate_steps(self) -> TrialT:
        """Solve the model along the proposed steps, and return the input of `update_descents`."""

    @abstractmethod
    def update_descents(self, trial: TrialT) -> None:
        """Accept or reject each step of `trial`, and adapt the method to the outcome."""


class MergeableBatch(DescentBatch[TrialT], Generic[TrialT, PointT]):
    """Descents of one objective, which can recognise that two are in the same basin."""

    @abstractmethod
    def get_point(self, row: int) -> PointT:
        """Return the current point of descent `row`. The caller sets its `hit_count`."""

    @abstractmethod
    def find_original(
        self, candidate: PointT, finished: Sequence[PointT], distinct: Sequence[PointT]
    ) -> PointT | None:
        """Return the point that `candidate` duplicates, or None if there is none.

        `finished` are the points of stopped descents. `distinct` are those of the active descents
        that are retained so far, in order of energy; none has a higher energy than `candidate`.
        """

    def merge_duplicates(
        self, candidates: Iterable[PointT], finished: Sequence[PointT] = ()
    ) -> list[PointT]:
        """Return the `candidates` that duplicate no better one and none of `finished`, best first.

        Each duplicate adds its `hit_count` to that of its original.
        """
        distinct: list[PointT] = []
        for candidate in _sort_by_energy(candidates):
            if (original := self.find_original(candidate, finished, distinct)) is None:
                distinct.append(candidate)
            else:
                original.hit_count += candidate.hit_count
        return distinct


class MinimumTracker(Generic[PointT]):
    """The finished points of a batch, and the number of starts that each descent represents."""

    def __init__(
        self,
        batch: MergeableBatch[Any, PointT],
        hit_weights: Ints | int,
        previous_minima: Sequence[PointT],
        on_best: Callable[[PointT], None],
    ) -> None:
        """Track `batch`. The other parameters are those of `find_distinct_minima`."""
        self._batch, self._on_best = batch, on_best
        self._hit_counts = np.full(batch.start_count, hit_weights)
        self.finished = list(previous_minima)

    def _get_points(self, rows: Ints) -> list[PointT]:
        """Return the points of the descents `rows`, with their hit counts."""
        points = [self._batch.get_point(row) for row in rows]
        for point, hit_count in zip(points, self._hit_counts[rows].tolist(), strict=True):
            point.hit_count = hit_count
        return points

    def merge_descents(self) -> float:
        """Deactivate duplicate descents, report the best point, and return its energy."""
        rows = self._batch.active_rows
        points = self._get_points(rows)
        distinct = self._batch.merge_duplicates(points, self.finished)
        self._hit_counts[rows] = [point.hit_count for point in points]
        self._batch.active_rows = rows[[point in distinct for point in points]]
        best = min(self.finished + distinct, key=lambda point: point.energy)
        self._on_best(best)
        return best.energy

    def record_finished(self, rows: Ints) -> None:
        """Append the points of the descents `rows` to `finished`, in order of energy."""
        self.finished += _sort_by_energy(self._get_points(rows))


def run_descents(
    batch: DescentBatch[Any],
    max_iterations: int,
    *,
    min_active_fraction: float = 0.0,
    tracker: MinimumTracker[Any] | None = None,
) -> None:
    """Advance `batch` in place, for at most `max_iterations`.

    The loop ends when no more than `min_active_fraction` of the starts are active. Without a
    `tracker`, the descents are independent of each other.
    """
    for _ in range(max_iterations):
        if len(batch.active_rows) / max(batch.start_count, 1) <= min_active_fraction:
            break
        batch.propose_steps()
        best_energy = tracker.merge_descents() if tracker else np.inf
        stop_mask = batch.apply_stop_test(best_energy)
        if tracker:
            tracker.record_finished(batch.active_rows[stop_mask])
        batch.active_rows = batch.active_rows[~stop_mask]
        if len(batch.active_rows):
            batch.update_descents(batch.evaluate_steps())


def find_distinct_minima(
    batch: MergeableBatch[Any, PointT],
    max_iterations: int,
    hit_weights: Ints | int,
    previous_minima: Sequence[PointT],
    on_best: Callable[[PointT], None],
) -> list[PointT]:
    """Return `previous_minima` and the ends of the unmerged descents of `batch`, the best first.

    Each start adds its entry of `hit_weights`, a scalar or shape (starts,), to the `hit_count` of
    the point that it reaches. `on_best` receives the best point in each of up to `max_iterations`.
    """
    tracker = MinimumTracker(batch, hit_weights, previous_minima, on_best)
    run_descents(batch, max_iterations, tracker=tracker)
    tracker.record_finished(batch.active_rows)
    return _sort_by_energy(tracker.finished)


def _sort_by_energy(points: Iterable[PointT]) -> list[PointT]:
    """Return `points` in order of increasing energy. Ties keep their order."""
    return sorted(points, key=lambda point: point.energy)
