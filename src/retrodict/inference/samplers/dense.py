"""Selection of the sampler for few unknowns, with fallbacks for when it fails."""

from collections.abc import Callable
from functools import partial

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.inference.dense_modes import sample_full_rml
from retrodict.inference.samplers.corrections import correct_surrogate_chains
from retrodict.inference.samplers.observer import start_sampling
from retrodict.inference.samplers.ridge import fit_ridge_pilot
from retrodict.models.base import Capability
from retrodict.numerics.arrays import Floats
from retrodict.numerics.backend import use_double_precision
from retrodict.numerics.points import select_farthest_points, whiten_points
from retrodict.optimisation.funnel import build_funnels
from retrodict.optimisation.modes import Modes
from retrodict.optimisation.noise_estimation import compute_noise_medians
from retrodict.optimisation.rml import sample_rml
from retrodict.probability.mixture import Mixture
from retrodict.sampling.amis import AmisResult, fit_proposal
from retrodict.sampling.chains import State
from retrodict.sampling.covariance_adaptation import CovarianceAdaptation
from retrodict.sampling.driver import Trace
from retrodict.sampling.kernels.proposals import PROPOSALS, Proposal
from retrodict.sampling.mcmc import Diverged, Stalled, sample_chains
from retrodict.sampling.runners.dense import DenseChains
from retrodict.sampling.runners.independence import IndependenceSampler
from retrodict.sampling.runners.metropolis import MetropolisChains
from retrodict.sampling.smc import sample_smc
from retrodict.sampling.warm_up import run_warm_up

DENSE_SAMPLERS = ("independence", *PROPOSALS, "nuts", "smc")

CHAIN_COUNT = 4
MAX_SIMPLE_COMPONENTS = 6  # a mixture with more components gets a longer minimum run
MAX_REFITS = 2
NUTS_TARGET_ACCEPTANCES = (0.85, 0.95, 0.99)


def require_all_modes(modes: Modes) -> None:
    """Raise `InferenceFailure` if the search found more modes than it could keep."""
    if modes.is_truncated:
        raise InferenceFailure(
            f"the posterior has over {len(modes.laplace)} separate peaks. If parameters can be "
            "exchanged, give them priors that do not overlap"
        )


def fit_pilot_proposal(
    context: InversionContext,
    posterior: Posterior,
    modes: Modes,
    initial_points: Floats | None = None,
) -> AmisResult:
    """Return a proposal fitted to `posterior`, with its importance samples.

    `initial_points` are points of the posterior to cover, in place of the first RML samples.
    On an emulator, a `RidgeProposal` replaces a mixture that is inefficient.
    """
    require_all_modes(modes)
    context.recorder.start_stage("Fitting a proposal")
    posterior = posterior.truncate_tails(modes.laplace.means)
    laplace = modes.proposal if posterior.power == 1 else modes.proposal.with_power(posterior.power)
    if initial_points is None and posterior.is_local:
        initial_points = sample_full_rml(context)
    record_estimate = (
        partial(context.recorder.record_estimate, posterior)
        if posterior.power == 1
        else lambda _: None
    )
    sample_perturbed_fits = partial(sample_rml, posterior, laplace, rng=context.streams.sampling)
    rng = context.streams.sampling
    fitters: list[Callable[[], AmisResult | None]] = [
        partial(
            fit_proposal,
            posterior,
            laplace,
            sample_perturbed_fits,
            rng,
            record_estimate,
            initial_points,
        )
    ]
    if Capability.EMULATOR in posterior.evaluator.model.capabilities and not modes.funnels:
        fitters.insert(
            0 if modes.has_curved_ridge else 1,
            partial(
                fit_ridge_pilot, context, posterior, modes, sample_perturbed_fits, initial_points
            ),
        )
    pilots = []
    for pilot in filter(None, (fit() for fit in fitters)):
        if pilot.efficiency > context.policy.convergence.min_proposal_efficiency:
            return pilot
        pilots.append(pilot)
    # If neither covers the RML samples, the mixture at least has components at those that it lacks.
    return max(pilots, key=lambda pilot: (pilot.efficiency, isinstance(pilot.proposal, Mixture)))


