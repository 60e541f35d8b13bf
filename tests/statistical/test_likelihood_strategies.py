"""Each kind of likelihood on each strategy, against SciPy's densities summed on a grid."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest
import skfem
from likelihood_cases import build_negative_binomial, censor_data
from monte_carlo import assert_marginals, assert_moments
from scipy import stats
from scipy.interpolate import CubicSpline
from scipy.special import logsumexp, softmax
from skfem.models.poisson import laplace

import retrodict as rd

TIMES, GROUPS = np.linspace(0, 5, 20), np.array(["a", "b"] * 10)
UNKNOWN_PRIOR = rd.LogNormal(0.3, 0.7)
LOG_UNKNOWNS = np.log(0.3) + 0.7 * np.linspace(-6, 6, 97)
UNKNOWNS = np.exp(LOG_UNKNOWNS)[:, None, None]


class Observed(NamedTuple):
    """Data with their noise, and each datum's log-density (unknowns, rows, data) for outputs."""

    data: np.ndarray
    noise: object
    compute_pointwise: Callable
    unknown: str = ""
    groups: np.ndarray = np.zeros(len(TIMES))


def observe_counts(y, rng):
    data = rng.poisson(y)
    return Observed(data, rd.PoissonNoise(), lambda y: stats.poisson.logpmf(data, y)[None])


def observe_dispersed_counts(y, rng):
    data = build_negative_binomial(y, 1.0).rvs(random_state=rng)
    noise = rd.NegativeBinomialNoise(dispersion=UNKNOWN_PRIOR)
    return Observed(
        data, noise, lambda y: build_negative_binomial(y, UNKNOWNS).logpmf(data), "noise_dispersion"
    )


def observe_grouped_lognormal(y, rng):
    data = y * np.exp(np.where(GROUPS == "a", 0.1, 0.5) * rng.standard_normal(len(y)))
    data[3] = np.nan
    noise = rd.LogNormalNoise(sigma=UNKNOWN_PRIOR, groups=GROUPS)
    return Observed(
        data,
        noise,
        lambda y: stats.norm.logpdf(np.log(data), np.log(y), UNKNOWNS),
        "noise_sigma",
        GROUPS,
    )


def observe_censored_lognormal(y, rng):
    values = y * np.exp(0.3 * rng.standard_normal(len(y)))
    data = np.clip(values, *np.quantile(values, [0.4, 0.9]))
    sides = np.sign(values - data)
    noise = rd.LogNormalNoise(sigma=0.3, censoring=sides)
    return Observed(data, noise, lambda y: censor_data(stats.lognorm(0.3, 0, y), data, sides)[None])


def observe_censored_student(y, rng):
    values = y + 0.3 * rng.standard_t(4, len(y))
    data = np.maximum(values, np.quantile(values, 0.4))
    sides = np.sign(values - data)
    noise = rd.StudentNoise(sd=UNKNOWN_PRIOR, censoring=sides)
    return Observed(
        data, noise, lambda y: censor_data(stats.t(4, y, UNKNOWNS), data, sides), "noise_sd"
    )


def observe_with_gaps(y, rng):
    data = y + 0.3 * rng.standard_normal(len(y))
    data[::3] = np.nan
    noise = rd.GaussianNoise(sd=UNKNOWN_PRIOR)
    return Observed(data, noise, lambda y: stats.norm.logpdf(data, y, UNKNOWNS), "noise_sd")


OBSERVERS = {
    "poisson": observe_counts,
    "dispersion": observe_dispersed_counts,
    "groups": observe_grouped_lognormal,
    "limits": observe_censored_lognormal,
    "student": observe_censored_student,
    "gaps": observe_with_gaps,
}


def assert_matches_quadrature(result, draws, observed, grid, outputs, slack=0.0):
    """Assert the posterior of a standard normal scalar, whose values `grid` give `outputs`."""
    pointwise = np.where(np.isnan(observed.data), 0, observed.compute_pointwise(outputs))
    log_prior = -(np.linspace(-6, 6, len(pointwise))[:, None] ** 2) / 2
    joints = [
        pointwise[..., observed.groups == g].sum(-1) + log_prior for g in np.unique(observed.groups)
    ]
    weights = softmax(sum(logsumexp(joint, axis=0) for joint in joints) - grid**2 / 2)
    assert weights[0] + weights[-1] < 1e-4, "the grid must cover the posterior"
    mean = weights @ grid
    assert_moments(draws, mean, weights @ (grid - mean) ** 2, slack)
    for index, joint in enumerate(joints if observed.unknown else []):
        marginal = softmax(joint, axis=0) @ weights
        mean, logarithms = (
            marginal @ LOG_UNKNOWNS,
            np.log(result.posterior[observed.unknown].values),
        )
        variance = marginal @ (LOG_UNKNOWNS - mean) ** 2
        assert_moments(np.atleast_3d(logarithms)[..., index], mean, variance, slack)
    assert not [text for text in result.summary["warnings"] if "Poor fit" in text]


