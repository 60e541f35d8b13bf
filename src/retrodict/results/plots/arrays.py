"""Figures of forecasts and of vector parameters: histograms, bands along an axis, and maps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from retrodict.numerics.arrays import Floats
from retrodict.results.fields import get_field_draws, iter_field_groups
from retrodict.results.packing import find_packed_name
from retrodict.results.plots import bands, maps, state, style, ticks
from retrodict.results.plots.coordinates import (
    Coordinate,
    Selection,
    find_spatial_axes,
    list_coordinates,
    validate_selection,
)
from retrodict.results.plots.draws import (
    Groups,
    Names,
    compute_bands,
    compute_moments,
    flatten_draws,
    get_entry_template,
    get_prior_draws,
    select_names,
)
from retrodict.results.plots.fields import build_field_geometry, list_unzoned_fields
from retrodict.results.plots.figures import (
    FIGURE_WIDTH_INCHES,
    MAX_PANELS,
    Panel,
    allocate_panels,
    compose_figure,
    describe_omitted_panels,
    select_evenly,
)
from retrodict.results.plots.geometry import PlotGeometry
from retrodict.results.plots.histograms import draw_histogram
from retrodict.results.plots.series import Series, SeriesLayout, arrange_series

MIN_MAP_SIDE = 9  # an unlabelled table with a shorter side is a set of series
MIN_MESH_VALUES = 16  # a shorter forecast may have a mesh's size by chance
MIN_LOG_SPREAD, MIN_LOG_RANGE = 30, 1000  # ratios within one entry's band, and between entries
MAX_PRIOR_RANGE_RATIO = 5
MAX_NARROW_PANEL_ENTRIES, MAX_STACKED_PANELS = 40, 4


@dataclass(frozen=True, eq=False)
class ArrayDraws:
    """The `draws` (chain, draw, ...) of one forecast or parameter, and any of its `prior`."""

    name: str
    draws: xr.DataArray
    prior: xr.DataArray | None = None

    @property
    def label(self) -> str:
        return style.format_label(self.name, self.draws.attrs)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.draws.shape[2:]

    @cached_property
    def coordinates(self) -> list[Coordinate]:
        return list_coordinates(get_entry_template(self.draws))

    @cached_property
    def rows(self) -> Floats:
        """The draws, shape (draws, entries)."""
        return flatten_draws(self.draws)


def _needs_log_scale(quantiles: Floats, is_band: bool) -> bool:
    """Return whether the `quantiles` of a series, shape (5, entries), span decades."""
    quantiles = quantiles[:, np.isfinite(quantiles).all(axis=0)]
    if not quantiles.size or quantiles.min() <= 0:
        return False
    has_wide_range = not is_band and quantiles.max() > MIN_LOG_RANGE * quantiles.min()
    return bool(has_wide_range or np.median(quantiles[4] / quantiles[0]) > MIN_LOG_SPREAD)


def _draw_series(axes: Axes, array: ArrayDraws, series: Series) -> None:
    """Draw the quantile bands of `series`, over the 90% band of any prior."""
    quantiles = compute_bands(array.rows, series.indices)
    is_band = bands.is_curve(series, quantiles[2])
    is_log = _needs_log_scale(quantiles, is_band)
    bands.draw_bands(axes, series, quantiles, is_band, bands.POSTERIOR_BANDS)
    if array.prior is not None:
        edges = compute_bands(flatten_draws(array.prior), series.indices)[::4]
        limits, prior_range = axes.get_ylim(), np.ptp(edges)
        options = {"color": style.PRIOR_COLOUR, "label": "90% of the prior", "zorder": 0.5}
        bands.draw_interval(axes, series, edges, is_band, **options)
        is_log = is_log and bool(edges.min() > 0)
        if not is_log and prior_range > MAX_PRIOR_RANGE_RATIO * np.ptp(limits):
            axes.set_ylim(limits)
    axes.set_ylabel(array.label)
    ticks.set_scale(axes, "y", is_log)
    bands.format_x_axis(axes, series.x)
    bands.set_panel_title(axes, series.title)


def _build_series_panel(array: ArrayDraws, series: Series) -> Panel:
    """Return the panel of `series`: its bands, or a histogram if it has one entry."""
    if len(series.indices) > 1:
        return Panel(partial(_draw_series, array=array, series=series))
    label = ", ".join(filter(None, [array.label, series.title]))
    return Panel(partial(draw_histogram, label=label, draws=array.rows[:, series.indices[0]]))


def _list_meshes(groups: Groups) -> list[tuple[tuple[int, ...], PlotGeometry]]:
    """Return each shape that values on the result's meshes may have, with its geometry."""
    meshes = [
        (get_field_draws(groups, name).shape[2:], build_field_geometry(groups, name))
        for name, group in iter_field_groups(groups)
        if "zones" not in group
    ]
    if state.STATE_GROUP in groups and "points" in groups[state.STATE_GROUP]:
        mesh = state.build_state_geometry(groups)
        meshes.append((mesh.points.shape[1:], mesh))
        if mesh.cells is not None:
            meshes.append((mesh.cells.shape[1:], replace(mesh, is_cellwise=True)))
    return [item for item in meshes if item[1].dimension > 1]


