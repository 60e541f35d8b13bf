"""Convergence diagnostics: R-hat and effective sample size (Vehtari et al. 2021).

The estimators equal ArviZ's to round-off, but are vectorised over scalars, of which a field has
thousands. They take `series` of shape (scalars, chains, draws).
"""

from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
from numpy import fft
from scipy.special import ndtri

from retrodict.numerics.arrays import Flags, Floats
from retrodict.storage.scratch import iter_scalar_chunks

MIN_DRAWS = 8  # in a chain, for any estimate


def standardise_draws(x: Floats) -> tuple[Floats, Floats]:
    """Return `x` (chains, draws, dim) as series (dim, chains, draws) in [−1, 1], and the scales."""
    centred = x - x[:1, :1]
    scale = np.abs(centred).max(axis=(0, 1))
    return np.ascontiguousarray(np.moveaxis(centred / np.where(scale > 0, scale, 1), -1, 0)), scale


def find_stuck_scalars(series: Floats) -> Flags:
    """Return a mask of the scalars of `series` in which a chain is constant or too short."""
    return (np.ptp(series, axis=-1) == 0).any(axis=-1) | (series.shape[-1] < MIN_DRAWS)


class ConvergenceLimits(Protocol):
    """The thresholds of a `ConvergencePolicy` that samplers apply."""

    @property
    def max_rhat(self) -> float: ...
    @property
    def max_outlier_rhat(self) -> float: ...
    @property
    def max_sd_error(self) -> float: ...
    @property
    def min_weight_efficiency(self) -> float: ...


class Diagnostics(NamedTuple):
    """ESS and R-hat of each scalar. A stuck chain gives ESS 0 and an infinite R-hat."""

    ess_bulk: Floats
    ess_tail: Floats
    rhat: Floats

    @property
    def min_ess(self) -> float:
        return float(min(self.ess_bulk.min(), self.ess_tail.min()))

    def has_converged(self, target_ess: float, limits: ConvergenceLimits) -> bool:
        """Return whether every scalar has `target_ess`, and R-hat is within `limits`."""
        return self.min_ess >= target_ess and self.is_rhat_within(limits)

    def is_rhat_within(self, limits: ConvergenceLimits) -> bool:
        """Return whether R-hat <= `max_rhat`; for 1% of over 100 scalars, `max_outlier_rhat`."""
        max_outlier_count = self.rhat.size // 100 if self.rhat.size > 100 else 0
        outlier_count = (self.rhat > limits.max_rhat).sum()
        return bool(
            outlier_count <= max_outlier_count and self.rhat.max() <= limits.max_outlier_rhat
        )


def _split_chains(series: Floats) -> Floats:
    """Return `series` with each chain split into two chains of half the length."""
    half = series.shape[-1] // 2
    return np.concatenate([series[..., :half], series[..., -half:]], axis=1, dtype=float)


@lru_cache(maxsize=1)
def _tabulate_scores(count: int) -> Floats:
    """Return the normal scores of the ranks 1, 1.5, 2, …, `count`."""
    return ndtri((np.arange(2, 2 * count + 1) / 2 - 3 / 8) / (count + 1 / 4))


def _compute_normal_scores(series: Floats) -> Floats:
    """Return the rank-normalised `series`. Ties, which rejections cause, get their mean rank."""
    flat = series.reshape(len(series), -1)
    count = flat.shape[1]
    order = (flat.argsort(axis=1) + count * np.arange(len(flat))[:, None]).ravel()
    ordered = flat.ravel()[order]
    new_value_mask = np.r_[True, ordered[1:] != ordered[:-1]]
    new_value_mask[::count] = True
    run_starts = np.flatnonzero(new_value_mask)
    run_lengths = np.diff(run_starts, append=flat.size)
    scores = np.empty(flat.size)
    scores[order] = np.repeat(
        _tabulate_scores(count)[2 * (run_starts % count) + run_lengths - 1], run_lengths
    )
    return scores.reshape(series.shape)


