"""The parts of a composite model, each of which computes some outputs from some parameters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, suppress
from copy import deepcopy
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from retrodict.errors import Misconfigured, ModelError, RetrodictError, SolveError
from retrodict.models.base import Capability, CompiledModel, Model, Traceable, check_shape
from retrodict.models.blackbox import BlackBox, ExtraOutputs, split_outputs
from retrodict.models.composite.keyed import name_data_set
from retrodict.models.data_set import DEFAULT_DATA_NAME
from retrodict.models.layout import Layout
from retrodict.models.linearisation import Linearisation
from retrodict.models.no_data import NoDataValues
from retrodict.models.outputs import get_sources, order_outputs, reject_no_data
from retrodict.models.pde.unsteady.calls import ModelCall, select_steps
from retrodict.models.realvalues import reject_complex
from retrodict.models.schema import DataSchema, OutputOrder
from retrodict.numerics.arrays import Array, Floats, Ints
from retrodict.numerics.backend import get_backend
from retrodict.numerics.caches import DropsCaches
from retrodict.numerics.central_differences import (
    RELATIVE_STEP,
    TypicalRange,
    compute_central_jacobian,
)

if TYPE_CHECKING:
    from retrodict.models.products import JacobianProducts
    from retrodict.models.tracing.host_function import HostFunction

MAX_CACHED_OUTPUTS = 64  # of a black box, which differences in other parameters reuse
PRINTED_RELATIVE_STEP = 3e-3  # for outputs that are rounded to about six digits


class Target(NamedTuple):
    """What a part predicts: the data of `schema`, which are the `entries` of the flat outputs.

    `name` is that of the data set; it is empty for several, and for data that are no dictionary.
    """

    name: str
    schema: DataSchema
    entries: Ints

    def name_errors(self) -> AbstractContextManager[None]:
        """Return a context that names the data set in an `InputError`."""
        return name_data_set(self.name)

    def require_shape(self, shape: tuple[int, ...]) -> None:
        """Raise `Misconfigured` unless outputs of `shape` match the data."""
        with name_data_set(self.name, Misconfigured):
            check_shape(shape, self.schema.data.shape)

    def unwrap_entry(self, value: Any) -> Any:
        """Return `value`, or the data set's entry if it is a dictionary that has one."""
        return value[self.name] if isinstance(value, Mapping) and self.name in value else value


class Solve(NamedTuple):
    """A part's flat outputs `y`, its `forecasts`, and the `sources` of `JoinedOutputs`."""

    y: Floats
    forecasts: ExtraOutputs = {}  # noqa: RUF012
    sources: Mapping[str, Any] = {}


