"""The operations of a subdomain's form as compiled functions, on a device of JAX."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from retrodict.models.layout import Layout
from retrodict.models.pde.form import Form
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.kronecker import Kronecker
from retrodict.numerics.newton import compute_feasible_step
from retrodict.numerics.partition.device_kronecker import DeviceKronecker


class _TermArrays(NamedTuple):
    """A term's operators and pointwise data on the device."""

    test: list[DeviceKronecker]
    state: list[DeviceKronecker]
    bounds: Array  # (2, state inputs, 1)
    constants: Array  # (constants, points)
    fields: Array  # (fields, points), at the current parameters

    def interpolate_state(self, u: Array) -> Array:
        """Return D u, shape (state inputs, points)."""
        return jnp.array([d @ u for d in self.state]).reshape(-1, self.constants.shape[1])

    def gather_inputs(self, u: Array) -> Array:
        """Return the inputs of the pointwise function, shape (inputs, points)."""
        return jnp.concatenate([self.interpolate_state(u), self.fields, self.constants])

    def integrate_components(self, values: Array) -> list[Array]:
        """Return E f for each component f of `values`, shape (components, points)."""
        return [e @ component for e, component in zip(self.test, values, strict=True)]

    def evaluate_test_functions(self, adjoint: Array) -> Array:
        """Return Eᵀ `adjoint`, shape (components, points)."""
        return jnp.array([e.T @ adjoint for e in self.test])


class _FormArrays(NamedTuple):
    """The arrays of a form on the device."""

    source: Array
    linear: list[DeviceKronecker]  # one operator, or none
    terms: list[_TermArrays]


class _DeviceJacobian(NamedTuple):
    """∂R/∂u, from each term's `derivatives`, shape (components, state inputs, points)."""

    arrays: _FormArrays
    derivatives: list[Array]
    is_transposed: bool = False

    @property
    def T(self) -> "_DeviceJacobian":
        """The transposed operator."""
        return self._replace(is_transposed=not self.is_transposed)

    def __matmul__(self, v: Array) -> Array:
        apply = _apply_transposed_jacobian if self.is_transposed else _apply_jacobian
        return apply(self.arrays, self.derivatives, v)


@jax.jit
def _apply_jacobian(arrays: _FormArrays, derivatives: list[Array], v: Array) -> Array:
    """Return (∂R/∂u) `v`."""
    summands = [a @ v for a in arrays.linear]
    for term, slopes in zip(arrays.terms, derivatives, strict=True):
        if term.state:
            summands += term.integrate_components((slopes * term.interpolate_state(v)).sum(axis=1))
    return sum(summands, jnp.zeros_like(v))


@jax.jit
def _apply_transposed_jacobian(arrays: _FormArrays, derivatives: list[Array], v: Array) -> Array:
    """Return (∂R/∂u)ᵀ `v`."""
    summands = [a.T @ v for a in arrays.linear]
    for term, slopes in zip(arrays.terms, derivatives, strict=True):
        weights = (slopes * term.evaluate_test_functions(v)[:, None]).sum(axis=0)
        summands += [d.T @ w for d, w in zip(term.state, weights, strict=True)]
    return sum(summands, jnp.zeros_like(v))


@jax.jit
def _compute_max_step(terms: list[_TermArrays], u: Array, du: Array) -> Array:
    """Return the fraction of `du`, at most 1, that keeps `u` within the bounds of `terms`."""
    steps = [
        compute_feasible_step(term.interpolate_state(u), term.interpolate_state(du), *term.bounds)
        for term in terms
    ]
    return jnp.array(steps).min()


