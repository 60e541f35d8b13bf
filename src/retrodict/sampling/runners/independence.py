"""The independence sampler. No proposal depends on a chain, so a whole block is one batch."""

from dataclasses import dataclass

import numpy as np

from retrodict.evaluation.target import Target
from retrodict.numerics.arrays import Floats
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.sampling.amis import ProposalDensity
from retrodict.sampling.chains import Block, State


@dataclass
class IndependenceSampler:
    """Metropolis–Hastings with a fixed `proposal`. A state's extra is its log importance weight."""

    target: Target
    proposal: ProposalDensity
    name: str = "independence"
    block_steps: int = 1024
    max_tau: float = 150

    def initialise_state(self, z: Floats) -> State:
        misfit = self.target.compute_misfit(z)
        return State(
            z, misfit, -misfit - compute_half_square(z) - self.proposal.compute_log_density(z)
        )

    def advance_chains(
        self, state: State, steps: int, rng: np.random.Generator
    ) -> tuple[State, Block]:
        chain_count = len(state.z)
        proposed = self.initialise_state(self.proposal.sample(chain_count * steps, rng))
        thresholds = (proposed.extra + rng.exponential(size=chain_count * steps)).tolist()
        candidates = State(*(np.concatenate(pair) for pair in zip(proposed, state, strict=True)))
        log_weights, visited = candidates.extra.tolist(), []
        for chain in range(chain_count):
            current = chain_count * steps + chain
            for i in range(chain * steps, (chain + 1) * steps):
                if thresholds[i] > log_weights[current]:
                    current = i
                visited.append(current)
        index = np.reshape(visited, (chain_count, steps))
        accepted = 1.0 * (index == np.arange(index.size).reshape(index.shape))
        z, misfit = self.target.lift_points(candidates.z[index], candidates.misfit[index], rng)
        block = Block(z, misfit, accepted, np.zeros(index.shape))
        return State(*(array[index[:, -1]] for array in candidates)), block
