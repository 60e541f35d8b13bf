"""The names and coordinates of an array's axes, which a result attaches to its variables.

`labels.py` matches two labelled arrays; this module only describes one. It needs neither pandas
nor xarray, so that a model or a project file can describe its arrays without importing them.
"""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np

from retrodict.numerics.arrays import Flags, Floats

POSITION_NAMES = ("x", "y", "z")


@dataclass(frozen=True, eq=False)
class Dimension:
    """One axis of `size` entries. `labels` is an array or a pandas Index with one for each."""

    size: int
    name: Any = None
    labels: Any = None
    attributes: Mapping[str, Any] = field(default_factory=dict)  # `long_name` and `units`


@dataclass(frozen=True, eq=False)
class Coordinate:
    """Further labels, which vary along the axes `axis_indices` and need not be distinct."""

    name: Any
    axis_indices: tuple[int, ...]
    values: Any
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Axes:
    """The `dimensions` and `coordinates` of an array, and the `attributes` of its values."""

    dimensions: tuple[Dimension, ...]
    coordinates: tuple[Coordinate, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_shape(cls, shape: tuple[int, ...]) -> Self:
        """Return the axes of an array of `shape` without names or labels."""
        return cls(tuple(map(Dimension, shape)))

    @classmethod
    def from_labels(cls, name: Any, labels: Any) -> Self:
        """Return the axes of a vector whose dimension `name` has these `labels`."""
        return cls((Dimension(len(labels), name, labels),))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(dimension.size for dimension in self.dimensions)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def drop_coordinates(self) -> Self:
        """Return these axes with only the labels of their dimensions."""
        return replace(self, coordinates=())

    def list_flat_labels(self) -> tuple[Coordinate, ...]:
        """Return the dimensions' labels and the coordinates, each with a value for every entry."""
        if not self.coordinates and all(item.labels is None for item in self.dimensions):
            return ()
        return self.select_entries(np.ones(self.size, bool)).coordinates

    def broadcast(self, shape: tuple[int, ...]) -> "Axes | None":
        """Return the axes broadcast to `shape` by further leading axes; None if they cannot be."""
        if not self.shape or self.shape != shape[-len(self.shape) :]:
            return None
        axes = replace(self, attributes={})
        for size in reversed(shape[: -len(self.shape)]):
            axes = axes.prepend_dimension(Dimension(size))
        return axes

    def prepend_dimension(self, dimension: Dimension) -> Self:
        """Return the axes of a stack of these arrays along a first axis, `dimension`."""
        coordinates = (
            replace(coordinate, axis_indices=tuple(i + 1 for i in coordinate.axis_indices))
            for coordinate in self.coordinates
        )
        return replace(
            self, dimensions=(dimension, *self.dimensions), coordinates=tuple(coordinates)
        )

    def reshape(self, shape: tuple[int, ...]) -> "Axes | None":
        """Return the axes of the array reshaped to `shape`, or None if the sizes differ."""
        if prod(shape) != self.size:
            return None
        if shape == self.shape:
            return self
        if len(shape) == 1 and sum(size > 1 for size in self.shape) == 1:
            # Only axes of length 1 are removed, so the long one keeps its name.
            kept = max(self.dimensions, key=lambda dimension: dimension.size)
            bare = replace(self, dimensions=tuple(map(Dimension, self.shape)))
            return Axes((kept,), bare.list_flat_labels(), self.attributes)
        coordinates = [
            _fold_coordinate(coordinate, shape) for coordinate in self.list_flat_labels()
        ]
        return Axes(tuple(map(Dimension, shape)), tuple(coordinates), self.attributes)

    def select_entries(self, mask: Flags) -> "Axes":
        """Return the axes of the vector of the entries that the flat `mask` selects."""
        indices = np.unravel_index(np.flatnonzero(mask), self.shape)

        def select_values(coordinate: Coordinate) -> Coordinate:
            """Return `coordinate` with one value for each selected entry."""
            selection = [indices[i] for i in coordinate.axis_indices]
            values = coordinate.values[tuple(selection) if selection[1:] else selection[0]]
            return replace(coordinate, axis_indices=(0,), values=values)

        labelled = [
            Coordinate(dimension.name, (i,), dimension.labels, dimension.attributes)
            for i, dimension in enumerate(self.dimensions)
            if dimension.labels is not None
        ]
        coordinates = tuple(map(select_values, [*labelled, *self.coordinates]))
        return Axes(
            (
                Dimension(
                    len(indices[0]),
                ),
            ),
            coordinates,
            self.attributes,
        )

    def complete_with(self, other: "Axes | None") -> "Axes":
        """Return these axes, with what they lack taken from `other`, which has the same entries."""
        if other is None or (other := other.reshape(self.shape)) is None:
            return self
        dimensions, candidates = [], list(other.coordinates)
        for i, (dimension, supplied) in enumerate(
            zip(self.dimensions, other.dimensions, strict=True)
        ):
            source = supplied if dimension.labels is None else dimension
            if supplied.labels is None or are_labels_equal(source.labels, supplied.labels):
                dimension = replace(
                    source, name=supplied.name if dimension.name is None else dimension.name
                )
            else:  # such as a model's days beside the data's dates
                candidates.append(
                    Coordinate(supplied.name, (i,), supplied.labels, supplied.attributes)
                )
            dimensions.append(dimension)
        names = {d.name for d in dimensions} | {c.name for c in self.coordinates}
        names.discard(None)
        if self.coordinates or any(item.labels is not None for item in self.dimensions):
            names.add(None)  # without a name, a coordinate may repeat one of these
        additions = tuple(c for c in candidates if c.name not in names)
        return Axes(
            tuple(dimensions), self.coordinates + additions, {**other.attributes, **self.attributes}
        )

    def equals(self, other: "Axes") -> bool:
        """Return whether `other` has the same names and labels."""
        return (
            (self.shape, len(self.coordinates)) == (other.shape, len(other.coordinates))
            and all(
                a.name == b.name and are_labels_equal(a.labels, b.labels)
                for a, b in zip(self.dimensions, other.dimensions, strict=True)
            )
            and all(
                a.name == b.name and are_labels_equal(a.values, b.values)
                for a, b in zip(self.coordinates, other.coordinates, strict=True)
            )
        )


class OutputDescription(NamedTuple):
    """What a model knows of its outputs without a solve."""

    axes: Axes | None = None
    sensor_points: Floats | None = None  # (dimension, sensors)


@dataclass(frozen=True, eq=False)
class LabelledArray:
    """`values` whose `axes` label a result, and are not matched against a model's outputs."""

    values: Floats
    axes: Axes

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return np.array(self.values, dtype, copy=copy)


NO_AXES: Mapping[Any, Axes | None] = MappingProxyType({})


def are_labels_equal(first: Any, second: Any) -> bool:
    """Return whether two arrays of labels, either of which may be None, are the same."""
    if first is None or second is None:
        return first is second
    if getattr(first, "tz", None) != getattr(second, "tz", None):
        return False
    first, second = np.asarray(first), np.asarray(second)
    if first.shape != second.shape or (first.dtype.kind in "mM") != (second.dtype.kind in "mM"):
        return False
    if "O" in (first.dtype.kind, second.dtype.kind):  # pandas.NA has no truth value
        return np.array_equal(first.astype(str), second.astype(str))
    return bool(((first == second) | ((first != first) & (second != second))).all())


def _fold_coordinate(coordinate: Coordinate, shape: tuple[int, ...]) -> Coordinate:
    """Return the flat `coordinate` for an array of `shape`, on only the axes where it varies."""
    if len(shape) == 1:
        return coordinate
    values, indices = np.asarray(coordinate.values), np.arange(prod(shape)).reshape(shape)
    for axis in np.argsort(shape, kind="stable")[::-1].tolist():
        line = np.moveaxis(indices, axis, -1).reshape(-1, shape[axis])
        if are_labels_equal(values[line], values[np.broadcast_to(line[0], line.shape)]):
            return replace(coordinate, axis_indices=(axis,), values=coordinate.values[line[0]])
    return replace(coordinate, axis_indices=tuple(range(len(shape))), values=values[indices])


def get_axes(value: Any) -> Axes | None:
    """Return the axes of a Series, DataFrame or DataArray, and None for any other value."""
    pandas, xarray = sys.modules.get("pandas"), sys.modules.get("xarray")
    if pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame):
        return _get_pandas_axes(value)
    if xarray is not None and isinstance(value, xarray.DataArray):
        return _get_xarray_axes(value)
    return None


