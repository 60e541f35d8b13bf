"""Tempered sequential Monte Carlo (Del Moral et al. 2006), for any model and several modes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Floats
from retrodict.probability.mixture import Mixture, compute_logsumexp
from retrodict.sampling.amis import MAX_FITTED_POINTS, build_defensive_proposal
from retrodict.sampling.chains import Block
from retrodict.sampling.coverage import ProposalDraws, WeightedPoints
from retrodict.sampling.diagnostics import Diagnostics, estimate_pareto_k
from retrodict.sampling.driver import DrawSource, Goal, Trace, run_to_convergence
from retrodict.sampling.fitting import refit_mixture
from retrodict.sampling.particles import ParticleMoves, Particles, Temperable
from retrodict.sampling.weights import (
    compute_kish_ess,
    compute_max_pareto_k,
    compute_resampled_diagnostics,
    find_tempering_exponent,
    resample_indices,
)

RUN_COUNT = 4
MAX_STAGES = 500
REHEATED_POWER, REHEATING_SWEEPS_PER_UNKNOWN = 0.3, 8
MAX_ATTEMPTS = 4


class Schedule(NamedTuple):
    """Fractions of the particles, which set the number of stages and of moves."""

    ess_fraction: float  # after each increase of the likelihood's power
    unmoved_fraction: float  # after the moves of a stage
    final_unmoved_fraction: float
    max_sweeps: int  # of the moves in a stage, and one more for each unknown


# For sampling, the last moves replace nearly all the particles that the proposal was fitted to.
SAMPLING = Schedule(0.5, 0.25, 0.003, 25)
SURVEY = Schedule(0.3, 0.45, 0.3, 3)
REHEATING = Schedule(0.6, 0.25, 0.25, 3)


class Stage(NamedTuple):
    """The particles at one power of the likelihood."""

    power: float
    log_evidence: float  # of the likelihood at that power
    particles: Particles
    fit: Mixture


class Population(NamedTuple):
    """One finished run. Particles with a common ancestor are adjacent."""

    z: Floats
    misfit: Floats
    acceptance: float
    log_weights: Floats  # of the last stage
    stages: list[Stage]

    def combine_stages(self, extra: ProposalDraws | None = None) -> WeightedPoints:
        """Return the particles of all stages and any `extra` draws, as one importance sample.

        Each is weighted against the mixture of all the densities that they were drawn from.
        """
        samples = [stage.particles for stage in self.stages] + ([extra[:2]] if extra else [])
        z, misfit = map(np.concatenate, zip(*samples, strict=True))
        z, misfit = z[np.isfinite(misfit)], misfit[np.isfinite(misfit)]
        log_intensities = [
            np.log(len(self.z)) - s.power * misfit - s.log_evidence for s in self.stages
        ]
        log_intensities += [extra.compute_log_intensity(z)] if extra else []
        return WeightedPoints(z, misfit, -misfit - compute_logsumexp(np.array(log_intensities)))


def run_tempering(
    posterior: Temperable,
    laplace: Mixture,
    count: int,
    rng: np.random.Generator,
    schedule: Schedule = SAMPLING,
) -> Population:
    """Return a population of `count` particles, tempered from the prior to the posterior.

    Moves can jump to any mode in `laplace`, so a mode that resampling has lost is recovered with
    its correct weight.
    """
    z = posterior.prior.sample_sobol(count, rng)
    particles = Particles(z, posterior.compute_misfit(z))
    if np.isfinite(particles.misfit).sum() < 5:
        raise InferenceFailure("smc starts from the prior, where the model nearly always fails")
    initial_stage = Stage(0.0, 0.0, particles, Mixture.build_standard_normal(posterior.prior.dim))
    return _run_stages(posterior, laplace, initial_stage, rng, schedule)


def run_reheating(
    posterior: Temperable, z: Floats, fit: Mixture, rng: np.random.Generator
) -> Population:
    """Diffuse the posterior draws `z` at `REHEATED_POWER` by local moves, and temper them back.

    The particles enter thin tails that adjoin the draws. The evidence has an arbitrary factor.
    """
    moves = ParticleMoves(posterior, Particles(z, posterior.compute_misfit(z)), rng)
    moves.power = REHEATED_POWER
    for _ in range(REHEATING_SWEEPS_PER_UNKNOWN * posterior.prior.dim):
        moves.step_by_differences()
    fit = refit_mixture(fit, moves.particles.z, np.ones(len(z)))
    initial_stage = Stage(REHEATED_POWER, 0.0, moves.particles, fit)
    return _run_stages(
        posterior, Mixture.build_standard_normal(posterior.prior.dim), initial_stage, rng, REHEATING
    )


def _run_stages(
    posterior: Temperable,
    laplace: Mixture,
    initial_stage: Stage,
    rng: np.random.Generator,
    schedule: Schedule,
) -> Population:
    """Return the population at power 1, by reweighting, resampling and moving `initial_stage`."""
    moves = ParticleMoves(posterior, initial_stage.particles, rng)
    stages = [initial_stage]
    count = len(initial_stage.particles.z)
    for _ in range(MAX_STAGES):
        power, log_evidence, particles, fit = stages[-1]
        finite_count = np.isfinite(particles.misfit).sum()
        increment = find_tempering_exponent(
            -particles.misfit, schedule.ess_fraction * finite_count, max_exponent=1 - power
        )
        is_last, log_weights = increment == 1 - power, -increment * particles.misfit
        index = resample_indices(log_weights, count, rng)
        parents, copies = np.unique(index[:: -(-count // MAX_FITTED_POINTS)], return_counts=True)
        fit = refit_mixture(
            fit, particles.z[parents], copies * copies.sum() / np.sum(copies**2), split_rounds=1
        )
        moves.particles = Particles(particles.z[index], particles.misfit[index])
        moves.power = 1.0 if is_last else power + increment
        proposal = build_defensive_proposal(fit, laplace.with_power(moves.power), mode_weight=0.15)
        unmoved_fraction = schedule.final_unmoved_fraction if is_last else schedule.unmoved_fraction
        acceptance = moves.mutate_particles(
            fit, proposal, unmoved_fraction, schedule.max_sweeps + posterior.prior.dim
        )
        log_evidence += float(compute_logsumexp(log_weights) - np.log(count))
        stages.append(Stage(moves.power, log_evidence, moves.particles, fit))
        if is_last:
            return Population(*moves.particles, acceptance, log_weights, stages)
    raise InferenceFailure(f"smc did not reach the posterior in {MAX_STAGES} temperatures")


@dataclass
class _SmcSource(DrawSource):
    """Repeats all runs with `steps` particles each. The fields are those of `sample_smc`."""

    posterior: Posterior
    laplace: Mixture
    goal: Goal
    rng: np.random.Generator
    _attempt_count: int = 0
    _weight_ess: float = 0.0
    _pareto_k: float = np.inf

    def extend_trace(self, steps: int) -> Trace:
        runs = [
            run_tempering(self.posterior, self.laplace, steps, self.rng) for _ in range(RUN_COUNT)
        ]
        self._attempt_count += 1
        self._weight_ess = sum(compute_kish_ess(run.log_weights) for run in runs)
        self._pareto_k = max(estimate_pareto_k(run.log_weights) for run in runs)
        z, misfit = np.array([run.z for run in runs]), np.array([run.misfit for run in runs])
        acceptance = np.repeat([[run.acceptance] for run in runs], steps, axis=1)
        trace = Trace("smc", pareto_k=self._pareto_k)
        trace.append_block(Block(z, misfit, acceptance, 0 * acceptance))
        return trace

    def diagnose_trace(self, trace: Trace) -> Diagnostics:
        values = trace.get_monitored_values(self.posterior.prior)
        return compute_resampled_diagnostics(values, self._weight_ess)

    def is_reliable(self, trace: Trace) -> bool:
        return self._pareto_k < compute_max_pareto_k(trace.steps)

    def plan_extension(self, trace: Trace, diagnostics: Diagnostics) -> int:
        if self._attempt_count == MAX_ATTEMPTS:
            raise InferenceFailure(
                f"independent runs of smc disagree: with {trace.steps:,} particles each, R-hat is "
                f"{diagnostics.rhat.max():.3f}, Pareto k is {self._pareto_k:.2f}, and there are "
                f"{int(diagnostics.min_ess)} effective draws"
            )
        return int(trace.steps * np.clip(1.3 * self.goal.ess / max(diagnostics.min_ess, 1), 2, 4))


def sample_smc(
    posterior: Posterior, laplace: Mixture, goal: Goal, rng: np.random.Generator
) -> Trace:
    """Return a trace whose chains are independent SMC runs, with more particles until they agree.

    Moves can jump to any mode in `laplace`. The ESS that must meet `goal` is the smaller of the
    last weights' ESS and that from the variance between runs.
    """
    min_count = 300 + 40 * posterior.dim + 15 * len(laplace)
    particle_count = int(max(goal.ess / RUN_COUNT / SAMPLING.ess_fraction, min_count)) + 1
    return run_to_convergence(_SmcSource(posterior, laplace, goal, rng), particle_count, goal)
