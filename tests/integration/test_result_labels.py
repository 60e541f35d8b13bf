"""Labels on a result's data, predictions, draws and forecasts, in memory and in its files."""

import csv
import datetime
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import retrodict as rd
from retrodict.models.axes import Axes, get_axes
from retrodict.results.coordinates import decode_time_zones, encode_time_zones, resolve_axes
from retrodict.results.data_groups import DataLayout
from retrodict.results.datasets import DatasetSpec
from retrodict.results.netcdf import open_netcdf, write_netcdf
from retrodict.results.row_names import format_data_names

pytestmark = pytest.mark.usefixtures("without_reports")

SITES = ["north well", "süd", "=east"]
TIMES = pd.date_range("2024-03-30", periods=4, freq="12h", tz="Europe/Berlin", name="time")
RESPONSE = pd.DataFrame(np.outer([1, 2, 3, 4], [1, 0.5, 2]), TIMES, pd.Index(SITES, name="site"))


def build_group(**values_by_name):
    """Return the dataset of the labelled `values_by_name`, as a result would hold them."""
    group = DatasetSpec({})
    axes = resolve_axes({name: get_axes(value) for name, value in values_by_name.items()}, ())
    for name, value in values_by_name.items():
        group.add_variable(name, np.asarray(value), axes[name])
    return group.to_dataset()


def save_and_load(group, path):
    write_netcdf(xr.DataTree.from_dict({"group": encode_time_zones(group)}), path)
    with open_netcdf(path) as tree:
        return decode_time_zones(tree["group"].to_dataset().load())


def invert_scale(model, data, **options):
    problem = rd.Problem(rd.BlackBox(model), {"a": rd.Normal(1, 1)}, data, rd.GaussianNoise(sd=0.1))
    return rd.invert(replace(problem, forecasts=options.pop("forecasts", {})), seed=0, **options)


