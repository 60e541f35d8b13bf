"""A PDE as one of several models keeps its adjoint, its reduced model and its checks."""

from dataclasses import replace

import numpy as np
import pytest
from heated_rod import T as ROD_POSITIONS
from heated_rod import build_heated_rod, compute_exact_posterior
from joint_inversions import (
    NOISE_SD,
    PRIOR,
    TRUTH,
    assert_exact_posterior,
    build_joint_problem,
    build_line,
    build_reacting_rod,
    build_steady_rod,
    build_transient_rod,
    call_model,
    compute_joint_posterior,
    invert_with_costs,
    predict_trend,
)
from monte_carlo import assert_gaussian, assert_moments
from scipy import stats

import retrodict as rd
from retrodict.inference.discretisation.stages import refine_default_steps
from retrodict.inference.settings import Settings, open_context

MAX_REDUCED_SOLVES = 250  # where exact sampling takes some 3,000
BUILDERS = {
    "function": lambda: {"trend": rd.Differentiable(predict_trend), "rod": build_steady_rod()},
    "black box": lambda: {"rod": build_steady_rod(), "trend": rd.BlackBox(predict_trend)},
    "two meshes": lambda: {"rod": build_steady_rod(), "other": build_reacting_rod()},
    "transient": lambda: {"rod": build_transient_rod(), "c": rd.BlackBox(lambda c: c)},
    "steady and transient": lambda: {"other": build_reacting_rod(), "rod": build_transient_rod()},
}


@pytest.mark.slow_cases("function", "transient", "steady and transient")
@pytest.mark.parametrize("kind", BUILDERS)
def test_outputs_and_adjoints_are_those_of_the_parts(kind):
    problem, x = build_joint_problem(BUILDERS[kind]()), np.array([*TRUTH.values()])
    with open_context(problem, Settings(seed=0)) as context:
        local = context.full.evaluator.linearise_model(x)
        weights = np.cos(np.arange(len(local.y)))
        np.testing.assert_allclose(local.y, problem.schema.data, atol=1e-10)
        # Each model is linear in the parameters.
        np.testing.assert_allclose(local.apply_jacobian(x), local.y, atol=1e-8)
        assert local.apply_adjoint(weights) @ x == pytest.approx(weights @ local.y)


@pytest.mark.slow
@pytest.mark.parametrize("kind", list(BUILDERS)[:4])
def test_the_equations_are_reduced_and_their_mesh_is_checked(kind):
    problem = build_joint_problem(BUILDERS[kind](), forecasts={"middle": lambda state: state[6]})
    result = invert_with_costs(problem)
    assert_exact_posterior(problem, result)
    assert result.summary["route"] == "reduced"
    assert result.summary["full_solves"] < MAX_REDUCED_SOLVES
    assert 0 < result.summary["discretisation_error"] < 0.5
    rod, (mean, covariance) = problem.model["rod"], compute_joint_posterior(problem)
    weights = np.array([rod.state(q=1, h=0)[6], rod.state(q=0, h=1)[6], 0])
    assert_moments(result.forecasts["middle"], weights @ mean, weights @ covariance @ weights, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["black box", "steady and transient"])
def test_a_slow_black_box_or_unlike_equations_keep_the_reduced_models(kind):
    problem = build_joint_problem(BUILDERS[kind]())
    result = invert_with_costs(problem, {"part": 1.0})
    assert_exact_posterior(problem, result)
    assert result.summary["route"] == "reduced"
    assert result.summary["full_solves"] < MAX_REDUCED_SOLVES


@pytest.mark.slow
def test_default_time_steps_are_refined_beside_a_function():
    models = {"rod": build_transient_rod(None), "trend": rd.Differentiable(predict_trend)}
    problem, converged = build_joint_problem(models), call_model(build_transient_rod(800), TRUTH)
    initial_error = np.abs(problem.data["rod"] - converged).max()
    problem = replace(problem, noise=rd.GaussianNoise(sd=initial_error))
    with open_context(problem, Settings(seed=0)) as context:
        outputs = refine_default_steps(context).problem.forward_model(**TRUTH)
    expected = np.r_[converged.ravel(), problem.data["trend"]]
    np.testing.assert_allclose(outputs, expected, rtol=0, atol=initial_error / 3)


@pytest.mark.slow
def test_a_likelihood_with_its_own_parameter_leaves_the_equations_reducible():
    rod = build_steady_rod()
    noise = rd.Likelihood(lambda y, data, c: stats.norm.logpdf(data, y + c * NOISE_SD, NOISE_SD))
    problem = rd.Problem(rod, PRIOR, call_model(rod, TRUTH), noise)
    result = invert_with_costs(problem)
    biased_rod = rd.BlackBox(lambda q, h, c: rod(q=q, h=h) + c * NOISE_SD)
    equivalent = rd.Problem({"data": biased_rod}, PRIOR, {"data": problem.data}, noise)
    assert_exact_posterior(equivalent, result)
    assert result.summary["route"] == "reduced"


@pytest.mark.slow
def test_reduced_models_of_the_whole_and_of_a_part_are_accepted(tmp_path):
    problem = build_joint_problem(BUILDERS["function"]())
    rd.reduce(problem, snapshots="grid", count=2).save(tmp_path / "whole.npz")
    joint_model = rd.load(tmp_path / "whole.npz", physics=problem)
    rod_prior = {name: PRIOR[name] for name in "qh"}
    rod_problem = rd.Problem(problem.model["rod"], rod_prior, problem.data["rod"], problem.noise)
    part = rd.reduce(rod_problem, snapshots="grid", count=2)
    for variant, reduced in [
        (problem, joint_model),
        (problem, part),
        (replace(problem, model=problem.model | {"rod": part}), True),
    ]:
        result = rd.invert(variant, seed=0, reduced=reduced)
        assert_exact_posterior(problem, result)
        assert result.summary["route"] == "reduced"
        assert result.summary["choice"]["route"] == "reduced"


