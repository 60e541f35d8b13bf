"""The three multistart searches on a posterior with two known modes."""

import numpy as np
import pytest
from posteriors import open_posterior
from problems import make_problem

import retrodict as rd
from retrodict.optimisation.lowrank_search import find_lowrank_modes
from retrodict.optimisation.modes import find_modes

NOISE_SD = 0.1
SEARCHES = {
    "standard": lambda *arguments: find_modes(*arguments).significant,
    "few evaluations": lambda *arguments: (
        find_modes(*arguments, minimise_evaluations=True).significant
    ),
    "low rank": lambda *arguments: find_lowrank_modes(*arguments).minima,
}


@pytest.mark.parametrize("find_significant_modes", SEARCHES.values(), ids=SEARCHES)
def test_search_finds_both_modes_in_order_of_mass(find_significant_modes):
    model = rd.BlackBox(
        lambda x: np.array([x[0] ** 2, x[1], 0.1 * x[0]]),
        adjoint=lambda weights, x: weights @ np.array([[2 * x[0], 0], [0, 1], [0.1, 0]]),
    )
    problem = make_problem(model, {"x": rd.Normal(np.zeros(2), 1)}, [1, 0, 0.1], NOISE_SD)
    with open_posterior(problem) as posterior:
        z = find_significant_modes(posterior, np.random.default_rng(0), np.empty((0, 2)))
    np.testing.assert_allclose(z, [[1, 0], [-1, 0]], atol=NOISE_SD / 2)
