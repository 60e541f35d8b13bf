"""Unknowns on an extruded mesh, whose elements are products of a plan's and a line's."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from retrodict.errors import InputError, format_names, require_choice
from retrodict.fem.extruded.mesh import ExtrudedMesh
from retrodict.fem.extruded.shapes import (
    build_line_interpolation,
    build_plan_interpolation,
    get_plan_element,
    subdivide_layers,
)
from retrodict.fem.unknowns import Unknown
from retrodict.models.pde.cells import FieldRange
from retrodict.numerics.arrays import Floats, Ints, validate_integer
from retrodict.numerics.caches import DropsCaches
from retrodict.numerics.line_multigrid import Lowering
from retrodict.numerics.linear import Operator
from retrodict.numerics.nodal_structure import NodalStructure

MAX_VERTICAL_ORDER = 4
MAX_COMPONENTS = 9


@dataclass(frozen=True)
class Lagrange:
    """The continuous element of an unknown on an extruded mesh.

    order: 1 or 2; or a pair of that and the vertical order, which may be up to 4.
    components: the length of a vector; None for a scalar.
    """

    order: int | tuple[int, int] = 1
    components: int | None = None


class Orders(NamedTuple):
    """The polynomial degrees of an element."""

    horizontal: int
    vertical: int


class ExtrudedSpace(DropsCaches):
    """The `elements` of named unknowns on `mesh`.

    In the state one unknown follows another. The nodes of each are numbered column by column.
    """

    def __init__(self, mesh: ExtrudedMesh, elements: Mapping[str, Lagrange]) -> None:
        if not isinstance(mesh, ExtrudedMesh):
            raise InputError(f"mesh must come from rd.fem.extrude, not be a {type(mesh).__name__}.")
        if not (
            isinstance(elements, Mapping)
            and elements
            and all(isinstance(k, str) and isinstance(v, Lagrange) for k, v in elements.items())
        ):
            raise InputError(f"unknowns must be {{name: rd.fem.Lagrange}}, not {elements!r:.80}.")
        self.mesh, self.names = mesh, list(elements)
        self.orders = [_validate_orders(element.order) for element in elements.values()]
        self.unknowns: dict[str, Unknown] = {}
        self.fields: list[FieldRange] = []
        self.state_size = self.component_count = 0
        for index, (name, element) in enumerate(elements.items()):
            shape: tuple[int, ...] = ()
            if element.components is not None:
                shape = (validate_integer(element.components, "components", 1, MAX_COMPONENTS),)
            self.unknowns[name] = unknown = Unknown(name, shape, False, self.component_count)
            node_count = self.count_columns(index) * len(self.compute_heights(index))
            self.fields.append(FieldRange(self.state_size, node_count, unknown.indices.size))
            self.state_size = self.fields[-1].rows.stop
            self.component_count += unknown.indices.size

    def resolve_unknown(self, name: str | None, description: str) -> str:
        """Return the validated `name` of an unknown; None means the only one."""
        if name is None and self.names[1:]:
            raise InputError(
                f"{description} needs unknown=, which is one of {format_names(self.names)}."
            )
        require_choice("unknown", name := self.names[0] if name is None else name, self.names)
        return name

    def count_columns(self, field: int) -> int:
        """Return the number of columns of the `field` with this index."""
        node_count = self.mesh.plan.nvertices if self.orders[field].horizontal == 1 else None
        return int(self.mesh.node_columns[:node_count].max()) + 1

    def compute_heights(self, field: int) -> Floats:
        """Return the heights of the nodes in a column of `field`, relative to the thickness."""
        return subdivide_layers(self.mesh.interfaces, self.orders[field].vertical)

    def compute_points(self, field: int) -> Floats:
        """Return the coordinates of the nodes of `field`, shape (3, nodes)."""
        nodes = self.mesh.column_nodes[: self.count_columns(field)]
        return self.mesh.compute_points(nodes, self.compute_heights(field))

    @cached_property
    def points(self) -> Floats:
        """The coordinates of each entry of the state, shape (3, unknowns)."""
        return np.hstack(
            [
                self.compute_points(i).repeat(field.component_count, axis=1)
                for i, field in enumerate(self.fields)
            ]
        )

    def index_state(self) -> Ints:
        """Return the column, level and component of each entry of the state, (3, unknowns)."""
        blocks = []
        for i, unknown in enumerate(self.unknowns.values()):
            shape = self.count_columns(i), len(self.compute_heights(i)), unknown.indices.size
            blocks.append(np.indices(shape).reshape(3, -1) + np.c_[[0, 0, unknown.offset]])
        return np.hstack(blocks)

    def get_vertex_nodes(self, field: int, columns: Ints) -> Ints:
        """Return the nodes of `field` at the interfaces of `columns`, column by column."""
        level_count, step = len(self.compute_heights(field)), self.orders[field].vertical
        return np.add.outer(columns * level_count, np.arange(0, level_count, step)).ravel()

    def build_column_interpolation(self, field: int, points: Floats, description: str) -> Operator:
        """Return the matrix from the columns of `field` to `points` of the plan, (2, count)."""
        element = get_plan_element(self.mesh.plan, self.orders[field].horizontal)
        matrix = build_plan_interpolation(self.mesh.plan, element, points, description)
        identity = sp.eye_array(self.count_columns(field), format="csr")
        return matrix @ identity[self.mesh.node_columns[: matrix.shape[1]]]

    def build_level_interpolation(self, field: int, heights: Floats) -> Operator:
        """Return the matrix from the nodes in a column of `field` to the relative `heights`."""
        return build_line_interpolation(self.mesh.interfaces, self.orders[field].vertical, heights)

    def build_prolongation(self, fine: "ExtrudedSpace") -> Operator:
        """Return the interpolation from this state to that of the same unknowns in `fine`."""
        blocks = []
        for i, field in enumerate(self.fields):
            points = fine.mesh.node_points[:, fine.mesh.column_nodes[: fine.count_columns(i)]]
            vertical = self.build_level_interpolation(i, fine.compute_heights(i))
            vertical = sp.kron(vertical, sp.eye_array(field.component_count), "csr")
            horizontal = self.build_column_interpolation(i, points, "A node")
            blocks.append(sp.kron(horizontal, vertical, "csr"))
        return sp.csr_array(sp.block_diag(blocks, "csr"))

    def describe_nodes(self, rigid_motions: Floats | None) -> NodalStructure:
        """Return the structure of the state for multigrid, whose lines are the columns."""
        elements = {name: Lagrange(1, *item.shape) for name, item in self.unknowns.items()}
        linear = ExtrudedSpace(self.mesh, elements)
        columns = np.arange(linear.count_columns(0))
        vertex_unknowns = [
            field.get_unknowns(self.get_vertex_nodes(i, columns)).T.ravel()
            for i, field in enumerate(self.fields)
        ]
        lowering = Lowering(linear.build_prolongation(self), np.concatenate(vertex_unknowns))
        columns, levels, components = self.index_state()
        return NodalStructure(columns, levels, components, rigid_motions, lowering)


def _validate_orders(order: Any) -> Orders:
    """Return the `order` of a `Lagrange` element as a validated pair."""
    is_pair = isinstance(order, tuple | list) and len(order) == 2
    horizontal, vertical = order if is_pair else (order, order)
    return Orders(
        validate_integer(horizontal, "The horizontal order", 1, 2),
        validate_integer(vertical, "The vertical order", 1, MAX_VERTICAL_ORDER),
    )
