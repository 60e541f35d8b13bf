"""The lines, words and numbers of PEST's text files."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from retrodict.errors import InputError
from retrodict.models.external.pest.paths import resolve_path
from retrodict.numerics.printed import parse_printed
from retrodict.tabular.text import decode_text, read_bytes, split_lines

COMMENT_MARKS = ("#", "~")
_FORTRAN_NUMBER = re.compile(r"[+-]?(?:[\d.]++(?:[edq][+-]?\d++)?|\d*+\.\d*+[+-]\d{1,3})", re.I)
_WORD = re.compile(r""""([^"]*+)"|'([^']*+)'(?!\S)|(\S++)""")
_QUOTED_OR_COMMENT = re.compile(r""""[^"]*+"|(?<=\s)(#|~(?=\s|[^\W\d]))""")


class Line(NamedTuple):
    """The stripped `text` of a line that is neither blank nor a comment."""

    file_name: str
    number: int
    text: str

    @property
    def location(self) -> str:
        return f"{self.file_name}, line {self.number}"

    def build_error(self, problem: str) -> InputError:
        """Return the error for this line, which has this `problem`."""
        return InputError(f"{self.location}: {problem}")

    def strip_comment(self) -> str:
        """Return the text before any comment mark that follows white space."""
        if "#" in self.text or "~" in self.text:
            for match in _QUOTED_OR_COMMENT.finditer(self.text):
                if match[1]:
                    return self.text[: match.start()].rstrip()
        return self.text

    def split_words(self) -> list[str]:
        """Return the words before any comment. Quoted text is one word, without its quotes."""
        text = self.strip_comment()
        if '"' in text or "'" in text:
            return ["".join(groups) for groups in _WORD.findall(text)]
        return text.split()

    def parse_positive_number(self, text: str, name: str) -> float:
        """Return the value of `text`, which this line gives for `name`."""
        if not 0 < (value := parse_number(text)) < np.inf:
            raise self.build_error(f"{name} must be a positive number, not {text!r:.80}.")
        return value


def parse_number(text: str) -> float:
    """Return the value of a number as Fortran or C writes it, and NaN for any other `text`."""
    try:
        return float(text) if "_" not in text else np.nan
    except ValueError:
        text = text.strip().replace("−", "-")
        return parse_printed(text) if _FORTRAN_NUMBER.fullmatch(text) else np.nan


def parse_count(text: str) -> int | None:
    """Return the non-negative integer in `text`, or None if there is none."""
    value = parse_number(text)
    return int(value) if value >= 0 and value.is_integer() else None


def read_text_lines(path: Path, name: str) -> list[str]:
    """Return every line of the text file `path`, which error messages call `name`."""
    return split_lines(decode_text(read_bytes(path, name)), name)


def select_lines(texts: Iterable[str], file_name: str) -> list[Line]:
    """Return those of a file's `texts` that are neither blank nor comments."""
    return [
        Line(file_name, number, text)
        for number, text in enumerate(map(str.strip, texts), 1)
        if text and not text.startswith(COMMENT_MARKS)
    ]


class CaseDirectory:
    """The directory `path`, to which a case's file names are relative.

    `used_paths` collects the files that `require_file` has returned.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.used_paths = path, list[Path]()

    def find_file(self, typed_path: str) -> Path | None:
        """Return the file with this Windows or Unix path in any letter case, or None."""
        path = resolve_path(self.path, typed_path)
        try:
            return path if path.is_file() else None
        except OSError:  # such as a name that is too long
            return None

    def require_file(self, typed_path: str, line: Line, advice: str = "") -> Path:
        """Return the file that `line` names. The error for an absent one ends in `advice`."""
        if (path := self.find_file(typed_path)) is None:
            raise line.build_error(
                f"there is no file {typed_path:.200} in {self.path}. {advice}".rstrip()
            )
        self.used_paths.append(path)
        return path

    def read_names(self, typed_path: str, line: Line) -> list[str]:
        """Return, in lower case, the names in the list file that `line` names."""
        texts = read_text_lines(self.require_file(typed_path, line), typed_path)
        return [
            name
            for item in select_lines(texts, typed_path)
            for name in item.strip_comment().lower().replace(",", " ").split()
        ]
