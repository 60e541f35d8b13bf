"""Adaptive selection of the snapshots that make a reduced model accurate on the posterior."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtr

from retrodict.errors import BasisSizeExceeded
from retrodict.evaluation.posterior import Posterior
from retrodict.evaluation.wrappers.fallback import UnreliableSurrogate
from retrodict.inference.context import InversionContext
from retrodict.inference.dense_modes import find_full_modes, sample_full_rml, search_modes
from retrodict.inference.surrogates.maximin import MaximinDesign, compute_max_distance
from retrodict.inference.surrogates.model_surrogate import ModelSurrogate
from retrodict.inference.surrogates.snapshots import Collector, create_snapshot_collector
from retrodict.inference.validation import ValidationReport
from retrodict.numerics.arrays import Floats
from retrodict.numerics.points import select_farthest_points, whiten_points
from retrodict.optimisation.modes import Modes
from retrodict.optimisation.rml import sample_rml
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.reduction.options import ReductionOptions

PRIOR_RELATIVE_TOLERANCE = 0.03  # of the spread of the outputs over the prior
PRIOR_NOISE_TOLERANCE = 1.5  # or of the noise, where that is larger
# With snapshots on disk, the number is per point that a round adds.
CANDIDATE_COUNT, DISK_CANDIDATE_COUNT = 64, 8
MAX_PRIOR_ROUNDS = 6
MAX_MODE_ROUNDS = 6
# The log-likelihood error at the snapshots above which validation would likely fail.
MAX_TRAINING_ERROR = 0.03


def _is_accurate(predicted: Floats, actual: Floats, observed: Floats) -> bool:
    """Return whether the `predicted` residuals match the `actual` ones in every direction.

    The tolerance is relative to the noise, or to the spread of `observed` in that direction. With
    the overall spread, one dominant parameter would hide large errors in the others.
    """
    observed = observed[np.isfinite(observed[:, 0])]
    _, spreads, axes = np.linalg.svd(
        (observed - observed.mean(axis=0)) / np.sqrt(len(observed)), full_matrices=False
    )
    shrinkage = (1 - 1 / np.hypot(1, PRIOR_RELATIVE_TOLERANCE * spreads))[:, None] * axes

    def shrink_residuals(residuals: Floats) -> Floats:
        """Return `residuals`, scaled down along each axis by the error that it allows."""
        return residuals - residuals @ axes.T @ shrinkage

    return (
        compute_max_distance(shrink_residuals(predicted), shrink_residuals(actual))
        < PRIOR_NOISE_TOLERANCE
    )


class ProjectionBuilder:
    """Builds a reduced model from solves over the prior, at the modes, and around the posterior.

    Unless it `may_enlarge_basis`, a basis that needs more modes raises `BasisSizeExceeded`.
    """

    description, max_rounds, screening_error = "The reduced model", 4, np.inf

    def __init__(
        self,
        context: InversionContext,
        mask: str = ReductionOptions.mask,
        may_enlarge_basis: bool = True,
    ) -> None:
        self._context, self._mask, self._may_enlarge_basis = context, mask, may_enlarge_basis
        self.snapshots: Any = self._create_collector()
        self._cached_posterior: tuple[tuple[int, Any], Posterior] | None = None
        self._prior_error: float | None = None  # in units of the noise; infinite if too large
        self._is_local = False
        self._solved_points = np.empty((0, context.prior.dim))

    def _create_collector(self) -> Collector:
        """Return an empty collector of snapshots."""
        return create_snapshot_collector(self._context)

    @property
    def model(self) -> Any:
        """The reduced model of the current snapshots."""
        return self._get_posterior().evaluator.model

    def _get_posterior(self) -> Posterior:
        """Return the posterior under the reduced model, rebuilt if its inputs have changed."""
        cache_key = len(self.snapshots), self.snapshots.settings
        if self._cached_posterior is None or self._cached_posterior[0] != cache_key:
            self._context.recorder.start_stage("Building the reduced model")
            model = self.snapshots.build_trial_model(self._mask)
            self._cached_posterior = cache_key, self._context.build_surrogate_posterior(model)
        return replace(self._cached_posterior[1], is_local=self._is_local)

    def _build_without_fallback(self) -> Posterior:
        """Return the posterior under the reduced model, with no fallback on the full model."""
        return self._context.build_surrogate_posterior(self.model, use_fallback=False)

    def _add_snapshots(self, z: Floats) -> Floats:
        """Add snapshots at the rows of `z`, and return their residuals."""
        context = self._context
        context.recorder.start_stage("Solving for snapshots")
        self._solved_points = np.vstack([self._solved_points, z])
        return context.full.whiten_outputs(
            self.snapshots.add_snapshots(context.prior.transform_latent(z))
        )

    def _enlarge_basis(self) -> bool:
        """Return whether the basis can grow, or raise `BasisSizeExceeded`."""
        if not self._may_enlarge_basis:
            raise BasisSizeExceeded("it would need too many modes")
        return self.snapshots.enlarge_basis()

    def refine_surrogate(self, report: ValidationReport | None) -> ModelSurrogate | None:
        """Return a model that also has the snapshots of `report`, unless no model can pass."""
        if report is not None:
            if report.misses_model_failures:
                return None
            self.snapshots.add_validation_snapshots(report)
        self._repair_failures()
        return self.build_surrogate()

    def _repair_failures(self) -> None:
        """Add snapshots at some of the points where the reduced model had no solution."""
        if self._cached_posterior is not None and (
            fallback_points := self._cached_posterior[1].evaluator.fallback_points
        ):
            z = np.clip(self._context.prior.invert_transform(np.array(fallback_points)), -8, 8)
            self._add_snapshots(z[select_farthest_points(z, 8, self._solved_points)])
            self._cached_posterior = None

    def build_surrogate(self) -> ModelSurrogate:
        """Return a reduced model trained over the prior, at the modes and around the posterior."""
        if self._prior_error is None:
            self._prior_error = self._cover_prior()
        modes = self._find_modes()
        self._cover_posterior(modes)
        if not self._is_local:
            modes = search_modes(self._context, self._get_posterior(), previous_modes=modes)
        return ModelSurrogate(self._context, self._get_posterior(), modes)

    def _cover_prior(self) -> float:
        """Add snapshots across the prior, until the worst candidates are predicted accurately.

        Returns the last prediction error in units of the noise, or infinity if it stays too large.
        """
        context = self._context
        design = MaximinDesign(context.prior, context.streams.surrogate)
        count = min(context.prior.dim, 8)
        limits = context.policy.validation
        self.snapshots.require_capacity(2 + 7 * count, limits.draw_count + limits.wide_draw_count)
        observed = self._add_snapshots(np.vstack([design.select_points(1), context.start_points]))
        observed = np.vstack([observed, self._add_snapshots(design.select_points(2 * count))])
        candidates = design.select_points(
            DISK_CANDIDATE_COUNT * max(3, count)
            if context.full.evaluator.store
            else CANDIDATE_COUNT
        )
        for _ in range(MAX_PRIOR_ROUNDS):
            estimates = self.snapshots.estimate_errors(
                self.model, context.prior.transform_latent(candidates)
            )
            worst_indices = np.argsort(-np.nan_to_num(estimates, nan=np.inf))[: max(2, count)]
            z, candidates = candidates[worst_indices], np.delete(candidates, worst_indices, axis=0)
            predicted, training_residuals = np.split(
                self._build_without_fallback().compute_residuals(
                    np.vstack([z, self._solved_points])
                ),
                [len(z)],
            )
            # A failed reduced solve indicates a missing snapshot, not too few modes.
            if not (
                _is_accurate(
                    np.where(np.isnan(training_residuals), observed, training_residuals),
                    observed,
                    observed,
                )
                or self._enlarge_basis()
            ):
                break
            observed = np.vstack([observed, actual := self._add_snapshots(z)])
            if _is_accurate(predicted, actual, observed):
                # One snapshot repairs a region where every reduced solve falls back on the full
                # model.
                failed_points = design.pool[
                    np.isinf(self._build_without_fallback().compute_misfit(design.pool))
                ]
                if len(failed_points):
                    self._add_snapshots(
                        failed_points[
                            select_farthest_points(
                                ndtr(failed_points),
                                1 + len(failed_points) // 32,
                                ndtr(self._solved_points),
                            )
                        ]
                    )
                return compute_max_distance(predicted, actual)
            self.snapshots.tighten_tolerance()
        return np.inf

    def _find_modes(self) -> Modes:
        """Return the modes, after a full solve at each optimum that could be a true mode.

        If the reduced model is too inaccurate, the full model is searched, and the training
        restarts from snapshots at its modes.
        """
        context = self._context
        assert self._prior_error is not None
        modes = None
        for _ in range(MAX_MODE_ROUNDS if np.isfinite(self._prior_error) else 0):
            try:
                modes = search_modes(context, self._get_posterior(), previous_modes=modes)
            except UnreliableSurrogate:
                self._repair_failures()
                continue
            offset = min(modes.optima[0].energy, 0)  # a user's likelihood has no lower bound
            best_energy = modes.optima[0].energy - offset
            max_residual_norm = np.sqrt(2 * best_energy + 30) + 3 * self._prior_error
            unverified_points = [
                mode.z
                for mode in modes.optima
                if np.sqrt(2 * (mode.energy - offset)) < max_residual_norm
                and compute_half_square((self._solved_points - mode.z) @ mode.root.T).min() > 2
            ]
            if not unverified_points:
                return modes
            self._add_snapshots(np.array(unverified_points[:8]))
        modes, self._prior_error = find_full_modes(context), np.inf
        if not self._is_local:  # the prior's snapshots would dominate the basis
            self.snapshots = self._create_collector()
            self._cached_posterior = None
            self._solved_points, self._is_local = self._solved_points[:0], True
            self._add_snapshots(modes.laplace.means[:16])
        return modes

    def _cover_posterior(self, modes: Modes) -> None:
        """Add snapshots at the extremes of the posterior with half the likelihood's power."""
        context = self._context
        tempered = self._get_posterior().truncate_tails(modes.laplace.means).with_power(0.5)
        z = sample_rml(
            tempered,
            modes.laplace.with_power(0.5),
            32 + 4 * len(modes.significant),
            context.streams.surrogate,
        )
        z = np.vstack([z, sample_full_rml(context)]) if tempered.is_local else z
        energy = tempered.compute_energy(z)
        z = z[energy < np.quantile(energy, 0.25) + 4 + context.prior.dim]  # drop unconverged fits
        self.snapshots.prioritise_posterior()
        x = context.prior.transform_latent(z)
        solved_x = context.prior.transform_latent(self._solved_points)
        z = z[
            select_farthest_points(
                whiten_points(x, x), min(2 * context.prior.dim + 1, 24), whiten_points(solved_x, x)
            )
        ]
        errors = context.full.compute_residual_misfit(
            self._add_snapshots(z)
        ) - self._build_without_fallback().compute_misfit(z)
        if len(errors := errors[np.isfinite(errors)]) and errors.std() > MAX_TRAINING_ERROR:
            self._enlarge_basis()
