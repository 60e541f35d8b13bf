"""An unknown noise level with no more data than unknowns, so that exact fits exist.

The posterior is then a funnel: wide at high noise levels, and narrow around the exact fits, which
may hold much of the mass. The evidence for each level under the linearised model estimates that
mass. With several levels each has its own funnel, in which the others are fixed.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import softmax

from retrodict.errors import InferenceFailure
from retrodict.evaluation.differences import INITIAL_STEP, compute_forward_differences
from retrodict.evaluation.point_linearisation import PointLinearisation
from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Floats
from retrodict.probability.likelihood import NoiseLevel
from retrodict.probability.mixture import Mixture

MAX_JACOBIAN_ELEMENTS, MAX_DATA_COUNT = 2**24, 2000
LEVEL_GRID = np.linspace(-8, 8, 1601)  # in the whitened prior of the level
MAX_COMPONENTS = 32
# Of the median level to its 5% quantile; a local sampler cannot cross a deeper funnel.
MAX_LEVEL_RATIO = 20
MAX_MISSED_MASS = 0.12  # below the 2% quantile of the drawn levels
DEEP_FUNNEL_MESSAGE = (
    "the model can fit these data exactly, so they put no lower limit on the noise, and the fits "
    "with almost none cannot be sampled. Give the noise's level, or raise the lower end of its "
    "prior to what the instrument can resolve"
)


class DeepFunnelFailure(InferenceFailure):
    """The data put no lower limit on the noise level, so another strategy would fail too."""


def list_funnel_levels(posterior: Posterior) -> list[NoiseLevel]:
    """Return the unknown levels of at most dim + 2 data; none if the Jacobian is too large."""
    data_count, dim = posterior.likelihood.observed_count, posterior.dim
    if data_count > MAX_DATA_COUNT or data_count * dim > MAX_JACOBIAN_ELEMENTS:
        return []
    return [level for level in posterior.likelihood.levels if 0 < len(level.entries) <= dim + 2]


def can_be_funnel(posterior: Posterior) -> bool:
    """Return whether one level scales all the noise, and is among `list_funnel_levels`."""
    return posterior.likelihood.common_level is not None and bool(list_funnel_levels(posterior))


def linearise_residuals(posterior: Posterior, z: Floats) -> tuple[Floats, Floats] | None:
    """Return the residuals at `z` and their Jacobian (data, dim); None if the model fails."""
    if posterior.has_gradient:
        if (linearisation := PointLinearisation.from_point(posterior, z)) is None:
            return None
        residuals = linearisation.residuals
        has_tangent = linearisation.model_linearisation.apply_jacobian is not None
        if has_tangent and len(residuals) > len(z) + 2:
            return residuals, linearisation.apply_jacobian(np.eye(len(z))).T
        return residuals, linearisation.apply_adjoint(np.eye(len(residuals)))
    if not np.isfinite(base_residuals := posterior.compute_residuals(z[None])).all():
        return None
    jacobians, _ = compute_forward_differences(
        posterior.compute_residuals,
        z[None],
        base_residuals,
        np.full((1, len(z)), INITIAL_STEP),
        posterior.estimate_rounding_error(base_residuals),
    )
    return base_residuals[0], jacobians[0]


@dataclass(frozen=True, eq=False)
class Funnel:
    """The linearised residuals J z − b, in units of the reference value of `level`, as an SVD."""

    level: NoiseLevel
    sigma: Floats  # J's singular values, one for each datum
    axes: Floats  # J's right singular vectors, as rows; none if other data inform z too
    projected_data: Floats  # b in the basis of the left singular vectors

    @classmethod
    def from_point(cls, posterior: Posterior, z: Floats) -> Self | None:
        """Return the funnel of the common level at `z`, or None if the model fails there."""
        level = posterior.likelihood.common_level
        assert level is not None
        if (linearised := linearise_residuals(posterior, z)) is None:
            return None
        residuals, jacobian = (array[level.entries] for array in linearised)
        is_tall = len(residuals) > len(z)
        left, sigma, axes = np.linalg.svd(jacobian, full_matrices=is_tall)
        sigma = np.r_[sigma, np.zeros(len(residuals) - len(sigma))]
        return cls(level, sigma, axes, (jacobian @ z - residuals) @ left)

    @cached_property
    def _level_cdf(self) -> tuple[Floats, Floats]:
        """A grid of noise levels, and the posterior probability below each."""
        levels = np.exp(self.level.quadrature.compute_log_values(LEVEL_GRID))
        variances = self.sigma**2 + (levels[:, None] / self.level.reference_sd) ** 2
        log_evidence = -(np.log(variances) + self.projected_data**2 / variances).sum(axis=1) / 2
        return levels, np.cumsum(softmax(log_evidence - LEVEL_GRID**2 / 2))

    def compute_level_quantile(self, probability: Floats | float) -> Floats:
        """Return the noise level's posterior quantile at `probability`."""
        levels, cumulative = self._level_cdf
        return np.asarray(np.interp(probability, cumulative, levels))

    @property
    def is_deep(self) -> bool:
        """Whether the median noise level exceeds `MAX_LEVEL_RATIO` times its 5% quantile."""
        return bool(
            self.compute_level_quantile(0.5) > MAX_LEVEL_RATIO * self.compute_level_quantile(0.05)
        )

    def require_shallow(self) -> None:
        """Raise `DeepFunnelFailure` if the funnel is too deep for a local sampler."""
        if self.is_deep:
            raise DeepFunnelFailure(DEEP_FUNNEL_MESSAGE)

    def require_covered(self, draws: Floats) -> None:
        """Raise `DeepFunnelFailure` if the `draws` of the noise level miss its lower tail.

        Chains can agree with each other although none has entered the narrow part of the funnel.
        """
        if np.interp(np.quantile(draws, 0.02), *self._level_cdf) > MAX_MISSED_MASS:
            raise DeepFunnelFailure(DEEP_FUNNEL_MESSAGE)

    def build_mixture(self) -> Mixture:
        """Return the linearised posterior, as one Gaussian for each of several noise levels."""
        low, high = np.log(self.compute_level_quantile(np.array([0.002, 0.998])))
        count = int(np.clip((high - low) * np.sqrt(len(self.sigma)) / 1.5, 2, MAX_COMPONENTS))
        edges, rank, dim = np.linspace(low, high, count + 1), *self.axes.shape
        variances = (np.exp((edges[1:] + edges[:-1]) / 2)[:, None] / self.level.reference_sd) ** 2
        sigma, projected_data = self.sigma[:rank], self.projected_data[:rank]
        means = sigma * projected_data / (sigma**2 + variances) @ self.axes
        shrinkages = 1 - np.sqrt(variances / (sigma**2 + variances))
        factors = np.eye(dim) - (self.axes.T * shrinkages[:, None]) @ self.axes
        weights = np.diff(np.interp(np.exp(edges), *self._level_cdf))
        return Mixture(means, factors, np.log(weights + 1e-9))