class Part(DropsCaches, ABC):
    """A function from the parameters `names` of `layout` to the `entries` of the flat outputs.

    The attribute `layout` has only those parameters. Their vector, the x of every method, is the
    entries `indices` of the problem's. A method raises a `RetrodictError` where the model fails.
    """

    def __init__(self, layout: Layout, names: Collection[str], entries: Ints) -> None:
        self.layout, self.entries = layout.select_parameters(names), entries
        self.indices = layout.get_entries(self.layout.shapes)

    @abstractmethod
    def linearise_outputs(self, x: Floats) -> Linearisation:
        """Return the flat outputs at `x`, with their Jacobian products."""

    @abstractmethod
    def trace_outputs(self, x: Array) -> Array:
        """Return the flat outputs at a traced `x`, differentiably; NaN where the model fails."""

    def solve_outputs(self, x: Floats, point: bytes) -> Solve:
        """Return the solve at `x`, where the problem's whole vector of parameters is `point`."""
        return Solve(self.linearise_outputs(x).y)

    def compute_jacobian(self, x: Floats) -> Floats:
        """Return dy/dx, shape (outputs, len(x)), by tangents or by adjoints, if those are fewer."""
        _, apply_jacobian, apply_adjoint, *_ = self.linearise_outputs(x)
        if apply_jacobian is None or len(self.entries) < len(x):
            return np.array([apply_adjoint(row) for row in np.eye(len(self.entries))])
        columns = [apply_jacobian(column) for column in np.eye(len(x))]
        return np.reshape(columns, (len(x), len(self.entries))).T

    def compile_outputs(self) -> CompiledModel:
        """Return the compiled functions of the part. Unless overridden, rows are solved in turn."""

        def compute_outputs(x: Floats) -> Floats:
            """Return the flat outputs at each row of `x`; NaN where the model fails."""
            rows = [self._compute_outputs_or_nan(row) for row in x]
            return np.reshape(rows, (len(x), len(self.entries)))

        shape = self.entries.shape
        return CompiledModel(lambda _, x: self.trace_outputs(x), None, shape, compute_outputs, None)

    @cached_property
    def compiled(self) -> CompiledModel:
        """`compile_outputs()`, which a copy of the part does not share."""
        return self.compile_outputs()

    def call_model(self, x: Floats) -> Solve:
        """Return a new solve at `x`."""
        return self.solve_outputs(x, b"")

    def _compute_outputs_or_nan(self, x: Floats) -> Floats:
        """Return the outputs of a new solve at `x`; NaN if it fails."""
        with suppress(ModelError, SolveError):
            return self.call_model(x).y
        return np.full(len(self.entries), np.nan)


class ConstantPart(Part):
    """The known outputs `y`, which are the `entries` of the flat outputs."""

    def __init__(self, entries: Ints, y: Floats) -> None:
        super().__init__(Layout(()), (), entries)
        self._y = y

    def linearise_outputs(self, x: Floats) -> Linearisation:
        return Linearisation(self._y, lambda _: np.zeros(len(self._y)), lambda _: np.empty(0))

    def trace_outputs(self, x: Array) -> Array:
        return get_backend(x).xp.asarray(self._y)


class ParameterPart(Part):
    """The parameters themselves, for a likelihood that needs them."""

    def linearise_outputs(self, x: Floats) -> Linearisation:
        return Linearisation(x, np.asarray, np.asarray)

    def trace_outputs(self, x: Array) -> Array:
        return x

    def compile_outputs(self) -> CompiledModel:
        size = self.layout.size

        def compute_jacobians(x: Floats) -> Floats:
            """Return each row of `x` as a column, followed by the identity."""
            return np.dstack([x[..., None], np.broadcast_to(np.eye(size), (len(x), size, size))])

        return CompiledModel(lambda _, x: x, None, (size,), np.asarray, compute_jacobians)


class ModelPart(Part):
    """The outputs of `model` for `target`. `layout` must route to it only what it takes."""

    def __init__(self, model: Model, layout: Layout, target: Target) -> None:
        super().__init__(layout, model.select_arguments(layout), target.entries)
        self.model: Any = model
        self.target, self.full_layout = target, layout

    @cached_property
    def _no_data_values(self) -> NoDataValues:
        return self.target.schema.select_no_data(self.model.no_data)


class TracedPart(ModelPart):
    """A model that JAX can trace."""

    model: Traceable

    def compile_outputs(self) -> CompiledModel:
        model = self.model.bind_data(OutputOrder(self.target.schema))
        with self.target.name_errors():
            compiled = model.compile_model(self.layout)
        self.target.require_shape(compiled.shape)
        return compiled

    def trace_outputs(self, x: Array) -> Array:
        compiled = self.compile_outputs()
        return compiled.function(compiled.arrays, x)

    @cached_property
    def _products(self) -> "JacobianProducts":
        from retrodict.models.products import JacobianProducts

        return JacobianProducts(self.compiled, self.layout.size, lambda y: y, is_quadratic=False)

    def solve_outputs(self, x: Floats, point: bytes) -> Solve:
        return Solve(self.compiled.outputs(x[None])[0])

    def linearise_outputs(self, x: Floats) -> Linearisation:
        if (linearisation := self._products.linearise_model(x)) is None:
            raise ModelError("The model returned NaN or infinity.")
        return linearisation

    def compute_jacobian(self, x: Floats) -> Floats:
        if self.compiled.jacobians is None or len(self.entries) < len(x):
            return super().compute_jacobian(x)
        return self.compiled.jacobians(x[None])[0, :, 1:]


