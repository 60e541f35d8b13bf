"""Gmsh's element types, and the elements of a file before their nodes are looked up."""

from typing import NamedTuple

from retrodict.errors import InputError
from retrodict.fem.formats import parsed
from retrodict.fem.formats.parsed import Shape
from retrodict.numerics.arrays import Ints

# fmt: off
NODE_COUNTS = {  # by shape and type number; the corners are the first nodes of every type
    parsed.VERTEX: {15: 1},
    parsed.LINE: {1: 2, 8: 3, 26: 4, 27: 5, 28: 6, 62: 7, 63: 8, 64: 9, 65: 10, 66: 11},
    parsed.TRIANGLE: {
        2: 3, 9: 6, 20: 9, 21: 10, 22: 12, 23: 15, 24: 15, 25: 21, 42: 28, 43: 36, 44: 45, 45: 55,
        46: 66, 52: 18, 53: 21, 54: 24, 55: 27, 56: 30,
    },
    parsed.QUAD: {
        3: 4, 10: 9, 16: 8, 36: 16, 37: 25, 38: 36, 39: 12, 40: 16, 41: 20, 47: 49, 48: 64, 49: 81,
        50: 100, 51: 121, 57: 24, 58: 28, 59: 32, 60: 36, 61: 40,
    },
    parsed.TETRA: {
        4: 4, 11: 10, 29: 20, 30: 35, 31: 56, 32: 22, 33: 28, 71: 84, 72: 120, 73: 165, 74: 220,
        75: 286, 79: 34, 80: 40, 81: 46, 82: 52, 83: 58, 137: 16,
    },
    parsed.HEXAHEDRON: {
        5: 8, 12: 27, 17: 20, 92: 64, 93: 125, 94: 216, 95: 343, 96: 512, 97: 729, 98: 1000,
        99: 32, 100: 44, 101: 56, 102: 68, 103: 80, 104: 92, 105: 104,
    },
    parsed.WEDGE: {6: 6, 13: 18, 18: 15, 90: 40, 91: 75},
    parsed.PYRAMID: {7: 5, 14: 14, 19: 13, 118: 30, 119: 55},
}
# fmt: on
ELEMENT_TYPES = {
    number: (shape, node_count)
    for shape, node_counts in NODE_COUNTS.items()
    for number, node_count in node_counts.items()
}


class TaggedBlock(NamedTuple):
    """Elements of one shape. Every array has one row per element."""

    shape: Shape
    element_tags: Ints
    corner_tags: Ints
    entity_tags: Ints
    physical_tags: Ints  # the first physical group, or 0
    run_indices: Ints  # the position in the file of the element's run of one type or entity


def get_element_type(number: int) -> tuple[Shape, int]:
    """Return the shape and the node count of Gmsh's element type `number`."""
    if number not in ELEMENT_TYPES:
        raise InputError(
            f"Gmsh's element type {number} is not supported. Mesh it with lines, triangles, "
            "quadrilaterals, tetrahedra or hexahedra"
        )
    return ELEMENT_TYPES[number]
