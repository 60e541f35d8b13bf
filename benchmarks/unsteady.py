"""Models in time: a reduced trajectory against pyMOR, an inversion against the full model, the
aquifer, and the cost of more steps.

Usage: unsteady.py [part ...], of trajectory, inversion, aquifer and steps. By default, all.

pyMOR gets the same arrays and number of steps, and its Newton solver is tuned as in `_pymor.py`. It
steps by implicit Euler, its only implicit scheme for non-linear equations. Ours is the cost of a
trajectory in a batch, as the default sampler makes them; `vs_pymor_alone` is for one at a time.

The full model would take hours. Its solves are therefore counted by running the exact route, with
its search, on an accurate reduced model, and multiplied by the measured time of a full solve. That
sampler needs about three solves for each effective draw, and no other needs fewer.
"""

import sys
import tracemalloc

import numpy as np
from _common import print_figures, run_demo, run_in_subprocess, time_call, to_named_parameters
from _pymor import Combustor, PeerModel
from pymor.algorithms.timestepping import ImplicitEulerTimeStepper
from pymor.operators.numpy import NumpyMatrixOperator
from pymor.parameters.base import Mu
from threadpoolctl import threadpool_limits

import retrodict as rd
from retrodict.models.blackbox import BatchedModel
from retrodict.numerics.backend import use_double_precision
from retrodict.reduction.unsteady.online import TOLERANCE

ESS, BATCH_SIZE, PEER_SOLVE_COUNT, REPEATS = 4000, 640, 8, 5


def draw_near_truth(count):
    along, across = np.random.default_rng(0).standard_normal((2, count))
    return np.column_stack([6.7 + 0.02 * along, 0.0685 + 0.0022 * along + 1e-4 * across])


def build_peer_solver(model):
    projection, output_map = model.solver.projection, model.output_map
    (term,) = projection.terms
    operator = Combustor(projection.linear, term.test[:, 0], term.state[0], term.offset[0])
    steady = PeerModel(
        operator, projection.source[1], 0, output_map.matrix, TOLERANCE * projection.times[1]
    )
    stepper = ImplicitEulerTimeStepper(len(projection.times) - 1, solver=steady.solvers[0])
    start, mass = (
        operator.source.from_numpy(projection.initial[:, None]),
        NumpyMatrixOperator(projection.capacity),
    )

    def solve_outputs(x):
        path = stepper.solve(0, projection.times[-1], start, operator, steady.rhs, mass, Mu(x=x))
        return output_map.compute_linear_outputs(path.to_numpy().T)

    return lambda x: np.array([solve_outputs(row) for row in x])


def measure_trajectory():
    problem, x = rd.examples.combustor_unsteady(), draw_near_truth(BATCH_SIZE)
    model = rd.reduce(problem, seed=0)
    solve_with_peer = build_peer_solver(model)
    runs = {"pymor": lambda: solve_with_peer(x[:PEER_SOLVE_COUNT])}
    runs["batch"] = lambda: model.many(**to_named_parameters(x))
    runs["alone"] = lambda: np.array(
        [model(**to_named_parameters(row)).ravel() for row in x[: 4 * PEER_SOLVE_COUNT]]
    )
    full, times, figures = (
        problem.model(**to_named_parameters(x[0])).ravel(),
        {name: [] for name in runs},
        {},
    )
    with threadpool_limits(1):
        for _ in range(REPEATS):  # interleaved, so that changes in machine load affect all runs
            for name, run in runs.items():
                elapsed, y = time_call(run)
                times[name].append(1e3 * elapsed / len(y))
                figures[f"{name}_error"] = np.abs(y[0] - full).max() / np.abs(full).max()
    ms = {name: np.median(values) for name, values in times.items()}
    ratios = {"vs_pymor": ms["pymor"] / ms["batch"], "vs_pymor_alone": ms["pymor"] / ms["alone"]}
    return ratios | {"trajectory": {"ms": ms} | model.sizes | figures}


def time_inversion():
    problem = rd.examples.combustor_unsteady()
    elapsed, result = time_call(lambda: rd.invert(problem, seed=0, ess=ESS))
    solves = [
        time_call(lambda x=x: problem.model(**to_named_parameters(x)))[0]
        for x in draw_near_truth(9)
    ]
    counts = count_solves(problem, result.reduced_model)
    return {
        "seconds": elapsed,
        "full_solves": result.summary["full_solves"],
        "model_error": result.summary["model_error"],
        "solve_seconds": np.median(solves),
        "exact_solves": counts,
    }


def count_solves(problem, model):
    class ReducedBatchModel(BatchedModel):
        def evaluate_rows(self, x):
            return model.many(**to_named_parameters(x))

    reduced_problem = rd.Problem(
        ReducedBatchModel(model), problem.prior, problem.data, problem.noise
    )
    return rd.invert(reduced_problem, seed=0, ess=ESS, reduced=False).summary["full_solves"]


def measure_inversion():
    figures = run_in_subprocess(__file__, "ours", one_core=True)
    exact = figures["exact_solves"] * figures["solve_seconds"]
    return {"vs_full": exact / figures["seconds"], "inversion": figures | {"exact_seconds": exact}}


def measure_aquifer():
    elapsed, gb, summary = run_demo("aquifer")
    return {"aquifer": {"seconds": elapsed, "gb": gb, "full_solves": summary["full_solves"]}}


def measure_gradient(problem):
    """Return the seconds and the peak allocation in MB of one gradient of `problem`."""
    x = problem.joint.transform_latent(np.zeros(problem.joint.dim))
    equations = problem.model.get_equations(problem.joint.layout)

    def compute_gradient():
        with use_double_precision():
            return equations.linearise_model(x).apply_adjoint(np.ones(problem.data.size))

    compute_gradient()
    elapsed = min(time_call(compute_gradient)[0] for _ in range(2))
    tracemalloc.start()
    compute_gradient()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return np.array([elapsed, peak / 1e6])


def measure_steps():
    figures = {}
    for name, count in [("combustor_unsteady", 100), ("aquifer", 48), ("aquifer", 480)]:
        base_cost, scaled_cost = (
            measure_gradient(getattr(rd.examples, name)(steps=n)) for n in (count, 10 * count)
        )
        figures[f"{name}_{count}"] = {
            "seconds_and_mb": base_cost,
            "times_as_much": scaled_cost / base_cost,
        }
    growth = np.max([entry["times_as_much"] for entry in figures.values()], axis=0)
    return {"time_growth": growth[0], "memory_growth": growth[1], "steps": figures}


PARTS = {
    part.__name__.removeprefix("measure_"): part
    for part in (measure_trajectory, measure_inversion, measure_aquifer, measure_steps)
}

if __name__ == "__main__":
    if sys.argv[1:] == ["ours"]:
        print_figures(**time_inversion())
    else:
        print_figures(**{k: v for name in sys.argv[1:] or PARTS for k, v in PARTS[name]().items()})
