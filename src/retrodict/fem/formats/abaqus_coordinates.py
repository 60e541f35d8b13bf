"""Node coordinates of an Abaqus file: *NODE, *SYSTEM and the placement of an *INSTANCE."""

from typing import NamedTuple

import numpy as np

from retrodict.errors import InputError
from retrodict.fem.formats.abaqus_keywords import Keyword
from retrodict.fem.formats.text import NumberLines, convert_to_integers
from retrodict.numerics.arrays import Floats, Ints

MAX_NODE_FIELDS = 7  # a number, three coordinates and a normal
RIGHT_ANGLE_TOLERANCE = 1e-5  # degrees; Abaqus/CAE writes 90 as 89.9999990194245


class RigidMotion(NamedTuple):
    rotation: Floats  # (3, 3)
    translation: Floats  # (3,)

    def transform_points(self, points: Floats) -> Floats:
        """Return `points`, of shape (point_count, 3), rotated and then translated."""
        return points @ self.rotation.T + self.translation


def read_nodes(keyword: Keyword, system: RigidMotion | None) -> tuple[Ints, Floats]:
    """Return the numbers and the global coordinates of a *NODE block that is given in `system`."""
    rows = _pad_lines(keyword.parse_numbers(float), MAX_NODE_FIELDS)
    points = rows[:, 1:4]
    input_system = keyword.parameters.get("SYSTEM", "R").upper()
    if input_system == "C":
        radius, angle = points[:, 0], np.radians(points[:, 1])
        points = np.c_[radius * np.cos(angle), radius * np.sin(angle), points[:, 2]]
    elif input_system != "R":
        raise InputError(f"SYSTEM={input_system:.20} is not supported. Use R or C")
    tags = convert_to_integers(rows[:, 0], "a node number")
    return tags, points if system is None else system.transform_points(points)


def read_system(keyword: Keyword) -> RigidMotion | None:
    """Return the map from the local coordinates of a *SYSTEM to global ones, if it has data."""
    lines = keyword.parse_numbers(float)
    if not len(lines.starts):
        return None
    rows = _pad_lines(lines, 6, max_line_count=2)
    origin, x_axis = rows[0, :3], rows[0, 3:] - rows[0, :3]
    if len(rows) == 1 and lines.lengths[0] <= 3:
        return RigidMotion(np.eye(3), origin)
    z_axis = np.cross(x_axis, rows[1, :3] - origin) if len(rows) == 2 else np.array([0, 0, 1.0])
    y_axis, z_axis = _normalise_axis(np.cross(z_axis, x_axis)), _normalise_axis(z_axis)
    return RigidMotion(np.c_[np.cross(y_axis, z_axis), y_axis, z_axis], origin)


def read_placement(keyword: Keyword) -> RigidMotion:
    """Return the motion of an *INSTANCE: a translation, and then a rotation about an axis."""
    lines = keyword.parse_numbers(float)
    rows = _pad_lines(lines, 7, max_line_count=2)
    if len(rows) == 1 and lines.lengths[0] == 7:  # the line of the translation is blank
        rows = np.r_[np.zeros((1, 7)), rows]
    elif len(rows) and (lines.lengths[0] > 3 or (lines.lengths[1:] != 7).any()):
        raise InputError(
            "the data must be a line with a translation, and may continue with a line that has "
            "two points on an axis and an angle"
        )
    translation = rows[0, :3] if len(rows) else np.zeros(3)
    if len(rows) < 2 or rows[1, 6] == 0:
        return RigidMotion(np.eye(3), translation)
    pivot, axis, degrees = rows[1, :3], _normalise_axis(rows[1, 3:6] - rows[1, :3]), rows[1, 6]
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    if abs((degrees + 45) % 90 - 45) < RIGHT_ANGLE_TOLERANCE:  # keeps a plane mesh in its plane
        cosine, sine = np.round(cosine), np.round(sine)
    rotation = (  # Rodrigues' formula
        cosine * np.eye(3) + sine * np.cross(np.eye(3), axis) + (1 - cosine) * np.outer(axis, axis)
    )
    return RigidMotion(rotation, rotation @ (translation - pivot) + pivot)


def _pad_lines(lines: NumberLines, width: int, max_line_count: int | None = None) -> Floats:
    """Return one row per line, in which omitted values are 0."""
    if max_line_count is not None and len(lines.starts) > max_line_count:
        raise InputError(f"there are more than {max_line_count} data lines")
    if (is_long := lines.lengths > width).any():
        raise InputError(f"line {lines.line_numbers[is_long][0]} has more than {width} values")
    rows = np.zeros((len(lines.starts), width))
    rows[np.arange(width) < lines.lengths[:, None]] = lines.values
    if not (is_finite := np.isfinite(rows).all(axis=1)).all():
        raise InputError(f"line {lines.line_numbers[~is_finite][0]} has a value that is not finite")
    return rows


def _normalise_axis(axis: Floats) -> Floats:
    """Return `axis` scaled to unit length."""
    if not 0 < (length := np.linalg.norm(axis)) < np.inf:
        raise InputError("the points on the data lines do not define an axis")
    return axis / length
