"""Forecasts against closed forms, by each means of computing them."""

import csv
import time
from dataclasses import replace

import numpy as np
import pytest
from monte_carlo import assert_moments
from problems import make_problem, make_rod_model

import retrodict as rd

T, FORECAST_TIMES = np.linspace(0, 1, 6), np.array([2.0, 5, 20])
DESIGN = np.column_stack([np.ones(6), T])
DATA = 1 + 2 * T + 0.1 * np.array([1, -1, 0, 1, -2, 1])
COVARIANCE = np.linalg.inv(DESIGN.T @ DESIGN / 0.01 + np.eye(2) / 9)
MEAN = COVARIANCE @ DESIGN.T @ DATA / 0.01


def predict_line(a, b, t=T):
    return a + b * t


def build_problem(model=predict_line, **forecasts):
    prior = {"a": rd.Normal(0, 3), "b": rd.Normal(0, 3)}
    return replace(make_problem(rd.BlackBox(model), prior, DATA, 0.1), forecasts=forecasts)


def get_forecast_draws(result, name):
    draws = result.posterior.sel(draw=result.forecasts["draw"])
    return draws[name].values


def test_functions_of_the_parameters(tmp_path):
    result = rd.invert(
        build_problem(
            later=rd.Forecast(predict_line, {"t": FORECAST_TIMES}), twice=lambda b: 2 * b
        ),
        seed=0,
        out=tmp_path,
    )
    for i, t in enumerate(FORECAST_TIMES):
        row = np.array([1, t])
        assert_moments(result.forecasts["later"][..., i], row @ MEAN, row @ COVARIANCE @ row)
    np.testing.assert_array_equal(result.forecasts["twice"], 2 * get_forecast_draws(result, "b"))
    assert rd.load(tmp_path).forecasts.identical(result.forecasts)
    assert result.forecasts["later_dim_0"].values.tolist() == [2, 5, 20]
    assert "later at t = 20" in str(result)
    assert 'alt="Forecasts"' in (tmp_path / "report.html").read_text()
    with (tmp_path / "forecasts.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert (rows[2]["at"], float(rows[2]["q95"])) == (
        "20.0",
        np.quantile(result.forecasts["later"][..., 2], 0.95),
    )


@pytest.mark.slow_cases("emulator", "exact")
@pytest.mark.parametrize("method", ["exact", "emulator"])
def test_outputs_of_the_models_own_run(method, tmp_path):
    def predict_with_step_forecast(a, b):
        return predict_line(a, b), {"growth": np.exp(b), "steps": np.floor(30 * a)}

    def predict_with_smooth_forecast(a, b):
        return predict_line(a, b), {"growth": np.exp(b)}

    assert build_problem(predict_with_step_forecast).model(a=1, b=0).shape == (6,)
    baseline_solves = rd.invert(build_problem(), seed=0, method=method).summary["full_solves"]
    result = rd.invert(
        build_problem(predict_with_smooth_forecast), seed=0, method=method, out=tmp_path
    )
    exact = np.exp(get_forecast_draws(result, "b"))
    assert np.std(result.forecasts["growth"] - exact) < 0.05 * exact.std()
    assert method == "exact" or result.summary["full_solves"] < baseline_solves + 20
    resumed = rd.invert(
        build_problem(predict_with_smooth_forecast), seed=0, method=method, out=tmp_path
    )
    assert resumed.forecasts.identical(result.forecasts)

    result = rd.invert(
        build_problem(predict_with_step_forecast), seed=0, method=method, out=tmp_path
    )
    assert result.posterior.equals(resumed.posterior)
    np.testing.assert_array_equal(
        result.forecasts["steps"], np.floor(30 * get_forecast_draws(result, "a"))
    )


@pytest.mark.usefixtures("without_reports")
def test_a_slow_function_is_interpolated_and_checked(tmp_path):
    calls, factor = [], [1]

    def compute_slow_forecast(a, b):
        calls.append(a)
        time.sleep(0.011)
        return factor[0] * np.exp(a + b)

    for count, factor[0] in [(60, 1), (60, 2)]:
        calls.clear()
        result = rd.invert(build_problem(slow=compute_slow_forecast), seed=0, out=tmp_path)
        exact = factor[0] * np.exp(
            get_forecast_draws(result, "a") + get_forecast_draws(result, "b")
        )
        assert len(calls) < count
        assert np.std(result.forecasts["slow"] - exact) < 0.05 * exact.std()
        assert 0 < result.summary["forecasts"]["slow"]["error"] < 0.05


@pytest.mark.slow
def test_slow_values_are_kept_until_they_are_saved(tmp_path):
    calls, limit = [], [MEAN[1] + 0.2]

    def exceeds_limit(b):
        if len(calls) == 12:
            calls.append(None)
            raise KeyboardInterrupt
        calls.append(b)
        time.sleep(0.011 * (len(calls) < 13))
        return 1.0 * (b > limit[0])

    with pytest.raises(KeyboardInterrupt):
        rd.invert(build_problem(f=exceeds_limit), seed=0, out=tmp_path)
    rd.invert(build_problem(f=exceeds_limit), seed=0, out=tmp_path)
    assert not {*calls[1:12]} & {*calls[13:]}
    limit[0] = calls[0] - 1 if calls[0] > limit[0] else calls[0]
    result = rd.invert(build_problem(f=exceeds_limit), seed=0, out=tmp_path)
    np.testing.assert_array_equal(result.forecasts["f"], get_forecast_draws(result, "b") > limit[0])


