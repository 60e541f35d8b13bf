"""The `discretisation_error` of a result, with its warning or its note."""

import time
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from retrodict.errors import (
    BudgetExceeded,
    InferenceFailure,
    ModelError,
    OscillationError,
    SolveError,
)
from retrodict.evaluation.point_linearisation import PointLinearisation
from retrodict.inference.context import InversionContext
from retrodict.inference.discretisation.comparison import (
    UNPROJECTED_WEIGHT,
    Extrapolation,
    build_step_extrapolation,
    compute_outputs,
)
from retrodict.inference.discretisation.default_steps import confirm_steps
from retrodict.inference.discretisation.draws import (
    compute_forecast_sd,
    select_central_draw,
    thin_draws,
)
from retrodict.inference.discretisation.reweighting import (
    MAX_REWEIGHTED_DIM,
    estimate_reweighted_shift,
    is_nonlinear,
)
from retrodict.inference.discretisation.shift import ShiftEstimator
from retrodict.inference.forecasts.values import ForecastDraws
from retrodict.inference.partial_result import PartialResult
from retrodict.models.pde.refinement import RefinementUnavailable
from retrodict.numerics.arrays import Floats

MAX_MODES = 4  # at which default steps are tested, beside the centre
# The time to reserve for building and solving a finer model: a constant, and so many full solves.
RESERVED_SECONDS, RESERVED_SOLVES = 1.0, 20
MESH, STEPS = "mesh", "time steps"


def measure_discretisation(partial_result: PartialResult, attempt: int) -> InversionContext | None:
    """Add the discretisation error and any warning to `partial_result`.

    Returns None; or a context with finer default steps if those failed, in which the caller must
    sample again. `attempt` counts the samplings so far.
    """
    context, draws = partial_result.context, partial_result.draws
    assert draws is not None
    model: Any = context.problem.forward_model
    thinned_z = thin_draws(context, draws)
    centre = select_central_draw(thinned_z)
    estimator, errors = None, dict[str, Floats]()
    if model.is_transient and model.time.is_default:
        modes = draws.modes.significant[:MAX_MODES] if draws.modes else thinned_z[:0]
        points = np.vstack([centre, modes if len(modes) > 1 else modes[:0]])
        estimator, errors[STEPS], refined_context = confirm_steps(
            context, points, _get_forecast_sds(context, partial_result.forecasts), attempt
        )
        if refined_context is not None:
            return refined_context
    context.recorder.start_stage("Measuring the discretisation error")

    def linearise_at_centre() -> PointLinearisation:
        """Return the linearisation at `centre`. The first call creates `estimator` from it."""
        nonlocal estimator
        if estimator is None:
            if (local := PointLinearisation.from_point(context.full, centre)) is None:
                raise SolveError("The model fails at the posterior's centre.")
            estimator = ShiftEstimator(local)
        return estimator.local

    nonlinear_parts, reweighted_shifts = dict[str, tuple[Extrapolation, float]](), list[float]()

    def measure_part(name: str, extrapolation: Extrapolation) -> None:
        """Set `errors[name]` by `extrapolation`, and record whether its effect is nonlinear."""
        local, start_time = linearise_at_centre(), time.perf_counter()
        errors[name] = extrapolation.estimate_error(
            context, local.x, local.y, local.model_linearisation.state
        )
        assert estimator is not None
        if context.prior.dim <= MAX_REWEIGHTED_DIM and is_nonlinear(estimator, errors[name]):
            nonlinear_parts[name] = extrapolation, time.perf_counter() - start_time

    def measure_mesh() -> None:
        """Measure the error of the mesh, against one refinement of it."""
        fine, prolongation, convergence_order = model.refine_mesh()
        measure_part(MESH, Extrapolation(None, fine, convergence_order, prolongation))

    def measure_steps() -> None:
        """Measure the error of the user's time steps, against bisected ones."""
        measure_part(STEPS, build_step_extrapolation(context, linearise_at_centre()))

    def measure_across_draws(name: str) -> None:
        """Append the shift that the part `name` causes, from reweighted draws."""
        reweighted_shifts.append(
            estimate_reweighted_shift(context, *nonlinear_parts[name], thinned_z)
        )

    parts = {STEPS: measure_steps} if model.is_transient and not errors else {}
    for name, measure in (parts | {MESH: measure_mesh}).items():
        _attempt_measurement(context, f"discretisation error of the {name}", measure)
    if MESH not in errors and model.transport:
        check_waves = partial(_warn_of_coarse_mesh, partial_result, centre)
        _attempt_measurement(context, "resolution of the waves", check_waves)
    for name in nonlinear_parts:
        subject = f"discretisation error of the {name} away from the posterior's centre"
        _attempt_measurement(context, subject, partial(measure_across_draws, name))
    if estimator is not None and errors:
        # Derivatives count as no solve, so a spent budget does not lose what was measured.
        report = partial(
            _report_errors, partial_result, estimator, errors, thinned_z, reweighted_shifts
        )
        _attempt_measurement(context, "discretisation error", report, needs_solves=False)
        shift = partial_result.discretisation_error or 0.0
        if (
            shift > context.policy.discretisation.warning_shift
            and MESH in errors
            and model.transport
        ):
            corrected = estimator.local.z + estimator.compute_shift(errors[MESH])
            _require_smooth_correction(context, corrected, shift)
    return None


