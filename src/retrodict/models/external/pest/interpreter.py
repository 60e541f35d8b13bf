"""Execution of a PEST instruction file on the text of a model's output file."""

import re
from collections.abc import Collection
from functools import cache
from math import isfinite, nan

from retrodict.errors import Misconfigured, ModelError
from retrodict.models.external.pest.instructions import (
    DUMMY_NAME,
    Instruction,
    InstructionFile,
    Operation,
)
from retrodict.numerics.printed import NUMBER, parse_printed
from retrodict.tabular.text import decode_text, split_lines

# A comma that is not simply the end of an item, as it is in "1.5, 2.5".
_SEPARATING_COMMA = re.compile(r",\S|(?<!\S),")


def parse_number(text: str) -> float | None:
    """Return the number that C, Fortran or Python printed as `text`, or None."""
    try:
        return None if "_" in text else float(text)
    except ValueError:
        return parse_printed(text) if NUMBER.fullmatch(text := text.strip()) else None


@cache
def _compile_skip_pattern(whitespace: str, run_count: int) -> re.Pattern[str]:
    """Return the pattern of the text up to the item after `run_count` runs of `whitespace`."""
    characters = re.escape(whitespace)
    return re.compile(f"(?:[^{characters}]*+[{characters}]++){{{run_count}}}(?=.)")


class OutputReader:
    """Reads the observations of `instructions` from the output file `output_name`.

    `delimiters` separate items, as spaces, tabs and commas do. An observation in `optional_names`
    is NaN if its text is not a finite number.
    """

    def __init__(
        self,
        instructions: InstructionFile,
        output_name: str,
        delimiters: str = "",
        optional_names: Collection[str] = frozenset(),
    ) -> None:
        self.instructions, self.output_name = instructions, output_name
        self.optional_names, self.separators = optional_names, " \t," + delimiters
        self._blanks, separators = " \t" + delimiters, re.escape(self.separators)
        self.item_pattern = re.compile(f"[{separators}]*+([^{separators}]+)")

    def read_values(self, content: bytes) -> list[float]:
        """Return the values of `instructions.observations`, or raise `ModelError`."""
        lines = split_lines(decode_text(content), self.output_name)
        if not lines[-1]:
            lines.pop()
        values: list[float] = []
        line_count = 0
        for statement in self.instructions.statements:
            cursor = self._execute_statement(statement, lines, line_count)
            values += cursor.values
            line_count = cursor.line_count
        return values

    def _execute_statement(
        self, statement: list[Instruction], lines: list[str], line_count: int
    ) -> "_Cursor":
        """Return the cursor after `statement`, which starts below the first `line_count` lines.

        For the instruction `w`, a comma is whitespace in the PEST++ manual and in pyEMU, but not
        in the programs PEST and PEST++. Where that matters, only one of the two may succeed.
        """
        first = _Cursor(self, lines, line_count, self.separators)
        first.execute_statement(statement)
        if first.is_comma_dependent:
            second = _Cursor(self, lines, line_count, self._blanks)
            second.execute_statement(statement)
            first = self._select_cursor(first, second, statement[0].line_number)
        if first.error:
            raise first.error
        return first

    def _select_cursor(self, first: "_Cursor", second: "_Cursor", line_number: int) -> "_Cursor":
        """Return the cursor that read more numbers, or raise `Misconfigured` if they conflict."""
        if first.number_count != second.number_count:
            return max(first, second, key=lambda cursor: cursor.number_count)
        for one, other in () if first.error else zip(first.values, second.values, strict=True):
            if one != other and isfinite(one + other):
                raise Misconfigured(
                    f"{self.instructions.file_name}, line {line_number}: on line "
                    f"{first.line_count} of {self.output_name}, the instructions read {one:g} if w "
                    f"stops at a comma, and {other:g} if it does not. Use a marker in place of w."
                )
        return first


