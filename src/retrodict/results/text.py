"""A result's summary as text, for the terminal and the report."""

from collections.abc import Iterator, Mapping
from itertools import islice
from textwrap import fill
from typing import Any

import numpy as np

from retrodict.numerics.arrays import Floats
from retrodict.results.approximation_text import SOURCE_DESCRIPTIONS, describe_approximation
from retrodict.results.names import format_duration, format_estimate
from retrodict.results.row_names import format_row_name

HEADINGS = ["parameter", "mean", "sd", "5%", "50%", "95%", "MC error", "ESS", "R-hat", "tau"]
FORECAST_HEADINGS = ["forecast", *HEADINGS[1:6]]
FIT_HEADINGS = ["data set", "data", "missing", "rms residual", "largest residual", "at"]
MAX_PRINTED_ROWS, MAX_LISTED_ENTRIES = 30, 8
MAX_TABULATED_ENTRIES = 24  # a longer array is described in a sentence, and plotted
LINE_WIDTH, SPARKLINE_WIDTH = 88, 64
SPARKLINE_CHARACTERS, ASCII_SPARKLINE_CHARACTERS = "▁▂▃▄▅▆▇█", "_.-=*#"


def format_headline(summary: Mapping[str, Any]) -> str:
    """Return the sentence that states whether the result is trusted."""
    if not summary["trusted"]:
        return f"NOT TRUSTED: {summary['reason']}."
    return "Trusted, with warnings." if summary["warnings"] else "Trusted."


def describe_evidence(summary: Mapping[str, Any]) -> list[str]:
    """Return the sentences that support the headline: diagnostics, checks and cost."""
    cost = (
        f"It took {summary['full_solves']:,} full solves and {format_duration(summary['seconds'])}."
    )
    if summary.get("approximation"):
        return [*describe_approximation(summary), cost]
    if summary["method"] in SOURCE_DESCRIPTIONS:
        return [
            f"These numbers come from {SOURCE_DESCRIPTIONS[summary['method']]}, unchecked.",
            cost,
        ]
    rhat = "undefined" if summary["max_rhat"] is None else f"at most {summary['max_rhat']:.3f}"
    precision = (
        f"gave at least {int(summary['min_ess']):,} effective draws of each parameter, with R-hat "
        f"{rhat}"
        if summary["min_ess"] >= 1
        else "are too short, or moved too little, for an estimate of their effective draws"
    )
    sentences = [f"{summary['chains']} chains ({summary['method']}) {precision}."]
    sizes, check = summary["reduced_model"], summary["check"]
    model = (
        "The model on that subspace alone" if summary["route"] == "subspace" else "An approximation"
    )
    model = "An emulator" if summary["route"] == "emulator" else model
    if sizes:
        model = f"A reduced model ({sizes['modes']} modes for {sizes['unknowns']:,} unknowns)"
    if summary["route"] == "full":
        sentences.append("The full model was evaluated at every draw.")
    elif check is None:
        sentences.append(f"{model} replaced the full model, unchecked.")
    else:
        sentences.append(
            f"{model} replaced the full model. Checked against it, it shifts an estimate by "
            f"at most about {check['bound']:.1g} standard deviations."
        )
    if (shift := summary.get("discretisation_error")) is not None:
        size = "under 0.01" if shift < 0.01 else f"about {shift:.2g}"
        sentences.append(
            f"A finer discretisation shifts an estimate by {size} standard deviations."
        )
    if choice := summary.get("choice"):
        sentences.append(f"The {choice['route']!r} route was chosen because {choice['why']}.")
    return [*sentences, cost]


def _is_scalar(statistics: Mapping[str, Any]) -> bool:
    """Return whether `statistics` are those of one number."""
    return not isinstance(statistics["mean"], list)


def _is_long(statistics: Mapping[str, Any]) -> bool:
    """Return whether the array with these `statistics` has too many entries for a table."""
    return not _is_scalar(statistics) and np.size(statistics["mean"]) > MAX_TABULATED_ENTRIES


