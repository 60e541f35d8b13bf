"""Map panels, and the geometry of the arrays that can be mapped."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize

from retrodict.numerics.arrays import Floats, Ints
from retrodict.results.plots import style, ticks
from retrodict.results.plots.coordinates import (
    Coordinate,
    find_spatial_axes,
    is_transect,
    list_coordinates,
)
from retrodict.results.plots.draws import Groups
from retrodict.results.plots.figures import Panel, select_evenly
from retrodict.results.plots.geometry import PlotGeometry
from retrodict.results.plots.series import arrange_series

MAX_SLICES = 3
MAX_TITLE_LENGTH = 36
MAX_MARKED_SENSORS = 2000
MIN_SCATTERED_POINTS = 6


class MapSlice(NamedTuple):
    """The entries at `indices` of a flattened array, which form one map."""

    title: str
    indices: Ints
    geometry: PlotGeometry


def build_colour_scale(values: Any, colourmap: str, is_log: bool = False) -> dict[str, Any]:
    """Return the options `cmap` and `norm` for `values`, symmetric for the signed colour map."""
    finite = np.asarray(values)[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 1.0)
    if colourmap == style.SIGNED_COLOURMAP:
        low, high = -max(-low, high), max(-low, high)
    return {"cmap": colourmap, "norm": (LogNorm if is_log and low > 0 else Normalize)(low, high)}


def add_colour_bar(axes: Axes, image: Any, width: float = 0.045, **options: Any) -> None:
    """Add a colour bar for `image` at the right of `axes`. `width` is a fraction of theirs."""
    bar = axes.figure.colorbar(image, cax=axes.inset_axes((1 + width, 0, width, 1)), **options)
    is_log = isinstance(image.norm, LogNorm)
    (ticks.set_log_ticks if is_log else ticks.set_linear_ticks)(bar.ax.yaxis)
    bar.ax.yaxis.set_offset_position("left")


def draw_map(
    axes: Axes, geometry: PlotGeometry, title: str, values: Floats, colours: dict[str, Any]
) -> None:
    """Draw `values` on the two-dimensional `geometry`, with its sensors and a colour bar."""
    add_colour_bar(axes, geometry.draw_values(axes, values, **colours))
    if geometry.sensors is not None and 0 < geometry.sensors.shape[1] <= MAX_MARKED_SENSORS:
        size = np.clip(22 / np.sqrt(geometry.sensors.shape[1]), 1.5, 4)
        marker = {"mfc": "white", "mec": "black", "mew": size / 7, "ms": size, "clip_on": False}
        inside_mask = np.ones(geometry.sensors.shape[1], bool)
        for positions, limits in zip(geometry.sensors, axes.viewLim.get_points().T, strict=True):
            inside_mask &= np.abs(positions - limits.mean()) <= 0.501 * np.ptp(limits)
        axes.plot(*geometry.sensors[:, inside_mask], "o", label="sensors", zorder=3, **marker)
    full_title = ", ".join(filter(None, [title, geometry.subtitle]))
    if len(full_title) > MAX_TITLE_LENGTH:
        full_title = full_title.replace(": ", ":\n", 1)
    axes.set_title(full_title, y=1)  # a fixed height is faster to lay out
    axes.set(xlabel=geometry.axis_labels[0], ylabel=geometry.axis_labels[1])
    axes.set_box_aspect(geometry.aspect)
    axes.spines[:].set_visible(True)
    for axis in (axes.xaxis, axes.yaxis):
        ticks.set_linear_ticks(axis, 4 if axis is axes.xaxis or geometry.aspect > 0.4 else 2)
    if geometry.axis_labels[1].lower().startswith("depth"):
        axes.invert_yaxis()


def build_map_panel(
    geometry: PlotGeometry, title: str, values: Floats, colours: dict[str, Any]
) -> Panel:
    """Return a panel that maps `values` on `geometry`."""
    draw = partial(draw_map, geometry=geometry, title=title, values=values, colours=colours)
    return Panel(draw, geometry.aspect)


def build_moment_panels(
    geometry: PlotGeometry, label: str, mean: Floats, sd: Floats
) -> list[Panel]:
    """Return the map panels of the `mean` and the `sd` of the quantity `label`."""
    return [
        build_map_panel(
            geometry,
            f"{label}: {statistic}",
            values,
            build_colour_scale(geometry.interpolate_values(values), colourmap),
        )
        for statistic, values, colourmap in [
            ("mean", mean, style.MEAN_COLOURMAP),
            ("standard deviation", sd, style.SD_COLOURMAP),
        ]
    ]


def attach_sensors(geometry: PlotGeometry, groups: Groups) -> PlotGeometry:
    """Return `geometry` with the positions of the sensors of every data set that has them."""
    constants = groups["constant_data"].data_vars if "constant_data" in groups else {}
    positions = [
        array.transpose("axis", ...).values.reshape(array.sizes["axis"], -1)
        for name, array in constants.items()
        if str(name).endswith("sensor_points") and "axis" in array.dims
    ]
    for array in groups["observed_data"].values() if "observed_data" in groups else ():
        if axes := find_spatial_axes(list_coordinates(array)):
            positions.append(np.array([axis.entry_positions for axis in axes]))
    if not (positions := [item for item in positions if len(item) == geometry.dimension]):
        return geometry
    points = np.hstack(positions)
    return replace(geometry, sensors=np.unique(points[:, np.isfinite(points).all(axis=0)], axis=1))


def slice_entries(
    coordinates: Sequence[Coordinate], indices: Ints, axes: Sequence[Coordinate]
) -> tuple[list[tuple[str, Ints]], int]:
    """Return the title and the entries of up to `MAX_SLICES` maps, and the number of all maps.

    The entries at `indices` form one map over `axes` for each label of the other dimensions.
    """
    mapped_dims = {dimension for axis in axes for dimension in axis.dims}
    others = [item for item in coordinates if not mapped_dims & set(item.dims)]
    selected = [item.select_entries(indices) for item in (axes[0], *others)]
    layout = arrange_series(selected, len(indices), x=axes[0].name)
    shown = map(layout.build_series, select_evenly(layout.series_count, MAX_SLICES))
    return [(series.title, indices[series.indices]) for series in shown], layout.series_count


def slice_maps(
    coordinates: Sequence[Coordinate], indices: Ints, axes: Sequence[Coordinate]
) -> tuple[list[MapSlice], int]:
    """Return the maps of `slice_entries` with their geometry, and the number of all maps."""
    slices, count = slice_entries(coordinates, indices, axes)
    return [_build_slice(title, entries, axes) for title, entries in slices], count


def _build_slice(title: str, indices: Ints, axes: Sequence[Coordinate]) -> MapSlice:
    """Return the map of the entries at `indices`: a grid if they fill one, or else points."""
    x, y = (axis.select_entries(indices) for axis in axes)
    is_isotropic = bool(find_spatial_axes(axes)) or (x.is_default and y.is_default)
    options: dict[str, Any] = {"axis_labels": (x.label, y.label), "is_isotropic": is_isotropic}
    flat_codes, counts = x.codes * len(y.levels) + y.codes, (len(x.levels), len(y.levels))
    if min(counts) > 1 and counts[0] * counts[1] == len(np.unique(flat_codes)) == len(indices):
        geometry = PlotGeometry.from_grid(x.level_positions, y.level_positions, **options)
        return MapSlice(title, indices[np.argsort(flat_codes)], geometry)
    points = np.array([x.entry_positions, y.entry_positions])
    located_mask = np.isfinite(points).all(axis=0)
    return MapSlice(title, indices[located_mask], PlotGeometry(points[:, located_mask], **options))


def find_map_axes(coordinates: Sequence[Coordinate], indices: Ints) -> list[Coordinate]:
    """Return the spatial axes of the entries at `indices` if a map suits them, or else none.

    Sites that have a name or a time series each are better drawn as series, unless on a grid.
    """
    selected = [item.select_entries(indices) for item in coordinates]
    if not (axes := find_spatial_axes(selected)):
        return []
    x, y = axes
    if x.dims == y.dims and len(x.dims) == 1:
        location_count = len(np.unique(x.codes * len(y.levels) + y.codes))
        if is_transect(axes) or location_count < max(len(indices), MIN_SCATTERED_POINTS):
            return []
    return [item for axis in axes for item in coordinates if item.name == axis.name]
