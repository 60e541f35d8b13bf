"""The Newton–Krylov solution of a steady residual form, evaluated by slabs where possible."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator

from retrodict.errors import SolveError
from retrodict.models.layout import Layout
from retrodict.models.linearisation import Linearisation
from retrodict.models.pde.equations import Equations, FactorisedJacobian
from retrodict.models.pde.form import Form, compute_max_step
from retrodict.models.pde.term import Slab
from retrodict.numerics.arrays import Floats
from retrodict.numerics.gmres import compute_cycle_length
from retrodict.numerics.krylov import Krylov, solve_newton_krylov
from retrodict.numerics.linear import (
    Factorisation,
    LinearSolver,
    Operator,
    Solve,
    extend_to_columns,
)
from retrodict.numerics.multilevel import INEXACT_TOLERANCE
from retrodict.numerics.resource_limits import require_memory
from retrodict.numerics.threads import use_single_thread

WORK_VECTOR_COUNT = 12  # state-sized vectors that a solve needs in addition to its Krylov basis


def add_fallback(factor: Factorisation, factorise: Callable[[], Factorisation]) -> Factorisation:
    """Return the iterative `factor`, which the result of `factorise` replaces after any failure."""
    get_direct_factor = cache(factorise)

    def solve_with_fallback(iterative: Factorisation, is_transposed: bool, rhs: Floats) -> Floats:
        """Return the `iterative` solution for `rhs`; a direct one after any failure."""
        if not get_direct_factor.cache_info().currsize:
            solution = iterative.select_solver(is_transposed)(rhs)
            if np.isfinite(solution.sum()):
                return solution
        return get_direct_factor().select_solver(is_transposed)(rhs)

    def wrap_solvers(iterative: Factorisation) -> Factorisation:
        """Return both solvers of `iterative` with the fallback."""
        return Factorisation(
            partial(solve_with_fallback, iterative, False),
            partial(solve_with_fallback, iterative, True),
            inexact=iterative.inexact and wrap_solvers(iterative.inexact),
        )

    return wrap_solvers(factor)


@contextmanager
def explain_failure(layout: Layout, x: Floats) -> Iterator[None]:
    """Within the context, replace a `SolveError` at `x` by one that suits an iterative solver."""
    try:
        yield
    except SolveError:
        raise SolveError(
            f"The Newton–Krylov method did not converge at {layout.format_point(x)}. The "
            "preconditioner may be too weak, or the equations may have no solution there."
        ) from None


class IterativeEquations(Equations):
    """Equations with a Krylov solver.

    `fallback` is the direct solver, which is used wherever an automatically selected Krylov solver
    fails.
    """

    is_iterative = True

    def __init__(self, form: Form, layout: Layout, fallback: Equations | None = None) -> None:
        assert isinstance(form.solver, Krylov)
        self.krylov, self._fallback = form.solver, fallback
        super().__init__(form, layout)

    @property
    def solve_bytes(self) -> int:
        size = len(self.form.initial)
        derivative_count = sum(t.point_count * len(t.test) * len(t.state) for t in self.form.terms)
        basis_bytes = 4 * size * (compute_cycle_length(size) + 1)
        return 8 * (WORK_VECTOR_COUNT * size + derivative_count) + basis_bytes

    def build_linearisation(self, u: Floats, x: Floats) -> tuple[Floats, Callable[[], Operator]]:
        """Return R(u), and a function that builds ∂R/∂u."""
        derivatives = []

        def iter_values() -> Iterator[tuple[Slab, Floats]]:
            """Yield each slab with its values, and store its derivatives."""
            for slab, stacked in self._iter_slab_values("both", u, x):
                derivatives.append(stacked[:, 1 : 1 + len(slab.term.state)].copy())
                yield slab, stacked[:, 0]

        residual = self._assemble_residual(u, iter_values())
        if self.form.is_assembled:
            return residual, partial(self._assembly.assemble_matrix, derivatives)
        return residual, partial(
            _MatrixFreeJacobian, self.form.linear, [s for s, _ in self.slabs], derivatives
        )

    def assemble_jacobian(self, u: Floats, x: Floats) -> Operator:
        return self.build_linearisation(u, x)[1]()

    def _run_newton(
        self,
        x: Floats,
        start: Floats,
        offset: Any,
        initial_factor: tuple[Floats, Factorisation] | None = None,
    ) -> tuple[Floats, bool]:
        return solve_newton_krylov(_KrylovSystem(self, x, offset), start, self.krylov)

    def _evaluate_and_factorise(
        self, u: Floats, x: Floats, verify: bool = True
    ) -> FactorisedJacobian:
        return self._build_solvers(u, x, self.krylov.build_preconditioner)

    def _build_solvers(
        self, u: Floats, x: Floats, get_preconditioner: LinearSolver
    ) -> FactorisedJacobian:
        """Return the terms at (`u`, `x`), and solvers of ∂R/∂u that share one preconditioner.

        The transpose gets its own only if that of `get_preconditioner` has no `transposed`.
        """
        terms = self._linearise_terms(
            [term.gather_inputs(self.layout, u, x) for term in self.form.terms], x
        )
        jacobian = self._assembly.assemble_matrix([entry.derivatives for entry in terms])
        precondition, krylov = get_preconditioner(jacobian), self.krylov

        @cache
        def get_transposed_preconditioner() -> Solve:
            """Return the preconditioner of the transposed Jacobian."""
            transposed = getattr(precondition, "transposed", None)
            return transposed or krylov.build_preconditioner(jacobian.T)

        def build_factorisation(tolerance: float) -> Factorisation:
            """Return the solvers that stop at `tolerance`."""
            forward = replace(krylov, tolerance=tolerance, preconditioner=lambda _: precondition)
            adjoint = replace(forward, preconditioner=lambda _: get_transposed_preconditioner())
            return Factorisation(
                extend_to_columns(forward(jacobian)),
                lambda rhs: extend_to_columns(adjoint(jacobian.T))(rhs),
            )

        inexact = build_factorisation(max(krylov.tolerance, INEXACT_TOLERANCE))
        factor = build_factorisation(krylov.tolerance)._replace(inexact=inexact)
        if self._fallback is not None:
            factor = add_fallback(factor, partial(self._fallback.factorise_jacobian, u, x))
        return terms, factor

    def _find_state(self, x: Floats, guess: Floats | None, krylov: Krylov) -> Floats:
        """Return the state at `x` by `krylov`, from `guess` or else the initial state."""
        require_memory(self.solve_bytes, "A solve of this model", "Use a coarser mesh.")
        for start in self._iter_starting_states(guess):
            u, is_converged = solve_newton_krylov(_KrylovSystem(self, x, None), start, krylov)
            if is_converged:
                return u
            if self._fallback is not None:
                return self._fallback.solve(x, guess)
        with explain_failure(self.layout, x):
            return self._solve_by_homotopy(x)

    def _solve_state(
        self, x: Floats, guess: Floats | None
    ) -> tuple[Floats, FactorisedJacobian | None]:
        return self._find_state(x, guess, self.krylov), None

    def linearise_model(self, x: Floats, guess: Floats | None = None) -> Linearisation:
        """Solve at `x`, and return the outputs with their Jacobian products.

        If the equations are linear, tangents and adjoints use the preconditioner of the solve.
        """
        latest = _LatestPreconditioner(self.krylov)
        with use_single_thread():
            u = self._find_state(x, guess, replace(self.krylov, preconditioner=latest))
            terms, factor = self._build_solvers(u, x, latest)
        return self._build_linearisation(u, x, terms, factor, False)

    def compute_tangents(self, u: Floats, x: Floats, tolerance: float = 0.0) -> Floats:
        forcing = self._compute_forcing(u, x)
        krylov = replace(self.krylov, tolerance=max(self.krylov.tolerance, tolerance))
        with use_single_thread():
            solve = krylov(self.assemble_jacobian(u, x))
            for column in forcing.T:
                column[:] = solve(column)
                if self._fallback is not None and np.isnan(column[0]):
                    return self._fallback.compute_tangents(u, x)
        return forcing


@dataclass
class _LatestPreconditioner:
    """Builds the preconditioners of `krylov`, and reuses the latest for an equal sparse matrix."""

    krylov: Krylov
    _entry: tuple[Operator, Solve] | None = None

    def __call__(self, matrix: Operator) -> Solve:
        """Return the preconditioner of `matrix`."""
        if not sp.issparse(matrix):
            return self.krylov.build_preconditioner(matrix)
        if self._entry is None or (self._entry[0] != matrix).nnz:
            self._entry = None  # which frees it before the next is built
            self._entry = matrix, self.krylov.build_preconditioner(matrix)
        return self._entry[1]


class _MatrixFreeJacobian(LinearOperator):
    """∂R/∂u as an operator, applied slab by slab from the pointwise derivatives."""

    def __init__(self, linear: Operator, slabs: list[Slab], derivatives: list[Floats]) -> None:
        super().__init__(float, linear.shape)
        self._linear = linear
        self._slab_derivatives = [
            pair for pair in zip(slabs, derivatives, strict=True) if pair[1].size
        ]

    def sum(self) -> float:
        """Return the sum of all entries, as a sparse matrix does."""
        return float(self._matvec(np.ones(self.shape[1])).sum())

    def _matvec(self, v: Floats) -> Floats:
        """Return the Jacobian applied to `v`."""
        v = v.ravel()
        total = _ensure_writable(self._linear @ v, v)
        for (rows, term), derivatives in self._slab_derivatives:
            for i, d in enumerate(term.state):
                state_input = d @ v[rows]
                for e, derivative in zip(term.test, derivatives[:, i], strict=True):
                    total[rows] += e @ (derivative * state_input)
        return total

    def _rmatvec(self, v: Floats) -> Floats:
        """Return the transposed Jacobian applied to `v`."""
        v = v.ravel()
        total = _ensure_writable(self._linear.T @ v, v)
        for (rows, term), derivatives in self._slab_derivatives:
            tested = term.evaluate_test_functions(v[rows])
            for i, d in enumerate(term.state):
                total[rows] += d.T @ (derivatives[:, i] * tested).sum(axis=0)
        return total


def _ensure_writable(product: Floats, vector: Floats) -> Floats:
    """Return `product` as a float array, copied if it aliases `vector` or is read-only.

    An operator may return its own argument, or a read-only JAX array.
    """
    product = np.asarray(product)
    needs_copy = np.may_share_memory(product, vector) or not product.flags.writeable
    return product.astype(float, copy=needs_copy)


@dataclass(frozen=True)
class _KrylovSystem:
    """The equation R(u; x) = offset at one x, with the interface of the Newton–Krylov method."""

    equations: IterativeEquations
    x: Floats
    offset: Floats | None

    def build_linearisation(self, u: Floats) -> tuple[Floats, Callable[[], Operator]]:
        residual, jacobian = self.equations.build_linearisation(u, self.x)
        return residual if self.offset is None else residual - self.offset, jacobian

    def compute_max_step(self, u: Floats, du: Floats) -> np.float64:
        return compute_max_step(self.equations.form, u, du)
