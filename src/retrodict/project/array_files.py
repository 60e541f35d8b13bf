"""Arrays from files, in Python and as the value `{ file = ... }` of a project's key."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.errors import InputError
from retrodict.models.external.array_inputs import LAYER_FIELD, format_layer_name
from retrodict.numerics.arrays import Floats, validate_integer
from retrodict.project.datafiles import DataFile
from retrodict.project.sections import Section, get_column_key
from retrodict.storage.files import validate_path
from retrodict.tabular.arrays import read_array_file

Shape = tuple[int, ...]
TABLE_KEYS = ("sheet", "delimiter", "decimal", "where", "missing")


def read_array(
    path: str | PathLike[str] | Sequence[str | PathLike[str]],
    shape: Any = None,
    *,
    keyword: str | None = None,
    transpose: bool | None = None,
    decimal: str | None = None,
) -> Floats:
    """Return the array in a text file of numbers, or in a .npy file. An empty cell is NaN.

    path: the file; or a list with one for each layer, or a name with `{layer}`, counted from 1.
    shape: the array's shape, to which the numbers are fitted in the order of reading. By default
        each line is a row, if all are equally long.
    keyword: the block to read from an Eclipse file, such as "PERMX".
    transpose: whether the file has the axes in reverse order.
    decimal: "." or ",", if the file does not show which marks decimals.
    """
    for name, value in [("keyword", keyword), ("decimal", decimal)]:
        if not isinstance(value, str | None):
            raise InputError(f"{name} must be text, not {value!r:.80}.")
    if not isinstance(transpose, bool | None):
        raise InputError(f"transpose must be True, False or None, not {transpose!r:.80}.")
    sizes = shape if isinstance(shape, list | tuple) else [shape]
    shapes = [] if shape is None else [tuple(validate_integer(n, "shape") for n in sizes)]
    names = path if isinstance(path, list | tuple) and path else [path]
    paths = [validate_path(name, "path") for name in names]
    return _read_layers(paths, shapes, keyword, transpose, decimal)


def _read_layers(
    paths: list[Path],
    shapes: Sequence[Shape],
    keyword: str | None,
    transpose: bool | None,
    decimal: str | None,
) -> Floats:
    """Return the array, with one of any `shapes`, in the one file or the layers' files `paths`."""
    is_layered = len(paths) > 1
    if LAYER_FIELD.search(pattern := str(paths[0])) and not is_layered:
        if not shapes or len(shapes[0]) != 3:
            raise InputError(f"{pattern} names layers, which needs a shape with three axes.")
        paths = [Path(format_layer_name(pattern, i + 1)) for i in range(shapes[0][0])]
        is_layered = True
    if is_layered and shapes:
        if len(paths) != shapes[0][0]:
            raise InputError(
                f"There are {len(paths)} files, but the shape {shapes[0]} needs one, or one for "
                "each index of its first axis."
            )
        shapes = [shapes[0][1:]]
    layers = []
    for path in paths:
        array = read_array_file(path, keyword, decimal)
        shapes = shapes or [array.values.shape[:: -1 if transpose else 1]]
        layers.append(array.fit_shape(shapes, transpose))
    return np.stack(layers) if is_layered else layers[0]


def read_array_section(section: Section, shapes: Sequence[Shape] = ()) -> Any:
    """Return the array that `section` names: a whole file, or the `column` of a table.

    It has one of `shapes`, if there are any. A column with a `name` column is a pandas Series.
    """
    if "column" in section:
        return _read_column(section, shapes)
    section.validate_keys("file", "column", "keyword", "transpose", "decimal")
    with section.locate_errors():
        return _read_layers(
            [section.path.parent / name for name in section.get_list("file", str)],
            shapes,
            section.get_value("keyword", str, default=None),
            section.get_value("transpose", bool, default=None),
            section.get_value("decimal", str, default=None),
        )


def _read_column(section: Section, shapes: Sequence[Shape]) -> Any:
    """Return the numbers in the `column` of a table, labelled by any column `name`."""
    section.validate_keys("file", "column", "name", *TABLE_KEYS)
    key = get_column_key(section, "column")
    label_keys = [get_column_key(section, "name")] if "name" in section else []
    table = DataFile(section, [key, *label_keys], label_keys).table
    with section.locate_errors():
        values = table.read_numbers(key)
        if shapes and not (shapes := [shape for shape in shapes if np.prod(shape) == len(values)]):
            raise InputError(
                f"{table.source.name} has {len(values):,} rows, which is not one for each value."
            )
        if not label_keys:
            return values.reshape(shapes[0]) if shapes else values
        import pandas as pd

        return pd.Series(values, table.get_text(label_keys[0]))


def read_array_value(section: Section, key: str, *types: type, shapes: Sequence[Shape] = ()) -> Any:
    """Return the value of `key`: one of `types`, or the array of a table `{ file = ... }`."""
    if isinstance(section.items.get(key), dict):
        return read_array_section(section.get_section(key), shapes)
    return section.get_value(key, *types)
