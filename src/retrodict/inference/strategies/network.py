"""The strategy for a slow model with derivatives, whose data inform few of its many unknowns."""

import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.evaluation.point_linearisation import PointLinearisation
from retrodict.inference.context import InversionContext
from retrodict.inference.costs import estimate_required_ess
from retrodict.inference.gradient_surrogate import find_gradient_surrogate
from retrodict.inference.low_rank_modes import CentredPosterior, find_pilot_modes
from retrodict.inference.outcomes import Draws, Failure, FailureCode
from retrodict.inference.policy import Policy
from retrodict.inference.samplers.corrections import estimate_correction_runs
from retrodict.inference.strategies.base import Traits
from retrodict.inference.strategies.informed import HMC_SOLVES_PER_DRAW
from retrodict.numerics.arrays import Floats

if TYPE_CHECKING:
    from retrodict.reduction.network.design import NetworkDesign

ERROR_RATIO = 0.8  # by which twice the points scale the error
EXPECTED_ERROR, INITIAL_ERROR_FRACTION = 1.0, 0.25  # of the log-likelihood; of the non-linear part
MAX_INITIAL_ELEMENTS = 2**25  # of the first Jacobians, which are kept whole
FINAL_TRAINING_FRACTION, STEP_SECONDS = 0.2, 1.5e-3  # of the time of the corrections
TYPICAL_TIME_RATIO = 1.5  # of a solve to the fastest one
SCREENING_COUNT, TIMED_PRODUCT_COUNT = 16, 16


class _Costs(NamedTuple):
    """The time of one solve, and other times in that unit."""

    solve_seconds: float
    point: float  # of a solve with the derivatives that train the network
    overhead: float  # of all the training, and of sampling the emulator
    exact: float  # of HMC on the full model


class _Pilot(NamedTuple):
    """The first solves of a network, with its expected errors (count, data), and the costs."""

    design: "NetworkDesign"
    errors: Floats
    costs: _Costs


