"""Mass that the search and the sampler miss is found by tempering, and the draws then have it."""

import math
from itertools import permutations

import jax.numpy as jnp
import numpy as np
import pytest
from monte_carlo import MAX_STANDARD_ERRORS, assert_marginals, assert_mean, assert_moments
from problems import make_problem
from quadrature import integrate_marginals
from scipy import stats
from scipy.special import softmax

import retrodict as rd
from retrodict.inference import dense_modes
from retrodict.inference.dense_modes import find_full_modes
from retrodict.inference.second_method.tempering import cross_check_draws
from retrodict.inference.settings import Settings, open_context
from retrodict.optimisation import modes as modes_module
from retrodict.optimisation.gauss_newton import Optimum
from retrodict.optimisation.modes import Modes, build_laplace_mixture
from retrodict.optimisation.symmetry import find_permuted_modes
from retrodict.optimisation.trust_region import find_minima
from retrodict.probability.mixture import Mixture
from retrodict.sampling.chains import Block
from retrodict.sampling.coverage import SampledRegion, measure_coverage
from retrodict.sampling.diagnostics import compute_diagnostics
from retrodict.sampling.driver import Trace
from retrodict.sampling.smc import SURVEY, run_reheating, run_tempering

POSITIONS = np.linspace(0, 1, 60)


def build_two_peak_problem():
    """The posterior has modes near x = -1 and x = 1, and the prior favours the second."""
    return make_problem(rd.BlackBox(lambda x: np.square([x])), {"x": rd.Normal(0.6, 1)}, [1], 0.05)


def compute_line(centre, height, width=0.012):
    return height * np.exp(-(((POSITIONS - centre) / width) ** 2) / 2)


def test_pooled_stages_integrate_to_the_evidence():
    problem = make_problem(
        rd.BlackBox(lambda x: x), {"x": rd.Normal(np.zeros(2), 1)}, [1, -1], 0.03
    )
    expected = 2 * (
        stats.norm.logpdf(1, scale=np.hypot(1, 0.03)) + np.log(0.03 * np.sqrt(2 * np.pi))
    )
    with open_context(problem, Settings(seed=0)) as run:
        populations = [
            run_tempering(
                run.full, Mixture.build_standard_normal(2), 300, run.streams.sampling, SURVEY
            )
            for _ in range(12)
        ]
    ratios = np.exp(
        [population.combine_stages().log_evidence - expected for population in populations]
    )
    assert ratios.std() < 0.4
    assert abs(ratios.mean() - 1) < MAX_STANDARD_ERRORS * ratios.std() / np.sqrt(len(ratios))


def test_coverage_measures_the_mass_of_an_absent_mode():
    problem = build_two_peak_problem()
    axis, weights = integrate_marginals(lambda x: x**2, problem, {"x": (-2, 2)}, 4000)["x"]
    with open_context(problem, Settings(seed=0)) as run:
        right = weights * (axis > 0)
        z = run.streams.sampling.choice(axis, (4, 500, 1), p=right / right.sum()) - 0.6
        misfit, trace = run.full.compute_misfit(z.reshape(-1, 1)).reshape(4, 500), Trace("test")
        trace.append_block(Block(z, misfit, np.ones_like(misfit), np.zeros_like(misfit)))
        fit = Mixture(z.mean().reshape(1, 1), z.std().reshape(1, 1, 1), np.zeros(1))
        region = SampledRegion.from_trace(run.full, trace, fit, run.streams.sampling)
        populations = [
            run_tempering(
                run.full, Mixture.build_standard_normal(1), 400, run.streams.sampling, SURVEY
            )
            for _ in range(12)
        ]
    masses = [
        measure_coverage(region, population.combine_stages(), run.policy.second_method).missing_mass
        for population in populations
    ]
    assert np.std(masses) < 0.04
    assert abs(np.mean(masses) - weights @ (axis < 0)) < MAX_STANDARD_ERRORS * np.std(
        masses
    ) / np.sqrt(12)


