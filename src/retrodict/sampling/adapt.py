"""The `Adaptation` of a `ReferenceTuning`: its stride or length, reference and coordinates."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from retrodict.evaluation.target import Target
from retrodict.numerics.arrays import Floats
from retrodict.numerics.randomised import Eigenpairs
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.sampling.chains import Block, State
from retrodict.sampling.kernels.split_hmc import INITIAL_STEP_SIZE, QUARTER_TURN, HmcTuning
from retrodict.sampling.refit import ReferenceFit, refit_reference
from retrodict.sampling.runners.staged import KernelChains
from retrodict.sampling.shear import Axes, fit_shear
from retrodict.sampling.tuning import ReferenceTuning
from retrodict.sampling.warm_up import Window, run_warm_up
from retrodict.sampling.warp import Warp, WarpedTarget
from retrodict.storage.checkpoint import compute_digest

WINDOW_STEPS = (12, 24, 48, 96, 192, 384, 768)  # of each chain
FINAL_UPDATE_COUNTS = range(40, 88, 2)  # of the last window, which tunes only the step sizes
STANDARD_WINDOW_COUNT = 4  # more run only for a long run, or while the misfit still drifts
HESSIAN_COUNT = 8  # averaged for a new subspace
MAX_DENSE_DIM = 256  # up to this, the reference is fitted in every direction
MAX_SHORT_TRAJECTORY_STEPS = 7  # such short trajectories gain little from a better reference
# The rotation of the slower directions in one trajectory; a larger one would repeat extreme values.
TARGET_ANGLE = 1.3
MAX_REMAINDER_FRACTION = 0.6  # of the gradients' remainder, after a first shear
INITIAL_STRIDE, MAX_STRIDE = 4, 128
MAX_TRAJECTORY_LENGTH = 16 * QUARTER_TURN
MAX_REFIT_ELEMENTS = 2**24

Curvature = Callable[[Floats], Eigenpairs]  # the mean Gauss–Newton Hessian over rows of z


@dataclass
class ReferenceAdaptation:
    """Adapts the stride and the reference of `chains`, in windows of doubling length.

    `curvature` adapts the subspace.
    """

    chains: KernelChains
    rng: np.random.Generator
    curvature: Curvature | None = None
    has_ended_early: bool = field(default=False, init=False)  # with the initial reference kept
    # The latest reference in the coordinates z.
    _unwarped_reference: LowRankGaussian | None = field(default=None, init=False)

    def tune_chains(self, z: Floats, ess: int) -> State:
        """Return the state after a warm-up from the rows of `z`, for a run to the target `ess`."""
        self._ess, self._history = ess, z[:0]
        self._window_index, self._final_index = 0, len(WINDOW_STEPS)
        return run_warm_up(self.chains, z, self, self.rng)

    def plan_window(self) -> range:
        """Return the update counts of the next window; empty after the final one."""
        if self._window_index < self._final_index:
            return range(0, 2 * WINDOW_STEPS[self._window_index], 2)
        return FINAL_UPDATE_COUNTS if self._window_index == self._final_index else range(0)

    def apply_window(self, window: Window) -> State:
        """Adapt to the last 3/4 of the draws of `window`, and return the new state."""
        chains, state, steps = self.chains, window.state, len(window.blocks)
        chains.tuning = average_step_sizes(window)
        if self._window_index < self._final_index:
            block = Block.from_blocks(window.blocks[steps // 4 :])
            self._adapt_to_jumps(block.z)
            state, is_last = self._adapt_geometry(state, block, steps)
            if is_last or self._window_index + 1 == self._final_index:
                self._final_index = self._window_index + 1
                chains.tuning = chains.tuning.finalise_moves()
        self._window_index += 1
        return state

    def _adapt_geometry(self, state: State, block: Block, steps: int) -> tuple[State, bool]:
        """Refit to `block`, of a window of `steps`; return the state and whether to stop."""
        is_last = (
            self._window_index + 1 >= STANDARD_WINDOW_COUNT
            and not _is_drifting(block.misfit)
            and self._get_ess_per_step() * steps > self._ess
        )
        if self.chains.tuning.refits_reference and self._window_index:
            new_draws = self._to_z(block.z.reshape(-1, block.z.shape[-1]))
            self._history = np.vstack([self._history[len(self._history) // 2 :], new_draws])
            positions = self._to_z(state.z)
            self._refit_reference(self._history[:: -(-self._history.size // MAX_REFIT_ELEMENTS)])
            state = self.chains.initialise_state(self._from_z(positions))
        return state, is_last

    def _adapt_to_jumps(self, z: Floats) -> None:
        """Adapt the length of a step so that the slow directions of the draws `z` decorrelate."""
        monitored = z[..., :: -(-z.shape[-1] // MAX_DENSE_DIM)]
        if z.shape[-1] > MAX_DENSE_DIM:
            basis = self.chains.tuning.reference.basis
            monitored = np.concatenate([monitored[..., :32], z @ basis[:64].T], -1)
        jumps = np.diff(monitored, axis=1)
        if jumps.any(axis=-1).sum() >= 8:
            self._adapt_length(jumps, monitored.var(axis=(0, 1)))

    def _adapt_length(self, jumps: Floats, variances: Floats) -> None:
        """Adapt the stride to `jumps` (chains, steps, directions) of draws with `variances`."""
        relative_jump = np.median((jumps**2).mean(axis=(0, 1)) / variances)
        stride = self.chains.stride * min(0.5 / relative_jump, 2)
        self.chains.stride = int(np.clip(stride, 1, MAX_STRIDE))

    def _refit_reference(self, z: Floats) -> None:
        """Refit the reference to the draws `z`, unless too few have distinct, finite gradients."""
        chains, dim, index = self.chains, z.shape[1], self._window_index
        gradients = chains.evaluator.run_stage(
            compute_digest("gradients", z), lambda: self._get_force().compute_gradients(z)
        )[1]
        finite_mask = np.isfinite(gradients).all(axis=1)
        if len(np.unique(z[finite_mask, 0])) < 16:
            return
        z, gradients = z[finite_mask], gradients[finite_mask] + z[finite_mask]
        previous = self._unwarped_reference or chains.tuning.reference
        if self.curvature is not None and index <= 2 and dim > MAX_DENSE_DIM:
            points = z[self.rng.permutation(len(z))[: HESSIAN_COUNT * index]]
            previous = LowRankGaussian.from_hessian(previous.mean, self.curvature(points))
        elif dim <= MAX_DENSE_DIM:
            previous = _complete_basis(previous)
        fit = refit_reference(previous, z, gradients)
        self._unwarped_reference = fit.reference
        chains.tuning = replace(chains.tuning, reference=fit.reference)
        self._refit_coordinates(fit, z, gradients)

    def _refit_coordinates(self, fit: ReferenceFit, z: Floats, gradients: Floats) -> None:
        """Change the coordinates if that improves on `fit` to `z` and the energy's `gradients`."""

    def _get_force(self) -> Target:
        """Return the density in z to whose gradients the reference is fitted."""
        return self.chains.target

    def _get_ess_per_step(self) -> int:
        """Return the effective draws of the final run that one step of a window suffices for."""
        return 12

    def _to_z(self, rows: Floats) -> Floats:
        """Return `rows`, which are in the coordinates of the chains, as z."""
        return rows

    def _from_z(self, z: Floats) -> Floats:
        """Return the rows of `z` in the coordinates of the chains."""
        return z


