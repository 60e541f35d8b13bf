"""The misfit of whitened residuals that are censored, or have an unknown level for each group."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from retrodict.numerics.arrays import Array, Floats, Ints
from retrodict.numerics.backend import get_backend
from retrodict.numerics.hermite import HermiteSpline
from retrodict.probability.fisher_factor import MIN_CURVATURE, DiagonalFactor
from retrodict.probability.groups import GroupQuadrature, Groups
from retrodict.probability.noise_quadrature import NoiseQuadrature, QuadratureNodes
from retrodict.probability.residual_likelihood import LOG_SQUARES_RANGE, ResidualLikelihood
from retrodict.probability.standard_errors import LOG_ROOT_TWO_PI, StandardErrors

TABLE_PERIOD = 512.0  # exceeds the width of `LOG_SQUARES_RANGE`
MAX_PRECISE_MISFIT = 1e6  # beyond it, a spline for a bounded prior would need thousands of knots
MAX_DIRECT_QUANTILES = 1000  # for one group size; more are interpolated
QUANTILE_SCORES = np.linspace(-5.5, 5.5, 111)  # the normal scores of the tabulated quantiles
QUANTILE_GRID = np.linspace(0, 1, 48)
SATISFIED_RESIDUAL = 1e150  # beyond a censoring limit at any level


class NormalLevelTable:
    """The marginal misfit of each group of normal residuals, as a function of its sum of squares.

    Groups of one size share a spline. Sums of squares are in units of `reference_sd`.
    """

    def __init__(self, quadrature: GroupQuadrature, reference_sd: float) -> None:
        self.groups, self.reference_sd = quadrature.groups, reference_sd
        sizes, self._size_indices = np.unique(self.groups.sizes, return_inverse=True)
        self._likelihoods = [
            ResidualLikelihood(
                size,
                np.inf,
                NoiseQuadrature(quadrature.prior, size or 1),
                reference_sd,
                max_precise_misfit=MAX_PRECISE_MISFIT,
            )
            for size in sizes.tolist()
        ]

    @cached_property
    def _spline(self) -> HermiteSpline:
        splines = [likelihood.misfit_spline for likelihood in self._likelihoods]
        return HermiteSpline.from_translates(splines, TABLE_PERIOD)

    @cached_property
    def log_density_at_zero(self) -> float:
        """The normalised log-density of zero residuals, from which the misfits are measured."""
        log_densities = np.array(
            [likelihood.log_density_at_zero for likelihood in self._likelihoods]
        )
        return float(log_densities[self._size_indices].sum())

    def compute_misfits(self, squares: Array) -> tuple[Array, Array]:
        """Return the misfits and their derivatives in `squares` / 2, shape (..., groups)."""
        xp, (low, high) = get_backend(squares).xp, LOG_SQUARES_RANGE
        squares = xp.maximum(squares, np.exp(low + 1e-6))
        log_squares = xp.log(squares)
        value, slope = self._spline(
            xp.minimum(log_squares, high) + TABLE_PERIOD * self._size_indices
        )
        value += slope * xp.maximum(log_squares - high, 0)
        return xp.expm1(value), xp.maximum(2 * xp.exp(value) * slope / squares, 1e-300)

    def compute_quantiles(self, squares: Floats, probabilities: Floats) -> Floats:
        """Return the levels' quantiles at `probabilities`, given `squares` (count, groups)."""
        quantiles = np.empty(squares.shape)
        log_norms = np.log(np.maximum(squares, np.exp(LOG_SQUARES_RANGE[0]))) / 2
        for index, likelihood in enumerate(self._likelihoods):
            mask = self._size_indices == index
            quantiles[:, mask] = _interpolate_quantiles(
                likelihood, log_norms[:, mask].ravel(), probabilities[:, mask].ravel()
            ).reshape(len(squares), -1)
        return quantiles


