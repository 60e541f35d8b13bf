"""The observations of a project, with their inputs, names and noise."""

from contextlib import suppress
from itertools import compress
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from retrodict.errors import InputError, format_names
from retrodict.models.axes import Axes
from retrodict.numerics.arrays import Flags, Floats, Ints
from retrodict.probability.likelihood import NoiseModel
from retrodict.project.datafiles import Column, DataFile, read_column, read_keys, read_scale
from retrodict.project.key_columns import (
    KeyColumn,
    build_table_axes,
    describe_input,
    describe_name_part,
    read_key_column,
)
from retrodict.project.noise import NoiseColumns, NoiseOptions
from retrodict.project.sections import NUMBER, Section, get_column_key
from retrodict.tabular.cells import LIMIT_SIGNS
from retrodict.tabular.layout import Key
from retrodict.tabular.table import Table

KEYS = (
    *("file", "sheet", "observed", "scale", "inputs", "constants", "name", "labels", "where"),
    *("missing", "delimiter", "decimal", "day_first", "year_first", "first_year"),
)


class Observations(NamedTuple):
    """The rows that are data, which `observed_mask` selects from all rows."""

    data: Floats
    noise: NoiseModel
    inputs: dict[str, Any]
    names: list[tuple[Any, ...]] | None
    observed_mask: Flags
    notes: list[str]
    axes: Axes  # of `data`, from the key columns


class _Series(NamedTuple):
    """The observations in one column of one file."""

    section: Section
    data: Floats
    inputs: dict[str, Any]
    names: list[tuple[Any, ...]]
    observed_mask: Flags
    noise: NoiseColumns
    heading: str  # of the observed column
    key_columns: list[KeyColumn]


def _read_inputs(section: Section) -> dict[str, Column]:
    """Return the column of each input in the key `inputs`, by the input's name."""
    if not section.get_value("inputs", list, dict, str, default=None):
        return {}
    if not isinstance(section.items["inputs"], dict):
        return {name: Column(name) for name in section.get_list("inputs", str)}
    inputs = section.get_section("inputs")
    return {
        name: read_column(inputs.get_section(name))
        if isinstance(inputs.get_value(name, str, int, dict), dict)
        else Column(get_column_key(inputs, name))
        for name in inputs.items
    }


def _read_name_parts(section: Section) -> list[Column | str]:
    """Return the parts of the key `name`: columns, or text that is constant for the file."""
    parts: list[Column | str] = []
    for item in section.get_list("name", str, int, dict) if "name" in section else ():
        if not isinstance(item, Section):
            parts.append(
                Column(get_column_key(Section(section.path, section.name, {"name": item}), "name"))
            )
        elif "value" in item:
            item.validate_keys("value")
            parts.append(str(item.get_value("value", *NUMBER, str)))
        else:
            parts.append(read_column(item))
    return parts


