"""The exception classes of retrodict, and helpers that format their messages."""

import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import wraps
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")
MAX_LISTED_NAMES = 60  # in a message


class RetrodictError(Exception):
    """Base of every error that a public function raises. `result` is any partial result."""

    result: Any = None


class InputError(RetrodictError, ValueError):
    """An argument has an invalid type or value."""


class ModelError(InputError):
    """The user's model fails at a point where its outputs are required."""


class NoFeasiblePoint(ModelError):
    """The model failed at every point that the search tried."""


# The built-in base comes first, since only its `__new__` can unpickle the subclass.
class StorageError(OSError, InputError):
    """A file or directory cannot be read or written. `errno` is the system's code, if known."""

    def __init__(self, message: str, errno: int | None = None) -> None:
        super().__init__(message)
        self.errno = errno

    def __str__(self) -> str:
        return str(self.args[0])  # and not OSError's "[Errno n] ...", once it has been pickled


class OutOfMemoryError(MemoryError, InputError):
    """A requested size exceeds the available memory."""


class UnexpectedError(RetrodictError, RuntimeError):
    """An exception that nothing handled, which is the `__cause__` of this one."""


class BasisSizeExceeded(RetrodictError):
    """The state basis would exceed its size limit, and another route is available."""


class InsufficientSnapshots(InputError):
    """No surrogate can be built, because the snapshots are constant, too few or too irregular."""


class SolveError(RetrodictError, RuntimeError):
    """A built-in solver did not converge at a point where its solution is required."""


class OscillationError(SolveError):
    """Advection makes a solution oscillate from cell to cell."""


class NotConverged(RetrodictError):
    """The run ended without a trusted answer. `result` holds the partial result."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class NotConvergedOutOfMemory(MemoryError, NotConverged):
    """The run ended because an allocation failed."""

    __init__ = NotConverged.__init__


class InferenceFailure(RetrodictError):
    """A method failed its diagnostics. `invert` tries another method, or reports the message."""


class BudgetExceeded(RetrodictError):
    """The limit `max_solves` or `max_seconds` is reached."""


class Interrupted(BudgetExceeded):
    """The model cannot run for an external reason, such as a lost server or a full disk."""


class Misconfigured(InputError):
    """The model's configuration makes it fail for all parameter values."""


class TimedOut(ModelError):
    """A simulator's run reached the user's `timeout`."""


def translate_exception(error: Exception) -> RetrodictError:
    """Return the `RetrodictError` that corresponds to `error`, which is of another type."""
    description = f"{type(error).__name__}: {error!s:.500}".rstrip(": .")
    # XLA reports a failed allocation as a RuntimeError with this status code.
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in description:
        return OutOfMemoryError(
            f"Out of memory ({description}). Use smaller sizes, fewer workers or more memory."
        )
    if "error calling callback" in description:  # XLA's message holds a whole traceback
        *_, cause = [description, *re.findall(r"^\S*(?:Error|Exception): .*", str(error), re.M)]
        return ModelError(
            f"The model raised inside compiled code ({cause}). Return NaN there instead, to "
            "reject that point: for Diffrax, pass throw=False."
        )
    if isinstance(error, OSError):
        return StorageError(f"A system call failed ({description}).", error.errno)
    return UnexpectedError(f"Unexpected {description}.")


def convert_errors(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Decorate a public `function`, so that any exception leaves it as a `RetrodictError`.

    A warning that the caller turned into an exception passes unchanged. So does the `TypeError`
    of a call that does not match the signature.
    """

    @wraps(function)
    def call_function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        """Return the result of `function`, and translate the exceptions that it raises."""
        try:
            return function(*args, **kwargs)
        except (RetrodictError, Warning):
            raise
        except Exception as error:
            if error.__traceback__ is not None and error.__traceback__.tb_next is None:
                raise  # `function` was never entered
            translated = translate_exception(error)
            for note in getattr(error, "__notes__", ()):
                translated.add_note(note)
            raise translated from error

    return call_function


def format_names(names: Iterable[str]) -> str:
    """Return up to `MAX_LISTED_NAMES` of `names`, quoted and separated by commas; or "none"."""
    names = list(names)
    remainder = len(names) - MAX_LISTED_NAMES
    listed = ", ".join(map(repr, names[:MAX_LISTED_NAMES])) or "none"
    return listed + f" and {remainder:,} more" * (remainder > 0)


def format_suggestion(name: object, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the entry of `valid_names` closest to `name`, or ""."""
    by_lowercase = {option.lower(): option for option in valid_names}
    matches = get_close_matches(str(name).lower(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[matches[0]]!r}?" if matches else ""


def require_choice(label: str, value: object, choices: Iterable[str]) -> None:
    """Raise `InputError`, naming the argument `label`, unless `value` is one of `choices`."""
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        raise InputError(
            f"Unknown {label} {value!r}: choose from "
            f"{format_names(choices)}.{format_suggestion(value, choices)}"
        )
