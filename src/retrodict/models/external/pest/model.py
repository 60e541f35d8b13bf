"""A PEST case as a model."""

import hashlib
import os
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from retrodict.errors import InputError
from retrodict.models.base import Capability
from retrodict.models.blackbox import BlackBox
from retrodict.models.ensemble_table import EnsembleTable
from retrodict.models.external.pest.case import (
    FilePair,
    format_name_sample,
    index_observations,
    resolve_input_files,
    select_staged_trees,
)
from retrodict.models.external.pest.commands import list_words, unwrap_command
from retrodict.models.external.pest.instructions import parse_instructions
from retrodict.models.external.pest.interpreter import OutputReader
from retrodict.models.external.pest.numbers import NumberStyle
from retrodict.models.external.pest.parameters import ParameterTable, PriorInformation
from retrodict.models.external.pest.paths import resolve_path
from retrodict.models.external.pest.runner import CompiledCase, PestRunner
from retrodict.models.external.pest.templates import InputWriter, parse_template
from retrodict.models.external.reused_staging import ReusedStaging
from retrodict.models.layout import Layout, validate_names
from retrodict.numerics.arrays import validate_positive_number

__all__ = ["FilePair", "ParameterTable", "PestModel"]

MAX_ROUNDING_ERROR = 2e-3  # relative, of a value in a template's field; a larger one is noted


class PestModel(BlackBox):
    """The model of a control file in `directory`, which runs in a copy of that directory.

    All names are in lower case. A malformed or inconsistent file raises `InputError`.

    commands: the command lines, which run in turn.
    outputs: the observations and the labels of `equations`, in the order of the returned vector.
    equations: the prior information, as {label: {parameter: factor}}.
    forecasts: the observations that each run also returns as forecasts.
    unweighted: the observations that are NaN, and do not fail the run, if they are not numbers.
    has_point, force_decimal, fill_zeros: as for `NumberStyle`.
    delimiters: further characters that separate the items of an output file.
    allows_unused: accept a parameter in no template, and an unknown observation in an instruction.
    excluded: files that are copied, but are not part of the model's fingerprint.
    timeout, failures: as for `Executable`.
    """

    capabilities = BlackBox.capabilities | {Capability.TEXT_OUTPUTS, Capability.PROGRAM}

    def __init__(
        self,
        directory: Path,
        *,
        commands: Sequence[str],
        templates: Sequence[FilePair],
        instructions: Sequence[FilePair],
        parameters: ParameterTable,
        outputs: Sequence[str],
        equations: Mapping[str, Mapping[str, float]] = MappingProxyType({}),
        forecasts: Sequence[str] = (),
        unweighted: Collection[str] = (),
        has_point: bool = True,
        force_decimal: bool = False,
        fill_zeros: bool = False,
        delimiters: str = "",
        allows_unused: bool = False,
        excluded: Collection[Path] = (),
        timeout: float | None = None,
        failures: Path | None = None,
    ) -> None:
        directory, failures = directory.resolve(), Path(failures or tempfile.gettempdir()).resolve()
        timeout = None if timeout is None else validate_positive_number(timeout, "timeout")
        validate_names(forecasts, "forecast")
        commands = [unwrap_command(line, directory) for line in commands]
        if not (commands and all(map(list_words, commands))):
            raise InputError(f"The model command line must name a program, not {commands!r:.80}.")
        style = NumberStyle(has_point, force_decimal, fill_zeros)
        writer = _build_writer(directory, templates, parameters, style, allows_unused)
        files = [parse_instructions(p.read_pest_file(directory), p.pest_file) for p in instructions]
        observations = [name for name in [*outputs, *forecasts] if name not in equations]
        indices = index_observations(files, dict.fromkeys(observations), allows_unused)
        indices |= {label: index for index, label in enumerate(equations, len(indices))}

        input_paths = resolve_input_files(directory, templates)
        output_paths = [pair.resolve_model_file(directory) for pair in instructions]
        model_paths = [*input_paths, *output_paths]
        root, trees = select_staged_trees(
            directory, [*model_paths, *_list_outside_arguments(directory, commands)]
        )
        omitted = {path.relative_to(root) for path in model_paths}
        staging = ReusedStaging(root, trees, omitted, failures.parent)
        optional_names = frozenset(unweighted)
        self.case = case = CompiledCase(
            parameters,
            writer,
            [path.relative_to(root) for path in input_paths],
            directory.relative_to(root),
            commands,
            [
                OutputReader(file, pair.model_file, delimiters, optional_names)
                for file, pair in zip(files, instructions, strict=True)
            ],
            [path.relative_to(root) for path in output_paths],
            PriorInformation(list(equations.values()), parameters),
            np.array([indices[name] for name in outputs], int),
            {name: indices[name] for name in forecasts},
        )
        self._observation_names = _list_observation_columns(outputs, equations)
        self.notes = _list_rounding_notes(writer, parameters)
        excluded_paths = {os.path.realpath(directory / path) for path in excluded}
        file_hashes = [
            item
            for item in staging.file_hashes
            if item[1] and os.path.realpath(root / item[0]) not in excluded_paths
        ]
        fingerprint = _compute_fingerprint(case, [style, delimiters, dict(equations), file_hashes])
        super().__init__(PestRunner(case, staging, fingerprint, timeout, failures))

    def __call__(self, /, **parameters: Any) -> Any:
        self.check_parameters(Layout.from_values(parameters))
        return super().__call__(**parameters)

    @property
    def argument_names(self) -> Collection[str]:
        return self.case.parameters.arguments.keys()

    def check_parameters(self, layout: Layout) -> None:
        expected_shapes = self.case.parameters.argument_shapes
        shapes = {name: layout.argument_shapes[name] for name in self.select_arguments(layout)}
        if unknown := [name for name in shapes if name not in expected_shapes]:
            raise InputError(
                f"The PEST model has no parameter {format_name_sample(unknown)}: it takes "
                f"{format_name_sample(list(expected_shapes))}."
            )
        if missing := [name for name in expected_shapes if name not in shapes]:
            raise InputError(f"The PEST model needs a value for {format_name_sample(missing)}.")
        for name, shape in expected_shapes.items():
            if shapes[name] != shape:
                raise InputError(f"{name!r} has shape {shapes[name]}, but must have {shape}.")

    def describe_ensembles(self) -> EnsembleTable:
        """Return the columns of the ensembles: every parameter, and every observation."""
        table = self.case.parameters
        return EnsembleTable(
            list(table.argument_shapes), table.names, *table.linear_map, self._observation_names
        )


