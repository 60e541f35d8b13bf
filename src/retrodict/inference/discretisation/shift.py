"""The linearised shift of the posterior that a change of the model's outputs causes."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from retrodict.evaluation.point_linearisation import PointLinearisation
from retrodict.numerics.arrays import Floats
from retrodict.numerics.randomised import Eigenpairs
from retrodict.probability.field_hierarchy import smooth_fields
from retrodict.probability.likelihood import NoiseLevel
from retrodict.probability.lowrank import compute_max_rank

MIN_EIGENVALUE = 1e-3  # of JᵀJ; a direction below it shifts by under 4% of the output change
SMOOTHING_WIDTH = 0.2  # of a jump, relative to the sd of its field


class ShiftEstimator:
    """For an output change δ at the point `local`, the shift is −(JᵀJ + I)⁻¹Jᵀδ in whitened units.

    The shifts of the unknown noise `levels` count too. By default they are those of the posterior.
    """

    def __init__(self, local: PointLinearisation, levels: Sequence[NoiseLevel] = ()) -> None:
        self.local, self._likelihood = local, local.posterior.likelihood
        self._weighting = local.posterior.build_fisher_factor(local.residuals)
        self._levels = levels or self._likelihood.levels

    @cached_property
    def _smoothed(self) -> PointLinearisation:
        """`local`, with any jump of a transform smoothed, since its zero slope shows no shift."""
        local, posterior = self.local, self.local.posterior
        if not posterior.prior.has_jumps:
            return local
        smoothed = posterior.with_priors(smooth_fields(posterior.prior, SMOOTHING_WIDTH))
        return PointLinearisation(smoothed, local.z, local.x, local.model_linearisation)

    @cached_property
    def _hessian(self) -> Eigenpairs:
        rank = compute_max_rank(len(self.local.z))
        return self._smoothed.compute_eigenpairs(np.random.default_rng(0), MIN_EIGENVALUE, rank)

    def _weight_residuals(self, residuals: Floats) -> Floats:
        """Return `residuals`, shape (data,), times the likelihood's Fisher factor, if any."""
        return self._weighting(residuals[None])[0] if self._weighting else residuals

    def _weight_change(self, output_change: Floats) -> Floats:
        """Return the change of the weighted residuals that `output_change` causes."""
        change = self._likelihood.apply_residual_jacobian(self.local.y, output_change)
        return self._weight_residuals(change)

    def compute_norm(self, output_change: Floats) -> float:
        """Return the Euclidean norm of `output_change`, in units of the noise."""
        return float(np.linalg.norm(self._weight_change(output_change)))

    @property
    def residual_norm(self) -> float:
        """The Euclidean norm of the residuals at `local`, in units of the noise."""
        return float(np.linalg.norm(self._weight_residuals(self.local.residuals)))

    def _compute_coefficients(self, output_change: Floats) -> Floats:
        """Return the shift along each eigenvector of the Hessian."""
        weights = self._weight_change(output_change)[None]
        gradient = self._smoothed.apply_adjoint(
            self._weighting.apply_transpose(weights) if self._weighting else weights
        )
        return -(self._hessian.vectors @ gradient[0]) / (1 + self._hessian.values)

    def _compute_noise_shift(self, output_change: Floats) -> float:
        """Return the largest shift of a noise level's logarithm, whose sd is 1/√(2 × its data)."""
        if not self._levels:
            return 0.0
        change = self._weight_change(output_change)
        gains = change * (2 * self._weight_residuals(self.local.residuals) + change)
        return max(
            abs(float(gains[level.entries].sum())) / (2 * len(level.entries) or 1) ** 0.5
            for level in self._levels
        )

    def compute_shift(self, output_change: Floats) -> Floats:
        """Return the shift of z."""
        return self._compute_coefficients(output_change) @ self._hessian.vectors

    def bound_shift(self, output_change: Floats) -> float:
        """Return the largest shift of any linear combination of the parameters, in its own sd."""
        coefficients = self._compute_coefficients(output_change)
        length = np.linalg.norm(coefficients * np.sqrt(1 + self._hessian.values))
        return max(float(length), self._compute_noise_shift(output_change))

    def compute_marginal_shift(self, output_change: Floats, draws: Floats) -> float:
        """Return the largest shift of one scalar, in the sd of the `draws`, which are rows of z."""
        prior = self.local.posterior.prior.to_invertible()
        apply_root = prior.linearise_transform(self.local.z).apply_root
        shift = self.compute_shift(output_change)
        spreads = np.maximum(apply_root(draws).std(axis=0), 1e-300)
        largest = np.abs(apply_root(shift[None])[0] / spreads).max()
        return max(float(largest), self._compute_noise_shift(output_change))
