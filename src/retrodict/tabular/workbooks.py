"""A workbook's sheet as rows of text."""

import re
from collections.abc import Iterator
from functools import reduce
from io import BytesIO
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile

from retrodict.errors import InputError, format_names, format_suggestion
from retrodict.tabular.cells import UNCALCULATED

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_workbook(path: Path, sheet: str | None, decimal: str) -> list[list[str]]:
    """Return the cells of `sheet`, or of the only sheet in use, with numbers in `decimal` form."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_path(str(path))
        names = book.sheet_names
        chosen = [name for name in names if name.casefold() == (sheet or name).casefold()]
        if not chosen:
            raise InputError(
                f"{path} has no sheet {sheet!r}, only "
                f"{format_names(names)}.{format_suggestion(sheet, names)}"
            )
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in chosen}
        used = [name for name, worksheet in sheets.items() if worksheet.height] or chosen
        if len(used) > 1:
            raise InputError(
                f"{path} has the sheets {format_names(used)}. Choose one with a sheet key."
            )
        rows = sheets[used[0]].to_python(skip_empty_area=False, preserve_errors=True)
        is_open_xml = path.suffix.lower() in (".xlsx", ".xlsm")
        uncalculated = list(_find_uncalculated(path, used[0])) if is_open_xml else []
    except (CalamineError, BadZipFile, KeyError, ElementTree.ParseError) as error:
        raise InputError(f"{path} is not a workbook that can be read: {error}.") from None
    texts = [[_format_cell(cell, decimal) for cell in row] for row in rows]
    if uncalculated:  # they may lie beyond the last value
        height, width = (1 + max(indices) for indices in zip(*uncalculated, strict=True))
        texts += [[] for _ in range(height - len(texts))]
        width = max(width, len(texts[0]))
        for row in texts:
            row += [""] * (width - len(row))
        for i, k in uncalculated:
            texts[i][k] = UNCALCULATED
    return texts


def _find_uncalculated(path: Path, sheet: str) -> Iterator[tuple[int, int]]:
    """Yield the row and column, from 0, of each formula that a program wrote without its value.

    Some write 0 for it, and ask for the workbook to be calculated when it is opened.
    """
    with ZipFile(path) as archive:
        book, links = (
            ElementTree.fromstring(archive.read(f"xl/{part}"))
            for part in ("workbook.xml", "_rels/workbook.xml.rels")
        )
        ids = {
            element.get("name"): value
            for element in book.iterfind(".//{*}sheet")
            for key, value in element.items()
            if key.endswith("}id")
        }
        target = {link.get("Id"): link.get("Target", "") for link in links}[ids[sheet]]
        content = archive.read(str(PurePosixPath("xl", target)).lstrip("/"))
    if not re.search(rb"[<:]f[ >/]", content):
        return
    is_pending = any(c.get("fullCalcOnLoad") in ("1", "true") for c in book.iterfind("{*}calcPr"))
    i = -1
    for _, row in ElementTree.iterparse(BytesIO(content)):
        if row.tag.rpartition("}")[2] != "row":
            continue
        i, k = int(row.get("r", i + 2)) - 1, -1
        for cell in row:
            letters = cell.get("r", "").rstrip("0123456789")
            k = reduce(lambda n, c: 26 * n + ord(c) - 64, letters, 0) - 1 if letters else k + 1
            if cell.find("{*}f") is not None:
                value = cell.findtext("{*}v")
                if (is_pending and value == "0") or not (value or cell.get("t") == "str"):
                    yield i, k
        row.clear()


def _format_cell(cell: object, decimal: str) -> str:
    """Return `cell` as text, with the `decimal` mark if it is a number."""
    if not isinstance(cell, float):
        return str(getattr(cell, "value", cell))  # an error has its text there
    return str(int(cell)) if cell.is_integer() else repr(cell).replace(".", decimal)
