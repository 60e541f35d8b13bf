"""Boundary values and initial states, as rows and terms of the residual."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from retrodict.errors import InputError, require_choice
from retrodict.fem.arguments import list_argument_names
from retrodict.fem.integrals import transform_equations
from retrodict.models.pde.residual import as_indices
from retrodict.models.pde.term import Term
from retrodict.numerics.arrays import Flags, Floats, Ints, validate_finite
from retrodict.numerics.linear import Operator


@dataclass(frozen=True)
class Fixed:
    """A Dirichlet condition. Where two share a degree of freedom, the later one applies.

    value: a number, one for each of `dofs`, or a function of `position` and parameters.
    """

    dofs: Any
    value: Any = 0.0

    def _build_term(self, basis: Any, active_mask: Flags) -> Term:
        """Return the term of a `value` that is a function, at the unknowns in `active_mask`."""
        dofs = np.flatnonzero(active_mask)
        return _build_boundary_term(self.value, basis, dofs[None], active_mask)


@dataclass(frozen=True)
class FixedComponents(Fixed):
    """A condition whose function gives a value for each row of `dofs`, (components, nodes)."""

    is_complex: bool = False

    def _build_term(self, basis: Any, active_mask: Flags) -> Term:
        dofs = self.dofs[:, active_mask[self.dofs].any(axis=0)]
        term = _build_boundary_term(self.value, basis, dofs, active_mask)
        return term.with_complex_values((), self.is_complex)


def _build_boundary_term(fn: Any, basis: Any, dofs: Ints, active_mask: Flags) -> Term:
    """Return the term that sets `dofs`, (components, nodes), to `fn` where `active_mask` holds."""
    uses_position = "position" in list_argument_names(fn, "A boundary value")
    selection = sp.csc_array(sp.diags_array(-1.0 * active_mask))
    selection.eliminate_zeros()
    return Term(
        fn,
        test=[selection[:, row] for row in dofs],
        constants={"position": basis.doflocs[:, dofs[0]]} if uses_position else None,
    )


def restrict_to_vertices(condition: Fixed, size: int, vertex_count: int) -> Fixed | None:
    """Return `condition` on the first `vertex_count` of `size` unknowns; None if it has none."""
    dofs, value = as_indices(condition.dofs, "fixed", size), condition.value
    vertex_mask = dofs < vertex_count
    value = value if callable(value) or not np.ndim(value) else np.asarray(value)[vertex_mask]
    return Fixed(dofs[vertex_mask], value) if vertex_mask.any() else None


def build_dirichlet_data(basis: Any, fixed: Sequence[Fixed]) -> tuple[Any, Floats, list[Term]]:
    """Return the mask of fixed unknowns, their constant values, and terms for variable values."""
    condition_indices, values = np.full(basis.N, -1), np.zeros(basis.N)
    for i, condition in enumerate(fixed):
        dofs = as_indices(condition.dofs, f"fixed[{i}]", basis.N)
        if not dofs.size:
            raise InputError(f"fixed[{i}] selects no degree of freedom.")
        value = validate_finite(
            0.0 if callable(condition.value) else condition.value, f"fixed[{i}].value"
        )
        if value.shape not in ((), dofs.shape):
            raise InputError(f"fixed[{i}] has {value.size} values for {dofs.size} unknowns.")
        condition_indices[dofs], values[dofs] = i, value
    terms = [
        condition._build_term(basis, condition_indices == i)
        for i, condition in enumerate(fixed)
        if callable(condition.value) and i in condition_indices
    ]
    return condition_indices >= 0, values, terms


def build_initial_state(
    initial: Any, basis: Any, fields: Mapping[str, Ints], extension: Operator, is_transient: bool
) -> Any:
    """Return `initial` in the form that the model takes: a vector or a list of terms.

    `extension` maps the unknowns of `basis` to the model's state.
    """
    if callable(initial):
        initial = dict.fromkeys(fields, initial)
    if not isinstance(initial, Mapping):
        return (
            extension @ validate_finite(initial, "initial")
            if np.shape(initial) == (basis.N,)
            else initial
        )
    terms, state = [], np.zeros(extension.shape[0])
    for name, value in initial.items():
        require_choice("field in initial", name, fields)
        rows, constants = fields[name], {}
        if isinstance(value, Term):
            terms.append(transform_equations(value, extension))
            continue
        if not callable(value):
            if (level := validate_finite(value, f"initial[{name!r}]")).shape not in (
                (),
                rows.shape,
            ):
                raise InputError(f"initial[{name!r}] has {level.size} values, not {rows.size}.")
            state[rows] = level
            value, constants = _level, {"level": state[rows]}
        elif not is_transient:
            raise InputError("A steady model's initial state is numbers, not a function.")
        elif "position" in list_argument_names(value, "An initial value"):
            constants = {"position": basis.doflocs[:, rows]}
        terms.append(Term(value, test=extension[:, rows], constants=constants))
    return terms if any(callable(v) or isinstance(v, Term) for v in initial.values()) else state


# Saved models identify this pointwise function by its name and its source, so keep both unchanged.
def _level(level: float) -> float:
    return level
