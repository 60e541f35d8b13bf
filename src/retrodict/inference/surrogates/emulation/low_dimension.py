"""The `SurrogateBuilder` for a slow model with few unknowns."""

from dataclasses import replace
from functools import partial

import numpy as np

from retrodict.errors import InferenceFailure, InsufficientSnapshots
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.inference.samplers.dense import fit_pilot_proposal
from retrodict.inference.surrogates.emulation.design import (
    EMULATOR_CHOICE,
    MAX_POINTS,
    EmulatorDesign,
)
from retrodict.inference.surrogates.model_surrogate import ModelSurrogate
from retrodict.inference.validation import ValidationReport
from retrodict.sampling.driver import Trace
from retrodict.sampling.ridge import RidgeProposal

CANDIDATE_COUNT = 400
GROWTH_FRACTION = 0.4  # of the runs so far, in each round
STALL_GROWTH_FACTOR = 2.5  # the growth of the runs over which the error must fall by a third
# On the runs before a stall counts, since the error stays level while they spread along a ridge.
RIDGE_RUN_FACTOR = 4
SCREENING_ERROR = 0.5  # an error at which delayed acceptance is near its minimum cost
RIDGE_OBJECTION = "its error along a thin ridge is too uneven for a few draws to measure"


class _RidgeSurrogate(ModelSurrogate):
    """An emulator of a curved ridge whose training ended early, so the full model must correct it.

    Its error can be a hundred times as large at the ridge's ends as at typical draws.
    """

    needs_pilot = True

    def measure_error(self, trace: Trace | None) -> ValidationReport:
        report = super().measure_error(trace)
        limits = replace(report.limits, max_tail_error=report.limits.max_ridge_tail_error)
        return report._replace(limits=limits, objection=RIDGE_OBJECTION)


class EmulatorBuilder:
    """Adds runs in the posterior, until the emulator is accurate or its error stops falling.

    If the draws are to be corrected (`is_corrected`), a far larger error suffices.
    """

    description, max_rounds, screening_error = "The emulator", 5, np.inf

    def __init__(self, context: InversionContext, is_corrected: bool = False) -> None:
        self._design = EmulatorDesign(context)
        self._context, self._limits = self._design.context, context.policy.validation
        self._target_error = SCREENING_ERROR if is_corrected else self._limits.max_error
        self._history: list[tuple[int, float]] = []  # the runs and the error after each round
        self._is_exhausted = False

    def build_surrogate(self) -> ModelSurrogate:
        self._design.add_initial_runs()
        return self._train_emulator()

    def refine_surrogate(self, report: ValidationReport | None) -> ModelSurrogate | None:
        """Return an emulator with further runs, among them those of `report`, which are cached."""
        if report and report.objection:
            # Without a correction, sampling the full model would cost far more than further runs.
            self._is_exhausted = report.can_screen(self._limits.max_auto_screening_error)
        if self._is_exhausted or (report and report.misses_model_failures):
            return None
        return self._train_emulator()

    def _fit_posterior(self) -> Posterior:
        """Return the posterior under an emulator of all runs so far."""
        emulator = self._design.fit_emulator()
        return self._context.build_surrogate_posterior(emulator, use_fallback=False)

    def _should_stop(self) -> bool:
        """Return whether the error has stalled, or more runs cost more than delayed acceptance."""
        (point_count, error), dim = self._history[-1], self._context.prior.dim
        mode_count = len(self._design.modes.laplace)
        earlier_errors = [
            past_error
            for count, past_error in self._history
            if 4 * dim * mode_count < count <= point_count / STALL_GROWTH_FACTOR
        ]
        min_points, correction_runs = (20 + 20 * dim) * mode_count, 2 * self._context.ess
        if self._design.modes.has_curved_ridge:
            # At best the error falls with the square of the runs.
            further_runs = point_count * (np.sqrt(error / self._target_error) - 1)
            if error < SCREENING_ERROR and further_runs > correction_runs:
                return True
            min_points *= RIDGE_RUN_FACTOR
        has_stalled = (
            bool(earlier_errors) and error > earlier_errors[-1] / 1.5 and point_count > min_points
        )
        max_points = correction_runs if error < SCREENING_ERROR else MAX_POINTS
        return has_stalled or point_count > max_points

    def _train_emulator(self) -> ModelSurrogate:
        """Return the emulator, after rounds of runs until it is accurate or stops improving."""
        context, design, rng = self._context, self._design, self._context.streams.surrogate
        posterior, mode_count = self._fit_posterior(), len(design.modes.laplace)
        while not self._is_exhausted:
            try:
                pilot = fit_pilot_proposal(context, posterior.with_power(0.5), design.modes)
            except InferenceFailure as reason:
                raise InsufficientSnapshots(str(reason)) from None
            if isinstance(pilot.proposal, RidgeProposal):
                design.modes = design.modes._replace(has_curved_ridge=True)
            pool = rng.permutation(np.unique(pilot.resample_draws(CANDIDATE_COUNT, rng), axis=0))
            count = int(GROWTH_FRACTION * design.point_count / mode_count)
            count = max(2 * context.prior.dim + 2, count)
            max_error = design.add_runs(pool, count, posterior.compute_misfit)
            posterior = self._fit_posterior()
            self._history.append((design.point_count, design.error))
            if design.error < self._target_error and max_error < 2 * self._limits.max_tail_error:
                break
            self._is_exhausted = self._should_stop()
        needs_correction = design.modes.has_curved_ridge and self._is_exhausted
        return (_RidgeSurrogate if needs_correction else ModelSurrogate)(
            context,
            posterior,
            design.modes,
            choice=EMULATOR_CHOICE,
            reference_misfit=partial(design.compute_misfit, emulated=posterior),
        )
