"""The model's outputs and forecasts at an estimate's draws, from their values at the runs."""

from typing import NamedTuple

import numpy as np

from retrodict.inference.approximation.base import Estimate
from retrodict.numerics.arrays import Flags, Floats, Ints
from retrodict.probability.likelihood import Likelihood

MAX_MAGNITUDE = 1e100
CHANCE_SQUARE = 4.0  # of a correlation, in standard errors, that does not count
MAX_REPEATED_FRACTION = 0.2  # of the latest runs, beyond which one value is a plateau


class TransferredValues(NamedTuple):
    """Columns of values at the draws, with indicators of their errors in their own sds."""

    values: Floats  # (draws, count)
    # The rest have the shape (count,), and are NaN for a column that is the same in every run.
    # The gaps are to the reference ensemble, if there is one.
    regression_errors: Floats  # of a single value
    mean_gaps: Floats
    sd_gaps: Floats

    def select_columns(self, columns: slice) -> "TransferredValues":
        """Return the part for these `columns`."""
        return TransferredValues(*(array[..., columns] for array in self))


def transfer_columns(estimate: Estimate, columns: Floats) -> TransferredValues:
    """Return the runs' `columns` (runs, count) at the draws of `estimate`.

    A skewed positive column is regressed as its logarithm. One that has a plateau, such as a count
    or an indicator, takes the value of the nearest run if the runs already fit the data. A draw
    has no value where its nearest run has none.
    """
    ensemble, local = estimate.ensemble, estimate.emulated.local
    values, finite_mask = columns[ensemble.nearest_runs], np.abs(columns) < MAX_MAGNITUDE
    plateau_mask = _find_plateaus(columns[local])
    smooth_mask = (finite_mask[local].mean(axis=0) > 0.5) & (columns != columns[0]).any(axis=0)
    if estimate.emulated.is_accurate:
        smooth_mask &= ~plateau_mask & finite_mask.all(axis=0)
    # The nearest run's value is at worst an independent draw.
    indicators = np.where((columns == columns[0]).all(axis=0), np.nan, np.eye(3)[:, :1])
    if not smooth_mask.any():
        return TransferredValues(values, *indicators)
    smooth = np.where(finite_mask, columns, np.nan)[:, smooth_mask]
    smooth = np.where(np.isnan(smooth), np.nanmedian(smooth[local], axis=0), smooth)
    lowest, highest = smooth.min(axis=0), smooth.max(axis=0)
    whole_mask = (smooth == smooth.round()).all(axis=0)
    log_mask = _find_skewed_columns(smooth, local)
    smooth[:, log_mask] = np.log(smooth[:, log_mask])
    moved = ensemble.transfer_values(smooth)
    mean, sd = moved.mean(axis=0), moved.std(axis=0) + 1e-300
    errors = estimate.emulated.regression.compute_errors(smooth)[local]
    indicators[0, smooth_mask] = np.sqrt(np.square(errors / sd).mean(axis=0))
    if estimate.reference is not None:
        reference = estimate.reference.transfer_values(smooth)
        gaps = (reference.mean(axis=0) - mean) / sd, reference.std(axis=0) / sd - 1
        adjustments = moved - smooth[ensemble.nearest_runs]
        indicators[1:, smooth_mask] = np.hypot(gaps, _measure_curvature(moved, adjustments))
        if estimate.is_calibrated:
            moved += gaps[0] * sd + gaps[1] * (moved - mean)
    # The regression extrapolates, but not past a sign that every run has.
    moved = np.where(~log_mask & (lowest >= 0) & (moved < 0), lowest, moved)
    moved = np.where((highest <= 0) & (moved > 0), highest, moved)
    moved[:, log_mask] = np.exp(moved[:, log_mask].clip(max=700))
    bounded = np.where(whole_mask, moved.round(), moved).clip(lowest, highest)
    moved = np.where(plateau_mask[smooth_mask], bounded, moved)
    has_value = finite_mask[ensemble.nearest_runs][:, smooth_mask]
    values[:, smooth_mask] = np.where(has_value, moved, values[:, smooth_mask])
    return TransferredValues(values, *indicators)


def _measure_curvature(moved: Floats, adjustments: Floats) -> Floats:
    """Return the errors of each column's mean and sd, shape (2, count), from a curved response.

    If the linear `adjustments` were right, the `moved` values would not depend on them. A fit that
    is quadratic in them shows what the draws that needed none would give.
    """
    scores = adjustments / (np.sqrt(np.square(adjustments).mean(axis=0)) + 1e-300)
    linear, squares = scores - scores.mean(axis=0), scores**2 - (scores**2).mean(axis=0)
    slopes = (squares * linear).mean(axis=0) / (np.square(linear).mean(axis=0) + 1e-300)
    curved = squares - slopes * linear
    norms = np.sqrt(np.square(curved).mean(axis=0)) + 1e-300
    standardised = (moved - moved.mean(axis=0)) / (moved.std(axis=0) + 1e-300)
    explained = np.square((standardised * curved).mean(axis=0) / norms) - CHANCE_SQUARE / len(moved)
    explained = explained.clip(0, 0.99)
    inflations = (1 - explained) ** -0.5
    return np.array([np.sqrt(explained) * inflations, inflations - 1])


def _find_plateaus(rows: Floats) -> Flags:
    """Return whether each column of `rows` repeats one value often."""
    ordered, length = np.sort(rows, axis=0), int(MAX_REPEATED_FRACTION * len(rows)) + 1
    return np.array((ordered[length:] == ordered[:-length]).any(axis=0))


def _find_skewed_columns(columns: Floats, local: Ints) -> Flags:
    """Return whether each of `columns` is positive, and less skewed in `local` as a logarithm."""
    mask = np.array((columns > 0).all(axis=0))
    positive = columns[local][:, mask]

    def compute_skewness(rows: Floats) -> Floats:
        """Return the magnitude of the skewness of each column of `rows`."""
        deviations = rows - rows.mean(axis=0)
        deviations /= np.abs(deviations).max(axis=0) + 1e-300
        return np.abs((deviations**3).mean(axis=0)) / (np.square(deviations).mean(0) + 1e-99) ** 1.5

    mask[mask] = compute_skewness(np.log(positive)) < compute_skewness(positive)
    return mask


def transfer_outputs(estimate: Estimate, likelihood: Likelihood) -> Floats:
    """Return the model's outputs at the draws of `estimate`, shape (draws, size).

    Those that have residuals follow from them, so that they fit the data as the draws do.
    """
    runs, ensemble = estimate.runs, estimate.ensemble
    with np.errstate(all="ignore"):
        outputs = np.array(likelihood.compute_outputs(ensemble.transfer_values(runs.residuals)))
    other_mask = np.ptp(runs.residuals, axis=0) == 0
    outputs[:, other_mask] = transfer_columns(estimate, runs.outputs[:, other_mask]).values
    supported_mask = np.isfinite(outputs) & (outputs >= likelihood.min_outputs)
    return np.where(supported_mask, outputs, runs.outputs[ensemble.nearest_runs])
