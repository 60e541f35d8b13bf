"""The location of failed solves relative to the posterior draws."""

from collections.abc import Sequence

import numpy as np
import scipy

from retrodict.evaluation.counter import FailureRecord
from retrodict.numerics.arrays import Floats
from retrodict.numerics.points import whiten_points
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.problem import MANY_UNKNOWNS

SPACING_DRAW_COUNT = 100  # draws whose spacing sets the radius within which a failure is near
MAX_REFERENCE_DRAWS = 1000  # draws from which that radius is measured
MAX_SD_DISTANCE = 6.0  # the radius in standard deviations, among many unknowns
MAX_DISTANT_FRACTION = 0.01  # of those, which heavy tails or a threshold may put beyond it


def find_nearby_failures(
    prior: JointPrior, failures: Sequence[FailureRecord], draws: Floats
) -> list[FailureRecord]:
    """Return the `failures` that lie near the `draws`, which are rows of z.

    A failure is near if its distance to a draw is within the spacing of `SPACING_DRAW_COUNT` draws.
    Among many unknowns, it is near if nearly all are within `MAX_SD_DISTANCE` of their means.
    """
    if not failures:
        return []
    if prior.dim > MANY_UNKNOWNS:  # all draws are then equally far apart
        points = prior.to_natural(
            prior.transform_latent(draws[:: -(-len(draws) // MAX_REFERENCE_DRAWS)])
        )
        mean, radius = points.mean(axis=0), MAX_SD_DISTANCE * points.std(axis=0)
        return [
            failure
            for failure in failures
            if np.mean(np.abs(prior.to_natural(failure.x) - mean) > radius) <= MAX_DISTANT_FRACTION
        ]
    draws = np.unique(draws[:: -(-len(draws) // MAX_REFERENCE_DRAWS)], axis=0)
    z = np.nan_to_num(
        prior.invert_transform(np.array([failure.x for failure in failures])), posinf=40, neginf=-40
    )
    points = whiten_points(draws, draws)
    subset = points[np.random.default_rng(0).permutation(len(points))[:SPACING_DRAW_COUNT]]
    radius = np.quantile(
        np.minimum(scipy.spatial.KDTree(subset).query(subset, k=2)[0][:, 1], 1e9), 0.9
    )
    distances = scipy.spatial.KDTree(points).query(
        np.clip(whiten_points(z, draws), -1e100, 1e100), distance_upper_bound=radius
    )[0]
    return [
        failure for failure, distance in zip(failures, distances, strict=True) if distance <= radius
    ]


def format_failure_region(
    prior: JointPrior, failures: Sequence[FailureRecord], draws: Floats
) -> str:
    """Return the ranges of up to three parameters that best separate `failures` from `draws`."""
    x, points = np.array([failure.x for failure in failures]), prior.transform_latent(draws)
    separations = np.abs(x.mean(axis=0) - points.mean(axis=0)) / np.maximum(
        points.std(axis=0), 1e-300
    )
    ranges = []
    for index in np.argsort(-separations)[:3]:
        low, high = f"{x[:, index].min():.4g}", f"{x[:, index].max():.4g}"
        if separations[index] >= separations.max() / 2:
            ranges.append(
                f"{prior.layout.labels[index]} = {low}" + (f" to {high}" if high != low else "")
            )
    return ", ".join(ranges)
