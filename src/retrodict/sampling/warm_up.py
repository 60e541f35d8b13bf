"""The warm-up loop. Step sizes adapt within a window, and an `Adaptation` acts between windows."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from retrodict.numerics.arrays import Array, Floats
from retrodict.sampling.chains import Block, State


class Runner(Protocol):
    """`Chains` that run a `Kernel` with a replaceable `tuning`."""

    tuning: Any

    def initialise_state(self, z: Floats) -> State:
        """Return the state of chains at the rows of `z`."""

    def run_tuning_block(
        self, state: State, rng: np.random.Generator
    ) -> tuple[State, Block, Array]:
        """Return the state, the draws and the mean acceptance between two step size updates."""


class Window(NamedTuple):
    """The result of one window: the final state, and the draws and tuning of each update."""

    state: State
    blocks: list[Block]
    tunings: list[Any]


class Adaptation(Protocol):
    """The rules of one warm-up: the lengths of its windows, and what each one changes."""

    def plan_window(self) -> range:
        """Return the update counts of the next window, which damp its updates; empty to stop."""

    def apply_window(self, window: Window) -> State:
        """Replace the runner's tuning according to `window`, and return the state under it."""


def run_window(
    chains: Runner, state: State, update_counts: range, rng: np.random.Generator
) -> Window:
    """Return the window from `state`, with one step size update for each of `update_counts`."""
    blocks, tunings = [], []
    for update_count in update_counts:
        state, block, acceptance = chains.run_tuning_block(state, rng)
        chains.tuning = chains.tuning.adapt_steps(acceptance, update_count)
        blocks.append(block)
        tunings.append(chains.tuning)
    return Window(state, blocks, tunings)


def run_warm_up(
    chains: Runner, z: Floats, adaptation: Adaptation, rng: np.random.Generator
) -> State:
    """Tune `chains` from the rows of `z` by `adaptation`, and return their final state."""
    state = chains.initialise_state(z)
    while update_counts := adaptation.plan_window():
        state = adaptation.apply_window(run_window(chains, state, update_counts, rng))
    return state
