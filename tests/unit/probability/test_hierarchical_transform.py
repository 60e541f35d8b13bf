"""The joint transform of priors with parents, against densities and finite differences."""

import jax
import numpy as np
import pytest
from scipy import stats

import retrodict as rd
from retrodict.numerics.backend import use_double_precision
from retrodict.probability.conversion import convert_priors
from retrodict.probability.joint_prior import JointPrior


def build_joint(**priors):
    return JointPrior(convert_priors(priors))


@pytest.fixture(scope="module")
def joint():
    """Return a prior of three levels, whose children precede their parents."""
    return build_joint(
        cut=rd.Normal("group", "tau", low="floor", high="ceiling", size=(3, 2)),
        group=rd.Normal("mu", "tau", size=2),
        rate=rd.LogNormal("tau", "sigma", high="ceiling"),
        plain=rd.LogNormal("tau", "tau"),
        between=rd.LogUniform("floor", "ceiling", size=2),
        ceiling=rd.Uniform("floor", 5),
        robust=stats.t(4, "mu", "tau"),
        floor=rd.Uniform(0.1, 1),
        tau=stats.gamma(5, scale=0.2),
        mu=rd.Normal(1, "sigma"),
        sigma=0.5,
    )


@pytest.fixture
def z(joint):
    return np.random.default_rng(0).standard_normal((4, joint.dim))


def test_the_density_is_the_product_of_the_conditional_densities(joint, z):
    for point in z:
        v = joint.layout.unpack(joint.transform_latent(point))
        tau, floor, ceiling = v["tau"], v["floor"], v["ceiling"]
        a, b = ((bound - v["group"]) / tau for bound in (floor, ceiling))
        rate = stats.lognorm(0.5, scale=tau)
        terms = [
            stats.truncnorm.logpdf(v["cut"], a, b, v["group"], tau),
            stats.norm.logpdf(v["group"], v["mu"], tau),
            rate.logpdf(v["rate"]) - rate.logcdf(ceiling),
            stats.lognorm.logpdf(v["plain"], tau, scale=tau),
            stats.loguniform.logpdf(v["between"], floor, ceiling),
            -np.log((5 - floor) * 0.9),
            stats.t.logpdf(v["robust"], 4, v["mu"], tau),
            stats.gamma.logpdf(tau, 5, scale=0.2),
            stats.norm.logpdf(v["mu"], 1, 0.5),
        ]
        log_density = stats.norm.logpdf(point).sum() - joint.compute_log_determinant(point)
        assert log_density == pytest.approx(sum(map(np.sum, terms)), abs=1e-5)


def test_the_transform_is_inverted(joint, z):
    np.testing.assert_allclose(joint.invert_transform(joint.transform_latent(z)), z, atol=1e-8)


def test_the_linearisation_matches_differences(joint, z):
    identity = np.eye(joint.dim)[:, None] + 0 * z
    upper, lower = (joint.transform_latent(z + sign * 1e-6 * identity) for sign in (1, -1))
    expected, linearisation = (upper - lower) / 2e-6, joint.linearise_transform(z)
    np.testing.assert_allclose(linearisation.apply_jacobian(identity), expected, atol=1e-6)
    np.testing.assert_allclose(linearisation.apply_adjoint(identity), expected.T, atol=1e-6)
    np.testing.assert_allclose(joint.compute_jacobian(z), np.moveaxis(expected, 0, 2), atol=1e-6)


@pytest.mark.slow
def test_jax_differentiates_the_transform(joint, z):
    with use_double_precision():
        gradient = jax.jit(jax.grad(lambda z: joint.transform_latent(z).sum()))(z[0])
    np.testing.assert_allclose(gradient, joint.compute_jacobian(z[0]).sum(axis=0), rtol=1e-7)


def test_a_fixed_parent_is_substituted():
    joint = build_joint(k=rd.Normal("centre", 2), centre=[1.0, 2.0])
    assert joint.hierarchy is None
    assert joint.is_affine
    np.testing.assert_array_equal(joint.transform_latent(np.ones(2)), [3, 4])
    assert joint.with_priors({"k": rd.Uniform(0, 1, size=2)}).layout == joint.layout


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"a": rd.Normal("a", 1)}, "cycle: 'a' depends on 'a'"),
        ({"a": rd.Normal("b", 1), "b": rd.Normal(0, "a")}, "cycle: '.' depends on '.' depends"),
        ({"a": rd.Normal("muu", 1), "mu": rd.Normal(0, 1)}, "names 'muu'.*Did you mean 'mu'"),
        ({"a": rd.Normal(0, "s"), "s": rd.Normal(5, 1)}, "sd is 's', which must be positive"),
        ({"a": rd.Normal(0, "s"), "s": -1.0}, "prior of 'a'.*sd is -1"),
        ({"a": rd.LogUniform("s", 9), "s": rd.Uniform(-1, 1)}, "low is 's', which must be pos"),
        ({"a": rd.Uniform(1, "s"), "s": rd.LogNormal(5, 1)}, "empty range for some values of 's'"),
        ({"a": rd.Normal("s", 1, size=3), "s": rd.Normal([0, 1], 1)}, r"'s' has shape \(2,\)"),
        ({"a": 1.0}, "Every parameter is fixed"),
    ],
)
def test_an_invalid_hierarchy_is_refused(priors, message):
    with pytest.raises(rd.InputError, match=message):
        build_joint(**priors)
