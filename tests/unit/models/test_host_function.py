"""A NumPy function with Jacobian products behaves as the same function written in JAX."""

from contextvars import ContextVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import retrodict as rd
from retrodict.models.linearisation import Linearisation
from retrodict.models.tracing.host_function import HostFunction
from retrodict.numerics.backend import is_tracing

MATRIX, POINT = np.random.default_rng(0).standard_normal((3, 2)), np.array([0.3, -1.1])
TRANSFORMS = {
    "jit": jax.jit,
    "jacfwd": jax.jacfwd,
    "jacrev": jax.jacrev,
    "compiled jacrev": lambda function: jax.jit(jax.jacrev(function)),
    "vmap": lambda function: lambda x: jax.vmap(jax.jacfwd(function), 1)(jnp.outer(x, POINT)),
    "scan": lambda function: jax.grad(lambda x: jax.lax.map(function, jnp.outer(POINT, x)).sum()),
}


def linearise_sine(x):
    jacobian = MATRIX * np.cos(x)
    return Linearisation(MATRIX @ np.sin(x), jacobian.__matmul__, jacobian.__rmatmul__)


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize(("is_double", "tolerance"), [(True, 1e-13), (False, 1e-5)])
def test_transformed_function_matches_jax(name, is_double, tolerance):
    with jax.enable_x64(is_double):
        x = jnp.asarray(POINT)
        actual = TRANSFORMS[name](HostFunction(linearise_sine, 3))(x)
        expected = TRANSFORMS[name](lambda x: MATRIX @ jnp.sin(x))(x)
    np.testing.assert_allclose(actual, expected, atol=tolerance, strict=True)


def test_compiled_call_receives_the_context_and_reports_its_error():
    variable = ContextVar("variable", default="unset")

    def fail_to_solve(x):
        raise rd.SolveError(variable.get())

    function = HostFunction(fail_to_solve, 3)
    assert np.isnan(jax.jit(function)(POINT)).all()
    variable.set("relayed")
    with pytest.raises(rd.SolveError, match="relayed"), function.relay_context():
        jax.block_until_ready(jax.jit(function)(POINT))


def test_second_derivative_is_refused():
    with pytest.raises(rd.InputError, match="first derivatives only"):
        jax.hessian(HostFunction(linearise_sine, 3))(POINT)


def test_tracing_is_detected_without_traced_arguments():
    assert not is_tracing()
    assert jax.jit(is_tracing)()
