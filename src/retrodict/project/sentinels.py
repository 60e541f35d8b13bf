"""Numbers such as -9999, which loggers and agencies write for a missing value."""

from collections.abc import Sequence

import numpy as np

from retrodict.models.no_data import NoDataValues
from retrodict.numerics.arrays import Flags, Floats

MIN_SENTINEL = 99  # a declared value of smaller magnitude, such as 0, applies only to observations
MIN_FILL_VALUE = 1e19
# A common sentinel is a measurement if another value is within this factor of it.
MAX_RATIO_IF_NEGATIVE, MAX_RATIO_IF_POSITIVE, MAX_RATIO_IF_FILL = 2.0, 5.0, 1e3

_NINES = [float("9" * count + end) for count in range(3, 10) for end in ("", ".9", ".99", ".999")]
_FILL_VALUES = [
    1e20,
    1e30,
    1e32,
    1e35,
    1e36,
    1e37,
    1e38,
    1e99,
    9.96921e36,
    1.70141e38,
    3.4028235e38,
]
_NEGATIVE = [
    99,
    99.9,
    99.99,
    777,
    888,
    999.25,
    6999,
    7777,
    7999,
    8888,
    9998,
    32767,
    32768,
    2**31,
    3.4e38,
]
_COMMON = NoDataValues(
    [*_NINES, *_FILL_VALUES, *(-value for value in (*_NINES, *_FILL_VALUES, *_NEGATIVE))]
)


def find_sentinels(
    values: Floats, declared: Sequence[float] | None, is_observed: bool
) -> tuple[Flags, Flags]:
    """Return the masks of the missing `values`, and of the common sentinels that seem measured.

    `declared` are the numbers in the key `missing`; None turns the common sentinels off. In a
    column that is not observed, such as a time, only the negative ones count.
    """
    if declared is None:
        return np.zeros(len(values), bool), np.zeros(len(values), bool)
    missing_mask = np.isin(values, [x for x in declared if is_observed or abs(x) >= MIN_SENTINEL])
    suspect_mask = _COMMON.find_entries(values) | (values <= -1e30)
    suspect_mask &= ~missing_mask & (is_observed | (values < 0))
    measurements = values[~suspect_mask & ~missing_mask & ~np.isnan(values)]
    measurements = np.r_[-np.inf, np.sort(measurements) if suspect_mask.any() else [], np.inf]
    sentinels = []
    for value in np.unique(values[suspect_mask]).tolist():
        limit = MAX_RATIO_IF_NEGATIVE if value < 0 else MAX_RATIO_IF_POSITIVE
        limit = MAX_RATIO_IF_FILL if abs(value) >= MIN_FILL_VALUE else limit
        index = np.searchsorted(measurements, value)
        ratios = [other / value for other in measurements[index - 1 : index + 1].tolist()]
        is_plausible = any(1 / limit <= ratio <= limit for ratio in ratios)
        if not is_plausible and (measurements.size > 2 or value < 0):
            sentinels.append(value)
    missing_mask |= np.isin(values, sentinels)
    return missing_mask, suspect_mask & ~missing_mask & (values < 0)
