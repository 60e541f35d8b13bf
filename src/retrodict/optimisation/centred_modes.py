"""The posterior of a hierarchy in partially centred coordinates w, and the search for its mode.

The mode in z lies at far too large a scale of the children, since it ignores the volume that they
occupy. The mode in w is close to that of the parents' marginal posterior.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

from retrodict.evaluation.posterior import Posterior
from retrodict.evaluation.target import Target
from retrodict.numerics.arrays import Flags, Floats
from retrodict.numerics.randomised import Eigenpairs
from retrodict.optimisation.lowrank_modes import PosteriorMode
from retrodict.probability.centring import Centring
from retrodict.probability.residual_likelihood import compute_half_square

MAX_ITERATIONS, ENERGY_TOLERANCE = 100, 1e-3
STEP_LENGTH_BATCHES = 0.5 ** np.arange(24).reshape(-1, 3)
MAX_PARENT_STEP = 1.5  # in w, since the linearisation in a scale soon fails
MIN_LOG_EIGENVALUE = 0.1  # in magnitude, of a direction that the Laplace approximation keeps


@dataclass(frozen=True, eq=False)
class CentredTarget:
    """The `Target` of w, where z(w) has the density `inner`."""

    inner: Target
    centring: Centring

    @property
    def dim(self) -> int:
        return self.inner.dim

    @staticmethod
    def _compute_misfit_offset(w: Floats, z: Floats, log_sd: Floats) -> Floats:
        """Return the misfit in `w` minus that in `z`; infinite where `z` is not finite."""
        offset = compute_half_square(z) - compute_half_square(w) - log_sd.sum(axis=-1)
        return np.where(np.isfinite(offset), offset, np.inf)

    def compute_misfit(self, w: Floats) -> Floats:
        z, _, log_sd = self.centring.transform_centred(w)
        return self.inner.compute_misfit(z) + self._compute_misfit_offset(w, z, log_sd)

    def compute_gradients(self, w: Floats) -> tuple[Floats, Floats]:
        z, x, log_sd = self.centring.transform_centred(w)
        misfit, gradient = self.inner.compute_gradients(z)
        gradient = self.centring.transform_gradient(z, x, gradient + z, -1.0) - w
        return misfit + self._compute_misfit_offset(w, z, log_sd), gradient

    def lift_points(
        self, w: Floats, misfit: Floats, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        z, _, log_sd = self.centring.transform_centred(w)
        return self.inner.lift_points(z, misfit - self._compute_misfit_offset(w, z, log_sd), rng)


class CentredMode(NamedTuple):
    """A point, with the coordinates w and the Gauss–Newton model that are anchored at it."""

    z: Floats
    w: Floats
    centring: Centring
    observed_mask: Flags  # of the entries that the data inform directly, not through children
    log_sd: Floats  # (dim,): the diagonal of log dz/dw
    energy: float  # in w
    gradient: Floats
    hessian: Floats
    is_converged: bool = False

    def to_low_rank(self) -> PosteriorMode:
        """Return the mode in w, with the directions in which the Hessian is not the identity."""
        values, vectors = np.linalg.eigh(self.hessian)
        values, vectors = np.maximum(values[::-1], 1e-14 * values[-1]), vectors.T[::-1]
        kept_mask = np.abs(np.log(values)) > MIN_LOG_EIGENVALUE
        hessian = Eigenpairs(values[kept_mask] - 1, vectors[kept_mask])
        return PosteriorMode(self.w, self.energy, hessian)

    def compute_separation(self, z: Floats) -> float:
        """Return the squared distance to `z`, in the Laplace approximation's sds."""
        offset = self.centring.invert_transform(z) - self.w
        return float(offset @ self.hessian @ offset)


def _anchor_coordinates(
    posterior: Posterior, z: Floats, steps: Floats | None
) -> tuple[CentredMode | None, Floats]:
    """Return the model anchored at `z`, or None if the model fails there; and the next `steps`."""
    prior, x = posterior.prior, posterior.prior.transform_latent(z)
    (misfit,), (root,), (offset,), steps = posterior.linearise_misfit(z[None], steps)
    jacobian = prior.linearise_transform(z, x).apply_adjoint(np.eye(len(z)))
    if not (np.isfinite(misfit + jacobian.sum()) and jacobian.diagonal().all()):
        return None, steps
    x_root = np.linalg.solve(jacobian.T, root.T).T
    precision = np.sum(x_root**2, axis=0)
    centring = Centring.from_misfit(prior, z, offset @ x_root, precision)
    w = centring.invert_transform(z)
    log_sd = centring.transform_centred(w)[2]
    factor = centring.transform_gradient(z, x, np.vstack([root, np.eye(len(z))]))
    gradient = centring.transform_gradient(z, x, offset @ root + z, -1.0)
    energy = float(misfit + compute_half_square(z) - log_sd.sum())
    observed_mask = precision * jacobian.diagonal() ** 2 > 1
    point = CentredMode(z, w, centring, observed_mask, log_sd, energy, gradient, factor.T @ factor)
    return (point if np.isfinite(point.hessian.sum() + gradient.sum()) else None), steps


def descend_centred(posterior: Posterior, z: Floats) -> CentredMode | None:
    """Return the mode that Gauss–Newton steps in w reach from `z`; None if the model fails at `z`.

    The coordinates are anchored anew at every iterate.
    """
    parents = {parent for prior in posterior.prior.priors.values() for parent in prior.parents}
    parent_entries = posterior.prior.layout.get_entries(parents)
    point, steps = _anchor_coordinates(posterior, z, None)
    for _ in range(MAX_ITERATIONS):
        if point is None:
            break
        try:
            factor = scipy.linalg.cho_factor(point.hessian, check_finite=False)
        except np.linalg.LinAlgError:
            break
        step = -scipy.linalg.cho_solve(factor, point.gradient)
        if -step @ point.gradient < ENERGY_TOLERANCE:
            return point._replace(is_converged=True)
        parent_steps = np.abs(point.centring.transform_centred(point.w + 1e-6 * step)[0] - point.z)
        step /= max(1, 1e6 * parent_steps[parent_entries].max() / MAX_PARENT_STEP)
        target = CentredTarget(posterior, point.centring)
        for lengths in STEP_LENGTH_BATCHES:
            trials = point.w + lengths[:, None] * step
            energies = target.compute_misfit(trials) + compute_half_square(trials)
            if energies.min() < point.energy:
                break
        else:  # the derivatives are no more accurate than this
            return point._replace(is_converged=True)
        z = point.centring.transform_centred(trials[energies.argmin()])[0]
        following, steps = _anchor_coordinates(posterior, z, steps)
        if following is None:
            break
        point = following
    return point
