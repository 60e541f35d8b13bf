"""The maps from a reduced model's parameters to its solver's inputs."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from jax.tree_util import register_dataclass

from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.hermite import HermiteSpline
from retrodict.reduction.archive import ArchiveReader, ArchiveWriter, TreeTables
from retrodict.reduction.domain import Domain, PriorDomain, SnapshotDomain
from retrodict.reduction.joint.marginals import Marginals
from retrodict.reduction.joint.parameters import Coordinates, Decoder
from retrodict.reduction.parts import STATIC, ParameterMap

DECODER_KEYS = {
    "origin": "origin",
    "directions": "directions",
    "logarithmic_mask": "logarithmic",
    "bounds": "ends",
}
DECODER_TABLES: TreeTables = {
    "decoder": (Decoder, DECODER_KEYS),
    # Its own kind, so that a reader without tables refuses the file.
    "tabulated decoder": (Decoder, DECODER_KEYS | {"marginals": "marginals"}),
    "marginals": (Marginals, {"entries": "entries", "offsets": "offsets", "spline": "spline"}),
    "spline": (HermiteSpline, {"knots": "knots", "coefficients": "coefficients"}),
}
COORDINATE_TABLES: TreeTables = {
    "coordinates": (Coordinates, {"decoder": "decoder", "duals": "duals"}),
    **DECODER_TABLES,
}


@register_dataclass
@dataclass(frozen=True, eq=False)
class IdentityMap(ParameterMap):
    """Passes x to the solver unchanged."""

    def compute_inputs(self, x: Array) -> Array:
        return x

    def build_domain(self, extent: Floats | None) -> Domain | None:
        return None if extent is None else SnapshotDomain(self.layout, extent)

    def write_entries(self, writer: ArchiveWriter) -> None:
        writer.header["parameters"] = self.layout.to_json()

    @classmethod
    def read_entries(cls, reader: ArchiveReader) -> Self:
        return cls(reader.layout)


@register_dataclass
@dataclass(frozen=True, eq=False)
class SubspaceMap(ParameterMap):
    """Passes to the solver the `coordinates` v of x in a subspace."""

    coordinates: Coordinates

    @property
    def sizes(self) -> dict[str, int]:
        return {"rank": len(self.coordinates.duals)}

    def get_input_decoder(self) -> Decoder | None:
        """Return the map from v to the solver's inputs, or None if they are v."""
        return None

    def compute_inputs(self, x: Array) -> Array:
        return self.coordinates(x)

    def build_domain(self, extent: Floats | None) -> Domain:
        return PriorDomain(self.coordinates)

    def with_layout(self, layout: Layout) -> Self:
        """Return the map that gives the same inputs for parameters in the order of `layout`."""
        entries = np.argsort(self.get_parameter_order(layout))
        return replace(self, layout=layout, coordinates=self.coordinates.reorder_entries(entries))

    def write_entries(self, writer: ArchiveWriter) -> None:
        writer.header["parameters"] = self.layout.to_json()
        writer.header["coordinates"] = writer.add_tree(
            "coordinates", self.coordinates, COORDINATE_TABLES
        )

    @classmethod
    def read_entries(cls, reader: ArchiveReader) -> Self:
        return cls(reader.layout, reader.read_tree(reader.header["coordinates"], COORDINATE_TABLES))


@register_dataclass
@dataclass(frozen=True, eq=False)
class ProjectionMap(SubspaceMap):
    """Passes to the solver the projection of x onto a subspace.

    `solver_decoder` maps v to the parameters in `solver_layout`, which `with_layout` preserves.
    """

    solver_layout: Layout = field(metadata=STATIC)
    solver_decoder: Decoder

    @classmethod
    def from_coordinates(cls, layout: Layout, coordinates: Coordinates) -> Self:
        """Return the projection along `coordinates`, for a solver that takes x in `layout`."""
        return cls(layout, coordinates, layout, coordinates.decoder)

    def get_input_decoder(self) -> Decoder:
        return self.solver_decoder

    def compute_inputs(self, x: Array) -> Array:
        return self.solver_decoder(self.coordinates(x))

    def write_entries(self, writer: ArchiveWriter) -> None:
        coordinates = self.with_layout(self.solver_layout).coordinates
        writer.header["parameters"] = self.solver_layout.to_json()
        writer.header["joint"] = {
            "coordinates": writer.add_tree("coordinates", coordinates, COORDINATE_TABLES)
        }

    @classmethod
    def read_entries(cls, reader: ArchiveReader) -> Self:
        tree = reader.header["joint"]["coordinates"]
        return cls.from_coordinates(reader.layout, reader.read_tree(tree, COORDINATE_TABLES))
