"""Importance weights and error models, which correct draws from an approximation."""

import numpy as np
import pytest
from problems import make_problem

import retrodict as rd
from retrodict.errors import InferenceFailure
from retrodict.inference.settings import Settings, open_context
from retrodict.probability.error_model import select_error_model
from retrodict.sampling.chains import Block, State
from retrodict.sampling.driver import Goal
from retrodict.sampling.importance import sample_importance


class _IndependentNormalChains:
    """Independent draws from N(0, sd²), as chains on an approximation."""

    def __init__(self, sd):
        self.sd = sd

    def advance_chains(self, state, steps, rng):
        z = rng.normal(0, self.sd, (4, steps, 1))
        misfit = z[..., 0] ** 2 * (self.sd**-2 - 1) / 2
        return state, Block(z, misfit, 1 + 0 * misfit, 0 * misfit)


@pytest.mark.parametrize(("datum", "sd"), [(9, 1), (0, 0.05)])
def test_collapsed_importance_weights_are_detected(datum, sd):
    """The posterior lies far from the draws; or is so wide that the weights have no variance."""
    problem = make_problem(rd.BlackBox(lambda x: x), {"x": rd.Normal(0, 1)}, [datum], 1)
    state = State(np.zeros((4, 1)), None, None)
    with (
        open_context(problem, Settings(seed=0)) as run,
        pytest.raises(InferenceFailure, match="weights"),
    ):
        sample_importance(
            run.full,
            _IndependentNormalChains(sd),
            state,
            1,
            Goal(2000, run.policy.convergence),
            run.streams.sampling,
            run.scratch,
        )


def test_the_correction_is_the_one_that_mimics_the_full_model():
    rng = np.random.default_rng(0)
    problem = make_problem(rd.BlackBox(lambda x: x), {"x": rd.Normal(0, 1)}, np.zeros(3), 1)
    full = rng.standard_normal((64, 3))
    assert select_error_model(problem.likelihood, full, full) is problem.likelihood
    np.testing.assert_allclose(
        select_error_model(problem.likelihood, full, full + np.array([1, 2, 3])).data, [1, 2, 3]
    )
    noisy = full + [5, 0, 0] * rng.standard_normal((64, 1))
    whitened = select_error_model(problem.likelihood, full, noisy).whiten_errors(np.eye(3))
    np.testing.assert_allclose(
        whitened, np.diag([1 / np.hypot(1, np.std(noisy - full, 0)[0]), 1, 1]), atol=1e-12
    )
