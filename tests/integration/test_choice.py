"""The choice of route, and cases that must not return an unreported approximation."""

from dataclasses import replace
from unittest.mock import Mock

import jax.numpy as jnp
import numpy as np
import pytest
from heated_rod import T, build_heated_rod, compute_exact_posterior
from monte_carlo import assert_gaussian, assert_mean, assert_moments
from problems import make_linear_field_problem, make_problem
from scipy import stats

import retrodict as rd
from retrodict.errors import InferenceFailure
from retrodict.evaluation.model_evaluator import ModelEvaluator
from retrodict.inference.method import Method
from retrodict.inference.pipeline import format_advice
from retrodict.inference.planner import run_strategies
from retrodict.inference.policy import Policy, ValidationPolicy
from retrodict.inference.settings import Settings, open_context
from retrodict.inference.strategies import emulator
from retrodict.inference.surrogates.joint import bases
from retrodict.optimisation.funnel import DeepFunnelFailure

pytestmark = pytest.mark.usefixtures("without_reports")


@pytest.fixture
def set_solve_seconds(monkeypatch):
    """A function that sets the measured time of a solve, on which the choice of route depends."""
    return lambda seconds: monkeypatch.setattr(
        ModelEvaluator, "measure_request_seconds", lambda *_: seconds
    )


@pytest.mark.slow
def test_auto_reduces_a_slow_model_and_remembers_why(set_solve_seconds, tmp_path):
    problem, matrix = build_heated_rod()
    set_solve_seconds(1.0)
    result = rd.invert(problem, seed=0, out=tmp_path)
    assert result.summary["route"] == result.summary["choice"]["route"] == "joint"
    assert result.summary["full_solves"] < 1000
    assert "with the full model" in " ".join(str(result).split())
    assert_gaussian(result.posterior["f"], *compute_exact_posterior(problem, matrix), slack=0.05)
    set_solve_seconds(1e-5)
    resumed = rd.invert(problem, seed=0, out=tmp_path)
    np.testing.assert_array_equal(resumed.posterior["f"], result.posterior["f"])


@pytest.mark.slow
def test_auto_stays_exact_for_a_fast_model_and_draws_as_if_asked_to(set_solve_seconds):
    set_solve_seconds(1e-5)
    auto, exact = (
        rd.invert(build_heated_rod()[0], seed=0, ess=100, method=m) for m in ("auto", "exact")
    )
    assert (auto.summary["choice"]["route"], exact.summary["choice"]) == ("exact", None)
    np.testing.assert_array_equal(auto.posterior["f"], exact.posterior["f"])


@pytest.mark.slow
def test_a_tolerance_out_of_reach_ends_exact_or_untrusted(set_solve_seconds, monkeypatch):
    problem, matrix = build_heated_rod()
    set_solve_seconds(1.0)
    monkeypatch.setattr(bases, "MAX_MODES", 5)
    monkeypatch.setattr(bases, "MAX_SNAPSHOT_ELEMENTS", 0)  # and the minimum snapshot count
    result = rd.invert(problem, seed=0)
    assert (result.summary["route"], result.summary["model_error"]) == ("full", 0)
    assert_gaussian(result.posterior["f"], *compute_exact_posterior(problem, matrix))
    with pytest.raises(rd.NotConverged, match="failed the check"):
        rd.invert(problem, seed=0, ess=100, method="joint")
    with pytest.raises(rd.NotConverged, match="above the tolerance"):
        rd.reduce(problem, joint=rd.Joint(reference="prior"), seed=0)


def test_a_reduced_model_may_not_hide_where_the_full_one_fails(set_solve_seconds):
    """One output is NaN on a tenth of the posterior, and the reduced model does not compute it."""
    _, mean, covariance = make_linear_field_problem()
    sd = np.sqrt(covariance[-1, -1])

    def build_model(matrix):
        def predict_with_failures(f):
            return jnp.append(matrix @ f, jnp.where(f[-1] > mean[-1] + 1.3 * sd, jnp.nan, 0.0))

        return rd.Differentiable(predict_with_failures)

    problem = make_linear_field_problem(model=build_model)[0]
    problem = replace(problem, data=np.append(problem.data, 0))
    set_solve_seconds(1.0)
    result = rd.invert(problem, seed=0)
    assert result.summary["route"] == "full"
    truncated = stats.truncnorm(-np.inf, 1.3, mean[-1], sd)
    assert_moments(result.posterior["f"][..., -1], truncated.mean(), truncated.var())


