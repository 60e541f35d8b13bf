"""What retrodict itself costs around a simulator: each run, parallel runs, and a long table."""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from _common import print_figures, run_in_subprocess, time_call

import retrodict as rd

SLEEP_SCRIPT = """import math, sys, time
time.sleep(1)
amount, rate = map(float, sys.argv[1:])
with open("decay.out", "w") as file:
    file.writelines(f"{amount * math.exp(-rate * t):.4e}\\n" for t in range(12))
"""
PROJECT = """[model]
python = "model.py:drawdown"
[parameters]
slope = { prior = "normal", mean = 0, sd = 1 }
[data]
file = "table.csv"
observed = "drawdown"
inputs = ["time", "radius"]
[noise]
sd = 0.02
"""


def measure_each_run():
    """Return the overhead in ms per run, on the exact route, of a program that copies a file.

    Ours is what remains after a bare `subprocess.run`, and after the sampling, which is timed on
    the same function in Python without `out`. The checkpoint and the result files count.
    """
    command, prior = ["cp", "in.txt", "out.txt"], {"a": rd.Normal(0, 1), "b": rd.Normal(0, 1)}

    def time_inversion(model, **options):
        problem = rd.Problem(model, prior, [0.3, -0.2], rd.GaussianNoise(sd=0.1))
        elapsed, result = time_call(lambda: rd.invert(problem, seed=0, reduced=False, **options))
        return 1e3 * elapsed / result.summary["full_solves"], result.summary["full_solves"]

    function = rd.BlackBox(lambda a, b: np.array([a, b]))
    time_inversion(function)  # imports and compilation
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "in.txt").write_text("{{a}}\n{{b}}\n")
        program = rd.Executable(
            command, templates={"in.txt": "in.txt"}, output="out.txt", folder=directory
        )
        bare = []
        for _ in range(500):
            bare.append(time_call(lambda: subprocess.run(command, cwd=directory, check=True))[0])
            (directory / "out.txt").unlink()
        total_ms, runs = time_inversion(program, out=directory / "out")
    bare, (sampling, _) = 1e3 * np.mean(bare), time_inversion(function)
    parts = {"whole_ms": total_ms, "bare_ms": bare, "sampling_ms": sampling, "runs": runs}
    return {"ms_per_run": total_ms - bare - sampling, "each_run": parts}


def time_sleeping_program(workers):
    data = 2 * np.exp(-0.3 * np.arange(12)) + 0.05 * np.random.default_rng(0).standard_normal(12)
    prior = {"amount": rd.LogNormal(1, 1), "rate": rd.LogNormal(0.5, 1)}
    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / "decay.py").write_text(SLEEP_SCRIPT)
        command = [sys.executable, "-S", "decay.py", "{{amount}}", "{{rate}}"]
        model = rd.Executable(command, files=["decay.py"], output="decay.out", folder=directory)
        problem, invert = rd.Problem(model, prior, data, rd.GaussianNoise(sd=0.05)), rd.invert
        elapsed, result = time_call(lambda: invert(problem, seed=0, workers=workers))
    draws = np.stack([result.posterior[name].values for name in prior])
    return {
        "seconds": elapsed,
        "full_solves": result.summary["full_solves"],
        "draws": hashlib.sha256(draws.tobytes()).hexdigest()[:16],
    }


def measure_workers():
    """Time the inversion of a program that sleeps for a second, on one and on two workers."""
    serial, parallel = (run_in_subprocess(__file__, "sleeping", count) for count in (1, 2))
    return {
        "two_workers": serial["seconds"] / parallel["seconds"],
        "same_draws": serial["draws"] == parallel["draws"],
        "workers": {"one": serial, "two": parallel, "cores": len(os.sched_getaffinity(0))},
    }


def time_table_read(rows):
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "problem.toml").write_text(PROJECT)
        (directory / "model.py").write_text(
            "def drawdown(slope, time, radius): return slope * time\n"
        )
        with (directory / "table.csv").open("w") as file:
            file.write("time,radius,drawdown\n")
            for _ in range(rows // 1000):  # in pieces, so that the peak of memory is the reader's
                np.savetxt(file, rng.random((1000, 3)) * [1000, 90, 2], "%.6g", ",")
        read = rd.read_problem
        elapsed, problem = time_call(lambda: read(directory / "problem.toml"))
    assert problem.data.size == rows
    return {"seconds": elapsed}


def measure_tables():
    """Time reading three-column tables. The shortest gives the process's baseline memory."""
    sizes = {"million_rows": 10**6, "quarter_million_rows": 250_000, "thousand_rows": 1000}
    runs = {name: run_in_subprocess(__file__, "reading", rows) for name, rows in sizes.items()}
    return {name: {"seconds": run["seconds"], "gb": run["gb"]} for name, run in runs.items()}


if __name__ == "__main__":
    print_figures(
        **{"sleeping": time_sleeping_program, "reading": time_table_read}[sys.argv[1]](
            int(sys.argv[2])
        )
    )
