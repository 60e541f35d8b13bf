"""The strategies for few unknowns, whose Jacobians and covariances are dense."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from retrodict.errors import BasisSizeExceeded
from retrodict.inference.context import InversionContext
from retrodict.inference.costs import estimate_emulator_solves, estimate_exact_solves
from retrodict.inference.dense_modes import find_full_modes
from retrodict.inference.outcomes import Draws, Failure, FailureCode
from retrodict.inference.policy import Policy
from retrodict.inference.samplers.dense import sample_dense_posterior
from retrodict.inference.second_method.tempering import can_cross_check, cross_check_draws
from retrodict.inference.strategies.base import Traits
from retrodict.inference.surrogates.base import SurrogateBuilder
from retrodict.inference.surrogates.loop import (
    SOLVES_PER_CORRECTED_DRAW,
    Fallback,
    run_surrogate_loop,
)

BuilderFactory = Callable[[InversionContext], SurrogateBuilder]


class DenseStrategy:
    """Samples the full model, and cross-checks the draws by tempering."""

    description = "Sampling the full model"

    def estimate_cost(self, traits: Traits, policy: Policy) -> float | None:
        if traits.dim > policy.planning.max_dense_dim:
            return None
        return estimate_exact_solves(traits.dim, traits.ess)

    def run_inference(self, context: InversionContext) -> Draws:
        full, modes = context.full, find_full_modes(context)
        trace = sample_dense_posterior(context, full, modes)
        trace, modes = cross_check_draws(context, full, trace, modes)
        return Draws(trace, full, modes=modes, is_cross_checked=can_cross_check(context, full))


@dataclass(frozen=True)
class SurrogateStrategy:
    """Runs the surrogate loop on the builder from each of `factories` in turn."""

    factories: Sequence[BuilderFactory]
    correction: str | None = None  # to apply whatever the surrogate's error
    description: str = "The approximation"

    def estimate_cost(self, traits: Traits, policy: Policy) -> float | None:
        if not self.factories or traits.dim > policy.planning.max_dense_dim:
            return None
        corrections = SOLVES_PER_CORRECTED_DRAW * traits.ess if self.correction else 0
        if traits.is_emulated:
            return corrections + estimate_emulator_solves(traits.dim, traits.ess, policy.planning)
        validation_count = policy.validation.draw_count + policy.validation.wide_draw_count
        return corrections + validation_count + 7 * traits.dim + 2

    def run_inference(self, context: InversionContext) -> Draws | Failure:
        builders = (factory(context) for factory in self.factories)
        # A sampler that the user names is run on the full model, rather than replaced.
        fallback = Fallback.CORRECT if context.sampler == "auto" else Fallback.ABANDON
        try:
            return run_surrogate_loop(context, builders, fallback, self.correction)
        except BasisSizeExceeded as error:
            return Failure.from_error(FailureCode.INACCURATE_SURROGATE, error)
