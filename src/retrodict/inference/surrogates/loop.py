"""The loop of every surrogate: build, sample, validate, and then refine or correct."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from retrodict.errors import InferenceFailure, InsufficientSnapshots
from retrodict.evaluation.wrappers.fallback import UnreliableSurrogate
from retrodict.inference.context import InversionContext
from retrodict.inference.outcomes import Choice, Draws, Failure, FailureCode, format_clause
from retrodict.inference.surrogates.base import Corrector, Surrogate, SurrogateBuilder
from retrodict.inference.validation import ValidationReport

DEFAULT_CORRECTION, SOLVES_PER_CORRECTED_DRAW = "delayed-acceptance", 3


class Fallback(Enum):
    """What to do if no surrogate passes validation."""

    CORRECT = auto()  # let the full model correct the last one that is accurate enough for that
    KEEP_DRAWS = auto()  # return the last one's draws with the failure
    ABANDON = auto()


class _Round(NamedTuple):
    """A surrogate with its latest validation, and its draws if it was sampled."""

    surrogate: Surrogate
    report: ValidationReport
    draws: Draws | None = None


def run_surrogate_loop(
    context: InversionContext,
    builders: Iterable[SurrogateBuilder],
    fallback: Fallback,
    correction: str | None = None,
    is_requested: bool = True,
) -> Draws | Failure:
    """Return the draws of the first surrogate of `builders` that passes validation.

    If none passes, `fallback` applies. With a `correction`, no surrogate is taken as it is: the
    first that is accurate enough makes proposals for the full model. It may be less accurate if
    the correction `is_requested` by the user, and was not chosen for its speed.
    """
    loop = _SurrogateLoop(context, fallback, correction, bool(correction) and is_requested)
    for builder in builders:
        if draws := loop.run_rounds(builder):
            return draws
        if correction and loop.corrector:
            break
    return loop.apply_fallback()


@dataclass
class _SurrogateLoop:
    """The state of `run_surrogate_loop`."""

    context: InversionContext
    fallback: Fallback
    correction: str | None
    is_requested: bool
    last_round: _Round | None = None
    corrector: Corrector | None = None  # of the latest surrogate that allows one
    reason: str = ""  # why the latest surrogate was rejected

    def run_rounds(self, builder: SurrogateBuilder) -> Draws | None:
        """Return the draws of the first surrogate of `builder` that passes, or None."""
        build_next: Callable[[], Surrogate | None] = builder.build_surrogate
        add_note = self.context.recorder.add_note
        for _ in range(builder.max_rounds):
            try:
                if (surrogate := build_next()) is None:
                    break
                _, report, draws = self.last_round = self._evaluate_surrogate(surrogate)
                if draws and not report.failure_reason:
                    return draws
                corrector = self._update_corrector(surrogate, report)
            except InsufficientSnapshots as error:
                self.reason = self.reason or f"it could not be built: {format_clause(error)}"
                break
            except UnreliableSurrogate as error:
                self.last_round, self.reason = None, f"{error}, where the full model has a solution"
                add_note(f"{builder.description} was rejected: {self.reason}.")
                build_next = partial(builder.refine_surrogate, None)
                continue
            if self.correction and corrector and corrector.error <= builder.screening_error:
                break
            self.reason = report.failure_reason or f"its error is {report.error:.2g}"
            add_note(f"{builder.description} failed the check: {self.reason}.")
            build_next = partial(builder.refine_surrogate, report)
        return None

    def _evaluate_surrogate(self, surrogate: Surrogate) -> _Round:
        """Return the round of `surrogate`, which is sampled only if its draws could be used."""
        pilot = surrogate.measure_error(None) if self.correction or surrogate.needs_pilot else None
        if pilot and (self.correction or not pilot.is_promising):
            return _Round(surrogate, pilot)
        try:
            return _sample_and_validate(surrogate)
        except InferenceFailure:
            if pilot or self.fallback is Fallback.KEEP_DRAWS:
                raise  # the surrogate looks accurate, or there is no alternative to its draws
            if not (report := surrogate.measure_error(None)).failure_reason:
                raise  # the full model would fail likewise
            return _Round(surrogate, report)

    def _update_corrector(self, surrogate: Surrogate, report: ValidationReport) -> Corrector | None:
        """Return and keep the correction of the rejected `surrogate`, if one may be used."""
        if not (self.correction or self.fallback is Fallback.CORRECT):
            return None
        corrector = surrogate.build_corrector(report, self.is_requested)
        self.corrector = corrector or self.corrector
        return corrector

    def apply_fallback(self) -> Draws | Failure:
        """Return corrected draws, or else the failure, after no surrogate passed."""
        code = FailureCode.INACCURATE_SURROGATE
        if self.corrector:
            return self._correct_draws(self.corrector)
        if self.correction and self.last_round:
            report = self.last_round.report
            return Failure(
                code,
                f"the reduced model is too far from the full one for method={self.correction!r}: "
                f"its error is {report.error:.2g}, and {report.deviations.max():.2g} in the tails",
            )
        if self.fallback is Fallback.KEEP_DRAWS and self.last_round:
            surrogate, report, draws = self.last_round
            try:
                _, report, draws = self.last_round if draws else _sample_and_validate(surrogate)
            except UnreliableSurrogate as error:
                return Failure.from_error(code, error)
            if draws and not report.failure_reason:
                return draws
            return Failure(code, report.failure_reason, draws)
        return Failure(code, self.reason)

    def _correct_draws(self, corrector: Corrector) -> Draws | Failure:
        """Return the exact draws of `corrector`, or the failure of its sampler."""
        context, correction = self.context, self.correction or DEFAULT_CORRECTION
        context.recorder.expect_solves(
            SOLVES_PER_CORRECTED_DRAW * context.ess, context.worker_count
        )
        try:
            draws = corrector.sample_posterior(correction)
        except (InferenceFailure, UnreliableSurrogate) as failure:
            return Failure.from_error(FailureCode.INACCURATE_SURROGATE, failure)
        why = (
            f"the approximation's error is {corrector.error:.2g}, which the full model can correct"
        )
        return replace(draws, choice=Choice(correction, why))


def _sample_and_validate(surrogate: Surrogate) -> _Round:
    """Return the round in which `surrogate` is sampled, and validated at its draws."""
    trace = surrogate.sample_draws()
    draws = surrogate.complete_draws(trace, surrogate.measure_error(trace))
    assert draws.validation is not None
    return _Round(surrogate, draws.validation, draws)
