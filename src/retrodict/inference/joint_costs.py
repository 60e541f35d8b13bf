"""Estimates of the run time of exact sampling and of joint reduction, from measured costs."""

import timeit
from dataclasses import dataclass

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.evaluation.requests import GradientRequest, OutputRequest
from retrodict.inference.context import InversionContext
from retrodict.inference.cost_meter import Cost
from retrodict.inference.surrogates.joint.options import MAX_MODES
from retrodict.numerics.arrays import Floats
from retrodict.reduction.surrogate_gradient import SurrogateGradient

# These values are typical of the examples. Times are on one core, and a draw is an effective one.
WARM_UP_GRADIENTS = 500
GRADIENTS_PER_DRAW, TRAJECTORIES_PER_DRAW, CORRECTIONS_PER_DRAW = 12, 3, 3.3
DRAWS_PER_DECADE = 180
STATE_BUILD_SECONDS, OUTPUT_BUILD_SECONDS = 7.0, 1.0  # mostly compilation
SAMPLER_SECONDS = 1e-4  # the sampler's overhead for each gradient
MULTIPLY_SECONDS = 5e-11  # for one multiplication in a large matrix product
STATE_GRADIENT_SECONDS = 2.5e-4  # of reduced equations
OUTPUT_GRADIENT_SECONDS = 3e-5  # of a function reduced to selected outputs
OVERHEAD_SOLVE_COUNT = 150  # for Hessians and checks


@dataclass(frozen=True)
class CostModel:
    """A model of each strategy's run time, from the measured seconds per evaluation.

    `force_seconds` is the time of a surrogate's gradient, if exact sampling uses one.
    """

    context: InversionContext
    solve_seconds: float
    gradient_seconds: float
    force_seconds: float | None
    gradients_per_draw: float = GRADIENTS_PER_DRAW

    @property
    def _effective_draws(self) -> float:
        """The effective draws required. With many unknowns, R-hat needs more than `context.ess`."""
        return max(self.context.ess, DRAWS_PER_DECADE * np.log10(self.context.prior.dim))

    @property
    def _gradient_count(self) -> float:
        """The number of gradients that the sampler evaluates, including its warm-up."""
        return WARM_UP_GRADIENTS + self.gradients_per_draw * self._effective_draws

    @property
    def exact_seconds(self) -> float:
        """The expected run time of exact sampling."""
        if self.force_seconds is None:
            return self._gradient_count * (self.gradient_seconds + SAMPLER_SECONDS)
        return self._gradient_count * (
            1.4 * self.force_seconds
            + self.solve_seconds * TRAJECTORIES_PER_DRAW / self.gradients_per_draw
        )

    def estimate_joint_seconds(self, snapshot_count: float, is_corrected: bool = False) -> float:
        """Return joint reduction's run time, with a full-model correction if `is_corrected`.

        The model is assumed to have about `snapshot_count` modes, and four times as many points.
        """
        problem, mode_count = self.context.problem, min(snapshot_count, MAX_MODES)
        full_seconds = (
            OVERHEAD_SOLVE_COUNT * self.gradient_seconds
            + is_corrected * CORRECTIONS_PER_DRAW * self._effective_draws * self.solve_seconds
        )
        gradient_count = self._gradient_count * (1 + is_corrected)
        if not problem.forward_model.has_state:
            algebra_seconds = 3 * MULTIPLY_SECONDS * snapshot_count**2 * problem.schema.data.size
            return (
                full_seconds
                + OUTPUT_BUILD_SECONDS
                + snapshot_count * self.solve_seconds
                + algebra_seconds
                + gradient_count * OUTPUT_GRADIENT_SECONDS
            )
        algebra_seconds = (
            20 * MULTIPLY_SECONDS * snapshot_count**2 * problem.forward_model.state_size
        )
        build_seconds = STATE_BUILD_SECONDS * (1 + (mode_count / 200) ** 2) + algebra_seconds
        # A large model takes its gradients from a smaller one, which caps their cost.
        seconds_per_gradient = min(
            STATE_GRADIENT_SECONDS * (1 + (mode_count / 130) ** 2), 4 * STATE_GRADIENT_SECONDS
        )
        return (
            full_seconds
            + build_seconds
            + snapshot_count * self.gradient_seconds
            + gradient_count * seconds_per_gradient
        )


def measure_costs(
    context: InversionContext, posterior: Posterior, force: SurrogateGradient | None, z: Floats
) -> CostModel:
    """Return the costs of `posterior`, and of the exact sampler's `force`, at the rows of `z`."""

    def measure_seconds(cost: Cost, timed: Posterior) -> float:
        """Return the seconds per row for `cost` of the posterior `timed`."""
        return context.costs.measure_seconds(cost, lambda: _time_rows(timed, z, cost != "solve"))

    return CostModel(
        context,
        measure_seconds("solve", posterior),
        measure_seconds("gradient", posterior),
        measure_seconds("force", force.surrogate) if force else None,
    )


def _time_rows(posterior: Posterior, z: Floats, with_gradient: bool) -> float:
    """Return the seconds per row of `z` for the prior's transform and a solve."""
    transform = posterior.prior.transform_latent
    transform_seconds = min(timeit.repeat(lambda: transform(z), number=1, repeat=2)) / len(z)
    request_type = GradientRequest if with_gradient else OutputRequest
    request = request_type(posterior.evaluator.model_sizes)
    solve_seconds = posterior.evaluator.measure_request_seconds(request, transform(z))
    return solve_seconds + transform_seconds * (1 + with_gradient)
