"""What every `Likelihood` must do, against SciPy's densities, quadrature and differences."""

import pickle
from dataclasses import replace

import jax
import numpy as np
import pytest
from likelihood_cases import CASES, DATA, OUTPUTS, QUANTILES
from monte_carlo import MAX_STANDARD_ERRORS

from retrodict.numerics.backend import use_double_precision

# Compiling a quadrature or a tail probability takes seconds.
TRACED_CASES = [
    pytest.param(name, marks=[pytest.mark.slow] * ("grouped" in name or "censored" in name))
    for name in CASES
]


@pytest.fixture(params=CASES, scope="module")
def name(request):
    return request.param


@pytest.fixture(scope="module")
def likelihood(name):
    return CASES[name].noise.build_likelihood(CASES[name].data)


def fix_unknowns(likelihood, value=3.0):
    return likelihood.fix_unknowns(np.full(likelihood.unknown_layout.size, value))


def test_the_density_is_normalised(name, likelihood):
    expected = CASES[name].compute_log_density(OUTPUTS)
    np.testing.assert_allclose(likelihood.compute_log_density(OUTPUTS), expected, atol=2e-3)


def test_the_misfit_is_the_fall_of_the_density_from_its_maximum(likelihood):
    best_outputs = likelihood.data + 1e15 * likelihood.censoring
    best_outputs = np.maximum(best_outputs, likelihood.min_outputs)
    expected = likelihood.compute_log_density(best_outputs) - likelihood.compute_log_density(
        OUTPUTS
    )
    residuals, mask = likelihood.compute_residuals(OUTPUTS), likelihood.observed_mask
    np.testing.assert_allclose(likelihood.compute_misfit(OUTPUTS), expected, atol=1e-7)
    np.testing.assert_allclose(
        likelihood.compute_residual_misfit(residuals), likelihood.compute_misfit(OUTPUTS), atol=1e-9
    )
    np.testing.assert_allclose(likelihood.compute_outputs(residuals)[:, mask], OUTPUTS[:, mask])
    with np.errstate(all="ignore"):
        assert np.isposinf(likelihood.compute_misfit(np.nan * OUTPUTS)).all()


def test_the_declared_structure_holds(likelihood):
    residuals, misfit = likelihood.compute_residuals(OUTPUTS), likelihood.compute_misfit(OUTPUTS)
    half_squares = (residuals**2).sum(axis=1) / 2
    assert likelihood.is_quadratic == np.allclose(misfit, half_squares)
    linear = likelihood.whiten_errors(OUTPUTS - likelihood.data)
    assert likelihood.has_linear_residuals == np.allclose(residuals, linear)
    if likelihood.spherical:
        np.testing.assert_allclose(
            likelihood.spherical.compute_spherical_misfit(half_squares)[0], misfit
        )


def test_a_diagonal_factor_is_built_for_all_rows_at_once(likelihood):
    residuals, identity = likelihood.compute_residuals(OUTPUTS), np.eye(len(DATA))
    expected = [likelihood.build_residual_factor(row)(identity) for row in residuals]
    if likelihood.has_diagonal_factor:
        factors = likelihood.build_residual_factor(residuals[:, None])
        np.testing.assert_allclose(factors(np.array([identity] * len(residuals))), expected)
    else:
        assert likelihood.family == "custom" or "noise_correlation_time" in likelihood.unknowns


def test_the_gradients_match_differences(likelihood):
    outputs, steps = OUTPUTS[0], 1e-4 * np.eye(len(DATA))
    upper, lower = (likelihood.compute_log_density(outputs + sign * steps) for sign in (1, -1))
    expected = (upper - lower) / 2e-4
    np.testing.assert_allclose(likelihood.compute_gradient(outputs), expected, atol=1e-3)
    gradient = likelihood.compute_residual_gradient(likelihood.compute_residuals(outputs))
    adjoint = likelihood.apply_residual_adjoint(outputs, gradient)
    np.testing.assert_allclose(adjoint, -expected, atol=1e-3)
    upper, lower = (likelihood.compute_residuals(outputs + sign * steps) for sign in (1, -1))
    tangents = likelihood.apply_residual_jacobian(outputs, steps)
    np.testing.assert_allclose(tangents, (upper - lower) / 2, atol=1e-10)


@pytest.mark.parametrize("case_name", TRACED_CASES)
def test_the_misfit_and_its_gradient_are_traceable(case_name):
    likelihood = CASES[case_name].noise.build_likelihood(CASES[case_name].data)
    functions = (likelihood.compute_misfit, likelihood.compute_misfit_gradient)
    with use_double_precision():
        traced = jax.jit(lambda y: [function(y) for function in functions])(OUTPUTS[0])
    for value, function in zip(traced, functions, strict=True):
        np.testing.assert_allclose(value, function(OUTPUTS[0]), rtol=1e-8)


