"""Water and steam in rock: the properties, published runs, the adjoint, and robustness.

Usage: geothermal_accuracy.py [part ...], of the keys of `PARTS`. By default, all.

Each part's figures are stored as it finishes, so a run that was stopped resumes. A run of all parts
prints the combined figures, and then deletes the stored ones. Times are CPU times. The parts
`darts_*` need open-DARTS 2, and are skipped without it.
"""

import json
import os
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import _ifc67
import numpy as np
from _common import FIGURE_DIRECTORY, print_figures, require_reference_data
from _intercomparison import PROBLEMS, build_case, read_columns
from _slice import read_truth, sample_parameters

import retrodict as rd
from retrodict.examples import reservoir_slice, reservoir_well
from retrodict.models.layout import Layout
from retrodict.numerics.backend import use_double_precision
from retrodict.results.estimates import to_json_value

KELVIN, STATE_COUNT, DRAW_COUNT, REPEATS = 273.15, 5000, 200, 3
REFERENCE_SECONDS = {"5a": 0.7, "5b": 0.7, "6": 0.9}
PUBLISHED_DRAW_COUNT, DIFFERENCE_STEP = 50, 1e-7
PROGRESS_PATH = FIGURE_DIRECTORY / "geothermal_accuracy_parts.json"
water = rd.fvm.water


def compute_worst_error(pairs):
    """Return the largest relative error among `pairs` of (actual, expected)."""
    return max(
        np.abs(np.ravel(actual) / np.ravel(expected) - 1).max() for actual, expected in pairs
    )


def measure_seconds(function):
    """Return the CPU time of one call."""
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def list_check_values(directory):
    """Return pairs of our values and the check values of IAPWS."""
    table, pairs = read_columns(directory / "if97_single_phase.csv"), []
    for region, kelvin, megapascals, volume, energy in zip(*table.values(), strict=True):
        compute_phase = water.compute_liquid if region == 1 else water.compute_steam
        density, enthalpy = compute_phase(1e6 * megapascals, kelvin - KELVIN)
        pairs += [(1 / density, volume), (enthalpy - 1e6 * megapascals / density, 1e3 * energy)]
    kelvin, megapascals = read_columns(directory / "if97_saturation.csv").values()
    return [*pairs, (water.compute_saturation_pressure(kelvin - KELVIN), 1e6 * megapascals)]


def measure_water(directory):
    from CoolProp.CoolProp import PropsSI

    rng = np.random.default_rng(0)
    temperature = rng.uniform(0.1, 350, STATE_COUNT)
    boiling_pressure = water.compute_saturation_pressure(temperature)
    distance = 1e-4 + rng.random(STATE_COUNT) ** 4  # so that many states are nearly boiling
    liquid = boiling_pressure + 0.99 * distance * (1e8 - boiling_pressure), temperature
    steam = boiling_pressure, temperature + distance * (720 - temperature)
    equations, tables = [], []
    for phase, (pressure, celsius) in enumerate([liquid, steam]):
        density, enthalpy, viscosity = (
            PropsSI(name, "P", pressure, "T", celsius + KELVIN, "IF97::Water") for name in "DHV"
        )
        exact = (water.compute_liquid, water.compute_steam)[phase](pressure, celsius)
        equations += [(exact, [density, enthalpy])]
        equations += [(water.compute_viscosity(density, celsius), viscosity)]
        state = water.compute_state(pressure, enthalpy)
        tables += [(state.temperature + KELVIN, celsius + KELVIN)]
        tables += [(state.density[:, phase], density), (state.viscosity[:, phase], viscosity)]
        mixture = water.compute_state(boiling_pressure, 2e6)
        quality = np.full(STATE_COUNT, phase)
        for name, values in [("D", mixture.density), ("H", mixture.enthalpy)]:
            expected = PropsSI(name, "P", boiling_pressure, "Q", quality, "IF97::Water")
            tables.append((values[:, phase], expected))
    kelvin, density, viscosity = read_columns(directory / "water" / "viscosity.csv").values()
    viscosity_pair = water.compute_viscosity(density, kelvin - KELVIN), 1e-6 * viscosity
    return {
        "check_value_error": compute_worst_error(list_check_values(directory / "water")),
        "viscosity_check_value_error": compute_worst_error([viscosity_pair]),
        "equation_error": compute_worst_error(equations),
        "table_error": compute_worst_error(tables),
    }


