"""Parameter subspaces, their bound, and sampling within them."""

from dataclasses import replace
from itertools import product

import jax.numpy as jnp
import numpy as np
import pytest
from monte_carlo import MAX_STANDARD_ERRORS, assert_gaussian, assert_marginals
from problems import make_linear_field_problem, make_problem
from scipy import stats

import retrodict as rd

KINDS = ["likelihood-informed", "active", "karhunen-loeve"]


@pytest.fixture(scope="module")
def linear_case():
    problem, mean, covariance = make_linear_field_problem(size=100, data=6, sd=0.5)
    return problem, mean, covariance, rd.invert(problem, seed=0, ess=1500)


def compute_exact_kl(problem, basis):
    """Return the KL divergence from the posterior to its approximation in `basis`.

    The approximation averages the likelihood over the complement, and is also Gaussian.
    """
    joint = problem.joint
    jacobian = problem.model.fn(joint.apply_root(np.eye(joint.dim)).T) / problem.noise.sd
    data = (
        problem.data - problem.model.fn(joint.transform_latent(np.zeros(joint.dim)))
    ) / problem.noise.sd

    def compute_posterior(jacobian, noise):
        covariance = np.linalg.inv(
            np.eye(joint.dim) + jacobian.T @ np.linalg.solve(noise, jacobian)
        )
        return covariance @ jacobian.T @ np.linalg.solve(noise, data), covariance

    projected_jacobian = jacobian @ basis.T @ basis
    mean, covariance = compute_posterior(jacobian, np.eye(len(data)))
    averaged_mean, averaged_covariance = compute_posterior(
        projected_jacobian,
        np.eye(len(data)) + (jacobian - projected_jacobian) @ (jacobian - projected_jacobian).T,
    )
    ratio, mean_difference = np.linalg.solve(averaged_covariance, covariance), mean - averaged_mean
    return (
        np.trace(ratio)
        - joint.dim
        - np.linalg.slogdet(ratio)[1]
        + mean_difference @ np.linalg.solve(averaged_covariance, mean_difference)
    ) / 2


@pytest.mark.parametrize(
    ("kind", "reference"), list(product(KINDS, ["prior", "laplace", "posterior"]))
)
def test_the_bound_holds(linear_case, kind, reference):
    problem, _, _, result = linear_case
    subspace = rd.parameter_subspace(problem, kind=kind, reference=reference, result=result, rank=5)
    assert subspace.certified
    np.testing.assert_allclose(subspace.basis @ subspace.basis.T, np.eye(5), atol=1e-9)
    for rank in range(1, 6):
        assert 0 < compute_exact_kl(problem, subspace.vectors[:rank]) < subspace.bounds[rank]


def test_the_rank_follows_from_the_tolerance(linear_case):
    problem, _, _, result = linear_case
    for kind, tolerance in [("likelihood-informed", 1e-6), ("karhunen-loeve", 0.05)]:
        subspace = rd.parameter_subspace(problem, kind=kind, result=result, tolerance=tolerance)
        assert subspace.bound <= tolerance < subspace.bounds[subspace.rank - 1]
    assert subspace.rank > 6 == rd.parameter_subspace(problem, tolerance=1e-6).rank
    assert not rd.parameter_subspace(problem, reference="prior").certified
    with pytest.raises(rd.NotConverged, match="above the tolerance") as error:
        rd.parameter_subspace(problem, kind="active", result=result, draws=2)
    assert error.value.result.rank == 2


def test_karhunen_loeve_modes_of_brownian_motion():
    t = (np.arange(500) + 0.5) / 500
    problem = make_problem(rd.Differentiable(lambda w: w[-1]), {"w": rd.Brownian(t)}, [0], 1)
    subspace = rd.parameter_subspace(problem, kind="karhunen-loeve", reference="prior", rank=4)
    frequencies = (np.arange(4) + 0.5) * np.pi
    np.testing.assert_allclose(subspace.eigenvalues[:4], frequencies**-2, rtol=5e-3)
    modes = np.sqrt(2) * np.sin(frequencies[:, None] * t) / frequencies[:, None]
    np.testing.assert_allclose(abs(subspace.directions["w"]), abs(modes), atol=5e-3)


