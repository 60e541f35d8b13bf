"""Noise models, each with its log-density from SciPy and from quadrature over its unknowns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from custom_parts import PoissonCounts
from scipy import stats
from scipy.special import logsumexp

import retrodict as rd
from retrodict.probability.composite import CompositeLikelihood
from retrodict.probability.likelihood import NoiseModel

DATA, TIMES = np.array([30.0, 42.0, 25.0, 51.0]), np.array([0.0, 1.0, 1.5, 4.0])
OUTPUTS = DATA + np.array([[1.0, -2.0, 0.5, 3.0], [-4.0, 1.0, 2.0, -0.5]])
SDS, SIDES = np.array([1.0, 2.0, 3.0, 4.0]), np.array([0, -1, 0, 1])
GROUPS, GAPPED_DATA = np.array(["b", "a", "a", "b"]), np.array([30.0, np.nan, 25.0, 51.0])
QUANTILES = (np.arange(400) + 0.5) / 400
LEVEL_PRIOR, LEVELS = rd.LogUniform(1, 10), 10 ** QUANTILES[:, None, None]
PRESENT = ~np.isnan(GAPPED_DATA)


class Case(NamedTuple):
    """A noise model, and the log-density of `data` as a function of rows of outputs."""

    noise: NoiseModel
    compute_log_density: Callable
    data: np.ndarray = DATA


class TwoDataSets(NoiseModel):
    def build_likelihood(self, data):
        first, second = rd.GaussianNoise(sd=2), rd.GaussianNoise(sd=LEVEL_PRIOR)
        return CompositeLikelihood.from_data_sets(
            {"a": first.build_likelihood(data[:1]), "b": second.build_likelihood(data[1:])}
        )


def correlate_times(time):
    return np.exp(-np.abs(TIMES - TIMES[:, None]) / time)


def compute_normal(outputs, covariance, mask=slice(None)):
    """Return the multivariate normal log-density of the data at `mask`."""
    return stats.multivariate_normal(DATA[mask], covariance[mask][:, mask]).logpdf(outputs[:, mask])


def average_densities(log_densities):
    return logsumexp(list(log_densities), axis=0) - np.log(len(QUANTILES))


def integrate_groups(pointwise, groups=GROUPS, mask=True):
    """Return the log-density from `pointwise` (levels, rows, data), with a level for each group."""
    return sum(
        average_densities(pointwise[..., (groups == label) & mask].sum(-1)) for label in set(groups)
    )


def censor_data(distribution, data=DATA, sides=SIDES):
    """Return the log-density of each datum, or the log-probability of a value beyond it."""
    if is_discrete := hasattr(distribution, "logpmf"):
        exact = distribution.logpmf(data)
    else:
        exact = distribution.logpdf(data)
    below, above = distribution.logcdf(data - is_discrete), distribution.logsf(data)
    return np.where(sides == 0, exact, np.where(sides < 0, below, above))


def build_negative_binomial(means, dispersion):
    return stats.nbinom(dispersion, dispersion / (dispersion + means))


def compute_grouped_series(outputs):
    """Return the log-density for a level in each group, and one unknown correlation time."""

    def compute_group(time, mask):
        correlation, errors = correlate_times(time)[mask][:, mask], (outputs - DATA)[:, mask]
        squares = np.einsum("ri,ij,rj->r", errors, np.linalg.inv(correlation), errors)
        log_volume = np.linalg.slogdet(2 * np.pi * correlation * LEVELS**2)[1][:, None] / 2
        return average_densities(-squares / (2 * LEVELS[..., 0] ** 2) - log_volume)

    return average_densities(
        sum(compute_group(10**q, np.equal(GROUPS, label)) for label in "ab") for q in QUANTILES
    )


CASES = {
    "independent": Case(
        rd.GaussianNoise(sd=SDS), lambda y: stats.norm.logpdf(DATA, y, SDS).sum(-1)
    ),
    "covariance": Case(
        rd.GaussianNoise(cov=9 * correlate_times(2)),
        lambda y: compute_normal(y, 9 * correlate_times(2)),
    ),
    "series": Case(
        rd.GaussianNoise(sd=3, correlation_time=2, times=TIMES),
        lambda y: compute_normal(y, 9 * correlate_times(2)),
    ),
    "student": Case(
        rd.StudentNoise(sd=SDS, dof=9), lambda y: stats.t.logpdf(DATA, 9, y, SDS).sum(-1)
    ),
    "level": Case(
        rd.GaussianNoise(sd=LEVEL_PRIOR),
        lambda y: average_densities(stats.norm.logpdf(DATA, y, LEVELS).sum(-1)),
    ),
    "student level": Case(
        rd.StudentNoise(sd=LEVEL_PRIOR),
        lambda y: average_densities(stats.t.logpdf(DATA, 4, y, LEVELS).sum(-1)),
    ),
    "time": Case(
        rd.GaussianNoise(sd=3, correlation_time=LEVEL_PRIOR, times=TIMES),
        lambda y: average_densities(
            compute_normal(y, 9 * correlate_times(10**q)) for q in QUANTILES
        ),
    ),
    "composite": Case(
        TwoDataSets(),
        lambda y: (
            stats.norm.logpdf(DATA[0], y[:, 0], 2)
            + average_densities(stats.norm.logpdf(DATA, y, LEVELS)[..., 1:].sum(-1))
        ),
    ),
    "custom": Case(PoissonCounts(), lambda y: stats.poisson.logpmf(DATA, y).sum(-1)),
    "poisson": Case(
        rd.PoissonNoise(),
        lambda y: stats.poisson.logpmf([30, 0, 25, 51], y).sum(-1),
        DATA * [1, 0, 1, 1],
    ),
    "censored poisson": Case(
        rd.PoissonNoise(censoring=SIDES), lambda y: censor_data(stats.poisson(y)).sum(-1)
    ),
    "negative binomial": Case(
        rd.NegativeBinomialNoise(dispersion=7),
        lambda y: build_negative_binomial(y, 7).logpmf([30, 0, 25, 51]).sum(-1),
        DATA * [1, 0, 1, 1],
    ),
    "censored grouped dispersion": Case(
        rd.NegativeBinomialNoise(LEVEL_PRIOR, groups=GROUPS, censoring=SIDES),
        lambda y: integrate_groups(censor_data(build_negative_binomial(y, LEVELS))),
    ),
    "lognormal": Case(
        rd.LogNormalNoise(sigma=SDS / 20),
        lambda y: stats.lognorm.logpdf(DATA, SDS / 20, 0, y).sum(-1),
    ),
    "censored grouped lognormal": Case(
        rd.LogNormalNoise(LEVEL_PRIOR, scale=0.03, groups=GROUPS, censoring=SIDES),
        lambda y: integrate_groups(censor_data(stats.lognorm(0.03 * LEVELS, 0, y))),
    ),
    "groups": Case(
        rd.GaussianNoise(sd=LEVEL_PRIOR, groups=["x", "y", "x", "x"]),
        lambda y: integrate_groups(stats.norm.logpdf(DATA, y, LEVELS), np.array([0, 1, 0, 0])),
    ),
    "grouped series": Case(
        rd.GaussianNoise(sd=LEVEL_PRIOR, groups=GROUPS, correlation_time=LEVEL_PRIOR, times=TIMES),
        compute_grouped_series,
    ),
    "censored": Case(
        rd.GaussianNoise(sd=SDS, censoring=SIDES), lambda y: censor_data(stats.norm(y, SDS)).sum(-1)
    ),
    "censored grouped student": Case(
        rd.StudentNoise(sd=LEVEL_PRIOR, dof=3, groups=GROUPS, censoring=SIDES),
        lambda y: integrate_groups(censor_data(stats.t(3, y, LEVELS))),
    ),
    "gaps in a covariance": Case(
        rd.GaussianNoise(cov=9 * correlate_times(2)),
        lambda y: compute_normal(y, 9 * correlate_times(2), PRESENT),
        GAPPED_DATA,
    ),
    "gaps in a series": Case(
        rd.GaussianNoise(sd=LEVEL_PRIOR, correlation_time=2, times=TIMES),
        lambda y: average_densities(
            compute_normal(y, sd**2 * correlate_times(2), PRESENT) for sd in LEVELS.ravel()
        ),
        GAPPED_DATA,
    ),
    "a group without data": Case(
        rd.GaussianNoise(sd=LEVEL_PRIOR, groups=[0, 1, 0, 2]),
        lambda y: integrate_groups(
            stats.norm.logpdf(DATA, y, LEVELS), np.array([0, 1, 0, 2]), PRESENT
        ),
        GAPPED_DATA,
    ),
}
