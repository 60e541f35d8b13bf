"""Quadrature over the volume of an extruded mesh, and over each of its boundaries."""

from typing import Any, NamedTuple

import numpy as np

from retrodict.errors import InputError, require_choice
from retrodict.fem.extruded.mesh import HORIZONTAL_BOUNDARIES, ExtrudedMesh
from retrodict.fem.extruded.shapes import (
    evaluate_line_shapes,
    evaluate_plan_shapes,
    get_gauss_rule,
    get_plan_element,
)
from retrodict.fem.extruded.space import ExtrudedSpace
from retrodict.fem.mesh_validation import format_centroid
from retrodict.fem.meshes import get_named_facets
from retrodict.fem.space import get_positive_quadrature
from retrodict.models.pde.cells import Cells
from retrodict.numerics.arrays import Array, Floats, Ints


class Region(NamedTuple):
    """The `cells` of the volume or of one boundary, and the geometry at their quadrature points."""

    cells: Cells
    geometry: dict[str, Floats]  # the arguments of a pointwise function, each (..., cells, points)
    plan_points: Floats  # (2, count) the distinct horizontal positions of the points
    plan_indices: Ints  # (cells × points) the index in `plan_points` of each point


class _Factor(NamedTuple):
    """The horizontal or the vertical factor of a region's elements."""

    nodes: Ints  # (cells, local nodes)
    table: Floats  # (1 + derivatives, local nodes, points)


class _Footprint(NamedTuple):
    """The cells or the edges of the plan under a region, with their quadrature points."""

    factors: dict[int, _Factor]  # by the horizontal order
    weights: Floats  # (cells, points)
    inverse_jacobians: Floats | None = None  # of cells: (2, 2, cells, points)
    normals: Floats | None = None  # of edges: (2, cells, points)

    def interpolate_values(self, values: Floats) -> Floats:
        """Return nodal `values`, (count, nodes), at the points, as (count, cells, points)."""
        return values[:, self.factors[2].nodes] @ self.factors[2].table[0]


def build_region(space: ExtrudedSpace, boundary: str | None) -> Region:
    """Return the region of the named `boundary`, or of the volume if that is None."""
    mesh = space.mesh
    if boundary is not None:
        require_choice("boundary", boundary, mesh.boundaries)
    is_horizontal = boundary in HORIZONTAL_BOUNDARIES
    horizontal_order, vertical_order = np.max(space.orders, axis=0).tolist()
    if boundary is None or is_horizontal:
        footprint = _build_cell_footprint(mesh, horizontal_order)
    else:
        footprint = _build_edge_footprint(mesh, boundary, horizontal_order)
    if is_horizontal:
        heights = np.full((1, 1), float(boundary == "surface"))
        verticals = [
            _Factor((heights * (len(space.compute_heights(i)) - 1)).astype(int), np.ones((1, 1, 1)))
            for i in range(len(space.fields))
        ]
    else:
        local_heights, line_weights = get_gauss_rule(vertical_order + 1)
        fractions = np.diff(mesh.interfaces)[:, None]
        heights = mesh.interfaces[:-1, None] + fractions * local_heights
        verticals = [
            _Factor(
                np.add.outer(order * np.arange(len(heights)), np.arange(order + 1)),
                evaluate_line_shapes(order, local_heights),
            )
            for _, order in space.orders
        ]
    plan_shape = footprint.weights.shape

    def expand_plan(values: Array) -> Array:
        """Return `values` of shape (..., plan cells, plan points) at every point of the region."""
        return values.repeat(len(heights), axis=-2).repeat(heights.shape[1], axis=-1)

    def expand_layers(values: Floats) -> Floats:
        """Return `values` of shape (layers, 1 or line points) at every point of the region."""
        return np.tile(np.broadcast_to(values, heights.shape), plan_shape)

    plan_points = footprint.interpolate_values(mesh.node_points)
    elevations = footprint.interpolate_values(mesh.node_elevations)
    if (inverted_mask := elevations[1] <= elevations[0]).any():
        raise InputError(
            f"At {format_centroid(plan_points[:, inverted_mask][:, :1])} the interpolated bed lies "
            "above the surface. Use a finer plan, or give the elevations at its vertices."
        )
    bed, surface = expand_plan(elevations)
    height, thickness = expand_layers(heights), surface - bed
    geometry = {
        "position": np.array([*expand_plan(plan_points), bed + height * thickness]),
        "depth": (1 - height) * thickness,
        "thickness": thickness,
    }
    weights, inverse_jacobians = expand_plan(footprint.weights), None
    if footprint.normals is not None:
        geometry["normal"] = np.array([*expand_plan(footprint.normals), 0 * height])
    else:
        slopes = expand_plan(_compute_slopes(mesh, footprint))
        geometry["grad_bed"], geometry["grad_surface"] = slopes
        level_slope = (1 - height) * slopes[0] + height * slopes[1]
        upward = np.array([*-level_slope, np.ones_like(height)])
    if is_horizontal:
        area_ratio = np.linalg.norm(upward, axis=0)
        geometry["normal"], weights = (2 * height - 1) * upward / area_ratio, weights * area_ratio
    else:
        weights = weights * thickness * expand_layers(fractions * line_weights)
    if boundary is None:
        assert footprint.inverse_jacobians is not None
        inverse_jacobians = np.zeros((3, 3, *weights.shape))
        inverse_jacobians[:2, :2] = expand_plan(footprint.inverse_jacobians)
        inverse_jacobians[2] = upward / (thickness * expand_layers(fractions))
    nodes, tables = zip(
        *(
            _multiply_factors(space, i, footprint, vertical, has_gradient=boundary is None)
            for i, vertical in enumerate(verticals)
        ),
        strict=True,
    )
    plan_indices = expand_plan(np.arange(footprint.weights.size).reshape(plan_shape)).ravel()
    cells = Cells(nodes, tables, weights, inverse_jacobians)
    return Region(cells, geometry, plan_points.reshape(2, -1), plan_indices)


