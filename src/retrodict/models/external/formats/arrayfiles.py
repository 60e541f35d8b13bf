"""An output that is a key of a JSON file, or an array in a netCDF, HDF5 or NumPy file."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from retrodict.errors import InputError, ModelError, format_names, format_suggestion
from retrodict.models.external.names import Entry, Name, Unreadable, format_part, is_date_part
from retrodict.tabular.text import decode_text, read_bytes

MAX_JSON_DEPTH = 100
MAX_ARRAY_ELEMENTS = 10**8
_JSON_STRING = re.compile(r'"(?>(?:[^"\\]++|\\.)*)"?', re.DOTALL)
_CF_ATTRIBUTES = ("_FillValue", "missing_value", "scale_factor", "add_offset", "units", "calendar")
# netCDF writes these for entries that were never assigned, if a variable declares no _FillValue.
_DEFAULT_FILL_VALUES = {"i2": -32767, "i4": -(2**31) + 1, "f4": 15.0 * 2**119, "f8": 15.0 * 2**119}


class _Array(NamedTuple):
    values: Any
    dimensions: tuple[str, ...] = ()  # empty if the format does not name them


def read_array_entries(
    path: Path,
    file: str,
    key: str | None,
    variable: str | None,
    *,
    index: Sequence[int | str],
    name_keys: Sequence[str],
    data_names: Sequence[Name],
) -> list[Entry]:
    """Return the numbers of the JSON `key` or of `variable` in C order, named by `name_keys`."""
    location = f"{file}, {key or variable!r}" if key or variable else file
    try:
        if key:
            document = _parse_json(decode_text(read_bytes(path, file)), file)
            array, *coordinates = _convert_json(_resolve_path(document, key, file))
            coordinates += [_convert_json(_resolve_path(document, k, file))[0] for k in name_keys]
        else:
            decode_times = bool(data_names) and any(map(is_date_part, data_names[0]))
            array, *coordinates = _load_arrays(path, file, [variable, *name_keys], decode_times)
        selection = tuple(slice(None) if entry == ":" else entry for entry in index)
        parts = [
            _broadcast_labels(coordinate, array, i, location)[selection]
            for i, coordinate in enumerate(coordinates)
        ]
        numbers = _convert_numbers(np.asarray(array.values[selection]), location)
    except InputError:
        raise
    except Exception as error:  # each library has its own types
        raise ModelError(f"Cannot read {location}: {error!s:.200}") from None
    values = numbers.tolist()
    for i in np.flatnonzero(~np.isfinite(numbers)).tolist():
        values[i] = Unreadable.from_cause(f"{location}: entry {i} is missing, NaN or infinite")
    columns = [np.ravel(part).tolist() for part in parts]
    names = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
    return list(zip(names or [""] * len(values), values, strict=True))


def _convert_numbers(values: Any, location: str) -> Any:
    """Return `values` as a flat array of floats, or raise `ModelError` naming `location`."""
    if values.dtype.kind == "O":
        for value in values.flat:
            if value is not None and type(value) not in (int, float):
                raise ModelError(f"{location} must hold only numbers, but has {value!r:.60}")
    elif values.dtype.kind not in "fiu":
        raise ModelError(f"{location} must hold real numbers, but its type is {values.dtype}")
    if not values.size:
        raise ModelError(f"{location} is empty")
    return values.astype(float).ravel()


def _broadcast_labels(coordinate: _Array, array: _Array, position: int, location: str) -> Any:
    """Return the text of `coordinate`, the name's part number `position`, at each entry."""
    shape, values = array.values.shape, coordinate.values
    texts = [format_part(v.decode() if isinstance(v, bytes) else v) for v in values.flat]
    labels = np.array(texts, object).reshape(values.shape)
    if coordinate.dimensions and set(coordinate.dimensions) <= set(array.dimensions):
        axes = [array.dimensions.index(name) for name in coordinate.dimensions]
    elif labels.ndim != 1:
        axes = list(range(labels.ndim))
    else:
        axes = [axis for axis, size in enumerate(shape) if size == labels.size]
        axes = [position] if position in axes else axes
    if tuple(shape[axis] for axis in axes if axis < len(shape)) != labels.shape:
        raise ModelError(
            f"{location} has shape {shape}, but part {position + 1} of its name has shape "
            f"{labels.shape}. List the parts in the order of the axes"
        )
    expanded = labels.reshape(labels.shape + (1,) * (len(shape) - labels.ndim))
    return np.broadcast_to(np.moveaxis(expanded, range(len(axes)), axes), shape)


def _parse_json(text: str, file: str) -> Any:
    """Return the document in `text`, which may be nested MAX_JSON_DEPTH levels deep."""
    brackets = re.findall(r"[][{}]", _JSON_STRING.sub("", text))
    if max(accumulate(1 if b in "[{" else -1 for b in brackets), default=0) > MAX_JSON_DEPTH:
        raise ModelError(f"{file} is nested over {MAX_JSON_DEPTH} levels deep, which is the limit")
    return json.loads(text)


