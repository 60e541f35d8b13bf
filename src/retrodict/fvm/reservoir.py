"""Flow of water, steam and heat in porous rock, written on the public names of `rd.fvm`.

Arrays over the phases hold liquid, then steam.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

import jax.numpy as jnp
import numpy as np

from retrodict.errors import InputError, convert_errors, format_names
from retrodict.fvm.face_values import compute_harmonic_mean, select_upwind
from retrodict.fvm.grid import Grid
from retrodict.fvm.model import VolumeModel
from retrodict.fvm.model_builder import build_model
from retrodict.fvm.sources import Source
from retrodict.fvm.water import compute_enthalpy, compute_state, limit_update
from retrodict.numerics.arrays import Array, require_all, validate_finite

STATE_KEYS = ("enthalpy", "temperature", "saturation")  # one of which joins the pressure


@dataclass(frozen=True, eq=False)
class Well:
    """A mass `rate` in kg/s into the cell at each of `points`, or into `cells`.

    A negative rate produces, from both phases in proportion to their mobilities. Each value is a
    number, one for each point, a parameter's name, or a function of `t` and parameters.

    enthalpy: of injected water, in J/kg. By default that of what the cell would produce.
    min_pressure: production falls linearly to zero as the cell's pressure falls from twice this to
        this. Without it, a well that exhausts its cell makes the solve fail.
    """

    rate: Any
    _: KW_ONLY
    points: Any = None
    cells: Any = None
    enthalpy: Any = None
    min_pressure: Any = None


def compute_linear_permeabilities(liquid_saturation: Array) -> tuple[Array, Array]:
    """Return relative permeabilities that equal the saturations."""
    return liquid_saturation, 1 - liquid_saturation


def convert_permeability(permeability: Any, position: Array) -> Array:
    """Return one cell's `permeability` as a number, or as a vector with one for each axis."""
    values = jnp.asarray(permeability, float)
    if values.shape not in ((), position.shape):
        raise InputError(
            f"The permeability has shape {values.shape} in a cell, but must be one number, or one "
            f"for each of {len(position)} axes. Name a parameter with one for each cell in fields=."
        )
    return values


def compute_mobility(water: Any, relative_permeability: Any) -> Array:
    """Return k_r ρ / μ of each phase."""
    return jnp.asarray(relative_permeability) * water.density / water.viscosity


def compute_flowing_enthalpy(water: Any, mobility: Array) -> Array:
    """Return the enthalpy of the mixture that flows out of a cell."""
    return (mobility * water.enthalpy).sum() / mobility.sum()


def compute_storage(
    pressure: Array, enthalpy: Array, water: Any, porosity: Array, heat_capacity: Array
) -> tuple[Array, Array]:
    """Return the mass and the energy in unit volume. The fluid's internal energy is h − p/ρ."""
    density = (water.saturation * water.density).sum()
    rock_energy = (1 - porosity) * heat_capacity * water.temperature
    return porosity * density, rock_energy + porosity * (density * enthalpy - pressure)


def compute_flux(
    pressure: Array,
    water: Any,
    mobility: Array,
    axis_permeabilities: Array,
    conductivity: Array,
    gravity_potential: Array,
    distance: Array,
    distances: Array,
    normal: Array,
) -> tuple[Array, Array]:
    """Return the fluxes of mass and energy: Darcy's law for each phase, and Fourier's."""
    permeability = (
        (axis_permeabilities * normal**2).sum(axis=1)
        if axis_permeabilities.ndim == 2
        else axis_permeabilities
    )
    weights = water.saturation + 1e-12  # a phase that is absent on both sides does not flow
    density = (weights * water.density).sum(axis=0) / weights.sum(axis=0)
    drive = pressure[0] - pressure[1] + density * (gravity_potential[0] - gravity_potential[1])
    mass = compute_harmonic_mean(permeability, distances) * select_upwind(mobility, drive) * drive
    temperature_drop = water.temperature[0] - water.temperature[1]
    conduction = compute_harmonic_mean(conductivity, distances) * temperature_drop
    advection = (mass * select_upwind(water.enthalpy, drive)).sum()
    return mass.sum() / distance, (advection + conduction) / distance


def compute_well_rates(
    pressure: Array,
    flowing_enthalpy: Array,
    well_rate: Array,
    well_enthalpy: Array,
    well_min_pressure: Array = None,
) -> tuple[Array, Array]:
    """Return the mass and the energy that a well adds in unit time."""
    rate, is_producing = well_rate, well_rate < 0
    if well_min_pressure is not None:
        rate *= jnp.where(is_producing, jnp.clip(pressure / well_min_pressure - 1, 0, 1), 1)
    return rate, rate * jnp.where(is_producing, flowing_enthalpy, well_enthalpy)


def compute_heat_rates(boundary_heat_flux: Array) -> tuple[float, Array]:
    """Return the mass and the energy that a heat flux adds."""
    return 0.0, boundary_heat_flux


