"""A black box that predicts every row of a table, of which only some were observed."""

from collections.abc import Callable, Collection, Mapping
from copy import copy
from typing import Any

import numpy as np

from retrodict.errors import ModelError
from retrodict.models.base import hash_source
from retrodict.models.blackbox import BlackBox, as_outputs, split_outputs
from retrodict.models.composite.keyed import WrappedFunction
from retrodict.models.external.executable import Executable
from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Array, Flags, Floats


class Subset(BlackBox):
    """The outputs of `model` in `observed_mask`, unless it already predicts only those."""

    def __init__(self, model: BlackBox, observed_mask: Flags) -> None:
        self._model = model
        self.capabilities = model.capabilities
        self._function = function = _SubsetFunction(model, observed_mask)
        jacobian = model.jacobian and function.compute_jacobian
        super().__init__(
            function,
            jacobian=jacobian,
            adjoint=model.adjoint and function.apply_adjoint,
            no_data=model.no_data,
        )

    @property
    def argument_names(self) -> Collection[str]:
        return self._model.argument_names

    def select_arguments(self, layout: Layout) -> tuple[str, ...]:
        return self._model.select_arguments(layout)

    def check_parameters(self, layout: Layout) -> None:
        self._model.check_parameters(layout)
        names = self.select_arguments(layout)
        self._function.layout = layout.argument_layout.select_parameters(names)


def select_observed_entries(model: BlackBox, masks: Mapping[str, Flags]) -> BlackBox:
    """Return a copy of `model`, which returns a dictionary, with only the rows in its `masks`."""
    function = model.build_masked_function(masks) if isinstance(model, Executable) else model.fn
    subset = copy(model)
    subset.fn = _EntrySelection(function, masks)
    return subset


class _EntrySelection(WrappedFunction):
    """The entries that `function` returns. One with a value for every row keeps its `masks`."""

    def __init__(self, function: Callable[..., Any], masks: Mapping[str, Flags]) -> None:
        super().__init__(function)
        self._masks = masks

    def __call__(self, /, **parameters: Any) -> Any:
        value, extras = split_outputs(self._function(**parameters))
        if isinstance(value, Mapping):
            value = dict(value)
            for name, mask in self._masks.items():
                if np.size(value.get(name, ())) == len(mask):
                    value[name] = as_outputs(value[name]).ravel()[mask]
        return value, extras


class _SubsetFunction:
    """The function and the derivatives of `model`, restricted to `observed_mask`."""

    layout: Layout

    def __init__(self, model: BlackBox, observed_mask: Flags) -> None:
        self._model, self._observed_mask, self._output_count = model, observed_mask, 0
        self._fn = (
            model.build_masked_function(observed_mask)
            if isinstance(model, Executable)
            else model.fn
        )
        self.fingerprint = hash_source(model.fn)

    def _select_observed(self, rows: Array) -> Array:
        """Return the observed `rows`, or all of them if they do not span the whole table."""
        return rows[self._observed_mask] if len(rows) == len(self._observed_mask) else rows

    def __call__(self, /, **parameters: Any) -> Any:
        value, extras = split_outputs(self._fn(**parameters))
        y = as_outputs(value).ravel()
        if (
            self._output_count == len(self._observed_mask) > y.size > 1
        ):  # it could be mistaken for the observed rows
            raise ModelError(
                f"The model returns {y.size} values, but {self._output_count} elsewhere."
            )
        self._output_count = max(self._output_count, y.size)
        return self._select_observed(y), extras

    def _pack_parameters(self, parameters: dict[str, Any]) -> Floats:
        """Return `parameters` as a vector, after a first call if the output count is unknown."""
        if not self._output_count:
            self(**parameters)
        return self.layout.pack({name: parameters[name] for name in self.layout.shapes}, "the call")

    def compute_jacobian(self, /, **parameters: Any) -> Floats:
        """Return the observed rows of the model's Jacobian."""
        x = self._pack_parameters(parameters)
        return self._select_observed(
            self._model.evaluate_jacobian(self.layout, x, self._output_count)
        )

    def apply_adjoint(self, weights: Floats, /, **parameters: Any) -> Floats:
        """Return the transposed Jacobian times `weights`, which has one entry for each datum."""
        x = self._pack_parameters(parameters)
        full_weights = np.zeros(self._output_count)
        full_weights[self._select_observed(np.arange(self._output_count))] = weights
        return self._model.evaluate_adjoint(self.layout, x, full_weights)
