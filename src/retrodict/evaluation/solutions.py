"""Solves whose states are kept as warm starts, in memory or in the array store."""

import numpy as np

from retrodict.evaluation.equation_solver import replace_nonfinite
from retrodict.evaluation.forward_model import ForwardModel
from retrodict.evaluation.requests import JacobianRequest, StateRequest
from retrodict.evaluation.solver import Solver
from retrodict.evaluation.warm_starts import Solution, WarmStarts
from retrodict.numerics.arrays import Floats
from retrodict.numerics.resource_limits import require_disk
from retrodict.storage.files import create_directory

MAX_DISK_SOLUTIONS = 24  # stored only as warm starts
MAX_DISK_SOLUTIONS_PER_BATCH = 8


class SolutionCollector:
    """Requests states from `model`, which evaluates `solver`, and adds them to `warm_starts`."""

    def __init__(self, model: ForwardModel, solver: Solver, warm_starts: WarmStarts) -> None:
        self._model, self._solver, self._warm_starts = model, solver, warm_starts
        self._disk_solution_count = 0

    def solve_states(
        self, x: Floats, needs_derivatives: bool = True
    ) -> tuple[Floats, list[Solution | None]]:
        """Return the outputs and the solution (None on failure) at `x`, shape (count, dim).

        The outputs have shape (count, data, 1 + dim) if `needs_derivatives`; else (count, data, 1).
        """
        sizes = self._solver.sizes
        request = StateRequest(sizes, needs_derivatives, is_stored=self._solver.store is not None)
        column_count = request.column_count
        if request.is_stored:
            self._require_disk(len(x) * column_count)
        flat_rows = self._model.evaluate_batch(x, request).rows
        rows = flat_rows.reshape(len(x), request.row_length // column_count, column_count)
        solutions = [
            self._build_solution(point, row) if np.isfinite(row[0, 0]) else None
            for point, row in zip(x, rows, strict=True)
        ]
        self._warm_starts.add_solutions(solution for solution in solutions if solution is not None)
        return rows[:, : sizes.output_count], solutions

    def compute_jacobians(self, x: Floats, keep_warm_starts: bool) -> Floats:
        """Return [y, dy/dx], shape (count, data, 1 + dim), at `x`, shape (count, dim).

        With `keep_warm_starts`, steady states are kept: all in memory, or a few on disk.
        """
        sizes, has_store = self._solver.sizes, self._solver.store is not None
        if keep_warm_starts and sizes.is_steady and not has_store:
            return self.solve_states(x)[0]
        request = JacobianRequest(sizes)
        jacobians = np.empty((len(x), sizes.output_count, request.column_count))
        keep_mask = np.zeros(len(x), bool)
        remaining_count = MAX_DISK_SOLUTIONS - self._disk_solution_count
        if keep_warm_starts and has_store and remaining_count > 0:
            self._require_disk(remaining_count * request.column_count)
            max_count = min(remaining_count, MAX_DISK_SOLUTIONS_PER_BATCH)
            keep_mask[self._warm_starts.select_separated(x, max_count)] = True
            self._disk_solution_count += int(keep_mask.sum())
            jacobians[keep_mask] = self.solve_states(x[keep_mask])[0]
        rows = self._model.evaluate_batch(x[~keep_mask], request).rows
        jacobians[~keep_mask] = rows.reshape(-1, *jacobians.shape[1:])
        return jacobians

    def _build_solution(self, x: Floats, row: Floats) -> Solution:
        """Return the `Solution` at `x` in `row`, shape (outputs and any states, columns)."""
        row = replace_nonfinite(row)
        outputs, states = np.split(row, [self._solver.sizes.output_count])
        columns = states if len(states) else self._solver.open_stored_states(x, row)
        return Solution.from_columns(x, outputs, columns)

    def _require_disk(self, state_count: int) -> None:
        """Raise an error unless the store has disk space for `state_count` more states."""
        store = self._solver.store
        assert store is not None
        create_directory(store.directory)
        required_bytes = 8 * state_count * self._solver.sizes.state_size
        advice = "Set out= to a directory with more free disk space."
        require_disk(required_bytes, store.directory, f"Keeping {state_count:,} states", advice)