@pytest.mark.parametrize("method", ["auto", "emulator"])
def test_a_mode_that_the_search_misses_is_sampled(method, monkeypatch):
    def find_positive_mode(posterior, *arguments):
        modes = modes_module.find_modes(posterior, *arguments)
        optima = [optimum for optimum in modes.optima if optimum.z[0] > -0.6]
        return modes._replace(
            optima=optima, laplace=modes_module.build_laplace_mixture(posterior, optima)
        )

    monkeypatch.setattr(dense_modes, "find_modes", find_positive_mode)
    problem = build_two_peak_problem()
    result = rd.invert(problem, seed=0, method=method)
    assert_marginals(
        result, integrate_marginals(lambda x: x**2, problem, {"x": (-2, 2)}, 4000), 0.03
    )


def test_an_underweighted_mode_that_the_search_missed_is_sampled_again():
    """The three modes at −π, 0 and π have equal mass, and the draws give the last 3% of it."""
    prior = {"x": rd.Uniform(-4.5, 4.5)}
    problem = make_problem(rd.BlackBox(lambda x: np.sin([x])), prior, [0], 0.02)
    with open_context(problem, Settings(0)) as context:
        full, rng = context.full, np.random.default_rng(0)
        optima = find_minima(full, context.prior.invert_transform(np.array([[-np.pi], [0.0]])))
        modes = Modes(optima, build_laplace_mixture(full, optima), True, False)
        centres = rng.choice([-np.pi, 0, np.pi], (4, 2000, 1), p=[0.485, 0.485, 0.03])
        z = context.prior.invert_transform(rng.normal(centres, 0.02))
        misfit = full.compute_misfit(z.reshape(-1, 1)).reshape(4, -1)
        trace = Trace("biased")
        trace.append_block(Block(z, misfit, 1 + 0 * misfit, 0 * misfit))
        trace.diagnostics = compute_diagnostics(z)
        trace, modes = cross_check_draws(context, full, trace, modes)
    assert len(modes.significant) == 3
    assert_mean(trace.get_values(context.prior)[..., 0] > 2, 1 / 3)


@pytest.mark.parametrize("method", ["auto", "emulator"])
def test_a_remote_mode_of_negligible_mass_enters_the_sd(method):
    """The modes at ±1 have the width 1e-4, and the negative one has e⁻¹⁶ of the mass."""
    problem = make_problem(
        rd.BlackBox(lambda x: np.array([x**2])), {"x": rd.Normal(2, 0.5)}, [1], 2e-4
    )
    summary = rd.invert(problem, seed=0, method=method, start={"x": -1}).summary
    assert summary["sd_not_estimable"] == ["x"]
    assert summary["parameters"]["x"]["sd"] == pytest.approx(np.hypot(1e-4, 2 * np.exp(-8)), 0.02)


def test_a_slow_model_has_its_aliases_sampled():
    times = np.arange(1.0, 7)

    def predict_outputs(frequency):
        return np.sin(frequency * times)

    prior = {"frequency": rd.LogUniform(0.002, 7.5)}
    problem = make_problem(rd.BlackBox(predict_outputs), prior, predict_outputs(0.6), 0.1)
    axis, weights = integrate_marginals(
        predict_outputs, problem, {"frequency": (0.002, 7.5)}, 20_000
    )["frequency"]
    result = rd.invert(problem, seed=1, method="emulator")
    expected = weights @ (axis > 3)
    assert expected > 0.05
    assert_mean(result.posterior["frequency"] > 3, expected, sd=np.sqrt(expected * (1 - expected)))
    assert result.summary["full_solves"] < 1000


def test_every_permutation_of_exchangeable_components_is_a_mode():
    def predict_outputs(centre):
        return compute_line(centre[:, None], 1, 0.05).sum(axis=0)

    centres = np.linspace(0.15, 0.85, 5)
    prior = {"centre": rd.Uniform(np.zeros(5), 1)}
    with open_context(
        make_problem(rd.BlackBox(predict_outputs), prior, predict_outputs(centres), 0.05),
        Settings(0),
    ) as run:
        modes = run.prior.transform_latent(find_full_modes(run).significant)
    assert len(modes) == math.factorial(5)
    assert set(map(tuple, modes.argsort(axis=1))) == set(permutations(range(5)))


def test_too_many_modes_are_refused(monkeypatch):
    def predict_outputs(centre):
        return compute_line(centre[:, None], 1, 0.05).sum(axis=0)

    monkeypatch.setattr(modes_module, "MAX_MODES", 3)
    prior = {"centre": rd.Uniform(np.zeros(4), 1)}
    problem = make_problem(
        rd.BlackBox(predict_outputs), prior, predict_outputs(np.linspace(0.2, 0.8, 4)), 0.01
    )
    with pytest.raises(rd.NotConverged, match="over 3 separate peaks"):
        rd.invert(problem, seed=0)


