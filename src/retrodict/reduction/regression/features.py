"""The prior's correlations as linear maps, which suggest where a model's sensitivity lies."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import scipy

from retrodict.numerics.arrays import Floats
from retrodict.numerics.randomised import Eigenpairs, compute_gram_eigenpairs
from retrodict.probability.joint_prior import JointPrior

MAX_DOUBLE_PRECISION_DIM = 4096  # longer rows are stored as float32
MAX_CHUNK_ELEMENTS = 2**22
MIN_PROBES, MAX_PROBES = 32, 256
MODE_COUNT, OVERSAMPLING = 64, 12


def select_dtype(dim: int) -> type[np.floating]:
    """Return the type in which rows of `dim` unknowns are stored."""
    return np.float64 if dim <= MAX_DOUBLE_PRECISION_DIM else np.float32


def split_axis(length: int, other_length: int) -> list[slice]:
    """Return slices of an axis of `length`, each with at most about `MAX_CHUNK_ELEMENTS`."""
    size = max(1, MAX_CHUNK_ELEMENTS // max(other_length, 1))
    return [slice(start, start + size) for start in range(0, length, size)]


def map_rows(function: Callable[[Floats], Floats], rows: Floats) -> Floats:
    """Return `function` of `rows` (count, dim), by chunks in float64, in the type of `rows`."""
    result = np.empty_like(rows)
    for chunk in split_axis(*rows.shape):
        result[chunk] = function(np.asarray(rows[chunk], float))
    return result


def multiply_rows(left: Floats, rows: Floats) -> Floats:
    """Return `left @ rows` in float64, without converting the large array `rows`."""
    return np.asarray(left.astype(rows.dtype) @ rows, float)


def sample_rows(count: int, dim: int, rng: np.random.Generator) -> Floats:
    """Return standard normal rows, shape (count, dim), in the type that stores them."""
    return rng.standard_normal((count, dim), select_dtype(dim))


class PriorRoot:
    """The map R from z to the parameters' deviations, each scaled to unit prior variance."""

    def __init__(self, prior: JointPrior) -> None:
        self.dim, rng = prior.dim, np.random.default_rng(0)
        self._linearisation = prior.to_invertible().linearise_transform(np.zeros(prior.dim))
        probe_count = int(np.clip(MAX_CHUNK_ELEMENTS // prior.dim, MIN_PROBES, MAX_PROBES))
        # Random signs give the exact norms of a diagonal matrix.
        deviations = self._linearisation.apply_root(rng.choice([-1.0, 1], (probe_count, prior.dim)))
        self._sds = _compute_rms(deviations, axis=0)
        self._smoothing_scale = _compute_rms(self.apply_transposed(deviations / self._sds))
        sizes = np.array([entries.stop - entries.start for entries in prior.layout.slices.values()])
        # A scalar may matter as much as a whole field.
        weights = np.repeat(sizes**-0.5, sizes)
        self.initial_relevances = weights / weights.mean()

    def apply_root(self, z: Floats) -> Floats:
        """Return R z for each row of `z`."""
        return self._linearisation.apply_root(z) / self._sds

    def apply_transposed(self, rows: Floats) -> Floats:
        """Return Rᵀ applied to each of `rows`."""
        return self._linearisation.apply_root_transposed(rows / self._sds)

    def smooth_deviations(self, deviations: Floats) -> Floats:
        """Return Rᵀ applied to each row of `deviations`, scaled to unit mean variance."""
        return self.apply_transposed(deviations) / self._smoothing_scale

    def combine_gradients(self, deviation_part: Floats, smoothed_part: Floats) -> Floats:
        """Return the gradients in z, from those in the two kinds of `Features`."""
        smoothed_part = self.apply_root(smoothed_part) / self._smoothing_scale
        return self.apply_transposed(deviation_part + smoothed_part)


def _compute_rms(values: Floats, axis: int | None = None) -> Floats:
    """Return the root mean square of `values` along `axis`, or 1 where it is zero or infinite."""
    rms = np.sqrt(np.square(values).mean(axis=axis))
    return np.where(np.isfinite(rms) & (rms > 0), rms, 1.0)


class Features(NamedTuple):
    """Three linear images of the same points, each of shape (count, dim)."""

    z: Floats
    deviations: Floats  # R z
    smoothed: Floats  # Rᵀ R z, in which a field has little but its large scales

    @classmethod
    def from_points(cls, root: PriorRoot, z: Floats) -> Self:
        """Return the features of the rows of `z`."""
        deviations = map_rows(root.apply_root, z)
        return cls(z, deviations, map_rows(root.smooth_deviations, deviations))


def compute_cross_gram(
    left: Floats, right: Floats, centre: Floats, weights: Floats | None = None
) -> Floats:
    """Return the mean over columns of `weights` times the products of rows, about `centre`."""
    gram, dim = np.zeros((len(left), len(right))), len(centre)
    for columns in split_axis(dim, max(len(left), len(right))):
        scales = 1.0 if weights is None else np.sqrt(weights[columns]).astype(right.dtype)
        first = (left[:, columns] - centre[columns]) * scales
        second = first if left is right else (right[:, columns] - centre[columns]) * scales
        gram += first @ second.T
    return gram / dim


def find_leading_modes(
    apply_metric: Callable[[Floats], Floats], dim: int, start: Floats | None = None
) -> Eigenpairs:
    """Return the leading eigenpairs of the matrix that `apply_metric` applies to rows.

    They are approximate: one step of subspace iteration from the rows `start`, or two without.
    """
    count = min(dim, MODE_COUNT + OVERSAMPLING)
    basis: Floats = np.random.default_rng(0).standard_normal((count, dim))
    if start is None:
        basis = apply_metric(basis)
    else:
        basis[: len(start)] = start
    basis = scipy.linalg.qr(basis.T, mode="economic", check_finite=False)[0].T
    squares, vectors = compute_gram_eigenpairs(apply_metric(basis), max_rank=MODE_COUNT)
    return Eigenpairs(np.sqrt(squares), vectors)
