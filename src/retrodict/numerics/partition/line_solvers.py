"""The application of a fast diagonalisation to one process's rows, in NumPy or on a device.

A transform to the eigenvectors of the other axes leaves one block-tridiagonal system along the
first axis for each mode. All processes transform at once, and they substitute one after another.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from retrodict.numerics.arrays import Array, Floats, Ints
from retrodict.numerics.block_tridiagonal import (
    BlockRow,
    build_padded_indices,
    compute_inverse_pivot,
    substitute_backward,
    substitute_forward,
)
from retrodict.numerics.kronecker import multiply_along_axis
from retrodict.numerics.partition.space import PartitionedSpace

# NumPy's vectors are scaled to a maximum of PEAK and offset by 1, to avoid slow subnormal numbers.
PEAK = 1e15
PIVOT_TOLERANCE = 1e-7  # equal rows of blocks share a pivot once it changes by less than this
SUBSTITUTIONS = {1: substitute_forward, -1: substitute_backward}  # by the direction of the sweep
UNROLLED_BLOCK_COUNT = 4  # in each iteration of a compiled sweep


class LineSystems(NamedTuple):
    """The `rows` of blocks along the first axis, and the modes of the other axes."""

    rows: BlockRow
    rates: Array  # (modes,)
    eigenvectors: list[Array]  # for each other axis, in columns


def _transform_planes(planes: Array, matrices: list[Array]) -> Array:
    """Return `planes`, shape (count, modes), with one of `matrices` applied along each axis."""
    array = planes.reshape(len(planes), *map(len, matrices))
    for axis, matrix in enumerate(matrices, 1):
        array = multiply_along_axis(matrix, array, axis)
    return array.reshape(planes.shape)


class HostLineSolver:
    """Solves `systems` in single precision, one cache-sized block of planes at a time.

    This process has the blocks `block_range`, which lie between its planes `edges`.
    """

    def __init__(
        self, systems: LineSystems, block_range: range, edges: Ints, space: PartitionedSpace
    ) -> None:
        self._space, self._planes = space, list(map(slice, edges[:-1], edges[1:]))
        # Single precision needs matrices whose entries are of order 1.
        peaks = [np.abs(vectors).max() for vectors in systems.eigenvectors]
        scaled_vectors = zip(systems.eigenvectors, peaks, strict=True)
        self._to_planes = [(v / peak).round(9).astype(np.float32) for v, peak in scaled_vectors]
        self._to_modes = [vectors.T for vectors in self._to_planes]
        magnitude = np.abs(systems.rows.lower[:, 0]).max() or np.abs(systems.rows.diagonal).max()
        self._scale = prod(peaks) ** 2 / magnitude
        rows = [BlockRow(*row) for row in zip(*(a / magnitude for a in systems.rows), strict=True)]
        self._rates = systems.rates.astype(np.float32)
        self._pivots = _compute_shared_pivots(rows[: block_range.stop], systems.rates)
        self._pivots = self._pivots[block_range.start :]
        self._rows = [BlockRow(*(a.astype(np.float32) for a in rows[i])) for i in block_range]

    def _sweep_blocks(self, modal: Floats, direction: int, carry: Floats) -> Floats:
        """Substitute in `modal` in `direction` from the block `carry`. Return the last block."""
        for i in range(len(modal))[::direction]:
            arguments = self._rows[i], self._pivots[i], self._rates, modal[i], carry
            modal[i] = carry = SUBSTITUTIONS[direction](*arguments)
        return carry

    def __call__(self, rhs: Floats) -> Floats:
        """Return this process's rows of the solution, from those of `rhs`."""
        if not (scale := self._space.find_max(np.maximum(rhs.max(), -rhs.min())) / PEAK):
            return np.zeros(rhs.size)
        rhs = rhs.reshape(-1, len(self._rates))
        modal = np.empty((len(self._rows), *self._pivots[0].shape[1:]), np.float32)
        for block, planes in zip(modal, self._planes, strict=True):
            used, padding = np.split(block, [planes.stop - planes.start])
            np.multiply(rhs[planes], 1 / scale, out=used, casting="same_kind")
            used += 1
            np.add(_transform_planes(used, self._to_modes), 1, out=used)
            padding[:] = 0
        for direction in SUBSTITUTIONS:
            sweep = partial(self._sweep_blocks, modal, direction)
            self._space.run_in_order(sweep, np.zeros_like(modal[0]), direction)
        solution = np.empty(rhs.shape)
        for block, planes in zip(modal, self._planes, strict=True):
            values = _transform_planes(block[: planes.stop - planes.start], self._to_planes)
            np.multiply(values, np.float64(scale * self._scale), out=solution[planes])
        return solution.reshape(-1)


