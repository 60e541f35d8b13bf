"""`Source`: what enters cells through their volume, at points or across a boundary."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from retrodict.errors import InputError
from retrodict.fvm.definitions import Definitions, PointwiseFunction
from retrodict.fvm.grid import Grid
from retrodict.models.base import Signature
from retrodict.numerics.arrays import Floats, Ints


@dataclass(frozen=True, eq=False)
class Source:
    """What enters the grid in unit time: `rate` returns one number for each equation.

    Without a location it is per unit volume, in every cell.

    points, cells: the total rate into the cell at each point; or into cells, by index or by mask.
    boundary: the name of a boundary, across which the rate is per unit area.
    properties: more arguments of `rate`, as in `build_model`. An array has a value for each
        point, cell or face of this source.
    """

    rate: Callable[..., Any]
    _: KW_ONLY
    points: Any = None
    cells: Any = None
    boundary: str | None = None
    properties: Mapping[str, Any] | None = None


class LocatedSource(NamedTuple):
    """A `Source` on a grid. Its `rate` at point i, times `weights[i]`, enters `cells[i]`."""

    rate: PointwiseFunction
    properties: Definitions
    cells: Ints
    weights: Floats
    positions: Floats  # (points, dimension)

    @property
    def signature(self) -> Signature:
        """The arguments that `rate` and `properties` need from the cell or the model."""
        return self.properties.find_inputs(self.rate.signature)


def locate_source(source: Any, grid: Grid, label: str) -> LocatedSource:
    """Return `source`, a `Source` or a function per unit volume, on `grid`."""
    source = Source(source) if callable(source) else source
    if not isinstance(source, Source):
        raise InputError(f"{label} must be an rd.fvm.Source or a function, not {source!r:.80}.")
    is_in_cells = source.points is not None or source.cells is not None
    if source.boundary is None:
        cells = grid.select_cells(source.points, source.cells, label)
        weights, positions = (
            np.ones(len(cells)) if is_in_cells else grid.volumes,
            grid.centres[cells],
        )
    elif is_in_cells:
        raise InputError(f"{label} has both a boundary and points or cells: give one of them.")
    else:
        faces = grid.get_boundary(source.boundary)
        cells, weights, positions = faces.cells[:, 0], faces.areas, faces.centres
    shape = cells.shape if is_in_cells or source.boundary else grid.shape
    properties = Definitions(source.properties, shape, f"{label}.properties")
    rate = PointwiseFunction(source.rate, f"{label}.rate")
    return LocatedSource(rate, properties, cells, weights, positions)
