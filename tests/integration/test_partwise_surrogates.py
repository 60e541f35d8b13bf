"""Models that are solved in turn each get their own surrogate, against exact posteriors."""

import sys
from collections import Counter
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from joint_inversions import (
    NOISE_SD,
    PRIOR,
    TRUTH,
    T,
    assert_exact_posterior,
    build_joint_problem,
    build_layered_rod,
    build_line,
    build_reacting_rod,
    build_steady_rod,
    build_transient_rod,
    call_model,
    invert_with_costs,
    predict_decay,
    predict_trend,
)
from monte_carlo import assert_marginals, assert_moments
from scipy import stats
from scipy.special import softmax

import retrodict as rd
from retrodict.inference.settings import Settings, open_context
from retrodict.inference.surrogates.partwise import PartwiseCollector

SLOW_COSTS = {"part": 1.0, "solve": 1.0, "surrogate": 1e-3}
MAX_SHIFT_SD = 0.05
H_AXIS, C_AXIS = np.linspace(-2.5, 2, 901), np.linspace(-4, 4, 1601)


def build_rod_problem(function, **arguments):
    """Return the problem of the steady rod beside the black box `function`."""
    models = {"rod": build_steady_rod(), "box": rd.BlackBox(function)}
    return build_joint_problem(models, **arguments)


def compute_marginals(problem, log_likelihood):
    """Return the marginals of h and c, given the black box's `log_likelihood` on their grid.

    The rod is linear, so q is integrated out in closed form.
    """
    rod = problem.model["rod"]
    by_q, by_h = rod(q=1, h=0), rod(q=0, h=1)
    covariance = NOISE_SD**2 * np.eye(len(by_q)) + np.outer(by_q, by_q)
    errors = problem.data["rod"] - by_q - H_AXIS[:, None] * by_h
    by_rod = stats.multivariate_normal.logpdf(errors, cov=covariance) - H_AXIS**2 / 2
    weights = softmax(by_rod[:, None] - C_AXIS**2 / 2 + log_likelihood)
    return {"h": (H_AXIS, weights.sum(axis=1)), "c": (C_AXIS, weights.sum(axis=0))}


def evaluate_on_grid(function):
    """Return `function(h, c)` with the shape (h, c, outputs)."""
    return function(H_AXIS[:, None, None], C_AXIS[:, None])


def assert_quadrature_posterior(problem, result, function):
    errors = (evaluate_on_grid(function) - problem.data["box"]) / NOISE_SD
    log_likelihood = np.nan_to_num(-(errors**2).sum(axis=-1) / 2, nan=-np.inf)
    assert_marginals(result, compute_marginals(problem, log_likelihood), MAX_SHIFT_SD)


@pytest.mark.slow
def test_one_solve_trains_every_part_and_the_surrogate_can_be_differentiated():
    calls = Counter()

    def count_trend(h, c):
        calls["trend"] += 1
        return predict_trend(h, c)

    problem = build_rod_problem(count_trend)
    black_box = problem.forward_model.black_box_form
    x = np.random.default_rng(0).standard_normal((9, 3))
    with open_context(
        problem.with_model(black_box), Settings(0, known_seconds=SLOW_COSTS)
    ) as context:
        collector = PartwiseCollector(context, black_box.parts)
        calls.clear()
        collector.add_snapshots(x[1:])
        compiled = collector.build_trial_model("gappy").compile_model(context.prior.layout)
        outputs = compiled.outputs(x[:1])[0]
        assert context.counter.solves == calls["trend"] == 8
        emulated = compiled.function(compiled.arrays, jax.numpy.asarray(x[0]))
    expected = problem.forward_model(**dict(zip(PRIOR, x[0], strict=True)))
    np.testing.assert_allclose([outputs, emulated], [expected] * 2, atol=1e-7)


