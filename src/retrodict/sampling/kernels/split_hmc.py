"""Hamiltonian Monte Carlo split around a Gaussian (Shahbaba et al. 2014; Beskos et al. 2011).

The flow of the reference Gaussian is a rotation, and is integrated exactly. Only the remainder of
the energy enters the velocity updates (kicks), so the number of steps does not grow with the mesh.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from retrodict.evaluation.target import Target
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import get_backend, update_rows
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.sampling.chains import State
from retrodict.sampling.kernels.base import (
    Kernel,
    Key,
    StepInfo,
    accept_proposals,
    compute_acceptance_probability,
)
from retrodict.sampling.kernels.trajectories import DONE, FAILED, UNSTABLE, Integrator
from retrodict.sampling.shear import Shear
from retrodict.sampling.tuning import ReferenceTuning

QUARTER_TURN = 1.6  # after about π/2, a Gaussian's draw is independent of its start
MAX_STEPS = 256
HALF_STEP_FRACTION = 0.15  # of the trajectories, in which all steps are halved
INITIAL_STEP_SIZE = 0.3
TARGET_ACCEPTANCE = 0.85
TARGET_ACCEPTANCE_WITH_FORCE = 0.92  # steps are cheap with a surrogate force
FORCE_LENGTH_FACTOR = 1.15  # longer trajectories then offset the correlation from rejections
SUBDIVIDED_ACCEPTANCE = 0.6  # the factor on the tuning's acceptance if a step was subdivided


@dataclass(frozen=True, eq=False)
class HmcTuning(ReferenceTuning):
    """The step size and `length` of a trajectory, as angles, and the dynamics that it follows.

    `force` may be any cheaper density: the chain stays exact, since the target decides acceptance.
    With a `shear`, the trajectories and the reference are in its coordinates, and the states in z.
    """

    length: float = QUARTER_TURN
    shear: Shear | None = None
    force: Target | None = None

    def get_arrays(self) -> list[Floats]:
        return [*super().get_arrays(), np.array([self.length, self.force is None])]

    def with_force(self, force: Target | None) -> Self:
        """Return the tuning whose gradients come from `force`, or from the target if it is None."""
        acceptance = TARGET_ACCEPTANCE if force is None else TARGET_ACCEPTANCE_WITH_FORCE
        return replace(self, force=force, target_acceptances=np.array([acceptance]))

    def scale_length(self, fraction: float) -> Self:
        """Return the tuning whose trajectories have `fraction` of the length."""
        length = fraction * self.length
        return replace(self, length=length, step_sizes=np.minimum(self.step_sizes, length))

    def widen_reference(self) -> Self:
        """Return the tuning for a target with half the likelihood's power."""
        reference = replace(self.reference, scales=np.sqrt(2 / (1 + self.reference.scales**-2)))
        return replace(
            self, reference=reference, step_sizes=self.step_sizes / 2, length=QUARTER_TURN
        )

    def build_integrator(self, target: Target) -> Integrator:
        """Return the integrator of trajectories for `target`."""
        return Integrator(self.force or target, self.reference, self.shear)


@dataclass(frozen=True)
class SplitHmc(Kernel):
    """The split HMC kernel. A state's `extra` is the force's misfit, followed by its kick."""

    name = "split-hmc"
    needs_derivatives = True
    is_informed = True

    def initialise_tuning(self, reference: LowRankGaussian) -> HmcTuning:
        return HmcTuning(
            reference,
            np.array([INITIAL_STEP_SIZE]),
            np.array([TARGET_ACCEPTANCE]),
            max_step_size=1.25 * QUARTER_TURN,
            refits_reference=True,
        )

    def draw_key(self, rng: np.random.Generator, shape: tuple[int, ...], tuning: HmcTuning) -> Key:
        """Return each chain's whitened velocity, step count, step angle and uniform number."""
        noise, count, step_size = rng.standard_normal(shape), shape[0], tuning.step_sizes[0]
        # Lengths are randomised, and long ones more so, to avoid a periodic orbit in some
        # direction.
        jitter = min(0.1 * (tuning.length / QUARTER_TURN) ** 2, 0.6)
        length = tuning.length * rng.uniform(1 - jitter, 1 + jitter)
        length *= 1 if tuning.force is None else FORCE_LENGTH_FACTOR
        steps = int(np.clip(length / step_size + rng.random(), 1, MAX_STEPS))
        angle = min(length / steps, 2 * step_size, tuning.max_step_size)
        # Some points reject nearly every trajectory at the usual step, and would trap a chain.
        refinement = 2 if rng.random() < HALF_STEP_FRACTION else 1
        angles = angle / refinement * rng.uniform(0.9, 1.1, (count, 1))
        return noise, np.full(count, steps * refinement), angles, rng.random(count)

    def initialise_state(self, target: Target, positions: Array, tuning: HmcTuning) -> State:
        integrator = tuning.build_integrator(target)
        misfit, kick = integrator.evaluate_force(integrator.to_y(positions), positions)
        exact_misfit = misfit if tuning.force is None else target.compute_misfit(positions)
        return State(
            positions, exact_misfit, get_backend(positions).xp.column_stack([misfit, kick])
        )

    def advance_state(
        self, key: Key, target: Target, state: State, tuning: HmcTuning
    ) -> tuple[State, StepInfo]:
        noise, step_counts, angles, uniform = key
        xp, integrator = get_backend(state.z).xp, tuning.build_integrator(target)
        velocity = tuning.reference.scale_rows(noise, tuning.reference.scales)
        start = integrator.build_point(
            integrator.to_y(state.z), state.z, velocity, state.extra[:, 0], state.extra[:, 1:]
        )
        end, outcome, subdivided_mask = integrator.integrate_trajectory(start, angles, step_counts)
        done_mask = outcome == DONE
        log_ratio = xp.where(done_mask, start.energy - end.energy, -xp.inf)
        # Shorter steps do not avoid model failures, so those must not affect the tuning.
        acceptance = xp.where(
            outcome == FAILED,
            tuning.target_acceptances[0],
            compute_acceptance_probability(log_ratio),
        )
        acceptance = xp.where(
            subdivided_mask, SUBDIVIDED_ACCEPTANCE * xp.where(done_mask, acceptance, 1), acceptance
        )
        exact_misfit = end.misfit
        if tuning.force is not None:
            exact_misfit = update_rows(done_mask, target.compute_misfit, (end.z,), end.misfit)
            log_ratio = log_ratio + ((state.misfit - start.misfit) - (exact_misfit - end.misfit))
        proposed = State(end.z, exact_misfit, xp.column_stack([end.misfit, end.kick]))
        state, info = accept_proposals(uniform, log_ratio, proposed, state)
        # A phase point's energy has the force's misfit, which the target's replaces.
        energy = state.misfit + xp.where(
            info.acceptance > 0, end.energy - end.misfit, start.energy - start.misfit
        )
        diverging = 1.0 * (outcome == UNSTABLE)
        return state, StepInfo(info.acceptance, acceptance[:, None], diverging, energy=energy)
