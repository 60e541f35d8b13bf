"""Approximate answers through the public calls: budgets, files, resuming and `invert`."""

import json
from dataclasses import replace

import numpy as np
import pytest
from approximation_cases import assert_within_stated_error, build_linear_case, compute_errors

import retrodict as rd
from retrodict.inference.method import Method
from retrodict.inference.pipeline import run_inversion
from retrodict.inference.policy import ApproximationPolicy, Policy
from retrodict.inference.settings import Settings

SLOW = {"solve": 1.0}


def build_case(size=30, **options):
    return build_linear_case(rd.Matern((np.linspace(0, 1, size),), sd=1, length=0.3), **options)


def invert_slow_model(problem, **settings):
    """Return the result of `invert`, trusted or not, as if the model were slow."""
    try:
        return run_inversion(problem, Method(), Settings(seed=0, known_seconds=SLOW, **settings))
    except rd.NotConverged as error:
        return error.result


@pytest.mark.slow
def test_the_saved_result_states_its_error_and_a_second_call_makes_few_runs(tmp_path):
    case = build_case()
    result = rd.approximate_posterior(case.problem, max_solves=100, seed=0, out=tmp_path)
    entry = json.loads((tmp_path / "summary.json").read_text())["approximation"]
    assert entry == rd.load(tmp_path).summary["approximation"] == result.summary["approximation"]
    assert entry["solves_to_trusted"] > 1000
    sentence = f"within {entry['mean_error']:.2g} standard deviations"
    assert sentence in " ".join(str(result).split())
    assert sentence in (tmp_path / "report.html").read_text()
    assert "R-hat" not in str(result)

    first_calls = {k.tobytes() for k in case.calls}
    case.calls.clear()
    repeated = rd.approximate_posterior(case.problem, max_solves=100, out=tmp_path)
    assert repeated.posterior.equals(result.posterior)
    assert {k.tobytes() for k in case.calls} <= first_calls  # only probes of a changed model
    assert len(case.calls) < 0.6 * len(first_calls)


@pytest.mark.slow
@pytest.mark.parametrize("size", [200, 5001])
def test_an_interrupted_run_resumes_to_the_same_draws(tmp_path, size):
    limit = [np.inf]

    def raise_interrupt(k):
        if len(case.calls) > limit[0]:
            raise KeyboardInterrupt

    case = build_linear_case(rd.Normal(0, 1, size=size), fails=raise_interrupt)
    expected = rd.approximate_posterior(case.problem, max_solves=300, seed=0)
    limit[0] = 300 + 200
    with pytest.raises(KeyboardInterrupt):
        rd.approximate_posterior(case.problem, max_solves=300, seed=0, out=tmp_path)
    assert "flow" in rd.load(tmp_path).forecasts
    limit[0] = np.inf
    resumed = rd.approximate_posterior(case.problem, max_solves=300, seed=0, out=tmp_path)
    assert resumed.posterior.equals(expected.posterior)
    assert len({k.tobytes() for k in case.calls}) == 300


@pytest.mark.slow
def test_a_larger_budget_adds_to_the_runs(tmp_path):
    case = build_linear_case(rd.Normal(0, 1, size=300))
    first = rd.approximate_posterior(case.problem, max_solves=100, seed=0, out=tmp_path)
    second = rd.approximate_posterior(case.problem, max_solves=400, seed=0, out=tmp_path)
    assert len({k.tobytes() for k in case.calls}) == second.summary["approximation"]["runs"] <= 400
    first_error, second_error = (
        compute_errors(result.posterior["k"], case.mean, case.sd)[0] for result in (first, second)
    )
    assert second_error < first_error


@pytest.mark.slow
def test_a_smaller_budget_keeps_the_saved_answer(tmp_path):
    case = build_case()
    first = rd.approximate_posterior(case.problem, max_solves=120, seed=0, out=tmp_path)
    second = rd.approximate_posterior(case.problem, max_solves=20, seed=0, out=tmp_path)
    assert second.summary["approximation"]["runs"] <= 20
    assert rd.load(tmp_path).posterior.equals(first.posterior)


@pytest.mark.slow
def test_a_changed_forecast_is_computed_again(tmp_path):
    case, offset = build_case(), [0.0]

    def run_model(k):
        return case.matrix[:8] @ k, {"flow": case.matrix[8:] @ k + offset[0]}

    problem = replace(case.problem, model=rd.BlackBox(run_model))
    first = rd.approximate_posterior(problem, max_solves=60, seed=0, out=tmp_path)
    offset[0] = 100.0
    second = rd.approximate_posterior(problem, max_solves=60, seed=0, out=tmp_path)
    means = [result.summary["forecasts"]["flow"]["mean"] for result in (first, second)]
    np.testing.assert_allclose(np.subtract(*means), -100, atol=0.02)


@pytest.mark.slow
def test_workers_give_the_same_draws():
    case = build_case()
    serial, parallel = (
        rd.approximate_posterior(case.problem, max_solves=60, seed=0, workers=workers)
        for workers in (1, 2)
    )
    assert parallel.forecasts.equals(serial.forecasts)


