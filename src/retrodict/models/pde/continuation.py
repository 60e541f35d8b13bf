"""Pseudo-transient continuation (Kelley and Keyes 1998), and the steady states that it finds.

Each iteration is one linearised step in a pseudo-time, whose size grows until the iteration is
Newton's. The equations are unchanged, so the solution does not depend on those sizes.
"""

from collections.abc import Iterable

import numpy as np

from retrodict.errors import SolveError
from retrodict.models.pde.balance import (
    BalanceSolver,
    BalanceSystem,
    Iterate,
    NewtonResult,
    StepEquations,
    measure_change,
)
from retrodict.models.pde.equations import Equations, FactorisedJacobian
from retrodict.models.pde.form import Form
from retrodict.numerics.arrays import Floats

MAX_STEADY_ITERATIONS, MAX_NEWTON_ITERATIONS = 500, 8
FIRST_SIZE_RATIO = 10  # to the time scale of one cell
MIN_SIZE_RATIO, MAX_SIZE_RATIO, REFERENCE_SIZE_RATIO = 1e-12, 1e30, 1e-3  # to the first size
# Of one update, relative to each field's largest value so far.
TARGET_CHANGE, MAX_CHANGE, NEWTON_CHANGE = 0.1, 0.2, 3e-3
# Factors of the size. After a rejection, the limit on growth recovers by `RECOVERY_FACTOR`.
MIN_FACTOR, MAX_FACTOR, REJECTION_FACTOR, CAUTIOUS_FACTOR, RECOVERY_FACTOR = 0.3, 10, 0.25, 2, 1.3
# The iteration stops if a bound leaves less than this fraction of so many updates.
BLOCKED_FRACTION, MAX_BLOCKED_COUNT = 1e-3, 25


def _is_blocked(u: Floats, du: Floats, new_u: Floats, scales: Floats) -> bool:
    """Return whether `new_u` has almost none of the largest entry of the update `du` from `u`."""
    index = (np.abs(du).reshape(len(scales), -1) / scales).argmax()
    return bool(abs(new_u[index] - u[index]) < BLOCKED_FRACTION * abs(du[index]))


def _compute_storage_change(solver: BalanceSolver, iterate: Iterate) -> Floats:
    """Return the change of M by the update of `iterate`, relative to each equation's largest M."""
    scales = solver.compute_scales(iterate.storage)
    return (iterate.apply_storage(iterate.update).reshape(len(scales), -1) / scales).ravel()


def continue_to_solution(
    solver: BalanceSolver, step: StepEquations, u: Floats, first_size: float, max_iterations: int
) -> NewtonResult:
    """Return the solution of `step` from `u`, or else a result that has not converged.

    A pseudo-step that is longer than the growth time of an unstable mode runs against that mode.
    It changes the sign of the Jacobian's determinant or reverses the update, and is rejected.
    """
    du = previous_change = zero = 0 * u
    short_step = step._replace(damping=1 / (REFERENCE_SIZE_RATIO * first_size))
    iterate = solver.linearise_step(short_step, u, zero)
    stable_sign, scales = iterate.determinant_sign, solver.compute_scales(u)
    size, max_factor, previous_norm, blocked_count = first_size, float(MAX_FACTOR), 0.0, 0
    iteration_count, newton_change = 0, NEWTON_CHANGE
    while (iteration_count := iteration_count + 1) <= max_iterations:
        if size < MIN_SIZE_RATIO * first_size or blocked_count >= MAX_BLOCKED_COUNT:
            break
        iterate = solver.linearise_step(step._replace(damping=1 / size), u, du)
        if not np.isfinite(iterate.update).all():
            du, size, max_factor = REJECTION_FACTOR * du, REJECTION_FACTOR * size, CAUTIOUS_FACTOR
            continue
        blocked_count += _is_blocked(u, du, iterate.u, scales)
        u, du, change = iterate.u, iterate.update, _compute_storage_change(solver, iterate)
        is_reversed = change @ previous_change < -previous_change @ previous_change
        if iterate.determinant_sign * stable_sign < 0 or is_reversed:
            du, previous_change = zero, zero
            size, max_factor = REJECTION_FACTOR * size, CAUTIOUS_FACTOR
            continue
        scales = np.maximum(scales, solver.compute_scales(u))
        norm = measure_change(du, np.maximum(scales, solver.compute_scales(u + du)))
        if norm <= min(newton_change, previous_norm):
            result = solver.solve_step(step, u, du, MAX_NEWTON_ITERATIONS)
            if result.is_converged:
                return result
            iteration_count += result.iteration_count
            newton_change *= REJECTION_FACTOR
        fraction = MAX_CHANGE / max(norm, MAX_CHANGE)
        du, previous_change, previous_norm = fraction * du, fraction * change, norm
        size *= max(MIN_FACTOR, TARGET_CHANGE / max(norm, TARGET_CHANGE / max_factor))
        size = min(size, MAX_SIZE_RATIO * first_size)
        max_factor = min(MAX_FACTOR, RECOVERY_FACTOR * max_factor)
    return NewtonResult(iterate.u, iterate.storage, iterate, iteration_count, False)


def solve_steady(solver: BalanceSolver, t: float, guesses: Iterable[Floats]) -> NewtonResult:
    """Return the solution of F(u, `t`) = 0 from the first of `guesses` that leads to one."""
    for guess in guesses:
        step = StepEquations(t, 0.0, 0 * guess)
        result = solver.solve_step(step, guess, step.history, MAX_NEWTON_ITERATIONS)
        if not result.is_converged:
            size = FIRST_SIZE_RATIO * solver.system.estimate_time_scale(solver.x, t, guess)
            result = continue_to_solution(solver, step, guess, size, MAX_STEADY_ITERATIONS)
        if result.is_converged:
            return result
    raise SolveError(
        f"No steady state was found at {solver.system.layout.format_point(solver.x)}. "
        f"{solver.describe_failure(result.iterate)} Check that a fixed boundary determines the "
        "state, and that the sources can be balanced within the range of the equations."
    )


class BalanceEquations(Equations):
    """Steady equations in residual form, whose state is found as the steady state of `system`.

    `guesses` are the states to start from, in order, after any that a caller gives.
    """

    def __init__(self, form: Form, system: BalanceSystem, guesses: tuple[Floats, ...]) -> None:
        super().__init__(form, system.layout)
        self._system, self._guesses = system, guesses

    def _solve_state(
        self, x: Floats, guess: Floats | None
    ) -> tuple[Floats, FactorisedJacobian | None]:
        solver = BalanceSolver(self._system, x)
        if guess is not None:  # an extrapolated guess may lie outside the equations' range
            guess, zero = self._system.clip_state(guess), 0 * guess
            if (
                result := solver.solve_step(StepEquations(0.0, 0.0, zero), guess, zero)
            ).is_converged:
                return result.u.copy(), None
        return solve_steady(solver, 0.0, self._guesses).u.copy(), None
