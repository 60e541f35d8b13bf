"""The ice sheet's inversion: the demo, its speed beside DILI, and MAP and Laplace by mesh size.

    python benchmarks/ice_sheet_inversion.py [--out DIRECTORY] [PART ...]

The parts are `demo`; `dili`, on the full model; `dili-estimate`, a cheaper estimate of it after
`demo`; and `laplace-CELLS-LAYERS-FRICTION_CELLS` for any mesh. By default `DEFAULT_PARTS` run, each
in its own process. A finished part is kept in the directory and is not run again, and the last line
combines all that are there. Times are CPU seconds on one core.
"""

import argparse
import json
import resource
import shutil
import time
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import numpy as np
from _common import (
    FIGURE_DIRECTORY,
    compute_min_ess,
    invert_unchecked,
    print_figures,
    require_reference_data,
    run_in_subprocess,
)

import retrodict as rd
from retrodict.api import analysis
from retrodict.examples import ice_flow
from retrodict.examples.ice_slab import LENGTH, ice_sheet
from retrodict.inference.recorder import Recorder
from retrodict.numerics.backend import use_double_precision

VELOCITIES = require_reference_data("data/ismip_hom") / "experiment_C_surface_oga1.csv"
DILI_SOLVES, TIMED_SOLVE_COUNT = 30_000, 12
# The last has 282,500 states and 2,601 sliding unknowns.
LAPLACE_MESHES = ["6-1-20", "12-1-50", "24-2-50", "50-4-50"]
DEFAULT_PARTS = ["demo", "dili-estimate", "dili", *(f"laplace-{mesh}" for mesh in LAPLACE_MESHES)]
TARGET_STATE_COUNT = 250_000


def measure_inversion(problem, **options):
    """Return the result of `rd.invert`, and the CPU seconds and the solves of each stage."""
    start_stage, record_solves = Recorder.start_stage, Recorder.record_solves
    marks, counters = [("Setting up", time.process_time(), 0)], {}

    def mark_stage(recorder, name):
        solve_count = counters["full"].solves if counters else 0
        marks.append((name, time.process_time(), solve_count))
        start_stage(recorder, name)

    def keep_counter(recorder, counter):
        counters["full"] = counter
        record_solves(recorder, counter)

    with patch.multiple(Recorder, start_stage=mark_stage, record_solves=keep_counter):
        result = invert_unchecked(problem, seed=0, **options)
    marks.append(("", time.process_time(), counters["full"].solves))
    stages = defaultdict(lambda: {"seconds": 0.0, "solves": 0})
    for (name, start_time, start_count), (_, end_time, end_count) in pairwise(marks):
        stages[name]["seconds"] += end_time - start_time
        stages[name]["solves"] += end_count - start_count
    return result, dict(stages)


def run_demo_part(output_directory):
    """Return the figures of the default inversion, and its agreement with the true friction."""
    problem = ice_sheet(velocities=VELOCITIES)
    shutil.rmtree(output_directory / "demo", ignore_errors=True)  # a resumed run has no timing
    result, stages = measure_inversion(problem, out=output_directory / "demo")
    seconds = time.process_time()
    if result.reduced_model is not None:
        result.reduced_model.save(output_directory / "reduced.npz")
    draws, summary = result.posterior["log_beta"].values, result.summary
    truth = ice_flow.compute_ismip_log_beta(problem.prior["log_beta"].sites.points, LENGTH)
    low, high = np.quantile(draws, [0.05, 0.95], axis=(0, 1))
    keys = ("route", "model_error", "reduced_model", "full_solves", "discretisation_error")
    return {
        "seconds": seconds,
        "stages": stages,
        "trusted": result.trusted,
        "ess": compute_min_ess(draws),
        "states": problem.model.size,
        "sliding_unknowns": problem.joint.dim,
        "truth_in_90_percent_interval": np.mean((low < truth) & (truth < high)),
        "outflow": {key: summary["forecasts"]["outflow"][key] for key in ("mean", "sd")},
    } | {key: summary[key] for key in keys}


def run_dili(problem):
    """Return the seconds, the solves and the ESS of DILI's sampling, within `DILI_SOLVES`."""
    result, stages = measure_inversion(problem, method="dili", max_solves=DILI_SOLVES)
    if "Sampling" not in stages:
        raise SystemExit("DILI was still warming up: raise DILI_SOLVES.")
    return stages["Sampling"] | {"ess": compute_min_ess(result.posterior["log_beta"].values)}


