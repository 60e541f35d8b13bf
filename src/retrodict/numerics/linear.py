"""Direct solvers for sparse matrices that share one pattern."""

import weakref
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import qdldl
import scipy.sparse as sp
from scipy.linalg.lapack import dgbtrf, dgbtrs, dpbtrf, dpbtrs
from scipy.sparse.csgraph import connected_components, dijkstra, reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from retrodict.numerics import blocked_band
from retrodict.numerics.arrays import Floats, Ints

Operator: TypeAlias = Any  # a SciPy sparse matrix or LinearOperator
Solve: TypeAlias = Callable[[Floats], Floats]
LinearSolver: TypeAlias = Callable[[Operator], Any]  # to a `Solve`, or to a `Factorisation`
SolverChoice: TypeAlias = LinearSolver | Literal["direct"] | None

MAX_BANDWIDTH = 120  # beyond this, SuperLU is the faster on 2-D meshes
ORDERING_SWEEPS = 4
MAX_BACKWARD_ERROR = 1e-10
BAND_ADVANTAGE = 2.0  # a band solver is the faster up to this many times the sparse factor's size
BLOCKED_BAND_ADVANTAGE = 5.0  # the same for many right-hand sides


class Factorisation(NamedTuple):
    """Solvers for a matrix and its transpose.

    Both take a vector or columns, and return NaN if the matrix is singular.
    """

    solve: Solve
    transposed: Solve
    # Set if the coupled unknowns have a Cholesky factor: its least pivot, relative to the diagonal.
    min_pivot: float = 0.0
    # Set if the solvers are iterative: cheaper ones, for results that need about five digits.
    inexact: "Factorisation | None" = None

    def select_solver(self, is_transposed: bool) -> Solve:
        """Return `transposed` if `is_transposed`, and else `solve`."""
        return self.transposed if is_transposed else self.solve


def _solve_singular(rhs: Floats) -> Floats:
    """Return NaN in the shape of `rhs`."""
    return np.full(rhs.shape, np.nan)


SINGULAR = Factorisation(_solve_singular, _solve_singular)


def extend_to_columns(solve: Solve) -> Solve:
    """Return a solver for a vector or columns, from `solve`, which takes one vector."""

    def solve_columns(rhs: Floats) -> Floats:
        """Return the solution for the vector `rhs`, or for each of its columns."""
        if rhs.ndim == 1:
            return solve(rhs)
        return np.array([solve(column) for column in rhs.T]).reshape(rhs.shape[::-1]).T

    return solve_columns


def _rank_by_distance(graph: Operator) -> Ints:
    """Return each unknown's position when sorted by distance from an end of its component.

    Reverse Cuthill–McKee may start in the middle of a strip, which doubles the bandwidth, but it
    finishes at an end.
    """
    order = reverse_cuthill_mckee(graph, True)
    (_, component) = connected_components(graph, False)
    ends = order[np.unique(component[order], return_index=True)[1]]
    distance = dijkstra(graph, indices=ends, unweighted=True, min_only=True)
    return _invert_permutation(np.lexsort((distance, component)))


def _invert_permutation(order: Ints) -> Ints:
    """Return the inverse of the permutation `order`."""
    positions = np.empty(len(order), np.intp)
    positions[order] = np.arange(len(order))
    return positions


def _minimise_bandwidth(pattern: Operator) -> tuple[Ints, Ints, int]:
    """Return an order of the unknowns, its inverse, and the half-bandwidth that it gives."""
    size, ones = pattern.shape[0], sp.csr_matrix(pattern, dtype=float, copy=True)
    ones.data[:] = 1  # a stored zero is part of the pattern
    graph = sp.csr_matrix(ones + ones.T + sp.eye(size))

    def compute_neighbour_range(positions: Ints) -> tuple[Ints, Ints]:
        """Return the lowest and the highest of `positions` among each unknown's neighbours."""
        neighbours, row_starts = positions[graph.indices], graph.indptr[:-1]
        return np.minimum.reduceat(neighbours, row_starts), np.maximum.reduceat(
            neighbours, row_starts
        )

    candidates = [
        np.arange(size),
        _invert_permutation(reverse_cuthill_mckee(graph, True)),
        _rank_by_distance(graph),
    ]
    for _ in range(
        ORDERING_SWEEPS
    ):  # each moves every unknown to the middle of its neighbours' range
        low, high = compute_neighbour_range(candidates[-1])
        candidates.append(
            _invert_permutation(np.argsort(2 * (low + high) + candidates[-1], kind="stable"))
        )
    bandwidths = [
        int((compute_neighbour_range(positions)[1] - positions).max()) for positions in candidates
    ]
    best = int(np.argmin(bandwidths))
    return _invert_permutation(candidates[best]), candidates[best], bandwidths[best]


