"""Nodes and elements of MSH 1 and MSH 2, which list an element once per physical group."""

from typing import NamedTuple

import numpy as np

from retrodict.errors import InputError
from retrodict.fem.formats.gmsh_elements import TaggedBlock, get_element_type
from retrodict.fem.formats.gmsh_sections import Encoding, Section, open_stream
from retrodict.fem.formats.parsed import concatenate_indices
from retrodict.fem.formats.text import NumberLines, convert_to_integers, parse_number_lines
from retrodict.numerics.arrays import Flags, Floats, Ints

PARAMETRIC_NODE_WORDS = 9  # 4-byte words of a tag, three doubles, a dimension and an entity tag


class _Records(NamedTuple):
    """The location in `values` of each element's fields. The other arrays are per element."""

    values: np.ndarray
    starts: Ints  # of the element's own tag
    types: Ints
    tag_starts: Ints  # of the physical tag, which the entity tag follows
    tag_counts: Ints
    node_starts: Ints


def read_nodes(section: Section, encoding: Encoding) -> tuple[Ints, Floats]:
    """Return the tags and the coordinates in $Nodes or $ParametricNodes."""
    count, section = section.split_count()
    is_parametric = section.name == "ParametricNodes"
    if encoding.is_binary and is_parametric:
        return _read_binary_parametric_nodes(section, encoding, count)
    if encoding.is_binary:
        stream = open_stream(section, encoding)
        nodes = stream.read_records(count, 3)
        stream.require_end()
        return nodes
    lines = _parse_lines(section, float, count)
    has_parameters = is_parametric or encoding.version == 1
    is_valid = lines.lengths >= 4 if has_parameters else lines.lengths == 4
    _require_lines(lines, is_valid, "a node tag and three coordinates")
    tags = convert_to_integers(lines.values[lines.starts], "a node tag")
    return tags, lines.values[lines.starts[:, None] + np.arange(1, 4)]


def read_elements(section: Section, encoding: Encoding) -> list[TaggedBlock]:
    """Return one block per shape, with its elements in the order of the file."""
    count, section = section.split_count()
    locate_records = _locate_binary_records if encoding.is_binary else _locate_text_records
    records = locate_records(section, encoding, count)
    run_indices = np.cumsum(np.diff(records.types, prepend=0) != 0)
    shapes = {number: get_element_type(number)[0] for number in np.unique(records.types).tolist()}

    def read_tags(rows: Ints, position: int) -> Ints:
        """Return the tag at `position` of each record in `rows`; 0 where it has none."""
        indices = np.minimum(records.tag_starts[rows] + position, len(records.values) - 1)
        return np.where(records.tag_counts[rows] > position, records.values[indices], 0)

    blocks = []
    for shape in dict.fromkeys(shapes.values()):
        numbers = [number for number in shapes if shapes[number] == shape]
        rows = np.flatnonzero(np.isin(records.types, numbers))
        corner_indices = records.node_starts[rows, None] + np.arange(shape.corner_count)
        blocks.append(
            TaggedBlock(
                shape,
                element_tags=records.values[records.starts[rows]],
                corner_tags=records.values[corner_indices],
                entity_tags=read_tags(rows, 1),
                physical_tags=read_tags(rows, 0),
                run_indices=run_indices[rows],
            )
        )
    return blocks


def _parse_lines(section: Section, dtype: type, count: int) -> NumberLines:
    """Return the numbers in `section`, which must have `count` non-blank lines."""
    lines = parse_number_lines(section.body, dtype, section.first_line)
    if len(lines.starts) != count:
        raise InputError(f"${section.name} declares {count} lines, but has {len(lines.starts)}")
    return lines


def _require_lines(lines: NumberLines, is_valid: Flags, expected: str) -> None:
    """Raise `InputError` for the first of `lines` that is not valid, naming what is `expected`."""
    if not is_valid.all():
        raise InputError(f"line {lines.line_numbers[~is_valid][0]} does not hold {expected}")


