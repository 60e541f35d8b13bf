"""A kernel combined with independent proposals for a few coordinates of known marginal."""

from dataclasses import dataclass, replace

import numpy as np

from retrodict.evaluation.target import Target
from retrodict.numerics.arrays import Array, Ints
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.probability.mixture import Mixture
from retrodict.sampling.chains import State
from retrodict.sampling.kernels.base import Kernel, Key, StepInfo, accept_proposals
from retrodict.sampling.tuning import ReferenceTuning

# A longer step suits the centre of a skewed marginal, but is rejected throughout its tails.
MAX_STEP_SIZE = 0.85


@dataclass(frozen=True, eq=False)
class MarginalJumpKernel(Kernel):
    """A step of `inner`, and a draw of `proposal` for the coordinates `indices`, in random order.

    The draws cross the tails and the separate modes of those coordinates' marginal.
    """

    inner: Kernel
    proposal: Mixture
    indices: Ints

    is_informed = True

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def needs_derivatives(self) -> bool:
        return self.inner.needs_derivatives

    def initialise_tuning(self, reference: LowRankGaussian) -> ReferenceTuning:
        return replace(self.inner.initialise_tuning(reference), max_step_size=MAX_STEP_SIZE)

    def draw_key(
        self, rng: np.random.Generator, shape: tuple[int, ...], tuning: ReferenceTuning
    ) -> Key:
        """Return whether the jump is first, the key of the jump, and that of `inner`."""
        count = shape[0]
        jump_key = self.proposal.sample(count, rng), rng.random(count)
        return np.full(count, rng.random() < 0.5), jump_key, self.inner.draw_key(rng, shape, tuning)

    def initialise_state(self, target: Target, positions: Array, tuning: ReferenceTuning) -> State:
        return self.inner.initialise_state(target, positions, tuning)

    def advance_state(
        self, key: Key, target: Target, state: State, tuning: ReferenceTuning
    ) -> tuple[State, StepInfo]:
        jump_first_mask, jump_key, inner_key = key
        if jump_first_mask[0]:
            state = self._propose_jump(jump_key, target, state, tuning)
            return self.inner.advance_state(inner_key, target, state, tuning)
        state, info = self.inner.advance_state(inner_key, target, state, tuning)
        return self._propose_jump(jump_key, target, state, tuning), info

    def _propose_jump(
        self, key: Key, target: Target, state: State, tuning: ReferenceTuning
    ) -> State:
        """Return the state after the Metropolis test of the proposals in `key`."""
        (values, uniform), positions = key, state.z.copy()
        positions[:, self.indices] = values
        proposed = self.inner.initialise_state(target, positions, tuning)
        log_density = self.proposal.compute_log_density
        log_ratio = log_density(state.z[:, self.indices]) - log_density(values)
        log_ratio += state.compute_energy_decrease(proposed)
        return accept_proposals(uniform, log_ratio, proposed, state)[0]
