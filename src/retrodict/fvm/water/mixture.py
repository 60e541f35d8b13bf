"""The equilibrium of liquid water and steam as a function of pressure and enthalpy."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from retrodict.errors import InputError, convert_errors
from retrodict.fvm.water import if97, tables
from retrodict.fvm.water.tables import (
    MAX_BOILING_PRESSURE,
    MAX_BOILING_TEMPERATURE,
    MAX_ENTHALPY,
    MAX_LIQUID_ENTHALPY,
    MAX_PRESSURE,
    MIN_ENTHALPY,
    MIN_PRESSURE,
)
from retrodict.numerics.arrays import Array
from retrodict.numerics.backend import broadcast_floats, get_backend

MIN_TEMPERATURE = -2.0  # °C, which lets a solution at 0 °C vary by its round-off
# The limits of one Newton update.
MIN_PRESSURE_RATIO, MAX_PRESSURE_INCREASE = 0.3, 10e6
MAX_ENTHALPY_CHANGE, MAX_SATURATION_CHANGE = 4e5, 0.25
BOUNDARY_MARGIN = 1e-5  # in quality, by which an update may pass a phase boundary


class State(NamedTuple):
    """Water in equilibrium. The last axis of all but `temperature` holds liquid, then steam.

    An absent phase has zero `saturation`, and the other properties of its boiling state.
    """

    temperature: Array  # °C
    saturation: Array  # the fraction of the volume
    density: Array  # kg/m³
    enthalpy: Array  # J/kg
    viscosity: Array  # Pa s


def _clip_values(values: Array, low: Any, high: Any) -> Array:
    """Return `values` within the limits, or `low` for NaN. At a limit, the derivative is 1."""
    xp = get_backend(values).xp
    return xp.where(values >= low, xp.where(values <= high, values, high), low)


def _convert_to_saturation(quality: Array, density_ratio: Array) -> Array:
    """Return steam's fraction of the volume, from its fraction `quality` of the mass."""
    return quality / (quality + (1 - quality) * density_ratio)


def _convert_to_quality(saturation: Array, density_ratio: Array) -> Array:
    """Return steam's fraction of the mass, from its fraction `saturation` of the volume."""
    return saturation * density_ratio / (1 - saturation + saturation * density_ratio)


@convert_errors
def compute_state(pressure: Any, enthalpy: Any) -> State:
    """Return the `temperature`, and each phase's `saturation`, `density`, `enthalpy`, `viscosity`.

    The last axis of those four holds liquid, then steam. The range is 611 Pa to 16.53 MPa with up
    to 4,000 kJ/kg, and to 100 MPa with up to 1,671 kJ/kg, from 0 °C. Outside it, the result is NaN.
    """
    pressure, enthalpy = broadcast_floats(pressure, enthalpy)
    xp = get_backend(pressure).xp
    max_enthalpy = xp.where(pressure <= MAX_BOILING_PRESSURE, MAX_ENTHALPY, MAX_LIQUID_ENTHALPY)
    p = _clip_values(pressure, MIN_PRESSURE, MAX_PRESSURE)
    h = _clip_values(enthalpy, MIN_ENTHALPY, max_enthalpy)
    boiling_pressure = xp.where(p <= MAX_BOILING_PRESSURE, p, MAX_BOILING_PRESSURE)
    bubble_enthalpy, dew_enthalpy, _ = tables.interpolate_saturation(boiling_pressure)
    # Both tables are read in every state, so all properties are continuous at a phase boundary.
    liquid_enthalpy = xp.where(h < bubble_enthalpy, h, bubble_enthalpy)
    steam_enthalpy = xp.where(h > dew_enthalpy, h, dew_enthalpy)
    temperature, liquid_density, liquid_viscosity = tables.interpolate_liquid(p, liquid_enthalpy)
    superheat, steam_density, steam_viscosity = tables.interpolate_steam(
        boiling_pressure, (steam_enthalpy - dew_enthalpy) / (MAX_ENTHALPY - dew_enthalpy)
    )
    quality = (h - liquid_enthalpy) / (steam_enthalpy - liquid_enthalpy)
    saturation = _convert_to_saturation(quality, steam_density / liquid_density)
    is_valid = (p == pressure) & (h == enthalpy) & (temperature >= MIN_TEMPERATURE)
    invalid_offset = xp.where(is_valid, 0.0, np.nan)
    pairs = [
        (1 - saturation, saturation),
        (liquid_density, steam_density),
        (liquid_enthalpy, steam_enthalpy),
        (liquid_viscosity, steam_viscosity),
    ]
    return State(
        temperature + superheat + invalid_offset,
        *(xp.stack(pair, axis=-1) + invalid_offset[..., None] for pair in pairs),
    )


