"""Thin bent ridges among many unknowns."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from monte_carlo import assert_marginals
from problems import make_problem
from quadrature import integrate_marginals

import retrodict as rd
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.sampling.adapt import MAX_REMAINDER_FRACTION, TrajectoryAdaptation
from retrodict.sampling.refit import refit_reference
from retrodict.sampling.shear import Axes, Shear, fit_shear

NUISANCE_COUNT, NUISANCE_SD = 60, 0.2
BOUNDED_PRIOR = {"rate": rd.LogUniform(2, 20), "inhibition": rd.Uniform(0, 1.5)}
RANGES = {"rate": (2, 20), "inhibition": (0, 1.5)}


def build_ridge_problem(prior, ranges, noise):
    """Return a ridge-shaped problem and its exact marginals.

    The data observe a rate divided by a diffusivity, whose logarithm can be integrated out.
    """

    def predict_log_rate(rate, inhibition, xp=np):
        return xp.log(rate / (1 + inhibition / 2) ** 2)

    model = rd.Differentiable(
        lambda x, rate, inhibition: (
            predict_log_rate(rate, inhibition, jnp) - NUISANCE_SD * x.sum() / NUISANCE_COUNT**0.5
        )[None]
    )
    marginal_problem = make_problem(
        rd.BlackBox(predict_log_rate), prior, [1.6], np.hypot(NUISANCE_SD, noise)
    )
    full_problem = make_problem(
        model, {"x": rd.Normal(np.zeros(NUISANCE_COUNT), 1)} | prior, [1.6], noise
    )
    return full_problem, integrate_marginals(predict_log_rate, marginal_problem, ranges, 600)


def assert_solves_per_draw(result):
    """Bound the solves per effective draw, because a rare visit to the ridge's end lengthens a run.

    On the thinner ridge, one takes 30 to 70 solves with a shear, and over 3,000 without.
    """
    assert result.summary["full_solves"] < 100 * result.summary["min_ess"]


@pytest.mark.slow_cases("importance", "joint", "split-hmc")
@pytest.mark.parametrize("method", ["split-hmc", "joint", "importance"])
def test_a_ridge_between_the_bounds_is_sampled_to_its_ends(method):
    problem, exact = build_ridge_problem(BOUNDED_PRIOR, RANGES, 0.003)
    result = rd.invert(problem, seed=0, method=method)
    assert_marginals(result, exact)
    assert_solves_per_draw(result)


@pytest.fixture
def early_stopping_case(monkeypatch):
    monkeypatch.setattr("retrodict.sampling.adapt.MAX_SHORT_TRAJECTORY_STEPS", 20)
    prior = {"rate": rd.LogNormal(8, 0.5), "inhibition": rd.LogNormal(0.5, 0.6)}
    return build_ridge_problem(prior, {"rate": (1, 50), "inhibition": (0.01, 8)}, 0.015)


@pytest.mark.slow
def test_a_warm_up_that_ended_early_goes_on_when_the_chains_turn_out_slow(
    early_stopping_case, monkeypatch
):
    (problem, exact), warm_up, calls = early_stopping_case, TrajectoryAdaptation.tune_chains, []
    monkeypatch.setattr(
        TrajectoryAdaptation, "tune_chains", lambda *a: calls.append(1) or warm_up(*a)
    )
    result = rd.invert(problem, seed=0, method="split-hmc", ess=600)
    assert len(calls) == 2
    assert_marginals(result, exact)
    assert_solves_per_draw(result)


@pytest.mark.slow
def test_a_run_that_ends_just_after_a_second_warm_up_keeps_its_draws(
    early_stopping_case, monkeypatch
):
    warm_up = TrajectoryAdaptation.tune_chains

    def warm_up_and_limit_budget(self, *arguments):
        is_second_warm_up, warm_up_result = self.has_ended_early, warm_up(self, *arguments)
        if is_second_warm_up:
            self.chains.evaluator.counter.max_solves = self.chains.evaluator.counter.solves + 800
        return warm_up_result

    monkeypatch.setattr(TrajectoryAdaptation, "tune_chains", warm_up_and_limit_budget)
    with pytest.raises(rd.NotConverged, match="max_solves") as caught:
        rd.invert(early_stopping_case[0], seed=0, method="split-hmc", ess=600)
    assert caught.value.result.posterior.sizes["draw"] >= 100


def test_a_shear_follows_a_parabola_that_presses_on_a_bound():
    """The shear must also extrapolate, so that a chain can leave the draws' range and return."""
    a, b = 0.3 * np.random.default_rng(0).standard_normal((2, 200)) * [[1], [0.1]]
    z = np.column_stack([3 + a, a**2 + b])
    gradients = np.column_stack([a / 0.3**2 - 2 * a * b / 0.03**2, b / 0.03**2])
    reference = LowRankGaussian(z.mean(axis=0), np.eye(2), z.std(axis=0))
    shear, _ = fit_shear(
        Axes(np.eye(2)[:1], np.array([True])), reference, z, gradients, MAX_REMAINDER_FRACTION
    )
    offsets = shear.compute_offset(np.array([[2.0, 0], [3, 0], [4, 0]]))[:, 1]
    assert np.diff(offsets, 2) == pytest.approx(2, rel=0.15)


def test_a_shear_keeps_volume_and_pulls_gradients_back():
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.standard_normal((5, 5)))[0]
    axes, powers = Axes(rotation[:2], np.array([True, False])), np.array([[1, 0], [1, 1], [0, 2]])
    shear = Shear(axes, rotation[2:], rng.standard_normal(2), powers, rng.standard_normal((6, 3)))
    y, steps = rng.standard_normal(5), 1e-6 * np.eye(5)
    jacobian = (
        np.eye(5) + (shear.compute_offset(y + steps) - shear.compute_offset(y - steps)).T / 2e-6
    )
    assert np.linalg.det(jacobian) == pytest.approx(1)
    np.testing.assert_allclose(
        shear.transform_gradient(np.tile(y, (5, 1)), np.eye(5)), jacobian, atol=1e-7
    )
    np.testing.assert_allclose(
        shear.compute_offset(y + shear.compute_offset(y[None])), shear.compute_offset(y[None])
    )


@pytest.mark.parametrize("count", [72, 180])
def test_a_gaussian_gets_no_shear_however_wrong_its_first_reference(count):
    exact = LowRankGaussian(np.zeros(20), np.eye(20), np.geomspace(0.01, 1, 20))
    z, axes = exact.sample(count, np.random.default_rng(0)), Axes(np.eye(20), np.arange(20) > 9)
    wrong_reference, gradients = (
        replace(exact, scales=exact.scales * np.r_[4, 4, 4, [1] * 17]),
        z / exact.scales**2,
    )
    assert (
        fit_shear(
            axes,
            refit_reference(wrong_reference, z, gradients).reference,
            z,
            gradients,
            MAX_REMAINDER_FRACTION,
        )
        is None
    )
