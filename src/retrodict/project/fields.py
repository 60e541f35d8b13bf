"""A field prior as a project writes it."""

import inspect
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import numpy as np

from retrodict.errors import format_names, format_suggestion
from retrodict.numerics.arrays import validate_finite, validate_integer
from retrodict.probability.fields import Field
from retrodict.probability.grid import Grid
from retrodict.probability.priors import MAX_PARAMETERS
from retrodict.project.array_files import Shape, read_array_value
from retrodict.project.functions import Function
from retrodict.project.grids import list_array_shapes, read_grid
from retrodict.project.point_files import read_points_section
from retrodict.project.sections import NUMBER, Section

# Each is loaded on first use, since Matérn's imports would delay every other project.
FIELDS: dict[str, Callable[[], type[Field]]] = {
    "matern": lambda: import_module("retrodict.probability.matern").Matern,
    "kernelfield": lambda: import_module("retrodict.probability.kernel_field").KernelField,
    "pilotpoints": lambda: import_module("retrodict.probability.pilot_points").PilotPoints,
    "brownian": lambda: import_module("retrodict.probability.brownian").Brownian,
}
KEY_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("sd", "mean", "median", "length"), (*NUMBER, list, str)),
    **dict.fromkeys(("angle", "nu", "robin", "start", "nugget", "search_radius"), NUMBER),
    **dict.fromkeys(("transform", "kriging"), (str,)),
    "log": (bool, int),
    "rescale": (bool,),
    "kernel": (*NUMBER, str),
    "bounds": (list,),
    "zones": (list, str),
    "max_points": (int,),
}
ARRAY_KEYS = ("sd", "mean", "median", "zones")  # whose values may be in files
AXIS_KEYS = ("start", "stop", "count")
# For each positional argument of a field, the keys of which one gives it.
LOCATION_KEYS = {"where": ("grid", "points", "mesh"), "times": ("times",), "points": ("points",)}


def read_field(section: Section, field_class: type[Field], grids: Mapping[str, Grid]) -> Field:
    """Return the prior of `field_class` that `section` describes. It may name one of `grids`."""
    parameters = dict(inspect.signature(field_class).parameters)
    location_names = [name for name in parameters if name in LOCATION_KEYS]
    option_names = [name for name in parameters if name not in LOCATION_KEYS]
    location_keys = dict.fromkeys(key for name in location_names for key in LOCATION_KEYS[name])
    section.validate_keys("prior", *location_keys, *option_names)
    arguments: dict[str, Any] = {}
    for name in reversed(location_names):  # pilot points may be selected from their grid
        choices = [k for k in LOCATION_KEYS[name] if k == name or k not in location_names]
        if len(keys := [key for key in choices if key in section]) != 1:
            raise section.build_error(
                "", f"give the field's locations by exactly one of {format_names(choices)}."
            )
        with section.locate_errors(keys[0]):
            arguments[name] = _read_locations(section, keys[0], grids, arguments.get("where"))
    shapes = [shape for locations in arguments.values() for shape in _list_shapes(locations)]
    for name in option_names:
        if name in ARRAY_KEYS and name in section:
            arguments[name] = read_array_value(section, name, *KEY_TYPES[name], shapes=shapes)
        elif name in section or parameters[name].default is inspect.Parameter.empty:
            arguments[name] = section.get_value(name, *KEY_TYPES[name])
    if "transform" in arguments:
        arguments["transform"] = function = Function(arguments["transform"], section.path.parent)
        with section.locate_errors("transform"):
            function.func  # noqa: B018  (imports it now)
    with section.locate_errors():
        return field_class(**arguments)


def _list_shapes(locations: Any) -> list[Shape]:
    """Return the shapes that an array file may have for a field at `locations`."""
    if isinstance(locations, Grid):
        return list_array_shapes(locations)
    if isinstance(locations, tuple):
        return [tuple(map(len, locations))]
    return [(len(locations) if hasattr(locations, "__len__") else int(locations.nvertices),)]


def _read_locations(section: Section, key: str, grids: Mapping[str, Grid], where: Any) -> Any:
    """Return a positional argument of a field, from the value of `key`.

    `where` is the field's other one, if that has been read.
    """
    if key == "mesh":
        from retrodict.fem.meshes import mesh

        return mesh(section.path.parent / section.get_value(key, str))
    value = section.get_value(key, list, dict, *[str] * (key != "times"))
    if key == "grid":
        return _read_grid_key(section, grids)
    if isinstance(value, list):
        return _read_axis(value)
    table = Section(section.path, section.name, {key: {"file": value}})
    entry = (table if isinstance(value, str) else section).get_section(key)
    if "file" in entry and key == "points":
        return read_points_section(entry)
    if "every" in entry and isinstance(where, Grid):
        entry.validate_keys("every")
        return where.select_points(entry.get_value("every", int))
    return _read_axis(entry)


def _read_grid_key(section: Section, grids: Mapping[str, Grid]) -> Any:
    """Return the key `grid` of `section`: one of `grids`, a `Grid`, cell centres, or axes."""
    if isinstance(value := section.items["grid"], str):
        if value not in grids:
            raise section.build_error(
                "grid", f"the file has no table [grids.{value}].{format_suggestion(value, grids)}"
            )
        return grids[value]
    if isinstance(value, dict) and "file" in value:
        return read_points_section(section.get_section("grid"))
    if isinstance(value, dict) and value.keys().isdisjoint(AXIS_KEYS):
        return read_grid(section.get_section("grid"))
    return tuple(map(_read_axis, section.get_list("grid", list, dict)))


def _read_axis(entry: list[Any] | Section) -> np.ndarray:
    """Return the positions that `entry` lists, or describes by `start`, `stop` and `count`."""
    if isinstance(entry, list):
        return validate_finite(entry, "the positions")
    entry.validate_keys(*AXIS_KEYS)
    count = validate_integer(entry.get_value("count", int), "count", maximum=MAX_PARAMETERS)
    return np.linspace(entry.get_value("start", *NUMBER), entry.get_value("stop", *NUMBER), count)