def _read_section(
    section: Section, noise: NoiseOptions, keeps_missing: bool
) -> tuple[list[_Series], list[str]]:
    """Return a series for each observed column, and the notes on the file.

    With `keeps_missing`, a row without an observation is a datum of NaN.
    """
    section.validate_keys(*KEYS)
    observed, scale = read_keys(section, "observed"), read_scale(section)
    columns, parts = _read_inputs(section), _read_name_parts(section)
    if (is_wide := isinstance(section.items["observed"], list)) and not parts:
        raise section.build_error(
            "observed",
            "several columns need a name, to match a simulator's outputs. Otherwise repeat "
            "[[data]] for each.",
        )
    constants = section.get_section("constants", {})
    for name in constants.items.keys() & columns.keys():
        raise constants.build_error(name, "this is one of the inputs too.")
    name_keys = [key for part in parts if isinstance(part, Column) for key in part.keys]
    noise_keys = [
        k for k in (noise.time, noise.series, noise.groups) if k not in {*columns, *constants.items}
    ]
    keys = [*observed, *(key for column in columns.values() for key in column.keys), *name_keys]
    keys += filter(None, [noise.column, noise.censoring, *noise_keys])
    label_keys = filter(
        None, [noise.censoring, noise.groups if noise.groups in noise_keys else None]
    )
    extra_keys = read_keys(section, "labels") if "labels" in section else []
    file = DataFile(section, [*keys, *extra_keys], [*name_keys, *label_keys, *extra_keys])

    def read_series(key: Key) -> _Series:
        """Return the observations in the column `key`, with their inputs, names and noise."""
        values, signs = file.read_observed(key)
        observed_mask = ~np.isnan(values)
        data, table = scale * values[observed_mask], file.table.filter_rows(observed_mask)
        signs = list(compress(signs, observed_mask))
        if noise.censoring:
            signs = [
                a or b for a, b in zip(signs, file.read_signs(noise.censoring, table), strict=True)
            ]
        data, sides = _convert_limits(data, signs, scale, noise)
        _validate_support(table, key, data, sides, noise)
        inputs = {name: file.read_input(column, table) for name, column in columns.items()}
        for name in constants.items:
            value = constants.get_value(name, *NUMBER, str)
            inputs[name] = np.full(len(data), value if isinstance(value, str) else float(value))
        if is_wide and not table.headings:
            raise InputError(f"{table.source.name} has no headings to name its observed columns.")
        name_columns = [
            [part] * len(data)
            if isinstance(part, str)
            else file.read_name_part(part, table, name_keys)
            for part in [*([table.headings[table.indices[key]]] if is_wide else []), *parts]
        ]

        def read_noise_column(key: Key, as_time: bool) -> Any:
            """Return the input named `key` if there is one, or else the column `key`."""
            values = inputs.get(str(key))
            if values is None or (as_time and values.dtype.kind == "U" and key in columns):
                return file.read_input(columns.get(str(key), Column(key)), table, as_time)
            return values

        times = (
            read_noise_column(noise.time, True)
            if noise.time
            else 1.0 * np.flatnonzero(observed_mask)
        )
        labels = read_noise_column(noise.series, False) if noise.series else np.zeros(len(data))
        series = np.unique(labels, return_inverse=True)[1]
        groups = read_noise_column(noise.groups, False) if noise.groups else np.zeros(len(data))
        sd = _read_sd(file, table, noise, data, 1 if noise.distribution == "lognormal" else scale)
        names, heading = (
            list(zip(*name_columns, strict=True)),
            str(table.get_heading(table.indices[key])),
        )
        noise_columns = NoiseColumns(sd, times, series, groups, sides)
        key_columns = [
            *(c for k in columns for c in describe_input(table, k, columns[k], inputs[k])),
            *(KeyColumn(name, inputs[name]) for name in constants.items),
            *(
                describe_name_part(table, part, values)
                for part, values in zip(parts, name_columns[is_wide:], strict=True)
                if isinstance(part, Column)
            ),
        ]
        used_indices = {table.indices[k] for c in columns.values() for k in c.keys}
        used_indices |= {table.indices[k] for k in name_keys}
        other_keys = [*extra_keys, *filter(None, noise_keys), *file.selected_keys]
        coordinate_keys = [
            k for k in dict.fromkeys(other_keys) if table.indices[k] not in used_indices
        ]
        key_columns += [
            read_key_column(file, table, Column(k), other_keys) for k in coordinate_keys
        ]
        result = _Series(
            section, data, inputs, names, observed_mask, noise_columns, heading, key_columns
        )
        if keeps_missing and not observed_mask.all():
            return _insert_missing_rows(result, file, coordinate_keys, noise.groups)
        return result

    return [read_series(key) for key in observed], file.table.notes


def _insert_missing_rows(
    series: _Series, file: DataFile, coordinate_keys: list[Key], group_key: Key | None
) -> _Series:
    """Return `series` with a datum of NaN for each row of `file` that has no observation.

    Such a row keeps its labels in `coordinate_keys` and its group, if those cells can be read.
    Its other arguments do not affect the likelihood, and are copied from the previous observation.
    """
    mask, table = series.observed_mask, file.table
    indices = np.maximum(np.cumsum(mask) - 1, 0)
    noise = NoiseColumns(*(column[indices] for column in series.noise))
    # One series cannot repeat a time, so each missing row has its own.
    codes = np.where(mask, noise.series, noise.series.max() + np.cumsum(~mask))
    noise = noise._replace(series=codes, censoring=noise.censoring * mask)
    if group_key is not None:
        with suppress(InputError):
            noise = noise._replace(groups=file.read_input(Column(group_key), table))
    key_columns = []
    for key in coordinate_keys:
        with suppress(InputError):
            key_columns.append(read_key_column(file, table, Column(key), coordinate_keys))
    return series._replace(
        data=np.where(mask, series.data[indices], np.nan),
        inputs={name: values[indices] for name, values in series.inputs.items()},
        observed_mask=np.ones_like(mask),
        noise=noise,
        key_columns=key_columns,
    )


def _convert_limits(
    data: Floats, signs: list[str], scale: float, noise: NoiseOptions
) -> tuple[Floats, Ints]:
    """Return the `data` and their censoring, given each one's sign before the factor `scale`.

    The limit of a count is strict, so that of ≤5 is 6.
    """
    if not any(signs):
        return data, np.zeros(len(data), int)
    sides = np.array([LIMIT_SIGNS.get(sign, 0) for sign in signs]) * (1 if scale > 0 else -1)
    inclusive_mask = np.array([sign.endswith("=") for sign in signs])
    return data - sides * (inclusive_mask & noise.is_for_counts), sides


def _validate_support(
    table: Table, key: Key, data: Floats, sides: Ints, noise: NoiseOptions
) -> None:
    """Raise `InputError` at the first row of `table` whose datum the noise cannot produce."""
    if noise.is_for_counts:
        invalid_mask = (data < 0) | (data % 1 != 0) | ((sides < 0) & (data == 0))
        rule = "a count must be a whole number, and not negative"
    else:
        invalid_mask = (data <= 0) & (noise.distribution == "lognormal")
        rule = "log-normal data must be positive. Write a value below a detection limit as <0.01"
    for row in np.flatnonzero(invalid_mask)[:1]:
        raise InputError(f"{table.describe_cell(key, int(row))} is not valid: {rule}.")


