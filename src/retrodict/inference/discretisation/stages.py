"""The stages that refine default time steps and measure the discretisation error.

For a model without equations, they import neither JAX nor a solver.
"""

from collections.abc import Callable
from itertools import count
from typing import TypeVar

from retrodict.inference.context import InversionContext
from retrodict.inference.model_types import is_transient
from retrodict.inference.partial_result import PartialResult
from retrodict.models.base import Model
from retrodict.models.pde.unsteady.calls import record_calls
from retrodict.numerics.arrays import Floats

NOT_MEASURED = "Any discretisation error was not measured, because the model has no visible mesh."

T = TypeVar("T")


def has_default_steps(model: Model) -> bool:
    """Return whether `model` is time-dependent, on steps that the user did not choose."""
    return is_transient(model) and model.time.is_default


def sample_with_discretisation_check(
    partial_result: PartialResult, sample: Callable[[], str]
) -> str:
    """Call `sample` until any default steps pass, and measure the discretisation error.

    `sample` fills `partial_result`. Both functions return the reason why it is untrusted, or "".
    """
    problem = partial_result.context.problem
    if not problem.forward_model.has_equations:
        with record_calls() as calls:
            reason = sample()
        # The calls on workers are not recorded.
        if (calls or any(map(has_default_steps, problem.models))) and not reason:
            from retrodict.inference.discretisation.called_steps import require_black_box_steps

            assert partial_result.draws is not None
            require_black_box_steps(
                partial_result.context, partial_result.draws, partial_result.forecasts
            )
        if not reason:
            partial_result.context.recorder.notes.append(NOT_MEASURED)
        return reason
    from retrodict.inference.discretisation.measurement import measure_discretisation

    partial_result.context = refine_default_steps(partial_result.context)
    for attempt in count(1):
        if (reason := sample()) or not (context := measure_discretisation(partial_result, attempt)):
            break
        partial_result.restart_with(context)
    return reason


def fit_with_step_check(
    context: InversionContext,
    fit: Callable[[InversionContext], T],
    get_point: Callable[[T], Floats],
) -> T:
    """Return the result of `fit`, on default steps that pass at its whitened point.

    Raises `NotConverged`, with the last result of `fit`, if the steps cannot be refined enough.
    """
    if not has_default_steps(context.problem.forward_model.get_full_model()):
        return fit(context)
    from retrodict.inference.discretisation import default_steps

    if context.problem.forward_model.is_reduced:
        result = fit(context)
        if not (refined_context := default_steps.refine_reduced_steps(context, get_point(result))):
            return result
        context = refined_context
    return default_steps.fit_on_refined_steps(context, fit, get_point)


def refine_default_steps(context: InversionContext) -> InversionContext:
    """Return `context` with any default steps refined, until they pass at a preliminary fit."""
    if not has_default_steps(context.problem.forward_model):
        return context
    from retrodict.inference.discretisation.default_steps import refine_before_sampling

    return refine_before_sampling(context)
