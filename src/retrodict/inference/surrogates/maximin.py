"""Points that cover the prior, and the comparison of two models at them."""

import numpy as np
from scipy.special import ndtr

from retrodict.numerics.arrays import Floats
from retrodict.numerics.points import select_farthest_points
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.residual_likelihood import compute_half_square

POOL_SIZE = 512


class MaximinDesign:
    """A maximin design over `prior`, which starts at the centre and continues at the corners."""

    def __init__(self, prior: JointPrior, rng: np.random.Generator) -> None:
        self.pool = np.vstack([np.zeros(prior.dim), prior.sample_sobol(POOL_SIZE, rng)])
        self._selected_indices = np.empty(0, np.intp)

    def select_points(self, count: int) -> Floats:
        """Return `count` new rows of z, each as far as possible from all those selected before."""
        quantiles = ndtr(self.pool)
        indices = select_farthest_points(quantiles, count, quantiles[self._selected_indices])
        self._selected_indices = np.r_[self._selected_indices, indices]
        return self.pool[indices]


def compute_max_distance(approximate: Floats, full: Floats) -> float:
    """Return the largest distance between rows of residuals, except where both solves failed."""
    both_failed_mask = np.isnan(approximate[:, 0]) & np.isnan(full[:, 0])
    return float(
        np.sqrt(2 * compute_half_square(approximate - full)[~both_failed_mask].max(initial=0))
    )
