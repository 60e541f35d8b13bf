"""No-data values in outputs and forecasts count as NaN, and legitimate values are kept."""

import re
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from monte_carlo import assert_moments
from problems import make_problem
from scipy import stats

import retrodict as rd
from retrodict.inference.settings import Settings, open_context

PRIOR = {"x": rd.Normal(0, 1)}
# The posterior of the data [0, 0] under `build_problem`, which has no result above x = 0.5.
TRUNCATED = stats.truncnorm(-np.inf, 0.5 * np.sqrt(3), scale=np.sqrt(1 / 3))
COMMON_VALUES = [1e30, -1e30, 3e30, -1e20, 9.96921e36, -9999, -999, -999.25, 9999, -9999.9]


def build_problem(value, model_class=rd.BlackBox, xp=np, **options):
    model = model_class(lambda x: xp.array([x, xp.where(x > 0.5, value, x)]), **options)
    return make_problem(model, PRIOR, [0, 0], 1)


def is_rejected(problem):
    """Return whether the solve at x = 1 fails."""
    with open_context(problem, Settings(seed=0)) as run:
        return bool(np.isnan(run.full.evaluator.compute_outputs(np.ones((1, 1)))).all())


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize("value", COMMON_VALUES)
def test_common_values_are_rejected_in_any_precision(value, size):
    rounded = float(np.float32(value))
    for variant, expected in [(value, True), (rounded, True), (value * 1.0001, False)]:
        model = rd.BlackBox(lambda x, last=variant: np.r_[np.ones(size - 1), last])
        assert is_rejected(make_problem(model, PRIOR, np.ones(size), 1)) == expected


def test_a_single_no_data_value_stands_for_every_output():
    problem = make_problem(rd.BlackBox(lambda x: -9999 if x > 0.5 else [x, x]), PRIOR, [0, 0], 1)
    assert "no-data value -9999" in rd.invert(problem, seed=0).summary["warnings"][0]


@pytest.mark.parametrize(
    ("value", "datum", "sd"), [(-999, -1010, 1), (9999, 9000, 1), (1e30, 2e29, 1), (999, 0, 500)]
)
def test_a_value_near_the_data_is_legitimate(value, datum, sd):
    assert not is_rejected(make_problem(rd.BlackBox(lambda x: value), PRIOR, [datum], sd))


def test_a_declaration_replaces_the_common_values(kind):
    assert is_rejected(build_problem(-1, *kind, no_data=[-1, -2]))
    assert not is_rejected(build_problem(-9999, *kind, no_data=-1))
    assert not is_rejected(build_problem(-9999, *kind, no_data=None))
    with pytest.raises(rd.InputError, match="no_data must be"):
        build_problem(-1, *kind, no_data="never")


@pytest.mark.parametrize("method", ["auto", "emulator"])
def test_draws_and_counts_equal_those_for_nan(method):
    actual, expected = (
        rd.invert(build_problem(value), seed=0, method=method, ess=200) for value in (-1e30, np.nan)
    )
    np.testing.assert_array_equal(actual.posterior["x"], expected.posterior["x"])
    assert actual.summary["full_solves"] == expected.summary["full_solves"]
    count = expected.summary["failed_solves"]
    assert f"{count:,} of them returned a no-data value" in actual.summary["warnings"][0]
    assert_moments(actual.posterior["x"], TRUNCATED.mean(), TRUNCATED.var())


@pytest.mark.slow_cases("nuts")
@pytest.mark.parametrize("method", ["adaptive-metropolis", "nuts"])
def test_compiled_chains_reject_no_data_values(method):
    result = rd.invert(build_problem(-9999.0, rd.Differentiable, jnp), seed=0, method=method)
    assert_moments(result.posterior["x"], TRUNCATED.mean(), TRUNCATED.var())
    (warning,) = result.summary["warnings"]
    assert re.search(r"Of (\d+) that were repeated, \1 returned .* value -9999", warning)


