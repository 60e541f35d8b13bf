"""One figure of many named scalars, each in units of its prior."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from retrodict.results.plots import style
from retrodict.results.plots.draws import Groups
from retrodict.results.plots.figures import create_grid, finish_figure
from retrodict.results.scalar_overview import COMPARISON_GROUP

HALF_WIDTH = 1.645  # of a normal distribution's 90% interval, in standard deviations


def _draw_intervals(axes: Axes, moments: xr.Dataset) -> None:
    """Draw the interval of each scalar of `moments`, over that of the prior."""
    labels = [style.truncate_label(name, 26) for name in moments["scalar"].values]
    rows = np.arange(len(labels))
    axes.axvspan(-HALF_WIDTH, HALF_WIDTH, color=style.PRIOR_COLOUR, label="90% of the prior")
    axes.errorbar(
        moments["mean"].values,
        rows,
        xerr=HALF_WIDTH * moments["sd"].values,
        fmt="o",
        markersize=3,
        color=style.POSTERIOR_COLOUR,
        label=f"posterior mean ± {HALF_WIDTH} sd",
    )
    axes.set_yticks(rows, labels)
    axes.set(ylim=(len(rows) - 0.5, -0.5), title=f"the {len(rows)} most informed")


@style.use_style()
def plot_overview(groups: Groups, summary: Mapping[str, Any]) -> Figure:
    """Return a figure with the intervals of the most informed scalars, and the moments of all."""
    moments = groups[COMPARISON_GROUP]
    figure, grid = create_grid(2, 2, 4.2, width_ratios=[1, 1.4])
    column = grid[0, 0].get_gridspec()[:, 0]
    for axes in grid[:, 0]:
        axes.remove()
    informed = moments.sel(scalar=summary["scalars"]["most_informed"])
    _draw_intervals(figure.add_subplot(column), informed)
    count = moments.sizes["scalar"]
    dots = {"ms": np.clip(60 / count**0.4, 1, 3), "mew": 0, "color": style.POSTERIOR_COLOUR}
    for axes, name, prior_value in zip(grid[:, 1], ["sd", "mean"], [1, 0], strict=True):
        axes.plot(moments[name].values, "o", rasterized=True, **dots)
        axes.axhline(prior_value, color=style.REFERENCE_COLOUR, linewidth=0.8)
        axes.set_ylabel(f"posterior {name}")
    grid[0, 1].set(ylim=(0, None), title=f"all {count:,}")
    grid[1, 1].set_xlabel("position in the prior")
    return finish_figure(figure)
