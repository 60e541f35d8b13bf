"""Finding a command's program, and quoting its arguments for this system's shell."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

IS_WINDOWS = os.name == "nt"
BATCH_EXTENSIONS = (".bat", ".cmd")
PROGRAM_EXTENSIONS = (".com", ".exe", *BATCH_EXTENSIONS)  # those that CreateProcess can start
PYTHON_NAMES = ("python", "python3")


def _list_file_names(name: str) -> list[str]:
    """Return the file names that the program `name` may have, in order of preference."""
    if not IS_WINDOWS or name.lower().endswith(PROGRAM_EXTENSIONS):
        return [name]
    configured = os.environ.get("PATHEXT", "").lower().split(";")
    extensions = [extension for extension in configured if extension in PROGRAM_EXTENSIONS]
    return [name + extension for extension in extensions or PROGRAM_EXTENSIONS] + [name]


def complete_program_name(name: str, directory: Path) -> str | None:
    """Return `name` with any extension that its file in `directory` has; None without a file."""
    return next((n for n in _list_file_names(name) if os.path.isfile(directory / n)), None)


def _search_path_variable(name: str) -> str | None:
    """Return the program to start if `name` is on the PATH, and otherwise None."""
    if not IS_WINDOWS:
        return name if shutil.which(name) else None
    # `shutil.which` would also search the caller's working directory.
    for directory in (Path(entry.strip('"')) for entry in os.get_exec_path() if entry):
        file_name = complete_program_name(name, directory) or ""
        if file_name.lower().endswith(PROGRAM_EXTENSIONS) and not _is_store_stub(name, directory):
            return os.path.abspath(directory / file_name)
    return None


def _is_store_stub(name: str, directory: Path) -> bool:
    """Return whether `name` is the python.exe of Windows that only opens the Microsoft Store."""
    is_alias = name in PYTHON_NAMES and directory.name == "WindowsApps"
    return is_alias and not any(directory.glob("PythonSoftwareFoundation.*"))


def find_program(name: str, directories: Sequence[Path]) -> str:
    """Return what to start for the program `name`, which is `name` itself if nothing is found.

    A bare name is sought on the PATH first, and then like a path in `directories`. A missing
    `python` or `python3` is this interpreter, since systems differ in which of the two they have.
    """
    local_paths = (str(d / n) for d in directories if (n := complete_program_name(name, d)))
    local_path = next(local_paths, None)
    if os.path.dirname(name):
        return local_path or name
    if not (local_path or IS_WINDOWS or name in PYTHON_NAMES):
        return name  # `exec` searches the PATH itself
    fallback = sys.executable if name in PYTHON_NAMES else name
    return _search_path_variable(name) or local_path or fallback


def quote_argument(argument: str) -> str:
    """Return `argument` as one word for a POSIX shell, or on Windows for cmd.exe."""
    if not IS_WINDOWS:
        return shlex.quote(argument)
    if re.fullmatch(r'[^\s"&|<>^()%]+', argument):
        return argument
    # A program's own parser takes backslashes before a quote for escapes.
    escaped = re.sub(r'(\\*)("|\Z)', lambda match: 2 * match[1] + 2 * match[2], argument)
    if argument.count("%") > 1:  # cmd.exe expands %NAME% even between quotes
        escaped = re.sub(r"(\\*)%", r'\1\1"^%"', escaped)
    return f'"{escaped}"'


def build_command_line(command: Sequence[str]) -> str:
    """Return the Windows command line that passes each word of `command` unchanged."""
    if not command[0].lower().endswith(BATCH_EXTENSIONS):
        return subprocess.list2cmdline(command)
    if not os.path.isfile(command[0]):  # cmd.exe itself would start, and exit with status 1
        raise FileNotFoundError(2, "No such file or directory")
    interpreter = quote_argument(os.environ.get("COMSPEC", "cmd.exe"))
    return f'{interpreter} /d /s /c "{" ".join(map(quote_argument, command))}"'


def get_shell_prefix() -> list[str]:
    """Return the words that make the next one a shell command."""
    return ["cmd", "/c"] if IS_WINDOWS else ["sh", "-c"]
