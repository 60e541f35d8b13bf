"""Named scalars with a joint prior: each has its own marginal, and a Gaussian copula joins them.

With normal or log-normal marginals, that is the multivariate normal of the values or of their
logarithms. A truncated marginal keeps its entry within the bounds.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from retrodict.errors import InputError
from retrodict.numerics.arrays import Array, Floats, Ints, validate_finite
from retrodict.numerics.backend import get_backend
from retrodict.probability.blocks import PriorBlocks
from retrodict.probability.correlations import Correlation, DenseCorrelation, LowRankCorrelation
from retrodict.probability.priors import Fixed, Prior

MAX_BLOCK_SIZE = 12_000  # of one dense correlation matrix, which then takes 1.2 GB
MAX_MERGED_SIZE = 128  # independent groups share a matrix up to this size, to save calls
QUANTILE_AT_BOUND = 8.3  # replaces an infinite one, which would spread to the other entries


@dataclass(frozen=True, eq=False, repr=False)
class CorrelatedScalar(Prior):
    """The scalar with this `marginal` prior, at `index` of `correlation`.

    Alone it is its marginal. `stack_priors` joins those that share a correlation.
    """

    marginal: Prior
    correlation: Correlation
    index: int

    is_separable = False

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def logarithmic(self) -> bool:
        return self.marginal.logarithmic

    @property
    def is_affine(self) -> bool:
        return self.marginal.is_affine and not self.marginal.bounded

    @property
    def support(self) -> tuple[Floats | float, Floats | float]:
        return self.marginal.support

    @property
    def kind(self) -> str:
        return f"{self.marginal.kind} at {self.index} of {self.correlation.fingerprint}"

    @property
    def arguments(self) -> dict[str, Floats]:
        return self.marginal.arguments

    @property
    def stack_key(self) -> Hashable:
        return self.correlation

    def stack_priors(self, priors: Sequence[Any]) -> Prior:
        indices, correlation = np.array([prior.index for prior in priors]), self.correlation
        if len(np.unique(indices)) < len(indices):
            raise InputError("Two parameters have the same entry of one correlated prior.")
        if not np.array_equal(indices, np.arange(correlation.size)):
            correlation = correlation.select_entries(indices)
        marginals = {str(index): prior.marginal for index, prior in enumerate(priors)}
        return CopulaPrior(PriorBlocks(marginals, {k: int(k) for k in marginals}), correlation)

    def transform_latent(self, z: Array) -> Array:
        return self.marginal.transform_latent(z)

    def invert_transform(self, x: Array) -> Array:
        return self.marginal.invert_transform(x)

    def compute_log_derivative(self, z: Array) -> Array:
        return self.marginal.compute_log_derivative(z)

    def __repr__(self) -> str:
        return f"{self.marginal!r}, correlated"


@dataclass(frozen=True, eq=False, repr=False)
class CopulaPrior(Prior):
    """The vector x = T(R z), where T maps each entry by its marginal and R Rᵀ is `correlation`."""

    marginals: PriorBlocks
    correlation: Correlation

    is_separable = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.correlation.size,)

    @property
    def logarithmic(self) -> Any:
        """Whether each entry's natural coordinate is its logarithm, shape (size,)."""
        return self.marginals.collect_values("logarithmic")

    @property
    def is_affine(self) -> bool:
        return all(p.is_affine and not p.bounded for p in self.marginals.priors.values())

    def transform_latent(self, z: Array) -> Array:
        return self.marginals.map_priors("transform_latent", self.apply_root(z))

    def invert_transform(self, x: Array) -> Array:
        xp, quantiles = get_backend(x).xp, self.marginals.map_priors("invert_transform", x)
        finite = xp.where(xp.isinf(quantiles), QUANTILE_AT_BOUND * xp.sign(quantiles), quantiles)
        return self.correlation.solve_root(finite)

    def _compute_log_scales(self, z: Array) -> Array:
        """Return the log of the derivative of T at R `z`."""
        return self.marginals.map_priors("compute_log_derivative", self.apply_root(z))

    def compute_log_derivative(self, z: Array) -> Array:
        """Return terms whose sum is log det dx/dz."""
        correlation = self.correlation
        return self._compute_log_scales(z) + correlation.log_determinant / correlation.size

    def compute_scales(self, z: Floats, x: Floats) -> Floats:
        return get_backend(z).xp.exp(self._compute_log_scales(z))

    def apply_adjoint(self, z: Array, rows: Array) -> Array:
        scales = get_backend(z).xp.exp(self._compute_log_scales(z))
        return self.apply_root_transposed(rows * scales[..., None, :])

    def apply_root(self, rows: Floats) -> Floats:
        return self.correlation.apply_root(rows)

    def apply_root_transposed(self, rows: Floats) -> Floats:
        return self.correlation.apply_root_transposed(rows)

    def solve_root_transposed(self, rows: Floats) -> Floats:
        return self.correlation.solve_root_transposed(rows)

    def standardise_entries(self, z: Floats) -> Floats:
        return self.apply_root(z)

    def __repr__(self) -> str:
        return f"CopulaPrior(<{self.correlation.size} values>)"


