"""The default time steps of models that a forecast or a black box calls."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from retrodict.errors import InputError
from retrodict.evaluation.forward_model import SolveFailure
from retrodict.evaluation.requests import OutputRequest
from retrodict.evaluation.solver import Solver
from retrodict.inference.context import InversionContext
from retrodict.inference.discretisation.comparison import MAX_SPLIT, UNPROJECTED_WEIGHT, count_solve
from retrodict.inference.discretisation.default_steps import REMEDY, StepsUnresolved
from retrodict.inference.discretisation.draws import (
    compute_forecast_sd,
    select_central_draw,
    select_stratified_draws,
    thin_draws,
)
from retrodict.inference.forecasts.values import ForecastDraws
from retrodict.inference.outcomes import Draws
from retrodict.models.pde.refinement import RefinementUnavailable
from retrodict.models.pde.unsteady.calls import ModelCall, intercept_calls
from retrodict.models.pde.unsteady.grid import Time
from retrodict.models.pde.unsteady.model import UnsteadyModel
from retrodict.models.pde.unsteady.resolution import MAX_STEPS, resolve_inputs, resolve_solution
from retrodict.numerics.arrays import Floats
from retrodict.probability.forecast import Forecast
from retrodict.storage.checkpoint import compute_digest

OUTER_DRAWS = 2  # at which a forecast's steps are tested, beside the centre
SHIFT_DRAWS = 32  # from which the direction of a black box's outputs is estimated


class Grids:
    """The refinement of each default grid that is called, by the digest of its original nodes."""

    def __init__(self, refined: Mapping[bytes, Time]) -> None:
        self.refined = dict(refined)
        self.failure = ""  # kept here, since the user's function may catch an exception

    def get_steps(self, call: ModelCall[UnsteadyModel]) -> Time:
        """Return the refined grid for `call`, or its own if that has not been refined."""
        return self.refined.get(compute_digest("", call.model.time.nodes), call.model.time)

    def resolve_steps(self, call: ModelCall[UnsteadyModel]) -> Time:
        """Refine the grid of `call` until Richardson extrapolation is valid, and return it."""
        model, end = call.model.with_time(self.get_steps(call)), float(call.times.max())
        with suppress(InputError):  # an outflow cannot be observed at the start
            model = model.observing(times=call.times)
        try:
            model = resolve_inputs(model, call.layout, call.x, end, MAX_STEPS)
            model = resolve_solution(model, call.layout, call.x, end, MAX_STEPS, lambda: None)
        except RefinementUnavailable as error:
            self.failure = str(error)
        self.refined[compute_digest("", call.model.time.nodes)] = model.time
        return model.time

    def split_steps(self, factor: int) -> "Grids":
        """Return these grids with every step split into `factor` steps."""
        return Grids(
            {k: time.refine_uniformly(factor, time.end) for k, time in self.refined.items()}
        )

    @property
    def step_count(self) -> int:
        return max((time.step_count for time in self.refined.values()), default=0)


class Comparison(NamedTuple):
    shift: float  # an upper estimate, in posterior standard deviations
    difference: float  # between the resolved steps and those bisected, in the same unit
    resolved: Grids


def _compare_grids(
    evaluate: Callable[[], Floats], grids: Grids, measure_shift: Callable[[Floats], float]
) -> Comparison:
    """Compare `evaluate` on `grids` with itself on resolved, then bisected, steps."""
    resolved = Grids(grids.refined)
    with intercept_calls(grids.get_steps):
        current = evaluate()
    with intercept_calls(resolved.resolve_steps):
        evaluate()
    with intercept_calls(resolved.get_steps):  # a later call may have refined an earlier one's grid
        coarse = evaluate()
    with intercept_calls(resolved.split_steps(2).get_steps):
        fine = evaluate()
    if resolved.failure or (np.isfinite(current) & ~np.isfinite(fine - coarse)).any():
        raise StepsUnresolved(
            "the default time steps of a model that a forecast or a black box calls could not be "
            f"checked, because {resolved.failure or 'a solve on finer steps failed'}. {REMEDY}"
        )
    difference = measure_shift(fine - coarse)  # the bound is that of `assess_default_steps`
    shift = measure_shift(fine + (fine - coarse) / 3 - current) + 2 / 3 * difference
    return Comparison(shift, difference, resolved)


def _measure_ratio(sd: Floats, change: Floats) -> float:
    """Return the largest entry of |`change`| / `sd`, ignoring non-finite ones."""
    return float(np.nan_to_num(np.abs(change) / sd.ravel(), posinf=0).max(initial=0))


def _call_on_grids(grids: Grids, function: Callable[..., Any], /, **arguments: Any) -> Any:
    """Return `function(**arguments)`, with the models that it calls on `grids`."""
    with intercept_calls(grids.get_steps):
        return function(**arguments)


def _bind_grids(forecast: Forecast, grids: Grids) -> Forecast:
    """Return a copy of `forecast` that takes `grids`, on workers too."""
    bound = copy(forecast)
    bound.fn = partial(_call_on_grids, grids, forecast.fn)
    bound.fingerprint += compute_digest("", *(time.nodes for time in grids.refined.values())).hex()
    return bound


def _evaluate_forecast(
    context: InversionContext, forecast: Forecast, points: Floats, size: int
) -> Floats:
    """Return `forecast` at the rows of x in `points`, shape (count, `size`); NaN on failure."""
    layout, rows = context.prior.layout, np.full((len(points), size), np.nan)
    for row, x in zip(rows, points, strict=True):
        context.counter.check_progress()
        state = context.full.evaluator.solve_state(x) if forecast.needs_state(layout) else None
        with suppress(Exception):  # the result's warnings report a forecast's failures
            row[:] = np.ravel(forecast(layout.build_arguments(x), state))
    return rows


def refine_forecast_steps(
    context: InversionContext,
    draws: Draws,
    name: str,
    values: ForecastDraws,
    compute_values: Callable[[Forecast], ForecastDraws],
) -> ForecastDraws:
    """Return the forecast `name` on steps that shift no entry by more than the policy allows.

    `values` are on the default steps. Raises `StepsUnresolved` if no steps pass.
    """
    limits = context.policy.discretisation
    forecast, grids = context.problem.forecasts[name], Grids({})
    thinned_z = thin_draws(context, draws)
    z = np.vstack([select_central_draw(thinned_z), select_stratified_draws(thinned_z, OUTER_DRAWS)])
    for attempt in range(1, limits.max_attempts + 2):
        sd = compute_forecast_sd(values)
        evaluate = partial(
            _evaluate_forecast, context, forecast, context.prior.transform_latent(z), sd.size
        )
        shift, difference, resolved = _compare_grids(evaluate, grids, partial(_measure_ratio, sd))
        if shift <= limits.max_shift:
            if grids.refined:
                context.recorder.add_note(
                    f"The default time steps in the forecast {name!r} were refined to "
                    f"{grids.step_count:,}."
                )
            return values
        factor = min(np.ceil(np.sqrt(2 * difference / limits.target_shift)), MAX_SPLIT)
        factor = int(max(1, min(factor, MAX_STEPS // resolved.step_count)))
        if attempt > limits.max_attempts or factor * resolved.step_count == grids.step_count:
            break
        grids = resolved.split_steps(factor)
        values = compute_values(_bind_grids(forecast, grids))
    raise StepsUnresolved(
        f"the default time steps of a model that the forecast {name!r} calls shift it by up to "
        f"{shift:.2g} standard deviations, and refinement within {MAX_STEPS:,} steps does not "
        f"reach the limit of {limits.max_shift}. {REMEDY}"
    )


def require_black_box_steps(
    context: InversionContext, draws: Draws, forecasts: Mapping[str, ForecastDraws]
) -> None:
    """Raise `StepsUnresolved` if default steps inside the black box shift an estimate."""
    context.recorder.start_stage("Checking the time steps")
    limits = context.policy.discretisation
    problem, thinned_z = context.problem, thin_draws(context, draws)
    solver = Solver(
        problem.forward_model, context.prior.layout, problem.schema.data.shape, problem.schema
    )
    x = context.prior.transform_latent(select_central_draw(thinned_z))
    data_count = problem.schema.data.size
    sds = {k: compute_forecast_sd(v) for k, v in forecasts.items() if k not in problem.forecasts}
    forecast_sd = np.concatenate([np.empty(0), *(sd.ravel() for sd in sds.values())])
    residuals = context.full.compute_residuals(select_stratified_draws(thinned_z, SHIFT_DRAWS))
    residuals = residuals[np.isfinite(residuals).all(axis=1)]

    def evaluate_outputs() -> Floats:
        """Return the flat outputs and then the forecasts at `x`; NaN if the solve fails."""
        count_solve(context)
        ((outputs, _, extras, _),) = solver.run_solves(OutputRequest(solver.sizes), [(x, None)])
        if isinstance(outputs, SolveFailure):
            return np.full(data_count + len(forecast_sd), np.nan)
        forecast_values = (np.ravel(extras.get(name, np.nan * sd)) for name, sd in sds.items())
        return np.concatenate([outputs, *forecast_values])

    def measure_shift(change: Floats) -> float:
        """Return the shift, in posterior sd, that a `change` of those values causes."""
        # To first order, the sd of the change in the log-likelihood bounds every shift.
        whitened = problem.likelihood.whiten_errors(np.nan_to_num(change[:data_count]))
        shift = np.std(
            context.full.compute_residual_misfit(residuals + whitened)
            - context.full.compute_residual_misfit(residuals)
        )
        shift = max(shift, UNPROJECTED_WEIGHT * np.linalg.norm(whitened))
        return max(float(shift), _measure_ratio(forecast_sd, change[data_count:]))

    shift = _compare_grids(evaluate_outputs, Grids({}), measure_shift).shift
    if shift > limits.max_shift:
        raise StepsUnresolved(
            f"the black box calls a model whose default time steps shift an estimate by up to "
            f"{shift:.2g} standard deviations. Make that model the problem's own, so that its "
            f"steps are refined. Or {REMEDY[0].lower()}{REMEDY[1:]}"
        )
