"""A result's files are replaced together, and every public path argument is checked."""

import errno
import io
import shutil
import sys
from pathlib import Path

import pytest
from file_spies import intercept_renames, read_files
from paths import VERSION_1
from problems import make_problem
from stored_physics import cubic

import retrodict as rd
from retrodict.cli import commands

pytestmark = pytest.mark.usefixtures("without_reports")


@pytest.fixture(scope="module")
def result():
    model = rd.BlackBox(lambda κ: κ)
    return rd.invert(make_problem(model, {"κ": rd.Normal(0, 1)}, [1], 1), seed=0, ess=100)


def test_an_open_table_keeps_the_old_result_and_the_new_one(tmp_path, monkeypatch, result):
    rd.load(VERSION_1 / "forecast").save(tmp_path)
    old_files = read_files(tmp_path)

    def deny_open_file(*paths):
        if tmp_path / "forecasts.csv" in paths:
            raise PermissionError(errno.EACCES, "The file is in use")

    with monkeypatch.context() as patch:
        intercept_renames(patch, deny_open_file)
        with pytest.raises(rd.StorageError, match=r"forecasts\.csv.*Excel.*new-result-1"):
            result.save(tmp_path)
    assert read_files(tmp_path) == old_files
    assert rd.load(tmp_path / "new-result-1").posterior.equals(result.posterior)
    result.save(tmp_path)
    assert read_files(tmp_path).keys() == read_files(tmp_path / "new-result-1").keys()


def test_only_the_earlier_results_vtk_files_are_removed(tmp_path, monkeypatch, result):
    result.save(tmp_path)
    for name in ("k.vtu", "own.vtu"):
        (tmp_path / name).touch()
    monkeypatch.setattr("retrodict.results.result.list_vtk_files", lambda _: ["k.vtu"])
    result.save(tmp_path)
    assert [path.name for path in tmp_path.glob("*.vtu")] == ["own.vtu"]


def test_report_completes_a_killed_save(tmp_path):
    shutil.copy(VERSION_1 / "result" / "posterior.nc", tmp_path)
    commands.report(tmp_path)
    assert {"estimates.csv", "report.html", "summary.json"} < read_files(tmp_path).keys()


@pytest.mark.parametrize("encoding", ["cp1252", "cp437"])
def test_a_result_prints_in_any_encoding(monkeypatch, result, encoding):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding))
    print(result, flush=True)
    assert rb"\u03ba" in stream.buffer.getvalue()


@pytest.mark.parametrize("value", [None, 3, b"out", ["out"], "a\0b"])
def test_every_path_argument_is_checked(result, value):
    problem = make_problem(rd.BlackBox(lambda x: x), {"x": rd.Normal(0, 1)}, [1], 1)
    calls = [
        ("folder", result.save),
        ("folder", result.write_vtk),
        ("path", result.write_report),
        ("path", rd.load),
        ("path", rd.read_problem),
        ("path", rd.load(VERSION_1 / "rod.npz", physics=cubic).save),
        ("folder", lambda path: rd.Executable(["a"], output="y", folder=path)),
    ]
    optional_calls = [
        ("out", lambda path: rd.invert(problem, out=path)),
        ("failures", lambda path: rd.read_problem(".", failures=path)),
        ("failures", lambda path: rd.Executable(["a"], output="y", failures=path)),
    ]
    for name, call in calls + optional_calls * (value is not None):
        with pytest.raises(rd.InputError, match=f"^{name} must be a path"):
            call(value)


def test_a_directory_is_refused_as_a_files_path(result):
    with pytest.raises(rd.StorageError, match="Is a directory"):
        result.write_report(Path())
