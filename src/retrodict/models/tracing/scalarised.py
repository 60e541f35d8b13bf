"""`jax.vmap` of a pointwise function, with a separate vector for each entry of its small arrays.

`vmap` leaves the short axes of a point's arrays innermost, where XLA cannot vectorise, and carries
every zero of a sparse tangent. Here indexing and stacking cost nothing, and products with a
constant zero are dropped. Any other primitive is mapped by `vmap`.

A *column* is one number at every point: a vector over the points, or a scalar if it is uniform.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from retrodict.models.tracing.jaxprs import ELEMENTWISE, apply_primitive, unwrap_jaxpr
from retrodict.models.tracing.unrolled import REARRANGEMENTS
from retrodict.numerics.arrays import Array

MAX_ARRAY_ELEMENTS = 256  # at one point; an operation on a larger array is not split
REDUCTIONS = {
    "reduce_sum": lax.add_p,
    "reduce_prod": lax.mul_p,
    "reduce_max": lax.max_p,
    "reduce_min": lax.min_p,
    "reduce_and": lax.and_p,
    "reduce_or": lax.or_p,
}


@dataclass(frozen=True, eq=False)
class _Entry:
    """A column, which this wrapper keeps NumPy from converting."""

    column: Array

    def has_value(self, value: float) -> bool:
        """Return whether this is the constant `value`."""
        return isinstance(self.column, np.generic) and bool(self.column == value)


def _wrap_columns(columns: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """Return the object array of `shape` with an entry for each of `columns`."""
    return np.array([_Entry(column) for column in columns], object).reshape(shape)


def _map_entries(function: Callable[..., _Entry], *arrays: Array) -> Array:
    """Return `function` of the corresponding entries of the broadcast object `arrays`."""
    groups = np.broadcast(*arrays)
    return np.array([function(*group) for group in groups], object).reshape(groups.shape)


def stack_columns(columns: Sequence[Array], point_count: int, axis: int = 0) -> Array:
    """Return `columns` as one array, in which `axis` is theirs and the other is the points'."""
    return jnp.stack([jnp.broadcast_to(column, point_count) for column in columns], axis)


class _Value:
    """An array at a point. Its two forms, `entries` and `whole`, are built on first use."""

    def __init__(
        self,
        shape: tuple[int, ...],
        entries: Array = None,
        build_whole: Callable[[], Array] | None = None,
    ) -> None:
        self.shape, self._build_whole = shape, build_whole
        if entries is not None:
            self.entries = entries

    @classmethod
    def from_whole(cls, shape: tuple[int, ...], whole: Array) -> "_Value":
        """Return the value of `shape` that the array `whole` holds."""
        return cls(shape, build_whole=lambda: whole)

    @cached_property
    def whole(self) -> Array:
        """The array, with a leading axis for the points unless it is uniform."""
        if self._build_whole:
            return self._build_whole()
        columns = [entry.column for entry in self.entries.flat]
        leading_shape = max(map(np.shape, columns))
        parts = [jnp.broadcast_to(column, leading_shape) for column in columns]
        whole = jnp.stack(parts, -1) if len(parts) > 1 else parts[0]
        return whole.reshape(leading_shape + self.shape)

    @cached_property
    def entries(self) -> Array:
        """The object array of each entry's column."""
        whole = self.whole
        if isinstance(whole, np.ndarray | np.generic) and whole.shape == self.shape:
            return _wrap_columns(list(whole.flat), self.shape)
        if not self.shape:
            return _wrap_columns([whole], ())
        flat = whole.reshape(*whole.shape[: -len(self.shape)], -1)
        columns = [lax.index_in_dim(flat, i, flat.ndim - 1, False) for i in range(flat.shape[-1])]
        return _wrap_columns(columns, self.shape)


def _map_primitive(eqn: JaxprEqn, operands: Sequence[_Value]) -> Sequence[Array]:
    """Return the whole outputs of `eqn`, by `vmap` over the `operands` that are not uniform."""
    arrays = [operand.whole for operand in operands]
    axes = [0 if a.ndim > len(v.shape) else None for a, v in zip(arrays, operands, strict=True)]
    if 0 not in axes:
        return apply_primitive(eqn, arrays)
    return jax.vmap(lambda *values: apply_primitive(eqn, values), axes)(*arrays)


def _simplify_operation(name: str, operands: Sequence[_Entry]) -> _Entry | None:
    """Return the operand that equals the result of the primitive `name`, if a constant shows it."""
    first, last = operands[0], operands[-1]
    if name in ("add", "add_any", "mul"):
        for one, other in [(first, last), (last, first)]:
            if one.has_value(0):
                return one if name == "mul" else other
            if name == "mul" and one.has_value(1):
                return other
    if (name in ("div", "neg") and first.has_value(0)) or (name == "sub" and last.has_value(0)):
        return first
    if name == "select_n":
        if isinstance(first.column, np.generic):
            return operands[1 + int(first.column)]
        if all(case is last or (case.has_value(0) and last.has_value(0)) for case in operands[1:]):
            return last
    return None


