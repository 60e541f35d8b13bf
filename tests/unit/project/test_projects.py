"""Project files, and the commands that read them."""

from datetime import date, datetime

import numpy as np
import openpyxl
import pytest
from command_line import invoke_cli

import retrodict as rd


@pytest.fixture
def project(tmp_path):
    invoke_cli("init", tmp_path)
    return tmp_path / "problem.toml"


def read_edited_project(project, *changes):
    text = project.read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new, 1)
    project.write_text(text)
    return rd.read_problem(project)


def test_the_executable_starter_predicts_its_data(tmp_path):
    invoke_cli("init", tmp_path, "--executable")
    checked = invoke_cli("check", tmp_path / "problem.toml")
    assert "no derivatives" in checked
    assert "expect roughly 100 runs" in checked
    assert "'minutes_to_handle' there is 29.62" in checked
    (tmp_path / "cooling.csv").write_text("temperature\n600\nNA\n500\n400\n200\n100\n")
    problem = rd.read_problem(tmp_path / "problem.toml")
    expected = 20 + 630 * np.exp(-0.07 * np.array([1, 4, 8, 15, 30]))
    np.testing.assert_allclose(problem.model(start=650, rate=0.07), expected, 1e-4)
    assert problem.notes[0].startswith("Left out 1 of 6 rows")


def test_several_files_with_constants_scales_and_noise(project):
    (project.parent / "a.txt").write_text("1.44 -50 2\n14.4 NA 2\n144 -100 4\n")
    (project.parent / "b.csv").write_text("t;s;x\n1;0,25;0,01\n")
    start = project.read_text().partition("[data]")[0]
    project.write_text(
        start
        + """
[[data]]
file = "a.txt"
observed = 2
scale = -0.01
inputs = { time = { column = 1, scale = 0.5 } }
constants = { radius = 30 }
[[data]]
file = "b.csv"
observed = "S"
inputs = { time = "t" }
constants = { radius = 90 }
[noise]
sd = { column = 3 }
relative = 0.03
"""
    )
    problem = rd.read_problem(project)
    np.testing.assert_allclose(problem.data, [0.5, 1, 0.25])
    np.testing.assert_allclose(problem.noise.sd, [0.025, 0.05, 0.0125])
    np.testing.assert_allclose(problem.model.fn.bound["time"], [0.72, 72, 1])
    np.testing.assert_allclose(problem.model.fn.bound["radius"], [30, 30, 90])


def test_a_jax_model_with_a_vector_that_changes_its_inputs(project):
    (project.parent / "line.py").write_text(
        "def f(c, time, radius):\n    time *= 2\n    return c[0] * time + c[1] * radius\n"
    )
    project.write_text(text := project.read_text().partition("[forecasts")[0])
    priors = text[text.index("k = {") : text.index("[data]")]
    problem = read_edited_project(
        project,
        ('"theis.py:drawdown"', '"line.py:f"\ndifferentiable = true'),
        (priors, 'c = { prior = "Log-Normal", median = 1, sigma = [1, 2], size = 2 }\n'),
    )
    for _ in range(2):
        assert problem.model(c=[1.0, 0])[0] == 0.002
    assert "agree with finite differences" in invoke_cli("check", project)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[noise]", "[nois]", "nois: there is no such key.*Did you mean 'noise'"),
        ("python =", "pyhton =", "model.pyhton: .*Did you mean 'python'"),
        ("median", "mean", "parameters.k.mean: there is no such key.*natural logarithm"),
        ('"lognormal"', '"lognormel"', "parameters.k.prior: Unknown prior.*'lognormal'"),
        ("sigma = 1", "sigma = -1", "parameters.k: .*must be positive"),
        ("sigma = 1", 'sigma = "1"', "parameters.k.sigma: this must be a number or a list"),
        (", sigma = 1", "", "parameters.k.sigma: this key is missing"),
        ("storage = {", "store = {", "no parameter 'store'.*Did you mean 'storage'"),
        ("sd = 0.02", "sd = 0,02", r"not valid TOML.*line \d+.*with a point.\n +sd = 0,02"),
        ("sd = 0.02", "sd = .02", "a digit on each side"),
        ('"lognormal"', "lognormal", "Put text in quotes"),
        ('"lognormal"', "“lognormal”", "straight quotes"),
        ("drawdown.csv", "C:\\Users\\a.csv", "paths with /"),
        ("sd = 0.02", "relative = 5", "would be 500%. For 5%, write 0.05"),
        ("sd = 0.02", 'sd = "5%"', "relative = 0.05 for 5%"),
        ("[noise]", "[forecasts.other]", "noise: this is missing.*sd = 0.1"),
        ("storage = {", "a = true\nstorage = {", "parameters.a: .*Give an unknown a prior"),
        ('observed = "drawdown"', 'observed = ["a", "b"]', r"repeat \[\[data"),
        ("sd = 0.02", "sd = -1", "noise.sd: this is -1"),
        ("sd = 0.02", "sd = 0", "drawdown.csv, line 2: the noise's sd is zero"),
        ("sd = 0.02", 'sd = "error"', "data: .*drawdown.csv has no column 'error'"),
        ("sd = 0.02", 'sd = { prior = "normal", mean = 1, sd = 1 }', "noise: .*one positive"),
        ("sd = 0.02", 'sd = 1\ntime = "time"', "noise.time: .*give a correlation_time"),
        ("sd = 0.02", 'sd = 1\ntime = "time"\ncorrelation_time = 1', "Data 1 and 8 .*series"),
        ("[forecasts.later]", "[forecasts.later]\ntime = 1", "forecasts.later.time: there is no"),
        ("radius = 200", "radios = 200", "'later' is given 'radios'"),
        ("[noise]", "where = { radius = 60 }\n[noise]", "no row with 60 .*'30', '90'"),
        ("drawdown.csv", "none.csv", "Cannot read .*none.csv"),
        ("theis.py:drawdown", "theis.py:drawdwon", "model: .*Did you mean 'drawdown'"),
        ("theis.py:drawdown", "theis.py", "a file and a name in it"),
        ("theis.py:drawdown", "drawdown.csv:f", "no Python file"),
        ('["time", "radius"]', '["time"]', "needs 'radius'.*inputs = "),
        ('["time", "radius"]', '{ t = "time" }', "the data give it 't'"),
        ('python = "theis.py:drawdown"', 'command = ["a"]\noutput = "y"', "only a Python model"),
    ],
)
def test_an_error_names_the_file_and_the_key(project, old, new, message):
    with pytest.raises(rd.InputError, match=message) as caught:
        read_edited_project(project, (old, new))
    assert str(project.parent) in str(caught.value)


