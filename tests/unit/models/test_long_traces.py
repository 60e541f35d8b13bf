"""A long trace, such as an ODE solver's, is compiled once and shares its batches among threads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from retrodict.models.tracing.trace_traits import LONG_TRACE_EQUATIONS, TraceTraits
from retrodict.numerics import compiling


def repeat_sine(x):
    for _ in range(LONG_TRACE_EQUATIONS):
        x = jnp.sin(x)
    return x


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (jnp.sin, TraceTraits(is_long=False, is_thread_safe=True)),
        (jax.jit(repeat_sine), TraceTraits(is_long=True, is_thread_safe=True)),
        (lambda x: jax.pure_callback(np.sin, x, x), TraceTraits(False, False)),
        (lambda x: jax.debug.print("{}", x), TraceTraits(False, False)),
    ],
)
def test_traits_follow_the_equations(function, expected):
    assert TraceTraits.from_trace(jax.make_jaxpr(function)(1.0)) == expected


def test_threads_keep_the_order_and_the_precision(monkeypatch):
    monkeypatch.setattr(compiling, "get_blas_thread_count", lambda: 3)
    loop = compiling.RowLoop(lambda _, x: jnp.sin(x), 4, uses_threads=True)
    rows = np.linspace(0, 1, 200).reshape(-1, 2)
    with jax.enable_x64(True):
        serial, threaded = loop(None, rows), loop(None, rows)
    np.testing.assert_array_equal(threaded, serial)
    np.testing.assert_allclose(threaded, np.sin(rows), rtol=1e-14)
