"""Multigrid with line smoothing, for thin cells, quadratic elements and vector unknowns.

A line is a chain of strongly coupled nodes, such as a column of thin cells. The smoother solves
each line exactly. The first coarse level has linear elements, and the others come from smoothed
aggregation (Vaněk, Mandel and Brezina 1996) of segments of lines.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from retrodict.numerics.arrays import Flags, Floats, Ints
from retrodict.numerics.linear import SINGULAR, DirectSolver, Operator, OrderedSolver, Solve
from retrodict.numerics.lines import find_lines

MAX_COARSE_UNKNOWNS = 1000
MAX_COARSE_FRACTION = 0.7  # of the unknowns, above which aggregation has stalled
# A level with at most this fraction of the finer level's nonzeros gets two cycles instead of one.
MAX_REPEATED_FRACTION = 0.25
POWER_ITERATIONS = 10
# If the diagonal varies by more than this ratio, aggregates do not cross connections whose strength
# is below the threshold.
MAX_DIAGONAL_RATIO, STRENGTH_THRESHOLD = 1e4, 0.01


class Level(NamedTuple):
    """What multigrid needs to know of a matrix's unknowns. Each array has a row for each."""

    lines: Ints  # the unknowns of one line are relaxed together
    positions: Ints  # of the unknown's node along its line
    translations: Floats  # (unknowns, components): the constant of each component
    near_null_space: Floats  # (unknowns, count): represented exactly on every coarser level

    def select_unknowns(self, indices: Ints) -> "Level":
        """Return the description of the unknowns at `indices`."""
        return Level._make(array[indices] for array in self)


class Lowering(NamedTuple):
    """The prolongation from linear elements, whose unknowns are those at `vertex_unknowns`."""

    prolongation: Operator
    vertex_unknowns: Ints


def build_line_multigrid(matrix: Operator, level: Level, lowering: Lowering | None = None) -> Solve:
    """Return one multigrid cycle for the CSR `matrix`, as a function of (unknowns, count) columns.

    The cycle is symmetric if `matrix` is. It gives NaN if a line or the coarsest level is singular.
    """
    if not np.isfinite(matrix.data.sum()):
        return SINGULAR.solve
    if matrix.shape[0] <= MAX_COARSE_UNKNOWNS:
        return DirectSolver(matrix)(matrix).solve
    level = level._replace(lines=np.unique(level.lines, return_inverse=True)[1])
    smoother = _LineSmoother(matrix, level.lines, level.positions)
    if lowering is None:
        prolongation, coarse_level = _coarsen_by_aggregation(matrix, level, smoother)
    else:
        prolongation = lowering.prolongation
        coarse_level = level.select_unknowns(lowering.vertex_unknowns)
    if lowering is None and prolongation.shape[1] > MAX_COARSE_FRACTION * matrix.shape[0]:
        return DirectSolver(matrix)(matrix).solve
    restriction = sp.csr_array(prolongation.T)
    coarse_matrix = restriction @ (matrix @ prolongation)
    if not coarse_matrix.nnz:
        return _Cycle(smoother, prolongation, restriction, np.zeros_like)
    solve_coarse = build_line_multigrid(coarse_matrix, coarse_level)
    if isinstance(solve_coarse, _Cycle) and coarse_matrix.nnz <= MAX_REPEATED_FRACTION * matrix.nnz:
        solve_coarse = _repeat_cycle(solve_coarse, coarse_matrix)
    return _Cycle(smoother, prolongation, restriction, solve_coarse)


def build_scalar_multigrid(matrix: Operator) -> Solve:
    """Return one multigrid cycle for a scalar unknown, with the lines that `matrix` shows."""
    constant = np.ones((matrix.shape[0], 1))
    return build_line_multigrid(matrix, Level(*find_lines(-matrix), constant, constant))


def select_strength_threshold(matrix: Operator) -> float:
    """Return the strength below which aggregates of `matrix` do not cross a connection."""
    sizes = np.abs(matrix.diagonal())
    return STRENGTH_THRESHOLD if sizes.max() > MAX_DIAGONAL_RATIO * sizes.min() else 0.0


