"""A balance law's steps and their derivatives, as compiled calls.

On a small grid, one call is the whole of Newton's method, with a block LU that does not pivot. On a
large one, or where that LU is inaccurate, a call is one linearisation, which LAPACK or SuperLU
factorises.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property, partial
from itertools import pairwise
from math import prod
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from retrodict.fvm.assembly import BalanceAssembler
from retrodict.fvm.law import BalanceLaw
from retrodict.models.layout import Layout
from retrodict.models.pde.balance import (
    Iterate,
    NewtonResult,
    StepEquations,
    compute_scales,
    iterate_newton,
    measure_change,
)
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.block_lu import BlockLU
from retrodict.numerics.kernel_loops import materialise_arrays, sum_rows
from retrodict.numerics.linear import CoordinateSolver, Factorisation
from retrodict.numerics.synchronous import ExportedCode, SynchronousFunction

MAX_BACKWARD_ERROR = 1e-9  # of the block LU, relative to the mean entry of each equation


class CompiledSystem:
    """The `BalanceSystem` of `law` for the parameters in `layout`. `law` must have storage.

    `code` is from `export_code` of an equal system.
    """

    def __init__(self, law: BalanceLaw, layout: Layout, code: Sequence[ExportedCode] = ()) -> None:
        self._law, self.layout, self._assembler = law, layout, BalanceAssembler(law, layout)
        count = self.field_count = len(law.unknowns)
        cell_count = self._cell_count = law.grid.cell_count
        rows, columns = self._assembler.block_rows, self._assembler.block_columns
        self._lu = BlockLU.from_pattern(rows, columns, cell_count, count)
        self._result_shapes = [  # of the factors, the blocks, ∂M/∂u, the vectors and the scalars
            self._lu.factor_shape if self._lu else (0,),
            (len(rows), count, count),
            (count, count, cell_count),
            (6, count * cell_count),
            (4,),
        ]
        ends = np.cumsum([0, *map(prod, self._result_shapes)]).tolist()
        self._result_slices = [slice(*pair) for pair in pairwise(ends)]
        self.factor_bytes = 8 * ends[-1] + (0 if self._lu else self._pivoting_solver.factor_bytes)
        traces: list[Callable[..., Array]] = [
            self._trace_newton,
            self._trace_jacobian_product,
            self._trace_adjoint_product,
            *(partial(self._trace_substitution, is_transposed) for is_transposed in (False, True)),
        ]
        self._functions = list(map(SynchronousFunction, traces, code or [{}] * len(traces)))
        self._run_newton, self._push_forward, self._pull_back, *self._substitutions = (
            self._functions
        )
        self._entries = self._inverse_entries = np.arange(layout.size)

    def export_code(self) -> list[ExportedCode]:
        """Return the `code` with which another process need not compile what this one has."""
        return [function.export_code() for function in self._functions]

    def reorder_parameters(self, layout: Layout) -> Self:
        """Return a system that shares this one's code, for the same parameters in `layout`."""
        system = copy(self)
        system.layout, system._entries = layout, layout.get_entries(self.layout.shapes)
        system._inverse_entries = np.argsort(system._entries)
        return system

    @cached_property
    def _pivoting_solver(self) -> CoordinateSolver:
        """The solver for the flat blocks of the Jacobian."""
        offsets, assembler = self._cell_count * np.arange(self.field_count), self._assembler
        rows, columns = np.broadcast_arrays(
            assembler.block_rows[:, None, None] + offsets[:, None],
            assembler.block_columns[:, None, None] + offsets,
        )
        return CoordinateSolver(rows.ravel(), columns.ravel(), self.field_count * self._cell_count)

    def _trace_substitution(self, is_transposed: bool, factors: Array, rhs: Array) -> Array:
        """Return the solution for the vector or the columns `rhs`, from the block LU `factors`."""
        assert self._lu is not None
        blocks = rhs.reshape(self.field_count, self._cell_count, -1).swapaxes(0, 1)
        solution = self._lu.solve_columns(factors, blocks, is_transposed)
        return solution.swapaxes(0, 1).reshape(rhs.shape)

    def _trace_iteration(self, x: Array, step: StepEquations, u: Array, du: Array) -> Iterate:
        """Return the iterate at `u` + `du`. Its factorisation is the pair (factors, blocks)."""
        u = self._assembler.apply_update(*(v.reshape(self.field_count, -1) for v in (u, du)))
        storage, flow, storage_blocks, blocks = self._assembler.linearise_balance(
            x, step.t, u, step.weight + step.damping
        )
        residual = step.weight * storage.ravel() + step.history + flow.ravel()
        residual, blocks = materialise_arrays((residual, blocks))
        factors, update = jnp.empty(0), residual
        if self._lu:
            factors = self._lu.factorise_blocks(blocks)
            update = -self._trace_substitution(False, factors, residual)
        return Iterate(
            u.ravel(), storage.ravel(), storage_blocks, residual, update, (factors, blocks)
        )

    def _trace_accuracy(self, iterate: Iterate, blocks: Array) -> Array:
        """Return whether the update of `iterate` solves its system, or no finite system exists."""
        assembler, scales = self._assembler, compute_scales(iterate.u, self.field_count)
        update, residual = (
            v.reshape(self.field_count, -1).T for v in (iterate.update, iterate.residual)
        )
        products = (blocks * update[assembler.block_columns, None]).sum(axis=2)
        errors = jnp.abs(sum_rows(products, assembler.block_rows, self._cell_count) + residual)
        entry_sizes = (jnp.abs(blocks).mean(axis=0) * scales.T).sum(axis=1)
        limits = MAX_BACKWARD_ERROR * entry_sizes * measure_change(iterate.update, scales)
        is_finite_system = jnp.isfinite(entry_sizes.sum() + residual.sum())
        return ((errors <= limits).all() & jnp.isfinite(limits.sum())) | ~is_finite_system

    def _trace_newton(self, packed: Array) -> Array:
        """Return the flat results of `_call_newton`, for its `packed` arguments."""
        t, weight, damping, tolerance, max_iterations = packed[:5]
        x, vectors = jnp.split(packed[5:], [self.layout.size])
        history, u, du = vectors.reshape(3, -1)
        factors, blocks, storage_blocks = map(jnp.zeros, self._result_shapes[:3])
        result = iterate_newton(
            partial(self._trace_iteration, x, StepEquations(t, weight, history, damping)),
            Iterate(u, u, storage_blocks, u, du, (factors, blocks)),
            tolerance,
            max_iterations,
        )
        iterate = result.iterate
        factors, blocks = iterate.factorisation
        is_accurate = self._trace_accuracy(iterate, blocks) if self._lu else False
        sign = self._lu.compute_determinant_sign(factors) if self._lu else 0.0
        parts = [factors, blocks, iterate.storage_blocks, result.u, result.storage]
        parts += [iterate.u, iterate.storage, iterate.residual, iterate.update]
        scalars = [result.iteration_count, result.is_converged, is_accurate, sign]
        parts += [jnp.array(scalars, float)]
        return jnp.concatenate(materialise_arrays([part.ravel() for part in parts]))

    def _call_newton(
        self,
        x: Floats,
        step: StepEquations,
        u: Floats,
        du: Floats,
        tolerance: float,
        max_iterations: int,
    ) -> tuple[NewtonResult, Floats, bool]:
        """Return the result with the block LU, the last blocks, and whether that LU is accurate."""
        settings = step.t, step.weight, step.damping, tolerance, max_iterations
        flat = self._run_newton(np.concatenate([settings, x[self._entries], step.history, u, du]))
        factors, blocks, storage_blocks, vectors, scalars = (
            flat[entries].reshape(shape)
            for entries, shape in zip(self._result_slices, self._result_shapes, strict=True)
        )
        solution, solution_storage, u, storage, residual, update = vectors
        count, is_converged, is_accurate, sign = scalars.tolist()
        solve, solve_transposed = self._substitutions
        factorisation = Factorisation(partial(solve, factors), partial(solve_transposed, factors))
        iterate = Iterate(u, storage, storage_blocks, residual, update, factorisation, sign)
        result = NewtonResult(solution, solution_storage, iterate, int(count), bool(is_converged))
        return result, blocks, bool(is_accurate)

    def _linearise_with_pivoting(
        self, x: Floats, step: StepEquations, u: Floats, du: Floats
    ) -> Iterate:
        """Return the iterate at `u` + `du`, with a factorisation that exchanges rows."""
        result, blocks, _ = self._call_newton(x, step, u, du, 0.0, 1)
        # Equations in different units would make LU exchange distant rows, which widens its band.
        largest = np.array([np.abs(blocks[:, k]).max() for k in range(self.field_count)])
        scales = 1 / np.where(largest > 0, largest, 1)
        factor = self._pivoting_solver.factorise_entries((blocks * scales[:, None]).ravel())
        row_scales = np.repeat(scales, self._cell_count)
        factorisation = Factorisation(
            lambda rhs: factor.solve((rhs.T * row_scales).T),
            lambda rhs: (factor.transposed(rhs).T * row_scales).T,
        )
        update = -factorisation.solve(result.iterate.residual)
        return result.iterate._replace(update=update, factorisation=factorisation)

    def solve_step(
        self,
        x: Floats,
        step: StepEquations,
        u: Floats,
        du: Floats,
        tolerance: float,
        max_iterations: int,
    ) -> NewtonResult:
        is_accurate = False
        if self._lu:
            result, _, is_accurate = self._call_newton(x, step, u, du, tolerance, max_iterations)
        if not is_accurate:
            start = Iterate(u, u, np.empty((self.field_count, 0)), u, du, None)
            linearise = partial(self._linearise_with_pivoting, x, step)
            result = iterate_newton(linearise, start, tolerance, max_iterations)
        return result._replace(u=self.clip_state(result.u)) if self._law.bounds else result

    def _evaluate_flow(self, x: Floats, t: float, u: Floats) -> tuple[Iterate, Floats]:
        """Return F linearised at `u`, whose factorisation may be invalid, and its blocks."""
        result, blocks, _ = self._call_newton(x, StepEquations(t, 0.0, 0 * u), u, 0 * u, 0.0, 1)
        return result.iterate, blocks

    def compute_storage(self, x: Floats, t: float, u: Floats) -> Floats:
        return self._evaluate_flow(x, t, u)[0].storage

    def clip_state(self, u: Floats) -> Floats:
        law = self._law
        if not law.bounds:
            return u
        return np.clip(u.reshape(self.field_count, -1), law.lower, law.upper).ravel()

    def estimate_time_scale(self, x: Floats, t: float, u: Floats) -> float:
        iterate, blocks = self._evaluate_flow(x, t, u)
        diagonal = blocks[self._assembler.block_rows == self._assembler.block_columns]
        sums = np.array([iterate.storage_blocks.sum(axis=2), diagonal.sum(axis=0)])
        if not np.isfinite(sums).all():
            return 1.0
        for axes in [(0, 2), (0, 1)]:  # the equations and the unknowns have units of their own
            sums /= np.abs(sums).max(axis=axes, keepdims=True) + np.finfo(float).tiny
        times = np.abs(scipy.linalg.eigvals(*sums))
        return float(times[np.isfinite(times)].max(initial=0)) or 1.0

    def _bind_point(self, packed: Array) -> tuple[Callable[[Array], Array], Array]:
        """Return M and F, shape (2, unknowns), as a function of x; and x, from t, x and u."""
        t, x, u = jnp.split(packed, [1, 1 + self.layout.size])
        u = u.reshape(self.field_count, -1)
        return lambda x: self._assembler.compute_balance(x, t[0], u).reshape(2, -1), x

    def _trace_jacobian_product(self, packed: Array, directions: Array) -> Array:
        """Return `apply_jacobian` for t, x and u in `packed`."""
        compute_balance, x = self._bind_point(packed)
        return jax.vmap(lambda v: jax.jvp(compute_balance, (x,), (v,))[1], 1, 2)(directions)

    def apply_jacobian(self, x: Floats, t: float, u: Floats, directions: Floats) -> Floats:
        return self._push_forward(
            np.concatenate([(t,), x[self._entries], u]), directions[self._entries]
        )

    def _trace_adjoint_product(self, packed: Array, weights: Array) -> Array:
        """Return `apply_adjoint` for t, x and u in `packed`."""
        return jax.vmap(jax.vjp(*self._bind_point(packed))[1], 2, 1)(weights)[0]

    def apply_adjoint(self, x: Floats, t: float, u: Floats, weights: Floats) -> Floats:
        return self._pull_back(np.concatenate([(t,), x[self._entries], u]), weights)[
            self._inverse_entries
        ]

    def describe_cell(self, u: Floats, cell: int) -> str:
        grid = self._law.grid
        names = (*grid.axis_names, *self._law.unknowns)
        values = (*grid.centres[cell], *u[cell :: self._cell_count])
        entries = (f"{name}={value:.6g}" for name, value in zip(names, values, strict=True))
        return f"cell {cell} ({', '.join(entries)})"
