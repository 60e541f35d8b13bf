"""The relative permeabilities of a liquid and a gas, as functions of the liquid's saturation."""

from typing import Any

from retrodict.errors import convert_errors
from retrodict.numerics.arrays import Array
from retrodict.numerics.backend import broadcast_floats, get_backend

# Van Genuchten's curve ends with an infinite slope, so it is linear above this scaled saturation.
LINEAR_SATURATION = 0.999


def _scale_saturation(saturation: Array, low: Array, high: Array) -> Array:
    """Return `saturation` as a fraction of the range from `low` to `high`, within 0 and 1."""
    return get_backend(saturation).xp.clip((saturation - low) / (high - low), 0, 1)


@convert_errors
def compute_corey_permeabilities(
    liquid_saturation: Any, liquid_residual: Any = 0.3, gas_residual: Any = 0.05
) -> tuple[Array, Array]:
    """Return Corey's s⁴ for the liquid and (1 − s)² (1 − s²) for the gas.

    s runs from 0 at a `liquid_saturation` of `liquid_residual` to 1 at 1 − `gas_residual`.
    """
    saturation, low, gas_low = broadcast_floats(liquid_saturation, liquid_residual, gas_residual)
    s = _scale_saturation(saturation, low, 1 - gas_low)
    return s**4, (1 - s) ** 2 * (1 - s**2)


@convert_errors
def compute_van_genuchten_permeabilities(
    liquid_saturation: Any,
    exponent: Any = 0.5,
    liquid_residual: Any = 0.3,
    gas_residual: Any = 0.05,
) -> tuple[Array, Array]:
    """Return van Genuchten's k = √s (1 − (1 − s^(1/m))^m)² for the liquid, and 1 − k for the gas.

    m is `exponent`, and s is as for Corey's curves. Above s = 0.999, k is linear.
    """
    saturation, m, low, gas_low = broadcast_floats(
        liquid_saturation, exponent, liquid_residual, gas_residual
    )
    xp, s = get_backend(saturation).xp, _scale_saturation(saturation, low, 1 - gas_low)
    inner = xp.clip(s, 1e-9, LINEAR_SATURATION)  # where the derivatives are finite
    curve = xp.sqrt(inner) * (1 - (1 - inner ** (1 / m)) ** m) ** 2
    liquid = xp.where(s > 0, curve + (1 - curve) * xp.maximum(s - inner, 0) / (1 - inner), 0)
    return liquid, 1 - liquid
