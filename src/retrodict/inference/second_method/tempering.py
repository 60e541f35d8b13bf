"""Sampling of few unknowns, repeated until tempering from the prior agrees with the draws.

The tempering uses neither the sampler's proposal nor the list of modes. Its particles reach broad
regions of low density, and its early stages measure tails that the draws are too few to contain.
"""

from contextlib import suppress
from dataclasses import replace
from functools import reduce

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.inference.costs import is_quick
from retrodict.inference.policy import Policy, SecondMethodPolicy
from retrodict.inference.samplers.dense import sample_dense_posterior
from retrodict.numerics.arrays import Flags, Floats
from retrodict.numerics.points import select_farthest_points
from retrodict.optimisation.modes import Modes, extend_from_samples, extend_modes
from retrodict.probability.mixture import Mixture
from retrodict.sampling.coverage import (
    Coverage,
    ProposalDraws,
    SampledRegion,
    WeightedPoints,
    measure_coverage,
)
from retrodict.sampling.driver import Tails, Trace
from retrodict.sampling.smc import SURVEY, Population, run_reheating, run_tempering

MAX_EXTENSIONS = 3
PARTICLES_PER_UNKNOWN, MIN_PARTICLES = 45, 200
CHEAP_MULTIMODAL_PARTICLES, SLOW_MULTIMODAL_PARTICLES, MAX_DENSELY_COVERED_DIM = 800, 300, 4
TAIL_DEGREES_OF_FREEDOM, TAIL_DRAWS_PER_MODE = 4, 32
ESS_GROWTH = 1.3
SMC_SOLVES_PER_PARTICLE = 50
DESCENT_COUNT, REGION_POINTS = 8, 64
MAX_EXAMINED_DRAWS = 1000
COVERED_DISTANCE = 5.0  # from a mode, in standard deviations beyond a typical draw


def can_cross_check(context: InversionContext, posterior: Posterior) -> bool:
    """Return whether `posterior` has few unknowns, and a model that holds across the prior."""
    return context.policy.planning.is_low(posterior.dim) and not posterior.is_local


def cross_check_draws(
    context: InversionContext,
    posterior: Posterior,
    trace: Trace,
    modes: Modes,
    is_model_quick: bool = True,
) -> tuple[Trace, Modes]:
    """Return `trace` or new draws that tempering confirms, and `modes` with what it has added.

    Raises `InferenceFailure` if the draws still lack mass after every attempt. A surrogate that is
    valid only near the modes cannot be tempered, and its caller must search the prior instead.
    `is_model_quick` is False if the solves of `posterior` hide those of a slow model.

    With `modes.search_incomplete`, `trace` is returned unchecked: `require_global_mode` rejects
    it whatever tempering finds, and sampling again among so many minima takes millions of solves.
    """
    if modes.search_incomplete or not can_cross_check(context, posterior):
        return trace, modes
    is_cheap = is_model_quick and is_quick(context, posterior)
    policy, limits = context.policy, context.policy.second_method
    for attempt in range(limits.max_attempts):
        context.recorder.start_stage("Tempering from the prior")
        bounded = posterior.truncate_tails(modes.laplace.means)
        count = count_particles(posterior.dim, len(modes.optima) > 1, attempt, is_cheap)
        region = SampledRegion.from_trace(
            bounded, trace, modes.proposal, context.streams.second_method
        )
        population = _temper_from_prior(bounded, count, context.streams.second_method)
        sampled_modes, is_last = modes, attempt == limits.max_attempts - 1
        if len(modes.optima) > 1:
            modes = _extend_search(context, bounded, modes, trace, population)
        # A sampler may reach a mode that it does not know of, but gives it the wrong weight.
        if not is_last and _weigh_new_modes(modes, sampled_modes) > limits.max_missing_mass:
            trace = sample_dense_posterior(context, posterior, modes)
            continue
        surveys, fits = _build_surveys(
            bounded, trace, region, modes, population, limits, context.streams.second_method
        )
        coverage = _measure_surveys(trace, region, surveys, limits)
        ess = _plan_ess(trace, coverage, is_cheap, policy)
        with suppress(InferenceFailure):  # the chains may stall, and then a new proposal is fitted
            for _ in range(MAX_EXTENSIONS):
                if not (ess and trace.extend) or coverage.is_significant:
                    break
                context.recorder.start_stage("Sampling")
                coverage = _measure_surveys(trace.extend(ess), region, surveys, limits)
                ess = _plan_ess(trace, coverage, is_cheap, policy)
            else:
                ess = 0
        is_converged = trace.diagnostics and trace.diagnostics.is_rhat_within(policy.convergence)
        if is_converged and not coverage.lacks_mass and (is_last or not ess):
            return trace, modes
        if not is_last:
            modes = _add_missing_regions(
                bounded, modes, fits, coverage, context.streams.second_method
            )
            ess = max(ess, int(context.ess * ESS_GROWTH ** (attempt + 1)))
            trace = sample_dense_posterior(context.with_ess(ess), posterior, modes)
    if not coverage.lacks_mass:
        raise InferenceFailure(f"the chains of {trace.method} do not agree")
    location = posterior.prior.transform_latent(coverage.z[coverage.importance.argmax()])
    raise InferenceFailure(
        f"an independent check (tempering from the prior) finds about {coverage.missing_mass:.0%} "
        f"of the posterior probability where the sampler ({trace.method}) has no draws, near "
        f"{posterior.prior.layout.format_point(location)}"
    )


