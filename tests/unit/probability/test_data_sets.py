"""`data`, `noise` and `model` as dictionaries, against a conjugate posterior."""

import pickle
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from monte_carlo import assert_gaussian

import retrodict as rd
from retrodict.inference.settings import Settings, open_context

T = np.linspace(0, 1, 6)
NAMES = ["a", "b", "c", "d"]
PRIOR = {name: rd.Normal(0, 1) for name in NAMES}
DATA = {"head": 0.5 + 0.8 * T + 0.05 * np.cos(9 * T), "flow": np.array([[0.3, 1.1], [-0.2, 0.6]])}
NOISE_SD = {"head": 0.1, "flow": 0.3}
NOISE = {name: rd.GaussianNoise(sd=sd) for name, sd in NOISE_SD.items()}
FLOW_MATRIX = np.array([[1.0, 1, 0], [1, 0, 1], [0, 1, -1], [1, 0.5, 0.5]])
MATRIX = np.block([[np.vander(T, 2, True), np.zeros((6, 2))], [np.zeros((4, 1)), FLOW_MATRIX]])
FLAT_SD = np.repeat([*NOISE_SD.values()], [6, 4])
COVARIANCE = np.linalg.inv(np.eye(4) + (MATRIX.T / FLAT_SD**2) @ MATRIX)
MEAN = COVARIANCE @ (MATRIX.T / FLAT_SD**2) @ np.r_[DATA["head"], DATA["flow"].ravel()]


def predict_head(a, b):
    return a + b * T


def predict_flow(b, c, d):
    return (FLOW_MATRIX[:, 0] * b + FLOW_MATRIX[:, 1] * c + FLOW_MATRIX[:, 2] * d).reshape(2, 2)


def predict_both(a, b, c, d):
    return {"flow": predict_flow(b, c, d), "head": predict_head(a, b)}


def differentiate_both(a, b, c, d):
    return {"flow": MATRIX[6:], "head": {"a": np.ones(6), "b": T}}


def apply_both_adjoint(weights, a, b, c, d):
    assert weights["flow"].shape == (2, 2)
    return weights["head"] @ MATRIX[:6] + weights["flow"].ravel() @ MATRIX[6:]


FLOW_WITH_ADJOINT = rd.BlackBox(predict_flow, adjoint=lambda w, b, c, d: w.ravel() @ FLOW_MATRIX)
MODELS = {
    "one black box": rd.BlackBox(predict_both),
    "one jacobian": rd.BlackBox(predict_both, jacobian=differentiate_both),
    "one adjoint": rd.BlackBox(predict_both, adjoint=apply_both_adjoint),
    "one function": rd.Differentiable(predict_both),
    "black boxes": {"head": rd.BlackBox(predict_head), "flow": rd.BlackBox(predict_flow)},
    "functions": {"flow": rd.Differentiable(predict_flow), "head": rd.Differentiable(predict_head)},
    "unlike functions": {
        "head": rd.Differentiable(predict_head, no_data=-1),
        "flow": rd.Differentiable(predict_flow),
    },
    "mixed": {"head": rd.BlackBox(predict_head), "flow": rd.Differentiable(predict_flow)},
    "mixed adjoint": {"head": rd.Differentiable(predict_head), "flow": FLOW_WITH_ADJOINT},
    "tuple key": {("flow", "head"): rd.BlackBox(predict_both)},
}


def build_problem(kind="one black box", **changes):
    arguments = {"model": MODELS[kind], "prior": PRIOR, "data": DATA, "noise": NOISE}
    return rd.Problem(**arguments | changes)


def compute_outputs(problem, x):
    with open_context(problem, Settings(seed=0)) as context:
        return context.full.evaluator.compute_outputs(np.atleast_2d(x).astype(float))


def assert_exact_posterior(result):
    draws = np.stack([result.posterior[name].values for name in NAMES], axis=-1)
    assert_gaussian(draws, MEAN, COVARIANCE)


@pytest.mark.slow_cases("one function", "unlike functions", "mixed adjoint")
@pytest.mark.parametrize("kind", MODELS)
def test_outputs_and_derivatives_follow_the_order_of_the_data(kind):
    x = np.array([0.3, -0.7, 1.1, 0.4])
    with open_context(build_problem(kind), Settings(seed=0)) as context:
        evaluator = context.full.evaluator
        np.testing.assert_allclose(evaluator.compute_outputs(x[None])[0], MATRIX @ x)
        assert evaluator.has_gradient == (kind not in ("one black box", "black boxes", "tuple key"))
        if evaluator.has_jacobian:
            np.testing.assert_allclose(evaluator.compute_jacobians(x[None])[0, :, 1:], MATRIX)
        if evaluator.has_gradient:
            weights = np.arange(10.0)
            gradient = evaluator.linearise_model(x).apply_adjoint(weights)
            np.testing.assert_allclose(gradient, weights @ MATRIX)


