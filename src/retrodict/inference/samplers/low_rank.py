"""Warm-up and sampling with the kernels that need no dense covariance."""

from dataclasses import dataclass, field, replace

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.evaluation.posterior import Posterior
from retrodict.evaluation.target import Target
from retrodict.inference.context import InversionContext
from retrodict.inference.samplers.dense import CHAIN_COUNT
from retrodict.inference.samplers.observer import start_sampling
from retrodict.numerics.arrays import Floats
from retrodict.numerics.randomised import Eigenpairs
from retrodict.optimisation.lowrank_modes import MAX_LOWRANK_MODES, MIN_EIGENVALUE, PosteriorModes
from retrodict.optimisation.subspace import compute_mean_hessian
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.reduction.restricted import RestrictedPosterior
from retrodict.sampling.adapt import MAX_DENSE_DIM, Curvature, ReferenceAdaptation, build_adaptation
from retrodict.sampling.chains import State
from retrodict.sampling.driver import MIN_INITIAL_STEPS, Trace
from retrodict.sampling.kernels.base import Kernel
from retrodict.sampling.kernels.mode_jump import ModeJumpKernel, ModeTunings
from retrodict.sampling.kernels.operator_weighted import SCHEMES, OperatorWeightedKernel
from retrodict.sampling.kernels.split_hmc import SplitHmc
from retrodict.sampling.mcmc import Diverged, Stalled, sample_chains
from retrodict.sampling.runners.staged import KernelChains
from retrodict.sampling.shear import Axes

KERNELS: dict[str, Kernel] = {
    kernel.name: kernel for kernel in (*map(OperatorWeightedKernel, SCHEMES), SplitHmc())
}
MAX_SHRINK_STEPS = 12
MAX_AXES_ELEMENTS = 2**21
MIN_VARIANCE_FRACTION = 0.5  # of a parameter's variance, for a subspace to count as containing it
MAX_EXPECTED_TAU = 12  # trajectories per effective draw, beyond which a short warm-up is repeated
WIDE_DRAW_STRIDE = 12  # trajectories per draw at half the likelihood's power


