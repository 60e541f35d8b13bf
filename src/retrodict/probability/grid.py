"""A rectilinear grid of cells, in the array order of MODFLOW and of rasters."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from retrodict.errors import InputError, convert_errors, require_choice
from retrodict.models.axes import POSITION_NAMES, Axes, Coordinate, Dimension
from retrodict.numerics.arrays import (
    Flags,
    Floats,
    Ints,
    validate_finite,
    validate_integer,
    validate_observations,
    validate_positive,
)
from retrodict.probability.priors import MAX_PARAMETERS
from retrodict.probability.roots import build_rotation

MAX_CELLS = 10 * MAX_PARAMETERS  # pilot points may fill more cells than there can be unknowns
WIDTH_NAMES = ("delr", "delc", "delv")  # along x, y and z
INDEX_NAMES = ("column", "row", "layer")


class Grid:
    """A grid of cells. A field on it is an array of `shape`, with a value at each cell's centre.

    shape: (columns,), (rows, columns) or (layers, rows, columns). It may be omitted if each axis
        has a list of widths.
    spacing: the cells' width: one number, or one for each of x, y and z.
    delr, delc, delv: in place of `spacing`, the widths of the columns along x and of the rows along
        y, and the thicknesses of the layers. Each is one number, or a list in the array's order.
    origin: x and y of the south-west corner, and z of the top. Layers run downwards.
    rotation: degrees by which the grid is turned anticlockwise about its origin.
    first_row: "north", as in MODFLOW and in rasters, or "south".
    active: an array that is zero in the inactive cells, such as IDOMAIN, IBOUND or ACTNUM.
    """

    shape: tuple[int, ...]
    active: Flags

    def __init__(
        self,
        shape: Any = None,
        *,
        spacing: Any = None,
        delr: Any = None,
        delc: Any = None,
        delv: Any = None,
        origin: Any = (0.0, 0.0),
        rotation: float = 0.0,
        first_row: str = "north",
        active: Any = None,
    ) -> None:
        require_choice("first_row", first_row, ("north", "south"))
        widths = _resolve_widths(shape, spacing, [delr, delc, delv])
        self.shape, dimension = tuple(map(len, reversed(widths))), len(widths)
        origin = np.atleast_1d(validate_finite(origin, "Grid's origin"))
        if origin.ndim > 1 or not min(dimension, 2) <= len(origin) <= 3:
            raise InputError(
                f"Grid's origin is {origin.tolist()}, but must be (x, y) or (x, y, z)."
            )
        angle = validate_finite(rotation, "Grid's rotation")
        if angle.ndim or (angle and dimension == 1):
            raise InputError("Grid's rotation must be one number of degrees, on two or three axes.")
        self._origin, self._is_rotated = np.r_[origin, 0.0][:dimension], bool(angle)
        self._directions = build_rotation(angle, dimension)
        # Along x, y and z of the unrotated grid, from its origin, in the array's order.
        self._edges = [np.r_[0.0, np.cumsum(values)] for values in widths]
        if dimension > 1 and first_row == "north":
            self._edges[1] = self._edges[1][-1] - self._edges[1]
        if dimension > 2:
            self._edges[2] = -self._edges[2]
        self.active = np.ones(self.shape, bool)
        if active is not None:
            flags = np.nan_to_num(self.expand_values(active, "Grid's active"))
            self.active = np.broadcast_to(flags != 0, self.shape)
        if not self.active.any():
            raise InputError("Grid's active is zero in every cell. Zero marks an inactive cell.")

    def __repr__(self) -> str:
        return f"Grid(<{' × '.join(map(str, self.shape))} cells, {self.active.sum():,} active>)"

    def _transform_positions(self, axes: Sequence[Floats]) -> Floats:
        """Return the coordinates, (dimension, *shape), of the lattice of the unrotated `axes`."""
        local = np.array(np.meshgrid(*axes[::-1], indexing="ij")[::-1])
        return (local.T @ self._directions + self._origin).T

    @property
    def centres(self) -> Floats:
        """The cells' x, y and z, as an array of shape (dimension, *shape)."""
        return self._transform_positions([(edges[1:] + edges[:-1]) / 2 for edges in self._edges])

    @property
    def vertices(self) -> Floats:
        """The coordinates of the cells' corners. Each axis is one longer than in `centres`."""
        return self._transform_positions(self._edges)

    @property
    def volumes(self) -> Floats:
        """The length, area or volume of each cell, as an array of `shape`."""
        return reduce(np.multiply.outer, [np.abs(np.diff(edges)) for edges in self._edges[::-1]])

    def describe_axes(self) -> Axes:
        """Return the dimensions z, y and x; if rotated, z, row and column, with x and y on both."""
        dimensions, coordinates, dimension = [], [], len(self.shape)
        for axis, positions in reversed(list(enumerate(self.centres))):
            size, name = self.shape[-1 - axis], POSITION_NAMES[axis]
            if self._is_rotated and axis < 2:
                dimensions.append(Dimension(size, INDEX_NAMES[axis], np.arange(size)))
                plane = positions.reshape(-1, *self.shape[-2:])[0]
                coordinates.append(Coordinate(name, (dimension - 2, dimension - 1), plane))
            else:
                line = np.moveaxis(positions, -1 - axis, -1).reshape(-1, size)[0]
                dimensions.append(Dimension(size, name, line.copy()))
        return Axes(tuple(dimensions), tuple(coordinates[::-1]))

    def expand_values(self, values: Any, name: str) -> Floats:
        """Return `values` as one number or an array of `shape`. NaN is allowed.

        On three axes they may also be one layer's array, or a number for each layer.
        """
        array = validate_observations(values, name)
        is_layered = len(self.shape) == 3
        if is_layered and array.shape == self.shape[:1]:
            array = array[:, None, None]
        elif array.shape not in ((), self.shape, self.shape[is_layered:]):
            raise InputError(
                f"{name} has shape {array.shape}, but the grid has shape {self.shape}."
                + " Give one number, one for each layer, or one for each cell." * is_layered
            )
        return np.broadcast_to(array, self.shape) if array.ndim else array

    def fill_inactive(self, values: Any, name: str) -> Floats:
        """Return `expand_values`, with the median of the active cells in the inactive ones."""
        array = self.expand_values(values, name)
        if not array.ndim:
            return array
        validate_finite(np.where(self.active, array, 0), name)
        return np.where(self.active, array, np.median(array[self.active]))

    def locate_points(self, points: Floats) -> Ints:
        """Return the flat index of the cell that holds, or is nearest to, each row of `points`.

        A point without z is in the top layer.
        """
        positions = np.tile(self._origin, (len(points), 1))
        positions[:, : points.shape[1]] = points
        local, indices = (positions - self._origin) @ self._directions.T, []
        for edges, values in zip(self._edges, local.T, strict=True):
            sign = np.sign(edges[1] - edges[0])
            indices.append(np.searchsorted(sign * edges[1:-1], sign * values))
        return np.ravel_multi_index(tuple(indices[::-1]), self.shape)

    @convert_errors
    def select_points(self, every: int) -> Floats:
        """Return the centres of the active cells in every `every`-th row and column, as rows."""
        every, mask = validate_integer(every, "every"), np.zeros(self.shape, bool)
        centred: list[Any] = [slice((n - 1) % every // 2, None, every) for n in self.shape[-2:]]
        mask[..., *centred] = True
        if not (mask & self.active).any():
            raise InputError(f"With every={every}, no point lies in an active cell.")
        return self.centres[:, mask & self.active].T


def _resolve_widths(shape: Any, spacing: Any, widths: list[Any]) -> list[Floats]:
    """Return the validated widths of the cells along x, y and z. `widths` are delr, delc, delv."""
    arrays = [
        None if value is None else validate_positive(value, f"Grid's {name}")
        for name, value in zip(WIDTH_NAMES, widths, strict=True)
    ]
    if shape is None:
        given = arrays[: max((i + 1 for i, a in enumerate(arrays) if a is not None), default=1)]
        shape = [len(array) for array in given[::-1] if array is not None and array.ndim]
        if len(shape) < len(given):
            raise InputError("Grid needs its shape, or a list of widths for each of its axes.")
    sizes = shape if isinstance(shape, list | tuple) else np.ravel(shape).tolist()
    sizes = [validate_integer(size, "Each entry of Grid's shape") for size in sizes][::-1]
    if not 1 <= len(sizes) <= 3 or prod(sizes) > MAX_CELLS:
        raise InputError(
            f"Grid's shape is {tuple(sizes[::-1])}, but it must have one to three axes and at most "
            f"{MAX_CELLS:,} cells."
        )
    defaults: Any = [None] * len(sizes)
    if spacing is not None:
        if (spacing := validate_positive(spacing, "Grid's spacing")).shape not in [
            (),
            (len(sizes),),
        ]:
            raise InputError(
                f"Grid's spacing has shape {spacing.shape}, but must be one number or one for each "
                f"of the {len(sizes)} axes. Give lists of widths as delr, delc and delv."
            )
        defaults = np.broadcast_to(spacing, len(sizes))
    result = []
    for axis, (name, array) in enumerate(zip(WIDTH_NAMES, arrays, strict=True)):
        if axis >= len(sizes):
            if array is not None:
                raise InputError(f"Grid has {name}, but its shape has no {INDEX_NAMES[axis]}s.")
            continue
        if (array := defaults[axis] if array is None else array) is None:
            raise InputError(f"Grid needs spacing or {name}, for its {INDEX_NAMES[axis]}s.")
        if array.shape not in ((), (sizes[axis],)):
            raise InputError(
                f"Grid's {name} has shape {array.shape}, but the grid has {sizes[axis]} "
                f"{INDEX_NAMES[axis]}s. Its shape is (rows, columns) or (layers, rows, columns)."
            )
        result.append(np.full(sizes[axis], array))
    return result
