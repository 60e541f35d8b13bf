"""Local Metropolis–Hastings proposals, as pure functions for NumPy and JAX alike."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from retrodict.numerics.arrays import Array, Floats, validate_positive, validate_positive_number
from retrodict.numerics.backend import get_backend
from retrodict.numerics.points import factorise_sample_covariance
from retrodict.probability.joint_prior import JointPrior
from retrodict.sampling.chains import State
from retrodict.sampling.tuning import Tuning

MIN_CURVATURE = 0.05  # of `StretchedGaussian`, relative to the posterior's


class Proposal(ABC):
    """A rule that proposes a point from a state and standard normal noise of the shape of z."""

    name: ClassVar[str]
    needs_hessian: ClassVar[bool] = False  # then a state's extra is R, with RᵀR = JᵀJ in z

    def select_variant(self, prior: JointPrior, draws: Floats) -> "Proposal":
        """Return the variant of this proposal that suits the approximate posterior `draws`."""
        return self

    def get_coordinates(self, prior: JointPrior, z: Array) -> Array:
        """Return `z` in the coordinates in which the tuning's factor is estimated."""
        return z

    @abstractmethod
    def tuning(self, prior: JointPrior, draws: Floats) -> Tuning:
        """Return the initial tuning, from the approximate posterior `draws`."""

    @abstractmethod
    def propose(self, prior: JointPrior, tuning: Tuning, state: State, noise: Array) -> Array:
        """Return each chain's proposed z, from its `state` and its row of `noise`."""

    @abstractmethod
    def correction(self, prior: JointPrior, tuning: Tuning, old: State, new: State) -> Array:
        """Return log q(old | new) − log q(new | old), for densities in z."""


@dataclass(frozen=True)
class RandomWalk(Proposal):
    """A normal step with the posterior's covariance, estimated in warm-up (Haario et al. 2001).

    Whitening curves a straight ridge near a bound. With `is_natural` the walk is therefore in the
    parameters themselves, or in their logarithms where the prior is logarithmic.
    """

    is_natural: bool = False
    name = "adaptive-metropolis"

    def select_variant(self, prior: JointPrior, draws: Floats) -> "RandomWalk":
        """Return the walk in whose coordinates a normal density fits `draws` better."""

        def compute_cross_entropy(walk: RandomWalk) -> float:
            """Return the cross-entropy of the normal fit in the coordinates of `walk`."""
            log_volume = np.linalg.slogdet(
                factorise_sample_covariance(walk.get_coordinates(prior, draws))
            )[1]
            return float(log_volume - np.mean(walk._compute_log_determinant(prior, draws)))

        # Steps across a bound are rejected, so the gain must exceed a margin.
        gain = compute_cross_entropy(RandomWalk()) - compute_cross_entropy(
            RandomWalk(is_natural=True)
        )
        return RandomWalk(is_natural=gain > 0.05 * prior.dim)

    def get_coordinates(self, prior: JointPrior, z: Array) -> Array:
        if not self.is_natural:
            return z
        xp, x = get_backend(z).xp, prior.transform_latent(z)
        return xp.where(prior.logarithmic_mask, xp.log(x), x)

    def _compute_log_determinant(self, prior: JointPrior, z: Array) -> Array:
        """Return the log-determinant of the Jacobian of `get_coordinates` at `z`."""
        if not self.is_natural:
            return 0.0
        return prior.compute_log_determinant(z) - (
            self.get_coordinates(prior, z) * prior.logarithmic_mask
        ).sum(axis=-1)

    def tuning(self, prior: JointPrior, draws: Floats) -> Tuning:
        factor = factorise_sample_covariance(self.get_coordinates(prior, draws))
        target_acceptance = 0.234 + 0.2 / prior.dim
        return Tuning(factor, 2.38 / np.sqrt(prior.dim), target_acceptance, learns_factor=True)

    def propose(self, prior: JointPrior, tuning: Tuning, state: State, noise: Array) -> Array:
        proposed = self.get_coordinates(prior, state.z) + tuning.step * noise @ tuning.factor.T
        if not self.is_natural:
            return proposed
        xp = get_backend(proposed).xp
        return prior.invert_transform(xp.where(prior.logarithmic_mask, xp.exp(proposed), proposed))

    def correction(self, prior: JointPrior, tuning: Tuning, old: State, new: State) -> Array:
        return self._compute_log_determinant(prior, old.z) - self._compute_log_determinant(
            prior, new.z
        )


