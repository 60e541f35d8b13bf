"""Implicit schemes in time, as linear recurrences. They run in NumPy and in JAX.

At a node, the time derivative of order k is wᵏ u plus a *history*, where w is the leading weight.
*Rates* and histories hold the derivatives of all orders, concatenated along their first axis. The
*memory* holds what the next step needs, and its first entry is the state.

`weights` is the node's row of `Time.step_weights`. Its entry 0 is w, and its entry 2 is zero for a
backward Euler step.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from retrodict.numerics.arrays import Array, Flags, Floats
from retrodict.numerics.backend import get_backend

SPECTRAL_RADIUS = 0.8  # of the generalised-α method, at infinite frequency

Memory = Any  # a tuple of arrays with the state's shape, or one array that stacks them


class Scheme(Protocol):
    """A recurrence for the time derivatives up to `order`, and its transpose."""

    order: ClassVar[int]

    def start_memory(self, u: Array, rate: Array) -> Memory:
        """Return the memory at node 0, for the initial state `u` and the initial `rate`."""

    def compute_history(self, weights: Array, memory: Memory) -> Array:
        """Return the history of a node, from the `memory` of the previous one."""

    def advance_memory(self, weights: Array, memory: Memory, u: Array) -> Memory:
        """Return the memory of a node with the state `u`, from that of the previous one."""

    def pull_back_state(self, weights: Floats, cotangent: Memory) -> Floats:
        """Return the cotangent of a node's state, from the `cotangent` of its memory."""

    def pull_back_memory(self, weights: Floats, cotangent: Memory, history: Floats) -> Memory:
        """Return the previous memory's cotangent, from those of a node's memory and `history`."""

    def pull_back_start(self, cotangent: Memory) -> tuple[Floats, Floats]:
        """Return the cotangents of the arguments of `start_memory`."""


def compute_rates(leading_weight: Array, u: Array, history: Array) -> Array:
    """Return the rates at a node with the state `u`, in the shape of `history`."""
    rate = leading_weight * u
    if len(history) == len(u):
        return rate + history
    return get_backend(history).xp.concatenate([rate, leading_weight * rate]) + history


def select_derivative(order: int, u: Array, rates: Array) -> Array:
    """Return the time derivative of `order`, which for 0 is `u`, from the concatenated `rates`."""
    return rates[(order - 1) * len(u) : order * len(u)] if order else u


@dataclass(frozen=True)
class BackwardDifference:
    """BDF2. The memory is the last two states, and du/dt = weights · (u, *memory)."""

    order: ClassVar[int] = 1

    def start_memory(self, u: Array, rate: Array) -> Memory:
        return u, u

    def compute_history(self, weights: Array, memory: Memory) -> Array:
        return weights[1] * memory[0] + weights[2] * memory[1]

    def advance_memory(self, weights: Array, memory: Memory, u: Array) -> Memory:
        return u, memory[0]

    def pull_back_state(self, weights: Floats, cotangent: Memory) -> Floats:
        return cotangent[0]

    def pull_back_memory(self, weights: Floats, cotangent: Memory, history: Floats) -> Memory:
        return cotangent[1] + weights[1] * history, weights[2] * history

    def pull_back_start(self, cotangent: Memory) -> tuple[Floats, Floats]:
        return cotangent[0] + cotangent[1], 0 * cotangent[0]


@dataclass(frozen=True)
class GeneralisedAlpha:
    """The generalised-α method of Jansen et al. (2000), applied to u and then to du/dt.

    The memory is u, its two derivatives, and an estimate of the slope of each of those. After its
    first three entries, `weights` holds the 5 × 6 matrix from (u, *memory) to the next memory.
    """

    order: ClassVar[int] = 2

    def start_memory(self, u: Array, rate: Array) -> Memory:
        return get_backend(u).xp.stack([u, rate, *[0 * u] * 3])

    def compute_history(self, weights: Array, memory: Memory) -> Array:
        rows = _get_transition(weights)[1:3, 1:] @ memory.reshape(5, -1)
        return rows.reshape(-1, *memory.shape[2:])

    def advance_memory(self, weights: Array, memory: Memory, u: Array) -> Memory:
        inputs = get_backend(u).xp.concatenate([u[None], memory])
        return (_get_transition(weights) @ inputs.reshape(6, -1)).reshape(memory.shape)

    def pull_back_state(self, weights: Floats, cotangent: Memory) -> Floats:
        return _get_transition(weights)[:, 0] @ cotangent

    def pull_back_memory(self, weights: Floats, cotangent: Memory, history: Floats) -> Memory:
        total = cotangent.copy()
        total[1:3] += history.reshape(2, -1)
        return _get_transition(weights)[:, 1:].T @ total

    def pull_back_start(self, cotangent: Memory) -> tuple[Floats, Floats]:
        return cotangent[0], cotangent[1]


SCHEMES: dict[int, Scheme] = {1: BackwardDifference(), 2: GeneralisedAlpha()}  # by their order


def _get_transition(weights: Array) -> Array:
    """Return the transition matrix in a row of `weights` of `GeneralisedAlpha`."""
    return weights[3:].reshape(5, 6)


def _build_unit_transition(gamma: float, lag: float, alpha: float) -> Floats:
    """Return the transition matrix of `GeneralisedAlpha` for a step of length 1.

    A quantity q with the derivative r and the slope s of that obeys
    Δq = (1 − γ) (r − lag s) + γ (r′ − lag s′) and Δr = (1 − α) s + α s′, where ′ marks new values.
    """
    new_u, u, rate, acceleration, rate_slope, acceleration_slope = np.eye(6)
    inverse = np.linalg.inv([[gamma, -gamma * lag], [1, -alpha]])

    def differentiate(change: Floats, r: Floats, s: Floats) -> Floats:
        """Return the weights of r′ and s′, from those of Δq, `r` and `s`."""
        return inverse @ [change - (1 - gamma) * (r - lag * s), r + (1 - alpha) * s]

    new_rate, new_rate_slope = differentiate(new_u - u, rate, rate_slope)
    new_acceleration, new_slope = differentiate(new_rate - rate, acceleration, acceleration_slope)
    return np.array([new_u, new_rate, new_acceleration, new_rate_slope, new_slope])


def build_alpha_weights(sizes: Floats, euler_mask: Flags, trapezoid_mask: Flags) -> Floats:
    """Return the `weights` of `GeneralisedAlpha` at each node, for steps of these `sizes`.

    Steps in `euler_mask` are backward Euler, and others in `trapezoid_mask` are trapezoidal.
    Neither reads the slopes.
    """
    lag = (1 - SPECTRAL_RADIUS) / (2 + 2 * SPECTRAL_RADIUS)
    parameters = [(1, 0, 1), (0.5, 0, 1), (0.5 + lag, lag, 0.5 + 2 * lag)]
    kinds = np.select([euler_mask, trapezoid_mask], [0, 1], 2)
    orders = np.array([0, 0, 1, 2, 2, 3])  # of the time derivative in each entry of (u, *memory)
    transitions = np.array([_build_unit_transition(*values) for values in parameters])[kinds]
    transitions *= sizes[:, None, None] ** (orders - orders[1:, None])
    rows = np.column_stack([transitions[:, 1, 0], sizes, kinds, transitions.reshape(-1, 30)])
    return np.vstack([np.zeros(rows.shape[1]), rows])