@pytest.mark.slow_cases(*list(MODELS)[1:])
@pytest.mark.parametrize("kind", MODELS)
def test_the_posterior_is_the_conjugate_one(kind):
    assert_exact_posterior(rd.invert(build_problem(kind), seed=0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("black boxes", "emulator"),
        ("mixed", "emulator"),
        ("mixed", "split-hmc"),
        ("functions", "nuts"),
        ("functions", "joint"),
        ("one adjoint", "subspace"),
        ("one black box", "smc"),
    ],
)
def test_each_route_gives_the_conjugate_posterior(kind, method):
    assert_exact_posterior(rd.invert(build_problem(kind), seed=1, method=method))


def test_functions_alone_are_compiled_together():
    with open_context(build_problem("functions"), Settings(seed=0)) as context:
        assert context.full.evaluator.compiled is not None


def test_a_black_box_is_not_run_for_differences_in_other_parameters():
    calls = Counter()

    def count_head(a, b):
        calls["head"] += 1
        return predict_head(a, b)

    model = {"head": rd.BlackBox(count_head), "flow": rd.BlackBox(predict_flow)}
    outputs = compute_outputs(build_problem(model=model), np.vstack([np.zeros(4), np.eye(4)]))
    np.testing.assert_allclose(outputs[1:], MATRIX.T)
    assert calls["head"] == 3


@pytest.mark.slow
def test_a_random_part_is_detected():
    rng = np.random.default_rng(0)
    noisy = rd.BlackBox(lambda a, b: predict_head(a, b) + rng.standard_normal(6))
    with pytest.raises(rd.InputError, match="different outputs twice"):
        rd.best_fit(build_problem(model={"head": noisy, "flow": rd.BlackBox(predict_flow)}), seed=0)


@pytest.mark.parametrize("has_one_model", [True, False])
def test_entries_are_matched_by_their_labels(has_one_model):
    sites, times = ["north", "south"], {"time": T}
    data = xr.Dataset(
        {"head": ("time", DATA["head"]), "flow": (("site", "depth"), DATA["flow"])},
        times | {"site": sites, "depth": [5, 9]},
    )

    def predict_labelled_flow(b, c, d):
        return data["flow"].copy(data=predict_flow(b, c, d)).T.sel(site=sites[::-1])

    def predict_labelled_head(a, b):
        return pd.Series(predict_head(a, b), pd.Index(T, name="time"))[::-1]

    def predict_dataset(a, b, c, d):
        head = predict_labelled_head(a, b).to_xarray()
        return xr.Dataset({"flow": predict_labelled_flow(b, c, d), "head": head})

    models = {
        "head": rd.BlackBox(predict_labelled_head),
        "flow": rd.BlackBox(predict_labelled_flow),
    }
    problem = build_problem(
        model=rd.BlackBox(predict_dataset) if has_one_model else models, data=data
    )
    for variant in (problem, replace(problem, noise=NOISE["head"])):
        np.testing.assert_allclose(compute_outputs(variant, np.eye(4)), MATRIX.T)


def test_the_arguments_are_read_back_and_can_be_replaced():
    problem = pickle.loads(pickle.dumps(build_problem("black boxes")))
    assert list(problem.data) == ["head", "flow"]
    np.testing.assert_array_equal(problem.data["flow"], DATA["flow"])
    assert problem.noise["flow"].sd == 0.3
    np.testing.assert_allclose(problem.model["head"](a=1, b=0), 1)
    changed = replace(problem, data=problem.data | {"head": np.zeros(6)})
    assert [s.entries for s in changed.data_sets] == [slice(0, 6), slice(6, 10)]
    assert not changed.schema.data[:6].any()
    assert MODELS["one black box"](a=1, b=0, c=0, d=0).keys() == DATA.keys()


def test_one_noise_with_an_unknown_level_gives_each_data_set_its_own():
    problem = build_problem(noise=rd.GaussianNoise(sd=rd.LogUniform(0.01, 1)))
    assert list(problem.likelihood.unknowns) == ["head_noise_sd", "flow_noise_sd"]


def test_a_fixed_parameter_reaches_only_the_models_that_take_it():
    problem = build_problem("black boxes", prior=PRIOR | {"a": 2.0})
    np.testing.assert_allclose(compute_outputs(problem, [1, 0, 3])[0], MATRIX @ [2, 1, 0, 3])


def test_a_part_may_return_forecasts():
    head = rd.BlackBox(lambda a, b: (predict_head(a, b), {"total": a + b}))
    problem = build_problem(model={"head": head, "flow": rd.BlackBox(predict_flow)})
    with open_context(problem, Settings(seed=0)) as context:
        (extras,) = context.full.evaluator.evaluate_extras_uncached(np.array([[1.0, 2, 0, 0]]))
    assert extras == {"total": 3}


