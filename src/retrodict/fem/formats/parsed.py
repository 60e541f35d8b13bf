"""The contents of a mesh file, in a form that does not depend on its format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from retrodict.errors import InputError
from retrodict.numerics.arrays import Floats, Ints


class Shape(NamedTuple):
    name: str
    dimension: int
    corner_count: int


VERTEX = Shape("vertex", 0, 1)
LINE = Shape("line", 1, 2)
TRIANGLE = Shape("triangle", 2, 3)
QUAD = Shape("quad", 2, 4)
TETRA = Shape("tetra", 3, 4)
PYRAMID = Shape("pyramid", 3, 5)
WEDGE = Shape("wedge", 3, 6)
HEXAHEDRON = Shape("hexahedron", 3, 8)


class ElementBlock(NamedTuple):
    shape: Shape
    corners: Ints  # (element_count, corner_count) indices of points, in VTK's corner order


class Group(NamedTuple):
    name: str
    elements: Ints  # indices that run through all blocks in order


@dataclass
class ParsedMesh:
    """Elements of every dimension, and the named collections that refer to them."""

    points: Floats
    blocks: list[ElementBlock]
    groups: list[Group] = field(default_factory=list)
    node_sets: dict[str, Ints] = field(default_factory=dict)
    surfaces: dict[str, list[Ints]] = field(default_factory=dict)  # rows of facet corners
    free_surfaces: list[Group] = field(default_factory=list)  # the exterior facets of each
    element_data: dict[str, np.ndarray] = field(default_factory=dict)  # one value per element
    unusable_names: dict[str, str] = field(default_factory=dict)  # why each is not a group
    # Whether an element of lower dimension is a part of the model, and not construction geometry.
    is_structural: np.ndarray | None = None
    coupling_keyword: str | None = None  # the first constraint in the file that may join regions


class TagIndex:
    """A map from the numbers that a file gives its nodes or elements to their indices."""

    def __init__(self, tags: Ints) -> None:
        self._order = np.argsort(tags, kind="stable")
        self._sorted_tags = tags[self._order]
        self._is_contiguous = bool(len(tags)) and bool((np.diff(self._sorted_tags) == 1).all())

    def find_indices(self, tags: Ints) -> Ints:
        """Return the index of each tag's first occurrence, or -1 if it is undefined."""
        if not len(self._order):
            return np.full(tags.shape, -1)
        if self._is_contiguous:
            positions = tags - self._sorted_tags[0]
        else:
            positions = np.searchsorted(self._sorted_tags, tags)
        positions = positions.clip(0, len(self._order) - 1)
        return np.where(self._sorted_tags[positions] == tags, self._order[positions], -1)

    def find_range(self, first: int, last: int, step: int) -> Ints:
        """Return the indices of the defined tags among first, first + step, ..., last."""
        start, stop = np.searchsorted(self._sorted_tags, [first, last + 1])
        return self._order[start:stop][(self._sorted_tags[start:stop] - first) % step == 0]

    def find_repeats(self) -> tuple[Ints, Ints]:
        """Return the earlier and the later indices of pairs with equal tags."""
        positions = np.flatnonzero(np.diff(self._sorted_tags) == 0)
        return self._order[positions], self._order[positions + 1]


def index_nodes(tags: Ints, points: Floats) -> TagIndex:
    """Return the index of the node `tags`. A repeated tag must repeat its coordinates."""
    index = TagIndex(tags)
    earlier, later = index.find_repeats()
    if len(conflicts := later[(points[earlier] != points[later]).any(axis=1)]):
        raise InputError(f"node {tags[conflicts[0]]} is defined twice, with different coordinates")
    return index


def find_corners(nodes: TagIndex, element_tags: Ints, corner_tags: Ints) -> Ints:
    """Return `corner_tags`, of shape (element_count, corner_count), as indices of points."""
    corners = nodes.find_indices(corner_tags)
    if (corners < 0).any():
        row, column = np.argwhere(corners < 0)[0]
        raise InputError(
            f"element {element_tags[row]} refers to node {corner_tags[row, column]}, which is "
            "not defined"
        )
    return corners


def concatenate_indices(arrays: Sequence[Ints]) -> Ints:
    """Return `arrays` joined, also if there are none."""
    return np.concatenate([np.empty(0, np.intp), *arrays])


def list_element_dimensions(blocks: Sequence[ElementBlock]) -> Ints:
    """Return the dimension of each element of `blocks`."""
    dimensions = np.array([block.shape.dimension for block in blocks], np.int8)
    return np.repeat(dimensions, [len(block.corners) for block in blocks]).astype(np.intp)


def split_by_value(values: np.ndarray) -> Iterator[tuple[float, Ints]]:
    """Yield each distinct value, in increasing order, with the indices at which it occurs."""
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    for indices in np.split(order, np.flatnonzero(ordered[1:] != ordered[:-1]) + 1):
        if len(indices):
            yield values[indices[0]].item(), indices


def group_by_label(
    labels: np.ndarray, dimensions: Ints, block_indices: Ints, names: dict[tuple[int, float], str]
) -> list[Group]:
    """Return a group for each dimension and label, ordered by first block and then by label.

    `names` maps (dimension, label) to a name. Any other label is named by its number.
    """
    keyed_groups = []
    for dimension, elements in split_by_value(dimensions):
        for label, indices in split_by_value(labels[elements]):
            name = names.get((int(dimension), label), f"{label:.15g}")
            first_block = block_indices[elements[indices[0]]]
            keyed_groups.append(((first_block, label), Group(name, elements[indices])))
    return [group for _, group in sorted(keyed_groups, key=lambda pair: pair[0])]


def group_by_element_data(
    blocks: Sequence[ElementBlock], labels: np.ndarray, names: dict[tuple[int, float], str]
) -> list[Group]:
    """Return the groups of `group_by_label` for `labels`, one for each element of `blocks`."""
    block_indices = np.repeat(np.arange(len(blocks)), [len(block.corners) for block in blocks])
    if labels.shape != block_indices.shape:
        raise InputError("the cell data in labels= does not have one value for each cell")
    return group_by_label(labels, list_element_dimensions(blocks), block_indices, names)
