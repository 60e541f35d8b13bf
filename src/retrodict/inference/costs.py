"""Whether a model is slow or quick, and the full solves that each strategy is expected to need."""

import time

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.inference.policy import PlanningPolicy, Policy
from retrodict.models.base import Capability
from retrodict.probability.problem import Problem

MAX_TIMING_BATCHES = 4


def estimate_required_ess(dim: int, ess: int) -> float:
    """Return the effective draws, at least `ess`, at which R-hat converges for `dim` unknowns."""
    return max(ess, 220 * np.log(dim))


def estimate_exact_solves(dim: int, ess: int) -> int:
    """Return the full solves that the dense samplers need for `dim` unknowns and `ess`."""
    return 1500 + 300 * dim + ess * max(2, dim // 2)


def estimate_emulator_solves(dim: int, ess: int, limits: PlanningPolicy) -> int:
    """Return the full solves that an emulator needs for `dim` unknowns and `ess`."""
    if dim <= limits.max_low_dim:
        return 50 + 20 * dim + 4 * dim**2
    return int(50 * dim + (2 + dim**2 / 700) * estimate_required_ess(dim, ess))


def can_emulate(problem: Problem, limits: PlanningPolicy) -> bool:
    """Return whether the model cannot be projected, and is within the emulator's size `limits`.

    That is a black box, or equations with kinks and few unknowns.
    """
    model = problem.forward_model
    has_kinks = Capability.NON_SMOOTH in model.capabilities
    return (
        (model.is_black_box or (has_kinks and limits.is_low(problem.joint.dim)))
        and problem.joint.is_invertible  # an emulator is a function of z, fitted to solves at x
        and problem.joint.dim <= limits.max_emulated_dim
        and problem.schema.data.size <= limits.max_emulated_data_size
    )


def is_emulator_preferred(problem: Problem, limits: PlanningPolicy) -> bool:
    """Return whether a slow model would be emulated. With many unknowns, derivatives are better."""
    return can_emulate(problem, limits) and (
        problem.forward_model.lacks_derivatives or problem.joint.dim <= limits.max_jacobian_dim
    )


def compute_slow_threshold(policy: Policy, dim: int, ess: int, data_size: int = 0) -> float:
    """Return the seconds per solve from which an emulator is faster than exact sampling."""
    costs = policy.costs
    seconds = (
        costs.emulator_overhead_seconds + costs.emulator_jacobian_entry_seconds * dim * data_size
    )
    return max(costs.min_emulated_solve_seconds, seconds / estimate_exact_solves(dim, ess))


def is_slow(context: InversionContext) -> bool:
    """Return whether the model is slow enough to emulate."""
    problem, policy, dim = context.problem, context.policy, context.prior.dim
    if not is_emulator_preferred(problem, policy.planning):
        return False
    threshold = compute_slow_threshold(policy, dim, context.ess, problem.schema.data.size)
    return is_black_box_slow(context, threshold)


def is_black_box_slow(context: InversionContext, threshold: float) -> bool:
    """Return whether the model is a program, or a solve takes `threshold` seconds."""
    if Capability.PROGRAM in context.problem.forward_model.capabilities:
        return True
    return context.costs.is_at_least("slow", "solve", _time_black_box(context), threshold)


def _time_black_box(context: InversionContext) -> float:
    """Return the shortest time of a few solves; or of their failures, if none succeeds."""
    evaluator, dim, min_seconds = context.full.evaluator, context.prior.dim, np.inf
    prior_draws = np.random.default_rng(0).standard_normal((2 * MAX_TIMING_BATCHES, dim))
    z = np.vstack([context.start_points, np.zeros(dim), prior_draws])
    for pair in np.split(z[: 2 * MAX_TIMING_BATCHES], MAX_TIMING_BATCHES):
        start_time = time.perf_counter()
        evaluator.measure_solve_time(context.prior.transform_latent(pair))
        min_seconds = min(min_seconds, (time.perf_counter() - start_time) / 2)
        if len(evaluator.cached_solves) > 1:
            break
    return context.counter.min_seconds if context.counter.timed_count else min_seconds


def is_quick(context: InversionContext, posterior: Posterior) -> bool:
    """Return whether 10⁵ more solves of `posterior` are affordable."""
    counter, limit = posterior.evaluator.counter, context.policy.costs.quick_solve_seconds
    if posterior.evaluator is context.full.evaluator:
        return context.costs.is_below("quick", "solve", counter.min_seconds, limit)
    return not counter.timed_count or context.costs.is_below(
        "quick approximation", "surrogate", counter.min_seconds, limit
    )


def is_solve_cheap(context: InversionContext) -> bool:
    """Return whether the full model is cheap enough to validate a surrogate at many draws."""
    limit = context.policy.costs.cheap_solve_seconds
    return context.costs.is_below("cheap", "solve", context.counter.min_seconds, limit)
