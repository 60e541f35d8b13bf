"""Conversion of user input to float64 arrays, with errors that name the invalid entry."""

import sys
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from retrodict.errors import InputError, Misconfigured
from retrodict.numerics.resource_limits import require_allocation

Floats: TypeAlias = NDArray[np.floating[Any]]
Ints: TypeAlias = NDArray[np.intp]
Flags: TypeAlias = NDArray[np.bool_]
Array: TypeAlias = Any  # a NumPy array, or a JAX array or tracer

MAX_CACHE_ELEMENTS = 2**16  # that fit in the processor's cache


def format_entry(name: str, index: tuple[int, ...]) -> str:
    """Return `name[i, j]` for `index` (i, j), or `name` for a scalar's empty index."""
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def require_all(valid_mask: Array, values: Array, name: str, rule: str) -> None:
    """Raise `InputError` unless `valid_mask` holds everywhere.

    The message names the first invalid entry of `values`, and the `rule` that it breaks.
    """
    if np.all(valid_mask):
        return
    invalid_indices = np.argwhere(~np.asarray(valid_mask))
    index = tuple(int(i) for i in invalid_indices[0])
    row_note = f" (row {index[0] + 1})" if len(index) == 1 else ""
    count_note = (
        f" {len(invalid_indices)} entries break this rule." if len(invalid_indices) > 1 else ""
    )
    raise InputError(
        f"{format_entry(name, index)}{row_note} is {values[index]:g}, but {rule}.{count_note}"
    )


class ComplexValue(Misconfigured):
    """A value has an imaginary part where only real numbers are supported."""


def require_real(value: Any, name: str) -> Any:
    """Return `value`, or its real part if it is complex with no imaginary part.

    Masked and non-finite complex entries become NaN. Any other imaginary part is refused.
    """
    try:
        array = np.asanyarray(value)
        if array.dtype == object and any(map(np.iscomplexobj, array.flat)):
            array = array.astype(complex)
    except (TypeError, ValueError):  # not numeric, which the caller reports
        return value
    if array.dtype.kind != "c":
        return value
    array = np.asarray(np.ma.filled(array, np.nan))
    is_real = array.imag == 0
    if (imaginary := array[~is_real & np.isfinite(array)]).size:
        raise ComplexValue(
            f"{name} is complex, not real: it has the value {imaginary[0]:.6g}. Give the real and "
            "imaginary parts as separate real values, or take .real if the rest is round-off."
        )
    return np.where(is_real, array.real, np.nan)


def _convert_real(value: Any, name: str) -> Floats:
    """Return a read-only float64 copy of `value`, with NaN for masked entries and pandas' NA."""
    if isinstance(value, np.ndarray):  # a broadcast view may be far larger than its memory
        require_allocation(16 * value.size, name, "Use fewer values.")
    value = require_real(value, name)
    try:
        if value is None:
            raise TypeError("not real")
        if (pandas := sys.modules.get("pandas")) and np.asanyarray(value).dtype == object:
            value = np.ma.filled(np.ma.asarray(value), np.nan)
            value = np.where(pandas.isna(value), np.nan, value)
        array: Floats = np.array(np.ma.filled(np.ma.asarray(value, dtype=float), np.nan))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} must be a real number or a regular array of them, not {value!r:.80} ({error})."
        ) from None
    if array.size == 0:
        raise InputError(f"{name} is empty.")
    array.flags.writeable = False
    return array


def validate_finite(value: Any, name: str) -> Floats:
    """Return a read-only float64 copy of `value`, which must be real, finite and not empty."""
    array = _convert_real(value, name)
    require_all(np.isfinite(array), array, name, "it must be a finite number")
    return array


def validate_observations(value: Any, name: str) -> Floats:
    """Return `validate_finite(value, name)`, except that NaN marks a missing entry.

    So do a mask, None and pandas' NA. At least one entry must be present.
    """
    array = _convert_real(value, name)
    require_all(~np.isinf(array), array, name, "it must be a finite number, or NaN if missing")
    if np.isnan(array).all():
        raise InputError(f"{name} has no value: all {array.size:,} entries are missing (NaN).")
    return array