def sample_dense_posterior(context: InversionContext, posterior: Posterior, modes: Modes) -> Trace:
    """Return draws by `context.sampler`, or else by the cheapest sampler that converges."""
    method = context.sampler
    _require_samplable_funnels(context, posterior, modes)
    posterior = posterior.truncate_tails(modes.laplace.means)
    if method == "smc":
        require_all_modes(modes)
        return _sample_smc(context, posterior, modes.proposal)
    pilot = fit_pilot_proposal(context, posterior, modes)
    if method != "auto":
        return _sample_by_method(context, posterior, modes, pilot, method)
    is_unimodal = len(modes.significant) == 1 and modes.is_complete
    is_unimodal = is_unimodal and not (modes.regions or _has_deep_funnel(modes))
    min_efficiency = context.policy.convergence.min_proposal_efficiency
    sampler_names = (
        ["independence"]
        if pilot.efficiency > (min_efficiency if is_unimodal else min_efficiency / 5)
        else []
    )
    if is_unimodal:
        sampler_names += ["nuts", "adaptive-metropolis"]
    for name in sampler_names:
        if name == "nuts" and not posterior.has_gradient:  # tested late, since it traces the model
            continue
        try:
            return _sample_by_method(context, posterior, modes, pilot, name)
        except InferenceFailure as reason:
            context.recorder.add_note(f"Changed sampler, because {reason}.")
    # The fitted mixture may be too inaccurate to sample from, but it covers every RML sample.
    return _sample_smc(
        context, posterior, Mixture.from_mixtures((0.3, modes.proposal), (0.7, pilot.fit))
    )


def _require_samplable_funnels(
    context: InversionContext, posterior: Posterior, modes: Modes
) -> None:
    """Raise `DeepFunnelFailure` if one of several noise levels has a deep funnel in many unknowns.

    Only the funnel of a common level has a proposal that covers it.
    """
    if modes.has_fixed_noise and not (
        modes.funnels or context.policy.planning.is_low(posterior.dim)
    ):
        z = modes.optima[0].z
        for funnel in build_funnels(posterior, z, compute_noise_medians(posterior, z)):
            funnel.require_shallow()


def _has_deep_funnel(modes: Modes) -> bool:
    """Return whether any of the `modes` lies in a deep funnel."""
    return any(funnel.is_deep for funnel in modes.funnels)


def _sample_smc(context: InversionContext, posterior: Posterior, initial_mixture: Mixture) -> Trace:
    """Return draws by sequential Monte Carlo, tempered from `initial_mixture`."""
    goal = start_sampling(context, posterior)
    return sample_smc(posterior, initial_mixture, goal, context.streams.sampling)


def _select_starts(context: InversionContext, modes: Modes, pilot: AmisResult) -> Floats:
    """Return dispersed start points, as rows of z.

    Every mode has one, so that R-hat detects chains that cannot move between modes.
    """
    mode_points = modes.significant if len(modes.significant) > 1 else modes.significant[:0]
    pool = np.vstack([pilot.sample_distinct(32, context.streams.sampling), pilot.rml_samples[:32]])
    count = max(CHAIN_COUNT - len(mode_points), 0 if modes.is_complete else CHAIN_COUNT)
    indices = select_farthest_points(
        whiten_points(pool, pool), count, whiten_points(mode_points, pool)
    )
    return np.vstack([mode_points, np.resize(pool[indices], (count, context.prior.dim))])


def _warm_up_chains(
    context: InversionContext,
    posterior: Posterior,
    pilot: AmisResult,
    method: str | Proposal,
    z: Floats,
) -> tuple[IndependenceSampler | DenseChains, State]:
    """Return chains of `method` and their state, warmed up from the rows of `z`."""
    context.recorder.start_stage("Warming up")
    if method == "independence":
        chains = IndependenceSampler(posterior, pilot.proposal)
        return chains, chains.advance_chains(
            chains.initialise_state(z),
            int(8 / max(pilot.efficiency, 0.02)),
            context.streams.sampling,
        )[0]
    proposal = PROPOSALS[method] if isinstance(method, str) else method
    metropolis = MetropolisChains(posterior, proposal, _draw_scale_points(context, pilot))
    return metropolis, run_warm_up(
        metropolis, z, CovarianceAdaptation(metropolis), context.streams.sampling
    )