def build_funnels(posterior: Posterior, z: Floats, values: Floats) -> list[Funnel]:
    """Return the funnel at `z` of each of `list_funnel_levels`; none if the model fails there.

    In each, the noise's other unknowns have their entries of `values`.
    """
    if not (levels := list_funnel_levels(posterior)):
        return []
    if posterior.likelihood.common_level is not None:
        return [funnel] if (funnel := Funnel.from_point(posterior, z)) else []
    fixed = posterior.with_likelihood(posterior.likelihood.fix_unknowns(values))
    if (linearised := linearise_residuals(fixed, z)) is None:
        return []
    system = fixed.build_least_squares(linearised[1], linearised[0])
    jacobian, data = system[:, :-1], system[:, :-1] @ z - system[:, -1]
    left, sigma, _ = np.linalg.svd(jacobian, full_matrices=len(data) > len(z))
    # The data's marginal precision is root @ root.T, and a level's block of it is the inverse of
    # the covariance of its data given all others.
    root = left / np.hypot(1, np.r_[sigma, np.zeros(len(data) - len(sigma))])
    whitened_data, funnels = data @ root, []
    for level in levels:
        _, inverse_sds, directions = np.linalg.svd(root[level.entries], full_matrices=False)
        funnels.append(
            Funnel(
                level._replace(reference_sd=float(values[level.column])),
                np.sqrt(np.maximum(inverse_sds**-2 - 1, 0)),
                np.empty((0, len(z))),
                directions @ whitened_data / inverse_sds,
            )
        )
    return funnels
