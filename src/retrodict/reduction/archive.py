"""The file format of all reduced models: one NumPy zip of arrays, with a JSON header.

A file contains no code. It stores each function's values at probe points, which identify that
function among those supplied at load time. Unlike a hash of its source, they reveal a changed
constant.
"""

import json
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from retrodict.errors import InputError, convert_errors
from retrodict.models.base import hash_source
from retrodict.models.layout import Layout
from retrodict.models.pde.experiments.observation import StackedObservation
from retrodict.models.pde.physics import (
    Observation,
    Physics,
    copy_complex_outputs,
    get_function_name,
)
from retrodict.numerics.arrays import Floats
from retrodict.numerics.backend import use_double_precision
from retrodict.storage.files import require_format, write_atomically

FORMAT_VERSION = 1
CORRUPTION_ERRORS = (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError)

# The stored key of each field, by the field's name. The keys belong to the file format, and stay
# the same when a field is renamed.
KeyTable = Mapping[str, str]
# For each stored kind of named tuple in a tree: its class and its keys. A tuple is stored as the
# first kind of its class that omits only fields that are None.
TreeTables = Mapping[str, tuple[Any, KeyTable]]
Wrapper = TypeVar("Wrapper")
Functions = Sequence[Callable[..., Any]]


def _describe_function(wrapper: Any) -> dict[str, Any]:
    """Return the header entry of a `Physics`, an `Observation` or a `RestrictedFunction`."""
    entry = {
        "name": get_function_name(wrapper.fn),
        "sha256": hash_source(wrapper.fn),
        "shared": wrapper.shared,
    }
    if isinstance(wrapper.fn, StackedObservation):
        entry["experiments"] = wrapper.fn.describe_parts()
    if isinstance(wrapper, Physics):
        entry["inputs"] = wrapper.inputs.items
        entry |= {"complex_inputs": wrapper.complex_inputs} if wrapper.complex_inputs else {}
    if isinstance(wrapper, Physics | Observation) and wrapper.is_complex:
        entry["complex"] = True
    return entry


def build_wrapper_factory(
    entry: Mapping[str, Any],
    layout: Layout,
    varying_count: int = 0,
    component_count: int = 0,
    state_count: int = 0,
) -> Callable[..., Any]:
    """Return a callable that wraps a function as the `Physics` or `Observation` of `entry`.

    The counts of varying inputs, components and state inputs apply only to a `Physics`.
    """
    shared, is_complex = tuple(entry["shared"]), entry.get("complex", False)
    if "inputs" not in entry:
        return lambda fn: Observation(fn, shared, layout, is_complex)
    inputs, complex_inputs = (
        Layout.from_json(entry["inputs"]),
        tuple(entry.get("complex_inputs", ())),
    )
    return lambda fn: Physics(
        fn,
        inputs,
        varying_count,
        component_count,
        shared,
        layout,
        state_count,
        complex_inputs,
        is_complex,
    )


@dataclass
class ArchiveWriter:
    """Collects the header and the arrays of a file, or of one section of it.

    With `lists_arrays`, the header maps the key of each field to the full key of its array.
    """

    lists_arrays: bool
    header: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, Any] = field(default_factory=dict)
    prefix: str = ""  # of the keys of this section's arrays

    def add_array(self, key: str, array: Any) -> str:
        """Add `array` under `key` in this section, and return its full key."""
        self.arrays[self.prefix + key] = array
        return self.prefix + key

    def add_fields(self, owner: Any, keys: KeyTable, prefix: str = "") -> None:
        """Add the arrays that are attributes of `owner`, each under `prefix` and its key."""
        for name, key in keys.items():
            full_key = self.add_array(prefix + key, getattr(owner, name))
            if self.lists_arrays:
                self.header[prefix + key] = full_key

    def add_tree(self, key: str, value: Any, tables: TreeTables) -> Any:
        """Add the leaves of the nested tuples in `value`, and return their tree for the header.

        The key of a leaf is its dotted path, which starts with `key`.
        """
        if not isinstance(value, tuple):
            return self.add_array(key, value)
        for kind, (cls, keys) in tables.items():
            omitted_names = set(cls._fields) - keys.keys()
            if type(value) is cls and all(getattr(value, name) is None for name in omitted_names):
                return {"kind": kind} | {
                    child_key: self.add_tree(f"{key}.{child_key}", getattr(value, name), tables)
                    for name, child_key in keys.items()
                }
        return [self.add_tree(f"{key}.{i}", child, tables) for i, child in enumerate(value)]

    def add_function(
        self, key: str, wrapper: Wrapper, probe_function: Callable[[Wrapper], Floats]
    ) -> dict[str, Any]:
        """Add `probe_function(wrapper)` under `key`, and return the header entry of `wrapper`."""
        with use_double_precision():
            self.add_array(key, probe_function(wrapper))
        return _describe_function(wrapper)

    def add_section(self, key: str) -> Self:
        """Return the writer of a nested section, whose header is this one's entry `key`."""
        self.header[key] = {}
        return replace(self, header=self.header[key], prefix=f"{self.prefix}{key}.")

    @convert_errors
    def write_file(self, path: Path) -> None:
        """Write the header, with the format version added, and the arrays to `path` atomically."""
        text = json.dumps({"format_version": FORMAT_VERSION, **self.header})
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, header=text, allow_pickle=False, **self.arrays)


