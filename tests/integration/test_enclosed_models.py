"""A PDE model that a JAX function calls: its derivatives, and inversions of that function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import skfem
from heated_rod import build_heated_rod, compute_exact_posterior
from monte_carlo import assert_gaussian, assert_marginals
from quadrature import integrate_marginals
from transient_rod import build_rod_problem

import retrodict as rd

POSITIONS = np.array([0.25, 0.5, 0.75])


def build_conduction_model(**options):
    """Return −k u'' = 1 with u = 0 at both ends, whose nodal values are x (1 − x) / 2k."""
    return rd.fem.pde(
        skfem.MeshLine(np.linspace(0, 1, 9)).with_boundaries({"ends": lambda x: x[0] % 1 == 0}),
        flux=lambda grad_u, k: -k * grad_u,
        source=1.0,
        fixed={"ends": 0},
        sensors=[(x,) for x in POSITIONS],
        **options,
    )


def predict_readings(k, gain):
    return gain * np.log(POSITIONS * (1 - POSITIONS) / (2 * k))


def build_enclosing_problem():
    model = build_conduction_model()
    function = rd.Differentiable(lambda k, gain: gain * jnp.log(model(k=k)))
    prior = {"k": rd.LogNormal(1, 0.5), "gain": rd.Normal(1, 0.1)}
    return rd.Problem(function, prior, predict_readings(1.4, 1.05), rd.GaussianNoise(sd=0.1))


def test_steady_outputs_and_state_have_the_analytic_derivative():
    model, nodes = build_conduction_model(), np.linspace(0, 1, 9)
    with jax.enable_x64(True):
        outputs = jax.jit(jax.jacrev(lambda k: model(k=k)))(2.0)
        state = jax.jacfwd(lambda k: model.state(k=k)[:9])(2.0)
        constant = jax.jit(lambda: model(k=2.0))()
    np.testing.assert_allclose(outputs, -POSITIONS * (1 - POSITIONS) / 8, rtol=1e-10)
    np.testing.assert_allclose(state, -nodes * (1 - nodes) / 8, atol=1e-12)
    np.testing.assert_allclose(constant, -2 * np.asarray(outputs), rtol=1e-10)


@pytest.mark.parametrize("kind", ["linear", pytest.param("storing", marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", ["__call__", "state"])
def test_transient_derivative_matches_differences(kind, method):
    solve = getattr(build_rod_problem(kind).model, method)
    expected = (solve(k=0.40001, q=2.0) - solve(k=0.39999, q=2.0)) / 2e-5
    with jax.enable_x64(True):
        actual = jax.jacrev(lambda k: solve(k=k, q=2.0))(0.4)
    np.testing.assert_allclose(actual, expected, atol=1e-6, strict=True)


@pytest.mark.slow
def test_reduced_model_has_the_analytic_derivative():
    model = build_conduction_model()
    problem = rd.Problem(model, {"k": rd.Uniform(1, 3)}, model(k=2), rd.GaussianNoise(sd=0.1))
    reduced = rd.reduce(problem, snapshots="grid", count=5)
    with jax.enable_x64(True):
        actual = jax.jacrev(lambda k: reduced(k=k))(2.0)
    np.testing.assert_allclose(actual, -POSITIONS * (1 - POSITIONS) / 8, rtol=1e-6)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_enclosing_function_is_emulated_and_matches_quadrature(workers):
    problem = build_enclosing_problem()
    result = rd.invert(problem, method="emulator", seed=0, workers=workers)
    ranges = {"k": (0.3, 4), "gain": (0.6, 1.5)}
    assert_marginals(result, integrate_marginals(predict_readings, problem, ranges, 200), 0.05)
    assert result.summary["full_solves"] < 400


@pytest.mark.slow
def test_enclosed_field_is_sampled_with_its_adjoint():
    problem, matrix = build_heated_rod()
    function = rd.Differentiable(lambda f: problem.model(f=2 * f) / 2)
    result = rd.invert(rd.Problem(function, problem.prior, problem.data, problem.noise), seed=0)
    assert_gaussian(result.posterior["f"], *compute_exact_posterior(problem, matrix))


@pytest.mark.slow
def test_default_steps_of_an_enclosed_model_are_checked():
    times = [0.01, 0.02, 0.05]
    model = build_conduction_model(initial=1.0, time=rd.Time(2), times=times)
    function = rd.Differentiable(lambda k: 2 * model(k=k))
    noise = rd.GaussianNoise(sd=1e-3)
    problem = rd.Problem(function, {"k": rd.LogNormal(1, 0.3)}, function(k=1.2), noise)
    with pytest.raises(rd.NotConverged, match="default time steps"):
        rd.invert(problem, method="emulator", seed=0)
