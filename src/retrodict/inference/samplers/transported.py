"""Warm-up and sampling in the partially centred coordinates of a field hierarchy."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.inference.hyperparameter_fit import HyperparameterFit
from retrodict.inference.samplers.low_rank import KernelSampler
from retrodict.inference.strategies.collapsed import build_axes
from retrodict.inference.transport_choice import TransportPilot
from retrodict.numerics.arrays import Floats
from retrodict.numerics.points import factorise_sample_covariance
from retrodict.numerics.randomised import Eigenpairs
from retrodict.optimisation.lowrank_modes import MIN_EIGENVALUE, PosteriorMode, PosteriorModes
from retrodict.optimisation.subspace import compute_mean_hessian
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.probability.mixture import Mixture
from retrodict.sampling.amis import AmisResult
from retrodict.sampling.driver import Trace
from retrodict.sampling.kernels.marginal_jump import MarginalJumpKernel
from retrodict.sampling.kernels.split_hmc import SplitHmc
from retrodict.sampling.kernels.transported_pcn import TransportedPcn
from retrodict.sampling.transport import TransportedTarget
from retrodict.sampling.transported_warm_up import (
    TransportedAdaptation,
    TransportedChains,
    initialise_tuning,
)
from retrodict.sampling.warm_up import run_warm_up

PCN_CHAIN_COUNT = 8
MAX_SCALAR_AXES, MAX_FITTED_AXES = 12, 24  # of the reference of pCN
# The moves in one step, relative to those for an effective draw: without screening, and with it.
MOVE_FRACTION, SCREENED_MOVE_FRACTION = 0.5, 2.0
MAX_MOVE_COUNT = 64
# Chains count as stalled if an effective draw takes both more steps and more moves than these.
MAX_STEP_TAU, MAX_MOVE_TAU = 50.0, 1000.0


@dataclass(frozen=True, eq=False)
class TransportedSampler:
    """Samples the posterior of `fit`.

    `marginal` is a proposal for the approximate marginal of the hyperparameters, and `latent` are
    its draws. Further chains start at `other_minima`, rows of the frozen posterior's z.
    """

    context: InversionContext
    fit: HyperparameterFit
    marginal: AmisResult
    latent: Floats
    other_minima: Floats

    @property
    def _marginal_proposal(self) -> Mixture:
        """The proposal of `marginal`, which is a mixture since its model is no emulator."""
        assert isinstance(self.marginal.proposal, Mixture)
        return self.marginal.proposal

    @cached_property
    def _linear_target(self) -> TransportedTarget:
        return self.fit.build_target()

    @cached_property
    def _reference(self) -> LowRankGaussian:
        """The Gaussian approximation in y."""
        target = self._linear_target
        axes = build_axes(target.latent_indices, target.dim)
        root = factorise_sample_covariance(self.latent)
        return LowRankGaussian.from_covariance(self.latent.mean(axis=0) @ axes, axes, root)

    def _pad_rows(self, rows: Floats) -> Floats:
        """Return `rows` of z with zeros for the noise levels, so that they are as long as y."""
        return np.pad(rows, [(0, 0), (0, self._linear_target.dim - rows.shape[1])])

    @property
    def _minimum_starts(self) -> Floats:
        """z at `other_minima`, followed by the noise levels, at the reference hyperparameters."""
        starts = self._pad_rows(self.other_minima)
        starts[:, self._linear_target.latent_indices] = self.fit.laplace.reference
        return starts

    def sample_by_hmc(self) -> Trace:
        """Return draws by split HMC in the linear transport."""
        target, reference = self._linear_target, self._reference
        hessian = Eigenpairs(reference.scales**-2 - 1, reference.basis)
        mode = PosteriorMode(reference.mean, np.nan, hessian)
        minima = tuple(replace(mode, z=y) for y in target.map_to_y(self._minimum_starts))
        kernel = MarginalJumpKernel(SplitHmc(), self._marginal_proposal, target.latent_indices)
        sampler = KernelSampler(
            self.context, self.fit.posterior, target, kernel, curvature=self._compute_curvature
        )
        return sampler.sample_from_modes(PosteriorModes([mode], secondary_minima=minima))

    def _compute_curvature(self, y: Floats) -> Eigenpairs:
        """Return the eigenpairs of the misfit's mean Gauss–Newton Hessian in y, over the rows `y`.

        The first are those of the hyperparameters' marginal. The others, which may be negative, are
        what the linearisation does not already account for.
        """
        context, fit, reference = self.context, self.fit, self._reference
        x = context.prior.to_invertible().transform_latent(self._linear_target.map_to_z(y))
        z = fit.frozen.prior.to_invertible().invert_transform(x)
        root = compute_mean_hessian(fit.frozen, z, context.streams.sampling).root
        root[:, fit.laplace.hierarchy.hyperparameter_indices] = 0
        laplace = LowRankGaussian.from_hessian(fit.z, fit.laplace.hessian)
        root = laplace.scale_rows(root, laplace.scales)
        contraction = np.sqrt(1 - laplace.scales**2)[:, None] * laplace.basis
        _, singular_values, basis = np.linalg.svd(np.vstack([contraction, root]), False)
        basis = basis[singular_values**2 > MIN_EIGENVALUE]
        added, removed = root @ basis.T, contraction @ basis.T
        values, vectors = np.linalg.eigh(added.T @ added - removed.T @ removed)
        values = np.maximum(values, MIN_EIGENVALUE - 1)
        order = np.argsort(-np.abs(np.log1p(values)))
        return Eigenpairs(
            np.r_[reference.scales**-2 - 1, values[order]],
            np.vstack([reference.basis, self._pad_rows(vectors.T[order] @ basis)]),
        )

    def sample_by_pcn(
        self, pilot: TransportPilot, surrogate: Posterior | None = None, max_tau: float = np.inf
    ) -> Trace:
        """Return draws by pCN in the transport of `pilot`, whose model is any `surrogate`.

        Raises `InferenceFailure` if the warm-up needs over `max_tau` moves for an effective draw.
        """
        context, full, target = self.context, self.fit.posterior, pilot.target
        context.recorder.start_stage("Warming up")
        axes = self._select_axes()
        tuning = initialise_tuning(self._reference, axes, self._marginal_proposal)
        chains = TransportedChains(
            TransportedPcn(target), surrogate or full, tuning, full.evaluator
        )
        adaptation = TransportedAdaptation(chains, target.latent_indices, self.marginal.fit, axes)
        z = self._select_starts(pilot)
        state = run_warm_up(chains, z, adaptation, context.streams.sampling)
        if adaptation.tau > max_tau:
            raise InferenceFailure(f"pcn needs {adaptation.tau:.0f} moves for an effective draw")
        fraction = SCREENED_MOVE_FRACTION if surrogate else MOVE_FRACTION
        move_count = int(min(np.ceil(fraction * adaptation.tau), MAX_MOVE_COUNT))
        chains.tuning = replace(chains.tuning, move_count=move_count)
        chains.max_tau = max(MAX_STEP_TAU, MAX_MOVE_TAU / move_count)
        if surrogate:
            chains.kernel, chains.target = TransportedPcn(target, is_screened=True), full
            state = chains.initialise_state(state.z)
            if not np.isfinite(state.misfit).all():
                raise InferenceFailure("the full model fails at a draw of the approximation")
            state = chains.run_steps(state, 4, context.streams.sampling)[0]
        return KernelSampler(context, full, full, chains.kernel).sample_from_state(chains, state)

    def _select_starts(self, pilot: TransportPilot) -> Floats:
        """Return rows of z: the draws of `pilot` with the smallest errors, and the other minima."""
        size, y = self.context.prior.dim, pilot.y.copy()
        y[:, size:] = self._reference.mean[size:]  # where the kernel puts the noise levels
        misfit, z, _ = pilot.target.evaluate_points(y[: 2 * PCN_CHAIN_COUNT])
        z = np.vstack([z[np.isfinite(misfit)], self.fit.z])
        return np.vstack([np.resize(z, (PCN_CHAIN_COUNT, size)), self._minimum_starts[:, :size]])

    def _select_axes(self) -> Floats:
        """Return orthonormal rows in y: the scalars, and then the most informed directions."""
        laplace = self.fit.laplace
        scalars = build_axes(laplace.hierarchy.other_indices[:MAX_SCALAR_AXES], len(self.fit.z))
        informed = laplace.hessian.take_above(MIN_EIGENVALUE).vectors
        rows = np.vstack([scalars, informed if len(informed) else laplace.hessian.vectors])
        _, singular_values, axes = np.linalg.svd(rows[:MAX_FITTED_AXES], full_matrices=False)
        return self._pad_rows(axes[singular_values > 1e-6])
