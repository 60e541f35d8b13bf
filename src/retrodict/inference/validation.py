"""The only check of a surrogate: against the full model, at points not used to build it.

Δ is the full log-likelihood minus the approximate one.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy
from scipy.special import chdtri

from retrodict.evaluation.warm_starts import Solution
from retrodict.inference.context import InversionContext
from retrodict.inference.failures import find_nearby_failures
from retrodict.inference.policy import ValidationPolicy
from retrodict.numerics.arrays import Flags, Floats, Ints
from retrodict.numerics.points import whiten_points

Misfit = Callable[[Floats], Floats]  # of rows of z
MAX_CANDIDATES_PER_DRAW = 50
MAX_TESTED_FAILURES, MAX_RECENT_FAILURES, MAX_BOUNDARY_CANDIDATES = 64, 500, 1000


class ValidationReport(NamedTuple):
    """The error Δ of a surrogate at held-out points, and the `limits` that it must meet."""

    z: Floats  # (count, dim): posterior draws
    draw_errors: Floats  # Δ at those draws; −∞ where only the full model fails
    tail_errors: Floats  # Δ at points in the tails
    limits: ValidationPolicy
    # Whether the full model fails in the posterior, and the surrogate does not.
    misses_model_failures: bool = False
    solutions: Sequence[Solution] = ()  # of the full model, for a builder's snapshots
    jitter: float = 0.0  # the spread that rounded outputs add to Δ
    objection: str = ""  # why the surrogate needs a correction, however small Δ is here

    @property
    def error(self) -> float:
        """The standard deviation of Δ over the posterior."""
        finite_errors = self.draw_errors[np.isfinite(self.draw_errors)]
        return float(np.std(finite_errors, ddof=1)) if len(finite_errors) > 1 else np.inf

    @property
    def bound(self) -> float:
        """A one-sided 95% confidence bound on `error`."""
        degrees_of_freedom = max(len(self.draw_errors) - 1, 1)
        return self.error * float(np.sqrt(degrees_of_freedom / chdtri(degrees_of_freedom, 0.95)))

    @property
    def deviations(self) -> Floats:
        """`tail_errors` minus the posterior mean of Δ, if that mean is defined."""
        if not np.isfinite(self.error):
            return self.tail_errors
        return self.tail_errors - np.mean(self.draw_errors[np.isfinite(self.draw_errors)])

    @property
    def is_promising(self) -> bool:
        """Whether a surrogate with this error in a pilot is likely to pass once it is sampled."""
        max_error = self.limits.max_pilot_fraction * self.limits.max_error
        return self.error <= max_error and not (self.misses_model_failures or self.objection)

    @property
    def failure_reason(self) -> str:
        """Why the surrogate cannot replace the full model; empty if it can."""
        limits = self.limits
        if self.misses_model_failures:
            return "the full model fails in part of the posterior, and the approximation does not"
        if self.objection:
            return self.objection
        if len(self.draw_errors) < limits.draw_count or not self.bound <= limits.max_error:
            return (
                f"model_error may be as large as {self.bound:.2g}, "
                f"and the limit is {limits.max_error}"
            )
        if not (deviation := np.abs(self.deviations).max(initial=0)) <= limits.max_tail_error:
            return (
                f"its error in the tails of the posterior is {deviation:.2g}, and the limit is "
                f"{limits.max_tail_error}"
            )
        return ""

    def can_screen(self, max_error: float) -> bool:
        """Return whether delayed acceptance with this surrogate would reach all of the posterior.

        The standard deviation of Δ must also be at most `max_error`.
        """
        max_deviation = self.limits.get_max_deviation(self.error)
        return self.error <= max_error and bool(self.deviations.max() <= max_deviation)


def select_validation_draws(context: InversionContext, draws: Floats, count: int) -> Floats:
    """Return up to `count` distinct rows of `draws`, in random order.

    The random numbers do not depend on `count`, which may depend on the clock.
    """
    max_count = MAX_CANDIDATES_PER_DRAW * context.policy.validation.cheap_draw_count
    shuffled = draws[context.streams.validation.permutation(len(draws))[:max_count]]
    first_indices = {row.tobytes(): i for i, row in reversed([*enumerate(shuffled)])}
    return shuffled[sorted(first_indices.values())[:count]]


def select_boundary_draws(context: InversionContext, draws: Floats) -> Floats:
    """Return the `draws` nearest to failures of the model, which a random subset could miss."""
    limits, failures = context.policy.validation, context.counter.failures[-MAX_RECENT_FAILURES:]
    failed_points = [record.x for record in failures if not record.failure.is_solver_failure]
    if not failed_points or len(draws) < 2 * limits.draw_count + 2 * context.prior.dim:
        return draws[:0]
    draws = draws[:: -(-len(draws) // MAX_BOUNDARY_CANDIDATES)]
    z = np.clip(context.prior.invert_transform(np.array(failed_points)), -40, 40)
    distances = scipy.spatial.distance.cdist(whiten_points(z, draws), whiten_points(draws, draws))
    nearest_failures = np.argsort(distances.min(axis=1))[: limits.boundary_draw_count]
    return draws[np.unique(distances.argmin(axis=1)[nearest_failures])]


def validate_surrogate(
    context: InversionContext,
    surrogate_misfit: Misfit,
    draws: Floats,
    tail_points: Floats,
    *,
    all_draws: Floats | None = None,
    reference_misfit: Misfit | None = None,
    keeps_solutions: bool = False,
    stage: str = "Checking the reduced model",
) -> ValidationReport:
    """Return the error of `surrogate_misfit` at the rows of z in `draws` and `tail_points`.

    all_draws: those that `draws` were selected from, near which no failure may be missed.
    reference_misfit: the full misfit without the jitter from rounded outputs, for an emulator.
    keeps_solutions: whether the report is to hold the full model's states.
    """
    context.recorder.start_stage("Checking the emulator" if reference_misfit else stage)
    z, count, limits = np.vstack([draws, tail_points]), len(draws), context.policy.validation
    context.full.evaluator.request_revalidation(min(len(z), 2 * limits.draw_count))
    is_kept = np.r_[np.arange(count) < limits.draw_count, np.ones(len(tail_points), bool)]
    full_misfit, solutions = _solve_full_model(context, z, is_kept & keeps_solutions)
    smooth_misfit = full_misfit
    if reference_misfit:
        smooth_misfit = np.where(np.isinf(full_misfit), full_misfit, reference_misfit(z))
    approximate_misfit = surrogate_misfit(z)
    both_failed_mask = np.isinf(full_misfit) & np.isinf(approximate_misfit)
    delta = np.where(both_failed_mask, 0, approximate_misfit - smooth_misfit)
    misses_model_failures = np.isneginf(delta).any() or _has_missed_failures(
        context, surrogate_misfit, draws if all_draws is None else all_draws
    )
    jitter = float(np.std(np.nan_to_num(full_misfit - smooth_misfit)[:count]))
    return ValidationReport(
        draws, delta[:count], delta[count:], limits, bool(misses_model_failures), solutions, jitter
    )


def _solve_full_model(
    context: InversionContext, z: Floats, kept_mask: Flags
) -> tuple[Floats, list[Solution]]:
    """Return the full misfit at the rows of `z`, and the solutions at those in `kept_mask`.

    The first rows get no warm start, which might follow another branch of solutions.
    """
    full, misfit, solutions = context.full, np.full(len(z), np.inf), []

    def solve_rows(indices: Ints) -> None:
        """Fill in `misfit` and `solutions` for the rows at `indices`."""
        kept, others = indices[kept_mask[indices]], indices[~kept_mask[indices]]
        if len(kept):
            x = context.prior.transform_latent(z[kept])
            batch = full.evaluator.compute_solutions(x, needs_derivatives=False)
            for index, solution in zip(kept, batch, strict=True):
                if solution is not None:
                    misfit[index] = full.likelihood.compute_misfit(solution.y)
                    solutions.append(solution)
        misfit[others] = full.compute_misfit(z[others])

    cold_count = (
        context.policy.validation.cold_start_count * context.problem.forward_model.has_state
    )
    with full.evaluator.warm_starts.disable_guesses():
        solve_rows(np.arange(len(z))[:cold_count])
    solve_rows(np.arange(len(z))[cold_count:])
    return misfit, solutions


def _has_missed_failures(
    context: InversionContext, surrogate_misfit: Misfit, draws: Floats
) -> bool:
    """Return whether `surrogate_misfit` is finite at a failure of the full model near `draws`."""
    if not (failures := find_nearby_failures(context.prior, context.counter.failures, draws)):
        return False
    x = np.array([record.x for record in failures[:MAX_TESTED_FAILURES]])
    return bool(np.isfinite(surrogate_misfit(context.prior.invert_transform(x))).any())
