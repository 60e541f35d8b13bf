"""Construction of residual forms from meshes and scikit-fem."""

from retrodict.fem.balance import pde
from retrodict.fem.bridge import model
from retrodict.fem.conditions import Fixed
from retrodict.fem.extruded.mesh import extrude
from retrodict.fem.extruded.model import extruded_model
from retrodict.fem.extruded.sensors import Discharge
from retrodict.fem.extruded.space import Lagrange
from retrodict.fem.instruments import Average, Difference, Outflow, Points, sensors
from retrodict.fem.integrals import Integral
from retrodict.fem.meshes import mesh
from retrodict.fem.neumann import Total
from retrodict.fem.sliding import Sliding
from retrodict.fem.wells import PointSource

__all__ = [
    "Average",
    "Difference",
    "Discharge",
    "Fixed",
    "Integral",
    "Lagrange",
    "Outflow",
    "PointSource",
    "Points",
    "Sliding",
    "Total",
    "extrude",
    "extruded_model",
    "mesh",
    "model",
    "pde",
    "sensors",
]
