"""A user's pointwise function, applied to many points and differentiated."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from retrodict.errors import InputError
from retrodict.models.base import Signature
from retrodict.models.complex_values import join_parts, split_parts
from retrodict.models.layout import Layout
from retrodict.models.realvalues import reject_complex
from retrodict.models.tracing.unrolled import UnrolledFunction
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import is_device_array, use_double_precision
from retrodict.numerics.caches import DropsCaches
from retrodict.numerics.compiling import explain_tracing


def get_function_name(fn: Callable[..., Any]) -> str:
    """Return the name of `fn` that messages and saved models use."""
    return getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)


def _build_fixed_arguments(
    fn: Callable[..., Any], layout: Layout, input_names: Collection[str] = ()
) -> dict[str, Any]:
    """Return the fixed parameters of `layout` that `fn` names, other than `input_names`."""
    if not layout.fixed:
        return {}
    names = set(Signature.from_function(fn, "The function").names) - set(input_names)
    return layout.fixed.select_values(names).convert_values(jnp.asarray)


@dataclass(frozen=True, eq=False)  # compiled code is shared by identity: `fn` may read globals
class Physics(DropsCaches):
    """f(w, x): `components` numbers at a point, from that point's inputs w and the parameters x.

    `inputs` names the rows of w. The first `varying` of them depend on the state or on x, and
    the rest are constants. `shared` names the sampled parameters that are passed to `fn` in full,
    the same at every point; and so are the fixed ones that it names. Every public method except
    `evaluate` and `compute_tangents` is traceable.
    """

    fn: Callable[..., Any]
    inputs: Layout
    varying: int
    components: int
    shared: tuple[str, ...]
    layout: Layout
    states: int = 0  # the number of varying inputs that depend on the state
    complex_inputs: tuple[str, ...] = ()  # their first axis in w holds their two parts
    is_complex: bool = False  # whether f is the real parts of the values, and then the imaginary

    def evaluate_point(self, w: Array, x: Array) -> Array:
        """Return f at one point, shape (components,), from its flat inputs `w`."""
        return self.evaluate_named_inputs(self.inputs.unpack(w), x)

    def evaluate_named_inputs(self, inputs: Mapping[str, Array], x: Array) -> Array:
        """Return f at one point, shape (components,), from its `inputs` by name."""
        parameters = self.layout.unpack(x)
        description = f"The pointwise function {get_function_name(self.fn)!r}"
        with explain_tracing(description):
            joined = {k: jax.lax.complex(inputs[k][0], inputs[k][1]) for k in self.complex_inputs}
            fixed = _build_fixed_arguments(self.fn, self.layout, self.inputs.shapes)
            shared = {name: parameters[name] for name in self.shared}
            value = self.fn(**{**inputs, **joined}, **shared, **fixed)
            if not self.is_complex:
                reject_complex(
                    value, f"The value of the pointwise function {get_function_name(self.fn)!r}"
                )
            items = value if isinstance(value, tuple | list) else [value]
            dtype = complex if self.is_complex else float
            flat = jnp.concatenate([jnp.ravel(jnp.asarray(item, dtype)) for item in items])
        if flat.size != (expected_size := self.components // (1 + self.is_complex)):
            raise InputError(
                f"{description} returns {flat.size} numbers at a point, but its term has "
                f"{expected_size} test functions."
            )
        return jnp.concatenate([flat.real, flat.imag]) if self.is_complex else flat

    def compute_values(self, w: Array, x: Array) -> Array:
        """Return f, shape (components, points), for `w` of shape (inputs, points)."""
        return jax.vmap(self.evaluate_point, (1, None), 1)(w, x)

    def _differentiate_point(self, w: Array, x: Array) -> Array:
        """Return ∂f/∂w at one point, shape (components, varying)."""
        varying_inputs, constants = w[: self.varying], w[self.varying :]
        differentiate = jax.jacfwd(
            lambda v: self.evaluate_point(jnp.concatenate([v, constants]), x)
        )
        return differentiate(varying_inputs)

    def compute_derivatives(self, w: Array, x: Array) -> Array:
        """Return ∂f/∂w for the varying inputs, shape (components, varying, points)."""
        return jax.vmap(self._differentiate_point, (1, None), 2)(w, x)

    def apply_jacobian(self, w: Array, x: Array, v: Array) -> Array:
        """Return (∂f/∂x) `v` at fixed `w`, shape (components, points)."""
        return jax.jvp(lambda x: self.compute_values(w, x), (x,), (v,))[1]

    def apply_adjoint(self, w: Array, x: Array, weights: Array) -> Array:
        """Return (∂f/∂x)ᵀ `weights` at fixed `w`, shape (dim,)."""
        return jax.vjp(lambda x: self.compute_values(w, x), x)[1](weights)[0]

    def compute_values_and_derivatives(self, w: Array, x: Array) -> Array:
        """Return f followed by ∂f/∂w, shape (components, 1 + varying, points)."""
        return jnp.concatenate(
            [self.compute_values(w, x)[:, None], self.compute_derivatives(w, x)], axis=1
        )

    def _compute_affine_coefficients(self, w: Array, fields: Array, x: Array) -> Array:
        """Return f and its derivatives by the state inputs, with `fields` substituted in `w`."""
        return self.compute_values_and_derivatives(w.at[self.states : self.varying].set(fields), x)[
            :, : 1 + self.states
        ]

    def apply_affine_jacobian(self, w: Array, x: Array, fields: Array, v: Array) -> Array:
        """Return the change in the affine coefficients for the changes `fields` and `v` of x."""
        compute_coefficients = partial(self._compute_affine_coefficients, w)
        return jax.jvp(compute_coefficients, (w[self.states : self.varying], x), (fields, v))[1]

    def apply_affine_adjoint(self, w: Array, x: Array, weights: Array) -> Array:
        """Apply the transpose of `apply_affine_jacobian`. The entries for x precede the fields'."""
        _, vjp = jax.vjp(
            partial(self._compute_affine_coefficients, w), w[self.states : self.varying], x
        )
        field_gradient, x_gradient = vjp(weights)
        return jnp.concatenate([x_gradient, field_gradient.ravel()])

    @cached_property
    def _compiled(self) -> dict[str, Callable[..., Array]]:
        """The compiled method for each `quantity` of `evaluate`."""
        return {
            "values": jax.jit(self.compute_values),
            "both": jax.jit(self.compute_values_and_derivatives),
            "push": jax.jit(self.apply_jacobian),
            "pull": jax.jit(self.apply_adjoint),
            "push_affine": jax.jit(self.apply_affine_jacobian),
            "pull_affine": jax.jit(self.apply_affine_adjoint),
        }

    def _unroll_functions(self, *functions: Callable[..., Array]) -> UnrolledFunction | None:
        """Return `functions` as NumPy calls, or None if they need XLA or shared parameters."""
        if self.shared or self.complex_inputs or self.is_complex:
            return None
        unused_x = np.zeros(self.layout.size)
        try:
            return UnrolledFunction(
                [partial(function, x=unused_x) for function in functions], self.inputs.size
            )
        except NotImplementedError:
            return None

    @cached_property
    def _unrolled_values(self) -> UnrolledFunction | None:
        """f as NumPy calls, or None if it must be compiled."""
        return self._unroll_functions(self.evaluate_point)

    @cached_property
    def _unrolled_with_derivatives(self) -> UnrolledFunction | None:
        """f and ∂f/∂w as NumPy calls, or None if they must be compiled."""
        return self._unroll_functions(self.evaluate_point, self._differentiate_point)

    def evaluate(self, quantity: str, *arrays: Floats) -> Floats:
        """Return `quantity` as a NumPy array, using unrolled or compiled code.

        `quantity` is a key of `_compiled`, or "slopes" for ∂f/∂w alone. `arrays` are the arguments
        of the corresponding method. If the first is a JAX array, so is the result.
        """
        if quantity == "slopes":
            return self.evaluate("both", *arrays)[:, 1:]
        if is_device_array(arrays[0]):
            return self._compiled[quantity](*arrays)
        if quantity == "both" and self._unrolled_with_derivatives:
            return self._unrolled_with_derivatives(arrays[0])
        if quantity == "values" and self._unrolled_values:
            return self._unrolled_values(arrays[0])[:, 0]
        return np.asarray(self._compiled[quantity](*arrays))

    def compute_tangents(self, w: Floats, x: Floats, dw: Floats, dx: Floats) -> Floats:
        """Return df along each column of `dx`, shape (components, points, count).

        `dw`, shape (inputs, points, count), is the corresponding change in the last varying inputs.
        """
        tangents = np.zeros((dx.shape[1], self.components, w.shape[1]))
        nonzero_masks = [dx[self.layout.slices[name]].any(axis=0) for name in self.shared]
        for i in np.flatnonzero(np.any(nonzero_masks, axis=0)):
            tangents[i] = self.evaluate("push", w, x, dx[:, i])
        if len(dw):
            derivatives = self.evaluate("slopes", w, x)[:, self.varying - len(dw) :]
            tangents += np.einsum("oip,ipd->dop", derivatives, dw)
        return tangents.transpose(1, 2, 0)


