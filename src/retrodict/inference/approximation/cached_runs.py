"""An approximate answer from the runs that `invert` has already made of a slow model."""

import numpy as np

from retrodict.evaluation.solve_cache import CachedSolve
from retrodict.inference.approximation.base import Estimate
from retrodict.inference.approximation.emulated_posterior import EmulatedPosterior
from retrodict.inference.approximation.emulation import (
    METHOD_NAME,
    count_draws,
    fit_without_history,
)
from retrodict.inference.approximation.ensembles import predict_at_points, sample_ensemble
from retrodict.inference.approximation.runs import RunSet, create_generator
from retrodict.inference.context import InversionContext
from retrodict.inference.summary.unfinished import build_unfinished_trace
from retrodict.numerics.arrays import Flags, Floats
from retrodict.probability.residual_likelihood import compute_half_square

MAX_RUNS = 1000  # the latest
MAX_ABS_Z = 8.0
# Runs that are closer in both are a finite difference: in z, and in units of the noise.
MIN_DISTANCE, MIN_RESIDUAL_DISTANCE = 0.02, 0.2
MAX_EXCESS_ENERGY = 10.0  # of a run in the posterior, and one more for each unknown
OBSTACLE = "its runs were made in a search for the posterior, and do not test it"


def estimate_from_cache(context: InversionContext) -> Estimate | None:
    """Return draws with regressed values, or None if the cache holds too few solves.

    The draws are those of the regression, unless few distinct runs lie in the posterior and it
    agrees with the run's latest estimate, such as a normal distribution at the best fit.
    """
    solves, dim = context.full.evaluator.cached_solves[-MAX_RUNS:], context.prior.dim
    if len(solves) < dim + 3:
        return None
    z = context.prior.invert_transform(np.array([solve.x for solve in solves]))
    residuals = context.full.whiten_outputs(np.array([solve.y for solve in solves]))
    energies = context.full.compute_residual_misfit(residuals) + compute_half_square(z)
    valid_mask = np.isfinite(energies) & (np.abs(z).max(axis=1) < MAX_ABS_Z)
    if valid_mask.sum() < dim + 3 or not np.ptp(residuals[valid_mask], axis=0).any():
        return None
    distinct_mask = valid_mask & _find_distinct_runs(z, residuals)
    plausible_mask = energies < energies[valid_mask].min() + MAX_EXCESS_ENERGY + dim
    rng = create_generator(context.seed, len(solves), "answer")
    trace = build_unfinished_trace(context, rng)
    is_covered = (distinct_mask & plausible_mask).sum() >= 4 * dim + 8
    indices = np.flatnonzero(distinct_mask if is_covered else valid_mask)
    indices = indices[np.argsort(-energies[indices], kind="stable")]
    runs = _collect_runs(context, z[indices], [solves[index] for index in indices])
    emulated, count = fit_without_history(context, runs, rng), count_draws(context)
    method, ensemble = METHOD_NAME, sample_ensemble(emulated, runs, count, rng)
    if not is_covered:
        points = trace.select_draws(count)
        # A search that has not converged leaves an estimate that the regression can improve on.
        excess = _compute_median_energy(emulated, points) - _compute_median_energy(
            emulated, ensemble.z
        )
        if trace.method != "prior" and excess < MAX_EXCESS_ENERGY:
            method, ensemble = trace.method, predict_at_points(emulated, runs, points)
    return Estimate(method, runs, ensemble, emulated, has_prior_batch=False, obstacle=OBSTACLE)


def _compute_median_energy(emulated: EmulatedPosterior, z: Floats) -> float:
    """Return the median negative log-density of the rows of `z` under `emulated`."""
    misfit = emulated.compute_gradients(emulated.project_points(z))[0]
    return float(np.median(misfit + compute_half_square(z)))


def _find_distinct_runs(z: Floats, residuals: Floats) -> Flags:
    """Return the mask of the rows that are no finite difference from an earlier one."""
    mask = np.ones(len(z), bool)
    with np.errstate(all="ignore"):
        for index in range(1, len(z)):
            near = np.flatnonzero(np.linalg.norm(z[:index] - z[index], axis=1) < MIN_DISTANCE)
            distances = np.linalg.norm(residuals[near] - residuals[index], axis=1)
            mask[index] = not (distances < MIN_RESIDUAL_DISTANCE).any()
    return mask


def _collect_runs(context: InversionContext, z: Floats, solves: list[CachedSolve]) -> RunSet:
    """Return the `solves` at the rows of `z` as three batches, in their order."""
    runs = RunSet(context.full, len(z))
    for indices in np.array_split(np.arange(len(z)), 3):
        batch = [solves[index] for index in indices]
        runs.add_batch(z[indices], np.array([s.y for s in batch]), [s.extras for s in batch])
    return runs
