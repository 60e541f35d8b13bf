"""The ensembles that the result of a PEST case writes as CSV."""

import csv
import os
from dataclasses import replace

import numpy as np
import pytest

import retrodict as rd
from retrodict.results.ensembles import ENSEMBLE_FILES, build_ensemble_writers

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the model's command is cp")

FILES = {
    "case.pst": """pcf version=2
* control data keyword
pestmode estimation
forecasts future
* parameter data external
parameters.csv
* observation data external
observations.csv
* model command line
cp model.in model.out
* model input/output
model.tpl model.in
model.ins model.out
* prior information
equation 1.0 * log(k) = 0.3 2.0 soft
""",
    "parameters.csv": """\
parnme,partrans,parchglim,parval1,parlbnd,parubnd,pargp,scale,offset,partied
Tied,tied,factor,6,1,100,g,1,0,k
=fixed,fixed,factor,7,1,100,g,2,0,
K,log,factor,2,0.5,8,g,1,0,
q/s,none,relative,1,-1,3,g,-10,5,
""",
    "observations.csv": """obsnme,obsval,weight,obgnme,greater_than,less_than
future,0,0,g,,
@unweighted,0,0,g,,
first,2.5,2,g,,
range,0,1,g,-9,-1
""",
    "model.tpl": "ptf ~\n" + " ".join(f"~{name:22}~" for name in ("tied", "=fixed", "k", "q/s")),
    "model.ins": "pif ~\nl1 !future! !@unweighted! !first! !range!\n",
}


def read_columns(path):
    """Return the columns of the CSV file `path`, by heading."""
    headings, *rows = csv.reader(path.read_text().splitlines())
    assert len(set(headings)) == len(headings)
    return dict(zip(headings, np.array(rows, float).T, strict=True))


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    directory = tmp_path_factory.mktemp("case")
    for name, text in FILES.items():
        (directory / name).write_text(text)
    return rd.read_problem(directory / "case.pst")


def assert_paired_ensembles(output_directory, stage):
    """Assert that each row of the observations is the model's output for that of the parameters."""
    parameters = read_columns(output_directory / f"{stage}.par.csv")
    observations = read_columns(output_directory / f"{stage}.obs.csv")
    assert list(parameters) == ["real_name", "tied", "'=fixed", "k", "q/s"]
    assert list(observations) == ["real_name", "future", "'@unweighted", "first", "range"]
    k = parameters["k"]
    assert len(set(k)) > 5
    np.testing.assert_allclose(parameters["tied"], 3 * k, rtol=1e-12)
    np.testing.assert_array_equal(parameters["'=fixed"], 7)
    np.testing.assert_array_equal(observations["real_name"], parameters["real_name"])
    expected = {
        "future": 3 * k,
        "'@unweighted": 14,
        "first": k,
        "range": 5 - 10 * parameters["q/s"],
    }
    for name, values in expected.items():  # a prediction may come from an emulator
        np.testing.assert_allclose(observations[name], values, atol=0.1 * np.std(values) + 1e-9)


def test_the_ensembles_hold_all_parameters_and_observations(problem, tmp_path):
    result = rd.approximate_posterior(problem, max_solves=60, seed=0, method="ensemble")
    for name, write_file in build_ensemble_writers(result.groups).items():
        write_file(tmp_path / name)
    for stage in ("posterior", "prior"):
        assert_paired_ensembles(tmp_path, stage)
        written = read_columns(tmp_path / f"{stage}.par.csv")["k"]
        draws = result.groups[stage]["k"].values.ravel()
        assert np.abs(written[:, None] - draws).min(axis=1).max() < 1e-12


@pytest.mark.slow
def test_a_loaded_result_writes_the_same_ensembles(problem, tmp_path):
    rd.approximate_posterior(problem, max_solves=100, seed=0, out=tmp_path / "first")
    assert_paired_ensembles(tmp_path / "first", "posterior")
    rd.load(tmp_path / "first").save(tmp_path / "second")
    for name in ENSEMBLE_FILES:
        assert (tmp_path / "first" / name).read_text() == (tmp_path / "second" / name).read_text()


@pytest.mark.slow
def test_an_exact_inversion_with_a_further_fixed_parameter(problem, tmp_path):
    rd.invert(replace(problem, prior=problem.prior | {"q_PER_s": 0.75}), seed=0, out=tmp_path)
    assert_paired_ensembles(tmp_path, "posterior")
    np.testing.assert_array_equal(read_columns(tmp_path / "posterior.par.csv")["q/s"], 0.75)
