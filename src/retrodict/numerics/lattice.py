"""Local interpolation on an unbounded uniform lattice, whose nodes are computed on first use."""

from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from retrodict.numerics.arrays import Floats

Node = tuple[int, ...]  # lattice indices, one for each axis


class Stencil(NamedTuple):
    """The weights of consecutive nodes, as polynomials in the position t within a cell."""

    coefficients: Floats  # (nodes, degree + 1), from the constant term up
    offset: float  # the lattice coordinate at t = 0, relative to the first node

    def compute_weights(self, points: Floats, axis: int | None = None) -> tuple[list[Node], Floats]:
        """Return the nodes around any of `points`, and their weights, shape (count, nodes).

        `points` has the shape (count, axes), in lattice units. With `axis`, the weights are
        differentiated along it.
        """
        first, positions = np.divmod(points - self.offset, 1)
        node_count, term_count = self.coefficients.shape
        exponents = np.arange(term_count)
        powers = positions[..., None] ** exponents
        if axis is not None:
            powers[:, axis] = exponents * powers[:, axis, exponents - 1]
        weights = reduce(
            lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(a), -1),
            (powers @ self.coefficients.T).swapaxes(0, 1),
        )
        columns: dict[Node, int] = {}
        indices = [
            [
                columns.setdefault(node, len(columns))
                for node in product(*(range(index, index + node_count) for index in corner))
            ]
            for corner in first.astype(int).tolist()
        ]
        matrix = np.zeros((len(points), len(columns)))
        matrix[np.arange(len(points))[:, None], indices] = weights
        return list(columns), matrix


# Continuously differentiable, with positive weights. It smooths rather than interpolates.
QUADRATIC_B_SPLINE = Stencil(np.array([[1, -2, 1], [1, 2, -2], [0, 0, 1]]) / 2, 0.5)
# Continuously differentiable, with an error of third order.
CATMULL_ROM = Stencil(
    np.array([[0, -1, 2, -1], [2, 0, -5, 3], [0, 1, 4, -3], [0, 0, -1, 1]]) / 2, 1.0
)
# Continuous, with an error of sixth order.
QUINTIC_LAGRANGE = Stencil(np.linalg.inv(np.vander(np.arange(-2.0, 4), increasing=True)).T, 2.0)


class LatticeInterpolant:
    """The interpolant of `function` by `stencil`, between nodes that are `spacing` apart."""

    def __init__(self, function: Callable[[Floats], Any], spacing: float, stencil: Stencil) -> None:
        self._function, self._spacing, self._stencil = function, spacing, stencil
        self._node_values: dict[Node, Floats] = {}

    def __call__(self, points: Floats, axis: int | None = None) -> Floats:
        """Return the values at `points`, shape (..., axes); or their derivatives along `axis`."""
        rows = points.reshape(-1, points.shape[-1]) / self._spacing
        nodes, weights = self._stencil.compute_weights(rows, axis)
        for node in nodes:
            if node not in self._node_values:
                self._node_values[node] = self._function(self._spacing * np.array(node))
        values = weights @ np.array([self._node_values[node] for node in nodes])
        values = values.reshape(points.shape[:-1] + values.shape[1:])
        return values if axis is None else values / self._spacing
