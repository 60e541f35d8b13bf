"""Matrices with long columns, which are read one block of rows at a time.

The functions here accept a NumPy array in place of a `RowBlockMatrix`, as a matrix of one block. So
an algorithm written with `map_row_blocks` and its relatives serves a mesh of any size. The blocks
of a store on a device are JAX arrays, which cannot be changed in place.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from math import lcm
from typing import Any, TypeAlias, TypeVar

import numpy as np
import scipy.sparse as sp
from scipy.linalg.lapack import dtpqrt

from retrodict.numerics.arrays import Array, Floats, Ints
from retrodict.numerics.backend import get_backend, is_device_array
from retrodict.numerics.kronecker import Kronecker, split_into_slabs
from retrodict.numerics.linear import Operator
from retrodict.storage.store import CHUNK_ELEMENTS, ArrayStore, StoredArray

MAX_BLOCK_ELEMENTS = 2**24  # approximately, in one task
MIN_BLOCKS = 16  # of a long matrix, so that workers finish together
QR_PANEL_ROWS = 4096  # rows that are added to a QR factorisation at once

Matrix: TypeAlias = Any  # a `RowBlockMatrix` or a NumPy array
Result = TypeVar("Result")


class RowBlockMatrix(ABC):
    """A lazy matrix whose row blocks are read from `store`, or computed from matrices there."""

    shape: tuple[int, int]
    store: ArrayStore
    row_alignment = 1  # a block's row count is a multiple of this
    elements_per_row: int  # the elements in memory while one row is read

    @abstractmethod
    def _read_rows(self, rows: slice) -> Floats:
        """Return the block of consecutive `rows`."""

    def __getitem__(self, index: Any) -> Floats:
        """Return the entries at `index`. Any index but consecutive rows reads entire columns."""
        if (
            isinstance(index, slice)
            and len(row_range := range(len(self))[index])
            and row_range.step == 1
        ):
            return self._read_rows(slice(row_range.start, row_range.stop))
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        if isinstance(columns, slice) or np.ndim(columns) == 0:
            return np.asarray(self @ np.eye(self.shape[1])[:, columns])[rows]
        return np.asarray(self)[index]

    @property
    def T(self) -> Floats:
        """The transpose, as an array in memory."""
        return np.asarray(self).T

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle the values as an array, because a pickle may outlive the store."""
        return np.asarray, (np.asarray(self),)

    def reduce_for_workers(self) -> Any:
        """Return the pickle reduction by reference, for a worker that shares the store."""
        return object.__reduce_ex__(self, 2)

    def __deepcopy__(self, _: Any) -> "RowBlockMatrix":
        return self

    def __len__(self) -> int:
        return self.shape[0]

    def __matmul__(self, weights: Floats) -> Any:
        """Return the product with `weights`: lazy for a matrix, and an array for a vector."""
        if np.ndim(weights) == 1:
            return np.asarray(self @ np.asarray(weights)[:, None])[:, 0]
        return self._multiply_right(weights)

    def _multiply_right(self, weights: Floats) -> "RowBlockMatrix":
        """Return the lazy product with the matrix `weights`."""
        return _LinearCombination(self, weights)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Floats:
        array = np.empty(self.shape, order="F")
        for rows in _partition_rows([self], CHUNK_ELEMENTS):
            array[rows] = self[rows]
        return array