def compare_history(case):
    """Return the largest relative errors of the pressures and of any produced enthalpy."""
    readings = case.model()
    pairs = {name: (readings[name], expected) for name, expected in case.expected.items()}
    return {
        quantity: compute_worst_error(selected)
        for quantity in ("pressure", "enthalpy")
        if (selected := [pair for name, pair in pairs.items() if quantity in name])
    }


def measure_problem(name, directory):
    """Return the errors with the default water and with the reference's, and the former's times."""
    case, reference_case = (
        build_case(directory / "intercomparison", name, f) for f in (water, _ifc67)
    )
    return {
        "first_seconds": measure_seconds(case.model),
        "seconds": min(measure_seconds(case.model) for _ in range(REPEATS)),
        "default_water": compare_history(case),
        "reference_water": compare_history(reference_case),
    }


def measure_darts(name, directory):
    """Return the figures of `_darts.py`, or None if open-DARTS is not installed."""
    if (spec := find_spec("darts")) is None:
        return None
    # Its wheel needs the C++ library that it brings, before any other is loaded.
    library = Path(spec.origin).with_name("libstdc++.so.6")
    environment = os.environ | ({"LD_PRELOAD": str(library)} if library.exists() else {})
    command = [
        sys.executable,
        Path(__file__).with_name("_darts.py"),
        directory / "intercomparison",
        name,
    ]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


def measure_gradient(model, parameters):
    """Return the adjoint's error against a central difference, and its time over a solve's."""
    layout, rng = Layout.from_values(parameters), np.random.default_rng(0)
    x, evolution = layout.pack(parameters, "parameters"), model.get_equations(layout)
    direction = x * rng.standard_normal(len(x))
    with use_double_precision():
        weights = 1 / evolution.solve_outputs(x)

        def compute_gradient():
            return evolution.linearise_model(x).apply_adjoint(weights)

        above, below = (
            evolution.solve_outputs(x + s * DIFFERENCE_STEP * direction) for s in (1, -1)
        )
        difference = weights @ (above - below) / (2 * DIFFERENCE_STEP)
        error = abs(compute_gradient() @ direction / difference - 1)
        # Alternating the two keeps a change in the machine's speed out of their ratio.
        functions = partial(evolution.solve_outputs, x), compute_gradient
        seconds = np.array([list(map(measure_seconds, functions)) for _ in range(2 * REPEATS)])
    solve_seconds, ratio = np.median(seconds[:, 0]), np.median(seconds[:, 1] / seconds[:, 0])
    return {"error": error, "over_solve": ratio, "solve_seconds": solve_seconds}


def measure_truth(directory):
    grid = reservoir_slice.build_slice_grid(35)
    parameters, temperature = read_truth(directory / "slice", grid)
    production = read_columns(directory / "slice" / "truth_production.csv")
    sensors = {
        name: rd.fvm.Sensor(name, points=reservoir_slice.FEED_POINTS)
        for name in ("pressure", "flowing_enthalpy")
    }
    model = reservoir_slice.build_slice_model(grid).observing(
        sensors, times=np.linspace(0, reservoir_slice.END, 25)
    )
    sensors |= {"temperature": rd.fvm.Sensor("temperature", times=0)}
    readings = model.observing(sensors | {"steam": rd.fvm.Sensor("saturation")})(**parameters)
    gradients = {
        "slice": measure_gradient(model, parameters),
        "well_test": measure_gradient(reservoir_well.build_well_model(), reservoir_well.TRUTH),
    }
    pairs = [
        (readings["pressure"], 1e6 * production["pressure_MPa"]),
        (readings["flowing_enthalpy"], 1e3 * production["enthalpy_kJ_kg"]),
    ]
    return {
        "slice_temperature_error": np.abs(readings["temperature"] - temperature).max(),
        "slice_production_error": compute_worst_error(pairs),
        "cells_that_change_phase": int(np.diff(readings["steam"] > 0, axis=0).any(axis=0).sum()),
        "gradient_error": max(entry["error"] for entry in gradients.values()),
        "gradient_over_solve": max(entry["over_solve"] for entry in gradients.values()),
        "gradients": gradients,
    }


