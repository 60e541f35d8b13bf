"""The likelihood of positive data whose logarithms have additive noise."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np

from retrodict.numerics.arrays import Array, Floats, Ints
from retrodict.numerics.backend import get_backend
from retrodict.probability.fisher_factor import FisherFactor
from retrodict.probability.likelihood import AxisLabels, Likelihood, NoiseLevel
from retrodict.probability.priors import Prior
from retrodict.probability.residual_likelihood import NOISE_SD_NAME, ResidualLikelihood
from retrodict.probability.standard_errors import MIN_POSITIVE

NOISE_SIGMA_NAME = "noise_sigma"
MAX_UNDERSHOOT = 1e-3  # of a detection limit: a solver's negative output up to this counts as zero


def _rename_level(name: str) -> str:
    """Return the result's name for the unknown `name` of the logarithms' likelihood."""
    return NOISE_SIGMA_NAME if name == NOISE_SD_NAME else name


class LogNormalLikelihood(Likelihood):
    """The logarithms of `data` have the likelihood `additive`, given those of the outputs.

    The residuals are those of `additive`, so they keep their precision at any order of magnitude.
    An output of zero is valid only below a detection limit.
    """

    def __init__(self, data: Floats, additive: Likelihood) -> None:
        super().__init__(data)
        self._additive, self._allows_zero = additive, additive.censoring < 0
        self._log_jacobians = np.where(additive.censoring == 0, -np.log(self.data), 0)

    def _with_additive(self, additive: Likelihood) -> Self:
        """Return the likelihood of the same data, whose logarithms have `additive`."""
        return type(self)(self.data, additive)

    def _compute_logarithms(self, outputs: Array) -> Array:
        """Return log(`outputs`), which is not finite outside the support. Traceable."""
        xp = get_backend(outputs).xp
        if self._allows_zero.any():
            is_zero = self._allows_zero & (outputs >= self.min_outputs) & (outputs < MIN_POSITIVE)
            outputs = xp.where(is_zero, MIN_POSITIVE, outputs)
        return xp.log(outputs)

    @staticmethod
    def _compute_log_slopes(outputs: Array) -> Array:
        """Return the derivative of `_compute_logarithms`. Traceable."""
        xp = get_backend(outputs).xp
        return xp.where(outputs < MIN_POSITIVE, 0.0, 1 / xp.maximum(outputs, MIN_POSITIVE))

    @property
    def family(self) -> str:
        return "lognormal"

    @property
    def scales(self) -> Floats:
        return self.data * self._additive.scales

    @property
    def censoring(self) -> Ints:
        return self._additive.censoring

    @cached_property
    def min_outputs(self) -> Floats:
        return np.where(self._allows_zero, -MAX_UNDERSHOOT * self.data, MIN_POSITIVE)

    def compute_log_density(self, outputs: Array) -> Array:
        log_density = self._additive.compute_log_density(self._compute_logarithms(outputs))
        return log_density + self._log_jacobians.sum()

    def compute_pointwise_log_density(self, outputs: Floats) -> Floats:
        logarithms = self._compute_logarithms(outputs)
        log_densities = self._additive.compute_pointwise_log_density(logarithms)
        return np.where(outputs < self.min_outputs, -np.inf, log_densities + self._log_jacobians)

    def compute_gradient(self, outputs: Array) -> Array:
        gradient = self._additive.compute_gradient(self._compute_logarithms(outputs))
        return gradient * self._compute_log_slopes(outputs)

    def build_fisher_factor(self, outputs: Floats) -> FisherFactor:
        return self._additive.build_fisher_factor(self._compute_logarithms(outputs))

    def sample_data(self, rng: np.random.Generator, outputs: Floats) -> Floats:
        factors = np.exp(self._additive.sample_data(rng, np.zeros(outputs.shape)))
        return np.where(
            outputs >= np.minimum(self.min_outputs, 0), np.maximum(outputs, 0) * factors, np.nan
        )

    def get_fingerprint(self) -> tuple[str, list[Floats]]:
        label, arrays = self._additive.get_fingerprint()
        return f"{self.family} {label}", arrays

    def whiten_errors(self, errors: Array) -> Array:
        return self._additive.whiten_errors(errors / self.data)

    def whiten_transposed(self, weights: Array) -> Array:
        return self._additive.whiten_transposed(weights) / self.data

    def unwhiten_errors(self, whitened: Array) -> Array:
        return self._additive.unwhiten_errors(whitened) * self.data

    def compute_residuals(self, outputs: Array) -> Array:
        return self._additive.compute_residuals(self._compute_logarithms(outputs))

    def compute_outputs(self, residuals: Array) -> Array:
        return get_backend(residuals).xp.exp(self._additive.compute_outputs(residuals))

    def apply_residual_jacobian(self, outputs: Floats, tangents: Floats) -> Floats:
        return self._additive.whiten_errors(tangents * self._compute_log_slopes(outputs))

    def apply_residual_adjoint(self, outputs: Floats, weights: Floats) -> Floats:
        return self._additive.whiten_transposed(weights) * self._compute_log_slopes(outputs)

    def compute_misfit(self, outputs: Array) -> Array:
        return self._additive.compute_misfit(self._compute_logarithms(outputs))

    def compute_residual_misfit(self, residuals: Array) -> Array:
        return self._additive.compute_residual_misfit(residuals)

    def compute_residual_gradient(self, residuals: Floats) -> Floats:
        return self._additive.compute_residual_gradient(residuals)

    def build_residual_factor(self, residuals: Floats) -> FisherFactor:
        return self._additive.build_residual_factor(residuals)

    def compute_normal_scores(self, outputs: Floats) -> Floats:
        return self._additive.compute_normal_scores(self._compute_logarithms(outputs))

    @property
    def is_quadratic(self) -> bool:
        return self._additive.is_quadratic

    @property
    def has_diagonal_factor(self) -> bool:
        return self._additive.has_diagonal_factor

    @property
    def has_linear_residuals(self) -> bool:
        return False

    @property
    def accepts_correlation(self) -> bool:
        return self._additive.accepts_correlation

    @property
    def spherical(self) -> ResidualLikelihood | None:
        return self._additive.spherical

    @property
    def unknowns(self) -> Mapping[str, Prior]:
        return {_rename_level(name): prior for name, prior in self._additive.unknowns.items()}

    @property
    def unknown_labels(self) -> Mapping[str, AxisLabels]:
        return {_rename_level(name): axis for name, axis in self._additive.unknown_labels.items()}

    @property
    def levels(self) -> Sequence[NoiseLevel]:
        return self._additive.levels

    def fix_unknowns(self, values: Floats) -> Self:
        return self._with_additive(self._additive.fix_unknowns(values))

    def rescale_residuals(self, values: Floats) -> Self:
        return self._with_additive(self._additive.rescale_residuals(values))

    def compute_noise_quantiles(self, residuals: Floats, probabilities: Floats) -> Floats:
        return self._additive.compute_noise_quantiles(residuals, probabilities)
