"""Matrices with named rows and columns: PEST's ASCII and binary formats, and CSV."""

import re
import struct
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy

from retrodict.errors import InputError
from retrodict.numerics.arrays import Floats
from retrodict.numerics.printed import split_numbers
from retrodict.project.pest.lines import Line, parse_number, read_text_lines, select_lines
from retrodict.project.pest.records import split_table
from retrodict.tabular.text import decode_text, read_bytes

BINARY_SUFFIXES = (".jcb", ".jco", ".bin")
MAX_DENSE_ELEMENTS = 2**28
_HEADER = struct.Struct("<3i")
_LENGTH = struct.Struct("<i")
_INDEXED_ENTRY = np.dtype([("index", "<u4"), ("value", "<f8")])
_COORDINATE_ENTRY = np.dtype([("row", "<i4"), ("column", "<i4"), ("value", "<f8")])
_ASCII_HEADER = re.compile(r"(\d{1,9})[\s,]+(\d{1,9})[\s,]+(-1|1|2)\b")


class NamedMatrix(NamedTuple):
    """The dense or sparse `values` of a matrix, with its names in lower case.

    An ASCII file may omit the names, whose lists are then empty.
    """

    values: Any
    row_names: list[str]
    column_names: list[str]

    def build_dense(self, file_name: str) -> Floats:
        """Return the values as an array. `file_name` begins the error for too many."""
        if not scipy.sparse.issparse(self.values):
            return self.values
        row_count, column_count = self.values.shape
        if row_count * column_count > MAX_DENSE_ELEMENTS:
            raise InputError(
                f"{file_name} has {row_count:,} × {column_count:,} entries, and the limit is "
                f"{MAX_DENSE_ELEMENTS:,}."
            )
        return self.values.toarray()


def read_matrix(path: Path, file_name: str) -> NamedMatrix:
    """Return the finite matrix in `path`, whose suffix selects binary, CSV or else ASCII.

    Error messages call the file `file_name`.
    """
    suffix = path.suffix.lower()
    if suffix in BINARY_SUFFIXES:
        matrix = _parse_binary(read_bytes(path, file_name), file_name)
    elif suffix == ".csv":
        matrix = _parse_csv(read_text_lines(path, file_name), file_name)
    else:
        matrix = _parse_ascii(select_lines(read_text_lines(path, file_name), file_name), file_name)
    for axis, names in [("rows", matrix.row_names), ("columns", matrix.column_names)]:
        if len(set(names)) < len(names):
            ((name, _),) = Counter(names).most_common(1)
            raise InputError(f"{file_name} has two {axis} with the name {name!r:.210}.")
    return matrix


def _parse_values(words: Sequence[str], line: Line) -> Floats:
    """Return the finite numbers that are the `words` of `line`."""
    try:
        values = np.array(words, float)
    except ValueError:
        values = np.fromiter(map(parse_number, words), float, len(words))
    for index in np.flatnonzero(~np.isfinite(values))[:1]:
        raise line.build_error(f"{words[index]!r:.80} is not a finite number.")
    return values


def _parse_csv(texts: Sequence[str], file_name: str) -> NamedMatrix:
    """Return the matrix of a table whose first row and first column have the names."""
    lines, rows = split_table(texts, file_name)
    if len(rows) < 2 or len(rows[0]) < 2:
        raise InputError(f"{file_name} needs a row of headings, a column of names, and numbers.")
    values = [_parse_values(row[1:], line) for line, row in zip(lines[1:], rows[1:], strict=True)]
    row_names = [row[0].lower() for row in rows[1:]]
    return NamedMatrix(np.array(values), row_names, [name.lower() for name in rows[0][1:]])


def _parse_ascii(lines: Sequence[Line], file_name: str) -> NamedMatrix:
    """Return the matrix of a file with the line NROW NCOL ICODE, the values, and the names."""
    if not lines:
        raise InputError(f"{file_name} is empty.")
    if not (header := _ASCII_HEADER.match(lines[0].text)):
        raise lines[0].build_error(
            "a PEST matrix file begins with its numbers of rows and columns and the code 1, 2 or "
            f"-1, not {lines[0].text!r:.80}."
        )
    row_count, column_count, code = map(int, header.groups())
    if not (row_count and column_count) or (code != 2 and row_count != column_count):
        raise lines[0].build_error(
            f"a matrix of code {code} cannot be {row_count} × {column_count}."
        )
    marks = [index for index, line in enumerate(lines) if line.text.startswith("*")]
    blocks = [_parse_ascii_line(line) for line in lines[1 : marks[0] if marks else None]]
    values = np.concatenate([np.empty(0), *blocks])
    if len(values) != (expected_count := row_count * (1 if code == -1 else column_count)):
        raise lines[0].build_error(
            f"the matrix needs {expected_count:,} numbers, but the file has {len(values):,}."
        )
    name_lists = []
    for start, stop, count in zip(
        marks, [*marks[1:], None], (row_count, column_count), strict=False
    ):
        name_lists.append([line.strip_comment().lower() for line in lines[start + 1 : stop]])
        if len(name_lists[-1]) != count:
            raise lines[start].build_error(
                f"{count:,} names must follow, but there are {len(name_lists[-1]):,}."
            )
    if marks[2:] or (len(marks) == 1 and row_count != column_count):
        raise lines[marks[-1]].build_error("expected '* row names' and then '* column names'.")
    matrix = scipy.sparse.diags_array(values) if code == -1 else values.reshape(row_count, -1)
    return NamedMatrix(matrix, *((name_lists or [[]]) * 2)[:2])