class _Interpreter:
    """Emits the operations of jaxprs on columns, each distinct one once."""

    def __init__(self) -> None:
        self._results: dict[tuple[Any, ...], _Entry] = {}

    def _apply_operation(self, primitive: Any, params: Any, *operands: _Entry) -> _Entry:
        """Return the elementwise `primitive` with `params`, applied to `operands`."""
        columns = [operand.column for operand in operands]
        if primitive.name == "convert_element_type" and isinstance(columns[0], np.generic):
            return _Entry(columns[0].astype(params["new_dtype"]))
        if simplified := _simplify_operation(primitive.name, operands):
            return simplified
        keys = [
            repr(column) if isinstance(column, np.generic) else operand
            for operand, column in zip(operands, columns, strict=True)
        ]
        if (key := (primitive, str(params), *keys)) not in self._results:
            if primitive.name in ("select_n", "clamp"):  # which do not broadcast scalars
                columns = list(jnp.broadcast_arrays(*columns))
            self._results[key] = _Entry(primitive.bind(*columns, **params))
        return self._results[key]

    def _split_equation(self, eqn: JaxprEqn, operands: Sequence[_Value]) -> list[Array] | None:
        """Return the entries of the outputs of `eqn`, or None if it needs whole arrays."""
        name, params = eqn.primitive.name, eqn.params
        sizes = [np.prod(v.aval.shape) for v in (*eqn.invars, *eqn.outvars)]  # type: ignore[attr-defined]
        is_known = name in ELEMENTWISE or name in REARRANGEMENTS or name in REDUCTIONS
        if not (is_known and operands and min(sizes) > 0 and max(sizes) <= MAX_ARRAY_ELEMENTS):
            return None
        entries = [operand.entries for operand in operands]
        if name in ELEMENTWISE:
            apply_operation = partial(self._apply_operation, eqn.primitive, params)
            return [_map_entries(apply_operation, *entries)]
        if name in REDUCTIONS:
            combine = partial(_map_entries, partial(self._apply_operation, REDUCTIONS[name], {}))
            count = len(params["axes"])
            terms = np.moveaxis(entries[0], params["axes"], range(count))
            return [reduce(combine, terms.reshape(-1, *terms.shape[count:]))]
        try:
            out = REARRANGEMENTS[name](
                *entries, **{k: params[k] for k in params if "shard" not in k}
            )
        except TypeError:  # a release of JAX with other parameters
            return None
        return out if eqn.primitive.multiple_results else [out]

    def _interpret_equation(self, eqn: JaxprEqn, operands: Sequence[_Value]) -> list[_Value]:
        """Return the outputs of `eqn` for `operands`."""
        if eqn.primitive.name == "jit":
            return self.interpret_jaxpr(eqn.params["jaxpr"], operands)
        shapes = [v.aval.shape for v in eqn.outvars]  # type: ignore[attr-defined]
        if (outputs := self._split_equation(eqn, operands)) is None:
            return list(map(_Value.from_whole, shapes, _map_primitive(eqn, operands)))

        def build_whole(index: int) -> Array:
            """Return output `index` by one operation, which is cheaper than stacking entries."""
            return _map_primitive(eqn, operands)[index]

        return [
            _Value(shape, np.asarray(entries, object), partial(build_whole, i) if shape else None)
            for i, (shape, entries) in enumerate(zip(shapes, outputs, strict=True))
        ]

    def interpret_jaxpr(self, traced: Any, arguments: Sequence[_Value]) -> list[_Value]:
        """Return the results of `traced` for `arguments`."""
        jaxpr, constants = unwrap_jaxpr(traced)
        values = dict(zip(jaxpr.invars, arguments, strict=True))

        def convert_constant(constant: Any, aval: Any) -> _Value:
            """Return the uniform `constant`, as a NumPy array unless it is traced."""
            if not isinstance(constant, jax.core.Tracer) and isinstance(aval.dtype, np.dtype):
                constant = np.asarray(constant, aval.dtype)
            return _Value.from_whole(aval.shape, constant)

        def read_atoms(atoms: Sequence[Any]) -> list[_Value]:
            """Return the value of each of `atoms`."""
            return [
                convert_constant(a.val, a.aval) if isinstance(a, Literal) else values[a]
                for a in atoms
            ]

        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            values[variable] = convert_constant(constant, variable.aval)
        for eqn in jaxpr.eqns:
            outputs = self._interpret_equation(eqn, read_atoms(eqn.invars))
            values.update(zip(eqn.outvars, outputs, strict=True))
        return read_atoms(jaxpr.outvars)


def map_columns(function: Callable[..., Array], *arguments: Sequence[Array]) -> list[Array]:
    """Return the columns of the flat value of `function`, which takes one vector per argument.

    Each of `arguments` is a list of columns of one dtype. A constant is a NumPy scalar, among the
    results too. Call this while tracing.
    """
    shapes = [
        jax.ShapeDtypeStruct((len(columns),), jnp.result_type(*columns, *[float][len(columns) :]))
        for columns in arguments
    ]
    values = [
        _Value(shape.shape, _wrap_columns(columns, shape.shape))
        if columns
        else _Value.from_whole((0,), np.empty(0))
        for shape, columns in zip(shapes, arguments, strict=True)
    ]
    (result,) = _Interpreter().interpret_jaxpr(jax.make_jaxpr(function)(*shapes), values)
    return [entry.column for entry in result.entries.flat]