# Saved models identify this function by its name and its values.
def copy_complex_outputs(y: Array) -> Array:
    """Return `y`. This is the observation of complex outputs without an `observe` function."""
    return y


@dataclass(frozen=True, eq=False)
class Observation(DropsCaches):
    """g(y, x): the data from the linear outputs y = C u and the parameters named in `shared`.

    With `is_complex`, real and imaginary parts alternate in y, and in the data if `fn` returns
    complex values.
    """

    fn: Callable[..., Any]
    shared: tuple[str, ...]
    layout: Layout
    is_complex: bool = False

    def _call_function(self, y: Array, x: Array) -> Array:
        """Return the value of `fn` for the linear outputs `y`. Traceable."""
        parameters, name = self.layout.unpack(x), get_function_name(self.fn)
        with explain_tracing(f"The output function {name!r}"):
            outputs = join_parts(y) if self.is_complex else y
            fixed = _build_fixed_arguments(self.fn, self.layout)
            data = self.fn(outputs, **{k: parameters[k] for k in self.shared}, **fixed)
            if isinstance(data, Mapping):
                data = jnp.concatenate([jnp.ravel(entry) for entry in data.values()])
            if not self.is_complex:
                reject_complex(data, f"The value of the output function {name!r}")
            return jnp.asarray(data)

    def compute_values(self, y: Array, x: Array) -> Array:
        """Return the flat predicted data g(y, x). Traceable."""
        data = self._call_function(y, x)
        return jnp.ravel(split_parts(data) if jnp.iscomplexobj(data) else data.astype(float))

    def has_complex_values(self, output_count: int) -> bool:
        """Return whether `fn` gives complex data for `output_count` real linear outputs."""
        if self.is_complex and output_count not in self._value_kinds:
            with use_double_precision():
                arguments = np.zeros(output_count), np.ones(self.layout.size)
                values = jax.eval_shape(self._call_function, *arguments)
            self._value_kinds[output_count] = values.dtype.kind
        return self._value_kinds.get(output_count) == "c"

    @cached_property
    def _value_kinds(self) -> dict[int, str]:
        """The dtype kind of the values of `fn`, by the number of linear outputs."""
        return {}

    @cached_property
    def propagate_tangents(self) -> Callable[[Array, Array, Array], tuple[Array, Array]]:
        """The compiled function from (y, dy/dx, x) to the data and their derivative by x."""

        def observe_with_jacobian(y: Array, dy: Array, x: Array) -> tuple[Array, Array]:
            """Return g(`y`, `x`) and its Jacobian (data, dim), given `dy` (outputs, dim)."""
            jacobian = jax.jacfwd(lambda step: self.compute_values(y + dy @ step, x + step))
            return self.compute_values(y, x), jacobian(jnp.zeros_like(x))

        return jax.jit(observe_with_jacobian)

    @cached_property
    def products(self) -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]]:
        """The compiled functions g(y, x), its JVP (y, x, dy, dx) and its VJP (y, x, weights)."""
        return (
            jax.jit(self.compute_values),
            jax.jit(lambda y, x, dy, dx: jax.jvp(self.compute_values, (y, x), (dy, dx))[1]),
            jax.jit(lambda y, x, weights: jax.vjp(self.compute_values, y, x)[1](weights)),
        )
