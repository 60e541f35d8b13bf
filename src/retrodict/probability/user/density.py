"""Evaluation of a user's log-density on rows of predictions and parameters, in NumPy or JAX.

A row holds the flat predictions, followed by the parameters that the function takes.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from retrodict.errors import InputError, Misconfigured
from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Array, Floats, require_real, split_for_cache
from retrodict.numerics.backend import use_double_precision
from retrodict.numerics.caches import DropsCaches

SUBJECT = "The function of rd.Likelihood"


class UserDensity(DropsCaches):
    """`fn(predicted, data, **parameters)`, for the sampled and the fixed parameters of `layout`.

    Where `data` is NaN, `fn` receives the smallest observed datum, and its result is ignored.
    `example` is a row at which `fn` may be called, at first the data and these `parameters`.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        data: Floats,
        layout: Layout,
        parameters: Floats,
    ) -> None:
        self.fn, self.layout, self.data_count = fn, layout, data.size
        self.observed_mask = ~np.isnan(data).ravel()
        observed = data.ravel()[self.observed_mask]
        self.data = np.where(np.isnan(data), observed[np.abs(observed).argmin()], data)
        self.example = np.concatenate([self.data.ravel(), parameters])
        self.accepts_batches = False  # whether `fn` broadcasts over a leading axis
        self.last_error = ""  # the latest exception from `fn`

    def _call_function(self, row: Array) -> Any:
        """Return the value of `fn` for one `row`, which it may modify."""
        predicted = row[: self.data_count].reshape(self.data.shape)
        parameters = self.layout.unpack_arguments(
            row[self.data_count :], self.layout.argument_shapes
        )
        return self.fn(predicted, self.data.copy(), **parameters)

    def _require_shape(self, shape: tuple[int, ...]) -> None:
        """Raise `Misconfigured` unless a result of `shape` has one value for each datum."""
        if shape not in (self.data.shape, (self.data_count,), self.data.squeeze().shape):
            advice = " Do not sum them." if not shape else ""
            raise Misconfigured(
                f"{SUBJECT} must return the log-density of each datum, with shape "
                f"{self.data.shape}, but returns shape {shape}.{advice}"
            )

    def _evaluate_row(self, row: Floats) -> Floats:
        """Return the log-densities for one `row`, shape (data,); NaN if `fn` raises."""
        try:
            value = self._call_function(row.copy())
            if value is None:
                raise Misconfigured(f"{SUBJECT} returns None. Is a return statement missing?")
            values = np.asarray(require_real(value, f"{SUBJECT}'s value"), float)
        except Misconfigured:
            raise
        except Exception as error:
            self.last_error = f"{type(error).__name__}: {error}"
            values = np.array(np.nan)
        if not values.ndim and not np.isfinite(values):  # a bare `return -inf`
            return np.full(self.data_count, values)
        self._require_shape(values.shape)
        return values.ravel()

    def _evaluate_batch(self, rows: Floats) -> Floats | None:
        """Return the log-densities for `rows` from one call of `fn`; None if that is invalid."""
        shape, rows = (len(rows), *self.data.shape), rows.copy()
        with suppress(Exception):
            parameters = {
                name: values.reshape(
                    len(rows), *[1] * (len(shape) - values.ndim), *values.shape[1:]
                )
                for name, values in self.layout.unpack_rows(rows[:, self.data_count :]).items()
            }
            parameters |= self.layout.fixed.convert_values(np.array)
            predicted = rows[:, : self.data_count].reshape(shape)
            values = np.asarray(self.fn(predicted, self.data.copy(), **parameters))
            # A function may reject its whole argument because of one entry, and so of one row.
            is_rejected = (values == values.flat[0]).all() or not np.isfinite(values).any()
            if values.shape == shape and values.dtype == float and not is_rejected:
                return values.reshape(len(rows), -1)
        return None

    def enable_batches(self, rows: Floats) -> None:
        """Evaluate batches in one call from now on, if that reproduces single calls at `rows`."""
        expected = self.evaluate_rows(rows)
        with use_double_precision():
            values = None if self.is_jax else self._evaluate_batch(rows)
        self.accepts_batches = values is not None and np.allclose(
            values[:, self.observed_mask], expected[:, self.observed_mask], 1e-12, 1e-12, True
        )

    def evaluate_rows(self, rows: Floats) -> Floats:
        """Return each datum's log-density for each of `rows`, shape (count, data).

        It is 0 for a missing datum, and NaN or −∞ outside the support.
        """
        values = np.empty((len(rows), self.data_count))
        is_compiled = self.is_jax  # before `use_double_precision`, since `fn` may import JAX
        with use_double_precision():
            for block in split_for_cache(*rows.shape):
                if is_compiled:
                    values[block] = self._row_loops[0](None, rows[block])
                    continue
                is_batch = self.accepts_batches and len(rows[block]) > 1
                batch = self._evaluate_batch(rows[block]) if is_batch else None
                values[block] = [*map(self._evaluate_row, rows[block])] if batch is None else batch
        return np.where(self.observed_mask, np.where(values == np.inf, np.nan, values), 0.0)

    # JAX.

    def _trace_row(self, row: Array) -> Array:
        """Return the log-densities for one traced `row`, shape (data,); 0 for a missing datum."""
        import jax.numpy as jnp

        # An ignored prediction outside the support would make every gradient NaN.
        used_mask = np.r_[self.observed_mask, np.ones(self.layout.size, bool)]
        values = jnp.asarray(self._call_function(jnp.where(used_mask, row, self.example)))
        if jnp.iscomplexobj(values):
            raise InputError(f"{SUBJECT} returns complex numbers.")
        self._require_shape(values.shape)
        return jnp.where(self.observed_mask, values.ravel().astype(float), 0.0)

    def _trace_sum(self, row: Array) -> Array:
        """Return the total log-density for one traced `row`; NaN in place of +∞."""
        import jax.numpy as jnp

        total = self._trace_row(row).sum()
        return jnp.where(total == jnp.inf, jnp.nan, total)

    @cached_property
    def is_traceable(self) -> bool:
        """Whether JAX can trace and differentiate `fn`. This imports JAX."""
        import jax

        with use_double_precision(), suppress(Exception):
            jax.eval_shape(jax.grad(self._trace_sum), self.example)
            return True
        return False

    @cached_property
    def is_jax(self) -> bool:
        """Whether `fn` is written in `jax.numpy`, so that it is compiled for NumPy rows too."""
        with use_double_precision(), suppress(Exception):
            if isinstance(self._call_function(self.example.copy()), np.ndarray):
                return False
        return "jax" in sys.modules and self.is_traceable

    @cached_property
    def _row_loops(self) -> list[Any]:
        """The compiled loops for the log-densities, and for the gradient of their sum."""
        import jax

        from retrodict.numerics.compiling import RowLoop

        functions = [self._trace_row, jax.grad(self._trace_sum)]
        return [
            RowLoop(lambda _, row, f=f: f(row), 8 * len(self.example), optimise_runtime=False)  # type: ignore[misc]
            for f in functions
        ]

    def compute_exact_gradients(self, rows: Floats) -> Floats:
        """Return the gradient of the total log-density at each of `rows`. Requires `is_jax`."""
        with use_double_precision():
            return self._row_loops[1](None, rows)

    def trace_total(
        self,
        rows: Array,
        compute_total: Callable[[Floats], Floats],
        compute_gradient: Callable[[Floats], Floats],
    ) -> Array:
        """Return the total log-density of the traced `rows`, shape (..., size), differentiably.

        If JAX cannot trace `fn`, compiled code calls back to the two NumPy functions.
        """
        import jax

        if self.is_traceable:
            return jax.numpy.vectorize(self._trace_sum, signature="(n)->()")(rows)

        def evaluate_both(rows: Floats) -> Floats:
            """Return the total followed by its gradient, for one callback in place of two."""
            return np.concatenate(
                [np.array(compute_total(rows))[..., None], compute_gradient(rows)], -1
            )

        @jax.custom_jvp
        def call_total(rows: Array) -> Array:
            """Return `compute_total` of `rows`."""
            return _call_on_rows(compute_total, rows.shape[:-1], rows)

        @call_total.defjvp
        def differentiate_total(primals: Any, tangents: Any) -> tuple[Array, Array]:
            """Return the total and its change along `tangents`."""
            *leading_shape, size = primals[0].shape
            values = _call_on_rows(evaluate_both, (*leading_shape, 1 + size), primals[0])
            return values[..., 0], (values[..., 1:] * tangents[0]).sum(axis=-1)

        return call_total(rows)


def _call_on_rows(
    function: Callable[[Floats], Floats], shape: tuple[int, ...], rows: Array
) -> Array:
    """Return the NumPy `function` of the traced `rows`, in one call for any mapped axes."""
    import jax

    from retrodict.numerics.host_calls import call_host

    callback = partial(jax.pure_callback, vmap_method="expand_dims")
    return call_host(function, shape, rows, callback=callback)
