"""A model of complex data, as one whose outputs are their real and imaginary parts."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from retrodict.errors import InputError, Misconfigured
from retrodict.models.base import Capability, Model
from retrodict.models.blackbox import split_outputs
from retrodict.models.complex_values import join_parts, split_parts
from retrodict.models.composite.keyed import Schemas, WrappedFunction
from retrodict.models.labels import get_labels
from retrodict.models.layout import Layout
from retrodict.models.schema import DataSchema

REAL_OUTPUTS_MESSAGE = "The data are complex, but the model's outputs are real."


class _ComplexFunction(WrappedFunction):
    """A user's `function`, with values for the complex ones among `schemas` converted."""

    def __init__(self, function: Callable[..., Any], schemas: Schemas) -> None:
        super().__init__(function)
        self._schemas = schemas

    def _convert_entries(self, convert: Callable[[Any, DataSchema], Any], value: Any) -> Any:
        """Return `value` with `convert(entry, complex schema)` for each complex data set."""
        complex_schemas = {
            k: s.complex_schema for k, s in self._schemas.items() if s.complex_schema
        }
        if isinstance(value, Mapping) and value.keys() == self._schemas.keys():
            return {**value} | {k: convert(value[k], s) for k, s in complex_schemas.items()}
        return convert(value, *complex_schemas.values()) if len(self._schemas) == 1 else value


class _TracedOutputs(_ComplexFunction):
    """A JAX function, whose complex outputs gain a last axis for their parts."""

    def __call__(self, /, *arguments: Any, **parameters: Any) -> Any:
        import jax.numpy as jnp

        def split_entry(entry: Any, _: DataSchema) -> Any:
            """Return the parts of the complex `entry`."""
            if not jnp.iscomplexobj(values := jnp.asarray(entry)):
                raise Misconfigured(REAL_OUTPUTS_MESSAGE)
            return split_parts(values)

        return self._convert_entries(split_entry, self._function(*arguments, **parameters))


class _BlackBoxOutputs(_ComplexFunction):
    """The function of a black box, whose complex outputs are put in the data's order and split."""

    def __init__(self, function: Callable[..., Any], schemas: Schemas, can_reorder: bool) -> None:
        super().__init__(function, schemas)
        self._can_reorder = can_reorder

    def __call__(self, /, **parameters: Any) -> Any:
        value, forecasts = split_outputs(self._function(**parameters))
        return self._convert_entries(self._split_entry, value), forecasts

    def _split_entry(self, entry: Any, schema: DataSchema) -> Any:
        """Return the parts of `entry`; or `entry` itself if it is a failure or is not numbers."""
        values = np.asanyarray(entry)
        if values.dtype.kind not in "iufc" or not np.isfinite(values).any():
            return np.real(entry)
        if values.dtype.kind != "c":
            if values.size == 1 < schema.data.size:  # it may be a no-data value
                return entry
            raise Misconfigured(REAL_OUTPUTS_MESSAGE)
        values = np.ma.filled(values, np.nan)
        permutation = schema.find_permutation(get_labels(entry), "the model's output")
        if permutation is None:
            return split_parts(values)
        if not self._can_reorder:
            raise Misconfigured(
                "A model with derivatives must return complex outputs in the order of the data."
            )
        return split_parts(values.ravel()[permutation].reshape(schema.data.shape))


class _Jacobian(_ComplexFunction):
    """A Jacobian with a complex row for each datum, as one with a row for each part."""

    def __call__(self, /, **parameters: Any) -> Any:
        return self._convert_entries(self._split_rows, self._function(**parameters))

    def _split_rows(self, block: Any, schema: DataSchema) -> Any:
        """Return `block`, an array or arrays by parameter, with each row split into its parts."""
        if isinstance(block, Mapping):
            return {name: self._split_rows(rows, schema) for name, rows in block.items()}
        rows = np.asarray(block)
        rows = rows if rows.shape[:1] == (schema.data.size,) else rows[None]
        return np.moveaxis(split_parts(rows), -1, 1).reshape(-1, *rows.shape[1:])


class _Adjoint(_ComplexFunction):
    """An adjoint that takes complex weights and returns Re(Jᴴ weights)."""

    def __call__(self, weights: Any, /, **parameters: Any) -> Any:
        def join_entry(parts: Any, schema: DataSchema) -> Any:
            """Return the complex weights of the data of `schema`."""
            return join_parts(np.ravel(parts)).reshape(schema.data.shape)

        return self._function(self._convert_entries(join_entry, weights), **parameters)


def match_complex_data(model: Any, schemas: Schemas, layout: Layout, is_keyed: bool) -> Model:
    """Return `model`, or a copy that predicts the parts of the complex data sets of `schemas`.

    `is_keyed` means that it may return a dictionary. Raises `InputError` if its outputs are known
    to be complex and the data are not, or the reverse.
    """
    complex_mask = [schema.complex_schema is not None for schema in schemas.values()]
    is_function = model.is_black_box or Capability.OUTPUT_SELECTION in model.capabilities
    has_keyed_observe = is_keyed and model.has_equations and model.form.observe is not None
    if not (is_function or has_keyed_observe):
        _require_matching_type(model, schemas, layout)
        return model
    if not any(complex_mask):
        return model
    if has_keyed_observe:
        from retrodict.models.composite.equations import wrap_observe_function

        return wrap_observe_function(model, partial(_TracedOutputs, schemas=schemas))
    lowered = copy(model)
    if not model.is_black_box:
        lowered.fn = _TracedOutputs(model.fn, schemas)
        return lowered
    lowered.fn = _BlackBoxOutputs(model.fn, schemas, can_reorder=model.lacks_derivatives)
    lowered.jacobian = model.jacobian and _Jacobian(model.jacobian, schemas)
    lowered.adjoint = model.adjoint and _Adjoint(model.adjoint, schemas)
    return lowered


def _require_matching_type(model: Model, schemas: Schemas, layout: Layout) -> None:
    """Raise `InputError` unless the outputs of `model` and the data are both complex or both real.

    Real data whose last axis holds the two parts count as complex too. A reduced model of a
    function returns the parts, and so counts as either.
    """
    is_complex = model.has_complex_outputs(layout)
    for schema in schemas.values():
        if is_complex and schema.data.shape[-1] != 2:
            raise InputError(
                f"The model's outputs are complex, but the data are real, of shape "
                f"{schema.data.shape}. Give complex data, or an observe= that returns what was "
                "measured, such as jnp.abs(y)."
            )
        if schema.complex_schema and not (is_complex or model.is_reduced):
            raise InputError(REAL_OUTPUTS_MESSAGE)
