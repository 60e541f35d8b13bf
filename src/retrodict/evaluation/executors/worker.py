"""The state of a worker, and the messages between it and the caller.

Both are pickled here into bytes, so that a Dask scheduler never loads a model or inspects an item,
and so that a function's exception is never mistaken for a failure of the cluster.
"""

import threading
import traceback
import uuid
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from retrodict._version import __version__
from retrodict.errors import InputError, Misconfigured, ModelError
from retrodict.numerics.backend import use_double_precision
from retrodict.numerics.caches import DropsCaches
from retrodict.storage.serialisation import (
    PICKLING_ERRORS,
    deserialise_value,
    serialise_value,
    to_picklable_error,
)

# Models are not thread-safe, and several runs may share a Dask worker that has several threads.
_WORKER_LOCK = threading.Lock()
CACHE_MISS_REPLY = b""  # the reply of a worker that has not cached the function


class WorkerLost(Exception):
    """A worker ended, or could not be reached, before it replied."""


class WorkerPaused(WorkerLost):
    """A worker temporarily accepts no tasks. The task itself has not failed."""


class WorkerTraceback(Exception):
    """The traceback of an exception that was raised on a worker."""


class WorkerPayload(DropsCaches):
    """A pickled solver, which is unpickled in the process that first uses it."""

    def __init__(self, solver: Any) -> None:
        self._version = __version__
        try:
            self._packed = serialise_value(solver)
        except PICKLING_ERRORS as error:
            raise InputError(
                f"The model cannot be sent to worker processes ({error}). Use workers=1, or "
                "open files and connections inside the model's function."
            ) from None

    @cached_property
    def function_cache(self) -> dict[str, Any]:
        """The latest `CachedFunction`, by its name."""
        return {}

    @cached_property
    def solver(self) -> Any:
        """The solver. Raises if this worker has another version, or cannot load the model."""
        if self._version != __version__:
            raise Misconfigured(
                f"A worker has retrodict {__version__}, and this process has {self._version}. "
                "Install the same versions on both."
            )
        try:
            return deserialise_value(self._packed)
        except Exception as error:
            raise ModelError(
                f"The model could not be loaded on a worker ({type(error).__name__}: {error}). "
                "Workers need the model's code and files, at the same paths."
            ) from error


class CachedFunction:
    """A function that is large or slow to compile, which a worker caches until it gets another."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self.function, self.name = function, uuid.uuid4().hex

    def __call__(self, solver: Any, item: Any) -> Any:
        return self.function(solver, item)


class _Request(NamedTuple):
    """The message that asks a worker for `function(solver, item)`."""

    function: Callable[[Any, Any], Any] | None
    name: str | None  # the function's cache key
    item: Any


def encode_request(
    function: Callable[[Any, Any], Any], item: Any, include_function: bool = False
) -> bytes:
    """Return the message that asks a worker for `function(solver, item)`.

    A `CachedFunction` is sent by name only, unless `include_function` is set.
    """
    if isinstance(function, CachedFunction):
        return serialise_value(
            _Request(function.function if include_function else None, function.name, item)
        )
    return serialise_value(_Request(function, None, item))


def serve_request(payload: WorkerPayload, message: bytes) -> bytes:
    """Run the request in `message` on a worker, and return the pickled result or exception."""
    with _WORKER_LOCK:
        try:
            solver, function_cache = payload.solver, payload.function_cache
            function, name, item = deserialise_value(message)
            if name is not None and name not in function_cache:
                if function is None:
                    return CACHE_MISS_REPLY
                function_cache.clear()
                function_cache[name] = function
            with use_double_precision():
                return serialise_value((function_cache.get(name, function)(solver, item), None))
        except (Exception, KeyboardInterrupt) as error:
            return serialise_value((to_picklable_error(error), traceback.format_exc()))


def decode_reply(reply: bytes) -> Any:
    """Return the function's result in `reply`, or raise its exception."""
    value, traceback_text = deserialise_value(reply)
    if traceback_text is not None:
        raise value from WorkerTraceback(traceback_text)
    return value
