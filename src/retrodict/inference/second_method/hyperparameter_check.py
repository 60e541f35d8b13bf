"""The second method for fields with unknown hyperparameters.

The hyperparameters' approximate marginal is tempered from their prior, and the full model confirms
any suspect region. The other unknowns are then surveyed with the hyperparameters held fixed.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.inference.context import InversionContext
from retrodict.inference.hyperparameter_fit import HyperparameterFit
from retrodict.inference.outcomes import Draws
from retrodict.inference.second_method.marginal_check import (
    DRAW_COUNT,
    find_missing_mass,
    resolve_missing_mass,
    survey_marginal,
)
from retrodict.inference.second_method.tempering import count_particles
from retrodict.inference.strategies.collapsed import build_axes
from retrodict.numerics.arrays import Floats, Ints
from retrodict.optimisation.conditional_laplace import ConditionalLaplace
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.problem import Problem
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.reduction.collapsed import build_marginal_problem
from retrodict.sampling.chains import Block
from retrodict.sampling.driver import Tails, Trace
from retrodict.sampling.transport import TransportedTarget


class HyperparameterMarginal:
    """The `Marginal` of the hyperparameters and any noise levels, according to `laplace`."""

    def __init__(self, laplace: ConditionalLaplace) -> None:
        self._laplace, hierarchy = laplace, laplace.hierarchy
        self.axes = build_axes(hierarchy.hyperparameter_indices, hierarchy.dim)

    def compute_residuals(self, latent: Floats) -> Floats:
        return self._laplace.compute_marginal_residuals(latent)

    @cached_property
    def problem(self) -> Problem:
        laplace = self._laplace
        noise_priors = laplace.likelihood.unknowns if laplace.levels else {}
        priors = {**laplace.hierarchy.hyperprior.priors, **noise_priors}
        return build_marginal_problem(self, priors, len(laplace.matrix) + 2)


def check_hierarchical_draws(
    context: InversionContext, fit: HyperparameterFit, target: TransportedTarget, trace: Trace
) -> None:
    """Mark the heavy tails of `trace`, or raise `InferenceFailure` if it lacks mass.

    Draws are moved to other hyperparameters at fixed y of `target`, which has the full model.
    """
    context.recorder.start_stage("Tempering from the prior")
    stride = -(-trace.draws.misfit.size // DRAW_COUNT)
    block = Block(*(array[:, ::stride] for array in trace.draws))
    tails = _check_hyperparameters(context, fit, target, block, trace.method)
    values = trace.get_monitored_values(context.prior)[:, ::stride]
    frozen_z = fit.frozen.prior.to_invertible().invert_transform(values)
    frozen_trace = Trace(trace.method, [block._replace(z=frozen_z)], tails=tails)
    frozen_context = replace(context, full=fit.frozen, stage_cache={})
    draws = Draws(frozen_trace, fit.frozen, informed_directions=fit.laplace.hessian)
    resolve_missing_mass(frozen_context, draws, find_missing_mass(frozen_context, draws), False)
    trace.tails = frozen_trace.tails


def _check_hyperparameters(
    context: InversionContext,
    fit: HyperparameterFit,
    target: TransportedTarget,
    block: Block,
    sampler_name: str,
) -> Tails | None:
    """Return the tails that the draws `block` lack. Raises `InferenceFailure` if they lack mass."""
    marginal = HyperparameterMarginal(fit.laplace)
    z = block.z.reshape(-1, context.prior.dim)
    if fit.laplace.levels:
        z = np.column_stack([z, _sample_level_latent(context, fit, z, block.misfit.ravel())])

    def compute_errors(y: Floats) -> Floats:
        """Return the true misfit at the rows of `y`, minus the approximate marginal one."""
        residuals = marginal.compute_residuals(y[:, target.latent_indices])
        return target.compute_misfit(y) - compute_half_square(residuals)

    def move_draws(indices: Ints, latent: Floats) -> tuple[Floats, Floats]:
        """Return the draws at `indices` moved to `latent`, and their log densities' corrections."""
        y = target.map_to_y(z[indices])
        moved = y.copy()
        moved[:, target.latent_indices] = latent
        corrections = np.nan_to_num(compute_errors(y) - compute_errors(moved), nan=-np.inf)
        return target.map_to_z(moved), np.minimum(corrections, 0)

    latent = z[:, target.latent_indices]
    particle_count = count_particles(latent.shape[1])
    suspect = survey_marginal(context, sampler_name, marginal, latent, move_draws, particle_count)
    if suspect is None or not suspect.coverage.is_significant:
        return None
    if suspect.coverage.lacks_mass:
        raise InferenceFailure(suspect.reason)
    errors = np.zeros(target.dim)
    errors[target.latent_indices] = np.maximum(suspect.coverage.sd_ratio - 1, 0)
    return Tails(np.full(context.prior.dim, np.nan), errors[: context.prior.dim])


def _sample_level_latent(
    context: InversionContext, fit: HyperparameterFit, z: Floats, misfit: Floats
) -> Floats:
    """Return a draw of the whitened noise levels for each row of `z`, shape (count, levels).

    `misfit` has the misfit of each row.
    """
    likelihood = fit.posterior.likelihood
    uniforms = context.streams.second_method.random((len(z), len(fit.laplace.levels)))
    if spherical := likelihood.spherical:
        levels = spherical.compute_noise_quantiles(spherical.invert_misfit(misfit), uniforms)
    else:
        residuals = context.full.with_likelihood(likelihood).compute_residuals(z)
        levels = likelihood.compute_noise_quantiles(residuals, uniforms)
    return np.clip(JointPrior(dict(likelihood.unknowns)).invert_transform(levels), -40, 40)