def test_a_reused_solve_keeps_its_forecast_if_the_model_reuses_the_buffer():
    buffer = np.zeros(1)

    def predict_with_total(a, b):
        buffer[:] = a + b
        return predict_head(a, b), {"total": buffer}

    models = {"head": rd.BlackBox(predict_with_total), "flow": rd.BlackBox(predict_flow)}
    x = np.array([[1.0, 2, 0, 0], [5, 5, 0, 0], [1, 2, 1, 0]])
    with open_context(build_problem(model=models), Settings(seed=0)) as context:
        extras = context.full.evaluator.evaluate_extras_uncached(x)
    assert [entry["total"].item() for entry in extras] == [3, 10, 3]


def test_the_dictionary_of_a_programs_reader_is_matched_by_key():
    program = rd.Executable(
        [sys.executable, "-S", "-c", "pass", "{{a}}"], output=lambda _: {"flow": 2.0, "head": 1.0}
    )
    problem = rd.Problem(program, {"a": PRIOR["a"]}, {"head": 0.0, "flow": 0.0}, NOISE)
    np.testing.assert_array_equal(compute_outputs(problem, [0]), [[1, 2]])


def test_a_failure_names_its_data_set():
    model = {"head": rd.BlackBox(predict_head), "flow": rd.BlackBox(lambda b, c, d: 1 / 0)}
    with pytest.raises(rd.ModelError, match="Data set 'flow': ZeroDivisionError"):
        rd.best_fit(build_problem(model=model), seed=0)


def test_each_part_has_its_own_no_data_values():
    head = rd.BlackBox(lambda a, b: np.where(a > 0, -7.0, predict_head(a, b)), no_data=-7)
    problem = build_problem(model={"head": head, "flow": rd.BlackBox(predict_flow)})
    rejected, accepted = compute_outputs(problem, [[1, 0, 0, 0], [0, 0, -7, 0]])
    assert np.isnan(rejected).all()
    assert accepted[6] == -7


HEAD = rd.BlackBox(predict_head)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"noise": {"head": NOISE["head"], "flwo": NOISE["flow"]}}, "'flwo'.*Did you mean 'flow'"),
        ({"noise": {"head": NOISE["head"]}}, "noise has no entry for the data set 'flow'"),
        ({"noise": NOISE | {"flow": 0.3}}, r"noise\['flow'\] must be"),
        ({"noise": rd.GaussianNoise(sd=np.ones(6))}, "Data set 'flow'"),
        ({"model": {"head": HEAD}}, "model has no entry for the data set 'flow'"),
        ({"model": {"head": HEAD, "flow": predict_flow}}, r"model\['flow'\] must be a retrodict"),
        ({"model": {"head": HEAD, ("head", "flow"): HEAD}}, "two models for 'head'"),
        ({"model": {"head": HEAD, "flow": HEAD}}, "No model has a parameter 'c'"),
        ({"model": {"head": HEAD, "flow": rd.BlackBox(lambda e: e)}}, "'flow'.*needs 'e'"),
        ({"data": DATA["head"]}, "noise is a dictionary, so data must be one"),
        ({"data": {}}, "0 data sets"),
        ({"data": {1: T}}, "data set name 1"),
        ({"data": DATA | {"flow": [np.inf]}}, r"data\['flow'\]"),
    ],
)
def test_invalid_dictionaries_are_refused(changes, message):
    with pytest.raises(rd.InputError, match=message):
        build_problem(**changes)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"head": T, "flows": np.ones(4)}, "'flows'.*Did you mean 'flow'"),
        ({"head": T}, "no entry for the data set 'flow'"),
        ({"head": T, "flow": T}, "Data set 'flow': The model returns 6 values"),
        (np.ones(10), "must return a dictionary with the keys 'head', 'flow'"),
    ],
)
def test_mismatched_outputs_are_refused(kind, outputs, message):
    problem = build_problem(model=kind[0](lambda a, b, c, d: outputs))
    with pytest.raises(rd.InputError, match=message):
        rd.best_fit(problem, seed=0)


@pytest.mark.slow
@pytest.mark.usefixtures("without_reports")
def test_workers_and_resuming_reproduce_the_draws_and_notice_a_changed_part(tmp_path):
    offset = np.zeros(1)
    model = {
        "head": rd.BlackBox(lambda a, b: a + b * T + offset),
        "flow": rd.Differentiable(predict_flow),
    }
    problem = build_problem(model=model)
    expected = rd.invert(problem, seed=0, reduced=False).posterior["c"]
    with pytest.raises(rd.NotConverged):
        rd.invert(problem, seed=0, reduced=False, out=tmp_path, workers=2, max_solves=300)
    resumed = rd.invert(problem, seed=0, reduced=False, out=tmp_path)
    np.testing.assert_array_equal(resumed.posterior["c"], expected)
    with pytest.raises(rd.InputError, match="different noise"):
        rd.invert(replace(problem, noise=NOISE["head"]), out=tmp_path)
    offset += 0.2
    with pytest.raises(rd.InputError, match="model"):
        rd.invert(problem, out=tmp_path)
