"""The conditioned diffusion: model evaluations for each effective draw, on five data sets.

An evaluation is a solve, with or without its gradient, and the search and warm-up count. ESS is the
least of bulk and tail over the 1,000 values of the forcing. A sampler runs until it is trusted at
`ESS`, or to its budget; where the ESS is under 100, its figure is rough.

The data are harder than the example's own: only their first observation need be inside a well.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import numpy as np
from _common import invert_unchecked, print_figures

import retrodict as rd
from retrodict.examples.common import add_noise

SEEDS, ESS = range(5), 600
BUDGETS = {"pcn": 700_000, "auto": 400_000} | dict.fromkeys(
    ["hessian-langevin", "li-prior", "li-langevin", "mgli-prior", "mgli-langevin"], 80_000
)
NOISES, NOISE_SEED = (0.2, 0.1, 0.05), 2


def measure_cost(method, seed, noise_sd=0.1, starts_at_origin=False):
    problem = rd.examples.conditioned_diffusion(seed, noise_sd=noise_sd)
    paths = (problem.model(w=w) for w in problem.prior["w"].sample(32, seed))
    data = add_noise(next(path for path in paths if abs(path[0]) > 0.5), noise_sd, seed)
    if starts_at_origin:  # the first observation finds the particle still at its unstable start
        data[0] = 0
    problem = replace(problem, data=data)
    summary = invert_unchecked(
        problem, seed=0, method=method, ess=ESS, max_solves=BUDGETS[method]
    ).summary
    estimate, solves, ess = (
        summary["parameters"]["w"],
        summary["full_solves"],
        max(summary["min_ess"], 1),
    )
    figures = {
        "ess": summary["min_ess"],
        "evaluations": solves / ess,
        "with_adjoints": (solves + summary["linear_solves"]) / ess,
        "median_parameter": solves
        / max(np.median(np.minimum(estimate["ess_bulk"], estimate["ess_tail"])), 1),
    }
    print(method, seed, noise_sd, {key: round(value) for key, value in figures.items()}, flush=True)
    return figures


def main():
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # nothing here is timed, so the cores are filled
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        runs = {
            method: [pool.submit(measure_cost, method, seed) for seed in SEEDS]
            for method in BUDGETS
        }
        noise_runs = {
            method: [
                runs[method][NOISE_SEED]
                if sd == 0.1
                else pool.submit(measure_cost, method, NOISE_SEED, sd)
                for sd in NOISES
            ]
            for method in ("pcn", "auto")
        }
        origin_runs = {
            method: pool.submit(measure_cost, method, NOISE_SEED, 0.1, True)
            for method in ("pcn", "auto")
        }

    def collect_column(jobs, key="evaluations"):
        return np.array([job.result()[key] for job in jobs])

    def compute_ratios(key):
        return collect_column(runs["pcn"], key) / collect_column(runs["auto"], key)

    print_figures(
        vs_pcn=np.median(compute_ratios("evaluations")),
        vs_pcn_by_data_set=compute_ratios("evaluations"),
        vs_pcn_with_adjoints=np.median(compute_ratios("with_adjoints")),
        vs_pcn_median_parameter=np.median(compute_ratios("median_parameter")),
        ess_per_1000_evaluations={
            method: np.median(1000 / collect_column(jobs)) for method, jobs in runs.items()
        },
        evaluations_per_ess={method: collect_column(jobs) for method, jobs in runs.items()},
        lingering={method: job.result() for method, job in origin_runs.items()},
        as_the_noise_shrinks={"noise": NOISES}
        | {m: collect_column(jobs) for m, jobs in noise_runs.items()},
    )


if __name__ == "__main__":
    main()
