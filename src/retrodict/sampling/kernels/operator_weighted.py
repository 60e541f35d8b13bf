"""Operator-weighted proposals (Cui, Law and Marzouk 2016).

The proposal is z' = z − contraction·z − drift·∇U + noise·ξ, where U is the energy. Each of the
three weights has one value for each direction of the reference's basis, and one for its complement.
The random walk, pCN, MALA and DILI differ only in these weights.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from retrodict.evaluation.target import Target
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import get_backend
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.sampling.chains import State
from retrodict.sampling.kernels.base import Kernel, Key, StepInfo, accept_proposals
from retrodict.sampling.tuning import ReferenceTuning

Weights = tuple[Floats, Floats, Floats]  # contraction, drift and noise
WeightRule = Callable[[Floats], Weights]  # from the time step, times the variance in each direction


def _compute_walk_weights(time: Floats) -> Weights:
    """Return the weights of a random walk with the time step `time`."""
    return 0 * time, 0 * time, np.sqrt(2 * time)


def _compute_langevin_weights(time: Floats) -> Weights:
    """Return the weights of a Langevin proposal with the time step `time`."""
    return 0 * time, time, np.sqrt(2 * time)


def _compute_pcn_weights(time: Floats) -> Weights:
    """Return the weights of a Crank–Nicolson proposal with the time step `time`.

    It preserves the prior, so the complement of the subspace does not lower the acceptance.
    """
    contraction = np.minimum(2 * time / (2 + time), 1)
    return contraction, 0 * time, np.sqrt(contraction * (2 - contraction))


class Scheme(NamedTuple):
    """The weight rules in the subspace and in its complement, and the options of one method."""

    subspace_rule: WeightRule
    complement_rule: WeightRule
    is_informed: bool = True  # whether it uses a subspace
    is_adaptive: bool = True
    # Whether moves in the subspace and its complement are accepted separately.
    is_gibbs: bool = False

    @property
    def has_drift(self) -> bool:
        return self.subspace_rule is _compute_langevin_weights


SCHEMES = {
    "random-walk": Scheme(
        _compute_walk_weights, _compute_walk_weights, is_informed=False, is_adaptive=False
    ),
    "pcn": Scheme(_compute_pcn_weights, _compute_pcn_weights, is_informed=False, is_adaptive=False),
    "mala": Scheme(
        _compute_langevin_weights, _compute_langevin_weights, is_informed=False, is_adaptive=False
    ),
    "hessian-langevin": Scheme(
        _compute_langevin_weights, _compute_langevin_weights, is_adaptive=False
    ),
    "adaptive-mala": Scheme(_compute_langevin_weights, _compute_langevin_weights),
    "li-prior": Scheme(_compute_pcn_weights, _compute_pcn_weights),
    "li-langevin": Scheme(_compute_langevin_weights, _compute_pcn_weights),
    "mgli-prior": Scheme(_compute_pcn_weights, _compute_pcn_weights, is_gibbs=True),
    "mgli-langevin": Scheme(_compute_langevin_weights, _compute_pcn_weights, is_gibbs=True),
}
SCHEMES["dili"] = SCHEMES["mgli-langevin"]
# Target acceptance rates.
LANGEVIN_ACCEPTANCE, RANDOM_WALK_ACCEPTANCE, COMPLEMENT_ACCEPTANCE = 0.574, 0.25, 0.45
MAX_TIME_STEP = 2.0


@dataclass(frozen=True, eq=False)
class OperatorTuning(ReferenceTuning):
    """`step_sizes` holds the time step in the subspace, and any separate one in the complement.

    With one step size, that of the complement is `step_ratio` times it. DILI's joint forms are
    first tuned with separate moves, and `finalise_moves` then fixes the ratio.
    """

    step_ratio: float = 1.0
    is_gibbs: bool = False

    def finalise_moves(self) -> Self:
        """Return the tuning with its two moves combined into one, unless the scheme is Gibbs."""
        if len(self.step_sizes) == 1 or self.is_gibbs:
            return self
        return replace(
            self,
            step_ratio=self.step_sizes[1] / self.step_sizes[0] / 2,
            step_sizes=self.step_sizes[:1] / 2,
            target_acceptances=0.85 * self.target_acceptances[:1],
        )

    def get_arrays(self) -> list[Floats]:
        return [*super().get_arrays(), np.array(self.step_ratio)]

    def list_moves(self) -> list[tuple[float, float] | None]:
        """Return each move's time steps (subspace, complement); None if its space is empty."""
        (rank, dim), step = self.reference.basis.shape, self.step_sizes[0]
        moves = (
            [(step, step * self.step_ratio)]
            if len(self.step_sizes) == 1
            else [(step, 0.0), (0.0, self.step_sizes[1])]
        )
        return [t if (rank and t[0]) or (rank < dim and t[1]) else None for t in moves]


