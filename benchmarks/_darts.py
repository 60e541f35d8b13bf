"""Problems 5 and 6 in open-DARTS 2, with our cells, steps and water.

Usage: _darts.py DIRECTORY PROBLEM. It prints one line of JSON.

DARTS interpolates its operators in a table that it fills on demand. The timed solve is a repeat,
so that the table is full, as ours is compiled. A fixed boundary is a cell of immense volume. The
producer is a kinetic sink in its cell, since a well of DARTS fails once it boils in problem 6. The
units are bar, day, kJ and cP, and a molar mass of 1 makes a kmol a kg.
"""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from _intercomparison import build_case
from darts.engines import conn_mesh, index_vector, redirect_darts_output, value_vector
from darts.linear_solvers import SuperLUSolverSpec
from darts.models.darts_model import DartsModel
from darts.nonlinear_solvers import Norm
from darts.physics.base.physics import PhysicsBase
from darts.physics.base.property_container import PropertyContainer
from darts.reservoirs.reservoir_base import ReservoirBase

import retrodict as rd

DAY, BAR, KELVIN, BOUNDARY_VOLUME = 86400.0, 1e5, 273.15, 1e20
MOBILITY_UNIT = BAR * DAY / 1e-3  # from m³ to m³ cP/day/bar
TABLE_STEPS = 0.5, 5.0  # bar, kJ/kg
PHASES, MAX_CUTS, REPEATS = ["L", "V"], 12, 3


def build_properties(arguments):
    """Return DARTS's container of properties, which reads `rd.fvm.water`."""
    container, current = PropertyContainer(PHASES, ["H2O"], np.ones(1), rock_comp=0), {}

    def evaluate_flash(pressure, enthalpy, *_, **__):
        current["water"] = rd.fvm.water.compute_state(
            np.clip(BAR * pressure, 1e4, 5e7),
            np.clip(1e3 * enthalpy, 1e4, 3e6 if pressure < 165 else 1.6e6),
        )
        return 0

    def get_flash_results(**_):
        water = current["water"]
        masses = water.saturation * water.density
        return SimpleNamespace(
            temperature=water.temperature + KELVIN, nu=masses / masses.sum(), X=[1.0, 1.0]
        )

    def build_evaluators(compute_values):
        return {
            name: SimpleNamespace(evaluate=lambda *_, k=k: compute_values(current["water"])[k])
            for k, name in enumerate(PHASES)
        }

    container.flash_ev = SimpleNamespace(
        evaluate=evaluate_flash, get_flash_results=get_flash_results
    )
    container.density_ev = build_evaluators(lambda water: water.density)
    container.enthalpy_ev = build_evaluators(lambda water: water.enthalpy / 1e3)
    container.viscosity_ev = build_evaluators(lambda water: water.viscosity * 1e3)
    container.conductivity_ev = build_evaluators(lambda _: [DAY / 1e3] * 2)
    container.rel_perm_ev = build_evaluators(
        lambda water: arguments["relative_permeability"](water.saturation[0])
    )

    def compute_flowing_enthalpy(_):
        water = current["water"]
        mobility = (
            arguments["relative_permeability"](water.saturation[0])
            * water.density
            / water.viscosity
        )
        return mobility @ water.enthalpy / mobility.sum() / 1e3

    container.evaluate_mass_source = lambda *_: np.ones(1)
    container.energy_source_ev = {"well": SimpleNamespace(evaluate=compute_flowing_enthalpy)}
    return container


class ListedReservoir(ReservoirBase):
    """The cells of `grid`, followed by one for each face with a fixed state."""

    def __init__(self, timer, grid, arguments):
        super().__init__(timer, False)
        count, fixed = grid.cell_count, arguments["fixed"]
        groups = [grid.connections, *(grid.boundaries[name] for name in fixed)]
        cells, areas, distances, normals, centres = map(np.concatenate, zip(*groups, strict=True))
        interior_count = len(grid.connections.areas)
        owners = np.r_[np.arange(count), cells[interior_count:, 0]]
        permeability = np.broadcast_to(arguments["permeability"], grid.centres.shape)[cells]
        resistances = (distances / (permeability * normals[:, None] ** 2).sum(axis=2)).sum(axis=1)
        transmissibilities = MOBILITY_UNIT * areas / resistances
        cells[interior_count:, 1] = np.arange(count, len(owners))
        self.mesh = conn_mesh()
        self.mesh.init(
            *(index_vector(side.tolist()) for side in cells.T),
            value_vector(transmissibilities),
            value_vector(areas / distances.sum(axis=1)),
        )
        heights = np.vstack([grid.centres, centres[interior_count:]])[:, -1]
        depths = -heights * arguments["gravity"] / 9.80665 * ("z" in grid.axis_names)
        for name, values in {
            "poro": np.broadcast_to(arguments["porosity"], count)[owners],
            "rock_cond": DAY / 1e3,
            "heat_capacity": 2500,
            "depth": depths,
            "volume": np.r_[grid.volumes, np.full(len(owners) - count, BOUNDARY_VOLUME)],
        }.items():
            np.asarray(getattr(self.mesh, name))[:] = values
        self.initial = {
            name: np.concatenate(
                [arguments["initial"][name]]
                + [
                    np.broadcast_to(v[name], grid.boundaries[k].areas.shape)
                    for k, v in fixed.items()
                ]
            )
            / unit
            for name, unit in [("pressure", BAR), ("enthalpy", 1e3)]
        }


