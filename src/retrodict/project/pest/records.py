"""The rows of a control file's tables, from its own lines or from external files."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from retrodict.errors import InputError, format_names
from retrodict.numerics.arrays import Flags, Floats
from retrodict.project.pest.lines import (
    COMMENT_MARKS,
    CaseDirectory,
    Line,
    parse_number,
    read_text_lines,
)
from retrodict.tabular.tokeniser import DELIMITERS, SPACES, split_rows

MISSING_CELLS = ("", "nan", "na", "n/a", "null", "none")  # of an optional number
_FILE_OPTION = re.compile(r"\s+(sep|missing_values?)(?:\s*=\s*|\s+)(\S+)", re.IGNORECASE)


class TableFormat(NamedTuple):
    """The `columns` of a table in the order of a control file's line, of which some are `required`.

    `aliases` maps the other headings that an external file may use to the columns. Only such a
    file can have the `further_columns`.
    """

    columns: Sequence[str]
    required: Sequence[str]
    aliases: Mapping[str, str]
    further_columns: Sequence[str] = ()


@dataclass(frozen=True)
class Records:
    """A table of text by lower-case heading, with the line of each row. An absent cell is empty."""

    columns: Mapping[str, Sequence[str]]
    lines: Sequence[Line]

    def __len__(self) -> int:
        return len(self.lines)

    @classmethod
    def from_rows(
        cls, headings: Sequence[str], rows: Sequence[Sequence[str]], lines: Sequence[Line]
    ) -> Self:
        """Return the table of `rows`, which are padded or cut to the length of `headings`."""
        columns = {
            heading: [row[index] if index < len(row) else "" for row in rows]
            for index, heading in enumerate(headings)
        }
        return cls(columns, lines)

    @classmethod
    def from_lines(cls, lines: Sequence[Line], table_format: TableFormat) -> Self:
        """Return the table with one row for each of `lines`. Further words are ignored."""
        rows = [line.split_words() for line in lines]
        minimum = 1 + max(map(table_format.columns.index, table_format.required))
        for line, row in zip(lines, rows, strict=True):
            if len(row) < minimum:
                raise line.build_error(
                    f"expected {' '.join(table_format.columns[:minimum]).upper()}, but the line is "
                    f"{line.text!r:.120}."
                )
        return cls.from_rows(table_format.columns, rows, lines)

    @classmethod
    def from_tables(cls, tables: Sequence["Records"]) -> Self:
        """Return the rows of all `tables`, with the columns of any of them."""
        headings = dict.fromkeys(heading for table in tables for heading in table.columns)
        columns = {h: [cell for table in tables for cell in table.get_cells(h)] for h in headings}
        return cls(columns, [line for table in tables for line in table.lines])

    def get_cells(self, heading: str) -> Sequence[str]:
        """Return the cells of a column as they were typed."""
        return self.columns[heading] if heading in self.columns else [""] * len(self)

    def list_words(self, heading: str) -> list[str]:
        """Return the cells of a column in lower case."""
        return [cell.lower() for cell in self.get_cells(heading)]

    def index_names(self, heading: str, kind: str) -> dict[str, int]:
        """Return the row of each lower-case name in a column, whose names must be distinct."""
        indices: dict[str, int] = {}
        for index, name in enumerate(self.list_words(heading)):
            if not name.isprintable() or not name:
                raise self.lines[index].build_error(f"{name!r:.80} is not a valid {kind} name.")
            if indices.setdefault(name, index) != index:
                raise self.lines[index].build_error(
                    f"the {kind} {name!r:.210} is already in {self.lines[indices[name]].location}."
                )
        return indices

    def parse_numbers(self, heading: str, default: float | None = None) -> Floats:
        """Return a column's finite numbers. Any `default` stands for a missing cell."""
        if heading not in self.columns and default is not None:
            return np.full(len(self), default)
        cells = self.get_cells(heading)
        values = np.fromiter(map(parse_number, cells), float, len(cells))
        for index in np.flatnonzero(~np.isfinite(values)).tolist():
            if default is None or cells[index].lower() not in MISSING_CELLS:
                raise self.lines[index].build_error(
                    f"{heading.upper()} must be a finite number, not {cells[index]!r:.80}."
                )
            values[index] = default
        return values

    def reject_rows(self, invalid_mask: Flags, describe_problem: Callable[[int], str]) -> None:
        """Raise `InputError` for the first row in `invalid_mask`, described from its index."""
        for index in np.flatnonzero(invalid_mask)[:1].tolist():
            raise self.lines[index].build_error(describe_problem(index))


