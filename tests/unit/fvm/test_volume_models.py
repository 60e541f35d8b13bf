"""Finite-volume models against exact solutions, conservation and differences."""

import cloudpickle
import jax.numpy as jnp
import numpy as np
import pytest
from volume_models import (
    TRACER_PARAMETERS,
    assert_derivatives_match_differences,
    build_rod,
    build_tracer_model,
    compute_diffusive_flux,
)

import retrodict as rd
from retrodict.models.layout import Layout
from retrodict.models.pde.balance import BalanceSolver, StepEquations
from retrodict.models.pde.equations import Equations
from retrodict.numerics.backend import use_double_precision

Sensor, Source = rd.fvm.Sensor, rd.fvm.Source
IN_TIME = {"storage": lambda u: u, "time": rd.Time(1, 2), "times": [1]}


def solve_steps(model, **parameters):
    """Return the steps that `model` takes, after its initial state."""
    layout = Layout.from_values(parameters)
    with use_double_precision():
        return model.get_equations(layout).build_trajectory(layout.pack(parameters, "x")).steps[1:]


def build_water_flood(count):
    """Return incompressible flow of water and oil, in `count` cells and as many steps."""

    def compute_flux(pressure, mobility, distance):
        drop = pressure[0] - pressure[1]
        return rd.fvm.select_upwind(mobility, drop) * drop / distance

    return rd.fvm.build_model(
        rd.fvm.build_grid(x=np.linspace(0, 1, count + 1)),
        unknowns=["pressure", "saturation"],
        properties={"mobility": lambda saturation: jnp.array([saturation, 1 - saturation]) ** 2},
        storage=lambda saturation: (saturation, 1 - saturation),
        flux=compute_flux,
        sources=Source(lambda: (1, 0), boundary="x_min"),
        fixed={"x_max": {"pressure": 1}},
        bounds={"saturation": (0, 1)},
        time=rd.Time(0.5, count),
        sensors=Sensor("saturation", times=0.5),
    )


def compute_flood_error(model):
    """Return the mean distance of the saturation from the solution of Buckley and Leverett."""
    s = np.linspace(1, np.sqrt(0.5), 1000)  # behind the front
    speeds = 2 * s * (1 - s) / (s**2 + (1 - s) ** 2) ** 2
    return np.abs(model() - np.interp(model.grid.axes[0], 0.5 * speeds, s, right=0)).mean()


@pytest.mark.slow
def test_water_flood_matches_buckley_leverett_and_cuts_long_steps():
    model = build_water_flood(200)
    assert compute_flood_error(model) < 4 / 200  # of the order of a cell
    assert model().mean() == pytest.approx(0.5, abs=1e-9)

    one_step = model.observing(time=rd.Time(0.5, 1))
    assert len(solve_steps(one_step)) > 2
    assert one_step().mean() == pytest.approx(0.5, abs=0.01)  # a little may have flowed out
    assert compute_flood_error(one_step) < 0.06


@pytest.mark.slow
def test_water_flood_converges_at_nearly_first_order():
    coarse, fine = (compute_flood_error(build_water_flood(count)) for count in (100, 400))
    assert 0.7 < np.log2(coarse / fine) / 2 < 1


@pytest.fixture(scope="module")
def tracer_model():
    return build_tracer_model(from_steady=True, order=2, step_tolerance=0.02)


def test_adjoint_passes_through_adaptive_steps_and_the_steady_start(tracer_model):
    assert len(solve_steps(tracer_model, **TRACER_PARAMETERS)) > 8
    assert_derivatives_match_differences(tracer_model, TRACER_PARAMETERS)


def test_outputs_depend_on_parameters_alone(tracer_model):
    other = TRACER_PARAMETERS | {"rate": 2.0, "level": -1.0}
    expected = tracer_model(**TRACER_PARAMETERS)
    warm_model = tracer_model.with_warm_start(**other)
    np.testing.assert_array_equal(tracer_model(**TRACER_PARAMETERS), expected)
    np.testing.assert_allclose(warm_model(**TRACER_PARAMETERS), expected, rtol=1e-10)