def _interpolate_quantiles(
    likelihood: ResidualLikelihood, log_norms: Floats, probabilities: Floats
) -> Floats:
    """Return the level's quantiles at `probabilities`, given residuals with these `log_norms`.

    Many are interpolated bilinearly, in the log of the norm and the probability's normal score.
    """
    quadrature, finite_norms = likelihood.level_quadrature, log_norms[np.isfinite(log_norms)]
    assert quadrature is not None
    if len(finite_norms) <= MAX_DIRECT_QUANTILES:
        nodes = likelihood.integrate_level(np.exp(log_norms)[:, None])
        return quadrature.compute_quantiles(nodes, probabilities)
    even_grid = finite_norms.min() + (np.ptp(finite_norms) + 1e-6) * QUANTILE_GRID
    grid = np.union1d(even_grid, np.quantile(finite_norms, QUANTILE_GRID))
    table = quadrature.tabulate_quantiles(
        likelihood.integrate_level(np.exp(grid)[:, None]), ndtr(QUANTILE_SCORES)
    )
    row, column = (
        np.interp(x, knots, np.arange(len(knots)) * (1 - 1e-12))
        for x, knots in [(log_norms, grid), (ndtri(probabilities), QUANTILE_SCORES)]
    )
    i, j = np.nan_to_num(row).astype(int), column.astype(int)
    lower, upper = (
        table[k, j] + (column - j) * (table[k, j + 1] - table[k, j]) for k in (i, i + 1)
    )
    return np.exp(quadrature.compute_log_values(lower + (row - i) * (upper - lower)))


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedNormalResiduals(ResidualLikelihood):
    """Normal innovations with a level for each group, in units of its entry of `reference_sds`."""

    table: NormalLevelTable
    reference_sds: Floats

    @property
    def _depends_on_sum_of_squares(self) -> bool:
        return False

    @cached_property
    def _unit_variances(self) -> Floats:
        return (self.reference_sds / self.table.reference_sd) ** 2

    def _sum_squares(self, innovations: Array) -> Array:
        """Return each group's sum of squares in the table's units, shape (..., groups)."""
        return self.table.groups.sum_entries(innovations * innovations) * self._unit_variances

    def _compute_cost(self, innovations: Array) -> Array:
        return self.table.compute_misfits(self._sum_squares(innovations))[0].sum(axis=-1)

    def _compute_precision(self, innovations: Array) -> Array:
        slopes = self.table.compute_misfits(self._sum_squares(innovations))[1]
        return self.table.groups.broadcast_values(slopes * self._unit_variances)

    @property
    def _log_normaliser(self) -> float:
        log_volume = self.table.groups.sizes @ np.log(self._unit_variances) / 2
        return self.table.log_density_at_zero + float(log_volume)

    def _compute_level_quantiles(self, innovations: Floats, probabilities: Floats) -> Floats:
        count = self.table.groups.count
        return self.table.compute_quantiles(
            self._sum_squares(innovations), probabilities[:, :count]
        )

    def compute_noise_quantiles(self, residuals: Floats, probabilities: Floats) -> Floats:
        if self.time_quadrature is None:  # larger blocks share one table of quantiles
            return self._compute_level_quantiles(residuals, probabilities)
        return super().compute_noise_quantiles(residuals, probabilities)


