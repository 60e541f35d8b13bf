"""Labels in the types and under the names that a netCDF group can hold."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, timezone
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from retrodict.models.axes import Axes, Coordinate, Dimension, are_labels_equal

if TYPE_CHECKING:
    import xarray as xr

SAMPLE_DIMS = ("chain", "draw")
TIME_ZONE_ATTRIBUTE = "time_zone"
DESCRIPTIVE_ATTRIBUTES = ("long_name", "standard_name", "units")
# The range of datetime64[ns], to which xarray decodes the times in a file.
MIN_TIME, MAX_TIME = np.datetime64("1678-01-01"), np.datetime64("2262-01-01")

Item = TypeVar("Item", Dimension, Coordinate)


def resolve_axes(
    axes_by_variable: Mapping[str, Axes], reserved: Collection[str]
) -> dict[str, Axes]:
    """Return the axes of the variables of one group, with storable labels and unambiguous names.

    An unnamed dimension is `VARIABLE_dim_I`. Variables share a name only if its labels are the
    same. Otherwise, and for a name in `reserved`, each puts its own name in front.
    """
    resolved = {
        name: _normalise_axes(name, axes)
        for name, axes in axes_by_variable.items()
        if axes.dimensions or axes.coordinates or axes.attributes
    }
    used_names = {*SAMPLE_DIMS, *reserved, *axes_by_variable}

    def is_same_dimension(first: tuple[str, int], second: tuple[str, int]) -> bool:
        """Return whether two axes, each a variable's name and an index, have the same labels."""
        return _select_axis(resolved[first[0]], first[1]).equals(
            _select_axis(resolved[second[0]], second[1])
        )

    dimensions = _rename_conflicts(
        {name: axes.dimensions for name, axes in resolved.items()}, is_same_dimension, used_names
    )

    def is_same_coordinate(first: tuple[str, int], second: tuple[str, int]) -> bool:
        """Return whether two coordinates have the same values on the same dimensions."""
        a, b = (resolved[name].coordinates[index] for name, index in (first, second))
        return are_labels_equal(a.values, b.values) and [
            dimensions[first[0]][i].name for i in a.axis_indices
        ] == [dimensions[second[0]][i].name for i in b.axis_indices]

    coordinates = _rename_conflicts(
        {name: axes.coordinates for name, axes in resolved.items()}, is_same_coordinate, used_names
    )
    return dict(axes_by_variable) | {
        name: Axes(dimensions[name], coordinates[name], axes.attributes)
        for name, axes in resolved.items()
    }


def _select_axis(axes: Axes, index: int) -> Axes:
    """Return what identifies the entries along one axis: its labels, or else its coordinates."""
    dimension = axes.dimensions[index]
    coordinates = [c for c in axes.coordinates if c.axis_indices == (index,)]
    return Axes((dimension,), tuple(coordinates) if dimension.labels is None else ())


def _rename_conflicts(
    items_by_variable: Mapping[str, tuple[Item, ...]],
    is_same: Callable[[tuple[str, int], tuple[str, int]], bool],
    used_names: set[str],
) -> dict[str, tuple[Item, ...]]:
    """Return the items with a prefix on each ambiguous name, and update `used_names`."""
    users_by_name, renamed = defaultdict(list), {k: list(v) for k, v in items_by_variable.items()}
    for variable, items in items_by_variable.items():
        for index, item in enumerate(items):
            users_by_name[item.name].append((variable, index))
    conflicts = [
        name
        for name, users in users_by_name.items()
        if name in used_names
        or len({variable for variable, _ in users}) < len(users)
        or not all(is_same(users[0], user) for user in users[1:])
    ]
    used_names |= users_by_name.keys()
    for name in conflicts:
        for variable, index in users_by_name[name]:
            new_name, item = _replace_spaces(f"{variable}_{name}"), renamed[variable][index]
            while new_name in used_names:
                new_name += "_"
            used_names.add(new_name)
            renamed[variable][index] = replace(
                item, name=new_name, attributes={"long_name": name, **item.attributes}
            )
    return {variable: tuple(items) for variable, items in renamed.items()}


def _replace_spaces(name: str) -> str:
    """Return `name` without white space, which separates the coordinates in a netCDF attribute."""
    return re.sub(r"\s", "_", name)


