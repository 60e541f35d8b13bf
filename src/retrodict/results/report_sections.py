"""The figures of the report, with their titles and captions."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from retrodict.results import text
from retrodict.results.fields import iter_field_groups
from retrodict.results.plots import arrays, fields, fit, parameters, residuals, state
from retrodict.results.plots.draws import Groups
from retrodict.results.plots.observations import read_data_sets
from retrodict.results.plots.overview import plot_overview
from retrodict.results.plots.series import arrange_series
from retrodict.results.scalar_overview import COMPARISON_GROUP

MAX_ARRAYS, MAX_MAPPED_FIELDS, MAX_DATA_SETS = 8, 6, 12
MAX_SERIES_PANELS = 12
MAX_PANELS_WITH_RESIDUALS = 6  # beyond this, the residuals have a figure of their own
MIN_PLOTTED_VECTOR_SIZE = 6
BAND_CAPTION = "The bands hold 50% and 90% of the draws."


class Section(NamedTuple):
    """One figure of the report. A notebook shows only those that are `is_primary`."""

    title: str
    caption: str
    build_figure: Callable[[], Figure]
    is_primary: bool = False


def _iter_forecast_sections(groups: Groups) -> Iterator[Section]:
    """Yield the sections of the forecasts that have any finite value."""
    forecasts = groups["forecasts"].items() if "forecasts" in groups else ()
    if names := [str(name) for name, array in forecasts if np.isfinite(array.values).any()]:
        caption = f"{BAND_CAPTION} They leave out the noise of a measurement."
        caption += _describe_omitted(len(names), MAX_ARRAYS, "forecasts")
        plot = partial(arrays.plot_forecast, groups, names[:MAX_ARRAYS], None, None)
        yield Section("Forecasts", caption, partial(plot, MAX_SERIES_PANELS), True)


def _describe_omitted(count: int, max_count: int, noun: str) -> str:
    """Return a sentence, after a space, on the items beyond `max_count`; "" if there are none."""
    return f" {max_count} of the {count} {noun} are shown." * (count > max_count)


def _iter_views(groups: Groups, title: str, names: list[str], caption: str) -> Iterator[Section]:
    """Yield the sections of the fields `names`, the first with this `title` and `caption`."""
    plot, prefix = partial(fields.plot_field, groups, names), title.rsplit(": ", 1)[0]
    yield Section(title, caption, plot, True)
    caption = "Each is as plausible as the truth. The mean is smoother than any of them."
    yield Section(f"{prefix}: samples", caption, partial(plot, "samples"))
    field_groups = dict(iter_field_groups(groups))
    if all("directions" in field_groups[name] for name in names):
        caption = "The patterns that the data constrain most, at one prior standard deviation."
        yield Section(f"{prefix}: leading directions", caption, partial(plot, "directions"))


def _iter_field_sections(groups: Groups) -> Iterator[Section]:
    """Yield the sections for the parameters that are fields, and for the eigenvalue spectrum."""
    dimensions = {
        name: group.sizes["axis"]
        for name, group in iter_field_groups(groups)
        if np.isfinite(group["sd"].values).all()
    }
    if names := [name for name, dimension in dimensions.items() if dimension == 1]:
        caption = f"{BAND_CAPTION} The data inform a profile where they narrow the prior's band."
        yield from _iter_views(groups, "Profiles", names, caption)
    for name in [name for name in dimensions if name not in names][:MAX_MAPPED_FIELDS]:
        caption = "The data say most where the standard deviation is least."
        yield from _iter_views(groups, f"{name}: mean and standard deviation", [name], caption)
    if "subspace" in groups:
        caption = (
            "For each direction, the weight of the data against that of the prior. The data weigh "
            f"more in {(groups['subspace']['eigenvalues'].values > 1).sum()}."
        )
        yield Section("Eigenvalue spectrum", caption, partial(fields.plot_spectrum, groups))


def _iter_parameter_sections(groups: Groups, summary: Mapping[str, Any]) -> Iterator[Section]:
    """Yield the sections for vectors, marginals, pairs and traces."""
    sizes = {str(name): prod(array.shape[2:]) for name, array in groups["posterior"].items()}
    if COMPARISON_GROUP in groups:
        caption = (
            "In standard deviations of each one's prior, from its median. The data say little "
            "about a scalar whose standard deviation stays near 1 and whose mean stays near 0."
        )
        yield Section("Named scalars", caption, partial(plot_overview, groups, summary), True)
    if names := [n for n in arrays.list_vectors(groups) if sizes[n] >= MIN_PLOTTED_VECTOR_SIZE]:
        caption = BAND_CAPTION + _describe_omitted(len(names), MAX_ARRAYS, "vectors")
        plot = partial(arrays.plot_vector, groups, names[:MAX_ARRAYS], None, None)
        yield Section("Vectors", caption, partial(plot, MAX_SERIES_PANELS), True)
    yield Section(
        "Marginals",
        "Each parameter alone. Where a histogram resembles its prior, the data say little.",
        partial(parameters.plot_marginals, groups, summary),
        min(sizes.values()) <= text.MAX_TABULATED_ENTRIES,
    )
    if sum(sizes.values()) > 1 and len(fields.list_unzoned_fields(groups)) < len(sizes):
        caption = "A narrow cloud means that the data fix a combination of the two."
        yield Section("Pairs", caption, partial(parameters.plot_pairs, groups, summary))
    if not summary.get("approximation"):  # whose draws are no chains
        caption = "Chains that agree overlap, and their autocorrelation soon falls to zero."
        plot = partial(parameters.plot_trace, groups, summary)
        yield Section("Traces and autocorrelation", caption, plot)


def _iter_fit_sections(groups: Groups) -> Iterator[Section]:
    """Yield the sections that compare the data with the predictions, if there are any."""
    data_sets = read_data_sets(groups, None, None, None, "posterior_predictive")
    if not (data_sets := [data for data in data_sets if data.has_predictions]):
        return
    omission = _describe_omitted(len(data_sets), MAX_DATA_SETS, "data sets")
    data_sets = data_sets[:MAX_DATA_SETS]
    names = [data.name for data in data_sets]
    layouts = [arrange_series(data.coordinates, data.values.size) for data in data_sets]
    has_strips = sum(layout.series_count for layout in layouts) <= MAX_PANELS_WITH_RESIDUALS
    caption = "In a good fit, 19 of 20 residuals lie within ±2 times the noise, in no pattern."
    yield Section(
        "Data against prediction",
        (caption if has_strips else BAND_CAPTION) + omission,
        partial(fit.plot_fit, groups, names, None, None, has_strips, MAX_SERIES_PANELS),
        True,
    )
    if not has_strips:
        observed_count = sum(
            layout.filter_entries(np.isfinite(data.values)).series_count
            for data, layout in zip(data_sets, layouts, strict=True)
        )
        max_panels = MAX_PANELS_WITH_RESIDUALS
        if observed_count > max_panels:
            caption += " An image pools them in blocks, so that independent noise keeps its size."
            max_panels = len(names)
        plot = partial(residuals.plot_residuals, groups, names, None, None, max_panels)
        yield Section("Residuals", caption, plot)


def iter_sections(groups: Groups, summary: Mapping[str, Any]) -> Iterator[Section]:
    """Yield every section of the report, in order."""
    yield from _iter_forecast_sections(groups)
    yield from _iter_field_sections(groups)
    yield from _iter_parameter_sections(groups, summary)
    yield from _iter_fit_sections(groups)
    if state.STATE_GROUP in groups:
        caption = "The model's state, over the posterior."
        yield Section("Field", caption, partial(state.plot_state, groups))
