"""The names and positions of a model's sensors and zones, which label its result."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from retrodict.fem.coefficients import is_zone_list
from retrodict.fem.instruments import Average, Difference, Outflow, Points, Sensor, as_sensors
from retrodict.fem.space import FunctionSpace
from retrodict.models.axes import (
    POSITION_NAMES,
    Axes,
    Coordinate,
    Dimension,
    OutputDescription,
    get_axes,
)
from retrodict.numerics.arrays import Floats


class _Readings(NamedTuple):
    """The description of each reading of some sensors."""

    names: Any  # (readings,) of text; empty for a point without a name
    quantities: Any  # (readings,) of text: what is read, so that equal ones have equal units
    positions: Floats  # (readings, dimension); NaN unless it is read at one point


def describe_sensors(space: FunctionSpace, sensor_spec: Any) -> OutputDescription:
    """Return the axes of the readings of the validated `sensor_spec`, and the points' positions."""
    groups = sensor_spec.items() if isinstance(sensor_spec, Mapping) else [(None, sensor_spec)]
    readings = _join_readings(
        [_describe_group(space, as_sensors(sensors), name) for name, sensors in groups]
    )
    names, quantities, positions = readings
    dimension = Dimension(len(names))
    if (is_named := names != "").any():
        labels = np.where(is_named, names, np.arange(len(names)).astype(str))
        dimension = Dimension(len(names), "sensor", labels)
    coordinates = [Coordinate("quantity", (0,), quantities)] * (len(set(quantities)) > 1)
    points = positions[np.isfinite(positions[:, 0])]
    if len(points):
        coordinates += map(Coordinate, POSITION_NAMES, [(0,)] * 3, positions.T)
    axes = Axes((dimension,), tuple(coordinates))
    return OutputDescription(axes, points.T if len(points) else None)


def _join_readings(blocks: list[_Readings]) -> _Readings:
    """Return the readings of `blocks` in turn."""
    return _Readings(*map(np.concatenate, zip(*blocks, strict=True)))


def _describe_group(space: FunctionSpace, sensors: list[Sensor], name: Any) -> _Readings:
    """Return the readings of `sensors`, which share the user's `name` unless that is None."""
    readings = _join_readings([_describe_sensor(space, sensor) for sensor in sensors])
    if name is None:
        return readings
    count = len(readings.names)
    names = [f"{name} {i}" for i in range(count)] if count > 1 else [str(name)]
    return readings._replace(names=np.array(names))


def _describe_sensor(space: FunctionSpace, sensor: Any) -> _Readings:
    """Return the readings of one `sensor`. The components of a vector are consecutive."""
    if isinstance(sensor, Difference):
        operands = [_describe_sensor(space, operand) for operand in sensor.list_operands()]
        longer = max(operands, key=lambda operand: len(operand.names))
        pairs = zip(*np.broadcast_arrays(*(operand.names for operand in operands)), strict=True)
        return _Readings(
            np.array(
                [f"{first} - {second}" if first and second else "" for first, second in pairs]
            ),
            np.char.add("difference of ", longer.quantities),
            np.nan * longer.positions,
        )
    unknown = space.unknowns[space.resolve_unknown(sensor.unknown, "A sensor")]
    quantity, positions = unknown.name, np.full((1, space.mesh.dim()), np.nan)
    if isinstance(sensor, Points):
        positions = np.reshape(np.array(sensor.points, float), (-1, space.mesh.dim()))
        rows = (table := get_axes(sensor.points)) and table.dimensions[0]
        is_labelled = rows and rows.labels is not None and rows.size == len(positions)
        names = np.array(rows.labels, str) if rows and is_labelled else np.full(len(positions), "")
    elif isinstance(sensor, Outflow):
        names = np.array([f"outflow {_format_regions(sensor.through)}"])
        quantity = f"outflow of {quantity}"
    else:
        assert isinstance(sensor, Average)
        names = np.array([f"average {_format_regions(sensor.over or ())}".strip()])
    suffixes = [""]
    if unknown.shape and sensor.direction is None:
        axis_names = [f" {axis}" for axis in POSITION_NAMES[: unknown.shape[0]]]
        suffixes = axis_names if sensor.component is None else [axis_names[int(sensor.component)]]
    return _Readings(
        np.where(names[:, None] == "", "", np.char.add(names[:, None], suffixes)).ravel(),
        np.tile(np.char.add(quantity, suffixes), len(names)),
        np.repeat(positions, len(suffixes), axis=0),
    )


def list_zone_names(location: Any) -> tuple[str, ...]:
    """Return the name of each value of a field at `location`, if that is a list of zones."""
    return tuple(map(_format_regions, location)) if is_zone_list(location) else ()


def _format_regions(names: Any) -> str:
    """Return the name of a zone or a boundary, or several joined by plus signs."""
    return names if isinstance(names, str) else "+".join(map(str, names))
