"""What every `Strategy` and `SurrogateBuilder` must do, on posteriors known in closed form.

The costs are supplied, so the solve counts do not depend on the machine. Each is pinned to within
a factor, which allows for other random numbers.
"""

from functools import cache, partial

import numpy as np
import pytest
from monte_carlo import assert_moments
from problems import make_problem, make_rod_model

import retrodict as rd
from retrodict.inference.method import Method
from retrodict.inference.outcomes import Draws
from retrodict.inference.planner import configure_context
from retrodict.inference.settings import Settings, open_context
from retrodict.inference.strategies.base import Strategy, Traits
from retrodict.inference.strategies.centred import CentredStrategy
from retrodict.inference.strategies.collapsed import CollapsedStrategy
from retrodict.inference.strategies.dense import DenseStrategy, SurrogateStrategy
from retrodict.inference.strategies.emulator import GradientEmulatorStrategy
from retrodict.inference.strategies.faster_joint import FasterJointStrategy
from retrodict.inference.strategies.informed import InformedStrategy
from retrodict.inference.strategies.requested import JointStrategy, SubspaceStrategy
from retrodict.inference.surrogates.emulation.low_dimension import EmulatorBuilder
from retrodict.inference.surrogates.projection import ProjectionBuilder
from retrodict.inference.surrogates.user_model import UserModelBuilder

ESS, NOISE_SD, MAX_SOLVE_RATIO = 200, 0.3, 1.6
KNOWN_SECONDS = {"solve": 1.0, "gradient": 2.0, "surrogate": 1e-6}


def build_matrix(dim):
    return np.random.default_rng(dim).standard_normal((5, dim)) / np.sqrt(dim)


@cache
def build_case(name):
    """Return a problem whose outputs are linear in x, and the exact mean and variance of x[0]."""
    if name == "rod":  # −u'' + x = 0 has the solution 1 − s − x s (1 − s) / 2
        model, s = make_rod_model(lambda u, x: x + 0 * u, cells=10), np.arange(0.1, 1, 0.2)
        slope, data = -s * (1 - s) / 2, model(x=0.5)
        variance = 1 / (1 + slope @ slope / 0.1**2)
        problem = make_problem(model, {"x": rd.Normal(0, 1)}, data, 0.1)
        return problem, variance * slope @ (data - (1 - s)) / 0.1**2, variance
    if name == "groups":  # the parent integrates out to a covariance of 1 between all entries
        data, prior_covariance = np.linspace(2, -1, 6), np.eye(6) + 1
        covariance = np.linalg.inv(np.linalg.inv(prior_covariance) + np.eye(6) / NOISE_SD**2)
        prior = {"x": rd.Normal("mean", 1, size=6), "mean": rd.Normal(0, 1)}
        problem = make_problem(rd.BlackBox(lambda x: x), prior, data, NOISE_SD)
        return problem, covariance[0] @ data / NOISE_SD**2, covariance[0, 0]
    dim = {"small": 2, "medium": 13, "large": 50, "collapsible": 14}[name]
    matrix = build_matrix(dim)
    data = matrix @ np.linspace(1, -1, dim)
    covariance = np.linalg.inv(np.eye(dim) + matrix.T @ matrix / NOISE_SD**2)
    mean, prior = covariance @ matrix.T @ data / NOISE_SD**2, {"x": rd.Normal(np.zeros(dim), 1)}
    model = (rd.Differentiable if name == "large" else rd.BlackBox)(lambda x: matrix @ x)
    if name == "collapsible":  # with an independent unknown that enters nonlinearly
        model, data = rd.BlackBox(lambda x, s: np.r_[matrix @ x, np.exp(s)]), np.r_[data, 2]
        prior["s"] = rd.Normal(0, 1)
    return make_problem(model, prior, data, NOISE_SD), mean[0], covariance[0, 0]


SHIFTED_MODEL = rd.BlackBox(lambda x: build_matrix(2) @ x + 0.05 * np.sin(3 * x[0]))
# The strategy, its problem, whether its draws are exact, and its full solves.
CASES = {
    "dense": (DenseStrategy(), "small", True, 3500),
    "informed": (InformedStrategy(), "large", True, 1100),
    "collapsed": (CollapsedStrategy(), "collapsible", True, 3900),
    "centred": (CentredStrategy(), "groups", True, 3000),
    "projection": (SurrogateStrategy([ProjectionBuilder]), "rod", False, 32),
    "emulator": (SurrogateStrategy([EmulatorBuilder]), "small", False, 100),
    "user model": (
        SurrogateStrategy([partial(UserModelBuilder, model=SHIFTED_MODEL)]),
        "small",
        True,
        1600,
    ),
    "gradient emulator": (GradientEmulatorStrategy(), "medium", False, 540),
    "subspace": (SubspaceStrategy(rd.InSubspace()), "large", False, 1900),
    "joint": (JointStrategy(rd.Joint()), "large", False, 380),
    "corrected joint": (JointStrategy(rd.Joint(correction="importance")), "large", True, 1300),
    "faster joint": (FasterJointStrategy(), "large", False, 330),
}


@pytest.mark.parametrize("name", CASES)
def test_a_strategy_samples_the_posterior_within_its_solves(name):
    strategy, case_name, is_exact, expected_solves = CASES[name]
    problem, mean, variance = build_case(case_name)
    method = Method("emulator" if "emulator" in name else "exact")
    with open_context(problem, Settings(0, ESS, known_seconds=KNOWN_SECONDS)) as opened:
        context = configure_context(opened, method)
        assert isinstance(strategy, Strategy)
        assert strategy.estimate_cost(Traits.from_context(context), context.policy) > 0
        draws = strategy.run_inference(context)
        assert isinstance(draws, Draws), draws
        values = draws.trace.get_values(context.prior)[..., 0]
    assert draws.trace.diagnostics.min_ess >= ESS
    assert draws.trace.diagnostics.is_rhat_within(context.policy.convergence)
    assert (draws.validation is None) == is_exact
    assert is_exact or not draws.validation.failure_reason
    assert_moments(values, mean, variance)
    assert 1 / MAX_SOLVE_RATIO < context.counter.solves / expected_solves < MAX_SOLVE_RATIO
