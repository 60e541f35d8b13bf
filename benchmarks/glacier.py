"""The glacier on the Arolla flowline: ISMIP-HOM E1, and joint reduction beside DILI in full.

Each run has its own process on the same one core. DILI runs for `DILI_SECONDS`, and its sampling
time is scaled to 4,000 effective draws.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from _common import (
    compute_min_ess,
    invert_unchecked,
    print_figures,
    require_reference_data,
    run_demo,
    run_in_subprocess,
)
from _joint import ESS, measure_agreement, measure_errors_by_size, time_joint_inversion

import retrodict as rd

DATA_DIRECTORY = require_reference_data("data/arolla")
GEOMETRY = np.loadtxt(DATA_DIRECTORY / "arolla100.dat")
DILI_SECONDS, EXACT_ESS, REFINED = 900, 400, (300, 8)


def build_problem():
    return rd.examples.glacier(geometry=GEOMETRY)


def run_e1_experiment():
    """Compare the horizontal surface speed without sliding, every 100 m, with ISMIP-HOM E1."""
    stakes, entries = GEOMETRY[1:-1, 0], []
    for path in sorted(DATA_DIRECTORY.glob("full_stokes/*e000.txt")):
        x, speed = np.nan_to_num(np.loadtxt(path)[:, :2]).T
        entries.append((speed.max(), np.interp(stakes, 5000 * x, speed)))
    peaks, curves = map(np.array, zip(*entries, strict=True))
    problem = rd.examples.glacier(geometry=GEOMETRY, cells=REFINED, stakes=stakes)
    speeds = problem.model(log_beta=np.full(REFINED[0] + 1, 20.0))[: len(stakes)]
    outside = np.maximum(speeds - curves.max(axis=0), curves.min(axis=0) - speeds).max()
    return {
        "peak": speeds.max(),
        "their_peaks": np.sort(peaks),
        "gap_to_their_median_peak": abs(speeds.max() / np.median(peaks) - 1),
        "farthest_outside_their_spread": max(outside, 0),
        "unknowns": problem.model.size,
    }


def run_inversion(kind, output_directory):
    return time_joint_inversion(
        build_problem,
        output_directory,
        **({"method": "exact", "ess": EXACT_ESS} if kind == "exact" else {}),
    )


def time_dili():
    result = invert_unchecked(
        build_problem(), seed=0, method="dili", ess=ESS, max_seconds=DILI_SECONDS
    )
    summary, ess = result.summary, compute_min_ess(result.posterior["log_beta"].values)
    if "Sampling" not in summary["timings"]:
        raise SystemExit("DILI was still warming up: raise DILI_SECONDS.")
    sampling = summary["timings"]["Sampling"]
    setup_seconds = summary["seconds"] - sampling
    return {
        "seconds": setup_seconds + sampling * ESS / ess,
        "before_sampling": setup_seconds,
        "ess": ess,
    }


def main(output_directory):
    wall_seconds, gb, summary = run_demo(
        "glacier"
    )  # first, since a child starts with its parent's memory
    kinds = ("auto", "exact")
    runs = {
        k: run_in_subprocess(__file__, "ours", k, output_directory / k, one_core=True)
        for k in kinds
    }
    peer = run_in_subprocess(__file__, "dili", one_core=True)
    reduced, exact = (rd.load(output_directory / kind) for kind in kinds)
    sizes = measure_errors_by_size(
        "glacier", build_problem(), exact, (43, 120), (50, 150, 280), (43, 50)
    )
    sampling = runs["exact"]["timings"]["Sampling"]
    split_hmc = runs["exact"]["seconds"] + sampling * (ESS / runs["exact"]["ess"] - 1)
    print_figures(
        vs_full_dili=peer["seconds"] / runs["auto"]["seconds"],
        vs_full_split_hmc=split_hmc / runs["auto"]["seconds"],
        e1=run_e1_experiment(),
        agreement=measure_agreement(reduced, exact),
        **sizes,
        demo={"seconds": wall_seconds, "gb": gb, "route": summary["route"]},
        ours=runs,
        dili=peer,
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        print_figures(**{"ours": run_inversion, "dili": time_dili}[sys.argv[1]](*sys.argv[2:]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
