"""The columns of a table, as text, numbers or dates."""

import re
from collections.abc import Callable, Collection, Sequence
from copy import copy
from datetime import datetime, timedelta
from functools import cache
from itertools import chain, compress
from typing import Any, Self

import numpy as np

from retrodict.errors import InputError, format_names
from retrodict.numerics.arrays import Flags, Floats
from retrodict.tabular import cells
from retrodict.tabular.dates import DateOptions, is_clock, is_date, parse_dates, strip_midnight
from retrodict.tabular.layout import Key, clean_heading, find_columns, find_layout
from retrodict.tabular.rows import RowFilter
from retrodict.tabular.sources import Source

DateKey = Key | tuple[Key, ...]  # a column of dates, or the columns whose cells together form one
NO_DATE_OPTIONS = DateOptions()
_CLOCK_HEADING = re.compile(r"(time|hour|hhmm|(uhr)?zeit|heure|hora|tijd)\b.*", re.IGNORECASE)
_MILLISECOND_HEADING = re.compile(r"ms|(?i:msec|milli-?sec(onds?)?)")  # mS is a conductance
_ZONE_HEADING = re.compile(r"tz(_cd)?|(time[ _]?)?zone|utc[ _]offset", re.IGNORECASE)
_WHOLE_SECONDS = re.compile(r":\d\d:\d\d(?![.,\d])")