@dataclass(frozen=True, eq=False, kw_only=True)
class CensoredResiduals(ResidualLikelihood):
    """Innovations with this `censoring`, which may be all zero, and any unknown group levels.

    With a `quadrature`, each group's innovations are in units of its entry of `reference_sds`. A
    censored datum's misfit is zero where it is certain, so no misfit is negative.
    """

    errors: StandardErrors
    censoring: Ints
    quadrature: GroupQuadrature | None
    reference_sds: Floats

    @property
    def _depends_on_sum_of_squares(self) -> bool:
        return False

    @property
    def _level_node_count(self) -> int:
        return self.quadrature.rule.node_count if self.quadrature else 1

    @cached_property
    def _subsets(self) -> list[tuple[Ints, Groups]]:
        """The indices and the groups of the exact data, and those of the censored data."""
        groups = self.quadrature.groups if self.quadrature else Groups(np.zeros(self.size, int))
        masks = self.censoring == 0, self.censoring != 0
        return [(np.flatnonzero(mask), groups.select_data(mask)) for mask in masks]

    @property
    def _best_residuals(self) -> Floats:
        return SATISFIED_RESIDUAL * self.censoring

    def _compute_group_costs(self, innovations: Array, log_factors: Array) -> Array:
        """Return each group's cost if its noise is exp(`log_factors`) times the residuals' unit.

        `log_factors` and the result have shape (..., nodes, groups).
        """
        (exact, exact_groups), (censored, censored_groups) = self._subsets
        inverses = get_backend(log_factors).xp.exp(-log_factors)
        squares = innovations[..., None, exact] ** 2
        if self.dof == np.inf:
            costs = exact_groups.sum_entries(squares) * inverses**2 / 2
        else:
            scaled = squares * exact_groups.broadcast_values(inverses**2)
            costs = exact_groups.sum_entries(self.errors.compute_costs(scaled))
        if len(censored):
            margins = self.censoring[censored] * innovations[..., None, censored]
            scaled = margins * censored_groups.broadcast_values(inverses)
            costs -= censored_groups.sum_entries(self.errors.compute_log_cdf(scaled))
        return costs + exact_groups.sizes * log_factors

    def integrate_level(self, innovations: Array) -> QuadratureNodes:
        assert self.quadrature is not None
        log_references = np.log(self.reference_sds)
        return self.quadrature.integrate_costs(
            lambda log_levels: self._compute_group_costs(innovations, log_levels - log_references),
            innovations,
        )

    def _compute_cost(self, innovations: Array) -> Array:
        if self.quadrature is not None:
            return self.integrate_level(innovations).cost.sum(axis=-1)
        log_factors = get_backend(innovations).xp.zeros((1, 1))
        return self._compute_group_costs(innovations, log_factors)[..., 0, 0]

    def _compute_unit_slopes(self, errors: Array) -> Array:
        """Return the derivative of each datum's cost at `errors`, for a level of 1."""
        slopes = self.errors.compute_weights(errors**2) * errors
        if not self.censoring.any():
            return slopes
        limit_slopes = -self.censoring * self.errors.compute_cdf_slopes(self.censoring * errors)
        return get_backend(errors).xp.where(self.censoring == 0, slopes, limit_slopes)

    def _compute_inverse_factors(self, log_levels: Array) -> Array:
        """Return each datum's unit over its level, from `log_levels` (..., nodes, groups)."""
        assert self.quadrature is not None
        inverses = self.reference_sds * get_backend(log_levels).xp.exp(-log_levels)
        return self.quadrature.groups.broadcast_values(inverses)

    def _compute_slopes(self, innovations: Array) -> Array:
        if self.quadrature is None:
            return self._compute_unit_slopes(innovations)

        def compute_node_slopes(log_levels: Array) -> Array:
            """Return the slopes at each node, shape (..., nodes, data)."""
            inverses = self._compute_inverse_factors(log_levels)
            return inverses * self._compute_unit_slopes(inverses * innovations[..., None, :])

        return self.quadrature.compute_means(self.integrate_level(innovations), compute_node_slopes)

    def _build_weights(self, innovations: Floats) -> DiagonalFactor:
        """Return the weights at the geometric mean of each level's posterior."""
        inverses = np.ones(1)
        if self.quadrature is not None:
            log_levels = self.integrate_level(innovations).mean_log_value
            inverses = self._compute_inverse_factors(log_levels)
        errors, is_exact = inverses * innovations, self.censoring == 0
        curvatures = self.errors.compute_weights(errors**2)
        error_sizes = np.where(is_exact, curvatures**-0.5, 1) / inverses
        if not is_exact.all():
            limit_curvatures = self.errors.compute_cdf_curvatures(self.censoring * errors)
            curvatures = np.where(is_exact, curvatures, np.maximum(limit_curvatures, MIN_CURVATURE))
        return DiagonalFactor(inverses * np.sqrt(curvatures), error_sizes)

    @property
    def _log_normaliser(self) -> float:
        level_count = self.quadrature.groups.count if self.quadrature else 0
        exact_count = len(self._subsets[0][0])
        return exact_count * self.errors.log_density_at_zero - level_count * LOG_ROOT_TWO_PI

    def _compute_level_quantiles(self, innovations: Floats, probabilities: Floats) -> Floats:
        if self.quadrature is None:
            return super()._compute_level_quantiles(innovations, probabilities)
        return self.quadrature.compute_quantiles(
            self.integrate_level(innovations), probabilities[:, : self.quadrature.groups.count]
        )
