"""Adaptive multiple importance sampling, or AMIS (Cornuet et al. 2012).

It fits the proposal of the independence sampler, and gives other samplers their starts and scales.
Importance sampling cannot detect mass that it never proposes, so the proposal must also cover RML
samples, which an optimiser places in the posterior.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.numerics.arrays import Flags, Floats
from retrodict.probability.mixture import Mixture, compute_logsumexp
from retrodict.sampling.fitting import MAX_COMPONENTS, refit_mixture
from retrodict.sampling.weights import compute_kish_ess, normalise_weights, resample_indices

MAX_ROUNDS = 20
TARGET_EFFICIENCY = 0.5  # further rounds would cost more than they save
RELAXATION_POINT_COUNT = 2000  # above this many points, the targets are gradually relaxed
MAX_STALLED_ROUNDS = 3
MAX_FITTED_POINTS = 6000
RML_BATCH_SIZES = (24, 150, 300, 600)  # another batch follows while the last is not covered
MAX_LOG_WEIGHT = np.log(12)  # relative to the mean; a chain would stay too long at a larger weight
MAX_RML_DIM = 12  # above this, no mixture could fit the ridges that more RML samples would find
RML_WEIGHT_FRACTION = 0.25  # of the total weight in a fit


class ProposalDensity(Protocol):
    """A density in z that can be sampled, such as a `Mixture`."""

    def sample(self, count: int, rng: np.random.Generator) -> Floats:
        """Return `count` draws, shape (count, dim)."""

    def compute_log_density(self, z: Floats) -> Floats:
        """Return the log-density at each row of `z`."""


class EnergyTarget(Protocol):
    """The density to which a proposal is fitted: a `Posterior`, or one in other coordinates."""

    @property
    def dim(self) -> int: ...

    @property
    def is_local(self) -> bool:
        """Whether it is valid only near the modes."""

    def compute_energy(self, z: Floats, /) -> Floats:
        """Return the negative log-density at each row of `z`, up to a constant."""


class AmisResult(NamedTuple):
    """The best proposal so far, and all the weighted points."""

    fit: Mixture
    proposal: ProposalDensity  # with heavy tails
    efficiency: float  # effective draws per draw of the proposal; 0 if it misses RML samples
    z: Floats
    log_weights: Floats
    rml_samples: Floats

    def resample_draws(self, count: int, rng: np.random.Generator) -> Floats:
        """Return `count` approximate posterior draws in random order, possibly with duplicates."""
        return self.z[rng.permutation(resample_indices(self.log_weights, count, rng))]

    def sample_distinct(self, count: int, rng: np.random.Generator) -> Floats:
        """Return up to `count` approximate posterior draws, without replacement."""
        keys = self.log_weights + rng.gumbel(size=len(self.z))
        order = np.argsort(-keys)[:count]
        return self.z[order[np.isfinite(keys[order])]]


def build_defensive_proposal(
    fit: Mixture, laplace: Mixture, mode_weight: float = 0.04, prior_weight: float = 0.02
) -> Mixture:
    """Return a heavy-tailed proposal around `fit`.

    It includes every mode of `laplace`, and the prior, which bounds the importance weights.
    """
    dim = fit.dim
    return Mixture.from_mixtures(
        (0.84 - mode_weight - prior_weight, fit.with_heavy_tails(4 + 2 * dim, evenness=0.15)),
        (0.16, fit.with_heavy_tails(1 + dim / 2, scale=1 + 1.2 / np.sqrt(dim), evenness=0.6)),
        (mode_weight, laplace.with_heavy_tails(2 + dim, evenness=0.7)),
        (prior_weight, Mixture.build_standard_normal(dim)),
    )


class _History:
    """Every point drawn so far, weighted against the mixture of all the proposals."""

    def __init__(self, dim: int) -> None:
        self.z, self.energy = np.empty((0, dim)), np.empty(0)
        self.proposals: list[Mixture] = []
        self._counts: list[int] = []
        self._own_efficiencies: list[float] = []  # each proposal's efficiency on its own draws
        self._log_proposed = np.empty((0, 0))  # (rounds, points)

    def add_round(self, proposal: Mixture, z: Floats, energy: Floats) -> None:
        """Add the draws `z` of `proposal` with their `energy`, and update all the weights."""
        earlier = np.reshape(
            [previous.compute_log_density(z) for previous in self.proposals], (-1, len(z))
        )
        self.z, self.energy = np.vstack([self.z, z]), np.r_[self.energy, energy]
        self._log_proposed = np.vstack(
            [np.hstack([self._log_proposed, earlier]), proposal.compute_log_density(self.z)]
        )
        self.proposals.append(proposal)
        self._counts.append(len(z))
        self._own_efficiencies.append(
            compute_kish_ess(-energy - self._log_proposed[-1, -len(z) :]) / len(z)
        )
        self.log_weights = -self.energy - compute_logsumexp(
            np.log(self._counts)[:, None] + self._log_proposed
        )
        self.log_evidence = float(compute_logsumexp(self.log_weights))

    def evaluate_proposals(self) -> tuple[Floats, Floats]:
        """Return each proposal's efficiency and its largest log-weight, over all the points."""
        log_ratios = np.minimum(-self.energy - self.log_evidence - self._log_proposed, 600)
        efficiency = 1 / (np.exp(log_ratios) @ normalise_weights(self.log_weights))
        # The estimate is optimistic on the points of the fit, so the proposal's own draws cap it.
        return np.minimum(efficiency, self._own_efficiencies), log_ratios.max(axis=1)

    def find_plausible(self, energy: Floats) -> Flags:
        """Return a mask of the `energy` values that are typical of the posterior.

        This excludes local minima with negligible mass.
        """
        order = np.argsort(self.energy)
        quantile_index = np.searchsorted(
            np.cumsum(normalise_weights(self.log_weights)[order]), 0.99
        )
        return energy < self.energy[order[quantile_index]] + 4


