"""Descents for a slow black box: Gauss–Newton with Broyden's update between finite differences.

Steps are in the prior's flat coordinates, since whitening curves a straight valley.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import scipy

from retrodict.evaluation.differences import MAX_STEP_IF_ROUNDED, compute_forward_differences
from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Flags, Floats, Ints, compute_triangular_factor
from retrodict.optimisation.gauss_newton import MergeableBatch, Optimum, find_distinct_minima
from retrodict.probability.joint_prior import FLAT_BOUND
from retrodict.probability.residual_likelihood import compute_half_square

MAX_ITERATIONS = 80
ENERGY_TOLERANCE = 0.1  # and as much again for every ten unknowns
# Of the residuals' norm in a finite difference; at least about one unit of the noise.
TARGET_RELATIVE_CHANGE = 0.03
INITIAL_STEP = 0.03
# In standard deviations, from a minimum and from another descent.
OPTIMUM_MERGE_DISTANCE, DESCENT_MERGE_DISTANCE = 4.0, 1.5
# The prior's width over the posterior's, above which a direction is not along a valley.
MIN_INFORMED_RATIO = 4.0
MIN_BOUND_FRACTION = 0.02  # of the distance to a bound, which must remain after one step


@dataclass(eq=False)
class _SecantDescent(Optimum):
    """One descent.

    `age` counts the steps since the last finite-difference Jacobian, and `poor_step_count` those of
    them that gained at most a tenth of the prediction.
    """

    posterior: Posterior
    residuals: Floats
    jacobian: Floats
    radius: float
    age: int = 0
    poor_step_count: int = 0
    is_stale: bool = True
    target: Floats = field(init=False)  # the next z
    predicted_gain: float = 0.0  # at `target`
    axes: Floats = field(init=False)  # the root, in flat coordinates and on its principal axes

    @classmethod
    def from_start(cls, posterior: Posterior, z: Floats, residuals: Floats) -> "_SecantDescent":
        """Return a descent at `z`, shape (dim,), with `residuals`, shape (data,)."""
        dim = len(z)
        return cls(
            z,
            _compute_energy(posterior, z, residuals),
            root=np.eye(dim),
            hit_count=0,
            is_converged=False,
            posterior=posterior,
            residuals=residuals,
            jacobian=np.zeros((len(residuals), dim)),
            radius=dim**0.5,
        )

    def propose_step(self) -> None:
        """Compute the trust-region step, and set `target`, `predicted_gain`, `axes` and `root`."""
        prior, z = self.posterior.prior, self.z
        flat_z, flat_derivatives = prior.to_flat(z), prior.compute_flat_derivatives(z)
        # The prior's energy is a barrier at its bounds.
        stiffness = np.sqrt(1 + prior.bounded_mask * z**2)
        barrier = np.column_stack([np.diag(stiffness / flat_derivatives), z / stiffness])
        augmented = self.posterior.build_least_squares(self.jacobian, self.residuals)
        factor = np.nan_to_num(compute_triangular_factor(np.vstack([augmented, barrier])))
        root, offset = factor[:-1, :-1], factor[:-1, -1]
        left, sigma, right = np.linalg.svd(root)
        self.axes = sigma[:, None] * right
        self.root = self.axes * flat_derivatives
        gradient = sigma * (offset @ left)

        def compute_excess_length(log_damping: float) -> float:
            """Return the step's length at `log_damping`, minus the trust region's radius."""
            return float(np.linalg.norm(gradient / (sigma**2 + np.exp(log_damping))) - self.radius)

        damping = (
            np.exp(scipy.optimize.brentq(compute_excess_length, -30, 700, xtol=0.02))
            if compute_excess_length(700) < 0 < compute_excess_length(-30)
            else 0
        )
        step = -(gradient / (sigma**2 + damping)) @ right
        max_steps = (1 - MIN_BOUND_FRACTION) * np.maximum(
            [FLAT_BOUND + flat_z, FLAT_BOUND - flat_z], 1e-300
        )
        low, high = np.where(prior.bounded_mask, max_steps, np.inf)
        if (step < -low).any() or (step > high).any():
            damped = np.vstack([root, np.sqrt(damping) * np.eye(len(z))])
            step = scipy.optimize.lsq_linear(damped, np.r_[-offset, 0 * z], (-low, high), "bvls").x
        change = root @ step
        self.target = np.where(
            prior.bounded_mask, np.clip(prior.from_flat(flat_z + step), -7.5, 7.5), z + step
        )
        self.predicted_gain = float(np.nan_to_num(-change @ (offset + change / 2)))

    def has_negligible_gain(self, best_energy: float) -> bool:
        """Return whether `predicted_gain` is below a tolerance that grows above `best_energy`."""
        tolerance = ENERGY_TOLERANCE * (1 + len(self.z) / 10)
        return self.predicted_gain <= max(tolerance, 0.003 * (self.energy - best_energy))

    def passes_stop_test(self, best_energy: float) -> bool:
        """Return whether a recent Jacobian predicts a negligible gain, given `best_energy`."""
        return self.age <= 1 and self.has_negligible_gain(best_energy)

    def compute_distance(self, other: Optimum) -> float:
        """Return the largest distance to `other` along an axis of either, in its sds."""
        prior = self.posterior.prior
        offset = prior.to_flat(self.z) - prior.to_flat(other.z)
        other_offset = other.root @ (offset / prior.compute_flat_derivatives(other.z))
        return float(np.abs([self.axes @ offset, other_offset]).max())

    def is_in_same_valley(self, other: Optimum) -> bool:
        """Return whether one smooth manifold of good fits, without a fold, joins two minima.

        Where the data leave a curve undetermined, descents end anywhere along it.
        """
        if not isinstance(other, _SecantDescent) or abs(self.energy - other.energy) > 3:
            return False
        whiten = self.posterior.build_fisher_factor(other.residuals) or np.asarray
        to_flat = self.posterior.prior.to_flat
        offset = to_flat(self.z) - to_flat(other.z)
        jacobian, other_jacobian = (whiten(descent.jacobian.T).T for descent in (self, other))
        left, sigma, right = np.linalg.svd(other_jacobian, full_matrices=False)
        informed_mask = sigma > MIN_INFORMED_RATIO
        relative_jacobian = (
            left[:, informed_mask].T @ jacobian @ right[informed_mask].T / sigma[informed_mask]
        )
        end_changes = np.linalg.norm([jacobian @ offset, other_jacobian @ offset], axis=1)
        trapezoid_error = (
            whiten(self.residuals - other.residuals) - (jacobian + other_jacobian) @ offset / 2
        )
        return bool(
            np.linalg.norm(right[informed_mask] @ offset) < 0.5 * np.linalg.norm(offset)
            and (np.linalg.eigvals(relative_jacobian).real > 0.25).all()
            and np.linalg.norm(trapezoid_error) < 2 + 0.3 * end_changes.mean()
        )

    def update_point(self, residuals: Floats) -> None:
        """Update the Jacobian, position and radius, given `residuals` (data,) at `target`."""
        prior = self.posterior.prior
        energy = _compute_energy(self.posterior, self.target, residuals)
        step = prior.to_flat(self.target) - prior.to_flat(self.z)
        change = residuals - self.residuals
        ratio, length = (self.energy - energy) / self.predicted_gain, float(np.linalg.norm(step))
        is_fresh = not self.age
        is_moderate = np.linalg.norm(change) < 3 * np.linalg.norm(self.residuals) + 10
        if is_moderate and length:
            self.jacobian = self.jacobian + np.outer(
                change - self.jacobian @ step, step / length**2
            )
            self.age += 1
        if ratio > 0:
            self.z, self.energy, self.residuals = self.target, energy, residuals
        if ratio > 0.6:
            self.radius = max(self.radius, min(2 * length, 2 + float(np.linalg.norm(self.z))))
        elif not ratio > 0.1:
            self.radius = length * (0.3 if is_fresh or not is_moderate else 0.7)
            self.poor_step_count += 1
            self.is_stale = self.age > 1 and self.poor_step_count > 1 + len(step) // 12


def _compute_energy(posterior: Posterior, z: Floats, residuals: Floats) -> float:
    """Return the energy of `posterior` at `z`, shape (dim,), from `residuals`, shape (data,)."""
    return float(posterior.compute_residual_misfit(residuals) + compute_half_square(z))


def _measure_jacobians(posterior: Posterior, descents: list[_SecantDescent]) -> None:
    """Recompute the Jacobians of `descents`, with steps large enough to tolerate rounding.

    The large steps also tolerate small-scale roughness of the model.
    """
    z, residuals = np.array([d.z for d in descents]), np.array([d.residuals for d in descents])
    fisher_factor = [posterior.build_fisher_factor(row) for row in residuals]
    noise = np.array([weights.error_size if weights else 1.0 for weights in fisher_factor])
    target_change = np.maximum(noise, TARGET_RELATIVE_CHANGE * np.linalg.norm(residuals, axis=1))
    column_norms = np.array([np.linalg.norm(d.jacobian, axis=0) for d in descents])
    flat_derivatives = posterior.prior.compute_flat_derivatives(z)
    steps = np.minimum(
        target_change[:, None] / (column_norms * flat_derivatives), MAX_STEP_IF_ROUNDED
    )
    steps[~column_norms.any(axis=1)] = INITIAL_STEP
    rounding_error = np.maximum(noise / 100, posterior.estimate_rounding_error(residuals))
    jacobians, _ = compute_forward_differences(
        posterior.compute_residuals,
        z,
        residuals,
        steps,
        rounding_error,
        TARGET_RELATIVE_CHANGE,
        posterior.prior.to_flat,
    )
    # Stored solves match only if the round-off is the same.
    jacobians = np.ascontiguousarray(jacobians)
    for descent, jacobian in zip(descents, jacobians, strict=True):
        descent.jacobian, descent.is_stale = jacobian, False
        descent.age = descent.poor_step_count = 0


_Trial = list[tuple[_SecantDescent, Floats]]  # descents, each with the residuals at its `target`


class SecantBatch(MergeableBatch[_Trial, Optimum]):
    """Descents that take one solve a step, and finite differences only for a stale Jacobian."""

    def __init__(self, posterior: Posterior, starts: Floats) -> None:
        """Solve the model of `posterior` at `starts`, shape (count, dim)."""
        self._posterior = posterior
        self._descents = [
            _SecantDescent.from_start(posterior, z, residuals)
            for z, residuals in zip(starts, posterior.compute_residuals(starts), strict=True)
        ]
        super().__init__(np.isfinite([descent.energy for descent in self._descents]))

    @property
    def _active_descents(self) -> list[_SecantDescent]:
        """The descents of `active_rows`."""
        return [self._descents[row] for row in self.active_rows]

    def propose_steps(self) -> None:
        descents = self._active_descents
        if stale := [descent for descent in descents if descent.is_stale]:
            _measure_jacobians(self._posterior, stale)
        for descent in descents:
            descent.propose_step()
        order = np.argsort([descent.energy for descent in descents], kind="stable")
        self.active_rows = self.active_rows[order]

    def apply_stop_test(self, best_energy: float) -> Flags:
        descents = self._active_descents
        for descent in descents:
            if descent.passes_stop_test(best_energy):
                descent.is_converged = True
            elif descent.has_negligible_gain(best_energy):
                descent.is_stale = True  # convergence needs a recent Jacobian
        return np.array([descent.is_converged for descent in descents], bool)

    def evaluate_steps(self) -> _Trial:
        descents = [descent for descent in self._active_descents if not descent.is_stale]
        targets = np.reshape([descent.target for descent in descents], (-1, self._posterior.dim))
        return list(zip(descents, self._posterior.compute_residuals(targets), strict=True))

    def update_descents(self, trial: _Trial) -> None:
        for descent, residuals in trial:
            descent.update_point(residuals)

    def get_point(self, row: int) -> Optimum:
        return self._descents[row]

    def find_original(
        self, candidate: Optimum, finished: Sequence[Optimum], distinct: Sequence[Optimum]
    ) -> Optimum | None:
        """Return a point near `candidate`, or a minimum in the valley where it is converging.

        A descent that passes this iteration's stop test already counts as a minimum.
        """
        assert isinstance(candidate, _SecantDescent)
        best_energy = min((other.energy for other in (*finished, *distinct)), default=np.inf)
        converging = [
            descent
            for descent in self._active_descents
            if descent in distinct and descent.passes_stop_test(best_energy)
        ]
        minima = [*finished, *converging]
        for other in minima + [other for other in distinct if other not in converging]:
            is_minimum = other in converging or _is_near_minimum(other)
            max_distance = OPTIMUM_MERGE_DISTANCE if is_minimum else DESCENT_MERGE_DISTANCE
            if (
                other.energy < candidate.energy + 1
                and candidate.compute_distance(other) < max_distance
            ):
                return other
        if candidate.passes_stop_test(best_energy):
            return next(filter(candidate.is_in_same_valley, minima), None)
        return None


def _is_near_minimum(point: Optimum) -> bool:
    """Return whether `point` has converged, or predicts a minimum a few sds away at most."""
    return point.is_converged or (
        isinstance(point, _SecantDescent) and point.predicted_gain < 8 + len(point.z)
    )


def find_minima_by_secants(
    posterior: Posterior,
    starts: Floats,
    *,
    hit_weights: Ints | int = 1,
    previous_optima: Sequence[Optimum] = (),
    on_best: Callable[[Optimum], None] = lambda _: None,
) -> list[Optimum]:
    """Return minima as `find_minima` does, less precisely but with several times fewer solves.

    The parameters are those of `find_minima`.
    """
    batch = SecantBatch(posterior, starts)
    return find_distinct_minima(batch, MAX_ITERATIONS, hit_weights, previous_optima, on_best)
