"""The likelihood of a user's log-density, with its derivatives and a positive curvature."""

from collections.abc import Callable
from copy import copy
from typing import Self

import numpy as np

from retrodict.errors import InputError
from retrodict.models.base import hash_source
from retrodict.numerics.arrays import Array, Flags, Floats, format_entry, split_for_cache
from retrodict.numerics.central_differences import (
    RELATIVE_STEP,
    TypicalRange,
    combine_differences,
    round_steps,
)
from retrodict.probability.fisher_factor import DiagonalFactor, FisherFactor
from retrodict.probability.likelihood import Likelihood
from retrodict.probability.user.density import SUBJECT, UserDensity
from retrodict.probability.user.peaks import find_peaks, find_support

MAX_COUPLED_DATA = 2000  # whose log-densities depend on each other's predictions
# A second difference starts at this fraction of a width, which smooths a kink, and its step shrinks
# until it is at most `MAX_SECOND_DIFFERENCE`.
CURVATURE_STEP, MAX_SECOND_DIFFERENCE, MAX_STEP_REDUCTIONS = 0.25, 0.5, 8
# Below this fraction of the reweighted curvature, the log-density does not count as concave.
MIN_CONCAVITY = 0.1
FINGERPRINT_OFFSETS = (0.0, 0.3, -0.7, 2.0, -3.0, 9.0, -30.0)  # from the peak, in widths


