"""The reservoir of water and steam: conservation, statics, phase changes and reference runs."""

import numpy as np
import pytest
from paths import DATA_DIRECTORY, needs_reference_data
from volume_models import assert_derivatives_match_differences

import retrodict as rd
from retrodict.examples.reservoir_slice import build_slice_grid, build_slice_model
from retrodict.fvm.reservoir import compute_storage
from retrodict.inference.method import parse_method
from retrodict.inference.planner import _may_project
from retrodict.inference.policy import PlanningPolicy
from retrodict.inference.strategies.base import Traits

Sensor, Well, water = rd.fvm.Sensor, rd.fvm.Well, rd.fvm.water
DAY, INJECTED_ENTHALPY = 86400.0, 3e5


def build_column(**arguments):
    defaults = {
        "permeability": 1e-13,
        "porosity": 0.2,
        "initial": {"pressure": 5e6, "temperature": 250},
        "sensors": Sensor("pressure"),
    }
    grid = rd.fvm.build_grid(x=10, y=10, z=np.linspace(-100, 0, 6))
    return rd.fvm.build_reservoir(grid, **defaults | arguments)


def compute_mass(pressure, enthalpy, water, porosity, heat_capacity):
    return compute_storage(pressure, enthalpy, water, porosity, heat_capacity)[0]


def compute_energy(pressure, enthalpy, water, porosity, heat_capacity):
    return compute_storage(pressure, enthalpy, water, porosity, heat_capacity)[1]


@pytest.mark.slow
def test_cells_boil_and_condense_with_conservation_and_exact_derivatives():
    times = DAY * np.arange(21)
    model = build_column(
        permeability="permeability",
        porosity="porosity",
        relative_permeability=rd.fvm.compute_corey_permeabilities,
        initial={"pressure": 5e6, "temperature": "initial_temperature"},
        wells=Well(lambda t: np.float64(0.5) - (t < 10 * DAY), cells=0, enthalpy=INJECTED_ENTHALPY),
        heat_flux={"z_min": 50},
        time=rd.Time(times[-1], 20, breaks=[10 * DAY]),
        times=times,
        sensors={
            "mass": Sensor(compute_mass, integrate=True),
            "energy": Sensor(compute_energy, integrate=True),
            "produced": Sensor("flowing_enthalpy", cells=0),
            "saturation": Sensor("saturation"),
        },
    )
    parameters = {"permeability": 1e-13, "porosity": 0.2, "initial_temperature": 250.0}
    readings = model(**parameters, gas_residual=0.1)
    saturation = readings["saturation"][:, 0]
    assert saturation[0] == saturation[-1] == 0 < 0.1 < saturation[10]
    rates = np.repeat([-0.5, 0.5], 10)
    np.testing.assert_allclose(np.diff(readings["mass"]), rates * DAY, rtol=1e-8)
    energy_rates = rates * np.where(rates < 0, readings["produced"][1:, 0], INJECTED_ENTHALPY) + 5e3
    np.testing.assert_allclose(np.diff(readings["energy"]), energy_rates * DAY, rtol=1e-7)
    pressures = model.observing(Sensor("pressure"))
    assert_derivatives_match_differences(pressures, parameters | {"gas_residual": 0.1}, 1e-7, 1e-5)


@pytest.mark.slow
def test_natural_state_is_hydrostatic_and_conductive():
    model = build_column(
        fixed={"z_max": {"pressure": 1e5, "temperature": 20}},
        heat_flux={"z_min": 0.5},
        sensors={"pressure": Sensor("pressure"), "temperature": Sensor("temperature")},
    )
    readings, depth = model(), -model.grid.axes[0]
    np.testing.assert_allclose(readings["temperature"], 20 + 0.2 * depth, atol=1e-4)
    fine_depth = np.linspace(0, 100, 1001)
    density = water.compute_liquid(1e5 + 9.8e3 * fine_depth, 20 + 0.2 * fine_depth).density
    expected = 1e5 + 9.81 * 0.1 * (np.cumsum(density) - (density + density[0]) / 2)
    np.testing.assert_allclose(readings["pressure"], np.interp(depth, fine_depth, expected), 5e-5)


