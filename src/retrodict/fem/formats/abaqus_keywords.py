"""The keyword lines of an Abaqus input file and of the files that it includes, with their data."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from retrodict.errors import InputError
from retrodict.fem.formats.parsed import concatenate_indices
from retrodict.fem.formats.text import NumberLines, parse_number_lines, read_file
from retrodict.tabular.text import decode_text

MAX_INCLUDE_DEPTH = 32
MAX_INCLUDE_COUNT = 10_000
MAX_REPEATED_BYTES = 2**28  # read from files that were included before
PARAMETERS = {  # of the keywords that define a mesh; Abaqus accepts abbreviations of both
    "NODE": ("NSET", "INPUT", "SYSTEM"),
    "ELEMENT": ("TYPE", "ELSET", "INPUT"),
    "NSET": ("NSET", "ELSET", "GENERATE", "INSTANCE", "INTERNAL", "INPUT"),
    "ELSET": ("ELSET", "GENERATE", "INSTANCE", "INTERNAL", "INPUT"),
    "SURFACE": ("NAME", "TYPE", "COMBINE", "CROP"),
    "SYSTEM": (),
    "INSTANCE": ("NAME", "PART", "INSTANCE", "LIBRARY"),
    "INCLUDE": ("INPUT",),
}
MIN_KEYWORD_LENGTH = 3

COMMENT = re.compile(rb"^[ \t]*+\*\*.*", re.MULTILINE)
FIELD = re.compile(r'(?>(?:"[^"]*+"|[^,])+)')
CONTINUATION = re.compile(
    rb"[ \t]*+(?:[a-z][a-z ]*+=|(?:generate|internal|unsorted)[ \t]*+(?:,|$))",
    re.IGNORECASE | re.MULTILINE,
)
EMPTY_FIELD = re.compile(rb",(?=[ \t]*+,)")
FORTRAN_EXPONENT = re.compile(rb"(?<=[\d.])[dD](?=[\d+-])")


class DataChunk(NamedTuple):
    """Consecutive data lines of one file. Comments are blank lines."""

    text: bytes
    path: Path
    first_line: int


@dataclass
class Keyword:
    """A keyword line. Its name and its parameters' names are upper case, without spaces."""

    name: str
    parameters: dict[str, str]
    location: str
    chunks: list[DataChunk] = field(default_factory=list)

    def get_parameter(self, name: str) -> str:
        """Return the value of a required parameter."""
        if not self.parameters.get(name):
            raise InputError(f"{name}= is missing")
        return self.parameters[name]

    def format_location(self) -> str:
        """Return the keyword's name, line and file, for a message."""
        return f"*{self.name:.40} at {self.location}"

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Prefix the message of an `InputError` with this keyword and its location."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.format_location()}: {error}") from None

    def parse_numbers(self, dtype: type) -> NumberLines:
        """Return the numbers on the data lines. An empty field among reals is 0."""
        parts = []
        for chunk in self.chunks:
            text = EMPTY_FIELD.sub(b",0", chunk.text) if dtype is float else chunk.text
            if b"d" in text or b"D" in text:
                text = FORTRAN_EXPONENT.sub(b"e", text)
            text = text.replace(b",", b" ")
            try:
                parts.append(parse_number_lines(text, dtype, chunk.first_line))
            except InputError as error:
                raise InputError(f"in {chunk.path.name}, {error}") from None
        lengths = concatenate_indices([part.lengths for part in parts])
        return NumberLines(
            np.concatenate([np.empty(0, dtype), *(part.values for part in parts)]),
            np.cumsum(lengths) - lengths,
            lengths,
            concatenate_indices([part.line_numbers for part in parts]),
        )

    def split_fields(self) -> list[list[str]]:
        """Return the non-empty fields of each non-blank data line, without quotes."""
        texts = (decode_text(chunk.text) for chunk in self.chunks)
        rows = (_split_fields(line) for text in texts for line in text.split("\n"))
        return [[value.replace('"', "") for value in row] for row in rows if row]


def read_keywords(path: Path, data: bytes) -> list[Keyword]:
    """Return the keywords in `data`, the contents of `path`, with *INCLUDE and INPUT= expanded."""
    reader = _KeywordReader()
    reader.add_file(data, [path.resolve()])
    return reader.keywords


