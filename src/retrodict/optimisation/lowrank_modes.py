"""Modes among many unknowns, each with a low-rank Laplace approximation."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import starmap
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from retrodict.evaluation.audit import require_response
from retrodict.evaluation.executors.dispatch import TaskDispatcher
from retrodict.evaluation.point_linearisation import PointLinearisation
from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Floats
from retrodict.numerics.randomised import Eigenpairs
from retrodict.optimisation.modes import Modes
from retrodict.probability.lowrank import LowRankGaussian, compute_max_rank
from retrodict.storage.checkpoint import compute_digest

START_COUNT, MAX_LOWRANK_MODES = 8, 8
MIN_EIGENVALUE = 0.01  # a smaller eigenvalue narrows its direction by under 0.5%


@dataclass(frozen=True, eq=False)
class PosteriorMode:
    """A minimum of the energy, and the eigenpairs of the misfit's Gauss–Newton Hessian there."""

    z: Floats
    energy: float
    hessian: Eigenpairs

    @cached_property
    def laplace(self) -> LowRankGaussian:
        """The Laplace approximation at `z`."""
        return LowRankGaussian.from_hessian(self.z, self.hessian)

    @property
    def log_mass(self) -> float:
        """The unnormalised log-mass under the Laplace approximation."""
        return self.laplace.log_volume - self.energy


class PosteriorModes(NamedTuple):
    """The result of a mode search, in low-rank form."""

    significant: list[PosteriorMode]  # in order of decreasing mass
    # Whether more starts kept finding better fits or other significant modes.
    search_incomplete: bool = False
    # The minima that appear connected to a significant mode.
    secondary_minima: tuple[PosteriorMode, ...] = ()

    @property
    def minima(self) -> Floats:
        """The z of the modes and then of the secondary minima; an approximation must keep all."""
        return np.array([mode.z for mode in (*self.significant, *self.secondary_minima)])

    @classmethod
    def from_dense(cls, modes: Modes) -> "PosteriorModes":
        """Return the significant `modes` of a dense search in low-rank form, with NaN energies."""
        lowrank_modes, mixture = [], modes.laplace
        for z, factor in zip(modes.significant, mixture.factors, strict=False):
            gaussian = LowRankGaussian.from_covariance(z, np.eye(len(z)), factor)
            values = np.maximum(gaussian.scales**-2 - 1, 0)
            lowrank_modes.append(
                PosteriorMode(
                    z, np.nan, Eigenpairs(values, gaussian.basis).take_above(MIN_EIGENVALUE)
                )
            )
        return cls(lowrank_modes, modes.search_incomplete)


def _compute_hessian_arrays(
    posterior: Posterior, min_eigenvalue: float, item: tuple[Floats, int]
) -> tuple[Floats, Floats]:
    """Return the Hessian's eigenvalues and eigenvectors for `item`, a pair (z, seed)."""
    z, seed = item
    if (linearisation := PointLinearisation.from_point(posterior, z)) is None:
        return np.empty(0), np.empty((0, len(z)))
    values, vectors = linearisation.compute_eigenpairs(
        np.random.default_rng(seed), min_eigenvalue, compute_max_rank(len(z))
    )
    return values.copy(), np.ascontiguousarray(vectors)  # the checkpoint's memory layout


def _build_hessian_task(
    z: Floats, rng: np.random.Generator, min_eigenvalue: float
) -> tuple[bytes, tuple[Floats, int]]:
    """Return the checkpoint key and the item (z, seed) for the Hessian at `z`."""
    seed = int(rng.integers(2**63))
    return compute_digest(f"hessian {min_eigenvalue} {seed}", z), (z, seed)


def compute_hessian(
    posterior: Posterior,
    z: Floats,
    rng: np.random.Generator,
    min_eigenvalue: float = MIN_EIGENVALUE,
) -> Eigenpairs:
    """Return the eigenpairs of the misfit's Gauss–Newton Hessian at `z`; none on failure."""
    key, item = _build_hessian_task(z, rng, min_eigenvalue)
    return Eigenpairs(
        *posterior.evaluator.run_stage(
            key, partial(_compute_hessian_arrays, posterior, min_eigenvalue, item)
        )
    )


def compute_hessians(
    posterior: Posterior, z: Floats, rng: np.random.Generator, min_eigenvalue: float
) -> Iterator[Eigenpairs]:
    """Return an iterator over the Hessians at the rows of `z`. Each row is one worker task."""
    keys, items = zip(
        *(_build_hessian_task(point, rng, min_eigenvalue) for point in z), strict=True
    )
    dispatcher = TaskDispatcher(
        posterior.evaluator, "hessians", partial(_compute_hessian_arrays, posterior, min_eigenvalue)
    )
    return starmap(Eigenpairs, dispatcher.iter_stages(keys, items, posterior.is_portable))


def sample_stratified(count: int, dim: int, rng: np.random.Generator) -> Floats:
    """Return normal draws, shape (count, dim), that form a Latin hypercube with their negatives."""
    strata = rng.permuted(np.tile(np.arange(count), (dim, 1)), axis=1).T
    tail = np.maximum((strata + rng.random(strata.shape)) / (2 * count), 1e-9)
    return rng.choice([-1, 1], strata.shape) * ndtri(tail)


def sample_valid_points(posterior: Posterior, count: int, rng: np.random.Generator) -> Floats:
    """Return up to `count` prior draws at which the model succeeds, drawn in antithetic pairs.

    If too few succeed, later draws are scaled towards the prior's centre.
    """
    valid_points = np.empty((0, posterior.dim))
    for attempt, scale in enumerate([1, 1, 1, 1, 0.5, 0.5, 0.25, 0.1], 1):
        half = scale * sample_stratified(-(-count // 2), posterior.dim, rng)
        z = np.stack([half, -half], axis=1).reshape(-1, posterior.dim)
        misfit = posterior.compute_misfit(z)
        if attempt == 1 and np.ptp(misfit) == 0:
            require_response(posterior, z, misfit)
        if len(valid_points := np.vstack([valid_points, z[np.isfinite(misfit)]])) >= count:
            break
    return valid_points[:count]
