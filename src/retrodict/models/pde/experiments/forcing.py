"""The derivative by the parameters of terms that are affine in the state, in many experiments."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from retrodict.models.pde.experiments.terms import StackedTerm
from retrodict.models.pde.physics import Physics
from retrodict.models.tracing.unrolled import UnrolledFunction
from retrodict.numerics.arrays import Array, Floats


class AffineFunction:
    """The function `physics`, which is affine in the state.

    Its coefficients are its value and its derivatives by the state inputs, at the zero state.
    """

    def __init__(self, physics: Physics) -> None:
        self.physics = physics

    def _differentiate_point(self, w: Array, x: Array) -> Array:
        """Return the coefficients' derivatives by the fields at one point, a row a component."""
        physics = self.physics
        state, fields, constants = jnp.split(w, [physics.states, physics.varying])

        def compute_coefficients(fields: Array) -> Array:
            """Return the coefficients for these `fields`, shape (components, 1 + state inputs)."""

            def evaluate_point(state: Array) -> Array:
                """Return the function's value for the `state` inputs."""
                return physics.evaluate_point(jnp.concatenate([state, fields, constants]), x)

            value = evaluate_point(state)[:, None]
            return jnp.hstack([value, jax.jacfwd(evaluate_point)(state)]) if len(state) else value

        return jax.jacfwd(compute_coefficients)(fields).reshape(physics.components, -1)

    @cached_property
    def _differentiate(self) -> Callable[[Floats, Floats], Array]:
        """`_differentiate_point` at all points: by NumPy calls if it is short, or else compiled."""
        physics = self.physics
        if not physics.shared:
            functions = physics.evaluate_point, self._differentiate_point
            unused_x = np.zeros(physics.layout.size)
            with suppress(NotImplementedError):
                unrolled = UnrolledFunction(
                    [partial(function, x=unused_x) for function in functions], physics.inputs.size
                )
                return lambda w, _: unrolled(w)[:, 1:]
        return jax.jit(jax.vmap(self._differentiate_point, (1, None), 2))

    def compute_field_derivatives(self, w: Floats, x: Floats) -> Floats:
        """Return ∂coefficients/∂fields, shape (fields, components, 1 + state inputs, points)."""
        shape = self.physics.components, 1 + self.physics.states, -1, w.shape[1]
        return np.asarray(self._differentiate(w, x)).reshape(shape).transpose(2, 0, 1, 3)


class AffineTerm(NamedTuple):
    """A term with its `function`, and with that function's `inputs` at the zero state."""

    stacked: StackedTerm
    function: AffineFunction
    inputs: Floats


