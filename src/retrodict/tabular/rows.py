"""Which rows of a table are data, and a report of every row that is not."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, islice, pairwise, takewhile

from retrodict.errors import InputError
from retrodict.tabular.cells import (
    MISSING,
    is_malformed_number,
    is_number,
    is_remark,
    is_text,
    is_value,
    parse_number,
)
from retrodict.tabular.dates import is_date
from retrodict.tabular.layout import Layout, find_columns, find_heading
from retrodict.tabular.sources import Source
from retrodict.tabular.tokeniser import Row, is_comment

CHUNK_ROWS = 250  # larger chunks trigger more garbage collections
MAX_REPORTED_RANGES = 50  # of consecutive lines, in one note
_NOT_NUMERIC = re.compile(r"[^0-9 .,:/+eETZ-]")
_MONTH_OR_HALF_DAY = re.compile(r"[AP]M|Jan|Feb|Ma[ry]|Apr|Ju[nl]|Aug|Sep|Oct|Nov|Dec")
_COLUMN_FORMAT = re.compile(r"\s*\d*[sdnSDN]\s*")  # as in a USGS RDB file
_TRAILING_COMMENT = re.compile(r"(^|\s)#(\s|$)")
_SUMMARY = re.compile(
    r"\W*+(mean|average|avg|median|totals?|sum|count|min(imum)?|max(imum)?|std|st\.? ?dev|sd|end"
    r"|standard deviation|number of|records|rows)(\W*+$|:| [a-z]{2})",
    re.IGNORECASE,
)
AXIS_HEADING = re.compile(r"\W*+(time|date|day|year|step|depth|[txz])(?![a-z])", re.IGNORECASE)

NOT_DATA = "Skipped {count} of units, events or remarks"
ABOVE_DATA = "Skipped {count} above the data"
COMMENTED = "Skipped {count} of comment with the form of data"
HAS_TEXT = "Used {count} with text where other rows have a number or end"


def format_lines(lines: Sequence[int]) -> str:
    """Return ascending line numbers as ranges, such as "3, 7-9"."""
    runs = (list(run) for _, run in groupby(enumerate(lines), lambda pair: pair[1] - pair[0]))
    ranges = [(run[0][1], run[-1][1]) for run in islice(runs, MAX_REPORTED_RANGES + 1)]
    texts = [str(start) if start == end else f"{start}-{end}" for start, end in ranges]
    is_truncated = len(texts) > MAX_REPORTED_RANGES
    return ", ".join(texts[:MAX_REPORTED_RANGES]) + f" and more up to {lines[-1]}" * is_truncated


class RowFilter:
    """Yields the rows of data, each with `layout.width` cells, and records the others.

    Cells in the columns `label_indices` are names, whatever they look like. `missing_texts` are
    further case-folded cells that stand for a missing value. `is_printed` marks a program's output,
    whose notes are not shown, so that a row with a requested number is data whatever its label.
    """

    def __init__(
        self,
        source: Source,
        layout: Layout,
        label_indices: Collection[int],
        missing_texts: Collection[str],
        is_printed: bool,
    ) -> None:
        self._is_printed = is_printed
        self._source, self._layout, self._missing = source, layout, MISSING | set(missing_texts)
        self._reports: dict[str, tuple[str, list[int]]] = {}
        self._has_data = False
        rows = [row for row in layout.body[:100] if any(map(is_value, row))]
        complete = [row for row in rows if len(row) == layout.width]
        self.sample = complete or [row[: layout.width] for row in rows]
        self._date_indices = set(find_columns(self.sample, is_date))
        self._value_indices = [
            i
            for i in find_columns(self.sample, is_value)
            if i not in label_indices or i in self._date_indices
        ]
        self._text_indices = set(find_columns(complete, is_text))
        self._has_complete_rows = bool(complete)
        self._has_named_rows = is_printed or 0 in label_indices
        self._axis_index = self._find_axis()
        for line, row in takewhile(lambda row: row[0] < layout.first_line, layout.sample):
            if layout.is_found_by_headings:
                resembles_data = len(row) > 1 and not any(map(is_text, row)) and is_value(row[0])
            else:
                resembles_data = len(row) == layout.width or any(map(is_number, row))
            if resembles_data and not is_comment(row[0]):
                self._record_line(ABOVE_DATA, line, row)

    def _find_axis(self) -> int | None:
        """Return the index of the column of dates, or of a first column that is monotonic."""
        if self._date_indices:
            return min(self._date_indices)
        for index in self._value_indices[:1]:
            cells = [row[index].replace(",", ".") for row in self.sample if index < len(row)]
            numbers = [parse_number(cell, ".") or 0.0 for cell in cells if is_number(cell)]
            signs = {(a < b) - (a > b) for a, b in pairwise(numbers)}
            if signs in ({1}, {-1}) and not any(i < index for i in self._text_indices):
                return index
        return None

    def _record_line(self, kind: str, line: int, row: list[str]) -> None:
        """Add `line` to the note with the template `kind`, whose example is its first `row`."""
        example = " ".join(" ".join(row).split())[:60]
        self._reports.setdefault(kind, (example, []))[1].append(line)

    def list_notes(self) -> list[str]:
        """Return a note for each kind of line that was skipped or irregular."""
        return [
            kind.format(count=f"{len(lines):,} line{'s' * (len(lines) > 1)}")
            + f": {self._source.locate_line(format_lines(sorted(lines)))}, such as {example!r}."
            for kind, (example, lines) in self._reports.items()
        ]

    def read_chunks(self) -> Iterator[list[Row]]:
        """Yield the rows of data in lists, none of which is empty."""
        layout = self._layout
        rows = self._source.split(layout.delimiter)
        chunk, row_count = list(islice(rows, CHUNK_ROWS)), 0
        while chunk:
            following = list(islice(rows, CHUNK_ROWS))
            if chunk[0][0] < layout.first_line:
                chunk = [row for row in chunk if row[0] >= layout.first_line]
            irregular = self._find_irregular([row for _, row in chunk])
            is_regular = self._has_data and not irregular
            accepted = chunk if is_regular else list(self._filter_rows(chunk, irregular))
            row_count += len(accepted)
            if len(following) < CHUNK_ROWS and not any("".join(r).strip() for _, r in following):
                self._drop_summaries(accepted, row_count)
            if accepted:
                yield accepted
            chunk = following

    def _filter_rows(self, chunk: list[Row], irregular: set[int]) -> Iterator[Row]:
        """Yield the data in `chunk`, validating the first datum and the `irregular` indices."""
        for index, (line, row) in enumerate(chunk):
            if self._has_data and index not in irregular:
                yield line, row
            elif cells := self._validate_row(line, row):
                self._has_data = True
                yield line, cells

    def _find_irregular(self, rows: list[list[str]]) -> set[int]:
        """Return the indices of the `rows` that need `_validate_row`, by tests of whole columns."""
        width = self._layout.width
        indices, padded = set[int](), rows
        if set(map(len, rows)) != {width}:
            indices = {i for i, row in enumerate(rows) if len(row) != width}
            padded = [["0"] * width if i in indices else row for i, row in enumerate(rows)]
        if not (columns := list(zip(*padded, strict=True))):
            return indices
        if not all(map(str.strip, columns[0])):
            indices.update(i for i, row in enumerate(rows) if not "".join(row).strip())
        for cells in (columns[0], columns[-1]):
            if re.search("[#%!]|//", "".join(cells)):
                indices.update(i for i, cell in enumerate(cells) if is_comment(cell) or "#" in cell)
        for index in self._value_indices:
            cells = columns[index]
            if _NOT_NUMERIC.search(text := "".join(cells)) and _NOT_NUMERIC.search(
                _MONTH_OR_HALF_DAY.sub("", text)
                if ":" in text or index in self._date_indices
                else text
            ):
                indices.update(
                    i
                    for i, cell in enumerate(cells)
                    if _NOT_NUMERIC.search(cell) and self._is_text(cell)
                )
        return indices

    def _is_text(self, cell: str) -> bool:
        """Return whether `cell` is text, and is not declared as a missing value."""
        return cell.strip().casefold() not in self._missing and is_text(cell)

    def _validate_row(self, line: int, row: list[str]) -> list[str] | None:
        """Return `row` with `layout.width` cells, or None if it is not data."""
        width = self._layout.width
        if not "".join(row).strip():
            return None
        if is_comment(row[0]):
            if len(row) == width > 1 and any(map(is_number, row[1:])):
                self._record_line(COMMENTED, line, row)
            return None
        row = _strip_trailing_comment(row, width)
        texts = [row[i] for i in self._value_indices if i < len(row) and self._is_text(row[i])]
        if not self._is_data(row, texts):
            self._reject_moved_headings(line, row)
            self._record_line(NOT_DATA, line, row)
            return None
        extra = [cell for cell in row[width:] if cell.strip()]
        if extra and (texts or not is_remark(extra[0]) or not self._has_complete_rows):
            advice = " Quote any cell that has the delimiter in it."
        elif self._layout.is_spaced and not set(range(len(row), width)) <= self._text_indices:
            advice = " Write NA for a missing value, and # before a remark."
        else:
            requested = {row[i] for i in self._layout.indices if i < len(row)}
            is_unread = any(is_remark(cell) and cell not in requested for cell in texts)
            if is_unread or (extra and width - 1 not in self._text_indices):
                self._record_line(HAS_TEXT, line, row)
            return row[:width] + [""] * (width - len(row))
        raise InputError(
            f"{self._source.locate_line(line)} has {len(row)} cells, but the table has {width} "
            f"columns.{advice}"
        )

    def _is_data(self, row: list[str], texts: list[str]) -> bool:
        """Return whether `row` is data. `texts` are its text cells in the columns of values."""
        layout, value_count = self._layout, sum(map(is_value, row))
        if row == layout.headings or all(set(cell.strip()) <= set("-:=") for cell in row):
            return False
        if not value_count:
            if all(_COLUMN_FORMAT.fullmatch(cell) for cell in row):
                return False
            is_complete = len(row) >= layout.width and sum(map(bool, map(str.strip, row))) > 1
            if not texts:  # a name and missing values, unless it is a closing line
                return is_complete or not self._is_closing_line(row)
            return is_malformed_number(texts[0]) and (len(row) > 1 or layout.width == 1)
        if len(row) == 1 < layout.width and layout.is_spaced:
            return False
        if texts and _SUMMARY.match(row[0]):
            return False
        if len(row) != layout.width and any(map(str.strip, row[layout.width :] or ["short"])):
            if not (texts and any(map(is_remark, texts))):
                return True
            # A name with a delimiter in it shifts the values, and must not pass for an event.
            has_names = any(i < self._value_indices[-1] for i in self._text_indices)
            return has_names and value_count >= len(self._value_indices)
        if self._axis_index is None or not is_remark(row[self._axis_index]):
            return True
        if self._is_printed and (self._has_data or layout.is_found_by_headings):
            return any(is_number(row[index]) for index in layout.indices)
        if self._axis_index in self._date_indices or self._has_data:
            return False
        # Above numbered columns, "Well 7" is a title and "time 10 20" has numbers as headings.
        is_heading = layout.width <= 2 or AXIS_HEADING.match(row[self._axis_index])
        return layout.is_found_by_headings or not is_heading

    def _is_closing_line(self, row: list[str]) -> bool:
        """Return whether `row`, which has no value, is a remark such as END OF DATA."""
        first = next(cell for cell in row if cell.strip())
        return is_remark(first) and (len(row) < self._layout.width or len(first.split()) > 2)

    def _reject_moved_headings(self, line: int, row: list[str]) -> None:
        """Raise `InputError` if `row` has headings that move a requested column."""
        layout = self._layout
        if not (self._has_data and layout.is_found_by_headings and len(row) > 1):
            return
        matches = [find_heading(row, layout.headings[index]) for index in layout.indices]
        shared = [
            i for i, c in enumerate(row[:50]) if c.strip() and find_heading(layout.headings, c)
        ]
        is_heading = len(shared) > 1 or (shared == [0] and len(row) == layout.width)
        if is_heading and any(i not in at for i, at in zip(layout.indices, matches, strict=True)):
            raise InputError(
                f"{self._source.locate_line(line)} has other headings than line "
                f"{layout.first_line - 1}. Give each table a file of its own."
            )

    def _drop_summaries(self, rows: list[Row], row_count: int) -> None:
        """Remove rows such as `Mean 2.5` from the end of `rows`, the last of `row_count` rows."""
        names = {row[0] for row in self.sample[: row_count // 2]}
        earlier_count = row_count - len(rows)
        while rows and earlier_count + len(rows) > 2 and not self._has_named_rows:
            line, row = rows[-1]
            if row[0] in names or not _SUMMARY.match(row[0]):
                return
            self._record_line(NOT_DATA, line, rows.pop()[1])


def _strip_trailing_comment(row: list[str], width: int) -> list[str]:
    """Return `row` without a comment that follows its data."""
    for index, cell in enumerate(row):
        if index >= width and is_comment(cell):
            return row[:index]
        if "#" in cell and (match := _TRAILING_COMMENT.search(cell)):
            return [*row[:index], *filter(None, [cell[: match.start()]])]
    return row
