"""`rd.Likelihood`, against quadrature and the derivatives of known densities."""

from dataclasses import replace

import jax.numpy as jnp
import jax.scipy.stats
import numpy as np
import pytest
from monte_carlo import assert_marginals
from quadrature import compute_log_prior
from scipy import special, stats

import retrodict as rd
from retrodict.numerics.backend import use_double_precision

T = np.linspace(0.1, 2, 24)
UNIFORMS = np.random.default_rng(3).permutation(np.linspace(0.02, 0.98, len(T)))
LINE = 1 + 0.5 * T
LINE_PRIOR = {"a": rd.Normal(0.8, 0.5), "b": rd.Normal(0.3, 0.5)}
SLOPE_PRIOR = {"b": rd.Normal(0, 1), "sigma": rd.LogNormal(1, 1.5)}


def predict_line(a, b):
    return a + b * T


def predict_slope(b):
    return 1 + b * T


def compute_normal_density(predicted, data, sigma):
    return stats.norm.logpdf(data, predicted, sigma)


def compute_jax_normal_density(predicted, data, sigma):
    return jax.scipy.stats.norm.logpdf(data, predicted, sigma)


def compute_mixture_density(predicted, data):
    narrow, wide = (stats.norm.logpdf(data, predicted, sd) for sd in (0.1, 2))
    return np.logaddexp(narrow + np.log(0.9), wide + np.log(0.1))


# The log-density of each case, and its data.
CASES = {
    "logit": (
        lambda predicted, data: data * predicted - np.logaddexp(0, predicted),
        1.0 * (special.expit(LINE) > UNIFORMS),
    ),
    "binomial": (
        lambda predicted, data: stats.binom.logpmf(data, 20, predicted / 3),
        stats.binom.ppf(UNIFORMS, 20, LINE / 3),
    ),
    "gamma": (
        lambda predicted, data: stats.gamma.logpdf(data, 5, scale=predicted / 5),
        stats.gamma.ppf(UNIFORMS, 5, scale=LINE / 5),
    ),
    "log link": (
        lambda predicted, data: data * (predicted + 8) - np.exp(predicted + 8),
        stats.poisson.ppf(UNIFORMS, np.exp(LINE + 8)),
    ),
    "laplace": (
        lambda predicted, data: -abs(data - predicted) / 0.05,
        stats.laplace.ppf(UNIFORMS, LINE, 0.05),
    ),
    "skewed": (
        lambda predicted, data: stats.gumbel_r.logpdf(data, predicted, 0.2),
        stats.gumbel_r.ppf(UNIFORMS, LINE, 0.2),
    ),
    "mixture": (
        compute_mixture_density,
        stats.norm.ppf(UNIFORMS, LINE, 0.1) + 3.0 * (np.arange(len(T)) % 11 == 5),
    ),
    "uniform": (
        lambda predicted, data: np.where(abs(data - predicted) < 0.05, 0.0, -np.inf),
        LINE + 0.08 * (UNIFORMS - 0.5),
    ),
}
NORMAL_DATA = stats.norm.ppf(UNIFORMS, LINE, 0.02)


def integrate_posterior(problem, predict, density, result):
    """Return the marginals of two parameters, on a grid that spans twice the draws' range."""
    axes = {}
    for name in problem.prior:
        low, high = np.quantile(result.posterior[name], [0, 1])
        axes[name] = np.linspace(1.5 * low - 0.5 * high, 1.5 * high - 0.5 * low, 150)
    columns = np.meshgrid(*axes.values(), indexing="ij")
    grid = {name: column[..., None] for name, column in zip(axes, columns, strict=True)}
    observed_mask = ~np.isnan(problem.data)
    with np.errstate(all="ignore"):
        log_density = density(predict(grid), problem.data, grid)[..., observed_mask].sum(axis=-1)
        log_density += sum(compute_log_prior(problem.prior[k], grid[k][..., 0]) for k in axes)
    weights = np.exp(np.nan_to_num(log_density - np.nanmax(log_density), nan=-np.inf))
    return {k: (axes[k], weights.sum(axis=1 - i) / weights.sum()) for i, k in enumerate(axes)}


def build_slope_problem(model_class=rd.BlackBox, density=compute_normal_density, data=NORMAL_DATA):
    return rd.Problem(model_class(predict_slope), SLOPE_PRIOR, data, rd.Likelihood(density))


