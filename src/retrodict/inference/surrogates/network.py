"""A network emulator's chains: they choose its next solves, and then propose to the full model."""

from dataclasses import replace
from operator import methodcaller
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from retrodict.errors import InferenceFailure
from retrodict.inference.context import InversionContext
from retrodict.inference.low_rank_modes import CentredPosterior
from retrodict.inference.outcomes import Choice, Draws
from retrodict.inference.samplers.corrections import correct_trajectories
from retrodict.inference.samplers.low_rank import KernelSampler
from retrodict.inference.summary.warnings import collect_low_rank_mode_warnings
from retrodict.inference.surrogates.loop import DEFAULT_CORRECTION
from retrodict.numerics.arrays import Flags, Floats
from retrodict.reduction.network.design import NetworkDesign, limit_outliers
from retrodict.reduction.network.emulator import NetworkTarget
from retrodict.sampling.diagnostics import compute_diagnostics
from retrodict.sampling.kernels.split_hmc import QUARTER_TURN, SplitHmc
from retrodict.sampling.runners.lifted import LiftedChains

# A curved posterior has a few slow directions, which the warm-up's trajectories are too short for.
MIN_LENGTH = 2.5 * QUARTER_TURN
POINT_STEPS, POINTS_PER_BLOCK = 3, 128  # trajectories from a start to a new point; chains at once
PILOT_STEPS, MAX_STRIDE, MAX_PILOT_RHAT = 100, 8, 1.1
TRAJECTORY_SECONDS = 8e-3  # for each of four chains
WIDE_FRACTION, WIDE_POWER = 0.25, 0.5  # of the new points; of the likelihood
NORMAL_QUARTILE_RANGE = 1.349
ERROR_PER_DISTANCE = 1.4  # of the log-likelihood, for residuals that are off by one noise sd


class NetworkReport(NamedTuple):
    """The errors of an emulator at its own draws, on which it was not trained."""

    error: float  # the robust standard deviation of Δ log-likelihood
    hidden_mass: float  # the posterior probability of points that it makes far too unlikely
    residual_errors: Floats  # (count, data)
    probable_points: Floats  # (count, dim): the draws that the full model weights most
    probable_misfits: Floats  # (count,)


