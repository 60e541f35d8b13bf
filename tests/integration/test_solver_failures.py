"""Failures of a built-in solver must not remove posterior mass, unlike those of a user's model."""

import zlib

import numpy as np
import pytest
from monte_carlo import assert_moments
from problems import make_problem
from scipy import stats

import retrodict as rd
from retrodict.evaluation.counter import FailureRecord
from retrodict.evaluation.forward_model import SolveFailure
from retrodict.inference.failures import find_nearby_failures
from retrodict.inference.settings import Settings, open_context
from retrodict.probability.joint_prior import JointPrior

pytestmark = pytest.mark.usefixtures("without_reports")
NOISE_SD = 1.0
POSTERIOR_SD = 0.5**0.5  # of the first unknown, whose posterior mean is 0
FAILURE_MESSAGE = r"built-in solver failed inside the posterior, at x"


class SolverModel(rd.BlackBox):
    """A black box whose `SolveError` counts as that of a built-in solver."""


def build_problem(is_failure, dim=1, model_class=SolverModel):
    """Return a problem that observes the first of `dim` unknowns, and fails where `is_failure`."""

    def predict(x):
        if is_failure(x):
            raise rd.SolveError("Newton's method did not converge.")
        return x[:1]

    model = model_class(predict, adjoint=lambda weights, x: np.r_[weights, np.zeros(dim - 1)])
    return make_problem(model, {"x": rd.Normal(np.zeros(dim), 1)}, [0.0], NOISE_SD)


def build_scattered_failures(fraction):
    """Return a test that is true at this `fraction` of the points of any region."""
    return lambda x: zlib.crc32(x.tobytes()) < fraction * 2**32


def invert_exactly(problem):
    return rd.invert(problem, seed=0, reduced=False)


DIMS = [1, pytest.param(100, marks=pytest.mark.slow)]


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize(
    "is_failure",
    [
        lambda x: x[0] > POSTERIOR_SD * stats.norm.isf(0.03),
        lambda x: 0.2 < x[0] < 0.26,
        build_scattered_failures(0.03),
    ],
    ids=["edge", "band", "scattered"],
)
def test_failures_on_three_percent_of_the_posterior_are_not_trusted(is_failure, dim):
    with pytest.raises(rd.NotConverged, match=FAILURE_MESSAGE) as raised:
        invert_exactly(build_problem(is_failure, dim))
    summary = raised.value.result.summary
    assert "points around the draws" in str(raised.value)
    expected = f"{summary['failed_solves']:,} of them were failures of the built-in solver"
    assert any(expected in warning for warning in summary["warnings"])


@pytest.mark.parametrize("dim", DIMS)
def test_a_rare_failure_is_measured_and_trusted(dim):
    successes = []

    def is_failure(x):
        """Fail at the 400th solve in the posterior's bulk."""
        successes.extend([x] * int(abs(x[0]) < POSTERIOR_SD))
        return len(successes) == 400 and abs(x[0]) < POSTERIOR_SD

    result = invert_exactly(build_problem(is_failure, dim))
    assert result.summary["failed_solves"] == 1
    assert any("failed at 0 of 600 points" in note for note in result.summary["notes"])
    assert_moments(result.posterior["x"][..., 0], 0, POSTERIOR_SD**2)


def test_distant_failures_are_located_and_not_measured():
    result = invert_exactly(build_problem(lambda x: x[0] > 3.5))
    assert "None was near the posterior: they lie at x[0] = " in result.summary["warnings"][0]
    assert not any("built-in solver" in note for note in result.summary["notes"])


def test_a_users_own_solve_error_cuts_the_posterior():
    result = invert_exactly(build_problem(lambda x: x[0] > 0, model_class=rd.BlackBox))
    assert "They cut the posterior" in result.summary["warnings"][0]
    exact = stats.truncnorm(-np.inf, 0, scale=POSTERIOR_SD)
    assert_moments(result.posterior["x"][..., 0], exact.mean(), exact.var())


@pytest.mark.slow
def test_a_built_in_solver_that_fails_inside_a_users_function_counts_as_ours():
    """u² = x has no solution for x < 0, so Newton's method fails there."""
    identity = np.eye(1)
    term = rd.Term(lambda u, x: u**2 - x, state={"u": identity}, test=identity)
    equations = rd.ResidualModel(terms=[term], outputs=identity, initial=[1.0])
    model = rd.BlackBox(lambda x: equations(x=x) ** 2)
    problem = make_problem(model, {"x": rd.Normal(1, 1)}, [0.05], 0.1)
    with open_context(problem, Settings(seed=0)) as context:
        context.full.evaluator.compute_outputs(np.array([[0.5], [-0.5]]))
    (record,) = context.counter.failures
    assert record.x == -0.5
    assert record.failure.is_solver_failure


def test_a_failure_is_near_a_field_despite_one_distant_entry():
    prior = JointPrior({"x": rd.Normal(np.zeros(200), 1)})
    draws = np.random.default_rng(0).standard_normal((100, 200))
    near, far = (FailureRecord(x, SolveFailure("")) for x in (np.r_[9, draws[0, 1:]], 9 * draws[0]))
    (nearby_failure,) = find_nearby_failures(prior, [near, far], draws)
    assert nearby_failure is near
