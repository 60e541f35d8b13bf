"""Multifrontal LU for the matrices of a layered mesh, by nested dissection of its plan.

The plan's cells are bisected recursively (George 1973). A column of unknowns is eliminated at the
smallest part that holds all its cells, in a dense frontal matrix (Duff and Reid 1983).
"""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg.lapack import dgetrf, dgetri

from retrodict.numerics.arrays import Floats, Ints, concatenate_ranges
from retrodict.numerics.elimination import Elimination
from retrodict.numerics.heap import raise_mmap_threshold
from retrodict.numerics.linear import MAX_BACKWARD_ERROR, Factorisation, Operator
from retrodict.numerics.resource_limits import require_memory

MIN_PIVOT_COUNT = 48  # a part with fewer interior unknowns is not a front of its own
ENTRIES_PER_SLICE = 400  # that are added by index arrays in the time of one addition of slices
PANEL_WIDTH = 128  # the columns of a front that are updated at once
MIN_HALF_FRACTION = 0.3  # of a part's cells, in each of its halves
CUT_DIRECTIONS = np.array([[1, 0], [0, 1], [1, 1], [1, -1]])
SYMMETRY_TOLERANCE = 1e-13  # relative to a row's largest entry
MAX_RESIDUAL = 1e-3  # of a verifying solve, relative to its right-hand side

Runs = list[tuple[slice, slice]]  # consecutive rows of a child's update, and of its parent's front


class _Front(NamedTuple):
    """The structure of one frontal matrix, by positions in the elimination order."""

    pivots: slice
    border: Ints  # the later unknowns that the pivots are coupled to
    children: list[tuple[int, Ints, Runs]]  # each one's index, and the rows of its border here

    @property
    def pivot_count(self) -> int:
        return self.pivots.stop - self.pivots.start


class _FrontFactor(NamedTuple):
    """The elimination of the block A of the frontal matrix [[A, B], [C, D]]."""

    inverse: Floats  # A⁻¹, whose products are several times faster than triangular solves
    upper: Floats  # A⁻¹ B
    lower: Floats  # C A⁻¹; a view of `upper` if the matrix is symmetric

    def transpose(self) -> "_FrontFactor":
        """Return the factor of the transposed matrix."""
        return _FrontFactor(self.inverse.T, self.lower.T, self.upper.T)


