"""The value on a face, from the pair of values in its two cells."""

from typing import Any

from retrodict.errors import convert_errors
from retrodict.numerics.arrays import Array
from retrodict.numerics.backend import broadcast_floats, get_backend


@convert_errors
def select_upwind(pair: Any, flow: Any) -> Array:
    """Return the first entry of `pair` where `flow` is positive or zero, and else the second."""
    first, second, flow = broadcast_floats(pair[0], pair[1], flow)
    return get_backend(flow).xp.where(flow >= 0, first, second)


@convert_errors
def compute_harmonic_mean(pair: Any, distances: Any) -> Array:
    """Return the harmonic mean of `pair`, weighted by `distances`. It is zero if either entry is.

    This is the conductivity of the two half cells in series.
    """
    first, second, near, far = broadcast_floats(pair[0], pair[1], distances[0], distances[1])
    denominator = near * second + far * first
    is_zero = denominator == 0
    return (near + far) * first * second / get_backend(first).xp.where(is_zero, 1, denominator)
