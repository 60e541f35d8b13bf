"""Deduplication of the terms and matrices that experiments have in common."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import scipy.sparse as sp

from retrodict.models.layout import Layout
from retrodict.models.pde.physics import Physics
from retrodict.models.pde.residual import ResidualModel
from retrodict.models.pde.term import Term

# The attributes of a steady or transient model that hold matrices or indices, and terms.
MATRIX_ATTRIBUTES = ("mass", "free_projector", "fixed", "capacity", "capacities")
TERM_ATTRIBUTES = ("initial_terms", "initial_rate_terms")

ModelT = TypeVar("ModelT", bound=ResidualModel)


def are_equal(first: Any, second: Any) -> bool:
    """Return whether two arrays or sparse matrices, or collections of them, are equal."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return list(first) == list(second) and are_equal([*first.values()], [*second.values()])
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(are_equal, first, second))
    if sp.issparse(first):
        return first.shape == second.shape and not (first != second).nnz
    return np.array_equal(first, second)


class PooledTerm(Term):
    """A copy of `term`. It shares compiled code with a `prototype` that has the same function."""

    def __init__(self, term: Term, prototype: "PooledTerm | None") -> None:
        vars(self).update(term.__getstate__())
        self._prototype = prototype

    @cached_property
    def _physics_by_layout(self) -> dict[Layout, Physics]:
        return {}

    def build_physics(self, layout: Layout) -> Physics:
        cache = (self._prototype or self)._physics_by_layout
        if layout not in cache:
            cache[layout] = super().build_physics(layout)
        return cache[layout]


def _get_call_signature(term: Term) -> tuple[Any, ...]:
    """Return a key that is equal for terms that call the same function in the same way."""
    kinds = term.derivative_orders, term.complex_inputs, term.is_complex
    return id(term.fn), term.inputs, kinds, len(term.fields), len(term.test)


class ExperimentPool:
    """Replaces the parts of each model by equal ones of earlier models, so that `is` finds them."""

    def __init__(self) -> None:
        self._terms: dict[tuple[Any, ...], list[PooledTerm]] = {}
        self._values: dict[str, list[Any]] = {}

    def _intern_value(self, kind: str, value: Any) -> Any:
        """Return the first value of this `kind` that equals `value`."""
        values = self._values.setdefault(kind, [])
        for earlier in values:
            if are_equal(earlier, value):
                return earlier
        values.append(value)
        return value

    def _intern_terms(self, terms: Sequence[Term], used: list[Term]) -> tuple[Term, ...]:
        """Return the pooled version of each of `terms`, and append it to `used`.

        A model may hold equal terms, which must stay distinct, so none in `used` is returned again.
        """
        for term in terms:
            relatives = self._terms.setdefault(_get_call_signature(term), [])
            pooled = PooledTerm(term, relatives[0] if relatives else None)
            if term.state:
                pooled.test = self._intern_value("test", term.test)
                pooled.state = self._intern_value("state", term.state)
            names = ("test", "state", "fields", "constants", "lower", "upper")
            for earlier in relatives:
                if earlier not in used and all(
                    are_equal(getattr(earlier, name), getattr(pooled, name)) for name in names
                ):
                    used.append(earlier)
                    break
            else:
                relatives.append(pooled)
                used.append(pooled)
        return tuple(used[len(used) - len(terms) :])

    def intern_model(self, model: ModelT) -> ModelT:
        """Return a copy of `model` that shares what it can with the earlier models."""
        model, used = copy(model), list[Term]()
        model.form = model.form._replace(
            terms=self._intern_terms(model.form.terms, used),
            linear=self._intern_value("linear", model.form.linear),
        )
        attributes = vars(model)
        for name in attributes.keys() & MATRIX_ATTRIBUTES:
            attributes[name] = self._intern_value(name, attributes[name])
        for name in filter(attributes.__contains__, TERM_ATTRIBUTES):
            attributes[name] = self._intern_terms(attributes[name], used)
        return model
