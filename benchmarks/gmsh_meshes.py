"""Meshes that Gmsh writes in each format and with each option, against Gmsh's own account of them.

`rd.fem.mesh` must give the same cells, vertices and total measure, and the same members of each
physical group that the format stores. `--fixtures DIRECTORY` writes the files that the tests read.
"""

import argparse
import tempfile
import warnings
from collections import Counter
from itertools import product
from pathlib import Path

import gmsh
import numpy as np
import skfem
from _common import print_figures

import retrodict as rd

MSH_FORMATS = [(1, 0), (2.2, 0), (2.2, 1), (4.0, 0), (4.1, 0), (4.1, 1), (4.2, 0), (4.2, 1)]
SAVE_OPTIONS = [{}, {"SaveAll": 1}, {"SaveParametric": 1}, {"SaveAll": 1, "SaveParametric": 1}]
EXPORTS = [
    ("inp", {}),
    ("inp", {"SaveGroupsOfNodes": 1}),
    ("inp", {"SaveAll": 1}),
    ("med", {}),
    ("vtk", {}),
    ("vtk", {"Binary": 1}),
    ("vtu", {}),
    ("mesh", {}),
    ("su2", {}),
    ("bdf", {}),
]
VARIANTS = {  # options of the mesher, or the name of a step in `build_model`
    "plain": {},
    "second order": {"ElementOrder": 2},
    "serendipity": {"ElementOrder": 2, "SecondOrderIncomplete": 1},
    "third order": {"ElementOrder": 3},
    "recombined": {"SubdivisionAlgorithm": None},
    "recombined, second order": {"SubdivisionAlgorithm": None, "ElementOrder": 2},
    "embedded": {},
    "periodic": {},
    "sparse tags": {},
    "unfragmented": {},
    "partitioned": {},
    "partitioned, ghost cells": {"PartitionCreateGhostCells": 1},
}


def set_options(options):
    for name, value in options.items():
        gmsh.option.setNumber(f"Mesh.{name}", value)


def find_sides(dimension, x):
    """Return the tags of the entities of `dimension` - 1 in the plane at `x`."""
    entities = gmsh.model.getEntitiesInBoundingBox(x - 0.01, -1, -1, x + 0.01, 2, 2, dimension - 1)
    return [tag for _, tag in entities]


def build_model(dimension, variant, size=0.4):
    """Mesh two unit blocks side by side, with overlapping named and numbered groups."""
    gmsh.clear()
    set_options(
        {name: 0 for options in VARIANTS.values() for name in options} | {"ElementOrder": 1}
    )
    occ = gmsh.model.occ
    for x in (0, 1):
        if dimension == 1:
            occ.addLine(occ.addPoint(x, 0, 0), occ.addPoint(x + 1, 0, 0))
        elif dimension == 2:
            occ.addRectangle(x, 0, 0, 1, 1)
        else:
            occ.addBox(x, 0, 0, 1, 1, 1)
    if variant != "unfragmented":
        occ.fragment([(dimension, 1)], [(dimension, 2)])
    depth = 0.5 if dimension == 3 else 0
    if variant == "embedded":
        point, *ends = (occ.addPoint(x, y, depth) for x, y in [(0.5, 0.7), (0.3, 0.3), (0.7, 0.3)])
        line = occ.addLine(*ends)
        occ.addPoint(5, 5, 5)  # a node of no cell
    occ.synchronize()
    left, middle, right = (find_sides(dimension, x) for x in (0, 1, 2))
    add_group = gmsh.model.addPhysicalGroup
    add_group(dimension, [1], 3, "soft clay")
    add_group(dimension, [1, 2], 5)
    add_group(dimension, [2], 2_000_000)
    add_group(dimension - 1, left, 3, "inlet")
    add_group(dimension - 1, [-left[0], *right], 5)  # a negative tag reverses the entity
    add_group(dimension - 1, middle, 7, "interface")
    if variant == "embedded":
        gmsh.model.mesh.embed(0, [point], dimension, 1)
        gmsh.model.mesh.embed(1, [line], dimension, 1)
        add_group(0, [point], 11, "well")
        add_group(1, [line], 12, "drain")
    if variant == "periodic":
        translation = np.eye(4)
        translation[0, 3] = 2
        gmsh.model.mesh.setPeriodic(dimension - 1, right, left, translation.ravel())
    if variant == "unfragmented":
        gmsh.model.mesh.setTransfiniteAutomatic(recombine=dimension == 3)
    options = VARIANTS[variant] | {"MeshSizeMin": size, "MeshSizeMax": size}
    if "SubdivisionAlgorithm" in options:
        options["SubdivisionAlgorithm"] = dimension - 1
    set_options(options)
    gmsh.model.mesh.generate(dimension)
    if variant == "sparse tags":
        tags = gmsh.model.mesh.getNodes()[0]
        gmsh.model.mesh.renumberNodes(tags, 7 + 1000 * np.random.default_rng(0).permutation(tags))