@pytest.mark.slow
@pytest.mark.parametrize("method", ["exact", "joint"])
def test_a_field_uses_the_adjoint_and_a_black_box_is_differenced_in_its_own_parameter(method):
    rod_problem, matrix = build_heated_rod()
    call_count = np.zeros(1, int)

    def predict_level(c):
        call_count[0] += 1
        return np.array([c, 2 * c])

    problem = rd.Problem(
        {"rod": rod_problem.model, "level": rd.BlackBox(predict_level)},
        {**rod_problem.prior, "c": rd.Normal(0, 1)},
        {"rod": rod_problem.data, "level": [1.0, 2.0]},
        {"rod": rod_problem.noise, "level": rd.GaussianNoise(sd=1)},
    )
    result = rd.invert(problem, seed=0, method=method, ess=200)
    assert_gaussian(result.posterior["f"], *compute_exact_posterior(rod_problem, matrix), 0.05)
    assert_moments(result.posterior["c"], 5 / 6, 1 / 6, 0.05)
    assert result.summary["linear_solves"] > 0
    if method == "exact":
        assert call_count[0] < 4 * result.summary["full_solves"] < len(ROD_POSITIONS) * 400


def test_stacked_equations_follow_the_order_of_the_parameters():
    problem = build_joint_problem(BUILDERS["two meshes"]())
    reversed_truth = dict(reversed(TRUTH.items()))
    np.testing.assert_allclose(problem.forward_model(**reversed_truth), problem.schema.data)


def test_one_pde_may_observe_a_dictionary():
    rod = build_steady_rod(observe=lambda y, c: {"shifted": y[:2] + c, "last": y[2]})
    data = {"last": [0.0], "shifted": [0.0, 0.0]}
    problem = rd.Problem(rod, PRIOR, data, rd.GaussianNoise(sd=1))
    y = call_model(build_steady_rod(), TRUTH)
    np.testing.assert_allclose(problem.forward_model(**TRUTH), np.r_[y[2], y[:2] + TRUTH["c"]])


@pytest.mark.slow
def test_experiments_are_matched_to_data_sets_by_name_and_join_other_equations():
    experiments = {
        "low": {"inflow": {"right": 1.0}, "sensors": [[0.25], [0.5]]},
        "high": {"inflow": {"right": 3.0}, "sensors": [[0.75]]},
    }
    rod = rd.fem.pde(
        build_line(8),
        flux=lambda grad_u, q: -q * grad_u,
        fixed={"left": 0.0},
        experiments=experiments,
    )
    other = build_reacting_rod()
    data = {"high": [0.0], "other": [0.0, 0.0], "low": [0.0, 0.0]}
    models = {("high", "low"): rod, "other": other}
    problem = rd.Problem(models, PRIOR | {"c": 0.7}, data, rd.GaussianNoise(sd=1))
    with open_context(problem, Settings(seed=0)) as context:
        local = context.full.evaluator.linearise_model(np.array([2.0, -0.4]))
        np.testing.assert_allclose(local.y, np.r_[9 / 8, other(h=-0.4, c=0.7), 1 / 8, 1 / 4])
        assert local.apply_adjoint(np.eye(5)[0]) == pytest.approx([-9 / 16, 0])


def test_a_black_box_beside_equations_reports_its_own_error():
    models = {"rod": build_steady_rod(), "trend": rd.BlackBox(lambda c: np.array([c, {}["key"]]))}
    problem = rd.Problem(
        models, PRIOR, {"rod": np.ones(3), "trend": [0, 1]}, rd.GaussianNoise(sd=1)
    )
    with open_context(problem, Settings(seed=0)) as context:
        assert np.isinf(context.full.compute_misfit(np.zeros((1, 3)))).all()
        assert "Data set 'trend': KeyError" in context.counter.failures[0].failure.message


def test_time_series_are_not_divided_among_data_sets_by_guessing():
    data = {"near": np.ones(3), "far": np.ones(3)}
    with pytest.raises(rd.InputError, match=r"shape \(3, 2\).*observe="):
        rd.Problem(
            build_transient_rod(), {"q": PRIOR["q"], "h": PRIOR["h"]}, data, rd.GaussianNoise(sd=1)
        )


@pytest.mark.slow
@pytest.mark.usefixtures("without_reports")
def test_workers_and_resuming_reproduce_the_draws_and_notice_a_changed_part(tmp_path):
    offset = np.zeros(1)
    trend = rd.BlackBox(lambda h, c: predict_trend(h, c) + offset)
    problem = build_joint_problem(BUILDERS["two meshes"]() | {"trend": trend})
    expected = invert_with_costs(problem).posterior["c"]
    with pytest.raises(rd.NotConverged):
        invert_with_costs(problem, out=tmp_path, workers=2, max_solves=30)
    np.testing.assert_allclose(invert_with_costs(problem, out=tmp_path).posterior["c"], expected)
    offset += 0.2
    with pytest.raises(rd.InputError, match="model"):
        invert_with_costs(problem, out=tmp_path)
