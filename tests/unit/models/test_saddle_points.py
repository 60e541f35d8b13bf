"""The multilevel solver of saddle points and thin cells, against the direct solver."""

import pickle
from contextlib import suppress
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
import skfem
from saddle_cases import build_darcy_model, build_stokes_model, build_strip, copy_as_matrices
from scipy.sparse.linalg import spsolve
from skfem.helpers import dot

import retrodict as rd
from retrodict.examples import ice_flow
from retrodict.models.layout import Layout
from retrodict.models.pde import solver_selection
from retrodict.numerics import column_gmres, line_multigrid, multigrid, multilevel
from retrodict.numerics.backend import use_double_precision

slow = pytest.mark.slow


@pytest.fixture
def small_coarse_level(monkeypatch):
    monkeypatch.setattr(line_multigrid, "MAX_COARSE_UNKNOWNS", 60)


@pytest.fixture
def always_multilevel(monkeypatch):
    monkeypatch.setattr(solver_selection, "MIN_SADDLE_UNKNOWNS", 0)
    monkeypatch.setattr(solver_selection, "MIN_WORK_RATIO", 0)


def linearise_model(model, parameters):
    """Return the equations of `model`, the flat `parameters`, and the linearisation there."""
    layout = Layout.from_values(parameters)
    equations, x = model.get_equations(layout), layout.pack(parameters, "the test")
    with use_double_precision():
        return equations, x, equations.linearise_model(x)


def count_iterations(model, parameters):
    """Return the iterations of one linear solve to 1e-9 with the Jacobian at the solution."""
    equations, x, linearisation = linearise_model(model, parameters)
    with use_double_precision():
        system = equations.build_system(linearisation.state, x)[1]
        rhs = equations.compute_residual(0 * linearisation.state, x)
    assert np.isfinite(system.build_factorisation(1e-9).solve(rhs)).all()
    return system.iteration_count


def assert_equal_to_direct(model, direct, parameters, tolerance=1e-7):
    """Compare each field of the state, of a tangent and of an adjoint, and the gradient."""
    (equations, x, actual), (_, _, expected) = (
        linearise_model(m, parameters) for m in (model, direct)
    )
    assert equations.is_iterative
    weights, direction = np.cos(np.arange(len(actual.y))), np.cos(np.arange(len(x)))
    with use_double_precision():
        results = [
            (item.state, item.solve_tangent(direction), item.solve_adjoint(weights))
            for item in (actual, expected)
        ]
        gradients = [item.apply_adjoint(weights) for item in (actual, expected)]
    # An adjoint's boundary values are reactions, which have other units.
    partitions = direct.fields, direct.fields, direct.blocks
    for state, expected_state, partition in zip(*results, partitions, strict=True):
        for rows in partition.values():
            atol = tolerance * np.abs(expected_state[rows]).max()
            np.testing.assert_allclose(state[rows], expected_state[rows], rtol=0, atol=atol)
    np.testing.assert_allclose(*gradients, atol=tolerance * np.abs(gradients[1]).max())


def is_below_top(x):
    return x[1] < 1 - 1e-9


def is_channel_wall(x):
    return np.abs(x[1] - 0.5) > 0.5 - 1e-9


def compute_inclusion_viscosity(position):
    return jnp.where(jnp.abs(position - 0.5).max() < 0.25, 1e6, 1.0)


def compute_bed(x):
    return 0.3 * np.sin(x / 20)


def build_sliding_model(**options):
    strip = build_strip(40, 4, 200.0)
    x, y = strip.p
    mesh = skfem.MeshTri(np.array([x, y + (1 - y) * compute_bed(x)]), strip.t)
    return build_stokes_model(
        mesh, lambda x: x[0] == 0, is_sliding=lambda x: x[1] < compute_bed(x[0]) + 0.01, **options
    )


def build_tetrahedral_model(**options):
    mesh = skfem.MeshTet.init_tensor(*[np.linspace(0, 1, 5)] * 3)
    element = skfem.ElementVector(skfem.ElementTetP2()) * skfem.ElementTetP1()
    return build_stokes_model(mesh, is_below_top, element=element, **options)


def build_case(name, build, a=1.0, max_iterations=45, marks=slow):
    return pytest.param(build, a, max_iterations, id=name, marks=marks)