@pytest.mark.parametrize("seed", range(3))
def test_thresholds_in_the_tail_and_small_entries_are_right(seed):
    def compute_forecasts(a, b):
        return np.array([np.maximum(b - MEAN[1] - 0.22, 0), 1e6 * a, np.exp(-40 * b)])

    def predict_outputs(a, b):
        spill, *others = compute_forecasts(a, b)
        return predict_line(a, b), {"spill": spill} if seed else {
            "others": np.array(others) * [1, 1e30]
        }

    result = rd.invert(build_problem(predict_outputs), seed=seed, method="emulator")
    exact = np.moveaxis(
        compute_forecasts(get_forecast_draws(result, "a"), get_forecast_draws(result, "b")), 0, -1
    )
    actual, exact = (
        (result.forecasts["spill"], exact[..., 0])
        if seed
        else (result.forecasts["others"], exact[..., 1:] * [1, 1e30])
    )
    assert (np.std(actual.values - exact, axis=(0, 1)) < 0.05 * exact.std(axis=(0, 1))).all()


def test_an_infinite_forecast_keeps_its_share():
    summary = rd.invert(
        build_problem(arrival=lambda b: np.inf if b < MEAN[1] + 0.05 else b), seed=0
    ).summary
    assert summary["forecasts"]["arrival"]["q50"] is None
    assert summary["forecasts"]["arrival"]["q05"] > MEAN[1]
    assert "is infinite at" in summary["warnings"][0]


@pytest.mark.parametrize("reduced", [True, False])
def test_a_function_of_the_state(reduced):
    model = make_rod_model(lambda u, k: k * u**2)
    forecast_problem = make_problem(model, {"k": rd.LogNormal(5, 1)}, model(k=8.0), 0.01)
    forecast_problem = replace(
        forecast_problem, forecasts={"flux": lambda state, k: k * (state[0] - state[1])}
    )
    result = rd.invert(forecast_problem, seed=0, reduced=reduced, ess=100)
    ks, flux = get_forecast_draws(result, "k").ravel(), result.forecasts["flux"].values.ravel()
    exact = [k * -np.diff(model.state(k=k)[:2])[0] for k in ks[:20]]
    np.testing.assert_allclose(flux[:20], exact, atol=0.05 * flux.std())
    assert not reduced or result.summary["full_solves"] < 300


def test_failures_are_counted_or_explained():
    def compute_partial_forecast(b):
        if b > MEAN[1]:
            raise ValueError("dry well")
        return b

    (warning,) = rd.invert(build_problem(partly=compute_partial_forecast), seed=0).summary[
        "warnings"
    ]
    assert "'partly' failed" in warning
    assert "dry well" in warning
    with pytest.raises(rd.NotConverged, match=r"'never' fails.*ZeroDivision") as caught:
        rd.invert(build_problem(never=lambda: 1 / 0), seed=0)
    assert_moments(caught.value.result.posterior["a"], MEAN[0], COVARIANCE[0, 0])


def test_a_name_used_twice_does_not_lose_the_draws():
    with pytest.raises(rd.NotConverged, match="both have a forecast 'f'") as caught:
        rd.invert(build_problem(lambda a, b: (predict_line(a, b), {"f": a}), f=lambda b: b), seed=0)
    assert_moments(caught.value.result.posterior["a"], MEAN[0], COVARIANCE[0, 0])


@pytest.mark.parametrize(
    ("forecasts", "message"),
    [
        ({"f": lambda c: c}, "'f' needs 'c'"),
        ({"f": lambda state: state}, "'f' needs 'state'"),
        ({"f": rd.Forecast(predict_line, {"time": 1})}, "'time', which it does not take"),
        ({"f": 3}, "must be a function"),
        ({"a/b": predict_line}, "printable text"),
    ],
)
def test_mistakes(forecasts, message):
    with pytest.raises(rd.InputError, match=message):
        build_problem(**forecasts)


def test_uninformed_parameters_are_named_and_names_stay_text(tmp_path):
    prior = {"=A1": rd.Normal(0, 1), "<b>": rd.Uniform(0, 1), "even": rd.Normal(0, 1)}
    model = rd.BlackBox(lambda **x: np.array([x["=A1"], x["even"] ** 2]))
    forecast_problem = replace(
        make_problem(model, prior, [1, 1], 0.1), forecasts={"@<i>": lambda **x: x["=A1"]}
    )
    result = rd.invert(forecast_problem, seed=0, out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert result.summary["uninformed"] == ["<b>"]
    assert "say little about &lt;b&gt;" in page
    assert "<b>" not in page
    assert "<i>" not in page
    for file, names in {"estimates": ["'=A1", "<b>", "even"], "forecasts": ["'@<i>"]}.items():
        with (tmp_path / f"{file}.csv").open(encoding="utf-8-sig") as table:
            assert [row["name"] for row in csv.DictReader(table)] == names
