"""Cells that touch without sharing vertices: coincident facets, and contacts that do not match."""

from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from retrodict.errors import InputError
from retrodict.fem.mesh_validation import format_centroid, validate_cells
from retrodict.fem.point_location import compute_facet_normals, find_containing_cells
from retrodict.fem.topology import construct_mesh, find_facets, label_components, label_equal_rows
from retrodict.numerics.arrays import Flags, Floats, Ints

# A gap is round-off if it is below both of these fractions.
COORDINATE_TOLERANCE = 1e-6  # of the largest coordinate; covers single precision
CELL_TOLERANCE = 1e-3  # of the cell's smallest width
NEAR_MISS_FACTOR = 20  # times COORDINATE_TOLERANCE: too wide to merge, too narrow to be a design
MAX_NEIGHBOURS = 32  # to which a vertex is linked; larger clusters connect through chains
# Of a point near a facet's first corner, by corner count. Bilinear ones stay on a warped facet.
CORNER_WEIGHTS = {
    1: [1],
    2: [0.95, 0.05],
    3: [0.9, 0.05, 0.05],
    4: [0.9025, 0.0475, 0.0025, 0.0475],
}
FLAT_COSINE = 0.99  # the length of the mean normal at a vertex where the boundary is smooth


class CoincidentFacets(NamedTuple):
    facet_pairs: Ints  # (2, pair_count)
    vertex_pairs: Ints  # (2, corner_count, pair_count)


def merge_contacts(mesh: Any, crack_facets: Ints, allow_slit_merge: bool) -> tuple[Any, Ints]:
    """Return `mesh` with coincident facets merged, and each of its facets' index in the result."""
    facet_map = np.arange(mesh.facets.shape[1])
    exterior = mesh.boundary_facets()
    if len(crack_facets) == len(exterior):
        return mesh, facet_map
    facet_pairs, vertex_pairs = _find_coincident_facets(mesh, _exclude_bounding_box(mesh, exterior))
    is_open = np.isin(facet_pairs, crack_facets).any(axis=0)
    crack_facets = np.union1d(crack_facets, facet_pairs[:, is_open])
    facet_pairs, vertex_pairs = facet_pairs[:, ~is_open], vertex_pairs[..., ~is_open]
    if facet_pairs.size:
        regions = find_regions(mesh)[1][mesh.f2t[0, facet_pairs]]
        if not allow_slit_merge and len(slits := facet_pairs[0, regions[0] == regions[1]]):
            raise InputError(
                f"The mesh has a slit at {format_centroid(mesh.p[:, mesh.facets[:, slits[0]]])}: "
                "cells of one region touch there, but do not share their nodes. Give rd.fem.mesh "
                "cracks=True to keep it open, or cracks=False to merge the nodes."
            )
        targets = _map_to_merged_vertices(vertex_pairs, mesh.p.shape[1])
        kept_vertices, vertex_map = np.unique(targets, return_inverse=True)
        corners = vertex_map[mesh.facets].T
        mesh = construct_mesh(type(mesh), mesh.p[:, kept_vertices], vertex_map[mesh.t])
        validate_cells(mesh)
        facet_map = find_facets(mesh, corners)
        crack_facets = facet_map[crack_facets]
        if len(closed := crack_facets[mesh.f2t[1, crack_facets] >= 0]):
            raise InputError(
                f"The crack at {format_centroid(mesh.p[:, mesh.facets[:, closed[0]]])} closes "
                "when the contacts around it are merged. Mesh it with nodes between its tips."
            )
    if (point := _find_unmatched_contact(mesh, crack_facets)) is not None:
        raise InputError(
            f"Cells touch or overlap at {format_centroid(point[:, None])}, but their nodes do not "
            "match there, so nothing would flow between them. Mesh the regions together "
            "(BooleanFragments in Gmsh, Merge Instances in Abaqus). If a crack is intended, give "
            "rd.fem.mesh cracks=True, or the names of its boundaries."
        )
    return mesh, facet_map


def find_contact(mesh: Any, crack_facets: Ints) -> Floats | None:
    """Return a point at which `merge_contacts` would merge or refuse a contact, or None."""
    exterior = mesh.boundary_facets()
    if len(crack_facets) == len(exterior):
        return None
    facet_pairs = _find_coincident_facets(mesh, _exclude_bounding_box(mesh, exterior)).facet_pairs
    if len(facets := facet_pairs[0, ~np.isin(facet_pairs, crack_facets).any(axis=0)]):
        return mesh.p[:, mesh.facets[:, facets[0]]].mean(axis=1)
    return _find_unmatched_contact(mesh, np.union1d(crack_facets, facet_pairs))