@convert_errors
def build_reservoir(
    grid: Grid,
    *,
    permeability: Any,
    porosity: Any,
    initial: Mapping[str, Any],
    heat_capacity: Any = 2.5e6,
    conductivity: Any = 2.5,
    relative_permeability: Callable[..., Any] | None = None,
    gravity: float = 9.81,
    wells: Well | Sequence[Well] = (),
    heat_flux: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Mapping[str, Any]] | None = None,
    **options: Any,
) -> VolumeModel:
    """Return a model of water, steam and heat in porous rock, in SI units and °C.

    Its unknowns are `pressure` and `enthalpy`. Sensors can also read `temperature`, `saturation`
    (steam's) and `flowing_enthalpy`. Each value is a number, an array over the cells, a function,
    or a parameter's name.

    permeability: in m². A last axis, or a function's vector, gives one value for each grid axis.
    initial: "pressure", and one of "temperature", "saturation" and "enthalpy".
    heat_capacity, conductivity: of the grains in J/m³/K, and of the wet rock in W/m/K.
    relative_permeability: returns those of liquid and steam, from `liquid_saturation` and any
        parameters. By default they equal the saturations.
    gravity: in m/s², down the axis `z` if the grid has one.
    heat_flux: {boundary: W/m² that enter}.
    fixed: {boundary: a state, as for `initial`}.
    options: those of `build_model`, such as `sensors`, `time`, `fields` and `from_steady`. Any
        `sources` and `properties` are added, and a property replaces one of the same name.
    """
    rock = {
        "permeability": permeability,
        "porosity": porosity,
        "heat_capacity": heat_capacity,
        "conductivity": conductivity,
    }
    _require_physical_values(rock)
    if not isinstance(gravity, Real) or not 0 <= float(gravity) < np.inf:
        raise InputError(f"gravity must be a number, zero or more, not {gravity!r:.80}.")
    axis_mask = np.array([name == "z" for name in getattr(grid, "axis_names", ())], float)
    properties = rock | {
        "axis_permeabilities": convert_permeability,
        "water": compute_state,
        "temperature": lambda water: water.temperature,
        "saturation": lambda water: water.saturation[1],
        "liquid_saturation": lambda water: water.saturation[0],
        "relative_permeability": relative_permeability or compute_linear_permeabilities,
        "mobility": compute_mobility,
        "flowing_enthalpy": compute_flowing_enthalpy,
        "gravity_potential": lambda position: gravity * (position * axis_mask).sum(),
    }
    user_properties = _validate_dictionary(options.pop("properties", None), "properties")
    if repeated := [name for name in user_properties if name in rock]:
        raise InputError(f"properties has {format_names(repeated)}, which is an argument.")
    if fixed_names := [name for name in ("unknowns", "storage", "flux") if name in options]:
        raise InputError(
            f"build_reservoir defines {format_names(fixed_names)} itself. For other equations, "
            "use build_model."
        )
    sources = [_build_well_source(well) for well in _as_list(wells)]
    sources += [
        Source(compute_heat_rates, boundary=name, properties={"boundary_heat_flux": value})
        for name, value in _validate_dictionary(heat_flux, "heat_flux").items()
    ]
    return build_model(
        grid,
        unknowns=("pressure", "enthalpy"),
        storage=compute_storage,
        flux=compute_flux,
        sources=sources + _as_list(options.pop("sources", ())),
        properties=properties | user_properties,
        initial=_define_enthalpy(initial, "initial"),
        fixed={
            name: _define_enthalpy(state, f"fixed[{name!r}]")
            for name, state in _validate_dictionary(fixed, "fixed").items()
        },
        **{"limiter": limit_update} | options,
    )


def _as_list(value: Any) -> list[Any]:
    """Return the entries of a list or a tuple, or else `value` alone."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _validate_dictionary(value: Any, name: str) -> dict[str, Any]:
    """Return a copy of the dictionary `value`, which is empty for None."""
    if not isinstance(value, Mapping | None):
        raise InputError(f"{name} must be a dictionary, not {value!r:.80}.")
    return dict(value or {})


def _is_numeric(value: Any) -> bool:
    """Return whether `value` is neither a function nor a parameter's name."""
    return not (callable(value) or isinstance(value, str))


def _require_physical_values(rock: Mapping[str, Any]) -> None:
    """Raise `InputError` if a number in `rock` is outside its physical range."""
    for name, value in rock.items():
        if not _is_numeric(value):
            continue
        array = validate_finite(value, name)
        require_all(array >= 0, array, name, "it cannot be negative")
        if name == "porosity":
            require_all((array > 0) & (array <= 1), array, name, "it is a fraction above 0")
        if name == "permeability":
            require_all(array < 1e-5, array, name, "it is in m², of which a darcy is 1e-12")


def _define_enthalpy(state: Any, label: str) -> dict[str, Any]:
    """Return the user's `state`, with a function for the enthalpy unless it has one."""
    state = _validate_dictionary(state, label)
    keys = [key for key in STATE_KEYS if key in state]
    if "pressure" not in state or len(keys) != 1:
        raise InputError(
            f"{label} needs 'pressure' and one of {format_names(STATE_KEYS)}, but has "
            f"{format_names(state)}."
        )
    functions = {
        "temperature": lambda pressure, temperature: compute_enthalpy(pressure, temperature),
        "saturation": lambda pressure, saturation: compute_enthalpy(pressure, None, saturation),
    }
    return {"enthalpy": functions.get(keys[0])} | state


def _build_well_source(well: Any) -> Source:
    """Return the source of mass and energy of `well`."""
    if not isinstance(well, Well):
        raise InputError(f"wells must be a list of rd.fvm.Well, but has {well!r:.80}.")
    if well.points is None and well.cells is None:
        raise InputError("A Well needs points= or cells=.")
    is_injecting = (
        _is_numeric(well.rate) and (validate_finite(well.rate, "A well's rate") > 0).any()
    )
    if is_injecting and well.enthalpy is None:
        raise InputError(
            "A Well with a positive rate injects, and needs enthalpy=. To produce, negate the rate."
        )
    properties = {
        "well_rate": well.rate,
        "well_enthalpy": "flowing_enthalpy" if well.enthalpy is None else well.enthalpy,
    }
    if well.min_pressure is not None:
        properties["well_min_pressure"] = well.min_pressure
    return Source(compute_well_rates, points=well.points, cells=well.cells, properties=properties)
