"""An output that is a table with headings, in long or wide form."""

import re
from collections.abc import Sequence
from itertools import dropwhile, takewhile

import numpy as np

from retrodict.errors import ModelError
from retrodict.models.external.formats.markers import Block
from retrodict.models.external.names import Entry, Name, Unreadable
from retrodict.tabular.cells import is_number, is_remark
from retrodict.tabular.delimiters import detect_delimiter
from retrodict.tabular.layout import Key
from retrodict.tabular.sources import Source, wrap_lines
from retrodict.tabular.table import Table
from retrodict.tabular.tokeniser import FREE_FORMAT, SPACES, is_comment, split_free_format

_VECTOR = re.compile(r"[([] *+[+-]?\d[\d.eE+-]*+[ ,]++[+-]?\d")


def read_table_entries(
    file: str,
    block: Block,
    columns: Sequence[Key],
    name_keys: Sequence[Key],
    data_names: Sequence[Name],
    delimiter: str | None,
    decimal: str | None,
) -> list[Entry]:
    """Return the numbers in `columns`, or in all but `name_keys`, row after row."""
    keys = [*name_keys, *columns] or [1]
    source = _open_block(file, block, keys, delimiter)
    table = Table(
        source, keys, labels=name_keys, decimal=decimal, keep_all=not columns, is_printed=True
    )
    part_count = len(data_names[0]) if data_names else 0
    name_indices = [table.indices[key] for key in name_keys]
    name_columns = [table.get_labels(key, name_keys) for key in name_keys]
    row_names = list(zip(*name_columns, strict=True)) if name_keys else [()] * len(table.lines)
    is_wide = len(columns) != 1 or part_count == len(name_keys) + 1
    if not is_wide or not (name_keys or data_names):
        names = [name[0] if len(name) == 1 else name or "" for name in row_names]
        rows = zip(*(_read_column(table, key) for key in columns), strict=True)
        return [(name, value) for name, row in zip(names, rows, strict=True) for value in row]
    if not table.headings and name_keys and is_remark(heading := row_names[0][0]):
        # Headings that are numbers, such as depths, passed for the first row.
        keys = [heading, *name_keys[1:]]
        return read_table_entries(file, block, columns, keys, data_names, delimiter, decimal)
    if not table.headings:
        raise ModelError(f"the columns of {file} have no names above them. Give column and name")
    if not columns:
        excluded = {*name_indices, *(table.clock_indices.get(index) for index in name_indices)}
        columns = [i + 1 for i, text in enumerate(table.headings) if text and i not in excluded]
    headings = {key: table.headings[table.indices[key]] for key in columns}
    position = _find_heading_position(list(headings.values()), data_names, len(name_keys))
    # A simulator may write thousands of series, of which few were measured.
    measured = {name[position].casefold() for name in data_names if position < len(name)}
    if not measured - {heading.casefold() for heading in headings.values()} and measured:
        headings = {key: text for key, text in headings.items() if text.casefold() in measured}
    values = {key: _read_column(table, key) for key in headings}
    return [
        ((*name[:position], heading, *name[position:]) if name else heading, values[key][row])
        for row, name in enumerate(row_names)
        for key, heading in headings.items()
    ]


def _open_block(file: str, block: Block, keys: Sequence[Key], delimiter: str | None) -> Source:
    """Return the source of the table in `block`, whose columns include `keys`."""
    lines, first_line = block.lines, block.first_line
    if block.after:
        heading = next((key.casefold() for key in keys if isinstance(key, str)), "")
        if heading:  # the marker may be one of the headings
            lines, first_line = [block.marker_line, *lines], first_line - 1
        if block.is_open_ended:
            below = list(dropwhile(lambda line: heading not in line.casefold(), lines))
            body = list(dropwhile(lambda line: not _has_number(line), below[bool(heading) :]))
            lines = lines[: len(lines) - len(body)] + list(takewhile(_has_number, body))
    is_numbered = all(isinstance(key, int) for key in keys)
    if is_numbered and _VECTOR.search("\n".join(line for line in lines if not is_comment(line))):
        delimiter = delimiter or detect_delimiter(lines, file)
        delimiter = FREE_FORMAT if delimiter == SPACES else delimiter
    source = wrap_lines(file, lines, delimiter, first_line)
    if delimiter in (None, SPACES) and SPACES in source.delimiters:
        source.delimiters.append(FREE_FORMAT)
    return source


def _has_number(line: str) -> bool:
    """Return whether `line` has a number, or asterisks in place of one."""
    return any(cell == "*" or is_number(cell) for cell in split_free_format(line))


def _read_column(table: Table, key: Key) -> list[float]:
    """Return the numbers in column `key`, with an `Unreadable` for each that is not finite."""
    numbers = table.convert_numbers(key)[0]
    values = numbers.tolist()
    for row in np.flatnonzero(~np.isfinite(numbers)).tolist():
        values[row] = Unreadable.from_cause(
            f"{table.describe_cell(key, row)} is not a finite number"
        )
    return values


def _find_heading_position(headings: list[str], data_names: Sequence[Name], limit: int) -> int:
    """Return the index, up to `limit`, of the part of `data_names` that holds the `headings`."""

    def normalise_heading(text: str) -> str | float:
        """Return `text` as a number if it is one, or else without its letter case."""
        try:
            return float(text)
        except ValueError:
            return text.casefold()

    expected = set(map(normalise_heading, headings))
    parts = [set(map(normalise_heading, set(part))) for part in zip(*data_names, strict=True)][
        : limit + 1
    ]
    fractions = [len(part & expected) / len(part) for part in parts]
    return fractions.index(max(fractions)) if fractions else 0
