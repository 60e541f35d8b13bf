"""Models from meshes: orders against manufactured solutions, exact fluxes, files and bad input."""

import math
from copy import deepcopy

import jax.numpy as jnp
import meshio
import numpy as np
import pytest
import skfem
from paths import DATA_DIRECTORY, ROOT, needs_reference_data
from problems import make_problem
from scipy.special import exp1

import retrodict as rd
from retrodict.fem import Average, Outflow, Points, PointSource, pde
from retrodict.fem.integrals import build_field_operator
from retrodict.fem.space import get_positive_quadrature
from retrodict.results.vtk import _write_vtu

PLATE = ROOT / "docs" / "tutorials" / "plate.msh"
SIDES = {
    name: lambda x, axis=axis, end=end: np.isclose(x[axis], end)
    for name, axis, end in [("left", 0, 0), ("right", 0, 1), ("bottom", 1, 0), ("top", 1, 1)]
}
HALVES = {"near": lambda x: x[0] < 0.5, "far": lambda x: x[0] > 0.5}


def build_box(cells=4, mesh_type=skfem.MeshTri):
    axes = [np.linspace(0, 1, cells + 1)] * mesh_type().dim()
    tensor_mesh = mesh_type.init_tensor(*axes)
    middle = tensor_mesh.facets[:, tensor_mesh.facets_satisfying(lambda x: np.isclose(x[0], 0.5))].T
    return rd.fem.mesh(tensor_mesh, boundaries=SIDES | {"middle": middle}, zones=HALVES)


def compute_flux(grad_u, k):
    return -k * grad_u


def compute_exact_solution(position, xp=jnp):
    """Return the manufactured solution, whose derivative in z is zero at z = 0 and z = 1."""
    depth = 1 + xp.cos(np.pi * position[2]) / 4 if len(position) == 3 else 1
    return xp.exp(position[0] + position[1] / 2) * depth


def compute_source(position):
    curvature = jnp.cos(np.pi * position[2]) * np.pi**2 / 4 if len(position) == 3 else 0
    return curvature * compute_exact_solution(position[:2]) - 1.25 * compute_exact_solution(
        position
    )


@pytest.mark.slow_cases("MeshTet1-1-6", "MeshTri1-2-4")
@pytest.mark.parametrize(
    ("mesh_type", "order", "cells"),
    [
        (skfem.MeshTri, 1, 8),
        (skfem.MeshTri, 2, 4),
        (skfem.MeshTet, 1, 6),
        (skfem.MeshTet, 2, 4),
        (skfem.MeshQuad, 2, 4),
        (skfem.MeshHex, 1, 4),
    ],
)
def test_convergence_orders_of_solution_and_outflow(mesh_type, order, cells):
    errors = []
    for mesh in (build_box(cells, mesh_type), build_box(2 * cells, mesh_type)):
        model = pde(
            mesh,
            flux=compute_flux,
            source=compute_source,
            fixed={("left", "bottom"): lambda position: compute_exact_solution(position)},
            inflow={
                "right": lambda u, position: 3 * compute_exact_solution(position) - 2 * u,
                "top": lambda position: compute_exact_solution(position) / 2,
            },
            sensors=[Outflow("left")],
            order=order,
        )
        basis = model.space.scalar_basis
        fine = skfem.Basis(
            mesh, basis.elem, quadrature=get_positive_quadrature(mesh.refdom, 2 * order + 2)
        )
        *u, outflow = model.state(k=1)
        error = np.asarray(fine.interpolate(np.array(u))) - compute_exact_solution(
            fine.mapping.F(fine.X), np
        )
        errors.append([np.sum(error**2 * fine.dx) ** 0.5, abs(outflow - 2 * np.expm1(0.5))])
    solution, flow = np.log2(np.divide(*errors))
    assert abs(solution - (order + 1)) < 0.25
    assert flow > order + 0.7


