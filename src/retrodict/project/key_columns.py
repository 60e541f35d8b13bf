"""The columns of a table that identify its data, as the axes of the data in a result."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from retrodict.models.axes import Axes, Coordinate, Dimension
from retrodict.project.datafiles import Column, DataFile
from retrodict.tabular.layout import Key
from retrodict.tabular.table import Table

MILLISECONDS_PER_DAY = 86_400_000
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?")  # 007 is a name


class KeyColumn(NamedTuple):
    """One value for each datum of a table, under the coordinate `name`."""

    name: str
    values: Any  # an array
    long_name: str = ""  # the column's heading, if it is not `name`


def read_key_column(
    file: DataFile, table: Table, column: Column, name_keys: list[Key]
) -> KeyColumn:
    """Return `column` of `table` under its heading. `name_keys` are the columns that are keys."""
    return describe_name_part(table, column, file.read_name_part(column, table, name_keys))


def describe_name_part(table: Table, column: Column, values: list[Any]) -> KeyColumn:
    """Return the `values` that `column` of `table` gives the data's names, under its heading."""
    return KeyColumn(format_heading(table, column), _convert_values(values))


def format_heading(table: Table, column: Column) -> str:
    """Return the headings of `column` in `table`, or else its number."""
    headings = (table.get_heading(table.indices[key]) for key in column.keys)
    return " ".join(h if isinstance(h, str) else f"column {h}" for h in headings)


def describe_input(table: Table, name: str, column: Column, values: Any) -> list[KeyColumn]:
    """Return the key columns of the input `name`: its `values`, and any dates that they count."""
    heading = format_heading(table, column)
    if column.since is None:
        return [KeyColumn(name, values, heading if column.scale == 1 else "")]
    if column.since.tzinfo is None:  # faster than parsing the dates again
        offsets = np.round(values / column.scale * MILLISECONDS_PER_DAY).astype("timedelta64[ms]")
        dates = np.datetime64(column.since) + offsets
    else:
        dates = _convert_values(table.read_dates(column.key))
    return [KeyColumn(name, values), KeyColumn("date" if heading == name else heading, dates)]


def build_table_axes(tables: Sequence[Sequence[KeyColumn]], size: int, heading: str) -> Axes:
    """Return the axes of the `size` concatenated data of `tables`, whose `heading` may be empty.

    A key column counts if every table has it. If none that varies has duplicates, the first of
    those is the dimension. Otherwise each is a coordinate of an unnamed dimension.
    """
    columns_by_name = [{c.name: c for c in reversed(columns)} for columns in tables]
    coordinates = []
    for name in dict.fromkeys(column.name for column in tables[0]):
        if all(name in columns for columns in columns_by_name):
            blocks = [columns[name].values for columns in columns_by_name]
            if len({block.dtype.kind.replace("i", "f") for block in blocks}) > 1:
                blocks = [block.astype(str) for block in blocks]
            long_name = columns_by_name[0][name].long_name
            attributes = {"long_name": long_name} if long_name not in ("", name) else {}
            coordinates.append(Coordinate(name, (0,), np.concatenate(blocks), attributes))
    dimension = Dimension(size)
    varying = [c for c in coordinates if (c.values != c.values[0]).any()]
    if varying and all(len(set(c.values.tolist())) == size for c in varying):
        coordinates.remove(index := varying[0])
        dimension = Dimension(size, index.name, index.values, index.attributes)
    return Axes((dimension,), tuple(coordinates), {"long_name": heading} if heading else {})


def _convert_values(values: list[Any]) -> Any:
    """Return `values` as an array, of numbers or of dates if they all are."""
    if all(isinstance(value, datetime) for value in values):
        has_zone = any(value.tzinfo for value in values)
        return np.array(values, object if has_zone else "datetime64[us]")
    array = np.array(values)
    if array.dtype.kind != "U" or not all(map(_PLAIN_NUMBER.fullmatch, texts := set(values))):
        return array
    numbers = array.astype(int if all(text.lstrip("-").isdigit() for text in texts) else float)
    return numbers if len(set(numbers.tolist())) == len(texts) else array  # 1.1 is not well 1.10