def measure_draws(model, draws):
    """Return how many of `draws` converge and need a cut step in two years, and their times."""
    layout = Layout.from_values(draws[0])
    evolution = model.observing(
        rd.fvm.Sensor("pressure", cells=0), times=reservoir_slice.END
    ).get_equations(layout)
    is_cut, seconds = [], []
    for parameters in draws:
        start_time = time.process_time()
        try:
            with use_double_precision():
                steps = evolution.build_trajectory(layout.pack(parameters, "a draw")).steps
            is_cut.append(any(step.node is None for step in steps))
        except rd.SolveError as error:
            print(str(error).partition("....")[2], flush=True)
        seconds.append(time.process_time() - start_time)
    return {
        "draw_count": len(draws),
        "converged_fraction": len(is_cut) / len(draws),
        "cut_fraction": np.mean(is_cut),
        "median_seconds": np.median(seconds),
        "mean_seconds": np.mean(seconds),
    }


def measure_example_prior(_):
    problem = rd.examples.geothermal_slice(cells=25)
    latent = np.random.default_rng(0).standard_normal((DRAW_COUNT, problem.joint.dim))
    return measure_draws(
        problem.model,
        list(map(problem.joint.layout.unpack, problem.joint.transform_latent(latent))),
    )


def measure_published_prior(_):
    model, rng = rd.examples.geothermal_slice(cells=25).model, np.random.default_rng(0)
    return measure_draws(
        model, [sample_parameters(model.grid, rng) for _ in range(PUBLISHED_DRAW_COUNT)]
    )


def summarise_parts(parts):
    """Return the headline figures, followed by the details, from the figures of all `parts`."""
    problems = {name: parts[f"problem_{name}"] for name in PROBLEMS}
    darts = {name: parts[f"darts_{name}"] for name in REFERENCE_SECONDS}
    figures = {
        f"worst_{quantity}_error{suffix}": max(p[key].get(quantity, 0) for p in problems.values())
        for key, suffix in [("default_water", ""), ("reference_water", "_with_reference_water")]
        for quantity in ("pressure", "enthalpy")
    }
    figures["vs_reference_times"] = {
        name: seconds / problems[name]["seconds"] for name, seconds in REFERENCE_SECONDS.items()
    }
    figures["vs_darts"] = {
        name: peer and min(run["seconds"] for run in peer["runs"].values()) / peer["our_seconds"]
        for name, peer in darts.items()
    }
    details = {"published_prior": parts["published_prior"], "problems": problems, "darts": darts}
    return figures | parts["water"] | parts["truth"] | parts["prior"] | details


PARTS = {
    "water": measure_water,
    **{f"problem_{name}": partial(measure_problem, name) for name in PROBLEMS},
    **{f"darts_{name}": partial(measure_darts, name) for name in REFERENCE_SECONDS},
    "truth": measure_truth,
    "prior": measure_example_prior,
    "published_prior": measure_published_prior,
}


def main(names):
    if unknown_names := sorted(set(names) - set(PARTS)):
        raise SystemExit(f"Unknown parts {unknown_names}: choose from {list(PARTS)}.")
    directory = require_reference_data("data/geothermal")
    parts = json.loads(PROGRESS_PATH.read_text("utf-8")) if PROGRESS_PATH.exists() else {}
    PROGRESS_PATH.parent.mkdir(parents=True, exist_ok=True)
    for name in names or [name for name in PARTS if name not in parts]:
        parts[name] = to_json_value(PARTS[name](directory))
        PROGRESS_PATH.write_text(json.dumps(parts), "utf-8")
        print(name, parts[name], flush=True)
    if names:
        print_figures(**{name: parts[name] for name in names})
    else:
        print_figures(**summarise_parts(parts))
        PROGRESS_PATH.unlink()


if __name__ == "__main__":
    main(sys.argv[1:])
