"""With default settings, both kinds of function give the posterior that quadrature gives."""

from functools import cache

import numpy as np
import pytest
from monte_carlo import assert_marginals, assert_mean, assert_moments, assert_quantiles
from problems import make_problem
from quadrature import integrate_marginals
from scipy import stats

import retrodict as rd

T = np.linspace(0, 5, 20)
LONG_TIMES = np.linspace(0, 30, 40)
N, U = rd.Normal, rd.Uniform

# name: the model's outputs as a list, the prior, the data, their sd, and where the mass lies.
CASES = {
    "gaussian": (lambda xp, x: [x], {"x": N(3, 1)}, [5], 1, {"x": (-2, 10)}),
    "skewed": (lambda xp, x: [xp.exp(x)], {"x": N(0, 3)}, [1], 1, {"x": (-18, 3)}),
    "log-normal": (lambda xp, x: [x], {"x": rd.LogNormal(2, 0.7)}, [3], 2, {"x": (0, 14)}),
    "curved": (
        lambda xp, x, y: [x, 10 * (y - x * x)],
        {"x": N(0, 100), "y": N(0, 100)},
        [1, 0],
        1,
        {"x": (-4, 6), "y": (-1, 36)},
    ),
    "thin ridge": (
        lambda xp, a, b: [a * b],
        {"a": U(0.1, 5), "b": U(0.1, 5)},
        [1],
        0.03,
        {"a": (0.1, 5), "b": (0.1, 5)},
    ),
    "ring": (
        lambda xp, a, b: [xp.sqrt(a * a + b * b)],
        {"a": N(0.5, 1), "b": N(0, 1)},
        [1],
        0.02,
        {"a": (-1.2, 1.2), "b": (-1.2, 1.2)},
    ),
    "bounded": (lambda xp, x: [x], {"x": U(0, 1)}, [1.1], 0.1, {"x": (0.4, 1)}),
    "at the end of a wide range": (lambda xp, x: [x], {"x": U(0, 1e8)}, [-0.5], 1, {"x": (0, 6)}),
    "two modes": (lambda xp, x: [x * x], {"x": N(1, 2)}, [4], 0.1, {"x": (-3, 3)}),
    "two modes of unlike widths": (
        lambda xp, x: [xp.minimum(abs(x + 1), 10 * abs(x - 2))],
        {"x": U(-5, 5)},
        [0],
        0.1,
        {"x": (-2, 3)},
    ),
    "a mode between two others": (
        lambda xp, x: [(x - 1) * (x - 2) * (x - 3)],
        {"x": N(0, 1e4)},
        [0],
        0.02,
        {"x": (0.5, 3.5)},
    ),
    "many false minima": (
        lambda xp, w, p: [xp.sin(w * LONG_TIMES + p)],
        {"w": U(0, 4), "p": U(-3, 3)},
        np.sin(2.3 * LONG_TIMES + 1),
        0.3,
        {"w": (2.25, 2.35), "p": (0, 2)},
    ),
    "very wide priors": (
        lambda xp, x, y: [x + y, x - 1.01 * y],
        {"x": N(0, 1e9), "y": U(-1e9, 1e9)},
        [5, 0.98],
        0.01,
        {"x": (2.95, 3.05), "y": (1.95, 2.05)},
    ),
    "a very narrow prior": (
        lambda xp, x: [x],
        {"x": N(7, 1e-9)},
        [7],
        1,
        {"x": (7 - 6e-9, 7 + 6e-9)},
    ),
    "tiny and huge parameters": (
        lambda xp, x, y: [1e20 * x, 1e-20 * y],
        {"x": rd.LogUniform(1e-30, 1), "y": rd.LogNormal(1e15, 10)},
        [5, 5],
        0.5,
        {"x": (2e-20, 8e-20), "y": (2e20, 8e20)},
    ),
    "no slope at the mode": (lambda xp, x: [x * x], {"x": N(0, 1e6)}, [-0.1], 0.1, {"x": (-1, 1)}),
    "flat over most of the prior": (
        lambda xp, a, k: [a * xp.exp(-k * T)],
        {"a": U(0, 1e6), "k": U(0, 1e4)},
        2 * np.exp(-0.7 * T),
        0.05,
        {"a": (1.7, 2.3), "k": (0.55, 0.85)},
    ),
    "steps": (lambda xp, x: [xp.floor(x)], {"x": N(0, 30)}, [3], 0.5, {"x": (-2, 8)}),
}


