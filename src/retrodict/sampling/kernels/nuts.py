"""The No-U-Turn sampler, with BlackJAX's kernel, in coordinates whitened by the tuning."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import blackjax
import jax
import jax.numpy as jnp
import numpy as np

from retrodict.numerics.arrays import Array, Floats
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.sampling.chains import State
from retrodict.sampling.kernels.base import Kernel, Key, StepInfo
from retrodict.sampling.tuning import Tuning

MAX_DOUBLINGS = 10


class TracedTarget(Protocol):
    """The misfit of a `Target`, which JAX can trace and differentiate."""

    def compute_misfit(self, z: Array) -> Array:
        """Return the misfit at each row of `z`; infinite where the density is zero."""


@dataclass(frozen=True, eq=False)
class Nuts(Kernel):
    """NUTS. A state's `extra` is the log-density's gradient along the factor's columns.

    The `details` of a step are the number of gradients, whether the model failed, and the z at
    which it did. Beyond `max_abs_z` the density is zero for any model.
    """

    max_abs_z: Floats | float = np.inf
    name = "nuts"
    needs_derivatives = True

    def draw_key(self, rng: np.random.Generator, shape: tuple[int, ...], tuning: Tuning) -> Key:
        """Return the two words of a Threefry key for each chain."""
        return (rng.integers(2**32, size=(shape[0], 2), dtype=np.uint32),)

    def initialise_state(self, target: TracedTarget, positions: Array, tuning: Tuning) -> State:
        def evaluate_point(z: Array) -> State:
            """Return the state at one `z`."""
            value, gradient = jax.value_and_grad(_build_log_density(target, tuning, z))(0 * z)
            return State(z, -value - compute_half_square(z), gradient)

        return jax.lax.map(evaluate_point, positions)

    def advance_state(
        self, key: Key, target: TracedTarget, state: State, tuning: Tuning
    ) -> tuple[State, StepInfo]:
        return jax.lax.map(
            lambda row: self._advance_chain(row[0], target, row[1], tuning), (key[0], state)
        )

    def _advance_chain(
        self, words: Array, target: TracedTarget, state: State, tuning: Tuning
    ) -> tuple[State, StepInfo]:
        """Return `advance_state` for one chain, whose arrays have no leading axis."""
        z, misfit, gradient = state
        proposed, info = blackjax.nuts.build_kernel()(
            jax.random.wrap_key_data(words, impl="threefry2x32"),
            blackjax.mcmc.hmc.HMCState(0 * z, -misfit - compute_half_square(z), gradient),
            _build_log_density(target, tuning, z),
            tuning.step,
            jnp.ones(len(z)),
            MAX_DOUBLINGS,
        )
        # A trajectory that reaches a failure of the model ends there and does not count as
        # divergent, unless it has left the prior's range.
        left, right = info.trajectory_leftmost_state, info.trajectory_rightmost_state
        has_failed = ~jnp.isfinite(left.logdensity + right.logdensity)
        failure_point = z + tuning.factor @ jnp.where(
            jnp.isfinite(left.logdensity), right.position, left.position
        )
        has_failed &= (jnp.abs(failure_point) < self.max_abs_z).all()
        z = z + tuning.factor @ proposed.position
        end = State(z, -proposed.logdensity - compute_half_square(z), proposed.logdensity_grad)
        # Shorter steps do not avoid model failures, so those must not affect the tuning.
        acceptance = jnp.where(has_failed, tuning.target_acceptance, info.acceptance_rate)
        details = info.num_integration_steps, has_failed, failure_point
        diverging = info.is_divergent & ~has_failed
        return end, StepInfo(acceptance, acceptance[None], diverging, details, info.energy)


def _build_log_density(
    target: TracedTarget, tuning: Tuning, origin: Array
) -> Callable[[Array], Array]:
    """Return the log-density as a function of y, where z = `origin` + `tuning.factor` @ y."""

    def compute_log_density(y: Array) -> Array:
        """Return the log-density at `y`, up to a constant."""
        z = origin + tuning.factor @ y
        return -target.compute_misfit(z[None])[0] - compute_half_square(z)

    return compute_log_density
