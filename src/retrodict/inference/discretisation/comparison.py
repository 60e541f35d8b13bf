"""Solves at one point on other steps or another mesh, and the errors that they show."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from retrodict.errors import ModelError, SolveError
from retrodict.evaluation.point_linearisation import PointLinearisation
from retrodict.inference.context import InversionContext
from retrodict.inference.discretisation.shift import ShiftEstimator
from retrodict.models.pde.refinement import RefinementUnavailable
from retrodict.models.pde.unsteady.resolution import MAX_STEPS, resolve_inputs, resolve_solution
from retrodict.numerics.arrays import Floats
from retrodict.numerics.linear import Operator

if TYPE_CHECKING:
    from retrodict.models.pde.unsteady.model import UnsteadyModel

MAX_SPLIT = 8  # of a step in one round, since the best fit moves with the steps
# The fraction of an output error that counts as a shift whatever its direction. A large error
# also changes the Jacobian, which the linearised shift ignores.
UNPROJECTED_WEIGHT = 0.1
MAX_USER_STEP_GROWTH = 16  # of the step count, when the user's steps are compared with finer ones


class StepAssessment(NamedTuple):
    shift: float  # an upper estimate, in posterior standard deviations
    output_error: Floats  # the extrapolated outputs minus those on the present steps
    refined_model: "UnsteadyModel | None"  # the next to try; None beyond `MAX_STEPS`


def count_solve(context: InversionContext) -> None:
    """Charge one full solve to the budget of `context`, or raise `BudgetExceeded`."""
    context.counter.require_budget(1)
    context.counter.solves += 1


def compute_outputs(
    context: InversionContext, model: Any, x: Floats, guess: Floats | None = None
) -> Floats:
    """Return the flat outputs of `model` at `x`. The solve bypasses the checkpoint."""
    count_solve(context)
    equations = model.get_equations(context.prior.layout)
    if model.is_transient:
        outputs = equations.solve_outputs(x)
    else:
        outputs = equations.compute_outputs(equations.solve(x, guess), x)[:, 0]
    if not np.isfinite(outputs).all():
        raise SolveError(f"The outputs are not finite at {context.prior.layout.format_point(x)}.")
    return outputs


def get_relevant_end(context: InversionContext, model: "UnsteadyModel") -> float:
    """Return the last time at which the data or a forecast read the state."""
    reads_state = any(
        f.needs_state(context.prior.layout) for f in context.problem.forecasts.values()
    )
    return model.time.end if reads_state else float(model.observation_times.max())


def resolve_steps(
    context: InversionContext, model: "UnsteadyModel", x: Floats, max_steps: int = MAX_STEPS
) -> "UnsteadyModel":
    """Return `model` on steps from which Richardson extrapolation is valid at `x`."""
    layout, end = context.prior.layout, get_relevant_end(context, model)
    model = resolve_inputs(model, layout, x, end, max_steps)
    return resolve_solution(model, layout, x, end, max_steps, partial(count_solve, context))


def _compute_forecast_ratios(
    context: InversionContext, model: "UnsteadyModel", x: Floats, forecast_sds: Mapping[str, Floats]
) -> Floats:
    """Return the flat forecasts named in `forecast_sds`, divided by those; NaN where one fails."""
    if not forecast_sds:
        return np.empty(0)
    count_solve(context)
    layout, ratios = context.prior.layout, []
    state = model.get_equations(layout).solve_states(x, np.array([model.time.end]))[0]  # type: ignore[attr-defined]
    for name, sd in forecast_sds.items():
        ratios.append(np.full(sd.size, np.nan))
        with suppress(Exception):  # the result's warnings report a forecast's failures
            ratios[-1] = (
                context.problem.forecasts[name](layout.build_arguments(x), state) / sd
            ).ravel()
    return np.concatenate(ratios)


def assess_default_steps(
    context: InversionContext, estimator: ShiftEstimator, forecast_sds: Mapping[str, Floats]
) -> StepAssessment:
    """Compare the model at the estimator's point with itself on resolved, then bisected, steps.

    Raises `RefinementUnavailable` if no finer solution can be computed.
    """
    target_shift = context.policy.discretisation.target_shift
    local, data_count = estimator.local, context.problem.schema.data.size
    model: Any = local.posterior.evaluator.model
    resolved, end = resolve_steps(context, model, local.x), get_relevant_end(context, model)

    def compute_values(variant: "UnsteadyModel") -> Floats:
        """Return the outputs of `variant`, followed by its forecasts in units of their sd."""
        outputs = local.y if variant is model else compute_outputs(context, variant, local.x)
        return np.r_[outputs, _compute_forecast_ratios(context, variant, local.x, forecast_sds)]

    def bound_shift(change: Floats) -> float:
        """Return a bound on the shift, in posterior sd, from a `change` of those values."""
        shift = estimator.compute_norm(change[:data_count])
        if shift > target_shift / 4:  # otherwise this bound suffices, and needs no Jacobian
            shift = max(estimator.bound_shift(change[:data_count]), UNPROJECTED_WEIGHT * shift)
        return max(shift, np.nan_to_num(np.abs(change[data_count:]), posinf=0).max(initial=0))

    try:
        present = compute_values(model)
        coarse = present if resolved is model else compute_values(resolved)
        fine = compute_values(resolved.with_time(resolved.time.refine_uniformly(2, end)))
    except (SolveError, ModelError) as error:
        raise RefinementUnavailable(f"a solve on finer steps failed ({error})") from error
    # With order 2, 1/3 of the difference remains in `fine`. Across a jump or a kink the order is 1,
    # and all of it remains. The other 2/3 are the estimate's uncertainty.
    order = model.time.convergence_order
    divisor = 2**order - 1
    error_estimate = fine + (fine - coarse) / divisor - present
    difference = bound_shift(fine - coarse)
    shift = bound_shift(error_estimate) + (divisor - 1) / divisor * difference
    factor = max(np.ceil((2 * difference / target_shift) ** (1 / order)), 1 + (resolved is model))
    max_factor, refined = MAX_STEPS // resolved.time.step_count, None
    if factor <= 2 * max_factor and (max_factor > 1 or resolved is not model):
        factor = int(min(factor, MAX_SPLIT, max_factor))
        refined = resolved.with_time(resolved.time.refine_uniformly(factor, end))
    return StepAssessment(shift, error_estimate[:data_count], refined)


class Extrapolation(NamedTuple):
    """Richardson extrapolation from `coarse` and `fine`, which has half its cell or step size."""

    coarse: Any  # None for the run's own model
    fine: Any
    convergence_order: int
    prolongation: Operator | None = None  # from the state of the run's own model to that of `fine`

    def estimate_error(
        self, context: InversionContext, x: Floats, outputs: Floats, state: Floats | None
    ) -> Floats:
        """Return the extrapolated outputs at `x` minus the `outputs` of the run's own model."""
        guess = None if self.prolongation is None or state is None else self.prolongation @ state
        fine = compute_outputs(context, self.fine, x, guess)
        coarse = outputs if self.coarse is None else compute_outputs(context, self.coarse, x)
        return fine + (fine - coarse) / (2**self.convergence_order - 1) - outputs


def build_step_extrapolation(context: InversionContext, local: PointLinearisation) -> Extrapolation:
    """Return the extrapolation from the user's own steps, resolved at the point `local`."""
    model: Any = local.posterior.evaluator.model
    end, resolved = float(model.observation_times.max()), model
    with suppress(RefinementUnavailable):
        max_steps = MAX_USER_STEP_GROWTH * max(model.time.step_count, 100)
        resolved = resolve_inputs(model, context.prior.layout, local.x, end, max_steps)
        count = partial(count_solve, context)
        resolved = resolve_solution(resolved, context.prior.layout, local.x, end, max_steps, count)
    fine = resolved.with_time(resolved.time.refine_uniformly(2, end))
    return Extrapolation(
        None if resolved is model else resolved, fine, model.time.convergence_order
    )
