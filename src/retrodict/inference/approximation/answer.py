"""An estimate as the content of a result: draws, predictions, forecasts and the stated error."""

import time
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from retrodict.errors import BudgetExceeded, InferenceFailure, format_names
from retrodict.evaluation.counter import SolveCounter
from retrodict.inference.approximation.base import Estimate
from retrodict.inference.approximation.errors import (
    estimate_errors,
    measure_indicators,
)
from retrodict.inference.approximation.runs import create_generator
from retrodict.inference.approximation.unreachable import find_unreachable_data
from retrodict.inference.approximation.values import (
    TransferredValues,
    transfer_columns,
    transfer_outputs,
)
from retrodict.inference.context import InversionContext
from retrodict.inference.forecasts.sources import ExtraOutputSource, ForecastSource
from retrodict.inference.forecasts.stage import compute_forecasts
from retrodict.inference.forecasts.values import ForecastDraws, RowPacker, iter_function_sources
from retrodict.inference.outcomes import Draws
from retrodict.inference.partial_result import PartialResult
from retrodict.inference.samplers.dense import CHAIN_COUNT
from retrodict.inference.summary.prior_draws import count_stored_draws
from retrodict.models.pde.unsteady.calls import record_calls
from retrodict.numerics.arrays import Floats
from retrodict.sampling.driver import Trace

MAX_LISTED_DATA = 5
HURRIED_TIME_FRACTION, MIN_HURRIED_SECONDS = 0.03, 2.0
MIN_FORECAST_DRAWS, TIMED_RUN_COUNT = 16, 3
SPARE_SOLVES = 24  # that a forecast of the state takes besides those at its draws
MAX_PREDICTION_ELEMENTS, MIN_PREDICTIONS_PER_CHAIN = 2**21, 25


