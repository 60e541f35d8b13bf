"""The modes of the full posterior in low-rank form, for the methods for many unknowns."""

from typing import NamedTuple

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.evaluation.audit import build_no_valid_point_error
from retrodict.evaluation.point_linearisation import PointLinearisation
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.inference.dense_modes import find_full_modes
from retrodict.inference.derivative_checks import (
    build_derivative_error,
    check_finite_derivatives,
    validate_derivatives,
    validate_on_prior,
)
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.funnel import build_funnels
from retrodict.optimisation.lowrank_modes import PosteriorMode, PosteriorModes, sample_valid_points
from retrodict.optimisation.lowrank_search import find_lowrank_modes
from retrodict.optimisation.noise_estimation import (
    compute_noise_medians,
    estimate_noise,
    with_known_noise,
)
from retrodict.probability.lowrank import compute_max_rank
from retrodict.storage.checkpoint import compute_digest


class CentredPosterior(NamedTuple):
    """The full `posterior`, with its tails and its residuals' unit set to suit its `modes`."""

    posterior: Posterior
    modes: PosteriorModes


def find_low_rank_modes(
    context: InversionContext, needs_derivatives: bool = True
) -> CentredPosterior | None:
    """Return the modes, which are searched for once; None if no search applies.

    With `needs_derivatives`, non-finite derivatives are an error. The dense search uses finite
    differences for those, so the planner can fall back on it if this raises `InferenceFailure`.
    """
    full, dim, limits = context.full, context.prior.dim, context.policy.planning
    if context.prior.has_jumps:  # the misfit is piecewise constant, so no descent can move
        return None
    may_use_gradient = full.has_gradient and dim > limits.max_dense_search_dim
    reason = check_finite_derivatives(context) if may_use_gradient else ""
    allows_differences = dim <= limits.max_finite_difference_dim
    if reason and needs_derivatives:
        raise InferenceFailure(reason) if allows_differences else build_derivative_error(reason)
    if may_use_gradient and not reason:
        return context.recall_stage("low-rank modes", lambda: _search_with_gradients(context))
    if not allows_differences:
        return None
    return context.recall_stage("low-rank modes", lambda: _convert_dense_modes(context))


def find_complete_modes(context: InversionContext) -> CentredPosterior:
    """Return the modes of a model with derivatives, after `require_complete_search`."""
    centred = find_low_rank_modes(context)
    assert centred is not None
    require_complete_search(centred.modes)
    return centred


def find_pilot_modes(context: InversionContext) -> CentredPosterior | None:
    """Return `find_complete_modes`, or None after a failure that the exact strategy will report."""
    try:
        return None if check_finite_derivatives(context) else find_complete_modes(context)
    except InferenceFailure:
        return None


def require_complete_search(modes: PosteriorModes) -> None:
    """Raise `InferenceFailure` if the search for `modes` may have missed the global optimum."""
    if modes.search_incomplete:
        raise InferenceFailure(
            "the search kept finding new local best fits, and may have missed the global one. "
            "Pass start= with a point near the fit that you expect"
        )


def _centre_posterior(
    full: Posterior, modes: PosteriorModes, noise_values: Floats | None
) -> CentredPosterior:
    """Return `full` around `modes`, with residuals in units of any noise at `noise_values`."""
    if noise_values is not None:
        full = full.with_likelihood(full.likelihood.rescale_residuals(noise_values))
    return CentredPosterior(full.truncate_tails(np.array([m.z for m in modes.significant])), modes)


def _convert_dense_modes(context: InversionContext) -> CentredPosterior:
    """Return the modes of the dense search, which is the more thorough and needs no derivatives."""
    full, modes = context.full, find_full_modes(context)
    values = compute_noise_medians(full, modes.optima[0].z) if full.likelihood.unknowns else None
    return _centre_posterior(full, PosteriorModes.from_dense(modes), values)


def _search_with_gradients(context: InversionContext) -> CentredPosterior:
    """Return the modes from Newton-CG, and validate the derivatives at the best one."""
    full, dim = context.full, context.prior.dim
    context.recorder.start_stage("Searching for modes")
    if context.problem.forward_model.is_black_box:
        validate_on_prior(context)
    modes, noise_values = _search_matrix_free(context)
    best = modes.significant[0]
    context.recorder.record_estimate(full, best.laplace)
    if (
        len(best.hessian.values)
        == compute_max_rank(dim)
        < min(dim, context.problem.schema.data.size)
    ):
        context.recorder.add_note(
            f"The data inform more than the {compute_max_rank(dim):,} directions that can be "
            "kept, which slows the sampler."
        )
    centred = _centre_posterior(full, modes, noise_values)
    validate_derivatives(
        context.with_likelihood(centred.posterior.likelihood),
        best.z,
        best.laplace.sample(1, context.streams.modes)[0],
    )
    if context.problem.forward_model.has_state:
        (state,) = full.evaluator.run_stage(
            compute_digest("anchor", best.z), lambda: [_solve_warm_start(context, best.z)]
        )
        full.evaluator.warm_starts.default_state = state if state.size else None
    return centred


def _search_matrix_free(context: InversionContext) -> tuple[PosteriorModes, Floats | None]:
    """Return the modes, and the likely values at which any unknowns of the noise were fixed."""

    def record_mode(best: PosteriorMode) -> None:
        """Record the Laplace approximation at `best`, for a partial result."""
        context.recorder.record_estimate(context.full, best.laplace)

    if not context.problem.likelihood.unknowns:
        modes = find_lowrank_modes(
            context.full, context.streams.modes, context.start_points, record_mode
        )
        return modes, None
    starts = np.vstack(
        [
            context.start_points,
            np.zeros(context.prior.dim),
            sample_valid_points(context.full, 2, context.streams.modes),
        ]
    )
    if not len(starts := starts[np.isfinite(context.full.compute_misfit(starts))]):
        raise build_no_valid_point_error(context.full, context.counter.solves)
    noise_values, start_points = estimate_noise(context.full, starts[0]), context.start_points
    for _ in range(2):  # the first descent may have ended at a poor fit
        modes = find_lowrank_modes(
            with_known_noise(context.full, noise_values),
            context.streams.modes,
            start_points,
            record_mode,
        )
        previous_values = noise_values
        noise_values = estimate_noise(context.full, modes.significant[0].z)
        if np.abs(np.log(noise_values / previous_values)).max() < 0.3:
            break
        start_points = np.vstack([start_points, modes.significant[0].z])
    for funnel in build_funnels(context.full, modes.significant[0].z, noise_values):
        funnel.require_shallow()
    return modes, noise_values


def _solve_warm_start(context: InversionContext, z: Floats) -> Floats:
    """Return the state at `z`; empty if the solve fails, or is linear and needs no guess."""
    if (point := PointLinearisation.from_point(context.full, z)) is None:
        return np.empty(0)
    state = point.model_linearisation.state
    return np.empty(0) if state is None or point.model_linearisation.is_linear_solve else state