class _Cursor:
    """A position in `lines`, and the `values` that one statement has read, or its `error`.

    `line_count` is the number of the current line, and `column` that of its last character read.
    `whitespace` has the characters that the instruction `w` takes as such.
    """

    def __init__(
        self, reader: OutputReader, lines: list[str], line_count: int, whitespace: str
    ) -> None:
        self._reader, self._lines, self._whitespace = reader, lines, whitespace
        self.line_count, self._line, self._column = line_count, "", 0
        self.values: list[float] = []
        self.error: ModelError | None = None
        self.is_comma_dependent = self._has_read = False

    @property
    def number_count(self) -> int:
        """The number of finite values, or -1 after an error."""
        return -1 if self.error else sum(map(isfinite, self.values))

    def execute_statement(self, statement: list[Instruction]) -> None:
        """Execute `statement`, again from its start while a secondary marker is not found."""
        try:
            while not all(_HANDLERS[item.operation](self, item) for item in statement):
                pass
        except ModelError as error:
            self.error = error

    def _build_error(self, item: Instruction, problem: str) -> ModelError:
        """Return the error of `item`, for which the current line has this `problem`."""
        return ModelError(
            f"{self._reader.instructions.file_name}, line {item.line_number}: line "
            f"{self.line_count} of {self._reader.output_name} {problem}"
        )

    def _build_end_error(self, item: Instruction, target: str) -> ModelError:
        """Return the error of `item`, which did not reach `target` before the end of the file."""
        return ModelError(
            f"{self._reader.instructions.file_name}, line {item.line_number}: "
            f"{self._reader.output_name} ends after {len(self._lines)} lines, before {target}"
        )

    # Each handler returns whether the statement continues.

    def find_primary_marker(self, item: Instruction) -> bool:
        """Move to the end of the marker in the next line that has it."""
        lines, marker = self._lines, item.marker
        for index in range(self.line_count, len(lines)):
            if marker in lines[index]:
                self.line_count, self._line = index + 1, lines[index]
                self._column = self._line.index(marker) + len(marker)
                return True
        has_other_case = marker.lower() in "\n".join(lines[self.line_count :]).lower()
        advice = ", which it has only in another letter case" * has_other_case
        raise self._build_end_error(item, f"a line with the marker {marker!r:.200}{advice}")

    def find_secondary_marker(self, item: Instruction) -> bool:
        """Move to the end of the marker. It may be absent only before the first observation."""
        if (start := self._line.find(item.marker, self._column)) >= 0:
            self._column = start + len(item.marker)
        elif self._has_read:
            raise self._build_error(
                item, f"has no marker {item.marker!r:.200} after column {self._column}"
            )
        return start >= 0

    def advance_lines(self, item: Instruction) -> bool:
        """Move to the start of a later line."""
        self.line_count += item.repeat_count
        if self.line_count > len(self._lines):
            raise self._build_end_error(item, f"line {self.line_count}")
        self._line, self._column = self._lines[self.line_count - 1], 0
        return True

    def skip_whitespace(self, item: Instruction) -> bool:
        """Move to the end of the next run of whitespace, `repeat_count` times."""
        if not self.is_comma_dependent and "," in self._line:
            self.is_comma_dependent = bool(_SEPARATING_COMMA.search(self._line))
        pattern = _compile_skip_pattern(self._whitespace, item.repeat_count)
        if not (match := pattern.match(self._line, self._column)):
            raise self._build_error(item, f"has too few items for w after column {self._column}")
        self._column = match.end()
        return True

    def move_to_column(self, item: Instruction) -> bool:
        """Move to the column of a tab instruction."""
        if not self._column <= item.last <= len(self._line):
            raise self._build_error(
                item,
                f"has {len(self._line)} characters, of which {self._column} have been read, so "
                f"t{item.last} is out of range",
            )
        self._column = item.last
        return True

    def read_fixed(self, item: Instruction) -> bool:
        """Read the number that fills the columns."""
        self._column = item.last
        return self._record_value(item, self._line[item.first - 1 : item.last])

    def read_semi_fixed(self, item: Instruction) -> bool:
        """Read the first item that has a character within the columns."""
        match = self._reader.item_pattern.match(self._line, max(item.first - 1, self._column))
        if not match or match.start(1) >= item.last:
            raise self._build_error(
                item, f"has no item in columns {item.first}:{item.last} for {item.name!r}"
            )
        start, stop = match.span(1)
        while start > self._column and self._line[start - 1] not in self._reader.separators:
            start -= 1
        self._column, text = stop, self._line[start:stop]
        # The first column may also separate the number from a label, as in "x=1.5".
        return self._record_value(item, match[1] if parse_number(text) is None else text)

    def read_non_fixed(self, item: Instruction) -> bool:
        """Read the next item, which ends early at a marker that follows the instruction."""
        if not (match := self._reader.item_pattern.match(self._line, self._column)):
            raise self._build_error(item, f"ends before the observation {item.name!r}")
        start, stop = match.span(1)
        if item.marker and start < (index := self._line.find(item.marker, start + 1)) < stop:
            has_later_marker = self._line.find(item.marker, stop) >= 0
            if not has_later_marker or (
                parse_number(match[1]) is None and parse_number(self._line[start:index]) is not None
            ):
                stop = index
        self._column = stop
        return self._record_value(item, self._line[start:stop])

    def _record_value(self, item: Instruction, text: str) -> bool:
        """Append the number in `text` to `values`, unless `item` is the dummy observation."""
        self._has_read = True
        if item.name == DUMMY_NAME:
            return True
        if (value := parse_number(text)) is None or not isfinite(value):
            if item.name not in self._reader.optional_names:
                raise self._build_error(
                    item, f"has {text!r:.60} for the observation {item.name!r}, not a finite number"
                )
            value = nan
        self.values.append(value)
        return True


_HANDLERS = {
    Operation.PRIMARY_MARKER: _Cursor.find_primary_marker,
    Operation.SECONDARY_MARKER: _Cursor.find_secondary_marker,
    Operation.LINE_ADVANCE: _Cursor.advance_lines,
    Operation.WHITESPACE: _Cursor.skip_whitespace,
    Operation.TAB: _Cursor.move_to_column,
    Operation.FIXED: _Cursor.read_fixed,
    Operation.SEMI_FIXED: _Cursor.read_semi_fixed,
    Operation.NON_FIXED: _Cursor.read_non_fixed,
}
