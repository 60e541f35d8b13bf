"""The normal distribution whose truncation has a given mean and standard deviation."""

import numpy as np

from retrodict.numerics.arrays import Floats

# Lengths are in the given standard deviations.
MAX_ITERATIONS, TOLERANCE, MAX_STEP = 50, 1e-5, 1.0
NODE_COUNT, MAX_DISTANCE = 48, 10.0
MIN_PRECISION = 0.02  # the truncation of a wider normal is nearly uniform or exponential
MIN_DISTANCE = 1.15  # from the mean to a bound; that of an exponential distribution is 1


def fit_truncated_normal(
    means: Floats, deviations: Floats, lows: Floats, highs: Floats
) -> tuple[Floats, Floats]:
    """Return the means and sds of normals whose truncations have `means` and `deviations`.

    All arrays are vectors. If no truncated normal is that wide, the mean moves away from the bound.
    Newton's method finds the density exp(slope u − precision u² / 2) of the standardised value u.
    """
    margins = np.minimum(MIN_DISTANCE * deviations, highs / 2 - lows / 2)
    means = means.clip(lows + margins, highs - margins)
    limits = np.clip((np.array([lows, highs]) - means) / deviations, -MAX_DISTANCE, MAX_DISTANCE)
    nodes, node_weights = np.polynomial.legendre.leggauss(NODE_COUNT)
    slopes, precisions, active = np.zeros(len(means)), np.ones(len(means)), np.arange(len(means))
    for _ in range(MAX_ITERATIONS):
        low, high = limits[:, active, None]
        slope, precision, u = (
            slopes[active],
            precisions[active],
            low + (high - low) * (nodes + 1) / 2,
        )
        terms, moments = (
            node_weights * np.exp(u * (slope[:, None] - precision[:, None] / 2 * u)),
            [],
        )
        for _ in range(5):
            moments.append(terms.sum(axis=1))
            terms *= u
        first, second, third, fourth = moments[1:] / moments[0]
        variance, cross = second - first**2, third - first * second  # of u, and of u with u²
        residual_variance = fourth - second**2 - cross**2 / variance
        step = -2 * (1 - second + cross * first / variance) / residual_variance
        precisions[active] = np.maximum(precision + step.clip(-MAX_STEP, MAX_STEP), MIN_PRECISION)
        step = precisions[active] - precision
        slope_step = ((cross * step / 2 - first) / variance).clip(-MAX_STEP, MAX_STEP)
        slopes[active] = slope + slope_step
        if not len(active := active[abs(step) + abs(slopes[active] - slope) > TOLERANCE]):
            break
    return means + deviations * slopes / precisions, deviations / np.sqrt(precisions)