def compute_bandwidth(pattern: Operator) -> int:
    """Return the half-bandwidth of `pattern` under the best ordering found."""
    return _minimise_bandwidth(pattern)[2]


class DirectSolver:
    """LU for matrices within one sparsity pattern: banded if the band is narrow, else SuperLU."""

    def __init__(self, pattern: Operator) -> None:
        self._order, self._positions, self._bandwidth = _minimise_bandwidth(pattern)

    def __call__(self, matrix: Operator) -> Factorisation:
        """Return the factorisation of `matrix`, or `SINGULAR` if it is singular or not finite."""
        if not np.isfinite(matrix.data).all():
            return SINGULAR
        if self._bandwidth <= MAX_BANDWIDTH:
            return self._factorise_banded(matrix.tocoo())
        try:
            lu = splu(matrix.tocsc())
        except RuntimeError:
            return SINGULAR
        return Factorisation(lu.solve, lambda rhs: lu.solve(rhs, "T"))

    def _factorise_banded(self, matrix: Operator) -> Factorisation:
        """Return the banded LU factorisation of the COO `matrix`."""
        band = self._bandwidth
        row = self._positions[matrix.row]
        column = self._positions[matrix.col]
        band_storage = np.zeros((3 * band + 1, matrix.shape[0]), order="F")
        band_storage[2 * band + row - column, column] = matrix.data
        return self._factorise_band_storage(band_storage)

    def _factorise_band_storage(self, band_storage: Floats) -> Factorisation:
        """Return the LU factorisation of the matrix in `band_storage`, which it overwrites."""
        band = self._bandwidth
        factors, pivots, info = dgbtrf(band_storage, band, band, overwrite_ab=True)
        if info:
            return SINGULAR

        def solve_banded(rhs: Floats, trans: int = 0) -> Floats:
            """Return the solution for `rhs`, of the transposed system if `trans` is 1."""
            return dgbtrs(factors, band, band, rhs[self._order], pivots, trans)[0][self._positions]

        return Factorisation(solve_banded, lambda rhs: solve_banded(rhs, 1))


class OrderedSolver(DirectSolver):
    """A `DirectSolver` for a pattern whose own order gives a narrow band, so none is sought."""

    def __init__(self, pattern: Operator) -> None:
        self._order = self._positions = np.arange(pattern.shape[0])
        self._bandwidth = int(np.abs(np.subtract(*pattern.tocoo().coords)).max(initial=0))


class CoordinateSolver(DirectSolver):
    """LU for square matrices of `size` whose entries are at `rows` and `columns`, with repeats."""

    def __init__(self, rows: Ints, columns: Ints, size: int) -> None:
        super().__init__(sp.csr_array((np.ones(len(rows)), (rows, columns)), (size, size)))
        self._coordinates, self._size, band = (rows, columns), size, self._bandwidth
        row, column = self._positions[rows], self._positions[columns]
        self._band_indices = (3 * band + 1) * column + 2 * band + row - column
        self.factor_bytes = 8 * size * (3 * band + 1)  # which a sparse factor seldom exceeds

    def factorise_entries(self, values: Floats) -> Factorisation:
        """Return the factorisation of the matrix with `values`, which are summed at a repeat."""
        size, height = self._size, 3 * self._bandwidth + 1
        if self._bandwidth > MAX_BANDWIDTH:
            return self(sp.csc_array((values, self._coordinates), (size, size)))
        band_storage = np.asarray(np.bincount(self._band_indices, values, size * height), float)
        return self._factorise_band_storage(band_storage.reshape(size, height).T)


