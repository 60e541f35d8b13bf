"""Approximate posteriors and their stated errors, against closed forms and quadrature."""

import time
from dataclasses import replace

import numpy as np
import pytest
from approximation_cases import assert_within_stated_error, build_linear_case, compute_errors
from scipy import stats

import retrodict as rd

TIMES = np.linspace(0.2, 4, 12)
NOISE = np.random.default_rng(0).standard_normal(len(TIMES))
CURVE = 2 * np.exp(-0.7 * TIMES)
DECAY_PRIOR = {"a": rd.LogNormal(1, 1), "k": rd.LogUniform(0.05, 5)}


def build_field(size):
    return rd.Matern((np.linspace(0, 1, size),), sd=1, length=0.3)


def assert_linear_posterior(result, case, max_stated_error):
    assert_within_stated_error(result, result.posterior["k"], case.mean, case.sd, max_stated_error)
    moments = case.forecast_mean, case.forecast_sd
    assert_within_stated_error(result, result.forecasts["flow"], *moments, max_stated_error)


def test_a_smooth_field_needs_far_fewer_runs_than_unknowns():
    case = build_linear_case(build_field(400))
    result = rd.approximate_posterior(case.problem, max_solves=150, seed=0)
    assert len(case.calls) == result.summary["full_solves"] <= 150
    assert not result.trusted
    assert_linear_posterior(result, case, 0.2)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "ensemble"])
def test_draws_of_more_independent_unknowns_than_runs_fit_the_data(method):
    case = build_linear_case(rd.Normal(0, 1, size=3000))
    result = rd.approximate_posterior(case.problem, max_solves=600, seed=0, method=method)
    assert_linear_posterior(result, case, 0.6)
    rerun = result.posterior["k"].values.reshape(-1, 3000) @ case.matrix.T
    assert np.sqrt(np.mean((rerun[:, :8] - case.problem.data) ** 2)) < 2.5 * 0.1
    stated = result.summary["approximation"]["mean_error"]
    assert compute_errors(rerun[:, 8:], case.forecast_mean, case.forecast_sd)[0] < stated


@pytest.mark.slow_cases("auto")
@pytest.mark.parametrize("method", ["auto", "ensemble"])
def test_a_third_of_the_runs_may_fail(method):
    case = build_linear_case(build_field(100), fails=lambda k: k[0] * 1e6 % 1 < 1 / 3)
    result = rd.approximate_posterior(case.problem, max_solves=500, seed=1, method=method)
    assert 0.25 < result.summary["failed_solves"] / result.summary["full_solves"] < 0.42
    assert_linear_posterior(result, case, 0.35 if method == "auto" else 0.8)


@pytest.mark.slow
def test_a_failure_boundary_among_many_unknowns_cuts_the_posterior():
    case = build_linear_case(rd.Normal(0, 1, size=20), data_count=2, fails=lambda k: k[2] < 0.25)
    result = rd.approximate_posterior(case.problem, max_solves=400, seed=0)
    assert abs(case.sd[2] - 1) < 0.3
    exact = stats.truncnorm((0.25 - case.mean[2]) / case.sd[2], np.inf, case.mean[2], case.sd[2])
    errors = compute_errors(result.posterior["k"][..., 2], exact.mean(), exact.std())
    assert max(errors) < 4.5 / np.sqrt(result.posterior["k"][..., 2].size)


@pytest.mark.slow
def test_a_partly_undefined_forecast_is_conditioned_and_a_clipped_one_not_overrated():
    case = build_linear_case(rd.Normal(0, 1, size=3000))

    def run_model(k):
        flow = case.matrix[8:] @ k
        excess = np.maximum(flow - case.forecast_mean + case.forecast_sd, 0)
        return case.matrix[:8] @ k, {"excess": excess, "flow": flow * (np.nan if k[0] > 2 else 1)}

    problem = replace(case.problem, model=rd.BlackBox(run_model))
    result = rd.approximate_posterior(problem, max_solves=600, seed=0)
    flows = result.forecasts["flow"].values.reshape(-1, 6)
    flows = flows[np.isfinite(flows).all(axis=1)]
    assert max(compute_errors(flows, case.forecast_mean, case.forecast_sd)) < 0.5
    assert result.forecasts["excess"].min() >= 0
    # The mean and sd of a unit normal, plus 1, clipped at zero.
    moments = 1.083 * case.forecast_sd, 0.867 * case.forecast_sd
    stated = result.summary["approximation"]["mean_error"]
    assert stated is None or compute_errors(result.forecasts["excess"], *moments)[0] < stated