def fit_proposal(
    posterior: EnergyTarget,
    laplace: Mixture,
    sample_rml: Callable[[int], Floats],
    rng: np.random.Generator,
    on_round: Callable[[AmisResult], None] = lambda _: None,
    initial_points: Floats | None = None,
) -> AmisResult:
    """Return the result of refitting a proposal, from `laplace`, until it is efficient or stalls.

    `sample_rml(count)` returns RML samples. `initial_points` are posterior points to cover, in
    place of the first batch of those. `on_round` receives each round's result.
    """
    dim, fits, history = posterior.dim, [laplace], _History(posterior.dim)
    rml_batches = [sample_rml(RML_BATCH_SIZES[0]) if initial_points is None else initial_points]
    energies = [posterior.compute_energy(rml_batches[0])]
    max_log_weight = MAX_LOG_WEIGHT + np.clip(
        0.3 * (dim - 3), 0, 4
    )  # weights vary more in more dimensions
    for _ in range(MAX_ROUNDS):
        proposal = build_defensive_proposal(
            fits[-1], laplace, prior_weight=0.0005 if posterior.is_local else 0.02
        )
        z = proposal.sample(min(300 + 30 * dim + 40 * dim * (len(fits[-1]) - 1), 6000), rng)
        history.add_round(proposal, z, posterior.compute_energy(z))
        if not np.isfinite(history.log_evidence):
            raise InferenceFailure("the model fails at every point proposed around the best fit")

        energy = np.concatenate(energies)
        plausible_mask = history.find_plausible(energy)
        rml_samples = np.concatenate(rml_batches)[plausible_mask]
        log_posterior = -energy[plausible_mask] - history.log_evidence
        missed_counts = np.array(
            [
                np.sum(log_posterior - q.compute_log_density(rml_samples) > max_log_weight)
                for q in history.proposals
            ]
        )
        efficiency, peak_log_weights = history.evaluate_proposals()
        scores = efficiency * (missed_counts <= len(rml_samples) // 150)
        best = int(np.argmax(scores)) if scores.any() else len(scores) - 1
        result = AmisResult(
            fits[best],
            history.proposals[best],
            float(scores[best]),
            history.z,
            history.log_weights,
            rml_samples,
        )
        on_round(result)
        relaxation = np.clip(np.sqrt(len(history.z) / RELAXATION_POINT_COUNT), 1, 3)
        is_efficient = scores[best] > TARGET_EFFICIENCY / relaxation
        if is_efficient and peak_log_weights[best] < max_log_weight + np.log(relaxation):
            break
        if (
            len(scores) >= MAX_STALLED_ROUNDS + len(rml_batches)
            and _has_stalled(efficiency)
            and _has_stalled(scores)
        ):
            break
        # A few RML samples can miss a gap by chance, so in few dimensions one large weight triggers
        # another batch.
        may_have_gap = not scores[-1] or (
            peak_log_weights[-1] > max_log_weight and dim * len(rml_batches) <= 4
        )
        outliers = rml_samples[
            log_posterior - proposal.compute_log_density(rml_samples) > max_log_weight + 3
        ]
        if may_have_gap and len(rml_batches) < len(RML_BATCH_SIZES) and dim <= MAX_RML_DIM:
            rml_batches.append(sample_rml(RML_BATCH_SIZES[len(rml_batches)]))
            energies.append(posterior.compute_energy(rml_batches[-1]))
            plausible_mask = history.find_plausible(np.concatenate(energies))
            rml_samples = np.concatenate(rml_batches)[plausible_mask]
        fit = _refit_history(
            fits[-1], history, rml_samples if len(rml_batches) > 1 else rml_samples[:0], rng
        )
        fits.append(_add_outlier_components(fit, outliers))
    return result


def _add_outlier_components(fit: Mixture, outliers: Floats) -> Mixture:
    """Return `fit` with a small component at up to four `outliers` too distant for EM to reach."""
    distance = np.linalg.norm(fit.standardise_points(outliers), axis=1)
    distant = np.flatnonzero(distance.min(axis=0) > np.sqrt(fit.dim) + 4)[:4]
    if not distant.size or len(fit) >= MAX_COMPONENTS:
        return fit
    components = Mixture(
        outliers[distant], fit.factors[distance[:, distant].argmin(axis=0)], np.zeros(len(distant))
    )
    return Mixture.from_mixtures((1.0, fit), (0.02 * len(distant), components))


def _has_stalled(scores: Floats) -> bool:
    """Return whether the last `MAX_STALLED_ROUNDS` `scores` improve on the rest by at most 10%."""
    return bool(scores[-MAX_STALLED_ROUNDS:].max() <= 1.1 * scores[:-MAX_STALLED_ROUNDS].max())


def _refit_history(
    fit: Mixture, history: _History, rml_samples: Floats, rng: np.random.Generator
) -> Mixture:
    """Return `fit` refitted to the weighted points of `history` and to `rml_samples`.

    The largest weights are clipped, so that a few points cannot dominate.
    """
    log_weights = history.log_weights
    ranked = np.sort(log_weights[np.isfinite(log_weights)])[::-1]
    target_ess, rank = 0.15 * len(ranked) / fit.dim**0.5, 0
    while compute_kish_ess(
        np.minimum(log_weights, ranked[rank])
    ) < target_ess and 2 * rank + 1 < len(ranked):
        rank = 2 * rank + 1
    index, copies = np.unique(
        resample_indices(np.minimum(log_weights, ranked[rank]), MAX_FITTED_POINTS, rng),
        return_counts=True,
    )
    weights = copies * copies.sum() / np.sum(copies**2)
    rml_weight = max(RML_WEIGHT_FRACTION * weights.sum() / max(len(rml_samples), 1), 1.0)
    weights = np.r_[weights, np.full(len(rml_samples), min(rml_weight, 2.0))]
    return refit_mixture(fit, np.vstack([history.z[index], rml_samples]), weights, split_rounds=3)
