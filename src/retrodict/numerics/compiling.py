"""JAX compilation that is independent of the batch size, and explanations of tracing errors."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from retrodict.errors import InputError, RetrodictError
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import is_on_accelerator, use_double_precision
from retrodict.numerics.threads import get_blas_thread_count

MAX_BUFFER_ELEMENTS = 2**16
MIN_THREAD_ROWS = 16
MIXED_PRECISION_HINT = (
    "\nretrodict runs in float64, and a JAX array made outside the function is float32. Make it "
    "with NumPy, or convert it inside the function with jnp.asarray(value, float)."
)


@cache
def _get_compiler_options(optimise_runtime: bool) -> dict[str, Any]:
    """Return XLA options for the fastest code, or else for the fastest compilation.

    The result is empty if the installed XLA rejects them.
    """
    options = (
        {"xla_cpu_prefer_vector_width": 512}
        if optimise_runtime
        else {"xla_cpu_use_fusion_emitters": False}
    )
    try:
        jax.jit(lambda x: x, compiler_options=options).lower(0.0).compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return options


class RowLoop:
    """Applies `function(arrays, row)` to any number of rows with one compilation.

    The loop runs over the filled rows of a fixed-size buffer. Unlike `vmap`, it evaluates only one
    branch of a condition, and a row's result does not depend on the other rows. `width` is the
    approximate number of elements in a row and its result. Without `optimise_runtime` the loop
    compiles faster, and runs a little slower. With `uses_threads` a batch is split over as many
    threads as BLAS may use.
    """

    def __init__(
        self,
        function: Callable[[Any, Array], Array],
        width: int,
        optimise_runtime: bool = True,
        uses_threads: bool = False,
    ) -> None:
        self._uses_threads, self._is_compiled = uses_threads, False
        self._buffer_rows = int(np.clip(MAX_BUFFER_ELEMENTS // max(width, 1), 1, 1024))

        def map_rows(arrays: Any, rows: Array, count: Array) -> Array:
            """Return the results of the first `count` of `rows`, padded with zeros."""
            body = jax.jit(function)  # so that it is traced once
            out = jnp.zeros((len(rows), *body.eval_shape(arrays, rows[0]).shape))
            return jax.lax.fori_loop(
                0, count, lambda i, out: out.at[i].set(body(arrays, rows[i])), out
            )

        self._loop = jax.jit(map_rows, compiler_options=_get_compiler_options(optimise_runtime))

    def iter_results(self, arrays: Any, rows: Floats) -> Iterator[Floats]:
        """Yield the read-only results for `rows`, one buffer at a time."""
        for start in range(0, max(len(rows), 1), self._buffer_rows):
            chunk = rows[start : start + self._buffer_rows]
            buffer = np.zeros((self._buffer_rows, *rows.shape[1:]))
            buffer[: len(chunk)] = chunk
            yield np.asarray(self._loop(arrays, buffer, len(chunk)))[: len(chunk)]

    def __call__(self, arrays: Any, rows: Floats) -> Floats:
        """Return the stacked results for all `rows`."""
        thread_count = 1
        if self._uses_threads and self._is_compiled and not is_on_accelerator():
            thread_count = min(get_blas_thread_count(), len(rows) // MIN_THREAD_ROWS)
        self._is_compiled = True
        if thread_count < 2:
            return self._map_rows(arrays, rows)

        def map_part(part: Floats) -> Floats:
            """Return the results for the rows `part`, in a thread that has no settings of JAX."""
            with use_double_precision():
                return self._map_rows(arrays, part)

        with ThreadPoolExecutor(thread_count) as executor:
            return np.concatenate(list(executor.map(map_part, np.array_split(rows, thread_count))))

    def _map_rows(self, arrays: Any, rows: Floats) -> Floats:
        """Return the stacked results for all `rows`, computed in this thread."""
        results = np.empty(0)
        for i, chunk in enumerate(
            self.iter_results(arrays, rows)
        ):  # so that XLA can reuse its buffer
            results = results if i else np.empty((len(rows), *chunk.shape[1:]))
            results[i * self._buffer_rows :][: len(chunk)] = chunk
        return results


def map_between(function: Callable[[Any], Any], rows: Any, start: Array, stop: Array) -> Any:
    """Return `lax.map(function, rows)` for the rows `start:stop`, and zeros for the others.

    The bounds may be traced, so one compiled program serves any range.
    """

    def get_row(i: Array) -> Any:
        """Return row `i` of each leaf of `rows`."""
        return jax.tree.map(lambda leaf: leaf[i], rows)

    def store_result(i: Array, results: Any) -> Any:
        """Return `results` with row `i` filled in."""
        return jax.tree.map(
            lambda stacked, value: stacked.at[i].set(value), results, body(get_row(i))
        )

    body, count = jax.jit(function), len(jax.tree.leaves(rows)[0])  # so that it is traced once
    zeros = jax.tree.map(
        lambda s: jnp.zeros((count, *s.shape), s.dtype), body.eval_shape(get_row(0))
    )
    return jax.lax.fori_loop(start, stop, store_result, zeros)


def can_trace(function: Callable[..., Any], *arguments: Any) -> bool:
    """Return whether JAX can trace `function` with these `arguments`."""
    try:
        jax.eval_shape(function, *arguments)
    except (TypeError, ValueError, NotImplementedError):
        return False
    return True


@contextmanager
def explain_tracing(
    subject: str, hint: str = "", error_type: type[InputError] = InputError
) -> Iterator[None]:
    """Convert a failure to trace a user's function into an error that says what to change.

    The message starts with `subject`. A JAX tracing error ends with `hint`, and any other foreign
    exception becomes an `error_type`.
    """
    try:
        yield
    except RetrodictError:
        raise
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise InputError(
            f"{subject} cannot be traced by JAX: {str(error).splitlines()[0]} Use jax.numpy in "
            f"place of numpy and math, and jnp.where in place of `if`. {hint}".strip()
        ) from error
    except Exception as error:
        is_mixed = "float32" in str(error) and "float64" in str(error)
        raise error_type(
            f"{subject} raised {type(error).__name__}: {error}{MIXED_PRECISION_HINT * is_mixed}"
        ) from error