def test_the_problems_own_forecasts_are_computed_at_the_draws():
    case = build_case()
    problem = replace(case.problem, forecasts={"total": lambda k: k.sum()})
    result = rd.approximate_posterior(problem, max_solves=60, seed=0)
    draws = result.posterior["k"].isel(draw=result.forecasts["draw"].values).values
    np.testing.assert_allclose(result.forecasts["total"], draws.sum(axis=-1))


def test_data_that_the_prior_cannot_reach_are_named():
    case = build_case()
    data = case.problem.data + 8 * (np.arange(8) == 2)
    result = rd.approximate_posterior(replace(case.problem, data=data), max_solves=400, seed=0)
    assert result.summary["approximation"]["unreachable_data"] == ["datum 3"]
    assert any("cannot reach some data: datum 3 is" in text for text in result.summary["warnings"])


def test_an_output_at_a_missing_datum_is_predicted():
    case = build_case()
    data = np.r_[case.problem.data, np.full(6, np.nan)]
    problem = replace(case.problem, model=rd.BlackBox(lambda k: case.matrix @ k), data=data)
    result = rd.approximate_posterior(problem, max_solves=150, seed=0)
    predictions = result.groups["posterior_predictive"]["prediction"].values[..., 8:]
    assert_within_stated_error(result, predictions, case.forecast_mean, case.forecast_sd, 0.2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_solves": 5}, "max_solves.* 20"),
        ({"max_solves": 100.5}, "max_solves"),
        ({"method": "nuts"}, "ensemble"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(rd.InputError, match=message):
        rd.approximate_posterior(build_case().problem, **arguments)


@pytest.mark.parametrize(
    ("model", "message"), [(lambda k: 1 / 0, "failed at all"), (lambda k: np.ones(8), "identical")]
)
def test_a_broken_model_is_refused_early(model, message):
    problem = replace(build_case().problem, model=rd.BlackBox(model))
    with pytest.raises(rd.InputError, match=message):
        rd.approximate_posterior(problem, max_solves=200, seed=0)


def test_a_model_that_stops_working_leaves_the_answer_so_far():
    case = build_linear_case(rd.Normal(0, 1, size=4), fails=lambda k: len(case.calls) > 14)
    result = rd.approximate_posterior(case.problem, max_solves=100, seed=0)
    assert "a whole batch of runs failed" in result.summary["reason"]
    assert max(compute_errors(result.posterior["k"], case.mean, case.sd)) < 0.2


def test_invert_does_not_trust_the_smoother():
    with pytest.raises(rd.NotConverged) as error:
        rd.invert(build_case().problem, method="ensemble", max_solves=100, seed=0)
    assert error.value.result.summary["approximation"]["method"] == "ensemble"


@pytest.mark.slow_cases("False-70", "True-300", "True-70")
@pytest.mark.parametrize("size", [70, 300])
@pytest.mark.parametrize("is_slow", [False, True])
def test_invert_that_is_cut_short_has_forecasts(size, is_slow):
    case = build_case(size)
    settings = Settings(seed=0, max_solves=120, known_seconds={"solve": 1.0 if is_slow else 1e-6})
    with pytest.raises(rd.NotConverged, match="max_solves=120") as error:
        run_inversion(case.problem, Method(), settings)
    result, moments = error.value.result, (case.forecast_mean, case.forecast_sd)
    assert len(case.calls) <= 120
    assert max(compute_errors(result.forecasts["flow"], *moments)) < 0.2


@pytest.mark.parametrize("max_solves", [15, 60])
def test_invert_of_few_unknowns_that_is_cut_short_has_forecasts(max_solves):
    case = build_linear_case(rd.Normal(0, 1, size=3))
    result = invert_slow_model(case.problem, max_solves=max_solves)
    assert not result.trusted
    assert max(compute_errors(result.forecasts["flow"], case.forecast_mean, case.forecast_sd)) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 16])
def test_invert_saves_an_answer_before_it_is_trusted_and_keeps_its_draws(tmp_path, size):
    summaries = []

    def read_summary(k):
        if (path := tmp_path / "summary.json").exists():
            summaries.append(json.loads(path.read_text()))

    case = build_linear_case(rd.Normal(0, 1, size=size), fails=read_summary)
    expected = invert_slow_model(case.problem)
    limits = ApproximationPolicy(min_save_interval_seconds=0, max_save_fraction=0.9)
    result = invert_slow_model(case.problem, out=tmp_path, policy=Policy(approximation=limits))
    assert summaries[0]["approximation"]
    assert not summaries[0]["trusted"]
    assert "flow" in summaries[0]["forecasts"]
    assert result.trusted
    assert rd.load(tmp_path).posterior.equals(expected.posterior)


@pytest.mark.slow
def test_invert_goes_on_from_an_approximation(tmp_path):
    case = build_linear_case(rd.Normal(0, 1, size=4))
    first = rd.approximate_posterior(case.problem, max_solves=100, seed=0, out=tmp_path)
    case.calls.clear()
    cut_short = invert_slow_model(
        case.problem, out=tmp_path, max_solves=first.summary["full_solves"] + 4
    )
    assert max(compute_errors(cut_short.posterior["k"], case.mean, case.sd)) < 0.15
    result = invert_slow_model(case.problem, out=tmp_path)
    assert result.trusted
    assert max(compute_errors(result.posterior["k"], case.mean, case.sd)) < 0.15
