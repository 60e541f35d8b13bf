"""Joint reduction in place of exact sampling, if a short pilot shows that it is faster."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from retrodict.errors import InferenceFailure, InsufficientSnapshots
from retrodict.inference.context import InversionContext
from retrodict.inference.gradient_surrogate import find_gradient_surrogate
from retrodict.inference.joint_costs import CostModel, measure_costs
from retrodict.inference.low_rank_modes import CentredPosterior, find_pilot_modes
from retrodict.inference.model_types import is_joint
from retrodict.inference.outcomes import Choice, Draws, Failure, FailureCode
from retrodict.inference.policy import Policy
from retrodict.inference.strategies.base import Traits
from retrodict.inference.strategies.informed import HMC_SOLVES_PER_DRAW
from retrodict.inference.surrogates.joint.options import MAX_MODES, Joint
from retrodict.inference.surrogates.loop import Fallback, run_surrogate_loop
from retrodict.models.base import Capability, Model
from retrodict.reduction.surrogate_gradient import SurrogateGradient
from retrodict.results.names import format_duration

if TYPE_CHECKING:
    from retrodict.inference.surrogates.joint.bases import ReducedBases
    from retrodict.inference.surrogates.joint.builder import JointBuilder

PILOT_SKETCH_COUNT, TIMED_POINT_COUNT = 48, 4


class _Plan(NamedTuple):
    """The fastest variant of joint reduction, and the bases on which it was estimated."""

    correction: str | None
    seconds: float
    costs: CostModel
    bases: "ReducedBases"


class _ExactSamplingIsFaster(Exception):
    """The pilot has ended. The message says why a reduced model is not worthwhile."""


@dataclass(frozen=True)
class FasterJointStrategy:
    """Tries a jointly reduced `user_model`, and then builds one if that is expected to be faster.

    It has its own random streams, so that the exact draws do not depend on whether it ran.
    """

    user_model: Model | None = None
    description = "Joint reduction"

    def estimate_cost(self, traits: Traits, policy: Policy) -> float | None:
        applies = is_joint(self.user_model) if self.user_model else _can_build(traits.capabilities)
        applies = applies and traits.has_gradient and traits.has_decodable_prior
        return HMC_SOLVES_PER_DRAW * traits.ess if applies else None

    def run_inference(self, context: InversionContext) -> Draws | Failure:
        if (centred := find_pilot_modes(context)) is None:
            return Failure(FailureCode.INAPPLICABLE)
        force = find_gradient_surrogate(context, centred, self.user_model or True)
        context = replace(context, streams=context.streams.spawn_streams())
        try:
            outcome = self._try_user_model(context, centred) or _build_if_faster(
                context, centred, force
            )
        except (InferenceFailure, InsufficientSnapshots) as error:
            outcome = Failure.from_error(FailureCode.INACCURATE_SURROGATE, error)
        if isinstance(outcome, Failure):
            context.full.evaluator.warm_starts.predict = None
        return outcome

    def _try_user_model(self, context: InversionContext, centred: CentredPosterior) -> Draws | None:
        """Return draws from `user_model`; None if there is none or it fails on this problem."""
        builder = _create_builder(context, centred, Joint())
        if not builder.adopt_user_model(self.user_model):
            return None
        builder.max_rounds = 1
        try:
            outcome = run_surrogate_loop(context, [builder], Fallback.ABANDON)
        except InferenceFailure as reason:
            context.recorder.add_note(f"{builder.description} was rejected: {reason}.")
            return None
        return outcome if isinstance(outcome, Draws) else None


def _can_build(capabilities: frozenset[Capability]) -> bool:
    """Return whether the cost of a joint model can be estimated, for these `capabilities`."""
    return bool(capabilities & {Capability.STEADY, Capability.OUTPUT_SELECTION})


def _create_builder(
    context: InversionContext, centred: CentredPosterior, options: Joint
) -> "JointBuilder":
    """Return a `JointBuilder`, whose module is imported only now because it needs JAX."""
    from retrodict.inference.surrogates.joint.builder import JointBuilder

    return JointBuilder(context, centred, options)


def _build_if_faster(
    context: InversionContext, centred: CentredPosterior, force: SurrogateGradient | None
) -> Draws | Failure:
    """Return draws from a new joint model, unless exact sampling with `force` looks faster."""
    if not _can_build(context.problem.forward_model.capabilities):
        return Failure(FailureCode.SLOWER, "there is no other cheaper model to use")
    builder, progress = _create_builder(context, centred, Joint()), context.recorder.progress
    context.recorder.start_stage("Choosing a route")
    z = builder.draw_initial_points(TIMED_POINT_COUNT)[0]
    costs = measure_costs(context, centred.posterior, force, z)
    try:
        plan = _run_pilot(builder, costs, len(centred.modes.significant[0].hessian.values))
    except _ExactSamplingIsFaster as reason:
        duration = format_duration(costs.exact_seconds)
        progress.print_message(f"Estimated time with the full model: {duration}.")
        return Failure(FailureCode.SLOWER, f"it should take about {duration}, and {reason}")
    duration, correction = format_duration(plan.seconds), plan.correction
    progress.print_message(f"Estimated time with a reduced model: {duration}.")
    why = (
        f"it should take about {duration}, against {format_duration(plan.costs.exact_seconds)} "
        "with the full model"
    )
    if correction:
        # The pilot's bases have another tolerance, and new ones cost little beside the corrections.
        context.full.evaluator.warm_starts.predict = None
        builder = _create_builder(context, centred, Joint(correction=correction))
    else:
        builder.initial_bases = plan.bases
        builder.trainer.snapshot_budget = _limit_snapshots(plan, builder.trainer.snapshot_budget)
    del plan  # with its copy of the snapshots
    outcome = run_surrogate_loop(
        context, [builder], Fallback.CORRECT, correction, is_requested=False
    )
    if isinstance(outcome, Draws) and (correction or outcome.validation):
        return replace(outcome, choice=Choice(correction or "joint", why))
    return outcome


def _run_pilot(builder: "JointBuilder", costs: CostModel, informed_rank: int) -> _Plan:
    """Return the fastest variant of joint reduction, or raise `_ExactSamplingIsFaster`.

    The cheapest estimates come first, so that a pilot that cannot succeed ends early.
    """
    from retrodict.inference.surrogates.joint.bases import INITIAL_SNAPSHOTS, compute_kl_tolerance

    trainer, draw = builder.trainer, builder.draw_initial_points
    limits = builder.context.policy.validation
    max_fraction = builder.context.policy.costs.max_time_fraction
    min_seconds = costs.estimate_joint_seconds(max(INITIAL_SNAPSHOTS, 2 * informed_rank))
    if min_seconds > max_fraction * costs.exact_seconds:
        raise _ExactSamplingIsFaster(
            f"a reduced model would take at least {format_duration(min_seconds)}"
        )
    subspace = trainer.build_subspace(draw, PILOT_SKETCH_COUNT)
    if (subspace_error := np.sqrt(2 * subspace.bound)) > limits.max_corrected_subspace_error:
        raise _ExactSamplingIsFaster(
            f"a subspace of {subspace.rank} directions would still leave an error of "
            f"{subspace_error:.2g}"
        )
    bases, plans = trainer.build_bases(subspace, draw), []
    gradients_per_draw = float(np.clip(2 + 3.5 * builder.log_weight_spread, 7, 24))
    costs = replace(costs, gradients_per_draw=gradients_per_draw)
    for correction in (None, "importance"):
        tolerance = Joint(correction=correction).target_error
        snapshot_count = max(
            trainer.estimate_snapshot_count(bases, tolerance),
            1.5 * subspace.within(compute_kl_tolerance(tolerance)).rank,
        )
        is_accurate = correction or subspace_error < limits.max_uncorrected_subspace_error
        if is_accurate and snapshot_count < min(trainer.max_snapshots, MAX_MODES):
            seconds = costs.estimate_joint_seconds(snapshot_count, correction is not None)
            plans.append(_Plan(correction, seconds, costs, bases))
    if not plans:
        raise _ExactSamplingIsFaster(
            f"a reduced model would be too large: {subspace.rank} directions and "
            f"{bases.snapshot_count} snapshots leave an error of "
            f"{np.hypot(subspace_error, bases.error):.2g}"
        )
    plan = min(plans, key=lambda plan: plan.seconds)
    if plan.seconds > (1 if plan.correction else max_fraction) * costs.exact_seconds:
        raise _ExactSamplingIsFaster(f"a reduced model would take {format_duration(plan.seconds)}")
    return plan


def _limit_snapshots(plan: _Plan, max_count: int) -> int:
    """Return the most snapshots, below `max_count`, with which `plan` beats exact sampling."""
    counts, costs = range(plan.bases.snapshot_count + 16, max_count), plan.costs
    faster_count = sum(costs.estimate_joint_seconds(n) < costs.exact_seconds for n in counts)
    return counts[max(faster_count - 1, 0)]
