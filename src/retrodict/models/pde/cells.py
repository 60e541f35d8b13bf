"""Terms whose operators are applied cell by cell, from one table of shape functions.

As sparse matrices, the operators of a quadratic vector element in three dimensions would be several
times the size of the Jacobian.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator

from retrodict.models.pde.term import Term
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.caches import DropsCaches
from retrodict.numerics.linear import Operator

JET_SIZE = 4  # a component's value, and its derivatives along x, y and z


class FieldRange(NamedTuple):
    """The unknowns of one field, which start at `offset`. A node's components are consecutive."""

    offset: int
    node_count: int
    component_count: int

    @property
    def rows(self) -> slice:
        return slice(self.offset, self.offset + self.node_count * self.component_count)

    def get_unknowns(self, nodes: Ints) -> Ints:
        """Return the indices in the state at `nodes`, shape (components, *nodes.shape)."""
        first = self.offset + self.component_count * nodes
        return np.add.outer(np.arange(self.component_count), first)


@dataclass(frozen=True, eq=False)
class CellLayout:
    """What all terms of a model share. Both transforms couple only the components of one node."""

    fields: tuple[FieldRange, ...]
    trial_transform: Operator  # from the state to nodal values that satisfy the constraints
    test_transform: Operator  # its columns are the admissible test functions
    plan: tuple[Ints, Ints, Floats]  # the `columns`, `cell_columns` and `centres` of a dissection


@dataclass(frozen=True, eq=False)
class Cells:
    """Cells or facets with one quadrature rule. `nodes` and `tables` have an entry per field."""

    nodes: tuple[Ints, ...]  # (cells, local nodes)
    # (1 or JET_SIZE, local nodes, points): shape functions, and in cells their reference gradients
    tables: tuple[Floats, ...]
    weights: Floats  # (cells, points)
    inverse_jacobians: Floats | None = None  # (reference axes, physical axes, cells, points)

    def integrate_shapes(self, field: int, node_count: int, density: Any, power: int = 1) -> Floats:
        """Return ∫ `density` φ^`power` for each shape function φ of the `field` with this index."""
        integrals = (self.weights * density) @ (self.tables[field][0] ** power).T
        return np.bincount(self.nodes[field].ravel(), integrals.ravel(), node_count).astype(float)

    def transform_jets(
        self, jets: Floats, to_reference: bool, axis: int, cells: slice = slice(None)
    ) -> Floats:
        """Return `jets`, (..., cells, points), with the gradient at the end of `axis` transformed.

        It maps reference gradients to physical ones; with `to_reference` it is the transpose.
        """
        if jets.shape[axis] == 1:
            return jets
        assert self.inverse_jacobians is not None
        matrices = self.inverse_jacobians[:, :, cells]
        result = np.empty(jets.shape)
        source, target = np.moveaxis(jets, axis, 0), np.moveaxis(result, axis, 0)
        target[:-3] = source[:-3]
        matrices = matrices if to_reference else matrices.swapaxes(0, 1)
        np.einsum("ijcq,j...cq->i...cq", matrices, source[-3:], out=target[-3:])
        return result


class MapPart(NamedTuple):
    """The coefficients of a `PointMap` for one field, without unused derivatives."""

    field: int
    derivatives: slice  # of the jet: the value, the gradient, or both
    coefficients: Floats  # (rows, components, derivatives)


