"""A project's `[parameter_table]`: a file with a row for each named scalar and its prior."""

from collections.abc import Collection, Iterator
from math import isnan
from typing import Any

from retrodict.errors import InputError
from retrodict.probability.priors import MAX_PARAMETERS
from retrodict.project.sections import Section
from retrodict.tabular import cells
from retrodict.tabular.layout import clean_heading, find_layout
from retrodict.tabular.sources import Source, open_source
from retrodict.tabular.tokeniser import Row, is_comment

TEXT_HEADINGS = ("name", "prior")
IGNORED_HEADINGS = ("comment", "description", "group", "note", "remark", "unit")  # or plural


class RowSection(Section):
    """The cells of one row by heading. `name` says which row it is."""

    def _qualify_key(self, key: str) -> str:
        return f"{self.name}, column {key!r}" if key else self.name


def read_parameter_tables(project: Section, used_names: Collection[str]) -> dict[str, Section]:
    """Return the row of each parameter in the tables of `project`, none of them in `used_names`."""
    entries: dict[str, Section] = {}
    has_tables = "parameter_table" in project
    for section in project.get_list("parameter_table", dict) if has_tables else ():
        for name, row in _read_table(section):
            if name in entries or name in used_names:
                first = entries.get(name)
                location = f"{first.path}, {first.name}" if first else "[parameters]"
                raise row.build_error("", f"{name!r} already has a prior, in {location}.")
            entries[name] = row
    names = {*entries, *used_names}
    for row in entries.values():
        for key, cell in row.items.items():
            if isinstance(cell, str) and key != "prior" and cell not in names:
                raise row.build_error(key, f"{cell!r:.60} is neither a number nor a parameter.")
    return entries


def _read_table(section: Section) -> Iterator[tuple[str, Section]]:
    """Yield the name and the other filled cells of each row of the file that `section` names."""
    section.validate_keys("file", "sheet", "delimiter", "decimal")
    path = section.path.parent / section.get_value("file", str)
    sheet, delimiter, decimal = (
        section.get_value(key, str, default=None) for key in ("sheet", "delimiter", "decimal")
    )
    with section.locate_errors():
        source = open_source(path, sheet, delimiter, decimal)
        headings, rows, delimiter = _read_rows(source)
    columns = [
        (index, heading)
        for index, heading in enumerate(headings)
        if heading not in TEXT_HEADINGS and heading.removesuffix("s") not in IGNORED_HEADINGS
    ]
    decimal = decimal or cells.detect_decimal(row[i] for _, row in rows for i, _ in columns)
    name_index, prior_index = map(headings.index, TEXT_HEADINGS)
    ambiguous_marks = "" if decimal else ",." if delimiter == ";" else ","
    for line, row in rows:
        items: dict[str, Any] = {"prior": row[prior_index].strip()}
        entry = RowSection(path, source.locate_line(line).rpartition(", ")[2], items)
        for index, heading in columns:
            cell = row[index].strip()
            if any(mark in cell for mark in ambiguous_marks) and cells.has_ambiguous_mark(cell):
                raise entry.build_error(
                    heading,
                    f"the mark in {cell!r} may be for decimals or thousands. Say which marks "
                    'decimals, with decimal = "," or decimal = ".".',
                )
            number = cells.parse_number(cell, decimal or ".")
            if number is None or not isnan(number):  # text names a parent
                items[heading] = cell if number is None else number
                if cell.isdecimal() and len(cell) < 16:  # a fixed count stays a whole number
                    items[heading] = int(cell)
        if not (name := row[name_index].strip()):
            raise entry.build_error("name", "this cell is empty.")
        yield name, entry


def _read_rows(source: Source) -> tuple[list[str], list[Row], str]:
    """Return the headings in lower case, the rows with a cell for each, and the delimiter."""
    layout = find_layout(source, TEXT_HEADINGS, None)
    headings = [clean_heading(cell).casefold() for cell in layout.headings]
    for heading in filter(None, headings):
        if headings.count(heading) > 1:
            location = source.locate_line(layout.first_line - 1)
            raise InputError(f"{location} has two columns headed {heading!r}.")
    rows = []
    for line, row in source.split(layout.delimiter):
        if line < layout.first_line or not "".join(row).strip() or is_comment(row[0]):
            continue
        if "".join(row[layout.width :]).strip() or (layout.is_spaced and len(row) < layout.width):
            raise InputError(
                f"{source.locate_line(line)} has {len(row)} cells for {layout.width} headings. "
                "Write NA in an empty cell, and quote a cell that has the delimiter in it."
            )
        rows.append((line, row + [""] * (layout.width - len(row))))
        if len(rows) > MAX_PARAMETERS:
            raise InputError(f"{source.name} has over {MAX_PARAMETERS:,} rows, which is the limit.")
    if not rows:
        raise InputError(f"{source.name} has no parameter under its headings.")
    return headings, rows, layout.delimiter
