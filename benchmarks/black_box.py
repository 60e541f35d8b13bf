"""Model runs to a trusted answer for black boxes, beside emcee and tinyDA, and our own overheads.

Usage: black_box.py [part ...], of combustor, data_sets, combustor_peers, eight_parameters,
pilot_points, pilot_peers, each_run, workers and tables. By default, all. A ratio needs both sides.

The first run installs the peers in a cache directory. Their counts and the references are stored
until their inputs change. Only runs are counted, so on the combustor the peers call a spline
of the model, rounded to the same five digits. They start from the prior, and also from a
least-squares fit whose runs count. Each ratio is against the best of all their settings. A count is
extrapolated where a chain ends short of 400 effective draws, as the stretch move's and plain
pCN's do. Those from very few draws give only the order of magnitude.
"""

import inspect
import sys
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import _flame
import numpy as np
from _common import (
    compute_min_ess,
    invert_unchecked,
    make_prior_grid,
    print_figures,
    solve_full_states,
    time_call,
    to_named_parameters,
)
from _overheads import measure_each_run, measure_tables, measure_workers
from _peer_runs import BENCHMARK_DIRECTORY, compute_moment_errors, get_or_compute, measure_peer_runs
from _simulators import Aquifer, SplineTable, round_to_five_digits, simulate_reactor

import retrodict as rd
from retrodict.models.base import Capability
from retrodict.results.estimates import to_json_value

KNOTS, DATA_SETS, REFERENCE_ESS = 25, 10, 4000
ENSEMBLES = {"StretchMove": (6, 12, 24), "DEMove": (6, 12, 24), "KDEMove": (24, 36, 48)}
COMBUSTOR_PEERS = [
    *(
        (start, "ensemble", 4000 if move == "KDEMove" else 8000, {"move": move, "walkers": count})
        for start in ("prior", "fit")
        for move, counts in ENSEMBLES.items()
        for count in counts
    ),
    *(("prior", "adaptive_metropolis", 8000, {"width": width}) for width in (0.1, 0.3)),
    *((start, "dream", 8000, {}) for start in ("prior", "fit")),
    ("fit", "adaptive_metropolis", 8000, {"width": 1.7}),
    ("fit", "random_walk", 8000, {"width": 1.7}),
    *(("fit", "independence", 3000, {"width": width}) for width in (1.0, 1.2, 1.5)),
]
PILOT_PEERS = [
    *(("fit", "weighted_pcn", 60_000, {"weight": weight}) for weight in (3, 10)),
    ("fit", "pcn", 100_000, {}),
    ("fit", "ensemble", 200_000, {"move": "DEMove", "walkers": 104, "width": 0.5}),
    ("fit", "ensemble", 200_000, {"move": "StretchMove", "walkers": 104, "width": 0.5}),
]


def stack_parameter_draws(result, problem):
    """Return the draws of `result`, with shape (chains, draws, scalars)."""
    return np.concatenate([np.atleast_3d(result.posterior[n].values) for n in problem.prior], -1)


def run_inversion(problem, reference, **options):
    elapsed, result = time_call(lambda: invert_unchecked(problem, **options))
    measurements = {"full_solves": result.summary["full_solves"], "trusted": result.trusted}
    if result.trusted:
        draws = stack_parameter_draws(result, problem)
        measurements |= {"ess": compute_min_ess(draws)} | compute_moment_errors(draws, reference)
    print(
        to_json_value(measurements),
        f"in {elapsed:.0f} s",
        *([] if result.trusted else [result]),
        flush=True,
    )
    return measurements


def summarise_outcomes(outcomes):
    runs = [outcome["full_solves"] for outcome in outcomes]
    trusted = [outcome for outcome in outcomes if outcome["trusted"]]
    worst = {
        k: max((outcome[k] for outcome in trusted), default=None)
        for k in ("mean_error", "sd_error")
    }
    return {
        "median": np.median(runs),
        "most": max(runs),
        "untrusted": len(runs) - len(trusted),
    } | worst


