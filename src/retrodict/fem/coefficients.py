"""Parameters and constants that vary over a mesh."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from retrodict.errors import InputError, format_names, require_choice
from retrodict.fem.meshes import Names, format_centroid, get_named_cells
from retrodict.models.complex_values import validate_complex
from retrodict.numerics.arrays import Array, Ints, validate_finite


def resolve_field_location(mesh: Any, name: str, location: Any) -> Any:
    """Return the `location` of the field `name` in the form that `Integral.fields` takes."""
    if isinstance(location, str):
        require_choice(f"location for the field {name!r}", location, ["vertices", "cells"])
        return mesh if location == "vertices" else np.arange(mesh.nelements)
    return _index_zones(mesh, name, list(location)) if is_zone_list(location) else location


def is_zone_list(location: Any) -> bool:
    """Return whether a field's `location` lists zones, each a name or a tuple of names."""
    return isinstance(location, list | tuple) and all(isinstance(z, str | tuple) for z in location)


def resolve_constant(mesh: Any, name: str, value: Any, allow_complex: bool) -> tuple[Any, Array]:
    """Return the location of the constant `name`, as `Integral.fields` takes it, and its values."""
    description = f"constants[{name!r}]"
    validate = validate_complex if allow_complex else validate_finite
    if isinstance(value, Mapping):
        return _index_zones(mesh, name, list(value)), validate(list(value.values()), description)
    values, cell_count, vertex_count = validate(value, description), mesh.nelements, mesh.nvertices
    if not values.ndim:
        return np.zeros(cell_count, int), values[None]
    if len(values) not in (cell_count, vertex_count) or cell_count == vertex_count:
        raise InputError(
            f"{description} has {len(values)} values, on a mesh of {vertex_count} vertices and "
            f"{cell_count} cells. "
            "Give one number, {zone: value}, or a count that fits just one of those."
        )
    return (mesh if len(values) == vertex_count else np.arange(cell_count)), values


def _index_zones(mesh: Any, name: str, zones: list[Names]) -> Ints:
    """Return for each cell the index of the last of `zones` that contains it."""
    zone_indices = np.full(mesh.nelements, -1)
    for i, zone in enumerate(zones):
        zone_indices[get_named_cells(mesh, zone)] = i
    if (uncovered_cells := np.flatnonzero(zone_indices < 0)).size:
        raise InputError(
            f"{name!r} has no value in {uncovered_cells.size} cells, the first at "
            f"{format_centroid(mesh.p[:, mesh.t[:, uncovered_cells[0]]])}. List zones that cover "
            f"the mesh: it has {format_names(mesh.subdomains)}."
        )
    if hidden_zones := [zone for i, zone in enumerate(zones) if i not in zone_indices]:
        raise InputError(
            f"Later zones of {name!r} cover all of {hidden_zones[0]!r}. List it after them."
        )
    return zone_indices
