"""Flattening of JAX traces, and evaluation of their equations on arrays of other shapes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from retrodict.numerics.arrays import Array

ELEMENTWISE = frozenset(
    """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp complex conj convert_element_type copy cos cosh cospi
    digamma div eq erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma ge gt igamma igammac imag
    integer_pow is_finite le lgamma log log1p log2 log2p1 logistic lt max min mul ne neg nextafter
    not one_minus_square or polygamma pow real regularized_incomplete_beta rem round rsqrt select_n
    sign sin sinh sinpi sqrt square stop_gradient sub tan tanh tanpi xor zeta""".split()  # noqa: SIM905
)
MAX_CUSTOM_JVP_ORDER = 2  # the highest derivative that uses a function's custom JVP rule


@dataclass(frozen=True, eq=False)
class Node:
    """A value that depends on the function's arguments."""

    shape: tuple[int, ...]
    dtype: Any


class Equation(NamedTuple):
    """One primitive application, with its resolved operands and its output nodes."""

    eqn: JaxprEqn
    operands: list[Any]  # nodes and constant arrays
    outputs: list[Node]


def apply_primitive(eqn: JaxprEqn, values: Sequence[Array], **overrides: Any) -> Sequence[Array]:
    """Return the outputs of the primitive of `eqn` for `values`, with parameter `overrides`."""
    with eqn.ctx.manager:
        out = eqn.primitive.bind(*values, **eqn.primitive.get_bind_params(eqn.params | overrides))
    return out if eqn.primitive.multiple_results else [out]


def _read_atoms(values: dict, atoms: Sequence[Any]) -> list[Any]:
    """Return the value of each of `atoms`, which are literals or keys of `values`."""
    return [np.asarray(a.val, a.aval.dtype) if isinstance(a, Literal) else values[a] for a in atoms]  # type: ignore[attr-defined]


def unwrap_jaxpr(traced: Any) -> tuple[Any, list[Array]]:
    """Return a jaxpr and its constants. JAX 0.10 may wrap the two; later releases never do."""
    jaxpr = traced if isinstance(traced, Jaxpr) else traced.jaxpr
    return jaxpr, list(getattr(traced, "consts", ()))


def iter_equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """Yield the equations of `jaxpr`, and those of its calls, loops and branches."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from iter_equations(inner)


def flatten_jaxpr(traced: Any, arguments: Sequence[Any]) -> tuple[list[Equation], list[Any]]:
    """Return the equations and results of `traced`, with calls inlined and constants evaluated.

    Raises NotImplementedError for side effects, whose order and number must not change.
    """
    (jaxpr, constants), equations = unwrap_jaxpr(traced), []
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))
    readers = [*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]
    last_use = {
        a: i for i, atoms in enumerate(readers) for a in atoms if not isinstance(a, Literal)
    }
    for i, eqn in enumerate(jaxpr.eqns):
        operands, name = _read_atoms(values, eqn.invars), eqn.primitive.name
        if eqn.effects:
            raise NotImplementedError(name)
        if not any(isinstance(operand, Node) for operand in operands):
            outputs = apply_primitive(eqn, operands)
        elif name in ("jit", "remat2"):
            inner, outputs = flatten_jaxpr(eqn.params["jaxpr"], operands)
            equations += inner
        else:
            outputs = [Node(v.aval.shape, v.aval.dtype) for v in eqn.outvars]
            equations.append(Equation(eqn, operands, outputs))
        values.update(zip(eqn.outvars, outputs, strict=True))
        for atom in eqn.invars:  # free intermediate constants, which may be large
            if not isinstance(atom, Literal) and last_use[atom] == i:
                values.pop(atom, None)
    return equations, _read_atoms(values, jaxpr.outvars)


def build_elementwise_function(
    eqn: JaxprEqn, jvp_order: int = MAX_CUSTOM_JVP_ORDER
) -> Callable[..., Sequence[Array]]:
    """Return the elementwise equation `eqn` as a function of arrays of any common shape.

    Raises NotImplementedError if `eqn`, or its custom derivative, may couple different entries.
    """
    name, params, avals = eqn.primitive.name, eqn.params, [a.aval for a in eqn.invars]
    if name in ELEMENTWISE:
        return lambda *values: apply_primitive(eqn, values)
    if name == "custom_jvp_call" and not (params["num_consts"] or params["symbolic_zeros"]):
        body = _build_elementwise_body(params["call_jaxpr"], jvp_order)
        if not jvp_order:
            return body

        def compute_jvp(primals: Any, tangents: Any) -> Any:
            """Return the outputs of `eqn` at `primals`, and their derivatives along `tangents`."""
            return jax.jvp(lambda *values: apply_primitive(eqn, values), primals, tangents)

        shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals]  # type: ignore[attr-defined]
        try:
            rule = _build_elementwise_body(
                jax.make_jaxpr(compute_jvp)(shapes, shapes), jvp_order - 1
            )
        except (TypeError, ValueError) as error:  # as for an argument of integers
            raise NotImplementedError(name) from error
        function, output_count = jax.custom_jvp(body), len(eqn.outvars)

        @function.defjvp
        def apply_rule(primals: Any, tangents: Any) -> Any:
            """Return the outputs at `primals`, and the custom derivatives along `tangents`."""
            results = rule(*primals, *tangents)
            return results[:output_count], results[output_count:]

        return function
    raise NotImplementedError(name)


def _build_elementwise_body(traced: Any, jvp_order: int) -> Callable[..., Sequence[Array]]:
    """Return the trace `traced` as an elementwise function of arrays of any common shape."""
    inputs = [Node(a.shape, a.dtype) for a in traced.in_avals]
    equations, results = flatten_jaxpr(traced, inputs)

    def to_scalar(operand: Any) -> Any:
        """Return a node unchanged, or the single value of a uniform constant array."""
        if isinstance(operand, Node):
            return operand
        if not isinstance(operand.dtype, np.dtype) or len(flat := np.unique(operand)) != 1:
            raise NotImplementedError("a constant that varies")
        return flat[0]

    def build_step(eqn: JaxprEqn) -> Callable[..., Sequence[Array]]:
        """Return `eqn` as an elementwise function; a scalar's broadcast is the identity."""
        if eqn.primitive.name == "broadcast_in_dim" and not eqn.invars[0].aval.shape:  # type: ignore[attr-defined]
            return lambda value: [value]
        return build_elementwise_function(eqn, jvp_order)

    steps = [(build_step(e.eqn), list(map(to_scalar, e.operands)), e.outputs) for e in equations]
    results = list(map(to_scalar, results))

    def evaluate_body(*arguments: Array) -> list[Array]:
        """Return the outputs of `traced` for `arguments`, all of one shape."""
        values, shape = dict(zip(inputs, arguments, strict=True)), jnp.shape(arguments[0])

        def read_operands(operands: Sequence[Any]) -> list[Array]:
            """Return the values of `operands`, with constants broadcast to `shape`."""
            return [values[a] if isinstance(a, Node) else jnp.full(shape, a) for a in operands]

        for function, operands, outputs in steps:
            values.update(zip(outputs, function(*read_operands(operands)), strict=True))
        return read_operands(results)

    return evaluate_body