def _build_mesh_panels(
    groups: Groups, array: ArrayDraws, layout: SeriesLayout
) -> tuple[list[Panel], int] | None:
    """Return the maps of `array`, and their total number, if its last axes are on a mesh."""
    candidates: list[tuple[tuple[int, ...], PlotGeometry | None]] = [*_list_meshes(groups)]
    if state.STATE_GROUP in groups and "points" in groups[state.STATE_GROUP]:
        candidates.insert(0, (groups[state.STATE_GROUP]["mean"].shape, None))
    for shape, geometry in candidates:
        mesh_dims = set(array.draws.dims[-len(shape) :])
        on_mesh = [item for item in array.coordinates if mesh_dims & set(item.dims)]
        if (
            array.shape[-len(shape) :] != shape
            or (size := prod(shape)) < MIN_MESH_VALUES
            or not all(item.is_default for item in on_mesh)
            or len(layout.indices) % size
        ):
            continue
        slices, count = maps.slice_entries(array.coordinates, layout.indices, on_mesh)
        panels = []
        for title, indices in slices:
            if len(indices) != size:
                return None
            label = ", ".join(filter(None, [array.label, title]))
            mean, sd = compute_moments(array.rows, np.sort(indices))
            panels += (
                state.build_forecast_panels(groups, label, mean, sd)
                if geometry is None
                else maps.build_moment_panels(geometry.cut_section(), label, mean, sd)
            )
        return panels, len(panels) * count // len(slices)
    return None


def _find_table_axes(array: ArrayDraws) -> list[Coordinate]:
    """Return the horizontal and vertical axes of `array` if its last two axes form an image."""
    axes = [item for item in array.coordinates if item.name in array.draws.dims[2:][-2:]]
    if len(axes) < 2 or any(
        item.is_identifier or item.is_date or len(item.levels) < MIN_MAP_SIDE for item in axes
    ):
        return []
    return axes[::-1] if all(item.is_default for item in axes) else axes


def _build_map_panels(
    groups: Groups, array: ArrayDraws, layout: SeriesLayout
) -> tuple[list[Panel], int] | None:
    """Return the maps of `array` and their total number, or None if it is not spatial."""
    if mesh_panels := _build_mesh_panels(groups, array, layout):
        return mesh_panels
    axes = maps.find_map_axes(array.coordinates, layout.indices) or _find_table_axes(array)
    if not axes or any(
        len(np.unique(axis.codes[layout.indices])) < min(len(axis.levels), 3) for axis in axes
    ):
        return None
    slices, count = maps.slice_maps(array.coordinates, layout.indices, axes)
    panels = []
    for title, indices, geometry in slices:
        if find_spatial_axes(axes):
            geometry = maps.attach_sensors(geometry, groups)
        label = ", ".join(filter(None, [array.label, title]))
        panels += maps.build_moment_panels(geometry, label, *compute_moments(array.rows, indices))
    return panels, 2 * count


def _plot_arrays(
    groups: Groups, arrays: Sequence[ArrayDraws], select: Selection, x: str | None, max_panels: int
) -> Figure:
    """Return a figure of `arrays`, with the maps first. With `x`, there are no maps."""
    validate_selection([item for array in arrays for item in array.coordinates], select, x)
    map_panels: list[Panel] = []
    unmapped, total_count = [], 0
    for array in arrays:
        layout = arrange_series(array.coordinates, prod(array.shape), select, x)
        if x is None and array.shape and (mapped := _build_map_panels(groups, array, layout)):
            map_panels += mapped[0]
            total_count += mapped[1]
        else:
            unmapped.append((array, layout))
    counts = [layout.series_count for _, layout in unmapped]
    panels = map_panels[:MAX_PANELS] + [
        _build_series_panel(array, layout.build_series(index))
        for (array, layout), count in zip(
            unmapped, allocate_panels(counts, max_panels), strict=True
        )
        for index in select_evenly(layout.series_count, count)
    ]
    note = describe_omitted_panels(len(panels), total_count + sum(counts))
    has_many_bars = any(
        len(layout.x.levels) > MAX_NARROW_PANEL_ENTRIES
        and (layout.x.is_default or layout.x.is_identifier)
        for _, layout in unmapped
    )
    if has_many_bars and not map_panels and len(panels) <= MAX_STACKED_PANELS:
        return compose_figure(panels, note, 1, row_height=2.2, width=FIGURE_WIDTH_INCHES)
    return compose_figure(panels, note, 2 if map_panels else None)


@style.use_style()
def plot_forecast(
    groups: Groups, names: Names, select: Selection, x: str | None, max_panels: int
) -> Figure:
    """Return a figure of the forecasts `names`."""
    available = list(map(str, groups["forecasts"])) if "forecasts" in groups else []
    names = select_names(names, available, "forecast")
    arrays = [ArrayDraws(name, groups["forecasts"][name]) for name in names]
    return _plot_arrays(groups, arrays, select, x, max_panels)


def list_vectors(groups: Groups) -> list[str]:
    """Return the names of the parameters that have several entries, and no mesh of their own."""
    excluded_names = [*list_unzoned_fields(groups), find_packed_name(groups["posterior"])]
    return [
        str(name)
        for name, array in groups["posterior"].items()
        if prod(array.shape[2:]) > 1 and name not in excluded_names
    ]


@style.use_style()
def plot_vector(
    groups: Groups, names: Names, select: Selection, x: str | None, max_panels: int
) -> Figure:
    """Return a figure of the intervals of each entry of the vector parameters `names`."""
    arrays = [
        ArrayDraws(name, groups["posterior"][name], get_prior_draws(groups, name))
        for name in select_names(names, list_vectors(groups), "vector parameter")
    ]
    return _plot_arrays(groups, arrays, select, x, max_panels)