class FunctionPart(TracedPart):
    """An `rd.Differentiable`, whose function is traced directly."""

    def trace_outputs(self, x: Array) -> Array:
        import jax.numpy as jnp

        from retrodict.numerics.compiling import explain_tracing

        arguments = self.layout.unpack_arguments(x, self.layout.argument_shapes)
        hint, function = "Or wrap it in rd.BlackBox instead.", self.model.fn  # type: ignore[attr-defined]
        with self.target.name_errors(), explain_tracing("The model", hint, Misconfigured):
            y = jnp.asarray(self.target.unwrap_entry(function(**arguments)))
            reject_complex(y, "The model's output")
        self.target.require_shape(y.shape)
        y = y.ravel().astype(float)
        return self._no_data_values.mask_traced(y) if self._no_data_values else y


class HostPart(ModelPart):
    """A model that runs outside JAX, which compiled code reaches through a callback."""

    @cached_property
    def host_function(self) -> "HostFunction":
        """The outputs as a function that JAX can trace."""
        from retrodict.models.tracing.host_function import HostFunction

        return HostFunction(self._linearise_with_tangents, len(self.entries))

    def _linearise_with_tangents(self, x: Floats) -> Linearisation:
        """Return the linearisation at `x`, with tangents from the Jacobian if it has none."""
        linearisation = self.linearise_outputs(x)
        if linearisation.apply_jacobian is not None:
            return linearisation
        get_jacobian = cache(partial(self.compute_jacobian, x))
        return linearisation._replace(apply_jacobian=lambda v: get_jacobian() @ v)

    def trace_outputs(self, x: Array) -> Array:
        return self.host_function(x)


