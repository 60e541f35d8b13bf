"""The strategy for a slow black box with dozens of unknowns."""

from dataclasses import dataclass

from retrodict.errors import InferenceFailure
from retrodict.inference.context import InversionContext
from retrodict.inference.costs import estimate_emulator_solves
from retrodict.inference.outcomes import Draws, Failure, FailureCode
from retrodict.inference.policy import Policy
from retrodict.inference.strategies.base import Traits
from retrodict.inference.surrogates.emulation.high_dimension import GradientEmulatorBuilder
from retrodict.inference.surrogates.loop import Fallback, run_surrogate_loop
from retrodict.optimisation.funnel import DeepFunnelFailure


@dataclass(frozen=True)
class GradientEmulatorStrategy:
    """Runs HMC on an emulator, which the full model usually has to correct."""

    correction: str | None = None  # to apply whatever the emulator's error
    description = "The emulator"

    def estimate_cost(self, traits: Traits, policy: Policy) -> float | None:
        if not traits.is_emulated or traits.dim <= policy.planning.max_low_dim:
            return None
        return estimate_emulator_solves(traits.dim, traits.ess, policy.planning)

    def run_inference(self, context: InversionContext) -> Draws | Failure:
        try:
            builder = GradientEmulatorBuilder(context, is_corrected=bool(self.correction))
            return run_surrogate_loop(context, [builder], Fallback.CORRECT, self.correction)
        except DeepFunnelFailure:
            raise
        except InferenceFailure as error:
            return Failure.from_error(FailureCode.INACCURATE_SURROGATE, error)
