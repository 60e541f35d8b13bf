"""The planner, which lists the strategies for a problem and runs them until one gives draws."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from retrodict.errors import InputError
from retrodict.inference.black_box_parts import is_slow_part, list_parts
from retrodict.inference.context import InversionContext
from retrodict.inference.costs import can_emulate, is_slow
from retrodict.inference.method import Method
from retrodict.inference.model_types import is_joint
from retrodict.inference.outcomes import Choice, Draws, Failure, FailureCode
from retrodict.inference.policy import PlanningPolicy, Policy
from retrodict.inference.strategies.base import Strategy, Traits
from retrodict.inference.strategies.centred import CentredStrategy
from retrodict.inference.strategies.collapsed import CollapsedStrategy
from retrodict.inference.strategies.dense import BuilderFactory, DenseStrategy, SurrogateStrategy
from retrodict.inference.strategies.emulator import GradientEmulatorStrategy
from retrodict.inference.strategies.faster_joint import FasterJointStrategy
from retrodict.inference.strategies.hierarchical import HierarchicalStrategy
from retrodict.inference.strategies.informed import InformedStrategy
from retrodict.inference.strategies.network import NetworkStrategy
from retrodict.inference.strategies.threshold import ThresholdStrategy
from retrodict.inference.surrogates.base import SurrogateBuilder
from retrodict.inference.surrogates.emulation.low_dimension import EmulatorBuilder
from retrodict.inference.surrogates.user_model import UserModelBuilder
from retrodict.models.base import Capability, Model
from retrodict.models.composite.parts import Part

NO_SURROGATE = Choice("exact", "there is no cheaper model to use")
REJECTED_SURROGATE = Choice("exact", "no approximation passed the check")


def configure_context(context: InversionContext, method: Method) -> InversionContext:
    """Return `context` with the sampler of `method`, and the decision whether to emulate.

    A model that can be emulated is timed unless that is requested. A slow one has its solves
    cached.
    """
    if method.strategy is not None:
        return context
    limits = context.policy.planning
    is_expensive = can_emulate(context.problem, limits) and (
        method.requests_emulator or is_slow(context)
    )
    context.full.evaluator.set_caching(is_expensive)
    if context.prior.dim > limits.max_low_dim:  # the emulator then has its own sampler
        is_allowed = method.requests_emulator or (method.name == "auto" and method.reduced is True)
    else:
        is_allowed = method.allows_surrogates and method.sampler != "nuts"
    return replace(
        context, sampler=method.sampler, minimise_evaluations=is_expensive and is_allowed
    )


def plan_strategies(method: Method, traits: Traits, policy: Policy) -> list[tuple[Strategy, float]]:
    """Return the strategies that apply, the preferred first, each with its expected full solves."""
    strategies = _list_strategies(method, traits, policy.planning)
    costs = [strategy.estimate_cost(traits, policy) for strategy in strategies]
    return [(s, cost) for s, cost in zip(strategies, costs, strict=True) if cost is not None]


def _list_strategies(method: Method, traits: Traits, limits: PlanningPolicy) -> list[Strategy]:
    """Return the strategies that `method` allows, in order of preference for these `traits`."""
    if method.strategy is not None:
        return [method.strategy]
    if not method.is_automatic:
        return _list_by_size(method, traits, limits)
    if traits.has_jumps:  # no search for modes, and so no surrogate, applies
        return [ThresholdStrategy(), InformedStrategy()]
    surrogate = method.user_model if method.allows_surrogates else None
    return [HierarchicalStrategy(surrogate), *_list_by_size(method, traits, limits)]


def _list_by_size(method: Method, traits: Traits, limits: PlanningPolicy) -> list[Strategy]:
    """Return the strategies of `method` that suit the problem's size and cost, for any prior."""
    if traits.is_emulated and traits.dim > limits.max_low_dim:
        fallbacks = _list_automatic(Method(reduced=method.reduced), traits, limits)
        emulator = GradientEmulatorStrategy(method.correction)
        partwise = _list_partwise(method, traits, limits)
        first = [SurrogateStrategy(partwise, method.correction)] if partwise else []
        return [*first, emulator] if method.correction else [*first, emulator, *fallbacks]
    if method.is_automatic:
        return _list_automatic(method, traits, limits)
    return _list_dense(method, traits, limits)


def _list_automatic(method: Method, traits: Traits, limits: PlanningPolicy) -> list[Strategy]:
    """Return the strategies of "auto" or "exact", down to those for few unknowns."""
    may_build = _may_project(method, traits) and method.reduced is True
    # The sampler for hierarchies solves the full model, so a surrogate that is at hand goes first.
    has_surrogate = method.user_model or (traits.is_emulated and limits.is_low(traits.dim))
    strategies: list[Strategy] = [] if has_surrogate else [CentredStrategy()]
    strategies += [CollapsedStrategy()] if method.user_model is None else []
    faster_joint = [FasterJointStrategy(method.user_model)] if _may_project(method, traits) else []
    informed = InformedStrategy(reduced=method.reduced)
    if _prefers_matrix_free(method, traits, limits):
        is_free = method.allows_surrogates and method.reduced is True
        strategies += [*faster_joint, *([NetworkStrategy()] if is_free else []), informed]
        max_dim = limits.max_finite_difference_dim if traits.has_fields else limits.max_dense_dim
        if traits.dim > max_dim:
            return strategies
    elif may_build and Capability.STEADY in traits.capabilities:
        if traits.dim > limits.max_dense_search_dim:
            small_basis = SurrogateStrategy(
                [partial(_create_projection_builder, may_enlarge_basis=False)],
                description="Reduction of the state alone",
            )
            strategies += [small_basis, *faster_joint, informed]
    elif may_build and traits.data_size >= limits.min_reducible_data_size:
        strategies += faster_joint
    *surrogates, last = _list_dense(method, traits, limits)
    return [*strategies, *surrogates, *([CentredStrategy()] if has_surrogate else []), last]