@pytest.mark.slow
def test_a_slow_function_is_emulated_in_its_own_parameters_which_saves_solves():
    rod = build_layered_rod(6, observe=lambda y, h: y + 0.2 * h)
    prior = {"log_k": rd.Normal(0, 0.4, size=6), "h": PRIOR["h"], "c": PRIOR["c"]}
    truth = TRUTH | {"log_k": 0.3 * np.cos(np.arange(6))}
    problem = build_joint_problem({"rod": rod, "box": rd.BlackBox(predict_decay)}, prior, truth)
    result = invert_with_costs(problem, SLOW_COSTS)
    emulated = invert_with_costs(
        problem.with_model(problem.forward_model.black_box_form), SLOW_COSTS, method="emulator"
    )
    assert "reduced model for 'rod' and an emulator for 'box'" in result.summary["choice"]["why"]
    assert emulated.summary["route"] == "emulator"
    assert result.summary["full_solves"] < 0.6 * emulated.summary["full_solves"]

    def predict_in_closed_form(log_k, h, c):
        """The flux is 8 (1 − x), and linear elements are exact at the nodes."""
        drops = 8 / 6 * (1 - (np.arange(6) + 0.5) / 6) * np.exp(-log_k)
        return {"rod": np.cumsum(drops) + 0.2 * h, "box": predict_decay(h, c)}

    closed_form = replace(problem, model=rd.BlackBox(predict_in_closed_form))
    exact = rd.invert(closed_form, method="exact", ess=10_000, seed=0).posterior
    for name in prior:
        draws, expected = (np.atleast_3d(p[name])[..., -1] for p in (result.posterior, exact))
        assert_moments(draws, expected.mean(), expected.var(), MAX_SHIFT_SD)


def predict_two_modes(h, c):
    return c**2 + h * T


def predict_oscillation(h, c):
    return np.sin(7 * c * (1 + T)) + 0.8 * c + h * T


def predict_with_failures(h, c):
    return np.where(c > 0.72, np.nan, predict_decay(h, c))


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [predict_decay, predict_two_modes, predict_oscillation, predict_with_failures]
)
def test_the_posterior_beside_a_nonlinear_function_matches_quadrature(function):
    problem = build_rod_problem(function)
    result = invert_with_costs(problem, SLOW_COSTS)
    assert_quadrature_posterior(problem, result, function)
    assert (result.summary["route"] == "reduced") == (function is not predict_with_failures)


@pytest.mark.slow
def test_counts_with_a_gap_and_forecasts_of_the_slow_function():
    def predict_counts(h, c):
        return np.where(T == 0.5, np.nan, 20 * np.exp(c - 3 * T + 0.3 * h))

    counts, rod = np.array([38, 15, np.nan, 4, 0]), build_steady_rod()
    problem = rd.Problem(
        {"rod": rod, "box": rd.BlackBox(lambda h, c: (predict_counts(h, c), {"sum": h + c}))},
        PRIOR,
        {"rod": call_model(rod, TRUTH), "box": counts},
        {"rod": rd.GaussianNoise(sd=NOISE_SD), "box": rd.PoissonNoise()},
    )
    result = invert_with_costs(problem, SLOW_COSTS)
    log_masses = stats.poisson.logpmf(counts, evaluate_on_grid(predict_counts))
    marginals = compute_marginals(problem, np.nansum(log_masses, axis=-1))
    assert_marginals(result, marginals, MAX_SHIFT_SD)
    assert result.summary["route"] == "reduced"
    sums = (result.posterior["h"] + result.posterior["c"]).sel(draw=result.forecasts["draw"])
    np.testing.assert_allclose(result.forecasts["sum"], sums, atol=0.01)
    assert np.isnan(result.groups["posterior_predictive"]["box_prediction"][..., 2]).all()


