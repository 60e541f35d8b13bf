"""Cell-centred finite volumes with two-point fluxes, and a model of water and steam in rock."""

from retrodict.fvm import water
from retrodict.fvm.face_values import compute_harmonic_mean, select_upwind
from retrodict.fvm.grid import Grid
from retrodict.fvm.grid_builder import build_grid
from retrodict.fvm.model import VolumeModel
from retrodict.fvm.model_builder import build_model
from retrodict.fvm.relative_permeability import (
    compute_corey_permeabilities,
    compute_van_genuchten_permeabilities,
)
from retrodict.fvm.reservoir import Well, build_reservoir
from retrodict.fvm.sensors import Sensor
from retrodict.fvm.sources import Source

__all__ = [
    "Grid",
    "Sensor",
    "Source",
    "VolumeModel",
    "Well",
    "build_grid",
    "build_model",
    "build_reservoir",
    "compute_corey_permeabilities",
    "compute_harmonic_mean",
    "compute_van_genuchten_permeabilities",
    "select_upwind",
    "water",
]
