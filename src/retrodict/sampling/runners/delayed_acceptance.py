"""Delayed acceptance (Christen and Fox 2005), with a whole subchain as the first stage."""

from dataclasses import dataclass

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Floats
from retrodict.numerics.backend import select_fields
from retrodict.sampling.chains import Block, Chains, State


@dataclass
class DelayedAcceptance:
    """Chains that are exact for `full`.

    Each proposal is `subchain_steps` steps of `inner`, which samples an approximation. A state's
    `extra` is the inner state's misfit, followed by the inner state's `extra`.
    """

    full: Posterior
    inner: Chains
    subchain_steps: int
    name: str = "delayed-acceptance"
    block_steps: int = 8
    max_tau: float = 50

    def initialise_state(self, z: Floats) -> State:
        return self._pack_state(self.inner.initialise_state(z), self.full.compute_misfit(z))

    def _pack_state(self, inner: State, misfit: Floats) -> State:
        """Return the outer state for the state `inner`, with the full model's `misfit`."""
        self._inner_shape = inner.extra.shape
        extra = np.column_stack([inner.misfit, inner.extra.reshape(len(misfit), -1)])
        return State(inner.z, misfit, extra)

    def advance_chains(
        self, state: State, steps: int, rng: np.random.Generator
    ) -> tuple[State, Block]:
        records = []
        for _ in range(steps):
            current = State(
                state.z, state.extra[:, 0], state.extra[:, 1:].reshape(self._inner_shape)
            )
            proposed, _ = self.inner.advance_chains(current, self.subchain_steps, rng)
            moved_mask = (proposed.z != current.z).any(axis=1)
            misfit = np.full(len(current.z), np.inf)
            misfit[moved_mask] = self.full.compute_misfit(proposed.z[moved_mask])
            # The subchain is reversible for the approximation, so only its error enters the ratio.
            log_ratio = (state.misfit - current.misfit) - (misfit - proposed.misfit)
            accepted_mask = log_ratio > -rng.exponential(size=len(misfit))
            state = select_fields(accepted_mask, self._pack_state(proposed, misfit), state)
            records.append([state.z, state.misfit, 1.0 * accepted_mask, 0.0 * accepted_mask])
        return state, Block.from_steps(records)
