"""Short pointwise functions run in NumPy, and must give what XLA gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from retrodict.models.layout import Layout
from retrodict.models.pde.physics import Physics
from retrodict.numerics.backend import use_double_precision

UNROLLED_FUNCTIONS = {
    "flux": lambda g, m: jnp.exp(m) * g,
    "tuple": lambda g, m: (g[1] - m, -g[0] / 3),
    "powers": lambda g, m: jnp.array([g[0] ** 3, m**-1 + m**1.5]),
    "sum": lambda g, m: jnp.sum(g * np.array([1, 0.3], np.float32)) * jnp.stack([m, 1.0]),
    "constant": lambda g, m: jnp.array([0, 1]) + 0 * jnp.log(m),
    "moves": lambda g, m: (g[:, None] * jnp.array([1, m])).T.reshape(4)[1:3],
    "roots": lambda g, m: jnp.sqrt(m) + jnp.tanh(g),
    "logarithms": lambda g, m: jnp.log2(m) * g,
}


@jax.custom_jvp
def apply_custom_jvp(m):
    return m


apply_custom_jvp.defjvp(lambda primals, tangents: (primals[0], 2 * tangents[0]))
COMPILED_FUNCTIONS = {
    "branch": lambda g, m: jnp.where(m > 0, g, -g),
    "single": lambda g, m: g.astype(jnp.float32) * m,
    "whole": lambda g, m: g.astype(int) * m,
    "rule": lambda g, m: apply_custom_jvp(m) * g,
    "long": lambda g, m: sum(jnp.sin(k * m) for k in range(20)) * g,
    "random": lambda g, m: g * m + jax.random.normal(jax.random.key(0)),
}


@pytest.mark.parametrize("name", [*UNROLLED_FUNCTIONS, *COMPILED_FUNCTIONS])
def test_values_and_slopes_are_those_of_xla(name):
    layout, inputs = Layout((("m", (5,)),)), Layout((("g", (2,)), ("m", ())))
    physics = Physics((UNROLLED_FUNCTIONS | COMPILED_FUNCTIONS)[name], inputs, 3, 2, (), layout)
    w, x = np.random.default_rng(0).standard_normal((3, 40)), np.zeros(5)
    with use_double_precision():
        expected = np.asarray(jax.jit(physics.compute_values_and_derivatives)(w, x))
        values, values_and_derivatives = (
            physics.evaluate(quantity, w, x) for quantity in ("values", "both")
        )
    assert (physics._unrolled_with_derivatives is not None) == (name in UNROLLED_FUNCTIONS)
    np.testing.assert_allclose(values, expected[:, 0], rtol=1e-12)  # with NaN at the same indices
    np.testing.assert_allclose(values_and_derivatives[:, 0], expected[:, 0], rtol=1e-12)
    finite_mask = np.isfinite(expected)
    np.testing.assert_allclose(
        values_and_derivatives[finite_mask], expected[finite_mask], rtol=1e-11
    )
