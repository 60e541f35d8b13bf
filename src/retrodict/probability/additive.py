"""The likelihood of data that are a model's outputs plus normal or Student noise."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy
from scipy.special import ndtri, stdtr

from retrodict.numerics import randomised
from retrodict.numerics.arrays import Array, Floats
from retrodict.probability.fisher_factor import FisherFactor
from retrodict.probability.likelihood import Likelihood, NoiseLevel
from retrodict.probability.noise_quadrature import NoiseQuadrature
from retrodict.probability.priors import Prior
from retrodict.probability.residual_likelihood import (
    CORRELATION_TIME_NAME,
    NOISE_SD_NAME,
    ResidualLikelihood,
)
from retrodict.probability.series import Series
from retrodict.probability.standard_errors import StandardErrors

MIN_ERROR_VARIANCE = 1e-4  # of a surrogate, relative to the noise variance


@dataclass(frozen=True, eq=False)
class Covariance:
    """A dense covariance `matrix`, with its lower Cholesky `factor`."""

    matrix: Floats
    factor: Floats

    @cached_property
    def inverse_factor(self) -> Floats:
        return scipy.linalg.solve_triangular(self.factor, np.eye(len(self.factor)), lower=True)


@dataclass(frozen=True, eq=False)
class AdditiveLikelihood(Likelihood):
    """`whiten_errors` removes what is known of the noise, and a `ResidualLikelihood` has the rest.

    The noise has the `covariance`, or else the standard deviations `level` × `scale` and any
    correlation of `series`. If `priors` has the level, `level` is only the unit of the residuals.
    If it has the correlation time, `correlation_time` is None.
    """

    data: Floats  # (size,)
    _: KW_ONLY
    level: Any = 1.0  # one number, or one for each datum
    scale: Any = 1.0
    covariance: Covariance | None = None
    series: Series | None = None
    correlation_time: float | None = None
    dof: float = np.inf  # of Student's t
    priors: Mapping[str, Prior] = field(default_factory=dict)

    def get_arguments(self) -> dict[str, Any]:
        """Return the fields that this class declares, without those of a subclass."""
        return {entry.name: getattr(self, entry.name) for entry in fields(AdditiveLikelihood)}

    @cached_property
    def _residual_likelihood(self) -> ResidualLikelihood:
        quadratures = {name: NoiseQuadrature(p, self.size) for name, p in self.priors.items()}
        return ResidualLikelihood(
            self.size,
            self.dof,
            quadratures.get(NOISE_SD_NAME),
            float(self.level) if NOISE_SD_NAME in quadratures else 1.0,
            self.series if CORRELATION_TIME_NAME in quadratures else None,
            quadratures.get(CORRELATION_TIME_NAME),
        )

    @cached_property
    def _sds(self) -> Floats:
        """`scales`, or one number if they are all equal."""
        return np.ravel(self.level) * np.ravel(self.scale)

    @cached_property
    def _known_series(self) -> Series | None:
        return None if self.correlation_time is None else self.series

    @property
    def family(self) -> str:
        return "student" if self.is_heavy_tailed else "gaussian"

    @property
    def scales(self) -> Floats:
        if self.covariance is not None:
            return np.sqrt(np.diag(self.covariance.matrix))
        return np.full(self.size, self._sds)

    @property
    def elements_per_row(self) -> int:
        """The number of array elements that the misfit of one row needs at once."""
        return self._residual_likelihood.elements_per_row

    @cached_property
    def _log_density_at_data(self) -> float:
        if self.covariance is not None:
            log_volume = np.log(np.diag(self.covariance.factor)).sum()
        else:
            log_volume = np.log(self.scales[self.censoring == 0]).sum()
        if series := self._known_series:
            log_volume += series.compute_innovations(self.data, self.correlation_time)[1]
        return self._residual_likelihood.log_density_at_zero - float(log_volume)

    def compute_log_density(self, outputs: Array) -> Array:
        return self._log_density_at_data - self.compute_misfit(outputs)

    def compute_pointwise_log_density(self, outputs: Floats) -> Floats:
        residuals, errors = self.compute_residuals(outputs), StandardErrors(self.dof)
        if self.covariance is not None:
            sds = (self.covariance.inverse_factor**2).sum(axis=0) ** -0.5  # given the other data
            return errors.compute_log_density(self.whiten_transposed(residuals) * sds) - np.log(sds)
        if self.series is None or self.correlation_time is None:
            return errors.compute_log_density(residuals) - np.log(self._sds)
        innovation_sds, successors, couplings = self.series.compute_couplings(self.correlation_time)
        return errors.compute_conditional_log_density(
            residuals, residuals[..., successors], couplings
        ) - np.log(self._sds * innovation_sds)

    def compute_gradient(self, outputs: Array) -> Array:
        return -self.compute_misfit_gradient(outputs)

    def build_fisher_factor(self, outputs: Floats) -> FisherFactor:
        return self.build_residual_factor(self.compute_residuals(outputs))

    def sample_data(self, rng: np.random.Generator, outputs: Floats) -> Floats:
        shape = outputs.shape
        return outputs + self.unwhiten_errors(
            rng.standard_t(self.dof, shape) if self.is_heavy_tailed else rng.standard_normal(shape)
        )

    def get_fingerprint(self) -> tuple[str, list[Floats]]:
        arrays = [self.scales if self.covariance is None else self.covariance.matrix]
        arrays += [array for prior in self.priors.values() for array in prior.arguments.values()]
        arrays += [] if self.series is None else [self.series.gaps]
        arrays += [] if self.correlation_time is None else [np.array(self.correlation_time)]
        kinds = [f"{name} {prior.kind}" for name, prior in self.priors.items()]
        return " ".join(kinds + [str(self.dof)] * self.is_heavy_tailed), arrays

    def whiten_errors(self, errors: Array) -> Array:
        if self.covariance is not None:
            return errors @ self.covariance.inverse_factor.T
        scaled, series = errors / self._sds, self._known_series
        return series.compute_innovations(scaled, self.correlation_time)[0] if series else scaled

    def whiten_transposed(self, weights: Array) -> Array:
        if self.covariance is not None:
            return weights @ self.covariance.inverse_factor
        if series := self._known_series:
            weights = series.apply_transpose(weights, self.correlation_time)
        return weights / self._sds

    def unwhiten_errors(self, whitened: Array) -> Array:
        if self.covariance is not None:
            return whitened @ self.covariance.factor.T
        if self.series is not None and self.correlation_time is not None:
            whitened = self.series.apply_inverse(whitened, self.correlation_time)
        return whitened * self._sds

    def compute_misfit(self, outputs: Array) -> Array:
        return self._residual_likelihood.compute_misfit(self.compute_residuals(outputs))

    def compute_misfit_gradient(self, outputs: Array) -> Array:
        residuals = self.compute_residuals(outputs)
        return self.whiten_transposed(self._residual_likelihood.compute_gradient(residuals))

    def compute_residual_misfit(self, residuals: Array) -> Array:
        return self._residual_likelihood.compute_misfit(residuals)

    def compute_residual_gradient(self, residuals: Floats) -> Floats:
        return self._residual_likelihood.compute_gradient(residuals)

    def build_residual_factor(self, residuals: Floats) -> FisherFactor:
        return self._residual_likelihood.build_fisher_factor(residuals)

    def compute_normal_scores(self, outputs: Floats) -> Floats:
        residuals = self.compute_residuals(outputs)
        if not self.is_heavy_tailed:
            return residuals
        return -np.sign(residuals) * ndtri(np.maximum(stdtr(self.dof, -np.abs(residuals)), 1e-300))

    @cached_property
    def is_quadratic(self) -> bool:
        return not (self.priors or self.is_heavy_tailed)

    @property
    def has_diagonal_factor(self) -> bool:
        return CORRELATION_TIME_NAME not in self.priors

    @property
    def has_dense_covariance(self) -> bool:
        return self.covariance is not None

    @property
    def is_heavy_tailed(self) -> bool:
        return self.dof < np.inf

    @property
    def accepts_correlation(self) -> bool:
        return self.series is None and self.covariance is None

    @property
    def spherical(self) -> ResidualLikelihood | None:
        return self._residual_likelihood if self._residual_likelihood.is_spherical else None

    def build_error_models(self, errors: Floats) -> list[Likelihood]:
        """Return corrections for the mean of `errors`, and for their covariance too if normal."""
        mean = errors.mean(axis=0)
        shifted = replace(self, data=self.data - mean)
        if not self.is_quadratic:
            return [shifted]
        variances, axes = randomised.compute_gram_eigenpairs(
            self.whiten_errors(errors - mean) / np.sqrt(len(errors)), MIN_ERROR_VARIANCE
        )
        arguments = shifted.get_arguments()
        shrinkage = 1 - (1 + variances) ** -0.5
        return [shifted, _InflatedLikelihood(**arguments, axes=axes, shrinkage=shrinkage)]

    @cached_property
    def levels(self) -> Sequence[NoiseLevel]:
        if (quadrature := self._residual_likelihood.level_quadrature) is None:
            return ()
        return [NoiseLevel(0, np.arange(self.size), quadrature, float(self.level))]

    @property
    def unknowns(self) -> Mapping[str, Prior]:
        return self.priors

    def fix_unknowns(self, values: Floats) -> Self:
        fixed = dict(zip(self.priors, map(float, values), strict=True))
        level = fixed.get(NOISE_SD_NAME, self.level)
        time = fixed.get(CORRELATION_TIME_NAME, self.correlation_time)
        return replace(self, level=level, correlation_time=time, priors={})

    def rescale_residuals(self, values: Floats) -> Self:
        return replace(self, level=values[0]) if NOISE_SD_NAME in self.priors else self

    def compute_noise_quantiles(self, residuals: Floats, probabilities: Floats) -> Floats:
        return self._residual_likelihood.compute_noise_quantiles(residuals, probabilities)


@dataclass(frozen=True, eq=False, kw_only=True)
class _InflatedLikelihood(AdditiveLikelihood):
    """Normal noise whose residuals along the orthonormal `axes` lose the fractions `shrinkage`."""

    axes: Floats
    shrinkage: Floats

    def _shrink_residuals(self, residuals: Array, shrinkage: Floats) -> Array:
        """Return `residuals` without the fractions `shrinkage` of their parts along `axes`."""
        return residuals - (residuals @ self.axes.T * shrinkage) @ self.axes

    def whiten_errors(self, errors: Array) -> Array:
        return self._shrink_residuals(super().whiten_errors(errors), self.shrinkage)

    def whiten_transposed(self, weights: Array) -> Array:
        return super().whiten_transposed(self._shrink_residuals(weights, self.shrinkage))

    def unwhiten_errors(self, whitened: Array) -> Array:
        expansion = self.shrinkage / (self.shrinkage - 1)
        return super().unwhiten_errors(self._shrink_residuals(whitened, expansion))

    @cached_property
    def _log_density_at_data(self) -> float:
        return super()._log_density_at_data + float(np.log1p(-self.shrinkage).sum())
