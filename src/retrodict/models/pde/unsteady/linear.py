"""Steps of equations that are linear in the state: one product and one back-substitution each."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from retrodict.models.pde.assembly import scale_rows
from retrodict.models.pde.forcing import EvaluatedTerm
from retrodict.models.pde.unsteady.schemes import select_derivative
from retrodict.models.pde.unsteady.steps import Segment, Stepper, TransientEquations
from retrodict.numerics.arrays import Floats
from retrodict.numerics.linear import Factorisation, Operator

MAX_FACTORISATIONS = 48
MAX_LOAD_ELEMENTS = 2**18  # of a term's values at one block of nodes


class LinearStepper(Stepper):
    """A stepper for terms with a constant Jacobian. Their values at u = 0 may depend on time."""

    uses_guess = False

    def __init__(self, equations: TransientEquations, x: Floats) -> None:
        super().__init__(equations, x)
        zero, zero_rate = map(np.zeros, equations.capacity.shape)
        self.terms_at_zero = self.linearise_terms(self.gather_inputs(1, zero, zero_rate))
        self.time_dependent_terms = [
            evaluated for evaluated in self.terms_at_zero if evaluated.term.time_argument
        ]
        constant_loads = (
            evaluated.term.integrate(evaluated.values)
            for evaluated in self.terms_at_zero
            if not evaluated.term.time_argument
        )
        self._load = sum(constant_loads, self.form.source)
        self._factorisations: dict[float, Factorisation] = {}
        max_node_elements = max(
            [len(zero), *(evaluated.inputs.size for evaluated in self.time_dependent_terms)]
        )
        self.block_size = int(
            np.clip(MAX_LOAD_ELEMENTS // max_node_elements, 1, self.time.padded_length)
        )
        self._loads: tuple[int, Floats] | None = None

    @cached_property
    def storage(self) -> Operator:
        """∂R/∂(rate), shape (unknowns, order × unknowns)."""
        matrix = self.equations.capacity
        size, width = matrix.shape
        for term, _, _, _, derivatives in self.terms_at_zero:
            for i in range(len(term.state) - term.rate_count, len(term.state)):
                offset, operator = (term.derivative_orders[i] - 1) * size, term.state[i]
                entries = operator.data, operator.indices + offset, operator.indptr
                widened = sp.csr_array(entries, shape=(term.point_count, width))
                for test, derivative in zip(term.test, derivatives[:, i], strict=True):
                    if derivative.any():
                        matrix = matrix + test @ scale_rows(derivative, widened)
        return sp.csr_array(matrix)

    @cached_property
    def transposed_storage(self) -> Operator:
        return sp.csr_array(self.storage.T)

    def get_factorisation(self, n: int) -> Factorisation:
        """Return the factorised Jacobian of step `n`, cached by its leading weight."""
        if (leading_weight := self.time.step_weights[n, 0]) not in self._factorisations:
            if len(self._factorisations) >= min(MAX_FACTORISATIONS, 2 + 2**20 // len(self._load)):
                self._factorisations.pop(next(iter(self._factorisations)))
            self._factorisations[leading_weight] = self.factorise_jacobian(n, self.terms_at_zero)
        return self._factorisations[leading_weight]

    def build_block_inputs(self, evaluated: EvaluatedTerm, first_node: int) -> Floats:
        """Return a term's inputs at the block of nodes from `first_node`, as further points."""
        times = self.time.evaluation_times[
            np.minimum(first_node + np.arange(self.block_size), len(self.time.evaluation_times) - 1)
        ]
        inputs = np.repeat(evaluated.inputs, self.block_size, axis=1)
        inputs[-1] = np.tile(times, evaluated.term.point_count)
        return inputs

    def _get_load(self, n: int) -> Floats:
        """Return the residual of the zero state at node `n`, computed in blocks of nodes."""
        if not self.time_dependent_terms:
            return self._load
        first_node = n - n % self.block_size
        if self._loads is None or self._loads[0] != first_node:
            loads = self._load[:, None]
            for evaluated in self.time_dependent_terms:
                values = evaluated.physics.evaluate(
                    "values", self.build_block_inputs(evaluated, first_node), self.x
                )
                loads = loads + evaluated.term.integrate(
                    values.reshape(len(values), -1, self.block_size)
                )
            self._loads = first_node, np.ascontiguousarray(loads.T)
        return self._loads[1][n - first_node]

    def solve_step(self, n: int, history: Floats, previous_u: Floats, guess: Floats) -> Floats:
        u = self.get_factorisation(n).solve(-self._get_load(n) - self.storage @ history)
        if not np.isfinite(u.sum()):
            raise self.build_error(n, previous_u, history)
        return u

    def build_segment(self, first_node: int, states: Floats, rates: Floats) -> Segment:
        return _LinearSegment(self, first_node, states, rates)


