"""Matching a simulator's outputs to the data by name, or by several parts such as site and time."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from math import floor, inf, isfinite, log10, nan
from typing import Any
from unicodedata import normalize

import numpy as np

from retrodict.errors import InputError, ModelError, format_suggestion
from retrodict.tabular.cells import parse_number

DEFAULT_DIGITS = 6  # that a number without decimals is assumed to have, as under C's %g
ROUND_OFF = 1e-6  # relative error of a time that was accumulated in single precision
MAX_DATUM_ROUNDING = 5e-3  # relative: a datum's time is taken as rounded from three digits on
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_DECIMAL_FORM = re.compile(r"[+-]?(\d*)(\.\d*)?(?:[edq]?([+-]?\d{1,3}))?")

Name = tuple[str, ...]
Entry = tuple[str | Name, Any]  # a value of the output after its name, which may be empty


class Unreadable(float):
    """NaN in place of a number. It fails the run only if a datum needs it."""

    cause: str

    @classmethod
    def from_cause(cls, cause: str) -> "Unreadable":
        """Return a NaN whose error message is `cause`."""
        value = cls(nan)
        value.cause = cause
        return value


def require_readable(values: Iterable[Any]) -> None:
    """Raise `ModelError` with the cause of the first `Unreadable` among `values`."""
    for value in values:
        if isinstance(value, Unreadable):
            raise ModelError(value.cause)


def format_part(value: Any) -> str:
    """Return a part of a name as text, in which every spelling of an ISO date is the same."""
    if isinstance(value, np.datetime64):
        value = str(value.astype("datetime64[us]"))
    text = (value.isoformat() if isinstance(value, date) else str(value)).strip()
    text = normalize("NFC", text)
    if _ISO_DATE.match(text):
        with suppress(ValueError, OverflowError):
            moment = datetime.fromisoformat(text)
            return str(moment.astimezone(UTC) if moment.tzinfo else moment)
    return text


def is_date_part(part: str) -> bool:
    """Return whether `part` of a name begins with an ISO date."""
    return bool(_ISO_DATE.match(part))


def format_name(name: Any) -> Name:
    """Return `name`, a value or a sequence of them, as a tuple of normalised texts."""
    return tuple(map(format_part, name)) if isinstance(name, tuple | list) else (format_part(name),)


def validate_output_names(names: Any) -> list[Name]:
    """Return the `names` of an `Executable`: one value, tuple or table row for each datum."""
    if hasattr(names, "itertuples"):
        names = names.itertuples(index=False)
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise InputError(f"names must be a list with one name for each datum, not {names!r:.80}.")
    rows = [format_name(tuple(n) if isinstance(n, np.ndarray) else n) for n in names]
    if len({len(row) for row in rows}) != 1 or not rows[0]:
        raise InputError("names must not be empty, and each must have the same number of parts.")
    return rows


def match_names(entries: Sequence[Entry], names: Sequence[Name]) -> list[Any]:
    """Return the value among `entries` for each of `names`. Raises ModelError if one has none."""
    groups: dict[Name, list[Any]] = {}
    for name, value in entries:
        groups.setdefault(_casefold_name((name,) if isinstance(name, str) else name), []).append(
            value
        )
    unnamed = groups.pop(("",), [])
    keys = [_casefold_name(name) for name in names]
    comparable = [key for key in groups if len(key) == len(names[0])]
    if not comparable:
        require_readable(unnamed)
        if not groups:
            raise ModelError("its outputs have no names to match the data's. Give output a name")
        raise ModelError(
            f"its outputs have names such as {_quote_name(next(iter(groups)))}, but the data's "
            f"have {len(names[0])} parts, such as {_quote_name(names[0])}"
        )
    if not all(key in groups for key in keys):
        groups, keys = _align_numbers({key: groups[key] for key in comparable}, keys)
    values = []
    for name, key in zip(names, keys, strict=True):
        matches = groups.get(key, [])
        require_readable(matches or unnamed)
        if not matches:
            raise ModelError(_describe_mismatch(name, key, groups))
        if any(value != matches[0] for value in matches[1:]):
            raise ModelError(f"its output has {_quote_name(name)} twice, with different values")
        values.append(matches[0])
    return values


def _casefold_name(name: Name) -> Name:
    """Return `name` with each part case-folded."""
    return tuple([part.casefold() for part in name])


def _quote_name(name: Name) -> str:
    """Return the representation of `name`, for a message."""
    return f"{name[0] if len(name) == 1 else name!r:.200}"


def _parse_finite(texts: Iterable[str]) -> dict[str, float]:
    """Map those of `texts` that are finite numbers to their values."""
    numbers = {text: parse_number(text, ".") for text in texts}
    return {text: x for text, x in numbers.items() if x is not None and isfinite(x)}


def _align_numbers(
    groups: dict[Name, list[Any]], keys: list[Name]
) -> tuple[dict[Name, list[Any]], list[Name]]:
    """Respell the numbers in the names of both sides, so that equal ones are the same text."""
    output_spellings, data_spellings = [], []
    for printed, measured in zip(zip(*groups, strict=True), zip(*keys, strict=True), strict=True):
        outputs, data = _parse_finite(set(printed)), _parse_finite(set(measured))
        output_spellings.append({text: repr(x + 0.0) for text, x in outputs.items()})
        data_spellings.append({t: repr(x + 0.0) for t, x in _find_nearest(outputs, data).items()})

    def respell_name(name: Name, spellings: list[dict[str, str]]) -> Name:
        """Return `name` with each part replaced by its entry in `spellings`, if any."""
        return tuple(
            [spelling.get(part, part) for part, spelling in zip(name, spellings, strict=True)]
        )

    aligned: dict[Name, list[Any]] = {}
    for name, values in groups.items():
        aligned.setdefault(respell_name(name, output_spellings), []).extend(values)
    aligned_keys = [respell_name(key, data_spellings) for key in keys]
    first_keys: dict[Name, Name] = {}
    for key, aligned_key in zip(keys, aligned_keys, strict=True):
        if (other := first_keys.setdefault(aligned_key, key)) != key and any(
            a != b and parse_number(a, ".") != parse_number(b, ".")
            for a, b in zip(key, other, strict=True)
        ):
            raise ModelError(
                f"its output does not tell the data {_quote_name(other)} and {_quote_name(key)} "
                "apart. Print a row for each, with more digits"
            )
    return aligned, aligned_keys


def _find_nearest(outputs: dict[str, float], data: dict[str, float]) -> dict[str, float]:
    """Map each of `data` to the nearest of `outputs`, if rounding explains their difference."""
    output_errors = {
        outputs[t]: error for t, error in _estimate_rounding(outputs, DEFAULT_DIGITS).items()
    }
    grid, nearest = [-inf, *sorted(output_errors), inf], {}
    for text, datum_error in _estimate_rounding(data, 0).items() if outputs else ():
        index = bisect_left(grid, x := data[text])
        index -= x - grid[index - 1] < grid[index] - x or index == len(grid) - 1
        y = grid[index]
        gap = min(y - grid[index - 1], grid[index + 1] - y)
        tolerance = min(output_errors[y], gap / 4)
        if not x.is_integer():
            tolerance = max(tolerance, min(datum_error, MAX_DATUM_ROUNDING * abs(x), gap / 4))
        if not (x.is_integer() and y.is_integer()):
            tolerance = max(tolerance, min(ROUND_OFF * abs(x), gap / 100))
        if abs(x - y) <= tolerance * (1 + 1e-9):
            nearest[text] = y
    return nearest


def _estimate_rounding(numbers: dict[str, float], default_digits: int) -> dict[str, float]:
    """Return half the last printed unit of each number, judged by the format of all of them."""
    forms = [form for text in numbers if (form := _DECIMAL_FORM.fullmatch(text))]
    exponent = min((int(f[3] or 0) - len((f[2] or ".")[1:]) for f in forms), default=0)
    digits = max((len((f[1] + (f[2] or ".")[1:]).lstrip("0")) for f in forms), default=0)
    # Without trailing zeros, the text does not show how many digits the format has.
    if any(not (f[2] or f[3]) for f in forms) or all(f[2] == ".0" and not f[3] for f in forms):
        exponent, digits = -300, max(digits, default_digits)
    exponents = {
        text: max(exponent, floor(log10(abs(x))) + 1 - digits) if x else exponent
        for text, x in numbers.items()
    }
    return {text: 0.5 * 10.0 ** min(power, 300) for text, power in exponents.items()}


def _describe_mismatch(name: Name, key: Name, groups: dict[Name, list[Any]]) -> str:
    """Return the message for a datum `name`, normalised as `key`, that `groups` lacks."""
    message = f"its output has nothing named {_quote_name(name)}."
    candidates = list(groups)
    for index, part in enumerate(key):
        parts = list(dict.fromkeys(candidate[index] for candidate in candidates))
        if part not in parts:
            numbers, x = _parse_finite(parts), _parse_finite([part]).get(part)
            if numbers and x is not None:
                nearest = min(numbers.values(), key=lambda y: abs(y - x))
                return f"{message} The nearest to {name[index]} is {nearest:.10g}"
            advice = "" if is_date_part(part) else format_suggestion(part[:80], parts[:10_000])
            return message + (advice or f" In place of {name[index]!r} it has {parts[0]!r:.80}")
        candidates = [candidate for candidate in candidates if candidate[index] == part]
    return message
