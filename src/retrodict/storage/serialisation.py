"""Pickling for workers, such that they compute exactly what this process would."""

import io
import pickle
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np

from retrodict.errors import ModelError
from retrodict.numerics.backend import use_double_precision

PICKLING_ERRORS = (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError)
MAX_VIEW_SPAN_BYTES = 2**30  # a view that spans more memory is sent as a contiguous copy


def _compute_extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    """Return the byte offsets of a view's first and highest entries from its lowest entry."""
    axis_spans = [(count - 1) * stride for count, stride in zip(shape, strides, strict=True)]
    return -sum(span for span in axis_spans if span < 0), sum(map(abs, axis_spans))


def _restore_strides(values: np.ndarray, strides: tuple[int, ...]) -> np.ndarray:
    """Return a copy of `values` with the given `strides`."""
    offset, span = _compute_extent(values.shape, strides)
    memory = np.empty(span + values.itemsize, np.uint8)
    view = np.ndarray(values.shape, values.dtype, memory, offset, strides)
    view[...] = values
    return view


@cache
def _get_pickler_class() -> Any:
    """Return the pickler class, which is defined on first use to delay importing cloudpickle."""
    from cloudpickle import Pickler

    class StridePreservingPickler(Pickler):
        """Preserves the strides of views, which affect the round-off of products."""

        def reducer_override(self, value: Any) -> Any:
            """Return how to rebuild `value`, as `__reduce__` does, or `NotImplemented`."""
            is_view = type(value) is np.ndarray and not value.flags.forc
            if is_view and value.dtype.kind in "fc":
                is_too_wide = _compute_extent(value.shape, value.strides)[1] > MAX_VIEW_SPAN_BYTES
                return (
                    NotImplemented
                    if is_too_wide
                    else (_restore_strides, (value.copy(), value.strides))
                )
            if hasattr(
                type(value), "reduce_for_workers"
            ):  # avoids a slow import of `RowBlockMatrix`
                return value.reduce_for_workers()
            return super().reducer_override(value)

    return StridePreservingPickler


def serialise_value(value: Any, shared_objects: Mapping[str, Any] | None = None) -> bytes:
    """Return `value` pickled, including lambdas and closures.

    The values of `shared_objects` are replaced by their keys, for `deserialise_value` to supply.
    """
    buffer, pickler_class = io.BytesIO(), _get_pickler_class()
    if shared_objects:
        names = {id(item): name for name, item in shared_objects.items()}
        pickler_class = type(
            "Omitting", (pickler_class,), {"persistent_id": lambda _, item: names.get(id(item))}
        )
    pickler_class(buffer, protocol=pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


class _Unpickler(pickle.Unpickler):
    """Unpickles in double precision, and resolves references to `shared_objects`."""

    def __init__(self, packed: bytes, shared_objects: Mapping[str, Any]) -> None:
        super().__init__(io.BytesIO(packed))
        self._shared_objects, self._contexts = shared_objects, ExitStack()
        self._has_jax = False

    def load(self) -> Any:
        """Return the unpickled value."""
        with self._contexts:
            self._contexts.enter_context(use_double_precision())
            return super().load()

    def find_class(self, module: str, name: str) -> Any:
        """Return the named global, enabling float64 once JAX is imported so that arrays keep it."""
        attribute = super().find_class(module, name)
        if module.partition(".")[0] in ("jax", "jaxlib") and not self._has_jax:
            self._has_jax = True
            self._contexts.enter_context(use_double_precision())
        return attribute

    def persistent_load(self, name: str) -> Any:
        """Return the shared object `name`."""
        return self._shared_objects[name]


def deserialise_value(packed: bytes, shared_objects: Mapping[str, Any] | None = None) -> Any:
    """Return the value in `packed`, with `shared_objects` substituted for their keys."""
    return _Unpickler(packed, shared_objects or {}).load()


def to_picklable_error(error: BaseException) -> BaseException:
    """Return `error`, or a `ModelError` with its text if it does not survive pickling."""
    try:
        deserialise_value(serialise_value(error))
    except Exception:
        return ModelError(f"A worker raised {type(error).__name__}: {error}")
    return error