def validate_positive(value: Any, name: str) -> Floats:
    """Return `validate_finite(value, name)`, whose entries must all be positive."""
    array = validate_finite(value, name)
    require_all(array > 0, array, name, "it must be positive")
    return array


def validate_integer(value: Any, name: str, minimum: int = 1, maximum: float = np.inf) -> int:
    """Return `value` as an int from `minimum` to `maximum`. A float such as 1e4 is accepted."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and (isinstance(value, Integral) or float(value).is_integer())):
        raise InputError(f"{name} must be a whole number, not {value!r}.")
    if not minimum <= int(value) <= maximum:
        span = f"at least {minimum}" if maximum == np.inf else f"from {minimum} to {maximum:,}"
        raise InputError(f"{name} must be {span}, not {value}.")
    return int(value)


def validate_positive_number(value: Any, name: str) -> float:
    """Return `value` as a float. It must be a finite, positive scalar."""
    array = validate_positive(value, name)
    if array.ndim:
        raise InputError(f"{name} must be one number, not an array of shape {array.shape}.")
    return float(array)


def factorise_covariance(cov: Floats, name: str) -> Floats:
    """Return the lower Cholesky factor of `cov`, or raise `InputError` that names `name`.

    The checks use the correlation matrix, so they do not depend on the units.
    """
    if cov.ndim != 2 or cov.shape[0] != cov.shape[1]:
        raise InputError(f"{name} must be a square matrix, but its shape is {cov.shape}.")
    require_all((cov > 0) | ~np.eye(len(cov), dtype=bool), cov, name, "a variance must be positive")
    sd = np.sqrt(np.diag(cov))
    correlation = cov / sd / sd[:, None]
    asymmetry = np.abs(correlation - correlation.T)
    if asymmetry.max() > 1e-6:
        i, j = np.unravel_index(asymmetry.argmax(), asymmetry.shape)
        raise InputError(
            f"{name} is not symmetric: [{i}, {j}] is {cov[i, j]:g} but [{j}, {i}] is {cov[j, i]:g}."
        )
    try:
        return sd[:, None] * np.linalg.cholesky((correlation + correlation.T) / 2)
    except np.linalg.LinAlgError:
        raise InputError(
            f"{name} is not positive definite: it has the eigenvalue "
            f"{np.linalg.eigvalsh(cov)[0]:.3g}. If that is only round-off, add a little "
            "to the diagonal."
        ) from None


def pad_array(array: Array, *shape: int, mode: Any = "constant") -> Array:
    """Return `array` with its last axes extended to `shape`, by `np.pad` with `mode`."""
    padded_shape = array.shape[: array.ndim - len(shape)] + shape
    return np.pad(
        array,
        [(0, size - old_size) for size, old_size in zip(padded_shape, array.shape, strict=True)],
        mode,
    )


def concatenate_ranges(starts: Sequence[int] | Ints, sizes: Sequence[int] | Ints) -> Ints:
    """Return the ranges of `sizes` consecutive integers from `starts`, one after another."""
    counts = np.array(sizes, np.intp)
    offsets = np.array(starts, np.intp) - (np.cumsum(counts) - counts)
    return np.repeat(offsets, counts) + np.arange(counts.sum())


def select_rows(array: Floats, indices: Sequence[int] | Ints) -> Floats:
    """Return the rows of `array` at the increasing `indices`, without a copy if those are all."""
    return array if len(indices) == len(array) else array[indices]


def split_for_cache(row_count: int, width: int) -> list[slice]:
    """Return slices that split `row_count` rows of `width` elements into cache-sized blocks.

    Operations on larger blocks are slowed by the allocation of new memory.
    """
    step = max(1, MAX_CACHE_ELEMENTS // max(width, 1))
    return [slice(start, start + step) for start in range(0, row_count, step)]


def compute_triangular_factor(matrices: Array) -> Array:
    """Return R of the QR factorisation of each matrix, padded with zero rows to be square."""
    column_count = matrices.shape[-1]
    factor: Array = np.linalg.qr(matrices, mode="r")
    return (
        factor
        if factor.shape[-2] == column_count
        else pad_array(factor, column_count, column_count)
    )