@dataclass
class TrajectoryAdaptation(ReferenceAdaptation):
    """Adapts an `HmcTuning`: its length in place of the stride, and also its coordinates.

    `is_separable` means that each entry of z is one parameter, which allows a warp. A shear may run
    along any of `axes`. The warm-up ends early if trajectories are short; a second runs in full.
    """

    is_separable: bool = False
    axes: Axes | None = None
    _warp: Warp | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._unwarped_target = self.chains.target

    def tune_chains(self, z: Floats, ess: int) -> State:
        self._may_end_early = not self.has_ended_early and not (
            self.axes and self.axes.needs_shear(self.chains.tuning.reference)
        )
        self.has_ended_early = False
        return super().tune_chains(z, ess)

    def _adapt_geometry(self, state: State, block: Block, steps: int) -> tuple[State, bool]:
        tuning = self.chains.tuning
        max_steps = MAX_SHORT_TRAJECTORY_STEPS * (1 + bool(tuning.force))
        is_short = (
            tuning.length < 1.25 * QUARTER_TURN
            and tuning.length / tuning.step_sizes[0] <= max_steps
        )
        may_end = self._may_end_early and self._window_index < 2
        if is_short and may_end and not _is_drifting(block.misfit):
            self.has_ended_early = True
            return state, True
        state, is_last = super()._adapt_geometry(state, block, steps)
        # Gaining or losing a shear needs one more window.
        return state, is_last and (tuning.shear is None) == (self.chains.tuning.shear is None)

    def _adapt_length(self, jumps: Floats, variances: Floats) -> None:
        """Adapt the trajectory length, so that the slower directions rotate by `TARGET_ANGLE`."""
        moved_mask, tuning = jumps.any(axis=-1), self.chains.tuning
        correlation = 1 - (jumps[moved_mask] ** 2).mean(axis=0) / (2 * variances)
        standard_error = (1.3 if len(correlation) > 8 else 0.5) / np.sqrt(moved_mask.sum())
        angle = np.arccos(np.clip(np.quantile(correlation, 0.9) - standard_error, -1, 1))
        growth = np.clip(TARGET_ANGLE / max(angle, 1e-3), 0.7, 1.6)
        length = float(np.clip(tuning.length * growth, QUARTER_TURN, MAX_TRAJECTORY_LENGTH))
        self.chains.tuning = replace(tuning, length=length)

    def _refit_coordinates(self, fit: ReferenceFit, z: Floats, gradients: Floats) -> None:
        chains, (count, dim) = self.chains, z.shape
        chains.target, self._warp = self._unwarped_target, None
        self._refit_shear(z, gradients)
        may_warp = self.is_separable and dim <= MAX_DENSE_DIM and count >= max(100, 2 * dim)
        if not may_warp or chains.tuning.shear or chains.tuning.force is not None:
            return
        warp, warped_fit = _fit_warp(fit.reference, z, gradients)
        # A warp curves a narrow ridge, so it is used only if it reduces the divergence.
        if warped_fit.divergence < fit.divergence - 0.02:
            chains.target, self._warp = WarpedTarget(chains.target, warp), warp
            chains.tuning = replace(chains.tuning, reference=warped_fit.reference)

    def _refit_shear(self, z: Floats, gradients: Floats) -> None:
        """Refit or remove the shear, for the draws `z` and the energy's `gradients`.

        A first shear resets the length and step size, which would otherwise be too conservative.
        """
        if self.axes is None or not len(self.axes.rows):
            return
        tuning = self.chains.tuning
        max_fraction = 1 if tuning.shear else MAX_REMAINDER_FRACTION
        fit = fit_shear(self.axes, tuning.reference, z, gradients, max_fraction)
        if fit and not tuning.shear:
            step_sizes = np.maximum(tuning.step_sizes, INITIAL_STEP_SIZE)
            tuning = replace(tuning, length=QUARTER_TURN, step_sizes=step_sizes)
        shear, reference = fit or (None, tuning.reference)
        self.chains.tuning = replace(tuning, shear=shear, reference=reference)

    def _get_force(self) -> Target:
        return self.chains.tuning.force or self._unwarped_target

    def _get_ess_per_step(self) -> int:
        if self.chains.tuning.shear:  # tails need longer windows
            return 4
        return 6 if self._warp else super()._get_ess_per_step()

    def _to_z(self, rows: Floats) -> Floats:
        return self._warp(rows)[0] if self._warp else rows

    def _from_z(self, z: Floats) -> Floats:
        return self._warp.apply_inverse(z) if self._warp else z