def test_localisation_improves_a_small_ensemble(monkeypatch):
    from retrodict.inference.approximation import smoother

    rng, size = np.random.default_rng(0), 300
    data = rng.standard_normal(10)
    model = rd.BlackBox(lambda k: k[:10])
    problem = rd.Problem(model, {"k": rd.Normal(0, 1, size=size)}, data, rd.GaussianNoise(sd=0.1))
    mean, sd = np.r_[data / 1.01, np.zeros(size - 10)], np.r_[[0.0995] * 10, np.ones(size - 10)]

    def compute_mean_error():
        result = rd.approximate_posterior(problem, max_solves=250, seed=0, method="ensemble")
        return compute_errors(result.posterior["k"], mean, sd)[0]

    localised_error = compute_mean_error()
    monkeypatch.setattr(smoother, "SIGNIFICANT_SCORE", 1e-9)
    assert localised_error < 0.85 * compute_mean_error()


def test_a_collapsed_ensemble_is_reported_and_has_no_stated_error():
    case = build_linear_case(rd.Normal(0, 1, size=300), data_count=60, noise_sd=0.01)
    result = rd.approximate_posterior(case.problem, max_solves=50, seed=0, method="ensemble")
    assert np.median(result.posterior["k"].std(("chain", "draw")) / case.sd) < 0.7
    assert result.summary["approximation"]["collapsed"]
    assert result.summary["approximation"]["mean_error"] is None
    assert any("collapsed" in warning for warning in result.summary["warnings"])


def predict_decay(a, k):
    return a * np.exp(-k * TIMES), {"late": a * np.exp(-6 * k), "is_large": float(a > 2)}


def compute_level_density(predicted, data):
    levels = np.geomspace(1e-3, 1, 120)
    squares = ((predicted - data) ** 2).sum(axis=-1)[..., None]
    return np.log((levels**-12.0 * np.exp(-squares / 2 / levels**2)).sum(axis=-1) + 1e-300)


CENSORING = np.repeat([0, -1], [8, 4])
LIKELIHOODS = {
    "normal": (
        CURVE + 0.05 * NOISE,
        rd.GaussianNoise(sd=0.05),
        lambda y, data: stats.norm.logpdf(data, y, 0.05).sum(axis=-1),
    ),
    "level": (
        CURVE + 0.05 * NOISE,
        rd.GaussianNoise(sd=rd.LogUniform(1e-3, 1)),
        compute_level_density,
    ),
    "student": (
        CURVE + 0.05 * NOISE + np.eye(len(TIMES))[3],
        rd.StudentNoise(sd=0.05, dof=4),
        lambda y, data: stats.t.logpdf(data, 4, y, 0.05).sum(axis=-1),
    ),
    "log-normal": (
        CURVE * np.exp(0.05 * NOISE),
        rd.LogNormalNoise(sigma=0.05),
        lambda y, data: stats.norm.logpdf(np.log(data), np.log(y), 0.05).sum(axis=-1),
    ),
    "censored": (
        np.where(CENSORING, 0.3, CURVE + 0.05 * NOISE),
        rd.GaussianNoise(sd=0.05, censoring=CENSORING),
        lambda y, data: np.where(
            CENSORING, stats.norm.logcdf(data, y, 0.05), stats.norm.logpdf(data, y, 0.05)
        ).sum(axis=-1),
    ),
}


def integrate_decay(data, compute_log_density, max_a=np.inf):
    """Return the posterior means and sds of a, k and the forecasts, by quadrature in the logs."""
    a, k = np.meshgrid(np.geomspace(1.5, 2.7, 241), np.geomspace(0.5, 1, 120))
    log_density = compute_log_density(a[..., None] * np.exp(-k[..., None] * TIMES), data)
    weights = np.exp(log_density - log_density.max() - np.log(a) ** 2 / 2) * (a < max_a)
    values = np.array([a, k, a * np.exp(-6 * k), a > 2]).reshape(4, -1)
    weights = weights.ravel() / weights.sum()
    mean = values @ weights
    return mean, np.sqrt((values - mean[:, None]) ** 2 @ weights)


def stack_decay_draws(result):
    arrays = *map(result.posterior.get, "ak"), *map(result.forecasts.get, ["late", "is_large"])
    return np.stack(arrays, axis=-1)


