"""Steps of d M(u)/dt + F(u, t) = 0 that adapt, and the exact derivatives of the steps taken.

The scheme's memory holds M instead of u, so each step conserves it. Every node of the time grid is
reached, by substeps that are the grid's step over a power of two. They are thus piecewise constant
in the parameters, and depend on nothing else.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from retrodict.errors import SolveError
from retrodict.models.layout import Layout
from retrodict.models.linearisation import Linearisation
from retrodict.models.pde.balance import (
    BalanceSolver,
    BalanceSystem,
    Iterate,
    NewtonResult,
    StepEquations,
    measure_change,
)
from retrodict.models.pde.continuation import continue_to_solution, solve_steady
from retrodict.models.pde.forcing import Forcing
from retrodict.models.pde.unsteady.evolution import Evolution, ModelDefinition
from retrodict.models.pde.unsteady.steps import Stepper
from retrodict.numerics.arrays import Floats
from retrodict.numerics.threads import use_single_thread

# A substep of level k is 2⁻ᵏ of the grid's step.
MAX_LEVEL = 30  # after a failure
MAX_ACCURACY_LEVEL = 14  # for the tolerance, which a jump never meets
# Of the continuation that precedes a cut, since outputs jump in the parameters where one occurs.
MAX_CONTINUATION_ITERATIONS, FIRST_SIZE_RATIO = 100, 0.1
MIN_RATE_RATIO, MAX_RATE_RATIO = 0.5, 1.3  # between two steps, in the prediction of the second
MAX_CUT_ITERATIONS = 15  # of Newton's method in a substep
MAX_FAILURES = 100  # of Newton's method, in one step of the grid
BLOCK_ROW_COUNT = 16  # of the tangents or adjoints in one sweep
MAX_CACHED_BYTES = 2**28  # of the factorisations of one trajectory


class ConservedModel(ModelDefinition, Protocol):
    """The further attributes of a model that define its `ConservedEvolution`."""

    step_tolerance: float | None  # of the local error, relative to each field's largest value
    steady_guesses: tuple[Floats, ...]


class Step(NamedTuple):
    """The state `u` after one step, at the time `t`. Step 0 is the initial state."""

    u: Floats
    t: float
    weights: Floats  # of the scheme
    node: int | None  # its index in the time grid, if it ends at a node
    iterate: Iterate | None  # Newton's last, unless it is not kept


def _map_blocks(function: Callable[[Floats], Floats], rows: Floats) -> Floats:
    """Return `function(rows)` by blocks of `BLOCK_ROW_COUNT` rows, which need one compilation."""
    padded = np.pad(rows, [(0, -len(rows) % BLOCK_ROW_COUNT), (0, 0)])
    blocks = np.split(padded, len(padded) // BLOCK_ROW_COUNT)
    return np.concatenate([function(block) for block in blocks])[: len(rows)]


class ConservedEvolution(Evolution):
    """The evolution of `model`, stepped through `system`, which holds the same equations."""

    model: ConservedModel

    def __init__(self, model: ConservedModel, layout: Layout, system: BalanceSystem) -> None:
        super().__init__(model, layout)
        self.system = system

    def build_stepper(self, x: Floats) -> "AdaptiveStepper":
        return AdaptiveStepper(self, x)

    def build_trajectory(self, x: Floats) -> "ConservedTrajectory":
        return ConservedTrajectory(self, x)

    def linearise_model(self, x: Floats, guess: Floats | None = None) -> Linearisation:
        trajectory = self.build_trajectory(x)
        y = trajectory.y

        def push_rows(directions: Floats) -> Floats:
            """Return the change of the data for each row of `directions`."""
            changes = _map_blocks(
                lambda rows: np.moveaxis(trajectory.apply_jacobian(rows.T), -1, 0), directions
            )
            return np.array(
                [self.push_outputs(y, x, *pair) for pair in zip(changes, directions, strict=True)]
            )

        def pull_rows(weights: Floats) -> Floats:
            """Return the gradient in x of the data times each row of `weights`."""
            pairs = [self.pull_outputs(y, x, row) for row in weights]
            output_weights, direct_gradients = map(np.array, zip(*pairs, strict=True))
            return _map_blocks(trajectory.apply_adjoints, output_weights) + direct_gradients

        return self.linearise_trajectory(trajectory, x)._replace(
            apply_jacobian_block=push_rows, apply_adjoint_block=pull_rows
        )

    def solve_with_jacobian(self, x: Floats) -> Floats:
        linearisation = self.linearise_model(x)
        y = linearisation.y
        is_wide = len(y) < len(x)
        product = (
            linearisation.apply_adjoint_block if is_wide else linearisation.apply_jacobian_block
        )
        assert product is not None
        rows = product(np.eye(min(len(y), len(x))))
        return np.column_stack([y, rows if is_wide else rows.T])


class AdaptiveStepper(Stepper):
    """Takes the steps of the grid in order, and keeps the memory of M between them.

    If `steps` is a list, every substep is appended to it.
    """

    uses_guess = False

    def __init__(self, evolution: ConservedEvolution, x: Floats) -> None:
        super().__init__(evolution, x)
        self.steps: list[Step] | None = None
        self._model, self._solver = evolution.model, BalanceSolver(evolution.system, x)
        self._edges = set(self.time.edges.tolist())
        self._zero = self._rate = self._previous_rate = np.zeros(len(self.form.source))
        self._memory: tuple[Floats, ...] = ()
        self._previous_size = np.inf  # which is infinite at a restart of the scheme
        self._next_size = np.inf  # which is infinite if nothing limits it

    def solve_step(self, n: int, history: Floats, previous_u: Floats, guess: Floats) -> Floats:
        """Return the state at node `n`, which for node 0 is the steady one."""
        time = self.time
        if not n:
            t = time.evaluation_times[0]
            result = solve_steady(self._solver, t, self._model.steady_guesses)
            self._memory = time.scheme.start_memory(result.storage, self._zero)
            self._record_step(result, t, time.step_weights[0], 0)
            return result.u
        if not self._memory:
            storage = self._solver.compute_storage(time.evaluation_times[1], previous_u)
            self._memory = time.scheme.start_memory(storage, self._zero)
        start, span = float(time.nodes[n - 1]), float(time.nodes[n] - time.nodes[n - 1])
        if start in self._edges:
            self._previous_size, self._rate, self._previous_rate = np.inf, self._zero, self._zero
        u, position, level, failure_count = previous_u, 0.0, 0, 0
        while level < MAX_LEVEL and span * 2.0**-level > 1.001 * self._next_size:
            level += 1
        while position < 1:
            end, size = position + 2.0**-level, span * 2.0**-level
            t = time.evaluation_times[n] if end == 1 else start + end * span
            is_whole = not level and (n == 1 or self._previous_size == start - time.nodes[n - 2])
            weights = (
                time.step_weights[n]
                if is_whole
                else time.compute_weights(size, self._previous_size)
            )
            result = self._solve_substep(t, weights, size, u, is_cut=level > 0)
            if not result.is_converged:
                level, failure_count = level + 2, failure_count + 1
                if level > MAX_LEVEL or failure_count > MAX_FAILURES:
                    raise self._build_failure(result, start + position * span, size)
                continue
            error_ratio = self._estimate_error_ratio(u, result.u, size)
            if error_ratio > 1 and level < MAX_ACCURACY_LEVEL:
                level += 1
                continue
            self._memory = time.scheme.advance_memory(weights, self._memory, result.storage)
            self._previous_rate = self._rate
            self._rate, self._previous_size = (result.u - u) / size, size
            u, position = result.u, end
            self._record_step(result, t, weights, n if end == 1 else None)
            # The error of a step grows with the square of its size.
            can_grow = error_ratio < 0.25 or level > MAX_ACCURACY_LEVEL
            self._next_size = size if not can_grow else 2 * size if level else np.inf
            if can_grow and level and position % 2.0 ** (1 - level) == 0:
                level -= 1
        return u

    def _record_step(
        self, result: NewtonResult, t: float, weights: Floats, node: int | None
    ) -> None:
        """Append the step with `result` to any `steps`."""
        if self.steps is None:
            return
        is_kept = len(self.steps) * self._solver.system.factor_bytes < MAX_CACHED_BYTES
        # The state is copied since it may be a view of the memory of the factorisation.
        self.steps.append(
            Step(result.u.copy(), t, weights, node, result.iterate if is_kept else None)
        )

    def _solve_substep(
        self, t: float, weights: Floats, size: float, u: Floats, is_cut: bool
    ) -> NewtonResult:
        """Return the step from `u` to `t`, from an extrapolation or else from `u` itself."""
        step = StepEquations(t, weights[0], self.time.scheme.compute_history(weights, self._memory))
        if is_cut:  # where another cut is cheaper than more attempts
            return self._solver.solve_step(step, u, self._predict_update(size), MAX_CUT_ITERATIONS)
        result = self._solver.solve_step(step, u, self._predict_update(size))
        if not (result.is_converged or self._rate is self._zero):
            result = self._solver.solve_step(step, u, self._zero)
        if result.is_converged:
            return result
        first_size = FIRST_SIZE_RATIO * size
        return continue_to_solution(self._solver, step, u, first_size, MAX_CONTINUATION_ITERATIONS)

    def _predict_update(self, size: float) -> Floats:
        """Return the change in a step of `size`, if each rate keeps its last ratio of change."""
        if self._previous_rate is self._zero:
            return size * self._rate
        ratios = self._rate * self._previous_rate / (self._previous_rate**2 + np.finfo(float).tiny)
        return size * self._rate * np.minimum(np.maximum(ratios, MIN_RATE_RATIO), MAX_RATE_RATIO)

    def _estimate_error_ratio(self, u: Floats, new_u: Floats, size: float) -> float:
        """Return backward Euler's local error over the model's tolerance, or 0 without one."""
        if (tolerance := self._model.step_tolerance) is None:
            return 0.0
        previous_size = size if self._previous_size == np.inf else self._previous_size
        error = (new_u - u - size * self._rate) * (size / (size + previous_size))
        scales = np.maximum(self._solver.compute_scales(u), self._solver.compute_scales(new_u))
        return float(measure_change(error, scales)) / tolerance

    def _build_failure(self, result: NewtonResult, t: float, size: float) -> SolveError:
        """Return the error for the failed `result` of a step of `size` from the time `t`."""
        return SolveError(
            f"Newton's method did not converge after t = {t:g}, even in a step of {size:.3g}, at "
            f"{self.equations.layout.format_point(self.x)}. "
            + self._solver.describe_failure(result.iterate)
        )


class ConservedTrajectory:
    """The solution at `x`, with the state after every substep."""

    segment_length = 1

    def __init__(self, evolution: ConservedEvolution, x: Floats) -> None:
        self._evolution, self._x, self._system = evolution, x, evolution.system
        stepper, time = evolution.build_stepper(x), evolution.time
        self.steps: list[Step] = []
        stepper.steps = self.steps
        nodes = evolution.iter_checked_nodes(stepper, evolution.last_node)
        with use_single_thread():
            states = [node.u.copy() for node in nodes]
        if not evolution.model.from_steady:  # F is not used at node 0, and may be undefined there
            first = Step(states[0], time.evaluation_times[1], time.step_weights[1], 0, None)
            self.steps.insert(0, first)
        self.y = evolution.interpolate_outputs((evolution.form.outputs @ np.array(states).T).T)

    @cached_property
    def _initial_forcing(self) -> Forcing | None:
        return self._evolution.build_initial_forcing(self._x, 0)

    def _iter_linearised(self, indices: range) -> Iterator[tuple[int, Step, Iterate]]:
        """Yield each of `indices` with its step and its linearisation."""
        solver, zero = BalanceSolver(self._system, self._x), 0 * self.steps[0].u
        for i in indices:
            u, t, weights, _, iterate = step = self.steps[i]
            yield (
                i,
                step,
                iterate or solver.linearise_step(StepEquations(t, weights[0], zero), u, zero),
            )

    def apply_jacobian(self, directions: Floats) -> Floats:
        """Return the linear outputs' change for each column of `directions`, on a last axis."""
        evolution, scheme, node_outputs = self._evolution, self._evolution.time.scheme, []
        memory: tuple[Floats, ...] = ()
        with use_single_thread():
            for i, step, iterate in self._iter_linearised(range(len(self.steps))):
                storage, flow = self._system.apply_jacobian(self._x, step.t, step.u, directions)
                if i:
                    history = scheme.compute_history(step.weights, memory)
                    du = -iterate.factorisation.solve(step.weights[0] * storage + history + flow)
                elif evolution.model.from_steady:
                    du = -iterate.factorisation.solve(flow)
                elif forcing := self._initial_forcing:
                    du = np.column_stack([forcing.apply_jacobian(v) for v in directions.T])
                else:
                    du = np.zeros(storage.shape)
                storage = storage + iterate.apply_storage(du)
                memory = (
                    scheme.advance_memory(step.weights, memory, storage)
                    if i
                    else scheme.start_memory(storage, 0 * storage)
                )
                if step.node is not None:
                    node_outputs.append(evolution.form.outputs @ du)
        return evolution.interpolate_outputs(np.array(node_outputs))

    def apply_adjoint(self, weights: Floats) -> Floats:
        """Return the gradient by x of `weights` times the flat linear outputs."""
        return self.apply_adjoints(weights[None])[0]

    def apply_adjoints(self, rows: Floats) -> Floats:
        """Return `apply_adjoint` of each of `rows`, from one sweep."""
        evolution, scheme = self._evolution, self._evolution.time.scheme
        node_weights = evolution.scatter_weights(rows.T)
        loaded_nodes = set(np.flatnonzero(node_weights.any(axis=(1, 2))).tolist())
        # The adjoint is zero after the last node with a weight.
        step_count = max(
            (i + 1 for i, step in enumerate(self.steps) if step.node in loaded_nodes), default=0
        )
        gradients, zero = (np.zeros((len(v), len(rows))) for v in (self._x, self.steps[0].u))
        cotangent = scheme.start_memory(zero, zero)  # of the memory, from the later steps
        with use_single_thread():
            for i, step, iterate in self._iter_linearised(range(step_count)[::-1]):
                storage_weights = (
                    scheme.pull_back_state(step.weights, cotangent)
                    if i
                    else scheme.pull_back_start(cotangent)[0]
                )
                load = iterate.apply_transposed_storage(storage_weights)
                if step.node in loaded_nodes:
                    load += evolution.model.transposed_outputs @ node_weights[step.node]
                if i or evolution.model.from_steady:
                    adjoint = -iterate.factorisation.transposed(load)
                else:
                    adjoint = zero
                    if forcing := self._initial_forcing:
                        gradients += np.column_stack([forcing.apply_adjoint(v) for v in load.T])
                weights = np.array([storage_weights + step.weights[0] * adjoint, adjoint])
                gradients += self._system.apply_adjoint(self._x, step.t, step.u, weights)
                cotangent = scheme.pull_back_memory(step.weights, cotangent, adjoint)
        return gradients.T