@dataclass(frozen=True)
class NetworkStrategy:
    """Trains a network on Jacobians in the informed subspace, for proposals to the full model.

    Each round doubles the points, from `initial_count` to at most `max_count`. It trains for
    `steps_per_point` steps for each point so far, within `step_range`. The strategy has its own
    random streams, so that the exact draws do not depend on whether it ran.
    """

    initial_count: int = 128
    max_count: int = 4096
    steps_per_point: int = 12
    step_range: tuple[int, int] = (2000, 60_000)
    description = "The neural emulator"

    def estimate_cost(self, traits: Traits, policy: Policy) -> float | None:
        is_small = max(traits.dim, traits.data_size) <= policy.planning.max_network_size
        return HMC_SOLVES_PER_DRAW * traits.ess if is_small and traits.has_gradient else None

    def run_inference(self, context: InversionContext) -> Draws | Failure:
        if (centred := find_pilot_modes(context)) is None:
            return Failure(FailureCode.INAPPLICABLE)
        if not _is_candidate(context, centred):
            return Failure(FailureCode.INAPPLICABLE)
        context = replace(context, streams=context.streams.spawn_streams())
        try:
            pilot = self._run_pilot(context, centred)
            return pilot if isinstance(pilot, Failure) else self._sample(context, centred, pilot)
        except InferenceFailure as error:
            return Failure.from_error(FailureCode.INACCURATE_SURROGATE, error)

    def _run_pilot(self, context: InversionContext, centred: CentredPosterior) -> _Pilot | Failure:
        """Return the first solves, unless HMC on the full model is expected to be faster."""
        from retrodict.reduction.network import design as designs  # imports JAX

        (posterior, modes), rng = centred, context.streams.surrogate
        context.recorder.start_stage("Choosing a route")
        best, minima = modes.significant[0], (*modes.significant, *modes.secondary_minima)

        def draw_points(count: int) -> Floats:
            """Return `count` draws of the minima's Laplace approximations."""
            counts = [len(part) for part in np.array_split(np.arange(count), len(minima))]
            return np.vstack(
                [m.laplace.sample(n, rng) for m, n in zip(minima, counts, strict=True)]
            )

        linear = designs.LinearModel.from_point(posterior, best.z)
        remainders = np.empty((0, len(linear.offset)))
        # The first few points already show most of the problems that do not suit a network.
        for count in (SCREENING_COUNT, self.initial_count):
            z = draw_points(count - len(remainders))
            rows = linear.compute_remainders(z, posterior.compute_residuals(z))
            remainders = np.vstack([remainders, rows[np.isfinite(rows).all(axis=1)]])
            if len(remainders) < count / 2:
                return Failure(FailureCode.INAPPLICABLE)
            outputs, truncation_error = designs.find_output_subspace(remainders)
            if not (len(outputs.values) and truncation_error < EXPECTED_ERROR):
                return Failure(FailureCode.INAPPLICABLE)
            nonlinearity = float(np.median(np.linalg.norm(remainders, axis=1)))
            costs = _measure_costs(context, centred, len(outputs.values), nonlinearity)
            runs = estimate_correction_runs(context, min(EXPECTED_ERROR, nonlinearity / 4))
            expected_cost = costs.overhead + 4 * self.initial_count * costs.point + runs
            if expected_cost > context.policy.costs.max_time_fraction * costs.exact:
                return Failure(FailureCode.SLOWER, "training an emulator would take longer")
        context.recorder.expect_solves(runs + 8 * self.initial_count, context.worker_count)
        context.recorder.start_stage("Running the model")
        count = min(self.initial_count, MAX_INITIAL_ELEMENTS // (len(outputs.values) * len(best.z)))
        design = designs.NetworkDesign.from_points(
            posterior, linear, outputs, best.laplace, draw_points(count), rng
        )
        return _Pilot(design, INITIAL_ERROR_FRACTION * remainders, costs)

    def _sample(
        self, context: InversionContext, centred: CentredPosterior, pilot: _Pilot
    ) -> Draws | Failure:
        """Return exact draws, after rounds of training until another would not save solves."""
        from retrodict.inference.surrogates.network import NetworkReport, NetworkSurrogate

        (design, errors, costs), limits = pilot, context.policy.validation
        report = NetworkReport(np.inf, 0.0, errors, np.empty((0, context.prior.dim)), np.empty(0))

        def fit_surrogate(min_steps: float = 0) -> NetworkSurrogate:
            """Return the surrogate of all points so far, after the latest `report`."""
            context.recorder.start_stage("Training the emulator")
            steps = max(self.steps_per_point * design.point_count, min_steps * min(report.error, 1))
            steps = int(np.clip(steps, *self.step_range))
            return NetworkSurrogate(context, centred, design.fit_target(steps), report)

        def estimate_runs(round_count: float) -> float:
            """Return the solves of delayed acceptance after `round_count` further rounds."""
            return estimate_correction_runs(context, report.error * ERROR_RATIO**round_count)

        count = self.initial_count  # of the next round
        while True:
            measured, count = fit_surrogate().extend_design(design, count), 2 * count
            context.recorder.progress.print_message(
                f"The emulator's error is {measured.error:.2g}, at {count // 2:,} new points."
            )
            report = measured._replace(
                error=ERROR_RATIO * measured.error,
                residual_errors=ERROR_RATIO * measured.residual_errors,
            )
            # The remaining cost, for each number of further rounds that is allowed.
            totals = {
                rounds: estimate_runs(rounds) + (2**rounds - 1) * count * costs.point
                for rounds in range(int(np.log2(self.max_count / count)) + 1)
                if rounds or report.hidden_mass <= limits.max_hidden_mass
            }
            if not totals:
                raise InferenceFailure("it makes part of the posterior far too unlikely")
            if not min(totals.values()) < costs.exact:
                reason = f"an emulator's error is still {report.error:.2g}"
                return Failure(FailureCode.SLOWER, reason)
            if totals.get(0) == min(totals.values()):
                break
        final_seconds = FINAL_TRAINING_FRACTION * estimate_runs(0) * costs.solve_seconds
        return fit_surrogate(final_seconds / STEP_SECONDS).sample_corrected(costs.solve_seconds)


def _is_candidate(context: InversionContext, centred: CentredPosterior) -> bool:
    """Return whether the model is slow, has few informed directions, and has no cheaper form.

    The noise must be normal: an emulator's error could leave the support of another likelihood.
    """
    likelihood = centred.posterior.likelihood
    seconds = context.counter.min_seconds if context.counter.timed_count else 0.0
    limit = context.policy.costs.network_solve_seconds
    return (
        bool(likelihood.is_quadratic or likelihood.spherical)
        and len(centred.modes.significant[0].hessian.values)
        <= context.policy.planning.max_network_rank
        and context.costs.is_at_least("network", "solve", seconds, limit)
        and find_gradient_surrogate(context, centred, True) is None
    )


def _measure_costs(
    context: InversionContext, centred: CentredPosterior, output_count: int, nonlinearity: float
) -> _Costs:
    """Return the costs for `output_count` outputs, at a linearisation error `nonlinearity`."""
    counter, size = context.counter, context.problem.schema.data.size

    def time_product(row_count: int) -> float:
        """Return the seconds of an adjoint product with `row_count` rows, for each row."""
        counts, seconds = (counter.solves, counter.linear_solves), []
        point = PointLinearisation.from_point(centred.posterior, centred.modes.significant[0].z)
        assert point is not None
        for _ in range(2):  # the first may compile
            start_time = time.perf_counter()
            point.apply_adjoint(np.ones((row_count, size)))
            seconds.append((time.perf_counter() - start_time) / row_count)
        counter.solves, counter.linear_solves = counts  # a resumed run does not measure again
        return min(seconds)

    measure = context.costs.measure_seconds
    solve = measure("solve", lambda: TYPICAL_TIME_RATIO * counter.min_seconds)
    adjoint = measure("adjoint", lambda: time_product(1))
    batched_adjoint = measure("batched adjoint", lambda: time_product(TIMED_PRODUCT_COUNT))
    gradients_per_draw = np.clip(6 + 6 * nonlinearity, 7, 100)
    draw_count = estimate_required_ess(context.prior.dim, context.ess)
    return _Costs(
        solve,
        1 + output_count * batched_adjoint / solve,
        context.policy.costs.network_overhead_seconds / solve,
        draw_count * gradients_per_draw * (1 + adjoint / solve),
    )
