"""Regions 1, 2 and 4 of IAPWS-IF97, and the IAPWS 2008 viscosity, in NumPy or JAX.

The coefficients are those of the International Association for the Properties of Water and Steam.
Pressures are in Pa, temperatures in °C and enthalpies in J/kg.
"""

from typing import Any, NamedTuple

import numpy as np

from retrodict.errors import convert_errors
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import broadcast_floats, get_backend

GAS_CONSTANT = 461.526  # J/kg/K
ZERO_CELSIUS = 273.15  # K
CRITICAL_TEMPERATURE, CRITICAL_DENSITY = 647.096, 322.0  # K, kg/m³


class _Polynomial(NamedTuple):
    """Σ n aⁱ bʲ, with one entry of `i`, `j` and `n` for each term."""

    i: Floats
    j: Floats
    n: Floats

    def compute_log_derivatives(self, a: Array, b: Array) -> tuple[Array, Array]:
        """Return a ∂/∂a and b ∂/∂b of the sum, at positive `a` and `b` of one shape."""
        xp = get_backend(a).xp
        terms = self.n * xp.exp(self.i * xp.log(a)[..., None] + self.j * xp.log(b)[..., None])
        return (terms * self.i).sum(axis=-1), (terms * self.j).sum(axis=-1)


def _parse_numbers(text: str) -> Floats:
    """Return the numbers in `text`, which whitespace separates."""
    return np.array(text.split(), float)


def _parse_polynomial(*columns: str) -> _Polynomial:
    """Return the polynomial whose `i`, `j` and `n` are the numbers in the three `columns`."""
    return _Polynomial(*map(_parse_numbers, columns))


LIQUID = _parse_polynomial(
    "0 0 0 0 0 0 0 0 1 1 1 1 1 1 2 2 2 2 2 3 3 3 4 4 4 5 8 8 21 23 29 30 31 32",
    """-2 -1 0 1 2 3 4 5 -9 -7 -1 0 1 3 -3 0 1 3 17 -4 0 6 -5 -2 10 -8 -11 -6
    -29 -31 -38 -39 -40 -41""",
    """0.14632971213167 -0.84548187169114 -0.37563603672040e1 0.33855169168385e1
    -0.95791963387872 0.15772038513228 -0.16616417199501e-1 0.81214629983568e-3
    0.28319080123804e-3 -0.60706301565874e-3 -0.18990068218419e-1 -0.32529748770505e-1
    -0.21841717175414e-1 -0.52838357969930e-4 -0.47184321073267e-3 -0.30001780793026e-3
    0.47661393906987e-4 -0.44141845330846e-5 -0.72694996297594e-15 -0.31679644845054e-4
    -0.28270797985312e-5 -0.85205128120103e-9 -0.22425281908000e-5 -0.65171222895601e-6
    -0.14341729937924e-12 -0.40516996860117e-6 -0.12734301741641e-8 -0.17424871230634e-9
    -0.68762131295531e-18 0.14478307828521e-19 0.26335781662795e-22 -0.11947622640071e-22
    0.18228094581404e-23 -0.93537087292458e-25""",
)
IDEAL_STEAM = _parse_polynomial(
    "0 0 0 0 0 0 0 0 0",
    "0 1 -5 -4 -3 -2 -1 2 3",
    """-0.96927686500217e1 0.10086655968018e2 -0.56087911283020e-2 0.71452738081455e-1
    -0.40710498223928 0.14240819171444e1 -0.43839511319450e1 -0.28408632460772
    0.21268463753307e-1""",
)
RESIDUAL_STEAM = _parse_polynomial(
    """1 1 1 1 1 2 2 2 2 2 3 3 3 3 3 4 4 4 5 6 6 6 7 7 7 8 8 9 10 10 10 16 16 18 20 20 20 21 22 23
    24 24 24""",
    """0 1 2 3 6 1 2 4 7 36 0 1 3 6 35 1 2 3 7 3 16 35 0 11 25 8 36 13 4 10 14 29 50 57 20 35 48 21
    53 39 26 40 58""",
    """-0.17731742473213e-2 -0.17834862292358e-1 -0.45996013696365e-1 -0.57581259083432e-1
    -0.50325278727930e-1 -0.33032641670203e-4 -0.18948987516315e-3 -0.39392777243355e-2
    -0.43797295650573e-1 -0.26674547914087e-4 0.20481737692309e-7 0.43870667284435e-6
    -0.32277677238570e-4 -0.15033924542148e-2 -0.40668253562649e-1 -0.78847309559367e-9
    0.12790717852285e-7 0.48225372718507e-6 0.22922076337661e-5 -0.16714766451061e-10
    -0.21171472321355e-2 -0.23895741934104e2 -0.59059564324270e-17 -0.12621808899101e-5
    -0.38946842435739e-1 0.11256211360459e-10 -0.82311340897998e1 0.19809712802088e-7
    0.10406965210174e-18 -0.10234747095929e-12 -0.10018179379511e-8 -0.80882908646985e-10
    0.10693031879409 -0.33662250574171 0.89185845355421e-24 0.30629316876232e-12
    -0.42002467698208e-5 -0.59056029685639e-25 0.37826947613457e-5 -0.12768608934681e-14
    0.73087610595061e-28 0.55414715350778e-16 -0.94369707241210e-6""",
)
SATURATION = _parse_numbers(
    """0.11670521452767e4 -0.72421316703206e6 -0.17073846940092e2 0.12020824702470e5
    -0.32325550322333e7 0.14915108613530e2 -0.48232657361591e4 0.40511340542057e6
    -0.23855557567849 0.65017534844798e3"""
)
DILUTE_VISCOSITY = np.array([1.67752, 2.20462, 0.6366564, -0.241605])
# Entry [i, j] multiplies (T_c/T − 1)ⁱ (ρ/ρ_c − 1)ʲ.
DENSE_VISCOSITY = np.array(
    [
        [5.20094e-1, 2.22531e-1, -2.81378e-1, 1.61913e-1, -3.25372e-2, 0, 0],
        [8.50895e-2, 9.99115e-1, -9.06851e-1, 2.57399e-1, 0, 0, 0],
        [-1.08374, 1.88797, -7.72479e-1, 0, 0, 0, 0],
        [-2.89555e-1, 1.26613, -4.89837e-1, 0, 6.98452e-2, 0, -4.35673e-3],
        [0, 0, -2.57040e-1, 0, 0, 8.72102e-3, 0],
        [0, 1.20573e-1, 0, 0, 0, 0, -5.93264e-4],
    ]
)


