"""Elimination of boundary values and of unknowns that appear in no other equation."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.linear import (
    Factorisation,
    Operator,
    Solve,
    SymmetricSolver,
    extract_upper_triangle,
)


def find_coupled_unknowns(pattern: Operator) -> Ints:
    """Return the indices with off-diagonal entries in both their row and their column.

    `pattern` is a CSR matrix. A zero on its diagonal is not stored.
    """
    diagonal_counts = pattern.diagonal() != 0
    referenced_mask = np.bincount(pattern.indices, minlength=pattern.shape[1]) > diagonal_counts
    return np.flatnonzero((np.diff(pattern.indptr) > diagonal_counts) & referenced_mask)


@dataclass(frozen=True, eq=False)
class _EntryPattern:
    """The `rows` and `columns` of the entries of matrices with `shape`."""

    rows: Ints
    columns: Ints
    shape: tuple[int, int]

    @cached_property
    def transposed(self) -> "_EntryPattern":
        return _EntryPattern(self.columns, self.rows, self.shape[::-1])

    @cached_property
    def _row_sums(self) -> Operator:
        """The matrix that sums the entries of each row."""
        count = len(self.rows)
        return sp.csr_array((np.ones(count), (self.rows, np.arange(count))), (self.shape[0], count))

    def multiply(self, values: Floats, operand: Floats) -> Floats:
        """Return the matrix with the entries `values` times a vector or columns, `operand`."""
        if operand.ndim == 1:
            sums = np.bincount(self.rows, values * operand[self.columns], self.shape[0])
            return sums.astype(float, copy=False)
        return self._row_sums @ (values[:, None] * operand[self.columns])


class Elimination:
    """A partition of a sparsity pattern into fixed, `free` and dependent unknowns.

    A fixed unknown's row has only a diagonal entry. The free unknowns form a coupled block, and the
    dependent ones follow from both by substitution. `entries` holds the row and column indices of
    all entries outside the free block.
    """

    def __init__(self, pattern: Operator) -> None:
        self.free = free = find_coupled_unknowns(pattern)
        self._fixed = fixed = np.setdiff1d(np.flatnonzero(np.diff(pattern.indptr) == 1), free, True)
        self.dependent = dependent = np.delete(np.arange(pattern.shape[0]), np.r_[free, fixed])
        dependency_row, dependency_column = sp.coo_array(pattern[dependent]).coords
        off_diagonal = dependency_column != dependent[dependency_row]
        dependency_row = dependency_row[off_diagonal]
        dependency_column = dependency_column[off_diagonal]
        self._dependencies = _EntryPattern(
            dependency_row, dependency_column, (len(dependent), pattern.shape[0])
        )
        row, column = sp.coo_array(pattern[:, fixed][free]).coords
        self._coupling = _EntryPattern(row, column, (len(free), len(fixed)))
        self._ends = np.cumsum([len(row), len(fixed), len(dependent)])
        self.entries = (
            np.r_[free[row], fixed, dependent, dependent[dependency_row]],
            np.r_[fixed[column], fixed, dependent, dependency_column],
        )

    def extend_solver(self, solve_block: Solve, values: Floats) -> Factorisation | None:
        """Return solvers for the full matrix, or None if an eliminated diagonal entry is zero.

        `solve_block` solves the free block for a vector or columns, and `values` are the matrix
        values at `entries`. The transpose also uses `solve_block`, so it is exact only if the
        block is symmetric.
        """
        coupling_end, fixed_end, dependent_end = self._ends
        if not values[coupling_end:dependent_end].all():
            return None
        free, fixed, dependent = self.free, self._fixed, self.dependent
        coupling, diagonal = values[:coupling_end], values[coupling_end:fixed_end]
        dependent_diagonal, dependencies = values[fixed_end:dependent_end], values[dependent_end:]

        def solve_system(rhs: Floats) -> Floats:
            """Return the solution for the vector `rhs`, or for each of its columns."""
            u = np.empty(rhs.shape)
            u[fixed] = fixed_values = (rhs[fixed].T / diagonal).T
            loads = rhs[free]
            if fixed_values.any():
                loads = loads - self._coupling.multiply(coupling, fixed_values)
            u[free] = solve_block(loads)
            if dependent.size:
                row_sums = self._dependencies.multiply(dependencies, u)
                u[dependent] = ((rhs[dependent] - row_sums).T / dependent_diagonal).T
            return u

        def solve_transposed(rhs: Floats) -> Floats:
            """Return the solution of the transposed system for `rhs`."""
            u = np.empty(rhs.shape)
            if dependent.size:
                u[dependent] = (rhs[dependent].T / dependent_diagonal).T
                rhs = rhs - self._dependencies.transposed.multiply(dependencies, u[dependent])
            u[free] = free_values = solve_block(rhs[free])
            coupling_sum = self._coupling.transposed.multiply(coupling, free_values)
            u[fixed] = ((rhs[fixed] - coupling_sum).T / diagonal).T
            return u

        return Factorisation(solve_system, solve_transposed, getattr(solve_block, "min_pivot", 0.0))


class SymmetricElimination:
    """Factorises matrices whose free block is symmetric, from their values at `entries`.

    `column_count` is the usual number of right-hand sides in one solve.
    """

    def __init__(self, pattern: Operator, column_count: int = 1) -> None:
        self._elimination = Elimination(pattern)
        free = self._elimination.free
        upper = extract_upper_triangle(pattern[free][:, free])
        self._solver, self._block_entry_count = SymmetricSolver(upper, column_count), upper.nnz
        pairs = zip(upper.tocoo().coords, self._elimination.entries, strict=True)
        self.entries = tuple(np.r_[free[inner], outer] for inner, outer in pairs)

    def __call__(self, values: Floats, verify: bool) -> Factorisation | None:
        """Return the factorisation of the matrix with `values`, or None if it needs pivoting."""
        solve_block = self._solver(values[: self._block_entry_count], verify)
        return solve_block and self._elimination.extend_solver(
            solve_block, values[self._block_entry_count :]
        )
