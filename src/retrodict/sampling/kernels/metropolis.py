"""The Metropolis–Hastings kernel of a `Proposal`."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from retrodict.numerics.arrays import Array
from retrodict.numerics.backend import select_fields
from retrodict.probability.joint_prior import JointPrior
from retrodict.sampling.chains import State
from retrodict.sampling.kernels.base import Kernel, Key, StepInfo
from retrodict.sampling.kernels.proposals import Proposal
from retrodict.sampling.tuning import Tuning


class CurvatureTarget(Protocol):
    """The misfit of a `Target`, with the Gauss–Newton Hessian that some proposals need."""

    def compute_misfit(self, z: Array) -> Array:
        """Return the misfit at each row of `z`; infinite where the density is zero."""

    def compute_hessian_roots(self, z: Array) -> tuple[Array, Array]:
        """Return the misfit at the rows of `z`, and R with RᵀR = JᵀJ, shape (count, dim, dim)."""


@dataclass(frozen=True)
class Metropolis(Kernel):
    """Moves by `proposal`, which also supplies the initial `Tuning`.

    The `details` of a step are the proposed z and its misfit.
    """

    proposal: Proposal
    prior: JointPrior

    @property
    def name(self) -> str:
        return self.proposal.name

    def draw_key(self, rng: np.random.Generator, shape: tuple[int, ...], tuning: Tuning) -> Key:
        """Return one array, each row of which is a normal vector and one exponential number."""
        noise = rng.standard_normal((shape[0], shape[1] + 1))
        noise[:, -1] = rng.exponential(size=shape[0])
        return (noise,)

    def initialise_state(self, target: CurvatureTarget, positions: Array, tuning: Tuning) -> State:
        if self.proposal.needs_hessian:
            return State(positions, *target.compute_hessian_roots(positions))
        return super().initialise_state(target, positions, tuning)

    def advance_state(
        self, key: Key, target: CurvatureTarget, state: State, tuning: Tuning
    ) -> tuple[State, StepInfo]:
        (noise,) = key
        positions = self.proposal.propose(self.prior, tuning, state, noise[:, :-1])
        proposed = self.initialise_state(target, positions, tuning)
        correction = self.proposal.correction(self.prior, tuning, state, proposed)
        accepted_mask = state.compute_energy_decrease(proposed) + correction > -noise[:, -1]
        acceptance = 1.0 * accepted_mask
        info = StepInfo(acceptance, acceptance[:, None], 0 * acceptance, proposed[:2])
        return select_fields(accepted_mask, proposed, state), info
