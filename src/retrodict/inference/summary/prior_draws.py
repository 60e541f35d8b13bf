"""Independent draws from the prior of the parameters and of the noise's unknowns."""

import numpy as np

from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Floats
from retrodict.probability.problem import Problem

MAX_STORED_DRAWS, MIN_STORED_DRAWS = 1000, 4  # in a result's group `prior`
MAX_STORED_ELEMENTS = 2**21


def count_stored_draws(problem: Problem) -> int:
    """Return the number of prior draws that the result of `problem` holds."""
    count = MAX_STORED_ELEMENTS // problem.joint.dim
    return max(MIN_STORED_DRAWS, min(MAX_STORED_DRAWS, count))


def sample_priors(
    problem: Problem, draw_count: int, rng: np.random.Generator
) -> list[tuple[Layout, Floats]]:
    """Return the layout and the draws (1, draw_count, dim) of the parameters, then of the noise."""
    prior, likelihood = problem.joint, problem.likelihood
    x = prior.transform_latent(rng.standard_normal((draw_count, prior.dim)))
    noise_values = likelihood.sample_unknowns(rng, (1, draw_count))
    return [(prior.layout, x[None]), (likelihood.unknown_layout, noise_values)]
