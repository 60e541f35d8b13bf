"""Emulation of slow black boxes needs few solves, and agrees with quadrature."""

import time
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from monte_carlo import assert_gaussian, assert_marginals, assert_moments
from problems import make_problem
from quadrature import integrate_marginals
from scipy.special import exp1

import retrodict as rd
from retrodict.inference.costs import is_slow
from retrodict.inference.settings import Settings, open_context

T = np.geomspace(1e-3, 1, 20)
PRIOR = {"k": rd.LogNormal(50, 1), "s": rd.LogUniform(1e-6, 1e-3)}
RANGES = {"k": (58, 76), "s": (1.2e-5, 4.5e-5)}


def predict_theis(k, s):
    return 9 / k * exp1(225 * s / (k * T))


def build_pumping_problem(function=predict_theis):
    data = predict_theis(66, 2.5e-5) + 0.02 * np.random.default_rng(0).standard_normal(20)
    return make_problem(rd.BlackBox(function), PRIOR, data, 0.02)


def invert_with_emulator(problem, **options):
    return rd.invert(problem, seed=0, method="emulator", **options)


def test_auto_emulates_only_a_slow_model_and_repeats_no_run(capsys):
    calls = []

    def predict_slowly(k, s):
        calls.append((k, s))
        time.sleep(0.004)
        return predict_theis(k, s)

    result = rd.invert(build_pumping_problem(predict_slowly), seed=0, progress=True)
    summary = result.summary
    assert summary["route"] == summary["choice"]["route"] == "emulator"
    assert summary["full_solves"] == len(calls) == len({*calls}) + 1 < 150  # one checks determinism
    assert summary["check"]["bound"] < 0.05
    assert "Expect roughly 100 " in capsys.readouterr().err
    assert_marginals(
        result, integrate_marginals(predict_theis, build_pumping_problem(), RANGES, 200), 0.05
    )
    assert rd.invert(build_pumping_problem(), seed=0).summary["route"] == "full"


@pytest.mark.slow
def test_rounded_outputs_do_not_count_against_it():
    result = invert_with_emulator(build_pumping_problem(lambda k, s: predict_theis(k, s).round(2)))
    assert result.summary["route"] == "emulator"
    assert result.summary["check"]["jitter"] > 0.2 > 4 * result.summary["model_error"]
    assert_marginals(
        result, integrate_marginals(predict_theis, build_pumping_problem(), RANGES, 200), 0.1
    )


@pytest.mark.slow
def test_a_rough_model_gets_delayed_acceptance():
    def predict_with_ripple(k, s):
        return predict_theis(k, s) + 0.003 * np.sin(
            700 * np.log(k) * np.arange(1, 21) + 900 * np.log(s)
        )

    result = invert_with_emulator(build_pumping_problem(predict_with_ripple))
    assert (result.summary["route"], result.summary["method"]) == ("full", "delayed-acceptance")
    assert_marginals(
        result, integrate_marginals(predict_with_ripple, build_pumping_problem(), RANGES, 400)
    )


@cache
def build_truncated_case(where):
    """Return a problem that fails for low < k <= high, `(low, high)`, and its exact marginals."""
    k, weights = integrate_marginals(predict_theis, build_pumping_problem(), RANGES, 200)["k"]
    low, high = np.interp([0.9, 2] if where == "edge" else [0.65, 0.75], np.cumsum(weights), k)

    def predict_with_failures(k, s):
        return np.where((low < k) & (k <= high), np.nan, predict_theis(k, s))

    problem = build_pumping_problem(predict_with_failures)
    return problem, (low, high), integrate_marginals(predict_with_failures, problem, RANGES, 400)


@pytest.mark.slow_cases("band-1", "band-2", "band-3", "edge-1", "edge-2", "edge-3")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("where", ["edge", "band"])
def test_crashes_on_a_tenth_of_the_posterior_truncate_it(where, seed):
    problem, (low, high), expected = build_truncated_case(where)
    result = rd.invert(problem, seed=seed, method="emulator")
    draws = result.posterior["k"].values
    assert not ((low < draws) & (draws <= high)).any()
    assert_marginals(result, expected)
    assert "cut the posterior" in result.summary["warnings"][0]


SHAPES = {
    "a weak parameter has two peaks": (
        lambda a, b: np.hstack([100 * a, 100 * a + 20 * b**2, a + 10 * b**2]),
        {"a": rd.Normal(0, 1), "b": rd.Normal(0.5, 1)},
        [50, 51.8, 1.4],
        {"a": (0.495, 0.505), "b": (-0.4, 0.4)},
    ),
    "a curved ridge": (
        lambda a, b: b - a**2,
        {"a": rd.Normal(0, 1), "b": rd.Normal(0, 2)},
        [0.75],
        {"a": (-3, 3), "b": (0, 10)},
    ),
    "only the product is known": (
        lambda a, b: a * b * np.ones(2),
        {"a": rd.Uniform(0.2, 3), "b": rd.Uniform(0.2, 3)},
        [2, 2.1],
        {"a": (0.2, 3), "b": (0.2, 3)},
    ),
    "a small basin at the prior's end": (
        lambda a, b: np.hstack([10 * (a - 1) ** 2, 10 * b]),
        {"a": rd.Uniform(0.5, 10), "b": rd.Uniform(-1, 1)},
        [1.6, 0],
        {"a": (0.5, 1.5), "b": (-0.05, 0.05)},
    ),
    "many false minima": (
        lambda a, b: a * np.sin(b * np.linspace(0, 5, 30)),
        {"a": rd.LogNormal(1, 1), "b": rd.Uniform(0, 10)},
        np.sin(7 * np.linspace(0, 5, 30)),
        {"a": (0.85, 1.15), "b": (6.95, 7.05)},
    ),
}


