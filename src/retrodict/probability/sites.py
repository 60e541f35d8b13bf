"""The locations (sites) of a field's values: on a mesh, on a grid, or at scattered points."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from retrodict.errors import InputError
from retrodict.models.axes import POSITION_NAMES, Axes, Coordinate, Dimension, get_axes
from retrodict.numerics.arrays import Flags, Floats, Ints, require_all, validate_finite
from retrodict.numerics.resource_limits import require_allocation
from retrodict.probability.grid import Grid

GRID_POINT_BYTES = 200  # a lower bound, for the mesh and its basis
NAME_COLUMN, ZONE_COLUMN, VALUE_COLUMN = "name", "zone", "value"  # of a table of points


@dataclass(frozen=True, eq=False)
class FieldDiscretisation:
    """The locations of a field's values. `points` has one column for each flattened value.

    With a mesh, the values belong to its cells, or else the leading values to its vertices.
    """

    points: Floats  # (dimension, size)
    shape: tuple[int, ...]
    basis: Any = None  # scikit-fem's, with one unknown for each value or for each cell
    zones: Ints | None = None  # for each cell, the index of its value, where cells share them
    axes: Axes | None = None  # of a grid or of named zones, for a result
    grid: Grid | None = None  # if the values belong to its cells
    point_zones: Any = None  # the zone of each point, if a table of points has them

    @property
    def is_cellwise(self) -> bool:
        """Whether the values belong to the cells of the mesh of `basis`."""
        return self.basis is not None and (self.basis.Nbfun == 1 or self.zones is not None)

    @property
    def active_mask(self) -> Flags:
        """Whether each flattened value is outside the inactive cells of a grid."""
        return np.ones(self.size, bool) if self.grid is None else self.grid.active.ravel()

    @property
    def size(self) -> int:
        return self.points.shape[1]


def build_sites(where: Any, prior_name: str) -> FieldDiscretisation:
    """Return the discretisation that `where` describes.

    `where` is a scikit-fem mesh or basis, a `Grid`, a tuple of a grid's axes, positions on a line,
    or rows of points. `prior_name` is for error messages.
    """
    if isinstance(where, Grid):
        centres = where.centres.reshape(len(where.shape), -1)
        return FieldDiscretisation(centres, where.shape, axes=where.describe_axes(), grid=where)
    if is_point_table(where):
        return _build_table_sites(where, prior_name)
    if skfem := sys.modules.get("skfem"):
        where = skfem.Basis(where, where.elem()) if isinstance(where, skfem.Mesh) else where
        if isinstance(where, skfem.AbstractBasis):
            return _build_basis_sites(where, prior_name)
    if isinstance(where, tuple) and 1 <= len(where) <= 3 and all(np.ndim(a) == 1 for a in where):
        axes = [_validate_axis(axis, f"{prior_name}'s axis {i}") for i, axis in enumerate(where)]
        return replace(_build_grid_sites(axes), axes=describe_grid(where))
    try:
        points = validate_finite(where, f"{prior_name}'s points")
    except InputError as error:
        raise InputError(
            f"{error} Give an rd.Grid, a scikit-fem mesh or basis, a tuple of a grid's axes, or "
            "points."
        ) from None
    if points.ndim == 1:
        sites = _build_grid_sites([_validate_axis(points, f"{prior_name}'s positions")])
        return replace(sites, axes=describe_grid([where]))
    if points.ndim != 2 or points.shape[1] > 3:
        raise InputError(
            f"{prior_name}'s points have shape {points.shape}. Give one row for each point, "
            "with up to three coordinates, or a grid as a tuple of its axes."
        )
    rows = (table := get_axes(where)) and Axes(table.dimensions[:1])
    return FieldDiscretisation(points.T, (len(points),), axes=rows)


def is_point_table(value: Any) -> bool:
    """Return whether `value` is a DataFrame with its coordinates in the columns x, y and z."""
    columns = set(getattr(value, "columns", ()))
    known_columns = {*POSITION_NAMES, NAME_COLUMN, ZONE_COLUMN, VALUE_COLUMN}
    return "x" in columns and (len(columns) > 3 or columns <= known_columns)


def _build_table_sites(table: Any, prior_name: str) -> FieldDiscretisation:
    """Return the discretisation of a DataFrame with the columns x, y and z, and any zones."""
    names = [name for name in table.columns if name in POSITION_NAMES]
    if len(names) < len(table.columns):  # a table of only coordinates is read by position
        names.sort()
    table = table.set_index(NAME_COLUMN) if NAME_COLUMN in table.columns else table
    points = validate_finite(table[names], f"{prior_name}'s points").T
    axes = get_axes(table)
    assert axes is not None
    zones = np.asarray(table[ZONE_COLUMN]) if ZONE_COLUMN in table.columns else None
    axes = Axes(axes.dimensions[:1], describe_points(points, names).coordinates)
    return FieldDiscretisation(points, (len(table),), axes=axes, point_zones=zones)


def describe_points(points: Floats, names: Sequence[str] = POSITION_NAMES) -> Axes:
    """Return the axes of a vector at `points` (dimension, count), with the coordinates `names`."""
    coordinates = (Coordinate(k, (0,), values) for k, values in zip(names, points, strict=False))
    return Axes((Dimension(points.shape[1]),), tuple(coordinates))


def validate_zones(zones: Any, sites: FieldDiscretisation, prior_name: str) -> Any:
    """Return the flat label of each value's zone, for the argument `zones`; None without zones."""
    name, grid = f"{prior_name}'s zones", sites.grid
    if zones is None:
        return None
    if isinstance(zones, str):
        if zones != "layers" or grid is None or len(grid.shape) < 3:
            raise InputError(
                f'{name} is {zones!r:.60}, but must be an array, or "layers" on an rd.Grid with '
                "three axes."
            )
        zones = np.arange(grid.shape[0]) + 1
    if grid is not None:
        zones = np.broadcast_to(np.nan_to_num(grid.expand_values(zones, name), nan=0.5), grid.shape)
    try:
        labels = np.asarray(zones)
    except ValueError:
        raise InputError(f"{name} has rows of different lengths.") from None
    if labels.shape != sites.shape:
        raise InputError(f"{name} has shape {labels.shape}, but the field has shape {sites.shape}.")
    if labels.dtype.kind not in "biuf":
        return labels.astype(str).ravel()
    is_valid = (labels == np.round(labels)) | ~sites.active_mask.reshape(sites.shape)
    require_all(is_valid, labels, name, "a zone is a whole number")
    return np.clip(np.nan_to_num(labels.astype(float)), -(2**62), 2**62).astype(np.int64).ravel()