def _compute_shared_pivots(rows: list[BlockRow], rates: Floats) -> list[Floats]:
    """Return the inverse pivot of each of `rows`. On equal cells they converge, and are shared."""
    pivot = np.zeros((*rows[0].diagonal.shape[1:], len(rates)))
    pivots: list[Floats] = []
    is_converged = False
    for row, previous_row in zip(rows, rows[:1] + rows, strict=False):
        entries = np.concatenate([row.lower, row.diagonal, row.previous_upper], axis=None)
        previous_entries = np.concatenate([previous_row[i] for i in (0, 1, 3)], axis=None)
        if is_converged and (abs(entries - previous_entries) <= 1e-9 * abs(entries)).all():
            pivots.append(pivots[-1])
            continue
        previous_pivot, pivot = pivot, compute_inverse_pivot(row, rates, pivot)
        is_converged = bool(
            (abs(pivot - previous_pivot) <= PIVOT_TOLERANCE * abs(pivot[0, 0])).all()
        )
        pivots.append(np.ascontiguousarray(pivot, np.float32))
    return pivots


class DeviceLineSolver:
    """Solves `systems` on the device of `space`. The arguments are those of `HostLineSolver`."""

    def __init__(
        self, systems: LineSystems, block_range: range, edges: Ints, space: PartitionedSpace
    ) -> None:
        indices = np.full((len(block_range), systems.rows.diagonal.shape[-1]), -1)
        own_indices = build_padded_indices(edges)
        indices[:, : own_indices.shape[1]] = own_indices
        arrays = systems, indices, np.flatnonzero(indices >= 0)
        systems, self._plane_indices, self._block_indices = jax.device_put(arrays, space.device)
        self._systems, self._pivots = _factorise_systems(systems, block_range)
        self._space = space

    def __call__(self, rhs: Array) -> Array:
        """Return this process's rows of the solution, from those of `rhs`."""
        modal, zeros = _transform_to_modes(self._systems, self._plane_indices, rhs)

        def sweep_blocks(direction: int, carry: Array) -> Array:
            """Substitute in `direction` from the neighbour `carry`, and return the last block."""
            nonlocal modal
            carry, modal = _scan_blocks(self._systems, self._pivots, modal, carry, direction)
            return carry

        for direction in SUBSTITUTIONS:
            self._space.run_in_order(partial(sweep_blocks, direction), zeros, direction)
        return _transform_to_planes(self._systems, self._block_indices, modal)


@partial(jax.jit, static_argnums=1)
def _factorise_systems(systems: LineSystems, block_range: range) -> tuple[LineSystems, Array]:
    """Return `systems` with only the rows in `block_range`, and their inverse pivots."""

    def advance_pivot(previous_pivot: Array, row: BlockRow) -> tuple[Array, Array]:
        """Return the inverse pivot of `row`, in double and in single precision."""
        pivot = compute_inverse_pivot(row, systems.rates, previous_pivot)
        return pivot, pivot.astype(np.float32)

    zeros = jnp.zeros((*systems.rows.diagonal.shape[2:], len(systems.rates)))
    pivots = jax.lax.scan(advance_pivot, zeros, systems.rows)[1]
    own_blocks = slice(block_range.start, block_range.stop)
    own_rows = BlockRow(*(array[own_blocks] for array in systems.rows))
    return systems._replace(rows=own_rows), pivots[own_blocks]


@jax.jit
def _transform_to_modes(systems: LineSystems, indices: Array, rhs: Array) -> tuple[Array, Array]:
    """Return the modes of `rhs` in blocks with the planes `indices`, and one block of zeros."""
    planes = rhs.reshape(-1, len(systems.rates))
    modal = _transform_planes(planes, [vectors.T for vectors in systems.eigenvectors])
    if indices.size > len(planes):
        modal = jnp.where(indices[..., None] >= 0, modal[indices], 0)
    modal = modal.reshape(*indices.shape, -1)
    return modal, jnp.zeros_like(modal[0])


@jax.jit
def _transform_to_planes(systems: LineSystems, indices: Array, modal: Array) -> Array:
    """Return the vector whose modes are the planes `indices` of the blocks `modal`."""
    planes = modal.reshape(-1, len(systems.rates))
    planes = planes[indices] if len(indices) < len(planes) else planes
    return _transform_planes(planes, systems.eigenvectors).ravel()


@partial(jax.jit, static_argnums=4)
def _scan_blocks(
    systems: LineSystems, pivots: Array, modal: Array, carry: Array, direction: int
) -> tuple[Array, Array]:
    """Return the last block and all blocks of `modal`, substituted in `direction` from `carry`."""
    substitute: Callable[..., Array] = SUBSTITUTIONS[direction]

    def advance_block(
        neighbour: Array, inputs: tuple[BlockRow, Array, Array]
    ) -> tuple[Array, Array]:
        """Return the substituted block of `inputs`, as the carry and as the output."""
        row, pivot, block = inputs
        return (substitute(row, pivot, systems.rates, block, neighbour),) * 2

    inputs = systems.rows, pivots, modal
    return jax.lax.scan(
        advance_block, carry, inputs, reverse=direction < 0, unroll=UNROLLED_BLOCK_COUNT
    )
