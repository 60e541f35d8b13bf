"""Figures of a model's state: scalar, vector and complex fields on its mesh."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from retrodict.errors import InputError
from retrodict.numerics.arrays import Floats, Ints
from retrodict.results.plots import maps, profiles, style
from retrodict.results.plots.draws import Groups, Names, select_names
from retrodict.results.plots.figures import FIGURE_WIDTH_INCHES, Panel, compose_figure
from retrodict.results.plots.geometry import AXIS_NAMES, PlotGeometry

STATE_GROUP = "field"
COMPONENT_NAME = re.compile(r"(.+?)(\[\d\])?(\.real|\.imag)?( \(.*\))?", re.DOTALL)
MAX_STATE_FIELDS = 4
ARROWS_PER_SIDE = 14


def group_components(groups: Groups) -> dict[str, dict[str, Ints]]:
    """Return, for each field of the state, each component's unknown at every vertex."""
    state = groups[STATE_GROUP]
    if "points" not in state:
        return {"state": {"state": np.arange(state["mean"].size)}}
    fields: dict[str, dict[str, Ints]] = {}
    names = map(str, state["name"].values)
    for name, unknowns in zip(names, state["vertex_unknowns"].values, strict=True):
        match: Any = COMPONENT_NAME.fullmatch(name)
        base_name, index, part, experiment = match.groups("")
        field_name = base_name + (index if part else "") + experiment
        fields.setdefault(field_name, {})[name] = unknowns
    return fields


def build_state_geometry(groups: Groups) -> PlotGeometry:
    """Return the mesh of the state with the sensors, or a line of indices if it has no mesh."""
    state = groups[STATE_GROUP]
    if "points" not in state:
        return PlotGeometry(np.arange(state["mean"].size)[None] * 1.0, axis_labels=("unknown",))
    return maps.attach_sensors(PlotGeometry.from_dataset(state), groups)


def _draw_line(axes: Axes, geometry: PlotGeometry, label: str, mean: Floats, sd: Floats) -> None:
    """Draw `mean`, within two `sd`, along the one-dimensional `geometry`."""
    edges = mean - 2 * sd, mean + 2 * sd
    profiles.draw_band(axes, geometry, edges, color=style.OUTER_BAND_COLOUR, label="± 2 sd")
    profiles.draw_curve(axes, geometry, mean, color=style.POSTERIOR_COLOUR, lw=1.1, label="mean")
    profiles.format_line_axes(axes, geometry, label)


def _draw_with_arrows(axes: Axes, panel: Panel, geometry: PlotGeometry, vectors: Floats) -> None:
    """Draw `panel`, and arrows for the in-plane `vectors` at evenly spread vertices."""
    panel.draw(axes)
    points = geometry.points
    extent = np.ptp(points, axis=1)
    spacing = max(extent.max() / ARROWS_PER_SIDE, np.sqrt(extent.prod() / points.shape[1]))
    scaled = (points - points.min(axis=1, keepdims=True)) / spacing
    order = np.argsort(np.hypot(*(scaled % 1 - 0.5)))  # the nearest to a bin's centre comes first
    bins = np.minimum(scaled[:, order].astype(int), ARROWS_PER_SIDE - 1)
    indices = order[np.unique(bins, axis=1, return_index=True)[1]]
    arrows = np.array([geometry.interpolate_values(values)[indices] for values in vectors])
    if (max_length := np.hypot(*arrows).max()) > 0:
        axes.autoscale(False)
        axes.quiver(
            *points[:, indices],
            *arrows,
            angles="xy",
            scale_units="width",
            scale=max_length * np.ptp(points[0]) / spacing,
            pivot="middle",
            color="white",
            edgecolor="0.2",
            linewidth=0.25,
            width=0.008,
        )