@cache
def integrate_case(name):
    """Return the exact marginals of `CASES[name]`."""
    outputs, prior, data, sd, ranges = CASES[name]

    def predict_outputs(**x):
        return np.hstack(outputs(np, **x))

    problem = make_problem(rd.BlackBox(predict_outputs), prior, data, sd)
    count = 8000 if len(prior) == 1 else 1500 if len(data) < 3 else 200
    return integrate_marginals(predict_outputs, problem, ranges, count)


@pytest.mark.slow_cases(
    "black box-ring",
    "black box-curved",
    "black box-tiny and huge parameters",
    "black box-very wide priors",
    "differentiable-thin ridge",
    "differentiable-many false minima",
    "differentiable-flat over most of the prior",
    "differentiable-a mode between two others",
    "differentiable-at the end of a wide range",
)
@pytest.mark.parametrize("name", CASES)
def test_posterior_matches_quadrature(kind, name):
    outputs, prior, data, sd, _ = CASES[name]
    model, xp = kind
    problem = make_problem(model(lambda **x: xp.hstack(outputs(xp, **x))), prior, data, sd)
    result = rd.invert(problem, seed=0)
    assert_marginals(result, integrate_case(name))
    assert result.summary["min_ess"] >= 400
    assert result.summary["max_rhat"] <= 1.01


def test_vectors_with_correlated_prior_and_noise(kind):
    rng = np.random.default_rng(0)
    a, data, mean = rng.normal(size=(6, 4)), rng.normal(size=6), np.array([1.0, -2.0, 3.0])
    prior_cov = 0.7 ** np.abs(np.subtract.outer(range(3), range(3))) * np.outer(
        [1, 2, 3], [1, 2, 3]
    )
    noise_cov = 0.25 * 0.6 ** np.abs(np.subtract.outer(range(6), range(6)))
    problem = rd.Problem(
        model=kind[0](lambda x, c: a[:, :3] @ x + a[:, 3] * c),
        prior={"c": N(2, 0.5), "x": rd.MultivariateNormal(mean, prior_cov)},
        data=data,
        noise=rd.GaussianNoise(cov=noise_cov),
    )
    result = rd.invert(problem, seed=0)

    prior_precision = np.diag([0, 0, 0, 4.0])
    prior_precision[:3, :3] = np.linalg.inv(prior_cov)
    cov = np.linalg.inv(prior_precision + a.T @ np.linalg.solve(noise_cov, a))
    posterior_mean = cov @ (prior_precision @ [*mean, 2] + a.T @ np.linalg.solve(noise_cov, data))
    assert result.posterior["x"].dims == ("chain", "draw", "x_dim_0")
    draws = np.dstack([result.posterior["x"], result.posterior["c"]])
    for direction in [*np.eye(4), np.ones(4)]:
        assert_moments(draws @ direction, posterior_mean @ direction, direction @ cov @ direction)


