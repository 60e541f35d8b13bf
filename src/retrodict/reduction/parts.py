"""The interfaces of the parts of a reduced model.

    parameters x ──ParameterMap──▶ inputs ──OnlineSolver──▶ coefficients a ──OutputMap──▶ data
                                                                           └─StateMap───▶ state

Parameter maps and output maps are pytrees, so a compiled function takes them as arguments.
Every inversion imports this module, so it must not import JAX or SciPy at start-up.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from retrodict.models.base import Model
from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Array, Floats, Ints
from retrodict.numerics.backend import get_backend

if TYPE_CHECKING:
    from retrodict.evaluation.warm_starts import Guess
    from retrodict.models.pde.physics import Observation
    from retrodict.reduction.archive import ArchiveReader, ArchiveWriter, KeyTable
    from retrodict.reduction.domain import Domain
    from retrodict.storage.row_blocks import Matrix

STATIC = {"static": True}  # the metadata of a pytree's field that is not an array


class StoredPart:
    """A part whose arrays a file stores under the keys in `KEYS`."""

    KEYS: ClassVar[KeyTable] = {}

    def write_entries(self, writer: ArchiveWriter) -> None:
        """Add this part's arrays and header entries to `writer`."""
        writer.add_fields(self, self.KEYS)

    @classmethod
    def read_entries(cls, reader: ArchiveReader) -> Self:
        """Return the part that `write_entries` stored in the file of `reader`."""
        return cls(**reader.read_fields(cls.KEYS))


@dataclass(frozen=True, eq=False)
class ParameterMap(StoredPart, ABC):
    """A map from the flat parameters x, in the order of `layout`, to a solver's inputs."""

    layout: Layout = field(metadata=STATIC)

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes that this map adds to a result's summary."""
        return {}

    @abstractmethod
    def compute_inputs(self, x: Array) -> Array:
        """Return the solver's inputs for `x`, shape (..., dim). Traceable."""

    @abstractmethod
    def build_domain(self, extent: Floats | None) -> Domain | None:
        """Return the domain of x, or None if unknown. `extent` is `OnlineSolver.extent`."""

    def get_parameter_order(self, layout: Layout) -> Ints:
        """Return the indices that permute a vector in `layout` into this map's order."""
        return np.r_[tuple(layout.slices[name] for name in self.layout.shapes)]


@dataclass(frozen=True, eq=False)
class OutputMap(StoredPart, ABC):
    """A map from coefficients to predicted data: linear outputs y, then any `observation`.

    The solver stores and reads `observation`, because its probes depend on the solver's arrays.
    """

    observation: Observation | None = field(default=None, kw_only=True, metadata=STATIC)

    @property
    @abstractmethod
    def linear_shape(self) -> tuple[int, ...]:
        """The shape of the linear outputs."""

    @abstractmethod
    def compute_linear_outputs(self, a: Array) -> Array:
        """Return the flat y for the result `a` of `OnlineSolver.solve_point`. Traceable."""

    def get_expansion(self) -> tuple[Floats, Floats] | None:
        """Return `offset, matrix` if the data are stored as offset + a @ matrix, else None."""
        return None

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of the predicted data."""
        import jax

        if self.observation is None:
            return self.linear_shape
        y, x = np.zeros(self.linear_shape), np.ones(self.observation.layout.size)
        return jax.eval_shape(self.apply_observation, y, x).shape

    def apply_observation(self, y: Array, x: Array) -> Array:
        """Return the flat data for the linear outputs `y` at one point. Traceable.

        The vector `x` starts with the parameters that `observation` reads.
        """
        if self.observation is None:
            return y
        shared_x = x[: self.observation.layout.size]
        return self.observation.compute_values(y.reshape(self.linear_shape), shared_x)

    def compute_data(self, a: Array, x: Array) -> Array:
        """Return the flat data for the coefficients `a` at one `x`; NaN if `a` is. Traceable."""
        y = self.compute_linear_outputs(a)
        if self.observation is None:
            return y
        xp = get_backend(a).xp
        # An observation function may return a number for NaN.
        return xp.where(xp.isnan(a.ravel()[0]), xp.nan, self.apply_observation(y, x))


class StateMap(StoredPart, ABC):
    """A map from coefficients to the state of the full model."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of unknowns in a state; 0 if the model has none."""

    @property
    def mean(self) -> Floats:
        """The state at a = 0, shape (unknowns,); empty if the basis is not centred."""
        return np.empty(0)

    @property
    @abstractmethod
    def basis(self) -> Matrix:
        """The basis, shape (unknowns, modes)."""

    @abstractmethod
    def reconstruct_states(self, a: Floats) -> Floats:
        """Return the states, shape (count, unknowns), for `a`, shape (count, modes)."""

    def build_guesses(self, a: Floats) -> list[Guess]:
        """Return the state for each row of `a` as a full solver's guess, or NaN or None."""
        return list(self.reconstruct_states(a))

    def reconstruct_columns(self, a: Floats) -> Matrix:
        """Return the finite states for the rows of `a` as columns, possibly on disk."""
        states = self.reconstruct_states(a)
        return states[np.isfinite(states).all(axis=1)].T


