"""A model of first or second order in time, observed at any times."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from retrodict.errors import InputError
from retrodict.models.axes import Axes, Coordinate, Dimension, OutputDescription
from retrodict.models.base import Capability, check_shape
from retrodict.models.layout import Layout
from retrodict.models.linearisation import Linearisation
from retrodict.models.pde.refinement import MeshRefiner, RefinedModel
from retrodict.models.pde.residual import ResidualModel, broadcast_vector
from retrodict.models.pde.term import Term, as_operator, as_terms
from retrodict.models.pde.traced_call import trace_solve
from retrodict.models.pde.unsteady.calls import ModelCall, select_steps
from retrodict.models.pde.unsteady.evolution import Evolution
from retrodict.models.pde.unsteady.grid import Time
from retrodict.models.pde.unsteady.second_order import adapt_grid
from retrodict.numerics.arrays import Floats, validate_finite
from retrodict.numerics.backend import is_tracing, use_double_precision
from retrodict.numerics.linear import Operator

TIME_ARGUMENT = "t"


class UnsteadyModel(ResidualModel):
    """inertia d²u/dt² + capacity du/dt + source + linear u + Σ terms = 0.

    A term may have `rates` and `accelerations`, and ask for `t`.

    time: the span and its steps.
    times: when every output is observed, which gives data of shape (times, outputs). Or a list with
        the times of each output, which gives one output's data after another's.
    capacity: by default zero if there is another time derivative, and else `mass`.
    inertia: by default zero. Like `capacity`, it is without the `fixed` rows.
    initial: the state at the start; or terms without a state whose sum it is; or "steady".
    initial_rate: du/dt at the start, or terms whose sum it is, for a model of second order.

    The other arguments are those of `ResidualModel`.
    """

    capabilities = frozenset({Capability.TRANSIENT})
    space: Any = None  # the `FunctionSpace` of `rd.fem.pde`; its outflows are the last unknowns

    def __init__(
        self,
        *,
        time: Time,
        times: Any,
        terms: Sequence[Term],
        capacity: Any = None,
        inertia: Any = None,
        initial: Any = None,
        initial_rate: Any = None,
        **residual_arguments: Any,
    ) -> None:
        self.initial_terms = _select_terms(initial, "initial")
        self.initial_rate_terms = _select_terms(initial_rate, "initial_rate")
        self.from_steady = isinstance(initial, str) and initial == "steady"
        if isinstance(initial, str) and not self.from_steady:
            raise InputError(
                f"initial is {initial!r:.80}, but the only string that it accepts is 'steady'."
            )
        if isinstance(terms, Sequence):
            terms = [
                term.with_time_argument(TIME_ARGUMENT) if isinstance(term, Term) else term
                for term in terms
            ]
        initial_state = None if self.from_steady or self.initial_terms else initial
        super().__init__(terms=terms, initial=initial_state, **residual_arguments)
        for initial_terms in filter(None, [self.initial_terms, self.initial_rate_terms]):
            if any(term.state for term in as_terms(initial_terms, self.size)):
                raise InputError("A term of the initial state cannot depend on the state.")
        self.initial_rate = broadcast_vector(
            None if self.initial_rate_terms else initial_rate, "initial_rate", self.size
        )
        self.capacities = self._validate_capacities(capacity, inertia)
        self.capacity = self.capacities[0]
        if initial_rate is not None and len(self.capacities) == 1:
            raise InputError("initial_rate= is for a model of second order in time: give inertia=.")
        self._set_observation_times(time, times)

    def _validate_capacities(self, capacity: Any, inertia: Any) -> tuple[Operator, ...]:
        """Return the matrix of du/dt, followed by that of d²u/dt² if the model has one."""
        square = (self.size,) * 2
        order = max(max(term.derivative_orders, default=0) for term in self.form.terms)
        order = order if inertia is None else 2
        if capacity is None and not order:
            capacity = self.free_projector @ self.mass
        matrices = []
        for name, value in [("capacity", capacity), ("inertia", inertia)][: max(order, 1)]:
            matrix = as_operator(sp.csr_array(square) if value is None else value, name, square)
            if not sp.issparse(matrix):
                raise InputError(f"{name} must be a matrix, not a LinearOperator.")
            matrices.append(matrix)
        return tuple(matrices)

    @property
    def all_terms(self) -> tuple[Term, ...]:
        """The terms of the equations, followed by those of the initial state and of its rate."""
        return self.form.terms + self.initial_terms + self.initial_rate_terms

    def _set_observation_times(self, time: Time, times: Any) -> None:
        """Set the grid `time`, and the matrix `sampling` from outputs at its nodes to `times`."""
        if not isinstance(time, Time):
            raise InputError(
                f"time must be an rd.Time, such as rd.Time(10, steps=100), not {time!r:.80}."
            )
        self.time = time = adapt_grid(time, len(self.capacities))
        output_count = self.form.outputs.shape[0]
        self.sampled_shape: tuple[int, ...]
        if isinstance(times, list | tuple) and len(times) and np.ndim(times[0]):
            if len(times) != output_count:
                raise InputError(
                    f"times has {len(times)} lists, but there are {output_count} outputs."
                )
            times_by_output = [
                validate_finite(output_times, f"times[{i}]").ravel()
                if len(output_times)
                else np.empty(0)
                for i, output_times in enumerate(times)
            ]
            rows = [
                sp.kron(time.build_interpolation(output_times), np.eye(1, output_count, i))
                for i, output_times in enumerate(times_by_output)
            ]
            self._times: Any = times_by_output
            self.sampling, self.sampled_shape = (
                sp.csr_array(sp.vstack(rows)),
                (sum(map(len, times_by_output)),),
            )
        else:
            if (shared_times := np.atleast_1d(validate_finite(times, "times"))).ndim > 1:
                raise InputError(
                    "times must be one array, or a list with an array for each output."
                )
            self.sampling = sp.csr_array(
                sp.kron(time.build_interpolation(shared_times), sp.eye_array(output_count))
            )
            self._times, self.sampled_shape = shared_times, (len(shared_times), output_count)
        self.sampling.eliminate_zeros()

    def observing(self, outputs: Any = None, *, times: Any, time: Time | None = None) -> Self:
        """Return the same equations observed at other `times`, as for a forecast.

        New `outputs` replace the `observe` function too.
        """
        model = copy(self)
        model.__dict__.pop("transposed_outputs", None)
        if outputs is not None:
            outputs = as_operator(outputs, "outputs", (None, self.size))
            model.form = self.form._replace(outputs=outputs, observe=None)
            model.mesh_refiner = MeshRefiner(None, "its outputs were replaced by observing()")
            model.sensor_description = OutputDescription()
        model._set_observation_times(time or self.time, times)
        model.validate_outflow_times()
        return model

    @property
    def observation_times(self) -> Floats:
        """The distinct times of the data, in increasing order."""
        return np.unique(np.hstack(self._times))

    def describe_outputs(self) -> OutputDescription:
        sensors, points = self.sensor_description
        if self.form.observe is not None:
            return OutputDescription(None, points)
        output_count = self.form.outputs.shape[0]
        sensors = (sensors or Axes.from_shape((output_count,))).complete_with(
            Axes((Dimension(output_count, "sensor"),))
        )
        if not isinstance(self._times, list):
            times = Dimension(len(self._times), "time", self._times)
            return OutputDescription(sensors.prepend_dimension(times), points)
        sensor_indices = np.repeat(np.arange(output_count), list(map(len, self._times)))
        sensors = sensors.complete_with(Axes.from_labels("sensor", np.arange(output_count)))
        coordinates = [
            replace(coordinate, values=coordinate.values[sensor_indices])
            for coordinate in sensors.list_flat_labels()
        ]
        coordinates.insert(1, Coordinate("time", (0,), np.concatenate(self._times)))
        return OutputDescription(
            Axes((Dimension(len(sensor_indices)),), tuple(coordinates)), points
        )

    def with_time(self, time: Time) -> Self:
        """Return the same model and observations on other steps, sharing compiled functions."""
        if time is self.time:
            return self
        model = copy(self)
        model._set_observation_times(time, self._times)
        evolutions: dict[Layout, Any] = self._equations
        model._equations = {key: value.copy_for_grid(model) for key, value in evolutions.items()}
        return model

    def refine_mesh(self) -> RefinedModel:
        refined = super().refine_mesh()
        return refined._replace(model=refined.model.observing(times=self._times, time=self.time))

    def validate_outflow_times(self) -> None:
        """Raise `InputError` if an output needs an outflow at node 0, where no equation sets it."""
        if self.space is None or self.from_steady or not sp.issparse(self.form.outputs):
            return
        outflow_rows = self.form.outputs[:, self.space.basis.N :].nonzero()[0]
        if self.sampling[:, outflow_rows].nnz:
            raise InputError(
                "An Outflow has no value at the start, and times has one so early that it would be "
                "interpolated from there. Read it after the first two steps, or shorten those."
            )

    @cached_property
    def transposed_outputs(self) -> Operator:
        outputs = self.form.outputs
        return sp.csr_array(outputs.T) if sp.issparse(outputs) else outputs.T

    def _build_equations(self, layout: Layout) -> Any:
        if (form := self._select_multilevel_form()) is None:
            return Evolution(self, layout)
        model = copy(self)
        model.form = form
        return Evolution(model, layout)

    def _reshape_data(self, data: Floats) -> Floats:
        """Return flat `data` in `sampled_shape`, unless an `observe` function produced them."""
        return (
            data.reshape(self.sampled_shape + data.shape[1:]) if self.form.observe is None else data
        )

    def check_data(self, shape: tuple[int, ...]) -> None:
        if self.form.observe is None:
            check_shape(self.sampled_shape, shape)

    def _bind_steps(self, parameters: Mapping[str, Any], times: Floats) -> tuple[Any, Floats]:
        """Return the evolution and x for a call, on any steps that an inversion has selected."""
        evolution, x = self._bind_parameters(parameters)
        if not times.size:
            return evolution, x
        with use_double_precision():
            time = select_steps(ModelCall(self, evolution.layout, x, times))
        return self.with_time(time).get_equations(evolution.layout), x

    @property
    def linear_output_shape(self) -> tuple[int, ...]:
        return self.sampled_shape

    def linearise_call(self, layout: Layout, x: Floats) -> Linearisation:
        return self._bind_steps(layout.unpack(x), self.observation_times)[0].linearise_model(x)

    def __call__(self, /, **parameters: Any) -> Floats:
        if is_tracing():
            return self._reshape_data(trace_solve(self, parameters)[0])
        evolution, x = self._bind_steps(parameters, self.observation_times)
        with use_double_precision():
            return self._reshape_data(evolution.solve_outputs(x))

    def states(self, times: Any, /, **parameters: Any) -> Floats:
        """Return the solution at each of `times`, shape (times, unknowns)."""
        times = validate_finite(times, "times").ravel()
        if is_tracing():
            model = self._with_state_outputs()
            model.__dict__.pop("transposed_outputs", None)
            model._set_observation_times(self.time, times)
            return trace_solve(model, parameters)[0].reshape(len(times), self.size)
        evolution, x = self._bind_steps(parameters, times)
        with use_double_precision():
            return evolution.solve_states(x, times)

    def state(self, /, **parameters: Any) -> Floats:
        """Return the solution at the end of the span."""
        return self.states(self.time.end, **parameters)[0]

    def sensitivities(self, /, **parameters: Any) -> dict[str, Floats]:
        """Return the flat data's derivative by each parameter, shape (data, *parameter's shape)."""
        evolution, x = self._bind_steps(parameters, self.observation_times)
        with use_double_precision():
            by_name = evolution.layout.unpack(evolution.solve_with_jacobian(x)[:, 1:].T)
        return {name: np.moveaxis(value, -1, 0) for name, value in by_name.items()}


def _select_terms(value: Any, name: str) -> tuple[Term, ...]:
    """Return the terms of the initial value `name`, or none if `value` holds numbers."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if len(items) > 1 and any(isinstance(item, str) or callable(item) for item in items):
        raise InputError(
            f"{name} takes no factors. For a parameter a times a vector, give "
            f"{name}=rd.Term(lambda a: a, test=vector[:, None])."
        )
    terms = tuple(item for item in items if isinstance(item, Term))
    if terms and len(terms) < len(items):
        raise InputError(f"{name} must be numbers or a list of rd.Term, not a mixture of the two.")
    return terms