def read_external_table(line: Line, directory: CaseDirectory, table_format: TableFormat) -> Records:
    """Return the table in the file that `line` of an external section names."""
    file_name, delimiter, missing_value = _parse_file_line(line)
    texts = read_text_lines(directory.require_file(file_name, line), file_name)
    lines, rows = split_table(texts, file_name, delimiter)
    typed_headings = ["_".join(heading.lower().split()) for heading in rows[0]]
    headings = [
        heading if table_format.aliases.get(heading) in typed_headings else alias
        for heading in typed_headings
        for alias in [table_format.aliases.get(heading, heading)]
    ]
    _validate_headings(lines[0], headings, table_format.required)
    rows = rows[1:]
    if missing_value:
        rows = [["" if cell.lower() == missing_value else cell for cell in row] for row in rows]
    return Records.from_rows(headings, rows, lines[1:])


def split_table(
    texts: Sequence[str], file_name: str, delimiter: str | None = None
) -> tuple[list[Line], list[list[str]]]:
    """Return the lines and the stripped cells of a table, whose first row has the headings.

    Without a `delimiter`, that is a comma or else the one that the headings have.
    """
    texts = ["" if text.lstrip().startswith(COMMENT_MARKS) else text for text in texts]
    if declaration := re.fullmatch(r"sep=(.)", texts[0]):  # as Excel writes it
        texts[0], delimiter = "", delimiter or declaration[1]
    if delimiter is None:
        first_text = next((text.strip() for text in texts if text.strip()), "")
        delimiter = next((item for item in reversed(DELIMITERS) if item in first_text), SPACES)
    lines, rows = list[Line](), list[list[str]]()
    for number, cells in split_rows(texts, delimiter, file_name):
        if any(row := list(map(str.strip, cells))):
            lines.append(Line(file_name, number, ""))
            rows.append(row)
    if not rows:
        raise InputError(f"{file_name} is empty.")
    while not rows[0][-1]:
        rows[0].pop()
    width = len(rows[0])
    for line, row in zip(lines, rows, strict=True):
        if len(row) != width:
            if len(row) < width or any(row[width:]):
                raise line.build_error(
                    f"the row has {len(row):,} cells, but line {lines[0].number} has {width:,} "
                    "headings."
                )
            del row[width:]
    return lines, rows


def _parse_file_line(line: Line) -> tuple[str, str | None, str]:
    """Return the file name, any delimiter and any missing value that `line` gives."""
    text = " ".join(line.strip_comment().replace('"', "").split())
    options = {key.lower()[:3]: value.strip("'") for key, value in _FILE_OPTION.findall(text)}
    file_name, delimiter = _FILE_OPTION.sub("", text).strip("'"), options.get("sep")
    if delimiter is not None:
        delimiter = {"w": SPACES, "W": SPACES, r"\t": "\t"}.get(delimiter, delimiter)
        if len(delimiter) != 1:
            raise line.build_error(
                f"sep must be one character, or w for white space, not {delimiter!r:.80}."
            )
    return file_name, delimiter, options.get("mis", "").lower()


def _validate_headings(line: Line, headings: Sequence[str], required: Collection[str]) -> None:
    """Raise `InputError` unless the `headings` on `line` are distinct and include `required`."""
    if missing := [heading for heading in required if heading not in headings]:
        raise line.build_error(
            f"there is no column {format_names(missing)}. The headings are "
            f"{format_names(headings):.300}."
        )
    seen: set[str] = set()
    for heading in filter(None, headings):
        if heading in seen:
            raise line.build_error(f"two columns have the heading {heading!r:.80}.")
        seen.add(heading)
