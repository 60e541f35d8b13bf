"""Kronecker operators, the 3-D discretisation, and the Newton–Krylov method."""

import pickle
from functools import reduce

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
import skfem
from scipy.sparse.linalg import aslinearoperator, splu
from scipy.spatial import Delaunay
from skfem.helpers import dot, jump

import retrodict as rd
from retrodict.examples import combustor as flame
from retrodict.examples.combustor3d import build_burner_model
from retrodict.examples.transport import PENALTY, IntervalMesh, Transport
from retrodict.models.layout import Layout
from retrodict.models.pde import slabs
from retrodict.numerics import kronecker, multigrid, resource_limits
from retrodict.numerics.backend import use_double_precision

CORNER = {"lnA": 7.25, "E": 0.05}


@pytest.fixture
def thin_slabs(monkeypatch):
    monkeypatch.setattr(kronecker, "MAX_SLAB_ELEMENTS", 1)
    monkeypatch.setattr(slabs, "SLAB_POINT_COUNT", 1)


def assemble_operator(operator):
    return sp.csr_array(operator @ np.eye(operator.shape[1]))


def draw_factor(rng, shape):
    match rng.integers(4):
        case 0:
            return np.eye(*shape) * rng.normal(size=shape[1])
        case 1:
            return sp.csr_array(np.triu(np.tril(rng.normal(size=shape), 2), -1))
        case 2:
            count = np.gcd(*shape)
            return np.kron(np.eye(count), rng.normal(size=np.divide(shape, count).astype(int)))
    return rng.normal(size=shape) * (rng.random((shape[0], 1)) < 0.8)


@pytest.mark.parametrize("seed", range(12))
def test_kronecker_is_the_sum_of_its_products(seed, thin_slabs):
    rng = np.random.default_rng(seed)
    shapes = [tuple(rng.choice([1, 3, 4, 6], 2)) for _ in range(seed % 3)]
    shapes.insert(rng.integers(len(shapes) + 1), tuple(rng.choice([30, 60], 2)))
    products = [[draw_factor(rng, shape) for shape in shapes] for _ in range(1 + seed % 2)]
    dense = sum(reduce(np.kron, [sp.coo_array(f).toarray() for f in p]) for p in products)
    operator = pickle.loads(pickle.dumps(rd.Kronecker(*products)))
    u, v = rng.normal(size=(dense.shape[1], 2)), rng.normal(size=len(dense))
    np.testing.assert_allclose(operator @ u, dense @ u, atol=1e-11)
    np.testing.assert_allclose(operator.T @ v, v @ dense, atol=1e-11)


def test_the_operator_is_the_one_that_scikit_fem_assembles():
    """From the paper's weak form, on a mesh of hexahedra with faces."""
    lines, speed, kappa = (
        [IntervalMesh(3, 1.5), IntervalMesh(2, 1.0), IntervalMesh(2, 1.0)],
        2.0,
        0.3,
    )
    mesh = skfem.MeshHex.init_tensor(*(np.linspace(0, s.length, s.cells + 1) for s in lines))
    element, h = skfem.ElementDG(skfem.ElementHex2()), 0.5
    cells = skfem.Basis(mesh, element, intorder=4)
    sides = [skfem.InteriorFacetBasis(mesh, element, side=i, intorder=4) for i in (0, 1)]
    inlet, outlet = (
        skfem.FacetBasis(
            mesh, element, facets=lambda x, coordinates=coordinates: x[0] == coordinates, intorder=4
        )
        for coordinates in (0, 1.5)
    )

    def integrate_cell(u, v, w):
        return kappa * dot(u.grad, v.grad) - speed * u * v.grad[0]

    def integrate_interior_facet(u, v, w):
        du, dv = jump(w, u, v)
        upwind = speed * w.n[0] * u * ((w.n[0] > 0) == (w.idx[0] == 0))
        fluxes = dot(u.grad, w.n) * dv + dot(v.grad, w.n) * du
        return upwind * dv + kappa * (PENALTY / h * du * dv - fluxes / 2)

    def integrate_inlet(u, v, w):
        return kappa * (2 * PENALTY / h * u * v - dot(u.grad, w.n) * v - dot(v.grad, w.n) * u)

    matrix = skfem.BilinearForm(integrate_cell).assemble(cells)
    matrix += skfem.asm(skfem.BilinearForm(integrate_interior_facet), sides, sides)
    matrix += skfem.BilinearForm(integrate_inlet).assemble(inlet)
    matrix += skfem.BilinearForm(lambda u, v, w: speed * u * v).assemble(outlet)
    nodes = np.reshape(np.meshgrid(*(s.nodes for s in lines), indexing="ij"), (3, -1))
    nodal_transform = np.linalg.inv(
        cells.probes(nodes).toarray()
    )  # from values at our nodes to theirs
    box = Transport(*lines, speed, kappa)
    np.testing.assert_allclose(
        assemble_operator(box.linear).toarray(),
        nodal_transform.T @ matrix @ nodal_transform,
        atol=1e-11,
    )