@pytest.mark.slow
def test_terms_hold_the_same_equations_as_the_compiled_system(tracer_model):
    from retrodict.models.pde.unsteady.steps import Stepper

    layout = Layout.from_values(TRACER_PARAMETERS)
    x, evolution = layout.pack(TRACER_PARAMETERS, "x"), tracer_model.get_equations(layout)
    u, rate = np.random.default_rng(0).random((2, tracer_model.size))
    with use_double_precision():
        iterate = BalanceSolver(evolution.system, x).linearise_step(
            StepEquations(0.5, 0.0, 0 * u), u, 0 * u
        )
        residual = Stepper(evolution, x).compute_residual(2, u, rate)
    np.testing.assert_allclose(residual, iterate.residual + iterate.apply_storage(rate), 1e-12)


@pytest.mark.slow
def test_adjoint_reaches_the_initial_state_and_survives_pickling():
    model = build_tracer_model(initial={"head": "level", "tracer": lambda log_k: log_k**2})
    assert_derivatives_match_differences(model, TRACER_PARAMETERS)
    restored = cloudpickle.loads(cloudpickle.dumps(model))
    np.testing.assert_array_equal(restored(**TRACER_PARAMETERS), model(**TRACER_PARAMETERS))


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, 2])
def test_steps_converge_at_their_order_and_meet_the_tolerance(order):
    def build_decay(**options):
        """Return d(u²)/dt = −u⁴, whose solution is u² = 1 / (1 + t)."""
        return rd.fvm.build_model(
            rd.fvm.build_grid(volumes=[2]),
            storage=lambda u: u**2,
            flux=lambda: 0,
            sources=[lambda u: -(u**4)],
            initial=1,
            sensors=Sensor(lambda u: u**2, times=1),
            time=rd.Time(1, 1),
            order=order,
            **options,
        )

    model = build_decay()
    errors = [model.observing(time=rd.Time(1, count))()[0] - 0.5 for count in (40, 80)]
    assert np.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.1)
    assert abs(model()[0] - 0.5) > 0.1
    assert abs(build_decay(step_tolerance=1e-5)()[0] - 0.5) < 2e-3


@pytest.mark.slow
def test_radial_grid_matches_theis():
    from scipy.special import exp1

    grid = rd.fvm.build_grid(r=np.r_[0, np.geomspace(0.01, 100, 120)], z=2)
    radii, times = grid.axes[0][[30, 50, 65]], np.array([[1.0], [4]])
    model = rd.fvm.build_model(
        grid,
        storage=lambda u: u,
        flux=compute_diffusive_flux,
        properties={"conductivity": 3},
        sources=Source(lambda: 5, cells=0),
        sensors=Sensor("u", points=radii, times=times[:, 0]),
        time=rd.Time(4, 120, first=1e-4),
        order=2,
    )
    np.testing.assert_allclose(model(), 5 / (24 * np.pi) * exp1(radii**2 / (12 * times)), 3e-3)


@pytest.mark.slow
def test_steady_solution_converges_at_second_order_in_three_dimensions():
    def compute_exact(position):
        return jnp.exp(np.sqrt(2) * position[0]) * jnp.sin(position[1]) * jnp.cos(position[2])

    def compute_error(count):
        edges = np.linspace(0, 1, count + 1)
        grid = rd.fvm.build_grid(x=edges, y=edges, z=edges, boundaries={"all": lambda x: x[0] < 9})
        return rd.fvm.build_model(
            grid,
            flux=lambda u, distance: (u[0] - u[1]) / distance,
            storage=lambda u: u,  # with which the finer grid needs the sparse factorisation
            fixed={"all": compute_exact},
            sensors=Sensor(lambda u, position: (u - compute_exact(position)) ** 2, integrate=True),
        )()

    assert np.log2(compute_error(7) / compute_error(14)) / 2 == pytest.approx(2, abs=0.2)


@pytest.mark.slow
def test_list_of_cells_matches_resistors_in_series():
    boundary = {"cells": [2], "areas": 2, "distances": 0.5}
    grid = rd.fvm.build_grid(
        volumes=[1, 1, 1],
        connections=[(1, 0), (1, 2), (2, 1)],  # two in parallel
        areas=[2, 1, 1],
        distances=[(1, 2), (3, 1), (1, 3)],
        boundaries={"outlet": boundary},
    )
    for storage in (None, lambda u: u):
        model = rd.fvm.build_model(
            grid,
            flux=compute_diffusive_flux,
            storage=storage,
            properties={"zone": [0, 1, 0], "conductivity": lambda k, zone: k[zone]},
            sources=Source(lambda: 2, cells=[True, False, False]),
            fixed={"outlet": 1},
            sensors=Sensor("u"),
        )
        expected = 1 + np.cumsum([0.5 / 2, 1 / 2 + 3 / 4, 1 / 4 + 2 / 2])[::-1]
        np.testing.assert_allclose(model(k=np.array([2.0, 4])), expected)


