"""Assembly of the Jacobian of `CellTerm`s, from batches of element matrices."""

from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from retrodict.models.pde.assembly import wrap_user_solver
from retrodict.models.pde.cells import CellLayout, Cells, CellTerm, FieldRange, MapPart
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.dissection import DissectionSolver
from retrodict.numerics.linear import SINGULAR, DirectSolver, Factorisation, LinearSolver, Operator

BATCH_ENTRY_COUNT = 2**18  # of the element matrices that are computed at once, for the CPU cache


class _Batch(NamedTuple):
    """Consecutive cells, and the sum of their element matrices into the blocks of a pattern."""

    cells: slice
    blocks: Ints  # the distinct blocks that the cells add to
    summation: Operator  # (blocks, test nodes × trial nodes × cells)


class _BlockPattern:
    """The pairs of nodes that the cells of `regions` couple, between two fields of `layout`.

    Each pair has a dense block, of shape (test components, trial components).
    """

    def __init__(self, layout: CellLayout, test: int, trial: int, regions: list[Cells]) -> None:
        self._layout, self._fields = layout, (layout.fields[test], layout.fields[trial])
        shape = tuple(field.node_count for field in self._fields)
        graph = sp.csr_array(shape)
        for cells in regions:
            rows, columns = map(_build_incidence, (cells.nodes[test], cells.nodes[trial]), shape)
            graph = graph + sp.csr_array(rows.T) @ columns
        graph.sort_indices()
        self._indices, self._indptr = sp.safely_cast_index_arrays(graph)
        self.shape = (graph.nnz, *(field.component_count for field in self._fields))
        numbers = sp.csr_array((np.arange(graph.nnz), self._indices, self._indptr), shape)
        self.batches = {
            cells: self._split_cells(numbers, cells.nodes[test], cells.nodes[trial])
            for cells in regions
        }
        block_rows = np.repeat(np.arange(shape[0]), np.diff(self._indptr))
        self._test_constraints = _find_constrained_blocks(
            layout.test_transform, self._fields[0], block_rows
        )
        self._trial_constraints = _find_constrained_blocks(
            layout.trial_transform, self._fields[1], self._indices
        )

    def _split_cells(self, numbers: Operator, test_nodes: Ints, trial_nodes: Ints) -> list[_Batch]:
        """Return the batches of the cells with these nodes. `numbers` has each block's index."""
        pair_count = test_nodes.shape[1] * trial_nodes.shape[1]
        step = max(1, BATCH_ENTRY_COUNT // (pair_count * self.shape[1] * self.shape[2]))
        count = pair_count * min(step, len(test_nodes))
        ones, indptr, batches = np.ones(count), np.arange(count + 1, dtype=np.int32), []
        for start in range(0, len(test_nodes), step):
            cells = slice(start, start + step)
            rows, columns = np.broadcast_arrays(test_nodes[cells].T[:, None], trial_nodes[cells].T)
            blocks, targets = np.unique(numbers[rows.ravel(), columns.ravel()], return_inverse=True)
            arrays = ones[: rows.size], targets.astype(np.int32), indptr[: rows.size + 1]
            batches.append(_Batch(cells, blocks, sp.csc_array(arrays, (len(blocks), rows.size))))
        return batches

    def build_matrix(self, blocks: Floats) -> Operator:
        """Return the square CSR matrix of `blocks`, which are overwritten by the constraints."""
        indices, nodes, transforms = self._test_constraints
        blocks[indices] = transforms[nodes].swapaxes(1, 2) @ blocks[indices]
        indices, nodes, transforms = self._trial_constraints
        blocks[indices] = blocks[indices] @ transforms[nodes]
        rows, columns = (field.rows for field in self._fields)
        shape = rows.stop - rows.start, columns.stop - columns.start
        matrix = sp.bsr_array((blocks, self._indices, self._indptr), shape).tocsr()
        size = self._layout.test_transform.shape[0]
        indptr = np.pad(matrix.indptr, (rows.start, size - rows.stop), "edge")
        indices = matrix.indices + columns.start if columns.start else matrix.indices
        return sp.csr_array((matrix.data, indices, indptr), (size, size))


def _build_incidence(nodes: Ints, node_count: int) -> Operator:
    """Return the matrix of shape (cells, `node_count`) with a 1 at each cell's `nodes`."""
    indptr = np.arange(0, nodes.size + 1, nodes.shape[1])
    return sp.csr_array((np.ones(nodes.size), nodes.ravel(), indptr), (len(nodes), node_count))


def _find_constrained_blocks(
    transform: Operator, field: FieldRange, block_nodes: Ints
) -> tuple[Ints, Ints, Floats]:
    """Return the blocks at whose node `transform` is not the identity, and those nodes.

    The last result is `transform` at each node of `field`, shape (nodes, components, components).
    """
    unknowns = field.get_unknowns(np.arange(field.node_count)).T
    rows, columns = np.broadcast_arrays(unknowns[:, :, None], unknowns[:, None])
    matrices = transform[rows.ravel(), columns.ravel()].reshape(rows.shape)
    is_constrained = (matrices != np.eye(field.component_count)).any(axis=(1, 2))
    indices = np.flatnonzero(is_constrained[block_nodes])
    return indices, block_nodes[indices], matrices


def _add_element_matrices(
    blocks: Floats,
    batches: list[_Batch],
    cells: Cells,
    parts: tuple[MapPart, MapPart],
    derivatives: Floats,
) -> None:
    """Add to `blocks` the integrals of `derivatives`, (tests, inputs, points), between `parts`.

    The derivatives are transformed to the reference cell, so that one matrix product with a table
    of the shape functions' products gives a batch of element matrices.
    """
    test, trial = parts
    tables = (cells.tables[part.field][part.derivatives] for part in parts)
    table = np.einsum("kaq,lbq->abklq", *tables)
    table = table.reshape(table.shape[0] * table.shape[1], -1)
    expansion = np.einsum("oik,sjl->ijklos", test.coefficients, trial.coefficients)
    jet_shape = expansion.shape[:4]
    expansion = expansion.reshape(np.prod(jet_shape), -1)
    derivatives = derivatives.reshape(*derivatives.shape[:2], *cells.weights.shape)
    for batch in batches:
        weights = cells.weights[batch.cells]
        weighted = (derivatives[:, :, batch.cells] * weights).reshape(-1, weights.size)
        jets = (expansion @ weighted).reshape(jet_shape + weights.shape)
        for axis in (2, 3):
            jets = cells.transform_jets(jets, True, axis, batch.cells)
        matrices = table @ np.moveaxis(jets, 4, 0).reshape(-1, table.shape[1]).T
        sums = batch.summation @ matrices.reshape(batch.summation.shape[1], -1)
        blocks[batch.blocks] += sums.reshape(-1, *blocks.shape[1:])


class CellAssembler:
    """The counterpart of `JacobianAssembler` for steady `terms`, each cellwise or stateless."""

    def __init__(self, linear: Operator, terms: Sequence[Any], solver: LinearSolver | None) -> None:
        self._linear, self._solver = linear, solver
        self._terms: dict[int, CellTerm] = {i: t for i, t in enumerate(terms) if t.is_cellwise}
        self._layout = next(iter(self._terms.values())).test_map.layout
        self._patterns: dict[tuple[Any, ...], _BlockPattern] = {}

    def estimate_factor_bytes(self) -> float:
        """Return roughly the memory of one factorisation, without analysing the pattern.

        Nested dissection stores about 7 s² log₂ v entries for each of a plan's v vertices, if a
        separator has s unknowns for each vertex (George 1973).
        """
        cell_columns = self._layout.plan[1]
        order = 1 if cell_columns.shape[1] <= 4 else 2
        vertex_count = (cell_columns.max() + 1) / order**2
        separator_size = self._linear.shape[0] / vertex_count / order
        return float(8 * 7 * separator_size**2 * vertex_count * np.log2(1 + vertex_count))

    def __call__(self, derivatives: Sequence[Floats], verify: bool = True) -> Factorisation:
        """Return the factorisation of the Jacobian, which is verified whatever `verify` is."""
        matrix = self.assemble_matrix(derivatives)
        if self._solver is not None:
            return wrap_user_solver(self._solver, matrix)
        if not np.isfinite(matrix.data.sum()):
            return SINGULAR
        return self._dissection_solver(matrix) or DirectSolver(matrix)(matrix)

    @cached_property
    def _dissection_solver(self) -> DissectionSolver:
        return DissectionSolver(self.pattern, *self._layout.plan)

    def assemble_matrix(self, derivatives: Sequence[Floats]) -> Operator:
        """Return the Jacobian as a canonical CSR matrix without stored zeros."""
        contributions: dict[tuple[int, int], list[tuple[Cells, Any, Floats]]] = {}
        for index, term in self._terms.items():
            values = derivatives[index][:, : len(term.state)]
            nonzero_mask = np.asarray(values.any(axis=2))
            for parts in product(term.test_map.parts, term.state_map.parts):
                rows, columns = (part.coefficients.any(axis=(1, 2)) for part in parts)
                if nonzero_mask[rows][:, columns].any():
                    entry = term.test_map.cells, parts, values
                    contributions.setdefault((parts[0].field, parts[1].field), []).append(entry)
        matrix = self._linear if contributions else self._linear.copy()
        for fields, entries in contributions.items():
            matrix = matrix + self._assemble_block(*fields, entries)
        return matrix

    def _assemble_block(
        self, test: int, trial: int, entries: list[tuple[Cells, Any, Floats]]
    ) -> Operator:
        """Return the sum of `entries`, which couple the fields `test` and `trial`."""
        regions = list(dict.fromkeys(cells for cells, _, _ in entries))
        if (key := (test, trial, *regions)) not in self._patterns:
            self._patterns[key] = _BlockPattern(self._layout, test, trial, regions)
        pattern = self._patterns[key]
        blocks = np.zeros(pattern.shape)
        for cells, parts, values in entries:
            _add_element_matrices(blocks, pattern.batches[cells], cells, parts, values)
        return pattern.build_matrix(blocks)

    @cached_property
    def pattern(self) -> Operator:
        """The sparsity pattern of the Jacobian, including the diagonal, in CSR format."""
        rng, derivatives = np.random.default_rng(0), [np.empty(0)] * (max(self._terms) + 1)
        for index, term in self._terms.items():
            derivatives[index] = rng.uniform(
                1, 2, (len(term.test), len(term.state), term.point_count)
            )
        identity = sp.eye_array(self._linear.shape[0], format="csr")
        return abs(self.assemble_matrix(derivatives)) + identity
