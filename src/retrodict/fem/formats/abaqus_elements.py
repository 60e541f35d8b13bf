"""The shape of an Abaqus or CalculiX element, from its name, and the numbering of its faces."""

import re
from typing import NamedTuple

from retrodict.errors import InputError
from retrodict.fem.formats.parsed import (
    HEXAHEDRON,
    LINE,
    PYRAMID,
    QUAD,
    TETRA,
    TRIANGLE,
    VERTEX,
    WEDGE,
    Shape,
)

SHAPES = {  # by dimension and node count
    1: {2: LINE, 3: LINE},
    2: {3: TRIANGLE, 6: TRIANGLE, 4: QUAD, 8: QUAD, 9: QUAD},
    3: {4: TETRA, 10: TETRA, 5: PYRAMID, 13: PYRAMID, 6: WEDGE, 15: WEDGE}
    | dict.fromkeys((8, 20, 27), HEXAHEDRON),
}
# A name is a family, a node count, and letters for the formulation, which do not affect the
# geometry: DC3D8, CPE4RH, CAX8RP. A continuum family may start with letters for its physics.
FAMILIES = {  # by dimension
    1: r"[A-Z]*C1D|T[23]D|RB?2D|RB3D|RAX|DCC?AX(?=2)|DC2D(?=2)",
    2: r"[A-Z]*C2D|(?:COH|GK)(?:2D|AX|PE|PS)|[A-Z]*C(?:PS|PEG?|G?AX)|(?:SF)?M3D|R3D|D?S|STRI",
    3: r"[A-Z]*C3D|(?:COH|GK|Q|F)3D|SC|CSS",
}
BEAM = re.compile(r"(?:B|PIPE)[23]([123])[A-Z]*|(?:FRAME[23]D)|ELBOW3([12])[A-Z]?")
AXISYMMETRIC_SHELL = re.compile(r"(?:D?S|(?:SF)?MG?)AX([12])[A-Z]*")  # the digit is the order
DISCRETE = re.compile(
    r"MASS|ROTARYI|HEATCAP|D|(?:SPRING|DASHPOT|CONN|D?GAP|DCOUP|JOINT|ITS)[A-Z0-9]*"
)
FACES: dict[Shape, list[tuple[int, ...]]] = {  # corners of the faces S1, S2, ...
    LINE: [(0,), (1,)],
    TRIANGLE: [(0, 1), (1, 2), (2, 0)],
    QUAD: [(0, 1), (1, 2), (2, 3), (3, 0)],
    TETRA: [(0, 1, 2), (0, 3, 1), (1, 3, 2), (2, 3, 0)],
    HEXAHEDRON: [
        (0, 1, 2, 3),
        (4, 7, 6, 5),
        (0, 4, 5, 1),
        (1, 5, 6, 2),
        (2, 6, 7, 3),
        (3, 7, 4, 0),
    ],
}


class ElementType(NamedTuple):
    shape: Shape
    node_count: int  # 0 for a spring, mass or connector, which fills no space
    is_beam: bool = False  # may list one more node, which orients its section
    is_rigid: bool = False
    is_shell: bool = False  # or a membrane; CalculiX numbers its two sides before its edges

    @property
    def corner_columns(self) -> list[int]:
        """The positions of the corners among the nodes. A line's middle node is its second."""
        if self.shape == LINE:
            return [0, self.node_count - 1]
        return list(range(min(self.shape.corner_count, self.node_count)))


def parse_element_type(name: str) -> ElementType:
    """Return the geometry of the element type `name`, in any letter case."""
    name = name.upper().replace(" ", "")[:40]
    if DISCRETE.fullmatch(name):
        return ElementType(VERTEX, 0)
    if match := BEAM.fullmatch(name):
        return ElementType(LINE, 3 if "2" in match.groups() else 2, is_beam=True)
    if match := AXISYMMETRIC_SHELL.fullmatch(name):
        return ElementType(LINE, int(match[1]) + 1)
    for dimension, family in FAMILIES.items():
        # A final 5, as in S8R5 and STRI65, counts a shell's degrees of freedom.
        match = re.fullmatch(rf"(?:{family})([1-9][0-9]??)[A-Z]*(?:(?<=[R6])5)?", name)
        if match and (shape := SHAPES[dimension].get(int(match[1]))):
            is_shell = dimension == 2 and name.startswith(("S", "M3D"))
            return ElementType(
                shape, int(match[1]), is_rigid=name.startswith("R"), is_shell=is_shell
            )
    raise InputError(
        f"the element type {name} is not supported. Use a continuum, shell, membrane, truss or "
        "beam element"
    )
