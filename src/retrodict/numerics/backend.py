"""Array functions that dispatch to NumPy or to JAX, which is imported only when it is needed."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import scipy.special

from retrodict.numerics.arrays import Array

T = TypeVar("T")
# "cpu" or "accelerator" while this module sets the default device of JAX.
_device_choice = ContextVar[str | None]("device_choice", default=None)


class Backend(NamedTuple):
    """The array module, special functions and while loop for one array type."""

    xp: ModuleType
    special: ModuleType
    while_loop: Callable[[Callable[[Any], Any], Callable[[Any], Any], Any], Any]


def _run_while_loop(condition: Callable[[T], Any], body: Callable[[T], T], state: T) -> T:
    """Return the final state of a Python loop with the semantics of `jax.lax.while_loop`."""
    while condition(state):
        state = body(state)
    return state


_NUMPY = Backend(np, scipy.special, _run_while_loop)


def get_backend(array: Array) -> Backend:
    """Return the NumPy backend for a NumPy array or scalar, and the JAX backend otherwise."""
    if isinstance(array, np.ndarray | np.generic):
        return _NUMPY
    import jax.numpy
    import jax.scipy.special

    return Backend(jax.numpy, jax.scipy.special, jax.lax.while_loop)


def is_device_array(array: Any) -> bool:
    """Return whether `array` is a JAX array, without importing JAX."""
    return "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array)


def broadcast_floats(*values: Any) -> list[Array]:
    """Return `values` as float arrays of one shape: JAX's if any value is, and else NumPy's."""
    jax = sys.modules.get("jax")
    has_jax_array = jax and any(isinstance(value, jax.Array) for value in values)
    xp = jax.numpy if jax and has_jax_array else np
    return list(xp.broadcast_arrays(*(xp.asarray(value, float) for value in values)))


def select_fields(condition: Array, new: Any, old: Any) -> Any:
    """Return a named tuple with the values of `new` where `condition` holds, else of `old`."""
    xp = get_backend(condition).xp
    fields = (
        xp.where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)
        for a, b in zip(new, old, strict=True)
    )
    return type(old)(*fields)


def _map_arrays(function: Callable[..., Array], *trees: Any) -> Any:
    """Return `function` of corresponding arrays in `trees`, which are equally nested tuples."""
    if not isinstance(first := trees[0], tuple):
        return function(*trees)
    items = [_map_arrays(function, *branches) for branches in zip(*trees, strict=True)]
    return tuple(items) if type(first) is tuple else type(first)(*items)


def update_rows(
    mask: Array, function: Callable[..., T], arguments: tuple[Any, ...], defaults: T
) -> T:
    """Return `function(*arguments)` in the rows where `mask` holds, and `defaults` in the others.

    Arguments and results are arrays with one row for each entry of `mask`, or tuples of them. On
    NumPy `function` receives only the selected rows. On JAX it receives all, if any is selected.
    """
    if get_backend(mask) is not _NUMPY:
        return _update_traced_rows(mask, function, arguments, defaults)
    if (selected_count := np.count_nonzero(mask)) == len(mask):
        return function(*arguments)
    if not selected_count:
        return defaults
    rows = np.flatnonzero(mask)

    def scatter_rows(default: Array, values: Array) -> Array:
        """Return a copy of `default` with `values` at `rows`."""
        merged = default.copy()
        merged[rows] = values
        return merged

    results = function(*_map_arrays(lambda array: array[rows], arguments))
    return _map_arrays(scatter_rows, defaults, results)


def _update_traced_rows(
    mask: Array, function: Callable[..., T], arguments: tuple[Any, ...], defaults: T
) -> T:
    """Return `update_rows` for JAX arrays."""
    import jax

    def select_rows(default: Array, values: Array) -> Array:
        """Return `values` in the rows of `mask`, and `default` in the others."""
        row_mask = mask.reshape(-1, *(1,) * (default.ndim - 1))
        return jax.numpy.where(row_mask, values, default).astype(default.dtype)

    return jax.lax.cond(
        mask.any(),
        lambda: _map_arrays(select_rows, defaults, function(*arguments)),
        lambda: defaults,
    )


@cache
def _has_device_plugin() -> bool:
    """Return whether JAX has a plug-in for an accelerator, without starting its backends."""
    return find_spec("jax_plugins") is not None


def _has_implicit_accelerator() -> bool:
    """Return whether JAX defaults to an accelerator that the user has not chosen over the CPU."""
    config = sys.modules["jax"].config
    has_choice = config.jax_default_device is None and "cpu" in (config.jax_platforms or "cpu")
    return has_choice and _has_device_plugin() and is_on_accelerator()


@contextmanager
def _choose_default_device(device: Any, choice: str | None) -> Iterator[None]:
    """Within the context, set JAX's default `device`, which may be None, and record `choice`."""
    token = _device_choice.set(choice)
    try:
        with sys.modules["jax"].default_device(device):
            yield
    finally:
        _device_choice.reset(token)


def allow_accelerator(includes_nested_calls: bool = False) -> AbstractContextManager[None]:
    """Return a context in which JAX has the default device that `use_double_precision` replaced.

    Unless it `includes_nested_calls`, a further `use_double_precision` replaces it again.
    """
    if _device_choice.get() != "cpu":
        return nullcontext()
    return _choose_default_device(None, "accelerator" if includes_nested_calls else None)


@contextmanager
def use_double_precision() -> Iterator[None]:
    """Enable float64 in JAX, if it is loaded, and suppress NumPy's floating-point warnings.

    The warnings are suppressed because callers use NaN as a failure flag. Compiled code runs on the
    CPU, unless the user has set JAX's default device: its small operations are slower on a GPU.
    """
    with ExitStack() as stack:
        if "jax" in sys.modules:
            stack.enter_context(sys.modules["jax"].enable_x64(True))
            if _device_choice.get() is None and _has_implicit_accelerator():
                host_device = sys.modules["jax"].local_devices(backend="cpu")[0]
                stack.enter_context(_choose_default_device(host_device, "cpu"))
        stack.enter_context(np.errstate(all="ignore"))
        yield


def is_tracing() -> bool:
    """Return whether the caller is inside a JAX transformation, such as `jit` or `grad`."""
    if "jax" not in sys.modules:
        return False
    from jax.core import eval_context
    from jax.extend.core import find_top_trace

    trace = find_top_trace(())  # from JAX 0.11, None while a primitive is evaluated
    with eval_context():
        return trace is not None and trace is not find_top_trace(())


def is_on_accelerator() -> bool:
    """Return whether JAX's default device is not a CPU. JAX must already be imported."""
    device = sys.modules["jax"].config.jax_default_device or sys.modules["jax"].default_backend()
    return getattr(device, "platform", device) != "cpu"
