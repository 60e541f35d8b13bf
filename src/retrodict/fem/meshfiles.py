"""A mesh file's cells of the highest dimension, and the named groups of them and their facets."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from retrodict.errors import InputError, format_names, require_choice
from retrodict.fem.formats import gmsh, parsed
from retrodict.fem.formats.abaqus import read_abaqus
from retrodict.fem.formats.med import read_med
from retrodict.fem.formats.meshio_formats import read_with_meshio
from retrodict.fem.formats.parsed import Group, ParsedMesh, Shape
from retrodict.fem.formats.text import read_file
from retrodict.fem.formats.triangulation import has_mixed_polygons, split_quadrilaterals
from retrodict.fem.topology import label_equal_rows
from retrodict.numerics.arrays import Floats, Ints

FACET_SHAPES = {  # by the shape of the cell
    parsed.LINE: parsed.VERTEX,
    parsed.TRIANGLE: parsed.LINE,
    parsed.QUAD: parsed.LINE,
    parsed.TETRA: parsed.TRIANGLE,
    parsed.HEXAHEDRON: parsed.QUAD,
}
SIGNATURE_BYTES = 4096  # searched for Gmsh's header in a file with another suffix


class MeshContents(NamedTuple):
    """Cells and facets are rows of their corners' indices into `points`."""

    points: Floats
    cells: Ints
    dimension: int
    zones: dict[str, Ints]  # indices into `cells`
    boundaries: dict[str, Ints]
    node_sets: Mapping[str, Ints] = {}
    facet_bits: Mapping[str, Ints] = {}  # scikit-fem's saved boundaries: a bit per cell and facet
    free_surfaces: Mapping[str, Ints] = {}  # cells whose exterior facets are a boundary
    unusable_names: Mapping[str, str] = {}  # why each is neither a zone nor a boundary
    label_names: tuple[str, ...] = ()  # cell data that `labels` could select
    coupling_keyword: str | None = None  # as in `ParsedMesh`


def read_mesh_file(path: Path, labels: str | None) -> MeshContents:
    """Return the contents of `path`. `labels` names cell data that numbers its groups."""
    try:
        # The checks of finite values report what overflows in a damaged file.
        with np.errstate(all="ignore"):
            return _select_cells(_parse_file(path, labels), path)
    except InputError as error:
        raise InputError(f"Cannot read the mesh {path}: {str(error).rstrip('.')}.") from None


def _parse_file(path: Path, labels: str | None) -> ParsedMesh:
    """Return the elements of `path`, from the reader that its suffix or signature selects."""
    if not path.is_file():
        raise InputError("it is not a file" if path.exists() else "the file is not found")
    if not (data := read_file(path)):
        raise InputError("the file is empty")
    suffix = path.suffix.lower()
    if suffix == ".inp":
        if labels is not None:
            require_choice("cell data", labels, [])
        return read_abaqus(path, data)
    if gmsh.SIGNATURE.search(data, 0, len(data) if suffix == ".msh" else SIGNATURE_BYTES):
        return gmsh.read_gmsh(data, labels)
    if suffix == ".msh" and not data.lstrip().startswith(b"("):
        raise InputError("it has no $MeshFormat, as Gmsh writes, and is not an ANSYS mesh")
    if suffix == ".med":
        return read_med(path, labels)
    return read_with_meshio(path, data, labels)


