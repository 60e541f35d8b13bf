"""Numbers and names from the bytes of a mesh file."""

import codecs
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from retrodict.errors import InputError
from retrodict.numerics.arrays import Ints
from retrodict.tabular.text import decode_text

MAX_INTEGER = 2**53  # every integer below it is exact as a float
INTEGER_PATTERN = rb"[+-]?\d{1,15}+"
REAL_PATTERN = rb"[+-]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[+-]?\d++)?|inf|nan)"


class NumberLines(NamedTuple):
    """The numbers on the non-blank lines of a text."""

    values: np.ndarray  # (value_count,)
    starts: Ints  # (line_count,) index of each line's first value
    lengths: Ints  # (line_count,)
    line_numbers: Ints  # (line_count,) in the file, from 1


def read_file(path: Path) -> bytes:
    """Return the contents of `path`, without a UTF-8 byte order mark."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path.name} cannot be opened ({error.strerror})") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(f"{path.name} is UTF-16 text. Save it as UTF-8")
    return data.removeprefix(codecs.BOM_UTF8)


def parse_number_lines(text: bytes, dtype: type, first_line: int) -> NumberLines:
    """Return the whitespace-separated numbers in `text`, which starts on line `first_line`."""
    characters = np.frombuffer(b" " + text + b"\n", np.uint8)
    is_token = characters > ord(" ")
    token_starts = np.flatnonzero(is_token[1:] > is_token[:-1])
    ends = np.searchsorted(token_starts, np.flatnonzero(characters == ord("\n")))
    lengths = np.diff(ends, prepend=0)
    lines = np.flatnonzero(lengths)
    values = _convert_tokens(text, dtype, len(token_starts), first_line)
    return NumberLines(values, (ends - lengths)[lines], lengths[lines], lines + first_line)


def convert_to_integers(values: np.ndarray, description: str) -> Ints:
    """Return `values`, which were parsed as floats or are of any integer type, as indices."""
    is_valid = (values > -MAX_INTEGER) & (values < MAX_INTEGER)
    if values.dtype.kind == "f":
        is_valid &= values == np.trunc(values)
    if not is_valid.all():
        raise InputError(f"{description} is {values[~is_valid][0]}, which is not a valid integer")
    return values.astype(np.intp, copy=False)


def _convert_tokens(text: bytes, dtype: type, token_count: int, first_line: int) -> np.ndarray:
    """Return the `token_count` numbers in `text`, or raise `InputError` for an invalid one."""
    if not token_count:
        return np.empty(0, dtype)
    try:
        with warnings.catch_warnings():  # NumPy before 2.3 warns of an invalid token
            warnings.simplefilter("error", DeprecationWarning)
            values: np.ndarray = np.fromstring(text, dtype, sep=" ")
    except (ValueError, DeprecationWarning):
        values = np.empty(0, dtype)
    if len(values) == token_count and (
        dtype is float or -MAX_INTEGER < values.min() <= values.max() < MAX_INTEGER
    ):
        return values
    pattern = REAL_PATTERN if dtype is float else INTEGER_PATTERN
    match = re.search(rb"(?<!\S)(?!%s(?!\S))\S+" % pattern, text, re.IGNORECASE)
    offset, token = (match.start(), match[0][:40]) if match else (0, text[:40])
    line_number = first_line + text.count(b"\n", 0, offset)
    expected = "a number" if dtype is float else "an integer of at most 15 digits"
    raise InputError(f"line {line_number} has {decode_text(token)!r} in place of {expected}")
