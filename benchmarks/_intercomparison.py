"""Problems 1, 2, 4, 5 and 6 of the 1980 Geothermal Model Intercomparison Study.

The reference is an AUTOUGH2 run from Waiwera's test suite (University of Auckland), which uses
IFC-67. Each model here takes that run's steps, and has a sensor for each column of its history.
"""

from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import retrodict as rd

YEAR = 365 * 86400.0
PROBLEMS = ("1", "2a", "2b", "2c", "4", "5a", "5b", "6")
EXHAUSTION_TIME = 2e8  # of problem 6, after which its well's cell runs dry
QUANTITIES = {"pressure_Pa": "pressure", "temperature_C": "temperature"}


class Case(NamedTuple):
    """A `model`, the `expected` history of each of its sensors, and its `arguments`."""

    model: "rd.fvm.VolumeModel"
    expected: dict[str, np.ndarray]
    arguments: dict


def read_columns(path: Path) -> dict[str, np.ndarray]:
    names = path.read_text(encoding="utf-8").splitlines()[0].split(",")
    return dict(zip(names, np.loadtxt(path, delimiter=",", skiprows=1).T, strict=True))


def build_corey_curves(gas_residual):
    return lambda liquid_saturation: rd.fvm.compute_corey_permeabilities(
        liquid_saturation, 0.3, gas_residual
    )


def build_rate_schedule(times, start_years, rates):
    """Return a well's rate as a function of t, on steps that end at `times`.

    As in the reference, a step has the mean of the scheduled rates at its two ends.
    """
    scheduled = np.take(rates, np.searchsorted(start_years, times / YEAR, side="right") - 1)
    step_rates = (scheduled[:-1] + scheduled[1:]) / 2
    return lambda t: jnp.asarray(step_rates)[(t > times[1:-1]).sum()]


def define_radial_injection(cells):
    grid = rd.fvm.build_grid(r=np.r_[0, cells["r_outer_m"]], z=100)
    arguments = {
        "permeability": 1e-12,
        "porosity": 0.2,
        "conductivity": 20,
        "fixed": {"r_max": {"pressure": 5e6, "temperature": 170}},
        "wells": rd.fvm.Well(10, cells=0, enthalpy=678052.78),
    }
    return grid, np.arange(40), {"r37.5": [37.5]}, arguments


def define_well_test(cells, is_boiling):
    grid = rd.fvm.build_grid(r=np.r_[0, cells["r_outer_m"]], z=100)
    arguments = {
        "permeability": 2.4e-13 if is_boiling else 1e-14,
        "porosity": 0.15 if is_boiling else 0.2,
        "heat_capacity": 2e6 if is_boiling else 2.65e6,
        "conductivity": 0,
        "relative_permeability": build_corey_curves(0.05),
        "wells": rd.fvm.Well(-16.7 if is_boiling else -14, cells=0),
    }
    points = {"r0.15": [0.15], "r0.5": [0.5], "r1": [1.0], "produced": [0.15]}
    return grid, np.arange(33), points, arguments


def define_column(cells):
    grid = rd.fvm.build_grid(x=100, y=100, z=np.linspace(-2000, 0, 21))
    is_upper = grid.centres[:, 0] > -1000
    arguments = {
        "permeability": np.where(is_upper, 5e-15, 1e-13),
        "porosity": np.where(is_upper, 0.15, 0.25),
        "relative_permeability": build_corey_curves(0.05),
        "fixed": {"z_max": {"pressure": 101300, "temperature": 10}},
        "wells": rd.fvm.Well(-1, points=[-1950]),
    }
    points = {f"d{depth}": [-depth] for depth in (550, 1050, 1550, 1950)} | {"produced": [-1950]}
    return grid, grid.find_cells(-cells["depth_m"]), points, arguments


def define_areal_sweep(cells, times, has_injector):
    grid = rd.fvm.build_grid(x=np.linspace(0, 300, 13), y=np.linspace(0, 200, 9), z=100)
    points = {"producer": [62.5, 62.5], "injector": [162.5, 137.5], "produced": [62.5, 62.5]}
    injector = rd.fvm.Well(
        build_rate_schedule(times, [0, 1], [0.0, 3]), points=points["injector"], enthalpy=337737.45
    )
    arguments = {
        "permeability": 2.5e-14,
        "porosity": 0.35,
        "relative_permeability": build_corey_curves(0.1),
        "fixed": {"x_max": {"pressure": 3.6e6, "temperature": 160}},
        "wells": [rd.fvm.Well(-5, points=points["producer"]), *[injector] * has_injector],
    }
    return grid, grid.find_cells(np.c_[cells["x_m"], cells["y_m"]]), points, arguments


