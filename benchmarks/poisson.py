"""The Poisson benchmark: agreement with hIPPYlib's numbers, and speed beside hIPPYlib and MUQ.

Each side runs in its own process on the same one core. The first run sets the peer up in a cache
directory, which needs micromamba. Usage: poisson.py [seconds for each of the peer's samplers]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from _common import (
    compute_min_ess,
    measure_command,
    print_figures,
    require_reference_data,
    run_in_subprocess,
    time_call,
    with_single_core,
)

import retrodict as rd
from retrodict.inference.settings import Settings, open_context

ESS, SAMPLERS, RANK = 4000, ("gpcn", "hmala", "dili"), 200
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "retrodict" / "hippylib"
REFERENCE = np.load(require_reference_data("data/hippylib_poisson") / "problem.npz")
# As the peer's own script makes it: the model, the MAP point, and 200 Gauss–Newton eigenpairs.
PEER_LAPLACE = f"""
import json, sys, time
sys.path.insert(0, sys.argv[1])
import poisson
started = time.perf_counter()
poisson.Benchmark(stock=False).laplace({RANK}, 20, gauss_newton=True)
print(json.dumps({{"seconds": time.perf_counter() - started}}))
"""


def build_problem():
    return rd.examples.poisson(
        sensors=REFERENCE["sensors"], data=REFERENCE["data"], noise_sd=REFERENCE["noise_sd"]
    )


def measure_agreement():
    problem = build_problem()
    outputs = np.array([problem.model(m=m) for m in REFERENCE["check_m"]])
    with open_context(problem, Settings(seed=0)) as run:
        gradients = run.full.evaluator.compute_gradients(REFERENCE["check_m"])[
            :, problem.data.size :
        ]
    expected, gaussian = REFERENCE["check_gradient"], rd.laplace(problem)
    return {
        "outputs": np.abs(outputs - REFERENCE["check_outputs"]).max(),
        "gradient": (np.abs(gradients - expected).max(axis=1) / np.abs(expected).max(axis=1)).max(),
        "map": np.abs(gaussian.parameters["m"] - REFERENCE["m_map"]).max(),
        "eigenvalues": np.abs(gaussian.eigenvalues[:100] / REFERENCE["eigenvalues"] - 1).max(),
    }


def time_laplace(_):
    """Time `rd.laplace`, including assembly and compilation but not imports."""
    function, _ = rd.laplace, (rd.examples, rd.fem)  # these load on first use
    return {"seconds": time_call(lambda: function(build_problem(), rank=RANK))[0]}


def time_inversion(argument):
    ess, reduced = argument.split(",")
    invert, _ = rd.invert, rd.examples
    elapsed, result = time_call(
        lambda: invert(build_problem(), seed=0, ess=int(ess), reduced=reduced == "steered")
    )
    draws = result.posterior["m"].values
    ess = compute_min_ess(draws)
    return {
        "seconds": elapsed,
        "ess": ess,
        "ess_per_second": ess / elapsed,
        "full_solves": result.summary["full_solves"],
        "mean": draws.mean(axis=(0, 1)),
        "sd": draws.std(axis=(0, 1)),
    }


def time_peer(python, script, sampler, budget):
    """Run the peer's `sampler`. Its rate excludes set-up and warm-up, which ours includes."""
    with tempfile.TemporaryDirectory() as output_directory:
        chain = Path(output_directory) / "chain.npy"
        run = measure_command(
            with_single_core(
                [python, script, "--sampler", sampler, "--seconds", budget, "--out", chain]
            )
        )
        draws = np.load(chain)
    ess = compute_min_ess(draws[None])
    figures = {"ess": ess, "ess_per_second": ess / run["sampling_seconds"], "steps": run["steps"]}
    print(sampler, figures, flush=True)
    return figures | {"mean": draws.mean(axis=0), "sd": draws.std(axis=0)}


def compare_laplace_times(python, peer_directory):
    """Return the median Laplace times of the peer and of retrodict, from alternating runs."""
    pairs = [
        [
            measure_command(with_single_core([python, "-B", "-c", PEER_LAPLACE, peer_directory]))[
                "seconds"
            ],
            run_in_subprocess(__file__, "laplace", 0, one_core=True)["seconds"],
        ]
        for _ in range(9)
    ]
    return np.median(pairs, axis=0)


def main(budget):
    peer_directory, python = require_reference_data("peers/hippylib"), CACHE / "python"
    if not python.exists():
        subprocess.run([peer_directory / "setup.sh", CACHE], check=True)
    errors = measure_agreement()
    their_laplace, our_laplace = compare_laplace_times(python, peer_directory)
    runs = {
        name: run_in_subprocess(__file__, "ours", argument, one_core=True)
        for name, argument in [
            ("long", f"{ESS},steered"),
            ("default", "400,steered"),
            ("unsteered", "1000,plain"),
        ]
    }
    peers = {
        name: time_peer(python, peer_directory / "poisson.py", name, budget) for name in SAMPLERS
    }
    runs = {n: run | {k: np.array(run[k]) for k in ("mean", "sd")} for n, run in runs.items()}
    long_run, best = runs["long"], max(peers.values(), key=lambda run: run["ess_per_second"])
    gaps = {
        "mean": np.sqrt(np.mean(((long_run["mean"] - best["mean"]) / long_run["sd"]) ** 2)),
        "sd": np.sqrt(np.mean((best["sd"] / long_run["sd"] - 1) ** 2)),
    }
    for run in [*runs.values(), *peers.values()]:
        del run["mean"], run["sd"]
    print_figures(
        vs_hippylib=long_run["ess_per_second"] / best["ess_per_second"],
        vs_hippylib_default_run=runs["default"]["ess_per_second"] / best["ess_per_second"],
        laplace_vs_hippylib=their_laplace / our_laplace,
        laplace_seconds={"ours": our_laplace, "peer": their_laplace},
        errors=errors,
        gap_to_the_peer_in_sd=gaps,
        ours=runs,
        peer=peers,
    )


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print_figures(**{"ours": time_inversion, "laplace": time_laplace}[sys.argv[1]](sys.argv[2]))
    else:
        main(float(sys.argv[1]) if sys.argv[1:] else 200)
