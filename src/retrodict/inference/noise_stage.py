"""Sampling of the parameters and then of the noise's unknowns, until both are precise."""

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.checked_sampling import sample_checked
from retrodict.inference.context import InversionContext
from retrodict.inference.costs import is_quick
from retrodict.inference.method import Method
from retrodict.inference.outcomes import Draws
from retrodict.inference.partial_result import PartialResult
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.funnel import build_funnels, list_funnel_levels
from retrodict.sampling.chains import Block
from retrodict.sampling.diagnostics import compute_diagnostics, estimate_sd_errors

MAX_BLOCK_ELEMENTS = 2**22
MAX_QUICK_VALUES = 300_000  # effective draws times the noise's unknowns, for a precise sd


def sample_unknowns(
    context: InversionContext, method: Method, partial_result: PartialResult
) -> Draws:
    """Return the parameters' draws, and store them and the noise's in `partial_result`.

    The samplers integrate out the noise's unknowns, so they may stop before those have
    `context.ess` effective draws. The sampling is then repeated with a larger target.
    """
    target_ess, limits = context.ess, context.policy.precision
    convergence = context.policy.convergence
    for attempt in range(limits.max_noise_attempts):
        context, draws = sample_checked(context, method)
        partial_result.draws, partial_result.noise_draws = draws, None
        if not context.problem.likelihood.unknowns:
            return draws
        noise = partial_result.noise_draws = _sample_noise(
            context, draws.posterior, draws.trace.draws
        )
        _require_covered_funnel(draws, noise)
        diagnostics = compute_diagnostics(noise)
        reached_ess = draws.trace.diagnostics.min_ess if draws.trace.diagnostics else context.ess
        if not diagnostics.has_converged(target_ess, convergence):
            growth = np.clip(1.3 * target_ess / max(diagnostics.min_ess, 1), 1.5, 8)
            context = context.with_ess(int(reached_ess * growth))
            continue
        shortfall = float(estimate_sd_errors(noise).max() / convergence.max_sd_error) ** 2
        is_cheap = context.policy.planning.is_low(context.prior.dim) and is_quick(
            context, context.full
        )
        quick_ess = np.clip(
            MAX_QUICK_VALUES / noise.shape[2], limits.max_slow_ess, limits.max_quick_ess
        )
        max_ess = quick_ess if is_cheap else limits.max_slow_ess
        is_late = attempt >= limits.max_noise_attempts - 2
        if shortfall <= 1 or reached_ess * shortfall > max_ess or is_late:
            return draws
        # An estimated error is too low if the tails are heavy.
        context = context.with_ess(int(2 * reached_ess * shortfall))
    raise InferenceFailure(
        "the sampler's chains give different estimates of the noise. Give the noise level, or "
        "narrow its prior"
    )


def _require_covered_funnel(draws: Draws, noise_draws: Floats) -> None:
    """Raise `DeepFunnelFailure` if the data can be fitted exactly, and the draws never do."""
    if list_funnel_levels(draws.posterior):
        block = draws.trace.draws
        best_draw = block.z.reshape(-1, draws.posterior.dim)[block.misfit.argmin()]
        medians = np.median(noise_draws, axis=(0, 1))
        for funnel in build_funnels(draws.posterior, best_draw, medians):
            funnel.require_covered(noise_draws[..., funnel.level.column])


def _sample_noise(context: InversionContext, posterior: Posterior, draws: Block) -> Floats:
    """Return one conditional draw for each of `draws`, shape (chains, draws, unknowns)."""
    context.recorder.start_stage("Estimating the noise")
    likelihood, shape = posterior.likelihood, draws.misfit.shape
    uniforms = context.streams.noise.random((draws.misfit.size, likelihood.unknown_layout.size))
    if spherical := likelihood.spherical:
        residuals = spherical.invert_misfit(draws.misfit.ravel())
        return spherical.compute_noise_quantiles(residuals, uniforms).reshape(*shape, -1)
    z, blocks = draws.z.reshape(-1, posterior.dim), []
    block_size = max(1, MAX_BLOCK_ELEMENTS // max(likelihood.size, posterior.dim))
    for start in range(0, len(z), block_size):
        block = z[start : start + block_size]
        moved_mask = np.r_[True, (block[1:] != block[:-1]).any(axis=1)]
        residuals = posterior.compute_residuals(block[moved_mask])[np.cumsum(moved_mask) - 1]
        blocks.append(
            likelihood.compute_noise_quantiles(residuals, uniforms[start : start + block_size])
        )
    return np.concatenate(blocks).reshape(*shape, -1)
