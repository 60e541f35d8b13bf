"""The likely hyperparameters of fields, by iterating the conditional Laplace approximation.

The joint maximum in z is a poor centre: it inflates a field's sd, since that shrinks its z. The
maximum of the approximate marginal density does not.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy

from retrodict.errors import InferenceFailure
from retrodict.evaluation.audit import build_no_valid_point_error
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.inference.policy import PlanningPolicy
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.randomised import Eigenpairs, compute_gram_eigenpairs
from retrodict.optimisation.conditional_laplace import (
    MAX_DENSE_RANK,
    ConditionalLaplace,
    LocalMisfit,
)
from retrodict.optimisation.funnel import MAX_DATA_COUNT, MAX_JACOBIAN_ELEMENTS, linearise_residuals
from retrodict.optimisation.lowrank_modes import MIN_EIGENVALUE, sample_valid_points
from retrodict.optimisation.newton_cg import minimise_newton_cg
from retrodict.optimisation.noise_estimation import (
    compute_noise_medians,
    estimate_noise,
    with_known_noise,
)
from retrodict.optimisation.trust_region import find_minima
from retrodict.probability.field_hierarchy import FieldHierarchy, count_hyperparameters
from retrodict.probability.likelihood import Likelihood
from retrodict.probability.lowrank import compute_max_rank
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.sampling.transport import TransportedTarget
from retrodict.storage.checkpoint import compute_digest

MAX_ROUNDS = 12
MAX_LATENT_STEP = 2.0  # in one round, since the linearisation omits the weak directions
MIN_ENERGY_GAIN = 0.05  # of the marginal density, for another round
DESCENT_TOLERANCE = 1e-3
# With few data every direction is kept, since it may matter at other hyperparameters.
MAX_FULL_RANK, FULL_RANK_EIGENVALUE = 150, 1e-6


class HyperparameterFit(NamedTuple):
    """The linearisation at the likely hyperparameters."""

    laplace: ConditionalLaplace
    z: Floats  # those hyperparameters, and the other unknowns' conditional mode
    posterior: Posterior  # the full one, with residuals in units of the likely noise
    frozen: Posterior  # with the fields' hyperparameters and the noise's unknowns fixed
    frozen_mode: Floats

    @property
    def has_separate_levels(self) -> bool:
        """Whether data sets have their own latent noise levels, so that y has no gradient."""
        return bool(self.laplace.levels) and self.laplace.likelihood.spherical is None

    def build_target(self) -> TransportedTarget:
        """Return the full posterior in partially centred coordinates."""
        return TransportedTarget(self.posterior, self.laplace)


def can_fit_hyperparameters(
    hyperparameter_count: int, dim: int, has_gradient: bool, limits: PlanningPolicy
) -> bool:
    """Return whether `fit_hyperparameters` applies to a problem with these sizes."""
    is_few = hyperparameter_count > 0 and limits.is_low(hyperparameter_count)
    return is_few and (has_gradient or dim <= limits.max_dense_dim)


def find_hyperparameter_fit(context: InversionContext) -> HyperparameterFit | None:
    """Return the fit, or None if it does not apply to the problem or fails."""
    count, limits = count_hyperparameters(context.prior), context.policy.planning
    if can_fit_hyperparameters(count, context.prior.dim, context.full.has_gradient, limits):
        with suppress(InferenceFailure):
            return fit_hyperparameters(context)
    return None


def fit_hyperparameters(
    context: InversionContext, separates_levels: bool = True
) -> HyperparameterFit:
    """Return the fit that is reached from the first start point at which the model succeeds.

    Unless it `separates_levels`, the noise levels of several data sets stay integrated out.
    """
    context.recorder.start_stage("Estimating the hyperparameters")
    full, hierarchy = context.full, FieldHierarchy(context.prior)
    starts = np.vstack([context.start_points, np.zeros(full.dim)])
    if not len(starts := starts[np.isfinite(full.compute_misfit(starts))]):
        starts = sample_valid_points(full, 1, context.streams.modes)
    if not len(starts):
        raise build_no_valid_point_error(full, context.counter.solves)
    z, level_count = starts[0], _count_latent_levels(full, hierarchy, context.policy.planning)
    level_count *= separates_levels or full.likelihood.spherical is not None
    latent, fit = np.r_[z[hierarchy.hyperparameter_indices], np.zeros(level_count)], None
    for _ in range(MAX_ROUNDS):
        if (next_fit := _linearise_at(full, hierarchy, latent, z)) is None:
            break
        fit = next_fit
        latent, gain = _maximise_marginal(fit.laplace)
        if not gain > MIN_ENERGY_GAIN:
            break
        z = _predict_mode(fit, latent)
    if fit is None:
        raise InferenceFailure("the model cannot be linearised at the start")
    return fit


def _count_latent_levels(full: Posterior, hierarchy: FieldHierarchy, limits: PlanningPolicy) -> int:
    """Return the number of noise levels that are sampled with the hyperparameters: all or none."""
    likelihood, level_count = full.likelihood, len(full.likelihood.levels)
    if not likelihood.has_only_normal_levels:
        return 0
    if likelihood.spherical is not None:
        return level_count
    is_supported = (
        limits.is_low(hierarchy.hyperprior.dim + level_count)
        and (not full.has_gradient or likelihood.size <= MAX_DATA_COUNT)  # an adjoint for each
        and likelihood.size * full.dim <= MAX_JACOBIAN_ELEMENTS
        and sum(min(len(rows), full.dim) for rows in partition_data(likelihood)) <= MAX_DENSE_RANK
    )
    return level_count if is_supported else 0


def partition_data(likelihood: Likelihood) -> list[Ints]:
    """Return the indices of the data of each noise level, and then those of any other data."""
    partition = [level.entries for level in likelihood.levels]
    other_mask = likelihood.observed_mask.copy()
    for entries in partition:
        other_mask[entries] = False
    return [*partition, np.flatnonzero(other_mask)] if other_mask.any() else partition


def _linearise_at(
    full: Posterior, hierarchy: FieldHierarchy, latent: Floats, start: Floats
) -> HyperparameterFit | None:
    """Return the fit at the hyperparameters `latent`, after a descent from `start`; or None."""
    theta, level_latent = np.split(latent, [hierarchy.hyperprior.dim])
    likelihood = full.likelihood
    frozen = full.with_priors(hierarchy.freeze_fields(theta))
    if not np.isfinite(frozen.compute_misfit(start[None])[0]):
        return None
    if likelihood.unknowns:
        if len(level_latent):
            pairs = zip(likelihood.levels, level_latent[:, None], strict=True)
            noise_values = np.exp([level.quadrature.compute_log_values(x)[0] for level, x in pairs])
        else:
            estimate = estimate_noise if full.has_gradient else compute_noise_medians
            noise_values = estimate(frozen, start)
        frozen = with_known_noise(frozen, noise_values)
        full = full.with_likelihood(likelihood.rescale_residuals(noise_values))
    arrays = full.evaluator.run_stage(
        compute_digest("conditional mode", latent, start), lambda: _descend_to_mode(frozen, start)
    )
    mode, misfit, gradient, *eigenpairs = arrays
    if not np.isfinite(misfit):
        return None
    local_misfits = [LocalMisfit(mode, float(misfit), gradient, Eigenpairs(*eigenpairs))]
    if len(level_latent) and likelihood.spherical is None:
        local_misfits = _linearise_partition(frozen, mode, partition_data(likelihood))
    if not local_misfits:
        return None
    z = mode.copy()
    z[hierarchy.hyperparameter_indices] = theta
    laplace = ConditionalLaplace(hierarchy, full.likelihood, latent, local_misfits)
    return HyperparameterFit(laplace, z, full.truncate_tails(z[None]), frozen, mode)


def _linearise_partition(
    posterior: Posterior, z: Floats, partition: list[Ints]
) -> list[LocalMisfit]:
    """Return the misfit near `z` of each set of data in `partition`; none if the model fails."""
    if (linearised := linearise_residuals(posterior, z)) is None:
        return []
    residuals, jacobian = linearised
    system, local_misfits = posterior.build_least_squares(jacobian, residuals), []
    for entries in partition:
        root, offset = system[entries, :-1], system[entries, -1]
        hessian = compute_gram_eigenpairs(root, FULL_RANK_EIGENVALUE)
        local_misfits.append(LocalMisfit(z, float(offset @ offset) / 2, offset @ root, hessian))
    return local_misfits


def _descend_to_mode(posterior: Posterior, start: Floats) -> list[Floats]:
    """Return the minimum reached from `start`, and the misfit, its gradient and its eigenpairs.

    The misfit is infinite if the model cannot be linearised.
    """
    has_few_data = posterior.evaluator.size <= MAX_FULL_RANK
    floor = FULL_RANK_EIGENVALUE if has_few_data else MIN_EIGENVALUE
    max_rank = compute_max_rank(posterior.dim)
    if posterior.has_gradient:
        if descent := minimise_newton_cg(posterior, start, DESCENT_TOLERANCE):
            point = descent[0]
            values, vectors = point.compute_eigenpairs(np.random.default_rng(0), floor, max_rank)
            arrays = point.z, np.array(point.misfit), point.gradient, values, vectors
            return [np.array(array, order="C") for array in arrays]
    elif optima := find_minima(posterior, start[None], tolerance=DESCENT_TOLERANCE):
        (misfit,), (root,), (offset,), _ = posterior.linearise_misfit(optima[0].z[None])
        pairs = compute_gram_eigenpairs(root, floor, max_rank)
        return [
            np.array(array, order="C") for array in (optima[0].z, misfit, offset @ root, *pairs)
        ]
    return [start, np.array(np.inf), start]


def _maximise_marginal(laplace: ConditionalLaplace) -> tuple[Floats, float]:
    """Return the most probable latent near the reference of `laplace`, and the energy gained."""

    def compute_energy(latent: Floats) -> float:
        """Return the negative log of the approximate marginal density at `latent`."""
        residuals = laplace.compute_marginal_residuals(latent[None])[0]
        return float(np.fmin(compute_half_square(np.r_[residuals, latent]), 1e100))

    start = laplace.reference
    bounds = np.column_stack([start - MAX_LATENT_STEP, start + MAX_LATENT_STEP])
    optimum = scipy.optimize.minimize(
        compute_energy, start, method="L-BFGS-B", bounds=bounds, options={"eps": 1e-6}
    )
    return optimum.x, compute_energy(start) - optimum.fun


def _predict_mode(fit: HyperparameterFit, latent: Floats) -> Floats:
    """Return the z of the conditional mode at `latent`, according to `fit`."""
    target = fit.build_target()
    y = np.zeros((1, target.dim))
    y[0, target.latent_indices] = latent
    return target.map_to_z(y)[0]


def restart_fit(context: InversionContext, fit: HyperparameterFit, z: Floats) -> HyperparameterFit:
    """Return the fit from `z`, a better mode of `fit.frozen`, at the hyperparameters of `fit`."""
    start, indices = z.copy(), fit.laplace.hierarchy.hyperparameter_indices
    start[indices] = fit.z[indices]
    return fit_hyperparameters(replace(context, start_points=start[None]), fit.has_separate_levels)