def _draw_scale_points(context: InversionContext, pilot: AmisResult) -> Floats:
    """Return points with the posterior's scales, even if the weights of `pilot` are degenerate."""
    count = 200 + 20 * context.prior.dim
    if pilot.efficiency * len(pilot.z) > count / 2:
        return pilot.resample_draws(count, context.streams.sampling)
    return pilot.fit.sample(count, context.streams.sampling)


def _sample_by_method(
    context: InversionContext,
    posterior: Posterior,
    modes: Modes,
    pilot: AmisResult,
    method: str | Proposal,
) -> Trace:
    """Return MCMC draws by `method`. The independence proposal is refitted if chains stall."""
    if method == "nuts":
        return _sample_nuts(context, posterior, pilot, _select_starts(context, modes, pilot))
    for refits_left in range(MAX_REFITS if method == "independence" else 0, -1, -1):
        chains, state = _warm_up_chains(
            context, posterior, pilot, method, _select_starts(context, modes, pilot)
        )
        if refits_left:
            chains.max_tau = min(chains.max_tau, 8 / max(pilot.efficiency, 1e-3))
        # A complex mixture underweights some regions, and a short run could stop before it reaches
        # one.
        min_draws = len(pilot.z) if len(pilot.fit) > MAX_SIMPLE_COMPONENTS else 0
        goal, rng = start_sampling(context, posterior), context.streams.sampling
        trace = Trace(chains.name, scratch=context.scratch)
        try:
            return sample_chains(
                chains, state, context.prior, goal, rng, trace, min_draws=min_draws
            )
        except Stalled as stall:
            if not refits_left:
                raise
            # Chains stay where the proposal's density is too low, so their draws show where to
            # refit it.
            z = stall.trace.draws.z.reshape(-1, context.prior.dim)
            pilot = fit_pilot_proposal(
                context, posterior, modes, initial_points=z[:: -(-len(z) // 600)]
            )
    raise AssertionError("the last attempt returns or raises")


def _sample_nuts(
    context: InversionContext, posterior: Posterior, pilot: AmisResult, z: Floats
) -> Trace:
    """Return NUTS draws from chains that start at the rows of `z`."""
    from retrodict.sampling.runners.nuts import NutsChains

    with use_double_precision():  # with a black box, JAX may have been loaded only now
        return _sample_with_retuning(
            context, posterior, NutsChains(posterior, _draw_scale_points(context, pilot)), z
        )


def _sample_with_retuning(
    context: InversionContext, posterior: Posterior, chains: DenseChains, z: Floats
) -> Trace:
    """Return NUTS draws, and raise the target acceptance rate after each divergent run."""
    rng = context.streams.sampling
    for target_acceptance in NUTS_TARGET_ACCEPTANCES:
        context.recorder.start_stage("Warming up")
        chains.tuning = chains.tuning._replace(target_acceptance=target_acceptance)
        state = run_warm_up(chains, z, CovarianceAdaptation(chains, window_count=3), rng)
        try:
            return sample_chains(
                chains, state, context.prior, start_sampling(context, posterior), rng
            )
        except Diverged:
            z = state.z
    raise Diverged(
        "the sampler (nuts) is divergent even at its smallest step size, so the model's outputs "
        "have a discontinuity, a non-finite derivative or very high curvature"
    )


def sample_corrected(
    context: InversionContext, surrogate: Posterior, modes: Modes, correction: str
) -> Trace:
    """Return draws of the full posterior, which has `modes`, with proposals from `surrogate`."""
    surrogate = surrogate.truncate_tails(modes.laplace.means)
    pilot = fit_pilot_proposal(context, surrogate, modes)
    if pilot.efficiency > context.policy.convergence.min_proposal_efficiency / 5:
        method, step_count = "independence", int(4 / pilot.efficiency)
    else:
        method, step_count = "adaptive-metropolis", 16 * context.prior.dim
    z = _select_starts(context, modes, pilot)
    surrogate_chains, _ = _warm_up_chains(context, surrogate, pilot, method, z)
    return correct_surrogate_chains(
        context, context.full, correction, surrogate_chains, z, step_count, modes.optima[0].z
    )
