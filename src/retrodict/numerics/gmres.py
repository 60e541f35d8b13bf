"""One cycle of GMRES."""

from typing import NamedTuple

import numpy as np

from retrodict.numerics.arrays import Floats
from retrodict.numerics.linear import Solve
from retrodict.numerics.vector_space import HOST_SPACE, VectorSpace

MAX_BASIS_ELEMENTS, MIN_CYCLE_STEPS, MAX_CYCLE_STEPS = 2**26, 16, 100
# The smallest relative residual that one cycle aims at, since its basis has single precision.
MIN_RESIDUAL_RATIO = 1e-5


class GmresResult(NamedTuple):
    """The solution and the statistics of one GMRES cycle."""

    solution: Floats
    residual_ratio: float  # the final residual norm over the initial one
    # Estimates of the norms of the operator's inverse and of the operator, on the Krylov subspace.
    inverse_norm: float
    norm: float
    step_count: int


def compute_cycle_length(unknown_count: int) -> int:
    """Return the restart length that the memory limit allows for `unknown_count` unknowns."""
    return min(
        unknown_count,
        int(np.clip(MAX_BASIS_ELEMENTS // unknown_count, MIN_CYCLE_STEPS, MAX_CYCLE_STEPS)),
    )


def run_gmres_cycle(
    apply_operator: Solve,
    rhs: Floats,
    target_ratio: float,
    max_steps: int = MAX_CYCLE_STEPS,
    space: VectorSpace = HOST_SPACE,
) -> GmresResult:
    """Return the result of one GMRES cycle from a zero initial guess (Saad and Schultz 1986).

    The cycle ends at a relative residual of `target_ratio`, or after `max_steps`. It is limited by
    memory traffic, so the basis is stored in single precision and each vector is orthogonalised
    against all of it at once. Restarts from the true residual refine the result.
    """
    step_limit = min(compute_cycle_length(space.get_dimension(rhs)), max_steps)
    basis, rhs_norm = space.create_basis(step_limit + 1, len(rhs)), float(space.compute_norm(rhs))
    hessenberg = np.zeros((step_limit + 1, step_limit))
    basis.set_vector(0, rhs, rhs_norm)
    for j in range(1, step_limit + 1):
        column, product = hessenberg[:, j - 1], apply_operator(basis.get_vector(j - 1))
        if not 0 < (scale := space.compute_norm(product)) < np.inf:
            return GmresResult(space.create_vector(len(rhs), np.nan), np.nan, np.nan, np.nan, j)
        basis.set_vector(j, product, float(scale))
        del product
        for _ in range(2):
            projections, remaining_norm = basis.orthogonalise_vector(j)
            column[:j] += scale * projections
            # Below 0.1, cancellation has destroyed orthogonality and a second pass is needed.
            if remaining_norm > 0.1:
                break
        column[j] = scale * remaining_norm
        unit_rhs = np.eye(1, j + 1)[0]
        weights, _, _, singular_values = np.linalg.lstsq(hessenberg[: j + 1, :j], unit_rhs)
        residual_ratio = float(np.linalg.norm(unit_rhs - hessenberg[: j + 1, :j] @ weights))
        if residual_ratio <= max(target_ratio, MIN_RESIDUAL_RATIO) or remaining_norm < 1e-7:
            break
        basis.normalise_vector(j, remaining_norm)
    max_weight = np.abs(weights).max() or 1.0
    solution = basis.combine_vectors(weights / max_weight, rhs_norm * max_weight)
    return GmresResult(
        solution, residual_ratio, 1 / max(singular_values[-1], 1e-300), singular_values[0], j
    )
