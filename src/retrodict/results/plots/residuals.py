"""Figures of the residuals, in units of the noise."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from retrodict.errors import InputError
from retrodict.numerics.arrays import Floats, Ints
from retrodict.results.plots import bands, maps, style, ticks
from retrodict.results.plots.coordinates import Coordinate, Selection
from retrodict.results.plots.draws import Groups, Names
from retrodict.results.plots.figures import (
    FIGURE_WIDTH_INCHES,
    Panel,
    allocate_panels,
    compose_figure,
)
from retrodict.results.plots.geometry import compute_cell_edges
from retrodict.results.plots.observations import Observations, read_data_sets
from retrodict.results.plots.series import Series, SeriesLayout, arrange_series

MAX_BLOCKS = 200  # blocks of pooled residuals along each axis
MAX_SERIES_LABELS = 12
COLOUR_LIMIT = 4
MAX_FOREGROUND_POINTS, DENSE_COLOUR = 1000, "#7d8590"
RESIDUAL_LABEL = "residual / noise"


def draw_markers(
    axes: Axes, x: Floats, y: Floats, censoring: Floats, label: str | None = None
) -> None:
    """Draw `y` as dots, and each censored value as a triangle that points to the true value."""
    count = np.isfinite(y).sum()
    size = np.clip(15 * np.sqrt(bands.get_width_inches(axes) / max(count, 1)), 1, 3.6)
    options: dict[str, Any] = {"linestyle": "", "rasterized": count > style.MIN_RASTERISED_POINTS}
    is_exact = censoring == 0
    is_dense = count > MAX_FOREGROUND_POINTS  # such data would hide the prediction
    dots = {"color": DENSE_COLOUR, "zorder": 0.8} if is_dense else {"color": style.DATA_COLOUR}
    axes.plot(x[is_exact], y[is_exact], marker="o", ms=size, mew=0, label=label, **dots, **options)
    for sign, marker, name in [(-1, "v", "upper limit"), (1, "^", "lower limit")]:
        if (mask := (censoring == sign) & np.isfinite(y)).any():
            triangles = {"mfc": "white", "mec": style.CENSORED_COLOUR, "mew": 0.25 * size}
            axes.plot(
                x[mask], y[mask], marker=marker, ms=1.4 * size, label=name, **triangles, **options
            )


def draw_series_residuals(
    axes: Axes, data: Observations, series: Series, title: str = "", label: str = RESIDUAL_LABEL
) -> None:
    """Draw the residuals of `series`, over a band from −2 to 2."""
    axes.axhspan(-2, 2, color="0.93", linewidth=0, zorder=0)
    axes.axhline(0, color=style.REFERENCE_COLOUR, linewidth=0.6, zorder=1)
    residuals = data.compute_residuals(series.indices)
    draw_markers(axes, series.positions, residuals, censoring := data.censoring[series.indices])
    # A limit that the prediction satisfies is no misfit, however large its residual.
    misfits = residuals[np.isfinite(residuals) & (censoring * residuals >= 0)]
    limit = 1.15 * np.abs(misfits).max(initial=2.5)
    axes.set(ylabel=label, ylim=(-limit, limit))
    ticks.set_linear_ticks(axes.yaxis, 4)
    bands.format_x_axis(axes, series.x)
    bands.set_panel_title(axes, title)


def _pool_residuals(rows: Ints, columns: Ints, residuals: Floats) -> Floats:
    """Return the sum of `residuals` in each block, scaled to keep the variance of white noise."""
    shape, finite_mask = (rows.max() + 1, columns.max() + 1), np.isfinite(residuals)
    blocks = np.ravel_multi_index((rows, columns), shape)[finite_mask]
    sums = np.bincount(blocks, residuals[finite_mask], shape[0] * shape[1])
    return (sums / np.sqrt(np.bincount(blocks, minlength=len(sums)))).reshape(shape)


def _compute_exact_residuals(data: Observations, indices: Ints) -> Floats:
    """Return the residuals at `indices`, with NaN for a censored datum."""
    return np.where(data.censoring[indices] == 0, data.compute_residuals(indices), np.nan)


def _choose_image_axis(layout: SeriesLayout) -> Coordinate:
    """Return `layout.x`, or the index within each series if every entry has its own category."""
    if layout.x.is_ordered or len(layout.x.levels) < len(layout.indices):
        return layout.x
    codes = pd.Series(layout.series_indices).groupby(layout.series_indices).cumcount().to_numpy()
    return Coordinate(
        "", (), "index in the series", "", pd.RangeIndex(codes.max() + 1), codes, True
    )


def _draw_residual_image(axes: Axes, data: Observations, layout: SeriesLayout) -> None:
    """Draw the residuals of every series in `layout` as one row of an image."""
    x, count = _choose_image_axis(layout), layout.series_count
    residuals = _compute_exact_residuals(data, layout.indices)
    # Series that are sampled at different positions would leave most of the columns empty.
    column_count = min(MAX_BLOCKS, -(-len(residuals) // count))
    column_size, row_size = -(-len(x.levels) // column_count), -(-count // MAX_BLOCKS)
    pooled = _pool_residuals(layout.series_indices // row_size, x.codes // column_size, residuals)
    edges = compute_cell_edges(x.level_positions, bands.is_log_spaced(x))
    image = axes.pcolormesh(
        np.append(edges[:-1:column_size], edges[-1]),
        np.append(np.arange(0, count, row_size), count) - 0.5,
        pooled,
        cmap=style.SIGNED_COLOURMAP,
        norm=Normalize(-COLOUR_LIMIT, COLOUR_LIMIT),
        rasterized=True,
    )
    maps.add_colour_bar(axes, image, 0.018, label=RESIDUAL_LABEL, extend="both")
    rows = range(0, count, -(-count // MAX_SERIES_LABELS))
    axes.set_yticks(rows, [style.truncate_label(layout.build_series(i).title, 24) for i in rows])
    axes.set_facecolor("0.8")
    axes.invert_yaxis()
    bands.format_x_axis(axes, x)
    axes.set_xlim(edges[0], edges[-1])
    magnitudes = np.abs(residuals[np.isfinite(residuals)])
    axes.set_title(
        f"{data.label}: {np.sum(magnitudes < 2) / max(magnitudes.size, 1):.1%} of "
        f"{magnitudes.size:,} residuals are within ±2"
    )


def _build_residual_map(data: Observations, map_slice: maps.MapSlice) -> Panel:
    """Return a panel that maps the residuals of `map_slice`."""
    residuals = _compute_exact_residuals(data, map_slice.indices)
    colours = maps.build_colour_scale(np.append(residuals, 3), style.SIGNED_COLOURMAP)
    title = ", ".join(filter(None, [f"{data.name}: {RESIDUAL_LABEL}", map_slice.title]))
    return maps.build_map_panel(map_slice.geometry, title, residuals, colours)


@style.use_style()
def plot_residuals(
    groups: Groups, names: Names, select: Selection, x: str | None, max_panels: int
) -> Figure:
    """Return a figure of the residuals of the data sets `names`, without the missing data."""
    data_sets = read_data_sets(groups, names, select, x, "posterior_predictive")
    if not (data_sets := [data for data in data_sets if data.has_predictions]):
        raise InputError("The result has no residuals: the run ended before it made predictions.")
    layouts = [arrange_series(data.coordinates, data.values.size, select, x) for data in data_sets]
    observed_layouts = [
        layout.filter_entries(np.isfinite(data.values))
        for data, layout in zip(data_sets, layouts, strict=True)
    ]
    allocation = allocate_panels([layout.series_count for layout in observed_layouts], max_panels)
    if not any(allocation):
        raise InputError(
            f"There are no residuals: every datum is missing (select={select!r:.200})."
        )
    panels, has_image = [], False
    for data, full_layout, layout, count in zip(
        data_sets, layouts, observed_layouts, allocation, strict=True
    ):
        # A map keeps the missing entries, since a grid needs all of its cells.
        if (
            count
            and x is None
            and (axes := maps.find_map_axes(data.coordinates, full_layout.indices))
        ):
            slices, slice_count = maps.slice_maps(data.coordinates, full_layout.indices, axes)
            if slice_count == len(slices):
                panels += [_build_residual_map(data, item) for item in slices]
                continue
        if count < layout.series_count:
            panels.append(Panel(partial(_draw_residual_image, data=data, layout=layout)))
            has_image = True
            continue
        for series in map(layout.build_series, range(count)):
            title = ": ".join(filter(None, [data.name * (len(data_sets) > 1), series.title]))
            draw = partial(draw_series_residuals, data=data, series=series, title=title)
            panels.append(Panel(draw))
    if has_image:
        return compose_figure(panels, "", 1, row_height=2.4, width=FIGURE_WIDTH_INCHES)
    return compose_figure(panels, column_count=2 if any(p.aspect for p in panels) else None)
