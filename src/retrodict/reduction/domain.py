"""The parameters at which a reduced model is valid, for use where no full model checks it."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Floats
from retrodict.reduction.joint.parameters import Coordinates

MARGIN_FRACTION = 0.05  # of the snapshots' range, by which a parameter may lie beyond it
MAX_PRIOR_SDS = 6.0  # along a joint model's directions


class Domain(Protocol):
    """A set of flat parameter vectors."""

    def describe_violation(self, x: Floats) -> str:
        """Return why `x`, shape (dim,), is outside the domain, or an empty string."""


class SnapshotDomain:
    """The range `extent`, shape (2, dim), of the snapshots' parameters, with a margin.

    The margin is limited so that no bound crosses zero.
    """

    def __init__(self, layout: Layout, extent: Floats) -> None:
        low, high = extent
        margin = MARGIN_FRACTION * (high - low)
        lower_margin = np.where(low > 0, np.minimum(margin, 4 * MARGIN_FRACTION * low), margin)
        upper_margin = np.where(high < 0, np.minimum(margin, -4 * MARGIN_FRACTION * high), margin)
        self._layout, self._bounds = layout, (low - lower_margin, high + upper_margin)

    def describe_violation(self, x: Floats) -> str:
        """Return a message about the first entry of `x` that is out of range, if there is one."""
        low, high = self._bounds
        for i in np.flatnonzero((x < low) | (x > high))[:1]:
            name = next(name for name, span in self._layout.slices.items() if i < span.stop)
            entry = f"[{i - self._layout.slices[name].start}]" * bool(self._layout.shapes[name])
            return (
                f"{name}{entry} is {x[i]:.6g}, but the reduced model holds only from {low[i]:.6g} "
                f"to {high[i]:.6g}. Build it from snapshots that cover this point."
            )
        return ""


@dataclass(frozen=True, eq=False)
class PriorDomain:
    """The parameters whose `coordinates` are within `MAX_PRIOR_SDS` of the prior's centre."""

    coordinates: Coordinates

    def describe_violation(self, x: Floats) -> str:
        """Return a message if a coordinate of `x` is too large or undefined."""
        with np.errstate(all="ignore"):
            if (np.abs(self.coordinates(x)) <= MAX_PRIOR_SDS).all():
                return ""
        return (
            f"The input is outside the prior for which the reduced model was built, or over "
            f"{MAX_PRIOR_SDS:g} standard deviations from its centre."
        )