@dataclass(frozen=True)
class UniformBox(Proposal):
    """Uniform on a box around the current point (Galbally et al. 2010, eq. 9).

    `widths` gives each parameter's full width, in its own units. By default they are tuned.
    """

    widths: Mapping[str, Any] | None = None
    name = "uniform-box"

    def tuning(self, prior: JointPrior, draws: Floats) -> Tuning:
        if self.widths is None:
            return Tuning(
                prior.transform_latent(draws).std(axis=0),
                6 / np.sqrt(prior.dim),
                target_acceptance=0.15,
            )
        return Tuning(self.validate_widths(prior), 1.0)

    def validate_widths(self, prior: JointPrior) -> Floats:
        """Return `widths` as one flat vector, after validating their names, signs and shapes."""
        assert self.widths is not None
        prior.layout.require_names(self.widths, "widths")
        widths = {
            name: validate_positive(w, f"widths[{name!r}]") for name, w in self.widths.items()
        }
        shapes = prior.layout.shapes
        full_widths = {
            name: w if w.ndim else np.full(shapes[name], w) for name, w in widths.items()
        }
        return prior.layout.pack(full_widths, "widths")

    def propose(self, prior: JointPrior, tuning: Tuning, state: State, noise: Array) -> Array:
        uniform = get_backend(noise).special.ndtr(noise) - 0.5
        return prior.invert_transform(
            prior.transform_latent(state.z) + tuning.step * tuning.factor * uniform
        )

    def correction(self, prior: JointPrior, tuning: Tuning, old: State, new: State) -> Array:
        return prior.compute_log_determinant(old.z) - prior.compute_log_determinant(new.z)


@dataclass(frozen=True)
class StretchedGaussian(Proposal):
    """Normal with covariance step² H⁻¹, where H = JᵀJ/2σ² at the current point (eq. 10, 11).

    Like `UniformBox` it moves in the user's coordinates. By default the step is tuned.
    """

    step: float | None = None
    name = "stretched-gaussian"
    needs_hessian = True

    def __post_init__(self) -> None:
        if self.step is not None:
            validate_positive_number(self.step, "step")

    def tuning(self, prior: JointPrior, draws: Floats) -> Tuning:
        factor = factorise_sample_covariance(prior.transform_latent(draws))
        if self.step is None:
            return Tuning(
                factor, 1.7 / np.sqrt(prior.dim), target_acceptance=0.234 + 0.2 / prior.dim
            )
        return Tuning(factor, float(self.step))

    def _compute_curvature(
        self, prior: JointPrior, tuning: Tuning, state: State
    ) -> tuple[Array, Array]:
        """Return the eigenvalues and eigenvectors of H, in the coordinates x / tuning.factor."""
        xp = get_backend(state.z).xp
        root = state.extra @ xp.linalg.solve(prior.compute_jacobian(state.z), tuning.factor[None])
        values, axes = xp.linalg.eigh(
            xp.nan_to_num(root.swapaxes(1, 2) @ root / 2, posinf=0, neginf=0)
        )
        return xp.maximum(values, MIN_CURVATURE), axes

    def propose(self, prior: JointPrior, tuning: Tuning, state: State, noise: Array) -> Array:
        values, axes = self._compute_curvature(prior, tuning, state)
        move = (axes @ (tuning.step * noise / values**0.5)[..., None])[..., 0] @ tuning.factor.T
        return prior.invert_transform(prior.transform_latent(state.z) + move)

    def correction(self, prior: JointPrior, tuning: Tuning, old: State, new: State) -> Array:
        xp = get_backend(old.z).xp
        new = new._replace(z=xp.where(xp.isfinite(new.misfit)[:, None], new.z, old.z))
        move = xp.linalg.solve(
            tuning.factor, (prior.transform_latent(new.z) - prior.transform_latent(old.z)).T
        ).T

        def compute_log_proposal(origin: State) -> Array:
            """Return the log-density of `move` from `origin`, up to a constant."""
            values, axes = self._compute_curvature(prior, tuning, origin)
            coefficients = (move[:, None] @ axes)[:, 0] / tuning.step
            return (xp.log(values) - values * coefficients**2).sum(axis=1) / 2

        return (
            compute_log_proposal(new)
            - compute_log_proposal(old)
            + prior.compute_log_determinant(old.z)
            - prior.compute_log_determinant(new.z)
        )


PROPOSALS: dict[str, Proposal] = {
    proposal.name: proposal for proposal in (RandomWalk(), UniformBox(), StretchedGaussian())
}
