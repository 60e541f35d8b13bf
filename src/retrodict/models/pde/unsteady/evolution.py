"""Time-dependent equations as a function of x: integration, tangent and discrete adjoint."""

from collections.abc import Iterator
from copy import copy
from functools import cached_property
from math import isqrt
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy.sparse as sp

from retrodict.errors import ModelError
from retrodict.models.layout import Layout
from retrodict.models.linearisation import Linearisation
from retrodict.models.pde.assembly import JacobianAssembler
from retrodict.models.pde.forcing import EvaluatedTerm, Forcing
from retrodict.models.pde.form import Form, build_observation
from retrodict.models.pde.term import Term
from retrodict.models.pde.unsteady.grid import Time
from retrodict.models.pde.unsteady.linear import LinearStepper
from retrodict.models.pde.unsteady.schemes import Memory, compute_rates
from retrodict.models.pde.unsteady.steps import Segment, Stepper
from retrodict.models.tracing.structure import is_affine
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.linear import Operator
from retrodict.numerics.threads import use_single_thread

MAX_STORED_STATE_ELEMENTS = 2**18  # a larger trajectory is recomputed from checkpoints
MAX_SNAPSHOTS, MAX_SNAPSHOT_ELEMENTS = 128, 2**23  # per trajectory
MAX_TANGENT_ELEMENTS = 2**22  # of the tangent states of one segment


class ModelDefinition(Protocol):
    """The attributes of an `UnsteadyModel` that define its `Evolution`."""

    form: Form
    capacities: tuple[Operator, ...]  # the matrices of du/dt and of any d²u/dt²
    initial_terms: tuple[Term, ...]
    initial_rate: Floats
    initial_rate_terms: tuple[Term, ...]
    from_steady: bool
    time: Time
    sampling: Operator  # from the flat outputs at the nodes to those at the observation times
    sampled_shape: tuple[int, ...]
    transport: Any  # a `StateValidator` of `fem/`, which is a higher layer, or None

    @property
    def transposed_outputs(self) -> Operator: ...


class Node(NamedTuple):
    """The state `u`, its time derivatives `rate` and the scheme's `memory` at node `n`."""

    n: int
    u: Floats
    rate: Floats
    memory: Memory


class Trajectory(Protocol):
    """The solution at one x, with the derivatives of its linear outputs."""

    y: Floats  # the linear outputs at the observation times
    segment_length: int  # the number of tangent states that a sweep holds for each direction

    def apply_jacobian(self, directions: Floats) -> Floats:
        """Return the linear outputs' change for each column of `directions`, on a last axis."""

    def apply_adjoint(self, weights: Floats) -> Floats:
        """Return the gradient by x of `weights` times the flat linear outputs."""


