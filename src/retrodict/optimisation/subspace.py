"""Parameter subspaces: the leading eigenvectors of E[G(z)] under a reference distribution.

G is the misfit's Gauss–Newton Hessian, the square of its gradient, or the square of the parameters.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Self

import numpy as np

from retrodict.errors import InputError
from retrodict.evaluation.posterior import Posterior
from retrodict.numerics import randomised
from retrodict.numerics.arrays import Floats, compute_triangular_factor, validate_integer
from retrodict.numerics.randomised import Eigenpairs
from retrodict.optimisation.gaussian import Gaussian
from retrodict.optimisation.lowrank_modes import compute_hessians
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.lowrank import LowRankGaussian, compute_max_rank
from retrodict.storage.checkpoint import compute_digest
from retrodict.storage.scratch import MAX_CHUNK_ELEMENTS

SUBSPACE_KINDS = ("likelihood-informed", "active", "karhunen-loeve")
MIN_EIGENVALUE = 1e-6  # smaller eigenvalues add a negligible KL divergence
MAX_KL_MODES = 400  # Karhunen–Loève modes, unless a higher rank is requested


def compute_mean_hessian(
    posterior: Posterior,
    z: Floats,
    rng: np.random.Generator,
    min_eigenvalue: float = MIN_EIGENVALUE,
) -> Eigenpairs:
    """Return the eigenpairs of the mean Gauss–Newton Hessian over the rows of `z`.

    They span the likelihood-informed subspace (Cui et al. 2014).
    """
    roots = (hessian.root for hessian in compute_hessians(posterior, z, rng, min_eigenvalue))
    return randomised.compute_mean_eigenpairs(
        roots, len(z), min_eigenvalue, compute_max_rank(posterior.dim)
    )


def compute_finite_gradients(posterior: Posterior, z: Floats) -> Floats:
    """Return the misfit's gradients at those rows of `z` where they are finite."""
    gradients = posterior.evaluator.run_stage(
        compute_digest("gradients", z), lambda: posterior.compute_gradients(z)
    )[1]
    return gradients[np.isfinite(gradients).all(axis=1)]


def compute_karhunen_loeve(
    prior: JointPrior, reference: LowRankGaussian | Floats, rng: np.random.Generator, max_rank: int
) -> Eigenpairs:
    """Return up to `max_rank` principal components of the parameters, as directions in z.

    `reference` is a Gaussian or rows of draws. A field's values are weighted by their mesh volumes,
    and several parameters are weighted equally.
    """
    apply_covariance: Callable[[Floats], Floats]
    if isinstance(gaussian := reference, LowRankGaussian):
        centre = gaussian.mean
        apply_covariance = lambda rows: gaussian.scale_rows(rows, gaussian.scales**2)  # noqa: E731
    else:
        centre = gaussian.mean(axis=0)
        deviations = (gaussian - centre) / np.sqrt(len(gaussian))
        apply_covariance = lambda rows: rows @ deviations.T @ deviations  # noqa: E731
    scales, apply_root, apply_root_transposed = prior.linearise_natural(centre)
    weights = scales * np.sqrt(prior.volumes)
    if len(prior.layout.items) > 1:
        mean_squares = np.mean((weights * apply_root(rng.standard_normal((64, prior.dim)))) ** 2, 0)
        for entries in prior.layout.slices.values():
            weights[entries] /= np.sqrt(mean_squares[entries].sum())

    def map_to_z(rows: Floats) -> Floats:
        """Return the covariance in z applied to the weighted parameter directions `rows`."""
        return apply_covariance(apply_root_transposed(weights * rows))

    values, vectors = randomised.compute_eigenpairs(
        lambda rows: weights * apply_root(map_to_z(rows)), prior.dim, rng, 0.0, max_rank
    )
    return Eigenpairs(values, np.linalg.qr(map_to_z(vectors).T)[0].T)


def compute_directions(
    posterior: Posterior,
    kind: str,
    reference: LowRankGaussian | Floats,
    count: int,
    rank: int,
    rng: np.random.Generator,
) -> Eigenpairs:
    """Return the eigenpairs of the subspace `kind`, from `count` points of `reference`.

    `reference` is a Gaussian or rows of draws.
    """
    max_rank = compute_max_rank(posterior.dim)
    if kind == "karhunen-loeve":
        return compute_karhunen_loeve(
            posterior.prior, reference, rng, min(max_rank, max(rank, MAX_KL_MODES))
        )
    if isinstance(reference, LowRankGaussian):
        z = reference.sample(count, rng)
    else:
        z = reference[rng.permutation(len(reference))[:count]]
    if kind == "likelihood-informed":
        return compute_mean_hessian(posterior, z, rng)
    gradients = compute_finite_gradients(posterior, z)
    return randomised.compute_mean_eigenpairs(
        [gradients], max(len(gradients), 1), MIN_EIGENVALUE, max_rank
    )


