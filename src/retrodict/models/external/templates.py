"""A simulator's input files, with `{{name}}` where a parameter goes."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from retrodict.errors import InputError, Misconfigured, format_names, format_suggestion
from retrodict.models.layout import Layout

TARGET_DIGITS, MIN_DIGITS = 6, 3
MAX_COARSE_RUNS = 16  # this many consecutive values with under MIN_DIGITS stop the inversion
MAX_SLOT_LENGTH = 200  # characters between the braces
_PADDING = re.compile(r"E(?:\+|(-))0?")
_SLOT = re.compile(rf"\{{\{{(.{{0,{MAX_SLOT_LENGTH}}}?)\}}\}}")
_PARTS = re.compile(
    r"(.[^:]*?)(?:\[([\d\s,]++)\]\s*+)?(?::([^/]*+)(?:/\s*+([1-9]\d*+))?(\s*+/\s*+row)?)?"
)
_FORMAT = re.compile(r"\s*+(?:\+?(\d{0,3})(?:\.\d{1,2})?[eEdDfFgG])?\s*+", re.ASCII)


class _Slot(NamedTuple):
    """One `{{...}}` placeholder of a template."""

    name: str
    entry: tuple[int, ...]
    format: str
    width: int
    per_line: int
    splits_rows: bool  # whether each row of the array begins a line
    is_separated: bool  # from the preceding text, even if the number fills its field
    coarse_values: dict[int, set[float]]  # each entry's consecutive values with too few digits
    location: str

    def select_entries(self, value: Any) -> Any:
        """Return the array of the slot's entries of `value`."""
        # A fixed whole number has no point, since the program may read it as an integer.
        is_integer = not self.format and np.asarray(value).dtype.kind in "iu"
        return np.asarray(value, int if is_integer else float)[self.entry]

    def render_value(self, value: Any, newline: str) -> str:
        """Return the text of the selected entries of `value`, `per_line` on each line."""
        array = self.select_entries(value)
        values = array.ravel().tolist()
        if self.format:
            texts = [self._format_number(x, i, len(values) == 1) for i, x in enumerate(values)]
        else:
            texts = list(map(repr, values))
        row_size = array.shape[-1] if self.splits_rows and array.ndim else len(texts)
        count, gap = self.per_line or row_size, "" if self.width else " "
        rows = (texts[i : i + row_size] for i in range(0, len(texts), row_size))
        return newline.join(
            gap.join(row[i : i + count]) for row in rows for i in range(0, row_size, count)
        )

    def _format_number(self, value: float, index: int, is_scalar: bool) -> str:
        """Return the text of `value`, the slot's entry `index`, with more digits if needed."""
        text = format(value, _convert_format(self.format))
        is_within_width, is_fixed_point = not 0 < self.width < len(text), self.format[-1] in "fF"
        if is_within_width and (not is_fixed_point or _count_digits(text, value) >= TARGET_DIGITS):
            self.coarse_values.pop(index, None)
        elif self.width:
            # A reader in free format needs the blank that the format would have left.
            can_fill = (self.is_separated and is_scalar) or (is_within_width and text[0] != " ")
            text = self._fit_to_width(
                value, text if is_within_width else "", self.width - (not can_fill)
            )
            self._check_precision(value, text, index)
        else:
            text = format(value, f"{self._sign}#.{TARGET_DIGITS}g")
        return text.replace("e", "d").replace("E", "D") if self.format[-1] in "dD" else text

    @property
    def _sign(self) -> str:
        return "+" * self.format.startswith("+")

    def _fit_to_width(self, value: float, text: str, width: int) -> str:
        """Return `value` with as many digits as `width` holds, or `text` if that has as many.

        Fortran and C read any spelling of a number under any format.
        """
        forms = [text, *_list_spellings(value, width, self._sign)]
        if not (text := max(forms, key=lambda form: _count_digits(form, value))):
            raise self._build_width_error(f"cannot hold {value:.6g}")
        return text.rjust(self.width)

    def _check_precision(self, value: float, text: str, index: int) -> None:
        """Raise `Misconfigured` if entry `index` has had too few digits MAX_COARSE_RUNS times.

        Any parameter may pass close to zero, but the posterior must not lie in such values.
        """
        if _count_digits(text, value) >= MIN_DIGITS:
            self.coarse_values.pop(index, None)
            return
        (latest := self.coarse_values.setdefault(index, set())).add(value)
        if len(latest) >= MAX_COARSE_RUNS:
            raise self._build_width_error(
                f"keeps writing values such as {value:.6g} as {text.strip()}"
            )

    def _build_width_error(self, problem: str) -> Misconfigured:
        """Return the error for a format that is too narrow, as `problem` describes."""
        return Misconfigured(
            f"{self.location}: the format {self.format} of {self.name!r} {problem}. Widen it, or "
            "change the parameter's unit or its prior."
        )


