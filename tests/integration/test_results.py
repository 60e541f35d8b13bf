"""The summary, the result files, and the warnings about a result."""

import json
import re

import h5py
import numpy as np
import pytest
import xarray as xr
from monte_carlo import assert_moments
from problems import make_problem
from report_parser import ReportParser
from scipy import stats

import retrodict as rd

T = np.linspace(0, 1, 30)
NOISE = np.random.default_rng(0).normal(size=30)


def fit_line(data, prior=None, **options):
    prior = {"a": rd.Normal(0, 10), "b": rd.Normal(0, 10)} | (prior or {})
    return rd.invert(
        make_problem(rd.BlackBox(lambda a, b: a + b * T), prior, data, 0.1), seed=0, **options
    )


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("run")
    return fit_line(1 + 2 * T + 0.1 * NOISE, out=output_directory), output_directory


def test_summary_describes_the_draws(saved_run):
    result, output_directory = saved_run
    summary = json.loads((output_directory / "summary.json").read_text())
    assert summary == result.summary
    expected_items = {
        "format_version": 1,
        "trusted": True,
        "failed_solves": 0,
        "model_error": 0,
        "warnings": [],
    }
    assert summary.items() >= expected_items.items()
    assert {"method", "full_solves", "linear_solves", "min_ess", "max_rhat", "seconds"} < set(
        summary
    )
    for name, estimate in summary["parameters"].items():
        draws = result.posterior[name].values
        expected = [draws.mean(), draws.std(ddof=1), *np.quantile(draws, [0.05, 0.5, 0.95])]
        assert [estimate[key] for key in ("mean", "sd", "q05", "q50", "q95")] == pytest.approx(
            expected
        )
    assert str(result).startswith("Trusted.")


def test_netcdf_has_the_groups_of_arviz(saved_run):
    result, output_directory = saved_run
    with xr.open_datatree(output_directory / "posterior.nc") as tree:
        assert {"posterior", "sample_stats", "observed_data", "posterior_predictive"} <= set(
            tree.children
        )
        assert tree["posterior"]["a"].dims == ("chain", "draw")
        predictive = tree["posterior_predictive"].to_dataset().load()
        data, lp = tree["observed_data"]["data"].values, tree["sample_stats"]["lp"].values
    selected_draws = result.posterior.sel(draw=predictive["draw"])
    np.testing.assert_allclose(
        predictive["prediction"],
        selected_draws["a"].values[..., None] + selected_draws["b"].values[..., None] * T,
    )
    assert_moments((predictive["data"] - predictive["prediction"]).values.reshape(4, -1), 0, 0.01)
    a, b = result.posterior["a"].values, result.posterior["b"].values
    exact = stats.norm.logpdf(data, a[..., None] + b[..., None] * T, 0.1).sum(
        -1
    ) + stats.norm.logpdf([a, b], 0, 10).sum(0)
    assert np.ptp(lp - exact) < 1e-9


@pytest.mark.parametrize("name", ["", "posterior.nc", "summary.json"])
def test_a_result_loads_whole(saved_run, name):
    result, output_directory = saved_run
    loaded = rd.load(output_directory / name)
    assert loaded.to_datatree().identical(result.to_datatree())
    assert str(loaded) == str(result)


def test_unreadable_results_are_refused(saved_run, tmp_path):
    with pytest.raises(rd.InputError, match="does not exist"):
        rd.load(tmp_path / "nothing")
    with pytest.raises(rd.InputError, match="holds no result"):
        rd.load(tmp_path)
    contents, path = (saved_run[1] / "posterior.nc").read_bytes(), tmp_path / "posterior.nc"
    for content in (b"", b"a,b\n1,2\n", contents[: len(contents) // 2]):
        path.write_bytes(content)
        with pytest.raises(rd.InputError, match="not a whole result"):
            rd.load(tmp_path)
    path.write_bytes(contents)
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 3
    with pytest.raises(rd.InputError, match="Upgrade retrodict"):
        rd.load(tmp_path)


@pytest.mark.usefixtures("without_reports")
def test_a_failed_write_leaves_the_old_file(saved_run, tmp_path, monkeypatch):
    def raise_disk_full(tree, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    saved_run[0].save(tmp_path)
    monkeypatch.setattr("retrodict.results.result.write_netcdf", raise_disk_full)
    with pytest.raises(rd.InputError, match="No space left"):
        saved_run[0].save(tmp_path)
    assert rd.load(tmp_path).summary == saved_run[0].summary
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.slow
def test_names_stay_text(tmp_path):
    names = [
        "<script>alert(1)</script".replace("/", ""),
        "=A1",
        r"$\frac{$",
        "{{ 7 * 7 }}",
        "渗透率",
        "self",
        "data",
    ]
    prior = dict.fromkeys(names, rd.Normal(0, 1)) | {"data": rd.Normal([0, 0], 1)}
    model = rd.BlackBox(lambda **x: [np.sum(x[name]) for name in names])
    rd.invert(make_problem(model, prior, np.zeros(len(names)), 1), seed=0, out=tmp_path)
    page = ReportParser(tmp_path / "report.html")
    assert set(names) <= set(page.text)
    assert "script" not in [tag for tag, _ in page.tags]
    assert list(rd.load(tmp_path).posterior) == names


@pytest.mark.parametrize(
    ("data", "prior", "warnings"),
    [
        (1 + 2 * T + 0.5 * NOISE, {}, ["Poor fit"]),
        (1 + 2 * T + 0.15 * np.sin(12 * T), {}, ["residuals are correlated"]),
        (
            1 + 2 * T + 0.1 * NOISE,
            {"b": rd.Uniform(0, 1.95)},
            ["b is concentrated at its upper bound, 1.95"],
        ),
        (1 + 2 * T + 0.1 * NOISE, {"b": rd.Uniform(0, 3)}, []),
        (1 + 60 * T + 0.1 * NOISE, {}, ["put b 6.0 standard deviations"]),
    ],
)
def test_the_verdict_warns(data, prior, warnings):
    messages = fit_line(data, prior).summary["warnings"]
    assert len(messages) == len(warnings)
    assert all(re.search(pattern, text) for pattern, text in zip(warnings, messages, strict=True))
