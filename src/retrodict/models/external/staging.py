"""The files with which each run of a simulator begins."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from glob import glob
from os import PathLike
from pathlib import Path
from typing import Any

from retrodict.errors import InputError, Interrupted
from retrodict.models.external.array_inputs import ArrayInput
from retrodict.models.external.templates import Template
from retrodict.system.guard import remove_directory

SKIPPED_NAMES = (".git", "__pycache__")
MAX_HASHED_BYTES = 2**26  # a larger file is identified by its size and modification time

Stamp = tuple[int, int] | None  # a file's size and modification time, if it exists


class Staging:
    """Copies of `files` and filled `templates`, from the directory `root`, and `arrays`.

    The `outputs` are never copied: a stale one from a manual run must not be read as new.
    `programs` are watched for edits even if they are not copied, and `results` is never entered.
    """

    def __init__(
        self,
        root: Path,
        files: Sequence[str],
        templates: Mapping[str, str],
        *,
        outputs: Collection[Path],
        programs: Sequence[str],
        results: Path,
        arrays: Mapping[str, Any] | None = None,
    ) -> None:
        self.root, self._results = root, results
        self.templates: dict[Path, Template] = {}
        self._modes: dict[Path, int] = {}
        self.texts: list[tuple[str, str]] = []
        for target, source in templates.items():
            try:
                text = (root / source).read_bytes().decode(errors="surrogateescape")
            except (OSError, TypeError) as error:
                raise InputError(
                    f"Cannot read the template {source!r}: {error}. The file to write comes "
                    'first, as in "input.txt" = "input.tpl".'
                ) from None
            self.templates[path := validate_relative_path(target, "templates")] = Template(
                text, str(source)
            )
            self._modes[path] = (root / source).stat().st_mode
            self.texts.append((target, text))
        self.arrays: list[ArrayInput] = []
        for target, source in (arrays or {}).items():
            if (path := validate_relative_path(target, "arrays")) in self.templates:
                raise InputError(f"Both templates and arrays write {str(target)!r}. Remove one.")
            self.arrays.append(ArrayInput(path, source))
        listed = [
            path
            for name in files
            for path in self._expand_pattern(validate_relative_path(name, "files"))
        ]
        all_paths = dict.fromkeys(path for name in listed for path in self._walk_tree(name))
        self.copies = [
            path for path in all_paths if path not in outputs and path not in self.templates
        ]
        program_paths = [root / name for name in programs]
        sources = [root / path for path in self.copies]
        sources += [
            path for path in program_paths if os.path.isfile(path) and path.is_relative_to(root)
        ]
        self._stamps = {path: read_stamp(path) for path in sources if not path.is_dir()}
        self.file_hashes = [(str(path.relative_to(root)), _hash_file(path)) for path in sources]

    def _expand_pattern(self, name: Path) -> list[Path]:
        """Return `name` if it exists, and otherwise the paths that it matches as a pattern."""
        if (self.root / name).exists():
            return [name]
        if not any(character in str(name) for character in "*?["):
            raise InputError(f"files has {str(name)!r}, but {self.root / name} does not exist.")
        matches = sorted(map(Path, glob(str(name), root_dir=self.root, recursive=True)))
        paths = [
            path
            for path in matches
            if not any(self._is_skipped(self.root / part) for part in (path, *path.parents[:-1]))
        ]
        if not paths:
            raise InputError(f"files has {str(name)!r}, which matches nothing in {self.root}.")
        return paths

    def _is_skipped(self, path: Path) -> bool:
        """Return whether `path` is a cache, a result, a cyclic link or a broken link."""
        is_result = path == self._results or (path / "checkpoint.sqlite").exists()
        is_loop = path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())
        return path.name in SKIPPED_NAMES or is_result or is_loop or not path.exists()

    def _walk_tree(self, name: Path) -> Iterator[Path]:
        """Yield the relative path `name`, and those below it that are not skipped."""
        yield name
        path = self.root / name
        for child in sorted(path.iterdir()) if path.is_dir() else ():
            if not self._is_skipped(child):
                yield from self._walk_tree(name / child.name)

    @contextmanager
    def open_directory(self) -> Iterator[Path]:
        """Yield an empty directory for one run, and remove it afterwards."""
        directory = create_run_directory()
        try:
            yield directory
        finally:
            remove_directory(directory)

    def write_files(self, directory: Path, parameters: Mapping[str, Any]) -> dict[Path, Stamp]:
        """Write the copies, the templates and the arrays to `directory`; return their stamps."""
        for path in [path for path, stamp in self._stamps.items() if read_stamp(path) != stamp][:1]:
            raise Interrupted(f"{path} was changed while the model was in use")
        contents = {
            path: template.render_text(parameters).encode(errors="surrogateescape")
            for path, template in self.templates.items()
        }
        for array in self.arrays:
            contents |= array.render_files(parameters)
        written = list(contents)
        now = time.time()  # what a run may rewrite is dated earlier, so that any rewriting shows
        with interrupt_on_os_error():
            for parent in {path.parent for path in [*self.copies, *contents]}:
                (directory / parent).mkdir(parents=True, exist_ok=True)
            for path in self.copies:
                if (self.root / path).is_dir():
                    (directory / path).mkdir(exist_ok=True)
                elif path not in contents:
                    shutil.copy(self.root / path, directory / path)
                    os.utime(directory / path, (now - 4,) * 2)
                    written.append(path)
            for path, content in contents.items():
                (directory / path).write_bytes(content)
                if path in self._modes:
                    (directory / path).chmod(self._modes[path] | 0o600)
                os.utime(directory / path, (now - 2,) * 2)  # after the copies, as make expects
        return {path: read_stamp(directory / path) for path in written}


def create_run_directory() -> Path:
    """Return a new, empty directory in the temporary directory."""
    with interrupt_on_os_error():
        return Path(tempfile.mkdtemp(prefix="retrodict-"))


def validate_relative_path(name: Any, argument_name: str) -> Path:
    """Return `name` as a path that stays within a run's directory."""
    if not isinstance(name, str | PathLike) or Path(name).anchor or ".." in Path(name).parts:
        raise InputError(
            f"{argument_name} has {name!r}, but must be a relative path without '..', so that it "
            "lies inside each run's own folder."
        )
    return Path(name)


def read_stamp(path: Path) -> Stamp:
    """Return the size and modification time of `path`, or None if it does not exist."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns


def _hash_file(path: Path) -> str:
    """Return the SHA-256 of `path`; of a large file, its size and modification time."""
    if path.is_dir():
        return ""
    try:
        if (stat := path.stat()).st_size > MAX_HASHED_BYTES:
            return f"{stat.st_size} {stat.st_mtime_ns}"
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


@contextmanager
def interrupt_on_os_error() -> Iterator[None]:
    """Turn an `OSError` into `Interrupted`: a full disk is not a failure of the parameters."""
    try:
        yield
    except OSError as error:
        raise Interrupted(f"a run's folder could not be written ({error})") from None
