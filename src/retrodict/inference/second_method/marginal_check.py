"""The second method for many unknowns: a survey of the marginal posterior in a few directions.

The model is linearised in all other directions, so the survey only suggests missing mass. The full
model then confirms it, and a poor linearisation therefore raises no false alarm.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.inference.context import InversionContext
from retrodict.inference.outcomes import Draws
from retrodict.inference.second_method.marginal_axes import linearise_posterior, select_axes
from retrodict.inference.second_method.prior_survey import PriorSurvey, temper_far_points
from retrodict.inference.second_method.tempering import count_particles, format_incomplete_search
from retrodict.inference.strategies.collapsed import (
    lift_tails,
    open_marginal_context,
    sample_collapsed,
)
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.points import factorise_sample_covariance
from retrodict.optimisation.modes import Modes, extend_modes
from retrodict.probability.mixture import Mixture
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.reduction.collapsed import Collapse, Marginal
from retrodict.sampling.coverage import (
    RATIO_MARGIN,
    Coverage,
    SampledRegion,
    WeightedPoints,
    compute_log_density,
    measure_coverage,
)
from retrodict.sampling.driver import Tails
from retrodict.sampling.fitting import refit_mixture
from retrodict.sampling.particles import Temperable

MAX_SURVEYS = 4
DRAW_COUNT = 1000
SOLVES_PER_PARTICLE = 60  # of the run so far; tempering then adds about a quarter
MIN_PARTICLES, MAX_PARTICLES = 80, 600
FIT_SPLITS = 5
MAX_RUNS_PER_AXIS = 100  # for the emulator
PAIR_COUNT = 12  # of a draw and a suspect point
DESCENT_COUNT = 4


class SuspectRegion(NamedTuple):
    """The outcome of one survey. The fields are those of `MissingMass`."""

    coverage: Coverage
    z: Floats
    reason: str


class MissingMass(NamedTuple):
    """Regions outside the draws that the survey suspects."""

    collapse: Collapse
    coverage: Coverage  # in θ, as far as the full model confirms it
    z: Floats  # (count, dim): points in those regions, the best fit first
    reason: str


def find_missing_mass(context: InversionContext, draws: Draws) -> list[MissingMass]:
    """Return the mass or the spread that `draws` may lack: one entry for each suspect survey."""
    if draws.modes is not None and not (draws.modes.is_complete or draws.modes.search_incomplete):
        raise InferenceFailure(format_incomplete_search(draws.modes))
    context.recorder.start_stage("Tempering from the prior")
    z = draws.trace.select_draws(DRAW_COUNT)
    is_sampler_cheap = draws.validation is None and not context.minimise_evaluations
    linearised = linearise_posterior(context, draws, fixes_noise=True)
    batches = select_axes(context, linearised, z, MAX_SURVEYS if is_sampler_cheap else 1)
    particle_count = (
        min(context.counter.solves // SOLVES_PER_PARTICLE, MAX_PARTICLES) * is_sampler_cheap
    )
    if is_sampler_cheap and context.prior.hierarchy:  # an emulator is slow to resolve a funnel
        particle_count = max(particle_count, MIN_PARTICLES)
    particle_count = max(particle_count // len(batches), min(particle_count, MIN_PARTICLES))
    missing_regions = [
        _survey_axes(context, draws, replace(linearised, axes=axes), z, particle_count)
        for axes in batches
    ]
    return [missing for missing in missing_regions if missing is not None]


def _survey_axes(
    context: InversionContext,
    draws: Draws,
    collapse: Collapse,
    z: Floats,
    particle_count: int,
) -> MissingMass | None:
    """Return the mass along `collapse.axes` that the draws `z` may lack; None if no suspect."""
    suspect = survey_marginal(
        context,
        draws.trace.method,
        collapse,
        z @ collapse.axes.T,
        lambda indices, theta: _move_draws(collapse, z[indices], theta),
        particle_count,
    )
    return suspect and MissingMass(collapse, *suspect)


def survey_marginal(
    context: InversionContext,
    sampler_name: str,
    marginal: Marginal,
    theta: Floats,
    move_draws: Callable[[Ints, Floats], tuple[Floats, Floats]],
    particle_count: int,
) -> SuspectRegion | None:
    """Return the mass of `marginal` that draws with the rows `theta` may lack; None if no suspect.

    `move_draws` takes indices of draws and a new θ for each, and returns as `_move_draws` does.
    """
    limits = context.policy.second_method
    paired = context.streams.second_method.choice(len(theta), PAIR_COUNT)
    region, points = _temper_marginal(context, marginal, theta, theta[paired], particle_count)
    if not (estimated := measure_coverage(region, points, limits)).is_significant:
        return None
    index = estimated.select_missing_indices(PAIR_COUNT, context.streams.second_method)
    moved, log_corrections = move_draws(paired, points.z[index])
    log_probabilities = np.log(
        PAIR_COUNT * estimated.importance[index] / estimated.importance.sum()
    )
    misfit = compute_half_square(marginal.compute_residuals(points.z[index])) - log_corrections
    log_weights = points.log_weights[index] + points.misfit[index] - misfit - log_probabilities
    confirmed = WeightedPoints(points.z[index], misfit, log_weights)
    coverage = measure_coverage(region, confirmed, limits)
    order, joint = np.argsort(misfit), marginal.problem.joint
    reason = (
        f"an independent check (tempering from the prior) finds about {coverage.missing_mass:.1%} "
        f"of the posterior probability where the sampler ({sampler_name}) has no draws, "
        f"near {joint.layout.format_point(joint.transform_latent(confirmed.z[order[0]]))}"
    )
    return SuspectRegion(coverage, moved[order], reason)


def find_missing_modes(
    context: InversionContext, draws: Draws, missing: MissingMass
) -> Modes | None:
    """Return the modes of a slow model with a new one near the `missing` points, or None."""
    if not (context.minimise_evaluations and draws.modes):
        return None
    starts = missing.z[:DESCENT_COUNT]
    modes = extend_modes(context.full, draws.modes, starts, minimise_evaluations=True)
    return modes if len(modes.laplace) > len(draws.modes.laplace) else None


def resolve_missing_mass(
    context: InversionContext,
    draws: Draws,
    missing_regions: list[MissingMass],
    may_change_sampler: bool,
) -> Draws:
    """Return the collapsed sampler's draws, or `draws` with its heavy tails marked.

    Raises `InferenceFailure` if one of `missing_regions` has too much mass, and that sampler does
    not apply.
    """
    if not (
        confirmed := [missing for missing in missing_regions if missing.coverage.is_significant]
    ):
        return draws
    axes = np.vstack([missing.collapse.axes for missing in confirmed])
    can_collapse = (
        context.full.likelihood.spherical
        and not context.minimise_evaluations
        and context.policy.planning.is_low(len(axes))
    )
    if may_change_sampler and can_collapse:
        with suppress(InferenceFailure):
            linearised = linearise_posterior(context, draws, fixes_noise=False)
            draws = sample_collapsed(context, replace(linearised, axes=axes))
            context.recorder.add_note(f"Changed sampler, because {confirmed[0].reason}.")
            return draws
    for missing in confirmed:
        if missing.coverage.lacks_mass:
            raise InferenceFailure(missing.reason)
        errors = np.maximum(missing.coverage.sd_ratio - 1, 0)
        tails = lift_tails(context, missing.collapse, Tails(np.full(len(errors), np.nan), errors))
        draws.trace.tails = tails.merge_tails(draws.trace.tails)
    return draws


def _temper_marginal(
    context: InversionContext,
    collapse: Marginal,
    theta: Floats,
    paired_theta: Floats,
    particle_count: int,
) -> tuple[SampledRegion, WeightedPoints]:
    """Return the region of θ that the draws `theta` cover, and weighted points far from it.

    The region's evidence comes from the draws `paired_theta`. With fewer than `MIN_PARTICLES`, the
    tempering runs on an emulator.
    """
    prior = collapse.problem.joint
    fit = Mixture(theta.mean(axis=0)[None], factorise_sample_covariance(theta)[None], np.zeros(1))
    fit = refit_mixture(
        fit, theta, np.full(len(theta), min(context.ess / len(theta), 1)), split_rounds=FIT_SPLITS
    )
    with open_marginal_context(context, collapse) as marginal:
        survey = PriorSurvey(marginal)
        posterior: Temperable = marginal.full.truncate_tails(fit.means)
        log_ratios = compute_log_density(paired_theta, survey.run_model(paired_theta))
        log_ratios -= fit.compute_log_density(paired_theta)
        if not (log_ratios := log_ratios[np.isfinite(log_ratios)]).size:
            raise InferenceFailure(
                "the model fails between the draws, so the independent check cannot run"
            )
        max_log_ratio = float(log_ratios.max()) + RATIO_MARGIN
        region = SampledRegion(
            prior, prior.transform_latent(theta), fit, float(np.median(log_ratios)), max_log_ratio
        )
        if particle_count < MIN_PARTICLES:
            particle_count = count_particles(prior.dim)
            survey.resolve_emulator(region, particle_count, MAX_RUNS_PER_AXIS * prior.dim)
            posterior = survey.build_density(region)
        return region, temper_far_points(
            posterior, region, particle_count, context.streams.second_method
        )


def _move_draws(collapse: Collapse, z: Floats, theta: Floats) -> tuple[Floats, Floats]:
    """Return each draw moved to its row of `theta`, and how far its log density is overestimated.

    A draw keeps its offset from the conditional mean, so the move preserves volume. The second
    array is the true log density's change minus the linearised one, and at most 0.
    """
    start = z @ collapse.axes.T
    offsets = [collapse.compute_offsets(latent) for latent in (start, theta)]
    moved = (
        z - collapse.compute_means(start, offsets[0]) + collapse.compute_means(theta, offsets[1])
    )
    before, after = (
        collapse.compute_log_weights(latent, point, offset, collapse.solve_residuals(point))
        for latent, point, offset in zip((start, theta), (z, moved), offsets, strict=True)
    )
    with np.errstate(invalid="ignore"):
        return moved, np.minimum(np.nan_to_num(after - before, nan=-np.inf), 0)
