"""A function in a user's Python file, named as "file.py:name"."""

import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.errors import InputError, ModelError, RetrodictError, format_names, format_suggestion
from retrodict.numerics.caches import DropsCaches
from retrodict.tabular.dates import is_date


def _describe_exception(error: BaseException, path: Path) -> str:
    """Return the type and message of `error`, with its innermost line in the file `path`."""
    lines = [
        n
        for frame, n in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename == str(path)
    ]
    location = f"{path}, line {lines[-1]}" if lines else path
    return f"{location} raised {type(error).__name__}: {error}"


def import_function(reference: str, directory: Path) -> Any:
    """Return the callable that `reference`, as "file.py:name", names within `directory`.

    The file runs as a module, with its directory on `sys.path` so that it can import its siblings.
    """
    file, _, name = reference.rpartition(":")
    if not (file and name.isidentifier()):
        raise InputError(f'{reference!r} must be a file and a name in it, as in "model.py:heads".')
    path = (directory / file).resolve()
    spec = importlib.util.spec_from_file_location(f"_retrodict_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{path} does not exist, or is no Python file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        # Cached bytecode has a timestamp resolution of one second, which could hide an edit.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(_describe_exception(error, path)) from None
    if not callable(function := getattr(module, name, None)):
        defined_names = [
            key
            for key, value in vars(module).items()
            if getattr(value, "__module__", "") == spec.name
        ]
        raise InputError(
            f"{path} has no function {name!r}, only "
            f"{format_names(defined_names)}.{format_suggestion(name, defined_names)}"
        )
    return function


class Function(DropsCaches):
    """A user's function with the `bound` arguments supplied. Each worker process imports it."""

    def __init__(
        self, reference: str, directory: Path, bound: Mapping[str, Any] | None = None
    ) -> None:
        self._reference, self._directory, self.bound = (
            reference,
            directory.resolve(),
            dict(bound or {}),
        )

    @cached_property
    def func(self) -> Any:
        """The imported function."""
        return import_function(self._reference, self._directory)

    @property
    def __signature__(self) -> inspect.Signature:
        signature = inspect.signature(self.func)
        unbound = [p for name, p in signature.parameters.items() if name not in self.bound]
        return signature.replace(parameters=unbound)

    def __call__(self, /, *arguments: Any, **parameters: Any) -> Any:
        # Copies, since a model that converts its units in place would do so at every call.
        bound = {k: v.copy() if hasattr(v, "copy") else v for k, v in self.bound.items()}
        function = self.func
        try:
            return function(*arguments, **bound, **parameters)
        except Exception as error:
            if isinstance(error, RetrodictError) or type(error).__module__.startswith("jax"):
                raise  # the caller explains these
            path = (self._directory / self._reference.rpartition(":")[0]).resolve()
            raise ModelError(
                _describe_exception(error, path) + self._format_advice(error)
            ) from error

    def _format_advice(self, error: Exception) -> str:
        """Return advice if `error` suggests that the function mishandles a table's columns."""
        columns = {k: v for k, v in self.bound.items() if isinstance(v, np.ndarray)}
        for name, column in columns.items():
            if isinstance(error, TypeError) and column.dtype.kind == "U" and is_date(column[0]):
                return (
                    f". Its input {name!r} is text. For days since a date, write "
                    f'inputs = {{ {name} = {{ column = "its heading", since = 2024-03-31 }} }}.'
                )
        if columns and re.search("Python scalars|truth value of an array", str(error)):
            return (
                ". It gets each input as a whole column, so use numpy in place of math, and "
                "np.where in place of `if`."
            )
        return ""
