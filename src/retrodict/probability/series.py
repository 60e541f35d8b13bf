"""Noise with the correlation exp(−gap / time): a Markov process, so the cost is linear."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from retrodict.errors import InputError
from retrodict.numerics.arrays import Array, Floats, Ints, validate_finite
from retrodict.numerics.backend import get_backend


class Series:
    """The correlation structure of data at `times`. Data with different `labels` are independent.

    Methods take rows of unit variance, in the data's order. The correlation time `time` broadcasts
    against them.
    """

    def __init__(self, times: Any, labels: Any = None) -> None:
        times, labels = self.broadcast_arguments(times, labels)
        times = times.ravel()
        codes = np.unique(labels.astype(str).ravel(), return_inverse=True)[1]
        self._order = order = np.lexsort((times, codes))
        self._previous, self._next = np.empty((2, len(order)), np.intp)
        self._previous[order], self._next[order] = np.roll(order, 1), np.roll(order, -1)
        self.gaps = np.where(codes == codes[self._previous], times - times[self._previous], np.inf)
        self.gaps[order[0]] = np.inf
        for i in np.flatnonzero(self.gaps == 0)[:1]:
            raise InputError(
                f"Data {self._previous[i] + 1} and {i + 1} are both at the time {times[i]:g}, so "
                "their noise would be the same. Give `series`, to say which belong together."
            )
        self._unique_gaps, self._gap_index = np.unique(self.gaps, return_inverse=True)

    @staticmethod
    def broadcast_arguments(times: Any, labels: Any) -> tuple[Floats, Any]:
        """Return the validated `times` and `labels`, which may be None, with one shape."""
        times = validate_finite(times, "The noise's times")
        labels = np.asarray(0 if labels is None else labels)
        try:
            times, labels = np.broadcast_arrays(times, labels)
        except ValueError:
            raise InputError(
                f"The noise's times have shape {times.shape}, but its series {labels.shape}."
            ) from None
        return times, labels

    def _compute_coefficients(self, time: Array) -> tuple[Array, Array]:
        """Return each datum's correlation with its predecessor, and the sd of its innovation."""
        rate = self._unique_gaps / time
        xp = get_backend(rate).xp
        correlation, innovation_sd = xp.exp(-rate), xp.sqrt(-xp.expm1(-2 * rate))
        return correlation.take(self._gap_index, axis=-1), innovation_sd.take(
            self._gap_index, axis=-1
        )

    def compute_innovations(self, rows: Array, time: Array) -> tuple[Array, Array]:
        """Return the decorrelated `rows`, and half the log-determinant of their correlation."""
        correlation, innovation_sd = self._compute_coefficients(time)
        log_volume = get_backend(innovation_sd).xp.log(innovation_sd).sum(axis=-1)
        return (rows - correlation * rows[..., self._previous]) / innovation_sd, log_volume

    def compute_couplings(self, time: float) -> tuple[Floats, Ints, Floats]:
        """Return each datum's innovation sd, its successor, and the coupling to that successor.

        If a datum's innovation grows by 1, its successor's falls by the coupling, which is 0 at
        the end of a series.
        """
        correlation, innovation_sd = self._compute_coefficients(time)
        return innovation_sd, self._next, innovation_sd * (correlation / innovation_sd)[self._next]

    @cached_property
    def _gap_groups(self) -> tuple[Ints, Ints]:
        """The indices of the data sorted by gap, and the number of data with each gap."""
        return np.argsort(self._gap_index, kind="stable"), np.bincount(self._gap_index)

    def build_sum_of_squares(self, rows: Floats) -> Callable[[Floats], tuple[Floats, Floats]]:
        """Return a function that gives the innovations' sum of squares at several times a row.

        Data with equal gaps are summed first, so evenly spaced data are read once for all times.
        """
        order, counts = self._gap_groups
        previous = rows.take(self._previous[order], axis=-1)
        change = rows.take(order, axis=-1) - previous  # avoids cancellation at long times
        constant, linear, quadratic = (
            np.add.reduceat(products, np.cumsum(counts) - counts, axis=-1)[..., None, :]
            for products in (change**2, 2 * change * previous, previous**2)
        )

        def sum_squares(times: Floats) -> tuple[Floats, Floats]:
            """Return the sum of squares and half the log-determinant at each of `times`."""
            decay = -np.expm1(-self._unique_gaps / times[..., None])
            variance = decay * (2 - decay)
            squares = (constant + decay * (linear + decay * quadratic)) / variance
            return squares.sum(axis=-1), np.log(variance) @ (counts / 2)

        return sum_squares

    def apply_transpose(self, rows: Array, time: Array) -> Array:
        """Return the transpose of the map in `compute_innovations`, applied to `rows`."""
        correlation, innovation_sd = self._compute_coefficients(time)
        return rows / innovation_sd - (correlation * rows / innovation_sd)[..., self._next]

    def apply_inverse(self, rows: Floats, time: float, transposed: bool = False) -> Floats:
        """Return `rows` under the inverse of `compute_innovations`, or of its transpose."""
        correlation, innovation_sd = (
            term[self._order] for term in self._compute_coefficients(time)
        )
        off_diagonal = -correlation / innovation_sd
        bands = (
            [off_diagonal, 1 / innovation_sd]
            if transposed
            else [1 / innovation_sd, np.roll(off_diagonal, -1)]
        )
        ordered = rows.reshape(-1, len(innovation_sd))[:, self._order]
        solution = np.empty(rows.shape)
        ordered_solution = scipy.linalg.solve_banded(
            (0, 1) if transposed else (1, 0), bands, ordered.T, check_finite=False
        )
        solution[..., self._order] = ordered_solution.T.reshape(rows.shape)
        return solution