@cache
def _convert_format(form: str) -> str:
    """Return Python's format for `form`, which always writes a decimal point.

    Without a point, Fortran would put one where its own format says.
    """
    return re.sub(r"^\+?", r"\g<0>#", form.translate(str.maketrans("dD", "eE")))


def _list_spellings(value: float, width: int, sign: str) -> Iterator[str]:
    """Yield the longest texts of `value` within `width`, without and with a short exponent."""
    for kind in "fE":
        for decimals in range(min(width - 2, 17), -1, -1):
            if len(text := _PADDING.sub(r"E\1", f"{value:{sign}#.{decimals}{kind}}")) <= width:
                yield text
                break


def _count_digits(text: str, value: float) -> int:
    """Return the significant digits in `text`: 99 if it equals `value`, and -1 if it is empty."""
    if not text:
        return -1
    if float(text) == value:
        return 99
    return len(text.upper().partition("E")[0].replace(".", "").lstrip(" +-0"))


class Template:
    """`{{k}}`, `{{k:10.3E}}`, one entry `{{v[2]}}`, or an array, five a line: `{{v:8.2f/5}}`.

    With `/row` at its end, each row of an array begins a line. Error messages start with `name`,
    and with the line's number if `has_lines`.
    """

    def __init__(self, text: str, name: str, has_lines: bool = True) -> None:
        self._newline = "\r\n" if "\r\n" in text else "\n"
        pieces, line = _SLOT.split(text), 1
        self._texts = pieces[::2]
        self._slots: list[_Slot] = []
        for before, content in zip(self._texts, [*pieces[1::2], None], strict=True):
            if "{{" in before:
                line += before[: before.index("{{")].count("\n")
                raise InputError(
                    f"{name}, line {line}: {{{{ has no }}}} on its line, within {MAX_SLOT_LENGTH} "
                    "characters."
                )
            line += before.count("\n")
            if content is not None:
                is_separated = bool(re.search(r"[\s,;=:(]\Z", before[-1:])) or not (
                    before or self._slots
                )
                location = name + f", line {line}" * has_lines
                self._slots.append(_parse_slot(content, is_separated, location))

    @property
    def names(self) -> Iterator[str]:
        return (slot.name for slot in self._slots)

    def check_parameters(self, layout: Layout) -> None:
        """Raise `InputError` if a slot names a parameter or an entry that `layout` lacks."""
        shapes = layout.argument_shapes
        for name, entry, *_, location in self._slots:
            if name not in shapes:
                raise InputError(
                    f"{location}: there is no parameter {name!r}, only "
                    f"{format_names(shapes)}.{format_suggestion(name, shapes)}"
                )
            shape = shapes[name]
            if len(entry) > len(shape) or any(i >= n for i, n in zip(entry, shape, strict=False)):
                raise InputError(
                    f"{location}: {name!r} has shape {shape}, and so no entry {list(entry)}. "
                    "Entries count from 0."
                )

    def select_values(self, values: Mapping[str, Any]) -> list[Any]:
        """Return the array that each slot takes from `values`."""
        return [slot.select_entries(values[slot.name]) for slot in self._slots]

    def render_text(self, values: Mapping[str, Any]) -> str:
        """Return the template's text, with `values` substituted for its slots."""
        parts = [slot.render_value(values[slot.name], self._newline) for slot in self._slots]
        return "".join(a + b for a, b in zip(self._texts, [*parts, ""], strict=True))


def _parse_slot(content: str, is_separated: bool, location: str) -> _Slot:
    """Return the slot with `content` between its braces. `location` begins its errors."""
    parts = _PARTS.fullmatch(content.strip())
    if not parts or not (form := _FORMAT.fullmatch(parts[3] or "")):
        raise InputError(
            f"{location}: cannot read {{{{{content:.60}}}}}. Write it as {{{{k}}}}, "
            "{{k:10.3E}} or {{k[0]:8.2f}}, with the width and the decimals before the letter."
        )
    entry = tuple(map(int, re.findall(r"\d+", parts[2] or "")))
    width, per_line = int(form[1] or 0), int(parts[4] or 0)
    name, splits_rows = parts[1].strip(), bool(parts[5])
    return _Slot(
        name, entry, form[0].strip(), width, per_line, splits_rows, is_separated, {}, location
    )