class NetworkSurrogate:
    """Tuned chains on `target`, with the errors of the `previous` emulator added to its noise.

    Far from its solves an emulator may have modes of its own. So new points and corrected chains
    start from the `previous` probable points, if there are any.
    """

    def __init__(
        self,
        context: InversionContext,
        centred: CentredPosterior,
        target: NetworkTarget,
        previous: NetworkReport,
    ) -> None:
        self._context, (self._posterior, self._modes) = context, centred
        self._emulator, self._previous = target.emulator, previous
        if self._posterior.likelihood.is_quadratic:
            errors = limit_outliers(previous.residual_errors)
            target = replace(target, emulator=target.emulator.add_to_noise(errors))
        sampler = KernelSampler(context, self._posterior, target, SplitHmc())
        chains, self._state = sampler.warm_up_chains(target.project_modes(self._modes), False)
        self._target = target
        self._chains = chains.map_tuning(
            lambda tuning: replace(tuning, length=max(tuning.length, MIN_LENGTH))
        )

    def _list_starts(self) -> Floats:
        """Return the coordinates from which new points are drawn, with those of every minimum."""
        basis, rng = self._target.basis, self._context.streams.surrogate
        if not len(points := self._previous.probable_points):
            return np.concatenate(self._chains.run_steps(self._state, PILOT_STEPS, rng)[1].z)
        return np.vstack([self._modes.minima, rng.permutation(points)]) @ basis.T

    def _draw_points(self, starts: Floats, count: int, power: float) -> Floats:
        """Return `count` rows of z under the likelihood's `power`, each from one of `starts`."""
        chains = replace(self._chains, target=self._target.with_power(power))
        indices = np.arange(count) * max(len(starts) // count, 1) % len(starts)
        rng, points = self._context.streams.surrogate, []
        for rows in np.array_split(starts[indices], -(-count // POINTS_PER_BLOCK)):
            self._context.counter.check_progress()
            # A stored state is found by its rows, which another power may have too.
            state = chains.kernel.initialise_state(chains.target, rows, chains.tuning)
            points.append(chains.advance_chains(state, POINT_STEPS, rng)[1].z[:, -1])
        return np.vstack(points)

    def extend_design(self, design: NetworkDesign, count: int) -> NetworkReport:
        """Add `count` draws to `design`, some of them from a wider density, and report on them."""
        target, is_wide = self._target, np.arange(count) < WIDE_FRACTION * count
        starts, wide_count = self._list_starts(), int(is_wide.sum())
        z = np.vstack(
            [
                self._draw_points(starts, wide_count, WIDE_POWER),
                self._draw_points(starts, count - wide_count, 1),
            ]
        )
        self._context.recorder.start_stage("Running the model")
        residuals, coordinates = design.add_points(z), z @ target.basis.T
        is_typical = ~is_wide & np.isfinite(residuals).all(axis=1)
        if 2 * is_typical.sum() < (~is_wide).sum():
            raise InferenceFailure("the model fails at most of its draws")
        errors = (residuals - self._emulator.compute_residuals(coordinates)[0])[is_typical]
        emulated = target.compute_misfit(coordinates)
        misfit = self._posterior.compute_residual_misfit(residuals)
        delta = emulated - misfit
        low, median, high = np.quantile(delta[is_typical], [0.25, 0.5, 0.75])
        spread = float(high - low) / NORMAL_QUARTILE_RANGE
        weights = softmax(delta - _compute_log_mixture_ratios(emulated, is_wide))
        is_hidden = delta - median > self._context.policy.validation.get_max_deviation(spread)
        is_probable = weights >= np.quantile(weights, 0.5)
        return NetworkReport(
            # The spread also holds any excess of the added noise, which the next emulator lacks.
            min(spread, ERROR_PER_DISTANCE * float(np.median(np.linalg.norm(errors, axis=1)))),
            float(weights[is_hidden].sum()),
            errors,
            z[is_probable],
            misfit[is_probable],
        )

    def _require_every_minimum(self) -> None:
        """Raise `InferenceFailure` if the emulator hides a minimum, which its draws cannot show."""
        previous, minima, target = self._previous, self._modes.minima, self._target
        typical = target.compute_misfit(previous.probable_points @ target.basis.T)
        delta = target.compute_misfit(minima @ target.basis.T) - self._posterior.compute_misfit(
            minima
        )
        deviation = delta.max() - np.median(typical - previous.probable_misfits)
        if not deviation <= self._context.policy.validation.get_max_deviation(previous.error):
            raise InferenceFailure("it makes one of the posterior's peaks far too unlikely")

    def _select_starts(self) -> Floats:
        """Return the z of the tuned chains, with a probable point for each that fits too badly."""
        previous, rng = self._previous, self._context.streams.surrogate
        z = self._target.lift_points(self._state.z, self._state.misfit, rng)[0]
        is_probable = self._posterior.compute_misfit(z) <= previous.probable_misfits.max()
        return np.where(is_probable[:, None], z, rng.choice(previous.probable_points, len(z)))

    def _run_pilot(self, z: Floats, solve_seconds: float) -> tuple[int, bool]:
        """Return a stride for chains from the rows of `z`, and whether those chains agree.

        It is the trajectories between nearly independent draws, within `solve_seconds`.
        """
        state = self._chains.initialise_state(z @ self._target.basis.T)
        pilot = self._chains.run_steps(state, PILOT_STEPS, self._context.streams.surrogate)[1]
        diagnostics = compute_diagnostics(pilot.z)
        ess = np.quantile(np.minimum(diagnostics.ess_bulk, diagnostics.ess_tail), 0.05)
        max_stride = np.clip(solve_seconds // TRAJECTORY_SECONDS, 1, MAX_STRIDE)
        stride = int(np.clip(np.round(pilot.misfit.size / max(ess, 1)), 1, max_stride))
        return stride, bool(diagnostics.rhat.max() < MAX_PILOT_RHAT)

    def sample_corrected(self, solve_seconds: float) -> Draws:
        """Return exact draws, for a model that takes `solve_seconds`."""
        self._require_every_minimum()
        modes, z = self._modes.significant, self._select_starts()
        stride, chains_agree = self._run_pilot(z, solve_seconds)
        if chains_agree and len(modes) == 1:  # so the secondary minima need no chains of their own
            z = z[-KernelSampler.chain_count :]

        def build_chains(fraction: float) -> LiftedChains:
            """Return the chains whose moves have `fraction` of the full length."""
            shortened = self._chains.map_tuning(methodcaller("scale_length", fraction))
            return LiftedChains(shortened, self._target.basis, np.cos(fraction * np.pi / 2))

        def sample_draws(method: str) -> Draws:
            """Return the draws that `method` corrects."""
            context, posterior, error = self._context, self._posterior, self._previous.error
            trace = correct_trajectories(
                context, posterior, method, build_chains, z, stride, modes[0].z, error
            )
            why = (
                f"an emulator in the informed subspace has an error of about {error:.2g}, which "
                "the full model can correct"
            )
            return Draws(
                trace,
                posterior,
                choice=Choice(method, why),
                informed_directions=modes[0].hessian,
                warnings=collect_low_rank_mode_warnings(modes, trace),
            )

        if self._previous.error < self._context.policy.validation.max_full_trajectory_error:
            try:
                return sample_draws("importance")  # which needs about half the solves
            except InferenceFailure as failure:
                self._context.recorder.add_note(f"Changed to delayed acceptance, as {failure}.")
        return sample_draws(DEFAULT_CORRECTION)


def _compute_log_mixture_ratios(misfit: Floats, is_wide: Flags) -> Floats:
    """Return the log of the density of all points over that of the typical ones, plus a constant.

    `misfit` is the emulator's. The wide points give the ratio of the two normalising constants.
    """
    log_ratios = (1 - WIDE_POWER) * misfit
    return np.logaddexp(np.log((~is_wide).sum()), log_ratios + logsumexp(-log_ratios[is_wide]))