def _find_coincident_facets(mesh: Any, facets: Ints) -> CoincidentFacets:
    """Return the pairs among the boundary `facets` whose corners all coincide."""
    corners = mesh.facets[:, facets]
    tolerances = np.full(mesh.p.shape[1], np.inf)
    gaps = _compute_tolerances(mesh, facets, COORDINATE_TOLERANCE)
    np.minimum.at(tolerances, corners.ravel(), np.tile(gaps, len(corners)))
    vertices = np.flatnonzero(np.isfinite(tolerances))
    clusters = np.zeros(mesh.p.shape[1], np.intp)
    if len(vertices):
        clusters[vertices] = _cluster_points(mesh.p[:, vertices].T, tolerances[vertices])
    order = np.argsort(clusters[corners], axis=0)
    corners = np.take_along_axis(corners, order, axis=0)
    first_columns, labels = label_equal_rows(clusters[corners].T)
    later = np.flatnonzero(first_columns[labels] != np.arange(len(facets)))
    pairs = np.stack([first_columns[labels[later]], later])
    return CoincidentFacets(facets[pairs], corners[:, pairs].swapaxes(0, 1))


def _map_to_merged_vertices(vertex_pairs: Ints, vertex_count: int) -> Ints:
    """Return for each vertex the first of those to which `vertex_pairs` connect it."""
    labels = label_components(vertex_pairs.reshape(2, -1), vertex_count)[1]
    return np.unique(labels, return_index=True)[1][labels]


def find_regions(mesh: Any) -> tuple[int, Ints]:
    """Return the number of regions whose cells are connected by facets, and each cell's region."""
    return label_components(mesh.f2t[:, mesh.f2t[1] >= 0], mesh.nelements)


def _find_unmatched_contact(mesh: Any, crack_facets: Ints) -> Floats | None:
    """Return a point at which cells touch or overlap without a common facet, or None.

    Contacts with `crack_facets` are exempt. A contact in a single point, or along an edge in 3-D,
    conducts nothing and does not count.
    """
    exterior = mesh.boundary_facets()
    exterior = exterior[~np.isin(exterior, crack_facets)]
    is_host = _mark_adjacent_cells(mesh, exterior) & ~_mark_adjacent_cells(mesh, crack_facets)
    facets, cells = _exclude_bounding_box(mesh, exterior), np.flatnonzero(is_host)
    probes, owners = _build_probes(mesh, facets)
    for indices, hosts in find_containing_cells(mesh, cells, probes):
        if len(hits := indices[hosts != owners[indices]]):
            return probes[:, hits[0]]

    region_count, regions = find_regions(mesh)
    if region_count == 1:
        return None
    # A region may lie wholly inside another one, far from any boundary.
    first_cells = np.unique(regions, return_index=True)[1]
    centres = mesh.p[:, mesh.t[:, first_cells]].mean(axis=1)
    for indices, hosts in find_containing_cells(mesh, np.arange(mesh.nelements), centres):
        if len(hits := indices[regions[hosts] != indices]):
            return centres[:, hits[0]]
    return _find_chord(mesh, facets, cells, regions) if mesh.dim() > 1 else None


def _compute_tolerances(mesh: Any, facets: Ints, coordinate_tolerance: float) -> Floats:
    """Return for each boundary facet the widest gap that counts as contact."""
    cells, inverse = np.unique(mesh.f2t[0, facets], return_inverse=True)
    corners = mesh.p[:, mesh.t[:, cells]]
    centres, widths = corners.mean(axis=1), np.full(len(cells), np.inf)
    for local_facet in mesh.refdom.facets:
        side = corners[:, local_facet]
        heights = np.einsum("dc,dc->c", compute_facet_normals(side), side.mean(axis=1) - centres)
        widths = np.minimum(widths, 2 * np.abs(heights))
    return np.minimum(CELL_TOLERANCE * widths[inverse], coordinate_tolerance * np.abs(mesh.p).max())


