"""MED files, as Salome and Gmsh write them, with the names of their groups."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.errors import InputError, require_choice
from retrodict.fem.formats import parsed
from retrodict.fem.formats.parsed import (
    ElementBlock,
    Group,
    ParsedMesh,
    group_by_element_data,
    split_by_value,
)
from retrodict.fem.formats.text import convert_to_integers
from retrodict.tabular.text import decode_text

SHAPES = {
    "PO1": parsed.VERTEX,
    **dict.fromkeys(["SE2", "SE3", "SE4"], parsed.LINE),
    **dict.fromkeys(["TR3", "TR6", "TR7"], parsed.TRIANGLE),
    **dict.fromkeys(["QU4", "QU8", "QU9"], parsed.QUAD),
    **dict.fromkeys(["TE4", "T10"], parsed.TETRA),
    **dict.fromkeys(["HE8", "H20", "H27"], parsed.HEXAHEDRON),
    **dict.fromkeys(["PY5", "P13"], parsed.PYRAMID),
    **dict.fromkeys(["PE6", "P15", "P18"], parsed.WEDGE),
}
FAMILY_LABELS = "cell_tags"
GMSH_NUMBERED_GROUP = re.compile(r"^G_[0-3]D_-?(\d+)$")
JOINED_NAME_BOUNDARY = re.compile(r"(?=G_[0-3]D_-?\d)")


def read_med(path: Path, labels: str | None) -> ParsedMesh:
    """Return the only mesh in the file `path`. `labels` names its family numbers or a field."""
    import h5py

    try:
        with h5py.File(path, "r") as file:
            return _read_mesh(file, labels)
    except InputError:
        raise
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"it is not a complete MED file ({error})") from None


def _read_mesh(file: Any, labels: str | None) -> ParsedMesh:
    """Return the mesh in the open HDF5 `file`."""
    mesh_name, root = _get_only_child(file["ENS_MAA"], "meshes")
    step = root if "NOE" in root else _get_only_child(root, "time steps")[1]
    families = step["FAS"] if "FAS" in step else file.get(f"FAS/{mesh_name}", {})
    mesh = ParsedMesh(_read_rows(step["NOE/COO"]), [])
    element_families = [np.empty(0, int)]
    for type_name, block in step["MAI"].items():
        if type_name not in SHAPES:
            raise InputError(f"the MED cell type {type_name} is not supported")
        nodes = convert_to_integers(_read_rows(block["NOD"]), "a node index")
        count, shape = len(nodes), SHAPES[type_name]
        mesh.blocks.append(ElementBlock(shape, nodes[:, : shape.corner_count] - 1))
        element_families.append(block["FAM"][()] if "FAM" in block else np.zeros(count, int))
    family_numbers = np.concatenate(element_families)
    mesh.groups = _list_groups(families.get("ELEME", {}), family_numbers)
    fields = file.get("CHA", {})
    mesh.element_data = {FAMILY_LABELS: family_numbers} | {
        name: _read_field(fields[name], list(step["MAI"]))
        for name in fields
        if name == labels or name.startswith("skfem:")
    }
    if labels is not None:
        require_choice("cell data", labels, [FAMILY_LABELS, *fields])
        mesh.groups += group_by_element_data(mesh.blocks, mesh.element_data[labels], {})
    if "FAM" in step["NOE"]:
        node_sets = defaultdict(list)
        for name, nodes in _list_groups(families.get("NOEUD", {}), step["NOE/FAM"][()]):
            node_sets[name].append(nodes)
        mesh.node_sets = {name: np.concatenate(parts) for name, parts in node_sets.items()}
    return mesh


def _read_rows(dataset: Any) -> np.ndarray:
    """Return one row per node or cell. MED stores columns, unless the interlace mode ILC is 0."""
    order = "C" if dataset.attrs.get("ILC") == 0 else "F"
    return dataset[()].reshape(dataset.attrs["NBR"], -1, order=order)


def _read_field(field: Any, type_names: list[str]) -> np.ndarray:
    """Return a field's value on each cell."""
    step = _get_only_child(field, "time steps of the field")[1]
    profiles = [_get_only_child(step[f"MAI.{name}"], "profiles")[1] for name in type_names]
    return np.concatenate([profile["CO"][()] for profile in profiles])


def _get_only_child(group: Any, description: str) -> tuple[str, Any]:
    """Return the name and the value of the only member of the HDF5 `group`."""
    if len(group) != 1:
        raise InputError(f"it has {len(group)} {description}. Export just one")
    return next(iter(group.items()))


def _list_groups(families: Any, family_numbers: np.ndarray) -> list[Group]:
    """Return a group for each family and name. A family may be in any number of groups."""
    members, groups = dict(split_by_value(family_numbers)), []
    for family in families.values():
        if "GRO" in family and (number := int(family.attrs["NUM"])) in members:
            for name in _read_group_names(family["GRO/NOM"][()]):
                groups.append(Group(GMSH_NUMBERED_GROUP.sub(r"\1", name), members[number]))
    return groups


def _read_group_names(rows: np.ndarray) -> list[str]:
    """Return the name in each row of characters.

    Gmsh 4 writes a name and the one after it into one row, and leaves another row blank.
    """
    names = [decode_text(row.tobytes().partition(b"\0")[0].strip()) for row in rows]
    if all(names):
        return names
    parts = [part for name in names for part in JOINED_NAME_BOUNDARY.split(name) if part]
    if len(parts) != len(names):
        raise InputError(
            f"the names of overlapping groups are joined as {parts}, as Gmsh 4 writes them. "
            "Save it as .msh"
        )
    return parts
