"""Tests of which latent coordinates a model is nonlinear in. They need no derivatives."""

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Floats, Ints

RELATIVE_TOLERANCE = 1e-8  # of the residuals' norm
STEP_SIZE = 0.7  # in prior standard deviations


def measure_nonlinearity(
    posterior: Posterior, bases: Floats, groups: list[Ints], rng: np.random.Generator
) -> Floats:
    """Return, for each group of coordinates, how much one step's effect differs between `bases`.

    The unit is the noise. The value is 0 if the residuals are affine in the group, with a slope
    that depends on no other coordinate, and infinite if a step makes the model fail.
    """
    base_residuals, scores = posterior.compute_residuals(bases), np.zeros(len(groups))
    for index, group in enumerate(groups):
        step = np.zeros(posterior.dim)
        step[group] = (
            STEP_SIZE * rng.choice([-1, 1], len(group)) * rng.uniform(0.5, 1.5, len(group))
        )
        stepped_residuals = posterior.compute_residuals(bases + step)
        changes = stepped_residuals - base_residuals
        score = np.linalg.norm(changes - changes[0], axis=1).max()
        if (
            not score
            <= RELATIVE_TOLERANCE
            * np.linalg.norm([base_residuals, stepped_residuals], axis=-1).max()
        ):
            scores[index] = np.nan_to_num(score, nan=np.inf)
    return scores


def find_nonlinear_coordinates(
    posterior: Posterior,
    bases: Floats,
    groups: list[Ints],
    max_count: int,
    rng: np.random.Generator,
) -> Ints | None:
    """Return the nonlinear coordinates among `groups` by bisection; None past `max_count`."""
    coordinates: list[int] = []
    while groups:
        scores = measure_nonlinearity(posterior, bases, groups, rng)
        groups = [group for group, score in zip(groups, scores, strict=True) if score]
        if len(groups) + len(coordinates) > max_count:
            return None
        coordinates += [int(group[0]) for group in groups if len(group) == 1]
        groups = [half for group in groups if len(group) > 1 for half in np.array_split(group, 2)]
    return np.sort(np.array(coordinates, np.intp))
