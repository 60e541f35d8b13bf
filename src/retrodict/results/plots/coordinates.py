"""The coordinates of an array's entries, and the selection of entries by their labels."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.dates import date2num

from retrodict.errors import InputError, format_names, format_suggestion, require_choice
from retrodict.numerics.arrays import Flags, Floats, Ints
from retrodict.results.plots.style import format_label

Selection = Mapping[str, Any] | None
DEFAULT_DIMENSION = re.compile(r"(.*_)?(dim|label)_\d+")
TIME_NAME = re.compile(
    r"(t|(time|date|datetime|year|month|week|day|hour|minute|second)s?)([ (\[].*|_[^\W_]+)?", re.I
)
IDENTIFIER_NAME = re.compile(
    r"(site|well|station|sensor|receiver|source|experiment|species|group|series|zone|id)s?", re.I
)
HORIZONTAL_NAME = re.compile(r"(x|lon|longitude|east|easting)(\b|_).*", re.I)
VERTICAL_NAME = re.compile(r"(y|lat|latitude|north|northing|z|depth|elevation)(\b|_).*", re.I)
TIME_UNITS = {"days": 86400, "hours": 3600, "minutes": 60, "s": 1}
MAX_LISTED_LEVELS = 8


@dataclass(frozen=True, eq=False)
class Coordinate:
    """A label for each entry of a flattened array."""

    name: str
    dims: tuple[Any, ...]
    title: str  # the name in a figure, without units
    units: str
    levels: pd.Index  # the distinct labels: sorted, unless they are categories
    codes: Ints  # for each entry, an index into `levels`
    is_default: bool  # 0, 1, 2, ... in the absence of labels

    @property
    def label(self) -> str:
        return format_label(self.title, {"units": self.units})

    @property
    def is_date(self) -> bool:
        return self.levels.dtype.kind == "M"

    @property
    def is_time(self) -> bool:
        return self.is_date or (self.is_ordered and self.has_name(TIME_NAME))

    @property
    def is_ordered(self) -> bool:
        return self.levels.dtype.kind in "iufM"

    @property
    def is_identifier(self) -> bool:
        """Whether the labels name things, even if they are numbers, and measure nothing."""
        return not self.is_ordered or (
            self.levels.dtype.kind in "iu" and self.has_name(IDENTIFIER_NAME)
        )

    def has_name(self, pattern: re.Pattern[str]) -> bool:
        """Return whether the title, or a name that the user gave, matches `pattern`."""
        is_named = not DEFAULT_DIMENSION.fullmatch(self.name)
        return bool(pattern.fullmatch(self.title) or (is_named and pattern.fullmatch(self.name)))

    def select_entries(self, indices: Ints) -> Self:
        """Return the coordinate of the entries at `indices`, with only the levels that they use."""
        used, codes = np.unique(self.codes[indices], return_inverse=True)
        return replace(self, levels=self.levels[used], codes=codes)

    @property
    def entry_positions(self) -> Floats:
        return self.level_positions[self.codes]

    @property
    def level_positions(self) -> Floats:
        """The position of each level on an axis. Categories are at 0, 1, 2, ..."""
        if self.is_date:
            return date2num(self.levels.values)
        return np.asarray(self.levels if self.is_ordered else range(len(self.levels)), float)

    def format_level(self, code: int) -> str:
        """Return the label at index `code` of `levels` as text."""
        level = self.levels[code]
        if self.is_date:
            return str(level).removesuffix(" 00:00:00")
        return f"{level:.6g}" if self.levels.dtype.kind == "f" else str(level)

    def describe_level(self, code: int) -> str:
        """Return the label at index `code` as a panel's title, such as "depth = 3 m"."""
        if pd.isna(self.levels[code]):
            return ""
        text = self.format_level(code)
        if self.is_date or not self.is_ordered:
            return text
        if self.is_default or self.is_identifier:
            return f"{self.title} {text}"
        return f"{self.title} = {text} {self.units}".rstrip()

    def match_labels(self, requested: Any) -> Flags:
        """Return a mask of the entries whose label is in `requested`: a label, list or slice."""
        if isinstance(requested, slice):
            return self._match_range(requested)[self.codes]
        is_several = isinstance(requested, Iterable) and not isinstance(requested, str)
        texts = [self.format_level(code) for code in range(len(self.levels))]
        level_mask = np.zeros(len(texts), bool)
        for label in requested if is_several else [requested]:
            text = f"{label:.6g}" if isinstance(label, float) else str(label)
            matches = np.asarray(self.levels == label)
            matches = matches if matches.any() else np.array(texts) == text
            if not matches.any():
                ellipsis = ", ..." * (len(texts) > MAX_LISTED_LEVELS)
                raise InputError(
                    f"The coordinate {self.name!r} has no label {label!r:.80}: its labels are "
                    f"{format_names(texts[:MAX_LISTED_LEVELS])}{ellipsis}."
                    + format_suggestion(label, texts)
                )
            level_mask |= matches
        return level_mask[self.codes]

    def _match_range(self, bounds: slice) -> Flags:
        """Return a mask of the levels from `bounds.start` to `bounds.stop`, both included."""
        level_mask = np.zeros(len(self.levels), bool)
        try:
            level_mask[self.levels.slice_indexer(bounds.start, bounds.stop, bounds.step)] = True
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{bounds} is not a range of the coordinate {self.name!r}.") from None
        return level_mask


