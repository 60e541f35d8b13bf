"""The runner of any `Kernel` on any `Target`, with each block checkpointed as a stage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from retrodict.evaluation.model_evaluator import ModelEvaluator
from retrodict.evaluation.target import Target
from retrodict.numerics.arrays import Floats
from retrodict.sampling.chains import Block, Chains, State
from retrodict.sampling.kernels.base import Kernel
from retrodict.storage.checkpoint import compute_digest

BLOCK_MOVES = 8


@dataclass
class KernelChains:
    """Chains whose every step is `stride` moves. The checkpoint holds blocks, not gradients."""

    kernel: Kernel
    target: Target
    tuning: Any  # a `ReferenceTuning`, or one for each mode
    evaluator: ModelEvaluator
    stride: int = 1
    max_tau: float = 500.0

    @property
    def name(self) -> str:
        """The kernel's name."""
        return self.kernel.name

    @property
    def block_steps(self) -> int:
        """The number of steps between checks of the budget."""
        return max(1, BLOCK_MOVES // self.stride)

    def map_tuning(self, function: Callable[[Any], Any]) -> Self:
        """Return a copy with `function` applied to the tuning of each mode."""
        return replace(self, tuning=self.tuning.map_modes(function))

    def initialise_state(self, z: Floats) -> State:
        """Return the state of chains at the rows of `z`."""
        misfit, extra = self.evaluator.run_stage(
            compute_digest(f"start {self.name}", z, *self.tuning.get_arrays()),
            lambda: self.kernel.initialise_state(self.target, z, self.tuning)[1:],
        )
        return State(z, misfit, extra)

    def run_steps(
        self, state: State, steps: int, rng: np.random.Generator
    ) -> tuple[State, Block, Floats]:
        """Return the new state, the draws and the mean tuning acceptances of `steps` steps.

        The draws are in the target's own coordinates.
        """
        seed = int(rng.integers(2**63))
        digest = compute_digest(
            f"{self.name} {seed} {steps} {self.stride}", state.z, *self.tuning.get_arrays()
        )
        extra, acceptances, *arrays = self.evaluator.run_stage(
            digest, lambda: self._compute_block(state, steps, np.random.default_rng(seed))
        )
        block = Block(*arrays)
        return State(block.z[:, -1].copy(), block.misfit[:, -1].copy(), extra), block, acceptances

    def _compute_block(self, state: State, steps: int, rng: np.random.Generator) -> list[Floats]:
        """Return the final `extra`, the mean tuning acceptances and the fields of the block."""
        records, tuning_acceptances = [], []
        for _ in range(steps):
            moves = []
            for _ in range(self.stride):
                key = self.kernel.draw_key(rng, state.z.shape, self.tuning)
                state, info = self.kernel.advance_state(key, self.target, state, self.tuning)
                moves.append(info[:3])
            acceptance, tuning_acceptance, diverging = (
                np.mean(column, axis=0) for column in zip(*moves, strict=True)
            )
            energies = [] if info.energy is None else [info.energy]
            records.append([state.z, state.misfit, acceptance, diverging, *energies])
            tuning_acceptances.append(tuning_acceptance)
        return [state.extra, np.mean(tuning_acceptances, axis=(0, 1)), *Block.from_steps(records)]

    def run_tuning_block(
        self, state: State, rng: np.random.Generator
    ) -> tuple[State, Block, Floats]:
        """Return the result of `run_steps` for one step."""
        return self.run_steps(state, 1, rng)

    def advance_chains(
        self, state: State, steps: int, rng: np.random.Generator
    ) -> tuple[State, Block]:
        """Return the state after `steps` steps, and the draws in the problem's coordinates."""
        state, block, _ = self.run_steps(state, steps, rng)
        z, misfit = self.target.lift_points(block.z, block.misfit, rng)
        return state, block._replace(z=z, misfit=misfit)


class ChainMixture:
    """`Chains` that advance by a uniformly chosen one of `components`, which share a state type.

    Each component is paired with its maximum number of steps in one call, or None.
    """

    def __init__(self, components: Sequence[tuple[Chains, int | None]]) -> None:
        self._components, first = components, components[0][0]
        self.name, self.block_steps, self.max_tau = first.name, first.block_steps, first.max_tau

    def initialise_state(self, z: Floats) -> State:
        """Return the state of chains at the rows of `z`."""
        return self._components[0][0].initialise_state(z)

    def advance_chains(
        self, state: State, steps: int, rng: np.random.Generator
    ) -> tuple[State, Block]:
        """Return the state and the draws after at most `steps` steps of one component."""
        chains, max_steps = self._components[rng.choice(len(self._components))]
        return chains.advance_chains(state, min(steps, max_steps or steps), rng)
