"""The strategy for a hierarchy whose data determine its children, or that has many of them."""

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.centred_search import iter_centred_modes
from retrodict.inference.context import InversionContext
from retrodict.inference.derivative_checks import check_finite_derivatives, validate_derivatives
from retrodict.inference.outcomes import Choice, Draws, Failure, FailureCode
from retrodict.inference.policy import Policy
from retrodict.inference.samplers.dense import CHAIN_COUNT
from retrodict.inference.samplers.low_rank import KernelSampler
from retrodict.inference.samplers.observer import start_sampling
from retrodict.inference.strategies.base import Traits
from retrodict.inference.strategies.informed import HMC_SOLVES_PER_DRAW
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.centred_modes import CentredMode, CentredTarget
from retrodict.optimisation.lowrank_modes import PosteriorModes
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.sampling.driver import Trace
from retrodict.sampling.kernels.operator_weighted import OperatorWeightedKernel, Scheme
from retrodict.sampling.kernels.split_hmc import SplitHmc
from retrodict.sampling.mcmc import Stalled, sample_chains
from retrodict.sampling.runners.independence import IndependenceSampler
from retrodict.sampling.subspace_proposal import fit_subspace_proposal

CHOICE = Choice("exact", "the hierarchy can be sampled in partially centred coordinates")
BLOCK_STEPS = 256
COMPILED_CHAIN_COUNT = 12  # a compiled model's step costs much the same for any number of chains
# The independence sampler continues up to this autocorrelation time, since the alternative is slow
# too, and one long run of rejections inflates an early estimate.
MAX_TAU_WITHOUT_GRADIENTS = 60.0
MIN_RIVAL_DISTANCE = 8.0  # in conditional standard deviations


class FixedReferenceKernel(OperatorWeightedKernel):
    """A scheme whose reference is not refitted in the warm-up, and so needs no gradients."""

    @property
    def scheme(self) -> Scheme:
        return super().scheme._replace(is_adaptive=False)


class CentredStrategy:
    """Samples in the coordinates of `Centring`, if the search finds a single mode."""

    description = "The sampler for hierarchies"

    def estimate_cost(self, traits: Traits, policy: Policy) -> float | None:
        return HMC_SOLVES_PER_DRAW * traits.ess if traits.has_hierarchy else None

    def run_inference(self, context: InversionContext) -> Draws | Failure:
        if (mode := context.recall_stage("centred mode", lambda: _find_only_mode(context))) is None:
            return Failure(FailureCode.INAPPLICABLE)
        try:
            return _sample_around_mode(context, mode)
        except InferenceFailure as error:
            return Failure.from_error(FailureCode.SAMPLING_FAILED, error)


def _is_worth_centring(context: InversionContext, mode: CentredMode) -> bool:
    """Return whether the coordinates at `mode` are likely to be better than z.

    They are not if the data determine only combinations of the children. For few unknowns with
    weak data, the dense samplers are faster.
    """
    limits = context.policy.planning
    determined_mask = mode.log_sd < np.log(limits.max_centred_sd_ratio)
    if np.sum(determined_mask & mode.observed_mask) > context.problem.schema.data.size:
        return False
    return bool(determined_mask.any()) or not limits.is_low(context.prior.dim)


def _find_only_mode(context: InversionContext) -> CentredMode | None:
    """Return the best mode; None if centring does not help, or another mode may have mass."""
    best, ends = None, list[tuple[Floats, float]]()
    for mode in iter_centred_modes(context):
        if not ends and mode.is_converged and not _is_worth_centring(context, mode):
            return None
        ends.append((mode.z, mode.energy))
        if mode.is_converged and (best is None or mode.energy < best.energy):
            best = mode
    if best is None or not _is_worth_centring(context, best):
        return None
    return None if any(_has_rival(context, best, *end) for end in ends) else best


def _has_rival(context: InversionContext, best: CentredMode, z: Floats, energy: float) -> bool:
    """Return whether the end of a descent, at `z` with `energy`, shows mass away from `best`.

    Among many children, one that has a second mode is hidden by the poor fits of the others. So
    each entry of `z` is also tried alone.
    """
    if best.compute_separation(z) <= 1:
        return False
    max_energy = best.energy + context.policy.planning.max_rival_energy
    if energy < max_energy:
        return True
    offsets = best.centring.invert_transform(z) - best.w
    distant_mask = offsets**2 * best.hessian.diagonal() > MIN_RIVAL_DISTANCE**2
    w = best.w + np.diag(offsets)[distant_mask]
    energies = CentredTarget(context.full, best.centring).compute_misfit(w) + compute_half_square(w)
    return bool((energies < max_energy).any())


def _sample_around_mode(context: InversionContext, mode: CentredMode) -> Draws:
    """Return exact draws, by the independence sampler if it is efficient, and else by a kernel."""
    posterior, low_rank = context.full.truncate_tails(mode.z[None]), mode.to_low_rank()
    target = CentredTarget(posterior, mode.centring)
    (nearby_point,) = low_rank.laplace.sample(1, context.streams.modes)
    validate_derivatives(context, mode.z, mode.centring.transform_centred(nearby_point)[0])
    trace = _sample_independently(context, posterior, target, low_rank.laplace)
    if trace is None:
        has_gradient = posterior.has_gradient and not check_finite_derivatives(context)
        kernel = SplitHmc() if has_gradient else FixedReferenceKernel("mgli-prior")
        chain_count = COMPILED_CHAIN_COUNT if posterior.evaluator.compiled else CHAIN_COUNT
        sampler = KernelSampler(context, posterior, target, kernel, chain_count=chain_count)
        trace = sampler.sample_from_modes(PosteriorModes([low_rank]))
    trace.method = f"centred {trace.method}"
    return Draws(trace, posterior, choice=CHOICE)


def _sample_independently(
    context: InversionContext, posterior: Posterior, target: CentredTarget, laplace: LowRankGaussian
) -> Trace | None:
    """Return the independence sampler's draws of `target`, or None if it is inefficient."""
    if not len(laplace.scales):
        return None
    context.recorder.start_stage("Fitting a proposal")
    rng = context.streams.sampling
    proposal, efficiency = fit_subspace_proposal(target, laplace, rng)
    if efficiency < context.policy.convergence.min_proposal_efficiency:
        return None
    max_tau = 8 / efficiency
    if context.problem.forward_model.lacks_derivatives:
        max_tau = max(max_tau, MAX_TAU_WITHOUT_GRADIENTS)
    chains = IndependenceSampler(target, proposal, block_steps=BLOCK_STEPS, max_tau=max_tau)
    state = chains.initialise_state(proposal.sample(CHAIN_COUNT, rng))
    state = chains.advance_chains(state, int(8 / efficiency), rng)[0]
    goal, trace = start_sampling(context, posterior), Trace(chains.name, scratch=context.scratch)
    try:
        return sample_chains(chains, state, context.prior, goal, rng, trace)
    except Stalled as reason:
        context.recorder.add_note(f"Changed sampler, because {reason}.")
        return None
