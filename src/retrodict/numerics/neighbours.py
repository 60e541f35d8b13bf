"""An order of points from coarse to fine, and each point's nearest predecessors in it."""

import numpy as np
import scipy

from retrodict.numerics.arrays import Floats, Ints

MAX_LEVELS = 20  # so that the index of a box on three axes fits in 64 bits
TREE_GROWTH = 1.25  # of the number of points in each successive search tree


def order_coarse_to_fine(points: Floats) -> Ints:
    """Return an order of the rows of `points` in which every prefix covers them evenly.

    It approximates the maximin order: boxes are halved level by level, and each box that has no
    point yet contributes the one that is nearest to its centre.
    """
    scaled = (points - points.min(axis=0)) / ((np.ptp(points, axis=0).max() or 1.0) * (1 + 1e-9))
    remaining, order = np.arange(len(points)), np.empty(0, np.intp)
    rng, strides = np.random.default_rng(0), 1 << MAX_LEVELS * np.arange(points.shape[1])
    for level in range(MAX_LEVELS + 1):
        boxes = np.floor(scaled * 2**level)
        keys = boxes.astype(np.int64) @ strides
        candidates = remaining[~np.isin(keys[remaining], keys[order])]
        offsets = ((scaled[candidates] * 2**level - boxes[candidates] - 0.5) ** 2).sum(axis=1)
        candidates = candidates[np.argsort(offsets, kind="stable")]
        selected = candidates[np.unique(keys[candidates], return_index=True)[1]]
        order = np.r_[order, rng.permutation(selected)]
        remaining = np.setdiff1d(remaining, selected, assume_unique=True)
        if not len(remaining):
            break
    return np.r_[order, rng.permutation(remaining)]


def split_into_clusters(points: Floats, indices: Ints, size: int) -> list[Ints]:
    """Return `indices` as compact clusters of at most `size` rows of `points`, by bisection."""
    if len(indices) <= size:
        return [indices]
    positions = points[indices]
    indices = indices[np.argsort(positions[:, np.ptp(positions, axis=0).argmax()], kind="stable")]
    halves = np.split(indices, [-(-len(indices) // size) // 2 * size])
    return [cluster for half in halves for cluster in split_into_clusters(points, half, size)]


def find_preceding_neighbours(points: Floats, start: int, count: int) -> Ints:
    """Return the `count` nearest earlier rows of each row of `points` from `start` on.

    `start` must be at least `count`. The result has shape (len(points) − start, count).
    """
    neighbours, offset = np.empty((len(points) - start, count), np.intp), start
    while start < len(points):
        stop = min(len(points), int(TREE_GROWTH * start) + 1)
        tree = scipy.spatial.KDTree(points[:stop], balanced_tree=False)
        pending, query_count = np.arange(start, stop), 3 * count // 2
        while len(pending):
            nearest = tree.query(points[pending], min(query_count, stop))[1]
            earlier_mask = nearest < pending[:, None]
            ranks = np.cumsum(earlier_mask, axis=1)
            complete_mask = ranks[:, -1] >= count
            selected = nearest[earlier_mask & (ranks <= count) & complete_mask[:, None]]
            neighbours[pending[complete_mask] - offset] = selected.reshape(-1, count)
            pending, query_count = pending[~complete_mask], 2 * query_count
        start = stop
    return neighbours
