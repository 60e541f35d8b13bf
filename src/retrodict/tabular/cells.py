"""The content of a cell: a number with either decimal mark, a limit, a missing value, or text."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from retrodict.numerics.arrays import Floats
from retrodict.numerics.printed import NUMBER, parse_printed
from retrodict.tabular.dates import is_clock, is_date

MISSING = {"", "na", "n/a", "n.a.", "nan", "null", "none", "#n/a", "-", "--", "–", "—"}
UNCALCULATED = "#UNCALCULATED!"  # replaces a formula that has no stored value
_ERROR = re.compile(r"#(N/A|GETTING_DATA|[A-Z/0]++[!?])", re.IGNORECASE)
_ASCII = str.maketrans({"−": "-", "\xa0": " ", "\u202f": " ", "\u2009": " ", "’": " ", "'": " "})
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([ ,.])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d*)?")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 is either 1234 or 1.234
_NUMERIC_PREFIX = re.compile(r"[\s<>=~≤≥+.−-]*+\d++(?![/^])")
# Each sign before a limit, with the side of it on which the true value lies.
LIMIT_SIGNS = {"<": -1, "<=": -1, ">": 1, ">=": 1}
_SIGN_VARIANTS = str.maketrans(
    {"\uff1c": "<", "\uff1e": ">"} | dict.fromkeys("≤≦⩽", "<=") | dict.fromkeys("≥≧⩾", ">=")
)
SIGN_PATTERN = "[<>\uff1c\uff1e]=?|[≤≦⩽≥≧⩾]"
_LIMIT = re.compile(rf"\s*+({SIGN_PATTERN})\s*+(.++)")
_NON_DETECT = re.compile(
    rf"({SIGN_PATTERN}).*|n\.?d\.?|b?[dq]l|b?lo[dq]|not detected", re.IGNORECASE
)
_DIGIT, _WORD = re.compile(r"\d"), re.compile(r"[^\W\d_]{2,}")


def is_missing(cell: str) -> bool:
    """Return whether `cell` is empty, or a common text for a missing value."""
    return cell.strip().lower() in MISSING


def is_error(cell: str) -> bool:
    """Return whether `cell` is a spreadsheet error, such as #DIV/0!."""
    return bool(_ERROR.fullmatch(cell.strip()))


def parse_number(cell: str, decimal: str) -> float | None:
    """Return NaN for a missing value, and None if `cell` is no number with this `decimal` mark."""
    if decimal == "." and "_" not in cell and cell.isascii():
        try:
            return float(cell)
        except ValueError:
            pass
    if is_missing(cell):
        return np.nan
    text = cell.translate(_ASCII).strip()
    if (grouped := _GROUPED.fullmatch(text)) and grouped[1] != decimal:
        text = text.replace(grouped[1], "")
    if ",."[decimal == ","] in text or text.endswith(","):
        return None
    text = text.replace(",", ".")
    return parse_printed(text) if NUMBER.fullmatch(text) else None


def parse_numbers(cells: Sequence[str], decimal: str) -> tuple[Floats, list[int]]:
    """Return the values of `cells`, and the indices of those that hold text."""
    joined = "".join(cells)
    if ",."[decimal == ","] not in joined and "_" not in joined and joined.isascii():
        try:
            plain = [cell.replace(",", ".") for cell in cells] if decimal == "," else cells
            return np.array([float(cell or "nan") for cell in plain]), []
        except ValueError:
            pass
    values = [parse_number(cell, decimal) for cell in cells]
    return np.array(values, float), [i for i, value in enumerate(values) if value is None]


def use_decimal_point(cell: str, decimal: str) -> str:
    """Return a number that has a comma in its plain form, with the same digits; else `cell`."""
    if "," not in cell or parse_number(cell, decimal) is None:
        return cell
    return cell.replace(",."[decimal == ","], "").replace(",", ".")


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal mark."""
    return not is_missing(cell) and (
        parse_number(cell, ".") is not None or parse_number(cell, ",") is not None
    )


def normalise_sign(text: str) -> str:
    """Return `text` stripped, with ASCII for any sign of inequality."""
    return text.strip().translate(_SIGN_VARIANTS)


def split_limit(cell: str) -> tuple[str, str]:
    """Return the key of `LIMIT_SIGNS` and the number of a cell such as `<0.01`; else "", `cell`."""
    if (match := _LIMIT.fullmatch(cell)) and is_number(match[2]):
        return normalise_sign(match[1]), match[2]
    return "", cell


def is_non_detect(cell: str) -> bool:
    """Return whether the remark `cell` stands for a value beyond a limit, as `<LOD` and `ND` do."""
    return bool(_NON_DETECT.fullmatch(cell.strip()))


def is_value(cell: str) -> bool:
    """Return whether `cell` is a number, a limit, a date or a time of day."""
    if not _DIGIT.search(cell):
        return "inf" in cell.lower() and is_number(cell)
    return is_number(cell) or is_date(cell) or is_clock(cell) or bool(split_limit(cell)[0])


def is_text(cell: str) -> bool:
    """Return whether `cell` is neither missing nor a value."""
    return not (is_missing(cell) or is_value(cell))


def is_malformed_number(cell: str) -> bool:
    """Return whether the text `cell` stands for a value, as `~0.1`, `12x` and `#REF!` do."""
    return bool(_NUMERIC_PREFIX.match(cell)) or is_error(cell)


def is_remark(cell: str) -> bool:
    """Return whether `cell` is prose, such as `dry` or `Pump 2 off`, unlike `MW1` or `E1.5`."""
    if not is_text(cell) or is_malformed_number(cell):
        return False
    return not _DIGIT.search(cell) or len(_WORD.findall(cell)) > 1


def has_ambiguous_mark(cell: str) -> bool:
    """Return whether the mark in `cell` may be for decimals or thousands, as in 1,234."""
    return bool(_AMBIGUOUS.fullmatch(cell.translate(_ASCII).strip()))


def detect_decimal(cells: Iterable[str]) -> str | None:
    """Return the decimal mark of the first cell that is a number with only one of the two."""
    for cell in cells:
        if "," in cell or "." in cell:
            number = split_limit(cell)[1]
            marks = [mark for mark in ".," if parse_number(number, mark) is not None]
            if len(marks) == 1:
                return marks[0]
    return None


def infer_printed_decimal(cells: Iterable[str]) -> str:
    """Return the decimal mark of a program's output, which does not group thousands."""
    return "," if any("," in cell and has_ambiguous_mark(cell) for cell in cells) else "."
