"""The root of the Matérn correlation: S = scale · (A⁻¹ M)ᵏ A⁻¹ R, with sparse A, M and R.

A is the finite element matrix of 1 − Δ/κ², M is the mass matrix, and k is 1 if the power α
exceeds 2. R Rᵀ is M if α is even, and A if it is odd.
"""

from functools import cached_property
from math import gamma
from typing import Any, NamedTuple

import numpy as np

from retrodict.errors import InputError
from retrodict.numerics.arrays import Floats
from retrodict.numerics.caches import DropsCaches
from retrodict.numerics.linear import (
    Operator,
    Solve,
    SymmetricSolver,
    compute_sparse_cholesky,
    extract_upper_triangle,
)
from retrodict.numerics.randomised import estimate_row_norms
from retrodict.probability.roots import Root

DEFAULT_ROBIN = 1 / 1.42  # in units of κ; minimises boundary effects (Roininen et al. 2014)


class MaternOptions(NamedTuple):
    """The arguments of `Matern` that define its correlation, apart from the lengths."""

    basis: Any  # scikit-fem's
    rotation: Floats  # its rows are the directions of the lengths
    nu: float
    robin: Floats | None
    rescale: bool

    @property
    def power(self) -> int:
        """The power α = ν + dimension / 2."""
        return round(self.nu + len(self.rotation) / 2)

    @property
    def continuum_sd(self) -> float:
        """The sd of the unnormalised field on an unbounded domain, with κ = 1."""
        half_dimension = len(self.rotation) / 2
        variance = gamma(self.nu) / (
            gamma(self.nu + half_dimension) * (4 * np.pi) ** half_dimension
        )
        return float(np.sqrt(variance))


class SpdeRoot(DropsCaches, Root):
    """The products with S. A subclass supplies the operators below, when they are first needed."""

    _power: int
    _stiffness: Operator  # A
    _mass: Operator  # M
    _noise_root: Operator  # R
    _scale: Floats  # (size, 1) or (1, 1): the row factors that normalise the variance
    _solve_stiffness: Solve
    _solve_mass: Solve

    @cached_property
    def _transposed_noise_root(self) -> Operator:
        return self._noise_root.T

    @property
    def _solve_gram(self) -> Solve:
        """The solver of R Rᵀ."""
        return self._solve_stiffness if self._power % 2 else self._solve_mass

    def _apply_unscaled(self, columns: Floats) -> Floats:
        """Return S @ `columns`, before the variance is normalised."""
        field = self._solve_stiffness(self._noise_root @ columns)
        return self._solve_stiffness(self._mass @ field) if self._power > 2 else field

    def _apply_unscaled_transpose(self, columns: Floats) -> Floats:
        """Return Sᵀ @ `columns`, for S before the variance is normalised."""
        columns = self._mass @ self._solve_stiffness(columns) if self._power > 2 else columns
        return self._transposed_noise_root @ self._solve_stiffness(columns)

    def estimate_sds(self) -> Floats:
        """Return the sd of each value before the variance is normalised, shape (size,)."""
        size = self._mass.shape[0]
        return estimate_row_norms(self._apply_unscaled, self._apply_unscaled_transpose, size)

    def apply_matrix(self, columns: Floats) -> Floats:
        return self._scale * self._apply_unscaled(columns)

    def apply_transpose(self, columns: Floats) -> Floats:
        return self._apply_unscaled_transpose(self._scale * columns)

    def solve_matrix(self, columns: Floats) -> Floats:
        load = self._stiffness @ (columns / self._scale)
        load = self._stiffness @ self._solve_mass(load) if self._power > 2 else load
        return self._transposed_noise_root @ self._solve_gram(load)

    def solve_transpose(self, columns: Floats) -> Floats:
        load = self._stiffness @ self._solve_gram(self._noise_root @ columns)
        return (self._stiffness @ self._solve_mass(load) if self._power > 2 else load) / self._scale


class MaternRoot(SpdeRoot):
    """The root at one known length. `anisotropy` maps an offset to units of 1/κ."""

    def __init__(self, options: MaternOptions, anisotropy: Floats) -> None:
        self._options, self._power = options, options.power
        self._mass, self._stiffness = _assemble_operators(options, anisotropy)
        self._noise_root = compute_sparse_cholesky(
            self._stiffness if self._power % 2 else self._mass
        )
        self._stored_scale: Floats | None = None

    @cached_property
    def _solve_stiffness(self) -> Solve:  # type: ignore[override]
        return _factorise_matrix(self._stiffness)

    @cached_property
    def _solve_mass(self) -> Solve:  # type: ignore[override]
        return _factorise_matrix(self._mass)

    @property
    def _scale(self) -> Floats:  # type: ignore[override]
        # This is not a `cached_property`, which a copy would drop and compute again.
        if self._stored_scale is None:
            options = self._options
            sds = self.estimate_sds() if options.rescale else np.array([options.continuum_sd])
            self._stored_scale = 1 / sds[:, None]
        return self._stored_scale


def _assemble_operators(options: MaternOptions, anisotropy: Floats) -> tuple[Operator, Operator]:
    """Return M and A in the coordinates `anisotropy` @ position, where κ is 1."""
    import skfem

    mesh, element, robin = options.basis.mesh, options.basis.elem, options.robin
    volume, tensor = abs(np.linalg.det(anisotropy)), np.linalg.inv(anisotropy.T @ anisotropy)

    def compute_inner_product(a: Floats, b: Floats) -> Floats:
        """Return aᵀ `tensor` b at each quadrature point."""
        return np.einsum("i...,ij,j...", a, tensor, b)

    def compute_robin_coefficient(w: Any) -> Any:
        """Return the coefficient of the boundary term, for scikit-fem's form data `w`."""
        if robin is None:
            return DEFAULT_ROBIN * np.sqrt(compute_inner_product(w.n, w.n))
        return robin * volume ** (-2 / len(anisotropy))

    cells, boundary = skfem.Basis(mesh, element), skfem.FacetBasis(mesh, element)
    mass = volume * skfem.BilinearForm(lambda u, v, _: u * v).assemble(cells)
    stiffness = mass + volume * (
        skfem.BilinearForm(lambda u, v, _: compute_inner_product(u.grad, v.grad)).assemble(cells)
        + skfem.BilinearForm(lambda u, v, w: compute_robin_coefficient(w) * u * v).assemble(
            boundary
        )
    )
    require_valid_cells(stiffness.data, mass)
    return mass, stiffness


def require_valid_cells(stiffness_values: Floats, mass: Operator) -> None:
    """Raise `InputError` if `stiffness_values` or `mass` show a degenerate cell."""
    if not np.isfinite(stiffness_values).all() or not (mass.diagonal() > 0).all():
        raise InputError("Matern's mesh has a cell of no size.")


def _factorise_matrix(matrix: Operator) -> Solve:
    """Return a solver for the symmetric `matrix`; raise `InputError` if it is singular."""
    upper = extract_upper_triangle(matrix)
    if (solve := SymmetricSolver(upper)(upper.data)) is None:
        raise InputError("Matern's length is too long for its mesh: the operator is singular.")
    return solve
