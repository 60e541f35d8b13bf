"""Lines of a delimited output, in which every field keeps its position."""

import re
from collections.abc import Iterator
from math import isnan

from retrodict.models.external.formats.lines import TOO_LARGE, LineReader, ListingRow
from retrodict.models.external.formats.markers import Block
from retrodict.tabular import cells
from retrodict.tabular.rows import AXIS_HEADING
from retrodict.tabular.tokeniser import is_comment, split_rows


class DelimitedReader(LineReader):
    """A reader of lines whose fields are separated by a delimiter."""

    def read_rows(self, block: Block, delimiter: str) -> list[ListingRow]:
        """Return the rows of data in `block`, split at `delimiter`."""
        table = list(_split_fields(block, delimiter, self.file))
        fields = [cell for _, row in table for cell in row]
        decimal = self.decimal or cells.detect_decimal(fields)
        if decimal is None and delimiter != ",":
            decimal = cells.infer_printed_decimal(fields)
        if not self.column:
            return self._read_numeric_rows(table, decimal, block.is_open_ended)
        heading_width = width = 0
        if table[1:] and _is_axis_heading(table[0][1], table[1][1]):
            heading_width = len(table.pop(0)[1])
        index = self.column - 1
        values = [
            self._parse_field(n, "".join(row[index : index + 1]), decimal) for n, row in table
        ]
        filled = (row for (_, row), v in zip(table, values, strict=True) if type(v) is float)
        typical = next(filled, [])
        rows: list[ListingRow] = []
        for (line, row), value in zip(table, values, strict=True):
            cell = row[index] if index < len(row) else ""
            if value is None or (isnan(value) and cells.is_missing(cell) and cell.lower() != "nan"):
                is_below_heading = bool(rows) or len(row) == heading_width
                is_truncated = len(row) == 1 < width and cells.is_value(row[0])
                if not (
                    is_truncated or _is_row_without_value(row, cell, typical, is_below_heading)
                ):
                    if rows and block.is_open_ended:
                        break
                    heading_width, width = (len(row), 0) if any(row) else (heading_width, width)
                    continue
                value = self.mark_unreadable(
                    line, f"{cell!r:.40} in column {self.column} is not a number"
                )
            width = width or (heading_width if heading_width == len(row) else -1)
            if 0 < width < len(row) and any(row[width:]) and not is_comment(row[width]):
                value = self.mark_unreadable(
                    line, f"it has {len(row)} fields under {width} headings"
                )
            if (name := self.get_name(row, decimal)) or not self.name_columns:
                rows.append(ListingRow(line, [(name, value)]))
        return rows

    def _read_numeric_rows(
        self, table: list[tuple[int, list[str]]], decimal: str | None, is_open_ended: bool
    ) -> list[ListingRow]:
        """Return the rows without text, in which an empty field keeps its position."""
        rows = []
        for line, row in table:
            values = [self._parse_field(line, cell, decimal) for cell in row]
            if None not in values and any(map(cells.is_number, row)):
                rows.append((line, row, values))
            elif rows and is_open_ended:
                break
        width = max((i + 1 for _, row, _ in rows for i, cell in enumerate(row) if cell), default=0)
        if all(not row[-1] for _, row, _ in rows[:-1]) and rows[1:]:  # a delimiter ends each row
            rows = [(line, row, values[: len(row) - (not row[-1])]) for line, row, values in rows]
        return [ListingRow(line, [("", v) for v in values[:width]]) for line, _, values in rows]

    def _parse_field(self, line: int, cell: str, decimal: str | None) -> float | None:
        """Return the number in `cell`, an `Unreadable` if it is invalid, or None for text."""
        if decimal is None and "," in cell and cells.has_ambiguous_mark(cell):
            return self.mark_unreadable(line, f"{cell!r} may have a decimal comma: give decimal")
        if (value := cells.parse_number(cell, decimal or ".")) is not None:
            return self.check_value(line, value)
        if cell and not cell.strip("*"):
            return self.mark_unreadable(line, TOO_LARGE)
        if cells.is_number(cell):
            return self.mark_unreadable(
                line, f"{cell!r:.40} is no number if {decimal!r} marks decimals"
            )
        return None


def _is_axis_heading(row: list[str], next_row: list[str]) -> bool:
    """Return whether `row` heads a time or depth axis, so that numbers in it are headings too."""
    has_axis = len(row) == len(next_row) > 1 and cells.is_value(next_row[0])
    return has_axis and bool(AXIS_HEADING.match(row[0]))


def _is_row_without_value(
    row: list[str], cell: str, typical: list[str], is_below_heading: bool
) -> bool:
    """Return whether `row`, whose `cell` is no number, is a row of data like `typical`."""
    if len(row) < 2:
        return False
    if any(map(cells.is_value, row)):
        return is_below_heading or (cells.is_missing(cell) and len(row) == len(typical))
    # Only a name is left, which a closing line or a row of units does not have.
    is_named = len(row) == len(typical) and cells.is_text(typical[0]) and cells.is_text(row[0])
    is_closing = row[0].upper().startswith("END") or len(row[0].split()) > 2
    return is_named and is_below_heading and cells.is_missing(cell) and not is_closing


def _split_fields(block: Block, delimiter: str, file: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the stripped cells of the rows that are not comments."""
    has_brackets = bool(re.search(r"[([{]", "".join(block.lines)))
    for line, row in split_rows(block.lines, delimiter, file, block.first_line):
        row = [cell.strip() for cell in row]
        if has_brackets:
            row = list(map(_strip_brackets, row))
        if row and " #" in row[-1] and cells.is_number(number := row[-1].partition(" #")[0]):
            row[-1] = number
        if not (row and is_comment(row[0])):
            yield line, row


def _strip_brackets(cell: str) -> str:
    """Return the number at either end of a list. In a spreadsheet's export, (5) may mean -5."""
    bare = cell.strip("()[]{}")
    return bare if cell != f"({bare})" and cells.is_number(bare) else cell
