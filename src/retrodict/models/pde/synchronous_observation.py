"""An output function whose products compile faster, and run in the calling thread."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from retrodict.models.pde.physics import Observation
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.synchronous import SynchronousFunction


class SynchronousObservation(Observation):
    """An `Observation` whose `products` are `SynchronousFunction`s."""

    def _trace_jvp(self, y: Array, x: Array, dy: Array, dx: Array) -> Array:
        """Return the change of the data at `y` and `x`, for the changes `dy` and `dx`."""
        return jax.jvp(self.compute_values, (y, x), (dy, dx))[1]

    def _trace_vjp(self, y: Array, x: Array, weights: Array) -> Array:
        """Return the gradients of `weights` times the data by `y` and `x`, as one vector."""
        y_gradient, x_gradient = jax.vjp(self.compute_values, y, x)[1](weights)
        return jnp.concatenate([y_gradient.ravel(), x_gradient])

    @cached_property
    def products(self) -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]]:
        observe, jvp = (
            SynchronousFunction(self.compute_values),
            SynchronousFunction(self._trace_jvp),
        )
        flat_vjp = SynchronousFunction(self._trace_vjp)

        def apply_vjp(y: Floats, x: Floats, weights: Floats) -> tuple[Floats, Floats]:
            """Return the gradients of `weights` times the data, by `y` and by `x`."""
            gradients = flat_vjp(y, x, np.asarray(weights))
            return gradients[: y.size].reshape(y.shape), gradients[y.size :]

        return observe, jvp, apply_vjp
