"""PEST cases through their templates and instructions, against conjugate posteriors."""

import re

import numpy as np
import pytest
import scipy.linalg
from command_line import invoke_cli
from monte_carlo import assert_gaussian, assert_moments
from pest_cases import (
    DATA,
    INTERCEPT,
    NOISE_SD,
    OPERATOR,
    PRIOR_MEAN,
    PRIOR_SD,
    format_ascii_matrix,
    transform_parameters,
    write_case,
)

import retrodict as rd

PRIOR_COVARIANCE = np.array([[1, 0.8, 0], [0.8, 2, -0.3], [0, -0.3, 0.25]])
NOISE_COVARIANCE = np.array([[0.25, 0, 0.08], [0, 0.0625, 0], [0.08, 0, 0.04]])


def solve_linear_problem(prior_covariance, operator, data, noise_covariance):
    """Return the posterior mean and covariance of the transformed parameters."""
    data_covariance = operator @ prior_covariance @ operator.T + noise_covariance
    gain = prior_covariance @ operator.T @ np.linalg.inv(data_covariance)
    mean = PRIOR_MEAN + gain @ (data - operator @ PRIOR_MEAN)
    return mean, prior_covariance - gain @ operator @ prior_covariance


def write_correlated_case(directory):
    """Write a case with covariances and an equation; return its path and its exact posterior."""
    path = write_case(
        directory,
        "++parcov(prior.cov) obscov(noise.cov) ies_enforce_bounds(false) forecasts(h4)",
        "* prior information",
        "p1 1.0 * log(k) - 2.0 * log(s) = 3.5 3.0 expert",
        "p2 1.0 * r = 0.0 100.0 regul_r",
        files={
            "prior.cov": format_ascii_matrix(PRIOR_COVARIANCE, "krs"),
            "noise.cov": format_ascii_matrix(NOISE_COVARIANCE, ["h1", "h2", "h3"]),
        },
    )
    return path, *solve_linear_problem(
        PRIOR_COVARIANCE,
        np.vstack([OPERATOR[:3], [1, 0, -2]]),
        np.append(DATA - INTERCEPT[:3], 3.5),
        scipy.linalg.block_diag(NOISE_COVARIANCE, 1 / 9),
    )


def collect_draws(result):
    return transform_parameters(*(result.posterior[name].values for name in "krs"))


def test_residuals_define_the_conjugate_posterior(tmp_path):
    path, expected_mean, expected_covariance = write_correlated_case(tmp_path)
    problem = rd.read_problem(path)
    points = problem.joint.transform_latent(np.vstack([np.zeros(3), np.eye(3)]))
    outputs = np.array([problem.model(k=k, r=r, s=s) for k, r, s in points])
    residuals, values = (
        problem.likelihood.compute_residuals(outputs),
        transform_parameters(*points.T),
    )
    jacobian, root = (residuals[1:] - residuals[0]).T, (values[1:] - values[0]).T
    covariance = np.linalg.inv(np.eye(3) + jacobian.T @ jacobian)
    mean = values[0] - root @ covariance @ jacobian.T @ residuals[0]
    np.testing.assert_allclose(mean, expected_mean, rtol=1e-5)
    np.testing.assert_allclose(root @ covariance @ root.T, expected_covariance, atol=1e-6)


def test_check_prints_the_notes_and_the_forecasts(tmp_path):
    output = invoke_cli("check", write_case(tmp_path, "++forecasts(H4) ies_num_reals(50)"))
    assert "Unknowns: 3. Data: 3." in output
    assert "bounds that span 4 standard deviations" in output
    assert "ies_num_reals" in output
    assert re.search(r" 6.5 +6  h1\n", output)
    assert "The forecast 'h4' there is 4" in output


@pytest.mark.slow
def test_posterior_and_forecast_match_the_conjugate_ones(tmp_path):
    path, mean, covariance = write_correlated_case(tmp_path / "case")
    invoke_cli("run", path, "--out", tmp_path / "out", "--quiet")
    result = rd.load(tmp_path / "out")
    assert result.trusted
    assert_gaussian(collect_draws(result), mean, covariance)
    row = OPERATOR[3]
    assert_moments(result.forecasts["h4"].values, row @ mean + INTERCEPT[3], row @ covariance @ row)
    assert any("regul_r" in note for note in result.summary["notes"])


@pytest.mark.slow
def test_bounds_and_an_inequality_match_rejection_sampling(tmp_path):
    replacements = {"h4 99.0 0.0 head": "h4 4.0 10.0 l_head", "2 -2 6": "2 1.7 9.7"}
    result = rd.invert(rd.read_problem(write_case(tmp_path, replacements=replacements)), seed=1)
    mean, covariance = solve_linear_problem(
        np.diag(PRIOR_SD**2), OPERATOR[:3], DATA - INTERCEPT[:3], np.diag(NOISE_SD**2)
    )
    rng = np.random.default_rng(0)
    draws = rng.multivariate_normal(mean, covariance, 1_000_000)
    noisy_outputs = draws @ OPERATOR[3] + INTERCEPT[3] + rng.normal(0, 0.1, len(draws))
    inside_mask = ((draws > [-1, 1.7, -2]) & (draws < [3, 9.7, 0])).all(axis=1)
    accepted = draws[inside_mask & (noisy_outputs < 4)]
    assert 0.05 < len(accepted) / len(draws) < 0.7
    assert_gaussian(collect_draws(result), accepted.mean(axis=0), np.cov(accepted.T), slack=0.02)
