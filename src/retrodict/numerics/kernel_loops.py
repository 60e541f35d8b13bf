"""Loops over rows of arrays, in forms that XLA compiles to short code that works in place.

Indices are unsigned, so that no instructions wrap negative ones.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from retrodict.numerics.arrays import Array, Ints


def run_loop(start: Array, stop: Array, body: Callable[[Array, Any], Any], state: Any) -> Any:
    """Return the result of `lax.fori_loop`, with an unsigned index."""
    return lax.while_loop(
        lambda pair: pair[0] < stop,
        lambda pair: (pair[0] + 1, body(*pair)),
        (jnp.asarray(start, np.uint32), state),
    )[1]


def get_row(array: Array, index: Array) -> Array:
    """Return `array[index]` for a traced `index`."""
    return lax.dynamic_index_in_dim(jnp.asarray(array), index, keepdims=False)


def set_row(array: Array, index: Array, value: Array) -> Array:
    """Return `array` with `value` at the traced `index`."""
    return lax.dynamic_update_index_in_dim(array, value, index, 0)


def sum_rows(rows: Array, targets: Ints, count: int) -> Array:
    """Return `count` sums, each of the `rows` whose entry in `targets` is its index.

    This is `segment_sum` without its checks of the indices, and without a reverse derivative.
    """
    indices, zeros = targets.astype(np.uint32), jnp.zeros((count, *rows.shape[1:]))

    def add_row(j: Array, sums: Array) -> Array:
        """Return `sums` with row `j` added."""
        target = get_row(indices, j)
        return set_row(sums, target, get_row(sums, target) + get_row(rows, j))

    return run_loop(0, len(indices), add_row, zeros) if len(indices) else zeros


@jax.jit
def _return_arrays(arrays: Any) -> Any:
    """Return `arrays`, through a call."""
    return lax.optimization_barrier(arrays)


def materialise_arrays(arrays: Any) -> Any:
    """Return the traced tree `arrays`, which XLA then stores instead of fusing into their readers.

    On the CPU, `optimization_barrier` is removed before fusion, but a call is not.
    """
    leaves, structure = jax.tree.flatten(_return_arrays(arrays))
    marked = [set_xla_metadata(leaf, inlineable="false") for leaf in leaves[:1]]
    return jax.tree.unflatten(structure, marked + leaves[1:])
