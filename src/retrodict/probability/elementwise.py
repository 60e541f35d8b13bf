"""The base of the priors whose entries are independent: arguments, parents and bounds."""

import sys
from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from math import inf, prod
from typing import Any, ClassVar, Self

import numpy as np

from retrodict.errors import InputError
from retrodict.models.labels import align_values, get_labels
from retrodict.numerics.arrays import (
    Array,
    Floats,
    format_entry,
    require_all,
    validate_finite,
    validate_integer,
    validate_positive,
)
from retrodict.numerics.truncated_normal import FAR_BOUND, TruncatedNormal
from retrodict.probability.priors import (
    MAX_PARAMETERS,
    Fixed,
    Prior,
    format_argument,
    require_positive_parent,
)

MAX_STACKED_SIZE = 256  # above it, a call for each parameter costs less than gathering its entries
MAX_FLOAT = sys.float_info.max
_NUMBER_TYPES = (float, int, np.float64)


class ElementwisePrior(Prior):
    """Independent entries, each of whose arguments is an array or the name of a parent."""

    ARGUMENT_NAMES: ClassVar[tuple[str, ...]]
    POSITIVE_NAMES: ClassVar[tuple[str, ...]] = ()
    OPTIONAL_NAMES: ClassVar[tuple[str, ...]] = ()
    size: Any
    _shape: tuple[int, ...]
    # The range of each argument that is a parent, after `bind_parents`.
    _parent_ranges: dict[str, tuple[Floats, Floats]]
    _parent_names: dict[str, str]  # the parent of each argument that names one

    def __post_init__(self) -> None:
        numbers, parent_names = dict[str, Any](), dict[str, str]()
        for name, value in self._given_arguments.items():
            (parent_names if isinstance(value, str) else numbers)[name] = value
        vars(self)["_parent_names"] = parent_names
        is_scalar = self.size is None or (isinstance(self.size, tuple) and not self.size)
        if is_scalar and self._is_valid_scalar(numbers):
            scalars = {name: np.float64(value) for name, value in numbers.items()}
            vars(self).update(scalars, _shape=(), _parent_ranges={})
        else:
            self._validate_arguments()

    def _is_valid_scalar(self, numbers: Mapping[str, Any]) -> bool:
        """Return whether the arguments `numbers` are scalars that need no further validation.

        `_validate_arguments` takes fifty times as long, and a problem may have 100,000 priors.
        """
        for name, value in numbers.items():
            minimum = 0 if name in self.POSITIVE_NAMES else -MAX_FLOAT
            if type(value) not in _NUMBER_TYPES or not minimum < value < MAX_FLOAT:
                return False
        return bool(float(numbers.get("low", -inf)) < float(numbers.get("high", inf)))

    def _validate_arguments(self) -> None:
        """Replace the numeric arguments by validated arrays of the prior's shape."""
        arrays, reference_name = {}, None
        for name, value in self._given_arguments.items():
            if not isinstance(value, str):
                description = f"{self._title}'s {name}"
                if reference_name is not None:
                    reference = getattr(self, reference_name)
                    value = align_values(value, reference, description, f"its {reference_name}")
                reference_name = reference_name or (name if get_labels(value) else None)
                arrays[name] = self._validate_argument(name, value, description)
        shape = self._broadcast_shapes({name: array.shape for name, array in arrays.items()})
        self.record_axes(shape, *self._given_arguments.values())
        arrays = {name: np.broadcast_to(array, shape) for name, array in arrays.items()}
        vars(self).update(arrays, _shape=shape, _parent_ranges={})
        if {"low", "high"} <= arrays.keys():
            low, high = arrays["low"], arrays["high"]
            for index in map(tuple, np.argwhere(low >= high)[:1]):
                raise InputError(
                    f"{self._title} has an empty range: {format_entry('low', index)} is "
                    f"{low[index]:g}, which is not below {format_entry('high', index)}, "
                    f"{high[index]:g}."
                )

    @property
    def _title(self) -> str:
        """The prior's name in messages."""
        return type(self).__name__

    @property
    def _given_arguments(self) -> dict[str, Any]:
        """The arguments by name, without those that are optional and absent."""
        attributes = vars(self)
        return {
            name: attributes[name]
            for name in self.ARGUMENT_NAMES
            if attributes[name] is not None or name not in self.OPTIONAL_NAMES
        }

    @cached_property
    def _values(self) -> dict[str, Array]:
        """The flat numeric arguments; after `condition`, also the values of the parents."""
        return {k: v.ravel() for k, v in self._given_arguments.items() if not isinstance(v, str)}

    def _validate_argument(self, name: str, value: Any, description: str) -> Floats:
        """Return the numeric argument `name` as an array."""
        validate = validate_positive if name in self.POSITIVE_NAMES else validate_finite
        return validate(value, description)

    def _broadcast_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
        """Return the shape of the prior, given the `shapes` of its arguments and any `size`."""
        size = None
        if self.size is not None:
            lengths = self.size if isinstance(self.size, tuple | list) else [self.size]
            size = tuple(validate_integer(n, f"{self._title}'s size") for n in lengths)
        try:
            shape = np.broadcast_shapes(*shapes.values())
            is_valid = size is None or np.broadcast_shapes(shape, size) == size
        except ValueError:
            is_valid = False
        if not is_valid:
            descriptions = [f"{name} has shape {shape}" for name, shape in shapes.items()]
            descriptions += [f"size is {self.size}"] * (size is not None)
            raise InputError(f"In {self._title}, {' and '.join(descriptions)}: they do not match.")
        shape = shape if size is None else size
        if size is not None and prod(size) > MAX_PARAMETERS:
            raise InputError(
                f"{self._title}'s size is {prod(size):,}, and the limit is {MAX_PARAMETERS:,}."
            )
        return shape

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def arguments(self) -> dict[str, Floats]:
        return {k: v for k, v in self._given_arguments.items() if not isinstance(v, str)}

    @property
    def kind(self) -> str:
        names = [k for k in self._given_arguments if k not in self.ARGUMENT_NAMES[:2]]
        names += [f"{name}={parent!r}" for name, parent in self._parent_names.items()]
        return " ".join([self._title, *names])

    @property
    def parents(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._parent_names.values())) if self._parent_names else ()

    @property
    def stack_key(self) -> Hashable | None:
        if prod(self.shape) > (1 if self._parent_names else MAX_STACKED_SIZE):
            return None
        return type(self), *self._given_arguments, *self._parent_names.items()

    def stack_priors(self, priors: Sequence[Prior]) -> Self:
        arrays = {}
        for name in self._values:
            values = [getattr(prior, name) for prior in priors]
            has_arrays = any(value.ndim for value in values)
            arrays[name] = np.concatenate(values, axis=None) if has_arrays else np.array(values)
        size = sum(prod(prior.shape) for prior in priors)
        return replace(self, size=size, **arrays)  # type: ignore[call-arg]

    def _get_range(self, name: str, default: float) -> tuple[Any, Any]:
        """Return the least and the greatest value of the argument `name`, or else `default`."""
        return self._parent_ranges.get(name) or (self._values.get(name, default),) * 2

    @property
    def support(self) -> tuple[Floats | float, Floats | float]:
        low = self._get_range("low", -np.inf)[0]
        return np.maximum(low, 0) if self.logarithmic else low, self._get_range("high", np.inf)[1]

    def bind_parents(self, parents: Mapping[str, Prior]) -> Prior:
        named = {name: parents[parent] for name, parent in self._parent_names.items()}
        shapes = dict.fromkeys(self._values, self.shape)
        shapes |= {f"{k}={self._parent_names[k]!r}": prior.shape for k, prior in named.items()}
        shape = self._broadcast_shapes(shapes)
        changes = {name: p.value for name, p in named.items() if isinstance(p, Fixed)}
        bound = replace(self, size=shape, **changes)  # type: ignore[call-arg]
        for name, parent_name in bound._parent_names.items():
            parent = named[name]
            if name in self.POSITIVE_NAMES:
                require_positive_parent(parent_name, parent, f"{self._title}'s {name}")
            low, high = (
                np.broadcast_to(np.resize(end, parent.shape), shape).ravel()
                for end in parent.support
            )
            bound._parent_ranges[name] = low, high
        bound._require_ordered_bounds(named)
        return bound

    def _require_ordered_bounds(self, named: Mapping[str, Prior]) -> None:
        """Raise `InputError` if `low` can exceed `high`. `named` has the arguments' parents."""
        low, high = self._parent_names.get("low"), self._parent_names.get("high")
        is_ordered = bool(
            np.all(self._get_range("low", -np.inf)[1] <= self._get_range("high", np.inf)[0])
        )
        if low and high and not is_ordered:  # one may be the bound of the other's prior
            is_ordered = any(
                isinstance(prior := named[name], ElementwisePrior)
                and prior._parent_names.get(other_name) == other_parent
                for name, other_name, other_parent in [("high", "low", low), ("low", "high", high)]
            )
        if not is_ordered:
            raise InputError(
                f"{self!r} has an empty range for some values of {low or high!r}. Bound the "
                "priors so that low cannot exceed high."
            )

    def condition(self, values: Mapping[str, Array]) -> Self:
        conditioned = copy(self)
        parent_values = {name: values[parent] for name, parent in self._parent_names.items()}
        vars(conditioned)["_values"] = self._values | parent_values
        return conditioned

    @abstractmethod
    def _compute_argument_derivatives(self, z: Array, x: Array) -> dict[str, Array]:
        """Return by argument the derivative of `x` at fixed `z`."""

    def compute_parent_derivatives(self, z: Array, x: Array) -> dict[str, Array]:
        derivatives = self._compute_argument_derivatives(z, x)
        return {
            parent: sum(derivatives[k] for k, name in self._parent_names.items() if name == parent)
            for parent in self.parents
        }

    def __repr__(self) -> str:
        descriptions = [f"{k}={format_argument(v)}" for k, v in self._given_arguments.items()]
        descriptions += [f"size={self.size}"] * (self.size is not None and not self.arguments)
        return f"{self._title}({', '.join(descriptions)})"


