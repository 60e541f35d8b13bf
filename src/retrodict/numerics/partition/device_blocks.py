"""Operations on tall blocks of snapshots that are JAX arrays, shape (rows, columns).

Each new shape must be compiled. The costly operations therefore take one column at a time, so that
they are compiled once as the snapshots grow in number.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from retrodict.numerics.arrays import Array, Floats, Ints
from retrodict.numerics.kronecker import Kronecker
from retrodict.numerics.partition.device_kronecker import DeviceKronecker

# Tuning a product on a GPU takes a second, and each shape here runs only a few times.
compile_function = partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})
INNER_PRODUCT_BATCH_COUNT = 128  # row ranges, so that a long inner product fills the device


@partial(compile_function, static_argnums=2)
def _slice_leading_axis(array: Array, start: int, count: int) -> Array:
    """Return `count` rows of `array` from row `start`."""
    return jax.lax.dynamic_slice_in_dim(array, start, count)


def slice_rows(array: Array, rows: slice) -> Array:
    """Return the consecutive `rows` of `array`, with one compilation for any start."""
    count = rows.stop - rows.start
    return array if count == len(array) else _slice_leading_axis(array, rows.start, count)


@compile_function
def _gather_rows(array: Array, indices: Array) -> Array:
    """Return the rows `indices` of `array`."""
    return array[indices]


def fetch_rows(array: Array, indices: Ints) -> Floats:
    """Return the rows `indices` of `array` in NumPy, with one compilation for similar counts."""
    padded = np.zeros(max(128, 2 ** (len(indices) - 1).bit_length()), np.intp)
    padded[: len(indices)] = indices
    return np.array(_gather_rows(array, padded))[: len(indices)]


@compile_function
def get_column(block: Array, index: int) -> Array:
    """Return column `index` of `block`."""
    return jax.lax.dynamic_index_in_dim(block, index, 1, keepdims=False)


def split_columns(block: Array) -> list[Array]:
    """Return the columns of `block`."""
    return [get_column(block, index) for index in range(block.shape[1])]


@compile_function
def join_columns(columns: list[Array]) -> Array:
    """Return the block with these `columns`."""
    return jnp.stack(columns, axis=1)


@compile_function
def multiply_right(block: Array, weights: Array) -> Array:
    """Return `block` @ `weights`."""
    return block @ weights


@compile_function
def multiply_transposed(left: Array, right: Array) -> Array:
    """Return leftᵀ right."""
    padding = [(0, -len(left) % INNER_PRODUCT_BATCH_COUNT), (0, 0)]
    left, right = (
        jnp.pad(block, padding).reshape(INNER_PRODUCT_BATCH_COUNT, -1, block.shape[1])
        for block in (left, right)
    )
    return jnp.einsum("bri,brj->bij", left, right).sum(axis=0)


@compile_function
def find_column_peaks(block: Array) -> Array:
    """Return the largest magnitude in each column of `block`."""
    return jnp.abs(block).max(axis=0)


def apply_kronecker(operator: Kronecker, block: Array) -> Array:
    """Return `operator` @ `block`."""
    copy = DeviceKronecker.from_operator(operator, block.device)
    return join_columns([copy @ get_column(block, index) for index in range(block.shape[1])])


@compile_function
def compute_r_factor(block: Array) -> Array:
    """Return R of the QR factorisation of `block`, by the modified Gram–Schmidt method.

    That R is as accurate as Householder's (Björck and Paige 1992).
    """
    width = block.shape[1]

    def eliminate_column(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Return the transposed block orthogonalised against its row `j`, and R with that row."""
        vectors, r = state
        products = (vectors * vectors[j]).sum(axis=1) * (jnp.arange(width) >= j)
        norm = jnp.sqrt(products[j])
        divisor = jnp.where(norm > 0, norm, 1)
        row = products / divisor
        return vectors - row[:, None] * (vectors[j] / divisor), r.at[j].set(row)

    return jax.lax.fori_loop(0, width, eliminate_column, (block.T, jnp.zeros((width, width))))[1]


@compile_function
def find_pivot_rows(block: Array) -> Array:
    """Return the pivot rows of Gaussian elimination on `block`, one for each column."""

    def eliminate_column(vectors: Array, j: Array) -> tuple[Array, Array]:
        """Return the transposed block after elimination by its row `j`, and the pivot's index."""
        index = jnp.argmax(jnp.abs(vectors[j]))
        pivot = jnp.where(vectors[j, index] == 0, 1, vectors[j, index])
        return vectors - vectors[:, index, None] * (vectors[j] / pivot), index

    return jax.lax.scan(eliminate_column, block.T, jnp.arange(block.shape[1]))[1]
