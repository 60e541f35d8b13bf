"""Evaluation of selected outputs of a JAX function, without computing the others.

The function is traced, and the requested indices are propagated backwards through its equations. An
index is an array of flat positions, of any shape. An axis along which it does not vary is kept at
length 1, so that broadcasts and matrix products do not turn into gathers.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from retrodict.models.tracing.jaxprs import (
    Equation,
    Node,
    apply_primitive,
    build_elementwise_function,
    flatten_jaxpr,
)
from retrodict.numerics.arrays import Array, Ints

REDUCTIONS = {f"reduce_{kind}" for kind in ("sum", "prod", "max", "min", "and", "or")}
REDUCTIONS |= {"argmax", "argmin"}
# Primitives that only rearrange data, with the slice of their data operands. The rest are indices.
DATA_OPERANDS = {
    **dict.fromkeys(["broadcast_in_dim", "reshape", "rev", "squeeze", "transpose"], slice(1)),
    **dict.fromkeys(["slice", "split", "tile", "unstack"], slice(1)),
    **dict.fromkeys(["concatenate", "pad", "stack"], slice(None)),
    **dict.fromkeys(["gather", "dynamic_slice"], slice(1)),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
}
SMALL_ARRAY_ELEMENTS = 64  # computing this many entries is cheaper than gathering from them
# The number of entries of a matrix product that cost as much as one gathered row and column.
GATHER_COST_RATIO = 8


class _Step(NamedTuple):
    """One operation. `apply` maps the operands, each at its index or in full, to a list."""

    apply: Callable[..., Sequence[Array]]
    operands: Sequence[tuple[Any, Ints | None]]


def restrict_outputs(
    function: Callable[[Array], Array], dim: int, output_indices: Ints
) -> Callable[[Array], Array]:
    """Return a traceable function equal to `function(x)[output_indices]`, derivatives included.

    `function` maps a vector of length `dim` to a vector. Call this outside `jax.jit`. An operation
    that has no rule here, such as a loop, is computed in full, as are all its inputs.
    """
    x = Node((dim,), np.dtype(float))
    try:
        equations, (y,) = flatten_jaxpr(jax.make_jaxpr(function)(np.zeros(dim)), [x])
    except NotImplementedError:
        return lambda x: function(x)[output_indices]
    output_indices = np.arange(prod(y.shape))[output_indices]
    requested_indices: dict[Node, list[Ints | None]] = defaultdict(list)
    computed_indices: dict[Node, Ints | None] = {x: None}
    steps: list[tuple[list[Node], _Step]] = []

    def add_step(outputs: list[Node], step: _Step) -> None:
        """Append `step`, which computes `outputs`, and request its operands' entries."""
        steps.append((outputs, step))
        for operand, index in step.operands:
            if isinstance(operand, Node):
                requested_indices[operand].append(index)

    result = Node(output_indices.shape, y.dtype)
    add_step([result], _Step(lambda y: [y], [(y, output_indices)]))
    for equation in reversed(equations):
        required = {
            out: _merge_indices(requested_indices.pop(out), out)
            for out in equation.outputs
            if out in requested_indices
        }
        restricted_steps = {
            out: s
            for out, output_index in required.items()
            if (s := _build_restricted_step(equation, out, output_index))
        }
        if len(restricted_steps) == len(required):
            computed_indices |= required
            for out, step in restricted_steps.items():
                add_step([out], step)
        else:
            computed_indices |= dict.fromkeys(required)
            add_step(equation.outputs, _build_full_step(equation))
    program = [
        (
            outputs,
            step.apply,
            [_build_reader(operand, index, computed_indices) for operand, index in step.operands],
        )
        for outputs, step in reversed(steps)
    ]

    def evaluate_restricted(point: Array) -> Array:
        """Return the selected outputs at `point`, shape (dim,)."""
        values = {x: jnp.asarray(point, float)}
        for outputs, apply, readers in program:
            values.update(zip(outputs, apply(*(read(values) for read in readers)), strict=True))
        return jnp.asarray(values[result])

    return evaluate_restricted