def compute_reference(problem):
    """Return the moments of a long run without approximation, cached on disk."""

    def sample_moments():
        draws = stack_parameter_draws(
            rd.invert(problem, seed=100, reduced=False, ess=REFERENCE_ESS), problem
        )
        return {"mean": draws.mean((0, 1)), "sd": draws.std((0, 1))}

    inputs = problem.data, repr(problem.prior), repr(problem.noise), REFERENCE_ESS
    return get_or_compute(sample_moments, BENCHMARK_DIRECTORY / "_simulators.py", *inputs)


@cache
def compute_combustor_grid():
    """Return the combustor's outputs on a grid over the prior's bounds, with the grid's axes."""
    problem = rd.examples.combustor_2d()
    x = make_prior_grid(problem, KNOTS)
    outputs = get_or_compute(
        lambda: (problem.model.form.outputs @ solve_full_states(problem, x)).T,
        x,
        Path(inspect.getfile(rd.examples.combustor_2d)),
    )
    axes = np.array([x[::KNOTS, 0], x[:KNOTS, 1]])
    return {"axes": axes, "outputs": np.reshape(outputs, (KNOTS, KNOTS, -1))}


def integrate_moments(problem):
    grid, x = compute_combustor_grid(), make_prior_grid(problem, 600)
    misfits = (
        SplineTable(*grid["axes"], grid["outputs"]).spline(x) - problem.data
    ) / problem.noise.sd
    edges = ((x == x[0]) | (x == x[-1])).sum(axis=1)
    weights = np.exp(-np.sum(misfits**2, axis=1) / 2) / 2.0**edges
    mean = np.average(x, axis=0, weights=weights)
    return {"mean": mean, "sd": np.average((x - mean) ** 2, axis=0, weights=weights) ** 0.5}


def measure_combustor():
    """Count the solves to invert the combustor as an external program, with default settings."""
    problem, grid = rd.examples.combustor_2d(), compute_combustor_grid()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        _flame.export_matrices(problem.model, directory / "matrices")
        (directory / "in.txt").write_text("{{lnA}} {{E}}\n")
        command = [
            sys.executable,
            _flame.__file__,
            str(directory / "matrices"),
            "in.txt",
            "out.txt",
        ]
        program = rd.Executable(
            command, templates={"in.txt": "in.txt"}, output="out.txt", folder=directory
        )
        corners = make_prior_grid(problem, 2)
        inside = np.random.default_rng(0).uniform(corners[0], corners[-1], (6, 2))
        spline, spline_error = SplineTable(*grid["axes"], grid["outputs"]).spline, 0
        for x in [*corners, *inside]:
            expected = problem.model(**to_named_parameters(x))
            np.testing.assert_allclose(program(**to_named_parameters(x)), expected, rtol=5.1e-5)
            spline_error = max(
                spline_error, np.max(np.abs(spline(x) - expected) / problem.noise.sd)
            )
        measurements = run_inversion(
            replace(problem, model=program), integrate_moments(problem), seed=0
        )
    measurements["spline_error_in_noise_sd"] = spline_error
    return {"full_solves": measurements["full_solves"], "combustor": measurements}


def measure_data_sets():
    """Count the solves on `DATA_SETS` data sets, calling the program's function in process."""
    with tempfile.TemporaryDirectory() as directory:
        _flame.export_matrices(rd.examples.combustor_2d().model, Path(directory) / "matrices")
        matrices = _flame.load_matrices(Path(directory) / "matrices")
    model = rd.BlackBox(
        lambda lnA, E: round_to_five_digits(_flame.compute_outputs(matrices, lnA, E))
    )
    model.capabilities |= {Capability.TEXT_OUTPUTS}  # as an executable has, to measure its rounding
    problems = [replace(rd.examples.combustor_2d(seed), model=model) for seed in range(DATA_SETS)]
    outcomes = [
        run_inversion(p, integrate_moments(p), seed=n, method="emulator")
        for n, p in enumerate(problems)
    ]
    return {"full_solves_of_10_data_sets": summarise_outcomes(outcomes)}


