"""Models on a refined mesh, against closed forms and convergence rates."""

import pickle
import re
from copy import deepcopy

import numpy as np
import pytest
import scipy.sparse as sp
import skfem
from skfem.helpers import dot, grad, inner
from skfem.models import laplace

import retrodict as rd
from retrodict.fem.subdivision import Subdivision
from retrodict.models.pde.refinement import RefinementUnavailable

GRID = np.array([0, 0.4, 1])
MESHES = {
    "line": (skfem.MeshLine(GRID), skfem.ElementLineP2()),
    "triangle": (skfem.MeshTri.init_tensor(GRID, GRID), skfem.ElementTriP2()),
    "quadrilateral": (skfem.MeshQuad.init_tensor(GRID, GRID), skfem.ElementQuad2()),
    "tetrahedron": (skfem.MeshTet.init_tensor(GRID, GRID, GRID), skfem.ElementTetP2()),
    "hexahedron": (skfem.MeshHex.init_tensor(GRID, GRID[::2], GRID[::2]), skfem.ElementHex2()),
}
SENSORS = np.array([[0.33, 0.41], [0.57, 0.72], [0.81, 0.2]])


@pytest.mark.parametrize("cell_type", MESHES)
def test_transfers_are_exact_for_a_quadratic(cell_type):
    basis = skfem.Basis(*MESHES[cell_type], intorder=2)
    subdivision = Subdivision(basis)
    fine_basis = subdivision.fine_basis
    values, fine_values = ((1 + b.doflocs[0]) * b.doflocs[-1] for b in (basis, fine_basis))
    np.testing.assert_allclose(subdivision.prolongation @ values, fine_values, atol=1e-12)
    np.testing.assert_allclose(fine_values[subdivision.injection], values, atol=1e-12)
    np.testing.assert_allclose(
        subdivision.vertex_prolongation @ basis.mesh.p.T, subdivision.fine_mesh.p.T, atol=1e-12
    )
    np.testing.assert_array_equal(
        subdivision.refine_dofs(basis.get_dofs().all()), np.sort(fine_basis.get_dofs().all())
    )


def compute_flux(grad_u, k, scale):
    return -k * scale * grad_u


def compute_boundary_value(position):
    return 1 + position[0]


@pytest.mark.parametrize("order", [1, 2])
def test_a_refined_pde_equals_the_pde_on_the_refined_mesh(order):
    def build_model(mesh):
        mesh = rd.fem.mesh(
            mesh,
            boundaries={"bottom": lambda x: x[1] == 0, "top": lambda x: x[1] == 1},
            zones={"left": lambda x: x[0] < 0.5},
        )
        model = rd.fem.pde(
            mesh,
            flux=compute_flux,
            source={"left": 3.0},
            fixed={"bottom": compute_boundary_value},
            inflow={"top": 2.0},
            fields={"k": "vertices"},
            constants={"scale": 1.0 + (mesh.p[1, mesh.t].mean(axis=0) > 0.5)},
            sensors=[*SENSORS, rd.fem.Average("left"), rd.fem.Outflow("bottom")],
            order=order,
        )
        return model, 1 + mesh.p.sum(axis=0)

    model, k = build_model(skfem.MeshTri().refined(2))
    expected_model, fine_k = build_model(skfem.MeshTri().refined(3))
    np.testing.assert_allclose(deepcopy(model).refine_mesh().model(k=k), expected_model(k=fine_k))
    with pytest.raises(RefinementUnavailable, match="unpickled"):
        pickle.loads(pickle.dumps(model)).refine_mesh()