def _attempt_measurement(
    context: InversionContext, subject: str, measure: Callable[[], None], needs_solves: bool = True
) -> None:
    """Call `measure`. Any failure becomes a note, since the draws do not depend on it."""
    counter = context.counter
    reserve = RESERVED_SECONDS + RESERVED_SOLVES * counter.seconds / max(counter.timed_count, 1)
    try:
        if needs_solves and time.perf_counter() + reserve > counter.deadline:
            raise BudgetExceeded("it would exceed max_seconds")
        measure()
        return
    except (RefinementUnavailable, BudgetExceeded) as error:
        reason = str(error)
    except Exception as error:  # the user's forms can raise anything on another mesh
        reason = f"the finer solve failed ({type(error).__name__}: {str(error).rstrip('.'):.200})"
    context.recorder.notes.append(f"The {subject} was not measured, because {reason}.")


def _report_errors(
    partial_result: PartialResult,
    estimator: ShiftEstimator,
    errors: Mapping[str, Floats],
    thinned_z: Floats,
    reweighted_shifts: Sequence[float],
) -> None:
    """Set the error of `partial_result` from each part's `errors`, and warn if it is large."""
    context = partial_result.context
    total = estimator.compute_marginal_shift(np.sum(list(errors.values()), axis=0), thinned_z)
    if STEPS in errors:  # steps that damp the solution away also leave no Jacobian
        total = max(total, UNPROJECTED_WEIGHT * estimator.compute_norm(errors[STEPS]))
    partial_result.discretisation_error = total = max([total, *reweighted_shifts])
    if total > context.policy.discretisation.warning_shift:
        cause = max(errors, key=lambda name: estimator.compute_norm(errors[name]))
        partial_result.warnings.append(
            f"The discretisation shifts an estimate by about {total:.2g} standard deviations, "
            f"which the intervals leave out. Refine the {cause}."
        )


def _warn_of_coarse_mesh(partial_result: PartialResult, z: Floats) -> None:
    """Warn if the solution at `z` fails the model's stricter test of its mesh, if it has one."""
    context = partial_result.context
    model: Any = copy(context.problem.forward_model)
    model.transport = model.transport.build_strict_validator()
    try:
        if model.transport is not None:
            compute_outputs(context, model, context.prior.transform_latent(z))
    except OscillationError as error:
        partial_result.warnings.append(f"The intervals leave out the error of the mesh. {error}")


def _require_smooth_correction(context: InversionContext, z: Floats, shift: float) -> None:
    """Raise `InferenceFailure` if the solution oscillates at `z`, a finer mesh's estimate.

    The model refuses such points, so the posterior has only been pushed up against them.
    """
    try:
        compute_outputs(context, context.problem.forward_model, context.prior.transform_latent(z))
    except OscillationError as error:
        raise InferenceFailure(
            f"a finer mesh shifts an estimate by about {shift:.2g} standard deviations, to where "
            f"this one has no solution: {str(error).rstrip('.')}"
        ) from error
    except (SolveError, ModelError, BudgetExceeded):
        return  # the warning stands


def _get_forecast_sds(
    context: InversionContext, forecasts: Mapping[str, ForecastDraws]
) -> dict[str, Floats]:
    """Return the posterior sd of each forecast that reads the state."""
    return {
        name: compute_forecast_sd(forecasts[name])
        for name, forecast in context.problem.forecasts.items()
        if name in forecasts and forecast.needs_state(context.prior.layout)
    }
