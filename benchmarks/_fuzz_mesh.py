"""Seeds and the entry point for fuzzing the readers of Gmsh and Abaqus files."""

import tempfile
import warnings
from pathlib import Path

import retrodict as rd

GMSH_FILES = Path(__file__).resolve().parent.parent / "tests" / "gmsh_files"
ASSEMBLY = b"""*Heading
** two instances of one part
*Part, name=P
*Node, nset=all
1, 0., 0.
2, 1., 0.
3, 1., 1.
4, 0., 1.
*Element, type=DC2D4, elset=body
1, 1, 2, 3, 4
*Nset, nset=edge, generate
1, 4, 3
*End Part
*Assembly, name=A
*Instance, name=I, part=P
*End Instance
*Instance, name=J, part=P
1., 0., 0.
1., 0., 0., 1., 0., 1., -90.
*End Instance
*Instance, name=K, part=P
1., 0., 0.
*End Instance
*Elset, elset="a b", instance=I
1,
*Elset, elset=both
"a b", J.body, K.1
*Nset, nset=rim, elset=both
*Surface, type=ELEMENT, name=floor
J.body, S2
I.body,
*Surface, type=NODE, name=wall
I.edge, 1.
*End Assembly
"""
SOLID = b"""*SYSTEM
0, 0, 0, 1, 1, 0
0, 1, 0
*INCLUDE, INPUT=nodes.inp
*NODE, SYSTEM=C
9, 5d0, 90, ,
*ELEMENT, TYPE=C3D8R,
ELSET=block
1, 1, 2, 3, 4,
5, 6, 7, 8
*ELEMENT, TYPE=S4R, ELSET=skin
2, 1, 2, 3, 4
*ELEMENT, TYPE=B31
3, 1, 2, 9
*ELEMENT, TYPE=MASS
4, 9
*SURFACE, NAME=top
block, S2
skin, SPOS
*SOLID SECTION, ELSET=block
"""
NODES = b"*NODE\n1,0,0,0\n2,1,0,0\n3,1,1,0\n4,0,1,0\n5,0,0,1\n6,1,0,1\n7,1,1,1\n8,0,1,1\n"
TETRAHEDRA = (
    b"$MeshFormat\n2.2 0 8\n$EndMeshFormat\n$Nodes\n8\n1 0 0 0\n2 1 0 0\n3 0 1 0\n4 0 0 1\n"
    b"5 0 0 0\n6 1 0 0\n7 0 1 0\n8 0 0 -1\n$EndNodes\n$Elements\n2\n1 4 1 1 1 2 3 4\n"
    b"2 4 1 2 5 6 7 8\n$EndElements\n"
    b'$ElementData\n1\n"skfem:b:side"\n1\n0.0\n3\n0\n1\n2\n1 3\n2 0\n$EndElementData\n'
)
SEEDS: dict[str, bytes] = {
    "assembly.inp": ASSEMBLY,
    "solid.inp": SOLID,
    "tetrahedra.msh": TETRAHEDRA,
    **{p.name: p.read_bytes() for p in GMSH_FILES.iterdir() if p.suffix in (".msh", ".inp")},
}


def read_mesh_bytes(data: bytes) -> None:
    """Read `data` as a Gmsh file if it starts with a dollar sign, and else as an Abaqus file."""
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        Path(directory, "nodes.inp").write_bytes(NODES)
        path = Path(directory, "mesh.msh" if data.startswith(b"$") else "mesh.inp")
        path.write_bytes(data)
        try:
            rd.fem.mesh(path)
        except rd.OutOfMemoryError as error:  # an InputError, but a declared size caused it
            raise AssertionError("An allocation failed.") from error
