"""Shared benchmark utilities: the paper's reduced model, subprocesses and JSON output."""

import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np

import retrodict as rd
from retrodict.numerics.backend import use_double_precision
from retrodict.results.estimates import to_json_value

ROOT = Path(__file__).resolve().parent.parent
SHARED_DIRECTORY, FIGURE_DIRECTORY = ROOT.parent / "shared", ROOT / "out" / "benchmarks"
PAPER_OPTIONS = {"snapshots": "grid", "count": 14, "tangents": False, "modes": 40, "term_modes": 50}


def make_prior_grid(problem, count):
    """Return rows (lnA, E) of a uniform grid over the prior's bounds, inclusive."""
    axes = [np.linspace(prior.low, prior.high, count) for prior in problem.prior.values()]
    return np.array(list(product(*axes)))


def to_named_parameters(x):
    return {"lnA": x[..., 0], "E": x[..., 1]}


def stack_draws(result):
    """Return the draws of (lnA, E), with shape (chains, draws, 2)."""
    return np.stack([result.posterior[name].values for name in ("lnA", "E")], axis=-1)


def build_paper_model(problem):
    """Return the reduced model with n = 40 and m = 50, using the EIM and 14 × 14 snapshots."""
    return rd.reduce(problem, mask="eim", **PAPER_OPTIONS)


def time_call(function):
    start_time = time.perf_counter()
    value = function()
    return time.perf_counter() - start_time, value


def print_figures(**figures):
    """Print the figures as one JSON object, to four digits."""
    text = json.dumps(to_json_value(figures))
    print(json.dumps(json.loads(text, parse_float=lambda number: float(f"{float(number):.4g}"))))


def with_single_core(command):
    """Return `command` pinned to one core, which is the same for every command."""
    return ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), *map(str, command)]


def measure_command(command):
    """Run `command` and return the JSON on its last line, plus wall time and peak memory."""
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    peak_gb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    last_line = output.splitlines()[-1]
    figures = json.loads(last_line) if last_line.startswith(b"{") else {}
    return figures | {"process_seconds": time.perf_counter() - start_time, "gb": peak_gb}


def run_in_subprocess(script, *arguments, one_core=False):
    command = [sys.executable, script, *map(str, arguments)]
    figures = measure_command(with_single_core(command) if one_core else command)
    print(*arguments, str(figures)[:600], flush=True)
    return figures


def find_gpu_name():
    """Return the name of JAX's first GPU, or "". Another process asks, so this one claims none."""
    script = "import jax; d = jax.devices()[0]; print(d.device_kind * (d.platform == 'gpu'))"
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True
    ).stdout.strip()


def run_demo(name, *options):
    """Run demo `name`, which must succeed; return its wall time, peak memory in GB and summary."""
    with tempfile.TemporaryDirectory() as output_directory:
        run = measure_command(
            [sys.executable, "-m", "retrodict", "demo", name, "--out", output_directory, *options]
        )
        return run["process_seconds"], run["gb"], rd.load(output_directory).summary


def invert_unchecked(problem, **options):
    """Return the result of `rd.invert`, even if it raises `NotConverged` under a budget."""
    try:
        return rd.invert(problem, **options)
    except rd.NotConverged as error:
        return error.result


def compute_min_ess(draws):
    """Return ArviZ's minimum bulk or tail ESS over the scalars of (chains, draws, scalars)."""
    from arviz_stats.base import array_stats

    series = np.moveaxis(np.asarray(draws), -1, 0)
    return min(
        array_stats.ess(series).min(), array_stats.ess(series, method="tail", prob=0.05).min()
    )


def require_reference_data(name):
    if not (SHARED_DIRECTORY / name).exists():
        print(f"Skipped: {SHARED_DIRECTORY / name} is missing.")
        raise SystemExit(0)
    return SHARED_DIRECTORY / name


def save_figure(figure, name):
    FIGURE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    figure.savefig(FIGURE_DIRECTORY / name, dpi=130)


def solve_full_states(problem, x):
    """Return full-order solutions as columns, each warm-started from the nearest earlier one."""
    equations, states = problem.model.get_equations(problem.joint.layout), []
    scaled_points = x / np.ptp(x, axis=0)
    with use_double_precision():
        for i, point in enumerate(x):
            guess = (
                states[np.abs(scaled_points[:i] - scaled_points[i]).sum(axis=1).argmin()]
                if i
                else None
            )
            states.append(equations.solve(point, guess))
    return np.column_stack(states)
