"""`Solver`: a model bound to its parameters and data, which every worker holds a copy of."""

import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

from retrodict.evaluation.blackbox_solver import BlackBoxSolver
from retrodict.evaluation.equation_solver import EquationSolver, build_state_name
from retrodict.evaluation.forward_model import SolveFailure, SolveOutcome
from retrodict.evaluation.joined_solver import JoinedSolver
from retrodict.evaluation.requests import (
    SKETCH_COUNT,
    GradientRequest,
    ModelSizes,
    Request,
    SnapshotRequest,
)
from retrodict.models.base import Capability, Model
from retrodict.models.blackbox import BatchedModel, BlackBox, ExtraOutputs
from retrodict.models.layout import Layout
from retrodict.models.linearisation import Linearisation
from retrodict.models.returned_axes import AxesSampler
from retrodict.models.schema import DataSchema, OutputOrder
from retrodict.numerics.arrays import Floats
from retrodict.numerics.guesses import Guess, resolve_guess

if TYPE_CHECKING:
    from retrodict.models.pde.residual import ResidualModel
    from retrodict.storage.row_blocks import StoredMatrix
    from retrodict.storage.store import ArrayStore


class PointSolver(Protocol):
    """The solves of one kind of uncompiled model.

    `x` has shape (dim,), `guess` is an initial state, and `extras` receives any forecasts.
    """

    def solve_row(
        self, request: Request, x: Floats, guess: Any, extras: ExtraOutputs
    ) -> Floats | SolveFailure:
        """Return the flat row of a `request` that needs no adjoint, or the failure."""

    def linearise_model(
        self, x: Floats, guess: Floats | None, extras: ExtraOutputs
    ) -> Linearisation | SolveFailure:
        """Return the linearisation at `x`, or the failure."""


@dataclass(frozen=True)
class Solver:
    """A model whose outputs have `shape`. It solves one point at a time, without counting."""

    model: Model
    layout: Layout
    shape: tuple[int, ...]
    schema: DataSchema | None = None
    misfit_gradient: Callable[[Any], Any] = np.asarray  # y to the misfit's gradient in y
    noise_to_gradient: Callable[[Any], Any] = np.asarray  # white noise to a random gradient in y
    is_quadratic: bool = True  # whether the misfit is quadratic in y
    store: "ArrayStore | None" = None  # for states that are too large to send
    unbound_model: Model = field(init=False)  # as the problem holds it, before `bind_data`

    def __post_init__(self) -> None:
        object.__setattr__(self, "unbound_model", self.model)
        if self._output_order is not None:
            object.__setattr__(self, "model", self.model.bind_data(self._output_order))

    @cached_property
    def sizes(self) -> ModelSizes:
        """The sizes from which this model's requests are built."""
        model = self.model
        return ModelSizes(prod(self.shape), self.layout.size, model.state_size, model.has_state)

    @property
    def equations(self) -> Any:
        """The steady or transient equations of a model that `has_equations`."""
        return cast("ResidualModel", self.model).get_equations(self.layout)

    @cached_property
    def _output_order(self) -> OutputOrder | None:
        """The permutation from the model's outputs to the data; None without a `schema`."""
        return None if self.schema is None else OutputOrder(self.schema)

    @cached_property
    def _axes_sampler(self) -> AxesSampler:
        return AxesSampler()

    @cached_property
    def _point_solver(self) -> PointSolver:
        """The solver for this kind of model."""
        if self.model.is_black_box:
            black_box = cast(BlackBox, self.model)
            return (JoinedSolver if black_box.parts else BlackBoxSolver)(
                black_box, self.layout, self.shape, self._output_order, self._axes_sampler
            )
        residual_model = cast("ResidualModel", self.model)
        return EquationSolver(residual_model, self.layout, self.shape, self.store)

    def run_solves(
        self, request: Request, points: Iterable[tuple[Floats, Guess]]
    ) -> Iterator[SolveOutcome]:
        """Yield the outcome of `request` at each (x, guess) in `points`. Each x has shape (dim,).

        An exception from the model becomes a `SolveFailure`; KeyboardInterrupt propagates.
        """
        if Capability.BATCHED in self.model.capabilities:
            parameters = np.reshape([x for x, _ in points], (-1, self.layout.size))
            rows = cast(BatchedModel, self.model).evaluate_rows(parameters)
            yield from (SolveOutcome(row, 0.0, {}) for row in rows)
            return
        needs_adjoint = isinstance(request, (GradientRequest, SnapshotRequest))
        solve_row = self._solve_with_adjoint if needs_adjoint else self._point_solver.solve_row
        for x, guess in points:
            extras: ExtraOutputs = {}
            start_time = time.perf_counter()
            row = solve_row(request, x, guess, extras)
            seconds = time.perf_counter() - start_time
            yield SolveOutcome(row, seconds, extras, self._axes_sampler.pop_axes())

    def linearise_model(self, x: Floats, guess: Guess) -> Linearisation | SolveFailure:
        """Return the linearisation at `x`, shape (dim,), from the state `guess`; or the failure."""
        return self._point_solver.linearise_model(x, resolve_guess(guess), {})

    def _solve_with_adjoint(
        self, request: Request, x: Floats, guess: Guess, extras: ExtraOutputs
    ) -> Floats | SolveFailure:
        """Return the row of a gradient or snapshot `request` at `x`, and fill `extras`."""
        linearisation = self._point_solver.linearise_model(x, resolve_guess(guess), extras)
        if isinstance(linearisation, SolveFailure):
            return linearisation
        if isinstance(request, SnapshotRequest):
            return self.build_snapshot(request, linearisation, x)
        y = linearisation.y
        return np.concatenate([y, linearisation.apply_adjoint(self.misfit_gradient(y))])

    def build_snapshot(
        self, request: SnapshotRequest, linearisation: Linearisation, x: Floats
    ) -> Floats:
        """Return the row of `request` from the `linearisation` at `x`, which seeds its noise."""
        rng, y = np.random.default_rng(zlib.crc32(x.tobytes())), linearisation.y
        noise = rng.choice([-1.0, 1.0], (SKETCH_COUNT if request.needs_sketch else 1, len(y)))
        segments, weights = [y], [self.misfit_gradient(y), *self.noise_to_gradient(noise)]
        if linearisation.state is not None and linearisation.solve_adjoint is not None:
            segments += [linearisation.state, *map(linearisation.solve_adjoint, weights[:2])]
        if request.needs_sketch:
            products = linearisation.inexact or linearisation
            if products.apply_adjoint_block is None:
                segments += map(products.apply_adjoint, weights)
            else:
                segments += list(products.apply_adjoint_block(np.array(weights)))
        return np.concatenate(segments)

    def open_stored_states(self, x: Floats, row: Floats) -> "StoredMatrix":
        """Return the states in `store` of the solve at `x` that gave `row`, one in each column."""
        from retrodict.storage.row_blocks import StoredMatrix

        assert self.store is not None
        shape = row.size // self.sizes.output_count, self.sizes.state_size
        entry = self.store.get_array(build_state_name(x, row), shape)
        return StoredMatrix.from_entry(self.store, entry)