class Phase(NamedTuple):
    """The `density` in kg/m³ and the specific `enthalpy` in J/kg of one phase."""

    density: Array
    enthalpy: Array


@convert_errors
def compute_liquid(pressure: Any, temperature: Any) -> Phase:
    """Return the `density` and `enthalpy` of liquid water, from 0 to 350 °C and up to 100 MPa.

    This is the equation of region 1 of IAPWS-IF97, with no test of its range.
    """
    pressure, temperature = broadcast_floats(pressure, temperature)
    kelvin = temperature + ZERO_CELSIUS
    a, b = 7.1 - pressure / 16.53e6, 1386 / kelvin - 1.222
    a_derivative, b_derivative = LIQUID.compute_log_derivatives(a, b)
    return Phase(
        -16.53e6 * a / (GAS_CONSTANT * kelvin * a_derivative),
        GAS_CONSTANT * 1386 * b_derivative / b,
    )


@convert_errors
def compute_steam(pressure: Any, temperature: Any) -> Phase:
    """Return the `density` and `enthalpy` of steam, up to 800 °C.

    This is the equation of region 2 of IAPWS-IF97, with no test of its range.
    """
    pressure, temperature = broadcast_floats(pressure, temperature)
    kelvin = temperature + ZERO_CELSIUS
    pi, tau = pressure / 1e6, 540 / kelvin
    ideal_derivative = IDEAL_STEAM.compute_log_derivatives(pi, tau)[1]
    pi_derivative, tau_derivative = RESIDUAL_STEAM.compute_log_derivatives(pi, tau - 0.5)
    return Phase(
        pressure / (GAS_CONSTANT * kelvin * (1 + pi_derivative)),
        GAS_CONSTANT * 540 * (ideal_derivative / tau + tau_derivative / (tau - 0.5)),
    )


@convert_errors
def compute_saturation_pressure(temperature: Any) -> Array:
    """Return the pressure at which water boils at `temperature`, from 0 to 373.9 °C."""
    n, kelvin = SATURATION, broadcast_floats(temperature)[0] + ZERO_CELSIUS
    theta = kelvin + n[8] / (kelvin - n[9])
    a = (theta + n[0]) * theta + n[1]
    b = (n[2] * theta + n[3]) * theta + n[4]
    c = (n[5] * theta + n[6]) * theta + n[7]
    return 1e6 * (2 * c / ((b**2 - 4 * a * c) ** 0.5 - b)) ** 4


@convert_errors
def compute_saturation_temperature(pressure: Any) -> Array:
    """Return the temperature at which water boils at `pressure`, from 611.2 Pa to 22.06 MPa."""
    n, beta = SATURATION, (broadcast_floats(pressure)[0] / 1e6) ** 0.25
    e = (beta + n[2]) * beta + n[5]
    f = (n[0] * beta + n[3]) * beta + n[6]
    g = (n[1] * beta + n[4]) * beta + n[7]
    d = -2 * g / (f + (f**2 - 4 * e * g) ** 0.5)
    return (n[9] + d - ((n[9] + d) ** 2 - 4 * (n[8] + n[9] * d)) ** 0.5) / 2 - ZERO_CELSIUS


@convert_errors
def compute_viscosity(density: Any, temperature: Any) -> Array:
    """Return the viscosity in Pa s of either phase, without the critical enhancement."""
    density, temperature = broadcast_floats(density, temperature)
    xp = get_backend(density).xp
    rho, inverse = density / CRITICAL_DENSITY, CRITICAL_TEMPERATURE / (temperature + ZERO_CELSIUS)
    dilute = 1e-4 / (xp.sqrt(inverse) * xp.polyval(DILUTE_VISCOSITY[::-1], inverse))
    exponent = 0.0
    for row in DENSE_VISCOSITY[::-1]:
        exponent = exponent * (inverse - 1) + xp.polyval(row[::-1], rho - 1)
    return dilute * xp.exp(rho * exponent)
