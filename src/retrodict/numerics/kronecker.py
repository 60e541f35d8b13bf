"""Sums of Kronecker products, applied one axis at a time and never assembled."""

from collections.abc import Sequence
from functools import cached_property, reduce
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator

from retrodict.errors import InputError
from retrodict.numerics.arrays import Array, Floats, validate_finite
from retrodict.numerics.heap import raise_mmap_threshold

PANEL_ROWS = 24  # rows of a banded factor that are multiplied as one dense matrix
MAX_SLAB_ELEMENTS = 2**17  # so that a slab fits in the processor's cache
MAX_FACTOR_ELEMENTS = 2**24  # a factor is stored as a dense matrix


class _Panel(NamedTuple):
    """A dense block of a banded factor, at `rows` and `columns`."""

    rows: slice
    columns: slice
    entries: Floats


def _find_nonzero_span(matrix: Floats) -> slice:
    """Return the columns of `matrix` from the first non-zero one to the last."""
    nonzero = np.flatnonzero(matrix.any(axis=0))
    return slice(int(nonzero[0]), int(nonzero[-1]) + 1) if nonzero.size else slice(0, 1)


class _Factor:
    """A matrix that acts along one axis of an array."""

    def __init__(self, matrix: Floats) -> None:
        self.matrix = matrix
        is_square = matrix.shape[0] == matrix.shape[1]
        self.is_diagonal = is_square and not (matrix - np.diag(np.diag(matrix))).any()

    @cached_property
    def transposed(self) -> "_Factor":
        return _Factor(self.matrix.T.copy())

    @cached_property
    def _panels(self) -> list[_Panel]:
        """The dense row panels that cover the non-zero entries."""
        panels: list[_Panel] = []
        for start in range(0, len(self.matrix), PANEL_ROWS):
            columns = _find_nonzero_span(self.matrix[start : start + PANEL_ROWS])
            if panels and panels[-1].columns == columns:
                start, stop = panels.pop().rows.start, start + PANEL_ROWS
            else:
                stop = start + PANEL_ROWS
            rows = slice(start, stop)
            panels.append(_Panel(rows, columns, np.asfortranarray(self.matrix[rows, columns])))
        return panels

    @cached_property
    def _repeated_block(self) -> "_Factor | None":
        """The smallest block that repeats along the diagonal, as for equal cells, or None."""
        rows, columns = self.matrix.shape
        for count in range(gcd(rows, columns), 1, -1):
            block = self.matrix[: rows // count, : columns // count]
            is_divisible = rows % count == columns % count == 0
            if is_divisible and np.array_equal(np.kron(np.eye(count), block), self.matrix):
                return _Factor(block)
        return None

    def apply_along(self, axis: int, array: Floats) -> Floats:
        """Return `array` with this matrix applied along `axis`."""
        leading_shape, trailing_shape = array.shape[:axis], array.shape[axis + 1 :]
        if (block := self._repeated_block) is not None:
            cells = array.reshape(-1, block.matrix.shape[1], prod(trailing_shape))
            return block.apply_along(1, cells).reshape(*leading_shape, -1, *trailing_shape)
        x = array.reshape(prod(leading_shape), -1, prod(trailing_shape))
        out = np.empty((len(x), len(self.matrix), x.shape[2]))
        for rows, columns, entries in self._panels:
            if x.shape[2] == 1:
                np.matmul(x[:, columns, 0], entries.T, out=out[:, rows, 0])
            else:
                np.matmul(entries, x[:, columns], out=out[:, rows])
        return out.reshape(*leading_shape, -1, *trailing_shape)


class _TrailingFactors:
    """All factors of a product except the first. Diagonal factors are applied together."""

    def __init__(self, factors: Sequence[_Factor]) -> None:
        self.factors = factors
        self.shape = tuple(factor.matrix.shape[1] for factor in factors)
        self._scale: Floats | None = None
        if any(factor.is_diagonal for factor in factors):
            diagonals = (
                np.diag(f.matrix) if f.is_diagonal else np.ones(len(f.matrix)) for f in factors
            )
            self._scale = reduce(np.multiply.outer, diagonals)

    def __call__(self, first: _Factor, u: Floats) -> Floats:
        """Return the product of `first` ⊗ these factors with the vector `u`."""
        array = u.reshape(-1, *self.shape)
        is_shrinking = np.less_equal(*first.matrix.shape)
        array = first.apply_along(0, array) if is_shrinking else array
        for axis, factor in enumerate(self.factors, 1):
            array = array if factor.is_diagonal else factor.apply_along(axis, array)
        array = array if is_shrinking else first.apply_along(0, array)
        if self._scale is not None:
            array *= self._scale
        return array.reshape(-1)


class Kronecker(LinearOperator):
    """The matrix A₁ ⊗ A₂ ⊗ … + B₁ ⊗ B₂ ⊗ … + …, given as `Kronecker([A1, A2], [B1, B2])`.

    It is how an operator on a tensor-product mesh follows from those on its lines. The last axis
    varies fastest. Each factor is a small matrix, dense or sparse.
    """

    def __init__(self, *products: Sequence[Any]) -> None:
        if not products or not all(isinstance(p, list | tuple) and p for p in products):
            raise InputError("rd.Kronecker takes lists of matrices, as in rd.Kronecker([A, B]).")
        matrices = [
            [validate_factor(factor, "A factor of an rd.Kronecker") for factor in product]
            for product in products
        ]
        shapes = [[factor.shape for factor in product] for product in matrices]
        if other := next((shape for shape in shapes if shape != shapes[0]), None):
            raise InputError(
                f"The products of an rd.Kronecker have factors of shapes {shapes[0]} and {other}."
            )
        self._set_products(
            [(_Factor(p[0]), _TrailingFactors([*map(_Factor, p[1:])])) for p in matrices]
        )

    def _set_products(self, products: list[tuple[_Factor, _TrailingFactors]]) -> "Kronecker":
        """Initialise this operator from `products`, and return it."""
        self._products = products
        first, trailing = products[0]
        # The numbers of rows and of columns for each row and column of the first factor.
        self.plane_shape = prod(len(f.matrix) for f in trailing.factors), prod(trailing.shape)
        super().__init__(float, tuple(map(int, np.multiply(first.matrix.shape, self.plane_shape))))
        return self

    @staticmethod
    def _from_products(products: list[tuple[_Factor, _TrailingFactors]]) -> "Kronecker":
        """Return the operator of `products`, without validating them."""
        return Kronecker.__new__(Kronecker)._set_products(products)

    @cached_property
    def _first_factor_pattern(self) -> Floats:
        """The sum of the absolute values of the first factors."""
        return reduce(np.add, (np.abs(first.matrix) for first, _ in self._products))

    @cached_property
    def row_alignment(self) -> int:
        """The row count of the thinnest slabs that share no columns, or else of one plane."""
        nonzero_mask = self._first_factor_pattern != 0
        sizes = (n for n in range(1, min(len(nonzero_mask), 17)) if len(nonzero_mask) % n == 0)
        disjoint_sizes = (
            n
            for n in sizes
            if nonzero_mask.reshape(-1, n, nonzero_mask.shape[1]).any(1).sum(0).max() <= 1
        )
        return self.plane_shape[0] * next(disjoint_sizes, 1)

    def list_factors(self) -> list[list[_Factor]]:
        """Return the factors of each product."""
        return [[first, *trailing.factors] for first, trailing in self._products]

    def has_entries(self, rows: slice) -> bool:
        """Return whether the first factors have an entry in `rows`, which are entire planes."""
        return bool(self._first_factor_pattern[self._to_planes(rows, 0)].any())

    def find_column_range(self, rows: slice) -> slice:
        """Return the range of columns in which `rows` have entries. Both are entire planes."""
        span = _find_nonzero_span(self._first_factor_pattern[self._to_planes(rows, 0)])
        return slice(span.start * self.plane_shape[1], span.stop * self.plane_shape[1])

    def slice_block(self, rows: slice, columns: slice) -> "Kronecker":
        """Return the submatrix at `rows` and `columns`, which must be entire planes."""
        index = self._to_planes(rows, 0), self._to_planes(columns, 1)
        return self._from_products(
            [(_Factor(first.matrix[index]), trailing) for first, trailing in self._products]
        )

    def _to_planes(self, entries: slice, axis: int) -> slice:
        """Return the plane indices of the rows (`axis` 0) or columns (`axis` 1) in `entries`."""
        assert entries.start % self.plane_shape[axis] == entries.stop % self.plane_shape[axis] == 0
        return slice(
            entries.start // self.plane_shape[axis], entries.stop // self.plane_shape[axis]
        )

    @cached_property
    def _slabs(self) -> list[tuple[slice, slice, "Kronecker"]]:
        """The rows, the columns and the submatrix of each cache-sized slab."""
        raise_mmap_threshold()
        return [
            (rows, columns := self.find_column_range(rows), self.slice_block(rows, columns))
            for rows in split_into_slabs(self.shape[0], self.row_alignment, MAX_SLAB_ELEMENTS)
        ]

    def _matvec(self, u: Floats) -> Floats:
        """Return the product with the vector `u`, by slabs if it is long."""
        u = np.ascontiguousarray(u, float).reshape(-1)
        if self.shape[0] <= 2 * max(MAX_SLAB_ELEMENTS, self.row_alignment):
            return self._apply_directly(u)
        out = np.empty(self.shape[0])
        for rows, columns, slab in self._slabs:
            out[rows] = slab._apply_directly(u[columns])
        return out

    def _apply_directly(self, u: Floats) -> Floats:
        """Return the product with the vector `u`, without splitting it into slabs."""
        return reduce(
            np.ndarray.__iadd__, (trailing(first, u) for first, trailing in self._products)
        )

    def _matmat(self, u: Floats) -> Floats:
        """Return the product with each column of `u`."""
        out = np.empty((self.shape[0], u.shape[1]), order="F")
        for j in range(u.shape[1]):
            out[:, j] = self._matvec(u[:, j])
        return out

    @cached_property
    def _transposed(self) -> "Kronecker":
        return self._from_products(
            [
                (
                    first.transposed,
                    _TrailingFactors([factor.transposed for factor in trailing.factors]),
                )
                for first, trailing in self._products
            ]
        )

    def _adjoint(self) -> "Kronecker":
        """Return the transposed operator."""
        return self._transposed

    _transpose = _adjoint

    def __reduce__(self) -> tuple[Any, ...]:
        factors = self.list_factors()
        return Kronecker, tuple([sp.csr_array(f.matrix) for f in product] for product in factors)


def validate_factor(factor: Any, name: str) -> Floats:
    """Return `factor` as a dense, finite matrix, or raise an `InputError` about `name`."""
    shape = np.shape(factor) if not sp.issparse(factor) else factor.shape
    if len(shape) != 2 or not 0 < prod(shape) <= MAX_FACTOR_ELEMENTS:
        raise InputError(
            f"{name} must be a matrix of at most {MAX_FACTOR_ELEMENTS:,} "
            f"entries, but its shape is {shape}."
        )
    return np.array(validate_finite(factor.toarray() if sp.issparse(factor) else factor, name))


def multiply_along_axis(matrix: Array, array: Array, axis: int) -> Array:
    """Return the NumPy or JAX `array` with the dense `matrix` applied along `axis`."""
    leading_shape, trailing_shape = array.shape[:axis], array.shape[axis + 1 :]
    if trailing_shape:
        product = matrix @ array.reshape(prod(leading_shape), -1, prod(trailing_shape))
    else:
        product = array.reshape(prod(leading_shape), -1) @ matrix.T
    return product.reshape(*leading_shape, len(matrix), *trailing_shape)


def split_into_slabs(row_count: int, alignment: int, target_size: int) -> list[slice]:
    """Return consecutive slices of about `target_size` rows, at multiples of `alignment`."""
    size = alignment * max(1, target_size // alignment)
    return [slice(start, min(start + size, row_count)) for start in range(0, row_count, size)]
