"""One model that returns a dictionary with an entry for each data set, as one with flat outputs."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from retrodict.errors import InputError, Misconfigured, format_names, format_suggestion
from retrodict.models.base import check_shape, hash_source
from retrodict.models.blackbox import BlackBox, as_outputs, convert_derivative, split_outputs
from retrodict.models.labels import LabelMismatch
from retrodict.models.layout import Layout
from retrodict.models.outputs import JoinedOutputs, WrongOutputShape, order_outputs
from retrodict.models.schema import DataSchema, OutputOrder
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.caches import DropsCaches

Schemas = Mapping[str, DataSchema]


def require_keys(keys: Collection[Any], names: Collection[str], subject: str) -> None:
    """Raise `Misconfigured` unless the `keys` of `subject` are the data sets' `names`."""
    missing, extra = [k for k in names if k not in keys], [k for k in keys if k not in names]
    if extra:
        raise Misconfigured(
            f"{subject} has the key {extra[0]!r}, but the data sets are {format_names(names)}."
            + format_suggestion(extra[0], missing or names)
        )
    if missing:
        raise Misconfigured(
            f"{subject} has no entry for the data set {format_names(missing)}: it has only "
            f"{format_names(keys)}."
        )


@contextmanager
def name_data_set(name: str, error_type: type[InputError] | None = None) -> Iterator[None]:
    """Prefix any `name` to the message of an `InputError`, which becomes any `error_type`.

    A `LabelMismatch` becomes `Misconfigured`, so that it does not count as one failed solve.
    """
    try:
        yield
    except InputError as error:
        message = f"Data set {name!r}: " * bool(name) + str(error)
        if error_type or isinstance(error, LabelMismatch):
            raise (error_type or Misconfigured)(message) from error.__cause__
        error.args = (message, *error.args[1:])
        raise


def split_entries(value: Any, schemas: Schemas, accepts_vector: bool) -> Mapping[str, Any]:
    """Return the entry of a model's return `value` for each data set of `schemas`.

    With `accepts_vector`, it may be one vector with all data sets in turn. Traceable.
    """
    if isinstance(value, Mapping) or (hasattr(value, "columns") and len(schemas) > 1):
        require_keys(list(value), schemas, "The model's output")
        return value
    if len(schemas) == 1:
        return dict.fromkeys(schemas, value)
    sizes = [schema.data.size for schema in schemas.values()]
    is_vector = accepts_vector and sum(n > 1 for n in np.shape(value)) == 1
    if not is_vector:
        raise Misconfigured(
            f"The model must return a dictionary with the keys {format_names(schemas)}, one for "
            f"each data set, but returned {value!r:.80}."
        )
    if np.size(value) != sum(sizes):
        raise WrongOutputShape(
            f"The model returns {np.size(value)} values, but the data sets have {sum(sizes)}."
        )
    flat = value.ravel() if hasattr(value, "ravel") else np.ravel(value)
    stops = np.cumsum(sizes).tolist()
    return {k: flat[stop - n : stop] for k, n, stop in zip(schemas, sizes, stops, strict=True)}


