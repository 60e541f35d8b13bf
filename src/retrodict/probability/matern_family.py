"""The Matérn roots at any lengths, with their derivatives, for a field whose length is unknown.

A, M and R are the matrices of `matern_root`.
"""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import qdldl
import scipy.sparse as sp

from retrodict.numerics.arrays import Floats
from retrodict.numerics.lattice import CATMULL_ROM, QUINTIC_LAGRANGE, LatticeInterpolant
from retrodict.numerics.linear import (
    SINGULAR,
    Operator,
    Solve,
    SymmetricSolver,
    compute_sparse_cholesky,
    extract_upper_triangle,
)
from retrodict.probability.matern_root import (
    DEFAULT_ROBIN,
    MaternOptions,
    SpdeRoot,
    require_valid_cells,
)
from retrodict.probability.roots import DifferentiableRoot, InvalidRoot, RootFamily

# Between the nodes, in log(length), at which the normalisation and log det A are computed.
NORMALISATION_SPACING, DETERMINANT_SPACING = np.log(2), 0.1
MAX_CHEAP_SIZE = 1500  # up to this many values, the normalisation has twice as many nodes
LOG_LENGTH_STEP = 1e-4  # for the derivative of R, if α is odd
MAX_RELATIVE_LENGTH = 1e7  # over the mesh's extent, beyond which A is numerically singular
FACTOR_ELEMENTS_PER_VALUE = 100
MAX_STACKED_SIZE = 600  # beyond it, the arithmetic outweighs the overhead of separate calls


class _StackedMatrices(NamedTuple):
    """Matrices on one CSR `pattern`, each with a row of `data`, for one column each."""

    pattern: Operator
    data: Floats  # (count, entries)

    def __matmul__(self, columns: Floats) -> Floats:
        products = self.data * columns.T.take(self.pattern.indices, axis=1)
        return np.add.reduceat(products, self.pattern.indptr[:-1], axis=1).T


