"""Draws from the latest estimate of a run that stopped before it had any."""

import numpy as np

from retrodict.inference.context import InversionContext
from retrodict.inference.samplers.dense import CHAIN_COUNT
from retrodict.optimisation.gauss_newton import Optimum
from retrodict.optimisation.laplace import compute_gauss_newton_factor
from retrodict.probability.mixture import Mixture
from retrodict.sampling.amis import AmisResult
from retrodict.sampling.driver import MIN_INITIAL_STEPS, Trace

MAX_UNFINISHED_ELEMENTS = 2**24


def build_unfinished_trace(context: InversionContext, rng: np.random.Generator) -> Trace:
    """Return draws from the run's latest estimate. Only real chains have valid diagnostics."""
    estimate = context.recorder.latest_estimate
    if context.minimise_evaluations and not (
        isinstance(estimate, Trace) and estimate.steps >= MIN_INITIAL_STEPS
    ):
        estimate = context.recorder.laplace
    shape = (
        CHAIN_COUNT,
        int(np.clip(MAX_UNFINISHED_ELEMENTS // (CHAIN_COUNT * context.prior.dim), 25, 250)),
    )
    draw_count = shape[0] * shape[1]
    if isinstance(estimate, Trace):
        return estimate
    if isinstance(estimate, AmisResult):
        method, z = "importance", estimate.resample_draws(draw_count, rng)
    elif estimate is None:
        method = "prior"
        z = rng.standard_normal((draw_count, context.prior.dim))
    else:
        if isinstance(estimate, Optimum):
            estimate = Mixture(
                estimate.z[None], compute_gauss_newton_factor(estimate)[None], np.zeros(1)
            )
        method, z = "laplace", estimate.sample(draw_count, rng)
    return Trace.from_points(method, z.reshape(*shape, -1))
