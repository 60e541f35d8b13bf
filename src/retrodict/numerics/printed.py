"""Numbers as Fortran and C print them, and how coarsely they were rounded."""

import re

import numpy as np

from retrodict.numerics.arrays import Floats

# Fortran drops the letter from an exponent of three digits.
NUMBER = re.compile(
    r"[+-]?(?:1\.#(?:INF|IND|[QS]NAN)0*|nanq?(?:\(\w*\))?|inf(?:inity)?"
    r"|(?:\d+\.\d*|\.\d+)(?:[edq][+-]?\d+|[+-]\d{3}(?![\d.]))?|\d+(?:[edq][+-]?\d+)?)",
    re.IGNORECASE | re.ASCII,
)
_EXPONENT = re.compile(r"(?<=[\d.])(?:[dq]|(?=[+-]))", re.IGNORECASE)
MIN_DIGITS, MAX_DIGITS = 3, 9


def parse_printed(text: str) -> float:
    """Return the value of a match of `NUMBER`."""
    try:
        return float(_EXPONENT.sub("e", text))
    except ValueError:
        return np.nan


def split_numbers(word: str) -> list[str]:
    """Return the numbers that make up `word`, or none: fixed-width fields may touch at a sign."""
    numbers, start = [], 0
    while start < len(word):
        if not (match := NUMBER.match(word, start)) or (start and word[start] not in "+-"):
            return []
        numbers.append(match[0])
        start = match.end()
    return numbers if len(numbers) == 1 or "." in word else []  # not a date, or a name like 10-2


def estimate_resolution(y: Floats) -> Floats:
    """Return the unit of the last printed digit of each entry of `y`, or zero if unrounded.

    The format may have a fixed count of significant digits or of decimals.
    """
    powers = np.floor(np.log10(np.abs(y), out=np.zeros(y.shape), where=y != 0))
    max_power, resolutions = powers[y != 0].max(initial=-99), [np.zeros(y.shape)]
    for leading in (powers, np.full(y.shape, max_power)):
        for digits in range(MIN_DIGITS, MAX_DIGITS + 1):
            unit = 10.0 ** (leading + 1 - digits)
            if (np.abs(y / unit - np.round(y / unit)) < 1e-4).all():
                resolutions.append(unit * ((y != 0) | (leading is not powers)))
                break
    return np.max(resolutions, axis=0)
