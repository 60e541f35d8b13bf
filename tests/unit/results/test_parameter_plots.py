"""Figures of parameters, what all figures share, and the display of long vectors."""

import io
import pickle

import matplotlib as mpl
import numpy as np
import pytest
import skfem
import xarray as xr
from paths import ROOT
from scipy import stats
from synthetic_results import add_draws, build_fit_result, build_result, build_state_group

import retrodict as rd
from retrodict.results import text
from retrodict.results.plots.draws import BAND_LEVELS, compute_bands
from retrodict.results.plots.histograms import estimate_density

STORED_DIRECTORY = ROOT / "tests" / "stored" / "version1"


@pytest.fixture
def result():
    zones = xr.DataArray([1.0, 2.0], {"zone": ["sand", "clay"]}, attrs={"units": "m"})
    result = build_result(
        {"a": add_draws(0.0, 0.5), "k": add_draws(zones, seed=1)},
        prior={"a": add_draws(0.0, 1, (1, 1000)), "k": add_draws(zones, 100, (1, 1000))},
    )
    result.summary["labels"] = {"parameters": {"k": [["sand", "clay"]]}}
    return result


def test_marginals_have_labels_and_the_prior_behind_them(result):
    first, _, last = result.plot_marginals().axes
    assert last.get_xlabel() == "k[clay] (m)"
    (prior,), (histogram,) = first.collections, first.patches
    assert prior.get_zorder() < histogram.get_zorder()
    x, density = first.lines[-1].get_data()
    assert np.trapezoid(density, x) == pytest.approx(1, abs=0.02)
    assert not first.texts
    assert last.texts[0].get_text().startswith("prior × ")
    assert not result.plot_marginals("a", prior=False).axes[0].collections


@pytest.mark.parametrize(
    ("prior", "posterior_log_sd", "expected_scale"),
    [
        (stats.lognorm(0.8), 0.4, "log"),
        (stats.lognorm(0.8), 0.02, "linear"),
        (stats.uniform(0, 10), 0.4, "linear"),
        (stats.norm(1, 5), 0.4, "linear"),
    ],
)
def test_a_wide_log_normal_prior_selects_a_log_axis(prior, posterior_log_sd, expected_scale):
    prior_draws = xr.DataArray([prior.ppf(np.arange(0.5, 200) / 200)], dims=["chain", "draw"])
    result = build_result({"k": np.exp(add_draws(0.0, posterior_log_sd))}, prior={"k": prior_draws})
    assert result.plot_marginals().axes[0].get_xscale() == expected_scale


@pytest.mark.parametrize("exact", [stats.uniform(2, 3), stats.norm(1, 2), stats.lognorm(1.5)])
def test_the_density_estimate_matches_the_distribution(exact):
    draws, points = exact.ppf(np.arange(0.5, 2000) / 2000), exact.ppf([0.1, 0.5, 0.9])
    np.testing.assert_allclose(estimate_density(draws, points), exact.pdf(points), rtol=0.04)
    assert estimate_density(draws, exact.ppf([1 - 1e-9]) + 1) == 0


def test_bands_ignore_values_that_are_not_finite():
    rows = np.random.default_rng(0).normal(size=(30, 3))
    rows[:5, 0], rows[3, 1], rows[:, 2] = np.nan, np.inf, np.nan
    bands = compute_bands(rows, np.arange(3))
    np.testing.assert_allclose(bands[:, 0], np.quantile(rows[5:, 0], BAND_LEVELS))
    np.testing.assert_allclose(bands[:, 1], np.quantile(np.delete(rows[:, 1], 3), BAND_LEVELS))
    assert np.isnan(bands[:, 2]).all()


def test_entries_are_selected_by_label_or_by_index(result):
    (axes,) = result.plot_pairs(["k[clay]", "k[0]"]).axes
    expected = result.posterior["k"].values.reshape(-1, 2)[:, ::-1]
    np.testing.assert_array_equal(axes.lines[0].get_xydata(), expected)
    trace, _ = result.plot_trace("a").axes
    np.testing.assert_array_equal([c.get_ydata() for c in trace.lines], result.posterior["a"])


