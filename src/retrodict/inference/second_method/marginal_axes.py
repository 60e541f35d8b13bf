"""The directions in which a posterior of many unknowns is surveyed, and its linearisation."""

import numpy as np

from retrodict.evaluation.differences import INITIAL_STEP, compute_forward_differences
from retrodict.evaluation.point_linearisation import PointLinearisation
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.inference.outcomes import Draws
from retrodict.inference.strategies.collapsed import build_axes
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.randomised import Eigenpairs
from retrodict.optimisation.lowrank_modes import sample_valid_points
from retrodict.optimisation.noise_estimation import compute_noise_medians, with_known_noise
from retrodict.optimisation.nonlinearity import measure_nonlinearity
from retrodict.probability.field_hierarchy import list_hyperparameters
from retrodict.probability.fields import Field
from retrodict.reduction.collapsed import Collapse, FactoredJacobian
from retrodict.storage.checkpoint import compute_digest

MAX_AXES, FIELD_AXES = 3, 2  # of one survey
MAX_SCORED_COORDINATES = 200
SCORE_RATIO = 5.0  # over the median score, from which an entry of a long vector stands out
MIN_RELATIVE_SCORE = 0.02  # of the largest
NARROW_RATIO = 0.05  # of a scalar's posterior sd to the median one, both relative to the prior's
SHORT_VECTOR_SIZE = 12
MAX_JACOBIAN_ELEMENTS, MIN_RANK, MAX_RANK = 2**21, 16, 1000  # of each factor


def linearise_posterior(context: InversionContext, draws: Draws, fixes_noise: bool) -> Collapse:
    """Return the linearisation at one of `draws`, as a collapse with no axes yet.

    `fixes_noise` holds the noise's unknowns at typical values.
    """
    posterior, origin = context.full, draws.trace.draws.z[0, -1].copy()
    if fixes_noise and context.problem.likelihood.unknowns:
        posterior = with_known_noise(posterior, compute_noise_medians(posterior, origin))
    jacobian = FactoredJacobian(
        *posterior.evaluator.run_stage(
            compute_digest(f"marginal jacobian {fixes_noise}", origin),
            lambda: _compute_jacobian(posterior, origin, draws.informed_directions),
        )
    )
    weighting, shift = None, np.zeros(())
    if not posterior.likelihood.spherical:
        (residuals,) = posterior.compute_residuals(origin[None])
        weighting = posterior.likelihood.build_residual_factor(residuals)
        gradient = posterior.compute_residual_gradient(residuals)
        shift = weighting.apply_inverse_transpose(gradient) - weighting(residuals)
    no_axes = np.empty((0, len(origin)))
    return Collapse(
        posterior.truncate_tails(origin[None]), no_axes, origin, jacobian, weighting, shift
    )


def select_axes(
    context: InversionContext, linearised: Collapse, z: Floats, max_surveys: int
) -> list[Floats]:
    """Return orthonormal rows for each of up to `max_surveys` surveys, given the draws `z`."""
    coordinates = _rank_coordinates(context, linearised.origin, z)[: MAX_AXES * max_surveys]
    if len(coordinates):
        batches = np.array_split(coordinates, -(-len(coordinates) // MAX_AXES))
        return [build_axes(np.sort(batch), context.prior.dim) for batch in batches]
    if len(axes := linearised.jacobian.compute_svd()[2][:FIELD_AXES]):
        return [axes]
    mean = z.mean(axis=0)  # without derivatives, it shows where the data pull
    return [mean[None] / np.linalg.norm(mean)]


def _compute_jacobian(
    posterior: Posterior, z: Floats, informed: Eigenpairs | None
) -> FactoredJacobian:
    """Return the residuals' Jacobian at `z`; if it is large, only along `informed` directions.

    Its rank is zero if neither is available.
    """
    data_size, dim = posterior.problem.schema.data.size, len(z)
    max_rank = int(np.clip(MAX_JACOBIAN_ELEMENTS / max(data_size, dim), MIN_RANK, MAX_RANK))
    if posterior.has_gradient and (linearisation := PointLinearisation.from_point(posterior, z)):
        if data_size <= min(dim, max_rank):
            return FactoredJacobian.from_matrix(linearisation.apply_adjoint(np.eye(data_size)))
        if dim <= max_rank:
            return FactoredJacobian.from_matrix(linearisation.apply_jacobian(np.eye(dim)).T)
        informed = informed or linearisation.compute_eigenpairs(
            np.random.default_rng(0), 1.0, max_rank
        )
        return FactoredJacobian(
            linearisation.apply_jacobian(informed.vectors[:max_rank]).T, informed.vectors[:max_rank]
        )
    can_difference = dim <= max_rank and not posterior.prior.has_jumps
    if can_difference and np.isfinite(base := posterior.compute_residuals(z[None])).all():
        steps, jitter = np.full((1, dim), INITIAL_STEP), posterior.estimate_rounding_error(base)
        matrices, _ = compute_forward_differences(
            posterior.compute_residuals, z[None], base, steps, jitter
        )
        return FactoredJacobian.from_matrix(matrices[0])
    return FactoredJacobian(np.empty((data_size, 0)), np.empty((0, dim)))


def _rank_coordinates(context: InversionContext, origin: Floats, z: Floats) -> Ints:
    """Return the scalars outside the fields that may hide mass, the most suspect first.

    They are those whose draws `z` are far narrower than the others', and the most nonlinear ones.
    Of long vectors, only the narrowest entries are scored.
    """
    vector_sizes = np.zeros(context.prior.dim, int)
    # A field's parent that is frozen in this context has no effect, and is surveyed separately.
    frozen_names = {
        parent
        for name in context.problem.field_names
        for parent in context.problem.prior[name].parents
    }.difference(list_hyperparameters(context.prior))
    for name, prior in context.prior.priors.items():
        if not (isinstance(prior, Field) or name in frozen_names):
            entries = context.prior.layout.slices[name]
            vector_sizes[entries] = entries.stop - entries.start
    coordinates = np.flatnonzero(vector_sizes)
    if len(coordinates) <= MAX_AXES:
        return coordinates
    widths, is_short = z[:, coordinates].std(axis=0), vector_sizes[coordinates] <= SHORT_VECTOR_SIZE
    narrow_width = NARROW_RATIO * np.median(widths)
    scored = np.lexsort((widths, ~is_short))[:MAX_SCORED_COORDINATES]
    coordinates, widths, is_short = coordinates[scored], widths[scored], is_short[scored]
    rng = np.random.default_rng([context.seed, 3])
    bases = np.vstack([origin, sample_valid_points(context.full, 1, rng)])
    scores = measure_nonlinearity(context.full, bases, list(coordinates[:, None]), rng)
    outlier_mask = (is_short & (scores > 0)) | (scores > SCORE_RATIO * np.median(scores))
    outlier_mask &= scores >= MIN_RELATIVE_SCORE * scores[np.isfinite(scores)].max(initial=0)
    is_narrow = (scores > 0) & (widths < narrow_width)
    order = np.lexsort((widths, -np.where(is_narrow, np.inf, scores)))
    return coordinates[order[(outlier_mask | is_narrow)[order]]]