class MaternFamily(RootFamily):
    """The roots at any lengths, from matrices that are assembled once on a common pattern.

    Here M and A are in the mesh's own units of volume, so that M does not depend on the lengths.
    The normalisation is a cubic spline in log(length), through nodes that do not depend on which
    lengths were requested. It is therefore smooth and deterministic.

    `log_lengths` has the shape (lengths,), or (count, lengths) for stacked matrices.
    """

    def __init__(self, options: MaternOptions) -> None:
        import skfem

        self.options, mesh, element = options, options.basis.mesh, options.basis.elem
        cells, boundary = skfem.Basis(mesh, element), skfem.FacetBasis(mesh, element)
        self._size, self._extent = int(cells.N), float(np.ptp(mesh.p, axis=1).max())
        dofs = cells.element_dofs.astype(np.int64)
        keys = np.unique(dofs[:, None] * self._size + dofs)  # of the entries, in CSR order
        rows, columns = np.divmod(keys, self._size)
        self._pattern = sp.csr_matrix((np.ones(len(keys)), (rows, columns)))
        self._upper_indices = np.flatnonzero(columns <= rows)  # in CSC order, by symmetry

        def assemble_values(integrand: Callable[[Any, Any], Any]) -> Floats:
            """Return the entries on the pattern of the matrix of `integrand(u, v)`."""
            matrix = skfem.BilinearForm(lambda u, v, _: integrand(u, v)).assemble(cells)
            return np.asarray(matrix[rows, columns]).ravel()

        def assemble_diffusion(direction: Floats) -> Floats:
            """Return the entries of the stiffness matrix along `direction`."""
            return assemble_values(
                lambda u, v: np.tensordot(direction, u.grad, 1) * np.tensordot(direction, v.grad, 1)
            )

        self.mass = self.build_matrix(assemble_values(lambda u, v: u * v))
        self._diffusion_values = np.array(list(map(assemble_diffusion, options.rotation)))
        require_valid_cells(self._diffusion_values, self.mass)
        self.mass_root = compute_sparse_cholesky(self.mass)
        self.transposed_mass_root = self.mass_root.T
        normals = np.asarray(boundary.normals).reshape(len(options.rotation), -1)
        self._squared_normals = (options.rotation @ normals) ** 2
        self._boundary_map = _build_boundary_map(boundary, keys)
        spacing = NORMALISATION_SPACING / (2 if self._size <= MAX_CHEAP_SIZE else 1)
        self.interpolate_log_sds = LatticeInterpolant(self._compute_log_sds, spacing, CATMULL_ROM)
        self._interpolate_log_determinant = LatticeInterpolant(
            self._factorise_for_determinant, DETERMINANT_SPACING, QUINTIC_LAGRANGE
        )

    @property
    def factor_elements(self) -> int:
        return FACTOR_ELEMENTS_PER_VALUE * self._size

    @property
    def max_spectral_slope(self) -> float:
        return max(2 * self.options.nu, len(self.options.rotation))

    def _build_root(self, lengths: Floats) -> DifferentiableRoot:
        if lengths.max() > MAX_RELATIVE_LENGTH * self._extent:
            return InvalidRoot(len(lengths))
        return _FamilyRoot(self, np.log(lengths))

    def stack_roots(self, lengths: Floats) -> DifferentiableRoot | None:
        is_small = self._size <= MAX_STACKED_SIZE
        is_valid = (np.abs(np.log(lengths / self._extent)) < np.log(MAX_RELATIVE_LENGTH)).all()
        # With an odd α, each length has its own R.
        is_stackable = is_small and is_valid and not self.options.power % 2
        return _FamilyRoot(self, np.log(lengths)) if is_stackable else None

    def build_matrix(self, values: Floats) -> Operator:
        """Return the matrix with `values` on the pattern; stacked ones for rows of `values`."""
        if values.ndim == 2:
            return _StackedMatrices(self._pattern, values)
        matrix = copy(self._pattern)  # SciPy's constructor would take longer than a small solve
        matrix.data = values
        return matrix

    def _compute_decay_lengths(self, log_lengths: Floats) -> Floats:
        """Return 1/κ along each axis, shape (..., dimension)."""
        dimension = len(self.options.rotation)
        return np.exp(log_lengths) / np.sqrt(8 * self.options.nu) * np.ones(dimension)

    def _compute_boundary_terms(self, squares: Floats) -> Floats:
        """Return each axis's additive part of the Robin coefficient, (..., dimension, points).

        `squares` is 1/κ² along each axis.
        """
        if (robin := self.options.robin) is not None:
            dimension = squares.shape[-1]
            coefficient = robin * squares.prod(axis=-1)[..., None, None] ** (1 / dimension)
            return coefficient / dimension * np.ones(self._squared_normals.shape)
        terms = squares[..., None] * self._squared_normals
        return DEFAULT_ROBIN * terms / np.sqrt(terms.sum(axis=-2, keepdims=True))

    def _combine_terms(self, squares: Floats, boundary_coefficients: Floats) -> Floats:
        """Return the entries of the diffusion with these `squares`, plus the boundary term's."""
        return squares @ self._diffusion_values + (self._boundary_map @ boundary_coefficients.T).T

    def assemble_stiffness(self, log_lengths: Floats) -> Operator:
        """Return A at `log_lengths`."""
        squares = self._compute_decay_lengths(log_lengths) ** 2
        coefficients = self._compute_boundary_terms(squares).sum(axis=-2)
        return self.build_matrix(self.mass.data + self._combine_terms(squares, coefficients))

    def differentiate_stiffness(self, log_lengths: Floats) -> list[Operator]:
        """Return the derivative of A in each of the lengths."""
        squares = self._compute_decay_lengths(log_lengths) ** 2
        degree = 1 if self.options.robin is None else 2  # of the coefficient, in the lengths
        boundary_terms, dimension = (
            degree * self._compute_boundary_terms(squares),
            squares.shape[-1],
        )
        # Each row has the weights of the axes to which one length applies.
        axes = np.eye(dimension) if log_lengths.shape[-1] > 1 else np.ones((1, dimension))
        return [
            self.build_matrix(self._combine_terms(2 * mask * squares, mask @ boundary_terms))
            for mask in axes
        ]

    @cached_property
    def _solver(self) -> SymmetricSolver:
        return SymmetricSolver(extract_upper_triangle(self._pattern))

    def factorise_matrix(self, matrix: Operator) -> Solve:
        """Return the solver of `matrix`, which has the pattern; it gives NaN if singular."""
        solves = [
            self._solver(values, verify=False) or SINGULAR.solve
            for values in np.atleast_2d(matrix.data.take(self._upper_indices, axis=-1))
        ]
        if matrix.data.ndim == 1:
            return solves[0]
        return lambda columns: np.array([f(b) for f, b in zip(solves, columns.T, strict=True)]).T

    @cached_property
    def solve_mass(self) -> Solve:
        """The solver of M."""
        return self.factorise_matrix(self.mass)

    def _compute_log_sds(self, log_lengths: Floats) -> Floats:
        """Return the logarithm of the sd by which each value is divided, shape (size,) or (1,)."""
        if self.options.rescale:
            return np.log(_FamilyRoot(self, log_lengths).estimate_sds())
        volume = self._compute_decay_lengths(log_lengths).prod()
        return np.log([self.options.continuum_sd / np.sqrt(volume)])

    def _factorise_for_determinant(self, log_lengths: Floats) -> float:
        """Return log det A at `log_lengths`, from a new factorisation."""
        upper = sp.csc_matrix(extract_upper_triangle(self.assemble_stiffness(log_lengths)))
        return float(np.log(qdldl.Solver(upper, True).factors()[1]).sum())

    def compute_log_determinant(self, log_lengths: Floats) -> Floats:
        """Return log det A at `log_lengths`. For one length, interpolation is far cheaper."""
        if log_lengths.shape[-1] > 1:
            return np.apply_along_axis(self._factorise_for_determinant, -1, log_lengths)
        return self._interpolate_log_determinant(log_lengths)


