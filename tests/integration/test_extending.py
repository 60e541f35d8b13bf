"""A prior, a proposal and a kind of model each take one class, and no change anywhere else."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from monte_carlo import assert_moments
from problems import make_problem

import retrodict as rd
from retrodict.numerics.arrays import validate_positive
from retrodict.numerics.backend import get_backend
from retrodict.probability.priors import Prior
from retrodict.sampling.kernels.proposals import Proposal
from retrodict.sampling.tuning import Tuning


@dataclass(frozen=True, eq=False, repr=False)
class Exponential(Prior):
    mean: Any

    def __post_init__(self):
        object.__setattr__(self, "mean", validate_positive(self.mean, "Exponential's mean"))

    def transform_latent(self, z):
        return -self.mean.ravel() * get_backend(z).special.log_ndtr(-z)

    def invert_transform(self, x):
        xp, special, _ = get_backend(x)
        return -special.ndtri(xp.exp(-x / self.mean.ravel()))

    def compute_log_derivative(self, z):
        log_density = -(z**2 + np.log(2 * np.pi)) / 2
        return np.log(self.mean.ravel()) + log_density - get_backend(z).special.log_ndtr(-z)


class DriftProposal(Proposal):
    """An asymmetric proposal, which needs a Metropolis–Hastings correction."""

    name = "drifting"

    def tuning(self, prior, draws):
        return Tuning(draws.std(axis=0), 2.0, target_acceptance=0.4)

    def propose(self, prior, tuning, state, noise):
        return state.z + tuning.step * tuning.factor * (noise + 0.3)

    def correction(self, prior, tuning, old, new):
        return -0.6 * ((new.z - old.z) / (tuning.step * tuning.factor)).sum(axis=1)


class TabulatedModel(rd.BlackBox):
    def __init__(self, inputs, outputs):
        super().__init__(lambda x: np.interp([x], inputs, outputs))


def test_a_new_prior(kind, tmp_path):
    """With the mean 2 and the datum 9 ± 1, the posterior is N(8.5, 1), cut off far in its tail."""
    problem = make_problem(kind[0](lambda x: x), {"x": Exponential(2)}, [9], 1)
    rd.invert(problem, seed=0, ess=1000, out=tmp_path)
    result = rd.load(tmp_path)
    assert result.summary["priors"] == {"x": "Exponential(mean=2)"}
    assert_moments(result.posterior["x"], 8.5, 1)


def test_a_new_proposal(kind):
    problem = make_problem(kind[0](lambda x: x), {"x": rd.Normal(3, 1)}, [5], 1)
    result = rd.invert(problem, seed=0, ess=1000, method=DriftProposal())
    assert result.summary["method"] == "drifting"
    assert_moments(result.posterior["x"], 4, 0.5)


def test_a_new_kind_of_model():
    problem = make_problem(TabulatedModel([-50, 50], [-100, 100]), {"x": rd.Normal(3, 1)}, [10], 2)
    assert_moments(rd.invert(problem, seed=0, ess=1000).posterior["x"], 4, 0.5)
