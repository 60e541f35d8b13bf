"""The interface of every Markov kernel."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from retrodict.numerics.arrays import Array
from retrodict.numerics.backend import get_backend, select_fields
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.sampling.chains import State
from retrodict.sampling.tuning import ReferenceTuning

# The randomness of one step: a tuple, possibly nested, of arrays with one row for each chain.
Key = tuple[Any, ...]
DEFAULT_STEP_SIZE, DEFAULT_TARGET_ACCEPTANCE = 0.1, 0.25


class StepInfo(NamedTuple):
    """The statistics of one step of several chains."""

    acceptance: Array  # (chains,)
    tuning_acceptances: Array  # (chains, step sizes): the values that tune each step size
    diverging: Array  # (chains,)
    details: tuple[Array, ...] = ()  # kernel-specific, each with one row for each chain
    energy: Array | None = None  # (chains,): the Hamiltonian of the phase point that was selected


class Kernel(ABC):
    """A reversible Markov kernel, batched over chains, for NumPy and JAX arrays.

    It has no mutable attribute and does no I/O. A subclass must define `advance_state`, and an
    instance can be given to `invert` as its `method`. `target` is a `Target`, and `tuning` is an
    immutable value of the kernel's own type, by default a `ReferenceTuning`.
    """

    @property
    def name(self) -> str:
        """The sampler's name in results and in checkpoint keys."""
        return type(self).__name__

    @property
    def needs_derivatives(self) -> bool:
        """Whether the kernel or its warm-up needs the model's derivatives."""
        return False

    @property
    def is_informed(self) -> bool:
        """Whether its moves depend on the reference Gaussian, so that each mode needs a tuning."""
        return False

    def initialise_tuning(self, reference: LowRankGaussian) -> Any:
        """Return the tuning before the warm-up, for a posterior that `reference` approximates.

        By default it has one step size in (0, 1].
        """
        return ReferenceTuning(
            reference, np.array([DEFAULT_STEP_SIZE]), np.array([DEFAULT_TARGET_ACCEPTANCE])
        )

    def draw_key(self, rng: np.random.Generator, shape: tuple[int, ...], tuning: Any) -> Key:
        """Return the randomness of one step of positions of `shape` (chains, dim).

        By default it is standard normal noise of that shape, and one uniform number per chain.
        """
        return rng.standard_normal(shape), rng.random(shape[0])

    def initialise_state(self, target: Any, positions: Array, tuning: Any) -> State:
        """Return the state of chains at `positions`, shape (chains, dim)."""
        return State(positions, target.compute_misfit(positions), positions[:, :0])

    @abstractmethod
    def advance_state(
        self, key: Key, target: Any, state: State, tuning: Any
    ) -> tuple[State, StepInfo]:
        """Return the state after one step of every chain from `state`, and its statistics."""


def compute_acceptance_probability(log_ratio: Array) -> Array:
    """Return the Metropolis acceptance probability for `log_ratio`; zero for NaN."""
    xp = get_backend(log_ratio).xp
    return xp.exp(xp.minimum(xp.where(xp.isnan(log_ratio), -xp.inf, log_ratio), 0))


def accept_proposals(
    uniform: Array, log_ratio: Array, proposed: State, current: State
) -> tuple[State, StepInfo]:
    """Return the outcome of the Metropolis test of `proposed`. A NaN in `log_ratio` is rejected.

    `uniform` and `log_ratio` have the shape (chains,).
    """
    probability = compute_acceptance_probability(log_ratio)
    accepted_mask = uniform < probability
    info = StepInfo(1.0 * accepted_mask, probability[:, None], 0 * probability)
    return select_fields(accepted_mask, proposed, current), info
