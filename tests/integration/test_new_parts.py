"""A new likelihood, surrogate or strategy works in `invert`, with no change to the library."""

import numpy as np
import pytest
from custom_parts import Exponential, PoissonCounts
from monte_carlo import assert_mean, assert_moments
from problems import make_problem

import retrodict as rd
from retrodict.inference.dense_modes import search_modes
from retrodict.inference.outcomes import Draws
from retrodict.inference.strategies.dense import SurrogateStrategy
from retrodict.inference.surrogates.model_surrogate import ModelSurrogate
from retrodict.sampling.chains import Block
from retrodict.sampling.diagnostics import compute_diagnostics
from retrodict.sampling.driver import Trace

EXPOSURES, COUNTS = np.array([1.0, 2.0, 0.5]), np.array([3.0, 4.0, 1.0])


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        (rd.BlackBox, "auto"),
        (rd.BlackBox, "emulator"),
        (rd.Differentiable, "split-hmc"),
    ],
)
def test_a_new_prior_and_likelihood(kind, method):
    """An exponential prior is conjugate to Poisson counts, and the posterior is Gamma(9, 4)."""
    model = kind(lambda rate: rate * EXPOSURES)
    problem = rd.Problem(model, {"rate": Exponential(2)}, COUNTS, PoissonCounts())
    result = rd.invert(problem, seed=0, method=method)
    assert_moments(result.posterior["rate"], 9 / 4, 9 / 16, kurtosis=3 + 6 / 9)
    replicates = result.groups["posterior_predictive"]["data"].values
    np.testing.assert_array_equal(replicates, replicates.round())
    assert result.summary["priors"] == {"rate": "Exponential(mean=2)"}


def test_a_new_likelihood_with_joint_reduction():
    model = rd.Differentiable(lambda rate: rate * EXPOSURES)
    problem = rd.Problem(model, {"rate": rd.LogNormal(2, 0.3)}, COUNTS, PoissonCounts())
    result = rd.invert(problem, seed=0, method="joint")
    rates = np.geomspace(0.1, 20, 2001)
    weights = np.exp(-(np.log(rates / 2) ** 2) / (2 * 0.3**2) - 3.5 * rates) * rates**8
    assert_mean(result.posterior["rate"], np.average(rates, weights=weights), slack=0.05)


class TableBuilder:
    """Linear interpolation of the full model of one unknown, on ever more nodes."""

    description, max_rounds, screening_error = "The table", 5, np.inf

    def __init__(self, context):
        self.context, self.node_count = context, 5

    def build_surrogate(self):
        context, nodes = self.context, np.linspace(-6, 6, self.node_count)
        values = context.full.evaluator.compute_outputs(nodes[:, None])[:, 0]
        table = rd.BlackBox(lambda x: np.interp([x], nodes, values))
        posterior = context.build_surrogate_posterior(table)
        return ModelSurrogate(context, posterior, search_modes(context, posterior))

    def refine_surrogate(self, report):
        self.node_count *= 4
        return self.build_surrogate()


def test_a_new_surrogate():
    problem = make_problem(rd.BlackBox(lambda x: np.exp([x])), {"x": rd.Normal(0, 1)}, [2], 0.3)
    result = rd.invert(problem, seed=0, method=SurrogateStrategy([TableBuilder]))
    assert result.summary["route"] == "reduced"
    assert result.summary["notes"][0].startswith("The table failed the check")
    assert result.summary["full_solves"] < 1500
    x = np.linspace(-6, 6, 20_001)
    weights = np.exp(-(x**2) / 2 - (np.exp(x) - 2) ** 2 / (2 * 0.3**2))
    assert_mean(result.posterior["x"], np.average(x, weights=weights), slack=0.05)


class RejectionStrategy:
    """Prior draws, each kept with the probability exp(−misfit)."""

    description = "Rejection sampling"

    def estimate_cost(self, traits, policy):
        return 20 * traits.ess if traits.dim == 1 else None

    def run_inference(self, context):
        rng = context.streams.sampling
        z = rng.standard_normal((20 * context.ess, 1))
        misfit = context.full.compute_misfit(z)
        kept = np.flatnonzero(misfit < rng.exponential(size=len(z)))
        chains = kept[: len(kept) // 4 * 4].reshape(4, -1)
        trace = Trace("rejection")
        trace.append_block(Block(z[chains], misfit[chains], 0 * chains + 1, 0 * chains))
        trace.diagnostics = compute_diagnostics(trace.get_values(context.prior))
        return Draws(trace, context.full)


def test_a_new_strategy():
    problem = make_problem(rd.BlackBox(lambda x: x), {"x": rd.Normal(3, 1)}, [5], 1)
    result = rd.invert(problem, seed=0, method=RejectionStrategy())
    assert result.summary["method"] == "rejection"
    assert_moments(result.posterior["x"], 4, 0.5)
    wider = make_problem(problem.model, {"x": rd.Normal([3, 3], 1)}, [5, 5], 1)
    with pytest.raises(rd.InputError, match="RejectionStrategy does not apply"):
        rd.invert(wider, method=RejectionStrategy())


def test_a_new_strategy_is_not_trusted_without_enough_draws():
    problem = make_problem(rd.BlackBox(lambda x: x), {"x": rd.Normal(3, 1)}, [6.5], 1)
    with pytest.raises(rd.NotConverged, match="effective draws"):
        rd.invert(problem, seed=0, method=RejectionStrategy())
