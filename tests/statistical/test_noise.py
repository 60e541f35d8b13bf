"""Unknown, correlated and heavy-tailed noise, against SciPy's densities summed on grids."""

import jax.numpy as jnp
import numpy as np
import pytest
from monte_carlo import assert_marginals, assert_mean, assert_moments
from noise_cases import DATA, LEVEL, NOISES, TIMES, evaluate_on_grid
from problems import make_rod_model
from quadrature import compute_log_prior, vectorise_model
from scipy import stats
from scipy.special import logsumexp, softmax

import retrodict as rd


def assert_exact(result, noise, predict, grid, prior, data, slack=0.0):
    """Assert that `result` matches quadrature over `rate` and the noise's unknowns."""
    log_values, levels, times = evaluate_on_grid(
        noise, predict(rate=grid[:, None]) - data, 70 if len(noise.unknowns) > 1 else 300
    )
    weights = np.exp(
        (log_values := log_values + compute_log_prior(prior, grid)) - logsumexp(log_values)
    )
    assert_marginals(result, {"rate": (grid, weights.sum(axis=(0, 1)))}, slack)
    for name, axis, others in [
        ("noise_sd", levels, (1, 2)),
        ("noise_correlation_time", times, (0, 2)),
    ]:
        assert (
            (name in result.posterior) == (len(axis) > 1) == (name in result.summary["parameters"])
        )
        if len(axis) > 1:
            marginal_weights, values = weights.sum(axis=others), np.log(axis)
            mean = marginal_weights @ values
            assert_moments(
                np.log(result.posterior[name]), mean, marginal_weights @ (values - mean) ** 2, slack
            )


@pytest.mark.slow_cases(
    "level and time-auto", "level and time-emulator", "level-nuts", "student-stretched-gaussian"
)
@pytest.mark.parametrize(
    ("name", "method"),
    [(name, "auto") for name in NOISES]
    + [("level", "nuts"), ("level", "split-hmc"), ("student", "stretched-gaussian")]
    + [("student level", "emulator"), ("level and time", "emulator")],
)
def test_posteriors_match_quadrature(name, method):
    traced = method in ("nuts", "split-hmc", "stretched-gaussian")
    kind, xp = (rd.Differentiable, jnp) if traced else (rd.BlackBox, np)
    prior, noise = rd.Uniform(0, 1), NOISES[name]
    problem = rd.Problem(kind(lambda rate: 2 * xp.exp(-rate * TIMES)), {"rate": prior}, DATA, noise)
    result = rd.invert(problem, seed=0, method=method)
    grid = (np.arange(300) + 0.5) / 300
    assert_exact(result, noise, lambda rate: 2 * np.exp(-rate * TIMES), grid, prior, DATA)
    assert all(estimate["ess_bulk"] >= 400 for estimate in result.summary["parameters"].values())


@pytest.mark.slow
def test_a_reduced_model_under_unknown_noise():
    model = make_rod_model(lambda u, rate: rate * u**2)
    data = model(rate=8.0) + 0.01 * np.array([1, -1, 0.5, 2, -1])
    prior, grid = rd.Uniform(0, 30), (np.arange(120) + 0.5) / 4
    result = rd.invert(rd.Problem(model, {"rate": prior}, data, rd.GaussianNoise(sd=LEVEL)), seed=0)
    levels = np.geomspace(1e-3, 10, 200)[:, None, None]
    log_values = stats.norm.logpdf(vectorise_model(model)(rate=grid[:, None]), data, levels).sum(
        axis=2
    )
    assert result.summary["route"] == "reduced"
    assert_marginals(
        result, {"rate": (grid, np.exp(log_values - logsumexp(log_values)).sum(axis=0))}, 0.05
    )


@pytest.mark.parametrize("method", ["auto", "joint"])
def test_more_unknowns_than_data(method):
    """The best fit has zero residual, so it does not determine the noise level."""
    rng, t = np.random.default_rng(0), np.linspace(0, 1, 100)
    blur = np.exp(-(((t[::2, None] - t) / 0.06) ** 2)) / 3
    data = blur @ rng.standard_normal(100) + 0.1 * rng.standard_normal(50)
    model, prior = rd.Differentiable(lambda f: blur @ f), {"f": rd.Normal(np.zeros(100), 1)}
    problem = rd.Problem(model, prior, data, rd.GaussianNoise(sd=rd.LogUniform(1e-6, 10)))
    result = rd.invert(problem, seed=0, method=method)

    log_values = np.linspace(np.log(0.02), np.log(0.5), 150)
    covariances = blur @ blur.T + np.exp(2 * log_values)[:, None, None] * np.eye(50)
    evidence = np.array([stats.multivariate_normal.logpdf(data, cov=c) for c in covariances])
    weights = np.exp(evidence - logsumexp(evidence))
    mean = weights @ log_values
    assert_moments(
        np.log(result.posterior["noise_sd"]), mean, weights @ (log_values - mean) ** 2, 0.05
    )
    expected = weights @ np.array([blur[:, 50] @ np.linalg.solve(c, data) for c in covariances])
    assert_mean(result.posterior["f"][..., 50], expected, 0.05)
    assert abs(rd.laplace(problem).sd["f"][50] / result.posterior["f"][..., 50].std() - 1) < 0.15


