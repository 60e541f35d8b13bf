"""Prior information: linear equations in the transformed parameters, which count as data."""

import re
from typing import NamedTuple

import numpy as np

from retrodict.errors import format_suggestion
from retrodict.numerics.arrays import Floats
from retrodict.project.pest.lines import Line, parse_number
from retrodict.project.pest.parameters import Parameters

_TERM = re.compile(
    r"\s*+(?P<sign>[+-]?)\s*+(?P<factor>[^\s*]++)\s*+\*\s*+"
    r"(?:log\s*+\(\s*+(?P<log_name>\S+?)\s*+\)|(?P<name>\S++))(?=[\s+-]|$)"
)


class Equation(NamedTuple):
    """The sum of `factors` times transformed parameters, by name, is `value`."""

    factors: dict[str, float]
    value: float


def parse_equation(text: str, line: Line, parameters: Parameters, values: Floats) -> Equation:
    """Return the equation `text` on `line`. Terms of fixed parameters move right, at `values`."""
    left_side, _, right_side = text.lower().rpartition("=")
    if not np.isfinite(value := parse_number(right_side)) or not (left_side := left_side.strip()):
        raise line.build_error(f"expected an equation that ends in '= number', not {text!r:.120}.")
    factors, position = dict[str, float](), 0
    while position < len(left_side):
        term = _TERM.match(left_side, position)
        factor = parse_number(term["factor"]) if term and (term["sign"] or not position) else np.nan
        if not (term and np.isfinite(factor)):
            raise line.build_error(
                "expected '+ factor * name' or '+ factor * log(name)', not "
                f"{left_side[position:].strip()!r:.120}."
            )
        name, is_log = term["name"] or term["log_name"], bool(term["log_name"])
        if (index := parameters.indices.get(name)) is None:
            raise line.build_error(
                f"there is no parameter {name!r:.210}."
                + format_suggestion(name[:200], parameters.names)
            )
        factor, position = -factor if term["sign"] == "-" else factor, term.end()
        is_fixed = not parameters.adjustable_mask[index] and parameters.parents[index] < 0
        if is_fixed and not (is_log and values[index] <= 0):
            value -= factor * (np.log10(values[index]) if is_log else values[index])
        elif is_log == parameters.log_mask[index]:
            factors[name] = factors.get(name, 0.0) + factor
        else:
            raise line.build_error(
                f"{name!r} is {'not ' * is_log}log-transformed, so the equation must have "
                f"{name if is_log else f'log({name})'}."
            )
    return Equation(factors, value)