def _merge_indices(indices: list[Any], node: Node) -> Ints | None:
    """Return one index at which to compute `node` for all its consumers; None for all entries."""
    if any(index is None for index in indices):
        return None
    first, union = indices[0], np.unique(np.concatenate([index.ravel() for index in indices]))
    if 2 * len(union) > prod(node.shape) or not len(union):
        return None
    are_equal = all(np.array_equal(index, first) for index in indices)
    return _collapse_axes(first) if are_equal and first.size <= 2 * len(union) else union


def _collapse_axes(index: Ints) -> Ints:
    """Return `index` with every axis along which it is constant reduced to length 1."""
    for axis in range(index.ndim if index.size else 0):
        if (index == (first := index.take([0], axis))).all():
            index = first
    return np.asarray(index)


def _build_reader(
    operand: Any, index: Ints | None, computed_indices: dict[Node, Any]
) -> Callable[[dict], Array]:
    """Return a function that reads `operand` at `index` from the dictionary of computed values."""
    if not isinstance(operand, Node):
        constant = operand if index is None else np.ravel(np.asarray(operand))[index]
        return lambda _: constant
    if index is None:
        return lambda values: values[operand]
    if computed_indices[operand] is not None:
        order = np.argsort(flat := computed_indices[operand].ravel())
        is_same_order = np.array_equal(flat, index.ravel())
        positions = (
            np.arange(flat.size) if is_same_order else order[np.searchsorted(flat[order], index)]
        )
        index = positions.reshape(index.shape)
    return lambda values: _take_entries(values[operand], index)


def _take_entries(value: Array, index: Ints) -> Array:
    """Return `value.ravel()[index]`, as a slice or whole rows if possible, for a fast adjoint."""
    flat, width = index.ravel(), index.shape[-1] if index.ndim else 1
    if flat.size and (np.diff(flat) == 1).all():
        return value.ravel()[flat[0] : flat[-1] + 1].reshape(index.shape)
    if flat.size and value.size % width == 0:
        rows = index[..., :1] // width
        if np.array_equal(index, rows * width + np.arange(width)):
            return value.reshape(-1, width)[rows[..., 0]]
    return value.ravel()[index]


def _build_full_step(equation: Equation) -> _Step:
    """Return the step that computes every entry of the outputs of `equation`."""
    eqn = equation.eqn
    return _Step(
        lambda *values: apply_primitive(eqn, values), [(a, None) for a in equation.operands]
    )


def _build_restricted_step(equation: Equation, out: Node, index: Ints | None) -> _Step | None:
    """Return the step that computes `out` at `index`, or None if it must be computed in full."""
    eqn, operands, _ = equation
    name, sizes = eqn.primitive.name, [prod(operand.shape) for operand in operands]
    if not (all(sizes) and all(isinstance(a.dtype, np.dtype) for a in [out, *operands])):
        return None  # empty arrays, and random keys
    if name in DATA_OPERANDS and index is None:
        operand_size = sum(prod(a.shape) for a in operands if isinstance(a, Node))
        # Even a complete output may be a small subset of the operands.
        if operand_size > 2 * prod(out.shape) + SMALL_ARRAY_ELEMENTS:
            index = np.arange(prod(out.shape)).reshape(out.shape)
    if index is None:
        return None
    if name in DATA_OPERANDS:
        return _restrict_rearrangement(equation, out, index)
    if name in REDUCTIONS:
        return _restrict_reduction(eqn, operands[0], index)
    if name == "dot_general":
        return _restrict_dot_product(eqn, operands, out, index)
    if any(len(a.shape) not in (0, len(out.shape)) for a in operands):
        return None
    try:
        apply = build_elementwise_function(eqn)
    except NotImplementedError:
        return None
    coordinates = np.unravel_index(index, out.shape)
    # Clipping broadcasts an operand's axes of length 1.
    operand_indices = [
        np.ravel_multi_index(coordinates, a.shape, "clip") if a.shape else 0 * index
        for a in operands
    ]
    output_index, shape = equation.outputs.index(out), index.shape
    return _Step(
        lambda *values: [apply(*(jnp.broadcast_to(v, shape) for v in values))[output_index]],
        [
            (operand, _collapse_axes(i))
            for operand, i in zip(operands, operand_indices, strict=True)
        ],
    )


