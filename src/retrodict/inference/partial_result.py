"""What a run has produced so far, from which a result is assembled however the run ends."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from retrodict.inference.context import InversionContext
from retrodict.inference.forecasts.values import ForecastDraws
from retrodict.inference.outcomes import Draws
from retrodict.numerics.arrays import Floats


@dataclass
class PartialResult:
    """Filled in by the pipeline, stage by stage. No strategy has access to it."""

    context: InversionContext  # with the current full model, whose time steps may be refined
    draws: Draws | None = None
    noise_draws: Floats | None = None  # (chains, draws, unknowns)
    forecasts: dict[str, ForecastDraws] = field(default_factory=dict)
    discretisation_error: float | None = None  # in posterior standard deviations
    warnings: list[str] = field(default_factory=list)
    # An approximation supplies these, so that its result takes no further solves.
    predictions: Floats | None = None  # (chains, first draws, size)
    prior_runs: tuple[Floats, Floats] | None = None  # rows of parameters, and their outputs
    approximation: dict[str, Any] | None = None  # the summary's entry
    # Returns what takes this one's place while it has no draws.
    build_fallback: Callable[[], "PartialResult | None"] = lambda: None

    def restart_with(self, context: InversionContext) -> None:
        """Discard everything, because `context` has another full model."""
        vars(self).update(vars(PartialResult(context)))
