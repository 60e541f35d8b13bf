"""The interface between the planner and a method of inference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self, runtime_checkable

from retrodict.inference.centred_search import can_centre
from retrodict.inference.context import InversionContext
from retrodict.inference.outcomes import Draws, Failure
from retrodict.inference.policy import Policy
from retrodict.inference.surrogates.joint.options import describe_undecodable_prior
from retrodict.models.base import Capability
from retrodict.probability.field_hierarchy import count_hyperparameters


@dataclass(frozen=True, kw_only=True)
class Traits:
    """All that the planner knows of a problem. It takes no solves, except to time the model."""

    dim: int
    data_size: int
    ess: int
    capabilities: frozenset[Capability]  # of the model
    detect_gradient: Callable[[], bool]  # called only if needed, since it may trace the model
    has_fields: bool = False
    has_hierarchy: bool = False  # that partially centred coordinates apply to
    has_decodable_prior: bool = True  # as joint reduction needs
    has_jumps: bool = False  # in a field's transform
    field_hyperparameter_count: int = 0
    is_emulated: bool = False  # the model is slow, or an emulator is requested

    @property
    def has_gradient(self) -> bool:
        return self.detect_gradient()

    @property
    def has_equations(self) -> bool:
        return bool(self.capabilities & {Capability.STEADY, Capability.TRANSIENT})

    @classmethod
    def from_context(cls, context: InversionContext) -> Self:
        """Return the traits of the problem of `context`."""
        return cls(
            dim=context.prior.dim,
            data_size=context.problem.schema.data.size,
            ess=context.ess,
            capabilities=context.problem.forward_model.capabilities,
            detect_gradient=lambda: context.full.has_gradient,
            has_fields=bool(context.problem.field_names),
            has_hierarchy=can_centre(context.problem, context.policy.planning),
            has_decodable_prior=not describe_undecodable_prior(context.prior),
            has_jumps=context.prior.has_jumps,
            field_hyperparameter_count=count_hyperparameters(context.prior),
            is_emulated=context.minimise_evaluations,
        )


@runtime_checkable
class Strategy(Protocol):
    """One way to obtain posterior draws. An instance can be given to `invert` as its `method`."""

    @property
    def description(self) -> str:
        """The subject of a sentence, such as "Joint reduction"."""

    def estimate_cost(self, traits: Traits, policy: Policy) -> float | None:
        """Return the expected number of full solves, or None if the strategy does not apply.

        The number is shown as progress. It does not affect the order of the strategies.
        """

    def run_inference(self, context: InversionContext) -> Draws | Failure:
        """Return draws with `context.ess` effective ones, or a failure for the planner to handle.

        Raises `InferenceFailure` if no other strategy could succeed either.
        """
