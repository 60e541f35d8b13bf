"""Broyden's method inside `jax.jit`, for equations whose Jacobian is near the identity."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from retrodict.numerics.arrays import Array

MAX_STEPS = 40


def solve_broyden(function: Callable[[Array], Array], guess: Array, tolerance: Array) -> Array:
    """Return a root of `function` near `guess`, or NaN if no step is within `tolerance`.

    Each step costs one evaluation and forms no matrix: the inverse Jacobian is stored as the
    identity plus one outer product for each step.
    """
    zeros = jnp.zeros((MAX_STEPS, len(guess)))

    def take_step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        """Return the loop state after one step and its rank-one update."""
        count, x, last_step, left, right = state
        value = function(x)
        trial_step = -value - (right @ value) @ left
        # With the last step s and the inverse H, H (the change in value) = s − trial_step.
        row = last_step + (left @ last_step) @ right
        scale = jnp.where(count > 0, last_step @ (last_step - trial_step), 1.0)
        column = trial_step / scale
        step = trial_step - column * (row @ value)
        return count + 1, x + step, step, left.at[count].set(column), right.at[count].set(row)

    def should_continue(state: tuple[Array, ...]) -> Array:
        """Return whether another step is needed and allowed."""
        count, _, last_step, _, _ = state
        return (count == 0) | ((count < MAX_STEPS) & (last_step @ last_step > tolerance**2))

    _, x, last_step, _, _ = jax.lax.while_loop(
        should_continue, take_step, (0, guess, zeros[0], zeros, zeros)
    )
    return jnp.where(last_step @ last_step <= tolerance**2, x, jnp.nan)
