"""Many named scalars: stacked into vectors, and joined by a correlation."""

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from scipy import stats

import retrodict as rd
from retrodict.models.layout import Layout
from retrodict.numerics.backend import use_double_precision
from retrodict.probability.centring import Centring
from retrodict.probability.conversion import convert_priors
from retrodict.probability.correlated import correlate_by_ensemble, correlate_priors
from retrodict.probability.joint_prior import JointPrior

COVARIANCE = np.array([[4.0, 0.6, -1.0], [0.6, 0.25, 0.0], [-1.0, 0.0, 1.0]])


def build_interleaved_priors(count):
    """Return `count` priors of each of nine kinds, in alternation."""
    priors = {}
    for i in range(1, count + 1):
        kinds = [
            rd.Normal(i, 2.0),
            rd.LogNormal(i, 0.5),
            rd.Uniform(-i, i),
            rd.LogUniform(0.1, i),
            rd.Normal(0, i, low=-1),
            rd.LogNormal(i, 1.0, low=0.5, high=2 * i),
            rd.Uniform(0, [i, 2 * i]),
            stats.gamma(3, scale=i),
            0.5 * i,
        ]
        priors |= {f"p{i}_{kind}": prior for kind, prior in enumerate(kinds)}
    return convert_priors(priors)


def build_mixed_marginals():
    return {"a": rd.Normal(1, 2), "b": rd.LogNormal(3, 0.5, low=2, high=5), "c": rd.Uniform(0, 1)}


def sample_latent(joint, count=5):
    return np.random.default_rng(0).standard_normal((count, joint.dim))


def assert_derivatives_match_differences(joint):
    z, identity = sample_latent(joint, 1)[0], np.eye(joint.dim)
    upper, lower = (joint.transform_latent(z + step * identity) for step in (1e-6, -1e-6))
    expected = (upper - lower).T / 2e-6
    linearisation = joint.linearise_transform(z)
    for actual in [
        joint.compute_jacobian(z),
        linearisation.apply_jacobian(identity).T,
        linearisation.apply_adjoint(identity),
    ]:
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    log_determinant = np.linalg.slogdet(expected)[1]
    assert joint.compute_log_determinant(z) == pytest.approx(log_determinant, abs=1e-4)
    np.testing.assert_allclose(joint.invert_transform(joint.transform_latent(z)), z, atol=1e-7)


def test_interleaved_scalars_form_one_block_for_each_kind():
    joint = JointPrior(build_interleaved_priors(15))
    assert len(joint.blocks.priors) == 7
    z = sample_latent(joint)
    x = joint.transform_latent(z)
    for name, prior in joint.priors.items():
        entries = joint.layout.slices[name]
        np.testing.assert_allclose(x[:, entries], prior.transform_latent(z[:, entries]), 1e-13)
        assert (joint.logarithmic_mask[entries] == prior.logarithmic).all()
        assert (joint.bounded_mask[entries] == prior.bounded).all()
    assert_derivatives_match_differences(joint)


def test_scalar_children_are_stacked_and_equal_one_vector():
    parents = {"mu": rd.Normal(0, 1), "tau": rd.LogNormal(1, 0.5)}
    named = dict(parents)
    for i in range(14):
        named |= {f"child{i}": rd.Normal("mu", "tau"), f"free{i}": rd.Normal(0, 1)}
    joint = JointPrior(named)
    vector = JointPrior(
        parents | {"child": rd.Normal("mu", "tau", size=14), "free": rd.Normal(0, 1, size=14)}
    )
    assert len(joint.blocks.priors) == 4
    order, z = np.r_[0, 1, 2:30:2, 3:30:2], sample_latent(joint, 3)
    np.testing.assert_array_equal(
        joint.transform_latent(z)[:, order], vector.transform_latent(z[:, order])
    )
    assert_derivatives_match_differences(joint)
    gradients = []
    for prior, (w, gradient, root) in [(joint, z), (vector, z[:, order])]:
        centring = Centring.from_misfit(prior, w, gradient, root**2)
        gradients.append(centring.transform_gradient(*centring.transform_centred(w)[:2], gradient))
    np.testing.assert_allclose(gradients[0][order], gradients[1], atol=1e-6)


def test_a_long_truncated_vector_matches_scipy_in_every_regime():
    low = np.tile([-2.0, -np.inf, 0.0, 6.0, -30.0, 1.0], 50)
    high = np.tile([2.0, 0.5, np.inf, 9.0, -29.0, 1.001], 50)
    z = 2 * np.random.default_rng(0).standard_normal((20, 300))
    z[:2] = [[0.0], [-0.0]]
    prior = rd.Normal(0, 1, low=low, high=high)
    x = prior.transform_latent(z)
    tails, distribution = stats.norm.cdf(-np.abs(z)), stats.truncnorm(low, high)
    expected = np.where(z < 0, distribution.ppf(tails), distribution.isf(tails))
    np.testing.assert_allclose(x, expected, rtol=1e-7, atol=1e-10)
    log_derivative = stats.norm.logpdf(z) - distribution.logpdf(x)
    np.testing.assert_allclose(prior.compute_log_derivative(z), log_derivative, atol=1e-7)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize("names", ["abc", "cxab", "ca"])
