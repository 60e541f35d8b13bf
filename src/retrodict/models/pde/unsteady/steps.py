"""One implicit step of equations in time at one x, and its derivatives, for any physics.

`rate` and `history` hold the time derivatives of every order, as `schemes` describes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from retrodict.errors import ModelError, SolveError
from retrodict.models.layout import Layout
from retrodict.models.pde.assembly import JacobianAssembler
from retrodict.models.pde.forcing import EvaluatedTerm, Forcing
from retrodict.models.pde.form import Form, compute_max_step
from retrodict.models.pde.physics import Physics
from retrodict.models.pde.term import Term
from retrodict.models.pde.unsteady.grid import Time
from retrodict.models.pde.unsteady.schemes import compute_rates, select_derivative
from retrodict.numerics.arrays import Floats
from retrodict.numerics.linear import Factorisation, Operator, Solve
from retrodict.numerics.newton import solve_newton_by_fields
from retrodict.numerics.scales import SCALE_FLOOR, compute_relative_weights

TOLERANCE = 1e-10
MAX_CACHED_STATE_ELEMENTS = 2**16  # a segment with larger states caches one factorisation only


class TransientEquations(Protocol):
    """The equations `capacity` rate + `form` = 0 on the grid `time`, as a stepper reads them."""

    form: Form
    time: Time
    layout: Layout
    physics: tuple[Physics, ...]  # one for each term of `form`
    capacity: Operator  # (unknowns, order × unknowns)
    transposed_capacity: Operator
    assembly: JacobianAssembler


class Stepper:
    """Implicit steps by Newton's method, which reuses a factorisation while it contracts."""

    uses_guess = True  # whether `solve_step` reads its `guess`

    def __init__(self, equations: TransientEquations, x: Floats) -> None:
        self.equations, self.x, self.form, self.time = equations, x, equations.form, equations.time
        zero = np.zeros(len(self.form.source))
        self.input_templates = [
            term.gather_inputs(equations.layout, zero, x) for term in self.form.terms
        ]
        self.cached_factorisation: tuple[float, Factorisation] | None = None

    def gather_inputs(self, n: int, u: Floats, rate: Floats) -> list[Floats]:
        """Return each term's inputs, shape (inputs, points), at node `n` for `u` and `rate`."""
        inputs = []
        for term, template in zip(self.form.terms, self.input_templates, strict=True):
            inputs.append(w := template.copy())
            for i, order in enumerate(term.derivative_orders):
                w[i] = term.state[i] @ select_derivative(order, u, rate)
            if term.time_argument:
                w[-1] = self.time.evaluation_times[n]
        return inputs

    def evaluate_terms(self, n: int, u: Floats, rate: Floats) -> list[Floats]:
        """Return each term's pointwise values at node `n` for `u` and `rate`."""
        pairs = zip(self.equations.physics, self.gather_inputs(n, u, rate), strict=True)
        return [physics.evaluate("values", w, self.x) for physics, w in pairs]

    def compute_residual(self, n: int, u: Floats, rate: Floats) -> Floats:
        """Return the residual of the equations at node `n` for `u` and `rate`."""
        pairs = zip(self.form.terms, self.evaluate_terms(n, u, rate), strict=True)
        linear = self.form.source + self.form.linear @ u + self.equations.capacity @ rate
        return sum((term.integrate(f) for term, f in pairs), linear)

    def linearise_terms(self, inputs: list[Floats]) -> list[EvaluatedTerm]:
        """Return each term with its values and derivatives at its entry of `inputs`."""
        evaluated_terms = []
        for term, physics, w in zip(self.form.terms, self.equations.physics, inputs, strict=True):
            result = physics.evaluate("both", w, self.x)
            evaluated_terms.append(EvaluatedTerm(term, physics, w, result[:, 0], result[:, 1:]))
        return evaluated_terms

    def factorise_jacobian(self, n: int, evaluated_terms: list[EvaluatedTerm]) -> Factorisation:
        """Return the factorised Jacobian of step `n` with respect to the new state."""
        leading_weight = self.time.step_weights[n, 0]
        derivatives = [
            evaluated.derivatives
            * _compute_input_factors(evaluated.term, leading_weight, evaluated.derivatives.shape[1])
            for evaluated in evaluated_terms
        ]
        return self.equations.assembly(derivatives, capacity_scale=leading_weight)

    def solve_step(self, n: int, history: Floats, previous_u: Floats, guess: Floats) -> Floats:
        """Return the state at node `n`, from `guess` or else from `previous_u`."""
        guess = previous_u + compute_max_step(self.form, previous_u, guess - previous_u) * (
            guess - previous_u
        )
        for start, must_refactorise in [(guess, False), (guess, True), (previous_u, True)]:
            system = partial(_StepSystem, self, n, history, must_refactorise)
            u, is_converged = solve_newton_by_fields(system, start, TOLERANCE, self.form.fields)
            if is_converged:
                return u
        rate = compute_rates(self.time.step_weights[n, 0], previous_u, history)
        raise self.build_error(n, previous_u, rate)

    def build_error(self, n: int, u: Floats, rate: Floats) -> Exception:
        """Return the exception that explains why step `n` failed from `u` and `rate`."""
        location = f"t = {self.time.nodes[n]:g} and {self.equations.layout.format_point(self.x)}"
        for term, f in zip(self.form.terms, self.evaluate_terms(n, u, rate), strict=True):
            if not np.isfinite(f).all():
                return ModelError(
                    f"The pointwise function {term.name!r} is not finite at {location}."
                )
        return SolveError(
            f"The step to {location} has no solution that could be found. Take more steps, and "
            "check that every field has a rate or a boundary condition that fixes it."
        )

    def build_segment(self, first_node: int, states: Floats, rates: Floats) -> "Segment":
        """Return the segment from `first_node` with these `states` and `rates`, one row a node."""
        return Segment(self, first_node, states, rates)