@dataclass(frozen=True, eq=False)
class PointMap(DropsCaches):
    """The map from the state to linear combinations of its jets at each quadrature point.

    `coefficients` has the shape (rows, components of all fields, JET_SIZE). A map that `is_test`
    includes the quadrature weights.
    """

    layout: CellLayout
    cells: Cells
    coefficients: Floats
    is_test: bool

    @property
    def transform(self) -> Operator:
        return self.layout.test_transform if self.is_test else self.layout.trial_transform

    @cached_property
    def parts(self) -> list[MapPart]:
        """The coefficients of each field that the map reads."""
        ends = np.cumsum([field.component_count for field in self.layout.fields])
        parts = []
        for index, block in enumerate(np.split(self.coefficients, ends[:-1], axis=1)):
            if block.any():
                used = slice(
                    0 if block[..., 0].any() else 1, JET_SIZE if block[..., 1:].any() else 1
                )
                parts.append(MapPart(index, used, block[..., used]))
        return parts

    @cached_property
    def _gathers(self) -> list[tuple[Ints, Floats, Floats]]:
        """For each part, the unknowns (components, cells, local nodes), table and coefficients."""
        gathers = []
        for field, derivatives, coefficients in self.parts:
            used = coefficients.any(axis=(0, 2))
            unknowns = self.layout.fields[field].get_unknowns(self.cells.nodes[field])[used]
            matrix = coefficients[:, used].reshape(len(coefficients), -1)
            gathers.append((unknowns, self.cells.tables[field][derivatives], matrix))
        return gathers

    def interpolate_state(self, u: Floats) -> Floats:
        """Return the map of `u`, shape (rows, points, ...), for `u` of shape (unknowns, ...)."""
        states = np.ascontiguousarray((self.transform @ u).reshape(len(u), -1).T)
        values = np.zeros((len(states), len(self.coefficients), self.cells.weights.size))
        for state, total in zip(states, values, strict=True):
            for unknowns, table, matrix in self._gathers:
                jets = self.cells.transform_jets(state[unknowns][:, None] @ table, False, 1)
                total += matrix @ jets.reshape(matrix.shape[1], -1)
        if self.is_test:
            values *= self.cells.weights.ravel()
        return np.moveaxis(values, 0, -1).reshape(*values.shape[1:], *u.shape[1:])

    def apply_transpose(self, f: Floats) -> Floats:
        """Return the transposed map of `f`, shape (rows, points, ...), as (unknowns, ...)."""
        columns = np.moveaxis(f.reshape(*f.shape[:2], -1), -1, 0)
        size = self.transform.shape[0]
        totals = np.zeros((len(columns), size))
        for values, total in zip(columns, totals, strict=True):
            weighted = values * self.cells.weights.ravel() if self.is_test else values
            for unknowns, table, matrix in self._gathers:
                jets = (matrix.T @ weighted).reshape(len(unknowns), -1, *self.cells.weights.shape)
                local = self.cells.transform_jets(jets, True, 1) @ table.swapaxes(1, 2)
                total += np.bincount(unknowns.ravel(), local.sum(axis=1).ravel(), size)
        return (self.transform.T @ totals.T).reshape(size, *f.shape[2:])

    def split_rows(self) -> list["CellOperator"]:
        """Return an operator of shape (points, unknowns) for each row."""
        return [
            CellOperator(PointMap(self.layout, self.cells, row[None], self.is_test))
            for row in self.coefficients
        ]

    def build_matrix(self) -> Operator:
        """Return the first row of the map as a sparse matrix, shape (points, unknowns)."""
        weights = self.cells.weights
        points = np.arange(weights.size).reshape(weights.shape)
        total = sp.csr_array((weights.size, self.transform.shape[0]))
        for unknowns, table, matrix in self._gathers:
            shape = (len(unknowns), len(table))
            jets = np.broadcast_to(matrix[0].reshape(*shape, 1, 1), shape + weights.shape)
            jets = self.cells.transform_jets(jets * weights if self.is_test else jets, True, 1)
            values = np.einsum("idcq,daq->icaq", jets, table)
            rows, columns = np.broadcast_arrays(points[:, None], unknowns[..., None])
            total += sp.csr_array((values.ravel(), (rows.ravel(), columns.ravel())), total.shape)
        return total @ self.transform


class CellOperator(LinearOperator):
    """A `PointMap` of one row as an operator of shape (points, unknowns), or its transpose."""

    def __init__(self, point_map: PointMap, is_transposed: bool = False) -> None:
        shape = (point_map.cells.weights.size, point_map.transform.shape[0])
        super().__init__(float, shape[::-1] if is_transposed else shape)
        self._point_map, self._is_transposed = point_map, is_transposed

    def _matmat(self, columns: Floats) -> Floats:
        """Return the operator applied to a vector or to `columns`."""
        if self._is_transposed:
            return self._point_map.apply_transpose(columns[None])
        return self._point_map.interpolate_state(columns)[0]

    def _transpose(self) -> "CellOperator":
        """Return the transposed operator."""
        return CellOperator(self._point_map, not self._is_transposed)

    _matvec, _adjoint = _matmat, _transpose

    def tocsr(self) -> Operator:
        """Return the operator as a sparse matrix."""
        matrix = self._point_map.build_matrix()
        return sp.csr_array(matrix.T if self._is_transposed else matrix)


class CellTerm(Term):
    """A term with the maps `test_map` and `state_map`, which apply all their operators at once.

    `state_shapes` has the shape of each argument in the rows of `state_map`, in turn. `options` are
    the other arguments of `Term`.
    """

    is_cellwise = True

    def __init__(
        self,
        physics: Callable[..., Any],
        test_map: PointMap,
        state_map: PointMap,
        state_shapes: Mapping[str, tuple[int, ...]],
        **options: Any,
    ) -> None:
        self.test_map, self.state_map = test_map, state_map
        operators = iter(state_map.split_rows())

        def take_operators(shape: tuple[int, ...]) -> Any:
            """Return the next operators as nested lists of `shape`."""
            return (
                [take_operators(shape[1:]) for _ in range(shape[0])] if shape else next(operators)
            )

        super().__init__(
            physics,
            test=[operator.T for operator in test_map.split_rows()],
            state={name: take_operators(shape) for name, shape in state_shapes.items()},
            weights=test_map.cells.weights.ravel(),
            **options,
        )

    def interpolate_state(self, u: Floats) -> Floats:
        return self.state_map.interpolate_state(u)

    def replace_state(self, inputs: Floats, u: Floats) -> Floats:
        return np.concatenate([self.interpolate_state(u), inputs[len(self.state) :]])

    def evaluate_test_functions(self, adjoint: Floats) -> Floats:
        return self.test_map.interpolate_state(adjoint)

    def integrate(self, f: Floats) -> Floats:
        if not f.flat[-1] and not f.any():
            return np.zeros((self.unknown_count, *f.shape[2:]))
        return self.test_map.apply_transpose(f)
