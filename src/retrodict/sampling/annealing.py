"""Draws of a cheap target in up to a few hundred dimensions, by tempering with split HMC moves."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from retrodict.numerics.arrays import Flags, Floats
from retrodict.numerics.backend import select_fields
from retrodict.numerics.randomised import Eigenpairs
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.sampling.chains import State
from retrodict.sampling.kernels.split_hmc import SplitHmc
from retrodict.sampling.weights import find_tempering_exponent, resample_indices

ESS_FRACTION = 0.5  # of the particles, after each increase of the power
MAX_STAGES = 200
STAGE_HESSIAN_POINTS, FINAL_HESSIAN_POINTS = 6, 24
BURN_IN_MOVES, MOVES_PER_DRAW = 3, 2
INITIAL_STEP_SIZE, MIN_STEP_SIZE = 0.6, 0.15
JITTER = 0.03  # in standard deviations of the reference


class CurvedTarget(Protocol):
    """A `Target` with a Gauss–Newton Hessian."""

    @property
    def dim(self) -> int: ...

    def compute_gradients(self, z: Floats) -> tuple[Floats, Floats]:
        """Return the misfit and its gradient at each row of `z`."""

    def compute_mean_hessian(self, z: Floats) -> Floats:
        """Return the misfit's mean Gauss–Newton Hessian over the rows of `z`, shape (dim, dim)."""

    def find_feasible_points(self, z: Floats) -> Flags:
        """Return the mask of the rows of `z` outside which the density is zero."""


@dataclass(frozen=True)
class _TemperedTarget:
    """The misfit of `target` times `power`."""

    target: CurvedTarget
    power: float

    def compute_gradients(self, z: Floats) -> tuple[Floats, Floats]:
        """Return the tempered misfit and its gradient at each row of `z`."""
        misfit, gradient = self.target.compute_gradients(z)
        return self.power * misfit, self.power * gradient


class _Population:
    """Particles that start from the prior, and the tuning of their moves."""

    def __init__(self, target: CurvedTarget, count: int, rng: np.random.Generator) -> None:
        self._target, self._rng, self._kernel, self.power = target, rng, SplitHmc(), 0.0
        self.z = rng.standard_normal((count, target.dim))
        self._misfit = target.compute_gradients(self.z)[0]
        if (feasible_mask := target.find_feasible_points(self.z)).any():
            self._misfit[~feasible_mask] = np.inf
        tuning = self._kernel.initialise_tuning(LowRankGaussian.from_prior(target.dim))
        self.tuning = replace(tuning, step_sizes=np.array([INITIAL_STEP_SIZE]))
        self._state: State | None = None

    def raise_power(self, is_last: bool) -> None:
        """Raise the power as far as the weights allow, or to 1 if `is_last`; and resample."""
        finite_mask, increment = np.isfinite(self._misfit), 1 - self.power
        if not finite_mask.any():
            self.power = 1.0
            return
        if not is_last:
            target_ess = ESS_FRACTION * finite_mask.sum()
            increment = find_tempering_exponent(-self._misfit, target_ess, increment)
        self.z = self.z[resample_indices(-increment * self._misfit, len(self.z), self._rng)]
        self.power = 1.0 if increment == 1 - self.power else self.power + increment

    def fit_reference(self, point_count: int) -> None:
        """Centre the moves on the particles, with the curvature at `point_count` of them."""
        hessian = self._target.compute_mean_hessian(self.z[:: -(-len(self.z) // point_count)])
        values, vectors = np.linalg.eigh(hessian)
        pairs = Eigenpairs(self.power * np.maximum(values[::-1], 0), vectors.T[::-1])
        reference = LowRankGaussian.from_hessian(self.z.mean(axis=0), pairs.take_above(1e-2))
        self.tuning, self._state = replace(self.tuning, reference=reference), None

    def move_particles(self, move_count: int) -> None:
        """Advance every particle by `move_count` trajectories, and adapt the step size."""
        kernel, target = self._kernel, _TemperedTarget(self._target, self.power)
        state = self._state or kernel.initialise_state(target, self.z, self.tuning)  # type: ignore[arg-type]
        for _ in range(move_count):
            key = kernel.draw_key(self._rng, self.z.shape, self.tuning)
            moved, info = kernel.advance_state(key, target, state, self.tuning)  # type: ignore[arg-type]
            state = select_fields(self._target.find_feasible_points(moved.z), moved, state)
            tuning = self.tuning.adapt_steps(info.tuning_acceptances.mean(axis=0), 10)
            self.tuning = replace(tuning, step_sizes=np.maximum(tuning.step_sizes, MIN_STEP_SIZE))
        self._state, self.z, self._misfit = state, state.z, state.misfit / self.power


def sample_by_annealing(
    target: CurvedTarget, count: int, particle_count: int, rng: np.random.Generator
) -> Floats:
    """Return `count` distinct draws of `target`, shape (count, dim), in random order."""
    population = _Population(target, particle_count, rng)
    for stage in range(1, MAX_STAGES + 1):
        population.raise_power(is_last=stage == MAX_STAGES)
        if population.power == 1:
            break
        population.fit_reference(STAGE_HESSIAN_POINTS)
        population.move_particles(1)
    population.fit_reference(FINAL_HESSIAN_POINTS)
    population.move_particles(BURN_IN_MOVES)
    blocks = []
    for _ in range(-(-count // particle_count)):
        population.move_particles(MOVES_PER_DRAW)
        blocks.append(population.z)
    z, reference = rng.permutation(np.vstack(blocks))[:count], population.tuning.reference
    # A rejected move repeats a point, at which a second run of the model would be wasted.
    return z + JITTER * reference.scale_rows(rng.standard_normal(z.shape), reference.scales)
