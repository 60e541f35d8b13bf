"""Calls from compiled JAX code to NumPy code, without loss of precision."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import use_double_precision


def call_host(
    function: Callable[..., Floats],
    shape: tuple[int, ...],
    *arrays: Array,
    callback: Callable[..., Any] = jax.pure_callback,
) -> Array:
    """Return `function(*arrays)`, of `shape` and the dtype of `arrays`, through JAX's `callback`.

    `function` receives float64 arrays, and must not raise.
    """
    dtype = np.dtype(arrays[0].dtype)

    # JAX's threads do not see the scoped float64 setting, so each number travels as its bytes.
    def call_on_bytes(*encoded: Array) -> Array:
        """Return the bytes of `function` of the arrays whose bytes are `encoded`."""
        values = [np.array(array).view(dtype)[..., 0].astype(float) for array in encoded]
        with use_double_precision():
            return np.array(function(*values), dtype)[..., None].view(np.uint8)

    result = callback(
        call_on_bytes,
        jax.ShapeDtypeStruct((*shape, dtype.itemsize), np.uint8),
        *(jax.lax.bitcast_convert_type(array, jnp.uint8) for array in arrays),
    )
    return jax.lax.bitcast_convert_type(result, dtype)
