"""Whether a program's output is delimited, or is in free format."""

import re
from collections.abc import Sequence
from contextlib import suppress

from retrodict.errors import InputError
from retrodict.tabular.cells import is_number, is_value
from retrodict.tabular.tokeniser import (
    DELIMITERS,
    SPACES,
    is_comment,
    split_free_format,
    split_rows,
)

SAMPLE_LINES = 6  # from each of the top, the middle and the end
_QUOTED = re.compile(r'"[^"]*+"')
_SEPARATOR = re.compile(r"[\s,;=:|]")


def detect_delimiter(lines: Sequence[str], name: str) -> str:
    """Return the delimiter of the rows of numbers among `lines`, or SPACES if they have none."""
    text = "".join(lines)
    if not (candidates := [delimiter for delimiter in DELIMITERS if delimiter in text]):
        return SPACES
    filled = [line for line in lines if line.strip() and not is_comment(line)]
    for delimiter in candidates:
        # From the first line with the delimiter, so that a long preamble does not count.
        start = next((i for i, line in enumerate(filled) if delimiter in line), len(filled))
        indices = range(start, len(filled))
        middle = indices[:: 1 + len(indices) // SAMPLE_LINES]
        chosen = sorted({*indices[:SAMPLE_LINES], *middle, *indices[-SAMPLE_LINES:]})
        sample = [filled[index] for index in chosen]
        if _is_delimited(sample, delimiter) and (
            delimiter != "\t" or not _is_aligned_by_tabs(sample, name)
        ):
            return delimiter
    return SPACES


def _split_line(line: str, delimiter: str) -> list[str]:
    """Return the stripped cells of `line`, or an empty list if its quotes are unbalanced."""
    if '"' not in line:
        return [cell.strip() for cell in line.split(delimiter)]
    with suppress(InputError):
        return [cell.strip() for cell in next(split_rows([line], delimiter, ""))[1]]
    return []


def _is_delimited(sample: list[str], delimiter: str) -> bool:
    """Return whether more lines have a number as a field of its own than within a field."""
    votes, heading_width = 0, 0
    for index, line in enumerate(sample):
        if votes > len(sample) - index:  # the remaining lines cannot outvote these
            break
        row = _split_line(line, delimiter)
        if len(row) < 2:
            words = split_free_format(line)
            votes -= len(words) > 1 and is_number(words[-1])
            continue
        has_number = any(is_number(cell.strip("()[]{}")) for cell in row)
        unquoted = _split_line(_QUOTED.sub("q", line), delimiter) if '"' in line else row
        if len(row) == heading_width:  # each field has a heading, so only a vector is compound
            unquoted = [cell for cell in unquoted if cell.startswith(("(", "["))]
        is_prose = f"{delimiter} " in line
        is_compound = any(_is_compound(cell, is_prose) for cell in unquoted if cell)
        if not (has_number or is_compound):
            heading_width = len(row)
        votes += -1 if is_compound else has_number * (1 + (len(row) == heading_width))
    return votes > 0


def _is_compound(cell: str, is_prose: bool) -> bool:
    """Return whether `cell` holds several fields, as `1.5 2.5` and `x = 1` do, unlike `Well 1`."""
    if not _SEPARATOR.search(cell) or is_value(cell):
        return False
    words = split_free_format(cell)
    numbers = [word for word in words if is_number(word)]
    if not numbers:
        return False
    has_decimal = any("." in number for number in numbers)
    return (
        2 * len(numbers) > len(words) or "=" in cell or ": " in cell or (is_prose and has_decimal)
    )


def _is_aligned_by_tabs(sample: list[str], name: str) -> bool:
    """Return whether repeated tabs only align the columns, and so do not mark empty fields."""
    rows = [row for line in sample if len(row := _split_line(line.rstrip(), "\t")) > 1]
    if not any("" in row for row in rows):
        return False
    if len({len(row) - row.count("") for row in rows}) > 1:
        return False
    patterns = {tuple(map(bool, row)) for row in rows}
    if len({len(pattern) for pattern in patterns}) > 1:
        return True
    if len(patterns) > 1:
        return False
    gaps = re.split("x", "".join("x" if is_filled else "_" for is_filled in patterns.pop()))[1:-1]
    if len(set(gaps)) <= 1 or not any(map(is_number, rows[0])):
        return True
    raise InputError(
        f"{name}: its repeated tabs may mark empty fields, or only align the columns. Say which "
        'with delimiter = "\\t" or delimiter = " "'
    )