class StoredMatrix(RowBlockMatrix):
    """Columns in a store. Each is an entry and the index of a vector in that entry."""

    def __init__(
        self, store: ArrayStore, columns: Sequence[tuple[StoredArray, int]], length: int
    ) -> None:
        self.store, self.columns = store, columns
        self.shape, self.elements_per_row = (length, len(columns)), len(columns)

    @classmethod
    def from_entry(cls, store: ArrayStore, entry: StoredArray) -> "StoredMatrix":
        """Return the matrix whose columns are all the vectors of `entry`."""
        return cls(store, [(entry, i) for i in range(entry.shape[0])], entry.shape[1])

    @property
    def is_complete(self) -> bool:
        """Whether every entry that holds a column is complete in the store."""
        return all(entry.is_complete for entry in {entry for entry, _ in self.columns})

    def _read_rows(self, rows: slice) -> Floats:
        return self.store.read_block(self.columns, rows)

    def _multiply_right(self, weights: Floats) -> RowBlockMatrix:
        used_columns = np.flatnonzero(weights.any(axis=1))
        submatrix = StoredMatrix(
            self.store, [self.columns[i] for i in used_columns.tolist()], len(self)
        )
        weights = weights[used_columns]
        return (
            submatrix
            if np.array_equal(weights, np.eye(len(used_columns)))
            else _LinearCombination(submatrix, weights)
        )


class _LinearCombination(RowBlockMatrix):
    """The lazy product base @ weights."""

    def __init__(self, base: RowBlockMatrix, weights: Floats) -> None:
        self.base = base
        self.weights = weights
        self.store = base.store
        self.row_alignment = base.row_alignment
        self.shape = (len(base), weights.shape[1])
        self.elements_per_row = max(base.elements_per_row, weights.shape[1])

    def _read_rows(self, rows: slice) -> Floats:
        return multiply_block(self.base[rows], self.weights)

    def _multiply_right(self, weights: Floats) -> RowBlockMatrix:
        return self.base @ (self.weights @ weights)


class _OperatorProduct(RowBlockMatrix):
    """The lazy product operator @ base, for an operator that supports row slices."""

    def __init__(self, operator: Operator, base: RowBlockMatrix) -> None:
        self.operator, self.base, self.store = operator, base, base.store
        self.shape, self.elements_per_row = (
            (operator.shape[0], base.shape[1]),
            base.elements_per_row,
        )
        self.row_alignment = get_row_alignment(operator)

    def _read_rows(self, rows: slice) -> Floats:
        columns = _find_column_range(self.operator, rows)
        submatrix = slice_operator(self.operator, rows, columns)
        if (
            not sp.issparse(submatrix)
            or submatrix.shape[1] * self.elements_per_row <= 4 * MAX_BLOCK_ELEMENTS
        ):
            return _apply_to_columns(submatrix, self.base[columns])
        # The numbering of a mesh may scatter a block's unknowns over the whole state.
        submatrix, result = sp.csc_array(submatrix), np.zeros((submatrix.shape[0], self.shape[1]))
        for chunk in split_into_slabs(
            submatrix.shape[1], 1, MAX_BLOCK_ELEMENTS // self.elements_per_row
        ):
            if (chunk_matrix := submatrix[:, chunk]).nnz:
                result += (
                    chunk_matrix
                    @ self.base[columns.start + chunk.start : columns.start + chunk.stop]
                )
        return result


class _MappedMatrix(RowBlockMatrix):
    """A lazy matrix of `width` columns, whose blocks are `function(rows, *blocks)`."""

    def __init__(
        self, function: Callable[..., Floats], width: int, matrices: Sequence[Matrix]
    ) -> None:
        self.function, self.matrices, self.store = function, matrices, _find_store(matrices)
        self.shape = (len(matrices[0]), width)
        self.row_alignment = _compute_common_alignment(matrices)
        self.elements_per_row = max(width, _count_row_elements(matrices))

    def _read_rows(self, rows: slice) -> Floats:
        return _apply_to_block(self.function, self.matrices, rows)


def _import_device_blocks() -> Any:
    """Return the module of operations on JAX blocks, which imports JAX."""
    from retrodict.numerics.partition import device_blocks

    return device_blocks


def multiply_block(block: Array, weights: Floats) -> Array:
    """Return `block` @ `weights`, with contiguous columns if it is a NumPy array."""
    if is_device_array(block):
        return _import_device_blocks().multiply_right(block, weights)
    return (weights.T @ block.T).T


def multiply_transposed(left: Array, right: Array) -> Floats:
    """Return leftᵀ right as a NumPy array, for two blocks of the same rows."""
    if is_device_array(right) and left.size and right.size:
        return np.array(_import_device_blocks().multiply_transposed(left, right))
    return np.asarray(left.T @ right)


