"""A solution is refused where advection makes it oscillate from cell to cell.

Galerkin's method does that where the cell Péclet number, |velocity| length / (2 diffusion), is over
1 and the solution is not smooth. Upwinding would hide the oscillation, but its added diffusion
would bias the inferred one.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from retrodict.errors import OscillationError
from retrodict.fem.carried import CarriedField
from retrodict.fem.meshes import format_centroid
from retrodict.fem.space import FunctionSpace
from retrodict.fem.validators import StateValidator
from retrodict.models.layout import Layout
from retrodict.models.linearisation import Linearisation
from retrodict.models.pde.residual import ResidualModel
from retrodict.models.pde.unsteady.evolution import Evolution, Node
from retrodict.models.pde.unsteady.schemes import select_derivative
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.guesses import Guess

MAX_OSCILLATION = 0.01  # as a fraction of the unknown's range
MIN_RELATIVE_RANGE = 1e-6  # lower limit on that range, as a fraction of the unknown's magnitude


class BalanceTerm(NamedTuple):
    """A flux or a source, with its index among the model's terms. `cells` is None for all."""

    term_index: int
    cells: Ints | None
    is_flux: bool
    indices: list[int]  # of the components whose flux or source it returns


class Flow(NamedTuple):
    """The flow in the `cells` whose Péclet number exceeds 1."""

    cells: Ints
    speed: Floats
    direction: Floats  # (dimension, cells), unit vectors
    length: Floats  # of each cell, along `direction`
    max_length: Floats  # the length at which the Péclet number would be 1


class Estimator(Protocol):
    """The source of one unknown's velocity and diffusion."""

    advice: str  # the last sentence of the `OscillationError`
    is_constant: bool  # whether they are independent of the parameters, the state and the time

    def estimate_coefficients(
        self, equations: Any, x: Floats, u: Floats, rate: Floats | None, t: float
    ) -> tuple[Floats, Floats]:
        """Return the velocity and the diffusion tensor, with the cells on their last axis."""


def gather_inputs(
    equations: Any, term_index: int, x: Floats, u: Floats, rate: Floats | None, t: float
) -> Floats:
    """Return the inputs of a term's pointwise function, shape (inputs, points)."""
    term = equations.form.terms[term_index]
    inputs = term.gather_inputs(equations.layout, u, x)
    for i, order in enumerate(term.derivative_orders):
        if order and rate is not None:
            inputs[i] = term.state[i] @ select_derivative(order, u, rate)
    if term.time_argument:
        inputs[-1] = t
    return inputs


def average_derivatives(
    equations: Any, term: BalanceTerm, inputs: Floats, x: Floats, cell_count: int
) -> Floats:
    """Return each cell's mean derivatives of `term` at `inputs`, shape (values, inputs, cells).

    `cell_count` is that of the mesh.
    """
    derivatives = equations.physics[term.term_index].evaluate("slopes", inputs, x)
    shape = *derivatives.shape[:2], cell_count if term.cells is None else len(term.cells), -1
    return np.nan_to_num(derivatives.reshape(shape).mean(axis=3))


class BalanceEstimator:
    """The coefficients of the component `label` in a balance law, from its fluxes and sources."""

    is_constant = False

    def __init__(self, space: FunctionSpace, label: str, terms: list[BalanceTerm]) -> None:
        self._space, self._index = space, space.labels.index(label)
        self._unknown = space.get_owner(label)
        self._terms = [term for term in terms if self._index in term.indices]
        name = self._unknown.name
        self.advice = (
            f"A boundary where the flux carries {name} out needs an inflow of -speed * {name}."
        )

    def estimate_coefficients(
        self, equations: Any, x: Floats, u: Floats, rate: Floats | None, t: float
    ) -> tuple[Floats, Floats]:
        name, local_index = self._unknown.name, self._index - self._unknown.offset
        dimension, cell_count = self._space.mesh.dim(), self._space.mesh.nelements
        own_gradient = slice(dimension * local_index, dimension * (local_index + 1))
        velocity, diffusion = (
            np.zeros((dimension, cell_count)),
            np.zeros((dimension, dimension, cell_count)),
        )
        for term in self._terms:
            rows = equations.form.terms[term.term_index].inputs.slices
            cells = slice(None) if term.cells is None else term.cells
            inputs = gather_inputs(equations, term.term_index, x, u, rate, t)
            differentiate = partial(average_derivatives, equations, term, inputs, x, cell_count)
            position = term.indices.index(self._index)
            own_flux = slice(dimension * position, dimension * (position + 1))
            if gradient := rows.get(f"grad_{name}"):
                if term.is_flux:
                    diffusion[..., cells] -= differentiate()[own_flux, gradient][:, own_gradient]
                inputs[gradient] = 0  # a conductivity that depends on the unknown is no flow
            if term.is_flux and name in rows:
                velocity[:, cells] += differentiate()[own_flux, rows[name].start + local_index]
            elif gradient and not term.is_flux:
                velocity[:, cells] -= differentiate()[position, gradient][own_gradient]
        return velocity, diffusion


