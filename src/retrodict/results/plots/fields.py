"""Figures of the parameters that are fields, and of the spectrum of the informed directions."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from retrodict.errors import InputError, require_choice
from retrodict.results.fields import (
    FIELD_GROUP_PREFIX,
    get_field_draws,
    iter_field_groups,
    select_samples,
)
from retrodict.results.plots import maps, profiles, style, ticks
from retrodict.results.plots.coordinates import list_coordinates
from retrodict.results.plots.draws import Groups, Names, get_entry_template, select_names
from retrodict.results.plots.figures import (
    FIGURE_WIDTH_INCHES,
    Panel,
    compose_figure,
    create_grid,
    finish_figure,
    select_evenly,
)
from retrodict.results.plots.geometry import PlotGeometry

FIELD_VIEWS = ("moments", "samples", "directions")
SAMPLE_COUNT = 4
MAX_FIELDS, MAX_LAYERS = 8, 4


def list_unzoned_fields(groups: Groups) -> list[str]:
    """Return the names of the fields whose entries have no individual meaning."""
    return [name for name, group in iter_field_groups(groups) if "zones" not in group]


def build_field_geometry(groups: Groups, name: str) -> PlotGeometry:
    """Return the geometry of the field `name`, with the sensors and the names of its axes."""
    geometry = PlotGeometry.from_dataset(group := groups[FIELD_GROUP_PREFIX + name])
    template = get_entry_template(get_field_draws(groups, name))
    # The dimensions of a grid of cells are in the reverse order of its coordinates.
    axes = [] if "grid_shape" in group.attrs else list_coordinates(template)[: template.ndim]
    if len(axes) == geometry.dimension and all(
        axis.is_ordered and not axis.is_default and axis.title != "index" for axis in axes
    ):
        geometry = replace(geometry, axis_labels=tuple(axis.label for axis in axes))
    return maps.attach_sensors(geometry, groups)


def _list_sections(groups: Groups, name: str, show: str, section: Any) -> list[Any]:
    """Return the sections to map: `section`, or by default several layers of a grid's moments."""
    elevations = PlotGeometry.from_dataset(groups[FIELD_GROUP_PREFIX + name]).layer_elevations
    if section is not None or show != "moments" or not len(elevations):
        return [section]
    return [{"z": elevations[index]} for index in select_evenly(len(elevations), MAX_LAYERS)]


def _build_panels(groups: Groups, name: str, show: str, section: Any) -> list[Panel]:
    """Return the map panels of the field `name` for the view `show`."""
    group = groups[FIELD_GROUP_PREFIX + name]
    geometry, is_log = build_field_geometry(groups, name).cut_section(section), group.attrs["log"]
    label = style.format_label(name, groups["posterior"][name].attrs)
    if show == "moments":
        mean, sd = group["mean"].values, group["sd"].values
        panels = maps.build_moment_panels(geometry, "ln " * is_log + label, mean, sd)
        if is_log:
            mean = np.exp(mean)
            colours = maps.build_colour_scale(
                geometry.interpolate_values(mean), style.MEAN_COLOURMAP, is_log=True
            )
            panels[0] = maps.build_map_panel(geometry, f"{label}: geometric mean", mean, colours)
        return panels
    if show == "samples":
        rows = select_samples(groups, name, SAMPLE_COUNT)
        rows, title = np.exp(rows) if is_log else rows, f"{label}: sample"
        colours = maps.build_colour_scale(rows, style.MEAN_COLOURMAP, is_log)
    else:
        rows, title = group["directions"].values, f"{'ln ' * is_log}{label}: direction"
        colours = maps.build_colour_scale(rows, style.SIGNED_COLOURMAP)
    return [
        maps.build_map_panel(geometry, f"{title} {number}", values, colours)
        for number, values in enumerate(rows, 1)
    ]


@style.use_style()
def plot_field(
    groups: Groups, names: Names = None, show: str = "moments", section: Any = None
) -> Figure:
    """Return maps or profiles of the fields `names`. `show` is one of `FIELD_VIEWS`."""
    require_choice("show", show, FIELD_VIEWS)
    field_groups = dict(iter_field_groups(groups))
    requested = select_names(names, field_groups, "field")
    mapped = [name for name in requested if field_groups[name].sizes["axis"] > 1]
    if names is not None and 0 < len(mapped) < len(requested):
        raise InputError(
            f"The field {mapped[0]!r} is a map, and another of {requested} is on a line. Plot them "
            "in separate calls."
        )
    shown = (mapped or requested)[:MAX_FIELDS]
    note = f"{len(shown)} of {len(requested)} fields are shown." * (len(shown) < len(requested))
    for name in shown:
        if show == "directions" and "directions" not in field_groups[name]:
            raise InputError(f"The result has no informed directions for the field {name!r}.")
    if not mapped:
        lines = [
            profiles.Profile.from_groups(groups, name, build_field_geometry(groups, name))
            for name in shown
        ]
        return finish_figure(profiles.plot_profiles(lines, show), note)
    panels = [
        panel
        for name in shown
        for plane in _list_sections(groups, name, show, section)
        for panel in _build_panels(groups, name, show, plane)
    ]
    return compose_figure(panels, note, column_count=2, width=FIGURE_WIDTH_INCHES)


@style.use_style()
def plot_spectrum(groups: Groups) -> Figure:
    """Return a figure of the eigenvalues of the informed directions, on a logarithmic axis."""
    if "subspace" not in groups:
        raise InputError("The result has no eigenvalue spectrum: it has no group 'subspace'.")
    eigenvalues = groups["subspace"]["eigenvalues"].values
    figure, grid = create_grid(1, 1, 2.6, 4.5)
    axes = grid[0, 0]
    axes.axhline(1, color=style.REFERENCE_COLOUR, linewidth=0.8)
    axes.plot(np.arange(len(eigenvalues)) + 1, eigenvalues, ".", color=style.POSTERIOR_COLOUR)
    ticks.set_scale(axes, "y", is_log=True)
    ticks.set_linear_ticks(axes.xaxis, 6, is_integer=True)
    axes.set(xlabel="direction", ylabel="eigenvalue")
    return finish_figure(figure)
