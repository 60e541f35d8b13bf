"""The strategy for many unknowns: the full model, sampled along its informed directions."""

from dataclasses import dataclass

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.evaluation.audit import build_no_valid_point_error, require_repeatable
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.inference.derivative_checks import require_derivatives
from retrodict.inference.gradient_surrogate import find_gradient_surrogate
from retrodict.inference.low_rank_modes import find_low_rank_modes, require_complete_search
from retrodict.inference.outcomes import Choice, Draws, Failure, FailureCode
from retrodict.inference.policy import Policy
from retrodict.inference.samplers.low_rank import KERNELS, KernelSampler
from retrodict.inference.strategies.base import Traits
from retrodict.inference.summary.warnings import collect_low_rank_mode_warnings
from retrodict.models.base import Model
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.lowrank_modes import START_COUNT, sample_valid_points
from retrodict.sampling.kernels.base import Kernel
from retrodict.sampling.kernels.split_hmc import SplitHmc
from retrodict.sampling.mcmc import Diverged

HMC_SOLVES_PER_DRAW, OTHER_SOLVES_PER_DRAW = 25, 1000
JUMP_CHOICE = Choice("exact", "a field's transform has a jump")


@dataclass(frozen=True)
class InformedStrategy:
    """Runs a kernel that needs nothing dense in the number of unknowns.

    `kernel` is None for the best that applies. `reduced` may supply the gradients of split HMC.
    """

    kernel: Kernel | None = None
    reduced: Model | bool = False
    description = "The sampler for many unknowns"

    def _select_kernel(self, has_gradient: bool) -> Kernel:
        """Return the kernel to run first."""
        return self.kernel or KERNELS[SplitHmc.name if has_gradient else "pcn"]

    def estimate_cost(self, traits: Traits, policy: Policy) -> float:
        is_hmc = self._select_kernel(traits.has_gradient) == SplitHmc()
        return traits.ess * (HMC_SOLVES_PER_DRAW if is_hmc else OTHER_SOLVES_PER_DRAW)

    def run_inference(self, context: InversionContext) -> Draws | Failure:
        if self.kernel and self.kernel.needs_derivatives:
            require_derivatives(context, f"method={self.kernel.name!r}")
        try:
            return self._sample_posterior(context, self._select_kernel(context.full.has_gradient))
        except InferenceFailure as error:
            return Failure.from_error(FailureCode.SAMPLING_FAILED, error)

    def _sample_posterior(self, context: InversionContext, kernel: Kernel) -> Draws:
        """Return draws by `kernel`; or by DILI, if it diverges and the user did not name it."""
        if (centred := find_low_rank_modes(context, kernel.needs_derivatives)) is None:
            posterior, z = draw_prior_starts(context)
            trace = KernelSampler(context, posterior, posterior, kernel).sample_from_points(z)
            why = "a model without derivatives cannot be reduced"
            choice = JUMP_CHOICE if context.prior.has_jumps else Choice("exact", why)
            return Draws(trace, context.full, choice=choice)
        posterior, modes = centred
        require_complete_search(modes)
        is_hmc = kernel == SplitHmc()
        force = find_gradient_surrogate(context, centred, self.reduced) if is_hmc else None
        try:
            sampler = KernelSampler(context, posterior, posterior, kernel, force)
            trace = sampler.sample_from_modes(modes)
        except Diverged as reason:
            if self.kernel:
                raise
            context.recorder.add_note(f"Changed sampler, because {reason}.")
            sampler = KernelSampler(context, posterior, posterior, KERNELS["mgli-prior"])
            trace = sampler.sample_from_modes(modes)
        return Draws(
            trace,
            posterior,
            informed_directions=modes.significant[0].hessian,
            warnings=collect_low_rank_mode_warnings(modes.significant, trace),
        )


def draw_prior_starts(context: InversionContext) -> tuple[Posterior, Floats]:
    """Return the posterior and `START_COUNT` rows of z, if the modes cannot be searched for."""
    context.recorder.start_stage("Warming up")
    full, starts = context.full, context.start_points
    z = sample_valid_points(full, START_COUNT, context.streams.modes)
    if not len(z := np.vstack([starts[np.isfinite(full.compute_misfit(starts))], z])):
        raise build_no_valid_point_error(full, context.counter.solves)
    if context.problem.forward_model.is_black_box:
        require_repeatable(full, z[0], full.compute_residuals(z[:1])[0])
    return full.truncate_tails(z), np.resize(z, (START_COUNT, z.shape[1]))
