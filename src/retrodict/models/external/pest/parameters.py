"""From the arguments of a model to the values of all parameters of a PEST control file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from retrodict.errors import InputError
from retrodict.numerics.arrays import Flags, Floats, Ints


@dataclass(frozen=True, eq=False)
class ParameterTable:
    """The parameters of a control file, in its order, with names in lower case.

    values, scales, offsets: PARVAL1, SCALE and OFFSET.
    log_mask: whether each is log-transformed.
    parents: the parent of each tied parameter. Their ratio is that of their `values`.
    arguments: the name or names whose values each argument of the model holds, as a scalar or a
        vector. A parameter that is in no argument and is not tied is fixed at its value.
    """

    names: Sequence[str]
    values: Floats
    scales: Floats
    offsets: Floats
    log_mask: Flags
    parents: Mapping[str, str]
    arguments: Mapping[str, str | Sequence[str]]

    @cached_property
    def indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def argument_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each argument, with the scalars first."""
        shapes = {k: () if isinstance(v, str) else (len(v),) for k, v in self.arguments.items()}
        return dict(sorted(shapes.items(), key=lambda item: len(item[1])))

    @cached_property
    def _scalar_count(self) -> int:
        return list(self.argument_shapes.values()).count(())

    @cached_property
    def linear_map(self) -> tuple[Ints, Floats]:
        """Each parameter's source, and the factor on that source's value.

        A source is an index into the concatenated `argument_shapes`, or -1 for the constant 1.
        """
        held_names = [self.arguments[argument] for argument in self.argument_shapes]
        flat_names = [n for held in held_names for n in ([held] if isinstance(held, str) else held)]
        sources, factors = np.full(len(self.names), -1), np.array(self.values, float)
        adjustable = [self.indices[name] for name in flat_names]
        sources[adjustable], factors[adjustable] = np.arange(len(adjustable)), 1.0
        for name, parent_name in self.parents.items():
            index, parent = self.indices[name], self.indices[parent_name]
            if sources[parent] >= 0:
                if not self.values[parent]:
                    raise InputError(
                        f"The parameter {name!r} is tied to {parent_name!r}, whose initial value "
                        "is 0, so their ratio is undefined."
                    )
                sources[index] = sources[parent]
                factors[index] = self.values[index] / self.values[parent]
        return sources, factors

    def expand_arguments(self, arguments: Mapping[str, Any]) -> Floats:
        """Return the value of every parameter, before its scale and offset, shape (names,)."""
        values, count = [arguments[name] for name in self.argument_shapes], self._scalar_count
        sources, factors = self.linear_map
        return factors * np.concatenate([values[:count], *values[count:], [1.0]])[sources]


class PriorInformation:
    """Linear `equations`, each {parameter: factor}, in the transformed parameters of `table`."""

    def __init__(self, equations: Sequence[Mapping[str, float]], table: ParameterTable) -> None:
        self._count = len(equations)
        self._rows = np.repeat(np.arange(self._count), [len(terms) for terms in equations] or 0)
        self._columns = np.array([table.indices[n] for terms in equations for n in terms], int)
        self._factors = np.array([factor for terms in equations for factor in terms.values()])
        self._log_mask = np.asarray(table.log_mask, bool)[self._columns]

    def evaluate_equations(self, values: Floats) -> Floats:
        """Return each equation's left side for the untransformed `values` of all parameters."""
        terms = values[self._columns]
        with np.errstate(all="ignore"):  # a value that is not positive fails the run as NaN
            np.log10(terms, out=terms, where=self._log_mask)
        return np.bincount(self._rows, self._factors * terms, self._count).astype(float)
