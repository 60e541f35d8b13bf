"""Modes that are copies of each other under a permutation of the parameters."""

from collections.abc import Sequence
from itertools import combinations, product

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.gauss_newton import Optimum
from retrodict.probability.residual_likelihood import compute_half_square

MISFIT_TOLERANCE = 1.0
MAX_GENERATORS = 24
MAX_EXCHANGED_DIM, MAX_BLOCK_LENGTH = 30, 5
MAX_PRIOR_PENALTY = 20.0  # of a copy's prior energy over that of the best mode

Permutation = tuple[int, ...]


def list_block_exchanges(dim: int) -> list[Permutation]:
    """Return the exchanges of two evenly spaced groups of two or more of `dim` coordinates.

    These are the components of a sum, whether their parameters are listed by component or by role.
    """
    exchanges: set[Permutation] = set()
    if dim > MAX_EXCHANGED_DIM:
        return []
    for (first, second), length in product(
        combinations(range(dim), 2), range(2, MAX_BLOCK_LENGTH + 1)
    ):
        for stride in range(1, (dim - 1 - second) // (length - 1) + 1):
            left, right = np.add.outer([first, second], stride * np.arange(length))
            if not set(left) & set(right):
                permutation = np.arange(dim)
                permutation[left], permutation[right] = right, left
                exchanges.add(tuple(permutation.tolist()))
    return sorted(exchanges)


def find_permuted_modes(
    posterior: Posterior, optima: Sequence[Optimum], max_count: int, max_trials: int
) -> Floats:
    """Return z of the copies of `optima[0]`, until there are over `max_count` or no more.

    Each minimum of the same energy suggests a permutation, and up to `max_trials` exchanges of
    components are tried. Those that preserve the misfit generate a group, so five exchangeable
    components give 120 modes from one that the search has found.
    """
    prior, best = posterior.prior, optima[0]
    x, best_penalty = prior.transform_latent(best.z), compute_half_square(best.z)

    def permute_best(permutations: list[Permutation]) -> Floats:
        """Return z of the best mode under each of `permutations`."""
        return prior.invert_transform(x[np.array(permutations, np.intp).reshape(-1, len(x))])

    def select_symmetric(permutations: list[Permutation], limit: int) -> list[Permutation]:
        """Return those of the `limit` most probable `permutations` that preserve the misfit."""
        z = permute_best(permutations)
        penalties = compute_half_square(z) - best_penalty
        index = np.argsort(penalties, kind="stable")[:limit]
        index = index[penalties[index] < MAX_PRIOR_PENALTY]
        changes = posterior.compute_misfit(z[index]) - (best.energy - best_penalty)
        return [permutations[i] for i in index[np.abs(changes) < MISFIT_TOLERANCE]]

    equivalents = [prior.transform_latent(o.z) for o in optima[1:] if o.energy < best.energy + 1]
    suggested = {
        tuple(np.argsort(x)[np.argsort(np.argsort(equivalent))].tolist())
        for equivalent in equivalents
    }
    identity = tuple(range(len(x)))
    candidates = sorted(suggested - {identity}) if len(equivalents) > 1 else []
    generators = select_symmetric(candidates, max_count)
    generators += select_symmetric(list_block_exchanges(len(x)), max_trials)
    if not _leave_basin(best, permute_best(generators)):
        return permute_best([])  # weakly informed unknowns can be exchanged within one mode
    frontier = generators = list(dict.fromkeys(generators))[:MAX_GENERATORS]
    copies, visited = list(generators), {identity, *generators}
    while frontier and len(copies) <= max_count:
        products = {tuple(a[i] for i in b) for a in frontier for b in generators} - visited
        visited |= products
        frontier = select_symmetric(sorted(products), max_count + 1)
        copies += frontier
    return permute_best(copies[: max_count + 1])


def _leave_basin(mode: Optimum, z: Floats) -> bool:
    """Return whether the quadratic model at `mode` underrates a row of `z` with the same misfit."""
    energy_increase = compute_half_square(z) - compute_half_square(mode.z)
    predicted_increase = compute_half_square((z - mode.z) @ mode.root.T)
    return bool((predicted_increase > 1.2 * energy_increase + 2 * MISFIT_TOLERANCE).any())
