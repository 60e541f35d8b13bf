"""SciPy's distributions and truncated normals as priors, against SciPy's own functions."""

import pickle

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import log_ndtr, ndtr

import retrodict as rd
from retrodict.numerics.backend import use_double_precision
from retrodict.probability.conversion import convert_prior

HISTOGRAM = stats.rv_histogram((np.array([1, 3, 0, 2]), np.arange(5.0)), density=False)
DISTRIBUTIONS = {
    "half-Cauchy": stats.halfcauchy(scale=5),
    "Cauchy": stats.cauchy(1, 2),
    "beta": stats.beta(4, 12),
    "gamma": stats.gamma([0.3, 2, 500], scale=[1, 2, 3]),
    "triangular": stats.triang(0.3),
    "upper bound": stats.weibull_max(2),
    "mixed supports": stats.genextreme(np.array([-0.3, 0, 0.3])),
    "histogram": HISTOGRAM(),
    "normal": stats.norm(1, 2),
    "uniform": stats.uniform(0, 3),
    "log-normal": stats.lognorm(0.5, scale=2),
    "shifted log-normal": stats.lognorm(0.5, loc=-9),
    "log-uniform": stats.loguniform(0.1, 10, scale=2),
    "truncated normal": stats.truncnorm(-1, 2, 5, 3),
}
Z = np.linspace(-6.5, 6.5, 200)[:, None]


def compute_quantiles(distribution, z):
    return np.where(z < 0, distribution.ppf(ndtr(z)), distribution.isf(ndtr(-z)))


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_the_quantiles_and_the_density_are_those_of_scipy(name):
    distribution = DISTRIBUTIONS[name]
    prior = pickle.loads(pickle.dumps(convert_prior(distribution, name)))
    expected = compute_quantiles(distribution, Z)
    z = Z + 0 * expected
    np.testing.assert_allclose(prior.transform_latent(z), expected, rtol=2e-5)
    central = np.abs(Z[:, 0]) < 4
    z, expected = z[central], expected[central]
    np.testing.assert_allclose(prior.invert_transform(expected), z, atol=1e-7)
    log_density = stats.norm.logpdf(z) - prior.compute_log_derivative(z)
    np.testing.assert_allclose(log_density, distribution.logpdf(expected), atol=1e-5)
    np.testing.assert_allclose(np.ravel(prior.support), np.ravel(distribution.support()))
    far = prior.transform_latent(np.linspace(-150, 150, 3001)[:, None] + 0 * z[0])
    assert np.isfinite(far).all()
    assert (np.diff(far, axis=0) >= 0).all()


def test_a_heavy_tail_is_accurate_beyond_the_precision_of_one_minus_p():
    z = np.array([[-20.0], [-9.0], [9.0], [20.0]])
    expected = np.tan(np.pi / 2 * ndtr(-np.abs(z))) ** -np.sign(z)
    prior = convert_prior(stats.halfcauchy(), "prior")
    np.testing.assert_allclose(prior.transform_latent(z), expected, rtol=1e-4)


def test_the_newer_scipy_distributions_are_converted():
    variable = stats.make_distribution(stats.gamma)(a=[2.0, 3.0])
    x = convert_prior(variable, "prior").transform_latent(Z + np.zeros(2))
    np.testing.assert_allclose(x, compute_quantiles(stats.gamma([2, 3]), Z), rtol=1e-6)
    assert repr(convert_prior(stats.Normal(mu=1, sigma=2), "prior")) == "Normal(mean=1, sd=2)"


@pytest.mark.parametrize("distance", [-3.0, 0.0, 10.0, 100.0])
def test_a_truncation_is_accurate_at_its_bound_and_far_in_the_tail(distance):
    prior, z = rd.Normal(-distance, 1, low=0), np.array([[-30.0], [-9], [-3], [0.5], [9], [40]])
    with use_double_precision():
        x = prior.transform_latent(z)
        np.testing.assert_allclose(prior.invert_transform(x), z, rtol=1e-6)
    density = np.exp(stats.norm.logpdf(distance) - log_ndtr(-distance))
    np.testing.assert_allclose(x[:2], ndtr(z[:2]) / density, rtol=1e-9)
    log_survival = log_ndtr(-distance - x[2:]) - log_ndtr(-distance)
    np.testing.assert_allclose(log_survival, log_ndtr(-z[2:]), rtol=1e-6)


@pytest.mark.parametrize(
    "prior", [rd.Normal([0, -100], 1, low=0), convert_prior(stats.halfcauchy([0, 1]), "prior")]
)
def test_jax_differentiates_the_transform_in_both_tails(prior):
    z = np.array([[-12.0], [-4], [0], [1], [12]]) + np.zeros(2)
    with use_double_precision():
        gradient = jax.jit(jax.grad(lambda z: prior.transform_latent(z).sum()))(z)
    np.testing.assert_allclose(gradient, np.exp(prior.compute_log_derivative(z)), rtol=1e-6)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (stats.poisson(2), "poisson is discrete"),
        (stats.beta, "beta is not frozen"),
        (stats.Normal, "Normal is not frozen"),
        (stats.dirichlet([1, 2]), "dirichlet is not supported"),
        (stats.beta(-1, 2), "outside their domain"),
        (stats.gamma(2, scale=-1), "scale is -1"),
        (stats.gamma("k"), "only its loc and scale"),
        ((0, 1), r"rd.Uniform\(low, high\)"),
        (True, "or a number"),
        (np.nan, "finite"),
    ],
)
def test_an_unsuitable_prior_is_refused(value, message):
    with pytest.raises(rd.InputError, match=f"The prior of 'k'.*{message}"):
        convert_prior(value, "The prior of 'k'")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"low": 2, "high": 1}, "empty range"),
        ({"low": np.inf}, "finite"),
        ({"low": -1}, "low is -1"),
        ({"low": [1, 2], "size": 3}, "size is 3"),
        ({"size": 0}, "at least 1"),
        ({"size": 10**12}, "the limit is"),
    ],
)
def test_invalid_bounds_and_sizes_are_refused(options, message):
    with pytest.raises(rd.InputError, match=message):
        rd.LogNormal(1, 1, **options)
