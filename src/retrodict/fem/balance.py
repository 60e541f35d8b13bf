"""A model from a mesh and a balance law, with conditions and sensors by name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Complex
from typing import Any

import numpy as np

from retrodict.errors import InputError, convert_errors, format_names
from retrodict.fem import meshes
from retrodict.fem.arguments import copy_arguments, validate_list
from retrodict.fem.bridge import build_model
from retrodict.fem.experiments import (
    combine_experiments,
    list_experiments,
    map_experiments,
    name_experiments,
)
from retrodict.fem.instruments import Outflow, build_output_matrix, list_simple_sensors
from retrodict.fem.integrals import build_parameter_space
from retrodict.fem.labels import describe_sensors, list_zone_names
from retrodict.fem.refinement import refine_pde
from retrodict.fem.solver_choice import build_near_null_space, choose_solver
from retrodict.fem.space import FunctionSpace
from retrodict.fem.unknowns import Unknown, split_by_unknown
from retrodict.fem.weak import WeakForm
from retrodict.fem.wells import PointSource
from retrodict.models.complex_values import split_rows
from retrodict.models.pde.refinement import MeshRefiner
from retrodict.models.pde.term import Bounds
from retrodict.models.pde.unsteady.grid import Time
from retrodict.numerics.linear import SolverChoice


@convert_errors
def pde(
    mesh: Any,
    *,
    flux: Any = None,
    sensors: Any = None,
    source: Any = None,
    storage: Any = None,
    inertia: Any = None,
    fixed: Mapping[Any, Any] | None = None,
    inflow: Mapping[Any, Any] | None = None,
    ground: Any = None,
    points: PointSource | Sequence[PointSource] = (),
    fields: Mapping[str, Any] | None = None,
    constants: Mapping[str, Any] | None = None,
    unknowns: str | Sequence[str] | Mapping[str, str] = "u",
    order: int = 1,
    time: Time | None = None,
    times: Any = None,
    initial: Any = None,
    initial_rate: Any = None,
    bounds: Bounds | None = None,
    outflows: Outflow | Sequence[Outflow] = (),
    observe: Callable[..., Any] | None = None,
    solver: SolverChoice = None,
    experiments: Sequence[Mapping[str, Any]] | Mapping[Any, Mapping[str, Any]] | None = None,
) -> Any:
    """Return the model of the balance law inertia + storage + div flux = source.

    It is a `ResidualModel`, or with `time` an `UnsteadyModel`. Each function is evaluated at one
    point. It may take, by name, an unknown (`u`), its gradient (`grad_u`), rate (`u_t`) or
    acceleration (`u_tt`), the `position`, the time `t`, and parameters.

    flux: such as -k * grad_u. Like `source` and `storage`, it may be {zone: function}.
    inertia: such as density * u_tt, for second order in time. `initial_rate` is then u_t at first.
    fixed, inflow: {boundary: value or function}. The rest of the boundary has zero flux. A
        vector's value has an entry for each axis, and None leaves that component free.
    ground: a point at which the unknown is 0, if no condition fixes its level.
    fields: {parameter: "vertices", "cells" or a list of zones}.
    constants: known arguments, each a number, {zone: value}, or an array on vertices or cells.
    unknowns: the names of scalars, or {name: "scalar", "vector", "complex" or "complex vector"}.
        With several, each part of the equations is {unknown: ...}.
    sensors: rows of coordinates, or a list of `Points`, `Average`, `Outflow` and `Difference`.
        A dictionary of these gives their names to the result.
    outflows: outflows to compute for forecasts, in addition to those in `sensors`.
    experiments: a list, or a dictionary by name, of dictionaries of these arguments. Each updates
        the shared ones for one experiment. Linear experiments share their factorisations.
    """
    return _build_pde(**copy_arguments(locals()))


def _build_pde(is_checked: bool = True, **arguments: Any) -> Any:
    """Return the model for the `arguments` of `pde`.

    Unless it `is_checked`, it has no oscillation test, as suits gradients or an error estimate.
    """
    space = FunctionSpace(meshes.mesh(arguments["mesh"]), arguments["order"], arguments["unknowns"])
    build_single = partial(_build_single, space, is_checked)
    model: Any
    if arguments["experiments"] is None:
        _register_outflows(space, arguments)
        model = build_single(arguments)
    else:
        experiments = list_experiments(arguments)
        map_experiments(partial(_register_outflows, space), experiments)
        with space.enable_cache():
            model = combine_experiments(build_single, experiments)
        model.space = space
    build_unchecked = partial(_build_pde, False)
    model.mesh_refiner = MeshRefiner(
        partial(refine_pde, build_unchecked, arguments, space.basis, space.labels)
    )
    is_direct_steady = not callable(arguments["solver"]) and arguments["time"] is None
    if space.order == 2 and len(space.labels) == 1 and is_direct_steady:
        starts = model.form.initial.reshape(-1, space.state_size)[:, : space.mesh.nvertices]
        overrides = {"mesh": space.mesh, "order": 1, "initial": starts[0]}
        if arguments["experiments"] is not None:
            pairs = zip(name_experiments(arguments["experiments"]).items(), starts, strict=True)
            overrides["experiments"] = {
                k: {**experiment, "initial": u} for (k, experiment), u in pairs
            }
        model.coarse = build_unchecked(**arguments | overrides)
    return model


def _register_outflows(space: FunctionSpace, arguments: Mapping[str, Any]) -> None:
    """Add to the state of `space` the outflows that the `arguments` of `pde` name."""
    if arguments["sensors"] is None:
        raise InputError("rd.fem.pde needs sensors=, the measurements that the model predicts.")
    outflows = validate_list(arguments["outflows"], Outflow, "outflows")
    for sensor in [*list_simple_sensors(arguments["sensors"]), *outflows]:
        if isinstance(sensor, Outflow):
            space.outflows += [o for o in sensor.split_components(space) if o not in space.outflows]


def _validate_time_arguments(space: FunctionSpace, arguments: Mapping[str, Any]) -> None:
    """Raise `InputError` if the `arguments` of `pde` do not suit its `time`, or the lack of one."""
    time = arguments["time"]
    for names in [("storage", "times"), ("inertia", "initial_rate")]:
        if time is None and any(arguments[name] is not None for name in names):
            raise InputError(
                f"{names[0]}= and {names[1]}= are for a model in time, so give time=rd.Time(...)."
            )
    if time is not None and arguments["times"] is None:
        raise InputError("A model in time needs times=, at which the sensors are read.")
    if time is not None and space.complex_names:
        raise InputError(
            f"The complex unknown {space.complex_names[0]!r} is for the frequency domain, so the "
            "model takes no time=."
        )


def _build_weak_form(space: FunctionSpace, arguments: Mapping[str, Any]) -> WeakForm:
    """Return the terms and the boundary conditions in the `arguments` of `pde`."""
    if arguments["flux"] is None:
        raise InputError("rd.fem.pde needs flux=, such as lambda grad_u, k: -k * grad_u.")
    names, is_transient = space.names, arguments["time"] is not None
    storage, inertia = arguments["storage"], arguments["inertia"]
    inputs = (arguments[name] or {} for name in ("fields", "constants", "bounds"))
    form = WeakForm(space, is_transient, *inputs)
    if is_transient:
        inertial_names = split_by_unknown(inertia, names, "inertia")
        default_storage = {name: 1.0 for name in names if name not in inertial_names}
        storage = (default_storage | split_by_unknown(storage, names, "storage")) or None
    cell_arguments: list[tuple[Callable[..., None], str, Any]] = [
        (form.add_flux, "flux", arguments["flux"]),
        (form.add_source, "source", arguments["source"]),
        (partial(form.add_storage, 1), "storage", storage),
        (partial(form.add_storage, 2), "inertia", inertia),
    ]
    for add_cell_term, argument_name, argument in cell_arguments:
        for unknown, zone, value in _iter_entries(argument, space, argument_name):
            cells = None if zone is None else meshes.get_named_cells(space.mesh, zone)
            add_cell_term(unknown, cells, value)
    for add_boundary_term, argument_name in [
        (form.add_fixed, "fixed"),
        (form.add_inflow, "inflow"),
    ]:
        for unknown, boundary, value in _iter_entries(
            arguments[argument_name], space, argument_name
        ):
            if boundary is None:
                raise InputError(
                    f"{argument_name} must be {{boundary: value}}. The boundaries are "
                    f"{format_names(space.mesh.boundaries)}."
                )
            add_boundary_term(unknown, meshes.get_named_facets(space.mesh, boundary), value)
    for well in validate_list(arguments["points"], PointSource, "points"):
        form.add_load(well.build_term(space, is_transient))
    return form


def _build_single(space: FunctionSpace, is_checked: bool, arguments: Mapping[str, Any]) -> Any:
    """Return the model of one experiment on `space`, for the `arguments` of `pde`."""
    _validate_time_arguments(space, arguments)
    form, names = _build_weak_form(space, arguments), space.names
    time, sensors, observe, solver = map(arguments.get, ("time", "sensors", "observe", "solver"))
    initial = _build_initial(form, arguments["initial"], "initial")
    initial_rate = _build_initial(form, arguments["initial_rate"], "initial_rate")
    is_steady = time is None or isinstance(initial, str)
    for name, point in split_by_unknown(arguments["ground"], names, "ground").items():
        form.add_ground(space.unknowns[name], point, is_steady)
    form.require_consistent()
    form.require_unique_solution(is_steady)

    outputs = build_output_matrix(space, sensors)
    if (is_complex := np.iscomplexobj(outputs)) and observe is None:
        _require_complex_sensors(space, sensors)
    model: Any = build_model(
        space.basis,
        terms=form.terms,
        outputs=split_rows(outputs) if is_complex else outputs,
        source=form.source,
        fixed=form.fixed,
        names=space.labels,
        field_groups=space.dofs_by_unknown,
        observe=observe,
        initial=initial,
        initial_rate=initial_rate,
        solver=choose_solver(space) if solver is None else solver,
        time=time,
        times=arguments["times"],
        capacity=None if time is None else form.capacities[1],
        inertia=form.capacities.get(2),
        outflows=[form.build_outflow_equation(outflow) for outflow in space.outflows],
        build_transport=lambda *_: form.build_validator() if is_checked else None,
    )
    model.space, model.form = space, model.form._replace(is_complex=is_complex)
    model.near_null_space = build_near_null_space(space)
    if time is not None:
        model.validate_outflow_times()
    model.sensor_description = describe_sensors(space, sensors)
    model.parameter_spaces = {
        name: parameter_space._replace(zone_names=list_zone_names(arguments["fields"][name]))
        for name, location in form.fields.items()
        if (parameter_space := build_parameter_space(name, location, space.mesh))
    }
    return model


def _build_initial(form: WeakForm, value: Any, argument_name: str) -> Any:
    """Return an initial `value` by component, unless it is None, "steady" or a whole state."""
    space, first = form.space, form.space.unknowns[form.space.names[0]]
    is_vector = len(space.names) == 1 and first.shape and np.shape(value) == first.shape
    if isinstance(value, Complex) or callable(value) or is_vector:
        value = dict.fromkeys(space.names, value)
    if not isinstance(value, Mapping):
        return value
    by_component: dict[str, Any] = {}
    for name, entry in value.items():
        unknown = space.unknowns[space.resolve_unknown(name, argument_name)]
        by_component |= form.build_initial(unknown, entry, argument_name)
    return by_component


def _require_complex_sensors(space: FunctionSpace, sensors: Any) -> None:
    """Raise `InputError` if a sensor reads a real unknown, which has no imaginary datum."""
    for sensor in list_simple_sensors(sensors):
        if (name := space.resolve_unknown(sensor.unknown, "A sensor")) not in space.complex_names:
            raise InputError(
                f"The sensors read the real unknown {name!r} beside a complex one. Give observe=, "
                "which turns their complex readings into real data."
            )


def _iter_entries(
    argument: Any, space: FunctionSpace, argument_name: str
) -> Iterator[tuple[Unknown, Any, Any]]:
    """Yield (unknown, name of a zone or boundary or None, value) for each entry of `argument`."""
    for name, by_region in split_by_unknown(argument, space.names, argument_name).items():
        entries = by_region.items() if isinstance(by_region, Mapping) else [(None, by_region)]
        for region, value in entries:
            yield space.unknowns[name], region, value
