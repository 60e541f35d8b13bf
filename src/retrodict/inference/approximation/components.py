"""The data as a few components with unit normal noise, whatever their number and likelihood."""

from typing import NamedTuple

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.randomised import compute_gram_eigenpairs
from retrodict.reduction.regression.fit import compute_remoteness

MAX_COMPONENTS, RUNS_PER_COMPONENT = 256, 2
MIN_RELATIVE_VARIANCE = 1e-13
SITE_ROUNDS, SITE_DRAWS, SITE_DAMPING = 10, 24, 0.5
MIN_RELATIVE_CURVATURE = 1e-10


class Components(NamedTuple):
    """residuals ≈ `offset` + values `basis`, so that values of zero are nearest to the data."""

    basis: Floats  # (count, size), orthonormal rows
    offset: Floats  # (size,), orthogonal to them

    @classmethod
    def from_runs(cls, residuals: Floats, local: Ints, dim: int) -> "Components":
        """Return the principal components of the `residuals` of runs in `dim` unknowns.

        The runs with the indices `local` count most.
        """
        weights = np.exp(-compute_remoteness(residuals, local))
        mean = weights @ residuals / weights.sum()
        # An omitted component discards information, but biases nothing.
        linear_rank = dim if dim < len(residuals) else 1
        max_rank = min(MAX_COMPONENTS, max(len(residuals) // RUNS_PER_COMPONENT, linear_rank))
        pairs = compute_gram_eigenpairs((residuals - mean) * np.sqrt(weights)[:, None], 0, max_rank)
        basis = pairs.take_above(MIN_RELATIVE_VARIANCE * pairs.values[0]).vectors
        centre = residuals[local].mean(axis=0)
        return cls(basis, centre - basis @ centre @ basis)

    def compute_residuals(self, values: Floats) -> Floats:
        """Return the residuals (count, size) that have the rows of `values` as components."""
        return self.offset + values @ self.basis


class GaussianSite(NamedTuple):
    """The misfit as |(values − `target`) `factor`|²/2, in the values of some `Components`."""

    factor: Floats  # (count, count)
    target: Floats  # (count,)

    def whiten_values(self, values: Floats) -> Floats:
        """Return the rows of `values` as residuals with unit normal noise."""
        return (values - self.target) @ self.factor


def fit_gaussian_site(
    posterior: Posterior,
    components: Components,
    prior_mean: Floats,
    prior_covariance: Floats,
    start: Floats,
    rng: np.random.Generator,
) -> GaussianSite:
    """Return the quadratic misfit whose mean slope and curvature match the likelihood's.

    The means are over the values' posterior, under the normal prior of these moments. The rows
    `start` are the first guess at its draws. It is exact for normal noise of a known level.
    """
    identity = np.eye(len(prior_mean))
    if posterior.likelihood.is_quadratic:
        return GaussianSite(identity, 0 * prior_mean)
    root = compute_symmetric_power(prior_covariance, 0.5)
    normals = rng.standard_normal((SITE_DRAWS // 2, len(prior_mean)))
    normals = np.vstack([normals, -normals])
    precision, shift = _average_derivatives(posterior, components, start[:SITE_DRAWS])
    for _ in range(SITE_ROUNDS):
        spread = root @ compute_symmetric_power(identity + root @ precision @ root, -0.5)
        mean = prior_mean + spread @ (spread.T @ (shift - precision @ prior_mean))
        latest = _average_derivatives(posterior, components, mean + normals @ spread.T)
        if not latest[0].any():
            break
        precision += SITE_DAMPING * (latest[0] - precision)
        shift += SITE_DAMPING * (latest[1] - shift)
    precision += (MIN_RELATIVE_CURVATURE * np.trace(precision) + 1e-300) * identity
    return GaussianSite(compute_symmetric_power(precision, 0.5), np.linalg.solve(precision, shift))


def _average_derivatives(
    posterior: Posterior, components: Components, values: Floats
) -> tuple[Floats, Floats]:
    """Return the misfit's mean curvature W at the rows of `values`, and W v minus its mean slope.

    v is their mean. Rows outside the likelihood's support are left out.
    """
    residuals, basis = components.compute_residuals(values), components.basis
    with np.errstate(all="ignore"):
        gradients = posterior.compute_residual_gradient(residuals)
        valid_mask = np.isfinite(posterior.compute_residual_misfit(residuals) + gradients.sum(1))
    curvature = np.zeros((len(basis), len(basis)))
    if not valid_mask.any():
        return curvature, curvature[0].copy()
    for row in residuals[valid_mask]:
        weighted = posterior.likelihood.build_residual_factor(row)(basis)
        curvature += weighted @ weighted.T / valid_mask.sum()
    slope = basis @ gradients[valid_mask].mean(axis=0)
    return curvature, curvature @ values[valid_mask].mean(axis=0) - slope


def compute_symmetric_power(matrix: Floats, exponent: float) -> Floats:
    """Return the positive semi-definite `matrix` raised to `exponent`."""
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, 1e-30 * abs(values[-1]) + 1e-300) ** exponent) @ vectors.T
