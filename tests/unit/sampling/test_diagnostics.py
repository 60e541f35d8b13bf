import numpy as np
import pytest
from arviz_stats.base import array_stats
from monte_carlo import MAX_STANDARD_ERRORS
from scipy import signal

from retrodict.inference.policy import ConvergencePolicy
from retrodict.models.layout import Layout
from retrodict.results.estimates import compute_estimates
from retrodict.sampling.diagnostics import (
    Diagnostics,
    compute_diagnostics,
    compute_mean_ess,
    estimate_pareto_k,
    estimate_sd_errors,
)


def simulate_ar1(rho, draws, seed=0):
    noise = np.random.default_rng(seed).normal(size=(4, draws + 200, 1)) * np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], noise, axis=1)[:, 200:]


@pytest.mark.parametrize("stuck", [1, 4])
def test_a_stuck_chain_fails(stuck):
    x = 2.5 + simulate_ar1(0, 1000)
    x[:stuck] = 2.5
    diagnostics = compute_diagnostics(x)
    assert diagnostics.min_ess == 0
    assert not diagnostics.is_rhat_within(ConvergencePolicy())


@pytest.mark.parametrize("scale", [1e-30, 1, 1e200])
def test_autocorrelation_times_and_errors_in_any_units(scale):
    rho, draws = 0.8, 50_000
    x = scale * simulate_ar1(rho, draws)
    estimates = compute_estimates(Layout((("x", ()),)), x, compute_diagnostics(x), thin=1)["x"]
    tau = (1 + rho) / (1 - rho)
    # The estimate of tau has a relative error of about sqrt(20 tau / count), which is 3%.
    assert estimates["tau"] == pytest.approx(tau, rel=0.12)
    assert estimates["tau_variance"] == pytest.approx((1 + rho**2) / (1 - rho**2), rel=0.12)
    assert estimates["mcse_mean"] / scale == pytest.approx(np.sqrt(tau / x.size), rel=0.07)
    assert estimates["sd"] / scale == pytest.approx(1, abs=4 * estimates["mcse_sd"] / scale)


def test_the_order_in_memory_does_not_matter():
    series = np.moveaxis(np.dstack([simulate_ar1(0.5, 400, seed) for seed in (0, 1)]), -1, 0)
    np.testing.assert_allclose(compute_mean_ess(series), array_stats.ess(series, method="mean"))


@pytest.mark.parametrize("draws", [8, 9, 51, 400])
def test_the_estimators_are_those_of_arviz(draws):
    x = np.dstack([simulate_ar1(rho, draws, i) for i, rho in enumerate([-0.6, 0, 0.5, 0.99])])
    x = np.dstack([x, np.round(4 * x[..., 1:3]) / 4, np.exp(3 * x[..., :1])])  # ties, and a tail
    series, diagnostics = np.moveaxis(x, -1, 0), compute_diagnostics(x)
    table = compute_estimates(Layout((("x", (len(series),)),)), x, diagnostics, thin=1)["x"]
    for actual, expected in [
        (diagnostics.ess_bulk, array_stats.ess(series)),
        (diagnostics.ess_tail, array_stats.ess(series, method="tail", prob=0.05)),
        (table["mcse_mean"], array_stats.mcse(series)),
        (table["mcse_q95"], array_stats.mcse(series, method="quantile", prob=0.95)),
        (table["q05"], np.quantile(x, 0.05, axis=(0, 1))),
    ]:
        np.testing.assert_allclose(actual, expected, rtol=1e-8)
    # Round-off decides which of the two middle draws is nearer to the median.
    np.testing.assert_allclose(diagnostics.rhat, array_stats.rhat(series), rtol=0.3 / draws)


def test_chains_that_disagree_fail():
    x = simulate_ar1(0, 1000)
    assert compute_diagnostics(x).is_rhat_within(ConvergencePolicy())
    x[0] += 0.5
    assert not compute_diagnostics(x).is_rhat_within(ConvergencePolicy())


@pytest.mark.parametrize(
    ("count", "high", "value", "agree"),
    [(100, 1, 1.015, False), (200, 2, 1.015, True), (200, 3, 1.015, False), (200, 1, 1.03, False)],
)
def test_one_in_a_hundred_may_have_a_higher_rhat(count, high, value, agree):
    rhat = np.where(np.arange(count) < high, value, 1.0)
    assert Diagnostics(rhat, rhat, rhat).is_rhat_within(ConvergencePolicy()) is agree


@pytest.mark.parametrize("shape", [0.3, 1.0])
def test_pareto_k_recovers_the_tail(shape):
    count = 100_000
    log_weights = shape * np.random.default_rng(0).exponential(size=count)
    error = (1 + shape) / np.sqrt(3 * np.sqrt(count))
    assert estimate_pareto_k(log_weights) == pytest.approx(shape, abs=4 * error)


def test_sd_errors_match_the_formula_for_independent_draws():
    draws = np.random.default_rng(0).laplace(size=(4, 2000, 50))
    errors, expected = estimate_sd_errors(draws), np.sqrt((6 - 1) / (4 * 8000))
    assert abs(errors.mean() - expected) < MAX_STANDARD_ERRORS * errors.std() / np.sqrt(50)


@pytest.mark.parametrize("shape", [0.3, 0.9])
def test_pareto_k_is_that_of_the_large_weights(shape):
    """exp(k E) has the shape k. Each of the 3√n points fitted has the variance (1 + k)²."""
    log_weights = shape * np.random.default_rng(0).exponential(size=10**6)
    assert abs(estimate_pareto_k(log_weights) - shape) < MAX_STANDARD_ERRORS * (
        1 + shape
    ) / np.sqrt(3000)
