"""A model's outputs at one point, with products by its Jacobian and by the transpose."""

from collections.abc import Callable
from typing import NamedTuple

from retrodict.numerics.arrays import Floats


class Linearisation(NamedTuple):
    """The flat outputs y, and matrix-free products with J = dy/dx."""

    y: Floats
    apply_jacobian: (
        Callable[[Floats], Floats] | None
    )  # v to J v; None if the model has only an adjoint
    apply_adjoint: Callable[[Floats], Floats]  # w to Jᵀ w
    state: Floats | None = None
    is_linear_solve: bool = False  # Newton's method needed no second factorisation
    solve_adjoint: Callable[[Floats], Floats] | None = None  # w to the adjoint state
    solve_tangent: Callable[[Floats], Floats] | None = None  # v to the tangent state
    apply_normal: Callable[[Floats], Floats] | None = (
        None  # v to Jᵀ J v in units of the noise, in one call
    )
    # The two products for each row of a matrix, where that is faster than one row at a time.
    apply_jacobian_block: Callable[[Floats], Floats] | None = None
    apply_adjoint_block: Callable[[Floats], Floats] | None = None
    # Set if the products are iterative solves: the same with cheaper ones, to about five digits.
    inexact: "Linearisation | None" = None