def _extend_search(
    context: InversionContext,
    posterior: Posterior,
    modes: Modes,
    trace: Trace,
    population: Population | None,
) -> Modes:
    """Return `modes` with the minima near the prior's particles, and near draws far from all."""
    is_sparing = context.minimise_evaluations
    if population:
        particles = population.stages[0].particles
        modes = extend_from_samples(posterior, modes, *particles, minimise_evaluations=is_sparing)
    z = trace.select_draws(MAX_EXAMINED_DRAWS)
    z = np.unique(z[_find_distant_points(z, modes)], axis=0)
    starts = z[select_farthest_points(z, DESCENT_COUNT, modes.significant)] if len(z) else z
    return extend_modes(posterior, modes, starts, is_sparing)


def _find_distant_points(z: Floats, modes: Modes) -> Flags:
    """Return a mask of the rows of `z` that no Laplace approximation of `modes` covers."""
    distances = np.linalg.norm(modes.laplace.standardise_points(z), axis=1).min(axis=0)
    return distances > np.sqrt(z.shape[1]) + COVERED_DISTANCE


def _weigh_new_modes(modes: Modes, previous_modes: Modes) -> float:
    """Return the Laplace probability of those `modes` that are far from all `previous_modes`."""
    weights = np.exp(modes.laplace.normalised_log_weights)
    return float(weights[_find_distant_points(modes.laplace.means, previous_modes)].sum())


def _measure_surveys(
    trace: Trace, region: SampledRegion, surveys: list[WeightedPoints], limits: SecondMethodPolicy
) -> Coverage:
    """Return what the `surveys` add to the present draws of `trace`, and set `trace.tails`."""
    region = replace(region, values=trace.get_values(region.prior).reshape(-1, region.prior.dim))
    coverage = reduce(
        Coverage.merge_deficits, [measure_coverage(region, points, limits) for points in surveys]
    )
    trace.tails = estimate_tails(trace, region, coverage)
    return coverage


def _plan_ess(trace: Trace, coverage: Coverage, is_cheap: bool, policy: Policy) -> int:
    """Return the ESS that makes precise every sd that the budget allows; 0 if none needs it."""
    assert trace.diagnostics is not None
    assert trace.tails is not None
    limits = policy.precision
    reached_ess, step_count = trace.diagnostics.min_ess, trace.steps * len(trace.draws.z)
    solves_per_step = SMC_SOLVES_PER_PARTICLE if trace.extend is None else 1
    budget_ess = limits.max_quick_solves * reached_ess / (step_count * solves_per_step)
    required_ess = (coverage.kurtosis - 1) / (2 * limits.target_sd_error) ** 2
    within_budget_mask = required_ess <= (
        min(limits.max_quick_ess, budget_ess) if is_cheap else limits.max_slow_ess
    )
    imprecise_mask = trace.tails.draws_error > policy.convergence.max_sd_error
    required_ess = required_ess[within_budget_mask & imprecise_mask]
    return int(max(required_ess.max(), ESS_GROWTH * reached_ess)) if required_ess.size else 0


def count_particles(
    dim: int, is_multimodal: bool = False, attempt: int = 0, is_cheap: bool = True
) -> int:
    """Return the number of particles for `dim` unknowns. It doubles with each `attempt`."""
    count = max(MIN_PARTICLES, PARTICLES_PER_UNKNOWN * dim) * 2**attempt
    if is_multimodal and dim <= MAX_DENSELY_COVERED_DIM:
        return max(count, CHEAP_MULTIMODAL_PARTICLES if is_cheap else SLOW_MULTIMODAL_PARTICLES)
    return count


