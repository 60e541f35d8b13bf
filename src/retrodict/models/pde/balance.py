"""Newton's method for d M(u)/dt + F(u, t) = 0 at one x.

A step solves w M(u) + history + F(u, t) = 0, where w is the scheme's leading weight.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from retrodict.errors import ModelError
from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import get_backend

# Of an update, relative to the value plus `FIELD_FRACTION` of its field's largest. The last update
# is applied too, so the error that remains is about its square.
TOLERANCE, FIELD_FRACTION = 2e-6, 0.005
NOISE_FLOOR = 1e-14  # of a field's scale relative to the largest, for one that is only round-off
MAX_ITERATIONS, UNDAMPED_ITERATIONS, RADIUS_GROWTH = 40, 3, 1.2


class StepEquations(NamedTuple):
    """`weight` M(u) + `history` + F(u, `t`) = 0.

    Newton's method adds `damping` ∂M/∂u to their Jacobian.
    """

    t: float
    weight: float
    history: Floats
    damping: float = 0.0


class Iterate(NamedTuple):
    """A step's equations, linearised at the state `u`, and Newton's `update` from there."""

    u: Array
    storage: Array  # M(u)
    storage_blocks: Array  # (equations, fields, cells): ∂M/∂u, which couples no two cells
    residual: Array
    update: Array
    factorisation: Any  # a `Factorisation`; while tracing, any arrays that define one
    determinant_sign: float = 0.0  # of the Jacobian; 0 if it is unknown

    def apply_storage(self, du: Array) -> Array:
        """Return ∂M/∂u times the vector or the columns `du`."""
        return _apply_cell_blocks(self.storage_blocks, du)

    def apply_transposed_storage(self, weights: Array) -> Array:
        """Return the transpose of ∂M/∂u times the vector or the columns `weights`."""
        return _apply_cell_blocks(self.storage_blocks.swapaxes(0, 1), weights)


def _apply_cell_blocks(blocks: Array, values: Array) -> Array:
    """Return `blocks`, shape (fields, fields, cells), times the vector or the columns `values`."""
    products = blocks[..., None] * values.reshape(*blocks.shape[1:], -1)
    return products.sum(axis=1).reshape(values.shape)


class NewtonResult(NamedTuple):
    """The last `iterate`. If `is_converged`, its update leads to `u`, which has `storage`."""

    u: Array
    storage: Array
    iterate: Iterate
    iteration_count: Any
    is_converged: Any


def compute_scales(u: Array, field_count: int) -> Array:
    """Return the scale of each field of `u`, shape (fields, 1)."""
    scales = abs(u).reshape(field_count, -1).max(axis=1, keepdims=True)
    return scales + (NOISE_FLOOR * scales.max() + 1e-300)


def measure_change(change: Array, scales: Array) -> Array:
    """Return the largest entry of `change`, relative to `scales`, which has a row per field."""
    return (abs(change).reshape(len(scales), -1) / scales).max()


class _NewtonState(NamedTuple):
    iterate: Iterate
    iteration_count: Any
    first_norm: Any  # of the residual
    radius: Any  # the limit on an update's length, relative to the scales of the fields
    fraction: Any  # of the update that is applied
    is_converged: Any
    is_finished: Any


def iterate_newton(
    linearise: Callable[[Array, Array], Iterate],
    start: Iterate,
    tolerance: Array,
    max_iterations: Array,
) -> NewtonResult:
    """Return the result of Newton's method from the state and the update of `start`. Traceable.

    `linearise(u, du)` returns the iterate at `u` plus the limited update `du`. Across a kink or
    an inflection the iterates can cycle, so an update that reverses the last is cut to half of it.
    """
    xp, _, while_loop = get_backend(start.u)

    def take_iteration(state: _NewtonState) -> _NewtonState:
        """Return the state after one more iteration."""
        previous = state.iterate
        iterate = linearise(previous.u, state.fraction * previous.update)
        solution = (iterate.u + iterate.update).reshape(len(start.storage_blocks), -1)
        scales = compute_scales(solution, len(solution))
        size = measure_change(iterate.update, abs(solution) + FIELD_FRACTION * scales)
        residual_norm = abs(iterate.residual).max()
        first_norm = xp.where(state.iteration_count == 0, residual_norm, state.first_norm)
        # Iterates that diverge can make their own scale so large that any update is small.
        is_converged = (size <= tolerance) & (residual_norm <= first_norm)
        update, last = (
            v.reshape(solution.shape) / scales for v in (iterate.update, iterate.u - previous.u)
        )
        length, half_length = xp.sqrt((update**2).sum()), xp.sqrt((last**2).sum()) / 2
        is_cycling = ((update * last).sum() < 0) & (length > half_length)
        is_cycling &= state.iteration_count >= UNDAMPED_ITERATIONS
        radius = xp.where(is_cycling, half_length, RADIUS_GROWTH * state.radius)
        fraction = xp.where(length > radius, radius / length, 1.0)
        is_finished = is_converged | ~xp.isfinite(size)
        return _NewtonState(
            iterate,
            state.iteration_count + 1,
            first_norm,
            radius,
            fraction,
            is_converged,
            is_finished,
        )

    iterate, count, *_, is_converged, _ = while_loop(
        lambda state: (state.iteration_count < max_iterations) & ~state.is_finished,
        take_iteration,
        _NewtonState(start, 0, 0.0, np.inf, 1.0, np.False_, np.False_),
    )
    storage = iterate.storage + iterate.apply_storage(iterate.update)
    return NewtonResult(iterate.u + iterate.update, storage, iterate, count, is_converged)


class BalanceSystem(Protocol):
    """M and F as functions of the state, which holds one field after another, and of x."""

    layout: Layout
    field_count: int
    factor_bytes: int  # the approximate size of one `Iterate`

    def solve_step(
        self,
        x: Floats,
        step: StepEquations,
        u: Floats,
        du: Floats,
        tolerance: float,
        max_iterations: int,
    ) -> NewtonResult:
        """Return `iterate_newton` for `step`, from `u` and the first update `du`."""

    def compute_storage(self, x: Floats, t: float, u: Floats) -> Floats:
        """Return M(`u`)."""

    def clip_state(self, u: Floats) -> Floats:
        """Return `u` within its bounds."""

    def estimate_time_scale(self, x: Floats, t: float, u: Floats) -> float:
        """Return the relaxation time of the slowest field in a typical cell."""

    def apply_jacobian(self, x: Floats, t: float, u: Floats, directions: Floats) -> Floats:
        """Return the changes of M and F for each column of `directions`, (2, unknowns, count)."""

    def apply_adjoint(self, x: Floats, t: float, u: Floats, weights: Floats) -> Floats:
        """Return the transpose of `apply_jacobian` times `weights`, shape (parameters, count)."""

    def describe_cell(self, u: Floats, cell: int) -> str:
        """Return the location of `cell` and its values in `u`, for a message."""


class BalanceSolver:
    """Solves `system` at the parameters `x`."""

    def __init__(self, system: BalanceSystem, x: Floats) -> None:
        self.system, self.x = system, x

    def compute_scales(self, u: Floats) -> Floats:
        """Return the scale of each field of `u`, shape (fields, 1)."""
        return compute_scales(u, self.system.field_count)

    def linearise_step(self, step: StepEquations, u: Floats, du: Floats) -> Iterate:
        """Return `step` linearised at `u` plus the limited update `du`."""
        return self.solve_step(step, u, du, 1).iterate

    def compute_storage(self, t: float, u: Floats) -> Floats:
        """Return M(`u`), or raise `ModelError` if it is not finite."""
        storage = self.system.compute_storage(self.x, t, u)
        if not (finite_mask := np.isfinite(storage)).all():
            raise ModelError(
                f"The initial storage is not finite in {self._describe_largest(u, ~finite_mask)}, "
                f"at {self.system.layout.format_point(self.x)}."
            )
        return storage

    def solve_step(
        self, step: StepEquations, u: Floats, du: Floats, max_iterations: int = MAX_ITERATIONS
    ) -> NewtonResult:
        """Return the solution of `step`, by Newton's method from `u` and the first update `du`."""
        return self.system.solve_step(self.x, step, u, du, TOLERANCE, max_iterations)

    def _describe_largest(self, u: Floats, sizes: Floats) -> str:
        """Return the description of the cell of `u` with the largest entry of the flat `sizes`."""
        cell_count = len(u) // self.system.field_count
        return self.system.describe_cell(u, int(sizes.argmax()) % cell_count)

    def describe_failure(self, iterate: Iterate) -> str:
        """Return a sentence on why Newton's method failed at `iterate`, with the cell concerned."""
        for name, values in [("storage", iterate.storage), ("flux or a source", iterate.residual)]:
            if not (finite_mask := np.isfinite(values)).all():
                cell = self._describe_largest(iterate.u, ~finite_mask)
                return f"The {name} is not finite in {cell}."
        if not np.isfinite(iterate.update).all():
            return "The Jacobian is singular or not finite."
        scales = self.compute_scales(iterate.u)
        sizes = np.abs(iterate.update).reshape(len(scales), -1) / scales
        return f"The largest update is in {self._describe_largest(iterate.u, sizes.ravel())}."