def assert_slope_posterior(problem, result):
    def compute_density(predicted, data, grid):
        return stats.norm.logpdf(data, predicted, grid["sigma"])

    marginals = integrate_posterior(
        problem, lambda g: predict_slope(g["b"]), compute_density, result
    )
    assert_marginals(result, marginals, slack=0.02)


@pytest.mark.slow_cases(*list(CASES)[1:])
@pytest.mark.parametrize("case", CASES)
def test_the_posterior_matches_quadrature(case):
    density, data = CASES[case]
    problem = rd.Problem(rd.BlackBox(predict_line), LINE_PRIOR, data, rd.Likelihood(density))
    result = rd.invert(problem, seed=0, reduced=False)
    marginals = integrate_posterior(
        problem, lambda grid: predict_line(**grid), lambda y, d, _: density(y, d), result
    )
    assert_marginals(result, marginals, slack=0.02)
    assert list(result.groups["posterior_predictive"]) == ["prediction"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_class", "density", "method"),
    [
        (rd.BlackBox, compute_normal_density, "emulator"),
        (rd.BlackBox, compute_jax_normal_density, "exact"),
        (rd.Differentiable, compute_jax_normal_density, "nuts"),
        (rd.Differentiable, compute_normal_density, "nuts"),
        (rd.Differentiable, compute_normal_density, "adaptive-metropolis"),
        (rd.Differentiable, compute_normal_density, "split-hmc"),
    ],
)
def test_a_parameter_of_the_likelihood_alone_is_inferred(model_class, density, method):
    problem = build_slope_problem(model_class, density)
    assert_slope_posterior(problem, rd.invert(problem, seed=0, method=method, ess=200))


@pytest.mark.parametrize("density", [compute_normal_density, compute_jax_normal_density])
def test_the_gradient_and_the_information_are_those_of_a_normal_density(density):
    data = np.where(np.arange(len(T)) == 3, np.nan, NORMAL_DATA)
    problem = build_slope_problem(density=density)
    likelihood = problem.noise.bind_prior(problem.joint).build_likelihood(data)
    sigma, errors = 0.02, np.nan_to_num(data - LINE)
    outputs = np.r_[LINE, sigma]
    with use_double_precision():
        gradient = likelihood.compute_gradient(outputs)
        root = likelihood.build_fisher_factor(outputs)(1 / likelihood.scales)
    count, squares = len(T) - 1, errors @ errors / sigma**2
    np.testing.assert_allclose(gradient, np.r_[errors / sigma, squares - count] / sigma, 1e-5, 1e-5)
    expected = np.r_[~np.isnan(data), 3 * squares - count] / sigma**2
    np.testing.assert_allclose(root**2, expected, 0.05, 1e-6)
    pointwise = likelihood.compute_pointwise_log_density(outputs)
    np.testing.assert_allclose(pointwise, np.r_[stats.norm.logpdf(data, LINE, sigma), np.nan])


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_the_scales_follow_the_unit_of_the_data(unit):
    noise = rd.Likelihood(lambda y, data: stats.norm.logpdf(data, y + 7 * unit, 0.3 * unit))
    likelihood = noise.build_likelihood(unit * NORMAL_DATA)
    np.testing.assert_allclose(likelihood.scales / unit, 0.3, 0.25)
    np.testing.assert_allclose(likelihood.data / unit, NORMAL_DATA - 7, atol=0.4)


@pytest.mark.slow
def test_the_result_has_the_noise_at_the_posterior_and_no_replicates():
    problem = rd.Problem(
        rd.BlackBox(lambda b: {"level": predict_slope(b), "slope": b}),
        SLOPE_PRIOR,
        {"level": NORMAL_DATA, "slope": 0.4},
        {"level": rd.Likelihood(compute_normal_density), "slope": rd.GaussianNoise(sd=0.1)},
    )
    result = rd.invert(problem, seed=0, reduced=False)
    noise_sd = result.groups["constant_data"]["level_noise_sd"]
    np.testing.assert_allclose(noise_sd, float(result.posterior["sigma"].mean()), rtol=0.1)
    replicated = set(result.groups["posterior_predictive"]) & set(problem.data)
    assert replicated == {"slope"}


