"""Gmsh's files, and other formats that it exports.

`python benchmarks/gmsh_meshes.py --fixtures tests/gmsh_files` writes the files: two unit squares
side by side, with overlapping groups, and an embedded point and line in the first square.
"""

import re
import shutil
import struct

import h5py
import meshio
import numpy as np
import pytest
import skfem
from paths import ROOT

import retrodict as rd
from retrodict.fem.meshes import get_named_facets

FILES = ROOT / "tests" / "gmsh_files"
ZONE_AREAS = {"soft clay": 1, "5": 2, "2000000": 1}
BOUNDARY_LENGTHS = {"inlet": 1, "5": 2, "interface": 1, "drain": 0.4}
POINTS = np.array([[0.0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]])
TRIANGLES = np.array([[0, 1, 2], [0, 2, 3]])
MSH2 = (
    '$MeshFormat\n2.2 0 8\n$EndMeshFormat\n$PhysicalNames\n1\n2 4 "plate"\n$EndPhysicalNames\n'
    "$Nodes\n4\n9 0 0 0\n900000000000 1 0 0\n3 1 1 0\n4 0 1 0\n$EndNodes\n"
    "$Elements\n2\n1 2 2 4 1 9 900000000000 3\n2 2 2 6 8 9 3 4\n$EndElements\n"
)


def measure_zones(mesh):
    areas = skfem.Basis(mesh, mesh.elem()).dx.sum(axis=1)
    return {name: areas[cells].sum() for name, cells in mesh.subdomains.items()}


def measure_boundaries(mesh):
    lengths = np.linalg.norm(np.diff(mesh.p[:, mesh.facets], axis=1), axis=0)[0]
    return {name: lengths[facets].sum() for name, facets in mesh.boundaries.items()}


def list_zones(mesh):
    return {name: cells.tolist() for name, cells in mesh.subdomains.items()}


@pytest.fixture
def read_content(tmp_path):
    def read_file(content, **options):
        path = tmp_path / "mesh.msh"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return rd.fem.mesh(path, **options)

    return read_file


@pytest.mark.parametrize(
    "name", [*(path.name for path in sorted(FILES.glob("blocks_[24p]*.msh"))), "blocks.med"]
)
def test_every_version_keeps_overlapping_groups(name):
    mesh = rd.fem.mesh(FILES / name)
    assert measure_zones(mesh) == pytest.approx(ZONE_AREAS)
    assert measure_boundaries(mesh) == pytest.approx(BOUNDARY_LENGTHS)
    assert mesh.p[0, mesh.t[:, mesh.subdomains["soft clay"]]].max() == 1


@pytest.mark.parametrize(
    ("name", "zone", "boundary"),
    [
        ("blocks_1.0_ascii.msh", "3", "3"),
        ("blocks.inp", "soft_clay", "inlet"),
        ("blocks.su2", None, "inlet"),
        ("blocks.bdf", None, None),
        ("blocks.vtk", None, None),
    ],
)
def test_other_exports_keep_cells_and_stored_groups(name, zone, boundary):
    mesh, expected = rd.fem.mesh(FILES / name), rd.fem.mesh(FILES / "blocks_4.2_ascii.msh")
    np.testing.assert_allclose(mesh.p[:, mesh.t], expected.p[:, expected.t], atol=1e-6)
    assert measure_zones(mesh).get(zone) == (zone and pytest.approx(1))
    assert measure_boundaries(mesh).get(boundary) == (boundary and pytest.approx(1))


@pytest.mark.parametrize("name", ["blocks_2.2_ascii.msh", "blocks.inp"])
def test_vertices_keep_the_order_of_the_file(name):
    source, mesh = meshio.read(FILES / name), rd.fem.mesh(FILES / name)
    cells = source.cells_dict["triangle"]
    np.testing.assert_array_equal(mesh.p.T, source.points[np.unique(cells), :2])
    np.testing.assert_array_equal(mesh.p.T[mesh.t[:, 0]], source.points[np.sort(cells[0]), :2])


def test_missing_name_reports_its_cause():
    mesh = rd.fem.mesh(rd.fem.mesh(FILES / "blocks_4.2_ascii.msh"))
    with pytest.raises(rd.InputError, match="'well' is not a boundary: its elements are neither"):
        get_named_facets(mesh, "well")
    with pytest.raises(rd.InputError, match=r"labels= .* 'CellEntityIds'"):
        get_named_facets(rd.fem.mesh(FILES / "blocks.vtk"), "3")


