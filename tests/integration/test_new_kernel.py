"""A kernel that is defined on the interface alone is a `method` of `invert`."""

import numpy as np
import pytest
from monte_carlo import assert_moments
from problems import make_problem

import retrodict as rd
from retrodict.sampling.kernels.base import Kernel, accept_proposals


class CrankNicolson(Kernel):
    def advance_state(self, key, target, state, tuning):
        (noise, uniform), (step_size,) = key, tuning.step_sizes
        positions = (1 - step_size**2) ** 0.5 * state.z + step_size * noise
        proposed = self.initialise_state(target, positions, tuning)
        return accept_proposals(uniform, state.misfit - proposed.misfit, proposed, state)


@pytest.fixture
def problem():
    return make_problem(rd.BlackBox(lambda x: x), {"x": rd.Normal(3, 1)}, [5], 1)


def test_a_new_kernel_matches_the_analytic_posterior(problem):
    result = rd.invert(problem, seed=0, ess=1000, method=CrankNicolson())
    assert "CrankNicolson" in str(result.summary)
    assert_moments(np.asarray(result.posterior["x"]), 4, 0.5)


def test_a_gradient_kernel_requires_derivatives(problem):
    class GradientKernel(CrankNicolson):
        needs_derivatives = True

    with pytest.raises(rd.InputError, match="'GradientKernel' needs derivatives"):
        rd.invert(problem, seed=0, method=GradientKernel())
