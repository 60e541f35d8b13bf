"""Regions that touch without sharing nodes: merging, cracks, and contacts that do not match."""

import pickle

import numpy as np
import pytest
import skfem
from scipy.spatial import Delaunay

import retrodict as rd
from retrodict.fem import point_location
from retrodict.fem.topology import construct_mesh

MESH_TYPES = [skfem.MeshLine1, skfem.MeshTri1, skfem.MeshQuad1, skfem.MeshTet1, skfem.MeshHex1]


def build_block(mesh_type, cell_count=2, offset=(0, 0, 0), size=1):
    axes = [np.linspace(0, size, cell_count + 1) + x for x in offset[: mesh_type().dim()]]
    return mesh_type.init_tensor(*axes)


def stack_meshes(*meshes):
    offsets = np.cumsum([0, *(mesh.nvertices for mesh in meshes)])
    cells = np.hstack([mesh.t + offset for mesh, offset in zip(meshes, offsets, strict=False)])
    return type(meshes[0])(np.hstack([mesh.p for mesh in meshes]), cells)


def rotate_mesh(mesh):
    """Return `mesh` in a general position, with coordinates in single precision."""
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(mesh.dim(),) * 2))[0]
    return type(mesh)((rotation @ mesh.p + 3).astype(np.float32), mesh.t)


def build_slit():
    """Return a square of 4 × 4 cells that is cut along y = 0.5 from x = 0 to x = 0.5."""
    mesh = build_block(skfem.MeshQuad1, 4)
    lip = np.flatnonzero((mesh.p[1] == 0.5) & (mesh.p[0] < 0.5))
    duplicates = np.arange(mesh.nvertices)
    duplicates[lip] = mesh.nvertices + np.arange(len(lip))
    cells = np.where(mesh.p[1, mesh.t].mean(axis=0) > 0.5, duplicates[mesh.t], mesh.t)
    return skfem.MeshQuad1(np.c_[mesh.p, mesh.p[:, lip]], cells)


def build_annulus(inner_radius, outer_radius, count):
    angles = 2 * np.pi * np.arange(count) / count
    circle, index = np.array([np.cos(angles), np.sin(angles)]), np.arange(count)
    following = np.roll(index, -1)
    cells = np.array([index, following, following + count, index + count])
    return skfem.MeshQuad1(np.c_[inner_radius * circle, outer_radius * circle], cells)


@pytest.mark.parametrize("mesh_type", MESH_TYPES)
@pytest.mark.parametrize("round_off", [0, 1e-7])
def test_coincident_facets_are_merged_in_order(mesh_type, round_off):
    left, right = build_block(mesh_type), build_block(mesh_type, offset=(1 + round_off, 0, 0))
    source = stack_meshes(left, right)
    interface = left.facets[:, left.facets_satisfying(lambda x: x[0] == 1)].T
    mesh = rd.fem.mesh(source, boundaries={"interface": interface, "all": lambda _: True})
    np.testing.assert_array_equal(mesh.p, np.c_[left.p, right.p[:, right.p[0] > 1.1]])
    centres = [variant.p[:, variant.t].mean(axis=1) for variant in (mesh, source)]
    np.testing.assert_allclose(*centres, atol=1e-6)
    assert (mesh.f2t[1, mesh.boundaries["interface"]] >= 0).sum() == len(interface)
    assert len(mesh.boundaries["all"]) == 2 * (len(left.boundary_facets()) - len(interface))


def test_heat_crosses_a_merged_contact():
    points = [(0, 0), (1, 0), (1, 1), (0, 1), (1, 0), (2, 0), (2, 1), (1, 1)]
    ends = {"left": lambda x: x[0] == 0, "right": lambda x: x[0] == 2}
    model = rd.fem.pde(
        rd.fem.mesh(points, [(0, 1, 2, 3), (4, 5, 6, 7)], boundaries=ends),
        flux=lambda grad_u, k: -k * grad_u,
        fixed={"left": 1, "right": 0},
        sensors=[(1.5, 0.5)],
    )
    np.testing.assert_allclose(model(k=1), [0.25])


