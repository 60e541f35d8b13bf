"""Matching the entries of two pandas or xarray objects by their labels.

Each entry is identified by one label from each `Level`: an index, a level of a MultiIndex, or an
xarray dimension. So a transposed, stacked or reordered array is matched by the same rule.
pandas is imported only after a labelled object has been seen.
"""

import re
import sys
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from retrodict.errors import InputError
from retrodict.models.axes import Axes, Dimension, LabelledArray, get_axes
from retrodict.numerics.arrays import Floats, Ints

COORDINATE_TOLERANCE = 1e-6  # relative; it covers coordinates stored as float32
MAX_SPACING_FRACTION = 0.1  # upper limit on the tolerance, as a fraction of the label spacing
MAX_LISTED_LABELS = 4


class LabelMismatch(InputError):
    """Two labelled arrays have no one-to-one correspondence."""


class Level(NamedTuple):
    """One label for each index along `axis`."""

    name: Any  # None if unnamed
    axis: int
    values: Any  # a flat pandas Index
    is_default: bool = False  # 0, 1, 2, ... as pandas or xarray supplies them


@dataclass(frozen=True, eq=False)
class Labels:
    """The labels of an array of `shape`. Axes of length 1 have no `levels`."""

    shape: tuple[int, ...]
    levels: tuple[Level, ...]
    auxiliary: tuple[Level, ...] = ()  # xarray coordinates that are not indexes
    axes: Axes | None = None  # for a result; they take no part in matching

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_default(self) -> bool:
        return all(level.is_default for level in self.levels)

    def equals(self, other: "Labels") -> bool:
        """Return whether `other` has exactly these labels, in this order."""
        first, second = self.levels + self.auxiliary, other.levels + other.auxiliary
        return (self.shape, len(first)) == (other.shape, len(second)) and all(
            (a.name, a.axis, a.is_default) == (b.name, b.axis, b.is_default)
            and a.values.equals(b.values)
            for a, b in zip(first, second, strict=True)
        )

    def select_axes(self, start: int, stop: int) -> "Labels":
        """Return the labels of the axes in `range(start, stop)`."""
        levels, auxiliary = (
            tuple(
                level._replace(axis=level.axis - start)
                for level in group
                if start <= level.axis < stop
            )
            for group in (self.levels, self.auxiliary)
        )
        return Labels(self.shape[start:stop], levels, auxiliary)


def get_labels(value: Any) -> Labels | None:
    """Return the labels of a Series, DataFrame or DataArray, and None for any other value."""
    if isinstance(value, LabelledArray):
        return Labels(value.axes.shape, (), axes=value.axes)
    pandas, xarray = sys.modules.get("pandas"), sys.modules.get("xarray")
    if pandas is None or isinstance(value, np.ndarray):
        return None
    if isinstance(value, list | tuple):
        return _stack_labels(value)
    levels, auxiliary = [], []
    if isinstance(value, pandas.Series | pandas.DataFrame):
        for axis, index in enumerate(value.axes):
            levels += _split_index(index, index.name, axis)
    elif xarray is not None and isinstance(value, xarray.DataArray):
        indexes = value.indexes
        for axis, dimension in enumerate(value.dims):
            name = None if re.fullmatch(r"dim_\d+", str(dimension)) else dimension
            if dimension in indexes:
                levels += _split_index(indexes[dimension], name, axis)
            else:
                default = pandas.RangeIndex(value.shape[axis])
                levels.append(Level(name, axis, default, is_default=True))
            auxiliary += [
                Level(key, axis, pandas.Index(coordinate.values))
                for key, coordinate in value.coords.items()
                if coordinate.dims == (dimension,) and coordinate.size > 1 and key not in indexes
            ]
    else:
        return None
    levels = [level for level in levels if value.shape[level.axis] != 1]
    return Labels(tuple(value.shape), tuple(levels), tuple(auxiliary), get_axes(value))


