"""One solve of the 3-D combustor on two processes against one: speed, memory and outputs.

Usage: partitioned_solve.py [NX,NY,NZ]. It needs two idle cores. Each configuration runs in a new
process, and solves twice from the initial state: the first time includes start-up and compilation.
"""

import sys

import numpy as np
import psutil
from _common import print_figures, run_in_subprocess, time_call
from _watch import read_peak_memory_gb

from retrodict.examples.combustor3d import build_burner_model

POINT = {"lnA": 6.125, "E": 0.1}


def measure_solves(cells, process_count):
    model = build_burner_model(cells, processes=process_count, device="cpu")
    first_seconds, _ = time_call(lambda: model(**POINT))
    seconds, outputs = time_call(lambda: model(**POINT))
    return {
        "unknowns": model.size,
        "first_seconds": first_seconds,
        "seconds": seconds,
        "caller_gb": read_peak_memory_gb(psutil.Process()),
        "process_gb": [read_peak_memory_gb(child) for child in psutil.Process().children()],
        "outputs": [value.hex() for value in outputs.tolist()],  # all digits
    }


def main(cells="108,54,54"):
    one, two = (run_in_subprocess(__file__, cells, count, one_core=count == 1) for count in (1, 2))
    expected, actual = (np.array([*map(float.fromhex, run["outputs"])]) for run in (one, two))
    print_figures(
        unknowns=one["unknowns"],
        two_processes=one["seconds"] / two["seconds"],
        two_processes_with_start_up=one["first_seconds"] / two["first_seconds"],
        memory_fraction=max(two["process_gb"]) / one["caller_gb"],
        output_difference=np.abs(actual / expected - 1).max(),
        one_process={"seconds": one["seconds"], "gb": one["caller_gb"]},
        partitioned={key: two[key] for key in ("seconds", "process_gb", "caller_gb")},
    )


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print_figures(**measure_solves(tuple(map(int, sys.argv[1].split(","))), int(sys.argv[2])))
    else:
        main(*sys.argv[1:])
