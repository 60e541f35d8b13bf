"""States, draws, and the interface between the driver and the runner of a kernel."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

from retrodict.numerics.arrays import Array, Floats
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.storage.scratch import ScratchAllocator


class State(NamedTuple):
    """The current point of each chain."""

    z: Array  # (chains, dim)
    misfit: Array  # (chains,), always finite
    extra: Array  # (chains, ...): kernel-specific data about the point

    def compute_energy_decrease(self, proposed: "State") -> Array:
        """Return the log-density of `proposed` minus that of this state, shape (chains,)."""
        energy = self.misfit + compute_half_square(self.z)
        return energy - proposed.misfit - compute_half_square(proposed.z)


class _BlockFields(NamedTuple):
    z: Floats
    misfit: Floats
    acceptance: Floats
    diverging: Floats
    energy: Floats


class Block(_BlockFields):
    """Consecutive draws. Every field has the leading shape (chains, steps).

    `energy` is each step's Hamiltonian. It is NaN by default, for a kernel that has none.
    """

    __slots__ = ()

    def __new__(
        cls,
        z: Floats,
        misfit: Floats,
        acceptance: Floats,
        diverging: Floats,
        energy: Floats | None = None,
    ) -> Self:
        energy = np.full(np.shape(misfit), np.nan) if energy is None else energy
        return super().__new__(cls, z, misfit, acceptance, diverging, energy)

    @classmethod
    def from_steps(cls, records: Sequence[Sequence[Array]]) -> "Block":
        """Return the block of `records`, each of which holds the fields of one step."""
        return cls(*(np.stack(column, axis=1) for column in zip(*records, strict=True)))

    @classmethod
    def from_blocks(
        cls, blocks: Sequence["Block"], scratch: ScratchAllocator | None = None
    ) -> "Block":
        """Return `blocks` concatenated along the steps, in `scratch` if they are large."""
        return cls(
            *map((scratch or ScratchAllocator()).concatenate_draws, zip(*blocks, strict=True))
        )


class Chains(Protocol):
    """Several chains under one kernel, which is reversible for the posterior."""

    @property
    def name(self) -> str:
        """The sampler's name in results."""

    @property
    def block_steps(self) -> int:
        """The number of steps between checks of the budget."""

    @property
    def max_tau(self) -> float:
        """The autocorrelation time above which the chains count as stalled."""

    def initialise_state(self, z: Floats) -> State:
        """Return the state of chains at the rows of `z`."""

    def advance_chains(
        self, state: State, steps: int, rng: np.random.Generator
    ) -> tuple[State, Block]:
        """Return the state after `steps` steps from `state`, and the draws."""
