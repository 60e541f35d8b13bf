"""The inverse of a separable operator on a tensor-product mesh, as a preconditioner."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property, reduce
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.linalg

from retrodict.errors import InputError, convert_errors
from retrodict.numerics import block_tridiagonal as blocks
from retrodict.numerics.arrays import Array, Floats, Ints, validate_finite
from retrodict.numerics.caches import DropsCaches
from retrodict.numerics.kronecker import validate_factor
from retrodict.numerics.linear import Solve
from retrodict.numerics.partition.collectives import Communicator
from retrodict.numerics.partition.line_solvers import DeviceLineSolver, HostLineSolver, LineSystems
from retrodict.numerics.partition.space import PartitionedSpace

SYMMETRY_TOLERANCE = 1e-10  # relative to the largest entry


class FastDiagonalisation(DropsCaches):
    """A function that solves with A₁ ⊗ M₂ ⊗ M₃ + M₁ ⊗ A₂ ⊗ M₃ + M₁ ⊗ M₂ ⊗ A₃ + shift M₁ ⊗ M₂ ⊗ M₃.

    It is a preconditioner for `rd.Krylov`, accurate to single precision, for any number of axes.
    It works on several processes and on a GPU. See Lynch, Rice and Thomas (1964).

    operators: the matrices A. The first is banded, with a positive semidefinite symmetric part,
        and may have advection. The others are symmetric.
    masses: the matrices M, symmetric and positive definite. By default they are identities.
    """

    @convert_errors
    def __init__(
        self, operators: Sequence[Any], masses: Sequence[Any] | None = None, shift: float = 0.0
    ) -> None:
        (operator, mass), *others = _validate_pairs(operators, masses)
        eigenpairs = [_diagonalise_pair(axis, *pair) for axis, pair in enumerate(others, 1)]
        self._eigenvectors = [vectors for _, vectors in eigenpairs]
        self._rates = reduce(
            np.add.outer, [values for values, _ in eigenpairs], np.zeros(1)
        ).ravel()
        self._line, self._shift = _Line(operator, mass, {}), _validate_shift(shift)
        self._transposed_line = _Line(operator.T, mass.T, {})
        self._size = len(operator) * len(self._rates)

    @convert_errors
    def with_shift(self, shift: float) -> Self:
        """Return the inverse for another `shift`, without computing the eigenvectors again."""
        inverse = copy(self)
        inverse._shift = _validate_shift(shift)
        return inverse

    @cached_property
    def transposed(self) -> Self:
        """The inverse of the transposed operator."""
        inverse = copy(self)
        inverse._line, inverse._transposed_line = self._transposed_line, self._line
        return inverse

    def _restrict_to_space(self, space: PartitionedSpace) -> Solve:
        """Return the inverse as a function of the rows that this process holds in `space`."""
        planes, remainders = np.divmod(space.boundaries, len(self._rates))
        if space.boundaries[-1] != self._size or remainders.any():
            raise InputError(
                f"The rd.FastDiagonalisation has {self._size:,} unknowns in planes of "
                f"{len(self._rates):,}, which does not match a state of {space.boundaries[-1]:,}."
            )
        edges, rows = self._line.get_blocks(tuple(planes.tolist()))
        first, last = np.searchsorted(edges, planes[space.rank : space.rank + 2]).tolist()
        systems = LineSystems(rows, self._rates + self._shift, self._eigenvectors)
        solver_class = HostLineSolver if space.device is None else DeviceLineSolver
        return solver_class(
            systems, range(first, last), edges[first : last + 1] - edges[first], space
        )

    @cached_property
    def _solve_whole(self) -> Solve:
        """The inverse as a function of a whole NumPy vector."""
        return self._restrict_to_space(PartitionedSpace((0, self._size), Communicator()))

    @convert_errors
    def __call__(self, rhs: Array) -> Floats:
        """Return the solution for the flat right-hand side `rhs`."""
        if np.shape(rhs) != (self._size,):
            raise InputError(
                f"The rd.FastDiagonalisation takes a vector of {self._size:,} entries, not shape "
                f"{np.shape(rhs)}."
            )
        return self._solve_whole(np.asarray(rhs, float))


class _Line(NamedTuple):
    """The matrices along the first axis, and their blocks for each partition so far."""

    operator: Floats
    mass: Floats
    block_cache: dict[tuple[int, ...], tuple[Ints, blocks.BlockRow]]

    def get_blocks(self, boundaries: tuple[int, ...]) -> tuple[Ints, blocks.BlockRow]:
        """Return the edges of the blocks, which include `boundaries`, and the rows of blocks."""
        if boundaries not in self.block_cache:
            edges = blocks.divide_into_blocks(abs(self.operator) + abs(self.mass), boundaries)
            rows = blocks.extract_block_rows(self.operator, self.mass, edges)
            self.block_cache[boundaries] = edges, rows
        return self.block_cache[boundaries]


def _validate_shift(shift: Any) -> float:
    """Return `shift` as a float. NaN, as from a Jacobian that is not finite, fails the solve."""
    if isinstance(shift, float):
        return shift
    if (value := validate_finite(shift, "shift")).ndim:
        raise InputError(f"shift must be one number, not an array of shape {value.shape}.")
    return float(value)


def _validate_pairs(operators: Any, masses: Any) -> list[tuple[Floats, Floats]]:
    """Return the dense, square operator and mass of each axis."""
    if not (isinstance(operators, list | tuple) and operators):
        raise InputError(f"operators must be a list of matrices, not {operators!r:.80}.")
    operators = [validate_factor(a, f"operators[{i}]") for i, a in enumerate(operators)]
    masses = [np.eye(len(a)) for a in operators] if masses is None else masses
    if not (isinstance(masses, list | tuple) and len(masses) == len(operators)):
        raise InputError(f"masses must be a list of {len(operators)} matrices, not {masses!r:.80}.")
    pairs = [(operators[i], validate_factor(m, f"masses[{i}]")) for i, m in enumerate(masses)]
    for axis, (operator, mass) in enumerate(pairs):
        if not operator.shape == mass.shape == operator.shape[::-1]:
            raise InputError(
                f"operators[{axis}] has shape {operator.shape} and masses[{axis}] has shape "
                f"{mass.shape}, but they must be square and of one size."
            )
    return pairs


def _diagonalise_pair(axis: int, operator: Floats, mass: Floats) -> tuple[Floats, Floats]:
    """Return the eigenvalues of `operator` along `axis`, and eigenvectors orthonormal in `mass`."""
    for name, matrix in [("operators", operator), ("masses", mass)]:
        if np.abs(matrix - matrix.T).max() > SYMMETRY_TOLERANCE * np.abs(matrix).max():
            raise InputError(f"{name}[{axis}] is not symmetric, which only operators[0] may be.")
    try:
        return scipy.linalg.eigh(operator, mass)
    except np.linalg.LinAlgError:
        raise InputError(f"masses[{axis}] is not positive definite.") from None
