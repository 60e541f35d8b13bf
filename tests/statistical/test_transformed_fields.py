"""Bounded, transformed and thresholded fields, against importance sampling from the prior."""

import numpy as np
import pytest
from monte_carlo import assert_mean
from scipy.special import ndtr, softmax

import retrodict as rd
from retrodict.inference.strategies import threshold

LINE = np.linspace(0, 1, 24)
AVERAGES = np.kron(np.eye(3), np.ones(8) / 8)
BOREHOLES = np.eye(len(LINE))[[4, 9, 20]]


def assign_facies(g):
    return np.where(g > 0.3, 1.0, 0.0)


def build_problem(matrix, data, noise_sd, has_gradient=True, **options):
    prior = {"g": rd.Matern(LINE, sd=1, length=0.5, **options)}
    model = (rd.Differentiable if has_gradient else rd.BlackBox)(lambda g: matrix @ g)
    return rd.Problem(model, prior, data, rd.GaussianNoise(sd=noise_sd))


def assert_matches_prior_sampling(result, transform, matrix, data, noise_sd):
    x = transform(rd.Matern(LINE, sd=1, length=0.5).sample(200_000, seed=0))
    weights = softmax(-((x @ matrix.T - data) ** 2).sum(axis=1) / (2 * noise_sd**2))
    functionals = np.vstack([np.eye(len(LINE))[[1, 7, 12, 16]], np.ones(len(LINE))])
    for functional in functionals:
        draws, expected = result.posterior["g"].values @ functional, weights @ x @ functional
        assert_mean(draws, expected, slack=4 * np.linalg.norm(weights))
    np.testing.assert_allclose(result.groups["field_g"]["mean"], weights @ x, atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("matrix", "data", "noise_sd", "has_gradient", "method"),
    [
        pytest.param(AVERAGES, [0.3, 0.8, 0.2], 0.15, True, "smoothed split-hmc", id="averages"),
        pytest.param(AVERAGES, [0.3, 0.8, 0.2], 0.15, False, "threshold hmc", id="exact"),
        pytest.param(BOREHOLES, [1, 0, 1], 0.05, True, "pcn", id="boreholes"),
        pytest.param(AVERAGES, [0.3, 0.8, 0.2], 0.25, False, "pcn", id="no derivatives"),
    ],
)
def test_a_sharp_threshold_is_sampled_exactly(
    monkeypatch, matrix, data, noise_sd, has_gradient, method
):
    if method != "pcn":  # which is about as fast on a problem this small
        monkeypatch.setattr(threshold, "MIN_FAST_PCN_STEP", 1)
        monkeypatch.setattr(threshold, "MIN_SPEEDUP", 0)
        monkeypatch.setattr(threshold, "MAX_CELLS_WITH_GRADIENT", 0)
    problem = build_problem(matrix, data, noise_sd, has_gradient, transform=assign_facies)
    result = rd.invert(problem, seed=0)
    assert result.summary["method"] == method
    assert set(np.unique(result.posterior["g"])) == {0, 1}
    assert_matches_prior_sampling(result, assign_facies, matrix, data, noise_sd)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "transform", "method"),
    [
        ({"bounds": (0, 1)}, ndtr, "auto"),
        ({"transform": lambda g: np.clip(g, 0, 1)}, lambda g: np.clip(g, 0, 1), "split-hmc"),
    ],
)
def test_a_continuous_link_is_sampled_exactly(options, transform, method):
    data = [0.3, 0.8, 0.2]
    result = rd.invert(build_problem(AVERAGES, data, 0.15, **options), seed=0, method=method)
    assert_matches_prior_sampling(result, transform, AVERAGES, data, 0.15)


@pytest.mark.parametrize("method", ["nuts", "split-hmc", "uniform-box", "emulator", "subspace"])
def test_a_method_that_cannot_take_a_threshold_is_refused(method):
    problem = build_problem(AVERAGES, [0.3, 0.8, 0.2], 0.1, transform=assign_facies)
    with pytest.raises(rd.InputError, match=r"transform of 'g' .*has a jump"):
        rd.invert(problem, method=method)


@pytest.mark.parametrize("function", [rd.best_fit, rd.laplace])
def test_a_threshold_has_no_best_fit(function):
    with pytest.raises(rd.InputError, match="transform of 'g' has a jump"):
        function(build_problem(AVERAGES, [0.3, 0.8, 0.2], 0.1, transform=assign_facies))
