"""How many model runs emcee and tinyDA need for 400 effective draws of every parameter."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from _common import compute_min_ess

ESS, BENCHMARK_DIRECTORY = 400, Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "retrodict" / "tinyda"
# tinyDA imports Ray without requiring it, and its ArviZ cannot import a newer Matplotlib.
PACKAGES = ["tinyda==0.9.21", "ray", "matplotlib<3.10", "emcee==3.1.6"]
BURN_INS = (0, 0.1, 0.25, 0.5)  # fractions of a chain
# The estimated ESS of many short walkers can be high before they have found the posterior. So
# their moments must also be within four Monte Carlo errors of a mean from 400 draws.
MIN_STEPS, TOLERANCE = 16, 0.2


def prepare_environment():
    """Return the Python of the peers' environment, built on first use for tinyDA's older NumPy."""
    python, ready = CACHE / "venv" / "bin" / "python", CACHE / "venv" / "ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", ready.parent], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PACKAGES], check=True)
        ready.touch()
    return python


def get_or_compute(compute, *inputs):
    """Return `compute()` as JSON data, cached by `inputs`. A path is hashed by its contents."""
    parts = [part.read_text() if isinstance(part, Path) else part for part in inputs]
    key = hashlib.sha256(json.dumps(parts, default=np.ndarray.tolist).encode()).hexdigest()
    if not (path := CACHE / f"{key[:16]}.json").exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute(), default=np.ndarray.tolist))
    return json.loads(path.read_text())


def compute_moment_errors(draws, reference):
    """Return the largest errors of the means, in posterior sd, and of the sds, relatively."""
    mean, sd = draws.mean((0, 1), dtype=float), draws.std((0, 1), dtype=float)
    return {
        "mean_error": np.abs((mean - reference["mean"]) / reference["sd"]).max(),
        "sd_error": np.abs(sd / reference["sd"] - 1).max(),
    }


def count_required_runs(draws, runs, reference):
    """Return the model runs needed, with the best burn-in and the earliest sufficient stop.

    If they never do, the runs after the burn-in are scaled up to the draws that are missing.
    """

    def discard_burn_in(length):
        cuts = [int(fraction * length) for fraction in BURN_INS]
        thin = max(1, draws.shape[0] * length // 20_000)
        return {cut: draws[:, cut:length:thin] for cut in cuts if length - cut >= MIN_STEPS}

    def is_sufficient(retained_draws):
        return (
            max(compute_moment_errors(retained_draws, reference).values()) < TOLERANCE
            and compute_min_ess(retained_draws) >= ESS
        )

    sizes = {
        cut: max(1, np.nan_to_num(compute_min_ess(retained_draws)))
        for cut, retained_draws in discard_burn_in(len(runs)).items()
    }
    length = max(MIN_STEPS, int(len(runs) * ESS / max(sizes.values()) / 3))
    while length <= len(runs):
        if any(map(is_sufficient, discard_burn_in(length).values())):
            return {"runs": float(runs[length - 1]), "ess": ESS}
        length = int(1.04 * length) + 1
    required_runs = [
        runs[cut] + (runs[-1] - runs[cut]) * max(1, ESS / n) for cut, n in sizes.items()
    ]
    return {"runs": float(min(required_runs)), "ess": float(max(sizes.values()))}


def _run_jobs(problem, reference, jobs):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        np.savez(directory / "problem.npz", **problem)
        (directory / "jobs.json").write_text(json.dumps(jobs))
        subprocess.run(
            [prepare_environment(), "-B", BENCHMARK_DIRECTORY / "_chains.py", directory], check=True
        )
        return [
            count_required_runs(**np.load(directory / f"{n}.npz"), reference=reference)
            for n in range(len(jobs))
        ]


def measure_peer_runs(problem, reference, settings, seeds):
    """Return {start: {sampler: median runs}} for `settings` of (start, sampler, budget, options).

    The figures that are extrapolated are listed apart, with the effective draws that they reached.
    """
    sources = [
        BENCHMARK_DIRECTORY / name for name in ("_chains.py", "_simulators.py", "_peer_runs.py")
    ]
    figures = {"prior": {}, "fit": {}, "extrapolated_from_ess": {}}
    for start, sampler, budget, options in settings:
        job = {"start": start, "sampler": sampler, "budget": budget, "options": options}
        jobs = [job | {"seed": seed} for seed in range(seeds)]
        job_results = get_or_compute(
            partial(_run_jobs, problem, reference, jobs), problem, jobs, *sources
        )
        label = " ".join([sampler, *map(str, options.values())])
        figures[start][label] = np.median([job_result["runs"] for job_result in job_results])
        if (ess := np.median([job_result["ess"] for job_result in job_results])) < ESS:
            figures["extrapolated_from_ess"][f"{start}: {label}"] = ess
        print(start, label, [round(job_result["runs"]) for job_result in job_results], flush=True)
    return figures
