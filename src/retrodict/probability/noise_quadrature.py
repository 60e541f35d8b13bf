"""Integrals over the prior of one positive unknown of the noise.

All methods except `compute_quantiles` are traceable.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import get_backend
from retrodict.numerics.hermite import HermiteSpline
from retrodict.probability.priors import Prior

COARSE_NODES, FINE_NODES = 17, 41  # of the grids that locate the mass, and of the final grid
LOG_CUTOFF = 16.0  # the integrand is negligible where its log is this far below the maximum
MAX_Z, MAX_Z_IF_BOUNDED = 100.0, 12.0  # in the prior's standard deviations
COARSE_TOLERANCE = 1e-4
CELL_SUBDIVISIONS = 8  # for quantiles


class QuadratureNodes(NamedTuple):
    """The nodes and weights of one integral. The last axis runs over the nodes."""

    z: Array
    log_values: Array  # of the unknown's values
    log_weights: Array  # normalised
    cost: Array  # minus the logarithm of the integral, up to a constant

    @property
    def mean_log_value(self) -> Floats:
        """The posterior mean of the unknown's logarithm, without the axis of the nodes."""
        return (np.exp(self.log_weights) * self.log_values).sum(axis=-1)

    def compute_mean(self, values: Array) -> Array:
        """Return the weighted mean over the nodes of `values`, shape (..., nodes, data)."""
        return (get_backend(values).xp.exp(self.log_weights)[..., None] * values).sum(axis=-2)


class NoiseQuadrature:
    """The trapezoidal rule in the whitened `prior`, refined for a likelihood of `size` data.

    If it also serves smaller sets of data, `min_size` is the size of the smallest.
    """

    def __init__(self, prior: Prior, size: int, min_size: int | None = None) -> None:
        self._prior, self._max_z = prior, MAX_Z_IF_BOUNDED if prior.bounded else MAX_Z
        max_derivative = np.diff(self.compute_log_values(np.arange(-12.0, 13))).max()
        min_width = 1 / (1 + max_derivative * np.sqrt(2 * size))
        self._refinement_count = 1 + max(
            1, int(np.ceil(np.log(self._max_z / 32 / min_width) / np.log(6)))
        )
        # With very few data, the integrand is skewed.
        self.node_count = FINE_NODES + 120 // (min_size or size) ** 2

    def compute_log_values(self, z: Array) -> Array:
        """Return the log of the unknown at the whitened coordinates `z`."""
        xp = get_backend(z).xp
        return xp.log(xp.clip(self._prior.transform_latent(z), 1e-100, 1e100))

    def integrate_likelihood(
        self, compute_cost: Callable[[Array], Array], template: Array
    ) -> QuadratureNodes:
        """Return the quadrature of ∫ exp(−compute_cost(log value)) d prior.

        There is one integral for each entry of `template`, which also selects the array backend.
        """
        xp = get_backend(template).xp
        low, high = (xp.full((*template.shape, 1), sign * self._max_z) for sign in (-1, 1))
        for count in [COARSE_NODES] * self._refinement_count + [self.node_count]:
            step = (high - low) / (count - 1)
            z = low + step * np.arange(count)
            log_values = self.compute_log_values(z)
            log_integrand = -compute_cost(log_values) - z**2 / 2
            log_max = log_integrand.max(axis=-1, keepdims=True)
            support_mask = log_integrand >= log_max - LOG_CUTOFF
            low = xp.maximum(
                xp.where(support_mask, z - step, np.inf).min(-1, keepdims=True), -self._max_z
            )
            high = xp.minimum(
                xp.where(support_mask, z + step, -np.inf).max(-1, keepdims=True), self._max_z
            )
        log_sum = log_max + xp.log(xp.exp(log_integrand - log_max).sum(axis=-1, keepdims=True))
        return QuadratureNodes(
            z, log_values, log_integrand - log_sum, -(log_sum + xp.log(step))[..., 0]
        )

    def compute_quantiles(self, nodes: QuadratureNodes, probabilities: Floats) -> Floats:
        """Return the quantile at `probabilities[i]` for each row i of `nodes`."""
        mass, count = _compute_cell_masses(nodes), len(probabilities)
        cumulative = np.cumsum(mass, axis=1)
        target_mass = probabilities * cumulative[:, -1]
        cell = np.arange(count), (cumulative < target_mass[:, None]).sum(axis=1)
        fraction = (cell[1] + 1 - (cumulative[cell] - target_mass) / mass[cell]) / mass.shape[1]
        return np.exp(
            self.compute_log_values(nodes.z[:, 0] + fraction * (nodes.z[:, -1] - nodes.z[:, 0]))
        )

    def tabulate_quantiles(self, nodes: QuadratureNodes, probabilities: Floats) -> Floats:
        """Return the whitened quantiles at `probabilities`, in a row for each row of `nodes`."""
        cumulative = np.pad(np.cumsum(_compute_cell_masses(nodes), axis=1), [(0, 0), (1, 0)])
        edges = np.linspace(0, 1, cumulative.shape[1])
        fractions = np.array([np.interp(probabilities * row[-1], row, edges) for row in cumulative])
        return nodes.z[:, :1] + fractions * (nodes.z[:, -1:] - nodes.z[:, :1])


def _compute_cell_masses(nodes: QuadratureNodes) -> Floats:
    """Return the mass in equal cells, if the log-density is linear between the nodes of a row."""
    log_weights = np.maximum(nodes.log_weights, -100)
    offsets = (np.arange(CELL_SUBDIVISIONS) + 0.5) / CELL_SUBDIVISIONS
    log_masses = log_weights[:, :-1, None] + np.diff(log_weights)[..., None] * offsets
    return np.exp(log_masses).reshape(len(log_weights), -1)


def fit_adaptive_spline(
    function: Callable[[Floats], tuple[Floats, Floats]], knots: Floats, max_precise_misfit: float
) -> HermiteSpline:
    """Return a spline of `function`, which returns log(1 + a misfit) and its derivative.

    Intervals between the initial `knots` are bisected until the spline is accurate: to about 1e-5
    in the misfit, or beyond `max_precise_misfit` to a fraction `COARSE_TOLERANCE` of it.
    """
    rows, left, right = np.array([knots, *function(knots)]), knots[:-1], knots[1:]
    for _ in range(16):
        spline, middle = HermiteSpline.from_slopes(*rows), (left + right) / 2
        midpoint_rows = np.array([middle, *function(middle)])
        tolerance = 1e-8 + 1e-5 * np.exp(-midpoint_rows[1])
        tolerance[midpoint_rows[1] > np.log1p(max_precise_misfit)] = COARSE_TOLERANCE
        inaccurate_mask = np.abs(spline(middle)[0] - midpoint_rows[1]) > tolerance
        if not inaccurate_mask.any():
            break
        rows = np.hstack([rows, midpoint_rows[:, inaccurate_mask]])
        rows = rows[:, np.argsort(rows[0])]
        left = np.r_[left[inaccurate_mask], middle[inaccurate_mask]]
        right = np.r_[middle[inaccurate_mask], right[inaccurate_mask]]
    return spline
