"""An iterative solver for saddle points, and for definite matrices from thin or quadratic cells."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import scipy.sparse as sp

from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.column_gmres import MAX_CYCLES, ColumnGmres
from retrodict.numerics.elimination import Elimination
from retrodict.numerics.line_multigrid import build_line_multigrid
from retrodict.numerics.linear import SINGULAR, Factorisation, Operator, Solve
from retrodict.numerics.nodal_structure import NodalStructure, infer_nodal_structure
from retrodict.numerics.saddle import (
    BlockPreconditioner,
    Coupling,
    SchurApproximation,
    find_pressure,
)
from retrodict.numerics.scales import Fields

INEXACT_TOLERANCE = 1e-5
TENTATIVE_CYCLES = 2
# A preconditioner serves another matrix whose diagonal is within this factor of its own.
MAX_DIAGONAL_CHANGE = 2.0
MAX_ASYMMETRY = 1e-8  # relative to the diagonal


@dataclass(frozen=True, eq=False)
class MultilevelSolver:
    """GMRES with line multigrid, inside a block preconditioner if the matrix has a pressure.

    structure: by default it is inferred from the matrix.
    mass: the sparse matrix of the L² product.
    is_tentative: whether another solver exists, so that this one should fail early.
    """

    fields: Fields = (slice(None),)
    tolerance: float = 1e-9
    structure: NodalStructure | None = None
    mass: Operator | None = None
    is_tentative: bool = False

    def __call__(self, matrix: Operator) -> Factorisation:
        """Return solvers for the sparse `matrix`, which give NaN if they do not converge."""
        return LinearSystem(matrix, PreconditionerCache(self)).build_factorisation(self.tolerance)


class PreconditionerCache:
    """The latest preconditioner of `solver`, for a sequence of matrices such as Newton's."""

    def __init__(self, solver: MultilevelSolver) -> None:
        self.solver, self.build_count = solver, 0
        self._latest: _Preconditioner | None = None

    def get_preconditioner(self, matrix: Operator, elimination: Elimination) -> "_Preconditioner":
        """Return the latest preconditioner if it suits `matrix`, and else a new one."""
        if self._latest is None or not self._latest.suits_matrix(matrix, elimination.free):
            self._latest = None  # which frees its memory before the next is built
            self._latest = _Preconditioner(self.solver, matrix, elimination)
            self.build_count += 1
        return self._latest


class LinearSystem:
    """One sparse matrix, with a preconditioner from `cache`. GMRES sees only coupled unknowns."""

    def __init__(self, matrix: Operator, cache: PreconditionerCache) -> None:
        self._solver, matrix = cache.solver, sp.csr_array(matrix)
        self._slip = cache.solver.structure and cache.solver.structure.slip
        self._gmres: dict[bool, ColumnGmres] = {}  # by whether it solves the transposed system
        self._preconditioner: _Preconditioner | None = None
        if self._slip is not None:
            matrix = self._slip.separate_equations(matrix)
        elif not matrix.data.all():
            (matrix := matrix.copy()).eliminate_zeros()
        self._matrix, self._elimination = matrix, Elimination(matrix)
        self._is_finite = bool(np.isfinite(matrix.data.sum()))
        if self._is_finite and len(self._elimination.free):
            self._preconditioner = cache.get_preconditioner(matrix, self._elimination)

    @property
    def iteration_count(self) -> int:
        """The Krylov iterations so far, summed over the right-hand sides."""
        return sum(gmres.iteration_count for gmres in self._gmres.values())

    def build_factorisation(self, tolerance: float) -> Factorisation:
        """Return solvers that stop at `tolerance`, with `inexact` ones that stop sooner."""
        inexact = self._build_solvers(max(tolerance, INEXACT_TOLERANCE))
        return self._build_solvers(tolerance)._replace(inexact=inexact)

    @cached_property
    def _eliminated_values(self) -> Floats:
        rows, columns = self._elimination.entries
        return np.asarray(self._matrix[rows, columns]) if len(rows) else np.empty(0)

    def _build_solvers(self, tolerance: float) -> Factorisation:
        """Return the solvers of the whole matrix and of its transpose, to `tolerance`."""
        forward, adjoint = (
            self._elimination.extend_solver(
                partial(self._solve_block, is_transposed, tolerance), self._eliminated_values
            )
            for is_transposed in (False, True)
        )
        if forward is None or adjoint is None or not self._is_finite:
            return SINGULAR
        if self._slip is None:
            return Factorisation(forward.solve, adjoint.transposed)
        reflection = self._slip.reflection
        return Factorisation(
            lambda rhs: reflection @ forward.solve(reflection @ rhs),
            lambda rhs: reflection @ adjoint.transposed(reflection @ rhs),
        )

    def _solve_block(self, is_transposed: bool, tolerance: float, rhs: Floats) -> Floats:
        """Return the solution for `rhs` of the coupled block, or of its transpose."""
        if (preconditioner := self._preconditioner) is None or not preconditioner.is_valid:
            return SINGULAR.solve(rhs)
        if is_transposed not in self._gmres:
            matrix = self._matrix.T if is_transposed else self._matrix
            if is_transposed and not preconditioner.is_symmetric:
                preconditioner = _Preconditioner(
                    self._solver, self._matrix, self._elimination, True
                )
            self._gmres[is_transposed] = ColumnGmres(
                partial(_multiply_block, matrix, self._elimination.free),
                preconditioner.select_function(is_transposed),
                preconditioner.weights,
                preconditioner.fields,
                TENTATIVE_CYCLES if self._solver.is_tentative else MAX_CYCLES,
            )
        with np.errstate(all="ignore"):  # a singular or divergent preconditioner gives NaN
            return self._gmres[is_transposed].solve(rhs, tolerance)


