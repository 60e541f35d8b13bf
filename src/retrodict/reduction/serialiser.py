"""The writer and the reader of every reduced model's file.

Each part stores its own entries. `FORMATS` lists the compositions of parts that a file can hold,
each with the entries of its diagnostics.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from retrodict.numerics.arrays import Floats
from retrodict.reduction.archive import ArchiveReader, ArchiveWriter
from retrodict.reduction.experiments.parts import (
    BoxMap,
    SharedOutputs,
    SharedSolver,
    SharedStateMap,
)
from retrodict.reduction.joint.solver import CoreSolver
from retrodict.reduction.output_maps import ModalOutputs, SensorOutputs, TimeSeriesOutputs
from retrodict.reduction.parameter_maps import IdentityMap, ProjectionMap, SubspaceMap
from retrodict.reduction.parts import ModelParts, OnlineSolver, OutputMap, ParameterMap, StateMap
from retrodict.reduction.state_maps import AffineStateMap, FrameStateMap, LinearStateMap
from retrodict.reduction.steady_solver import SteadySolver
from retrodict.reduction.unsteady.solver import TransientSolver

GRADIENT_MODEL_KEY = "guide"

Parts = TypeVar("Parts", bound=ModelParts)


class DiagnosticEntries(NamedTuple):
    """The functions that store a model's spectra, errors and notes, and return them by field."""

    write: Callable[[ArchiveWriter, ModelParts], None]
    read: Callable[[ArchiveReader], dict[str, Any]]


def _write_basis_diagnostics(writer: ArchiveWriter, model: ModelParts) -> None:
    """Add the notes of `model` to `writer`, and its spectra by index."""
    for i, values in enumerate(model.spectra.values()):
        writer.add_array(f"spectrum{i}", values)
    writer.header |= {"spectra": [*model.spectra], "notes": model.notes}


def _read_basis_diagnostics(reader: ArchiveReader) -> dict[str, Any]:
    """Return the fields that `_write_basis_diagnostics` stored in the file of `reader`."""
    names = enumerate(reader.header["spectra"])
    spectra = {name: reader.arrays[f"spectrum{i}"] for i, name in names}
    return {"spectra": spectra, "notes": tuple(reader.header["notes"])}


def _write_joint_diagnostics(writer: ArchiveWriter, model: ModelParts) -> None:
    """Add the errors and notes of `model` to `writer`, and its spectra by name."""
    spectra = {
        name: writer.add_array(f"spectrum.{name}", values) for name, values in model.spectra.items()
    }
    writer.header |= {"spectra": spectra, "errors": model.errors, "notes": model.notes}


def _read_joint_diagnostics(reader: ArchiveReader) -> dict[str, Any]:
    """Return the fields that `_write_joint_diagnostics` stored in the file of `reader`."""
    header = reader.header
    spectra = {name: reader.arrays[key] for name, key in header["spectra"].items()}
    return {"spectra": spectra, "errors": header["errors"], "notes": tuple(header["notes"])}


def _write_restricted_diagnostics(writer: ArchiveWriter, model: ModelParts) -> None:
    """Add to `writer` the diagnostics of the model that `model` restricts, and then its own."""
    spectra: dict[str, Floats] = dict(model.spectra)
    writer.add_array("parameter_spectrum", spectra.pop("parameters"))
    _write_basis_diagnostics(
        writer, replace(model, spectra=spectra, notes=model.unrestricted_notes)
    )
    writer.header["joint"] |= {"errors": model.errors, "notes": model.notes}


def _read_restricted_diagnostics(reader: ArchiveReader) -> dict[str, Any]:
    """Return the fields that `_write_restricted_diagnostics` stored in the file of `reader`."""
    unrestricted, joint = _read_basis_diagnostics(reader), reader.header["joint"]
    return {
        "spectra": {"parameters": reader.arrays["parameter_spectrum"], **unrestricted["spectra"]},
        "errors": joint["errors"],
        "notes": tuple(joint["notes"]),
        "unrestricted_notes": unrestricted["notes"],
    }


