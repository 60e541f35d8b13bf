"""The choice between a factorisation and the multilevel solver, for a steady residual form."""

from typing import NamedTuple

import numpy as np

from retrodict.models.pde.cell_assembly import CellAssembler
from retrodict.models.pde.equations import REUSE_PARAMETER_COUNT, Equations
from retrodict.models.pde.form import Form
from retrodict.numerics import multigrid
from retrodict.numerics.elimination import find_coupled_unknowns
from retrodict.numerics.linear import compute_bandwidth
from retrodict.numerics.resource_limits import get_memory_limit

MIN_SADDLE_UNKNOWNS = 4000
MIN_FIELD_RATIO = 1.5  # of the sizes of two fields, from which the smaller may be a pressure
# The multilevel solver is the faster above this squared bandwidth over the entries in a row; and on
# an extruded mesh, above this many entries of the factors for each unknown.
MIN_WORK_RATIO, MIN_FACTOR_ENTRIES = 1e4, 2000
# The limits if one factorisation serves many tangents and adjoints, which it solves far faster.
MIN_REUSED_WORK_RATIO, MAX_REUSED_FACTOR_BYTES = 2e5, 4e9
MAX_FACTOR_MEMORY_FRACTION = 0.25  # of the machine, that the factors on an extruded mesh may take


def list_field_sizes(form: Form) -> list[int]:
    """Return the sizes of the fields of `form` that have several unknowns, in increasing order."""
    return sorted(size for rows in form.fields if (size := np.size(form.initial[rows])) > 1)


def has_zero_diagonal(form: Form) -> bool:
    """Return whether an equation of the sparse `form` cannot depend on its own unknown."""
    nonzero_mask = form.linear.diagonal() != 0
    for term in form.terms:
        tested_mask, read_mask = np.zeros((2, len(nonzero_mask)), bool)
        for test in term.test:
            tested_mask |= np.diff(test.indptr) > 0
        for state in term.state:
            read_mask[state.indices] = True
        nonzero_mask |= tested_mask & read_mask
    return not nonzero_mask.all()


class Comparison(NamedTuple):
    """The multilevel solver beside a factorisation."""

    is_faster: bool
    has_fallback: bool = True  # whether the factorisation is tried after a failure


def compare_with_factorisation(direct: Equations, has_solid_structure: bool) -> Comparison:
    """Return how the multilevel solver is expected to compare with that of `direct`.

    `has_solid_structure` says whether the model has a `NodalStructure` on a 3-D mesh.
    """
    form, is_reused = direct.form, direct.layout.size > REUSE_PARAMETER_COUNT
    size, sizes = len(form.initial), list_field_sizes(form)
    if form.solver is not None or size < MIN_SADDLE_UNKNOWNS:
        return Comparison(False)
    assembly = direct._assembly
    if isinstance(assembly, CellAssembler):
        max_bytes = MAX_REUSED_FACTOR_BYTES if is_reused else 8 * size * MIN_FACTOR_ENTRIES
        factor_bytes = assembly.estimate_factor_bytes()
        fits_memory = factor_bytes <= MAX_FACTOR_MEMORY_FRACTION * get_memory_limit()
        return Comparison(factor_bytes > max_bytes or not fits_memory, fits_memory)
    is_saddle = has_zero_diagonal(form) or (
        len(sizes) == 2 and has_solid_structure and sizes[1] >= MIN_FIELD_RATIO * sizes[0]
    )
    min_size = multigrid.MIN_UNKNOWNS * (4 if is_reused else 1)
    if not (is_saddle or (len(sizes) == 1 and has_solid_structure and size >= min_size)):
        return Comparison(False)
    if not len(free := find_coupled_unknowns(assembly.pattern)):
        return Comparison(False)
    bandwidth = compute_bandwidth(block := assembly.pattern[free][:, free])
    min_ratio = MIN_REUSED_WORK_RATIO if is_reused else MIN_WORK_RATIO
    is_faster = (
        bandwidth**2 * len(free) > min_ratio * block.nnz
        if is_saddle
        else bandwidth > multigrid.MIN_BANDWIDTH
    )
    return Comparison(is_faster)
