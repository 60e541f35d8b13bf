"""Splines of IAPWS-IF97 in pressure and enthalpy, which replace its iteration for temperature.

Each table's coordinates follow the phase boundary, so that no spline crosses a kink, and are
stretched where the properties change fastest.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import scipy

from retrodict.fvm.water import if97
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import get_backend
from retrodict.numerics.uniform_spline import UniformSpline

MIN_PRESSURE, MAX_PRESSURE = 611.0, 100e6
MIN_ENTHALPY, MAX_ENTHALPY = -5e3, 4e6
# Above this temperature, the saturation line lies in region 3.
MAX_BOILING_TEMPERATURE = 350.0
MAX_BOILING_PRESSURE = float(if97.compute_saturation_pressure(MAX_BOILING_TEMPERATURE))
MAX_LIQUID_ENTHALPY = float(
    if97.compute_liquid(MAX_BOILING_PRESSURE, MAX_BOILING_TEMPERATURE).enthalpy
)

SATURATION_NODES, LIQUID_NODES, STEAM_NODES = 512, (128, 40), (160, 48)
# The coordinate along the saturation line is log p + p / `PRESSURE_SCALE`, from 0 to 1.
PRESSURE_SCALE = 1.5e6
LOWEST_COORDINATE, HIGHEST_COORDINATE = (
    np.log(p) + p / PRESSURE_SCALE for p in (MIN_PRESSURE, MAX_BOILING_PRESSURE)
)
# A fraction f of the distance from the phase boundary has the coordinate √(f + offset).
LIQUID_OFFSET, STEAM_OFFSET = 0.02, 0.003
TEMPERATURE_ITERATIONS, DIFFERENCE_STEP = 12, 1e-4  # of Newton's method at the nodes; in K


def compute_pressure_coordinate(pressure: Array) -> Array:
    """Return the coordinate of `pressure` in the tables of the saturation line and of steam."""
    coordinate = get_backend(pressure).xp.log(pressure) + pressure / PRESSURE_SCALE
    return (coordinate - LOWEST_COORDINATE) / (HIGHEST_COORDINATE - LOWEST_COORDINATE)


def _compute_pressure_nodes(node_count: int) -> Floats:
    """Return the pressures at `node_count` equally spaced coordinates."""
    coordinates = np.linspace(LOWEST_COORDINATE, HIGHEST_COORDINATE, node_count)
    return PRESSURE_SCALE * scipy.special.wrightomega(coordinates - np.log(PRESSURE_SCALE))


def _compute_root_coordinate(fraction: Array, offset: float) -> Array:
    """Return √(`fraction` + `offset`), scaled to the unit interval."""
    low, high = np.sqrt([offset, 1 + offset])
    return (get_backend(fraction).xp.sqrt(fraction + offset) - low) / (high - low)


def _compute_fraction_nodes(node_count: int, offset: float) -> Floats:
    """Return the fractions at `node_count` equally spaced root coordinates."""
    return np.linspace(np.sqrt(offset), np.sqrt(1 + offset), node_count) ** 2 - offset


def _compute_lowest_pressure(enthalpy: Array) -> Array:
    """Return the lower edge of the liquid's table, which is just below the boiling pressure."""
    return MAX_BOILING_PRESSURE * (enthalpy / MAX_LIQUID_ENTHALPY) ** 4


def _solve_phase(
    compute_phase: Callable[[Floats, Floats], if97.Phase],
    pressure: Floats,
    enthalpy: Floats,
    temperature: Floats,
) -> tuple[Floats, Floats, Floats]:
    """Return the temperature, density and viscosity, by Newton's method from `temperature`."""
    for _ in range(TEMPERATURE_ITERATIONS):
        current = compute_phase(pressure, temperature).enthalpy
        increase = compute_phase(pressure, temperature + DIFFERENCE_STEP).enthalpy - current
        update = (enthalpy - current) * DIFFERENCE_STEP / increase
        temperature = temperature + update
        if np.abs(update).max() < 1e-4:  # the remaining error is of the order of its square
            break
    density = compute_phase(pressure, temperature).density
    return temperature, density, if97.compute_viscosity(density, temperature)


