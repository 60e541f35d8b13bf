"""Refinement of default time steps: at a preliminary fit, and again at the draws."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from scipy.special import chdtrc

from retrodict.errors import InferenceFailure, ModelError, NotConverged, SolveError
from retrodict.evaluation.point_linearisation import PointLinearisation
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.inference.discretisation.comparison import (
    assess_default_steps,
    compute_outputs,
    get_relevant_end,
    resolve_steps,
)
from retrodict.inference.discretisation.shift import ShiftEstimator
from retrodict.inference.discretisation.switching import evaluate_separately, switch_time_steps
from retrodict.models.pde.refinement import RefinementUnavailable
from retrodict.models.pde.unsteady.resolution import MAX_STEPS
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.newton_cg import minimise_newton_cg
from retrodict.optimisation.noise_estimation import estimate_noise, with_known_noise
from retrodict.optimisation.trust_region import find_minima
from retrodict.storage.checkpoint import compute_digest

if TYPE_CHECKING:
    from retrodict.models.pde.unsteady.model import UnsteadyModel

MAX_PRELIMINARY_ROUNDS = 8
FIT_TOLERANCE = 0.1  # of the log-density
PRIOR_POINTS, MAX_PRIOR_STEPS = 8, 4000
MIN_EXPLAINED_VARIANCE = 0.9  # of the data, by a good fit whose noise level is unknown
MIN_HIDING_ERROR = 0.3  # of the residuals' norm, from which an error could hide a better fit
REMEDY = "Give rd.Time steps= and first= or breaks=, and see that finer ones change nothing"

T = TypeVar("T")


class StepsUnresolved(InferenceFailure):
    """The default time steps cannot be shown to be fine enough."""


def refine_before_sampling(context: InversionContext) -> InversionContext:
    """Return `context` with the model's default steps refined, until they pass at a rough fit.

    This only saves work: `confirm_steps` decides. It draws from no stream and stores no
    solves, so steps that pass give the same draws as if the user had chosen them.
    """
    context.recorder.start_stage("Choosing the time steps")
    model: Any = context.problem.forward_model
    original_time = model.time
    z: Floats = np.empty((0, context.prior.dim))
    for _ in range(MAX_PRELIMINARY_ROUNDS):
        refined, z = _recall_or_run_round(context, model, z)
        if refined is None:
            break
        model = refined
    return switch_time_steps(context, model, original_time)


def _recall_or_run_round(
    context: InversionContext, model: "UnsteadyModel", z: Floats
) -> "tuple[UnsteadyModel | None, Floats]":
    """Return the outcome of `_run_round`, which the checkpoint stores with its solve counts."""
    counter, end = context.counter, get_relevant_end(context, model)
    digest = compute_digest("", model.time.nodes, z, context.start_points, end)
    name = f"time steps after {digest.hex()}"
    if (record := context.checkpoint.set_default_metadata(name)) is not None:
        counter.require_budget(record["solves"])
        counter.solves += record["solves"]
        counter.linear_solves += record["linear_solves"]
        nodes, z = record["nodes"], np.reshape(record["fit"], (-1, context.prior.dim))
        return nodes and model.with_time(model.time.with_nodes(np.array(nodes))), z
    solves, linear_solves = counter.solves, counter.linear_solves
    with evaluate_separately(context, model) as posterior:
        refined, z = _run_round(context, posterior, z)
    counts = {
        "solves": counter.solves - solves,
        "linear_solves": counter.linear_solves - linear_solves,
    }
    nodes = refined and refined.time.nodes.tolist()
    context.checkpoint.set_default_metadata(name, counts | {"nodes": nodes, "fit": z.tolist()})
    return refined, z


def _run_round(
    context: InversionContext, posterior: Posterior, z: Floats
) -> "tuple[UnsteadyModel | None, Floats]":
    """Return the model on finer steps, or None to stop; and the fit from `z`, as 0 or 1 rows."""
    model: Any = posterior.evaluator.model
    prior_points = context.prior.sample_sobol(PRIOR_POINTS, np.random.default_rng(0))
    starts = (
        z
        if len(z)
        else np.vstack([context.start_points, np.zeros(context.prior.dim), prior_points])
    )
    if (local := _fit_roughly(context, posterior, starts)) is None:
        # Newton's method may fail only because the steps are too long.
        finer = model.with_time(model.time.refine_uniformly(8, get_relevant_end(context, model)))
        is_retried = any(
            failure.failure.is_solver_failure for failure in context.counter.failures
        ) and not len(z)
        with suppress(SolveError, ModelError):
            if is_retried and finer.time.step_count <= MAX_STEPS:
                compute_outputs(context, finer, context.prior.transform_latent(starts[0]))
                return finer, starts[:1]
        return None, z
    estimator = ShiftEstimator(local, context.problem.likelihood.levels)
    with suppress(RefinementUnavailable):
        if (
            assessment := assess_default_steps(context, estimator, {})
        ).shift > context.policy.discretisation.max_preliminary_shift:
            return assessment.refined_model, local.z[None]
    is_poor = _is_poor_fit(context, local)
    resolved = _resolve_over_prior(context, estimator, prior_points) if is_poor else model
    return None if resolved is model else resolved, local.z[None]


def _fit_roughly(
    context: InversionContext, posterior: Posterior, starts: Floats
) -> PointLinearisation | None:
    """Return the local fit from the best of `starts`, or None if the model fails at all of them."""
    if not np.isfinite(energies := posterior.compute_energy(starts)).any():
        return None
    z = starts[energies.argmin()]
    if posterior.likelihood.unknowns:
        posterior = with_known_noise(posterior, estimate_noise(posterior, z))
    if posterior.dim > context.policy.planning.max_dense_search_dim:
        descent = minimise_newton_cg(posterior, z, FIT_TOLERANCE)
        return descent[0] if descent else None
    optima = find_minima(posterior, z[None], tolerance=FIT_TOLERANCE)
    return PointLinearisation.from_point(posterior, optima[0].z if optima else z)


def _is_poor_fit(context: InversionContext, local: PointLinearisation) -> bool:
    """Return whether the residuals at `local` are large against the noise or the data's spread."""
    likelihood, fitted = context.problem.likelihood, local.posterior.likelihood
    for level in likelihood.levels:
        data, y = likelihood.data[level.entries], local.y[level.entries]
        if len(data) and np.mean((y - data) ** 2) > (1 - MIN_EXPLAINED_VARIANCE) * data.var():
            return True
    if likelihood.common_level is not None:
        return False
    scores = fitted.compute_normal_scores(local.y)[fitted.observed_mask]
    p_value = chdtrc(len(scores), scores @ scores)
    return bool(p_value < context.policy.warnings.significance_level)