def test_a_manufactured_solution_converges_at_third_order():
    speed, kappa = 1.0, 0.1

    def compute_exact_factors(x, y, z):
        return np.cos(np.pi * x), np.cos(np.pi * y) * np.cos(2 * np.pi * z)

    def compute_l2_error(n):
        x, y, z = lines = IntervalMesh(n, 1.0), IntervalMesh(n, 1.0), IntervalMesh(2 * n, 1.0)
        box = Transport(*lines, speed, kappa)
        coordinates = np.meshgrid(x.points, y.points, z.points, indexing="ij")
        u = np.multiply(*compute_exact_factors(*coordinates))
        load = 6 * np.pi**2 * kappa * u + 2 * u**3
        load -= (
            speed * np.pi * np.sin(np.pi * coordinates[0]) * compute_exact_factors(*coordinates)[1]
        )
        inflow = (
            y.integral @ compute_exact_factors(0, y.points[:, None], z.points)[1] @ z.integral.T
        )
        model = rd.ResidualModel(
            terms=[
                rd.Term(lambda u, k: k * u**3, test=box.integral, state={"u": box.interpolation})
            ],
            linear=box.linear,
            source=box.build_inflow_source(inflow) - box.integral @ load.ravel(),
            outputs=box.mass,
            solver=rd.Krylov(lambda jacobian: box.build_inverse(1.0)),
        )
        squares = (box.interpolation @ model.state(k=2.0) - u.ravel()) ** 2
        return np.sqrt((box.integral @ squares).sum())

    assert np.log2(compute_l2_error(5) / compute_l2_error(10)) == pytest.approx(3, abs=0.15)


def test_the_preconditioner_inverts_transport():
    box = Transport(IntervalMesh(20, 2.0), IntervalMesh(3, 1.0), IntervalMesh(4, 1.5), 3.0, 0.01)
    u, inverse = np.random.default_rng(0).normal(size=box.linear.shape[0]), box.build_inverse(5.0)
    shifted = box.linear + 5.0 * box.mass
    np.testing.assert_allclose(inverse(shifted @ u), u, atol=1e-4)
    np.testing.assert_allclose(inverse.transposed(shifted.T @ u), u, atol=1e-4)


@pytest.mark.parametrize("cells", [(4, 3, 3), (22, 4, 5)])
def test_without_reaction_every_plane_carries_the_fuel_that_enters(cells):
    expected = flame.FUEL * (flame.INLET / flame.HEIGHT) ** 2
    np.testing.assert_allclose(build_burner_model(cells)(lnA=-50.0, E=0.1), expected, rtol=1e-8)


@pytest.mark.slow
def test_the_flame_and_its_derivatives_are_those_of_assembled_matrices(thin_slabs):
    model = build_burner_model((4, 3, 3))
    form, (term,) = model.form, model.form.terms
    matrices = {
        "test": assemble_operator(term.test[0]),
        "state": {"u": assemble_operator(term.state[0])},
    }
    direct = rd.ResidualModel(
        terms=[rd.Term(flame.arrhenius, bounds={"u": (None, flame.POLE)}, **matrices)],
        linear=assemble_operator(form.linear),
        source=form.source,
        outputs=assemble_operator(form.outputs),
    )
    u = direct.state(**CORNER)
    assert np.linalg.norm(model.state(**CORNER) - u) < 2e-9 * np.linalg.norm(u)
    sensitivities, weights = direct.sensitivities(**CORNER), np.arange(21.0)
    for name, sensitivity in model.sensitivities(**CORNER).items():
        np.testing.assert_allclose(
            sensitivity, sensitivities[name], atol=1e-7 * np.abs(sensitivity).max()
        )
    with use_double_precision():
        linearisation = model.get_equations(Layout.from_values(CORNER)).linearise_model(
            np.array([7.25, 0.05])
        )
        np.testing.assert_allclose(
            linearisation.apply_adjoint(weights),
            [weights @ s for s in sensitivities.values()],
            1e-6,
        )


