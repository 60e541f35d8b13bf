"""Measurements on a mesh: point values, averages, and flows through boundaries."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import singledispatch
from itertools import groupby
from typing import Any

import numpy as np
import scipy.sparse as sp
import skfem

from retrodict.errors import InputError, convert_errors, require_choice
from retrodict.fem.meshes import Names, get_named_cells, get_named_facets
from retrodict.fem.probes import build_probe_matrix
from retrodict.fem.space import FunctionSpace
from retrodict.fem.unknowns import Unknown
from retrodict.models.pde.residual import ResidualModel
from retrodict.numerics.arrays import Floats, validate_finite, validate_integer
from retrodict.numerics.linear import Operator


@dataclass(frozen=True, kw_only=True)
class Sensor:
    """A measurement. Of a vector it reads one `component`, that along a `direction`, or all."""

    component: int | None = None
    direction: Any = None

    def project_vector(self, unknown: Unknown, matrices: list[Operator]) -> Operator:
        """Return the matrix of the readings, from `matrices`, one for each axis of `unknown`.

        Without `component` and `direction`, the components of each reading are consecutive rows.
        """
        name, row_count = f"rd.fem.{type(self).__name__}", matrices[0].shape[0]
        if self.component is None and self.direction is None:
            order = np.arange(len(matrices) * row_count).reshape(-1, row_count).T.ravel()
            return sp.csr_array(sp.vstack(matrices))[order] if matrices[1:] else matrices[0]
        if not unknown.shape or not (self.component is None or self.direction is None):
            raise InputError(
                f"{name} takes component= or direction=, not both."
                if unknown.shape
                else f"{name} has a component or a direction, but {unknown.name!r} is no vector."
            )
        if self.direction is None:
            return matrices[validate_integer(self.component, "component", 0, len(matrices) - 1)]
        directions = validate_finite(self.direction, f"The direction of {name}")
        shapes = unknown.shape, (row_count, *unknown.shape)
        if directions.shape not in shapes or not directions.any(axis=-1).all():
            raise InputError(
                f"The direction of {name} must be a nonzero vector of shape {shapes[0]}, or one "
                f"for each reading, {shapes[1]}, not {self.direction!r:.80}."
            )
        units = directions / np.linalg.norm(directions, axis=-1, keepdims=True)
        pairs = zip(np.broadcast_to(units, shapes[1]).T, matrices, strict=True)
        return sum(sp.diags_array(weights) @ matrix for weights, matrix in pairs)


@dataclass(frozen=True)
class Points(Sensor):
    """The values of an unknown at a point, or at each row of coordinates.

    For a vector, `component` is an axis; `direction` is a vector, or one for each point.
    """

    points: Any
    unknown: str | None = None


@dataclass(frozen=True)
class Average(Sensor):
    """The mean of an unknown over the mesh, or over named zones or boundaries.

    For a vector, `component` is an axis; `direction` is a vector, or on a boundary "normal".
    """

    over: Names | None = None
    unknown: str | None = None


@dataclass(frozen=True)
class Outflow(Sensor):
    """∫ flux · n, out through named boundaries; or across an interior surface, `towards` a side.

    For a vector, `component` is an axis, and `direction` a vector.
    """

    through: Names
    unknown: str | None = None
    towards: Any = None

    def split_components(self, space: FunctionSpace) -> list["Outflow"]:
        """Return a validated outflow for each component, such that equal ones compare equal."""
        get_named_facets(space.mesh, self.through)
        through = (self.through,) if isinstance(self.through, str) else tuple(self.through)
        towards = self.towards
        towards = None if towards is None else tuple(validate_finite(towards, "towards").ravel())
        unknown = space.unknowns[space.resolve_unknown(self.unknown, "Outflow")]
        return [Outflow(through, label, towards) for label in unknown.labels]


@dataclass(frozen=True)
class Difference(Sensor):
    """The readings of `first` minus those of `second`, such as the voltage between electrodes.

    Each is a sensor, coordinates, or a name for the `Average` over it. One reading of either is
    paired with every reading of the other.
    """

    first: Any
    second: Any
    unknown: str | None = None

    def list_operands(self) -> list[Sensor]:
        """Return `first` and `second` as sensors."""
        options: dict[str, Any] = {
            "unknown": self.unknown,
            "component": self.component,
            "direction": self.direction,
        }
        operands = []
        for operand in (self.first, self.second):
            if isinstance(operand, Sensor):
                operands.append(
                    replace(operand, **{k: v for k, v in options.items() if v is not None})
                )
            else:
                first = operand[0] if isinstance(operand, tuple) and operand else operand
                operands.append((Average if isinstance(first, str) else Points)(operand, **options))
        return operands


@convert_errors
def sensors(basis: Any, points: Any) -> Operator:
    """Return the matrix from the unknowns of a scalar `basis` to its values at rows of `points`.

    If `basis` is a model from `pde` or `extruded_model`, the matrix acts on its state, and `points`
    may be any sensors that it accepts. It is complex if one reads a complex unknown. With
    `experiments`, it gives the readings of one after another.
    """
    if isinstance(basis, ResidualModel) and (space := getattr(basis, "space", None)):
        matrix = build_output_matrix(space, points)
        return sp.csr_array(sp.kron(sp.eye_array(basis.size // space.state_size), matrix, "csr"))
    return build_probe_matrix(basis, points)


def as_sensors(sensor_spec: Any) -> list[Any]:
    """Return `sensor_spec` as a list of sensors, with bare coordinates wrapped in `Points`."""
    if isinstance(sensor_spec, Mapping) and sensor_spec:
        return [sensor for value in sensor_spec.values() for sensor in as_sensors(value)]
    if not isinstance(sensor_spec, list | tuple) or not sensor_spec:
        return [sensor_spec if isinstance(sensor_spec, Sensor) else Points(sensor_spec)]
    sensor_list: list[Sensor] = []
    for is_sensor, group in groupby(sensor_spec, lambda item: isinstance(item, Sensor)):
        items = list(group)
        if any(isinstance(item, str) for item in items):
            raise InputError(
                f"sensors holds the names {items}. Say what is read there: rd.fem.Average(name) or "
                "rd.fem.Outflow(name)."
            )
        if not is_sensor:  # merge single points, so that one search locates them all
            items = [Points(items)] if max(map(np.ndim, items)) < 2 else list(map(Points, items))
        sensor_list += items
    return sensor_list


def list_simple_sensors(sensor_spec: Any) -> list[Any]:
    """Return the sensors in `sensor_spec`, with each `Difference` replaced by its operands."""
    return [
        item
        for sensor in as_sensors(sensor_spec)
        for item in (
            list_simple_sensors(sensor.list_operands())
            if isinstance(sensor, Difference)
            else [sensor]
        )
    ]


def build_output_matrix(space: Any, sensor_spec: Any) -> Operator:
    """Return the matrix from the state to the readings of the sensors in `sensor_spec`.

    It is complex if a sensor reads a complex unknown.
    """
    rows, sensor_list = [], as_sensors(sensor_spec)
    for sensor in sensor_list:
        if isinstance(sensor, Difference):
            rows.append(_build_difference_matrix(space, sensor))
            continue
        name = space.resolve_unknown(sensor.unknown, f"rd.fem.{type(sensor).__name__}")
        unknown, description = space.unknowns[name], "points" if sensor_list[1:] else "sensors"
        matrices = build_component_matrices(space, sensor, unknown, description)
        if unknown.is_complex:
            count = len(matrices) // 2
            matrices = [matrices[i] + 1j * matrices[i + count] for i in range(count)]
        is_projected = reads_normal(sensor, unknown)
        row = sp.csr_array(
            sum(matrices) if is_projected else sensor.project_vector(unknown, matrices)
        )
        row.resize(row.shape[0], space.state_size)
        rows.append(row)
    return sp.csr_array(sp.vstack(rows)) if rows[1:] else rows[0]


def _build_difference_matrix(space: FunctionSpace, sensor: Difference) -> Operator:
    """Return the matrix from the state to the readings of `sensor`."""
    first, second = (build_output_matrix(space, operand) for operand in sensor.list_operands())
    if (counts := (first.shape[0], second.shape[0]))[0] == counts[1]:
        return first - second
    if min(counts) > 1:
        raise InputError(
            f"rd.fem.Difference has {counts[0]} readings in first, and {counts[1]} in second. "
            "Give both the same number, or either just one."
        )
    indices = np.arange(max(counts))
    return first[indices % counts[0]] - second[indices % counts[1]]


def reads_normal(sensor: Sensor, unknown: Unknown) -> bool:
    """Return whether `sensor` is the average of the normal component of `unknown`."""
    is_normal = isinstance(sensor.direction, str) and sensor.direction == "normal"
    is_average = isinstance(sensor, Average) and sensor.component is None
    return is_normal and is_average and bool(unknown.shape)


@singledispatch
def build_component_matrices(
    space: Any, sensor: Any, unknown: Unknown, description: str
) -> list[Operator]:
    """Return the real matrix from the state to what `sensor` reads of each component.

    For a normal average, each component is weighted by that of the normal. Another kind of `space`
    registers its own implementation.
    """
    if isinstance(sensor, Points):
        probes = space.build_probe_matrices(sensor.points, description)
        return [probes[i] for i in unknown.indices.flat]
    if isinstance(sensor, Average):
        basis = _build_region_basis(space, sensor.over)
        integrals = [space.integrate_test_functions(int(i), basis) for i in unknown.indices.flat]
        measure = integrals[0].sum()
        if reads_normal(sensor, unknown):
            integrals = _integrate_normals(basis, unknown)
        return [sp.csr_array(weights[None] / measure) for weights in integrals]
    if not isinstance(sensor, Outflow):
        raise InputError(f"rd.fem.{type(sensor).__name__} is for a mesh from rd.fem.extrude.")
    outflows, size = sensor.split_components(space), space.state_size
    if outflows[0] not in space.outflows:
        raise InputError(f"The model does not compute {sensor}. Give it to pde as outflows=.")
    return [
        sp.csr_array(np.eye(1, size, space.basis.N + space.outflows.index(o))) for o in outflows
    ]


def _integrate_normals(basis: Any, unknown: Unknown) -> list[Floats]:
    """Return ∫ v n over `basis` for each component of the vector `unknown`, with n outward."""
    if not isinstance(basis, skfem.FacetBasis) or (basis.mesh.f2t[1, basis.find] >= 0).any():
        raise InputError("direction='normal' is for an Average over the mesh's boundary.")
    return [
        skfem.LinearForm(lambda *v, i=i, axis=index[-1]: v[i] * v[-1].n[axis]).assemble(basis)
        for index, i in np.ndenumerate(unknown.indices)
    ]


def _build_region_basis(space: FunctionSpace, over: Names | None) -> Any:
    """Return the basis on the zones or boundaries named in `over`; on the whole mesh if None."""
    mesh = space.mesh
    if over is None:
        return space.basis
    first = over[0] if isinstance(over, tuple | list) and over else over
    require_choice("zone or boundary", first, [*mesh.subdomains, *mesh.boundaries])
    if first in mesh.subdomains and first in mesh.boundaries:
        raise InputError(f"{first!r} names a zone and a boundary. Rename one to average over it.")
    if first in mesh.subdomains:
        return space.build_cell_basis(get_named_cells(mesh, over))
    return space.build_facet_basis(get_named_facets(mesh, over))