def predict_decay(rate, xp=np):
    return 20 * xp.exp(-xp.exp(0.3 * rate) * TIMES)


@pytest.mark.slow_cases(
    *(f"{name}-{method}" for name in OBSERVERS for method in ("nuts", "emulator")),
    "dispersion-exact",
    "student-exact",
    "limits-exact",
    "gaps-exact",
)
@pytest.mark.parametrize("method", ["exact", "nuts", "emulator"])
@pytest.mark.parametrize("name", OBSERVERS)
def test_a_function_of_one_unknown(name, method):
    observed = OBSERVERS[name](predict_decay(0.5), np.random.default_rng(0))
    model = (
        rd.Differentiable(lambda rate: predict_decay(rate, jnp))
        if method == "nuts"
        else rd.BlackBox(lambda rate: predict_decay(rate))
    )
    problem = rd.Problem(model, {"rate": rd.Normal(0, 1)}, observed.data, observed.noise)
    result = rd.invert(problem, seed=0, method=method)
    assert result.summary["route"] == ("emulator" if method == "emulator" else "full")
    draws = result.posterior["rate"].values
    grid = draws.mean() + draws.std() * np.linspace(-8, 8, 161)
    assert_matches_quadrature(result, draws, observed, grid, predict_decay(grid[:, None]))
    predictions = result.groups["posterior_predictive"]["prediction"]
    expected = predict_decay(draws[:, predictions["draw"].values, None])
    np.testing.assert_allclose(predictions, expected, rtol=0.02, atol=0.01)


@cache
def build_rod():
    """Return a nonlinear rod with 20 sensors, and an interpolant of its outputs in the rate."""
    basis = skfem.Basis(skfem.MeshLine(np.linspace(0, 1, 61)), skfem.ElementLineP1())
    model = rd.fem.model(
        basis,
        linear=laplace,
        terms=[rd.fem.Integral(lambda u, rate: 30 * jnp.exp(0.5 * rate) * u * (1 + u))],
        fixed=[rd.fem.Fixed([0], 1.0), rd.fem.Fixed([60], 0.0)],
        outputs=20 * basis.probes(np.linspace(0.02, 0.8, len(TIMES))[None]),
    )
    knots = np.linspace(-5, 5, 41)
    logarithms = CubicSpline(knots, np.log([model(rate=rate) for rate in knots]))
    return model, lambda rates: np.exp(logarithms(rates))


@pytest.mark.slow
@pytest.mark.parametrize("name", OBSERVERS)
def test_a_reduced_pde(name):
    model, predict = build_rod()
    observed = OBSERVERS[name](predict(0.5), np.random.default_rng(1))
    problem = rd.Problem(model, {"rate": rd.Normal(0, 1)}, observed.data, observed.noise)
    result = rd.invert(problem, seed=0)
    assert result.summary["route"] == "reduced"
    draws = result.posterior["rate"].values
    grid = draws.mean() + draws.std() * np.linspace(-6, 6, 121)
    assert_matches_quadrature(result, draws, observed, grid, predict(grid), 0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method"),
    [
        *((name, "auto") for name in OBSERVERS),
        ("poisson", "joint"),
        ("groups", "joint"),
        ("gaps", "joint"),
    ],
)
def test_a_field_whose_mean_sets_the_outputs(name, method):
    sites = np.linspace(0, 1, 100)
    weights = np.ones(len(sites)) / np.exp(-np.abs(sites - sites[:, None]) / 0.25).sum() ** 0.5
    observed = OBSERVERS[name](predict_decay(0.5), np.random.default_rng(2))
    model = rd.Differentiable(lambda f: predict_decay(f @ weights, jnp))
    prior = {"f": rd.KernelField(sites, sd=1, length=0.5)}
    result = rd.invert(
        rd.Problem(model, prior, observed.data, observed.noise), seed=0, method=method
    )
    draws = result.posterior["f"].values @ weights
    grid = draws.mean() + draws.std() * np.linspace(-8, 8, 161)
    assert_matches_quadrature(result, draws, observed, grid, predict_decay(grid[:, None]), 0.05)


