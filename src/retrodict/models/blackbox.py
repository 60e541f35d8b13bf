"""Any Python function as a model."""

from collections.abc import Callable, Collection, Mapping
from copy import copy
from functools import cache, partial
from math import prod
from typing import Any, Self

import numpy as np

from retrodict.errors import InputError, Interrupted, Misconfigured, ModelError, RetrodictError
from retrodict.models.base import Capability, Model, Signature, hash_source
from retrodict.models.labels import get_labels
from retrodict.models.layout import Layout
from retrodict.models.linearisation import Linearisation
from retrodict.models.no_data import NoData, NoDataArgument, validate_no_data
from retrodict.models.schema import OutputOrder
from retrodict.numerics.arrays import Floats, require_real
from retrodict.numerics.backend import allow_accelerator, use_double_precision

ExtraOutputs = dict[str, Floats]  # forecasts that a model returns with its outputs, by name


def split_outputs(value: Any) -> tuple[Any, Mapping[str, Any]]:
    """Return the predicted data and the forecasts, if any, in a model's return `value`."""
    is_pair = isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Mapping)
    return value if is_pair else (value, {})


def as_outputs(value: Any, name: str = "The model's output") -> Floats:
    """Return a model's return `value` as a float array, with NaN for masked entries."""
    if type(value) is np.ndarray and value.dtype == np.float64:
        return value
    try:
        if value is None:
            raise TypeError("is a return statement missing?")
        if np.ma.isMaskedArray(value):
            value = np.where(np.ma.getmaskarray(value), np.nan, value.data)
        array = np.asarray(value)
        return (require_real(array, name) if array.dtype.kind in "cO" else array).astype(float)
    except Misconfigured:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The model must return the predicted data as numbers, but returned {value!r:.80} "
            f"({error})."
        ) from None


class BlackBox(Model):
    """A function `fn(**parameters)` that returns the predicted data.

    Where it raises or returns NaN, the posterior density is zero. Derivatives are optional, and
    are checked against finite differences before they are used:

    - `jacobian(**parameters)` returns {name: array of shape (data, *parameter's shape)};
    - `adjoint(weights, **parameters)` returns Jᵀ weights as {name: array of the parameter's shape}.

    Either may return one array instead, whose last axis follows the order of the prior. They take
    the same parameters as `fn`, and may leave out the derivatives for all the fixed ones.

    For several data sets, `fn` and `jacobian` return a dictionary with an entry for each, and
    `weights` is such a dictionary.

    To have forecasts from the same run, `fn` returns the pair (predicted data, {name: values}).

    `no_data` is the value, or the list of values, that `fn` returns where it has no result. These
    count as NaN. "auto" recognises the common ones, such as -9999, if they are far from the data.
    """

    no_data: NoData = "auto"
    _order: OutputOrder | None = None  # only if the data have labels

    capabilities = frozenset({Capability.BLACK_BOX})

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        jacobian: Callable[..., Any] | None = None,
        adjoint: Callable[..., Any] | None = None,
        no_data: NoDataArgument = "auto",
    ) -> None:
        self.no_data = validate_no_data(no_data)
        self._signature = Signature.from_function(fn, "The model")
        for name, derivative in [("jacobian", jacobian), ("adjoint", adjoint)]:
            if derivative is not None and not callable(derivative):
                raise InputError(f"{name} must be a function, not {derivative!r:.80}.")
        self.fn, self.jacobian, self.adjoint = fn, jacobian, adjoint
        self.capabilities |= {Capability.USER_JACOBIAN} if jacobian is not None else set()
        self.capabilities |= {Capability.USER_ADJOINT} if adjoint is not None else set()

    def hash_functions(self) -> str:
        return hash_source(self.fn)

    def __call__(self, /, **parameters: Any) -> Any:
        self._signature.check_names(parameters)
        parameters = {name: require_real(value, name) for name, value in parameters.items()}
        if Capability.PROGRAM in self.capabilities:  # only a fixed value is written as an integer
            parameters = {name: np.multiply(value, 1.0) for name, value in parameters.items()}
        with use_double_precision():
            try:
                with allow_accelerator():
                    value = self.fn(**parameters)
            except (RetrodictError, Warning):
                raise
            except Exception as error:
                raise ModelError(f"The model raised {type(error).__name__}: {error}") from error
            if isinstance(outputs := split_outputs(value)[0], Mapping):
                return {name: as_outputs(outputs[name]) for name in outputs}
            return as_outputs(outputs)

    @property
    def argument_names(self) -> Collection[str]:
        return self._signature.names

    def check_parameters(self, layout: Layout) -> None:
        self._signature.check_names(self.select_arguments(layout))

    def bind_data(self, order: OutputOrder) -> Self:
        has_levels = order.schema.labels is not None and order.schema.labels.levels
        if not has_levels or (self.jacobian is None and self.adjoint is None):
            return self
        bound = copy(self)
        bound._order = order
        return bound

    def _get_order(self, layout: Layout, x: Floats) -> OutputOrder | None:
        """Return the output order at `x`, calling the model if that order is not known yet."""
        if self._order is not None and not self._order.is_known_at(x):
            value = _call_function(self.fn, layout, self.select_arguments(layout), x, "model")
            self._order.update(split_outputs(value)[0], x)
        return self._order

    def evaluate_jacobian(self, layout: Layout, x: Floats, data_size: int) -> Floats:
        """Return dy/dx from the user's Jacobian, shape (data_size, dim)."""
        assert self.jacobian is not None
        order, names = self._get_order(layout, x), self.select_arguments(layout)
        value = _call_function(self.jacobian, layout, names, x, "jacobian")
        arguments, rows = layout.argument_layout, (data_size,)
        jacobian = convert_derivative(value, arguments, names, rows, "jacobian", order)
        return layout.apply_map_adjoints(x, jacobian)

    def evaluate_adjoint(self, layout: Layout, x: Floats, weights: Floats) -> Floats:
        """Return Jᵀ `weights` from the user's adjoint, shape (dim,)."""
        assert self.adjoint is not None
        if order := self._get_order(layout, x):
            weights = order.order_weights(weights)
        names = self.select_arguments(layout)
        value = _call_function(partial(self.adjoint, weights), layout, names, x, "adjoint")
        gradient = convert_derivative(value, layout.argument_layout, names, (), "adjoint")
        return layout.apply_map_adjoints(x, gradient)

    def linearise_outputs(
        self, layout: Layout, x: Floats, y: Floats, shape: tuple[int, ...]
    ) -> Linearisation:
        """Return the linearisation at `x`, where the flat outputs for data of `shape` are `y`."""
        get_jacobian = cache(partial(self.evaluate_jacobian, layout, x, y.size))

        def apply_adjoint(weights: Floats) -> Floats:
            """Return Jᵀ `weights`, shape (dim,)."""
            if self.adjoint is None:
                return weights @ get_jacobian()
            return self.evaluate_adjoint(layout, x, weights.reshape(shape).copy())

        return Linearisation(y, self.jacobian and (lambda v: get_jacobian() @ v), apply_adjoint)


