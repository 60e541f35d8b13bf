"""Products of a vector with ∂R/∂x, the derivative of a residual by the parameters."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from retrodict.models.layout import Layout
from retrodict.models.pde.assembly import scale_rows
from retrodict.models.pde.physics import Physics
from retrodict.models.pde.term import Term
from retrodict.numerics.arrays import Floats
from retrodict.numerics.linear import Operator


class EvaluatedTerm(NamedTuple):
    """One term's inputs, values and derivatives at one state."""

    term: Term
    physics: Physics
    inputs: Floats  # (inputs, points)
    values: Floats  # (components, points)
    derivatives: Floats  # (components, state inputs and then fields, points)


class Forcing:
    """∂R/∂x at fixed u, from the derivatives by the fields and from JAX for shared parameters.

    A gradient needs one product. With `reuse`, later products use a sparse matrix for the fields.
    """

    def __init__(
        self, terms: list[EvaluatedTerm], layout: Layout, x: Floats, reuse: bool = True
    ) -> None:
        self._terms, self._layout, self._x = terms, layout, x
        self._terms_with_shared = [entry for entry in terms if entry.physics.shared]
        self._product_count, self._reuse = 0, reuse

    def _iter_fields(self) -> Iterator[tuple[Term, str, Floats]]:
        """Yield (term, field name, ∂f/∂field) for each sampled field of each term."""
        for term, _, _, _, derivatives in self._terms:
            for i, name in enumerate(term.fields, len(term.state)):
                if name not in self._layout.fixed:
                    yield term, name, derivatives[:, i]

    @cached_property
    def _matrices(self) -> list[tuple[slice, Operator, Operator]]:
        """For each field, its slice of x, its block of ∂R/∂x and the transpose of that block."""
        matrices = []
        for term, name, derivatives in self._iter_fields():
            pairs = zip(term.test, derivatives, strict=True)
            matrix: Any = sum(
                e @ scale_rows(derivative, term.fields[name]) for e, derivative in pairs
            )
            matrices.append((self._layout.slices[name], matrix, matrix.T))
        return matrices

    def _count_product(self) -> bool:
        """Count one product, and return whether it should use the assembled matrices."""
        self._product_count += 1
        return (
            self._reuse
            and self._product_count > 1
            and all(entry.term.is_sparse for entry in self._terms)
        )

    def apply_jacobian(self, v: Floats) -> Floats:
        """Return (∂R/∂x) `v`, shape (unknowns,)."""
        total = np.zeros(self._terms[0].term.unknown_count)
        if self._count_product():
            for columns, matrix, _ in self._matrices:
                total += matrix @ v[columns]
        else:
            for term, name, derivatives in self._iter_fields():
                total += term.integrate(
                    derivatives * (term.fields[name] @ v[self._layout.slices[name]])
                )
        for term, physics, inputs, _, _ in self._terms_with_shared:
            total += term.integrate(physics.evaluate("push", inputs, self._x, v))
        return total

    def apply_adjoint(self, adjoint: Floats) -> Floats:
        """Return (∂R/∂x)ᵀ `adjoint`, shape (dim,)."""
        total = np.zeros(len(self._x))
        if self._count_product():
            for columns, _, transposed in self._matrices:
                total[columns] += transposed @ adjoint
        else:
            for term, name, derivatives in self._iter_fields():
                tested = np.einsum("op,op->p", derivatives, term.evaluate_test_functions(adjoint))
                total[self._layout.slices[name]] += term.transposed_fields[name] @ tested
        for term, physics, inputs, _, _ in self._terms_with_shared:
            total += physics.evaluate(
                "pull", inputs, self._x, term.evaluate_test_functions(adjoint)
            )
        return total
