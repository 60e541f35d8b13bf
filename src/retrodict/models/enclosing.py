"""A JAX function that calls PDE models, as a black box with derivatives.

Its cost is that of the solves, so it is emulated, budgeted and checkpointed as a slow model is.
"""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from copy import copy
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np

from retrodict.models.base import Model
from retrodict.models.blackbox import BlackBox
from retrodict.models.layout import Layout
from retrodict.models.schema import OutputOrder
from retrodict.models.tracing.host_function import HostFunction, find_host_functions
from retrodict.models.tracing.jaxprs import unwrap_jaxpr
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import use_double_precision
from retrodict.numerics.caches import DropsCaches
from retrodict.numerics.compiling import can_trace

MAX_JACOBIAN_DIM = 48  # above this, only the adjoint is offered

Parameters = dict[str, Any]


class _CompiledCalls(DropsCaches):
    """`predict` and its derivatives, compiled for the parameters `names` of `layout`."""

    def __init__(
        self, predict: Callable[[Parameters], Any], layout: Layout, names: Collection[str]
    ) -> None:
        self._predict = predict
        self._fixed = {k: v for k, v in layout.fixed.convert_values(np.array).items() if k in names}
        self._example = {name: np.zeros(shape) for name, shape in layout.items if name in names}

    @cached_property
    def _forward(self) -> Any:
        """The one trace that all derivatives share, so that they share its solves."""
        return jax.jit(lambda parameters: self._predict(self._fixed | parameters))

    @cached_property
    def host_functions(self) -> list[HostFunction]:
        """The calls of PDE models in the trace."""
        return find_host_functions(unwrap_jaxpr(self._forward.trace(self._example).jaxpr)[0])

    @cached_property
    def _jacobian(self) -> Any:
        return jax.jit(jax.jacfwd(self._forward))

    @cached_property
    def _adjoint(self) -> Any:
        def apply_adjoint(weights: Array, parameters: Parameters) -> Parameters:
            """Return the gradient of the outputs times `weights`."""
            y, pull_back = jax.vjp(self._forward, parameters)
            return pull_back(weights.reshape(y.shape))[0]

        return jax.jit(apply_adjoint)

    def has_jacobian(self) -> bool:
        """Return whether JAX can differentiate the function in forward mode, at a low cost."""
        is_small = sum(map(np.size, self._example.values())) <= MAX_JACOBIAN_DIM
        return is_small and can_trace(self._jacobian, self._example)

    def has_adjoint(self) -> bool:
        """Return whether JAX can differentiate the function in reverse mode."""
        return can_trace(self._adjoint, self._forward.eval_shape(self._example), self._example)

    def _run_compiled(self, function: Any, parameters: Parameters, *weights: Floats) -> Any:
        """Return the NumPy results of the compiled `function`. A failed solve raises."""
        sampled = {name: np.asarray(parameters[name], float) for name in self._example}
        with use_double_precision(), ExitStack() as stack:
            for host_function in self.host_functions:
                stack.enter_context(host_function.relay_context())
            return jax.device_get(function(*weights, sampled))

    def compute_outputs(self, /, **parameters: Any) -> Floats:
        """Return the outputs at `parameters`, from new solves."""
        with use_double_precision():
            for host_function in self.host_functions:
                host_function.clear_cache()
        return self._run_compiled(self._forward, parameters)

    def compute_jacobian(self, /, **parameters: Any) -> Parameters:
        """Return the derivative by each parameter, shape (data, *parameter's shape)."""
        blocks = self._run_compiled(self._jacobian, parameters)
        return {name: blocks[name].reshape(-1, *np.shape(v)) for name, v in self._example.items()}

    def apply_adjoint(self, weights: Floats, /, **parameters: Any) -> Parameters:
        """Return the transposed Jacobian applied to `weights`, by parameter."""
        return self._run_compiled(self._adjoint, parameters, weights)


class EnclosingModel(BlackBox):
    """The compiled `calls` of the JAX function of `source`, with the derivatives that it has."""

    def __init__(self, source: Model, calls: _CompiledCalls) -> None:
        with use_double_precision():
            jacobian = calls.compute_jacobian if calls.has_jacobian() else None
            adjoint = calls.apply_adjoint if calls.has_adjoint() else None
        super().__init__(calls.compute_outputs, jacobian=jacobian, adjoint=adjoint)
        self._source, self._calls, self.no_data = source, calls, source.no_data

    @property
    def argument_names(self) -> Collection[str]:
        return self._source.argument_names

    def hash_functions(self) -> str:
        return self._source.hash_functions()

    def bind_data(self, order: OutputOrder) -> Self:
        """Return a copy that traces again, since a captured array may have changed."""
        return type(self)(self._source, copy(self._calls))


def enclose_solves(source: Model, predict: Callable[[Parameters], Any], layout: Layout) -> Model:
    """Return an `EnclosingModel` if `predict`, the function of `source`, calls a PDE model.

    Otherwise return `source`.
    """
    calls = _CompiledCalls(predict, layout.argument_layout, source.select_arguments(layout))
    with use_double_precision():
        return EnclosingModel(source, calls) if calls.host_functions else source
