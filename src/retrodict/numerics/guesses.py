"""Initial guesses of a state."""

from collections.abc import Callable

from retrodict.numerics.arrays import Array, Floats

# A state, or a function that reads one from disk in the process that needs it.
Guess = Floats | Callable[[], Floats] | None


def resolve_guess(guess: Guess) -> Floats | None:
    """Return the whole state that `guess` stands for, if any."""
    return guess() if callable(guess) else guess


def extrapolate_state(u: Array, change: Array, find_max: Callable[[Array], float] = float) -> Array:
    """Return `u` + `change`, with `change` scaled to at most half the largest entry of `u`.

    If these are one process's rows, `find_max` gives the maximum of a number over all processes.
    """
    max_change = 0.5 * find_max(abs(u).max())  # a longer extrapolation is a worse guess
    return u + change * min(1.0, max_change / max(find_max(abs(change).max()), 1e-300))