def _locate_text_records(section: Section, encoding: Encoding, count: int) -> _Records:
    """Return the location of each element in an ASCII $Elements section."""
    lines = _parse_lines(section, int, count)
    values, starts = lines.values, lines.starts
    expected = "an element's tag, its type, its groups and the nodes of that type"
    _require_lines(lines, lines.lengths >= 4, expected)
    types = values[starts + 1]
    if encoding.version == 1:  # tag, type, physical tag, entity tag, node count
        tag_starts, tag_counts, node_starts = starts + 2, np.full(count, 2), starts + 5
    else:  # tag, type, tag count, tags
        tag_starts, tag_counts = starts + 3, values[starts + 2]
        node_starts = tag_starts + tag_counts
    numbers, inverse = np.unique(types, return_inverse=True)
    node_counts = np.array([get_element_type(number)[1] for number in numbers.tolist()], int)
    is_complete = node_starts + node_counts[inverse] == starts + lines.lengths
    _require_lines(lines, is_complete & (tag_counts >= 0), expected)
    return _Records(values, starts, types, tag_starts, tag_counts, node_starts)


def _locate_binary_records(section: Section, encoding: Encoding, count: int) -> _Records:
    """Return the location of each element. A header (type, count, tag count) starts a batch."""
    values = _read_words(section, encoding).astype(np.intp)
    offset, run_starts, run_headers = 0, [], []
    while offset + 3 <= len(values):
        number, batch_size, tag_count = values[offset : offset + 3].tolist()
        width = 1 + tag_count + get_element_type(number)[1]
        stride = 3 + batch_size * width
        if min(batch_size, tag_count) < 0 or offset + stride > len(values):
            break
        batch_count = _count_equal_headers(values[offset:], stride)
        batch_starts = offset + 3 + stride * np.arange(batch_count)
        run_starts.append((batch_starts[:, None] + width * np.arange(batch_size)).ravel())
        run_headers.append((number, tag_count))
        offset += stride * batch_count
    starts = concatenate_indices(run_starts)
    if offset != len(values) or len(starts) != count:
        raise InputError(f"$Elements does not hold the {count} elements that it declares")
    headers = np.array(run_headers, int).reshape(-1, 2)
    types, tag_counts = np.repeat(headers, [len(run) for run in run_starts], axis=0).T
    return _Records(values, starts, types, starts + 1, tag_counts, starts + 1 + tag_counts)


def _count_equal_headers(values: Ints, stride: int) -> int:
    """Return how many batches of `stride` values repeat the first header.

    Gmsh writes one batch per element. The window grows geometrically, so that the time is
    proportional to the result.
    """
    headers = values[: len(values) // stride * stride].reshape(-1, stride)[:, :3]
    count = 1
    while count < len(headers):
        differs = (headers[count : 16 * count] != headers[0]).any(axis=1)
        if differs.any():
            return count + int(differs.argmax())
        count += len(differs)
    return count


def _read_words(section: Section, encoding: Encoding) -> np.ndarray:
    """Return the body of a binary `section` as 4-byte integers."""
    return np.frombuffer(section.body, encoding.get_dtype("int"), len(section.body) // 4)


def _read_binary_parametric_nodes(
    section: Section, encoding: Encoding, count: int
) -> tuple[Ints, Floats]:
    """Return the tags and coordinates. A curve or surface node has one or two more doubles."""
    words = _read_words(section, encoding)
    offset, offsets = 0, []
    while offset + PARAMETRIC_NODE_WORDS <= len(words):
        offsets.append(offset)
        dimension = words.item(offset + 7)
        offset += PARAMETRIC_NODE_WORDS + (2 * dimension if dimension in (1, 2) else 0)
    if offset != len(words) or len(offsets) != count:
        raise InputError(f"$ParametricNodes does not hold the {count} nodes that it declares")
    starts = np.array(offsets, int)
    points = words[starts[:, None] + np.arange(1, 7)].view(encoding.get_dtype("double"))
    return words[starts].astype(np.intp), points.astype(float)