def test_two_coupled_fields_in_time():
    """c_t + s_t − c″ = 0 and s_t = c − 2 s, whose mode sin πx decays as one exponential."""
    rate = np.roots([1, 3 + np.pi**2, 2 * np.pi**2]).max()
    errors = []
    for cells in (8, 32):
        model = pde(
            rd.fem.mesh(skfem.MeshLine(np.linspace(0, 1, cells + 1)), boundaries=ENDS),
            unknowns=["c", "s"],
            flux={"c": lambda grad_c, k: -k * grad_c},
            storage={"c": lambda c_t, s_t: c_t + s_t},
            source={"s": lambda c, s: c - 2 * s},
            fixed={"c": {("left", "right"): 0}},
            initial={
                "c": lambda position: (rate + 2) * jnp.sin(np.pi * position[0]),
                "s": lambda position: jnp.sin(np.pi * position[0]),
            },
            sensors=[Points(0.5, "c"), Average(unknown="s"), Outflow("left", "c")],
            time=rd.Time(1, 8 * cells),
            times=[1],
        )
        errors.append(model(k=1)[0] / np.exp(rate) - [rate + 2, 2 / np.pi, (rate + 2) * np.pi])
    np.testing.assert_allclose(np.log(np.divide(*errors)) / np.log(4), 2, atol=0.2)


ENDS = {name: SIDES[name] for name in ("left", "right")}


@pytest.mark.parametrize("order", [1, 2])
def test_layers_in_series_are_exact(order):
    model = pde(
        build_box(),
        flux=compute_flux,
        fixed={"left": lambda hot: hot},
        inflow={"right": lambda u: -4 * u, "middle": 3},
        fields={"k": ["near", "far"]},
        sensors=[
            *(Outflow(side) for side in ("left", "right", "top")),
            Outflow("middle", towards=(-1, 0.3)),
            *(Average(name) for name in ("middle", "near", "right")),
        ],
        order=order,
    )
    middle = (7 * 4 + 3) / (4 + 0.8)  # the conductances to either end
    left, right = 4 * (middle - 7), 0.8 * middle
    expected = [left, right, 0, (left - right) / 2, middle, (7 + middle) / 2, right / 4]
    for variant in filter(None, [deepcopy(model), model.coarse]):
        np.testing.assert_allclose(variant(k=[2, 0.5], hot=7), expected, atol=1e-11)


def test_outflows_balance_the_sources_and_have_derivatives():
    mesh = build_box()
    model = pde(
        mesh,
        flux=lambda u, grad_u, k, shape: -k * (1 + u**2) * shape @ grad_u,
        source={"far": lambda gain: gain},
        points=PointSource(
            [(0.3, 0.4), (0.1, 0.95)], lambda q, on: q * on, each="q", constants={"on": [1, 2]}
        ),
        fixed={"left": 1, "top": lambda position: position[0] + 1},
        inflow={"right": 0.25},
        fields={"k": "vertices"},
        constants={"shape": {"near": np.eye(2), "far": [[2, 0.5], [0.5, 1]]}},
        sensors=[Outflow(side) for side in SIDES],
    )
    field = rd.Matern(mesh, sd=0.3, length=1, log=True)
    flows = model(k=field.sample(seed=0), gain=3, q=[-1, 0.1])
    np.testing.assert_allclose([flows.sum(), flows[1]], [1.5 - 0.8, -0.25], 1e-9)
    prior = {"k": field, "gain": rd.Normal(0, 1), "q": rd.Normal(np.zeros(2), 0.1)}
    assert rd.check_derivatives(make_problem(model, prior, flows, 0.1)).passed


@pytest.mark.parametrize("order", [1, 2])
def test_outflows_balance_where_three_fixed_boundaries_meet(order):
    mesh = rd.fem.mesh(build_box(2, skfem.MeshTet), boundaries={"floor": lambda x: x[2] == 0})
    fixed_names = ("left", "top", "floor", "middle")
    sensors = [Outflow(name) for name in fixed_names]
    model = pde(
        mesh, flux=compute_flux, source=5, fixed={fixed_names: 0}, sensors=sensors, order=order
    )
    np.testing.assert_allclose(model(k=2).sum(), 5)


def test_a_well_follows_theis_and_forecasts():
    axis = np.sinh(np.linspace(-5, 5, 31)) / 3
    model = pde(
        rd.fem.mesh(skfem.MeshTri.init_tensor(axis, axis), boundaries={"far": lambda _: True}),
        flux=compute_flux,
        storage=0.5,
        fixed={"far": 0},
        points=[PointSource((0, 0), lambda t, rate: rate * (t > 1))],
        sensors=[(0.6, 0.8)],
        outflows=Outflow("far"),
        order=2,
        time=rd.Time(3, 60, breaks=[1]),
        times=[2, 3],
    )
    theis = 3 / (4 * np.pi * 2) * exp1(0.5 / (4 * 2 * np.array([[1], [2]])))
    np.testing.assert_allclose(model(k=2, rate=3), theis, 5e-3)
    forecast_model = model.observing(
        rd.fem.sensors(model, [Outflow("far")]), times=[3000], time=rd.Time(3000, 50)
    )
    np.testing.assert_allclose(forecast_model(k=2, rate=3), 3, 1e-5)


