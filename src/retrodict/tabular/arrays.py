"""A file that holds one array: free-format text, an Eclipse keyword's block, or NumPy's format."""

import io
import re
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from retrodict.errors import InputError, format_names
from retrodict.numerics.arrays import Floats
from retrodict.numerics.printed import split_numbers
from retrodict.tabular import cells
from retrodict.tabular.sources import validate_dialect
from retrodict.tabular.text import decode_text, read_bytes, split_lines

MAX_ARRAY_VALUES = 150_000_000
MAX_SAMPLED_LINES = 200  # from which the decimal mark is inferred
CONTROL_WORDS = {"internal", "constant", "external", "open/close", "factor"}  # of MODFLOW
_COMMENT = re.compile(r"(?:[#!%]|//|--(?![\d.])).*")
_LEADING_NAME = re.compile(r'^"?[^\W\d][^\s,;]*+[\s,;]*+')
_SPREADSHEET_ERROR = re.compile(r"#(?:[A-Z/0]++[!?]|N/A)")
_REPEAT = re.compile(r"(\d{1,12})\*(.+)")
_SPACED_COMMA_NUMBERS = re.compile(r"\d,\d[\deE+-]*+[\s;]++[+-]?\d|[\s;][+-]?\d++,\d")
_ONE_COMMA = re.compile(r"[+-]?\d++(?:,\d[\deE+-]*+)?")

Line = tuple[int, list[str]]  # its number from 1, and its words


class FileArray(NamedTuple):
    """The `values` of the file `name`: rows if its lines are equally long, and otherwise flat."""

    name: str
    values: Floats
    is_wrapped: bool = False  # whether the lengths of the lines have no meaning
    headings: Sequence[str] = ()  # the words of the last line above the numbers
    row_names: Sequence[str] = ()

    def fit_shape(self, shapes: Sequence[tuple[int, ...]], transpose: bool | None = None) -> Floats:
        """Return the values in the first of `shapes` that has their size, the last axis fastest.

        `transpose` says whether the first axis is fastest instead. If it is None, a file that looks
        transposed raises `InputError`.
        """
        values = self.values
        if not (matches := [shape for shape in shapes if prod(shape) == values.size]):
            expected = " or ".join(f"{prod(shape):,} for the shape {shape}" for shape in shapes)
            raise InputError(f"{self.name} has {values.size:,} values, but needs {expected}.")
        shape = matches[0]
        if transpose:
            return values.reshape(shape[::-1]).T
        own_axes, axes = ([n for n in sizes if n > 1] for sizes in (values.shape, shape))
        is_transposed = own_axes != axes and (own_axes == axes[::-1] or len(own_axes) > 2)
        if transpose is None and is_transposed and not self.is_wrapped:
            raise InputError(
                f"{self.name} has the shape {values.shape}, but {shape} is needed. Set transpose "
                "to true if its axes are reversed, or to false if its rows are only wrapped."
            )
        return values.reshape(shape)


def read_array_file(
    path: Path, keyword: str | None = None, decimal: str | None = None, has_labels: bool = False
) -> FileArray:
    """Return the array in `path`, or in its block `keyword`. A missing value is NaN.

    With `has_labels`, the lines may each begin with a name.
    """
    validate_dialect(None, decimal)
    content = read_bytes(path, name := str(path))
    if content.startswith(b"\x93NUMPY"):
        return FileArray(name, _load_binary(content, name))
    if "\0" in (text := decode_text(content).rstrip("\0")):
        raise InputError(f"{name} is binary, but must be text or NumPy's .npy format.")
    return _parse_text(split_lines(text, name), name, keyword, decimal, has_labels)


def _load_binary(content: bytes, name: str) -> Floats:
    """Return the real array in the `content` of a .npy file."""
    try:
        array = np.load(io.BytesIO(content), allow_pickle=False)
    except (ValueError, EOFError, MemoryError, SyntaxError, OverflowError) as error:
        raise InputError(f"Cannot read {name}: {error!s:.200}") from None
    if array.dtype.kind not in "biuf" or not array.size:
        raise InputError(f"{name} must hold real numbers, not {array.size} of type {array.dtype}.")
    return array.astype(float)


def _parse_text(
    lines: Sequence[str], name: str, keyword: str | None, decimal: str | None, has_labels: bool
) -> FileArray:
    """Return the array in the `lines` of the file `name`."""
    texts = [
        (number, stripped)
        for number, text in enumerate(lines, 1)
        if (stripped := _strip_comment(text))
    ]
    decimal = decimal or _infer_decimal([text for _, text in texts[-MAX_SAMPLED_LINES:]], name)
    all_lines = ((n, words) for n, text in texts if any(words := split_words(text, decimal)))
    headings, body, is_block = _select_body(all_lines, name, keyword, decimal)
    if all(not words[-1] for _, words in body):  # a delimiter ends each line
        padding = min(len(words) - len(np.trim_zeros(words, "b")) for _, words in body)
        body = [(number, words[:-padding]) for number, words in body]
    row_names = []
    if has_labels and all(_parse_word(words[0], decimal) is None for _, words in body):
        row_names, body = [words[0] for _, words in body], [(n, words[1:]) for n, words in body]
    rows, size = [], 0
    for number, words in body:
        rows.append(_parse_words(words, decimal, f"{name}, line {number}", MAX_ARRAY_VALUES - size))
        size += len(rows[-1])
    values = np.concatenate(rows)
    for words in headings:
        if words[0].lower() == "nodata_value" and len(words) == 2:  # of an Esri ASCII raster
            values[values == cells.parse_number(words[1], decimal)] = np.nan
    is_table = not is_block and len({*map(len, rows)}) == 1 and 1 < len(rows) < size
    values = values.reshape(len(rows), -1) if is_table else values
    return FileArray(name, values, is_block, headings[-1] if headings else (), row_names)