def build_tetrahedral_mesh(side):
    rng = np.random.default_rng(0)
    points = np.indices((side,) * 3).reshape(3, -1).T / (side - 1)
    points += (points % 1 != 0) * rng.uniform(-0.3, 0.3, points.shape) / (side - 1)
    cells = Delaunay(points := rng.permutation(points)).simplices
    volumes = np.abs(np.linalg.det(points[cells[:, 1:]] - points[cells[:, :1]]))
    boundaries = {"hot": lambda x: x[0] < 1e-9, "cold": lambda x: x[0] > 1 - 1e-9}
    return rd.fem.mesh(points, cells[volumes > 1e-12], boundaries=boundaries)


def compute_flux(u, grad_u, a):
    return -jnp.exp(a * u) * grad_u


def build_conduction_model(side, **options):
    sensors = [(0.3, 0.5, 0.5), (0.6, 0.2, 0.7), rd.fem.Outflow("cold")]
    fixed = {"hot": 1, "cold": 0}
    return rd.fem.pde(
        build_tetrahedral_mesh(side), flux=compute_flux, fixed=fixed, sensors=sensors, **options
    )


@pytest.fixture
def always_multigrid(monkeypatch):
    monkeypatch.setattr(multigrid, "MIN_UNKNOWNS", 0)
    monkeypatch.setattr(multigrid, "should_use_multigrid", lambda pattern: True)


def test_multigrid_on_an_unstructured_mesh_gives_kirchhoffs_solution():
    """exp(a u) is linear in x."""
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    model, direct = build_conduction_model(9, solver=rd.Krylov()), build_conduction_model(9)
    y, rise = model(a=1.0), np.e - 1
    np.testing.assert_allclose(y, [np.log1p(0.7 * rise), np.log1p(0.4 * rise), rise], rtol=5e-3)
    np.testing.assert_allclose(y, direct(a=1.0), rtol=1e-8)
    np.testing.assert_allclose(*(m.sensitivities(a=1.0)["a"] for m in (model, direct)), rtol=1e-6)
    with use_double_precision():
        gradient = (
            model.get_equations(Layout.from_values({"a": 1.0}))
            .linearise_model(np.ones(1))
            .apply_adjoint(np.ones(3))
        )
    assert gradient == pytest.approx(direct.sensitivities(a=1.0)["a"].sum(), rel=1e-6)
    assert (np.random.get_state()[1] == state).all()  # noqa: NPY002


def test_multigrid_is_chosen_for_a_solid_and_not_for_a_sheet():
    def build_lattice(*sides):
        return sp.csr_array(
            reduce(sp.kron, [sp.diags([1.0] * 3, [-1, 0, 1], (n, n)) for n in sides])
        )

    assert multigrid.should_use_multigrid(build_lattice(30, 30, 30))
    sheet = build_lattice(220, 220)
    assert not multigrid.should_use_multigrid(
        sheet @ sheet @ sheet
    )  # the sparsity pattern of high-order elements
    assert not multigrid.should_use_multigrid(build_lattice(1000, 4, 4))


def build_saddle_model(**options):
    """Return a model of u₀ + u₀³ + u₁ = k and u₀ = 1, whose second row has a zero diagonal."""
    term = rd.Term(lambda u, k: u**3 - k, test=[[1.0], [0.0]], state={"u": [[1.0, 0.0]]})
    linear = [[1.0, 1.0], [1.0, 0.0]]
    return rd.ResidualModel(
        terms=[term], linear=linear, source=[0, -1], outputs=np.eye(2), **options
    )


def test_a_choice_of_multigrid_that_fails_falls_back_on_a_factorisation(always_multigrid):
    model, layout = build_saddle_model(), Layout.from_values({"k": 5.0})
    assert model.get_equations(layout).is_iterative
    assert not build_saddle_model(solver="direct").get_equations(layout).is_iterative
    np.testing.assert_allclose(model(k=5.0), [1, 3])
    np.testing.assert_allclose(model.sensitivities(k=5.0)["k"], [0, 1], atol=1e-12)
    with use_double_precision():
        assert model.get_equations(layout).linearise_model(np.array([5.0])).apply_adjoint(
            np.ones(2)
        ) == pytest.approx(1)


