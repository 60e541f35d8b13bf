"""Estimates of the noise's unknowns among many parameters, by maximum evidence (MacKay 1992).

The joint maximum is degenerate: enough parameters fit any data, which gives a noise level of zero.
"""

from collections.abc import Callable

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.funnel import build_funnels
from retrodict.optimisation.gauss_newton import Optimum
from retrodict.optimisation.newton_cg import minimise_newton_cg
from retrodict.probability.likelihood import Likelihood
from retrodict.probability.lowrank import LowRankGaussian, compute_max_rank
from retrodict.storage.checkpoint import compute_digest

MAX_ROUNDS, MAX_FUNNEL_ROUNDS = 16, 8
LOG_TOLERANCE = 0.1  # on the change of the estimates' logarithms
MAX_DECREASE_FACTOR = 10  # of an estimate in one round


def with_known_noise(posterior: Posterior, values: Floats) -> Posterior:
    """Return `posterior` with the noise's unknowns fixed at `values`."""
    return posterior.with_likelihood(posterior.likelihood.fix_unknowns(values))


def compute_noise_medians(posterior: Posterior, z: Floats) -> Floats:
    """Return the posterior medians of the noise's unknowns, given the residuals at `z`."""
    return _compute_medians(posterior.likelihood, posterior.compute_residuals(z[None])[0])


def _compute_medians(likelihood: Likelihood, residuals: Floats) -> Floats:
    """Return the medians of the unknowns of `likelihood`, given `residuals` of shape (size,)."""
    probabilities = np.full((1, likelihood.unknown_layout.size), 0.5)
    return likelihood.compute_noise_quantiles(residuals[None], probabilities)[0]


def estimate_noise(posterior: Posterior, z: Floats) -> Floats:
    """Return maximum-evidence values of the noise's unknowns, near the minimum reached from `z`."""
    likelihood, data_count = posterior.likelihood, posterior.likelihood.observed_count

    def iterate_estimates() -> list[Floats]:
        """Alternate descents and noise updates, and return the final values in a list."""
        values, position, laplace = compute_noise_medians(posterior, z), z, None
        for _ in range(MAX_ROUNDS):
            if not (
                descent := minimise_newton_cg(
                    with_known_noise(posterior, values), position, 0.1, preconditioner=laplace
                )
            ):
                break
            linearisation = descent[0]
            hessian = linearisation.compute_eigenpairs(
                np.random.default_rng(0), 0.1, compute_max_rank(len(z))
            )
            position = linearisation.z
            laplace = LowRankGaussian.from_hessian(linearisation.z, hessian)
            residual_dof = max(data_count - np.sum(hessian.values / (1 + hessian.values)), 1)
            residuals = posterior.whiten_outputs(linearisation.y) * np.sqrt(
                data_count / residual_dof
            )
            previous = values
            values = np.maximum(
                _compute_medians(likelihood, residuals), values / MAX_DECREASE_FACTOR
            )
            if np.abs(np.log(values / previous)).max() < LOG_TOLERANCE:
                break
        return [values]

    return posterior.evaluator.run_stage(compute_digest("noise", z), iterate_estimates)[0]


def fix_funnel_noise(
    posterior: Posterior, z: Floats, optimiser: Callable[..., list[Optimum]]
) -> Posterior:
    """Return `posterior` with the noise fixed, each level at its 70% quantile in any funnel.

    The funnels are those at the minimum which `optimiser` reaches from `z`.
    """
    values = compute_noise_medians(posterior, z)
    for _ in range(MAX_FUNNEL_ROUNDS):
        if not (optima := optimiser(with_known_noise(posterior, values), z[None])):
            break
        if not (funnels := build_funnels(posterior, z := optima[0].z, values)):
            break
        previous = values.copy()
        if posterior.likelihood.common_level is None:
            values = compute_noise_medians(posterior, z)
        for funnel in funnels:
            values[funnel.level.column] = funnel.compute_level_quantile(0.7)
        values = np.maximum(values, previous / MAX_DECREASE_FACTOR)
        if np.abs(np.log(values / previous)).max() < 3 * LOG_TOLERANCE:
            break
    return with_known_noise(posterior, values)
