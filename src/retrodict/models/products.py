"""Jacobian products of a compiled model, in whichever differentiation modes JAX supports for it."""

from collections.abc import Callable
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from retrodict.models.base import CompiledModel
from retrodict.models.linearisation import Linearisation
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.compiling import RowLoop, can_trace


class JacobianProducts:
    """The compiled Jacobian products and misfit gradients of one model.

    `misfit_gradient` maps the outputs y to the gradient of the misfit in y. `is_quadratic` means
    that this map is affine, so that Jᵀ J v can be computed in one call.
    """

    def __init__(
        self,
        compiled: CompiledModel,
        dim: int,
        misfit_gradient: Callable[[Array], Array],
        is_quadratic: bool = True,
    ) -> None:
        function, size = compiled.function, prod(compiled.shape)
        self._compiled, self._arrays = compiled, compiled.arrays

        def apply_jacobian(arrays: Any, x: Array, v: Array) -> Array:
            """Return dy/dx at `x` applied to `v`."""
            return jax.jvp(lambda x: function(arrays, x), (x,), (v,))[1]

        def linearise_reverse(arrays: Any, x: Array) -> tuple[Array, Callable[[Array], Array]]:
            """Return y at `x` and its adjoint product, by reverse differentiation."""
            y, vjp = jax.vjp(lambda x: function(arrays, x), x)
            return y, lambda weights: vjp(weights)[0]

        def linearise_forward(arrays: Any, x: Array) -> tuple[Array, Callable[[Array], Array]]:
            """Return y at `x` and its adjoint product, from a dense forward Jacobian."""
            return function(arrays, x), lambda weights: weights @ jax.jacfwd(function, 1)(arrays, x)

        def compute_gradient(arrays: Any, x: Array) -> Array:
            """Return y at `x`, followed by the misfit's gradient in x."""
            y, vjp = linearise(arrays, x)
            return jnp.concatenate([y, vjp(misfit_gradient(y))])

        def apply_normal(arrays: Any, x: Array, v: Array) -> Array:
            """Return the misfit's Gauss–Newton Hessian at `x` applied to `v`."""
            weights = jax.jvp(lambda x: misfit_gradient(function(arrays, x)), (x,), (v,))[1]
            return linearise(arrays, x)[1](weights)

        point, linearise = np.zeros(dim), linearise_reverse
        has_jvp = can_trace(apply_jacobian, self._arrays, point, point)
        has_vjp = can_trace(compute_gradient, self._arrays, point)
        # A while_loop has no reverse mode.
        linearise = linearise_reverse if has_vjp else linearise_forward
        self.is_differentiable = has_jvp or has_vjp
        self._jvp = jax.jit(apply_jacobian) if has_jvp else None
        self._normal = jax.jit(apply_normal) if has_jvp and is_quadratic else None
        self._vjp = jax.jit(lambda arrays, x, weights: linearise(arrays, x)[1](weights))
        self._gradients = RowLoop(lambda arrays, x: compute_gradient(arrays, x), 16 * (size + dim))

    def compute_gradients(self, x: Floats) -> Floats:
        """Return y followed by the gradient of the misfit, for each row of `x`."""
        return self._gradients(self._arrays, x)

    def linearise_model(self, x: Floats) -> Linearisation | None:
        """Return the linearisation at `x`, or None if the outputs are not finite."""
        y, arrays, jvp = self._compiled.outputs(x[None])[0], self._arrays, self._jvp
        normal = self._normal
        if not np.isfinite(y).all():
            return None
        return Linearisation(
            y,
            jvp and (lambda v: np.asarray(jvp(arrays, x, v))),
            lambda weights: np.asarray(self._vjp(arrays, x, weights)),
            apply_normal=normal and (lambda v: np.asarray(normal(arrays, x, v))),
        )
