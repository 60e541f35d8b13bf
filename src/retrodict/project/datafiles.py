"""One `[data]` section: its table, and the columns that its keys refer to."""

import re
from contextlib import suppress
from datetime import date, datetime
from typing import Any, NamedTuple

import numpy as np

from retrodict.errors import InputError
from retrodict.numerics.arrays import Flags, Floats
from retrodict.project.sections import NUMBER, Section, get_column_key
from retrodict.project.sentinels import find_sentinels
from retrodict.tabular.cells import (
    LIMIT_SIGNS,
    is_missing,
    is_non_detect,
    is_number,
    is_remark,
    normalise_sign,
    parse_number,
)
from retrodict.tabular.dates import DateOptions, is_date
from retrodict.tabular.layout import Key
from retrodict.tabular.rows import format_lines
from retrodict.tabular.sources import open_source
from retrodict.tabular.table import DateKey, Table

# What a column of censoring may hold, in place of the signs before the observed values.
CENSORING_CODES = {"": "", "=": "", "0": "", "-1": "<", "1": ">", "+1": ">"} | {
    s: s for s in LIMIT_SIGNS
}


class Column(NamedTuple):
    """A reference to a column of a table, with its conversion."""

    key: DateKey
    scale: float = 1.0
    since: datetime | None = None  # for dates, which become days

    @property
    def keys(self) -> tuple[Key, ...]:
        return self.key if isinstance(self.key, tuple) else (self.key,)


def read_scale(section: Section) -> float:
    """Return the key `scale` of `section`, which is 1 by default."""
    if not 0 < abs(scale := section.get_value("scale", *NUMBER, default=1)) < np.inf:
        raise section.build_error("scale", f"this must be finite and not zero, but is {scale}.")
    return float(scale)


def read_keys(section: Section, name: str) -> list[Key]:
    """Return the one column or the list of columns under `name`."""
    keys = section.get_list(name, str, int)
    return [get_column_key(Section(section.path, section.name, {name: key}), name) for key in keys]


def read_column(section: Section) -> Column:
    """Read `{ column = ..., scale = ..., since = ... }`."""
    section.validate_keys("column", "scale", "since")
    since = section.get_value("since", date, datetime, default=None)
    keys = read_keys(section, "column")
    key = tuple(keys) if isinstance(section.items["column"], list) else keys[0]
    return Column(key, read_scale(section), since and datetime.fromisoformat(since.isoformat()))