class DissectionSolver:
    """LU for matrices within one sparsity pattern, whose boundary values are eliminated first.

    pattern: a canonical CSR matrix with the whole diagonal, which couples only unknowns whose
        columns share a cell.
    columns: the column of each unknown.
    cell_columns: (cells, nodes) the columns of each cell.
    centres: (2, cells) the coordinates by which the cells are bisected.
    """

    def __init__(
        self, pattern: Operator, columns: Ints, cell_columns: Ints, centres: Floats
    ) -> None:
        raise_mmap_threshold()
        self._elimination = Elimination(pattern)
        free = self._elimination.free
        self._order, self._fronts = _build_fronts(columns[free], cell_columns, centres)
        self._positions = np.argsort(self._order)
        entry_count = sum(f.pivot_count * (f.pivot_count + 2 * len(f.border)) for f in self._fronts)
        advice = "Use a coarser mesh, or solver=rd.Krylov()."
        require_memory(2 * 8 * entry_count, "A direct solve of this model", advice)
        # The entries are numbered from 1, because SciPy drops a zero.
        self._numbers = _replace_data(pattern, np.arange(1, pattern.nnz + 1, dtype=np.int32))
        rows, columns = self._elimination.entries
        self._eliminated_numbers = self._numbers[rows, columns] if len(rows) else rows
        self._entries = self._map_entries(self._numbers[free][:, free])

    def _map_entries(self, numbers: Operator) -> list[tuple[Ints, Ints]]:
        """Return the `numbers` of the entries that each front assembles, and their flat indices."""
        if not self._fronts:
            return []
        positions = self._positions.astype(np.int32)
        rows, columns = np.repeat(positions, np.diff(numbers.indptr)), positions[numbers.indices]
        pivot_counts = [front.pivot_count for front in self._fronts]
        owners = np.repeat(np.arange(len(pivot_counts)), pivot_counts)[np.minimum(rows, columns)]
        shape = len(pivot_counts), numbers.nnz
        by_front = sp.csc_array((numbers.data, owners, np.arange(numbers.nnz + 1)), shape).tocsr()
        local_rows, entries = np.empty(len(positions), np.intp), []
        for front, (start, stop) in zip(self._fronts, pairwise(by_front.indptr), strict=True):
            size = len(front_rows := np.r_[front.pivots, front.border])
            local_rows[front_rows] = np.arange(size)
            indices = by_front.indices[start:stop]
            targets = local_rows[rows[indices]] + size * local_rows[columns[indices]]
            entries.append((by_front.data[start:stop], targets))
        return entries

    def __call__(self, matrix: Operator) -> Factorisation | None:
        """Return the factorisation of the canonical CSR `matrix`, or None if it is unstable.

        Pivots are chosen within a front only, so a regular matrix can have a singular block.
        """
        # Entries that cancel to zero are missing from `matrix`.
        numbers = self._numbers.multiply(_replace_data(matrix, np.ones(matrix.nnz, np.int32)))
        if numbers.nnz < matrix.nnz or not np.diff(matrix.indptr).all():
            return None
        data = np.zeros(self._numbers.nnz + 1)
        data[numbers.data] = matrix.data
        scales = np.maximum.reduceat(np.abs(matrix.data), matrix.indptr[:-1])
        probe, free = np.cos(np.arange(len(scales)) ** 2.0), self._elimination.free
        free_probe = np.zeros(len(scales))
        free_probe[free] = probe[free]
        asymmetry = np.abs(matrix @ free_probe - free_probe @ matrix) / scales
        factors = self._factorise_fronts(data, bool((asymmetry[free] <= SYMMETRY_TOLERANCE).all()))
        if factors is None:
            return None
        forward, adjoint = (
            self._elimination.extend_solver(
                partial(self._substitute, items), data[self._eliminated_numbers]
            )
            for items in (factors, [factor.transpose() for factor in factors])
        )
        if forward is None or adjoint is None:
            return None
        solution = forward.solve(scales * probe)
        residual = np.abs(matrix @ solution / scales - probe).max()
        is_stable = residual <= min(MAX_BACKWARD_ERROR * np.abs(solution).max(), MAX_RESIDUAL)
        return Factorisation(forward.solve, adjoint.transposed) if is_stable else None

    def _factorise_fronts(self, data: Floats, is_symmetric: bool) -> list[_FrontFactor] | None:
        """Return the factor of each front for the numbered entries `data`; None at a zero pivot."""
        factors, updates = list[_FrontFactor](), dict[int, Floats]()
        for front, (numbers, targets) in zip(self._fronts, self._entries, strict=True):
            count = front.pivot_count
            flat = np.zeros((size := count + len(front.border)) ** 2)
            flat[targets] = data[numbers]
            dense = flat.reshape(size, size).T
            for child_index, rows, runs in front.children:
                _add_update(dense, updates.pop(child_index), rows, runs, is_symmetric)
            if (factor := _eliminate_pivots(dense, count, is_symmetric)) is None:
                return None
            updates[len(factors)] = dense[count:, count:]
            factors.append(factor)
        return factors

    def _substitute(self, factors: list[_FrontFactor], rhs: Floats) -> Floats:
        """Return the free unknowns for the vector `rhs`, or for each of its columns."""
        x = np.asarray(rhs, float)[self._order]
        pairs = list(zip(self._fronts, factors, strict=True))
        for (pivots, border, _), factor in pairs:
            x[border] -= factor.lower @ x[pivots]
        for (pivots, border, _), factor in reversed(pairs):
            x[pivots] = factor.inverse @ x[pivots] - factor.upper @ x[border]
        return x[self._positions]


def _eliminate_pivots(front: Floats, count: int, is_symmetric: bool) -> _FrontFactor | None:
    """Return the factor of the first `count` unknowns of `front`, or None if they are singular.

    The trailing block becomes the Schur complement. If `is_symmetric`, only the lower triangle of
    `front` is valid, before and after.
    """
    block, coupling, rest = front[:count, :count], front[count:, :count], front[count:, count:]
    if is_symmetric:
        block = np.where(np.tri(count, dtype=bool).T, block.T, block)
    if not (scales := np.abs(block).max(axis=1)).all():
        return None
    lu, permutation, info = dgetrf(block / scales[:, None], overwrite_a=True)
    if info:
        return None
    inverse = dgetri(lu, permutation, lwork=64 * count, overwrite_lu=True)[0]
    inverse /= scales
    upper = inverse @ (coupling.T if is_symmetric else front[:count, count:])
    for start in range(0, len(rest), PANEL_WIDTH):
        rows, columns = slice(start * is_symmetric, None), slice(start, start + PANEL_WIDTH)
        rest[rows, columns] -= (upper[:, columns].T @ coupling[rows].T).T
    return _FrontFactor(inverse, upper, upper.T if is_symmetric else coupling @ inverse)


def _add_update(front: Floats, update: Floats, rows: Ints, runs: Runs, is_symmetric: bool) -> None:
    """Add the square `update` to `front` at `rows` and the same columns, which form `runs`.

    If `is_symmetric`, blocks above the diagonal are skipped.
    """
    has_short_runs = ENTRIES_PER_SLICE * len(runs) ** 2 > update.size
    for index, (source, target) in enumerate(runs):
        if has_short_runs:
            start = source.start * is_symmetric
            front[rows[start:], target] += update[start:, source]
            continue
        for source_rows, target_rows in runs[index * is_symmetric :]:
            front[target_rows, target] += update[source_rows, source]


