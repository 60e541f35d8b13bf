"""No-data values: numbers such as -9999 and 1e30 that a simulator writes where it has no result.

Whether a value is one depends only on that value and on fixed reference values, never on the order
of the solves. So workers and resumed runs agree.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from retrodict.errors import InputError
from retrodict.models.gaps import UNDEFINED_OUTPUT
from retrodict.models.isolated_values import (
    MAX_CODES,
    find_isolated_values,
    has_few_digits,
    select_repeated_values,
)
from retrodict.numerics.arrays import Array, Flags, Floats, validate_finite
from retrodict.numerics.backend import get_backend

NoDataArgument: TypeAlias = Literal["auto"] | float | Sequence[float] | None
NoData: TypeAlias = Literal["auto"] | tuple[float, ...]

LARGE_VALUE = 1e10  # from this magnitude, a value may have been rounded to float32 and printed
HUGE_VALUE = 1e19  # from this magnitude, any round number among a forecast's draws is suspect
LARGE_VALUE_TOLERANCE = 1.2e-7  # relative
MAX_RATIO, MAX_RATIO_IF_LARGE = 2.0, 1e3  # between a legitimate value and some reference value
MAX_NOISE_DISTANCE = 6.0  # between a legitimate output and some datum, in standard deviations
MIN_FORECAST_GAP = 0.1  # between a no-data value and the other draws, relative to that value
ROUND_FORECASTS = (1e6, 1e7)  # valid, although 999999.99 and 9999999.9 round to them in float32
MAX_HASHED_OUTPUTS = 64  # up to this size, a set lookup is faster than NumPy's comparisons

_MAGNITUDES = [
    *(float("9" * count + end) for count in range(3, 10) for end in ("", ".9", ".99")),
    *(999.25, 999.999, 9999.25, 9999.999, 9998, 777, 888, 7777, 8888, 88888),
    *(2**15 - 1, 2**15, 2**31 - 1, 2**31),  # limits of integer types
    *(float(f"1e{exponent}") for exponent in (*range(10, 39), 99, 100, 300, 308)),
    *(2e30, 3e30, 9.999e20, 9.99e33),  # MODFLOW, GRIB, GrADS
    *(9.96921e36, 1.70141e38),  # netCDF, Surfer
    *(3.4e38, 3.40282e38, 3.402823e38, float(np.finfo(np.float32).max), np.finfo(float).max),
]
COMMON_VALUES = np.array([*_MAGNITUDES, *(-value for value in _MAGNITUDES), -99, -99.9, -99.99])


def validate_no_data(value: Any) -> NoData:
    """Return a `no_data=` argument as "auto" or as a tuple, which is empty if there are none."""
    if isinstance(value, str) and value == "auto":
        return "auto"
    if value is None or value is False or (isinstance(value, list | tuple) and not value):
        return ()
    if isinstance(value, str | bool):
        raise InputError(
            f'no_data must be "auto", a number, a list of numbers or an empty list, not {value!r}.'
        )
    return tuple(validate_finite(value, "no_data").ravel().tolist())


class NoDataValues:
    """A set of no-data values, each also as rounded to float32.

    `typical_value` is a typical valid output. It affects only the speed of a search. `gap_mask`
    marks any flat outputs whose datum is missing, and which therefore need no result.
    """

    def __init__(
        self,
        values: Sequence[float] | Floats,
        typical_value: float = 0.0,
        gap_mask: Flags | None = None,
    ) -> None:
        self.gap_mask = gap_mask
        exact = np.asarray(values, float)
        with np.errstate(over="ignore"):
            rounded = exact[np.abs(exact) < LARGE_VALUE].astype(np.float32)
            self.values = np.unique(np.r_[exact, rounded[rounded != 0]])
            magnitudes = np.abs(self.values)
            tolerance = np.where(magnitudes < LARGE_VALUE, 0, LARGE_VALUE_TOLERANCE * magnitudes)
            bounds = np.array([self.values - tolerance, self.values + tolerance])
        self._lower, self._upper = np.nan_to_num(bounds)
        # Capped, so that the square does not overflow.
        self._min_square = float(np.abs([self._lower, self._upper]).min(initial=1e150)) ** 2
        # No value of the set lies in this open interval.
        index = np.searchsorted(self.values, typical_value)
        self._valid_range = np.r_[-np.inf, self._upper][index], np.r_[self._lower, np.inf][index]

    def __bool__(self) -> bool:
        return bool(self.values.size) or self.gap_mask is not None

    @cached_property
    def _float32_values(self) -> frozenset[float]:
        with np.errstate(over="ignore"):
            grid = self._lower + np.linspace(0, 1, 9)[:, None] * (self._upper - self._lower)
            return frozenset(grid.astype(np.float32).ravel().tolist())

    def find_entries(self, outputs: Floats) -> Flags:
        """Return the mask of the entries of `outputs` that are in the set."""
        mask = np.asarray((outputs <= self._valid_range[0]) | (outputs >= self._valid_range[1]))
        if mask.any():
            candidates = outputs[mask]
            index = np.searchsorted(self._lower, candidates, side="right")
            mask[mask] = (index > 0) & (candidates <= np.r_[-np.inf, self._upper][index])
        return mask

    def match_entries(self, outputs: Array) -> Array:
        """Return `find_entries` of NumPy or JAX `outputs`."""
        if isinstance(outputs, np.ndarray):
            return self.find_entries(outputs)
        return ((outputs[..., None] >= self._lower) & (outputs[..., None] <= self._upper)).any(-1)

    def fill_gaps(self, outputs: Array) -> Array:
        """Return flat `outputs` with `UNDEFINED_OUTPUT` at the gaps without a result. Traceable."""
        if self.gap_mask is None:
            return outputs
        xp = get_backend(outputs).xp
        undefined_mask = ~xp.isfinite(outputs) | self.match_entries(outputs)
        return xp.where(self.gap_mask & undefined_mask, UNDEFINED_OUTPUT, outputs)

    def find_first(self, outputs: Floats) -> float | None:
        """Return the first of the flat `outputs` that is in the set, or None."""
        if np.vdot(outputs, outputs) < self._min_square:  # the quickest test, and the usual case
            return None
        if outputs.size <= MAX_HASHED_OUTPUTS and self._float32_values.isdisjoint(
            outputs.astype(np.float32).tolist()
        ):
            return None
        matches = outputs[self.find_entries(outputs)]
        return float(matches[0]) if matches.size else None

    def mask_traced(self, outputs: Array) -> Array:
        """Return the flat JAX `outputs` after `fill_gaps`, or all NaN if any is in the set."""
        import jax
        import jax.numpy as jnp

        outputs = self.fill_gaps(outputs)
        values = jax.lax.stop_gradient(outputs)
        is_outside = ((values <= self._valid_range[0]) | (values >= self._valid_range[1])).any()
        is_no_data = jax.lax.cond(
            is_outside, lambda v: self.match_entries(v).any(), lambda _: jnp.array(False), values
        )
        return outputs + jnp.where(is_no_data, jnp.nan, 0.0)


_COMMON = NoDataValues(COMMON_VALUES)


def _has_similar_magnitude(value: float, references: Floats) -> Flags:
    """Return the mask of the `references` with the sign of `value` and about its magnitude."""
    limit = MAX_RATIO if abs(value) < LARGE_VALUE else MAX_RATIO_IF_LARGE
    ratios = references / value
    return (ratios >= 1 / limit) & (ratios <= limit)


def select_output_no_data(no_data: NoData, data: Floats, noise_sd: Floats) -> NoDataValues:
    """Return the declared values; for "auto", the common ones that are far from every datum.

    `data` and `noise_sd` are flat, and a datum may be NaN. An output at such a value has a
    negligible likelihood in any case, so a legitimate one that is rejected removes no posterior
    mass.
    """
    gap_mask = np.isnan(data) if np.isnan(data).any() else None
    if gap_mask is not None:
        data, noise_sd = data[~gap_mask], noise_sd[~gap_mask]
    typical_value = float(np.median(data))
    if no_data != "auto":
        return NoDataValues(no_data, typical_value, gap_mask)
    reach = MAX_NOISE_DISTANCE * noise_sd
    limit = (np.abs(data) + reach).max()
    values = [
        value
        for value in COMMON_VALUES.tolist()
        if abs(value) / (MAX_RATIO if abs(value) < LARGE_VALUE else MAX_RATIO_IF_LARGE) > limit
        or not (_has_similar_magnitude(value, data) | (np.abs(data - value) <= reach)).any()
    ]
    return NoDataValues(values, typical_value, gap_mask)


def find_forecast_no_data(no_data: NoData, draws: Floats, data: Floats) -> Flags:
    """Return the mask of the no-data values in a forecast's `draws`, shape (count, entries).

    The rows must be of distinct parameters. For "auto", a value counts if it is a common one, or if
    it is isolated and repeats exactly, as a common one does after a change of units.
    """
    if no_data != "auto":
        return NoDataValues(no_data).find_entries(draws)
    mask = _find_common_values(draws, data)
    is_isolated = find_isolated_values(draws, ~mask & np.isfinite(draws))
    if not (codes := select_repeated_values(draws, is_isolated)).size:
        return mask
    is_code = np.isin(draws, codes)
    has_other_values = (~is_code & ~mask & np.isfinite(draws)).any(axis=0)
    return mask | (is_code & (is_isolated | ~has_other_values))


def _find_common_values(draws: Floats, data: Floats) -> Flags:
    """Return the mask of the common values that no other draw of their entry comes close to.

    If the entry has no others, the forecast's other entries are the reference, or else the `data`.
    """
    mask = _COMMON.find_entries(draws) | _find_huge_outliers(draws)
    mask[mask] = ~np.isin(draws[mask], ROUND_FORECASTS)
    if not mask.any():
        return mask
    is_regular = ~mask & np.isfinite(draws)
    fallback = draws[is_regular] if is_regular.any() else data.ravel()
    for value in np.unique(draws[mask]).tolist():
        columns = np.flatnonzero((draws == value).any(axis=0))
        block, regular = draws[:, columns], is_regular[:, columns]
        is_close = regular & _has_similar_magnitude(value, block)
        if abs(value) < LARGE_VALUE:
            highest = block.max(axis=0, where=regular, initial=-np.inf)
            spread = highest - block.min(axis=0, where=regular, initial=np.inf)
            is_close &= np.abs(block - value) <= np.maximum(spread, MIN_FORECAST_GAP * abs(value))
        if 0 < value < HUGE_VALUE and has_few_digits(np.array(value), 1):
            is_close |= regular & ~block.any(axis=0, where=regular)  # a multiple of an indicator
        is_legitimate = np.where(
            regular.any(axis=0), is_close.any(axis=0), _has_similar_magnitude(value, fallback).any()
        )
        mask[:, columns] &= ~((block == value) & is_legitimate)
    return mask


def _find_huge_outliers(draws: Floats) -> Flags:
    """Return the mask of the huge `draws` that dwarf another of their entry and look like a code.

    A code has at most four digits, or is repeated exactly, as after a conversion of units.
    """
    magnitudes = np.abs(draws)
    mask = np.isfinite(draws) & (magnitudes >= HUGE_VALUE)
    mask &= magnitudes / MAX_RATIO_IF_LARGE**2 > np.fmin.reduce(magnitudes, axis=0)
    values, index, counts = np.unique(draws[mask], return_inverse=True, return_counts=True)
    mask[mask] = (has_few_digits(values, 4) | ((counts > 1) & (len(values) <= MAX_CODES)))[index]
    return mask


def describe_no_data(value: float, no_data: NoData) -> str:
    """Return the part of a message that names `value` and, for "auto", how to keep it."""
    remedy = " (if that is a valid result, set no_data=[])" if no_data == "auto" else ""
    return f"the no-data value {value:.7g}{remedy}"