def _strip_comment(text: str) -> str:
    """Return the line `text` without its comment. A spreadsheet's error is not one."""
    match = (
        _COMMENT.search(text) if any(map(text.__contains__, ["#", "!", "%", "/", "--"])) else None
    )
    if match and (_SPREADSHEET_ERROR.match(match[0]) or (match.start() and match[0][0] == "%")):
        match = None
    return (text[: match.start()] if match else text).strip(" \r\xa0").lstrip("\ufeff")


def _infer_decimal(texts: list[str], name: str) -> str:
    """Return the decimal mark of the lines `texts`; raise `InputError` if they have either."""
    if any(
        (name_match := _LEADING_NAME.match(text)) and "," in name_match[0] for text in texts[-1:]
    ):
        return "."  # a comma follows a row's name
    texts = [_LEADING_NAME.sub("", text) for text in texts]
    texts = [text for text in texts if text and not re.search(r"[^\W\deEdD]", text)]
    if not any("," in text for text in texts) or any("." in text for text in texts):
        return "."
    if any(_SPACED_COMMA_NUMBERS.search(text) and ", " not in text for text in texts):
        return ","
    if all(map(_ONE_COMMA.fullmatch, texts)):
        raise InputError(
            f"{name} has lines such as {next(text for text in texts if ',' in text)!r:.40}, which "
            'may be one number or two. Say which marks decimals, with decimal = "," or "."'
        )
    return "."


def split_words(text: str, decimal: str) -> list[str]:
    """Return the words of the line `text`, with an empty one for each empty delimited cell."""
    text = text.replace('"', "")
    for delimiter in ";\t" if decimal == "," else ";,\t":
        if delimiter in text and (delimiter != "\t" or " " not in text):
            return [word for cell in text.split(delimiter) for word in cell.split() or [""]]
    return text.split()


def _select_body(
    lines: Iterator[Line], name: str, keyword: str | None, decimal: str
) -> tuple[list[list[str]], list[Line], bool]:
    """Return the headings, the lines of numbers, and whether a slash ends those."""
    if keyword is not None:
        keywords = []
        for number, words in lines:
            if words[0].upper() == keyword.upper():
                lines = iter([(number, words[1:])] * (len(words) > 1) + list(lines))
                break
            keywords += [words[0]] * words[0][:1].isalpha()
        else:
            choices = f", only {format_names(keywords[:20])}" if keywords else ""
            raise InputError(f"{name} has no keyword {keyword!r}{choices}.")
    headings, body, is_block = list[list[str]](), list[Line](), False
    for number, words in lines:
        if not body and keyword is None and _is_heading(words, decimal, f"{name}, line {number}"):
            headings.append(words)
            continue
        if is_block := words[-1].endswith("/"):
            words = [*words[:-1], *filter(None, [words[-1][:-1]])]
        body += [(number, words)] * bool(words)
        if is_block:
            break
    if is_block and keyword is None:
        for number, words in lines:
            if any(word and _parse_word(word, decimal) for word in words):
                raise InputError(
                    f"{name}, line {number}: a second block of numbers begins. Select one by its "
                    "keyword."
                )
    if not body:
        raise InputError(f"{name} has no line of numbers.")
    return headings, body, is_block


def _is_heading(words: list[str], decimal: str, location: str) -> bool:
    """Return whether the line of `words` is a title or a row of names, rather than values."""
    if words[0].lower() in CONTROL_WORDS:
        raise InputError(
            f"{location}: {' '.join(words)[:60]!r} is a control record, whose factor would be "
            "ignored. Give a file with only the array."
        )
    first, *others = filter(None, words)
    if _parse_word(first, decimal) is not None or cells.is_malformed_number(first):
        return False
    text_count = 1 + sum(_parse_word(word, decimal) is None for word in others)
    return 2 * text_count > len(others) and (text_count > 1 or len(others) < 2)


def _parse_word(word: str, decimal: str) -> tuple[int, list[float]] | None:
    """Return a count of repeats and the numbers in `word`, or None if it is not made of numbers."""
    count, text = repeat.groups() if (repeat := _REPEAT.fullmatch(word)) else (1, word)
    is_grouped = ",."[decimal == ","] in text  # as in 1.500 beside 2,5, which may be either
    if not is_grouped and (value := cells.parse_number(text, decimal)) is not None:
        return int(count), [value]
    parts = [] if repeat or decimal == "," else split_numbers(word)
    return (1, [cells.parse_number(part, ".") or 0.0 for part in parts]) if parts else None


def _parse_words(words: list[str], decimal: str, location: str, max_size: int) -> Floats:
    """Return the at most `max_size` numbers of a line, with its repeats such as 3*0.5 expanded."""
    if decimal == "." and "_" not in "".join(words):
        try:
            return np.array([*map(float, words)])
        except ValueError:
            pass
    counts, values = [], []
    for word in words:
        if (parsed := _parse_word(word, decimal)) is None:
            raise InputError(f"{location}: {word[:40]!r} is not a number.")
        counts += [parsed[0]] * len(parsed[1])
        values += parsed[1]
    if sum(counts) > max_size:
        raise InputError(f"{location}: the array exceeds the limit of {MAX_ARRAY_VALUES:,} values.")
    return np.repeat(values, counts)