class Answer:
    """The `estimate` of the problem of `context`. Making it takes no runs of the model."""

    def __init__(self, context: InversionContext, estimate: Estimate) -> None:
        self._context, self._estimate, self._warnings = context, estimate, list[str]()
        self._shape = CHAIN_COUNT, len(estimate.ensemble.z) // CHAIN_COUNT
        self._forecasts: dict[str, ForecastDraws] = {}
        self._transferred: list[TransferredValues] = []
        try:
            if any(estimate.runs.extras):
                self._transfer_forecasts(ExtraOutputSource(context), [*estimate.runs.extras])
        except InferenceFailure as error:
            self._warnings.append(f"The model's forecasts are left out, because {error}.")
        self._estimate_errors()

    def _estimate_errors(self) -> None:
        """Set `indicators` and `errors`, for the forecasts that have been transferred."""
        estimate, limits = self._estimate, self._context.policy.approximation
        self.indicators = measure_indicators(estimate, self._transferred)
        self.errors = estimate_errors(estimate, self.indicators, limits)

    def _split_chains(self, rows: Floats) -> Floats:
        """Return `rows` (draws, ...) as (chains, draws, ...), without the remainder."""
        return rows[: self._shape[0] * self._shape[1]].reshape(*self._shape, *rows.shape[1:])

    def _transfer_forecasts(self, source: ForecastSource, run_values: list[Any]) -> None:
        """Set the forecasts of `source` at the draws, from their `run_values` at the runs."""
        packer = RowPacker(source, run_values)
        rows = packer.pack_rows(run_values)
        no_data_mask = packer.find_no_data(rows)
        transferred = transfer_columns(self._estimate, np.where(no_data_mask, np.nan, rows))
        nearest = self._estimate.ensemble.nearest_runs
        values = np.where(no_data_mask[nearest], rows[nearest], transferred.values)
        no_data = packer.mask_no_data(values, no_data_mask[nearest])
        for name, array in packer.layout.unpack_rows(values).items():
            errors = transferred.regression_errors[packer.layout.slices[name]]
            self._forecasts[name] = ForecastDraws(
                np.arange(self._shape[1]),
                self._split_chains(array),
                float(np.nan_to_num(errors).max()) * self._estimate.is_regressed,
                packer.failure,
                *no_data.get(name, (0, "")),
                axes=source.returned_axes.forecasts.get(name),
            )
        self._transferred += map(transferred.select_columns, packer.layout.slices.values())

    def _transfer_simulation(self, source: ForecastSource) -> bool:
        """Transfer the forecast of `source` from the runs if it is slow, and return whether it was.

        A slow forecast is a simulation, which may be as sensitive as the data are. The draws fit
        the data only as far as the regression holds, while the runs' residuals are known.
        """
        if any(item.needs_state(self._context.prior.layout) for item in source.forecasts.values()):
            return False  # each value would take a solve from the budget
        x = self._context.prior.transform_latent(np.asarray(self._estimate.runs.z, float))
        self._context.recorder.start_stage("Forecasting")
        with closing(source):
            with record_calls() as default_step_calls:  # whose steps are refined at the draws
                last_values = source.compute_exact(x[-TIMED_RUN_COUNT:])
            if default_step_calls or not source.is_slow(x):
                return False
            values = source.compute_exact(x[:-TIMED_RUN_COUNT]) + last_values
            self._transfer_forecasts(source, values)
        self._estimate_errors()
        return True

    @cached_property
    def _prior_runs(self) -> tuple[Floats, Floats]:
        """The z and the outputs of the runs at prior draws."""
        runs = self._estimate.runs
        indices = runs.batches[0][: None if self._estimate.has_prior_batch else 0]
        return runs.z[indices], runs.outputs[indices]

    def _find_unreachable_data(self, warnings: list[str]) -> list[str]:
        """Return the names of the data that the prior cannot reach, and add to `warnings`."""
        if data := find_unreachable_data(self._context, self._estimate):
            listing = "; ".join(
                f"{name} is {value:.4g}, and draws of the prior gave {lowest:.4g} to {highest:.4g}"
                for name, value, lowest, highest in data[:MAX_LISTED_DATA]
            )
            warnings.append(
                f"The prior cannot reach some data: {listing}. Check the data, their units and "
                "the prior."
            )
        return [datum.name for datum in data]

    def _compute_function_forecasts(
        self, draws: Draws, is_hurried: bool, warnings: list[str]
    ) -> dict[str, ForecastDraws]:
        """Return the problem's own forecasts at `draws`, and add to `warnings` any that fail.

        If `is_hurried`, they are computed in this process, within a small part of the run's time.
        """
        context, draw_count = self._context, self._shape[0] * self._shape[1]
        counter, layout = context.counter, context.prior.layout
        if any(forecast.needs_state(layout) for forecast in context.problem.forecasts.values()):
            draw_count = int(min(draw_count, counter.max_solves - counter.solves - SPARE_SOLVES))
        if is_timed := is_hurried or np.isfinite(counter.deadline):
            now, posteriors = time.perf_counter(), context.posteriors
            seconds = HURRIED_TIME_FRACTION * (now - context.recorder.start_time)
            deadline = now + max(seconds, MIN_HURRIED_SECONDS)
            deadline = deadline if is_hurried else max(deadline, counter.deadline)
            posteriors = replace(posteriors, workers=1) if is_hurried else posteriors
            context = replace(
                context, counter=SolveCounter(deadline=deadline), posteriors=posteriors
            )
        context, forecasts = context.with_ess(max(draw_count // 2, 1)), dict[str, ForecastDraws]()
        draws = replace(draws, max_forecast_count=max(draw_count, MIN_FORECAST_DRAWS))
        for source in iter_function_sources(context):
            try:
                if is_timed or not self._transfer_simulation(source):
                    forecasts |= compute_forecasts(context, draws, [source])
            except (BudgetExceeded, InferenceFailure) as error:
                names = format_names(source.forecasts)
                cause = error if isinstance(error, InferenceFailure) else "the budget was spent"
                warnings.append(f"The forecast {names} is left out, because {cause}.")
        return forecasts

    def build_partial_result(self, solves_to_trusted: float, is_hurried: bool) -> PartialResult:
        """Return the content of a result. `invert` would take `solves_to_trusted`."""
        context, estimate, errors = self._context, self._estimate, self.errors
        warnings = list(self._warnings)
        rng, likelihood = create_generator(context.seed, 0, "result"), context.problem.likelihood
        outputs = self._split_chains(transfer_outputs(estimate, likelihood))
        residuals = context.full.whiten_outputs(outputs.reshape(-1, likelihood.size))
        misfit = context.full.compute_residual_misfit(residuals).reshape(self._shape)
        trace = Trace.from_points(estimate.method, self._split_chains(estimate.ensemble.z), misfit)
        draws = Draws(trace, context.full)
        noise_draws = None
        if likelihood.unknowns:
            uniforms = rng.random((len(residuals), likelihood.unknown_layout.size))
            noise_draws = self._split_chains(
                likelihood.compute_noise_quantiles(residuals, uniforms)
            )
        if errors.is_collapsed:
            warnings.append(
                "The ensemble has collapsed: a typical unknown has "
                f"{self.indicators.spread_ratio:.0%} of the spread that the data leave it, so the "
                "intervals are too narrow. Raise max_solves."
            )
        own_forecasts = self._compute_function_forecasts(draws, is_hurried, warnings)
        errors = self.errors
        # Those that are computed at fewer draws have a larger sampling error.
        counts = [forecast.values.shape[1] for forecast in own_forecasts.values()]
        variance = (1 / min(counts, default=self._shape[1]) - 1 / self._shape[1]) / CHAIN_COUNT
        extra_error = context.policy.approximation.error_factor * variance**0.5
        counter = context.counter
        solve_seconds = counter.seconds / counter.timed_count if counter.timed_count else np.nan
        approximation = {
            "method": estimate.method,
            "mean_error": errors.mean_error and np.hypot(errors.mean_error, extra_error),
            "sd_error": errors.sd_error and np.hypot(errors.sd_error, extra_error),
            "obstacle": errors.obstacle or None,
            "runs": estimate.runs.attempt_count,
            "batches": len(estimate.runs.batches),
            "collapsed": errors.is_collapsed,
            "unreachable_data": self._find_unreachable_data(warnings),
            "solves_to_trusted": round(float(f"{solves_to_trusted:.1g}")),
            "seconds_to_trusted": solves_to_trusted * solve_seconds / context.worker_count,
        }
        prediction_count = MAX_PREDICTION_ELEMENTS // (CHAIN_COUNT * likelihood.size)
        prior_z, prior_outputs = (
            a[: count_stored_draws(context.problem)] for a in self._prior_runs
        )
        return PartialResult(
            context,
            draws,
            noise_draws,
            self._forecasts | own_forecasts,
            warnings=warnings,
            predictions=outputs[:, : max(prediction_count, MIN_PREDICTIONS_PER_CHAIN)],
            prior_runs=(context.prior.transform_latent(np.asarray(prior_z, float)), prior_outputs),
            approximation=approximation,
        )
