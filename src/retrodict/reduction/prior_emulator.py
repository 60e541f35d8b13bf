"""An emulator of a model's outputs over the whole prior, which can rule regions out."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Flags, Floats
from retrodict.numerics.points import compute_distances
from retrodict.numerics.spline import Spline, tune_scales
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.problem import Problem

ERROR_MULTIPLE = 2.5  # of the estimated error, by which a prediction may be nearer to the best fit
MAX_LATENT = 9.0
FAILURE_DISTANCE_RATIO = 0.6  # to the nearest failed run over the nearest successful one


class PriorEmulator:
    """Interpolates the change of the whitened residuals from those of the best run.

    The change's norm is compressed by asinh, so that a few huge outputs do not spoil the fit.
    """

    def __init__(
        self, problem: Problem, z: Floats, residuals: Floats, previous: Self | None = None
    ) -> None:
        """Fit the `residuals` (count, data) of the runs at `z`; NaN marks a failed run."""
        self.problem, success_mask = problem, np.isfinite(np.square(residuals).sum(axis=1))
        flat = problem.joint.to_flat(np.clip(z, -MAX_LATENT, MAX_LATENT))
        self._successes, self._failures = flat[success_mask], flat[~success_mask]
        residuals = residuals[success_mask]
        best_index = problem.likelihood.compute_residual_misfit(residuals).argmin()
        self._best_residuals = residuals[best_index]
        changes = residuals - self._best_residuals
        norms = np.maximum(np.linalg.norm(changes, axis=1, keepdims=True), 1e-300)
        self._compression_scale = max(float(np.quantile(norms, 0.8)), 1e-100)
        changes *= self._compression_scale * np.arcsinh(norms / self._compression_scale) / norms
        self._axes = np.linalg.qr(changes.T)[0].T
        values = changes @ self._axes.T
        scales = previous.spline.scales if previous else np.ones(z.shape[1])
        self.spline: Spline = Spline.fit(
            self._successes, values, tune_scales(self._successes, values, scales)
        )

    def predict_residuals(self, z: Floats, is_optimistic: bool) -> tuple[Floats, Floats]:
        """Return the residuals at the rows of `z`, NaN among failed runs, and their errors' norms.

        With `is_optimistic` they move towards the best run's by as much as their error allows.
        Without it the errors are not estimated, and are zero.
        """
        flat = self.problem.joint.to_flat(np.clip(z, -MAX_LATENT, MAX_LATENT))
        values, errors = self.spline.predict(flat, is_optimistic)
        norms = np.maximum(np.linalg.norm(values, axis=1), 1e-300)
        shrunk = np.maximum(norms - ERROR_MULTIPLE * errors, 0)
        expanded = self._compression_scale * np.sinh(
            np.minimum(shrunk / self._compression_scale, 50)
        )
        residuals = self._best_residuals + (values * (expanded / norms)[:, None]) @ self._axes
        residuals[self._predict_failures(flat)] = np.nan
        return residuals, errors

    def _predict_failures(self, flat: Floats) -> Flags:
        """Return a mask of the rows of `flat` that are much nearer to a failure than a success."""
        if not len(self._failures):
            return np.zeros(len(flat), bool)
        to_failure, to_success = (
            compute_distances(flat, sites).min(axis=1)
            for sites in (self._failures, self._successes)
        )
        return to_failure < FAILURE_DISTANCE_RATIO * to_success


@dataclass(frozen=True)
class EmulatedDensity:
    """The posterior under a `PriorEmulator`, with the interface that tempering needs."""

    emulator: PriorEmulator
    full: Posterior
    is_optimistic: bool = False

    @property
    def prior(self) -> JointPrior:
        """The prior of the full posterior."""
        return self.full.prior

    def compute_misfit(self, z: Floats) -> Floats:
        """Return the misfit at the rows of `z`, which is infinite where failure is predicted.

        With `is_optimistic` it is the lowest that the emulator's error allows, plus the logarithm
        of that error: points that fit within the noise fill only a fraction of an unresolved
        region, which falls as the error grows.
        """
        self.full.evaluator.counter.check_progress()
        is_valid = (np.abs(z) < self.full.max_abs_z).all(axis=1)
        misfit = np.full(len(z), np.inf)
        residuals, errors = self.emulator.predict_residuals(z[is_valid], self.is_optimistic)
        misfit[is_valid] = self.full.compute_residual_misfit(residuals) + np.log1p(errors**2) / 2
        return misfit
