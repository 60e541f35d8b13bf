"""The check that failures of a built-in solver have removed no noticeable posterior mass.

Such a failure says nothing about the density, yet every sampler rejects its point. A model that
the user leaves undefined in a region is different: that region has zero density by definition.
"""

from retrodict.errors import InferenceFailure
from retrodict.evaluation.counter import FailureRecord
from retrodict.evaluation.requests import OutputRequest
from retrodict.inference.context import InversionContext
from retrodict.inference.failures import find_nearby_failures, format_failure_region
from retrodict.numerics.arrays import Floats

# Of the difference of two draws, which is added to a third. The points are 1.22 times as wide as
# the draws, so that a region next to those receives at least about its share of the mass.
EXTRAPOLATION_FACTOR = 0.5
BATCH_SIZE = 24


def require_solver_success(context: InversionContext, z: Floats) -> None:
    """Raise `InferenceFailure` if failed solves may have removed mass from the draws `z`.

    A timeout near the draws is enough, since the user can raise that limit. After a solver's
    failure there, the model is solved at points around the draws, of which few may fail.
    """
    prior, counter, limits = context.prior, context.counter, context.policy.solver_failures
    failures = [record for record in counter.failures if record.failure.is_solver_failure]
    nearby_failures = find_nearby_failures(prior, failures, z)
    if timeouts := [record for record in nearby_failures if record.failure.timed_out]:
        raise InferenceFailure(
            "runs reached the time limit inside the posterior, at "
            f"{format_failure_region(prior, timeouts, z)}. Omitting those points "
            "would bias the posterior: raise the timeout"
        )
    has_unrecorded_failures = counter.failure_count > len(counter.failures)
    if not (nearby_failures or (failures and has_unrecorded_failures)):
        return
    failures, point_count = _solve_around_draws(context, z)
    counts = f"{len(failures)} of {point_count} points around the draws"
    if len(failures) > limits.max_failure_count:
        raise InferenceFailure(
            "the built-in solver failed inside the posterior, at "
            f"{format_failure_region(prior, failures, z)} ({counts}: "
            f"{failures[0].failure.message.rstrip('.')}). Fix that failure or the model's "
            "initial state, or narrow the prior to where the model has a solution"
        )
    context.recorder.add_note(
        f"The built-in solver failed near the posterior. It then failed at {counts}, so those "
        "failures remove under about 1% of the probability."
    )


def _solve_around_draws(context: InversionContext, z: Floats) -> tuple[list[FailureRecord], int]:
    """Return the solver's failures at points that extrapolate the draws `z`, and the point count.

    The solves stop once the failures exceed their limit.
    """
    context.recorder.start_stage("Checking the failed solves")
    limits, evaluator = context.policy.solver_failures, context.full.evaluator
    failures: list[FailureRecord] = []
    point_count = 0
    while point_count < limits.point_count and len(failures) <= limits.max_failure_count:
        base, first, second = z[context.streams.validation.integers(len(z), size=(3, BATCH_SIZE))]
        x, _ = context.full.transform_valid_points(base + EXTRAPOLATION_FACTOR * (first - second))
        evaluation = evaluator.forward_model.evaluate_batch(x, OutputRequest(evaluator.model_sizes))
        failures += [
            FailureRecord(x[index], failure)
            for index, failure in sorted(evaluation.failures.items())
            if failure.is_solver_failure
        ]
        point_count += BATCH_SIZE
    return failures, point_count
