"""Cubic spline interpolation of scattered data, with a local estimate of its error.

The kriging standard deviation gives the error's dependence on the distance from the sites. The
leave-one-out errors of the nearest sites give its amplitude, which may vary over the domain.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from retrodict.numerics.arrays import Floats
from retrodict.numerics.points import select_farthest_points

NUGGET = 1e-10  # relative to the kernel's mean
SCALE_STEP, MIN_SCALE = 2.5, 0.05  # of an axis, relative to the longest
MAX_TUNING_SITES = 200
MAX_BLOCK_ELEMENTS = 2**19


def _compute_squared_distances(points: Floats, sites: Floats) -> Floats:
    """Return the squared distance from each point to each site, shape (points, sites)."""
    squares = (points**2).sum(axis=1)[:, None] + (sites**2).sum(axis=1) - 2 * points @ sites.T
    return np.maximum(squares, 0, out=squares)


def _build_basis(points: Floats, squared_distances: Floats) -> Floats:
    """Return the radial functions, a constant and the coordinates at `points`, as columns."""
    kernel = squared_distances * np.sqrt(squared_distances)
    return np.column_stack([kernel, np.ones(len(points)), points])


@dataclass(frozen=True, eq=False)
class Spline:
    """Radial functions r³ and a linear polynomial, in coordinates multiplied by `scales`."""

    scales: Floats  # (dim,)
    sites: Floats  # (count, dim), scaled
    matrix: Floats  # the interpolation matrix, with the polynomial's rows and columns
    inverse: Floats
    coefficients: Floats  # (count + 1 + dim, outputs)
    cross_validation_errors: Floats  # (count,): the norm of each leave-one-out error

    @classmethod
    def fit(cls, points: Floats, values: Floats, scales: Floats) -> Self:
        """Interpolate `values` (count, outputs) at `points` (count, dim)."""
        sites, count = points * scales, len(points)
        basis = _build_basis(sites, _compute_squared_distances(sites, sites))
        nugget = NUGGET * max(float(basis[:, :count].mean()), 1.0)
        matrix = np.zeros((basis.shape[1],) * 2)
        matrix[:count], matrix[count:, :count] = basis, basis[:, count:].T
        # The negative entries keep the matrix regular if the sites lie in a hyperplane.
        matrix[np.diag_indices_from(matrix)] += (
            np.where(np.arange(len(matrix)) < count, 1, -1) * nugget
        )
        inverse = np.linalg.inv(matrix)
        coefficients = inverse[:, :count] @ values
        precisions = np.maximum(np.abs(np.diag(inverse)[:count]), 1e-300)
        errors = np.linalg.norm(coefficients[:count], axis=1) / precisions
        return cls(scales, sites, matrix, inverse, coefficients, errors)

    def predict(self, points: Floats, with_errors: bool = True) -> tuple[Floats, Floats]:
        """Return the values (count, outputs) at `points`, and the norms of their likely errors.

        The errors cost O(sites²) for each point, and are zero without `with_errors`.
        """
        count, dim = self.sites.shape
        amplitudes = self.cross_validation_errors**2 * np.abs(np.diag(self.inverse)[:count])
        neighbour_count = min(2 * dim + 2, count - 1)
        values = np.empty((len(points), self.coefficients.shape[1]))
        errors = np.zeros(len(points))
        block_size = max(1, MAX_BLOCK_ELEMENTS // count)
        for start in range(0, len(points), block_size):
            rows = slice(start, start + block_size)
            scaled = points[rows] * self.scales
            squares = _compute_squared_distances(scaled, self.sites)
            basis = _build_basis(scaled, squares)
            values[rows] = basis @ self.coefficients
            if not with_errors:
                continue
            # Expanded about the nearest site, the quadratic form does not cancel to round-off.
            site = squares.argmin(axis=1)
            offsets = basis - self.matrix[site]
            variances = np.einsum("ij,ij->i", offsets @ self.inverse, offsets)
            variances += 2 * offsets[np.arange(len(site)), site] + self.matrix[site, site]
            nearest = np.argpartition(squares, neighbour_count, axis=1)[:, :neighbour_count]
            errors[rows] = np.sqrt(np.abs(variances) * amplitudes[nearest].mean(axis=1))
        return values, errors


def tune_scales(points: Floats, values: Floats, scales: Floats) -> Floats:
    """Return `scales` after one coordinate search for the least leave-one-out error."""
    # Clusters of runs around a mode would otherwise decide the scales for the whole domain.
    index = select_farthest_points(
        points, min(MAX_TUNING_SITES, max(len(points) // 2, 4 * len(scales))), points[:0]
    )

    def compute_score(candidate: Floats) -> float:
        """Return the mean square root of the leave-one-out errors under the scales `candidate`."""
        spline = Spline.fit(points[index], values[index], candidate)
        return float(np.sqrt(spline.cross_validation_errors).mean())

    best_score = compute_score(scales)
    for axis in range(len(scales) * (len(scales) > 1)):
        for factor in (1 / SCALE_STEP, SCALE_STEP):
            candidate = scales * np.where(np.arange(len(scales)) == axis, factor, 1)
            candidate = np.maximum(candidate / candidate.max(), MIN_SCALE)
            if (score := compute_score(candidate)) < 0.95 * best_score:
                scales, best_score = candidate, score
                break
    return scales
