"""An elementwise change of coordinates that makes each marginal normal, for long tails."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from retrodict.evaluation.target import Target
from retrodict.numerics.arrays import Floats
from retrodict.probability.residual_likelihood import compute_half_square

KNOT_COUNT = 33
BANDWIDTH = 0.5  # in normal scores
# Over the outer `TAIL_WIDTH` normal scores, a slope grows by up to this factor.
TAIL_WIDTH, MAX_TAIL_FACTOR = 1.3, 3.0


@dataclass(frozen=True, eq=False)
class Warp:
    """The map z(y), whose slope is linear between equally spaced knots on [−max_y, max_y].

    The slope is constant outside that interval.
    """

    max_y: float
    values: Floats  # (knots, dim)
    slopes: Floats

    @classmethod
    def from_draws(cls, z: Floats) -> Self:
        """Return the warp from local linear regression of each column of `z` on normal scores."""
        scores = ndtri((np.arange(len(z)) + 0.5) / len(z))
        knots, ordered = np.linspace(scores[1], scores[-2], KNOT_COUNT), np.sort(z, axis=0)
        # The second term keeps the many central draws from outweighing the tails.
        weights = np.exp(-0.5 * ((knots[:, None] - scores) / BANDWIDTH) ** 2 + scores**2 / 4)
        weights *= scores - (weights @ scores / weights.sum(axis=1))[:, None]
        slopes = weights @ ordered / (weights @ scores)[:, None]
        slopes = np.maximum(slopes, 0.05 * np.median(slopes, axis=0) + 1e-300)
        # Where the likelihood is flat, a tail is as wide as the prior, and the draws may not have
        # reached it. Too large a slope in a short tail costs far less than too small a slope in a
        # long one.
        tail_weight = np.clip(1 - (knots[-1] - np.abs(knots[:, None])) / TAIL_WIDTH, 0, 1)
        slopes *= np.clip(1 / slopes, 1, MAX_TAIL_FACTOR) ** tail_weight
        increments = (slopes[1:] + slopes[:-1]) / 2 * (knots[1] - knots[0])
        values = np.vstack([0 * increments[0], np.cumsum(increments, axis=0)])
        return cls(knots[-1], values - values[KNOT_COUNT // 2] + np.median(z, axis=0), slopes)

    @property
    def _knot_spacing(self) -> float:
        return 2 * self.max_y / (KNOT_COUNT - 1)

    def __call__(self, y: Floats) -> tuple[Floats, Floats, Floats]:
        """Return z at `y`, dz/dy, and the derivative of log(dz/dy)."""
        clipped, column = np.fmax(np.fmin(y, self.max_y), -self.max_y), np.arange(y.shape[-1])
        knot = np.minimum(((clipped + self.max_y) / self._knot_spacing).astype(int), KNOT_COUNT - 2)
        offset = clipped + self.max_y - knot * self._knot_spacing
        knot_slope = self.slopes[knot, column]
        curvature = (self.slopes[knot + 1, column] - knot_slope) / self._knot_spacing
        slope = knot_slope + curvature * offset
        z = self.values[knot, column] + (knot_slope + slope) / 2 * offset + slope * (y - clipped)
        return z, slope, curvature * (y == clipped) / slope

    def apply_inverse(self, z: Floats) -> Floats:
        """Return y for the rows of `z`."""
        clipped, column = np.clip(z, self.values[0], self.values[-1]), np.arange(z.shape[-1])
        knot = (clipped[:, None] >= self.values[1:-1]).sum(axis=1)
        increment, knot_slope = clipped - self.values[knot, column], self.slopes[knot, column]
        curvature = (self.slopes[knot + 1, column] - knot_slope) / self._knot_spacing
        slope = np.sqrt(knot_slope**2 + 2 * curvature * increment)
        return (
            knot * self._knot_spacing
            - self.max_y
            + 2 * increment / (knot_slope + slope)
            + (z - clipped) / slope
        )


@dataclass(frozen=True, eq=False)
class WarpedTarget:
    """The `Target` of y, where z = warp(y) has the density `inner`."""

    inner: Target
    warp: Warp

    @property
    def dim(self) -> int:
        return self.inner.dim

    @staticmethod
    def _compute_misfit_offset(y: Floats, z: Floats, slope: Floats) -> Floats:
        """Return the misfit in `y` minus that in `z`, where `slope` is dz/dy."""
        return compute_half_square(z) - compute_half_square(y) - np.log(slope).sum(axis=-1)

    def compute_misfit(self, y: Floats) -> Floats:
        z, slope, _ = self.warp(y)
        return self.inner.compute_misfit(z) + self._compute_misfit_offset(y, z, slope)

    def compute_gradients(self, y: Floats) -> tuple[Floats, Floats]:
        z, slope, log_slope_derivative = self.warp(y)
        misfit, gradient = self.inner.compute_gradients(z)
        return misfit + self._compute_misfit_offset(y, z, slope), (
            gradient + z
        ) * slope - log_slope_derivative - y

    def lift_points(
        self, y: Floats, misfit: Floats, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        z, slope, _ = self.warp(y)
        return self.inner.lift_points(z, misfit - self._compute_misfit_offset(y, z, slope), rng)
