"""Numbers as text, with as many significant digits as fields of given widths hold."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.decimal_text import TEXT_LENGTH, format_scientific

MAX_DIGITS = 17  # significant digits, which identify a float64
MAX_DECIMALS = 340  # enough for MAX_DIGITS of the smallest float64
MIN_STANDARD_DIGITS = 7  # with fewer, spellings such as ".5" and "15E-9" are tried too
_FORMATS = np.array(
    [[f"%#.{decimals}{kind} ".encode() for decimals in range(MAX_DECIMALS + 1)] for kind in "fE"],
    object,
)


def _shorten_exponents(text: bytes) -> bytes:
    """Return `text` without the plus sign and the leading zero of its exponents."""
    return text.replace(b"E+0", b"E").replace(b"E+", b"E").replace(b"E-0", b"E-")


@dataclass(frozen=True)
class NumberStyle:
    """PEST's options for the numbers in a model's input files.

    has_point: DPOINT; without it, a narrow field may omit the decimal point to gain a digit.
    force_decimal: never write an exponent.
    fill_zeros: pad a field with leading zeros instead of spaces.
    """

    has_point: bool = True
    force_decimal: bool = False
    fill_zeros: bool = False

    def format_numbers(self, values: Floats, widths: Ints) -> list[bytes]:
        """Return the text of each of the finite `values`, at most as long as its width.

        The text is empty if the value has no spelling that short.
        """
        if self.force_decimal or self.fill_zeros:
            return self._fit_numbers(values, widths)
        texts = format_scientific(values)
        if (pending_mask := (widths < TEXT_LENGTH) | (texts == b"")).any():
            texts = texts.astype(object)
            texts[pending_mask] = self._fit_numbers(values[pending_mask], widths[pending_mask])
        return texts.tolist()

    def _fit_numbers(self, values: Floats, widths: Ints) -> list[bytes]:
        """Return `format_numbers`, choosing for each value the form with the most digits."""
        exponents = np.floor(np.log10(np.abs(values), out=np.zeros(len(values)), where=values != 0))
        exponents, lengths = exponents.astype(int), widths - np.signbit(values)
        fixed_decimals = lengths - 2 - np.maximum(exponents, 0)
        fixed_digits = np.where(fixed_decimals < 0, 0, fixed_decimals + exponents + 1)
        exponent_lengths = 2 + (exponents < 0) + (abs(exponents) > 9) + (abs(exponents) > 99)
        scientific_digits = (lengths - 1 - exponent_lengths) * (not self.force_decimal)
        is_scientific = scientific_digits > fixed_digits
        digits = np.minimum(np.maximum(scientific_digits, fixed_digits), MAX_DIGITS)
        decimals = np.clip(digits - 1 - exponents * ~is_scientific, 0, MAX_DECIMALS)
        pattern = b"".join(_FORMATS[is_scientific.astype(int), decimals].tolist())
        texts = _shorten_exponents(pattern % tuple(values.tolist())).split()
        # Rounding up to a power of ten can add a character.
        is_too_long = np.fromiter(map(len, texts), int, len(texts)) > widths
        for index in np.flatnonzero(is_too_long | (digits < MIN_STANDARD_DIGITS)).tolist():
            texts[index] = self._search_spellings(float(values[index]), int(widths[index]))
        return texts

    def _search_spellings(self, value: float, width: int) -> bytes:
        """Return the spelling within `width` that is nearest to `value`; the first of equals."""
        texts = [text for text in self._iter_spellings(value, width) if len(text) <= width]
        return min(texts, key=lambda text: abs(float(text) - value), default=b"")

    def _iter_spellings(self, value: float, width: int) -> Iterator[bytes]:
        """Yield spellings of `value`, among them the most precise within `width`."""
        fixed = [b"%#.*f" % (decimals, value) for decimals in range(min(width, MAX_DECIMALS))]
        yield from reversed(fixed)
        yield from (text.replace(b"0.", b".", 1) for text in fixed[1:] if abs(float(text)) < 1)
        if not self.has_point:
            yield b"%.0f" % value
        for decimals in range(0 if self.force_decimal else min(width, MAX_DIGITS)):
            mantissa, _, exponent = (b"%#.*E" % (decimals, value)).partition(b"E")
            yield b"%bE%d" % (mantissa, int(exponent))
            if not self.has_point:
                yield b"%bE%d" % (mantissa.replace(b".", b""), int(exponent) - decimals)
