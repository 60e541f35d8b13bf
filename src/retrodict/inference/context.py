"""The immutable context that every stage of a run receives."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from retrodict.errors import BudgetExceeded, InferenceFailure
from retrodict.evaluation.counter import SolveCounter
from retrodict.evaluation.posterior import Posterior
from retrodict.evaluation.probing.probes import Probes
from retrodict.inference.cost_meter import CostMeter
from retrodict.inference.policy import Policy
from retrodict.inference.posteriors import PosteriorFactory
from retrodict.inference.recorder import Recorder
from retrodict.inference.streams import RandomStreams
from retrodict.models.base import Model
from retrodict.numerics.arrays import Floats
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.likelihood import Likelihood
from retrodict.probability.priors import Prior
from retrodict.probability.problem import Problem
from retrodict.sampling.kernels.proposals import Proposal
from retrodict.storage.checkpoint import CheckpointStore
from retrodict.storage.scratch import ScratchAllocator

GRACE_SECONDS = 0.5  # by which a step that cannot be interrupted may pass the deadline
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class InversionContext:
    """What a stage is to work on, and the services that it may use. `open_context` creates one.

    A stage that needs other values passes a modified copy to its callees, so no stage can affect
    another except through its return value, the budget and the caches.
    """

    full: Posterior  # under the full model
    ess: int  # the target for every parameter
    seed: int
    start_points: Floats  # (count, dim): further rows of z from which to search for modes
    sampler: str | Proposal = "auto"  # for the methods for few unknowns
    # Whether the model is to be emulated, so that every stage should spare its solves.
    minimise_evaluations: bool = False

    policy: Policy
    costs: CostMeter
    streams: RandomStreams
    counter: SolveCounter  # the full solves, and their budget
    checkpoint: CheckpointStore
    probes: Probes | None
    posteriors: PosteriorFactory
    scratch: ScratchAllocator
    recorder: Recorder
    # The outcomes of `recall_stage`, which depend on nothing but the full posterior.
    stage_cache: dict[str, Any] = field(default_factory=dict)

    @property
    def problem(self) -> Problem:
        return self.full.problem

    @property
    def prior(self) -> JointPrior:
        return self.full.prior

    @property
    def worker_count(self) -> int:
        """The number of workers. It can change on a cluster, so no draw may depend on it."""
        return self.full.evaluator.pool.worker_count

    def with_ess(self, ess: int) -> Self:
        """Return a copy whose samplers aim at `ess` effective draws."""
        return replace(self, ess=ess)

    def with_likelihood(self, likelihood: Likelihood) -> Self:
        """Return a copy with `likelihood`, which may differ only in the residuals' unit."""
        return replace(self, full=self.full.with_likelihood(likelihood))

    def with_priors(self, changes: Mapping[str, Prior]) -> Self:
        """Return a copy in which the parameters in `changes` have other maps from z."""
        return replace(self, full=self.full.with_priors(changes), stage_cache={})

    def recall_stage(self, name: str, compute: Callable[[], T]) -> T:
        """Return `compute()`, which runs only once for each `name`, even if it fails."""
        if name not in self.stage_cache:
            try:
                self.stage_cache[name] = compute()
            except InferenceFailure as failure:
                self.stage_cache[name] = failure
        if isinstance(outcome := self.stage_cache[name], InferenceFailure):
            raise outcome
        return outcome

    def build_surrogate_posterior(self, model: Model, use_fallback: bool = True) -> Posterior:
        """Return the posterior under the surrogate `model`, with a separate solve counter.

        With `use_fallback`, the full model is solved wherever the surrogate fails.
        """
        return self.posteriors.build_posterior(
            self.problem,
            model,
            counter=SolveCounter(deadline=self.counter.deadline),
            fallback=self.full.evaluator if use_fallback else None,
        )

    def require_time(self, seconds: float) -> None:
        """Raise `BudgetExceeded` if a step of about `seconds` would end well after the deadline."""
        self.counter.check_progress()
        if time.perf_counter() + seconds > self.counter.deadline + GRACE_SECONDS:
            raise BudgetExceeded("its next step would exceed max_seconds")
