"""Figures of single parameters and entries: marginals, pairs and traces."""

from collections.abc import Iterator
from functools import partial
from math import prod
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from retrodict.errors import InputError, require_choice
from retrodict.numerics.arrays import Floats, format_entry
from retrodict.results.packing import PARAMETER_GROUPS, list_packed_scalars, unpack_scalars
from retrodict.results.plots import style, ticks
from retrodict.results.plots.draws import (
    Groups,
    Names,
    get_prior_draws,
    list_requested_names,
    mask_extreme_values,
)
from retrodict.results.plots.fields import list_unzoned_fields
from retrodict.results.plots.figures import (
    FIGURE_WIDTH_INCHES,
    Panel,
    compose_figure,
    create_grid,
    finish_figure,
)
from retrodict.results.plots.histograms import draw_histogram, spans_decades
from retrodict.results.row_names import format_row_name
from retrodict.results.text import list_featured_names
from retrodict.sampling.diagnostics import standardise_draws

VALUES_PER_FIELD = 3
# The number of scalars in each kind of figure: by default, and when they are named.
MARGINAL_LIMITS, PAIR_LIMITS, TRACE_LIMITS = (12, 48), (5, 10), (6, 16)
MAX_TRACE_POINTS, MAX_SCATTER_POINTS = 1000, 3000

RankedEntry = tuple[tuple[int, bool], str, tuple[int, ...]]  # priority, parameter name, index


class Scalar(NamedTuple):
    """One entry of a parameter."""

    label: str
    draws: Floats  # (chains, draws)
    prior: Floats | None  # flat draws


def _rank_entries(groups: Groups, name: str, max_count: int) -> Iterator[RankedEntry]:
    """Yield a priority, `name` and an index for up to `max_count` entries of that parameter."""
    shape, is_field = groups["posterior"][name].shape[2:], name in list_unzoned_fields(groups)
    spaced = np.unique(np.linspace(0, prod(shape) - 1, 2 * VALUES_PER_FIELD + 1)[1::2].astype(int))
    for rank, flat_index in enumerate(spaced if is_field else range(min(prod(shape), max_count))):
        yield (rank, is_field), name, tuple(map(int, np.unravel_index(flat_index, shape)))


def _unpack_requested(
    groups: Groups, summary: Any, names: Names, max_count: int
) -> tuple[Groups, list[str], int]:
    """Return `groups` with the requested scalars unpacked, their labels, and the number left out.

    By default, those are the first `max_count` packed scalars in the table of estimates.
    """
    posterior = groups["posterior"]
    packed_names, omitted_count = set(list_packed_scalars(posterior)), 0
    if names is None:
        featured = [k for k in list_featured_names(summary) if k in packed_names]
        labels = [*map(str, unpack_scalars(posterior, ())), *featured[:max_count]]
        omitted_count = len(packed_names.difference(labels))
    else:
        labels = list_requested_names(names, "parameter")
    selected = set(labels)
    unpacked = {k: unpack_scalars(groups[k], selected) for k in PARAMETER_GROUPS if k in groups}
    return {**groups, **unpacked}, labels, omitted_count


def _find_entry(
    groups: Groups, summary: Any, label: str, packed_names: list[str]
) -> tuple[str, tuple[int, ...]]:
    """Return the parameter and the index that `label`, such as "k[3]" or "k[sand]", refers to.

    An error also suggests the `packed_names`, which `groups` lack.
    """
    names = list(map(str, groups["posterior"]))
    for name in (name for name in names if label.startswith(f"{name}[")):
        shape = groups["posterior"][name].shape[2:]
        for format_label in (partial(format_row_name, summary, "parameters"), format_entry):
            for index in np.ndindex(shape):
                if format_label(name, index).replace(" ", "") == label.replace(" ", ""):
                    return name, index
        example = format_row_name(summary, "parameters", name, (0,) * len(shape))
        raise InputError(
            f"The parameter {name!r}, of shape {shape}, has no entry {label!r}. Its first entry is "
            f"{example!r}."
        )
    require_choice("parameter", label, dict.fromkeys([*names, *packed_names]))
    return label, ()


def select_scalars(
    groups: Groups, summary: Any, names: Names, limits: tuple[int, int]
) -> tuple[list[Scalar], str]:
    """Return the scalars that `names` refer to, and a note on any that exceed `limits`.

    The parameters contribute in turn, so that a long vector does not exclude the others. A field
    contributes a few evenly spaced values.
    """
    max_count, packed_names = limits[names is not None], list_packed_scalars(groups["posterior"])
    groups, requested, total = _unpack_requested(groups, summary, names, max_count)
    posterior = groups["posterior"]
    ranked: list[RankedEntry] = []
    for label in requested:
        if label in posterior.data_vars:
            ranked += _rank_entries(groups, label, max_count)
            total += prod(posterior[label].shape[2:])
        else:
            ranked.append(((0, False), *_find_entry(groups, summary, label, packed_names)))
            total += 1
    scalars = []
    for position in sorted(sorted(range(len(ranked)), key=lambda i: ranked[i][0])[:max_count]):
        _, name, index = ranked[position]
        array, prior = posterior[name], get_prior_draws(groups, name)
        label = format_row_name(summary, "parameters", name, index)
        selection: tuple[EllipsisType | int, ...] = (..., *index)
        scalars.append(
            Scalar(
                style.format_label(label, {"units": array.attrs.get("units")}),
                mask_extreme_values(array.values[selection]),
                None if prior is None else prior.values[selection].ravel(),
            )
        )
    return scalars, f"{len(scalars)} of the {total:,} unknowns are shown." * (total > len(scalars))


