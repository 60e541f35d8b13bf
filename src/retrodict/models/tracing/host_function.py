"""A NumPy function with Jacobian products, as JAX primitives.

The result supports `jit`, `vmap`, and first derivatives in forward and reverse mode.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context, copy_context
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from retrodict.errors import InputError
from retrodict.models.linearisation import Linearisation
from retrodict.models.tracing.jaxprs import iter_equations
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import use_double_precision
from retrodict.numerics.host_calls import call_host

MAX_CACHED_POINTS = 16  # whose factorisations are kept between a solve and its derivatives


class HostFunction:
    """The function from x, shape (dim,), to the `output_count` values of `linearise(x).y`.

    Compiled code cannot raise, so there a failure gives NaN, and `relay_context` reports it.
    """

    def __init__(self, linearise: Callable[[Floats], Linearisation], output_count: int) -> None:
        self._linearise, self.output_count = linearise, output_count
        self._linearisations: dict[bytes, Linearisation] = {}
        self._context: Context | None = None
        self._error: Exception | None = None

    def __call__(self, x: Array) -> Array:
        """Return the outputs at `x`, which may be traced."""
        return _PRIMITIVE.bind(x, function=self, product=None)

    def clear_cache(self) -> None:
        """Discard the linearisations of earlier calls."""
        self._linearisations.clear()

    @contextmanager
    def relay_context(self) -> Iterator[None]:
        """Run compiled calls with the caller's context variables, and raise their first error."""
        self._context, self._error = copy_context(), None
        try:
            yield
        finally:
            error, self._context, self._error = self._error, None, None
        if error is not None:
            raise error

    def get_result_shape(self, product: str | None, x_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of `product` for points of `x_shape`, (..., dim)."""
        return x_shape if product == "apply_adjoint" else (*x_shape[:-1], self.output_count)

    def _get_linearisation(self, x: Floats) -> Linearisation:
        """Return the linearisation at `x`, solving only if it is not cached."""
        cache, key = self._linearisations, x.tobytes()
        if (linearisation := cache.get(key)) is None:
            linearisation = cache[key] = self._linearise(x)
            for stale_key in list(cache)[:-MAX_CACHED_POINTS]:
                cache.pop(stale_key, None)
        return linearisation

    def _evaluate_point(self, product: str | None, x: Floats, *vector: Floats) -> Floats:
        """Return the outputs at `x`, or the linearisation's `product` with `vector`."""
        linearisation = self._get_linearisation(x)
        return linearisation.y if product is None else getattr(linearisation, product)(*vector)

    def _evaluate_or_record(self, product: str | None, *vectors: Floats) -> Floats | float:
        """Return `_evaluate_point` in any relayed context; or record its error, and return NaN."""
        context = Context() if self._context is None else self._context.copy()
        try:
            return context.run(self._evaluate_point, product, *vectors)
        except Exception as error:
            self._error = self._error or error
            return np.nan

    def evaluate_rows(self, product: str | None, is_compiled: bool, *arrays: Floats) -> Floats:
        """Return the outputs or a `product` for each row of `arrays`: x, and then any vector."""
        evaluate = self._evaluate_or_record if is_compiled else self._evaluate_point
        result = np.empty(self.get_result_shape(product, arrays[0].shape))
        for index in np.ndindex(result.shape[:-1]):
            result[index] = evaluate(product, *(array[index] for array in arrays))
        return result


def find_host_functions(jaxpr: Any) -> list[HostFunction]:
    """Return the host functions that `jaxpr` calls, at any depth."""
    calls = (eqn for eqn in iter_equations(jaxpr) if eqn.primitive is _PRIMITIVE)
    return list(dict.fromkeys(eqn.params["function"] for eqn in calls))


# The operands are x, and a vector if `product` names a method of `Linearisation`. They have the
# same leading axes.
_PRIMITIVE = Primitive("retrodict_host_function")
_TRANSPOSES = {"apply_jacobian": "apply_adjoint", "apply_adjoint": "apply_jacobian"}


@_PRIMITIVE.def_impl
def _evaluate_eagerly(*arrays: Array, function: HostFunction, product: str | None) -> Array:
    """Return the primitive's result for concrete `arrays`. A failure raises."""
    with use_double_precision():
        result = function.evaluate_rows(product, False, *(np.asarray(a, float) for a in arrays))
    return jnp.asarray(result, arrays[0].dtype)


@_PRIMITIVE.def_abstract_eval
def _infer_result(x: Any, *_: Any, function: HostFunction, product: str | None) -> Any:
    """Return the shape and dtype of the primitive's result."""
    return jax.core.ShapedArray(function.get_result_shape(product, x.shape), x.dtype)


def _evaluate_compiled(*arrays: Array, function: HostFunction, product: str | None) -> Array:
    """Return the primitive's result inside compiled code."""
    shape = function.get_result_shape(product, arrays[0].shape)
    return call_host(partial(function.evaluate_rows, product, True), shape, *arrays)


def _differentiate(
    primals: Sequence[Array], tangents: Sequence[Any], function: HostFunction, product: str | None
) -> tuple[Array, Array]:
    """Return the primitive's result and its tangent."""
    if product is not None and not isinstance(tangents[0], ad.Zero):
        raise InputError(
            "A PDE model inside a JAX function has first derivatives only, not second ones."
        )
    bind = partial(_PRIMITIVE.bind, function=function)
    tangent = bind(primals[0], tangents[-1], product=product or "apply_jacobian")
    return bind(*primals, product=product), tangent


def _transpose(
    cotangent: Any, x: Array, _: Any, function: HostFunction, product: str
) -> tuple[None, Array]:
    """Return the cotangents of x and of the vector of a `product`."""
    weights = ad.instantiate_zeros(cotangent)
    return None, _PRIMITIVE.bind(x, weights, function=function, product=_TRANSPOSES[product])


def _apply_to_batch(
    arrays: Sequence[Array], axes: Sequence[int | None], **parameters: Any
) -> tuple[Array, int]:
    """Return the primitive's result for `arrays` that are mapped along `axes`, and its axis."""
    pairs = list(zip(arrays, axes, strict=True))
    count = next(array.shape[axis] for array, axis in pairs if axis is not None)
    operands = [
        jnp.broadcast_to(array, (count, *array.shape))
        if axis is None
        else jnp.moveaxis(array, axis, 0)
        for array, axis in pairs
    ]
    return _PRIMITIVE.bind(*operands, **parameters), 0


mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(_evaluate_compiled, multiple_results=False))
ad.primitive_jvps[_PRIMITIVE] = _differentiate
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.primitive_batchers[_PRIMITIVE] = _apply_to_batch
