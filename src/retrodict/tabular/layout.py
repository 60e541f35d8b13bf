"""The delimiter of a table, its first row, and the indices of the requested columns."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import chain, islice, takewhile, zip_longest
from typing import NamedTuple

from retrodict.errors import InputError, format_names, format_suggestion
from retrodict.tabular.cells import (
    detect_decimal,
    is_malformed_number,
    is_missing,
    is_number,
    is_remark,
    is_text,
    is_value,
    parse_number,
)
from retrodict.tabular.sources import MAX_HEADER_ROWS, SHEET, Source
from retrodict.tabular.tokeniser import JOINED, SPACES, WIDE_GAPS, Row, is_comment

MAX_HEADING_CANDIDATES = 20  # for each delimiter
MAX_PROFILED_ROWS = 24  # from which the kind of each column is inferred
MAX_UNIT_LENGTH = 3  # a heading this short may recur in the row of units, as "s" does
_UNSPLIT_NUMBERS = re.compile(r"[\d.eE:/+-]*+[\s,;|][\d\s.,;:/|eE+-]*+")

Key = str | int  # a heading, or a column's number from 1


class Layout(NamedTuple):
    """The delimiter of a table, and the positions of its data and requested columns."""

    delimiter: str
    first_line: int  # of the rows below the headings
    width: int
    indices: list[int]  # of the requested columns
    headings: list[str]  # empty if there are none
    sample: list[Row]  # the first rows that are not blank, from the top of the file
    is_found_by_headings: bool = False

    @property
    def is_spaced(self) -> bool:
        """Whether white space separates the cells, so that none can be empty."""
        return self.delimiter == SPACES or (len(self.delimiter) > 1 and self.delimiter != SHEET)

    @property
    def body(self) -> list[list[str]]:
        """The sample's rows from `first_line`, without comments."""
        return [r for line, r in self.sample if line >= self.first_line and not is_comment(r[0])]


def find_layout(source: Source, keys: Sequence[Key], decimal: str | None) -> Layout:
    """Return the layout under which the first rows of `source` best form a table with `keys`."""
    samples = {delimiter: _read_sample(source, delimiter) for delimiter in source.delimiters}
    if any(isinstance(key, str) for key in keys):
        return _find_by_headings(source, samples, keys)
    return _find_by_numbers(source, samples, [int(key) - 1 for key in keys], decimal)


def clean_heading(cell: str) -> str:
    """Return `cell` without a comment's mark and redundant white space."""
    return " ".join((cell.strip().lstrip("#%!/") or cell).split())


def find_heading(row: Sequence[str], heading: str) -> list[int]:
    """Return the indices of the cells of `row` that are `heading`; in any case if none is exact."""
    expected = (exact := clean_heading(heading)).casefold()
    if expected.partition(" ")[0] not in "".join(row).casefold():
        return []
    indices = [i for i, cell in enumerate(row) if clean_heading(cell).casefold() == expected]
    return [i for i in indices if clean_heading(row[i]) == exact] or indices


def _read_filled_rows(source: Source, delimiter: str) -> Iterator[Row]:
    """Return the rows of `source` that are not blank."""
    return ((line, row) for line, row in source.split(delimiter) if "".join(row).strip())


def _read_sample(source: Source, delimiter: str) -> list[Row]:
    """Return the first MAX_HEADER_ROWS rows of `source` that are not blank."""
    sample: list[Row] = []
    with suppress(InputError):  # raised again when the table is read, if `delimiter` is chosen
        sample.extend(islice(_read_filled_rows(source, delimiter), MAX_HEADER_ROWS))
    return sample


def _has_value(row: list[str], indices: Sequence[int]) -> bool:
    """Return whether `row` has a number, a date or a time at one of `indices`."""
    return any(i < len(row) and is_value(row[i]) for i in indices)


def _find_by_headings(source: Source, samples: dict[str, list[Row]], keys: Sequence[Key]) -> Layout:
    """Return the layout whose row of headings has `keys` and best fits the rows below it.

    A title, a comment or a row of units may hold the same words as the headings.
    """
    names = [key for key in keys if isinstance(key, str)]

    def find_candidates(delimiter: str) -> Iterator[Layout]:
        """Yield a layout for each row that could hold the headings, under `delimiter`."""
        for index, (line, row) in enumerate(samples[delimiter]):
            if not all(find_heading(row, k) if isinstance(k, str) else k <= len(row) for k in keys):
                continue
            if index == 0 or not all(map(is_value, row)):  # a datum may equal a numeric heading
                indices = [find_heading(row, k)[0] if isinstance(k, str) else k - 1 for k in keys]
                yield Layout(delimiter, line + 1, len(row), indices, row, samples[delimiter], True)

    def score_layout(layout: Layout) -> tuple[int, ...]:
        """Return the key by which the most plausible `layout` is the largest."""
        widths = [len(row) for row in layout.body if _has_value(row, layout.indices)]
        prefers_last = max(map(len, names)) > MAX_UNIT_LENGTH or any(map(is_number, names))
        return (
            widths.count(layout.width),
            len(widths),
            not is_comment(layout.headings[0]),
            not layout.is_spaced,
            layout.first_line if prefers_last else -layout.first_line,
            -layout.width * layout.is_spaced,
        )

    candidates = [c for d in samples for c in islice(find_candidates(d), MAX_HEADING_CANDIDATES)]
    if not candidates:
        raise _build_heading_error(source, samples, names)
    layout = max(candidates, key=score_layout) if candidates[1:] else candidates[0]
    for name in names:
        if len(find_heading(layout.headings, name)) > 1:
            raise InputError(
                f"{source.locate_line(layout.first_line - 1)} has two columns headed {name!r}. "
                "Give the column by its number, from 1."
            )
    return layout


