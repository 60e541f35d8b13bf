"""A tuning for each separate mode, and jumps between the modes (Pompe et al. 2020)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from retrodict.evaluation.target import Target
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import get_backend, update_rows
from retrodict.sampling.chains import State
from retrodict.sampling.kernels.base import Kernel, Key, StepInfo, accept_proposals
from retrodict.sampling.tuning import ReferenceTuning


@dataclass(frozen=True)
class ModeTunings:
    """The tuning of each mode."""

    modes: tuple[ReferenceTuning, ...]

    def map_modes(self, function: Callable[[Any], Any]) -> "ModeTunings":
        """Return the tunings with `function` applied to each."""
        return ModeTunings(tuple(map(function, self.modes)))

    def get_arrays(self) -> list[Floats]:
        """Return the arrays that identify these tunings within a run, for checkpoint keys."""
        return [array for tuning in self.modes for array in tuning.get_arrays()]

    def compute_log_memberships(self, z: Array) -> Array:
        """Return the log-probability of each mode at the rows of `z`, shape (chains, modes)."""
        xp, special, _ = get_backend(z)
        references = [tuning.reference for tuning in self.modes]
        terms = [-r.compute_squared_distance(z - r.mean) / 2 - r.log_volume for r in references]
        return special.log_softmax(xp.stack(terms), axis=0).T


class _JumpKey(NamedTuple):
    """The randomness of one jump. Each field has the shape (chains,)."""

    mode_offset: Array  # from the current mode's index to the proposed one's
    sign: Array
    uniform: Array


class _Move(NamedTuple):
    """The state after a move within a mode, and the statistics of `StepInfo`."""

    state: State
    acceptance: Array
    diverging: Array
    energy: Array  # NaN if the kernel has no Hamiltonian


@dataclass(frozen=True)
class ModeJumpKernel(Kernel):
    """A kernel that combines moves of `inner` within a mode and jumps between modes.

    Each chain draws a mode according to the references' densities, and moves with its tuning.
    It also proposes the point of another mode with the same whitened coordinates, or their
    negative, because the ridges of mirror-image modes curve in opposite directions.
    """

    inner: Kernel

    @property
    def name(self) -> str:
        return f"{self.inner.name} with jumps"

    @property
    def needs_derivatives(self) -> bool:
        return self.inner.needs_derivatives

    def draw_key(
        self, rng: np.random.Generator, shape: tuple[int, ...], tuning: ModeTunings
    ) -> Key:
        count, mode_count = shape[0], len(tuning.modes)
        return (
            rng.gumbel(size=(count, mode_count)),
            rng.random(count) < 0.5,
            _JumpKey(
                rng.integers(1, mode_count, count), rng.choice([-1, 1], count), rng.random(count)
            ),
            tuple(self.inner.draw_key(rng, shape, mode) for mode in tuning.modes),
            rng.random(count),
        )

    def advance_state(
        self, key: Key, target: Target, state: State, tuning: ModeTunings
    ) -> tuple[State, StepInfo]:
        """Return the result of one move within a mode and one jump, in random order.

        The random order makes the pair reversible, which delayed acceptance requires.
        """
        gumbel, jump_first_mask, jump_key, inner_keys, uniform = key
        mode_index = (tuning.compute_log_memberships(state.z) + gumbel).argmax(axis=1)
        jump = partial(_jump_between_modes, target, tuning)
        current = state, mode_index
        state, mode_index = update_rows(jump_first_mask, jump, (jump_key, *current), current)
        proposed, acceptance, diverging, energy = self._propose_moves(
            inner_keys, target, state, mode_index, tuning
        )
        log_ratio = _select_modes(
            tuning.compute_log_memberships(proposed.z) - tuning.compute_log_memberships(state.z),
            mode_index,
        )
        state, info = accept_proposals(uniform, log_ratio, proposed, state)
        current = state, mode_index
        state, _ = update_rows(~jump_first_mask, jump, (jump_key, *current), current)
        return state, StepInfo(
            acceptance * info.acceptance, state.z[:, :0], diverging, energy=energy
        )

    def _propose_moves(
        self, keys: Key, target: Target, state: State, mode_index: Array, tuning: ModeTunings
    ) -> _Move:
        """Return the outcome of each chain's move with the tuning of its `mode_index`."""

        def move_chains(mode: ReferenceTuning, key: Key, z: Array) -> _Move:
            """Return the outcome for chains at the rows of `z`, with the tuning `mode`."""
            start = self.inner.initialise_state(target, z, mode)
            end, info = self.inner.advance_state(key, target, start, mode)
            energy = np.nan * end.misfit if info.energy is None else info.energy
            return _Move(
                State(end.z, end.misfit, z[:, :0]), info.acceptance, info.diverging, energy
            )

        zeros = get_backend(state.z).xp.zeros(len(state.z))
        results = _Move(state, zeros, zeros, zeros)
        for index, (mode, key) in enumerate(zip(tuning.modes, keys, strict=True)):
            move = partial(move_chains, mode)
            results = update_rows(mode_index == index, move, (key, state.z), results)
        return results


def _select_modes(values: Array, mode_index: Array) -> Array:
    """Return each chain's entry of `values`, shape (chains, modes, ...), at its `mode_index`."""
    return values[np.arange(len(mode_index)), mode_index]


def _jump_between_modes(
    target: Target, tuning: ModeTunings, key: _JumpKey, state: State, mode_index: Array
) -> tuple[State, Array]:
    """Return every chain's state and mode index after one proposed jump from `mode_index`."""
    xp, references = get_backend(state.z).xp, [mode.reference for mode in tuning.modes]
    proposed_index = (mode_index + key.mode_offset) % len(references)
    offsets = xp.stack([r.scale_rows(state.z - r.mean, 1 / r.scales) for r in references], axis=1)
    whitened = key.sign[:, None] * _select_modes(offsets, mode_index)
    points = xp.stack([r.mean + r.scale_rows(whitened, r.scales) for r in references], axis=1)
    z = _select_modes(points, proposed_index)
    proposed = State(z, target.compute_misfit(z), state.extra)
    log_volumes = xp.asarray([r.log_volume for r in references])
    log_ratio = (
        state.compute_energy_decrease(proposed)
        + (log_volumes[proposed_index] - log_volumes[mode_index])
        + _select_modes(tuning.compute_log_memberships(z), proposed_index)
        - _select_modes(tuning.compute_log_memberships(state.z), mode_index)
    )
    state, info = accept_proposals(key.uniform, log_ratio, proposed, state)
    return state, xp.where(info.acceptance > 0, proposed_index, mode_index)
