"""A file's bytes to lines of text."""

from math import inf
from pathlib import Path
from unicodedata import normalize

from retrodict.errors import InputError

MAX_FILE_BYTES = 2**30
MAX_LINE_LENGTH = 2**26
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


def read_bytes(path: Path, name: str) -> bytes:
    """Return the content of `path`, which error messages call `name`."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{name} is over the limit of {MAX_FILE_BYTES:,} bytes.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None


def decode_text(content: bytes) -> str:
    """Decode by the byte-order mark, else as UTF-8 if that is valid, else as Windows-1252."""
    from charset_normalizer import from_bytes

    # A one-byte sample disables the language statistics, which misjudge short tables.
    matches = from_bytes(
        content,
        cp_isolation=ENCODINGS,
        steps=1,
        chunk_size=1,
        threshold=inf,
        preemptive_behaviour=False,
    )
    return str(matches.best())


def split_lines(text: str, name: str) -> list[str]:
    """Split at Unix, Windows and classic Mac line ends, and drop a DOS end-of-file character."""
    text = normalize("NFC", text.rstrip("\x1a"))  # macOS may write a letter and its accent apart
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    if len(text) > MAX_LINE_LENGTH and max(map(len, lines)) > MAX_LINE_LENGTH:
        raise InputError(f"{name} has a line over the limit of {MAX_LINE_LENGTH:,} characters.")
    return lines
