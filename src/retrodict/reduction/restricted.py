"""The posterior within a subspace, with the prior on its complement (Cui et al. 2014)."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import logsumexp

from retrodict.evaluation.posterior import Posterior
from retrodict.numerics import randomised
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.lowrank_modes import PosteriorMode, PosteriorModes


@dataclass(frozen=True, eq=False)
class RestrictedPosterior:
    """The `Target` of the coordinates along `basis`. Its likelihood is a mean over `offsets`."""

    posterior: Posterior
    basis: Floats  # (rank, dim)
    offsets: Floats  # (count, dim), in the complement

    @classmethod
    def from_basis(
        cls, posterior: Posterior, basis: Floats, offset_count: int, rng: np.random.Generator
    ) -> Self:
        """Return the restriction to `basis`, averaged over `offset_count` antithetic prior draws.

        If `offset_count` is 0, the likelihood is evaluated at the projected point.
        """
        half = rng.standard_normal((-(-offset_count // 2), posterior.dim))
        z = (
            np.vstack([half, -half])[:offset_count]
            if offset_count
            else np.zeros((1, posterior.dim))
        )
        return cls(posterior, basis, z - z @ basis.T @ basis)

    @property
    def dim(self) -> int:
        return len(self.basis)

    def _expand_points(self, coordinates: Floats) -> Floats:
        """Return z for every pair of a row of `coordinates` and an offset."""
        return ((coordinates @ self.basis)[:, None] + self.offsets).reshape(-1, self.posterior.dim)

    def _average_misfits(self, misfits: Floats) -> Floats:
        """Return the negative log of the mean likelihood over the offsets of each point."""
        count = len(self.offsets)
        if count == 1:
            return misfits
        return np.log(count) - logsumexp(-misfits.reshape(-1, count), axis=1)

    def compute_misfit(self, coordinates: Floats) -> Floats:
        return self._average_misfits(
            self.posterior.compute_misfit(self._expand_points(coordinates))
        )

    def compute_gradients(self, coordinates: Floats) -> tuple[Floats, Floats]:
        misfits, gradients = self.posterior.compute_gradients(self._expand_points(coordinates))
        misfit, shape = self._average_misfits(misfits), (len(coordinates), len(self.offsets))
        weights = np.exp(misfit[:, None] - misfits.reshape(shape))[..., None] / shape[1]
        projected = (gradients @ self.basis.T).reshape(*shape, self.dim)
        return misfit, np.where(weights > 0, weights * projected, 0).sum(axis=1)

    def lift_points(
        self, coordinates: Floats, misfit: Floats, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        """Return z for `coordinates`, with a prior draw in the complement, and `misfit`.

        Without that draw, the variance would be far too small.
        """
        z = rng.standard_normal((*coordinates.shape[:-1], self.posterior.dim))
        return z + (coordinates - z @ self.basis.T) @ self.basis, misfit

    def project_modes(self, modes: PosteriorModes) -> PosteriorModes:
        """Return the full posterior's `modes`, projected onto the subspace."""

        def project_mode(mode: PosteriorMode) -> PosteriorMode:
            """Return `mode` with its position and Hessian projected onto `basis`."""
            hessian = randomised.compute_gram_eigenpairs(mode.hessian.root @ self.basis.T, 1e-9)
            return PosteriorMode(self.basis @ mode.z, mode.energy, hessian)

        return PosteriorModes(
            [*map(project_mode, modes.significant)],
            modes.search_incomplete,
            (*map(project_mode, modes.secondary_minima),),
        )
