"""A TOML table whose errors name the file and the key."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import date, datetime
from pathlib import Path
from typing import Any, Self

from retrodict.errors import InputError, format_names, format_suggestion

MAX_PROJECT_BYTES = 2**24
REQUIRED: Any = object()
NUMBER = (int, float)
TYPE_DESCRIPTIONS = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
    date: "a date such as 2024-03-31",
    datetime: "one with a time, without quotes",
}
SYNTAX_HINTS = {  # a pattern in an invalid line of TOML, and the advice for it
    r"[“”‘’„]": 'Write straight quotes, as in "text".',
    r"\\": "Write paths with / in place of \\.",
    r"=\s*[+-]?\d+,\d": "Write decimals with a point.",
    r"[=,\[]\s*[+-]?(\.\d|\d+\.(?!\d))": "Write a digit on each side of a point, as in 0.5.",
    r"\d\s*%": "Write a fraction, such as 0.05 for 5%.",
    r"=\s*(?!true|false|inf|nan)[^\W\d]": "Put text in quotes, and true and false in lower case.",
}


class Section:
    """The table at `name`, a dotted key, in the file `path`."""

    def __init__(self, path: Path, name: str, items: Mapping[str, Any]) -> None:
        self.path, self.name, self.items = path, name, items

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Return the top-level table of the TOML file `path`."""
        try:
            if path.stat().st_size > MAX_PROJECT_BYTES:
                raise InputError(
                    f"{path} is over {MAX_PROJECT_BYTES:,} bytes, the limit for a project."
                )
            return cls(path, "", tomllib.loads(text := path.read_text("utf-8-sig")))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text, as TOML must be. Save it so.") from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(
                f"{path} is not valid TOML: {error}.{_describe_syntax_error(text, error)}"
            ) from None

    def __contains__(self, key: str) -> bool:
        return key in self.items

    def _qualify_key(self, key: str) -> str:
        """Return the dotted path of `key` from the top of the file."""
        return ".".join(filter(None, [self.name, key]))

    def build_error(self, key: str, message: str) -> InputError:
        """Return an `InputError` with `message`, prefixed with the file and `key`."""
        return InputError(
            ", ".join(filter(None, [str(self.path), self._qualify_key(key)])) + f": {message}"
        )

    @contextmanager
    def locate_errors(self, key: str = "") -> Iterator[None]:
        """Prefix the file and `key` to an `InputError` that does not name the file yet."""
        try:
            yield
        except InputError as error:
            if str(error).startswith(str(self.path)):
                raise
            raise self.build_error(key, str(error)) from None

    def validate_keys(self, *keys: str) -> None:
        """Raise `InputError` if the table has a key that is not among `keys`."""
        for key in self.items:
            if key not in keys:
                raise self.build_error(
                    key,
                    "there is no such key. Choose from "
                    f"{format_names(keys)}.{format_suggestion(key, keys)}",
                )

    def get_value(self, key: str, *types: type, default: Any = REQUIRED) -> Any:
        """Return the value of `key`, which must have one of `types`, or else `default`."""
        if key not in self.items and default is not REQUIRED:
            return default
        if type(value := self.items.get(key, REQUIRED)) in types:
            return value
        expected = " or ".join(
            TYPE_DESCRIPTIONS[k] for k in types if not (k is int and float in types)
        )
        if value is REQUIRED:
            raise self.build_error(key, f"this key is missing. It takes {expected}.")
        raise self.build_error(key, f"this must be {expected}, not {value!r:.60}.")

    def get_section(self, key: str, default: Any = REQUIRED, advice: str = "") -> "Section":
        """Return the table `key`. `advice` is shown if it is missing or is not a table."""
        if advice and not isinstance(self.items.get(key), dict):
            problem = (
                f"must be a table, not {self.items[key]!r:.60}" if key in self else "is missing"
            )
            raise self.build_error(key, f"this {problem}. {advice}")
        return Section(
            self.path, self._qualify_key(key), self.get_value(key, dict, default=default)
        )

    def get_list(self, key: str, *types: type) -> list[Any]:
        """Return the value or values of `key` as a list, with tables as sections named from 1."""
        value = self.get_value(key, list, *types)
        items = (
            {f"{key}[{i}]": v for i, v in enumerate(value, 1)}
            if isinstance(value, list)
            else {key: value}
        )
        if not items:
            raise self.build_error(key, "this list is empty.")
        item_section = Section(self.path, self.name, items)
        return [
            item_section.get_section(k)
            if isinstance(item_section.get_value(k, *types), dict)
            else items[k]
            for k in items
        ]


def _describe_syntax_error(text: str, error: Exception) -> str:
    """Return a hint on the likely cause of `error`, and the line of `text` that raised it."""
    match = re.search(r"at line (\d+)", str(error))
    line = (text.split("\n")[int(match[1]) - 1] if match else text.rpartition("\n")[2]).strip()
    hints = [
        hint
        for pattern, hint in SYNTAX_HINTS.items()
        if re.search(pattern, line.partition(" #")[0])
    ]
    return "".join(f" {hint}" for hint in hints[:1]) + f"\n    {line:.120}" * bool(line)


def get_column_key(section: Section, name: str) -> str | int:
    """Return the heading or the column number, from 1, under the key `name`."""
    key = section.get_value(name, str, int)
    if (isinstance(key, int) and key < 1) or not str(key).strip():
        raise section.build_error(name, "a column is a heading, or a number from 1.")
    return key
