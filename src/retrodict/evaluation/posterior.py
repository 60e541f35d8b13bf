"""The posterior density in whitened coordinates: exp(−misfit(z) − |z|²/2)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, Self, cast

import numpy as np

from retrodict.evaluation.differences import (
    INITIAL_STEP,
    ROUNDING_MARGIN,
    TARGET_RELATIVE_CHANGE,
    compute_forward_differences,
)
from retrodict.evaluation.model_evaluator import ModelEvaluator
from retrodict.models.base import Capability
from retrodict.models.blackbox import BlackBox
from retrodict.numerics.arrays import (
    Array,
    Flags,
    Floats,
    Ints,
    compute_triangular_factor,
    split_for_cache,
)
from retrodict.numerics.printed import estimate_resolution
from retrodict.probability.fisher_factor import FisherFactor
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.likelihood import Likelihood
from retrodict.probability.priors import Prior
from retrodict.probability.problem import MANY_UNKNOWNS, Problem
from retrodict.probability.residual_likelihood import compute_half_square

MAX_JACOBIAN_ELEMENTS = 2**23  # in memory at once


class MisfitLinearisation(NamedTuple):
    """misfit(z + s) ≈ misfit + |c + R s|²/2 − |c|²/2, at each of several points."""

    misfit: Floats  # (count,)
    root: Floats  # (count, dim, dim): R, with RᵀR the Gauss–Newton Hessian of the misfit
    offset: Floats  # (count, dim): c
    steps: Floats  # (count, dim): finite-difference steps that suit these points


def _scatter_rows(rows: Floats, valid_mask: Flags) -> Floats:
    """Return an array with `rows` where `valid_mask` is true, and NaN elsewhere."""
    if valid_mask.all():
        return rows
    all_rows = np.full((len(valid_mask), *rows.shape[1:]), np.nan)
    all_rows[valid_mask] = rows
    return all_rows


@dataclass(frozen=True)
class Posterior:
    """The posterior under the model of `evaluator`, with the likelihood raised to `power`.

    Methods take rows of z. The misfit is infinite where the model fails. It is also infinite,
    without a solve, where z is not finite or an entry's magnitude reaches `max_abs_z`.
    """

    problem: Problem
    evaluator: ModelEvaluator
    power: float = 1.0
    max_abs_z: Floats | float = np.inf
    # Whether the model is an approximation that is valid only near the modes.
    is_local: bool = False

    @property
    def prior(self) -> JointPrior:
        return self.problem.joint

    @property
    def dim(self) -> int:
        return self.prior.dim

    @cached_property
    def adjoint_model(self) -> BlackBox | None:
        """The model if it has a user-supplied adjoint, else None."""
        model = self.evaluator.model
        return cast(BlackBox, model) if Capability.USER_ADJOINT in model.capabilities else None

    @property
    def has_gradient(self) -> bool:
        return self.evaluator.has_gradient and not self.prior.has_jumps

    @property
    def is_portable(self) -> bool:
        """Whether tasks that use its derivatives may run on a worker.

        With a user-supplied adjoint they also need forward solves, which only this process caches.
        """
        return self.evaluator.solve_cache is None or self.adjoint_model is None

    def with_power(self, power: float) -> Self:
        """Return a copy with the likelihood raised to `power`."""
        return replace(self, power=power)

    def with_likelihood(self, likelihood: Likelihood) -> Self:
        """Return a copy with `likelihood`, a variant of its own."""
        return replace(self, problem=self.problem.with_likelihood(likelihood))

    def with_priors(self, changes: Mapping[str, Prior]) -> Self:
        """Return a copy in which the parameters in `changes` have other maps from z."""
        return replace(self, problem=self.problem.with_joint(self.prior.with_priors(changes)))

    def truncate_tails(self, modes: Floats) -> Self:
        """Return a copy without the prior's outer 1e-12, except near the rows of `modes`.

        Simulators hang or fail in those tails.
        """
        return replace(self, max_abs_z=np.maximum(7.0, np.abs(modes).max(axis=0) + 6))

    def whiten_outputs(self, y: Array) -> Array:
        """Return the outputs `y` minus the data, in units of the noise. Traceable."""
        return self.power**0.5 * self.likelihood.compute_residuals(y)

    @property
    def likelihood(self) -> Likelihood:
        return self.problem.likelihood

    def compute_residual_misfit(self, residuals: Array) -> Array:
        """Return the misfit of each row of `residuals`. Traceable."""
        if self.likelihood.is_quadratic:
            return compute_half_square(residuals)
        return self.power * self.likelihood.compute_residual_misfit(residuals / self.power**0.5)

    def compute_residual_gradient(self, residuals: Floats) -> Floats:
        """Return the gradient of `compute_residual_misfit` with respect to `residuals`."""
        if self.likelihood.is_quadratic:
            return residuals
        return self.power**0.5 * self.likelihood.compute_residual_gradient(
            residuals / self.power**0.5
        )

    def build_fisher_factor(self, residuals: Floats) -> FisherFactor | None:
        """Return the additional whitening at one row of `residuals`; None if none is needed."""
        return (
            None
            if self.likelihood.is_quadratic
            else self.likelihood.build_residual_factor(residuals / self.power**0.5)
        )

    def build_least_squares(self, jacobian: Floats, residuals: Floats) -> Floats:
        """Return [A, c], with misfit(z + s) ≈ |c + A s|²/2 plus a constant."""
        if fisher_factor := self.build_fisher_factor(residuals):
            jacobian = fisher_factor(jacobian.T).T
            residuals = fisher_factor.apply_inverse_transpose(
                self.compute_residual_gradient(residuals)
            )
        return np.column_stack([jacobian, residuals])

    def trace_residuals(self, arrays: Any, z: Array) -> Array:
        """Return the residuals at one `z` inside `jax.jit`; `arrays` are the compiled model's."""
        assert self.evaluator.compiled is not None
        return self.whiten_outputs(
            self.evaluator.compiled.function(arrays, self.prior.transform_latent(z))
        )

    def transform_valid_points(self, z: Floats) -> tuple[Floats, Array]:
        """Return x for the rows of `z` at which the model may be called, and their mask."""
        x = self.prior.transform_latent(z)
        valid_mask = (np.isfinite(x) & (np.abs(z) < self.max_abs_z)).all(axis=1)
        return x[valid_mask], valid_mask

    def compute_residuals(self, z: Floats) -> Floats:
        """Return the residuals at the rows of `z`, shape (count, data); NaN on failure."""
        x, valid_mask = self.transform_valid_points(z)
        rows = self.evaluator.compute_outputs(x)
        for block in self._split_rows(rows):
            rows[block] = self.whiten_outputs(rows[block])
        return _scatter_rows(rows, valid_mask)

    def _split_rows(self, rows: Floats) -> list[slice]:
        """Return the slices in which to whiten `rows`.

        With a dense covariance there is one slice, since each would read the whole matrix.
        """
        has_covariance = self.likelihood.has_dense_covariance
        return [slice(None)] if has_covariance else split_for_cache(len(rows), prod(rows.shape[1:]))

    def _compute_output_misfits(self, y: Floats) -> Floats:
        """Return the untempered misfit of each row of the outputs `y`."""
        compute_misfit = self.likelihood.compute_misfit
        return np.concatenate(
            [np.empty(0), *(compute_misfit(y[block]) for block in self._split_rows(y))]
        )

    def compute_misfit(self, z: Floats) -> Floats:
        """Return the negative log-likelihood at each row of `z`, up to a constant."""
        x, valid_mask = self.transform_valid_points(z)
        misfit = np.full(len(z), np.inf)
        misfit[valid_mask] = self.power * self.evaluator.compute_outputs(
            x, self._compute_output_misfits
        )
        return misfit

    def compute_energy(self, z: Floats) -> Floats:
        """Return the negative log-density at each row of `z`, up to a constant."""
        return self.compute_misfit(z) + compute_half_square(z)

    def _compute_jacobians(self, z: Floats, keep: bool) -> tuple[Floats, Floats]:
        """Return the residuals and the model's Jacobians in z, shape (count, data, dim)."""
        x, valid_mask = self.transform_valid_points(z)
        columns = _scatter_rows(self.evaluator.compute_jacobians(x, keep), valid_mask)
        jacobians = np.empty((len(z), self.dim, self.evaluator.size)).swapaxes(1, 2)
        for block in self._split_rows(columns):
            whitened = self.likelihood.apply_residual_jacobian(
                columns[block, None, :, 0], columns[block, :, 1:].swapaxes(1, 2).copy()
            )
            jacobians[block] = self.prior.apply_adjoint(
                z[block], self.power**0.5 * whitened.swapaxes(1, 2)
            )
        return self.whiten_outputs(columns[..., 0]), jacobians

    @cached_property
    def _round_off(self) -> float:
        """The rounding error for which differences keep half of float64's digits.

        It is 0 if the default step already keeps them.
        """
        signal = np.linalg.norm(
            self.power**0.5 * self.likelihood.whiten_errors(self.likelihood.data)
        )
        change = float(np.sqrt(np.finfo(float).eps) * signal)
        return change / ROUNDING_MARGIN if change > TARGET_RELATIVE_CHANGE else 0.0

    def estimate_rounding_error(self, residuals: Floats) -> Floats | float:
        """Return the norm of the rounding error in each row of `residuals`.

        The error comes from a simulator's printed digits, or else from float64.
        """
        if not (Capability.TEXT_OUTPUTS in self.evaluator.model.capabilities and len(residuals)):
            return self._round_off
        sqrt_power = self.power**0.5
        y = self.likelihood.compute_outputs(residuals / sqrt_power)
        resolutions = np.array([estimate_resolution(row) for row in y]) / self.likelihood.scales
        resolutions *= self.likelihood.observed_mask
        return sqrt_power * np.linalg.norm(resolutions, axis=1) / np.sqrt(6)

    def linearise_misfit(
        self,
        z: Floats,
        steps: Floats | None = None,
        max_misfit: Floats | None = None,
        shifts: Floats | None = None,
    ) -> MisfitLinearisation:
        """Return the linearisation at the rows of `z` whose misfit is below `max_misfit`.

        Finite differences with initial `steps` replace derivatives that are missing or not finite.
        `shifts`, one row for each point, are subtracted from the residuals.
        """
        count, dim = z.shape
        steps = np.full(z.shape, INITIAL_STEP) if steps is None else steps.copy()
        max_misfit = np.full(count, np.inf) if max_misfit is None else max_misfit
        misfit, factors = np.full(count, np.inf), np.zeros((count, dim, dim + 1))
        block_rows = max(1, MAX_JACOBIAN_ELEMENTS // (self.evaluator.size * dim))
        for block in np.array_split(np.arange(count), -(-count // block_rows)):
            if self.evaluator.has_jacobian:
                residuals, jacobians = self._compute_jacobians(z[block], keep=True)
                finite_mask = np.isfinite(jacobians.sum(axis=(1, 2)))
            else:
                residuals = self.compute_residuals(z[block])
                finite_mask = np.zeros(len(block), bool)
            shifted = residuals if shifts is None else residuals - shifts[block]
            misfit[block] = self.compute_residual_misfit(shifted)
            required_mask = misfit[block] < max_misfit[block]
            if (exact_mask := required_mask & finite_mask).any():
                factors[block[exact_mask]] = self._factorise_jacobians(
                    jacobians, np.flatnonzero(exact_mask), shifted[exact_mask]
                )
            if (difference_mask := required_mask & ~finite_mask).any():
                indices = block[difference_mask]
                jacobians, steps[indices] = compute_forward_differences(
                    self.compute_residuals,
                    z[indices],
                    residuals[difference_mask],
                    steps[indices],
                    self.estimate_rounding_error(residuals[difference_mask]),
                )
                factors[indices] = self._factorise_jacobians(
                    jacobians, np.arange(len(indices)), shifted[difference_mask]
                )
        misfit[~np.isfinite(factors).all(axis=(1, 2))] = np.inf  # overflow: the density is zero
        return MisfitLinearisation(misfit, factors[..., :dim], factors[..., dim], steps)

    def _weight_columns(self, columns: Floats, residuals: Floats) -> None:
        """Apply `build_least_squares` in place to `columns`, shape (count, dim + 1, data)."""
        if not self.likelihood.has_diagonal_factor:
            for matrix in columns.swapaxes(1, 2):
                matrix[:] = self.build_least_squares(matrix[:, :-1], matrix[:, -1])
            return
        factors = self.likelihood.build_residual_factor(residuals[:, None] / self.power**0.5)
        gradients = self.compute_residual_gradient(residuals)[:, None]
        columns[:, :-1] = factors(columns[:, :-1])
        columns[:, -1:] = factors.apply_inverse_transpose(gradients)

    def _factorise_jacobians(self, jacobians: Floats, indices: Ints, residuals: Floats) -> Floats:
        """Return [R, c] for `jacobians[indices]`, which have the rows of `residuals`."""
        factors = np.empty((len(indices), self.dim, self.dim + 1))
        for block in split_for_cache(len(indices), jacobians[0].size):
            parts = [jacobians[indices[block]].swapaxes(1, 2), residuals[block, None]]
            columns = np.concatenate(parts, axis=1)
            if not self.likelihood.is_quadratic:
                self._weight_columns(columns, residuals[block])
            augmented = columns.swapaxes(1, 2)  # column-major, for LAPACK
            factors[block] = compute_triangular_factor(augmented)[:, : self.dim]
        return factors

    def compute_gradients(self, z: Floats) -> tuple[Floats, Floats]:
        """Return the misfits and their gradients, at one solve and one adjoint solve a row."""
        residuals, gradient = self.compute_residuals_and_gradients(z)
        return self.compute_residual_misfit(residuals), gradient

    def compute_residuals_and_gradients(self, z: Floats) -> tuple[Floats, Floats]:
        """Return the residuals and the misfit's gradients at the rows of `z`; NaN on failure."""
        x, valid_mask = self.transform_valid_points(z)
        rows, data_count = self.evaluator.compute_gradients(x), self.evaluator.size
        transform = self.prior.linearise_transform(z[valid_mask], x)
        gradient = transform.apply_adjoint(self.power * rows[:, data_count:])
        residuals = self.whiten_outputs(rows[:, :data_count])
        return _scatter_rows(residuals, valid_mask), _scatter_rows(gradient, valid_mask)

    def lift_points(
        self, z: Floats, misfit: Floats, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        """Return `z` and `misfit` unchanged, since this `Target` has the coordinates z."""
        return z, misfit

    def compute_point_gradient(self, z: Floats) -> tuple[float, Floats]:
        """Return the misfit and its gradient at one `z`, from a Jacobian or an adjoint."""
        if self.evaluator.model.has_equations and self.dim > MANY_UNKNOWNS:
            misfit, gradient = self.compute_gradients(z[None])
            return misfit[0], gradient[0]
        if self.adjoint_model is None:
            (residuals,), (jacobian,) = self._compute_jacobians(z[None], keep=False)
            gradient = self.compute_residual_gradient(residuals) @ jacobian
            return float(self.compute_residual_misfit(residuals)), gradient
        residuals = self.compute_residuals(z[None])[0]
        if not np.isfinite(residuals).all():
            return np.inf, np.full(self.dim, np.nan)
        weights = self.power**0.5 * self.likelihood.apply_residual_adjoint(
            self.likelihood.compute_outputs(residuals / self.power**0.5),
            self.compute_residual_gradient(residuals),
        )
        return float(self.compute_residual_misfit(residuals)), self.apply_user_adjoint(z, weights)

    def apply_user_adjoint(self, z: Floats, weights: Floats) -> Floats:
        """Return (dy/dz)ᵀ `weights` at one `z`, from the user-supplied adjoint."""
        assert self.adjoint_model is not None
        self.evaluator.counter.linear_solves += 1
        shaped_weights = weights.reshape(self.problem.schema.data.shape)
        x_gradient = self.adjoint_model.evaluate_adjoint(
            self.prior.layout, self.prior.transform_latent(z), shaped_weights
        )
        return self.prior.apply_adjoint(z, x_gradient[None])[0]