def _build_boundary_map(boundary: Any, keys: Any) -> Operator:
    """Return the matrix from a coefficient at the quadrature points of `boundary` to entries.

    The entries are those of ∫ coefficient u v, and have the sorted `keys` row × size + column.
    """
    dofs = boundary.element_dofs.astype(np.int64)
    values = np.array([np.asarray(function[0]) for function in boundary.basis])
    products = values[:, None] * values * boundary.dx  # (dofs, dofs, facets, points)
    entries = np.searchsorted(keys, dofs[:, None] * boundary.N + dofs)[..., None]
    points = np.arange(boundary.dx.size).reshape(boundary.dx.shape)
    entries, points = (array.ravel() for array in np.broadcast_arrays(entries, points))
    return sp.csc_matrix((products.ravel(), (entries, points)), (len(keys), boundary.dx.size))


class _FamilyRoot(SpdeRoot, DifferentiableRoot):
    """The root of `family` at `log_lengths`. If those have rows, each applies to one column."""

    def __init__(self, family: MaternFamily, log_lengths: Floats) -> None:
        self._family, self._log_lengths = family, log_lengths
        self._power, self._mass = family.options.power, family.mass
        self._stiffness = family.assemble_stiffness(log_lengths)

    @cached_property
    def _noise_root(self) -> Operator:
        is_odd = self._power % 2
        return compute_sparse_cholesky(self._stiffness) if is_odd else self._family.mass_root

    @cached_property
    def _transposed_noise_root(self) -> Operator:
        return self._noise_root.T if self._power % 2 else self._family.transposed_mass_root

    @cached_property
    def _solve_stiffness(self) -> Solve:  # type: ignore[override]
        return self._family.factorise_matrix(self._stiffness)

    @property
    def _solve_mass(self) -> Solve:  # type: ignore[override]
        return self._family.solve_mass

    @cached_property
    def _log_sds(self) -> Floats:
        """The logarithm of the unnormalised sds."""
        return self._family.interpolate_log_sds(self._log_lengths)

    @cached_property
    def _scale(self) -> Floats:  # type: ignore[override]
        return np.atleast_2d(np.exp(-self._log_sds)).T

    @property
    def log_determinant(self) -> Floats:
        log_scale = -self._log_sds.mean(axis=-1) * self._mass.shape[0]
        return log_scale - self._power / 2 * self._family.compute_log_determinant(self._log_lengths)

    @cached_property
    def _stiffness_derivatives(self) -> list[Operator]:
        return self._family.differentiate_stiffness(self._log_lengths)

    @cached_property
    def _noise_root_derivatives(self) -> list[Operator]:
        """For an odd α, the derivatives of the Cholesky factor of A, by central differences."""

        def factorise_shifted(step: Floats) -> Operator:
            """Return the factor at the lengths whose logarithms are larger by `step`."""
            return compute_sparse_cholesky(
                self._family.assemble_stiffness(self._log_lengths + step)
            )

        return [
            (factorise_shifted(step) - factorise_shifted(-step)) / (2 * LOG_LENGTH_STEP)
            for step in LOG_LENGTH_STEP * np.eye(len(self._log_lengths))
        ]

    def apply_derivatives(self, columns: Floats, product: Floats) -> Floats:
        solve, unscaled, derivatives = self._solve_stiffness, product / self._scale, []
        first_field = solve(self._noise_root @ columns) if self._power > 2 else unscaled
        for index, stiffness_derivative in enumerate(self._stiffness_derivatives):
            load = -(stiffness_derivative @ first_field)
            if self._power % 2:
                load += self._noise_root_derivatives[index] @ columns
            if self._power > 2:
                load = self._mass @ solve(load) - stiffness_derivative @ unscaled
            log_sd_derivatives = self._family.interpolate_log_sds(self._log_lengths, index)
            scaling_term = np.atleast_2d(log_sd_derivatives).T * product
            derivatives.append(self._scale * solve(load) - scaling_term)
        return np.array(derivatives)