def define_three_dimensions(cells, times):
    grid = rd.fvm.build_grid(
        x=np.linspace(0, 5000, 6), y=np.linspace(0, 4000, 6), z=[-1800, -1200, -900, -600, -300, 0]
    )
    indices = grid.find_cells(np.c_[cells["x_m"], cells["y_m"], -cells["depth_m"]])
    is_outer = np.isin(grid.centres[:, 2], [-150, -1500])
    side_cells = grid.boundaries["x_max"].cells[:, 0]
    side_state = {k: v[side_cells] for k, v in read_initial_state(cells, indices).items()}
    arguments = {
        "permeability": 1e-15 * np.where(is_outer[:, None], [100, 100, 2], [200, 200, 50]),
        "porosity": np.where(is_outer, 0.2, 0.25),
        "relative_permeability": build_corey_curves(0.1),
        "fixed": {
            "z_max": {"pressure": 2643543.3, "temperature": 100},
            "z_min": {"pressure": 16453613.6, "temperature": 280},
            "x_max": side_state,
        },
        "wells": rd.fvm.Well(
            build_rate_schedule(times, [0, 2, 4, 6], [-1000.0, -2500, -4000, -6000]),
            points=[500, 400, -1050],
        ),
    }
    return grid, indices, dict.fromkeys(["well", "produced"], (500, 400, -1050)), arguments


def read_initial_state(cells, indices):
    """Return the initial values in the grid's order. Row i of `cells` is the cell `indices[i]`."""
    columns = "pressure_Pa", "temperature_C", "vapour_saturation"
    return {
        name: cells[f"initial_{column}"][np.argsort(indices)]
        for name, column in zip(("pressure", "temperature", "saturation"), columns, strict=True)
    }


def convert_state(fluid, pressure, temperature, saturation=0):
    """Return the pressure and the enthalpy of `fluid`, which boils at a positive `saturation`."""
    pressure, temperature, saturation = np.broadcast_arrays(pressure, temperature, saturation)
    enthalpy = np.array(fluid.compute_enthalpy(pressure, temperature))
    if (mask := saturation > 0).any():
        enthalpy[mask] = fluid.compute_enthalpy(pressure[mask], saturation=saturation[mask])
    return {"pressure": pressure, "enthalpy": enthalpy}


def build_case(directory: Path, name: str, fluid=rd.fvm.water) -> Case:
    """Return the problem `name` from the files in `directory`.

    `fluid` has the functions `compute_state` and `compute_enthalpy`.
    """
    cells, history = (
        read_columns(directory / f"problem{name}_{kind}.csv") for kind in ("cells", "history")
    )
    times = history["time_s"]
    grid, indices, points, arguments = {
        "1": lambda: define_radial_injection(cells),
        "2": lambda: define_well_test(cells, is_boiling=name == "2b"),
        "4": lambda: define_column(cells),
        "5": lambda: define_areal_sweep(cells, times, has_injector=name == "5b"),
        "6": lambda: define_three_dimensions(cells, times),
    }[name[0]]()
    row_mask = (times > 0) & (times <= (EXHAUSTION_TIME if name == "6" else np.inf))
    sensors = {}
    for column in history:
        location, _, quantity = column.partition("_")
        if location == "produced" or quantity in QUANTITIES:
            sensors[column] = rd.fvm.Sensor(
                QUANTITIES.get(quantity, "flowing_enthalpy"), points=points[location]
            )
    arguments = {
        "conductivity": 1,
        **arguments,
        "initial": convert_state(fluid, **read_initial_state(cells, indices)),
        "fixed": {k: convert_state(fluid, **v) for k, v in arguments.get("fixed", {}).items()},
        "properties": {"water": fluid.compute_state},
        "gravity": 9.8,
        "sensors": sensors,
        "time": rd.Time(times[row_mask][-1], times[row_mask]),
        "times": times[row_mask],
    }
    expected = {column: history[column][row_mask] for column in sensors}
    return Case(rd.fvm.build_reservoir(grid, **arguments), expected, arguments)
