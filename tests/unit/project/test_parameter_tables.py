"""A project's priors from a table with a row for each scalar."""

import numpy as np
import pytest

import retrodict as rd

PROJECT = """
[model]
python = "model.py:predict"
[data]
file = "data.csv"
observed = "y"
[noise]
sd = 0.1
[parameter_table]
file = "priors.csv"
"""
TABLE = """Name,Prior,median,sigma,mean,sd,low,high,value,Remarks
k,LogNormal,10,0.5,,,1,100,,sand
total,normal,,,1.5,spread,,,,
# a remark
spread,uniform,,,,,0.25,2,NA,
layers,fixed,,,,,,,3,
"""


def read_project(directory, table, extra_toml=""):
    (directory / "model.py").write_text("def predict(**p):\n    return [p['k'], p['total']]\n")
    (directory / "data.csv").write_text("y\n1\n2\n")
    (directory / "priors.csv").write_text(table)
    (directory / "problem.toml").write_text(PROJECT + extra_toml)
    return rd.read_problem(directory)


@pytest.mark.parametrize(
    "table",
    [TABLE, TABLE.replace(",", ";").replace(".", ","), "My priors\n\n" + TABLE.replace(",", "\t")],
)
def test_rows_become_priors_after_the_parameters(tmp_path, table):
    problem = read_project(tmp_path, table, "[parameters]\nfirst = 2.5")
    assert {name: repr(prior) for name, prior in problem.prior.items()} == {
        "first": "Fixed(value=2.5)",
        "k": "LogNormal(median=10, sigma=0.5, low=1, high=100)",
        "total": "Normal(mean=1.5, sd='spread')",
        "spread": "Uniform(low=0.25, high=2)",
        "layers": "Fixed(value=3)",
    }
    assert list(problem.prior)[:2] == ["first", "k"]
    assert type(problem.prior["layers"].value) is int


def test_a_covariance_gives_rows_their_spread_and_correlation(tmp_path):
    (tmp_path / "cov.csv").write_text(",k,total\nk,4,1\ntotal,1,9\n")
    table = "name,prior,mean\nk,normal,0\ntotal,normal,0\n"
    joint = read_project(tmp_path, table, '[covariance]\nfile = "cov.csv"').joint
    root = joint.transform_latent(np.eye(2))
    np.testing.assert_allclose(root.T @ root, [[4, 1], [1, 9]])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("high", "hihg", "line 2, column 'hihg': .*Did you mean 'high'"),
        ("10,0.5", "10,-0.5", "line 2: LogNormal's sigma is -0.5"),
        ("10,0.5", "10,", "line 2, column 'sigma': this key is missing"),
        ("10,0.5", "#REF!,0.5", "line 2, column 'median': '#REF!' is neither a number nor"),
        ("layers", "k", "line 6: 'k' already has a prior, in .*priors.csv, line 2"),
        ("layers", "", "line 6, column 'name': this cell is empty"),
        (",3,", ",,", "line 6, column 'value'"),
        ("sand", "sand,clay", "line 2 has 11 cells for 10 headings"),
        ("LogNormal", "lognormle", "line 2, column 'prior': Unknown prior"),
        ("median", "sigma", "line 1 has two columns headed 'sigma'"),
    ],
)
def test_an_invalid_row_is_refused_with_its_line(tmp_path, old, new, message):
    with pytest.raises(rd.InputError, match=f"priors.csv, {message}"):
        read_project(tmp_path, TABLE.replace(old, new))


def test_an_ambiguous_mark_needs_the_decimal_key(tmp_path):
    table = "name;prior;low;high\nk;uniform;0;1,250\ntotal;uniform;0;1\n"
    with pytest.raises(rd.InputError, match="decimals or thousands"):
        read_project(tmp_path, table)
    assert read_project(tmp_path, table, 'decimal = ","').prior["k"].high == 1.25
