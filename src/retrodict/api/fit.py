"""`rd.best_fit`: the deterministic inversion of Galbally et al. (2010), eq. 3."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from retrodict.errors import NotConverged
from retrodict.evaluation.executors.cluster import Workers
from retrodict.inference.centred_search import find_best_centred_mode
from retrodict.inference.context import InversionContext
from retrodict.inference.dense_modes import find_full_modes
from retrodict.inference.derivative_checks import require_continuous_prior, require_derivatives
from retrodict.inference.discretisation.stages import fit_with_step_check
from retrodict.inference.hyperparameter_fit import find_hyperparameter_fit
from retrodict.inference.low_rank_modes import find_low_rank_modes
from retrodict.inference.settings import Settings, open_context
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.newton_cg import minimise_newton_cg
from retrodict.optimisation.starts import select_initial_starts
from retrodict.optimisation.trust_region import find_minima
from retrodict.optimisation.valley import follow_valley
from retrodict.probability.problem import MAX_DENSE_UNKNOWNS, Problem, require_problem

# In whitened coordinates a uniform prior is a barrier at its bounds. These weights reduce it.
BARRIER_WEIGHTS = (1e-1, 1e-2, 1e-3, 1e-5)
VALLEY_BARRIER_WEIGHT = 1e-3  # low enough not to tilt a nearly level valley
MAX_REFINED_OPTIMA, EXTRA_START_COUNT = 8, 16


@dataclass(frozen=True)
class BestFit:
    """The parameters that `best_fit` found, with their prediction, misfit and cost."""

    parameters: dict[str, Any]  # in the user's units
    prediction: Any  # an array, or a dictionary of them for named data sets
    misfit: float  # minus the log-likelihood, up to a constant
    full_solves: int


def best_fit(
    problem: Problem,
    *,
    seed: int | None = None,
    start: Mapping[str, Any] | None = None,
    workers: Workers = 1,
) -> BestFit:
    """Return the least-squares fit, from many starts.

    A uniform or log-uniform prior only bounds its parameter. Any other adds its usual quadratic
    penalty, on the logarithm if it is log-normal. In a hierarchy every prior adds its penalty, and
    the parents are fitted with their children integrated out.
    """
    require_problem(problem)
    with open_context(problem, Settings(seed=seed, start=start, workers=workers)) as context:
        try:
            _, fit = fit_with_step_check(context, _find_best_fit, itemgetter(0))
        except NotConverged as error:
            error.result = replace(error.result[1], full_solves=context.counter.solves)
            raise
        return replace(fit, full_solves=context.counter.solves)


def _find_best_fit(context: InversionContext) -> tuple[Floats, BestFit]:
    """Return the best fit as z, and as a `BestFit`."""
    require_continuous_prior(context.prior, "rd.best_fit")
    if mode := find_best_centred_mode(context) or find_hyperparameter_fit(context):
        z = mode.z
    else:
        z = (_optimise_matrix_free if _should_use_gradients(context) else _optimise_dense)(context)
    x, problem = context.prior.transform_latent(z), context.problem
    y = context.full.evaluator.compute_outputs(x[None])[0]
    parameters = {
        name: value if value.ndim else float(value)
        for name, value in context.prior.layout.unpack(x).items()
    }
    misfit = float(problem.likelihood.compute_misfit(y))
    return z, BestFit(parameters, problem.present_outputs(y), misfit, context.counter.solves)


def _should_use_gradients(context: InversionContext) -> bool:
    """Return whether to use the matrix-free optimiser. Raises if it lacks required derivatives."""
    if context.prior.dim > MAX_DENSE_UNKNOWNS:
        require_derivatives(context, f"rd.best_fit with over {MAX_DENSE_UNKNOWNS:,} unknowns")
    return (
        context.prior.dim > context.policy.planning.max_jacobian_dim and context.full.has_gradient
    )


def _optimise_dense(context: InversionContext) -> Floats:
    """Return the whitened best fit, refined from the best modes with dense Jacobians."""
    optima = find_full_modes(context).optima
    # A fit near the bounds has so little prior mass that it need not be a mode of the posterior.
    extra_starts = (
        select_initial_starts(
            context.full, context.streams.modes, EXTRA_START_COUNT, context.start_points[:0]
        )
        if context.prior.bounded_mask.any()
        else context.start_points[:0]
    )
    for barrier in BARRIER_WEIGHTS:
        starts = np.vstack([*(optimum.z for optimum in optima[:MAX_REFINED_OPTIMA]), extra_starts])
        extra_starts = extra_starts[:0]
        weights = np.where(context.prior.bounded_mask, barrier, 1.0)
        descend = partial(find_minima, context.full, weights=weights, tolerance=barrier**2 / 100)
        optima = descend(starts)
        if barrier == VALLEY_BARRIER_WEIGHT:
            optima = follow_valley(optima, descend)
    return optima[0].z


def _optimise_matrix_free(context: InversionContext) -> Floats:
    """Return the whitened best fit, refined from the best mode by Newton-CG."""
    centred = find_low_rank_modes(context)
    assert centred is not None
    best = min(centred.modes.significant, key=lambda mode: mode.energy)
    z = best.z
    for barrier in BARRIER_WEIGHTS if context.prior.bounded_mask.any() else BARRIER_WEIGHTS[-2:-1]:
        weights = np.where(context.prior.bounded_mask, barrier, 1.0)
        if descent := minimise_newton_cg(
            context.full, z, barrier**2 / 100, preconditioner=best.laplace, weights=weights
        ):
            z = descent[0].z
    return z
