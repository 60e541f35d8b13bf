"""Adjoints, the MAP point and the low-rank posterior."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
import skfem
from monte_carlo import MAX_STANDARD_ERRORS
from problems import make_darcy_problem, make_linear_field_problem, make_problem
from scipy import optimize
from scipy.sparse.linalg import splu

import retrodict as rd
from retrodict.evaluation import point_linearisation
from retrodict.models.pde.assembly import JacobianAssembler
from retrodict.numerics import linear, randomised
from retrodict.numerics.backend import use_double_precision
from retrodict.optimisation import newton_cg

EQUATIONS = {
    "symmetric": {},
    "quadratic": {"element": skfem.ElementTriP2()},
    "non-linear": {"physics": lambda u, grad_u, m: jnp.exp(m) * (1 + u**2) * grad_u},
    "advected": {"physics": lambda u, grad_u, m: jnp.exp(m) * grad_u + jnp.array([2.0, 1]) * u},
    "observed": {"observe": lambda y, top: top * y[:5] ** 2},
    "own solver": {
        "physics": lambda u, grad_u, m: jnp.exp(m) * grad_u + u,
        "solver": lambda matrix: splu(matrix.tocsc()).solve,
    },
}


@pytest.mark.parametrize("name", EQUATIONS)
def test_dot_product_and_taylor_tests(name):
    problem = make_darcy_problem(**EQUATIONS[name])
    layout, rng = problem.joint.layout, np.random.default_rng(0)
    x, v = (
        problem.joint.transform_latent(rng.normal(size=layout.size)),
        rng.normal(size=layout.size),
    )
    w = rng.normal(size=problem.data.size)
    with use_double_precision():
        model = problem.model.get_equations(layout).linearise_model(x)
        problem.model(**layout.unpack(x + 0.1 * v))  # must not disturb the kept factorisation
        first, tangent, repeated = (
            model.apply_adjoint(w),
            model.apply_jacobian(v),
            model.apply_adjoint(w),
        )
    assert first @ v == pytest.approx(w @ tangent, rel=1e-10)
    np.testing.assert_allclose(repeated, first, atol=1e-13)
    remainders = [
        np.linalg.norm(problem.model(**layout.unpack(x + h * v)) - model.y - h * tangent)
        for h in (1e-2, 1e-3)
    ]
    assert np.log10(remainders[0] / remainders[1]) == pytest.approx(2, abs=0.05)
    report = rd.check_derivatives(problem)
    assert report.passed
    assert report.dot_product < 1e-10
    assert max(test.error for test in report.tests) < 1e-7


def test_a_linear_equation_is_factorised_once_for_all_its_derivatives(monkeypatch):
    problem, calls = make_darcy_problem(), []
    factorise = JacobianAssembler.__call__
    monkeypatch.setattr(JacobianAssembler, "__call__", lambda *a: calls.append(1) or factorise(*a))
    gaussian = rd.laplace(problem)
    assert len(calls) == gaussian.full_solves < 20


@pytest.mark.parametrize("advantage", [0, 1e9])
def test_symmetric_solvers(advantage, monkeypatch):
    monkeypatch.setattr(linear, "BAND_ADVANTAGE", advantage)
    root = sp.random_array((40, 40), density=0.1, rng=0)
    matrix, rhs = root @ root.T + sp.eye_array(40), np.ones((40, 2))
    upper = linear.extract_upper_triangle(matrix)
    solver = linear.SymmetricSolver(upper)
    first, second = solver(upper.data), solver(2 * upper.data)
    np.testing.assert_allclose(matrix @ first(rhs), rhs)
    np.testing.assert_allclose(matrix @ second(rhs), rhs / 2)
    assert solver(-upper.data) is None


@pytest.mark.parametrize("advantage", [0, 1e9])
def test_an_indefinite_symmetric_equation(advantage, monkeypatch):
    """The leading 2 × 2 block is singular, which defeats a factorisation without pivoting."""
    monkeypatch.setattr(linear, "BAND_ADVANTAGE", advantage)
    matrix = np.eye(6) + np.eye(6, k=1) + np.eye(6, k=-1)
    term = rd.Term(lambda k: -k, test=np.arange(1.0, 7)[:, None])
    model = rd.ResidualModel(terms=[term], linear=matrix, outputs=np.eye(6))
    np.testing.assert_allclose(matrix @ model(k=2.0), 2 * np.arange(1, 7))
    assert rd.check_derivatives(make_problem(model, {"k": rd.Normal(0, 1)}, np.ones(6), 1))


def test_check_derivatives_names_the_wrong_parameter():
    def apply_adjoint(w, a, b):
        return {"a": w * b, "b": 1.01 * w @ a}

    prior = {"a": rd.Normal(np.ones(3), 1), "b": rd.LogNormal(2, 1)}
    report = rd.check_derivatives(
        make_problem(rd.BlackBox(lambda a, b: a * b, adjoint=apply_adjoint), prior, np.ones(3), 1)
    )
    assert not report
    assert "The adjoint is wrong for 'b'" in repr(report)
    assert [test.passed for test in report.tests] == [True, False]


@pytest.mark.slow
def test_a_solver_that_ignores_the_transpose_is_refused(monkeypatch):
    for limit in (
        "MAX_ITERATIONS",
        "MAX_CG_ITERATIONS",
    ):  # with such an adjoint, descents reach both
        monkeypatch.setattr(newton_cg, limit, 3)
    physics = EQUATIONS["advected"]["physics"]
    exact = make_darcy_problem(physics=physics)
    cached_solvers = []

    def reuse_forward_factorisation(matrix):
        cached_solvers[:] = (
            cached_solvers if matrix.format == "csc" else [splu(matrix.tocsc()).solve]
        )
        return cached_solvers[0]

    problem = make_darcy_problem(physics=physics, solver=reuse_forward_factorisation)
    np.testing.assert_allclose(problem.data, exact.data)
    with pytest.raises(rd.InputError, match="the transpose for an adjoint"):
        rd.invert(problem, seed=0)


def build_forward_mode_model(a):
    def predict_outputs(f):
        return jax.lax.while_loop(
            lambda s: s[0] < 1, lambda s: (s[0] + 1, a @ f), (0, a @ (0 * f))
        )[1]

    return rd.Differentiable(predict_outputs)


MODELS = {
    "adjoint": None,
    "jacobian": lambda a: rd.BlackBox(lambda f: a @ f, jacobian=lambda f: a),
    "jax": lambda a: rd.Differentiable(lambda f: a @ f),
    "forwards only": build_forward_mode_model,
}


@pytest.mark.parametrize("sketched", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_low_rank_posterior_matches_the_dense_formula(name, sketched, monkeypatch):
    monkeypatch.setattr(
        point_linearisation,
        "MAX_EXPLICIT_SIZE",
        0 if sketched else point_linearisation.MAX_EXPLICIT_SIZE,
    )
    problem, mean, covariance = make_linear_field_problem(model=MODELS[name])
    gaussian = rd.laplace(problem)
    np.testing.assert_allclose(gaussian.parameters["f"], mean, atol=1e-5)
    np.testing.assert_allclose(gaussian.covariance("f"), covariance, atol=1e-6)
    np.testing.assert_allclose(gaussian.variance["f"], np.diag(covariance), atol=1e-6)
    draws = gaussian.sample(5000, seed=0)["f"]
    assert np.abs(
        draws.var(axis=0) / np.diag(covariance) - 1
    ).max() < MAX_STANDARD_ERRORS * np.sqrt(2 / 5000)


def test_a_truncated_update_is_the_optimal_one():
    """Spantini et al. (2015): it differs from the posterior only by the omitted eigenvalues."""
    problem, _, covariance = make_linear_field_problem()
    values, truncated = rd.laplace(problem).eigenvalues, rd.laplace(problem, rank=4)
    ratios = np.sort(np.linalg.eigvals(np.linalg.solve(covariance, truncated.covariance("f"))).real)
    np.testing.assert_allclose(ratios[::-1][:7], np.r_[1 + values[4:], 1], rtol=1e-4)


def test_map_of_a_field_with_scalars_is_that_of_a_dense_optimiser():
    problem = make_darcy_problem(cells=4)
    joint = problem.joint

    def compute_residuals(z):
        y = problem.model(**joint.layout.unpack(joint.transform_latent(z)))
        return np.r_[(y - problem.data) / problem.noise.sd, z]

    dense = optimize.least_squares(compute_residuals, np.zeros(joint.dim), xtol=1e-12, ftol=1e-12)
    gaussian, expected = rd.laplace(problem), joint.layout.unpack(joint.transform_latent(dense.x))
    for name, value in expected.items():
        np.testing.assert_allclose(gaussian.parameters[name], value, atol=1e-4)
    variance = np.linalg.inv(dense.jac.T @ dense.jac)[0, 0]
    assert gaussian.sd["source"] == pytest.approx(0.3 * np.sqrt(variance), rel=1e-3)  # of its log


def test_a_failed_solve_in_the_line_search_is_a_step_too_long():
    failures = []

    def predict_outputs(f):
        if f.mean() > 1.2:
            failures.append(1)
            raise RuntimeError("blew up")
        return np.exp(3 * f.mean())

    black_box = rd.BlackBox(
        predict_outputs, adjoint=lambda w, f: w * 3 * predict_outputs(f) / f.size + 0 * f
    )
    problem = make_problem(black_box, {"f": rd.Brownian(np.arange(1, 61) / 6)}, [np.exp(3)], 0.01)
    assert rd.laplace(problem).parameters["f"].mean() == pytest.approx(1, abs=1e-4)
    assert failures


def test_best_fit_of_a_field():
    problem, mean, _ = make_linear_field_problem(size=1200)
    np.testing.assert_allclose(rd.best_fit(problem, seed=0).parameters["f"], mean, atol=1e-3)


def test_randomised_eigensolver_finds_its_own_rank():
    rng = np.random.default_rng(0)
    vectors, values = np.linalg.qr(rng.normal(size=(600, 600)))[0], 1e6 * 0.85 ** np.arange(600)
    products = []

    def apply_matrix(rows):
        products.append(len(rows))
        return rows @ vectors * values @ vectors.T

    eigenpairs = randomised.compute_eigenpairs(apply_matrix, 600, rng, 1.0, 600)
    np.testing.assert_allclose(eigenpairs.values, values[values > 1], rtol=0.01)
    np.testing.assert_allclose(
        eigenpairs.vectors @ eigenpairs.vectors.T, np.eye(len(eigenpairs.values)), atol=1e-10
    )
    assert sum(products) < 4 * len(eigenpairs.values)


def test_one_step_is_not_taken_for_a_solution_in_any_units():
    """In SI units the boundary rows are 1e14 times the others, and the source switches on."""
    basis = skfem.Basis(skfem.MeshLine(np.linspace(0, 1, 11)), skfem.ElementLineP1())
    model = rd.fem.model(
        basis,
        linear=1e-12 * skfem.BilinearForm(lambda u, v, _: u.grad[0] * v.grad[0]).assemble(basis),
        terms=[rd.fem.Integral(lambda u, q: jnp.where(u > 1e4, -q, 0))],
        fixed=[rd.fem.Fixed([0], 1e5), rd.fem.Fixed([10], 5e4)],
        outputs=rd.fem.sensors(basis, [0.5]),
    )
    assert [model(q=q)[0] for q in (0, 4e-7)] == pytest.approx([75_000, 125_000])


@pytest.mark.slow
def test_one_very_precise_datum_hides_no_other_direction():
    model = rd.Differentiable(lambda u: jnp.append(u[:450], u.sum()))
    sd = np.r_[np.full(450, 0.2), 1e-6]
    gaussian = rd.laplace(make_problem(model, {"u": rd.Normal(np.zeros(600), 1)}, np.ones(451), sd))
    np.testing.assert_allclose(gaussian.sd["u"][:450], 26**-0.5, rtol=1e-3)


def test_laplace_with_very_precise_data():
    problem, mean, covariance = make_linear_field_problem(size=300, data=30, sd=1e-6)
    gaussian = rd.laplace(problem)
    assert (np.abs(gaussian.mean["f"] - mean) < 0.01 * np.sqrt(np.diag(covariance))).all()


def test_the_band_of_shuffled_strips_is_about_their_width():
    mesh = skfem.MeshTri.init_tensor(np.arange(60.0), np.arange(5.0))
    strip = skfem.BilinearForm(lambda u, v, _: 1 + u * v).assemble(
        skfem.Basis(mesh, skfem.ElementTriP2())
    )
    matrix = sp.block_diag([strip, sp.eye_array(3), strip], format="csr")
    shuffled = np.random.default_rng(0).permutation(matrix.shape[0])
    matrix = matrix[shuffled][:, shuffled]
    order, inverse_order, band = linear._minimise_bandwidth(matrix)
    rows, columns = matrix[order][:, order].nonzero()
    assert (order[inverse_order] == np.arange(len(order))).all()
    assert band == np.abs(rows - columns).max() <= 1.25 * 20  # column by column gives 20
