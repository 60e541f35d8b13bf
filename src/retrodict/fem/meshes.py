"""Validated scikit-fem meshes, with named boundaries and zones."""

import warnings
from collections.abc import Callable, Collection, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import skfem

from retrodict.errors import InputError, convert_errors, format_names, require_choice
from retrodict.fem.contacts import find_contact, find_regions, merge_contacts
from retrodict.fem.formats.parsed import concatenate_indices
from retrodict.fem.mesh_validation import format_centroid, validate_cells
from retrodict.fem.meshfiles import MeshContents, read_mesh_file
from retrodict.fem.topology import construct_mesh, find_facets
from retrodict.models.pde.residual import as_indices
from retrodict.numerics.arrays import Flags, Floats, Ints, validate_finite

MESH_TYPES = {  # by dimension and corners, with the corners' order in scikit-fem
    (1, 2): (skfem.MeshLine1, [0, 1]),
    (2, 3): (skfem.MeshTri1, [0, 1, 2]),
    (2, 4): (skfem.MeshQuad1, [0, 1, 2, 3]),
    (3, 4): (skfem.MeshTet1, [0, 1, 2, 3]),
    (3, 8): (skfem.MeshHex1, [0, 4, 3, 1, 7, 5, 2, 6]),
}
MAX_COORDINATE = 1e50  # the squares of areas must not overflow
# Holds the facets that `cracks` keeps open. As a boundary, it survives copies and refinement.
CRACK_BOUNDARY = "retrodict:cracks"

Names = str | tuple[str, ...]


class FileNotes(NamedTuple):
    """The fields of `MeshContents` that explain why a name is missing from a mesh."""

    unusable_names: Mapping[str, str]
    label_names: tuple[str, ...]


@convert_errors
def mesh(
    source: Any,
    cells: Any = None,
    *,
    boundaries: Mapping[str, Any] | None = None,
    zones: Mapping[str, Any] | None = None,
    labels: str | None = None,
    cracks: bool | Names | None = None,
) -> Any:
    """Return a validated scikit-fem mesh. `source` is a path, a scikit-fem mesh, rows of points to
    which `cells` refers, or the increasing coordinates of a line.

    boundaries: more names. Each is for the boundary facets at whose centres x, of shape
        (dimension, facets), a function is true; or for rows of the vertices of any facets.
    zones: likewise for cells, by a function or by their indices.
    labels: the file's cell data that numbers the zones and boundaries, if not Gmsh's groups.
    cracks: the contacts that stay open: True for all, False for none, or names of boundaries.
        Other coincident facets are merged. By default a slit within one region is refused.
    """
    if isinstance(source, skfem.Mesh):
        contents = _convert_skfem_mesh(source)
    elif isinstance(source, str | PathLike):
        contents = read_mesh_file(Path(source), labels)
    else:
        contents = _convert_arrays(source, cells)
    unmerged, vertex_map = _build_mesh(contents)
    validate_cells(unmerged)

    selectors = dict(boundaries or {})
    unusable_names = dict(contents.unusable_names)
    named_facets = _find_file_boundaries(unmerged, vertex_map, contents, selectors, unusable_names)
    # A function is evaluated below, on the merged boundary.
    for name, selector in selectors.items():
        named_facets[name] = (
            None if callable(selector) else _match_facets(unmerged, vertex_map, selector, name)
        )
    crack_facets = _find_cracks(unmerged, cracks, named_facets, selectors)
    if len(crack_facets):
        named_facets[CRACK_BOUNDARY] = crack_facets
    elif cracks is not None:
        named_facets.pop(CRACK_BOUNDARY, None)
    merged, facet_map = merge_contacts(unmerged, crack_facets, allow_slit_merge=cracks is not None)

    if contents.coupling_keyword and cracks is None and (count := find_regions(merged)[0]) > 1:
        warnings.warn(
            f"{contents.coupling_keyword} is ignored, and the mesh has {count} regions that do "
            "not touch, so nothing flows between them. Close the gaps, or give rd.fem.mesh "
            "cracks=True if they are intended.",
            stacklevel=3,
        )

    # A copy by `with_boundaries` would sort the facets again.
    merged._boundaries = {
        name: _select_facets(merged, selectors[name], name)
        if facets is None
        else np.unique(facet_map[facets]).astype(facets.dtype)
        for name, facets in named_facets.items()
    }
    merged._subdomains = {
        name: _select_by_centre(selector, merged.p[:, merged.t], f"zone {name!r}")
        if callable(selector)
        else np.unique(as_indices(selector, f"zones[{name!r}]", merged.nelements))
        for name, selector in {**contents.zones, **(zones or {})}.items()
    }
    merged._file_notes = unusable_names, contents.label_names  # unpickles without retrodict
    return merged