class DataFile:
    """The rows that `where` selects, with the columns `keys`, of which `labels` hold names."""

    def __init__(self, section: Section, keys: list[Key], labels: list[Key]) -> None:
        is_disabled = section.items.get("missing") == []
        has_list = "missing" in section and not is_disabled
        missing = section.get_list("missing", *NUMBER, str) if has_list else []
        numbers = [parse_number(str(value), ".") for value in missing]
        self._sentinels = None if is_disabled else [x for x in numbers if x is not None]
        where = section.get_section("where", {})
        selections = {
            int(k) if k.isdecimal() and int(k) else k: where.get_list(k, *NUMBER, str)
            for k in where.items
        }
        self.selected_keys: list[Key] = list(selections)
        labels = labels + [key for key, values in selections.items() if isinstance(values[0], str)]
        sheet, delimiter, decimal = (
            section.get_value(key, str, default=None) for key in ("sheet", "delimiter", "decimal")
        )
        with section.locate_errors():
            path = section.path.parent / section.get_value("file", str)
            self.table = Table(
                open_source(path, sheet, delimiter, decimal),
                [*keys, *selections],
                labels=labels,
                decimal=decimal,
                date_options=DateOptions(
                    section.get_value("day_first", bool, default=None),
                    section.get_value("year_first", bool, default=None),
                    section.get_value("first_year", int, default=None),
                ),
                missing_texts=[text for text in missing if isinstance(text, str)],
            )
            for key, values in selections.items():
                self.table = self.table.select_rows(key, values)

    def _locate_rows(self, mask: Flags) -> str:
        """Return the file's name and the line numbers of the rows in `mask`."""
        return self.table.source.locate_line(
            format_lines(np.array(self.table.lines)[mask].tolist())
        )

    def find_missing(self, values: Floats) -> Flags:
        """Return the mask of the sentinels in a column that is not observed."""
        return find_sentinels(values, self._sentinels, is_observed=False)[0]

    def read_signs(self, key: Key, table: Table) -> list[str]:
        """Return the sign of a limit, or "", that the column `key` of `table` gives each row."""
        codes = [
            re.sub(r"[.,]0*$", "", normalise_sign(cell).replace("−", "-"))
            for cell in table.get_text(key)
        ]
        for row in [
            i for i, c in enumerate(codes) if c not in CENSORING_CODES and not is_missing(c)
        ][:1]:
            raise InputError(
                f"{table.describe_cell(key, row)} must be < or -1 for a value below the observed "
                "one, > or 1 for a value above it, or else empty, = or 0."
            )
        return [CENSORING_CODES.get(code, "") for code in codes]

    def read_observed(self, key: Key) -> tuple[Floats, list[str]]:
        """Return the values, NaN where a row has none, and the signs of those that are limits.

        The rows without a value are noted.
        """
        table, signs = self.table.split_limits(key)
        values = table.read_numbers(key, allow_remarks=True)
        limit_mask = np.fromiter(map(bool, signs), bool, len(signs))
        sentinel_mask, suspect_mask = find_sentinels(
            np.where(limit_mask, np.nan, values), self._sentinels, is_observed=True
        )
        causes = [f"{value:.10g}" for value in np.unique(values[sentinel_mask])]
        values[sentinel_mask] = np.nan
        if (missing_mask := np.isnan(values)).all():
            raise InputError(f"{table.source.name} has no value in column {key!r}.")
        if missing_mask.any():
            texts = dict.fromkeys(np.array(table.get_text(key), object)[missing_mask])
            causes += [repr(text[:40]) for text in texts if is_remark(text)]
            table.notes.append(
                f"Left out {missing_mask.sum():,} of {len(values):,} rows for having no "
                f"observation in column {key!r}: {self._locate_rows(missing_mask)}."
                + f" It has {', '.join(causes[:8])} in place of a value." * bool(causes)
                + " If such a number is a measurement, give missing = []."
                * bool(sentinel_mask.any())
                + " Omitting non-detects biases the result: write their limit, as <0.01."
                * any(is_remark(text) and is_non_detect(text) for text in texts)
            )
        if suspect_mask.any():
            table.notes.append(
                f"Used {values[suspect_mask][0]:.10g} as a measurement, since others are near it: "
                f"{self._locate_rows(suspect_mask)}. If it is not one, list it in the key missing."
            )
        if limit_mask.any():
            table.notes.append(
                f"Used {limit_mask.sum():,} of {len(values):,} values in column {key!r} as limits "
                f"(censored data): {self._locate_rows(limit_mask)}."
            )
        return values, signs

    def read_input(self, column: Column, table: Table, as_time: bool = False) -> Any:
        """Return the numbers, days or text of `column` in `table`, whose rows are all observed."""
        key, scale, since = column
        if since or (as_time and table.has_mostly(is_date, column.keys[0])):
            values = table.read_days(key, since)
        elif isinstance(key, tuple):
            values = np.array(table.get_timestamps(key))
        elif scale != 1 or as_time or table.has_mostly(is_number, key):
            values = table.read_numbers(key)
            for row in np.flatnonzero(self.find_missing(values))[:1]:
                raise InputError(
                    f"{table.describe_cell(key, int(row))} stands for a missing value, but the row "
                    "has an observation. If it is a true value, give missing = []."
                )
        else:
            values = np.array(table.get_text(key))
        is_text = values.dtype.kind == "U"
        for row in np.flatnonzero(values == "" if is_text else np.isnan(values))[:1]:
            has_clock = since is not None and table.indices[column.keys[0]] in table.clock_indices
            raise InputError(
                f"{table.locate_row(int(row))}: column {key!r}{' or its time of day' * has_clock} "
                "is empty, but the row has an observation."
            )
        return values if is_text else scale * values

    def read_name_part(self, column: Column, table: Table, name_keys: list[Key]) -> list[Any]:
        """Return a part of each datum's name. `name_keys` are the columns of all the parts."""
        key = column.key
        if column.since or column.scale != 1:
            return self.read_input(column, table).tolist()
        if isinstance(key, tuple):
            return table.read_dates(key)
        has_named_clock = table.indices[key] in table.clock_indices
        has_named_clock &= not table.has_implicit_clock(key, name_keys)
        if table.has_mostly(is_date, key):
            with suppress(InputError):  # dates that the file does not settle are matched as text
                return table.read_dates((key,) if has_named_clock else key)
        return table.get_labels(key, name_keys)