class BlackBoxPart(HostPart):
    """A black box, whose parameters have the prior `ranges`.

    Without derivatives, it is differenced in its own parameters.
    """

    model: BlackBox

    def __init__(self, model: Model, layout: Layout, target: Target, ranges: TypicalRange) -> None:
        super().__init__(model, layout, target)
        self._ranges = ranges.select_entries(self.indices)

    @property
    def is_external(self) -> bool:
        """Whether the model is a program or a server, which no reduced solve may call."""
        return type(self.model) is not BlackBox

    @cached_property
    def fingerprint(self) -> str:
        """The text that identifies the model's source and its outputs among the problem's."""
        return f"{self.entries[0]} {self.model.hash_functions()}"

    @cached_property
    def _order(self) -> OutputOrder:
        return OutputOrder(self.target.schema)

    @cached_property
    def _bound_model(self) -> BlackBox:
        return self.model.bind_data(self._order)

    @cached_property
    def _solves(self) -> dict[bytes, tuple[bytes, Solve]]:
        """The latest solves by their x, each with the problem's point that last needed it."""
        return {}

    def call_model(self, x: Floats) -> Solve:
        """Return a new solve at `x`."""
        name, shape = self.target.name, self.target.schema.data.shape
        with self.target.name_errors():
            try:
                returned = self.model.fn(**self.layout.build_arguments(x))
            except RetrodictError:
                raise
            except (Exception, SystemExit) as error:
                raise ModelError(f"{type(error).__name__}: {error}") from error
            value, forecasts = split_outputs(returned)
            value = self.target.unwrap_entry(value)
            y = order_outputs(value, shape, self._order, x, self._no_data_values)
            reject_no_data(y, self._no_data_values, self.model.no_data)
        sources = get_sources(value, name or DEFAULT_DATA_NAME, self._order)
        # The solve is cached, and the model may reuse the buffer of a forecast.
        return Solve(y, deepcopy(dict(forecasts)), sources)

    def solve_outputs(self, x: Floats, point: bytes) -> Solve:
        """Return the solve at `x`, which is reused if only other parts' parameters have changed.

        At the same `point` it is repeated, since that is how a random model is detected.
        """
        key = x.tobytes()
        previous_point, solve = self._solves.pop(key, (point, None))
        if solve is None or previous_point == point:
            solve = self.call_model(x)
        self._solves[key] = point, solve
        if len(self._solves) > MAX_CACHED_OUTPUTS:
            del self._solves[next(iter(self._solves))]
        return solve

    def _build_jacobian(self, x: Floats, y: Floats) -> Floats:
        """Return dy/dx at `x`, where the outputs are `y`: the user's, or by differences."""
        if self.model.jacobian is not None:
            with self.target.name_errors():
                return self._bound_model.evaluate_jacobian(self.layout, x, len(y))
        is_printed = Capability.TEXT_OUTPUTS in self.model.capabilities
        relative_step = PRINTED_RELATIVE_STEP if is_printed else RELATIVE_STEP
        steps = relative_step * self._ranges.compute_widths(x)
        return compute_central_jacobian(self._compute_outputs_or_nan, x, y, steps)

    def _get_outputs(self, x: Floats) -> Floats:
        """Return the outputs at `x`, from the latest solve there if there is one."""
        _, solve = self._solves.get(x.tobytes(), (b"", None))
        return (solve or self.call_model(x)).y

    def compute_jacobian(self, x: Floats) -> Floats:
        if self.model.jacobian is None and self.model.adjoint is not None:
            return super().compute_jacobian(x)
        return self._build_jacobian(x, self._get_outputs(x))

    def linearise_outputs(self, x: Floats) -> Linearisation:
        model, y = self.model, self._get_outputs(x)
        get_jacobian: Callable[[], Floats] = cache(partial(self._build_jacobian, x, y))

        def apply_adjoint(weights: Floats) -> Floats:
            """Return Jᵀ `weights`, shape (len(x),)."""
            if model.adjoint is None:
                return weights @ get_jacobian()
            with self.target.name_errors():
                shaped_weights = weights.reshape(self.target.schema.data.shape).copy()
                return self._bound_model.evaluate_adjoint(self.layout, x, shaped_weights)

        def apply_jacobian(v: Floats) -> Floats:
            """Return J `v`. With only an adjoint, it is a difference along `v`."""
            if model.jacobian is not None or model.adjoint is None:
                return get_jacobian() @ v
            if not (length := np.abs(v / self._ranges.compute_widths(x)).max(initial=0)):
                return np.zeros(len(y))
            solve_along = lambda t: self._compute_outputs_or_nan(x + t * v)  # noqa: E731
            step = np.array([RELATIVE_STEP / length])
            return compute_central_jacobian(solve_along, np.zeros(1), y, step)[:, 0]

        return Linearisation(y, apply_jacobian, apply_adjoint)


class EquationPart(HostPart):
    """A model in residual form. Its latest factorisation or trajectory serves its derivatives."""

    @cached_property
    def _latest(self) -> dict[bytes, Linearisation]:
        return {}

    def _solve_equations(self, x: Floats) -> Linearisation:
        """Return the linearisation of a new solve at `x`, on any steps that a check selects."""
        model = self.model
        self._latest.clear()
        if model.is_transient:
            call = ModelCall(model, self.layout, x, model.observation_times)
            model.get_equations(self.layout)  # which other steps then share
            model = model.with_time(select_steps(call))
        with self.target.name_errors():
            linearisation = model.get_equations(self.layout).linearise_model(x)
        self.target.require_shape(linearisation.y.shape)
        self._latest[x.tobytes()] = linearisation
        return linearisation

    def solve_outputs(self, x: Floats, point: bytes) -> Solve:
        return Solve(self._solve_equations(x).y)

    def linearise_outputs(self, x: Floats) -> Linearisation:
        return self._latest.get(x.tobytes()) or self._solve_equations(x)
