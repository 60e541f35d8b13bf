"""Piecewise cubic interpolation of values and slopes, for NumPy and JAX."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import get_backend


def limit_slopes(z: Floats, y: Floats, slopes: Floats) -> Floats:
    """Return `slopes` clipped so that the spline increases (Fritsch and Carlson 1980).

    Each column of `y` and `slopes` belongs to one spline on the knots `z`.
    """
    secants = np.diff(y, axis=0) / np.diff(z)[:, None]
    secants = np.fmin(np.vstack([secants[:1], secants]), np.vstack([secants, secants[-1:]]))
    return np.fmax(np.fmin(slopes, 2.9 * secants), 1e-3 * secants)


class HermiteSpline(NamedTuple):
    """A cubic on each interval between `knots`. Those at the ends continue beyond them."""

    knots: Floats  # (intervals + 1,), increasing
    coefficients: Floats  # (4, intervals), from the cubic term down

    @classmethod
    def from_slopes(cls, knots: Floats, values: Floats, slopes: Floats) -> Self:
        """Return the spline that has these `values` and `slopes` at the `knots`."""
        widths = np.diff(knots)
        secants = np.diff(values) / widths
        excess = (slopes[:-1] + slopes[1:] - 2 * secants) / widths
        quadratic = (secants - slopes[:-1]) / widths - excess
        return cls(knots, np.array([excess / widths, quadratic, slopes[:-1], values[:-1]]))

    @classmethod
    def from_translates(cls, splines: Sequence[Self], period: float) -> Self:
        """Return one spline that equals `splines[i]` at x − i × `period`, within its knots."""
        knots = [spline.knots[:-1] + i * period for i, spline in enumerate(splines)]
        end = splines[-1].knots[-1:] + (len(splines) - 1) * period
        coefficients = np.hstack([spline.coefficients for spline in splines])
        return cls(np.concatenate([*knots, end]), coefficients)

    def __call__(self, x: Array) -> tuple[Array, Array]:
        """Return the value and the derivative at `x`."""
        return self._evaluate_intervals(x, get_backend(x).xp.searchsorted(self.knots, x) - 1)

    def evaluate_evenly_spaced(self, x: Array) -> tuple[Array, Array]:
        """Return the value and the derivative at `x`, without a search, for equal intervals."""
        positions = (x - self.knots[0]) / (self.knots[1] - self.knots[0])
        return self._evaluate_intervals(x, get_backend(x).xp.nan_to_num(positions).astype(int))

    def _evaluate_intervals(self, x: Array, intervals: Array) -> tuple[Array, Array]:
        """Return the value and the derivative at `x` of the cubics of these `intervals`."""
        xp = get_backend(x).xp
        intervals = xp.clip(intervals, 0, len(self.knots) - 2)
        a, b, c, d = xp.asarray(self.coefficients)[:, intervals]
        t = x - xp.asarray(self.knots)[intervals]
        return ((a * t + b) * t + c) * t + d, (3 * a * t + 2 * b) * t + c