def _select_cells(mesh: ParsedMesh, path: Path) -> MeshContents:
    """Return the distinct cells of `mesh`, with its groups divided into zones and boundaries."""
    _validate_corners(mesh)
    if has_mixed_polygons(mesh):
        mesh = split_quadrilaterals(mesh)
        warnings.warn(
            f"{path} mixes triangles and quadrilaterals, so each quadrilateral is split into two "
            "triangles.",
            stacklevel=2,
        )
    shape = _find_cell_shape(mesh)
    cell_rows, cell_indices = _gather_elements(mesh, shape)
    facet_rows, facet_indices = _gather_elements(mesh, FACET_SHAPES[shape])
    dimensions = parsed.list_element_dimensions(mesh.blocks)
    _report_detached_elements(mesh, cell_rows, shape, path)

    # MSH 2 lists a cell once for each group that it is in.
    first_rows, row_labels = label_equal_rows(np.sort(cell_rows))
    is_cell = cell_indices >= 0
    cell_elements = np.flatnonzero(is_cell)[np.sort(first_rows)]
    cell_indices[is_cell] = np.argsort(np.argsort(first_rows))[row_labels]

    zones, boundaries, free_surfaces = defaultdict(list), defaultdict(list), defaultdict(list)
    unusable_names = dict(mesh.unusable_names)
    groups = mesh.groups + [
        Group(key.removeprefix("skfem:s:"), np.flatnonzero(values))
        for key, values in mesh.element_data.items()
        if key.startswith("skfem:s:")
    ]
    for name, elements in mesh.free_surfaces:
        free_surfaces[name].append(cell_indices[elements[is_cell[elements]]])
        groups.append(Group(name, elements[~is_cell[elements]]))
    for name, elements in groups:
        facets = facet_indices[elements[dimensions[elements] == shape.dimension - 1]]
        if (facets < 0).any():
            raise InputError(f"the group {name!r} has elements that are no sides of a {shape.name}")
        if len(cells := cell_indices[elements[is_cell[elements]]]):
            zones[name].append(cells)
        if len(facets):
            boundaries[name].append(facet_rows[facets])
        if not len(cells) and not len(facets):
            unusable_names[name] = "its elements are neither cells nor facets of the mesh"
    for name, parts in mesh.surfaces.items():
        if facet_parts := [rows for rows in parts if rows.shape[1] == facet_rows.shape[1]]:
            boundaries[name] += facet_parts
        else:
            unusable_names[name] = "its faces are not facets of the mesh"
    return MeshContents(
        mesh.points,
        cell_rows[np.sort(first_rows)],
        shape.dimension,
        {name: np.concatenate(parts) for name, parts in zones.items()},
        {name: np.vstack(parts) for name, parts in boundaries.items()},
        mesh.node_sets,
        {
            key.removeprefix("skfem:b:"): values[cell_elements]
            for key, values in mesh.element_data.items()
            if key.startswith("skfem:b:")
        },
        {name: np.concatenate(parts) for name, parts in free_surfaces.items()},
        unusable_names,
        () if groups else tuple(mesh.element_data),
        mesh.coupling_keyword,
    )


def _validate_corners(mesh: ParsedMesh) -> None:
    """Raise `InputError` if an element's corner is not an index into `mesh.points`."""
    for shape, corners in mesh.blocks:
        if shape == parsed.QUAD and corners.shape[1] != shape.corner_count:
            raise InputError(f"a quad has {corners.shape[1]} corners")
        if corners.size and not 0 <= corners.min() <= corners.max() < len(mesh.points):
            raise InputError(f"a {shape.name} refers to a point that the file does not have")


def _find_cell_shape(mesh: ParsedMesh) -> Shape:
    """Return the only shape among the elements of the highest dimension."""
    shapes = {block.shape for block in mesh.blocks if len(block.corners) and block.shape.dimension}
    if not shapes:
        raise InputError("it has no cells. Mesh the geometry before you save it")
    dimension = max(shape.dimension for shape in shapes)
    cell_shapes = sorted(shape for shape in shapes if shape.dimension == dimension)
    if len(cell_shapes) > 1 or cell_shapes[0] not in FACET_SHAPES:
        raise InputError(
            "it has cells of the kinds "
            f"{format_names(shape.name for shape in cell_shapes)}. Mesh it "
            f"with just one of {format_names(shape.name for shape in FACET_SHAPES)}"
        )
    return cell_shapes[0]


def _gather_elements(mesh: ParsedMesh, shape: Shape) -> tuple[Ints, Ints]:
    """Return the corners of all elements of `shape`, and each element's row in them or -1."""
    is_match = [
        block.shape == shape and block.corners.shape[1] == shape.corner_count
        for block in mesh.blocks
    ]
    rows = [block.corners for block, match in zip(mesh.blocks, is_match, strict=True) if match]
    mask = np.repeat(is_match, [len(block.corners) for block in mesh.blocks])
    corners = np.vstack([np.empty((0, shape.corner_count), np.intp), *rows])
    return corners, np.where(mask, np.cumsum(mask) - 1, -1)


def _report_detached_elements(mesh: ParsedMesh, cells: Ints, shape: Shape, path: Path) -> None:
    """Refuse or warn of lines and surfaces that have a corner outside all cells."""
    is_used = np.zeros(len(mesh.points), bool)
    is_used[cells] = True
    is_detached = np.concatenate(
        [
            ~is_used[block.corners].all(axis=1)
            if 0 < block.shape.dimension < shape.dimension
            else np.zeros(len(block.corners), bool)
            for block in mesh.blocks
        ]
    )
    if not is_detached.any():
        return
    names = dict.fromkeys(name for name, elements in mesh.groups if is_detached[elements].any())
    description = (
        f"{is_detached.sum()} elements of lower dimension (groups: "
        f"{format_names(names):.200}) do not lie on the {shape.dimension}-D cells"
    )
    if mesh.is_structural is not None and (is_detached & mesh.is_structural).any():
        raise InputError(
            f"{description}. A mesh has cells of one dimension, so remove these shells, beams or "
            "trusses, or mesh them as solids"
        )
    warnings.warn(f"In {path}, {description}, and are omitted.", stacklevel=2)