def _multiply_block(matrix: Operator, rows: Ints, columns: Floats) -> Floats:
    """Return the square block of `matrix` at `rows` times `columns`, without copying the block."""
    padded = np.zeros((matrix.shape[0], *columns.shape[1:]))
    padded[rows] = columns
    return (matrix @ padded)[rows]


def _is_symmetric(matrix: Operator, rows: Ints) -> bool:
    """Return whether the block of `matrix` at `rows`, which has no zero diagonal, is symmetric."""
    scales = np.sqrt(np.abs(matrix.diagonal()[rows]))
    vector = np.cos(np.arange(len(rows)) ** 2.0) / scales
    difference = _multiply_block(matrix, rows, vector) - _multiply_block(matrix.T, rows, vector)
    return bool((np.abs(difference) <= MAX_ASYMMETRY * scales).all())


def _group_indices(labels: Ints) -> list[Ints]:
    """Return the indices of each distinct value in `labels`."""
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


class _Preconditioner:
    """The preconditioner of the coupled unknowns of `matrix`.

    Its multigrid is that of the transposed velocity block if it `is_transposed`.
    """

    def __init__(
        self,
        solver: MultilevelSolver,
        matrix: Operator,
        elimination: Elimination,
        is_transposed: bool = False,
    ) -> None:
        self._free = free = elimination.free
        labels = np.empty(matrix.shape[0], int)
        for label, rows in enumerate(solver.fields):
            labels[rows] = 2 * label
        block = matrix[free][:, free]
        pressure_mask = find_pressure(block, _group_indices(labels[free]))
        velocity, pressure = np.flatnonzero(~pressure_mask), np.flatnonzero(pressure_mask)
        labels[free[pressure]] += 1
        self.fields, self._velocity_unknowns = _group_indices(labels[free]), free[velocity]
        self.is_valid = bool(velocity.size)
        if not self.is_valid:
            return
        self._coupling = Coupling.from_matrix(block, velocity, pressure) if pressure.size else None
        if pressure.size:
            block = block[velocity]  # in two steps, so that one copy fewer is held
            block = block[:, velocity]
        block = sp.csr_array(block.T) if is_transposed else block
        self._diagonal = block.diagonal()
        self.is_symmetric = _is_symmetric(block, np.arange(len(velocity)))
        structure = solver.structure or infer_nodal_structure(
            matrix, [np.flatnonzero(labels == k) for k in np.unique(labels[free[velocity]])]
        )
        level, lowering = structure.describe_level(matrix, free[velocity], elimination.dependent)
        self.weights = np.empty(len(free))
        self.weights[velocity] = np.sqrt(np.abs(self._diagonal))
        with np.errstate(all="ignore"):
            self._solve_velocity = build_line_multigrid(block, level, lowering)
            if self._coupling is not None:
                mass: Operator = solver.mass
                self._schur = SchurApproximation(
                    self._coupling,
                    self._diagonal,
                    self._solve_velocity,
                    level.translations,
                    mass[free[pressure]][:, free[pressure]] if sp.issparse(mass) else None,
                )
                self.weights[pressure] = np.sqrt(np.abs(self._schur.diagonal))

    def select_function(self, is_transposed: bool) -> Solve:
        """Return the preconditioner of the matrix or of its transpose, as a function of columns."""
        if (coupling := self._coupling) is None:
            return self._solve_velocity
        divergence = coupling.gradient.T if is_transposed else coupling.divergence
        return BlockPreconditioner(
            coupling.velocity, coupling.pressure, divergence, self._solve_velocity, self._schur
        )

    def suits_matrix(self, matrix: Operator, free: Ints) -> bool:
        """Return whether `matrix` has the same `free` unknowns, and a similar velocity block.

        The diagonal does not show a change of advection, so both blocks must be symmetric.
        """
        if not (self.is_valid and self.is_symmetric and np.array_equal(free, self._free)):
            return False
        ratios = matrix.diagonal()[self._velocity_unknowns] / self._diagonal
        is_similar = 1 / MAX_DIAGONAL_CHANGE <= ratios.min() <= ratios.max() <= MAX_DIAGONAL_CHANGE
        return bool(is_similar) and _is_symmetric(matrix, self._velocity_unknowns)
