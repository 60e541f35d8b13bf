"""Water and steam from IAPWS-IF97, for NumPy arrays or inside JAX functions.

Pressures are in Pa, temperatures in °C and enthalpies in J/kg.
"""

from retrodict.fvm.water.if97 import (
    compute_liquid,
    compute_saturation_pressure,
    compute_saturation_temperature,
    compute_steam,
    compute_viscosity,
)
from retrodict.fvm.water.mixture import compute_enthalpy, compute_state, limit_update

__all__ = [
    "compute_enthalpy",
    "compute_liquid",
    "compute_saturation_pressure",
    "compute_saturation_temperature",
    "compute_state",
    "compute_steam",
    "compute_viscosity",
    "limit_update",
]
