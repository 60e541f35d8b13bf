"""Three-dimensional ice flow: its accuracy on ISMIP-HOM, and the cost of large Stokes solves.

python benchmarks/ice_sheet_accuracy.py [accuracy] [iterations] [cold]
"""

import sys
import time

import numpy as np
from _common import print_figures, require_reference_data, run_in_subprocess

import retrodict as rd
from retrodict.examples import ice_flow
from retrodict.numerics.backend import use_double_precision

LENGTHS_KM = {"A": (5, 10, 20, 40, 80, 160), "C": (5, 10, 20, 40)}
MODELS = {
    "stokes": (ice_flow.build_stokes_model, "stokes_oga1"),
    "first_order": (ice_flow.build_first_order_model, "first_order_rhi2"),
}
# Each mesh is (cells along a side, layers).
COARSE_MESH, FINE_MESH, COLD_MESH = (8, 3), (12, 4), (35, 8)
ITERATION_MESHES = ((10, 4), (20, 6), (30, 8), (42, 11))  # 11,300 to 508,032 unknowns
ITERATION_TOLERANCE = 1e-9
STATE_TOLERANCE = 1e-3  # of the state at which the Jacobian is taken
FRICTION_CELLS = 60  # the grid of oga1


def build_experiment(build_model, experiment, length, mesh_size, positions, **options):
    """Return a model of the velocity at x = `positions` × L and y = L/4, and its parameters."""
    mesh = ice_flow.build_ismip_mesh(experiment, length, *mesh_size)
    stakes = length * np.column_stack([positions, np.full(len(positions), 0.25)])
    if experiment == "A":
        return build_model(mesh, stakes, **options), {}
    plan = ice_flow.build_ismip_mesh(experiment, length, FRICTION_CELLS, 1).plan
    parameters = {"log_beta": ice_flow.compute_ismip_log_beta(plan.p, length)}
    return build_model(mesh, stakes, friction_mesh=plan, **options), parameters


def read_profiles(experiment, length_km):
    """Return the published profiles of one case, as a structured array."""
    path = require_reference_data("data/ismip_hom") / f"experiment_{experiment}_profiles.csv"
    table = np.genfromtxt(path, delimiter=",", names=True)
    return table[table["L_km"] == length_km]


def compute_relative_error(profile, reference):
    """Return the largest difference of `profile` from `reference`, relative to its peak."""
    return np.abs(profile - reference).max() / reference.max()


def measure_accuracy():
    """Return the error of each profile on the fine mesh, and its change from the coarse one."""
    errors, mesh_changes = {name: {} for name in MODELS}, []
    cases = [(experiment, km) for experiment, lengths in LENGTHS_KM.items() for km in lengths]
    for experiment, length_km in cases:
        table = read_profiles(experiment, length_km)
        for name, (build_model, reference) in MODELS.items():
            profiles = []
            for mesh_size in (COARSE_MESH, FINE_MESH):
                model, parameters = build_experiment(
                    build_model, experiment, 1e3 * length_km, mesh_size, table["x_over_L"]
                )
                profiles.append(model(**parameters)[::2])
            error = compute_relative_error(profiles[1], table[reference])
            errors[name][f"{experiment}{length_km}"] = error
            mesh_changes.append(compute_relative_error(*profiles))
            print(name, experiment, length_km, f"{error:.2%} {mesh_changes[-1]:.2%}", flush=True)
    return {
        "worst_profile_error": max(errors["stokes"].values()),
        "worst_first_order_error": max(errors["first_order"].values()),
        "worst_mesh_change": max(mesh_changes),
        "profile_errors": errors,
    }


def solve_cold():
    """Return the size, CPU time and error of a Stokes solve of experiment C at 20 km, from zero."""
    table = read_profiles("C", 20)
    model, parameters = build_experiment(
        ice_flow.build_stokes_model, "C", 20e3, COLD_MESH, table["x_over_L"]
    )
    error = compute_relative_error(model(**parameters)[::2], table["stokes_oga1"])
    return {"unknowns": model.size, "cpu_seconds": time.process_time(), "profile_error": error}


def measure_cold_solve():
    """Return the figures of `solve_cold` in a fresh process on one core, with its peak memory."""
    require_reference_data("data/ismip_hom")
    return {"cold_solve": run_in_subprocess(__file__, "solve_cold", one_core=True)}


def count_iterations(cells, layers):
    """Return the Krylov iterations for the Jacobian at the solution of experiment C at 20 km."""
    mesh_size = int(cells), int(layers)
    model, parameters = build_experiment(
        ice_flow.build_stokes_model,
        "C",
        20e3,
        mesh_size,
        [0.5],
        solver=rd.Krylov(tolerance=STATE_TOLERANCE),
    )
    equations, x = model._bind_parameters(parameters)
    with use_double_precision():
        u = equations.solve(x)
        system = equations.build_system(u, x)[1]
        load = equations.compute_residual(0 * u, x)
        if not np.isfinite(system.build_factorisation(ITERATION_TOLERANCE).solve(load)).all():
            raise SystemExit(f"The linear solve with {model.size:,} unknowns did not converge.")
    return {"unknowns": model.size, "iterations": system.iteration_count}


def measure_iterations():
    """Return `count_iterations` on each mesh, and the largest count over that on the first."""
    runs = [run_in_subprocess(__file__, "count_iterations", *size) for size in ITERATION_MESHES]
    counts = [run["iterations"] for run in runs]
    return {"iteration_growth": max(counts) / counts[0], "iteration_runs": runs}


PARTS = {"accuracy": measure_accuracy, "iterations": measure_iterations, "cold": measure_cold_solve}
SUBPROCESS_FUNCTIONS = {"solve_cold": solve_cold, "count_iterations": count_iterations}

if __name__ == "__main__":
    names = sys.argv[1:] or list(PARTS)
    if names[0] in SUBPROCESS_FUNCTIONS:
        print_figures(**SUBPROCESS_FUNCTIONS[names[0]](*names[1:]))
    else:
        functions = [PARTS[name] for name in names]
        print_figures(**{key: value for function in functions for key, value in function().items()})