def build_underdetermined_problem(unknowns, size):
    """Return a linear problem with unknown noise, and the exact mean and variance of log(sd)."""
    rng = np.random.default_rng(unknowns + size)
    matrix = rng.standard_normal((size, unknowns)) / np.sqrt(unknowns)
    data = matrix @ rng.standard_normal(unknowns) + 0.2 * rng.standard_normal(size)
    log_values = np.linspace(np.log(1e-5), np.log(3), 400)
    covariances = matrix @ matrix.T + np.exp(2 * log_values)[:, None, None] * np.eye(size)
    weights = softmax([stats.multivariate_normal.logpdf(data, cov=c) for c in covariances])
    model, prior = rd.BlackBox(lambda x: matrix @ x), {"x": rd.Normal(np.zeros(unknowns), 1)}
    problem = rd.Problem(model, prior, data, rd.GaussianNoise(sd=rd.LogUniform(1e-5, 3)))
    return problem, weights @ log_values, np.cov(log_values, aweights=weights, ddof=0)


@pytest.mark.slow_cases("sizes0")
@pytest.mark.parametrize("sizes", [(6, 5), (5, 3)])
def test_data_that_can_be_fitted_exactly(sizes):
    problem, mean, variance = build_underdetermined_problem(*sizes)
    assert_moments(np.log(rd.invert(problem, seed=0).posterior["noise_sd"]), mean, variance)


def test_a_funnel_too_deep_to_sample_is_refused_early():
    with pytest.raises(rd.NotConverged, match="raise the lower end of its prior") as caught:
        rd.invert(build_underdetermined_problem(20, 15)[0], seed=0, method="emulator")
    assert caught.value.result.summary["full_solves"] < 1500


def test_an_outlier_has_little_say_and_is_named():
    t = np.linspace(0, 1, 30)
    data = 2 * t + 0.05 * np.random.default_rng(0).standard_normal(30) + 20 * np.eye(30)[24]
    problem = rd.Problem(
        rd.BlackBox(lambda a: a * t), {"a": rd.Normal(0, 9)}, data, rd.StudentNoise(LEVEL)
    )
    result = rd.invert(problem, seed=0)
    estimate = result.summary["parameters"]["a"]
    assert abs(estimate["mean"] - 2) < 3 * estimate["sd"] < 0.06
    (warning,) = result.summary["warnings"]
    assert warning.endswith("counted from 1: 25.")


def test_replicated_data_have_the_noise():
    t = np.arange(200.0)
    noise = rd.GaussianNoise(sd=0.5, correlation_time=3, times=t)
    problem = rd.Problem(rd.BlackBox(lambda a: a + 0 * t), {"a": rd.Normal(0, 1)}, 0 * t, noise)
    predictive = rd.invert(problem, seed=0).groups["posterior_predictive"]
    errors = (predictive["data"] - predictive["prediction"]).values.reshape(-1, 200)
    assert_mean((errors[:, 2:] * errors[:, :-2]).mean(axis=1)[None], 0.25 * np.exp(-2 / 3))


@pytest.mark.usefixtures("without_reports")
def test_other_noise_cannot_resume_a_run(tmp_path):
    def invert_with_noise(noise):
        problem = rd.Problem(rd.BlackBox(lambda a: a * TIMES), {"a": rd.Normal(0, 1)}, DATA, noise)
        with pytest.raises(rd.NotConverged) as caught:
            rd.invert(problem, seed=0, out=tmp_path, max_solves=300)
        return caught.value.result

    assert "noise_sd" in invert_with_noise(NOISES["level"]).posterior
    for name in ["student level", "level and time", "level from zero"]:
        with pytest.raises(rd.InputError, match="different noise"):
            invert_with_noise(NOISES[name])
