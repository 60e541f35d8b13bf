"""The residual form and its bridge from scikit-fem, against exact solutions."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
import skfem
from problems import make_rod_model
from scipy.sparse.linalg import LinearOperator, aslinearoperator, gmres
from skfem.models import laplace
from skfem.models.elasticity import linear_elasticity
from two_field_model import build_two_field_model

import retrodict as rd
from retrodict.numerics import linear


def build_square_basis(refinements, element=None):
    return skfem.Basis(
        skfem.MeshTri().refined(refinements), element or skfem.ElementTriP1(), intorder=6
    )


def compute_exact_solution(p):
    return jnp.sin(2 * p[0]) * jnp.exp(p[1])


@pytest.mark.parametrize(
    ("element", "order"), [(skfem.ElementTriP1(), 2), (skfem.ElementTriP2(), 3)]
)
def test_convergence_rate_on_a_manufactured_solution(element, order):
    """−∇·((1 + k u²) ∇u) = s, with no linear part, and boundary values from a function."""

    def compute_flux(u, grad_u, k):
        return (1 + k * u**2) * grad_u

    def compute_forcing(position, k):
        u, du_dx = (
            compute_exact_solution(position),
            2 * jnp.cos(2 * position[0]) * jnp.exp(position[1]),
        )
        return -3 * u * (1 + k * u**2) + 2 * k * u * (du_dx**2 + u**2)

    errors = []
    for refinements in (3, 4):
        basis = build_square_basis(refinements, element)
        model = rd.fem.model(
            basis,
            terms=[
                rd.fem.Integral(compute_flux, test=lambda v, w: v.grad),
                rd.fem.Integral(compute_forcing),
            ],
            fixed=[
                rd.fem.Fixed(basis.get_dofs(), lambda position: compute_exact_solution(position))
            ],
            outputs=sp.eye_array(basis.N),
        )
        error = skfem.Functional(lambda w: (w.u - np.sin(2 * w.x[0]) * np.exp(w.x[1])) ** 2)
        errors.append(np.sqrt(error.assemble(basis, u=model(k=0.7))))
    assert np.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.15)


def test_sensitivities_pass_a_taylor_test():
    model, point = build_two_field_model()
    sensitivities, rng = model.sensitivities(**point), np.random.default_rng(0)
    for name, value in point.items():
        direction = rng.normal(size=np.shape(value))
        change = np.tensordot(sensitivities[name], direction, np.ndim(value))
        errors = [
            np.linalg.norm(
                model(**point | {name: value + h * direction}) - model(**point) - h * change
            )
            for h in (2e-2, 1e-2)
        ]
        assert np.linalg.norm(change) > 0
        assert errors[0] < 1e-10 or np.log2(errors[0] / errors[1]) == pytest.approx(2, abs=0.1)


def test_a_vector_fields_gradient_is_a_matrix():
    basis = build_square_basis(2, skfem.ElementVector(skfem.ElementTriP1()))
    load = skfem.LinearForm(lambda v, _: -v[1])
    fixed_dofs = basis.get_dofs(lambda p: p[0] == 0)

    def compute_stress(grad_u, lam):
        return grad_u + grad_u.T + lam * jnp.trace(grad_u) * jnp.eye(2)

    term = rd.fem.Integral(compute_stress, test=lambda v, w: v.grad)
    model = rd.fem.model(
        basis,
        terms=term,
        source=load,
        fixed=rd.fem.Fixed(fixed_dofs),
        outputs=sp.eye_array(basis.N),
    )
    system = skfem.condense(
        linear_elasticity(3.0, 1.0).assemble(basis), load.assemble(basis), D=fixed_dofs
    )
    np.testing.assert_allclose(model(lam=3.0), skfem.solve(*system), atol=1e-10)


def test_linear_rod_against_its_formula():
    x = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
    y = make_rod_model(lambda u, k: k**2 * u, cells=400)(k=3.0)
    np.testing.assert_allclose(y, np.sinh(3 * (1 - x)) / np.sinh(3), rtol=1e-4)


def build_scalar_model(physics, source, **options):
    bounds = options.pop("bounds", None)
    term = rd.Term(physics, test=np.eye(1), state={"u": np.eye(1)}, bounds=bounds)
    return rd.ResidualModel(terms=[term], source=[source], outputs=np.eye(1), **options)


def test_damping_makes_a_diverging_iteration_converge():
    model = build_scalar_model(lambda u, k: jnp.arctan(k * u), -0.5, initial=[30.0])
    assert model(k=1.0) == pytest.approx(np.tan(0.5), rel=1e-10)


def test_newton_keeps_its_bounds():
    """The first full step would cross the pole, beyond which lies a root that is not physical."""
    model = build_scalar_model(lambda u, k: u + k / (1 - u), -5.0, bounds={"u": (None, 1)})
    assert model(k=0.01) == pytest.approx(3 - np.sqrt(4.01), rel=1e-10)


def test_failures_name_their_cause():
    with pytest.raises(rd.SolveError, match="did not converge at k=1"):
        build_scalar_model(lambda u, k: u**2 + u + k, 0.0)(k=1.0)
    with pytest.raises(rd.ModelError, match="not finite at k=-1"):
        build_scalar_model(lambda u, k: u + jnp.sqrt(k), 0.0)(k=-1.0)
    with pytest.raises(rd.SolveError, match="singular"):
        build_scalar_model(lambda u, k: 0 * u + k, 0.0)(k=1.0)


def test_operators_with_a_supplied_solver_match_matrices():
    size = 30
    stiffness = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size))

    def build_model(wrap, **options):
        identity = wrap(sp.eye_array(size))
        term = rd.Term(lambda u, k: k * u**3, test=identity, state={"u": identity})
        return rd.ResidualModel(
            terms=[term], linear=wrap(stiffness), source=-0.01, outputs=identity, **options
        )

    matrix_free = build_model(
        aslinearoperator, solver=lambda a: lambda b: gmres(a, b, rtol=1e-13, restart=size)[0]
    )
    assembled = build_model(lambda matrix: matrix)
    np.testing.assert_allclose(matrix_free(k=0.3), assembled(k=0.3), rtol=1e-9)
    np.testing.assert_allclose(
        matrix_free.sensitivities(k=0.3)["k"], assembled.sensitivities(k=0.3)["k"], rtol=1e-8
    )
    problem = rd.Problem(
        matrix_free, {"k": rd.Uniform(0.1, 1)}, np.zeros(size), rd.GaussianNoise(sd=1)
    )
    np.testing.assert_allclose(
        rd.reduce(problem, snapshots="grid", count=5)(k=0.3), matrix_free(k=0.3), rtol=1e-5
    )
    with pytest.raises(rd.InputError, match="pass solver="):
        build_model(aslinearoperator)


@pytest.mark.parametrize("band", [0, 1000], ids=["SuperLU", "banded"])
def test_direct_solvers(monkeypatch, band):
    monkeypatch.setattr(linear, "MAX_BANDWIDTH", band)
    rng = np.random.default_rng(0)
    matrix = sp.csr_array(sp.random_array((60, 60), density=0.05, rng=rng) + sp.eye_array(60))
    rhs = rng.normal(size=(60, 3))
    np.testing.assert_allclose(
        matrix @ linear.DirectSolver(matrix)(matrix).solve(rhs), rhs, atol=1e-10
    )
    assert np.isnan(linear.DirectSolver(matrix)(0 * matrix).solve(rhs)).all()


def build_plate_model(physics, **options):
    basis = build_square_basis(1)
    options = {
        "linear": laplace,
        "fixed": [rd.fem.Fixed(basis.get_dofs())],
        "outputs": sp.eye_array(basis.N),
    } | options
    return rd.fem.model(
        basis, terms=[rd.fem.Integral(physics, bounds=options.pop("bounds", None))], **options
    )


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda: build_plate_model(lambda u, k: k * u)(K=1.0),
            "no parameter 'K'.*Did you mean 'k'",
        ),
        (lambda: build_plate_model(lambda u, k: k * u)(k=np.nan), "'k'.* is nan"),
        (
            lambda: build_plate_model(lambda u, k: k * np.exp(u))(k=1.0),
            "cannot be traced.*jax.numpy",
        ),
        (
            lambda: build_plate_model(lambda grad_u, k: k * grad_u)(k=1.0),
            "returns 2 numbers.*1 test",
        ),
        (
            lambda: build_plate_model(lambda u, k: k * u, outputs=np.eye(3)),
            r"outputs has shape \(3, 3\)",
        ),
        (lambda: build_plate_model(lambda u, k: k * u, bounds={"v": (0, 1)}), "bounds names 'v'"),
        (
            lambda: build_plate_model(lambda u, k: k * u, bounds={"u": (1, 2)})(k=1.0),
            "initial state violates",
        ),
        (
            lambda: build_plate_model(lambda u, k: k * u, fixed=[rd.fem.Fixed([99])]),
            r"fixed\[0\] does not index",
        ),
        (
            lambda: build_plate_model(lambda u, k: k * u, fixed=[([0], 1.0)]),
            "fixed must be a list of Fixed",
        ),
        (lambda: rd.fem.model(skfem.MeshTri(), terms=[], outputs=None), "must be a skfem.Basis"),
        (lambda: build_plate_model(lambda u, k: k * u, names=["u", "v"]), "1 fields"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(rd.InputError, match=message):
        mistake()


def test_combustor_outputs_match_the_published_setup():
    problem = rd.examples.combustor_2d(seed=0)
    assert problem.model.size - len(problem.model.fixed) == 3552
    y = problem.model(lnA=6.7386, E=0.0727)
    assert y[[0, 8, 16]] == pytest.approx([0.070, 0.032, 0.001], abs=6e-4)
    assert problem.noise.sd == pytest.approx(0.015 * y.mean())
    # Without a reaction, every line carries the fuel of the inlet: 13 of 36 cells at 0.2.
    assert problem.model(lnA=-50.0, E=0.1) == pytest.approx(0.2 * 13 / 36, rel=1e-3)
    assert problem.model.state(lnA=7.25, E=0.05).max() < 0.24
    assert not np.array_equal(problem.data, rd.examples.combustor_2d(seed=1).data)


def test_a_matrix_with_unsorted_rows_may_serve_twice():
    """The product of two sparse matrices has unsorted column indices."""
    columns, starts = np.array([1, 0, 2, 1, 0, 2, 1], np.int64), np.array([0, 2, 5, 7], np.int64)
    matrix = sp.csr_array(([-1.0, 2, -1, 3, -1, 4, -1], columns, starts))
    dense, term = (
        matrix.toarray(),
        rd.Term(lambda u, k: k * u - 1, test=np.eye(3), state={"u": matrix}),
    )
    model = rd.ResidualModel(linear=matrix, terms=[term], outputs=np.eye(3))
    np.testing.assert_allclose(model(k=1.0), np.linalg.solve(2 * dense, np.ones(3)))
    np.testing.assert_array_equal(matrix.toarray(), dense)


@pytest.mark.parametrize("kind", [sp.csr_array, aslinearoperator])
def test_a_complex_matrix_is_refused(kind):
    with pytest.raises(rd.InputError, match="test is complex"):
        rd.Term(lambda k: k, test=kind(1j * np.eye(3)))


def test_an_operator_may_compute_in_jax():
    doubled = LinearOperator((3, 3), lambda v: 2 * jnp.asarray(v), dtype=float)
    term, solver = rd.Term(lambda k: -k, test=np.eye(3)), rd.Krylov(lambda jacobian: lambda r: r)
    model = rd.ResidualModel(linear=doubled, terms=[term], outputs=np.eye(3), solver=solver)
    np.testing.assert_allclose(model(k=3.0), 1.5)
    np.testing.assert_allclose(model.sensitivities(k=3.0)["k"], 0.5)
