"""Figures of fields on a line, with one row of panels for each field."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from retrodict.numerics.arrays import Floats
from retrodict.results.fields import FIELD_GROUP_PREFIX, compute_field_quantiles, select_samples
from retrodict.results.plots import style, ticks
from retrodict.results.plots.bands import POSTERIOR_BANDS
from retrodict.results.plots.draws import Groups
from retrodict.results.plots.figures import create_grid, hide_repeated_labels
from retrodict.results.plots.geometry import PlotGeometry


class Profile(NamedTuple):
    """A field on a line. With `is_log`, the arrays describe its logarithm."""

    label: str
    is_log: bool
    geometry: PlotGeometry
    posterior: Floats  # (5, value), the quantiles from 5% to 95%
    samples: Floats
    prior: Any  # (3, value), the quantiles at 5%, 50% and 95%; or None
    directions: Any

    @classmethod
    def from_groups(cls, groups: Groups, name: str, geometry: PlotGeometry) -> Self:
        """Return the profile of the field `name` in a result's `groups`."""
        group = groups[FIELD_GROUP_PREFIX + name]
        prior, directions = (
            group[key].values if key in group else None for key in ("prior_quantiles", "directions")
        )
        return cls(
            style.format_label(name, groups["posterior"][name].attrs),
            bool(group.attrs["log"]),
            geometry,
            compute_field_quantiles(groups, name),
            select_samples(groups, name, len(style.LINE_COLOURS)),
            prior,
            directions,
        )

    @property
    def has_steep_prior(self) -> bool:
        """Whether the prior's centre varies by more than its width, so that bands look thin."""
        return self.prior is not None and np.ptp(self.prior[1]) > np.ptp(self.prior, axis=0).max()

    def convert_values(self, values: Floats) -> Floats:
        """Return `values`, given as the arrays of this profile are, in the user's units."""
        return np.exp(values) if self.is_log else values


def draw_curve(axes: Axes, geometry: PlotGeometry, values: Floats, **options: Any) -> None:
    """Draw the flat `values` against the position along the one-dimensional `geometry`."""
    axes.plot(*_sort_along_line(geometry, [values]), **options)


def draw_band(axes: Axes, geometry: PlotGeometry, edges: Any, **options: Any) -> None:
    """Fill the region between the two rows of `edges` along the one-dimensional `geometry`."""
    positions, lower, upper = _sort_along_line(geometry, edges)
    axes.fill_between(positions, lower, upper, linewidth=0, **options)


def _sort_along_line(geometry: PlotGeometry, rows: Any) -> list[Floats]:
    """Return increasing positions and each of `rows` at them. A cell's value is at both ends."""
    order = np.argsort(geometry.locations[0])
    ordered_rows = [geometry.interpolate_values(values)[order] for values in rows]
    if not geometry.is_cellwise:
        return [geometry.points[0, order], *ordered_rows]
    ends = np.sort(geometry.points[0, geometry.cells].T[order]).ravel()
    return [ends, *(np.repeat(values, 2) for values in ordered_rows)]


def format_line_axes(axes: Axes, geometry: PlotGeometry, label: str, is_log: bool = False) -> None:
    """Set the labels and the scales of a panel on a line, and mark the sensors along its base."""
    if geometry.sensors is not None:
        axes.plot(
            geometry.sensors[0],
            np.full(geometry.sensors.shape[1], 0.02),
            "^",
            markersize=3.5,
            markeredgewidth=0,
            color=style.DATA_COLOUR,
            transform=axes.get_xaxis_transform(),
            label="sensors",
        )
    axes.margins(x=0)
    axes.set(xlabel=geometry.axis_labels[0], ylabel=label)
    ticks.set_scale(axes, "x", is_log=False)
    ticks.set_scale(axes, "y", is_log)


def _draw_bands(axes: Axes, profile: Profile, label: str, origin: Any = 0.0) -> None:
    """Draw the prior and posterior bands of `profile`, relative to `origin`."""
    geometry, bands = profile.geometry, profile.convert_values(profile.posterior - origin)
    if profile.prior is not None:
        edges = profile.convert_values(profile.prior[::2] - origin)
        draw_band(axes, geometry, edges, color=style.PRIOR_COLOUR, label="90% of the prior")
        for edge in edges:  # visible even under the posterior's band
            draw_curve(axes, geometry, edge, color=style.PRIOR_EDGE_COLOUR, linewidth=0.5)
    colours, labels = POSTERIOR_BANDS
    draw_band(axes, geometry, bands[::4], color=colours[0], label=labels[0])
    draw_band(axes, geometry, bands[1::2], color=colours[1], label=labels[1])
    draw_curve(axes, geometry, bands[2], color=colours[2], linewidth=1.1, label=labels[2])
    format_line_axes(axes, geometry, label, profile.is_log)


def _plot_bands(profiles: Sequence[Profile]) -> Figure:
    """Return a figure of the posterior and prior credible bands, and the ratio of their widths."""
    has_priors = all(profile.prior is not None for profile in profiles)
    is_steep = has_priors and any(profile.has_steep_prior for profile in profiles)
    width_ratios = [3] * (1 + is_steep) + [2] * has_priors
    figure, grid = create_grid(
        len(profiles), len(width_ratios), 1.2 + 1.5 * len(profiles), width_ratios=width_ratios
    )
    for row, profile in zip(grid, profiles, strict=True):
        _draw_bands(row[0], profile, profile.label)
        if is_steep:
            label = f"{'÷' if profile.is_log else '−'} prior median"
            _draw_bands(row[1], profile, label, origin=profile.prior[1])
        if has_priors:
            ratios = np.ptp(profile.posterior, axis=0) / np.ptp(profile.prior, axis=0)
            row[-1].axhline(1, color=style.REFERENCE_COLOUR, linewidth=0.8)
            draw_curve(row[-1], profile.geometry, ratios, color=style.POSTERIOR_COLOUR, lw=1)
            format_line_axes(row[-1], profile.geometry, "width ÷ prior's", (ratios > 0).any())
    hide_repeated_labels(grid)
    return figure


def plot_profiles(profiles: Sequence[Profile], show: str) -> Figure:
    """Return a figure of the bands, or for `show` "samples" or "directions", of those curves."""
    if show == "moments":
        return _plot_bands(profiles)
    figure, grid = create_grid(len(profiles), 1, 1.2 + 1.3 * len(profiles))
    for axes, profile in zip(grid.flat, profiles, strict=True):
        if show == "directions":
            rows, label = profile.directions, "ln " * profile.is_log + profile.label
        elif profile.has_steep_prior:
            rows = profile.convert_values(profile.samples - profile.posterior[2])
            label = f"{profile.label} {'÷' if profile.is_log else '−'} median"
        else:
            rows, label = profile.convert_values(profile.samples), profile.label
        for number, (values, colour) in enumerate(zip(rows, style.LINE_COLOURS, strict=False), 1):
            name = f"{show.removesuffix('s')} {number}"
            draw_curve(axes, profile.geometry, values, color=colour, linewidth=0.9, label=name)
        format_line_axes(axes, profile.geometry, label, profile.is_log and show == "samples")
    hide_repeated_labels(grid)
    return figure
