"""Interpretation of what a black box returns, as flat outputs in the order of the data."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from retrodict.errors import InputError, Misconfigured, ModelError, format_names
from retrodict.models.base import check_shape
from retrodict.models.blackbox import as_outputs
from retrodict.models.labels import LabelMismatch
from retrodict.models.no_data import NoData, NoDataValues, describe_no_data
from retrodict.models.schema import OutputOrder
from retrodict.numerics.arrays import Floats


class WrongOutputShape(ModelError):
    """The outputs do not match the data, as from a solver that stopped early, or from a bug."""


class NoDataOutput(ModelError):
    """An output is a no-data value."""


@dataclass(frozen=True, eq=False)
class JoinedOutputs:
    """The flat `values` of several data sets, and the `sources` returned for each, by name."""

    values: Floats
    sources: Mapping[str, Any]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return np.array(self.values, dtype, copy=copy)


def order_outputs(
    value: Any,
    shape: tuple[int, ...],
    order: OutputOrder | None,
    x: Floats,
    no_data: NoDataValues | None = None,
) -> Floats:
    """Return a flat copy of the `value` returned at `x`, for data of `shape` and in their `order`.

    A lone NaN, or a lone one of the `no_data` values, stands for every output. Raises
    `WrongOutputShape`, or `LabelMismatch` if there are enough outputs but their labels differ.
    """
    size = prod(shape)
    y: Floats = np.empty(0)
    try:
        if isinstance(value, Mapping):
            raise InputError(
                f"The model returned a dictionary with the keys {format_names(value)}, but the "
                "data are one array. Give data as a dictionary with the same keys."
            )
        y = as_outputs(value)
        is_failure = bool(y.size) and not np.isfinite(y).any()
        if y.size == 1 and (is_failure or (no_data and no_data.find_entries(y).all())):
            return np.full(size, y.item())
        if order is not None and order.schema.labels is not None:
            if is_failure:  # its labels do not matter
                return np.full(size, np.nan)
            if (permutation := order.update(value, x)) is not None:
                return y.ravel()[permutation]
        check_shape(y.shape, shape)
    except Misconfigured:
        raise
    except InputError as error:
        # Too few labels may come from a solver that stopped early, and so only reject `x`.
        if isinstance(error, LabelMismatch) and y.size >= size:
            raise
        raise WrongOutputShape(str(error)) from None
    return y.flatten()


def get_sources(value: Any, name: str, order: OutputOrder | None) -> Mapping[str, Any]:
    """Return what `value`, returned for the data set `name`, has in the data's order, by name."""
    if isinstance(value, JoinedOutputs):
        return value.sources
    return {} if order is not None and order.permutation is not None else {name: value}


def reject_no_data(y: Floats, values: NoDataValues | None, setting: NoData) -> None:
    """Raise `NoDataOutput` if the flat `y` has one of the `values` of a model's `setting`.

    Where a datum is missing, an output without a result is marked in place instead.
    """
    if values is not None and values.gap_mask is not None:
        y[:] = values.fill_gaps(y)
    if values is not None and (match := values.find_first(y)) is not None:
        raise NoDataOutput(f"The model returned {describe_no_data(match, setting)}.")
