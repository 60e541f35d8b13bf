"""The Matérn root on a tensor-product grid, by fast diagonalisation (Lynch et al. 1964).

There the matrices of `matern_root` are Kronecker sums and products of tridiagonal matrices. In the
generalised eigenvectors V of all axes but the last they are tridiagonal, with the root T. Then
S = scale · V T Qᵀ, where Q = Lᵀ V is orthogonal and L Lᵀ is the mass matrix of those axes. The
factor Qᵀ makes S local, and independent of the signs of the eigenvectors.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod
from typing import NamedTuple

import numpy as np
import scipy
import scipy.sparse as sp

from retrodict.numerics.arrays import Floats
from retrodict.numerics.linear import Operator, Solve
from retrodict.probability.matern_root import DEFAULT_ROBIN, MaternOptions, SpdeRoot
from retrodict.probability.roots import Root
from retrodict.probability.sites import FieldDiscretisation

MIN_GRID_NODES = 20_000
MAX_AXIS_NODES = 1024  # on a longer axis, dense products cost as much as sparse solves
MIN_SPLIT_NODES = 64  # on a shorter axis, the split by parity costs more than it saves
MIN_STEP, MAX_STEP = 1e-5, 1e10  # in units of 1/κ; the eigenvalues' round-off grows as step⁻²
MAX_AXIS_COSINE = 1e-8  # between two axes that count as orthogonal
SYMMETRY_TOLERANCE = 1e-9  # relative, between an axis's steps and their reverse


class _AxisMatrix(NamedTuple):
    """A square matrix that acts on axis 1 of an array with three axes.

    Either `blocks` is the whole matrix, or it is the upper halves of its even columns, which come
    first, and of its odd columns. That split by parity halves the arithmetic.
    """

    blocks: Sequence[Floats]

    def apply_matrix(self, values: Floats) -> Floats:
        """Return the product of the matrix with `values`."""
        if len(self.blocks) == 1:
            return self.blocks[0] @ values
        (even_count, odd_count), product = map(len, self.blocks), np.empty(values.shape)
        even = np.matmul(self.blocks[0], values[:, :even_count], out=product[:, :even_count])
        odd = self.blocks[1] @ values[:, even_count:]
        np.subtract(even[:, :odd_count], odd, out=product[:, : even_count - 1 : -1])
        even[:, :odd_count] += odd
        return product

    def apply_transpose(self, values: Floats) -> Floats:
        """Return the product of the matrix's transpose with `values`."""
        if len(self.blocks) == 1:
            return self.blocks[0].T @ values
        (even_count, odd_count), product = map(len, self.blocks), np.empty(values.shape)
        even, reflected = values[:, :even_count].copy(), values[:, : even_count - 1 : -1]
        even[:, :odd_count] += reflected
        np.matmul(self.blocks[0].T, even, out=product[:, :even_count])
        np.matmul(self.blocks[1].T, values[:, :odd_count] - reflected, out=product[:, even_count:])
        return product


class _AxisFactors(NamedTuple):
    """The matrices along one axis, their generalised eigenvalues, and V, V⁻ᵀ and Q."""

    mass: Floats
    stiffness: Floats
    eigenvalues: Floats
    vectors: _AxisMatrix
    dual_vectors: _AxisMatrix
    orthogonal_vectors: _AxisMatrix


class _TridiagonalRoot(SpdeRoot):
    """The root T along the last `axis`, for each of the other axes' summed `eigenvalues`."""

    def __init__(self, power: int, axis: _AxisFactors, eigenvalues: Floats) -> None:
        identity = sp.eye_array(len(eigenvalues))
        mass, stiffness = sp.csr_array(axis.mass), sp.csr_array(axis.stiffness)
        self._power, self._scale = power, np.ones((1, 1))
        self._mass = sp.kron(identity, mass, "csr")
        self._stiffness = sp.kron(sp.diags_array(1 + eigenvalues), mass, "csr") + sp.kron(
            identity, stiffness, "csr"
        )
        self._solve_mass, mass_root = _factorise_tridiagonal(self._mass)
        self._solve_stiffness, stiffness_root = _factorise_tridiagonal(self._stiffness)
        self._noise_root = stiffness_root if power % 2 else mass_root


