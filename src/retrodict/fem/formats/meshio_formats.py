"""The other formats that meshio reads, with checks for what it drops."""

import io
import re
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.errors import InputError, require_choice
from retrodict.fem.formats import parsed
from retrodict.fem.formats.parsed import (
    ElementBlock,
    Group,
    ParsedMesh,
    Shape,
    group_by_element_data,
)
from retrodict.fem.formats.text import convert_to_integers, read_file
from retrodict.tabular.text import decode_text

SHAPES = {
    shape.name: shape
    for shape in (parsed.LINE, parsed.TRIANGLE, parsed.QUAD, parsed.TETRA, parsed.HEXAHEDRON)
}
SHAPES |= {
    "vertex": parsed.VERTEX,
    "curve": parsed.LINE,
    "quadrilateral": parsed.QUAD,
    "tetrahedron": parsed.TETRA,
}
ADVICE = "Export it again, as Gmsh's .msh or in another format that meshio reads"
# What meshio prints when it skips cells or lines and continues.
DATA_LOSS = re.compile(r"cannot handle|could not parse|not closed|according to NMARK")
MEDIT_HIGH_ORDER = re.compile(
    rb"\n ?((?:Edges|Triangles|Quadrilaterals|Tetrahedra|Hexahedra)[PQ]\d)"
)
MEDIT_FIRST_ROW = re.compile(
    rb"\n ?(Edges|Triangles|Quadrilaterals|Tetrahedra|Hexahedra)\s++[1-9]\d*+\s++([\d \t-]++)"
)
MEDIT_SECOND_ORDER_NODES = {  # Gmsh 4 lists some of these under the first-order keyword
    b"Edges": (3,),
    b"Triangles": (6,),
    b"Quadrilaterals": (8, 9),
    b"Tetrahedra": (10,),
    b"Hexahedra": (20, 27),
}
# The readers that loop forever at the end of a truncated file, and whether each reads text.
LOOPING_READERS = {
    **dict.fromkeys([".bdf", ".nas", ".fem"], ("nastran", True)),
    **dict.fromkeys([".dat", ".tec"], ("tecplot", True)),
    ".off": ("off", True),
    ".ply": ("ply", False),
    ".mdpa": ("mdpa", False),
    ".msh": ("ansys", False),
}
MAX_READS_AT_END = 100
DEFAULT_LABELS = "gmsh:physical"
SU2_LABELS = "su2:tag"
SU2_COUNT = re.compile(rb"(?m)^[ \t]*+(?:NELEM|MARKER_ELEMS)=\s*+(\d{1,15})")


def read_with_meshio(path: Path, data: bytes, labels: str | None) -> ParsedMesh:
    """Return the mesh in `data`, the contents of `path`, grouped by the cell data `labels`."""
    suffix = path.suffix.lower()
    if suffix == ".vtu" and (piece_count := data.count(b"<Piece ")) > 1:
        raise InputError(f"it has {piece_count} pieces, of which meshio reads one. Merge them")
    if suffix == ".mesh":
        _require_first_order_medit(data)
    if suffix in (".node", ".ele"):
        for partner in (path.with_suffix(".node"), path.with_suffix(".ele")):
            if not re.search(rb"(?m)^[ \t]*+\d", read_file(partner)):
                raise InputError(f"{partner.name} has no header line")
    if (completed_data := _complete_file(suffix, data)) is None:
        source = _call_meshio(path)
    else:
        with tempfile.TemporaryDirectory() as directory:
            (copy := Path(directory, path.name)).write_bytes(completed_data)
            source = _call_meshio(copy)
    mesh = ParsedMesh(source.points, [_convert_block(block) for block in source.cells])
    mesh.node_sets = {
        name: convert_to_integers(np.asarray(nodes), f"a node of the set {name!r}")
        for name, nodes in source.point_sets.items()
    }
    sizes = [len(block.corners) for block in mesh.blocks]
    if suffix == ".su2" and sum(map(int, SU2_COUNT.findall(data))) != sum(sizes):
        raise InputError("it does not have the elements that NELEM and MARKER_ELEMS declare")
    for name, parts in source.cell_data.items():
        if [np.size(part) for part in parts] == sizes and sizes:
            mesh.element_data[name] = np.concatenate([np.ravel(part) for part in parts])
    mesh.groups = _convert_cell_sets(source.cell_sets, sizes)

    names = {
        (int(key[1]), key[0].item()): name
        for name, value in source.field_data.items()
        if (key := np.ravel(value)).shape == (2,) and key.dtype.kind in "iu"
    }
    if labels is not None:
        require_choice("cell data", labels, source.cell_data)
        if labels not in mesh.element_data:
            raise InputError(f"the cell data {labels!r} does not have one value for each cell")
    elif suffix == ".su2":
        names = _read_su2_names(data)
    values = mesh.element_data.get(labels or (SU2_LABELS if suffix == ".su2" else DEFAULT_LABELS))
    if values is not None:
        groups = group_by_element_data(mesh.blocks, values, names)
        mesh.groups += [group for group in groups if labels or values[group.elements[0]]]
    return mesh


