"""Square roots of a misfit's expected curvature, which Gauss–Newton methods require."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from retrodict.numerics.arrays import Floats, Ints
from retrodict.probability.series import Series

MIN_CURVATURE = 1e-12  # of a datum without information, so that a factor stays invertible


class FisherFactor(ABC):
    """An invertible linear map L of the residuals, with LᵀL the curvature at one point.

    Methods take and return arrays of shape (..., size).
    """

    @abstractmethod
    def __call__(self, rows: Floats) -> Floats:
        """Return L applied to each of `rows`."""

    @abstractmethod
    def apply_transpose(self, rows: Floats) -> Floats:
        """Return Lᵀ applied to each of `rows`."""

    @abstractmethod
    def apply_inverse(self, rows: Floats) -> Floats:
        """Return L⁻¹ applied to each of `rows`."""

    @abstractmethod
    def apply_inverse_transpose(self, rows: Floats) -> Floats:
        """Return L⁻ᵀ applied to each of `rows`."""

    @property
    @abstractmethod
    def error_size(self) -> float:
        """The size of a typical error, in units of the residuals."""

    def simulate_errors(self, normals: Floats) -> Floats:
        """Return perturbations of the residuals that resemble the noise, from standard normals."""
        return self.apply_inverse(normals)


@dataclass(frozen=True, eq=False)
class DiagonalFactor(FisherFactor):
    """L = diag(`scale`): the weights of iteratively reweighted least squares.

    `error_sizes` replace 1 / `scale` as the size of the noise. They differ for a datum that has
    almost no curvature, such as a detection limit far above the prediction.
    """

    scale: Floats
    error_sizes: Floats | None = None

    def __call__(self, rows: Floats) -> Floats:
        return self.scale * rows

    def apply_transpose(self, rows: Floats) -> Floats:
        return self.scale * rows

    def apply_inverse(self, rows: Floats) -> Floats:
        return rows / self.scale

    def apply_inverse_transpose(self, rows: Floats) -> Floats:
        return rows / self.scale

    @property
    def error_size(self) -> float:
        sizes = self.error_sizes
        return float(1 / np.median(self.scale) if sizes is None else np.median(sizes))

    def simulate_errors(self, normals: Floats) -> Floats:
        return normals / self.scale if self.error_sizes is None else normals * self.error_sizes


@dataclass(frozen=True, eq=False)
class SeriesFactor(FisherFactor):
    """Decorrelation by `series` at `correlation_time`, followed by the factor `weights`."""

    weights: FisherFactor
    series: Series
    correlation_time: float

    def __call__(self, rows: Floats) -> Floats:
        return self.weights(self.series.compute_innovations(rows, self.correlation_time)[0])

    def apply_transpose(self, rows: Floats) -> Floats:
        weighted = self.weights.apply_transpose(rows)
        return self.series.apply_transpose(weighted, self.correlation_time)

    def apply_inverse(self, rows: Floats) -> Floats:
        return self.series.apply_inverse(self.weights.apply_inverse(rows), self.correlation_time)

    def apply_inverse_transpose(self, rows: Floats) -> Floats:
        solved = self.series.apply_inverse(rows, self.correlation_time, transposed=True)
        return self.weights.apply_inverse_transpose(solved)

    @property
    def error_size(self) -> float:
        return self.weights.error_size


@dataclass(frozen=True, eq=False)
class BlockFactor(FisherFactor):
    """Each of `blocks` is some entries and their factor. Other entries are left unchanged."""

    blocks: Sequence[tuple[slice | Ints, FisherFactor]]

    def _apply_method(self, name: str, rows: Floats) -> Floats:
        """Return `rows` with the method `name` of each block applied to its entries."""
        result = np.array(rows, float)
        for entries, factor in self.blocks:
            result[..., entries] = getattr(factor, name)(rows[..., entries])
        return result

    def __call__(self, rows: Floats) -> Floats:
        return self._apply_method("__call__", rows)

    def apply_transpose(self, rows: Floats) -> Floats:
        return self._apply_method("apply_transpose", rows)

    def apply_inverse(self, rows: Floats) -> Floats:
        return self._apply_method("apply_inverse", rows)

    def apply_inverse_transpose(self, rows: Floats) -> Floats:
        return self._apply_method("apply_inverse_transpose", rows)

    @property
    def error_size(self) -> float:
        return float(np.median([factor.error_size for _, factor in self.blocks]))

    def simulate_errors(self, normals: Floats) -> Floats:
        return self._apply_method("simulate_errors", normals)