class MaternGridRoot(Root):
    """The root for the node spacings `steps` along each axis, in units of 1/κ.

    `robin_coefficients` has the coefficient of the boundary term for each axis, in units of κ.
    """

    checkpoint_namespace = "grid root "

    def __init__(
        self, options: MaternOptions, steps: Sequence[Floats], robin_coefficients: Floats
    ) -> None:
        axes = list(map(_diagonalise_axis, steps, robin_coefficients))
        leading_axes, self._shape = axes[:-1], tuple(len(axis.mass) for axis in axes)
        self._vectors = [axis.vectors for axis in leading_axes]
        self._dual_vectors = [axis.dual_vectors for axis in leading_axes]
        self._orthogonal_vectors = [axis.orthogonal_vectors for axis in leading_axes]
        self._inner = _TridiagonalRoot(options.power, axes[-1], _sum_eigenvalues(leading_axes))
        sds = _compute_sds(axes, options.power) if options.rescale else options.continuum_sd
        self._scale = 1 / np.ravel(sds)

    def _apply_factors(
        self,
        left: Sequence[_AxisMatrix],
        apply_inner: Callable[[Floats], Floats],
        right: Sequence[_AxisMatrix],
        columns: Floats,
        input_scale: Floats | float = 1.0,
        output_scale: Floats | float = 1.0,
    ) -> Floats:
        """Return (⊗ `left`) `apply_inner`((⊗ `right`)ᵀ `columns`), in column-major order.

        `input_scale` multiplies the rows of `columns`, and `output_scale` those of the result.
        One column at a time keeps the intermediate products in the CPU's cache.
        """
        product = np.empty(columns.shape, order="F")
        shapes = [(prod(self._shape[:i]), size, -1) for i, size in enumerate(self._shape[:-1])]
        for index, column in enumerate(columns.T):
            values = column * input_scale
            for matrix, shape in zip(right, shapes, strict=True):
                values = matrix.apply_transpose(values.reshape(shape))
            values = apply_inner(values.reshape(-1, 1))
            for matrix, shape in zip(left, shapes, strict=True):
                values = matrix.apply_matrix(values.reshape(shape))
            np.multiply(values.ravel(), output_scale, out=product[:, index])
        return product

    def apply_matrix(self, columns: Floats) -> Floats:
        factors = self._vectors, self._inner.apply_matrix, self._orthogonal_vectors
        return self._apply_factors(*factors, columns, output_scale=self._scale)

    def apply_transpose(self, columns: Floats) -> Floats:
        factors = self._orthogonal_vectors, self._inner.apply_transpose, self._vectors
        return self._apply_factors(*factors, columns, input_scale=self._scale)

    def solve_matrix(self, columns: Floats) -> Floats:
        factors = self._orthogonal_vectors, self._inner.solve_matrix, self._dual_vectors
        return self._apply_factors(*factors, columns, input_scale=1 / self._scale)

    def solve_transpose(self, columns: Floats) -> Floats:
        factors = self._dual_vectors, self._inner.solve_transpose, self._orthogonal_vectors
        return self._apply_factors(*factors, columns, output_scale=1 / self._scale)


def build_grid_root(
    sites: FieldDiscretisation, options: MaternOptions, anisotropy: Floats
) -> MaternGridRoot | None:
    """Return the root on `sites`, or None unless fast diagonalisation applies and is faster.

    `anisotropy` maps an offset to units of 1/κ. The grid's axes must stay orthogonal under it.
    """
    shape, is_lattice = sites.shape, sites.axes is not None
    if not is_lattice or sites.size < MIN_GRID_NODES or max(shape) > MAX_AXIS_NODES:
        return None
    lines = [sites.points[:, :: prod(shape[i + 1 :])][:, :n] for i, n in enumerate(shape)]
    steps = [np.linalg.norm(anisotropy @ np.diff(line), axis=0) for line in lines]
    if not all(step.min() > MIN_STEP and step.max() < MAX_STEP for step in steps):
        return None
    extents = np.array([line[:, -1] - line[:, 0] for line in lines])
    scaled_lengths = np.array([step.sum() for step in steps])
    directions = extents @ anisotropy.T / scaled_lengths[:, None]
    if np.abs(np.triu(directions @ directions.T, 1)).max() > MAX_AXIS_COSINE:
        return None
    robin_coefficients = np.full(len(shape), DEFAULT_ROBIN)
    if options.robin is not None:
        axis_scales = scaled_lengths / np.linalg.norm(extents, axis=1)
        robin_coefficients = options.robin * axis_scales * axis_scales.prod() ** (-2 / len(shape))
    return MaternGridRoot(options, steps, robin_coefficients)