def build_indicator(labels: Ints, dtype: type = float) -> Operator:
    """Return the CSR matrix that has a one in column `labels[i]` of each row i."""
    row_starts = np.arange(len(labels) + 1, dtype=np.int32)
    return sp.csr_array((np.ones(len(labels), dtype), labels.astype(np.int32), row_starts))


def _colour_groups(matrix: Operator, groups: Ints) -> Ints:
    """Return a colour for each unknown, such that coupled `groups` have different colours."""
    from pyamg.graph import vertex_coloring

    pattern = sp.csr_array((np.ones(matrix.nnz, bool), matrix.indices, matrix.indptr), matrix.shape)
    indicator = build_indicator(groups, bool)
    graph = sp.csr_array(indicator.T) @ pattern @ indicator
    graph = sp.csr_array(graph + graph.T, dtype=float)
    graph.indices, graph.indptr = sp.safely_cast_index_arrays(graph)
    return np.asarray(vertex_coloring(graph, "MIS"))[groups]


def _select_entries(matrix: Operator, mask: Flags) -> Operator:
    """Return the CSR `matrix` with only the stored entries in `mask`."""
    selected = np.flatnonzero(mask)
    row_starts = np.searchsorted(selected, matrix.indptr).astype(matrix.indptr.dtype)
    return sp.csr_array((matrix.data[selected], matrix.indices[selected], row_starts), matrix.shape)


class _Colour(NamedTuple):
    """The equations at `rows`, whose lines are not coupled with each other."""

    rows: Ints
    lower: Operator  # their entries in the columns of earlier colours
    upper: Operator  # and of later colours
    block: Operator  # their entries within the lines, (rows, rows)
    solve_block: Solve


class _LineSmoother:
    """Block Gauss–Seidel over `lines`, in colours so that each step is a sparse product."""

    def __init__(self, matrix: Operator, lines: Ints, positions: Ints) -> None:
        self._lines, self.colours = lines, list[_Colour]()
        colours = _colour_groups(matrix, lines).astype(np.int16)
        order = np.lexsort((positions, lines))
        for colour in range(colours.max() + 1):
            rows = order[colours[order] == colour]
            equations = matrix[rows]
            column_colours = colours[equations.indices]
            block = _select_entries(equations, column_colours == colour)[:, rows]
            lower = _select_entries(equations, column_colours < colour)
            upper = _select_entries(equations, column_colours > colour)
            solve_block = OrderedSolver(block)(block).solve
            self.colours.append(_Colour(rows, lower, upper, block, solve_block))

    def sweep_forward(self, rhs: Floats) -> tuple[Floats, Floats]:
        """Return the iterate after one sweep from zero, and its residual."""
        solution, residual = np.zeros(rhs.shape), np.empty(rhs.shape)
        for rows, lower, _, _, solve_block in self.colours:
            solution[rows] = solve_block(rhs[rows] - lower @ solution)
        for colour in self.colours:
            residual[colour.rows] = -(colour.upper @ solution)
        return solution, residual

    def sweep_backward(self, rhs: Floats, solution: Floats) -> Floats:
        """Return `solution` after one sweep in reverse order, which updates it in place."""
        for rows, lower, upper, _, solve_block in reversed(self.colours):
            solution[rows] = solve_block(rhs[rows] - lower @ solution - upper @ solution)
        return solution

    def multiply_blocks(self, columns: Floats) -> Floats:
        """Return the block diagonal of the matrix times `columns`."""
        product = np.empty(columns.shape)
        for colour in self.colours:
            product[colour.rows] = colour.block @ columns[colour.rows]
        return product

    def invert_blocks(self) -> Operator:
        """Return the inverse of the block diagonal, as a CSR matrix."""
        members = sp.csr_array(build_indicator(self._lines).T)
        offsets = np.empty(len(self._lines), int)  # of each unknown within its line
        offsets[members.indices] = np.arange(len(offsets))
        offsets -= members.indptr[self._lines]
        inverse = members[self._lines]
        for colour in self.colours:
            rows = colour.rows
            solutions = colour.solve_block(build_indicator(offsets[rows]).toarray())
            entries = np.arange(solutions.shape[1]) + inverse.indptr[rows, None]
            mask = entries < inverse.indptr[rows + 1, None]
            inverse.data[entries[mask]] = solutions[mask]
        return inverse


