"""The base classes of models. Each algorithm requires only the capabilities that it uses."""

import hashlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum, auto
from math import prod
from types import MappingProxyType
from typing import Any, NamedTuple, Self

from retrodict.errors import InputError, format_names, format_suggestion
from retrodict.models.axes import OutputDescription
from retrodict.models.complex_values import join_parts
from retrodict.models.layout import Layout
from retrodict.models.no_data import NoData
from retrodict.models.schema import OutputOrder
from retrodict.numerics.arrays import Array, Floats


class Capability(Enum):
    """What a model offers beyond its outputs. Code outside `models/` tests these, not classes."""

    BLACK_BOX = auto()  # a `BlackBox`: nothing is known of its inside
    USER_JACOBIAN = auto()  # a black box with a `jacobian`
    USER_ADJOINT = auto()  # a black box with an `adjoint`
    BATCHED = auto()  # a `BatchedModel`, which evaluates many rows at once in this process
    EQUATION_PARTS = auto()  # a black box of several `parts`, some of which are equations
    TEXT_OUTPUTS = auto()  # the outputs are read from text, and so may be rounded
    PROGRAM = auto()  # each solve starts a process
    TRACEABLE = auto()  # a `Traceable`, which JAX can compile
    OUTPUT_SELECTION = auto()  # a traceable function that can be restricted to some outputs
    STEADY = auto()  # steady equations in residual form
    TRANSIENT = auto()  # time-dependent equations in residual form
    NON_SMOOTH = auto()  # equations with kinks, such as phase changes, that projection fits badly
    REDUCED = auto()  # a reduced model of any kind
    REDUCED_PARAMETERS = auto()  # a reduced model that depends on a parameter subspace alone
    EMULATOR = auto()  # an interpolant of another model's runs


class Model(ABC):
    """A map from named parameters to predicted data."""

    capabilities: frozenset[Capability] = frozenset()
    no_data: NoData = ()  # the outputs that mean "no result"
    # The mesh, element and zones of each parameter that the model itself lays out in space.
    parameter_spaces: Mapping[str, Any] = MappingProxyType({})
    # If equations have black boxes beside them: the same outputs, from a model that is one too.
    black_box_form: "Model | None" = None
    parts: Sequence[Any] = ()  # each `Part` of a model that evaluates several separately

    @property
    def has_state(self) -> bool:
        """Whether the model is a steady residual form, which can be projected."""
        return Capability.STEADY in self.capabilities

    @property
    def is_transient(self) -> bool:
        """Whether the model is a time-dependent residual form."""
        return Capability.TRANSIENT in self.capabilities

    @property
    def is_reduced(self) -> bool:
        return Capability.REDUCED in self.capabilities

    @property
    def is_black_box(self) -> bool:
        return Capability.BLACK_BOX in self.capabilities

    @property
    def lacks_derivatives(self) -> bool:
        """Whether the model is a black box with neither a Jacobian nor an adjoint."""
        derivatives = {Capability.USER_JACOBIAN, Capability.USER_ADJOINT}
        return self.is_black_box and derivatives.isdisjoint(self.capabilities)

    @property
    def state_size(self) -> int:
        """The number of unknowns that one solve determines; 0 without equations."""
        return 0

    def get_full_model(self) -> "Model":
        """Return the model that this one was reduced from, if that is known; else this one."""
        return self

    def hash_functions(self) -> str:
        """Return the hashes of the source of the user's functions, where they can be read."""
        return ""

    @property
    def has_equations(self) -> bool:
        """Whether the model is in residual form, steady or time-dependent."""
        return self.has_state or self.is_transient

    @abstractmethod
    def __call__(self, /, **parameters: Any) -> Floats:
        """Return the predicted data."""

    @property
    def argument_names(self) -> Collection[str]:
        """The parameters that the model asks for by name. With `**kwargs` it takes others too."""
        return ()

    def select_arguments(self, layout: Layout) -> tuple[str, ...]:
        """Return the names of the parameters of `layout` that reach the model."""
        return layout.select_arguments(self.argument_names)

    @abstractmethod
    def check_parameters(self, layout: Layout) -> None:
        """Raise `InputError` unless the model takes exactly its `select_arguments(layout)`."""

    def check_data(self, shape: tuple[int, ...]) -> None:  # noqa: B027
        """Raise `InputError` if the model's outputs are known not to match data of `shape`."""

    def describe_outputs(self) -> OutputDescription:
        """Return the axes of the outputs and the sensors' positions, where they are known."""
        return OutputDescription()

    def has_complex_outputs(self, layout: Layout) -> bool:
        """Return whether the flat outputs are known to be the parts of complex values, in turn."""
        return False

    def _join_complex_outputs(self, flat_outputs: Floats, layout: Layout) -> Floats:
        """Return `flat_outputs`, shape (..., outputs), with the parts of complex data joined."""
        return join_parts(flat_outputs) if self.has_complex_outputs(layout) else flat_outputs

    def bind_layout(self, layout: Layout) -> "Model":
        """Return the model to solve for the parameters of `layout`: this one, or another form."""
        return self

    def bind_data(self, order: OutputOrder) -> Self:
        """Return the model as it is solved for the data of `order`: a copy, if that differs."""
        return self


