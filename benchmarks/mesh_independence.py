"""The elliptic problem with a Matérn prior on three meshes, and the time of its demo.

The default's figure is all its solves over its minimum ESS. The three plain kernels mix too slowly
for that on a fine mesh. Theirs is the autocorrelation time that their mean squared jump implies
in the median parameter, after tuning and from the default's draws. That is a lower bound.
"""

import sys
from dataclasses import replace

import numpy as np
from _common import print_figures, run_demo, run_in_subprocess

import retrodict as rd
from retrodict.inference.settings import Settings, open_context
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.sampling.adapt import average_step_sizes
from retrodict.sampling.kernels.operator_weighted import OperatorWeightedKernel
from retrodict.sampling.runners.staged import KernelChains
from retrodict.sampling.warm_up import run_window

CELLS = {1200: (59, 19), 4800: (119, 39), 48_000: (399, 119)}
BASELINE_KERNELS = ("random-walk", "mala", "pcn")
TUNING_STEPS, MEASURED_STEPS = 80, 80  # moves of each of four chains


def estimate_kernel_cost(problem, name, z, variance):
    with open_context(problem, Settings(seed=0)) as run:
        kernel = OperatorWeightedKernel(name)
        tuning = kernel.initialise_tuning(LowRankGaussian.from_prior(run.prior.dim))
        tuning = replace(tuning, step_sizes=np.array([2e-3]))
        chains = KernelChains(kernel, run.full, tuning, run.full.evaluator)
        update_counts = range(0, 2 * TUNING_STEPS, 2)
        window = run_window(chains, chains.initialise_state(z), update_counts, run.streams.sampling)
        state, chains.tuning = window.state, average_step_sizes(window)
        x = run.prior.transform_latent(
            chains.run_steps(state, MEASURED_STEPS, run.streams.sampling)[1].z
        )
    return np.median(4 * variance / np.mean(np.diff(x, axis=1) ** 2, axis=(0, 1)) - 1)


def measure_mesh(size):
    data = rd.examples.elliptic(cells=CELLS[4800], prior="matern").data
    problem = rd.examples.elliptic(cells=CELLS[size], prior="matern", data=data)
    result = rd.invert(problem, seed=0)
    summary = result.summary
    z = problem.joint.invert_transform(result.posterior["log_k"].values[:, -1])
    estimate = summary["parameters"]["log_k"]
    variance = np.array(estimate["sd"]) ** 2
    print_figures(
        default=summary["full_solves"] / summary["min_ess"],
        default_in_the_median_parameter=summary["full_solves"]
        / np.median(np.minimum(estimate["ess_bulk"], estimate["ess_tail"])),
        **{name: estimate_kernel_cost(problem, name, z, variance) for name in BASELINE_KERNELS},
        seconds=summary["seconds"],
        min_ess=summary["min_ess"],
    )


def main():
    runs = {size: run_in_subprocess(__file__, size) for size in CELLS}
    demo_seconds, demo_gb, _ = run_demo("elliptic")
    print_figures(
        growth=max(runs[size]["default"] for size in (4800, 48_000)) / runs[1200]["default"],
        growth_of_plain_kernels={
            name: runs[48_000][name] / runs[1200][name] for name in BASELINE_KERNELS
        },
        gb=max(run["gb"] for run in runs.values()),
        demo_seconds=demo_seconds,
        demo_gb=demo_gb,
        solves_per_effective_draw=runs,
    )


if __name__ == "__main__":
    measure_mesh(int(sys.argv[1])) if sys.argv[1:] else main()