def _convert_labels(values: Any) -> tuple[pd.Index, str]:
    """Return `values` as numbers, dates or text, and the units that a duration is converted to."""
    index = pd.Index(values, tupleize_cols=False).infer_objects()
    if isinstance(index, pd.TimedeltaIndex):
        seconds = index.total_seconds()
        unit = next((k for k, size in TIME_UNITS.items() if seconds.max() >= 3 * size), "s")
        return seconds / TIME_UNITS[unit], unit
    if index.dtype.kind == "M" or index.inferred_type == "date":
        return pd.DatetimeIndex(index).tz_localize(None), ""
    return index if index.dtype.kind in "iuf" else index.map(str), ""


def _build_coordinate(array: xr.DataArray, name: Any, default_title: str) -> Coordinate:
    """Return the coordinate or dimension `name` of `array`."""
    variable = array[name].variable
    labels, duration_units = _convert_labels(
        variable.to_index() if variable.ndim == 1 else variable.values.ravel()
    )
    codes, levels = pd.factorize(labels, sort=labels.dtype.kind in "iufM", use_na_sentinel=False)
    is_unnamed = bool(DEFAULT_DIMENSION.fullmatch(str(name)))
    is_range = labels.dtype.kind in "iu" and np.array_equal(labels, np.arange(len(labels)))
    is_default = is_range and name in array.dims and not variable.attrs.get("long_name")
    unnamed_title = {"M": "date", "O": ""}.get(labels.dtype.kind, "index")
    title = default_title if is_default else "time" if duration_units else unnamed_title
    entry_codes = xr.Variable(variable.dims, codes.reshape(variable.shape)).set_dims(array.sizes)
    return Coordinate(
        str(name),
        variable.dims,
        str(variable.attrs.get("long_name") or (title if is_unnamed else name)),
        duration_units or str(variable.attrs.get("units", "")),
        pd.Index(levels),
        entry_codes.transpose(*array.dims).values.ravel(),
        is_default,
    )


def list_coordinates(array: xr.DataArray, axis_titles: Sequence[str] = ()) -> list[Coordinate]:
    """Return the coordinates of `array`'s entries, with those of its dimensions first.

    `axis_titles` are the titles of the dimensions that have no name.
    """
    unnamed_count = sum(bool(DEFAULT_DIMENSION.fullmatch(str(name))) for name in array.dims)
    table_titles = ["row", "column"] if array.ndim == 2 else None
    generic_titles = ["index"] * array.ndim if unnamed_count < 2 else table_titles
    axis_titles = axis_titles or generic_titles or [f"axis {i} index" for i in range(array.ndim)]
    titles = dict(zip(array.dims, axis_titles, strict=True))
    names = [name for name in array.dims if not isinstance(array.indexes.get(name), pd.MultiIndex)]
    names += [name for name in array.coords if name not in array.dims and array[name].ndim]
    return [_build_coordinate(array, name, titles.get(name, "index")) for name in names]


def find_coordinate(coordinates: Iterable[Coordinate], name: object) -> Coordinate | None:
    """Return the coordinate whose name or title is `name`, or None."""
    return next((item for item in coordinates if name in (item.name, item.title)), None)


def find_spatial_axes(coordinates: Sequence[Coordinate]) -> list[Coordinate]:
    """Return the horizontal and the vertical coordinate, if their names identify both."""
    numeric = [item for item in coordinates if item.is_ordered and len(item.levels) > 1]
    matches = [
        next((item for item in numeric if item.has_name(pattern)), None)
        for pattern in (HORIZONTAL_NAME, VERTICAL_NAME)
    ]
    return [item for item in matches if item] if all(matches) else []


def is_transect(axes: Sequence[Coordinate]) -> bool:
    """Return whether the entries lie on a straight line in the plane of the two `axes`."""
    points = np.array([axis.entry_positions for axis in axes])
    return bool(abs(np.corrcoef(points[:, np.isfinite(points).all(axis=0)])[0, 1]) > 0.999)


def validate_selection(
    coordinates: Sequence[Coordinate], select: Selection, x: str | None = None
) -> None:
    """Raise `InputError` unless `x` and each key of `select` name one of `coordinates`."""
    if select is not None and not isinstance(select, Mapping):
        raise InputError(
            f"select must be a dictionary from a coordinate's name to labels, not {select!r:.80}."
        )
    names = dict.fromkeys(
        item.title if DEFAULT_DIMENSION.fullmatch(item.name) and item.title else item.name
        for item in coordinates
    )
    for name in [*(select or ()), *([] if x is None else [x])]:
        if find_coordinate(coordinates, name) is None:
            require_choice("coordinate", name, names)


def select_entries(coordinates: Sequence[Coordinate], size: int, select: Selection) -> Ints:
    """Return the indices of the `size` entries that match `select`, ignoring its other keys."""
    entry_mask = np.ones(size, bool)
    for name, requested in (select or {}).items():
        if coordinate := find_coordinate(coordinates, name):
            entry_mask &= coordinate.match_labels(requested)
    if not entry_mask.any():
        raise InputError(f"No entry matches select={select!r:.200}.")
    return np.flatnonzero(entry_mask)