def _name_sources(all_series: list[_Series]) -> Any:
    """Return for each datum the heading of its column, with its file if headings repeat."""
    names = [series.heading for series in all_series]
    if len(set(names)) < len(names):
        stems = [PurePath(series.section.items["file"]).stem for series in all_series]
        names = [f"{stem} {name}" for stem, name in zip(stems, names, strict=True)]
    if len(set(names)) < len(names):
        names = [f"{name} {number}" for number, name in enumerate(names, 1)]
    return np.repeat(names, [len(series.data) for series in all_series])


def _build_axes(all_series: list[_Series]) -> Axes:
    """Return the axes of the concatenated data. With several series, `source` tells them apart."""
    sources, tables = _name_sources(all_series), [series.key_columns for series in all_series]
    if all_series[1:]:
        blocks = np.split(sources, np.cumsum([len(series.data) for series in all_series[:-1]]))
        tables = [[*t, KeyColumn("source", b)] for t, b in zip(tables, blocks, strict=True)]
    headings = {series.heading for series in all_series}
    heading = headings.pop() if len(headings) == 1 else ""
    return build_table_axes(tables, len(sources), "" if heading.isdecimal() else heading)


def _join_groups(all_series: list[_Series], noise: NoiseOptions) -> Any:
    """Return each datum's group: from its column, or else the name of its observed column."""
    if noise.groups is None:
        return _name_sources(all_series)
    columns = [series.noise.groups for series in all_series]
    return np.concatenate(
        [c.astype(int) if c.dtype.kind == "f" and (c % 1 == 0).all() else c for c in columns]
    )


def _read_sd(
    file: DataFile, table: Table, noise: NoiseOptions, data: Floats, scale: float
) -> Floats:
    """Return the noise's standard deviation for each of `data`, the rows of `table`."""
    if noise.column is None:
        sd = np.full(len(data), noise.sd, float)
    else:
        sd = table.read_numbers(noise.column)
        sd = np.where(file.find_missing(sd), np.nan, abs(scale) * sd)
    for row in np.flatnonzero(~(sd >= 0))[:1]:
        raise InputError(
            f"{table.locate_row(int(row))}: the noise's sd in column {noise.column!r} must be a "
            "number, and not negative."
        )
    sd = np.hypot(sd, noise.relative * data)
    for row in np.flatnonzero(sd == 0)[:1]:
        raise InputError(
            f"{table.locate_row(int(row))}: the noise's sd is zero here. Relative noise needs an "
            "sd too, where a datum is 0."
        )
    return sd


def read_observations(project: Section, keeps_missing: bool = False) -> Observations:
    """Return the result of `read_observations_from` for every `[data]` table of `project`."""
    advice = (
        "Write [noise], and below it how far a measurement may be off, as sd = 0.1; or, if that is "
        'unknown, sd = { prior = "loguniform", low = 0.001, high = 10 }.'
    )
    noise_section = project.get_section("noise", advice=advice)
    return read_observations_from(project.get_list("data", dict), noise_section, keeps_missing)


def read_observations_from(
    tables: list[Section], noise_section: Section, keeps_missing: bool
) -> Observations:
    """Return the concatenated observations of the `[data]` `tables`, with `noise_section`.

    A row without an observation is a datum of NaN if `keeps_missing`, and is otherwise left out.
    """
    noise = NoiseOptions.from_section(noise_section)
    files = [_read_section(section, noise, keeps_missing) for section in tables]
    first, *_ = all_series = [series for file_series, _ in files for series in file_series]

    def get_structure(series: _Series) -> tuple[dict[str, str], list[int]]:
        """Return the types of the inputs of `series`, and the number of parts of its names."""
        kinds = {name: values.dtype.kind for name, values in series.inputs.items()}
        return kinds, [len(name) for name in series.names[:1]]

    for series in all_series:
        if get_structure(series) != get_structure(first):
            raise series.section.build_error(
                "",
                f"its inputs and constants ({format_names(series.inputs)}) and name must "
                "be like those "
                f"of the first file ({format_names(first.inputs)}), and numbers where those are.",
            )
    data, observed_mask = (
        np.concatenate([getattr(series, field) for series in all_series])
        for field in ("data", "observed_mask")
    )
    sd, times, censoring = (
        np.concatenate([getattr(series.noise, field) for series in all_series])
        for field in ("scale", "times", "censoring")
    )
    codes = np.concatenate([s.noise.series * len(all_series) + i for i, s in enumerate(all_series)])
    return Observations(
        data,
        noise.build_noise(
            NoiseColumns(sd, times, codes, _join_groups(all_series, noise), censoring)
        ),
        {name: np.concatenate([s.inputs[name] for s in all_series]) for name in first.inputs},
        [name for series in all_series for name in series.names] or None,
        observed_mask,
        [note for _, notes in files for note in notes],
        _build_axes(all_series),
    )
