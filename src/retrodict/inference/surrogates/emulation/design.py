"""Selection of a black box's run points, and the emulator fitted to its runs."""

from collections.abc import Callable

import numpy as np

from retrodict.errors import InsufficientSnapshots
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.inference.dense_modes import find_full_modes
from retrodict.inference.outcomes import Choice
from retrodict.inference.samplers.dense import require_all_modes
from retrodict.inference.step_timer import CubicStepTimer
from retrodict.numerics import kriging
from retrodict.numerics.arrays import Flags, Floats, Ints
from retrodict.numerics.points import select_farthest_points, whiten_points
from retrodict.numerics.printed import estimate_resolution
from retrodict.optimisation.noise_estimation import compute_noise_medians
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.reduction.emulator import Emulator, GapEncoding, find_nearest_modes

MAX_POINTS = 3000  # of one mode
# Of the runs before this design, such as the draws of an earlier attempt: in all, and per unknown.
MAX_EARLIER_POINTS, MAX_EARLIER_POINTS_PER_UNKNOWN = 600, 50
MAX_FIT_DISTANCE = 12.0  # in sd beyond a typical draw: all runs within it enter the fit
# Runs tune a fit if their energy exceeds the minimum by less than this, plus 2 per unknown.
MAX_EXCESS_ENERGY = 15.0
# The coarsest output resolution, relative to the noise, that is treated as rounding.
MAX_RESOLUTION = 0.5
MAX_INITIAL_ATTEMPTS = 6
REVALIDATION_COUNT = 48
EMULATOR_CHOICE = Choice("emulator", "the model is slow, and an emulator passed the check")
FIT_SECONDS = 4e-10  # times the cube of the points, on one core


