"""Noise models for one data set, and their densities from SciPy on grids."""

import numpy as np
from quadrature import compute_log_prior
from scipy import stats

import retrodict as rd

TIMES = np.array([0, 0.3, 1, 1.2, 2.5, 3, 4, 4.1, 5.5, 6, 7, 9])


WELLS = list("aabbaabbaabb")


LEVEL, TIME = rd.LogUniform(1e-3, 10), rd.LogNormal(1, 1)


CORRELATED = {"times": TIMES[::-1], "series": WELLS}


NOISES = {
    "level": rd.GaussianNoise(sd=LEVEL),
    "level from zero": rd.GaussianNoise(sd=rd.Uniform(0, 0.15), scale=1 + TIMES / 9),
    "level far from its prior": rd.GaussianNoise(sd=rd.LogNormal(1e-3, 0.2)),
    "correlated": rd.GaussianNoise(sd=0.2, correlation_time=2, **CORRELATED),
    "level and time": rd.GaussianNoise(sd=LEVEL, correlation_time=TIME, **CORRELATED),
    "student": rd.StudentNoise(sd=0.1, dof=3),
    "student level": rd.StudentNoise(sd=LEVEL),
    "student time": rd.StudentNoise(sd=0.1, correlation_time=TIME, **CORRELATED),
}


DATA = (
    2 * np.exp(-0.3 * TIMES)
    + 0.1 * np.random.default_rng(3).standard_normal(12)
    + np.eye(12)[4] / 2
)


def compute_log_density(noise, errors, levels, time):
    """Return the log density, shape (levels, rows), of each row of `errors` at each sd in `levels`.

    It is computed by dense algebra in time order.
    """
    scale = np.ones(12) if noise.scale is None else noise.scale
    root, order = np.eye(12), np.arange(12)
    if time is not None:
        order = np.argsort(noise.times)
        t, well = noise.times[order], np.array(noise.series)[order]
        root = np.linalg.cholesky(np.exp(-np.abs(t - t[:, None]) / time) * (well == well[:, None]))
    whitened = np.linalg.solve(root, (errors / scale)[:, order].T)
    distribution = stats.t(noise.dof) if isinstance(noise, rd.StudentNoise) else stats.norm
    levels = np.reshape(levels, (-1, 1))
    log_determinants = np.log(levels * scale * np.diag(root)).sum(axis=1, keepdims=True)
    return distribution.logpdf(whitened / levels[..., None]).sum(axis=1) - log_determinants


def evaluate_on_grid(noise, errors, count=70):
    """Return the joint log density of `errors` and the noise's unknowns, and their two grids."""
    axes = []
    for parameter, bounds in [(noise.sd, (0.015, 3)), (noise.correlation_time, (0.004, 400))]:
        if isinstance(parameter, rd.LogNormal | rd.Uniform):
            edges = np.geomspace(
                bounds[0], min(bounds[1], getattr(parameter, "high", None) or np.inf), count + 1
            )
            values = np.sqrt(edges[1:] * edges[:-1])
            axes.append((values, compute_log_prior(parameter, values) + np.log(values)))
        else:
            axes.append(([parameter], np.zeros(1)))
    (levels, first), (times, second) = axes
    log_values = np.stack(
        [compute_log_density(noise, errors, levels, time) for time in times], axis=1
    )
    return log_values + first[:, None, None] + second[:, None], levels, times