@cache
def _get_saturation_spline() -> UniformSpline:
    """Return the spline of the columns of `interpolate_saturation`, the last over the pressure."""
    pressure = _compute_pressure_nodes(SATURATION_NODES)
    temperature = if97.compute_saturation_temperature(pressure)
    liquid, steam = (f(pressure, temperature) for f in (if97.compute_liquid, if97.compute_steam))
    ratio = steam.density / liquid.density
    return UniformSpline(np.column_stack([liquid.enthalpy, steam.enthalpy, ratio / pressure]))


@cache
def _get_liquid_spline() -> UniformSpline:
    """Return the spline of the liquid's temperature, density and reciprocal viscosity."""
    enthalpy = np.linspace(MIN_ENTHALPY, MAX_LIQUID_ENTHALPY, LIQUID_NODES[0])[:, None]
    lowest, fraction = (
        _compute_lowest_pressure(enthalpy),
        _compute_fraction_nodes(LIQUID_NODES[1], LIQUID_OFFSET),
    )
    pressure = lowest + fraction * (MAX_PRESSURE - lowest)
    guess = enthalpy * MAX_BOILING_TEMPERATURE / MAX_LIQUID_ENTHALPY
    temperature, density, viscosity = _solve_phase(if97.compute_liquid, pressure, enthalpy, guess)
    return UniformSpline(np.stack([temperature, density, 1 / viscosity], axis=-1))


@cache
def _get_steam_spline() -> UniformSpline:
    """Return the spline of the steam's superheat, density over pressure, and viscosity."""
    pressure = _compute_pressure_nodes(STEAM_NODES[0])[:, None]
    boiling = if97.compute_saturation_temperature(pressure)
    lowest = if97.compute_steam(pressure, boiling).enthalpy
    fraction = _compute_fraction_nodes(STEAM_NODES[1], STEAM_OFFSET)
    enthalpy = lowest + fraction * (MAX_ENTHALPY - lowest)
    temperature, density, viscosity = _solve_phase(if97.compute_steam, pressure, enthalpy, boiling)
    return UniformSpline(np.stack([temperature - boiling, density / pressure, viscosity], axis=-1))


def interpolate_saturation(pressure: Array) -> tuple[Array, Array, Array]:
    """Return the enthalpies of boiling liquid and steam, and the steam's density over the liquid's.

    `pressure` is from `MIN_PRESSURE` to `MAX_BOILING_PRESSURE`.
    """
    columns = _get_saturation_spline().evaluate_points([compute_pressure_coordinate(pressure)])
    return columns[..., 0], columns[..., 1], columns[..., 2] * pressure


def interpolate_liquid(pressure: Array, enthalpy: Array) -> tuple[Array, Array, Array]:
    """Return the temperature, density and viscosity of liquid that is at most boiling."""
    lowest = _compute_lowest_pressure(enthalpy)
    columns = _get_liquid_spline().evaluate_points(
        [
            (enthalpy - MIN_ENTHALPY) / (MAX_LIQUID_ENTHALPY - MIN_ENTHALPY),
            _compute_root_coordinate((pressure - lowest) / (MAX_PRESSURE - lowest), LIQUID_OFFSET),
        ]
    )
    return columns[..., 0], columns[..., 1], 1 / columns[..., 2]


def interpolate_steam(pressure: Array, fraction: Array) -> tuple[Array, Array, Array]:
    """Return the superheat in K, the density and the viscosity of steam.

    `fraction` is 0 at the enthalpy of saturated steam, and 1 at `MAX_ENTHALPY`.
    """
    columns = _get_steam_spline().evaluate_points(
        [compute_pressure_coordinate(pressure), _compute_root_coordinate(fraction, STEAM_OFFSET)]
    )
    return columns[..., 0], columns[..., 1] * pressure, columns[..., 2]
