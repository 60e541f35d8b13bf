"""Assertions on draws, whose tolerance is the Monte Carlo error."""

import numpy as np
from arviz_stats.base import array_stats

# The suite makes some 700 comparisons. At 4.5 standard errors, one run in 200 would fail by chance.
MAX_STANDARD_ERRORS = 4.5


def assert_mean(draws, exact, slack=0.0, sd=None):
    """Assert that the mean of `draws` (chain, draw) is `exact`, within Monte Carlo error.

    `slack` is an additional tolerance in standard deviations. Pass the exact `sd` of a heavy-tailed
    quantity, because a sample that misses the tail underestimates it.
    """
    draws = np.asarray(draws, float)
    scale = sd or draws.std()
    scaled = (draws - exact) / scale
    error = array_stats.ess(scaled, method="mean") ** -0.5
    assert error < 0.12, "too few effective draws for the comparison to mean anything"
    assert abs(scaled.mean()) < MAX_STANDARD_ERRORS * error + slack, (
        draws.mean(),
        exact,
        error * scale,
    )


def assert_moments(draws, mean, variance, slack=0.0, kurtosis=None):
    standardised = (np.asarray(draws) - mean) / np.sqrt(variance)
    assert_mean(standardised, 0, slack)
    assert_mean(standardised**2, 1, slack, kurtosis and np.sqrt(kurtosis - 1))


def assert_quantiles(draws, quantiles, slack=0.0):
    """Assert that `draws` match `quantiles`, a map from probability to exact quantile."""
    for probability, value in quantiles.items():
        assert_mean(
            np.asarray(draws) < value, probability, slack, np.sqrt(probability * (1 - probability))
        )


def assert_marginals(result, marginals, slack=0.0):
    """Assert the mean, variance, and 10% and 90% quantiles of each scalar in `marginals`."""
    for name, (axis, weights) in marginals.items():
        draws, mean = result.posterior[name].values, weights @ axis
        variance = weights @ (axis - mean) ** 2
        assert_moments(draws, mean, variance, slack, weights @ (axis - mean) ** 4 / variance**2)
        cdf, step = np.cumsum(weights), axis[1] - axis[0]
        quantile_indices = np.searchsorted(cdf, [0.1, 0.9])
        assert_quantiles(draws, {cdf[i]: axis[i] + step / 2 for i in quantile_indices}, slack)


def assert_gaussian(draws, mean, covariance, slack=0.0):
    """Assert the moments of four linear functionals of `draws` (chain, draw, value).

    They are two values, the sum, and the direction of smallest posterior variance.
    """
    draws, size = np.asarray(draws), len(mean)
    contrast = np.linalg.eigh(covariance)[1][:, 0]
    for weights in [*np.eye(size)[[size // 5, -1]], np.ones(size), contrast]:
        assert_moments(draws @ weights, mean @ weights, weights @ covariance @ weights, slack)
