"""The warm-up of `TransportedPcn`, which fits its reference and its proposal to draws alone."""

from dataclasses import dataclass, field, replace

import numpy as np

from retrodict.numerics.arrays import Floats, Ints
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.probability.mixture import Mixture
from retrodict.sampling.adapt import average_step_sizes
from retrodict.sampling.amis import build_defensive_proposal
from retrodict.sampling.chains import Block, State
from retrodict.sampling.diagnostics import compute_mean_ess
from retrodict.sampling.fitting import refit_mixture
from retrodict.sampling.kernels.transported_pcn import TransportedTuning
from retrodict.sampling.runners.staged import KernelChains
from retrodict.sampling.warm_up import Window

WINDOW_STEPS = (12, 24, 48, 96, 192, 384)  # of each chain
FINAL_UPDATE_COUNTS = range(20, 32)  # of the last window, which tunes only the step sizes
WARM_UP_MOVE_COUNT = 2
MIN_WINDOW_ESS = 80  # to end the warm-up
INITIAL_STEP_SIZE, MAX_STEP_SIZE = 0.7, 0.97
TARGET_ACCEPTANCES = (0.25, 0.3)  # of a jump, and of a normal step
HYPERPARAMETER_INFLATION = 1.15  # of their sds, since a reference that is too narrow traps chains
LINEARISED_WEIGHT = 0.15  # of the approximate marginal, in the proposal


class TransportedChains(KernelChains):
    """Chains of `TransportedPcn`, whose tuning blocks hold y in place of z."""

    def run_tuning_block(
        self, state: State, rng: np.random.Generator
    ) -> tuple[State, Block, Floats]:
        state, block, acceptances = super().run_tuning_block(state, rng)
        return state, block._replace(z=state.extra[:, None, :-2]), acceptances


def initialise_tuning(
    reference: LowRankGaussian, axes: Floats, proposal: Mixture
) -> TransportedTuning:
    """Return the tuning before the warm-up. The rows of `axes` extend the basis of `reference`."""
    basis, scales = np.vstack([reference.basis, axes]), np.r_[reference.scales, np.ones(len(axes))]
    return TransportedTuning(
        LowRankGaussian(reference.mean, basis, scales),
        np.full(len(TARGET_ACCEPTANCES), INITIAL_STEP_SIZE),
        np.array(TARGET_ACCEPTANCES),
        MAX_STEP_SIZE,
        proposal=proposal,
        move_count=WARM_UP_MOVE_COUNT,
    )


@dataclass
class TransportedAdaptation:
    """The `Adaptation` of `chains`, in windows of doubling length until one has enough draws.

    The hyperparameters are the entries `latent_indices` of y, and `marginal` approximates their
    density. The rest of the reference is fitted along the orthonormal rows of `axes`.
    """

    chains: KernelChains
    latent_indices: Ints
    marginal: Mixture
    axes: Floats
    tau: float = field(default=np.inf, init=False)  # the moves for an effective draw, at the end
    _window_index: int = field(default=0, init=False)
    _final_index: int = field(default=len(WINDOW_STEPS), init=False)

    def plan_window(self) -> range:
        if self._window_index < self._final_index:
            return range(WINDOW_STEPS[self._window_index])
        return FINAL_UPDATE_COUNTS if self._window_index == self._final_index else range(0)

    def apply_window(self, window: Window) -> State:
        self.chains.tuning = average_step_sizes(window)
        if 0 < self._window_index < self._final_index:
            y = Block.from_blocks(window.blocks).z
            monitored = np.concatenate([y[..., self.latent_indices], y @ self.axes.T], axis=-1)
            ess = float(np.quantile(compute_mean_ess(np.moveaxis(monitored, -1, 0)), 0.25))
            rows = y.reshape(-1, y.shape[-1])
            self.tau = len(rows) * WARM_UP_MOVE_COUNT / ess
            self._refit_tuning(rows, min(ess, len(rows)))
            if ess > MIN_WINDOW_ESS:
                self._final_index = self._window_index + 1
        self._window_index += 1
        return window.state

    def _refit_tuning(self, y: Floats, ess: float) -> None:
        """Fit the reference and the proposal to the rows of `y`, worth `ess` independent draws."""
        indices, latent = self.latent_indices, y[:, self.latent_indices]
        previous = self.chains.tuning.reference
        latent_axes = np.zeros((len(indices), y.shape[1]))
        latent_axes[np.arange(len(indices)), indices] = 1
        # The previous covariance counts as a few draws, which keeps this one positive definite.
        weight, previous_root = (
            ess / (ess + 2 * len(indices)),
            previous.scale_rows(latent_axes, previous.scales),
        )
        covariance = weight * HYPERPARAMETER_INFLATION**2 * np.atleast_2d(np.cov(latent.T))
        covariance += (1 - weight) * previous_root @ previous_root.T
        values, vectors = np.linalg.eigh(covariance)
        others = y.copy()
        others[:, indices] = 0
        fit = fit_shrunk_gaussian(others, self.axes, ess)
        reference = LowRankGaussian(
            fit.mean + latent.mean(axis=0) @ latent_axes,
            np.vstack([vectors.T @ latent_axes, fit.basis]),
            np.r_[np.sqrt(values), fit.scales],
        )
        normal = Mixture(latent.mean(axis=0)[None], (vectors * np.sqrt(values))[None], np.zeros(1))
        mixture = refit_mixture(normal, latent, np.full(len(latent), ess / len(latent)))
        proposal = build_defensive_proposal(mixture, self.marginal, LINEARISED_WEIGHT)
        self.chains.tuning = replace(self.chains.tuning, reference=reference, proposal=proposal)


def fit_shrunk_gaussian(rows: Floats, axes: Floats, ess: float) -> LowRankGaussian:
    """Return the standard normal, changed only where `rows` differ from it by more than chance.

    `rows` have `ess` effective draws. The variances along the span of `axes` are kept if they are
    outside the Marchenko–Pastur range. The mean there, and that elsewhere, is James and Stein's.
    """
    mean, rank = rows.mean(axis=0), len(axes)
    values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(axes @ rows.T)))
    spread = np.sqrt(rank / ess)
    significant_mask = np.abs(np.sqrt(np.maximum(values, 0)) - 1) > spread
    # A variance is underestimated by up to this much, and is then corrected towards 1.
    scales = np.sqrt(np.maximum(values, 0)) + np.where(values < 1, spread / 2, 0)
    inside = (axes @ mean) @ axes
    shrunk = sum(
        part * max(1 - count / ess / max(part @ part, 1e-300), 0)
        for part, count in [(inside, rank), (mean - inside, len(mean) - rank)]
    )
    scales = np.where(significant_mask, scales, 1)
    return LowRankGaussian(np.asarray(shrunk), vectors.T @ axes, scales)
