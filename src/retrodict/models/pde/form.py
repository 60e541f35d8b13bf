"""The operators and terms that define a residual form."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from retrodict.models.base import Signature
from retrodict.models.layout import Layout
from retrodict.models.pde.physics import Observation, copy_complex_outputs
from retrodict.models.pde.term import Term
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.linear import LinearSolver, Operator


class Form(NamedTuple):
    """The components of R(u; x) = source + linear u + Σ terms and y = observe(outputs u, x)."""

    source: Floats
    linear: Operator
    terms: tuple[Term, ...]
    outputs: Operator
    observe: Callable[..., Any] | None
    fields: tuple[Ints | slice, ...]
    initial: Floats
    solver: LinearSolver | None
    is_complex: bool = False  # whether the rows of `outputs` are real and imaginary parts in turn

    @property
    def is_cellwise(self) -> bool:
        """Whether the Jacobian is assembled from element matrices."""
        return any(term.is_cellwise for term in self.terms)

    @property
    def is_assembled(self) -> bool:
        """Whether the Jacobian can be assembled as a sparse matrix."""
        return self.is_cellwise or self.is_sparse

    @property
    def is_sparse(self) -> bool:
        """Whether `linear` and every test and state operator are sparse matrices."""
        operators = [op for term in self.terms for op in term.test + term.state]
        return all(map(sp.issparse, [self.linear, *operators]))


class _SparselyPickled(NamedTuple):
    """A wrapper that pickles only the nonzeros of `vector`, and unpickles as a dense array."""

    vector: Floats

    def __reduce__(self) -> tuple[Any, ...]:
        index = np.flatnonzero(self.vector)
        return _scatter_values, (len(self.vector), index, self.vector[index])


def _scatter_values(size: int, index: Ints, values: Floats) -> Floats:
    """Return a vector of length `size` with `values` at `index` and zeros elsewhere."""
    vector = np.zeros(size)
    vector[index] = values
    return vector


def compress_for_pickling(form: Form) -> Form:
    """Return a copy of `form` that is only to be pickled, without the zeros of its vectors.

    Unpickled, those zeros take no resident memory.
    """
    vectors: Any = {name: _SparselyPickled(getattr(form, name)) for name in ("source", "initial")}
    return form._replace(**vectors)


def build_observation(form: Form, layout: Layout) -> Observation | None:
    """Return `form.observe` bound to the parameters in `layout`, or None if none is needed."""
    if form.observe is None:
        return Observation(copy_complex_outputs, (), layout, True) if form.is_complex else None
    signature = Signature.from_function(form.observe, "observe")
    names = signature.required[1:] + signature.optional
    shared = tuple(name for name in names if name in layout.shapes)
    observation_class = getattr(form.observe, "observation_class", Observation)
    return observation_class(form.observe, shared, layout, form.is_complex)


def compute_max_step(form: Form, u: Floats, du: Floats) -> np.float64:
    """Return the fraction of `du`, at most 1, that keeps `u` within the bounds of every term."""
    return np.min([term.compute_max_step(u, du) for term in form.terms])
