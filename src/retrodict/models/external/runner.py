"""One run of an `Executable`, from a new directory to its predictions."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path
from types import MappingProxyType
from typing import Any

from retrodict.errors import Misconfigured, format_names
from retrodict.models.base import hash_source
from retrodict.models.external.array_inputs import ArrayInput
from retrodict.models.external.outputs import Output
from retrodict.models.external.programs import ProgramRunner
from retrodict.models.external.readers import OutputGroup, Readers, read_forecast, read_groups
from retrodict.models.external.staging import Staging, Stamp, read_stamp
from retrodict.models.external.templates import Template
from retrodict.numerics.arrays import Flags
from retrodict.system.commands import complete_program_name, get_shell_prefix

SHELL_OPERATORS = {"<", ">", ">>", "2>", "2>&1", "|", "&&"}


class Runner(ProgramRunner):
    """The function of an `Executable`. It takes that class's validated arguments."""

    present: Mapping[str, Flags] = MappingProxyType({})  # each group's rows that have a datum
    is_keyed = False  # whether the data are a dictionary

    def __init__(
        self,
        commands: list[list[str]],
        groups: Mapping[str, OutputGroup],
        *,
        files: Sequence[str],
        templates: Mapping[str, str],
        arrays: Mapping[str, Any],
        forecasts: dict[str, Readers],
        timeout: float | None,
        root: Path,
        failures: Path,
    ) -> None:
        readers = [reader for group in groups.values() for reader in group.readers]
        self._readers, self._groups, self._forecasts = readers, groups, forecasts
        self._commands = [[Template(word, "The command") for word in words] for words in commands]
        all_readers = [*readers, *(reader for group in forecasts.values() for reader in group)]
        staging = Staging(
            root,
            [_complete_name(name, root) for name in files],
            templates,
            outputs={Path(reader.file) for reader in all_readers if isinstance(reader, Output)},
            programs=[complete_program_name(words[0], root) or words[0] for words in commands],
            results=failures.parent,
            arrays=arrays,
        )
        super().__init__(staging, timeout, failures)
        # The staged files that any run has rewritten; None before the first run.
        self._rewritten: set[Path] | None = None
        reader_hashes = [repr(r) if isinstance(r, Output) else hash_source(r) for r in all_readers]
        identity = [commands, staging.texts, [*reader_hashes, *forecasts], staging.file_hashes]
        identity += [array.identity for array in staging.arrays]
        self.fingerprint = hashlib.sha256(ascii(identity).encode()).hexdigest()

    def with_keyed_outputs(self) -> "Runner":
        """Return a copy for which a reader's dictionary has an entry for each data set."""
        runner = copy(self)
        runner.is_keyed = True
        return runner

    @property
    def templates(self) -> list[Template | ArrayInput]:
        """The templates of all input files and command arguments, and the files of arrays."""
        return [
            *self._staging.arrays,
            *self._staging.templates.values(),
            *(t for command in self._commands for t in command),
        ]

    def _run_in_directory(self, directory: Path, parameters: Mapping[str, Any]) -> Any:
        staged_stamps = self._staging.write_files(directory, parameters)
        commands = ([word.render_text(parameters) for word in words] for words in self._commands)
        self._run_commands(commands, directory, directory)
        return self._read_outputs(directory, staged_stamps)

    def _explain_failure(self, arguments: list[str], directory: Path) -> str:
        for word in arguments:
            if word in SHELL_OPERATORS:
                example = json.dumps([*get_shell_prefix(), "..."])
                return f". No shell reads the command: for {word}, write {example}"
            if os.path.isfile(self._staging.root / word) and not os.path.exists(directory / word):
                return f". If it reads {word}, list that in files"
        return ""

    def _read_outputs(self, directory: Path, staged_stamps: dict[Path, Stamp]) -> Any:
        """Return the predictions, with any forecasts, from the files in `directory`.

        A staged file that the simulator rewrote in another run, but not in this one, is never read.
        """
        rewritten = {
            path
            for path, old_stamp in staged_stamps.items()
            if read_stamp(directory / path) != old_stamp
        }
        for reader in self._readers:
            if isinstance(reader, Output) and Path(reader.file) in staged_stamps.keys() - rewritten:
                raise ValueError(f"it left {reader.file} as the template made it")
        previously_rewritten = self._rewritten
        self._rewritten = rewritten | (previously_rewritten or set())
        for path in self._rewritten - rewritten:
            (directory / path).unlink()
        y = read_groups(self._groups, directory, self.present, self.is_keyed)
        extras = {name: read_forecast(group, directory) for name, group in self._forecasts.items()}
        functions = {
            name: OutputGroup([*own_functions], None)
            for name, group in self._groups.items()
            if (own_functions := [r for r in group.readers if not isinstance(r, Output)])
        }
        newly_rewritten = sorted(rewritten - (previously_rewritten or set()))
        if functions and previously_rewritten is not None and newly_rewritten:
            for path in newly_rewritten:
                (directory / path).unlink(missing_ok=True)
            try:
                read_groups(functions, directory, self.present, self.is_keyed)
            except ValueError:
                raise Misconfigured(
                    f"The simulator writes {format_names(map(str, newly_rewritten))}, but an "
                    "earlier run did not, and so an old copy was read. Take it out of files."
                ) from None
        return (y, extras) if extras else y


def _complete_name(name: Any, root: Path) -> Any:
    """Return an entry of `files`, with its extension if it names a Windows program without one."""
    if isinstance(name, str) and not os.path.exists(root / name):
        return complete_program_name(name, root) or name
    return name