def _diagonalise_axis(steps: Floats, robin_coefficient: float) -> _AxisFactors:
    """Return the factors of −d²/dx² with Robin ends, for linear elements of lengths `steps`."""

    def assemble_matrix(diagonal: Floats, off_diagonal: Floats) -> Floats:
        """Return the dense sum of the symmetric 2 × 2 element matrices with these entries."""
        node_sums = np.r_[diagonal, 0] + np.r_[0, diagonal]
        return np.diag(node_sums) + np.diag(off_diagonal, 1) + np.diag(off_diagonal, -1)

    mass, stiffness = assemble_matrix(steps / 3, steps / 6), assemble_matrix(1 / steps, -1 / steps)
    stiffness[[0, -1], [0, -1]] += robin_coefficient
    eigenvalues, blocks = [], []
    for basis in _build_invariant_bases(steps):
        block_mass = basis.T @ mass @ basis
        values, vectors = scipy.linalg.eigh(basis.T @ stiffness @ basis, block_mass)
        factors = vectors, block_mass @ vectors, scipy.linalg.cholesky(block_mass) @ vectors
        eigenvalues.append(values)
        blocks.append([basis.diagonal()[:, None] * factor for factor in factors])
    matrices = map(_AxisMatrix, zip(*blocks, strict=True))
    return _AxisFactors(mass, stiffness, np.concatenate(eigenvalues), *matrices)


def _build_invariant_bases(steps: Floats) -> list[Floats]:
    """Return orthonormal even and odd columns if `steps` are symmetric, or else the identity."""
    size = len(steps) + 1
    identity = np.eye(size)
    if size < MIN_SPLIT_NODES or not np.allclose(steps, steps[::-1], SYMMETRY_TOLERANCE, 0):
        return [identity]
    even, odd = identity + identity[::-1], identity - identity[::-1]
    bases = even[:, : (size + 1) // 2], odd[:, : size // 2]
    return [basis / np.linalg.norm(basis, axis=0) for basis in bases]


def _sum_eigenvalues(axes: Sequence[_AxisFactors]) -> Floats:
    """Return the flat eigenvalues of the Kronecker sum of `axes`."""
    return reduce(np.add.outer, [axis.eigenvalues for axis in axes], np.zeros(1)).ravel()


def _compute_sds(axes: Sequence[_AxisFactors], power: int) -> Floats:
    """Return the flat sds of the unnormalised field, with covariance V (1 + Λ)^(−`power`) Vᵀ."""
    variances = (1 + _sum_eigenvalues(axes)) ** -power
    for axis in axes:  # each product moves the first axis to the end
        size = len(axis.mass)
        vectors = axis.vectors.apply_matrix(np.eye(size)[None])[0]
        variances = variances.reshape(size, -1).T @ vectors.T**2
    return np.sqrt(variances.ravel())


def _factorise_tridiagonal(matrix: Operator) -> tuple[Solve, Operator]:
    """Return a solver for the positive definite tridiagonal `matrix`, and its Cholesky factor."""
    pivots, multipliers, _ = scipy.linalg.lapack.dpttrf(matrix.diagonal(), matrix.diagonal(1))
    diagonal = np.sqrt(pivots)
    factor = sp.diags_array([diagonal, multipliers * diagonal[:-1]], offsets=[0, -1])
    return partial(_solve_tridiagonal, pivots, multipliers), factor


def _solve_tridiagonal(pivots: Floats, multipliers: Floats, columns: Floats) -> Floats:
    """Return the solution for `columns`, given the factors from LAPACK's dpttrf."""
    return scipy.linalg.lapack.dpttrs(pivots, multipliers, columns)[0]
