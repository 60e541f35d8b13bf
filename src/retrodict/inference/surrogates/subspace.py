"""The full model within a parameter subspace, as a `Surrogate`; and `rd.InSubspace`."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from retrodict.errors import InferenceFailure, InputError, require_choice
from retrodict.inference.context import InversionContext
from retrodict.inference.low_rank_modes import CentredPosterior
from retrodict.inference.outcomes import Draws
from retrodict.inference.samplers.low_rank import KERNELS, KernelSampler
from retrodict.inference.summary.warnings import collect_low_rank_mode_warnings
from retrodict.inference.validation import (
    ValidationReport,
    select_validation_draws,
    validate_surrogate,
)
from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Floats, validate_integer
from retrodict.numerics.randomised import Eigenpairs
from retrodict.optimisation.subspace import (
    Subspace,
    compute_finite_gradients,
    compute_kl_bounds,
    compute_mean_hessian,
)
from retrodict.reduction.restricted import RestrictedPosterior
from retrodict.sampling.driver import Trace

HESSIAN_COUNT, GRADIENT_COUNT = 24, 64
# A KL divergence is about half the square of model_error, whose limit is 0.05.
KL_TOLERANCES = (5e-4, 5e-5)


@dataclass(frozen=True)
class InSubspace:
    """A `method` for `invert`: sample in a subspace, and draw the rest from the prior.

    subspace: from `rd.parameter_subspace`. By default one is built to pass the check.
    average: 0 takes the likelihood at the projected point. A larger number averages it over so many
        fixed draws of the complement, at as many times the cost.
    sampler: the kernel that runs in the subspace.
    """

    subspace: Subspace | None = None
    _: KW_ONLY
    average: int = 0
    sampler: str = "split-hmc"

    def __post_init__(self) -> None:
        """Raise `InputError` for an invalid field."""
        if not isinstance(self.subspace, Subspace | None):
            raise InputError(
                f"subspace must come from rd.parameter_subspace, not {self.subspace!r:.80}."
            )
        object.__setattr__(self, "average", validate_integer(self.average, "average", 0, 1000))
        require_choice("sampler", self.sampler, tuple(KERNELS))

    def require_layout(self, layout: Layout) -> None:
        """Raise `InputError` if `subspace` was built for parameters other than `layout`."""
        if self.subspace is not None and self.subspace.prior.layout != layout:
            raise InputError("The subspace was built for other parameters than this problem's.")


PROJECTIONS = {"subspace": InSubspace(), "subspace-averaged": InSubspace(average=8)}


@dataclass(frozen=True)
class _SubspaceSurrogate:
    """The posterior restricted to `subspace`, which was built on the rows of z in `pilot_draws`."""

    context: InversionContext
    centred: CentredPosterior
    subspace: Subspace
    target: RestrictedPosterior
    kernel: str
    pilot_draws: Floats
    needs_pilot = False

    def sample_draws(self) -> Trace:
        sampler = KernelSampler(
            self.context, self.centred.posterior, self.target, KERNELS[self.kernel]
        )
        return sampler.sample_from_modes(self.target.project_modes(self.centred.modes))

    def measure_error(self, trace: Trace | None) -> ValidationReport:
        """Return the error at draws, at wider draws, and at the modes, which draws may miss.

        The wider draws have the spread that half the likelihood's power would give a Gaussian.
        """
        context, basis, limits = self.context, self.target.basis, self.context.policy.validation
        draws = trace.select_draws(2 * limits.cheap_draw_count) if trace else self.pilot_draws
        z = select_validation_draws(context, draws, limits.cheap_draw_count)
        offsets = (z - z.mean(axis=0)) @ basis.T
        scale_factors = np.sqrt(2 / (1 + np.minimum(offsets.var(axis=0), 1)))
        count = limits.wide_draw_count
        wide_draws = z[:count] + (offsets[:count] * (scale_factors - 1)) @ basis
        return validate_surrogate(
            context,
            lambda z: self.target.compute_misfit(z @ basis.T),
            z,
            np.vstack([wide_draws, self.centred.modes.minima]),
            stage="Checking the subspace",
        )

    def complete_draws(self, trace: Trace, report: ValidationReport) -> Draws:
        subspace, (posterior, modes) = self.subspace, self.centred
        return Draws(
            trace,
            posterior,
            validation=report,
            informed_directions=Eigenpairs(subspace.eigenvalues[: subspace.rank], subspace.basis),
            subspace=subspace,
            warnings=collect_low_rank_mode_warnings(modes.significant, trace),
        )

    def build_corrector(self, report: ValidationReport, is_requested: bool) -> None:
        """Return None, because a step costs as much as one of the full posterior."""


class SubspaceBuilder:
    """The user's subspace, or else likelihood-informed ones with each of `KL_TOLERANCES`."""

    screening_error = np.inf

    def __init__(
        self, context: InversionContext, centred: CentredPosterior, options: InSubspace
    ) -> None:
        self._context, self._centred, self._options = context, centred, options
        self._tolerances = iter(KL_TOLERANCES)
        self.max_rounds = 1 if options.subspace else len(KL_TOLERANCES)
        self.description = "The subspace"

    def build_surrogate(self) -> _SubspaceSurrogate:
        """Return the surrogate built on draws of the Laplace approximations."""
        modes, rng = self._centred.modes.significant, self._context.streams.surrogate
        draws_per_mode = -(-(HESSIAN_COUNT + GRADIENT_COUNT) // len(modes))
        return self._restrict_posterior(
            np.vstack([mode.laplace.sample(draws_per_mode, rng) for mode in modes])
        )

    def refine_surrogate(self, report: ValidationReport | None) -> _SubspaceSurrogate:
        """Return a larger subspace, built on the draws of `report` unless they may lack a mode."""
        if report is None or len(self._centred.modes.significant) > 1:
            return self.build_surrogate()
        return self._restrict_posterior(report.z[: HESSIAN_COUNT + GRADIENT_COUNT])

    def _restrict_posterior(self, draws: Floats) -> _SubspaceSurrogate:
        """Return the surrogate on the user's subspace, or on one fitted to the rows of `draws`."""
        context, options = self._context, self._options
        subspace = options.subspace or self._fit_subspace(draws, next(self._tolerances))
        self.description = f"A subspace of {subspace.rank} directions"
        target = RestrictedPosterior.from_basis(
            self._centred.posterior, subspace.basis, options.average, context.streams.surrogate
        )
        return _SubspaceSurrogate(context, self._centred, subspace, target, options.sampler, draws)

    def _fit_subspace(self, draws: Floats, tolerance: float) -> Subspace:
        """Return the likelihood-informed subspace over `draws`, with a KL bound of `tolerance`."""
        self._context.recorder.start_stage("Finding the subspace")
        posterior, rng = self._centred.posterior, self._context.streams.surrogate
        draws = rng.permutation(draws)
        values, vectors = compute_mean_hessian(posterior, draws[:HESSIAN_COUNT], rng)
        gradients = compute_finite_gradients(posterior, draws[HESSIAN_COUNT:])
        if not len(values) or not len(gradients):
            raise InferenceFailure(
                "the model's derivatives are zero near its best fit, so there is no subspace"
            )
        bounds = compute_kl_bounds(vectors, gradients)
        subspace = Subspace(len(values), values, bounds, False, vectors, posterior.prior)
        return subspace.within(tolerance)