def _find_by_numbers(
    source: Source, samples: dict[str, list[Row]], indices: list[int], decimal: str | None
) -> Layout:
    """Return the layout whose rows are most regular and have values in the columns `indices`."""
    layouts = {
        delimiter: layout
        for delimiter, sample in samples.items()
        if delimiter != JOINED and (layout := _find_body(delimiter, sample, indices))
    }
    if not layouts:
        raise InputError(f"{source.name} has no row of numbers with {max(indices) + 1} columns.")
    if "," in layouts and len(layouts) > 1:
        rows = layouts[","].body
        if decimal == "," and not any("," in cell for cell in chain(*rows)):
            del layouts[","]
        elif decimal is None and layouts[","].width == 2 and all(map(_is_one_number, rows)):
            raise InputError(
                f"{source.name}: its commas may separate columns, or mark decimals. Say which "
                'with decimal = "." or decimal = ",".'
            )
    scores = {delimiter: _score_body(layout) for delimiter, layout in layouts.items()}
    layout = layouts[max(scores, key=scores.__getitem__)]
    if layout.delimiter == SPACES and scores.get(WIDE_GAPS) == scores[SPACES]:
        wide = layouts[WIDE_GAPS]
        rows = [row for row in wide.body if len(row) == wide.width != layout.width]
        if names := [cell for row in rows[:1] for cell in row if " " in cell and is_text(cell)]:
            raise InputError(
                f"{source.name}: the space in {names[0]!r:.40} may separate two columns, or lie "
                'within a name. Give delimiter = " " if it separates, or else quote the names.'
            )
    if _has_count_row(source, layout):
        return layout._replace(first_line=layout.first_line + 1)
    return layout


def _is_one_number(row: list[str]) -> bool:
    """Return whether `row` may be one number that was split at its decimal comma."""
    return parse_number(",".join(row), ",") is not None


def _find_body(delimiter: str, sample: list[Row], indices: list[int]) -> Layout | None:
    """Return the layout from the first typical row, or from irregular data directly above it."""
    rows = [(line, row) for line, row in sample if not is_comment(row[0])]
    filled = [row for _, row in rows if len(row) > max(indices) and _has_value(row, indices)]
    if not filled:
        return None
    width = Counter(map(len, reversed(filled))).most_common(1)[0][0]
    value_indices = find_columns([row for row in filled if len(row) == width], is_value)

    def is_data(row: list[str]) -> bool:
        """Return whether `row` holds data, rather than headings or text."""
        if len(row) > width and value_indices[1:] and all(is_value(row[i]) for i in value_indices):
            return True
        if len(row) != width:  # a row of a spaced table that lacks a value has no cell for it
            return len(row) >= min(width, 2) and is_value(row[0]) and not is_text(row[-1])
        # A heading may begin with a digit, but the others beside it do not.
        if any(is_malformed_number(row[i]) for i in value_indices if is_text(row[i])):
            return all(is_missing(row[i]) or is_malformed_number(row[i]) for i in value_indices)
        return _has_value(row, value_indices) or not any(is_text(row[i]) for i in value_indices)

    def is_typical(row: list[str]) -> bool:
        """Return whether `row` is complete, and has a value and no text where values belong."""
        is_complete = len(row) == width and not any(is_text(row[i]) for i in value_indices)
        return is_complete and _has_value(row, indices)

    start = next((i for i, (_, row) in enumerate(rows) if is_typical(row)), len(rows))
    while start and (is_data(rows[start - 1][1]) or start == len(rows)):
        start -= 1
    first_line = rows[start][0]
    above = [row for line, row in sample if line < first_line and len(row) == width]
    candidates = [row for row in above[-3:] if not any(map(is_value, row))]
    # OpenFOAM heads the columns of its probes with their numbers, in a comment.
    candidates = candidates or [r for r in above[-1:] if is_comment(r[0]) and is_remark(r[0])]
    headings = max(candidates, key=lambda row: sum(map(is_text, row)), default=[])
    return Layout(delimiter, first_line, width, indices, headings, sample)