@pytest.mark.slow_cases("nearly linear")
@pytest.mark.parametrize("curvature", [0, 1e-4], ids=["linear", "nearly linear"])
def test_a_broad_region_is_sampled_among_many_unknowns(curvature):
    """Given its centre, a weak line on a normal background is linear in everything else."""
    basis = np.cos(np.pi * np.outer(POSITIONS, np.arange(50))) / (1 + np.arange(50)) ** 2

    def predict_outputs(centre, height, background):
        return compute_line(centre, height) + basis @ (background + curvature * background**2)

    def compute_jacobian(centre, height, background):
        return {
            "centre": compute_line(centre, height) * (POSITIONS - centre) / 0.012**2,
            "height": compute_line(centre, 1),
            "background": basis * (1 + 2 * curvature * background),
        }

    data, grid = compute_line(0.61, 0.8), np.linspace(0, 1, 4001)
    precision = np.linalg.inv(basis @ basis.T + 0.2**2 * np.eye(len(data)))
    lines = compute_line(grid[:, None], 1)
    curvatures = np.einsum("ij,ij->i", lines @ precision, lines) + 1
    weights = np.exp((lines @ precision @ data) ** 2 / curvatures / 2) / np.sqrt(curvatures)
    expected = weights @ (abs(grid - 0.61) > 0.05) / weights.sum()
    assert 0.02 < expected < 0.2
    prior = {
        "centre": rd.Uniform(0, 1),
        "height": rd.Normal(0, 1),
        "background": rd.Normal(np.zeros(50), 1),
    }
    model = rd.BlackBox(predict_outputs, jacobian=compute_jacobian)
    result = rd.invert(make_problem(model, prior, data, 0.2), seed=0)
    is_far = abs(result.posterior["centre"] - 0.61) > 0.05
    assert_mean(is_far, expected, sd=np.sqrt(expected * (1 - expected)))


