"""A mesh of hexahedra or prisms, in layers between a bed and a surface."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy
import skfem

from retrodict.errors import InputError, convert_errors, require_choice
from retrodict.fem import meshes
from retrodict.fem.arguments import as_list
from retrodict.fem.extruded.shapes import (
    build_plan_interpolation,
    evaluate_plan_shapes,
    get_plan_element,
    subdivide_layers,
)
from retrodict.fem.mesh_validation import format_centroid
from retrodict.fem.topology import label_components
from retrodict.numerics.arrays import Floats, Ints, validate_finite, validate_integer
from retrodict.numerics.caches import DropsCaches

HORIZONTAL_BOUNDARIES = ("bed", "surface")
PERIODIC_AXES = ("x", "y")
PERIODIC_TOLERANCE = 1e-6  # relative to the shortest edge, or to the largest thickness
MAX_LAYERS = 1000


@dataclass(frozen=True, eq=False, repr=False)
class ExtrudedMesh(DropsCaches):
    """The result of `extrude`. The nodes of its plan are those of quadratic elements."""

    plan: Any  # a validated scikit-fem mesh
    node_elevations: Floats  # (2, nodes) of the bed and of the surface
    interfaces: Floats  # of the layers, as fractions of the thickness from 0 at the bed to 1
    periodic: tuple[str, ...] = ()

    def __repr__(self) -> str:
        cell_count, layer_count = self.plan.nelements, len(self.interfaces) - 1
        return f"<ExtrudedMesh of {cell_count:,} cells × {layer_count} layers, for extruded_model>"

    @property
    def boundaries(self) -> list[str]:
        """The names of the bed, the surface and the walls."""
        return [*HORIZONTAL_BOUNDARIES, *self.plan.boundaries]

    @cached_property
    def cell_nodes(self) -> Ints:
        """The nodes of each cell of the plan, corners first, shape (cells, local nodes)."""
        return _number_nodes(self.plan)

    @cached_property
    def node_points(self) -> Floats:
        """The coordinates of the nodes, vertices first, shape (2, nodes)."""
        return _interpolate_to_nodes(self.plan, self.plan.p)

    @cached_property
    def node_columns(self) -> Ints:
        """The column of each node, which periodic images share. Those of vertices come first."""
        pairs = [np.empty((2, 0), np.intp), *map(self._match_sides, self.periodic)]
        _, labels = label_components(np.hstack(pairs), self.node_points.shape[1])
        first_nodes = np.unique(labels, return_index=True)[1]
        return np.unique(first_nodes[labels], return_inverse=True)[1]

    @cached_property
    def column_nodes(self) -> Ints:
        """The first node of each column."""
        return np.unique(self.node_columns, return_index=True)[1]

    def _match_sides(self, axis_name: str) -> Ints:
        """Return the nodes at the low end of an axis and their periodic images, (2, count)."""
        axis, points = PERIODIC_AXES.index(axis_name), self.node_points
        edges = np.diff(self.plan.p[:, self.plan.facets], axis=1)
        tolerance = PERIODIC_TOLERANCE * np.linalg.norm(edges, axis=0).min()
        low, high = (
            np.flatnonzero(np.abs(points[axis] - end) <= tolerance)
            for end in (points[axis].min(), points[axis].max())
        )
        for nodes, images in [(high, low), (low, high)]:
            tree = scipy.spatial.KDTree(points[1 - axis, images, None])
            distances, matches = tree.query(points[1 - axis, nodes, None])
            if distances.max() > tolerance or len(nodes) < 2:
                raise InputError(
                    f"periodic has {axis_name!r}, but the plan has no edge opposite to "
                    f"{format_centroid(points[:, nodes[[distances.argmax()]]])}. Its sides at the "
                    f"lowest and highest {axis_name} must be straight, with matching vertices."
                )
        pairs = np.array([low, high[matches]])
        offsets = np.diff(self.node_elevations[:, pairs], axis=1)[:, 0]
        errors = np.abs(offsets - np.median(offsets)).max(axis=0)
        if errors.max() > PERIODIC_TOLERANCE * np.diff(self.node_elevations, axis=0).max():
            bed_offset, surface_offset = offsets[:, errors.argmax()]
            raise InputError(
                f"periodic has {axis_name!r}, so the bed and the surface must change by one amount "
                f"across the plan. From {format_centroid(points[:, low[[errors.argmax()]]])} they "
                f"change by {bed_offset:g} and {surface_offset:g}, and the median change is "
                f"{np.median(offsets):g}."
            )
        return pairs

    def interpolate_elevations(self, points: Floats, description: str) -> Floats:
        """Return the bed and the surface at `points`, (2, count), with the same shape."""
        element = get_plan_element(self.plan, 2)
        matrix = build_plan_interpolation(self.plan, element, points, description)
        return (matrix @ self.node_elevations.T).T

    def compute_points(self, nodes: Ints, heights: Floats) -> Floats:
        """Return the points above `nodes` at the relative `heights`, shape (3, nodes × heights)."""
        bed, surface = self.node_elevations[:, nodes, None]
        z = bed + heights * (surface - bed)
        return np.vstack([self.node_points[:, nodes].repeat(len(heights), axis=1), z.ravel()])

    def build_cells(self) -> Ints:
        """Return the corners of each cell in scikit-fem's order, shape (corners, cells).

        The vertices are numbered column by column from the bed, without merging periodic images.
        """
        level_count = len(self.interfaces)
        lower = np.add.outer(self.plan.t * level_count, np.arange(level_count - 1))
        corners = np.vstack([lower, lower + 1]).reshape(2 * len(lower), -1)
        return corners if len(corners) == 6 else corners[meshes.MESH_TYPES[3, 8][1]]

    def refine_uniformly(self) -> "ExtrudedMesh":
        """Return the mesh of the same domain with every edge bisected."""
        plan = meshes.mesh(self.plan.refined())
        elevations = self.interpolate_elevations(_interpolate_to_nodes(plan, plan.p), "A node")
        return ExtrudedMesh(plan, elevations, subdivide_layers(self.interfaces, 2), self.periodic)


@convert_errors
def extrude(
    plan: Any, *, bed: Any, surface: Any, layers: Any, periodic: str | tuple[str, ...] = ()
) -> ExtrudedMesh:
    """Return a mesh of prisms or hexahedra over the triangles or quadrilaterals of `plan`.

    Its boundaries are "bed", "surface", and a wall over each named boundary of `plan`, which is
    anything that `mesh` accepts. It is for `extruded_model`.

    bed, surface: elevations. Each is a number, an array with a value for each vertex of `plan`, or
        a function of coordinates x of shape (2, count). Over quadrilaterals a function is
        interpolated quadratically, and all else linearly.
    layers: their number; or their interfaces, from 0 at the bed to 1 at the surface.
    periodic: "x", "y" or both. The unknowns are then equal on opposite sides of `plan`, at the same
        depth. The sides may differ in elevation by a constant.
    """
    plan = meshes.mesh(plan)
    if plan.dim() != 2:
        raise InputError(f"plan must be a two-dimensional mesh, but it is {plan.dim()}-D.")
    for name in plan.boundaries.keys() & set(HORIZONTAL_BOUNDARIES):
        raise InputError(f"plan has a boundary {name!r}, which extrude defines. Rename it.")
    for axis_name in (axis_names := as_list(periodic)):
        require_choice("axis in periodic", axis_name, PERIODIC_AXES)
    elevations = np.array(
        [_evaluate_elevation(plan, bed, "bed"), _evaluate_elevation(plan, surface, "surface")]
    )
    mesh = ExtrudedMesh(plan, elevations, _validate_layers(layers), tuple(sorted(set(axis_names))))
    for i in np.flatnonzero(elevations[1] <= elevations[0])[:1]:
        raise InputError(
            f"At {format_centroid(mesh.node_points[:, [i]])} the bed is at {elevations[0, i]:g} "
            f"and the surface at {elevations[1, i]:g}, but the thickness must be positive."
        )
    mesh.node_columns  # noqa: B018  (validates the periodic sides)
    return mesh


def _number_nodes(plan: Any) -> Ints:
    """Return `ExtrudedMesh.cell_nodes`. The midpoints of the facets follow the vertices."""
    return skfem.assembly.Dofs(plan, get_plan_element(plan, 2)).element_dofs.T.astype(np.intp)


def _interpolate_to_nodes(plan: Any, values: Floats) -> Floats:
    """Return `values`, whose last axis is over the vertices of `plan`, at its quadratic nodes."""
    nodes = _number_nodes(plan)
    shapes = evaluate_plan_shapes(plan.elem(), get_plan_element(plan, 2).doflocs.T)[0]
    result = np.empty((*values.shape[:-1], nodes.max() + 1))
    result[..., nodes] = values[..., plan.t.T] @ shapes
    return result


def _evaluate_elevation(plan: Any, value: Any, name: str) -> Floats:
    """Return the elevation `value`, the argument `name`, at the quadratic nodes of `plan`.

    A triangle stays planar, because its corners would have no mass-conserving normal otherwise.
    """
    is_quadratic = callable(value) and len(plan.t) == 4
    points = _interpolate_to_nodes(plan, plan.p) if is_quadratic else plan.p
    try:
        values = value(points.copy()) if callable(value) else value
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"The function {name} must take one array x of shape {points.shape} ({error})."
        ) from error
    if (values := validate_finite(values, name)).shape not in ((), points.shape[1:]):
        raise InputError(
            f"{name} has shape {values.shape}, but needs one number, or one for each of "
            f"{points.shape[1]} {'points' if callable(value) else 'vertices'} of the plan."
        )
    values = np.broadcast_to(values, points.shape[1])
    return values if is_quadratic else _interpolate_to_nodes(plan, values)


def _validate_layers(layers: Any) -> Floats:
    """Return the interfaces that the argument `layers` of `extrude` describes."""
    if not (interfaces := validate_finite(layers, "layers")).ndim:
        return np.linspace(0, 1, validate_integer(float(interfaces), "layers", 1, MAX_LAYERS) + 1)
    is_valid = interfaces.ndim == 1 and np.allclose(interfaces[[0, -1]], [0, 1], 0, 1e-9)
    if not (is_valid and (np.diff(interfaces) > 0).all() and len(interfaces) <= MAX_LAYERS + 1):
        raise InputError(
            f"layers must be a number up to {MAX_LAYERS:,}, or their interfaces, which increase "
            f"from 0 to 1, not {layers!r:.80}."
        )
    return np.r_[0, interfaces[1:-1], 1]
