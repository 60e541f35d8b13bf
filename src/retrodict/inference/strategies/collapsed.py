"""The strategy for many unknowns of which only a few enter the model nonlinearly.

Those few are sampled and cross-checked like any small problem, with the others integrated out. The
others are then drawn from their conditional normal, and the full model weights every draw.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.inference.context import InversionContext
from retrodict.inference.costs import estimate_exact_solves, estimate_required_ess, is_quick
from retrodict.inference.dense_modes import find_full_modes
from retrodict.inference.outcomes import Choice, Draws, Failure, FailureCode
from retrodict.inference.policy import Policy
from retrodict.inference.samplers.dense import sample_dense_posterior
from retrodict.inference.samplers.observer import SUMMARY_SECONDS
from retrodict.inference.second_method.remote_modes import add_remote_tails
from retrodict.inference.second_method.tempering import cross_check_draws
from retrodict.inference.settings import Settings, open_context
from retrodict.inference.strategies.base import Traits
from retrodict.inference.summary.warnings import collect_mode_warnings, require_global_mode
from retrodict.numerics.arrays import Floats, Ints
from retrodict.optimisation.lowrank_modes import sample_valid_points
from retrodict.optimisation.nonlinearity import RELATIVE_TOLERANCE, find_nonlinear_coordinates
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.reduction.collapsed import Collapse, FactoredJacobian, Marginal
from retrodict.sampling.chains import Block
from retrodict.sampling.diagnostics import estimate_pareto_k
from retrodict.sampling.driver import Tails, Trace
from retrodict.sampling.importance import append_resampled
from retrodict.sampling.weights import (
    compute_kish_ess,
    compute_max_pareto_k,
    compute_resampled_diagnostics,
    resample_indices,
)

MAX_DRAW_ELEMENTS = 2**22  # beyond which draws are kept only as far as `ess` needs them
BASE_COUNT, TEST_COUNT, MAX_SPLIT_ATTEMPTS = 3, 64, 3
MAX_ATTEMPTS = 3
BLOCK_ELEMENTS = 2**20
SVD_SECONDS = 1e-9  # times the Jacobian's elements and its shorter side, on one core


class CollapseFailed(InferenceFailure):
    """The linearisation misrepresents the posterior, which another sampler may still sample."""


class CollapsedStrategy:
    """Tests the model for linearity, and samples the few unknowns in which it is not affine."""

    description = "The collapsed sampler"

    def estimate_cost(self, traits: Traits, policy: Policy) -> float | None:
        limits = policy.planning
        max_dim = min(
            limits.max_collapsed_dim, limits.max_collapsed_jacobian_elements // traits.data_size
        )
        # The outputs of equations are almost never affine in a subset of the unknowns.
        if traits.has_equations or not limits.max_low_dim < traits.dim <= max_dim:
            return None
        return traits.dim + estimate_exact_solves(limits.max_low_dim, traits.ess)

    def run_inference(self, context: InversionContext) -> Draws | Failure:
        if (collapse := find_exact_collapse(context)) is None:
            return Failure(FailureCode.INAPPLICABLE)
        try:
            return sample_collapsed(context, collapse)
        except CollapseFailed as error:
            return Failure.from_error(FailureCode.SAMPLING_FAILED, error)


def find_exact_collapse(context: InversionContext) -> Collapse | None:
    """Return the collapse onto a few coordinates, if the model is affine in all the others."""
    max_count = context.policy.planning.max_low_dim
    full, prior, rng = context.full, context.prior, np.random.default_rng([context.seed, 2])
    groups = {
        name: np.arange(prior.dim)[coordinates] for name, coordinates in prior.layout.slices.items()
    }
    fields = [groups.pop(name) for name in context.problem.field_names]
    if not (groups and full.likelihood.spherical):
        return None
    context.recorder.start_stage("Testing linearity")
    bases = sample_valid_points(full, BASE_COUNT, rng)
    if len(bases) < BASE_COUNT:
        bases = np.vstack(
            [bases, context.start_points[np.isfinite(full.compute_misfit(context.start_points))]]
        )
    if len(bases) < BASE_COUNT or find_nonlinear_coordinates(full, bases, fields, 0, rng) is None:
        return None
    for _ in range(MAX_SPLIT_ATTEMPTS):
        coordinates = np.concatenate(list(groups.values()))
        candidates = np.array_split(coordinates, min(len(coordinates), max_count))
        nonlinear = find_nonlinear_coordinates(full, bases, candidates, max_count - 1, rng)
        if nonlinear is None or not (nonlinear.size or full.likelihood.common_level):
            return None
        collapse = _build_collapse(context, nonlinear, bases[0])
        if collapse is None or not len(exceptions := _find_exceptions(collapse, rng)):
            return collapse
        bases = np.vstack([bases, exceptions[:BASE_COUNT]])
    return None


def build_axes(coordinates: Ints, dim: int) -> Floats:
    """Return the rows of the identity matrix of size `dim` at `coordinates`."""
    return 1.0 * (coordinates[:, None] == np.arange(dim))


def _build_collapse(context: InversionContext, nonlinear: Ints, origin: Floats) -> Collapse | None:
    """Return the collapse onto the coordinates `nonlinear`, linearised at `origin`.

    Unit steps give the exact Jacobian of an affine model. Returns None if the model fails at one.
    """
    dim, base = context.prior.dim, context.full.compute_residuals(origin[None])
    linear = np.setdiff1d(np.arange(dim), nonlinear)
    jacobian = np.zeros((base.size, dim))
    for block in np.array_split(linear, -(-len(linear) * dim // BLOCK_ELEMENTS)):
        jacobian[:, block] = (
            context.full.compute_residuals(origin + build_axes(block, dim)) - base
        ).T
    if not np.isfinite(jacobian).all():
        return None
    context.require_time(SVD_SECONDS * jacobian.size * min(jacobian.shape))
    return Collapse(
        context.full, build_axes(nonlinear, dim), origin, FactoredJacobian.from_matrix(jacobian)
    )


def _find_exceptions(collapse: Collapse, rng: np.random.Generator) -> Floats:
    """Return the prior draws, of `TEST_COUNT`, at which the linearisation is not exact."""
    z = rng.standard_normal((TEST_COUNT, len(collapse.origin)))
    residuals = collapse.posterior.compute_residuals(z)
    predicted = collapse.predict_residuals(z, collapse.compute_offsets(z @ collapse.axes.T))
    scale = np.linalg.norm(residuals, axis=1) + max(map(np.linalg.norm, collapse.jacobian))
    is_exact = np.linalg.norm(predicted - residuals, axis=1) <= 100 * RELATIVE_TOLERANCE * scale
    return z[np.isfinite(compute_half_square(residuals)) & ~is_exact]


@contextmanager
def open_marginal_context(
    context: InversionContext, collapse: Marginal
) -> Iterator[InversionContext]:
    """Yield a context for `collapse.problem`, whose solves count against `context`."""
    seed = int(context.streams.children.integers(2**63))
    settings = Settings(seed, context.ess, progress=False, policy=context.policy)
    with open_context(collapse.problem, settings) as marginal:
        marginal.counter.deadline = context.counter.deadline
        starts = context.start_points @ collapse.axes.T
        padding = [(0, 0), (0, marginal.prior.dim - starts.shape[1])]
        yield replace(marginal, start_points=np.pad(starts, padding))


def sample_collapsed(context: InversionContext, collapse: Collapse) -> Draws:
    """Return exact draws. Raises `InferenceFailure` if the linearisation is too inaccurate."""
    ess = max(context.ess, estimate_required_ess(context.prior.dim, context.ess))
    with open_marginal_context(context, collapse) as marginal_context:
        context.recorder.start_stage("Searching for modes")
        modes = find_full_modes(marginal_context)
        context.recorder.record_estimate(context.full, collapse.approximate_gaussian(modes.laplace))
        for _ in range(MAX_ATTEMPTS):
            context.recorder.start_stage("Sampling")
            marginal = marginal_context.with_ess(int(ess))
            latent = sample_dense_posterior(marginal, marginal.full, modes)
            latent, modes = cross_check_draws(
                marginal, marginal.full, latent, modes, is_quick(context, context.full)
            )
            require_global_mode(marginal.problem, modes)
            add_remote_tails(latent, marginal.prior, modes)
            trace = _lift_trace(context, collapse, latent, ess)
            context.recorder.record_estimate(context.full, trace)
            assert trace.diagnostics is not None
            if trace.diagnostics.has_converged(context.ess, context.policy.convergence):
                warnings = collect_mode_warnings(
                    marginal.full, modes.laplace, latent.select_draws(4000)
                )
                why = f"the model is linear in all but {len(collapse.axes)} unknowns"
                return Draws(
                    trace,
                    context.full,
                    choice=Choice("exact", why),
                    is_cross_checked=True,
                    warnings=tuple(warnings),
                )
            ess *= np.clip(1.3 * context.ess / max(trace.diagnostics.min_ess, 1), 2, 8)
    raise CollapseFailed(f"the chains of {trace.method} do not agree")


def _lift_trace(context: InversionContext, collapse: Collapse, latent: Trace, ess: float) -> Trace:
    """Return draws of all the unknowns, from enough `latent` draws to give `ess` effective ones."""
    assert latent.diagnostics is not None
    chain_count, draw_count, rank = latent.draws.z.shape
    dim, total_draws = context.prior.dim, chain_count * draw_count
    stride = int(max(1, min(total_draws * dim / MAX_DRAW_ELEMENTS, total_draws / (2 * ess))))
    draws = Block(*(array[:, ::stride] for array in latent.draws))
    block_size = max(
        1, BLOCK_ELEMENTS // (chain_count * max(dim, context.problem.schema.data.size))
    )
    lifted, log_weight_blocks = Trace("lifted", scratch=context.scratch), []
    for start in range(0, draws.z.shape[1], block_size):
        block = Block(*(array[:, start : start + block_size] for array in draws))
        rows = block.z.reshape(-1, rank)
        distinct, index = np.unique(rows, axis=0, return_inverse=True)
        offsets = collapse.compute_offsets(distinct)[index]
        z = collapse.sample_conditionals(rows, offsets, context.streams.sampling)
        residuals = context.full.compute_residuals(z)
        log_weight_blocks.append(
            collapse.compute_log_weights(rows, z, offsets, residuals).reshape(chain_count, -1)
        )
        misfit = context.full.compute_residual_misfit(residuals).reshape(chain_count, -1)
        lifted.append_block(block._replace(z=z.reshape(chain_count, -1, dim), misfit=misfit))
    context.require_time(SUMMARY_SECONDS * lifted.draws.z.size)
    log_weights = np.hstack(log_weight_blocks)
    weight_ess = sum(map(compute_kish_ess, log_weights))
    is_usable = np.isfinite(log_weights).any(axis=1).all()
    pareto_shape = estimate_pareto_k(log_weights.ravel()) if is_usable else np.inf
    min_weight_ess = context.policy.convergence.min_weight_efficiency * log_weights.size
    if weight_ess < min_weight_ess or not pareto_shape < compute_max_pareto_k(log_weights.size):
        raise CollapseFailed(
            "the model is nonlinear or fails in the unknowns that were integrated out"
        )
    trace = Trace(
        f"collapsed {latent.method}",
        pareto_k=pareto_shape,
        stride=stride * latent.thin,
        scratch=context.scratch,
    )
    resampled_indices = np.array(
        [resample_indices(chain, len(chain), context.streams.sampling) for chain in log_weights]
    )
    append_resampled(lifted.draws, resampled_indices, trace)
    trace.diagnostics = compute_resampled_diagnostics(
        trace.get_monitored_values(context.prior), weight_ess
    )
    if latent.tails is not None:
        ess_ratio = max(latent.diagnostics.min_ess / weight_ess, 1)
        trace.tails = lift_tails(context, collapse, latent.tails, np.sqrt(ess_ratio))
    return trace


def lift_tails(
    context: InversionContext, collapse: Collapse, tails: Tails, error_factor: float = 1.0
) -> Tails:
    """Return the `tails` of the axes that are coordinates, as those of the problem's scalars."""
    lifted = Tails(np.full(context.prior.dim, np.nan), np.zeros(context.prior.dim))
    for index, (axis, name) in enumerate(zip(collapse.axes, collapse.problem.prior, strict=False)):
        if len(coordinate := np.flatnonzero(axis)) == 1:
            lifted.draws_error[coordinate] = error_factor * tails.draws_error[index]
            lifted.sd[coordinate] = tails.sd[index] if name in context.problem.prior else np.nan
    return lifted