def test_a_reduced_model_with_an_outflow_is_loaded_with_the_users_functions(tmp_path):
    model = pde(
        build_box(8),
        flux=compute_flux,
        source=1,
        fixed={("left", "top"): 0},
        fields={"k": ["near", "far"]},
        sensors=[(0.7, 0.2), Outflow("left")],
    )
    problem = make_problem(model, {"k": rd.Uniform([1, 1], 3)}, [0, 0], 1)
    rd.reduce(problem, snapshots="grid", count=4).save(tmp_path / "reduced.npz")
    loaded_model = rd.load(tmp_path / "reduced.npz", physics=[compute_flux])
    np.testing.assert_allclose(loaded_model(k=[1.2, 2.5]), model(k=[1.2, 2.5]), 1e-5)


@pytest.mark.parametrize("mesh_type", [skfem.MeshTri, skfem.MeshTet])
def test_quadrature_is_minimal_with_positive_weights(mesh_type):
    mesh = build_box(2, mesh_type)
    assert all(get_positive_quadrature(mesh.refdom, degree)[1].min() > 0 for degree in range(6))
    model = pde(mesh, flux=compute_flux, fixed={"left": 0}, sensors=Average())
    assert model.form.terms[0].point_count == mesh.nelements


@needs_reference_data
@pytest.mark.parametrize(
    ("name", "counts", "sensor", "expected"),
    [
        ("square", {"left": 8, "right": 8, "top": 8}, Outflow("top"), -4),
        ("box", {"back": 104, "front": 104, "top": 104}, Outflow("front"), -6),
        ("cuubat", {"boundary": 66, "interface": 66}, Outflow("interface", towards=(1, 0, 0)), -2),
        (
            "cylinder_stokes",
            {"left": 14, "right": 10, "bottom": 5, "top": 7, "ball": 11},
            Outflow("ball"),
            4,
        ),
    ],
)
def test_the_reference_meshes_pass_the_patch_test(name, counts, sensor, expected):
    path = DATA_DIRECTORY / "gmsh_meshes" / f"{name}.msh"
    mesh = rd.fem.mesh(path)
    assert {name: len(facets) for name, facets in mesh.boundaries.items()} == counts
    assert set(mesh.subdomains) <= {"all", "both"}
    slope = np.arange(1, mesh.dim() + 1)
    model = pde(
        rd.fem.mesh(path, boundaries={"edge": lambda _: True}),
        flux=compute_flux,
        fixed={"edge": lambda position: position @ slope},
        sensors=[sensor],
    )
    np.testing.assert_allclose(model.state(k=2), np.r_[slope @ mesh.p, expected], atol=1e-10)


CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0.5, 0.5]])
FAN = np.array([[0, 1, 4], [1, 4, 2], [2, 3, 4], [0, 3, 4]])  # in both orientations


@pytest.mark.parametrize(
    ("name", "options", "labels"),
    [
        ("a.msh", {"file_format": "gmsh22", "binary": False}, None),
        ("a.vtu", {}, None),
        ("a.mesh", {}, "medit:ref"),
    ],
)
def test_planar_mesh_with_constant_z_unused_points_and_line_elements(
    tmp_path, name, options, labels
):
    points = np.r_[[[9, 9, 9]], np.insert(CORNERS, 2, 5, axis=1)]
    cells = [("line", [[4, 1]]), ("triangle", np.r_[FAN, FAN[:1]] + 1)]
    tags = [[7], [1, 1, 2, 2, 3]]
    data = {"gmsh:physical": tags, "gmsh:geometrical": tags}
    meshio.Mesh(points, cells, cell_data=data).write(tmp_path / name, **options)
    mesh = rd.fem.mesh(tmp_path / name, labels=labels)
    np.testing.assert_array_equal(mesh.p.T, CORNERS)
    assert {k: v.tolist() for k, v in mesh.subdomains.items()} == {
        "1": [0, 1],
        "2": [2, 3],
        "3": [0],
    }
    assert mesh.facets[:, mesh.boundaries["7"]].tolist() == [[0], [3]]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint64", ">i4"])
