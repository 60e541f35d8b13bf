"""An output that is read line by line, with columns by number: delimited, or in free format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from retrodict.errors import Misconfigured, ModelError
from retrodict.models.external.formats.delimited import DelimitedReader
from retrodict.models.external.formats.freeformat import FreeFormatReader
from retrodict.models.external.formats.lines import LineReader, ListingRow, Shape
from retrodict.models.external.formats.markers import Block
from retrodict.models.external.names import Entry
from retrodict.tabular.delimiters import detect_delimiter
from retrodict.tabular.tokeniser import SPACES, split_free_format

_LETTER = re.compile(r"[^\W\d_]")


@dataclass
class RunHistory:
    """What earlier runs' files looked like, by their number of values or of rows."""

    openings: dict[int, str] = field(default_factory=dict)  # the words that began the tables
    shapes: dict[int, Shape] = field(default_factory=dict)  # of rows that were all alike


def read_listing_entries(
    file: str,
    blocks: list[Block],
    column: int | None,
    name_columns: Sequence[int],
    delimiter: str | None,
    decimal: str | None,
    history: RunHistory,
) -> list[Entry]:
    """Return the number in `column` of each line that has one, or else all lines of numbers."""
    reader = FreeFormatReader(file, column or (1 if blocks[0].on else None), name_columns, decimal)
    tables = [_read_block(reader, block, delimiter, column is None) for block in blocks]
    rows = [row for _, table in tables for row in table]
    if not rows:
        location = f"in column {column}" if column else "on a line without words"
        if blocks[0].is_open_ended:
            location += (
                f" directly below {blocks[0].after!r}. If other text comes between, give until"
            )
        raise ModelError(f"{file} has no number {location}")
    entries = _reject_shifted_rows(reader, rows, history)
    opening = " ".join(opening for opening, _ in tables if opening)
    if (earlier := history.openings.setdefault(len(entries), opening)) != opening:
        raise Misconfigured(
            f"In {file}, what follows {blocks[0].after!r} began with {earlier!r:.80} in one run "
            f"and with {opening!r:.80} in another, so one may not be the table. Give until, "
            "with the text of a line that ends it."
        )
    return entries


def _read_block(
    reader: FreeFormatReader, block: Block, delimiter: str | None, skip_separator: bool
) -> tuple[str, list[ListingRow]]:
    """Return the words with which an open-ended table begins, and its rows."""
    if block.on:
        text = block.lines[0]
        text = re.sub(r"^\s*+[,;]", " ", text) if skip_separator else text
        if not (row := reader.read_line(block.first_line, text, False, is_marked=True)):
            raise ModelError(
                f"{reader.file}, line {block.first_line}: no number follows {block.on!r}"
            )
        return "", [row]
    delimiter = delimiter or detect_delimiter(block.lines, reader.file)
    if delimiter == SPACES:
        rows = reader.read_rows(block)
    else:
        rows = DelimitedReader(**vars(reader)).read_rows(block, delimiter)
    if not (rows and block.is_open_ended):
        return "", rows
    lines = block.lines[: rows[0].line - block.first_line + 1]
    opening = _find_opening(lines, len(rows), bool(reader.name_columns))
    return ("", []) if opening is None else (opening, rows)


def _reject_shifted_rows(
    reader: LineReader, rows: list[ListingRow], history: RunHistory
) -> list[Entry]:
    """Return the entries of `rows`, unreadable where an extra word has moved the column.

    Such a row is longer than another and has more words before the column. The other may be
    in any table of any run, since a table may have only one row.
    """
    shapes = {row.shape for row in rows if row.shape} if (reader.column or 1) > 1 else set()
    if shapes:
        earlier = min_shape = min(shapes)
        if len(shapes) == 1:
            earlier = history.shapes.setdefault(len(rows), min_shape)
        if _is_shifted(earlier, min_shape):
            line = next(row.line for row in rows if row.shape)
            raise Misconfigured(
                f"In {reader.file}, line {line} has fewer words before column {reader.column} than "
                "any row of an earlier run, whose numbers may thus be of another column. Read "
                "the file with a Python function."
            )
        if min_shape < earlier:
            history.shapes[len(rows)] = min_shape
        shapes = {s for s in shapes if _is_shifted(s, min_shape) or _is_shifted(s, earlier)}
    for row in rows if shapes else ():
        if row.shape in shapes:
            cause = f"an extra word moves column {reader.column}, as other rows show"
            row.entries = [(row.entries[0][0], reader.mark_unreadable(row.line, cause))]
    return [entry for row in rows for entry in row.entries]


def _is_shifted(shape: Shape, min_shape: Shape) -> bool:
    """Return whether `shape` has both more leading words and more cells than `min_shape`."""
    return shape[0] > min_shape[0] and shape[1] > min_shape[1]


def _find_opening(lines: list[str], row_count: int, is_named: bool) -> str | None:
    """Return the words of the last heading in `lines`, and the label of the row that ends them.

    The result is None if that row does not belong to the marker: it is below a second block of
    text, or is a lone `word number` after a blank line.
    """
    *above, first = lines
    kinds = "".join("w" if _LETTER.search(text) else "" if text.strip() else " " for text in above)
    heading = "".join([text for text in above if _LETTER.search(text)][-1:])
    words = split_free_format(heading)
    label = [] if is_named else _select_words(split_free_format(first)[:1])
    if len(kinds.split()) > 1 or (label and row_count == 1 and "w " in kinds):
        return None
    return " ".join(_select_words(words) + label)


def _select_words(words: list[str]) -> list[str]:
    """Return the alphabetic `words` that are not numbers such as NaN."""
    return [
        word for word in words if word.isalpha() and word.lower() not in ("nan", "inf", "infinity")
    ]
