"""Fixed values and impermeable boundaries of an extruded mesh, as transforms of its state."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from retrodict.errors import InputError
from retrodict.fem.arguments import as_list
from retrodict.fem.conditions import Fixed, FixedComponents, build_dirichlet_data
from retrodict.fem.extruded.mesh import HORIZONTAL_BOUNDARIES
from retrodict.fem.extruded.regions import build_region
from retrodict.fem.extruded.space import ExtrudedSpace
from retrodict.fem.sliding import compute_nodal_normals
from retrodict.fem.unknowns import Unknown, split_by_unknown
from retrodict.models.pde.term import Term
from retrodict.numerics.arrays import Flags, Floats, Ints
from retrodict.numerics.linear import Operator

MIN_PIVOT = 1e-8  # of a unit normal, below which other conditions already determine the flow

# From values at the plan's vertices, points (2, count) and a name, to the values at those points.
PlanInterpolator = Callable[[Any, Floats, str], Floats]


class Constraints(NamedTuple):
    """The equations `matrix` u − `values` + Σ `terms` = 0 of the constrained unknowns."""

    fixed_mask: Flags
    trial_transform: Operator
    test_transform: Operator
    matrix: Operator
    values: Floats
    terms: list[Term]


def build_constraints(
    space: ExtrudedSpace, fixed: Any, sliding: Any, interpolate: PlanInterpolator
) -> Constraints:
    """Return the constraints for the arguments `fixed` and `sliding` of `extruded_model`."""
    conditions = []
    for name, by_boundary in split_by_unknown(fixed, space.names, "fixed").items():
        if not isinstance(by_boundary, Mapping):
            raise InputError(f"fixed must be {{boundary: value}}, not {by_boundary!r:.80}.")
        field = space.names.index(name)
        for boundaries, value in by_boundary.items():
            for boundary in as_list(boundaries):
                nodes = np.unique(build_region(space, str(boundary)).cells.nodes[field])
                dofs = space.fields[field].get_unknowns(nodes)
                conditions += _list_conditions(
                    space, space.unknowns[name], dofs, value, interpolate
                )
    state = SimpleNamespace(N=space.state_size, doflocs=space.points)
    fixed_mask, values, terms = build_dirichlet_data(state, conditions)
    trial = _build_sliding_transform(space, as_list(sliding or ()), fixed_mask)
    selection = sp.diags_array(1.0 * fixed_mask, format="csr")
    matrix = sp.eye_array(space.state_size, format="csr") - trial + selection
    return Constraints(fixed_mask, trial, trial - trial @ selection, matrix, values, terms)


def _list_conditions(
    space: ExtrudedSpace, unknown: Unknown, dofs: Ints, value: Any, interpolate: PlanInterpolator
) -> list[Fixed]:
    """Return the conditions that set `dofs`, (components, nodes), of `unknown` to `value`."""
    if callable(value):
        return [FixedComponents(dofs, value)]
    if unknown.shape and getattr(value, "ndim", 0) == 2:
        value = list(np.asarray(value).T)
    entries = unknown.list_entries(value, "fixed") if unknown.shape else [value]
    points = space.points[:2, dofs[0]]
    return [
        Fixed(rows, interpolate(entry, points, "fixed") if np.ndim(entry) else entry)
        for rows, entry in zip(dofs, entries, strict=True)
        if entry is not None
    ]


def _build_sliding_transform(
    space: ExtrudedSpace, boundaries: list[Any], fixed_mask: Flags
) -> Operator:
    """Return the map from the state to a velocity that crosses none of `boundaries`.

    At a node, each boundary expresses the free component with the largest share of its normal by
    the others. The Jacobian of the remaining unknowns then keeps its symmetry.
    """
    if not boundaries:
        return sp.eye_array(space.state_size, format="csr")
    vectors = [i for i, field in enumerate(space.fields) if field.component_count in (2, 3)]
    if not vectors:
        raise InputError("sliding needs an unknown with two or three components.")
    field = space.fields[index := vectors[0]]
    count = field.component_count
    is_fixed = fixed_mask[field.rows].reshape(-1, count)
    matrices = np.tile(np.eye(count), (field.node_count, 1, 1))
    for boundary in boundaries:
        if count == 2 and boundary in HORIZONTAL_BOUNDARIES:
            raise InputError(
                f"sliding has {boundary!r}, but {space.names[index]!r} has no vertical component."
            )
        cells, geometry, *_ = build_region(space, str(boundary))
        nodes = np.unique(cells.nodes[index])
        moments = (
            [cells.integrate_shapes(index, field.node_count, n, power) for n in geometry["normal"]]
            for power in (1, 2)
        )
        normals = compute_nodal_normals(*(np.array(m)[:count, nodes] for m in moments))
        rows = np.einsum("in,nij->nj", normals, matrices[nodes])
        magnitudes = np.abs(rows) * ~is_fixed[nodes]
        is_active = magnitudes.max(axis=1) > MIN_PIVOT
        nodes, rows, pivots = (
            nodes[is_active],
            rows[is_active],
            magnitudes[is_active].argmax(axis=1),
        )
        rows /= np.take_along_axis(rows, pivots[:, None], axis=1)
        matrices[nodes] -= matrices[nodes, :, pivots][:, :, None] * rows[:, None]
    indices = np.arange(field.node_count + 1)
    blocks = [sp.eye_array(f.node_count * f.component_count) for f in space.fields]
    blocks[index] = sp.bsr_array((matrices, indices[:-1], indices))
    transform = sp.csr_array(sp.block_diag(blocks, "csr"))
    transform.eliminate_zeros()
    return transform
