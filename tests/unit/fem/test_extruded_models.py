"""Weak forms on extruded meshes, against exact solutions and integrals."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import skfem
from extruded_meshes import WALLS, build_square_plan

import retrodict as rd
from retrodict.models.pde.refinement import RefinementUnavailable
from retrodict.results.plots.geometry import PlotGeometry

SHAPES = ["triangles", "quadrilaterals"]
SOLVED_SHAPES = ["triangles", pytest.param("quadrilaterals", marks=pytest.mark.slow)]
BOUNDARIES = ("bed", "surface", *WALLS)
DIFFUSION = rd.fem.Integral(lambda grad_u: grad_u, test=lambda v, _: v.grad)


def build_wedge_mesh(shape, layers=(0, 0.3, 1)):
    """Return a distorted unit square between the bed 0.2 x and the surface 1 + 0.5 y."""
    plan = build_square_plan(shape, 3, distortion=0.1)
    return rd.fem.extrude(plan, bed=0.2 * plan.p[0], surface=lambda x: 1 + x[1] / 2, layers=layers)


def build_diffusion_model(mesh, order=1, **options):
    defaults = {
        "unknowns": {"u": rd.fem.Lagrange(order)},
        "terms": [DIFFUSION],
        "fixed": {"bed": 0},
        "sensors": [0.5, 0.5],
    }
    return rd.fem.extruded_model(mesh, **defaults | options)


@pytest.mark.parametrize("shape", SOLVED_SHAPES)
def test_a_linear_solution_is_exact_with_fluxes_through_every_boundary(shape):
    gradient, points = np.array([1.0, -2.0, 3.0]), np.array([[0.3, 0.6, 0.5], [1.0, 0.2, 0.9]])
    inflow = rd.fem.Integral(lambda normal: -normal @ gradient, basis=BOUNDARIES[:-1])
    model = build_diffusion_model(
        build_wedge_mesh(shape),
        order=2,
        linear=[inflow],
        fixed={"north": lambda position, level: level + position @ gradient},
        sensors=[points, rd.fem.Points([0.4, 0.4]), rd.fem.Average("bed")],
    )
    expected = 2 + np.vstack([points, [0.4, 0.4, 1.2], [0.5, 0.5, 0.1]]) @ gradient
    np.testing.assert_allclose(model(level=2.0), expected, atol=1e-10)
    np.testing.assert_allclose(model.sensitivities(level=2.0)["level"], 1, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("order", [1, 2])
def test_a_periodic_solution_converges_at_the_order_of_its_elements(shape, order):
    def compute_solution(position):  # periodic at equal depth below the sloping surface
        x, y, z = position
        return jnp.sin(2 * np.pi * x) * jnp.cos(2 * np.pi * y) * jnp.exp(z + 0.3 * x)

    def compute_source(position):
        x, y, z = position
        cross_term = 1.2 * np.pi * jnp.cos(2 * np.pi * x) * jnp.cos(2 * np.pi * y)
        return (1.09 - 8 * np.pi**2) * compute_solution(position) + cross_term * jnp.exp(
            z + 0.3 * x
        )

    points = np.random.default_rng(0).uniform([0, 0, -0.7], [1, 1, -0.35], (400, 3))
    errors = []
    for cell_count in (8, 16):
        mesh = rd.fem.extrude(
            build_square_plan(shape, cell_count, distortion=0.05),
            bed=lambda x: -0.3 * x[0] - 1 + 0.1 * np.sin(2 * np.pi * x[1]),
            surface=lambda x: -0.3 * x[0],
            layers=cell_count // 4,
            periodic=("x", "y"),
        )
        options = {"fixed": {("bed", "surface"): compute_solution}, "sensors": points}
        source = rd.fem.Integral(compute_source)
        model = build_diffusion_model(mesh, order, linear=[source], **options)
        errors.append(np.linalg.norm(model() - np.asarray(compute_solution(points.T))))
    assert np.log2(errors[0] / errors[1]) == pytest.approx(order + 1, abs=0.3)


@pytest.mark.parametrize("shape", SHAPES)
def test_discharges_match_their_integrals(shape):
    model = build_diffusion_model(
        build_wedge_mesh(shape), unknowns={"u": rd.fem.Lagrange((2, 3), components=3)}
    )
    x, y, z = model.space.compute_points(0)
    state = np.column_stack([2 + 0 * x, y, z]).ravel()  # its divergence is 2

    def measure_discharge(through):
        return (rd.fem.sensors(model, rd.fem.Discharge(through)) @ state).item()

    assert measure_discharge(BOUNDARIES) == pytest.approx(2 * 1.15)
    assert measure_discharge("east") == pytest.approx(2 * 1.05)
    assert measure_discharge([[0.5, 0], [0.5, 0.3], [0.5, 1]]) == pytest.approx(2 * 1.15)
    assert measure_discharge([[0, 0.4], [1, 0.4]]) == pytest.approx(-0.4 * 1.1)


def test_fields_and_constants_on_the_plan_act_in_the_columns_and_on_the_bed():
    plan, other_plan = build_square_plan("quadrilaterals", 2), build_square_plan("triangles", 3)
    zones = np.arange(plan.nelements) % 2

    def compute_excess(u, a, b, c, depth):
        return u - a - b - c[1] - depth

    mesh = rd.fem.extrude(plan, bed=0, surface=2, layers=1)
    fields = {"a": other_plan, "b": zones}
    model = build_diffusion_model(
        mesh,
        terms=[rd.fem.Integral(compute_excess, fields=fields)],
        constants={"c": plan.p.T},
        fixed=None,
        sensors=[[0.3, 0.9, 0.5], rd.fem.Average()],
    )
    parameters = {"a": 3 * other_plan.p[0], "b": np.array([1.0, 1.0])}
    np.testing.assert_allclose(model(**parameters), [0.9 + 1 + 0.9 + 1.5, 1.5 + 1 + 0.5 + 1])
    np.testing.assert_allclose(model.sensitivities(**parameters)["b"][1], [0.5, 0.5])

    robin = rd.fem.Integral(lambda u, a: 1e9 * (u - a), basis="bed", fields={"a": other_plan})
    model = build_diffusion_model(mesh, terms=[DIFFUSION, robin], fixed={}, sensors=[0.3, 0.9, 0])
    np.testing.assert_allclose(model(a=parameters["a"]), 0.9, rtol=1e-6)


@pytest.mark.parametrize("shape", SOLVED_SHAPES)
def test_a_refined_model_has_the_same_domain_parameters_and_boundary_values(shape):
    mesh = build_wedge_mesh(shape)
    x, y = mesh.plan.p
    source = rd.fem.Integral(lambda u, a: u - a, fields={"a": mesh.plan})
    inflow = rd.fem.Integral(lambda normal: normal[1] - normal[0], basis=("bed", "surface"))
    options = {"fixed": {tuple(WALLS): x - y}, "sensors": [[0.3, 0.6, 0.5], rd.fem.Average("bed")]}
    model = build_diffusion_model(mesh, 2, terms=[DIFFUSION, source], linear=[inflow], **options)
    fine, prolongation, order = model.refine_mesh()
    assert order == 3
    assert fine.size > 5 * model.size
    # Both meshes represent the solution x - y exactly.
    np.testing.assert_allclose(fine(a=x - y), [-0.3, 0], atol=1e-10)
    np.testing.assert_allclose(fine.state(a=x - y), prolongation @ model.state(a=x - y), atol=1e-10)


def test_a_large_model_says_why_it_is_not_refined():
    mesh = rd.fem.extrude(build_square_plan("quadrilaterals", 30), bed=0, surface=1, layers=9)
    with pytest.raises(RefinementUnavailable, match="about 76,880 unknowns"):
        build_diffusion_model(mesh).refine_mesh()


def test_the_operators_of_a_term_equal_their_sparse_matrices():
    model = build_diffusion_model(
        build_wedge_mesh("triangles"),
        unknowns={"u": rd.fem.Lagrange(2, components=3)},
        fixed={"west": (0, None, None)},
        sliding=("bed", "north"),
    )
    term, rng = model.form.terms[0], np.random.default_rng(0)
    for operator in [term.state[7], term.test[7], term.test[2].T]:
        columns = rng.standard_normal((operator.shape[1], 2))
        np.testing.assert_allclose(operator @ columns, operator.tocsr() @ columns, atol=1e-12)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_default_map_of_a_state_shows_the_surface(shape):
    mesh = build_wedge_mesh(shape)
    points, cells, _ = build_diffusion_model(mesh).geometry
    surface = PlotGeometry(points, cells).cut_section()
    np.testing.assert_allclose(surface.interpolate_values(points[2]), 1 + mesh.plan.p[1] / 2)
    x, y = surface.points[:, surface.cells]
    areas = (x * np.roll(y, 1, axis=0) - y * np.roll(x, 1, axis=0)).sum(axis=0) / 2
    assert np.abs(areas).sum() == pytest.approx(1)


def test_a_mesh_survives_pickling():
    mesh = rd.fem.extrude(
        build_square_plan("triangles", 2), bed=lambda x: x[0], surface=3, layers=2, periodic="y"
    )
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(mesh)).node_columns, mesh.node_columns)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plan": skfem.MeshTet()}, "two-dimensional"),
        ({"plan": skfem.MeshTri().with_boundaries({"bed": lambda x: x[0] == 0})}, "Rename it"),
        ({"bed": lambda x: x[0]}, r"At \(1, 0\) the bed is at 1"),
        ({"bed": np.zeros(5)}, r"bed has shape \(5,\)"),
        ({"bed": lambda x, y: 0}, "must take one array"),
        ({"surface": np.nan}, "finite"),
        ({"layers": 0}, "layers must be from 1"),
        ({"layers": [0, 0.7, 0.5, 1]}, "increase"),
        ({"periodic": "z"}, "axis in periodic"),
        ({"periodic": "x", "bed": lambda x: 0.5 * x[0]}, "change by 0.5 and 0"),
        ({"periodic": "x", "plan": skfem.MeshTri.init_lshaped()}, "no edge opposite"),
    ],
)
def test_extrude_refuses_invalid_arguments(options, message):
    arguments = {"plan": build_square_plan("triangles", 2), "bed": 0, "surface": 1, "layers": 2}
    with pytest.raises(rd.InputError, match=message):
        rd.fem.extrude(**arguments | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unknowns": "u"}, "rd.fem.Lagrange"),
        ({"order": 3}, "horizontal order"),
        ({"terms": []}, "at least one"),
        ({"fixed": {"base": 0}}, "boundary"),
        ({"fixed": {"bed": np.zeros(3)}}, "9 vertices"),
        ({"sliding": "bed"}, "two or three components"),
        ({"unknowns": {"u": rd.fem.Lagrange(1, 2)}, "sliding": "bed"}, "no vertical component"),
        ({"sensors": [2.0, 0.5]}, r"\(2, 0.5\) is outside"),
        ({"sensors": [0.5, 0.5, 1.5]}, "between the bed and the surface"),
        ({"sensors": rd.fem.Outflow("east")}, "use rd.fem.Discharge"),
        ({"sensors": rd.fem.Discharge("east")}, "not a velocity"),
        ({"constants": {"k": np.ones(9)}}, "No function takes"),
        ({"linear": [rd.fem.Integral(lambda u: u**2)]}, "affine"),
        ({"linear": [rd.fem.Integral(lambda u, k: k * u)]}, "takes 'k'"),
        ({"terms": [rd.fem.Integral(lambda normal: normal[0])]}, "geometry of the volume"),
        ({"terms": [rd.fem.Integral(lambda grad_u: grad_u[0], basis="bed")]}, "only in the volume"),
        ({"terms": [rd.fem.Integral(lambda u: u, test=lambda v, w: v * w.x)]}, "test function"),
        ({"terms": [rd.fem.Integral(lambda a: a, fields={"a": skfem.MeshTet()})]}, "on a plan"),
        (
            {"terms": [rd.fem.Integral(lambda a: a, fields={"a": skfem.MeshTri().scaled(0.5)})]},
            "does not cover",
        ),
    ],
)
def test_extruded_model_refuses_invalid_arguments(options, message):
    mesh = rd.fem.extrude(build_square_plan("triangles", 2), bed=0, surface=1, layers=1)
    with pytest.raises(rd.InputError, match=message):
        build_diffusion_model(mesh, **options)


def test_a_bed_whose_interpolant_crosses_the_surface_is_refused():
    plan = build_square_plan("quadrilaterals", 1)
    mesh = rd.fem.extrude(plan, bed=lambda x: -0.01 - (x[0] > 0.9), surface=0, layers=1)
    with pytest.raises(rd.InputError, match="interpolated bed lies above"):
        build_diffusion_model(mesh)


def test_other_model_builders_name_the_one_for_an_extruded_mesh():
    mesh = build_wedge_mesh("triangles")
    with pytest.raises(rd.InputError, match="extruded_model"):
        rd.fem.pde(mesh, flux=lambda grad_u: -grad_u, sensors=[0.5, 0.5])
    with pytest.raises(rd.InputError, match="extrude"):
        rd.fem.pde(
            mesh.plan,
            flux=lambda grad_u: -grad_u,
            fixed={"west": 0},
            sensors=rd.fem.Discharge("east"),
        )
