"""Hierarchies, SciPy priors and truncation, against quadrature and conjugate posteriors."""

import numpy as np
import pytest
from monte_carlo import assert_marginals, assert_moments, assert_quantiles
from scipy import stats
from scipy.special import softmax

import retrodict as rd
from retrodict.inference.centred_search import find_best_centred_mode
from retrodict.inference.settings import Settings, open_context
from retrodict.inference.strategies.centred import CentredStrategy
from retrodict.optimisation.centred_modes import CentredTarget

SCHOOL_EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SCHOOL_SDS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
LOG_TAUS = np.linspace(-12, 8, 8001)


def build_group_problem(model, data, noise_sd):
    prior = {
        "theta": rd.Normal("mu", "tau", size=len(data)),
        "mu": rd.Normal(0, 5),
        "tau": stats.halfcauchy(scale=5),
    }
    return rd.Problem(model, prior, data, rd.GaussianNoise(sd=noise_sd))


def simulate_groups(count, noise_sd):
    return 2 + np.hypot(3, noise_sd) * np.random.default_rng(1).standard_normal(count)


def assert_group_posterior(result, data, noise_sd):
    """Compare with quadrature over tau, given which mu and theta are normal."""
    tau = np.exp(LOG_TAUS)
    variances = tau[:, None] ** 2 + noise_sd**2 + 0 * data
    precision = (1 / variances).sum(axis=1) + 1 / 25
    mu = (data / variances).sum(axis=1) / precision
    cost = (np.log(variances) + data**2 / variances).sum(axis=1) - mu**2 * precision
    weights = softmax(
        stats.halfcauchy.logpdf(tau, scale=5) + LOG_TAUS - (cost + np.log(precision)) / 2
    )
    assert result.trusted
    levels = [0.05, 0.5, 0.95]
    quantiles = np.interp(levels, np.cumsum(weights) - weights / 2, tau)
    assert_quantiles(result.posterior["tau"], dict(zip(levels, quantiles, strict=True)))
    gain = tau**2 / variances[:, 0]
    theta = mu + gain * (data[0] - mu), (1 - gain) * tau**2 + (1 - gain) ** 2 / precision
    for draws, (means, conditional_variances) in [
        (result.posterior["mu"], (mu, 1 / precision)),
        (result.posterior["theta"][..., 0], theta),
    ]:
        mean = weights @ means
        assert_moments(draws, mean, weights @ (conditional_variances + (means - mean) ** 2))


def copy_effects(theta):
    return theta


def test_eight_schools():
    problem = build_group_problem(rd.BlackBox(copy_effects), SCHOOL_EFFECTS, SCHOOL_SDS)
    assert_group_posterior(rd.invert(problem, seed=0), SCHOOL_EFFECTS, SCHOOL_SDS)


@pytest.mark.parametrize(
    ("model_class", "count", "noise_sd"),
    [
        (rd.BlackBox, 8, 0.01),
        pytest.param(rd.Differentiable, 4, 1.0, marks=pytest.mark.slow),
        pytest.param(rd.Differentiable, 300, 0.3, marks=pytest.mark.slow),
        pytest.param(rd.BlackBox, 100, 10.0, marks=pytest.mark.slow),
    ],
)
def test_strong_data_and_many_groups_are_sampled_in_centred_coordinates(
    model_class, count, noise_sd
):
    data = simulate_groups(count, noise_sd)
    result = rd.invert(build_group_problem(model_class(copy_effects), data, noise_sd), seed=0)
    assert result.summary["method"].startswith("centred")
    assert result.summary["full_solves"] < 30_000
    assert_group_posterior(result, data, noise_sd)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_class", "count", "kernel_name"),
    [(rd.Differentiable, 60, "split-hmc"), (rd.BlackBox, 24, "mgli-prior")],
)
def test_a_nonlinear_model_of_many_groups_needs_local_moves(model_class, count, kernel_name):
    noise_sd, rng = 0.6, np.random.default_rng(2)

    def predict(theta):
        return theta + theta**3 / 3

    data = predict(rng.standard_normal(count)) + noise_sd * rng.standard_normal(count)
    prior = {"theta": rd.Normal(0, "tau", size=count), "tau": rd.Uniform(0.3, 2)}
    problem = rd.Problem(model_class(predict), prior, data, rd.GaussianNoise(sd=noise_sd))
    result = rd.invert(problem, seed=0, method=CentredStrategy(), max_solves=300_000)
    theta, tau = np.linspace(-5, 5, 2001), np.linspace(0.3, 2, 341)
    likelihoods = stats.norm.pdf(data[:, None], predict(theta), noise_sd)
    evidences = likelihoods @ stats.norm.pdf(theta[:, None], 0, tau)
    assert result.summary["method"] == f"centred {kernel_name}"
    assert_marginals(result, {"tau": (tau, softmax(np.log(evidences).sum(axis=0)))})


