"""What the readers of delimited lines and of free format share."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite

from retrodict.models.external.names import Entry, Name, Unreadable
from retrodict.tabular import cells
from retrodict.tabular.dates import is_clock, is_date, strip_midnight

TOO_LARGE = "asterisks stand for a number too large"

Shape = tuple[int, int]  # of a row: its words before the column, and all its cells


@dataclass(slots=True)
class ListingRow:
    """The named values on one line of an output."""

    line: int
    entries: list[Entry]
    shape: Shape | None = None  # None if asterisks or empty fields make it unreliable


@dataclass
class LineReader:
    """Takes the number in `column` from each line of `file`, or all numbers if it is None."""

    file: str
    column: int | None
    name_columns: Sequence[int]
    decimal: str | None

    def get_name(self, row: list[str], decimal: str | None = None) -> str | Name:
        """Return the name in `row`. A date takes the next column's time, unless that is a name."""
        if not self.name_columns or len(row) < max(self.name_columns):
            return ""
        parts = []
        for column in self.name_columns:
            part, following = row[column - 1], "".join(row[column : column + 1])
            if is_clock(following) and column + 1 not in self.name_columns:
                timestamp = f"{strip_midnight(part)} {following}"
                part = timestamp if is_date(timestamp) else part
            parts.append(cells.use_decimal_point(part, decimal or "."))
        return parts[0] if len(parts) == 1 else tuple(parts)

    def check_value(self, line: int, value: float | None) -> float:
        """Return `value` if it is finite, or else an `Unreadable`. None stands for asterisks."""
        if value is not None and isfinite(value):
            return value
        return self.mark_unreadable(
            line, TOO_LARGE if value is None else "a number is missing, NaN or infinite"
        )

    def mark_unreadable(self, line: int, cause: str) -> Unreadable:
        """Return an `Unreadable` whose message names the file, `line` and `cause`."""
        return Unreadable.from_cause(f"{self.file}, line {line}: {cause}")
