"""The emulator of a black box with dozens of unknowns, which is sampled by HMC."""

from functools import partial
from operator import methodcaller

import numpy as np

from retrodict.inference.context import InversionContext
from retrodict.inference.outcomes import Draws
from retrodict.inference.samplers.corrections import correct_trajectories, estimate_correction_runs
from retrodict.inference.samplers.low_rank import KernelSampler, sample_wide_draws
from retrodict.inference.surrogates.base import Corrector
from retrodict.inference.surrogates.emulation.design import (
    EMULATOR_CHOICE,
    MAX_POINTS,
    EmulatorDesign,
)
from retrodict.inference.validation import (
    ValidationReport,
    select_boundary_draws,
    select_validation_draws,
    validate_surrogate,
)
from retrodict.optimisation.lowrank_modes import PosteriorModes
from retrodict.reduction.emulator import EmulatedPosterior
from retrodict.sampling.diagnostics import compute_diagnostics
from retrodict.sampling.driver import Trace
from retrodict.sampling.kernels.split_hmc import SplitHmc

GROWTH_FRACTION = 0.6  # of the runs so far, in each round
EXPECTED_ERROR_RATIO = 0.8  # the factor by which one such round is expected to scale the error
MAX_VALIDATIONS = 2
REACHABLE_ERROR_RATIO = 6  # over the limit, from which further runs may still make an emulator pass
PILOT_STEPS, STRIDE_PER_TAU, MAX_STRIDE = 100, 1.5, 6


