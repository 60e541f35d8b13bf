"""The model's outputs and states at a subset of the draws, within the remaining budget."""

import time
from contextlib import suppress
from typing import Any

import numpy as np

from retrodict.errors import BudgetExceeded
from retrodict.evaluation.model_evaluator import ModelEvaluator
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.inference.model_types import is_reduced
from retrodict.inference.outcomes import Draws
from retrodict.numerics.arrays import Floats
from retrodict.storage.checkpoint import compute_digest

PREDICTION_COUNT, COMPILED_PREDICTION_COUNT, SLOW_PREDICTION_COUNT = 100, 400, 8
MAX_FINAL_STATES = 50
MAX_PREDICTION_ELEMENTS = 2**21


def _solve_states(evaluator: ModelEvaluator, x: Floats) -> tuple[Floats, Floats]:
    """Return the outputs at the rows of `x`, and the states' mean and sd, shape (2, state size).

    A failed solve gives a row of NaN outputs. The moments are empty if all fail. They are updated
    by Welford's method, so no state is kept.
    """
    y, count = np.full((len(x), evaluator.size), np.nan), 0
    mean, squares = np.zeros((2, evaluator.model.state_size))
    for row, point in zip(y, x, strict=True):
        if linearisation := evaluator.linearise_model(point):
            row[:], count = linearisation.y, count + 1
            deviation = np.asarray(linearisation.state) - mean
            mean += deviation / count
            squares += deviation**2 * (1 - 1 / count)
    return y, np.array([mean, np.sqrt(squares / count)]) if count else np.empty(0)


def predict_outputs(
    context: InversionContext, posterior: Posterior, x: Floats, draws: Draws | None
) -> tuple[Any, Floats, Floats | None]:
    """Return the indices of the predicted draws, their outputs, and the states' mean and sd.

    `x` has shape (chains, draws, dim), and the outputs (chains, indices, data size). The moments
    are None if there are no states. `draws` is None if the run is unfinished.
    """
    posterior.evaluator.fallback = None  # where an approximation fails, there is no prediction
    evaluator = posterior.evaluator
    counter = posterior.evaluator.counter
    (chain_count, draw_count, dim) = x.shape
    # A `Solution` may come with its sensitivities, which only few unknowns can afford.
    limits = context.policy.planning
    max_dim = limits.max_jacobian_dim if evaluator.store else limits.max_dense_search_dim
    is_matrix_free = dim > max_dim or bool(draws and draws.informed_directions)
    count: float = PREDICTION_COUNT if evaluator.compiled is None else COMPILED_PREDICTION_COUNT
    count = min(
        count,
        max(MAX_PREDICTION_ELEMENTS // evaluator.size, 8 * chain_count),
        counter.max_solves - counter.solves,
    )
    if (evaluator.stores_every_solve and not draws) or (evaluator.store and not is_matrix_free):
        count = min(count, SLOW_PREDICTION_COUNT)
    if np.isfinite(counter.deadline):  # a complete report justifies a small overrun
        remaining_seconds = max(counter.deadline - time.perf_counter(), 0.5)
        count = min(count, remaining_seconds * counter.timed_count / max(counter.seconds, 1e-9))
        counter.deadline = time.perf_counter() + 3 * remaining_seconds
    draw_indices = np.unique(
        np.linspace(0, draw_count - 1, max(int(count), 0) // chain_count).astype(int)
    )
    points, y = x[:, draw_indices].reshape(-1, dim), None
    moments = None
    with suppress(BudgetExceeded):
        states: Any = np.empty((0, 0))  # as columns
        if evaluator.has_state and is_matrix_free:
            y, rows = evaluator.run_stage(
                compute_digest("state moments", points), lambda: _solve_states(evaluator, points)
            )
            moments = rows if rows.size else None
        elif evaluator.has_state:
            from retrodict.storage.row_blocks import stack_columns

            solutions = evaluator.compute_solutions(points, needs_derivatives=False)
            columns = [solution.state for solution in solutions if solution is not None]
            y = np.array(
                [
                    np.full(evaluator.size, np.nan) if solution is None else solution.y
                    for solution in solutions
                ]
            )
            states = stack_columns(columns) if columns else states
        else:
            y = evaluator.compute_outputs(points)
        if evaluator.model.is_transient and len(points):
            final_states = map(
                evaluator.solve_state, points[:: -(-len(points) // MAX_FINAL_STATES)]
            )
            states = np.atleast_2d([state for state in final_states if state is not None]).T
        if is_reduced(model := evaluator.model) and len(points):
            selected = points[:: -(-len(points) // PREDICTION_COUNT)]
            states = model.solve_state_columns(model.build_selector(evaluator.layout)(selected))
        if all(states.shape):
            moments = _compute_moments(states)
    if y is None:
        draw_indices, y = draw_indices[:0], np.empty(0)
    return draw_indices, y.reshape(chain_count, len(draw_indices), evaluator.size), moments


def _compute_moments(states: Any) -> Floats:
    """Return the mean and sd over the columns of `states`, shape (2, state size)."""
    from retrodict.storage.row_blocks import map_row_blocks

    return np.hstack(map_row_blocks(lambda _, u: np.array([u.mean(axis=1), u.std(axis=1)]), states))
