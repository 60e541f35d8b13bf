"""The `ForwardModel` of an uncompiled model: single solves, in this process or on workers."""

from collections.abc import Iterator

import numpy as np

from retrodict.errors import InputError
from retrodict.evaluation.counter import SolveCounter
from retrodict.evaluation.executors.pool import Pool
from retrodict.evaluation.forward_model import Evaluation, SolveFailure, SolveOutcome
from retrodict.evaluation.requests import GradientRequest, Request
from retrodict.evaluation.solver import Solver
from retrodict.evaluation.warm_starts import WarmStarts
from retrodict.models.base import Capability
from retrodict.models.linearisation import Linearisation
from retrodict.numerics.arrays import Floats

SLOW_SOLVE_SECONDS = 0.01  # a faster solve is checkpointed only as part of its batch
SECONDS_PER_GRADIENT_ENTRY = 2e-5  # added to that threshold for each entry of a gradient
PROGRESS_CHECK_SECONDS = 1e-4  # a slower solve is followed by a check of the deadline
# A wrong output shape raises an error if it is the last of this many failures with no success.
MAX_INITIAL_FAILURES = 8


def compute_slow_threshold(request: Request) -> float:
    """Return the seconds above which a solve of `request` is worth a record of its own."""
    entry_count = request.sizes.parameter_count if isinstance(request, GradientRequest) else 0
    return SLOW_SOLVE_SECONDS + SECONDS_PER_GRADIENT_ENTRY * entry_count


class BatchDispatcher:
    """A `StreamingModel` that runs the solves of `solver` in `pool`, from `warm_starts`.

    It adds the number and the time of its solves to `counter`.
    """

    def __init__(
        self, solver: Solver, pool: Pool, warm_starts: WarmStarts, counter: SolveCounter
    ) -> None:
        self._solver, self._pool = solver, pool
        self._warm_starts, self._counter = warm_starts, counter
        model = solver.model
        self.capabilities = model.capabilities
        self.has_jacobian = not model.is_black_box or Capability.USER_JACOBIAN in model.capabilities
        self.has_gradient = not model.lacks_derivatives

    @property
    def is_cheap(self) -> bool:
        """Whether solves are checkpointed by the batch instead of individually."""
        return self._counter.min_seconds < SLOW_SOLVE_SECONDS

    def evaluate_batch(self, parameters: Floats, request: Request) -> Evaluation:
        """Return the rows of `request` at `parameters`, shape (count, dim), with all forecasts."""
        evaluation = Evaluation.allocate_rows(request, len(parameters))
        for index, outcome in self.iter_solves(parameters, request):
            evaluation.set_outcome(index, outcome)
        return evaluation.mark_nonfinite_rows(request)

    def iter_solves(
        self, parameters: Floats, request: Request
    ) -> Iterator[tuple[int, SolveOutcome]]:
        """Yield (row index, outcome) for `parameters`, shape (count, dim), as solves complete.

        Raises `InputError` if the model's first solves all fail, the last with a wrong shape.
        """
        counter, failure_count = self._counter, 0
        jobs = list(zip(parameters, self._warm_starts.predict_states(parameters), strict=True))
        for index, outcome in self._pool.map_solves(request, jobs):
            row, seconds, extras, axes = outcome
            if isinstance(row, SolveFailure):
                failure_count += 1
                is_last_attempt = failure_count == counter.solves + 1 == MAX_INITIAL_FAILURES
                if row.has_wrong_shape and is_last_attempt and not counter.timed_count:
                    point = self._solver.layout.format_point(parameters[index])
                    raise InputError(f"{row.message} That was at {point}.")
            else:
                counter.record_time(seconds)
            counter.solves += 1
            if extras:
                counter.record_extras(extras)
            if axes is not None:
                counter.returned_axes.merge_axes(axes)
            yield index, outcome
            if seconds > PROGRESS_CHECK_SECONDS:
                counter.check_progress()

    def linearise_model(
        self, parameters: Floats, guess: Floats | None = None
    ) -> Linearisation | SolveFailure:
        """Return the linearisation at `parameters`, shape (dim,), or the cause of its failure.

        The state `guess` replaces the warm start, unless warm starts are disabled.
        """
        has_guess = guess is not None and self._warm_starts.is_enabled
        outcome = self._solver.linearise_model(
            parameters,
            guess if has_guess else self._warm_starts.predict_states(parameters[None])[0],
        )
        self._counter.solves += 1
        return outcome

    def measure_seconds(self, parameters: Floats, request: Request) -> float:
        """Return the median time of `request` in this process over the rows of `parameters`."""
        jobs = zip(parameters, self._warm_starts.predict_states(parameters), strict=True)
        outcomes = self._solver.run_solves(request, jobs)
        return float(np.median([outcome.seconds for outcome in outcomes]))