square, build_flow = build_strip(12, 12), partial(partial, build_stokes_model)
MINI = skfem.ElementVector(skfem.ElementTriMini()) * skfem.ElementTriP1()
CASES = [
    build_case("enclosed", build_flow(square, lambda x: x[0] > -1, is_enclosed=True), marks=()),
    build_case("sliding on thin cells", build_sliding_model),
    build_case("mixed Darcy", partial(build_darcy_model, build_strip(16, 16)), 5.0),
    build_case("long channel", build_flow(build_strip(100, 4, 100.0), is_channel_wall)),
    build_case("viscosity over six decades", build_flow(square, is_below_top), 14.0),
    build_case("stiff inclusion", build_flow(square, is_below_top, compute_inclusion_viscosity)),
    build_case("SI units", build_flow(square, is_below_top, lambda position: 1e9)),
    build_case(
        "nearly incompressible solid",
        build_flow(build_strip(30, 5, 6.0), lambda x: x[0] == 0, compressibility=1e-5),
    ),
    build_case("Navier-Stokes", build_flow(square, is_below_top, density=500.0), 0.0, 60),
    build_case("bubble element", build_flow(square, is_below_top, element=MINI), 1.0, 60),
    build_case("tetrahedra", build_tetrahedral_model),
]


@pytest.mark.parametrize(("build", "a", "max_iterations"), CASES)
def test_states_and_derivatives_equal_those_of_the_direct_solver(
    build, a, max_iterations, small_coarse_level
):
    model = build(solver=rd.Krylov())
    assert_equal_to_direct(
        model, copy_as_matrices(model, fields=model.fields, fixed=model.fixed), {"a": a}
    )
    assert count_iterations(model, {"a": a}) <= max_iterations


@slow
@pytest.mark.parametrize("has_fields", [False, True])
def test_a_saddle_point_of_matrices_needs_no_mesh(has_fields, small_coarse_level):
    direct = build_stokes_model(square, is_below_top)
    model = copy_as_matrices(
        direct, fields=direct.fields if has_fields else None, solver=rd.Krylov()
    )
    assert_equal_to_direct(model, direct, {"a": 3.0})
    assert count_iterations(model, {"a": 3.0}) <= 120


def build_ice_model(build, length, cells, layers, **options):
    """Return ISMIP-HOM's experiment C on the bed of experiment A, and its parameters."""
    mesh = ice_flow.build_ismip_mesh("A", length, cells, layers)
    model = build(mesh, [(length / 4, length / 3)], friction_mesh=mesh.plan, **options)
    return model, {"log_beta": ice_flow.compute_ismip_log_beta(mesh.plan.p, length)}


@slow
@pytest.mark.parametrize("length", [5e3, 160e3])
@pytest.mark.parametrize("build", [ice_flow.build_stokes_model, ice_flow.build_first_order_model])
def test_ice_flow_equals_that_of_the_direct_solver(build, length, small_coarse_level):
    model, parameters = build_ice_model(build, length, 5, 3, solver=rd.Krylov())
    assert_equal_to_direct(model, build_ice_model(build, length, 5, 3)[0], parameters)


@slow
def test_iterations_do_not_grow_with_the_mesh():
    counts = [
        count_iterations(
            build_stokes_model(build_strip(4 * n, n, 100.0), is_below_top, solver=rd.Krylov()),
            {"a": 7.0},
        )
        for n in (6, 24)
    ]
    assert counts[1] <= 1.5 * counts[0]


@pytest.fixture(scope="module")
def small_flow():
    return build_stokes_model(build_strip(6, 6), is_below_top)


def build_jacobian(model):
    with use_double_precision():
        equations = model.get_equations(Layout.from_values({"a": 1.0}))
        return equations.assemble_jacobian(np.zeros(model.size), np.ones(1))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_columns_are_solved_independently(small_flow, is_transposed, small_coarse_level):
    jacobian = build_jacobian(small_flow)
    solver = multilevel.MultilevelSolver(small_flow.form.fields, 1e-9, small_flow.describe_nodes())
    scales = np.r_[1e-200, 1e200, np.ones(16), 0.0, np.nan]
    unit_rhs = np.random.default_rng(0).normal(size=(small_flow.size, len(scales)))
    expected = np.linalg.solve((jacobian.T if is_transposed else jacobian).toarray(), unit_rhs)
    factor = solver(jacobian)
    for solvers, tolerance in [(factor, 1e-7), (factor.inexact, 1e-3)]:
        actual = solvers.select_solver(is_transposed)(unit_rhs * scales)
        atol = tolerance * np.abs(expected).max()
        np.testing.assert_allclose(actual[:, :-2] / scales[:-2], expected[:, :-2], atol=atol)
        assert not actual[:, -2].any()
        assert np.isnan(actual[:, -1]).all()


