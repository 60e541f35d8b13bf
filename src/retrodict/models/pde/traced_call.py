"""A call of a PDE model from inside a JAX function."""

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_context

from retrodict.errors import InputError
from retrodict.models.layout import Layout
from retrodict.models.linearisation import Linearisation
from retrodict.models.tracing.host_function import HostFunction
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import use_double_precision


class SolvableModel(Protocol):
    """What a traced call needs of a model in residual form."""

    @property
    def linear_output_shape(self) -> tuple[int, ...]:
        """The shape of the outputs before any `observe` function."""

    def get_equations(self, layout: Layout) -> Any:
        """Return the equations for the parameters in `layout`."""

    def linearise_call(self, layout: Layout, x: Floats) -> Linearisation:
        """Return the linearisation of a call at `x`."""


def pack_traced(parameters: Mapping[str, Any]) -> tuple[Layout, Array]:
    """Return the layout of `parameters`, whose values may be traced, and their flat vector x."""
    values = {name: jnp.asarray(value) for name, value in parameters.items()}
    for name in filter(lambda name: jnp.iscomplexobj(values[name]), values):
        raise InputError(f"The parameter {name!r} is complex, but a model's parameters are real.")
    flat_values = [value.astype(float).ravel() for value in values.values()]
    return Layout.from_values(values), jnp.concatenate([jnp.empty(0), *flat_values])


def trace_solve(model: SolvableModel, parameters: Mapping[str, Any]) -> tuple[Array, Layout]:
    """Return the flat outputs at `parameters`, which JAX can differentiate, and their layout."""
    layout, x = pack_traced(parameters)
    shape = model.linear_output_shape
    with eval_context(), use_double_precision():  # setting up equations evaluates arrays
        if observation := model.get_equations(layout).observation:
            arguments = np.zeros(shape), np.zeros(layout.size)
            shape = jax.eval_shape(observation.compute_values, *arguments).shape
    return HostFunction(partial(model.linearise_call, layout), prod(shape))(x), layout
