"""The planner's strategies, repeated until the checks that apply to every strategy pass."""

from dataclasses import replace

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.inference.context import InversionContext
from retrodict.inference.dense_modes import replace_full_modes
from retrodict.inference.method import Method
from retrodict.inference.outcomes import Draws
from retrodict.inference.planner import REJECTED_SURROGATE, run_strategies
from retrodict.inference.second_method.local_check import check_local_draws
from retrodict.inference.second_method.marginal_check import (
    find_missing_mass,
    find_missing_modes,
    resolve_missing_mass,
)
from retrodict.inference.second_method.prior_survey import PriorSurvey


def sample_checked(context: InversionContext, method: Method) -> tuple[InversionContext, Draws]:
    """Return draws that a second method confirms, and `context` with any modes that it added.

    Each new mode restarts the sampling. Draws with a `failure_reason` are returned unchecked.
    """
    survey = None
    for attempts_left in reversed(range(context.policy.second_method.max_attempts)):
        context, draws = _sample_on_one_branch(context, method)
        if draws.failure_reason or draws.is_cross_checked:
            break
        # The strategy may have estimated the noise level, which is the unit of the checks' errors.
        check_context = context.with_likelihood(draws.posterior.likelihood)
        if (
            draws.local_surrogate
            and draws.modes
            and context.policy.planning.is_low(context.prior.dim)
        ):
            survey = survey.with_context(check_context) if survey else PriorSurvey(check_context)
            report = check_local_draws(
                check_context, survey, draws.local_surrogate, draws.trace, draws.modes
            )
            if report.failure:
                if report.modes is not draws.modes:
                    context = replace_full_modes(context, report.modes)
                if report.modes is draws.modes or not attempts_left:
                    return _sample_without_surrogates(context, method, report.failure)
                context.recorder.add_note(f"Sampled again, because {report.failure}.")
                continue
            if report.is_conclusive:
                break
        if not (missing_regions := find_missing_mass(check_context, draws)):
            break
        if not (
            attempts_left and (modes := find_missing_modes(context, draws, missing_regions[0]))
        ):
            return context, resolve_missing_mass(
                check_context, draws, missing_regions, method.is_automatic
            )
        context.recorder.add_note(f"Sampled again, because {missing_regions[0].reason}.")
        context = replace_full_modes(context, modes)
    return context, draws


def _sample_without_surrogates(
    context: InversionContext, method: Method, reason: str
) -> tuple[InversionContext, Draws]:
    """Return checked draws of the full model, after a surrogate's draws failed for `reason`."""
    if method.correction:
        raise InferenceFailure(reason)
    context.recorder.add_note(f"Sampled again, because {reason}.")
    context, draws = sample_checked(context, method.without_surrogates())
    return context, replace(draws, choice=REJECTED_SURROGATE)


def _sample_on_one_branch(
    context: InversionContext, method: Method
) -> tuple[InversionContext, Draws]:
    """Return the planner's draws, sampled again without warm starts if those changed a solution."""
    draws = run_strategies(context, method)
    if (
        draws.validation
        or not context.problem.forward_model.has_state
        or _is_on_one_branch(context, draws)
    ):
        return context, draws
    context.recorder.add_note(
        "The equations have several solutions: solves that started from a previous state "
        "reached a different one than solves from the model's initial state. The run was "
        "restarted, with every solve starting from the initial state."
    )
    context.full.evaluator.warm_starts.is_enabled = False
    context = replace(context, stage_cache={})
    return context, run_strategies(context, method.without_surrogates())


def _is_on_one_branch(context: InversionContext, draws: Draws) -> bool:
    """Return whether solves without warm starts reproduce the misfits of some exact `draws`."""
    limits, block = context.policy.validation, draws.trace.draws
    z, misfit = block.z.reshape(-1, context.prior.dim), block.misfit.ravel()
    indices = context.streams.validation.permutation(len(z))[: limits.draw_count]
    with context.full.evaluator.warm_starts.disable_guesses():
        cold_misfit = draws.posterior.compute_misfit(z[indices])
    return bool(np.allclose(cold_misfit, misfit[indices], rtol=1e-6, atol=limits.max_error))