@convert_errors
def compute_enthalpy(pressure: Any, temperature: Any = None, saturation: Any = None) -> Array:
    """Return the enthalpy of one phase at `temperature`, or of a boiling mixture.

    Give either `temperature`, or `saturation`: steam's fraction of the volume. The result is NaN
    for a mixture outside the range of `compute_state`.
    """
    if (temperature is None) == (saturation is None):
        raise InputError("compute_enthalpy needs either temperature or saturation, and not both.")
    if temperature is None:
        pressure, saturation = broadcast_floats(pressure, saturation)
        p = _clip_values(pressure, MIN_PRESSURE, MAX_BOILING_PRESSURE)
        s = _clip_values(saturation, 0.0, 1.0)
        bubble_enthalpy, dew_enthalpy, ratio = tables.interpolate_saturation(p)
        h = bubble_enthalpy + _convert_to_quality(s, ratio) * (dew_enthalpy - bubble_enthalpy)
        return get_backend(p).xp.where((p == pressure) & (s == saturation), h, np.nan)[()]
    pressure, temperature = broadcast_floats(pressure, temperature)
    xp = get_backend(pressure).xp
    boiling_pressure = _clip_values(pressure, MIN_PRESSURE, MAX_BOILING_PRESSURE)
    boiling_temperature = if97.compute_saturation_temperature(boiling_pressure)
    is_liquid = temperature <= boiling_temperature
    # The phase that is not selected is evaluated where its equation is finite.
    liquid = if97.compute_liquid(pressure, xp.where(is_liquid, temperature, 0.0))
    steam = if97.compute_steam(
        boiling_pressure, xp.where(is_liquid, MAX_BOILING_TEMPERATURE, temperature)
    )
    steam_enthalpy = xp.where(pressure <= MAX_BOILING_PRESSURE, steam.enthalpy, np.nan)
    return xp.where(is_liquid, liquid.enthalpy, steam_enthalpy)[()]


@convert_errors
def limit_update(pressure: Any, enthalpy: Any) -> tuple[Array, Array]:
    """Return the next Newton iterate, from the pairs (current, proposed) of the two unknowns.

    This is a `limiter` for `build_model`. An update stops just beyond a phase boundary, and in a
    boiling cell it is linear in the saturation.
    """
    (p, new_p), (h, new_h) = jnp.asarray(pressure, float), jnp.asarray(enthalpy, float)
    new_p = jnp.clip(new_p, MIN_PRESSURE_RATIO * p, p + MAX_PRESSURE_INCREASE)
    new_p = jnp.clip(new_p, MIN_PRESSURE, MAX_PRESSURE)
    new_h = h + jnp.clip(new_h - h, -MAX_ENTHALPY_CHANGE, MAX_ENTHALPY_CHANGE)

    def interpolate_boundary(p: Array) -> tuple[Array, Array, Array]:
        """Return the bubble enthalpy, the latent heat and the density ratio at the pressure `p`."""
        low, high, ratio = tables.interpolate_saturation(jnp.minimum(p, MAX_BOILING_PRESSURE))
        return low, high - low, ratio

    def compute_fractions(p: Array, h: Array) -> tuple[Array, Array]:
        """Return the quality, which is outside [0, 1] for one phase, and the saturation."""
        low, latent_heat, ratio = interpolate_boundary(p)
        quality = (h - low) / latent_heat
        return quality, _convert_to_saturation(_clip_values(quality, 0.0, 1.0), ratio)

    (quality, saturation), (quality_change, saturation_change) = jax.jvp(
        compute_fractions, (p, h), (new_p - p, new_h - h)
    )
    is_liquid, is_steam = quality < 0, quality > 1
    # Liquid is so stiff that an update which makes it boil overshoots by far in the pressure.
    is_flashing = is_liquid & (quality + quality_change > 0)
    fraction = jnp.where(is_flashing, -quality / quality_change, 1.0)
    new_p, new_h = p + fraction * (new_p - p), h + fraction * (new_h - h)

    low, latent_heat, ratio = interpolate_boundary(new_p)
    new_saturation = saturation + jnp.clip(
        saturation_change, -MAX_SATURATION_CHANGE, MAX_SATURATION_CHANGE
    )
    margin = BOUNDARY_MARGIN * ratio  # the same in saturation, at any pressure
    single_phase_quality = (new_h - low) / latent_heat
    cases = [
        (is_flashing, jnp.minimum(quality + quality_change, margin)),
        (is_liquid, jnp.minimum(single_phase_quality, margin)),
        (is_steam, jnp.maximum(single_phase_quality, 1 - BOUNDARY_MARGIN)),
        (new_saturation < 0, jnp.maximum(new_saturation * ratio, -margin)),
        (new_saturation > 1, 1 + jnp.minimum((new_saturation - 1) / ratio, BOUNDARY_MARGIN)),
    ]
    new_quality = _convert_to_quality(new_saturation, ratio)
    for condition, value in reversed(cases):  # unlike `jnp.select`, this is vectorised
        new_quality = jnp.where(condition, value, new_quality)
    new_h = jnp.clip(low + new_quality * latent_heat, MIN_ENTHALPY, MAX_ENTHALPY)
    return new_p, jnp.where(
        new_p > MAX_BOILING_PRESSURE, jnp.minimum(new_h, MAX_LIQUID_ENTHALPY), new_h
    )
