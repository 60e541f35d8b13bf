"""Values of a forecast that lie apart from its other draws, as a scaled no-data value does.

A valid constant can be isolated too: zero, a fixed cost, a level of an indicator. Such a constant
is usually round, or lies between zero and the other draws, or has no varying draws beside it.
"""

import numpy as np

from retrodict.numerics.arrays import Flags, Floats

MAX_CODES = 2  # distinct no-data values of one entry, as for dry cells and inactive cells
MIN_GAP = 3.0  # between an isolated value and the other draws, relative to their range
MIN_RATIO, MIN_RATIO_IF_ROUND = 10.0, 1e3  # of its magnitude to the largest of theirs
ROUND_DIGITS = 3
FLOAT32_TOLERANCE = 1.2e-7  # relative


def has_few_digits(values: Floats, digit_count: int) -> Flags:
    """Return the mask of the nonzero `values` with at most `digit_count` significant digits."""
    mantissas = _compute_mantissas(values, digit_count)
    return np.abs(mantissas - mantissas.round()) <= FLOAT32_TOLERANCE * mantissas


def _compute_mantissas(values: Floats, digit_count: int) -> Floats:
    """Return the magnitudes of `values`, scaled to `digit_count` digits before the point."""
    return np.abs(values) / 10.0 ** (np.floor(np.log10(np.abs(values))) + 1 - digit_count)


def _is_isolated(values: Floats, low: Floats, high: Floats) -> Flags:
    """Return which `values` look like codes beside other draws that span [`low`, `high`]."""
    magnitude = np.maximum(np.abs(low), np.abs(high))
    ratio = np.abs(values) / magnitude
    has_gap = np.maximum(low - values, values - high) > MIN_GAP * (high - low)
    has_opposite_sign = np.where(values < 0, low >= 0, high <= 0)
    is_round = has_few_digits(values, ROUND_DIGITS)
    is_round &= _compute_mantissas(values, ROUND_DIGITS).round() != 10**ROUND_DIGITS - 1
    is_large = ratio > np.where(is_round, MIN_RATIO_IF_ROUND, MIN_RATIO)
    is_code = np.where(
        is_round | (low == high), has_opposite_sign & is_large, has_opposite_sign | is_large
    )
    return is_code & has_gap & (low <= high) & (magnitude > 0) & (values != 0)


def _find_lowest_values(draws: Floats, is_regular: Flags) -> Floats:
    """Return each column's `MAX_CODES` + 1 lowest distinct regular values, padded with infinity."""
    lowest = [draws.min(axis=0, where=is_regular, initial=np.inf)]
    for _ in range(MAX_CODES):
        lowest.append(draws.min(axis=0, where=is_regular & (draws > lowest[-1]), initial=np.inf))
    return np.array(lowest)


def find_isolated_values(draws: Floats, is_regular: Flags) -> Flags:
    """Return the mask of the isolated values in `draws`, shape (count, entries).

    Only the values in the mask `is_regular` are compared.
    """
    lowest = _find_lowest_values(draws, is_regular)
    highest = -_find_lowest_values(-draws, is_regular)
    lower, upper = lowest[0], highest[0]
    for low_count, high_count in np.ndindex(MAX_CODES + 1, MAX_CODES + 1):
        if not 0 < low_count + high_count <= MAX_CODES:
            continue
        low, high = lowest[low_count], highest[high_count]
        with np.errstate(all="ignore"):
            extremes = np.vstack([lowest[:low_count], highest[:high_count]])
            is_split = _is_isolated(extremes, low, high).all(axis=0)
        lower = np.where(is_split, np.maximum(lower, low), lower)
        upper = np.where(is_split, np.minimum(upper, high), upper)
    return is_regular & ((draws < lower) | (draws > upper))


def select_repeated_values(draws: Floats, mask: Flags) -> Floats:
    """Return the distinct values in `mask` that one entry of `draws` has in two or more rows."""
    ordered = np.sort(np.where(mask, draws, np.nan)[:, mask.any(axis=0)], axis=0)
    return np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