def _build_complex_panels(geometry: PlotGeometry, label: str, mean: Floats) -> list[Panel]:
    """Return maps of the real part, the amplitude and the phase of `mean`, shape (2, vertices)."""
    amplitude, phase = np.hypot(*mean), np.degrees(np.arctan2(mean[1], mean[0]))
    views = [
        ("real part", mean[0], maps.build_colour_scale(mean[0], style.SIGNED_COLOURMAP)),
        ("phase (°)", phase, {"cmap": "twilight", "norm": Normalize(-180, 180)}),
        ("amplitude", amplitude, maps.build_colour_scale(amplitude, style.MEAN_COLOURMAP)),
    ]
    return [
        maps.build_map_panel(geometry, f"{label}: {name}", values, colours)
        for name, values, colours in views
    ]


def build_state_panels(
    geometry: PlotGeometry, label: str, components: Mapping[str, Ints], mean: Floats, sd: Floats
) -> list[Panel]:
    """Return the panels of one field, whose `components` index the state's `mean` and `sd`.

    The standard deviation of a vector or a complex field is the root of its components' variances.
    """
    names, unknowns = list(components), np.array([*components.values()])
    mean, sd = mean[unknowns], sd[unknowns]
    if geometry.dimension == 1:
        labels = [label] if len(names) == 1 else names
        return [
            Panel(partial(_draw_line, geometry=geometry, label=name, mean=centre, sd=spread))
            for name, centre, spread in zip(labels, mean, sd, strict=True)
        ]
    if len(names) == 1:
        return maps.build_moment_panels(geometry, label, mean[0], sd[0])
    magnitude, total_sd = np.linalg.norm(mean, axis=0), np.linalg.norm(sd, axis=0)
    sd_panel = maps.build_moment_panels(geometry, label, magnitude, total_sd)[1]
    if ".real" in names[0]:
        return [*_build_complex_panels(geometry, label, mean), sd_panel]
    colours = maps.build_colour_scale(geometry.interpolate_values(magnitude), style.MEAN_COLOURMAP)
    panel = maps.build_map_panel(geometry, f"{label}: magnitude of the mean", magnitude, colours)
    in_plane = [AXIS_NAMES.index(name) for name in geometry.axis_labels[:2]]
    if max(in_plane) < len(names):
        draw = partial(_draw_with_arrows, panel=panel, geometry=geometry, vectors=mean[in_plane])
        panel = panel._replace(draw=draw)
    return [panel, sd_panel]


def build_forecast_panels(groups: Groups, label: str, mean: Floats, sd: Floats) -> list[Panel]:
    """Return the panels of the forecast `label`, which has the shape of the state."""
    geometry, fields = build_state_geometry(groups).cut_section(), group_components(groups)
    return [
        panel
        for name, components in list(fields.items())[:MAX_STATE_FIELDS]
        for panel in build_state_panels(
            geometry, f"{label}, {name}" if len(fields) > 1 else label, components, mean, sd
        )
    ]


@style.use_style()
def plot_state(groups: Groups, names: Names = None, section: Any = None) -> Figure:
    """Return a figure of the mean and the standard deviation of the state's fields `names`."""
    if STATE_GROUP not in groups:
        raise InputError(
            "The result has no state to plot: its model has no equations, or the run ended before "
            "the state was computed."
        )
    fields = group_components(groups)
    components = {name: {name: rows} for field in fields.values() for name, rows in field.items()}
    requested = list(fields) if names is None else select_names(names, fields | components, "field")
    shown = requested[: MAX_STATE_FIELDS if names is None else None]
    geometry = build_state_geometry(groups).cut_section(section)
    mean, sd = groups[STATE_GROUP]["mean"].values, groups[STATE_GROUP]["sd"].values
    panels = [
        panel
        for name in shown
        for panel in build_state_panels(
            geometry, style.truncate_label(name), (components | fields)[name], mean, sd
        )
    ]
    note = f"{len(shown)} of {len(requested)} fields are shown." * (len(shown) < len(requested))
    return compose_figure(panels, note, 2, width=FIGURE_WIDTH_INCHES if len(panels) > 1 else None)
