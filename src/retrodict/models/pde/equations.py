"""The solution of a steady residual form, and its sensitivities."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from retrodict.errors import ModelError, SolveError
from retrodict.models.layout import Layout
from retrodict.models.linearisation import Linearisation
from retrodict.models.pde.assembly import JacobianAssembler
from retrodict.models.pde.cell_assembly import CellAssembler
from retrodict.models.pde.forcing import EvaluatedTerm, Forcing
from retrodict.models.pde.form import Form, build_observation, compute_max_step
from retrodict.models.pde.term import ALL, Slab
from retrodict.numerics import multigrid
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.guesses import Guess, resolve_guess
from retrodict.numerics.homotopy import follow_homotopy
from retrodict.numerics.linear import Factorisation, Operator, Solve
from retrodict.numerics.newton import solve_newton_by_fields
from retrodict.numerics.scales import SCALE_FLOOR, compute_relative_weights
from retrodict.numerics.threads import use_single_thread

NEWTON_TOLERANCE = 1e-11
LINEAR_TOLERANCE = 1e-10  # on the relative correction that remains after one Newton step
REUSE_PARAMETER_COUNT = 16  # above this count, one factorisation serves many tangents and adjoints


FactorisedJacobian = tuple[list[EvaluatedTerm], Factorisation]


class Equations:
    """A residual form as a function of the flat parameter vector x."""

    is_iterative = False
    process_count = 1  # the processes that share one solve
    device: Any = None  # the JAX device on which this process solves; None for NumPy

    def __init__(self, form: Form, layout: Layout) -> None:
        self.form, self.layout = form, layout
        self.physics = tuple(term.build_physics(layout) for term in form.terms)
        self.observation = build_observation(form, layout)
        assembler_class = CellAssembler if form.is_cellwise else JacobianAssembler
        self._assembly = assembler_class(form.linear, form.terms, form.solver)
        pairs = zip(form.terms, self.physics, strict=True)
        self.slabs = [(slab, physics) for term, physics in pairs for slab in term.slabs]
        for term in form.terms:
            term.require_within_bounds(form.initial)

    @property
    def solve_bytes(self) -> int:
        """The approximate memory use of one solve, excluding any factorisation."""
        return 8 * sum(4 * t.point_count * len(t.test) * t.inputs.size for t in self.form.terms)

    @property
    def should_use_multigrid(self) -> bool:
        """Whether multigrid is expected to be faster than a direct factorisation.

        It is False for several fields, since multigrid has no information on their coupling.
        """
        form, is_factor_reused = self.form, self.layout.size > REUSE_PARAMETER_COUNT
        if form.solver is not None or sum(np.size(form.initial[r]) > 1 for r in form.fields) > 1:
            return False
        min_unknown_count = multigrid.MIN_UNKNOWNS * (4 if is_factor_reused else 1)
        return len(form.initial) >= min_unknown_count and multigrid.should_use_multigrid(
            self._assembly.pattern
        )

    def evaluate_terms(self, quantity: str, u: Floats, x: Floats) -> list[Floats]:
        """Return `Physics.evaluate(quantity)` at every point, as one array for each term."""
        return [
            physics.evaluate(quantity, term.gather_inputs(self.layout, u, x), x)
            for term, physics in zip(self.form.terms, self.physics, strict=True)
        ]

    def _iter_slab_values(
        self, quantity: str, u: Floats, x: Floats
    ) -> Iterator[tuple[Slab, Floats]]:
        """Yield each slab with `Physics.evaluate(quantity)` at its points."""
        for slab, physics in self.slabs:
            inputs = slab.term.gather_inputs(self.layout, u[slab.unknowns], x)
            yield slab, physics.evaluate(quantity, inputs, x)

    def _assemble_residual(self, u: Floats, values: Iterable[tuple[Slab, Floats]]) -> Floats:
        """Return R(u) from the pointwise `values` on each slab."""
        total = np.asarray(self.form.linear @ u) + self.form.source
        for (rows, term), f in values:
            total[rows] += term.integrate(f)
        return total

    def _assemble_from_terms(self, u: Floats, evaluated_terms: list[EvaluatedTerm]) -> Floats:
        """Return R(u) from terms that are already evaluated at `u`."""
        return self._assemble_residual(
            u, ((Slab(ALL, entry.term), entry.values) for entry in evaluated_terms)
        )

    def compute_residual(self, u: Floats, x: Floats) -> Floats:
        """Return R(u; x)."""
        return self._assemble_residual(u, self._iter_slab_values("values", u, x))

    def compute_residual_and_scale(self, u: Floats, x: Floats) -> tuple[Floats, Floats]:
        """Return R(u; x), and the sum of the absolute values of its summands in each row."""
        linear_term = np.asarray(self.form.linear @ u)
        residual = linear_term + self.form.source
        scale = np.abs(linear_term) + np.abs(self.form.source)
        for (rows, term), values in self._iter_slab_values("values", u, x):
            for e, f in zip(term.test, values, strict=True):
                residual[rows] += (summand := e @ f)
                scale[rows] += np.abs(summand)
        return residual, scale

    def compute_relative_residual(
        self, state: Guess, x: Floats, fixed: Ints, blocks: Sequence[Ints | slice]
    ) -> float:
        """Return the largest norm of R in `blocks`, each over that of the size of its summands.

        `fixed` are the rows of the boundary values.
        """
        u = np.asarray(resolve_guess(state))
        residual, scale = self.compute_residual_and_scale(u, x)
        scale[fixed] += np.abs(u).max()  # a boundary value may be zero
        return max(
            float(np.linalg.norm(residual[rows]) / (np.linalg.norm(scale[rows]) + 1e-300))
            for rows in blocks
        )

    def _linearise_terms(self, inputs: list[Floats], x: Floats) -> list[EvaluatedTerm]:
        """Return each term's values and derivatives at its `inputs`."""
        evaluated_terms = []
        for term, physics, w in zip(self.form.terms, self.physics, inputs, strict=True):
            stacked = physics.evaluate("both", w, x)
            evaluated_terms.append(EvaluatedTerm(term, physics, w, stacked[:, 0], stacked[:, 1:]))
        return evaluated_terms

    def _evaluate_and_factorise(
        self, u: Floats, x: Floats, verify: bool = True
    ) -> FactorisedJacobian:
        """Return the terms evaluated at (`u`, `x`), and the factorisation of ∂R/∂u."""
        evaluated_terms = self._linearise_terms(
            [term.gather_inputs(self.layout, u, x) for term in self.form.terms], x
        )
        return evaluated_terms, self._assembly(
            [entry.derivatives for entry in evaluated_terms], verify
        )

    def factorise_jacobian(self, u: Floats, x: Floats) -> Factorisation:
        """Return the factorisation of ∂R/∂u."""
        return self._evaluate_and_factorise(u, x)[1]

    def assemble_jacobian(self, u: Floats, x: Floats) -> Operator:
        """Return ∂R/∂u without factorising it."""
        return self._assembly.assemble_matrix(self.evaluate_terms("slopes", u, x))

    def solve(self, x: Floats, guess: Floats | None = None) -> Floats:
        """Return the state u at `x`, trying `guess`, then the initial state, then homotopy."""
        with use_single_thread():
            return self._solve_state(x, guess)[0]

    def solve_point(
        self, x: Floats, guess: Guess = None, tangent_tolerance: float | None = None
    ) -> tuple[Floats, Sequence[Any]]:
        """Return `compute_outputs` and the states at `x`: u, and with a `tangent_tolerance` du/dx.

        Each state is an array, or a `WritableVector` that converts to one.
        """
        u = self.solve(x, resolve_guess(guess))
        du = None if tangent_tolerance is None else self.compute_tangents(u, x, tangent_tolerance)
        return self.compute_outputs(u, x, du), [u] if du is None else [u, *du.T]

    def _iter_starting_states(self, guess: Floats | None) -> Iterator[Floats]:
        """Yield any `guess`, limited to the bounds of the state, and then the initial state."""
        initial = self.form.initial
        if guess is not None:
            yield initial + compute_max_step(self.form, initial, guess - initial) * (
                guess - initial
            )
        yield initial

    def _run_newton(
        self,
        x: Floats,
        start: Floats,
        offset: Any,
        initial_factor: tuple[Floats, Factorisation] | None = None,
    ) -> tuple[Floats, bool]:
        """Solve R(u; x) = `offset` from `start`. Return the state and whether it converged."""
        system = partial(NewtonSystem, self, x, offset, initial_factor)
        return solve_newton_by_fields(system, start, NEWTON_TOLERANCE, self.form.fields)

    def _solve_state(
        self, x: Floats, guess: Floats | None
    ) -> tuple[Floats, FactorisedJacobian | None]:
        """Return the state, and the factorised Jacobian there if the solve computed it."""
        system = NewtonSystem(self, x)
        for start in self._iter_starting_states(guess):
            initial_terms, factor = self._evaluate_and_factorise(
                start, x, verify=False
            )  # the step verifies it
            if linear_solution := self._try_linear_solve(system, start, initial_terms, factor):
                return linear_solution[0], (linear_solution[1], factor)
            u, is_converged = self._run_newton(x, start, 0.0, (start, factor))
            if is_converged:
                return u, None
        return self._solve_by_homotopy(x), None

    def _try_linear_solve(
        self,
        system: "NewtonSystem",
        start: Floats,
        initial_terms: list[EvaluatedTerm],
        factor: Factorisation,
    ) -> tuple[Floats, list[EvaluatedTerm]] | None:
        """Return the state and its terms if one Newton step solves the equations, else None."""
        step = -factor.solve(self._assemble_from_terms(start, initial_terms))
        if not (np.isfinite(step.sum()) and system.compute_max_step(start, step) == 1):
            return None
        u = start + step
        final_terms = self._linearise_terms(
            [entry.term.replace_state(entry.inputs, u) for entry in initial_terms], system.x
        )
        for old, new in zip(initial_terms, final_terms, strict=True):
            state = slice(len(old.term.state))
            if not (old.derivatives[:, state] == new.derivatives[:, state]).all():
                return None
        residual = self._assemble_from_terms(u, final_terms)
        correction = factor.solve(residual) * system.compute_weights(u, 0 * u)
        return (u, final_terms) if np.abs(correction).max() <= LINEAR_TOLERANCE else None

    def _solve_by_homotopy(self, x: Floats) -> Floats:
        """Return the state by continuation of R(u) = (1 − t) R(u₀) from t = 0 to t = 1."""
        u = self.form.initial
        location = self.layout.format_point(x)
        for term, f in zip(self.form.terms, self.evaluate_terms("values", u, x), strict=True):
            if not np.isfinite(f).all():
                raise ModelError(
                    f"The pointwise function {term.name!r} is not finite at {location}."
                )
        initial_residual = self.compute_residual(u, x)
        if not np.isfinite(self.factorise_jacobian(u, x).solve(initial_residual)).all():
            raise SolveError(
                f"The Jacobian is singular or not finite at the initial state, at {location}. "
                "Check that boundary conditions fix the solution, or pass another initial state."
            )
        solution = follow_homotopy(partial(self._run_newton, x), u, initial_residual)
        if solution is not None:
            return solution
        raise SolveError(
            f"Newton's method did not converge at {location}. The equations may have no solution "
            "there, or lack a boundary condition that fixes it."
        )

    def compute_tangents(self, u: Floats, x: Floats, tolerance: float = 0.0) -> Floats:
        """Return du/dx at the solution `u`, shape (unknowns, dim).

        An iterative solver may stop at `tolerance`.
        """
        with use_single_thread():
            return self.factorise_jacobian(u, x).solve(self._compute_forcing(u, x))

    def _compute_forcing(self, u: Floats, x: Floats) -> Floats:
        """Return −∂R/∂x, shape (unknowns, dim)."""
        forcing = np.zeros((len(u), len(x)), order="F")
        for (rows, term), physics in self.slabs:
            forcing[rows] -= term.integrate(term.compute_parameter_derivatives(physics, u[rows], x))
        return forcing

    def linearise_model(self, x: Floats, guess: Floats | None = None) -> Linearisation:
        """Solve at `x`, and return the outputs with their Jacobian products.

        Each product with dy/dx or its transpose costs one back-substitution.
        """
        with use_single_thread():
            u, factorised = self._solve_state(x, guess)
            evaluated_terms, factor = factorised or self._evaluate_and_factorise(u, x)
        return self._build_linearisation(u, x, evaluated_terms, factor, factorised is not None)

    def linearise_unchecked(self, x: Floats) -> Linearisation:
        """Return the linearisation after one Newton step, without a convergence test.

        The result may supply a sampler's gradient, but never a likelihood. The outputs are NaN if
        the step fails.
        """
        start = self.form.initial
        initial_terms, factor = self._evaluate_and_factorise(start, x, verify=False)
        u = start - factor.solve(self._assemble_from_terms(start, initial_terms))
        final_terms = self._linearise_terms(
            [entry.term.replace_state(entry.inputs, u) for entry in initial_terms], x
        )
        return self._build_linearisation(u, x, final_terms, factor, True)

    def _build_linearisation(
        self,
        u: Floats,
        x: Floats,
        evaluated_terms: list[EvaluatedTerm],
        factor: Factorisation,
        is_linear_solve: bool,
    ) -> Linearisation:
        """Return the linearisation at the solution `u`, where `factor` factorises ∂R/∂u."""
        forcing = Forcing(evaluated_terms, self.layout, x)
        linear = self._build_products(u, forcing, factor, is_linear_solve)
        return self.observe_linearisation(linear, x)

    def _build_products(
        self, u: Floats, forcing: Forcing, factor: Factorisation, is_linear_solve: bool
    ) -> Linearisation:
        """Return the linearisation of the linear outputs, with the solves of `factor`."""
        outputs = self.form.outputs

        def solve_tangent(v: Floats) -> Floats:
            """Return the change of the state for the change `v` of the parameters."""
            return -factor.solve(forcing.apply_jacobian(v))

        def apply_jacobian(v: Floats) -> Floats:
            """Return the change of the linear outputs for the change `v` of the parameters."""
            return outputs @ solve_tangent(v)

        def solve_adjoint(weights: Floats) -> Floats:
            """Return the adjoint state for `weights` on the linear outputs."""
            return factor.transposed(self._transposed_outputs @ weights)

        def apply_adjoint(weights: Floats) -> Floats:
            """Return the gradient in x of the linear outputs times `weights`."""
            return -forcing.apply_adjoint(solve_adjoint(weights))

        def apply_jacobian_block(rows: Floats) -> Floats:
            """Return `apply_jacobian` of each of `rows`, from one solve with several columns."""
            loads = np.array([forcing.apply_jacobian(v) for v in rows])
            return -(outputs @ factor.solve(loads.T)).T

        def apply_adjoint_block(rows: Floats) -> Floats:
            """Return `apply_adjoint` of each of `rows`, from one solve with several columns."""
            adjoints = np.ascontiguousarray(solve_adjoint(rows.T).T)
            return -np.array([forcing.apply_adjoint(adjoint) for adjoint in adjoints])

        inexact = factor.inexact and self._build_products(
            u, forcing, factor.inexact, is_linear_solve
        )
        return Linearisation(
            outputs @ u,
            apply_jacobian,
            apply_adjoint,
            u,
            is_linear_solve,
            solve_adjoint,
            solve_tangent,
            apply_jacobian_block=apply_jacobian_block,
            apply_adjoint_block=apply_adjoint_block,
            inexact=inexact,
        )

    def observe_linearisation(self, linear: Linearisation, x: Floats) -> Linearisation:
        """Return the linearisation of the data at `x`, from that of the `linear` outputs."""
        if self.observation is None:
            return linear
        y, apply_jacobian, solve_adjoint = linear.y, linear.apply_jacobian, linear.solve_adjoint
        assert apply_jacobian is not None
        assert solve_adjoint is not None
        observe, observe_jvp, observe_vjp = self.observation.products

        def apply_observed_adjoint(weights: Floats) -> Floats:
            """Return the gradient in x of the observed outputs times `weights`."""
            output_weights, direct_gradient = map(np.asarray, observe_vjp(y, x, weights))
            return linear.apply_adjoint(output_weights) + direct_gradient

        def apply_jacobian_block(rows: Floats) -> Floats:
            """Return the change of the observed outputs for each of `rows`."""
            pairs = zip(linear.apply_jacobian_block(rows), rows, strict=True)  # type: ignore[misc]
            return np.array([observe_jvp(y, x, change, v) for change, v in pairs])

        def apply_adjoint_block(rows: Floats) -> Floats:
            """Return `apply_observed_adjoint` of each of `rows`."""
            weights, direct = map(np.array, zip(*(observe_vjp(y, x, w) for w in rows), strict=True))
            return linear.apply_adjoint_block(weights) + direct  # type: ignore[misc]

        return linear._replace(
            apply_jacobian_block=linear.apply_jacobian_block and apply_jacobian_block,
            apply_adjoint_block=linear.apply_adjoint_block and apply_adjoint_block,
            inexact=linear.inexact and self.observe_linearisation(linear.inexact, x),
            y=np.asarray(observe(y, x)),
            apply_jacobian=lambda v: np.asarray(observe_jvp(y, x, apply_jacobian(v), v)),
            apply_adjoint=apply_observed_adjoint,
            solve_adjoint=lambda weights: solve_adjoint(np.asarray(observe_vjp(y, x, weights)[0])),
        )

    @cached_property
    def _transposed_outputs(self) -> Operator:
        return self.form.outputs.T

    def compute_outputs(self, u: Floats, x: Floats, du: Floats | None = None) -> Floats:
        """Return the predicted data as a column, followed by dy/dx if `du` = du/dx is given."""
        outputs = self.form.outputs
        return self.observe_outputs(outputs @ u, x, None if du is None else outputs @ du)

    def observe_outputs(self, y: Floats, x: Floats, dy: Floats | None) -> Floats:
        """Return `compute_outputs`, from the linear outputs `y` and any derivatives `dy` by `x`."""
        if dy is None:
            y = y if self.observation is None else self.observation.products[0](y, x)
            return np.array(y)[:, None]
        if self.observation is not None:
            y, dy = self.observation.propagate_tangents(y, dy, x)
        return np.column_stack([y, dy])


@dataclass(frozen=True)
class NewtonSystem:
    """The equation R(u; x) = offset at one x, with the interface of Newton's method."""

    equations: Equations
    x: Floats
    offset: Floats | float = 0.0
    initial_factor: tuple[Floats, Factorisation] | None = (
        None  # a state and its factorised Jacobian
    )
    floor: float = SCALE_FLOOR

    def compute_residual(self, u: Floats) -> Floats:
        return self.equations.compute_residual(u, self.x) - self.offset

    def factorise_jacobian(self, u: Floats) -> Solve:
        if self.initial_factor is not None and u is self.initial_factor[0]:
            return self.initial_factor[1].solve
        return self.equations.factorise_jacobian(u, self.x).solve

    def compute_max_step(self, u: Floats, du: Floats) -> np.float64:
        return compute_max_step(self.equations.form, u, du)

    def compute_weights(self, u: Floats, du: Floats) -> Floats:
        return compute_relative_weights(
            self.equations.form.fields, np.maximum(abs(u), abs(u + du)), self.floor
        )