def _require_first_order_medit(data: bytes) -> None:
    """Raise `InputError` if the Medit file `data` has elements of higher order."""
    keywords = MEDIT_HIGH_ORDER.findall(data) + [
        keyword
        for keyword, row in MEDIT_FIRST_ROW.findall(data)
        if len(row.split()) - 1 in MEDIT_SECOND_ORDER_NODES[keyword]
    ]
    if keywords:
        raise InputError(
            f"its {keywords[0].decode()} are of higher order, which meshio does not read. "
            "Export it with Mesh.ElementOrder = 1, or as Gmsh's .msh"
        )


def _complete_file(suffix: str, data: bytes) -> bytes | None:
    """Return `data` with an optional delimiter that meshio requires, if that is missing."""
    if suffix == ".vtk" and not data.endswith(b"\n"):
        return data + b"\n"
    if suffix in (".bdf", ".nas", ".fem") and b"BEGIN BULK" not in data:
        return b"BEGIN BULK\n" + data
    return None


def _call_meshio(path: Path) -> Any:
    """Return meshio's mesh for `path`, or raise `InputError` if it fails or skips data."""
    import meshio

    output = io.StringIO()
    try:
        with redirect_stdout(output), redirect_stderr(output):
            source = _read_guarded(meshio, path)
    except (Exception, SystemExit) as error:  # meshio prints its reason, and exits
        reason = output.getvalue() if isinstance(error, SystemExit) else str(error) or repr(error)
        if isinstance(error, KeyError):
            reason = f"meshio does not know its cell type or entry {reason}"
        raise InputError(f"{' '.join(reason.split()).rstrip('.'):.300}. {ADVICE}") from None
    if DATA_LOSS.search(message := " ".join(output.getvalue().split())):
        raise InputError(f"meshio skips a part of it ({message:.300}). {ADVICE}")
    return source


def _read_guarded(meshio: Any, path: Path) -> Any:
    """Return meshio's mesh for `path`, with a guard against looping at the end of the file."""
    if path.suffix.lower() not in LOOPING_READERS:
        return meshio.read(path)
    file_format, is_text = LOOPING_READERS[path.suffix.lower()]
    with io.BufferedReader(_EndGuardedFile(path)) as file:
        return meshio.read(io.TextIOWrapper(file, "latin-1") if is_text else file, file_format)


class _EndGuardedFile(io.FileIO):
    """A file that raises `EOFError` if it is read again and again at its end."""

    reads_at_end = 0

    def readinto(self, buffer: Any) -> int:
        """Return the bytes read into `buffer`. Raises `EOFError` after many reads at the end."""
        byte_count = super().readinto(buffer) or 0
        self.reads_at_end = 0 if byte_count else self.reads_at_end + 1
        if self.reads_at_end > MAX_READS_AT_END:
            raise EOFError("the file is truncated")
        return byte_count


def _convert_block(block: Any) -> ElementBlock:
    """Return the shape and the corners of meshio's cell `block`."""
    name = re.sub(r"^VTK_LAGRANGE_|\d+$", "", block.type).lower()
    if name not in SHAPES or not len(block):  # its corners are never used
        return ElementBlock(Shape(name, block.dim, 0), np.empty((len(block), 0), np.intp))
    corners = np.asarray(block.data)[:, : SHAPES[name].corner_count]
    return ElementBlock(SHAPES[name], convert_to_integers(corners, "a corner of a cell"))


def _convert_cell_sets(cell_sets: dict[str, Any], sizes: list[int]) -> list[Group]:
    """Return a group for each set and block. `sizes` are the element counts of the blocks."""
    groups, offsets = [], np.cumsum([0, *sizes])
    for name, parts in cell_sets.items():
        for index, part in enumerate([] if name.startswith("gmsh:") else parts):
            if part is None or not len(part):
                continue
            members = convert_to_integers(np.ravel(part), f"a cell of the set {name!r}")
            if index >= len(sizes) or members.min() < 0 or members.max() >= sizes[index]:
                raise InputError(f"meshio misreads the cell set {name!r}. {ADVICE}")
            groups.append(Group(name, offsets[index] + members))
    return groups


def _read_su2_names(data: bytes) -> dict[tuple[int, float], str]:
    """Return the marker names by dimension and number. meshio numbers them consecutively."""
    names: dict[tuple[int, float], str] = {}
    number = 0
    for marker in re.findall(rb"MARKER_TAG=(.*)", data):
        name = decode_text(marker.strip())
        number = int(name) if re.fullmatch(r"-?[0-9]{1,15}", name) else number + 1
        for dimension in range(4):
            if names.setdefault((dimension, number), name) != name:
                raise InputError(f"meshio joins the marker {name!r} with another. {ADVICE}")
    return names
