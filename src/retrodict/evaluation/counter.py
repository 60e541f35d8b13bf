"""The counts, times and failures of a model's solves, and their budget."""

import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from retrodict.errors import BudgetExceeded
from retrodict.evaluation.forward_model import SolveFailure
from retrodict.models.blackbox import ExtraOutputs
from retrodict.models.returned_axes import ReturnedAxes
from retrodict.numerics.arrays import Floats

MAX_RECORDED_FAILURES = 20_000
MAX_FAILURE_ELEMENTS = 2**23  # total size of the recorded parameters


def _ignore_progress() -> None:
    """Do nothing, as the default `on_progress`."""


class FailureRecord(NamedTuple):
    """The parameters of a failed solve, and the cause."""

    x: Floats
    failure: SolveFailure


@dataclass
class SolveCounter:
    """Counts of one model's solves, against an optional budget."""

    max_solves: float = np.inf
    deadline: float = np.inf  # on the clock of time.perf_counter
    on_progress: Callable[[], None] = _ignore_progress
    solves: int = 0
    linear_solves: int = 0
    failure_count: int = 0
    timeout_count: int = 0  # included in `failure_count`
    timed_count: int = 0
    seconds: float = 0.0  # total time of the timed solves
    min_seconds: float = np.inf
    failures: list[FailureRecord] = field(default_factory=list)
    no_data_count: int = 0  # included in `failure_count`; not counted for a compiled model
    max_extra_size: int = 0  # the largest total size of one solve's forecasts
    returned_axes: ReturnedAxes = field(default_factory=ReturnedAxes)

    def reset_counts(self, max_solves: float, deadline: float, solves: int) -> None:
        """Clear every count, and continue from `solves` under `max_solves` and `deadline`."""
        vars(self).update(vars(SolveCounter(max_solves, deadline, self.on_progress, solves)))

    def require_budget(self, count: int) -> None:
        """Raise `BudgetExceeded` if `count` more solves would exceed the budget, or time is up."""
        if self.solves + count > self.max_solves:
            raise BudgetExceeded(
                f"its next {count:,} solves would exceed max_solves={self.max_solves}"
            )
        self.check_progress()

    def check_progress(self) -> None:
        """Call `on_progress`, and raise `BudgetExceeded` if the deadline has passed."""
        self.on_progress()
        if time.perf_counter() > self.deadline:
            raise BudgetExceeded("it reached max_seconds")

    def record_time(self, seconds: float, count: int = 1) -> None:
        """Record that `count` solves took `seconds` in total."""
        self.timed_count += count
        self.seconds += seconds
        if seconds < self.min_seconds * count:
            self.min_seconds = seconds / count

    def record_extras(self, extras: ExtraOutputs) -> None:
        """Record the total size of `extras`, the forecasts of one solve."""
        size = sum(values.size for values in extras.values())
        self.max_extra_size = max(self.max_extra_size, size)

    def record_failure(self, x: Floats, failure: SolveFailure) -> None:
        """Count a failure at `x`, and record it if the limits on `failures` allow."""
        self.failure_count += 1
        self.timeout_count += failure.timed_out
        self.no_data_count += failure.is_no_data
        record_count = len(self.failures)
        max_elements = MAX_FAILURE_ELEMENTS * (1 + failure.is_solver_failure)
        is_within_count = record_count < MAX_RECORDED_FAILURES or failure.is_solver_failure
        if is_within_count and record_count * len(x) < max_elements:
            self.failures.append(FailureRecord(x.copy(), failure))

    def clear_history(self) -> None:
        """Forget the failures and the timings, and keep the numbers of solves."""
        self.failure_count, self.timeout_count, self.no_data_count, self.failures = 0, 0, 0, []
        self.timed_count, self.seconds, self.min_seconds = 0, 0.0, np.inf

    def merge_counts(self, other: "SolveCounter") -> None:
        """Add the counts of `other`. Raises `BudgetExceeded` if the total exceeds `max_solves`."""
        if self.solves + other.solves > self.max_solves:
            self.solves = int(self.max_solves)
            self.require_budget(1)
        self.solves += other.solves
        self.linear_solves += other.linear_solves
        self.timed_count += other.timed_count
        self.seconds += other.seconds
        self.min_seconds = min(self.min_seconds, other.min_seconds)
        self.max_extra_size = max(self.max_extra_size, other.max_extra_size)
        self.returned_axes.merge_axes(other.returned_axes)
        counts = (
            self.failure_count + other.failure_count,
            self.timeout_count + other.timeout_count,
        )  # not all are recorded
        no_data_count = self.no_data_count + other.no_data_count
        for record in other.failures:
            self.record_failure(*record)
        self.failure_count, self.timeout_count = counts
        self.no_data_count = no_data_count
        self.on_progress()


@dataclass
class SolveHistory:
    """The position of a run in its sequence of solves, and the failures at the end of it."""

    solve_index: int = 0  # of the first row of the current batch; part of checkpoint keys
    last_success: Floats | None = None  # its parameters
    consecutive_failures: int = 0  # since `last_success`
    _selected_rows: Sequence[int] | None = None

    def get_solve_index(self, row_index: int) -> int:
        """Return the index in the run of row `row_index` of the current batch."""
        offset = row_index if self._selected_rows is None else self._selected_rows[row_index]
        return self.solve_index + offset

    @contextmanager
    def select_rows(self, row_indices: Sequence[int]) -> Iterator[None]:
        """Within the context, a batch is the rows `row_indices` of the current one."""
        self._selected_rows = row_indices
        try:
            yield
        finally:
            self._selected_rows = None

    def record_solves(self, x: Floats, failed_rows: Container[int]) -> None:
        """Update the latest success and failures from `x`, shape (count, dim), in row order."""
        for index in reversed(range(len(x))):
            if index not in failed_rows:
                self.last_success, self.consecutive_failures = x[index], len(x) - 1 - index
                return
        self.consecutive_failures += len(x)

    def reset_position(self) -> None:
        """Return to the start of the sequence."""
        self.solve_index, self.last_success, self.consecutive_failures = 0, None, 0

    def append_history(self, other: "SolveHistory") -> None:
        """Advance as if the solves of `other` had followed those so far."""
        self.solve_index += other.solve_index
        if other.last_success is not None:
            self.last_success, self.consecutive_failures = other.last_success, 0
        self.consecutive_failures += other.consecutive_failures
