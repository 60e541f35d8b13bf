"""Tests common to every sampler, followed by tests of individual samplers."""

import jax.numpy as jnp
import numpy as np
import pytest
from monte_carlo import assert_marginals, assert_mean, assert_moments
from problems import make_problem
from quadrature import integrate_marginals
from scipy import special, stats

import retrodict as rd
from retrodict.inference.samplers import dense as samplers

METHODS = [*samplers.DENSE_SAMPLERS, "delayed-acceptance"]
for_each_method = pytest.mark.parametrize("method", METHODS)


def invert_with_method(kind, method, outputs, derivative, prior, data, sd, **options):
    """Invert with `method`, adding the derivative or biased approximation that it requires."""
    model, xp = kind
    name = next(iter(prior))
    derivatives = {}
    if method == "nuts" and model is rd.BlackBox:
        derivatives = {"jacobian": lambda **x: derivative(x[name])}
    if method == "delayed-acceptance":
        options["reduced"] = model(lambda **x: outputs(xp, x[name]) + 0.3 * sd)
    problem = make_problem(model(lambda **x: outputs(xp, x[name]), **derivatives), prior, data, sd)
    result = rd.invert(problem, seed=0, method=method, **options)
    assert result.summary["method"] == method
    return result


@pytest.mark.slow_cases(
    "black box-adaptive-metropolis",
    "black box-nuts",
    "black box-stretched-gaussian",
    "black box-uniform-box",
    "differentiable-stretched-gaussian",
)
@for_each_method
def test_gaussian_with_a_prior_off_centre(kind, method):
    result = invert_with_method(
        kind, method, lambda xp, x: x, lambda x: 1.0, {"x": rd.Normal(3, 1)}, [5], 1, ess=2000
    )
    assert_moments(result.posterior["x"], 4, 0.5)
    assert result.summary["model_error"] == 0


@pytest.mark.slow_cases("differentiable-nuts")
@for_each_method
@pytest.mark.parametrize(
    "kind", [pytest.param("black box", marks=pytest.mark.study), "differentiable"], indirect=True
)
def test_skewed_density(kind, method):
    """The log-density 2x − exp(x) exposes a wrong sign or a wrong proposal density."""

    def compute_root(xp, x):  # its square is twice the negative log-density, plus a constant
        return xp.sqrt(2 * (xp.exp(x) - 2 * x) - 1.2)

    def compute_derivative(x):
        return (np.exp(x) - 2) / compute_root(np, x)

    if method == "stretched-gaussian":  # a signed root has the slope that this proposal relies on
        centre = np.log(2)

        def compute_root(xp, x):
            return xp.sign(x - centre) * xp.sqrt(
                abs(2 * (xp.exp(x) - 2 - 2 * (x - centre))) + 1e-30
            )

    result = invert_with_method(
        kind, method, compute_root, compute_derivative, {"x": rd.Uniform(-15, 5)}, [0], 1, ess=1500
    )
    mean, variance = special.digamma(2), special.polygamma(1, 2)
    assert (mean, variance) == pytest.approx((0.423, 0.645), abs=1e-3)
    assert_moments(result.posterior["x"], mean, variance)
    cubes = ((result.posterior["x"] - mean) / np.sqrt(variance)) ** 3
    assert_mean(cubes, special.polygamma(2, 2) / variance**1.5)


@pytest.mark.slow_cases(
    "black box-nuts",
    "black box-stretched-gaussian",
    "black box-uniform-box",
    "differentiable-stretched-gaussian",
)
@for_each_method
def test_nan_is_rejected_and_counted(kind, method):
    def truncate_outputs(xp, x):
        return xp.where(x > 1, xp.nan, x)

    result = invert_with_method(
        kind, method, truncate_outputs, lambda x: 1.0, {"x": rd.Normal(0, 1)}, [0], 1e6
    )
    exact = stats.truncnorm(-np.inf, 1)
    assert result.posterior["x"].max() <= 1
    assert_moments(result.posterior["x"], exact.mean(), exact.var())
    assert result.summary["failed_solves"] > 50
    assert "cut the posterior at x = 1" in result.summary["warnings"][0]


@pytest.mark.slow_cases("box", "nuts", "stretched")
@pytest.mark.parametrize(
    "method",
    [rd.UniformBox({"a": 1.5, "k": 0.8}), rd.StretchedGaussian(1.5), "adaptive-metropolis", "nuts"],
    ids=["box", "stretched", "adaptive", "nuts"],
)
def test_curvature_that_varies_under_transformed_priors(method):
    t = np.array([0.0, 1.0, 3.0])
    prior = {"a": rd.LogNormal(1, 0.5), "k": rd.LogUniform(0.1, 2)}
    problem = make_problem(
        rd.Differentiable(lambda a, k: a * jnp.exp(-k * t)), prior, [1.5, 0.7, 0.2], 0.3
    )
    exact = integrate_marginals(
        lambda a, k: a * np.exp(-k * t), problem, {"a": (0, 4), "k": (0.1, 2)}, 400
    )
    assert_marginals(rd.invert(problem, seed=0, method=method, ess=4000), exact)


