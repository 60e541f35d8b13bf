"""Labelled outputs, noise and derivatives are matched to labelled data, or refused."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from monte_carlo import assert_moments
from problems import make_problem

import retrodict as rd
from retrodict.inference.settings import Settings, open_context

TIMES, SPECIES = np.array([0.1, 0.2, 0.3]), ["hare", "lynx", "wolf"]
VALUES = np.arange(1.0, 10).reshape(3, 3)
ARRAY = xr.DataArray(VALUES, coords={"time": TIMES, "species": SPECIES})
FRAME = pd.DataFrame(VALUES, TIMES, SPECIES)
SERIES = pd.Series([1.0, 2, 4], SPECIES)
BARE_ARRAY = xr.DataArray(VALUES, dims=["row", "column"])
STATIONS = xr.DataArray([1.0, 2, 4], dims="observation", coords={"name": ("observation", SPECIES)})
DUPLICATED_ROWS = FRAME.set_axis([5, 5, 6])
DATES = pd.Series([1.0, 2, 4], pd.date_range("2024-03-01", periods=3))
CUBE = xr.concat([ARRAY, 10 * ARRAY], pd.Index(["north", "south"], name="site"))
PRIOR = {"x": rd.Uniform(0, 3)}


def fit_scale(outputs, data):
    """Return the best fit of the model `x * outputs`."""
    return rd.best_fit(make_problem(rd.BlackBox(lambda x: x * outputs), PRIOR, data, 0.1), seed=0)


def predict_once(outputs, data):
    """Return the flat outputs as the likelihood receives them."""
    problem = make_problem(rd.BlackBox(lambda x: outputs), PRIOR, data, 1)
    with open_context(problem, Settings(seed=0)) as run:
        return run.full.evaluator.compute_outputs(np.ones((2, 1)))[1]


MATCHES = {
    "series": (SERIES.iloc[[2, 0, 1]], SERIES),
    "rows and columns": (FRAME.iloc[[1, 2, 0], [2, 0, 1]], FRAME),
    "transposed frame": (FRAME.T, FRAME),
    "transposed array": (ARRAY.T.isel(time=[2, 0, 1]), ARRAY),
    "dimension names alone": (BARE_ARRAY.T, BARE_ARRAY),
    "renamed dimensions": (ARRAY.T.rename(time="t", species="kind"), ARRAY),
    "array against frame": (ARRAY.T, FRAME),
    "frame against array": (FRAME.T.iloc[::-1], ARRAY),
    "multiindex": (FRAME.stack().swaplevel().sort_index(), FRAME.stack()),
    "stacked array": (ARRAY.stack(entry=["species", "time"]), ARRAY),
    "multiindex against frame": (FRAME.T.stack(), FRAME),
    "three dimensions": (CUBE, CUBE.to_series().unstack()),
    "round-off": (FRAME.set_axis(0.1 * np.arange(1, 4)).iloc[::-1], FRAME),
    "float32": (ARRAY.assign_coords(time=TIMES.astype("float32"))[::-1], ARRAY),
    "dates": (DATES.set_axis(DATES.index.as_unit("ns") + pd.Timedelta(1, "ns"))[::-1], DATES),
    "categories": (SERIES.set_axis(pd.CategoricalIndex(SPECIES))[::-1], SERIES),
    "auxiliary coordinate": (STATIONS[::-1], STATIONS),
    "equal duplicates": (DUPLICATED_ROWS[SPECIES[::-1]].T, DUPLICATED_ROWS),
    "default index": (FRAME.reset_index(drop=True)[SPECIES[::-1]], FRAME),
    "default index of the data": (SERIES, SERIES.reset_index(drop=True)),
    "flat default index": (pd.Series(VALUES.ravel()), FRAME),
    "single column": (SERIES[::-1].to_frame("predicted"), SERIES.to_frame("observed")),
    "plain outputs": (VALUES, FRAME),
}


@pytest.mark.parametrize("case", MATCHES)
def test_outputs_are_matched_by_label(case):
    outputs, data = MATCHES[case]
    np.testing.assert_array_equal(predict_once(outputs, data), np.ravel(data))


MISMATCHES = [
    ("missing labels 'wolf'; extra labels 'fox'", SERIES.rename({"wolf": "fox"}), SERIES),
    ("extra labels 'wolf'", SERIES, SERIES[:2]),
    ("missing labels 'wolf'", SERIES[:2], SERIES),
    ("missing labels 0.1, 0.2, 0.3", ARRAY.assign_coords(time=TIMES + 1e-3), ARRAY),
    (r"missing labels \(0.1, 'hare'\)", FRAME.stack()[1:], FRAME.stack()[:-1]),
    ("duplicate labels 5", DUPLICATED_ROWS[::-1], DUPLICATED_ROWS),
    ("duplicate labels 'hare'", SERIES.iloc[[0, 0, 1, 2]], SERIES),
    ("default index", pd.Series([1.0, 2, 4]), pd.Series([4.0, 1, 2], [2, 0, 1])),
    ("the axes are", BARE_ARRAY.rename(row="y", column="x"), BARE_ARRAY),
]


@pytest.mark.parametrize(("message", "outputs", "data"), MISMATCHES, ids=range(len(MISMATCHES)))
def test_mismatched_labels_are_refused(message, outputs, data):
    with pytest.raises(rd.InputError, match=message):
        fit_scale(outputs, data)


def test_output_order_may_depend_on_the_parameters():
    model = rd.BlackBox(lambda x: (SERIES * [x, 1, 1 / x]).sort_values())
    fit = rd.best_fit(make_problem(model, PRIOR, SERIES * [2.5, 1, 0.4], 0.01), seed=0)
    assert fit.parameters["x"] == pytest.approx(2.5, 1e-4)


def test_replace_keeps_the_labels_and_refuses_ambiguous_data():
    problem = make_problem(rd.BlackBox(lambda x: x * SERIES[::-1]), PRIOR, 2 * SERIES, 0.1)
    variant = replace(problem, noise=rd.GaussianNoise(sd=0.2))
    assert rd.best_fit(variant, seed=0).parameters["x"] == pytest.approx(2, 1e-4)
    with pytest.raises(rd.InputError, match="ambiguous"):
        rd.best_fit(replace(problem, data=[1, 2, 4]), seed=0)
    unrelated = replace(problem, data=[1, 2, 4], model=rd.BlackBox(lambda x: x * DATES))
    assert rd.best_fit(unrelated, seed=0).parameters["x"] == pytest.approx(1, 1e-4)


def test_noise_is_matched_by_label():
    def align_noise(data, noise):
        return rd.Problem(rd.BlackBox(lambda x: x), PRIOR, data, noise).noise

    noise = rd.StudentNoise(sd=ARRAY.T[::-1], scale=2 * FRAME[::-1])
    aligned = align_noise(FRAME, replace(noise, dof=3))
    np.testing.assert_array_equal(aligned.build_likelihood(VALUES).scales, 2 * VALUES.ravel() ** 2)
    np.testing.assert_array_equal(align_noise(FRAME.T, aligned).sd, VALUES.T)

    cov = pd.DataFrame([[1, 0.5, 0], [0.5, 2, 0.1], [0, 0.1, 3]], SPECIES, SPECIES)
    noise = rd.GaussianNoise(cov=cov.iloc[[2, 0, 1], [1, 0, 2]])
    np.testing.assert_array_equal(align_noise(SERIES, noise).cov, cov)

    wells = pd.Series(["a", "a", "b"], SPECIES).iloc[[1, 2, 0]]
    noise = rd.GaussianNoise(sd=1, correlation_time=1, times=SERIES[::-1], series=wells)
    white = align_noise(SERIES, noise).build_likelihood(np.zeros(3)).whiten_errors(np.eye(3))
    expected = [[1, np.exp(-1), 0], [np.exp(-1), 1, 0], [0, 0, 1]]
    np.testing.assert_allclose(np.linalg.inv(white @ white.T), expected, atol=1e-12)

    with pytest.raises(rd.InputError, match=r"noise's sd.*missing labels 'wolf'"):
        align_noise(SERIES, rd.GaussianNoise(sd=SERIES.rename({"wolf": "fox"})))


def test_arguments_of_a_prior_are_matched_by_label():
    np.testing.assert_array_equal(rd.Normal(SERIES, SERIES[::-1]).sd, SERIES)
    np.testing.assert_array_equal(rd.Uniform(SERIES, 1 + SERIES[::-1]).high, 1 + SERIES)
    cov = pd.DataFrame(np.diag([4.0, 2, 1]), SPECIES[::-1], SPECIES[::-1])
    np.testing.assert_array_equal(rd.MultivariateNormal(SERIES, cov).cov, np.diag(SERIES))


DESIGN = pd.DataFrame([[1.0, 0], [1, 2], [3, -1]], SPECIES, ["a", "b"])
LINEAR_PRIOR = {"a": rd.Normal(0, 1), "b": rd.Normal(0, 1)}
LINEAR_DATA = SERIES.iloc[[2, 0, 1]]
COVARIANCE = np.linalg.inv(np.eye(2) + DESIGN.values.T @ DESIGN.values)
MEAN = COVARIANCE @ DESIGN.values.T @ SERIES.values


def predict_linear(a, b):
    return pd.Series(DESIGN.values @ [a, b], DESIGN.index)


DERIVATIVES = {
    "plain jacobian": {"jacobian": lambda a, b: DESIGN.values},
    "labelled jacobian": {"jacobian": lambda a, b: DESIGN.iloc[::-1, ::-1]},
    "jacobian by name": {"jacobian": lambda a, b: {"a": DESIGN.a[::-1], "b": DESIGN.b.values}},
    "plain adjoint": {"adjoint": lambda weights, a, b: weights @ DESIGN.values},
    "labelled adjoint": {"adjoint": lambda weights, a, b: (DESIGN.T @ weights)[::-1]},
}


@pytest.mark.parametrize("case", DERIVATIVES)
def test_derivatives_follow_the_outputs(case):
    model = rd.BlackBox(predict_linear, **DERIVATIVES[case])
    problem = make_problem(model, LINEAR_PRIOR, LINEAR_DATA, 1)
    assert rd.check_derivatives(problem).passed
    fit = rd.best_fit(problem, seed=0)
    np.testing.assert_allclose([*fit.parameters.values()], MEAN, atol=1e-4)


def test_workers_match_by_label():
    design = DESIGN  # a closure, so that a worker need not import this module
    model = rd.BlackBox(lambda a, b: design @ [a, b], adjoint=lambda w, a, b: w @ design.values)
    fit = rd.best_fit(make_problem(model, LINEAR_PRIOR, LINEAR_DATA, 1), seed=0, workers=2)
    np.testing.assert_allclose([*fit.parameters.values()], MEAN, atol=1e-4)


def test_a_reduced_model_is_matched_by_its_own_labels():
    problem = make_problem(rd.BlackBox(predict_linear), LINEAR_PRIOR, LINEAR_DATA, 1)
    reduced = rd.BlackBox(lambda a, b: predict_linear(a, b)[::-1])
    result = rd.invert(problem, seed=0, reduced=reduced)
    assert result.summary["route"] == "reduced"
    assert_moments(result.posterior["b"], MEAN[1], COVARIANCE[1, 1])


def test_labelled_forecasts_keep_one_order():
    def predict_later(x, time):
        return pd.Series(x * time, time).sort_index()

    problem = make_problem(rd.BlackBox(lambda x: x), PRIOR, [1], 0.1)
    forecast = rd.Forecast(predict_later, at={"time": [30, 10, 20]})
    summary = rd.invert(replace(problem, forecasts={"later": forecast}), seed=0).summary
    np.testing.assert_allclose(summary["forecasts"]["later"]["mean"], [30, 10, 20], rtol=0.03)
    ranked = {"ranked": lambda x: pd.Series({"x": x, "one": 1}).sort_values()}
    with pytest.raises(rd.InputError, match="'ranked' returns its labels in an order that varies"):
        rd.invert(replace(problem, forecasts=ranked), seed=0)


SITE_VALUES = pd.Series(np.arange(1.0, 5), list("abcd"))
SITE_ARRAY = xr.DataArray(SITE_VALUES.values, dims="obs", coords={"well": ("obs", list("abcd"))})
INTERVAL_VALUES = SITE_VALUES.set_axis(pd.IntervalIndex.from_arrays(range(4), range(2, 6)))


@pytest.mark.parametrize(
    ("predict", "data"),
    [
        (lambda k: k * SITE_VALUES[::-1], 2 * SITE_ARRAY),
        (lambda k: [k * SITE_VALUES[::-1]] * 2, pd.DataFrame([2 * SITE_VALUES] * 2)),
        (lambda k: k * INTERVAL_VALUES[::-1], 2 * INTERVAL_VALUES),
    ],
    ids=["auxiliary coordinate and index", "list of series", "overlapping intervals"],
)
def test_indirect_labels_are_matched(predict, data):
    problem = rd.Problem(
        rd.BlackBox(predict), {"k": rd.Uniform(0, 5)}, data, rd.GaussianNoise(sd=0.1)
    )
    assert rd.best_fit(problem, seed=0).parameters["k"] == pytest.approx(2, abs=1e-3)


def test_an_auxiliary_coordinate_that_contradicts_the_index_is_refused():
    data, reordered = (
        array.assign_coords(obs=range(4)) for array in (SITE_ARRAY, SITE_ARRAY[::-1])
    )
    model, noise = rd.BlackBox(lambda k: k * reordered), rd.GaussianNoise(sd=0.1)
    with pytest.raises(rd.InputError, match="labels"):
        rd.best_fit(rd.Problem(model, {"k": rd.Uniform(0, 5)}, data, noise), seed=0)
