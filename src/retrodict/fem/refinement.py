"""The arguments of `rd.fem.pde` and `rd.fem.model`, transferred to a uniformly refined mesh."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
import skfem

from retrodict.fem.arguments import as_list
from retrodict.fem.coefficients import resolve_constant, resolve_field_location
from retrodict.fem.conditions import Fixed
from retrodict.fem.experiments import name_experiments
from retrodict.fem.integrals import Integral
from retrodict.fem.neumann import find_ground_vertex
from retrodict.fem.sliding import Sliding
from retrodict.fem.subdivision import Subdivision, build_incidence
from retrodict.models.pde.refinement import RefinedModel, RefinementUnavailable
from retrodict.models.pde.residual import as_indices
from retrodict.models.pde.term import as_operator
from retrodict.numerics.krylov import Krylov


def refine_pde(
    build: Callable[..., Any], arguments: Mapping[str, Any], basis: Any, labels: list[str]
) -> RefinedModel:
    """Return the model that `build` makes from the `arguments` of `pde`, on a finer mesh.

    `labels` names the fields of `basis`.
    """
    subdivision = Subdivision(basis)
    mesh = subdivision.mesh
    fine_mesh = replace(
        subdivision.fine_mesh,
        _boundaries={name: subdivision.refine_facets(f) for name, f in mesh.boundaries.items()},
        _subdomains={name: subdivision.refine_cells(c) for name, c in mesh.subdomains.items()},
    )
    changes = {"mesh": fine_mesh} | _refine_mesh_values(subdivision, arguments, labels)
    if arguments["experiments"] is not None:
        changes["experiments"] = {
            name: {**overrides, **_refine_mesh_values(subdivision, overrides, labels)}
            for name, overrides in name_experiments(arguments["experiments"]).items()
        }
    return _build_refined(build, arguments, changes, subdivision)


def _refine_mesh_values(
    subdivision: Subdivision, arguments: Mapping[str, Any], labels: list[str]
) -> dict[str, Any]:
    """Return the `arguments` of `pde` that refer to vertices or cells, on the fine mesh."""
    mesh = subdivision.mesh

    def refine_field(name: str, location: Any) -> Any:
        """Return the `location` of the field `name` on the fine mesh."""
        return subdivision.refine_field(name, resolve_field_location(mesh, name, location))

    def refine_ground(point: Any) -> Any:
        """Return the vertex that `point` selects, which a new vertex must not replace."""
        if isinstance(point, Mapping):
            return {name: refine_ground(value) for name, value in point.items()}
        return None if point is None else mesh.p[:, find_ground_vertex(mesh, point)]

    refiners: dict[str, Callable[[str, Any], Any]] = {
        "fields": refine_field,
        "constants": partial(_refine_constant, subdivision),
    }
    changes: dict[str, Any] = {
        key: {k: v if v is None else refine(k, v) for k, v in arguments[key].items()}
        for key, refine in refiners.items()
        if arguments.get(key)
    }
    for key in arguments.keys() & {"initial", "initial_rate"}:
        changes[key] = _refine_initial(subdivision, arguments[key], labels)
    return changes | (
        {"ground": refine_ground(arguments["ground"])} if "ground" in arguments else {}
    )


def refine_weak_form(build: Callable[..., Any], arguments: Mapping[str, Any]) -> RefinedModel:
    """Return the model that `build` makes from the `arguments` of `model`, on a finer mesh."""
    for name in ("linear", "source", "capacity"):
        if not isinstance(arguments[name], skfem.BilinearForm | skfem.LinearForm | None):
            raise RefinementUnavailable(f"{name}= is assembled, and not a form")
    outputs = as_operator(arguments["outputs"], "outputs", (None, None))
    terms = as_list(arguments["terms"])
    if not (sp.issparse(outputs) and all(isinstance(term, Integral) for term in terms)):
        raise RefinementUnavailable("the model holds an rd.Term or a LinearOperator")
    subdivision = Subdivision(arguments["basis"])
    changes = {
        "basis": subdivision.fine_basis,
        "terms": [_refine_integral(subdivision, integral) for integral in terms],
        "outputs": subdivision.refine_outputs(outputs),
        "fixed": _refine_conditions(subdivision, as_list(arguments["fixed"])),
        "initial": _refine_initial(subdivision, arguments["initial"], as_list(arguments["names"])),
    }
    return _build_refined(build, arguments, changes, subdivision)


def _build_refined(
    build: Callable[..., Any],
    arguments: Mapping[str, Any],
    changes: Mapping[str, Any],
    subdivision: Subdivision,
) -> RefinedModel:
    """Return the model that `build` gives on `subdivision`, from `arguments` and `changes`."""
    solver = arguments["solver"]
    # A user's solver or preconditioner may hold matrices of the original size.
    solver = None if callable(solver) or isinstance(solver, Krylov) else solver
    model = build(**{**arguments, **changes, "solver": solver})
    experiment_count = len(changes.get("experiments", [None]))
    outflow_count = model.size // experiment_count - subdivision.fine_basis.N
    blocks = [subdivision.prolongation, sp.eye_array(outflow_count)] * experiment_count
    return RefinedModel(model, sp.block_diag(blocks, "csr"), subdivision.convergence_order)


def _refine_constant(subdivision: Subdivision, name: str, value: Any) -> Any:
    """Return `value`, the constant `name`, on the fine mesh of `subdivision`."""
    if isinstance(value, Mapping) or not np.ndim(value):
        return value
    location, values = resolve_constant(subdivision.mesh, name, value, allow_complex=True)
    if location is not subdivision.mesh:
        return values[subdivision.parent_cells]
    refined = subdivision.vertex_prolongation @ values.reshape(len(values), -1)
    return refined.reshape(-1, *values.shape[1:])


def _refine_initial(subdivision: Subdivision, initial: Any, names: list[str]) -> Any:
    """Return the `initial` state on the fine mesh. `names` has one entry for each field."""
    basis, fine_basis = subdivision.basis, subdivision.fine_basis
    if not isinstance(initial, Mapping):
        return subdivision.prolongation @ initial if np.shape(initial) == (basis.N,) else initial
    refined = dict(initial)
    for name, value in initial.items():
        if name in names and np.ndim(value):
            matrix, index = subdivision.prolongation, names.index(name)
            if len(names) > 1:
                matrix = matrix[fine_basis.split_indices()[index]][:, basis.split_indices()[index]]
            refined[name] = matrix @ np.asarray(value)
    return refined


def _refine_integral(subdivision: Subdivision, integral: Integral) -> Integral:
    """Return `integral` on the fine mesh of `subdivision`."""
    fields = {
        name: subdivision.refine_field(name, location)
        for name, location in (integral.fields or {}).items()
    }
    basis, mesh = integral.basis, subdivision.fine_mesh
    if isinstance(basis, skfem.CellBasis):
        cells = None if basis.tind is None else subdivision.refine_cells(basis.tind)
        basis = skfem.Basis(mesh, basis.elem, elements=cells, quadrature=basis.quadrature)
    elif basis is not None:
        if (basis.mesh.f2t[1, basis.find] >= 0).any():
            raise RefinementUnavailable("an integral is over interior facets")
        facets = subdivision.refine_facets(basis.find)
        basis = skfem.FacetBasis(mesh, basis.elem, facets=facets, quadrature=basis.quadrature)
    return replace(integral, basis=basis, fields=fields)


def _refine_conditions(subdivision: Subdivision, conditions: list[Any]) -> list[Fixed | Sliding]:
    """Constant values are interpolated together, since two conditions can share a facet."""
    size, mesh = subdivision.basis.N, subdivision.mesh
    refined: list[Fixed | Sliding] = []
    owners, values = np.full(size, -1), np.zeros(size)
    for index, condition in enumerate(conditions):
        if isinstance(condition, Sliding):
            refined.append(
                Sliding(subdivision.refine_facets(mesh.normalize_facets(condition.facets)))
            )
            continue
        owners[dofs := as_indices(condition.dofs, "fixed", size)] = index
        values[dofs] = np.nan if callable(condition.value) else condition.value
    if not (fixed_dofs := np.flatnonzero(owners >= 0)).size:
        return refined
    fine_dofs = subdivision.refine_dofs(fixed_dofs)
    prolongation = subdivision.prolongation[fine_dofs]
    fine_values = prolongation @ values
    if (is_constant := np.isfinite(fine_values)).any():
        refined.append(Fixed(fine_dofs[is_constant], fine_values[is_constant]))
    for index in np.unique(owners[np.isnan(values)]):
        support = build_incidence(np.flatnonzero(owners == index)[:, None], size)
        is_adjacent = (abs(prolongation) @ support.T).sum(axis=1) > 0
        refined.append(Fixed(fine_dofs[is_adjacent], conditions[index].value))
    return refined