def find_axes(shape: tuple[int, ...], *values: Any) -> Axes | None:
    """Return the axes of the first labelled one of `values`, broadcast to `shape`, or None."""
    for axes in map(get_axes, values):
        if axes and (broadcast_axes := axes.broadcast(shape)):
            return broadcast_axes
    return None


def _get_pandas_axes(value: Any) -> Axes:
    """Return the axes of a Series or a DataFrame. The levels of a MultiIndex are coordinates."""
    import pandas as pd

    dimensions, coordinates = [], []
    for axis, index in enumerate(value.axes):
        if isinstance(index, pd.MultiIndex):
            dimensions.append(Dimension(len(index)))
            coordinates += [
                Coordinate(name, (axis,), index.get_level_values(i))
                for i, name in enumerate(index.names)
            ]
        else:
            is_default = isinstance(index, pd.RangeIndex) and (index.start, index.step) == (0, 1)
            dimensions.append(Dimension(len(index), index.name, None if is_default else index))
    name = {"long_name": value.name} if value.ndim == 1 and isinstance(value.name, str) else {}
    return Axes(tuple(dimensions), tuple(coordinates), name | value.attrs)


def _get_xarray_axes(value: Any) -> Axes:
    """Return the axes of a DataArray, without its scalar coordinates."""
    variables, dimensions, coordinates = dict(value.coords.variables), [], []
    for name, size in zip(value.dims, value.shape, strict=True):
        variable = variables.pop(name, None)
        index = None if variable is None else variable.to_index()
        dimensions.append(
            Dimension(
                size,
                None if re.fullmatch(r"dim_\d+", str(name)) else name,
                None if index is None or index.nlevels > 1 else index,
                {} if variable is None else dict(variable.attrs),
            )
        )
    for name, variable in variables.items():
        if variable.ndim:
            values = variable.to_index() if variable.ndim == 1 else variable.values
            values = values.get_level_values(name) if getattr(values, "nlevels", 1) > 1 else values
            axis_indices = tuple(map(value.dims.index, variable.dims))
            coordinates.append(Coordinate(name, axis_indices, values, dict(variable.attrs)))
    long_name = {"long_name": value.name} if isinstance(value.name, str) else {}
    return Axes(tuple(dimensions), tuple(coordinates), long_name | value.attrs)
