"""The immutable settings of kernels, which the warm-up replaces."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from retrodict.numerics.arrays import Array, Floats
from retrodict.probability.lowrank import LowRankGaussian


def adapt_step_size(
    step: Array, acceptance: Array, target_acceptance: Array, update_count: int
) -> Array:
    """Return `step` adjusted towards `target_acceptance`, by less as `update_count` grows."""
    error = (acceptance - target_acceptance) / np.sqrt(target_acceptance * (1 - target_acceptance))
    return step * np.exp(np.clip(error, -2, 1) / np.sqrt(1 + update_count))


class Tuning(NamedTuple):
    """The scale and shape of a proposal, and how the warm-up adapts them."""

    factor: Array  # the shape of a move: a square root of its covariance, or a box's widths
    step: Array
    target_acceptance: float = 0.0  # the rate to which `step` is tuned; 0 keeps `step` fixed
    learns_factor: bool = False

    def adapt_steps(self, acceptance: Array, update_count: int) -> "Tuning":
        """Return the tuning after update number `update_count`, for the mean `acceptance`."""
        if not self.target_acceptance > 0:
            return self
        return self._replace(
            step=adapt_step_size(self.step, acceptance, self.target_acceptance, update_count)
        )


@dataclass(frozen=True, eq=False)
class ReferenceTuning:
    """A Gaussian approximation of the posterior, and the step sizes relative to it."""

    reference: LowRankGaussian
    step_sizes: Floats
    target_acceptances: Floats  # one for each step size
    max_step_size: float = 1.0
    refits_reference: bool = False  # in the warm-up, which needs gradients for it

    def adapt_steps(self, acceptance: Floats, update_count: int) -> Self:
        """Return the tuning after update number `update_count`, for each step's `acceptance`."""
        sizes = adapt_step_size(self.step_sizes, acceptance, self.target_acceptances, update_count)
        return replace(self, step_sizes=np.clip(sizes, 1e-30, self.max_step_size))

    def finalise_moves(self) -> Self:
        """Return the tuning for the last window, after which only the step sizes change."""
        return self

    def map_modes(self, function: Callable[[Any], Any]) -> Any:
        """Return the tuning with `function` applied to that of each mode; here there is one."""
        return function(self)

    def get_arrays(self) -> list[Floats]:
        """Return the arrays that identify this tuning within a run, for checkpoint keys."""
        return [self.step_sizes, self.reference.mean, self.reference.scales]
