"""Tests of `rd.Executable`."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from monte_carlo import assert_moments
from problems import make_problem, make_shell_model

import retrodict as rd
from retrodict.errors import Misconfigured, TimedOut
from retrodict.inference.settings import Settings, open_context
from retrodict.models.external.subset import Subset

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs sh")


def test_an_unchanged_template_is_not_an_output_and_an_edited_program_is_refused(tmp_path):
    (tmp_path / "m.tpl").write_text("{{x:4.0f}}")
    with pytest.raises(rd.ModelError, match="as the template made it"):
        make_shell_model(tmp_path, "true", "m", templates={"m": "m.tpl"})(x=1)
    model = make_shell_model(
        tmp_path, 'test "$(cat m)" = "  3." && echo 7 > m', "m", templates={"m": "m.tpl"}
    )
    assert model(x=3) == 7
    (tmp_path / "run.sh").write_text("echo 8 > m")
    with pytest.raises(rd.RetrodictError, match="was changed"):
        model(x=3)


def test_a_directory_tree_with_sequential_commands_and_named_outputs(tmp_path):
    (tmp_path / "model" / "deep").mkdir(parents=True)
    (tmp_path / "model" / "deep" / "b").write_text("B 7\n")
    (tmp_path / "in.tpl").write_text("a {{x}}\n")
    model = rd.Executable(
        [["cp", "new/in", "; touch $(x) one"], ["cp", "model/deep/b", "two"]],
        files=["model"],
        templates={"new/in": "in.tpl"},
        output=[
            rd.Output("; touch $(x) one", name=1, column=2),
            lambda directory: {"b": float((directory / "two").read_text()[2:])},
        ],
        names=["B", "A", "b"],
        folder=tmp_path,
    )
    assert model(x=2.5).tolist() == [7, 2.5, 7]


def test_an_old_output_is_never_read_and_a_failed_run_is_kept(tmp_path):
    (tmp_path / "y").write_text("4.2")
    model = make_shell_model(
        tmp_path, 'if [ $1 = 1.0 ]; then echo 4.2 > y; else echo "no luck"; fi', files=["."]
    )
    assert model(x=1) == 4.2
    with pytest.raises(
        rd.ModelError, match=r"wrote no y\. .*'run\.sh'.* Its last line of output was 'no luck'"
    ):
        model(x=2)
    (failed_directory,) = (tmp_path / "out" / "failed").iterdir()
    assert (failed_directory / "retrodict.log").read_text() == "no luck\n"
    with pytest.raises(rd.ModelError, match="status 3"):
        make_shell_model(tmp_path, "echo 1 > y; exit 3")(x=1)


def wait_until(condition):
    """Return whether `condition()` becomes true within 20 s."""
    for _ in range(1000):
        if condition():
            return True
        time.sleep(0.02)
    return False


def has_process_ended(file):
    """Return whether the process whose identifier is in `file` is absent or a zombie."""
    state = subprocess.run(
        ["ps", "-o", "stat=", "-p", file.read_text().strip()], capture_output=True
    )
    return state.stdout.strip()[:1] in (b"", b"Z")


@pytest.mark.parametrize("ending", ["timeout", "exit", signal.SIGINT, signal.SIGKILL])
def test_no_child_outlives_its_run(tmp_path, ending):
    pid = tmp_path / "pid"
    group_prefix = "timeout 60" * (sys.platform == "linux")
    script = f"{group_prefix} sleep 60 & echo $! > {pid}; echo 1 > y" + "; wait" * (
        ending != "exit"
    )
    if ending == "timeout":
        with pytest.raises(rd.ModelError, match=r"limit of 0\.3 s"):
            make_shell_model(tmp_path, script, timeout=0.3)(x=1)
    elif ending == "exit":
        assert make_shell_model(tmp_path, script)(x=1) == 1
    else:
        command = ["sh", "-c", script, "{{x}}"]
        # A background job inherits an ignored Ctrl-C.
        code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        code += f"import retrodict as rd; rd.Executable({command}, output='y')(x=1)"
        environment = os.environ | {"TMPDIR": str(tmp_path)}
        with subprocess.Popen(
            [sys.executable, "-c", code], stderr=subprocess.DEVNULL, env=environment
        ) as parent:
            assert wait_until(lambda: pid.exists() and pid.read_text())
            time.sleep(0.05)
            parent.send_signal(ending)
    assert wait_until(lambda: has_process_ended(pid))


def test_timeouts_are_counted_separately_and_never_truncate_the_posterior():
    def raise_timeout(x):
        if x > 4:
            raise TimedOut("late")
        return x

    with pytest.raises(rd.NotConverged, match="time limit inside the posterior") as exception_info:
        rd.invert(make_problem(rd.BlackBox(raise_timeout), {"x": rd.Normal(3, 1)}, [5], 1), seed=0)
    summary = exception_info.value.result.summary
    assert summary["timed_out_solves"] == summary["failed_solves"] > 0


def test_finite_difference_steps_exceed_the_output_rounding(tmp_path):
    model = make_shell_model(
        tmp_path, """awk "BEGIN {printf \\"%.3e %.3e\\", 7 + $1 / 3, 3 - $1 / 7}" > y"""
    )
    problem = make_problem(model, {"x": rd.Normal(0, 1)}, [7, 3], 0.05)
    with open_context(problem, Settings(seed=0)) as run:
        derivative = run.full.linearise_misfit(np.array([[0.0123]])).root.item()
    assert abs(derivative) == pytest.approx(np.hypot(1 / 3, 1 / 7) / 0.05, rel=0.1)


@pytest.mark.usefixtures("without_reports")
def test_the_posterior_of_a_program_and_a_change_to_it(tmp_path):

    def make_script_problem(script):
        return make_problem(make_shell_model(tmp_path, script), {"x": rd.Normal(3, 1)}, [5], 1)

    script = "LC_ALL=C printf '%.4E' $1 > y"
    result = rd.invert(
        make_script_problem(script), seed=0, ess=150, workers=2, out=tmp_path / "out"
    )
    assert_moments(result.posterior["x"], 4, 0.5)
    assert not (tmp_path / "out" / "failed").exists()
    with pytest.raises(rd.InputError, match="another model"):
        rd.invert(make_script_problem(script.replace("$1", "1")), seed=0, out=tmp_path / "out")


def test_a_function_never_reads_an_old_output(tmp_path):
    def make_model():
        script = "if [ $1 = 1.0 ]; then echo 5 > y; fi"
        return make_shell_model(tmp_path, script, read_output, files=["run.sh", "y", "unit"])

    def read_output(directory):
        return np.loadtxt(directory / "y") * np.loadtxt(directory / "unit")

    (tmp_path / "y").write_text("4\n")
    (tmp_path / "unit").write_text("10\n")
    first_model = make_model()
    assert first_model(x=1) == first_model(x=1) == 50
    with pytest.raises(rd.ModelError, match="FileNotFoundError"):
        first_model(x=2)
    (second_model := make_model())(x=2)
    with pytest.raises(Misconfigured, match="writes 'y', but an earlier run did not"):
        second_model(x=1)


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (["sh run.sh"], {}, r"by itself, as \['sh', 'run.sh'\]"),
        (["./run.sh"], {}, r"'./run.sh' could not be started.*chmod \+x"),
        (["nowhere"], {}, "nor on the PATH"),
        (["sh", "run.sh"], {}, "If it reads run.sh, list that in files"),
        (["cat", "<", "in"], {}, "No shell reads"),
        (["echo", "HEAD"], {"output": rd.Output("retrodict.log", on="Head")}, "mean 'HEAD'"),
        (["echo"], {"output": "retrodict.log", "names": ["A"]}, "have no names"),
    ],
)
def test_an_invalid_command_raises_an_error_with_advice(tmp_path, command, options, message):
    (tmp_path / "run.sh").write_text("echo 1 > y")
    options = {"output": "y", "folder": tmp_path, "failures": tmp_path / "failed"} | options
    with pytest.raises(rd.ModelError, match=message):
        rd.Executable([*command, "{{x}}"], **options)(x=1)


@pytest.mark.parametrize(("text", "options"), [("-1.0000000E+30", {}), ("-5", {"no_data": -5})])
def test_a_printed_no_data_value_fails_the_run(tmp_path, text, options):
    model = Subset(
        make_shell_model(tmp_path, f"echo 1 {text} 3 > y", **options), np.array([1, 1, 0], bool)
    )
    with open_context(
        make_problem(model, {"x": rd.Normal(0, 1)}, [1, 2], 1), Settings(seed=0)
    ) as run:
        assert np.isinf(run.full.compute_misfit(np.zeros((1, 1)))).all()
        assert run.counter.no_data_count == 1


def test_a_readers_labels_are_matched_to_the_data(tmp_path):
    model = make_shell_model(
        tmp_path, "", output=lambda _: pd.Series({"deep": 2.0, "shallow": 1.0})
    )
    problem = make_problem(model, {"x": rd.Normal(0, 1)}, pd.Series({"shallow": 0, "deep": 0}), 1)
    with open_context(problem, Settings(seed=0)) as run:
        assert run.full.evaluator.compute_outputs(np.zeros((1, 1))).tolist() == [[1, 2]]
