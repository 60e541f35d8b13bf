"""The maps from a reduced model's coefficients to its predicted data."""

from dataclasses import dataclass, field
from typing import ClassVar, Self

from jax.tree_util import register_dataclass

from retrodict.numerics.arrays import Array, Floats
from retrodict.reduction.archive import ArchiveReader, ArchiveWriter, KeyTable
from retrodict.reduction.parts import STATIC, OutputMap


@register_dataclass
@dataclass(frozen=True, eq=False)
class SensorOutputs(OutputMap):
    """y = offset + matrix a, with a row for each of a few sensors."""

    KEYS: ClassVar[KeyTable] = {"offset": "output_offset", "matrix": "outputs"}

    offset: Array  # (outputs,)
    matrix: Array  # (outputs, modes)

    @property
    def linear_shape(self) -> tuple[int, ...]:
        return self.offset.shape

    def compute_linear_outputs(self, a: Array) -> Array:
        return self.offset + self.matrix @ a


@register_dataclass
@dataclass(frozen=True, eq=False)
class ModalOutputs(OutputMap):
    """y = offset + a matrix, with a contiguous row for each mode, since y may be very long.

    `compute_linear_outputs` also takes rows of a.
    """

    KEYS: ClassVar[KeyTable] = {"offset": "offset", "matrix": "outputs"}

    offset: Array  # (outputs,)
    matrix: Array  # (modes, outputs)

    @property
    def linear_shape(self) -> tuple[int, ...]:
        return self.offset.shape

    def compute_linear_outputs(self, a: Array) -> Array:
        return self.offset + a @ self.matrix

    def get_expansion(self) -> tuple[Floats, Floats] | None:
        return (self.offset, self.matrix) if self.observation is None else None


@register_dataclass
@dataclass(frozen=True, eq=False)
class TimeSeriesOutputs(OutputMap):
    """The sensor values `matrix` a at every time node, interpolated to the data's times."""

    KEYS: ClassVar[KeyTable] = {"matrix": "outputs", "indices": "picks", "weights": "shares"}

    matrix: Array  # (sensors, modes)
    indices: Array  # (outputs, 3): into the sensor values at every node, flattened
    weights: Array  # (outputs, 3)
    series_shape: tuple[int, ...] = field(metadata=STATIC)

    @property
    def linear_shape(self) -> tuple[int, ...]:
        return self.series_shape

    def compute_linear_outputs(self, a: Array) -> Array:
        node_outputs = (a @ self.matrix.T).ravel()
        return (node_outputs[self.indices] * self.weights).sum(axis=1)

    def write_entries(self, writer: ArchiveWriter) -> None:
        super().write_entries(writer)
        writer.header["shape"] = self.series_shape

    @classmethod
    def read_entries(cls, reader: ArchiveReader) -> Self:
        return cls(**reader.read_fields(cls.KEYS), series_shape=tuple(reader.header["shape"]))
