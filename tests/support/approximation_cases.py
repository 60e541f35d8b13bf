"""Black boxes with known posteriors, for approximations within a budget of runs."""

from typing import NamedTuple

import numpy as np

import retrodict as rd

FORECAST_COUNT = 6


class LinearCase(NamedTuple):
    problem: rd.Problem
    matrix: np.ndarray  # of the data and then the forecasts
    mean: np.ndarray
    sd: np.ndarray
    forecast_mean: np.ndarray
    forecast_sd: np.ndarray
    calls: list  # the parameters of each run


def build_linear_case(prior, data_count=8, noise_sd=0.1, fails=lambda k: False, seed=0):
    """Return a problem whose outputs are local averages of the normal vector with `prior`."""
    rng, size, calls = np.random.default_rng(seed), prior.shape[0], []
    centres = rng.random((data_count + FORECAST_COUNT, 1))
    matrix = np.exp(-np.abs(np.linspace(0, 1, size) - centres) / 0.1)
    root = prior.transform_latent(np.eye(size)).T
    matrix /= np.linalg.norm(matrix @ root, axis=1, keepdims=True)
    observed, forecast = np.split(matrix @ root, [data_count])
    data = observed @ rng.standard_normal(size) + noise_sd * rng.standard_normal(data_count)
    gain = np.linalg.solve(observed @ observed.T + noise_sd**2 * np.eye(data_count), observed).T

    def compute_moments(rows):
        variances = (rows**2).sum(axis=1) - (rows @ gain * (rows @ observed.T)).sum(axis=1)
        return rows @ gain @ data, np.sqrt(variances)

    def run_model(k):
        calls.append(k.copy())
        if fails(k):
            raise RuntimeError("The solver did not converge.")
        return matrix[:data_count] @ k, {"flow": matrix[data_count:] @ k}

    problem = rd.Problem(rd.BlackBox(run_model), {"k": prior}, data, rd.GaussianNoise(sd=noise_sd))
    return LinearCase(problem, matrix, *compute_moments(root), *compute_moments(forecast), calls)


def compute_errors(draws, mean, sd):
    """Return the rms errors of the means, in units of `sd`, and of the sds of `draws`."""
    rows = np.asarray(draws).reshape(-1, np.size(mean))
    errors = (rows.mean(axis=0) - mean) / sd, rows.std(axis=0) / sd - 1
    return tuple(np.sqrt(np.mean(error**2)) for error in errors)


def assert_within_stated_error(result, draws, mean, sd, max_stated_error):
    """Assert that the stated errors are at most `max_stated_error`, and cover those of `draws`."""
    stated = result.summary["approximation"]
    mean_error, sd_error = compute_errors(draws, mean, sd)
    assert mean_error <= stated["mean_error"] <= max_stated_error, (mean_error, stated)
    assert sd_error <= stated["sd_error"] <= max_stated_error, (sd_error, stated)
