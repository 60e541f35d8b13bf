"""Assembly and factorisation of the Jacobian ∂R/∂u = A + Σ E diag(f′) D."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from operator import add
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

from retrodict.models.pde.term import Term
from retrodict.models.realvalues import reject_complex
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.elimination import SymmetricElimination, find_coupled_unknowns
from retrodict.numerics.linear import (
    DirectSolver,
    Factorisation,
    LinearSolver,
    Operator,
    extend_to_columns,
)

MAX_TABULATED_PRODUCTS = 2**26  # above this, each assembly multiplies the matrices instead

PairIndex = tuple[int, int, int]  # indices of a term, a test function and a state input
PairGroups = tuple[tuple[PairIndex, ...], ...]  # pairs with equal derivatives, such as xx and yy


def _group_derivatives(
    terms: Sequence[Term], derivatives: Sequence[Floats]
) -> tuple[PairGroups, list[Floats]]:
    """Return the pairs with a nonzero derivative, grouped by its value, and each group's value."""
    groups: list[list[PairIndex]] = []
    values: list[Floats] = []
    for term_index, (term, term_derivatives) in enumerate(zip(terms, derivatives, strict=True)):
        first_group = len(groups)
        for test_index, state_index in np.ndindex(len(term.test), len(term.state)):
            derivative = term_derivatives[test_index, state_index]
            if derivative[0] == 0 and not derivative.any():
                continue
            for group, value in zip(groups[first_group:], values[first_group:], strict=True):
                if value[0] == derivative[0] and (value == derivative).all():
                    group.append((term_index, test_index, state_index))
                    break
            else:
                groups.append([(term_index, test_index, state_index)])
                values.append(derivative)
    return tuple(map(tuple, groups)), values


def scale_rows(factors: Floats, operator: Operator) -> Operator:
    """Return diag(`factors`) @ `operator`, for a CSR matrix or a LinearOperator."""
    if not sp.issparse(operator):
        return aslinearoperator(sp.diags_array(factors)) @ operator
    data = operator.data * np.repeat(factors, np.diff(operator.indptr))
    return sp.csr_array((data, operator.indices, operator.indptr), shape=operator.shape)


def _build_entry_map(
    pairs: Sequence[tuple[Operator, Operator]], entry_numbers: Operator, entry_count: int
) -> Operator:
    """Return the matrix that maps pointwise derivatives f′ to the entries of Σ E diag(f′) D.

    `pairs` holds each (E, D). The sparse matrix `entry_numbers` numbers the required entries from 1
    to `entry_count`.
    """
    tests, states = [sp.csr_array(e.T) for e, _ in pairs], [d for _, d in pairs]
    test_pattern, state_pattern = (
        reduce(add, map(abs, operators)) for operators in (tests, states)
    )
    test_lengths, state_lengths = np.diff(test_pattern.indptr), np.diff(state_pattern.indptr)
    length_keys = test_lengths * (state_pattern.shape[1] + np.intp(1)) + state_lengths
    entries = [(np.empty(0), np.empty(0, np.int32), np.empty(0, np.int32))]
    for length_key in np.unique(length_keys):  # points with the same row lengths form a dense array
        points = np.flatnonzero(length_keys == length_key)
        rows, e = _extract_dense_rows(test_pattern, tests, points)
        columns, d = _extract_dense_rows(state_pattern, states, points)
        if not (rows.size and columns.size):
            continue
        # The points of one cell share their entries, so those are looked up once.
        first_mask = np.diff(np.hstack([rows, columns]), axis=0, prepend=-1).any(axis=1)
        row, column = np.broadcast_arrays(rows[first_mask, :, None], columns[first_mask, None])
        cell_numbers = entry_numbers[row.ravel(), column.ravel()].reshape(len(row), -1)
        numbers = cell_numbers[first_mask.cumsum() - 1]
        values = (e.transpose(1, 2, 0) @ d.transpose(1, 0, 2)).reshape(numbers.shape)
        nonzero_mask = (numbers > 0) & (values != 0)
        point = np.repeat(points.astype(np.int32), nonzero_mask.sum(axis=1))
        entries.append((values[nonzero_mask], numbers[nonzero_mask] - 1, point))
    values, *index = map(np.concatenate, zip(*entries, strict=True))
    return sp.csr_array((values, tuple(index)), shape=(entry_count, state_pattern.shape[0]))


