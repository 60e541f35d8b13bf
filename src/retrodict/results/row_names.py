"""The names of single entries, such as `k[sand]`, in tables and messages."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from retrodict.models.axes import Axes
from retrodict.models.data_set import DEFAULT_DATA_NAME
from retrodict.numerics.arrays import format_entry

MAX_NAME_PARTS = 3  # the number of coordinates that identify an entry along one axis


def format_labels(labels: Any) -> list[str]:
    """Return each of `labels`, a vector from `convert_labels`, as text."""
    if getattr(labels, "tz", None) is not None:
        return [time.isoformat(" ") for time in labels]
    if labels.dtype.kind == "M":
        units = (unit for unit in ("D", "m", "s", "ms", "us") if _is_whole(labels, unit))
        texts = labels.astype(f"datetime64[{next(units, 'ns')}]").astype(str)
        return [text.replace("T", " ") for text in texts.tolist()]
    if labels.dtype.kind == "m":
        return [str(duration) for duration in labels.astype("timedelta64[us]").tolist()]
    if labels.dtype.kind == "f":
        digit_count = 12 if labels.dtype.itemsize > 4 else 6
        return [f"{number:.{digit_count}g}" for number in labels.tolist()]
    return list(map(str, labels.tolist()))


def _is_whole(times: Any, unit: str) -> bool:
    """Return whether all `times` are multiples of the datetime64 `unit`."""
    return bool(((times.astype(f"datetime64[{unit}]") == times) | np.isnat(times)).all())


def _list_identifiers(axes: Axes, axis: int) -> list[tuple[str | None, Any]]:
    """Return the name, if it has one, and the values of each set of labels along `axis`."""
    dimension = axes.dimensions[axis]
    identifiers = [(c.name, c.values) for c in axes.coordinates if c.axis_indices == (axis,)]
    if dimension.labels is not None:
        is_unique = len(set(dimension.labels.tolist())) == dimension.size
        # A name that got a prefix, to tell it from another variable's, is shown without it.
        long_name = dimension.attributes.get("long_name")
        name = long_name if dimension.name.endswith(f"_{long_name}") else dimension.name
        identifiers = [(name, dimension.labels), *([] if is_unique else identifiers)]
    varying = [(name, values) for name, values in identifiers if (values != values[0]).any()]
    return [
        (None if "_dim_" in name or "_label_" in name else name, values)
        for name, values in (varying or identifiers)[:MAX_NAME_PARTS]
    ]


def build_summary_labels(axes_by_name: Mapping[str, Axes]) -> dict[str, list[list[str] | None]]:
    """Return the text of each index along each axis of the labelled variables; None for no text."""
    labels: dict[str, list[list[str] | None]] = {}
    for name, axes in axes_by_name.items():
        columns = [
            [format_labels(values) for _, values in _list_identifiers(axes, axis)]
            for axis in range(len(axes.shape))
        ]
        if any(columns):
            labels[name] = [list(map(", ".join, zip(*c, strict=True))) or None for c in columns]
    return labels


def format_labelled_entry(name: str, labels: Sequence[Any] | None, index: tuple[int, ...]) -> str:
    """Return `name[a, b]` for `index`, from the variable's `labels` in `build_summary_labels`."""
    parts = [labels[axis][i] if labels and labels[axis] else str(i) for axis, i in enumerate(index)]
    return f"{name}[{', '.join(parts)}]" if parts else name


def map_row_names(
    shapes: Mapping[str, tuple[int, ...]], labels: Mapping[str, Sequence[Any]]
) -> dict[str, str]:
    """Return the name of each entry with `labels`, such as `k[sand]`, by its plain name `k[0]`."""
    return {
        format_entry(name, index): format_labelled_entry(name, labels[name], index)
        for name in labels
        for index in np.ndindex(shapes[name])
    }


def format_row_name(
    summary: Mapping[str, Any], section: str, name: str, index: tuple[int, ...]
) -> str:
    """Return the name of the entry `index` of `name` in the summary's `section`."""
    return format_labelled_entry(name, summary.get("labels", {}).get(section, {}).get(name), index)


def format_data_names(name: str, axes: Axes, flat_indices: Sequence[int]) -> list[str]:
    """Return a name such as `head[site=A, time=3]` for each of `flat_indices` of a data set.

    A datum without labels is named by its position, counted from 1, as in `datum 12`.
    """
    indices = np.unravel_index(np.array(flat_indices, int), axes.shape)
    identifiers = [_list_identifiers(axes, axis) for axis in range(len(axes.shape))]
    if not any(identifiers):
        owner = "" if name == DEFAULT_DATA_NAME else f" of {name}"
        return [f"datum {index + 1}{owner}" for index in flat_indices]
    columns = [
        [text if key is None else f"{key}={text}" for text in format_labels(values[selection])]
        for selection, size, axis_identifiers in zip(indices, axes.shape, identifiers, strict=True)
        for key, values in axis_identifiers or [(None, np.arange(size))]
    ]
    return [f"{name}[{', '.join(parts)}]" for parts in zip(*columns, strict=True)]