def _build_writer(
    directory: Path,
    pairs: Sequence[FilePair],
    table: ParameterTable,
    style: NumberStyle,
    allows_unused: bool,
) -> InputWriter:
    """Return the writer of the templates of `pairs`, which must hold the initial values."""
    templates = [parse_template(pair.read_pest_file(directory), pair.pest_file) for pair in pairs]
    nonzero_mask = np.asarray(table.log_mask, bool) & (table.offsets == 0) & (table.scales != 0)
    writer = InputWriter(templates, table.names, nonzero_mask, style)
    # A parent acts on the model through the parameters that are tied to it.
    parents = set(table.parents.values())
    unused = [name for name in writer.unused_names if name not in parents]
    if unused and not allows_unused:
        raise InputError(
            f"No template holds the control file's parameter {format_name_sample(unused)}. The "
            f"templates are {format_name_sample([pair.pest_file for pair in pairs])}."
        )
    writer.render_files(table.values * table.scales + table.offsets)
    return writer


def _list_rounding_notes(writer: InputWriter, table: ParameterTable) -> tuple[str, ...]:
    """Return a note if the field of a parameter that varies holds only a few digits."""
    # An initial value is often a round number, which any field holds exactly.
    variations = np.where(table.linear_map[0] >= 0, 1.0444444, 1.0)
    errors = writer.compute_rounding_errors(
        table.values * variations * table.scales + table.offsets
    )
    if not (names := [name for name, error in errors.items() if error > MAX_ROUNDING_ERROR]):
        return ()
    return (
        f"{writer.locate_narrowest_field(names[0])}: the field of {format_name_sample(names)} "
        "holds fewer than four significant digits, so the model receives rounded values.",
    )


def _list_observation_columns(outputs: Sequence[str], labels: Collection[str]) -> list[str]:
    """Return `outputs`, with an empty string for a repeated name and for one of `labels`."""
    columns, seen_names = [], set(labels)
    for name in outputs:
        columns.append("" if name in seen_names else name)
        seen_names.add(name)
    return columns


def _list_outside_arguments(directory: Path, commands: Sequence[str]) -> list[Path]:
    """Return the existing paths that words of `commands` reach from `directory` through '..'."""
    words = [word for line in commands for word in list_words(line) if word.startswith("..")]
    return [path for word in words if os.path.exists(path := resolve_path(directory, word))]


def _compute_fingerprint(case: CompiledCase, further_items: list[Any]) -> str:
    """Return the SHA-256 of all that determines the outputs of `case`, with `further_items`."""
    table = case.parameters
    arrays = [*table.linear_map, table.scales, table.offsets, case.output_indices]
    identity = [
        [np.asarray(array).tolist() for array in arrays],
        [(template.pattern, template.names) for template in case.writer.templates],
        [reader.instructions.statements for reader in case.readers],
        list(map(str, [*case.input_paths, *case.output_paths])),
        [list(table.names), case.commands, case.forecast_indices, *further_items],
    ]
    return hashlib.sha256(ascii(identity).encode()).hexdigest()
