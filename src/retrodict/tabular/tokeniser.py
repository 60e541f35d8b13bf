"""Lines of text to rows of cells."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from operator import methodcaller

from retrodict.errors import InputError
from retrodict.numerics.printed import split_numbers
from retrodict.tabular.cells import SIGN_PATTERN, is_error, is_missing, is_number
from retrodict.tabular.dates import is_clock, is_date

DELIMITERS = ("\t", ";", "|", ",")
SPACES = " "  # any run of white space
WIDE_GAPS = "wide gaps"  # a tab, or two or more spaces
JOINED = "joined"  # as SPACES, but a date keeps its time of day and a heading keeps its unit
FREE_FORMAT = "free format"  # as a program prints: see `split_free_format`
COMMENT_MARKS = ("#", "%", "!", "//")

_COMMENT_PREFIX = re.compile(r"^\s*+([#%!/]++)\s+")
_SPACED_CELL = re.compile(r'"([^"]*+)"|(\d\d?:[\d:.]{2,16}+ [AaPp][Mm]\b|\S++)')
_WIDE_GAP = re.compile(r"\s{2,}|\t")
_DETACHED_SIGN = re.compile(rf"(?<!\S)({SIGN_PATTERN}) (?=[+−-]?[.,]?\d)")  # as in "< 0.01"
_UNIT = re.compile(r"\([^()]*\)|\[[^][]*\]")
_FREE_CELL = re.compile(
    r'"([^"]*+)"|((?:\d{4}-\d\d-\d\dT)?[0-2]?\d:[0-5]\d(?::[0-5]\d(?:\.\d++)?)?'
    r"(?:Z|[+-]\d\d:\d\d| [AP]M)?(?![^\s,;|])|[^\s,;=:|\"']++)"
)
_EMPTY_FIELD = re.compile(r"(^\s*+|[,;]\s*+)(?=[,;]\s*+[^\s,;]|[,;]{2})")
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")
_OVERFLOW = re.compile(r"[\d.eEdD+*-]+")
_ASTERISKS = re.compile(r"\*+|[^*]+")

Row = tuple[int, list[str]]  # a line number, and the cells of that line


def is_comment(cell: str) -> bool:
    """Return whether a line, or a row that begins with `cell`, is a comment."""
    text = cell.lstrip()
    return text.startswith(COMMENT_MARKS) and not is_error(text)


def split_rows(
    lines: Sequence[str], delimiter: str, name: str, first_line: int = 1
) -> Iterator[Row]:
    """Split `lines`, the first of which is line `first_line` of the file `name`."""
    if delimiter == FREE_FORMAT:
        return enumerate((split_free_format(_attach_mark(line)) for line in lines), first_line)
    if delimiter in (SPACES, WIDE_GAPS, JOINED):
        return enumerate((_split_spaced(line, delimiter) for line in lines), first_line)
    if '"' in "".join(lines):
        return _split_quoted(lines, delimiter, name, first_line)
    return enumerate(map(methodcaller("split", delimiter), lines), first_line)


def _split_quoted(
    lines: Sequence[str], delimiter: str, name: str, first_line: int
) -> Iterator[Row]:
    """Yield the rows of delimited `lines`, in which a quoted cell may span several lines."""
    # A quotation mark in a comment must not open a cell that runs on through the data.
    records = (
        line.replace('"', "") if line.startswith("#") and line.count('"') % 2 else line
        for line in lines
    )
    terminated = (record + "\n" for record in chain(records, [""]))
    reader = csv.reader(terminated, delimiter=delimiter, skipinitialspace=True)
    start = 0
    try:
        for cells in reader:
            if (end := reader.line_num) > start + 1:
                counts = [line.count(delimiter) for line in lines[start:end]]
                if end > len(lines) or min(counts[0], max(counts[1:])) >= len(cells) - 1:
                    raise csv.Error("a quote is never closed on its line")
            yield first_line + start, cells
            start = end
    except csv.Error as error:
        raise InputError(f"{name}, line {first_line + start}: {error}.") from None


def _attach_mark(line: str) -> str:
    """Join a comment's mark to its first word, which may be a heading."""
    return _COMMENT_PREFIX.sub(r"\1", line) if line.lstrip().startswith(COMMENT_MARKS) else line


def _split_spaced(line: str, delimiter: str) -> list[str]:
    """Return the cells of `line` for the `delimiter` SPACES, WIDE_GAPS or JOINED."""
    line = _attach_mark(line)
    if "<" in line or ">" in line or not line.isascii():
        line = _DETACHED_SIGN.sub(r"\1", line)
    if '"' in line or (":" in line and ("M" in line or "m" in line)):
        cells = [quoted or bare for quoted, bare in _SPACED_CELL.findall(line)]
    else:
        cells = line.split()
    if delimiter == WIDE_GAPS and '"' not in line:
        is_numeric = all(is_number(cell) or is_missing(cell) for cell in cells)
        return cells if is_numeric else _WIDE_GAP.split(line.strip())
    if delimiter != JOINED:
        return cells
    joined = cells[:1]
    for previous, cell in pairwise(cells):
        is_unit = _UNIT.fullmatch(cell) and not _UNIT.fullmatch(previous)
        if is_unit or (is_clock(cell) and is_date(previous)):
            joined[-1] += " " + cell
        else:
            joined.append(cell)
    return joined


def split_free_format(line: str) -> list[str]:
    """Split at white space, brackets around numbers, and any of `,;=:|`.

    Fixed-width numbers that touch at a sign are separated, and a run of asterisks becomes `*`.
    Quoted text and a time of day are one cell each. An empty field between commas is `?`.
    """
    if ";" in line:
        line = _DECIMAL_COMMA.sub(".", line)
    if "," in line or ";" in line:
        line = _EMPTY_FIELD.sub(r"\1?", line)
    cells: list[str] = []
    for quoted, word in _FREE_CELL.findall(line):
        if not word or word.isalpha():
            cells.append(word or quoted)
        elif "**" in word and _OVERFLOW.fullmatch(word):
            for part in _ASTERISKS.findall(word):
                cells += ["*"] if "*" in part else split_numbers(part) or [part]
        elif bare := word.lstrip("([{").rstrip(")]}"):
            cells += split_numbers(bare) or [word if bare == word or _is_balanced(word) else bare]
    return cells


def _is_balanced(word: str) -> bool:
    """Return whether the brackets of `word` are its own, as in `h(1)`, and not those of a list."""
    return sum(map(word.count, "([{")) == sum(map(word.count, ")]}"))