@pytest.mark.slow
def test_the_joint_route_keeps_two_peaks_in_proportion():
    t = np.linspace(0.1, 1, 400)
    prior = {"a": rd.Normal(0.4, 1), "b": rd.Uniform(0, 2)}
    problem = make_problem(rd.Differentiable(lambda a, b: a**2 * t + b), prior, t + 1, 0.2)
    result = rd.invert(problem, seed=0, method="joint", ess=800)
    expected_mass = 1 / (1 + np.exp(-0.8))  # the prior's weight of the mode at a = 1
    assert_mean(result.posterior["a"] > 0, expected_mass, slack=0.05)
    assert "separate peaks" in result.summary["warnings"][0]


def test_batches_are_weighted_towards_the_full_posterior():
    """Prior draws, weighted by the likelihood, until tempering stops it."""
    problem = replace(build_heated_rod()[0], noise=rd.GaussianNoise(sd=0.5))
    with open_context(problem, Settings(seed=0)) as run:
        z = run.streams.sampling.standard_normal((40, len(T)))
        batch = bases.solve_batch(run.full, z, True, np.zeros(len(z)))
        misfit, gradients = run.full.compute_gradients(z)
    np.testing.assert_allclose(batch.weights, 40 * np.exp(-misfit) / np.exp(-misfit).sum())
    np.testing.assert_allclose(batch.sketches[:, 0], gradients, atol=1e-9)
    tempered_weights = batch._replace(delta=1e3 * batch.delta).weights
    assert tempered_weights.sum() ** 2 / (tempered_weights @ tempered_weights) == pytest.approx(
        0.7 * 40, rel=0.01
    )


@pytest.mark.slow_cases("auto", "joint")
@pytest.mark.parametrize("method", ["auto", "joint"])
def test_a_reused_model_may_not_hide_a_peak(method):
    t = np.linspace(0, 1, 400)

    def predict_peak(a, h):
        return h * jnp.exp(-0.5 * ((t - a) / 0.08) ** 2)

    model, prior = rd.Differentiable(predict_peak), {"a": rd.Uniform(0, 1), "h": rd.Normal(1, 0.1)}
    problem = make_problem(model, prior, model(a=0.3, h=1), 0.3)
    reduced = rd.reduce(problem, seed=0)
    bimodal_problem = replace(problem, data=problem.data + model(a=0.7, h=1))
    result = rd.invert(bimodal_problem, seed=0, method=method, reduced=reduced)
    assert_mean(result.posterior["a"] > 0.5, 0.5, slack=0.05)


@pytest.mark.slow
def test_a_correction_is_refused_where_projections_fail(set_solve_seconds):
    """The model works at some points whose projections fail, and those would never be proposed."""
    _, mean, covariance = make_linear_field_problem()
    problem = make_linear_field_problem(
        model=lambda a: rd.Differentiable(lambda f: jnp.where(f[95] > mean[95], jnp.nan, a @ f))
    )[0]
    with pytest.raises(rd.NotConverged, match="cannot follow the edge"):
        rd.invert(problem, seed=0, method="importance")
    set_solve_seconds(1.0)
    result = rd.invert(problem, seed=0, ess=800)
    assert result.summary["choice"]["route"] == "exact"
    half_normal = stats.truncnorm(-np.inf, 0, mean[95], np.sqrt(covariance[95, 95]))
    assert_moments(result.posterior["f"][..., 95], half_normal.mean(), half_normal.var())


def build_scalar_problem():
    model = rd.BlackBox(lambda a: [a])
    return rd.Problem(model, {"a": rd.Normal(0, 1)}, [0.5], rd.GaussianNoise(sd=0.5))


def test_a_deep_funnel_ends_the_run_whatever_its_message(monkeypatch):
    monkeypatch.setattr(
        emulator, "GradientEmulatorBuilder", Mock(side_effect=DeepFunnelFailure("any text"))
    )
    with open_context(build_scalar_problem(), Settings(seed=0)) as context:
        with pytest.raises(DeepFunnelFailure) as raised:
            emulator.GradientEmulatorStrategy().run_inference(context)
        assert format_advice(context, Method(), raised.value) == ""
        assert format_advice(context, Method(), InferenceFailure("any text"))


@pytest.mark.parametrize(
    ("reduced", "expected_reason"),
    [
        (True, "there is no cheaper model to use"),
        (rd.BlackBox(lambda a: [30 * a]), "no approximation passed the check"),
    ],
)
def test_the_reason_for_the_exact_route_ignores_unrelated_notes(reduced, expected_reason):
    policy = Policy(validation=ValidationPolicy(max_auto_screening_error=-1))  # no correction
    with open_context(build_scalar_problem(), Settings(seed=0, policy=policy)) as context:
        context.recorder.add_note("The default time steps were refined.")
        assert run_strategies(context, Method(reduced=reduced)).choice == ("exact", expected_reason)
