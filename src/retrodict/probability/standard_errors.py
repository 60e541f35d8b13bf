"""Normal and Student errors of unit scale, one datum at a time."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
from scipy.special import betaln, hyp2f1, stdtr, stdtrit

from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import get_backend
from retrodict.numerics.hermite import HermiteSpline

LOG_ROOT_TWO_PI = np.log(2 * np.pi) / 2
MIN_POSITIVE = 1e-300  # a smaller probability or mean counts as zero
CDF_KNOTS = np.linspace(-40, 40, 2561)  # in the asinh of the error
MIN_DIRECT_TAIL = 1e-250  # a smaller probability is computed by its logarithm
FAR_NORMAL_ERROR = 200.0  # from which two terms of the tail's expansion suffice
CONVOLUTION_NODES = 32


def build_score_uniforms(size: int) -> Floats:
    """Return fixed uniform numbers, which select a quantile where a datum allows a range."""
    return np.random.default_rng(0).random(size)


@dataclass(frozen=True, eq=False)
class StandardErrors:
    """Student's t with `dof` degrees of freedom, or the standard normal if that is infinite.

    Methods act on each entry, and are traceable unless they say otherwise.
    """

    dof: float = np.inf

    @classmethod
    @lru_cache(16)
    def from_dof(cls, dof: float) -> Self:
        """Return a shared instance, so that the distribution function is tabulated only once."""
        return cls(dof)

    @property
    def log_density_at_zero(self) -> float:
        if self.dof == np.inf:
            return -LOG_ROOT_TWO_PI
        return -float(betaln(self.dof / 2, 0.5) + np.log(self.dof) / 2)

    def compute_costs(self, squares: Array) -> Array:
        """Return the fall of the log-density from zero to the errors with these `squares`."""
        if self.dof == np.inf:
            return squares / 2
        return (self.dof + 1) / 2 * get_backend(squares).xp.log1p(squares / self.dof)

    def compute_weights(self, squares: Array) -> Array:
        """Return the derivative of the cost in the error, divided by the error."""
        if self.dof == np.inf:
            return get_backend(squares).xp.ones_like(squares)
        return (self.dof + 1) / (self.dof + squares)

    def compute_log_density(self, errors: Array) -> Array:
        """Return the normalised log-density of `errors`."""
        return self.log_density_at_zero - self.compute_costs(errors**2)

    @cached_property
    def _log_cdf_spline(self) -> HermiteSpline:
        """Student's log-CDF against asinh(x). JAX's own is slow, and underflows in the tail."""
        x, dof = np.sinh(CDF_KNOTS), self.dof
        log_density, tail = self.compute_log_density(x), stdtr(dof, -np.abs(x))
        log_tail, far_mask = np.log(np.maximum(tail, MIN_DIRECT_TAIL)), tail < MIN_DIRECT_TAIL
        far = np.abs(x[far_mask])
        mills_ratio = (dof + far**2) / (dof * far) * hyp2f1(0.5, 1, dof / 2 + 1, -dof / far**2)
        # Where SciPy's series fails, the first factor alone has a relative error of 1 / far².
        mills_ratio = np.where(mills_ratio > 0, mills_ratio, (dof + far**2) / (dof * far))
        log_tail[far_mask] = log_density[far_mask] + np.log(mills_ratio)
        values = np.where(x < 0, log_tail, np.log1p(-tail))
        slopes = np.exp(np.minimum(log_density - values, 700)) * np.cosh(CDF_KNOTS)
        return HermiteSpline.from_slopes(CDF_KNOTS, values, slopes)

    def _interpolate_log_cdf(self, x: Array) -> tuple[Array, Array]:
        """Return Student's log-CDF at `x`, and its derivative."""
        xp = get_backend(x).xp
        t = xp.minimum(xp.arcsinh(x), CDF_KNOTS[-1])
        inside = xp.maximum(t, CDF_KNOTS[0])
        values, slopes = self._log_cdf_spline.evaluate_evenly_spaced(inside)
        return xp.minimum(values + slopes * (t - inside), 0.0), slopes / xp.cosh(t)

    def compute_log_cdf(self, x: Array) -> Array:
        """Return the log of the probability of an error below `x`."""
        if self.dof < np.inf:
            return self._interpolate_log_cdf(x)[0]
        # JAX's derivative of `log_ndtr` overflows far in the tail, where the limit is exact.
        xp, special, _ = get_backend(x)
        far = xp.minimum(x, -FAR_NORMAL_ERROR)
        limit = self.compute_log_density(far) - xp.log(-far) - 1 / far**2
        near = special.log_ndtr(xp.clip(x, -FAR_NORMAL_ERROR, 40.0))
        return xp.where(x < -FAR_NORMAL_ERROR, limit, near)

    def compute_cdf_slopes(self, x: Array) -> Array:
        """Return the derivative of `compute_log_cdf`."""
        if self.dof < np.inf:
            return self._interpolate_log_cdf(x)[1]
        xp, special, _ = get_backend(x)
        near, far = xp.clip(x, -FAR_NORMAL_ERROR, 40.0), xp.minimum(x, -FAR_NORMAL_ERROR)
        slopes = xp.exp(self.compute_log_density(near) - special.log_ndtr(near))
        return xp.where(x < -FAR_NORMAL_ERROR, -far - 1 / far, slopes)

    def compute_cdf_curvatures(self, x: Floats) -> Floats:
        """Return a positive approximation of minus the second derivative of the log-CDF. NumPy."""
        if self.dof == np.inf:
            slopes = self.compute_cdf_slopes(x)
            return np.where(x > -30, slopes * np.maximum(slopes + x, 0), 1.0)
        return -np.expm1(self.compute_log_cdf(x)) * self.compute_weights(x**2)

    def compute_conditional_log_density(
        self, errors: Floats, next_errors: Floats, couplings: Floats
    ) -> Floats:
        """Return the log-density of each of `errors`, given `next_errors` + `couplings` × `errors`.

        The two errors of a pair are independent. NumPy only.
        """
        sums = next_errors + couplings * errors
        if self.dof == np.inf:
            variances = 1 + couplings**2
            log_marginal = self.compute_log_density(sums / variances**0.5) - np.log(variances) / 2
        else:
            log_marginal = np.log(self._convolve_densities(sums, np.maximum(couplings, 1e-12)))
        return (
            self.compute_log_density(errors) + self.compute_log_density(next_errors) - log_marginal
        )

    def _convolve_densities(self, sums: Floats, couplings: Floats) -> Floats:
        """Return the density at `sums` of one Student error plus `couplings` times another.

        The integrand has a peak for each error. So it is split between the quantiles of both, by
        the balance heuristic (Veach and Guibas 1995).
        """
        nodes, weights = np.polynomial.legendre.leggauss(CONVOLUTION_NODES)
        total = np.zeros(sums.shape)
        for quantile, weight in zip(stdtrit(self.dof, (nodes + 1) / 2), weights / 2, strict=True):
            for pair in (
                (quantile, sums - couplings * quantile),
                ((sums - quantile) / couplings, quantile),
            ):
                first, second = (np.exp(self.compute_log_density(np.asarray(e))) for e in pair)
                total += weight * first * second / (first + couplings * second)
        return total
