"""Mixtures of normal and Student t densities, as proposals."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import gammaln

from retrodict.numerics.arrays import Floats

NORMAL_DOF = 1e7  # a t density with this many degrees of freedom is treated as normal


def compute_logsumexp(terms: Floats) -> Floats:
    """Return log Σ exp(`terms`) over the first axis. SciPy's is far slower on small arrays."""
    maximum = np.maximum(terms.max(axis=0), -1e300)
    return maximum + np.log(np.exp(terms - maximum).sum(axis=0))


@dataclass(frozen=True)
class Mixture:
    """The density Σ weight · t(mean, factor factorᵀ, dof)."""

    means: Floats  # (components, dim)
    factors: Floats  # (components, dim, dim)
    log_weights: Floats  # (components,), not necessarily normalised
    dof: Floats | float = NORMAL_DOF

    @classmethod
    def build_standard_normal(cls, dim: int) -> Self:
        """Return the standard normal distribution in `dim` dimensions, as one component."""
        return cls(np.zeros((1, dim)), np.eye(dim)[None], np.zeros(1))

    @classmethod
    def from_mixtures(cls, *pairs: tuple[float, "Mixture"]) -> Self:
        """Return the mixture of the (weight, mixture) `pairs`."""
        return cls(
            np.concatenate([m.means for _, m in pairs]),
            np.concatenate([m.factors for _, m in pairs]),
            np.concatenate([np.log(weight) + m.normalised_log_weights for weight, m in pairs]),
            np.concatenate([np.full(len(m), m.dof) for _, m in pairs]),
        )

    def __len__(self) -> int:
        return len(self.means)

    @property
    def dim(self) -> int:
        return self.means.shape[1]

    @cached_property
    def normalised_log_weights(self) -> Floats:
        return self.log_weights - compute_logsumexp(self.log_weights)

    @cached_property
    def _inverses(self) -> Floats:
        return np.linalg.inv(self.factors)

    @cached_property
    def _log_mode_densities(self) -> Floats:
        nu, dim = self.dof, self.dim
        constant = gammaln((nu + dim) / 2) - gammaln(nu / 2) - dim / 2 * np.log(nu * np.pi)
        return self.normalised_log_weights + constant - np.linalg.slogdet(self.factors)[1]

    def standardise_points(self, z: Floats) -> Floats:
        """Return `z` in each component's standard coordinates, shape (components, dim, count)."""
        return self._inverses @ (np.ascontiguousarray(z.T) - self.means[:, :, None])

    def compute_log_terms(self, offsets: Floats) -> Floats:
        """Return each component's weighted log-density at `offsets`, shape (components, count)."""
        nu = np.reshape(self.dof, (-1, 1))
        squared_distance = np.einsum("kdn,kdn->kn", offsets, offsets)
        if (nu == NORMAL_DOF).all():
            return self._log_mode_densities[:, None] - squared_distance / 2
        return self._log_mode_densities[:, None] - (nu + self.dim) / 2 * np.log1p(
            squared_distance / nu
        )

    def compute_log_density(self, z: Floats) -> Floats:
        """Return the log-density at each row of `z`."""
        block_rows = max(64, 2**17 // self.means.size)
        blocks = [
            compute_logsumexp(
                self.compute_log_terms(self.standardise_points(z[i : i + block_rows]))
            )
            for i in range(0, len(z), block_rows)
        ]
        return np.concatenate([np.empty(0), *blocks])

    def sample(self, count: int, rng: np.random.Generator) -> Floats:
        """Return `count` draws, shape (count, dim)."""
        component = rng.choice(len(self), count, p=np.exp(self.normalised_log_weights))
        nu = np.full(len(self), self.dof)[component]
        z = rng.standard_normal((count, self.dim)) * np.sqrt(nu / rng.chisquare(nu))[:, None]
        for k in np.unique(component):
            z[component == k] = self.means[k] + z[component == k] @ self.factors[k].T
        return z

    def with_heavy_tails(self, dof: float, scale: float = 1.0, evenness: float = 0.0) -> "Mixture":
        """Return the mixture with t tails of `dof` degrees of freedom, `scale` times as wide.

        `evenness` interpolates the log-weights from unchanged (0) to equal (1).
        """
        return Mixture(self.means, scale * self.factors, (1 - evenness) * self.log_weights, dof)

    def with_power(self, power: float) -> "Mixture":
        """Return these Laplace approximations for the likelihood raised to `power`."""
        axes, widths, _ = np.linalg.svd(self.factors)
        variances = 1 / (1 - power + power / widths**2)
        coefficients = np.einsum("kij,ki->kj", axes, self.means) * power * variances / widths**2
        means = np.einsum("kij,kj->ki", axes, coefficients)
        log_volumes = np.log(variances).sum(axis=1) / 2 - power * np.log(widths).sum(axis=1)
        return Mixture(
            means, axes * np.sqrt(variances)[:, None], power * self.log_weights + log_volumes
        )
