"""Algebraic multigrid as a preconditioner, for a sparse matrix with Dirichlet rows."""

from functools import partial

import numpy as np
import scipy.sparse as sp

from retrodict.errors import InputError
from retrodict.numerics.arrays import Floats
from retrodict.numerics.elimination import Elimination, find_coupled_unknowns
from retrodict.numerics.line_multigrid import build_scalar_multigrid, select_strength_threshold
from retrodict.numerics.linear import SINGULAR, Factorisation, Operator, Solve, compute_bandwidth
from retrodict.numerics.lines import has_lines

MAX_COARSE_UNKNOWNS = 300
MIN_UNKNOWNS, MIN_BANDWIDTH = 15_000, 800  # above which a factorisation is much slower
# The unknowns within four edges over those within two: about 3.5 in 2-D, and 6 in 3-D.
MIN_NEIGHBOURHOOD_GROWTH = 4.7


def should_use_multigrid(pattern: Operator) -> bool:
    """Return whether factorising `pattern` is expensive, as on a large, thick 3-D mesh."""
    if not len(free := find_coupled_unknowns(pattern)):
        return False
    adjacency = abs(pattern[free][:, free]).sign()
    reachable, sizes = sp.eye_array(len(free), format="csr")[:: 1 + len(free) // 64], []
    for _ in range(4):
        sizes.append(np.diff((reachable := reachable @ adjacency).indptr))
    return (
        bool(np.median(sizes[3] / sizes[1]) > MIN_NEIGHBOURHOOD_GROWTH)
        and compute_bandwidth(adjacency) > MIN_BANDWIDTH
    )


def build_multigrid(
    matrix: Operator, is_requested: bool = True, near_null_space: Floats | None = None
) -> Solve:
    """Return one V-cycle of smoothed aggregation on the coupled unknowns of `matrix`.

    A zero on the diagonal raises `InputError` if the user asked for multigrid (`is_requested`).
    Otherwise the matrix counts as singular. The columns of `near_null_space`, by default a
    constant, are represented on every level. If the coupled block is symmetric, the function has
    the attribute `transposed`, so that adjoints need no second hierarchy.
    """
    if not sp.issparse(matrix):
        raise InputError(
            "Multigrid needs sparse matrices. For a model with operators, give rd.Krylov a "
            "preconditioner."
        )
    matrix = sp.csr_array(matrix, copy=True)
    matrix.eliminate_zeros()
    diagonal = matrix.diagonal()
    if not (np.isfinite(matrix.data).all() and (is_requested or diagonal.all())):
        return SINGULAR.solve
    if not diagonal.all():
        raise InputError(
            f"Multigrid needs a diagonal, and the Jacobian has none in row "
            f"{np.argmin(diagonal != 0)}"
            ", as for a pressure. Give rd.Krylov a preconditioner, or leave solver= out."
        )
    elimination = Elimination(matrix)
    free, is_whole = elimination.free, len(elimination.free) == len(diagonal)
    block = matrix if is_whole else matrix[free][:, free]
    free_columns = None if near_null_space is None else near_null_space[free]
    solve_block = _build_v_cycle(block, free_columns) if len(free) else np.asarray
    solvers = Factorisation(solve_block, solve_block)
    if not is_whole:
        solvers = elimination.extend_solver(solve_block, matrix[elimination.entries]) or SINGULAR
    precondition = partial(solvers.solve)
    probe = np.cos(np.arange(len(free)) ** 2.0)
    if np.allclose(block @ probe / diagonal[free], probe @ block / diagonal[free], 0, 1e-10):
        precondition.transposed = solvers.transposed  # type: ignore[attr-defined]
    return precondition


def _build_v_cycle(matrix: Operator, near_null_space: Floats | None) -> Solve:
    """Return a function that applies one V-cycle for `matrix`, or gives NaN if it is singular.

    Aggregates avoid jumps in a coefficient, where they would lose an inclusion's constant mode.
    A scalar unknown that is coupled far more strongly along lines gets line multigrid instead.
    """
    from pyamg import smoothed_aggregation_solver

    if near_null_space is None and has_lines(matrix):
        cycle = build_scalar_multigrid(matrix)
        return lambda rhs: cycle(rhs.reshape(len(rhs), -1)).reshape(rhs.shape)
    matrix = sp.csr_matrix(matrix)
    matrix.indices, matrix.indptr = sp.safely_cast_index_arrays(matrix)
    levels = smoothed_aggregation_solver(
        matrix,
        near_null_space,
        strength=("symmetric", {"theta": select_strength_threshold(matrix)}),
        smooth=("jacobi", {"weighting": "local"}),  # the default draws global random numbers
        presmoother=("gauss_seidel", {"sweep": "forward"}),
        postsmoother=("gauss_seidel", {"sweep": "backward"}),
        improve_candidates=None,
        max_coarse=MAX_COARSE_UNKNOWNS,
        coarse_solver="splu",  # the default, a pseudo-inverse, drops rows beside a penalty
    )
    try:
        levels.coarse_solver(coarse := levels.levels[-1].A, np.ones(coarse.shape[0]))
    except RuntimeError:
        return SINGULAR.solve
    return levels.aspreconditioner().matvec
