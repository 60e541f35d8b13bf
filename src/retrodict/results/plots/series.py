"""The division of an array's entries into series along one coordinate, one for each panel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from retrodict.numerics.arrays import Flags, Floats, Ints
from retrodict.results.plots.coordinates import (
    Coordinate,
    Selection,
    find_coordinate,
    find_spatial_axes,
    is_transect,
    select_entries,
)

# The horizontal axis is the coordinate with the largest product of weight and number of levels.
TIME_WEIGHT, MEASURE_WEIGHT, INDEX_WEIGHT, IDENTIFIER_WEIGHT = 1000, 30, 1, 0.01
PANEL_TITLES = ("experiment", "species", "part", "component")  # the last choice for an axis
SPATIAL_TITLES = ("x", "y", "z")
MIN_SERIES_LENGTH = 3  # the least mean length for which a column of a long table divides it


class Series(NamedTuple):
    """The entries of one panel, in the order of the horizontal axis."""

    title: str
    indices: Ints  # into the flattened array
    x: Coordinate  # of these entries

    @property
    def positions(self) -> Floats:
        return self.x.entry_positions


@dataclass(frozen=True, eq=False)
class SeriesLayout:
    """The selected entries of an array, each with a position `x` and the index of its series."""

    indices: Ints  # into the flattened array
    x: Coordinate
    keys: list[Coordinate]  # the coordinates that identify a series
    series_indices: Ints

    @property
    def series_count(self) -> int:
        return int(self.series_indices.max(initial=-1)) + 1

    def filter_entries(self, entry_mask: Flags) -> "SeriesLayout":
        """Return the layout of the entries in `entry_mask`, a mask of the flattened array.

        Series without such an entry are removed, so `series_count` may be 0.
        """
        members = np.flatnonzero(entry_mask[self.indices])
        return SeriesLayout(
            self.indices[members],
            self.x.select_entries(members),
            [key.select_entries(members) for key in self.keys],
            np.unique(self.series_indices[members], return_inverse=True)[1],
        )

    def build_series(self, series_index: int) -> Series:
        """Return the series at `series_index`."""
        members = np.flatnonzero(self.series_indices == series_index)
        members = members[np.argsort(self.x.codes[members], kind="stable")]
        title = ", ".join(filter(None, (k.describe_level(k.codes[members[0]]) for k in self.keys)))
        return Series(title, self.indices[members], self.x.select_entries(members))


def _combine_codes(first: Ints, second: Ints) -> Ints:
    """Return consecutive codes for the distinct pairs of `first` and `second`, in sorted order."""
    return np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]


def _is_redundant_index(index: Coordinate, coordinates: Sequence[Coordinate]) -> bool:
    """Return whether other `coordinates` replace the default `index` of their dimension."""
    others = [item for item in coordinates if item.dims == index.dims and item is not index]
    if not index.is_default or not others:
        return False
    if any(not item.is_identifier and len(item.levels) > 1 for item in others):
        return not index.is_time or any(item.is_time for item in others)
    codes = np.zeros_like(index.codes)
    for item in others:
        codes = _combine_codes(codes, item.codes)
    return bool(codes.max() + 1 == len(index.levels))


def _score_as_axis(coordinate: Coordinate) -> float:
    """Return the preference for `coordinate` as the horizontal axis."""
    level_count = len(coordinate.levels)
    if coordinate.title in PANEL_TITLES:
        return IDENTIFIER_WEIGHT * min(level_count - 1, 1)
    if coordinate.is_identifier or level_count < MIN_SERIES_LENGTH:
        return IDENTIFIER_WEIGHT * level_count * (level_count > 1) * (1 + coordinate.is_time)
    if coordinate.is_time:
        return TIME_WEIGHT * level_count
    return (INDEX_WEIGHT if coordinate.is_default else MEASURE_WEIGHT) * level_count


def _divides_series(key: Coordinate, x: Coordinate, series_indices: Ints) -> bool:
    """Return whether `key` distinguishes series within the present `series_indices`.

    An input that changes along a series, such as a pumping rate, does not.
    """
    refined = _combine_codes(series_indices, key.codes)
    count = refined.max() + 1
    if count == series_indices.max() + 1:
        return False
    if not set(key.dims) & set(x.dims):
        return True
    if key.is_identifier:
        return bool(count <= len(refined) / 1.5)
    if count > len(refined) / MIN_SERIES_LENGTH:
        return False
    pair_count = _combine_codes(series_indices, x.codes).max() + 1
    if _combine_codes(refined, x.codes).max() + 1 > pair_count:  # it separates equal positions
        return True
    # Series that are sampled at different positions alternate along the axis.
    order = np.lexsort([x.codes, series_indices])
    is_grouped_in_table = np.count_nonzero(np.diff(refined)) == count - 1
    return bool(is_grouped_in_table and np.count_nonzero(np.diff(refined[order])) >= count)


def _choose_axis(coordinates: Sequence[Coordinate]) -> Coordinate:
    """Return the coordinate that best serves as the horizontal axis."""
    candidates = [item for item in coordinates if not item.levels.hasnans]
    if (axes := find_spatial_axes(coordinates)) and axes[0].dims == axes[1].dims:
        location_count = _combine_codes(axes[0].codes, axes[1].codes).max() + 1
        is_on_lines = min(len(axis.levels) for axis in axes) <= location_count / MIN_SERIES_LENGTH
        if not (is_on_lines or is_transect(axes)):  # scattered sites have no order in space
            candidates = [
                item for item in candidates if item not in axes and item.title not in SPATIAL_TITLES
            ]
    candidates = [item for item in candidates if not _is_redundant_index(item, candidates)]
    # Of two default axes with equal lengths, the last one varies fastest.
    ranked = [item for item in candidates if not item.is_default]
    ranked += [item for item in reversed(candidates) if item.is_default]
    return max(ranked or coordinates, key=_score_as_axis)


def _rank_as_key(key: Coordinate, axis: Coordinate) -> tuple[bool, ...]:
    """Return a sort key that puts first the coordinates that best name the series along `axis`."""
    return key.dims == axis.dims, key.levels.hasnans, key.is_default, not key.is_identifier


def arrange_series(
    coordinates: Sequence[Coordinate], size: int, select: Selection = None, x: str | None = None
) -> SeriesLayout:
    """Return the layout of the `size` entries that have these `coordinates`.

    `select` restricts the entries. `x` names the horizontal axis, if the array has that coordinate.
    """
    indices = select_entries(coordinates, size, select)
    unlabelled = Coordinate("", (), "", "", pd.Index([""]), np.zeros(size, int), True)
    selected = [item.select_entries(indices) for item in coordinates or [unlabelled]]
    axis = find_coordinate(selected, x) or _choose_axis(selected)
    keys: list[Coordinate] = []
    series_indices = np.zeros(len(indices), int)
    for key in sorted(selected, key=partial(_rank_as_key, axis=axis)):
        if key is axis:
            continue
        is_selected = any(name in (key.name, key.title) for name in select or ())
        is_dimension_label = key.dims == (key.name,) and not key.is_default
        is_constant_label = len(key.levels) == 1 and (
            is_selected or is_dimension_label or not key.is_ordered
        )
        spatial_titles = [k.title for k in keys if k.title in SPATIAL_TITLES and k.dims == key.dims]
        completes_location = spatial_titles and key.title in {*SPATIAL_TITLES} - {*spatial_titles}
        if is_constant_label or completes_location or _divides_series(key, axis, series_indices):
            keys.append(key)
            series_indices = _combine_codes(series_indices, key.codes)
    return SeriesLayout(indices, axis, keys, series_indices)
