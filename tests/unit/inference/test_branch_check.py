"""The check that warm starts have not changed which solution the draws belong to."""

from types import SimpleNamespace

import numpy as np

import retrodict as rd
from retrodict.inference.checked_sampling import _is_on_one_branch
from retrodict.inference.outcomes import Draws
from retrodict.inference.settings import Settings, open_context


def test_only_a_changed_misfit_shows_another_branch():
    """With this noise, the misfit's constant depends on the unit of the residuals."""
    model, noise = rd.BlackBox(lambda x: np.full(80, x)), rd.GaussianNoise(sd=rd.LogNormal(1, 1))
    problem = rd.Problem(model, {"x": rd.Normal(0, 1)}, np.cos(np.arange(80)), noise)
    z = np.linspace(-0.1, 0.1, 20)[:, None]
    with open_context(problem, Settings(seed=0)) as context:
        posterior = context.full.with_likelihood(problem.likelihood.rescale_residuals([0.7]))
        misfit = posterior.compute_misfit(z)
        assert np.abs(misfit - context.full.compute_misfit(z)).min() > 1
        for shift in (0, 1):
            trace = SimpleNamespace(draws=SimpleNamespace(z=z, misfit=misfit + shift))
            assert _is_on_one_branch(context, Draws(trace, posterior)) == (not shift)