def describe_grid(grid_axes: Sequence[Any], default_names: Sequence[str] = POSITION_NAMES) -> Axes:
    """Return the axes of a field on the validated `grid_axes`, under their names if they have any.

    A pandas or xarray axis has a name. Any other has its entry of `default_names` as a coordinate.
    """
    dimensions, coordinates = [], []
    for i, (axis, default_name) in enumerate(zip(grid_axes, default_names, strict=False)):
        positions, name = np.array(axis, float), getattr(axis, "name", None)
        attributes = dict(getattr(axis, "attrs", {})) if name else {"long_name": default_name}
        dimensions.append(Dimension(len(positions), name, positions, attributes))
        coordinates += [] if name else [Coordinate(default_name, (i,), positions)]
    return Axes(tuple(dimensions), tuple(coordinates))


def build_model_sites(location: Any, shape: tuple[int, ...]) -> FieldDiscretisation | None:
    """Return the discretisation of a model's parameter, or None if it cannot be plotted.

    `location` is a `ParameterSpace`.
    """
    import skfem

    mesh, element, zones, zone_names = location
    if zones is None:
        is_plottable = element.nodal_dofs == 1 or len(element.doflocs) == 1
        basis = skfem.Basis(mesh, element)
        return FieldDiscretisation(basis.doflocs, shape, basis) if is_plottable else None
    centres, counts = mesh.p[:, mesh.t].mean(axis=1), np.maximum(np.bincount(zones), 1)
    points = np.array([np.bincount(zones, axis) / counts for axis in centres])
    axes = Axes.from_labels("zone", np.array(zone_names)).reshape(shape) if zone_names else None
    return FieldDiscretisation(points, shape, skfem.Basis(mesh, mesh.elem()), zones, axes)


