"""Simulation-based calibration (Talts et al. 2018).

If the true parameters are drawn from the prior and the data are simulated from them, then the rank
of each true value among the posterior draws is uniform.
"""

from typing import NamedTuple

import numpy as np
import pytest
from problems import make_problem
from scipy import stats

import retrodict as rd

TIMES, NOISE_SD = np.linspace(0, 5, 20)[::4], 0.15
PRIOR = {"a": rd.LogNormal(1, 0.7), "k": rd.Uniform(0.05, 2)}
# Four statistics of three quantities are tested, so a correct sampler fails for about 1% of seeds.
SIGNIFICANCE_LEVEL = 1e-3


class Inversion(NamedTuple):
    """A simulated data set, the parameters that generated it, and its posterior draws."""

    data: np.ndarray  # (times,)
    truth: np.ndarray  # (parameters,)
    draws: np.ndarray  # (draws, parameters)


def predict_decay(a, k, xp=np):
    return a * xp.exp(-k * TIMES)


def simulate_inversions(model_class, xp, dataset_count, **options):
    """Return `dataset_count` inversions by `rd.invert(**options)`; `xp` is the array module."""
    model, rng = model_class(lambda a, k: predict_decay(a, k, xp)), np.random.default_rng(0)
    inversions = []
    for seed in range(dataset_count):
        truth = np.array([np.exp(0.7 * rng.normal()), rng.uniform(0.05, 2)])
        data = predict_decay(*truth) + NOISE_SD * rng.normal(size=TIMES.size)
        result = rd.invert(make_problem(model, PRIOR, data, NOISE_SD), seed=seed, **options)
        draws = np.column_stack([result.posterior[name].values.ravel() for name in PRIOR])
        inversions.append(Inversion(data, truth, draws))
    return inversions


def compute_ranks(inversion):
    """Return the ranks in (0, 1) of the true `a`, `k` and misfit among those of the draws.

    The misfit is sensitive to the posterior's width in both parameters at once.
    """
    points = np.vstack([inversion.truth, inversion.draws])
    residuals = predict_decay(*points.T[..., None]) - inversion.data
    values = np.column_stack([points, np.sum(residuals**2, axis=1)])
    return (np.sum(values[1:] < values[0], axis=0) + 0.5) / len(values)


def compute_p_values(inversions):
    """Return the p-values of the hypothesis of uniform ranks, by quantity and statistic.

    The null distribution of each statistic is its Monte Carlo error over `len(inversions)` ranks.
    """
    count, p_values = len(inversions), {}
    rank_table = np.transpose([compute_ranks(inversion) for inversion in inversions])
    for name, ranks in zip([*PRIOR, "misfit"], rank_table, strict=True):
        scores = stats.norm.ppf(ranks)
        covered_count = int(np.sum((ranks > 0.05) & (ranks < 0.95)))
        chi_square_cdf = stats.chi2.cdf(scores @ scores, count)
        p_values |= {
            (name, "coverage"): stats.binomtest(covered_count, count, 0.9).pvalue,
            (name, "distribution"): stats.kstest(ranks, "uniform").pvalue,
            (name, "location"): 2 * stats.norm.sf(abs(scores.sum()) / np.sqrt(count)),
            (name, "scale"): 2 * min(chi_square_cdf, 1 - chi_square_cdf),
        }
    return p_values


def shrink_draws(inversion, factor):
    """Return `inversion` with the deviations of its draws from their mean scaled by `factor`."""
    mean = inversion.draws.mean(axis=0)
    return inversion._replace(draws=mean + factor * (inversion.draws - mean))


@pytest.fixture(scope="module")
def short_study():
    return simulate_inversions(rd.BlackBox, np, 60, ess=100)


@pytest.mark.slow
def test_ranks_are_uniform_in_the_short_study(short_study):
    p_values = compute_p_values(short_study)
    assert min(p_values.values()) > SIGNIFICANCE_LEVEL, p_values


@pytest.mark.slow
def test_the_short_study_rejects_a_posterior_that_is_30_percent_too_narrow(short_study):
    p_values = compute_p_values([shrink_draws(inversion, 0.7) for inversion in short_study])
    assert min(p_values.values()) < SIGNIFICANCE_LEVEL, p_values


@pytest.mark.study
def test_ranks_are_uniform_with_default_settings(kind):
    model_class, xp = kind
    dataset_count = 200 if model_class is rd.BlackBox else 100
    p_values = compute_p_values(simulate_inversions(model_class, xp, dataset_count))
    assert min(p_values.values()) > SIGNIFICANCE_LEVEL, p_values
