"""The misfit of whitened residuals, with any unknowns of the noise integrated out.

Every supported noise is a mixture of normal distributions. Near given residuals it therefore acts
as one normal distribution, which Gauss–Newton methods require.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import get_backend
from retrodict.numerics.hermite import HermiteSpline
from retrodict.probability.fisher_factor import DiagonalFactor, FisherFactor, SeriesFactor
from retrodict.probability.noise_quadrature import (
    NoiseQuadrature,
    QuadratureNodes,
    fit_adaptive_spline,
)
from retrodict.probability.series import Series
from retrodict.probability.standard_errors import LOG_ROOT_TWO_PI, StandardErrors

NOISE_SD_NAME, CORRELATION_TIME_NAME = "noise_sd", "noise_correlation_time"
MAX_BLOCK_ELEMENTS = 2**19
LONG_SERIES_SIZE = 100  # above this many data, sums shared by all correlation times are faster
LOG_SQUARES_RANGE = -60.0, 400.0  # of the log of the sum of squares


def compute_half_square(rows: Array) -> Array:
    """Return |row|²/2 along the last axis, with infinity in place of NaN. Traceable."""
    return replace_nan(0.5 * (rows * rows).sum(axis=-1))


def replace_nan(misfit: Array) -> Array:
    """Return `misfit` with infinity in place of NaN."""
    xp = misfit.__array_namespace__()
    return xp.where(misfit == misfit, misfit, xp.inf)


def map_in_blocks(
    function: Callable[..., Array], elements_per_row: int, rows: Array, *other_arrays: Floats
) -> Array:
    """Return `function(rows, *other_arrays)`, evaluated in row blocks to limit memory."""
    block_rows = max(1, MAX_BLOCK_ELEMENTS // elements_per_row)
    if not isinstance(rows, np.ndarray) or rows.ndim < 2 or len(rows) <= block_rows:
        return function(rows, *other_arrays)
    starts = range(0, len(rows), block_rows)
    return np.concatenate(
        [function(*(array[i : i + block_rows] for array in (rows, *other_arrays))) for i in starts]
    )


@dataclass(frozen=True, eq=False)
class ResidualLikelihood:
    """The likelihood of `size` whitened residuals.

    The residuals are level / `reference_sd` times a `series` whose innovations have Student's t
    distribution with `dof` degrees of freedom. Without `level_quadrature` that factor is 1, and
    without `series` they are independent. The misfit is zero at zero residuals. `compute_misfit`
    and `compute_gradient` are traceable. A subclass gives the innovations another distribution.
    """

    size: int
    dof: float = np.inf
    level_quadrature: NoiseQuadrature | None = None
    reference_sd: float = 1.0
    series: Series | None = None
    time_quadrature: NoiseQuadrature | None = None
    max_precise_misfit: float = np.inf  # of `misfit_spline`

    @property
    def _depends_on_sum_of_squares(self) -> bool:
        """Whether `_compute_cost` is `compute_spherical_misfit`."""
        return self.dof == np.inf

    @property
    def is_spherical(self) -> bool:
        """Whether the misfit depends only on the sum of squares."""
        return self._depends_on_sum_of_squares and self.time_quadrature is None

    @property
    def is_quadratic(self) -> bool:
        """Whether the misfit is half the sum of squares: normal noise with no unknowns."""
        return self.is_spherical and self.level_quadrature is None

    @property
    def _level_node_count(self) -> int:
        """The number of levels at which each innovation is evaluated at once."""
        quadrature = self.level_quadrature
        return quadrature.node_count if quadrature and self.dof < np.inf else 1

    @property
    def elements_per_row(self) -> int:
        """The number of array elements that the misfit of one row needs at once."""
        time_count = self.time_quadrature.node_count if self.time_quadrature else 1
        return self.size * self._level_node_count * time_count

    def integrate_level(self, innovations: Array) -> QuadratureNodes:
        """Return the quadrature of the noise level's posterior, given `innovations`."""
        assert self.level_quadrature is not None
        xp, squares = get_backend(innovations).xp, innovations[..., None, :] ** 2

        def compute_cost(log_levels: Array) -> Array:
            """Return the negative log-likelihood at each of `log_levels`."""
            log_levels = log_levels - np.log(self.reference_sd)
            if self.dof == np.inf:
                return self.size * log_levels + squares.sum(axis=-1) * xp.exp(-2 * log_levels) / 2
            return self.size * log_levels + self._compute_student_cost(
                squares * xp.exp(-2 * log_levels)[..., None]
            )

        return self.level_quadrature.integrate_likelihood(compute_cost, innovations[..., 0])

    def _compute_student_cost(self, squares: Array) -> Array:
        """Return Student's negative log-likelihood of innovations with these `squares`."""
        return (self.dof + 1) / 2 * get_backend(squares).xp.log1p(squares / self.dof).sum(axis=-1)

    @cached_property
    def misfit_spline(self) -> HermiteSpline:
        """log(1 + misfit) against the log of the sum of squares, which is linear at both ends."""

        def evaluate_knots(log_squares: Floats) -> tuple[Floats, Floats]:
            """Return log(1 + misfit) and its derivative at `log_squares`."""
            nodes = self.integrate_level(
                np.exp(np.r_[LOG_SQUARES_RANGE[0], log_squares] / 2)[:, None]
            )
            misfit = np.maximum(nodes.cost[1:] - nodes.cost[0], 0)
            precision = nodes.compute_mean(
                self.reference_sd**2 * np.exp(-2 * nodes.log_values)[..., None]
            )[1:, 0]
            return np.log1p(misfit), np.exp(log_squares) * precision / 2 / (1 + misfit)

        with np.errstate(all="ignore"):
            knots = np.linspace(*LOG_SQUARES_RANGE, 47)
            return fit_adaptive_spline(evaluate_knots, knots, self.max_precise_misfit)

    def compute_spherical_misfit(self, half_sum: Array) -> tuple[Array, Array]:
        """Return the misfit and its derivative in `half_sum`, the residuals' |r|²/2.

        The innovations must be normal.
        """
        xp = get_backend(half_sum).xp
        if self.level_quadrature is None:
            return half_sum, xp.ones_like(half_sum)
        half_sum = xp.maximum(half_sum, np.exp(LOG_SQUARES_RANGE[0]) / 2)
        value, derivative = self.misfit_spline(xp.log(2 * half_sum))
        return xp.expm1(value), xp.maximum(xp.exp(value) * derivative / half_sum, 1e-300)

    def invert_misfit(self, misfit: Floats) -> Floats:
        """Return one residual for each `misfit` that produces it, shape (count, 1).

        The likelihood must be spherical. The search is bisection on the log of the square.
        """
        low, high = np.multiply.outer(LOG_SQUARES_RANGE, np.ones(len(misfit)))
        for _ in range(50):
            middle = (low + high) / 2
            above_mask = self.misfit_spline(middle)[0] > np.log1p(misfit)
            low, high = np.where(above_mask, low, middle), np.where(above_mask, middle, high)
        return np.exp(low / 2)[:, None]

    def _compute_cost(self, innovations: Array) -> Array:
        """Return the negative log-likelihood of independent `innovations`, up to a constant."""
        if self.dof == np.inf:
            return self.compute_spherical_misfit((innovations * innovations).sum(axis=-1) / 2)[0]
        return (
            self.integrate_level(innovations).cost
            if self.level_quadrature
            else self._compute_student_cost(innovations**2)
        )

    def _compute_precision(self, innovations: Array) -> Array:
        """Return the gradient of `_compute_cost`, divided elementwise by `innovations`."""
        if self.dof == np.inf:
            return self.compute_spherical_misfit((innovations * innovations).sum(axis=-1) / 2)[1][
                ..., None
            ]
        if self.level_quadrature is None:
            return (self.dof + 1) / (self.dof + innovations**2)
        nodes = self.integrate_level(innovations)
        variances = (
            get_backend(innovations).xp.exp(2 * nodes.log_values)[..., None] / self.reference_sd**2
        )
        return nodes.compute_mean(
            (self.dof + 1) / (self.dof * variances + innovations[..., None, :] ** 2)
        )

    def _compute_slopes(self, innovations: Array) -> Array:
        """Return the gradient of `_compute_cost`."""
        return self._compute_precision(innovations) * innovations

    def _build_weights(self, innovations: Floats) -> DiagonalFactor:
        """Return the normal approximation of independent `innovations`, shape (data,)."""
        return DiagonalFactor(np.sqrt(self._compute_precision(innovations)))

    def _compute_level_quantiles(self, innovations: Floats, probabilities: Floats) -> Floats:
        """Return quantiles of the unknown levels, from the first columns of `probabilities`."""
        if self.level_quadrature is None:
            return np.empty((len(innovations), 0))
        nodes = self.integrate_level(innovations)
        return self.level_quadrature.compute_quantiles(nodes, probabilities[:, 0])[:, None]

    def _compute_innovations(self, residuals: Array, log_times: Array) -> tuple[Array, Array]:
        """Return the innovations and half the log-determinant at each of `log_times`."""
        assert self.series is not None
        times = get_backend(log_times).xp.exp(log_times)[..., None]
        return self.series.compute_innovations(residuals[..., None, :], times)

    def _integrate_time(self, residuals: Array) -> QuadratureNodes:
        """Return the quadrature of the correlation time's posterior, given `residuals`."""
        assert self.time_quadrature is not None
        assert self.series is not None
        use_sums = (
            self._depends_on_sum_of_squares
            and self.size > LONG_SERIES_SIZE
            and isinstance(residuals, np.ndarray)
        )
        sum_squares = self.series.build_sum_of_squares(residuals) if use_sums else None

        def compute_cost(log_times: Array) -> Array:
            """Return the negative log-likelihood at each of `log_times`."""
            if sum_squares is not None:
                squares, log_volume = sum_squares(np.exp(log_times))
                return replace_nan(self.compute_spherical_misfit(squares / 2)[0] + log_volume)
            innovations, log_volume = self._compute_innovations(residuals, log_times)
            return replace_nan(self._compute_cost(innovations) + log_volume)

        return self.time_quadrature.integrate_likelihood(compute_cost, residuals[..., 0])

    def _compute_marginal_cost(self, residuals: Array) -> Array:
        """Return the negative log marginal likelihood of `residuals`, up to a constant."""
        return (
            self._integrate_time(residuals).cost
            if self.time_quadrature
            else self._compute_cost(residuals)
        )

    @property
    def _best_residuals(self) -> Floats:
        """The residuals whose misfit is zero."""
        return np.zeros(self.size)

    @cached_property
    def _cost_at_zero(self) -> float:
        with np.errstate(all="ignore"):
            return float(self._compute_marginal_cost(self._best_residuals))

    @property
    def _log_normaliser(self) -> float:
        """The normalised log-density of independent innovations, plus their `_compute_cost`."""
        log_normaliser = self.size * StandardErrors(self.dof).log_density_at_zero
        if self.level_quadrature is None:
            return log_normaliser
        if self.dof == np.inf:  # the spline omits this constant
            with np.errstate(all="ignore"):
                log_normaliser -= self.integrate_level(np.exp([LOG_SQUARES_RANGE[0] / 2])).cost
        return float(log_normaliser - LOG_ROOT_TWO_PI)

    @property
    def log_density_at_zero(self) -> float:
        """The normalised log-density at which the misfit is zero."""
        time_constant = LOG_ROOT_TWO_PI * bool(self.time_quadrature)
        return self._log_normaliser - self._cost_at_zero - time_constant

    def compute_misfit(self, residuals: Array) -> Array:
        """Return the negative log-likelihood of each row of `residuals`; infinite for NaN."""
        if self.is_quadratic:
            return compute_half_square(residuals)
        misfit = (
            map_in_blocks(self._compute_marginal_cost, self.elements_per_row, residuals)
            - self._cost_at_zero
        )
        return replace_nan(get_backend(misfit).xp.maximum(misfit, 0))

    def compute_gradient(self, residuals: Array) -> Array:
        """Return the misfit's gradient with respect to `residuals`."""
        return (
            residuals
            if self.is_quadratic
            else map_in_blocks(self._compute_block_gradient, self.elements_per_row, residuals)
        )

    def _compute_block_gradient(self, residuals: Array) -> Array:
        """Return the misfit's gradient for one block of `residuals`."""
        if self.series is None:
            return self._compute_slopes(residuals)
        nodes = self._integrate_time(residuals)
        innovations = self._compute_innovations(residuals, nodes.log_values)[0]
        times = get_backend(innovations).xp.exp(nodes.log_values)[..., None]
        return nodes.compute_mean(
            self.series.apply_transpose(self._compute_slopes(innovations), times)
        )

    def build_fisher_factor(self, residuals: Floats) -> FisherFactor:
        """Return the normal approximation of this noise at `residuals`, shape (data,)."""
        if self.series is None:
            return self._build_weights(residuals)
        nodes = self._integrate_time(residuals)
        time = float(np.exp(np.exp(nodes.log_weights) @ nodes.log_values))
        innovations = self.series.compute_innovations(residuals, time)[0]
        return SeriesFactor(self._build_weights(innovations), self.series, time)

    def compute_noise_quantiles(self, residuals: Floats, probabilities: Floats) -> Floats:
        """Return posterior quantiles of the noise's unknowns for each row of `residuals`.

        The columns are the levels and then the correlation time, where unknown. Uniform random
        `probabilities` give draws from their posterior given the residuals.
        """
        return map_in_blocks(
            self._compute_block_quantiles, self.elements_per_row, residuals, probabilities
        )

    def _compute_block_quantiles(self, residuals: Floats, probabilities: Floats) -> Floats:
        """Return the quantiles for one block of `residuals`; the level's is given the time's."""
        if self.time_quadrature is None:
            return self._compute_level_quantiles(residuals, probabilities)
        nodes = self._integrate_time(residuals)
        times = self.time_quadrature.compute_quantiles(nodes, probabilities[:, -1])[:, None]
        innovations = self._compute_innovations(residuals, np.log(times))[0][:, 0]
        return np.hstack([self._compute_level_quantiles(innovations, probabilities), times])