def find_column_peaks(block: Array) -> Floats:
    """Return the largest magnitude in each column of `block`, as a NumPy array."""
    if is_device_array(block):
        return np.asarray(_import_device_blocks().find_column_peaks(block))
    return np.abs(block).max(axis=0, initial=0)


def _apply_to_columns(operator: Operator, block: Array) -> Array:
    """Return `operator` @ `block`, on the device of `block` if `operator` is a `Kronecker`."""
    if not is_device_array(block):
        return operator @ block
    if not (isinstance(operator, Kronecker) and block.size):
        return block.__array_namespace__().asarray(
            operator @ np.asarray(block), device=block.device
        )
    return _import_device_blocks().apply_kronecker(operator, block)


def select_block_rows(block: Array, indices: Ints) -> Floats:
    """Return the rows `indices` of `block`, as a NumPy array."""
    if not is_device_array(block):
        return block[indices]
    return _import_device_blocks().fetch_rows(block, indices)


def supports_row_slices(operator: Operator) -> bool:
    """Return whether some rows of `operator` can be applied without the others."""
    return sp.issparse(operator) or isinstance(operator, Kronecker)


def get_row_alignment(operator: Operator) -> int:
    """Return the number of rows at whose multiples `operator` is sliced."""
    return operator.row_alignment if isinstance(operator, Kronecker) else 1


def _find_column_range(operator: Operator, rows: slice) -> slice:
    """Return the range of columns in which the `rows` of `operator` have entries."""
    if isinstance(operator, Kronecker):
        return operator.find_column_range(rows)
    columns = operator.indices[operator.indptr[rows.start] : operator.indptr[rows.stop]]
    return slice(int(columns.min()), int(columns.max()) + 1) if columns.size else slice(0, 1)


def slice_operator(operator: Operator, rows: slice, columns: slice) -> Operator:
    """Return the submatrix of a sparse or Kronecker `operator` at `rows` and `columns`."""
    if isinstance(operator, Kronecker):
        return operator.slice_block(rows, columns)
    return operator[rows, columns]


def _find_store(matrices: Sequence[Matrix]) -> Any:
    """Return the store of the first `RowBlockMatrix` in `matrices`, or None."""
    return next((matrix.store for matrix in matrices if isinstance(matrix, RowBlockMatrix)), None)


def _compute_common_alignment(matrices: Sequence[Matrix]) -> int:
    """Return the least common multiple of the row alignments of `matrices`."""
    return lcm(*(matrix.row_alignment for matrix in matrices if isinstance(matrix, RowBlockMatrix)))


def _count_row_elements(matrices: Sequence[Matrix]) -> int:
    """Return the number of elements in memory while one row of all `matrices` is read."""
    return sum(matrix.elements_per_row for matrix in matrices if isinstance(matrix, RowBlockMatrix))


