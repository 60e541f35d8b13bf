"""Input files of a simulator that each hold one parameter's array, or one layer of it."""

import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.errors import InputError
from retrodict.models.external.templates import Template
from retrodict.models.layout import Layout

LAYER_FIELD = re.compile(r"\{layer(?::(0\d))?\}")  # in a file's name; {layer:02} pads with zeros
VALUES_PER_KEYWORD_LINE = 5  # Eclipse reads 132 characters of a line
_KEYWORD = re.compile(r"[A-Za-z][\w+-]*", re.ASCII)
_SOURCE = re.compile(r"[^{}:\n]+")


def format_layer_name(pattern: str, layer: int) -> str:
    """Return the file name `pattern` with the number `layer` in place of {layer}."""
    return LAYER_FIELD.sub(lambda match: format(layer, match[1] or ""), pattern)


class ArrayInput:
    """The file `path`, or the file of each layer, with the values that `source` describes.

    `source` is a parameter's name, one layer as "k[0]", or {"parameter": ..., "keyword": ...}.
    """

    def __init__(self, path: Path, source: Any) -> None:
        self._path, self._location = path, f"arrays, {path.as_posix()!r}"
        options = dict(source) if isinstance(source, Mapping) else {"parameter": source}
        parameter, self._keyword = options.pop("parameter", None), options.pop("keyword", None)
        if options or not (isinstance(parameter, str) and _SOURCE.fullmatch(parameter)):
            raise InputError(
                f"{self._location} is {source!r:.80}, but must be a parameter's name, one layer "
                'such as "k[0]", or a table with the keys parameter and keyword.'
            )
        self._is_binary = path.suffix.lower() == ".npy"
        is_word = isinstance(self._keyword, str) and _KEYWORD.fullmatch(self._keyword)
        if self._keyword is not None and (self._is_binary or not is_word):
            raise InputError(
                f"{self._location} has the keyword {self._keyword!r:.60}. A keyword is one word, "
                "such as PERMX, and only a text file has one."
            )
        self._is_layered = bool(LAYER_FIELD.search(str(path)))
        self._selector = Template(f"{{{{{parameter}}}}}", self._location, has_lines=False)
        self.identity = [path.as_posix(), parameter, self._keyword]

    @property
    def names(self) -> Iterator[str]:
        return self._selector.names

    def check_parameters(self, layout: Layout) -> None:
        """Raise `InputError` unless `layout` has the parameter, with any layers that it needs."""
        self._selector.check_parameters(layout)
        placeholders = {k: np.broadcast_to(0.0, layout.argument_shapes[k]) for k in self.names}
        (values,) = self._selector.select_values(placeholders)
        if self._is_layered and values.ndim != 3:
            raise InputError(
                f"{self._location} asks for a file for each layer, but the array has shape "
                f"{values.shape}, not (layers, rows, columns)."
            )

    def render_files(self, parameters: Mapping[str, Any]) -> dict[Path, bytes]:
        """Return the content of each file at `parameters`, by its relative path."""
        (values,) = self._selector.select_values(parameters)
        if not self._is_layered:
            return {self._path: self._render_array(values)}
        return {
            Path(format_layer_name(str(self._path), number)): self._render_array(layer)
            for number, layer in enumerate(values, 1)
        }

    def _render_array(self, values: Any) -> bytes:
        """Return the content of a file that holds `values`."""
        if self._is_binary:
            np.save(buffer := io.BytesIO(), values)
            return buffer.getvalue()
        if self._keyword:
            text = f"{self._keyword}\n{{{{array:/{VALUES_PER_KEYWORD_LINE}}}}}\n/\n"
        else:
            text = "{{array:/row}}\n" if values.ndim > 1 else "{{array:/1}}\n"
        return Template(text, self._location).render_text({"array": values}).encode()
