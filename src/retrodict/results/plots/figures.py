"""The figure class, and the arrangement of panels in a figure."""

import io
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D

from retrodict.errors import InputError
from retrodict.numerics.arrays import Ints, validate_integer

FIGURE_WIDTH_INCHES = 7.2  # two columns of a journal's page
SINGLE_PANEL_WIDTH_INCHES, SINGLE_MAP_WIDTH_INCHES = 5.4, 4.4
DPI = 150
MAX_PANELS = 100
MAX_LEGEND_CHARACTERS_PER_INCH = 16


def render_png(figure: Figure) -> bytes:
    """Return `figure` as a PNG image. Unlike `savefig`, this draws it only once."""
    buffer, canvas = io.BytesIO(), figure.canvas
    try:
        FigureCanvasAgg(figure).print_png(buffer, metadata={"Software": None})
    finally:
        figure.set_canvas(canvas)
    return buffer.getvalue()


class ResultFigure(Figure):
    """A figure that a notebook displays without pyplot's inline backend."""

    def _repr_png_(self) -> bytes:
        """Return the figure as a PNG image."""
        return render_png(self)


class Panel(NamedTuple):
    """A function that draws on one axes."""

    draw: Callable[[Axes], None]
    aspect: float | None = None  # height over width, for a map
    draw_strip: Callable[[Axes], None] | None = None  # draws on a smaller axes underneath


def select_evenly(size: int, max_count: int) -> Ints:
    """Return up to `max_count` evenly spaced indices below `size`, with the first and the last."""
    return np.linspace(0, size - 1, min(size, max_count)).round().astype(int)


def allocate_panels(counts: Sequence[int], max_panels: int) -> list[int]:
    """Return how many of each of `counts` to draw: one at least, and about `max_panels` in all."""
    remaining = validate_integer(max_panels, "max_panels", maximum=MAX_PANELS)
    if len(counts) > MAX_PANELS:
        raise InputError(
            f"A figure holds up to {MAX_PANELS} panels, and {len(counts)} names are selected. "
            "Pass fewer names."
        )
    allocation = list(counts)
    for rank, index in enumerate(np.argsort(counts, kind="stable")):
        allocation[index] = min(counts[index], max(1, remaining // (len(counts) - rank)))
        remaining -= allocation[index]
    return allocation


def describe_omitted_panels(shown_count: int, total_count: int) -> str:
    """Return the note of a figure that has `shown_count` of `total_count` series or maps."""
    if shown_count >= total_count:
        return ""
    return f"{shown_count} of {total_count:,} panels are shown. Choose others with select=."


def create_grid(
    row_count: int,
    column_count: int,
    height: float,
    width: float = FIGURE_WIDTH_INCHES,
    **options: Any,
) -> tuple[Figure, Any]:
    """Return a figure with a size in inches, and its axes, shape (row_count, column_count)."""
    figure = ResultFigure(
        figsize=(width, height), dpi=DPI, layout=ConstrainedLayoutEngine(w_pad=0.07, h_pad=0.05)
    )
    return figure, figure.subplots(row_count, column_count, squeeze=False, **options)


def _choose_column_count(panel_count: int) -> int:
    """Return the number of columns for `panel_count` panels."""
    return 1 if panel_count == 1 else 2 if panel_count in (2, 4) else 3 if panel_count <= 15 else 4


def compose_figure(
    panels: Sequence[Panel],
    note: str = "",
    column_count: int | None = None,
    row_height: float | None = None,
    width: float | None = None,
) -> Figure:
    """Return a figure of `panels` in rows, with `note` underneath. Sizes are in inches."""
    column_count = min(column_count or _choose_column_count(len(panels)), len(panels))
    single_width = SINGLE_MAP_WIDTH_INCHES if panels[0].aspect else SINGLE_PANEL_WIDTH_INCHES
    width = width or (FIGURE_WIDTH_INCHES if column_count > 1 else single_width)
    row_height = row_height or (2.9, 2.4, 2.0, 1.55)[column_count - 1]
    has_strips = any(panel.draw_strip for panel in panels)
    heights = []
    for start in range(0, len(panels), column_count):
        aspects = [panel.aspect for panel in panels[start : start + column_count]]
        map_width = width / column_count - 1.25
        heights.append(max(row_height if a is None else a * map_width + 0.6 for a in aspects))
        heights += [0.36 * row_height] * has_strips
    figure, grid = create_grid(
        len(heights), column_count, sum(heights) + 0.35, width, height_ratios=heights
    )
    main_grid = grid[:: 1 + has_strips]
    drawn_axes = set()
    for index, panel in enumerate(panels):
        row, column = divmod(index, column_count)
        panel.draw(axes := main_grid[row, column])
        drawn_axes.add(axes)
        if panel.draw_strip:
            panel.draw_strip(strip := grid[2 * row + 1, column])
            _attach_strip(axes, strip)
            drawn_axes.add(strip)
    for position, axes in np.ndenumerate(grid):
        if axes not in drawn_axes:
            axes.remove()
            grid[position] = None
    hide_repeated_labels(grid)
    return finish_figure(figure, note)


def _attach_strip(axes: Axes, strip: Axes) -> None:
    """Make `strip` share the horizontal axis of `axes`, and carry its labels."""
    strip.sharex(axes)
    axes.tick_params(labelbottom=False)
    axes.xaxis.get_offset_text().set_visible(False)
    axes.xaxis.label.set_visible(False)


def hide_repeated_labels(grid: Any) -> None:
    """Hide each axis label that equals the one in the panel to the left, or in the one below."""
    for rows, axis_name in [(grid, "yaxis"), (grid.T[:, ::-1], "xaxis")]:
        for row in rows:
            labels = [getattr(axes, axis_name).label for axes in row if axes is not None]
            for previous, label in pairwise(labels):
                if label.get_text() == previous.get_text():
                    label.set_visible(False)


def finish_figure(figure: Figure, note: str = "") -> Figure:
    """Return `figure` with one legend for all its axes, and with `note` underneath."""
    handles: dict[str, Artist] = {}
    for axes in figure.axes:
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            handles.setdefault(label, handle)
        for panel_axes in (axes, *axes.child_axes):
            # Later ticks copy the style of the first, which is created on first access.
            panel_axes.xaxis.get_major_ticks(1)
            panel_axes.yaxis.get_major_ticks(1)
        for text in (axes.title, axes.xaxis.label, axes.yaxis.label):
            text.set_parse_math("$" not in text.get_text())  # a caller may set mathematical text
    if handles:
        character_count = sum(len(label) + 7 for label in handles)
        row_count = np.ceil(
            character_count / (MAX_LEGEND_CHARACTERS_PER_INCH * figure.get_figwidth())
        )
        legend = figure.legend(
            handles.values(),
            handles,
            loc="outside upper center",
            ncols=int(np.ceil(len(handles) / row_count)),
            frameon=False,
            handlelength=1.5,
            columnspacing=1.4,
            handletextpad=0.5,
        )
        for symbol in legend.legend_handles:
            if isinstance(symbol, Line2D):
                symbol.set_markersize(max(symbol.get_markersize(), 3))
    if note:
        add_note(figure, note)
    return figure


def add_note(figure: Figure, note: str) -> None:
    """Write `note` under `figure`, on a line after any earlier note."""
    text = "\n".join(filter(None, [figure.get_supxlabel(), note]))
    figure.supxlabel(text, fontsize=8, color="0.35", usetex=False)
