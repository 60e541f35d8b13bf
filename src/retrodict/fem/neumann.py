"""What a problem with only flux conditions needs: loads given as totals, and a ground."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from retrodict.errors import InputError
from retrodict.fem.unknowns import Unknown
from retrodict.numerics.arrays import Array, Floats, validate_finite

BALANCE_TOLERANCE = 1e-6  # on the sum of the loads, relative to the sum of their magnitudes


@dataclass(frozen=True)
class Total:
    """An `inflow` or a `source` that is uniform over its region, with the integral `value`."""

    value: Any

    def compute_density(self, unknown: Unknown, basis: Any) -> Array:
        """Return the value for `unknown` in a unit of the region that `basis` covers."""
        return unknown.validate_numbers(self.value, "The value of rd.fem.Total") / basis.dx.sum()


def find_ground_vertex(mesh: Any, point: Any) -> int:
    """Return the index of the vertex of `mesh` nearest to `point`, the argument `ground`."""
    coordinates = np.atleast_1d(validate_finite(point, "ground"))
    if coordinates.shape != (mesh.dim(),):
        raise InputError(
            f"ground must be one point with {mesh.dim()} coordinates, not {point!r:.80}."
        )
    distances = np.linalg.norm(mesh.p.T - coordinates, axis=1)
    vertex = int(distances.argmin())
    neighbours = mesh.p[:, mesh.t[:, (mesh.t == vertex).any(axis=0)].ravel()].T
    if distances[vertex] > np.linalg.norm(neighbours - mesh.p[:, vertex], axis=1).max():
        raise InputError(f"ground is {point!r:.80}, which is outside the mesh.")
    return vertex


def require_balanced(loads: Floats, label: str) -> None:
    """Raise `InputError` unless the `loads` on the grounded component `label` sum to zero."""
    if abs(total := loads.sum()) > BALANCE_TOLERANCE * np.abs(loads).sum():
        raise InputError(
            f"The sources and inflows of {label!r} sum to {total:.3g}, which could leave only "
            "through the point ground=. Make them sum to 0. rd.fem.Total(value) gives the total "
            "through a boundary, whatever its size."
        )