def test_labels_select_entities_families_or_element_data(read_content):
    mesh = read_content(MSH2, labels="gmsh:geometrical")
    assert list_zones(mesh) == {"plate": [0], "1": [0], "8": [1]}
    data = '$ElementData\n1\n"rock"\n1\n0.0\n3\n0\n1\n2\n2 11\n1 12\n$EndElementData\n'
    assert list_zones(read_content(MSH2 + data, labels="rock")) == {
        "plate": [0],
        "11": [1],
        "12": [0],
    }
    zones = measure_zones(rd.fem.mesh(FILES / "blocks.med", labels="cell_tags"))
    assert [area for name, area in zones.items() if name[0] == "-"] == pytest.approx([1, 1])


@pytest.mark.parametrize("suffix", ["msh", "vtu", "med"])
def test_files_of_scikit_fem_and_meshio_are_read(tmp_path, suffix):
    source = skfem.MeshTri().refined().with_defaults().with_subdomains({"a": lambda x: x[0] < 0.5})
    source.save(tmp_path / f"mesh.{suffix}")
    mesh = rd.fem.mesh(tmp_path / f"mesh.{suffix}")
    np.testing.assert_array_equal(mesh.p[:, mesh.t], source.p[:, source.t])
    np.testing.assert_array_equal(mesh.boundaries["left"], source.boundaries["left"])
    assert measure_zones(mesh) == pytest.approx({"a": 0.5})


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_line_ends_and_comments_change_nothing(read_content, line_end):
    text = "\ufeff$Comments\n$Nodes\n$EndComments\n\n" + MSH2.replace("plate", "grès")
    assert list_zones(read_content(text.replace("\n", line_end))) == {"grès": [0], "6": [1]}


def test_big_endian_file_with_four_byte_sizes(read_content):
    content = (
        b"$MeshFormat\n4.1 1 4\n\0\0\0\1\n$EndMeshFormat\n$Nodes\n"
        + struct.pack(">12i12d", 1, 4, 1, 4, 2, 1, 0, 4, 1, 2, 3, 4, *POINTS.ravel())
        + b"\n$EndNodes\n$Elements\n"
        + struct.pack(">16i", 1, 2, 1, 2, 2, 1, 2, 2, 1, 1, 2, 3, 2, 1, 3, 4)
        + b"\n$EndElements\n"
    )
    mesh = read_content(content)
    np.testing.assert_array_equal(mesh.p.T[mesh.t.T], POINTS[TRIANGLES, :2])


def test_groups_that_save_all_erased_are_reported(read_content):
    with pytest.warns(UserWarning, match=r"'plate' is omitted.*Mesh\.SaveAll"):
        mesh = read_content(MSH2.replace("2 2 4 1", "2 2 0 1").replace("2 2 6", "2 2 0"))
    assert (mesh.nelements, mesh.subdomains) == (2, {})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2.2 0", "3 0", "MSH version 3 is not supported"),
        ("$Nodes\n4", "$Nodes\n400000000000", "declares 400000000000 lines, but has 4"),
        ("3 1 1 0", "3 1,5 1 0", "line 12 has '1,5' in place of a number"),
        ("3 1 1 0", "3 1 1", "line 12 does not hold a node tag and three coordinates"),
        ("3 1 1 0", "4 1 1 0", "node 4 is defined twice"),
        ("9 3 4", "9 3 5", "element 2 refers to node 5"),
        ("9 3 4", "9 3", "line 18 does not hold"),
        ("2 2 2 6", "2 34 2 6", "element type 34"),
        ('"plate"', '"6"', "'6' is also the number of another group"),
        ("$EndElements\n", "", "truncated"),
    ],
)
def test_damaged_file_is_refused_with_the_cause(read_content, old, new, message):
    with pytest.raises(rd.InputError, match=message):
        read_content(MSH2.replace(old, new))


@pytest.mark.parametrize("name", ["blocks_2.2_binary.msh", "blocks_4.2_binary.msh"])
def test_binary_count_beyond_the_file_is_refused(read_content, name):
    head, marker, tail = (FILES / name).read_bytes().partition(b"$Elements\n")
    tail = b"9999" + tail if "2.2" in name else struct.pack("<Q", 2**40) + tail[8:]
    with pytest.raises(rd.InputError, match=r"\$Elements .* declare"):
        read_content(head + marker + tail)


