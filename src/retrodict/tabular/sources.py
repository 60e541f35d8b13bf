"""A text file, a part of one, or a workbook, as the rows from which a table is read."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from retrodict.errors import InputError
from retrodict.tabular.text import decode_text, read_bytes, split_lines
from retrodict.tabular.tokeniser import DELIMITERS, JOINED, SPACES, WIDE_GAPS, Row, split_rows
from retrodict.tabular.workbooks import WORKBOOK_SUFFIXES, read_workbook

MAX_HEADER_ROWS = 1000  # the headings, or the first row of data, must be among these
SHEET = "sheet"  # the delimiter of a workbook, whose cells are already separate


class Source(NamedTuple):
    """`split(delimiter)` yields the rows for one of the candidate `delimiters`."""

    name: str
    delimiters: list[str]
    split: Callable[[str], Iterator[Row]]

    def locate_line(self, line: int | str) -> str:
        """Return the source's name and `line`, for a message."""
        return f"{self.name}, {'row' if self.delimiters == [SHEET] else 'line'} {line}"


def validate_dialect(delimiter: object, decimal: object) -> None:
    """Raise `InputError` unless `delimiter` and `decimal` are valid or None."""
    if decimal not in (None, ".", ","):
        raise InputError(f'decimal must be "." or ",", not {decimal!r:.60}.')
    is_valid = isinstance(delimiter, str) and len(delimiter) == 1 and delimiter not in '"\r\n\0'
    if delimiter is not None and not is_valid:
        raise InputError(
            f'delimiter must be one character, such as ",", "\\t" or " ", not {delimiter!r:.60}.'
        )


def wrap_lines(
    name: str, lines: Sequence[str], delimiter: str | None = None, first_line: int = 1
) -> Source:
    """Return the source of `lines`, with the given `delimiter` or else every plausible one."""
    sample = "".join(lines[: 2 * MAX_HEADER_ROWS])
    delimiters = [d for d in DELIMITERS if d in sample or d == "\t"]
    delimiters += [SPACES, WIDE_GAPS, JOINED] if " " in sample or "\t" in sample else []
    return Source(
        name,
        [delimiter] if delimiter else delimiters,
        lambda candidate: split_rows(lines, candidate, name, first_line),
    )


def open_source(
    path: Path, sheet: str | None = None, delimiter: str | None = None, decimal: str | None = None
) -> Source:
    """Return the source of a text file, or of a workbook's `sheet`."""
    validate_dialect(delimiter, decimal)
    content = read_bytes(path, name := str(path))
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        rows = read_workbook(path, sheet, decimal or ".")
        return Source(name, [SHEET], lambda _: enumerate(rows, 1))
    if sheet is not None:
        raise InputError(f"{path} is not a workbook, so it has no sheet {sheet!r}.")
    if "\0" in (text := decode_text(content).rstrip("\0")):
        raise InputError(
            f"{path} has NUL characters, so it is binary, or UTF-16 without a byte-order mark. "
            "Save text as UTF-8. A workbook's name must end in .xlsx, .xls or .ods."
        )
    return wrap_lines(name, split_lines(text, name), delimiter)
