"""Fields as VTK files, for ParaView."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from retrodict.numerics.arrays import Floats, Ints
from retrodict.results.fields import iter_field_groups, select_samples
from retrodict.results.kriged_fields import KRIGED_DRAWS
from retrodict.storage.fileset import Writer

if TYPE_CHECKING:
    import xarray as xr

SAMPLE_COUNT = 4
QUANTILES = {"q05": 0.05, "q50": 0.5, "q95": 0.95}
# By the dimension and the number of corners: VTK's cell, and its order of scikit-fem's corners.
VTK_CELLS = {
    (1, 2): ("line", [0, 1]),
    (2, 3): ("triangle", [0, 1, 2]),
    (2, 4): ("quad", [0, 1, 2, 3]),
    (3, 4): ("tetra", [0, 1, 2, 3]),
    (3, 6): ("wedge", [0, 1, 2, 3, 4, 5]),
    (3, 8): ("hexahedron", [0, 3, 6, 2, 1, 5, 7, 4]),
}

# For solids: the corners at the ends of three edges from the first, and the mirrored order.
HANDEDNESS = {
    "tetra": ([1, 2, 3], [0, 2, 1, 3]),
    "wedge": ([1, 2, 3], [0, 2, 1, 3, 5, 4]),
    "hexahedron": ([1, 3, 4], [0, 3, 2, 1, 4, 7, 6, 5]),
}


def list_vtk_files(groups: Mapping[str, "xr.Dataset"]) -> list[str]:
    """Return a file name for each field among the parameters, and one for the model's state."""
    names = [name for name, _ in iter_field_groups(groups)]
    if names and "field" in groups and "points" in groups["field"]:
        names.append("state")
    stems: dict[str, str] = {}  # by their lower case, which some file systems do not distinguish
    for name in names:
        stem = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:100]
        while stem.lower() in stems:
            stem += "_"
        stems[stem.lower()] = stem
    return [f"{stem}.vtu" for stem in stems.values()]


def build_vtk_writers(groups: Mapping[str, "xr.Dataset"], summary: Mapping) -> dict[str, Writer]:
    """Return a writer for each of `list_vtk_files`, by file name."""
    file_names = list_vtk_files(groups)
    writers: list[Writer] = []
    for name, group in iter_field_groups(groups):
        prefix = "ln_" * int(group.attrs["log"])
        value_keys = [key for key in group.data_vars if group[key].dims == ("value",)]
        arrays = {prefix * (key != "active") + str(key): group[key].values for key in value_keys}
        if KRIGED_DRAWS in group:
            quantiles = np.quantile(group[KRIGED_DRAWS].values, [*QUANTILES.values()], axis=(0, 1))
        else:
            quantiles = np.array([summary["parameters"][name][key] for key in QUANTILES], float)
        arrays |= dict(zip(QUANTILES, quantiles.reshape(len(QUANTILES), -1), strict=True))
        arrays |= {
            f"{prefix}sample_{i}": a
            for i, a in enumerate(select_samples(groups, name, SAMPLE_COUNT), 1)
        }
        if "directions" in group:
            arrays |= {
                f"{prefix}direction_{i}": a for i, a in enumerate(group["directions"].values, 1)
            }
        if "zones" in group:
            arrays = {key: values[group["zones"].values] for key, values in arrays.items()}
        points = group["vertices" if "cells" in group else "points"].values
        cells = group["cells"].values if "cells" in group else None
        writers.append(partial(_write_vtu, points, cells, arrays, bool(group.attrs["on_cells"])))
    if len(writers) < len(file_names):
        state = groups["field"]
        arrays = _collect_state_arrays(state)
        writers.append(
            partial(_write_vtu, state["points"].values, state["cells"].values, arrays, False)
        )
    return dict(zip(file_names, writers, strict=True))


def _collect_state_arrays(state: "xr.Dataset") -> dict[str, Floats]:
    """Return the mean and sd of each component at the vertices, and each vector's mean as rows."""
    names = map(str, state["name"].values)
    rows_by_name = dict(zip(names, state["vertex_unknowns"].values, strict=True))
    arrays = {
        f"{name}_{key}": state[key].values[rows]
        for name, rows in rows_by_name.items()
        for key in ("mean", "sd")
    }
    for name, rows in rows_by_name.items():
        if match := re.fullmatch(r"(.*)\[([0-2])\](.*)", name):
            vector = arrays.setdefault(
                f"{match[1]}{match[3]}_vector_mean", np.zeros((len(rows), 3))
            )
            vector[:, int(match[2])] = arrays[f"{name}_mean"]
    return {re.sub(r"[^A-Za-z0-9]", "_", name): values for name, values in arrays.items()}


def _write_vtu(
    points: Floats, cells: Ints | None, arrays: dict[str, Floats], is_cellwise: bool, path: Path
) -> None:
    """Write `arrays` to `path` as cell data if `is_cellwise`, and otherwise as point data."""
    import meshio

    dimension, count = points.shape
    if cells is None:
        block = "vertex", np.arange(count)[:, None]
    else:
        kind, order = VTK_CELLS[dimension, len(cells)]
        corners = cells[order].T.astype(np.int64)  # meshio counts offsets in the same type
        if kind in HANDEDNESS:  # otherwise ParaView computes negative volumes
            edge_ends, mirrored = HANDEDNESS[kind]
            inverted_mask = (
                np.linalg.det(points.T[corners[:, edge_ends]] - points.T[corners[:, :1]]) < 0
            )
            corners[inverted_mask] = corners[inverted_mask][:, mirrored]
        block = kind, corners
    mesh = meshio.Mesh(
        np.vstack([points, np.zeros((3 - dimension, count))]).T,
        [block],
        point_data={} if is_cellwise else {key: a[:count] for key, a in arrays.items()},
        cell_data={key: [a] for key, a in arrays.items()} if is_cellwise else {},
    )
    mesh.write(path, file_format="vtu")