def _extract_dense_rows(
    pattern: Operator, operators: Sequence[Operator], rows: Ints
) -> tuple[Ints, Floats]:
    """Return the column indices in `rows` of `pattern`, and each operator's values there.

    All `rows` must have the same number of nonzeros.
    """
    block = pattern[rows]
    coordinates = np.repeat(rows, np.diff(block.indptr)), block.indices
    values = [operator[coordinates] if block.nnz else np.empty(0) for operator in operators]
    width = block.nnz // len(rows)
    columns = block.indices.reshape(len(rows), width)
    return columns, np.reshape(values, (len(values), len(rows), width))


class _EntryTable(NamedTuple):
    """Selected entries of the Jacobian, as an affine function of the groups' derivatives."""

    constant: Floats
    capacities: list[Floats]
    maps: list[Operator]

    def __call__(self, derivatives: Sequence[Floats], capacity_scale: float) -> Floats:
        """Return the entries, with each capacity times its power of `capacity_scale` added."""
        constant = self.constant
        for order, capacity in enumerate(self.capacities if capacity_scale else (), 1):
            constant = constant + capacity_scale**order * capacity
        return sum((m @ s for m, s in zip(self.maps, derivatives, strict=True)), constant)


class JacobianAssembler:
    """Factorises the Jacobian from each term's derivatives, shape (components, inputs, points).

    The sparsity pattern is analysed once. Rows that have only a diagonal entry, as Dirichlet rows
    do, are eliminated, as are such columns, whose unknowns appear in no other equation. If the
    remainder is symmetric, only its upper triangle is assembled.

    `capacities` holds the constant matrices of du/dt and of any d²u/dt². `column_count` is the
    usual number of right-hand sides in one solve.
    """

    def __init__(
        self,
        linear: Operator,
        terms: Sequence[Term],
        solver: LinearSolver | None,
        capacities: Sequence[Operator] = (),
        column_count: int = 1,
    ) -> None:
        self._column_count = column_count
        self._capacities = [sp.csr_array(capacity) for capacity in capacities]
        self._linear, self._terms, self._solver = linear, terms, solver
        self._size = linear.shape[0]
        self._is_sparse = sp.issparse(linear) and all(term.is_sparse for term in terms)
        self._symmetric_tables: dict[PairGroups, _EntryTable | None] = {}
        self._tables: dict[PairGroups, _EntryTable | None] = {}

    def __call__(
        self, derivatives: Sequence[Floats], verify: bool = True, capacity_scale: float = 0.0
    ) -> Factorisation:
        """Return the factorisation of the Jacobian, with the leading weight `capacity_scale`.

        `verify` is passed to the symmetric solver, which then checks its factorisation.
        """
        groups, values = _group_derivatives(self._terms, derivatives)
        if self._solver is not None:
            return wrap_user_solver(
                self._solver, self._assemble_groups(groups, values, capacity_scale)
            )
        if groups not in self._symmetric_tables:
            self._symmetric_tables[groups] = (
                self._build_table(groups, *self._symmetric_solver.entries)
                if self._is_symmetric(groups)
                else None
            )
        table = self._symmetric_tables[groups]
        if table is not None and (
            factor := self._symmetric_solver(table(values, capacity_scale), verify)
        ):
            return factor
        return self._direct_solver(self._assemble_groups(groups, values, capacity_scale))

    def assemble_matrix(self, derivatives: Sequence[Floats]) -> Operator:
        """Return the Jacobian without factorising it."""
        return self._assemble_groups(*_group_derivatives(self._terms, derivatives))

    def _assemble_groups(
        self, groups: PairGroups, derivatives: Sequence[Floats], capacity_scale: float = 0.0
    ) -> Operator:
        """Return the Jacobian from grouped derivatives, using a table of entries if possible."""
        if self._is_sparse and groups not in self._tables:
            self._tables[groups] = self._build_table(groups, *self.pattern.tocoo().coords)
        if (table := self._tables.get(groups)) is None:
            return self._multiply_operators(groups, derivatives, capacity_scale)
        columns, starts = self.pattern.indices.copy(), self.pattern.indptr.copy()
        return sp.csr_array(
            (table(derivatives, capacity_scale), columns, starts), shape=self.pattern.shape
        )

    def _iter_operators(self, group: Sequence[PairIndex]) -> Iterator[tuple[Operator, Operator]]:
        """Return an iterator over the operators (E, D) of each pair in `group`."""
        return ((self._terms[t].test[o], self._terms[t].state[i]) for t, o, i in group)

    def _multiply_operators(
        self, groups: PairGroups, derivatives: Sequence[Floats], capacity_scale: float = 0.0
    ) -> Operator:
        """Return the Jacobian computed by explicit operator products, without a table."""
        convert = (lambda operator: operator) if self._is_sparse else aslinearoperator
        jacobian = convert(self._linear)
        for order, capacity in enumerate(self._capacities if capacity_scale else (), 1):
            jacobian = jacobian + convert(capacity_scale**order * capacity)
        for group, derivative in zip(groups, derivatives, strict=True):
            for e, d in self._iter_operators(group):
                jacobian = jacobian + convert(e) @ scale_rows(derivative, convert(d))
        return jacobian

    @cached_property
    def pattern(self) -> Operator:
        """The sparsity pattern of the Jacobian, including the diagonal, in CSR format."""
        pattern = sum(map(abs, self._capacities), abs(self._linear)) + sp.eye_array(self._size)
        for term in self._terms:
            if term.state:
                tests, states = (
                    reduce(add, map(abs, operators)) for operators in (term.test, term.state)
                )
                pattern = pattern + tests @ states
        pattern = sp.csr_array(pattern)
        pattern.sum_duplicates()
        return pattern

    @cached_property
    def _direct_solver(self) -> DirectSolver:
        return DirectSolver(self.pattern)

    @cached_property
    def _coupled_indices(self) -> Ints:
        return find_coupled_unknowns(self.pattern)

    @cached_property
    def _symmetric_solver(self) -> SymmetricElimination:
        return SymmetricElimination(self.pattern, self._column_count)

    def _is_symmetric(self, groups: PairGroups) -> bool:
        """Return whether the Jacobian is symmetric for any derivatives with these `groups`.

        Each summand is tested separately, since their scales may differ widely.
        """
        rng, summands = np.random.default_rng(0), [self._linear, *self._capacities]
        for group in groups:
            derivative = rng.uniform(1, 2, self._terms[group[0][0]].point_count)
            summands.append(
                sum(e @ scale_rows(derivative, d) for e, d in self._iter_operators(group))
            )
        v = np.zeros(self._size)
        v[self._coupled_indices] = rng.uniform(1, 2, len(self._coupled_indices))
        return len(self._coupled_indices) > 0 and all(
            (np.abs(m @ v - v @ m) <= 1e-13 * (abs(m) @ v))[self._coupled_indices].all()
            for m in summands
        )

    def _build_table(self, groups: PairGroups, rows: Ints, columns: Ints) -> _EntryTable | None:
        """Return the table of the entries at (`rows`, `columns`), or None if it is too large."""
        pairs = [pair for group in groups for pair in self._iter_operators(group)]
        if sum(e.nnz * d.nnz / d.shape[0] for e, d in pairs) > MAX_TABULATED_PRODUCTS:
            return None
        shape = (self._size, self._size)
        numbers = np.arange(1, len(rows) + 1, dtype=np.int32)
        entry_numbers = sp.csr_array((numbers, (rows, columns)), shape=shape)
        maps = [
            _build_entry_map(list(self._iter_operators(group)), entry_numbers, len(rows))
            for group in groups
        ]
        capacities = [np.asarray(capacity[rows, columns]) for capacity in self._capacities]
        return _EntryTable(np.asarray(self._linear[rows, columns]), capacities, maps)


def wrap_user_solver(solver: LinearSolver, jacobian: Operator) -> Factorisation:
    """Return the user's `solver`, applied to `jacobian`, as a `Factor`.

    If its result has no attribute `transposed`, `solver` is called again for the transpose on first
    use. A result that is already a `Factorisation` is returned as it is.
    """
    if isinstance(solve := solver(jacobian), Factorisation):
        return solve
    transposed_cache: list[Callable[[Floats], Floats] | None] = [getattr(solve, "transposed", None)]

    def solve_transposed(rhs: Floats) -> Floats:
        """Return the transposed system's solution for `rhs`, from a solver that is built once."""
        transposed_cache[0] = cached_solve = transposed_cache[0] or solver(jacobian.T)
        return cached_solve(rhs)

    def solve_real(rhs: Floats) -> Floats:
        """Return the solution for `rhs`, which must be real."""
        reject_complex(solution := solve(rhs), "The solution from solver=")
        return solution

    return Factorisation(extend_to_columns(solve_real), extend_to_columns(solve_transposed))