def measure_combustor_peers():
    problem, grid = rd.examples.combustor_2d(), compute_combustor_grid()
    prior = {"origin": grid["axes"][:, 0], "factor": np.diag(np.ptp(grid["axes"], axis=1))}
    peer_inputs = grid | prior | {"data": problem.data, "sd": problem.noise.sd}
    return {
        "combustor_peers": measure_peer_runs(
            peer_inputs, integrate_moments(problem), COMBUSTOR_PEERS, seeds=5
        )
    }


def build_synthetic_problem(function, prior, truth, sd):
    clean = function(**truth)
    data = clean + sd * np.random.default_rng(0).standard_normal(clean.size)
    return rd.Problem(rd.BlackBox(function), prior, data, rd.GaussianNoise(sd=sd))


def measure_eight_parameters():
    """Count the solves to infer four rates and their activation energies."""
    prior = {"k": rd.LogNormal([0.3] * 4, 1), "energy": rd.Normal([60] * 4, 20)}
    truth = {"k": np.array([0.7, 0.2, 0.35, 0.1]), "energy": np.array([50.0, 70, 65, 85])}
    problem = build_synthetic_problem(simulate_reactor, prior, truth, sd=0.01)
    reference = compute_reference(problem)
    measurements = summarise_outcomes(
        [run_inversion(problem, reference, seed=n, method="emulator") for n in range(3)]
    )
    return {"full_solves_8d": measurements["median"], "reactor": measurements}


def build_pilot_problem():
    """Return the pilot-point problem, its adjoint-based reference and its prior covariance."""
    aquifer = Aquifer()
    truth = np.linalg.cholesky(aquifer.covariance) @ np.random.default_rng(1).standard_normal(50)
    prior = {"logk": rd.MultivariateNormal(0, aquifer.covariance)}
    problem = build_synthetic_problem(aquifer, prior, {"logk": truth}, sd=0.15)
    reference = compute_reference(
        replace(problem, model=rd.BlackBox(aquifer, adjoint=aquifer.adjoint))
    )
    return problem, reference, aquifer.covariance


def measure_pilot_points():
    problem, reference, _ = build_pilot_problem()
    outcomes = [run_inversion(problem, reference, seed=n, method="emulator") for n in range(3)]
    return {"pilot_points": summarise_outcomes(outcomes)}


def measure_pilot_peers():
    problem, reference, covariance = build_pilot_problem()
    prior = {"origin": np.zeros(50), "factor": np.linalg.cholesky(covariance)}
    peer_inputs = prior | {"data": problem.data, "sd": problem.noise.sd}
    return {"pilot_peers": measure_peer_runs(peer_inputs, reference, PILOT_PEERS, seeds=1)}


def compute_ratios(figures):
    """Return the peers' solve counts divided by ours, for trusted results only."""
    measurements = {}
    if {"combustor", "combustor_peers"} <= figures.keys() and figures["combustor"]["trusted"]:
        for start in ("prior", "fit"):
            best = min(figures["combustor_peers"][start].values())
            measurements[f"vs_best_peer_from_{start}"] = best / figures["full_solves"]
        measurements = {"vs_best_peer": min(measurements.values())} | measurements
    if {"pilot_points", "pilot_peers"} <= figures.keys():
        pilot_figures, best = figures["pilot_points"], min(figures["pilot_peers"]["fit"].values())
        measurements["vs_best_peer_pilot_points"] = (
            None if pilot_figures["untrusted"] else best / pilot_figures["median"]
        )
    return measurements


# A child's peak of memory starts from its parent's, so the tables come first.
PARTS = (
    measure_tables,
    measure_each_run,
    measure_workers,
    measure_combustor,
    measure_data_sets,
    measure_combustor_peers,
    measure_eight_parameters,
    measure_pilot_points,
    measure_pilot_peers,
)

if __name__ == "__main__":
    parts = {part.__name__.removeprefix("measure_"): part for part in PARTS}
    if unknown := set(sys.argv[1:]) - parts.keys():
        raise SystemExit(f"No part is called {min(unknown)}. There are {', '.join(parts)}.")
    figures = {}
    for name in [name for name in parts if name in (sys.argv[1:] or parts)]:
        elapsed, measurements = time_call(parts[name])
        print(f"{name} took {elapsed:.0f} s", flush=True)
        figures |= measurements
    print_figures(**compute_ratios(figures), **figures)