def test_fields_of_very_different_size_both_converge():
    n, small = 40, 1e-9
    line = sp.diags_array([-1.0, 2.2, -1.0], offsets=[-1, 0, 1], shape=(n, n))
    first, second = sp.eye_array(2 * n, format="csr")[:n], sp.eye_array(2 * n, format="csr")[n:]
    options = {
        "terms": [
            rd.Term(lambda v, k: k * v**2 / small - small, test=second.T, state={"v": second}),
            rd.Term(lambda k: -k, test=first.T),
        ],
        "linear": sp.block_diag([line, line]),
        "outputs": second,
        "fields": {"u": np.arange(n), "v": np.arange(n, 2 * n)},
    }
    jacobi = rd.Krylov(lambda jacobian: lambda r: r / jacobian.diagonal())
    np.testing.assert_allclose(
        rd.ResidualModel(**options, solver=jacobi)(k=2.0), rd.ResidualModel(**options)(k=2.0), 1e-7
    )


@pytest.mark.parametrize("in_time", [False, True])
def test_a_tracer_beside_a_pressure_in_si_units(in_time):
    """The tracer concentration is proportional to `level`."""
    boundaries = {"l": lambda x: x[0] == 0, "r": lambda x: x[0] == 1}
    options = {"time": rd.Time(1e7, 3), "times": [1e7], "storage": {"c": lambda c_t: c_t}}
    options["initial"] = {"p": lambda position: 1.01e7 - 1e5 * position[0]}
    model = rd.fem.pde(
        rd.fem.mesh(skfem.MeshTri().refined(3), boundaries=boundaries),
        unknowns=["p", "c"],
        flux={
            "p": lambda grad_p: -1e-12 * grad_p,
            "c": lambda c, grad_c, grad_p: -1e-7 * grad_c - 1e-12 * grad_p * c,
        },
        source={"c": lambda c, level: -1e-7 * c**2 / level},
        fixed={"p": {"l": 1.01e7, "r": 1e7}, "c": {"l": lambda level: level}},
        sensors=[rd.fem.Points([(0.3, 0.5), (0.9, 0.5)], unknown="c")],
        **options if in_time else {},
    )
    np.testing.assert_allclose(model(level=1e-12) / 1e-12, model(level=1e4) / 1e4, rtol=1e-7)


def test_a_field_that_is_zero_by_cancellation_converges():
    n = 30
    line = sp.diags_array([-1.0, 2.2, -1.0], offsets=[-1, 0, 1], shape=(n, n))
    odd = sp.eye_array(n) - sp.eye_array(n, format="csr")[::-1]
    model = rd.ResidualModel(
        terms=[rd.Term(lambda k: -k, test=np.repeat([[1.0], [0.0]], n, axis=0))],
        linear=sp.block_array([[line, None], [odd, line]]),
        outputs=sp.eye_array(2 * n),
        fields={"u": np.arange(n), "v": np.arange(n, 2 * n)},
        solver=rd.Krylov(lambda jacobian: lambda r: r / np.linspace(2, 3, 2 * n)),
    )
    exact = np.r_[splu(line.tocsc()).solve(np.ones(n)), np.zeros(n)]
    np.testing.assert_allclose(model(k=1.0), exact, atol=1e-7)


def test_a_weak_preconditioner_does_not_pass_for_convergence():
    n = 150
    line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n)) * (n + 1) ** 2
    model = rd.ResidualModel(
        terms=[rd.Term(lambda k: -k, test=np.ones((n, 1)))],
        linear=aslinearoperator(line),
        outputs=sp.eye_array(n),
        solver=rd.Krylov(lambda jacobian: lambda r: r, tolerance=1e-6),
    )
    x = np.arange(1, n + 1) / (n + 1)
    np.testing.assert_allclose(model(k=2.0), x * (1 - x), atol=1e-6)


