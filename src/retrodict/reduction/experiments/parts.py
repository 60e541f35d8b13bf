"""The parts of a reduced model whose coefficients a have the shape (modes, experiments)."""

from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import ClassVar, Self, cast

import jax
import numpy as np
from jax.tree_util import register_dataclass

from retrodict.evaluation.warm_starts import Guess
from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Array, Flags, Floats
from retrodict.numerics.backend import get_backend
from retrodict.numerics.compiling import RowLoop
from retrodict.reduction.archive import ArchiveReader, ArchiveWriter, KeyTable
from retrodict.reduction.domain import Domain, SnapshotDomain
from retrodict.reduction.joint.cores import Core, Interpolation
from retrodict.reduction.joint.parameters import Coordinates, Decoder
from retrodict.reduction.joint.solver import CoreSolver
from retrodict.reduction.parameter_maps import SubspaceMap
from retrodict.reduction.parts import BatchSolver, OutputMap
from retrodict.reduction.state_maps import FrameStateMap


@register_dataclass
@dataclass(frozen=True, eq=False)
class BoxMap(SubspaceMap):
    """Passes to the solver all parameters, centred and scaled by the snapshots' `extent`."""

    extent: Array  # (2, dim): the minimum and the maximum x

    @classmethod
    def from_snapshots(cls, layout: Layout, x: Floats, logarithmic_mask: Flags) -> Self:
        """Return the map for snapshots at the rows of `x`, in logarithms at `logarithmic_mask`."""
        extent = np.array([x.min(axis=0), x.max(axis=0)])
        low, high = np.log(extent, out=extent.copy(), where=logarithmic_mask)
        origin = (low + high) / 2
        scales = np.where(high > low, (high - low) / 2, np.where(origin, abs(origin) / 10, 1))
        decoder = Decoder(origin, np.diag(scales), logarithmic_mask, extent[:0])
        return cls(layout, Coordinates(decoder, np.diag(1 / scales)), extent)

    @property
    def sizes(self) -> dict[str, int]:
        return {}

    def build_domain(self, extent: Floats | None) -> Domain:
        return SnapshotDomain(self.layout, self.extent)

    def write_entries(self, writer: ArchiveWriter) -> None:
        super().write_entries(writer)
        writer.add_array("extent", self.extent)

    @classmethod
    def read_entries(cls, reader: ArchiveReader) -> Self:
        coordinates = SubspaceMap.read_entries(reader).coordinates
        return cls(reader.layout, coordinates, reader.arrays["extent"])


@register_dataclass
@dataclass(frozen=True, eq=False)
class SharedOutputs(OutputMap):
    """y = offset + the sum of the readings at `indices`. Experiment e reads matrix[e] a[:, e]."""

    KEYS: ClassVar[KeyTable] = {"offset": "offset", "matrix": "outputs", "indices": "indices"}

    offset: Array  # (outputs,)
    matrix: Array  # (experiments, readings, modes), padded with at least one row of zeros
    indices: Array  # (outputs, experiments that one output reads): into the flat readings

    @property
    def linear_shape(self) -> tuple[int, ...]:
        return self.offset.shape

    def compute_linear_outputs(self, a: Array) -> Array:
        readings = get_backend(a).xp.einsum("ern,ne->er", self.matrix, a)
        return self.offset + readings.ravel()[self.indices].sum(axis=1)


@dataclass(frozen=True, eq=False)
class SharedStateMap(FrameStateMap):
    """Experiment e has the state mean[e] + basis a[:, e]. `frame` holds the means and the basis."""

    experiment_count: int

    @property
    def size(self) -> int:
        return self.experiment_count * len(self.frame)

    @property
    def mean(self) -> Floats:
        return np.asarray(self.frame)[:, : self.experiment_count].T.ravel()

    @property
    def basis(self) -> Floats:
        return np.asarray(self.frame)[:, self.experiment_count :]

    def build_deferred_state(self, a: Floats) -> Guess:
        return self.reconstruct_states(a[None])[0]

    def reconstruct_states(self, a: Floats) -> Floats:
        deviations = np.tensordot(a, self.basis, (1, 1))
        return self.mean + deviations.reshape(len(a), self.size)

    def reconstruct_columns(self, a: Floats) -> Floats:
        return self.reconstruct_states(a[np.isfinite(a).all(axis=(1, 2))]).T

    def build_guesses(self, a: Floats) -> list[Guess]:
        """Return no guesses, since the linear solves of the full model need none."""
        return [None] * len(a)

    @classmethod
    def read_entries(cls, reader: ArchiveReader) -> Self:
        fields = reader.read_fields(cls.KEYS)
        if not (basis := fields["basis"]).size:  # a gradient model has no state
            return cls(basis, 1)
        means = fields["mean"].reshape(-1, len(basis))
        return cls(np.hstack([means.T, basis]), len(means))


@dataclass(frozen=True, eq=False)
class SharedSolver(CoreSolver):
    """Solves an `Interpolation` core for all experiments, with one factorisation."""

    @property
    def column_count(self) -> int:
        return cast(Interpolation, self.core).tensors.shape[2] - self.modes

    def build_batch_solver(self, output_map: OutputMap, pad_arrays: bool) -> BatchSolver:
        return _SharedBatchSolver(self, output_map)


class _SharedBatchSolver(BatchSolver):
    """Solves the rows in compiled loops. Coefficients have shape (count, modes, experiments)."""

    def __init__(self, solver: SharedSolver, output_map: OutputMap) -> None:
        self._solver, self._operands = solver, jax.device_put((solver.core, output_map))
        self._shape = solver.modes, solver.column_count

    @property
    def operands(self) -> tuple[Core, OutputMap]:
        return self._operands

    @cached_property
    def _output_loop(self) -> RowLoop:
        """The compiled loop from `operands` and rows of inputs to rows of data."""
        predict_data = self._solver.predict_data
        return RowLoop(
            lambda operands, v: predict_data(operands[0], operands[1], v), prod(self._shape), False
        )

    @cached_property
    def _coefficient_loop(self) -> RowLoop:
        """The compiled loop from the core and rows of inputs to rows of flat coefficients."""
        solve_point = partial(self._solver.solve_point, is_robust=True)
        return RowLoop(lambda core, v: solve_point(core, v).ravel(), prod(self._shape), False)

    def compute_outputs(self, inputs: Floats) -> Floats:
        return self._output_loop(self._operands, inputs)

    def solve_coefficients(self, inputs: Floats) -> Floats:
        return self._coefficient_loop(self._operands[0], inputs).reshape(-1, *self._shape)
