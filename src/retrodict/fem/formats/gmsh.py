"""Gmsh's MSH files, of versions 1, 2, 4.0, 4.1 and 4.2, with their physical groups."""

import re
import warnings

import numpy as np

from retrodict.errors import InputError, format_names, require_choice
from retrodict.fem.formats import gmsh2, gmsh4
from retrodict.fem.formats.gmsh_elements import TaggedBlock
from retrodict.fem.formats.gmsh_sections import (
    Encoding,
    Section,
    open_stream,
    parse_encoding,
    split_sections,
)
from retrodict.fem.formats.parsed import (
    ElementBlock,
    Group,
    ParsedMesh,
    TagIndex,
    concatenate_indices,
    find_corners,
    group_by_label,
    index_nodes,
    list_element_dimensions,
)
from retrodict.numerics.arrays import Ints
from retrodict.tabular.text import decode_text

SIGNATURE = re.compile(rb"(?<!\S)\$(?:MeshFormat|NOD|NOE)\s")
PHYSICAL_NAME = re.compile(rb'(?:([0-3])\s++|-1\s++(?=\d))?(-?\d{1,15})\s++(?:"(.*)"|([^"]+))')
PHYSICAL_LABELS, ENTITY_LABELS = "gmsh:physical", "gmsh:geometrical"

Names = dict[tuple[int, float], str]  # by dimension and physical tag


def read_gmsh(data: bytes, labels: str | None) -> ParsedMesh:
    """Return the mesh in `data`. `labels` names element data that replaces numbered groups."""
    if b"\n" not in data:  # classic Mac line ends; a binary file always has a line feed
        data = data.replace(b"\r", b"\n")
    sections = split_sections(data)
    encoding = parse_encoding(sections)
    names = _read_physical_names(sections["PhysicalNames"])
    read_nodes = gmsh2.read_nodes if encoding.version < 4 else gmsh4.read_nodes
    node_sections = sections["Nodes"] + sections["ParametricNodes"]
    if not node_sections or not sections["Elements"]:
        raise InputError("it has no $Nodes or no $Elements. Mesh the geometry before you save it")
    tags, points = zip(*(read_nodes(section, encoding) for section in node_sections), strict=True)
    mesh = ParsedMesh(np.vstack(points), [])
    nodes = index_nodes(np.concatenate(tags), mesh.points)
    blocks, entities = _read_elements(sections, encoding)
    for block in blocks:
        corners = find_corners(nodes, block.element_tags, block.corner_tags)
        mesh.blocks.append(ElementBlock(block.shape, corners))
    dimensions = list_element_dimensions(mesh.blocks)
    run_indices = concatenate_indices([block.run_indices for block in blocks])
    mesh.element_data = _read_element_data(sections["ElementData"], encoding, blocks, labels)

    if encoding.version < 4:
        physical_tags = mesh.element_data[PHYSICAL_LABELS]
        groups = group_by_label(physical_tags, dimensions, run_indices, names)
        mesh.groups = [group for group in groups if physical_tags[group.elements[0]]]
    else:
        mesh.groups = _group_by_entity(blocks, entities, names, encoding)
    _require_distinct_names(mesh, dimensions, names, blocks, entities)
    _report_empty_groups(mesh, names)
    if labels is not None:
        label_names = {} if labels == ENTITY_LABELS else names
        if labels != PHYSICAL_LABELS:
            physical_names = set(names.values())
            mesh.groups = [group for group in mesh.groups if group.name in physical_names]
        mesh.groups += group_by_label(
            mesh.element_data[labels], dimensions, run_indices, label_names
        )
    return mesh


def _read_physical_names(sections: list[Section]) -> Names:
    """Return the names in $PhysicalNames, by dimension and physical tag."""
    names: Names = {}
    for section in sections:
        count, section = section.split_count()
        lines = [line.strip() for line in section.body.split(b"\n") if line.strip()]
        if len(lines) != count:
            raise InputError(f"$PhysicalNames declares {count} names, but has {len(lines)}")
        for line in lines:
            if not (match := PHYSICAL_NAME.fullmatch(line)):
                raise InputError(
                    f"$PhysicalNames has {decode_text(line[:60])!r} in place of a dimension, a "
                    "tag and a name"
                )
            if name := match[3] or match[4]:
                for dimension in [int(match[1])] if match[1] else range(4):  # early releases
                    names[dimension, int(match[2])] = decode_text(name)
    return names