def _build_fronts(columns: Ints, cell_columns: Ints, centres: Floats) -> tuple[Ints, list[_Front]]:
    """Return the elimination order of the unknowns in `columns`, and the fronts, children first."""
    sizes = np.bincount(columns, minlength=cell_columns.max() + 1)
    starts, end = np.zeros(len(sizes), np.intp), 0
    parts = _dissect_cells(cell_columns, centres, sizes)
    column_order = np.concatenate([np.empty(0, np.intp), *(pivots for pivots, _, _ in parts)])
    starts[column_order] = np.cumsum(sizes[column_order]) - sizes[column_order]
    fronts: list[_Front] = []
    for pivot_columns, border_columns, child_indices in parts:
        pivots = slice(end, end := end + int(sizes[pivot_columns].sum()))
        border = np.sort(concatenate_ranges(starts[border_columns], sizes[border_columns]))
        rows = np.r_[pivots, border]
        child_rows = [np.searchsorted(rows, fronts[i].border) for i in child_indices]
        children = zip(child_indices, child_rows, map(_find_runs, child_rows), strict=True)
        fronts.append(_Front(pivots, border, list(children)))
    return np.argsort(starts[columns], kind="stable"), fronts


def _replace_data(matrix: Operator, data: Ints) -> Operator:
    """Return the CSR matrix with the pattern of `matrix` and the entries `data`."""
    return sp.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)


def _dissect_cells(
    cell_columns: Ints, centres: Floats, sizes: Ints
) -> list[tuple[Ints, Ints, list[int]]]:
    """Return the pivot columns, border columns and children of each front, children first.

    `sizes` has the number of unknowns in each column.
    """
    cell_counts = np.bincount(cell_columns.ravel())
    is_eliminated, visit_ranks = sizes == 0, np.zeros(len(sizes), np.intp)
    parts: list[tuple[Ints, Ints, list[int]]] = []

    def dissect_part(cells: Ints) -> list[int]:
        """Append the fronts of the part with `cells`, and return those that have no parent yet."""
        columns, counts = np.unique(cell_columns[cells], return_counts=True)
        is_interior = counts == cell_counts[columns]
        interior_size, is_root = sizes[columns[is_interior]].sum(), len(cells) == len(cell_columns)
        if interior_size < MIN_PIVOT_COUNT and not is_root:
            return []
        children = []
        if len(cells) > 1 and interior_size > 2 * MIN_PIVOT_COUNT:
            for half in _bisect_cells(centres[:, cells], cell_columns[cells], sizes):
                children += dissect_part(cells[half])
        if not children:
            visit_ranks[columns] = len(parts)
        if not len(pivots := columns[is_interior & ~is_eliminated[columns]]):
            return children
        is_eliminated[pivots] = True
        # In the order of the leaves, a descendant's border is a few runs of consecutive pivots.
        pivots = pivots[np.argsort(visit_ranks[pivots], kind="stable")]
        parts.append((pivots, columns[~is_interior], children))
        return [len(parts) - 1]

    dissect_part(np.arange(len(cell_columns)))
    return parts


def _bisect_cells(centres: Floats, cell_columns: Ints, sizes: Ints) -> tuple[Ints, Ints]:
    """Return the indices of two halves of the cells, by the straight cut with the least cost.

    The cost is the number of unknowns that both halves share, relative to their balance.
    """
    count = len(cell_columns)
    columns, nodes = np.unique(cell_columns, return_inverse=True)
    cuts = np.arange(
        max(1, int(MIN_HALF_FRACTION * count)), int((1 - MIN_HALF_FRACTION) * count) + 1
    )
    candidates = []
    for coordinates in CUT_DIRECTIONS @ centres:
        order = np.argsort(coordinates, kind="stable")
        sorted_nodes = nodes.reshape(count, -1)[order].ravel()
        ranks = np.arange(count).repeat(cell_columns.shape[1])
        first, last = np.full(len(columns), count), np.zeros(len(columns), np.intp)
        np.minimum.at(first, sorted_nodes, ranks)
        np.maximum.at(last, sorted_nodes, ranks)
        opened, closed = (np.bincount(ends, sizes[columns], count) for ends in (first, last))
        costs = np.cumsum(opened - closed)[cuts - 1] / np.sqrt(cuts * (count - cuts))
        candidates.append((costs.min(), order, cuts[costs.argmin()]))
    _, order, cut = min(candidates, key=lambda candidate: candidate[0])
    return order[:cut], order[cut:]


def _find_runs(rows: Ints) -> Runs:
    """Return each maximal slice of `rows` that holds consecutive integers, with those integers."""
    bounds = np.flatnonzero(np.diff(rows, prepend=-2, append=-2) != 1).tolist()
    return [(slice(i, j), slice(rows[i], rows[i] + j - i)) for i, j in pairwise(bounds)]
