"""Continuation from a state at which Newton's method fails."""

from collections.abc import Callable

from retrodict.numerics.arrays import Array

MAX_HOMOTOPY_STEPS = 60
INITIAL_STEP, MIN_STEP = 0.25, 1e-4


def follow_homotopy(
    run_newton: Callable[[Array, Array], tuple[Array, bool]], u: Array, initial_residual: Array
) -> Array | None:
    """Return the solution by continuation of R(u) = (1 − t) R(u₀) from t = 0 to 1; None on failure.

    `run_newton(start, offset)` solves R(u) = offset, and also returns whether it converged.
    """
    t, step = 0.0, INITIAL_STEP
    for _ in range(MAX_HOMOTOPY_STEPS):
        target = min(1.0, t + step)
        new_state, is_converged = run_newton(u, (1 - target) * initial_residual)
        if is_converged and target == 1:
            return new_state
        u, t, step = (new_state, target, 2 * step) if is_converged else (u, t, step / 4)
        if step < MIN_STEP:
            break
    return None