class DeviceKernels:
    """The `Kernels` of `form` on `device`. Only spatial parameters are interpolated in NumPy."""

    def __init__(self, form: Form, layout: Layout, device: Any) -> None:
        def copy_operators(operators: list[Any]) -> list[DeviceKronecker]:
            """Return the Kronecker products among `operators`, on the device."""
            kroneckers = (a for a in operators if isinstance(a, Kronecker))
            return [DeviceKronecker.from_operator(a, device) for a in kroneckers]

        self._form, self._layout, self._device = form, layout, device
        self._physics = [term.build_physics(layout) for term in form.terms]
        terms = [
            _TermArrays(
                copy_operators(term.test),
                copy_operators(term.state),
                np.array([term.lower, term.upper]),
                term.constants,
                np.empty((0, term.point_count)),
            )
            for term in form.terms
        ]
        arrays = _FormArrays(form.source, copy_operators([form.linear]), terms)
        self._arrays: _FormArrays = jax.device_put(arrays, device)
        self._outputs, self._fields_key = copy_operators([form.outputs]), b""
        self._linearise = jax.jit(self._trace_linearisation)
        self._evaluate_summands = jax.jit(self._trace_residual_and_scale)
        self._push_forward = jax.jit(self._trace_forcing)
        self._pull_back = jax.jit(self._trace_transposed_forcing)

    def _interpolate_fields(self, x: Floats, is_change: bool) -> list[Array]:
        """Return each term's fields at its points, for the parameters or their change `x`."""
        terms = self._form.terms
        fields = [term.interpolate_fields(self._layout, x, is_change=is_change) for term in terms]
        return jax.device_put(fields, self._device)

    def _get_arrays(self, x: Floats) -> _FormArrays:
        """Return the form's arrays, with its fields at the parameters `x`."""
        if self._fields_key != x.tobytes():
            pairs = zip(self._arrays.terms, self._interpolate_fields(x, False), strict=True)
            terms = [term._replace(fields=fields) for term, fields in pairs]
            self._arrays, self._fields_key = self._arrays._replace(terms=terms), x.tobytes()
        return self._arrays

    def _trace_linearisation(
        self, arrays: _FormArrays, u: Array, x: Array
    ) -> tuple[Array, list[Array]]:
        """Return R(u), and each term's derivatives by its state inputs."""
        summands, derivatives = [a @ u for a in arrays.linear], []
        for term, physics in zip(arrays.terms, self._physics, strict=True):
            inputs = term.gather_inputs(u)
            summands += term.integrate_components(physics.compute_values(inputs, x))
            derivatives.append(physics.compute_derivatives(inputs, x)[:, : len(term.state)])
        return sum(summands, arrays.source), derivatives

    def _trace_residual_and_scale(
        self, arrays: _FormArrays, u: Array, x: Array
    ) -> tuple[Array, Array]:
        """Return R(u), and the sum of the absolute values of its summands."""
        summands = [arrays.source, *(a @ u for a in arrays.linear)]
        for term, physics in zip(arrays.terms, self._physics, strict=True):
            summands += term.integrate_components(physics.compute_values(term.gather_inputs(u), x))
        return sum(summands), sum(map(abs, summands))

    def _bind_terms(self, arrays: _FormArrays, u: Array) -> Callable[[Array, list[Array]], Array]:
        """Return the sum of the terms at `u`, as a function of x and of their fields."""

        def sum_terms(x: Array, all_fields: list[Array]) -> Array:
            """Return Σ E f(D u, `all_fields`, `x`)."""
            summands = []
            for term, physics, fields in zip(arrays.terms, self._physics, all_fields, strict=True):
                inputs = term._replace(fields=fields).gather_inputs(u)
                summands += term.integrate_components(physics.compute_values(inputs, x))
            return sum(summands, jnp.zeros_like(u))

        return sum_terms

    def _trace_forcing(
        self, arrays: _FormArrays, u: Array, x: Array, v: Array, field_changes: list[Array]
    ) -> Array:
        """Return the change of R for the changes `v` of x and `field_changes` of the fields."""
        fields = [term.fields for term in arrays.terms]
        return jax.jvp(self._bind_terms(arrays, u), (x, fields), (v, field_changes))[1]

    def _trace_transposed_forcing(
        self, arrays: _FormArrays, u: Array, x: Array, adjoint: Array
    ) -> tuple[Array, list[Array]]:
        """Return the gradients of `adjoint` · R in x and in each term's fields."""
        fields = [term.fields for term in arrays.terms]
        return jax.vjp(self._bind_terms(arrays, u), x, fields)[1](adjoint)

    def build_linearisation(
        self, u: Array, x: Floats
    ) -> tuple[Array, Callable[[], _DeviceJacobian]]:
        residual, derivatives = self._linearise(arrays := self._get_arrays(x), u, x)
        return residual, lambda: _DeviceJacobian(arrays, derivatives)

    def compute_residual_and_scale(self, u: Array, x: Floats) -> tuple[Array, Array]:
        return self._evaluate_summands(self._get_arrays(x), u, x)

    def compute_max_step(self, u: Array, du: Array) -> Array:
        bounded_terms = [
            arrays._replace(test=[], fields=None)
            for arrays, term in zip(self._arrays.terms, self._form.terms, strict=True)
            if np.isfinite([term.lower, term.upper]).any()
        ]
        return _compute_max_step(bounded_terms, u, du) if bounded_terms else 1.0

    def apply_forcing(self, u: Array, x: Floats, v: Floats) -> Array:
        return self._push_forward(self._get_arrays(x), u, x, v, self._interpolate_fields(v, True))

    def apply_forcing_transposed(self, u: Array, x: Floats, adjoint: Array) -> Floats:
        x_gradient, field_gradients = self._pull_back(self._get_arrays(x), u, x, adjoint)
        gradient = np.array(x_gradient)
        for term, rows in zip(self._form.terms, jax.device_get(field_gradients), strict=True):
            for name, row in zip(term.fields, rows, strict=True):
                if name not in self._layout.fixed:
                    gradient[self._layout.slices[name]] += term.transposed_fields[name] @ row
        return gradient

    def apply_outputs(self, own_rows: Array) -> Floats:
        if self._outputs:
            return np.asarray(self._outputs[0] @ own_rows)
        columns = np.unique((outputs := self._form.outputs).indices)
        return outputs[:, columns] @ np.asarray(own_rows[columns])
