"""Figures of the data against the posterior or the prior predictions."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, NullLocator

from retrodict.numerics.arrays import Floats
from retrodict.results.plots import bands, maps, style, ticks
from retrodict.results.plots.coordinates import Selection
from retrodict.results.plots.draws import Groups, Names, compute_bands
from retrodict.results.plots.figures import (
    MAX_PANELS,
    Panel,
    allocate_panels,
    compose_figure,
    describe_omitted_panels,
    select_evenly,
)
from retrodict.results.plots.observations import Observations, read_data_sets
from retrodict.results.plots.residuals import draw_markers, draw_series_residuals
from retrodict.results.plots.series import Series, SeriesLayout, arrange_series

PREDICTION_BANDS = bands.POSTERIOR_BANDS._replace(labels=("90% of predictions", "50%", "median"))
REPLICATE_COLOUR = "#e4eaf3"
MAX_ERROR_BARS_PER_INCH = 40
MIN_LOG_RATIO = 300  # of the largest to the smallest count or prior prediction on a log axis
MAX_PRIOR_CURVES = 8


def _draw_data(axes: Axes, data: Observations, series: Series) -> None:
    """Draw the data of `series`, with error bars for additive noise, and mark the missing ones."""
    x, values = series.positions, data.values[series.indices]
    censoring = data.censoring[series.indices]
    if data.is_additive and len(x) <= MAX_ERROR_BARS_PER_INCH * bands.get_width_inches(axes):
        sd = np.where(censoring == 0, data.noise_sd[series.indices], np.nan)
        axes.vlines(x, values - sd, values + sd, color=style.DATA_COLOUR, linewidth=0.6, zorder=2)
    draw_markers(axes, x, values, censoring, "data")
    if (missing_mask := np.isnan(values)).any():
        axes.plot(
            x[missing_mask],
            np.full(missing_mask.sum(), 0.025),
            "x",
            color=style.REFERENCE_COLOUR,
            markersize=3,
            markeredgewidth=0.6,
            transform=axes.get_xaxis_transform(),
            rasterized=missing_mask.sum() > style.MIN_RASTERISED_POINTS,
            label="missing",
        )


def _set_count_scale(axes: Axes, counts: Floats) -> None:
    """Give the vertical axis whole ticks, and a logarithmic scale if `counts` span decades."""
    if counts.size and counts.max() > MIN_LOG_RATIO * max(counts.min(), 1):
        axes.set_yscale("symlog", linthresh=1, linscale=0.4)
        axes.yaxis.set_major_locator(FixedLocator([0, *10.0 ** np.arange(19)]))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(ticks.PowerFormatter())
        axes.set_ylim(bottom=-0.4 if counts.min() < 1 else None)
    else:
        ticks.set_linear_ticks(axes.yaxis, is_integer=True)


def _format_axes(axes: Axes, data: Observations, series: Series, is_log: bool) -> None:
    """Set the title, the labels and the scales of the panel of `series`."""
    if data.is_count and not is_log:
        values = data.values[series.indices]
        _set_count_scale(axes, values[np.isfinite(values)])
    else:
        ticks.set_scale(axes, "y", is_log)
    axes.set_ylabel(data.label)
    bands.format_x_axis(axes, series.x)
    bands.set_panel_title(axes, data.format_title(series.title))


def _draw_fit(axes: Axes, data: Observations, series: Series) -> None:
    """Draw the data of `series` over the bands of the posterior predictions."""
    quantiles = compute_bands(data.predictions, series.indices)
    if np.isfinite(quantiles).any():
        is_band = bands.is_curve(series, quantiles[2])
        if not data.is_additive and data.replicates is not None:
            edges = compute_bands(data.replicates, series.indices)[::4]
            options = {"color": REPLICATE_COLOUR, "label": "90% with noise", "zorder": 0.9}
            bands.draw_interval(axes, series, edges, is_band, **options)
        bands.draw_bands(axes, series, quantiles, is_band, PREDICTION_BANDS)
    _draw_data(axes, data, series)
    _format_axes(axes, data, series, data.is_log)


def _draw_prior_predictive(axes: Axes, data: Observations, series: Series) -> None:
    """Draw the data of `series` over the bands of the prior predictive, and a few predictions."""
    draws = data.predictions if data.replicates is None else data.replicates
    quantiles = compute_bands(draws, series.indices)
    is_band = bands.is_curve(series, compute_bands(data.predictions, series.indices)[2])
    bands.draw_bands(axes, series, quantiles, is_band, bands.PRIOR_BANDS)
    _draw_data(axes, data, series)
    extent = np.append(quantiles[::4], data.values[series.indices])
    extent = extent[np.isfinite(extent)]
    is_wide = extent.size > 0 and 0 < MIN_LOG_RATIO * extent.min() < extent.max()
    _format_axes(axes, data, series, data.is_log or is_wide)
    if is_band:
        axes.set_ylim(axes.get_ylim())  # a single prediction may lie far outside the bands
        curves = data.predictions[select_evenly(len(data.predictions), MAX_PRIOR_CURVES)]
        lines = axes.plot(
            series.positions,
            curves[:, series.indices].T,
            color=style.POSTERIOR_COLOUR,
            linewidth=0.5,
            alpha=0.5,
            zorder=1.5,
        )
        lines[0].set_label("predictions")


def _build_grid_panels(data: Observations, map_slice: maps.MapSlice) -> list[Panel]:
    """Return maps of the data and of the median prediction of `map_slice`, on one colour scale."""
    values = data.values[map_slice.indices]
    median = compute_bands(data.predictions, map_slice.indices)[2]
    colours = maps.build_colour_scale([values, median], style.MEAN_COLOURMAP, data.is_log)
    suffix = f", {map_slice.title}" * bool(map_slice.title)
    return [
        maps.build_map_panel(map_slice.geometry, f"{data.label}: {kind}{suffix}", shown, colours)
        for kind, shown in [("observed", values), ("predicted", median)]
    ]


def _list_shown_series(data: Observations, layout: SeriesLayout, count: int) -> list[Series]:
    """Return `count` evenly spaced series of `layout`: those with data first, then the others."""
    observed = np.unique(layout.series_indices[np.isfinite(data.values[layout.indices])])
    selected: list[int] = []
    for candidates in (observed, np.setdiff1d(np.arange(layout.series_count), observed)):
        selected.extend(candidates[select_evenly(len(candidates), count - len(selected))])
    return [layout.build_series(index) for index in selected]


@style.use_style()
def plot_fit(
    groups: Groups, names: Names, select: Selection, x: str | None, residuals: bool, max_panels: int
) -> Figure:
    """Return a figure of the data sets `names` against the posterior predictions."""
    data_sets = read_data_sets(groups, names, select, x, "posterior_predictive")
    layouts = [arrange_series(data.coordinates, data.values.size, select, x) for data in data_sets]
    allocation = allocate_panels([layout.series_count for layout in layouts], max_panels)
    map_panels, panels, total_count = [], [], 0
    for data, layout, count in zip(data_sets, layouts, allocation, strict=True):
        axes = [] if x else maps.find_map_axes(data.coordinates, layout.indices)
        has_few_time_series = layout.x.is_time and layout.series_count <= MAX_PANELS
        if axes and axes[0].dims != axes[1].dims and not has_few_time_series:
            slices, slice_count = maps.slice_maps(data.coordinates, layout.indices, axes)
            map_panels += [panel for item in slices for panel in _build_grid_panels(data, item)]
            total_count += 2 * slice_count
            continue
        total_count += layout.series_count
        for series in _list_shown_series(data, layout, count):
            strip = partial(
                draw_series_residuals, data=data, series=series, label="residual\n/ noise"
            )
            has_strip = residuals and data.has_predictions
            draw = partial(_draw_fit, data=data, series=series)
            panels.append(Panel(draw, draw_strip=strip if has_strip else None))
    note = describe_omitted_panels(len(map_panels) + len(panels), total_count)
    return compose_figure(map_panels + panels, note, 2 if map_panels else None)


@style.use_style()
def plot_prior_predictive(
    groups: Groups, names: Names, select: Selection, x: str | None, max_panels: int
) -> Figure:
    """Return a figure of the data sets `names` against the prior predictive distribution."""
    data_sets = read_data_sets(groups, names, select, x, "prior_predictive")
    layouts = [arrange_series(data.coordinates, data.values.size, select, x) for data in data_sets]
    counts = [layout.series_count for layout in layouts]
    panels = [
        Panel(partial(_draw_prior_predictive, data=data, series=series))
        for data, layout, count in zip(
            data_sets, layouts, allocate_panels(counts, max_panels), strict=True
        )
        for series in _list_shown_series(data, layout, count)
    ]
    return compose_figure(panels, describe_omitted_panels(len(panels), sum(counts)))
