"""Greedy snapshot selection, by the full residual of the reduced solution."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from retrodict.models.pde.residual import ResidualModel
from retrodict.numerics.arrays import Floats
from retrodict.reduction.model import ReducedModel
from retrodict.storage.row_blocks import map_on_store_workers


def compute_residual_norms(full: ResidualModel, model: ReducedModel, x: Floats) -> Floats:
    """Return the relative full residual of the reduced solution at each row of `x`.

    It is relative to the magnitude of the terms that sum to it, and is the maximum over the fields.
    It is NaN where the reduced model has no solution.
    """
    equations, state_map = full.get_equations(model.layout), model.state_map
    coefficients = model.solve_coefficients(x)

    def compute_norm(i: int) -> float:
        """Return the relative residual for row `i`."""
        if not np.isfinite(coefficients[i]).all():
            return np.nan
        state = state_map.build_deferred_state(coefficients[i])
        blocks = list(full.blocks.values()) if len(full.blocks) > 1 else [slice(None)]
        return equations.compute_relative_residual(state, x[i], full.fixed, blocks)

    if equations.process_count > 1:  # those processes share each residual
        return np.array([compute_norm(i) for i in range(len(x))])
    return np.array(map_on_store_workers(model.frame, compute_norm, range(len(x))))


class GreedyResult(NamedTuple):
    """The state of a greedy search when it ended."""

    is_converged: bool
    worst_index: int  # the candidate with the largest estimate, or the first with NaN
    estimate: float


def run_greedy_search(
    estimate_errors: Callable[[], Floats],
    add_snapshot: Callable[[int], bool],
    tolerance: float,
    max_snapshots: int,
) -> GreedyResult:
    """Add snapshots at the worst candidates until all errors are within `tolerance`.

    Return the final state, after at most `max_snapshots` calls of `add_snapshot(index)`. A NaN
    error counts as the largest. A candidate for which `add_snapshot` returns False, because the
    full model fails there, is excluded from then on.
    """
    failed_indices: list[int] = []
    for remaining in range(max_snapshots, -1, -1):
        errors = np.array(estimate_errors())
        errors[failed_indices] = 0
        worst_index = int(np.argmax(errors))  # the first NaN, if there is one
        if errors[worst_index] <= tolerance or not remaining:
            break
        if not add_snapshot(worst_index):
            failed_indices.append(worst_index)
    return GreedyResult(
        bool(errors[worst_index] <= tolerance), worst_index, float(errors[worst_index])
    )
