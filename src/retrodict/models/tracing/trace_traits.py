"""The properties of a user's trace that decide how it is compiled and run."""

from typing import Any, NamedTuple, Self

from retrodict.models.tracing.jaxprs import iter_equations, unwrap_jaxpr

LONG_TRACE_EQUATIONS = 500
LARGE_ARRAY_ELEMENTS = 2**17  # an operation on as many takes a CPU longer than a GPU's launch


class TraceTraits(NamedTuple):
    """What the equations of a trace show."""

    # Like an adaptive ODE solver's, it takes seconds to compile and tens of microseconds to run.
    is_long: bool
    is_thread_safe: bool  # it has no side effects, and calls none of the user's Python code
    has_large_arrays: bool = False  # it reads or computes an array that repays a GPU

    @classmethod
    def from_trace(cls, traced: Any) -> Self:
        """Return the traits of the jaxpr `traced`."""
        jaxpr = unwrap_jaxpr(traced)[0]
        equations = list(iter_equations(jaxpr))
        calls_python = any(map(_calls_python, equations))
        variables = (variable for eqn in equations for variable in (*eqn.invars, *eqn.outvars))
        max_size = max((getattr(variable.aval, "size", 0) for variable in variables), default=0)
        return cls(
            len(equations) >= LONG_TRACE_EQUATIONS,
            not (jaxpr.effects or calls_python),
            max_size >= LARGE_ARRAY_ELEMENTS,
        )


def _calls_python(eqn: Any) -> bool:
    """Return whether `eqn` calls Python code other than an assertion of Equinox, under Diffrax."""
    if (callback := eqn.params.get("callback", eqn.params.get("function"))) is None:
        return False
    module = getattr(getattr(callback, "callback_func", None), "__module__", None)
    return not str(module).startswith("equinox.")
