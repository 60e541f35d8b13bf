"""Posterior mass that an approximation could omit or misweight, and non-finite derivatives."""

from dataclasses import replace
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from monte_carlo import MAX_STANDARD_ERRORS, assert_gaussian, assert_marginals, assert_moments
from problems import make_linear_field_problem, make_problem
from quadrature import integrate_marginals

import retrodict as rd
from retrodict.errors import InferenceFailure
from retrodict.inference.policy import ValidationPolicy
from retrodict.inference.settings import Settings, open_context
from retrodict.inference.surrogates.model_surrogate import ModelSurrogate
from retrodict.inference.validation import ValidationReport
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.sampling.kernels.mode_jump import ModeJumpKernel, ModeTunings
from retrodict.sampling.kernels.operator_weighted import OperatorWeightedKernel
from retrodict.sampling.runners.delayed_acceptance import DelayedAcceptance
from retrodict.sampling.runners.nuts import NutsChains
from retrodict.sampling.runners.staged import KernelChains

T = np.linspace(0, 10, 30)


def predict_resonance(a, b):
    """Return outputs that are linear in (a, b), except in a region with 2% of the prior mass."""
    spot = np.exp(-((a - 0.62) ** 2 + (b - 0.31) ** 2) / 0.04**2 / 2)
    return a + b * T / 10 + spot * (np.cos(T) - 0.4)


@pytest.mark.slow_cases("unknown")
@pytest.mark.parametrize("sd", [0.1, rd.LogUniform(0.09, 10)], ids=["known", "unknown"])
def test_a_slow_black_box_is_searched_further_if_its_fit_is_poor(sd):
    data = predict_resonance(0.62, 0.31) + 0.1 * np.random.default_rng(0).standard_normal(len(T))
    prior = {"a": rd.Uniform(0, 1), "b": rd.Uniform(0, 1)}
    problem = make_problem(rd.BlackBox(predict_resonance), prior, data, 0.1)
    exact = integrate_marginals(
        predict_resonance, problem, {"a": (0.56, 0.68), "b": (0.25, 0.37)}, 200
    )
    result = rd.invert(replace(problem, noise=rd.GaussianNoise(sd=sd)), seed=0, method="emulator")
    if sd == 0.1:
        assert_marginals(result, exact, 0.05)
    assert np.hypot(result.posterior["a"] - 0.62, result.posterior["b"] - 0.31).max() < 0.06


def test_delayed_acceptance_weighs_peaks_rightly_when_its_proposals_jump():
    """The approximation has two equal modes. The full posterior's left mode is √2 narrower."""

    def compute_approximate_misfit(z):
        return (((np.abs(z) - 2) / 0.2) ** 2 - z**2)[:, 0] / 2

    def compute_full_misfit(z):
        return compute_approximate_misfit(z) + (z[:, 0] < 0) * ((z[:, 0] + 2) / 0.2) ** 2 / 2

    density = SimpleNamespace(
        dim=1,
        compute_misfit=compute_approximate_misfit,
        lift_points=lambda z, misfit, _: (z, misfit),
    )
    peaks = [
        LowRankGaussian(np.array([m]), np.eye(1), np.array([s])) for m, s in [(-2, 0.2), (2, 0.6)]
    ]
    kernel = OperatorWeightedKernel("li-prior")
    tunings = ModeTunings(tuple(map(kernel.initialise_tuning, peaks))).map_modes(
        lambda tuning: replace(tuning, step_sizes=np.array([0.3, 0.1]))
    )
    evaluator = SimpleNamespace(run_stage=lambda _, compute: compute())
    inner = KernelChains(ModeJumpKernel(kernel), density, tunings, evaluator)
    chains, rng = (
        DelayedAcceptance(SimpleNamespace(compute_misfit=compute_full_misfit), inner, 1),
        np.random.default_rng(0),
    )
    count, left_mass = 4000, 1 / (1 + np.sqrt(2))
    xi = rng.standard_normal((count, 1))
    z = np.where(rng.random((count, 1)) < left_mass, -2 + 0.2 / np.sqrt(2) * xi, 2 + 0.2 * xi)
    left_fractions = (chains.advance_chains(chains.initialise_state(z), 12, rng)[1].z < 0).mean(
        axis=(1, 2)
    )
    assert abs(
        left_fractions.mean() - left_mass
    ) < MAX_STANDARD_ERRORS * left_fractions.std() / np.sqrt(count)


