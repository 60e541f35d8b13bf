"""The prediction at which each datum's log-density peaks, and the width of that peak.

Nothing is assumed of the predictions' units: they may be means, probabilities or logits.
"""

from collections.abc import Callable, Iterator

import numpy as np

from retrodict.numerics.arrays import Floats

MAX_ITERATIONS = 80
MIN_GAIN = 0.02  # of the log-density, for which the search moves. It ends a monotone ascent.
WIDTH_DROP = 2.0  # of the log-density, which a normal one has at two standard deviations

# From flat predictions, shape (count, data), to each datum's log-density.
Densities = Callable[[Floats], Floats]


def _iter_candidates(data: Floats) -> Iterator[Floats | float]:
    """Yield predictions that may lie in the support of `data`, the most plausible first."""
    yield from (data, 0.5, 1.0, 0.0, -1.0, data / 2, 2 * data)
    for exponent in sorted(range(-12, 13), key=abs):
        for offset in (10.0**exponent, -(10.0**exponent)):
            yield from (data + offset, offset)


def find_support(evaluate: Densities, data: Floats) -> Floats:
    """Return a prediction with a finite log-density for each of `data`; NaN if none is found."""
    predictions, pending_mask = data.copy(), np.ones(len(data), bool)
    for candidate in _iter_candidates(data):
        predictions = np.where(pending_mask, candidate, predictions)
        pending_mask = ~np.isfinite(evaluate(predictions[None])[0])
        if not pending_mask.any():
            break
    return np.where(pending_mask, np.nan, predictions)


def _search_pattern(
    evaluate: Densities, start: Floats, steps: Floats, min_gain: float
) -> tuple[Floats, Floats]:
    """Return the peaks and their widths by a pattern search. The width is NaN if it diverges.

    A datum moves where that gains `min_gain`. Otherwise its step doubles or halves, until it
    brackets the distance at which the log-density falls by `WIDTH_DROP`.
    """
    peaks, values = start.copy(), evaluate(start[None])[0]
    widths, previous_factors = np.full(len(start), np.nan), np.ones(len(start))
    for _ in range(MAX_ITERATIONS):
        sides = evaluate(np.array([peaks + steps, peaks - steps]))
        changes = np.where(np.isfinite(sides), sides - values, np.nan)
        gains, drops = np.fmax(*changes), np.nan_to_num(-np.fmin(*changes), nan=np.inf)
        moves = np.isnan(widths) & (gains > min_gain)
        peaks = np.where(moves, peaks + np.where(changes[0] == gains, steps, -steps), peaks)
        values = np.where(moves, values + gains, values)
        factors = np.where(drops > WIDTH_DROP, 0.5, 2.0)
        is_bracketed = np.isnan(widths) & ~moves & (factors * previous_factors == 1)
        widths = np.where(is_bracketed, steps / np.sqrt(2 * np.clip(drops, 0.5, 8)), widths)
        if not np.isnan(widths).any():
            break
        steps, previous_factors = steps * np.where(moves, 2, factors), np.where(moves, 1, factors)
    return peaks, widths


def find_peaks(evaluate: Densities, start: Floats, data: Floats) -> tuple[Floats, Floats]:
    """Return the best prediction for each of `data`, and its equivalent standard deviation.

    `start` must be in the support. It is returned where the log-density has no maximum.
    """
    spread = data.std() or np.abs(data).max() or 1.0
    steps = 0.1 * np.where(start == 0, spread, np.minimum(np.abs(start), spread))
    peaks, widths = _search_pattern(evaluate, start, steps, MIN_GAIN)
    if (diverged_mask := np.isnan(widths)).any():
        peaks = np.where(diverged_mask, start, peaks)
        widths = np.where(diverged_mask, _search_pattern(evaluate, peaks, steps, np.inf)[1], widths)
    return peaks, np.where(widths > 0, widths, spread)
