"""Abaqus input files: instances, sets, surfaces, includes and element names."""

import numpy as np
import pytest

import retrodict as rd
from retrodict.fem.formats import abaqus_sets
from retrodict.fem.formats.abaqus_elements import parse_element_type

NODES = "*Node\n1, 0., 0.\n2, 1., 0.\n3, 1., 1.\n4, 0., 1.\n"
SQUARE = NODES + "*Element, type=DC2D4, elset=Body\n1, 1, 2, 3, 4\n"
STRIP = SQUARE + "*Node\n15, 2, 0\n16, 2, 1\n*Element, type=CPE4R\n20, 2, 15, 16, 3\n"
CUBE = (
    NODES + "5, 0, 0, 1\n6, 1, 0, 1\n7, 1, 1, 1\n8, 0, 1, 1\n"
    "*Element, type=DC3D8, elset=all\n1, 1, 2, 3, 4,\n5, 6, 7, 8\n"
)
TETRAHEDRON = "*Node\n1,0,0,0\n2,3,0,0\n3,0,3,0\n4,0,0,3\n*Element,type=C3D4\n1,1,2,3,4\n"


def format_assembly(placements, part=SQUARE, assembly=""):
    instances = "".join(
        f"*Instance, name={name}, part=P\n{data}*End Instance\n"
        for name, data in placements.items()
    )
    return (
        f"*Part, name=P\n{part}*End Part\n*Assembly, name=A\n{instances}{assembly}*End Assembly\n"
    )


def list_centres(mesh, corners, members_by_name):
    centres = mesh.p[:, corners].mean(axis=1).T.round(9)
    return {name: sorted(centres[members].tolist()) for name, members in members_by_name.items()}


def list_zones(mesh):
    return list_centres(mesh, mesh.t, mesh.subdomains)


def list_boundaries(mesh):
    return list_centres(mesh, mesh.facets, mesh.boundaries)


@pytest.fixture
def read_text(tmp_path):
    def read_file(text, encoding="utf-8", **options):
        (tmp_path / "mesh.inp").write_bytes(text.encode(encoding))
        return rd.fem.mesh(tmp_path / "mesh.inp", **options)

    return read_file


def test_instances_are_translated_then_rotated_and_merged(read_text):
    placements = {
        "I-1": "",
        "I-2": "1., 0., 0.\n",
        "I-3": "1, 0\n1,0,0, 1,0,1, -89.9999990194245\n",
    }
    sets = (
        "*Nset, nset=left, instance=I-1\n1, 4\n*Nset, nset=ends\ni-2.2, A.I-2.3, left\n"
        "*Elset, elset=pair, instance=I-1\n1\n*Elset, elset=pair\nI-3.body\n"
        "*Surface, name=floor\nI-3.Body, S2\n*Node\n1, 9, 9, 9\n"
    )
    mesh = read_text(format_assembly(placements, assembly=sets))
    first, second, third = [0.5, 0.5], [1.5, 0.5], [1.5, -0.5]
    assert mesh.nvertices == 8
    assert list_zones(mesh) == {
        "pair": [first, third],
        "Body": [first, third, second],
        "I-1.Body": [first],
        "I-2.Body": [second],
        "I-3.Body": [third],
    }
    assert list_boundaries(mesh) == {
        "left": [[0, 0.5]],
        "ends": [[0, 0.5], [2, 0.5]],
        "floor": [[1.5, -1]],
    }


def test_rotation_about_an_oblique_axis(read_text):
    mesh = read_text(format_assembly({"I": "1, 2, 3\n0, 0, 0, 2, 2, 2, 120\n"}, TETRAHEDRON))
    expected = np.r_[np.zeros((1, 3)), 3 * np.eye(3)] + np.array([1, 2, 3])
    np.testing.assert_allclose(mesh.p.T, np.roll(expected, 1, axis=1))


def test_mesh_inside_an_instance(read_text):
    mesh = read_text(format_assembly({"I": "5, 0, 0\n" + SQUARE}, part=""))
    assert list_zones(mesh) == {"Body": [[5.5, 0.5]]}


def test_sets_across_blocks_ranges_and_other_sets(read_text):
    sets = (
        "*Elset, elset=early\nlate\n*Elset, elset=late\n20\n"
        "*Elset, elset=both, generate\n1, 999999999999\n*Elset, elset=odd, generate\n1, 21, 2\n"
        '*Elset, elset="a, b"\nBODY, 20,\n*Nset, nset=rim, elset=late\n'
    )
    mesh = read_text(STRIP + sets)
    zones = {name: cells.tolist() for name, cells in mesh.subdomains.items()}
    expected = {"early": [1], "late": [1], "both": [0, 1], "odd": [0], "a, b": [0, 1], "Body": [0]}
    assert zones == expected
    assert list_boundaries(mesh) == {"rim": [[1.5, 0], [1.5, 1], [2, 0.5]]}