def _temper_from_prior(
    posterior: Posterior, count: int, rng: np.random.Generator
) -> Population | None:
    """Return `count` tempered particles; None if the model fails on nearly all of the prior."""
    with suppress(InferenceFailure):
        return run_tempering(
            posterior, Mixture.build_standard_normal(posterior.dim), count, rng, SURVEY
        )
    return None


def _build_surveys(
    posterior: Posterior,
    trace: Trace,
    region: SampledRegion,
    modes: Modes,
    population: Population | None,
    limits: SecondMethodPolicy,
    rng: np.random.Generator,
) -> tuple[list[WeightedPoints], Mixture]:
    """Return sets of weighted points from the tempered `population`, and mixtures that cover them.

    Wide draws around the sampled region and the minor modes sharpen the estimates of the tails.
    Particles from the prior that miss the region say nothing of the tails next to it. Another set
    then comes from the reheated draws, scaled to the region's evidence.
    """
    proposal = Mixture.from_mixtures(
        (
            0.7,
            region.fit.with_heavy_tails(
                TAIL_DEGREES_OF_FREEDOM, scale=1 + 1 / np.sqrt(posterior.dim), evenness=0.5
            ),
        ),
        (0.3, modes.proposal.with_heavy_tails(2 * TAIL_DEGREES_OF_FREEDOM, evenness=0.9)),
    )
    count = len(population.z) if population else count_particles(posterior.dim)
    z = proposal.sample(count + TAIL_DRAWS_PER_MODE * len(modes.laplace), rng)
    wide = ProposalDraws(z, posterior.compute_misfit(z), proposal)
    surveys, stages, evidence_gap = [wide.to_weighted_points()], [], np.inf
    if population:
        points, stages = population.combine_stages(), population.stages
        evidence_gap = abs(region.compare_evidence(points))
        misses_region = evidence_gap > limits.max_evidence_gap
        surveys = [*surveys, points] if misses_region else [population.combine_stages(wide)]
    if not modes.is_complete and evidence_gap > limits.max_incomplete_evidence_gap:
        raise InferenceFailure(format_incomplete_search(modes))
    if evidence_gap > limits.max_evidence_gap:
        draws = trace.draws.z.reshape(-1, posterior.dim)
        count = min(count, 2 * count_particles(posterior.dim))
        population = run_reheating(posterior, rng.choice(draws, count), region.fit, rng)
        points, stages = population.combine_stages(), stages + population.stages
        log_weights = points.log_weights - region.compare_evidence(points)
        surveys.append(points._replace(log_weights=log_weights))
    return surveys, Mixture.from_mixtures(*((1.0, stage.fit) for stage in stages), (1.0, proposal))


def format_incomplete_search(modes: Modes) -> str:
    """Return the reason to distrust draws that rest on a search which kept finding `modes`."""
    return (
        f"the search found {len(modes.significant)} separate peaks and was still finding more. If "
        "parameters can be exchanged, give them priors that do not overlap"
    )


def estimate_tails(trace: Trace, region: SampledRegion, coverage: Coverage) -> Tails:
    """Return the standard deviations with the tails of `coverage`, and the draws' errors."""
    assert trace.diagnostics is not None
    expected_error = np.sqrt(np.maximum(coverage.kurtosis - 1, 0) / trace.diagnostics.min_ess) / 2
    sd = region.values.std(axis=0) * coverage.sd_ratio
    return Tails(sd, np.maximum(expected_error, (coverage.sd_ratio - 1) / 2))


def _add_missing_regions(
    posterior: Posterior,
    modes: Modes,
    fits: Mixture,
    coverage: Coverage,
    rng: np.random.Generator,
) -> Modes:
    """Return `modes` with the minima and the mixture components that cover the missing points."""
    if not coverage.is_significant:
        return modes
    missing = coverage.select_missing_points(REGION_POINTS, rng)
    index, counts = np.unique(
        fits.compute_log_terms(fits.standardise_points(missing)).argmax(axis=0), return_counts=True
    )
    region = Mixture(fits.means[index], fits.factors[index], np.log(counts))
    starts = np.unique(missing[:: REGION_POINTS // DESCENT_COUNT], axis=0)
    return extend_modes(posterior, modes, starts)._replace(regions=(*modes.regions, region))
