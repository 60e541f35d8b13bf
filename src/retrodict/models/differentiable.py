"""A function written in `jax.numpy` as a model."""

import sys
from collections.abc import Callable, Collection, Mapping
from copy import copy
from functools import partial
from math import prod
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from retrodict.errors import InputError, ModelError
from retrodict.models.base import (
    Capability,
    CompiledModel,
    Model,
    Signature,
    Traceable,
    hash_source,
)
from retrodict.models.layout import Layout
from retrodict.models.no_data import NoDataArgument, NoDataValues, validate_no_data
from retrodict.models.schema import OutputOrder
from retrodict.models.tracing.trace_traits import TraceTraits
from retrodict.numerics.arrays import Array, Floats, validate_finite
from retrodict.numerics.backend import use_double_precision
from retrodict.numerics.compiling import RowLoop, can_trace, explain_tracing

MAX_DIFFERENCED_DIM = 12  # up to which differences cost less than compiling a long trace's Jacobian
TRACING_HINT = "Or wrap it in rd.BlackBox instead."


class Differentiable(Traceable):
    """A function `fn(**parameters)`, written in `jax.numpy`, that returns the predicted data.

    It is compiled and differentiated in float64. Where it returns NaN, the density is zero.
    It may call PDE models. `no_data` is as for `BlackBox`.
    """

    _no_data_values: NoDataValues | None = None

    capabilities = Traceable.capabilities | {Capability.OUTPUT_SELECTION}

    def __init__(self, fn: Callable[..., Any], *, no_data: NoDataArgument = "auto") -> None:
        self.no_data = validate_no_data(no_data)
        self._signature = Signature.from_function(fn, "The model")
        self.fn = fn

    def __call__(self, /, **parameters: Any) -> Any:
        self._signature.check_names(parameters)
        values = {name: validate_finite(value, name) for name, value in parameters.items()}
        with use_double_precision(), explain_tracing("The model", error_type=ModelError):
            outputs = self.fn(**jax.tree.map(jnp.asarray, values))
            if isinstance(outputs, Mapping):
                return {name: np.array(_convert_outputs(outputs[name])) for name in outputs}
            return np.array(_convert_outputs(outputs))

    def hash_functions(self) -> str:
        return hash_source(self.fn)

    @property
    def argument_names(self) -> Collection[str]:
        return self._signature.names

    def check_parameters(self, layout: Layout) -> None:
        self._signature.check_names(self.select_arguments(layout))

    def bind_layout(self, layout: Layout) -> Model:
        """Return an `EnclosingModel` if `fn` calls a PDE model, and else this model."""
        if "retrodict.models.pde.residual" not in sys.modules:  # then no such model exists
            return self
        from retrodict.models.enclosing import enclose_solves

        with explain_tracing("The model", TRACING_HINT, ModelError):
            return enclose_solves(self, self._predict_outputs, layout)

    def bind_data(self, order: OutputOrder) -> Self:
        if not (values := order.schema.select_no_data(self.no_data)):
            return self
        bound = copy(self)
        bound._no_data_values = values
        return bound

    def _predict_outputs(self, parameters: dict[str, Array]) -> Array:
        """Return `fn(**parameters)` as a float array, rejecting complex values."""
        return _convert_outputs(self.fn(**parameters))

    def compile_model(self, layout: Layout) -> CompiledModel:
        # Nothing is cached between runs: JAX would not notice that a captured array has changed.
        names = self.select_arguments(layout)
        predict = jax.jit(lambda x: self._predict_outputs(layout.unpack_arguments(x, names)))
        with explain_tracing("The model", TRACING_HINT, ModelError):
            traced = predict.trace(jax.ShapeDtypeStruct((layout.size,), float))
        shape, traits = traced.out_info.shape, TraceTraits.from_trace(traced.jaxpr)

        no_data = self._no_data_values

        def predict_flat(_: None, x: Array) -> Array:
            """Return the flat outputs at `x`, shape (data,)."""
            return predict(x).ravel()

        def predict_masked(_: None, x: Array) -> Array:
            """Return the flat outputs at `x`, with NaN for no-data values."""
            return no_data.mask_traced(predict_flat(None, x)) if no_data else predict_flat(None, x)

        def mask_rows(rows: Floats) -> Floats:
            """Mask a batch of outputs or Jacobians in NumPy, which needs no compilation."""
            if no_data:
                y = rows if rows.ndim == 2 else rows[..., 0]
                y[:] = no_data.fill_gaps(y)
                rows[no_data.find_entries(y).any(axis=1)] = np.nan
            return rows

        def predict_with_jacobian(_: None, x: Array) -> Array:
            """Return y followed by dy/dx, shape (data, 1 + dim)."""
            y, tangent = jax.linearize(lambda x: predict_flat(None, x), x)
            return jnp.column_stack([y, jax.vmap(tangent, out_axes=1)(jnp.eye(layout.size))])

        outputs = RowLoop(
            predict_flat,
            prod(shape) + layout.size,
            optimise_runtime=not traits.is_long,
            uses_threads=traits.is_long and traits.is_thread_safe,
        )
        jacobians = RowLoop(
            predict_with_jacobian, prod(shape) * (1 + layout.size), optimise_runtime=False
        )
        uses_differences = traits.is_long and layout.size <= MAX_DIFFERENCED_DIM
        point = np.zeros(layout.size)
        has_tangents = not uses_differences and can_trace(predict_with_jacobian, None, point)
        return CompiledModel(
            predict_masked,
            None,
            shape,
            lambda x: mask_rows(outputs(None, x)),
            (lambda x: mask_rows(jacobians(None, x))) if has_tangents else None,
            partial(outputs, None),
            traits.has_large_arrays,
        )


def _convert_outputs(outputs: Any) -> Array:
    """Return a function's `outputs` as a float array, rejecting complex values."""
    y = jnp.asarray(outputs)
    if jnp.iscomplexobj(y):
        raise InputError("The model returns complex numbers. Return the real data.")
    return y.astype(float)