def build_adaptation(
    chains: KernelChains,
    rng: np.random.Generator,
    curvature: Curvature | None,
    is_separable: bool,
    axes: Axes | None,
) -> ReferenceAdaptation:
    """Return the adaptation for the tuning of `chains`, and set their initial stride.

    The other parameters are the fields of `TrajectoryAdaptation`.
    """
    if isinstance(chains.tuning, HmcTuning):
        return TrajectoryAdaptation(chains, rng, curvature, is_separable, axes)
    chains.stride = INITIAL_STRIDE
    return ReferenceAdaptation(chains, rng, curvature)


def average_step_sizes(window: Window) -> ReferenceTuning:
    """Return the last tuning of `window`, with geometric mean step sizes over its second half."""
    sizes = [tuning.step_sizes for tuning in window.tunings[len(window.tunings) // 2 :]]
    return replace(window.tunings[-1], step_sizes=np.exp(np.log(sizes).mean(axis=0)))


def _fit_warp(
    reference: LowRankGaussian, z: Floats, gradients: Floats
) -> tuple[Warp, ReferenceFit]:
    """Return the warp of the draws `z`, and `reference` refitted in it to their `gradients`."""
    warp = Warp.from_draws(z)
    y = warp.apply_inverse(z)
    _, derivative, log_derivative_slope = warp(y)
    mean_derivative = np.exp(np.log(derivative).mean(axis=0))
    root = reference.basis.T * reference.scales / mean_derivative[:, None]
    initial = LowRankGaussian.from_covariance(y.mean(axis=0), np.eye(z.shape[1]), root)
    return warp, refit_reference(initial, y, gradients * derivative - log_derivative_slope)


def _complete_basis(gaussian: LowRankGaussian) -> LowRankGaussian:
    """Return the same `gaussian`, with a basis of the whole space."""
    rank, dim = gaussian.basis.shape
    complement = (
        np.linalg.qr(gaussian.basis.T, mode="complete")[0].T[rank:] if rank else np.eye(dim)
    )
    return LowRankGaussian(
        gaussian.mean,
        np.vstack([gaussian.basis, complement]),
        np.r_[gaussian.scales, np.ones(dim - rank)],
    )


def _is_drifting(misfit: Floats) -> bool:
    """Return whether the mean of `misfit`, shape (chains, steps), differs between its halves."""
    early, late = np.array_split(misfit, 2, axis=1)
    return bool(abs(early.mean() - late.mean()) > 1.5 * np.median(late.std(axis=1)) + 1)
