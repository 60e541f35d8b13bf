"""Plane meshes that mix triangles and quadrilaterals, converted to triangles alone."""

from dataclasses import replace

import numpy as np

from retrodict.fem.formats.parsed import (
    QUAD,
    TRIANGLE,
    ElementBlock,
    Group,
    ParsedMesh,
    concatenate_indices,
)
from retrodict.numerics.arrays import Flags, Floats, Ints

HALVES = np.array([[[0, 1, 2], [0, 2, 3]], [[1, 2, 3], [1, 3, 0]]])  # (diagonal, half, corner)


def has_mixed_polygons(mesh: ParsedMesh) -> bool:
    """Return whether the cells are quadrilaterals and triangles, which may be collapsed quads."""
    blocks = [block for block in mesh.blocks if len(block.corners)]
    quads = [block.corners for block in blocks if block.shape == QUAD]
    if not quads or any(block.shape.dimension == 3 for block in blocks):
        return False
    has_triangles = any(block.shape == TRIANGLE for block in blocks)
    return has_triangles or any(_detect_collapsed(corners).any() for corners in quads)


def split_quadrilaterals(mesh: ParsedMesh) -> ParsedMesh:
    """Return `mesh` with one half of each quadrilateral at its index, and the others at the end."""
    blocks, second_halves, parents, start = [], [], [], 0
    for block in mesh.blocks:
        if block.shape == QUAD:
            halves = _bisect_quadrilaterals(mesh.points, block.corners)
            is_split = ~_detect_collapsed(halves[:, 1])
            second_halves.append(ElementBlock(TRIANGLE, halves[is_split, 1]))
            parents.append(start + np.flatnonzero(is_split))
            block = ElementBlock(TRIANGLE, halves[:, 0])
        blocks.append(block)
        start += len(block.corners)
    origins = concatenate_indices([np.arange(start), *parents])
    children = np.full(start, -1)
    children[origins[start:]] = np.arange(start, len(origins))

    def extend_group(group: Group) -> Group:
        """Return `group` with the elements that were split from its own."""
        added = children[group.elements]
        return Group(group.name, np.concatenate([group.elements, added[added >= 0]]))

    return replace(
        mesh,
        blocks=blocks + second_halves,
        groups=list(map(extend_group, mesh.groups)),
        free_surfaces=list(map(extend_group, mesh.free_surfaces)),
        element_data={name: values[origins] for name, values in mesh.element_data.items()},
        is_structural=None if mesh.is_structural is None else mesh.is_structural[origins],
    )


def _detect_collapsed(corners: Ints) -> Flags:
    """Return a mask of the rows of `corners` in which two adjacent corners are one point."""
    return (corners == np.roll(corners, 1, axis=1)).any(axis=1)


def _bisect_quadrilaterals(points: Floats, corners: Ints) -> Ints:
    """Return two triangles for each row of `corners`, shape (count, 2, 3), a collapsed one last.

    The diagonal maximises the product of the signed areas, so it lies inside a concave cell.
    """
    candidates = corners[:, HALVES]
    vertices = np.pad(points, [(0, 0), (0, 3 - points.shape[1])])[candidates]
    edges = vertices[..., 1:, :] - vertices[..., :1, :]
    normals = np.cross(edges[..., 0, :], edges[..., 1, :])
    diagonals = (normals[:, :, 0] * normals[:, :, 1]).sum(axis=-1).argmax(axis=1)
    halves = candidates[np.arange(len(corners)), diagonals]
    return np.where(_detect_collapsed(halves[:, 0])[:, None, None], halves[:, ::-1], halves)
