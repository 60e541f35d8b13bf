"""Damped Newton iteration, for full models in NumPy and reduced models inside `jax.jit`."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from retrodict.numerics.arrays import Array
from retrodict.numerics.backend import get_backend, select_fields
from retrodict.numerics.scales import (
    FINE_SCALE_FLOOR,
    SCALE_FLOOR,
    Fields,
    find_small_fields,
    is_noise,
)

MAX_FACTORISATIONS = 60
MIN_STEP_LENGTH = 1e-6
MAX_REUSE_RATE = 0.35  # the contraction rate up to which a factorisation is reused
ROUND_OFF = 1e-7  # a relative correction below this that does not shrink is round-off


class System(Protocol):
    """The equations R(u) = 0."""

    def compute_residual(self, u: Array) -> Array:
        """Return R(u)."""

    def factorise_jacobian(self, u: Array) -> Callable[[Array], Array]:
        """Return a solver for the Jacobian at `u`, which gives NaN if that is singular."""

    def compute_max_step(self, u: Array, du: Array) -> Array:
        """Return the fraction of `du`, at most 1, that keeps `u` inside its bounds."""

    def compute_weights(self, u: Array, du: Array) -> Array:
        """Return the factors that make each entry of the correction `du` at `u` relative."""


class _LineSearch(NamedTuple):
    """The state of the damped steps that share one factorisation."""

    u: Array
    du: Array  # the correction at u, from the current factorisation
    correction_norm: Array
    step_length: Array  # the fraction of du to try next
    has_moved: Array
    is_done: Array


def solve_newton(system: System, guess: Array, tolerance: float | Array) -> tuple[Array, Array]:
    """Return the solution and whether its relative correction fell below `tolerance`.

    A step is accepted when it shortens the correction (Deuflhard's natural monotonicity
    test), so the scaling of the equations does not matter. A factorisation is kept for as
    long as it contracts quickly.
    """
    xp, _, while_loop = get_backend(guess)
    false = xp.asarray(False)

    def run_outer_iteration(state: tuple[Array, ...]) -> tuple[Array, ...]:
        """Return the loop state after one factorisation and all the steps that reuse it."""
        u, count, _, _ = state
        solve = system.factorise_jacobian(u)
        du = -solve(system.compute_residual(u))
        weights = system.compute_weights(u, du)

        def start_search(u: Array, du: Array, has_moved: Array) -> _LineSearch:
            """Return the search state at `u` with the correction `du`."""
            norm = xp.sqrt(xp.mean((weights * du) ** 2))
            return _LineSearch(
                u, du, norm, system.compute_max_step(u, du), has_moved, ~(norm > tolerance)
            )

        def try_step(old: _LineSearch) -> _LineSearch:
            """Return the state after the step of `old` is accepted, or else halved."""
            u = old.u + old.step_length * old.du
            new = start_search(u, -solve(system.compute_residual(u)), ~false)
            new = new._replace(
                is_done=new.is_done | (new.correction_norm > MAX_REUSE_RATE * old.correction_norm)
            )
            shorter = old._replace(
                step_length=old.step_length / 2,
                is_done=old.has_moved | ~(old.step_length > MIN_STEP_LENGTH),
            )
            return select_fields(
                new.correction_norm <= (1 - old.step_length / 4) * old.correction_norm, new, shorter
            )

        final = while_loop(lambda search: ~search.is_done, try_step, start_search(u, du, false))
        is_converged = (final.correction_norm <= tolerance) | (
            ~final.has_moved & (final.correction_norm <= ROUND_OFF)
        )
        return (
            xp.where(is_converged, final.u + final.du, final.u),
            count + 1,
            is_converged,
            ~final.has_moved,
        )

    def should_continue(state: tuple[Array, ...]) -> Array:
        """Return whether another factorisation is needed and allowed."""
        _, count, is_converged, is_stalled = state
        return ~is_converged & ~is_stalled & (count < MAX_FACTORISATIONS)

    u, _, is_converged, _ = while_loop(
        should_continue, run_outer_iteration, (guess, xp.asarray(0), false, false)
    )
    return u, is_converged


def solve_newton_by_fields(
    build_system: Callable[[float], System], guess: Array, tolerance: float, fields: Fields
) -> tuple[Array, bool]:
    """Return the Newton solution in NumPy, and whether all `fields` have converged.

    `build_system(floor)` gives the equations with that floor on the fields' scales. If a field lies
    below the first floor, the solve is repeated with a finer one.
    """
    u, is_converged = solve_newton(build_system(SCALE_FLOOR), guess, tolerance)
    if is_converged and (small_fields := find_small_fields(fields, u)):
        u, is_converged = solve_newton(fine_system := build_system(FINE_SCALE_FLOOR), u, tolerance)
        is_converged = is_converged or all(
            is_noise(rows, u, fine_system.compute_residual, ROUND_OFF) for rows in small_fields
        )
    return u, bool(is_converged)


def compute_feasible_step(w: Array, dw: Array, lower: Array, upper: Array) -> Array:
    """Return the fraction of `dw`, at most 1, that moves `w` at most 90% of the way to a bound."""
    xp = get_backend(w).xp
    distance = xp.where(dw > 0, upper - w, w - lower)
    return xp.min(xp.where(dw == 0, 1.0, 0.9 * distance / xp.abs(dw)), initial=1.0)
