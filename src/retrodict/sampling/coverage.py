"""Comparison of a sampler's draws with weighted points that another method produced."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Flags, Floats, Ints
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.mixture import Mixture, compute_logsumexp
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.sampling.driver import Trace
from retrodict.sampling.fitting import refit_mixture
from retrodict.sampling.weights import resample_indices

MAX_FITTED_DRAWS = 2000
BRIDGE_DRAWS, BRIDGE_ITERATIONS = 128, 30
RATIO_QUANTILE, RATIO_MARGIN = 0.99, 2.0  # of the log density ratio, over the draws
CORE_FRACTION = 0.98  # of the draws of one scalar; its tails are taken from the weighted points


class CoverageLimits(Protocol):
    """The thresholds of a `SecondMethodPolicy` that `measure_coverage` applies."""

    @property
    def max_missing_mass(self) -> float: ...
    @property
    def max_missing_variance(self) -> float: ...


class WeightedPoints(NamedTuple):
    """A quadrature rule for prior × likelihood. The weights sum to the evidence."""

    z: Floats  # (count, dim)
    misfit: Floats  # (count,)
    log_weights: Floats  # (count,)

    def select_points(self, mask: Flags) -> "WeightedPoints":
        """Return the points at which `mask` is true."""
        return WeightedPoints(*(array[mask] for array in self))

    @property
    def log_evidence(self) -> float:
        return float(compute_logsumexp(np.r_[-1e300, self.log_weights]))


def compute_log_density(z: Floats, misfit: Floats) -> Floats:
    """Return log(prior × likelihood) at the rows of `z`, with the prior normalised."""
    return -misfit - compute_half_square(z) - z.shape[1] / 2 * np.log(2 * np.pi)


class ProposalDraws(NamedTuple):
    """Independent draws of `proposal`, with their misfits."""

    z: Floats
    misfit: Floats
    proposal: Mixture

    def compute_log_intensity(self, z: Floats) -> Floats:
        """Return the log of the expected number of these draws for each unit of prior mass."""
        log_prior = compute_log_density(z, np.zeros(len(z)))
        return np.log(len(self.z)) + self.proposal.compute_log_density(z) - log_prior

    def to_weighted_points(self) -> WeightedPoints:
        """Return the draws as an importance sample."""
        log_weights = -self.misfit - self.compute_log_intensity(self.z)
        return WeightedPoints(self.z, self.misfit, log_weights).select_points(
            np.isfinite(self.misfit)
        )


@dataclass(frozen=True)
class SampledRegion:
    """The part of the posterior that some draws represent.

    A point is outside if the posterior density exceeds that of `fit`, a mixture fitted to the
    draws, by a much larger ratio than at the draws themselves.
    """

    prior: JointPrior
    values: Floats  # (count, dim): all the draws, in the user's units
    fit: Mixture
    log_evidence: float  # of this region alone
    max_log_ratio: float

    @classmethod
    def from_trace(
        cls, posterior: Posterior, trace: Trace, initial_fit: Mixture, rng: np.random.Generator
    ) -> Self:
        """Fit the draws of `trace`, and estimate their evidence with `BRIDGE_DRAWS` solves."""
        z, misfit = trace.draws.z.reshape(-1, posterior.dim), trace.draws.misfit.ravel()
        stride = -(-len(z) // MAX_FITTED_DRAWS)
        z, misfit = z[::stride], misfit[::stride]
        ess = min(trace.diagnostics.min_ess, len(z)) if trace.diagnostics else len(z)
        fit = refit_mixture(initial_fit, z, np.full(len(z), ess / len(z)), split_rounds=1)
        draw_log_ratios = compute_log_density(z, misfit) - fit.compute_log_density(z)
        proposed = fit.sample(BRIDGE_DRAWS, rng)
        proposed_log_density = compute_log_density(proposed, posterior.compute_misfit(proposed))
        log_evidence = _estimate_log_evidence(
            draw_log_ratios, proposed_log_density - fit.compute_log_density(proposed)
        )
        max_log_ratio = float(np.quantile(draw_log_ratios, RATIO_QUANTILE)) + RATIO_MARGIN
        values = trace.get_values(posterior.prior).reshape(-1, posterior.dim)
        return cls(posterior.prior, values, fit, log_evidence, max_log_ratio)

    def find_outside(self, z: Floats, misfit: Floats) -> Flags:
        """Return a mask of the rows of `z` that the draws do not represent."""
        return compute_log_density(z, misfit) - self.fit.compute_log_density(z) > self.max_log_ratio

    def compare_evidence(self, points: WeightedPoints) -> float:
        """Return the log of the evidence that `points` give this region, over the draws' own."""
        inside = points.select_points(~self.find_outside(points.z, points.misfit))
        return inside.log_evidence - self.log_evidence