def build_weak_model(mesh):
    basis = skfem.Basis(mesh, mesh.elem())
    term = rd.fem.Integral(lambda u, k: k * u)
    return rd.fem.model(basis, terms=[term], outputs=np.ones((1, basis.N)))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("mesh_type", MESH_TYPES[:2] + MESH_TYPES[-1:])
@pytest.mark.parametrize("cell_count", [2, 3])
def test_weak_form_warns_of_a_contact_unless_it_is_a_crack(mesh_type, cell_count):
    source = stack_meshes(build_block(mesh_type), build_block(mesh_type, cell_count, (1, 0, 0)))
    with pytest.warns(UserWarning, match="without sharing their nodes") as records:
        build_weak_model(source)
    assert records[0].filename == __file__
    build_weak_model(rd.fem.mesh(source, cracks=True))


@pytest.mark.filterwarnings("error::UserWarning")
def test_weak_form_tests_a_second_order_mesh_by_its_corners():
    build_weak_model(skfem.MeshTri2.init_circle(1))
    source = stack_meshes(*(build_block(skfem.MeshTri1, offset=(x, 0)) for x in (0, 1)))
    with pytest.warns(UserWarning, match="Cells touch or overlap"):
        build_weak_model(skfem.MeshTri2.from_mesh(source))


def test_cells_with_their_own_vertices_are_merged():
    source = build_block(skfem.MeshTet1, 3)
    points = source.p.T[source.t.T].reshape(-1, 3)
    points += np.random.default_rng(0).normal(scale=1e-9, size=points.shape)
    assert rd.fem.mesh(points, np.arange(len(points)).reshape(-1, 4)).nvertices == 64


@pytest.mark.parametrize("mesh_type", MESH_TYPES[1:])
@pytest.mark.parametrize(
    ("cell_count", "offset", "size"),
    [
        (3, (1, 0, 0), 1),
        (4, (1, 0, 0), 1),
        (2, (1, 0.85, 0.85), 1),
        (2, (1 + 1e-5, 0, 0), 1),
        (2, (0.7, 0.1, 0.1), 1),
        (1, (0.43, 0.45, 0.47), 0.01),
    ],
    ids=["other size", "hanging nodes", "corner", "near miss", "overlap", "inclusion"],
)
def test_unmatched_contact_is_refused_unless_it_is_a_crack(mesh_type, cell_count, offset, size):
    left = build_block(mesh_type, 2 if size == 1 else 5)
    source = rotate_mesh(stack_meshes(left, build_block(mesh_type, cell_count, offset, size)))
    with pytest.raises(rd.InputError, match=r"nodes do not match.*cracks=True"):
        rd.fem.mesh(source)
    assert rd.fem.mesh(rd.fem.mesh(source, cracks=True)).nvertices == source.nvertices


def test_coincident_vertices_with_other_diagonals_are_refused():
    left = build_block(skfem.MeshTet1)
    mirrored = skfem.MeshTet1(left.p * [[1], [-1], [1]] + [[1], [1], [0]], left.t)
    with pytest.raises(rd.InputError, match="nodes do not match"):
        rd.fem.mesh(stack_meshes(left, mirrored))


@pytest.mark.parametrize(("inner_count", "outer_count"), [(8, 16), (16, 8), (12, 41)])
def test_unmatched_curved_contact_is_refused(inner_count, outer_count):
    source = stack_meshes(build_annulus(1, 2, inner_count), build_annulus(2, 3, outer_count))
    with pytest.raises(rd.InputError, match="nodes do not match"):
        rd.fem.mesh(source)


@pytest.mark.parametrize("mesh_type", MESH_TYPES[1:])
@pytest.mark.parametrize("offset", [(1.001, 0, 0), (1, 1, 0)], ids=["gap", "corner"])
def test_regions_without_a_common_area_stay_separate(mesh_type, offset):
    source = rotate_mesh(stack_meshes(build_block(mesh_type), build_block(mesh_type, 3, offset)))
    np.testing.assert_array_equal(rd.fem.mesh(source).p, source.p)


