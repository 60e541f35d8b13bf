"""Left-preconditioned GMRES for several right-hand sides, which share each sparse product."""

from dataclasses import dataclass

import numpy as np

from retrodict.numerics.arrays import Floats
from retrodict.numerics.linear import Solve
from retrodict.numerics.scales import Fields

CYCLE_STEPS, MAX_CYCLES = 60, 8
MAX_BATCH_COLUMNS, MAX_BASIS_ELEMENTS = 16, 2**27
STALLED_RESIDUAL_RATIO = 0.5  # a whole cycle at or above this ends the solve
# A field that is this small beside the whole solution is resolved relative to that size instead.
FIELD_FLOOR = 1e-3
MIN_TOLERANCE = 1e-14
# The backward error is at most this many times the tolerance, or at the level of round-off.
BACKWARD_ERROR_FACTOR, BACKWARD_ROUND_OFF = 10.0, 1e-12
MAX_CONDITION = 1e13  # a solution this much larger than its right-hand side shows a singular matrix


@dataclass
class ColumnGmres:
    """Solves K x = b, given functions of (unknowns, count) columns for K and a preconditioner.

    weights: scale the unknowns so that K, scaled on both sides, has entries of order one.
    fields: the groups of unknowns whose errors are each measured against their own size.
    """

    multiply: Solve
    precondition: Solve
    weights: Floats
    fields: Fields
    max_cycles: int = MAX_CYCLES
    iteration_count: int = 0  # the preconditioned products so far, summed over the columns

    def solve(self, rhs: Floats, tolerance: float) -> Floats:
        """Return the solution for a vector or columns. A column that does not converge is NaN."""
        if rhs.ndim == 1:
            return self.solve(rhs[:, None], tolerance)[:, 0]
        solution = np.empty(rhs.shape)
        width = int(np.clip(MAX_BASIS_ELEMENTS // (CYCLE_STEPS * len(rhs)), 1, MAX_BATCH_COLUMNS))
        for start in range(0, rhs.shape[1], width):
            columns = slice(start, start + width)
            solution[:, columns] = self._solve_batch(rhs[:, columns], tolerance)
        return solution

    def _solve_batch(self, rhs: Floats, tolerance: float) -> Floats:
        """Return the solutions for the columns `rhs`, which iterate together.

        A solution must also have a small backward error, which no preconditioner can hide.
        """
        weights, scales = self.weights[:, None], np.abs(rhs).max(axis=0)
        solution, result = np.zeros(rhs.shape), np.full(rhs.shape, np.nan)
        result[:, scales == 0] = 0
        active = np.flatnonzero((scales > 0) & np.isfinite(scales))
        rhs = rhs / np.where((scales > 0) & np.isfinite(scales), scales, np.nan)
        residual, amplifications = rhs[:, active], np.ones(rhs.shape[1])
        max_backward_error = max(BACKWARD_ERROR_FACTOR * tolerance, BACKWARD_ROUND_OFF)
        for _ in range(self.max_cycles):
            if not active.size:
                break
            errors = weights * self.precondition(residual)
            cycles = [
                _Cycle(self, self.weights * solution[:, j], error, amplifications[j], tolerance)
                for j, error in zip(active, errors.T, strict=True)
            ]
            while running := [cycle for cycle in cycles if cycle.is_running]:
                directions = np.column_stack([cycle.direction for cycle in running]) / weights
                products = weights * self.precondition(self.multiply(directions))
                for cycle, product in zip(running, products.T, strict=True):
                    cycle.extend_basis(product.copy())
                self.iteration_count += len(running)
            solution[:, active] = np.column_stack([cycle.solution for cycle in cycles]) / weights
            amplifications[active] = [cycle.amplification for cycle in cycles]
            residual = rhs[:, active] - self.multiply(solution[:, active])
            accepted_mask = np.array([cycle.is_converged for cycle in cycles])
            sizes = np.linalg.norm(weights * solution[:, active], axis=0)
            accepted_mask &= (
                np.linalg.norm(residual / weights, axis=0) <= max_backward_error * sizes
            )
            regular_mask = sizes <= MAX_CONDITION * np.linalg.norm(rhs[:, active] / weights, axis=0)
            accepted = active[accepted_mask & regular_mask]
            result[:, accepted] = solution[:, accepted] * scales[accepted]
            ratios = np.array([cycle.residual_ratio for cycle in cycles])
            active_mask = ~accepted_mask & regular_mask & (ratios < STALLED_RESIDUAL_RATIO)
            active, residual = active[active_mask], residual[:, active_mask]
        return result

    def is_accurate(self, solution: Floats, error: Floats, tolerance: float) -> bool:
        """Return whether the weighted `error` is within `tolerance` of the weighted `solution`."""
        floor = max(FIELD_FLOOR * tolerance, MIN_TOLERANCE) * np.linalg.norm(solution)
        return all(
            np.linalg.norm(error[rows]) <= floor
            or np.linalg.norm(error[rows] / self.weights[rows])
            <= tolerance * np.linalg.norm(solution[rows] / self.weights[rows])
            for rows in self.fields
        )


class _Cycle:
    """The Arnoldi process of one column, from `solution` with the preconditioned `residual`.

    The error is estimated as the preconditioned residual times `amplification`: the reciprocal of
    the smallest Ritz value so far, and at least one.
    """

    def __init__(
        self,
        solver: ColumnGmres,
        solution: Floats,
        residual: Floats,
        amplification: float,
        tolerance: float,
    ) -> None:
        self._solver, self._start, self._tolerance = solver, solution, tolerance
        self.solution, self.amplification = solution, amplification
        self._norm, self._step_count = float(np.linalg.norm(residual)), 0
        self.is_running, self.is_converged = 0 < self._norm < np.inf, self._norm == 0
        self.residual_ratio = 1.0
        self._basis = np.empty((CYCLE_STEPS + 1, len(residual)))
        self._hessenberg = np.zeros((CYCLE_STEPS + 1, CYCLE_STEPS))
        if self.is_running:
            self._basis[0] = residual / self._norm

    @property
    def direction(self) -> Floats:
        """The latest basis vector, to which the operator is applied next."""
        return self._basis[self._step_count]

    def extend_basis(self, product: Floats) -> None:
        """Add `product`, the operator applied to `direction`, and test for convergence."""
        count = self._step_count = self._step_count + 1
        basis, hessenberg = self._basis[:count], self._hessenberg[: count + 1, :count]
        if not 0 < (scale := np.linalg.norm(product)) < np.inf:
            self.is_running, self.residual_ratio = False, 1.0
            return
        for _ in range(2):
            product -= (projections := basis @ product) @ basis
            hessenberg[:count, -1] += projections
            # Below this, cancellation has destroyed orthogonality and a second pass is needed.
            if (norm := np.linalg.norm(product)) > 0.1 * scale:
                break
        hessenberg[count, -1], self._basis[count] = norm, product / (norm or 1.0)
        unit_rhs = np.eye(1, count + 1)[0]
        orthogonal, triangular = np.linalg.qr(hessenberg, "complete")
        self.residual_ratio = abs(orthogonal[0, -1])
        self.is_running = count < CYCLE_STEPS and norm > MIN_TOLERANCE * scale
        start_norm = np.linalg.norm(self._start) / self._norm
        coefficients = np.linalg.lstsq(triangular[:-1], unit_rhs @ orthogonal[:, :-1], 0)[0]
        # The test of each field costs passes over the basis, so the overall norm is tested first.
        limit = 10 * self._tolerance * (start_norm + np.linalg.norm(coefficients))
        if self.residual_ratio <= limit or not self.is_running:
            self.solution = self._start + self._norm * coefficients @ basis
            residual = self._norm * orthogonal[0, -1] * orthogonal[:, -1] @ self._basis[: count + 1]
            smallest_ritz_value = np.abs(np.linalg.eigvals(hessenberg[:-1])).min()
            amplification = max(self.amplification, 1 / max(smallest_ritz_value, 1e-30))
            error = amplification * residual
            self.is_converged = self._solver.is_accurate(self.solution, error, self._tolerance)
            self.is_running &= not self.is_converged
            if not self.is_running:
                self.amplification = amplification