class BatchedModel(BlackBox):
    """An internal model that evaluates many points at once. `layout` orders a point's entries."""

    capabilities = BlackBox.capabilities | {Capability.BATCHED}

    def __init__(self, layout: Layout) -> None:
        super().__init__(self._evaluate_point)
        self._point_layout = layout

    @property
    def argument_names(self) -> Collection[str]:
        return self._point_layout.shapes

    def _evaluate_point(self, /, **parameters: Any) -> Floats:
        """Return the flat outputs for one set of named `parameters`."""
        return self.evaluate_rows(self._point_layout.pack(parameters, "the call")[None])[0]

    def evaluate_rows(self, x: Floats) -> Floats:
        """Return the flat outputs at each row of `x`, shape (count, data)."""
        raise NotImplementedError


def _call_function(
    function: Callable[..., Any],
    layout: Layout,
    names: Collection[str],
    x: Floats,
    description: str,
) -> Any:
    """Call `function` with the arguments `names`, at an `x` where a solve has succeeded."""
    try:
        with allow_accelerator():
            return function(**layout.build_arguments(x, names))
    except (Interrupted, Misconfigured):
        raise
    except Exception as error:
        raise ModelError(
            f"The {description} raised {type(error).__name__}: {error}, at "
            f"{layout.format_point(x)}, "
            "where the model itself works. Return NaN where a derivative does not exist."
        ) from error


def _order_parameters(derivative: Any, layout: Layout) -> Any:
    """Return `derivative` with its last axis in the prior's order, if that names the parameters."""
    if labels := get_labels(derivative):
        for level in labels.levels:
            is_last = level.axis == len(labels.shape) - 1 and len(level.values) == layout.size
            if is_last and set(level.values) == set(layout.labels):
                return np.asarray(derivative)[..., level.values.get_indexer(layout.labels)]
    return derivative


def convert_derivative(
    value: Any,
    layout: Layout,
    names: Collection[str],
    row_shape: tuple[int, ...],
    description: str,
    order: OutputOrder | None = None,
) -> Floats:
    """Return the `value` of a user's derivative, shape (*row_shape, dim), in the data's order.

    It is zero for the parameters that are not among the arguments `names`.
    """
    is_complete = not layout.fixed and len(names) == len(layout.items)
    source = layout if is_complete else layout.select_parameters(names)

    def convert_block(block: Any, shape: tuple[int, ...], name: str) -> Floats:
        """Return `block`, the derivative for a parameter of `shape`, flattened over it."""
        array, expected_shape = (
            as_outputs(_order_parameters(block, source), name),
            row_shape + shape,
        )
        if order is not None:
            array = order.order_rows(array, get_labels(block))
        if array.squeeze().shape != tuple(n for n in expected_shape if n != 1):
            raise InputError(f"{name} has shape {array.shape}, but should have {expected_shape}.")
        return array.reshape(*row_shape, -1)

    if isinstance(value, Mapping):
        value = {name: block for name, block in value.items() if name not in source.fixed}
        source.require_names(value, f"The {description}")
        blocks = [
            convert_block(value[name], shape, f"The {description} for {name!r}")
            for name, shape in source.items
        ]
        derivative = np.concatenate([np.empty((*row_shape, 0)), *blocks], axis=-1)
    else:
        if source.fixed and as_outputs(value).size > prod(row_shape) * source.size:
            source = Layout(tuple(source.argument_shapes.items()))  # it has the fixed ones too
        derivative = convert_block(value, (source.size,), f"The {description}")
    if is_complete:
        return derivative
    sampled_names = [name for name in names if name in layout.shapes]
    padded = np.zeros((*row_shape, layout.size))
    padded[..., layout.get_entries(sampled_names)] = derivative[
        ..., source.get_entries(sampled_names)
    ]
    return padded
