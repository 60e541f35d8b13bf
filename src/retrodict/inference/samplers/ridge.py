"""The pilot for an emulator's posterior that is a thin curved ridge.

Far from its runs an emulator can fit the data on sheets that the model does not have. So the
proposal follows the sheet of the model's own runs, and the model judges any other that RML finds.
"""

from collections.abc import Callable

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.numerics.arrays import Floats
from retrodict.numerics.points import select_farthest_points
from retrodict.optimisation.modes import Modes
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.sampling.amis import AmisResult
from retrodict.sampling.ridge import RidgeCoordinates, fit_ridge_proposal, select_pivots

MAX_ANCHORS = 200
MAX_EXCESS_ENERGY = 15.0  # over the best mode's, plus 2 per unknown, for a point on a ridge
# Of a batch's RML samples off the ridge. The others are kept in the same proportion as these.
MAX_SOLVED_SAMPLES = 8


def fit_ridge_pilot(
    context: InversionContext,
    emulated: Posterior,
    modes: Modes,
    sample_rml: Callable[[int], Floats],
    initial_points: Floats | None,
) -> AmisResult | None:
    """Return a `RidgeProposal` for `emulated`, with its importance samples.

    The result is None if the data determine no unknown. Its efficiency is 0 if it misses a second
    sheet, as beyond a fold. `sample_rml` and `initial_points` are those of `fit_proposal`.
    """
    best, dim, full = modes.optima[0], emulated.dim, context.full
    precision = best.root.T @ best.root
    if not (pivots := select_pivots(precision)).size:
        return None
    max_energy = full.compute_energy(best.z[None])[0] + MAX_EXCESS_ENERGY + 2 * dim
    coordinates = RidgeCoordinates(
        emulated,
        pivots,
        emulated.power * precision + (1 - emulated.power) * np.eye(dim),
        _select_anchors(full, best.z, max_energy),
    )

    def sample_confirmed(count: int) -> Floats:
        """Return up to `count` RML samples, without those off the ridge that the model refutes."""
        z = sample_rml(count)
        off_ridge_mask = coordinates.find_off_ridge(z)
        suspects = z[off_ridge_mask]
        suspects = suspects[emulated.with_power(1).compute_energy(suspects) < max_energy]
        solved = suspects[:MAX_SOLVED_SAMPLES]
        confirmed_mask = np.resize(full.compute_energy(solved) < max_energy, len(suspects))
        return np.vstack([z[~off_ridge_mask], suspects[confirmed_mask]])

    return fit_ridge_proposal(
        coordinates, modes.laplace, sample_confirmed, context.streams.sampling, initial_points
    )


def _select_anchors(full: Posterior, mode: Floats, max_energy: float) -> Floats:
    """Return `mode`, and then z of well-separated cached runs with energy below `max_energy`."""
    solves = full.evaluator.cached_solves
    z = np.clip(full.prior.invert_transform(np.array([solve.x for solve in solves])), -40, 40)
    residuals = full.whiten_outputs(np.array([solve.y for solve in solves]))
    z = z[full.compute_residual_misfit(residuals) + compute_half_square(z) < max_energy]
    return np.vstack([mode, z[select_farthest_points(z, MAX_ANCHORS, mode[None])]])
