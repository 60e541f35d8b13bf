"""A block preconditioner for saddle points [[A, G], [B, C]], as of Stokes and Darcy flow.

The unknowns of A are called the velocity, and those of C the pressure. C may be zero.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from retrodict.numerics.arrays import Flags, Floats, Ints
from retrodict.numerics.line_multigrid import build_scalar_multigrid
from retrodict.numerics.linear import Operator, Solve

# The coupling's share of a field's Schur complement, above which that field is a pressure.
MIN_COUPLING_SHARE = 0.1
# The diagonal of B A⁻¹ G over that of B diag(A)⁻¹ G: from 1 to 5 on Taylor–Hood elements.
SCHUR_DIAGONAL_FACTOR = 2.0
DARCY_WEIGHT = 0.5  # of the second of two inverses, which overlap at middle wavelengths
# The condition number of a mass matrix over its diagonal is 27 for trilinear elements.
MASS_CONDITION, CHEBYSHEV_STEPS = 30.0, 10


def find_pressure(matrix: Operator, fields: list[Ints]) -> Flags:
    """Return a mask of the unknowns of the CSR `matrix` that belong to a pressure.

    Such a field has a zero on its diagonal. Otherwise it is the smallest of `fields`, if
    eliminating the others adds to its diagonal, as for a nearly incompressible solid.
    """
    diagonal = matrix.diagonal()
    mask = diagonal == 0
    if len(fields) == 1:
        return mask
    for rows in fields:
        mask[rows] = mask[rows].any()
    if not mask.any():
        mask[rows := min(fields, key=len)] = True
        added = -(matrix[rows].multiply(matrix[:, rows].T) @ np.where(mask, 0, 1 / diagonal))
        mask &= np.median(added / diagonal[rows]) > MIN_COUPLING_SHARE
    return mask


class Coupling(NamedTuple):
    """The blocks G, B and C of a saddle point, and the indices of its two kinds of unknown."""

    velocity: Ints
    pressure: Ints
    gradient: Operator
    divergence: Operator
    stabilisation: Operator

    @classmethod
    def from_matrix(cls, matrix: Operator, velocity: Ints, pressure: Ints) -> "Coupling":
        """Return the blocks of the CSR `matrix` that involve `pressure`."""
        rows = matrix[pressure]
        gradient = matrix[:, pressure][velocity]
        return cls(velocity, pressure, gradient, rows[:, velocity], rows[:, pressure])


def _build_chebyshev_solver(matrix: Operator) -> Solve:
    """Return a polynomial in the mass `matrix` that inverts it to about 5%, on columns.

    It is Chebyshev's iteration with Jacobi scaling (Saad 2003, algorithm 12.1).
    """
    scaling = sp.diags_array(1 / np.sqrt(np.abs(matrix.diagonal())))
    scaled = sp.csr_array(scaling @ matrix @ scaling)
    upper = abs(scaled).sum(axis=1).max()
    centre, radius = (upper * (1 + sign / MASS_CONDITION) / 2 for sign in (1, -1))

    def solve_mass(rhs: Floats) -> Floats:
        """Return the approximate solution for the columns `rhs`."""
        residual = scaling @ rhs
        solution = step = residual / centre
        ratio = radius / centre
        for _ in range(CHEBYSHEV_STEPS - 1):
            residual -= scaled @ step
            previous_ratio, ratio = ratio, 1 / (2 * centre / radius - ratio)
            step = ratio * (previous_ratio * step + 2 / radius * residual)
            solution = solution + step
        return scaling @ solution

    return solve_mass


class SchurApproximation:
    """An approximate inverse of the Schur complement S = C − B A⁻¹ G, as a sum of two inverses.

    The first is that of C and the pressure's `mass` over the viscosity, which is read from the
    diagonal of B diag(A)⁻¹ G. It suits short waves of pressure in a viscous flow. The second is
    that of the Darcy operator C − B K G, where the mobility K is the flow that a uniform force
    drives. It suits long channels and porous media (Cahouet and Chabard 1988; Meier, Bänsch and
    Frank 2022).
    """

    def __init__(
        self,
        coupling: Coupling,
        velocity_diagonal: Floats,
        solve_velocity: Solve,
        translations: Floats,
        mass: Operator | None,
    ) -> None:
        _, _, gradient, divergence, stabilisation = coupling
        sizes = -SCHUR_DIAGONAL_FACTOR * (divergence.multiply(gradient.T) @ (1 / velocity_diagonal))
        self.diagonal = sizes + stabilisation.diagonal()
        self._signs = np.sign(self.diagonal)[:, None]
        signs = sp.diags_array(self._signs[:, 0])
        if mass is None or not (mass.diagonal() > 0).all():
            mass = sp.eye_array(len(sizes), format="csr")
        scales = sp.diags_array(np.sqrt(np.abs(sizes) / mass.diagonal()))
        self._solve_mass = _build_chebyshev_solver(scales @ mass @ scales + signs @ stabilisation)
        loads = np.maximum(abs(gradient).sum(axis=1), np.finfo(float).tiny)
        flows = (solve_velocity(loads[:, None] * translations) * translations).sum(axis=1)
        # Too small a mobility would make the second inverse dominate the first.
        mobility = np.maximum(np.abs(flows * velocity_diagonal), loads) / velocity_diagonal
        mobility = np.divide(mobility, loads, out=0 * loads, where=np.diff(gradient.indptr) > 0)
        darcy = stabilisation - divergence @ sp.diags_array(mobility) @ gradient
        self._solve_darcy = build_scalar_multigrid(sp.csr_array(signs @ darcy))

    def __call__(self, rhs: Floats) -> Floats:
        """Return the approximate solution for the columns `rhs`."""
        rhs = self._signs * rhs
        return self._solve_mass(rhs) + DARCY_WEIGHT * self._solve_darcy(rhs)


@dataclass(frozen=True)
class BlockPreconditioner:
    """The approximate inverse of the block triangle [[A, 0], [B, S]]."""

    velocity: Ints
    pressure: Ints
    divergence: Operator
    solve_velocity: Solve
    solve_schur: Solve

    def __call__(self, rhs: Floats) -> Floats:
        """Return the approximate solution for the columns `rhs`."""
        result = np.empty(rhs.shape)
        result[self.velocity] = flow = self.solve_velocity(rhs[self.velocity])
        result[self.pressure] = self.solve_schur(rhs[self.pressure] - self.divergence @ flow)
        return result
