"""The stages of one inversion, in order, from a parsed method to a saved result."""

from dataclasses import replace

import numpy as np

from retrodict.errors import (
    BudgetExceeded,
    InferenceFailure,
    Interrupted,
    NoFeasiblePoint,
    NotConverged,
)
from retrodict.inference.approximation.first_answer import prepare_first_answer
from retrodict.inference.approximation.stage import Approximator, plan_budget
from retrodict.inference.black_box_parts import select_model_form
from retrodict.inference.context import InversionContext
from retrodict.inference.discretisation.stages import sample_with_discretisation_check
from retrodict.inference.feasible_starts import find_feasible_starts
from retrodict.inference.forecasts.stage import compute_forecasts
from retrodict.inference.method import Method
from retrodict.inference.noise_stage import sample_unknowns
from retrodict.inference.partial_result import PartialResult
from retrodict.inference.persistence.finished import load_finished_result
from retrodict.inference.persistence.interim import InterimSaver
from retrodict.inference.persistence.recovery import (
    format_resume_advice,
    save_on_failure,
    save_recovery_checkpoint,
)
from retrodict.inference.persistence.saving import (
    assemble_and_save,
    complete_verification,
    read_trusted_result,
)
from retrodict.inference.planner import configure_context
from retrodict.inference.second_method.remote_modes import add_remote_tails
from retrodict.inference.settings import Settings, open_context
from retrodict.inference.solver_failures import require_solver_success
from retrodict.inference.summary.warnings import (
    MAX_EXAMINED_ELEMENTS,
    require_global_mode,
)
from retrodict.numerics.arrays import validate_integer
from retrodict.optimisation.funnel import DeepFunnelFailure
from retrodict.probability.problem import Problem
from retrodict.results.result import Result
from retrodict.sampling.diagnostics import compute_diagnostics
from retrodict.sampling.driver import Trace

APPROXIMATE_REASON = "it is an approximation from a limited number of runs"
UNVALIDATED_REASON = (
    "the reduced model could not be checked without the full one. Put the full model in the "
    "problem and pass this one as reduced=, or wrap it in rd.BlackBox to take it as exact"
)


def run_inversion(problem: Problem, method: Method, settings: Settings) -> Result:
    """Return the trusted result, or raise `NotConverged` with the partial one."""
    with open_context(problem, settings) as context:
        context = select_model_form(context, method)
        partial_result = PartialResult(context)
        with save_on_failure(partial_result):
            try:
                if (finished_result := load_finished_result(context, method)) is not None:
                    return finished_result
                reason = sample_with_discretisation_check(
                    partial_result, lambda: _sample_and_forecast(partial_result, method)
                )
            except BudgetExceeded as error:
                reason = _handle_early_stop(partial_result.context, error)
            except InferenceFailure as error:
                advice = "" if partial_result.draws else format_advice(context, method, error)
                reason = f"{error}{advice}"
            if partial_result.draws and method.name != "auto":
                partial_result.draws = replace(partial_result.draws, choice=None)
            result = assemble_and_save(partial_result, reason)
    if reason:
        raise NotConverged(f"The answer is not trusted: {reason}.", result)
    return result


def run_approximation(problem: Problem, method_name: str, settings: Settings) -> Result:
    """Return the best untrusted result of the approximation `method_name` within the budget."""
    limits = settings.policy.approximation
    max_solves = limits.default_runs if settings.max_solves is None else settings.max_solves
    validate_integer(max_solves, "max_solves", minimum=limits.min_runs)
    with open_context(problem, replace(settings, max_solves=max_solves)) as context:
        partial_result, reason = PartialResult(context), APPROXIMATE_REASON
        with save_on_failure(partial_result):
            budget = plan_budget(context, context.counter.max_solves)
            approximator = Approximator(context, method_name, budget)
            partial_result.build_fallback = approximator.build_partial_result
            try:
                _verify_outside_budget(context)
                if (directory := context.checkpoint.directory) and read_trusted_result(directory):
                    # `invert` must not go on from these runs, or its trusted draws would change.
                    context.checkpoint.namespace += "after a trusted result"
                saver = InterimSaver(partial_result, limits.min_batch_save_interval_seconds)
                approximator.run_batches(saver.save_if_due)
                approximator.release_runs()
            except BudgetExceeded as error:
                reason = _handle_early_stop(context, error)
            result = assemble_and_save(partial_result, reason)
    if not result.summary["approximation"]:
        raise NotConverged(f"The answer is not trusted: {reason}.", result)
    return result


