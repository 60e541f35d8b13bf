"""The stage that computes all forecasts, and refines the default time steps that they use."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import partial

from retrodict.errors import InferenceFailure, format_names
from retrodict.inference.context import InversionContext
from retrodict.inference.forecasts.sources import ForecastSource
from retrodict.inference.forecasts.values import (
    ForecastDraws,
    compute_source_forecasts,
    iter_sources,
)
from retrodict.inference.outcomes import Draws
from retrodict.models.pde.unsteady.calls import record_calls
from retrodict.probability.forecast import Forecast


def compute_forecasts(
    context: InversionContext, draws: Draws, sources: Iterable[ForecastSource] | None = None
) -> dict[str, ForecastDraws]:
    """Return the forecasts of `sources`, by default every one, at `draws`, by name."""
    results: dict[str, ForecastDraws] = {}
    for source in sources or iter_sources(context, draws):
        context.recorder.start_stage("Forecasting")
        with closing(source), ExitStack() as stack:
            # A black box's own calls belong to its solves, which the caller records.
            calls = stack.enter_context(record_calls()) if source.forecasts else []
            source_results = compute_source_forecasts(source, draws)
        if calls:
            from retrodict.inference.discretisation.called_steps import refine_forecast_steps

            for name in source.forecasts:
                compute_values = partial(_compute_again, source, draws, name)
                source_results[name] = refine_forecast_steps(
                    context, draws, name, source_results[name], compute_values
                )
        if duplicates := source_results.keys() & results.keys():
            raise InferenceFailure(  # detected only now, when an `InputError` would lose the draws
                f"the model and the problem both have a forecast {format_names(duplicates)}. "
                "Rename one"
            )
        results |= source_results
    return results


def _compute_again(
    source: ForecastSource, draws: Draws, name: str, forecast: Forecast
) -> ForecastDraws:
    """Return the values of `forecast`, in place of the one that `source` has under `name`."""
    with closing(source.replace_forecast(name, forecast)) as replaced:
        return compute_source_forecasts(replaced, draws)[name]
