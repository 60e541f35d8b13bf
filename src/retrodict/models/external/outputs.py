"""`Output`: where a simulator's run leaves its predictions, and which reader takes them."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any

from retrodict.errors import InputError, ModelError, format_names
from retrodict.models.external.formats.arrayfiles import read_array_entries
from retrodict.models.external.formats.listings import RunHistory, read_listing_entries
from retrodict.models.external.formats.markers import find_blocks, strip_borders
from retrodict.models.external.formats.tables import read_table_entries
from retrodict.models.external.names import Entry, Name, format_part, is_date_part
from retrodict.numerics.arrays import validate_integer
from retrodict.tabular.dates import DateOptions, is_date, parse_dates
from retrodict.tabular.layout import Key
from retrodict.tabular.sources import validate_dialect
from retrodict.tabular.text import decode_text, read_bytes, split_lines

LOG = "retrodict.log"  # in a run's directory: what its commands printed
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*+m")
_ALWAYS_SHOWN = ("file", "column", "name", "after", "until", "on", "last")
_TEXT_KEYS = ("column", "after", "until", "on", "delimiter", "decimal")


@dataclass(frozen=True)
class Output:
    """Where a run leaves predictions. By default, on each line of `file` that holds only numbers.

    column: a heading or a number from 1; or a list of them.
    name: the column or columns that name each number. Without `column`, or with several, the
        table is in wide form, and each number's heading is a further part of its name.
    after: read only the table that follows a line with this text, each time that it appears.
    until: the text of the line that ends such a table. By default, the first line with no data.
    on: read only what follows this text, on each line that has it.
    last: of several tables or lines that are so marked, read only the last.
    key: the dotted path to the numbers in a JSON file. `name` then has such paths too.
    variable: the array in a netCDF, HDF5 or .npz file. `name` then has its coordinates.
    index: the part of that array to read, as in `[-1, ":", 0]`.
    delimiter, decimal, day_first, year_first, first_year: what the file does not settle.
    """

    file: str
    _: KW_ONLY
    column: Key | Sequence[Key] | None = None
    name: Key | Sequence[Key] | None = None
    after: str | None = None
    until: str | None = None
    on: str | None = None
    last: bool = False
    key: str | None = None
    variable: str | None = None
    index: int | Sequence[int | str] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    day_first: bool | None = None
    year_first: bool | None = None
    first_year: int | None = None
    _history: RunHistory = field(default_factory=RunHistory, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for key in ("file", "after", "until", "on", "key", "variable"):
            value = getattr(self, key)
            is_required = key == "file" or value is not None
            if is_required and not (isinstance(value, str) and value.strip()):
                raise InputError(f"An output's {key} must be text, not {value!r:.80}.")
        for key, validate in [
            ("column", _validate_key),
            ("name", _validate_key),
            ("index", _validate_index),
        ]:
            if isinstance(value := getattr(self, key), list | tuple) and value:
                object.__setattr__(self, key, tuple(validate(item, key) for item in value))
            elif value is not None:
                object.__setattr__(self, key, validate(value, key))
        validate_dialect(self.delimiter, self.decimal)
        self._get_date_options()
        text_keys = [key for key in _TEXT_KEYS if getattr(self, key)] if self._is_array else []
        has_numbered_names = any(isinstance(key, int) for key in _as_tuple(self.name))
        for is_broken, rule in [
            (self.after and self.on, "after and on exclude each other"),
            (self.key and self.variable, "key and variable exclude each other"),
            (self.until and not self.after, "until needs an after"),
            (self.last and not (self.after or self.on), "last needs an after or an on"),
            (self.on and self._is_table, "on takes one column and any names, by number"),
            (text_keys, f"{format_names(text_keys)} is for text, not for JSON or an array"),
            (self._is_array and has_numbered_names, "name must be a key or a variable"),
            (self.index is not None and not self._is_array, "index needs a key or a variable"),
        ]:
            if is_broken:
                raise InputError(f"In the output {self.file!r}, {rule}.")

    def __repr__(self) -> str:
        """Checkpoints identify a model by this text, so an option that is not set adds nothing."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        shown = [f"{k}={v!r}" for k, v in values.items() if k in _ALWAYS_SHOWN or v is not None]
        return f"Output({', '.join(shown)})"

    @property
    def _is_array(self) -> bool:
        return bool(self.key or self.variable) or self.file.lower().endswith((".npy", ".npz"))

    @property
    def _is_table(self) -> bool:
        """Whether the columns are found by their headings, or are several."""
        has_heading = any(isinstance(key, str) for key in _as_tuple(self.name))
        return (
            has_heading
            or isinstance(self.column, str | tuple)
            or bool(self.name and not self.column)
        )

    def _get_date_options(self) -> DateOptions:
        """Return the validated options for the dates in the file."""
        return DateOptions(self.day_first, self.year_first, self.first_year)

    def read(self, directory: Path, names: Sequence[Name] = ()) -> list[Entry]:
        """Return each number after its name: text, which may be empty, or a tuple of parts.

        `names` are the data's, if they are matched by name. A failed run raises ModelError.
        """
        if not (path := Path(directory, self.file)).is_file():
            file_names = sorted(p.name for p in Path(directory).glob("*") if p.name != LOG)
            raise ModelError(
                f"it wrote no {self.file}. Its folder holds {format_names(file_names[:8])}, "
                f"and what it printed is in {LOG!r}"
            )
        try:
            if not self._is_array:
                return self._format_names(self._read_text(path, names), names)
            entries = read_array_entries(
                path,
                self.file,
                self.key,
                self.variable,
                index=_as_tuple(self.index),
                name_keys=_as_tuple(self.name),
                data_names=names,
            )
            return self._format_names(entries, names)
        except InputError as error:
            raise (ModelError(error) if type(error) is InputError else error) from None

    def _read_text(self, path: Path, names: Sequence[Name]) -> list[Entry]:
        """Return the entries of the text file `path`. An error says if it seems binary or JSON."""
        text = decode_text(read_bytes(path, self.file)).replace("−", "-")
        try:
            return self._parse_text(text, names)
        except (InputError, ModelError) as error:
            if "\0" in text[:1000]:
                advice = "It is UTF-16 without a byte-order mark, or binary: give its variable"
            elif self.file.lower().endswith(".json") and not (self.after or self.on):
                advice = 'For JSON, give key; key = "." is the whole file'
            else:
                raise
            raise ModelError(f"{str(error).rstrip('.')}. {advice}") from None

    def _parse_text(self, text: str, names: Sequence[Name]) -> list[Entry]:
        """Return the entries of `text`, from the reader that the options select."""
        text = _COLOUR_CODE.sub("", text) if "\x1b" in text else text
        blocks = find_blocks(
            self.file, split_lines(text, self.file), self.after, self.until, self.on
        )
        blocks, name_keys = list(map(strip_borders, blocks[-self.last :])), _as_tuple(self.name)
        has_no_columns = names and not (self.name or self.column or self.on)
        if has_no_columns and (names[0][1:] or names[0][0].casefold() in text.casefold()):
            name_keys = tuple(range(1, len(names[0])))  # wide form, as MODFLOW 6 writes it
        elif not self._is_table:
            assert not isinstance(self.column, str | Sequence)
            return read_listing_entries(
                self.file,
                blocks,
                self.column,
                name_keys,
                self.delimiter,
                self.decimal,
                self._history,
            )
        return [
            entry
            for block in blocks
            for entry in read_table_entries(
                self.file,
                block,
                _as_tuple(self.column),
                name_keys,
                names,
                self.delimiter,
                self.decimal,
            )
        ]

    def _format_names(self, entries: list[Entry], names: Sequence[Name]) -> list[Entry]:
        """Spell the dates in the names of `entries` as the data's `names` have them."""
        if not (names and any(map(is_date_part, names[0]))):
            return entries
        parts = [_as_tuple(name) for name, _ in entries]
        texts = [
            text
            for text in dict.fromkeys(p for name_parts in parts for p in name_parts)
            if is_date(text)
        ]
        dates = parse_dates(texts, self._get_date_options(), lambda i: f"{self.file}: {texts[i]!r}")
        spellings = dict(zip(texts, map(format_part, dates), strict=True))
        return [
            (tuple(spellings.get(part, part) for part in name_parts), value)
            for name_parts, (_, value) in zip(parts, entries, strict=True)
        ]


def _as_tuple(value: Any) -> tuple[Any, ...]:
    """Return `value` as a tuple, which is empty for None."""
    return value if isinstance(value, tuple) else () if value is None else (value,)


def _validate_key(value: Any, option: str) -> Key:
    """Return `value` as a heading or a column number. `option` names it in an error."""
    if isinstance(value, str) and value.strip():
        return value
    return validate_integer(value, f"An output's {option}, if it is not a heading,")


def _validate_index(value: Any, option: str) -> int | str:
    """Return `value` as an integer or ":". `option` names it in an error."""
    if isinstance(value, str) and value == ":":
        return value
    return validate_integer(value, f'An output\'s {option}, if it is not ":",', -(2**62), 2**62)
