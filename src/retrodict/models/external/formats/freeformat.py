"""Lines of an output in free format, as Fortran and C programs print them."""

import re
from itertools import pairwise
from math import isfinite

from retrodict.models.external.formats.lines import TOO_LARGE, LineReader, ListingRow
from retrodict.models.external.formats.markers import Block
from retrodict.tabular import cells
from retrodict.tabular.tokeniser import is_comment, split_free_format

_ASTERISKS_ONLY = re.compile(r"[\s=:]*+\*[\s*]*+")
# The groups are atomic, since a possessive one can match wrongly in Python 3.11.2.
_PLAIN_LINE = re.compile(
    r"(?>(?:\s*+(?:[+-]?+\d++\.?+\d*+(?>(?:[eE][+-]?+\d++)?)|[A-Za-z][\w.-]*+)(?!\S))*)\s*+"
)
_MAY_HAVE_NUMBER = re.compile(r"[\d*]|nan|inf", re.IGNORECASE)
_TOUCHING = re.compile(r"[+-]?\d*+\.\d{3,}+\.\d")
_UNSIGNED = r"(?:\d++\.?+\d*+|\.\d++)(?:[eEdD][+-]?\d{1,3}+)?"
_COMPLEX = re.compile(rf"([+-]?(?<![\d.]){_UNSIGNED})\s*+[+-]\s*+{_UNSIGNED}(?:[ij]|im)\b")
_IMAGINARY = re.compile(r"[\d.](?:[ij]|im)\b")


class FreeFormatReader(LineReader):
    """A reader of lines in free format."""

    def read_rows(self, block: Block) -> list[ListingRow]:
        """Return the rows of data in `block`."""
        rows: list[ListingRow] = []
        asterisk_lines = {}
        for line, text in enumerate(block.lines, block.first_line):
            if text and (row := self._read_plain_line(line, text)):
                rows.append(row)
            elif "*" in text and _ASTERISKS_ONLY.fullmatch(text):
                asterisk_lines[line] = len(text)
            elif is_comment(text):
                continue
            elif _MAY_HAVE_NUMBER.search(text) and (row := self.read_line(line, text, bool(rows))):
                rows.append(row)
            elif rows and block.is_open_ended:
                break
        if self.column and not self.name_columns:
            rows = self._insert_unreadable_rows(block, rows)
        if not (rows and asterisk_lines):
            return rows
        # A line of asterisks is a rule, unless it is between rows or is as wide as a lone number.
        first, last = rows[0], rows[-1]
        texts = [block.lines[row.line - block.first_line] for row in (first, last)]
        widths = {len(text) for text in texts if len(text.split()) == 1 == len(first.entries)}
        rows += [
            ListingRow(line, [("", self.mark_unreadable(line, TOO_LARGE))])
            for line, width in asterisk_lines.items()
            if first.line < line < last.line or width in widths
        ]
        return sorted(rows, key=lambda row: row.line)

    def _insert_unreadable_rows(self, block: Block, rows: list[ListingRow]) -> list[ListingRow]:
        """Return `rows`, and the lines between them that differ only by a word in the column."""
        assert self.column
        result = rows[:1]
        for previous, row in pairwise(rows):
            if previous.line + 1 < row.line and row.shape and row.shape == previous.shape:
                lines = range(previous.line + 1, row.line)
                table = [split_free_format(block.lines[line - block.first_line]) for line in lines]
                if all(len(words) == row.shape[1] and cells.is_value(words[0]) for words in table):
                    cause = f"column {self.column} is not a number"
                    result += [
                        ListingRow(line, [("", self.mark_unreadable(line, cause))])
                        for line in lines
                    ]
            result.append(row)
        return result

    def _read_plain_line(self, line: int, text: str) -> ListingRow | None:
        """Return the row of a line of only finite numbers and simple names, or else None."""
        words, column = text.split(), self.column
        try:
            if not column:
                values = [*map(float, words)]
                is_plain = values and isfinite(sum(values)) and "_" not in text
                return ListingRow(line, [("", value) for value in values]) if is_plain else None
            value, names = float(words[column - 1]), [words[i - 1] for i in self.name_columns]
        except (ValueError, IndexError):
            return None
        if not (isfinite(value) and _PLAIN_LINE.fullmatch(text)):
            return None
        word_count = len([word for word in words[: column - 1] if word[0].isalpha()])
        name = names[0] if len(names) == 1 else tuple(names) or ""
        return ListingRow(line, [(name, value)], (word_count, len(words)))

    def read_line(
        self, line: int, text: str, has_begun: bool, is_marked: bool = False
    ) -> ListingRow | None:
        """Return the row of data in `text`, or None if it has none.

        `has_begun` is whether a row precedes it, and `is_marked` whether it follows the text of
        `on`.
        """
        if self.decimal == ",":
            text = re.sub(r"(?<=\d),(?=\d)", ".", text)
        words, column = split_free_format(text), self.column
        values = [
            None if cells.is_missing(w) and w.lower() != "nan" else cells.parse_number(w, ".")
            for w in words
        ]
        texts = [w for w, value in zip(words, values, strict=True) if value is None and w != "*"]
        if len(words) > 2 and words[0] == words[-1] == "*" and any(map(str.isalpha, texts)):
            return None  # a banner
        selected = words[column - 1 : column] if column else []
        has_number = any(value is not None for value in values)
        is_row = has_number or is_marked or self.name_columns or (selected == ["*"] != words[:1])
        has_overflow = "*" in words and is_row and (has_begun or len(texts) <= 1)
        cause = ""
        if any(map(_TOUCHING.match, texts)):
            cause = "two numbers run together: print them in wider fields"
        elif any(map(cells.has_ambiguous_mark, (w for w in selected or words if "," in w))):
            cause = "a comma within a number may mark decimals or thousands"
        elif selected and _is_complex(selected[0], text):
            cause = "a number is complex: print its real and imaginary parts separately"
        # Asterisks may cover several fields, so no later column can be counted.
        if (has_overflow and column and "*" in words[: max([column, *self.name_columns])]) or (
            has_overflow and not column and texts and has_begun
        ):
            cause = TOO_LARGE
        name = self.get_name(words)
        if cause:
            return ListingRow(line, [(name, self.mark_unreadable(line, cause))])
        if not column:
            entries = (
                [] if texts or not is_row else [("", self.check_value(line, v)) for v in values]
            )
            return ListingRow(line, list(entries)) if entries else None
        if not selected or values[column - 1] is None or (self.name_columns and not name):
            return None
        shape = (
            None if "*" in words or "?" in words else (values[: column - 1].count(None), len(words))
        )
        return ListingRow(line, [(name, self.check_value(line, values[column - 1]))], shape)


def _is_complex(word: str, text: str) -> bool:
    """Return whether `word` is a complex number in the line `text`, or its real part."""
    matches = _COMPLEX.finditer(text) if _IMAGINARY.search(text) else ()
    return any(word in match.group(0, 1) for match in matches)
