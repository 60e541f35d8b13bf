"""`build_model`: a finite-volume model from pointwise functions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from retrodict.errors import InputError, convert_errors, format_names
from retrodict.fvm.grid import Grid
from retrodict.fvm.law import BalanceLaw
from retrodict.fvm.model import TransientVolumeModel, VolumeModel
from retrodict.fvm.sensors import Sensor, SensorObservation
from retrodict.fvm.sources import Source
from retrodict.fvm.terms import build_initial_term, evaluate_initial_state
from retrodict.models.pde.term import Bounds, Term
from retrodict.models.pde.unsteady.grid import Time
from retrodict.models.pde.unsteady.model import TIME_ARGUMENT
from retrodict.numerics.arrays import (
    Floats,
    require_all,
    validate_integer,
    validate_positive_number,
)
from retrodict.numerics.backend import use_double_precision


@convert_errors
def build_model(
    grid: Grid,
    *,
    flux: Callable[..., Any],
    sensors: Sensor | Mapping[str, Sensor],
    unknowns: str | Sequence[str] = "u",
    storage: Callable[..., Any] | None = None,
    sources: Source | Callable[..., Any] | Sequence[Source | Callable[..., Any]] = (),
    fixed: Mapping[str, Any] | None = None,
    properties: Mapping[str, Any] | None = None,
    fields: str | Sequence[str] = (),
    initial: Any = None,
    time: Time | None = None,
    times: Any = None,
    from_steady: bool = False,
    order: int = 1,
    step_tolerance: float | None = None,
    bounds: Bounds | None = None,
    limiter: Callable[..., Any] | None = None,
) -> VolumeModel:
    """Return the model d/dt storage + div flux = sources, with one equation for each unknown.

    The functions are of one cell or face, in `jax.numpy`. They ask by name for unknowns,
    properties, `position` and `volume`. Any other argument is a parameter.

    flux: the flow per unit area, from a face's first cell to its second. Each quantity of a cell
        arrives as a pair. It may also ask for `distance`, `distances`, `normal` and `t`.
    sensors: a `Sensor`, or a dictionary of them with one for each data set.
    storage: the amount per unit volume. A steady model uses it to reach its solution.
    sources: a list of `Source`s, or of functions per unit volume.
    fixed: {boundary: {unknown: value}}, held on the faces. Other boundaries are closed.
    properties: {name: value} in each cell. A value, here or in `fixed` and `initial`, is a number,
        an array, a function, or the name of a parameter.
    fields: the parameters that have a value for each cell.
    initial: {unknown: value}, by default zero. A steady state is sought from here.
    time, times: an `rd.Time`, without which the model is steady; and when sensors are read.
    from_steady: start from the steady state just before the start of `time`.
    order: 1 for backward Euler, or 2 for BDF2. A step is cut where Newton's method fails.
    step_tolerance: also cut a step whose local error exceeds this fraction of an unknown's largest
        value.
    bounds: {unknown: (low, high)}, which no iterate crosses.
    limiter: returns a cell's next iterate, from each unknown's pair (current, proposed).
    """
    if not isinstance(grid, Grid):
        raise InputError(f"grid must come from rd.fvm.build_grid, not be {grid!r:.80}.")
    law = BalanceLaw(
        grid,
        unknowns=unknowns,
        storage=storage,
        flux=flux,
        sources=sources,
        fixed=fixed,
        properties=properties,
        fields=fields,
        bounds=bounds,
        limiter=limiter,
    )
    observation = SensorObservation(law, sensors, times, is_transient=time is not None)
    if time is None:
        if from_steady or step_tolerance is not None or order != 1:
            raise InputError("from_steady, order and step_tolerance need time=rd.Time(...).")
        return VolumeModel(law, observation, initial=_lower_initial(law, initial, is_guess=True))
    if storage is None:
        raise InputError("A model in time needs storage=, the amount per unit volume.")
    if step_tolerance is not None:
        step_tolerance = validate_positive_number(step_tolerance, "step_tolerance")
    return TransientVolumeModel(
        law,
        observation,
        time=time,
        initial=_lower_initial(law, initial, is_guess=bool(from_steady)),
        from_steady=bool(from_steady),
        order=validate_integer(order, "order", 1, 2),
        step_tolerance=step_tolerance,
    )


def _lower_initial(law: BalanceLaw, initial: Any, is_guess: bool) -> Floats | Term:
    """Return the state that `initial` defines, or its term if it depends on parameters.

    If it `is_guess` of a steady state, it cannot.
    """
    initial = dict.fromkeys(law.unknowns, 0.0) if initial is None else initial
    values = law.define_state(initial, law.grid.shape, "initial")
    inputs = law.properties.find_inputs(law.find_state_inputs(values))
    if missing := [name for name in law.unknowns if name not in values.names]:
        raise InputError(f"initial has no value for {format_names(missing)}.")
    if invalid := [name for name in inputs.names if name in (*law.unknowns, TIME_ARGUMENT)]:
        raise InputError(
            f"initial cannot depend on {format_names(invalid)}, directly or through a property. "
            "A parameter needs a name that no unknown or property has."
        )
    parameters = law.find_context(law.find_state_inputs(values))
    if parameters.names and not is_guess:
        return build_initial_term(law, values)
    if parameters.required:
        raise InputError(
            f"initial depends on {format_names(parameters.required)}, but it is only where the "
            "search for a steady state starts. Give it numbers."
        )
    unused = np.zeros(len(law.unknowns))
    with use_double_precision():
        evaluate = jax.vmap(lambda cell: evaluate_initial_state(values, law, unused, cell, {}))
        state = np.array(jax.jit(evaluate)(np.arange(law.grid.cell_count))).T
    for name, row, low, high in zip(law.unknowns, state, law.lower, law.upper, strict=True):
        valid_mask = np.isfinite(row) & (row >= low) & (row <= high)
        require_all(valid_mask, row, f"The initial {name}", "it must be finite and within bounds")
    return state.ravel()