def test_thin_warped_and_random_cells_are_accepted():
    generator = np.random.default_rng(0)
    warped = build_block(skfem.MeshHex1, 5)
    points = warped.p + generator.uniform(-0.03, 0.03, warped.p.shape)
    scattered = generator.uniform(size=(200, 3))
    for source in [
        skfem.MeshHex1(points * [[1e3], [1e3], [0.1]] + [[5e5], [6e6], [0]], warped.t),
        skfem.MeshTet1(scattered.T, Delaunay(scattered).simplices.T),
    ]:
        np.testing.assert_array_equal(rd.fem.mesh(source).p, source.p)


def test_slit_needs_a_decision_that_copies_keep():
    source = build_slit()
    with pytest.raises(rd.InputError, match=r"slit at \(0.375, 0.5\).*cracks=True.*cracks=False"):
        rd.fem.mesh(source)
    assert rd.fem.mesh(source, cracks=False).nvertices == 25
    mesh = rd.fem.mesh(source, cracks=True)
    for copy in (mesh, pickle.loads(pickle.dumps(mesh)), mesh.scaled([2, 2]), mesh.refined()):
        np.testing.assert_array_equal(rd.fem.mesh(copy).p, copy.p)


def test_named_crack_stays_open_while_other_contacts_merge():
    source = stack_meshes(build_slit(), build_block(skfem.MeshQuad1, 4, (1, 0)))
    mesh = rd.fem.mesh(source, boundaries={"cut": lambda x: x[1] == 0.5}, cracks="cut")
    assert (mesh.nvertices, len(mesh.boundaries["cut"])) == (27 + 25 - 5, 4)
    assert rd.fem.mesh(mesh).nvertices == mesh.nvertices


def test_invalid_cracks_are_refused():
    source = build_block(skfem.MeshTri1)
    interior = source.facets[:, source.f2t[1] >= 0].T
    with pytest.raises(rd.InputError, match="whose cells share their nodes"):
        rd.fem.mesh(source, boundaries={"cut": interior}, cracks="cut")
    with pytest.raises(rd.InputError, match="Unknown boundary in cracks 'cut'"):
        rd.fem.mesh(source, cracks=["cut"])
    with pytest.raises(rd.InputError, match="cracks must be True, False or names"):
        rd.fem.mesh(source, cracks=3)


def test_search_work_is_near_linear_for_thin_oblique_cells(monkeypatch):
    """Each cell's bounding box holds a fixed fraction of all the probes."""
    work, test_slabs = [], point_location._test_slabs

    def count_pairs(corners, *arguments):
        work.append(corners.shape[-1])
        return test_slabs(corners, *arguments)

    monkeypatch.setattr(point_location, "_test_slabs", count_pairs)
    totals = []
    for count in (250, 2000):
        work.clear()
        strip = skfem.MeshQuad1.init_tensor(np.array([0, 1]), np.linspace(0, 1, count))
        rd.fem.mesh(skfem.MeshQuad1(np.array([[1, 1], [-1, 1]]) @ strip.p, strip.t))
        totals.append(sum(work))
    assert totals[1] < 16 * totals[0]  # quadratic growth would give 64


@pytest.mark.parametrize("mesh_type", MESH_TYPES)
def test_facets_equal_those_of_scikit_fem(mesh_type):
    source = build_block(mesh_type, 3)
    order = np.random.default_rng(0).permutation(100_000)[: source.nvertices]
    points = np.zeros((source.dim(), 100_000))
    points[:, order] = source.p
    expected = mesh_type(points, order[source.t])
    mesh = construct_mesh(mesh_type, points, order[source.t])
    for name in ("facets", "t2f", "f2t"):
        np.testing.assert_array_equal(getattr(mesh, name), getattr(expected, name), strict=True)
