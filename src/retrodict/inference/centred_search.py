"""The modes of a hierarchy in partially centred coordinates, from several starts."""

from collections.abc import Iterator

import numpy as np

from retrodict.inference.context import InversionContext
from retrodict.inference.policy import PlanningPolicy
from retrodict.optimisation.centred_modes import CentredMode, descend_centred
from retrodict.optimisation.funnel import can_be_funnel
from retrodict.probability.problem import Problem

MIN_STARTS, MAX_STARTS, START_BUDGET = 2, 12, 400  # the last is starts times unknowns


def can_centre(problem: Problem, limits: PlanningPolicy) -> bool:
    """Return whether `problem` is a hierarchy without fields, and small enough for dense steps."""
    dim = problem.joint.dim
    is_small = dim <= limits.max_centred_dim
    is_small &= dim * problem.schema.data.size <= limits.max_collapsed_jacobian_elements
    return problem.joint.hierarchy is not None and not problem.field_names and is_small


def iter_centred_modes(context: InversionContext) -> Iterator[CentredMode]:
    """Yield the end of a descent from each start: the user's, the prior's centre, and its draws.

    There are none if the coordinates do not apply to the problem.
    """
    if not can_centre(context.problem, context.policy.planning) or can_be_funnel(context.full):
        return
    context.recorder.start_stage("Searching for modes")
    dim, rng = context.prior.dim, np.random.default_rng([context.seed, 4])
    draws = rng.standard_normal(
        (int(np.clip(START_BUDGET / dim, MIN_STARTS, MAX_STARTS)) // 2, dim)
    )
    starts = np.vstack([context.start_points, np.zeros(dim), draws, -draws])
    for start in starts:
        if (mode := descend_centred(context.full, start)) is not None:
            yield mode


def find_best_centred_mode(context: InversionContext) -> CentredMode | None:
    """Return the converged mode of least energy, or None if there is none."""
    modes = [mode for mode in iter_centred_modes(context) if mode.is_converged]
    return min(modes, key=lambda mode: mode.energy, default=None)