def test_the_figure_of_an_untrusted_result_says_so(result):
    assert result.plot_trace("a").get_supxlabel() == ""
    result.summary["trusted"] = False
    assert "NOT TRUSTED" in result.plot_trace("a").get_supxlabel()


def test_a_long_vector_has_one_panel():
    draws = add_draws(np.sin(np.arange(256) / 30), 0.01)
    (axes,) = build_result({"w": draws}).plot_vector().axes
    np.testing.assert_allclose(axes.lines[0].get_ydata(), draws.median(["chain", "draw"]))


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("plot_marginals", ["b"], "Unknown parameter 'b': choose from 'a', 'k'"),
        ("plot_trace", ["k[2]"], r"no entry 'k\[2\]'. Its first entry is 'k\[sand\]'"),
        ("plot_pairs", ["a"], "two or more scalars"),
        ("plot_vector", ["a"], "Unknown vector parameter 'a'"),
        ("plot_field", [], "no field"),
        ("plot_forecast", [], "no forecast"),
        ("plot_state", [], "no state"),
        ("plot_spectrum", [], "no eigenvalue spectrum"),
    ],
)
def test_what_is_absent_is_named(result, method, arguments, message):
    with pytest.raises(rd.InputError, match=message):
        getattr(result, method)(*arguments)


def test_figures_save_with_literal_names_and_leave_matplotlib_unchanged():
    name = r"$\frac{$ <b>_"
    data = xr.DataArray(np.ones((2, 2)), {"t$^$": [name, "Ж"], "species": [name, "b"]})
    parameters = dict(mpl.rcParams.copy())
    figure = build_fit_result({name: data}).plot_fit(select={"species": name}, residuals=True)
    assert dict(mpl.rcParams.copy()) == parameters
    assert (figure.axes[0].get_ylabel(), figure.axes[0].get_title()) == (name, name)
    assert figure._repr_png_().startswith(b"\x89PNG")
    for file_format, signature in [("pdf", b"%PDF"), ("svg", b"<?xml")]:
        pickle.loads(pickle.dumps(figure)).savefig(buffer := io.BytesIO(), format=file_format)
        assert buffer.getvalue().startswith(signature)


@pytest.mark.usefixtures("without_png_encoding")
def test_a_stored_result_has_a_notebook_display():
    html = rd.load(STORED_DIRECTORY / "forecast")._repr_html_()
    assert "Trusted" in html
    assert all(f'alt="{title}"' in html for title in ("Forecasts", "Marginals"))
    assert "<html" not in html
    assert "body {" not in html


def test_degenerate_draws_are_drawn():
    normal = add_draws(0.0, 1)
    posterior = {"zero": 0 * normal, "nan": np.nan * normal, "tiny": 1e-310 * normal}
    figure = build_result(posterior | {"huge": 1e307 * normal}).plot_marginals()
    figure.draw_without_rendering()
    assert [len(axes.patches) for axes in figure.axes] == [1, 0, 1, 0]


@pytest.mark.usefixtures("without_png_encoding")
def test_a_figure_that_cannot_be_drawn_does_not_prevent_the_report(tmp_path):
    result = rd.load(STORED_DIRECTORY / "result")
    lower, upper = skfem.MeshTet(), skfem.MeshTet().translated((0, 0, 3))
    mesh = lower + upper
    result.groups["field"] = xr.Dataset(build_state_group(mesh, {"u": mesh.p[0]}))
    result.write_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "could not be drawn: The section passes between" in page
    assert 'alt="Marginals"' in page


@pytest.mark.parametrize(("encoding", "expected_ends"), [("utf-8", "▁█"), ("cp1252", "_#")])
def test_a_long_vector_is_printed_as_a_sparkline(encoding, expected_ends):
    summary = rd.load(STORED_DIRECTORY / "result").summary
    statistics = {key: list(range(1, 257)) for key in ("mean", "sd", "q05", "q50", "q95")}
    summary["parameters"]["w"], summary["forecasts"] = statistics, {"f": statistics}
    printed = text.format_summary(summary, encoding)
    assert "w is an array of 256 values" in printed
    assert "w[" not in printed
    assert "f[" not in printed
    sparklines = [line.split()[1] for line in printed.splitlines() if line.startswith("means  ")]
    assert [line[0] + line[-1] for line in sparklines] == [expected_ends] * 2