class _KeywordReader:
    def __init__(self) -> None:
        self.keywords: list[Keyword] = []
        self._included_paths: set[Path] = set()
        self._include_count = self._repeated_bytes = 0

    def add_file(self, data: bytes, include_stack: list[Path]) -> None:
        """Add the keywords and data in `data`, the content of the last file of `include_stack`."""
        path = include_stack[-1]
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        offset, line_number = 0, 1
        for start, end in _find_keyword_lines(data):
            self._add_data(data[offset:start], path, line_number)
            line_number += data.count(b"\n", offset, start)
            keyword = _parse_keyword(data[start:end], f"line {line_number} of {path.name}")
            line_number += data.count(b"\n", start, end)
            offset = end
            if keyword.name != "INCLUDE":
                self.keywords.append(keyword)
            has_input = keyword.name in PARAMETERS and "INPUT" in keyword.parameters
            if keyword.name == "INCLUDE" or has_input:
                with keyword.locate_errors():
                    included_path, included_data = self._read_include(keyword, include_stack)
                self.add_file(included_data, [*include_stack, included_path])
        self._add_data(data[offset:], path, line_number)

    def _add_data(self, text: bytes, path: Path, first_line: int) -> None:
        """Append `text`, from `first_line` of `path`, to the last keyword, without its comments."""
        if b"**" in text:
            text = COMMENT.sub(b"", text)
        if self.keywords and text and not text.isspace():
            self.keywords[-1].chunks.append(DataChunk(text, path, first_line))

    def _read_include(self, keyword: Keyword, include_stack: list[Path]) -> tuple[Path, bytes]:
        """Return the path and the contents of the file that `keyword` includes."""
        path = _find_included_file(keyword.get_parameter("INPUT"), include_stack)
        if path in include_stack:
            raise InputError(f"{path.name} includes itself")
        if len(include_stack) > MAX_INCLUDE_DEPTH:
            raise InputError(f"includes are nested more than {MAX_INCLUDE_DEPTH} deep")
        data = read_file(path)
        self._include_count += 1
        self._repeated_bytes += len(data) if path in self._included_paths else 0
        self._included_paths.add(path)
        if self._include_count > MAX_INCLUDE_COUNT or self._repeated_bytes > MAX_REPEATED_BYTES:
            raise InputError(
                f"there are more than {MAX_INCLUDE_COUNT:,} includes, or repeated ones exceed "
                f"{MAX_REPEATED_BYTES >> 20} MiB"
            )
        return path, data


def _find_included_file(name: str, include_stack: list[Path]) -> Path:
    """Return `name` resolved: beside the including or main file, or in the cwd."""
    for directory in (include_stack[-1].parent, include_stack[0].parent, Path()):
        path = directory / name.replace("\\", "/")
        try:
            if path.is_file():
                return path.resolve()
        except OSError:  # such as a name that is too long
            continue
    raise InputError(f"the file {name!r:.200} is not found")


def _find_keyword_lines(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield the offsets of each keyword's asterisk and of the end of its last line."""

    def find_line_end(offset: int) -> int:
        """Return the offset at which the line that contains `offset` ends."""
        end = data.find(b"\n", offset)
        return len(data) if end < 0 else end

    end = 0
    while (start := data.find(b"*", end)) >= 0:
        end = find_line_end(start)
        if data.startswith(b"**", start) or data[data.rfind(b"\n", 0, start) + 1 : start].strip():
            continue
        line_start = start
        while data[line_start:end].rstrip().endswith(b",") and CONTINUATION.match(data, end + 1):
            line_start, end = end, find_line_end(end + 1)
        yield start, end


def _split_fields(line: str) -> list[str]:
    """Return the non-empty, comma-separated fields of `line`. Quotes protect commas."""
    return [value for match in FIELD.findall(line) if (value := match.strip())]


def _parse_keyword(line: bytes, location: str) -> Keyword:
    """Return the keyword on `line`, with abbreviations expanded and without data."""
    name, _, rest = decode_text(line[1:]).partition(",")
    name = "".join(name.split()).upper()
    if len(name) >= MIN_KEYWORD_LENGTH:
        name = _expand_abbreviation(name, PARAMETERS)
    parameters = {}
    for parameter in _split_fields(rest):
        key, _, value = parameter.partition("=")
        key = _expand_abbreviation("".join(key.split()).upper(), PARAMETERS.get(name, ()))
        parameters[key] = value.strip().replace('"', "")
    return Keyword(name, parameters, location)


def _expand_abbreviation(prefix: str, names: Iterable[str]) -> str:
    """Return the only one of `names` that starts with `prefix`, and otherwise `prefix`."""
    matches = [name for name in names if prefix and name.startswith(prefix)]
    return matches[0] if len(matches) == 1 else prefix