def test_vtk_output_takes_any_integer_type_of_connectivity(tmp_path, dtype):
    mesh = build_box(9)  # the offsets of its 162 cells overflow 8 bits
    _write_vtu(mesh.p, mesh.t.astype(dtype), {}, False, tmp_path / "a.vtu")
    np.testing.assert_array_equal(rd.fem.mesh(tmp_path / "a.vtu").t, mesh.t)


@pytest.mark.parametrize("keyword", ["Triangles", "TrianglesP2"])
def test_second_order_medit_file_is_refused_with_the_cause(tmp_path, keyword):
    (tmp_path / "a.mesh").write_text(f"MeshVersionFormatted 2\n {keyword}\n 1\n 1 2 3 4 5 6 1\n")
    with pytest.raises(rd.InputError, match=f"its {keyword} are of higher order"):
        rd.fem.mesh(tmp_path / "a.mesh")


def test_hexahedra_with_sets_of_nodes(tmp_path):
    ring = np.c_[CORNERS[:4], np.zeros(4)]
    points, cells = np.r_[ring, ring + np.array([0, 0, 2])], [("hexahedron", [np.arange(8)])]
    sets = {"floor": np.arange(4), "roof": np.arange(4, 8)}
    meshio.Mesh(points, cells, point_sets=sets).write(tmp_path / "a.inp")
    model = pde(
        tmp_path / "a.inp",
        flux=compute_flux,
        fixed={"floor": 0},
        inflow={"roof": 3},
        sensors=[(0.2, 0.7, 1.5), Outflow("floor")],
    )
    np.testing.assert_allclose(model(k=1), [4.5, 3])