@dataclass(frozen=True)
class OperatorWeightedKernel(Kernel):
    """The kernel `scheme_name` of `SCHEMES`. With drift, `extra` is the energy's gradient."""

    scheme_name: str

    @property
    def scheme(self) -> Scheme:
        """The weight rules and the options."""
        return SCHEMES[self.scheme_name]

    @property
    def name(self) -> str:
        return self.scheme_name

    @property
    def needs_derivatives(self) -> bool:
        return self.scheme.has_drift or self.is_informed

    @property
    def is_informed(self) -> bool:
        return self.scheme.is_informed

    def initialise_tuning(self, reference: LowRankGaussian) -> OperatorTuning:
        scheme, step_size = self.scheme, 0.1
        if not scheme.is_informed:
            step_size *= reference.scales.min(initial=1.0) ** 2
            reference = LowRankGaussian.from_prior(len(reference.mean))
        acceptances = [LANGEVIN_ACCEPTANCE if scheme.has_drift else RANDOM_WALK_ACCEPTANCE]
        if scheme.is_informed and scheme.complement_rule is _compute_pcn_weights:
            acceptances.append(COMPLEMENT_ACCEPTANCE)
        return OperatorTuning(
            reference,
            np.full(len(acceptances), step_size),
            np.array(acceptances),
            MAX_TIME_STEP,
            refits_reference=scheme.is_adaptive,
            is_gibbs=scheme.is_gibbs,
        )

    def draw_key(
        self, rng: np.random.Generator, shape: tuple[int, ...], tuning: OperatorTuning
    ) -> Key:
        """Return the default key for each move of `tuning`, and an empty one for a skipped move."""
        draw_move_key = super().draw_key
        return tuple(draw_move_key(rng, shape, tuning) if t else () for t in tuning.list_moves())

    def initialise_state(self, target: Target, positions: Array, tuning: OperatorTuning) -> State:
        if not self.scheme.has_drift:
            return super().initialise_state(target, positions, tuning)
        xp, (misfit, gradient) = get_backend(positions).xp, target.compute_gradients(positions)
        return State(positions, misfit, xp.nan_to_num(gradient + positions, posinf=0, neginf=0))

    def advance_state(
        self, key: Key, target: Target, state: State, tuning: OperatorTuning
    ) -> tuple[State, StepInfo]:
        xp, acceptances, probabilities = get_backend(state.z).xp, [], []
        for move_key, times in zip(key, tuning.list_moves(), strict=True):
            if times is None:
                probabilities.append(xp.ones(len(state.z)))
                continue
            state, info = self._take_move(move_key, target, state, tuning, times)
            acceptances.append(info.acceptance)
            probabilities.append(info.tuning_acceptances[:, 0])
        acceptance = sum(acceptances) / len(acceptances)
        return state, StepInfo(acceptance, xp.asarray(probabilities).T, 0 * acceptance)

    def _take_move(
        self,
        key: Key,
        target: Target,
        current: State,
        tuning: OperatorTuning,
        times: tuple[float, float],
    ) -> tuple[State, StepInfo]:
        """Return the result of one move with the time steps `times` (subspace, complement)."""
        (xi, uniform), scheme, reference = key, self.scheme, tuning.reference
        (rank, dim), scale_rows = reference.basis.shape, reference.scale_rows
        subspace_weights = scheme.subspace_rule(times[0] * reference.scales**2)
        complement_weights = scheme.complement_rule(np.array(times[1] * (rank < dim), float))
        contraction, drift, noise = zip(
            subspace_weights, map(float, complement_weights), strict=True
        )

        def compute_mean(state: State) -> Array:
            """Return the mean of the proposal from `state`."""
            z = state.z - scale_rows(state.z, *contraction)
            return z - scale_rows(state.extra, *drift) if scheme.has_drift else z

        positions = compute_mean(current) + scale_rows(xi, *noise)
        proposed = self.initialise_state(target, positions, tuning)
        inverse = [np.divide(1, b, out=np.zeros(np.shape(b)), where=b > 0) for b in noise]
        forwards = scale_rows(xi, 1.0 * (noise[0] > 0), float(noise[1] > 0))
        backwards = scale_rows(current.z - compute_mean(proposed), inverse[0], float(inverse[1]))
        log_ratio = (
            current.compute_energy_decrease(proposed)
            + compute_half_square(forwards)
            - compute_half_square(backwards)
        )
        return accept_proposals(uniform, log_ratio, proposed, current)