def build_inclusion_model(side, contrast=1.0, penalty=0.0, **options):
    """Return a model of −∇·(k ∇u) = s in a cube with inclusions, and its solution for s = 1."""
    step = sp.diags_array([1.0, -1.0], offsets=[0, -1], shape=(side + 1, side))
    lines = [[step if i == j else sp.eye_array(side) for j in range(3)] for i in range(3)]
    gradient = sp.vstack([reduce(sp.kron, factors) for factors in lines], "csr")
    coordinates = np.indices((side,) * 3).reshape(3, -1)
    k = np.where(abs(gradient) @ (coordinates % 4 > 1).all(axis=0) == 2, contrast, 1.0)
    matrix = gradient.T @ sp.diags_array(k) @ gradient + sp.diags_array(
        penalty * (coordinates[0] == 0)
    )
    load = 1.0 * (coordinates[0] == side - 1)
    term = rd.Term(lambda s: -s, test=load[:, None])
    model = rd.ResidualModel(terms=[term], linear=matrix, outputs=load[None], **options)
    return model, splu(sp.csc_array(matrix)).solve(load)


@pytest.mark.parametrize("hard", [{"side": 5, "penalty": 1e30}, {"side": 13, "contrast": 1e6}])
def test_multigrid_sees_past_a_penalty_and_into_inclusions(hard):
    model, exact = build_inclusion_model(**hard, solver=rd.Krylov())
    np.testing.assert_allclose(model.state(s=1.0), exact, atol=1e-8 * exact.max())


def test_an_error_that_the_preconditioner_ignores_is_not_accepted():
    """The solver must converge at a contrast of 100. At 1e11 it is accurate or returns NaN."""
    jacobi = rd.Krylov(lambda jacobian: sp.diags_array(1 / jacobian.diagonal()).dot)

    def compute_relative_errors(contrast):
        model, exact = build_inclusion_model(6, contrast=contrast)
        solution = jacobi(model.form.linear)(model.form.outputs.toarray()[0])
        return np.abs(solution - exact) / exact.max()

    assert compute_relative_errors(100.0).max() < 1e-6
    errors = compute_relative_errors(1e11)
    assert np.isnan(errors).all() or errors.max() < 1e-3


def test_equations_in_time_take_an_iterative_solver():
    options = {"storage": lambda u_t: u_t, "time": rd.Time(0.1, 4), "times": [0.1]}
    options |= {"flux": compute_flux, "fixed": {"hot": 1}, "sensors": [(0.3, 0.5, 0.5)]}
    exact = rd.Krylov(lambda jacobian: splu(sp.csc_array(jacobian)).solve)
    y = [
        rd.fem.pde(build_tetrahedral_mesh(4), solver=solver, **options)(a=0.5)
        for solver in (None, exact)
    ]
    np.testing.assert_allclose(*y, rtol=1e-8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rd.Kronecker(np.eye(2), np.eye(2)), "takes lists of matrices"),
        (lambda: rd.Kronecker([np.eye(2)], [np.eye(3)]), r"shapes \[\(2, 2\)\] and \[\(3, 3\)\]"),
        (lambda: rd.Kronecker([np.ones(3)]), r"its shape is \(3,\)"),
        (lambda: rd.Kronecker([sp.eye_array(10**5)]), "at most 16,777,216 entries"),
        (lambda: rd.Kronecker([[[np.nan]]]), "factor"),
        (lambda: rd.Krylov(np.eye(2)), "must be a function of the Jacobian"),
        (lambda: build_saddle_model(solver="lu"), "Unknown solver 'lu'"),
        (lambda: rd.Krylov(tolerance=1), "between 1e-14 and 1e-3"),
        (lambda: rd.Krylov()(sp.csr_array([[1.0, 1.0], [1.0, 0.0]])), "none in row 1"),
        (
            lambda: build_saddle_model(solver=rd.Krylov(lambda j: None))(k=1.0),
            "must return a function",
        ),
        (
            lambda: build_saddle_model(solver=rd.Krylov(lambda j: np.sum))(k=1.0),
            r"returns shape \(\)",
        ),
        (lambda: rd.examples.combustor_3d(cells=(12, 6)), "3 whole numbers"),
        (lambda: rd.examples.combustor_3d(cells=(900, 900, 900)), "10,000,000 in all"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(rd.InputError, match=message):
        call()


def test_a_solve_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(resource_limits, "get_memory_limit", lambda: 10**5)
    with pytest.raises(rd.InputError, match=r"needs about 0\.000\d+ GB of memory"):
        build_burner_model((4, 3, 3))(**CORNER)
