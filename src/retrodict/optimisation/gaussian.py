"""The public view of a low-rank Gaussian: its pointwise moments and draws, by parameter."""

from functools import cached_property
from typing import Any

import numpy as np

from retrodict.errors import InputError, convert_errors, require_choice
from retrodict.numerics.arrays import Floats, validate_integer
from retrodict.numerics.randomised import estimate_row_norms
from retrodict.numerics.resource_limits import require_allocation
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.lowrank import LowRankGaussian

MAX_COVARIANCE_SIZE = 10_000  # values of a parameter whose covariance is formed


class Gaussian:
    """A Gaussian approximation of a posterior, which differs from the prior only in a subspace.

    `parameters` is its centre, and `sample` its draws, in the user's units. The moments are those
    of the natural logarithm where a prior is logarithmic. Under any prior that is not normal in
    those coordinates, or that has parents, they are linearised about the centre.
    """

    def __init__(self, prior: JointPrior, whitened: LowRankGaussian, full_solves: int = 0) -> None:
        """Wrap `whitened`, a Gaussian in the z of `prior` that cost `full_solves` solves."""
        self._prior, self._whitened, self.full_solves = prior, whitened, full_solves
        self._x = prior.transform_latent(whitened.mean)
        self._linearisation = prior.linearise_natural(whitened.mean)

    def _unpack_values(self, x: Floats) -> dict[str, Any]:
        """Return the flat vector `x` by parameter name, with scalars as floats."""
        return {k: v if v.ndim else float(v) for k, v in self._prior.layout.unpack(x).items()}

    def __repr__(self) -> str:
        """Return the number of unknowns and the rank."""
        return f"<Gaussian in {self._prior.dim:,} unknowns, of rank {len(self.eigenvalues)}>"

    @property
    def parameters(self) -> dict[str, Any]:
        """The centre, by parameter name, in the user's units."""
        return self._unpack_values(self._x.copy())

    @property
    def mean(self) -> dict[str, Any]:
        """The mean by parameter name; of the logarithm where a prior is logarithmic."""
        return self._unpack_values(self._prior.to_natural(self._x))

    @property
    def eigenvalues(self) -> Floats:
        """For each direction of the subspace, the precision that the data add, over the prior's."""
        return self._whitened.scales**-2 - 1

    @cached_property
    def _variances(self) -> tuple[Floats, Floats]:
        """The pointwise variances from the subspace and from its complement."""
        prior, whitened = self._prior, self._whitened
        scales, apply_root, apply_root_transposed = self._linearisation
        subspace_variance = whitened.scales**2 @ apply_root(whitened.basis) ** 2
        complement_sd: Floats = np.zeros(prior.dim)
        if len(whitened.scales) < prior.dim:
            complement_sd = estimate_row_norms(
                lambda columns: apply_root(whitened.scale_rows(columns.T, 0.0)).T,
                lambda columns: whitened.scale_rows(apply_root_transposed(columns.T), 0.0).T,
                prior.dim,
            )
        return scales**2 * subspace_variance, (scales * complement_sd) ** 2

    @property
    def subspace_variance(self) -> dict[str, Any]:
        """The pointwise variance within the subspace, by parameter name."""
        return self._unpack_values(self._variances[0].copy())

    @property
    def complement_variance(self) -> dict[str, Any]:
        """The prior's pointwise variance in the complement of the subspace."""
        return self._unpack_values(self._variances[1].copy())

    @property
    def variance(self) -> dict[str, Any]:
        """The pointwise variance, by parameter name."""
        return self._unpack_values(np.add(*self._variances))

    @property
    def sd(self) -> dict[str, Any]:
        """The pointwise standard deviation, by parameter name."""
        return self._unpack_values(np.sqrt(np.add(*self._variances)))

    def covariance(self, name: str) -> Floats:
        """Return the dense covariance matrix of the flattened parameter `name`."""
        prior, whitened = self._prior, self._whitened
        require_choice("parameter", name, prior.layout.shapes)
        entries = prior.layout.slices[name]
        if (size := entries.stop - entries.start) > MAX_COVARIANCE_SIZE:
            raise InputError(
                f"{name!r} has {size:,} values, and a dense covariance is limited to "
                f"{MAX_COVARIANCE_SIZE:,}. Use .variance or .sample."
            )
        rows = self._linearisation.apply_adjoint(np.eye(size, prior.dim, entries.start))
        root = whitened.scale_rows(rows, whitened.scales)
        return root @ root.T

    @convert_errors
    def sample(self, count: int = 1, seed: int | None = None) -> dict[str, Floats]:
        """Return {name: draws}, with `count` draws along the first axis."""
        count = validate_integer(count, "count")
        require_allocation(32 * count * self._prior.dim, f"count={count:,}", "Take fewer draws.")
        z = self._whitened.sample(count, np.random.default_rng(seed))
        return self._prior.layout.unpack_rows(self._prior.transform_latent(z))