def _multiply_factors(
    space: ExtrudedSpace, field: int, footprint: _Footprint, vertical: _Factor, has_gradient: bool
) -> _Factor:
    """Return the nodes and the table of `field`, as the product of its two factors."""
    horizontal = footprint.factors[space.orders[field].horizontal]
    first_nodes = space.mesh.node_columns[horizontal.nodes] * len(space.compute_heights(field))
    nodes = first_nodes[:, None, :, None] + vertical.nodes[:, None]
    derivatives = [(0, 0), (1, 0), (2, 0), (0, 1)] if has_gradient else [(0, 0)]
    table = np.array([np.kron(horizontal.table[i], vertical.table[j]) for i, j in derivatives])
    return _Factor(nodes.reshape(-1, table.shape[1]), table)


def _compute_slopes(mesh: ExtrudedMesh, footprint: _Footprint) -> Floats:
    """Return the gradients of the bed and of the surface, shape (2, 2, cells, points)."""
    assert footprint.inverse_jacobians is not None
    nodes, table = footprint.factors[2]
    elevations = mesh.node_elevations[:, None, nodes]
    local_slopes = (elevations - elevations[..., :1]) @ table[1:]
    return np.einsum("kmcq,ekcq->emcq", footprint.inverse_jacobians, local_slopes)


def _build_cell_footprint(mesh: ExtrudedMesh, order: int) -> _Footprint:
    """Return the cells of the plan, with a rule that is exact for products of degree `order`."""
    plan = mesh.plan
    local_points, weights = get_positive_quadrature(plan.refdom, 2 * order)
    tables = {k: evaluate_plan_shapes(get_plan_element(plan, k), local_points) for k in (1, 2)}
    factors = {k: _Factor(mesh.cell_nodes[:, : t.shape[1]], t) for k, t in tables.items()}
    corners = plan.p[:, plan.t.T]
    jacobians = np.einsum("mca,kaq->cqmk", corners - corners[..., :1], tables[1][1:])
    inverses = np.linalg.inv(jacobians).transpose(2, 3, 0, 1)
    return _Footprint(factors, np.abs(np.linalg.det(jacobians)) * weights, inverses)


def _build_edge_footprint(mesh: ExtrudedMesh, boundary: Any, order: int) -> _Footprint:
    """Return the edges of the plan in the named `boundary`, with their outward normals."""
    plan = mesh.plan
    facets = get_named_facets(plan, boundary)
    if (plan.f2t[1, facets] >= 0).any():
        raise InputError(f"The boundary {boundary!r} lies inside the plan, so it is not a wall.")
    local_points, weights = get_gauss_rule(order + 1)
    start, end = plan.facets[:, facets]
    nodes = {1: np.c_[start, end], 2: np.c_[start, plan.nvertices + facets, end]}
    factors = {k: _Factor(v, evaluate_line_shapes(k, local_points)) for k, v in nodes.items()}
    dx, dy = plan.p[:, end] - plan.p[:, start]
    lengths = np.hypot(dx, dy)
    normals = np.array([dy, -dx]) / lengths
    outward = plan.p[:, start] - plan.p[:, plan.t[:, plan.f2t[0, facets]]].mean(axis=1)
    normals *= np.sign((normals * outward).sum(axis=0))
    return _Footprint(
        factors, np.outer(lengths, weights), normals=normals[..., None].repeat(len(weights), axis=2)
    )