def _may_project(method: Method, traits: Traits) -> bool:
    """Return whether equations may be reduced. Those with kinks are reduced only on request.

    An emulator serves such a request instead, where it applies.
    """
    is_requested = method.name != "auto" or method.user_model is not None
    is_requested &= not (traits.is_emulated and traits.has_equations)
    is_smooth = Capability.NON_SMOOTH not in traits.capabilities
    return method.allows_surrogates and (is_smooth or is_requested)


def _prefers_matrix_free(method: Method, traits: Traits, limits: PlanningPolicy) -> bool:
    """Return whether to try the methods for many unknowns before those for few."""
    if is_joint(method.reduced):
        if traits.has_gradient:
            return True
    elif method.user_model and traits.dim <= limits.max_dense_dim and not traits.has_fields:
        return False
    is_few = traits.dim <= min(limits.max_jacobian_dim, limits.max_finite_difference_dim)
    return not is_few and traits.dim > limits.get_dense_limit(traits.has_gradient)


def _list_dense(method: Method, traits: Traits, limits: PlanningPolicy) -> list[Strategy]:
    """Return the strategies for few unknowns: any surrogates, and then the full model."""
    factories: list[BuilderFactory] = []
    if method.allows_surrogates:
        if method.user_model is not None:
            factories.append(partial(_create_user_builder, model=method.user_model))
        factories += _list_partwise(method, traits, limits)
        if traits.has_equations and _may_project(method, traits):
            factories.append(_create_projection_builder)
        if traits.is_emulated and traits.dim <= limits.max_low_dim:
            factories.append(partial(EmulatorBuilder, is_corrected=bool(method.correction)))
    surrogates = SurrogateStrategy(factories, method.correction)
    return [surrogates] if method.correction else [surrogates, DenseStrategy()]


def _list_partwise(method: Method, traits: Traits, limits: PlanningPolicy) -> list[BuilderFactory]:
    """Return the factory of a surrogate for each of several models, if any can be projected."""
    is_allowed = _may_project(method, traits) and method.name != "emulator"
    applies = Capability.EQUATION_PARTS in traits.capabilities
    is_few = traits.dim <= limits.max_jacobian_dim
    return [_create_partwise_builder] if is_allowed and applies and is_few else []


def _create_partwise_builder(
    context: InversionContext, parts: Sequence[Part] | None = None
) -> SurrogateBuilder:
    """Return a `PartwiseBuilder`, whose module is imported only now because it needs JAX."""
    from retrodict.inference.surrogates.partwise import PartwiseBuilder

    return PartwiseBuilder(context, parts)


def _create_user_builder(context: InversionContext, model: Model) -> SurrogateBuilder:
    """Return the builder for the user's `model`, with emulators for the slow parts that it kept."""
    parts = list_parts(model)
    if any(is_slow_part(context, part) for part in parts):
        return _create_partwise_builder(context, parts)
    return UserModelBuilder(context, model)


def _create_projection_builder(
    context: InversionContext, may_enlarge_basis: bool = True
) -> SurrogateBuilder:
    """Return a `ProjectionBuilder`, whose module is imported only now because it needs JAX."""
    from retrodict.inference.surrogates.projection import ProjectionBuilder

    return ProjectionBuilder(context, may_enlarge_basis=may_enlarge_basis)


def run_strategies(context: InversionContext, method: Method) -> Draws:
    """Return the draws of the first strategy that succeeds, with the choice that it amounts to.

    If all fail, this returns any draws of the last with a `failure_reason`, or else raises
    `InferenceFailure`.
    """
    plan = plan_strategies(method, Traits.from_context(context), context.policy)
    if not plan:
        raise InputError(f"method={method.name} does not apply to this problem.")
    exact_choice, failure = NO_SURROGATE, Failure(FailureCode.INAPPLICABLE)
    for index, (strategy, solve_count) in enumerate(plan, 1):
        context.recorder.expect_solves(solve_count, context.worker_count)
        outcome = strategy.run_inference(context)
        if isinstance(outcome, Draws):
            return replace(outcome, choice=outcome.choice or exact_choice)
        failure = outcome
        if failure.code is FailureCode.SLOWER:
            exact_choice = Choice("exact", failure.reason)
        elif failure.code is FailureCode.INACCURATE_SURROGATE:
            exact_choice = REJECTED_SURROGATE
        is_attempted = failure.code not in (FailureCode.INAPPLICABLE, FailureCode.SLOWER)
        if is_attempted and index < len(plan):
            note = f"{strategy.description} was abandoned, because {failure.reason}."
            context.recorder.add_note(note)
    if failure.draws is None:
        raise failure.to_error()
    return replace(failure.draws, failure_reason=failure.reason)
