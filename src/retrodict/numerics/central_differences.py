"""Central differences in physical coordinates, with steps that follow each variable's range."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from retrodict.numerics.arrays import Floats, Ints

RELATIVE_STEP = 1e-5  # about the cube root of float64's precision
MIN_STEP_SPACINGS = 1e4  # the smallest step, in units of the last digit of its variable


class TypicalRange(NamedTuple):
    """A `centre` of each variable, and values `low` and `high` about one deviation from it."""

    centre: Floats
    low: Floats
    high: Floats

    def select_entries(self, indices: Ints) -> Self:
        """Return the ranges of the variables at `indices`."""
        return type(self)(*(values[indices] for values in self))

    def compute_widths(self, x: Floats) -> Floats:
        """Return the distance over which a function may vary at `x`, shape (..., count).

        A variable of one sign may be far closer to zero than its range is wide.
        """
        widths = (self.high - self.low) / 2
        widths = np.where(widths > 0, widths, np.maximum(np.abs(self.centre), 1.0))
        return np.where((self.low * self.high > 0) & (x != 0), np.minimum(widths, abs(x)), widths)


def round_steps(x: Floats, steps: Floats) -> Floats:
    """Return `steps` that are far above the round-off of `x`, and are added to it exactly."""
    return (x + np.maximum(steps, MIN_STEP_SPACINGS * np.spacing(np.abs(x)))) - x


def combine_differences(forward: Floats, backward: Floats, steps: Floats) -> Floats:
    """Return derivatives from a function's changes for +`steps` and −`steps`.

    Where one change is not finite, the other gives a one-sided difference.
    """
    central = np.where(np.isfinite(backward), (forward - backward) / 2, forward)
    return np.where(np.isfinite(forward), central, -backward) / steps


def compute_central_jacobian(
    function: Callable[[Floats], Floats], x: Floats, y: Floats, steps: Floats
) -> Floats:
    """Return the derivatives of `y` = `function(x)`, shape (len(y), len(x)), from these `steps`.

    `function` returns NaN where it fails.
    """
    steps, changes = round_steps(x, steps), np.empty((2, len(y), len(x)))
    for side, index in np.ndindex(2, len(x)):
        shifted = x.copy()
        shifted[index] += (-1) ** side * steps[index]
        changes[side, :, index] = function(shifted) - y
    return combine_differences(changes[0], changes[1], steps)
