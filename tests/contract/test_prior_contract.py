"""What every `Prior` must do, against SciPy's densities and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from custom_parts import Exponential
from scipy import stats

import retrodict as rd
from retrodict.numerics.backend import use_double_precision
from retrodict.probability.conversion import convert_prior
from retrodict.probability.distributions import PRIOR_CLASSES

T = np.array([0.5, 1.0, 2.5])
COVARIANCE = 4 * np.exp(-2 * np.abs(T - T[:, None]))
BETA = stats.beta([4, 2], 12, loc=1, scale=3)
# Each prior, with its distribution where that has a closed form.
CASES = {
    "normal": (rd.Normal([1, 2], 3), stats.norm([1, 2], 3)),
    "log-normal": (rd.LogNormal(2, 0.5), stats.lognorm(0.5, scale=2)),
    "uniform": (rd.Uniform(-1, [3, 4]), stats.uniform(-1, [4, 5])),
    "log-uniform": (rd.LogUniform(0.1, 10), stats.loguniform(0.1, 10)),
    "multivariate": (
        rd.MultivariateNormal(T, COVARIANCE),
        stats.multivariate_normal(T, COVARIANCE),
    ),
    "kernel": (rd.KernelField(T, sd=2, length=1), stats.multivariate_normal(cov=COVARIANCE)),
    "brownian": (rd.Brownian(T), stats.multivariate_normal(cov=np.minimum.outer(T, T))),
    "matern": (rd.Matern(T, sd=1, length=2, log=True), None),
    "log10 field": (rd.KernelField(T, sd=0.3, length=2, median=T, log=10), None),
    "zoned grid": (rd.KernelField(rd.Grid(3, spacing=1), sd=1, length=2, zones=[1, 2, 1]), None),
    "bounded field": (rd.Brownian(T, bounds=(0.1, 0.4)), None),
    "log-bounded field": (rd.Brownian(T, bounds=(0.1, [1, 2, 3]), log=True), None),
    "field above a bound": (rd.Brownian(T, bounds=(2, None)), None),
    "field below a bound": (rd.Brownian(T, bounds=(-np.inf, 2)), None),
    "NumPy transform": (rd.Brownian(T, transform=lambda g: -np.sinh(g / 2) * T), None),
    "JAX transform": (rd.Brownian(T, transform=jnp.arctan), None),
    "truncated": (
        rd.Normal(1, 2, low=[0, -np.inf, 25], high=[3, 0, np.inf]),
        stats.truncnorm([-0.5, -np.inf, 12], [1, -0.5, np.inf], 1, 2),
    ),
    "truncated log-normal": (rd.LogNormal(2, 0.5, high=3, size=2), None),
    "tabulated": (convert_prior(BETA, "beta"), None),
    "custom": (Exponential(2), stats.expon(scale=2)),
}


@pytest.fixture(params=CASES)
def case(request):
    prior, distribution = CASES[request.param]
    return prior, distribution, np.random.default_rng(0).standard_normal((5, prior.volumes.size))


def differentiate_transform(prior, z):
    """Return dx/dz at each row of `z` by central differences, shape (count, size, size)."""
    steps = 1e-6 * np.eye(z.shape[1])
    upper, lower = (prior.transform_latent(z[:, None] + sign * steps) for sign in (1, -1))
    return (upper - lower).swapaxes(1, 2) / 2e-6


def test_every_scalar_prior_has_a_case():
    assert set(PRIOR_CLASSES) <= {type(prior) for prior, _ in CASES.values()}


def test_the_transform_is_inverted(case):
    prior, _, z = case
    np.testing.assert_allclose(prior.invert_transform(prior.transform_latent(z)), z, atol=1e-9)


def test_the_support_holds_the_draws(case):
    prior, _, z = case
    (low, high), x = prior.support, prior.transform_latent(2 * z)
    assert ((low <= x) & (x <= high)).all()


def test_the_derivatives_match_differences(case):
    prior, _, z = case
    jacobians, identity = differentiate_transform(prior, z), np.eye(z.shape[1])
    scales = prior.compute_scales(z, prior.transform_latent(z))
    np.testing.assert_allclose(
        scales[..., None] * prior.apply_root(identity).T, jacobians, atol=1e-6
    )
    np.testing.assert_allclose(
        prior.apply_adjoint(z, identity + 0 * jacobians), jacobians, atol=1e-6
    )
    transposed_root = prior.apply_root_transposed(identity)
    np.testing.assert_allclose(prior.solve_root_transposed(transposed_root), identity, atol=1e-9)
    # The log-determinant may omit a constant.
    omitted = np.linalg.slogdet(jacobians)[1] - prior.compute_log_derivative(z).sum(axis=1)
    assert np.ptp(omitted) < 1e-6


@pytest.mark.parametrize("case", [name for name in CASES if CASES[name][1]], indirect=True)
def test_the_transform_gives_the_stated_density(case):
    prior, distribution, z = case
    log_density = stats.norm.logpdf(z).sum(axis=1)
    log_density -= np.linalg.slogdet(differentiate_transform(prior, z))[1]
    expected = distribution.logpdf(prior.transform_latent(z)).reshape(len(z), -1).sum(axis=1)
    np.testing.assert_allclose(log_density, expected, atol=1e-6)


def test_the_transform_is_traceable(case):
    prior, _, z = case
    with use_double_precision():
        traced = jax.jit(prior.transform_latent)(jnp.asarray(z))
    np.testing.assert_allclose(traced, prior.transform_latent(z), rtol=1e-10)
