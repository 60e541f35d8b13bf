"""The Laplace approximation of fields given their hyperparameters, from one linearisation.

The misfit is taken as |B g − d|² / 2v, where g holds the Gaussian values of the fields and the z
of the other parameters, and v is the noise's variance in units of the residuals. B is fixed and
has few rows. For a prior covariance C, the update then needs only W = C Bᵀ and G = B W. If data
sets have separate noise levels, each has its own rows of B, and its own v.

W and G at any hyperparameters are the same positive combination of their values at a few nodes.
So G = B W holds exactly, however roughly the combination approximates C.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import scipy

from retrodict.numerics.arrays import Floats
from retrodict.numerics.lattice import QUADRATIC_B_SPLINE, Node
from retrodict.numerics.randomised import Eigenpairs, compute_gram_eigenpairs
from retrodict.probability.field_hierarchy import FieldHierarchy
from retrodict.probability.fields import Field
from retrodict.probability.likelihood import Likelihood

MAX_DENSE_RANK = 400  # beyond it, G is taken as diagonal, and W as a multiple of its reference
NODE_SPACING = 0.5  # the largest change of a log eigenvalue of C from one node to the next
MAX_LOG_LENGTH_RATIO = 8.0  # to the reference length, beyond which W and G stay constant
MAX_CACHED_ELEMENTS, MIN_CACHED_TERMS = 2**25, 32  # of the W at the nodes
MAX_BATCH_ELEMENTS = 2**21  # of the factors and the fields of one batch of updates
MAX_LATENT = 8.0  # of a noise level
MIN_HESSIAN_EIGENVALUE = 1e-9

TermKey = tuple[str, Node]  # a field's name and a node; an empty name for the other parameters


class LocalMisfit(NamedTuple):
    """misfit(z + s) ≈ `misfit` + `gradient` · s + s · `hessian` s / 2."""

    z: Floats
    misfit: float
    gradient: Floats
    hessian: Eigenpairs


@dataclass(frozen=True, eq=False)
class ConditionalUpdate:
    """The square root filter (Andrews 1968) at `count` values of the hyperparameters.

    A prior draw with the residuals a = B g − d becomes a posterior draw by adding W q(a). Vectors
    have the shape (count, rank).
    """

    keys: Sequence[TermKey]  # of the terms of W and G
    weights: Floats  # (count, terms)
    factor: Floats  # F, with F Fᵀ = I + S⁻¹ G S⁻¹: lower triangular matrices, or their diagonals
    offset: Floats  # c, the residuals at the prior mean
    variances: Floats  # (count, levels): v of each unknown level
    noise_sds: Floats  # the diagonal of S: √v for each row of B

    @cached_property
    def _shifted_factor(self) -> Floats:
        """F + I."""
        shifted = self.factor.copy("K")
        _get_diagonals(shifted)[:] += 1
        return shifted

    @property
    def log_determinant(self) -> Floats:
        """log det F, shape (count,), by which the update contracts the logarithm of a volume."""
        return np.log(_get_diagonals(self.factor)).sum(axis=1)

    @cached_property
    def whitened_offset(self) -> Floats:
        """F⁻¹ S⁻¹ c."""
        return _solve_triangular(self.factor, self.offset / self.noise_sds)

    def solve_innovation(self, rhs: Floats) -> Floats:
        """Return (F Fᵀ)⁻¹ `rhs`. Unless F is diagonal, `rhs` may be (count, rank, columns)."""
        return _solve_triangular(self.factor, _solve_triangular(self.factor, rhs), True)

    def compute_coefficients(self, residuals: Floats) -> Floats:
        """Return q for the `residuals` a of prior draws."""
        fluctuation = (residuals - self.offset) / self.noise_sds
        total = _solve_triangular(self._shifted_factor, fluctuation) + self.whitened_offset
        return -_solve_triangular(self.factor, total, is_transposed=True) / self.noise_sds

    def apply_adjoint(self, gradient: Floats) -> Floats:
        """Return the gradient with respect to a, for the `gradient` with respect to q."""
        whitened = _solve_triangular(self.factor, gradient / self.noise_sds)
        return -_solve_triangular(self._shifted_factor, whitened, True) / self.noise_sds

    def recover_residuals(self, updated: Floats) -> Floats:
        """Return the a for which the residuals are `updated` after the update."""
        factor, shifted = self.factor, self._shifted_factor
        subscripts = ("ci,ci->ci",) * 2 if factor.ndim == 2 else ("cij,cj->ci", "cji,cj->ci")
        rhs = np.einsum(subscripts[1], factor, updated / self.noise_sds) - self.whitened_offset
        fluctuation = np.einsum(subscripts[0], shifted, _solve_triangular(shifted, rhs, True))
        return self.offset + self.noise_sds * fluctuation


def _get_diagonals(matrices: Floats) -> Floats:
    """Return a writeable view of the diagonals of `matrices`, which may hold only those."""
    return matrices if matrices.ndim == 2 else np.einsum("cii->ci", matrices)


def _solve_triangular(factors: Floats, rhs: Floats, is_transposed: bool = False) -> Floats:
    """Return the solution for each of `rhs`, with its lower triangular or diagonal factor."""
    if factors.ndim == 2:
        return rhs / factors
    solve, trans = scipy.linalg.lapack.dtrtrs, int(is_transposed)
    return np.array([solve(f, b, 1, trans)[0] for f, b in zip(factors, rhs, strict=True)])


class _Term(NamedTuple):
    """One term of W: its transpose is diag(`multipliers`) `rows`, on the `entries` of g."""

    entries: slice | np.ndarray
    rows: Floats
    multipliers: Floats | float = 1.0


class ConditionalLaplace:
    """The update at any `latent`: θ, followed by the whitened value of each of `levels`.

    `local_misfits` sum to the misfit in the z of the fields frozen at the `reference` latent, with
    the noise at its levels there. Those must be the units of the residuals of `likelihood`. There
    is one misfit for each of `levels`, and then one for any other data. Several misfits may have
    a total rank of at most `MAX_DENSE_RANK`.
    """

    def __init__(
        self,
        hierarchy: FieldHierarchy,
        likelihood: Likelihood,
        reference: Floats,
        local_misfits: Sequence[LocalMisfit],
    ) -> None:
        self.hierarchy, self.likelihood, self.reference = hierarchy, likelihood, reference
        self.levels = likelihood.levels[: len(reference) - hierarchy.hyperprior.dim]
        self._data_counts = np.array([len(level.entries) for level in self.levels])
        roots, offsets = zip(
            *(_factorise_misfit(local, hierarchy) for local in local_misfits), strict=True
        )
        root, residuals, mode = np.vstack(roots), np.concatenate(offsets), local_misfits[0].z
        self.root, self.mode_residuals = root.copy(), residuals  # B in z, and B g − d at the mode
        self.misfit_indices = np.repeat(np.arange(len(roots)), [len(rows) for rows in roots])
        remainders = [m.misfit - r @ r / 2 for m, r in zip(local_misfits, offsets, strict=True)]
        self._remainders = np.maximum(remainders, 0)[: len(self.levels)]
        self.is_diagonal = not 0 < len(root) <= MAX_DENSE_RANK
        self._parents = hierarchy.split_values(self.transform_latent(reference)[0])
        self._frozen_fields = {
            name: field.freeze_parents(self._parents)
            for name, field in hierarchy.gaussian_fields.items()
        }
        self.matrix, values, centre = root.copy(), mode.copy(), np.zeros(hierarchy.dim)
        for name, entries in hierarchy.field_slices.items():
            field = self._frozen_fields[name]
            self.matrix[:, entries] = field.solve_root_transposed(root[:, entries])
            values[entries] = field.transform_latent(mode[entries])
            centre[entries] = field.get_moments({})[0]
        self.data = self.matrix @ values - residuals
        self._reference_offset = self.matrix @ centre - self.data
        self._row_sums = {k: self.matrix[:, at].sum(1) for k, at in hierarchy.field_slices.items()}
        self._hyperparameter_columns = self.matrix[:, hierarchy.hyperparameter_indices]
        root[:, hierarchy.hyperparameter_indices] = 0
        self._reference_root, self.reference_gram = root, (root**2).sum(axis=1)
        self._grams: dict[TermKey, Floats] = {}
        count = max(MAX_CACHED_ELEMENTS // max(root.size, 1), MIN_CACHED_TERMS)
        self._get_term: Callable[[TermKey], _Term] = lru_cache(count)(self._build_term)

    @cached_property
    def hessian(self) -> Eigenpairs:
        """The misfit's Hessian in z at the reference, with the hyperparameters held fixed."""
        if self.misfit_indices.any():  # the rows of different misfits are not orthogonal
            return compute_gram_eigenpairs(self._reference_root, MIN_HESSIAN_EIGENVALUE)
        mask = self.reference_gram > MIN_HESSIAN_EIGENVALUE
        values = self.reference_gram[mask]
        return Eigenpairs(values, self._reference_root[mask] / np.sqrt(values)[:, None])

    def transform_latent(self, latent: Floats) -> tuple[Floats, Floats]:
        """Return the hyperparameters' values, shape (..., count), and v, shape (..., levels)."""
        prior = self.hierarchy.hyperprior
        values = prior.transform_latent(latent[..., : prior.dim])
        return values, self._compute_variances(latent[..., prior.dim :])

    def _compute_variances(self, level_latent: Floats) -> Floats:
        """Return v at each of `level_latent`, shape (..., levels)."""
        sds = np.empty(level_latent.shape)
        for index, level in enumerate(self.levels):
            log_values = level.quadrature.compute_log_values(level_latent[..., index, None])
            sds[..., index] = np.exp(log_values[..., 0]) / level.reference_sd
        return sds**2

    def _get_node_field(self, name: str, node: Node) -> Field:
        """Return the field `name` at the reference, but with the length of `node`."""
        field = self.hierarchy.gaussian_fields[name]
        if field.family is None:
            return self._frozen_fields[name]
        ratios = np.exp(np.array(node) * NODE_SPACING / field.family.max_spectral_slope)
        return field.freeze_parents(self._parents, field.get_lengths(self._parents) * ratios)

    def _compute_whitened_rows(self, key: TermKey) -> Floats:
        """Return B L for the term `key`, where L Lᵀ is its part of C; zero if C is invalid."""
        name, node = key
        if not name:
            return self.matrix[:, self.hierarchy.other_indices]
        rows = self.matrix[:, self.hierarchy.field_slices[name]]
        rows = self._get_node_field(name, node).apply_root_transposed(rows)
        return rows if np.isfinite(rows.sum()) else np.zeros(rows.shape)

    def _get_gram(self, key: TermKey) -> Floats:
        """Return the term `key` of G, shape (rank, rank); or its diagonal."""
        if key not in self._grams:
            rows = self._compute_whitened_rows(key)
            self._grams[key] = (rows**2).sum(axis=1) if self.is_diagonal else rows @ rows.T
        return self._grams[key]

    @cached_property
    def _reference_rows(self) -> Floats:
        """Wᵀ at the reference, shape (rank, dim)."""
        rows = self._reference_root.copy()
        for name, entries in self.hierarchy.field_slices.items():
            rows[:, entries] = self._frozen_fields[name].apply_root(rows[:, entries])
        return rows

    def _build_term(self, key: TermKey) -> _Term:
        """Return the term `key` of W."""
        if self.is_diagonal:
            multipliers = self._get_gram(key) / np.maximum(self.reference_gram, 1e-300)
            return _Term(slice(None), self._reference_rows, multipliers)
        (name, node), rows = key, self._compute_whitened_rows(key)
        if not name:
            return _Term(self.hierarchy.other_indices, rows)
        rows = self._get_node_field(name, node).apply_root(rows) if rows.any() else rows
        return _Term(self.hierarchy.field_slices[name], np.ascontiguousarray(rows))

    def _compute_weights(
        self, name: str, parents: Mapping[str, Floats], count: int
    ) -> tuple[list[Node], Floats]:
        """Return the nodes of the field `name` and their weights, at `count` rows of `parents`."""
        field = self.hierarchy.gaussian_fields[name]
        sd_ratios = field.get_moments(parents)[1] / field.get_moments(self._parents)[1]
        amplitudes = (sd_ratios**2).sum(axis=-1, keepdims=True) / sd_ratios.shape[-1]
        if field.family is None:
            return [()], amplitudes * np.ones((count, 1))
        ratios = np.log(field.get_lengths(parents) / field.get_lengths(self._parents))
        ratios = np.fmax(np.fmin(ratios, MAX_LOG_LENGTH_RATIO), -MAX_LOG_LENGTH_RATIO)
        nodes, weights = QUADRATIC_B_SPLINE.compute_weights(
            ratios * (field.family.max_spectral_slope / NODE_SPACING)
        )
        return nodes, amplitudes * weights

    def split_batches(self, count: int) -> Iterator[slice]:
        """Yield the slices of `count` rows for which one update is small enough."""
        factor_size = len(self.matrix) ** (1 if self.is_diagonal else 2)
        size = int(np.clip(MAX_BATCH_ELEMENTS // (factor_size + 16 * self.hierarchy.dim), 1, 256))
        return (slice(start, start + size) for start in range(0, count, size))

    def build_update(self, latent: Floats, values: Floats, variances: Floats) -> ConditionalUpdate:
        """Return the update at the rows of `latent`, which have these `values` and `variances`."""
        hierarchy, parents, count = self.hierarchy, self.hierarchy.split_values(values), len(latent)
        keys: list[TermKey] = [("", ())] if len(hierarchy.other_indices) else []
        blocks: list[Floats] = [np.ones((count, len(keys)))]
        theta = latent[:, : values.shape[1]]
        offset = self._reference_offset + theta @ self._hyperparameter_columns.T
        for name, field in hierarchy.gaussian_fields.items():
            nodes, field_weights = self._compute_weights(name, parents, count)
            keys += [(name, node) for node in nodes]
            blocks.append(field_weights)
            if isinstance(field.mean, str):
                change = parents[field.mean] - self._parents[field.mean]
                columns = self.matrix[:, hierarchy.field_slices[name]]
                is_scalar = change.shape[1] == 1
                offset += self._row_sums[name] * change if is_scalar else change @ columns.T
        weights = np.concatenate(blocks, axis=1)
        grams = weights @ np.array([self._get_gram(key).ravel() for key in keys])
        sds = np.sqrt(np.concatenate([variances, np.ones((count, 1))], 1))[:, self.misfit_indices]
        if self.is_diagonal:
            factor = np.sqrt(1 + grams / sds**2)
            return ConditionalUpdate(keys, weights, factor, offset, variances, sds)
        grams = grams.reshape(*sds.shape, -1)
        grams /= sds[:, :, None] * sds[:, None]
        factor = grams.swapaxes(1, 2)  # column-major, so that LAPACK overwrites it
        _get_diagonals(factor)[:] += 1
        for matrix in factor:
            if scipy.linalg.lapack.dpotrf(matrix, lower=True, overwrite_a=True)[1]:
                matrix[:] = np.nan
        return ConditionalUpdate(keys, weights, factor, offset, variances, sds)

    def compute_shift(self, update: ConditionalUpdate, coefficients: Floats) -> Floats:
        """Return the changes W q of g, shape (count, dim), for the rows q of `coefficients`."""
        shift = np.zeros((len(coefficients), self.hierarchy.dim))
        for key, weights in zip(update.keys, update.weights.T, strict=True):
            entries, rows, multipliers = self._get_term(key)
            shift[:, entries] += (weights[:, None] * multipliers * coefficients) @ rows
        return shift

    def build_projection(self, gradients: Floats) -> Callable[[ConditionalUpdate], Floats]:
        """Return the function from an update to its Wᵀ `gradients`, which reuses the terms."""

        @lru_cache(None)
        def project_term(key: TermKey) -> Floats:
            """Return the products of the term `key` with the rows of `gradients`."""
            entries, rows, multipliers = self._get_term(key)
            return multipliers * (gradients[:, entries] @ rows.T)

        return lambda update: np.einsum(
            "ct,tcr->cr", update.weights, np.array([project_term(key) for key in update.keys])
        )

    def compute_noise_misfit(self, half_squares: Floats | float, variances: Floats) -> Floats:
        """Return the misfit, shape (...), of the data of `levels` at `variances` (..., levels).

        `half_squares` are those of each level's residuals.
        """
        return (half_squares / variances + self._data_counts / 2 * np.log(variances)).sum(axis=-1)

    def compute_marginal_residuals(self, latent: Floats) -> Floats:
        """Return rows whose half sum of squares is the marginal misfit, up to a constant.

        `latent` has the shape (count, hyperparameters), and the result (count, rank + 2).
        """
        values, variances = self.transform_latent(latent)
        min_variances = self._compute_variances(np.full(len(self.levels), -MAX_LATENT))
        excesses = np.maximum(self.compute_noise_misfit(0, variances / min_variances), 0)
        rows = np.empty((len(latent), len(self.matrix) + 2))
        for batch in self.split_batches(len(latent)):
            update = self.build_update(latent[batch], values[batch], variances[batch])
            rows[batch, :-2] = update.whitened_offset
            rows[batch, -1] = np.sqrt(1 + 2 * (update.log_determinant + excesses[batch]))
        rows[:, -2] = np.sqrt(2 * (self._remainders / variances).sum(axis=1))
        return rows


def _factorise_misfit(local: LocalMisfit, hierarchy: FieldHierarchy) -> tuple[Floats, Floats]:
    """Return J and r, with |r + J s|² / 2 the varying part of `local` at a step s.

    The rows of J are orthogonal once the hyperparameters' columns are left out.
    """
    values, vectors = local.hessian
    root, residuals = local.hessian.root, vectors @ local.gradient / np.sqrt(values)
    columns = root[:, hierarchy.hyperparameter_indices]
    if np.abs(columns).max(initial=0) < 1e-8:
        return root, residuals
    rotation = np.linalg.eigh(np.diag(values) - columns @ columns.T)[1].T[::-1]
    return rotation @ root, rotation @ residuals
