"""The kernel for piecewise constant fields: an exact trajectory, and moves of other unknowns."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.backend import select_fields
from retrodict.probability.field_hierarchy import list_hyperparameters
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.probability.step_fields import StepFields
from retrodict.sampling.chains import State
from retrodict.sampling.kernels.base import Kernel, Key, StepInfo, accept_proposals
from retrodict.sampling.kernels.threshold_trajectories import ThresholdTrajectories, compute_moments
from retrodict.sampling.tuning import ReferenceTuning

DURATION_RANGE = (1.2, 2.4)  # of a trajectory, as an angle
MAX_SEPARATE_SCALARS = 8  # other unknowns, up to which each has its own move
SWEEP_COUNT = 2  # of the moves, for each trajectory
INITIAL_STEP_SIZE, MAX_STEP_SIZE, TARGET_ACCEPTANCE = 0.1, 0.95, 0.35


class _Move(NamedTuple):
    """A pCN step in the entries `indices` of z."""

    indices: Ints
    is_centred: bool = False  # whether the cells keep their Gaussian values instead of their z


@dataclass(frozen=True, eq=False)
class ThresholdHmc(Kernel):
    """A trajectory of the cells of `steps`, and pCN moves, in random order. Only for NumPy.

    One move changes all unknowns, so that several cells can cross at once. The others change those
    that are no cells, and a hyperparameter is moved both with and without the Gaussian values
    (Yu and Meng 2011). `effects` are those of `ThresholdTrajectories`, for the untempered
    posterior. `target` is a `Posterior`, and a state's `extra` holds the residuals.
    """

    steps: StepFields
    effects: Floats

    name = "threshold hmc"

    @cached_property
    def _moves(self) -> list[_Move]:
        prior = self.steps.prior
        entries = np.arange(prior.dim)
        hyperparameters = [entries[prior.layout.slices[k]] for k in list_hyperparameters(prior)]
        latent = np.concatenate([entries[:0], *hyperparameters])
        others = np.setdiff1d(entries, np.r_[self.steps.indices, latent])

        def split_entries(indices: Ints) -> list[Ints]:
            """Return `indices` as one block, or as one for each if they are few."""
            return list(indices[:, None]) if len(indices) <= MAX_SEPARATE_SCALARS else [indices]

        moves = [_Move(i) for i in [entries, *split_entries(others), *split_entries(latent)]]
        return moves + [_Move(i, True) for i in split_entries(latent) if self.steps.has_parents]

    @cached_property
    def _shared_moments(self) -> tuple[Floats, Floats, Floats]:
        """The moments of all chains, if the fields have no parents."""
        return compute_moments(self.steps, np.zeros((1, self.steps.prior.dim)))

    def initialise_tuning(self, reference: LowRankGaussian) -> ReferenceTuning:
        ones = np.ones(len(self._moves))
        return ReferenceTuning(
            reference, INITIAL_STEP_SIZE * ones, TARGET_ACCEPTANCE * ones, MAX_STEP_SIZE
        )

    def draw_key(self, rng: np.random.Generator, shape: tuple[int, ...], tuning: object) -> Key:
        """Return a seed for each chain, since the number of events is not known in advance."""
        return (rng.integers(2**31, size=shape[0]),)

    def initialise_state(self, target: Posterior, positions: Floats, tuning: object) -> State:
        residuals = target.compute_residuals(positions)
        return State(positions, target.compute_residual_misfit(residuals), residuals)

    def advance_state(
        self, key: Key, target: Posterior, state: State, tuning: ReferenceTuning
    ) -> tuple[State, StepInfo]:
        rng, move_count = np.random.default_rng(key[0]), len(self._moves)
        acceptances = np.zeros((len(state.z), move_count))
        for index in rng.permutation(SWEEP_COUNT * move_count + 1):
            if index == SWEEP_COUNT * move_count:
                state, moved_mask = self._follow_trajectory(target, state, rng)
                continue
            index %= move_count
            step = tuning.step_sizes[index]
            state, info = self._propose_move(self._moves[index], step, target, state, rng)
            acceptances[:, index] += info.tuning_acceptances[:, 0] / SWEEP_COUNT
        return state, StepInfo(1.0 * moved_mask, acceptances, np.zeros(len(state.z)))

    def _follow_trajectory(
        self, target: Posterior, state: State, rng: np.random.Generator
    ) -> tuple[State, Floats]:
        """Return the state after one trajectory, and a mask of the chains that moved."""
        steps, effects = self.steps, np.sqrt(target.power) * self.effects
        moments = compute_moments(steps, state.z) if steps.has_parents else self._shared_moments
        motion = ThresholdTrajectories(target, steps, effects, moments, state.z, state.extra, rng)
        z = motion.integrate_motion(rng.uniform(*DURATION_RANGE))
        # The table of thresholds can miss a very narrow interval, so the transform has to agree.
        x = target.prior.transform_latent(z)
        valid_mask = (x[:, steps.indices] == motion.x[:, steps.indices]).all(axis=1)
        valid_mask &= motion.starts_in_table & (np.abs(z) < target.max_abs_z).all(axis=1)
        end = State(z, motion.misfit, motion.residuals)
        return select_fields(valid_mask, end, state), valid_mask

    def _propose_move(
        self, move: _Move, step: float, target: Posterior, state: State, rng: np.random.Generator
    ) -> tuple[State, StepInfo]:
        """Return the outcome of the Metropolis test of `move`, with the step size `step`."""
        z, noise = state.z.copy(), rng.standard_normal((len(state.z), len(move.indices)))
        z[:, move.indices] = np.sqrt(1 - step**2) * z[:, move.indices] + step * noise
        log_ratio: Floats = np.zeros(len(z))
        if move.is_centred:
            moved, log_ratio = self.steps.preserve_gaussian_values(state.z, z)
            log_ratio, z = log_ratio + compute_half_square(z) - compute_half_square(moved), moved
        proposed = self.initialise_state(target, z, None)
        log_ratio += state.misfit - proposed.misfit
        return accept_proposals(rng.random(len(z)), log_ratio, proposed, state)
