"""Restarts along a thin, curved and nearly level valley, in which descents stop too early."""

from collections.abc import Callable

import numpy as np

from retrodict.numerics.arrays import Floats
from retrodict.optimisation.gauss_newton import Optimum

JUMP_LENGTHS = np.array([-2, -1, -0.5, 0.5, 1, 2])  # in prior standard deviations
MAX_JUMP_ROUNDS = 6
MAX_VALLEY_CURVATURE = 0.25  # of the energy along a valley, relative to that of a normal prior
MIN_GAIN = 1e-4  # of the energy, for another round


def follow_valley(
    optima: list[Optimum], find_minima: Callable[[Floats], list[Optimum]]
) -> list[Optimum]:
    """Return `optima` and the minima from long jumps along any valley at the best, best first.

    `find_minima` returns the minima from rows of z, best first. A trust region cannot take such a
    jump, which leaves the valley's floor before a descent returns to it farther along.
    """
    for _ in range(MAX_JUMP_ROUNDS):
        best = optima[0]
        _, singular_values, directions = np.linalg.svd(best.root)
        if singular_values[-1] ** 2 > MAX_VALLEY_CURVATURE:
            break
        minima = find_minima(best.z + np.outer(JUMP_LENGTHS, directions[-1]))
        optima = sorted(optima + minima, key=lambda optimum: optimum.energy)
        if optima[0].energy > best.energy - MIN_GAIN:
            break
    return optima