class EmulatorDesign:
    """The runs of a black box near its modes.

    `error` estimates the standard deviation of the emulator's log-likelihood error over wide draws.
    `point_count` is the number of successful runs since the search for modes.
    """

    def __init__(self, context: InversionContext) -> None:
        context.full.evaluator.set_caching(True)  # the cache holds the runs
        self.modes = find_full_modes(context)
        require_all_modes(self.modes)
        if context.problem.likelihood.unknowns:
            values = compute_noise_medians(context.full, self.modes.optima[0].z)
            values[0] = (
                self.modes.funnels[0].compute_level_quantile(0.5)
                if self.modes.funnels
                else values[0]
            )
            context = context.with_likelihood(context.problem.likelihood.rescale_residuals(values))
        self.context = context  # with residuals in units of the estimated noise
        self.full = context.full.truncate_tails(self.modes.laplace.means)
        context.full.evaluator.request_revalidation(REVALIDATION_COUNT)
        self._search_keys = {solve.x.tobytes() for solve in context.full.evaluator.cached_solves}
        self._fits: dict[int, kriging.InterpolantFit] = {}
        self._timer = CubicStepTimer(FIT_SECONDS)
        self.point_count, self.error = 0, np.inf

    def _collect_runs(self) -> tuple[Floats, Floats, Flags]:
        """Return z and the outputs of successful runs, and a mask of those after the search."""
        cached_solves = self.context.full.evaluator.cached_solves
        z = np.clip(
            self.context.prior.invert_transform(np.array([solve.x for solve in cached_solves])),
            -1e100,
            1e100,
        )
        design_mask = np.array(
            [solve.x.tobytes() not in self._search_keys for solve in cached_solves]
        )
        return z, np.array([solve.y for solve in cached_solves]), design_mask

    def add_initial_runs(self) -> None:
        """Run at widened Laplace draws, with retries until 2 dim + 2 succeed at each mode."""
        self.context.recorder.start_stage("Running the model")
        laplace, dim = self.modes.laplace.with_power(0.5), self.context.prior.dim
        for mean, factor in zip(laplace.means, laplace.factors, strict=True):
            missing_count = 2 * dim + 2
            for attempt in range(MAX_INITIAL_ATTEMPTS):
                normals = self.context.streams.surrogate.standard_normal((missing_count, dim))
                z = mean + 0.7**attempt * normals @ factor.T
                if not (missing_count := int(np.isinf(self.full.compute_misfit(z)).sum())):
                    break

    def add_runs(
        self, pool: Floats, count: int, predict_misfit: Callable[[Floats], Floats]
    ) -> float:
        """Run at `count` rows of `pool` for each mode, half of them far from all earlier runs.

        Returns the largest error of `predict_misfit` at those rows.
        """
        self.context.recorder.start_stage("Running the model")
        laplace, solved_points, selected = self.modes.laplace, self._collect_runs()[0], []
        for k in np.unique(mode_indices := find_nearest_modes(laplace, pool)):
            candidates = pool[mode_indices == k]
            scale_points = (
                candidates
                if len(candidates) > 2 * candidates.shape[1] + 2
                else laplace.means[k] + np.vstack([laplace.factors[k].T, -laplace.factors[k].T])
            )
            farthest_indices = select_farthest_points(
                whiten_points(candidates, scale_points),
                -(-count // 2),
                whiten_points(solved_points, scale_points),
            )
            selected += [
                candidates[farthest_indices],
                np.delete(candidates, farthest_indices, axis=0)[: count // 2],
            ]
        z = np.vstack(selected)
        errors = predict_misfit(z) - self.compute_misfit(z, None)
        return float(np.abs(errors[np.isfinite(errors)]).max(initial=0))

    def compute_misfit(self, z: Floats, emulated: Posterior | None) -> Floats:
        """Return the full misfit at the rows of `z`, without rounding if there is `emulated`."""
        if emulated is None:
            return self.full.compute_misfit(z)
        return compute_unrounded_misfit(self.full, z, emulated)

    def fit_emulator(self) -> Emulator:
        """Return the emulator of all runs so far, and update `error` and `point_count`."""
        context, full, laplace = self.context, self.full, self.modes.laplace
        context.recorder.start_stage("Building the emulator")
        (z, outputs, design_mask), dim = self._collect_runs(), context.prior.dim
        residuals, gaps = (
            full.whiten_outputs(outputs),
            GapEncoding.from_runs(full.likelihood, outputs),
        )
        energy = full.compute_residual_misfit(residuals) + compute_half_square(z)
        mode_indices = find_nearest_modes(laplace, z)
        distance, errors, weights = np.linalg.norm(laplace.standardise_points(z), axis=1), [], []
        for k, mass in enumerate(np.exp(laplace.normalised_log_weights)):
            excess_energy = energy - energy[mode_indices == k].min(initial=np.inf)
            plausible_mask = (mode_indices == k) & (excess_energy < MAX_EXCESS_ENERGY + 2 * dim)
            fit_mask = (
                plausible_mask
                | (design_mask & (mode_indices == k))
                | (distance[k] < MAX_FIT_DISTANCE + np.sqrt(dim))
            )
            rows = _select_fit_rows(fit_mask & np.isfinite(energy), design_mask, dim)
            if len(rows) < dim + 4:
                raise InsufficientSnapshots("too few runs near the best fit succeeded")
            tuning_mask = (plausible_mask & design_mask)[rows]
            if tuning_mask.sum() < dim + 2:
                tuning_mask = energy[rows] <= np.sort(energy[rows])[max(dim + 2, len(rows) // 2)]
            fit_residuals = residuals[rows]
            fit_values = np.hstack([fit_residuals, gaps.encode_outputs(outputs[rows])])
            with self._timer.time_step(context, len(rows)):
                fit = self._fits[k] = kriging.fit_interpolant(
                    context.prior.to_flat(z[rows]), fit_values, tuning_mask, self._fits.get(k)
                )
            predicted = fit_residuals - fit.errors[:, : full.likelihood.size]
            y, left_out = (
                context.problem.likelihood.compute_outputs(values[tuning_mask])
                for values in (fit_residuals, predicted)
            )
            exact_residuals = full.whiten_outputs(_remove_rounding(full, y, left_out))
            errors.append(
                full.compute_residual_misfit(predicted[tuning_mask])
                - full.compute_residual_misfit(exact_residuals)
            )
            weights.append(mass)
        self.point_count = int(design_mask.sum())
        # A few far runs would dominate a standard deviation, and are rare in the posterior.
        spreads = [1.25 * np.abs(error - np.median(error)).mean() for error in errors]
        self.error = float(np.sqrt(np.dot(weights, np.square(spreads))))
        patches = [fit.interpolant for fit in self._fits.values()]
        return Emulator(context.problem, laplace, patches, gaps)


def compute_unrounded_misfit(full: Posterior, z: Floats, emulated: Posterior) -> Floats:
    """Return the misfit of `full` at the rows of `z`, shape (count,).

    An output of `emulated` that would be printed like the model's counts as exact.
    """
    x = full.prior.transform_latent(z)
    y, emulated_outputs = (p.evaluator.compute_outputs(x) for p in (full, emulated))
    return full.compute_residual_misfit(
        full.whiten_outputs(_remove_rounding(full, y, emulated_outputs))
    )


def _remove_rounding(full: Posterior, y: Floats, emulated_outputs: Floats) -> Floats:
    """Return the values nearest to `emulated_outputs` that round to the outputs `y` of `full`."""
    success_mask = np.isfinite(y).all(axis=1)
    printed = y[success_mask][:32] * full.likelihood.observed_mask
    resolutions = (
        np.median([estimate_resolution(row) for row in printed], axis=0)
        if success_mask.any()
        else 0
    )
    half_widths = np.minimum(resolutions, MAX_RESOLUTION * full.likelihood.scales) / 2
    return np.clip(emulated_outputs, y - half_widths, y + half_widths)


def _select_fit_rows(fit_mask: Flags, design_mask: Flags, dim: int) -> Ints:
    """Return up to `MAX_POINTS` indices in `fit_mask`, thinned outside `design_mask`."""
    earlier = np.flatnonzero(fit_mask & ~design_mask)
    max_count = max(MAX_EARLIER_POINTS, MAX_EARLIER_POINTS_PER_UNKNOWN * dim)
    thinned = earlier[:: max(1, -(-len(earlier) // max_count))]
    return np.union1d(thinned, np.flatnonzero(fit_mask & design_mask))[-MAX_POINTS:]
