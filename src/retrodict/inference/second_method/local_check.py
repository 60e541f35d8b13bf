"""The second method for draws from a surrogate that is valid only near the modes."""

from typing import NamedTuple

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.inference.second_method.prior_survey import PriorSurvey, temper_far_points
from retrodict.inference.second_method.tempering import count_particles, estimate_tails
from retrodict.optimisation.modes import Modes, extend_from_samples, extend_modes
from retrodict.sampling.coverage import SampledRegion, measure_coverage
from retrodict.sampling.driver import Trace
from retrodict.sampling.particles import Temperable

DESCENT_COUNT = 4
NEW_MODE_REASON = "a search across the prior found another peak of the posterior"


class LocalReport(NamedTuple):
    """The outcome of `check_local_draws`."""

    modes: Modes  # with any new minima
    failure: str = ""  # why the draws cannot be accepted
    is_conclusive: bool = True  # False if the emulator's error may still hide mass


def check_local_draws(
    context: InversionContext,
    survey: PriorSurvey,
    approximation: Posterior,
    trace: Trace,
    modes: Modes,
) -> LocalReport:
    """Search the prior for mass that `trace` lacks, and set `trace.tails`.

    `approximation` must be close to the full posterior at the draws.
    """
    context.recorder.start_stage("Searching the prior")
    limits = context.policy.second_method
    dim, full = context.prior.dim, context.full.truncate_tails(modes.laplace.means)
    approximation = approximation.truncate_tails(modes.laplace.means)
    region = SampledRegion.from_trace(
        approximation, trace, modes.proposal, context.streams.second_method
    )
    count, is_small = count_particles(dim, len(modes.optima) > 1), dim <= limits.max_resolved_dim
    max_runs = dim * (
        limits.max_runs_per_unknown if is_small else limits.max_unresolved_runs_per_unknown
    )
    is_resolved = survey.resolve_emulator(region, count, max_runs)
    if not is_resolved and (is_small or len(modes.optima) > 1):
        extended = extend_from_samples(
            full, modes, *survey.get_misfits(), minimise_evaluations=True
        )
        if len(extended.laplace) > len(modes.laplace):
            return LocalReport(extended, NEW_MODE_REASON)
    posterior: Temperable = survey.build_density(region)
    if is_small and not is_resolved:
        context.recorder.add_note(
            "The independent check of the draws used the full model, because its outputs vary "
            "too rapidly across the prior for an emulator."
        )
        posterior, count = full, count_particles(dim)
    points = temper_far_points(posterior, region, count, context.streams.second_method)
    coverage = measure_coverage(region, points, limits)
    if coverage.is_significant:
        starts = np.unique(
            coverage.select_missing_points(DESCENT_COUNT, context.streams.second_method), axis=0
        )
        extended = extend_modes(full, modes, starts, minimise_evaluations=True)
        if len(extended.laplace) > len(modes.laplace):
            return LocalReport(extended, NEW_MODE_REASON)
    if not (is_resolved or is_small):
        return LocalReport(modes, is_conclusive=False)
    if coverage.lacks_mass:
        return LocalReport(
            modes,
            f"{coverage.missing_mass:.0%} of the posterior probability lies far from the draws",
        )
    trace.tails = estimate_tails(trace, region, coverage).merge_tails(trace.tails)
    return LocalReport(modes)
