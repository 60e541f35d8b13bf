"""What a strategy returns: `Draws`, or a `Failure`."""

from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import NamedTuple, Self

from retrodict.errors import InferenceFailure
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.validation import ValidationReport
from retrodict.numerics.randomised import Eigenpairs
from retrodict.optimisation.funnel import DeepFunnelFailure
from retrodict.optimisation.modes import Modes
from retrodict.optimisation.subspace import Subspace
from retrodict.reduction.base import ReducedModelBase
from retrodict.sampling.driver import Trace


class Choice(NamedTuple):
    """The `route` that was taken, by its name as a `method`, and `why`, for the summary."""

    route: str
    why: str


@dataclass(frozen=True)
class Draws:
    """Posterior draws, with the models and the checks behind them."""

    trace: Trace
    posterior: Posterior  # that was sampled
    _: KW_ONLY
    choice: Choice | None = None  # None for exact sampling, whose reason the planner knows
    modes: Modes | None = None  # of the dense search
    informed_directions: Eigenpairs | None = None  # of the low-rank search
    validation: ValidationReport | None = None  # None if the draws are exact
    subspace: Subspace | None = None  # that was sampled
    joint_model: ReducedModelBase | None = None  # that was sampled, or made the proposals
    local_surrogate: Posterior | None = None  # that was used, if it is valid only near the modes
    is_cross_checked: bool = False  # by a second method, within the strategy
    max_forecast_count: int | None = None  # of the draws at which a forecast is computed
    warnings: tuple[str, ...] = ()
    failure_reason: str = ""  # why they are not trusted


class FailureCode(Enum):
    """Why a strategy gave no trusted draws."""

    INAPPLICABLE = auto()  # the model lacks the structure that the strategy tested for
    SLOWER = auto()  # a pilot showed that exact sampling is faster
    INACCURATE_SURROGATE = auto()
    SAMPLING_FAILED = auto()
    NOISE_UNBOUNDED = auto()  # the data put no lower limit on the noise level


class Failure(NamedTuple):
    """A failure after which another strategy may succeed. `reason` can follow "because"."""

    code: FailureCode
    reason: str = ""
    draws: Draws | None = None  # untrusted, for the result if no other strategy remains

    @classmethod
    def from_error(cls, code: FailureCode, error: Exception) -> Self:
        """Return the failure that `error` describes. It has `code`, unless `error` has its own."""
        code = FailureCode.NOISE_UNBOUNDED if isinstance(error, DeepFunnelFailure) else code
        return cls(code, format_clause(error))

    def to_error(self) -> InferenceFailure:
        """Return the exception that ends the run with this failure."""
        is_funnel = self.code is FailureCode.NOISE_UNBOUNDED
        return (DeepFunnelFailure if is_funnel else InferenceFailure)(self.reason)


def format_clause(error: Exception) -> str:
    """Return the message of `error` without its capital and its full stop."""
    text = str(error).rstrip(".")
    return text[:1].lower() + text[1:]
