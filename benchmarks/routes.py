"""The time of method="auto" over that of the best fixed route, on seven examples at three noises.

Each run has its own process, and each case one core. The route that "auto" took is not run again,
unless it is a corrected one: it makes as many solves, less the pilot's. A fixed route is stopped
once it cannot be `MIN_SPEEDUP` times as fast. Finished runs are stored in `RESULTS_PATH`, so the
script can be stopped and started again.
Usage: routes.py [cores]
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue

import numpy as np
from _common import FIGURE_DIRECTORY, invert_unchecked, measure_command, print_figures, time_call

import retrodict as rd
from retrodict.examples import combustor
from retrodict.examples.common import add_noise

RESULTS_PATH = FIGURE_DIRECTORY / "routes.jsonl"
FACTORS, MAX_SECONDS, MIN_SPEEDUP = (1, 10, 0.1), 200, 1.3
# On those left out, an exact route takes far longer than `MAX_SECONDS`, or `auto` tries no other.
# These have their own benchmarks.
EXCLUDED_PREFIXES = ("combustor-3d", "combustor-unsteady", "aquifer", "geothermal", "ice-sheet")
NAMES = [name for name in rd.examples.DEMOS if not name.startswith(EXCLUDED_PREFIXES)]
PILOT = ("Solving for snapshots", "Finding the subspace", "Building the reduced model")
CORRECTED = ("importance", "delayed-acceptance")


def build_variant(name, factor):
    """Return demo `name` with the same truth, and its noise scaled by `factor`."""
    problem = rd.examples.DEMOS[name]()
    sd, data = problem.noise.sd, problem.data
    errors = add_noise(0 * data, sd, 0) * (name != "aristoff-bangerth")  # whose data have none
    if name == "combustor-2d":
        errors = data - problem.model(**combustor.TRUTH)
    return replace(
        problem, data=data + (factor - 1) * errors, noise=rd.GaussianNoise(sd=factor * sd)
    )


def time_route(name, factor, method, limit):
    problem, _ = build_variant(name, float(factor)), rd.invert
    options = {"seed": 0, "method": method, "max_seconds": float(limit)}
    elapsed, result = time_call(lambda: invert_unchecked(problem, **options))
    route, timings = (result.summary["choice"] or {}).get("route"), result.summary["timings"]
    overhead_stages = [
        "Choosing a route",
        *(*PILOT, "Checking the reduced model") * (route == "exact"),
    ]
    pilot = sum(timings.get(stage, 0) for stage in overhead_stages)
    return {"seconds": elapsed, "trusted": result.trusted, "route": route, "pilot": pilot}


def main(cores):
    FIGURE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    RESULTS_PATH.touch()
    cached_runs = dict(map(json.loads, RESULTS_PATH.read_text().splitlines()))
    idle_cores = SimpleQueue()
    for core in sorted(os.sched_getaffinity(0))[:cores]:
        idle_cores.put(core)

    def measure_case(arguments):
        (name, factor), core = arguments, idle_cores.get()

        def run_route(method, limit):
            if (key := f"{name} {factor} {method}") not in cached_runs:
                command = [
                    "taskset",
                    "--cpu-list",
                    core,
                    sys.executable,
                    __file__,
                    *key.split(),
                    limit,
                ]
                cached_runs[key] = measure_command(list(map(str, command)))
                with RESULTS_PATH.open("a") as file:
                    print(json.dumps([key, cached_runs[key]]), file=file)
                print(key, cached_runs[key], flush=True)
            return cached_runs[key]

        auto = run_route("auto", MAX_SECONDS)
        best, route = auto["seconds"] - auto["pilot"], auto["route"] if auto["trusted"] else None
        for method in ("exact", "reduced" if name == "combustor-2d" else "joint", *CORRECTED):
            if method != auto["route"] or method in CORRECTED:
                fixed = run_route(method, auto["seconds"] / MIN_SPEEDUP)
                if fixed["trusted"] and fixed["seconds"] < best:
                    best, route = fixed["seconds"], method
        idle_cores.put(core)
        ratio = auto["seconds"] / best if auto["trusted"] else np.inf if route else np.nan
        return f"{name} × {factor}", {
            "auto": auto["route"],
            "seconds": auto["seconds"],
            "best": route,
            "ratio": ratio,
        }

    with ThreadPoolExecutor(cores) as pool:
        cases = dict(pool.map(measure_case, [(n, f) for f in FACTORS for n in NAMES]))
    print_figures(
        worst_ratio=np.nanmax([entry["ratio"] for entry in cases.values()]),
        no_route_in_time=[name for name, entry in cases.items() if np.isnan(entry["ratio"])],
        cases=cases,
    )


if __name__ == "__main__":
    if len(sys.argv) == 5:
        print_figures(**time_route(*sys.argv[1:]))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 1)
