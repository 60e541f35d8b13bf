"""Any model as a `Surrogate`, for the samplers for few unknowns."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.inference.costs import is_solve_cheap
from retrodict.inference.dense_modes import find_full_modes
from retrodict.inference.outcomes import Choice, Draws
from retrodict.inference.samplers.dense import (
    fit_pilot_proposal,
    sample_corrected,
    sample_dense_posterior,
)
from retrodict.inference.second_method.tempering import can_cross_check, cross_check_draws
from retrodict.inference.surrogates.base import Corrector
from retrodict.inference.validation import (
    ValidationReport,
    select_boundary_draws,
    select_validation_draws,
    validate_surrogate,
)
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.modes import Modes
from retrodict.sampling.driver import Trace

PILOT_DRAW_COUNT = 300
EXTRAPOLATED_POINTS, PROBABLE_QUANTILE = 128, 0.95
REDUCED_CHOICE = Choice(
    "reduced",
    "a reduced model needs the fewest full solves when there are few unknowns, and it passed the "
    "accuracy check",
)


@dataclass(frozen=True)
class ModelSurrogate:
    """`posterior` has a cheap model, as from `context.build_surrogate_posterior`, and `modes`."""

    context: InversionContext
    posterior: Posterior
    modes: Modes
    _: KW_ONLY
    choice: Choice = REDUCED_CHOICE
    required_points: Floats | None = None  # further z at which it must agree with the full model
    # For an emulator: the full misfit, without the jitter from rounded outputs.
    reference_misfit: Callable[[Floats], Floats] | None = None
    needs_pilot = False

    @property
    def is_local(self) -> bool:
        """Whether the model was built or validated only near the modes."""
        return self.posterior.is_local or self.reference_misfit is not None

    def sample_draws(self) -> Trace:
        return sample_dense_posterior(self.context, self.posterior, self.modes)

    def _sample_pilot(self, posterior: Posterior, count: int) -> Floats:
        """Return up to `count` importance samples of `posterior`, as rows of z."""
        pilot = fit_pilot_proposal(self.context, posterior, self.modes)
        return pilot.sample_distinct(count, self.context.streams.validation)

    def measure_error(self, trace: Trace | None) -> ValidationReport:
        context, limits = self.context, self.context.policy.validation
        if trace is None:
            draws = self._sample_pilot(self.posterior, PILOT_DRAW_COUNT)
        else:
            draws = trace.draws.z.reshape(-1, context.prior.dim)
        tail_points = [self._sample_pilot(self.posterior.with_power(0.5), limits.wide_draw_count)]
        tail_points += [] if self.required_points is None else [self.required_points]
        count = limits.draw_count
        if self.reference_misfit:
            tail_points.append(select_boundary_draws(context, draws))
        elif is_solve_cheap(context):
            count = limits.cheap_draw_count
        return validate_surrogate(
            context,
            self.posterior.compute_misfit,
            select_validation_draws(context, draws, count),
            np.vstack(tail_points),
            all_draws=draws,
            reference_misfit=self.reference_misfit,
            keeps_solutions=context.problem.forward_model.has_state,
        )

    def complete_draws(self, trace: Trace, report: ValidationReport) -> Draws:
        """Return the draws. Valid ones are cross-checked, and validated again in new regions."""
        modes = self.modes
        if not report.failure_reason:
            trace, modes = cross_check_draws(self.context, self.posterior, trace, modes)
            report = replace(self, modes=modes).measure_error(trace) if modes.regions else report
        return Draws(
            trace,
            self.posterior,
            choice=self.choice,
            modes=modes,
            validation=report,
            local_surrogate=self.posterior if self.is_local else None,
            is_cross_checked=not self.is_local and can_cross_check(self.context, self.posterior),
        )

    def build_corrector(self, report: ValidationReport, is_requested: bool) -> Corrector | None:
        if not report.can_screen(self.context.policy.validation.get_screening_limit(is_requested)):
            return None
        return Corrector(report.error, partial(self._sample_corrected, report, is_requested))

    def _sample_corrected(
        self, report: ValidationReport, is_requested: bool, correction: str
    ) -> Draws:
        """Return exact draws by `correction`, with proposals from this surrogate."""
        full, modes = self.context.full, find_full_modes(self.context)
        modes = modes._replace(has_curved_ridge=self.modes.has_curved_ridge)
        if not self._can_screen_at(
            report, modes.significant, full.compute_misfit(modes.significant)
        ):
            raise InferenceFailure(
                "the reduced model misses one of the peaks of the full model's posterior"
            )
        trace = sample_corrected(self.context, self.posterior, modes, correction)
        if not is_requested:
            self.require_unobstructed_draws(report, trace)
        return Draws(trace, full, modes=modes, local_surrogate=self.posterior)

    def _can_screen_at(self, report: ValidationReport, z: Floats, full_misfit: Floats) -> bool:
        """Return whether delayed acceptance would reach the rows of `z`, at `full_misfit`."""
        errors = self.posterior.compute_misfit(z) - full_misfit
        extended = report._replace(tail_errors=np.r_[report.tail_errors, errors])
        return extended.can_screen(self.context.policy.validation.max_requested_screening_error)

    def require_unobstructed_draws(self, report: ValidationReport, trace: Trace) -> None:
        """Raise `InferenceFailure` if this surrogate rejects probable points next to `trace`.

        The points of `report` came from the surrogate, so they avoid any region that it hides, as
        beside a jump. These points extrapolate the exact draws by their own differences instead.
        """
        context = self.context
        draws, misfit = trace.draws.z.reshape(-1, context.prior.dim), trace.draws.misfit.ravel()
        base, first, second = context.streams.validation.integers(
            len(draws), size=(3, EXTRAPOLATED_POINTS)
        )
        z = draws[base] + draws[first] - draws[second]
        full_misfit = context.full.compute_misfit(z)
        max_energy = np.quantile(misfit + (draws**2).sum(axis=1) / 2, PROBABLE_QUANTILE)
        is_probable = full_misfit + (z**2).sum(axis=1) / 2 <= max_energy
        if not self._can_screen_at(report, z[is_probable], full_misfit[is_probable]):
            raise InferenceFailure(
                "the approximation hides part of the posterior next to the draws"
            )
