"""The syntax of PEST's instruction files. `interpreter.py` executes them."""

import re
from collections.abc import Iterator
from enum import IntEnum, auto
from typing import NamedTuple

from retrodict.errors import InputError
from retrodict.models.external.pest.headers import parse_delimiter
from retrodict.tabular.text import decode_text, split_lines

DUMMY_NAME = "dum"
_MOVE = re.compile(r"([lt])(\d{1,9})", re.ASCII)
_NON_FIXED = re.compile(r"!([^!]+)!")
_COLUMNS = re.compile(r"(?:\[([^\]]+)\]|\(([^)]+)\))([0-9]{1,9}):([0-9]{1,9})")


class Operation(IntEnum):
    """The kinds of instruction."""

    PRIMARY_MARKER = auto()
    SECONDARY_MARKER = auto()
    LINE_ADVANCE = auto()
    WHITESPACE = auto()
    TAB = auto()
    FIXED = auto()
    SEMI_FIXED = auto()
    NON_FIXED = auto()


class Instruction(NamedTuple):
    """One item of an instruction file."""

    operation: Operation
    line_number: int
    name: str = ""  # of an observation, in lower case
    marker: str = ""  # of a non-fixed observation: the marker that follows it, if any
    first: int = 0  # column, from 1
    last: int = 0  # column
    repeat_count: int = 1  # of lines to advance, or of consecutive whitespace instructions


class InstructionFile(NamedTuple):
    """The `statements` of a file, each the items of a line and of its continuation lines."""

    file_name: str
    statements: list[list[Instruction]]

    @property
    def observations(self) -> list[Instruction]:
        """The instructions that read an observation other than the dummy, in order."""
        items = (item for statement in self.statements for item in statement)
        return [item for item in items if item.name not in ("", DUMMY_NAME)]


def parse_instructions(content: bytes, file_name: str) -> InstructionFile:
    """Return the instructions in `content`, or raise `InputError` with `file_name` and the line."""
    header, *lines = split_lines(decode_text(content), file_name)
    delimiter = parse_delimiter(header, file_name, ("pif", "jif"), "![]():&")
    statements: list[list[Instruction]] = []
    last_column = 0
    for line_number, line in enumerate(map(str.strip, lines), 2):
        if not line:
            continue
        try:
            if not line.startswith("&"):
                statements.append([])
            elif not statements:
                raise ValueError("& continues a line, but no instruction precedes it")
            for item in _iter_items(line.removeprefix("&"), delimiter, line_number):
                _append_item(statements[-1], item)
                last_column = _advance_column(last_column, statements[-1][-1])
        except ValueError as error:
            raise InputError(f"{file_name}, line {line_number}: {error}.") from None
    return InstructionFile(file_name, statements)


def _iter_items(line: str, delimiter: str, line_number: int) -> Iterator[Instruction]:
    """Yield the instructions of `line`, with every marker as a secondary one."""
    pieces = line.split(delimiter)
    if len(pieces) % 2 == 0:
        raise ValueError(f"a marker has no closing delimiter {delimiter!r}")
    for index, piece in enumerate(pieces):
        if index % 2 == 0:
            yield from (_parse_word(word, line_number) for word in piece.lower().split())
        elif piece:
            yield Instruction(Operation.SECONDARY_MARKER, line_number, marker=piece)
        else:
            raise ValueError(f"the marker {2 * delimiter} is empty")


def _parse_word(word: str, line_number: int) -> Instruction:
    """Return the instruction `word`, which is in lower case and is not a marker."""
    if match := _NON_FIXED.fullmatch(word):
        return Instruction(Operation.NON_FIXED, line_number, match[1])
    if word == "w":
        return Instruction(Operation.WHITESPACE, line_number)
    if match := _MOVE.fullmatch(word):
        if not (number := int(match[2])):
            raise ValueError(f"the number in {word!r} must be at least 1")
        if match[1] == "l":
            return Instruction(Operation.LINE_ADVANCE, line_number, repeat_count=number)
        return Instruction(Operation.TAB, line_number, last=number)
    if match := _COLUMNS.fullmatch(word):
        first, last = int(match[3]), int(match[4])
        if not 1 <= first <= last:
            raise ValueError(f"the columns of {word!r:.230} must count from 1, and not descend")
        operation = Operation.FIXED if match[1] else Operation.SEMI_FIXED
        return Instruction(operation, line_number, match[1] or match[2], first=first, last=last)
    raise ValueError(
        f"{word!r:.230} is not an instruction. Expected a marker, l1, w, t1, !name!, [name]1:9 or "
        "(name)1:9, separated by spaces"
    )


def _append_item(statement: list[Instruction], item: Instruction) -> None:
    """Append `item` to `statement`. A marker's meaning depends on what precedes it."""
    if item.operation is Operation.SECONDARY_MARKER:
        if not statement:
            item = item._replace(operation=Operation.PRIMARY_MARKER)
        elif statement[-1].operation is Operation.NON_FIXED:
            statement[-1] = statement[-1]._replace(marker=item.marker)
    elif not statement and item.operation is not Operation.LINE_ADVANCE:
        raise ValueError("a line must begin with a marker, a line advance such as l1, or &")
    elif item.operation is Operation.WHITESPACE and statement[-1].operation is item.operation:
        item = item._replace(repeat_count=statement.pop().repeat_count + 1)
    statement.append(item)


def _advance_column(column: int, item: Instruction) -> int:
    """Return the last column that is named on the output's line after `item`, from `column`."""
    if item.operation in (Operation.LINE_ADVANCE, Operation.PRIMARY_MARKER):
        return 0
    if 0 < item.last < column:
        raise ValueError(
            f"column {item.last} comes after column {column}, but a line is read from left to right"
        )
    return item.last if item.operation in (Operation.FIXED, Operation.TAB) else item.first or column
