"""Selection of a group's variables, and statistics of their draws."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from math import prod

import numpy as np
import xarray as xr

from retrodict.errors import InputError, require_choice
from retrodict.numerics.arrays import Floats, Ints
from retrodict.results.datasets import SAMPLE_DIMS

Groups = Mapping[str, xr.Dataset]
Names = str | Iterable[str] | None
BAND_LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
MAX_BLOCK_ELEMENTS = 2**20
MIN_PRIOR_DRAWS = 100
MAX_MAGNITUDE = 1e250  # Matplotlib's tick locators overflow near the largest float


def list_requested_names(names: Names, kind: str) -> list[str]:
    """Return `names`, which is one name of a `kind` or several, as a list without repeats."""
    requested = (
        list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    )
    if not requested or not all(isinstance(name, str) for name in requested):
        raise InputError(f"names must be a {kind}'s name or a list of them, not {names!r:.80}.")
    return list(dict.fromkeys(map(str, requested)))


def select_names(names: Names, available: Collection[str], kind: str) -> list[str]:
    """Return the requested `names` of a `kind`, or all `available` ones for None."""
    if not available:
        raise InputError(f"The result has no {kind} to plot.")
    selected = list(available) if names is None else list_requested_names(names, kind)
    for name in selected:
        require_choice(kind, name, available)
    return selected


def get_variable(groups: Groups, group_name: str, name: str) -> xr.DataArray | None:
    """Return the variable `name` of the group `group_name`, or None if it is absent or empty."""
    group = groups.get(group_name)
    return group[name] if group is not None and name in group and group[name].size else None


def get_prior_draws(groups: Groups, name: str) -> xr.DataArray | None:
    """Return the prior draws of the parameter `name`, or None if too few are stored to plot."""
    draws = get_variable(groups, "prior", name)
    return draws if draws is not None and prod(draws.shape[:2]) >= MIN_PRIOR_DRAWS else None


def get_entry_template(draws: xr.DataArray) -> xr.DataArray:
    """Return one draw of `draws`, which has the dimensions and coordinates of its entries."""
    return draws.isel(dict.fromkeys(SAMPLE_DIMS, 0), drop=True)


def flatten_draws(draws: xr.DataArray) -> Floats:
    """Return `draws` (chain, draw, ...) with the shape (draws, entries)."""
    return draws.values.reshape(draws.shape[0] * draws.shape[1], -1)


def mask_extreme_values(values: Floats) -> Floats:
    """Return `values` with NaN for those that are infinite, or too large for an axis."""
    return np.where(np.abs(values) < MAX_MAGNITUDE, values, np.nan)


def _iter_column_blocks(rows: Floats, indices: Ints) -> Iterator[Floats]:
    """Yield blocks of the columns `indices` of `rows`, transposed, with NaN for extreme values."""
    width = max(1, MAX_BLOCK_ELEMENTS // len(rows))
    for start in range(0, len(indices), width):
        block = rows[:, indices[start : start + width]].T
        yield mask_extreme_values(block)


def compute_bands(rows: Floats, indices: Ints) -> Floats:
    """Return the quantiles at `BAND_LEVELS` of the columns `indices` of `rows`, shape (5, indices).

    Values that are not finite are ignored, and a column without any finite value gives NaN.
    """
    blocks = []
    for block in _iter_column_blocks(rows, indices):
        block.sort()
        ranks = np.outer(np.maximum(np.isfinite(block).sum(axis=1) - 1, 0), BAND_LEVELS)
        low, high = (
            np.take_along_axis(block, rounded.astype(int), axis=1)
            for rounded in (np.floor(ranks), np.ceil(ranks))
        )
        blocks.append((low + ranks % 1 * (high - low)).T)
    return np.hstack(blocks)


def compute_moments(rows: Floats, indices: Ints) -> Floats:
    """Return the mean and sd of the finite values of the columns `indices`, shape (2, indices)."""
    blocks = _iter_column_blocks(rows, indices)
    with warnings.catch_warnings(action="ignore"):  # a column may have no finite value
        return np.hstack([[np.nanmean(a, axis=1), np.nanstd(a, axis=1, ddof=1)] for a in blocks])
