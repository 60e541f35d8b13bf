"""One solve of the paper's reduced model (n = 40, m = 50), against pyMOR's Newton solver.

Both sides get the same arrays and tolerance, and the same nearest anchor. pyMOR starts from that
anchor's linear prediction, which is made outside its timing; our timing includes the search.
The headline is the cost of a solve in a batch, as the default sampler and SMC make them. A chain
that must wait for each solve pays the `one_at_a_time` figure.
"""

from dataclasses import replace

import jax
import numpy as np
from _common import build_paper_model, print_figures, stack_draws, time_call, to_named_parameters
from _pymor import build_from_reduced_model
from threadpoolctl import threadpool_limits

import retrodict as rd
from retrodict.numerics.backend import use_double_precision

BATCH_SIZE, PEER_SOLVE_COUNT, REPEATS = 20_000, 1000, 9


def compare_solvers(model, x):
    projection, peer = model.solver.projection, build_from_reduced_model(model)
    peer_points = x[:PEER_SOLVE_COUNT]
    nearest = (
        (((peer_points[:, None] - projection.anchor_x) / projection.scale) ** 2)
        .sum(axis=-1)
        .argmin(axis=1)
    )
    guesses = projection.anchor_a[nearest] + np.einsum(
        "nad,nd->na", projection.anchor_da[nearest], peer_points - projection.anchor_x[nearest]
    )
    compiled = model.compile_model(model.layout)
    chain = jax.jit(lambda arrays, x: jax.lax.map(lambda row: compiled.function(arrays, row), x))
    runs = {
        "pymor": lambda: np.array([peer(*pair) for pair in zip(peer_points, guesses, strict=True)]),
        "batch": lambda: model.many(**to_named_parameters(x)),
        "one_at_a_time": lambda: np.asarray(chain(compiled.arrays, x)),
    }
    exact = replace(model, solver=replace(model.solver, tolerance=1e-14)).many(
        **to_named_parameters(peer_points)
    )
    times, figures = {name: [] for name in runs}, {}
    for _ in range(REPEATS):  # interleaved, so that changes in machine load affect all runs
        for name, run in runs.items():
            elapsed, y = time_call(run)
            times[name].append(1e6 * elapsed / len(y))
            figures[f"{name}_error"] = (
                np.abs(y[:PEER_SOLVE_COUNT] - exact).max() / np.abs(exact).max()
            )
            assert np.isfinite(y).all(), f"{name} has a failed solve"
    return {f"{name}_us": np.median(values) for name, values in times.items()} | figures


def main():
    problem, rng = rd.examples.combustor_2d(), np.random.default_rng(0)
    model = build_paper_model(problem)
    draws = np.unique(
        stack_draws(rd.invert(problem, seed=0, ess=BATCH_SIZE, reduced=model)).reshape(-1, 2),
        axis=0,
    )
    point_sets = {
        "posterior": rng.permutation(draws)[:BATCH_SIZE],
        "box": problem.joint.transform_latent(rng.standard_normal((BATCH_SIZE, 2))),
    }
    figures = {}
    with use_double_precision(), threadpool_limits(1):
        for region, x in point_sets.items():
            timings = figures[region] = compare_solvers(model, x)
            figures[f"vs_pymor_{region}"] = timings["pymor_us"] / timings["batch_us"]
            figures[f"vs_pymor_{region}_one_at_a_time"] = (
                timings["pymor_us"] / timings["one_at_a_time_us"]
            )
    print_figures(**figures)


if __name__ == "__main__":
    main()
