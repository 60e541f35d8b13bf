"""PEST's template files, each compiled to one format string."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from retrodict.errors import InputError, Misconfigured, format_suggestion
from retrodict.models.external.pest.headers import parse_delimiter
from retrodict.models.external.pest.numbers import NumberStyle
from retrodict.numerics.arrays import Flags, Floats
from retrodict.tabular.text import decode_text, split_lines

WRITTEN_ENCODINGS = ("utf-8", "cp1252", "latin-1")


class PestTemplate(NamedTuple):
    """A template whose `pattern` has a `%s` for each field. The lists have an entry for each."""

    file_name: str
    pattern: bytes
    names: list[str]  # in lower case
    widths: list[int]  # with both delimiters
    line_numbers: list[int]


def parse_template(content: bytes, file_name: str) -> PestTemplate:
    """Return the template in `content`, or raise `InputError` with `file_name` and the line."""
    text = decode_text(content)
    header, *lines = split_lines(text, file_name)
    delimiter = parse_delimiter(header, file_name, ("ptf", "jtf"), "")
    if lines and not lines[-1]:
        lines.pop()
    patterns: list[str] = []
    template = PestTemplate(file_name, b"", [], [], [])
    for line_number, line in enumerate(lines, 2):
        pieces = line.split(delimiter)
        if len(pieces) % 2 == 0:
            raise InputError(
                f"{file_name}, line {line_number}: the delimiter {delimiter!r} appears an odd "
                "number of times, so a parameter's field is not closed."
            )
        pieces[::2] = [piece.replace("%", "%%") for piece in pieces[::2]]
        for index in range(1, len(pieces), 2):
            if len(words := pieces[index].split()) != 1:
                raise InputError(
                    f"{file_name}, line {line_number}: a field must hold one parameter name, not "
                    f"{delimiter + pieces[index] + delimiter!r:.80}."
                )
            template.names.append(words[0].lower())
            template.widths.append(width := len(pieces[index]) + 2)
            template.line_numbers.append(line_number)
            pieces[index] = f"%{width}s"
        patterns += [*pieces, os.linesep]
    # The text between the fields keeps its bytes, unless it was UTF-16, which no model reads.
    encodings = (name for name in WRITTEN_ENCODINGS if text.encode(name, "replace") == content)
    return template._replace(pattern="".join(patterns).encode(next(encodings, "utf-8")))


class InputWriter:
    """Fills `templates` with the values of the parameters `names`.

    A parameter has the same text in all its fields, which is the one that fits the narrowest.
    One in `nonzero_mask` must not be rounded to zero.
    """

    def __init__(
        self,
        templates: Sequence[PestTemplate],
        names: Sequence[str],
        nonzero_mask: Flags,
        style: NumberStyle,
    ) -> None:
        self.templates, self._names, self._style = templates, names, style
        indices = {name: index for index, name in enumerate(names)}
        for template in templates:
            for name, line_number in zip(template.names, template.line_numbers, strict=True):
                if name not in indices:
                    raise InputError(
                        f"{template.file_name}, line {line_number}: the control file has no "
                        f"parameter {name!r:.210}.{format_suggestion(name[:200], names)}"
                    )
        field_indices = np.array([indices[name] for t in templates for name in t.names], int)
        self._used_indices, text_indices = np.unique(field_indices, return_inverse=True)
        self._widths = np.full(len(self._used_indices), np.iinfo(int).max)
        np.minimum.at(self._widths, text_indices, [width for t in templates for width in t.widths])
        stops = np.cumsum([len(template.names) for template in templates])
        self._text_indices = [part.tolist() for part in np.split(text_indices, stops)[:-1]]
        # A value above its limit has a nonzero digit within its width, or need not have one.
        self._small_limits = nonzero_mask[self._used_indices] * 0.1 ** (self._widths - 3.0)

    @property
    def unused_names(self) -> list[str]:
        """The parameters that no template holds."""
        return [self._names[i] for i in np.setdiff1d(range(len(self._names)), self._used_indices)]

    def render_files(self, values: Floats) -> list[bytes]:
        """Return the content of each template's file. `values` has an entry for each name."""
        texts = self._format_values(values[self._used_indices])
        contents = []
        for template, indices in zip(self.templates, self._text_indices, strict=True):
            fields = map(texts.__getitem__, indices)
            if self._style.fill_zeros:
                fields = map(bytes.zfill, fields, template.widths)
            contents.append(template.pattern % tuple(fields))
        return contents

    def compute_rounding_errors(self, values: Floats) -> dict[str, float]:
        """Return the relative error of the text of each nonzero value in a template, by name."""
        values = values[self._used_indices]
        texts = self._style.format_numbers(values, self._widths)
        return {
            self._names[index]: abs(float(text or 0) / value - 1)
            for index, text, value in zip(self._used_indices, texts, values.tolist(), strict=True)
            if value
        }

    def _format_values(self, values: Floats) -> list[bytes]:
        """Return the texts of the used parameters' `values`, or raise if a field is too narrow."""
        for index in np.flatnonzero(~np.isfinite(values))[:1]:
            name = self._names[self._used_indices[index]]
            raise ValueError(f"the parameter {name!r} is {values[index]}")
        texts = self._style.format_numbers(values, self._widths)
        small_mask = np.abs(values) < self._small_limits
        invalid_indices = [i for i in np.flatnonzero(small_mask) if not float(texts[i] or 0)]
        if invalid_indices or not all(texts):
            index = invalid_indices[0] if invalid_indices else texts.index(b"")
            name, width = self._names[self._used_indices[index]], self._widths[index]
            raise Misconfigured(
                f"{self.locate_narrowest_field(name)}: the field of {name!r} has {width} "
                f"characters, which cannot hold {values[index]:.6g}. Widen it."
            )
        return texts

    def locate_narrowest_field(self, name: str) -> str:
        """Return the file and the line of the narrowest field of the parameter `name`."""
        _, file_name, line_number = min(
            (width, template.file_name, line_number)
            for template in self.templates
            for field_name, width, line_number in zip(
                template.names, template.widths, template.line_numbers, strict=True
            )
            if field_name == name
        )
        return f"{file_name}, line {line_number}"
