"""The Gaussian approximation at a mode, rescaled to the density's measured width."""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax

from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.gauss_newton import Optimum

MAX_PROBES = 12
TARGET_ENERGY_INCREASE = 1.0  # at which a width is measured


def compute_gauss_newton_factor(mode: Optimum) -> Floats:
    """Return L, shape (dim, dim), with L Lᵀ the inverse Gauss–Newton Hessian at `mode`.

    Its columns are the principal axes.
    """
    _, sigma, right = np.linalg.svd(mode.root)
    return right.T / np.maximum(sigma, 1.0)


def compute_log_masses(modes: Sequence[Optimum], factors: Floats | None = None) -> Floats:
    """Return the normalised Laplace log-masses of `modes`, shape (modes,).

    The covariance `factors`, shape (modes, dim, dim), default to the Gauss–Newton factors.
    """
    if factors is None:
        factors = np.array([compute_gauss_newton_factor(mode) for mode in modes])
    return log_softmax(np.linalg.slogdet(factors)[1] - np.array([mode.energy for mode in modes]))


def measure_factors(posterior: Posterior, modes: Sequence[Optimum]) -> Floats:
    """Return each mode's Gauss–Newton factor, with every axis rescaled by probing the density.

    The shape is (modes, dim, dim). The Gauss–Newton Hessian misses curvature where the model's
    derivative vanishes, and the width can then be wrong by the ratio of the prior's width to the
    posterior's.
    """
    factors = np.array([compute_gauss_newton_factor(mode) for mode in modes])
    centres, mode_energies = np.array([m.z for m in modes]), np.array([m.energy for m in modes])
    mode, axis, side = np.indices((len(modes), posterior.dim, 2)).reshape(3, -1)
    distance = np.full(mode.size, np.sqrt(2 * TARGET_ENERGY_INCREASE))
    lower = np.zeros_like(distance)
    upper = np.full_like(distance, np.inf)
    width = np.zeros_like(distance)
    pending = np.arange(mode.size)
    for _ in range(MAX_PROBES):
        if not pending.size:
            break
        direction = factors[mode[pending], :, axis[pending]] * (2 * side[pending, None] - 1)
        increase = (
            posterior.compute_energy(centres[mode[pending]] + distance[pending, None] * direction)
            - mode_energies[mode[pending]]
        )
        near_mask = increase < TARGET_ENERGY_INCREASE / 3
        far_mask = increase > TARGET_ENERGY_INCREASE * 3
        lower[pending[near_mask]] = distance[pending[near_mask]]
        upper[pending[far_mask]] = distance[pending[far_mask]]
        sds = distance[pending] / np.sqrt(2 * np.maximum(increase, TARGET_ENERGY_INCREASE / 3))
        width[pending[~far_mask]] = sds[~far_mask]
        next_distance = distance[pending] * np.clip(
            np.sqrt(TARGET_ENERGY_INCREASE / np.maximum(increase, 1e-9)), 0.03, 4
        )
        bracketed_mask = (lower[pending] > 0) & np.isfinite(upper[pending])
        distance[pending] = np.where(
            bracketed_mask, np.sqrt(lower[pending] * upper[pending]), next_distance
        )
        pending = pending[(near_mask | far_mask) & (upper[pending] > 1.5 * lower[pending])]
    width = np.where(width > 0, width, distance).reshape(len(modes), 1, posterior.dim, 2)
    return factors * width.mean(axis=-1)
