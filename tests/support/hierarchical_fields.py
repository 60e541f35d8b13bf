"""A linear problem whose field has an unknown sd and length, and its posterior by quadrature."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

import retrodict as rd

SD_PRIOR, LENGTH_PRIOR = rd.LogNormal(1, 0.5), rd.LogNormal(0.4, 0.5)


class Moments(NamedTuple):
    mean: float
    variance: float


def build_linear_model(matrix, has_adjoint=True):
    """Return the model `matrix @ g`, which is evaluated without JAX."""
    adjoint = (
        (lambda weights, g: {"g": (weights @ matrix).reshape(g.shape)}) if has_adjoint else None
    )
    return rd.BlackBox(lambda g: matrix @ g.ravel(), adjoint=adjoint)


def compute_exact_moments(build_field, matrix, data, noise, node_count=33):
    """Return the posterior moments of log sd, log length, log noise and the field's mean value.

    `build_field(length)` is the field with sd 1. `noise` is the noise's sd, or its prior.
    """
    z = np.linspace(-4.8, 4.8, node_count)
    fine_z = np.linspace(-5, 5, 161)
    sds = SD_PRIOR.transform_latent(fine_z[:, None])[:, None]
    noise_z = fine_z if isinstance(noise, rd.LogNormal) else np.zeros(1)
    noise_sds = (
        noise.transform_latent(noise_z[:, None]) if len(noise_z) > 1 else np.array([[noise]])
    )
    lengths, tables = LENGTH_PRIOR.transform_latent(z), []
    for length, latent in zip(lengths, z, strict=True):
        field = build_field(length)
        rows = field.apply_root_transposed(np.vstack([matrix, np.ones(matrix.shape[1])]))
        rows, average = rows[:-1], rows[-1] / matrix.shape[1]
        values, vectors = np.linalg.eigh(rows @ rows.T)
        variances = sds**2 * np.maximum(values, 0) + noise_sds**2
        rotated, covariances = data @ vectors, sds**2 * (rows @ average @ vectors)
        energy = (np.log(variances) + rotated**2 / variances).sum(axis=-1)
        energy += fine_z[:, None] ** 2 + noise_z**2 + latent**2
        mean = (covariances * rotated / variances).sum(axis=-1)
        variance = sds[..., 0] ** 2 * (average @ average) - (covariances**2 / variances).sum(
            axis=-1
        )
        tables.append([-energy / 2, mean, variance])
    log_density, means, variances = np.moveaxis(tables, 1, 0)
    weights = softmax(log_density)

    def compute_moments(values, conditional_variances=0):
        mean = np.sum(weights * values)
        return Moments(mean, np.sum(weights * ((values - mean) ** 2 + conditional_variances)))

    return {
        "s": compute_moments(np.log(sds[..., 0])),
        "length": compute_moments(np.log(lengths)[:, None, None]),
        "noise_sd": compute_moments(np.log(noise_sds[:, 0])),
        "g": compute_moments(means, variances),
    }
