"""The cells that contain given points, in near-linear time also if the cells are very thin."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from retrodict.numerics.arrays import Flags, Floats, Ints

CELLS_PER_BATCH = 2**13
MAX_PAIRS_PER_BATCH = 2**16
NEWTON_ITERATIONS = 6


def compute_facet_normals(corners: Floats) -> Floats:
    """Return unit normals, of either sign, from `corners` of shape (dimension, corner_count, ...).

    A quadrilateral's corners are in cyclic order, and its normal is that at its centre.
    """
    if len(corners) == 1:
        return np.ones_like(corners[:, 0])
    if len(corners) == 2:
        normals = np.stack([corners[1, 1] - corners[1, 0], corners[0, 0] - corners[0, 1]])
    else:
        normals = np.cross(corners[:, 2] - corners[:, 0], corners[:, -1] - corners[:, 1], axis=0)
    return normals / np.linalg.norm(normals, axis=0)


def find_containing_cells(
    mesh: Any, cells: Ints, points: Floats, margin: float = 0.0
) -> Iterator[tuple[Ints, Ints]]:
    """Yield batches of indices of `points` and of the `cells` that contain them.

    `points` has the shape (dimension, point_count). `margin` enlarges each cell by that fraction.
    Each cell descends a k-d tree of the points, into the boxes that none of its facets excludes.
    """
    if not points.size:
        return
    order, boxes = _build_tree(points)
    for start in range(0, len(cells), CELLS_PER_BATCH):
        batch = cells[start : start + CELLS_PER_BATCH]
        corners = mesh.p[:, mesh.t[:, batch]]
        if margin:
            corners += 4 * margin * (corners - corners.mean(axis=1, keepdims=True))
        for rows, leaves in _descend_tree(corners, mesh.refdom.facets, boxes):
            indices, candidates = order[leaves], batch[rows]
            is_inside = _test_containment(mesh, candidates, points[:, indices], margin)
            yield indices[is_inside], candidates[is_inside]


def _build_tree(points: Floats) -> tuple[Ints, list[tuple[Floats, Floats]]]:
    """Return the points' order, and for each level the lower and upper corners of its boxes.

    The tree is complete: points are repeated up to a power of two, and box k has the children
    2k and 2k + 1.
    """
    depth = int(points.shape[1] - 1).bit_length()
    order = np.arange(2**depth) % points.shape[1]
    lower, upper = points.min(axis=1, keepdims=True), points.max(axis=1, keepdims=True)
    for level in range(depth):  # here the boxes are bounded by the splits, not yet by the points
        rows, axes = order.reshape(2**level, -1), (upper - lower).argmax(axis=0)
        keys, half = points[axes[:, None], rows], rows.shape[1] // 2
        permutation = np.argpartition(keys, half, axis=1)
        order = np.take_along_axis(rows, permutation, axis=1).ravel()
        boxes = np.arange(2**level)
        splits = keys[boxes, permutation[:, half]]
        lower, upper = lower.repeat(2, axis=1), upper.repeat(2, axis=1)
        upper[axes, 2 * boxes] = lower[axes, 2 * boxes + 1] = splits
    levels = [(points[:, order], points[:, order])]
    for _ in range(depth):
        lower, upper = levels[-1]
        levels.append(
            (np.minimum(lower[:, ::2], lower[:, 1::2]), np.maximum(upper[:, ::2], upper[:, 1::2]))
        )
    return order, levels[::-1]


def _descend_tree(
    corners: Floats, local_facets: list[list[int]], boxes: list[tuple[Floats, Floats]]
) -> Iterator[tuple[Ints, Ints]]:
    """Yield the cells and leaves that overlap along the axes and along the facets' normals."""
    cell_lower, cell_upper = corners.min(axis=1), corners.max(axis=1)
    cell_count = corners.shape[2]
    stack = [(0, np.arange(cell_count), np.zeros(cell_count, np.intp))]
    while stack:
        level, rows, nodes = stack.pop()
        lower, upper = boxes[level]
        for axis in range(len(corners)):
            overlaps = lower[axis][nodes] <= cell_upper[axis][rows]
            overlaps &= upper[axis][nodes] >= cell_lower[axis][rows]
            rows, nodes = rows[overlaps], nodes[overlaps]
        if not len(rows):
            continue
        is_leaf = level == len(boxes) - 1
        if is_leaf or len(rows) > 4 * cell_count:  # the costlier test, where boxes prune too little
            overlaps = _test_slabs(
                corners[..., rows], local_facets, lower[:, nodes], upper[:, nodes]
            )
            rows, nodes = rows[overlaps], nodes[overlaps]
        if is_leaf and len(rows):
            yield rows, nodes
        elif len(rows):
            rows, nodes = rows.repeat(2), (2 * nodes[:, None] + np.arange(2)).ravel()
            for start in range(0, len(rows), MAX_PAIRS_PER_BATCH):
                batch = slice(start, start + MAX_PAIRS_PER_BATCH)
                stack.append((level + 1, rows[batch], nodes[batch]))


def _test_slabs(
    corners: Floats, local_facets: list[list[int]], lower: Floats, upper: Floats
) -> Flags:
    """Return whether each cell overlaps its box along the normals of all the cell's facets."""
    normals = np.stack([compute_facet_normals(corners[:, facet]) for facet in local_facets])
    heights = np.einsum("fdp,dkp->fkp", normals, corners - ((lower + upper) / 2)[:, None])
    radii = np.einsum("fdp,dp->fp", np.abs(normals), (upper - lower) / 2)
    return ((heights.min(axis=1) <= radii) & (heights.max(axis=1) >= -radii)).all(axis=0)


def compute_local_coordinates(mesh: Any, cells: Ints, points: Floats) -> tuple[Floats, Flags]:
    """Return each point's coordinates in the reference cell, and whether they have converged."""
    element, corners = mesh.elem(), mesh.p[:, mesh.t[:, cells]]
    points, corners = points - corners[:, 0], corners - corners[:, :1]
    is_simplex = len(mesh.t) == mesh.dim() + 1
    local = np.repeat(element.doflocs.mean(axis=0)[:, None], len(cells), axis=1)
    for _ in range(1 if is_simplex else NEWTON_ITERATIONS):
        basis = [element.lbasis(local, index) for index in range(len(mesh.t))]
        values, gradients = map(np.array, zip(*basis, strict=True))
        residuals = points - np.einsum("dkp,kp->dp", corners, values)
        jacobians = np.einsum("dkp,kep->pde", corners, gradients)
        is_singular = ~(np.abs(np.linalg.det(jacobians)) > 0)
        jacobians[is_singular] = np.eye(mesh.dim())
        steps = np.linalg.solve(jacobians, residuals.T[..., None])[..., 0].T
        local = np.clip(local + steps, -0.5, 1.5)
    return local, ~is_singular & (is_simplex | (np.abs(steps) < 1e-6).all(axis=0))


def _test_containment(mesh: Any, cells: Ints, points: Floats, margin: float) -> Flags:
    """Return whether each point is in its cell, by inverting the map from the reference cell."""
    local, is_converged = compute_local_coordinates(mesh, cells, points)
    largest = local.sum(axis=0) if len(mesh.t) == mesh.dim() + 1 else local.max(axis=0)
    return is_converged & (local >= -margin).all(axis=0) & (largest <= 1 + margin)
