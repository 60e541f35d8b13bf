"""Built-in problems, written with only the public interface."""

from collections.abc import Callable
from typing import Any

from retrodict.examples import blocks, combustor, groundwater, hippylib, ice, ice_flow, wellfield
from retrodict.examples.atmosphere import occultation
from retrodict.examples.blocks import aristoff_bangerth
from retrodict.examples.combustor import combustor_2d, combustor_unsteady
from retrodict.examples.combustor3d import combustor_3d
from retrodict.examples.diffusion import conditioned_diffusion
from retrodict.examples.groundwater import elliptic
from retrodict.examples.hippylib import poisson
from retrodict.examples.ice import glacier
from retrodict.examples.ice_slab import ice_sheet
from retrodict.examples.reservoir_slice import geothermal_slice
from retrodict.examples.reservoir_well import geothermal_well_test
from retrodict.examples.wellfield import aquifer

DEMOS: dict[str, Callable[..., Any]] = {
    "combustor-2d": combustor_2d,
    "combustor-3d": combustor_3d,
    "combustor-unsteady": combustor_unsteady,
    "elliptic": elliptic,
    "conditioned-diffusion": conditioned_diffusion,
    "aristoff-bangerth": aristoff_bangerth,
    "poisson": poisson,
    "occultation": occultation,
    "glacier": glacier,
    "ice-sheet": ice_sheet,
    "aquifer": aquifer,
    "geothermal-well-test": geothermal_well_test,
    "geothermal-slice": geothermal_slice,
}
# The pointwise functions that `load` supplies. Saved models and checkpoints identify them by name
# and by a hash of their source, so keep both unchanged.
PHYSICS = (
    combustor.arrhenius,
    groundwater.darcy,
    blocks.blockwise_flux,
    hippylib.exponential_flux,
    ice.glen,
    ice.friction,
    ice_flow.compute_stokes_stress,
    ice_flow.compute_first_order_stress,
    wellfield.seepage,
    wellfield.release,
)

__all__ = [
    "aquifer",
    "aristoff_bangerth",
    "combustor_2d",
    "combustor_3d",
    "combustor_unsteady",
    "conditioned_diffusion",
    "elliptic",
    "geothermal_slice",
    "geothermal_well_test",
    "glacier",
    "ice_sheet",
    "poisson",
]
