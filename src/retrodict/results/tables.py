"""The estimates and the forecasts as CSV, for a spreadsheet."""

import csv
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.results.names import ESTIMATES_FILE, FORECASTS_FILE
from retrodict.results.row_names import format_labelled_entry
from retrodict.storage.fileset import Writer

STATISTICS = ("mean", "sd", "q05", "q50", "q95")
FORMULA_PREFIXES = ("=", "+", "-", "@")


def escape_formula(cell: str) -> str:
    """Return `cell`, quoted if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(FORMULA_PREFIXES) else cell


def _generate_rows(
    statistics: Mapping[str, Any], labels: Mapping[str, Any], has_axis: bool
) -> Iterator[list[Any]]:
    """Yield the header, and a row for each element of `statistics`, named by its `labels`."""
    yield ["name", *["axis", "at"] * has_axis, *STATISTICS]
    for name, entry in statistics.items():
        if not isinstance(entry["mean"], list):
            yield [escape_formula(name), *["", ""] * has_axis, *(entry[k] for k in STATISTICS)]
            continue
        columns, axis = [np.array(entry[key], object) for key in STATISTICS], entry.get("axis")
        indices = product(*map(range, columns[0].shape))
        for index, *values in zip(indices, *(column.flat for column in columns), strict=True):
            location = [escape_formula(axis), entry["at"][index[0]]] if axis else ["", ""]
            label = format_labelled_entry(name, labels.get(name), index)
            yield [escape_formula(label), *location * has_axis, *values]


def _write_table(
    statistics: Mapping[str, Any], labels: Mapping[str, Any], has_axis: bool, path: Path
) -> None:
    """Write `statistics` to `path` as CSV."""
    # The byte order mark tells a spreadsheet that this is UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(_generate_rows(statistics, labels, has_axis))


def build_table_writers(summary: Mapping[str, Any]) -> dict[str, Writer]:
    """Return a writer for each table that has rows, by file name. Fields have their own files."""
    estimates = {
        name: entry
        for name, entry in summary["parameters"].items()
        if name not in summary.get("fields", ())
    }
    tables = [
        (ESTIMATES_FILE, "parameters", estimates),
        (FORECASTS_FILE, "forecasts", summary.get("forecasts")),
    ]
    labels = summary.get("labels", {})
    return {
        name: partial(_write_table, statistics, labels.get(section, {}), name == FORECASTS_FILE)
        for name, section, statistics in tables
        if statistics
    }