def _compute_input_factors(term: Term, leading_weight: float, input_count: int) -> Floats:
    """Return the chain-rule factor of each input: `leading_weight` to its derivative's order."""
    factors = np.ones((input_count, 1))
    factors[: len(term.state), 0] = [leading_weight**order for order in term.derivative_orders]
    return factors


@dataclass
class _StepSystem:
    """The nonlinear system of step `n`, for Newton's method."""

    stepper: Stepper
    n: int
    history: Floats
    must_refactorise: bool
    floor: float = SCALE_FLOOR

    def _compute_rate(self, u: Floats) -> Floats:
        """Return the time derivatives for the new state `u`."""
        return compute_rates(self.stepper.time.step_weights[self.n, 0], u, self.history)

    def compute_residual(self, u: Floats) -> Floats:
        return self.stepper.compute_residual(self.n, u, self._compute_rate(u))

    def factorise_jacobian(self, u: Floats) -> Solve:
        stepper, leading_weight = self.stepper, self.stepper.time.step_weights[self.n, 0]
        if (
            self.must_refactorise
            or stepper.cached_factorisation is None
            or stepper.cached_factorisation[0] != leading_weight
        ):
            evaluated_terms = stepper.linearise_terms(
                stepper.gather_inputs(self.n, u, self._compute_rate(u))
            )
            stepper.cached_factorisation = (
                leading_weight,
                stepper.factorise_jacobian(self.n, evaluated_terms),
            )
        self.must_refactorise = True
        return stepper.cached_factorisation[1].solve

    def compute_max_step(self, u: Floats, du: Floats) -> np.float64:
        return compute_max_step(self.stepper.form, u, du)

    def compute_weights(self, u: Floats, du: Floats) -> Floats:
        return compute_relative_weights(
            self.stepper.form.fields, np.maximum(abs(u), abs(u + du)), self.floor
        )


class _NodeLinearisation(NamedTuple):
    """The linearisation at one node."""

    evaluated_terms: list[EvaluatedTerm]
    factorisation: Factorisation
    forcing: Forcing


class Segment:
    """The derivatives along consecutive nodes from `first_node`. `n` is an index in the grid."""

    def __init__(self, stepper: Stepper, first_node: int, states: Floats, rates: Floats) -> None:
        self.stepper, self.first_node, self.states, self.rates = stepper, first_node, states, rates
        self.nodes = range(first_node, first_node + len(states))
        self._linearisations: dict[int, _NodeLinearisation] = {}
        self._gradient = np.zeros(len(stepper.x))

    def _linearise_node(self, n: int) -> _NodeLinearisation:
        """Return the linearisation at node `n`, which is cached."""
        if n not in self._linearisations:
            if self.states.size > MAX_CACHED_STATE_ELEMENTS:
                self._linearisations.clear()
            stepper, i = self.stepper, n - self.first_node
            evaluated_terms = stepper.linearise_terms(
                stepper.gather_inputs(n, self.states[i], self.rates[i])
            )
            forcing = Forcing(evaluated_terms, stepper.equations.layout, stepper.x, reuse=False)
            self._linearisations[n] = _NodeLinearisation(
                evaluated_terms, stepper.factorise_jacobian(n, evaluated_terms), forcing
            )
        return self._linearisations[n]

    def get_factorisation(self, n: int) -> Factorisation:
        """Return the factorised Jacobian of step `n`."""
        return self._linearise_node(n).factorisation

    def _iter_rate_derivatives(self, n: int) -> Iterator[tuple[Term, Operator, slice, Floats]]:
        """Yield, for each rate input: its term, operator, rows in the rates, and derivatives."""
        size = self.states.shape[1]
        for term, _, _, _, derivatives in self._linearise_node(n).evaluated_terms:
            for i, order in enumerate(term.derivative_orders):
                if order:
                    rows = slice((order - 1) * size, order * size)
                    yield term, term.state[i], rows, derivatives[:, i]

    def apply_storage(self, n: int, rates: Floats) -> Floats:
        """Return ∂R/∂(rate) at node `n` times the columns of `rates`."""
        products = (
            term.integrate(derivative[..., None] * (operator @ rates[rows]))
            for term, operator, rows, derivative in self._iter_rate_derivatives(n)
        )
        return sum(products, self.stepper.equations.capacity @ rates)

    def apply_transposed_storage(self, n: int, adjoint: Floats) -> Floats:
        """Return the transpose of ∂R/∂(rate) at node `n` times `adjoint`."""
        total = self.stepper.equations.transposed_capacity @ adjoint
        for term, operator, rows, derivative in self._iter_rate_derivatives(n):
            tested = (derivative * term.evaluate_test_functions(adjoint)).sum(axis=0)
            total[rows] += tested @ operator
        return total

    def iter_parameter_tangents(self, directions: Floats) -> Iterator[Floats]:
        """Yield, for each node, ∂R/∂x times the columns of `directions`."""
        for n in self.nodes:
            yield np.column_stack(
                [self._linearise_node(n).forcing.apply_jacobian(v) for v in directions.T]
            )

    def accumulate_adjoint(self, n: int, adjoint: Floats) -> None:
        """Add `adjoint` · ∂R/∂x at node `n` to the gradient."""
        self._gradient += self._linearise_node(n).forcing.apply_adjoint(adjoint)

    def collect_gradient(self) -> Floats:
        """Return the sum of adjoint · ∂R/∂x that was accumulated since the last call."""
        gradient, self._gradient = self._gradient, 0 * self._gradient
        return gradient
