"""A steady model from a weak form on an extruded mesh."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from retrodict.errors import InputError, convert_errors, format_names, format_suggestion
from retrodict.fem.arguments import copy_arguments, list_argument_names, validate_list
from retrodict.fem.extruded.constraints import build_constraints
from retrodict.fem.extruded.mesh import ExtrudedMesh
from retrodict.fem.extruded.sensors import describe_sensors
from retrodict.fem.extruded.space import ExtrudedSpace, Lagrange
from retrodict.fem.extruded.terms import PlanData, TermBuilder
from retrodict.fem.flux_checks import build_rigid_motions
from retrodict.fem.instruments import build_output_matrix
from retrodict.fem.integrals import Integral
from retrodict.models.layout import Layout
from retrodict.models.pde.cell_assembly import CellAssembler
from retrodict.models.pde.cells import CellLayout, Cells, CellTerm
from retrodict.models.pde.refinement import MeshRefiner, RefinedModel, RefinementUnavailable
from retrodict.models.pde.residual import Geometry, ResidualModel
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.backend import use_double_precision
from retrodict.numerics.linear import Operator, SolverChoice
from retrodict.numerics.resource_limits import require_memory

MAX_REFINED_UNKNOWNS = 60_000  # up to which set-up and one solve take seconds
BYTES_PER_UNKNOWN = 1000  # a lower bound, for the set-up
LINEARITY_TOLERANCE = 1e-9


class ExtrudedModel(ResidualModel):
    """A `ResidualModel` whose state is that of `space`."""

    space: ExtrudedSpace


@convert_errors
def extruded_model(
    mesh: ExtrudedMesh,
    *,
    unknowns: Mapping[str, Lagrange],
    terms: Sequence[Integral],
    sensors: Any,
    linear: Sequence[Integral] = (),
    fixed: Mapping[Any, Any] | None = None,
    sliding: str | Sequence[str] = (),
    constants: Mapping[str, Any] | None = None,
    observe: Callable[..., Any] | None = None,
    initial: Any = None,
    solver: SolverChoice = None,
) -> ResidualModel:
    """Return the steady model Σ linear + Σ terms = 0 for all test functions, on an extruded mesh.

    terms: their `basis` is None for the volume, or names of boundaries. Their `fields` lie on any
        two-dimensional mesh that covers the plan, and are constant along each column. A function
        may also take `depth`, `thickness`, `grad_bed`, `grad_surface`, and a boundary's `normal`.
    linear: integrals without parameters that are affine in the unknowns, and are assembled once.
    sensors: `Points`, `Average`, `Discharge` and `Difference`. A point without z is on the surface.
    fixed: {unknown: {boundary: value}}, as in `pde`. A value may also be an array with a row for
        each vertex of the plan.
    sliding: boundaries that the first vector unknown does not cross. `fixed` takes precedence.
    constants: known arguments, each an array with a row for each vertex of the plan.

    The other arguments are those of `ResidualModel`.
    """
    arguments = copy_arguments(locals())
    space = ExtrudedSpace(arguments.pop("mesh"), arguments["unknowns"])
    model = _build_model(space, PlanData(mesh.plan), arguments)
    model.mesh_refiner = MeshRefiner(partial(_refine_model, space, arguments))
    return model


def _build_model(
    space: ExtrudedSpace, data: PlanData, arguments: Mapping[str, Any]
) -> ExtrudedModel:
    """Return the model on `space` for the `arguments` of `extruded_model`, given on `data`."""
    mesh, size = space.mesh, space.state_size
    require_memory(BYTES_PER_UNKNOWN * size, f"A model of {size:,} unknowns", "Use a coarser mesh.")
    integrals, linear_integrals = (
        validate_list(arguments[name], Integral, name) for name in ("terms", "linear")
    )
    if not integrals:
        raise InputError("terms must be a list of at least one rd.fem.Integral.")
    constants = _validate_constants(arguments["constants"], integrals + linear_integrals)
    constraints = build_constraints(
        space, arguments["fixed"], arguments["sliding"], data.interpolate_values
    )
    centres = mesh.plan.p[:, mesh.plan.t].mean(axis=1)
    layout = CellLayout(
        tuple(space.fields),
        constraints.trial_transform,
        constraints.test_transform,
        (space.index_state()[0], mesh.node_columns[mesh.cell_nodes], centres),
    )
    builder = TermBuilder(space, layout, data, constants)
    linear, source = _assemble_linear_terms(
        constraints.matrix, [t for item in linear_integrals for t in builder.build_terms(item)]
    )
    model = ExtrudedModel(
        terms=[t for item in integrals for t in builder.build_terms(item)] + constraints.terms,
        outputs=build_output_matrix(space, arguments["sensors"]) @ constraints.trial_transform,
        linear=linear,
        source=source - constraints.values,
        observe=arguments["observe"],
        fields={name: field.rows for name, field in zip(space.names, space.fields, strict=True)},
        fixed=constraints.fixed_mask,
        mass=_assemble_mass(space, builder.get_region(None).cells),
        initial=arguments["initial"],
        solver=arguments["solver"],
        geometry=_build_geometry(space),
    )
    model.space, model.near_null_space = space, _build_near_null_space(space)
    model.describe_nodes = partial(space.describe_nodes, model.near_null_space)
    model.sensor_description = describe_sensors(space, arguments["sensors"])
    model.parameter_spaces = {
        name: parameter_space
        for integral in integrals
        for name, location in (integral.fields or {}).items()
        if (parameter_space := data.find_parameter_space(name, location))
    }
    return model


def _validate_constants(constants: Any, integrals: list[Integral]) -> Mapping[str, Any]:
    """Return the argument `constants` as a mapping, whose names `integrals` must take."""
    if not isinstance(constants, Mapping | None):
        raise InputError(f"constants must be a dictionary of arrays, not {constants!r:.80}.")
    argument_names = sorted({k for item in integrals for k in list_argument_names(item.physics)})
    for name in set(constants or ()).difference(argument_names):
        raise InputError(
            f"No function takes the constant {name!r}: they take {format_names(argument_names)}."
            + format_suggestion(name, argument_names)
        )
    return constants or {}


def _assemble_linear_terms(matrix: Operator, terms: list[CellTerm]) -> tuple[Operator, Floats]:
    """Return `matrix` plus the Jacobian of the affine `terms`, and their residual at zero."""
    layout, x, size = Layout(()), np.empty(0), matrix.shape[0]
    source, rng = np.zeros(size), np.random.default_rng(0)
    for term in terms:
        if parameter_names := [*term.required, *term.fields]:
            raise InputError(
                f"{term.name!r} is in linear=, but takes {format_names(parameter_names)}. Put an "
                "integral with parameters in terms=."
            )
        physics = term.build_physics(layout)
        inputs = term.gather_inputs(layout, np.zeros(size), x)
        with use_double_precision():
            stacked = physics.evaluate("both", inputs, x)
            state = inputs[: len(term.state)]
            state[:] = rng.standard_normal(state.shape)
            values = physics.evaluate("both", inputs, x)[:, 0]
        offsets, derivatives = stacked[:, 0], stacked[:, 1:]
        errors = np.abs(values - offsets - np.einsum("oip,ip->op", derivatives, state))
        if not (errors <= LINEARITY_TOLERANCE * np.abs(values).max(axis=1, keepdims=True)).all():
            raise InputError(
                f"{term.name!r} is in linear=, but is not finite and affine in the unknowns. Put "
                "it in terms=."
            )
        source += term.integrate(offsets)
        matrix = CellAssembler(matrix, [term], None).assemble_matrix([derivatives])
    return matrix, source


def _assemble_mass(space: ExtrudedSpace, cells: Cells) -> Operator:
    """Return the mass matrix on `cells`; only its diagonal for an element that is not linear.

    The diagonal gives an equivalent norm, at a small fraction of the memory.
    """
    blocks = []
    for i, field in enumerate(space.fields):
        nodes, shapes = cells.nodes[i], cells.tables[i][0]
        if max(space.orders[i]) > 1:
            block = sp.diags_array(cells.integrate_shapes(i, field.node_count, 1.0, power=2))
        else:
            values = (cells.weights[:, None] * shapes) @ shapes.T
            rows, columns = np.broadcast_arrays(nodes[:, :, None], nodes[:, None])
            block = sp.csr_array((values.ravel(), (rows.ravel(), columns.ravel())))
        blocks.append(sp.kron(block, sp.eye_array(field.component_count), "csr"))
    return sp.block_diag(blocks, "csr")


def _build_geometry(space: ExtrudedSpace) -> Geometry:
    """Return the vertices and cells of the mesh, and each component's unknowns at the vertices."""
    mesh = space.mesh
    vertices = np.arange(mesh.plan.nvertices)
    vertex_dofs: dict[str, Ints] = {}
    for i, unknown in enumerate(space.unknowns.values()):
        nodes = space.get_vertex_nodes(i, mesh.node_columns[vertices])
        vertex_dofs |= dict(zip(unknown.labels, space.fields[i].get_unknowns(nodes), strict=True))
    return Geometry(mesh.compute_points(vertices, mesh.interfaces), mesh.build_cells(), vertex_dofs)