def _read_elements(
    sections: dict[str, list[Section]], encoding: Encoding
) -> tuple[list[TaggedBlock], list[gmsh4.Entity]]:
    """Return the blocks and, from version 4, the entity of each."""
    if encoding.version < 4:
        return [
            block
            for section in sections["Elements"]
            for block in gmsh2.read_elements(section, encoding)
        ], []
    entities = gmsh4.read_entities(sections, encoding)
    pairs = [
        pair
        for section in sections["Elements"]
        for pair in gmsh4.read_elements(section, encoding, entities)
    ]
    gmsh4.require_all_partitions(pairs, entities.partition_count, bool(sections["Entities"]))
    return [block for block, _ in pairs], [entity for _, entity in pairs]


def _group_by_entity(
    blocks: list[TaggedBlock], entities: list[gmsh4.Entity], names: Names, encoding: Encoding
) -> list[Group]:
    """Return a group per block and physical tag. From MSH 4.1, named groups come first."""
    ranks = {key: rank for rank, key in enumerate(names)} if encoding.version > 4 else {}
    ranked_groups, offset = [], 0
    for block, entity in zip(blocks, entities, strict=True):
        elements = np.arange(offset, offset := offset + len(block.element_tags))
        for tag in dict.fromkeys(entity.physical_tags):
            key = block.shape.dimension, tag
            if tag and len(elements):
                group = Group(names.get(key, str(tag)), elements)
                ranked_groups.append((ranks.get(key, len(ranks)), group))
    return [group for _, group in sorted(ranked_groups, key=lambda pair: pair[0])]


def _require_distinct_names(
    mesh: ParsedMesh,
    dimensions: Ints,
    names: Names,
    blocks: list[TaggedBlock],
    entities: list[gmsh4.Entity],
) -> None:
    """Refuse a name that equals the number of an unnamed group, which would join the two."""
    keys = {
        (block.shape.dimension, tag)
        for block, entity in zip(blocks, entities, strict=False)
        for tag in entity.physical_tags
    }
    for (dimension, _), name in names.items():
        if not re.fullmatch(r"[1-9][0-9]{0,14}", name) or (dimension, int(name)) in names:
            continue
        tags = mesh.element_data[PHYSICAL_LABELS][dimensions == dimension]
        if (dimension, int(name)) in keys or (tags == int(name)).any():
            raise InputError(
                f"the physical name {name!r} is also the number of another group. Rename it"
            )


def _report_empty_groups(mesh: ParsedMesh, names: Names) -> None:
    """Report each of `names` to which no element of `mesh` belongs, with the cause."""
    used_names = {group.name for group in mesh.groups}
    empty_names = [name for name in dict.fromkeys(names.values()) if name not in used_names]
    if not empty_names or not mesh.blocks:
        return
    cause = "no element in the file belongs to it"
    if not mesh.groups:
        cause += " (with Mesh.SaveAll, only MSH 4 stores physical groups)"
    mesh.unusable_names |= dict.fromkeys(empty_names, cause)
    warnings.warn(
        f"Each of the physical groups {format_names(empty_names)} is omitted: {cause}.",
        stacklevel=2,
    )


def _read_element_data(
    sections: list[Section], encoding: Encoding, blocks: list[TaggedBlock], labels: str | None
) -> dict[str, np.ndarray]:
    """Return Gmsh's tags, the data called `labels`, and the names that scikit-fem saves."""
    element_data: dict[str, np.ndarray] = {
        PHYSICAL_LABELS: concatenate_indices([block.physical_tags for block in blocks]),
        ENTITY_LABELS: concatenate_indices([block.entity_tags for block in blocks]),
    }
    available_names = list(element_data)
    element_tags = concatenate_indices([block.element_tags for block in blocks])
    for section in sections:
        header = section.body.split(b"\n", 2)
        name = decode_text(header[1].strip().strip(b'"')) if len(header) > 2 else ""
        available_names.append(name)
        if name == labels or name.startswith("skfem:"):
            element_data[name] = _read_data_section(section, encoding, element_tags, name)
    if labels is not None:
        require_choice("cell data", labels, available_names)
    return element_data


def _read_data_section(
    section: Section, encoding: Encoding, element_tags: Ints, name: str
) -> np.ndarray:
    """Return one value per element, which is 0 for an element that the section omits."""
    for _ in ("string tags", "real tags"):
        count, section = section.split_count()
        lines = section.body.split(b"\n", count)
        section = Section(section.name, lines[-1], section.first_line + count)
    count, section = section.split_count()
    if not 3 <= count <= 4:
        raise InputError(f"$ElementData {name!r} has {count} integer tags in place of 3 or 4")
    integer_tags = []
    for _ in range(count):
        value, section = section.split_count()
        integer_tags.append(value)
    _, component_count, value_count = integer_tags[:3]
    if component_count != 1:
        raise InputError(f"$ElementData {name!r} has {component_count} values per element, not 1")
    stream = open_stream(section, encoding)
    tags, rows = stream.read_records(value_count, 1)
    stream.require_end()
    return np.append(rows[:, 0], 0)[TagIndex(tags).find_indices(element_tags)]
