"""Quantile bands along a series, and the horizontal axis of a series."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from retrodict.numerics.arrays import Floats
from retrodict.results.plots import style, ticks
from retrodict.results.plots.coordinates import Coordinate
from retrodict.results.plots.series import Series

MAX_BAND_VERTICES = 1500
MAX_INTERVALS = 400  # more entries are drawn as a band
MAX_ROUGHNESS = 1.2  # ratio of second to first differences; independent values have 1.7
LABEL_CHARACTERS_PER_INCH, ROTATED_LABELS_PER_INCH = 13, 5.5
MAX_TICK_LABEL_LENGTH = 16
LABEL_DELIMITERS = "_ :/"
MIN_LOG_RANGE = 30  # the ratio of the last to the first position on a logarithmic axis


class BandStyle(NamedTuple):
    """The colours of the 90% band, the 50% band and the median, and their legend entries."""

    colours: tuple[str, str, str]
    labels: tuple[str, str, str]


POSTERIOR_BANDS = BandStyle(
    (style.OUTER_BAND_COLOUR, style.INNER_BAND_COLOUR, style.POSTERIOR_COLOUR),
    ("90% of the posterior", "50%", "median"),
)
PRIOR_BANDS = BandStyle(
    (style.PRIOR_COLOUR, "#bfbfbf", "#6b6b6b"), ("90% of the prior predictive", "50%", "median")
)


def get_width_inches(axes: Any) -> float:
    """Return the approximate width of `axes`, before the figure's layout is computed."""
    return float(axes.figure.get_figwidth() / axes.get_gridspec().ncols - 0.6)


def is_curve(series: Series, median: Floats) -> bool:
    """Return whether a line may connect the `median` values of `series`."""
    x, steps = series.x, np.diff(median[np.isfinite(median)])
    if not x.is_ordered or len(x.levels) < 3:
        return False
    if len(median) > MAX_INTERVALS or (x.is_time and len(x.levels) == len(median)):
        return True
    distinct_steps = steps[steps != 0]  # replicates have equal predictions
    is_smooth = np.abs(np.diff(distinct_steps)).sum() <= MAX_ROUGHNESS * np.abs(steps).sum()
    return bool(is_smooth and not (len(median) < 12 and (x.is_default or x.is_identifier)))


def draw_interval(axes: Axes, series: Series, edges: Floats, is_band: bool, **options: Any) -> None:
    """Draw the range between the rows of `edges` along `series`, as a band or as vertical bars."""
    x, (low, high) = series.positions, edges
    if not is_band and len(x) <= MAX_INTERVALS:
        spacing_points = 72 * get_width_inches(axes) / len(series.x.levels)
        axes.vlines(x, low, high, linewidth=np.clip(0.6 * spacing_points, 0.6, 7), **options)
        return
    starts = np.arange(0, len(x), -(-len(x) // MAX_BAND_VERTICES))
    low, high = np.fmin.reduceat(low, starts), np.fmax.reduceat(high, starts)
    axes.fill_between(np.append(x[starts[:-1]], x[-1]), low, high, linewidth=0, **options)


def draw_bands(
    axes: Axes, series: Series, bands: Floats, is_band: bool, band_style: BandStyle
) -> None:
    """Draw the quantiles `bands`, shape (5, entries), of `series`."""
    colours, labels = band_style
    for edges, colour, label in zip((bands[::4], bands[1::2]), colours, labels, strict=False):
        draw_interval(axes, series, edges, is_band, color=colour, label=label, zorder=1)
    marker_size = np.clip(0.6 * 72 * get_width_inches(axes) / len(series.x.levels), 2, 7)
    line: dict[str, Any] = {"linestyle": "", "marker": "_", "ms": marker_size, "mew": 1.3}
    axes.plot(
        series.positions,
        bands[2],
        color=colours[2],
        label=labels[2],
        **{"linewidth": 1.1} if is_band else line,
    )


def is_log_spaced(x: Coordinate) -> bool:
    """Return whether the levels of `x` are more evenly spaced on a logarithmic axis."""
    if x.is_date or x.is_identifier or len(x.levels) < 3:
        return False
    positions = x.level_positions
    if not 0 < MIN_LOG_RANGE * positions[0] < positions[-1]:
        return False
    linear_gaps, log_gaps = np.diff(positions), np.diff(np.log(positions))
    return bool(log_gaps.max() / log_gaps.sum() < linear_gaps.max() / linear_gaps.sum())


def format_x_axis(axes: Axes, x: Coordinate) -> None:
    """Set the label, the scale and the ticks of the horizontal axis to those of `x`."""
    axes.set_xlabel(x.label)
    width = get_width_inches(axes)
    interval_count = int(np.clip(2 * width, 4, 8))
    if x.is_date:
        axes.xaxis_date()
        locator = AutoDateLocator(minticks=2, maxticks=max(4, int(1.7 * width)))
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator, usetex=False))
    elif not x.is_ordered:
        _set_category_ticks(axes, x, width)
    elif is_log_spaced(x):
        ticks.set_scale(axes, "x", True, interval_count)
    else:
        is_integer = x.levels.dtype.kind in "iu"
        ticks.set_linear_ticks(axes.xaxis, interval_count, is_integer)
        if is_integer and len(x.levels) < 12 and np.ptp(x.levels.values) < len(x.levels):
            axes.set_xlim(x.levels[0] - 0.6, x.levels[-1] + 0.6)


def _find_common_prefix(labels: list[str]) -> str:
    """Return the longest proper prefix of all `labels` that ends in a delimiter, or ""."""
    length = 0
    for index, characters in enumerate(zip(*(label[:-1] for label in labels), strict=False)):
        if len(labels) == 1 or len(set(characters)) > 1:
            break
        if characters[0] in LABEL_DELIMITERS:
            length = index + 1
    return labels[0][:length]


def _exceeds_width(labels: list[str], width: float) -> bool:
    """Return whether the horizontal tick `labels` need more than `width` inches."""
    return (max(map(len, labels)) + 1) * len(labels) > LABEL_CHARACTERS_PER_INCH * width


def _set_category_ticks(axes: Axes, x: Coordinate, width: float) -> None:
    """Label as many categories of `x` as fit in `width` inches, rotated if necessary.

    The common prefix of labels that exceed `width` is moved to the axis label.
    """
    count = len(x.levels)
    codes = range(0, count, int(np.ceil(count / (ROTATED_LABELS_PER_INCH * width))))
    labels = [x.format_level(i) for i in codes]
    if _exceeds_width(labels, width) and (prefix := _find_common_prefix(list(map(str, x.levels)))):
        labels = [label.removeprefix(prefix) for label in labels]
        axis_label = ": ".join(filter(None, [x.label, f"{prefix}…"]))
        axes.set_xlabel(style.truncate_label(axis_label, int(LABEL_CHARACTERS_PER_INCH * width)))
    labels = [style.truncate_label(label, MAX_TICK_LABEL_LENGTH) for label in labels]
    slanted: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(codes, labels, **slanted if _exceeds_width(labels, width) else {})
    axes.set_xlim(-0.6, count - 0.4)


def set_panel_title(axes: Axes, title: str) -> None:
    """Set the `title` of `axes`, truncated to its width."""
    axes.set_title(style.truncate_label(title, int(15 * get_width_inches(axes))))
