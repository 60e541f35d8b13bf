"""Water and boiling mixtures by the 1967 IFC Formulation for Industrial Use, which AUTOUGH2 uses.

The coefficients are those of that standard. `compute_state` replaces the property `water` of a
reservoir. It covers liquid up to 1,450 kJ/kg and 20 MPa, and boiling from 5 kPa to 11 MPa.
"""

from functools import cache

import jax.numpy as jnp
import numpy as np
from numpy.polynomial.polynomial import polyval
from scipy.optimize import newton

import retrodict as rd
from retrodict.fvm.water.mixture import State
from retrodict.numerics.uniform_spline import UniformSpline

KELVIN, CRITICAL_KELVIN, CRITICAL_PRESSURE, CRITICAL_VOLUME = 273.15, 647.3, 22.12e6, 3.17e-3
MAX_PRESSURE, MAX_ENTHALPY, BOILING_PRESSURES = 2e7, 1.45e6, (5e3, 11e6)
# fmt: off
LIQUID_A = (
    6.824687741e3, -5.422063673e2, -2.096666205e4, 3.941286787e4, -6.733277739e4, 9.902381028e4,
    -1.093911774e5, 8.590841667e4, -4.511168742e4, 1.418138926e4, -2.017271113e3, 7.982692717,
    -2.616571843e-2, 1.522411790e-3, 2.284279054e-2, 2.421647003e2, 1.269716088e-10,
    2.074838328e-7, 2.174020350e-8, 1.105710498e-9, 1.293441934e1, 1.308119072e-5, 6.047626338e-14,
)
LIQUID_SMALL_A = (
    np.nan, 8.438375405e-1, 5.362162162e-4, 1.72, 7.342278489e-2, 4.975858870e-2, 6.5371543e-1,
    1.15e-6, 1.5108e-5, 1.4188e-1, 7.002753165, 2.995284926e-4, 2.04e-1,
)
STEAM_IDEAL = 16.83599274, 28.56067796, -54.38923329, 0.4330662834, -0.6547711697, 8.565182058e-2
# Sums of coefficient × X^power, as {power: coefficient}.
STEAM_VIRIAL = (
    {13: 6.670375918e-2, 3: 1.388983801},
    {18: 8.390104328e-2, 2: 2.614670893e-2, 1: -3.373439453e-2},
    {18: 4.520918904e-1, 10: 1.069036614e-1},
    {25: -5.975336707e-1, 14: -8.847535804e-2},
    {32: 5.958051609e-1, 28: -5.159303373e-1, 24: 2.075021122e-1},
)
STEAM_FRACTIONS = (
    ({12: 1.190610271e-1, 11: -9.867174132e-2}, {14: 4.006073948e-1}),
    ({24: 1.683998803e-1, 18: -5.809438001e-2}, {19: 8.636081627e-2}),
    ({24: 6.552390126e-3, 14: 5.710218649e-4}, {54: -8.532322921e-1, 27: 3.460208861e-1}),
)
STEAM_BOUNDARY = (
    1.936587558e2, -1.388522425e3, 4.126607219e3, -6.508211677e3, 5.745984054e3, -2.693088365e3,
    5.235718623e2,
)
SATURATION = 0, -7.691234564, -2.608023696e1, -1.681706546e2, 6.423285504e1, -1.189646225e2
# fmt: on


def compute_liquid_gibbs(theta, beta):
    """Return the reduced free enthalpy at the reduced temperature and pressure."""
    A, a = LIQUID_A, LIQUID_SMALL_A
    y = 1 - a[1] * theta**2 - a[2] / theta**6
    z = y + np.sqrt(a[3] * y**2 - 2 * a[4] * theta + 2 * a[5] * beta)
    volume = polyval(theta, A[12:15]) + A[15] * (a[6] - theta) ** 10 + A[16] / (a[7] + theta**19)
    return (
        A[0] * theta * (1 - np.log(theta))
        + polyval(theta, A[1:11])
        + A[11] * 17 * (z / 29 - y / 12) * z ** (12 / 17)
        + beta * (volume - polyval(beta, A[17:20]) / (a[8] + theta**11))
        - A[20] * theta**18 * (a[9] + theta**2) * ((a[10] + beta) ** -3 + a[11] * beta)
        + A[21] * (a[12] - theta) * beta**3
        + A[22] * beta**4 / theta**20
    )


