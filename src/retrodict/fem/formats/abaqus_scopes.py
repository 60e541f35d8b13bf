"""The nodes and elements of one numbering: a part, an instance or the model's top level."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from retrodict.errors import InputError
from retrodict.fem.formats.abaqus_coordinates import read_nodes, read_system
from retrodict.fem.formats.abaqus_elements import ElementType, parse_element_type
from retrodict.fem.formats.abaqus_keywords import Keyword
from retrodict.fem.formats.parsed import (
    ElementBlock,
    TagIndex,
    concatenate_indices,
    find_corners,
    index_nodes,
    split_by_value,
)
from retrodict.numerics.arrays import Floats, Ints

SetKind = Literal["NSET", "ELSET"]
FIRST_FIELD = re.compile(rb"^[ \t]*+(\d{1,15})[ \t]*+,", re.MULTILINE)


@dataclass
class Scope:
    """Nodes and elements in the order of the file. All indices are local to the scope."""

    points: Floats
    blocks: list[ElementBlock]
    element_types: list[ElementType]  # of each block
    tag_indices: dict[SetKind, TagIndex]
    # The indices that each *NODE or *ELEMENT defines, by its position among the keywords.
    defined_indices: dict[int, Ints]
    unused_nodes: Ints  # indices of the nodes to which no element refers

    @property
    def element_count(self) -> int:
        return sum(len(block.corners) for block in self.blocks)


def build_scope(keywords: list[Keyword]) -> Scope:
    """Return the nodes and elements that `keywords` define."""
    system, node_tags = None, {}
    points: list[Floats] = [np.empty((0, 3))]
    for position, keyword in enumerate(keywords):
        with keyword.locate_errors():
            if keyword.name == "SYSTEM":
                system = read_system(keyword)
            elif keyword.name == "NODE":
                node_tags[position], coordinates = read_nodes(keyword, system)
                points.append(coordinates)
    all_points = np.vstack(points)
    nodes = index_nodes(concatenate_indices(list(node_tags.values())), all_points)
    # A node that is defined again has the index of its first definition.
    defined_indices = {position: nodes.find_indices(tags) for position, tags in node_tags.items()}
    is_unused = np.zeros(len(all_points), bool)
    is_unused[concatenate_indices(list(defined_indices.values()))] = True

    blocks, element_types, element_tags, element_count = [], [], [], 0
    for position, keyword in enumerate(keywords):
        if keyword.name == "ELEMENT":
            with keyword.locate_errors():
                element_types.append(parse_element_type(keyword.get_parameter("TYPE")))
                tags, connectivity = _read_elements(keyword, element_types[-1])
                corner_tags = connectivity[:, element_types[-1].corner_columns]
                corners = find_corners(nodes, tags, corner_tags)
            used_nodes = nodes.find_indices(connectivity)
            is_unused[used_nodes[used_nodes >= 0]] = False
            blocks.append(ElementBlock(element_types[-1].shape, corners))
            element_tags.append(tags)
            defined_indices[position] = element_count + np.arange(len(tags))
            element_count += len(tags)
    elements = TagIndex(tags := concatenate_indices(element_tags))
    if len(repeats := elements.find_repeats()[1]):
        raise InputError(f"element {tags[repeats[0]]} is defined twice")
    tag_indices: dict[SetKind, TagIndex] = {"NSET": nodes, "ELSET": elements}
    unused_nodes = np.flatnonzero(is_unused)
    return Scope(all_points, blocks, element_types, tag_indices, defined_indices, unused_nodes)


class ElementTable:
    """Access to elements by an index that runs through several blocks."""

    def __init__(self, blocks: list[ElementBlock], element_types: list[ElementType]) -> None:
        self._blocks, self._element_types = blocks, element_types
        self._offsets = np.cumsum([0, *(len(block.corners) for block in blocks)])

    def select_elements(self, elements: Ints) -> Iterator[tuple[ElementType, Ints, Ints]]:
        """Yield for each block its type, and the indices and corners of the `elements` in it."""
        block_indices = np.searchsorted(self._offsets, elements, side="right") - 1
        for index, rows in split_by_value(block_indices):
            corners = self._blocks[int(index)].corners[elements[rows] - self._offsets[int(index)]]
            yield self._element_types[int(index)], elements[rows], corners


def _read_elements(keyword: Keyword, element_type: ElementType) -> tuple[Ints, Ints]:
    """Return the element and node numbers of an *ELEMENT block. An element may span lines."""
    if not element_type.node_count:  # its nodes may be blank, or be in other instances
        numbers = [int(tag) for chunk in keyword.chunks for tag in FIRST_FIELD.findall(chunk.text)]
        return np.array(numbers, int), np.empty((len(numbers), 0), int)
    lines = keyword.parse_numbers(int)
    width = 1 + element_type.node_count
    if element_type.is_beam and np.isin(lines.lengths, (width, width + 1)).all():
        rows = lines.values[lines.starts[:, None] + np.arange(width)]
    else:
        is_invalid = lines.starts % width + lines.lengths > width  # continues into the next element
        is_invalid[-1:] |= len(lines.values) % width != 0
        if is_invalid.any():
            last = is_invalid.argmax()
            first = np.searchsorted(lines.starts, lines.starts[last] // width * width)
            raise InputError(
                f"element {lines.values[lines.starts[first]]}, on line "
                f"{lines.line_numbers[first]}, does not have the {width - 1} nodes of its type"
            )
        rows = lines.values.reshape(-1, width)
    return rows[:, 0], rows[:, 1:]
