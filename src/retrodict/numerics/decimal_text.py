"""Arrays of floats as text with 17 significant digits, several times faster than formatting."""

from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retrodict.numerics.arrays import Floats

TEXT_LENGTH = 23  # at most, as in "-1.2345678901234567E-10"
MAX_EXPONENT = 99
_RECORD = np.dtype([("leading", "S3"), ("decimals", "S4", 4), ("exponent", "S4")])


@cache
def _build_tables() -> tuple[Any, ...]:
    """Return 10^(16 - e) as a sum of two floats for each exponent e, and the parts of a text."""
    exponents = range(-MAX_EXPONENT, MAX_EXPONENT + 1)
    scales = [Fraction(10) ** (16 - exponent) for exponent in exponents]
    return (
        np.array([float(scale) for scale in scales]),
        np.array([float(scale - Fraction(float(scale))) for scale in scales]),
        np.array([f"{sign}{digit}." for sign in " -" for digit in range(10)], "S3"),
        np.array([f"{number:04}" for number in range(10_000)], "S4"),
        np.array([f"E{exponent}" for exponent in exponents], "S4"),
    )


def _split_floats(values: Floats) -> tuple[Floats, Floats]:
    """Return two halves of `values` whose products are exact (Dekker 1971)."""
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return high, values - high


def format_scientific(values: Floats) -> NDArray[Any]:
    """Return bytes such as b" 1.2500000000000000E-3" that read back as each of `values`.

    They are empty for zero, beyond 10^±MAX_EXPONENT, and for some values just below a power of ten.
    """
    scales, scale_errors, leading_texts, decimal_texts, exponent_texts = _build_tables()
    magnitudes = np.abs(values)
    valid_mask = (magnitudes > 10.0**-MAX_EXPONENT) & (magnitudes < 10.0**MAX_EXPONENT)
    magnitudes = np.where(valid_mask, magnitudes, 1.0)
    indices = np.floor(np.log10(magnitudes)).astype(int) + MAX_EXPONENT
    products = magnitudes * scales[indices]  # integers, since they exceed 2^53
    (a, b), (c, d) = _split_floats(magnitudes), _split_floats(scales[indices])
    errors = a * c - products + a * d + b * c + b * d + magnitudes * scale_errors[indices]
    mantissas = products.astype(np.int64) + np.rint(errors).astype(np.int64)
    valid_mask &= (mantissas >= 10**16) & (mantissas < 10**17)
    records = np.empty(len(values), _RECORD)
    for group in reversed(range(4)):
        quotients = mantissas // 10_000
        records["decimals"][:, group] = decimal_texts[mantissas - 10_000 * quotients]
        mantissas = quotients
    records["leading"] = leading_texts[mantissas % 10 + 10 * (values < 0)]
    records["exponent"] = exponent_texts[indices]
    texts = records.view(f"S{TEXT_LENGTH}")
    texts[~valid_mask] = b""
    return texts
