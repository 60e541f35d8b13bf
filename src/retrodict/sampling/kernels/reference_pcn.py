"""pCN about the reference Gaussian (Pinski et al. 2015), alone or between HMC trajectories."""

from dataclasses import dataclass, replace

import numpy as np

from retrodict.evaluation.target import Target
from retrodict.numerics.backend import get_backend
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.sampling.chains import State
from retrodict.sampling.kernels.base import Kernel, Key, StepInfo, accept_proposals
from retrodict.sampling.kernels.split_hmc import (
    QUARTER_TURN,
    TARGET_ACCEPTANCE,
    HmcTuning,
    SplitHmc,
)
from retrodict.sampling.tuning import ReferenceTuning

INITIAL_STEP_SIZE, PCN_ACCEPTANCE = 0.1, 0.3
MAX_STEP_SIZE = 0.95  # at 1, a chain would stay long in a tail that the reference lacks
PCN_MOVES = 2  # before a trajectory, and again after it
MAX_TRAJECTORY_LENGTH = 2 * QUARTER_TURN


@dataclass(frozen=True)
class ReferencePcn(Kernel):
    """Proposals that preserve the reference. The last of the step sizes is theirs."""

    name = "pcn"
    is_informed = True

    def initialise_tuning(self, reference: LowRankGaussian) -> ReferenceTuning:
        step_sizes, acceptances = np.array([INITIAL_STEP_SIZE]), np.array([PCN_ACCEPTANCE])
        return ReferenceTuning(reference, step_sizes, acceptances, MAX_STEP_SIZE)

    def advance_state(
        self, key: Key, target: Target, state: State, tuning: ReferenceTuning
    ) -> tuple[State, StepInfo]:
        (noise, uniform), reference = key, tuning.reference
        step, offset = min(tuning.step_sizes[-1], MAX_STEP_SIZE), state.z - reference.mean
        moved = np.sqrt(1 - step**2) * offset + step * reference.scale_rows(noise, reference.scales)
        proposed = self.initialise_state(target, reference.mean + moved, tuning)
        distance = reference.compute_squared_distance
        log_ratio = (
            state.compute_energy_decrease(proposed) + (distance(moved) - distance(offset)) / 2
        )
        return accept_proposals(uniform, log_ratio, proposed, state)


@dataclass(frozen=True, eq=False)
class SmoothedHmc(Kernel):
    """Split HMC with the gradients of `force`, a smoothed target, between pCN moves.

    The trajectories never enter a region that only the smoothing makes improbable, and the pCN
    moves do. A step's `acceptance` is that of its trajectory.
    """

    force: Target

    name = "smoothed split-hmc"
    is_informed = True

    def initialise_tuning(self, reference: LowRankGaussian) -> HmcTuning:
        tuning = SplitHmc().initialise_tuning(reference)
        return replace(
            tuning,
            step_sizes=np.append(tuning.step_sizes, INITIAL_STEP_SIZE),
            target_acceptances=np.array([TARGET_ACCEPTANCE, PCN_ACCEPTANCE]),
            force=self.force,
        )

    def draw_key(self, rng: np.random.Generator, shape: tuple[int, ...], tuning: HmcTuning) -> Key:
        """Return the key of the trajectory, followed by those of the pCN moves."""
        limited = replace(tuning, length=min(tuning.length, MAX_TRAJECTORY_LENGTH))
        pcn_keys = [ReferencePcn().draw_key(rng, shape, tuning) for _ in range(2 * PCN_MOVES)]
        return SplitHmc().draw_key(rng, shape, limited), *pcn_keys

    def advance_state(
        self, key: Key, target: Target, state: State, tuning: HmcTuning
    ) -> tuple[State, StepInfo]:
        xp, hmc, pcn_acceptance = get_backend(state.z).xp, SplitHmc(), 0.0
        for index, pcn_key in enumerate(key[1:]):
            if index == PCN_MOVES:
                start = hmc.initialise_state(target, state.z, tuning)
                end, info = hmc.advance_state(key[0], target, start, tuning)
                state = State(end.z, end.misfit, state.extra)
            state, pcn_info = ReferencePcn().advance_state(pcn_key, target, state, tuning)
            pcn_acceptance += pcn_info.tuning_acceptances / (2 * PCN_MOVES)
        acceptances = xp.hstack([info.tuning_acceptances, pcn_acceptance])
        return state, info._replace(tuning_acceptances=acceptances)
