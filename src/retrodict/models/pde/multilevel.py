"""The solution of a steady, assembled residual form by Newton's method with inexact corrections."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from retrodict.errors import SolveError
from retrodict.models.layout import Layout
from retrodict.models.linearisation import Linearisation
from retrodict.models.pde.equations import Equations, FactorisedJacobian, NewtonSystem
from retrodict.models.pde.forcing import EvaluatedTerm
from retrodict.models.pde.form import Form
from retrodict.models.pde.iterative import add_fallback, explain_failure
from retrodict.numerics.arrays import Floats
from retrodict.numerics.linear import Factorisation, Solve
from retrodict.numerics.multilevel import LinearSystem, MultilevelSolver, PreconditionerCache
from retrodict.numerics.newton import solve_newton_by_fields
from retrodict.numerics.resource_limits import require_memory
from retrodict.numerics.threads import use_single_thread

# The relative errors of Newton's corrections: at first, and in a second attempt after a failure.
FORCING_TERM, ACCURATE_FORCING_TERM = 0.05, 1e-6
MATRIX_BYTES_PER_UNKNOWN = 2000  # a lower bound, for the Jacobian and its preconditioner


class MultilevelEquations(Equations):
    """Equations whose `form.solver` is a `MultilevelSolver`.

    `fallback` is the direct solver, which is used wherever an automatically selected one fails.
    """

    is_iterative = True

    def __init__(self, form: Form, layout: Layout, fallback: Equations | None = None) -> None:
        assert isinstance(form.solver, MultilevelSolver)
        self.solver, self._fallback = form.solver, fallback
        super().__init__(form, layout)

    @property
    def solve_bytes(self) -> int:
        return super().solve_bytes + MATRIX_BYTES_PER_UNKNOWN * len(self.form.initial)

    def build_system(
        self, u: Floats, x: Floats, cache: PreconditionerCache | None = None
    ) -> tuple[list[EvaluatedTerm], LinearSystem]:
        """Return the terms at (`u`, `x`), and ∂R/∂u with a preconditioner from any `cache`."""
        terms = self._linearise_terms(
            [term.gather_inputs(self.layout, u, x) for term in self.form.terms], x
        )
        matrix = self._assembly.assemble_matrix([entry.derivatives for entry in terms])
        return terms, LinearSystem(matrix, cache or PreconditionerCache(self.solver))

    def _add_fallback(self, factor: Factorisation, u: Floats, x: Floats) -> Factorisation:
        """Return `factor`, with any direct solver of ∂R/∂u at (`u`, `x`) after a failure."""
        if self._fallback is None:
            return factor
        return add_fallback(factor, partial(self._fallback.factorise_jacobian, u, x))

    def _evaluate_and_factorise(
        self, u: Floats, x: Floats, verify: bool = True
    ) -> FactorisedJacobian:
        terms, system = self.build_system(u, x)
        return terms, self._add_fallback(system.build_factorisation(self.solver.tolerance), u, x)

    def _is_linear(self, x: Floats) -> bool:
        """Return whether ∂R/∂u at `x` is the same at two unrelated states."""
        initial = self.form.initial
        other = initial + (1 + np.abs(initial)) * np.cos(np.arange(len(initial)) ** 2.0)
        with np.errstate(all="ignore"):
            slopes = [self.evaluate_terms("slopes", u, x) for u in (initial, other)]
        return all(
            np.array_equal(a[:, : len(term.state)], b[:, : len(term.state)])
            for term, a, b in zip(self.form.terms, *slopes, strict=True)
        )

    def _run_newton(
        self,
        x: Floats,
        start: Floats,
        offset: Any,
        initial_factor: tuple[Floats, Factorisation] | None = None,
    ) -> tuple[Floats, bool]:
        return _InexactNewton(self, x, PreconditionerCache(self.solver)).solve(start, offset)

    def _find_state(self, newton: "_InexactNewton", guess: Floats | None) -> Floats | None:
        """Return the state from `guess` or the initial one, or None if the fallback must solve."""
        require_memory(self.solve_bytes, "A solve of this model", "Use a coarser mesh.")
        for start in self._iter_starting_states(guess):
            for forcing_term in (FORCING_TERM, ACCURATE_FORCING_TERM):
                u, is_converged = newton.solve(start, 0.0, forcing_term)
                if is_converged:
                    return u
                if newton.has_failed_solve or newton.is_linear:
                    break
        if self._fallback is not None:
            return None
        with explain_failure(self.layout, newton.x):
            if newton.is_linear and np.isfinite(self.compute_residual(u, newton.x).sum()):
                raise SolveError("A homotopy cannot help linear equations.")
            return self._solve_by_homotopy(newton.x)

    def _solve_state(
        self, x: Floats, guess: Floats | None
    ) -> tuple[Floats, FactorisedJacobian | None]:
        newton = _InexactNewton(self, x, PreconditionerCache(self.solver), self._is_linear(x))
        if (u := self._find_state(newton, guess)) is None:
            assert self._fallback is not None
            u = self._fallback.solve(x, guess)
        return u, None

    def linearise_model(self, x: Floats, guess: Floats | None = None) -> Linearisation:
        """Solve at `x`, and return the outputs with their Jacobian products.

        Tangents and adjoints use the last preconditioner of Newton's method, if it still suits.
        """
        with use_single_thread():
            newton = _InexactNewton(self, x, PreconditionerCache(self.solver), self._is_linear(x))
            if (u := self._find_state(newton, guess)) is None:
                assert self._fallback is not None
                return self._fallback.linearise_model(x, guess)
            terms, system = self.build_system(u, x, newton.cache)
        factor = self._add_fallback(system.build_factorisation(self.solver.tolerance), u, x)
        return self._build_linearisation(u, x, terms, factor, newton.is_linear)

    def compute_tangents(self, u: Floats, x: Floats, tolerance: float = 0.0) -> Floats:
        with use_single_thread():
            system = self.build_system(u, x)[1]
            factor = system.build_factorisation(max(self.solver.tolerance, tolerance))
            return self._add_fallback(factor, u, x).solve(self._compute_forcing(u, x))


@dataclass
class _InexactNewton:
    """Newton's method for `equations` at `x`. Its linear solves share one `cache`."""

    equations: MultilevelEquations
    x: Floats
    cache: PreconditionerCache
    is_linear: bool = False
    has_failed_solve: bool = False  # whether GMRES failed during the latest call of `solve`

    def solve(
        self, start: Floats, offset: Any, forcing_term: float = FORCING_TERM
    ) -> tuple[Floats, bool]:
        """Solve R(u; x) = `offset` from `start`. Return the state and whether it converged."""
        equations, self.has_failed_solve = self.equations, False
        build_solver = partial(self._build_solver, forcing_term)
        build_system = partial(
            _InexactSystem, equations, self.x, offset, None, build_solver=build_solver
        )
        return solve_newton_by_fields(
            build_system, start, equations.solver.tolerance, equations.form.fields
        )

    def _build_solver(self, forcing_term: float, u: Floats) -> Solve:
        """Return the inexact solver of ∂R/∂u at `u`. If `is_linear`, its first solve is exact."""
        system = self.equations.build_system(u, self.x, self.cache)[1]
        tolerances = [self.equations.solver.tolerance / 2] if self.is_linear else []

        def solve_inexactly(rhs: Floats) -> Floats:
            """Return the solution for the residual `rhs`."""
            tolerance = tolerances.pop() if tolerances else forcing_term
            solution = system.build_factorisation(tolerance).solve(rhs)
            self.has_failed_solve |= bool(np.isfinite(rhs.sum()) > np.isfinite(solution.sum()))
            return solution

        return solve_inexactly


@dataclass(frozen=True)
class _InexactSystem(NewtonSystem):
    """A `NewtonSystem` whose linear solver at a state comes from `build_solver`."""

    build_solver: Callable[[Floats], Solve] = field(kw_only=True)

    def factorise_jacobian(self, u: Floats) -> Solve:
        return self.build_solver(u)
