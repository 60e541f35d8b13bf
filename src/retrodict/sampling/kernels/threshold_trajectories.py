"""Exact Hamiltonian trajectories of a Gaussian field whose likelihood changes only at thresholds.

Between thresholds the motion is that of the prior: a rotation, with explicit times at which a cell
reaches one (Pakman and Paninski 2013). There the cell crosses with the Metropolis probability of
its new value, and is otherwise reflected. That preserves the posterior, so no trajectory is
rejected. A crossing is first tested on a linear prediction of the residuals, and only then on the
full model (Christen and Fox 2005), which saves the solves of most reflections.

Arrays have one row for each chain.
"""

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Floats, Ints
from retrodict.probability.step_fields import StepFields

MAX_EVENTS_PER_CELL = 50
TIME_TOLERANCE = 1e-10  # by which round-off may put a cell past its threshold
# The first test is less strict than the prediction, since the model may be far from linear.
SCREENING_POWER, MAX_SCREENING_BARRIER = 0.75, 3.5


class ThresholdTrajectories:
    """Trajectories of `steps` under `posterior`, from the rows of `z` with these `residuals`.

    `effects`, shape (cells, data), is about the change of the residuals for a unit change of each
    cell's x. `moments` are the result of `compute_moments`, for each chain or for all.
    A cell's Gaussian value at the time t is its mean + a cos t + b sin t.
    """

    def __init__(
        self,
        posterior: Posterior,
        steps: StepFields,
        effects: Floats,
        moments: tuple[Floats, Floats, Floats],
        z: Floats,
        residuals: Floats,
        rng: np.random.Generator,
    ) -> None:
        self._posterior, self._steps, self._effects, self._rng = posterior, steps, effects, rng
        count, cell_count = len(z), len(steps.indices)
        self._means, self._roots, self._covariances = (
            np.broadcast_to(array, (count, *array.shape[1:])) for array in moments
        )
        self._z, self.residuals = z, residuals.copy()
        self.misfit = posterior.compute_residual_misfit(residuals)
        self.x = posterior.prior.transform_latent(z)
        # The coefficients a and b: of z at the start, and of g. `_impulses` sums the reflections.
        self._latent = np.stack([z[:, steps.indices], rng.standard_normal((count, cell_count))], 1)
        self._coefficients, self._impulses = self._latent @ self._roots, 0 * self._latent
        values = self._means + self._coefficients[:, 0]
        self._intervals = (values[:, None] > steps.edges[1:-1]).sum(axis=1)
        cells = np.arange(cell_count)
        tabulated = steps.values[self._intervals, cells]
        self.starts_in_table = (tabulated == self.x[:, steps.indices]).all(axis=1)
        # (chains, 2, cells): the lower and the upper edge of each interval, relative to the mean.
        self._edges = np.stack([steps.edges[self._intervals + i, cells] for i in range(2)], 1)
        self._edges -= self._means[:, None]
        self._times = np.zeros(count)
        # Each chain's latest event: the cell, its direction, and the first test's barrier.
        self._cells, self._directions = np.zeros((2, count), int)
        self._barriers = np.zeros(count)

    def integrate_motion(self, duration: float) -> Floats:
        """Return z after the time `duration`; NaN for a chain with too many events."""
        running, waiting = np.arange(len(self._z)), np.empty(0, int)
        event_counts = np.zeros(len(running), int)
        max_event_count = MAX_EVENTS_PER_CELL * len(self._steps.indices)
        while len(running) or len(waiting):
            if len(waiting) >= len(running):
                self._test_crossings(waiting)
                running, waiting = np.concatenate([running, waiting]), waiting[:0]
            self._advance_to_events(running)
            running = running[self._times[running] < duration]
            event_counts[running] += 1
            running = running[event_counts[running] <= max_event_count]
            barriers = self._predict_barriers(running, self.residuals[running], 1)
            self._barriers[running] = barriers
            passed_mask = self._rng.exponential(size=len(running)) > barriers
            self._reflect_cells(running[~passed_mask])
            running, waiting = (
                running[~passed_mask],
                np.concatenate([waiting, running[passed_mask]]),
            )
        latent = self._latent + self._impulses @ self._roots.swapaxes(1, 2)
        z = self._z.copy()
        z[:, self._steps.indices] = (
            np.cos(duration) * latent[:, 0] + np.sin(duration) * latent[:, 1]
        )
        return np.where((event_counts <= max_event_count)[:, None], z, np.nan)

    def _advance_to_events(self, chains: Ints) -> None:
        """Move `chains` to the next time at which a cell leaves its interval; infinite if none."""
        a, b = self._coefficients[chains].swapaxes(0, 1)
        with np.errstate(invalid="ignore", divide="ignore"):
            angles = np.arccos(self._edges[chains] / np.sqrt(a * a + b * b)[:, None])
        angles[:, 1] *= -1
        angles += (np.arctan2(b, a) + (TIME_TOLERANCE - self._times[chains, None]))[:, None]
        delays = angles - 2 * np.pi * np.floor(angles / (2 * np.pi))
        delays = np.fmin(delays, np.inf).reshape(len(chains), -1)
        sides, self._cells[chains] = np.divmod(delays.argmin(axis=1), a.shape[1])
        self._directions[chains] = 2 * sides - 1
        self._times[chains] += delays.min(axis=1) - TIME_TOLERANCE

    def _get_new_values(self, chains: Ints) -> Floats:
        """Return the x that the cell of each chain's event would have after crossing."""
        cells = self._cells[chains]
        return self._steps.values[self._intervals[chains, cells] + self._directions[chains], cells]

    def _predict_barriers(self, chains: Ints, residuals: Floats, sign: int) -> Floats:
        """Return −log of the first test's probability at `residuals`; `sign` −1 reverses it."""
        cells, compute_misfit = self._cells[chains], self._posterior.compute_residual_misfit
        changes = self._get_new_values(chains) - self.x[chains, self._steps.indices[cells]]
        predicted = residuals + sign * changes[:, None] * self._effects[cells]
        misfit = self.misfit[chains] if sign > 0 else compute_misfit(residuals)
        barriers = SCREENING_POWER * (compute_misfit(predicted) - misfit)
        return np.fmax(np.fmin(barriers, MAX_SCREENING_BARRIER), 0)

    def _test_crossings(self, chains: Ints) -> None:
        """Solve the model for the events of `chains`, and let each cell cross or reflect it."""
        posterior, steps, cells = self._posterior, self._steps, self._cells[chains]
        x = self.x[chains]
        x[np.arange(len(chains)), steps.indices[cells]] = self._get_new_values(chains)
        residuals = posterior.whiten_outputs(posterior.evaluator.compute_outputs(x))
        misfit = posterior.compute_residual_misfit(residuals)
        barriers = misfit - self.misfit[chains] - self._barriers[chains]
        barriers += self._predict_barriers(chains, residuals, -1)
        accepted_mask = self._rng.exponential(size=len(chains)) > barriers
        self._reflect_cells(chains[~accepted_mask])
        chains, cells = chains[accepted_mask], cells[accepted_mask]
        self.x[chains], self.misfit[chains] = x[accepted_mask], misfit[accepted_mask]
        self.residuals[chains] = residuals[accepted_mask]
        self._intervals[chains, cells] += self._directions[chains]
        for side in range(2):
            edges = steps.edges[self._intervals[chains, cells] + side, cells]
            self._edges[chains, side, cells] = edges - self._means[chains, cells]

    def _reflect_cells(self, chains: Ints) -> None:
        """Reverse the velocity of z along the normal to the threshold of each chain's event."""
        cells, times = self._cells[chains], self._times[chains]
        rates = np.stack([-np.sin(times), np.cos(times)], axis=1)  # the derivatives of cos and sin
        velocities = (rates * self._coefficients[chains, :, cells]).sum(axis=1)
        impulses = rates * (-2 * velocities / self._covariances[chains, cells, cells])[:, None]
        self._impulses[chains, :, cells] += impulses
        self._coefficients[chains] += impulses[:, :, None] * self._covariances[chains, cells, None]


def compute_moments(steps: StepFields, z: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the means, the roots and the covariances of `steps`, for each row of `z`."""
    means, roots = map(np.array, zip(*map(steps.compute_moments, z), strict=True))
    return means, roots, roots.swapaxes(1, 2) @ roots


def measure_effects(posterior: Posterior, steps: StepFields, z: Floats) -> Floats:
    """Return the `effects` of the cells, from one solve for each at each row of `z`."""
    cells, samples = np.arange(len(steps.indices)), []
    for x in posterior.prior.transform_latent(z):
        differences = steps.values - x[steps.indices]
        nearest = np.where(differences == 0, np.inf, np.abs(differences)).argmin(axis=0)
        rows = np.tile(x, (len(cells) + 1, 1))
        rows[cells, steps.indices] = steps.values[nearest, cells]
        residuals = posterior.whiten_outputs(posterior.evaluator.compute_outputs(rows))
        with np.errstate(invalid="ignore", divide="ignore"):
            samples.append((residuals[:-1] - residuals[-1]) / differences[nearest, cells, None])
    return np.nan_to_num(samples, posinf=0, neginf=0).mean(axis=0)
