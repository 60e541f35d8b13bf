"""The loop over an approximation's batches, for `approximate_posterior` and for `invert`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from retrodict.errors import InputError
from retrodict.inference.approximation import emulation, smoother
from retrodict.inference.approximation.answer import MIN_FORECAST_DRAWS, SPARE_SOLVES, Answer
from retrodict.inference.approximation.base import ApproximationMethod
from retrodict.inference.context import InversionContext
from retrodict.inference.costs import is_emulator_preferred
from retrodict.inference.method import Method
from retrodict.inference.partial_result import PartialResult
from retrodict.inference.planner import plan_strategies
from retrodict.inference.strategies.base import Traits
from retrodict.numerics.arrays import Floats
from retrodict.probability.residual_likelihood import compute_half_square

METHODS: dict[str, Callable[[InversionContext, int], ApproximationMethod]] = {
    "auto": emulation.EmulatedEnsemble,
    smoother.METHOD_NAME: smoother.EnsembleSmoother,
}
STATE_FORECAST_FRACTION = 0.25  # of the budget


def estimate_trusted_solves(context: InversionContext) -> float:
    """Return the full solves that `invert` is expected to need, if the model is slow."""
    traits = Traits.from_context(context)
    is_emulated = is_emulator_preferred(context.problem, context.policy.planning)
    traits = replace(traits, ess=context.policy.approximation.trusted_ess, is_emulated=is_emulated)
    # The emulator is the first strategy. Without one, only the last is sure to apply.
    return plan_strategies(Method(), traits, context.policy)[0 if is_emulated else -1][1]


def plan_budget(context: InversionContext, max_solves: float) -> int:
    """Return the runs of an approximation within `max_solves`, less any for state forecasts."""
    limits, layout = context.policy.approximation, context.prior.layout
    if any(forecast.needs_state(layout) for forecast in context.problem.forecasts.values()):
        reserve = max(STATE_FORECAST_FRACTION * max_solves, MIN_FORECAST_DRAWS + SPARE_SOLVES)
        max_solves -= reserve if max_solves - reserve >= limits.min_runs else 0
    max_runs = min(limits.max_runs, limits.max_run_elements // context.prior.dim)
    if max_runs < limits.min_runs:
        raise InputError(
            f"An approximation is for at most {limits.max_run_elements // limits.min_runs:,} "
            f"unknowns, and the problem has {context.prior.dim:,}."
        )
    return int(min(max_solves, max_runs))


@contextmanager
def _store_every_solve(context: InversionContext) -> Iterator[None]:
    """Within the context, solves are stored under their points, and shift no later solve's key."""
    evaluator = context.full.evaluator
    was_caching, solve_index = evaluator.solve_cache is not None, evaluator.history.solve_index
    evaluator.set_caching(True)
    if not was_caching:  # the run set already holds the solves
        evaluator.forward_model.cache = None
    try:
        yield
    finally:
        evaluator.set_caching(was_caching)
        evaluator.history.solve_index = solve_index


class Approximator:
    """Runs the method `name` within `budget` runs, and has an answer from its first batch on."""

    def __init__(self, context: InversionContext, name: str, budget: int) -> None:
        self._context, self._budget, self._is_finished = context, budget, False
        self._method: ApproximationMethod | None = METHODS[name](context, budget)
        self._answer: Answer | None = None
        self._partial_result: PartialResult | None = None

    def _get_answer(self) -> Answer | None:
        """Return the answer of the batches so far, or None before the first."""
        if self._answer is None and self._method and (estimate := self._method.build_estimate()):
            self._answer = Answer(self._context, estimate)
        return self._answer

    def build_partial_result(self) -> PartialResult | None:
        """Return the answer so far as the content of a result, or None before the first batch."""
        if self._partial_result is None and (answer := self._get_answer()):
            trusted_solves = estimate_trusted_solves(self._context)
            self._partial_result = answer.build_partial_result(
                trusted_solves, not self._is_finished
            )
        return self._partial_result

    def select_start(self) -> Floats:
        """Return the z of the answer's mean, or of its best draw among few unknowns."""
        partial_result = self.build_partial_result()
        assert partial_result is not None
        assert partial_result.draws is not None
        block = partial_result.draws.trace.draws
        if not self._context.policy.planning.is_low(self._context.prior.dim):
            return block.z.mean(axis=(0, 1))
        energies = block.misfit + compute_half_square(block.z)
        return block.z[np.unravel_index(energies.argmin(), energies.shape)]

    def release_runs(self) -> None:
        """Keep the answer as the content of a result, and free the memory of all else."""
        self.build_partial_result()
        self._method = self._answer = None

    def _is_precise(self, method: ApproximationMethod) -> bool:
        """Return whether the error is so near that of the draws' number that no run would help."""
        if not (method.may_be_accurate and (answer := self._get_answer())):
            return False
        limits, error = self._context.policy.approximation, answer.errors.mean_error
        if error is None or answer.indicators.local_count < limits.min_final_batch_size:
            return False
        return error <= limits.max_final_error_ratio / answer.indicators.draw_count**0.5

    def run_batches(self, on_batch: Callable[[], None]) -> None:
        """Run until the budget is spent or the answer is precise. `on_batch` follows the others."""
        context, method = self._context, self._method
        assert method is not None
        context.recorder.expect_solves(self._budget, context.worker_count)
        with _store_every_solve(context):
            while not self._is_finished:
                has_more = method.advance_batch()
                self._answer = self._partial_result = None
                context.counter.check_progress()
                self._is_finished = not has_more or self._is_precise(method)
                if not self._is_finished:
                    on_batch()
