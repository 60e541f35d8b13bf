"""Each parameter's estimates, with their Monte Carlo errors."""

import warnings
from math import isfinite
from typing import Any

import numpy as np
from scipy.special import betaincinv, ndtr

from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Floats
from retrodict.sampling.diagnostics import (
    Diagnostics,
    compute_mean_ess,
    compute_quantile_ess,
    compute_quantiles,
    find_stuck_scalars,
    standardise_draws,
)
from retrodict.storage.scratch import iter_scalar_chunks

QUANTILES = {"q05": 0.05, "q50": 0.5, "q95": 0.95}


def compute_estimates(
    layout: Layout, x: Floats, diagnostics: Diagnostics, thin: int, are_independent: bool = False
) -> dict[str, Any]:
    """Return {name: {statistic: value}} from draws `x` (chains, draws, dim), `thin` steps apart.

    `tau` and `tau_variance` are the integrated autocorrelation times, in steps, of the estimators
    of the mean and the variance (Galbally et al. 2010, eq. 14). They are 1 if the draws
    `are_independent`, which saves most of the time.
    """
    blocks = [_compute_statistics(block, are_independent) for block in iter_scalar_chunks(x)]
    table = {key: np.concatenate([block[key] for block in blocks]) for key in blocks[0]}
    for key, values in table.items():
        if key.startswith(("mcse", "tau")):
            values[diagnostics.ess_bulk == 0] = np.nan
            values *= thin if key.startswith("tau") else 1
    table |= diagnostics._asdict()
    rows = layout.unpack(np.column_stack(list(table.values())))
    return {
        name: dict(
            zip(table, np.moveaxis(row, -1, 0) if row.ndim > 1 else row.tolist(), strict=True)
        )
        for name, row in rows.items()
    }


def compute_forecast_statistics(values: Floats) -> dict[str, Floats]:
    """Return the mean, sd and quantiles of a forecast (chains, draws, ...), ignoring NaN."""
    rows = values.reshape(-1, *values.shape[2:])
    is_complete, method = not np.isnan(rows).any(), "nearest" if np.isinf(rows).any() else "linear"
    with warnings.catch_warnings(action="ignore"):  # an entry may be NaN at every draw
        quantile: Any = np.quantile if is_complete else np.nanquantile
        quantile_values = quantile(rows, [*QUANTILES.values()], axis=0, method=method)
        moments = {"mean": np.nanmean(rows, axis=0), "sd": np.nanstd(rows, axis=0, ddof=1)}
    return moments | dict(zip(QUANTILES, quantile_values, strict=True))


def _compute_statistics(x: Floats, are_independent: bool) -> dict[str, Floats]:
    """Return each scalar's statistics and their errors, from `x` (chains, draws, scalars)."""
    series, scale = standardise_draws(x)
    ordered = np.sort(np.moveaxis(x, -1, 0).reshape(len(series), -1))
    quantile_values = compute_quantiles(ordered, list(QUANTILES.values()))
    table = {
        "mean": x[0, 0] + scale * series.mean(axis=(1, 2)),
        "sd": scale * series.std(axis=(1, 2), ddof=1),
        **dict(zip(QUANTILES, quantile_values, strict=True)),
    }
    keys = [*(f"mcse_{name}" for name in table), "tau", "tau_variance"]
    errors = {key: np.full(len(series), np.nan) for key in keys}
    if (valid_mask := ~find_stuck_scalars(series) & np.isfinite(scale)).any():
        series, count, sd = series[valid_mask], series[0].size, table["sd"][valid_mask]
        squares = (series - series.mean(axis=(1, 2), keepdims=True)) ** 2
        tau, tau_variance = (
            1.0 if are_independent else count / compute_mean_ess(values)
            for values in (series, squares)
        )
        errors["tau"][valid_mask], errors["tau_variance"][valid_mask] = tau, tau_variance
        errors["mcse_mean"][valid_mask] = sd * np.sqrt(tau / count)
        relative_sd = squares.std(axis=(1, 2)) / squares.mean(axis=(1, 2))
        errors["mcse_sd"][valid_mask] = sd / 2 * relative_sd * np.sqrt(tau_variance / count)
        ordered, ess = ordered[valid_mask], np.array([float(count)])
        for (name, level), quantile_value in zip(QUANTILES.items(), quantile_values, strict=True):
            if not are_independent:
                draws = np.moveaxis(x, -1, 0)[valid_mask]
                ess = compute_quantile_ess(draws, quantile_value[valid_mask])
            errors[f"mcse_{name}"][valid_mask] = _compute_quantile_error(ordered, level, ess)
    return table | errors


def _compute_quantile_error(ordered: Floats, level: float, ess: Floats) -> Floats:
    """Return the Monte Carlo error of the quantile at `level` of each row of sorted draws.

    It is half the distance between the draws whose ranks are one standard error to either side.
    """
    rows, count = np.arange(len(ordered)), ordered.shape[1]
    low, high = betaincinv(ess * level + 1, ess * (1 - level) + 1, ndtr([[-1], [1]])) * count - 1
    low, high = np.clip([np.floor(low), np.ceil(high)], 0, count - 1).astype(int)
    return (ordered[rows, high] - ordered[rows, low]) / 2


def to_json_value(value: Any) -> Any:
    """Return `value` for strict JSON, with lists for arrays and None for NaN and infinity."""
    if isinstance(value, float):
        return float(value) if isfinite(value) else None
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype == float and np.isfinite(value).all():
            return value.tolist()
        value = value.tolist()
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    return None if isinstance(value, float) and not isfinite(value) else value