def _find_fft_length(min_length: int) -> int:
    """Return a length of at least `min_length` that has only small prime factors."""
    return min(
        odd << (-(-min_length // odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15, 25, 27, 45)
    )


def _compute_ess(halves: Floats) -> Floats:
    """Return the ESS of the split chains `halves`, by Geyer's initial monotone sequence."""
    _, chains, draws = halves.shape
    means, length = halves.mean(axis=-1), _find_fft_length(2 * draws)
    spectrum = fft.rfft(halves - means[..., None], length).view(float)
    power = np.einsum("scf,scf->sf", spectrum, spectrum)
    covariance = fft.irfft(power[:, ::2] + power[:, 1::2], length)[:, :draws] / (chains * draws)
    pooled = covariance[:, :1] + means.var(axis=1, ddof=1)[:, None]
    rho = 1 - (covariance[:, :1] * draws / (draws - 1) - covariance) / np.maximum(pooled, 1e-300)
    rho[:, 0] = 1
    last_pair = max((draws - 3) // 2, 0)
    pairs = rho[:, : 2 * last_pair + 1 : 2] + rho[:, 1 : 2 * last_pair + 2 : 2]
    positive_mask = np.logical_and.accumulate(pairs > 0, axis=1) & (
        np.arange(last_pair + 1) < last_pair
    )
    rows, end = np.arange(len(rho)), positive_mask.sum(axis=1)
    tail_term = np.where(
        pairs[rows, end] < 0, np.maximum(rho[rows, 2 * end], 0), rho[rows, 2 * end]
    )
    tau = 2 * (np.minimum.accumulate(pairs, axis=1) * positive_mask).sum(axis=1) - 1 + tail_term
    tau = np.maximum(tau, 1 / np.log10(chains * draws))
    return chains * draws / np.where(pooled[:, 0] > 0, tau, 1)


def _compute_rhat(halves: Floats) -> Floats:
    """Return R-hat for each scalar of the split chains `halves`."""
    draws, within = halves.shape[-1], halves.var(axis=-1, ddof=1).mean(axis=1)
    between = halves.mean(axis=-1).var(axis=1, ddof=1)
    return np.sqrt(between / np.maximum(within, 1e-300) + (draws - 1) / draws)


def compute_mean_ess(series: Floats) -> Floats:
    """Return the ESS of the mean of each scalar in `series`."""
    return _compute_ess(_split_chains(np.ascontiguousarray(series)))


def compute_quantiles(sorted_rows: Floats, probabilities: Floats | list[float]) -> Floats:
    """Return the quantiles of `sorted_rows` at `probabilities`, shape (probabilities, scalars)."""
    position = np.multiply(probabilities, sorted_rows.shape[1] - 1)
    low = sorted_rows[:, np.floor(position).astype(int)]
    high = sorted_rows[:, np.ceil(position).astype(int)]
    return (low + position % 1 * (high - low)).T


def compute_quantile_ess(series: Floats, thresholds: Floats) -> Floats:
    """Return the ESS of the probability that each scalar is at most its entry of `thresholds`."""
    return compute_mean_ess(series <= thresholds[:, None, None])  # type: ignore[arg-type]


def _diagnose_block(x: Floats) -> Floats:
    """Return bulk ESS, tail ESS and R-hat, shape (3, dim), of draws (chains, draws, dim)."""
    series, _ = standardise_draws(x)
    valid_mask = ~find_stuck_scalars(series) & np.isfinite(series).all(axis=(1, 2))
    statistics = np.repeat([[0.0], [0.0], [np.inf]], len(series), axis=1)
    if valid_mask.any():
        series = series[valid_mask]
        low, high = compute_quantiles(np.sort(series.reshape(len(series), -1)), [0.05, 0.95])
        halves = _split_chains(series)
        (median,) = compute_quantiles(np.sort(halves.reshape(len(series), -1)), [0.5])
        scores, folded = map(
            _compute_normal_scores, (halves, np.abs(halves - median[:, None, None]))
        )
        statistics[:, valid_mask] = (
            _compute_ess(scores),
            np.minimum(compute_quantile_ess(series, low), compute_quantile_ess(series, high)),
            np.maximum(_compute_rhat(scores), _compute_rhat(folded)),
        )
    return statistics


def compute_diagnostics(x: Floats) -> Diagnostics:
    """Return bulk and tail ESS and rank-normalised R-hat of the draws `x` (chains, draws, dim)."""
    return Diagnostics(*np.hstack([_diagnose_block(block) for block in iter_scalar_chunks(x)]))


def _estimate_sd_errors(x: Floats) -> Floats:
    """Return the relative error of each sd in one block of scalars; 0 if stuck or not finite."""
    series, _ = standardise_draws(x)
    errors = np.zeros(len(series))
    if (valid_mask := ~find_stuck_scalars(series) & np.isfinite(series).all(axis=(1, 2))).any():
        squares = (series[valid_mask] - series[valid_mask].mean(axis=(1, 2), keepdims=True)) ** 2
        variation = squares.std(axis=(1, 2)) / squares.mean(axis=(1, 2))
        errors[valid_mask] = variation / (2 * np.sqrt(compute_mean_ess(squares)))
    return errors


def estimate_sd_errors(x: Floats) -> Floats:
    """Return the relative Monte Carlo error of each sd, from draws (chains, draws, dim)."""
    return np.concatenate([_estimate_sd_errors(block) for block in iter_scalar_chunks(x)])


def estimate_pareto_k(log_weights: Floats) -> float:
    """Return the Pareto shape of the weights' tail. Estimates are unreliable above 0.7."""
    weights = np.sort(np.exp(log_weights - log_weights.max()))
    if weights[-int(min(len(weights) / 5, 3 * np.sqrt(len(weights))))] > 0.5:
        return 0.0  # the whole tail is within a factor of two, so a fit is meaningless
    from arviz_stats.base import array_stats  # the import takes a second

    return float(array_stats.pareto_khat(weights[None], r_eff=1.0, tail="right"))
