"""Chains within a subspace, as chains on all the unknowns."""

from dataclasses import dataclass

import numpy as np

from retrodict.numerics.arrays import Floats
from retrodict.sampling.chains import Block, State
from retrodict.sampling.kernels.split_hmc import SplitHmc
from retrodict.sampling.runners.staged import KernelChains


@dataclass
class LiftedChains:
    """`Chains` in z: `inner` moves within the subspace, and pCN on the prior in its complement."""

    inner: KernelChains
    basis: Floats
    correlation: float  # of the complement's pCN step
    name: str = SplitHmc.name
    block_steps: int = 8
    max_tau: float = 500.0

    def initialise_state(self, z: Floats) -> State:
        """Return the state at the rows of `z`, with the misfit of their projections."""
        return self.inner.initialise_state(z @ self.basis.T)._replace(z=z)

    def advance_chains(
        self, state: State, steps: int, rng: np.random.Generator
    ) -> tuple[State, Block]:
        """Return the state and the draws after `steps` steps in the subspace.

        Each draw's complement is one pCN step from that of `state`.
        """
        end, block, _ = self.inner.run_steps(state._replace(z=state.z @ self.basis.T), steps, rng)
        z = np.sqrt(1 - self.correlation**2) * rng.standard_normal(
            (*block.z.shape[:2], state.z.shape[1])
        )
        z += self.correlation * state.z[:, None]
        z += (block.z - z @ self.basis.T) @ self.basis
        return end._replace(z=z[:, -1]), block._replace(z=z)