class UserLikelihood(Likelihood):
    """The likelihood of `density`.

    The outputs are the predictions, followed by its parameters, which have the prior `ranges`.
    The attribute `data` is the origin of the residuals: the peak of each datum's log-density,
    followed by the parameters' centres.
    """

    def __init__(self, density: UserDensity, ranges: TypicalRange) -> None:
        self._density, self._ranges, self._data_count = density, ranges, density.data_count
        peaks, widths = find_peaks(self._evaluate_at_centre, self._find_start(), self._observations)
        super().__init__(np.concatenate([peaks, ranges.centre]))
        self._scales = np.concatenate([widths, ranges.compute_widths(ranges.centre)])
        density.example = self.data
        rng = np.random.default_rng(0)
        density.enable_batches(self.data + 0.1 * self._scales * rng.uniform(-1, 1, (5, self.size)))
        self._is_elementwise = self._test_elementwise(rng)
        if not self._is_elementwise and self._data_count > MAX_COUPLED_DATA:
            raise InputError(
                f"{SUBJECT} makes a datum's log-density depend on other data's predictions. That "
                f"is limited to {MAX_COUPLED_DATA:,} data, and there are {self._data_count:,}."
            )

    @property
    def _observations(self) -> Floats:
        """The flat data that the user's function receives."""
        return self._density.data.ravel()

    def _evaluate_at_centre(self, predictions: Floats) -> Floats:
        """Return each datum's log-density for rows of `predictions`, at the parameters' centres."""
        parameters = np.tile(self._ranges.centre, (len(predictions), 1))
        return self._density.evaluate_rows(np.hstack([predictions, parameters]))

    def _find_start(self) -> Floats:
        """Return predictions in the support of all data, or raise `InputError`."""
        density = self._density
        start = find_support(self._evaluate_at_centre, self._observations)
        if not (failed_mask := np.isnan(start)).any():
            return start
        if failed_mask[density.observed_mask].all() and density.last_error:
            raise InputError(f"{SUBJECT} raised {density.last_error}")
        index = np.unravel_index(failed_mask.argmax(), density.data.shape)
        location = density.layout.format_point(self._ranges.centre)
        location = f", with {location}" if location else ""
        raise InputError(
            f"{SUBJECT} is not finite for {format_entry('data', tuple(map(int, index)))} = "
            f"{density.data[index]:g} at any prediction tried{location}. It takes "
            "(predicted, data), in that order, and the datum must be a possible one."
        )

    def _test_elementwise(self, rng: np.random.Generator) -> bool:
        """Return whether no datum's log-density changes with another datum's prediction."""
        count = self._data_count
        # Any two indices differ in some bit, and each mask is tried with its complement.
        masks = (np.arange(count) >> np.arange(count.bit_length())[:, None]) % 2 == 1
        masks = np.vstack([np.zeros(count, bool), masks, ~masks])
        shifts = 0.01 * self._scales[:count] * rng.uniform(0.5, 1, (2, count))
        values = self._evaluate_at_centre(self.data[:count] + shifts[0] + masks * shifts[1])
        is_changed = np.abs(values - values[0]) > 1e-10 * (1 + np.abs(values[0]))
        return not (is_changed & ~masks).any()

    @property
    def scales(self) -> Floats:
        return self._scales

    @property
    def observed_mask(self) -> Flags:
        return np.r_[self._density.observed_mask, np.zeros(self._density.layout.size, bool)]

    def fit_parameters(self, outputs: Floats) -> Self:
        if not self._density.layout.size:
            return self
        fitted, count = copy(self), self._data_count
        fitted._ranges = self._ranges._replace(centre=outputs[count:])
        _, widths = find_peaks(fitted._evaluate_at_centre, self.data[:count], self._observations)
        fitted._scales = np.concatenate([widths, self._scales[count:]])
        return fitted

    def get_fingerprint(self) -> tuple[str, list[Floats]]:
        """Return the function's source; and its peaks, widths and values, for its constants."""
        pattern = np.cos(np.arange(self.size))
        rows = self.data + self._scales * np.outer(FINGERPRINT_OFFSETS, pattern)
        rows[3:, self._data_count :] = self._ranges.centre  # which may have a bounded support
        # Single precision hides round-off, which differs between processors.
        values = np.clip(np.nan_to_num(self._density.evaluate_rows(rows)), -1e30, 1e30)
        label = f"Likelihood {hash_source(self._density.fn)} {[*self._density.layout.shapes]!a}"
        arrays = [values.round(9) + 0.0, self.data, self._scales]
        return label, [array.astype(np.float32).astype(float) for array in arrays]

    def _map_rows(self, function: Callable[[Floats], Floats], outputs: Floats) -> Floats:
        """Return `function`, which takes shape (count, size), for any leading axes of `outputs`."""
        values = function(outputs.reshape(-1, self.size))
        return values.reshape(outputs.shape[:-1] + values.shape[1:])

    def compute_pointwise_log_density(self, outputs: Floats) -> Floats:
        values = np.full(outputs.shape, np.nan)
        densities = self._map_rows(self._density.evaluate_rows, outputs)
        values[..., : self._data_count] = np.where(self._density.observed_mask, densities, np.nan)
        return values

    def compute_log_density(self, outputs: Array) -> Array:
        if not isinstance(outputs, np.ndarray):
            return self._density.trace_total(
                outputs, self.compute_log_density, self.compute_gradient
            )
        totals = self._map_rows(self._density.evaluate_rows, outputs).sum(axis=-1)
        # A failed solve is NaN, for which a user's function may return a number.
        return np.where(np.isnan(outputs).all(axis=-1), np.nan, totals)[()]

    def compute_gradient(self, outputs: Array) -> Array:
        if isinstance(outputs, np.ndarray):
            return self._map_rows(self._compute_gradients, outputs)
        import jax

        return jax.grad(lambda rows: self.compute_log_density(rows).sum())(outputs)

    def _compute_widths(self, rows: Floats) -> Floats:
        """Return the distance over which the log-density may vary along each entry of `rows`."""
        widths = np.tile(self._scales, (len(rows), 1))
        widths[:, self._data_count :] = self._ranges.compute_widths(rows[:, self._data_count :])
        return widths

    def _compute_changes(self, row: Floats, steps: Floats) -> Floats:
        """Return the change of the log-density if one entry of `row` moves by + and by − its step.

        The shape is (2, size). Elementwise log-densities need one shift for all predictions.
        """
        count = self._data_count if self._is_elementwise else 0
        indices, changes = np.arange(count, self.size), np.empty((2, self.size))
        for block in split_for_cache(len(indices), self.size) or [slice(0)]:
            shifted = indices[block]
            shifts = np.zeros((1 + len(shifted), self.size))
            shifts[0, :count], shifts[1 + np.arange(len(shifted)), shifted] = (
                steps[:count],
                steps[shifted],
            )
            values = self._density.evaluate_rows(np.vstack([row, row + shifts, row - shifts]))
            differences = (values[1:] - values[0]).reshape(2, len(shifts), -1)
            changes[:, :count] = differences[:, 0, :count]
            changes[:, shifted] = differences[:, 1:].sum(axis=2)
        return changes

    def _compute_gradients(self, rows: Floats) -> Floats:
        """Return the gradient at each of `rows`: from JAX, or where that fails, by differences."""
        gradients = np.full(rows.shape, np.nan)
        if self._density.is_jax:
            gradients = self._density.compute_exact_gradients(rows)
        pending_mask = ~np.isfinite(gradients).all(axis=1) & ~np.isnan(rows).all(axis=1)
        for i in np.flatnonzero(pending_mask):
            steps = round_steps(rows[i], RELATIVE_STEP * self._compute_widths(rows[i, None])[0])
            with np.errstate(all="ignore"):
                forward, backward = self._compute_changes(rows[i], steps)
                gradients[i] = combine_differences(forward, backward, steps)
        return gradients

    def _compute_curvature(self, outputs: Floats, widths: Floats) -> Floats:
        """Return minus the second derivative along each entry of `outputs`; NaN at an edge."""
        steps = CURVATURE_STEP * widths
        for _ in range(MAX_STEP_REDUCTIONS):
            steps = round_steps(outputs, steps)
            differences = -self._compute_changes(outputs, steps).sum(axis=0)
            curvature, ratios = differences / steps**2, np.abs(differences) / MAX_SECOND_DIFFERENCE
            if (ratios <= 1).all():
                break
            steps = steps * np.where(ratios <= 1, 1, np.fmax(0.7 / np.sqrt(ratios), 0.1))
        return np.where(np.isfinite(curvature), curvature, np.nan)

    def build_fisher_factor(self, outputs: Floats) -> FisherFactor:
        """Return the root of the observed information, where the log-density is concave.

        Elsewhere, as for Laplace errors or in a heavy tail, the information is the smaller of the
        squared score and the weight of iteratively reweighted least squares.
        """
        widths, count = self._compute_widths(outputs[None])[0], self._data_count
        with np.errstate(all="ignore"):
            observed = self._compute_curvature(outputs, widths)
            slopes = np.abs(self.compute_gradient(outputs))
            distances = np.r_[np.abs(outputs - self.data)[:count], widths[count:]]
            reweighted = np.fmin(slopes**2, slopes / distances)
            information = np.where(observed > MIN_CONCAVITY * reweighted, observed, reweighted)
        # A uniform density is flat, and its width is all that it has.
        information = np.where((information > 0) & (information < np.inf), information, widths**-2)
        information[:count][~self._density.observed_mask] = 0
        return DiagonalFactor(np.maximum(self._scales * np.sqrt(information), 1e-8))

    def compute_normal_scores(self, outputs: Floats) -> Floats:
        """Return the predictions' scores, with a mean square of 1.

        Their variance is unknown, so they can reveal serial correlation but not a poor fit.
        """
        scores = np.nan_to_num(-self.compute_gradient(outputs) * self._scales, posinf=0, neginf=0)
        scale = np.sqrt(np.mean(scores[self.observed_mask] ** 2)) or 1.0
        return np.where(self.observed_mask, scores / scale, np.nan)

    def sample_data(self, rng: np.random.Generator, outputs: Floats) -> Floats:
        """Return NaN, since a log-density alone cannot simulate data."""
        return np.full(outputs.shape, np.nan)
