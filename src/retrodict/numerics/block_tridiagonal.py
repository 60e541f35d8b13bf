"""Block Gaussian elimination of many systems (A + λ M) u = f along one line, in NumPy or JAX.

A and M are banded, and are shared by the systems. The last axis of an array indexes the systems.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from retrodict.errors import InputError
from retrodict.numerics.arrays import Array, Floats, Ints
from retrodict.numerics.backend import get_backend

MAX_BLOCK_SIZE = 16


class BlockRow(NamedTuple):
    """One row of blocks, or several along a further leading axis.

    Each block has shape (parts, size, size): that of A, and then that of M unless M has none there.
    """

    lower: Array
    diagonal: Array
    upper: Array
    previous_upper: Array  # `upper` of the preceding row


def divide_into_blocks(pattern: Floats, boundaries: tuple[int, ...]) -> Ints:
    """Return the edges of the smallest blocks in which the matrix `pattern` is tridiagonal.

    Each of `boundaries`, which run from 0 to the size of the matrix, is an edge.
    """
    rows, columns = np.nonzero(pattern)
    for size in range(1, MAX_BLOCK_SIZE + 1):
        parts = [np.linspace(a, b, -((a - b) // size) + 1).round() for a, b in pairwise(boundaries)]
        edges = np.unique(np.concatenate(parts)).astype(int)
        block_indices = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
        if np.abs(block_indices[rows] - block_indices[columns]).max(initial=0) <= 1:
            return edges
    raise InputError(
        f"The first operator and mass have entries {np.abs(rows - columns).max()} columns from the "
        f"diagonal. They must be tridiagonal in blocks of at most {MAX_BLOCK_SIZE} rows, and no "
        "block may span two processes."
    )


def build_padded_indices(edges: Ints) -> Ints:
    """Return the rows of each block between `edges`, shape (blocks, size); −1 for padding."""
    indices = edges[:-1, None] + np.arange(np.diff(edges).max())
    return np.where(indices < edges[1:, None], indices, -1)


def extract_block_rows(operator: Floats, mass: Floats, edges: Ints) -> BlockRow:
    """Return the rows of blocks of `operator` and `mass`, padded to one size by the identity."""
    indices = np.pad(build_padded_indices(edges), [(2, 1), (0, 0)], constant_values=-1)
    own, previous, following = indices[2:-1], indices[1:-2], indices[3:]

    def extract_blocks(rows: Ints, columns: Ints) -> Floats:
        """Return the blocks at `rows` and `columns`, shape (blocks, 2, size, size)."""
        i, j = rows[:, :, None], columns[:, None]
        return np.stack([np.where((i >= 0) & (j >= 0), m[i, j], 0) for m in (operator, mass)], 1)

    diagonal = extract_blocks(own, own)
    diagonal[:, 0] += (own < 0)[:, None] * np.eye(own.shape[1])
    couplings = [extract_blocks(*p) for p in [(own, previous), (own, following), (previous, own)]]
    part_count = 1 + any(blocks[:, 1].any() for blocks in couplings)
    lower, upper, previous_upper = (blocks[:, :part_count] for blocks in couplings)
    return BlockRow(lower, diagonal, upper, previous_upper)


def _combine_parts(block: Array, rates: Array) -> Array:
    """Return `block` of A + λ M for the `rates` λ, shape (size, size, systems or 1)."""
    return block[0, ..., None] + (block[1, ..., None] * rates if len(block) > 1 else 0)


def _multiply_blocks(left: Array, right: Array) -> Array:
    """Return each system's matrix product of `left` and `right`, shape (size, size, systems)."""
    return sum(left[:, k, None] * right[k] for k in range(len(right)))


def _invert_blocks(blocks: Array) -> Array:
    """Return each system's inverse of `blocks`, by Gauss–Jordan elimination without pivoting."""
    xp = get_backend(blocks).xp
    for k, is_pivot in enumerate(np.eye(len(blocks), dtype=bool)[..., None]):
        row = xp.where(is_pivot, 1, blocks[k]) / blocks[k, k]
        eliminated = xp.where(is_pivot, 0, blocks) - blocks[:, k, None] * row
        blocks = xp.where(is_pivot[:, None], row, eliminated)
    return blocks


def compute_inverse_pivot(row: BlockRow, rates: Array, previous_inverse: Array) -> Array:
    """Return the inverse of the Schur complement of `row`, shape (size, size, systems)."""
    eliminated = _multiply_blocks(_combine_parts(row.lower, rates), previous_inverse)
    update = _multiply_blocks(eliminated, _combine_parts(row.previous_upper, rates))
    return _invert_blocks(_combine_parts(row.diagonal, rates) - update)


def _apply_blocks(blocks: Array, vectors: Array) -> Array:
    """Return `blocks`, one matrix or one for each system, times `vectors`, (size, systems)."""
    if isinstance(vectors, np.ndarray):
        return blocks @ vectors if blocks.ndim == 2 else np.einsum("abm,bm->am", blocks, vectors)
    columns = blocks.reshape(*blocks.shape[:2], -1)
    return sum(columns[:, k] * vectors[k] for k in range(len(vectors)))  # XLA fuses this form


def _apply_coupling(block: Array, rates: Array, vectors: Array) -> Array:
    """Return the off-diagonal `block` of A + λ M for the `rates` λ, times `vectors`."""
    product = _apply_blocks(block[0], vectors)
    return product + rates * _apply_blocks(block[1], vectors) if len(block) > 1 else product


def substitute_forward(
    row: BlockRow, inverse_pivot: Array, rates: Array, rhs: Array, previous: Array
) -> Array:
    """Return the intermediate solution of `row`, from its `rhs` and that of the `previous` row."""
    return _apply_blocks(inverse_pivot, rhs - _apply_coupling(row.lower, rates, previous))


def substitute_backward(
    row: BlockRow, inverse_pivot: Array, rates: Array, intermediate: Array, following: Array
) -> Array:
    """Return the solution of `row`, from its `intermediate` one and that of the `following` row."""
    return intermediate - _apply_blocks(inverse_pivot, _apply_coupling(row.upper, rates, following))