def test_truncated_file_is_refused(tmp_path, capsys):
    data = PLATE.read_bytes()
    for end in [*range(0, len(data), len(data) // 12), len(data) - 15]:
        (tmp_path / "truncated.msh").write_bytes(data[:end])
        with pytest.raises(rd.InputError, match=r"truncated\.msh"):
            rd.fem.mesh(tmp_path / "truncated.msh")
    assert capsys.readouterr() == ("", "")


def read_as_vtu(cells, points=CORNERS):
    meshio.Mesh(np.c_[points, np.zeros(len(points))], cells).write("a.vtu")
    return rd.fem.mesh("a.vtu")


def build_fan(point):
    return rd.fem.mesh(np.r_[CORNERS[:4], [point]], FAN)


def build_steady_model(mesh=None, **overrides):
    defaults = {"flux": compute_flux, "fixed": {"left": 0}, "sensors": [(0.5, 0.5)]}
    return pde(mesh or build_box(), **defaults | overrides)


def build_disconnected_mesh():
    return rd.fem.mesh(np.r_[CORNERS, CORNERS + 2], np.r_[FAN, FAN + 5], boundaries=SIDES)


INVALID_INPUTS = {
    "Unknown boundary 'lfet': choose from 'left', 'right'.*mean 'left'": lambda: build_steady_model(
        fixed={"lfet": 0}
    ),
    "Unknown zone 'clay': choose from 'near', 'far'": lambda: build_steady_model(
        fields={"k": ["clay"]}
    ),
    "Unknown zone or boundary 'x'": lambda: build_steady_model(sensors=Average("x")),
    "'k' has no value in 16 cells": lambda: build_steady_model(fields={"k": ["near"]}),
    "No function asks for 'K'": lambda: build_steady_model(fields={"K": "cells"}),
    r"sensors\[1\].* at \(2, 0.5\), is outside": lambda: build_steady_model(
        sensors=[(0, 0), (2, 0.5)]
    ),
    "PointSource.points.* is outside": lambda: build_steady_model(points=PointSource((2, 2), 1)),
    "Cell 1 .* is inverted, or overlaps": lambda: build_fan((1.5, 0.5)),
    "Cell 1 .* is degenerate": lambda: build_fan((1, 0.5)),
    "two or more, and increase": lambda: rd.fem.mesh([0, 2, 1]),
    "twisted": lambda: rd.fem.mesh(CORNERS, [[0, 1, 3, 2]]),
    "numbered from 0 to 4": lambda: rd.fem.mesh(CORNERS, FAN + 1),
    "Nothing fixes the level of 'u', so": lambda: build_steady_model(fixed={}, inflow={"left": 1}),
    r"separate part of the mesh at \(2, 2\)": lambda: build_steady_model(build_disconnected_mesh()),
    "both fixed and given an inflow": lambda: build_steady_model(inflow={"left": 1}),
    "cannot be traced by JAX": lambda: build_steady_model(source=lambda u: math.exp(u))(k=1),
    "runs up the gradient": lambda: build_steady_model(flux=lambda grad_u, k: k * grad_u),
    "must ask for a rate": lambda: build_steady_model(
        storage=lambda s: s, time=rd.Time(1), times=[1]
    ),
    "no value at the start": lambda: build_steady_model(
        sensors=Outflow("left"), time=rd.Time(1), times=[0]
    ),
    "needs times=": lambda: build_steady_model(time=rd.Time(1)),
    "Say what is read there": lambda: build_steady_model(sensors=["left"]),
    "say true or false": lambda: rd.fem.mesh(CORNERS, FAN, zones={"a": lambda x: x[0] - 1}),
    "give time=": lambda: build_steady_model(storage=1),
    "towards=": lambda: build_steady_model(sensors=Outflow("middle")),
    "outflows=": lambda: rd.fem.sensors(build_steady_model(), Outflow("left")),
    "a dictionary by unknown": lambda: build_steady_model(unknowns=["u", "v"]),
    "order must be 1": lambda: build_steady_model(order=3),
    "is true at no centre": lambda: rd.fem.mesh(CORNERS, FAN, zones={"a": lambda x: x[0] > 5}),
    "no side of a cell": lambda: rd.fem.mesh(CORNERS, FAN, boundaries={"a": [[0, 2]]}),
    "Cannot read the mesh none.msh: .*not found": lambda: rd.fem.mesh("none.msh"),
    "Could not deduce file format": lambda: rd.fem.mesh(__file__),
    "just one of": lambda: read_as_vtu([("pyramid", [[0, 1, 2, 3, 4]])]),
    "add a Physical Surface": lambda: read_as_vtu([("line", [[0, 1], [1, 2]])]),
    "has no cells": lambda: read_as_vtu([("vertex", [[0]])]),
}


@pytest.mark.parametrize("message", INVALID_INPUTS)
def test_invalid_input_is_refused(message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rd.InputError, match=message):
        INVALID_INPUTS[message]()


def build_unsteady_model(**overrides):
    defaults = {"flux": compute_flux, "sensors": [(0.25, 0.5), (0.5, 0.5)], "times": [0, 40]}
    return pde(build_box(), time=rd.Time(40, 20), **defaults | overrides)


@pytest.mark.parametrize("order", [1, 2])
def test_initial_state_reads_fields_and_constants(order):
    model = build_unsteady_model(
        initial=lambda first: first, fields={"first": "vertices"}, order=order
    )
    np.testing.assert_allclose(model(k=1, first=build_box().p[0]), [[0.25, 0.5], [0.5, 0.5]], 1e-6)
    model = build_unsteady_model(
        initial=lambda first, scale: first * scale,
        fields={"first": ["near", "far"]},
        constants={"scale": 2},
        order=order,
    )
    np.testing.assert_allclose(model(k=1, first=[1, 3]), [[2, 4], [4, 4]], 1e-6)
    sensitivities = model.sensitivities(k=1, first=[1, 3])["first"]
    np.testing.assert_allclose(sensitivities, [[2, 0], [1, 1], [1, 1], [1, 1]], atol=1e-6)


def test_undetermined_unsteady_values_are_refused():
    with pytest.raises(rd.InputError, match="Nothing fixes the level"):
        build_unsteady_model(storage=0)
    with pytest.raises(rd.InputError, match="'steady'"):
        build_unsteady_model(initial="stedy", fixed={"left": 1})
    model = build_unsteady_model(fixed={"left": 1}, outflows=Outflow("left"))
    with pytest.raises(rd.InputError, match="no value at the start"):
        model.observing(rd.fem.sensors(model, [Outflow("left")]), times=[1])


@pytest.mark.parametrize("side", [0, 1])
def test_cellwise_field_is_evaluated_on_the_side_of_the_facet_basis(side):
    mesh = build_box()
    basis, middle = skfem.Basis(mesh, skfem.ElementTriP1()), mesh.boundaries["middle"]
    facets = skfem.FacetBasis(mesh, basis.elem, facets=middle, side=side)
    operator = build_field_operator("k", basis.with_element(skfem.ElementTriP0()), facets)
    expected = np.repeat(mesh.f2t[side, middle], facets.dx.shape[1])
    np.testing.assert_allclose(operator @ np.arange(mesh.nelements), expected)
