"""The 3-D combustor with 8,503,056 unknowns on a GPU: a cold solve and the default inversion.

Usage: combustor_gpu.py [NX,NY,NZ]. Each part runs in a new process. The baseline is the same solve
in NumPy, on one core of the same machine. The inversion needs 10 GB of temporary files.
"""

import sys
import tempfile

import numpy as np
from _common import find_gpu_name, print_figures, run_in_subprocess, time_call

import retrodict as rd
from retrodict.examples.combustor3d import build_burner_model

SOLVE_POINTS = {"mid_range": {"lnA": 6.125, "E": 0.1}, "corner": {"lnA": 7.25, "E": 0.05}}
REPEAT_COUNT = 5


def measure_cpu_solve(cells):
    model = build_burner_model(cells, device="cpu")
    seconds, outputs = time_call(lambda: model(**SOLVE_POINTS["mid_range"]))
    return {"seconds": seconds, "outputs": [value.hex() for value in outputs.tolist()]}


def measure_gpu_solve(cells):
    """Time solves from the initial state. Only the first includes compilation."""
    model = build_burner_model(cells, device="gpu")
    first_seconds, outputs = time_call(lambda: model(**SOLVE_POINTS["mid_range"]))
    figures = {"first_seconds": first_seconds, "unknowns": model.size}
    for name, point in SOLVE_POINTS.items():
        seconds = [time_call(lambda p=point: model(**p))[0] for _ in range(REPEAT_COUNT)]
        figures[f"{name}_seconds"] = np.median(seconds)
    return figures | {"outputs": [value.hex() for value in outputs.tolist()]}


def measure_inversion(cells):
    """Time `rd.invert` with only `seed` and `out`, and apart from it the solve for the data."""
    data_seconds, problem = time_call(lambda: rd.examples.combustor_3d(cells=cells))
    with tempfile.TemporaryDirectory() as output_directory:
        seconds, result = time_call(lambda: rd.invert(problem, seed=0, out=output_directory))
    summary = result.summary
    return {
        "seconds": seconds,
        "data_seconds": data_seconds,
        **{key: summary[key] for key in ("trusted", "full_solves", "model_error", "timings")},
        **{
            f"{name}_{key}": estimates[key]
            for name, estimates in summary["parameters"].items()
            for key in ("mean", "sd")
        },
    }


PARTS = {
    "gpu_solve": measure_gpu_solve,
    "invert": measure_inversion,
    "cpu_solve": measure_cpu_solve,
}


def measure_parts(cells):
    """Return the figures of all parts on the mesh `cells`, or None without a GPU."""
    if not (gpu_name := find_gpu_name()):
        return None
    figures = {
        part: run_in_subprocess(__file__, cells, part, one_core=part == "cpu_solve")
        for part in PARTS
    }
    actual, expected = (
        np.array([*map(float.fromhex, figures[part].pop("outputs"))])
        for part in ("gpu_solve", "cpu_solve")
    )
    return {"gpu": gpu_name, "output_difference": np.abs(actual / expected - 1).max(), **figures}


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print_figures(**PARTS[sys.argv[2]](tuple(map(int, sys.argv[1].split(",")))))
    elif all_figures := measure_parts(*sys.argv[1:] or ["108,54,54"]):
        print_figures(**all_figures)
    else:
        print("Skipped: JAX has no GPU.")