_BASIS = DiagnosticEntries(_write_basis_diagnostics, _read_basis_diagnostics)
_JOINT = DiagnosticEntries(_write_joint_diagnostics, _read_joint_diagnostics)
_RESTRICTED = DiagnosticEntries(_write_restricted_diagnostics, _read_restricted_diagnostics)


class FileFormat(NamedTuple):
    """A composition of parts that a file can hold."""

    kind: str | None  # the header's "kind", if it has one
    parameter_map: type[ParameterMap]
    solver: type[OnlineSolver[Any]]
    output_map: type[OutputMap]
    state_map: type[StateMap]
    diagnostics: DiagnosticEntries


STEADY = FileFormat(None, IdentityMap, SteadySolver, SensorOutputs, FrameStateMap, _BASIS)
JOINT = FileFormat("joint", SubspaceMap, CoreSolver, ModalOutputs, AffineStateMap, _JOINT)
TRANSIENT = FileFormat(
    "unsteady", IdentityMap, TransientSolver, TimeSeriesOutputs, LinearStateMap, _BASIS
)
JOINT_TRANSIENT = TRANSIENT._replace(parameter_map=ProjectionMap, diagnostics=_RESTRICTED)
SHARED = FileFormat("experiments", BoxMap, SharedSolver, SharedOutputs, SharedStateMap, _BASIS)
JOINT_SHARED = SHARED._replace(
    kind="joint experiments", parameter_map=SubspaceMap, diagnostics=_JOINT
)
FORMATS = (STEADY, JOINT, TRANSIENT, JOINT_TRANSIENT, SHARED, JOINT_SHARED)


def identify_format(header: Mapping[str, Any]) -> FileFormat:
    """Return the format of the file with `header`. Raise `KeyError` if its kind is unknown."""
    formats = {(f.kind, f is JOINT_TRANSIENT): f for f in FORMATS}
    return formats[header.get("kind"), header.get("joint") is not None]


def write_model(path: Path, model: ModelParts) -> None:
    """Write `model` to `path` atomically."""
    formats = {(f.parameter_map, f.solver): f for f in FORMATS}
    file_format = formats[type(model.parameter_map), type(model.solver)]
    writer = ArchiveWriter(lists_arrays=file_format is JOINT)
    if file_format.kind is not None:
        writer.header["kind"] = file_format.kind
    if model.data_shape is not None:
        writer.header["data_shape"] = model.data_shape
    model.parameter_map.write_entries(writer)
    _write_section(writer, file_format, model)
    writer.write_file(path)


def _write_section(writer: ArchiveWriter, file_format: FileFormat, model: ModelParts) -> None:
    """Add all of `model` to `writer`, except the parameter map that its gradient model shares."""
    model.solver.write_entries(writer, model.output_map)
    model.output_map.write_entries(writer)
    model.state_map.write_entries(writer)
    file_format.diagnostics.write(writer, model)
    if model.gradient_model is not None:
        _write_section(writer.add_section(GRADIENT_MODEL_KEY), file_format, model.gradient_model)
    elif file_format is JOINT:
        writer.header[GRADIENT_MODEL_KEY] = None


def read_model(reader: ArchiveReader, file_format: FileFormat, model_class: type[Parts]) -> Parts:
    """Return the model in the file of `reader`, which has `file_format`, as a `model_class`."""
    output_map = file_format.output_map.read_entries(reader)
    solver, observation = file_format.solver.read_entries(reader, output_map)
    section = reader.open_section(GRADIENT_MODEL_KEY)
    model = model_class(
        file_format.parameter_map.read_entries(reader),
        solver,
        replace(output_map, observation=observation),
        file_format.state_map.read_entries(reader),
        gradient_model=None if section is None else read_model(section, file_format, model_class),
        stored_data_shape=tuple(reader.header.get("data_shape", ())) or None,
        **file_format.diagnostics.read(reader),
    )
    solver.validate_parts(model)
    return model