def test_newton_tangents_and_adjoints_share_one_preconditioner(small_flow, monkeypatch):
    builds, build = [], multilevel.build_line_multigrid
    monkeypatch.setattr(
        multilevel, "build_line_multigrid", lambda *a: builds.append(1) or build(*a)
    )
    model = copy_as_matrices(small_flow, fields=small_flow.fields, solver=rd.Krylov())
    linearisation = linearise_model(model, {"a": 1.0})[2]
    with use_double_precision():
        linearisation.apply_adjoint(linearisation.apply_jacobian(np.ones(1)))
    assert len(builds) == 1
    assert linearisation.is_linear_solve


def test_a_solve_that_does_not_converge_is_an_error(small_flow, monkeypatch):
    monkeypatch.setattr(column_gmres, "CYCLE_STEPS", 1)
    with pytest.raises(rd.SolveError, match="did not converge"):
        copy_as_matrices(small_flow, solver=rd.Krylov())(a=1.0)


@slow
def test_a_singular_system_without_a_solution_is_an_error():
    """The source of mass has no outlet."""
    model = build_stokes_model(build_strip(4, 4), lambda x: x[0] > -1, solver=rd.Krylov())
    model.form.source[model.fields["p"]] = 1.0
    with pytest.raises(rd.SolveError):
        model(a=0.0)


@slow
def test_a_pressure_without_a_level_gives_the_right_velocity_or_an_error(small_coarse_level):
    mesh, is_wall = build_strip(6, 6), lambda x: x[0] > -1
    pinned = build_stokes_model(mesh, is_wall, is_enclosed=True)
    rows, expected = pinned.fields["u"], pinned.state(a=0.0)
    with suppress(rd.SolveError):
        actual = build_stokes_model(mesh, is_wall, solver=rd.Krylov()).state(a=0.0)
        np.testing.assert_allclose(actual[rows], expected[rows], atol=1e-7 * expected[rows].max())


@slow
def test_a_multiplier_for_the_mean_pressure_falls_back_on_a_factorisation(
    always_multilevel, small_coarse_level
):
    flow = build_stokes_model(build_strip(8, 8), lambda x: x[0] > -1)
    mean = sp.csr_array(np.isin(np.arange(flow.size), flow.fields["p"])[None], dtype=float)
    matrix = sp.block_array([[build_jacobian(flow), mean.T], [mean, None]], format="csc")
    load = np.r_[flow.form.source, 0.0]
    terms = [rd.Term(lambda a: -a, test=load[:, None])]
    model = rd.ResidualModel(terms=terms, linear=matrix, outputs=load[None])
    assert model.get_equations(Layout.from_values({"a": 1.0})).is_iterative
    np.testing.assert_allclose(model.state(a=1.0), spsolve(matrix, load), atol=1e-9)


@slow
@pytest.mark.parametrize("zero_field", ["u", "p"])
def test_a_field_that_is_zero_converges(small_flow, zero_field, small_coarse_level):
    """A fluid at rest has no velocity, and a shear flow no pressure."""
    jacobian, expected = build_jacobian(small_flow), np.cos(np.arange(small_flow.size))
    expected[small_flow.fields[zero_field]] = 0
    load = jacobian @ expected
    model = rd.ResidualModel(
        terms=[rd.Term(lambda a: -a, test=load[:, None])],
        linear=jacobian,
        outputs=load[None],
        fields=small_flow.fields,
        solver=rd.Krylov(),
    )
    np.testing.assert_allclose(model.state(a=1.0), expected, atol=1e-7)


def build_thin_conduction_model(order, **options):
    """Return non-linear conduction along an insulated plate whose cells have the aspect 1:160."""
    axis = np.linspace(0, 200, 11)
    mesh = rd.fem.mesh(
        skfem.MeshHex.init_tensor(axis, axis[:5], np.linspace(0, 0.5, 5)),
        boundaries={"hot": lambda x: x[0] == 0, "cold": lambda x: x[0] == 200},
    )
    return rd.fem.pde(
        mesh,
        flux=lambda u, grad_u, a: -jnp.exp(a * u) * grad_u,
        fixed={"hot": 1, "cold": 0},
        sensors=[(70, 30, 0.2), rd.fem.Outflow("cold")],
        order=order,
        **options,
    )