def _select_tabulated(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Return the statistics of the parameters that are neither fields nor long, by name.

    Of many named scalars there are only the most informed, which come first.
    """
    parameters, overview = summary.get("parameters", {}), summary.get("scalars") or {}
    scalar_names = [name for name, entry in parameters.items() if _is_scalar(entry)]
    omitted_names = {*scalar_names[: overview.get("count", 0)], *summary.get("fields", ())}
    return {name: parameters[name] for name in overview.get("most_informed", ())} | {
        name: statistics
        for name, statistics in parameters.items()
        if name not in omitted_names and not _is_long(statistics)
    }


def list_featured_names(summary: Mapping[str, Any]) -> list[str]:
    """Return the names of the parameters in the table of estimates, in its order."""
    return list(_select_tabulated(summary))


def _describe_scalars(summary: Mapping[str, Any]) -> list[str]:
    """Return a sentence on the named scalars, if they are too many for the table."""
    if not (overview := summary.get("scalars")):
        return []
    return [
        f"Of {overview['count']:,} named scalars, the table has the "
        f"{len(overview['most_informed'])} that the data inform most; the summary has all. "
        f"For {overview['halved_count']:,} of them the data at least halve the prior's spread."
    ]


def format_sparkline(values: Floats, characters: str) -> str:
    """Return a line of `characters` whose heights follow the vector `values`; a space for NaN."""
    blocks = np.array_split(values, min(len(values), SPARKLINE_WIDTH))
    finite_blocks = [block[np.isfinite(block)] for block in blocks]
    means = np.array([block.mean() if block.size else np.nan for block in finite_blocks])
    low, high = np.fmin.reduce(means), np.fmax.reduce(means)
    levels = np.round((means - low) / (high - low or 1) * (len(characters) - 1))
    return "".join(characters[int(level)] if np.isfinite(level) else " " for level in levels)


def _describe_array(name: str, kind: str, statistics: Mapping[str, Any], characters: str) -> str:
    """Return sentences on the range of an array, and for a vector a sparkline of `characters`."""
    mean, sd = (np.array(statistics[key], float) for key in ("mean", "sd"))
    size = " x ".join(f"{length:,}" for length in mean.shape)
    sentence = f"{name} is {kind} of {size} values."
    if not (finite_mask := np.isfinite(mean + sd)).any():
        return f"{sentence} Their moments are not finite."
    means, sds = mean[finite_mask], sd[finite_mask]
    low, high = (format_estimate(value, sds.min()) for value in (means.min(), means.max()))
    sentence += (
        f" Their means run from {low} to {high}, and their standard deviations from "
        f"{sds.min():.3g} to {sds.max():.3g}."
    )
    if characters and mean.ndim == 1:
        sentence += f"\nmeans  {format_sparkline(mean, characters)}"
    return sentence


def describe_omitted_rows(
    summary: Mapping[str, Any], max_rows: int, sparkline_characters: str = ""
) -> list[str]:
    """Return sentences on what the table omits: rows beyond `max_rows`, long arrays and fields."""
    tabulated = _select_tabulated(summary)
    omitted_count = sum(np.size(statistics["mean"]) for statistics in tabulated.values()) - max_rows
    sentences = [f"... and {omitted_count:,} more, in the summary."] if omitted_count > 0 else []
    sentences += _describe_scalars(summary)
    for name, statistics in summary["parameters"].items():
        if name in summary.get("fields", ()):
            sentences.append(_describe_array(name, "a field", statistics, ""))
        elif _is_long(statistics):
            sentences.append(_describe_array(name, "an array", statistics, sparkline_characters))
    return sentences


def describe_long_forecasts(
    summary: Mapping[str, Any], sparkline_characters: str = ""
) -> list[str]:
    """Return sentences on each forecast that has too many entries for a table."""
    return [
        _describe_array(name, "a forecast", statistics, sparkline_characters)
        for name, statistics in summary.get("forecasts", {}).items()
        if _is_long(statistics)
    ]


def _iter_entries(
    summary: Mapping[str, Any], section: str, name: str, max_count: int
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the label and the statistics of up to `max_count` evenly spaced entries of `name`."""
    statistics = summary[section][name]
    axis, keys = statistics.get("axis"), statistics.keys() - {"axis", "at", "error", "draws"}
    arrays = {key: np.array(statistics[key], dtype=object) for key in keys}
    shape, size = arrays["mean"].shape, arrays["mean"].size
    for flat_index in np.linspace(0, size - 1, min(max_count, size)).round().astype(int):
        index = tuple(map(int, np.unravel_index(flat_index, shape)))
        label = (
            f"{name} at {axis} = {statistics['at'][index[0]]:g}"
            if axis
            else format_row_name(summary, section, name, index)
        )
        yield label, {key: array[index] for key, array in arrays.items()}


def _format_statistics(statistics: Mapping[str, Any]) -> list[str]:
    """Return one scalar's mean, sd and quantiles as text, with the digits that its spread needs."""
    width = (
        (statistics["q95"] - statistics["q05"]) / 3.3
        if None not in (statistics["q95"], statistics["q05"])
        else None
    )
    spread = min(filter(None, [statistics["sd"], width]), default=None)
    return [
        format_estimate(
            statistics[key],
            min(spread, abs(statistics[key])) if spread and statistics[key] else spread,
        )
        for key in ("mean", "sd", "q05", "q50", "q95")
    ]


def select_headings(summary: Mapping[str, Any]) -> list[str]:
    """Return the parameters' `HEADINGS`, without the chains' diagnostics for an approximation."""
    return HEADINGS[: len(FORECAST_HEADINGS) if summary.get("approximation") else None]


def format_parameter_rows(summary: Mapping[str, Any], max_rows: int) -> list[list[str]]:
    """Return a row under `select_headings` for each of the first `max_rows` tabulated scalars."""
    table, formats = [], {"mcse_mean": ".2g", "ess": ",", "rhat": ".3f", "tau": ".1f"}
    entries = (
        entry
        for name in _select_tabulated(summary)
        for entry in _iter_entries(summary, "parameters", name, MAX_TABULATED_ENTRIES)
    )
    for label, statistics in islice(entries, max_rows):
        statistics["ess"] = int(min(statistics["ess_bulk"], statistics["ess_tail"]))
        diagnostics = [
            "-" if statistics[key] is None else format(statistics[key], spec)
            for key, spec in formats.items()
        ]
        table.append([label, *_format_statistics(statistics), *diagnostics])
    return [row[: len(select_headings(summary))] for row in table]


def format_forecast_rows(summary: Mapping[str, Any], max_rows: int) -> list[list[str]]:
    """Return rows under `FORECAST_HEADINGS`: up to `max_rows` of each forecast, evenly spaced.

    A long forecast has a few rows if it has an axis, and otherwise none.
    """
    table = []
    for name, statistics in summary.get("forecasts", {}).items():
        count = MAX_LISTED_ENTRIES * ("axis" in statistics) if _is_long(statistics) else max_rows
        entries = _iter_entries(summary, "forecasts", name, count)
        table += [[label, *_format_statistics(entry)] for label, entry in entries]
    return table


def format_fit_rows(summary: Mapping[str, Any]) -> list[list[str]]:
    """Return a row under `FIT_HEADINGS` for each data set that has residuals."""
    return [
        [
            name,
            *(f"{fit[key]:,}" for key in ("count", "missing")),
            *(format_estimate(fit[key], None) for key in ("rms_residual", "largest_residual")),
            fit["largest_at"] or "",
        ]
        for name, fit in summary.get("fit", {}).items()
        if fit["rms_residual"] is not None
    ]


def describe_uninformed(summary: Mapping[str, Any]) -> list[str]:
    """Return a sentence that names the parameters the data do not inform, if there are any."""
    if not (labels := summary.get("uninformed")):
        return []
    names = ", ".join(labels[:MAX_LISTED_ENTRIES])
    if len(labels) > MAX_LISTED_ENTRIES:
        names += f" and {len(labels) - MAX_LISTED_ENTRIES:,} more"
    return [f"The data say little about {names}: the posterior is nearly the prior there."]


def describe_fixed(summary: Mapping[str, Any]) -> list[str]:
    """Return a sentence that lists the fixed parameters, if there are any."""
    fixed = summary.get("fixed", {})
    entries = [
        f"{name} ({np.size(value):,} values)" if np.ndim(value) else f"{name} = {value:g}"
        for name, value in islice(fixed.items(), MAX_PRINTED_ROWS)
    ]
    remainder = f" and {len(fixed) - len(entries):,} more" * (len(fixed) > len(entries))
    return [f"Fixed: {', '.join(entries)}{remainder}."] if entries else []


def align_columns(table: list[list[str]]) -> list[str]:
    """Return the rows of `table` as aligned lines; no lines if it has only headings."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table
    ]
    return lines * (len(lines) > 1)


def wrap_paragraphs(paragraphs: list[str]) -> list[str]:
    """Return each line of `paragraphs`, wrapped at `LINE_WIDTH`."""
    return [fill(line, LINE_WIDTH) for text in paragraphs for line in text.split("\n")]


def format_summary(summary: Mapping[str, Any], encoding: str = "utf-8") -> str:
    """Return the verdict, estimates, warnings and notes as text for a terminal with `encoding`."""
    has_blocks = b"?" not in SPARKLINE_CHARACTERS.encode(encoding, "replace")
    characters = SPARKLINE_CHARACTERS if has_blocks else ASCII_SPARKLINE_CHARACTERS
    lines = align_columns(
        [select_headings(summary), *format_parameter_rows(summary, MAX_PRINTED_ROWS)]
    )
    lines += wrap_paragraphs(describe_omitted_rows(summary, MAX_PRINTED_ROWS, characters))
    forecasts = align_columns(
        [FORECAST_HEADINGS, *format_forecast_rows(summary, MAX_LISTED_ENTRIES)]
    )
    forecasts += wrap_paragraphs(describe_long_forecasts(summary, characters))
    remarks = [f"Warning: {text}" for text in summary["warnings"]] + [
        f"Note: {text}"
        for text in [*describe_fixed(summary), *describe_uninformed(summary), *summary["notes"]]
    ]
    paragraphs = [" ".join([format_headline(summary), *describe_evidence(summary)]), *remarks]
    first, *rest = (
        fill(text, LINE_WIDTH, break_on_hyphens=False, break_long_words=False)
        for text in paragraphs
    )
    return "\n\n".join([first, *filter(None, map("\n".join, [lines, forecasts])), *rest])