def test_interior_node_set_and_free_surface(read_text):
    mesh = read_text(STRIP + "*Nset, nset=wall\n2, 3\n*Surface, name=skin\nBody,\n")
    assert list_boundaries(mesh) == {"wall": [[1, 0.5]], "skin": [[0, 0.5], [0.5, 0], [0.5, 1]]}


def test_node_set_keeps_its_interior_facets(read_text):
    nodes = "".join(f"{4 * j + i + 1}, {i}, {j}\n" for j in range(2) for i in range(4))
    cells = "".join(f"{i}, {i}, {i + 1}, {i + 5}, {i + 4}\n" for i in (1, 2, 3))
    sets = (
        "*Nset, nset=wall\n2, 6\n*Elset, elset=wall\n1, 2\n"  # Abaqus/CAE's set of an edge
        "*Nset, nset=both\n1, 5, 3, 7\n"
    )
    mesh = read_text(f"*Node\n{nodes}*Element, type=DC2D4\n{cells}{sets}")
    assert list_boundaries(mesh) == {"wall": [[1, 0.5]], "both": [[0, 0.5], [2, 0.5]]}


def test_repeated_nodes_belong_to_the_set_of_their_block(read_text):
    mesh = read_text("*Node\n1, 0, 0\n" + SQUARE + "*Node, nset=left\n1, 0, 0\n4, 0, 1\n")
    assert list_boundaries(mesh) == {"left": [[0, 0.5]]}


def test_chain_of_forward_references_is_complete(read_text):
    definitions = [("a", "1"), ("a", "b"), ("copy", "a"), ("b", "c"), ("c", "20")]
    sets = "".join(f"*Elset, elset={name}\n{data}\n" for name, data in definitions)
    assert read_text(STRIP + sets).subdomains["copy"].tolist() == [0, 1]


def test_abbreviated_keywords_and_parameters(read_text):
    mesh = read_text(NODES + "*Elem, typ=CPS4, els=a\n1, 1, 2, 3, 4\n*Nset, nset=b, gen\n1, 3\n")
    assert list_zones(mesh) == {"a": [[0.5, 0.5]]}
    assert list_boundaries(mesh) == {"b": [[0.5, 0], [1, 0.5]]}


def test_shell_faces_of_calculix_and_abaqus(read_text):
    surfaces = "".join(
        f"*Surface, name={label}\n1, {label}\n" for label in ["S2", "S3", "S6", "E3"]
    )
    mesh = read_text(SQUARE.replace("DC2D4", "S4") + surfaces)
    assert list_boundaries(mesh) == {"S3": [[0.5, 0]], "S6": [[0, 0.5]], "E3": [[0.5, 1]]}
    assert mesh.subdomains["S2"].tolist() == [0]


@pytest.mark.filterwarnings("error")
def test_tie_across_a_gap_is_reported(read_text):
    tie = "*Tie, name=t\na, b\n"
    read_text(format_assembly({"I": "", "J": "1, 0, 0\n"}, assembly=tie))
    with pytest.warns(UserWarning, match=r"\*TIE at line 16 .* 2 regions that do not touch"):
        read_text(format_assembly({"I": "", "J": "1.01, 0, 0\n"}, assembly=tie))


@pytest.mark.filterwarnings("error")
def test_truncation_without_parts_is_reported(read_text):
    read_text("*Node\n9, 5, 5\n" + SQUARE)
    with pytest.warns(UserWarning, match="may be truncated.* 2 of its 6 nodes"):
        read_text(STRIP.removesuffix("20, 2, 15, 16, 3\n"))
    with pytest.raises(rd.InputError, match="has no data, so the file is truncated"):
        read_text(STRIP + "*Elset, elset=cl")


@pytest.mark.parametrize("surface", ["\n1, S1", ", type=node\n1\n2"])
def test_surface_does_not_hide_a_different_node_set(read_text, surface):
    mesh = read_text(SQUARE + f"*Nset, nset=a\n2, 3\n*Surface, name=a{surface}\n")
    assert list_boundaries(mesh) == {"a": [[0.5, 0]], "a:nodes": [[1, 0.5]]}