@pytest.mark.slow
def test_a_child_with_two_modes_is_not_reduced_to_one():
    prior = {"theta": rd.Normal(0, "tau", size=2), "tau": rd.LogNormal(2, 0.3)}
    model = rd.BlackBox(lambda theta: np.array([theta[0] ** 2, theta[1]]))
    result = rd.invert(rd.Problem(model, prior, [4, 1], rd.GaussianNoise(sd=0.5)), seed=0)
    assert_quantiles(result.posterior["theta"][..., 0], {0.5: 0})


def test_the_centred_gradient_of_three_levels_matches_differences():
    prior = {
        "leaf": rd.Normal("group", "spread", low=-9, size=(3, 2)),
        "group": stats.t(5, "mu", [1, 2]),
        "spread": rd.LogNormal("scale", 0.5, size=2),
        "scale": stats.gamma(4, scale=0.25),
        "mu": rd.Normal(0, 3),
    }
    data = np.arange(6.0).reshape(3, 2)
    model = rd.BlackBox(lambda leaf: leaf, jacobian=lambda leaf: np.eye(6))
    problem = rd.Problem(model, prior, data, rd.GaussianNoise(sd=0.1))
    with open_context(problem, Settings(seed=0, progress=False)) as context:
        mode = find_best_centred_mode(context)
        target = CentredTarget(context.full, mode.centring)
        w, steps = mode.w + 0.3, 1e-5 * np.eye(len(mode.w))
        differences = (target.compute_misfit(w + steps) - target.compute_misfit(w - steps)) / 2e-5
        np.testing.assert_allclose(target.compute_gradients(w[None])[1][0], differences, atol=1e-3)
        z = mode.centring.transform_centred(w)[0]
        np.testing.assert_allclose(mode.centring.invert_transform(z), w, atol=1e-9)


def test_the_best_fit_of_a_scale_is_the_spread_of_its_children():
    data = simulate_groups(40, 0.1)
    model = rd.BlackBox(copy_effects, jacobian=lambda theta: np.eye(40))
    problem = build_group_problem(model, data, 0.1)
    assert rd.best_fit(problem, seed=0).parameters["tau"] == pytest.approx(data.std(), rel=0.05)
    gaussian = rd.laplace(problem)
    assert gaussian.mean["tau"] == pytest.approx(data.std(), rel=0.05)
    np.testing.assert_allclose(gaussian.sd["theta"], 0.1, rtol=0.01)


@pytest.mark.parametrize(
    "method",
    [
        "auto",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ["nuts", "adaptive-metropolis", "smc", "split-hmc", "emulator"]
        ),
    ],
)
def test_scipy_and_truncated_priors_against_quadrature(method):
    model_class = rd.BlackBox if method in ("auto", "emulator") else rd.Differentiable
    model = model_class(lambda a, b, offset: np.array([1, 0]) * a + np.array([0, 1]) * b + offset)
    prior = {"a": stats.beta(4, 12), "b": rd.Normal(-3, 1, low=0), "offset": 2.0}
    problem = rd.Problem(model, prior, [2.5, 2.4], rd.GaussianNoise(sd=[0.1, 0.3]))
    a, b = (np.arange(1000) + 0.5) / 1000, (np.arange(1000) + 0.5) / 400
    marginals = {
        "a": (a, softmax(stats.beta.logpdf(a, 4, 12) + stats.norm.logpdf(a, 0.5, 0.1))),
        "b": (b, softmax(stats.norm.logpdf(b, -3, 1) + stats.norm.logpdf(b, 0.4, 0.3))),
    }
    result = rd.invert(problem, seed=0, method=method)
    assert_marginals(result, marginals, slack=0.05 * (method == "emulator"))
