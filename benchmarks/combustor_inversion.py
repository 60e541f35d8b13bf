"""From the combustor's data to 10,000 effective draws, against pyMOR with emcee.

Each side runs in a fresh process. Its clock starts once the libraries are imported and the data
exist, and covers snapshots, reduction, compilation and sampling; ours covers the check too.
The peer runs with each of emcee's three main moves. `vs_pymor_emcee` is against the fastest,
and `vs_pymor_emcee_default` against the one that emcee uses unless told otherwise.
"""

import sys
import time
from importlib import import_module

import numpy as np
from _common import (
    make_prior_grid,
    print_figures,
    run_demo,
    run_in_subprocess,
    solve_full_states,
    time_call,
)

import retrodict as rd
from retrodict.sampling.diagnostics import compute_diagnostics

ESS, WALKERS, BURN_IN = 10_000, 32, 100
MOVES = ["StretchMove", "DEMove", "KDEMove"]  # the first is emcee's default


def time_inversion(seed):
    problem, invert = rd.examples.combustor_2d(), rd.invert
    import_module("arviz_stats.base")  # imports are left out on both sides
    elapsed, result = time_call(lambda: invert(problem, seed=int(seed), ess=ESS))
    estimate = result.summary["parameters"]["lnA"]
    return {"seconds": elapsed, "lnA_mean": estimate["mean"], "lnA_sd": estimate["sd"]}


def time_peer(move):
    import emcee
    from _pymor import build_guess_function, build_peer_model
    from threadpoolctl import threadpool_limits

    problem, start_time = rd.examples.combustor_2d(), time.perf_counter()
    x = make_prior_grid(problem, 14)
    states = solve_full_states(problem, x)
    model, coefficients = build_peer_model(problem.model, x, states)
    guess, set_up = build_guess_function(x, coefficients), time.perf_counter() - start_time

    def compute_log_density(point):
        if (point < x[0]).any() or (point > x[-1]).any():
            return -np.inf
        misfit = np.sum(((model(point, guess(point)) - problem.data) / problem.noise.sd) ** 2) / 2
        return -np.inf if np.isnan(misfit) else -misfit

    best = np.sum(
        (problem.model.form.outputs @ states - problem.data[:, None]) ** 2, axis=0
    ).argmin()
    centre = x[best] + 0.02 * (x.mean(axis=0) - x[best])
    rng = np.random.default_rng(0)
    np.random.seed(0)  # noqa: NPY002  (the KDE move draws from the global generator)
    sampler = emcee.EnsembleSampler(
        WALKERS, 2, compute_log_density, moves=getattr(emcee.moves, move)()
    )
    with threadpool_limits(1):
        sampler.run_mcmc(centre + 1e-3 * np.ptp(x, axis=0) * rng.normal(size=(WALKERS, 2)), BURN_IN)
        sampler.reset()
        steps, ess, diagnosing = 500, 0, 0.0
        while ess < ESS:
            sampler.run_mcmc(None, steps)
            elapsed, diagnostics = time_call(
                lambda: compute_diagnostics(sampler.get_chain().swapaxes(0, 1))
            )
            ess, diagnosing = diagnostics.min_ess, diagnosing + elapsed
            steps = int(sampler.iteration * np.clip(ESS / ess - 1, 0.02, 1))
    lnA = sampler.get_chain()[..., 0]
    total = time.perf_counter() - start_time - diagnosing
    return {
        "seconds": total,
        "set_up": set_up,
        "steps": lnA.size,
        "lnA_mean": lnA.mean(),
        "lnA_sd": lnA.std(),
    }


def main():
    demo_seconds, demo_gb, summary = run_demo("combustor-2d")
    runs = [run_in_subprocess(__file__, "ours", seed) for seed in range(5)]
    peers = {move: run_in_subprocess(__file__, "peer", move) for move in MOVES}
    solves = [
        rd.invert(rd.examples.combustor_2d(seed), seed=seed).summary["full_solves"]
        for seed in range(20)
    ]
    median_seconds = np.median([run["seconds"] for run in runs])
    print_figures(
        vs_pymor_emcee=min(run["seconds"] for run in peers.values()) / median_seconds,
        vs_pymor_emcee_default=peers[MOVES[0]]["seconds"] / median_seconds,
        full_solves=summary["full_solves"],
        full_solves_of_20_data_sets={"median": np.median(solves), "most": max(solves)},
        model_error=summary["model_error"],
        demo_seconds=demo_seconds,
        demo_gb=demo_gb,
        ours=runs[0] | {"seconds": median_seconds},
        peer=peers,
    )


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print_figures(**{"ours": time_inversion, "peer": time_peer}[sys.argv[1]](sys.argv[2]))
    else:
        main()
