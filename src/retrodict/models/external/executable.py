"""A program in any language as a model."""

import copy
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.errors import InputError, format_names
from retrodict.models.axes import Axes, Coordinate, Dimension, OutputDescription
from retrodict.models.base import Capability
from retrodict.models.blackbox import BlackBox
from retrodict.models.external.outputs import Output
from retrodict.models.external.readers import build_output_groups, build_readers
from retrodict.models.external.runner import Runner
from retrodict.models.layout import Layout, validate_names
from retrodict.models.no_data import NoDataArgument
from retrodict.numerics.arrays import Flags, validate_positive_number
from retrodict.storage.files import validate_path

Reader = str | Output | Callable[[Path], Any]
PathArgument = str | PathLike[str]


class Executable(BlackBox):
    """A program that runs in a new directory, with copies of `files` and filled `templates`.

    command: a program and its arguments, or several such lists to run in turn, with no shell.
    files: files, directories and patterns to copy, each to the same relative path.
    templates: {file to write: template}, in which `{{name}}` stands for a parameter.
    arrays: {file to write: parameter}, for a file that holds a whole array, one row on each line.
        `{layer}` in its name gives a file for each layer, and ".npy" NumPy's format.
        {"parameter": name, "keyword": "PERMX"} writes a keyword block, as Eclipse reads it.
    output: a file's name, an `Output`, or a function of the run's directory; or a list of them.
        For several data sets, a dictionary of those.
    names: the data's names, to match the outputs by name rather than by order. A name
        may be a tuple, such as (site, time). For several data sets, a dictionary of those.
    forecasts: {name: as `output`}, for what the same run writes beside the data.
    timeout: seconds after which a run is ended. It is tried once more.
    folder: the directory to which the paths are relative.
    failures: where failed runs' directories are kept. By default, the temporary directory.
    no_data: what the program writes where it has no result, as for `BlackBox`.
    """

    capabilities = BlackBox.capabilities | {Capability.TEXT_OUTPUTS, Capability.PROGRAM}

    def __init__(
        self,
        command: Sequence[str] | Sequence[Sequence[str]],
        *,
        output: Reader | Sequence[Reader] | Mapping[str, Reader | Sequence[Reader]],
        files: Sequence[str] = (),
        templates: Mapping[str, str] | None = None,
        arrays: Mapping[str, str | Mapping[str, str]] | None = None,
        names: Iterable[Any] | None = None,
        forecasts: Mapping[str, Reader | Sequence[Reader]] | None = None,
        timeout: float | None = None,
        folder: PathArgument = ".",
        failures: PathArgument | None = None,
        no_data: NoDataArgument = "auto",
    ) -> None:
        if not isinstance(forecasts or {}, Mapping):
            raise InputError(f"forecasts must be a dictionary of outputs, not {forecasts!r:.80}.")
        if not isinstance(templates or {}, Mapping):
            raise InputError(f"templates must be a dictionary of paths, not {templates!r:.80}.")
        if not isinstance(arrays or {}, Mapping):
            raise InputError(f"arrays must be a dictionary of parameters, not {arrays!r:.80}.")
        validate_names(forecasts or {}, "forecast")
        groups = build_output_groups(output, names)
        self._names = groups[""].names if "" in groups else None
        self._runner = Runner(
            _validate_commands(command),
            groups,
            files=[files] if isinstance(files, str) or not isinstance(files, Iterable) else files,
            templates=templates or {},
            arrays=arrays or {},
            forecasts={name: build_readers(reader) for name, reader in (forecasts or {}).items()},
            timeout=None if timeout is None else validate_positive_number(timeout, "timeout"),
            root=validate_path(folder, "folder").resolve(),
            failures=validate_path(failures or tempfile.gettempdir(), "failures").resolve(),
        )
        super().__init__(self._runner, no_data=no_data)

    def __call__(self, /, **parameters: Any) -> Any:
        self.check_parameters(Layout.from_values(parameters))
        return super().__call__(**parameters)

    def describe_outputs(self) -> OutputDescription:
        if not self._names:
            return OutputDescription()
        columns = np.array(self._names).T
        if len(columns) == 1 and len(set(self._names)) == len(self._names):
            return OutputDescription(Axes.from_labels(None, columns[0]))
        coordinates = tuple(Coordinate(None, (0,), column) for column in columns)
        return OutputDescription(Axes((Dimension(len(self._names)),), coordinates))

    def build_masked_function(self, present: Flags | Mapping[str, Flags]) -> Callable[..., Any]:
        """Return the model's function, which may return NaN in rows that are not `present`.

        If `output` is a dictionary, so is `present`.
        """
        runner = copy.copy(self._runner)
        runner.present = present if isinstance(present, Mapping) else {"": present}
        return runner

    @property
    def argument_names(self) -> Collection[str]:
        return {name for template in self._runner.templates for name in template.names}

    def check_parameters(self, layout: Layout) -> None:
        for template in self._runner.templates:
            template.check_parameters(layout)
        used = self.argument_names
        if unused := [name for name in self.select_arguments(layout) if name not in used]:
            raise InputError(
                f"No template or command holds {format_names(unused)}, so the simulator would "
                f"never receive it. Write {{{{{unused[0]}}}}} where its value goes, or list "
                "it in arrays."
            )


def _validate_commands(command: Any) -> list[list[str]]:
    """Return `command` as a list of commands, or raise `InputError`."""

    def is_command(words: Any) -> bool:
        """Return whether `words` is a non-empty list or tuple of strings."""
        return (
            isinstance(words, list | tuple)
            and bool(words)
            and all(isinstance(word, str) for word in words)
        )

    commands = [command] if is_command(command) else command
    if not (isinstance(commands, list | tuple) and commands and all(map(is_command, commands))):
        raise InputError(
            'command must be a list of words, such as ["./simulate", "input.txt"], or a list of '
            f"such lists, not {command!r:.80}."
        )
    return [list(words) for words in commands]
