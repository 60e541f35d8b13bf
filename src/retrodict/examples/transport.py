"""Advection along x and diffusion in a box, by discontinuous Galerkin on quadratic hexahedra.

Advection is upwinded, and diffusion has a symmetric interior penalty. The face x = 0 has given
values, and no other has a diffusive flux. On a tensor-product mesh every operator follows from
those on its three lines.
"""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.polynomial.legendre import legder, leggauss, legval, legvander
from scipy.linalg import block_diag

import retrodict as rd

NODES, POINTS = 3, 4  # along each edge of a cell: unknowns, and quadrature points
PENALTY = 9.0  # (degree + 1)², and twice that on the boundary


def _evaluate_shape_functions(points: Any, derivative: int = 0) -> Any:
    """Return the Lagrange functions on the Gauss nodes of [−1, 1] at `points`, one a column."""
    series = np.linalg.inv(legvander(leggauss(NODES)[0], NODES - 1))
    return legval(np.asarray(points, float), legder(series, derivative)).T


class IntervalMesh:
    """Equal cells on [0, length]. The unknowns lie at Gauss nodes, so their mass is diagonal."""

    def __init__(self, cells: int, length: float) -> None:
        self.cells, self.length, self.h = cells, length, length / cells
        self.nodes, self.mass = self._build_quadrature(NODES)
        self.points, self.weights = self._build_quadrature(POINTS)
        self.interpolation = self._repeat_block(_evaluate_shape_functions(leggauss(POINTS)[0]))
        self.integral = self.interpolation.T * self.weights

    def _build_quadrature(self, count: int) -> tuple[Any, Any]:
        """Return the points and weights of the Gauss rule with `count` points in each cell."""
        reference_points, weights = leggauss(count)
        points = (np.arange(self.cells)[:, None] + (reference_points + 1) / 2) * self.h
        return points.ravel(), np.tile(weights * self.h / 2, self.cells)

    def _repeat_block(self, block: Any) -> Any:
        """Return the block-diagonal matrix with one copy of `block` for each cell."""
        return block_diag(*[block] * self.cells)

    def _build_traces(self, side: float, derivative: int = 0) -> Any:
        """Return one row for each cell: the value or `derivative` at `side`, −1 or 1."""
        return self._repeat_block(
            _evaluate_shape_functions([side], derivative) * (2 / self.h) ** derivative
        )

    @cached_property
    def _derivatives(self) -> Any:
        return self._repeat_block(_evaluate_shape_functions(leggauss(POINTS)[0], 1) * 2 / self.h)

    def assemble_diffusion(self) -> Any:
        """Return the interior-penalty operator for unit diffusivity and zero boundary flux."""
        jump = self._build_traces(1)[:-1] - self._build_traces(-1)[1:]
        flux = jump.T @ (self._build_traces(1, 1)[:-1] + self._build_traces(-1, 1)[1:]) / 2
        stiffness = self._derivatives.T * self.weights @ self._derivatives
        return stiffness - flux - flux.T + PENALTY / self.h * jump.T @ jump

    def assemble_flow(self, speed: float, diffusivity: float) -> tuple[Any, Any]:
        """Return the operator with a Dirichlet condition at 0, and the load for a value of 1."""
        left = self._build_traces(-1)
        right = self._build_traces(1)
        derivative = self._build_traces(-1, 1)[0]
        advection = right.T @ right - left[1:].T @ right[:-1]
        advection -= self._derivatives.T * self.weights @ self.interpolation
        dirichlet_flux = derivative + 2 * PENALTY / self.h * left[0]
        diffusion = (
            self.assemble_diffusion()
            + np.outer(dirichlet_flux, left[0])
            + np.outer(left[0], derivative)
        )
        load = speed * left[0] + diffusivity * dirichlet_flux
        return speed * advection + diffusivity * diffusion, load

    def integrate_between(self, low: float, high: float) -> Any:
        """Return the integral of each shape function from `low` to `high`."""
        reference_points, weights = leggauss(NODES)
        first, last = np.clip(
            np.subtract.outer([low, high], self.h * np.arange(self.cells)), 0, self.h
        )
        points = first[:, None] + (last - first)[:, None] * (reference_points + 1) / 2
        values = _evaluate_shape_functions(2 * points.ravel() / self.h - 1)
        values = values.reshape(self.cells, NODES, NODES)
        return (weights @ values * (last - first)[:, None] / 2).ravel()

    def build_probe_rows(self, count: int) -> Any:
        """Return the matrix that evaluates a function at `count` evenly spaced interior points."""
        cell, remainder = np.divmod(np.arange(1, count + 1) * self.cells, count + 1)
        rows = np.zeros((count, self.cells, NODES))
        rows[np.arange(count), cell] = _evaluate_shape_functions(2 * remainder / (count + 1) - 1)
        return rows.reshape(count, -1)


class Transport:
    """The operators on the box that three lines span, with z varying fastest."""

    def __init__(
        self, x: IntervalMesh, y: IntervalMesh, z: IntervalMesh, speed: float, diffusivity: float
    ) -> None:
        self.lines = x, y, z
        x_operator, self._load = x.assemble_flow(speed, diffusivity)
        y_operator, z_operator = (diffusivity * line.assemble_diffusion() for line in (y, z))
        mx, my, mz = masses = [np.diag(line.mass) for line in self.lines]
        self.linear = rd.Kronecker([x_operator, my, mz], [mx, y_operator, mz], [mx, my, z_operator])
        self._inverse = rd.FastDiagonalisation([x_operator, y_operator, z_operator], masses)
        self.entry_sum = x_operator.sum() * y.length * z.length  # the sum of `linear`
        self.mass = rd.Kronecker(masses)
        self.interpolation = rd.Kronecker([line.interpolation for line in self.lines])
        self.integral = rd.Kronecker([line.integral for line in self.lines])

    def build_inflow_source(self, inflow_integrals: Any) -> Any:
        """Return the source from the integrals of the inflow against the y–z shape functions."""
        source = np.zeros((len(self._load), *inflow_integrals.shape))
        source[:NODES] = -np.multiply.outer(self._load[:NODES], inflow_integrals)
        return source.ravel()

    def build_inverse(self, shift: float) -> "rd.FastDiagonalisation":
        """Return the inverse of `linear` + `shift` × `mass`."""
        return self._inverse.with_shift(shift)
