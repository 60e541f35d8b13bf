"""The shift of the posterior from reweighting a few draws by a finer model's likelihood.

It needs no Jacobian. So it holds where the discretisation error is so large, as when steps damp an
oscillation, that the coarse model's Jacobian says nothing about the fine one's.
"""

import time

import numpy as np
from scipy.special import softmax

from retrodict.inference.context import InversionContext
from retrodict.inference.discretisation.comparison import Extrapolation, compute_outputs
from retrodict.inference.discretisation.draws import select_stratified_draws
from retrodict.inference.discretisation.shift import ShiftEstimator
from retrodict.models.pde.refinement import RefinementUnavailable
from retrodict.numerics.arrays import Floats

DRAW_COUNT = 16
MAX_REWEIGHTED_DIM = 4  # among more scalars, the largest change is that of the Monte Carlo error
MIN_ERROR = 0.05  # the norm of an output error that may matter, in units of the noise
MAX_LINEAR_ERROR = 0.1  # relative to the variation among the outputs
MIN_SECONDS, MAX_TIME_FRACTION = 30.0, 0.5  # the solves may take the larger of these


def is_nonlinear(estimator: ShiftEstimator, output_error: Floats) -> bool:
    """Return whether `output_error` is too large a part of the outputs to trust their Jacobian."""
    outputs = estimator.local.y
    variation = estimator.compute_norm(outputs - outputs.mean())
    return estimator.compute_norm(output_error) > max(MIN_ERROR, MAX_LINEAR_ERROR * variation)


def estimate_reweighted_shift(
    context: InversionContext, extrapolation: Extrapolation, seconds_per_draw: float, draws: Floats
) -> float:
    """Return the largest change in a scalar's mean or sd, in its sd. `draws` are rows of z.

    It saturates at about 2, beyond which one draw takes all the weight. Raises
    `RefinementUnavailable` if the solves would take too long.
    """
    seconds = DRAW_COUNT * seconds_per_draw
    if seconds > max(
        MIN_SECONDS, MAX_TIME_FRACTION * (time.perf_counter() - context.recorder.start_time)
    ):
        raise RefinementUnavailable(
            f"it would take about {seconds:.0f} s. The figure at the centre may be far too low"
        )
    points = context.prior.transform_latent(select_stratified_draws(draws, DRAW_COUNT))
    posterior = context.full
    log_weights = []
    for x in points:
        outputs = compute_outputs(context, context.problem.forward_model, x)
        extrapolated = outputs + extrapolation.estimate_error(context, x, outputs, None)
        coarse, fine = (
            posterior.compute_residual_misfit(posterior.whiten_outputs(y))
            for y in (outputs, extrapolated)
        )
        log_weights.append(coarse - fine)
    points = points[:, np.ptp(points, axis=0) > 0]
    weights, scores = softmax(log_weights), (points - points.mean(axis=0)) / points.std(axis=0)
    means = weights @ scores
    sds = np.sqrt(weights @ (scores - means) ** 2)
    return float(np.abs([means, sds - 1]).max(initial=0))
