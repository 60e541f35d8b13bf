"""Shape functions of a plan and of a line, and interpolation between their nodes."""

from typing import Any

import numpy as np
import scipy.sparse as sp
import skfem
from numpy.polynomial import polynomial

from retrodict.errors import InputError
from retrodict.fem.mesh_validation import format_centroid
from retrodict.fem.point_location import compute_local_coordinates, find_containing_cells
from retrodict.fem.space import QUADRATIC_ELEMENTS
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.linear import Operator

BOUNDARY_MARGIN = 1e-6  # the distance of a point outside its cell, relative to the cell's size
ZERO_WEIGHT = 1e-13  # a smaller value of a shape function is round-off


def get_plan_element(plan: Any, order: int) -> Any:
    """Return scikit-fem's Lagrange element of `order` 1 or 2 on `plan`."""
    return plan.elem() if order == 1 else QUADRATIC_ELEMENTS[plan.elem]()


def evaluate_plan_shapes(element: Any, local_points: Floats) -> Floats:
    """Return the shape functions of `element` and their two derivatives, (3, nodes, points)."""
    pairs = (element.lbasis(local_points, i) for i in range(len(element.doflocs)))
    return np.stack([np.vstack(pair) for pair in pairs], axis=1)


def evaluate_line_shapes(order: int, local_points: Floats) -> Floats:
    """Return the Lagrange polynomials on uniform nodes in [0, 1] and their derivatives.

    The shape is (2, `order` + 1, points).
    """
    coefficients = np.linalg.inv(polynomial.polyvander(np.linspace(0, 1, order + 1), order))
    pair = coefficients, polynomial.polyder(coefficients)
    return np.array([polynomial.polyval(local_points, c) for c in pair])


def get_gauss_rule(point_count: int) -> tuple[Floats, Floats]:
    """Return the points and weights of Gauss quadrature on [0, 1]."""
    points, weights = np.polynomial.legendre.leggauss(point_count)
    return (points + 1) / 2, weights / 2


def locate_points(plan: Any, points: Floats, description: str) -> tuple[Ints, Floats]:
    """Return a cell of `plan` that holds each of `points`, (2, count), and local coordinates in it.

    `description` names the points in the error for one that lies outside.
    """
    cells = np.full(points.shape[1], -1)
    for indices, found in find_containing_cells(
        plan, np.arange(plan.nelements), points, BOUNDARY_MARGIN
    ):
        cells[indices] = found
    for i in np.flatnonzero(cells < 0)[:1]:
        extent = " × ".join(f"[{axis.min():.10g}, {axis.max():.10g}]" for axis in plan.p)
        raise InputError(
            f"{description}: the point {format_centroid(points[:, [i]])} is outside the mesh, "
            f"which lies within {extent}."
        )
    return cells, compute_local_coordinates(plan, cells, points)[0]


def build_row_matrix(columns: Ints, values: Floats, column_count: int) -> Operator:
    """Return the sparse matrix with a row for each row of `values`, which lie at `columns`."""
    rows = np.broadcast_to(np.arange(len(values))[:, None], values.shape)
    is_nonzero = np.abs(values) > ZERO_WEIGHT
    entries = values[is_nonzero], (rows[is_nonzero], columns[is_nonzero])
    return sp.csr_array(entries, (len(values), column_count))


def build_plan_interpolation(plan: Any, element: Any, points: Floats, description: str) -> Operator:
    """Return the matrix from values of the scalar `element` on `plan` to `points`, (2, count)."""
    cells, local_points = locate_points(plan, points, description)
    dofs = skfem.assembly.Dofs(plan, element)
    values = evaluate_plan_shapes(element, local_points)[0]
    return build_row_matrix(dofs.element_dofs[:, cells].T, values.T, dofs.N)


def build_line_interpolation(interfaces: Floats, order: int, heights: Floats) -> Operator:
    """Return the matrix from the nodes of `order` between `interfaces` to values at `heights`."""
    layers = np.searchsorted(interfaces[1:-1], heights)
    local_points = (heights - interfaces[layers]) / np.diff(interfaces)[layers]
    nodes = order * layers[:, None] + np.arange(order + 1)
    values = evaluate_line_shapes(order, local_points)[0].T
    return build_row_matrix(nodes, values, order * (len(interfaces) - 1) + 1)


def subdivide_layers(interfaces: Floats, count: int) -> Floats:
    """Return `interfaces` with each layer split into `count` equal ones."""
    indices = np.arange(len(interfaces))
    return np.interp(np.arange(count * indices[-1] + 1) / count, indices, interfaces)