def test_a_refined_weak_form_equals_the_form_on_the_refined_mesh():
    def build_model(mesh):
        basis = skfem.Basis(mesh, skfem.ElementTriP1())
        bottom, left = (basis.get_dofs(lambda x, i=i: x[i] == 0).all() for i in (1, 0))
        return rd.fem.model(
            basis,
            linear=laplace,
            source=skfem.LinearForm(lambda v, w: w.x[0] * v),
            terms=[
                rd.fem.Integral(lambda u, h: h * u, basis=basis.boundary(lambda x: x[0] == 1)),
                rd.fem.Integral(
                    lambda u, c: c * u, fields={"c": 1 * (mesh.p[0, mesh.t].mean(axis=0) > 0.5)}
                ),
            ],
            fixed=[
                rd.fem.Fixed(left, 1 - basis.doflocs[1, left]),
                rd.fem.Fixed(bottom, 1 + basis.doflocs[0, bottom]),
            ],
            outputs=rd.fem.sensors(basis, SENSORS),
        )

    model, expected_model = (build_model(skfem.MeshTri().refined(n)) for n in (2, 3))
    parameters = {"h": 2.0, "c": [1.0, 5.0]}
    np.testing.assert_allclose(
        model.refine_mesh().model(**parameters), expected_model(**parameters)
    )


def test_large_and_assembled_models_are_not_refined():
    grid = np.linspace(0, 1, 15)
    with pytest.raises(RefinementUnavailable, match="27,000 unknowns"):
        Subdivision(skfem.Basis(skfem.MeshTet.init_tensor(grid, grid, grid), skfem.ElementTetP1()))
    with pytest.raises(RefinementUnavailable, match="matrices"):
        rd.from_matrices(("k", sp.eye_array(2)), np.ones(2), outputs=np.eye(2)).refine_mesh()


def build_channel(mesh, element, stabilisation=0.0, in_linear=True, **options):
    """Return −d Δu + ∂u/∂x = 0, with u = 0 at x = 0 and u = 1 at x = 1."""
    basis = skfem.Basis(mesh, element)

    def compute_upwind_test(v, _):
        return v + stabilisation * v.grad[0]

    terms = [rd.fem.Integral(lambda grad_u, d: d * grad_u, test=lambda v, _: v.grad)]
    if in_linear:
        options["linear"] = skfem.BilinearForm(
            lambda u, v, w: u.grad[0] * compute_upwind_test(v, w)
        )
    else:
        terms.append(rd.fem.Integral(lambda grad_u: grad_u[0], test=compute_upwind_test))
    fixed = [rd.fem.Fixed(basis.get_dofs(lambda x, e=e: x[0] == e).all(), e) for e in (0, 1)]
    return rd.fem.model(basis, terms=terms, fixed=fixed, outputs=sp.eye_array(basis.N), **options)


NODES = np.linspace(0, 1, 21)
LINE = skfem.MeshLine(NODES)
STRIP = skfem.MeshTri.init_tensor(NODES, NODES[:5])


@pytest.mark.parametrize(
    ("mesh", "element", "options"),
    [
        (LINE, skfem.ElementLineP1(), {}),
        (LINE, skfem.ElementLineP2(), {"in_linear": False}),
        (LINE, skfem.ElementLineP1(), {"time": rd.Time(3, 30), "times": [3]}),
        (STRIP, skfem.ElementTriP1(), {"in_linear": False}),
        (skfem.MeshQuad.init_tensor(NODES, NODES[:5]), skfem.ElementQuad1(), {}),
    ],
)
def test_galerkin_advection_is_refused_only_where_it_oscillates(mesh, element, options):
    model = build_channel(mesh, element, **options)
    with pytest.raises(rd.SolveError, match=r"'u' oscillates near \(0\.9.* 0\.05 long"):
        model(d=0.005)
    expected = np.expm1(skfem.Basis(mesh, element).doflocs[0] / 0.1) / np.expm1(10)
    np.testing.assert_allclose(model(d=0.1).ravel(), expected, atol=0.03)


COARSE_NODES = NODES[::2]
COARSE_STRIP = skfem.MeshTri.init_tensor(COARSE_NODES, COARSE_NODES[:2])
COARSE_QUADS = skfem.MeshQuad.init_tensor(COARSE_NODES, COARSE_NODES[:2])


