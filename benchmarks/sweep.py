"""Time every public function, sampler and command, on problems that nothing was tuned to.

python benchmarks/sweep.py [PATTERN ...]. Each case runs in a fresh process and an empty directory,
at a base size and at ten times that. The time covers the call, including its compilation and
imports. Memory is the peak of the process, or of the command.
"""

import compileall
import json
import resource
import subprocess
import sys
import tempfile
import time
from fnmatch import fnmatch
from pathlib import Path

import _sweep_commands  # noqa: F401  (adds its cases)
from _sweep_python import CASES

import retrodict as rd

TIMEOUT_SECONDS = 900  # for one case
SIZES = {"small": 1, "large": 10}


def time_case(name, size):
    run = CASES[name][0](int(size))
    start_time = time.perf_counter()
    summary = getattr(run(), "summary", {})
    figures = {"seconds": time.perf_counter() - start_time}
    child_peak = (
        name.startswith("command") and resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    )
    figures["gb"] = (child_peak or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) / 2**20
    keys = ("method", "route", "full_solves", "timings")
    print(json.dumps(figures | {key: summary[key] for key in keys if key in summary}))


def run_case_in_subprocess(name, size):
    command = [sys.executable, Path(__file__).resolve(), "--here", name, str(round(size))]
    with tempfile.TemporaryDirectory() as directory:
        try:
            run = subprocess.run(
                command, cwd=directory, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
            )
        except subprocess.TimeoutExpired:
            return {"error": f"over {TIMEOUT_SECONDS} s"}
    if run.returncode:
        return {"error": run.stderr.strip().splitlines()[-1]}
    return json.loads(run.stdout.splitlines()[-1])


def measure_case(name):
    _, size_unit, base_size = CASES[name]
    runs = {
        key: run_case_in_subprocess(name, base_size * factor)
        for key, factor in SIZES.items()
        if base_size or factor == 1
    }
    cells = [
        run.get("error") or f"{run['seconds']:7.2f} s {run['gb']:5.2f} GB" for run in runs.values()
    ]
    print(f"{name:26} {base_size:>9,} {size_unit:11}", *cells, sep=" | ", flush=True)
    return runs


def main(patterns):
    from _common import print_figures

    compileall.compile_dir(rd.__path__[0], quiet=1)  # as an installation does
    case_runs = {
        name: measure_case(name) for name in CASES if any(fnmatch(name, p) for p in patterns)
    }
    failed = [name for name, runs in case_runs.items() if any("error" in r for r in runs.values())]
    growth = {
        key: {
            name: runs["large"][key] / runs["small"][key]
            for name, runs in case_runs.items()
            if "large" in runs and name not in failed
        }
        for key in ("seconds", "gb")
    }
    print_figures(
        cases=case_runs,
        failed=failed,
        time_growth=max(growth["seconds"].values(), default=None),
        memory_growth=max(growth["gb"].values(), default=None),
        over_12x={name: ratio for name, ratio in growth["seconds"].items() if ratio > 12},
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        time_case(*sys.argv[2:])
    else:
        main(sys.argv[1:] or ["*"])
