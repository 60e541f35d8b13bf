"""Ensembles of parameters and observations, as the CSV files of PEST++ and pyEMU."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from retrodict.models.data_set import format_variable_name
from retrodict.models.ensemble_table import find_ensemble_table
from retrodict.numerics.arrays import Floats, Ints
from retrodict.probability.problem import Problem
from retrodict.results.datasets import DatasetSpec
from retrodict.results.packing import read_arrays
from retrodict.results.tables import escape_formula
from retrodict.storage.fileset import Writer

if TYPE_CHECKING:
    import xarray as xr

GROUP_NAME = "ensemble_columns"
STAGES = ("posterior", "prior")  # each is a group of draws, and has a group STAGE_predictive
ENSEMBLE_FILES = tuple(f"{stage}.{kind}.csv" for stage in STAGES for kind in ("par", "obs"))
DEFAULT_REALISATION_COUNT = 100  # for draws without predictions
MIN_REALISATION_COUNT, MAX_ENSEMBLE_ELEMENTS = 50, 2**21


def build_ensemble_groups(problem: Problem) -> dict[str, DatasetSpec]:
    """Return the group that maps a result of `problem` to ensembles, if its model defines them."""
    described = [
        (model, table) for model in problem.models if (table := find_ensemble_table(model))
    ]
    if len(described) != 1:
        return {}
    ((model, table),), layout = described, problem.joint.layout
    # The arguments that the problem fixes are not among the draws, so they join the factors.
    values = [
        np.ravel(layout.fixed[name])
        if name in layout.fixed
        else np.full(layout.shapes[name], np.nan).ravel()
        for name in table.arguments
    ]
    constants = np.concatenate([*values, [1.0]])
    sampled_mask = np.isnan(constants)
    sources = np.where(sampled_mask, np.cumsum(sampled_mask) - 1, -1)[table.sources]
    factors = table.factors * np.where(sampled_mask, 1.0, constants)[table.sources]
    keys = problem.model.items() if isinstance(problem.model, Mapping) else ()
    data_names = [np.ravel(key).tolist() for key, value in keys if value is model]
    names = {
        "argument": [name for name in table.arguments if name not in layout.fixed],
        "parameter": table.parameter_names,
        "data_set": data_names[0] if data_names else [item.name for item in problem.data_sets],
        "observation": table.observation_names,
    }
    variables: dict[str, tuple[Any, ...]] = {
        f"{axis}_name": (axis, np.array(labels, object)) for axis, labels in names.items()
    }
    variables |= {"source": ("parameter", sources), "factor": ("parameter", factors)}
    return {GROUP_NAME: DatasetSpec(variables, has_index_coordinates=False)}


def build_ensemble_writers(groups: Mapping[str, "xr.Dataset"]) -> dict[str, Writer]:
    """Return a writer for each ensemble in a result's `groups`, by file name.

    The rows of a stage's two files are the same realisations: the draws that have predictions.
    """
    if (columns := groups.get(GROUP_NAME)) is None:
        return {}
    writers: dict[str, Writer] = {}
    for stage in (name for name in STAGES if name in groups):
        draws, predictions = groups[stage], groups.get(f"{stage}_predictive")
        chain_count, draw_count = draws.sizes["chain"], draws.sizes["draw"]
        column_count = max(columns.sizes["parameter"], columns.sizes["observation"])
        max_count = max(MIN_REALISATION_COUNT, MAX_ENSEMBLE_ELEMENTS // column_count)
        if predictions is not None and predictions.sizes["draw"]:
            selected = _select_indices(predictions.sizes["draw"], -(-max_count // chain_count))
            indices = predictions["draw"].values[selected]
            writers[f"{stage}.obs.csv"] = partial(
                _write_observations, columns, predictions, selected
            )
        else:
            count = min(max_count, DEFAULT_REALISATION_COUNT)
            indices = _select_indices(draw_count, -(-count // chain_count))
        writers[f"{stage}.par.csv"] = partial(_write_parameters, columns, draws, indices)
    return writers


def _select_indices(size: int, max_count: int) -> Ints:
    """Return at most `max_count` evenly spaced indices below `size`."""
    return np.linspace(0, size - 1, min(size, max_count)).round().astype(int)


def _collect_rows(group: "xr.Dataset", names: Iterable[str], draw_indices: Ints) -> Floats:
    """Return the variables `names` side by side, with a row for each chain and each index."""
    row_count = group.sizes["chain"] * len(draw_indices)
    arrays = read_arrays(group.isel(draw=draw_indices))
    blocks = [arrays[name] for name in names]
    return np.hstack([block.reshape(row_count, -1) for block in blocks])


def _write_parameters(
    columns: "xr.Dataset", draws: "xr.Dataset", draw_indices: Ints, path: Path
) -> None:
    """Write all parameters at `draw_indices`, untransformed and without scale or offset."""
    rows = _collect_rows(draws, columns["argument_name"].values, draw_indices)
    rows = np.column_stack([rows, np.ones(len(rows))])[:, columns["source"].values]
    _write_ensemble(
        path, columns["parameter_name"].values.tolist(), rows * columns["factor"].values
    )


def _write_observations(
    columns: "xr.Dataset", predictions: "xr.Dataset", draw_indices: Ints, path: Path
) -> None:
    """Write all observations at `draw_indices` of `predictions`, without noise."""
    variables = [format_variable_name(s, "prediction") for s in columns["data_set_name"].values]
    rows, names = _collect_rows(predictions, variables, draw_indices), columns["observation_name"]
    column_mask = names.values != ""
    _write_ensemble(path, names.values[column_mask].tolist(), rows[:, column_mask])


def _write_ensemble(path: Path, names: Sequence[str], rows: Floats) -> None:
    """Write `rows` under the headings `names`. The first column numbers the realisations."""
    # A spreadsheet needs the byte-order mark to recognise UTF-8, and PEST++ does not expect one.
    encoding = "utf-8" if all(map(str.isascii, names)) else "utf-8-sig"
    row_format = "%d" + ",%.14g" * len(names) + "\n"
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, lineterminator="\n").writerow(["real_name", *map(escape_formula, names)])
        file.writelines(row_format % (index, *row.tolist()) for index, row in enumerate(rows))
