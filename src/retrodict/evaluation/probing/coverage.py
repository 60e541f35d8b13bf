"""Selection of a few stored solves that cover the posterior and the range of each parameter."""

from collections.abc import Iterator
from itertools import combinations, product

import numpy as np

from retrodict.numerics.arrays import Flags, Floats, Ints

MAX_CORNER_PARAMETERS = 3  # with more, the space-filling points stand in for the corners


def mask_posterior_region(energies: Floats, dimension: int) -> Flags:
    """Return a mask of the `energies` that a draw from a Gaussian posterior could have.

    An energy is a negative log-density. Its excess over the minimum is Gamma(`dimension` / 2).
    """
    return energies <= energies.min() + dimension / 2 + 3 * np.sqrt(dimension / 2) + 3


def standardise_points(points: Floats, reference_points: Floats) -> Floats:
    """Return `points` in units of the mean and standard deviation of `reference_points`."""
    scale = reference_points.std(axis=0)
    scale = np.where(scale > 1e-12, scale, 1.0)
    return (points - reference_points.mean(axis=0)) / scale


def select_covering_points(
    points: Floats, energies: Floats, extreme_indices: Ints, dimension: int, count: int
) -> list[int]:
    """Return the indices of at most `count` of the standardised `points`, most informative first.

    `points` has shape (point_count, column_count), with some or all of the posterior's
    `dimension` coordinates. The point of lowest energy comes first. Then `extreme_indices` and the
    corners alternate with space-filling points, so any prefix covers both tails and bulk.
    """
    boundary_indices = iter([*extreme_indices.tolist(), *_find_corners(points)])
    weights = np.exp(-np.minimum((energies - energies.min()) / dimension, 300))
    marginal_gaps = np.full(points.shape, np.inf)
    joint_gaps = np.full(len(points), np.inf)
    selected: list[int] = []
    index = int(energies.argmin())
    while len(selected) < count:
        selected.append(index)
        squared_offsets = (points - points[index]) ** 2
        marginal_gaps = np.minimum(marginal_gaps, squared_offsets)
        joint_gaps = np.minimum(joint_gaps, squared_offsets.mean(axis=1))
        # A gap times the density per dimension measures the mass that no selected point is near.
        # The marginal gaps stratify each parameter, as in a Latin hypercube.
        scores = weights * (marginal_gaps.mean(axis=1) + joint_gaps / dimension)
        scores[selected] = -1
        index = int(scores.argmax())
        if len(selected) % 3:
            index = next((i for i in boundary_indices if i not in selected), index)
        if scores[index] < 0:
            break
    return selected


def _find_corners(points: Floats) -> Iterator[int]:
    """Yield the index of the point deepest in each quadrant of each pair of columns."""
    if points.shape[1] <= MAX_CORNER_PARAMETERS:
        for pair, signs in product(
            combinations(range(points.shape[1]), 2), product((1, -1), repeat=2)
        ):
            yield int((points[:, pair] * signs).min(axis=1).argmax())
