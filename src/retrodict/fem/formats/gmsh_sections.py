"""The sections of a Gmsh file, and sequential access to their ASCII or binary numbers."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple, Protocol

import numpy as np

from retrodict.errors import InputError
from retrodict.fem.formats.text import convert_to_integers, parse_number_lines
from retrodict.tabular.text import decode_text

SECTION_HEADER = re.compile(rb"^[ \t]*+\$(\w++)[ \t\r]*+(?:\n|\Z)", re.MULTILINE)
VERSION_1_NAMES = {"NOD": "Nodes", "NOE": "Nodes", "ELM": "Elements"}

NumberType = Literal["int", "size", "double"]


class Encoding(NamedTuple):
    version: float
    is_binary: bool = False
    byte_order: str = "<"
    size_bytes: int = 8  # of a size_t

    def get_dtype(self, number_type: NumberType) -> np.dtype:
        """Return the binary representation of `number_type`."""
        code = {"int": "i4", "size": f"u{self.size_bytes}", "double": "f8"}[number_type]
        return np.dtype(self.byte_order + code)


class Section(NamedTuple):
    name: str
    body: bytes
    first_line: int

    def split_line(self) -> tuple[bytes, "Section"]:
        """Return the first line, stripped, and the rest of the section."""
        line, _, rest = self.body.partition(b"\n")
        return line.strip(), Section(self.name, rest, self.first_line + 1)

    def split_count(self) -> tuple[int, "Section"]:
        """Return the count that is alone on the first line, and the rest of the section."""
        line, rest = self.split_line()
        if not re.fullmatch(rb"\d{1,15}", line):
            raise InputError(
                f"line {self.first_line}, in ${self.name}, has {decode_text(line[:40])!r} in "
                "place of a count"
            )
        return int(line), rest


def split_sections(data: bytes) -> dict[str, list[Section]]:
    """Return the sections of `data` by name. Text between sections is a comment."""
    sections = defaultdict(list)
    for section in _iterate_sections(data):
        sections[section.name].append(section)
    return sections


def _iterate_sections(data: bytes) -> Iterator[Section]:
    """Yield the sections of the file content `data`. Raises `InputError` if one has no end."""
    offset, line_number = 0, 1
    while header := SECTION_HEADER.search(data, offset):
        name = header[1].decode()
        marker = ("$END" if name in VERSION_1_NAMES else "$End") + name
        end = data.find(marker.encode(), header.end())
        if end < 0:
            raise InputError(f"${name:.40} has no {marker:.44}, so the file is truncated")
        line_number += data.count(b"\n", offset, header.end())
        yield Section(VERSION_1_NAMES.get(name, name), data[header.end() : end], line_number)
        offset = end + len(marker)
        line_number += data.count(b"\n", header.end(), offset)


def parse_encoding(sections: dict[str, list[Section]]) -> Encoding:
    """Return the encoding that $MeshFormat declares. Version 1 has no such section."""
    if not sections["MeshFormat"]:
        return Encoding(1)
    line, rest = sections["MeshFormat"][0].split_line()
    match = re.fullmatch(rb"(\d{1,3}(?:\.\d{1,3})?)\s+([01])\s+([48])", line)
    if not match:
        raise InputError(
            f"$MeshFormat has {decode_text(line[:40])!r} in place of a version, 0 or 1, and 4 or 8"
        )
    version = float(match[1])
    if not (2 <= version < 3 or version in (4, 4.1, 4.2)):
        raise InputError(
            f"MSH version {version:g} is not supported. Save it with Mesh.MshFileVersion = 4.1"
        )
    if match[2] == b"0":
        return Encoding(version)
    byte_order = {b"\1\0\0\0": "<", b"\0\0\0\1": ">"}.get(rest.body[:4])
    if byte_order is None:
        raise InputError("$MeshFormat declares a binary file, but has no byte order mark")
    return Encoding(version, True, byte_order, int(match[3]))


class NumberStream(Protocol):
    """The numbers of a section. No read allocates more than the section holds."""

    def read_array(self, number_type: NumberType, count: int) -> np.ndarray:
        """Return the next `count` numbers."""

    def read_records(self, count: int, real_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the tags and the values of `count` records of a tag and `real_count` doubles."""

    def require_end(self) -> None:
        """Refuse numbers that no count has declared."""


def open_stream(section: Section, encoding: Encoding, dtype: type = float) -> NumberStream:
    """Return a stream of the numbers in `section`. With `dtype` int, text must hold no reals."""
    return _BinaryStream(section, encoding) if encoding.is_binary else _TextStream(section, dtype)


def read_integer(stream: NumberStream, number_type: NumberType = "size") -> int:
    """Return the next number of `stream`."""
    return int(stream.read_array(number_type, 1)[0])


def read_list(stream: NumberStream, width: int = 1) -> list[int]:
    """Return the integers of a list that starts with its count of entries of `width` each."""
    return stream.read_array("int", width * read_integer(stream)).tolist()


def _require_available(section: Section, requested: int, available: int) -> None:
    """Raise `InputError` if `section` has fewer than the `requested` values."""
    if not 0 <= requested <= available:
        raise InputError(f"${section.name} holds fewer values than its counts declare")


def _build_excess_error(section: Section) -> InputError:
    """Return the error for a `section` with values beyond its declared counts."""
    return InputError(f"${section.name} holds more values than its counts declare")


class _TextStream:
    def __init__(self, section: Section, dtype: type) -> None:
        self._section = section
        self._values = parse_number_lines(section.body, dtype, section.first_line).values

    def read_array(self, number_type: NumberType, count: int) -> np.ndarray:
        _require_available(self._section, count, len(self._values))
        values, self._values = self._values[:count], self._values[count:]
        if number_type == "double" or values.dtype.kind == "i":
            return values
        return convert_to_integers(values, f"a tag or count in ${self._section.name}")

    def read_records(self, count: int, real_count: int) -> tuple[np.ndarray, np.ndarray]:
        rows = self.read_array("double", count * (1 + real_count)).reshape(count, 1 + real_count)
        return convert_to_integers(rows[:, 0], f"a tag in ${self._section.name}"), rows[:, 1:]

    def require_end(self) -> None:
        if len(self._values):
            raise _build_excess_error(self._section)


class _BinaryStream:
    def __init__(self, section: Section, encoding: Encoding) -> None:
        self._section, self._encoding, self._offset = section, encoding, 0

    def _read_values(self, dtype: np.dtype, count: int) -> np.ndarray:
        """Return the next `count` binary values of type `dtype`."""
        byte_count = count * dtype.itemsize
        _require_available(self._section, byte_count, len(self._section.body) - self._offset)
        self._offset += byte_count
        return np.frombuffer(self._section.body, dtype, count, self._offset - byte_count)

    def read_array(self, number_type: NumberType, count: int) -> np.ndarray:
        values = self._read_values(self._encoding.get_dtype(number_type), count)
        if number_type == "double":
            return values.astype(float)
        return convert_to_integers(values, f"a tag or count in ${self._section.name}")

    def read_records(self, count: int, real_count: int) -> tuple[np.ndarray, np.ndarray]:
        tag_dtype, real_dtype = self._encoding.get_dtype("int"), self._encoding.get_dtype("double")
        dtype = np.dtype([("tag", tag_dtype), ("values", real_dtype, (real_count,))])
        records = self._read_values(dtype, count)
        return records["tag"].astype(np.intp), records["values"].astype(float)

    def require_end(self) -> None:
        if self._section.body[self._offset :].strip():
            raise _build_excess_error(self._section)
