"""The standard normal distribution on an interval, accurate however far in a tail that lies."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import scipy.special

from retrodict.numerics.arrays import Array, Floats, split_for_cache
from retrodict.numerics.backend import get_backend

FAR_BOUND = 1e7  # replaces an infinite bound, whose derivatives would be NaN
MIN_LOG_PROBABILITY = -600.0  # below it, a probability is close to underflow
MAX_SERIES_WIDTH = 1e-4  # of an interval, relative to the density's length scale
MIN_DIRECT_SIZE, MIN_DIRECT_PROBABILITY = 256, 1e-5  # for a transform without logarithms


def compute_log_density(t: Array) -> Array:
    """Return the standard normal log-density at `t`."""
    return -(t**2 + np.log(2 * np.pi)) / 2


def _compute_log_cdf(t: Array) -> Array:
    """Return the log of the standard normal distribution function at `t`."""
    return get_backend(t).special.log_ndtr(t)


def _compute_log_tails(z: Array) -> tuple[Array, Array]:
    """Return the standard normal log-probabilities below and above `z`."""
    xp = get_backend(z).xp
    outer = _compute_log_cdf(xp.where(z < 0, z, -z))
    inner = xp.log1p(-xp.exp(outer))
    return xp.where(z < 0, outer, inner), xp.where(z < 0, inner, outer)


def _invert_log_cdf(log_probability: Array) -> Array:
    """Return the standard normal quantile at a `log_probability` of at most log(1/2)."""
    xp, special, _ = get_backend(log_probability)
    return (
        special.ndtri_exp(log_probability) if xp is np else _build_traced_inverse()(log_probability)
    )


@cache
def _build_traced_inverse() -> Callable[[Array], Array]:
    """Return `_invert_log_cdf` for JAX. Its closed-form derivative shortens the compilation."""
    import jax

    xp = jax.numpy

    @jax.custom_jvp
    def invert(log_probability: Array) -> Array:
        """Return the quantile; in the far tail, by iterating on the asymptotic series for t²."""
        square = leading = -2 * xp.minimum(log_probability, MIN_LOG_PROBABILITY)
        for _ in range(4):
            square = leading - xp.log(2 * np.pi * square) - (2 - 5 / square) / square
        near = jax.scipy.special.ndtri(xp.exp(log_probability))
        far = xp.where(xp.isinf(leading), -np.inf, -xp.sqrt(square))
        return xp.where(log_probability < MIN_LOG_PROBABILITY, far, near)

    invert.defjvps(lambda change, t, log_p: change * xp.exp(log_p - compute_log_density(t)))
    return invert


def _compute_log_mass(low: Array, high: Array, width: Array) -> Array:
    """Return the log-probability from `low` to `high`. `width` is their precise difference."""
    xp, middle = get_backend(width).xp, (low + high) / 2
    is_narrow = width * (1 + xp.abs(middle)) < 10 * MAX_SERIES_WIDTH
    narrow = xp.log(width) + compute_log_density(middle) + width**2 * (middle**2 - 1) / 24
    outer = _compute_log_cdf(xp.where(middle > 0, -high, low))
    inner = _compute_log_cdf(xp.where(middle > 0, -low, high))
    wide = inner + xp.log(-xp.expm1(xp.where(is_narrow, -1.0, outer - inner)))
    return xp.where(is_narrow, narrow, wide)


class TruncatedNormal(NamedTuple):
    """x = mean + sd t, for a standard normal t with x from `low` to `high`.

    The arrays broadcast against each other, and each is from NumPy or JAX.
    """

    mean: Array
    sd: Array
    low: Array  # finite
    high: Array
    a: Array  # t at `low`
    b: Array  # t at `high`
    log_mass: Array  # of the interval, before truncation
    log_tails_at_a: tuple[Array, Array]  # below and above it, before truncation
    log_tails_at_b: tuple[Array, Array]

    @classmethod
    def from_bounds(cls, mean: Array, sd: Array, low: Array, high: Array) -> Self:
        """Return the distribution between `low` and `high`, which may be infinite."""
        xp = get_backend(mean + sd + low + high).xp
        low = xp.where(xp.isinf(low), mean - FAR_BOUND * sd, low)
        high = xp.where(xp.isinf(high), mean + FAR_BOUND * sd, high)
        a, b = (low - mean) / sd, (high - mean) / sd
        log_mass = _compute_log_mass(a, b, (high - low) / sd)
        return cls(mean, sd, low, high, a, b, log_mass, *map(_compute_log_tails, (a, b)))

    def _compute_standard_quantile(self, log_below: Array, log_above: Array) -> Array:
        """Return the t that has these log-probabilities below and above it."""
        xp = get_backend(log_below).xp
        lower, upper = (
            xp.logaddexp(at_a + log_above, at_b + log_below)
            for at_a, at_b in zip(self.log_tails_at_a, self.log_tails_at_b, strict=True)
        )
        is_lower = lower < upper
        return xp.where(is_lower, 1, -1) * _invert_log_cdf(xp.where(is_lower, lower, upper))

    def transform_latent(self, z: Array) -> Array:
        """Return the x that has the same cumulative probability as the standard normal `z`."""
        if not self._suits_direct_quantiles(z):
            return self._transform_by_logarithms(z)
        return self._map_quantiles(
            z,
            lambda t, _: np.clip(self.mean + self.sd * t, self.low, self.high),
            TruncatedNormal._transform_by_logarithms,
        )

    def _suits_direct_quantiles(self, z: Array) -> bool:
        """Return whether this distribution is a long NumPy vector, and `z` is from NumPy too."""
        is_numpy = isinstance(z, np.ndarray) and isinstance(self.a, np.ndarray)
        return is_numpy and self.a.ndim == 1 and len(self.a) >= MIN_DIRECT_SIZE

    def _map_quantiles(
        self,
        z: Floats,
        function: Callable[[Floats, Floats], Floats],
        precise_function: Callable[["TruncatedNormal", Floats], Floats],
    ) -> Floats:
        """Return `function(t, z)`, with t from probabilities instead of their logarithms.

        That is several times faster, and needs little memory. Where t is imprecise, the result is
        `precise_function` of the distribution of those entries and their z.
        """
        shape, ndtr = np.broadcast_shapes(z.shape, self.a.shape), scipy.special.ndtr
        rows = np.broadcast_to(z, shape).reshape(-1, shape[-1])
        results, imprecise_mask = np.empty(rows.shape), np.empty(rows.shape, bool)
        mass, below, above = map(
            np.exp, (self.log_mass, self.log_tails_at_a[0], self.log_tails_at_b[1])
        )
        for block in split_for_cache(*rows.shape):
            inside = mass * ndtr(-np.abs(rows[block]))  # between x and the bound on its side
            tail = inside + np.where(np.signbit(rows[block]), below, above)
            t = scipy.special.ndtri(tail) * np.copysign(1, -rows[block])
            results[block] = function(t, rows[block])
            imprecise_mask[block] = np.minimum(inside, 1 - tail) < MIN_DIRECT_PROBABILITY
        indices = np.nonzero(imprecise_mask)
        if len(columns := indices[1]):
            arguments = (np.broadcast_to(array, shape[-1])[columns] for array in self[:4])
            results[indices] = precise_function(self.from_bounds(*arguments), rows[indices])
        return results.reshape(shape)

    def _transform_by_logarithms(self, z: Array) -> Array:
        """Return `transform_latent(z)`, which is precise in any tail and next to a bound."""
        xp, log_tails = get_backend(z).xp, _compute_log_tails(z)
        x = self.mean + self.sd * self._compute_standard_quantile(*log_tails)
        # Next to a bound, a series for the offset from it avoids cancellation.
        sign = xp.where(z < 0, 1, -1)
        edge, bound = xp.where(z < 0, self.a, -self.b), xp.where(z < 0, self.low, self.high)
        log_width = xp.where(z < 0, *log_tails) + self.log_mass - compute_log_density(edge)
        width = xp.exp(xp.minimum(log_width, 0))
        offset = width * (1 + width * (edge / 2 + width * (1 + 2 * edge**2) / 6))
        is_near = width * (1 + xp.abs(edge)) < MAX_SERIES_WIDTH
        return xp.where(is_near, bound + sign * self.sd * offset, xp.clip(x, self.low, self.high))

    def invert_transform(self, x: Array) -> Array:
        """Return z for `x`; infinite at a bound, and NaN beyond it."""
        xp, t = get_backend(x).xp, (x - self.mean) / self.sd
        below = _compute_log_mass(self.a, t, (x - self.low) / self.sd)
        above = _compute_log_mass(t, self.b, (self.high - x) / self.sd)
        z = _invert_log_cdf(xp.minimum(below, above) - self.log_mass)
        return xp.where(below < above, z, -z)

    def compute_log_derivative(self, z: Array) -> Array:
        """Return log dx/dz."""
        if not self._suits_direct_quantiles(z):
            return self._differentiate_by_logarithms(z)
        constant = np.log(self.sd) + self.log_mass
        return self._map_quantiles(
            z,
            lambda t, z: constant + (t**2 - z**2) / 2,
            TruncatedNormal._differentiate_by_logarithms,
        )

    def _differentiate_by_logarithms(self, z: Array) -> Array:
        """Return `compute_log_derivative(z)`, which is precise in any tail."""
        t = self._compute_standard_quantile(*_compute_log_tails(z))
        return get_backend(z).xp.log(self.sd) + self.log_mass + (t**2 - z**2) / 2

    def compute_argument_derivatives(self, z: Array) -> tuple[Array, Array, Array, Array]:
        """Return the derivatives of x by `mean`, `sd`, `low` and `high`, at fixed `z`."""
        xp, (log_below, log_above) = get_backend(z).xp, _compute_log_tails(z)
        t = self._compute_standard_quantile(log_below, log_above)
        by_low = xp.exp(log_above + (t**2 - self.a**2) / 2)
        by_high = xp.exp(log_below + (t**2 - self.b**2) / 2)
        return 1 - by_low - by_high, t - self.a * by_low - self.b * by_high, by_low, by_high