@pytest.mark.parametrize(
    ("text", "centres"),
    [
        (SQUARE, [[0.5, 0], [1, 0.5], [0.5, 1], [0, 0.5]]),
        (TETRAHEDRON, [[1, 1, 0], [1, 0, 1], [1, 1, 1], [0, 1, 1]]),
        (CUBE, np.array([[1, 1, 0], [1, 1, 2], [1, 0, 1], [2, 1, 1], [1, 2, 1], [0, 1, 1]]) / 2),
    ],
)
def test_faces_follow_the_numbering_of_abaqus(read_text, text, centres):
    surfaces = "".join(f"*Surface, name={n + 1}\n1, S{n + 1}\n" for n in range(len(centres)))
    boundaries = list_boundaries(read_text(text + surfaces))
    np.testing.assert_array_equal(np.vstack(list(boundaries.values())), centres)


@pytest.mark.parametrize(
    ("line_end", "encoding"), [("\n", "utf-8-sig"), ("\r\n", "cp1252"), ("\r", "utf-8")]
)
def test_case_comments_continuations_and_fortran_numbers(read_text, line_end, encoding):
    text = (
        "*HEADING\n2*3 plate\n * node ,\n nset = All\n1,,\n** a comment\n2, 1d0\n\n3, 1, .1E1,\n"
        "4, , 1\n*Node Print, nset=All\nU\n*eLeMeNt, TYPE = cps4r,\nELSET=grès,\n1, 1,\n**\n2, 3, 4"
    )
    mesh = read_text(text.replace("\n", line_end), encoding)
    assert list_zones(mesh) == {"grès": [[0.5, 0.5]]}
    assert len(mesh.boundaries["All"]) == 4


@pytest.mark.parametrize(
    ("data", "centre"),
    [
        ("10, 20, 0\n", [10.5, 20.5]),
        ("1, 0, 0, 1, 5, 3\n", [0.5, 0.5]),
        ("0, 0, 0, 2, 0, 0\n1, -1, 0\n", [0.5, -0.5]),
        ("7, 7, 7\n*System\n", [0.5, 0.5]),
    ],
)
def test_system_moves_the_nodes_after_it(read_text, data, centre):
    assert list_zones(read_text("*System\n" + data + SQUARE)) == {"Body": [centre]}


def test_cylindrical_coordinates(read_text):
    text = "*Node, system=C\n1,1,0\n2,1,90\n3,2,180\n*Element, type=CAX3\n1,1,2,3\n"
    np.testing.assert_allclose(read_text(text).p, [[1, 0, -2], [0, 1, 0]], atol=1e-15)


def test_includes_continue_a_block_and_are_relative_to_their_file(read_text, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "nodes.txt").write_text(NODES.removeprefix("*Node\n"))
    (tmp_path / "sub" / "cells.txt").write_text("1, 1, 2, 3, 4")
    (tmp_path / "sub" / "part.inp").write_text(
        "*Node\n*Include, input=nodes.txt\n*Element, type=CPS4, elset=a, input=cells.txt\n"
    )
    mesh = read_text("*Include, input=sub\\part.inp\n*Elset, elset=b\na\n")
    assert list_zones(mesh) == {"a": [[0.5, 0.5]], "b": [[0.5, 0.5]]}


def test_limits_of_includes_and_sets(read_text, tmp_path, monkeypatch):
    for level in range(40):
        (tmp_path / f"{level}.inp").write_text(2 * f"*Include, input={level + 1}.inp\n")
    with pytest.raises(rd.InputError, match="nested more than 32 deep"):
        read_text("*Include, input=0.inp\n")
    doubling = "".join(f"*Elset, elset=s{n + 1}\ns{n}, s{n}\n" for n in range(200))
    text = SQUARE.replace("Body", "s0") + doubling
    assert read_text(text).subdomains["s200"].tolist() == [0]
    monkeypatch.setattr(abaqus_sets, "MAX_SET_ENTRIES", 100)
    with pytest.raises(rd.InputError, match="more than 100 entries"):
        read_text(text)


@pytest.mark.parametrize(
    ("shape", "node_count", "names"),
    [
        ("line", 2, "DC1D2 DCC1D2D T2D2H T3D2T B21 B31OS B33 PIPE31 DCAX2 SAX1 R2D2 RAX2"),
        ("line", 3, "DC1D3 T3D3 B22H B32R DSAX2"),
        ("triangle", 3, "DC2D3 CPE3 CPS3T CAX3H DCAX3 CPEG3 S3R DS3 STRI3 M3D3 R3D3 AC2D3"),
        ("triangle", 6, "DC2D6 CPE6MP CPS6M CGAX6 STRI65 S6"),
        ("quad", 4, "DC2D4 DCC2D4D CPE4RH CPE4P CAX4RT DCAX4E S4R5 S4RSW COH2D4 SFM3D4R"),
        ("quad", 8, "DC2D8 CPS8 CPE8RPH CAX8R S8R5 DS8"),
        ("tetra", 10, "DC3D10 C3D10MPH C3D10HS AC3D10"),
        ("hexahedron", 8, "DC3D8 DCC3D8 C3D8RPT C3D8I Q3D8 SC8R EC3D8R"),
        ("hexahedron", 20, "DC3D20 C3D20RHT"),
    ],
)
def test_element_names(shape, node_count, names):
    types = {name: parse_element_type(name) for name in names.split()}
    parsed = {name: (kind.shape.name, kind.node_count) for name, kind in types.items()}
    assert parsed == dict.fromkeys(types, (shape, node_count))