@pytest.mark.slow
def test_a_program_that_prints_few_digits_is_emulated_beside_a_reduced_pde():
    script = "import sys; h, c = map(float, sys.argv[1:]); "
    script += "print(*(f'{h * t / 4 + c:.3f}' for t in range(5)), file=open('y.txt', 'w'))"
    program = rd.Executable([sys.executable, "-SI", "-c", script, "{{h}}", "{{c}}"], output="y.txt")
    linear = build_rod_problem(predict_trend)
    result = rd.invert(replace(linear, model=linear.model | {"box": program}), seed=0)
    assert_exact_posterior(linear, result)
    assert result.summary["route"] == "reduced"
    assert result.summary["full_solves"] < 120


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "nuts"])
def test_fast_models_stay_exact_beside_steady_and_transient_equations(method):
    models = {
        "other": build_reacting_rod(),
        "rod": build_transient_rod(),
        "trend": rd.Differentiable(predict_trend),
        "level": rd.BlackBox(lambda q: np.array([0.1 * q])),
    }
    problem = build_joint_problem(models)
    result = invert_with_costs(problem, method=method, ess=200)
    assert_exact_posterior(problem, result)
    assert result.summary["route"] == "reduced"
    assert result.summary["full_solves"] < 70


@pytest.mark.slow
def test_parents_and_fixed_values_reach_the_parts():
    linear = build_rod_problem(predict_trend)
    constant = rd.BlackBox(lambda level: np.array([level]))
    prior = PRIOR | {"q": rd.Normal("mean", 0.6), "mean": rd.Normal(1, 0.8), "level": 2.0}
    problem = replace(
        linear, model=linear.model | {"c": constant}, prior=prior, data=linear.data | {"c": [2.0]}
    )
    result = invert_with_costs(problem, SLOW_COSTS)
    assert_exact_posterior(linear, result)  # the marginal prior of q is the same
    assert result.summary["route"] == "reduced"


def build_experiment_rod():
    """Return a rod whose outputs are exp(q) times 0.25 and 0.5 ("low"), and 2.25 ("high")."""
    experiments = {
        "low": {"inflow": {"right": 1.0}, "sensors": [[0.25], [0.5]]},
        "high": {"inflow": {"right": 3.0}, "sensors": [[0.75]]},
    }
    return rd.fem.pde(
        build_line(8),
        flux=lambda grad_u, q: -(np.e**-q) * grad_u,
        fixed={"left": 0.0},
        experiments=experiments,
    )


@pytest.mark.slow
def test_experiments_labels_and_a_likelihoods_parameter_beside_a_slow_function():
    rod = build_experiment_rod()
    box = rd.BlackBox(lambda h: pd.Series([2 * h, h], ["north", "south"]))
    data = {"high": [2.3], "box": pd.Series([0.5, 1.1], ["south", "north"]), "low": [0.2, 0.5]}
    noise = dict.fromkeys(data, rd.GaussianNoise(sd=NOISE_SD))
    noise["box"] = rd.Likelihood(lambda y, data, c: stats.norm.logpdf(data, y + 0.1 * c, NOISE_SD))
    problem = rd.Problem({("high", "low"): rod, "box": box}, PRIOR, data, noise)
    result = invert_with_costs(problem, SLOW_COSTS)
    assert "model for 'high', 'low' and an emulator for 'box'" in result.summary["choice"]["why"]
    q = np.linspace(-0.2, 0.2, 801)
    errors = (np.outer(np.exp(q), [2.25, 0.25, 0.5]) - [2.3, 0.2, 0.5]) / NOISE_SD
    assert_marginals(result, {"q": (q, softmax(-((errors**2).sum(axis=1) + (q - 1) ** 2) / 2))})
    matrix = np.array([[1, 0.1], [2, 0.1]]) / NOISE_SD
    covariance = np.linalg.inv(np.eye(2) + matrix.T @ matrix)
    mean = covariance @ matrix.T @ data["box"] / NOISE_SD
    assert_moments(result.posterior["h"], mean[0], covariance[0, 0], MAX_SHIFT_SD)


@pytest.mark.slow
def test_a_reduced_model_of_experiments_keeps_their_order(tmp_path):
    key, prior = ("high", "low"), {name: PRIOR[name] for name in "qh"}
    models = {key: build_experiment_rod(), "rod": build_transient_rod()}
    data = {"high": [2.3], "rod": np.zeros((3, 2)), "low": [0.2, 0.5]}
    problem = rd.Problem(models, prior, data, rd.GaussianNoise(sd=NOISE_SD))
    reduced = rd.reduce(problem, snapshots="grid", count=3)
    reduced[key].save(tmp_path / "model.npz")
    loaded = rd.load(tmp_path / "model.npz", physics=problem)
    expected = problem.forward_model(q=0.4, h=1)
    for surrogate in (reduced, reduced | {key: loaded}):
        outputs = problem.bind_surrogate(surrogate)(q=0.4, h=1)
        np.testing.assert_allclose(outputs, expected, atol=1e-4)


