"""Runs of a slow model across the prior, and tempering on the emulator that they give.

The model runs wherever the emulator's error could hide mass that the draws lack, until no
such region is left (history matching; Craig et al. 1997).
"""

from copy import copy
from typing import Self

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.inference.context import InversionContext
from retrodict.inference.second_method.tempering import count_particles
from retrodict.inference.step_timer import CubicStepTimer
from retrodict.inference.surrogates.maximin import MaximinDesign
from retrodict.numerics.arrays import Floats
from retrodict.numerics.points import select_farthest_points
from retrodict.probability.mixture import Mixture
from retrodict.reduction.prior_emulator import EmulatedDensity, PriorEmulator
from retrodict.sampling.coverage import SampledRegion, WeightedPoints, measure_coverage
from retrodict.sampling.particles import Temperable
from retrodict.sampling.smc import SURVEY, run_tempering

INITIAL_RUNS_PER_UNKNOWN = 6
MAX_CACHED_RUNS = 400  # from the earlier stages, that the emulator uses
GROWTH_FRACTION = 0.5  # new runs in each round, relative to the survey's own runs
MIN_GROWTH_FRACTION = 0.06  # the same, relative to all runs
RESOLVED_MISFIT = 1.0  # the change of the misfit that the emulator's error may allow
MIN_UNRESOLVED_MASS = 1e-3  # that is worth more runs, however far from the draws it may lie
NEAR_DISTANCE = 4.0  # in sd beyond a typical draw: the check of the approximation covers this
FIT_SECONDS = 2e-10  # times the cube of the runs, on one core


class PriorSurvey:
    """The full model's runs across the prior, which serve every attempt of one inversion."""

    def __init__(self, context: InversionContext) -> None:
        self._context, self._z = context, np.empty((0, context.prior.dim))
        self._outputs = np.empty((0, context.problem.schema.data.size))
        self._emulator: PriorEmulator | None = None
        self._timer = CubicStepTimer(FIT_SECONDS)

    def with_context(self, context: InversionContext) -> Self:
        """Return the same runs for `context`, whose residuals may have another unit."""
        survey = copy(self)
        survey._context = context
        return survey

    def run_model(self, z: Floats) -> Floats:
        """Add the runs at the rows of `z`, and return their misfits."""
        full = self._context.full
        outputs = full.evaluator.compute_outputs(full.prior.transform_latent(z))
        self._z, self._outputs = np.vstack([self._z, z]), np.vstack([self._outputs, outputs])
        return full.compute_residual_misfit(full.whiten_outputs(outputs))

    def resolve_emulator(self, region: SampledRegion, particle_count: int, max_runs: int) -> bool:
        """Add runs until the emulator's error can hide no mass outside `region`.

        Returns False if `max_runs` are too few. The usual number of particles selects the runs,
        and `particle_count` confirm that none is needed.
        """
        context, flat = self._context, self._context.prior.to_flat
        limits = context.policy.second_method
        if self._emulator is None:
            pool = MaximinDesign(context.prior, context.streams.second_method).pool
            count = INITIAL_RUNS_PER_UNKNOWN * context.prior.dim
            self.run_model(
                pool[select_farthest_points(flat(pool), count, flat(self._collect_runs()[0]))]
            )
        while True:
            z, residuals = self._collect_runs()
            with self._timer.time_step(context, len(z)):
                emulator = PriorEmulator(context.problem, z, residuals, self._emulator)
            self._emulator = emulator
            optimistic, expected = (self.build_density(region, flag) for flag in (True, False))
            for count in sorted({count_particles(context.prior.dim), particle_count}):
                points = temper_far_points(optimistic, region, count, context.streams.second_method)
                points = points.select_points(
                    expected.compute_misfit(points.z) > points.misfit + RESOLVED_MISFIT
                )
                coverage = measure_coverage(region, points, limits, MIN_UNRESOLVED_MASS)
                if coverage.is_significant:
                    break
            else:
                return True
            count = max(
                context.prior.dim + 1,
                int(GROWTH_FRACTION * len(self._z)),
                int(MIN_GROWTH_FRACTION * len(z)),
            )
            pool = coverage.select_missing_points(8 * count, context.streams.second_method)
            index = select_farthest_points(
                flat(pool) * emulator.spline.scales, count, emulator.spline.sites
            )
            if len(self._z) >= max_runs or not index.size:
                return False
            self.run_model(pool[index])

    def build_density(self, region: SampledRegion, is_optimistic: bool = False) -> EmulatedDensity:
        """Return the posterior under the latest emulator."""
        assert self._emulator is not None
        return EmulatedDensity(
            self._emulator, self._context.full.truncate_tails(region.fit.means), is_optimistic
        )

    def get_misfits(self) -> tuple[Floats, Floats]:
        """Return z and the misfit of the survey's own runs."""
        return self._z, self._context.full.compute_residual_misfit(
            self._context.full.whiten_outputs(self._outputs)
        )

    def _collect_runs(self) -> tuple[Floats, Floats]:
        """Return z and the residuals of the survey's runs, and of the cached earlier ones."""
        context = self._context
        surveyed = {row.tobytes() for row in context.prior.transform_latent(self._z)}
        solves = [
            solve
            for solve in context.full.evaluator.cached_solves
            if solve.x.tobytes() not in surveyed
        ]
        x = np.reshape([solve.x for solve in solves], (-1, context.prior.dim))
        z = np.clip(context.prior.invert_transform(x), -40, 40)
        outputs = np.reshape([solve.y for solve in solves], (-1, self._outputs.shape[1]))
        if len(z) > MAX_CACHED_RUNS:
            # The optimistic misfit is bounded by that of the best run, so that run must be kept.
            misfit = context.full.compute_residual_misfit(context.full.whiten_outputs(outputs))
            flat, best = context.prior.to_flat(z), np.nan_to_num(misfit, nan=np.inf).argmin()
            index = np.r_[best, select_farthest_points(flat, MAX_CACHED_RUNS - 1, flat[[best]])]
        else:
            index = select_farthest_points(context.prior.to_flat(z), MAX_CACHED_RUNS, z[:0])
        z, outputs = np.vstack([z[index], self._z]), np.vstack([outputs[index], self._outputs])
        return z, context.full.whiten_outputs(outputs)


def temper_far_points(
    posterior: Temperable, region: SampledRegion, count: int, rng: np.random.Generator
) -> WeightedPoints:
    """Return those of `count` tempered particles, at all stages, that are far from `region`."""
    dim = posterior.prior.dim
    try:
        points = run_tempering(
            posterior, Mixture.build_standard_normal(dim), count, rng, SURVEY
        ).combine_stages()
    except InferenceFailure:  # the model fails on nearly all of the prior
        return WeightedPoints(np.empty((0, dim)), np.empty(0), np.empty(0))
    distance = np.linalg.norm(region.fit.standardise_points(points.z), axis=1).min(axis=0)
    return points.select_points(distance > np.sqrt(dim) + NEAR_DISTANCE)