def warn_of_contact(source: Any) -> None:
    """Warn if cells of the scikit-fem mesh `source` touch without sharing their vertices.

    A second-order mesh is tested by its corners. Periodic meshes and prisms are not tested.
    """
    if not source.elem.nodal_dofs:  # periodic: its points belong to cells, not to vertices
        return
    for mesh_type, _ in MESH_TYPES.values():
        if isinstance(source, mesh_type) and len(source.p) == source.refdom.dim():
            corners = construct_mesh(mesh_type, source.p[:, : source.nvertices], source.t)
            crack_facets = (source.boundaries or {}).get(CRACK_BOUNDARY, np.empty(0, np.intp))
            with np.errstate(all="ignore"):  # the cells have not been validated
                point = find_contact(corners, crack_facets)
            if point is not None:
                warnings.warn(
                    f"Cells touch or overlap at {format_centroid(point[:, None])} without sharing "
                    "their nodes, so nothing flows between them unless a term couples them. Build "
                    "the basis on rd.fem.mesh(mesh) to merge them, or on rd.fem.mesh(mesh, "
                    "cracks=True) if that is intended.",
                    stacklevel=4,
                )


def _convert_skfem_mesh(source: Any) -> MeshContents:
    """Return the points, cells and names of the scikit-fem mesh `source`."""
    if type(source) not in [mesh_type for mesh_type, _ in MESH_TYPES.values()]:
        raise InputError(
            f"A {type(source).__name__} needs rd.fem.model. Or give a mesh of straight lines, "
            "triangles, quadrilaterals, tetrahedra or hexahedra."
        )
    order = np.argsort(MESH_TYPES[source.dim(), len(source.t)][1])
    named_facets = {k: source.facets[:, v].T for k, v in (source.boundaries or {}).items()}
    zones = {k: v for k, v in (source.subdomains or {}).items() if not k.startswith("gmsh:")}
    contents = MeshContents(source.p.T, source.t[order].T, source.dim(), zones, named_facets)
    return contents._replace(**_get_file_notes(source)._asdict())


def _get_file_notes(mesh: Any) -> FileNotes:
    """Return the notes that `mesh` has from its file, which are empty if it has none."""
    return FileNotes(*getattr(mesh, "_file_notes", ({}, ())))


def _find_file_boundaries(
    mesh: Any,
    vertex_map: Ints,
    contents: MeshContents,
    overridden_names: Collection[str],
    unusable_names: dict[str, str],
) -> dict[str, Ints | None]:
    """Return the facets of each name in `contents`, and add to `unusable_names` those with none."""
    exterior = mesh.boundary_facets()
    named_facets: dict[str, Any] = {}
    for name, bits in contents.facet_bits.items():
        with np.errstate(invalid="ignore"):
            is_set = bits.astype(int) >> np.c_[: len(mesh.t2f)] & 1 > 0
        named_facets[name] = np.unique(mesh.t2f[is_set])
    for name, nodes in contents.node_sets.items():
        vertices = vertex_map[as_indices(nodes, f"The node set {name!r}", len(vertex_map))]
        is_member = np.zeros(mesh.p.shape[1], bool)
        is_member[vertices[vertices >= 0]] = True
        facets = _find_spanned_facets(mesh, exterior, is_member, is_zone=name in contents.zones)
        if len(facets):
            named_facets[name] = facets
        else:
            unusable_names[name] = "its nodes do not span a facet"
    surfaces = {
        name: None if name in overridden_names else _match_facets(mesh, vertex_map, rows, name)
        for name, rows in contents.boundaries.items()
    }
    for name, cells in contents.free_surfaces.items():
        facets = exterior[np.isin(mesh.f2t[0, exterior], cells)]
        other_facets = surfaces.get(name)
        surfaces[name] = facets if other_facets is None else np.union1d(facets, other_facets)
    for name in contents.node_sets:
        if name not in named_facets or (surface := surfaces.get(name)) is None:
            continue
        if np.setxor1d(mesh.facets[:, named_facets[name]], mesh.facets[:, surface]).size:
            # The surface replaces the node set under the shared name.
            named_facets[f"{name}:nodes"] = named_facets[name]
    return named_facets | surfaces