@pytest.mark.slow_cases("a curved ridge", "many false minima")
@pytest.mark.parametrize("name", SHAPES)
def test_hard_shapes(name):
    function, prior, data, ranges = SHAPES[name]
    problem = make_problem(rd.BlackBox(function), prior, data, 0.1)
    result = invert_with_emulator(problem)
    assert result.summary["route"] == "emulator"
    assert result.summary["full_solves"] < 700
    assert_marginals(result, integrate_marginals(function, problem, ranges, 400), 0.05)


def build_large_problem(curvature):
    """Return a problem that is linear in 29 unknowns and quadratic in the 30th.

    Also return the matrix of the linear part and the coefficients of the square.
    """
    rng = np.random.default_rng(0)
    matrix, quadratic_column = rng.standard_normal((8, 29)) / 5, curvature * rng.standard_normal(8)
    data = matrix @ rng.standard_normal(29)
    model = rd.BlackBox(lambda x: matrix @ x[:29] + quadratic_column * x[29] ** 2)
    return (
        make_problem(model, {"x": rd.Normal(np.zeros(30), 1)}, data, 0.1),
        matrix,
        quadratic_column,
    )


def test_a_linear_model_of_many_unknowns_needs_no_correction():
    problem, matrix, _ = build_large_problem(0)
    result = invert_with_emulator(problem)
    covariance = np.linalg.inv(matrix.T @ matrix / 0.01 + np.eye(29))
    mean = covariance @ matrix.T @ problem.data / 0.01
    assert result.summary["route"] == "emulator"
    assert result.summary["full_solves"] < 800
    assert_gaussian(result.posterior["x"][..., :29], mean, covariance)
    assert "x[29]" in result.summary["uninformed"]


@pytest.mark.slow
def test_many_unknowns_with_delayed_acceptance():
    problem, matrix, quadratic_column = build_large_problem(0.03)
    result = rd.invert(problem, seed=0, method="delayed-acceptance")
    grid, inverse = np.linspace(-5, 5, 401), np.linalg.inv(matrix @ matrix.T + 0.01 * np.eye(8))
    residuals = problem.data - np.outer(grid**2, quadratic_column)
    weights = np.exp(-np.sum(residuals @ inverse * residuals, axis=1) / 2 - grid**2 / 2)
    weights /= weights.sum()
    means = residuals @ inverse @ matrix[:, 0]
    variance = 1 - matrix[:, 0] @ inverse @ matrix[:, 0] + np.cov(means, aweights=weights, ddof=0)
    assert result.summary["method"] == "delayed-acceptance"
    assert_moments(result.posterior["x"][..., 29], 0, weights @ grid**2)
    assert_moments(result.posterior["x"][..., 0], weights @ means, variance)


@pytest.mark.slow
@pytest.mark.usefixtures("without_png_encoding")
def test_a_small_budget_leaves_the_best_fit_and_its_laplace_approximation(tmp_path):
    problem, matrix, _ = build_large_problem(0)
    covariance = np.linalg.inv(matrix.T @ matrix / 0.01 + np.eye(29))
    mean = covariance @ matrix.T @ problem.data / 0.01
    with pytest.raises(rd.NotConverged, match="max_solves"):
        invert_with_emulator(problem, max_solves=100, out=tmp_path)
    saved = rd.load(tmp_path)
    assert (saved.trusted, saved.summary["method"]) == (False, "laplace")
    assert "unchecked" in str(saved)
    np.testing.assert_allclose(saved.summary["best_fit"]["x"][:29], mean, atol=0.1)
    assert_gaussian(saved.posterior["x"][..., :29], mean, covariance, 0.1)
    assert invert_with_emulator(problem, out=tmp_path).posterior.equals(
        invert_with_emulator(problem).posterior
    )


@pytest.mark.slow
def test_workers_give_the_same_draws():
    assert invert_with_emulator(build_pumping_problem(), workers=2).posterior.equals(
        invert_with_emulator(build_pumping_problem()).posterior
    )


@pytest.mark.slow_cases("1")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.usefixtures("without_reports")
def test_an_edit_that_touches_only_a_part_of_the_posterior_is_noticed(tmp_path, seed):
    def predict_original(k, s):
        time.sleep(0.0105)
        return predict_theis(k, s)

    def predict_edited(k, s):
        time.sleep(0.0105)
        return predict_theis(k, s) + 0.01 * (66.9 < k < 72)

    rd.invert(build_pumping_problem(predict_original), seed=seed, out=tmp_path)
    with pytest.raises(rd.InputError, match="another model"):
        rd.invert(build_pumping_problem(predict_edited), seed=seed, out=tmp_path)


def test_a_random_model_is_refused():
    rng = np.random.default_rng(0)
    model = rd.BlackBox(lambda k, s: predict_theis(k, s) + 0.02 * rng.standard_normal(20))
    with pytest.raises(rd.InputError, match="different outputs twice"):
        invert_with_emulator(replace(build_pumping_problem(), model=model), max_solves=600)


@pytest.mark.parametrize(("data", "slow"), [(10, True), (100_000, False)])
def test_many_data_raise_the_time_from_which_a_model_is_emulated(data, slow):
    model = rd.BlackBox(lambda x: time.sleep(0.002) or np.full(data, x.sum()))
    problem = make_problem(model, {"x": rd.Normal(np.zeros(12), 1)}, np.zeros(data), 1)
    with open_context(problem, Settings(seed=0)) as run:
        assert is_slow(run) == slow
