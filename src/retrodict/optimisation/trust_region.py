"""Gauss–Newton descents with dense Jacobians and a scaled trust region (Moré 1978)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from retrodict.evaluation.posterior import MisfitLinearisation, Posterior
from retrodict.numerics.arrays import Flags, Floats, Ints, compute_triangular_factor
from retrodict.optimisation.gauss_newton import MergeableBatch, Optimum, find_distinct_minima
from retrodict.probability.residual_likelihood import compute_half_square

MAX_ITERATIONS, MAX_ITERATIONS_OF_BEST = 100, 1000
PROGRESS_WINDOW = 10  # in iterations


class _Trial(NamedTuple):
    """The evaluated steps of the descents `rows`."""

    rows: Ints
    z: Floats  # (rows, dim)
    gain: Floats  # (rows,); a step is accepted if this is positive
    linearisation: MisfitLinearisation


class TrustRegionBatch(MergeableBatch[_Trial, Optimum]):
    """Descents that each minimise |residuals(z) − shift|²/2 + |weights · (z − centre)|²/2."""

    def __init__(
        self,
        posterior: Posterior,
        starts: Floats,
        tolerance: float,
        weights: Floats | float = 1.0,
        centres: Floats | None = None,
        shifts: Floats | None = None,
    ) -> None:
        """Linearise `posterior` at `starts`, shape (count, dim).

        `tolerance` applies to the energy. `weights` is a scalar or has shape (dim,). `centres`,
        shape (count, dim), and `shifts`, shape (count, data), default to zero.
        """
        count, dim = starts.shape
        linearisation = posterior.linearise_misfit(starts, shifts=shifts)
        valid_mask = np.isfinite(linearisation.misfit)
        super().__init__(valid_mask)
        self._posterior, self._tolerance = posterior, tolerance
        self._weights, self._shifts = np.full(dim, weights), shifts
        self._centres = np.zeros_like(starts) if centres is None else centres
        self.z, self.energy = starts.copy(), np.full(count, np.inf)
        self.root, self._offset = np.zeros((count, dim, dim)), np.zeros((count, dim))
        self._scales = np.zeros((count, dim))  # of the trust region's axes
        self._radius = np.full(count, np.inf)
        self._steps, self._predicted_gains = np.zeros((count, dim)), np.zeros(count)
        self._difference_steps = linearisation.steps
        self._converged_mask = np.zeros(count, bool)
        self._energy_history: list[Floats] = []
        self._accept_points(
            self.active_rows, starts[valid_mask], _select_rows(linearisation, valid_mask)
        )

    def propose_steps(self) -> None:
        self._solve_subproblems(self.active_rows)

    def apply_stop_test(self, best_energy: float) -> Flags:
        self._energy_history.append(self.energy.copy())
        iteration, rows = len(self._energy_history), self.active_rows
        energy = self.energy[rows]
        recent_gain = (
            self._energy_history[-PROGRESS_WINDOW - 1][rows] - energy
            if iteration > 3 * PROGRESS_WINDOW
            else np.inf
        )
        min_gain = self._tolerance + 1e-12 * energy
        converged_mask = ~(self._predicted_gains[rows] > min_gain) | (recent_gain < 100 * min_gain)
        self._converged_mask[rows] = converged_mask
        max_iterations = np.where(energy <= best_energy, MAX_ITERATIONS_OF_BEST, MAX_ITERATIONS)
        # At its recent rate of progress, such a descent cannot approach `best_energy`.
        dominated_mask = energy - best_energy > 20 + 20 * recent_gain
        return converged_mask | (iteration > max_iterations) | dominated_mask

    def evaluate_steps(self) -> _Trial:
        return self._evaluate_rows(self.active_rows, max_increase=0.0)

    def update_descents(self, trial: _Trial) -> None:
        rows, z, gain, linearisation = trial
        accepted_mask = gain > 0
        self._accept_points(
            rows[accepted_mask], z[accepted_mask], _select_rows(linearisation, accepted_mask)
        )
        length = np.linalg.norm(self._scales[rows] * self._steps[rows], axis=1)
        radius, predicted_gain = self._radius[rows], self._predicted_gains[rows]
        self._radius[rows] = np.select(
            [
                gain > 0.7 * predicted_gain,
                gain > 0.25 * predicted_gain,
                gain > -10 * predicted_gain,
            ],
            [np.maximum(radius, 3 * length), radius, length / 3],
            length / 8,
        )

    def get_point(self, row: int) -> Optimum:
        z, root = self.z[row].copy(), self.root[row].copy()
        return Optimum(z, self.energy[row], root, 0, bool(self._converged_mask[row]))

    def find_original(
        self, candidate: Optimum, finished: Sequence[Optimum], distinct: Sequence[Optimum]
    ) -> Optimum | None:
        """Return the first point that is no worse than `candidate` and within one sd of it."""
        others = [o for o in (*finished, *distinct) if candidate.energy > o.energy - 1e-3]
        if not others:
            return None
        offsets = candidate.z - np.array([other.z for other in others])
        whitened = np.einsum("nij,nj->ni", np.array([other.root for other in others]), offsets)
        near_mask = compute_half_square(whitened) < 0.5
        return others[near_mask.argmax()] if near_mask.any() else None

    def force_steps(self, rows: Ints) -> None:
        """Take the Gauss–Newton step in the active ones of `rows`, even if the energy increases."""
        if (rows := np.intersect1d(rows, self.active_rows)).size:
            self._solve_subproblems(rows)
            self.update_descents(self._evaluate_rows(rows, max_increase=1e12))

    def _compute_prior_residuals(self, rows: Ints, z: Floats) -> Floats:
        """Return weights · (`z` − centre) for the descents `rows`, shape (rows, dim)."""
        return self._weights * (z - self._centres[rows])

    def _solve_subproblems(self, rows: Ints) -> None:
        """Store the best steps within the trust regions of `rows`, and their predicted gains."""
        root, offset, scales = self.root[rows], self._offset[rows], self._scales[rows]
        left, sigma, right = np.linalg.svd(root / scales[:, None])
        projected, sigma = np.einsum("nij,ni->nj", left, offset), np.maximum(sigma, 1e-100)
        damping, radius = np.zeros((len(rows), 1)), self._radius[rows, None]
        for _ in range(30):  # Newton's method on 1/length, which is nearly linear in the damping
            scaled = -sigma * projected / (sigma**2 + damping)
            length = np.linalg.norm(scaled, axis=1, keepdims=True)
            if not (too_long_mask := length > 1.1 * radius).any():
                break
            derivative = np.sum(
                (scaled / length) ** 2 / (sigma**2 + damping), axis=1, keepdims=True
            )
            damping += np.where(too_long_mask, (length / radius - 1) / derivative, 0)
        step = np.einsum("nij,ni->nj", right, scaled) / scales
        # Limit the step, because simulators are unreliable far outside the prior.
        max_step = 2 + np.abs(self.z[rows]).max(axis=1) / 2
        step *= np.fmin(1, max_step / np.abs(step).max(axis=1))[:, None]
        change = np.einsum("nij,nj->ni", root, step)
        self._steps[rows] = step
        self._predicted_gains[rows] = -np.sum(change * (offset + change / 2), axis=1)

    def _evaluate_rows(self, rows: Ints, max_increase: float) -> _Trial:
        """Return the trial of the steps of `rows`, which may raise the energy by `max_increase`."""
        z = self.z[rows] + self._steps[rows]
        prior_energy = compute_half_square(self._compute_prior_residuals(rows, z))
        max_misfit = self.energy[rows] + max_increase - prior_energy
        shifts = None if self._shifts is None else self._shifts[rows]
        linearisation = self._posterior.linearise_misfit(
            z, self._difference_steps[rows], max_misfit, shifts
        )
        return _Trial(rows, z, max_misfit - linearisation.misfit, linearisation)

    def _accept_points(self, rows: Ints, z: Floats, linearisation: MisfitLinearisation) -> None:
        """Move the descents `rows` to `z`, shape (rows, dim), where `linearisation` holds.

        Their quadratic models and scales are updated.
        """
        dim, prior_residuals = z.shape[1], self._compute_prior_residuals(rows, z)
        # Near a bound the prior's transform is flat, so its second derivative dominates.
        gradient = np.einsum("nij,ni->nj", linearisation.root, linearisation.offset)
        curvature = np.where(self._posterior.prior.bounded_mask, np.maximum(-gradient * z, 0), 0)
        stiffness = np.sqrt(self._weights**2 + curvature)
        prior_blocks = [
            stiffness[:, None] * np.eye(dim),
            (self._weights * prior_residuals / stiffness)[..., None],
        ]
        stacked = np.block([[linearisation.root, linearisation.offset[..., None]], prior_blocks])
        factor = compute_triangular_factor(stacked)
        energy = linearisation.misfit + compute_half_square(prior_residuals)
        self.root[rows], self._offset[rows] = factor[:, :dim, :dim], factor[:, :dim, dim]
        # Large scales decay gradually, so that a step does not overshoot a flat region.
        new_level, old_level = 1 + np.maximum([energy, self.energy[rows]], 0)
        decay = 0.7 * np.sqrt(new_level / old_level)[:, None]
        self._scales[rows] = np.maximum(
            np.abs(self.root[rows]).max(axis=1), decay * self._scales[rows]
        )
        self.z[rows], self.energy[rows] = z, energy
        self._difference_steps[rows] = linearisation.steps


def _select_rows(linearisation: MisfitLinearisation, mask: Flags) -> MisfitLinearisation:
    """Return `linearisation` at the points where `mask`, shape (count,), is true."""
    return MisfitLinearisation(*(array[mask] for array in linearisation))


def find_minima(
    posterior: Posterior,
    starts: Floats,
    *,
    hit_weights: Ints | int = 1,
    previous_optima: Sequence[Optimum] = (),
    weights: Floats | float = 1.0,
    tolerance: float = 1e-4,
    on_best: Callable[[Optimum], None] = lambda _: None,
) -> list[Optimum]:
    """Return the distinct minima of `posterior` from `starts`, with `previous_optima`, best first.

    `starts` has shape (count, dim). Each adds its entry of `hit_weights`, a scalar or shape
    (count,), to its minimum's `hit_count`. `weights`, a scalar or shape (dim,), scale the prior's
    term. `tolerance` applies to the energy. `on_best` receives the best point of each iteration.
    """
    if not len(starts):
        return list(previous_optima)
    batch = TrustRegionBatch(posterior, starts, tolerance, weights)
    optima = find_distinct_minima(
        batch, MAX_ITERATIONS_OF_BEST + 1, hit_weights, previous_optima, on_best
    )
    # A descent can end beside a point that finished earlier with a higher energy.
    return batch.merge_duplicates(optima)
