"""One run of a PEST case, from the model's arguments to its observations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.models.external.pest.commands import build_command
from retrodict.models.external.pest.interpreter import OutputReader
from retrodict.models.external.pest.parameters import ParameterTable, PriorInformation
from retrodict.models.external.pest.paths import resolve_path
from retrodict.models.external.pest.templates import InputWriter
from retrodict.models.external.programs import ProgramRunner
from retrodict.models.external.staging import Staging, interrupt_on_os_error
from retrodict.numerics.arrays import Floats, Ints
from retrodict.tabular.text import read_bytes


@dataclass(frozen=True, eq=False)
class CompiledCase:
    """The parsed files of a PEST case. Paths are relative to the root of the staged files.

    `output_indices` and `forecast_indices` select from the values of all `readers` in turn,
    followed by those of the `prior_information`.
    """

    parameters: ParameterTable
    writer: InputWriter
    input_paths: Sequence[Path]
    working_directory: Path
    commands: Sequence[str]
    readers: Sequence[OutputReader]
    output_paths: Sequence[Path]
    prior_information: PriorInformation
    output_indices: Ints
    forecast_indices: Mapping[str, int]

    def write_inputs(self, directory: Path, values: Floats) -> None:
        """Write the model's input files for the untransformed `values` of all parameters."""
        table = self.parameters
        contents = self.writer.render_files(values * table.scales + table.offsets)
        with interrupt_on_os_error():
            for path, content in zip(self.input_paths, contents, strict=True):
                (directory / path).write_bytes(content)

    def read_outputs(self, directory: Path) -> list[float]:
        """Return the values of all readers in turn, or raise `ValueError`."""
        values: list[float] = []
        for reader, relative_path in zip(self.readers, self.output_paths, strict=True):
            if not (path := resolve_path(directory, str(relative_path))).is_file():
                raise ValueError(f"it wrote no {reader.output_name}")
            values += reader.read_values(read_bytes(path, reader.output_name))
        return values


class PestRunner(ProgramRunner):
    """The function of a `PestModel`."""

    def __init__(
        self,
        case: CompiledCase,
        staging: Staging,
        fingerprint: str,
        timeout: float | None,
        failures: Path,
    ) -> None:
        super().__init__(staging, timeout, failures)
        self._case, self.fingerprint = case, fingerprint

    def _run_in_directory(self, directory: Path, parameters: Mapping[str, Any]) -> Any:
        case = self._case
        parameter_values = case.parameters.expand_arguments(parameters)
        case.write_inputs(directory, parameter_values)
        working_directory = directory / case.working_directory
        original_directory = self._staging.root / case.working_directory
        # Each is resolved in its turn, since a command may create the next one's program.
        commands = (
            build_command(line, working_directory, original_directory) for line in case.commands
        )
        self._run_commands(commands, directory, working_directory)
        equation_values = case.prior_information.evaluate_equations(parameter_values)
        values = np.concatenate([case.read_outputs(directory), equation_values])
        forecasts = {name: values[index] for name, index in case.forecast_indices.items()}
        outputs = values[case.output_indices]
        return (outputs, forecasts) if forecasts else outputs
