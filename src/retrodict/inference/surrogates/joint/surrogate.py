"""A jointly reduced model as a `Surrogate`."""

from dataclasses import replace

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.inference.context import InversionContext
from retrodict.inference.costs import is_solve_cheap
from retrodict.inference.failures import find_nearby_failures
from retrodict.inference.low_rank_modes import CentredPosterior
from retrodict.inference.outcomes import Choice, Draws
from retrodict.inference.samplers.corrections import correct_surrogate_chains
from retrodict.inference.samplers.dense import CHAIN_COUNT
from retrodict.inference.samplers.low_rank import KernelSampler, sample_wide_draws
from retrodict.inference.summary.warnings import collect_low_rank_mode_warnings
from retrodict.inference.surrogates.base import Corrector
from retrodict.inference.validation import (
    ValidationReport,
    select_validation_draws,
    validate_surrogate,
)
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.subspace import Subspace
from retrodict.probability.error_model import select_error_model
from retrodict.probability.likelihood import Likelihood
from retrodict.reduction.joint.model import JointModel
from retrodict.reduction.joint.target import JointTarget
from retrodict.sampling.driver import Trace
from retrodict.sampling.kernels.split_hmc import SplitHmc
from retrodict.sampling.runners.lifted import LiftedChains

VALIDATION_COUNT, PILOT_DRAW_COUNT = 64, 32
BOUNDARY_DRAW_COUNT = 400  # near which failures of the full model are sought
MAX_TESTED_FAILURES = 128  # failures of the full model at which the reduced one is tried
DRAW_STRIDE = 2  # trajectories between draws that are to be about independent
# From this ESS, a cheap model runs more chains, because Python overhead dominates a batch.
LARGE_CHAIN_COUNT, LARGE_ESS = 16, 1500


