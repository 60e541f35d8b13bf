"""Detection of pointwise functions that are affine in the state, from their jaxprs."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from retrodict.models.pde.physics import Physics
from retrodict.models.pde.term import Term
from retrodict.numerics.arrays import Array

# Primitives that cannot be piecewise constant, which a zero derivative would conceal.
SMOOTH_PRIMITIVES = """add add_any broadcast_in_dim complex concatenate conj convert_element_type
    copy cumsum div dot_general dynamic_slice gather imag integer_pow mul neg pad real reduce_sum
    reshape rev scatter scatter-add select_n slice split squeeze stack sub tile transpose unstack"""


def is_affine(term: Term, physics: Physics) -> bool:
    """Return whether the derivatives of `term` by the state depend on neither state nor time.

    The term must also have no branch on the state, and no bounds for Newton's method to enforce.
    """
    state_count = len(term.state)

    def evaluate_term(state: Array, time: Array, other_inputs: Array, x: Array) -> Array:
        """Return the term at one point, shape (components,), from flat inputs and scalar `time`."""
        # Separate arguments, since concatenation would make every input depend on all of them.
        inputs = {}
        for name, rows in term.inputs.slices.items():
            vector, start = (state, 0) if rows.start < state_count else (other_inputs, state_count)
            entries = vector[rows.start - start : rows.stop - start].reshape(
                term.inputs.shapes[name]
            )
            inputs[name] = time if name == term.time_argument else entries
        return physics.evaluate_named_inputs(inputs, x)

    if not state_count:
        return True
    shapes = (state_count,), (), (term.inputs.size - state_count,), (physics.layout.size,)
    value_jaxpr, derivative_jaxpr = (
        jax.make_jaxpr(fn)(*map(np.ones, shapes)).jaxpr
        for fn in (evaluate_term, jax.jacfwd(evaluate_term))
    )
    state_equations: list[Any] = []
    _trace_dependence(value_jaxpr, [True, False, False, False], state_equations)
    is_smooth = all(
        equation.primitive.name in SMOOTH_PRIMITIVES.split()
        and equation.outvars[0].aval.dtype.kind in "fc"
        for equation in state_equations
    )
    is_bounded = np.isfinite([term.lower, term.upper]).any()
    return (
        is_smooth
        and not is_bounded
        and not any(_trace_dependence(derivative_jaxpr, [True, True, False, False], []))
    )


def _trace_dependence(
    jaxpr: Any, input_mask: list[bool], dependent_equations: list[Any]
) -> list[bool]:
    """Return, for each output of `jaxpr`, whether it may depend on the inputs in `input_mask`.

    The equations that depend on those inputs are appended to `dependent_equations`.
    """
    is_dependent = dict(zip(jaxpr.invars, input_mask, strict=True))

    def get_dependence(variables: Sequence[Any]) -> list[bool]:
        """Return whether each of `variables` may depend on the selected inputs."""
        return [not isinstance(v, Literal) and is_dependent.get(v, False) for v in variables]

    for equation in jaxpr.eqns:
        inputs = get_dependence(equation.invars)
        if equation.primitive.name in ("jit", "pjit"):
            outputs = _trace_dependence(equation.params["jaxpr"].jaxpr, inputs, dependent_equations)
        else:
            outputs = [any(inputs)] * len(equation.outvars)
            dependent_equations += [equation] * any(inputs)
        is_dependent.update(zip(equation.outvars, outputs, strict=True))
    return get_dependence(jaxpr.outvars)