class PeerModel(DartsModel):
    """The `case`, whose first well produces and whose second, if any, injects."""

    def __init__(self, case, linear_solver):
        super().__init__()
        self.verbose, self.arguments, grid = 0, case.arguments, case.model.grid
        wells = self.arguments["wells"]
        self.sources = wells if isinstance(wells, list) else [wells]
        self.cells = [int(grid.find_cells(well.points)[0]) for well in self.sources]
        self.times = np.r_[0, self.arguments["times"]]
        self.rates = [
            [
                DAY * float(well.rate(t) if callable(well.rate) else well.rate)
                for well in self.sources
            ]
            for t in (self.times[:-1] + self.times[1:]) / 2
        ]
        self.reservoir = ListedReservoir(self.timer, grid, self.arguments)
        self.physics = PhysicsBase(
            ["H2O"],
            PHASES,
            self.timer,
            list(TABLE_STEPS),
            state_spec=PhysicsBase.StateSpecification.PH,
        )
        self.physics.add_property_region(build_properties(self.arguments))
        self.linear_solver.spec = linear_solver
        self.init()

    def set_solver(self):
        super().set_solver()
        # The default norm is relative to the total volume, which the boundary's would dominate.
        self.nonlinear_solver.spec.norm = Norm.LINF

    def set_initial_conditions(self):
        self.physics.set_initial_conditions_from_array(self.reservoir.mesh, self.reservoir.initial)

    def set_rates(self, rates):
        """Set the wells' `rates` in kg/day."""
        mesh, self.current_rates = self.reservoir.mesh, rates
        factors = np.asarray(mesh.kin_factor)
        factors[:] = 0
        factors[self.cells[0]] = -rates[0] / mesh.volume[self.cells[0]]

    def set_rhs_flux(self, t=None):
        flux = np.zeros((self.reservoir.mesh.n_blocks, 2))
        for k, well in enumerate(self.sources[1:], 1):
            flux[self.cells[k]] = -self.current_rates[k] * np.array([1, well.enthalpy / 1e3])
        return flux.ravel()

    def take_step(self, start, size, cut_count=0):
        """Advance by `size` days, in halves if Newton's method fails."""
        if self.run_timestep(size, start, 0):
            return
        if cut_count == MAX_CUTS:
            raise RuntimeError(f"DARTS did not converge after day {start:g}.")
        for offset in (0, size / 2):
            self.take_step(start + offset, size / 2, cut_count + 1)

    def solve_pressures(self):
        """Return the producer's pressure after each step, and the CPU seconds of the steps."""
        self.reset()
        pressures, start_time = [], time.process_time()
        for start, size, rates in zip(
            self.times[:-1] / DAY, np.diff(self.times) / DAY, self.rates, strict=True
        ):
            self.set_rates(rates)
            self.take_step(start, size)
            pressures.append(BAR * self.physics.engine.X[2 * self.cells[0]])
        return np.array(pressures), time.process_time() - start_time


def measure_peer(case, linear_solver):
    """Return the times of DARTS with `linear_solver`, and its error against the reference."""
    model = PeerModel(case, linear_solver)
    runs = [model.solve_pressures() for _ in range(1 + REPEATS)]
    expected = case.expected.get("producer_pressure_Pa", case.expected.get("well_pressure_Pa"))
    return {
        "seconds": min(seconds for _, seconds in runs[1:]),
        "pressure_error": np.abs(runs[-1][0] / expected - 1).max(),
    }


if __name__ == "__main__":
    redirect_darts_output(os.devnull)
    problem = build_case(Path(sys.argv[1]), sys.argv[2])
    solvers = {"default": None, "superlu": SuperLUSolverSpec()}
    runs = {name: measure_peer(problem, spec) for name, spec in solvers.items()}
    our_seconds = []
    for _ in range(1 + REPEATS):
        start_time = time.process_time()
        problem.model()
        our_seconds.append(time.process_time() - start_time)
    print(json.dumps({"runs": runs, "our_seconds": min(our_seconds)}))
