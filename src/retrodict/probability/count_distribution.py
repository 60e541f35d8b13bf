"""The negative binomial distribution of mean y and variance y + y²/k, and its Poisson limit.

Functions act on each entry and are traceable. A `dispersion` k of None selects the Poisson limit.
The log-probability is split as by Loader (2000), so that it is accurate for any count.
"""

import numpy as np

from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import get_backend
from retrodict.probability.standard_errors import LOG_ROOT_TWO_PI, MIN_POSITIVE

MIN_SERIES_ARGUMENT = 15.0  # of Stirling's series
MIN_RELATIVE_CHANGE = -1 + 2.0**-53  # keeps log1p finite
# In a tail probability, a dispersion of this many times the count is the Poisson limit.
MAX_DISPERSION_RATIO = 1e6


def _compute_stirling_error(x: Array) -> Array:
    """Return log Γ(`x`) minus Stirling's approximation of it."""
    xp, special, _ = get_backend(x)
    small, inverse = xp.minimum(x, MIN_SERIES_ARGUMENT), 1 / xp.maximum(x, MIN_SERIES_ARGUMENT)
    direct = special.gammaln(small) - (small - 0.5) * xp.log(small) + small - LOG_ROOT_TWO_PI
    square = inverse * inverse
    series = inverse * (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680)))
    return xp.where(x < MIN_SERIES_ARGUMENT, direct, series)


def compute_peak_log_mass(counts: Floats, dispersion: Array | None) -> Array:
    """Return the log-probability of `counts` if each equals its mean, where it is largest."""
    positive = np.maximum(counts, 1)
    log_mass = -LOG_ROOT_TWO_PI - np.log(positive) / 2 - _compute_stirling_error(positive)
    if dispersion is not None:
        log_mass = log_mass - get_backend(dispersion).xp.log1p(positive / dispersion) / 2
        log_mass += _compute_stirling_error(positive + dispersion)
        log_mass -= _compute_stirling_error(dispersion)
    return log_mass * (counts > 0)


def compute_half_deviance(counts: Floats, means: Array, dispersion: Array | None) -> Array:
    """Return how far the log-probability of `counts` at `means` ≥ 0 is below its peak."""
    xp, is_zero = get_backend(means).xp, counts == 0
    divisors = xp.where(is_zero, 1.0, means)
    if dispersion is None:
        ratios = divisors / np.maximum(counts, 1)
        return xp.where(is_zero, means, counts * (ratios - 1 - xp.log(ratios)))
    change = (means - counts) / (counts + dispersion)
    count_term = xp.log1p(xp.maximum(-change * dispersion / divisors, MIN_RELATIVE_CHANGE))
    return counts * count_term + dispersion * xp.log1p(xp.maximum(change, MIN_RELATIVE_CHANGE))


def compute_log_mass(counts: Floats, means: Array, dispersion: Array | None) -> Array:
    """Return the log-probability of `counts`."""
    deviance = compute_half_deviance(counts, means, dispersion)
    return compute_peak_log_mass(counts, dispersion) - deviance


def compute_variance_ratios(means: Array, dispersion: Array | None) -> Array:
    """Return the mean over the variance."""
    return (
        get_backend(means).xp.ones_like(means)
        if dispersion is None
        else dispersion / (dispersion + means)
    )


def compute_log_tail(limits: Floats, sides: Array, means: Array, dispersion: Array | None) -> Array:
    """Return the log-probability of a count below `limits` where `sides` is −1, else above them.

    Where that underflows, the nearest count has almost all of it, and stands in.
    """
    xp, special, _ = get_backend(means)
    is_below, means = sides < 0, xp.maximum(means, MIN_POSITIVE)
    order = np.where(is_below, limits, limits + 1)
    if dispersion is None:
        tail = xp.where(is_below, special.gammaincc(order, means), special.gammainc(order, means))
    else:
        k = xp.minimum(dispersion, MAX_DISPERSION_RATIO * order)
        fraction = xp.minimum(xp.where(is_below, k, means) / (k + means), -MIN_RELATIVE_CHANGE)
        tail = special.betainc(xp.where(is_below, k, order), xp.where(is_below, order, k), fraction)
    nearest = compute_log_mass(limits + sides, means, dispersion)
    return xp.where(tail > MIN_POSITIVE, xp.log(xp.maximum(tail, MIN_POSITIVE)), nearest)


def compute_tail_slopes(
    limits: Floats, sides: Array, means: Array, dispersion: Array | None
) -> Array:
    """Return the derivative of `compute_log_tail` with respect to `means`."""
    xp, last = get_backend(means).xp, np.where(sides < 0, limits - 1, limits)
    means = xp.maximum(means, MIN_POSITIVE)
    log_ratios = compute_log_mass(last, means, dispersion)
    log_ratios -= compute_log_tail(limits, sides, means, dispersion)
    factors = 1 if dispersion is None else (dispersion + last) / (dispersion + means)
    return sides * factors * xp.exp(log_ratios)