def list_centres(dimension, entities):
    """Return the mean of the corners of each element of `entities`, as Gmsh holds them."""
    centres = [np.empty((0, 3))]
    for tag in entities:
        for number in gmsh.model.mesh.getElementTypes(dimension, abs(tag)):
            values = gmsh.model.mesh.getBarycenters(number, abs(tag), False, True)
            centres.append(values.reshape(-1, 3))
    return np.vstack(centres)


def describe_model(dimension):
    """Return Gmsh's cell centres, vertex count and measure, and the centres of each group."""
    tags, coordinates, _ = gmsh.model.mesh.getNodes()
    (number,) = gmsh.model.mesh.getElementTypes(dimension)
    corners = gmsh.model.mesh.getElementsByType(number)[1]
    _, _, _, node_count, _, corner_count = gmsh.model.mesh.getElementProperties(number)
    is_corner = np.isin(tags, corners.reshape(-1, node_count)[:, :corner_count])
    vertices = np.unique(coordinates.reshape(-1, 3)[is_corner].round(9), axis=0)
    points, weights = gmsh.model.mesh.getIntegrationPoints(number, "Gauss4")
    determinants = gmsh.model.mesh.getJacobians(number, points)[1].reshape(-1, len(weights))
    groups = {
        (group_dimension, tag, gmsh.model.getPhysicalName(group_dimension, tag)): list_centres(
            group_dimension, gmsh.model.getEntitiesForPhysicalGroup(group_dimension, tag)
        )
        for group_dimension, tag in gmsh.model.getPhysicalGroups()
        if group_dimension >= dimension - 1
    }
    cells = list_centres(dimension, [tag for _, tag in gmsh.model.getEntities(dimension)])
    return cells, len(vertices), np.sum(np.abs(determinants) @ weights), groups


def name_group(suffix, options, dimension, group_dimension, tag, name):
    """Return the name under which a format stores a group, or None if it does not store it."""
    version = options.get("MshFileVersion")
    if suffix == "msh" and version < 4 and options.get("SaveAll"):
        return None
    if suffix in ("msh", "med"):
        return name if name and version != 1 else str(tag)
    if suffix == "inp" or (suffix == "su2" and group_dimension < dimension):
        entity_type = ["Point", "Line", "Surface", "Volume"][group_dimension]
        if suffix == "inp" and not group_dimension and not options.get("SaveGroupsOfNodes"):
            return None
        return name.replace(" ", "_") or f"Physical{entity_type}{tag}"
    return None


def match_centres(mesh, corners, expected, tolerance):
    """Return whether the entities with `corners` are exactly those with the `expected` centres."""
    centres, expected = mesh.p[:, corners].mean(axis=1).T, expected[:, : mesh.dim()]
    is_close = np.abs(centres[:, None] - expected).max(axis=2, initial=0) < tolerance
    return bool(is_close.any(axis=0).all() and is_close.any(axis=1).all())