@pytest.mark.slow_cases("black box")
def test_adaptive_metropolis_follows_a_straight_ridge_to_its_bounds(kind):
    model, xp = kind
    prior = {"a": rd.Uniform(0, 1), "b": rd.LogUniform(1, np.e**3)}
    problem = make_problem(model(lambda a, b: a - xp.log(b)), prior, [-1], 0.01)
    result = rd.invert(problem, seed=0, method="adaptive-metropolis", ess=2000)
    assert_moments(result.posterior["a"], 1 / 2, 1 / 12)
    assert_moments(np.log(result.posterior["b"]) - result.posterior["a"], 1, 1e-4)
    assert result.summary["parameters"]["a"]["tau"] < 30


@pytest.mark.slow
def test_paper_proposals_have_the_acceptance_of_theory():
    """On N(0, 1), a normal step of size s is accepted at the rate (2/π) atan(2/s)."""
    problem = make_problem(rd.Differentiable(lambda x: x), {"x": rd.Uniform(-50, 50)}, [0], 1)
    stretched = rd.invert(problem, seed=0, ess=4000, method=rd.StretchedGaussian(1.5))
    rate = stretched.groups["sample_stats"]["acceptance_rate"]
    assert_mean(rate, 2 / np.pi * np.arctan(2 / (1.5 * np.sqrt(2))))

    box = rd.invert(problem, seed=0, ess=4000, method=rd.UniformBox({"x": 8}))
    steps = np.linspace(0, 4, 2001)
    rate = box.groups["sample_stats"]["acceptance_rate"]
    assert_mean(rate, np.trapezoid(2 * stats.norm.sf(steps / 2), steps) / 4)


@pytest.mark.slow_cases("black box-smc")
@pytest.mark.parametrize("method", ["auto", "smc"])
def test_modes_get_their_weights(kind, method):
    problem = make_problem(kind[0](lambda x: x * x), {"x": rd.Normal(1, 1.5)}, [4], 0.01)
    result = rd.invert(problem, seed=0, method=method, ess=2000)
    assert_mean(result.posterior["x"] > 0, special.expit(4 / 1.5**2))
    assert "2 separate peaks" in result.summary["warnings"][0]
    assert method == "auto" or result.summary["pareto_k"] < 0.7


@pytest.mark.slow_cases("nuts")
@pytest.mark.parametrize("method", ["adaptive-metropolis", "nuts"])
def test_a_local_sampler_is_not_trusted_with_two_modes(method):
    problem = make_problem(rd.Differentiable(lambda x: x * x), {"x": rd.Normal(1, 1.2)}, [4], 0.01)
    with pytest.raises(rd.NotConverged, match=r"not mixing.*method='auto'") as caught:
        rd.invert(problem, seed=0, method=method)
    assert caught.value.result.summary["trusted"] is False
    assert caught.value.result.summary["max_rhat"] > 1.1


def test_divergences_are_never_trusted():
    discontinuous_model = rd.Differentiable(
        lambda x: jnp.array([x, jnp.where(x > 0.5, 100.0, 0.0)])
    )
    problem = make_problem(discontinuous_model, {"x": rd.Normal(0, 10)}, [0, 0], 1)
    with pytest.raises(rd.NotConverged, match="divergent"):
        rd.invert(problem, seed=0, method="nuts")


@pytest.mark.slow
def test_nuts_with_an_adjoint():
    a = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    model = rd.BlackBox(lambda x: a @ x, adjoint=lambda weights, x: {"x": a.T @ weights})
    sd = np.array([0.5, 1, 2])
    result = rd.invert(
        make_problem(model, {"x": rd.Normal([0, 0], 2)}, [1, 0, 1], sd), seed=0, method="nuts"
    )
    cov = np.linalg.inv(a.T / sd**2 @ a + np.eye(2) / 4)
    mean = cov @ (a.T / sd**2) @ [1, 0, 1]
    for i in range(2):
        assert_moments(result.posterior["x"][..., i], mean[i], cov[i, i])
    assert result.summary["linear_solves"] > 1000


def test_long_chains_are_thinned(monkeypatch):
    monkeypatch.setattr("retrodict.sampling.mcmc.MAX_UNTHINNED_ELEMENTS", 5000)
    problem = make_problem(rd.Differentiable(lambda x: x), {"x": rd.Normal(3, 1)}, [5], 1)
    result = rd.invert(problem, seed=0, method=rd.UniformBox({"x": 0.6}))
    assert result.summary["thin"] > 1
    assert_moments(result.posterior["x"], 4, 0.5)
    # A walk with small steps of variance v has the autocorrelation time 4 σ² / v, or a bit more.
    assert result.summary["parameters"]["x"]["tau"] == pytest.approx(
        4 * 0.5 / (0.6**2 / 12), rel=0.5
    )