def compute_kl_bounds(basis: Floats, gradients: Floats) -> Floats:
    """Return ½ E‖(I − P) ∇log L‖² for P on the first 0, 1, 2, … rows of `basis`.

    These bound the KL divergence (Zahm et al. 2022).
    """
    coefficients = gradients @ basis.T
    complement_squares = np.sum((gradients - coefficients @ basis) ** 2)
    return np.cumsum(np.r_[complement_squares, (coefficients**2).sum(axis=0)[::-1]])[::-1] / (
        2 * len(gradients)
    )


@dataclass(frozen=True, eq=False)
class Subspace:
    """The first `rank` of some directions in parameter space, the most important first.

    `bounds[r]` bounds the KL divergence from the posterior to its approximation of rank r, in which
    the likelihood is averaged over the other directions. That holds if `certified`: it was
    estimated on posterior draws. Otherwise it is only an indicator.
    """

    rank: int
    eigenvalues: Floats = field(repr=False)
    bounds: Floats = field(repr=False)
    certified: bool
    vectors: Floats = field(repr=False)  # (directions, dim): orthonormal, in whitened coordinates
    prior: JointPrior = field(repr=False)

    @property
    def bound(self) -> float:
        """The entry of `bounds` at `rank`."""
        return float(self.bounds[self.rank])

    @property
    def basis(self) -> Floats:
        """The leading `vectors`, shape (rank, dim)."""
        return self.vectors[: self.rank]

    @property
    def directions(self) -> dict[str, Floats]:
        """{name: (rank, *shape)}: the change for one prior standard deviation in each direction.

        For a logarithmic prior, it is the change of the logarithm.
        """
        linearisation = self.prior.linearise_natural(np.zeros(self.prior.dim))
        return self.prior.layout.unpack_rows(linearisation.apply_jacobian(self.basis))

    def with_rank(self, rank: int) -> Self:
        """Return the subspace of the first `rank` directions."""
        return replace(self, rank=validate_integer(rank, "rank", maximum=len(self.vectors)))

    def within(self, tolerance: float) -> Self:
        """Return the smallest subspace whose bound is at most `tolerance`, or else the largest."""
        rank = max(1, int((self.bounds[:-1] > tolerance).sum()))
        return replace(self, rank=min(rank, len(self.vectors)))

    def moments(self, result: Any) -> Gaussian:
        """Return the Rao–Blackwellised mean and covariance of the draws in `result`.

        They are the draws' inside the subspace, and the prior's in its complement.
        """
        return self.compute_moments(iter_whitened_draws(result, self.prior))

    def compute_moments(self, draws: Iterable[Floats]) -> Gaussian:
        """Return the result of `moments` for `draws`, blocks of z of shape (chains, draws, dim)."""
        coefficients = np.vstack([(block @ self.basis.T).reshape(-1, self.rank) for block in draws])
        mean = coefficients.mean(axis=0)
        root = compute_triangular_factor((coefficients - mean) / np.sqrt(len(coefficients) - 1)).T
        return Gaussian(
            self.prior, LowRankGaussian.from_covariance(mean @ self.basis, self.basis, root)
        )


def iter_whitened_draws(
    result: Any, prior: JointPrior, max_draws: int | None = None
) -> Iterator[Floats]:
    """Yield up to `max_draws` draws a chain of `result` as z, in blocks (chains, draws, dim)."""
    prior.require_invertible("A subspace from a result", "Use reference='laplace'.")
    try:
        values = {name: result.posterior.variables[name].values for name in prior.layout.shapes}
    except (AttributeError, KeyError):
        values = {}
    if {name: array.shape[2:] for name, array in values.items()} != prior.layout.shapes:
        raise InputError("result must be an rd.Result with the same parameters as the problem.")
    chain_count, draw_count = next(iter(values.values())).shape[:2]
    index = np.arange(0, draw_count, -(-draw_count // (max_draws or draw_count)))
    for block in np.array_split(
        index, -(-len(index) * chain_count * prior.dim // MAX_CHUNK_ELEMENTS)
    ):
        x = [
            array[:, block].reshape(chain_count, len(block), prod(array.shape[2:]))
            for array in values.values()
        ]
        yield np.clip(prior.invert_transform(np.concatenate(x, axis=-1)), -40, 40)
