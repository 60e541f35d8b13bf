"""How well the predictions fit each data set: its statistics, and the warnings about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import chdtrc

from retrodict.evaluation.audit import compute_serial_correlation
from retrodict.inference.policy import WarningPolicy
from retrodict.models.data_set import DEFAULT_DATA_NAME, DataSet
from retrodict.numerics.arrays import Floats, Ints
from retrodict.probability.likelihood import Likelihood
from retrodict.results.data_groups import DataLayout
from retrodict.results.row_names import format_data_names

MAX_LISTED_OUTLIERS = 8
MAX_HEAVY_TAILED_SQUARE = 6  # of one normal score, where outliers are expected


@dataclass(frozen=True)
class FitAssessment:
    """The fit of `predictions` (draws, size), all finite, under a `likelihood` without unknowns."""

    layout: DataLayout
    likelihood: Likelihood
    predictions: Floats

    @cached_property
    def _mean_prediction(self) -> Floats:
        return self.predictions.mean(axis=0)

    @cached_property
    def _scores(self) -> Floats:
        """The normal score of each output under the mean prediction; NaN without predictions."""
        if not len(self.predictions):
            return np.full(self.likelihood.size, np.nan)
        return self.likelihood.compute_normal_scores(self._mean_prediction)

    def _select_observed(self, data_set: DataSet) -> Ints:
        """Return the flat indices in the outputs of the data of `data_set` that are not missing."""
        return data_set.entries.start + np.flatnonzero(~np.isnan(data_set.values.ravel()))

    def _format_names(self, data_set: DataSet, entries: Sequence[int] | Ints) -> list[str]:
        """Return the names of the data of `data_set` at the flat output indices `entries`."""
        indices = [int(entry) - data_set.entries.start for entry in entries]
        return format_data_names(data_set.name, self.layout.axes[data_set.name], indices)

    def _find_largest_residual(self, data_set: DataSet) -> tuple[float, str] | None:
        """Return the normal score of largest magnitude and its datum's name; None without any."""
        entries = self._select_observed(data_set)
        if np.isnan(scores := self._scores[entries]).all():
            return None
        index = np.nanargmax(np.abs(scores))
        return abs(scores[index]), self._format_names(data_set, [entries[index]])[0]

    def compute_statistics(self) -> dict[str, dict[str, Any]]:
        """Return the summary's entry `fit`, by data set."""
        statistics = {}
        for data_set in self.layout.data_sets:
            scores = self._scores[self._select_observed(data_set)]
            largest, name = self._find_largest_residual(data_set) or (None, None)
            statistics[data_set.name] = {
                "count": len(scores),
                "missing": data_set.values.size - len(scores),
                "rms_residual": np.sqrt(np.mean(scores**2)),
                "largest_residual": largest,
                "largest_at": name,
            }
        return statistics

    def collect_warnings(self, min_misfit: float, limits: WarningPolicy) -> list[str]:
        """Return warnings about each data set's outliers, poor fit and correlated residuals.

        `min_misfit` is that of the best draw, or NaN unless it is half a sum of squares.
        """
        warnings = []
        for data_set in self.layout.data_sets:
            own_misfit = np.nan if self.layout.data_sets[1:] else min_misfit
            prefix = "" if data_set.name == DEFAULT_DATA_NAME else f"Data set {data_set.name!r}. "
            messages = [
                self._describe_outliers(data_set, limits),
                self._describe_poor_fit(data_set, own_misfit, limits),
                self._describe_correlation(data_set),
            ]
            warnings += [prefix + message for message in messages if message]
        return warnings

    def _describe_outliers(self, data_set: DataSet, limits: WarningPolicy) -> str:
        """Return the warning that names the data that heavy-tailed noise discounts, or ""."""
        likelihood, entries = self.likelihood, self._select_observed(data_set)
        if not (likelihood.select_part(data_set.name).is_heavy_tailed and len(self.predictions)):
            return ""
        entries = entries[likelihood.censoring[entries] == 0]
        magnitudes = np.abs(likelihood.compute_residuals(self._mean_prediction))[entries]
        if not (count := np.count_nonzero(magnitudes > limits.outlier_threshold)):
            return ""
        farthest = entries[np.argsort(-magnitudes)[: min(count, MAX_LISTED_OUTLIERS)]]
        names = self._format_names(data_set, farthest)
        listing = ": " + ", ".join(names)
        if not self.layout.has_labels(data_set.name):
            positions = farthest - data_set.entries.start + 1
            listing = ", counted from 1: " + ", ".join(map(str, positions))
        return (
            f"{count:,} of the data lie over {limits.outlier_threshold} times the noise from the "
            f"fit, and had little influence on it. The farthest{listing}."
        )

    def _describe_poor_fit(
        self, data_set: DataSet, min_misfit: float, limits: WarningPolicy
    ) -> str:
        """Return the warning that no draw fits `data_set` within its noise, or ""."""
        entries = self._select_observed(data_set)
        is_heavy_tailed = self.likelihood.select_part(data_set.name).is_heavy_tailed
        max_square = MAX_HEAVY_TAILED_SQUARE if is_heavy_tailed else np.inf

        def compute_chi_square(scores: Floats) -> float:
            """Return the sum of the squared `scores` of this data set."""
            return float(np.minimum(scores[entries] ** 2, max_square).sum())

        def is_poor(chi_square: float) -> bool:
            """Return whether the noise cannot explain `chi_square`."""
            return bool(chdtrc(len(entries), chi_square) < limits.significance_level)

        chi_square = 2 * min_misfit
        if np.isnan(chi_square) and is_poor(chi_square := compute_chi_square(self._scores)):
            # The mean of separate modes may fit worse than any draw.
            draw_scores = map(self.likelihood.compute_normal_scores, self.predictions)
            chi_square = min(chi_square, *map(compute_chi_square, draw_scores))
        if not (np.isfinite(chi_square) and is_poor(chi_square)):
            return ""
        message = (
            f"Poor fit: at best, the residuals are {np.sqrt(chi_square / len(entries)):.3g} times "
            "the noise. The model or the noise level is wrong, so the intervals are too narrow."
        )
        largest = self._find_largest_residual(data_set)
        return f"{message} The largest residual is that of {largest[1]}." if largest else message

    def _describe_correlation(self, data_set: DataSet) -> str:
        """Return the warning that consecutive residuals of `data_set` are correlated, or ""."""
        scores = self._scores[self._select_observed(data_set)]
        if not (correlation := compute_serial_correlation(scores)):
            return ""
        return (
            f"Neighbouring residuals are correlated ({correlation:.2f}). The model omits an "
            "effect or the noise is correlated, so the intervals are too narrow."
            + " Give the noise a correlation_time."
            * self.likelihood.select_part(data_set.name).accepts_correlation
        )