def _normalise_axes(variable: str, axes: Axes) -> Axes:
    """Return `axes` with storable labels and attributes, and a valid name for everything."""

    def rename_item(item: Item, default_name: str, labels: Any, keeps_spaces: bool) -> Item:
        """Return `item` with a valid name, and with the user's as `long_name` if that differs."""
        original_name = default_name if item.name is None else _clean_text(str(item.name))
        name = (
            original_name.replace("/", "_").strip() if original_name.strip(". ") else default_name
        )
        name = name if keeps_spaces else _replace_spaces(name)
        attributes = (
            {"long_name": original_name} if name != original_name and item.name is not None else {}
        )
        attributes |= _select_attributes(item.attributes)
        if labels is not None and labels.dtype.kind in "mM":  # xarray sets the units of times
            attributes.pop("units", None)
        return replace(item, name=name, attributes=attributes)

    dimensions, coordinates = [], []
    for i, dimension in enumerate(axes.dimensions):
        labels = None if dimension.labels is None else convert_labels(dimension.labels)
        dimension = replace(dimension, labels=labels)
        dimensions.append(rename_item(dimension, f"{variable}_dim_{i}", labels, True))
    for i, coordinate in enumerate(axes.coordinates):
        coordinate = replace(coordinate, values=convert_labels(coordinate.values))
        coordinates.append(
            rename_item(coordinate, f"{variable}_label_{i}", coordinate.values, False)
        )
    return Axes(tuple(dimensions), tuple(coordinates), _select_attributes(axes.attributes))


def _select_attributes(attributes: Mapping[str, Any]) -> dict[str, str]:
    """Return the `DESCRIPTIVE_ATTRIBUTES`. Others, such as `scale_factor`, would alter a read."""
    selected = {
        key: _clean_text(value)
        for key in DESCRIPTIVE_ATTRIBUTES
        if isinstance(value := attributes.get(key), str)
    }
    if "since" in selected.get("units", ""):  # a reader would decode the numbers as dates
        units = selected.pop("units")
        selected["long_name"] = f"{selected.get('long_name', 'time')} ({units})"
    return selected


def _clean_text(text: str) -> str:
    """Return `text` with a space for each control character or surrogate."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def convert_labels(labels: Any) -> Any:
    """Return `labels` as an array of numbers, times or text; with a time zone, as an Index."""
    if isinstance(labels, tuple) and {*map(type, labels)} in ({str}, {int}, {float}):
        labels = np.array(labels)  # without importing pandas
    if not isinstance(labels, np.ndarray) or (labels.dtype == object and labels.ndim == 1):
        labels = _convert_index(labels)
        if getattr(labels, "tz", None) is not None:
            return labels
    array = np.asarray(labels)
    if array.dtype.kind == "M":
        is_in_range = not ((array < MIN_TIME) | (array > MAX_TIME)).any()
        return array.astype("datetime64[ns]") if is_in_range else np.datetime_as_string(array)
    if array.dtype.kind in "biufm":
        return array.astype(float) if array.dtype == np.float16 else array
    items = array.ravel().tolist()
    texts = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in items]
    return np.array(list(map(_clean_text, texts))).reshape(array.shape)


def _convert_index(labels: Any) -> Any:
    """Return `labels` as a pandas Index whose type is inferred from its values."""
    import pandas as pd

    index = pd.Index(labels, tupleize_cols=False)
    if not isinstance(index.dtype, np.dtype | pd.DatetimeTZDtype) or index.dtype == object:
        values = [np.nan if value is pd.NA else value for value in index.tolist()]
        index = pd.Index(values, tupleize_cols=False)
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if index.dtype == object and index.inferred_type in ("date", "datetime"):
        with suppress(ValueError, TypeError):  # some have a time zone and some have none
            has_zones = all(getattr(value, "tzinfo", None) for value in index)
            index = pd.to_datetime(index, utc=has_zones)
    if getattr(index, "tz", None) is None:
        return index
    return index.tz_convert(_get_zone_name(index)).rename(None)


def _get_zone_name(index: Any) -> str:
    """Return a name of the time zone of `index` that pandas can read, or else that of UTC."""
    # A `dateutil` zone prints as the path of its file.
    name = re.sub(r"^tzfile\('(?:.*zoneinfo/)?(.*)'\)$", r"\1", str(index.tz))
    with suppress(KeyError, ValueError, OSError):
        index[:0].tz_convert(name)
        return name
    offset = index.tz.utcoffset(None)
    return str(UTC if offset is None else timezone(offset))


def encode_time_zones(dataset: "xr.Dataset") -> "xr.Dataset":
    """Return `dataset` with its times in UTC, and any time zone as an attribute."""
    for name, variable in list(dataset.coords.variables.items()):
        if (zone := getattr(variable.dtype, "tz", None)) is not None:
            attributes = {**variable.attrs, TIME_ZONE_ATTRIBUTE: str(zone)}
            times = variable.to_index().tz_convert(None).values
            dataset = dataset.assign_coords({name: (variable.dims, times, attributes)})
    return dataset


def decode_time_zones(dataset: "xr.Dataset") -> "xr.Dataset":
    """Return the inverse of `encode_time_zones`. A zone that this system lacks stays encoded."""
    for name, variable in list(dataset.coords.variables.items()):
        attributes = dict(variable.attrs)
        if (zone := attributes.pop(TIME_ZONE_ATTRIBUTE, None)) is not None:
            with suppress(KeyError, ValueError):
                times = variable.to_index().tz_localize(UTC).tz_convert(zone).rename(None)
                dataset = dataset.assign_coords({name: (variable.dims, times, attributes)})
    return dataset
