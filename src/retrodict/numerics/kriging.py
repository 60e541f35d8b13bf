"""Interpolation by radial functions (1 + r²/length²)^(3/2) and a linear polynomial.

Short lengths give the cubic spline, and long ones a polynomial of high degree. The metric, the
length and the smoothing are those with the least leave-one-out error (Rippa 1999).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from retrodict.numerics.arrays import Flags, Floats
from retrodict.numerics.points import factorise_sample_covariance

LENGTH_SCALES = (0.5, 2.0, 6.0, 20.0)  # relative to the radius of the core points
SMOOTHINGS = 10.0 ** np.arange(-14, 3)  # relative to the largest eigenvalue
MAX_TUNING_POINTS = 400  # beyond this, tuning uses a subsample or an earlier fit
# The minimum length when tuning is subsampled: all points resolve a higher degree than a subsample.
MIN_SUBSAMPLED_LENGTH = 5.0
MAX_GRADIENT_POINTS, MAX_TUNING_OUTPUTS = 60, 40  # from which a metric is estimated
MAX_BLOCK_ELEMENTS = 2**17


@dataclass(frozen=True, eq=False)
class Interpolant:
    """The function [1, t] polynomial + Σ weights (1 + |t − site|²)^(3/2).

    Its coordinates are t = (x − centre) metric.
    """

    centre: Floats
    metric: Floats
    sites: Floats
    weights: Floats  # (sites, outputs)
    polynomial: Floats

    @cached_property
    def _squared_site_norms(self) -> Floats:
        return (self.sites**2).sum(axis=1)

    def evaluate_at(self, x: Floats) -> "InterpolantEvaluation":
        """Return the evaluation at the rows of `x`, which gives values and adjoint products."""
        t = (x - self.centre) @ self.metric
        return InterpolantEvaluation(
            self, t, _compute_kernel_roots(t, self.sites, self._squared_site_norms)
        )

    def __call__(self, x: Floats) -> Floats:
        """Return the values at the rows of `x`, shape (count, outputs)."""
        block_size = max(1, MAX_BLOCK_ELEMENTS // len(self.sites))
        blocks = [
            self.evaluate_at(x[i : i + block_size]).values for i in range(0, len(x), block_size)
        ]
        return np.concatenate([np.empty((0, self.weights.shape[1])), *blocks])


class InterpolantEvaluation(NamedTuple):
    """An interpolant at some points, with their coordinates `t` and their kernel `roots`."""

    interpolant: Interpolant
    t: Floats
    roots: Floats

    @property
    def values(self) -> Floats:
        """The interpolated values, shape (count, outputs)."""
        interpolant, t, roots = self
        return (
            interpolant.polynomial[0]
            + t @ interpolant.polynomial[1:]
            + (roots * roots * roots) @ interpolant.weights
        )

    def apply_adjoint(self, rows: Floats) -> Floats:
        """Return each of `rows` times the Jacobian at the matching point, or at the only point."""
        interpolant, t, roots = self
        site_weights = 3 * roots * (rows @ interpolant.weights.T)
        t_gradient = (
            rows @ interpolant.polynomial[1:].T
            + site_weights.sum(axis=1)[:, None] * t
            - site_weights @ interpolant.sites
        )
        return t_gradient @ interpolant.metric.T


def _compute_kernel_roots(t: Floats, sites: Floats, squared_site_norms: Floats) -> Floats:
    """Return (1 + |t − site|²)^(1/2), shape (points, sites)."""
    result = (-2 * t) @ sites.T
    result += squared_site_norms
    result += (1 + (t * t).sum(axis=1))[:, None]
    return np.sqrt(np.maximum(result, 1, out=result), out=result)


class InterpolantFit(NamedTuple):
    """An interpolant, its leave-one-out errors and their score, and its length scale."""

    interpolant: Interpolant
    errors: Floats  # at each point: its value minus that of a fit to the other points
    score: float
    length: float


def fit_interpolant(
    x: Floats, y: Floats, core_mask: Flags, previous_fit: InterpolantFit | None = None
) -> InterpolantFit:
    """Return an interpolant of `y` (count, outputs) at `x` (count, dim).

    It is tuned to the points in `core_mask`. With many points, `previous_fit` supplies the length
    and the curvature, which saves most of the tuning.
    """
    whitening = np.linalg.inv(
        factorise_sample_covariance(x[core_mask] if core_mask.sum() > 2 * x.shape[1] else x)
    ).T
    # Many outputs are tuned by their leading combinations.
    output_mean = y[core_mask].mean(axis=0)
    centred = y[core_mask][:MAX_TUNING_POINTS] - output_mean
    axes = np.linalg.svd(centred, full_matrices=False)[2][:MAX_TUNING_OUTPUTS]

    def find_best_fit(
        metrics: list[Floats], lengths: tuple[float, ...], stride: int = 1
    ) -> InterpolantFit:
        """Return the best fit to every `stride`-th point, over all `metrics` and `lengths`."""
        # Some of the core is always kept: its radius scales the metric, and must not vanish.
        row_mask = np.arange(len(x)) % stride == 0
        row_mask[np.flatnonzero(core_mask)[: x.shape[1] + 2]] = True
        reduced_y = (y[row_mask] - output_mean) @ axes.T
        fits = (
            _fit_with_metric(x[row_mask], reduced_y, core_mask[row_mask], m, length)
            for m in metrics
            for length in lengths
        )
        return min(fits, key=lambda candidate: candidate.score)

    stride = -(-len(x) // max(MAX_TUNING_POINTS, 4 * x.shape[1]))
    if stride > 1 and previous_fit is not None:
        metric = _compute_curvature_metric(previous_fit.interpolant, x[core_mask], whitening, axes)
        length = previous_fit.length
    else:
        tuned = find_best_fit([whitening, np.eye(x.shape[1])], LENGTH_SCALES, stride)
        curvature_metric = _compute_curvature_metric(
            tuned.interpolant, x[core_mask], whitening, np.eye(len(axes))
        )
        tuned = min(
            tuned,
            find_best_fit([curvature_metric], LENGTH_SCALES, stride),
            key=lambda candidate: candidate.score,
        )
        metric, length = tuned.interpolant.metric, tuned.length
    return _fit_with_metric(
        x, y, core_mask, metric, max(length, MIN_SUBSAMPLED_LENGTH * (stride > 1))
    )


def _compute_curvature_metric(
    interpolant: Interpolant, x: Floats, metric: Floats, outputs: Floats
) -> Floats:
    """Return `metric`, stretched in the directions in which the gradient varies over `x`.

    The gradients are those of the combinations of outputs in the rows of `outputs`.
    """
    gradients = np.array(
        [
            interpolant.evaluate_at(row[None]).apply_adjoint(outputs)
            for row in x[:: -(-len(x) // MAX_GRADIENT_POINTS)]
        ]
    )
    deviations = np.linalg.solve(
        metric, (gradients - gradients.mean(axis=0)).reshape(-1, len(metric)).T
    )
    values, vectors = np.linalg.eigh(deviations @ deviations.T)
    return metric @ vectors * (np.maximum(values, 0) / max(values[-1], 1e-300) + 1e-4) ** 0.35


def _fit_with_metric(
    x: Floats, y: Floats, core_mask: Flags, metric: Floats, length: float
) -> InterpolantFit:
    """Return the fit with `metric` and `length` whose smoothing has the lowest score."""
    centre = x[core_mask].mean(axis=0)
    metric = metric / (
        length * np.sqrt((((x[core_mask] - centre) @ metric) ** 2).sum(axis=1).mean())
    )
    t = (x - centre) @ metric
    kernel = _compute_kernel_roots(t, t, (t * t).sum(axis=1)) ** 3
    polynomial_basis = np.column_stack([np.ones(len(t)), t])
    null_space = np.linalg.qr(polynomial_basis, mode="complete")[0][:, polynomial_basis.shape[1] :]
    values, vectors = np.linalg.eigh(null_space.T @ kernel @ null_space)
    vectors, values = null_space @ vectors, np.maximum(values, 0)
    projected_y, squares = vectors.T @ y, vectors**2

    def evaluate_smoothing(smoothing: float) -> tuple[float, float, Floats, Floats]:
        """Return the score, `smoothing`, the kernel weights and the leave-one-out errors."""
        inverse = 1 / (values + smoothing)
        weights = vectors @ (inverse[:, None] * projected_y)
        errors = weights / (squares @ inverse)[:, None]
        score = np.mean(np.linalg.norm(errors[core_mask], axis=1) ** 0.5)  # robust to an outlier
        return float(np.nan_to_num(score, nan=np.inf)), smoothing, weights, errors

    candidates = map(evaluate_smoothing, SMOOTHINGS * max(values[-1], 1e-2))
    score, smoothing, weights, errors = min(candidates, key=lambda candidate: candidate[0])
    polynomial = np.linalg.lstsq(polynomial_basis, y - kernel @ weights - smoothing * weights)[0]
    return InterpolantFit(
        Interpolant(centre, metric, t, weights, polynomial), errors, score, length
    )