def _build_near_null_space(space: ExtrudedSpace) -> Floats | None:
    """Return the rigid motions of the first unknown as columns, or None if it is not a velocity."""
    field = space.fields[0]
    if field.component_count not in (2, 3):
        return None
    motions = build_rigid_motions(space.compute_points(0)[: field.component_count])
    columns = np.zeros((space.state_size, len(motions)))
    columns[field.rows] = motions.T.reshape(-1, len(motions))
    return columns


def _refine_model(space: ExtrudedSpace, arguments: Mapping[str, Any]) -> RefinedModel:
    """Return the model of `arguments` on the mesh of `space` with every edge bisected."""
    if (size := 8 * space.state_size) > MAX_REFINED_UNKNOWNS:
        raise RefinementUnavailable(f"a finer mesh would have about {size:,} unknowns")
    fine_space = ExtrudedSpace(space.mesh.refine_uniformly(), arguments["unknowns"])
    prolongation, initial = space.build_prolongation(fine_space), arguments["initial"]
    # A user's solver or preconditioner may hold matrices of the original size.
    changes = {"solver": None, "initial": prolongation @ initial if np.ndim(initial) else initial}
    model = _build_model(fine_space, PlanData(space.mesh.plan), {**arguments, **changes})
    return RefinedModel(model, prolongation, 1 + int(np.min(space.orders)))