class JointSurrogate:
    """Warmed-up chains on `model`, for the final draws if `is_final`.

    A `likelihood` replaces the posterior's, to allow for the model's error.
    """

    needs_pilot = True

    def __init__(
        self,
        context: InversionContext,
        centred: CentredPosterior,
        model: JointModel,
        *,
        likelihood: Likelihood | None = None,
        choice: Choice | None = None,
        is_final: bool = True,
    ) -> None:
        self.context, self._centred, self.model, self._choice = context, centred, model, choice
        self.posterior, self.modes = posterior, modes = centred
        use_more_chains = (
            not (len(model.mean) or context.problem.forward_model.is_transient)
            and is_final
            and context.ess >= LARGE_ESS
        )
        chain_count = LARGE_CHAIN_COUNT if use_more_chains else CHAIN_COUNT
        context.recorder.start_stage("Building the reduced model")
        self.target = JointTarget.from_model(posterior, model, chain_count, likelihood)
        self._force = None
        if model.gradient_model is not None:
            force = JointTarget.from_model(posterior, model.gradient_model, chain_count, likelihood)
            self._force = replace(force, fallback=self.target)
        self._sampler = KernelSampler(
            context, posterior, self.target, SplitHmc(), self._force, chain_count
        )
        self.chains, self.state = self._sampler.warm_up_chains(
            self.target.project_modes(modes), is_final
        )

    def has_missed_mode(self, report: ValidationReport) -> bool:
        """Return whether `report` shows that the model underweights one of several modes."""
        mode_deviations = report.deviations[-len(self.modes.minima) :]
        return len(mode_deviations) > 1 and bool(
            mode_deviations.max() > report.limits.max_tail_error
        )

    def draw_points(self, count: int) -> tuple[Floats, Floats]:
        """Return `count` nearly independent rows of z, and the reduced misfit at them."""
        steps = DRAW_STRIDE * -(-count // len(self.state.z))
        self.state, block = self.chains.advance_chains(
            self.state, steps, self.context.streams.surrogate
        )
        z, misfit = (
            np.concatenate(array[:, DRAW_STRIDE - 1 :: DRAW_STRIDE].swapaxes(0, 1))
            for array in block[:2]
        )
        return z[:count], misfit[:count]

    def sample_draws(self) -> Trace:
        trace = self._sampler.sample_from_state(self.chains, self.state)
        self.state = self.chains.initialise_state(
            self.state.z
        )  # the kernel may have been tuned again
        return trace

    def _draw_wide_points(self) -> Floats:
        """Return draws of the reduced posterior with half the likelihood's power."""
        target, force = self.target.with_power(0.5), self._force and self._force.with_power(0.5)
        return sample_wide_draws(
            self.chains,
            self.state,
            target,
            force,
            self.context.policy.validation.wide_draw_count,
            self.context.streams.validation,
        )

    def measure_error(self, trace: Trace | None) -> ValidationReport:
        context, cheap_count = self.context, self.context.policy.validation.cheap_draw_count
        context.recorder.start_stage("Checking the reduced model")
        if trace is None:
            draws = self.draw_points(PILOT_DRAW_COUNT)[0]
        else:
            count = cheap_count if is_solve_cheap(context) else VALIDATION_COUNT
            draws = select_validation_draws(context, trace.select_draws(2 * cheap_count), count)
        # The reduced model's own draws cannot reveal a mode that it misses, so the modes are added.
        tail_points = np.vstack([self._draw_wide_points(), self.modes.minima])
        return validate_surrogate(context, self._compute_misfit, draws, tail_points)

    def _compute_misfit(self, z: Floats) -> Floats:
        """Return the reduced misfit at the projections of the rows of `z`."""
        return self.target.compute_misfit(z @ self.target.basis.T)

    def complete_draws(self, trace: Trace, report: ValidationReport) -> Draws:
        basis, values = self.target.basis, self.model.spectra["parameters"] ** 2
        bounds = np.r_[np.cumsum(values[::-1])[::-1], 0] / 2
        subspace = Subspace(len(basis), values, bounds, False, basis, self.context.prior)
        draws = self._build_draws(trace)
        return replace(draws, choice=self._choice, validation=report, subspace=subspace)

    def _build_draws(self, trace: Trace) -> Draws:
        """Return `trace` as exact draws, for which this model made the proposals."""
        modes = self.modes.significant
        return Draws(
            trace,
            self.posterior,
            informed_directions=modes[0].hessian,
            joint_model=self.model,
            warnings=collect_low_rank_mode_warnings(modes, trace),
        )

    def build_corrector(self, report: ValidationReport, is_requested: bool) -> Corrector | None:
        if not report.can_screen(report.limits.get_screening_limit(is_requested)):
            return None
        return Corrector(report.error, self._sample_corrected)

    def with_error_model(self) -> "JointSurrogate":
        """Return chains whose noise includes the model's error; `self` if that does not help."""
        context, evaluator = self.context, self.posterior.evaluator
        context.recorder.start_stage("Checking the reduced model")
        x = context.prior.transform_latent(self.draw_points(PILOT_DRAW_COUNT)[0])
        likelihood = select_error_model(
            context.problem.likelihood,
            evaluator.compute_outputs(x),
            context.build_surrogate_posterior(
                self.model, use_fallback=False
            ).evaluator.compute_outputs(x),
        )
        if likelihood is context.problem.likelihood:
            return self
        return JointSurrogate(
            context, self._centred, self.model, likelihood=likelihood, is_final=False
        )

    def _sample_corrected(self, method: str) -> Draws:
        """Return exact draws by `method`, which is "delayed-acceptance" or "importance"."""
        # The complement moves by as much as changes the log-likelihood by about one.
        correlation = max(0.0, 1 - 0.5 / max(self.model.errors["rank"], 0.1) ** 2)
        lifted_chains = LiftedChains(
            self.chains, self.target.basis, correlation * (method != "importance")
        )
        z = self.target.lift_points(
            self.state.z, self.state.misfit, self.context.streams.surrogate
        )[0]
        self._require_no_failure_boundary(self.draw_points(VALIDATION_COUNT)[0])
        trace = correct_surrogate_chains(
            self.context,
            self.posterior,
            method,
            lifted_chains,
            z,
            DRAW_STRIDE,
            self.modes.minima[0],
        )
        self._require_no_failure_boundary(trace.select_draws(BOUNDARY_DRAW_COUNT))
        return self._build_draws(trace)

    def _require_no_failure_boundary(self, draws: Floats) -> None:
        """Raise `InferenceFailure` if the reduced model fails at a failure near `draws`.

        No point with that projection is ever proposed, though the full model may succeed at some.
        """
        context, basis = self.context, self.target.basis
        nearby_failures = find_nearby_failures(context.prior, context.counter.failures, draws)
        if nearby_failures and len(basis) < context.prior.dim:
            z = context.prior.invert_transform(
                np.array(
                    [
                        failure.x
                        for failure in nearby_failures[
                            :: -(-len(nearby_failures) // MAX_TESTED_FAILURES)
                        ]
                    ]
                )
            )
            if np.isinf(self._compute_misfit(z)).any():
                raise InferenceFailure(
                    "the model fails in part of the posterior, and a subspace cannot follow the "
                    "edge of that part"
                )