class SymmetricSolver:
    """Cholesky or LDLᵀ for symmetric matrices with one pattern, whose analysis is done once.

    `upper` is the pattern's upper triangle, with the whole diagonal, in canonical CSC form.
    `column_count` is the usual number of right-hand sides in one solve.
    """

    def __init__(self, upper: Operator, column_count: int = 1) -> None:
        self._upper, entries = sp.csc_matrix(upper, dtype=float, copy=True), upper.tocoo()
        self._diagonal = np.flatnonzero(entries.row == entries.col)
        self._upper.data[:] = 0
        self._upper.data[self._diagonal] = 1
        self._idle_solvers = [qdldl.Solver(self._upper, upper=True)]
        self._order, self._positions, self._bandwidth = _minimise_bandwidth(upper + upper.T)
        size = upper.shape[0]
        self._is_blocked = (
            column_count >= blocked_band.MIN_COLUMNS
            and self._bandwidth >= blocked_band.MIN_BANDWIDTH
        )
        advantage = BLOCKED_BAND_ADVANTAGE if self._is_blocked else BAND_ADVANTAGE
        self._is_banded = (
            size * self._bandwidth <= advantage * self._idle_solvers[0].factors()[0].nnz
        )
        row, column = self._positions[entries.row], self._positions[entries.col]
        self._band_indices = np.minimum(row, column) * (self._bandwidth + 1) + np.abs(row - column)

    def __call__(self, values: Floats, verify: bool = True) -> Solve | None:
        """Return a solver for the matrix with `values`, or None if it is found to need pivoting.

        The sparse solver does not report a bad pivot, so `verify` checks it with one more solve.
        """
        if not (values[self._diagonal].min() > 0 and np.isfinite(values.sum())):
            return None
        if self._is_banded:
            return self._factorise_cholesky(values)
        solve = self._factorise_ldl(values)
        return solve if solve and (not verify or self._is_stable(solve)) else None

    def _is_stable(self, solve: Solve) -> bool:
        """Return whether `solve` meets `MAX_BACKWARD_ERROR` on a fixed right-hand side."""
        upper, diagonal = self._upper, self._upper.data[self._diagonal]
        rhs = np.sqrt(diagonal) * np.cos(np.arange(len(diagonal)) ** 2.0)
        u = solve(rhs)
        residual = upper @ u + u @ upper - diagonal * u - rhs
        solution_size = np.abs(u * np.sqrt(diagonal)).max()
        return bool(
            np.abs(residual / np.sqrt(diagonal)).max() <= MAX_BACKWARD_ERROR * max(solution_size, 1)
        )

    def _factorise_cholesky(self, values: Floats) -> Solve | None:
        """Return a banded Cholesky solver, or None if the matrix is not positive definite.

        A solver for many columns has the attribute `min_pivot` of a `Factorisation`.
        """
        band_storage = np.zeros((len(self._order), self._bandwidth + 1))
        band_storage.ravel()[self._band_indices] = values
        diagonal = band_storage[:, 0].copy()
        factor, info = dpbtrf(band_storage.T, lower=True, overwrite_ab=True)
        if info:
            return None

        def solve_each(rhs: Floats) -> Floats:
            """Return the solution for the vector `rhs`, or for its columns one by one."""
            return dpbtrs(factor, rhs[self._order], lower=True)[0][self._positions]

        if not self._is_blocked:
            return solve_each
        blocks = blocked_band.BlockedCholesky(factor)

        def solve_blocked(rhs: Floats) -> Floats:
            """Return the solution for `rhs`, by blocks if it has enough columns."""
            if rhs.size < blocked_band.MIN_COLUMNS * len(rhs):
                return solve_each(rhs)
            return blocks.solve_columns(rhs[self._order])[self._positions]

        solve_blocked.min_pivot = (factor[0] ** 2 / diagonal).min()  # type: ignore[attr-defined]
        return solve_blocked

    def _factorise_ldl(self, values: Floats) -> Solve | None:
        """Return a sparse LDLᵀ solver, or None if the factorisation raises an error."""
        self._upper.data[:] = values
        try:
            if self._idle_solvers:
                (solver := self._idle_solvers.pop()).update(self._upper, upper=True)
            else:
                solver = qdldl.Solver(self._upper, upper=True)
        except (ValueError, RuntimeError):
            return None
        solve = extend_to_columns(solver.solve)
        # An update overwrites the factor, so a solver is reused only once nothing refers to this.
        weakref.finalize(solve, self._idle_solvers.append, solver)
        return solve


def extract_upper_triangle(matrix: Operator) -> Operator:
    """Return the upper triangle of `matrix` in canonical CSC form, for `SymmetricSolver`."""
    upper = sp.triu(matrix, format="csc")
    upper.sum_duplicates()
    return upper


def compute_sparse_cholesky(matrix: Operator) -> Operator:
    """Return a sparse R with R Rᵀ = `matrix`, which must be positive definite."""
    lower, diagonal, order = qdldl.Solver(
        sp.csc_matrix(extract_upper_triangle(matrix)), True
    ).factors()
    root = (sp.csr_array(lower) + sp.eye_array(len(diagonal))) @ sp.diags_array(np.sqrt(diagonal))
    return sp.csr_array(root)[np.argsort(order)]
