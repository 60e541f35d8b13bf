"""Thin curved ridges among a few unknowns, which an emulator's ridge proposal follows."""

import numpy as np
import pytest
from monte_carlo import MAX_STANDARD_ERRORS, assert_moments
from problems import make_problem

import retrodict as rd
from retrodict.inference.samplers.ridge import fit_ridge_pilot
from retrodict.inference.settings import Settings, open_context
from retrodict.optimisation.modes import Modes, build_laplace_mixture
from retrodict.optimisation.trust_region import find_minima
from retrodict.probability.mixture import Mixture
from retrodict.sampling.ridge import RidgeCoordinates, RidgeProposal, select_pivots

pytestmark = pytest.mark.usefixtures("without_reports")
NOISE_SD = 0.003
FREE_PRIOR = {"free": rd.Uniform(np.full(4, -1.0), 1)}


def compute_height(free):
    """Return the ridge's height over rows of the four free unknowns. It lies in (0.5, 2)."""
    return 1 + 0.3 * np.sin(2 * free[..., 0]) * free[..., 1] + 0.3 * (free[..., 2:] ** 2).sum(-1)


def build_ridge_problem(exponent=1, noise=None):
    """Return a problem whose datum sets `pivot` to the power `exponent` equal to that height."""
    model = rd.BlackBox(lambda pivot, free: np.full(4, pivot**exponent - compute_height(free)))
    prior = {"pivot": rd.Normal(0.3, 1)} | FREE_PRIOR
    if noise is None:
        return make_problem(model, prior, np.zeros(4), 2 * NOISE_SD)
    return rd.Problem(model, prior, np.zeros(4), noise)


def sample_exact_ridge():
    """Return points (pivot, free) on the ridge and their weights, in the limit of no noise."""
    free = np.random.default_rng(0).uniform(-1, 1, (100_000, 4))
    pivot = compute_height(free)
    weights = np.exp(-((pivot - 0.3) ** 2) / 2)
    return np.column_stack([pivot, free]), weights


def assert_ridge_moments(result):
    points, weights = sample_exact_ridge()
    mean = np.average(points, axis=0, weights=weights)
    variance = np.average((points - mean) ** 2, axis=0, weights=weights)
    draws = np.concatenate([np.atleast_3d(result.posterior[n]) for n in ("pivot", "free")], -1)
    for index in range(5):
        assert_moments(draws[..., index], mean[index], variance[index], 0.05)


def test_pivots_are_the_unknowns_that_the_data_determine_given_the_others():
    jacobian = np.array([[100.0, 50, 0, 0], [100, 50, 20, 0], [0, 0, 0, 2]])
    assert select_pivots(np.eye(4) + jacobian.T @ jacobian).tolist() == [0, 2]
    assert select_pivots(np.diag([50.0, 900])).tolist() == [1]
    assert not select_pivots(2 * np.eye(3)).size


@pytest.mark.parametrize("noise", [None, rd.StudentNoise(sd=2 * NOISE_SD, dof=200)])
def test_the_proposals_density_gives_the_exact_evidence(noise):
    """Over the pivot, the normal likelihood integrates to √(2π) `NOISE_SD`."""
    count, rng, prior = 600, np.random.default_rng(0), Mixture.build_standard_normal(5)
    with open_context(build_ridge_problem(noise=noise), Settings(seed=0)) as context:
        precision = np.diag([NOISE_SD**-2, 1, 1, 1, 1])
        coordinates = RidgeCoordinates(context.full, np.array([0]), precision, 0.7 * np.eye(1, 5))
        proposal = RidgeProposal(coordinates, coordinates.initial_fit.with_heavy_tails(20), prior)
        z = proposal.sample(count, rng)
        log_density = proposal.compute_log_density(z)
        np.testing.assert_allclose(proposal.compute_log_density(z[::-1])[::-1], log_density)
        misfit = context.full.compute_misfit(z) - context.full.likelihood.compute_misfit(
            np.zeros(4)
        )
    weights = np.exp(prior.compute_log_density(z) - misfit - log_density)
    standard_error = weights.std() / count**0.5
    assert weights.std() < weights.mean()
    expected = NOISE_SD * sample_exact_ridge()[1].mean()
    assert weights.mean() == pytest.approx(expected, abs=MAX_STANDARD_ERRORS * standard_error)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["emulator", "importance"])
def test_a_thin_curved_ridge_takes_few_solves(method):
    result = rd.invert(build_ridge_problem(), seed=0, method=method, max_solves=4000)
    assert result.summary["method"] in ("independence", "delayed-acceptance", "reweighting")
    assert_ridge_moments(result)


@pytest.mark.slow
def test_a_ridge_with_a_second_sheet_is_not_taken_as_covered(monkeypatch):
    """Both roots of pivot² = height fit the data, and only one is given as a mode."""
    monkeypatch.setattr("retrodict.sampling.amis.MAX_ROUNDS", 3)
    with open_context(build_ridge_problem(exponent=2), Settings(seed=0)) as context:
        full, rng = context.full, np.random.default_rng(0)
        full.evaluator.set_caching(True)
        optima = find_minima(full, 0.7 * np.eye(1, 5))
        modes = Modes(optima, build_laplace_mixture(full, optima), True, False)

        def fit_with_samples(signs):
            """Return the pilot that must cover exact draws, whose pivots repeat `signs`."""

            def sample_exactly(count):
                free = rng.uniform(-1, 1, (count, 4))
                pivot = np.resize(signs, count) * compute_height(free) ** 0.5
                return full.prior.invert_transform(np.column_stack([pivot, free]))

            return fit_ridge_pilot(context, full, modes, sample_exactly, None)

        assert fit_with_samples([1]).efficiency > 0.3
        assert fit_with_samples([1, 1, 1, -1]).efficiency == 0