@pytest.mark.slow_cases("emulator")
@pytest.mark.parametrize("method", ["exact", "emulator"])
def test_counts_from_zero_to_a_billion_have_the_conjugate_posterior(method):
    """One rate has an exposure of 1e9. The other has only zero counts, and one prediction of 0."""
    exposures, counts = np.geomspace(1e-2, 1e9, 12), np.zeros(15)
    counts[:12] = np.random.default_rng(0).poisson(exposures)
    model = rd.BlackBox(lambda a, b: np.r_[a * exposures, b * np.array([0.0, 1, 2])])
    prior = {"a": stats.gamma(2), "b": stats.gamma(2)}
    result = rd.invert(rd.Problem(model, prior, counts, rd.PoissonNoise()), seed=0, method=method)
    assert result.summary["route"] == ("emulator" if method == "emulator" else "full")
    assert not result.summary["failed_solves"]
    for name, shape, rate in [("a", 2 + counts.sum(), 1 + exposures.sum()), ("b", 2, 4)]:
        assert_moments(
            result.posterior[name], shape / rate, shape / rate**2, kurtosis=3 + 6 / shape
        )


@pytest.mark.slow_cases("emulator")
@pytest.mark.parametrize("method", ["exact", "emulator"])
def test_lognormal_data_over_ten_decades_have_the_conjugate_posterior(method):
    design = np.column_stack([np.ones(len(TIMES)), -TIMES])
    logarithms = design @ [2, 4.6] + 0.8 * np.random.default_rng(0).standard_normal(len(TIMES))
    model, prior = rd.BlackBox(lambda b: np.exp(design @ b)), {"b": rd.Normal([0, 0], 10)}
    problem = rd.Problem(model, prior, np.exp(logarithms), rd.LogNormalNoise(sigma=0.8))
    result = rd.invert(problem, seed=0, method=method)
    assert result.summary["route"] == ("emulator" if method == "emulator" else "full")
    covariance = np.linalg.inv(design.T @ design / 0.64 + np.eye(2) / 100)
    for index, mean in enumerate(covariance @ design.T @ logarithms / 0.64):
        assert_moments(result.posterior["b"][..., index], mean, covariance[index, index])


def test_predictions_outside_the_support_are_counted_and_cut_the_posterior():
    model, counts = rd.BlackBox(lambda rate: np.full(3, rate)), [0, 0, 0]
    problem = rd.Problem(model, {"rate": rd.Normal(0.2, 1)}, counts, rd.PoissonNoise())
    result = rd.invert(problem, seed=0)
    grid = (np.arange(1000) + 0.5) / 200
    assert_marginals(result, {"rate": (grid, softmax(-3 * grid - (grid - 0.2) ** 2 / 2))})
    count = result.summary["failed_solves"]
    assert (
        f"{count:,} of them predicted a value outside the support" in result.summary["warnings"][0]
    )


@pytest.mark.slow
def test_hundreds_of_groups_with_a_heavy_tailed_prior():
    rng, grid = np.random.default_rng(0), np.linspace(0.85, 1.15, 151)
    groups = np.repeat(np.arange(300), rng.integers(3, 12, 300))
    data = 1 + np.exp(rng.standard_normal(300) / 2)[groups] * rng.standard_normal(len(groups))
    noise = rd.GaussianNoise(sd=stats.halfcauchy(), groups=groups)
    model = rd.BlackBox(lambda mean: np.full(len(data), mean))
    result = rd.invert(rd.Problem(model, {"mean": rd.Normal(0, 10)}, data, noise), seed=0)

    logarithms = np.linspace(-7, 6, 260)[:, None]
    log_prior = stats.halfcauchy.logpdf(np.exp(logarithms)) + logarithms
    joints = [
        log_prior
        - len(part) * logarithms
        - ((part[:, None] - grid) ** 2).sum(0) / 2 * np.exp(-2 * logarithms)
        for part in np.split(data, np.flatnonzero(np.diff(groups)) + 1)
    ]
    weights = softmax(logsumexp(joints, axis=1).sum(axis=0) - grid**2 / 200)
    assert_marginals(result, {"mean": (grid, weights)})
    for index in (0, 150, 299):
        marginal = softmax(joints[index], axis=0) @ weights
        mean = marginal @ logarithms[:, 0]
        draws = np.log(result.posterior["noise_sd"].values[..., index])
        assert_moments(draws, mean, marginal @ (logarithms[:, 0] - mean) ** 2)


@pytest.mark.slow
def test_a_group_that_can_be_fitted_exactly_is_not_trusted_wrongly():
    """The unknowns fit the second group's 60 data exactly, so its level may be 1e-8."""
    rng = np.random.default_rng(0)
    data = np.r_[0.1 * rng.standard_normal(30), rng.standard_normal(60)]
    model = rd.Differentiable(lambda f: jnp.concatenate([jnp.zeros(30) + 0 * f[0], f]))
    noise = rd.GaussianNoise(sd=rd.LogUniform(1e-8, 10), groups=[0] * 30 + [1] * 60)
    with pytest.raises(rd.NotConverged, match="fit these data exactly"):
        rd.invert(rd.Problem(model, {"f": rd.Normal(0, 1, size=60)}, data, noise), seed=0)