def estimate_dili(output_directory):
    """Return `run_dili` on the demo's reduced model, with each solve at the full model's cost.

    That cost is of a forward solve at a posterior draw, from the state at the posterior mean.
    """
    problem = ice_sheet(velocities=VELOCITIES)
    draws = rd.load(output_directory / "demo").posterior["log_beta"].values[0]
    equations = problem.model.get_equations(problem.joint.layout)
    with use_double_precision():
        guess, start_time = equations.solve(draws.mean(axis=0)), time.process_time()
        for index in np.linspace(0, len(draws) - 1, TIMED_SOLVE_COUNT).astype(int):
            equations.solve(draws[index], guess)
    solve_seconds = (time.process_time() - start_time) / TIMED_SOLVE_COUNT
    reduced = rd.load(output_directory / "reduced.npz")
    figures = run_dili(replace(problem, model=reduced, forecasts={}))
    return figures | {"seconds": figures["solves"] * solve_seconds, "solve_seconds": solve_seconds}


def run_laplace_part(cells, layers, friction_cells):
    """Return the figures of `rd.laplace`, with the default solver for the size."""
    problem = ice_sheet(0, cells, layers, friction_cells, VELOCITIES)
    find_map_point, figures = analysis._find_map_point, {}

    def record_map_point(context):
        outcome, figures["counter"] = find_map_point(context), context.counter
        figures["map_seconds"] = time.process_time()
        figures["map_linear_solves"] = context.counter.linear_solves
        return outcome

    with patch.object(analysis, "_find_map_point", record_map_point):
        gaussian = rd.laplace(problem)
    return {
        "linear_solves": figures.pop("counter").linear_solves,
        "seconds": time.process_time(),
        "gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "states": problem.model.size,
        "is_iterative": problem.model.get_equations(problem.joint.layout).is_iterative,
        "sliding_unknowns": problem.joint.dim,
        "full_solves": gaussian.full_solves,
        "rank": len(gaussian.eigenvalues),
        "informed_directions": np.sum(gaussian.eigenvalues > 1),
        "median_sd": np.median(gaussian.sd["log_beta"]),
    } | figures


def run_part(name, output_directory):
    """Return the figures of the part `name`."""
    if name.startswith("laplace-"):
        return run_laplace_part(*map(int, name.split("-")[1:]))
    parts = {
        "demo": lambda: run_demo_part(output_directory),
        "dili": lambda: run_dili(ice_sheet(velocities=VELOCITIES)),
        "dili-estimate": lambda: estimate_dili(output_directory),
    }
    if name not in parts:
        raise SystemExit(f"Unknown part {name!r}: the defaults are {DEFAULT_PARTS}.")
    return parts[name]()


def combine_parts(parts):
    """Return the headline figures that `parts`, the figures by name, determine."""
    figures = {}
    if demo := parts.get("demo"):
        figures |= {"demo_minutes": demo["seconds"] / 60, "demo": demo}
    for name, key in [("dili", "vs_full_dili"), ("dili-estimate", "vs_estimated_dili")]:
        if demo and (dili := parts.get(name)):  # all of the demo, against only DILI's sampling
            ratio = demo["ess"] / demo["seconds"] / (dili["ess"] / dili["seconds"])
            figures |= {key: ratio, name.replace("-", "_"): dili}
    meshes = [part for name, part in parts.items() if name.startswith("laplace-")]
    if meshes:
        meshes.sort(key=lambda part: part["states"])
        counts = [part["linear_solves"] for part in meshes]
        figures |= {
            "linear_solve_growth": max(counts) / counts[0],
            "coarsest": meshes[0],
            "finest": meshes[-1],
            "laplace": meshes,
        }
        if meshes[-1]["states"] >= TARGET_STATE_COUNT:
            figures["laplace_hours"] = meshes[-1]["seconds"] / 3600
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=DEFAULT_PARTS)
    parser.add_argument("--out", type=Path, default=FIGURE_DIRECTORY / "ice_sheet_inversion")
    parser.add_argument("--in-process", action="store_true", help="run one part, and print it")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.in_process:
        return print_figures(**run_part(arguments.parts[0], arguments.out))
    for name in arguments.parts:
        if not (path := arguments.out / f"{name}.json").exists():
            figures = run_in_subprocess(__file__, "--in-process", "--out", arguments.out, name)
            path.write_text(json.dumps(figures))
    paths = sorted(arguments.out.glob("*.json"))
    return print_figures(**combine_parts({p.stem: json.loads(p.read_text()) for p in paths}))


if __name__ == "__main__":
    main()
