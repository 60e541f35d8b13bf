"""A wider search for points with a finite misfit, after all the usual starts have failed."""

import time

import numpy as np

from retrodict.evaluation.forward_model import NOT_FINITE
from retrodict.inference.context import InversionContext
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.trust_region import find_minima
from retrodict.probability.noise import GaussianNoise

BATCH_SIZE, MAX_POINTS, TARGET_COUNT = 64, 2048, 4
MAX_SEARCH_SECONDS = 5.0  # so that a slow model that is broken is reported early
FIT_START_COUNT, MAX_REWEIGHTINGS, MIN_WEIGHT = 8, 30, 1e-6


def find_feasible_starts(context: InversionContext) -> Floats:
    """Return up to `TARGET_COUNT` points with a finite misfit, as rows of z.

    A model that raises is more likely broken than undefined on most of the prior, and is skipped.
    """
    if len(starts := _fit_into_support(context)):
        return starts
    failures = [failure.failure for failure in context.counter.failures]
    if not all(failure == NOT_FINITE or failure.is_no_data for failure in failures):
        return context.start_points[:0]
    rng, starts = np.random.default_rng([context.seed, 4]), context.start_points[:0]
    deadline = time.perf_counter() + MAX_SEARCH_SECONDS
    for batch_size in [2] + [BATCH_SIZE] * (MAX_POINTS // BATCH_SIZE):
        start_time, z = time.perf_counter(), rng.standard_normal((batch_size, context.prior.dim))
        starts = np.vstack([starts, z[np.isfinite(context.full.compute_misfit(z))]])
        next_seconds = (time.perf_counter() - start_time) * BATCH_SIZE / batch_size
        if len(starts) >= TARGET_COUNT or time.perf_counter() + next_seconds > deadline:
            break
    return starts[:TARGET_COUNT]


def _fit_into_support(context: InversionContext) -> Floats:
    """Return a point in the support of a likelihood that has bounds, as 0 or 1 rows of z.

    Least squares are reweighted towards the smallest maximum error (Lawson's algorithm), since a
    narrow support, as of uniform errors, may hold no prior draw.
    """
    full, likelihood, dim = context.full, context.full.likelihood, context.prior.dim
    z: Floats = np.random.default_rng([context.seed, 5]).standard_normal((FIT_START_COUNT, dim))
    if likelihood.spherical or dim > context.policy.planning.max_dense_search_dim:
        return z[:0]
    weights = np.maximum(likelihood.observed_mask, MIN_WEIGHT)
    for _ in range(MAX_REWEIGHTINGS):
        noise = GaussianNoise(sd=likelihood.scales / np.sqrt(weights))
        relaxed = full.with_likelihood(noise.build_likelihood(likelihood.data))
        if not (optima := find_minima(relaxed, z)):
            break
        if np.isfinite(full.compute_misfit(z := optima[0].z[None])).all():
            return z
        squares = relaxed.compute_residuals(z)[0] ** 2 * likelihood.observed_mask
        weights = np.maximum(squares / (squares.mean() or 1), MIN_WEIGHT)
    return z[:0]