class WrappedFunction:
    """A replacement for a user's `function`, with its signature, source hash and name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.fingerprint = function, hash_source(function)

    @property
    def func(self) -> Any:
        return getattr(self._function, "func", self._function)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._function)


class KeyedTracedFunction(WrappedFunction):
    """The entries that the JAX function `fn` returns for `schemas`, as one vector."""

    def __init__(self, fn: Callable[..., Any], schemas: Schemas, accepts_vector: bool) -> None:
        super().__init__(fn)
        self._schemas, self._accepts_vector = schemas, accepts_vector

    def __call__(self, /, *arguments: Array, **parameters: Array) -> Array:
        """Return the flat outputs, in the order of the data sets."""
        import jax.numpy as jnp

        value = self._function(*arguments, **parameters)
        entries, blocks = split_entries(value, self._schemas, self._accepts_vector), []
        for name, schema in self._schemas.items():
            blocks.append(jnp.asarray(entries[name]))
            with name_data_set(name):
                check_shape(blocks[-1].shape, schema.data.shape)
        return jnp.concatenate([block.ravel() for block in blocks])


class KeyedCalls(WrappedFunction, DropsCaches):
    """The function and the derivatives of `model`, for flat outputs of the data sets `schemas`.

    `layout` has the parameters that `model` takes.
    """

    def __init__(self, model: BlackBox, schemas: Schemas, layout: Layout) -> None:
        # Only the function of an `Executable` has this method.
        super().__init__(getattr(model.fn, "with_keyed_outputs", lambda: model.fn)())
        self._model, self._schemas, self._layout = model, schemas, layout
        # A program or a server may have no way to name its outputs.
        self._accepts_vector = type(model) is not BlackBox
        self._is_keyed: bool | None = None  # whether the latest outputs were a dictionary

    @cached_property
    def _orders(self) -> dict[str, OutputOrder]:
        return {name: OutputOrder(schema) for name, schema in self._schemas.items()}

    @cached_property
    def _tracks_order(self) -> bool:
        """Whether the data have labels, and a derivative needs the order of the outputs at x."""
        has_derivative = self._model.jacobian is not None or self._model.adjoint is not None
        return has_derivative and any(s.labels is not None for s in self._schemas.values())

    def _pack_point(self, parameters: Mapping[str, Any]) -> Floats:
        """Return the x that identifies `parameters` to an `OutputOrder`, if `_tracks_order`."""
        names = self._layout.shapes if self._tracks_order else ()
        return np.concatenate([np.empty(0), *(parameters[name] for name in names)], axis=None)

    def __call__(self, /, **parameters: Any) -> Any:
        """Return the joined outputs at `parameters`, and any forecasts."""
        x = self._pack_point(parameters)  # before the model can modify its arguments
        value, forecasts = split_outputs(self._function(**parameters))
        if isinstance(value, Real) and self._is_failure(as_outputs(value)):
            return value
        entries = split_entries(value, self._schemas, self._accepts_vector)
        self._is_keyed, blocks = entries is value, []
        for name, order in self._orders.items():
            entry, shape = entries[name], order.schema.data.shape
            is_plain = type(entry) is np.ndarray and entry.shape == shape
            if is_plain and order.labels is None and not self._tracks_order:
                blocks.append(entry.ravel())
                continue
            with name_data_set(name):
                blocks.append(order_outputs(entry, shape, order, x))
        sources = {k: entries[k] for k, order in self._orders.items() if order.permutation is None}
        return JoinedOutputs(np.concatenate(blocks), sources), forecasts

    def _is_failure(self, number: Floats) -> bool:
        """Return whether a lone `number` is NaN, infinite or a no-data value."""
        no_data = DataSchema.from_parts(self._schemas).select_no_data(self._model.no_data)
        return bool(no_data.find_entries(number)) or not np.isfinite(number)

    def _update_orders(self, parameters: Mapping[str, Any]) -> None:
        """Call the model, unless the form and the order of its outputs there are known."""
        x = self._pack_point(parameters)
        labelled = [order for order in self._orders.values() if order.schema.labels is not None]
        if self._is_keyed is None or not all(order.is_known_at(x) for order in labelled):
            self(**{name: np.copy(value)[()] for name, value in parameters.items()})

    def compute_jacobian(self, /, **parameters: Any) -> Any:
        """Return the Jacobian of the flat outputs at `parameters`."""
        assert self._model.jacobian is not None
        self._update_orders(parameters)
        value, layout = self._model.jacobian(**parameters), self._layout
        if not (isinstance(value, Mapping) and value.keys() & self._schemas.keys()) or (
            value.keys() != self._schemas.keys() and value.keys() <= parameters.keys()
        ):
            if any(order.permutation is not None for order in self._orders.values()):
                raise Misconfigured(
                    "The model's outputs are reordered by their labels, so the jacobian must "
                    f"return a dictionary with the keys {format_names(self._schemas)}."
                )
            return value
        require_keys(value, self._schemas, "The jacobian")
        blocks = []
        for name, order in self._orders.items():
            rows, block = (order.schema.data.size,), value[name]
            if isinstance(block, Mapping):  # it may omit the parameters that the set ignores
                block = {k: np.zeros(rows + shape) for k, shape in layout.items} | dict(block)
            with name_data_set(name, Misconfigured):
                names = tuple(layout.argument_shapes)
                blocks.append(convert_derivative(block, layout, names, rows, "jacobian", order))
        return np.vstack(blocks)

    def apply_adjoint(self, weights: Floats, /, **parameters: Any) -> Any:
        """Return the model's adjoint for the flat `weights`, which it takes as it gives outputs."""
        assert self._model.adjoint is not None
        self._update_orders(parameters)
        entries = split_entries(weights.ravel(), self._schemas, accepts_vector=True)
        ordered = {
            name: order.order_weights(entries[name].reshape(order.schema.data.shape))
            for name, order in self._orders.items()
        }
        if self._is_keyed:
            return self._model.adjoint(ordered, **parameters)
        first, *others = ordered.values()
        return self._model.adjoint(weights if others else first, **parameters)
