"""Inspection of a user's functions, and normalisation of a call's arguments."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from retrodict.errors import InputError
from retrodict.models.base import Signature


def list_argument_names(fn: Any, description: str = "A pointwise function") -> tuple[str, ...]:
    """Return the names of the arguments of `fn`. `description` identifies it in errors."""
    signature = Signature.from_function(fn, description)
    return signature.required + signature.optional


def as_list(value: Any) -> list[Any]:
    """Return a list or tuple as a list, and any other `value` as a list of one item."""
    return list(value) if isinstance(value, list | tuple) else [value]


def copy_arguments(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a call's arguments that the caller's later changes do not affect."""
    return {name: _copy_containers(value) for name, value in values.items()}


def _copy_containers(value: Any) -> Any:
    """Return `value` with its dictionaries, lists and arrays copied recursively."""
    if type(value) is dict:
        return copy_arguments(value)
    if type(value) is list:
        return [_copy_containers(item) for item in value]
    return value.copy() if type(value) is np.ndarray else value


def validate_list(value: Any, item_type: type, name: str, *other_types: type) -> list[Any]:
    """Return one item or several as a list, checking that each has one of the given types."""
    items = as_list(value)
    for item in items:
        if not isinstance(item, (item_type, *other_types)):
            raise InputError(
                f"{name} must be a list of {item_type.__name__}, but holds {item!r:.80}."
            )
    return items