def _verify_outside_budget(context: InversionContext) -> None:
    """Repeat the probes. They are stored solves, which count only when they are read."""
    counter = context.counter
    max_solves, counter.max_solves = counter.max_solves, np.inf
    try:
        complete_verification(context)
    finally:
        counter.max_solves, counter.solves = max_solves, 0


def _sample_and_forecast(partial_result: PartialResult, method: Method) -> str:
    """Fill `partial_result` with draws and forecasts. Return why they are not trusted, or ""."""
    context = partial_result.context = configure_context(partial_result.context, method)
    context = partial_result.context = prepare_first_answer(partial_result, method)
    try:
        draws = sample_unknowns(context, method, partial_result)
    except NoFeasiblePoint:
        if not len(starts := find_feasible_starts(context)):
            raise
        starts = np.vstack([context.start_points, starts])
        context = partial_result.context = replace(context, start_points=starts, stage_cache={})
        draws = sample_unknowns(context, method, partial_result)
    complete_verification(context)
    _require_convergence(context, draws.trace)
    problem = context.problem
    examined_draws = draws.trace.select_draws(MAX_EXAMINED_ELEMENTS // context.prior.dim)
    require_solver_success(context, examined_draws)
    if draws.modes is not None:
        require_global_mode(problem, draws.modes)
        add_remote_tails(draws.trace, context.prior, draws.modes)
    partial_result.forecasts = compute_forecasts(context, draws)
    is_unvalidated = any(model.is_reduced for model in problem.models)
    return UNVALIDATED_REASON if is_unvalidated else draws.failure_reason


def _require_convergence(context: InversionContext, trace: Trace) -> None:
    """Raise `InferenceFailure` unless `trace` has converged, whichever strategy it comes from."""
    diagnostics = trace.diagnostics or compute_diagnostics(trace.get_values(context.prior))
    if not diagnostics.has_converged(context.ess, context.policy.convergence):
        raise InferenceFailure(
            f"the sampler ({trace.method}) ended with {int(diagnostics.min_ess)} effective draws, "
            f"and an R-hat of {diagnostics.rhat.max():.3f}"
        )


def _handle_early_stop(context: InversionContext, error: BudgetExceeded) -> str:
    """Keep the solves of a run that `error` stopped, and return the reason to report."""
    has_checkpoint = context.checkpoint.directory is not None
    advice = "the same call then resumes" if has_checkpoint else "with out=, a run can be resumed"
    if context.full.evaluator.pending_solves and (directory := save_recovery_checkpoint(context)):
        advice = format_resume_advice(directory)
    remedy = "Raise that limit"
    if isinstance(error, Interrupted):
        remedy, context.counter.max_solves = "Fix that", 0
    return f"the run stopped early, because {error}. {remedy}; {advice}"


def format_advice(context: InversionContext, method: Method, failure: InferenceFailure) -> str:
    """Return advice to append to the message of `failure`, which ended `method`; or ""."""
    if isinstance(failure, DeepFunnelFailure):
        return ""
    if method.name != "auto":
        return ". Try method='auto', which also handles a posterior with several peaks"
    is_large = context.prior.dim > context.policy.planning.max_finite_difference_dim
    if is_large and context.problem.forward_model.lacks_derivatives:
        return ". With this many unknowns, give rd.BlackBox an adjoint=, or use fewer unknowns"
    return ". Narrow the priors, or hold constant the parameters that the data cannot distinguish"
