"""`build_grid`: a `Grid` from the edges along its axes, or from a list of cells."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from retrodict.errors import InputError, convert_errors, format_names
from retrodict.fvm.grid import Faces, Grid, concatenate_faces, validate_cell_indices
from retrodict.models.axes import POSITION_NAMES
from retrodict.numerics.arrays import (
    Floats,
    require_all,
    validate_finite,
    validate_positive,
    validate_positive_number,
)
from retrodict.numerics.resource_limits import require_allocation

CELL_BYTES = 600  # of a three-dimensional grid, while it is built
FULL_CIRCLE, ANGLE_TOLERANCE = 2 * np.pi, 1e-9
BOUNDARY_KEYS = ("cells", "areas", "distances", "centres")


@convert_errors
def build_grid(
    *,
    x: Any = None,
    y: Any = None,
    z: Any = None,
    r: Any = None,
    theta: Any = None,
    volumes: Any = None,
    connections: Any = None,
    areas: Any = None,
    distances: Any = None,
    centres: Any = None,
    boundaries: Mapping[str, Any] | None = None,
) -> Grid:
    """Return a Cartesian grid, a radial grid, or a grid of any cells and connections.

    x, y, z; or r, theta, z: the increasing edges of the cells along each axis. One number is the
        extent of a direction that is not divided, by default 1, or a full circle. `z` points up.
        The boundaries are named "x_min", "x_max" and so on.
    volumes, connections, areas, distances: instead of axes, each cell's volume; the pairs of cells
        that share a face; each face's area; and the distances from the two centres to the face,
        or one number for their sum.
    centres: for a list of cells, a row of coordinates for each, or a dictionary such as
        {"x": ..., "z": ...}.
    boundaries: further ones by name. With axes, a function of the faces' centres, of shape
        (dimension, faces), that selects among the outer faces. For a list of cells, a dictionary
        with each face's "cells", "areas" and "distances", and "centres" if the cells have them.
    """
    axes = {"x": x, "y": y, "r": r, "theta": theta, "z": z}
    axes = {name: value for name, value in axes.items() if value is not None}
    if not isinstance(boundaries := {} if boundaries is None else boundaries, Mapping):
        raise InputError(f"boundaries must be a dictionary by name, not {boundaries!r:.80}.")
    if all(value is None for value in (volumes, connections, areas, distances, centres)):
        grid = _build_structured_grid(axes)
        selected = {name: _select_outer_faces(grid, name, fn) for name, fn in boundaries.items()}
        return replace(grid, boundaries={**grid.boundaries, **selected})
    if axes:
        raise InputError(f"Give either the axes {format_names(axes)} or a list of cells, not both.")
    grid = _build_listed_grid(volumes, connections, areas, distances, centres)
    listed = {name: _build_listed_boundary(grid, name, item) for name, item in boundaries.items()}
    return replace(grid, boundaries=listed)


def _validate_edges(value: Any, name: str) -> Floats:
    """Return the edges of the axis `name`. One number gives one cell from 0."""
    edges = validate_finite(value, name)
    if not edges.ndim:
        edges = np.array([0, validate_positive_number(edges, name)])
    if edges.ndim != 1 or len(edges) < 2:
        raise InputError(f"{name} must list two or more edges, but its shape is {edges.shape}.")
    require_all(np.r_[True, np.diff(edges) > 0], edges, name, "the edges must increase")
    if name == "r":
        require_all(edges >= 0, edges, name, "a radius cannot be negative")
    if name == "theta" and np.ptp(edges) > FULL_CIRCLE + ANGLE_TOLERANCE:
        raise InputError(f"theta spans {np.ptp(edges):g}, but it is in radians, up to 2π.")
    return edges


def _build_structured_grid(axes: Mapping[str, Any]) -> Grid:
    """Return the Cartesian or radial grid of `axes`, which holds edges or an extent by name."""
    names = ("r", "theta", "z") if "r" in axes else POSITION_NAMES
    if not set(axes) <= set(names):
        raise InputError(
            f"The axes are 'x', 'y', 'z' or 'r', 'theta', 'z', not {format_names(axes)}."
        )
    edges = [_validate_edges(axes.get(k, FULL_CIRCLE if k == "theta" else 1), k) for k in names]
    divided = [i for i, name in enumerate(names) if np.ndim(axes.get(name, 1))]
    if not divided:
        raise InputError("Give the cells' edges along an axis, such as x=np.linspace(0, 1, 11).")
    full_shape = tuple(len(values) - 1 for values in edges)
    require_allocation(CELL_BYTES * prod(full_shape), "The grid", "Use fewer cells.")
    indices = np.arange(prod(full_shape)).reshape(full_shape)
    centres, widths = (
        np.stack(np.meshgrid(*vectors, indexing="ij"), axis=-1).reshape(-1, 3)
        for vectors in ([(e[:-1] + e[1:]) / 2 for e in edges], map(np.diff, edges))
    )
    lengths = widths.copy()
    if "r" in axes:
        lengths[:, 1] *= centres[:, 0]

    def build_faces(axis: int, first: Any, second: Any, sign: int) -> Faces:
        """Return the faces on the side `sign` of the layers `first`, towards any `second`."""
        layers = first, first if second is None else second
        cells = np.column_stack([indices.take(layer, axis).ravel() for layer in layers])
        own, normal = cells[:, 0], sign * np.eye(3)[axis]
        face_centres = centres[own] + normal * widths[own] / 2
        face_areas = np.delete(lengths[own], axis, axis=1).prod(axis=1)
        if names[axis] == "r":
            face_areas *= face_centres[:, 0] / centres[own, 0]
        half_lengths = lengths[cells, axis] / 2 * [1, second is not None]
        normals = np.tile(normal[divided], (len(own), 1))
        return Faces(cells, face_areas, half_lengths, normals, face_centres[:, divided])

    connections, boundaries = [], {}
    for axis in divided:
        layers, name = np.arange(full_shape[axis]), names[axis]
        connections.append(build_faces(axis, layers[:-1], layers[1:], 1))
        if name == "theta" and np.ptp(edges[axis]) > FULL_CIRCLE - ANGLE_TOLERANCE:
            connections += [build_faces(axis, -1, 0, 1)] if len(layers) > 1 else []
            continue
        if name != "r" or edges[axis][0] > 0:
            boundaries[f"{name}_min"] = build_faces(axis, 0, None, -1)
        boundaries[f"{name}_max"] = build_faces(axis, -1, None, 1)
    return Grid(
        shape=tuple(full_shape[i] for i in divided),
        axis_names=tuple(names[i] for i in divided),
        centres=centres[:, divided],
        volumes=reduce(np.multiply, lengths.T),
        connections=concatenate_faces(connections),
        boundaries=boundaries,
        edges=tuple(edges[i] for i in divided),
    )


def _select_outer_faces(grid: Grid, name: str, predicate: Any) -> Faces:
    """Return the outer faces of `grid` at whose centres `predicate` holds."""
    if not callable(predicate) or not grid.boundaries:
        raise InputError(
            f"boundaries[{name!r}] must be a function that selects outer faces by their centres, "
            f"such as lambda x: x[0] < 1, not {predicate!r:.80}."
        )
    faces = concatenate_faces(list(grid.boundaries.values()))
    mask = np.asarray(predicate(faces.centres.T))
    if mask.dtype != bool or mask.shape != faces.areas.shape or not mask.any():
        raise InputError(
            f"boundaries[{name!r}] must return True or False for each of {len(faces.areas)} outer "
            f"faces, and True for at least one, but it returned {mask!r:.80}."
        )
    return faces.select_faces(mask)


def _broadcast_positive(value: Any, name: str, count: int) -> Floats:
    """Return `value`, one positive number or `count` of them, with shape (count,)."""
    array = validate_positive(value, name)
    if array.shape not in ((), (count,)):
        raise InputError(f"{name} has shape {array.shape}, but there are {count} faces.")
    return np.full(count, array)


def _validate_centres(value: Any, name: str, count: int) -> tuple[tuple[str, ...], Floats]:
    """Return the names of the coordinates in `value`, and those with shape (count, dimension)."""
    if value is None:
        return (), np.empty((count, 0))
    is_named = isinstance(value, Mapping)
    array = validate_finite(list(value.values()) if is_named else value, name)
    array = array.T if is_named else array[:, None] if array.ndim == 1 else array
    if array.ndim != 2 or len(array) != count or array.shape[1] > 3:
        raise InputError(
            f"{name} has shape {array.shape}, but needs {count} rows of up to three coordinates."
        )
    return tuple(value) if is_named else POSITION_NAMES[: array.shape[1]], array


def _normalise_rows(vectors: Floats) -> Floats:
    """Return `vectors` with unit rows. A zero row stays zero."""
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / np.where(norms > 0, norms, 1)


def _build_listed_grid(
    volumes: Any, connections: Any, areas: Any, distances: Any, centres: Any
) -> Grid:
    """Return the grid, without boundaries, of the arguments of `build_grid`."""
    volumes = np.atleast_1d(validate_positive(volumes, "volumes"))
    if volumes.ndim != 1:
        raise InputError(f"volumes must have one number for each cell, not shape {volumes.shape}.")
    axis_names, centres = _validate_centres(centres, "centres", len(volumes))
    if connections is None or not len(connections):
        cells, areas, distances = np.empty((0, 2), np.intp), np.empty(0), np.empty((0, 2))
    else:
        cells = validate_cell_indices(connections, "connections", len(volumes))
        if cells.shape[1:] != (2,):
            raise InputError(f"connections must be pairs of cells, not of shape {cells.shape}.")
        first = cells[:, 0]
        require_all(first != cells[:, 1], first, "connections", "a cell cannot connect to itself")
        areas = _broadcast_positive(areas, "areas", len(cells))
        if (distances := validate_positive(distances, "distances")).shape != cells.shape:
            distances = np.outer(_broadcast_positive(distances, "distances", len(cells)), [0.5] * 2)
    offsets = centres[cells[:, 1]] - centres[cells[:, 0]]
    fractions = distances[:, :1] / distances.sum(axis=1, keepdims=True)
    face_centres = centres[cells[:, 0]] + fractions * offsets
    faces = Faces(cells, areas, distances, _normalise_rows(offsets), face_centres)
    return Grid(volumes.shape, axis_names, centres, volumes, faces)


def _build_listed_boundary(grid: Grid, name: str, entries: Any) -> Faces:
    """Return the boundary `name` of a list of cells, from its dictionary `entries`."""
    label = f"boundaries[{name!r}]"
    keys = BOUNDARY_KEYS if grid.axis_names else BOUNDARY_KEYS[:-1]
    if not isinstance(entries, Mapping) or set(entries) != set(keys):
        raise InputError(
            f"{label} must be a dictionary with the keys {format_names(keys)}, not {entries!r:.80}."
        )
    cells = validate_cell_indices(entries["cells"], f"{label}['cells']", grid.cell_count).ravel()
    areas, distances = (
        _broadcast_positive(entries[key], f"{label}[{key!r}]", len(cells)) for key in keys[1:3]
    )
    centres_label = f"{label}['centres']"
    names, centres = _validate_centres(entries.get("centres"), centres_label, len(cells))
    is_named = isinstance(entries.get("centres"), Mapping)
    if len(names) != len(grid.axis_names) or (is_named and names != grid.axis_names):
        raise InputError(f"{centres_label} needs the coordinates {format_names(grid.axis_names)}.")
    normals = _normalise_rows(centres - grid.centres[cells])
    return Faces(np.column_stack([cells] * 2), areas, np.outer(distances, [1, 0]), normals, centres)