def compute_steam_gibbs(theta, beta):
    """Return the reduced free enthalpy at the reduced temperature and pressure."""
    x = np.exp(0.7633333333 * (1 - theta))
    boundary = polyval(theta, [15.74373327, -34.17061978, 19.31380707])

    def sum_powers(terms):
        return sum(coefficient * x**power for power, coefficient in terms.items())

    return (
        4.260321148 * theta * np.log(beta)
        + STEAM_IDEAL[0] * theta * (1 - np.log(theta))
        + polyval(theta, STEAM_IDEAL[1:])
        - sum(beta**k * sum_powers(terms) for k, terms in enumerate(STEAM_VIRIAL, 1))
        - sum(
            sum_powers(numerator) / (beta**-k + sum_powers(denominator))
            for k, (numerator, denominator) in enumerate(STEAM_FRACTIONS, 4)
        )
        + beta * (beta / boundary) ** 10 * polyval(x, STEAM_BOUNDARY)
    )


def compute_phase(compute_gibbs, pressure, temperature):
    """Return the density and the enthalpy, from complex-step derivatives of `compute_gibbs`."""
    theta, beta, step = (
        (temperature + KELVIN) / CRITICAL_KELVIN,
        pressure / CRITICAL_PRESSURE,
        1e-20,
    )
    volume = CRITICAL_VOLUME * compute_gibbs(theta, beta + 1j * step).imag / step
    gibbs = compute_gibbs(theta + 1j * step, beta)
    return 1 / volume, CRITICAL_PRESSURE * CRITICAL_VOLUME * (
        gibbs.real - theta * gibbs.imag / step
    )


def compute_saturation_pressure(temperature):
    theta = (temperature + KELVIN) / CRITICAL_KELVIN
    x = 1 - theta
    exponent = polyval(x, SATURATION) / (theta * polyval(x, [1, 4.167117320, 20.97506760]))
    return CRITICAL_PRESSURE * np.exp(exponent - x / (1e9 * x**2 + 6))


def compute_boiling_state(pressure):
    """Return the temperature, and each phase's density and enthalpy, at `pressure`."""
    guess = rd.fvm.water.compute_saturation_temperature(pressure)
    temperature = newton(lambda t: compute_saturation_pressure(t) / pressure - 1, guess)
    functions = compute_liquid_gibbs, compute_steam_gibbs
    return temperature, *(compute_phase(f, pressure, temperature) for f in functions)


def compute_enthalpy(pressure, temperature=None, saturation=None):
    """Return the enthalpy of liquid at `temperature`, or of a mixture with steam's `saturation`."""
    if saturation is None:
        return compute_phase(compute_liquid_gibbs, pressure, temperature)[1]
    _, liquid, steam = compute_boiling_state(pressure)
    masses = (1 - saturation) * liquid[0], saturation * steam[0]
    return (masses[0] * liquid[1] + masses[1] * steam[1]) / sum(masses)


@cache
def get_tables():
    """Return the splines of the liquid in (pressure, enthalpy), and of boiling in log pressure."""
    pressure, enthalpy = np.meshgrid(
        np.linspace(0, MAX_PRESSURE, 41), np.linspace(0, MAX_ENTHALPY, 146), indexing="ij"
    )
    t = newton(lambda t: compute_enthalpy(pressure, t) - enthalpy, enthalpy / 4600 + 1)
    excess = pressure - compute_saturation_pressure(t)
    viscosity = 241.4e-7 * 10 ** (247.8 / (t + 133.15)) * (1 + 1.0467e-11 * (t - 31.85) * excess)
    liquid = np.stack([t, compute_phase(compute_liquid_gibbs, pressure, t)[0], viscosity], axis=-1)
    t, (_, bubble), (density, dew) = compute_boiling_state(np.geomspace(*BOILING_PRESSURES, 800))
    viscosity = 1e-7 * (0.407 * t + 80.4 - 1e-3 * density * (1858 - 5.9 * t))
    return UniformSpline(liquid), UniformSpline(np.column_stack([bubble, dew, density, viscosity]))


def compute_state(pressure, enthalpy):
    """Return the `State` of one cell, as `rd.fvm.water.compute_state` does."""
    (liquid_table, boiling_table), (low, high) = get_tables(), BOILING_PRESSURES
    coordinate = jnp.log(jnp.clip(pressure, low, high) / low) / np.log(high / low)
    bubble, dew, steam_density, steam_viscosity = boiling_table.evaluate_points([coordinate])
    liquid_enthalpy = jnp.where(enthalpy < bubble, enthalpy, bubble)
    temperature, density, viscosity = liquid_table.evaluate_points(
        [pressure / MAX_PRESSURE, liquid_enthalpy / MAX_ENTHALPY]
    )
    quality = (enthalpy - liquid_enthalpy) / (dew - liquid_enthalpy)
    saturation = quality / (quality + (1 - quality) * steam_density / density)
    pairs = [
        (1 - saturation, saturation),
        (density, steam_density),
        (liquid_enthalpy, dew),
        (viscosity, steam_viscosity),
    ]
    return State(temperature, *map(jnp.stack, pairs))
