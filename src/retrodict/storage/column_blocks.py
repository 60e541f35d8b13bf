"""Operations on whole columns of a matrix in memory or on disk, a few columns at a time.

They complement `row_blocks.py` for functions that need an entire state, such as a solve or the
evaluation of a term. They run in this process.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import numpy as np

from retrodict.numerics.arrays import Floats, Ints
from retrodict.storage.row_blocks import (
    Matrix,
    RowBlockMatrix,
    StoredMatrix,
    materialise_matrix,
    multiply_transposed,
    sum_row_blocks,
)
from retrodict.storage.store import ArrayStore

MAX_BLOCK_ELEMENTS = 2**22


def split_into_blocks(count: int, item_size: int) -> list[slice]:
    """Return slices of `count` items of `item_size` values, each within `MAX_BLOCK_ELEMENTS`."""
    step = max(1, MAX_BLOCK_ELEMENTS // max(item_size, 1))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def take_columns(matrix: Matrix, columns: Ints | slice) -> Matrix:
    """Return the `columns` of `matrix`. Those of a matrix on disk are not read."""
    if not isinstance(matrix, RowBlockMatrix):
        return matrix[:, columns]
    stored = materialise_matrix(matrix)
    indices = np.arange(stored.shape[1])[columns].tolist()
    return StoredMatrix(stored.store, [stored.columns[i] for i in indices], len(stored))


def read_columns(matrix: Matrix, columns: Ints | slice) -> Floats:
    """Return the `columns` of an array or a `StoredMatrix`, as an array."""
    return np.asarray(take_columns(matrix, columns))


def iter_column_blocks(matrix: Matrix, column_size: int = 0) -> Iterator[Floats]:
    """Yield consecutive blocks of the columns of `matrix`, as arrays.

    `column_size` is the number of values that the caller derives from each column.
    """
    matrix = materialise_matrix(matrix)
    for block in split_into_blocks(matrix.shape[1], max(len(matrix), column_size)):
        yield read_columns(matrix, block)


def store_columns(store: ArrayStore, blocks: Iterable[Floats], count: int) -> StoredMatrix:
    """Write `blocks` of finite columns, `count` in all, to `store` until nothing refers to them."""
    first = next(blocks := iter(blocks))
    entry, end = store.create_scratch_array((count, len(first))), 0
    for block in chain([first], blocks):
        entry.write(slice(end, end := end + block.shape[1]), slice(None), block.T)
    return StoredMatrix.from_entry(store, entry)


def map_columns(function: Callable[[Floats], Floats], matrix: Matrix) -> Matrix:
    """Return `function(matrix)`, for a function of each column. It is on disk if `matrix` is."""
    if not isinstance(matrix, RowBlockMatrix):
        return function(matrix)
    return store_columns(matrix.store, map(function, iter_column_blocks(matrix)), matrix.shape[1])


def compute_inner_products(left: Matrix, right: Matrix) -> Floats:
    """Return leftᵀ right, shape (columns of `left`, columns of `right`)."""
    return sum_row_blocks(lambda _, a, b: multiply_transposed(a, b), left, right)