def _stack_labels(rows: list[Any] | tuple[Any, ...]) -> Labels | None:
    """Return the labels of labelled `rows` of one shape, with a default first axis."""
    import pandas as pd

    if not rows or (first := get_labels(rows[0])) is None:
        return None
    for index, row in enumerate(rows[1:], 1):
        labels = get_labels(row)
        if labels is None or labels.shape != first.shape:
            return None
        if find_permutation(labels, first, f"row {index} of a list", "its row 0") is not None:
            raise LabelMismatch(
                f"Rows 0 and {index} of a list have their labels in different orders. Combine the "
                "rows with pandas.concat or xarray.concat."
            )
    levels, auxiliary = (
        tuple(level._replace(axis=level.axis + 1) for level in group)
        for group in (first.levels, first.auxiliary)
    )
    outer = (Level(None, 0, pd.RangeIndex(len(rows)), is_default=True),) * (len(rows) > 1)
    axes = first.axes and first.axes.prepend_dimension(Dimension(len(rows)))
    return Labels((len(rows), *first.shape), outer + levels, auxiliary, axes)


def _split_index(index: Any, name: Any, axis: int) -> list[Level]:
    """Return the levels of the pandas `index` of `axis`."""
    import pandas as pd

    if isinstance(index, pd.MultiIndex):
        return [Level(key, axis, index.get_level_values(i)) for i, key in enumerate(index.names)]
    is_range = isinstance(index, pd.RangeIndex) and (index.start, index.step) == (0, 1)
    return [Level(name, axis, index, is_default=is_range and name is None)]


def find_permutation(
    source: Labels, target: Labels, source_name: str, target_name: str = "the data"
) -> Ints | None:
    """Return the flat index in `source` of each entry of `target`; None if the order is the same.

    Raises `LabelMismatch`, whose message uses the two names, if the match is not one to one.
    """
    if source.equals(target):
        return None
    try:
        pairs = _pair_levels(_select_levels(source, target), _select_levels(target, source))
        if not pairs:
            return None
        source_keys, target_keys = _build_keys(pairs, source.shape, target.shape)
        source_order, target_order = np.lexsort(source_keys), np.lexsort(target_keys)
        if not np.array_equal(source_keys[:, source_order], target_keys[:, target_order]):
            source_entries, target_entries = (
                _list_entries([pair[side] for pair in pairs], labels.shape, keys)
                for side, labels, keys in [(0, source, source_keys), (1, target, target_keys)]
            )
            raise _describe_difference(
                [label for key, label in target_entries.items() if key not in source_entries],
                [label for key, label in source_entries.items() if key not in target_entries],
            )
    except LabelMismatch as error:
        raise LabelMismatch(
            f"The labels of {source_name} do not match those of {target_name}: {error}. Give both "
            "the same labels, or pass one through np.asarray to match by position."
        ) from None
    permutation = np.empty(target.size, np.intp)
    permutation[target_order] = source_order
    shapes = [[length for length in side.shape if length != 1] for side in (source, target)]
    is_compatible = shapes[0] == shapes[1] or min(map(len, shapes)) == 1
    is_identity = is_compatible and np.array_equal(permutation, np.arange(target.size))
    return None if is_identity else permutation


def align_values(value: Any, reference: Any, name: str, reference_name: str) -> Any:
    """Return `value` in the order of `reference` if both are labelled, and else unchanged."""
    source, target = get_labels(value), get_labels(reference)
    if source is None or target is None:
        return value
    permutation = find_permutation(source, target, name, reference_name)
    return value if permutation is None else np.ravel(value)[permutation].reshape(target.shape)


def align_covariance(cov: Any, name: str) -> tuple[Any, Labels | None]:
    """Return `cov` with its columns in the order of its rows, and the labels of that order."""
    if (labels := get_labels(cov)) is None or len(labels.shape) != 2:
        return cov, None
    rows, columns = labels.select_axes(0, 1), labels.select_axes(1, 2)
    permutation = find_permutation(columns, rows, f"the columns of {name}", "its rows")
    ordered = cov if permutation is None else np.asarray(cov)[:, permutation]
    return ordered, columns if rows.is_default and not rows.auxiliary else rows


def order_by_coordinate(value: Any, labels: Labels, coordinate: Floats) -> Any:
    """Return the vector `value` in the order of `coordinate`, if its `labels` are those numbers."""
    import pandas as pd

    if len(labels.levels) == 1 and not labels.is_default:
        codes, _ = _encode_labels(labels.levels[0].values, pd.Index(coordinate))
        if np.array_equal(np.sort(codes), np.arange(len(coordinate))):
            return getattr(value, "iloc", value)[np.argsort(codes)]
    return value


