"""The scales of a state's fields, relative to which an iteration measures its corrections."""

from collections.abc import Callable, Sequence

import numpy as np

from retrodict.numerics.arrays import Floats, Ints

Fields = Sequence[Ints | slice]

# Lower limits on a field's scale, relative to the largest. The first lets a field converge that is
# zero up to round-off. A field below it may instead be in other units, so a second solve uses the
# second limit.
SCALE_FLOOR, FINE_SCALE_FLOOR = 1e-6, 1e-60


def compute_relative_weights(fields: Fields, magnitudes: Floats, floor: float) -> Floats:
    """Return, for each entry, the reciprocal of the largest of `magnitudes` in its field.

    No field's scale is below `floor` times the overall maximum.
    """
    scale = np.empty_like(magnitudes)
    for rows in fields:
        scale[rows] = magnitudes[rows].max()
    return 1 / np.maximum(scale, floor * magnitudes.max() + 1e-300)


def find_small_fields(fields: Fields, u: Floats, floor: float = SCALE_FLOOR) -> list[Ints | slice]:
    """Return the non-zero `fields` of `u` that are below `floor` times the largest field."""
    sizes = [np.abs(u[rows]).max() for rows in fields] if len(fields) > 1 else []
    return [fields[i] for i, size in enumerate(sizes) if 0 < size < floor * max(sizes)]


def is_noise(
    rows: Ints | slice, u: Floats, compute_residual: Callable[[Floats], Floats], tolerance: float
) -> bool:
    """Return whether the field at `rows` of `u` is indistinguishable from zero.

    It is if, with the field set to zero, its residual is within ten times the change that a
    relative perturbation of `tolerance` in the other fields causes.
    """
    zeroed = u.copy()
    zeroed[rows] = 0
    zeroed_residual = compute_residual(zeroed)[rows]
    perturbed_residual = compute_residual(
        zeroed * (1 + tolerance * np.cos(np.arange(len(u)) ** 2.0))
    )[rows]
    return bool(
        np.linalg.norm(zeroed_residual) <= 10 * np.linalg.norm(perturbed_residual - zeroed_residual)
    )
