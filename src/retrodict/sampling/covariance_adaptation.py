"""The `Adaptation` of a dense `Tuning`, which estimates the posterior's covariance."""

from dataclasses import dataclass

import numpy as np

from retrodict.numerics.arrays import Floats
from retrodict.sampling.chains import Block, State
from retrodict.sampling.runners.dense import DenseChains
from retrodict.sampling.warm_up import Window

MIN_WINDOW_BLOCKS = 8


@dataclass
class CovarianceAdaptation:
    """Refits the factor of `chains` after each of `window_count` windows of doubling length.

    A final short window tunes only the step size.
    """

    chains: DenseChains
    window_count: int = 4
    _window_index: int = 0

    def plan_window(self) -> range:
        """Return the update counts of the next window; empty after the final one."""
        if (index := self._window_index) > self.window_count:
            return range(0)
        steps = self.chains.window_steps * (2**index if index < self.window_count else 1)
        return range(max(MIN_WINDOW_BLOCKS, steps // self.chains.block_steps))

    def apply_window(self, window: Window) -> State:
        """Refit the factor to the draws of `window`, and return the state under the new one."""
        chains, tuning = self.chains, self.chains.tuning
        self._window_index += 1
        if self._window_index > self.window_count or not tuning.learns_factor:
            return window.state
        draws = chains.get_coordinates(Block.from_blocks(window.blocks).z)
        chains.tuning = tuning._replace(factor=_estimate_factor(tuning.factor, draws))
        return chains.initialise_state(window.state.z)


def _estimate_factor(factor: Floats, draws: Floats) -> Floats:
    """Return `factor` updated towards the within-chain covariance of `draws`.

    The update is shrunk according to the effective number of draws, estimated from their jumps.
    """
    dim = len(factor)
    centred = draws - draws.mean(axis=1, keepdims=True)
    y = np.linalg.solve(factor, centred.reshape(-1, dim).T).T.reshape(centred.shape)
    covariance = np.einsum("cni,cnj->ij", y, y, optimize=True) / y[..., 0].size
    scale = np.trace(covariance) / dim
    if not scale > 0:
        return factor
    effective_draws = np.sum(np.diff(y, axis=1) ** 2) / (4 * dim * scale)
    change = covariance / scale - np.eye(dim)
    weight = np.clip(1 - dim * (dim + 1) / (effective_draws * np.sum(change**2) + 1e-300), 0, 0.98)
    return factor @ np.linalg.cholesky(np.eye(dim) + weight * change)
