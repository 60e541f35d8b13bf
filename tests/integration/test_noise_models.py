"""The misfits of noise models against SciPy's densities, and the validation of their arguments."""

import jax
import numpy as np
import pytest
from noise_cases import DATA, LEVEL, NOISES, TIME, evaluate_on_grid
from scipy import stats
from scipy.special import logsumexp

import retrodict as rd


@pytest.mark.parametrize("name", NOISES)
def test_the_misfit_and_its_gradient(name):
    noise, rng = NOISES[name], np.random.default_rng(0)
    y = DATA + rng.standard_normal((3, 12)) * [[0.08], [0.1], [0.2]]
    likelihood = noise.build_likelihood(DATA)
    misfit = likelihood.compute_misfit(y)
    count = 40 if len(noise.unknowns) > 1 else 1000
    exact = -logsumexp(evaluate_on_grid(noise, y - DATA, count)[0], axis=(0, 1))
    np.testing.assert_allclose(np.diff(misfit), np.diff(exact), atol=2e-3)

    with jax.enable_x64():
        traced = jax.jit(
            jax.value_and_grad(lambda y: noise.build_likelihood(DATA).compute_misfit(y))
        )(y[1])
    np.testing.assert_allclose(traced[0], misfit[1], 1e-9)
    np.testing.assert_allclose(likelihood.compute_misfit_gradient(y)[1], traced[1], 1e-6, 1e-6)
    with np.errstate(all="ignore"):
        assert np.isinf(likelihood.compute_misfit(np.nan * y)).all()


@pytest.mark.parametrize(
    ("sd", "jitter", "time"), [(0.3, 0, 0.02), (LEVEL, 0, 1), (0.3, 0.04, 1), (LEVEL, 0, 1e6)]
)
def test_a_long_series_is_summed_by_its_gaps(sd, jitter, time):
    rng = np.random.default_rng(0)
    t = rng.permutation(np.r_[:70, 90:170]) / 10 + jitter * rng.random(150)
    wells, prior = t > 12, rd.LogNormal(time, 0.3)
    noise = rd.GaussianNoise(sd=sd, correlation_time=prior, times=t, series=wells)

    def compute_cholesky(time):
        return np.linalg.cholesky(np.exp(-abs(t - t[:, None]) / time) * (wells == wells[:, None]))

    y = 0.3 * rng.standard_normal((3, 150)) @ compute_cholesky(time).T
    likelihood = noise.build_likelihood(np.zeros(150))
    misfit = likelihood.compute_misfit(y)
    levels, z = (
        np.geomspace(0.03, 3, 200) if sd is LEVEL else np.array([sd]),
        np.linspace(-7, 7, 71),
    )
    log_values = [
        stats.norm.logpdf(np.linalg.solve(factor, y.T)[..., None], scale=levels).sum(axis=0)
        - np.log(np.diag(factor)).sum()
        for factor in map(compute_cholesky, time * np.exp(0.3 * z))
    ]
    exact = -logsumexp(log_values - z[:, None, None] ** 2 / 2, axis=(0, 2))
    np.testing.assert_allclose(np.diff(misfit), np.diff(exact), atol=2e-3)
    with jax.enable_x64():  # the JAX path does not group the data by time gap
        np.testing.assert_allclose(jax.jit(likelihood.compute_misfit)(y), misfit, 1e-8)
    with np.errstate(all="ignore"):
        assert np.isinf(likelihood.compute_misfit(y * [[np.nan], [np.inf], [1e200]])).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sd": rd.Normal(1, 1)}, "must be of one positive number"),
        ({"sd": rd.LogNormal([1, 1], 1)}, "must be of one positive number"),
        ({"sd": 1, "correlation_time": 1}, "needs both"),
        (
            {"sd": 1, "correlation_time": 1, "times": [0, 1, 0]},
            "Data 1 and 3 are both at the time 0",
        ),
        ({"sd": 1, "correlation_time": 1, "times": [0, 1]}, r"times has shape \(2,\)"),
        ({"sd": LEVEL, "scale": [1, 0, 1]}, "row 2"),
        ({"cov": np.eye(3), "scale": 2}, "cov excludes scale="),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(rd.InputError, match=message):
        rd.Problem(rd.BlackBox(lambda a: a), {"a": TIME}, [1, 2, 3], rd.GaussianNoise(**options))
