"""Results with many named scalars, which are one variable in the file and many in memory."""

import csv
import json
import pickle

import numpy as np
import pytest
import xarray as xr

import retrodict as rd
from retrodict.models.layout import Layout
from retrodict.results.estimates import compute_estimates
from retrodict.results.packing import pack_scalars, unpack_scalars
from retrodict.results.summary_json import format_json
from retrodict.sampling.diagnostics import compute_diagnostics

SCALAR_COUNT = 120
NAMES = [f"p{index}" for index in range(SCALAR_COUNT)]


def build_problem(noise_sd=0.1):
    """Return a linear problem in which only p7 and p100 are observed, among other parameters."""
    prior = {name: rd.Normal(index, 2) for index, name in enumerate(NAMES[:50])}
    prior |= {"scalars": rd.Normal(0, 1, size=3), "thickness": 4.0}
    prior |= {name: rd.Normal(index, 2) for index, name in enumerate(NAMES[50:], 50)}

    def predict_outputs(**parameters):
        return np.array([parameters["p7"], 0.2 * parameters["p100"]])

    jacobian = np.zeros((2, SCALAR_COUNT + 3))
    jacobian[0, 7], jacobian[1, 103] = 1, 0.2
    model = rd.BlackBox(predict_outputs, jacobian=lambda **_: jacobian)
    return rd.Problem(model, prior, [9.0, 20.0], rd.GaussianNoise(sd=noise_sd))


def test_prior_draws_keep_their_names_and_order_through_a_file(tmp_path):
    sample = rd.sample_prior(build_problem(rd.LogNormal(0.1, 0.1)), 50, seed=0)
    sample.save(tmp_path)
    assert list(sample.prior) == [*NAMES[:50], "scalars", *NAMES[50:], "noise_sd"]
    assert sample.prior["p100"].dims == ("chain", "draw")
    assert abs(sample.prior["p100"].mean() - 100) < 4 * 2 / 50**0.5
    loaded = rd.load(tmp_path)
    xr.testing.assert_identical(loaded.prior, sample.prior)
    assert list(loaded.prior) == list(sample.prior)
    with xr.open_datatree(tmp_path / "prior.nc", engine="h5netcdf") as tree:
        assert tree.attrs["format_version"] == 2
        assert set(tree["prior"].data_vars) == {"scalars", "scalars_"}
        stored = tree["prior"]["scalars_"].sel(scalar_="p100")
        np.testing.assert_array_equal(stored, sample.prior["p100"])


def test_packing_keeps_other_variables_and_leaves_few_scalars_alone():
    draws = np.random.default_rng(0).standard_normal((SCALAR_COUNT, 2, 5))
    dataset = xr.Dataset({k: (("chain", "draw"), x) for k, x in zip(NAMES, draws, strict=True)})
    few = dataset[NAMES[:100]]
    assert pack_scalars(few) is few
    dataset["p3"].attrs["units"] = "m"
    dataset["is_large"] = dataset["p0"] > 1
    packed = pack_scalars(dataset)
    assert list(packed) == ["p3", "is_large", "scalars"]
    xr.testing.assert_identical(unpack_scalars(packed), dataset)
    assert list(unpack_scalars(packed)) == list(dataset)
    assert list(unpack_scalars(packed, ["p9"])) == ["p3", "p9", "is_large"]


def test_a_large_summary_has_a_line_for_each_name():
    summary = {"empty": {}, "parameters": {f'"{i}é': {"mean": [i, None]} for i in range(3000)}}
    text = format_json(summary)
    assert json.loads(text) == summary
    assert len(text.splitlines()) == 3005


def test_independent_draws_need_no_autocorrelation():
    x, layout = np.random.default_rng(0).standard_normal((4, 500, 40)), Layout((("k", (40,)),))
    measured, assumed = (
        compute_estimates(layout, x, compute_diagnostics(x), 1, are_independent)["k"]
        for are_independent in (False, True)
    )
    np.testing.assert_allclose(assumed["mcse_mean"], assumed["sd"] / 2000**0.5)
    for key, values in measured.items():
        assert assumed[key].mean() == pytest.approx(values.mean(), rel=0.1)


def test_a_message_lists_only_some_of_many_names():
    with pytest.raises(rd.InputError, match=r"and 61 more\. Did you mean 'p119'"):
        rd.invert(build_problem(), start={"p119_": 0})


@pytest.mark.slow
def test_an_inversion_features_the_informed_scalars_and_saves_all(tmp_path):
    result = rd.invert(build_problem(), seed=0, ess=200, out=tmp_path)
    assert result.trusted
    overview = result.summary["scalars"]
    assert overview["most_informed"][:2] == ["p7", "p100"]
    assert (overview["count"], overview["halved_count"]) == (SCALAR_COUNT, 2)
    estimate = result.summary["parameters"]["p7"]
    assert abs(estimate["mean"] - (7 + 2 * 4 / 4.01)) < 4 * estimate["mcse_mean"]
    assert result.posterior["p7"].mean() == pytest.approx(estimate["mean"])

    text, page = repr(result), (tmp_path / "report.html").read_text()
    assert "Of 120 named scalars" in text
    assert len(text.splitlines()) < 45
    assert page.count("<tr>") < 70
    assert '<img alt="Named scalars"' in page
    with (tmp_path / "estimates.csv").open(encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == SCALAR_COUNT + 3

    loaded = rd.load(tmp_path)
    labels = [axes.get_xlabel() for axes in loaded.plot_marginals().axes]
    assert labels[:3] == ["scalars[0]", "p7", "p100"]
    labels = [axes.get_xlabel() for axes in loaded.plot_marginals(["p64", "scalars[2]"]).axes]
    assert labels == ["p64", "scalars[2]"]
    with pytest.raises(rd.InputError, match="Did you mean 'p64'"):
        loaded.plot_trace("P64")
    xr.testing.assert_identical(pickle.loads(pickle.dumps(loaded)).posterior, result.posterior)
    assert "p64" in loaded.to_datatree()["prior"]

    loaded.posterior["total"] = loaded.posterior["p7"] + loaded.posterior["p100"]
    loaded.save(tmp_path / "derived")
    xr.testing.assert_identical(rd.load(tmp_path / "derived").posterior, loaded.posterior)
    arviz = pytest.importorskip("arviz")
    stored = arviz.from_netcdf(tmp_path / "posterior.nc")
    assert arviz.ess(stored)["scalars_"].sel(scalar_="p7") > 100