class CompiledModel(NamedTuple):
    """A traceable model bound to a layout. Outputs are flat, and NaN where it fails."""

    function: Callable[[Any, Array], Array]  # (arrays, x) to y; traceable and differentiable
    arrays: Any
    shape: tuple[int, ...]  # of the predicted data
    outputs: Callable[[Floats], Floats]  # (count, dim) to (count, data)
    # (count, dim) to (count, data, 1 + dim): y, then dy/dx. None where differences are cheaper.
    jacobians: Callable[[Floats], Floats] | None
    unmasked_outputs: Callable[[Floats], Floats] | None = None  # with any no-data values
    suits_accelerator: bool = False  # whether its arrays are large enough to repay a GPU


class Traceable(Model):
    """A model that JAX can trace, so that a whole Markov chain can be compiled."""

    capabilities = frozenset({Capability.TRACEABLE})

    @abstractmethod
    def compile_model(self, layout: Layout) -> CompiledModel:
        """Return the compiled functions of the flat parameter vector that `layout` describes."""


def hash_source(fn: Any) -> str:
    """Return the `fingerprint` of `fn`, else the SHA-256 of its source, else an empty string."""
    if fingerprint := getattr(fn, "fingerprint", None):
        return fingerprint
    try:
        source = inspect.getsource(getattr(fn, "func", fn))
    except (OSError, TypeError):
        return ""
    return hashlib.sha256(source.encode()).hexdigest()


class Signature(NamedTuple):
    """The arguments that a user's function takes by name."""

    required: tuple[str, ...]
    optional: tuple[str, ...]
    has_var_keyword: bool

    @classmethod
    def from_function(cls, fn: Callable[..., Any], description: str) -> Self:
        """Return the signature of `fn`. `description` identifies `fn` in error messages."""
        if not callable(fn):
            raise InputError(f"{description} must be a function, not {fn!r:.80}.")
        try:
            arguments = list(inspect.signature(fn).parameters.values())
        except (TypeError, ValueError):  # a compiled extension may have no signature
            return cls((), (), True)
        for a in arguments:
            if a.kind is a.POSITIONAL_ONLY and a.default is a.empty:
                raise InputError(
                    f"{description} must take its arguments by name, and {a.name!r} is positional "
                    "only. Wrap it in a function of your own."
                )
        named = [a for a in arguments if a.kind in (a.POSITIONAL_OR_KEYWORD, a.KEYWORD_ONLY)]
        return cls(
            tuple(a.name for a in named if a.default is a.empty),
            tuple(a.name for a in named if a.default is not a.empty),
            any(a.kind is a.VAR_KEYWORD for a in arguments),
        )

    @property
    def names(self) -> tuple[str, ...]:
        return self.required + self.optional

    def select_arguments(self, layout: Layout) -> tuple[str, ...]:
        """Return the names of the parameters of `layout` that reach the function."""
        return layout.select_arguments(self.names)

    def check_names(self, names: Collection[str]) -> None:
        """Raise `InputError` if `names` has an unknown argument or omits a required one."""
        accepted_names = self.names
        for name in names:
            if name not in accepted_names and not self.has_var_keyword:
                raise InputError(
                    f"The model has no parameter {name!r}: it takes {format_names(accepted_names)}."
                    + format_suggestion(name, accepted_names)
                )
        if missing := [name for name in self.required if name not in names]:
            raise InputError(
                f"The model needs {format_names(missing)}, but was given only "
                f"{format_names(names)}."
            )


def check_shape(output_shape: tuple[int, ...], data_shape: tuple[int, ...]) -> None:
    """Raise `InputError` unless `output_shape` matches `data_shape` entry by entry."""
    axes = [[n for n in shape if n != 1] for shape in (output_shape, data_shape)]
    if prod(output_shape) != prod(data_shape) or (axes[0] != axes[1] and min(map(len, axes)) > 1):
        raise InputError(
            f"The model returns {prod(output_shape)} values, of shape {output_shape}, but there "
            f"are {prod(data_shape)} data, of shape {data_shape}."
        )