def test_middle_node_of_a_line_is_not_a_corner(read_text):
    mesh = read_text("*Node\n1, 0\n2, 1\n3, 2\n*Element, type=DC1D3\n1, 1, 2, 3\n")
    assert mesh.p.tolist() == [[0, 2]]


def test_omitted_parts_and_sets_are_reported(read_text):
    with pytest.warns(UserWarning, match="parts 'Spare' are omitted"):
        read_text(f"*Part, name=Spare\n{SQUARE}*End Part\n" + format_assembly({"I": ""}))
    with pytest.warns(UserWarning, match="sets 'deleted' .* are omitted"):
        read_text(SQUARE + "*Elset, elset=deleted\n7, 8\n")
    with pytest.warns(UserWarning, match="1 elements of lower dimension .*'rod'"):
        read_text(SQUARE + "*Node\n9, 5, 5\n*Element, type=T2D2, elset=rod\n2, 3, 9\n")


REFUSED_FILES = {
    r"\*NGEN at line 8 of mesh.inp: this keyword changes the geometry": SQUARE + "*NGEN\n1, 4\n",
    "element type CINPE4 is not supported": SQUARE.replace("DC2D4", "CINPE4"),
    "element 1, on line 7, does not have the 4 nodes": SQUARE.replace("3, 4\n", "3\n2,1,2,3,4,1\n"),
    "line 3 has '<width>' in place of a number": SQUARE.replace("2, 1.,", "2, <width>,"),
    "element 1 refers to node 9": SQUARE.replace("3, 4\n", "3, 9\n"),
    "element 1 is defined twice": STRIP.replace("20, 2", "1, 2"),
    "node 4 is defined twice": SQUARE + "*Node\n4, 5, 5\n",
    "'a' is incomplete: it lists element 2": SQUARE + "*Elset, elset=a\n1, 2\n",
    "element set 'b' is not defined": SQUARE + "*Elset, elset=a\nb\n*Elset, elset=b\na\n",
    "positive increment": SQUARE + "*Elset, elset=a, generate\n1, 5, 0\n",
    "quad has no face S5": SQUARE + "*Surface, name=a\n1, S5\n",
    "mesh.inp includes itself": "*Include, input=mesh.inp\n",
    "'absent.inp' is not found": "*Include, input=absent.inp\n",
    "the part 'Q' is not defined": format_assembly({"I": ""}).replace("part=P", "part=Q"),
    "truncated": format_assembly({"I": ""}).removesuffix("*End Assembly\n"),
    "do not define an axis": format_assembly({"I": "0,0,0\n1,1,1, 1,1,1, 30\n"}),
    "Cells touch or overlap": format_assembly({"I": "", "J": ""}),
    "nodes do not match": format_assembly({"I": "", "J": "1, 0.3, 0\n"}),
    "remove these shells, beams or trusses": format_assembly(
        {"I": ""}, SQUARE + "*Node\n9, 5, 5\n*Element, type=B21\n2, 3, 9\n"
    ),
}


@pytest.mark.parametrize("message", REFUSED_FILES)
def test_invalid_file_is_refused_with_the_cause(read_text, message):
    with pytest.raises(rd.InputError, match=message):
        read_text(REFUSED_FILES[message])


@pytest.mark.parametrize("triangle", ["CPS3\n7, 2, 15, 3", "CPS4\n7, 2, 15, 3, 3"])
def test_triangles_among_quadrilaterals_keep_areas_and_groups(read_text, triangle):
    concave = SQUARE.replace("4, 0., 1.", "4, 0.75, 0.25")
    text = (
        f"{concave}*Node\n15, 3, 0\n*Element, elset=Tip, type={triangle}\n"
        "*Surface, name=Base\n1, S1\n7, S1\n"
    )
    with pytest.warns(UserWarning, match="split into two"):
        mesh = read_text(text)
    corners = mesh.p[:, mesh.t].T
    areas = abs(np.linalg.det(corners[:, 1:] - corners[:, :1])) / 2
    zone_areas = {name: areas[cells].sum() for name, cells in mesh.subdomains.items()}
    assert zone_areas == pytest.approx({"Body": 0.25, "Tip": 1})
    assert list_boundaries(mesh) == {"Base": [[0.5, 0], [2, 0]]}
