"""The interface of a method that approximates the posterior in batches of runs."""

from typing import NamedTuple, Protocol

from retrodict.inference.approximation.emulated_posterior import EmulatedPosterior
from retrodict.inference.approximation.ensembles import Ensemble
from retrodict.inference.approximation.runs import RunSet


class Estimate(NamedTuple):
    """The draws of an approximation, with what its error is judged by."""

    method: str  # as the summary names it
    runs: RunSet
    ensemble: Ensemble
    emulated: EmulatedPosterior  # of all the runs
    # New draws of `emulated`, unless `ensemble` is that.
    reference: Ensemble | None = None
    # Whether the reference is the more precise, so that it sets the forecasts' means and sds.
    is_calibrated: bool = False
    is_regressed: bool = True  # or else each draw is a run
    has_prior_batch: bool = True  # the first batch of `runs` is a sample of the prior
    obstacle: str = ""  # why the runs cannot measure its error


class ApproximationMethod(Protocol):
    """An iteration that has an answer after each batch."""

    def advance_batch(self) -> bool:
        """Run one more batch, and return whether another is to follow."""

    @property
    def may_be_accurate(self) -> bool:
        """Whether the error may already be as small as that of the draws' number."""

    def build_estimate(self) -> Estimate | None:
        """Return the answer of the batches so far, without further runs; None if there is none."""