@pytest.mark.slow
def test_a_black_box_of_many_parameters_is_emulated_with_the_rest():
    models = {"rod": build_steady_rod(), "box": rd.BlackBox(lambda c: c)}
    prior, truth = PRIOR | {"c": rd.Normal(0, 1, size=9)}, TRUTH | {"c": np.zeros(9)}
    result = invert_with_costs(build_joint_problem(models, prior, truth), SLOW_COSTS)
    assert result.summary["route"] == "emulator"
    assert "takes 9 unknowns" in " ".join(result.summary["notes"])


@pytest.mark.slow
def test_a_random_black_box_is_refused():
    rng = np.random.default_rng(0)
    problem = build_rod_problem(lambda h, c: predict_trend(h, c) + 0.01 * rng.standard_normal(5))
    with pytest.raises(rd.InputError, match="different outputs twice"):
        invert_with_costs(problem, SLOW_COSTS)


@pytest.mark.slow
@pytest.mark.usefixtures("without_reports")
def test_workers_and_resuming_reproduce_the_draws_and_notice_a_changed_black_box(tmp_path):
    offset = np.zeros(1)
    box = rd.BlackBox(lambda h, c: predict_decay(h, c) + offset)
    problem = build_joint_problem({"rod": build_transient_rod(), "box": box})
    expected = invert_with_costs(problem, SLOW_COSTS).posterior["c"]
    with pytest.raises(rd.NotConverged, match="max_solves"):
        invert_with_costs(problem, SLOW_COSTS, out=tmp_path, workers=2, max_solves=20)
    resumed = invert_with_costs(problem, SLOW_COSTS, out=tmp_path)
    np.testing.assert_allclose(resumed.posterior["c"], expected)
    offset += 0.2
    with pytest.raises(rd.InputError, match="model"):
        invert_with_costs(problem, SLOW_COSTS, out=tmp_path)


@pytest.mark.slow
def test_default_steps_are_checked_when_the_solves_run_on_workers():
    models = {"other": build_reacting_rod(), "rod": build_transient_rod(None)}
    problem = replace(build_joint_problem(models), noise=rd.GaussianNoise(sd=1e-6))
    with pytest.raises(rd.NotConverged, match="default time steps"):
        invert_with_costs(problem, workers=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "snapshots", ["posterior", {name: [-1, 0, 2] for name in "qc"} | {"h": [1, -1, 0]}]
)
def test_reduce_returns_each_pde_and_invert_emulates_the_remaining_slow_model(snapshots, tmp_path):
    calls = Counter()

    def count_trend(h, c):
        calls["trend"] += 1
        return predict_trend(h, c)

    models = {
        "box": rd.BlackBox(count_trend),
        "other": build_reacting_rod(),
        "rod": build_transient_rod(),
    }
    problem = build_joint_problem(models)
    calls.clear()
    reduced = rd.reduce(problem, snapshots=snapshots, seed=0, out=tmp_path)
    assert list(reduced) == ["other", "rod"]
    assert not calls
    reduced["rod"].save(tmp_path / "rod.npz")
    reduced["rod"] = rd.load(tmp_path / "rod.npz", physics=problem)
    np.testing.assert_allclose(reduced["rod"](q=1.6, h=-0.4), problem.data["rod"], atol=1e-4)
    result = invert_with_costs(problem, SLOW_COSTS, reduced=problem.bind_surrogate(reduced))
    assert calls["trend"] <= result.summary["full_solves"] + 3 < 120
    assert result.summary["choice"]["why"].startswith("an emulator for 'box'")
    assert_exact_posterior(problem, result)
