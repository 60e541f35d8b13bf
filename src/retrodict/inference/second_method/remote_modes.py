"""The variance of modes that have too little mass to be sampled, but lie very far away."""

import numpy as np

from retrodict.optimisation.modes import NEGLIGIBLE_LOG_MASS, Modes, compute_log_masses
from retrodict.probability.joint_prior import JointPrior
from retrodict.sampling.driver import Tails, Trace


def add_remote_tails(trace: Trace, prior: JointPrior, modes: Modes) -> None:
    """Widen `trace.tails` by the minima that the Laplace mixture of `modes` leaves out.

    A millionth of the mass doubles a variance from a thousand standard deviations away. Each such
    minimum has its Gauss–Newton mass, so this takes no solves.
    """
    z = np.array([optimum.z for optimum in modes.optima])
    kept_points = {mean.tobytes() for mean in modes.laplace.means}
    dropped_mask = np.array([point.tobytes() not in kept_points for point in z])
    if not dropped_mask.any() or modes.has_fixed_noise:  # then the minima are of another density
        return
    log_masses = np.minimum(compute_log_masses(modes.optima), NEGLIGIBLE_LOG_MASS)[dropped_mask]
    values = trace.get_values(prior).reshape(-1, prior.dim)
    sd = values.std(axis=0)
    with np.errstate(all="ignore"):
        distances = np.abs(prior.transform_latent(z[dropped_mask]) - values.mean(axis=0)) / sd
        relative_variance = np.nansum(np.exp(log_masses[:, None] + 2 * np.log(distances)), axis=0)
    ratio = np.sqrt(1 + relative_variance)
    trace.tails = Tails(sd * ratio, (ratio - 1) / 2).merge_tails(trace.tails)
