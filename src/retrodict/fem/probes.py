"""Point measurements on a scikit-fem basis."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp
import skfem

from retrodict.errors import InputError
from retrodict.numerics.arrays import Floats, validate_finite
from retrodict.numerics.linear import Operator

POINTS_PER_SEARCH = 64  # scikit-fem's search needs memory for each (point, cell) pair
BOUNDARY_TOLERANCE = 1e-9  # distance outside the mesh, relative to its size


def build_probe_matrix(basis: Any, points: Any, description: str = "sensors") -> Operator:
    """Return the matrix from the unknowns of a scalar `basis` to its values at rows of `points`."""
    if not isinstance(basis, skfem.CellBasis):
        raise InputError(f"sensors needs a skfem.Basis, not a {type(basis).__name__}.")
    if isinstance(basis.elem, skfem.ElementVector | skfem.ElementComposite):
        raise InputError(
            "sensors needs a scalar basis. For one field of several, take its basis from "
            "basis.split_bases(), and put the columns at basis.split_indices()."
        )
    mesh, points = basis.mesh, validate_finite(points, description)
    if mesh.p.shape[1] != mesh.nvertices or isinstance(mesh, skfem.MeshWedge1):
        raise InputError(f"scikit-fem cannot find a point in a {type(mesh).__name__}.")
    dimension = mesh.dim()
    points = points.reshape(-1, 1) if dimension == 1 and points.ndim < 2 else np.atleast_2d(points)
    if points.shape[1:] != (dimension,):
        raise InputError(
            f"{description} has shape {points.shape}, but needs one row for each sensor or "
            f"source, with {dimension} coordinates."
        )
    # Scale to a unit box: scikit-fem's absolute tolerances fail for large map coordinates.
    low, size = mesh.p.min(axis=1), np.ptp(mesh.p, axis=1).max()
    unit_basis = skfem.Basis(
        replace(mesh, doflocs=(mesh.p - low[:, None]) / size), basis.elem, intorder=1
    )
    unit_points, rows = (points - low) / size, []
    for indices in np.array_split(np.arange(len(points)), -(-len(points) // POINTS_PER_SEARCH)):
        if (block := _try_probes(unit_basis, unit_points[indices])) is not None:
            rows.append(block)
            continue
        for i in indices:
            rows.append(block := _probe_with_tolerance(unit_basis, unit_points[i]))
            if block is None:
                coordinates = ", ".join(f"{c:.10g}" for c in points[i])
                extent = " × ".join(f"[{axis.min():.10g}, {axis.max():.10g}]" for axis in mesh.p)
                raise InputError(
                    f"{description}[{i}] (row {i + 1}), at ({coordinates}), is outside the mesh, "
                    f"which lies within {extent}."
                )
    return sp.csr_array(sp.vstack(rows))


def _try_probes(basis: Any, points: Floats) -> Operator | None:
    """Return the interpolation matrix at `points`, or None if any is outside the mesh."""
    if ((points < 0) | (points > basis.mesh.p.max(axis=1))).any():
        return None
    try:
        return basis.probes(points.T)
    except (ValueError, IndexError):
        return None


def _probe_with_tolerance(basis: Any, point: Floats) -> Operator | None:
    """Return the interpolation row at `point`, or None if it is outside the mesh.

    If the first search fails, the point is moved by `BOUNDARY_TOLERANCE` towards the nearest cell
    centre.
    """
    if (row := _try_probes(basis, point[None])) is not None:
        return row
    centres = basis.mesh.p[:, basis.mesh.t].mean(axis=1).T
    inwards = centres[np.linalg.norm(centres - point, axis=1).argmin()] - point
    return _try_probes(basis, point[None] + BOUNDARY_TOLERANCE * inwards / np.linalg.norm(inwards))