class _LinearSegment(Segment):
    """A segment with a constant Jacobian, which sums over nodes before differentiating by x."""

    stepper: LinearStepper

    def get_factorisation(self, n: int) -> Factorisation:
        return self.stepper.get_factorisation(n)

    def apply_storage(self, n: int, rates: Floats) -> Floats:
        return self.stepper.storage @ rates

    def apply_transposed_storage(self, n: int, adjoint: Floats) -> Floats:
        return self.stepper.transposed_storage @ adjoint

    @cached_property
    def _parametric_terms(self) -> list[EvaluatedTerm]:
        """The terms that depend on parameters."""
        return [
            evaluated
            for evaluated in self.stepper.terms_at_zero
            if evaluated.term.fields or evaluated.physics.shared
        ]

    @cached_property
    def _state_inputs(self) -> list[list[Floats]]:
        """The state inputs of each of `_parametric_terms`, each of shape (points, nodes)."""
        states, rates = (np.ascontiguousarray(rows.T) for rows in (self.states, self.rates))
        return [
            [
                operator @ select_derivative(order, states, rates)
                for order, operator in zip(term.derivative_orders, term.state, strict=True)
            ]
            for term, *_ in self._parametric_terms
        ]

    def _iter_blocks(self, evaluated: EvaluatedTerm) -> Iterator[tuple[slice, Floats]]:
        """Yield each block's slice of this segment's nodes, and the term's inputs there."""
        for i in range(0, len(self.nodes), self.stepper.block_size):
            count = min(self.stepper.block_size, len(self.nodes) - i)
            yield (
                slice(i, i + count),
                self.stepper.build_block_inputs(evaluated, self.first_node + i),
            )

    def _apply_parameter_jacobian(self, v: Floats) -> Floats:
        """Return ∂R/∂x times the direction `v` at each node, shape (nodes, unknowns)."""
        stepper, total = self.stepper, np.zeros(self.states.shape[::-1])
        for evaluated, inputs in zip(self._parametric_terms, self._state_inputs, strict=True):
            term, dw = (
                evaluated.term,
                evaluated.term.interpolate_fields(stepper.equations.layout, v),
            )
            tangents = evaluated.physics.evaluate("push_affine", evaluated.inputs, stepper.x, dw, v)
            f = np.zeros((len(term.test), term.point_count, len(self.nodes)))
            if not term.time_argument:
                f += tangents[:, 0, :, None]
            for nodes, w in self._iter_blocks(evaluated) if term.time_argument else ():
                block_tangents = evaluated.physics.evaluate(
                    "push_affine", w, stepper.x, np.repeat(dw, stepper.block_size, 1), v
                )
                f[..., nodes] = block_tangents[:, 0].reshape(len(f), -1, stepper.block_size)[
                    ..., : nodes.stop - nodes.start
                ]
            for o, i in np.ndindex(len(f), len(inputs)):
                if tangents[o, 1 + i].any():
                    f[o] += tangents[o, 1 + i, :, None] * inputs[i]
            total += term.integrate(f)
        return total.T

    def iter_parameter_tangents(self, directions: Floats) -> Iterator[Floats]:
        return iter(np.stack([self._apply_parameter_jacobian(v) for v in directions.T], axis=-1))

    @cached_property
    def _adjoints(self) -> Floats:
        return np.zeros(self.states.shape)

    def accumulate_adjoint(self, n: int, adjoint: Floats) -> None:
        self._adjoints[n - self.first_node] = adjoint

    def collect_gradient(self) -> Floats:
        stepper, adjoints = self.stepper, np.ascontiguousarray(self._adjoints.T)
        gradient, slices = np.zeros(len(stepper.x)), stepper.equations.layout.slices
        for evaluated, inputs in zip(self._parametric_terms, self._state_inputs, strict=True):
            term, test_values = evaluated.term, evaluated.term.evaluate_test_functions(adjoints)
            weights = np.zeros((len(test_values), 1 + len(inputs), term.point_count))
            weights[:, 0] = 0 if term.time_argument else test_values.sum(axis=-1)
            for i, values in enumerate(inputs):
                weights[:, 1 + i] = np.einsum("opn,pn->op", test_values, values)
            cotangents = evaluated.physics.evaluate(
                "pull_affine", evaluated.inputs, stepper.x, weights
            )
            x_gradient, field_gradients = (
                cotangents[: len(gradient)],
                cotangents[len(gradient) :].reshape(-1, term.point_count),
            )
            for nodes, w in self._iter_blocks(evaluated) if term.time_argument else ():
                weights = np.zeros((*weights.shape[:2], term.point_count, stepper.block_size))
                weights[:, 0, :, : nodes.stop - nodes.start] = test_values[..., nodes]
                cotangents = evaluated.physics.evaluate(
                    "pull_affine", w, stepper.x, weights.reshape(*weights.shape[:2], -1)
                )
                x_gradient = x_gradient + cotangents[: len(gradient)]
                field_gradients = field_gradients + cotangents[len(gradient) :].reshape(
                    -1, term.point_count, stepper.block_size
                ).sum(axis=-1)
            gradient += x_gradient
            for (name, transposed_field), values in zip(
                term.transposed_fields.items(), field_gradients, strict=True
            ):
                if name in slices:  # otherwise it is fixed
                    gradient[slices[name]] += transposed_field @ values
        return gradient