def read_row_names(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [row["name"] for row in csv.DictReader(file)]


DAYS = [datetime.date(2024, 1, 1), datetime.date(2024, 1, 5)]
INDEXES = {
    "text": (pd.Index(["a b", "ü"]), ["a b", "ü"]),
    "time zone": (TIMES[:2], list(TIMES[:2])),
    "fixed offset": (TIMES[:2].tz_convert("+05:30"), list(TIMES[:2])),
    "dateutil zone": (TIMES[:2].tz_convert("dateutil/Asia/Tokyo"), list(TIMES[:2])),
    "dates": (pd.Index(DAYS), list(pd.to_datetime(DAYS))),
    "distant dates": (pd.Index(np.array(["1500-01", "1600-01"], "M8[s]")), None),
    "durations": (pd.to_timedelta([1, 36], "h"), list(pd.to_timedelta([1, 36], "h"))),
    "periods": (
        pd.period_range("2024", periods=2, freq="Y"),
        list(pd.to_datetime(["2024", "2025"])),
    ),
    "categories": (pd.CategoricalIndex([7, 3]), [7, 3]),
    "intervals": (pd.interval_range(0, 2), ["(0, 1]", "(1, 2]"]),
    "nullable": (pd.Index([4, 2], "Int64"), [4, 2]),
    "mixed": (pd.Index([1, "b\0"]), ["1", "b "]),
    "booleans": (pd.Index([True, False]), [True, False]),
    "duplicates": (pd.Index([0.5, 0.5]), [0.5, 0.5]),
}


@pytest.mark.parametrize(("index", "expected"), INDEXES.values(), ids=INDEXES)
def test_each_type_of_label_survives_a_file(index, expected, tmp_path):
    levels = pd.MultiIndex.from_arrays([index, [1, 2]], names=["flow key", "m3/s"])
    group = build_group(a=pd.Series([1.0, 2], index.rename("key")), b=pd.Series([1.0, 2], levels))
    loaded = save_and_load(group, tmp_path / "labels.nc")
    xr.testing.assert_identical(loaded, group)
    for name in ("key", "flow_key"):
        labels = loaded[name].to_index()
        assert list(labels) == (expected or ["1500-01-01T00:00:00", "1600-01-01T00:00:00"])
        if getattr(index, "tz", None):
            assert labels[0].utcoffset() == index[0].utcoffset()
    assert loaded["m3_s"].attrs["long_name"] == "m3/s"


def test_attributes_that_would_alter_a_read_are_not_stored(tmp_path):
    coordinates = {
        "time": ("time", [1.0, 2], {"units": "months since 2000-01-01"}),
        "age": ("time", [3.0, 4], {"units": "days"}),
    }
    head = xr.DataArray([1.0, 2], coordinates, "time", attrs={"units": "m", "scale_factor": 10})
    loaded = save_and_load(build_group(head=head), tmp_path / "labels.nc")
    assert loaded["head"].attrs == {"units": "m"}
    assert [loaded[name].values.tolist() for name in ("head", "time", "age")] == [
        [1, 2],
        [1, 2],
        [3, 4],
    ]


def test_one_name_with_different_labels_is_not_aligned():
    head = xr.DataArray(np.arange(4.0).reshape(2, 2), {"time": [1, 2], "site": ["A", "B"]})
    flow = xr.DataArray(np.arange(4.0).reshape(2, 2), {"time": [2, 1], "site": ["A", "B"]})
    group = build_group(head=head, flow=flow)
    assert group["head"].dims == ("head_time", "site")
    assert group["flow"].sel(flow_time=2, site="B") == flow.sel(time=2, site="B")


def test_a_dimension_without_an_index_is_shared_only_if_its_coordinates_agree():
    first, second = (
        xr.DataArray([1.0, 2], {"well": ("row", wells)}, "row")
        for wells in (["A", "B"], ["B", "C"])
    )
    group = build_group(first=first, second=second)
    assert group["second"].dims == ("second_row",)
    assert group["second_well"].values.tolist() == ["B", "C"]


def test_reserved_and_repeated_names_get_a_prefix():
    frame = pd.DataFrame(np.eye(2), pd.Index([3, 4], name="draw"), pd.Index([5, 6], name="a"))
    assert build_group(a=frame)["a"].dims == ("a_draw", "a_a")
    square = frame.rename_axis(index="site", columns="site")
    assert len(set(build_group(a=square)["a"].dims)) == 2


def test_a_datum_is_named_by_its_labels():
    def format_name(value, index):
        axes = get_axes(value) or Axes.from_shape(value.shape)
        return format_data_names("head", resolve_axes({"head": axes}, ())["head"], [index])[0]

    expected = "head[time=2024-03-30 12:00:00+01:00, site=süd]"
    assert format_name(RESPONSE, 4) == format_name(RESPONSE.stack(), 4) == expected
    assert format_name(RESPONSE.values, 4) == "datum 5 of head"


def test_labels_reach_every_group_and_the_saved_files(tmp_path):
    forecasts = {
        "flow": lambda a: pd.Series([a, 2 * a], pd.Index(["weir", "spring"], name="outlet")),
        "map": rd.Forecast(lambda a, u, v: a * np.outer(u, v), {"u": [1, 2], "v": [3, 4, 5]}),
    }
    result = invert_scale(
        lambda a: a * RESPONSE.values, 2 * RESPONSE, forecasts=forecasts, out=tmp_path
    )
    loaded = rd.load(tmp_path)
    for name, group in result.groups.items():
        xr.testing.assert_identical(loaded.groups[name], group)
    selection = {"site": "=east", "time": TIMES[3]}
    assert loaded.groups["observed_data"]["data"].sel(selection) == 16
    assert loaded.groups["constant_data"]["noise_sd"].sel(selection) == 0.1
    prediction = loaded.groups["posterior_predictive"]["prediction"].sel(selection)
    np.testing.assert_allclose(prediction, 8 * loaded.posterior["a"].sel(draw=prediction["draw"]))
    a = loaded.posterior["a"].sel(draw=loaded.forecasts["draw"])
    np.testing.assert_allclose(loaded.forecasts["flow"].sel(outlet="spring"), 2 * a)
    np.testing.assert_allclose(loaded.forecasts["map"].sel(map_dim_0=2, map_dim_1=4), 8 * a)
    assert read_row_names(tmp_path / "forecasts.csv")[:3] == [
        "flow[weir]",
        "flow[spring]",
        "map[1, 3]",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_unlabelled_data_take_the_labels_of_the_outputs_also_after_a_resume(workers, tmp_path):
    values, times, sites = RESPONSE.values, RESPONSE.index, RESPONSE.columns

    def predict_outputs(a):
        totals = pd.Series(a * values.sum(axis=0), sites)
        return pd.DataFrame(a * values, times, sites), {"total": totals}

    for _ in range(2):
        result = invert_scale(predict_outputs, 2 * values, out=tmp_path, workers=workers)
        assert result.groups["observed_data"]["data"].sel(site="süd", time=TIMES[1]) == 2
        assert result.forecasts["total"]["site"].values.tolist() == SITES


def test_output_labels_that_vary_with_the_parameters_are_dropped():
    result = invert_scale(lambda a: pd.Series([a, a], pd.Index([a, a + 1], name="t")), [1.0, 1.0])
    assert result.groups["observed_data"]["data"].dims == ("data_dim_0",)


def test_flat_data_take_the_labels_of_two_dimensional_outputs():
    axes = Axes.from_shape((12,)).complete_with(get_axes(RESPONSE))
    assert [list(coordinate.values) for coordinate in axes.coordinates] == [
        list(TIMES.repeat(3)),
        SITES * 4,
    ]
    folded = axes.reshape((4, 3))
    assert [(c.axis_indices, list(c.values)) for c in folded.coordinates] == [
        ((0,), list(TIMES)),
        ((1,), SITES),
    ]


def test_a_field_keeps_the_axes_of_its_grid():
    depth = xr.DataArray([0.0, 2, 5], dims="depth", name="depth")
    prior = {"k": rd.KernelField((np.array([10.0, 20]), depth), sd=1, length=5)}
    model = rd.BlackBox(lambda k: k[0, :2])
    with pytest.raises(rd.NotConverged) as error:
        rd.invert(rd.Problem(model, prior, [0, 1], rd.GaussianNoise(sd=1)), max_solves=1)
    for group in ("posterior", "prior"):
        k = error.value.result.groups[group]["k"]
        assert k.dims == ("chain", "draw", "k_dim_0", "depth")
        assert k["x"].values.tolist() == k["k_dim_0"].values.tolist() == [10, 20]
        assert k["depth"].values.tolist() == [0, 2, 5]


ROCKS = pd.Series([1.0, 5], pd.Index(["sand", "clay"], name="rock"))
LABELLED_PRIORS = {
    "mean": {"k": rd.Normal(ROCKS, 1)},
    "later argument": {"k": rd.Uniform(0, ROCKS)},
    "covariance": {
        "k": rd.MultivariateNormal(0, pd.DataFrame(np.eye(2), ROCKS.index, ROCKS.index))
    },
    "scipy": {"k": stats.gamma(ROCKS)},
    "parent": {"k": rd.Normal("centre", 1), "centre": rd.Normal(ROCKS, 1)},
    "fixed parent": {"k": rd.Normal("centre", 1), "centre": ROCKS},
}


@pytest.mark.parametrize("prior", LABELLED_PRIORS.values(), ids=LABELLED_PRIORS)
def test_a_parameter_has_the_labels_of_its_prior(prior):
    problem = rd.Problem(rd.BlackBox(lambda k: k), prior, [1, 5], rd.GaussianNoise(sd=1))
    (dimension,) = problem.parameter_axes["k"].dimensions
    assert (dimension.name, list(dimension.labels)) == ("rock", ["sand", "clay"])


def test_a_parent_with_its_labels_in_another_order_is_refused():
    prior = {"k": rd.Normal("centre", ROCKS), "centre": rd.Normal(ROCKS[::-1], 1)}
    with pytest.raises(rd.InputError, match="labels of 'centre' in another order"):
        rd.Problem(rd.BlackBox(lambda k: k), prior, [1, 5], rd.GaussianNoise(sd=1))


def test_the_groups_of_the_noise_label_the_data_along_their_axis():
    noise = rd.GaussianNoise(sd=rd.LogNormal(1, 1), groups=["old", "new", "old"])
    problem = rd.Problem(rd.BlackBox(lambda a: a), {"a": rd.Normal(0, 1)}, RESPONSE, noise)
    (group,) = DataLayout.from_problem(problem).axes["data"].coordinates
    assert (group.name, group.axis_indices) == ("group", (1,))
    assert list(group.values) == ["old", "new", "old"]


def test_a_data_set_cannot_have_the_name_of_a_prediction():
    data = {"head": [1.0], "head_prediction": [2.0]}
    with pytest.raises(rd.InputError, match="Rename the data set 'head_prediction'"):
        rd.Problem(rd.BlackBox(lambda a: a), {"a": rd.Normal(0, 1)}, data, rd.GaussianNoise(sd=1))


def test_a_brownian_path_keeps_its_times():
    prior = {"path": rd.Brownian([0.5, 2.0])}
    problem = rd.Problem(rd.BlackBox(lambda path: path), prior, [1, 5], rd.GaussianNoise(sd=1))
    (coordinate,) = problem.parameter_axes["path"].coordinates
    assert (coordinate.name, list(coordinate.values)) == ("time", [0.5, 2])


def test_rows_statistics_and_warnings_use_the_labels_of_each_data_set(tmp_path):
    head = pd.Series([1.0, 1.1, 0.9], pd.Index([1, 2, 3], name="time"))
    flow = pd.Series([2.0, 12, 2], pd.Index([3, 2, 7], name="time"))
    problem = rd.Problem(
        rd.BlackBox(lambda k: {"head": np.full(3, k[0]), "flow": np.full(3, 2 * k[0])}),
        {"k": rd.Normal(ROCKS, 1)},
        {"head": head, "flow": flow},
        {"head": rd.GaussianNoise(sd=0.1), "flow": rd.GaussianNoise(sd=1)},
    )
    result = rd.invert(problem, seed=0, out=tmp_path)
    assert read_row_names(tmp_path / "estimates.csv") == ["k[sand]", "k[clay]"]
    assert result.summary["uninformed"] == ["k[clay]"]
    assert result.groups["log_likelihood"]["flow"].dims == ("chain", "draw", "flow_time")
    (warning,) = result.summary["warnings"]
    assert warning.startswith("Data set 'flow'. Poor fit")
    assert "flow[time=2]" in warning
    k = result.groups["posterior_predictive"]["head_prediction"].mean().item()
    assert result.summary["fit"]["flow"] == {
        "count": 3,
        "missing": 0,
        "rms_residual": pytest.approx(np.sqrt(np.mean((flow - 2 * k) ** 2))),
        "largest_residual": pytest.approx(12 - 2 * k),
        "largest_at": "flow[time=2]",
    }
