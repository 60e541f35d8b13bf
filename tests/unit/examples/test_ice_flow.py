"""Three-dimensional ice flow against a slab, conservation of mass, and ISMIP-HOM."""

import cloudpickle
import numpy as np
import pytest
from extruded_meshes import WALLS, build_square_plan
from paths import DATA_DIRECTORY, needs_reference_data

import retrodict as rd
from retrodict.examples import ice_flow
from retrodict.examples.ice import SOFTNESS, WEIGHT
from retrodict.numerics.backend import use_double_precision

SLOPE, THICKNESS, BETA, LENGTH = 0.2, 100.0, 10.0, 1000.0


def compute_stokes_slab_speed():
    """Return the horizontal speed of the surface of an inclined slab."""
    angle = np.arctan(SLOPE)
    normal_thickness = THICKNESS * np.cos(angle)
    stress = WEIGHT * normal_thickness * np.sin(angle)
    return (stress / BETA + SOFTNESS / 2 * stress**3 * normal_thickness) * np.cos(angle)


def compute_first_order_slab_speed():
    """Return the same speed under the first-order equations."""
    stress = WEIGHT * THICKNESS * SLOPE
    deformation = SOFTNESS / 2 * stress**3 * THICKNESS / (1 + 4 * SLOPE**2) ** 2
    return stress / (BETA * np.hypot(1, SLOPE)) + deformation


def compute_slab_error(build_model, expected_speed, shape, layers):
    """Return the relative error of the velocity of a slab that is inclined along (0.6, 0.8)."""
    plan, direction = build_square_plan(shape, 2, LENGTH, 0.1), np.array([0.6, 0.8])
    surface = -SLOPE * direction @ plan.p
    mesh = rd.fem.extrude(
        plan, bed=surface - THICKNESS, surface=surface, layers=layers, periodic=("x", "y")
    )
    model = build_model(mesh, [[0.0, 0.0], [400.0, 700.0]], friction_mesh=plan)
    velocities = model(log_beta=np.full(plan.nvertices, np.log(BETA))).reshape(2, 2)
    return np.abs(velocities / expected_speed - direction).max()


@pytest.mark.parametrize(
    ("build_model", "expected_speed", "shape"),
    [
        (ice_flow.build_stokes_model, compute_stokes_slab_speed(), "triangles"),
        (ice_flow.build_first_order_model, compute_first_order_slab_speed(), "quadrilaterals"),
    ],
)
def test_a_sliding_slab_has_the_analytic_velocity(build_model, expected_speed, shape):
    assert compute_slab_error(build_model, expected_speed, shape, layers=6) < 1e-4


@pytest.mark.slow
def test_the_slab_converges_at_fourth_order():
    arguments = ice_flow.build_stokes_model, compute_stokes_slab_speed(), "quadrilaterals"
    coarse, fine = (compute_slab_error(*arguments, layers) for layers in (1, 2))
    assert np.log2(coarse / fine) > 3.5


def build_rough_glacier(shape):
    """Return a Stokes model with an inflow over a rough bed, and its parameters."""
    plan = build_square_plan(shape, 4, LENGTH, 0.1)
    mesh = rd.fem.extrude(
        plan,
        bed=lambda x: -0.1 * x[0] - 150 + 50 * np.sin(x[0] / 150) * np.cos(x[1] / 200),
        surface=lambda x: -0.1 * x[0],
        layers=2,
    )
    inflow = np.column_stack([20 + plan.p[1] / 100, 0 * plan.p[1]])
    stakes = [[300.0, 400.0], [800.0, 500.0]]
    model = ice_flow.build_stokes_model(
        mesh, stakes, friction_mesh=plan, fixed={"south": 0, "west": inflow}
    )
    return model, {"log_beta": 1 + np.sin(plan.p[0] / 300)}


@pytest.mark.parametrize(
    "shape", [pytest.param("triangles", marks=pytest.mark.slow), "quadrilaterals"]
)
def test_no_ice_crosses_a_rough_bed_and_mass_is_conserved(shape):
    model, parameters = build_rough_glacier(shape)
    names = ["bed", "surface", *WALLS]
    sensors = rd.fem.sensors(model, [rd.fem.Discharge(name, "u") for name in names])
    flows = dict(zip(names, sensors @ model.state(**parameters), strict=True))
    assert -flows["west"] == pytest.approx(25 * 150 * LENGTH, rel=0.05)
    assert abs(flows["bed"]) < 1e-10 * abs(flows["west"])
    assert abs(sum(flows.values())) < 1e-10 * abs(flows["west"])


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["triangles", "quadrilaterals"])
def test_tangents_and_adjoints_match_finite_differences(shape):
    model, parameters = build_rough_glacier(shape)
    x, rng = parameters["log_beta"], np.random.default_rng(0)
    direction, weights = rng.standard_normal(len(x)), rng.standard_normal(4)
    expected = (model(log_beta=x + 1e-4 * direction) - model(log_beta=x - 1e-4 * direction)) / 2e-4
    equations, _ = model._bind_parameters(parameters)
    with use_double_precision():
        linearisation = equations.linearise_model(x)
        for _ in range(2):  # later products may use other code
            np.testing.assert_allclose(linearisation.apply_jacobian(direction), expected, rtol=1e-5)
            gradient = linearisation.apply_adjoint(weights)
            assert gradient @ direction == pytest.approx(weights @ expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mean", [-4, 0, 8])
def test_newtons_method_converges_from_rest_and_from_a_distant_state(mean):
    model, parameters = build_rough_glacier("quadrilaterals")
    equations, x = cloudpickle.loads(cloudpickle.dumps(model))._bind_parameters(parameters)
    first, second = mean + 2 * np.random.default_rng(0).standard_normal((2, len(x)))
    with use_double_precision():
        cold, warm = equations.solve(first), equations.solve(first, equations.solve(second))
    np.testing.assert_allclose(warm, cold, atol=1e-7 * np.abs(cold).max())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stakes": [[1, 2, 3]]}, "stakes must be a pair"),
        ({"stakes": [[1, 2], [3, np.nan]]}, "Row 2 of stakes"),
        ({"fixed": ["west"]}, "fixed must be"),
        ({"fixed": {"west": 3}}, r"fixed\['west'\] must be a pair"),
    ],
)
def test_invalid_stakes_and_velocities_are_refused(options, message):
    mesh = ice_flow.build_ismip_mesh("A", LENGTH, 2, 1)
    with pytest.raises(rd.InputError, match=message):
        ice_flow.build_first_order_model(mesh, **{"stakes": [1, 2]} | options)


@pytest.mark.slow
@needs_reference_data
@pytest.mark.parametrize(
    ("build_model", "reference"),
    [
        (ice_flow.build_stokes_model, "stokes_oga1"),
        (ice_flow.build_first_order_model, "first_order_rhi2"),
    ],
)
def test_experiment_a_at_5_km_tells_the_two_models_apart(build_model, reference):
    path = DATA_DIRECTORY / "ismip_hom" / "experiment_A_profiles.csv"
    table = np.genfromtxt(path, delimiter=",", names=True)
    table = table[table["L_km"] == 5]
    stakes = 5e3 * np.column_stack([table["x_over_L"], np.full(len(table), 0.25)])
    velocities = build_model(ice_flow.build_ismip_mesh("A", 5e3, 8, 3), stakes)()[::2]
    np.testing.assert_allclose(velocities, table[reference], rtol=0.01)