def _find_spanned_facets(mesh: Any, exterior: Ints, is_member: Flags, is_zone: bool) -> Ints:
    """Return the facets that a node set stands for. `is_member` marks its vertices.

    These are its exterior facets, and the interior ones at vertices that neither those nor a whole
    cell of the set contain. A set that has only whole interior cells is their facets, unless it
    names a zone too.
    """
    facets = exterior[is_member[mesh.facets[:, exterior]].all(axis=0)]
    is_uncovered = is_member.copy()
    is_uncovered[mesh.facets[:, facets]] = False
    if not is_uncovered.any():
        return facets
    spanned = np.flatnonzero(is_member[mesh.facets].all(axis=0))
    if not len(facets) and not is_zone:
        return spanned
    is_uncovered[mesh.t[:, is_member[mesh.t].all(axis=0)]] = False
    interior = spanned[is_uncovered[mesh.facets[:, spanned]].any(axis=0)]
    return np.union1d(facets, interior).astype(facets.dtype)


def _select_facets(mesh: Any, selector: Callable[[Floats], Any], name: str) -> Ints:
    """Return the exterior facets at whose centres `selector` is true."""
    exterior = mesh.boundary_facets()
    return exterior[
        _select_by_centre(selector, mesh.p[:, mesh.facets[:, exterior]], f"boundary {name!r}")
    ]


def _find_cracks(
    mesh: Any,
    cracks: bool | Names | None,
    named_facets: Mapping[str, Any],
    selectors: Mapping[str, Any],
) -> Ints:
    """Return the boundary facets that the argument `cracks` keeps open."""
    if isinstance(cracks, bool | np.bool_):
        return mesh.boundary_facets() if cracks else np.empty(0, np.intp)
    if cracks is None:
        cracks = (CRACK_BOUNDARY,) if CRACK_BOUNDARY in named_facets else ()
    if not isinstance(cracks, str | tuple | list):
        raise InputError(f"cracks must be True, False or names of boundaries, not {cracks!r:.80}.")
    parts = []
    for name in [cracks] if isinstance(cracks, str) else cracks:
        require_choice("boundary in cracks", name, named_facets)
        facets = (
            _select_facets(mesh, selectors[name], name)
            if named_facets[name] is None
            else named_facets[name]
        )
        if (mesh.f2t[1, facets] >= 0).any():
            raise InputError(
                f"The crack {name!r} has facets whose cells share their nodes. Give each side its "
                "own nodes, as Gmsh's Crack plugin does."
            )
        parts.append(facets)
    return np.unique(concatenate_indices(parts))


def get_named_facets(mesh: Any, names: Names) -> Ints:
    """Return the sorted indices of the facets in the boundaries `names`."""
    return _get_named_indices(
        "boundary", names, mesh.boundaries, "boundaries", _get_file_notes(mesh)
    )


def get_named_cells(mesh: Any, names: Names) -> Ints:
    """Return the sorted indices of the cells in the zones `names`."""
    return _get_named_indices("zone", names, mesh.subdomains, "zones", _get_file_notes(mesh))


def _get_named_indices(
    description: str,
    names: Names,
    indices_by_name: Mapping[str, Ints],
    argument: str,
    notes: FileNotes,
) -> Ints:
    """Return the union of the entries `names` of `indices_by_name`, which must be non-empty."""
    names = tuple(names) if isinstance(names, tuple | list) and names else (names,)  # type: ignore[assignment]
    for name in names:
        try:
            require_choice(description, name, indices_by_name)
        except InputError as error:
            message = f"{error} rd.fem.mesh(..., {argument}=) adds names."
            if cause := notes.unusable_names.get(str(name)):
                message += f" The file's group {name!r} is not a {description}: {cause}."
            if notes.label_names:
                message += (
                    f" labels= takes them from the cell data {format_names(notes.label_names)}."
                )
            raise InputError(message) from None
        if not len(indices_by_name[name]):
            raise InputError(f"The {description} {name!r} is empty.")
    return np.unique(np.concatenate([indices_by_name[name] for name in names]))


