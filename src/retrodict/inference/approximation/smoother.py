"""The ensemble smoother with multiple data assimilation (Emerick and Reynolds 2013), localised."""

from copy import copy

import numpy as np

from retrodict.inference.approximation.base import Estimate
from retrodict.inference.approximation.components import Components, fit_gaussian_site
from retrodict.inference.approximation.emulation import count_reference_draws, fit_without_history
from retrodict.inference.approximation.ensembles import Ensemble, sample_ensemble
from retrodict.inference.approximation.runs import MIN_SUCCESSES, BatchRunner, create_generator
from retrodict.inference.context import InversionContext
from retrodict.numerics.arrays import Floats
from retrodict.reduction.regression.features import (
    find_leading_modes,
    multiply_rows,
    sample_rows,
    split_axis,
)

METHOD_NAME = "ensemble"
POWERS = np.array([1, 2, 4, 8]) / 15  # of the likelihood, in each update
UNFINISHED_OBSTACLE = "the smoother has not assimilated all the data"
SIGNIFICANT_SCORE = 2.5  # in standard errors: a covariance of this size is halved by the taper


class EnsembleSmoother:
    """An `ApproximationMethod` that runs one ensemble from the prior, and after each update."""

    may_be_accurate = False

    def __init__(self, context: InversionContext, budget: int) -> None:
        self._context, self._member_count = context, budget // (len(POWERS) + 1)
        self._runner = BatchRunner(context, f"{METHOD_NAME} {self._member_count}", budget)
        root = self._runner.runs.root
        self._runs = copy(self._runner.runs)  # up to the last usable batch
        # A field's covariance with the data is spread thinly over z, but not over its modes.
        modes = find_leading_modes(lambda z: root.apply_transposed(root.apply_root(z)), root.dim)
        self._modes = modes.take_above(2.0).vectors

    def _design_points(self, rng: np.random.Generator) -> Floats:
        """Return the members of the next batch, shape (count, dim)."""
        runs, count = self._runs, self._member_count
        if not runs.batches:
            return sample_rows(count, runs.root.dim, rng)
        members, power = runs.batches[-1], POWERS[len(runs.batches) - 1]
        z = runs.z[members]
        values = np.sqrt(power) * self._whiten_residuals(runs.residuals[members], rng)
        deviations = (values - values.mean(axis=0)) / np.sqrt(len(z) - 1)
        perturbations = rng.standard_normal(values.shape)
        innovations = values + perturbations - perturbations.mean(axis=0)
        gram = np.eye(values.shape[1]) + deviations.T @ deviations
        z -= multiply_rows(
            np.linalg.solve(gram, innovations.T).T, self._localise_covariances(z, deviations)
        )
        # New combinations of the members replace those that failed.
        mixing = rng.standard_normal((count - len(z), len(z))) / np.sqrt(len(z) - 1)
        mixing += 1 / len(z) - mixing.mean(axis=1, keepdims=True)
        return np.vstack([z, multiply_rows(mixing, z).astype(z.dtype)])

    def _whiten_residuals(self, residuals: Floats, rng: np.random.Generator) -> Floats:
        """Return the members' `residuals` as components with unit normal noise."""
        components = Components.from_runs(
            residuals, np.arange(len(residuals)), self._context.prior.dim
        )
        values = residuals @ components.basis.T
        moments = values.mean(axis=0), np.atleast_2d(np.cov(values, rowvar=False))
        site = fit_gaussian_site(self._context.full, components, *moments, values, rng)
        return site.whiten_values(values)

    def _localise_covariances(self, z: Floats, deviations: Floats) -> Floats:
        """Return the tapered covariances (values, dim) of `z` with the values' `deviations`.

        A covariance is tapered by its own significance. Where that would remove most of a value's
        true covariance, because it is spread over many unknowns, the taper is relaxed.
        """
        count, variances = len(z), np.square(deviations).sum(axis=0)[:, None] + 1e-300
        covariances = multiply_rows(deviations.T, z) / np.sqrt(count - 1)
        modal = covariances @ self._modes.T
        covariances -= modal @ self._modes
        entries = np.hstack([modal, covariances])
        spreads = [multiply_rows(self._modes, z.T).var(axis=1)]
        spreads += [z[:, columns].var(axis=0) for columns in split_axis(z.shape[1], count)]
        scores = count * np.square(entries) / variances / (np.concatenate(spreads) + 1e-300)
        tapers = 1 - 1 / (1 + (scores / SIGNIFICANT_SCORE**2) ** 2)
        retained = (tapers * (scores - SIGNIFICANT_SCORE**2).clip(0)).sum(axis=1) / count
        tapers += (1 - tapers) * (1 - retained.clip(max=1))[:, None] ** 2
        modal, covariances = np.split(tapers * entries, [len(self._modes)], axis=1)
        return covariances + (modal - covariances @ self._modes.T) @ self._modes

    def advance_batch(self) -> bool:
        runner, runs = self._runner, self._runner.runs
        is_whole = runner.run_batch(self._design_points)
        if len(runs.batches) == 1:
            runner.require_usable_runs()
        if len(runs.batches[-1]) < MIN_SUCCESSES:
            return False
        self._runs = copy(runs)
        return is_whole and len(runs.batches) <= len(POWERS)

    def build_estimate(self) -> Estimate | None:
        runs, context = self._runs, self._context
        if not runs.batches:
            return None
        rng = create_generator(context.seed, len(runs.batches), "answer")
        emulated = fit_without_history(context, runs, rng)
        reference = sample_ensemble(emulated, runs, count_reference_draws(runs.root.dim), rng)
        regressed_count = 0.0
        for members, power in zip(runs.batches[:-1], POWERS, strict=False):
            values = self._whiten_residuals(runs.residuals[members], rng)
            variances = power * np.linalg.eigvalsh(np.atleast_2d(np.cov(values, rowvar=False)))
            regressed_count += (variances / (1 + variances)).sum()
        ensemble = Ensemble.from_runs(runs, runs.batches[-1])._replace(
            regressed_count=regressed_count
        )
        obstacle = "" if len(runs.batches) > len(POWERS) else UNFINISHED_OBSTACLE
        return Estimate(
            METHOD_NAME, runs, ensemble, emulated, reference, is_regressed=False, obstacle=obstacle
        )
