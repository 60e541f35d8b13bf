"""The interfaces on which the surrogate loop runs."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from retrodict.inference.outcomes import Draws
from retrodict.inference.validation import ValidationReport
from retrodict.sampling.driver import Trace


class Corrector(NamedTuple):
    """The correction by the full model of a surrogate with this `error`."""

    error: float
    # Returns exact draws by the named method, "delayed-acceptance" or "importance".
    sample_posterior: Callable[[str], Draws]


class Surrogate(Protocol):
    """An approximate posterior. `ModelSurrogate` makes one of any model."""

    @property
    def needs_pilot(self) -> bool:
        """Whether sampling costs so much that the error should be estimated first."""

    def sample_draws(self) -> Trace:
        """Return converged chains of the approximate posterior."""

    def measure_error(self, trace: Trace | None) -> ValidationReport:
        """Return `validate_surrogate` at draws of `trace`, or else at a few pilot draws."""

    def complete_draws(self, trace: Trace, report: ValidationReport) -> Draws:
        """Return `trace` as `Draws`, whose `validation` is `report` or a later one."""

    def build_corrector(self, report: ValidationReport, is_requested: bool) -> Corrector | None:
        """Return the correction by the full model, or None if `report` shows too large an error.

        A larger error is tolerated if the correction `is_requested` by the user.
        """


class SurrogateBuilder(Protocol):
    """Builds a sequence of surrogates for one context, each better than the last.

    Either method may raise `InsufficientSnapshots` to end the sequence, or `UnreliableSurrogate`
    if its model often has no solution.
    """

    @property
    def description(self) -> str:
        """The latest surrogate as the subject of a sentence, such as "The emulator"."""

    @property
    def max_rounds(self) -> int:
        """The largest number of surrogates to try."""

    @property
    def screening_error(self) -> float:
        """The error below which refinement is not worthwhile, if the draws will be corrected."""

    def build_surrogate(self) -> Surrogate:
        """Return the first surrogate."""

    def refine_surrogate(self, report: ValidationReport | None) -> Surrogate | None:
        """Return a surrogate that improves on the latest, or None if there is none.

        `report` is the latest one's validation; None if it often had no solution.
        """
