"""Evaluation of a short pointwise function by a few NumPy calls, each over all points.

Compiling such a function takes as long as hundreds of solves, and calling the compiled code takes
longer than the arithmetic. JAX still traces and differentiates it. A long function, or one with an
unsupported primitive, is left to XLA.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from retrodict.models.tracing.jaxprs import unwrap_jaxpr
from retrodict.numerics.arrays import Array, Floats

MAX_UFUNC_CALLS = 16  # above this, XLA's fused loop is faster
MAX_ARRAY_ELEMENTS = 256  # of any array at one point

# Primitives whose NumPy ufunc has the same name.
NUMPY_NAMES = ("exp", "expm1", "log", "log1p", "log2", "sqrt", "square", "sin", "cos", "tanh")
UFUNCS: dict[str, np.ufunc] = {name: getattr(np, name) for name in NUMPY_NAMES} | {
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "pow": np.power,
    "eq": np.equal,
}


def _apply_broadcast(a: Array, shape: Any, broadcast_dimensions: Any) -> Array:
    """Return the result of the primitive `broadcast_in_dim` for `a`."""
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(a, new_axes), shape)


def _apply_slice(a: Array, start_indices: Any, limit_indices: Any, strides: Any) -> Array:
    """Return the result of the primitive `slice` for `a`."""
    return a[tuple(map(slice, start_indices, limit_indices, strides or [1] * a.ndim))]


def _apply_reshape(a: Array, new_sizes: Any, dimensions: Any) -> Array:
    """Return the result of the primitive `reshape` for `a`."""
    return (a if dimensions is None else a.transpose(dimensions)).reshape(new_sizes)


# These primitives only rearrange entries, so they cost nothing at evaluation time.
REARRANGEMENTS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _apply_broadcast,
    "slice": _apply_slice,
    "reshape": _apply_reshape,
    "squeeze": lambda a, dimensions: a.squeeze(dimensions),
    "transpose": lambda a, permutation: a.transpose(permutation),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "split": lambda a, sizes, axis: np.split(a, np.cumsum(sizes)[:-1], axis),
    "iota": lambda dtype, shape, dimension: np.indices(shape, dtype)[dimension],
}


@dataclass(frozen=True)
class _Row:
    """A symbolic value that differs between points: an input, or the result of a ufunc call."""

    index: int


class UnrolledFunction:
    """A function of `input_count` numbers at a point, as a sequence of ufunc calls.

    `functions` holds the function and, optionally, its Jacobian. Products with a constant zero are
    dropped only in the Jacobian, so that the values keep 0 × ∞ = NaN. The constructor raises
    NotImplementedError if XLA should evaluate the function instead.
    """

    def __init__(self, functions: Sequence[Callable[[Array], Array]], input_count: int) -> None:
        """Trace `functions`, each of a vector of shape (`input_count`,)."""
        self._input_count = input_count
        self._calls: dict[tuple[Any, ...], _Row] = {}
        w, columns = np.array([_Row(i) for i in range(input_count)], object), []
        for i, function in enumerate(functions):
            self._drops_zeros = i > 0
            columns += self._interpret_jaxpr(jax.make_jaxpr(function)(np.zeros(input_count)), [w])
        self._results = np.column_stack(columns)
        live_rows = set(self._results.flat)
        for call, row in reversed(list(self._calls.items())):
            if row in live_rows:
                live_rows.update(call[1:])
            else:
                del self._calls[call]
        if len(self._calls) > MAX_UFUNC_CALLS:
            raise NotImplementedError("too long")

    def __call__(self, w: Floats) -> Floats:
        """Return the results, shape (components, columns, points), for `w` (inputs, points)."""
        rows = dict(enumerate(w))
        with np.errstate(all="ignore"):
            for (ufunc, *operands), row in self._calls.items():
                rows[row.index] = ufunc(
                    *[rows[a.index] if type(a) is _Row else a for a in operands]
                )
        out = np.empty((self._results.size, w.shape[1]))
        for i, a in enumerate(self._results.flat):
            out[i] = rows[a.index] if type(a) is _Row else a
        return out.reshape(*self._results.shape, w.shape[1])

    def _record_call(self, ufunc: np.ufunc, dtype: Any, *operands: Any) -> Any:
        """Return the symbolic result of `ufunc`, folding constants and reusing equal calls."""
        if not any(isinstance(a, _Row) for a in operands):
            with np.errstate(all="ignore"):
                return ufunc(*operands).astype(dtype).item()
        if dtype != np.float64:
            raise NotImplementedError(dtype)
        if ufunc is np.multiply and self._drops_zeros and 0 in operands:
            return 0.0
        if ufunc in (np.add, np.multiply):
            if ufunc.identity in operands:
                return operands[operands[0] == ufunc.identity]
            operands = tuple(sorted(operands, key=lambda a: getattr(a, "index", -1)))
        return self._calls.setdefault(
            (ufunc, *operands), _Row(self._input_count + len(self._calls))
        )

    def _interpret_primitive(
        self, name: str, operands: list[Array], dtype: Any, params: Any
    ) -> Any:
        """Return the symbolic result of the primitive `name` for `operands`."""
        if name in REARRANGEMENTS:
            try:
                return REARRANGEMENTS[name](
                    *operands, **{k: params[k] for k in params if "shard" not in k}
                )
            except TypeError as error:  # a release of JAX with other parameters
                raise NotImplementedError(name) from error
        if name == "jit":
            return self._interpret_jaxpr(params["jaxpr"], operands)
        if name == "convert_element_type":
            if not any(isinstance(a, _Row) for a in operands[0].flat):
                return operands[0].astype(dtype)
            if dtype == np.float64:
                return operands[0]
        if name == "integer_pow" and params["y"] == 1:
            return operands[0]
        if name == "integer_pow":
            name, operands = "pow", [operands[0], np.array(params["y"], object)]
        if name == "one_minus_square":
            pair = [np.array(1, object), operands[0]]
            name, operands = (
                "mul",
                [self._interpret_primitive(op, pair, dtype, {}) for op in ("add", "sub")],
            )
        if name == "reduce_sum":
            count = len(params["axes"])
            a = np.moveaxis(operands[0], params["axes"], range(count))
            total = np.full(a.shape[count:], 0, object)
            for index in np.ndindex(a.shape[:count]):
                total = self._interpret_primitive("add", [total, a[index]], dtype, {})
            return total
        if name not in UFUNCS:
            raise NotImplementedError(name)
        return np.frompyfunc(partial(self._record_call, UFUNCS[name], dtype), len(operands), 1)(
            *operands
        )

    def _interpret_jaxpr(self, traced: Any, arguments: list[Array]) -> list[Array]:
        """Return the results of `traced`, as object arrays of `_Row` values and constants."""
        jaxpr, constants = unwrap_jaxpr(traced)
        if not all(isinstance(v.aval.dtype, np.dtype) for v in jaxpr.constvars):
            raise NotImplementedError("a random key")
        variables = [*jaxpr.constvars, *(v for eqn in jaxpr.eqns for v in eqn.outvars)]
        if jaxpr.effects or not all(v.aval.size <= MAX_ARRAY_ELEMENTS for v in variables):
            raise NotImplementedError("too large")
        environment = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], constants + arguments, strict=True)
        )

        def read_atoms(atoms: Sequence[Any]) -> list[Array]:
            """Return the symbolic value of each of `atoms`, as an object array."""
            values = (a.val if isinstance(a, Literal) else environment[a] for a in atoms)
            return [np.asarray(value).astype(object) for value in values]

        for eqn in jaxpr.eqns:
            dtype = eqn.outvars[0].aval.dtype
            out = self._interpret_primitive(
                eqn.primitive.name, read_atoms(eqn.invars), dtype, eqn.params
            )
            outs = out if eqn.primitive.multiple_results else [out]
            environment.update(zip(eqn.outvars, outs, strict=True))
        return read_atoms(jaxpr.outvars)