@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "u4", "u8", ">i2", ">u4", ">u8"])
def test_any_integer_type_of_connectivity(tmp_path, dtype):
    source = skfem.MeshTri.init_tensor(*[np.linspace(0, 1, 16)] * 2)  # indices up to 255
    cells, side = source.t.T.astype(dtype), source.facets[:, -1:].T.astype(dtype)
    names = {"boundaries": {"side": side}, "zones": {"a": np.array([255], dtype)}}
    points = np.insert(source.p.T, 2, 0, axis=1)
    meshio.Mesh(points, [("triangle", cells)]).write(tmp_path / "mesh.xdmf")
    for arguments in [
        (points, cells),
        [skfem.MeshTri(source.p, cells.T)],
        [tmp_path / "mesh.xdmf"],
    ]:
        mesh = rd.fem.mesh(*arguments, **names)
        np.testing.assert_array_equal(mesh.t, source.t)
        assert mesh.boundaries["side"].tolist() == [source.nfacets - 1]
        assert list_zones(mesh) == {"a": [255]}


def format_vtu_piece(integer_type="Int64", cell_types="5 5"):
    def format_array(name, values, number_type=integer_type):
        return f'<DataArray type="{number_type}" Name="{name}" format="ascii">{values}</DataArray>'

    coordinates = format_array('p" NumberOfComponents="3', "0 0 0 1 0 0 1 1 0 0 1 0", "Float64")
    return (
        f'<Piece NumberOfPoints="4" NumberOfCells="2"><Points>{coordinates}</Points><Cells>'
        f"{format_array('connectivity', '0 1 2 0 2 3')}{format_array('offsets', '3 6')}"
        f"{format_array('types', cell_types, 'UInt8')}</Cells></Piece>"
    )


def read_vtu(directory, pieces):
    (directory / "mesh.vtu").write_text(
        '<VTKFile type="UnstructuredGrid" version="0.1" byte_order="LittleEndian">'
        f"<UnstructuredGrid>{pieces}</UnstructuredGrid></VTKFile>"
    )
    return rd.fem.mesh(directory / "mesh.vtu")


@pytest.mark.parametrize("integer_type", ["UInt8", "Int16", "UInt16", "UInt32", "UInt64"])
def test_any_integer_type_in_a_vtu_file(tmp_path, integer_type):
    np.testing.assert_array_equal(read_vtu(tmp_path, format_vtu_piece(integer_type)).t.T, TRIANGLES)


def test_cells_that_meshio_drops_are_refused(tmp_path):
    with pytest.raises(rd.InputError, match="2 pieces"):
        read_vtu(tmp_path, 2 * format_vtu_piece())
    with pytest.raises(rd.InputError, match=r"meshio skips .*type 6"):
        read_vtu(tmp_path, format_vtu_piece(cell_types="5 6"))


@pytest.mark.parametrize(
    ("suffix", "options", "line_count", "message"),
    [
        ("ply", {"binary": False}, 4, "truncated"),
        ("mdpa", {}, 12, "truncated"),
        ("msh", {"file_format": "ansys", "binary": False}, 8, "truncated"),
        ("su2", {}, -2, "NELEM"),
    ],
)
def test_truncated_file_of_meshio_is_refused(tmp_path, suffix, options, line_count, message):
    path = tmp_path / f"mesh.{suffix}"
    points = POINTS[:, :2] if suffix == "su2" else POINTS
    meshio.Mesh(points, [("triangle", TRIANGLES)]).write(path, **options)
    assert rd.fem.mesh(path).nelements == 2
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:line_count]))
    with pytest.raises(rd.InputError, match=message):
        rd.fem.mesh(path)


def test_file_of_one_partition_is_refused(read_content):
    content = (FILES / "blocks_partitioned.msh").read_bytes()
    with pytest.raises(rd.InputError, match="only one of 2 partitions"):
        read_content(re.sub(rb"(?s)\$Entities.*\$EndEntities", b"", content))


def test_med_names_that_gmsh_4_joins_are_split_or_refused(tmp_path):
    def read_with_names(names):
        path = shutil.copy(FILES / "blocks.med", tmp_path)
        with h5py.File(path, "r+") as file:
            (families,) = file["FAS"].values()
            group = families["ELEME/F_2D_1/GRO"]
            del group["NOM"]
            group["NOM"] = np.frombuffer(names.ljust(160), np.int8).reshape(2, 80)
        return rd.fem.mesh(path)

    assert measure_zones(read_with_names(b"soft clayG_2D_5")) == pytest.approx(ZONE_AREAS)
    with pytest.raises(rd.InputError, match=r"joined as \['claysand'\]"):
        read_with_names(b"claysand")