class BatchSolver(ABC):
    """A solver and an output map, compiled for any number of rows. A failed row is NaN."""

    @property
    @abstractmethod
    def operands(self) -> tuple[Any, OutputMap]:
        """The `arrays` and the `output_map` that `OnlineSolver.predict_data` takes."""

    @abstractmethod
    def compute_outputs(self, inputs: Floats) -> Floats:
        """Return the flat data at each row of `inputs`, shape (count, data)."""

    @abstractmethod
    def solve_coefficients(self, inputs: Floats) -> Floats:
        """Return a at each row of `inputs`, at the final time if the model is transient.

        The shape is (count, modes), followed by the columns of any padding.
        """


Outputs = TypeVar("Outputs", bound=OutputMap)


class OnlineSolver(ABC, Generic[Outputs]):
    """The reduced equations, whose size is independent of the mesh."""

    @property
    @abstractmethod
    def modes(self) -> int:
        """The number of coefficients."""

    @property
    @abstractmethod
    def points(self) -> int:
        """The number of points at which a solve evaluates the physics, or of outputs computed."""

    @property
    def extent(self) -> Floats | None:
        """The minimum and the maximum x of the snapshots, shape (2, dim); None if unknown."""
        return None

    @property
    def is_iterative(self) -> bool:
        """Whether a solve that fails may succeed with `is_robust`."""
        return True

    @abstractmethod
    def build_batch_solver(self, output_map: Outputs, pad_arrays: bool) -> BatchSolver:
        """Return the solver of many rows, which applies `output_map`.

        With `pad_arrays` it is slower, but shares compiled code with models of similar size.
        """

    @abstractmethod
    def solve_point(self, arrays: Any, inputs: Array, is_robust: bool) -> Array:
        """Return a for one vector of `inputs`, or NaN. Traceable and differentiable.

        The shape is (modes,), or (nodes, modes) if the model is transient. `arrays` is from
        `BatchSolver.operands`. Without `is_robust`, a solver may omit its slower fallback.
        """

    def decode_inputs(self, arrays: Any, inputs: Array) -> Array:
        """Return the x of `OutputMap.compute_data` for the arguments of `solve_point`."""
        return inputs

    def predict_data(
        self, arrays: Any, output_map: OutputMap, inputs: Array, is_robust: bool = True
    ) -> Array:
        """Return the flat data of `output_map` for the arguments of `solve_point`."""
        a = self.solve_point(arrays, inputs, is_robust)
        return output_map.compute_data(a, self.decode_inputs(arrays, inputs))

    def relax_tolerance(self, output_gain: float | None) -> Self:
        """Return the fastest variant of this solver that is accurate enough for sampling.

        `output_gain` bounds the change of the whitened data per unit change of a, if it is known.
        """
        return self

    @abstractmethod
    def write_entries(self, writer: ArchiveWriter, output_map: Outputs) -> None:
        """Add to `writer` the arrays, and probes of the functions and of any observation."""

    @classmethod
    @abstractmethod
    def read_entries(
        cls, reader: ArchiveReader, output_map: Outputs
    ) -> tuple[Self, Observation | None]:
        """Return the solver in the file of `reader`, and the observation of `output_map`."""

    def validate_parts(self, parts: ModelParts) -> None:
        """Raise `ValueError` or `TypeError` if the loaded `parts` are known to be corrupt."""


@dataclass(frozen=True, eq=False, repr=False)
class ModelParts:
    """The parts of a reduced model, and its diagnostics."""

    parameter_map: ParameterMap
    solver: OnlineSolver[Any]
    output_map: OutputMap
    state_map: StateMap
    _: KW_ONLY
    spectra: Mapping[str, Floats] = field(default_factory=dict)  # singular values, by basis
    # The estimated contribution of each size of a joint model to `model_error`.
    errors: Mapping[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # The notes of the model that a joint model restricts to a subspace, which its file records.
    unrestricted_notes: tuple[str, ...] = ()
    # A much smaller model with the same parameter map, for the gradients of a sampler.
    gradient_model: Self | None = None
    full: Model | None = None  # the model that this one was built from; None after loading
    pad_arrays: bool = False  # see `OnlineSolver.build_batch_solver`
    stored_data_shape: tuple[int, ...] | None = None  # the `data_shape` of a loaded model

    @property
    def data_shape(self) -> tuple[int, ...] | None:
        """The shape in which a model of experiments returns its data; None for other models."""
        return self.stored_data_shape or getattr(self.full, "data_shape", None)