class _EmulatorSurrogate:
    """Warmed-up chains on the emulator of the runs of `design`.

    `pilot` is the error of the previous emulator at those runs that it did not have.
    """

    needs_pilot = True

    def __init__(self, design: EmulatorDesign, pilot: ValidationReport | None = None) -> None:
        self._design, self._pilot = design, pilot
        self._context = context = design.context
        emulator, laplace = design.fit_emulator(), design.modes.laplace
        posterior = context.build_surrogate_posterior(emulator, use_fallback=False)
        self._posterior = posterior.truncate_tails(laplace.means)
        self._target = EmulatedPosterior(self._posterior, emulator)
        self._sampler = KernelSampler(context, self._posterior, self._target, SplitHmc())
        self._chains, state = self._sampler.warm_up_chains(
            PosteriorModes.from_dense(design.modes), is_final=False
        )
        self._state, block = self._chains.advance_chains(
            state, PILOT_STEPS, context.streams.sampling
        )
        tau = block.misfit.size / np.quantile(compute_diagnostics(block.z).ess_bulk, 0.1)
        # Draws this many trajectories apart are nearly independent.
        self._stride = int(np.clip(np.round(STRIDE_PER_TAU * tau), 2, MAX_STRIDE))

    def run_model(self, count: int) -> ValidationReport:
        """Run the model at about `count` draws, and return the emulator's error there."""
        context, stride = self._context, self._stride
        context.recorder.start_stage("Running the model")
        self._state, block = self._chains.advance_chains(
            self._state, stride * -(-count // len(self._state.z)), context.streams.sampling
        )
        z = np.unique(np.concatenate(block.z[:, stride - 1 :: stride]), axis=0)
        delta = self._target.compute_misfit(z) - self._design.compute_misfit(z, self._posterior)
        finite_mask, limits = np.isfinite(delta), context.policy.validation
        delta = delta[finite_mask] if finite_mask.sum() > limits.draw_count else delta[:0]
        return ValidationReport(z, delta, np.zeros(1), limits, not finite_mask.all())

    def sample_draws(self) -> Trace:
        return self._sampler.sample_from_state(self._chains, self._state)

    def measure_error(self, trace: Trace | None) -> ValidationReport:
        if trace is None:
            assert self._pilot is not None
            return self._pilot
        context, limits = self._context, self._context.policy.validation
        wide_draws = sample_wide_draws(
            self._chains,
            self._state,
            self._target.with_power(0.5),
            None,
            limits.wide_draw_count,
            context.streams.validation,
        )
        draws = trace.draws.z.reshape(-1, context.prior.dim)
        return validate_surrogate(
            context,
            self._posterior.compute_misfit,
            select_validation_draws(context, draws, limits.draw_count),
            np.vstack([wide_draws, select_boundary_draws(context, draws)]),
            all_draws=draws,
            reference_misfit=partial(self._design.compute_misfit, emulated=self._posterior),
        )

    def complete_draws(self, trace: Trace, report: ValidationReport) -> Draws:
        modes = self._design.modes
        return Draws(trace, self._posterior, choice=EMULATOR_CHOICE, modes=modes, validation=report)

    def build_corrector(self, report: ValidationReport, is_requested: bool) -> Corrector | None:
        """Return the correction, which tolerates a large error by shortening the trajectories."""
        error = self.measure_error(None).error  # the pilot has far more points than `report`
        if not error < self._context.policy.validation.max_short_trajectory_error:
            return None
        return Corrector(error, partial(self._sample_corrected, error))

    def _sample_corrected(self, error: float, correction: str) -> Draws:
        """Return exact draws by `correction`, for an emulator with this `error`."""
        context, design = self._context, self._design
        trace = correct_trajectories(
            context,
            design.full,
            correction,
            lambda fraction: self._chains.map_tuning(methodcaller("scale_length", fraction)),
            self._state.z,
            self._stride,
            design.modes.optima[0].z,
            error,
        )
        return Draws(trace, design.full, modes=design.modes)


class GradientEmulatorBuilder:
    """Adds runs at the emulator's draws, until it may pass or more runs cost more than they save.

    If the draws are to be corrected (`is_corrected`), only that cost counts.
    """

    description, max_rounds, screening_error = "The emulator", MAX_VALIDATIONS + 1, np.inf

    def __init__(self, context: InversionContext, is_corrected: bool) -> None:
        self._design = EmulatorDesign(context)
        self._validations_left = 0 if is_corrected else MAX_VALIDATIONS
        self._needs_runs = True

    def build_surrogate(self) -> _EmulatorSurrogate:
        for funnel in self._design.modes.funnels[:1]:
            funnel.require_shallow()
        self._design.add_initial_runs()
        return self._train_emulator()

    def refine_surrogate(self, report: ValidationReport | None) -> _EmulatorSurrogate | None:
        return self._train_emulator() if self._needs_runs else None

    def _train_emulator(self) -> _EmulatorSurrogate:
        """Return the emulator after rounds of runs, and set `_needs_runs` for the next one."""
        design, context = self._design, self._design.context
        while True:
            count = max(2 * context.prior.dim, int(GROWTH_FRACTION * design.point_count))
            pilot = _EmulatorSurrogate(design).run_model(count)
            may_pass = (
                self._validations_left > 0
                and not pilot.misses_model_failures
                and pilot.error < REACHABLE_ERROR_RATIO * pilot.limits.max_error
            )
            self._needs_runs = self._is_worth_runs(pilot, may_pass)
            if (may_pass and pilot.is_promising) or not self._needs_runs:
                self._validations_left -= 1
                return _EmulatorSurrogate(design, pilot)

    def _is_worth_runs(self, pilot: ValidationReport, may_pass: bool) -> bool:
        """Return whether another round, after `pilot`, is expected to lower the total of runs."""
        design, context = self._design, self._design.context
        run_count = design.point_count + len(pilot.z)
        if run_count * (1 + GROWTH_FRACTION / 2) > MAX_POINTS * len(design.modes.laplace):
            return False
        correction_runs = estimate_correction_runs(context, pilot.error)
        saved_runs = correction_runs - estimate_correction_runs(
            context, EXPECTED_ERROR_RATIO * pilot.error
        )
        return saved_runs > GROWTH_FRACTION * run_count or (
            may_pass and run_count < correction_runs
        )
