"""Single solves of a model in residual form, steady or transient."""

from typing import TYPE_CHECKING, Any

import numpy as np

from retrodict.errors import ModelError, SolveError
from retrodict.evaluation.blackbox_solver import describe_failure
from retrodict.evaluation.forward_model import NOT_FINITE, SolveFailure
from retrodict.evaluation.requests import (
    FinalStateRequest,
    Request,
    StateRequest,
    TrajectoryRequest,
)
from retrodict.models.base import check_shape
from retrodict.models.blackbox import ExtraOutputs
from retrodict.models.layout import Layout
from retrodict.models.linearisation import Linearisation
from retrodict.numerics.arrays import Floats
from retrodict.numerics.guesses import Guess
from retrodict.storage.checkpoint import compute_digest
from retrodict.storage.store import replace_nonfinite

if TYPE_CHECKING:
    from retrodict.models.pde.residual import ResidualModel
    from retrodict.storage.store import ArrayStore

SNAPSHOT_TANGENT_TOLERANCE = 1e-4  # for an iterative solver


class EquationSolver:
    """A `PointSolver` for equations whose outputs have `shape`. Stored states go to `store`."""

    def __init__(
        self,
        model: "ResidualModel",
        layout: Layout,
        shape: tuple[int, ...],
        store: "ArrayStore | None",
    ) -> None:
        self._model, self._layout, self._shape, self._store = model, layout, shape, store

    def solve_row(
        self, request: Request, x: Floats, guess: Guess, extras: ExtraOutputs
    ) -> Floats | SolveFailure:
        """Return the row of `request` at `x` from the initial state `guess`, or the failure."""
        equations = self._model.get_equations(self._layout)
        if self._store and request.stores_states:
            self._store.require_visible()
        try:
            if self._model.is_transient:
                return self._integrate_in_time(equations, request, x)
            return self._solve_steady(equations, request, x, guess)
        except (ModelError, SolveError) as error:
            return describe_failure(error)

    def _solve_steady(self, equations: Any, request: Request, x: Floats, guess: Guess) -> Floats:
        """Return the row of `request` at `x`, shape (dim,), from steady `equations`."""
        needs_states = isinstance(request, StateRequest)
        tolerance = SNAPSHOT_TANGENT_TOLERANCE * needs_states
        columns, states = equations.solve_point(
            x, guess, tolerance if request.has_jacobian else None
        )
        check_shape(columns.shape[:1], self._shape)
        if needs_states and not request.stores_states:
            columns = np.vstack([columns, np.column_stack(states)])
        elif self._store and request.stores_states and np.isfinite(columns[:, 0]).all():
            self._store.save(build_state_name(x, columns), states)
        return columns.ravel()

    def _integrate_in_time(self, equations: Any, request: Request, x: Floats) -> Floats:
        """Return the row of `request` at `x`, shape (dim,), from transient `equations`."""
        if isinstance(request, TrajectoryRequest | FinalStateRequest):
            only_last = isinstance(request, FinalStateRequest)
            y, states = equations.solve_snapshots(x, only_last=only_last)
            check_shape(y.shape, self._shape)
            return np.concatenate([y, states])
        solve = equations.solve_with_jacobian if request.has_jacobian else equations.solve_outputs
        columns = solve(x)
        check_shape(columns.shape[:1], self._shape)
        return columns.ravel()

    def linearise_model(
        self, x: Floats, guess: Floats | None, extras: ExtraOutputs
    ) -> Linearisation | SolveFailure:
        """Return the linearisation at `x` from the initial state `guess`, or the failure."""
        try:
            linearisation = self._model.get_equations(self._layout).linearise_model(x, guess)
        except (ModelError, SolveError) as error:
            return describe_failure(error)
        check_shape(linearisation.y.shape, self._shape)
        return linearisation if np.isfinite(linearisation.y).all() else NOT_FINITE


def build_state_name(x: Floats, row: Floats) -> str:
    """Return the store's name for the states of the solve at `x` that gave `row`.

    Including `row` distinguishes solves at the same `x` that differ, even in round-off.
    """
    return compute_digest("state", x, replace_nonfinite(row)).hex()