@pytest.mark.slow
def test_jax_differentiates_the_misfit_of_the_residuals(likelihood):
    def compute_misfit(outputs):
        return likelihood.compute_residual_misfit(likelihood.compute_residuals(outputs))

    with use_double_precision():
        gradient = jax.jit(jax.grad(compute_misfit))(OUTPUTS[0])
    np.testing.assert_allclose(gradient, likelihood.compute_misfit_gradient(OUTPUTS[0]), atol=1e-3)


def test_the_fisher_factor_is_invertible(likelihood):
    factor, identity = likelihood.build_fisher_factor(OUTPUTS[0]), np.eye(len(DATA))
    np.testing.assert_allclose(factor.apply_inverse(factor(identity)), identity, atol=1e-9)
    np.testing.assert_allclose(factor.apply_transpose(identity), factor(identity).T, atol=1e-9)
    inverse = factor.apply_inverse_transpose(identity)
    np.testing.assert_allclose(inverse, factor.apply_inverse(identity).T, atol=1e-9)


def test_simulated_data_have_standard_normal_scores(name, likelihood):
    noise, rng, count = CASES[name].noise, np.random.default_rng(0), 100
    noise = replace(noise, censoring=None) if likelihood.censoring.any() else noise
    simulated = fix_unknowns(likelihood).sample_data(rng, np.tile(OUTPUTS[0], (count, 1)))
    scores = np.ravel(
        [
            fix_unknowns(noise.build_likelihood(data)).compute_normal_scores(OUTPUTS[0])
            for data in simulated
        ]
    )
    assert abs(scores.mean()) < MAX_STANDARD_ERRORS / np.sqrt(scores.size)
    assert abs(scores.var() - 1) < MAX_STANDARD_ERRORS * np.sqrt(2 / scores.size)


def test_the_pointwise_density_is_conditional_on_the_other_data(name, likelihood):
    changed_data = CASES[name].data + np.array([0, 0, 3, 0])
    original, changed = map(
        fix_unknowns, (likelihood, CASES[name].noise.build_likelihood(changed_data))
    )
    pointwise = original.compute_pointwise_log_density(OUTPUTS)
    change = changed.compute_pointwise_log_density(OUTPUTS) - pointwise
    expected = changed.compute_log_density(OUTPUTS) - original.compute_log_density(OUTPUTS)
    np.testing.assert_allclose(change[:, 2], expected, atol=1e-9)
    np.testing.assert_array_equal(np.isnan(pointwise[0]), np.isnan(changed_data))
    if "series" not in name and "covariance" not in name and name != "time":
        np.testing.assert_allclose(np.nansum(pointwise, 1), original.compute_log_density(OUTPUTS))


@pytest.mark.parametrize("case_name", [n for n in CASES if "series" not in n and n != "time"])
def test_the_quantiles_of_the_unknowns_are_those_of_their_posterior(case_name):
    """Each unknown has the prior LogUniform(1, 10), and they are independent given the outputs."""
    likelihood = CASES[case_name].noise.build_likelihood(CASES[case_name].data)
    size, probabilities = likelihood.unknown_layout.size, np.array([0.05, 0.5, 0.9])
    residuals = np.tile(likelihood.compute_residuals(OUTPUTS[0]), (3, 1))
    quantiles = likelihood.compute_noise_quantiles(residuals, np.tile(probabilities[:, None], size))
    assert quantiles.shape == (3, size)
    for column in range(size):
        grid = np.where(np.arange(size) == column, 10 ** QUANTILES[2::5, None], 3.0)
        masses = np.exp([likelihood.fix_unknowns(v).compute_log_density(OUTPUTS[0]) for v in grid])
        cdf = np.r_[0, np.cumsum(masses)] / masses.sum()
        actual = np.interp(np.log10(quantiles[:, column]), np.linspace(0, 1, len(cdf)), cdf)
        np.testing.assert_allclose(actual, probabilities, atol=5e-3)


def test_rescaling_changes_only_the_unit_of_the_residuals(likelihood):
    rescaled = likelihood.rescale_residuals(2.0 + np.arange(likelihood.unknown_layout.size))
    expected = likelihood.compute_log_density(OUTPUTS)
    np.testing.assert_allclose(rescaled.compute_log_density(OUTPUTS), expected, atol=1e-3)


def test_an_error_model_whitens_invertibly(likelihood):
    errors = np.random.default_rng(0).normal(1, 2, (20, len(DATA))) * likelihood.observed_mask
    for variant in [likelihood, *likelihood.build_error_models(errors)]:
        restored = variant.unwhiten_errors(variant.whiten_errors(errors))
        np.testing.assert_allclose(restored, errors, atol=1e-12)


def test_a_likelihood_can_be_sent_to_a_worker(likelihood):
    expected = likelihood.compute_misfit(OUTPUTS)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(likelihood)).compute_misfit(OUTPUTS), expected
    )


def test_different_noise_has_a_different_fingerprint():
    fingerprints = [case.noise.build_likelihood(DATA).get_fingerprint() for case in CASES.values()]
    # Without its gap, one case equals "covariance".
    assert len({repr(fingerprint) for fingerprint in fingerprints}) == len(CASES) - 1
