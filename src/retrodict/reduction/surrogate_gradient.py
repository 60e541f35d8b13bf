"""A surrogate, corrected to match the full model at a mode, that supplies gradients for HMC."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrodict.evaluation.point_linearisation import PointLinearisation
from retrodict.evaluation.posterior import Posterior
from retrodict.models.linearisation import Linearisation
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.threads import use_single_thread
from retrodict.probability.lowrank import LowRankGaussian, compute_max_rank
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.storage.checkpoint import compute_digest

VALIDATION_DRAWS = 12
MAX_LOG_LIKELIHOOD_ERROR = 0.7  # a standard deviation, at which 60% of the moves are accepted
MIN_ERROR_VARIANCE = 3e-4  # that a direction must add to that error to be corrected
MAX_CORRECTION_ELEMENTS = 2**23


@dataclass(frozen=True, eq=False)
class SurrogateGradient:
    """The density of the surrogate's residuals, with an affine correction.

    The correction is offset + jacobian_correction · basis · (z − centre). Where the surrogate
    fails, the full model supplies the gradient.
    """

    surrogate: Posterior
    full: Posterior
    centre: Floats
    offset: Floats  # (data,)
    basis: Floats  # (rank, dim): where the two Jacobians differ
    jacobian_correction: Floats  # (rank, data)
    is_linear: bool = (
        False  # whether the surrogate's equations are linear in their state at `centre`
    )

    @property
    def dim(self) -> int:
        return self.full.dim

    @cached_property
    def _float32_arrays(self) -> tuple[Array, Array]:
        """The correction's matrices in float32, since their products are memory-bound.

        A correction needs few digits.
        """
        return self.basis.astype(np.float32), self.jacobian_correction.astype(np.float32)

    def compute_correction(self, z: Floats) -> Floats:
        """Return the correction to the surrogate's residuals at the rows of `z`."""
        basis, jacobian_correction = self._float32_arrays
        return self.offset + (z - self.centre).astype(np.float32) @ basis.T @ jacobian_correction

    def _linearise_surrogate(self, x: Floats) -> Linearisation | None:
        """Return the surrogate's linearisation at the parameters `x`, or None if it fails."""
        evaluator = self.surrogate.evaluator
        if self.is_linear:
            evaluator.counter.require_budget(1)
            model = evaluator.model.get_equations(evaluator.layout).linearise_unchecked(x)  # type: ignore[attr-defined]
            if np.isfinite(model.y.sum()):
                evaluator.counter.solves += 1
                return model
        return evaluator.linearise_model(x)

    def compute_misfit(self, z: Floats) -> Floats:
        return self.compute_gradients(z)[0]

    def compute_gradients(self, z: Floats) -> tuple[Floats, Floats]:
        prior, likelihood, (basis, jacobian_correction) = (
            self.full.prior,
            self.full.likelihood,
            self._float32_arrays,
        )
        x, valid_mask = self.full.transform_valid_points(z)
        residuals = self.compute_correction(z)
        weights = np.zeros(residuals.shape)
        x_gradients, solved_mask = np.zeros(z.shape), np.zeros(len(z), bool)
        with use_single_thread():
            for i, point in zip(np.flatnonzero(valid_mask), x, strict=True):
                if (model := self._linearise_surrogate(point)) is not None:
                    residuals[i] += self.surrogate.whiten_outputs(model.y)
                    weights[i] = self.full.compute_residual_gradient(residuals[i])
                    x_gradients[i], solved_mask[i] = (
                        model.apply_adjoint(likelihood.apply_residual_adjoint(model.y, weights[i])),
                        True,
                    )
        transform = prior.linearise_transform(z[valid_mask], x)
        misfit = self.full.compute_residual_misfit(residuals)
        gradient = (weights.astype(np.float32) @ jacobian_correction.T @ basis).astype(float)
        gradient[valid_mask] += transform.apply_adjoint(x_gradients[valid_mask])
        if not solved_mask.all():
            misfit[~solved_mask], gradient[~solved_mask] = self.full.compute_gradients(
                z[~solved_mask]
            )
        return misfit, gradient

    def lift_points(
        self, z: Floats, misfit: Floats, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        return z, misfit


def build_surrogate_gradient(
    full: Posterior, surrogate: Posterior, laplace: LowRankGaussian, rng: np.random.Generator
) -> tuple[SurrogateGradient | None, float]:
    """Return the corrected surrogate, or None if it is too inaccurate, and its error.

    The error estimates the standard deviation of the log-likelihood's error under `laplace`.
    """
    if not surrogate.has_gradient:
        return None, np.inf
    centre, seed = laplace.mean, int(rng.integers(2**63))

    def compute_correction() -> list[Floats]:
        """Return the offset, basis, Jacobian correction and linearity flag; empty on failure."""
        full_point, surrogate_point = (
            PointLinearisation.from_point(full, centre),
            PointLinearisation.from_point(surrogate, centre),
        )
        if full_point is None or surrogate_point is None:
            return []
        max_rank = max(
            1, min(compute_max_rank(full.dim), MAX_CORRECTION_ELEMENTS // full.evaluator.size)
        )
        jacobian_error = _JacobianDifference(full_point, surrogate_point)
        basis = jacobian_error.compute_eigenpairs(
            np.random.default_rng(seed), MIN_ERROR_VARIANCE, max_rank
        ).vectors
        offset = full_point.residuals - surrogate_point.residuals
        return [
            offset,
            basis,
            jacobian_error.apply_jacobian(basis),
            np.array(surrogate_point.model_linearisation.is_linear_solve),
        ]

    key = compute_digest(f"steering {seed}", centre, surrogate.compute_misfit(centre[None]))
    if not (correction := full.evaluator.run_stage(key, compute_correction)):
        return None, np.inf
    offset, basis, jacobian_correction, is_linear = correction
    if surrogate.evaluator.has_state and not is_linear:
        state = surrogate.evaluator.solve_state(full.prior.transform_latent(centre))
        surrogate.evaluator.warm_starts.default_state = state
    corrected = SurrogateGradient(
        surrogate, full, centre, offset, basis, jacobian_correction, bool(is_linear)
    )
    z = laplace.sample(VALIDATION_DRAWS, rng)
    errors = compute_half_square(
        full.compute_residuals(z) - surrogate.compute_residuals(z) - corrected.compute_correction(z)
    )
    error = float(np.sqrt(2 * np.median(errors)))
    return (corrected if error < MAX_LOG_LIKELIHOOD_ERROR else None), error


class _JacobianDifference(PointLinearisation):
    """The difference between two Jacobians at one point."""

    def __init__(self, full: PointLinearisation, surrogate: PointLinearisation) -> None:
        self.__dict__.update(vars(full))
        self._full, self._surrogate = full, surrogate

    def apply_jacobian(self, rows: Floats) -> Floats:
        return self._full.apply_jacobian(rows) - self._surrogate.apply_jacobian(rows)

    def apply_adjoint(self, rows: Floats) -> Floats:
        return self._full.apply_adjoint(rows) - self._surrogate.apply_adjoint(rows)
