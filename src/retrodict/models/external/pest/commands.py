"""A PEST command line, perhaps written for Windows, as a command that runs on this system."""

import os
import re
import shlex
import shutil
from pathlib import Path

from retrodict.errors import Misconfigured
from retrodict.models.external.pest.paths import is_absolute_path, resolve_path
from retrodict.system.commands import (
    BATCH_EXTENSIONS,
    IS_WINDOWS,
    PYTHON_NAMES,
    find_program,
    get_shell_prefix,
)

SHELL_BUILTINS = ("cd", "export", "set", "source", ".", "exec", "ulimit")
_SEPARATORS = ("&&", "||", "|", ";", "&")  # after which a program's name follows
_OPERATOR = re.compile(r"\d?>&\d|\d?>>?|<|&&|\|\||[|;&]")
_WORD = re.compile(rf"""{_OPERATOR.pattern}|(?:"[^"]*"|'[^']*'|[^\s<>|;&])+""")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")
_EXPANSION = re.compile(r"[$*?`]|^\w+=|^~")


def _remove_quotes(word: str) -> str:
    """Return `word` without its pairs of quotes. A backslash is never an escape."""
    return _QUOTED.sub(lambda match: match[1] or match[2] or "", word)


def list_words(line: str) -> list[str]:
    """Return the words and the shell operators of the command `line`, without quotes."""
    return [_remove_quotes(word) for word in _WORD.findall(line)]


def unwrap_command(line: str, directory: Path) -> str:
    """Return `line` without quotes around the whole of it, unless they enclose a file's name."""
    if _QUOTED.fullmatch(line := line.strip()) and not os.path.isfile(
        resolve_path(directory, line[1:-1])
    ):
        return line[1:-1]
    return line


def build_command(line: str, directory: Path, original_directory: Path) -> list[str]:
    """Return the program and the arguments that run `line` in `directory`.

    `directory` is a copy of `original_directory`. Only a line that needs a shell gets one.
    Raises `Misconfigured` if a program is missing or cannot run on this system.
    """
    typed_words = _WORD.findall(line)
    needs_shell = typed_words[0] in SHELL_BUILTINS or any(
        _OPERATOR.fullmatch(word) or _EXPANSION.search(_QUOTED.sub("", word))
        for word in typed_words
    )
    if IS_WINDOWS:
        return [*get_shell_prefix(), line] if needs_shell else list_words(line)
    words: list[str] = []
    is_program = follows_directory = True
    for typed_word in typed_words:
        word = _remove_quotes(typed_word)
        if needs_shell and (_OPERATOR.fullmatch(typed_word) or _EXPANSION.search(typed_word)):
            words.append(typed_word)
            is_program = word in _SEPARATORS or (is_program and "=" in word)
            continue
        follows_directory &= not (is_program and word in SHELL_BUILTINS)
        if is_program and follows_directory:
            translated = _resolve_program(word, directory, original_directory)
        else:
            translated = [_resolve_argument(word, directory)]
        words += map(shlex.quote, translated) if needs_shell else translated
        is_program = False
    return [*get_shell_prefix(), " ".join(words)] if needs_shell else words


def _resolve_argument(word: str, directory: Path) -> str:
    """Return `word`, spelled as on disk if it is the path of a file in a Windows spelling."""
    if word.lower() == "nul":
        return os.devnull
    if not re.search(r"[\\/]|\w\.\w", word) or is_absolute_path(word):
        return word
    path = resolve_path(directory, word)
    is_path = os.path.exists(path) or ("\\" in word and os.path.isdir(path.parent))
    is_respelled = is_path and not os.path.exists(directory / word)
    return os.path.relpath(path, directory) if is_respelled else word


def _resolve_program(name: str, directory: Path, original_directory: Path) -> list[str]:
    """Return the words that start the program `name` on a POSIX system.

    For a Windows program NAME.exe, they start this system's NAME if there is one.
    """
    stem = name[:-4] if name.lower().endswith(".exe") else name
    windows_file = None
    for candidate in dict.fromkeys([name, stem, f"{stem}.exe", f"{stem}.bat"]):
        is_bare = not re.search(r"[\\/]", candidate)
        if is_bare and candidate == stem and (shutil.which(stem) or stem in PYTHON_NAMES):
            return [find_program(stem, [])]
        paths = (resolve_path(base, candidate) for base in (directory, original_directory))
        if path := next(filter(os.path.isfile, paths), None):
            if words := _build_start_words(path, path.is_relative_to(directory)):
                return words
            windows_file = windows_file or path.name
    base_name = re.split(r"[\\/]", stem)[-1]
    if (windows_file or name != stem) and (
        program := shutil.which(base_name) or shutil.which(base_name.lower())
    ):
        return [program]
    if windows_file:
        raise Misconfigured(
            f"The model command {name!r} is the Windows file {windows_file}, which cannot run on "
            "this system. Name a program or a shell script for this system in the control file."
        )
    raise Misconfigured(
        f"The model command {name!r} is neither in {original_directory} nor on the PATH."
    )


def _build_start_words(path: Path, is_copy: bool) -> list[str]:
    """Return the words that start the file `path`, or none if only Windows can run it.

    An archive may have lost the file's execute permission, which is restored if it `is_copy`.
    """
    try:
        with path.open("rb") as file:
            header = file.read(256)
        if is_copy and not os.access(path, os.X_OK):
            path.chmod(0o700)
    except OSError:
        return [str(path)]  # starting it reports the cause
    is_script = header.startswith(b"#!")
    if header.startswith(b"MZ") or (path.suffix.lower() in BATCH_EXTENSIONS and not is_script):
        return []
    if path.suffix.lower() == ".py" and not (is_script and b"\r" not in header):
        return [find_program("python", []), str(path)]
    return [str(path)] if is_script or b"\0" in header else ["sh", str(path)]