@pytest.mark.parametrize(
    ("mesh", "element", "order"),
    [
        (skfem.MeshLine(COARSE_NODES), skfem.ElementLinePp(4), 4),
        (skfem.MeshLine(COARSE_NODES), skfem.ElementLineHermite(), 3),
        (COARSE_STRIP, skfem.ElementTriP3(), 3),
        (COARSE_QUADS, skfem.ElementQuadS2(), 2),
        (skfem.MeshTri2.from_mesh(COARSE_STRIP), skfem.ElementVector(skfem.ElementTriP2()), 2),
    ],
)
def test_other_elements_are_refused_unless_resolved_or_stabilised(mesh, element, order):
    basis = skfem.Basis(mesh, element)
    is_vector = isinstance(element, skfem.ElementVector)
    ends = basis.get_dofs(lambda x: np.isclose(x[0], x[0].round()))
    dofs = ends.all() if is_vector else ends.all("u")

    def get_x_derivative(v):
        return v.grad[..., 0, :, :]

    model = rd.fem.model(
        basis,
        terms=[
            rd.fem.Integral(lambda grad_u, d: d * grad_u, test=lambda v, _: v.grad),
            rd.fem.Integral(
                lambda grad_u, tau: tau * grad_u[..., 0], test=lambda v, _: get_x_derivative(v)
            ),
        ],
        linear=skfem.BilinearForm(lambda u, v, _: inner(get_x_derivative(u), v)),
        fixed=[rd.fem.Fixed(dofs, basis.doflocs[0, dofs].round())],
        outputs=sp.eye_array(basis.N, format="csr")[basis.nodal_dofs[0]],
    )
    with pytest.raises(rd.SolveError, match="oscillates") as raised:
        model(d=0.005, tau=0)
    advised_length = float(re.search(r"at most (\S+) long", str(raised.value))[1])
    assert 0.9 < advised_length / (2 * order * 0.005) < 1.5
    x = mesh.p[0, : mesh.nvertices]
    np.testing.assert_allclose(model(d=0.1, tau=0), np.expm1(10 * x) / np.expm1(10), atol=0.01)
    np.testing.assert_allclose(model(d=0.005, tau=0.05 / order)[x < 0.75], 0, atol=0.01)


@pytest.mark.parametrize("in_linear", [True, False])
def test_supg_is_accepted(in_linear):
    tau = 0.025 * (1 / np.tanh(5) - 1 / 5)  # nodally exact at a cell Péclet number of 5
    model = build_channel(LINE, skfem.ElementLineP1(), tau, in_linear)
    np.testing.assert_allclose(model(d=0.005), np.exp((NODES - 1) / 0.005), atol=1e-9)
    is_interior = ~np.isin(np.arange(STRIP.nvertices), STRIP.boundary_nodes())
    jitter = np.random.default_rng(0).uniform(-0.012, 0.012, STRIP.p.shape) * is_interior
    irregular = skfem.MeshTri(STRIP.p + jitter, STRIP.t)
    values = build_channel(irregular, skfem.ElementTriP1(), tau, in_linear)(d=0.005)
    np.testing.assert_allclose(values[irregular.p[0] < 0.8], 0, atol=0.01)


def test_a_wave_and_a_steep_conductivity_are_accepted():
    basis = skfem.Basis(LINE, skfem.ElementLineP1())
    common = {"fixed": [rd.fem.Fixed([0], 0.1), rd.fem.Fixed([20], 1)], "outputs": np.eye(21)}
    helmholtz = rd.fem.model(
        basis,
        linear=skfem.BilinearForm(lambda u, v, _: dot(grad(u), grad(v))),
        terms=[rd.fem.Integral(lambda u, k: -(k**2) * u)],
        **common,
    )
    phase = np.arccos((6 - 2 * 1.5**2) / (6 + 1.5**2)) * np.arange(21)  # discrete, for k h = 1.5
    expected = (0.1 * np.sin(phase[::-1]) + np.sin(phase)) / np.sin(phase[-1])
    np.testing.assert_allclose(helmholtz(k=30), expected, atol=1e-9)
    flux = rd.fem.Integral(lambda u, grad_u, d: d * u**3 * grad_u, test=lambda v, _: v.grad)
    model = rd.fem.model(basis, terms=[flux], initial=0.5, **common)
    np.testing.assert_allclose(model(d=1), (1e-4 + (1 - 1e-4) * NODES) ** 0.25, atol=0.06)
