"""The unknowns of a balance law, each as one or more real scalar components."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from retrodict.errors import InputError, format_names, require_choice
from retrodict.fem.arguments import validate_list
from retrodict.models.complex_values import PART_NAMES, validate_complex
from retrodict.numerics.arrays import Array, Floats, Ints, format_entry, validate_finite

KINDS = ("scalar", "vector", "complex", "complex vector")


class ComponentValue(NamedTuple):
    """A pointwise function, or one number each, for the components at `indices`."""

    indices: list[int]  # among the components of all unknowns; real parts precede imaginary ones
    value: Any


@dataclass(frozen=True)
class Unknown:
    """An unknown of `shape`, () or (dimension,), whose first component has the index `offset`."""

    name: str
    shape: tuple[int, ...]
    is_complex: bool
    offset: int

    @property
    def is_real_scalar(self) -> bool:
        return not (self.shape or self.is_complex)

    @cached_property
    def indices(self) -> Ints:
        """The indices of its components, in `shape`; if complex, after an axis for the parts."""
        shape = (2,) * self.is_complex + self.shape
        return np.arange(self.offset, self.offset + prod(shape)).reshape(shape)

    @property
    def indices_by_axis(self) -> list[list[int]]:
        """For each entry of a vector, or for a scalar, the indices of its one or two parts."""
        return self.indices.reshape(1 + self.is_complex, -1).T.tolist()

    @cached_property
    def labels(self) -> list[str]:
        """The name of each component, such as `u[0]` or `p.real`, in the order of the indices."""
        suffixes = [f".{part}" for part in PART_NAMES] if self.is_complex else [""]
        entries = [format_entry(self.name, index) for index in np.ndindex(self.shape)]
        return [entry + suffix for suffix in suffixes for entry in entries]

    def validate_numbers(self, value: Any, name: str) -> Array:
        """Return `value` as a finite array, which may be complex only if the unknown is."""
        return validate_complex(value, name) if self.is_complex else validate_finite(value, name)

    def split_numbers(self, values: Array) -> Floats:
        """Return `values` with a first axis for the parts, of length 1 for a real unknown."""
        return np.array([values.real, values.imag][: 1 + self.is_complex])

    def split_value(self, value: Any, name: str) -> list[ComponentValue]:
        """Return the values that the argument `name` gives to groups of components.

        `value` is a function or a number. For a vector it is a function, 0, or a sequence with an
        entry for each axis, in which None omits that axis.
        """
        if callable(value):
            return [ComponentValue(self.indices.ravel().tolist(), value)]
        entries = self.list_entries(value, name) if self.shape else [value]
        return [
            ComponentValue(indices, entry if callable(entry) else self._split_number(entry, name))
            for indices, entry in zip(self.indices_by_axis, entries, strict=True)
            if entry is not None or not self.shape
        ]

    def list_entries(self, value: Any, name: str) -> Sequence[Any]:
        """Return the entry for each axis in the `value` of a vector."""
        entries = value.tolist() if isinstance(value, np.ndarray) else value
        if np.isscalar(entries) and entries == 0:
            return [0.0] * self.shape[0]
        if not isinstance(entries, list | tuple) or len(entries) != self.shape[0]:
            raise InputError(
                f"{name} is {value!r:.80}, but the vector {self.name!r} needs {self.shape[0]} "
                "components, a function, or 0."
            )
        return entries

    def _split_number(self, value: Any, name: str) -> Floats:
        """Return the one or two parts of the number `value`."""
        if (array := self.validate_numbers(value, name)).ndim:
            raise InputError(f"{name} must be one number or a function, not an array.")
        return self.split_numbers(array)


def parse_unknowns(declaration: Any, dimension: int) -> dict[str, Unknown]:
    """Return the unknowns by name, from names of scalars or from {name: one of `KINDS`}."""
    has_kinds = isinstance(declaration, Mapping)
    names = validate_list(list(declaration) if has_kinds else declaration, str, "unknowns")
    if not names or len(set(names)) < len(names):
        raise InputError(
            f"unknowns must be one or more different names, not {format_names(names)}."
        )
    unknowns, offset = {}, 0
    for name in names:
        kind = declaration[name] if has_kinds else "scalar"
        require_choice(f"kind of the unknown {name!r},", kind, KINDS)
        unknowns[name] = Unknown(name, (dimension,) * ("vector" in kind), "complex" in kind, offset)
        offset += unknowns[name].indices.size
    return unknowns


def split_by_unknown(argument: Any, names: Sequence[str], argument_name: str) -> dict[str, Any]:
    """Return `argument` as a dictionary by unknown. With one unknown, the key is optional."""
    if argument is None:
        return {}
    if len(names) == 1 and not (isinstance(argument, Mapping) and list(argument) == list(names)):
        return {names[0]: argument}
    if not isinstance(argument, Mapping):
        raise InputError(
            f"{argument_name} must be a dictionary by unknown: of {format_names(names)}."
        )
    for name in argument:
        require_choice(f"unknown in {argument_name}", name, names)
    return dict(argument)


def split_complex_constants(constants: Mapping[str, Array]) -> tuple[dict[str, Floats], list[str]]:
    """Return `constants` with the parts of each complex one on a first axis, and their names."""
    names = [name for name, values in constants.items() if np.iscomplexobj(values)]
    parts = {name: np.array([np.real(constants[name]), np.imag(constants[name])]) for name in names}
    return {**constants, **parts}, names
