"""A Gaussian in whitened coordinates that differs from the prior only in a subspace."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from retrodict.numerics.arrays import Floats
from retrodict.numerics.randomised import Eigenpairs

MAX_RANK, MAX_BASIS_ELEMENTS = 4000, 2**26


def compute_max_rank(dim: int) -> int:
    """Return the maximum number of basis vectors of length `dim`."""
    return max(1, min(MAX_RANK, MAX_BASIS_ELEMENTS // dim))


@dataclass(frozen=True, eq=False)
class LowRankGaussian:
    """A Gaussian with the sds `scales` along the orthonormal rows of `basis`, and 1 elsewhere."""

    mean: Floats  # (dim,)
    basis: Floats  # (rank, dim)
    scales: Floats  # (rank,)

    @classmethod
    def from_prior(cls, dim: int) -> Self:
        """Return the standard normal distribution in `dim` dimensions."""
        return cls(np.zeros(dim), np.empty((0, dim)), np.empty(0))

    @classmethod
    def from_hessian(cls, mean: Floats, hessian: Eigenpairs) -> Self:
        """Return the optimal low-rank update of the prior by `hessian` (Spantini et al. 2015)."""
        return cls(mean, hessian.vectors, (1 + hessian.values) ** -0.5)

    @classmethod
    def from_covariance(cls, mean: Floats, basis: Floats, root: Floats) -> Self:
        """Return the Gaussian with covariance root rootᵀ along `basis`, smallest scale first."""
        left, scales, _ = np.linalg.svd(root)
        return cls(mean, left.T[::-1] @ basis, scales[::-1].copy())

    def scale_rows(
        self, rows: Floats, basis_scale: Floats | float, complement_scale: float = 1.0
    ) -> Floats:
        """Return `rows` times `basis_scale` along `basis` and `complement_scale` elsewhere."""
        return (
            complement_scale * rows
            + (rows @ self.basis.T * (basis_scale - complement_scale)) @ self.basis
        )

    def sample(self, count: int, rng: np.random.Generator) -> Floats:
        """Return `count` draws, shape (count, dim)."""
        return self.mean + self.scale_rows(
            rng.standard_normal((count, len(self.mean))), self.scales
        )

    def compute_squared_distance(self, offsets: Floats) -> Floats:
        """Return the squared Mahalanobis length of each row of `offsets`."""
        return (offsets**2).sum(axis=-1) + (offsets @ self.basis.T) ** 2 @ (self.scales**-2 - 1)

    @property
    def log_volume(self) -> float:
        return float(np.log(self.scales).sum())
