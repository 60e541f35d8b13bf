"""Kriging from pilot points to the sites of a field, with a few neighbours for each site."""

from dataclasses import dataclass

import numpy as np
import scipy

from retrodict.numerics.arrays import Array, Floats, Ints, split_for_cache
from retrodict.numerics.backend import get_backend
from retrodict.probability.links import Link
from retrodict.probability.sites import FieldDiscretisation
from retrodict.probability.variogram import JITTER, Kernel


@dataclass(frozen=True, eq=False)
class KrigingMap:
    """The field link(`offsets` + `weights` g) at `sites`, for the pilot values link(g)."""

    sites: FieldDiscretisation
    weights: "scipy.sparse.csr_array"  # (sites, pilot points)
    offsets: Floats  # (sites,)
    link: Link

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sites.shape

    def apply_weights(self, rows: Array) -> Array:
        """Return the weights applied to `rows`, shape (..., pilot points). Traceable."""
        if isinstance(rows, np.ndarray):
            columns = rows.reshape(-1, rows.shape[-1]).T
            return (self.weights @ columns).T.reshape(*rows.shape[:-1], -1)
        entries, totals = self.weights.tocoo(), get_backend(rows).xp.zeros(self.sites.size)
        totals = totals + 0 * rows[..., :1]
        return totals.at[..., entries.row].add(entries.data * rows[..., entries.col])

    def map_values(self, x: Array) -> Array:
        """Return the flat field, shape (..., sites), for the pilot values `x`. Traceable."""
        return self.link(self.offsets + self.apply_weights(self.link.invert_values(x)))

    def apply_adjoint(self, x: Floats, rows: Floats) -> Floats:
        """Return the gradients in the pilot values `x`, for `rows` of gradients in the field."""
        g = self.link.invert_values(x)
        scaled = rows * self.link.compute_derivative(self.offsets + self.apply_weights(g))
        return scaled @ self.weights / self.link.compute_derivative(g)


def compute_kriging_weights(
    kernel: Kernel, points: Floats, targets: Floats, neighbours: Ints, is_ordinary: bool
) -> Floats:
    """Return the weights of the rows `neighbours` of `points`, for each row of `targets`.

    Positions are in units of the length. A negative index is an absent neighbour, whose weight is
    zero. With `is_ordinary`, each target must have a neighbour, and its weights sum to 1.
    """
    count, weights = neighbours.shape[1], np.empty(neighbours.shape)
    for rows in split_for_cache(len(targets), count**2):
        present_mask = neighbours[rows] >= 0
        offsets = np.moveaxis(points[neighbours[rows]] - targets[rows, None], -1, 0)
        squares = sum((axis[:, :, None] - axis[:, None]) ** 2 for axis in offsets)
        matrices = kernel(np.sqrt(squares)) * (present_mask[:, :, None] & present_mask[:, None])
        matrices[:, np.arange(count), np.arange(count)] = 1 + JITTER
        correlations = present_mask * kernel(np.sqrt((offsets**2).sum(axis=0)))
        simple, mean = np.linalg.solve(matrices, np.dstack([correlations, present_mask])).T
        if is_ordinary:
            simple = simple + mean * (1 - simple.sum(axis=0)) / mean.sum(axis=0)
        weights[rows] = simple.T
    return weights
