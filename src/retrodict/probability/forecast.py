"""A quantity to predict from the parameters or the state."""

from collections.abc import Callable, Mapping
from copy import copy
from datetime import date
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from retrodict.errors import InputError, format_names, format_suggestion
from retrodict.models.axes import Axes, Coordinate, Dimension
from retrodict.models.base import Signature, hash_source
from retrodict.models.labels import get_labels, order_by_coordinate
from retrodict.models.layout import ArgumentMap, Layout
from retrodict.models.no_data import NoDataArgument, validate_no_data
from retrodict.numerics.arrays import Floats

STATE_ARGUMENT = "state"


class Forecast:
    """A function of any of the parameters by name, and of `state` for a model of equations.

    at: more of its arguments, such as {"time": [1, 10, 100]}. The first that has one number for
    each of the forecast's values is their axis in the result and the report.
    no_data: the value, or the list of values, that `fn` returns where it has no result. "auto"
    recognises the common ones, such as -9999, if they are far from the forecast's other values.
    """

    _maps: Mapping[str, ArgumentMap] = MappingProxyType({})

    def __init__(
        self,
        fn: Callable[..., Any],
        at: Mapping[str, Any] | None = None,
        *,
        no_data: NoDataArgument = "auto",
    ) -> None:
        self.no_data = validate_no_data(no_data)
        self.fn, self._signature = fn, Signature.from_function(fn, "A forecast")
        if not isinstance(at or {}, Mapping):
            raise InputError(f"A forecast's at= must be a dictionary, not {at!r:.80}.")
        try:
            self.at = {
                k: np.array(v) if isinstance(v, list | tuple) else v for k, v in (at or {}).items()
            }
        except ValueError:
            raise InputError("A list in a forecast's `at` has rows of different lengths.") from None
        self.fingerprint = hash_source(fn) + ascii(
            {k: np.asarray(v).tolist() for k, v in self.at.items()}
        )

    def with_maps(self, maps: Mapping[str, ArgumentMap]) -> Self:
        """Return the forecast whose function receives the arrays of `maps` for their parameters."""
        if not (maps or self._maps):
            return self
        forecast = copy(self)
        forecast._maps = maps
        return forecast

    def _accepts_argument(self, name: str) -> bool:
        """Return whether `fn` accepts the keyword argument `name`."""
        required, optional, takes_any = self._signature
        return takes_any or name in required + optional

    def needs_state(self, layout: Layout) -> bool:
        """Return whether `fn` names `state`, and neither `layout` nor `at` supplies it."""
        argument_names = self._signature.required + self._signature.optional
        return (
            STATE_ARGUMENT in argument_names
            and STATE_ARGUMENT not in layout.argument_shapes
            and STATE_ARGUMENT not in self.at
        )

    def validate_arguments(self, name: str, layout: Layout, has_state: bool) -> None:
        """Raise `InputError` if `at` has an invalid key, or `fn` needs an unavailable argument."""
        for key in self.at:
            if key in layout.argument_shapes or not self._accepts_argument(key):
                reason = "is a parameter" if key in layout.argument_shapes else "it does not take"
                raise InputError(f"The forecast {name!r} is given {key!r}, which {reason}.")
        available_names = [*layout.argument_shapes, *self.at, *[STATE_ARGUMENT] * has_state]
        for key in self._signature.required + (STATE_ARGUMENT,) * self.needs_state(layout):
            if key not in available_names:
                raise InputError(
                    f"The forecast {name!r} needs {key!r}, but can be given only "
                    f"{format_names(available_names)}." + format_suggestion(key, available_names)
                )

    def __call__(self, parameters: Mapping[str, Any], state: Floats | None = None) -> Any:
        """Return the function's value, in the order of the `at` axis if labelled by that axis."""
        arguments = {
            name: value for name, value in parameters.items() if self._accepts_argument(name)
        }
        for name in arguments.keys() & self._maps.keys():
            argument_map = self._maps[name]
            flat_array = argument_map.map_values(np.ravel(arguments[name]))
            arguments[name] = flat_array.reshape(argument_map.shape)
        # Copies, since a function may convert its units in place.
        arguments |= {k: v.copy() if hasattr(v, "copy") else v for k, v in self.at.items()}
        value = self.fn(**arguments | ({} if state is None else {STATE_ARGUMENT: state.copy()}))
        if (labels := get_labels(value)) and (axis := self.find_axis(labels.shape)):
            return order_by_coordinate(value, labels, axis[1])
        return value

    def build_axes(self, shape: tuple[int, ...]) -> Axes:
        """Return the axes that the vectors in `at` give to values of `shape`.

        A vector labels the only axis of its length. The first numeric one is that axis's index.
        """
        dimensions, coordinates = list(map(Dimension, shape)), []
        vectors = {name: value for name, value in self.at.items() if _is_varying_vector(value)}
        for name in sorted(vectors, key=lambda name: not _is_numeric(vectors[name])):
            values = vectors[name]
            if shape.count(len(values)) != 1:
                continue
            axis = shape.index(len(values))
            values = np.asarray(values, float) if _is_numeric(values) else values
            if dimensions[axis].labels is None:
                dimensions[axis] = Dimension(len(values), None, values, {"long_name": name})
            coordinates.append(Coordinate(name, (axis,), values))
        return Axes(tuple(dimensions), tuple(coordinates))

    def find_axis(self, shape: tuple[int, ...]) -> tuple[str, Floats] | None:
        """Return the first non-constant numeric vector of `shape` in `at`, with its name."""
        for name, value in self.at.items():
            values = np.asarray(value)
            if (
                values.shape == shape
                and values.ndim == 1
                and values.dtype.kind in "if"
                and np.ptp(values)
            ):
                return name, values.astype(float)
        return None


def _is_varying_vector(value: Any) -> bool:
    """Return whether `value` is a vector of numbers, dates or text that are not all equal."""
    array = np.asarray(value)
    if array.dtype == object and not all(isinstance(item, str | date) for item in array.flat):
        return False
    return (
        array.ndim == 1 and array.dtype.kind not in "cV" and bool((array[1:] != array[:-1]).any())
    )


def _is_numeric(vector: Any) -> bool:
    """Return whether `vector` holds integers or floats."""
    return np.asarray(vector).dtype.kind in "if"
