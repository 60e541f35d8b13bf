"""Named values at a point, each a constant or a function of others by name.

A name that nothing defines is an input, and in the end a parameter of the model. Within its own
definition, a name refers to the input of that name.
"""

from collections.abc import Callable, Iterable, Mapping
from math import prod
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np

from retrodict.errors import InputError
from retrodict.models.base import Signature, hash_source
from retrodict.numerics.arrays import Array, validate_finite
from retrodict.numerics.compiling import explain_tracing

Values = Mapping[str, Any]


def merge_signatures(signatures: Iterable[Signature]) -> Signature:
    """Return the signature with the names of all `signatures`, required if any requires them."""
    signatures = list(signatures)
    required = dict.fromkeys(name for item in signatures for name in item.required)
    optional = dict.fromkeys(k for item in signatures for k in item.optional if k not in required)
    return Signature(tuple(required), tuple(optional), False)


def remove_names(signature: Signature, names: Iterable[str]) -> Signature:
    """Return `signature` without `names`."""
    removed = set(names)
    required, optional = (tuple(k for k in group if k not in removed) for group in signature[:2])
    return Signature(required, optional, False)


def require_identifier(name: Any, description: str) -> None:
    """Raise `InputError` unless a function can take an argument called `name`."""
    if not (isinstance(name, str) and name.isidentifier()) or name.startswith("_"):
        raise InputError(
            f"{description} is {name!r:.80}, but must be a name that a function's argument can "
            "have, without a leading underscore."
        )


class Definition(Protocol):
    """One value at each of some points."""

    signature: Signature
    fingerprint: str

    def evaluate_point(self, values: Values, index: Array) -> Any:
        """Return the value at the point `index`, from the `values` that `signature` names."""


class PointwiseFunction:
    """A user's function `fn`, whose arguments are passed by name."""

    def __init__(self, fn: Callable[..., Any], description: str) -> None:
        self.fn, self.description, self.fingerprint = fn, description, hash_source(fn)
        self.signature = Signature.from_function(fn, description)

    def evaluate_point(self, values: Values, index: Array = None) -> Any:
        with explain_tracing(self.description):
            return self.fn(**{k: values[k] for k in self.signature.names if k in values})

    def evaluate_vector(self, values: Values, size: int) -> Array:
        """Return the value as a vector, which must have `size` entries: one for each unknown."""
        value = self.evaluate_point(values)
        with explain_tracing(f"The value of {self.description}"):
            items = value if isinstance(value, tuple | list) else [value]
            vector = jnp.concatenate([jnp.ravel(jnp.asarray(item)) for item in items])
        if vector.size != size or jnp.iscomplexobj(vector):
            raise InputError(
                f"{self.description} returns {vector.size} numbers of type {vector.dtype}, but "
                f"must return {size} real ones: one for each unknown. If a parameter has a value "
                "for each cell, name it in fields=."
            )
        return vector.astype(float)


class Alias:
    """The value of another name."""

    def __init__(self, name: str, description: str) -> None:
        require_identifier(name, description)
        self._name = self.fingerprint = name
        self.signature = Signature((name,), (), False)

    def evaluate_point(self, values: Values, index: Array) -> Any:
        return values[self._name]


class Constant:
    """One number, or an array whose leading axes are `point_shape` or its product."""

    signature, fingerprint = Signature((), (), False), ""

    def __init__(self, value: Any, point_shape: tuple[int, ...], description: str) -> None:
        array, count = validate_finite(value, description), prod(point_shape)
        if np.asarray(value).dtype.kind in "biu" and array.ndim:  # which may serve as an index
            array = np.array(value)
        if array.shape[: len(point_shape)] == point_shape:
            array = array.reshape(count, *array.shape[len(point_shape) :])
        if array.shape[:1] not in ((), (count,)):
            raise InputError(
                f"{description} has shape {array.shape}, but must be one number, or have the "
                f"leading shape {point_shape}. For one vector everywhere, give a function."
            )
        self._array = array

    def evaluate_point(self, values: Values, index: Array) -> Any:
        return jnp.asarray(self._array)[index] if self._array.ndim else self._array[()]


def build_definition(value: Any, point_shape: tuple[int, ...], description: str) -> Definition:
    """Return the definition for a user's function, name, number or array."""
    if callable(value):
        return PointwiseFunction(value, description)
    if isinstance(value, str):
        return Alias(value, description)
    return Constant(value, point_shape, description)


class Definitions:
    """The definitions in the user's dictionary `entries`, at points of `point_shape`."""

    def __init__(self, entries: Any, point_shape: tuple[int, ...], description: str) -> None:
        if not isinstance(entries := {} if entries is None else entries, Mapping):
            raise InputError(f"{description} must be a dictionary by name, not {entries!r:.80}.")
        self.description, self._definitions = description, dict[str, Definition]()
        for name, value in entries.items():
            require_identifier(name, f"A key of {description}")
            label = f"{description}[{name!r}]"
            self._definitions[name] = build_definition(value, point_shape, label)
        self.names = tuple(self._definitions)
        self.fingerprint = "".join(item.fingerprint for item in self._definitions.values())
        self.sort_dependencies(self.names)

    def sort_dependencies(self, names: Iterable[str]) -> list[str]:
        """Return the defined names that `names` need, each after those that it needs."""
        ordered: dict[str, None] = {}

        def visit_name(name: str, path: tuple[str, ...]) -> None:
            """Add `name` to `ordered`. `path` holds the names that led to it."""
            if name in ordered or name not in self._definitions or path[-1:] == (name,):
                return
            if name in path:
                cycle = " → ".join((*path[path.index(name) :], name))
                raise InputError(f"In {self.description}, a value depends on itself: {cycle}.")
            for argument in self._definitions[name].signature.names:
                visit_name(argument, (*path, name))
            ordered[name] = None

        for name in names:
            visit_name(name, ())
        return list(ordered)

    def find_inputs(self, signature: Signature) -> Signature:
        """Return the inputs from which the arguments in `signature` follow."""
        inputs = [
            remove_names(self._definitions[name].signature, set(self.names) - {name})
            for name in self.sort_dependencies(signature.names)
        ]
        return merge_signatures([remove_names(signature, self.names), *inputs])

    def evaluate_names(self, names: Iterable[str], inputs: Values, index: Array) -> dict[str, Any]:
        """Return `inputs` with the values at the point `index` that `names` need. Traceable."""
        values = dict(inputs)
        for name in self.sort_dependencies(names):
            values[name] = self._definitions[name].evaluate_point(values, index)
        return values