class Table:
    """The columns `keys` of `source`; with `keep_all`, also every column by its number.

    labels: those of `keys` that hold names.
    missing_texts: further cells that stand for a missing value, in any case.
    is_printed: whether a program wrote the file, so that 1,234 does not group thousands.
    `lines` has each row's line number, and `notes` reports the lines that were not plain data.
    """

    def __init__(
        self,
        source: Source,
        keys: Sequence[Key],
        *,
        labels: Collection[Key] = (),
        decimal: str | None = None,
        date_options: DateOptions = NO_DATE_OPTIONS,
        missing_texts: Collection[str] = (),
        keep_all: bool = False,
        is_printed: bool = False,
    ) -> None:
        self.source, self._date_options = source, date_options
        self._missing = {text.strip().casefold() for text in missing_texts}
        layout = find_layout(source, keys, decimal or ("." if is_printed else None))
        self.headings = [clean_heading(cell) for cell in layout.headings]
        self.indices: dict[Key, int] = {i + 1: i for i in range(layout.width) if keep_all}
        self.indices |= dict(zip(keys, layout.indices, strict=True))
        label_indices = {self.indices[key] for key in labels}
        rows = RowFilter(source, layout, label_indices, self._missing, is_printed)
        self.clock_indices = _find_clock_columns(rows.sample, set(self.indices.values()))
        self._requested_indices = set(layout.indices)
        self._suffix_kinds = _find_clock_suffixes(rows.sample, self.headings)
        indices = chain(self.indices.values(), self.clock_indices.values(), self._suffix_kinds)
        self._columns: dict[int, list[str]] = {index: [] for index in indices}
        self.lines: list[int] = []
        for chunk in rows.read_chunks():
            self.lines += [line for line, _ in chunk]
            for index, column in self._columns.items():
                column += [row[index] for _, row in chunk]
        self.notes = rows.list_notes()
        if not self.lines:
            message = f"{source.name} has no data under its headings."
            raise InputError(" ".join([message, *self.notes]))
        self._decimal = decimal or cells.detect_decimal(
            chain(*self._columns.values(), *layout.body)
        )
        # Semicolons are usual in the locales where a point may separate thousands.
        self._ambiguous_marks = ",." if layout.delimiter == ";" else ","
        if is_printed and self._decimal is None and layout.delimiter != ",":
            self._decimal = cells.infer_printed_decimal(chain(*self._columns.values()))

    def locate_row(self, row: int) -> str:
        """Return the file's name and the line of `row`, for a message."""
        return self.source.locate_line(self.lines[row])

    def describe_cell(self, key: Key, row: int) -> str:
        """Return the location and the text of a cell, for a message."""
        cell = self._columns[self.indices[key]][row].strip()
        return f"{self.locate_row(row)}: {cell[:40]!r} in column {key!r}"

    def filter_rows(self, mask: Flags) -> Self:
        """Return a table of the rows in `mask`, which shares this one's `notes`."""
        if mask.all():
            return self
        table, flags = copy(self), mask.tolist()
        table._columns = {i: list(compress(column, flags)) for i, column in self._columns.items()}
        table.lines = list(compress(self.lines, flags))
        return table

    def select_rows(self, key: Key, values: Sequence[float | str]) -> Self:
        """Return the rows whose cell in column `key` is among `values`, in any case."""
        if all(isinstance(value, str) for value in values):
            column: list[Any] = [cell.casefold() for cell in self.get_text(key)]
            values = [str(value).strip().casefold() for value in values]
        else:
            column = self.convert_numbers(key)[0].tolist()
        for value in [value for value in values if value not in column][:1]:
            examples = format_names(list(dict.fromkeys(self.get_text(key)))[:8])
            raise InputError(
                f"{self.source.name} has no row with {value!r} in column {key!r}, but {examples}."
            )
        selected = set(values)
        return self.filter_rows(np.array([cell in selected for cell in column]))

    def get_text(self, key: Key) -> list[str]:
        """Return the stripped cells of column `key`. A spreadsheet error raises `InputError`."""
        column = self._columns[self.indices[key]]
        for row in (row for row, cell in enumerate(column) if "#" in cell):
            self._reject_error(key, row)
        return [cell.strip() for cell in column]

    def _reject_error(self, key: Key, row: int) -> None:
        """Raise `InputError` if the cell is a spreadsheet error or an uncalculated formula."""
        cell = self._columns[self.indices[key]][row].strip()
        if cell == cells.UNCALCULATED:
            raise InputError(
                f"{self.locate_row(row)}: the formula in column {key!r} was never calculated. "
                "Recalculate the workbook in a spreadsheet program, and save it."
            )
        if cells.is_error(cell) and not self._is_missing(cell):
            raise InputError(
                f"{self.describe_cell(key, row)} is a spreadsheet's error. Correct its formula, "
                "or leave the cell empty if the value is missing."
            )

    def _is_missing(self, cell: str) -> bool:
        """Return whether `cell` is a common or a declared text for a missing value."""
        return cells.is_missing(cell) or cell.strip().casefold() in self._missing

    def convert_numbers(self, key: Key) -> tuple[Floats, list[int]]:
        """Return the column with NaN where it has no number, and the rows that hold text."""
        column = self._columns[self.indices[key]]
        if self._missing:
            column = ["" if self._is_missing(cell) else cell for cell in column]
        if self._decimal is None and any(m in "".join(column) for m in self._ambiguous_marks):
            for row, cell in enumerate(column):
                if any(m in cell for m in self._ambiguous_marks) and cells.has_ambiguous_mark(cell):
                    raise InputError(
                        f"{self.locate_row(row)}: the mark in {cell.strip()!r} may be for decimals "
                        'or thousands. Say which marks decimals, with decimal = "," or '
                        'decimal = ".".'
                    )
        return cells.parse_numbers(column, self._decimal or ".")

    def read_numbers(self, key: Key, allow_remarks: bool = False) -> Floats:
        """Return NaN for a missing value; with `allow_remarks`, also for text such as `dry`."""
        values, text_rows = self.convert_numbers(key)
        column = self._columns[self.indices[key]]
        for row in chain(text_rows, np.flatnonzero(np.isinf(values)).tolist()):
            if allow_remarks and cells.is_remark(column[row]):
                continue
            self._reject_error(key, row)
            advice = ". If it stands for a missing value, list it in the key missing."
            if cells.is_number(column[row]) and np.isnan(values[row]):
                advice = f" where {self._decimal or '.'!r} marks decimals, as it does here."
            raise InputError(f"{self.describe_cell(key, row)} is not a finite number{advice}")
        return values

    def split_limits(self, key: Key) -> tuple[Self, list[str]]:
        """Return a table with numbers for the limits in column `key`, and each row's sign."""
        index = self.indices[key]
        if not re.search(cells.SIGN_PATTERN, "".join(column := self._columns[index])):
            return self, [""] * len(column)
        pairs = [("", c) if self._is_missing(c) else cells.split_limit(c) for c in column]
        table = copy(self)
        table._columns = self._columns | {index: [number for _, number in pairs]}
        return table, [sign for sign, _ in pairs]

    def get_labels(self, key: Key, name_keys: Collection[Key]) -> list[str]:
        """Return the text of one of `name_keys`, in which numbers get a decimal point."""
        if self.has_implicit_clock(key, name_keys):
            return self.get_timestamps(key)
        return [cells.use_decimal_point(text, self._decimal or ".") for text in self.get_text(key)]

    def has_implicit_clock(self, key: Key, name_keys: Collection[Key]) -> bool:
        """Return whether `key` has its times of day in a column that is not among `name_keys`."""
        index = self.clock_indices.get(self.indices[key])
        return index is not None and index not in [self.indices[other] for other in name_keys]

    def get_timestamps(self, key: DateKey) -> list[str]:
        """Return the text of each row's date, with its time of day from any column of those."""
        keys = key if isinstance(key, tuple) else (key,)
        indices = [self.indices[part] for part in keys]
        columns = [self.get_text(part) for part in keys]
        next_heading = "".join(self.headings[indices[0] + 1 : indices[0] + 2])
        if isinstance(key, tuple):
            if len(key) in (2, 4):  # the last column is the whole time of day
                columns[-1] = _pad_clock_digits(columns[-1])
        elif (index := self.clock_indices.get(indices[0])) is not None:
            indices.append(index)
            columns.append([cell.strip() for cell in self._columns[index]])
            self._add_note(
                f"column {self.get_heading(index)!r} is the time of day of column {key!r}."
            )
        elif _CLOCK_HEADING.fullmatch(next_heading) and ":" not in "".join(columns[0][:1]):
            self._add_note(
                f"the dates in column {key!r} have no time of day. If {next_heading!r} has it, "
                f'give column = ["{self.get_heading(indices[0])}", "{next_heading}"].'
            )
        if indices[1:] and indices[-1] in self._suffix_kinds:
            del indices[-1], columns[-1]
        suffix_index = indices[-1] + 1
        if suffix_index in self._suffix_kinds and (
            suffix_index not in self._requested_indices
            or any(self.indices[part] == suffix_index for part in keys)
        ):
            columns[-1] = self._apply_clock_suffix(columns[-1], suffix_index)
        if len(columns) == 1:
            return columns[0]
        columns[0] = list(map(cache(strip_midnight), columns[0]))
        return [" ".join(parts) if all(parts) else "" for parts in zip(*columns, strict=True)]

    def get_heading(self, index: int) -> Key:
        """Return the heading of the column `index`, or else its number from 1."""
        return self.headings[index] if self.headings else index + 1

    def _apply_clock_suffix(self, clocks: list[str], index: int) -> list[str]:
        """Return `clocks` with the milliseconds or AM and PM in column `index`; note time zones."""
        suffixes, key = [cell.strip() for cell in self._columns[index]], self.get_heading(index)
        if self._suffix_kinds[index] == "zone":
            if len(zones := dict.fromkeys(filter(None, suffixes))) > 1:
                self._add_note(
                    f"column {key!r} has the time zones {format_names(list(zones)[:8])}, which "
                    "are not applied. Convert the times to one zone, or select one with where."
                )
            return clocks
        if not "".join(suffixes).strip("0"):
            return clocks
        self._add_note(f"column {key!r} is part of the time of day.")
        pairs = zip(clocks, suffixes, strict=True)
        if self._suffix_kinds[index] == "half day":
            return [clock and f"{clock} {suffix}".strip() for clock, suffix in pairs]
        return [
            f"{clock[: match.end()]}.{suffix:0>3}{clock[match.end() :]}"
            if (match := _WHOLE_SECONDS.search(clock))
            else clock
            for clock, suffix in pairs
        ]

    def _add_note(self, text: str) -> None:
        """Append `text` to `notes`, unless it is there already."""
        if (note := f"{self.source.name}: {text}") not in self.notes:
            self.notes.append(note)

    def read_dates(self, key: DateKey) -> list[datetime | None]:
        """Return the dates in `key`, with None for a missing date."""
        texts = self.get_timestamps(key)
        rows = [row for row, text in enumerate(texts) if not self._is_missing(text)]

        def describe_date(index: int) -> str:
            """Return the location and the text of the date at `index`, for a message."""
            return f"{self.locate_row(rows[index])}: {texts[rows[index]][:40]!r} in column {key!r}"

        dates: list[datetime | None] = [None] * len(texts)
        parsed = parse_dates([texts[row] for row in rows], self._date_options, describe_date)
        for row, date in zip(rows, parsed, strict=True):
            dates[row] = date
        return dates

    def read_days(self, key: DateKey, since: datetime | None = None) -> Floats:
        """Return the days from `since`, or from the first date. A missing date gives NaN."""
        dates, day = self.read_dates(key), timedelta(days=1)
        origin = since or next(filter(None, dates), datetime.min)
        for row, date in enumerate(dates):
            if date and (date.tzinfo is None) != (origin.tzinfo is None):
                raise InputError(
                    f"{self.locate_row(row)}: {date} in column {key!r} and {origin} must both have "
                    "a time zone, or neither."
                )
        return np.array([(date - origin) / day if date else np.nan for date in dates])

    def has_mostly(self, predicate: Callable[[str], bool], key: Key) -> bool:
        """Return whether at least half of the sampled cells of `key` satisfy `predicate`."""
        column = self._columns[self.indices[key]]
        sample = [cell for cell in column[:: 1 + len(column) // 500] if not self._is_missing(cell)]
        return 2 * sum(map(predicate, sample)) >= len(sample)


def _find_clock_suffixes(rows: list[list[str]], headings: list[str]) -> dict[int, str]:
    """Map each column that qualifies the time of day in the preceding column to its kind."""
    kinds = {}
    for index in find_columns(rows, lambda cell: ":" in cell):
        heading = "".join(headings[index + 1 : index + 2])
        texts = {"".join(row[index + 1 : index + 2]).strip().upper() for row in rows}
        if texts <= {"AM", "PM"}:
            kinds[index + 1] = "half day"
        elif _MILLISECOND_HEADING.fullmatch(heading):
            if all(re.fullmatch(r"\d{0,3}", text) for text in texts):
                kinds[index + 1] = "milliseconds"
        elif _ZONE_HEADING.fullmatch(heading):
            kinds[index + 1] = "zone"
    return kinds


def _pad_clock_digits(clocks: list[str]) -> list[str]:
    """Restore the leading zeros of times such as 0015 and 0600, which were stored as integers."""
    width = max(map(len, clocks), default=0)
    if width < 3 or not "".join(clocks).isdecimal():
        return clocks
    return [clock and clock.zfill(width + width % 2) for clock in clocks]


def _find_clock_columns(rows: list[list[str]], requested: set[int]) -> dict[int, int]:
    """Map each `requested` column of bare dates to the column of its times of day, if any.

    That is the next column, or else the only one with times of day beside the only one with dates.
    """
    if not (clocks := set(find_columns(rows, is_clock))):
        return {}
    dates = set(find_columns(rows, lambda cell: is_date(f"{strip_midnight(cell)} 0:00")))
    if len(clocks) == len(dates) == 1 and dates <= requested:
        return {dates.pop(): clocks.pop()}
    return {index: index + 1 for index in dates & requested if index + 1 in clocks}