class ArchiveReader(NamedTuple):
    """A file's contents, and the functions among which the model's functions are searched."""

    header: Mapping[str, Any]
    arrays: Mapping[str, Any]
    user_functions: Functions
    built_in_functions: Functions
    prefix: str = ""  # of the keys of this section's arrays

    @property
    def layout(self) -> Layout:
        """The layout of the model's parameters."""
        return Layout.from_json(self.header["parameters"])

    def read_fields(self, keys: KeyTable, prefix: str = "") -> dict[str, Any]:
        """Return by field name the arrays that `add_fields` stored for `keys` and `prefix`."""
        return {name: self.arrays[self.prefix + prefix + key] for name, key in keys.items()}

    def read_tree(self, tree: Any, tables: TreeTables) -> Any:
        """Return the nested tuples for which `add_tree` with `tables` returned `tree`."""
        if isinstance(tree, str):
            return self.arrays[tree]
        if isinstance(tree, list):
            return tuple(self.read_tree(child, tables) for child in tree)
        cls, keys = tables[tree["kind"]]
        return cls(**{name: self.read_tree(tree[key], tables) for name, key in keys.items()})

    def open_section(self, key: str) -> "ArchiveReader | None":
        """Return the reader of the nested section `key`, or None if there is none.

        A section inherits the header entries that it does not have, other than `key`.
        """
        if (section := self.header.get(key)) is None:
            return None
        header = {**self.header, key: None, **section}
        return self._replace(header=header, prefix=f"{self.prefix}{key}.")

    def find_function(
        self,
        entry: Mapping[str, Any],
        key: str,
        wrap_function: Callable[[Callable[..., Any]], Wrapper],
        probe_function: Callable[[Wrapper], Floats],
    ) -> Wrapper:
        """Return the wrapped function for which `probe_function` gives the array under `key`.

        The candidates are the user's functions or, if there are none, the built-in functions
        with the name in the header `entry`. Raise `InputError` if none matches.
        """
        name, expected = entry["name"], self.arrays[key]
        if name == copy_complex_outputs.__name__:
            return wrap_function(copy_complex_outputs)
        atol = 1e-11 * np.abs(expected[np.isfinite(expected)]).max(initial=0)
        # Two functions may agree wherever they are probed, so the one of that name comes first.
        candidates = sorted(self.user_functions, key=lambda fn: get_function_name(fn) != name)
        if "experiments" in entry:
            candidates = [*StackedObservation.iter_candidates(entry["experiments"], candidates)]
        for fn in candidates or [
            fn for fn in self.built_in_functions if get_function_name(fn) == name
        ]:
            try:
                with use_double_precision():
                    values = probe_function(wrapper := wrap_function(fn))
            except InputError:  # the function has a different signature
                continue
            if values.shape == expected.shape and np.allclose(values, expected, 1e-9, atol, True):
                return wrapper
        if not self.user_functions:
            raise InputError(
                f"A saved model holds no code. Pass its function {name!r}: "
                f"rd.load(path, physics={name})."
            )
        is_unchanged = entry["sha256"] in {hash_source(fn) or None for fn in self.user_functions}
        raise InputError(
            f"No function in physics= gives the values that {name!r} gave when it was saved. "
            + "Its source is the same, so a constant that it reads has changed. " * is_unchanged
            + "Pass the original, or build the reduced model again."
        )


@contextmanager
def open_archive(
    path: Path, user_functions: Functions, built_in_functions: Functions
) -> Iterator[ArchiveReader]:
    """Yield the reader of the archive at `path`.

    A missing key or a wrong shape inside the block raises an `InputError` about the file.
    """
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
        header = json.loads(str(arrays["header"]))
        require_format(path, header.get("format_version"), FORMAT_VERSION)
        yield ArchiveReader(header, arrays, user_functions, built_in_functions)
    except InputError:
        raise
    except (*CORRUPTION_ERRORS, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a whole reduced model: {error!r}.") from None