@pytest.mark.slow_cases("black box")
def test_many_bounded_parameters(kind):
    """No mixture fits this posterior well, so a local sampler is used."""
    data = np.linspace(-0.5, 1.5, 24).reshape(4, 6)
    result = rd.invert(
        make_problem(kind[0](lambda x: x), {"x": U(np.zeros((4, 6)), 1)}, data, 0.2), seed=0
    )
    exact = stats.truncnorm(-data / 0.2, (1 - data) / 0.2, data, 0.2)
    standardised = (result.posterior["x"].values - exact.mean()) / exact.std()
    assert_mean(standardised.mean(axis=(2, 3)), 0)
    assert_mean((standardised**2).mean(axis=(2, 3)), 1)
    assert_moments(standardised[..., 0, 0], 0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_narrow_peaks_are_found_in_both_orders(seed):
    x = np.linspace(0, 100, 500)

    def predict_spectrum(first, second, heights):
        return heights @ np.exp(-2 * (x - np.array([[first], [second]])) ** 2)

    prior = {"first": U(0, 100), "second": U(0, 100), "heights": rd.LogNormal([1, 1], 0.5)}
    data = predict_spectrum(20, 61, np.array([1, 0.6]))
    result = rd.invert(make_problem(rd.BlackBox(predict_spectrum), prior, data, 0.05), seed=seed)
    assert_mean(result.posterior["first"] < result.posterior["second"], 0.5)
    assert float(abs(result.posterior["first"] + result.posterior["second"] - 81).max()) < 1


@pytest.mark.slow
def test_a_search_that_may_have_missed_the_best_fit_is_not_trusted():
    t = np.sort(np.random.default_rng(0).uniform(0, 1000, 40))
    wave = rd.BlackBox(lambda w, p: np.sin(w * t + p))
    problem = make_problem(wave, {"w": U(0, 1000), "p": U(-3, 3)}, wave(w=423.1, p=1), 0.3)
    with pytest.raises(rd.NotConverged, match="pass start=") as caught:
        rd.invert(problem, seed=0)
    assert caught.value.result.summary["full_solves"] < 100_000  # no sampler runs again
    result = rd.invert(problem, seed=0, start={"w": 423.1005, "p": 0.8})
    assert float(abs(result.posterior["w"] - 423.1).max()) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_very_thin_ridge_is_followed_to_both_ends(seed):
    """As the noise vanishes on a b = 1, a becomes log-uniform between the bounds' reach."""
    prior = {"a": U(0.1, 5), "b": U(0.1, 5)}
    result = rd.invert(make_problem(rd.BlackBox(lambda a, b: a * b), prior, [1], 0.002), seed=seed)
    exact = stats.loguniform(0.2, 5)
    assert_quantiles(result.posterior["a"], {q: exact.ppf(q) for q in (0.05, 0.25, 0.75, 0.95)})


def test_mixed_units_keep_the_small_datum(kind):
    model, xp = kind
    outputs = model(lambda x: xp.array([2e5 + 100 * x, 3e-12 * x]))
    result = rd.invert(
        make_problem(outputs, {"x": N(0, 1)}, [200100, 3e-12], [100, 3e-12]), seed=0, ess=2000
    )
    assert_moments(result.posterior["x"], 2 / 3, 1 / 3)


def test_single_precision_outputs():
    model = rd.BlackBox(lambda a, b: (1000 + a + b * T).astype(np.float32))
    problem = make_problem(
        model, {"a": N(0, 10), "b": N(0, 10)}, np.float32(1001 + 2 * T), np.float32(0.1)
    )
    exact = integrate_marginals(
        lambda a, b: 1000 + a + b * T, problem, {"a": (0.7, 1.3), "b": (1.9, 2.1)}, 200
    )
    assert_marginals(rd.invert(problem, seed=0), exact)


def test_uninformative_data_return_the_prior(kind):
    model, xp = kind
    prior = {"a": U(2, 5), "b": rd.LogUniform(1e-3, 10), "c": rd.LogNormal(50, 1.5)}
    result = rd.invert(make_problem(model(lambda a, b, c: xp.array([a])), prior, [0], 1e9), seed=0)
    exact = [stats.uniform(2, 3), stats.loguniform(1e-3, 10), stats.lognorm(1.5, scale=50)]
    for name, distribution in zip(prior, exact, strict=True):
        assert_quantiles(result.posterior[name], {q: distribution.ppf(q) for q in (0.1, 0.5, 0.9)})
    assert result.summary["sd_not_estimable"] == ["c"]  # its kurtosis is 10,000
    assert len(result.summary["warnings"]) == 1
