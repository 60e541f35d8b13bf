"""Conversion between named parameters and one flat vector."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import Any, Protocol, Self

import numpy as np

from retrodict.errors import InputError, format_names, format_suggestion
from retrodict.numerics.arrays import (
    Array,
    Floats,
    Ints,
    concatenate_ranges,
    format_entry,
    validate_finite,
)
from retrodict.numerics.backend import get_backend

MAX_SEPARATE_SCALARS = 100  # more named scalars are stored and shown as one vector


class FixedValues(Mapping[str, Any]):
    """The numbers or arrays of fixed parameters by name, hashed and compared by value."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values = dict(values or {})
        self._array_names = [name for name, value in self._values.items() if np.ndim(value)]
        self._key = frozenset(
            (name, np.shape(value), np.asarray(value, float).tobytes())
            for name, value in self._values.items()
        )

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FixedValues) and self._key == other._key

    def __repr__(self) -> str:
        return repr(self._values)

    def select_values(self, names: Collection[str]) -> "FixedValues":
        """Return the values that have one of `names`."""
        return FixedValues({name: value for name, value in self.items() if name in names})

    def convert_values(self, convert: Callable[[Floats], Array]) -> dict[str, Any]:
        """Return the values by name, with `convert` applied to those that are arrays."""
        return self._values | {name: convert(self._values[name]) for name in self._array_names}


class ArgumentMap(Protocol):
    """A map from a sampled parameter to the array that functions receive under its name."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of that array."""

    def map_values(self, x: Array) -> Array:
        """Return the flat array for the flat parameter `x`. Traceable."""

    def apply_adjoint(self, x: Floats, rows: Floats) -> Floats:
        """Return the gradients in `x`, for `rows` of gradients in the flat array."""


