"""Fitting a normal mixture to weighted points, by EM and by splitting components.

Each update is made in the component's own standard coordinates. It is therefore as accurate for a
width of 1e-9 as for 1, and a noisy estimate can be shrunk towards zero change.
"""

import numpy as np

from retrodict.numerics.arrays import Floats
from retrodict.probability.mixture import Mixture, compute_logsumexp

MAX_COMPONENTS = 96


def refit_mixture(mixture: Mixture, z: Floats, weights: Floats, split_rounds: int = 2) -> Mixture:
    """Return `mixture` fitted to the rows of `z`, whose `weights` sum to their effective number."""
    mixture = _run_em(mixture, z, weights, 3)
    for _ in range(split_rounds):
        components, offsets = [], mixture.standardise_points(z)
        responsibilities = _compute_responsibilities(mixture, offsets)[0] * weights
        free_slots = max(MAX_COMPONENTS - len(mixture), 0)
        for k, (mean, factor) in enumerate(zip(mixture.means, mixture.factors, strict=True)):
            member_mask = responsibilities[k] > 1e-2 * weights
            standardised = (
                _split_component(
                    offsets[k].T[member_mask], responsibilities[k, member_mask], factor
                )
                if free_slots
                else None
            )
            free_slots -= standardised is not None
            standardised = standardised or Mixture.build_standard_normal(mixture.dim)
            transformed = Mixture(
                mean + standardised.means @ factor.T,
                factor @ standardised.factors,
                standardised.log_weights,
            )
            components.append((np.exp(mixture.normalised_log_weights[k]), transformed))
        if len(extended := Mixture.from_mixtures(*components)) == len(mixture):
            break
        mixture = _run_em(extended, z, weights, 3)
    return mixture


def _compute_responsibilities(mixture: Mixture, offsets: Floats) -> tuple[Floats, Floats]:
    """Return the responsibilities, shape (components, count), and each point's log-density."""
    log_terms = mixture.compute_log_terms(offsets)
    log_density = compute_logsumexp(log_terms)
    return np.exp(log_terms - log_density), log_density


def _run_em(mixture: Mixture, z: Floats, weights: Floats, iterations: int) -> Mixture:
    """Return `mixture` after `iterations` EM iterations on the weighted rows of `z`."""
    for _ in range(iterations):
        offsets = mixture.standardise_points(z)
        mixture = _update_components(
            mixture, offsets, _compute_responsibilities(mixture, offsets)[0] * weights
        )
    return mixture


def _update_components(mixture: Mixture, offsets: Floats, responsibilities: Floats) -> Mixture:
    """Return the mixture after the M step, with James–Stein shrinkage of each change."""
    dim, counts = mixture.dim, responsibilities.sum(axis=1)
    retained_mask = counts > min(1e-4, 0.5 / len(mixture)) * counts.sum()
    offsets, counts = offsets[retained_mask], counts[retained_mask, None, None]
    responsibilities = responsibilities[retained_mask, None] / counts
    mean = (offsets * responsibilities).sum(axis=2, keepdims=True)
    centred = offsets - mean
    change = (centred * responsibilities) @ centred.swapaxes(1, 2) - np.eye(dim)

    def shrink_estimate(estimate: Floats, noise_dof: int) -> Floats:
        """Return `estimate` shrunk towards zero; zero if it is within its sampling noise."""
        squared_norm = (estimate**2).sum(axis=(1, 2), keepdims=True)
        return estimate * np.clip(
            1 - noise_dof / (counts * squared_norm + 1e-300), 0, counts / (counts + dim)
        )

    values, axes = np.linalg.eigh(np.eye(dim) + shrink_estimate(change, dim * (dim + 1)))
    root = axes * np.sqrt(np.maximum(values, 1e-4))[:, None]
    means = (
        mixture.means[retained_mask]
        + (mixture.factors[retained_mask] @ shrink_estimate(mean, dim))[..., 0]
    )
    return Mixture(means, mixture.factors[retained_mask] @ root, np.log(counts.ravel()))


def _split_component(y: Floats, weights: Floats, factor: Floats) -> Mixture | None:
    """Return two components for the standardised points `y`, or None if one is sufficient.

    The pair must improve on a standard normal's log-likelihood by more than a complexity penalty.
    """
    dim, count = y.shape[1], weights.sum()
    parameter_count = (dim + 1) * (dim + 2) / 2
    if count < 4 * parameter_count:
        return None
    # Split along the longest axis, or the direction of most skewness or most excess kurtosis.
    excess = weights * ((y * y).sum(axis=1) - dim - 2)
    values, axes = np.linalg.eigh((y.T * excess) @ y)
    directions = [np.linalg.svd(factor)[2][0], excess @ y, axes[:, np.abs(values).argmax()]]
    single = Mixture.build_standard_normal(dim)
    best, best_score = None, weights @ single.compute_log_density(y) + 1.5 * parameter_count
    offsets = np.broadcast_to(y.T, (2, *y.T.shape))
    for direction in directions[: 1 if dim == 1 else None]:
        positive_mask = y @ direction > 0
        side_weights = np.array([positive_mask, ~positive_mask]) * weights
        if side_weights.sum(axis=1).min() < dim + 2:
            continue
        pair = _run_em(
            _update_components(
                Mixture.from_mixtures((0.5, single), (0.5, single)), offsets, side_weights
            ),
            y,
            weights,
            4,
        )
        if len(pair) == 2 and (score := weights @ pair.compute_log_density(y)) > best_score:
            best, best_score = pair, score
    return best
