"""The strategy for fields whose sd, length or mean is unknown: partially centred coordinates."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.inference.context import InversionContext
from retrodict.inference.dense_modes import search_modes
from retrodict.inference.derivative_checks import check_finite_derivatives
from retrodict.inference.hyperparameter_fit import (
    HyperparameterFit,
    can_fit_hyperparameters,
    fit_hyperparameters,
    restart_fit,
)
from retrodict.inference.low_rank_modes import find_low_rank_modes, require_complete_search
from retrodict.inference.outcomes import Choice, Draws, Failure, FailureCode
from retrodict.inference.policy import Policy
from retrodict.inference.samplers.dense import fit_pilot_proposal
from retrodict.inference.samplers.transported import TransportedSampler
from retrodict.inference.second_method.hyperparameter_check import (
    HyperparameterMarginal,
    check_hierarchical_draws,
)
from retrodict.inference.strategies.base import Traits
from retrodict.inference.strategies.collapsed import open_marginal_context
from retrodict.inference.strategies.informed import HMC_SOLVES_PER_DRAW
from retrodict.inference.summary.warnings import collect_mode_warnings
from retrodict.inference.transport_choice import TransportPilot, run_transport_pilots
from retrodict.models.base import Model
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.lowrank_modes import MIN_EIGENVALUE
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.sampling.driver import Trace
from retrodict.sampling.transport import TransportedTarget

MARGINAL_DRAW_COUNT = 2000
MAX_SQUARED_DISTANCE = 9.0  # in standard deviations, between two estimates of one mode


# Errors of a log-density, measured as the `spread` of a `TransportPilot`.
MAX_HMC_SPREAD = 3.0  # of the linear transport, up to which HMC needs few steps
MAX_PCN_SPREAD = 3.0  # up to which pCN needs few moves
MIN_CORRECTION_GAIN = 3.0  # the ratio of the spreads, from which corrected pCN is faster than HMC
MAX_PREFERRED_PCN_TAU = 150.0  # in moves, beyond which HMC takes over after the warm-up
PCN_SOLVES_PER_DRAW = 100


@dataclass(frozen=True)
class HierarchicalStrategy:
    """Samples the full model in coordinates that decouple fields from their hyperparameters.

    `surrogate` makes the proposals, if it is accurate enough.
    """

    surrogate: Model | None = None
    description = "The sampler for a field's hyperparameters"

    def estimate_cost(self, traits: Traits, policy: Policy) -> float | None:
        if not (count := traits.field_hyperparameter_count):
            return None
        has_gradient = traits.has_gradient
        if traits.has_jumps or not can_fit_hyperparameters(
            count, traits.dim, has_gradient, policy.planning
        ):
            return None
        return traits.ess * (HMC_SOLVES_PER_DRAW if has_gradient else PCN_SOLVES_PER_DRAW)

    def run_inference(self, context: InversionContext) -> Draws | Failure:
        if context.full.has_gradient and check_finite_derivatives(context):
            return Failure(FailureCode.INAPPLICABLE)
        try:
            fit, other_minima = _confirm_mode(context, fit_hyperparameters(context))
            if not len(fit.laplace.matrix):  # the data inform nothing, so z itself mixes well
                return Failure(FailureCode.INAPPLICABLE)
            sampler, warnings = _prepare_sampler(context, fit, other_minima)
            fit, target, trace = self._sample_posterior(sampler)
        except InferenceFailure as error:
            return Failure.from_error(FailureCode.SAMPLING_FAILED, error)
        trace.method = f"partially centred {trace.method}"
        # No other strategy could find mass that this check shows to be missing, so it may raise.
        check_hierarchical_draws(context, fit, target, trace)
        return Draws(
            trace,
            fit.posterior,
            choice=Choice("exact", "a field has unknown hyperparameters"),
            informed_directions=fit.laplace.hessian.take_above(MIN_EIGENVALUE),
            is_cross_checked=True,
            warnings=warnings,
        )

    def _sample_posterior(
        self, sampler: TransportedSampler
    ) -> tuple[HyperparameterFit, TransportedTarget, Trace]:
        """Return the draws of the first kernel that converges, with its fit and its transport."""
        context, fit = sampler.context, sampler.fit
        pilots = run_transport_pilots(fit, fit.posterior, sampler.latent, context.streams.sampling)
        best = pilots[-1]
        attempts = [lambda: (fit, best.target, sampler.sample_by_pcn(best))]
        if context.full.has_gradient:
            hmc = partial(_sample_by_hmc, sampler, best.target)
            attempts = [hmc, *attempts]
            if _prefers_pcn(fit, pilots):
                pcn = partial(sampler.sample_by_pcn, best, max_tau=MAX_PREFERRED_PCN_TAU)
                attempts = [lambda: (fit, best.target, pcn()), hmc]
        if self.surrogate is not None:
            attempts.insert(0, lambda: (fit, best.target, self._sample_screened(sampler, best)))
        for attempt in attempts[:-1]:
            try:
                return attempt()
            except InferenceFailure as reason:
                context.recorder.add_note(f"Changed sampler, because {reason}.")
        return attempts[-1]()

    def _sample_screened(self, sampler: TransportedSampler, pilot: TransportPilot) -> Trace:
        """Return draws that `surrogate` proposes, after a test at those of the full `pilot`."""
        assert self.surrogate is not None
        context, full = sampler.context, sampler.fit.posterior
        cheap = context.with_likelihood(full.likelihood).build_surrogate_posterior(self.surrogate)
        cheap = replace(cheap, max_abs_z=full.max_abs_z)
        y = pilot.y[: context.policy.validation.draw_count]
        _, z, residuals = pilot.target.evaluate_points(y)
        error = np.std(pilot.target.compare_residuals(y, residuals, cheap.compute_residuals(z)))
        if not error <= context.policy.validation.get_screening_limit(is_requested=False):
            raise InferenceFailure(f"the given approximation has an error of {error:.2g}")
        pilots = run_transport_pilots(sampler.fit, cheap, sampler.latent, context.streams.sampling)
        return sampler.sample_by_pcn(pilots[-1], cheap)


def _prefers_pcn(fit: HyperparameterFit, pilots: list[TransportPilot]) -> bool:
    """Return whether pCN in the last of `pilots` should be faster than HMC in the first."""
    linear_spread, spread = pilots[0].spread, pilots[-1].spread
    if fit.has_separate_levels and spread <= MAX_PCN_SPREAD:  # HMC would have to cross their funnel
        return True
    return linear_spread > max(MAX_HMC_SPREAD, MIN_CORRECTION_GAIN * spread)


def _sample_by_hmc(
    sampler: TransportedSampler, target: TransportedTarget
) -> tuple[HyperparameterFit, TransportedTarget, Trace]:
    """Return draws by HMC, with its fit and a transport of that fit: `target`, if it is one."""
    if sampler.fit.has_separate_levels:  # a model's gradient cannot be split by data set
        context = replace(sampler.context, start_points=sampler.fit.z[None])
        fit = fit_hyperparameters(context, separates_levels=False)
        sampler = _prepare_sampler(sampler.context, fit, sampler.other_minima)[0]
        target = fit.build_target()
    return sampler.fit, target, sampler.sample_by_hmc()


def _confirm_mode(
    context: InversionContext, fit: HyperparameterFit
) -> tuple[HyperparameterFit, Floats]:
    """Return the fit at the best mode from many starts, and the z of any minima connected to it.

    The search holds the hyperparameters at those of `fit`.
    """
    starts = np.vstack([fit.frozen_mode, context.start_points])
    frozen_context = replace(context, full=fit.frozen, start_points=starts, stage_cache={})
    centred = find_low_rank_modes(frozen_context, needs_derivatives=False)
    # The search records its estimate in the frozen coordinates.
    estimate = LowRankGaussian.from_hessian(fit.z, fit.laplace.hessian)
    context.recorder.record_estimate(context.full, estimate)
    if centred is None:
        return fit, starts[:0]
    require_complete_search(centred.modes)
    best, *others = centred.modes.significant
    if others:
        raise InferenceFailure("the posterior has several peaks at the likely hyperparameters")
    if best.laplace.compute_squared_distance(fit.frozen_mode - best.z) > MAX_SQUARED_DISTANCE:
        return restart_fit(context, fit, best.z), starts[:0]
    return fit, centred.modes.minima[1:]


def _prepare_sampler(
    context: InversionContext, fit: HyperparameterFit, other_minima: Floats
) -> tuple[TransportedSampler, tuple[str, ...]]:
    """Return the sampler of `fit`, and any warnings about the modes of the hyperparameters."""
    with open_marginal_context(context, HyperparameterMarginal(fit.laplace)) as marginal_context:
        marginal_posterior = marginal_context.full
        modes = search_modes(marginal_context, marginal_posterior)
        pilot = fit_pilot_proposal(marginal_context, marginal_posterior, modes)
    latent = pilot.resample_draws(MARGINAL_DRAW_COUNT, context.streams.sampling)
    warnings = tuple(collect_mode_warnings(marginal_posterior, modes.laplace, latent))
    return TransportedSampler(context, fit, pilot, latent, other_minima), warnings
