"""The files of a PEST case: where they are, and whether they agree with the control file."""

import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from retrodict.errors import InputError, format_names, format_suggestion
from retrodict.models.external.pest.instructions import InstructionFile
from retrodict.models.external.pest.paths import is_absolute_path, resolve_path
from retrodict.tabular.text import read_bytes

MAX_LISTED_NAMES = 5


class FilePair(NamedTuple):
    """A template or an instruction file and its model file, as typed in the control file.

    `location` is the control file and the line, with which error messages begin.
    """

    pest_file: str
    model_file: str
    location: str = ""

    def build_error(self, problem: str) -> InputError:
        """Return the error for this pair, which has this `problem`."""
        return InputError(f"{self.location}: {problem}" if self.location else problem)

    def read_pest_file(self, directory: Path) -> bytes:
        """Return the content of the template or the instruction file."""
        try:
            return read_bytes(resolve_path(directory, self.pest_file), self.pest_file)
        except ValueError as error:
            raise self.build_error(str(error)) from None

    def resolve_model_file(self, directory: Path) -> Path:
        """Return the absolute path of the model file, for the control file in `directory`."""
        if is_absolute_path(self.model_file):
            raise self.build_error(
                f"The model file {self.model_file} has an absolute path, but each run has its own "
                "copy of the directory. Make the path relative, also in the model's own files."
            )
        if os.path.isdir(path := resolve_path(directory, self.model_file)) or "\0" in str(path):
            raise self.build_error(f"The model file {self.model_file!r} is not a file's path.")
        return path


def resolve_input_files(directory: Path, templates: Sequence[FilePair]) -> list[Path]:
    """Return the distinct paths that `templates` write, for the control file in `directory`."""
    paths = [pair.resolve_model_file(directory) for pair in templates]
    writers: dict[str, FilePair] = {}
    for pair, path in zip(templates, paths, strict=True):
        if (earlier := writers.setdefault(str(path).lower(), pair))[:2] != pair[:2]:
            raise pair.build_error(
                f"Both {earlier.pest_file} and {pair.pest_file} write {pair.model_file}."
            )
    return paths


def select_staged_trees(directory: Path, used_paths: Iterable[Path]) -> tuple[Path, list[str]]:
    """Return the common ancestor of `directory` and `used_paths`, and its entries to copy.

    These are `directory`, and each other entry that leads to a used path. If such a path is
    directly in the ancestor, all the files beside it are copied too.
    """
    outside_paths = [path for path in used_paths if not path.is_relative_to(directory)]
    root = Path(os.path.commonpath([directory, *outside_paths]))
    trees = {directory} | {
        root.joinpath(*path.relative_to(root).parts[:1]) for path in outside_paths
    }
    if any(path.parent == root and not path.is_dir() for path in outside_paths):
        trees |= {path for path in root.iterdir() if path.is_file()}
    return root, sorted(str(path.relative_to(root)) for path in trees if path.exists())


def format_name_sample(names: Sequence[str]) -> str:
    """Return the first few of `names`, and the count of the others."""
    other_count = len(names) - MAX_LISTED_NAMES
    return format_names(names[:MAX_LISTED_NAMES]) + f" and {other_count:,} more" * (other_count > 0)


def index_observations(
    files: Sequence[InstructionFile], names: Collection[str], allows_unknown: bool
) -> dict[str, int]:
    """Return the index of each observation among the values that `files` read in turn.

    Raises `InputError` unless each of `names` is read exactly once, and no other is.
    """
    indices: dict[str, int] = {}
    locations: list[str] = []
    known_names = set(names)
    for file in files:
        for item in file.observations:
            location = f"{file.file_name}, line {item.line_number}"
            if item.name in indices:
                raise InputError(
                    f"{location}: the observation {item.name!r} is already read in "
                    f"{locations[indices[item.name]]}."
                )
            if not (item.name in known_names or allows_unknown):
                raise InputError(
                    f"{location}: the control file has no observation {item.name!r:.210}."
                    + format_suggestion(item.name[:200], names)
                )
            indices[item.name] = len(locations)
            locations.append(location)
    if missing := [name for name in names if name not in indices]:
        raise InputError(
            f"No instruction file reads the observation {format_name_sample(missing)}. The "
            f"instruction files are {format_name_sample([file.file_name for file in files])}."
        )
    return indices
