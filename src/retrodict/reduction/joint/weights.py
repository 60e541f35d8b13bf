"""Greedy non-negative least squares, which chooses a cubature rule's points and weights."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from retrodict.numerics.arrays import Floats, Ints
from retrodict.reduction.joint.training import SizeTarget

GROWTH_FRACTION = 0.2  # of the active points, added in each round
MAX_ROUNDS = 120
MAX_EXTRA_CANDIDATES = 800  # with more, their Gram matrix would dominate the time
RIDGE = 1e-12


def fit_positive_weights(
    columns: Floats,
    target: Floats,
    size_target: SizeTarget,
    min_points: int,
    compute_error: Callable[[Floats], float],
) -> tuple[Floats, float]:
    """Return sparse weights w ≥ 0 with w columns ≈ `target`, and `compute_error(w)`.

    `columns` has one row for each point, and is normalised in place. The error ends the search only
    once `min_points` weights are positive.
    """
    norms = np.sqrt(np.einsum("ij,ij->i", columns, columns))
    columns /= np.where(norms > 0, norms, np.inf)[:, None]
    max_points = min(size_target.requested_size or size_target.max_size, len(target) // 2)
    loads = columns @ target
    active, gram, residual = np.empty(0, np.intp), np.empty((0, 0)), target
    weights = np.zeros(len(columns))
    active_weights: Floats = np.empty(0)
    for _ in range(MAX_ROUNDS):
        is_accurate = (
            size_target.requested_size is None
            and len(active) >= min_points
            and compute_error(weights) <= size_target.max_error
        )
        if len(active) >= 0.97 * max_points or is_accurate:
            break
        count = min(max(4, int(GROWTH_FRACTION * len(active))), max_points - len(active))
        if not (added := _select_new_points(columns, residual, active, count)).size:
            break
        active = np.r_[active, added]
        cross = columns[added] @ (active_columns := columns[active]).T
        gram = np.block([[gram, cross[:, : len(gram)].T], [cross]])
        active_weights = _solve_non_negative(
            gram, loads[active], np.r_[active_weights, np.zeros(len(added))]
        )
        previous_square = residual @ residual
        residual = target - active_weights @ active_columns
        positive_mask = active_weights > 0
        weights[active] = active_weights / norms[active]
        active = active[positive_mask]
        gram = gram[np.ix_(positive_mask, positive_mask)]
        active_weights = active_weights[positive_mask]
        if residual @ residual > (1 - 1e-6) * previous_square:
            break
    return weights, compute_error(weights)


def _solve_non_negative(gram: Floats, loads: Floats, start: Floats) -> Floats:
    """Return weights w ≥ 0 whose cost is at most that of the feasible `start`.

    All weights that turn negative are first dropped together. If that does not lower the cost, they
    are dropped one at a time, as in the method of Lawson and Hanson.
    """

    def compute_cost(w: Floats) -> float:
        """Return wᵀ gram w / 2 − wᵀ loads."""
        return float(w @ (gram @ w / 2 - loads))

    for drop_all in (True, False):
        free_mask, current = np.ones(len(loads), bool), start
        while True:
            free_gram = gram[np.ix_(free_mask, free_mask)] + RIDGE * np.eye(free_mask.sum())
            solution = np.zeros(len(loads))
            solution[free_mask] = cho_solve(
                cho_factor(free_gram, overwrite_a=True, check_finite=False), loads[free_mask]
            )
            if not (negative_mask := solution < 0).any():
                break
            max_steps = np.where(
                negative_mask, current / np.maximum(current - solution, 1e-300), np.inf
            )
            current = current + max_steps.min() * (solution - current)
            free_mask &= ~negative_mask if drop_all else max_steps > max_steps.min()
        if compute_cost(solution) < compute_cost(start):
            return solution
    return start


def _select_new_points(columns: Floats, residual: Floats, active: Ints, count: int) -> Ints:
    """Return at most `count` points outside `active` that best reduce `residual`.

    Matching pursuit among the best candidates stops one round from taking near duplicates.
    """
    scores = columns @ residual
    scores[active] = -np.inf
    candidates = np.argsort(-scores)[: min(8 * count, count + MAX_EXTRA_CANDIDATES)]
    scores, gram = scores[candidates], columns[candidates] @ columns[candidates].T
    selected: list[int] = []
    floor = 1e-10 * np.linalg.norm(residual)
    while len(selected) < count and scores[i := int(scores.argmax())] > floor:
        selected.append(candidates[i])
        scores = scores - scores[i] * gram[i]
        scores[i] = -np.inf
    return np.array(selected, np.intp)