def _cluster_points(points: Floats, tolerances: Floats) -> Ints:
    """Return equal labels for the rows of `points` that are within each other's tolerances."""
    # Exact duplicates are collapsed first, since a k-d tree cannot split them.
    ranks = np.stack([np.unique(column, return_inverse=True)[1] for column in points.T], axis=1)
    first_rows, labels = label_equal_rows(ranks)
    points, tolerances = points[first_rows], tolerances[first_rows]
    tree = KDTree(points, balanced_tree=False)
    limit = tolerances.max()
    distances = tree.query(points, k=[2], distance_upper_bound=limit)[0][:, 0]
    rows = np.flatnonzero(distances <= tolerances)
    distances, neighbours = tree.query(points[rows], k=MAX_NEIGHBOURS, distance_upper_bound=limit)
    neighbours = neighbours.clip(max=len(points) - 1)
    is_near = distances <= np.minimum(tolerances[rows, None], tolerances[neighbours])
    pairs = np.stack([rows[np.nonzero(is_near)[0]], neighbours[is_near]])
    return label_components(pairs, len(points))[1][labels]


def _exclude_bounding_box(mesh: Any, facets: Ints) -> Ints:
    """Return `facets` without those in a face of the bounding box, which can touch nothing."""
    is_extreme = np.vstack(
        [mesh.p == bound(mesh.p, axis=1, keepdims=True) for bound in (np.min, np.max)]
    )
    face_bits = np.packbits(is_extreme, axis=0)[0]
    return facets[np.bitwise_and.reduce(face_bits[mesh.facets[:, facets]]) == 0]


def _mark_adjacent_cells(mesh: Any, facets: Ints) -> Flags:
    """Return whether each cell has a vertex on `facets`."""
    is_marked = np.zeros(mesh.p.shape[1], bool)
    is_marked[mesh.facets[:, facets]] = True
    return is_marked[mesh.t].any(axis=0)


def _build_probes(mesh: Any, facets: Ints) -> tuple[Floats, Ints]:
    """Return points just outside the boundary `facets`, and the cell that each belongs to.

    There is one at each centre. Where the boundary bends there are more near the corners, which
    detect a contact that covers only a part of a facet.
    """
    vertices, owners = mesh.facets[:, facets], mesh.f2t[0, facets]
    corners = mesh.p[:, vertices]
    centres, normals = corners.mean(axis=1), compute_facet_normals(corners)
    outwards = centres - mesh.p[:, mesh.t[:, owners]].mean(axis=1)
    normals *= np.sign(np.einsum("df,df->f", normals, outwards))
    offsets = normals * _compute_tolerances(mesh, facets, NEAR_MISS_FACTOR * COORDINATE_TOLERANCE)
    sums = [np.bincount(vertices.ravel(), np.tile(row, len(vertices))) for row in normals]
    is_bent = np.linalg.norm(sums, axis=0) < FLAT_COSINE * np.bincount(vertices.ravel())
    rows, columns = np.nonzero(is_bent[vertices])
    weights = np.array(CORNER_WEIGHTS[len(vertices)])
    weights = weights[(np.arange(len(vertices))[:, None] - rows) % len(vertices)]
    near_corners = np.einsum("dkp,kp->dp", corners[..., columns], weights) + offsets[:, columns]
    return np.hstack([centres + offsets, near_corners]), np.r_[owners, owners[columns]]


def _find_chord(mesh: Any, facets: Ints, cells: Ints, regions: Ints) -> Floats | None:
    """Return the centre of a facet whose corners all lie on another region without being shared.

    The coarser side of a curved contact has such facets, which need touch nowhere else.
    """
    vertices = np.unique(mesh.facets[:, facets])
    vertex_regions = np.zeros(mesh.p.shape[1], np.intp)
    vertex_regions[mesh.t] = regions
    is_shared = np.zeros(mesh.p.shape[1], bool)
    is_shared[mesh.t[vertex_regions[mesh.t] != regions]] = True
    host_regions = np.full(mesh.p.shape[1], -1)
    points = mesh.p[:, vertices]
    for indices, hosts in find_containing_cells(mesh, cells, points, COORDINATE_TOLERANCE):
        is_foreign = regions[hosts] != vertex_regions[vertices[indices]]
        host_regions[vertices[indices[is_foreign]]] = regions[hosts[is_foreign]]
    corner_hosts = np.where(is_shared, -1, host_regions)[mesh.facets[:, facets]]
    chords = facets[((corner_hosts >= 0) & (corner_hosts == corner_hosts[0])).all(axis=0)]
    return mesh.p[:, mesh.facets[:, chords[0]]].mean(axis=1) if len(chords) else None