def test_the_reference_matters_for_a_non_linear_model():
    """The gradient is along a under most of the prior, and along b under the posterior."""
    model = rd.Differentiable(lambda a, b: 3 * jnp.tanh(a) + 0.3 * b + jnp.exp(3 * (b - 2.5)))
    problem = make_problem(model, {"a": rd.Normal(0, 1), "b": rd.Normal(0, 1)}, [12], 0.3)
    prior, posterior = (
        abs(rd.parameter_subspace(problem, reference=r, rank=1, draws=8).basis[0])
        for r in ("prior", "posterior")
    )
    assert prior[0] > 0.9 < posterior[1]


@pytest.mark.slow_cases("method2")
@pytest.mark.parametrize(
    "method", ["subspace", "subspace-averaged", rd.InSubspace(sampler="adaptive-mala")]
)
def test_sampling_in_the_subspace(linear_case, method):
    problem, mean, covariance, _ = linear_case
    result = rd.invert(problem, seed=0, method=method, ess=300)
    assert (result.summary["route"], result.subspace.rank) == ("subspace", 6)
    assert result.summary["model_error"] < 1e-6
    assert_gaussian(result.posterior["f"], mean, covariance)
    stored, moments = result.groups["field_f"], result.subspace.moments(result)
    np.testing.assert_allclose(stored["sd"] ** 2, moments.variance["f"], rtol=1e-5)
    np.testing.assert_allclose(
        stored["subspace_variance"] + stored["complement_variance"], stored["sd"] ** 2
    )


def test_rao_blackwell_beats_the_plain_estimates(linear_case):
    problem, mean, covariance, result = linear_case
    moments, draws = (
        rd.parameter_subspace(problem, result=result, rank=6).moments(result),
        result.posterior["f"].values.reshape(-1, 100),
    )
    assert (
        np.linalg.norm(moments.covariance("f") - covariance)
        < np.linalg.norm(np.cov(draws.T) - covariance) / 3
    )
    assert np.abs(moments.mean["f"] - mean).max() < MAX_STANDARD_ERRORS * 0.5 / np.sqrt(1500)


def test_too_small_a_subspace_is_not_trusted(linear_case):
    problem, _, _, result = linear_case
    truncated_subspace = rd.parameter_subspace(problem, result=result, rank=4)
    with pytest.raises(rd.NotConverged, match="the subspace failed the check") as error:
        rd.invert(problem, seed=0, method=rd.InSubspace(truncated_subspace))
    assert error.value.result.summary["model_error"] > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("average", [0, 200])
def test_projected_and_averaged_likelihoods_against_quadrature(average):
    """y = exp(a) + b/2, in the subspace of a. Averaging adds b's variance to the noise."""
    model = rd.Differentiable(lambda a, b: jnp.exp(a) + b / 2)
    problem = make_problem(model, {"a": rd.Normal(0, 1), "b": rd.Normal(0, 1)}, [2], 0.5)
    auxiliary_problem = make_problem(rd.Differentiable(lambda a, b: a), problem.prior, [0], 1)
    method = rd.InSubspace(
        rd.parameter_subspace(auxiliary_problem, reference="prior"), average=average
    )
    with pytest.raises(rd.NotConverged) as error:
        rd.invert(problem, seed=0, method=method)
    a = np.linspace(-6, 3, 4001)
    weights = stats.norm.pdf(a) * stats.norm.pdf(np.exp(a), 2, np.sqrt(0.5 if average else 0.25))
    # The 200 fixed draws have a Monte Carlo error of their own.
    assert_marginals(error.value.result, {"a": (a, weights / weights.sum())}, 0.1 * bool(average))


def test_only_this_problems_trusted_draws_certify_the_bound(linear_case):
    problem, _, _, result = linear_case
    with pytest.raises(rd.InputError, match="other data"):
        rd.parameter_subspace(replace(problem, data=2 * problem.data), result=result)
    with pytest.raises(rd.NotConverged) as error:
        rd.invert(problem, seed=0, max_solves=60)
    assert not rd.parameter_subspace(problem, result=error.value.result).certified
