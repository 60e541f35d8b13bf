"""What a solve is asked to return, and the layout of the flat row that holds it.

In the layouts, y is the outputs, x the parameters and u the state. [a, b] is the matrix with those
columns, flattened in C order.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Floats
from retrodict.storage.checkpoint import SolveInputs

SKETCH_COUNT = 8  # random gradients in a sketch


class ModelSizes(NamedTuple):
    """The sizes of a model that determine the layout of its rows."""

    output_count: int
    parameter_count: int
    state_size: int = 0
    is_steady: bool = False  # whether the state solves steady equations


@dataclass(frozen=True)
class Request(ABC):
    """The contents of each row of an `Evaluation`, for a model of `sizes`.

    reduce: maps rows, shape (count, row_length), to one value each, which then replace them. This
        bounds the memory of a large batch. `ReducingModel` applies it.
    needs_extras: whether the evaluation must include a black box's forecasts.
    """

    sizes: ModelSizes
    _: KW_ONLY
    reduce: Callable[[Floats], Floats] | None = None
    needs_extras: bool = False

    @property
    @abstractmethod
    def key(self) -> str:
        """The stored name of the layout. It is hashed into checkpoint keys, so must not change."""

    @property
    def has_jacobian(self) -> bool:
        """Whether each output in a row is followed by its derivatives in x."""
        return False

    @property
    def stores_states(self) -> bool:
        """Whether a solve writes its states to the array store."""
        return False

    @property
    def column_count(self) -> int:
        """The distance between consecutive outputs in a row."""
        return 1 + self.sizes.parameter_count * self.has_jacobian

    @property
    def trailing_length(self) -> int:
        """The number of entries in a row after the outputs and their Jacobian."""
        return 0

    @property
    def row_length(self) -> int:
        """The number of entries in a row."""
        return self.sizes.output_count * self.column_count + self.trailing_length

    @property
    def linear_solve_count(self) -> int:
        """The number of tangent and adjoint solves that one successful row costs."""
        return self.column_count - 1

    def select_outputs(self, rows: Floats) -> Floats:
        """Return a view of y, shape (count, output_count), in `rows`, shape (count, row_length)."""
        stride = self.column_count
        return rows[:, : self.sizes.output_count * stride : stride]

    def describe_inputs(self, parameters: Floats) -> SolveInputs:
        """Return `parameters`, shape (count, dim), with the layout that the checkpoint stores."""
        return SolveInputs(parameters, self.sizes.output_count, self.column_count)


@dataclass(frozen=True)
class OutputRequest(Request):
    """y."""

    key = "outputs"


@dataclass(frozen=True)
class JacobianRequest(Request):
    """[y, dy/dx]."""

    key = "jacobian"
    has_jacobian = True


@dataclass(frozen=True)
class GradientRequest(Request):
    """y, then the gradient of the misfit in x."""

    key = "gradient"
    linear_solve_count = 1

    @property
    def trailing_length(self) -> int:
        return self.sizes.parameter_count


@dataclass(frozen=True)
class StateRequest(Request):
    """y, then u, of steady equations; with `needs_derivatives`, [y, dy/dx], then [u, du/dx].

    If `is_stored`, the states go to the array store instead of the row.
    """

    needs_derivatives: bool = False
    is_stored: bool = False

    @property
    def key(self) -> str:
        if self.is_stored:
            return "stored solution" if self.needs_derivatives else "stored state"
        return "solution" if self.needs_derivatives else "state"

    @property
    def has_jacobian(self) -> bool:
        return self.needs_derivatives

    @property
    def stores_states(self) -> bool:
        return self.is_stored

    @property
    def trailing_length(self) -> int:
        return 0 if self.is_stored else self.sizes.state_size * self.column_count


@dataclass(frozen=True)
class SnapshotRequest(Request):
    """y; then, of steady equations, u, the misfit's adjoint state and a random adjoint state.

    With `needs_sketch`, the gradient of the misfit follows, and then `SKETCH_COUNT` random
    gradients whose mean outer product is the Gauss–Newton Hessian.
    """

    needs_sketch: bool = False

    @property
    def key(self) -> str:
        return "sketch" if self.needs_sketch else "snapshot"

    @property
    def gradient_count(self) -> int:
        """The number of gradients in a row."""
        return 1 + SKETCH_COUNT if self.needs_sketch else 0

    @property
    def trailing_length(self) -> int:
        state_length = 3 * self.sizes.state_size * self.sizes.is_steady
        return state_length + self.gradient_count * self.sizes.parameter_count

    @property
    def linear_solve_count(self) -> int:
        return self.gradient_count + 2 * self.sizes.is_steady


@dataclass(frozen=True)
class TrajectoryRequest(Request):
    """y, then snapshots in time of transient equations, which have `snapshot_length` entries."""

    snapshot_length: int

    key = "trajectory"

    @property
    def trailing_length(self) -> int:
        return self.snapshot_length


class PartRequest(NamedTuple):
    """The `request` for the equations `model.parts[part_index]`, whose parameters have `layout`."""

    part_index: int
    layout: Layout
    request: Request


@dataclass(frozen=True)
class PartSnapshotRequest(Request):
    """y of several models that are solved in turn, then the row of each of `parts`."""

    parts: tuple[PartRequest, ...]

    @property
    def key(self) -> str:
        return " ".join(["parts", *(f"{p.part_index} {p.request.key}" for p in self.parts)])

    @property
    def trailing_length(self) -> int:
        return sum(part.request.row_length for part in self.parts)

    @property
    def linear_solve_count(self) -> int:
        return sum(part.request.linear_solve_count for part in self.parts)


@dataclass(frozen=True)
class FinalStateRequest(Request):
    """y, then the last state of transient equations."""

    key = "end"

    @property
    def trailing_length(self) -> int:
        return self.sizes.state_size