@pytest.mark.slow
def test_continuation_finds_a_steady_state_that_newton_misses():
    model = build_rod(
        storage=lambda u: u,
        sources=[lambda u, heating: jnp.arctan(heating - u)],
        fixed={},
        sensors=Sensor("u"),
    )
    np.testing.assert_allclose(model(k=0.1, heating=30.0), 30)
    np.testing.assert_allclose(model.sensitivities(k=0.1, heating=30.0)["heating"], 1)
    layout = Layout.from_values({"k": 0, "heating": 0})
    with use_double_precision():
        residual = Equations(model.form, layout).compute_residual(np.full(10, 30.0), np.r_[1, 30.0])
    np.testing.assert_allclose(residual, 0)


@pytest.mark.slow
def test_functions_that_need_the_runtime_compile_too():
    properties = {"conductivity": lambda k, u: jnp.sort(jnp.array([k, 9 + u, 8]) @ np.eye(3))[0]}
    np.testing.assert_allclose(
        build_rod(**IN_TIME, properties=properties)(k=2.0, heating=1.0),
        build_rod(**IN_TIME)(k=2.0, heating=1.0),
    )


@pytest.mark.slow
def test_failures_name_their_cause():
    draining = build_rod(**IN_TIME | {"storage": lambda u: jnp.sqrt(u)}, fixed={}, initial=1)
    with pytest.raises(rd.SolveError, match=r"after t = 0\.2.*heating=-4.* cell \d \(x="):
        draining(k=1.0, heating=-4.0)
    with pytest.raises(rd.ModelError, match=r"initial storage is not finite in cell 0"):
        build_rod(**IN_TIME | {"storage": lambda u: jnp.log(u)})(k=1.0, heating=1.0)
    with pytest.raises(rd.SolveError, match="No steady state was found at k=1"):
        build_rod(storage=lambda u: u, fixed={})(k=1.0, heating=1.0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"unknowns": ["u", "u"]}, "'u' twice"),
        ({"unknowns": "volume"}, "'volume', which is built in"),
        ({"properties": {"u": 1}}, "'u', which is an unknown"),
        ({"properties": {"a": "b", "b": lambda a: a}}, "a → b → a"),
        ({"properties": {"conductivity": np.ones(9)}}, r"shape \(9,\)"),
        ({"properties": {"conductivity": lambda t: t}}, "cannot depend on t"),
        ({"fixed": {"xmin": 0}}, "Did you mean 'x_min'"),
        ({"fixed": {"x_min": {"v": 0}}}, "has 'v', but the unknowns are 'u'"),
        ({"sources": [3]}, r"sources\[0\] must be"),
        ({"sources": Source(lambda: 1, cells=0, boundary="x_min")}, "both a boundary"),
        ({"sensors": Sensor("conductivty")}, "Did you mean 'conductivity'"),
        ({"sensors": Sensor("u", points=[2])}, "spans 0 to 1"),
        ({"times": [1]}, "the model is steady"),
        ({"from_steady": True}, "need time="),
        ({"initial": "level"}, "depends on 'level'"),
        ({"limiter": lambda u: u[1]}, "needs storage="),
        (IN_TIME | {"storage": None}, "needs storage="),
        (IN_TIME | {"times": None}, "needs times="),
        (IN_TIME | {"times": [2]}, "outside the span"),
        (IN_TIME | {"order": 3}, "from 1 to 2"),
        (IN_TIME | {"initial": lambda u: u}, "initial cannot depend on 'u'"),
        (IN_TIME | {"bounds": {"u": (1, 2)}}, "within bounds"),
    ],
)
def test_invalid_model_is_refused(arguments, message):
    with pytest.raises(rd.InputError, match=message):
        build_rod(**arguments)


def test_invalid_call_is_refused():
    with pytest.raises(rd.InputError, match="needs 'heating'"):
        build_rod()(k=1.0)
    with pytest.raises(rd.InputError, match=r"'k' has shape \(3,\), but the grid's is \(10,\)"):
        build_rod(fields="k")(k=np.ones(3), heating=1.0)
    with pytest.raises(rd.InputError, match=r"flux returns 2 numbers.* must return 1"):
        build_rod(**IN_TIME, flux=lambda u: u)(heating=1.0)
