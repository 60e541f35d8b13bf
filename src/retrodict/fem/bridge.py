"""Conversion of weak forms on a scikit-fem basis to a `ResidualModel`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import skfem

from retrodict.errors import InputError, convert_errors, format_names
from retrodict.fem.arguments import as_list, copy_arguments, validate_list
from retrodict.fem.conditions import (
    Fixed,
    build_dirichlet_data,
    build_initial_state,
    restrict_to_vertices,
)
from retrodict.fem.forms import assemble_form
from retrodict.fem.integrals import (
    Integral,
    build_parameter_spaces,
    build_term,
    get_field_values,
    transform_equations,
    with_element,
)
from retrodict.fem.lowering import build_linear_basis
from retrodict.fem.meshes import warn_of_contact
from retrodict.fem.moments import detect_transport
from retrodict.fem.nodal_structure import prepare_nodal_structure
from retrodict.fem.quadrature import build_quadrature_operators
from retrodict.fem.refinement import refine_weak_form
from retrodict.fem.sliding import Sliding, build_normal_projector
from retrodict.fem.transport import CarriedModel
from retrodict.fem.validators import StateValidator
from retrodict.models.pde.matrixfiles import as_vector
from retrodict.models.pde.refinement import MeshRefiner
from retrodict.models.pde.residual import Geometry, ResidualModel
from retrodict.models.pde.term import Term, as_operator
from retrodict.models.pde.unsteady.grid import Time
from retrodict.models.pde.unsteady.model import UnsteadyModel
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.linear import Operator, SolverChoice


class OutflowEquation(NamedTuple):
    """An extra unknown: `constant`, minus the weak form and `terms` at their test functions."""

    weights: Floats  # the test function at which the weak form is evaluated
    terms: Sequence[tuple[Term, Floats]]
    constant: float


@convert_errors
def model(
    basis: Any,
    *,
    terms: Sequence[Integral | Term],
    outputs: Any,
    linear: Any = None,
    source: Any = None,
    fixed: Sequence[Fixed | Sliding] = (),
    names: Sequence[str] = ("u",),
    observe: Callable[..., Any] | None = None,
    initial: Any = None,
    solver: SolverChoice = None,
    time: Time | None = None,
    times: Any = None,
    capacity: Any = None,
) -> ResidualModel:
    """Return the model linear(u, v) + Σ terms = source(v) for all v, with data `outputs` u.

    `linear` and `source` are scikit-fem forms, or already assembled. `names` has one name for
    each field of the basis. The other arguments are those of `ResidualModel`. A solution in which
    advection makes a field oscillate is refused with a `SolveError`.

    With `time` and `times` it is an `UnsteadyModel`, whose functions may also ask for `t`, and
    for a field's rate as `u_t` or `grad_u_t`. `capacity` may be a form too. `initial` may be a
    function of `position` and parameters, or for each field by name one of those or a number.
    """
    arguments = copy_arguments(locals())
    residual_model = build_model(**arguments, build_transport=detect_transport)
    warn_of_contact(basis.mesh)
    build_refined = partial(build_model, with_coarse_model=False)
    residual_model.mesh_refiner = MeshRefiner(partial(refine_weak_form, build_refined, arguments))
    return residual_model


def build_model(
    basis: Any,
    *,
    terms: Sequence[Integral | Term],
    outputs: Any,
    linear: Any = None,
    source: Any,
    fixed: Sequence[Fixed | Sliding],
    names: Sequence[str],
    observe: Callable[..., Any] | None,
    initial: Any,
    solver: SolverChoice = None,
    time: Time | None = None,
    times: Any = None,
    capacity: Any = None,
    inertia: Operator | None = None,
    initial_rate: Any = None,
    field_groups: Mapping[str, Ints] | None = None,
    outflows: Sequence[OutflowEquation] = (),
    build_transport: Callable[..., StateValidator | None] = lambda *_: None,
    with_coarse_model: bool = True,
) -> ResidualModel:
    """Return the model for the arguments of `model`.

    Each of `outflows` adds an unknown after those of `basis`. `build_transport(basis, fields,
    linear, terms)` returns the test of each solution for oscillation, or None. `field_groups` has
    the indices that are scaled and reduced together; by default those of each of `names`.
    """
    if not isinstance(basis, skfem.AbstractBasis):
        raise InputError(f"basis must be a skfem.Basis, not a {type(basis).__name__}.")
    sliding = [condition for condition in as_list(fixed) if isinstance(condition, Sliding)]
    dirichlet = [condition for condition in as_list(fixed) if not isinstance(condition, Sliding)]
    terms, dirichlet = (
        validate_list(terms, Integral, "terms", Term),
        validate_list(dirichlet, Fixed, "fixed"),
    )
    size, names = basis.N, validate_list(names, str, "names")
    is_composite = isinstance(basis.elem, skfem.ElementComposite)
    indices = basis.split_indices() if is_composite else [np.arange(size)]
    if len(names) != len(indices) or len(set(names)) != len(names):
        raise InputError(
            f"The basis has {len(indices)} fields, but names is {format_names(names)}."
        )
    fields = dict(zip(names, indices, strict=True))

    is_fixed, values, boundary_terms = build_dirichlet_data(basis, dirichlet)
    normal_projector = (
        build_normal_projector(basis, sliding, is_fixed) if sliding else sp.csr_array((size, size))
    )
    free_projector = sp.diags_array(1.0 - is_fixed) - normal_projector
    outputs = as_operator(outputs, "outputs", (None, size + len(outflows)))
    linear = assemble_form(linear, basis, "linear")
    linear = as_operator(
        sp.csr_array((size, size)) if linear is None else linear, "linear", (size, size)
    )
    source = assemble_form(source, basis, "source")
    source = np.zeros(size) if source is None else as_vector(source, "source")
    if source.shape != (size,):
        raise InputError(f"source has shape {source.shape}, but the basis has {size} unknowns.")
    mass = sum(
        d.T @ sp.diags_array(basis.dx.ravel()) @ d
        for d in build_quadrature_operators(basis, get_field_values)[0]
    )
    integrals, is_transient = [t for t in terms if isinstance(t, Integral)], time is not None
    field_indices = {name: np.array(i) for i, name in enumerate(names)}
    built_terms = [
        build_term(t, basis, field_indices, is_transient) if isinstance(t, Integral) else t
        for t in terms
    ]
    test_matrix = sp.vstack(
        [free_projector, *(sp.csr_array(outflow.weights[None]) for outflow in outflows)], "csr"
    )
    extension, ones = sp.eye_array(test_matrix.shape[0], size, format="csr"), np.ones(len(outflows))
    outflow_projector = sp.diags_array(np.r_[np.zeros(size), ones], format="csr")
    model_terms = [transform_equations(t, test_matrix) for t in built_terms] + [
        transform_equations(t, extension) for t in boundary_terms
    ]
    for i, outflow in enumerate(outflows):
        model_terms += [
            transform_equations(t, outflow_projector[:, [size + i]] @ sp.csr_array(w[None]))
            for t, w in outflow.terms
        ]
    initial = build_initial_state(initial, basis, fields, extension, is_transient)
    transport = build_transport(basis, fields, linear, built_terms)
    build: Callable[..., ResidualModel] = ResidualModel if transport is None else CarriedModel
    if time is not None:
        capacity = assemble_form(capacity, basis, "capacity")
        build = partial(
            UnsteadyModel,
            time=time,
            times=times,
            inertia=None if inertia is None else test_matrix @ inertia @ extension.T,
            initial_rate=build_initial_state(initial_rate, basis, fields, extension, True),
        )
        if capacity is not None or not any(term.rate_count for term in built_terms):
            capacity = as_operator(mass if capacity is None else capacity, "capacity", (size, size))
            build = partial(build, capacity=test_matrix @ capacity @ extension.T)
    elif times is not None or capacity is not None:
        raise InputError("times= and capacity= are for a model in time, so give time=rd.Time(...).")
    constraint_rows = (
        extension @ (sp.diags_array(1.0 * is_fixed) + normal_projector) @ extension.T
        + outflow_projector
    )
    residual_model = build(
        terms=model_terms,
        outputs=outputs,
        linear=test_matrix @ linear @ extension.T + constraint_rows,
        source=-(test_matrix @ source)
        - np.r_[is_fixed * values, [outflow.constant for outflow in outflows]],
        observe=observe,
        fields={**(field_groups or fields)}
        | {f"outflow {i}": np.array([size + i]) for i in range(len(outflows))},
        fixed=np.flatnonzero(is_fixed),
        mass=extension @ mass @ extension.T + outflow_projector,
        initial=initial,
        solver=solver,
        geometry=_build_geometry(basis, fields),
    )
    if transport is not None:
        residual_model.transport = transport
    residual_model.free_projector = extension @ free_projector @ extension.T + outflow_projector
    residual_model.describe_nodes = prepare_nodal_structure(
        basis, residual_model.size, normal_projector
    )
    residual_model.parameter_spaces = {
        k: v
        for t in integrals
        for k, v in build_parameter_spaces(t, (t.basis or basis).mesh).items()
    }
    can_coarsen = (
        not callable(solver) and not is_transient and not outflows and len(integrals) == len(terms)
    )
    if (
        with_coarse_model
        and can_coarsen
        and sp.issparse(outputs)
        and (linear_space := build_linear_basis(basis))
    ):
        coarse_basis, prolongation = linear_space
        residual_model.coarse = build_model(
            coarse_basis,
            terms=[
                replace(t, basis=t.basis and with_element(t.basis, coarse_basis.elem))
                for t in integrals
            ],
            outputs=outputs @ prolongation,
            linear=prolongation.T @ linear @ prolongation,
            source=source @ prolongation,
            fixed=[
                restricted
                for condition in dirichlet
                if (restricted := restrict_to_vertices(condition, size, coarse_basis.N))
            ],
            names=names,
            observe=observe,
            initial=residual_model.form.initial[: coarse_basis.N],
        )
    return residual_model


def _build_geometry(basis: Any, fields: Mapping[str, Ints]) -> Geometry:
    """Return the mesh, and the unknowns at its vertices for each component of `fields`."""
    vertex_dofs: dict[str, Ints] = {}
    for name, rows in fields.items():
        component_dofs = [dofs for dofs in basis.nodal_dofs if np.isin(dofs[0], rows)]
        vertex_dofs |= {
            name if len(component_dofs) == 1 else f"{name}[{i}]": d
            for i, d in enumerate(component_dofs)
        }
    return Geometry(basis.mesh.p[:, : basis.mesh.nvertices], basis.mesh.t, vertex_dofs)
