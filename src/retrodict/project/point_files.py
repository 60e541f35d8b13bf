"""Points from a table or from a PEST pilot-point file."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from retrodict.errors import InputError
from retrodict.models.axes import POSITION_NAMES
from retrodict.probability.sites import NAME_COLUMN, VALUE_COLUMN, ZONE_COLUMN
from retrodict.project.sections import Section
from retrodict.storage.files import validate_path
from retrodict.tabular.cells import is_number
from retrodict.tabular.layout import Key, clean_heading
from retrodict.tabular.sources import MAX_HEADER_ROWS, Source, open_source
from retrodict.tabular.table import Table
from retrodict.tabular.tokeniser import is_comment

if TYPE_CHECKING:
    import pandas as pd

HEADINGS = {  # that identify each column, without any unit in brackets
    "x": ("x", "easting"),
    "y": ("y", "northing"),
    "z": ("z",),
    NAME_COLUMN: ("name", "id"),
    ZONE_COLUMN: ("zone",),
    VALUE_COLUMN: ("value", "parval1"),
}
SUMMARY_NAMES = ("total", "totals", "sum", "mean", "average")
PEST_COLUMNS = (NAME_COLUMN, "x", "y", ZONE_COLUMN, VALUE_COLUMN)
PEST_3D_COLUMNS = (NAME_COLUMN, "x", "y", "z", ZONE_COLUMN, VALUE_COLUMN)
POINT_KEYS: dict[str, tuple[type, ...]] = {
    "coordinates": (list,),
    **dict.fromkeys(("name", "zone"), (str, int)),
    **dict.fromkeys(("sheet", "delimiter", "decimal"), (str,)),
}


def read_points(
    path: str | PathLike[str],
    *,
    coordinates: Sequence[str | int] | None = None,
    name: str | int | None = None,
    zone: str | int | None = None,
    sheet: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
) -> "pd.DataFrame":
    """Return the points of a table or of a PEST pilot-point file, for a field or for pilot points.

    The DataFrame has the columns x, y, z, zone and value where the file has them, and any names as
    its index.

    coordinates, name, zone: the columns of one to three coordinates, of the names and of the zones,
        by heading or by number from 1. By default, those with the headings above.
    sheet, delimiter, decimal: as for a project's data.
    """
    import pandas as pd

    source = open_source(validate_path(path, "path"), sheet, delimiter, decimal)
    keys = _find_columns(source, is_required=coordinates is None)
    if coordinates is not None:
        if not (isinstance(coordinates, list | tuple) and 1 <= len(coordinates) <= 3):
            raise InputError(
                f"coordinates must list one to three columns, not {coordinates!r:.80}."
            )
        keys = dict(zip(POSITION_NAMES, coordinates, strict=False)) | {
            role: key for role, key in keys.items() if role not in POSITION_NAMES
        }
    keys |= {k: key for k, key in [(NAME_COLUMN, name), (ZONE_COLUMN, zone)] if key is not None}
    for key in keys.values():
        if not (type(key) is int and key >= 1) and not (isinstance(key, str) and key.strip()):
            raise InputError(f"A column is a heading or a number from 1, not {key!r:.60}.")
    label_keys = [keys[role] for role in (NAME_COLUMN, ZONE_COLUMN) if role in keys]
    table = Table(source, list(keys.values()), labels=label_keys, decimal=decimal)
    columns: dict[str, Any] = {}
    for role in [role for role in HEADINGS if role in keys and role != NAME_COLUMN]:
        is_text = role == ZONE_COLUMN and not table.has_mostly(is_number, keys[role])
        columns[role] = table.get_text(keys[role]) if is_text else table.read_numbers(keys[role])
        if role != VALUE_COLUMN and not is_text:
            for row in np.flatnonzero(np.isnan(columns[role]))[:1]:
                raise InputError(f"{table.locate_row(int(row))}: the point has no {role}.")
    index = None
    if NAME_COLUMN in keys:
        index = pd.Index(table.get_text(keys[NAME_COLUMN]), name="point")
        for row in np.flatnonzero(index.duplicated())[:1]:
            raise InputError(
                f"{table.locate_row(int(row))}: a second point is named {index[row]!r}."
            )
        if index[-1].casefold() in SUMMARY_NAMES:
            raise InputError(
                f"{table.locate_row(-1)}: {index[-1]!r} is not a point. Delete the row."
            )
    return pd.DataFrame(columns, index)


def _find_columns(source: Source, is_required: bool) -> dict[str, Key]:
    """Return the column of each role of `HEADINGS`: by the headings, or else by the first row.

    With `is_required`, raises `InputError` if there is no column x.
    """
    samples = []
    for delimiter in source.delimiters:
        rows: list[list[str]] = []
        with suppress(InputError):  # raised again when the table is read, with its own delimiter
            rows.extend(row for _, row in islice(source.split(delimiter), MAX_HEADER_ROWS))
        samples.append([row for row in rows if "".join(row).strip()])
    candidates = [_match_headings(row) for rows in samples for row in rows]
    if keys := max([keys for keys in candidates if "x" in keys], key=len, default={}):
        return keys
    if not is_required:
        return max(candidates, key=len, default={})
    first_rows = [next((row for row in rows if not is_comment(row[0])), []) for rows in samples]
    words = max(first_rows, key=lambda row: sum(map(is_number, row)), default=[])
    words = [word for word in words if word.strip()]
    for roles in (POSITION_NAMES[: len(words)], PEST_COLUMNS, PEST_3D_COLUMNS):
        if words and len(roles) == len(words) and all(map(is_number, words[roles[0] != "x" :])):
            return {role: number for number, role in enumerate(roles, 1)}
    raise InputError(
        f"{source.name} has no column headed x, and its rows are not PEST's name, x, y, zone and "
        'value. Name the columns, as in coordinates = ["East", "North"].'
    )


def _match_headings(row: list[str]) -> dict[str, Key]:
    """Return the heading in `row` of each role of `HEADINGS` that it has."""
    headings = {
        clean_heading(cell).replace("[", "(").partition("(")[0].strip().casefold(): cell
        for cell in row[:100]
    }
    return {
        role: clean_heading(headings[name])
        for role, names in HEADINGS.items()
        for name in reversed(names)
        if name in headings
    }


def read_points_section(section: Section) -> "pd.DataFrame":
    """Return the points of the table `{ file = ... }`, whose keys are those of `read_points`."""
    section.validate_keys("file", *POINT_KEYS)
    options = {k: section.get_value(k, *types) for k, types in POINT_KEYS.items() if k in section}
    with section.locate_errors():
        return read_points(section.path.parent / section.get_value("file", str), **options)
