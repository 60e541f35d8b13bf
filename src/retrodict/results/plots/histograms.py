"""The histogram of one scalar's draws, with the density of its prior behind it."""

import numpy as np
from matplotlib.axes import Axes

from retrodict.numerics.arrays import Floats
from retrodict.results.plots import style, ticks
from retrodict.results.plots.bands import get_width_inches
from retrodict.results.plots.draws import MAX_MAGNITUDE, mask_extreme_values

MAX_PRIOR_WIDTH_RATIO = 4  # a prior up to this much wider than the posterior is shown whole
MIN_PRIOR_HEIGHT, SCALED_PRIOR_HEIGHT = 0.04, 0.2  # as fractions of the histogram's height
MAX_PRIOR_DRAWS, PRIOR_POINT_COUNT = 2000, 120
# The least ratios of the 95% to the 5% quantile for which a prior selects a logarithmic axis.
MIN_LOG_PRIOR_RATIO, MIN_LOG_POSTERIOR_RATIO = 6, 2


def spans_decades(draws: Floats) -> bool:
    """Return whether the finite `draws` are best shown on a logarithmic axis."""
    low, median, high = np.quantile(draws, [0.05, 0.5, 0.95])
    return bool(draws.min() > 0 and high > 4 * median and median > 3 * low)


def _compute_asymmetry(draws: Floats) -> float:
    """Return the magnitude of a quantile-based skewness of `draws`, from 0 to 1."""
    low, median, high = np.quantile(draws, [0.05, 0.5, 0.95])
    return float(abs(high + low - 2 * median) / (high - low))


def _exceeds_quantile_ratio(draws: Floats, ratio: float) -> bool:
    """Return whether `draws` are positive, with a 95% quantile over `ratio` times the 5% one."""
    if not draws.size or draws.min() <= 0:
        return False
    low, high = np.quantile(draws, [0.05, 0.95])
    return bool(high > ratio * low)


def _needs_log_axis(draws: Floats, prior: Floats) -> bool:
    """Return whether the finite `draws` span decades, or are wide under a log-symmetric `prior`."""
    return spans_decades(draws) or (
        _exceeds_quantile_ratio(draws, MIN_LOG_POSTERIOR_RATIO)
        and _exceeds_quantile_ratio(prior, MIN_LOG_PRIOR_RATIO)
        and _compute_asymmetry(np.log(prior)) < 0.5 * _compute_asymmetry(prior)
    )


def estimate_density(draws: Floats, points: Floats) -> Floats:
    """Return a Gaussian kernel estimate of the density of `draws` at `points`.

    The kernels are reflected at the extreme draws, so that a bound stays sharp. Positive draws are
    smoothed as logarithms if those are more symmetric.
    """
    if is_log := draws.min() > 0 and _compute_asymmetry(np.log(draws)) < _compute_asymmetry(draws):
        draws, points = np.log(draws), np.log(points)
    low, first_quartile, third_quartile, high = np.quantile(draws, [0, 0.25, 0.75, 1])
    bandwidth = 1.2 * min(draws.std(), (third_quartile - first_quartile) / 1.35) / len(draws) ** 0.2
    centres = np.concatenate([draws, 2 * low - draws, 2 * high - draws])
    kernels = np.exp(-0.5 * np.minimum(((points[:, None] - centres) / bandwidth) ** 2, 200))
    density = kernels.sum(axis=1) / (len(draws) * bandwidth * np.sqrt(2 * np.pi))
    margin = 2 * (high - low) / len(draws)  # the distance from a uniform sample to its bounds
    is_inside = (points >= low - margin) & (points <= high + margin)
    return np.where(is_inside, density / np.exp(points) if is_log else density, 0.0)


def _draw_prior(axes: Axes, prior: Floats, limits: Floats, height: float, is_log: bool) -> None:
    """Draw the density of the `prior` draws, scaled up if it is negligible beside `height`.

    With `is_log`, `prior` and `limits` are logarithms.
    """
    low, high = np.quantile(prior, [0.005, 0.995])
    width = limits[1] - limits[0]
    start, stop = limits[0] - 0.15 * width, limits[1] + 0.15 * width
    if max(high, stop) - min(low, start) < MAX_PRIOR_WIDTH_RATIO * width:
        start, stop = min(start, low - 0.04 * (high - low)), max(stop, high + 0.04 * (high - low))
    points = np.linspace(start, stop, PRIOR_POINT_COUNT)
    density = estimate_density(prior[:MAX_PRIOR_DRAWS], points)
    if 0 < density.max() < MIN_PRIOR_HEIGHT * height:
        factor = float(f"{SCALED_PRIOR_HEIGHT * height / density.max():.0e}")
        density, text = factor * density, f"prior × {ticks.format_number(factor)}"
        axes.text(1, 1, text, transform=axes.transAxes, ha="right", va="top", size=7, color="0.4")
    points = np.exp(points) if is_log else points
    axes.fill_between(
        points, density, label="prior", zorder=0.5, facecolor=style.PRIOR_COLOUR, edgecolor="none"
    )
    axes.plot(points, density, color=style.PRIOR_EDGE_COLOUR, linewidth=0.7)
    axes.margins(x=0)


def draw_histogram(axes: Axes, label: str, draws: Floats, prior: Floats | None = None) -> None:
    """Draw the density of the finite `draws`, their median and 90% interval, and their `prior`."""
    axes.set_xlabel(label)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    if not (draws := draws[np.isfinite(mask_extreme_values(draws))]).size:
        axes.text(0.5, 0.5, "no finite draws", transform=axes.transAxes, ha="center")
        return
    prior = np.empty(0) if prior is None else prior[np.isfinite(prior)]
    is_log = _needs_log_axis(draws, prior)
    transform, invert = (np.log, np.exp) if is_log else (np.asarray, np.asarray)
    values = transform(draws)
    low, q05, median, q95, high = np.quantile(values, [0.0005, 0.05, 0.5, 0.95, 0.9995])
    if q95 > q05:  # heavy tails would leave the bulk in one bin
        low, high = max(low, q05 - 1.5 * (q95 - q05)), min(high, q95 + 1.5 * (q95 - q05))
    is_constant = high - low <= max(1e-13 * abs(high), 1 / MAX_MAGNITUDE)
    padding = is_constant * max(1e-6 * abs(high), 1 / MAX_MAGNITUDE)
    edges = np.linspace(low - padding, high + padding, int(np.clip(0.7 * draws.size**0.5, 16, 45)))
    density = np.histogram(values, edges)[0] / (draws.size * np.diff(edges))
    axes.stairs(
        density,
        invert(edges),
        fill=True,
        linewidth=0.7,
        label="posterior",
        facecolor=style.INNER_BAND_COLOUR,
        edgecolor=style.POSTERIOR_COLOUR,
    )
    axes.plot(
        invert([q05, median, q95]),
        [0.04 * density.max()] * 3,
        color=style.DATA_COLOUR,
        linewidth=1.2,
        marker="o",
        markersize=3.5,
        markevery=[1],
        label="median and 90%",
    )
    prior = transform(prior)
    if (prior := prior[np.isfinite(prior)]).size and np.ptp(np.quantile(prior, [0.25, 0.75])) > 0:
        _draw_prior(axes, prior, edges[[0, -1]], density.max(), is_log)
    axes.set_ylim(0, min(1.08 * axes.dataLim.y1, 1.3 * density.max()))
    ticks.set_scale(axes, "x", is_log, 4 if get_width_inches(axes) < 2.5 else 5)