def test_a_subspace_may_not_hide_a_peak():
    """A tenth of the mass has x[0] < 0, and only there does x[1] matter."""

    def predict_outputs(x):
        return np.array([x[0] ** 2, (x[1] - 1) * min(x[0], 0) ** 2])

    def compute_jacobian(x):
        negative_part = min(x[0], 0)
        return np.pad(
            [[2 * x[0], 0], [2 * (x[1] - 1) * negative_part, negative_part**2]], [(0, 0), (0, 18)]
        )

    model = rd.BlackBox(predict_outputs, jacobian=compute_jacobian)
    problem = make_problem(model, {"x": rd.Normal(np.zeros(20), 1)}, [1, 0], [0.1, 0.2])
    subspace = rd.parameter_subspace(problem, reference="prior", rank=1)
    subspace = replace(subspace, vectors=np.eye(20)[: len(subspace.vectors)])
    with pytest.raises(rd.NotConverged, match="error in the tails"):
        rd.invert(problem, seed=0, method=rd.InSubspace(subspace), ess=100)


def test_a_trajectory_of_nuts_that_is_flung_out_of_the_prior_has_diverged():
    model = rd.BlackBox(lambda x: x, jacobian=lambda x: 1)
    rng, z = np.random.default_rng(0), np.ones((4, 1))
    with open_context(make_problem(model, {"x": rd.Normal(0, 1)}, [0], 1), Settings(seed=0)) as run:
        chains = NutsChains(run.full.truncate_tails(0 * z), rng.standard_normal((50, 1)))
        chains.tuning = chains.tuning._replace(step=30.0)
        block = chains.advance_chains(chains.initialise_state(z), 1, rng)[1]
    assert block.diverging.all()
    assert not block.acceptance.any()  # so the tuning shortens the step


def build_nan_gradient_model(matrix):
    return rd.Differentiable(lambda f: matrix @ f + jnp.sqrt(0 * f[0]))


def test_differences_stand_in_for_a_gradient_that_is_never_finite():
    problem, mean, covariance = make_linear_field_problem(50, model=build_nan_gradient_model)
    result = rd.invert(problem, seed=0, max_solves=100_000)
    assert "'f[0]' is NaN or infinite" in result.summary["notes"][0]
    assert_gaussian(result.posterior["f"], mean, covariance)


def test_they_stand_in_too_where_the_data_are_many_enough_to_reduce():
    t = np.linspace(0, 1, 10_000)
    model = rd.Differentiable(lambda a, b: a + b * t + jnp.sqrt(0 * a))
    problem = make_problem(model, {"a": rd.Normal(0, 1), "b": rd.Normal(0, 1)}, 0.5 - t, 10)
    matrix = np.c_[np.ones_like(t), t] / 10
    covariance = np.linalg.inv(np.eye(2) + matrix.T @ matrix)
    mean, result = covariance @ matrix.T @ problem.data / 10, rd.invert(problem, seed=0)
    for i, name in enumerate("ab"):
        assert_moments(result.posterior[name], mean[i], covariance[i, i])


def test_among_too_many_unknowns_such_a_gradient_is_an_error_with_a_way_out():
    def build_model(matrix):
        return rd.BlackBox(lambda f: matrix @ f, adjoint=lambda _, f: np.nan * f)

    problem, mean, covariance = make_linear_field_problem(201, data=4, sd=3, model=build_model)
    for call in (lambda: rd.invert(problem, max_solves=20), lambda: rd.laplace(problem)):
        with pytest.raises(rd.ModelError, match=r"NaN or infinite at every point.*'pcn'"):
            call()
    result = rd.invert(problem, seed=0, method="pcn", ess=200)
    assert_gaussian(result.posterior["f"], mean, covariance)


def test_a_screening_model_that_hides_probable_points_is_refused():
    """The posterior is N(0, 1/2), and the draws cover only what the screening model admits."""
    problem = make_problem(rd.BlackBox(lambda x: np.array([x])), {"x": rd.Normal(0, 1)}, [0], 1)
    report = ValidationReport(
        np.zeros((2, 1)), np.array([0.1, -0.1]), np.zeros(1), ValidationPolicy()
    )

    def check_draws(run, edge):
        def compute_misfit(z):
            return z[:, 0] ** 2 / 2 + 10 * (z[:, 0] > edge)

        z = run.streams.sampling.normal(0, 0.5**0.5, (1000, 1))
        z = z[z[:, 0] < edge]
        surrogate = ModelSurrogate(run, SimpleNamespace(compute_misfit=compute_misfit), None)
        trace = SimpleNamespace(draws=SimpleNamespace(z=z, misfit=compute_misfit(z)))
        surrogate.require_unobstructed_draws(report, trace)

    with open_context(problem, Settings(0)) as run:
        check_draws(run, edge=3.0)
        with pytest.raises(InferenceFailure, match="hides part of the posterior"):
            check_draws(run, edge=0.5)
