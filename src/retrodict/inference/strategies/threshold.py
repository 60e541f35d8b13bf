"""The strategy for a field whose transform has a jump.

If the transform is constant between its jumps, exact trajectories cross one threshold at a time.
Otherwise, and for many values, trajectories follow the gradient of a smoothed transform, and the
sharp one decides acceptance.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.evaluation.posterior import Posterior
from retrodict.evaluation.target import Target
from retrodict.inference.context import InversionContext
from retrodict.inference.derivative_checks import check_finite_derivatives, validate_derivatives
from retrodict.inference.outcomes import Draws, Failure, FailureCode
from retrodict.inference.policy import Policy
from retrodict.inference.samplers.low_rank import KernelSampler
from retrodict.inference.strategies.base import Traits
from retrodict.inference.strategies.informed import JUMP_CHOICE, draw_prior_starts
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.subspace import compute_mean_hessian
from retrodict.probability.field_hierarchy import smooth_fields
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.probability.step_fields import StepFields
from retrodict.sampling.adapt import average_step_sizes
from retrodict.sampling.chains import Block
from retrodict.sampling.driver import Trace
from retrodict.sampling.kernels.base import Kernel
from retrodict.sampling.kernels.reference_pcn import ReferencePcn, SmoothedHmc
from retrodict.sampling.kernels.split_hmc import SplitHmc
from retrodict.sampling.kernels.threshold_hmc import ThresholdHmc
from retrodict.sampling.kernels.threshold_trajectories import measure_effects
from retrodict.sampling.runners.staged import KernelChains
from retrodict.sampling.tuning import ReferenceTuning
from retrodict.sampling.warm_up import run_window

SOLVES_PER_DRAW = 400
WIDTHS = 0.4 * 0.6 ** np.arange(9)  # of the smoothing, relative to a field's sd
TARGET_ACCEPTANCE = 0.45  # of the trajectories, at which a width is selected
PCN_STEPS, MIN_FAST_PCN_STEP = 200, 0.45  # with a longer step, trajectories cannot be faster
MIN_SPEEDUP = 1.5  # over pCN, since a trajectory's solves need adjoints too
ANNEALING_STEPS, TRIAL_STEPS = 6, 12  # at each width
# For exact trajectories, whose events grow with the cells: with a gradient instead, and without.
MAX_CELLS_WITH_GRADIENT, MAX_CELLS = 600, 2000
MAX_EFFECT_ELEMENTS = 2**24  # cells times data
TEMPERING_POWERS = np.geomspace(0.02, 1, 8)[:-1]  # of the likelihood
EFFECT_SAMPLE_COUNT = 3  # points at which the effect of each cell is measured
TEMPERING_STEPS, BURN_IN_STEPS = 4, 60  # at each power, and then at 1


class ThresholdStrategy:
    """Samples by trajectories, unless a trial shows that pCN is faster.

    The chains start across the prior, with no search for modes, and must agree.
    """

    description = "The sampler for thresholds"

    def estimate_cost(self, traits: Traits, policy: Policy) -> float | None:
        return SOLVES_PER_DRAW * traits.ess if traits.has_jumps else None

    def run_inference(self, context: InversionContext) -> Draws | Failure:
        smoothed_context = context.with_priors(smooth_fields(context.prior, WIDTHS[0]))
        has_gradient = smoothed_context.full.has_gradient
        has_gradient = has_gradient and not check_finite_derivatives(smoothed_context)
        steps = _select_step_fields(context, has_gradient)
        if steps is None and not has_gradient:
            return Failure(FailureCode.INAPPLICABLE)
        posterior, z = draw_prior_starts(context)
        if steps is None:
            validate_derivatives(smoothed_context, z[0], z[1])
        if _run_pcn_trial(context, posterior, z).tuning.step_sizes[0] > MIN_FAST_PCN_STEP:
            return Failure(FailureCode.INAPPLICABLE)
        if steps is not None:
            # pCN, the only other strategy, has been measured as slower, so this may raise.
            trace = _sample_exact(context, posterior, steps, z)
        else:
            try:
                trace = _sample_smoothed(context, posterior, z)
            except InferenceFailure as error:
                return Failure.from_error(FailureCode.SAMPLING_FAILED, error)
        if trace is None:
            return Failure(FailureCode.INAPPLICABLE)
        return Draws(trace, posterior, choice=JUMP_CHOICE)


def _select_step_fields(context: InversionContext, has_gradient: bool) -> StepFields | None:
    """Return the piecewise constant fields, if they suit exact trajectories."""
    max_count = MAX_CELLS_WITH_GRADIENT if has_gradient else MAX_CELLS
    max_count = min(max_count, MAX_EFFECT_ELEMENTS // context.full.likelihood.size)
    jumping = [prior for prior in context.prior.priors.values() if prior.has_jumps]
    if sum(np.prod(prior.shape) for prior in jumping) > max_count:
        return None
    steps = StepFields.from_prior(context.prior)
    if steps is None or not has_gradient:
        return steps
    # Those trajectories move only the cells, and a gradient serves many other unknowns better.
    return steps if context.policy.planning.is_low(context.prior.dim - len(steps.indices)) else None


class _Trial(NamedTuple):
    """The second half of a short run of tuning steps."""

    block: Block
    tuning: ReferenceTuning
    efficiency: float  # the mean squared jump of a coordinate, for each solve

    @property
    def z(self) -> Floats:
        return self.block.z[:, -1]


def _run_trial(
    context: InversionContext,
    kernel: Kernel,
    target: Target,
    reference: LowRankGaussian,
    z: Floats,
    step_count: int,
) -> _Trial:
    """Return the outcome of `step_count` tuning steps of `kernel` from the rows of `z`."""
    rng, half_count = context.streams.sampling, step_count // 2
    chains = KernelChains(
        kernel, target, kernel.initialise_tuning(reference), context.full.evaluator
    )
    state = run_window(chains, chains.initialise_state(z), range(half_count), rng).state
    initial_solves = context.counter.solves
    window = run_window(chains, state, range(half_count, step_count), rng)
    block = Block.from_blocks(window.blocks)
    jumps = np.diff(block.z, axis=1, prepend=state.z[:, None])
    efficiency = (jumps**2).mean(axis=-1).sum() / max(context.counter.solves - initial_solves, 1)
    return _Trial(block, average_step_sizes(window), float(efficiency))


def _run_pcn_trial(context: InversionContext, posterior: Posterior, z: Floats) -> _Trial:
    """Return the trial of pCN about the prior, from the rows of `z`."""
    prior = LowRankGaussian.from_prior(posterior.dim)
    return _run_trial(context, ReferencePcn(), posterior, prior, z, PCN_STEPS)


def _is_faster_than_pcn(context: InversionContext, posterior: Posterior, trial: _Trial) -> bool:
    """Return whether `trial` was faster than pCN is from its end, which is in the posterior."""
    return trial.efficiency > MIN_SPEEDUP * _run_pcn_trial(context, posterior, trial.z).efficiency


def _sample_exact(
    context: InversionContext, posterior: Posterior, steps: StepFields, z: Floats
) -> Trace | None:
    """Return draws by exact trajectories, tempered from the rows of `z`; None if pCN is faster."""
    prior = LowRankGaussian.from_prior(posterior.dim)
    kernel = ThresholdHmc(steps, measure_effects(posterior, steps, z[:1]))
    for power in TEMPERING_POWERS:
        z = _run_trial(context, kernel, posterior.with_power(power), prior, z, TEMPERING_STEPS).z
    kernel = replace(kernel, effects=measure_effects(posterior, steps, z[:EFFECT_SAMPLE_COUNT]))
    trial = _run_trial(context, kernel, posterior, prior, z, TRIAL_STEPS)
    if not _is_faster_than_pcn(context, posterior, trial):
        return None
    trial = _run_trial(context, kernel, posterior, prior, trial.z, BURN_IN_STEPS)
    chains = KernelChains(kernel, posterior, trial.tuning, posterior.evaluator)
    sampler = KernelSampler(context, posterior, posterior, kernel)
    return sampler.sample_from_state(chains, chains.initialise_state(trial.z))


def _sample_smoothed(context: InversionContext, posterior: Posterior, z: Floats) -> Trace | None:
    """Return draws by smoothed gradients, from the rows of `z`; None if pCN is faster.

    The smoothing narrows until the sharp posterior accepts enough trajectories.
    """
    for width in WIDTHS:
        smoothed = posterior.with_priors(smooth_fields(context.prior, width))
        hessian = compute_mean_hessian(smoothed, z, context.streams.sampling)
        # Outside the informed directions, the posterior's mean is the prior's.
        fractions = hessian.values / (1 + hessian.values)
        mean = (fractions * (hessian.vectors @ z.mean(axis=0))) @ hessian.vectors
        reference = LowRankGaussian.from_hessian(mean, hessian)
        annealed = _run_trial(context, SplitHmc(), smoothed, reference, z, ANNEALING_STEPS).z
        z = np.where(np.isfinite(posterior.compute_misfit(annealed))[:, None], annealed, z)
        trial = _run_trial(context, SmoothedHmc(smoothed), posterior, reference, z, TRIAL_STEPS)
        z = trial.z
        if trial.block.acceptance.mean() >= TARGET_ACCEPTANCE:
            break
    if not _is_faster_than_pcn(context, posterior, trial):
        return None
    curvature = partial(compute_mean_hessian, smoothed, rng=context.streams.sampling)
    kernel = SmoothedHmc(smoothed)
    sampler = KernelSampler(context, posterior, posterior, kernel, curvature=curvature)
    return sampler.sample_from_points(z, reference)