def test_a_density_that_couples_the_data_has_the_right_gradient():
    def compute_autoregressive_density(predicted, data):
        errors = data - predicted
        return -((errors - 0.8 * np.r_[0, errors[:-1]]) ** 2) / 2

    likelihood = rd.Likelihood(compute_autoregressive_density).build_likelihood(NORMAL_DATA)
    difference = np.eye(len(T)) - 0.8 * np.eye(len(T), k=-1)
    expected = difference.T @ difference @ (NORMAL_DATA - T)
    np.testing.assert_allclose(likelihood.compute_gradient(T), expected, atol=1e-7)


def test_one_invalid_row_does_not_reject_the_others_in_its_batch():
    def compute_guarded_density(predicted, data):
        if (predicted < 0).any():
            return np.full_like(predicted, -np.inf)
        return -((data - predicted) ** 2)

    likelihood = rd.Likelihood(compute_guarded_density).build_likelihood(NORMAL_DATA)
    valid, invalid = likelihood.compute_log_density(np.array([LINE, -LINE]))
    assert (valid, invalid) == (pytest.approx(-np.sum((NORMAL_DATA - LINE) ** 2)), -np.inf)


@pytest.mark.parametrize(
    "density",
    [
        lambda predicted, data, **p: stats.norm.logpdf(data, predicted, p["sigma"]),
        compute_normal_density,
    ],
)
def test_the_best_fit_has_the_maximum_likelihood_level(density):
    prior = {"b": rd.Uniform(-2, 2), "sigma": rd.LogUniform(1e-4, 10)}
    fit = rd.best_fit(replace(build_slope_problem(density=density), prior=prior), seed=0)
    slope = T @ (NORMAL_DATA - 1) / (T @ T)
    sigma = np.sqrt(np.mean((NORMAL_DATA - predict_slope(slope)) ** 2))
    assert fit.parameters == pytest.approx({"b": slope, "sigma": sigma}, rel=2e-3)
    np.testing.assert_allclose(fit.prediction, predict_slope(slope), 1e-4)


def test_it_joins_other_data_sets_and_receives_fixed_values():
    problem = rd.Problem(
        rd.BlackBox(lambda b: {"level": predict_slope(b), "slope": np.array([b])}),
        SLOPE_PRIOR | {"dof": 4},
        {"level": NORMAL_DATA, "slope": [0.4]},
        {
            "level": rd.Likelihood(lambda y, d, dof, sigma: stats.t.logpdf(d, dof, y, sigma)),
            "slope": rd.GaussianNoise(sd=0.1),
        },
    )
    outputs = problem.forward_model(b=0.5, sigma=0.03, dof=4)
    expected = stats.t.logpdf(NORMAL_DATA, 4, LINE, 0.03).sum() + stats.norm.logpdf(0.4, 0.5, 0.1)
    assert problem.likelihood.compute_log_density(outputs) == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.usefixtures("without_reports")
def test_a_changed_function_is_noticed_on_resuming(tmp_path):
    def invert_line(sd):
        noise = rd.Likelihood(lambda predicted, data: -(((data - predicted) / sd) ** 2) / 2)
        problem = rd.Problem(rd.BlackBox(predict_line), LINE_PRIOR, NORMAL_DATA, noise)
        return rd.invert(problem, out=tmp_path, reduced=False).posterior["a"]

    np.testing.assert_array_equal(invert_line(0.02), invert_line(0.02))
    with pytest.raises(rd.InputError, match="different noise"):
        invert_line(0.021)


@pytest.mark.parametrize(
    ("density", "message"),
    [
        (lambda y, data, sigma: np.sum(y - data), r"shape \(24,\), but returns shape \(\)"),
        (lambda y, data, sigma: jnp.sum(y - data), "Do not sum them"),
        (lambda y, data, sigm: y, "needs 'sigm'.*Did you mean 'sigma'"),
        (lambda y, data: -(y**2), "no parameter 'sigma'"),
        (lambda y, data, sigma: None, "returns None"),
        (lambda y, data, sigma: {}["key"], "raised KeyError"),
        (lambda y, data, sigma: stats.poisson.logpmf(data, y), r"not finite for data\[0\] = 1\.0"),
        (3.0, "must be a function"),
    ],
)
def test_an_invalid_function_is_refused(density, message):
    with pytest.raises(rd.InputError, match=message):
        build_slope_problem(density=density)