@dataclass(frozen=True)
class Layout:
    """The names and shapes of the sampled parameters, in the order of the flat vector x.

    A function's *arguments* are those parameters and the `fixed` ones. An `auxiliary` one has
    another use, such as in a prior, and reaches a function only if its signature names it. A
    parameter that has one of the `maps` reaches it as that map's array.
    """

    items: tuple[tuple[str, tuple[int, ...]], ...]
    fixed: FixedValues = field(default_factory=FixedValues)
    auxiliary: frozenset[str] = frozenset()
    order: tuple[str, ...] = field(default=(), compare=False)  # of all arguments, if it matters
    maps: tuple[tuple[str, ArgumentMap], ...] = ()

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Return the layout with the names and shapes of `values`."""
        return cls(tuple((name, np.shape(value)) for name, value in values.items()))

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        """Return the layout for which `to_json` returned `stored`."""
        entries = stored if isinstance(stored, Mapping) else {"items": stored}
        fixed = {
            name: value if isinstance(value, int) else np.array(value)[()]
            for name, value in entries.get("fixed", {}).items()
        }
        items = tuple((name, tuple(shape)) for name, shape in entries["items"])
        return cls(items, FixedValues(fixed), frozenset(entries.get("auxiliary", ())))

    def to_json(self) -> Any:
        """Return the [name, shape] pairs; in a dictionary, with any fixed or auxiliary ones."""
        if not (self.fixed or self.auxiliary):
            return self.items
        fixed = self.fixed.convert_values(np.ndarray.tolist)
        return {"items": self.items, "fixed": fixed, "auxiliary": sorted(self.auxiliary)}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(self.items)

    @cached_property
    def argument_layout(self) -> Self:
        """The layout in which each parameter that has a map is that map's array."""
        if not self.maps:
            return self
        shapes = self.shapes | {name: argument_map.shape for name, argument_map in self.maps}
        return replace(self, items=tuple(shapes.items()), maps=())

    @cached_property
    def argument_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the sampled and the fixed parameters, in the order of the prior."""
        shapes = self.argument_layout.shapes | {k: np.shape(v) for k, v in self.fixed.items()}
        return {name: shapes[name] for name in (*self.order, *shapes) if name in shapes}

    def with_maps(self, maps: Mapping[str, ArgumentMap]) -> Self:
        """Return the layout with those of `maps` that belong to its parameters, and no others."""
        selected = tuple(item for item in maps.items() if item[0] in self.shapes)
        return self if selected == self.maps else replace(self, maps=selected)

    def with_auxiliary(self, names: Collection[str]) -> Self:
        """Return the layout in which `names` are auxiliary too."""
        return replace(self, auxiliary=self.auxiliary | frozenset(names))

    def without_auxiliary(self, names: Collection[str]) -> Self:
        """Return the layout in which `names` are not auxiliary."""
        return replace(self, auxiliary=self.auxiliary - frozenset(names))

    def select_arguments(self, named: Collection[str]) -> tuple[str, ...]:
        """Return the arguments for a function whose signature names those in `named`."""
        return tuple(k for k in self.argument_shapes if k in named or k not in self.auxiliary)

    def select_parameters(self, names: Collection[str]) -> Self:
        """Return the layout of the sampled and the fixed parameters among `names` alone."""
        items = tuple(item for item in self.items if item[0] in names)
        maps = tuple(item for item in self.maps if item[0] in names)
        return type(self)(items, self.fixed.select_values(names), order=self.order, maps=maps)

    def get_entries(self, names: Iterable[str]) -> Ints:
        """Return the indices in x of the sampled parameters among `names`, in that order."""
        slices = [self.slices[name] for name in names if name in self.slices]
        return concatenate_ranges([s.start for s in slices], [s.stop - s.start for s in slices])

    @cached_property
    def slices(self) -> dict[str, slice]:
        slices, start = {}, 0
        for name, shape in self.items:
            slices[name] = slice(start, start := start + prod(shape))
        return slices

    @cached_property
    def size(self) -> int:
        return sum(prod(shape) for _, shape in self.items)

    @cached_property
    def labels(self) -> list[str]:
        """One label for each entry of x, such as `k` or `theta[3]`."""
        return list(self._iter_labels())

    def _iter_labels(self) -> Iterator[str]:
        """Return a lazy iterator over `labels`."""
        return (
            format_entry(name, index)
            for name, shape in self.items
            for index in product(*map(range, shape))
        )

    @cached_property
    def _segments(self) -> list[tuple[str, slice, tuple[int, ...]]]:
        return [(name, self.slices[name], shape) for name, shape in self.items]

    def unpack(self, x: Array) -> dict[str, Array]:
        """Return the parameters in `x` by name. Any axes after the first become trailing axes."""
        if x.ndim == 1 and self.has_many_scalars:
            return self._unpack_many_scalars(x)
        return {
            name: x[segment].reshape(shape + x.shape[1:]) if shape else x[segment.start]
            for name, segment, shape in self._segments
        }

    @cached_property
    def scalar_names(self) -> list[str]:
        """The names of the sampled parameters whose shape is ()."""
        return [name for name, shape in self.items if not shape]

    @property
    def has_many_scalars(self) -> bool:
        return len(self.scalar_names) > MAX_SEPARATE_SCALARS

    @cached_property
    def scalar_entries(self) -> Ints:
        """The indices in x of `scalar_names`."""
        return self.get_entries(self.scalar_names)

    @cached_property
    def _array_segments(self) -> list[tuple[str, slice, tuple[int, ...]]]:
        return [segment for segment in self._segments if segment[2]]

    def _unpack_many_scalars(self, x: Array) -> dict[str, Array]:
        """Return `unpack(x)` for a vector. JAX compiles one `unstack` faster than many indices."""
        xp, scalars = get_backend(x).xp, x[self.scalar_entries]
        values: dict[str, Array] = self.shapes.copy()  # which fixes the order
        scalars = scalars if xp is np else xp.unstack(scalars)
        values.update(zip(self.scalar_names, scalars, strict=False))
        return values | {k: x[segment].reshape(shape) for k, segment, shape in self._array_segments}

    def _apply_maps(self, x: Array, names: Collection[str] | None) -> dict[str, Array]:
        """Return the array of each map at `x`, for the parameters among `names` or for all."""
        return {
            name: argument_map.map_values(x[self.slices[name]]).reshape(argument_map.shape)
            for name, argument_map in self.maps
            if names is None or name in names
        }

    def apply_map_adjoints(self, x: Floats, rows: Floats) -> Floats:
        """Return the gradients in `x`, for `rows` of gradients in `argument_layout`'s vector."""
        if not self.maps:
            return rows
        blocks = {name: rows[..., entries] for name, entries in self.argument_layout.slices.items()}
        for name, argument_map in self.maps:
            blocks[name] = argument_map.apply_adjoint(x[self.slices[name]], blocks[name])
        return np.concatenate(list(blocks.values()), axis=-1)

    def unpack_arguments(self, x: Array, names: Collection[str]) -> dict[str, Array]:
        """Return the arguments `names` at `x`, shape (dim,). Traceable."""
        values = self.unpack(x) | self.fixed.convert_values(get_backend(x).xp.asarray)
        values |= self._apply_maps(x, names)
        return {name: values[name] for name in names}

    def build_arguments(self, x: Floats, names: Collection[str] | None = None) -> dict[str, Any]:
        """Return the arguments `names`, by default all, as copies that a function may modify."""
        if len(self.scalar_names) < len(self.items):
            values = self.unpack(x.copy()) | self._apply_maps(x, names)
        else:
            values = dict(zip(self.scalar_names, x, strict=False))
        if not self.fixed and (names is None or len(names) == len(values)):
            return values
        values |= self.fixed.convert_values(np.array)
        return {name: values[name] for name in (self.argument_shapes if names is None else names)}

    def unpack_rows(self, x: Floats) -> dict[str, Floats]:
        """Return the parameters by name from `x`, shape (count, dim), each with a leading axis."""
        return {
            name: x[:, segment].reshape(len(x), *shape) for name, segment, shape in self._segments
        }

    def pack(self, values: Mapping[str, Any], description: str, is_batch: bool = False) -> Floats:
        """Validate a user's `values` and return them as the vector x.

        With `is_batch`, each value has a leading axis and the result has shape (count, dim).
        `description` identifies `values` in error messages.
        """
        self.require_names(values, description)
        columns = []
        for name, shape in self.items:
            value = validate_finite(values[name], f"{description}[{name!r}]")
            if value.shape[is_batch:] != shape or value.ndim < is_batch:
                expected = f"a list of values of shape {shape}" if is_batch else f"shape {shape}"
                raise InputError(
                    f"In {description}, {name!r} has shape {value.shape}, not {expected}."
                )
            columns.append(value.reshape(*value.shape[:is_batch], -1))
        if len({column.shape[:-1] for column in columns}) > 1:
            raise InputError(f"In {description}, the parameters have different numbers of values.")
        return np.concatenate(columns, axis=-1) if columns else np.empty(0)

    def require_names(self, values: Mapping[str, Any], description: str) -> None:
        """Raise `InputError` unless the keys of `values` are exactly the parameter names."""
        if isinstance(values, Mapping) and values.keys() == self.shapes.keys():
            return
        expected_names = format_names(self.shapes)
        if not isinstance(values, Mapping):
            raise InputError(f"{description} must be a dictionary with the keys {expected_names}.")
        for name in values:
            if name in self.fixed:
                raise InputError(f"{description} names {name!r}, which is fixed. Leave it out.")
            if name not in self.shapes:
                raise InputError(
                    f"{description} names {name!r}, but the parameters are {expected_names}."
                    + format_suggestion(name, self.shapes)
                )
        if missing := [name for name in self.shapes if name not in values]:
            raise InputError(f"{description} has no value for {format_names(missing)}.")

    def format_point(self, x: Floats) -> str:
        """Return the first eight entries of `x` as `name=value` text for a message."""
        entries = [
            f"{label}={value:.6g}" for label, value in zip(self._iter_labels(), x[:8], strict=False)
        ]
        return ", ".join(entries) + (", ..." if self.size > 8 else "")


def validate_names(names: Collection[Any], kind: str) -> None:
    """Raise `InputError` if any of `names` cannot name a variable in a result file."""
    for name in names:
        if not isinstance(name, str) or name in ("", ".") or "/" in name or not name.isprintable():
            raise InputError(f"The {kind} name {name!r} must be printable text without '/'.")
        stem, _, number = name.rpartition("_dim_")
        if name in ("chain", "draw") or (number.isdigit() and stem in names):
            raise InputError(f"Rename the {kind} {name!r}: an axis of the result has that name.")