@pytest.mark.slow
def test_collapsed_draws_match_a_closed_form():
    """Only the first unknown is nonlinear. The others are normal given it, as is their mean."""
    matrix = np.random.default_rng(0).standard_normal((6, 30)) / 10

    def predict_outputs(rate, offsets):
        return np.exp(-rate * np.arange(6)) + matrix @ offsets

    data, rates = np.exp(-0.5 * np.arange(6)), np.linspace(0, 2, 4001)
    covariance = matrix @ matrix.T + 0.1**2 * np.eye(6)
    residuals = data - np.exp(-np.outer(rates, np.arange(6)))
    weights = stats.multivariate_normal.pdf(residuals, cov=covariance)
    weights /= weights.sum()
    gain = np.linalg.solve(covariance, matrix[:, 0])
    means = residuals @ gain
    prior = {"rate": rd.Uniform(0, 2), "offsets": rd.Normal(np.zeros(30), 1)}
    problem = make_problem(rd.BlackBox(predict_outputs), prior, data, 0.1)
    result = rd.invert(problem, seed=0)
    assert result.summary["method"].startswith("collapsed")
    assert_marginals(result, {"rate": (rates, weights)})
    variance = 1 - gain @ matrix[:, 0] + weights @ (means - weights @ means) ** 2
    assert_moments(result.posterior["offsets"][..., 0], weights @ means, variance)

    with pytest.raises(rd.NotConverged, match="max_solves") as error:
        rd.invert(problem, seed=0, max_solves=result.summary["full_solves"] // 3)
    best_rate = error.value.result.summary["best_fit"]["rate"]
    assert abs(best_rate - weights @ rates) < result.summary["parameters"]["rate"]["sd"]


@pytest.mark.slow_cases("1e+100")
@pytest.mark.parametrize("factor", [1e100, 1e200])
def test_huge_outputs_in_part_of_the_prior_do_not_upset_the_emulators(factor):
    def predict_outputs(height, rate):
        return height * np.exp(-rate * POSITIONS) * np.where(height > 1.5, factor, 1)

    prior = {"height": rd.Uniform(0, 2), "rate": rd.LogNormal(2, 0.5)}
    problem = make_problem(rd.BlackBox(predict_outputs), prior, predict_outputs(1, 2), 0.05)
    expected = integrate_marginals(
        predict_outputs, problem, {"height": (0.85, 1.15), "rate": (1.6, 2.4)}, 200
    )
    assert_marginals(rd.invert(problem, seed=0, method="emulator"), expected, 0.05)


@pytest.mark.slow
def test_the_last_entry_of_a_long_vector_has_its_broad_region_sampled():
    size, width, curvature = 210, 2e-3, 1e-3

    def predict_outputs(theta):
        return (theta + curvature * theta**2).at[-1].set(jnp.tanh(theta[-1] / width))

    grid = np.linspace(-6, 6, 600_001)
    weights = np.exp(-((np.tanh(grid / width) / 0.25) ** 2 + grid**2) / 2)
    expected = np.average(abs(grid) > 0.1, weights=weights)
    prior = {"theta": rd.Normal(np.zeros(size), 1)}
    problem = make_problem(rd.Differentiable(predict_outputs), prior, np.zeros(size), 0.25)
    is_far = abs(rd.invert(problem, seed=0).posterior["theta"][..., -1]) > 0.1
    assert_mean(is_far, expected, sd=np.sqrt(expected * (1 - expected)))


def test_reheated_draws_estimate_the_mass_of_a_tail():
    problem = make_problem(rd.BlackBox(lambda x: x), {"x": rd.Normal(np.zeros(2), 1)}, [0, 0], 0.1)
    sd, masses = 1 / np.sqrt(101), []
    fit = Mixture(np.zeros((1, 2)), sd * np.eye(2)[None], np.zeros(1))
    with open_context(problem, Settings(0)) as run:
        for _ in range(12):
            points = run_reheating(
                run.full, fit.sample(200, run.streams.sampling), fit, run.streams.sampling
            ).combine_stages()
            masses.append(softmax(points.log_weights) @ (abs(points.z[:, 0]) > 3 * sd))
    expected = 2 * stats.norm.sf(3)
    assert np.std(masses) < 0.5 * np.sqrt(expected / 200)  # the error of 200 independent draws
    assert abs(np.mean(masses) - expected) < MAX_STANDARD_ERRORS * np.std(masses) / np.sqrt(
        len(masses)
    )


@pytest.mark.study
def test_failures_in_a_linear_unknown_are_left_to_another_sampler():
    """Only the upper 2% of the posterior of `offsets[0]` is where the model works."""

    def predict_outputs(rate, offsets):
        return np.r_[np.exp(rate), offsets if offsets[0] > 0.2 else np.nan * offsets]

    prior = {"rate": rd.Normal(0, 1), "offsets": rd.Normal(np.zeros(12), 1)}
    problem = make_problem(rd.BlackBox(predict_outputs), prior, np.eye(13)[0], 0.1)
    result, sd = rd.invert(problem, seed=0, ess=200), 1 / np.sqrt(101)
    assert "fails in the unknowns that were integrated out" in result.summary["notes"][0]
    expected = stats.truncnorm(0.2 / sd, np.inf, scale=sd)
    assert_moments(result.posterior["offsets"][..., 0], expected.mean(), expected.var())


def test_a_model_that_works_on_a_small_part_of_the_prior_is_sampled():
    model = rd.BlackBox(lambda x: np.array([x if 0.712 < x < 0.715 else np.nan]))
    result = rd.invert(make_problem(model, {"x": rd.Uniform(0, 1)}, [0.7], 10), seed=0)
    assert_moments(result.posterior["x"], 0.7135, 0.003**2 / 12)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["by component", "by role"])
def test_one_mode_gives_the_exchange_of_two_components(order):
    def predict_outputs(x):
        first, slow, second, fast = x[list(order)]
        return first * np.exp(-slow * POSITIONS) + second * np.exp(-fast * POSITIONS)

    truth, expected = np.array([[1.0, 2, 3, 5], [3, 5, 1, 2]])[:, order]
    prior = {"x": rd.Uniform(np.zeros(4), np.array([6, 7, 8, 9]))}
    with open_context(
        make_problem(rd.BlackBox(predict_outputs), prior, predict_outputs(truth), 1e-9), Settings(0)
    ) as run:
        z = run.prior.invert_transform(truth)
        copies = find_permuted_modes(
            run.full, [Optimum(z, z @ z / 2, 1e9 * np.eye(4), 1, True)], 10, 10
        )
        np.testing.assert_allclose(run.prior.transform_latent(copies), [expected])