def test_an_error_in_the_users_file_names_its_line(project):
    (project.parent / "theis.py").write_text("x = 1\nimport nowhere\n")
    with pytest.raises(rd.InputError, match=r"theis\.py, line 2 raised ModuleNotFoundError"):
        rd.read_problem(project)


LEVEL = '{ prior = "loguniform", low = 1e-3, high = 1 }'


@pytest.mark.parametrize(
    ("keys", "scale"),
    [
        (f"sd = {LEVEL}", None),
        (f"relative = {LEVEL}", "drawdown"),
        (f'sd = {LEVEL[:-1]}, column = "radius" }}', "radius"),
    ],
)
def test_an_unknown_level_scales_a_column_or_the_data(project, keys, scale):
    noise = read_edited_project(project, ("sd = 0.02", keys)).noise
    table = np.genfromtxt(project.parent / "drawdown.csv", delimiter=",", names=True)
    assert repr(noise.sd) == "LogUniform(low=0.001, high=1)"
    assert noise.scale is None if scale is None else (noise.scale == table[scale]).all()


def test_some_rows_of_a_file(project):
    problem = read_edited_project(
        project, ("[noise]", "where = { Radius = 90, 1 = [0.01, 1] }\n[noise]")
    )
    assert problem.data.tolist() == [0.188, 0.586]


def test_correlated_heavy_tailed_noise_in_each_well(project):
    keys = 'sd = 0.02\ndof = 3\ncorrelation_time = 0.01\ntime = "time"\nseries = "Radius"'
    noise = read_edited_project(project, ("sd = 0.02", keys)).noise
    t, radius, _ = np.loadtxt(project.parent / "drawdown.csv", delimiter=",", skiprows=1).T
    expected = 0.02**2 * np.exp(-np.abs(t - t[:, None]) / 0.01) * (radius == radius[:, None])
    root = noise.build_likelihood(np.zeros(14)).unwhiten_errors(np.eye(14))
    np.testing.assert_allclose(root.T @ root, expected, atol=1e-12)
    assert noise.dof == 3


def test_dates_in_a_workbook_are_inputs_and_the_noises_times(project):
    book = openpyxl.Workbook()
    book.active.append(["time", "radius", "drawdown"])
    for when in (date(2024, 3, 2), datetime(2024, 3, 2, 12), date(2024, 3, 5)):
        book.active.append([when, 30, 0.5])
    book.save(project.parent / "drawdown.xlsx")
    correlated = 'sd = 1\ncorrelation_time = 2\ntime = "time"'
    problem = read_edited_project(
        project, ("drawdown.csv", "drawdown.xlsx"), ("sd = 0.02", correlated)
    )
    root = problem.likelihood.unwhiten_errors(np.eye(3))
    np.testing.assert_allclose((root.T @ root)[0], np.exp(-np.array([0, 0.5, 3]) / 2))
    with pytest.raises(rd.ModelError, match=r"'time' is text.*since = "):
        problem.model(k=1, storage=1)
    hours = '{ radius = 2, time = { column = "time", since = 2024-03-01 06:00:00, scale = 24 } }'
    problem = read_edited_project(project, ('["time", "radius"]', hours))
    assert problem.model.fn.bound["time"].tolist() == [18, 30, 90]


def test_a_function_of_one_row_is_told_that_it_gets_columns(project):
    (project.parent / "theis.py").write_text(
        "import math\ndef drawdown(k, storage, time, radius):\n    return math.log(time)\n"
    )
    with pytest.raises(rd.ModelError, match=r"line 3 .*numpy in place of math"):
        rd.read_problem(project.parent).model(k=1, storage=1)


def test_no_data_values_are_declared(project):
    assert rd.read_problem(project).model.no_data == "auto"
    problem = read_edited_project(project, ("[model]", "[model]\nno_data = [-1, 5e3]"))
    assert problem.model.no_data == (-1, 5000)
    assert read_edited_project(project, ("[-1, 5e3]", "[]")).model.no_data == ()
    with pytest.raises(rd.InputError, match=r"model\.no_data: no_data must be"):
        read_edited_project(project, ("no_data = []", 'no_data = "dry"'))