class TruncatablePrior(ElementwisePrior):
    """A prior whose natural coordinate is normal, and restricted to any `low` and `high`."""

    low: Any
    high: Any

    OPTIONAL_NAMES = ("low", "high")

    def _is_valid_scalar(self, numbers: Mapping[str, Any]) -> bool:
        if not super()._is_valid_scalar(numbers):
            return False
        centre = numbers.get(self.ARGUMENT_NAMES[0])
        return centre is None or numbers.get("low", -inf) <= centre <= numbers.get("high", inf)

    def _validate_arguments(self) -> None:
        super()._validate_arguments()
        if self.is_truncated and not self.parents:
            normal = self._truncation
            distance = np.maximum(normal.a, -normal.b).reshape(self.shape)
            rule = f"at most {FAR_BOUND / 100:,.0f} standard deviations are supported"
            name = f"{self._title}'s distance to its range"
            require_all(distance <= FAR_BOUND / 100, distance, name, rule)

    def _validate_argument(self, name: str, value: Any, description: str) -> Floats:
        if name not in ("low", "high"):
            return super()._validate_argument(name, value, description)
        absent = np.inf if name == "high" else -np.inf
        try:
            absent_mask = np.asarray(value, float) == absent
        except (TypeError, ValueError):
            return validate_finite(value, description)
        bound = validate_finite(np.where(absent_mask, 1, value), description)
        if self.logarithmic:
            valid_mask = bound >= 0 if name == "low" else bound > 0
            require_all(valid_mask, bound, description, "the parameter is positive")
        return np.where(absent_mask, absent, bound)

    @property
    def is_truncated(self) -> bool:
        return self.low is not None or self.high is not None

    @property
    def is_affine(self) -> bool:
        return not (self.parents or self.is_truncated)

    @abstractmethod
    def _build_truncation(self) -> TruncatedNormal:
        """Return the distribution of the natural coordinate."""

    @cached_property
    def _truncation(self) -> TruncatedNormal:
        """`_build_truncation()` for a prior without parents."""
        with np.errstate(all="ignore"):
            return self._build_truncation()

    def _get_truncation(self) -> TruncatedNormal:
        """Return `_build_truncation()`, which is stored unless it depends on parents."""
        return self._build_truncation() if self._parent_names else self._truncation

    def _get_bounds(self) -> tuple[Array, Array]:
        """Return the values of `low` and `high`, infinite where they are absent."""
        return self._values.get("low", -np.inf), self._values.get("high", np.inf)