class _TermForcing:
    """∂R/∂x of one term at `x` and at `states`, shape (unknowns, its experiments)."""

    def __init__(self, affine_term: AffineTerm, states: Floats, x: Floats) -> None:
        self.stacked, self._function, self._inputs = affine_term
        self.term, self._physics = self.stacked.term, self._function.physics
        self._states, self._x = states, x

    @cached_property
    def _state_inputs(self) -> list[Floats]:
        """The state inputs, each of shape (points, experiments)."""
        return [d @ self._states for d in self.term.state]

    @cached_property
    def field_derivatives(self) -> Floats:
        """The result of `AffineFunction.compute_field_derivatives`."""
        return self._function.compute_field_derivatives(self._inputs, self._x)

    def evaluate_coefficients(self, coefficients: Floats) -> Floats:
        """Return the values with these `coefficients`, shape (components, points, experiments)."""
        values = np.repeat(coefficients[:, 0, :, None], self._states.shape[1], axis=2)
        for o, i in zip(*np.nonzero(coefficients[:, 1:].any(axis=2)), strict=True):
            values[o] += coefficients[o, 1 + i, :, None] * self._state_inputs[i]
        return values

    def apply_jacobian(self, v: Floats) -> Floats:
        """Return (∂R/∂x) `v`, shape (unknowns, experiments)."""
        field_changes = self.term.interpolate_fields(self._physics.layout, v)
        if self._physics.shared:
            changes = self._physics.evaluate("push_affine", self._inputs, self._x, field_changes, v)
        else:
            changes = np.einsum("foip,fp->oip", self.field_derivatives, field_changes)
        return self.term.integrate(self.evaluate_coefficients(changes))

    def _compute_weights(self, adjoints: Floats, mask: Array) -> Floats:
        """Return the derivative of Σ `adjoints` · R by the coefficients, where `mask` is set."""
        weights = np.zeros((*mask.shape, self.term.point_count))
        if mask[:, 0].any():
            weights[:, 0] = self.term.evaluate_test_functions(adjoints.sum(axis=1))
        for o in np.flatnonzero(mask[:, 1:].any(axis=1)):
            test_values = self.term.transposed_test[o] @ adjoints
            for i in np.flatnonzero(mask[o, 1:]):
                weights[o, 1 + i] = np.einsum("pe,pe->p", test_values, self._state_inputs[i])
        return weights

    def add_gradient(self, adjoints: Floats, gradient: Floats) -> None:
        """Add to `gradient` (∂R/∂x)ᵀ times `adjoints`, shape (unknowns, experiments)."""
        term, physics = self.term, self._physics
        if physics.shared:
            mask = np.ones((physics.components, 1 + physics.states), bool)
            weights = self._compute_weights(adjoints, mask)
            cotangents = physics.evaluate("pull_affine", self._inputs, self._x, weights)
            gradient += cotangents[: len(gradient)]
            field_gradients = cotangents[len(gradient) :].reshape(-1, term.point_count)
        else:
            weights = self._compute_weights(adjoints, self.field_derivatives.any(axis=(0, 3)))
            field_gradients = np.einsum("foip,oip->fp", self.field_derivatives, weights)
        for (name, g), values in zip(term.transposed_fields.items(), field_gradients, strict=True):
            if name not in physics.layout.fixed:
                gradient[physics.layout.slices[name]] += g @ values


class AffineForcing:
    """∂R/∂x of the `terms` at `x` and at `states`, shape (unknowns, experiments).

    The experiments enter only through products with their states, so each term's function is
    differentiated once for all of them.
    """

    def __init__(self, terms: Sequence[AffineTerm], states: Floats, x: Floats) -> None:
        self._shape, self._dim = states.shape, len(x)
        self._fixed_names = terms[0].function.physics.layout.fixed
        self._terms = [
            _TermForcing(term, _select_columns(states, term.stacked), x)
            for term in terms
            if term.stacked.term.fields or term.function.physics.shared
        ]

    def iter_field_derivatives(self) -> Iterator[tuple[StackedTerm, str, Floats]]:
        """Yield each term, a sampled field, and ∂f/∂field (components, points, its experiments)."""
        for forcing in self._terms:
            for i, name in enumerate(forcing.term.fields):
                if name not in self._fixed_names:
                    derivatives = forcing.evaluate_coefficients(forcing.field_derivatives[i])
                    yield forcing.stacked, name, derivatives

    def apply_jacobian(self, v: Floats) -> Floats:
        """Return (∂R/∂x) `v`, as a stacked vector."""
        total = np.zeros(self._shape[::-1])
        for forcing in self._terms:
            total[forcing.stacked.experiments] += forcing.apply_jacobian(v).T
        return total.ravel()

    def apply_adjoint(self, adjoints: Floats) -> Floats:
        """Return (∂R/∂x)ᵀ times `adjoints` (unknowns, experiments), shape (dim,)."""
        gradient, adjoints = np.zeros(self._dim), np.ascontiguousarray(adjoints)
        for forcing in self._terms:
            forcing.add_gradient(_select_columns(adjoints, forcing.stacked), gradient)
        return gradient


def _select_columns(columns: Floats, stacked: StackedTerm) -> Floats:
    """Return the `columns` of the experiments of `stacked`."""
    is_common = len(stacked.experiments) == columns.shape[1]
    return columns if is_common else columns[:, stacked.experiments]