def test_correlated_scalars_have_the_covariance_in_any_order(convert, names):
    marginals = {"a": rd.Normal(1, 2), "b": rd.LogNormal(3, 0.5), "c": rd.Normal(0, 1)}
    priors = correlate_priors(marginals, convert(COVARIANCE), "cov") | {"x": rd.Normal(0, 3)}
    joint = JointPrior({name: priors[name] for name in names})
    origin, natural = (
        joint.to_natural(joint.transform_latent(scale * np.eye(joint.dim))) for scale in (0, 1)
    )
    indices = ["abcx".index(name) for name in names]
    expected = scipy.linalg.block_diag(COVARIANCE, 9)[np.ix_(indices, indices)]
    np.testing.assert_allclose((natural - origin).T @ (natural - origin), expected, atol=1e-12)
    assert joint.is_affine


@pytest.mark.parametrize("is_low_rank", [False, True])
def test_correlated_scalars_keep_their_bounded_marginals(is_low_rank):
    marginals = build_mixed_marginals()
    joint = JointPrior(
        correlate_by_ensemble(marginals, [[0, 1, 2], [1, 3, 1]], "ensemble", nugget=0.1)
        if is_low_rank
        else correlate_priors(marginals, COVARIANCE, "cov")
    )
    z = sample_latent(joint, 4000)
    x = joint.transform_latent(z)
    truncated = stats.truncnorm(2 * np.log(2 / 3), 2 * np.log(5 / 3), np.log(3), 0.5)
    assert stats.kstest(np.log(x[:, 1]), truncated.cdf).pvalue > 1e-3
    assert stats.kstest(x[:, 2], stats.uniform.cdf).pvalue > 1e-3
    assert_derivatives_match_differences(joint)
    transposed_root = joint.apply_root_transposed(np.eye(3))
    np.testing.assert_allclose(joint.solve_root_transposed(transposed_root), np.eye(3), atol=1e-12)
    assert np.isfinite(joint.invert_transform(np.array([0.0, 3.0, 1.0]))).all()


def test_stacked_and_correlated_scalars_are_traceable():
    correlated = correlate_priors({k: rd.LogNormal(1, 1) for k in "abc"}, COVARIANCE, "cov")
    free = {f"p{i}": rd.Normal(i, 1) for i in range(12)}
    joint = JointPrior(dict(sorted((correlated | free).items(), key=lambda item: item[0] != "p5")))
    z = sample_latent(joint)
    with use_double_precision():
        np.testing.assert_allclose(jax.jit(joint.transform_latent)(z), joint.transform_latent(z))


def test_many_scalars_are_unpacked_in_order_on_both_backends():
    layout = Layout(tuple((f"p{i}", (2,) if i == 5 else ()) for i in range(110)))
    x = np.arange(111.0)
    assert list(layout.unpack(x)) == list(layout.shapes)
    for values in [layout.unpack(x), jax.jit(layout.unpack)(x)]:
        np.testing.assert_array_equal(np.hstack([values[name] for name in layout.shapes]), x)


def test_an_ensemble_gives_its_sample_correlation():
    ensemble = np.random.default_rng(0).standard_normal((6, 40)) * np.arange(1, 41)
    marginals = {f"p{i}": rd.Normal(0, 1) for i in range(40)}
    root = JointPrior(correlate_by_ensemble(marginals, ensemble, "ensemble")).apply_root(np.eye(40))
    np.testing.assert_allclose(root.T @ root, np.corrcoef(ensemble.T), atol=3e-6)


def test_independent_groups_share_blocks_and_uncorrelated_names_are_unchanged():
    pair = [[1, 0.5], [0.5, 1]]
    covariance = scipy.sparse.block_diag([pair] * 100 + [[[2.0]]])
    marginals = {f"p{i}": rd.Normal(0, 1) for i in range(201)}
    priors = correlate_priors(marginals, covariance, "cov")
    assert priors["p200"] is marginals["p200"]
    joint = JointPrior(priors)
    assert len(joint.blocks.priors) == 3
    root = joint.apply_root(np.eye(201))[:200, :200]
    np.testing.assert_allclose(root.T @ root, covariance.toarray()[:200, :200], atol=1e-12)


def test_the_fingerprint_depends_on_the_correlation():
    kinds = [
        correlate_priors(build_mixed_marginals(), covariance, "cov")["b"].kind
        for covariance in [COVARIANCE, COVARIANCE.copy(), COVARIANCE + 0.1 * np.eye(3)]
    ]
    assert kinds[0] == kinds[1] != kinds[2]


@pytest.mark.parametrize(
    ("covariance", "message"),
    [
        (np.eye(2), r"shape \(2, 2\), but there are 3"),
        (np.diag([1, 0, 1]), "variance 0 for 'b'"),
        (np.eye(3) + np.diag([0.5], 2), "for 'a' and 'c' it has 0.5 and 0"),
        (np.ones((3, 3)) * 2 - np.eye(3), "not positive definite"),
    ],
)
def test_an_invalid_covariance_is_refused(covariance, message):
    with pytest.raises(rd.InputError, match=message):
        correlate_priors(build_mixed_marginals(), covariance, "cov")


def test_unsuitable_marginals_ensembles_and_parents_are_refused():
    marginals = build_mixed_marginals()
    with pytest.raises(rd.InputError, match="correlates 'c'"):
        correlate_priors(marginals | {"c": rd.Normal("a", 1)}, COVARIANCE, "cov")
    with pytest.raises(rd.InputError, match="value 1 for 'b' in every row"):
        correlate_by_ensemble(marginals, [[0, 1, 2], [1, 1, 1]], "ensemble")
    priors = correlate_priors(marginals, COVARIANCE, "cov")
    with pytest.raises(rd.InputError, match="names 'a', which is correlated"):
        JointPrior(priors | {"d": rd.Normal("a", 1)})
    with pytest.raises(rd.InputError, match="same entry"):
        JointPrior(priors | {"d": priors["a"]})
