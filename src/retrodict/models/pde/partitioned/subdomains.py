"""The division of a form of Kronecker operators among processes, along its first axis."""

from dataclasses import replace
from math import lcm
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from retrodict.errors import InputError
from retrodict.models.pde.form import Form, compress_for_pickling
from retrodict.models.pde.term import Term
from retrodict.numerics.kronecker import Kronecker
from retrodict.numerics.krylov import Krylov
from retrodict.storage.row_blocks import slice_operator, supports_row_slices


class Subdomain(NamedTuple):
    """One process's part of a form.

    `form` acts on its own rows with a halo from each neighbour. Its residual is exact in its own
    rows, because a point near a boundary belongs to both sides. `form.outputs` reads only those.
    """

    form: Form
    boundaries: tuple[int, ...]  # the first row of each process, and then the size of the state
    halo_width: int  # in rows

    def __reduce__(self) -> tuple[Any, ...]:
        return Subdomain, (compress_for_pickling(self.form), self.boundaries, self.halo_width)


def find_obstacle(form: Form) -> str:
    """Return why `form` cannot be partitioned or put on a device; "" if it can."""
    if not isinstance(form.solver, Krylov) or form.solver.preconditioner is None:
        return "its solver must be an rd.Krylov with a preconditioner"
    operators = {"linear": form.linear} if _has_linear_part(form) else {}
    for term in form.terms:
        for role, members in [("test", term.test), ("state", term.state)]:
            for index, operator in enumerate(members):
                operators[f"{role} operator {index} of the term {term.name!r}"] = operator
    for name, operator in operators.items():
        if not isinstance(operator, Kronecker):
            return f"{name} is a {type(operator).__name__}, and must be an rd.Kronecker"
    fields = [g for term in form.terms for g in term.fields.values()]
    if not all(map(supports_row_slices, [form.outputs, *fields])):
        return "outputs and the terms' fields must be sparse matrices or rd.Kronecker operators"
    if len(form.solver._fields) > 1:
        return "its state must be a single field, without fixed="
    return ""


def _has_linear_part(form: Form) -> bool:
    """Return whether `form.linear` is other than an empty sparse matrix."""
    return not (sp.issparse(form.linear) and form.linear.nnz == 0)


def _list_point_operators(term: Term) -> list[Kronecker]:
    """Return the operators from the state to the points of `term`."""
    return [*term.state, *(e.T for e in term.test)]


def _find_span(operators: list[Kronecker], rows: slice, alignment: int) -> slice | None:
    """Return the columns that `rows` of `operators` read, in multiples of `alignment`, if any."""
    spans = [a.find_column_range(rows) for a in operators if a.has_entries(rows)]
    if not spans:
        return None
    first, last = min(span.start for span in spans), max(span.stop for span in spans)
    return slice(first - first % alignment, last + -last % alignment)


def _find_points(term: Term, rows: slice) -> slice | None:
    """Return the points of `term` that involve the unknowns `rows`, if any."""
    operators = _list_point_operators(term)
    planes = [
        a.plane_shape[0] for a in [*operators, *term.fields.values()] if isinstance(a, Kronecker)
    ]
    return _find_span([a.T for a in operators], rows, lcm(*planes))


def _measure_halo(form: Form, rows: slice, plane_size: int) -> int:
    """Return how many rows beyond `rows` their equations read, or those of the transpose."""
    linear_operators = [form.linear, form.linear.T] * _has_linear_part(form)
    spans = [_find_span(linear_operators, rows, plane_size)]
    for term in form.terms:
        if points := _find_points(term, rows):
            spans.append(_find_span(_list_point_operators(term), points, plane_size))
    return max([0, *(max(rows.start - s.start, s.stop - rows.stop) for s in spans if s)])


def choose_partition(form: Form, process_count: int) -> tuple[tuple[int, ...], int]:
    """Return the `boundaries` and the `halo_width` of nearly equal subdomains.

    Raises `InputError` if a process would need rows of any but its neighbours.
    """
    size = len(form.initial)
    if process_count == 1:
        return (0, size), 0
    operators = [form.linear, form.linear.T, form.outputs]
    operators += [a for term in form.terms for a in _list_point_operators(term)]
    plane_size = lcm(*(a.plane_shape[1] for a in operators if isinstance(a, Kronecker)))
    cell_size = lcm(plane_size, *(e.row_alignment for term in form.terms for e in term.test))
    step = cell_size if size // cell_size >= process_count else plane_size
    boundaries = step * (np.arange(process_count + 1) * (size // step) // process_count)
    min_row_count = np.diff(boundaries).min()
    parts = map(slice, boundaries[:-1].tolist(), boundaries[1:].tolist())
    halo_width = max(_measure_halo(form, rows, plane_size) for rows in parts)
    if min_row_count < max(halo_width, 1):
        raise InputError(
            f"processes={process_count} leaves a process {min_row_count // plane_size} of the "
            f"{size // plane_size} planes along the first axis, and its equations read "
            f"{halo_width // plane_size} planes beyond its own. Use fewer processes. The first "
            "axis must be the longest, and not periodic."
        )
    return tuple(boundaries.tolist()), halo_width


def build_subdomain(
    form: Form, boundaries: tuple[int, ...], halo_width: int, rank: int
) -> Subdomain:
    """Return the part of `form` that belongs to process `rank`."""
    own_rows = slice(*boundaries[rank : rank + 2])
    rows = slice(
        max(own_rows.start - halo_width, 0), min(own_rows.stop + halo_width, boundaries[-1])
    )
    assert isinstance(form.solver, Krylov)
    terms = []
    for term in form.terms:
        if points := _find_points(term, own_rows):
            terms.append(term._build_slab(points, rows).term)
            terms[-1].weights = None  # only a reduction reads them
    local_form = form._replace(
        source=form.source[rows],
        linear=slice_operator(form.linear, rows, rows),
        terms=tuple(terms),
        outputs=slice_operator(form.outputs, slice(0, form.outputs.shape[0]), own_rows),
        observe=None,
        fields=(slice(None),),
        initial=form.initial[rows],
        solver=replace(form.solver, _fields=()),
    )
    return Subdomain(local_form, boundaries, halo_width)
