"""Single calls of a black box, and the interpretation of what it returns."""

from traceback import walk_tb
from typing import Any

import numpy as np

from retrodict.errors import (
    InputError,
    Interrupted,
    Misconfigured,
    ModelError,
    SolveError,
    TimedOut,
)
from retrodict.evaluation.forward_model import NOT_FINITE, SolveFailure
from retrodict.evaluation.requests import Request
from retrodict.models.blackbox import BlackBox, ExtraOutputs, as_outputs, split_outputs
from retrodict.models.data_set import DEFAULT_DATA_NAME
from retrodict.models.layout import Layout, validate_names
from retrodict.models.linearisation import Linearisation
from retrodict.models.outputs import (
    NoDataOutput,
    WrongOutputShape,
    get_sources,
    order_outputs,
    reject_no_data,
)
from retrodict.models.returned_axes import AxesSampler
from retrodict.models.schema import ForecastOrder, OutputOrder
from retrodict.numerics.arrays import Floats
from retrodict.numerics.backend import allow_accelerator


class BlackBoxSolver:
    """A `PointSolver` for a black box whose outputs have `shape`.

    With an `output_order`, labelled outputs are put in the data's order, and no-data values fail.
    `axes_sampler` receives what the successful solves return.
    """

    def __init__(
        self,
        model: BlackBox,
        layout: Layout,
        shape: tuple[int, ...],
        output_order: OutputOrder | None,
        axes_sampler: AxesSampler,
    ) -> None:
        self._axes_sampler, self._argument_names = axes_sampler, model.select_arguments(layout)
        self._model, self._layout, self._shape = model, layout, shape
        self._output_order, self._forecast_order = output_order, ForecastOrder()
        self._no_data_values = (
            output_order.schema.select_no_data(model.no_data) if output_order is not None else None
        )

    def solve_row(
        self, request: Request, x: Floats, guess: Floats | None, extras: ExtraOutputs
    ) -> Floats | SolveFailure:
        """Return y, or [y, dy/dx] if `request` has a Jacobian, at `x`; or the failure."""
        y = self._compute_outputs(x, extras, updates_order=request.has_jacobian)
        if not request.has_jacobian or isinstance(y, SolveFailure):
            return y
        jacobian = np.full((y.size, x.size), np.nan)
        if np.isfinite(y).all():
            jacobian = self._model.evaluate_jacobian(self._layout, x, y.size)
        return np.column_stack([y, jacobian]).ravel()

    def linearise_model(
        self, x: Floats, guess: Floats | None, extras: ExtraOutputs
    ) -> Linearisation | SolveFailure:
        """Return the linearisation at `x` from the user's derivatives, or the failure."""
        model, y = self._model, self._compute_outputs(x, extras)
        if isinstance(y, SolveFailure):
            return y
        if not np.isfinite(y).all():
            return NOT_FINITE
        return model.linearise_outputs(self._layout, x, y, self._shape)

    def _compute_outputs(
        self, x: Floats, extras: ExtraOutputs, updates_order: bool = False
    ) -> Floats | SolveFailure:
        """Return the flat outputs at `x`, shape (dim,), or the failure, and fill `extras`.

        With `updates_order`, even an unlabelled array updates the output order at `x`.
        """
        try:
            with allow_accelerator():
                value = self._model.fn(**self._layout.build_arguments(x, self._argument_names))
        except (Interrupted, Misconfigured):
            raise
        except (ModelError, SolveError) as error:
            is_from_user = type(self._model) is BlackBox and not _is_raised_by_package(error)
            if isinstance(error, SolveError) and is_from_user:
                return SolveFailure(f"{type(error).__name__}: {error}")  # the user's own rejection
            return describe_failure(error)
        except (Exception, SystemExit) as error:
            return SolveFailure(f"{type(error).__name__}: {error}")
        is_float_array = (
            type(value) is np.ndarray and value.shape == self._shape and value.dtype.char == "d"
        )
        # `flatten` copies, since the model may reuse its buffer.
        needs_conversion = updates_order or not is_float_array
        try:
            y = self._convert_outputs(value, x, extras) if needs_conversion else value.flatten()
            reject_no_data(y, self._no_data_values, self._model.no_data)
        except ModelError as error:
            return describe_failure(error)
        return NOT_FINITE if needs_conversion and not np.isfinite(y).any() else y

    def _convert_outputs(self, returned: Any, x: Floats, extras: ExtraOutputs) -> Floats:
        """Return the outputs `returned` at `x`, flat and in the data's order, and fill `extras`."""
        value, forecasts = split_outputs(returned)
        try:
            validate_names(forecasts, "forecast")
            for name, values in forecasts.items():
                self._forecast_order.require_constant(name, values)
                extras[name] = as_outputs(values, f"The forecast {name!r}").copy()
        except Misconfigured:
            raise
        except InputError as error:
            raise WrongOutputShape(str(error)) from None
        order = self._output_order
        y = order_outputs(value, self._shape, order, x, self._no_data_values)
        if np.isfinite(y).any():
            self._axes_sampler.sample_values(
                get_sources(value, DEFAULT_DATA_NAME, order), forecasts
            )
        return y


def _is_raised_by_package(error: Exception) -> bool:
    """Return whether this package raised `error`, as when a user's function calls a PDE model."""
    *_, (frame, _) = walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__", "").startswith("retrodict.")


def describe_failure(error: ModelError | SolveError) -> SolveFailure:
    """Return the failure of a solve that raised `error`."""
    timed_out = isinstance(error, TimedOut)
    return SolveFailure(
        str(error),
        is_solver_failure=timed_out or isinstance(error, SolveError),
        has_wrong_shape=isinstance(error, WrongOutputShape),
        timed_out=timed_out,
        is_no_data=isinstance(error, NoDataOutput),
    )