@slow
@pytest.mark.parametrize("order", [1, 2])
def test_thin_cells_of_a_balance_law_need_few_iterations(order, small_coarse_level):
    model = build_thin_conduction_model(order, solver=rd.Krylov())
    # The adjoint's reactions amplify errors of the state by the squared aspect ratio.
    assert_equal_to_direct(model, build_thin_conduction_model(order), {"a": 1.0}, 1e-5)
    assert count_iterations(model, {"a": 1.0}) <= 20


@slow
def test_plain_multigrid_finds_the_lines_of_thin_cells(small_coarse_level):
    """Finite differences in a layer with a fixed left side, on cells of the aspect 1:160."""
    across, along = (sp.eye_array(n - 1, n) - sp.eye_array(n - 1, n, k=1) for n in (10, 200))
    matrix = sp.kronsum(160.0**2 * across.T @ across, along.T @ along, "csr")
    matrix = sp.csr_array(matrix + sp.diags_array(1.0 * (np.arange(2000) < 10)))
    expected = np.cos(np.arange(2000) / 300)
    precondition, error = multigrid.build_multigrid(matrix), expected
    for _ in range(10):
        error = error - precondition(matrix @ error)
    assert np.abs(error).max() < 1e-3


@slow
def test_a_saddle_point_in_time_equals_that_of_the_direct_solver(small_coarse_level):
    options = {"time": rd.Time(0.02, 3), "times": [0.02]}
    options["capacity"] = skfem.BilinearForm(lambda u, p, v, q, _: dot(u, v))
    actual, expected = (
        build_stokes_model(build_strip(6, 6), is_below_top, solver=solver, **options)(a=1.0)
        for solver in (rd.Krylov(), None)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-7)


def test_an_error_that_the_preconditioner_ignores_is_not_accepted():
    diagonal = np.linspace(1, 2, 20)[:, None]
    gains = np.r_[0.0, np.ones(19)][:, None]
    gmres = column_gmres.ColumnGmres(
        lambda x: diagonal * x, lambda r: gains * r, np.ones(20), [slice(None)]
    )
    assert np.isnan(gmres.solve(np.ones(20), 1e-9)).all()


@slow
def test_an_automatic_choice_that_fails_falls_back_on_a_factorisation(
    small_flow, always_multilevel, monkeypatch
):
    model = copy_as_matrices(small_flow)
    assert model.get_equations(Layout.from_values({"a": 1.0})).is_iterative
    direct = copy_as_matrices(small_flow, solver="direct")
    linearisation = linearise_model(model, {"a": 1.0})[2]
    monkeypatch.setattr(column_gmres, "CYCLE_STEPS", 1)
    expected = direct.sensitivities(a=1.0)["a"]
    np.testing.assert_allclose(model.sensitivities(a=1.0)["a"], expected, rtol=1e-9)
    with use_double_precision():
        assert linearisation.apply_adjoint(np.ones(3)) == pytest.approx(expected.sum(), rel=1e-6)


def test_the_choice_follows_the_cost_of_a_factorisation():
    def is_iterative(*sides):
        """Return the choice for a staggered grid's Darcy flow with `sides` cells."""
        eyes = [sp.eye_array(n) for n in sides]
        steps = [sp.eye_array(n + 1, n) - sp.eye_array(n + 1, n, k=-1) for n in sides]
        gradient = sp.vstack(
            [
                sp.kron(sp.kron(*(f := [*eyes[:i], steps[i], *eyes[i + 1 :]])[:2]), f[2])
                for i in range(3)
            ]
        )
        linear = sp.block_array([[sp.eye_array(gradient.shape[0]), gradient], [gradient.T, None]])
        outputs = sp.csr_array(np.ones((1, linear.shape[0])))
        terms = [rd.Term(lambda a: a, test=outputs.T)]
        model = rd.ResidualModel(terms=terms, linear=linear, outputs=outputs)
        return model.get_equations(Layout.from_values({"a": 1.0})).is_iterative

    assert is_iterative(16, 16, 16)
    assert not is_iterative(450, 3, 3)
    assert not is_iterative(5, 5, 5)


def test_a_pickled_model_keeps_its_nodal_structure(small_flow):
    restored = pickle.loads(pickle.dumps(small_flow.describe_nodes))()
    np.testing.assert_array_equal(restored.lines, small_flow.describe_nodes().lines)