def _resolve_over_prior(
    context: InversionContext, estimator: ShiftEstimator, z: Floats
) -> "UnsteadyModel":
    """Return the model on steps that resolve each row of `z` where they could hide a better fit.

    Steps that damp a fast oscillation leave only slow, poor fits, and pass the test at those.
    """
    local = estimator.local
    model: Any = local.posterior.evaluator.model
    threshold = MIN_HIDING_ERROR * estimator.residual_norm
    for x in context.prior.transform_latent(z):
        with suppress(RefinementUnavailable, SolveError, ModelError):
            if (resolved := resolve_steps(context, model, x, MAX_PRIOR_STEPS)) is not model:
                error = compute_outputs(context, resolved, x) - compute_outputs(context, model, x)
                model = resolved if estimator.compute_norm(error) > threshold else model
    return model


class StepVerdict(NamedTuple):
    """The `estimator` and the `output_error` at a point, and finer steps if it failed the test."""

    estimator: ShiftEstimator
    output_error: Floats
    refined_context: InversionContext | None = None


def confirm_steps(
    context: InversionContext, points: Floats, forecast_sds: Mapping[str, Floats], attempt: int
) -> StepVerdict:
    """Test the default steps at the rows of z in `points`, for the 1-based `attempt`.

    Returns the verdict at the first point that fails, or else at the first. Raises
    `StepsUnresolved` if the steps fail and cannot be refined.
    """
    context.recorder.start_stage("Checking the time steps")
    model: Any = context.problem.forward_model
    limits, passed = context.policy.discretisation, []
    for z in points:
        try:
            if (local := PointLinearisation.from_point(context.full, z)) is None:
                raise RefinementUnavailable("the model fails at the answer")
            estimator = ShiftEstimator(local)
            assessment = assess_default_steps(context, estimator, forecast_sds)
        except RefinementUnavailable as error:
            raise StepsUnresolved(
                f"the default time steps could not be checked, because {error}. {REMEDY}"
            ) from error
        if assessment.shift <= limits.max_shift:
            passed.append(StepVerdict(estimator, assessment.output_error))
            continue
        if assessment.refined_model is None or attempt >= limits.max_attempts:
            raise StepsUnresolved(
                f"the default time steps, now {model.time.step_count:,}, shift an estimate by up "
                f"to {assessment.shift:.2g} standard deviations, and refinement within "
                f"{MAX_STEPS:,} steps does not reach the limit of {limits.max_shift}. {REMEDY}"
            )
        refined_context = switch_time_steps(context, assessment.refined_model, model.time)
        return StepVerdict(estimator, assessment.output_error, refined_context)
    return passed[0]


def refine_reduced_steps(context: InversionContext, z: Floats) -> InversionContext | None:
    """Return None if the default steps of the context's reduced model pass at the point `z`.

    Otherwise return a context with its full model, on finer steps.
    """
    full: Any = context.problem.forward_model.get_full_model()
    with evaluate_separately(context, full) as posterior, suppress(RefinementUnavailable):
        local = PointLinearisation.from_point(posterior, z)
        if (
            local
            and assess_default_steps(context, ShiftEstimator(local), {}).shift
            <= context.policy.discretisation.max_shift
        ):
            return None
    finer = full.time.refine_uniformly(2, get_relevant_end(context, full))
    return switch_time_steps(context, full.with_time(finer), full.time)


def fit_on_refined_steps(
    context: InversionContext,
    fit: Callable[[InversionContext], T],
    get_point: Callable[[T], Floats],
) -> T:
    """Return the result of `fit`, repeated until the default steps pass at its whitened point."""
    context, attempt = refine_before_sampling(context), 0
    while True:
        result, attempt = fit(context), attempt + 1
        try:
            verdict = confirm_steps(context, get_point(result)[None], {}, attempt)
        except StepsUnresolved as reason:
            raise NotConverged(f"The fit is not trusted: {reason}.", result) from None
        if verdict.refined_context is None:
            return result
        context = verdict.refined_context
