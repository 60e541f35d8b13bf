"""The density that a kernel samples."""

from typing import Protocol

import numpy as np

from retrodict.numerics.arrays import Array, Floats


class Target(Protocol):
    """exp(−misfit(z) − |z|²/2), in the prior's whitened coordinates or in others.

    `z` has the shape (count, dim). Results are NumPy or JAX arrays, as `z` is.
    """

    @property
    def dim(self) -> int:
        """The number of coordinates."""

    def compute_misfit(self, z: Array) -> Array:
        """Return the misfit at each row of `z`; infinite where the density is zero."""

    def compute_gradients(self, z: Array) -> tuple[Array, Array]:
        """Return the misfit and its gradient at each row of `z`."""

    def lift_points(
        self, z: Floats, misfit: Floats, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        """Return the draws `z` and their `misfit` in the problem's whitened coordinates."""