def _select_levels(labels: Labels, other: Labels) -> list[Level]:
    """Return the levels, with the auxiliary coordinates that correspond to labels of `other`.

    Such a coordinate replaces a default level. Beside an index it must agree with that index.
    """
    others, selected = other.levels + other.auxiliary, []
    for axis in sorted({level.axis for level in labels.levels}):
        levels = [level for level in labels.levels if level.axis == axis]
        is_default = levels[0].is_default
        shared = [
            coordinate
            for coordinate in labels.auxiliary
            if coordinate.axis == axis
            and any(_is_counterpart(coordinate, other_level, is_default) for other_level in others)
        ]
        selected += shared if shared and is_default else levels + shared
    return selected


def _is_counterpart(coordinate: Level, other: Level, replaces_default: bool) -> bool:
    """Return whether the auxiliary `coordinate` labels the same dimension as `other`."""
    if replaces_default and _have_same_name(coordinate, other):
        return True
    is_unnamed = replaces_default and other.name is None
    return (is_unnamed or _have_same_name(coordinate, other)) and _have_same_labels(
        coordinate, other
    )


def _pair_levels(source: list[Level], target: list[Level]) -> list[tuple[Level, Level]]:
    """Pair the levels by name, then by their sets of labels, then by position.

    The result is empty if one side has only default labels and a different number of levels.
    """
    described = f"the axes are {_format_levels(source)} and {_format_levels(target)}"
    is_unlabelled = any(all(level.is_default for level in side) for side in (source, target))
    pairs = []
    for is_match in (_have_same_name, _have_same_labels):
        matches = np.array([[is_match(a, b) for b in target] for a in source], bool)
        matches = matches.reshape(len(source), len(target))
        unique = matches & (matches.sum(axis=0) == 1) & (matches.sum(axis=1, keepdims=True) == 1)
        pairs += [(source[i], target[j]) for i, j in np.argwhere(unique)]
        source = [level for i, level in enumerate(source) if not unique[i].any()]
        target = [level for j, level in enumerate(target) if not unique[:, j].any()]
    # Axes of one length whose names differ could correspond in either order.
    is_ambiguous = len({len(level.values) for level in source}) < len(source) and all(
        level.name is not None for level in source + target
    )
    if is_unlabelled and not pairs and len(source) != len(target):
        return []
    if is_ambiguous or len(source) != len(target):
        raise LabelMismatch(described)
    return pairs + list(zip(source, target, strict=True))


def _have_same_name(source: Level, target: Level) -> bool:
    """Return whether both levels are named, with equal names."""
    return source.name is not None and source.name == target.name


def _have_same_labels(source: Level, target: Level) -> bool:
    """Return whether both levels have the same set of labels, and neither is a default."""
    if source.is_default or target.is_default:
        return False
    source_codes, target_codes = _encode_labels(source.values, target.values)
    return np.array_equal(np.unique(source_codes), np.unique(target_codes))


def _encode_labels(source: Any, target: Any) -> tuple[Ints, Ints]:
    """Return each label's index among the distinct labels of `target`; -1 if it is not there."""
    import pandas as pd

    source, target = (
        pd.Index(
            index.tolist(),
            object if isinstance(index, pd.IntervalIndex) else None,
            tupleize_cols=False,
        )
        if isinstance(index, pd.CategoricalIndex | pd.IntervalIndex) or index.dtype == object
        else index
        for index in (source, target)
    )
    distinct = target.unique()
    codes = np.array(distinct.get_indexer(source))
    if (unmatched := codes < 0).any() and len(distinct) > 1 and not distinct.hasnans:
        kinds = {source.dtype.kind, distinct.dtype.kind}
        if "f" in kinds and kinds <= set("fiu"):
            codes[unmatched] = _find_nearest(source[unmatched], distinct)
        elif kinds in ({"M"}, {"m"}) and (
            (getattr(source, "tz", None) is None) == (getattr(distinct, "tz", None) is None)
        ):
            codes[unmatched] = _find_nearest(
                *((index - distinct[0]).total_seconds() for index in (source[unmatched], distinct))
            )
    return codes, distinct.get_indexer(target)


def _find_nearest(source: Any, target: Any) -> Ints:
    """Return the index of the `target` number that equals each of `source` to round-off, or -1."""
    source, target = np.asarray(source, float), np.asarray(target, float)
    order = np.argsort(target)
    ordered = target[order]
    gaps = np.diff(ordered)
    spacing = np.minimum(np.r_[np.inf, gaps], np.r_[gaps, np.inf])
    tolerance = np.minimum(
        COORDINATE_TOLERANCE * np.maximum(np.abs(ordered), spacing), MAX_SPACING_FRACTION * spacing
    )
    nearest = np.searchsorted(ordered[:-1] + gaps / 2, source)
    return np.where(np.abs(source - ordered[nearest]) <= tolerance[nearest], order[nearest], -1)