class Transport(StateValidator):
    """The oscillation test of the scalar `fields` that a flow may carry."""

    def __init__(
        self, fields: Mapping[str, CarriedField], estimators: Mapping[str, Estimator]
    ) -> None:
        self._fields, self._estimators = fields, estimators
        self._constant_flows: dict[str, Flow] | None = None

    def validate_state(self, equations: Any, x: Floats, u: Floats) -> None:
        flows = self.find_unresolved_flows(equations, x, u)
        format_context = partial(equations.layout.format_point, x)
        self.require_smooth(flows, u, self.compute_ranges(u), format_context)

    def iter_validated_nodes(
        self, evolution: Evolution, x: Floats, nodes: Iterator[Node], read_nodes: Collection[int]
    ) -> Iterator[Node]:
        time, ranges, flows = evolution.time, np.zeros(len(self._fields)), None

        def format_node(n: int) -> str:
            """Return the time of node `n` and the parameters, for an error message."""
            return f"t={time.nodes[n]:.6g}, {evolution.layout.format_point(x)}"

        for node in nodes:
            ranges = np.maximum(ranges, self.compute_ranges(node.u))
            if node.n in read_nodes and (node.n or evolution.model.from_steady):
                if flows is None or not all(evolution.affine_mask):
                    t = time.evaluation_times[node.n]
                    flows = self.find_unresolved_flows(evolution, x, node.u, node.rate, t)
                self.require_smooth(flows, node.u, ranges, partial(format_node, node.n))
            yield node

    def find_unresolved_flows(
        self, equations: Any, x: Floats, u: Floats, rate: Floats | None = None, t: float = 0.0
    ) -> dict[str, Flow]:
        """Return the flow of each unknown whose cell Péclet number exceeds 1 somewhere."""
        if self._constant_flows is not None:
            return self._constant_flows
        flows = {}
        for name, estimator in self._estimators.items():
            mesh, order = self._fields[name].mesh, self._fields[name].order
            velocity, diffusion = estimator.estimate_coefficients(equations, x, u, rate, t)
            cells = np.flatnonzero(velocity.any(axis=0))
            speed = np.linalg.norm(velocity[:, cells], axis=0)
            direction = velocity[:, cells] / speed
            length = np.ptp(np.einsum("dkc,dc->kc", mesh.p[:, mesh.t[:, cells]], direction), axis=0)
            streamline_diffusion = np.einsum(
                "ic,ijc,jc->c", direction, diffusion[..., cells], direction
            ).clip(0)
            max_length = 2 * order * streamline_diffusion / speed
            if (unresolved_mask := length > max_length).any():
                arrays: tuple[Any, ...] = (cells, speed, direction, length, max_length)
                flows[name] = Flow(*(array[..., unresolved_mask] for array in arrays))
        if all(estimator.is_constant for estimator in self._estimators.values()):
            self._constant_flows = flows
        return flows

    def compute_ranges(self, u: Floats) -> Floats:
        """Return each field's range. The components of a vector share the largest."""
        largest: dict[str, float] = {}
        for field in self._fields.values():
            values = u[field.value_rows]
            extent = float(max(np.ptp(values), MIN_RELATIVE_RANGE * np.abs(values).max()))
            largest[field.name] = max(extent, largest.get(field.name, 0.0))
        return np.array([largest[field.name] for field in self._fields.values()])

    def require_smooth(
        self, flows: dict[str, Flow], u: Floats, ranges: Floats, format_context: Callable[[], str]
    ) -> None:
        """Raise `OscillationError` if `u` oscillates by over `MAX_OSCILLATION` of the `ranges`.

        `format_context` returns the parameters and any time, for the message.
        """
        for name, (cells, speed, direction, length, max_length) in flows.items():
            mesh, order = self._fields[name].mesh, self._fields[name].order
            kinks = self._fields[name].compute_kinks(u)[:, cells]
            gradient_jumps = np.abs(np.einsum("dcn,dc->cn", kinks, direction)).mean(axis=1) / order
            amplitudes = gradient_jumps * (length - max_length)
            if (
                amplitudes[i := amplitudes.argmax()]
                <= MAX_OSCILLATION * ranges[list(self._fields).index(name)]
            ):
                continue
            remedy = f"Make the cells there at most {max_length[i]:.3g} long, or add"
            raise OscillationError(
                f"{name!r} oscillates near {format_centroid(mesh.p[:, mesh.t[:, cells[i]]])}, at "
                f"{format_context()}: advection outruns diffusion across a cell that is "
                f"{length[i]:.3g} long. "
                f"{remedy if max_length[i] else 'Nothing diffuses it, so add'} a diffusion of "
                f"{speed[i] * (length[i] - max_length[i]) / (2 * order):.3g} to the flux. "
                + self._estimators[name].advice
            )


class CarriedModel(ResidualModel):
    """A steady model whose solutions its `transport` must accept."""

    transport: StateValidator | None

    def _build_equations(self, layout: Layout) -> Any:
        equations = super()._build_equations(layout)
        return equations if self.transport is None else _CheckedEquations(equations, self.transport)


class _CheckedEquations:
    """A proxy of `equations` that tests each solution for oscillation."""

    def __init__(self, equations: Any, transport: StateValidator) -> None:
        self._equations, self._transport = equations, transport

    def __getattr__(self, name: str) -> Any:
        # `copy` and `pickle` look up methods before `_equations` is set.
        return getattr(vars(self).get("_equations"), name)

    def _validate_solution(self, u: Any, x: Floats) -> Floats:
        """Return the solution `u` at `x`, or raise `OscillationError`."""
        self._transport.validate_state(self._equations, x, u)
        return u

    def solve(self, x: Floats, guess: Floats | None = None) -> Floats:
        return self._validate_solution(self._equations.solve(x, guess), x)

    def solve_point(
        self, x: Floats, guess: Guess = None, tangent_tolerance: float | None = None
    ) -> tuple[Floats, Sequence[Any]]:
        """Return the outputs and the states at `x`, as `Equations.solve_point` does."""
        outputs, states = self._equations.solve_point(x, guess, tangent_tolerance)
        self._validate_solution(np.asarray(states[0]), x)
        return outputs, states

    def linearise_model(self, x: Floats, guess: Floats | None = None) -> Linearisation:
        self._validate_solution(
            (linearisation := self._equations.linearise_model(x, guess)).state, x
        )
        return linearisation
