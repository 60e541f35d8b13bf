"""Tables of the marginal priors that have no closed form in a joint model, such as truncated ones.

Each is a monotone spline from a standard normal g to the parameter, or to its logarithm. A table
consists of arrays only, so it can be traced, and stored without the prior.
"""

from typing import NamedTuple, Self

import numpy as np

from retrodict.numerics.arrays import Array, Flags, Floats, Ints
from retrodict.numerics.backend import get_backend
from retrodict.numerics.hermite import HermiteSpline, limit_slopes
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.priors import Prior

MAX_TABULATED_ENTRIES = 5000
HALF_RANGE, KNOT_COUNT = 12.0, 385  # of the knots in g, which give about seven digits
MAX_LATENT = HALF_RANGE - 1e-6  # beyond it the table is constant
BISECTION_STEPS, NEWTON_STEPS = 10, 3
PROBE_LATENTS = np.arange(-4.0, 5)  # knots at which a table is compared with a prior
# Of a value's distance from the range of its table, relative to the slope at g = 0.
RANGE_TOLERANCE = 1e-6


def needs_table(prior: Prior) -> bool:
    """Return whether each entry of `prior` is a nonlinear function of one entry of z alone."""
    return not prior.is_affine and prior.is_separable and not (prior.parents or prior.has_jumps)


def find_tabulated_entries(prior: JointPrior) -> Flags:
    """Return the mask of the entries of x whose prior `needs_table`, shape (dim,)."""
    mask = np.zeros(prior.dim, bool)
    for name, block in prior.blocks.priors.items():
        mask[prior.blocks.entries[name]] = needs_table(block)
    return mask


def _evaluate_marginals(prior: JointPrior, g: Floats) -> Floats:
    """Return the natural values and their slopes at `g`, shape (2, len(g), tabulated entries)."""
    indices, columns = [], []
    for name, block in prior.blocks.priors.items():
        if needs_table(block):
            indices.append(np.arange(prior.dim)[prior.blocks.entries[name]])
            z = np.repeat(g[:, None], len(indices[-1]), axis=1)
            x, slopes = block.transform_latent(z), np.exp(block.compute_log_derivative(z))
            columns.append([np.log(x), slopes / x] if block.logarithmic else [x, slopes])
    return np.concatenate(columns, axis=-1)[..., np.argsort(np.concatenate(indices))]


class Marginals(NamedTuple):
    """The natural value of each of the `entries` of x, as a function of its g."""

    entries: Array  # (count,)
    offsets: Array  # (count,): `spline` has an entry's function at g + offset
    spline: HermiteSpline

    @classmethod
    def from_prior(cls, prior: JointPrior) -> Self:
        """Return the table of the entries of `prior` that need one, of which there must be some."""
        knots = np.linspace(-HALF_RANGE, HALF_RANGE, KNOT_COUNT)
        values, slopes = _evaluate_marginals(prior, knots)
        values = np.maximum.accumulate(values)  # rounding next to a bound is not monotone
        _, distinct, columns = np.unique(values, True, True, axis=1)
        values = values[:, distinct]
        slopes = limit_slopes(knots, values, slopes[:, distinct])
        splines = [
            HermiteSpline.from_slopes(knots, *p) for p in zip(values.T, slopes.T, strict=True)
        ]
        return cls(
            np.flatnonzero(find_tabulated_entries(prior)),
            2 * HALF_RANGE * columns.ravel(),
            HermiteSpline.from_translates(splines, 2 * HALF_RANGE),
        )

    def select_entries(self, entries: Ints) -> Self:
        """Return the table for the vector that has these `entries` of x."""
        indices = np.flatnonzero(np.isin(entries, self.entries))
        offsets = self.offsets[np.searchsorted(self.entries, entries[indices])]
        return type(self)(indices, offsets, self.spline)

    def matches_prior(self, prior: JointPrior) -> bool:
        """Return whether this is the table of `prior`."""
        if not np.array_equal(self.entries, np.flatnonzero(find_tabulated_entries(prior))):
            return False
        expected = _evaluate_marginals(prior, PROBE_LATENTS)[0]
        errors = self._evaluate_spline(PROBE_LATENTS[:, None])[0] - expected
        return bool((np.abs(errors) <= 1e-9 * np.abs(expected).max(axis=0)).all())

    def _evaluate_spline(self, g: Array) -> tuple[Array, Array]:
        """Return the values and the slopes at `g`, shape (..., count)."""
        clipped = get_backend(g).xp.clip(g, -MAX_LATENT, MAX_LATENT)
        return self.spline.evaluate_evenly_spaced(clipped + self.offsets)

    def _replace_entries(self, array: Array, values: Array) -> Array:
        """Return a copy of `array`, shape (..., dim), with `values` at the `entries`."""
        if get_backend(array).xp is not np:
            return array.at[..., self.entries].set(values)
        array = array.copy()
        array[..., self.entries] = values
        return array

    def transform_latent(self, g: Array) -> Array:
        """Return `g`, shape (..., dim), with natural values at the `entries`."""
        return self._replace_entries(g, self._evaluate_spline(g[..., self.entries])[0])

    def compute_slopes(self, g: Floats) -> Floats:
        """Return the elementwise derivative of `transform_latent` at `g`."""
        slopes = self._evaluate_spline(g[..., self.entries])[1]
        return self._replace_entries(np.ones(g.shape), slopes)

    def invert_transform(self, natural: Array) -> Array:
        """Return the inverse of `transform_latent`; NaN outside the support."""
        xp, target = get_backend(natural).xp, natural[..., self.entries]
        origin, step = xp.zeros(target.shape), HALF_RANGE
        g = origin
        for _ in range(BISECTION_STEPS):
            step /= 2
            g = g + xp.where(self._evaluate_spline(g)[0] < target, step, -step)
        low, high = g - 2 * step, g + 2 * step
        for _ in range(NEWTON_STEPS):
            value, slope = self._evaluate_spline(g)
            g = xp.clip(g + (target - value) / xp.maximum(slope, 1e-150), low, high)
        margin = RANGE_TOLERANCE * self._evaluate_spline(origin)[1]
        first, last = (self._evaluate_spline(origin + s * HALF_RANGE)[0] for s in (-1, 1))
        is_inside = (first - margin <= target) & (target <= last + margin)
        return self._replace_entries(natural, xp.where(is_inside, g, np.nan))
