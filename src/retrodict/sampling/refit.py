"""Refitting the reference Gaussian to draws and the energy's gradients at them.

The covariance that minimises the Fisher divergence is the geometric mean of the draws' covariance
and the inverse of the gradients' covariance. It is exact for a Gaussian as soon as there are more
draws than directions, however correlated they are.
"""

from typing import NamedTuple

import numpy as np

from retrodict.numerics.arrays import Floats
from retrodict.probability.lowrank import LowRankGaussian

DRAWS_PER_DIRECTION = 3
PSEUDO_DRAWS = 8  # the weight of the old reference


class ReferenceFit(NamedTuple):
    """A fitted reference, and its Fisher divergence from the draws."""

    reference: LowRankGaussian
    divergence: float  # for each refitted direction; zero for a Gaussian


def _compute_matrix_powers(matrix: Floats, *exponents: float) -> list[Floats]:
    """Return the symmetric positive `matrix` raised to each of `exponents`."""
    values, vectors = np.linalg.eigh(matrix)
    values = np.maximum(values, 1e-14 * values[-1])
    return [vectors * values**exponent @ vectors.T for exponent in exponents]


def compute_remainder(reference: LowRankGaussian, z: Floats, gradients: Floats) -> Floats:
    """Return the energy's `gradients` at `z` minus the reference's, in its whitened coordinates."""
    reference_gradients = reference.scale_rows(z - reference.mean, 1 / reference.scales)
    return reference.scale_rows(gradients, reference.scales) - reference_gradients


def refit_reference(previous: LowRankGaussian, z: Floats, gradients: Floats) -> ReferenceFit:
    """Return the reference `previous` refitted to the draws `z` and the energy's `gradients`.

    One leading direction for every `DRAWS_PER_DIRECTION` draws is fitted jointly, and the rest
    individually.
    """
    count, rank = len(z), len(previous.scales)
    mean = z.mean(axis=0)
    # The mean gradient is zero, so its sample value shows most of the error in the sample mean.
    mean = mean - previous.scale_rows(gradients.mean(axis=0), previous.scales**2)
    if not rank:
        return ReferenceFit(LowRankGaussian(mean, previous.basis, previous.scales), 0.0)
    whitened_draws = z @ previous.basis.T / previous.scales
    whitened_gradients = gradients @ previous.basis.T * previous.scales
    joint_mask = np.eye(rank, dtype=bool)
    joint_mask[: count // DRAWS_PER_DIRECTION, : count // DRAWS_PER_DIRECTION] = True
    draw_covariance, gradient_covariance = (
        (count * np.cov(rows.T, bias=True) * joint_mask + PSEUDO_DRAWS * np.eye(rank))
        / (count + PSEUDO_DRAWS)
        for rows in (whitened_draws, whitened_gradients)
    )
    root, inverse_root = _compute_matrix_powers(gradient_covariance, 0.5, -0.5)
    (fourth_root,) = _compute_matrix_powers(root @ draw_covariance @ root, 0.25)
    factor = previous.scales[:, None] * (inverse_root @ fourth_root)
    return ReferenceFit(
        LowRankGaussian.from_covariance(mean, previous.basis, factor),
        float(np.sum(fourth_root**2)) / rank - 1,
    )
