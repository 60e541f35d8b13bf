"""The solves that a reduced model is fitted to, and the choice of a size by held-out error."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from retrodict.numerics.arrays import Flags, Floats
from retrodict.storage.row_blocks import Matrix

ROUND_OFF = 1e-13  # of an eigenvalue of a Gram matrix
PLATEAU_RATIO = 1.15  # a smaller size is preferred if its error is within this ratio of the best


class TrainingSet(NamedTuple):
    """The full solves. Those in `validation_mask` estimate the log-likelihood's error."""

    z: Floats  # (solves, dim)
    values: Matrix  # (unknowns, solves): the states; or for a model without any, the outputs
    adjoints: Matrix  # of the misfit, or of a random combination of the data in units of the noise
    weights: Floats  # with a mean of about 1
    validation_mask: Flags

    def compute_mean_value(self) -> Floats:
        """Return the weighted mean of the columns of `values`."""
        return self.values @ (self.weights / self.weights.sum())

    def compute_mean(self, rows: Floats) -> Floats:
        """Return the weighted mean of `rows`, which has one row for each solve."""
        return self.weights @ rows / self.weights.sum()

    def compute_validation_rms(self, errors: Floats) -> float:
        """Return the weighted root mean square of the held-out `errors`, or infinity for NaN."""
        weights = self.weights[self.validation_mask]
        return float(np.nan_to_num(np.sqrt(weights @ errors**2 / weights.sum()), nan=np.inf))


class SizeTarget(NamedTuple):
    """The `requested_size` of a reduction, or else the `max_error` to reach within `max_size`."""

    requested_size: int | None
    max_error: float
    max_size: int

    def choose_size(
        self, available_size: int, compute_error: Callable[[int], float]
    ) -> tuple[int, float]:
        """Return a size of at most `available_size`, and `compute_error` of that size.

        Without a requested size, it is the smallest on a geometric grid whose error is within
        `max_error`, or within `PLATEAU_RATIO` of the lowest error.
        """
        if self.requested_size is not None:
            return (count := min(self.requested_size, available_size)), compute_error(count)
        largest_size = min(self.max_size, available_size)
        errors = {}
        for count in np.unique(
            np.r_[np.geomspace(1, largest_size, 40).astype(int), largest_size]
        ).tolist():
            errors[count] = compute_error(count)
            if errors[count] <= self.max_error:
                break
        acceptable_error = max(self.max_error, PLATEAU_RATIO * min(errors.values()))
        return next((count, value) for count, value in errors.items() if value <= acceptable_error)


def decompose_gram(gram: Floats) -> tuple[Floats, Floats]:
    """Return singular values, and rows that combine the snapshots into orthonormal modes.

    This is the method of snapshots (Sirovich), from their Gram matrix `gram`.
    """
    values, vectors = np.linalg.eigh(gram)
    resolved_mask = values > max(ROUND_OFF * values[-1], 0)
    sigma = np.sqrt(values[resolved_mask][::-1])
    return sigma, vectors.T[resolved_mask][::-1] / sigma[:, None]