def sample_wide_draws(
    chains: KernelChains,
    state: State,
    target: Target,
    force: Target | None,
    count: int,
    rng: np.random.Generator,
) -> Floats:
    """Return `count` draws of `target`, starting from `state`.

    `target` has half the likelihood's power of the target that `chains` sample by split
    HMC. `force` is an approximation of it that supplies the gradients.
    """
    tempered_chains = replace(chains, target=target).map_tuning(
        lambda tuning: tuning.widen_reference().with_force(force)
    )
    z = tempered_chains.advance_chains(
        tempered_chains.initialise_state(state.z), WIDE_DRAW_STRIDE * -(-count // len(state.z)), rng
    )[1].z
    return np.concatenate(z[:, WIDE_DRAW_STRIDE - 1 :: WIDE_DRAW_STRIDE].swapaxes(0, 1))[-count:]


@dataclass
class KernelSampler:
    """Runs `kernel` on `target`, which is `posterior` or a restriction of it.

    `force` supplies the gradients of split HMC. `curvature` replaces that of `posterior`.
    """

    context: InversionContext
    posterior: Posterior
    target: Target
    kernel: Kernel
    force: Target | None = None
    chain_count: int = CHAIN_COUNT
    curvature: Curvature | None = None
    # Set only if there is a single kernel, which can be tuned again.
    _adaptation: ReferenceAdaptation | None = field(default=None, init=False)

    def sample_from_points(self, z: Floats, reference: LowRankGaussian | None = None) -> Trace:
        """Return chains that start at the rows of `z`. The default `reference` is the prior."""
        reference = reference or LowRankGaussian.from_prior(self.target.dim)
        return self.sample_from_state(*self._warm_up_kernel(reference, z))

    def sample_from_modes(self, modes: PosteriorModes) -> Trace:
        """Return chains that start at `modes`, with their Laplace approximations as references."""
        return self.sample_from_state(*self.warm_up_chains(modes))

    def warm_up_chains(
        self, modes: PosteriorModes, is_final: bool = True
    ) -> tuple[KernelChains, State]:
        """Return tuned chains and their state. `is_final` is False if they serve only as a pilot.

        Every minimum has a chain, so that R-hat detects chains that cannot move between them.
        """
        significant = modes.significant
        secondary_points = [minimum.z for minimum in modes.secondary_minima]
        if len(significant) > MAX_LOWRANK_MODES:
            raise InferenceFailure(
                f"the posterior has over {MAX_LOWRANK_MODES} separate peaks of "
                "significant probability"
            )
        references = [mode.laplace for mode in significant]
        if len(significant) == 1 or not self.kernel.is_informed:
            chains_per_mode = -(-self.chain_count // len(significant))
            z = np.vstack(
                [self._draw_starts(reference, chains_per_mode) for reference in references]
                + secondary_points
            )
            return self._warm_up_kernel(references[0], z, is_final=is_final)
        warmed_chains = [
            self._warm_up_kernel(
                reference, self._draw_starts(reference, CHAIN_COUNT), is_single=False
            )
            for reference in references
        ]
        tunings = ModeTunings(tuple(chains.tuning for chains, _ in warmed_chains))
        chains = replace(warmed_chains[0][0], kernel=ModeJumpKernel(self.kernel), tuning=tunings)
        z = np.vstack(
            [state.z[: -(-CHAIN_COUNT // len(significant))] for _, state in warmed_chains]
            + secondary_points
        )
        return chains, chains.run_steps(
            chains.initialise_state(z), 16, self.context.streams.sampling
        )[0]

    def _draw_starts(self, laplace: LowRankGaussian, count: int) -> Floats:
        """Return `count` draws of `laplace`, shrunk inwards where the posterior is far lower."""
        offsets = laplace.sample(count, self.context.streams.sampling) - laplace.mean
        mode_energy = self.target.compute_misfit(laplace.mean[None]) + compute_half_square(
            laplace.mean
        )
        pending_indices = np.arange(count)
        for _ in range(MAX_SHRINK_STEPS):
            z = laplace.mean + offsets[pending_indices]
            excess_energy = (
                self.target.compute_misfit(z)
                + compute_half_square(z)
                - laplace.compute_squared_distance(offsets[pending_indices]) / 2
            )
            pending_indices = pending_indices[
                ~(excess_energy - mode_energy < 20 + len(laplace.scales) / 2)
            ]
            if not pending_indices.size:
                break
            offsets[pending_indices] *= 0.6
        offsets[pending_indices] = 0
        return laplace.mean + offsets

    def _warm_up_kernel(
        self, reference: LowRankGaussian, z: Floats, is_single: bool = True, is_final: bool = True
    ) -> tuple[KernelChains, State]:
        """Return chains on one kernel with the Gaussian `reference`, warmed up from `z`.

        `is_single` is False if the kernel is one of several, each for one mode.
        """
        context, is_full_space = self.context, self.target is self.posterior
        context.recorder.start_stage("Warming up")
        tuning = self.kernel.initialise_tuning(reference)
        if self.force is not None and is_single:
            tuning = tuning.with_force(self.force)
        chains = KernelChains(self.kernel, self.target, tuning, self.posterior.evaluator)

        def compute_curvature(z: Floats) -> Eigenpairs:
            """Return the eigenpairs of the mean Gauss–Newton Hessian over the rows of `z`."""
            return compute_mean_hessian(self.posterior, z, context.streams.sampling, MIN_EIGENVALUE)

        is_separable = all(prior.is_separable for prior in context.prior.blocks.priors.values())
        adaptation = build_adaptation(
            chains,
            context.streams.sampling,
            self.curvature or (compute_curvature if is_full_space else None),
            is_full_space and is_single and is_separable,
            self._build_axes() if is_single else None,
        )
        self._adaptation = adaptation if is_single else None
        return chains, adaptation.tune_chains(z, context.ess if is_single and is_final else 0)

    def _build_axes(self) -> Axes:
        """Return the axes of the separable parameters that the target's coordinates contain."""
        prior, priors = self.context.prior, self.context.prior.priors
        slices = [prior.layout.slices[name] for name in priors if priors[name].is_separable]
        indices = np.r_[*sorted(slices, key=lambda entries: entries.stop - entries.start), :0][
            : min(MAX_DENSE_DIM, MAX_AXES_ELEMENTS // prior.dim)
        ]
        rows = np.zeros((len(indices), max(prior.dim, self.target.dim)))
        rows[np.arange(len(indices)), indices] = 1
        rows = rows @ self.target.basis.T if isinstance(self.target, RestrictedPosterior) else rows
        return Axes(rows, prior.bounded_mask[indices]).select_axes(
            np.sum(rows**2, axis=1) > MIN_VARIANCE_FRACTION
        )

    def sample_from_state(self, chains: KernelChains, state: State) -> Trace:
        """Return draws from `chains`, and repeat a shortened warm-up if they mix too slowly.

        A posterior can look Gaussian near its mode, and show its tails only in a longer run.
        """
        previous_trace = None
        if self._adaptation and self._adaptation.has_ended_early:
            try:
                return self._run_chains(chains, state, MAX_EXPECTED_TAU)
            except Stalled as stall:
                if stall.trace.diagnostics and stall.trace.diagnostics.min_ess >= self.context.ess:
                    raise  # the chains are fast, and yet disagree
                self.context.recorder.start_stage("Warming up")
                state = self._adaptation.tune_chains(stall.state.z, self.context.ess)
                previous_trace = stall.trace
        return self._run_chains(chains, state, np.inf, previous_trace)

    def _run_chains(
        self,
        chains: KernelChains,
        state: State,
        expected_tau: float,
        previous_trace: Trace | None = None,
    ) -> Trace:
        """Return the draws of `chains`, which stall at an autocorrelation time over `expected_tau`.

        An interrupted run keeps `previous_trace` as its partial result until the new one is long
        enough.
        """
        context = self.context
        trace = Trace(chains.name, stride=chains.stride, scratch=self.context.scratch)
        if isinstance(self.target, RestrictedPosterior):
            trace.method += f" in a subspace of {self.target.dim}"
            trace.is_approximate = True
        goal = start_sampling(context, self.posterior)

        def report_trace(current_trace: Trace, expected_steps: int) -> None:
            """Report `previous_trace` until `current_trace` has `MIN_INITIAL_STEPS` steps."""
            is_short = current_trace.steps < MIN_INITIAL_STEPS
            reported = previous_trace if previous_trace and is_short else current_trace
            goal.report_trace(reported, expected_steps)

        try:
            return sample_chains(
                chains,
                state,
                context.prior,
                replace(goal, report_trace=report_trace),
                context.streams.sampling,
                trace,
                max_divergent_fraction=context.policy.convergence.max_divergent_fraction,
                expected_tau=expected_tau,
            )
        except Diverged:
            raise Diverged(
                f"the sampler ({chains.name}) is divergent even at its smallest step size, so the "
                "model's outputs have a discontinuity or very high curvature"
            ) from None
