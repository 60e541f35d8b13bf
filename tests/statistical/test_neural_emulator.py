"""The neural emulator's corrected draws, against a posterior that quadrature gives."""

import jax.numpy as jnp
import numpy as np
import pytest
from joint_inversions import invert_with_costs
from monte_carlo import assert_mean, assert_moments
from scipy import stats

import retrodict as rd
from retrodict.inference.policy import Policy, ValidationPolicy
from retrodict.inference.strategies.network import NetworkStrategy
from retrodict.reduction.network.design import NetworkDesign
from retrodict.reduction.network.emulator import NetworkTarget

DIM, CURVED_COUNT, CURVATURE, NOISE_SD, DATUM = 60, 16, 0.08, 0.1, 0.9
SLOW_COSTS = {"solve": 1.0, "adjoint": 0.25, "batched adjoint": 0.02}
SMALL = NetworkStrategy(initial_count=64, max_count=128, step_range=(600, 600))


def predict_ridge(x):
    return (x[0] + CURVATURE * jnp.sum(x[1 : 1 + CURVED_COUNT] ** 2))[None]


def build_problem(model=None):
    model = model or rd.Differentiable(predict_ridge)
    return rd.Problem(model, {"x": rd.Normal(0, 1, size=DIM)}, [DATUM], rd.GaussianNoise(NOISE_SD))


def assert_ridge_posterior(result):
    """The sum of squares is χ² in the prior, and x[0] is normal given it."""
    squares = np.linspace(0, 90, 9001)
    gaps, variance = DATUM - CURVATURE * squares, 1 + NOISE_SD**2
    weights = stats.chi2(CURVED_COUNT).pdf(squares) * np.exp(-(gaps**2) / (2 * variance))
    weights /= weights.sum()
    x, mean = result.posterior["x"].values, weights @ gaps / variance
    assert result.trusted
    assert_mean((x[..., 1 : 1 + CURVED_COUNT] ** 2).sum(axis=-1), weights @ squares)
    spread = weights @ (gaps / variance - mean) ** 2 + NOISE_SD**2 / variance
    assert_moments(x[..., 0], mean, spread, kurtosis=4.5)
    assert_moments(x[..., -1], 0, 1)
    # Across the ridge, the draws have the noise's width and not the emulator's.
    residuals = x[..., 0] + CURVATURE * (x[..., 1 : 1 + CURVED_COUNT] ** 2).sum(axis=-1) - DATUM
    expected = NOISE_SD**2 / variance + (NOISE_SD**2 / variance) ** 2 * (weights @ gaps**2)
    assert_mean(residuals**2, expected)


def test_corrected_draws_match_quadrature():
    result = invert_with_costs(build_problem(), SLOW_COSTS, SMALL, ess=100)
    assert_ridge_posterior(result)
    assert result.summary["choice"] is None
    assert result.summary["method"] == "reweighting"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("max_weighted_error", "method"), [(1.2, "reweighting"), (0.3, "delayed-acceptance")]
)
def test_a_biased_emulator_leaves_the_draws_exact(monkeypatch, max_weighted_error, method):
    fit_target = NetworkDesign.fit_target

    def fit_biased_target(design, step_count):
        target = fit_target(design, step_count)
        emulator = target.emulator._replace(offset=target.emulator.offset + 0.8)
        return type(target)(target.posterior, target.basis, target.offsets, emulator)

    monkeypatch.setattr(NetworkDesign, "fit_target", fit_biased_target)
    strict = Policy(validation=ValidationPolicy(max_full_trajectory_error=max_weighted_error))
    result = invert_with_costs(build_problem(), SLOW_COSTS, SMALL, policy=strict)
    assert result.summary["method"] == method
    assert_ridge_posterior(result)


@pytest.mark.slow
def test_an_emulator_that_hides_one_of_two_modes_is_rejected(monkeypatch):
    compute_gradients = NetworkTarget.compute_gradients

    def compute_penalised_gradients(target, coordinates):
        misfit, gradients = compute_gradients(target, coordinates)
        return misfit + 20 * (coordinates @ target.basis[:, 0] < 0), gradients

    monkeypatch.setattr(NetworkTarget, "compute_gradients", compute_penalised_gradients)
    monkeypatch.setattr(NetworkTarget, "compute_misfit", lambda t, c: t.compute_gradients(c)[0])
    problem = build_problem(rd.Differentiable(lambda x: x[:1] ** 2))
    with pytest.raises(rd.NotConverged, match="peaks far too unlikely"):
        invert_with_costs(problem, SLOW_COSTS, SMALL)


@pytest.mark.slow
def test_auto_emulates_a_slow_model_with_fewer_solves_than_exact_sampling():
    problem = build_problem(
        rd.BlackBox(
            lambda x: np.array([x[0] + CURVATURE * np.sum(x[1 : 1 + CURVED_COUNT] ** 2)]),
            adjoint=lambda weights, x: {
                "x": weights[0]
                * np.r_[1, 2 * CURVATURE * x[1 : 1 + CURVED_COUNT], 0 * x[1 + CURVED_COUNT :]]
            },
        )
    )
    result = invert_with_costs(problem, SLOW_COSTS)
    assert_ridge_posterior(result)
    assert result.summary["choice"]["route"] == "importance"
    exact = invert_with_costs(problem, SLOW_COSTS, reduced=False)
    assert exact.summary["method"] == "split-hmc"
    assert 3 * result.summary["full_solves"] < exact.summary["full_solves"]


@pytest.mark.slow
def test_a_resumed_run_has_the_same_draws_without_training_again(tmp_path, monkeypatch):
    expected = invert_with_costs(build_problem(), SLOW_COSTS, SMALL)
    max_solves = expected.summary["full_solves"] // 2
    with pytest.raises(rd.NotConverged, match="max_solves"):
        invert_with_costs(build_problem(), SLOW_COSTS, SMALL, out=tmp_path, max_solves=max_solves)
    monkeypatch.delattr("retrodict.reduction.network.design.train_perceptron")
    resumed = invert_with_costs(build_problem(), SLOW_COSTS, SMALL, out=tmp_path)
    np.testing.assert_array_equal(resumed.posterior["x"], expected.posterior["x"])


@pytest.mark.slow
def test_a_network_is_not_trained_where_its_derivatives_cost_more_than_it_saves():
    costs = {"solve": 1.0, "adjoint": 1.0, "batched adjoint": 1000.0}
    with pytest.raises(rd.NotConverged, match="training an emulator would take longer"):
        invert_with_costs(build_problem(), costs, SMALL)