class Evolution:
    """The equations of `model` for the parameters in `layout`.

    `last_node` is the index of the last node that an observation needs.
    """

    def __init__(self, model: ModelDefinition, layout: Layout) -> None:
        self.layout = layout
        self.form = form = model.form
        self.capacity = sp.csr_array(sp.hstack(model.capacities))
        self.transposed_capacity = sp.csr_array(self.capacity.T)
        self.physics = tuple(term.build_physics(layout) for term in form.terms)
        self._initial_pairs = [  # of the state, and then of the rate
            [(term, term.build_physics(layout)) for term in terms]
            for terms in (model.initial_terms, model.initial_rate_terms)
        ]
        self.all_physics = self.physics + tuple(
            physics for pairs in self._initial_pairs for _, physics in pairs
        )
        self.observation = build_observation(form, layout)
        self.assembly = JacobianAssembler(form.linear, form.terms, form.solver, model.capacities)
        self._set_grid(model)
        if not model.initial_terms:
            for term in form.terms:
                term.require_within_bounds(form.initial)

    def _set_grid(self, model: ModelDefinition) -> None:
        """Adopt the time grid and the observation times of `model`."""
        self.model, self.time, output_count = model, model.time, model.form.outputs.shape[0]
        self.last_node = int(model.sampling.indices.max(initial=0)) // output_count
        self._sampling = model.sampling[:, : (self.last_node + 1) * output_count]

    def copy_for_grid(self, model: ModelDefinition) -> "Evolution":
        """Return the evolution of `model`, which differs only in its steps, without recompiling."""
        evolution = copy(self)
        for name in ("_observed_nodes", "snapshot_nodes"):
            vars(evolution).pop(name, None)
        evolution._set_grid(model)
        return evolution

    @cached_property
    def affine_mask(self) -> list[bool]:
        """For each term, whether it is affine in the state."""
        return [is_affine(*pair) for pair in zip(self.form.terms, self.physics, strict=True)]

    def build_stepper(self, x: Floats) -> Stepper:
        """Return the stepper at `x`, which is a `LinearStepper` if the equations allow that."""
        is_linear = all(self.affine_mask) and self.form.is_assembled
        return (LinearStepper if is_linear else Stepper)(self, x)

    def build_trajectory(self, x: Floats) -> Trajectory:
        """Solve at `x`, and return the solution with its tangent and adjoint sweeps."""
        return _Trajectory(self, x)

    def build_initial_forcing(self, x: Floats, order: int) -> Forcing | None:
        """Return the derivative by `x` of the initial state, or for `order` 1 of its rate.

        It is None if that is constant.
        """
        terms = self.evaluate_initial_terms(x, order)
        return Forcing(terms, self.layout, x, reuse=False) if terms else None

    def evaluate_initial_terms(self, x: Floats, order: int) -> list[EvaluatedTerm]:
        """Return the terms of the initial state, or for `order` 1 of its rate, evaluated at `x`."""
        evaluated_terms = []
        for term, physics in self._initial_pairs[order]:
            result = physics.evaluate(
                "both", w := term.gather_inputs(self.layout, 0 * self.form.source, x), x
            )
            evaluated_terms.append(EvaluatedTerm(term, physics, w, result[:, 0], result[:, 1:]))
        return evaluated_terms

    def _compute_initial_value(self, x: Floats, order: int) -> Floats:
        """Return the initial state at `x`, or for `order` 1 its rate."""
        contributions = (
            evaluated.term.integrate(evaluated.values)
            for evaluated in self.evaluate_initial_terms(x, order)
        )
        value = sum(contributions, self.model.initial_rate if order else self.form.initial)
        if not np.isfinite(value.sum()):
            raise ModelError(
                f"The initial {'rate' if order else 'state'} is not finite at "
                f"{self.layout.format_point(x)}."
            )
        return value

    def _compute_first_node(self, stepper: Stepper) -> Node:
        """Return node 0, whose state is the steady solution if `model.from_steady`."""
        u, rate = (self._compute_initial_value(stepper.x, order) for order in (0, 1))
        zero_rate = np.zeros(self.capacity.shape[1])
        if self.model.from_steady:
            u = stepper.solve_step(0, zero_rate, u, u)
        return Node(0, u, zero_rate, self.time.scheme.start_memory(u, rate))

    def integrate_nodes(
        self, stepper: Stepper, last_node: int, checkpoint: Node | None = None
    ) -> Iterator[Node]:
        """Yield the nodes up to the index `last_node`, from node 0 or after `checkpoint`."""
        if checkpoint is None:
            yield (checkpoint := self._compute_first_node(stepper))
        first_node, u, rate, memory = checkpoint
        nodes, scheme = self.time.nodes, self.time.scheme
        for n in range(first_node + 1, last_node + 1):
            weights = self.time.step_weights[n]
            history = scheme.compute_history(weights, memory)
            guess = (
                u + (nodes[n] - nodes[n - 1]) * rate[: len(u)]
                if stepper.uses_guess and weights[2]
                else u
            )
            u = stepper.solve_step(n, history, u, guess)
            rate = compute_rates(weights[0], u, history)
            yield Node(n, u, rate, memory := scheme.advance_memory(weights, memory, u))

    def iter_checked_nodes(
        self, stepper: Stepper, last_node: int, output_nodes: Ints | None = None
    ) -> Iterator[Node]:
        """Return an iterator over `integrate_nodes` that raises `OscillationError` if unresolved.

        `output_nodes` are the indices that are read, by default those that the data depend on.
        """
        nodes = self.integrate_nodes(stepper, last_node)
        if (validator := self.model.transport) is None:
            return nodes
        indices = self._observed_nodes if output_nodes is None else output_nodes
        return validator.iter_validated_nodes(self, stepper.x, nodes, set(indices.tolist()))

    @cached_property
    def _observed_nodes(self) -> Ints:
        """The indices of the nodes that the data depend on."""
        return np.unique(self.model.sampling.indices // self.form.outputs.shape[0])

    def interpolate_outputs(self, node_outputs: Floats) -> Floats:
        """Return the linear outputs at the observation times, from `node_outputs` by node."""
        rows = self._sampling @ node_outputs[: self.last_node + 1].reshape(
            self._sampling.shape[1], -1
        )
        return rows.reshape(self.model.sampled_shape + node_outputs.shape[2:])

    def compute_data(self, y: Floats, x: Floats) -> Floats:
        """Return the flat data for the linear outputs `y`, after any observation function."""
        return (
            y.ravel() if self.observation is None else np.array(self.observation.products[0](y, x))
        )

    def solve_outputs(self, x: Floats) -> Floats:
        """Return the flat data at `x`."""
        with use_single_thread():
            node_outputs = [
                self.form.outputs @ node.u
                for node in self.iter_checked_nodes(self.build_stepper(x), self.last_node)
            ]
        return self.compute_data(self.interpolate_outputs(np.array(node_outputs)), x)

    def solve_states(self, x: Floats, times: Floats) -> Floats:
        """Return the solution at `x` at each of `times`, shape (times, unknowns)."""
        weights = sp.csc_array(self.time.build_interpolation(times))
        states, offsets = np.zeros((len(times), len(self.form.source))), weights.indptr
        with use_single_thread():
            output_nodes = np.flatnonzero(np.diff(offsets))
            for n, u, _, _ in self.iter_checked_nodes(
                self.build_stepper(x), int(output_nodes[-1]), output_nodes
            ):
                entries = slice(offsets[n], offsets[n + 1])
                states[weights.indices[entries]] += weights.data[entries, None] * u
        return states

    @cached_property
    def snapshot_nodes(self) -> Ints:
        """The indices of the nodes whose states are snapshots.

        If there are too many, half are evenly spaced, a quarter closely follow a restart of the
        scheme, and a quarter are observed.
        """
        count = int(np.clip(MAX_SNAPSHOT_ELEMENTS // len(self.form.source), 16, MAX_SNAPSHOTS))
        if len(nodes := np.arange(len(self.time.nodes))) <= count:
            return nodes
        restarts = np.flatnonzero(self.time.step_weights[1:, 2] == 0)
        early_nodes = restarts[:, None] + np.geomspace(1, len(nodes), count // 4).astype(int)
        groups = [(nodes, 2), (np.intersect1d(early_nodes, nodes), 4), (self._observed_nodes, 4)]
        subsets = [
            group[np.linspace(0, len(group) - 1, count // divisor).astype(int)]
            for group, divisor in groups
        ]
        return np.unique(np.concatenate(subsets))

    @property
    def snapshot_shape(self) -> tuple[int, int, int]:
        """(1 + order, nodes, unknowns): the states, and the time derivatives that terms read."""
        order = max(max(term.derivative_orders, default=0) for term in self.form.terms)
        return 1 + order, len(self.snapshot_nodes), len(self.form.source)

    def solve_snapshots(self, x: Floats, only_last: bool = False) -> tuple[Floats, Floats]:
        """Return the data at `x`, and the flat snapshots of the whole span or of its last node."""
        positions = {n: i for i, n in enumerate(self.snapshot_nodes[-1 if only_last else 0 :])}
        snapshots, node_outputs = (
            np.empty((1, 1, len(self.form.source)) if only_last else self.snapshot_shape),
            [],
        )
        with use_single_thread():
            for n, u, rate, _ in self.iter_checked_nodes(
                self.build_stepper(x), len(self.time.nodes) - 1
            ):
                node_outputs.append(self.form.outputs @ u)
                if n in positions:
                    snapshots[:, positions[n]] = [u, *rate.reshape(-1, len(u))][: len(snapshots)]
        return self.compute_data(
            self.interpolate_outputs(np.array(node_outputs)), x
        ), snapshots.ravel()

    def unpack_snapshots(self, snapshots: Floats) -> tuple[Floats, Floats]:
        """Return the states and the rates in the flat `snapshots`. Rates not stored are zero."""
        blocks = snapshots.reshape(self.snapshot_shape)
        missing_count = 1 + self.time.scheme.order - len(blocks)
        return blocks[0], np.hstack([*blocks[1:], *[0 * blocks[0]] * missing_count])

    def solve_with_jacobian(self, x: Floats) -> Floats:
        """Return the data at `x` and their Jacobian, shape (data, 1 + parameters)."""
        trajectory = self.build_trajectory(x)
        width = max(1, MAX_TANGENT_ELEMENTS // (trajectory.segment_length * len(self.form.source)))
        identity = np.eye(len(x))
        dy = np.concatenate(
            [
                trajectory.apply_jacobian(identity[:, i : i + width])
                for i in range(0, len(x), width)
            ],
            -1,
        )
        if self.observation is None:
            return np.column_stack([trajectory.y.ravel(), dy.reshape(-1, len(x))])
        return np.column_stack(self.observation.propagate_tangents(trajectory.y, dy, x))

    def linearise_model(self, x: Floats, guess: Floats | None = None) -> Linearisation:
        """Return the linearisation at `x`. Each Jacobian or adjoint product is one time sweep."""
        return self.linearise_trajectory(self.build_trajectory(x), x)

    def linearise_trajectory(self, trajectory: Trajectory, x: Floats) -> Linearisation:
        """Return the linearisation of the data of `trajectory`, the solution at `x`."""
        y = trajectory.y

        def apply_adjoint(weights: Floats) -> Floats:
            """Return the gradient in x of the data times `weights`."""
            output_weights, direct_gradient = self.pull_outputs(y, x, weights)
            return trajectory.apply_adjoint(output_weights) + direct_gradient

        return Linearisation(
            self.compute_data(y, x),
            lambda v: self.push_outputs(y, x, trajectory.apply_jacobian(v[:, None])[..., 0], v),
            apply_adjoint,
        )

    def push_outputs(self, y: Floats, x: Floats, dy: Floats, dx: Floats) -> Floats:
        """Return the change of `compute_data` at `y` and `x`, for the changes `dy` and `dx`."""
        if self.observation is None:
            return dy.ravel()
        return np.asarray(self.observation.products[1](y, x, dy, dx))

    def pull_outputs(self, y: Floats, x: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Return the flat gradients of `weights` times `compute_data`, by `y` and by `x`."""
        if self.observation is None:
            return weights, np.zeros(len(x))
        output_gradient, direct_gradient = self.observation.products[2](y, x, weights)
        return np.asarray(output_gradient).ravel(), np.asarray(direct_gradient)

    def scatter_weights(self, weights: Floats) -> Floats:
        """Return the transpose of `interpolate_outputs` times the vector or columns `weights`.

        Its leading axes are (nodes, outputs).
        """
        return (self._sampling.T @ weights).reshape(self.last_node + 1, -1, *weights.shape[1:])


class _Trajectory:
    """The solution at `x`, with its tangent and adjoint sweeps.

    A long trajectory stores one node for every √steps, and recomputes the others by segment.
    """

    def __init__(self, evolution: Evolution, x: Floats) -> None:
        self._evolution, self._x, node_count = evolution, x, evolution.last_node + 1
        state_size = len(evolution.form.source)
        self.segment_length = (
            node_count
            if node_count * state_size <= MAX_STORED_STATE_ELEMENTS
            else max(isqrt(node_count), 2)
        )
        self._checkpoints: list[Node | None] = [None]
        node_outputs, nodes = np.empty((node_count, evolution.form.outputs.shape[0])), list[Node]()
        with use_single_thread():
            self._stepper = evolution.build_stepper(x)
            for node in evolution.iter_checked_nodes(self._stepper, evolution.last_node):
                if len(nodes) == self.segment_length:
                    self._checkpoints.append(nodes[-1])
                    nodes = []
                nodes.append(node)
                node_outputs[node.n] = evolution.form.outputs @ node.u
        self.y = evolution.interpolate_outputs(node_outputs)
        self._cached_segment = len(self._checkpoints) - 1, self._build_segment(nodes)

    def _build_segment(self, nodes: list[Node]) -> Segment:
        """Return the segment of the consecutive `nodes`."""
        _, states, rates, _ = zip(*nodes, strict=True)
        return self._stepper.build_segment(nodes[0].n, np.array(states), np.array(rates))

    def _get_segment(self, index: int) -> Segment:
        """Return the segment `index`, recomputed from its checkpoint unless it is cached."""
        if index != self._cached_segment[0]:
            last_node = min((index + 1) * self.segment_length - 1, self._evolution.last_node)
            self._cached_segment = (
                index,
                self._build_segment(
                    [
                        *self._evolution.integrate_nodes(
                            self._stepper, last_node, self._checkpoints[index]
                        )
                    ]
                ),
            )
        return self._cached_segment[1]

    @cached_property
    def _initial_forcings(self) -> list[Forcing | None]:
        """The derivatives by x of the initial state and of its rate; None for a constant one."""
        return [self._evolution.build_initial_forcing(self._x, order) for order in (0, 1)]

    def apply_jacobian(self, directions: Floats) -> Floats:
        """Return the linear outputs' change for each column of `directions`, on a last axis."""
        evolution, scheme, node_outputs = self._evolution, self._evolution.time.scheme, []
        with use_single_thread():
            du, rate_change = (
                np.column_stack([forcing.apply_jacobian(v) for v in directions.T])
                if forcing
                else np.zeros((len(evolution.form.source), directions.shape[1]))
                for forcing in self._initial_forcings
            )
            memory = scheme.start_memory(du, rate_change)
            for k in range(len(self._checkpoints)):
                segment = self._get_segment(k)
                for n, forcing in zip(
                    segment.nodes, segment.iter_parameter_tangents(directions), strict=True
                ):
                    if n:
                        weights = evolution.time.step_weights[n]
                        stored = segment.apply_storage(n, scheme.compute_history(weights, memory))
                        du = -segment.get_factorisation(n).solve(forcing + stored)
                        memory = scheme.advance_memory(weights, memory, du)
                    elif evolution.model.from_steady:
                        du = -segment.get_factorisation(n).solve(forcing)
                        memory = scheme.start_memory(du, rate_change)
                    node_outputs.append(evolution.form.outputs @ du)
        return evolution.interpolate_outputs(np.array(node_outputs))

    def apply_adjoint(self, weights: Floats) -> Floats:
        """Return the gradient by x of `weights` times the flat linear outputs."""
        evolution, gradient = self._evolution, np.zeros(len(self._x))
        scheme, node_weights = evolution.time.scheme, evolution.scatter_weights(weights)
        zero = np.zeros(len(evolution.form.source))
        cotangent = scheme.start_memory(zero, zero)  # of the memory, from the later nodes
        with use_single_thread():
            for k in reversed(range(len(self._checkpoints))):
                segment = self._get_segment(k)
                for n in reversed(segment.nodes):
                    load = evolution.model.transposed_outputs @ node_weights[n]
                    if not n:
                        gradient += self._pull_back_start(segment, load, cotangent)
                        break
                    step_weights = evolution.time.step_weights[n]
                    load = load + scheme.pull_back_state(step_weights, cotangent)
                    adjoint = segment.get_factorisation(n).transposed(load)
                    segment.accumulate_adjoint(n, adjoint)
                    history = -segment.apply_transposed_storage(n, adjoint)
                    cotangent = scheme.pull_back_memory(step_weights, cotangent, history)
                gradient -= segment.collect_gradient()
        return gradient

    def _pull_back_start(self, segment: Segment, load: Floats, cotangent: Memory) -> Floats:
        """Return the gradient through the initial values, for the outputs' `load` at node 0.

        `cotangent` is that of the memory there. The adjoint of a steady start goes to `segment`.
        """
        state_load, rate_load = self._evolution.time.scheme.pull_back_start(cotangent)
        state_load = load + state_load
        if self._evolution.model.from_steady:
            segment.accumulate_adjoint(0, segment.get_factorisation(0).transposed(state_load))
        pairs = zip(self._initial_forcings, (state_load, rate_load), strict=True)
        gradients = (forcing.apply_adjoint(weights) for forcing, weights in pairs if forcing)
        return sum(gradients, np.zeros(len(self._x)))
