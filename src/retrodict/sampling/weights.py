"""Importance weights: their effective number, tempering and resampling."""

import numpy as np

from retrodict.numerics.arrays import Floats, Ints
from retrodict.sampling.diagnostics import Diagnostics, compute_diagnostics

LOG_EXPONENT_RANGE = 700
BISECTION_ITERATIONS = 18


def normalise_weights(log_weights: Floats) -> Floats:
    """Return exp(`log_weights`), scaled to sum to 1."""
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def compute_kish_ess(log_weights: Floats) -> float:
    """Return Kish's effective sample size of `log_weights`; 0 if none is finite."""
    if not np.isfinite(log_weights).any():
        return 0.0
    return float(1 / np.sum(normalise_weights(log_weights) ** 2))


def compute_max_pareto_k(count: int) -> float:
    """Return the Pareto k from which `count` weights are unreliable (Vehtari et al. 2024)."""
    return float(min(1 - 1 / np.log10(count), 0.7))


def compute_resampled_diagnostics(x: Floats, weight_ess: float) -> Diagnostics:
    """Return the diagnostics of `x` (chains, draws, dim), with the ESS capped at `weight_ess`."""
    bulk, tail, rhat = compute_diagnostics(x)
    return Diagnostics(np.minimum(bulk, weight_ess), np.minimum(tail, weight_ess), rhat)


def find_tempering_exponent(
    log_weights: Floats, target_ess: float, max_exponent: float = 1.0
) -> float:
    """Return the largest exponent for which the tempered weights have ESS >= `target_ess`.

    The tempered weights are `exp(exponent * log_weights)`, with `exponent <= max_exponent`.
    Non-finite entries of `log_weights` are ignored. The search is bisection on log(exponent).
    """
    log_weights = log_weights[np.isfinite(log_weights)]
    if compute_kish_ess(max_exponent * log_weights) >= target_ess:
        return max_exponent
    log_lower, log_upper = np.log(max_exponent) - LOG_EXPONENT_RANGE, np.log(max_exponent)
    for _ in range(BISECTION_ITERATIONS):
        log_midpoint = (log_lower + log_upper) / 2
        meets_target = compute_kish_ess(np.exp(log_midpoint) * log_weights) >= target_ess
        log_lower, log_upper = (
            (log_midpoint, log_upper) if meets_target else (log_lower, log_midpoint)
        )
    return float(np.exp(log_lower))


def resample_indices(log_weights: Floats, count: int, rng: np.random.Generator) -> Ints:
    """Return `count` sorted indices by systematic resampling, so duplicates are adjacent."""
    cumulative = np.cumsum(normalise_weights(log_weights))
    return np.searchsorted(
        cumulative, (rng.uniform() + np.arange(count)) / count * cumulative[-1], "right"
    )
