"""Time integration of a reduced model, in JAX.

The linear part is inverted once for each step length. Each step is then the fixed point a = a₀ − P
f(a), at two products per iteration, which become matrix products for a batch of x. Where that does
not contract, damped Newton is the fallback. Both run to a tolerance.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from retrodict.models.pde.unsteady.schemes import SCHEMES, Scheme, compute_rates, select_derivative
from retrodict.numerics.arrays import Array
from retrodict.numerics.newton import compute_feasible_step, solve_newton
from retrodict.reduction.arrays import MaskedTerm
from retrodict.reduction.unsteady.arrays import LinearTerm, TermFunction, TransientProjection

TOLERANCE = 1e-8
# An acceleration divides a state's error by the square of the step, which is short at a start.
SECOND_ORDER_TOLERANCE, START_TOLERANCE = 1e-10, 1e-13
MAX_ITERATIONS, MAX_CONTRACTION_RATE = 40, 0.8
MAX_GROWTH = 1e3  # times the largest snapshot


def _assemble_inputs(
    term: MaskedTerm | LinearTerm, function: TermFunction, v: Array | None, x: Array, t: Array = 0.0
) -> Array:
    """Return the inputs w of `term` at time `t`, for the state inputs `v`; None means zero."""
    state_count = function.physics.states
    constants = term.offset[state_count + len(term.fields) :]
    constants = jnp.asarray(constants).at[-1].set(t) if function.is_time_dependent else constants
    fields = term.fields @ x + term.offset[state_count : state_count + len(term.fields)]
    return jnp.concatenate([term.offset[:state_count] if v is None else v, fields, constants])


def _integrate_load(term: MaskedTerm, function: TermFunction, x: Array, t: Array = 0.0) -> Array:
    """Return the projected integral of `term` at the zero state, `x` and time `t`."""
    return jnp.tensordot(
        term.test, function.physics.compute_values(_assemble_inputs(term, function, None, x, t), x)
    )


class _LinearPart(NamedTuple):
    """The linear part at one x, in capacity rate + matrices[0] a + loads[n] + Σ terms = 0."""

    matrices: Array  # (1 + order, modes, modes): on a, and on each of its time derivatives
    capacity: Array  # (modes, order × modes): the latter, side by side
    loads: Array
    initial: Array
    initial_rate: Array

    @property
    def scheme(self) -> Scheme:
        return SCHEMES[len(self.matrices) - 1]

    def build_step_matrix(self, leading_weight: Array) -> Array:
        """Return the derivative by a of the linear part, in a step with `leading_weight`."""
        orders = range(1, len(self.matrices))
        return sum((leading_weight**k * self.matrices[k] for k in orders), self.matrices[0])


@dataclass(frozen=True)
class ReducedTimeIntegrator:
    """Traceable time integration of any reduced model with these functions.

    `functions` has one tuple for each of `TransientProjection.term_groups`.
    """

    functions: tuple[tuple[TermFunction, ...], ...]
    last_node: int  # the last node that the outputs need
    from_steady: bool

    def _assemble_linear_part(self, projection: TransientProjection, x: Array) -> _LinearPart:
        """Return the matrices, the loads and the initial value at `x`."""
        matrices = jnp.stack(projection.matrices)
        loads = projection.source
        initial = projection.initial
        for linear_term, function in zip(projection.linear_terms, self.functions[0], strict=True):
            derivatives = function.physics.compute_derivatives(
                _assemble_inputs(linear_term, function, None, x), x
            )[:, : function.physics.states]
            matrices += jnp.tensordot(
                linear_term.fit @ derivatives.ravel(), linear_term.matrices, 1
            )
        for term, function in zip(projection.loads, self.functions[1], strict=True):
            integrate_at = partial(_integrate_load, term, function, x)
            loads = loads + (
                jax.vmap(integrate_at)(projection.times)
                if function.is_time_dependent
                else integrate_at()
            )
        for term, function in zip(projection.initial_terms, self.functions[3], strict=True):
            initial = initial + _integrate_load(term, function, x)
        rate = jnp.zeros(len(initial)) if projection.inertia is None else projection.initial_rate
        for term, function in zip(projection.initial_rate_terms, self.functions[4], strict=True):
            rate = rate + _integrate_load(term, function, x)
        return _LinearPart(matrices, jnp.hstack([*matrices[1:]]), jnp.asarray(loads), initial, rate)

    def _run_steps(
        self,
        projection: TransientProjection,
        linear_part: _LinearPart,
        initial: Array,
        last_node: int,
        step: Callable[..., Any],
        extra: Any = (),
    ) -> Array:
        """Return a at each node up to `last_node`, from `initial`.

        `step(n, a, history, extra)` returns a at node n, and the next `extra`.
        """
        scheme = linear_part.scheme

        def advance_node(carry: Any, n: Array) -> tuple[Any, Array]:
            """Return the next carry, and a at node `n`."""
            (memory, extra), weights = carry, jnp.asarray(projection.step_weights)[n]
            a, extra = step(n, memory[0], scheme.compute_history(weights, memory), extra)
            return (scheme.advance_memory(weights, memory, a), extra), a

        memory = scheme.start_memory(initial, linear_part.initial_rate)
        path = jax.lax.scan(advance_node, (memory, extra), jnp.arange(1, last_node + 1))[1]
        return jnp.concatenate([initial[None], path])

    def _solve_node(
        self,
        projection: TransientProjection,
        linear_part: _LinearPart,
        x: Array,
        n: Array,
        a: Array,
        history: Array,
    ) -> Array:
        """Return a at node `n` by damped Newton from `a`, or NaN."""
        system = _StepSystem(projection, self.functions[2], linear_part, x, n, history)
        solution, is_converged = solve_newton(system, a, system.tolerance)
        return jnp.where(is_converged, solution, jnp.nan)

    def _compute_initial_state(
        self, projection: TransientProjection, linear_part: _LinearPart, x: Array
    ) -> Array:
        """Return a at node 0: the steady solution if `from_steady`, else the initial value."""
        a, history = jnp.asarray(linear_part.initial), jnp.zeros(linear_part.capacity.shape[1])
        return (
            self._solve_node(projection, linear_part, x, jnp.asarray(0), a, history)
            if self.from_steady
            else a
        )

    def _reject_divergence(self, projection: TransientProjection, path: Array) -> Array:
        """Return `path`, or NaN throughout unless its growth is below `MAX_GROWTH`."""
        return jnp.where((jnp.abs(path) * projection.weights < MAX_GROWTH).all(), path, jnp.nan)

    def integrate_newton(self, projection: TransientProjection, x: Array, last_node: int) -> Array:
        """Return a at each node by damped Newton; NaN if a step fails or the path diverges."""
        linear_part = self._assemble_linear_part(projection, x)

        def take_step(n: Array, a: Array, history: Array, _: Any) -> tuple[Array, Any]:
            """Return a at node `n`, and no extra state."""
            return self._solve_node(projection, linear_part, x, n, a, history), ()

        initial = self._compute_initial_state(projection, linear_part, x)
        path = self._run_steps(projection, linear_part, initial, last_node, take_step)
        return self._reject_divergence(projection, path)

    def integrate_fixed_point(
        self, projection: TransientProjection, x: Array, last_node: int
    ) -> Array:
        """Return a at each node by fixed-point iteration; NaN if that does not converge."""
        linear_part = self._assemble_linear_part(projection, x)
        mode_count = len(projection.linear)
        inverses = jnp.linalg.inv(
            linear_part.build_step_matrix(projection.leading_weights[:, None, None])
        )
        tests = jnp.hstack(
            [
                jnp.zeros((mode_count, 0)),
                *(t.test.reshape(mode_count, -1) for t in projection.terms),
            ]
        )
        gains = inverses @ tests

        def take_step(n: Array, _: Array, history: Array, extrapolation: Any) -> tuple[Array, Any]:
            """Return a at node `n`, and the terms' latest values with their count."""
            index = jnp.asarray(projection.coefficient_index)[n]
            system = _StepSystem(projection, self.functions[2], linear_part, x, n, history)
            linear_solution = -inverses[index] @ (
                linear_part.loads[n] + linear_part.capacity @ history
            )
            gain = gains[index]
            if not projection.terms:
                return linear_solution, extrapolation

            def update_iterate(state: tuple[Array, ...]) -> tuple[Array, ...]:
                """Return the loop state after one fixed-point iteration."""
                a, _, change, _, count = state
                new_a = linear_solution - gain @ (f := system.evaluate_terms(a))
                return new_a, f, ((new_a - a) ** 2) @ projection.weights**2, change, count + 1

            def should_continue(state: tuple[Array, ...]) -> Array:
                """Return whether the iteration is unconverged, contracting and within its limit."""
                _, _, change, previous_change, count = state
                is_contracting = (count < 4) | (change < MAX_CONTRACTION_RATE**2 * previous_change)
                return (change > system.tolerance**2) & is_contracting & (count < MAX_ITERATIONS)

            # The terms' values are extrapolated, from one value only after a first-order step.
            values, order = extrapolation
            order = jnp.where(
                jnp.asarray(projection.step_weights)[n, 2] > 0, order, jnp.minimum(order, 1)
            )
            f = jnp.asarray(_EXTRAPOLATION)[order] @ values
            start = (linear_solution - gain @ f, f, jnp.inf, jnp.inf, 0)
            a, f, change, _, _ = jax.lax.while_loop(should_continue, update_iterate, start)
            is_solved = (change <= system.tolerance**2) & system.is_inside(a)
            extrapolation = (
                jnp.concatenate([f[None], values[:-1]]),
                jnp.minimum(order + 1, len(values)),
            )
            return jnp.where(is_solved, a, jnp.nan), extrapolation

        extrapolation = jnp.zeros((_EXTRAPOLATION.shape[1], tests.shape[1])), jnp.asarray(0)
        initial = self._compute_initial_state(projection, linear_part, x)
        path = self._run_steps(
            projection, linear_part, initial, last_node, take_step, extrapolation
        )
        return self._reject_divergence(projection, path)

    def integrate_differentiably(
        self, projection: TransientProjection, x: Array, is_robust: bool
    ) -> Array:
        """Return `solve_path`, differentiable by the implicit function theorem at each step."""
        if not (projection.terms or self.from_steady):  # nothing iterates
            return self.integrate_fixed_point(projection, x, self.last_node)
        return _solve_differentiably(self, is_robust, projection, x)

    def solve_path(self, projection: TransientProjection, x: Array, is_robust: bool) -> Array:
        """Return a at each node. With `is_robust`, damped Newton replaces a failed iteration."""
        path = self.integrate_fixed_point(projection, x, self.last_node)
        if not (projection.terms and is_robust):
            return path
        return jax.lax.cond(
            jnp.isnan(path[0, 0]),
            lambda: self.integrate_newton(projection, x, self.last_node),
            lambda: path,
        )

    def linearise_path(
        self, projection: TransientProjection, path: Array, base_x: Array, x: Array
    ) -> Array:
        """Return the path at `x` by one Newton step per node from `path`, the one at `base_x`."""
        linear_part = self._assemble_linear_part(projection, x)
        base_linear = self._assemble_linear_part(projection, base_x)
        scheme = linear_part.scheme

        def correct_node(n: Array, history: Array, base_history: Array) -> Array:
            """Return a at node `n` after one Newton step from `path`."""
            base_system = _StepSystem(
                projection, self.functions[2], base_linear, base_x, n, base_history
            )
            solve = base_system.factorise_jacobian(path[n])
            system = _StepSystem(projection, self.functions[2], linear_part, x, n, history)
            return path[n] - solve(system.compute_residual(path[n]))

        def take_step(n: Array, _: Array, history: Array, base_memory: Any) -> tuple[Array, Any]:
            """Return the corrected a at node `n`, and the scheme's memory along `path`."""
            weights = jnp.asarray(projection.step_weights)[n]
            a = correct_node(n, history, scheme.compute_history(weights, base_memory))
            return a, scheme.advance_memory(weights, base_memory, path[n])

        zero_history = jnp.zeros(linear_part.capacity.shape[1])
        initial = (
            correct_node(jnp.asarray(0), zero_history, zero_history)
            if self.from_steady
            else linear_part.initial + 0 * path[0]
        )
        memory = scheme.start_memory(path[0], base_linear.initial_rate)
        return self._run_steps(projection, linear_part, initial, self.last_node, take_step, memory)


