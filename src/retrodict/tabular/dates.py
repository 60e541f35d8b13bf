"""Dates and times of day, with the order of their fields settled for a whole column."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from functools import cache

from retrodict.errors import InputError
from retrodict.numerics.arrays import validate_integer

MAX_DATE_LENGTH = 80
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in (3, 4, None)
}
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_TIMESTAMP = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
    r"(\d{1,4}([-/. ]) *\d\d?\2 *\d{1,4}"
    rf"|(?:\d{{4}}|{_DAY})\.?[-/ ]?[a-z]{{3,9}}[.,]?[-/ ]?\d{{1,4}}"
    rf"|[a-z]{{3,9}}\.?[-/ ] *{_DAY},?[-/ ] *\d{{2,4}}|\d{{8}})"
    r"(?:(?:,?\s+|[T_:-]|(?<=^\d{8})(?=(?:\d\d){1,3}$))(.+))?",
    re.IGNORECASE | re.ASCII,
)
_CLOCK = re.compile(
    r"(\d\d?)(?:(?:[: h]|\.(?=\d\d\.\d\d))?(\d\d?)(?:(?:[: ]|(?<=\.\d\d)\.)?"
    r"(\d\d?(?:[.,]\d+)?))?)?\s*(?:([ap])\.?m\.?)?\s*"
    r"(Z|UTC|GMT)?(?:([+-])(\d\d):?(\d\d)?)?",
    re.IGNORECASE | re.ASCII,
)
_FIELD = re.compile(r"\d+|[A-Za-z]{3,}")
_ISO = re.compile(r"\d{4}-\d\d-\d\d")


@dataclass(frozen=True)
class DateOptions:
    """The options that resolve an ambiguous column of dates.

    day_first: whether 01/02/2024 is in February.
    year_first: whether 24/03/15 is in the year 24 of its century.
    first_year: a two-digit year lies in the hundred years from this one.
    """

    day_first: bool | None = None
    year_first: bool | None = None
    first_year: int | None = None

    def __post_init__(self) -> None:
        for key in ("day_first", "year_first"):
            if not isinstance(value := getattr(self, key), bool | None):
                raise InputError(f"{key} must be true or false, not {value!r:.60}.")
        if self.first_year is not None:
            validate_integer(self.first_year, "first_year", 1000, 9000)

    def list_orders(self) -> list[str]:
        """Return the orders of day, month and year that these options allow."""
        if self.year_first:
            return ["ymd"]
        if self.day_first is not None:
            return ["dmy" if self.day_first else "mdy"]
        return ["dmy", "mdy"] + ["ymd"] * (self.year_first is None)


def _split_timestamp(cell: str) -> tuple[str, str]:
    """Return the date and the time of day in `cell`; two empty strings if it has no date."""
    match = _TIMESTAMP.fullmatch(cell.strip()) if len(cell) <= MAX_DATE_LENGTH else None
    return (match[1], match[3] or "") if match else ("", "")


def _parse_day(text: str, order: str, first_year: int) -> datetime | None:
    """Return the date in `text`, whose fields are in `order`, or None if it is invalid.

    A four-digit year or a month's name overrides `order` as far as it determines the fields.
    """
    fields = [text[:4], text[4:6], text[6:]] if text.isdigit() else _FIELD.findall(text)
    if len(fields) != 3:
        return None
    if fields[0].isalpha():
        order = "mdy"
    elif len(fields[0]) == 4:
        order = "ymd"
    elif fields[1].isalpha() and (order == "mdy" or len(fields[2]) == 4):
        order = "dmy"
    year, month, day = (fields[order.index(field)] for field in "ymd")
    if len(year) not in (2, 4) or len(day) > 2:
        return None
    try:
        full_year = int(year) if len(year) == 4 else first_year + (int(year) - first_year) % 100
        return datetime(full_year, _MONTHS.get(month.lower()) or int(month), int(day))
    except ValueError:
        return None


def _parse_clock(text: str) -> tuple[timedelta, timezone | None] | None:
    """Return the time since midnight, and the time zone."""
    if not (match := _CLOCK.fullmatch(text or "0")):
        return None
    hours, minutes, seconds = (float((match[i] or "0").replace(",", ".")) for i in (1, 2, 3))
    half, utc, sign, offset_hours, offset_minutes = match.groups()[3:]
    offset = timedelta(hours=int(offset_hours or 0), minutes=int(offset_minutes or 0))
    if hours > (12 if half else 24) or minutes > 59 or seconds >= 61 or offset.days:
        return None
    if half:
        hours = hours % 12 + 12 * (half in "pP")
    zone = timezone(-offset if sign == "-" else offset) if utc or sign else None
    return timedelta(hours=hours, minutes=minutes, seconds=seconds), zone


def is_clock(cell: str) -> bool:
    """Return whether `cell` is a time of day, such as 14:30 or 2:30:00 PM."""
    return ":" in cell and len(cell) <= MAX_DATE_LENGTH and bool(_parse_clock(cell.strip()))


def is_date(cell: str) -> bool:
    """Return whether `cell` is a date in some order of its fields, and cannot be a number."""
    day, clock = _split_timestamp(cell)
    if not day or cell.strip().isdigit() or (" " in day and day.replace(" ", "").isdigit()):
        return False
    orders = DateOptions().list_orders()
    return any(_parse_day(day, order, 2000) for order in orders) and bool(_parse_clock(clock))


def strip_midnight(cell: str) -> str:
    """Return a date without the time 00:00, which a spreadsheet may append to a bare date."""
    day, clock = _split_timestamp(cell)
    return day if day and not clock.strip("0:.") else cell


def parse_dates(
    cells: Sequence[str], options: DateOptions, describe_cell: Callable[[int], str]
) -> list[datetime]:
    """Return the stripped `cells` as dates. `describe_cell(index)` begins an error message."""
    if all(map(_ISO.match, cells)):
        try:
            return list(map(datetime.fromisoformat, cells))
        except ValueError:
            pass
    parts = [_split_timestamp(cell) for cell in cells]
    first_indices: dict[str, int] = {}
    for index, (day, _) in enumerate(parts):
        first_indices.setdefault(day, index)
    days = _resolve_days(
        list(first_indices), options, lambda day: describe_cell(first_indices[day])
    )
    parse_clock, dates = cache(_parse_clock), []
    for index, (day, clock) in enumerate(parts):
        if not (time := parse_clock(clock)) or (time[0].days and days[day].year == 9999):
            advice = " Write a time zone as an offset, such as -05:00." * clock[-3:].isalpha()
            raise InputError(
                f"{describe_cell(index)} has no valid time of day, such as 14:30.{advice}"
            )
        date = days[day] + time[0]
        dates.append(date.replace(tzinfo=time[1]) if time[1] else date)
    return dates


def _resolve_days(
    texts: list[str], options: DateOptions, describe_cell: Callable[[str], str]
) -> dict[str, datetime]:
    """Parse `texts` in the one order of fields that fits them all."""
    first_year, orders = options.first_year or 2000, options.list_orders()
    readings = {
        order: {text: day for text in texts if (day := _parse_day(text, order, first_year))}
        for order in orders
    }
    best_order = max(orders, key=lambda order: len(readings[order]))
    days = readings[best_order]
    for text in texts:
        if text not in days:
            raise InputError(
                f"{describe_cell(text)} is not a date like the others, or like 2024-03-31 14:30."
                + f" It was read in the order {'-'.join(best_order)}." * bool(text)
                + " Check day_first." * (bool(text) and options.day_first is not None)
            )
    other_orders = [o for o in orders if len(readings[o]) == len(days) and readings[o] != days]
    ambiguities: list[tuple[str, str]] = []
    if other_orders:
        text = next(text for text in texts if readings[other_orders[0]][text] != days[text])
        keys = "day_first = true or day_first = false"
        keys += ", or year_first = true" * ("ymd" in other_orders)
        ambiguities.append((text, f"does not show the order of its fields: give {keys}"))
    if options.first_year is None:
        problem = "has a two-digit year: give the earliest possible year, as in first_year = 1950"
        ambiguities += [(text, problem) for text in texts if not re.search(r"\d{4}", text)][:1]
    if ambiguities:
        problems = ". It also ".join(problem for _, problem in ambiguities)
        raise InputError(f"{describe_cell(ambiguities[0][0])} {problems}.")
    return days
