"""Measurements on an extruded mesh."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy.sparse as sp

from retrodict.errors import InputError
from retrodict.fem import labels
from retrodict.fem.arguments import as_list
from retrodict.fem.extruded.regions import build_region
from retrodict.fem.extruded.shapes import get_gauss_rule
from retrodict.fem.extruded.space import ExtrudedSpace
from retrodict.fem.instruments import (
    Average,
    Difference,
    Outflow,
    Points,
    Sensor,
    as_sensors,
    build_component_matrices,
    reads_normal,
)
from retrodict.fem.unknowns import Unknown
from retrodict.models.axes import OutputDescription
from retrodict.numerics.arrays import Floats, require_all, validate_finite
from retrodict.numerics.linear import Operator

HEIGHT_TOLERANCE = 1e-6  # the distance of a point outside its column, relative to the thickness
GATE_INTERVALS_PER_EDGE = 8  # of the composite rule along a gate, in the plan's shortest edge
MAX_GATE_INTERVALS = 20_000  # in the diagonal of the plan


@dataclass(frozen=True)
class Discharge(Sensor):
    """∫ u · n of a velocity u on an extruded mesh: the volume that flows `through` in unit time.

    through: names of boundaries, for the flow out of them. Or a gate from the bed to the surface,
        as rows (x, y) of a line in the plan, for the flow from its left to its right.
    """

    through: Any
    unknown: str | None = None

    @property
    def is_gate(self) -> bool:
        """Whether `through` holds coordinates instead of names."""
        names = as_list(self.through)
        return not (names and all(isinstance(name, str) for name in names))

    def project_vector(self, unknown: Unknown, matrices: list[Operator]) -> Operator:
        if not (self.component is None and self.direction is None):
            raise InputError("rd.fem.Discharge takes neither component= nor direction=.")
        return sum(matrices)


@build_component_matrices.register
def _build_extruded_matrices(
    space: ExtrudedSpace, sensor: Any, unknown: Unknown, description: str
) -> list[Operator]:
    """Return the matrix from the state to what `sensor` reads of each component of `unknown`."""
    index = space.names.index(unknown.name)
    field = space.fields[index]
    if isinstance(sensor, Points):
        matrices = [_build_probes(space, index, sensor.points, description)] * field.component_count
    elif isinstance(sensor, Average | Discharge):
        matrices = [sp.csr_array(row[None]) for row in _integrate_shapes(space, unknown, sensor)]
    else:
        raise InputError(
            f"An extruded mesh has no rd.fem.{type(sensor).__name__}. For the flow of a velocity "
            "through a boundary, use rd.fem.Discharge."
        )
    identity = sp.eye_array(space.state_size, format="csr")
    dofs = field.get_unknowns(np.arange(field.node_count))
    return [matrix @ identity[rows] for matrix, rows in zip(matrices, dofs, strict=True)]


def _validate_rows(points: Any, description: str, widths: tuple[int, ...]) -> Floats:
    """Return `points` as a matrix of finite coordinates, with one of `widths` in each row."""
    rows = np.atleast_2d(validate_finite(points, description))
    if rows.ndim != 2 or rows.shape[1] not in widths:
        raise InputError(
            f"{description} has shape {rows.shape}, but needs a row (x, y) for each point"
            + " of the surface, or a row (x, y, z)." * (3 in widths)
            + "." * (3 not in widths)
        )
    return rows


def _build_probes(space: ExtrudedSpace, field: int, points: Any, description: str) -> Operator:
    """Return the matrix from the nodes of `field` to rows of `points`, on the surface without z."""
    coordinates = _validate_rows(points, description, (2, 3)).T
    heights = np.ones(coordinates.shape[1])
    if len(coordinates) == 3:
        bed, surface = space.mesh.interpolate_elevations(coordinates[:2], description)
        heights = (coordinates[2] - bed) / (surface - bed)
        is_inside = np.abs(heights - 0.5) <= 0.5 + HEIGHT_TOLERANCE
        rule = "it must lie between the bed and the surface. For the surface, give only x and y"
        require_all(is_inside, coordinates[2], f"z of {description}", rule)
    horizontal = space.build_column_interpolation(field, coordinates[:2], description)
    vertical = space.build_level_interpolation(field, heights).toarray()
    point, column = (entries := horizontal.tocoo()).coords
    products = entries.data[:, None] * vertical[point]
    entry, level = products.nonzero()
    nodes = column[entry] * vertical.shape[1] + level
    shape = len(heights), space.fields[field].node_count
    return sp.csr_array((products[entry, level], (point[entry], nodes)), shape)


def _integrate_shapes(
    space: ExtrudedSpace, unknown: Unknown, sensor: Average | Discharge
) -> Floats:
    """Return the weights of the nodal values in the reading of `sensor`, (components, nodes)."""
    index = space.names.index(unknown.name)
    _, node_count, count = space.fields[index]
    is_discharge = isinstance(sensor, Discharge)
    is_normal = is_discharge or reads_normal(sensor, unknown)
    if is_normal and count not in (2, 3):
        raise InputError(f"{unknown.name!r} has no normal component: it is not a velocity.")
    if isinstance(sensor, Discharge) and sensor.is_gate:
        return _integrate_gate(space, index, sensor.through)[:count]
    names = as_list(sensor.through if isinstance(sensor, Discharge) else sensor.over)
    if is_normal and None in names:
        raise InputError("direction='normal' is for an Average over the mesh's boundary.")
    total, measure = np.zeros((count, node_count)), 0.0
    for name in dict.fromkeys(names or [None]):
        cells, geometry, *_ = build_region(space, name)
        densities = geometry["normal"][:count] if is_normal else [1.0]
        total += [cells.integrate_shapes(index, node_count, density) for density in densities]
        measure += cells.weights.sum()
    return total if is_discharge else total / measure


def _integrate_gate(space: ExtrudedSpace, field: int, gate: Any) -> Floats:
    """Return ∫ φ n over `gate` for each shape function φ of `field`, shape (3, nodes)."""
    mesh, description = space.mesh, "The gate of rd.fem.Discharge"
    corners = _validate_rows(gate, description, (2,))
    mesh.interpolate_elevations(corners.T, description)  # bounds the lengths of the segments
    segments = np.diff(corners, axis=0)
    if not segments.any():
        raise InputError(f"{description} needs two or more different points, not {gate!r:.80}.")
    edges = np.linalg.norm(np.diff(mesh.plan.p[:, mesh.plan.facets], axis=1), axis=0)
    diagonal = np.linalg.norm(np.ptp(mesh.plan.p, axis=1))
    spacing = max(edges.min() / GATE_INTERVALS_PER_EDGE, diagonal / MAX_GATE_INTERVALS)
    counts = 1 + (np.linalg.norm(segments, axis=1) / spacing).astype(int)
    steps = np.repeat(segments / counts[:, None], counts, axis=0).T
    starts = corners[0][:, None] + np.cumsum(steps, axis=1) - steps
    local_points, weights = get_gauss_rule(2)
    points = (starts[..., None] + steps[..., None] * local_points).reshape(2, -1)
    normals = np.kron([steps[1], -steps[0], 0 * steps[0]], weights)
    bed, surface = mesh.interpolate_elevations(points, description)
    horizontal = normals * (surface - bed) @ space.build_column_interpolation(field, points, "")
    local_heights, line_weights = get_gauss_rule(space.orders[field].vertical)
    fractions = np.diff(mesh.interfaces)[:, None]
    heights = (mesh.interfaces[:-1, None] + fractions * local_heights).ravel()
    vertical = (fractions * line_weights).ravel() @ space.build_level_interpolation(field, heights)
    return np.kron(horizontal, vertical)


def describe_sensors(space: ExtrudedSpace, sensor_spec: Any) -> OutputDescription:
    """Return the description of the validated `sensor_spec`, with positions in the plan."""

    def project_sensor(sensor: Any) -> Any:
        """Return a sensor on the plan that has the labels of `sensor`."""
        if isinstance(sensor, Difference):
            return Difference(*map(project_sensor, sensor.list_operands()))
        if isinstance(sensor, Discharge):
            through = "gate" if sensor.is_gate else sensor.through
            return Outflow(through, sensor.unknown, direction="normal")
        if isinstance(sensor, Points) and np.shape(sensor.points)[-1] == 3:
            return replace(sensor, points=np.asarray(sensor.points)[..., :2])
        return sensor

    def project_group(group: Any) -> list[Any]:
        """Return the sensors of `group` on the plan."""
        return list(map(project_sensor, as_sensors(group)))

    plan_space: Any = SimpleNamespace(
        mesh=space.mesh.plan, unknowns=space.unknowns, resolve_unknown=space.resolve_unknown
    )
    if isinstance(sensor_spec, Mapping):
        groups = {name: project_group(group) for name, group in sensor_spec.items()}
        return labels.describe_sensors(plan_space, groups)
    return labels.describe_sensors(plan_space, project_group(sensor_spec))