def find_columns(rows: list[list[str]], predicate: Callable[[str], bool]) -> list[int]:
    """Return the indices of the columns in which most cells that are not missing pass the test."""
    columns = zip_longest(*rows[:: 1 + len(rows) // MAX_PROFILED_ROWS], fillvalue="")
    votes = (
        sum(1 if predicate(c) else -1 for c in cells if not is_missing(c)) for cells in columns
    )
    return [i for i, vote in enumerate(votes) if vote > 0]


def _score_body(layout: Layout) -> tuple[bool, int, bool, bool]:
    """Return a sort key that is larger for a layout whose rows are more regular."""
    rows = layout.body
    above = [row for line, row in layout.sample if line < layout.first_line][-1:]
    even_fraction = [*map(len, rows)].count(layout.width) / len(rows)
    # Tabs that only align the columns leave empty headings, and rows of several lengths.
    if layout.delimiter == "\t" and any("" in row for row in above):
        is_even = even_fraction == 1
    else:
        is_even = even_fraction >= 0.5 or not layout.is_spaced
    cells = (cell.strip() for row in rows[:MAX_PROFILED_ROWS] for cell in row)
    unsplit_count = sum(bool(_UNSPLIT_NUMBERS.fullmatch(c)) and is_text(c) for c in cells)
    return is_even, -unsplit_count, layout.width > 1, [*map(len, above)] == [layout.width]


def _has_count_row(source: Source, layout: Layout) -> bool:
    """Return whether the first row holds the number of rows below it, and perhaps of columns."""
    (first, *below), width = layout.body, layout.width
    counts = [int(c) for c in takewhile(lambda c: re.fullmatch(r"\s*\d{1,9}\s*", c, re.A), first)]
    rest = [cell for cell in first[len(counts) :] if cell.strip()]
    if not (counts and below and all(map(is_text, rest[:1]))):
        return False
    row_count = len(below)
    if len(layout.sample) == MAX_HEADER_ROWS and max(counts) >= row_count:
        rows = _read_filled_rows(source, layout.delimiter)
        row_count = sum(line > layout.first_line and not is_comment(row[0]) for line, row in rows)
    next_cells = [cell for row in below for cell in row[len(counts) :][:1]]
    has_remark = bool(rest) and not any(map(is_text, next_cells))
    is_short = len(first) < width or (len(counts) < width and has_remark)
    has_integers = any(all(c.strip().isdigit() for c in row[: len(counts)]) for row in below)
    is_outlier = _is_outlier(counts[0], [row[0] for row in below])
    if counts in ([row_count, width], [width, row_count]):
        is_certain = is_short or not has_integers or not (rest or len(counts) == width)
    elif counts[0] == row_count and (is_short or is_outlier or not has_integers or width == 1):
        is_certain = is_short or (is_outlier and not has_integers and len(counts) == 1)
    elif counts[1:] == [width] and (is_short or (is_outlier and not has_integers)):
        is_certain = False
    else:
        return False
    if not is_certain:
        raise InputError(
            f"{source.locate_line(layout.first_line)} may be data, or a count of the {row_count:,} "
            "rows below it. Put # before a count. If it is data, give the columns headings."
        )
    return True


def _is_outlier(value: float, column: list[str]) -> bool:
    """Return whether `value` is further from the numbers in `column` than their range."""
    decimal = detect_decimal(column) or "."
    numbers = [x for c in column if is_number(c) and (x := parse_number(c, decimal)) is not None]
    if len(numbers) < 3:
        return False
    low, high = min(numbers), max(numbers)
    return not 2 * low - high <= value <= 2 * high - low


def _build_heading_error(
    source: Source, samples: dict[str, list[Row]], names: list[str]
) -> InputError:
    """Return the error for a heading in `names` that `source` lacks.

    It lists the row that most resembles `names`, or else the one that heads the most values.
    """
    candidates: list[tuple[int, list[str]]] = []
    for delimiter, sample in samples.items():
        if body := _find_body(delimiter, sample[:200], [0]) or _find_body(
            delimiter, sample[:200], [1]
        ):
            candidates.append((sum(map(is_value, body.body[0])), body.headings))
        candidates += [(0, row) for _, row in sample[:20]]
    candidates = [(count, row[:200]) for count, row in candidates if any(map(is_text, row))]
    if not candidates:
        return InputError(f"{source.name} has no headings. Give columns by number, from 1.")

    def score_headings(candidate: tuple[int, list[str]]) -> tuple[float, int, int]:
        """Return the key by which the row most like the requested names is the largest."""
        cells = [cell[:80].lower() for cell in candidate[1]]
        similarity = sum(
            max(SequenceMatcher(None, name.lower(), cell).ratio() for cell in cells)
            for name in names
            if format_suggestion(name, cells)
        )
        return similarity, candidate[0], -sum(map(len, cells))

    headings = [
        clean_heading(cell)[:80] for cell in max(candidates, key=score_headings)[1] if cell.strip()
    ]
    name = next((name for name in names if not find_heading(headings, name)), names[0])
    return InputError(
        f"{source.name} has no column {name!r}. Its headings seem to be "
        f"{format_names(headings[:20])}."
        f"{format_suggestion(name, headings)} A column can also be given by its number, from 1."
    )
