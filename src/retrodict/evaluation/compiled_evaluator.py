"""The `ForwardModel` of a traceable model: whole batches in compiled code."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np

from retrodict.evaluation.counter import SolveCounter
from retrodict.evaluation.executors.dispatch import TaskDispatcher
from retrodict.evaluation.forward_model import NOT_FINITE, Evaluation, SolveFailure
from retrodict.evaluation.requests import (
    GradientRequest,
    JacobianRequest,
    OutputRequest,
    Request,
    SnapshotRequest,
)
from retrodict.evaluation.solver import Solver
from retrodict.models.base import Traceable, check_shape
from retrodict.models.linearisation import Linearisation
from retrodict.numerics.arrays import Floats

if TYPE_CHECKING:
    from retrodict.models.products import JacobianProducts


class CompiledEvaluator:
    """The compiled model of `solver`. It adds the number and the time of its solves to `counter`.

    `build_dispatcher(kind, function)` returns the dispatcher that may split a batch over workers.
    """

    is_cheap = True  # solves are checkpointed by the batch

    def __init__(
        self,
        solver: Solver,
        counter: SolveCounter,
        build_dispatcher: Callable[[str, Callable[[Floats], Floats]], TaskDispatcher],
    ) -> None:
        self._solver, self._counter, self._build_dispatcher = solver, counter, build_dispatcher
        self._dispatchers: dict[str, TaskDispatcher] = {}  # by the request's key
        self.capabilities = solver.model.capabilities
        self.compiled = cast(Traceable, solver.model).compile_model(solver.layout)
        check_shape(self.compiled.shape, solver.shape)
        self.has_jacobian = self.compiled.jacobians is not None

    @cached_property
    def _products(self) -> "JacobianProducts":
        """The compiled Jacobian products, which are traced on first use."""
        from retrodict.models.products import JacobianProducts

        solver = self._solver
        return JacobianProducts(
            self.compiled, solver.layout.size, solver.misfit_gradient, solver.is_quadratic
        )

    @property
    def has_gradient(self) -> bool:
        """Whether JAX can differentiate the model in either mode."""
        return self.has_jacobian or self._products.is_differentiable

    def evaluate_batch(self, parameters: Floats, request: Request) -> Evaluation:
        """Return the rows of `request` at `parameters`, shape (count, dim)."""
        if not len(parameters):
            return Evaluation.allocate_rows(request, 0)
        key, counter = request.key, self._counter
        if key not in self._dispatchers:
            self._dispatchers[key] = self._build_dispatcher(key, _RowTask(self, request))
        rows, seconds = self._dispatchers[key].evaluate_rows(parameters)
        if counter.solves:  # the first batch includes compilation time
            counter.record_time(seconds, len(parameters))
        counter.solves += len(parameters)
        return Evaluation(rows, {}, {}).mark_nonfinite_rows(request)

    def compute_rows(self, parameters: Floats, request: Request) -> Floats:
        """Return shape (count, row_length) for `request`, in this process and without counting."""
        match request:
            case OutputRequest():
                rows = self.compiled.outputs(parameters)
            case JacobianRequest() if self.compiled.jacobians is not None:
                rows = self.compiled.jacobians(parameters)
            case GradientRequest():
                rows = self._products.compute_gradients(parameters)
            case SnapshotRequest():
                rows = np.full((len(parameters), request.row_length), np.nan)
                for row, x in zip(rows, parameters, strict=True):
                    if linearisation := self._products.linearise_model(x):
                        row[:] = self._solver.build_snapshot(request, linearisation, x)
            case _:
                raise TypeError(f"This compiled model does not support a {type(request).__name__}.")
        return rows.reshape(len(parameters), -1)

    def linearise_model(
        self, parameters: Floats, guess: Floats | None = None
    ) -> Linearisation | SolveFailure:
        """Return the linearisation at `parameters`, shape (dim,), or `NOT_FINITE`."""
        outcome = self._products.linearise_model(parameters) or NOT_FINITE
        self._counter.solves += 1
        return outcome

    def measure_seconds(self, parameters: Floats, request: Request) -> float:
        """Return the time of `request` per row of `parameters`, in the fastest of three batches."""
        seconds = timeit.repeat(lambda: self.compute_rows(parameters, request), number=1, repeat=3)
        return min(seconds) / len(parameters)


@dataclass(frozen=True)
class _RowTask:
    """The task of computing `request`. A worker substitutes its own `model`."""

    model: CompiledEvaluator
    request: Request

    def __call__(self, parameters: Floats) -> Floats:
        """Return the rows at `parameters`, shape (count, dim)."""
        return self.model.compute_rows(parameters, self.request)