def _partition_rows(matrices: Sequence[Matrix], alignment: int = 1) -> list[slice]:
    """Return the row blocks of `matrices`, whose starts are multiples of `alignment`.

    The blocks depend only on the matrices, so no result depends on the number of workers.
    """
    row_count, row_elements = len(matrices[0]), max(_count_row_elements(matrices), 1)
    alignment, store = lcm(alignment, _compute_common_alignment(matrices)), _find_store(matrices)
    target_size = min(MAX_BLOCK_ELEMENTS // row_elements, max(row_count // MIN_BLOCKS, 2**15))
    if store.device is not None:  # a power of two of blocks, so that few shapes are compiled
        block_count = 2 ** (row_count * row_elements // store.device_block_elements).bit_length()
        target_size = -(-row_count // block_count) + alignment - 1
    return split_into_slabs(row_count, alignment, target_size)


def _apply_to_block(
    function: Callable[..., Result], matrices: Sequence[Matrix], rows: slice
) -> Result:
    """Return `function(rows, *blocks)`, with the block of each of `matrices` at `rows`."""
    return function(rows, *(matrix[rows] for matrix in matrices))


def map_row_blocks(function: Callable[..., Result], *matrices: Matrix) -> list[Result]:
    """Return `function(rows, *blocks)` for each row block, in order, computed on the workers."""
    if (store := _find_store(matrices)) is None:
        return [function(slice(0, len(matrices[0])), *matrices)]
    results = store.map_items(
        partial(_apply_to_block, function, matrices), _partition_rows(matrices)
    )
    return results if store.device is None else sys.modules["jax"].device_get(results)


def sum_row_blocks(function: Callable[..., Floats], *matrices: Matrix) -> Floats:
    """Return the sum of `function(rows, *blocks)` over the row blocks of `matrices`."""
    return reduce(np.add, map_row_blocks(function, *matrices))


def build_mapped_matrix(function: Callable[..., Floats], width: int, *matrices: Matrix) -> Matrix:
    """Return the matrix of `width` columns whose blocks are `function(rows, *blocks)`.

    If any of `matrices` is a `RowBlockMatrix`, a block is computed each time it is read.
    """
    if _find_store(matrices) is None:
        return function(slice(0, len(matrices[0])), *matrices)
    return _MappedMatrix(function, width, matrices)


def stack_columns(matrices: Sequence[Matrix]) -> Matrix:
    """Return `matrices` concatenated along their columns."""
    if all(isinstance(matrix, StoredMatrix) for matrix in matrices):
        columns = [column for matrix in matrices for column in matrix.columns]
        return StoredMatrix(matrices[0].store, columns, len(matrices[0]))
    return build_mapped_matrix(
        lambda _, *blocks: get_backend(blocks[0]).xp.hstack(blocks),
        sum(p.shape[1] for p in matrices),
        *matrices,
    )


def apply_operator(operator: Operator, matrix: Matrix) -> Matrix:
    """Return operator @ matrix. The product is stored if `operator` supports no row slices."""
    if not isinstance(matrix, RowBlockMatrix):
        return operator @ matrix
    if supports_row_slices(operator):
        return _OperatorProduct(operator, matrix)
    matrix = materialise_matrix(matrix)
    entry = matrix.store.create_scratch_array((matrix.shape[1], operator.shape[0]))

    def write_column(j: int) -> None:
        """Store column `j` of the product."""
        entry.write(slice(j, j + 1), slice(None), (operator @ _read_column(matrix, j))[None])

    matrix.store.map_items(write_column, range(matrix.shape[1]))
    return StoredMatrix.from_entry(matrix.store, entry)


def _read_column(matrix: RowBlockMatrix, j: int) -> Floats:
    """Return column `j` of `matrix`."""
    return matrix @ np.eye(1, matrix.shape[1], j)[0]


def map_on_store_workers(
    matrix: Matrix, function: Callable[[Any], Result], items: Iterable[Any]
) -> list[Result]:
    """Return `function` of each item, computed on the workers if `matrix` is on disk."""
    return (
        matrix.store.map_items(function, items)
        if isinstance(matrix, RowBlockMatrix)
        else [*map(function, items)]
    )


def compute_dense_product(operator: Operator, matrix: Matrix) -> Floats:
    """Return operator @ matrix as an array, for an `operator` with few rows."""
    if not isinstance(matrix, RowBlockMatrix):
        return operator @ matrix
    if isinstance(operator, Kronecker):  # its blocks of columns need no whole vector

        def multiply_rows(rows: slice) -> Floats:
            """Return the summand of the `rows` of `matrix`."""
            submatrix = operator.slice_block(slice(0, operator.shape[0]), rows)
            return np.asarray(_apply_to_columns(submatrix, matrix[rows]))

        blocks = _partition_rows([matrix], operator.plane_shape[1])
        return reduce(np.add, matrix.store.map_items(multiply_rows, blocks))
    columns = matrix.store.map_items(
        lambda j: operator @ _read_column(matrix, j), range(matrix.shape[1])
    )
    return np.column_stack(columns)


def select_columns(matrix: Matrix, columns: slice) -> Matrix:
    """Return the `columns` of `matrix`, without reading a `RowBlockMatrix`."""
    if isinstance(matrix, RowBlockMatrix):
        return matrix @ np.eye(matrix.shape[1])[:, columns]
    return matrix[:, columns]


def create_empty_matrix(row_count: int, like: Matrix) -> Matrix:
    """Return a matrix of `row_count` rows and no columns, in the same store as `like`.

    As an argument, it makes a function of the row indices alone run by blocks.
    """
    return (
        StoredMatrix(like.store, [], row_count)
        if isinstance(like, RowBlockMatrix)
        else np.empty((row_count, 0))
    )


def materialise_matrix(matrix: Matrix) -> Matrix:
    """Return `matrix` computed once, and stored for as long as anything refers to it."""
    if not isinstance(matrix, RowBlockMatrix) or isinstance(matrix, StoredMatrix):
        return matrix
    entry = matrix.store.create_scratch_array(matrix.shape[::-1])
    if not matrix.store.hold_blocks(entry, (matrix[rows] for rows in _partition_rows([matrix]))):
        matrix.store.map_items(
            lambda rows: entry.write(slice(None), rows, np.asarray(matrix[rows]).T),
            _partition_rows([matrix], CHUNK_ELEMENTS),
        )
    return StoredMatrix.from_entry(matrix.store, entry)


def delete_stored_matrix(matrix: Matrix) -> None:
    """Delete the stored entries of `matrix`, even if references to it remain."""
    for entry in {entry for entry, _ in matrix.columns} if isinstance(matrix, StoredMatrix) else ():
        matrix.store.delete_array(entry)


def read_rows(matrix: Matrix, rows: Ints) -> Floats:
    """Return the `rows` of `matrix` as an array. The indices must be increasing."""
    if not isinstance(matrix, RowBlockMatrix):
        return matrix[rows]
    block_size = matrix.row_alignment * max(1, 2**12 // matrix.row_alignment)
    if matrix.store.device is not None:
        block_size = _partition_rows([matrix])[0].stop

    def read_block(start: int) -> Floats:
        """Return the requested rows in the block that begins at row `start`."""
        block = slice(start, min(start + block_size, len(matrix)))
        return select_block_rows(matrix[block], get_local_indices(rows, block))

    return np.vstack(
        matrix.store.map_items(read_block, (np.unique(rows // block_size) * block_size).tolist())
    )


def read_row_range(matrix: RowBlockMatrix, rows: slice) -> Array:
    """Return the consecutive `rows` of `matrix`, which are computed one block at a time."""
    blocks = [
        matrix[max(block.start, rows.start) : min(block.stop, rows.stop)]
        for block in _partition_rows([matrix])
        if block.start < rows.stop and rows.start < block.stop
    ]
    return get_backend(blocks[0]).xp.concatenate(blocks)


def get_local_indices(indices: Ints, rows: slice) -> Ints:
    """Return those of the increasing `indices` that lie in `rows`, relative to `rows.start`."""
    return indices[slice(*np.searchsorted(indices, [rows.start, rows.stop]))] - rows.start


def compute_stacked_r_factor(*blocks: Floats) -> Floats:
    """Return R of the QR factorisation of the vertically stacked `blocks`.

    Unlike a Gram matrix, it preserves singular values down to round-off. A stack with no more rows
    than columns is returned as it is.
    """
    width = blocks[0].shape[1]
    if is_device_array(blocks[0]) and blocks[0].size:
        compute_r_factor = _import_device_blocks().compute_r_factor
        return compute_stacked_r_factor(*(np.array(compute_r_factor(block)) for block in blocks))
    if sum(map(len, blocks)) <= width:
        return np.vstack(blocks)
    r = np.zeros((width, width), order="F")
    for block in blocks:
        for start in range(0, len(block) * bool(width), QR_PANEL_ROWS):
            r = dtpqrt(
                0, min(width, 16), r, block[start : start + QR_PANEL_ROWS], overwrite_a=True
            )[0]
    return r
