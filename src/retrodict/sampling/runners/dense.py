"""The base of the runners whose kernels have a dense `Tuning`."""

from abc import ABC, abstractmethod

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.caches import DropsCaches
from retrodict.sampling.chains import Block, State
from retrodict.sampling.kernels.base import Kernel
from retrodict.sampling.tuning import Tuning


class DenseChains(DropsCaches, ABC):
    """Chains of `kernel` on `posterior`, which are compiled whole if the model is traceable."""

    name: str
    posterior: Posterior
    kernel: Kernel
    tuning: Tuning
    block_steps: int
    window_steps: int  # in the first window of the warm-up
    max_tau: float

    @abstractmethod
    def initialise_state(self, z: Floats) -> State:
        """Return the state of chains at the rows of `z`."""

    @abstractmethod
    def advance_chains(
        self, state: State, steps: int, rng: np.random.Generator
    ) -> tuple[State, Block]:
        """Return the state after `steps` steps from `state`, and the draws."""

    def get_coordinates(self, z: Floats) -> Floats:
        """Return `z` in the coordinates in which the factor is a square root of the covariance."""
        return z

    def run_tuning_block(
        self, state: State, rng: np.random.Generator
    ) -> tuple[State, Block, Array]:
        """Return the state, the draws and the mean acceptance of one block from `state`."""
        state, block = self.advance_chains(state, self.block_steps, rng)
        return state, block, block.acceptance.mean()

    def _draw_keys(self, state: State, steps: int, rng: np.random.Generator) -> Array:
        """Return the single key array of `steps` steps, shape (steps, chains, ...)."""
        chain_count, dim = state.z.shape
        (rows,) = self.kernel.draw_key(rng, (steps * chain_count, dim), self.tuning)
        return rows.reshape(steps, chain_count, -1)
