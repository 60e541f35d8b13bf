"""Tests of the `retrodict` command."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from command_line import invoke_cli, run_command_line

import retrodict as rd
from retrodict.cli.commands import main

RENDER_REPORT_PATH = "retrodict.results.report.render_report"


@pytest.fixture
def run_in_process(tmp_path, monkeypatch, capsys):
    """Return a function that runs the command here, and returns its status, stdout and stderr."""

    def call_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["retrodict", *map(str, arguments)])
        with pytest.raises(SystemExit) as exception_info:
            main()
        return exception_info.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return call_main


@pytest.mark.slow
def test_demo_then_report(tmp_path, run_in_process, monkeypatch):
    arguments = ["demo", "combustor-2d", "--cells", "36,12", "--out", tmp_path, "--seed", 3]
    with monkeypatch.context() as patch:
        patch.setattr(RENDER_REPORT_PATH, lambda *_: "")
        status, output, _ = run_in_process(*arguments, "--max-solves", 10)
    assert (status, output[:11]) == (3, "NOT TRUSTED")

    status, output, errors = run_in_process(*arguments)
    assert (status, output[:7]) == (0, "Trusted")
    assert "\x1b" not in output + errors
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["full_solves"] <= 80
    for name, truth in {"lnA": 6.7386, "E": 0.0727}.items():
        estimate = summary["parameters"][name]
        assert abs(estimate["mean"] - truth) < 4 * estimate["sd"]

    page = (tmp_path / "report.html").read_bytes()
    (tmp_path / "report.html").unlink()
    process = run_command_line("report", tmp_path, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (process.returncode, process.stdout) == (0, output)
    assert (tmp_path / "report.html").read_bytes() == page


def test_one_count_of_cells_sets_a_square_mesh(tmp_path, run_in_process, monkeypatch):
    monkeypatch.setattr(RENDER_REPORT_PATH, lambda *_: "")
    status, _, errors = run_in_process(
        "demo", "poisson", "--cells", 4, "--out", tmp_path, "--max-solves", 1
    )
    assert (status, "cells" in errors) == (3, False)
    assert rd.load(tmp_path).posterior["m"].shape[2] == 5 * 5


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar(run_in_process, monkeypatch):
    def read_output(descriptor):
        content = b""
        with suppress(OSError), open(descriptor, "rb", buffering=0) as file:
            while chunk := file.read(4096):
                content += chunk
        return content

    controller, terminal = os.openpty()
    with (
        ThreadPoolExecutor(1) as executor,
        open(terminal, "w", encoding="utf-8") as stream,
        monkeypatch.context() as patch,
    ):
        output = executor.submit(read_output, controller)
        patch.setattr(sys, "stderr", stream)
        patch.setattr(RENDER_REPORT_PATH, lambda *_: "")
        patch.setenv("TERM", "xterm")
        patch.setenv("COLUMNS", "100")
        run_in_process("demo", "combustor-2d", "--max-solves", 6, "--cells", "36,12")
    terminal_output = output.result()
    assert "Solving for snapshots" in terminal_output.decode()
    assert "━" in terminal_output.decode()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "combustor2d"], "Did you mean 'combustor-2d'"),
        (["demo", "combustor-2d", "--method", "gibbs"], "Unknown method 'gibbs'"),
        (["demo", "combustor-2d", "--seed", "-1"], "--seed"),
        (["demo", "combustor-2d", "--start", "lnA"], "NAME=NUMBER"),
        (["demo", "combustor-2d", "--out", "file"], "Cannot use file as a directory"),
        (["report", "."], "holds no result"),
        (["report", "file"], "not a whole result"),
    ],
)
def test_invalid_input_exits_with_2_and_no_traceback(tmp_path, run_in_process, arguments, message):
    (tmp_path / "file").write_text("notes")
    status, _, errors = run_in_process(*arguments, *["--cells", "12,6"] * (arguments[0] == "demo"))
    assert status == 2
    assert message in errors
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_the_starter_runs_by_the_printed_command_without_python3(
    run_in_process, monkeypatch, tmp_path
):
    monkeypatch.setenv("PATH", str(tmp_path))
    _, output, _ = run_in_process("init", "--executable", "my project")
    program, *arguments = shlex.split(output.splitlines()[-2])
    assert (program, arguments[0], run_in_process(*arguments)[0]) == ("retrodict", "check", 0)


def test_heavy_libraries_load_only_when_needed():
    script = """
import sys
import retrodict.cli, retrodict as rd
assert "numpy" not in sys.modules
rd.invert(rd.Problem(rd.BlackBox(lambda x: x), {"x": rd.Normal(0, 1)}, [0], rd.GaussianNoise(sd=1)))
assert not {"jax", "matplotlib", "skfem"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_the_starter_runs_from_another_directory_and_finds_its_truth(tmp_path):
    invoke_cli("init", tmp_path)
    project = tmp_path / "problem.toml"
    assert "Unknowns: 2. Data: 14." in invoke_cli("check", project)
    process = run_command_line("run", project, "--out", project.parent / "out", "--workers", 2)
    assert (process.returncode, process.stdout[:8]) == (0, "Trusted.")
    estimates = json.loads((project.parent / "out" / "summary.json").read_text())["parameters"]
    for name, truth in {"k": 70, "storage": 3e-5}.items():
        assert abs(estimates[name]["mean"] - truth) < 3 * estimates[name]["sd"] < truth
    with pytest.raises(rd.InputError, match="exists already"):
        invoke_cli("init", project.parent)

    project.write_text(project.read_text().replace("observed", "obsreved"))
    refused = run_command_line("run", project, "--out", project.parent / "out")
    assert refused.returncode == 2
    assert refused.stderr.startswith(f"Error: {project}, data.obsreved: there is no such key")
