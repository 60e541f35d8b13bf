"""The panels, coordinates and scales of the figures of data and residuals."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.dates import date2num
from synthetic_results import add_draws, build_fit_result, build_result

import retrodict as rd
from retrodict.results.plots.coordinates import list_coordinates
from retrodict.results.plots.fit import plot_prior_predictive
from retrodict.results.plots.residuals import MAX_BLOCKS
from retrodict.results.plots.series import arrange_series
from retrodict.results.report_sections import iter_sections

DATES = pd.date_range("2024-03-01", periods=6, freq="7D")
HEADS = xr.DataArray(
    np.arange(12.0).reshape(6, 2), {"date": DATES, "well": ["B", "A"]}, attrs={"units": "m"}
)
FLOWS = xr.DataArray([3.0, 1.0, 2.0], {"gauge": ["north", "south", "east"]})
SCATTERED = np.random.default_rng(0).random((2, 12))


def build_unlabelled(values):
    return xr.DataArray(values, dims=[f"data_dim_{i}" for i in range(np.ndim(values))])


def build_long_table(**columns):
    coordinates = {name: ("data_dim_0", values) for name, values in columns.items()}
    return build_unlabelled(np.zeros(len(next(iter(columns.values()))))).assign_coords(coordinates)


def build_grouped_result(observed_groups):
    """Return a result with 20 groups of 8 named outputs; `observed_groups` have 3 data each."""
    values = np.full((20, 8), np.nan)
    values[observed_groups, 1:4] = [1.0, 2, 3]
    data = build_long_table(
        name=[f"head_{group}_2016010{day}" for group in range(20) for day in range(1, 9)],
        group=np.repeat([f"g{group}" for group in range(20)], 8),
    )
    return build_fit_result({"data": data.copy(data=values.ravel())}, {"data": np.zeros(160)})


def get_line(axes, label):
    (line,) = [line for line in axes.lines if line.get_label().startswith(label)]
    return line.get_xydata()


def test_each_data_set_and_site_has_a_panel_against_its_own_coordinate():
    first, second, flows = build_fit_result({"head": HEADS, "flow": FLOWS}).plot_fit().axes
    for axes, well in [(first, "B"), (second, "A")]:
        assert (axes.get_title(), axes.get_xlabel(), axes.get_ylabel()) == (
            well,
            "date",
            "head (m)",
        )
        expected = np.column_stack([date2num(DATES), HEADS.sel(well=well)])
        np.testing.assert_array_equal(get_line(axes, "data"), expected)
        np.testing.assert_allclose(get_line(axes, "median"), expected, atol=0.01)
    assert [label.get_text() for label in flows.get_xticklabels()] == ["north", "south", "east"]
    np.testing.assert_array_equal(get_line(flows, "data")[:, 1], FLOWS)
    assert {line.get_linestyle() for line in flows.lines} == {"None"}


@pytest.mark.parametrize(
    ("array", "expected_axis", "expected_titles"),
    [
        (build_unlabelled([1.0]), "index", [""]),
        (build_unlabelled(np.zeros((21, 2))), "row", ["column 0", "column 1"]),
        (build_unlabelled(np.zeros((2, 21))), "column", ["row 0", "row 1"]),
        (
            build_long_table(time=[1, 1, 2, 2, 3, 3], species=["hare", "lynx"] * 3),
            "time",
            ["hare", "lynx"],
        ),
        (
            build_long_table(t=[1, 3, 5, 2, 4, 6], radius=[30.0] * 3 + [90.0] * 3),
            "t",
            ["radius = 30", "radius = 90"],
        ),
        (build_long_table(t=[1, 2, 3, 4, 5, 6], rate=[5.0] * 3 + [9.0] * 3), "t", [""]),
        (
            build_long_table(depth=[1.0, 2, 3] * 2, well=[7] * 3 + [4] * 3),
            "depth",
            ["well 4", "well 7"],
        ),
        (build_long_table(name=list("abcdef"), dose=[1.0, 1, 2, 2, 4, 4]), "dose", [""]),
        (build_long_table(group=list("aaabbb")), "index", ["a", "b"]),
        (build_long_table(x=SCATTERED[0], y=SCATTERED[1]), "index", [""]),
        (build_long_table(x=SCATTERED[0], y=2 * SCATTERED[0]), "x", [""]),
        (
            xr.DataArray(np.zeros((3, 2)), dims=["experiment", "sensor"]),
            "sensor",
            [f"experiment {i}" for i in range(3)],
        ),
        (
            xr.DataArray(
                np.zeros((3, 2)),
                {"time": [1, 2, 3], "x": ("sensor", [0.5, 0.5])},
                ["time", "sensor"],
            ),
            "time",
            ["sensor 0", "sensor 1"],
        ),
        (
            xr.DataArray(
                np.zeros((3, 2)), {"t": pd.to_timedelta([0, 2, 4], "h"), "part": ["real", "imag"]}
            ),
            "t (hours)",
            ["real", "imag"],
        ),
    ],
)
def test_entries_are_divided_into_series(array, expected_axis, expected_titles):
    layout = arrange_series(list_coordinates(array), array.size)
    series = [layout.build_series(index) for index in range(layout.series_count)]
    assert (layout.x.label, [item.title for item in series]) == (expected_axis, expected_titles)
    assert sorted(np.concatenate([item.indices for item in series])) == list(range(array.size))
    assert all((np.diff(item.positions) >= 0).all() for item in series)


def test_interleaved_unlabelled_series_are_not_connected():
    values = np.column_stack([np.linspace(1, 2, 20), np.linspace(9, 8, 20)]).ravel()
    (axes,) = build_fit_result({"data": build_unlabelled(values)}).plot_fit().axes
    assert {line.get_linestyle() for line in axes.lines} == {"None"}


def test_select_and_x_choose_the_entries_and_the_axis():
    result = build_fit_result({"head": HEADS, "flow": FLOWS})
    select = {"well": "A", "date": slice("2024-03-08", "2024-03-22")}
    (axes,) = result.plot_fit("head", select=select).axes
    assert (axes.get_title(), get_line(axes, "data")[:, 1].tolist()) == ("A", [3, 5, 7])
    (axes,) = result.plot_fit("head", select={"date": "2024-03-08"}, x="well").axes
    assert (axes.get_title(), get_line(axes, "data")[:, 1].tolist()) == ("2024-03-08", [2, 3])


def test_missing_and_censored_data_have_their_own_markers():
    data = xr.DataArray([np.nan, 0.01, 3, 50], {"depth": [1.0, 2, 3, 4]})
    data.attrs["likelihood"] = "lognormal"
    result = build_fit_result({"nitrate": data}, censoring={"nitrate": [0, -1, 0, 1]})
    (axes,) = result.plot_fit().axes
    assert axes.get_yscale() == "log"
    assert get_line(axes, "missing")[:, 0].tolist() == [1]
    assert get_line(axes, "upper limit").tolist() == [[2, 0.01]]
    assert get_line(axes, "lower limit").tolist() == [[4, 50]]
    assert np.nansum(get_line(axes, "data")[:, 1]) == 3


@pytest.mark.parametrize(("largest", "expected_scale"), [(3, "linear"), (5000, "symlog")])
def test_counts_have_whole_ticks_and_show_zero(largest, expected_scale):
    data = build_unlabelled([0.0, 1, largest]).assign_attrs(likelihood="poisson")
    (axes,) = build_fit_result({"data": data}).plot_fit().axes
    assert axes.get_yscale() == expected_scale
    assert axes.get_ylim()[0] < 0
    assert (axes.get_yticks() % 1 == 0).all()


def test_residuals_are_in_units_of_the_noise():
    result = build_fit_result({"flow": FLOWS}, {"flow": [2.0, 2, 2]}, noise_sd=0.5)
    for axes in (result.plot_residuals().axes[0], result.plot_fit(residuals=True).axes[1]):
        np.testing.assert_allclose(axes.lines[-1].get_ydata(), [2, -2, 0], atol=0.01)


def test_log_normal_residuals_compare_logarithms():
    data = build_unlabelled([np.exp(1.0), 1000 * np.exp(-1.0)]).assign_attrs(likelihood="lognormal")
    logarithms, shape = np.log(build_unlabelled([1.0, 1000.0])), (2, 5000)
    predictive = {
        "prediction": np.exp(add_draws(logarithms, 0, shape)),
        "data": np.exp(add_draws(logarithms, 0.5, shape)),
    }
    result = build_result(observed_data={"data": data}, posterior_predictive=predictive)
    residuals = result.plot_residuals().axes[0].lines[-1].get_ydata()
    np.testing.assert_allclose(residuals, [2, -2], rtol=4 / np.sqrt(2 * 10_000))


def test_many_sites_are_limited_and_counted():
    data = xr.DataArray(np.zeros((200, 4)), {"site": [f"S{i}" for i in range(200)], "t": range(4)})
    figure = build_fit_result({"head": data, "flow": FLOWS}).plot_fit(max_panels=4)
    assert [axes.get_title() for axes in figure.axes] == ["S0", "S100", "S199", ""]
    assert figure.get_supxlabel().startswith("4 of 201 panels")


def test_series_with_data_come_first_and_tick_labels_omit_their_common_prefix():
    panels = build_grouped_result([7, 8]).plot_fit(max_panels=4).axes
    assert [axes.get_title() for axes in panels] == ["g7", "g8", "g0", "g19"]
    assert panels[0].get_xlabel() == "name: head_7_…"
    assert panels[0].get_xticklabels()[0].get_text() == "20160101"


def test_residuals_omit_missing_data():
    result = build_grouped_result([7, 8])
    *_, section = iter_sections(result.groups, result.summary)
    panels = section.build_figure().axes
    assert [axes.get_title() for axes in panels] == ["g7", "g8"]
    np.testing.assert_allclose(panels[0].lines[-1].get_ydata(), [1, 2, 3], atol=0.01)
    image = result.plot_residuals(max_panels=1).axes[0].collections[0].get_array()
    np.testing.assert_allclose(image.filled(np.nan), [[1, 2, 3]] * 2, atol=0.01)
    with pytest.raises(rd.InputError, match=r"every datum is missing.*'g0'"):
        result.plot_residuals(select={"group": "g0"})


@pytest.mark.parametrize("shape", [(50, 1416), (1416, 50), (5, 10, 1416)])
def test_the_residuals_of_a_large_table_show_a_bias_below_the_noise(shape):
    data = np.random.default_rng(0).normal(size=shape)
    data[np.s_[:, 30] if shape[0] > 50 else np.unravel_index(30, shape[:-1])] += 0.8
    result = build_fit_result({"data": build_unlabelled(data)}, {"data": np.zeros(shape)})
    pooled = result.plot_residuals().axes[0].collections[0].get_array()
    assert pooled.shape[1] <= MAX_BLOCKS
    assert pooled[:30].std() == pytest.approx(1, abs=0.05)
    assert pooled[30].mean() > 2


def test_data_on_a_grid_are_mapped():
    data = xr.DataArray(np.arange(12.0).reshape(3, 4), {"y": [0.0, 1, 2], "x": [0.0, 1, 2, 3]})
    observed, predicted = build_fit_result({"image": data}).plot_fit().axes
    assert (observed.get_title(), predicted.get_title()) == ("image: observed", "image: predicted")
    assert (observed.get_xlabel(), observed.get_xlim()) == ("x", (-0.5, 3.5))


def test_data_are_drawn_without_predictions():
    result = build_result(observed_data={"flow": FLOWS})
    (axes,) = result.plot_fit(residuals=True).axes
    np.testing.assert_array_equal(get_line(axes, "data")[:, 1], FLOWS)
    with pytest.raises(rd.InputError, match="before it made predictions"):
        result.plot_residuals()


def test_the_prior_predictive_bands_are_quantiles_of_the_replicates():
    replicates = add_draws(HEADS, 3)
    predictive = {"head": replicates, "head_prediction": add_draws(HEADS, 1)}
    groups = build_result(observed_data={"head": HEADS}, prior_predictive=predictive).groups
    (axes,) = plot_prior_predictive(groups, None, {"well": "A"}, None, 4).axes
    expected = replicates.sel(well="A").quantile([0.05, 0.95], ["chain", "draw"])
    edges = np.unique(axes.collections[0].get_paths()[0].vertices[:, 1])
    np.testing.assert_allclose(edges, np.sort(expected.values.ravel()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": "haed"}, "Unknown data set 'haed'.*Did you mean 'head'"),
        ({"names": 3}, "names must be a data set's name"),
        ({"select": {"wel": "A"}}, "Unknown coordinate 'wel'.*Did you mean 'well'"),
        ({"select": {"well": "C"}}, "no label 'C': its labels are 'B', 'A'"),
        ({"select": {"well": []}}, "No entry matches"),
        ({"select": {"date": slice("x", 3)}}, "not a range of the coordinate 'date'"),
        ({"select": "A"}, "select must be a dictionary"),
        ({"x": "depth"}, "Unknown coordinate 'depth'"),
        ({"max_panels": 1000}, "max_panels"),
    ],
)
def test_invalid_arguments_are_refused(options, message):
    with pytest.raises(rd.InputError, match=message):
        build_fit_result({"head": HEADS}).plot_fit(**options)
