"""The groups `log_likelihood` and `prior` of a result, against closed forms."""

import pickle

import numpy as np
import pandas as pd
import pytest
from arviz_stats.base import array_stats
from monte_carlo import MAX_STANDARD_ERRORS, assert_moments
from scipy import stats

import retrodict as rd
from retrodict.inference.method import parse_method
from retrodict.inference.pipeline import run_inversion
from retrodict.inference.settings import Settings

TIMES, NOISE_SD = np.linspace(0, 1, 20), 0.3
DATA = 1 + 2 * TIMES + NOISE_SD * np.random.default_rng(0).normal(size=20)
PRIOR = {"a": rd.Normal(0, 3), "b": rd.Normal(0, 3)}


def compute_line(a, b):
    return a + b * TIMES


def invert_line(data, noise, solve_seconds=1e-5, **options):
    """Return the result of a line through `data`, as if each solve took `solve_seconds`."""
    problem = rd.Problem(rd.BlackBox(compute_line), PRIOR, data, noise)
    settings = Settings(seed=0, known_seconds={"solve": solve_seconds})
    method = parse_method(problem, "auto", options.get("reduced", True), settings.policy.planning)
    return run_inversion(problem, method, settings)


def predict_line(result):
    """Return the exact outputs at the draws of the group `log_likelihood`."""
    draws = result.posterior.sel(draw=result.groups["log_likelihood"]["draw"])
    return compute_line(draws["a"].values[..., None], draws["b"].values[..., None])


@pytest.mark.parametrize("kind", ["independent", "correlated", "missing"])
def test_loo_matches_exact_leave_one_out(kind):
    covariance, noise = NOISE_SD**2 * np.eye(20), rd.GaussianNoise(sd=NOISE_SD)
    if kind == "correlated":
        covariance = NOISE_SD**2 * np.exp(-abs(TIMES[:, None] - TIMES) / 0.05)
        noise = rd.GaussianNoise(sd=NOISE_SD, correlation_time=0.05, times=TIMES)
    observed_mask = (np.arange(20) % 5 != 2) | (kind != "missing")
    data = pd.Series(np.where(observed_mask, DATA, np.nan), pd.Index(TIMES, name="time"))
    result = invert_line(data, noise)
    log_likelihood = result.groups["log_likelihood"]["data"]
    assert log_likelihood["draw"].equals(result.posterior["draw"])
    scores, _, _ = array_stats.loo(log_likelihood.values, chain_axis=0, draw_axis=1)

    marginal = covariance + 9 * (1 + np.outer(TIMES, TIMES))
    precision = np.linalg.inv(marginal[np.ix_(observed_mask, observed_mask)])
    sds = np.diag(precision) ** -0.5
    expected = stats.norm.logpdf(sds**2 * (precision @ DATA[observed_mask]), 0, sds)
    weights = np.exp(-log_likelihood.values)
    errors = weights.std((0, 1)) / weights.mean((0, 1)) / np.sqrt(result.summary["min_ess"])
    np.testing.assert_array_equal(log_likelihood["time"], TIMES[observed_mask])
    np.testing.assert_array_less(abs(scores - expected), MAX_STANDARD_ERRORS * errors)


def test_each_draw_has_the_noise_level_of_its_group():
    groups = np.where(TIMES < 0.5, "early", "late")
    result = invert_line(DATA, rd.GaussianNoise(sd=rd.LogNormal(0.3, 0.5), groups=groups))
    result = pickle.loads(pickle.dumps(result))
    log_likelihood = result.groups["log_likelihood"]["data"]
    sds = result.posterior["noise_sd"].sel(draw=log_likelihood["draw"], group=groups)
    expected = stats.norm.logpdf(DATA, predict_line(result), sds)
    np.testing.assert_allclose(log_likelihood, expected, atol=1e-12)
    prior = result.groups["prior"]
    assert_moments(prior["a"].values, 0, 9)
    assert_moments(np.log(prior["noise_sd"].sel(group="late").values), np.log(0.3), 0.25)


@pytest.mark.parametrize("reduced", [False, True])
def test_a_slow_model_is_not_solved_again(reduced, monkeypatch):
    result = invert_line(DATA, rd.GaussianNoise(sd=NOISE_SD), 1.0, reduced=reduced)
    assert result.summary["route"] == ("emulator" if reduced else "full")
    expected = stats.norm.logpdf(DATA, predict_line(result), NOISE_SD)
    np.testing.assert_allclose(result.groups["log_likelihood"]["data"], expected, atol=1e-3)
    monkeypatch.setattr("retrodict.inference.summary.assemble.extend_predictions", lambda *_: None)
    baseline = invert_line(DATA, rd.GaussianNoise(sd=NOISE_SD), 1.0, reduced=reduced)
    assert result.summary["full_solves"] == baseline.summary["full_solves"]


def test_many_data_have_fewer_draws_in_single_precision(monkeypatch):
    monkeypatch.setattr("retrodict.inference.summary.log_likelihood.MAX_ELEMENTS", 20 * 200)
    monkeypatch.setattr(
        "retrodict.inference.summary.log_likelihood.MAX_DOUBLE_PRECISION_ELEMENTS", 99
    )
    result = invert_line(DATA, rd.GaussianNoise(sd=NOISE_SD))
    log_likelihood = result.groups["log_likelihood"]["data"]
    assert (log_likelihood.shape, log_likelihood.dtype) == ((4, 50, 20), np.float32)
    expected = stats.norm.logpdf(DATA, predict_line(result), NOISE_SD)
    np.testing.assert_allclose(log_likelihood, expected, rtol=1e-6)