@style.use_style()
def plot_marginals(groups: Groups, summary: Any, names: Names = None, prior: bool = True) -> Figure:
    """Return a figure with a histogram of each scalar in `names`, over its `prior`."""
    scalars, note = select_scalars(groups, summary, names, MARGINAL_LIMITS)
    panels = [
        Panel(
            partial(draw_histogram, label=label, draws=draws, prior=prior_draws if prior else None)
        )
        for label, draws, prior_draws in scalars
    ]
    is_single = len(panels) == 1
    row_height = 2.1 if len(panels) < 3 else 1.6
    return compose_figure(panels, note, row_height=row_height, width=3.6 if is_single else None)


def _is_log_scalar(draws: Floats) -> bool:
    """Return whether `draws` are all finite, and span decades."""
    return bool(np.isfinite(draws).all()) and spans_decades(draws)


@style.use_style()
def plot_pairs(groups: Groups, summary: Any, names: Names = None) -> Figure:
    """Return a figure with a scatter plot of each pair of the scalars in `names`."""
    scalars, note = select_scalars(groups, summary, names, PAIR_LIMITS)
    if (size := len(scalars) - 1) < 1:
        raise InputError(
            f"plot_pairs needs two or more scalars, and has only {scalars[0].label!r}."
        )
    values = [s.draws.ravel()[:: -(-s.draws.size // MAX_SCATTER_POINTS)] for s in scalars]
    is_log = [_is_log_scalar(scalar.draws) for scalar in scalars]
    width = max(min(1.6 + 2 * size, FIGURE_WIDTH_INCHES), 1.25 * size)
    figure, grid = create_grid(size, size, 0.88 * width, width, sharex="col", sharey="row")
    label_length = int(13 * width / size)
    for (row, column), axes in np.ndenumerate(grid):
        if column > row:
            axes.remove()
            continue
        pair = [column, row + 1]
        dots = {"ms": 2.5 if size < 4 else 1.8, "alpha": 0.35, "mew": 0, "rasterized": size > 1}
        axes.plot(*(values[i] for i in pair), "o", color=style.POSTERIOR_COLOUR, **dots)
        for i, axis_name, is_outer in zip(pair, "xy", [row == size - 1, column == 0], strict=True):
            if is_outer:
                label = style.truncate_label(scalars[i].label, label_length)
                axes.set(**{f"{axis_name}label": label})
                ticks.set_scale(axes, axis_name, is_log[i], 3 if size > 2 else 4)
        shown = np.column_stack([np.log(values[i]) if is_log[i] else values[i] for i in pair])
        series = standardise_draws(shown[None])[0][:, 0]
        if (series.std(axis=1) > 0).all():
            correlation = f"r = {np.asarray(np.corrcoef(series))[0, 1]:.3f}".replace("-", "−")
            axes.set_title(correlation, fontsize=8, loc="right", pad=2, y=1)
    return finish_figure(figure, note)


def _compute_autocorrelation(draws: Floats) -> Floats:
    """Return the autocorrelation at each lag of `draws` (chains, draws), pooled over chains."""
    series = standardise_draws(draws[..., None])[0][0]
    power = np.abs(np.fft.rfft(series - series.mean(), 2 * series.shape[1])) ** 2
    covariance = np.fft.irfft(power.mean(axis=0))[: series.shape[1]]
    return covariance / max(covariance[0], 1e-300)


@style.use_style()
def plot_trace(groups: Groups, summary: Any, names: Names = None) -> Figure:
    """Return a figure with the trace and the autocorrelation of each scalar in `names`."""
    scalars, note = select_scalars(groups, summary, names, TRACE_LIMITS)
    figure, grid = create_grid(len(scalars), 2, 0.6 + 1.15 * len(scalars), width_ratios=[2.5, 1])
    for (left, right), (label, draws, _) in zip(grid, scalars, strict=True):
        steps = np.arange(0, draws.shape[1], -(-draws.shape[1] // MAX_TRACE_POINTS))
        for chain, colour in zip(draws, style.LINE_COLOURS * 4, strict=False):
            left.plot(steps, chain[steps], color=colour, linewidth=0.5, alpha=0.75)
        left.margins(x=0)
        left.set_ylabel(style.truncate_label(label, 17))
        ticks.set_scale(left, "y", is_log := _is_log_scalar(draws), 3)
        correlation = _compute_autocorrelation(np.log(draws) if is_log else draws)
        uncorrelated_lags = np.flatnonzero(correlation < 0.05)
        lag_count = max(20, 3 * uncorrelated_lags[0]) if uncorrelated_lags.size else None
        right.axhline(0, color=style.REFERENCE_COLOUR, linewidth=0.6)
        right.plot(correlation[:lag_count], color=style.POSTERIOR_COLOUR, linewidth=1.1)
        right.set(ylim=(-0.25, 1.05), yticks=[0, 1])
        for axes in (left, right):
            ticks.set_linear_ticks(axes.xaxis, 4, is_integer=True)
    grid[0, 1].set_title("autocorrelation")
    grid[-1, 0].set_xlabel("draw")
    grid[-1, 1].set_xlabel("lag")
    figure.align_ylabels(grid[:, 0])
    return finish_figure(figure, note)