def correlate_priors(
    marginals: Mapping[str, Prior], covariance: Any, description: str
) -> dict[str, Prior]:
    """Return the scalar priors `marginals`, joined by the correlation of `covariance`.

    `covariance` is dense or sparse, with a row for each of `marginals`. Its diagonal only
    normalises it. `description` names it in an `InputError`.
    """
    names, size = _validate_marginals(marginals, description), len(marginals)
    if not scipy.sparse.issparse(covariance):
        covariance = validate_finite(covariance, description)
    if covariance.shape != (size, size):
        raise InputError(
            f"{description} has shape {covariance.shape}, but there are {size:,} parameters."
        )
    matrix = scipy.sparse.csr_array(covariance, dtype=float)
    validate_covariance(matrix, names, description)
    priors = dict(marginals)
    for indices in partition_covariance(matrix, description):
        correlation = DenseCorrelation(matrix[indices][:, indices].toarray(), description)
        priors |= _attach_correlation(marginals, [names[i] for i in indices], correlation)
    return priors


def correlate_by_ensemble(
    marginals: Mapping[str, Prior], ensemble: Any, description: str, nugget: float = 1e-6
) -> dict[str, Prior]:
    """Return the scalar priors `marginals`, joined by the sample correlation of `ensemble`.

    `ensemble` has shape (members, parameters). `nugget` is the fraction of each variance that is
    independent, which makes the matrix regular. `description` begins an `InputError`.
    """
    names = _validate_marginals(marginals, description)
    ensemble = validate_finite(ensemble, description)
    if ensemble.ndim != 2 or ensemble.shape[1] != len(names) or len(ensemble) < 2:
        raise InputError(
            f"{description} has shape {ensemble.shape}, but needs at least 2 rows, each with a "
            f"value for {len(names):,} parameters."
        )
    for index in np.flatnonzero(np.ptp(ensemble, axis=0) == 0)[:1]:
        raise InputError(
            f"{description} has the value {ensemble[0, index]:g} for {names[index]!r} in every "
            "row, so it defines no correlation. Fix that parameter."
        )
    deviations = ensemble - ensemble.mean(axis=0)
    deviations /= np.linalg.norm(deviations, axis=0)
    return _attach_correlation(marginals, names, LowRankCorrelation(deviations, nugget))


def _attach_correlation(
    marginals: Mapping[str, Prior], names: Sequence[str], correlation: Correlation
) -> dict[str, Prior]:
    """Return the priors of `names`, which are the rows of `correlation`."""
    return {k: CorrelatedScalar(marginals[k], correlation, i) for i, k in enumerate(names)}


def _validate_marginals(marginals: Mapping[str, Prior], description: str) -> list[str]:
    """Return the names of `marginals`, each of which must be an independent, sampled scalar."""
    for name, prior in marginals.items():
        if prior.shape or prior.parents or isinstance(prior, Fixed) or not prior.is_separable:
            raise InputError(
                f"{description} correlates {name!r}, whose prior is {prior!r}. It must be the "
                "distribution of one number, which depends on no other parameter."
            )
    return list(marginals)


def validate_covariance(matrix: Any, names: Sequence[str], description: str) -> None:
    """Raise `InputError`, with the parameters' `names`, for an invalid entry of sparse `matrix`."""
    variances = matrix.diagonal()
    for index in np.flatnonzero(~((variances > 0) & np.isfinite(variances)))[:1]:
        raise InputError(
            f"{description} has the variance {variances[index]:g} for {names[index]!r}, but a "
            "variance must be positive and finite."
        )
    asymmetry, sd = (matrix - matrix.T).tocoo(), np.sqrt(variances)
    invalid_mask = ~(np.abs(asymmetry.data) <= 1e-6 * sd[asymmetry.row] * sd[asymmetry.col])
    for index in np.flatnonzero(invalid_mask)[:1]:
        row, column = asymmetry.row[index], asymmetry.col[index]
        raise InputError(
            f"{description} must be finite and symmetric, but for {names[row]!r} and "
            f"{names[column]!r} it has {matrix[row, column]:g} and {matrix[column, row]:g}."
        )


def partition_covariance(matrix: Any, description: str) -> list[Ints]:
    """Return the sorted indices of mutually independent blocks, without the uncorrelated rows."""
    _, labels = scipy.sparse.csgraph.connected_components(matrix != 0, directed=False)
    sizes = np.bincount(labels)
    if sizes.max() > MAX_BLOCK_SIZE:
        raise InputError(
            f"{description} correlates {sizes.max():,} parameters with one another, and the limit "
            f"is {MAX_BLOCK_SIZE:,}. Use an ensemble or a field."
        )
    blocks: list[Ints] = []
    for indices in np.split(np.argsort(labels, kind="stable"), np.cumsum(sizes)[:-1]):
        if len(indices) > 1:
            can_merge = blocks and len(blocks[-1]) + len(indices) <= MAX_MERGED_SIZE
            blocks.append(np.sort(np.append(blocks.pop(), indices)) if can_merge else indices)
    return blocks