@dataclass(frozen=True)
class _Cycle:
    """One sweep of the smoother on each side of a coarse correction."""

    smoother: _LineSmoother
    prolongation: Operator
    restriction: Operator
    solve_coarse: Solve

    def __call__(self, rhs: Floats) -> Floats:
        """Return the approximate solution for the columns `rhs`."""
        solution, residual = self.smoother.sweep_forward(rhs)
        solution += self.prolongation @ self.solve_coarse(self.restriction @ residual)
        return self.smoother.sweep_backward(rhs, solution)


def _repeat_cycle(cycle: Solve, matrix: Operator) -> Solve:
    """Return the function that applies two iterations of `cycle` for `matrix`."""

    def apply_twice(rhs: Floats) -> Floats:
        """Return the second iterate for the columns `rhs`."""
        solution = cycle(rhs)
        return solution + cycle(rhs - matrix @ solution)

    return apply_twice


def _split_lines(matrix: Operator, level: Level, smoother: _LineSmoother) -> Ints:
    """Return each unknown's segment: a part of its line that is about as long as a cell is wide.

    The couplings along a line cancel in its row sums. Their ratio to the diagonal is therefore the
    square of a cell's thickness over its width, in the metric of the coefficient.
    """
    keys = level.lines.astype(np.int64) * (level.positions.max() + 1) + level.positions
    _, first_unknowns, nodes = np.unique(keys, return_index=True, return_inverse=True)
    node_lines, translations = level.lines[first_unknowns], level.translations
    row_sums = np.bincount(nodes, (translations * smoother.multiply_blocks(translations)).sum(1))
    lengths = np.sqrt(np.clip(row_sums / np.bincount(nodes, matrix.diagonal()), 1e-12, 1))
    line_lengths = np.bincount(node_lines, lengths)
    distances = np.cumsum(lengths) - lengths / 2
    distances -= (np.cumsum(line_lengths) - line_lengths)[node_lines]
    counts = np.maximum(np.rint(line_lengths), 1)
    segments = np.floor(distances * (counts / line_lengths)[node_lines])
    segments += (np.cumsum(counts) - counts)[node_lines]
    return np.unique(segments, return_inverse=True)[1][nodes]


def _coarsen_by_aggregation(
    matrix: Operator, level: Level, smoother: _LineSmoother
) -> tuple[Operator, Level]:
    """Return the prolongation from aggregates of segments, and the description of its columns."""
    from pyamg.aggregation import fit_candidates, standard_aggregation
    from pyamg.strength import symmetric_strength_of_connection

    has_lines = level.positions.any()
    indicator = build_indicator(_split_lines(matrix, level, smoother) if has_lines else level.lines)
    graph = sp.csr_matrix(indicator.T @ abs(matrix) @ indicator)
    graph.indices, graph.indptr = sp.safely_cast_index_arrays(graph)
    strength = symmetric_strength_of_connection(graph, select_strength_threshold(matrix))
    aggregates = sp.csr_matrix(indicator @ standard_aggregation(strength)[0])
    tentative, near_null_space = fit_candidates(aggregates, level.near_null_space)
    tentative = sp.csr_array(tentative.tocsr())
    tentative.eliminate_zeros()
    # An aggregate has a zero column for each candidate that depends on the others there.
    columns = np.unique(tentative.indices)
    tentative, inverse = tentative[:, columns], smoother.invert_blocks()
    weight = 4 / 3 / _estimate_spectral_radius(inverse, matrix)
    prolongation = tentative - weight * (inverse @ (matrix @ tentative))
    nodes, near_null_space = columns // near_null_space.shape[1], near_null_space[columns]
    return prolongation, Level(nodes, np.zeros_like(nodes), near_null_space, near_null_space)


def _estimate_spectral_radius(inverse: Operator, matrix: Operator) -> float:
    """Return the spectral radius of `inverse` @ `matrix` by power iteration, and at least 1."""
    scales = np.sqrt(np.abs(matrix.diagonal()))
    vector, radius = np.cos(np.arange(len(scales)) ** 2.0), 1.0
    for _ in range(POWER_ITERATIONS):
        vector = scales * (inverse @ (matrix @ (vector / scales))) / np.linalg.norm(vector)
        radius = float(np.linalg.norm(vector))
    return max(1.0, 1.1 * radius)  # the iteration converges from below