@pytest.mark.slow_cases("level", "student", "log-normal", "censored")
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_two_nonlinear_unknowns_match_quadrature(name):
    data, noise, compute_log_density = LIKELIHOODS[name]
    problem = rd.Problem(rd.BlackBox(predict_decay), DECAY_PRIOR, data, noise)
    result = rd.approximate_posterior(problem, max_solves=150, seed=0)
    moments = integrate_decay(data, compute_log_density)
    assert_within_stated_error(result, stack_decay_draws(result), *moments, 0.4)
    assert set(np.unique(result.forecasts["is_large"])) == {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 4, 6, 9])
def test_a_region_where_the_model_fails_has_no_probability(seed):
    def predict_or_fail(a, k):
        if a > 2.03:
            raise RuntimeError("The solver did not converge.")
        return predict_decay(a, k)

    data, noise, compute_log_density = LIKELIHOODS["normal"]
    problem = rd.Problem(rd.BlackBox(predict_or_fail), DECAY_PRIOR, data, noise)
    result = rd.approximate_posterior(problem, max_solves=300, seed=seed)
    moments = integrate_decay(data, compute_log_density, max_a=2.03)
    assert_within_stated_error(result, stack_decay_draws(result), *moments, 0.4)


def test_separate_modes_keep_their_weights():
    prior = {"a": rd.Normal(0.3, 1), "b": rd.Normal(0, 1)}
    model = rd.BlackBox(lambda a, b: np.array([a**2, b + a**2]))
    problem = rd.Problem(model, prior, np.ones(2), rd.GaussianNoise(sd=0.1))
    result = rd.approximate_posterior(problem, max_solves=200, seed=0)
    exact = 1 / (1 + np.exp(-2 * 0.3))  # the ratio of the prior's densities at 1 and -1
    fraction = float((result.posterior["a"] > 0).mean())
    assert abs(fraction - exact) < 4.5 * np.sqrt(exact * (1 - exact) / 500)


@pytest.mark.slow
@pytest.mark.parametrize("noise_name", ["level", "inequalities"])
def test_a_large_regression_error_with_other_likelihoods(noise_name):
    case = build_linear_case(rd.Normal(0, 1, size=1000), data_count=12, noise_sd=0.3)
    censoring = np.tile([0, 0, 1, -1], 3)
    noise = (
        rd.GaussianNoise(sd=rd.LogNormal(0.3, 0.3))
        if noise_name == "level"
        else rd.GaussianNoise(sd=0.3, censoring=censoring)
    )
    result = rd.approximate_posterior(replace(case.problem, noise=noise), max_solves=600, seed=0)
    # The outputs are jointly normal under the prior, so they can be sampled in place of k.
    root = np.linalg.cholesky(case.matrix @ case.matrix.T + 1e-12 * np.eye(len(case.matrix)))
    model = rd.Differentiable(lambda u: root[:12] @ u)
    prior = {"u": rd.Normal(0, 1, size=len(root))}
    exact = rd.invert(rd.Problem(model, prior, case.problem.data, noise), seed=0, ess=2000)
    forecasts = exact.posterior["u"].values.reshape(-1, len(root)) @ root[12:].T
    moments = forecasts.mean(axis=0), forecasts.std(axis=0)
    assert_within_stated_error(result, result.forecasts["flow"], *moments, 0.6)


@pytest.mark.slow
def test_a_slow_forecast_is_conditioned_on_the_data_as_the_outputs_are():
    def predict_ridge(x):
        return np.array([x[0] + 0.1 * np.sum(x[1:] ** 2)])

    def simulate_later(x):
        time.sleep(0.006)
        return predict_ridge(x)

    # The prior is 15 times as wide as the noise, so the forecast's posterior is the noise's.
    problem = rd.Problem(
        rd.BlackBox(predict_ridge),
        {"x": rd.Normal(0, 1, size=61)},
        [6.0],
        rd.GaussianNoise(sd=0.1),
        forecasts={"later": simulate_later},
    )
    result = rd.approximate_posterior(problem, max_solves=400, seed=0)
    errors = compute_errors(result.forecasts["later"].values[..., 0], 6.0, 0.1)
    assert max(errors) < 4.5 / np.sqrt(result.forecasts["later"].size)
    rerun = [predict_ridge(x) for x in result.posterior["x"].values.reshape(-1, 61)]
    assert np.std(rerun) > 0.15  # so the values at the draws would not have passed