def _convert_arrays(points: Any, cells: Any) -> MeshContents:
    """Return `points` and `cells` as a mesh without names. Without `cells`, it is a line."""
    if cells is None and np.ndim(points) == 1:
        if len(line := validate_finite(points, "points")) < 2 or (np.diff(line) <= 0).any():
            raise InputError("The points of a line must be two or more, and increase.")
        cells = np.c_[: len(line) - 1, 1 : len(line)]
    if cells is None:
        raise InputError(
            f"A mesh is a path, a scikit-fem mesh, or points with cells, not {points!r:.80}."
        )
    points, cells = validate_finite(points, "points"), validate_finite(cells, "cells")
    points = points.reshape(len(np.atleast_1d(points)), -1)
    if cells.ndim != 2 or (cells % 1).any() or points.shape[1] > 3:
        raise InputError(
            f"points has shape {points.shape} and cells {cells.shape}. Give a row of coordinates "
            "for each point, and a row of whole numbers, its corners, for each cell."
        )
    dimension = min(cells.shape[1] - 1, max(1, int((~_mark_constant_axes(points)).sum())))
    return MeshContents(points, cells.astype(int), dimension, {}, {})


def _mark_constant_axes(points: Floats) -> Flags:
    """Return whether each coordinate is the same for all `points`, up to round-off."""
    extent = np.ptp(points, axis=0)
    return extent <= 1e-10 * extent.max()


def _build_mesh(contents: MeshContents) -> tuple[Any, Ints]:
    """Return the mesh without unused points or constant axes, and each point's vertex or -1."""
    points = validate_finite(contents.points, "The mesh's points")
    cells, dimension = contents.cells, contents.dimension
    if (magnitude := np.abs(points).max()) > MAX_COORDINATE:
        raise InputError(f"The mesh has the coordinate {magnitude:g}, above {MAX_COORDINATE:g}.")
    if (dimension, cells.shape[1]) not in MESH_TYPES:
        raise InputError(f"No cell in {dimension}-D has {cells.shape[1]} corners.")
    if cells.min() < 0 or cells.max() >= len(points):
        raise InputError(
            f"The cells name points from {cells.min()} to {cells.max()}, but the points are "
            f"numbered from 0 to {len(points) - 1}."
        )
    used_points, vertex_map = np.flatnonzero(np.bincount(cells.ravel())), np.full(len(points), -1)
    points, vertex_map[used_points] = points[used_points], np.arange(len(used_points))
    is_constant = _mark_constant_axes(points)
    axes = np.sort(np.argsort(is_constant, kind="stable")[:dimension])
    if (~is_constant).sum() > dimension or len(axes) < dimension:
        raise InputError(
            f"The mesh's cells are {dimension}-D, but its points span {(~is_constant).sum()} "
            "axes. Gmsh saves only the cells of physical groups, so add a Physical Surface or "
            "Volume. Turn a flat mesh into the plane of two axes."
        )
    mesh_type, order = MESH_TYPES[dimension, cells.shape[1]]
    return construct_mesh(mesh_type, points[:, axes].T, vertex_map[cells][:, order].T), vertex_map


def _select_by_centre(selector: Callable[[Floats], Any], corners: Floats, description: str) -> Ints:
    """Return the indices of the cells or facets in `corners` whose centres satisfy `selector`."""
    try:
        is_selected = np.broadcast_to(selector(corners.mean(axis=1)), corners.shape[-1])
        indices = np.flatnonzero(is_selected.astype(bool, casting="safe"))
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"The function of the {description} must take an array x of shape "
            f"{corners.shape[::2]}, and say true or false for each column, as lambda x: x[0] < 1 "
            f"does ({error})."
        ) from error
    if not indices.size:
        raise InputError(
            f"The function of the {description} is true at no centre. Compare with np.isclose, "
            "not ==."
        )
    return indices


def _match_facets(mesh: Any, vertex_map: Ints, rows: Any, name: str) -> Ints:
    """Return the facets whose corners are `rows`, which index the points before `vertex_map`."""
    corner_count = len(mesh.facets)
    rows = np.asarray(rows)
    if rows.ndim != 2 or rows.shape[1] != corner_count:
        raise InputError(
            f"The boundary {name!r} must be a function, or a row of {corner_count} vertices for "
            "each of its facets."
        )
    rows = vertex_map[as_indices(rows, f"boundaries[{name!r}]", len(vertex_map))].reshape(
        -1, corner_count
    )
    rows = rows[(rows >= 0).all(axis=1)]  # without those on parts that have no cells
    facets = find_facets(mesh, rows)
    if (is_unmatched := facets < 0).any():
        raise InputError(
            f"The boundary {name!r} has a facet at "
            f"{format_centroid(mesh.p[:, rows[is_unmatched][0]])} that is no side of a cell. "
            "In Gmsh, embed it in the surface or volume."
        )
    return np.unique(facets)
