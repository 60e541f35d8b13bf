"""Connectivity of cells and facets, in near-linear time."""

from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from retrodict.numerics.arrays import Floats, Ints


def label_equal_rows(rows: Ints) -> tuple[Ints, Ints]:
    """Return the first index of each distinct row, in lexicographic order, and each row's label.

    The entries are non-negative. The result is that of `np.unique(rows, axis=0)`, which is
    several times slower.
    """
    base = int(rows.max(initial=0)) + 1
    keys = np.zeros(len(rows), np.int64)
    for column in rows.T:
        if (int(keys.max(initial=0)) + 1) * base >= 2**63:
            keys = np.unique(keys, return_inverse=True)[1]
        keys = keys * base + column
    _, first_rows, labels = np.unique(keys, return_index=True, return_inverse=True)
    return first_rows, labels


def label_components(pairs: Ints, node_count: int) -> tuple[int, Ints]:
    """Return the number of components of a graph and each node's. `pairs` is (2, edge_count)."""
    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(node_count,) * 2)
    return connected_components(graph, directed=False)


def construct_mesh(mesh_type: type, points: Floats, cells: Ints) -> Any:
    """Return a scikit-fem mesh with the facets that it would compute, several times faster."""
    mesh = mesh_type(np.ascontiguousarray(points), np.ascontiguousarray(cells))
    local_facets = mesh.refdom.facets
    corners = np.hstack([mesh.t[indices] for indices in local_facets])
    sorted_corners = np.sort(corners, axis=0)
    first_columns, labels = label_equal_rows(sorted_corners.T)
    is_quadrilateral = len(corners) == 4  # keeps its cyclic order
    facets = (corners if is_quadrilateral else sorted_corners)[:, first_columns]
    mesh._facets, mesh._t2f = np.ascontiguousarray(facets), labels.reshape(len(local_facets), -1)
    return mesh


def find_facets(mesh: Any, corners: Ints) -> Ints:
    """Return the index of the facet with each row of `corners`, in any order, or -1."""
    is_corner = np.zeros(mesh.p.shape[1], bool)
    is_corner[corners] = True
    candidates = np.flatnonzero(is_corner[mesh.facets[0]])
    first_rows, labels = label_equal_rows(np.sort(np.vstack([mesh.facets.T[candidates], corners])))
    matches = first_rows[labels[len(candidates) :]]
    return np.append(candidates, -1)[np.minimum(matches, len(candidates))]
