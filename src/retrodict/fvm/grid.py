"""The cells and faces of a finite-volume discretisation, and the location of points in them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import scipy
import scipy.sparse as sp

from retrodict.errors import InputError, format_names, require_choice
from retrodict.numerics.arrays import Flags, Floats, Ints, require_all, validate_finite
from retrodict.numerics.linear import Operator

POSITION_TOLERANCE = 1e-9  # as a fraction of an axis's length


class Faces(NamedTuple):
    """Faces between two cells. A face on the boundary has its one cell on both sides."""

    cells: Ints  # (faces, 2)
    areas: Floats  # (faces,)
    distances: Floats  # (faces, 2), from each centre to the face; the second is 0 on the boundary
    normals: Floats  # (faces, dimension), away from the first cell
    centres: Floats  # (faces, dimension)

    def select_faces(self, mask: Flags) -> "Faces":
        """Return the faces at which `mask` holds."""
        return Faces._make(array[mask] for array in self)


def concatenate_faces(groups: list[Faces]) -> Faces:
    """Return the faces of all `groups`, in their order."""
    return Faces(*map(np.concatenate, zip(*groups, strict=True)))


@dataclass(frozen=True, eq=False, repr=False)
class Grid:
    """Cells with their volumes and connections, from `rd.fvm.build_grid`.

    Cells are numbered as the entries of an array of `shape`, with the last axis fastest.
    """

    shape: tuple[int, ...]
    axis_names: tuple[str, ...]
    centres: Floats
    volumes: Floats
    connections: Faces
    boundaries: Mapping[str, Faces] = field(default_factory=dict)
    edges: tuple[Floats, ...] = ()  # along each axis; empty for a list of cells

    def __repr__(self) -> str:
        return f"<Grid: {' × '.join(map(str, self.shape))} cells>"

    @property
    def cell_count(self) -> int:
        """The number of cells."""
        return len(self.volumes)

    @property
    def axes(self) -> tuple[Floats, ...]:
        """The centres along each axis, as `rd.Matern` takes them. Empty for a list of cells."""
        return tuple((edges[:-1] + edges[1:]) / 2 for edges in self.edges)

    def get_boundary(self, name: str) -> Faces:
        """Return the faces of the boundary `name`, or raise `InputError`."""
        require_choice("boundary", name, self.boundaries)
        return self.boundaries[name]

    def validate_points(self, points: Any, name: str) -> Floats:
        """Return `points` with shape (count, dimension), or raise `InputError` about `name`."""
        array, dimension = validate_finite(points, name), len(self.axis_names)
        if not dimension:
            raise InputError(f"The grid has no centres, so give cells= instead of {name}.")
        if array.ndim < 2:
            array = array.reshape((-1, 1) if dimension == 1 else (1, -1))
        if array.shape[1:] != (dimension,):
            raise InputError(
                f"{name} has shape {np.shape(points)}, but each point needs the coordinates "
                f"{format_names(self.axis_names)}."
            )
        for axis_name, edges, values in zip(self.axis_names, self.edges, array.T, strict=False):
            margin = POSITION_TOLERANCE * (edges[-1] - edges[0])
            rule = f"the grid spans {edges[0]:g} to {edges[-1]:g}"
            inside_mask = (values >= edges[0] - margin) & (values <= edges[-1] + margin)
            require_all(inside_mask, values, f"The {axis_name} of {name}", rule)
        return array

    def find_cells(self, points: Any) -> Ints:
        """Return the index of the cell that contains each of `points`.

        A point on a face is in the upper cell. In a list of cells, the nearest centre decides.
        """
        points = self.validate_points(points, "points")
        if not self.edges:
            return scipy.spatial.KDTree(self.centres).query(points)[1]
        pairs = zip(self.edges, points.T, strict=True)
        indices = [np.searchsorted(edges[1:-1], values, side="right") for edges, values in pairs]
        return np.ravel_multi_index(indices, self.shape)

    def select_cells(self, points: Any, cells: Any, subject: str) -> Ints:
        """Return the indices that `points` or `cells` give, by default all.

        `subject` identifies their owner in error messages.
        """
        if points is not None and cells is not None:
            raise InputError(f"{subject} has both points and cells: give one of them.")
        if points is not None:
            return self.find_cells(points)
        if cells is None:
            return np.arange(self.cell_count)
        if np.asarray(cells).dtype == bool and np.size(cells) == self.cell_count:
            cells = np.flatnonzero(cells)
        return validate_cell_indices(cells, f"{subject}'s cells", self.cell_count).ravel()

    def build_interpolation(self, points: Any) -> Operator:
        """Return the multilinear interpolation from the centres to `points`, (points, cells).

        Beyond the outermost centres of an axis, it is constant along that axis.
        """
        points = self.validate_points(points, "points")
        if not self.edges:
            raise InputError("interpolate=True needs a grid that was built from its axes.")
        corner_indices, corner_weights = [], []
        for k, (axis, values) in enumerate(zip(self.axes, points.T, strict=True)):
            position = np.interp(values, axis, np.arange(len(axis)))
            lower = np.floor(position).astype(np.intp)
            shape = (*(2 if i == k else 1 for i in range(len(self.shape))), len(points))
            corner_indices.append(np.reshape([lower, np.minimum(lower + 1, len(axis) - 1)], shape))
            corner_weights.append(np.reshape([lower + 1 - position, position - lower], shape))
        columns = np.ravel_multi_index(corner_indices, self.shape)
        rows = np.broadcast_to(np.arange(len(points)), columns.shape)
        entries = reduce(np.multiply, corner_weights).ravel(), (rows.ravel(), columns.ravel())
        matrix = sp.csr_array(entries, (len(points), self.cell_count))
        matrix.eliminate_zeros()
        return matrix


def validate_cell_indices(value: Any, name: str, cell_count: int) -> Ints:
    """Return `value` as an array of indices of `cell_count` cells, or raise `InputError`."""
    indices = validate_finite(value, name)
    if np.asarray(value).dtype == bool:
        raise InputError(f"{name} is a mask of {indices.size} entries, not of {cell_count} cells.")
    valid_mask = (indices >= 0) & (indices < cell_count) & (indices % 1 == 0)
    require_all(valid_mask, indices, name, f"a cell's index is from 0 to {cell_count - 1}")
    return indices.astype(np.intp)
