"""Empty cells in the table of a project whose model predicts every row."""

import numpy as np
import pytest

import retrodict as rd

TABLE = "day,y,lab,error\n1,,A,\n2,2.1,A,0.1\n3,NA,B,0.2\n4,4.2,B,0.2\n5,<6,A,0.1\n"
MODULE = """
import numpy as np
import retrodict as rd

def predict_line(slope):
    return slope * np.arange(1.0, 6)

def compute_log_density(predicted, data, error):
    return -(((predicted - data) / error) ** 2) / 2

rod = rd.fem.pde(
    rd.fem.mesh(np.linspace(0, 5, 6), boundaries={"left": lambda x: x[0] == 0}),
    flux=lambda grad_u: -grad_u,
    fixed={"left": 0},
    points=rd.fem.PointSource([5.0], lambda slope: slope),
    sensors=[1.0, 2, 3, 4, 5],
)
"""
JAX_MODEL = 'python = "line.py:predict_line"\ndifferentiable = true'


def read_project(directory, noise, model=JAX_MODEL, table=TABLE):
    (directory / "line.py").write_text(MODULE)
    (directory / "data.csv").write_text(table)
    (directory / "problem.toml").write_text(
        f'[model]\n{model}\n[parameters]\nslope = {{ prior = "normal", mean = 1, sd = 1 }}\n'
        f'[data]\nfile = "data.csv"\nobserved = "y"\nlabels = ["day"]\n[noise]\n{noise}\n'
    )
    return rd.read_problem(directory)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise", "model"),
    [
        ('sd = "error"', JAX_MODEL),
        ('sd = "error"', 'python = "line.py:rod"'),
        ('python = "line.py:compute_log_density"\ninputs = ["error"]', JAX_MODEL),
    ],
)
def test_the_fit_uses_only_the_observed_rows(tmp_path, noise, model):
    problem = read_project(tmp_path, noise, model, TABLE.replace("<6", ""))
    expected = (1 + 2 * 2.1 / 0.1**2 + 4 * 4.2 / 0.2**2) / (1 + (2 / 0.1) ** 2 + (4 / 0.2) ** 2)
    assert rd.best_fit(problem, seed=0).parameters["slope"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("table", [TABLE, TABLE.replace("1,,A", "1,,")])
def test_missing_rows_keep_their_labels(tmp_path, table):
    noise = 'sd = { prior = "lognormal", median = 0.1, sigma = 1 }\ngroups = "lab"'
    groups = rd.sample_prior(read_project(tmp_path, noise, table=table), 10, seed=0).groups
    data = groups["observed_data"]["data"]
    np.testing.assert_array_equal(data, [np.nan, 2.1, np.nan, 4.2, 6])
    np.testing.assert_array_equal(data["day"], [1, 2, 3, 4, 5])
    np.testing.assert_array_equal(groups["constant_data"]["censoring"], [0, 0, 0, 0, -1])
    assert groups["prior"]["group"].values.tolist() == ["A", "B"]


@pytest.mark.slow
def test_correlated_noise_skips_missing_rows(tmp_path):
    noise, table = "sd = 0.1\ncorrelation_time = 2", TABLE.replace("<6", "5.5")
    slopes = [
        rd.best_fit(read_project(tmp_path, noise, model, table), seed=0).parameters["slope"]
        for model in (JAX_MODEL, 'python = "line.py:predict_line"')
    ]
    assert slopes[0] == pytest.approx(slopes[1], rel=1e-5)