def _restrict_rearrangement(equation: Equation, out: Node, index: Ints) -> _Step | None:
    """Return the step for a primitive that only rearranges data, or None if it is unsupported.

    The primitive is applied to integer labels, which identify the source of each output entry.
    """
    eqn, operands, outputs = equation
    data, labelled = DATA_OPERANDS[eqn.primitive.name], list(operands)
    starts = np.cumsum([0, *(prod(a.shape) for a in operands[data])])
    labelled[data] = [
        np.arange(starts[i], starts[i + 1]).reshape(a.shape) for i, a in enumerate(operands[data])
    ]
    if any(isinstance(a, Node) for a in labelled) or eqn.params.get("update_jaxpr"):
        return None  # indices that depend on x, or a scatter that also computes
    fill = {"fill_value": -1} if "fill_value" in eqn.params else {}
    labels = np.asarray(apply_primitive(eqn, labelled, **fill)[outputs.index(out)]).ravel()[index]
    if (labels < 0).any():
        return None
    operand_numbers = np.searchsorted(starts, labels, "right") - 1
    if len(used := np.unique(operand_numbers)) == 1:
        operand_index = _collapse_axes(np.asarray(labels - starts[used[0]]))
        shape = index.shape
        return _Step(
            lambda v: [jnp.broadcast_to(v, shape)], [(operands[data][used[0]], operand_index)]
        )
    positions = np.searchsorted(np.unique(labels), labels)
    return _Step(
        lambda *values: [_take_entries(jnp.concatenate(values), positions)],
        [(operands[data][i], np.unique(labels[operand_numbers == i]) - starts[i]) for i in used],
    )


def _compute_offsets(shape: tuple[int, ...], axes: Sequence[int]) -> Ints:
    """Return the flat positions of the entries whose index is 0 on all axes except `axes`."""
    offsets = np.zeros(1, int)
    for axis in axes:
        offsets = (offsets[:, None] + np.arange(shape[axis]) * prod(shape[axis + 1 :])).ravel()
    return offsets


def _compute_other_offsets(shape: tuple[int, ...], axes: Sequence[int]) -> Ints:
    """Return the flat positions of the entries whose index is 0 on all of `axes`."""
    return _compute_offsets(shape, [axis for axis in range(len(shape)) if axis not in axes])


def _restrict_reduction(eqn: JaxprEqn, operand: Node, index: Ints) -> _Step:
    """Return the step that computes the reduction `eqn` of `operand` at `index`."""
    shape, axes = operand.shape, eqn.params["axes"]
    rows = _compute_other_offsets(shape, axes)[index[..., None]] + _compute_offsets(shape, axes)
    return _Step(lambda value: apply_primitive(eqn, [value], axes=(index.ndim,)), [(operand, rows)])


def _restrict_dot_product(eqn: JaxprEqn, operands: Sequence[Any], out: Node, index: Ints) -> _Step:
    """Return the step that computes the `dot_general` equation `eqn` at `index`."""
    (contracted, batched), shapes = eqn.params["dimension_numbers"], [a.shape for a in operands]
    free = [
        _compute_other_offsets(s, [*k, *b])
        for s, k, b in zip(shapes, contracted, batched, strict=True)
    ]
    batches = [_compute_offsets(s, b) for s, b in zip(shapes, batched, strict=True)]
    coordinates: Any = np.unravel_index(index, [len(a) for a in (batches[0], *free)])
    distinct = [np.unique(i) for i in coordinates]
    positions = np.arange(index.size).reshape(index.shape)
    if prod(block := [len(i) for i in distinct]) <= GATHER_COST_RATIO * index.size:
        positions = np.asarray(
            np.ravel_multi_index(list(map(np.searchsorted, distinct, coordinates)), block)
        )
        coordinates = np.ix_(*distinct)
    rows = [
        _collapse_axes(batches[i][coordinates[0]] + free[i][coordinates[1 + i]])[..., None]
        + _compute_offsets(shapes[i], contracted[i])
        for i in range(2)
    ]

    def contract_rows(*values: Array) -> list[Array]:
        """Return the requested inner products of the two `values` along their last axis."""
        products = jnp.einsum("...k,...k", *values, preferred_element_type=out.dtype)
        return [_take_entries(products, positions)]

    return _Step(contract_rows, list(zip(operands, rows, strict=True)))