def compare_file(path, options, dimension, description):
    """Return the differences between the file `path` as read and Gmsh's `description`."""
    cells, vertex_count, measure, groups = description
    suffix = path.suffix[1:]
    tolerance = 1e-5 if suffix == "bdf" else 1e-9  # Nastran's fields have eight characters
    mesh = rd.fem.mesh(path)
    checks = {
        "cells": mesh.nelements == len(cells) and match_centres(mesh, mesh.t, cells, tolerance),
        "vertices": mesh.nvertices == vertex_count,
        "measure": abs(skfem.Basis(mesh, mesh.elem(), intorder=3).dx.sum() - measure) < tolerance,
    }
    expected_names = set()
    for key, centres in groups.items():
        if (name := name_group(suffix, options, dimension, *key)) is None:
            continue
        expected_names.add(name)
        members, corners = (
            (mesh.subdomains, mesh.t) if key[0] == dimension else (mesh.boundaries, mesh.facets)
        )
        checks[f"group {name}"] = name in members and match_centres(
            mesh, corners[:, members[name]], centres, tolerance
        )
    if suffix in ("msh", "med"):
        checks["names"] = {*mesh.subdomains, *mesh.boundaries} == expected_names
    return [name for name, is_equal in checks.items() if not is_equal]


def write_file(path, options):
    set_options({"Binary": 0, "SaveAll": 0, "SaveParametric": 0, "SaveGroupsOfNodes": 0} | options)
    path.unlink(missing_ok=True)
    gmsh.write(str(path))


def list_formats(dimension, variant):
    is_current = int(gmsh.__version__.split(".")[0]) >= 5
    formats = [
        ("msh", {"MshFileVersion": version, "Binary": is_binary} | options)
        for (version, is_binary), options in product(MSH_FORMATS, SAVE_OPTIONS)
        if (is_current or version < 4.2)
    ]
    if "partitioned" in variant or "third" in variant:  # the other formats define neither
        return formats
    return formats + [
        (suffix, options)
        for suffix, options in EXPORTS
        if (suffix != "vtu" or is_current) and (suffix != "su2" or dimension > 1)
    ]


def run_comparisons(directory):
    counts, differences, refusals = Counter(), [], []
    for dimension, variant in product((1, 2, 3), VARIANTS):
        if dimension == 1 and variant not in ("plain", "second order", "partitioned"):
            continue
        if variant == "sparse tags" and gmsh.__version__.startswith(("4.9", "4.10", "4.11")):
            continue  # these releases cannot assign tags
        build_model(dimension, variant, size=0.6 if dimension == 3 else 0.3)
        description = describe_model(dimension)
        if "partitioned" in variant:
            gmsh.model.mesh.partition(3)
        for suffix, options in list_formats(dimension, variant):
            write_file(path := directory / f"blocks.{suffix}", options)
            case = f"{dimension}-D, {variant}, .{suffix} {options}"
            counts[suffix] += 1
            try:
                if names := compare_file(path, options, dimension, description):
                    differences.append(f"{case}: {names}")
            except rd.InputError as error:
                refusals.append(f"{case}: {str(error).replace(str(directory), '')}")
    for title, cases in [("Differs", differences), ("Refused", refusals)]:
        for case in cases:
            print(f"{title}: {case}")
    print_figures(
        gmsh=gmsh.__version__,
        files=counts.total(),
        by_suffix=dict(counts),
        equal=counts.total() - len(differences) - len(refusals),
        refused=len(refusals),
        different=len(differences),
    )
    return not differences


def write_fixtures(directory):
    build_model(2, "embedded", size=5)
    for version, is_binary in MSH_FORMATS:
        options = {"MshFileVersion": version, "Binary": is_binary, "SaveParametric": is_binary}
        name = f"blocks_{version:.1f}_{'binary' if is_binary else 'ascii'}.msh"
        write_file(directory / name, options | {"SaveAll": int(version > 4)})
    for suffix in ("inp", "med", "su2", "bdf"):
        write_file(directory / f"blocks.{suffix}", {})
    write_file(directory / "blocks.vtk", {"Binary": 1})
    gmsh.model.mesh.partition(2)
    write_file(directory / "blocks_partitioned.msh", {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixtures", type=Path, metavar="DIRECTORY")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Each of the physical groups")
    gmsh.initialize()
    gmsh.option.setNumber("General.Terminal", 0)
    if arguments.fixtures:
        write_fixtures(arguments.fixtures)
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            raise SystemExit(not run_comparisons(Path(temporary_directory)))
