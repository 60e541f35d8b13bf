"""An independence proposal for many unknowns, of which only a few directions are not normal."""

from dataclasses import dataclass

import numpy as np

from retrodict.evaluation.target import Target
from retrodict.numerics.arrays import Floats
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.probability.mixture import Mixture
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.sampling.amis import TARGET_EFFICIENCY, build_defensive_proposal
from retrodict.sampling.fitting import refit_mixture
from retrodict.sampling.weights import compute_kish_ess, normalise_weights

MAX_FITTED_DIRECTIONS = 8
ROUND_SIZES = (300, 600, 1200)
MIN_INITIAL_EFFICIENCY = 0.03  # below it, the weights are too degenerate to fit to


@dataclass(frozen=True, eq=False)
class SubspaceProposal:
    """The density `mixture` along `axes`, times `gaussian` in the other directions.

    `gaussian` has the mean 0 and the sd 1 along `axes`.
    """

    gaussian: LowRankGaussian
    axes: Floats  # (rank, dim), orthonormal
    mixture: Mixture

    def sample(self, count: int, rng: np.random.Generator) -> Floats:
        """Return `count` draws, shape (count, dim)."""
        z = self.gaussian.sample(count, rng)
        return z + (self.mixture.sample(count, rng) - z @ self.axes.T) @ self.axes

    def compute_log_density(self, z: Floats) -> Floats:
        """Return the log-density at each row of `z`, up to a constant."""
        coordinates = z @ self.axes.T
        log_gaussian = -self.gaussian.compute_squared_distance(z - self.gaussian.mean) / 2
        log_ratio = self.mixture.compute_log_density(coordinates) + compute_half_square(coordinates)
        return log_gaussian + log_ratio


def fit_subspace_proposal(
    target: Target, laplace: LowRankGaussian, rng: np.random.Generator
) -> tuple[SubspaceProposal, float]:
    """Return a proposal for `target`, and its effective draws per draw. `laplace` has a rank.

    The mixture covers the directions in which `laplace` differs most from the prior.
    """
    fitted, others = np.split(np.argsort(-np.abs(np.log(laplace.scales))), [MAX_FITTED_DIRECTIONS])
    axes = laplace.basis[fitted]
    centre = axes @ laplace.mean
    gaussian = LowRankGaussian(
        laplace.mean - centre @ axes, laplace.basis[others], laplace.scales[others]
    )
    fit = initial = Mixture(centre[None], np.diag(laplace.scales[fitted])[None], np.zeros(1))
    for index, count in enumerate(ROUND_SIZES, 1):
        proposal = SubspaceProposal(gaussian, axes, build_defensive_proposal(fit, initial))
        z = proposal.sample(count, rng)
        energy = target.compute_misfit(z) + compute_half_square(z)
        log_weights = -energy - proposal.compute_log_density(z)
        ess = compute_kish_ess(log_weights) if np.isfinite(log_weights).any() else 0.0
        is_efficient = index > 1 and ess > TARGET_EFFICIENCY * count
        if is_efficient or ess < MIN_INITIAL_EFFICIENCY * count or index == len(ROUND_SIZES):
            break
        fit = refit_mixture(fit, z @ axes.T, ess * normalise_weights(log_weights))
    return proposal, ess / count
