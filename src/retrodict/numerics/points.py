"""Geometry of point clouds: covariance factors, distances and farthest-point subsets."""

import numpy as np

from retrodict.numerics.arrays import Floats, Ints, compute_triangular_factor, split_for_cache


def factorise_sample_covariance(points: Floats) -> Floats:
    """Return an invertible L with L Lᵀ the covariance of `points`, shape (count, dim).

    QR resolves widths that differ by more than 1e8, which a covariance matrix cannot.
    """
    centred = points - points.mean(axis=0)
    floor = 1e-14 * np.abs(points).max(axis=0) + 1e-150
    rows = np.vstack([centred / np.sqrt(len(points)), np.diag(floor)])
    return compute_triangular_factor(rows).T


def whiten_points(points: Floats, cloud: Floats) -> Floats:
    """Return `points` in the coordinates in which `cloud` has zero mean and unit covariance."""
    return np.linalg.solve(factorise_sample_covariance(cloud), (points - cloud.mean(axis=0)).T).T


def compute_distances(points: Floats, other_points: Floats) -> Floats:
    """Return the Euclidean distance from each row of `points` to each row of `other_points`.

    Importing `scipy.spatial` for this would take longer than a small inversion.
    """
    distances = np.empty((len(points), len(other_points)))
    for rows in split_for_cache(len(points), other_points.size):
        differences = points[rows, :, None] - other_points.T
        distances[rows] = np.sqrt(np.einsum("idj,idj->ij", differences, differences))
    return distances


def select_farthest_points(points: Floats, count: int, existing_points: Floats) -> Ints:
    """Return the indices of at most `count` distinct `points`, by farthest-point sampling.

    Each maximises the distance to `existing_points` and to the points selected before it.
    """
    min_distances = compute_distances(points, existing_points).min(axis=1, initial=np.inf)
    indices: list[int] = []
    while len(indices) < count and min_distances.max(initial=0) > 0:
        indices.append(int(min_distances.argmax()))
        min_distances = np.minimum(
            min_distances, np.linalg.norm(points - points[indices[-1]], axis=1)
        )
    return np.array(indices, dtype=np.intp)