@pytest.mark.slow
def test_well_dries_a_cell_and_then_fails_or_stops_at_its_minimum_pressure():
    arguments = {
        "initial": {"pressure": 3e6, "saturation": 0},
        "time": rd.Time(100 * DAY, 10),
        "sensors": {name: Sensor(name, times=100 * DAY) for name in ("pressure", "saturation")},
        "porosity": 0.05,
    }
    readings = build_column(**arguments, wells=Well(-0.5, cells=0, min_pressure=2e5))()
    np.testing.assert_array_equal(readings["saturation"], 1)
    np.testing.assert_allclose(readings["pressure"], 2e5, 0.01)
    with pytest.raises(rd.SolveError, match=r"did not converge after t = .* cell 0 \(z=-90, pres"):
        build_column(**arguments, wells=Well(-0.5, cells=0))()


@pytest.mark.slow
@needs_reference_data
def test_two_phase_well_test_matches_autough2():
    directory = DATA_DIRECTORY / "geothermal" / "intercomparison"
    cells, history = (
        np.loadtxt(directory / f"problem2b_{name}.csv", delimiter=",", skiprows=1)
        for name in ("cells", "history")
    )
    readings = rd.fvm.build_reservoir(
        rd.fvm.build_grid(r=np.r_[0, cells[:, 1]], z=100),
        permeability=2.4e-13,
        porosity=0.15,
        heat_capacity=2e6,
        conductivity=0,
        relative_permeability=rd.fvm.compute_corey_permeabilities,
        initial={"pressure": 3e6, "saturation": 0.35},
        wells=Well(-16.7, cells=0),
        time=rd.Time(DAY, history[:, 0]),
        times=history[:, 0],
        sensors={"p": Sensor("pressure", cells=1), "h": Sensor("flowing_enthalpy", cells=0)},
    )()
    np.testing.assert_allclose(readings["p"][:, 0], history[:, 4], 1e-3)
    np.testing.assert_allclose(readings["h"][:, 0], history[:, -1], 1e-3)


@pytest.mark.slow
@pytest.mark.optimised
@needs_reference_data
def test_slice_matches_waiwera():
    directory, grid = DATA_DIRECTORY / "geothermal" / "slice", build_slice_grid(35)
    x, depth, values, _ = np.loadtxt(directory / "truth_cells.csv", delimiter=",", skiprows=1).T
    log_k = values[np.argsort(grid.find_cells(np.c_[x, -depth]))]
    readings = build_slice_model(grid)(log_k=log_k, porosity=0.1, upflow=0.149415)
    expected = np.loadtxt(directory / "observations.csv", delimiter=",", skiprows=1, usecols=4)
    units = {"temperature": 1, "pressure": 1e6, "enthalpy": 1e3}
    flat = np.concatenate([readings[name].ravel() / unit for name, unit in units.items()])
    np.testing.assert_allclose(flat, expected, rtol=1e-4)


def test_field_that_is_not_declared_is_refused():
    with pytest.raises(rd.InputError, match=r"permeability has shape \(5,\) in a cell.*fields="):
        build_column(permeability="k")(k=np.full(5, 1e-13))


def test_reservoir_is_reduced_only_on_request():
    problem = rd.Problem(
        build_column(permeability="k"),
        {"k": rd.LogNormal(1e-13, 1)},
        np.ones(5),
        rd.GaussianNoise(sd=1),
    )
    capabilities = problem.forward_model.capabilities
    traits = Traits(dim=1, data_size=5, ess=400, capabilities=capabilities, detect_gradient=bool)
    allowed = [
        _may_project(parse_method(problem, name, True, PlanningPolicy()), traits)
        for name in ("auto", "reduced")
    ]
    assert allowed == [False, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"permeability": 100}, "darcy"),
        ({"porosity": 20}, "fraction"),
        ({"conductivity": -1}, "cannot be negative"),
        ({"gravity": -9.81}, "gravity must be"),
        ({"initial": {"pressure": 1e5}}, "initial needs 'pressure' and one of"),
        ({"wells": Well(1, cells=0)}, "needs enthalpy="),
        ({"flux": lambda: (0, 0)}, "defines 'flux' itself"),
        ({"wells": Well(-1)}, "points= or cells="),
        ({"heat_flux": {"bottom": 1}}, "Unknown boundary 'bottom'"),
    ],
)
def test_invalid_reservoir_is_refused(arguments, message):
    with pytest.raises(rd.InputError, match=message):
        build_column(**arguments)