def _convert_json(node: Any) -> list[_Array]:
    """Return the array in `node`, then a coordinate for each level of its nested objects' keys."""
    members: list[tuple[Name, Any]] = [((), node)]
    while members and all(isinstance(value, dict) for _, value in members):
        members = [((*name, k), v) for name, value in members for k, v in value.items()]
    if not isinstance(node, dict):
        return [_Array(np.array(node, object))]
    columns = [[value for _, value in members], *zip(*(name for name, _ in members), strict=True)]
    return [_Array(np.array(column, object), ("keys",)) for column in columns]


def _resolve_path(node: Any, path: str, file: str) -> Any:
    """Follow a dotted `path`. A number indexes a list, and a key applies to each of its items."""
    if path == ".":
        return node
    first, _, rest = path.partition(".")
    if isinstance(node, list) and not re.fullmatch(r"-?\d+", first):
        return [_resolve_path(item, path, file) for item in node]
    if isinstance(node, list):
        node = node[int(first)]
    elif isinstance(node, dict) and path in node:
        return node[path]
    elif isinstance(node, dict) and first not in node and _is_key_of_all(first, node):
        return {name: _resolve_path(item, path, file) for name, item in node.items()}
    else:
        node = _get_member(node if isinstance(node, dict) else {}, first, f"{file} has no key")
    return _resolve_path(node, rest, file) if rest else node


def _is_key_of_all(key: str, node: dict[str, Any]) -> bool:
    """Return whether `node` has members, and each is an object with `key`."""
    return bool(node) and all(isinstance(item, dict) and key in item for item in node.values())


def _get_member(members: Mapping[str, Any], name: str | None, message: str) -> Any:
    """Return the member `name`, or the only one for None. `message` begins the error."""
    if name is None and len(members) == 1:
        return members[next(iter(members))]
    if name is None or name not in members:
        member_names = [str(member)[:80] for member in list(members)[:1000]]
        raise ModelError(
            f"{message} {name!r}, only {format_names(member_names[:20])}."
            + format_suggestion(name, member_names)
        )
    return members[name]


def _load_arrays(
    path: Path, file: str, variables: Sequence[str | None], decode_times: bool
) -> list[_Array]:
    """Return the arrays `variables` of `path`, whose first bytes identify its format."""
    with path.open("rb") as stream:
        signature, message = stream.read(6), f"{file} has no variable"
        stream.seek(0)
        if signature == b"\x93NUMPY":
            if any(variables):
                raise ModelError(f"{file} holds one array, so give no variable and no name")
            return [_Array(_load_array(np.load(path, mmap_mode="r"), file))]
        if signature.startswith(b"PK"):
            with np.load(stream) as archive:
                return [_Array(_get_member(archive, name, message)) for name in variables]
        if signature.startswith(b"CDF"):
            from scipy.io import netcdf_file

            with netcdf_file(stream, mmap=False) as dataset:
                members = [_get_member(dataset.variables, name, message) for name in variables]
                return [
                    _decode_array(member.data, member.dimensions, member._attributes, decode_times)
                    for member in members
                ]
    import h5py

    with h5py.File(path, "r", locking=False) as root:
        arrays = []
        for name in variables:
            if not isinstance(member := _get_member(root, name, message), h5py.Dataset):
                raise ModelError(
                    f"{file}: {name!r} is a group, with {format_names(list(member)[:20])}"
                )
            scales = [member] if member.is_scale else [d[0] for d in member.dims if len(d)]
            dimensions = tuple(scale.name for scale in scales) * (len(scales) == member.ndim)
            attributes = {key: member.attrs[key] for key in _CF_ATTRIBUTES if key in member.attrs}
            arrays.append(
                _decode_array(_load_array(member, file), dimensions, attributes, decode_times)
            )
        return arrays


def _load_array(array: Any, file: str) -> Any:
    """Return the lazy `array` in memory, unless it exceeds MAX_ARRAY_ELEMENTS."""
    if array.size > MAX_ARRAY_ELEMENTS:
        raise ModelError(f"{file} has an array over the limit of {MAX_ARRAY_ELEMENTS:,} elements")
    return np.array(array[()])


def _decode_array(
    values: Any, dimensions: tuple[str, ...], attributes: Mapping[str, Any], decode_times: bool
) -> _Array:
    """Apply the CF conventions: fill values, packing, character arrays and perhaps times."""
    if values.dtype == "S1" and values.ndim > 1:
        strings = np.ascontiguousarray(values).view(f"S{values.shape[-1]}")[..., 0]
        return _Array(strings, dimensions[:-1])
    attributes = {
        key: value.decode() if isinstance(value, bytes) else value
        for key, value in attributes.items()
        if key in _CF_ATTRIBUTES[: None if decode_times else -2]
    }
    default_fill = _DEFAULT_FILL_VALUES.get(values.dtype.str[1:])
    is_declared = "_FillValue" in attributes or "missing_value" in attributes
    if default_fill and not is_declared and (values == values.dtype.type(default_fill)).any():
        attributes["_FillValue"] = values.dtype.type(default_fill)
    if attributes and values.dtype.kind in "fiu":
        import xarray as xr

        dataset = xr.Dataset({"x": ([f"axis{i}" for i in range(values.ndim)], values, attributes)})
        values = xr.decode_cf(dataset, decode_times=decode_times, decode_timedelta=False)[
            "x"
        ].values
    return _Array(values, dimensions)