def _encode_pair(source: Level, target: Level) -> tuple[Ints, Ints]:
    """Return integer codes that are equal where the labels of the two levels correspond."""
    source_codes, target_codes = _encode_labels(source.values, target.values)
    if (source.is_default or target.is_default) and len(source_codes) == len(target_codes):
        positions = np.arange(len(source_codes))
        is_permutation = np.array_equal(np.sort(source_codes), positions)
        if is_permutation and not np.array_equal(source_codes, target_codes):
            raise LabelMismatch(
                "one has the default index 0, 1, 2, ... and the other has those numbers in "
                "another order, so either label or position could be meant"
            )
        return positions, positions
    missing = target.values[~np.isin(target_codes, source_codes)].unique()
    extra = source.values[source_codes < 0].unique()
    if len(missing) or len(extra):
        raise _describe_difference(missing.tolist(), extra.tolist())
    return source_codes, target_codes


def _build_keys(
    pairs: list[tuple[Level, Level]], source_shape: tuple[int, ...], target_shape: tuple[int, ...]
) -> tuple[Ints, Ints]:
    """Return the codes of every entry of the source and of the target, shape (levels, entries)."""
    axes = [(source.axis, target.axis) for source, target in pairs]
    codes = [_encode_pair(*pair) for pair in pairs]
    for side in (1, 0):
        for axis in sorted({pair[side] for pair in axes}):
            members = [i for i, pair in enumerate(axes) if pair[side] == axis]
            _, first, counts = np.unique(
                [codes[i][side] for i in members], axis=1, return_index=True, return_counts=True
            )
            if (counts == 1).all():
                continue
            # Duplicates are unambiguous only if both axes list their labels in the same order.
            if not all(np.array_equal(*codes[i]) for i in members):
                levels = [pairs[i][side].values[first[counts > 1]].tolist() for i in members]
                labels = levels[0] if len(levels) == 1 else list(zip(*levels, strict=True))
                raise LabelMismatch(
                    f"there are duplicate labels {_format_labels(labels)}, and the sequences differ"
                )
            positions = np.arange(counts.sum())
            axes.append(axes[members[0]])
            codes.append((positions, positions))
    source_keys, target_keys = (
        np.array(
            [
                code[side][_get_axis_indices(shape, axis[side])]
                for axis, code in zip(axes, codes, strict=True)
            ]
        )
        for side, shape in enumerate((source_shape, target_shape))
    )
    return source_keys, target_keys


def _get_axis_indices(shape: tuple[int, ...], axis: int) -> Ints:
    """Return the index along `axis` of each entry of a flattened array."""
    return np.arange(prod(shape)) // prod(shape[axis + 1 :]) % shape[axis]


def _list_entries(levels: list[Level], shape: tuple[int, ...], keys: Ints) -> dict[Any, Any]:
    """Return the labels of each entry by its key."""
    columns = [level.values[_get_axis_indices(shape, level.axis)].tolist() for level in levels]
    return dict(zip(map(tuple, keys.T.tolist()), zip(*columns, strict=True), strict=True))


def _describe_difference(missing: list[Any], extra: list[Any]) -> LabelMismatch:
    """Return an error that lists the `missing` and the `extra` labels."""
    groups = {"missing": missing, "extra": extra}
    return LabelMismatch(
        "; ".join(
            f"{kind} labels {_format_labels(labels)}" for kind, labels in groups.items() if labels
        )
    )


def _format_labels(labels: list[Any]) -> str:
    """Return the first `MAX_LISTED_LABELS` of `labels` as text, with a count of the rest."""
    omitted = len(labels) - MAX_LISTED_LABELS
    listed = ", ".join(map(repr, labels[:MAX_LISTED_LABELS]))
    return f"{listed} and {omitted:,} more" if omitted > 0 else listed


def _format_levels(levels: list[Level]) -> str:
    """Return the names of `levels` as text."""
    names = ["unnamed" if level.name is None else repr(level.name) for level in levels]
    return f"({', '.join(names)})"