def test_gradients_of_many_compiled_outputs():
    model = rd.Differentiable(lambda x: jnp.full(100, x).at[7].set(jnp.where(x > 0.5, 3e30, x)))
    with open_context(make_problem(model, PRIOR, np.zeros(100), 1), Settings(seed=0)) as run:
        assert np.isnan(run.full.evaluator.compute_jacobians(np.ones((1, 1)))).all()
        misfit, gradient = run.full.compute_gradients(np.array([[0.25], [1.0]]))
    np.testing.assert_allclose([*misfit, gradient[0, 0]], [50 / 16, np.inf, 25])


def test_forecast_statistics_are_over_the_valid_draws():
    def predict_outputs(x):
        return x, {"level": [x, np.float32(1e20) if x > 0 else x]}

    forecasts = {
        "common": lambda x: -9999 if x > 0 else x,
        "declared": rd.Forecast(lambda x: 7 if x > 0 else x, no_data=7),
        "undeclared": rd.Forecast(lambda x: -9999 if x > 0 else x, no_data=[]),
        "capped": lambda x: min(9999 + x, 9999),
    }
    problem = replace(
        make_problem(rd.BlackBox(predict_outputs), PRIOR, [0], 1), forecasts=forecasts
    )
    result = rd.invert(problem, seed=0)
    x = result.posterior["x"].sel(draw=result.forecasts["draw"]).values
    means = {name: entry["mean"] for name, entry in result.summary["forecasts"].items()}
    valid_mean = x[x <= 0].mean()
    np.testing.assert_allclose(means["level"], [x.mean(), valid_mean])
    np.testing.assert_allclose([means["common"], means["declared"]], valid_mean)
    np.testing.assert_allclose(means["undeclared"], np.where(x > 0, -9999, x).mean())
    np.testing.assert_allclose(means["capped"], 9999 + np.minimum(x, 0).mean())
    prefix = f"At {(x > 0).sum()} of {x.size:,} draws"
    assert [warning[: len(prefix)] for warning in result.summary["warnings"]] == [prefix] * 3


def test_a_forecast_without_a_valid_draw_is_not_trusted():
    problem = replace(build_problem(np.nan), forecasts={"head": lambda: -1e30})
    with pytest.raises(rd.NotConverged, match=r"'head' is the no-data value -1e\+30"):
        rd.invert(problem, seed=0)


def invert_with_forecasts(forecasts):
    problem = make_problem(rd.BlackBox(lambda x: x), PRIOR, [0], 1)
    result = rd.invert(replace(problem, forecasts=forecasts), seed=0, ess=200)
    return result, result.posterior["x"].sel(draw=result.forecasts["draw"]).values


def test_huge_and_scaled_codes_in_a_forecast_are_no_data():
    def build_forecast(code):
        return lambda x: 100 + x if x < 0.5 else code

    codes = [-9.99e29, -5e30, 9.9e37, -1.7e308, -1e30 / 0.3048, -1e7]
    codes += [-9999 * 0.3048, -9999 + 273.15, 9999 * 0.3048, -999 / 100, -32768 * 0.1]
    forecasts = {f"level_{index}": build_forecast(code) for index, code in enumerate(codes)}
    result, x = invert_with_forecasts(forecasts)
    means = [entry["mean"] for entry in result.summary["forecasts"].values()]
    np.testing.assert_allclose(means, 100 + x[x < 0.5].mean())
    assert sum("no-data value" in text for text in result.summary["warnings"]) == len(codes)


def test_an_isolated_value_at_one_draw_counts_only_if_it_is_constant():
    threshold = np.unique(invert_with_forecasts({"same": lambda x: x})[1])[-2:].mean()
    result, x = invert_with_forecasts(
        {
            "code": lambda x: 100 + x if x < threshold else -9999 * 0.3048,
            "tail": lambda x: 100 + x if x < threshold else -3000 * x,
        }
    )
    forecasts = result.forecasts
    np.testing.assert_allclose(forecasts["code"], np.where(x < threshold, 100 + x, np.nan))
    np.testing.assert_allclose(forecasts["tail"], np.where(x < threshold, 100 + x, -3000 * x))
