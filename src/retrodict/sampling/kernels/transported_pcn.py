"""pCN in partially centred coordinates y, with independent proposals of the hyperparameters."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Flags, Floats
from retrodict.numerics.backend import select_fields
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.probability.mixture import Mixture
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.sampling.chains import State
from retrodict.sampling.kernels.base import Kernel, Key, StepInfo, compute_acceptance_probability
from retrodict.sampling.transport import TransportedTarget
from retrodict.sampling.tuning import ReferenceTuning

# The types of move. The first two have a step size each.
JUMP, NORMAL_STEP, HEAVY_TAILED_STEP = range(3)
MOVE_PROBABILITIES = (0.45, 0.2, 0.35)
HEAVY_TAILED_STEP_RANGE = (0.25, 1.0)  # relative to the normal step
TAIL_DOF = 3.0


@dataclass(frozen=True, eq=False, kw_only=True)
class TransportedTuning(ReferenceTuning):
    """A `reference` in y, in which the hyperparameters are independent of the other coordinates."""

    proposal: Mixture  # of the hyperparameters
    move_count: int  # in one step

    def get_arrays(self) -> list[Floats]:
        return [*super().get_arrays(), self.proposal.means, np.array([self.move_count], float)]


class _Point(NamedTuple):
    """The point of each chain within one step."""

    y: Floats
    misfit: Floats  # in y
    z: Floats
    residuals: Floats  # NaN until a move is accepted


@dataclass(frozen=True, eq=False)
class TransportedPcn(Kernel):
    """Random moves in the y of `transported`, for a `target` that is the full `Posterior`.

    A jump draws the hyperparameters afresh, and takes a pCN step in the other coordinates. Any
    other move is a pCN step in all of them. In some, the reference is Student's t along its basis
    (Kamatani 2018), so that a chain can leave a tail that the normal reference lacks.

    If `is_screened`, `transported` has a surrogate model, and the full model accepts or rejects the
    end of each step (Liu 2001, surrogate transitions). A state's `extra` is y, the misfit in y, and
    the full misfit minus the surrogate's. Only NumPy is supported.
    """

    transported: TransportedTarget
    is_screened: bool = False

    @property
    def name(self) -> str:
        return "pcn with delayed acceptance" if self.is_screened else "pcn"

    def draw_key(
        self, rng: np.random.Generator, shape: tuple[int, ...], tuning: TransportedTuning
    ) -> Key:
        """Return the uniform number of the screening, and then six arrays (chains, moves, ...)."""
        size = shape[0], tuning.move_count
        return (
            rng.random(shape[0]),
            rng.choice(len(MOVE_PROBABILITIES), size, p=MOVE_PROBABILITIES),
            rng.uniform(*HEAVY_TAILED_STEP_RANGE, size),
            rng.chisquare(TAIL_DOF + len(tuning.reference.scales), size),
            rng.standard_normal((*size, self.transported.dim)),
            tuning.proposal.sample(size[0] * size[1], rng).reshape(*size, -1),
            rng.random(size),
        )

    def initialise_state(
        self, target: Posterior, positions: Floats, tuning: TransportedTuning
    ) -> State:
        """Return the state at the rows `positions` of z, with likely values of any noise levels."""
        levels = np.tile(tuning.reference.mean[target.dim :], (len(positions), 1))
        y = self.transported.map_to_y(np.hstack([positions, levels]))
        misfit, _, residuals = self.transported.evaluate_points(y)
        return self._build_state(target, _Point(y, misfit, positions, residuals))

    def _build_state(self, target: Posterior, point: _Point) -> State:
        """Return the state at `point`, which must have its residuals."""
        residuals = point.residuals
        errors: Floats = np.zeros(len(point.y))
        if self.is_screened:
            residuals = target.compute_residuals(point.z)
            errors = self.transported.compare_residuals(point.y, residuals, point.residuals)
        extra = np.column_stack([point.y, point.misfit, errors])
        return State(point.z, target.compute_residual_misfit(residuals), extra)

    def advance_state(
        self, key: Key, target: Posterior, state: State, tuning: TransportedTuning
    ) -> tuple[State, StepInfo]:
        uniform, types = key[:2]
        residuals = np.full((len(uniform), target.likelihood.size), np.nan)
        point = _Point(state.extra[:, :-2], state.extra[:, -2], state.z, residuals)
        probabilities = np.empty(types.shape)
        for index in range(types.shape[1]):
            move_key = tuple(array[:, index] for array in key[1:])
            point, probabilities[:, index] = self._propose_move(move_key, point, tuning)
        moved = np.flatnonzero(np.isfinite(point.residuals[:, 0]))
        if len(moved):
            proposed = self._build_state(target, _Point(*(array[moved] for array in point)))
            log_ratios = state.extra[moved, -1] - proposed.extra[:, -1]
            accepted_mask = uniform[moved] < compute_acceptance_probability(log_ratios)
            state = State(*(array.copy() for array in state))
            for array, values in zip(state, proposed, strict=True):
                array[moved[accepted_mask]] = values[accepted_mask]
        acceptances = [
            probabilities[types == index].mean() if (types == index).any() else default
            for index, default in enumerate(tuning.target_acceptances)
        ]
        tuning_acceptances = np.tile(acceptances, (len(uniform), 1))
        return state, StepInfo(probabilities.mean(axis=1), tuning_acceptances, 0 * uniform)

    def _propose_move(
        self, key: Key, point: _Point, tuning: TransportedTuning
    ) -> tuple[_Point, Floats]:
        """Return the point after one Metropolis test, and each acceptance probability."""
        types, fractions, chi_squares, noise, hyperparameters, uniform = key
        reference, jump_mask, heavy_mask = (
            tuning.reference,
            types == JUMP,
            types == HEAVY_TAILED_STEP,
        )
        steps = tuning.step_sizes[np.minimum(types, NORMAL_STEP)]
        steps = np.where(heavy_mask, fractions * steps, steps)[:, None]
        offsets = point.y - reference.mean
        variances = (TAIL_DOF + _compute_basis_squares(reference, offsets)) / chi_squares
        scales = reference.scales * np.sqrt(np.where(heavy_mask, variances, 1))[:, None]
        moved = np.sqrt(1 - steps**2) * offsets + steps * reference.scale_rows(noise, scales)
        y, entries = reference.mean + moved, np.ix_(jump_mask, self.transported.latent_indices)
        y[entries], offsets[entries], moved[entries] = hyperparameters[jump_mask], 0, 0
        proposed = _Point(y, *self.transported.evaluate_points(y))
        log_ratio = point.misfit + compute_half_square(point.y)
        log_ratio -= proposed.misfit + compute_half_square(y)
        log_ratio += _compute_reference_energy(reference, moved, heavy_mask)
        log_ratio -= _compute_reference_energy(reference, offsets, heavy_mask)
        log_densities = tuning.proposal.compute_log_density(
            np.vstack([point.y[entries], y[entries]])
        )
        log_ratio[jump_mask] += np.subtract(*log_densities.reshape(2, -1))
        probability = compute_acceptance_probability(log_ratio)
        return select_fields(uniform < probability, proposed, point), probability


def _compute_basis_squares(reference: LowRankGaussian, offsets: Floats) -> Floats:
    """Return the squared Mahalanobis length of each of `offsets` along the basis of `reference`."""
    return (offsets @ reference.basis.T) ** 2 @ reference.scales**-2


def _compute_reference_energy(
    reference: LowRankGaussian, offsets: Floats, heavy_mask: Flags
) -> Floats:
    """Return the negative log-density at `offsets`; Student's in the rows `heavy_mask`."""
    squares = _compute_basis_squares(reference, offsets)
    change = (TAIL_DOF + len(reference.scales)) * np.log1p(squares / TAIL_DOF) - squares
    return (reference.compute_squared_distance(offsets) + heavy_mask * change) / 2
