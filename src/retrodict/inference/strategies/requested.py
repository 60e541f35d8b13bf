"""The approximate strategies that run only on request: a subspace, and joint reduction."""

from dataclasses import dataclass

from retrodict.inference.context import InversionContext
from retrodict.inference.derivative_checks import require_derivatives
from retrodict.inference.low_rank_modes import find_complete_modes
from retrodict.inference.outcomes import Draws, Failure
from retrodict.inference.policy import Policy
from retrodict.inference.strategies.base import Traits
from retrodict.inference.strategies.informed import HMC_SOLVES_PER_DRAW
from retrodict.inference.surrogates.joint.options import Joint
from retrodict.inference.surrogates.loop import (
    SOLVES_PER_CORRECTED_DRAW,
    Fallback,
    run_surrogate_loop,
)
from retrodict.inference.surrogates.subspace import InSubspace, SubspaceBuilder
from retrodict.models.base import Model

SUBSPACE_ADVICE = "Use a larger subspace, or method='auto', which falls back on an exact route"
JOINT_ADVICE = (
    "Give rd.Joint a larger rank=, modes= or points=, a smaller tolerance=, or a correction=, "
    "which makes the answer exact"
)


@dataclass(frozen=True)
class SubspaceStrategy:
    """Samples the full model within a subspace, and the prior in its complement."""

    options: InSubspace
    description = "Sampling in a subspace"

    def estimate_cost(self, traits: Traits, policy: Policy) -> float:
        return HMC_SOLVES_PER_DRAW * traits.ess * max(self.options.average, 1)

    def run_inference(self, context: InversionContext) -> Draws | Failure:
        require_derivatives(context, self.description)
        self.options.require_layout(context.prior.layout)
        builder = SubspaceBuilder(context, find_complete_modes(context), self.options)
        outcome = run_surrogate_loop(context, [builder], Fallback.KEEP_DRAWS)
        return _add_advice(outcome, "subspace", SUBSPACE_ADVICE)


@dataclass(frozen=True)
class JointStrategy:
    """Reduces the parameters and the state or data. A joint `user_model` is tried first."""

    options: Joint
    user_model: Model | None = None
    description = "Joint reduction"

    def estimate_cost(self, traits: Traits, policy: Policy) -> float:
        return 600 + SOLVES_PER_CORRECTED_DRAW * traits.ess * bool(self.options.correction)

    def run_inference(self, context: InversionContext) -> Draws | Failure:
        from retrodict.inference.surrogates.joint.builder import JointBuilder  # imports JAX

        require_derivatives(context, self.description)
        builder = JointBuilder(context, find_complete_modes(context), self.options)
        builder.adopt_user_model(self.user_model)
        outcome = run_surrogate_loop(
            context, [builder], Fallback.KEEP_DRAWS, self.options.correction
        )
        return _add_advice(outcome, "jointly reduced model", JOINT_ADVICE)


def _add_advice(outcome: Draws | Failure, noun: str, advice: str) -> Draws | Failure:
    """Return `outcome`, with `advice` if the surrogate called `noun` failed validation."""
    if isinstance(outcome, Failure) and outcome.draws:
        return outcome._replace(reason=f"the {noun} failed the check: {outcome.reason}. {advice}")
    return outcome
