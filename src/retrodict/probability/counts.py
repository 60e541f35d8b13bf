"""The likelihood of counts whose means are a model's outputs."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import ndtri

from retrodict.numerics.arrays import Array, Flags, Floats, Ints
from retrodict.numerics.backend import get_backend
from retrodict.probability import count_distribution as distribution
from retrodict.probability.fisher_factor import MIN_CURVATURE, DiagonalFactor, FisherFactor
from retrodict.probability.groups import GroupQuadrature, Groups, describe_options
from retrodict.probability.likelihood import AxisLabels, Likelihood
from retrodict.probability.noise_quadrature import QuadratureNodes
from retrodict.probability.priors import Prior
from retrodict.probability.residual_likelihood import map_in_blocks, replace_nan
from retrodict.probability.standard_errors import (
    LOG_ROOT_TWO_PI,
    MIN_POSITIVE,
    build_score_uniforms,
)

DISPERSION_NAME = "noise_dispersion"
MAX_UNDERSHOOT = 1e-6  # a solver's negative output up to this counts as zero
MAX_POISSON_MEAN = 1e18  # of NumPy's generator


def _remove_undershoot(outputs: Array) -> Array:
    """Return `outputs` with zero in place of negligible negative values. Traceable."""
    return get_backend(outputs).xp.where((outputs < 0) & (outputs >= -MAX_UNDERSHOOT), 0.0, outputs)


@dataclass(frozen=True, eq=False)
class CountLikelihood(Likelihood):
    """Negative binomial counts with a `dispersion` for each of `groups`; Poisson if it is None.

    With a `quadrature` the dispersions are unknown, and `dispersion` sets only the residuals' unit.
    A residual is linear in the log of the output. Where an output of zero is valid, it is linear in
    the square root. So every residual stands for a valid output, which an emulator needs.
    """

    data: Floats  # (size,)
    _: KW_ONLY
    sides: Ints  # the censoring of each datum
    groups: Groups
    dispersion: Floats | None = None  # (groups,)
    quadrature: GroupQuadrature | None = None

    @property
    def family(self) -> str:
        return "poisson" if self.dispersion is None else "negative_binomial"

    @property
    def censoring(self) -> Ints:
        return self.sides

    @cached_property
    def _dispersions(self) -> Floats | None:
        """`dispersion`, so that it broadcasts against the data."""
        return None if self.dispersion is None else self.groups.broadcast_values(self.dispersion)

    @cached_property
    def _allows_zero(self) -> Flags:
        return (self.sides < 0) | ((self.sides == 0) & (self.data == 0))

    @cached_property
    def _centres(self) -> Floats:
        """The outputs whose residuals are zero."""
        return self.data + (self.sides > 0)

    @cached_property
    def scales(self) -> Floats:
        means = np.maximum(self._centres, 1)
        return np.sqrt(means / distribution.compute_variance_ratios(means, self._dispersions))

    @cached_property
    def min_outputs(self) -> Floats:
        return np.where(self._allows_zero, -MAX_UNDERSHOOT, MIN_POSITIVE)

    @property
    def elements_per_row(self) -> int:
        """The number of array elements that the misfit of one row needs at once."""
        return self.size * (self.quadrature.rule.node_count if self.quadrature else 1)

    # The distribution at given dispersions, which broadcast against the outputs.

    @cached_property
    def _censored_indices(self) -> Ints:
        return np.flatnonzero(self.sides)

    def _replace_censored(
        self, values: Array, function: Callable[..., Array], outputs: Array, dispersions: Array
    ) -> Array:
        """Return `values`, with minus a tail `function` of the distribution at censored data."""
        if not len(indices := self._censored_indices):
            return values
        if dispersions is not None and dispersions.shape[-1] > 1:
            dispersions = dispersions[..., indices]
        tails = function(
            self.data[indices], self.sides[indices], outputs[..., indices], dispersions
        )
        positions = np.maximum(np.cumsum(self.sides != 0) - 1, 0)
        return get_backend(values).xp.where(self.sides != 0, -tails[..., positions], values)

    @cached_property
    def _exact_counts(self) -> Floats:
        """The data, with zero in place of a limit, for which every formula is finite."""
        return np.where(self.sides == 0, self.data, 0)

    def _compute_costs(self, outputs: Array, dispersions: Array) -> Array:
        """Return how far each datum's log-probability is below its maximum over the outputs."""
        outputs = _remove_undershoot(outputs)
        costs = distribution.compute_half_deviance(self._exact_counts, outputs, dispersions)
        return self._replace_censored(costs, distribution.compute_log_tail, outputs, dispersions)

    def _compute_slopes(self, outputs: Array, dispersions: Array) -> Array:
        """Return the derivative of `_compute_costs` with respect to `outputs`."""
        ratios = self._exact_counts / get_backend(outputs).xp.maximum(outputs, MIN_POSITIVE)
        slopes = (1 - ratios) * distribution.compute_variance_ratios(outputs, dispersions)
        return self._replace_censored(
            slopes, distribution.compute_tail_slopes, outputs, dispersions
        )

    def compute_pointwise_log_density(self, outputs: Floats) -> Floats:
        log_masses = distribution.compute_peak_log_mass(self._exact_counts, self._dispersions)
        log_masses = log_masses - self._compute_costs(outputs, self._dispersions)
        return np.where(outputs < self.min_outputs, -np.inf, log_masses)

    # The dispersions integrated out.

    @cached_property
    def _distinct_counts(self) -> tuple[Floats, Groups, Ints]:
        """The distinct counts of each group, their groups, and how often each occurs."""
        pairs = np.column_stack([self.groups.codes, self._exact_counts])
        distinct, frequencies = np.unique(pairs, axis=0, return_counts=True)
        return distinct[:, 1], replace(self.groups, codes=distinct[:, 0].astype(int)), frequencies

    def _compute_peak_costs(self, dispersion: Array) -> Array:
        """Return each group's lowest cost at `dispersion`, both of shape (..., groups)."""
        counts, groups, frequencies = self._distinct_counts
        dispersions = None if dispersion is None else groups.broadcast_values(dispersion)
        return -groups.sum_entries(
            frequencies * distribution.compute_peak_log_mass(counts, dispersions)
        )

    def _integrate_dispersion(self, outputs: Array) -> QuadratureNodes:
        """Return the quadrature of each group's dispersion, given `outputs`."""
        assert self.quadrature is not None

        def compute_group_costs(log_dispersion: Array) -> Array:
            """Return each group's negative log-likelihood, shape (..., nodes, groups)."""
            dispersion = get_backend(log_dispersion).xp.exp(log_dispersion)
            costs = self._compute_costs(
                outputs[..., None, :], self.groups.broadcast_values(dispersion)
            )
            return self.groups.sum_entries(costs) + self._compute_peak_costs(dispersion)

        return self.quadrature.integrate_costs(compute_group_costs, outputs)

    @cached_property
    def _min_cost(self) -> float:
        """The lowest negative log-likelihood, without the constant of any quadrature."""
        if self.quadrature is None:
            return float(self._compute_peak_costs(self.dispersion).sum())
        nodes = self.quadrature.integrate_costs(
            lambda log_dispersion: self._compute_peak_costs(np.exp(log_dispersion)), self.data
        )
        return float(nodes.cost.sum())

    def compute_log_density(self, outputs: Array) -> Array:
        constant = self._min_cost + self.unknown_layout.size * LOG_ROOT_TWO_PI
        return -constant - self.compute_misfit(outputs)

    def _compute_block_misfit(self, outputs: Array) -> Array:
        """Return the misfit of one block of `outputs`, which must be in the support."""
        if self.quadrature is None:
            return self._compute_costs(outputs, self._dispersions).sum(axis=-1)
        return self._integrate_dispersion(outputs).cost.sum(axis=-1) - self._min_cost

    def compute_misfit(self, outputs: Array) -> Array:
        xp = get_backend(outputs).xp
        misfit = map_in_blocks(self._compute_block_misfit, self.elements_per_row, outputs)
        return xp.where((outputs >= self.min_outputs).all(axis=-1), replace_nan(misfit), np.inf)

    def _compute_block_gradient(self, outputs: Array) -> Array:
        """Return the misfit's gradient for one block of `outputs`."""
        if self.quadrature is None:
            return self._compute_slopes(outputs, self._dispersions)
        xp, broadcast = get_backend(outputs).xp, self.groups.broadcast_values
        return self.quadrature.compute_means(
            self._integrate_dispersion(outputs),
            lambda logs: self._compute_slopes(outputs[..., None, :], broadcast(xp.exp(logs))),
        )

    def compute_gradient(self, outputs: Array) -> Array:
        return -map_in_blocks(self._compute_block_gradient, self.elements_per_row, outputs)

    def _estimate_dispersions(self, outputs: Floats) -> Floats | None:
        """Return each datum's dispersion: if unknown, its geometric mean given `outputs`."""
        if self.quadrature is None:
            return self._dispersions
        log_means = self._integrate_dispersion(outputs).mean_log_value
        return self.groups.broadcast_values(np.exp(log_means))

    def build_fisher_factor(self, outputs: Floats) -> FisherFactor:
        """Return weights that are the Fisher information on average, and bounded near zero.

        In log(y), the expected information y is blended with the observed information d, which
        takes over below a mean of 1: (y² + d) / (1 + y). A limit counts as far as it is violated.
        """
        dispersions, means = self._estimate_dispersions(outputs), np.maximum(outputs, MIN_POSITIVE)
        counts = np.where(self._allows_zero, 0, self._centres)
        information = means * (means / (1 + means)) + counts / (1 + means)
        information *= distribution.compute_variance_ratios(means, dispersions)
        curvatures = np.maximum(
            information / (means * self._compute_link_slopes(means)) ** 2, MIN_CURVATURE
        )
        error_sizes = np.where(self._allows_zero, 1, curvatures**-0.5)
        violations = -np.expm1(-self._compute_costs(means, dispersions))
        curvatures = np.where(
            self.sides == 0, curvatures, np.maximum(curvatures * violations, MIN_CURVATURE)
        )
        return DiagonalFactor(np.sqrt(curvatures), error_sizes)

    def sample_data(self, rng: np.random.Generator, outputs: Floats) -> Floats:
        outputs = _remove_undershoot(outputs)
        valid_mask = outputs >= 0
        means = np.where(valid_mask, outputs, 0)
        if (dispersions := self._dispersions) is not None:
            means = means * (rng.standard_gamma(dispersions, outputs.shape) / dispersions)
        counts = rng.poisson(np.fmin(means, MAX_POISSON_MEAN))
        return np.where(valid_mask, np.where(means > MAX_POISSON_MEAN, means, counts), np.nan)

    def compute_normal_scores(self, outputs: Floats) -> Floats:
        """Return randomised quantile residuals (Dunn and Smyth 1996), with a fixed seed."""
        means, dispersions = np.maximum(outputs, MIN_POSITIVE), self._estimate_dispersions(outputs)
        below, above = (
            np.exp(distribution.compute_log_tail(limits, np.array(side), means, dispersions))
            for limits, side in [(np.maximum(self.data, 1), -1), (self.data, 1)]
        )
        below *= self.data > 0
        at = np.exp(distribution.compute_log_mass(self.data, means, dispersions))
        # The probabilities of smaller counts, of those that the datum allows, and of larger ones.
        lower, middle, upper = np.select(
            [self.sides < 0, self.sides > 0],
            [np.array([0 * at, below, at + above]), np.array([below + at, above, 0 * at])],
            np.array([below, at, above]),
        )
        uniforms = build_score_uniforms(self.size)
        lower, upper = lower + uniforms * middle, upper + (1 - uniforms) * middle
        return np.sign(upper - lower) * -ndtri(np.clip(np.minimum(lower, upper), MIN_POSITIVE, 0.5))

    def get_fingerprint(self) -> tuple[str, list[Floats]]:
        words, arrays = describe_options(self.groups, self.sides)
        for prior in self.unknowns.values():
            words, arrays = [*words, prior.kind], [*arrays, *prior.arguments.values()]
        arrays += [] if self.dispersion is None else [self.dispersion]
        return " ".join([self.family, *words]), arrays

    # Residuals.

    @cached_property
    def _link_factors(self) -> Floats:
        """The residuals per unit of log(y) or √y. Their slope at the centre is 1 / `scales`."""
        positive = np.maximum(self._centres, 1)
        return np.where(self._allows_zero, 2 * np.sqrt(positive), positive) / self.scales

    def _compute_link_slopes(self, outputs: Floats) -> Floats:
        """Return the derivative of each residual, which is taken as 0 at an output of 0."""
        positive = np.maximum(outputs, MIN_POSITIVE)
        slopes = self._link_factors / np.where(self._allows_zero, 2 * np.sqrt(positive), positive)
        return np.where(outputs < MIN_POSITIVE, 0, slopes)

    @property
    def has_diagonal_factor(self) -> bool:
        return True

    @property
    def has_linear_residuals(self) -> bool:
        return False

    def compute_residuals(self, outputs: Array) -> Array:
        # Each branch receives 1 where it is not used, so that JAX's derivatives are finite.
        xp, allows_zero = get_backend(outputs).xp, self._allows_zero
        outputs = _remove_undershoot(outputs)
        logarithms = xp.log(xp.where(allows_zero, 1.0, outputs / np.maximum(self._centres, 1)))
        roots = xp.sqrt(xp.where(allows_zero & (outputs != 0), outputs, 1.0)) * (outputs != 0)
        return self._link_factors * xp.where(
            allows_zero, roots - np.sqrt(self._centres), logarithms
        )

    def _compute_roots(self, residuals: Array) -> Array:
        """Return √y where an output of zero is valid. An emulator's may be negative."""
        return residuals / self._link_factors + np.sqrt(self._centres)

    def compute_outputs(self, residuals: Array) -> Array:
        xp, allows_zero = get_backend(residuals).xp, self._allows_zero
        ratios = xp.exp(xp.where(allows_zero, 0.0, residuals / self._link_factors))
        return xp.where(allows_zero, self._compute_roots(residuals) ** 2, self._centres * ratios)

    def apply_residual_jacobian(self, outputs: Floats, tangents: Floats) -> Floats:
        return self._compute_link_slopes(outputs) * tangents

    def apply_residual_adjoint(self, outputs: Floats, weights: Floats) -> Floats:
        return self._compute_link_slopes(outputs) * weights

    def compute_residual_gradient(self, residuals: Floats) -> Floats:
        outputs = self.compute_outputs(residuals)
        slopes = np.where(self._allows_zero, 2 * self._compute_roots(residuals), outputs)
        return self.compute_misfit_gradient(outputs) * slopes / self._link_factors

    # Unknowns of the noise.

    @property
    def unknowns(self) -> Mapping[str, Prior]:
        return {DISPERSION_NAME: self.quadrature.prior} if self.quadrature else {}

    @property
    def unknown_labels(self) -> Mapping[str, AxisLabels]:
        return self.groups.label_unknown(DISPERSION_NAME) if self.quadrature else {}

    def fix_unknowns(self, values: Floats) -> Self:
        return (
            replace(self, dispersion=np.array(values), quadrature=None) if self.quadrature else self
        )

    def rescale_residuals(self, values: Floats) -> Self:
        return replace(self, dispersion=np.array(values)) if self.quadrature else self

    def compute_noise_quantiles(self, residuals: Floats, probabilities: Floats) -> Floats:
        if (quadrature := self.quadrature) is None:
            return super().compute_noise_quantiles(residuals, probabilities)
        return map_in_blocks(
            lambda outputs, block: quadrature.compute_quantiles(
                self._integrate_dispersion(outputs), block
            ),
            self.elements_per_row,
            self.compute_outputs(residuals),
            probabilities,
        )