def _estimate_log_evidence(draw_log_ratios: Floats, proposed_log_ratios: Floats) -> float:
    """Return the bridge sampling estimate (Meng and Wong 1996) from two sets of log ratios."""
    estimate = float(np.median(draw_log_ratios))
    if not np.isfinite(proposed_log_ratios).any():
        return estimate
    for _ in range(BRIDGE_ITERATIONS):
        numerator = np.mean(np.exp(-np.logaddexp(0, estimate - proposed_log_ratios)))
        denominator = np.mean(np.exp(-np.logaddexp(0, draw_log_ratios - estimate)))
        estimate += float(np.log(max(numerator, 1e-3) / denominator))
    return estimate


class Coverage(NamedTuple):
    """What weighted points add to a set of draws. Arrays over scalars have shape (dim,)."""

    missing_mass: float  # posterior probability outside the sampled region
    lacks_mass: bool  # whether that exceeds its limit
    sd_ratio: Floats  # the sd with the weighted points' tails, over that of the draws
    kurtosis: Floats  # with those tails
    z: Floats  # (points, dim)
    importance: Floats  # (points,): each one's missing mass and variance, over their limits

    @property
    def is_significant(self) -> bool:
        """Whether the points outside the region exceed the limit on mass or that on variance."""
        return bool(self.importance.sum() > 1)

    def merge_deficits(self, other: "Coverage") -> "Coverage":
        """Return the larger deficits of the two. Either may have missed what the other found."""
        sd_ratio = np.maximum(self.sd_ratio, other.sd_ratio)
        fourth_moment = np.maximum(
            *(coverage.kurtosis * coverage.sd_ratio**4 for coverage in (self, other))
        )
        return Coverage(
            max(self.missing_mass, other.missing_mass),
            self.lacks_mass or other.lacks_mass,
            sd_ratio,
            fourth_moment / np.maximum(sd_ratio, 1e-50) ** 4,
            np.vstack([self.z, other.z]),
            np.r_[self.importance, other.importance],
        )

    def select_missing_points(self, count: int, rng: np.random.Generator) -> Floats:
        """Return `count` rows of `z`, drawn with replacement by their importance."""
        return self.z[self.select_missing_indices(count, rng)]

    def select_missing_indices(self, count: int, rng: np.random.Generator) -> Ints:
        """Return the indices of `count` points, drawn with replacement by their importance."""
        return resample_indices(np.log(np.maximum(self.importance, 1e-300)), count, rng)


def measure_coverage(
    region: SampledRegion, points: WeightedPoints, limits: CoverageLimits, min_mass: float = 1e-300
) -> Coverage:
    """Return the mass and the spread that `points` have and the draws of `region` lack.

    Points whose mass is under `min_mass` in all are not significant, whatever their distance.
    """
    outside_mask = region.find_outside(points.z, points.misfit)
    log_missing = points.select_points(outside_mask).log_evidence
    log_evidence = np.logaddexp(region.log_evidence, log_missing)
    weights = np.exp(np.minimum(points.log_weights - log_evidence, 0))
    draws = region.values
    centre, scale = draws.mean(axis=0), np.maximum(np.ptp(draws, axis=0), 1e-300)
    draw_squares = ((draws - centre) / scale) ** 2
    point_squares = np.minimum(
        ((region.prior.transform_latent(points.z) - centre) / scale) ** 2, 1e60
    )
    variance = np.maximum(draw_squares.mean(axis=0), 1e-300)
    max_core_square = np.quantile(draw_squares, CORE_FRACTION, axis=0)
    core = draw_squares * (draw_squares <= max_core_square)
    tails = point_squares * (point_squares > max_core_square)
    second_moment, fourth_moment = (
        (core**power).mean(axis=0) + weights @ tails**power for power in (1, 2)
    )
    importance = (
        1 / limits.max_missing_mass
        + (tails / variance).max(axis=1, initial=0) / limits.max_missing_variance
    )
    missing_mass = float(np.exp(log_missing - log_evidence))
    return Coverage(
        missing_mass,
        missing_mass > limits.max_missing_mass,
        np.sqrt(second_moment / variance),
        fourth_moment / np.maximum(second_moment, 1e-100) ** 2,
        points.z,
        outside_mask * weights * np.minimum(importance, 1 / min_mass),
    )