def _parse_ascii_line(line: Line) -> Floats:
    """Return the numbers on `line`, in which fixed-width fields may touch at a sign."""
    words = line.strip_comment().replace(",", " ").split()
    try:
        return _parse_values(words, line)
    except InputError:
        return _parse_values([n for word in words for n in split_numbers(word) or [word]], line)


def _parse_binary(content: bytes, file_name: str) -> NamedMatrix:
    """Return the matrix of a binary file, whose first three integers identify its layout."""
    try:
        first, second, third = _HEADER.unpack_from(content)
        if first == 0 and second == third < 0:
            matrix = _parse_dense_binary(content, -second)
        elif first * second > 0 and third >= 0:
            matrix = _parse_sparse_binary(content, abs(second), abs(first), third, first > 0)
        else:
            raise ValueError(f"its header is {first}, {second}, {third}")
        is_sparse = scipy.sparse.issparse(matrix.values)
        if not np.isfinite(matrix.values.data if is_sparse else matrix.values).all():
            raise ValueError("an entry is not a finite number")
    except (ValueError, struct.error) as error:
        reason = "it ends too soon" if isinstance(error, struct.error) else error
        raise InputError(f"{file_name} is not a valid PEST binary matrix: {reason}.") from None
    return matrix


def _decode_name(field: bytes) -> str:
    """Return the lower-case name in a padded `field`."""
    field = field.strip(b" \0")
    return (field.decode() if field.isascii() else decode_text(field)).lower()


def _parse_sparse_binary(
    content: bytes, row_count: int, column_count: int, entry_count: int, has_long_names: bool
) -> NamedMatrix:
    """Return the matrix of PEST's Jacobian layout, or with `has_long_names` that of PEST++."""
    entry_type = _COORDINATE_ENTRY if has_long_names else _INDEXED_ENTRY
    column_width, row_width = (200, 200) if has_long_names else (12, 20)
    column_start = _HEADER.size + entry_count * entry_type.itemsize
    row_start = column_start + column_count * column_width
    if len(content) < (size := row_start + row_count * row_width):
        raise ValueError(f"it has {len(content):,} bytes, but its header implies {size:,}")
    entries = np.frombuffer(content, entry_type, entry_count, _HEADER.size)
    if has_long_names:
        rows, columns = entries["row"], entries["column"]
    else:
        columns, rows = np.divmod(entries["index"].astype(int) - 1, row_count)
    if ((rows < 0) | (rows >= row_count) | (columns < 0) | (columns >= column_count)).any():
        raise ValueError(f"an entry is outside its {row_count:,} rows and {column_count:,} columns")
    row_names, column_names = (
        [_decode_name(content[index : index + width]) for index in range(start, stop, width)]
        for start, stop, width in [
            (row_start, size, row_width),
            (column_start, row_start, column_width),
        ]
    )
    values = scipy.sparse.coo_array((entries["value"], (rows, columns)), (row_count, column_count))
    return NamedMatrix(values, row_names, column_names)


def _parse_dense_binary(content: bytes, column_count: int) -> NamedMatrix:
    """Return the matrix of PEST++'s dense layout: the column names, and then each named row."""
    offset = _HEADER.size

    def read_field(size: int) -> bytes:
        """Return the next `size` bytes."""
        nonlocal offset
        if not 0 <= size <= len(content) - offset:
            raise ValueError(f"it has no field of {size:,} bytes at byte {offset:,}")
        return content[offset : (offset := offset + size)]

    sizes = np.frombuffer(read_field(_LENGTH.size * column_count), "<i4").tolist()
    column_names, row_names, rows = [_decode_name(read_field(size)) for size in sizes], [], []
    while offset < len(content):
        row_names.append(_decode_name(read_field(*_LENGTH.unpack(read_field(_LENGTH.size)))))
        rows.append(np.frombuffer(read_field(8 * column_count), "<f8"))
    return NamedMatrix(np.reshape(rows, (len(rows), column_count)), row_names, column_names)