def require_same_sites(name: str, prior: FieldDiscretisation, model: FieldDiscretisation) -> None:
    """Raise `InputError` if `model` would read the values of `prior` at other locations."""
    if prior.points.shape != model.points.shape:
        return
    tolerance = 1e-6 * np.ptp(model.points, axis=1).max()
    if (distances := np.abs(prior.points - model.points).max(axis=0)).max() <= tolerance:
        return
    is_permuted = np.abs(np.sort(prior.points) - np.sort(model.points)).max() <= tolerance
    is_on_mesh = prior.basis is not None and model.zones is None
    if is_permuted or (is_on_mesh and not np.array_equal(prior.basis.mesh.t, model.basis.mesh.t)):
        i = int(np.argmax(distances > tolerance))
        raise InputError(
            f"The prior of {name!r} has its value {i} at {prior.points[:, i].tolist()}, but the "
            f"model reads it at {model.points[:, i].tolist()}. Give both the same mesh or basis."
        )


def _validate_axis(values: Any, name: str) -> Floats:
    """Return `values` as an array; raise `InputError` unless they are strictly monotonic."""
    axis = validate_finite(values, name)
    steps = np.diff(axis)
    if len(axis) < 2 or not ((steps > 0).all() or (steps < 0).all()):
        raise InputError(f"{name} must be two or more numbers that only rise or only fall.")
    return axis


def _build_basis_sites(basis: Any, prior_name: str) -> FieldDiscretisation:
    """Return the discretisation of a scalar scikit-fem `basis`, after validating it."""
    import skfem

    element, vertex_count = basis.elem, basis.mesh.nvertices
    is_scalar = not isinstance(element, skfem.ElementVector | skfem.ElementComposite)
    is_nodal = element.nodal_dofs == 1 and vertex_count <= basis.N
    if not (isinstance(basis, skfem.CellBasis) and is_scalar and (is_nodal or basis.Nbfun == 1)):
        raise InputError(
            f"{prior_name} needs a basis of one scalar on the mesh's cells, either continuous or "
            f"constant in each, not {type(basis).__name__} with {type(element).__name__}."
        )
    if basis.Nbfun > 1 and len(unused := np.setdiff1d(np.arange(basis.N), basis.element_dofs)):
        raise InputError(
            f"{prior_name}'s mesh has {len(unused)} points that belong to no cell, the first being "
            f"number {unused[0]}. Use mesh.remove_unused_nodes()."
        )
    return FieldDiscretisation(
        validate_finite(basis.doflocs, f"{prior_name}'s points"), (int(basis.N),), basis
    )


def connect_lattice(shape: tuple[int, ...]) -> Ints:
    """Return the cells between a lattice of points of `shape`, as scikit-fem's (corners, count)."""
    corners: Ints = _get_mesh_class(len(shape)).elem.doflocs.astype(int)
    origins = np.indices([n - 1 for n in shape]).reshape(len(shape), 1, -1)
    return np.ravel_multi_index(tuple(origins + corners.T[:, :, None]), shape)


def _get_mesh_class(dimension: int) -> Any:
    """Return scikit-fem's class for a mesh of boxes."""
    import skfem

    return (skfem.MeshLine1, skfem.MeshQuad1, skfem.MeshHex1)[dimension - 1]


def build_lattice_basis(points: Floats, shape: tuple[int, ...]) -> Any:
    """Return the scikit-fem basis whose vertices are `points`, a flattened lattice of `shape`.

    Its one quadrature point in each cell gives exact volumes, but does not suffice for assembly.
    """
    import skfem

    mesh_class = _get_mesh_class(len(shape))
    mesh, midpoint = mesh_class(points, connect_lattice(shape)), np.full((len(shape), 1), 0.5)
    return skfem.Basis(mesh, mesh_class.elem(), quadrature=(midpoint, np.ones(1)))


def _build_grid_sites(axes: list[Floats]) -> FieldDiscretisation:
    """Return the discretisation of the tensor-product grid with these `axes`."""
    shape = tuple(map(len, axes))
    require_allocation(
        GRID_POINT_BYTES * math.prod(shape), f"A grid of {shape} points", "Use fewer."
    )
    points = np.array(np.meshgrid(*axes, indexing="ij")).reshape(len(axes), -1)
    return FieldDiscretisation(points, shape, build_lattice_basis(points, shape))
