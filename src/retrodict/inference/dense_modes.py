"""The search for the modes of a posterior of few unknowns, with dense Jacobians."""

from dataclasses import replace
from functools import partial

import numpy as np

from retrodict.evaluation.audit import build_no_valid_point_error, validate_black_box
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.funnel import Funnel, can_be_funnel, list_funnel_levels
from retrodict.optimisation.lowrank_modes import MAX_LOWRANK_MODES, sample_valid_points
from retrodict.optimisation.modes import Modes, find_modes, refine_modes
from retrodict.optimisation.noise_estimation import fix_funnel_noise
from retrodict.optimisation.rml import sample_rml
from retrodict.optimisation.secant import find_minima_by_secants
from retrodict.optimisation.trust_region import find_minima
from retrodict.sampling.amis import RML_BATCH_SIZES

MODES_STAGE = "dense modes"


def search_modes(
    context: InversionContext, posterior: Posterior, previous_modes: Modes | None = None
) -> Modes:
    """Return the modes of `posterior`.

    After a small change to the model, pass `previous_modes` to refine them instead of searching.
    """
    context.recorder.start_stage("Searching for modes")
    is_sparing = context.minimise_evaluations and posterior.evaluator is context.full.evaluator
    objective, record_estimate = posterior, partial(context.recorder.record_estimate, posterior)
    # In a funnel the global optimum fits the data exactly, and is not representative.
    if is_funnel_possible := bool(list_funnel_levels(posterior)):
        start = _select_funnel_start(context, posterior, previous_modes)
        optimiser = find_minima_by_secants if is_sparing else find_minima
        objective = fix_funnel_noise(posterior, start, optimiser)
    modes = (previous_modes and refine_modes(objective, previous_modes)) or find_modes(
        objective, context.streams.modes, context.start_points, record_estimate, is_sparing
    )
    record_estimate(modes.laplace)
    modes = modes._replace(has_fixed_noise=is_funnel_possible)
    if can_be_funnel(posterior):
        funnels = (Funnel.from_point(posterior, z) for z in modes.significant[:MAX_LOWRANK_MODES])
        modes = modes._replace(funnels=tuple(filter(None, funnels)))
    return modes


def _select_funnel_start(
    context: InversionContext, posterior: Posterior, previous_modes: Modes | None
) -> Floats:
    """Return a z at which the model works: a previous mode, the start, the centre or a draw."""
    centre = np.zeros(context.prior.dim)
    starts = previous_modes.significant if previous_modes else [*context.start_points, centre]
    if np.isfinite(posterior.compute_misfit(starts[0][None])[0]):
        return starts[0]
    if not len(starts := sample_valid_points(posterior, 2, context.streams.modes)):
        raise build_no_valid_point_error(posterior, context.counter.solves)
    return starts[0]


def find_full_modes(context: InversionContext) -> Modes:
    """Return the modes of the full posterior. The first call searches, and audits a black box."""

    def search_and_audit() -> Modes:
        """Return the modes, after testing the model at the best one."""
        modes, rng = search_modes(context, context.full), context.streams.modes
        # Symmetry can hide an error in the derivatives at the mode itself.
        points = np.vstack([modes.optima[0].z, modes.laplace.sample(1, rng)])
        validate_black_box(context.full, points, rng)
        return modes

    return context.recall_stage(MODES_STAGE, search_and_audit)


def replace_full_modes(context: InversionContext, modes: Modes) -> InversionContext:
    """Return a context in which the full posterior has these `modes`."""
    return replace(context, stage_cache={MODES_STAGE: modes})


def sample_full_rml(context: InversionContext) -> Floats:
    """Return RML samples of the full model, for a surrogate that is valid only near the modes."""
    laplace = find_full_modes(context).laplace
    posterior = context.full.truncate_tails(laplace.means)
    return context.recall_stage(
        "rml", lambda: sample_rml(posterior, laplace, RML_BATCH_SIZES[0], context.streams.modes)
    )
