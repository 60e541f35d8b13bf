"""The approximate answer that `invert` holds for a slow black box until it has draws."""

from dataclasses import replace

import numpy as np

from retrodict.inference.approximation.answer import Answer
from retrodict.inference.approximation.cached_runs import estimate_from_cache
from retrodict.inference.approximation.emulation import METHOD_NAME
from retrodict.inference.approximation.runs import count_stored_runs
from retrodict.inference.approximation.stage import (
    Approximator,
    estimate_trusted_solves,
    plan_budget,
)
from retrodict.inference.context import InversionContext
from retrodict.inference.costs import can_emulate, is_black_box_slow
from retrodict.inference.method import Method
from retrodict.inference.partial_result import PartialResult
from retrodict.inference.persistence.interim import InterimSaver


def prepare_first_answer(partial_result: PartialResult, method: Method) -> InversionContext:
    """Give `partial_result` a fallback if its model is slow, and return the context to go on with.

    With few unknowns, the fallback comes from the runs that `invert` makes anyway. With more, or
    after `approximate_posterior`, an approximation runs first. Its runs stay in any cache, from
    which they train the emulator, and its mean is one more start.
    """
    context = partial_result.context
    if not context.problem.forward_model.is_black_box:
        return context
    saver = InterimSaver(partial_result, context.policy.approximation.min_save_interval_seconds)
    budget = max(_plan_first_budget(context, method), count_stored_runs(context, METHOD_NAME))
    if not budget:
        if context.minimise_evaluations:
            partial_result.build_fallback = lambda: _build_from_cache(context)
            saver.watch_solves()
        return context
    approximator = Approximator(context, "auto", budget)
    partial_result.build_fallback = approximator.build_partial_result
    approximator.run_batches(saver.save_if_due)
    saver.save_answer()
    starts = np.vstack([context.start_points, approximator.select_start()])
    approximator.release_runs()
    return replace(context, start_points=starts)


def _plan_first_budget(context: InversionContext, method: Method) -> int:
    """Return the runs to spend on a first answer, or 0.

    For a slow model the number does not depend on `max_solves`, so that a run which is resumed
    with a larger budget has the same draws as one that never stopped.
    """
    limits, planning = context.policy.approximation, context.policy.planning
    is_applicable = method.name == "auto" and method.reduced is True
    if not (is_applicable and context.problem.forward_model.lacks_derivatives):
        return 0
    if planning.is_low(dim := context.prior.dim) or dim * limits.min_runs > limits.max_run_elements:
        return 0
    trusted_solves = estimate_trusted_solves(context)
    is_slow = context.minimise_evaluations
    if not can_emulate(context.problem, planning):  # so the planner has not timed it
        is_slow = is_black_box_slow(context, limits.slow_solve_seconds)
        context.full.evaluator.set_caching(False)
    if is_slow:
        budget = limits.first_answer_fraction * trusted_solves
        return plan_budget(context, np.clip(budget, limits.min_first_runs, limits.max_first_runs))
    available = context.counter.max_solves - context.counter.solves
    is_out_of_reach = limits.min_runs <= available < min(trusted_solves, limits.max_runs)
    return plan_budget(context, available) if is_out_of_reach else 0


def _build_from_cache(context: InversionContext) -> PartialResult | None:
    """Return the answer from the cached solves of `context`, or None if they are too few."""
    if (estimate := estimate_from_cache(context)) is None:
        return None
    answer = Answer(context, estimate)
    return answer.build_partial_result(estimate_trusted_solves(context), is_hurried=True)