_EXTRAPOLATION = np.array([[0.0, 0, 0], [1, 0, 0], [2, -1, 0], [3, -3, 1]])


@dataclass(frozen=True)
class _StepSystem:
    """The equations of node `n`, as a Newton `System`."""

    projection: TransientProjection
    functions: tuple[TermFunction, ...]
    linear_part: _LinearPart
    x: Array
    n: Array
    history: Array

    @property
    def _leading_weight(self) -> Array:
        """The weight of a at this node in da/dt."""
        return jnp.asarray(self.projection.step_weights)[self.n, 0]

    @property
    def tolerance(self) -> Array:
        """The limit on the relative error of a at this node."""
        if self.projection.inertia is None:
            return TOLERANCE
        is_start = jnp.asarray(self.projection.step_weights)[self.n, 2] == 0
        return jnp.where(is_start, START_TOLERANCE, SECOND_ORDER_TOLERANCE)

    def _gather_term_inputs(self, a: Array) -> list[tuple[MaskedTerm, TermFunction, Array]]:
        """Return each term with its function and its inputs w at `a`."""
        term_inputs, t = [], jnp.asarray(self.projection.times)[self.n]
        rates = compute_rates(self._leading_weight, a, self.history)
        for term, function in zip(self.projection.terms, self.functions, strict=True):
            v = [
                term.state[rows] @ select_derivative(order, a, rates)
                for order, rows in enumerate(
                    function.input_slices[: len(self.linear_part.matrices)]
                )
            ]
            term_inputs.append(
                (term, function, _assemble_inputs(term, function, jnp.concatenate(v), self.x, t))
            )
        return term_inputs

    def evaluate_terms(self, a: Array) -> Array:
        """Return the values of all terms at `a`, as one vector."""
        return jnp.concatenate(
            [
                function.physics.compute_values(w, self.x).ravel()
                for _, function, w in self._gather_term_inputs(a)
            ]
        )

    def compute_residual(self, a: Array) -> Array:
        linear_part = self.linear_part
        linear = (
            linear_part.loads[self.n]
            + linear_part.matrices[0] @ a
            + linear_part.capacity @ compute_rates(self._leading_weight, a, self.history)
        )
        integrals = (
            jnp.tensordot(t.test, function.physics.compute_values(w, self.x))
            for t, function, w in self._gather_term_inputs(a)
        )
        return sum(integrals, linear)

    def factorise_jacobian(self, a: Array) -> Callable[[Array], Array]:
        matrix = self.linear_part.build_step_matrix(self._leading_weight)
        for term, function, w in self._gather_term_inputs(a):
            state_count = len(term.state)
            input_scales = jnp.concatenate(
                [
                    jnp.full((rows.stop - rows.start, 1), self._leading_weight**order)
                    for order, rows in enumerate(function.input_slices)
                ]
            )
            matrix += term.compute_jacobian(
                function.physics.compute_derivatives(w, self.x)[:, :state_count] * input_scales
            )
        return partial(jax.scipy.linalg.lu_solve, jax.scipy.linalg.lu_factor(matrix))

    def is_inside(self, a: Array) -> Array:
        """Return whether the state inputs at `a` are within their bounds."""
        inside = [
            ((t.lower <= (v := t.state @ a)) & (v <= t.upper)).all() for t in self.projection.terms
        ]
        return jnp.array(inside).all()

    def compute_max_step(self, a: Array, da: Array) -> Array:
        steps = [
            compute_feasible_step(t.state @ a, t.state @ da, t.lower, t.upper)
            for t in self.projection.terms
        ]
        return jnp.min(jnp.array([1.0, *steps]))

    def compute_weights(self, a: Array, da: Array) -> Array:
        return self.projection.weights * np.sqrt(len(a))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _solve_differentiably(
    integrator: ReducedTimeIntegrator, is_robust: bool, projection: TransientProjection, x: Array
) -> Array:
    """Return a at each node, with the derivative rule `_compute_tangent`."""
    return integrator.solve_path(projection, x, is_robust)


@_solve_differentiably.defjvp
def _compute_tangent(
    integrator: ReducedTimeIntegrator, is_robust: bool, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    """Return the path and its directional derivative in x."""
    projection, x = primals
    path = integrator.solve_path(projection, x, is_robust)
    return path, jax.jvp(
        partial(integrator.linearise_path, projection, path, x), (x,), (tangents[1],)
    )[1]
