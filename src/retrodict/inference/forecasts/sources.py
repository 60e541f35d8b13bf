"""The sources of exact forecast values: a function, the state, or a black box's extra outputs."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from retrodict.errors import Misconfigured
from retrodict.evaluation.batch_dispatcher import SLOW_SOLVE_SECONDS
from retrodict.evaluation.executors.pool import Pool
from retrodict.evaluation.forward_model import SolveFailure
from retrodict.evaluation.requests import OutputRequest
from retrodict.evaluation.solver import Solver
from retrodict.inference.context import InversionContext
from retrodict.models.blackbox import BlackBox, ExtraOutputs, as_outputs
from retrodict.models.no_data import NoData
from retrodict.models.returned_axes import AxesSampler, ReturnedAxes
from retrodict.models.schema import ForecastOrder
from retrodict.numerics.arrays import Floats
from retrodict.probability.forecast import Forecast
from retrodict.storage.checkpoint import compute_digest

BATCH_SIZE = 64
MAX_STATE_ELEMENTS = 2**22

ForecastValues = ExtraOutputs | SolveFailure
# A row's index, its values and their time in seconds.
TimedValues = tuple[int, ForecastValues, float]


class ForecastSource:
    """Forecasts that are computed together. Slow values are stored in the checkpoint."""

    def __init__(self, context: InversionContext, forecasts: Mapping[str, Forecast]) -> None:
        self.context, self.forecasts = context, forecasts
        self._fingerprint: bytes | None = None
        self._min_seconds = np.inf
        self.returned_axes = ReturnedAxes()  # of the values that were computed

    def _iter_values(self, x: Floats) -> Iterator[TimedValues]:
        """Yield the index, the values and the time for each row of `x`, in any order."""
        raise NotImplementedError

    def replace_forecast(self, name: str, forecast: Forecast) -> "ForecastSource":
        """Return a source of the same kind that has only `forecast`."""
        return ParameterSource(self.context, name, forecast)

    def get_no_data(self, name: str) -> NoData:
        """Return the `no_data` setting of a forecast, which is the model's if that returns it."""
        return (self.forecasts.get(name) or self.context.problem.forward_model).no_data

    def compute_reduced(self, x: Floats) -> list[ForecastValues] | None:
        """Return the values at the rows of `x` from a reduced model, or None without one."""
        return None

    @property
    def cached_points(self) -> Floats:
        """The rows of x whose values are already cached."""
        return np.empty((0, self.context.prior.dim))

    def is_slow(self, x: Floats) -> bool:
        """Return whether the values at `x` are slow enough to try interpolation."""
        key = f"slow forecast {[*self.forecasts]!a}"
        limit = self.context.policy.costs.slow_forecast_seconds
        return self.context.costs.is_at_least(key, "forecast", self._min_seconds, limit)

    def compute_exact(self, x: Floats) -> list[ForecastValues]:
        """Return the exact values at the rows of `x`, from the checkpoint where it has them."""
        if self._fingerprint is None:
            # A function can change while its source does not, so one value is always computed.
            ((_, first_values, self._min_seconds),) = self._iter_values(x[:1])
            fingerprints = [
                (name, forecast.fingerprint) for name, forecast in self.forecasts.items()
            ]
            identity = fingerprints or self.context.problem.forward_model.hash_functions()
            label = ascii([identity, _get_generation(self.context)])
            self._fingerprint = compute_digest(
                label, *(() if isinstance(first_values, SolveFailure) else first_values.values())
            )
            return [first_values, *self.compute_exact(x[1:])]
        checkpoint = self.context.checkpoint
        keys = [compute_digest(self._fingerprint.hex(), row) for row in x]
        stored = [checkpoint.get_record(key) for key in keys]
        results: list[Any] = [
            record and dict(zip(record[1], record[0], strict=True)) for record in stored
        ]
        pending = [i for i, record in enumerate(stored) if record is None]
        for j, values, seconds in self._iter_values(x[pending]):
            results[pending[j]], self._min_seconds = values, min(self._min_seconds, seconds)
            if seconds > SLOW_SOLVE_SECONDS and not isinstance(values, SolveFailure):
                checkpoint.put_record(
                    keys[pending[j]], [*values.values()], [*values], should_commit=True
                )
            self.context.counter.check_progress()
        return results

    def close(self) -> None:
        """Release any workers."""


def _evaluate_as_extra_output(
    name: str, forecast: Forecast, /, **parameters: Any
) -> tuple[float, dict[str, Any]]:
    """Return a dummy output and the value of `forecast`, as a `BlackBox` function does."""
    return 0.0, {name: forecast(parameters)}


class ParameterSource(ForecastSource):
    """One function of the parameters, which runs on the workers if it is slow."""

    def __init__(self, context: InversionContext, name: str, forecast: Forecast) -> None:
        super().__init__(context, {name: forecast})
        layout = replace(context.prior.layout, auxiliary=frozenset())  # it may take any parameter
        solver = Solver(BlackBox(partial(_evaluate_as_extra_output, name, forecast)), layout, ())
        self._request = OutputRequest(solver.sizes)
        self._local_pool, self._pool = Pool(solver, 1), Pool(solver, context.posteriors.workers)

    def _iter_values(self, x: Floats) -> Iterator[TimedValues]:
        pool = (
            self._pool
            if self.context.policy.costs.slow_forecast_seconds <= self._min_seconds < np.inf
            else self._local_pool
        )
        jobs = [(point, None) for point in x]
        for i, (row, seconds, values, axes) in pool.map_solves(self._request, jobs):
            if axes is not None:
                self.returned_axes.merge_axes(axes)
            yield i, row if isinstance(row, SolveFailure) else values, seconds

    def close(self) -> None:
        self._pool.close()


class StateSource(ForecastSource):
    """The functions of the state, which share its solves.

    `solve_reduced_states` maps rows of x to a reduced model's states, if there is one.
    """

    def __init__(
        self,
        context: InversionContext,
        forecasts: Mapping[str, Forecast],
        solve_reduced_states: Callable[[Floats], Floats] | None,
    ) -> None:
        super().__init__(context, forecasts)
        self._solve_reduced_states, self._order = solve_reduced_states, ForecastOrder()
        self._axes_sampler = AxesSampler()

    def replace_forecast(self, name: str, forecast: Forecast) -> ForecastSource:
        return StateSource(self.context, {name: forecast}, self._solve_reduced_states)

    def _evaluate_forecasts(self, x: Floats, state: Floats | None) -> ForecastValues:
        """Return the forecasts for the point `x` and its `state`, or the failure."""
        if state is None or not np.isfinite(state).all():
            return SolveFailure("The model has no solution there.")
        parameters = self.context.prior.layout.build_arguments(x)
        try:
            outputs, returned = {}, {}
            for name, forecast in self.forecasts.items():
                values = returned[name] = forecast(parameters, state)
                self._order.require_constant(name, values)
                outputs[name] = as_outputs(values, f"The forecast {name!r}").copy()
            self._axes_sampler.sample_values({}, returned)
            if (axes := self._axes_sampler.pop_axes()) is not None:
                self.returned_axes.merge_axes(axes)
            return outputs
        except Misconfigured:
            raise
        except Exception as error:
            return SolveFailure(f"{type(error).__name__}: {error}")

    def _iter_values(self, x: Floats) -> Iterator[TimedValues]:
        for i, point in enumerate(x):
            start_time = time.perf_counter()
            yield (
                i,
                self._evaluate_forecasts(point, self.context.full.evaluator.solve_state(point)),
                time.perf_counter() - start_time,
            )

    def compute_reduced(self, x: Floats) -> list[ForecastValues] | None:
        if self._solve_reduced_states is None:
            return None
        batch_size = max(
            1, MAX_STATE_ELEMENTS // max(self.context.problem.forward_model.state_size, 1)
        )
        batches = [x[i : i + batch_size] for i in range(0, len(x), batch_size)]
        return [
            self._evaluate_forecasts(*pair)
            for batch in batches
            for pair in zip(batch, self._solve_reduced_states(batch), strict=True)
        ]


class ExtraOutputSource(ForecastSource):
    """The extra outputs of a black box, which a cached solve may already hold."""

    def __init__(self, context: InversionContext) -> None:
        super().__init__(context, {})
        self.returned_axes = context.counter.returned_axes

    def _get_cached_extras(self, x: Floats) -> ExtraOutputs:
        """Return the extra outputs of the cached solve at `x`, or an empty dict."""
        cache = self.context.full.evaluator.solve_cache
        return solve.extras if cache and (solve := cache.get_solve(x)) else {}

    def _iter_values(self, x: Floats) -> Iterator[TimedValues]:
        evaluator = self.context.full.evaluator
        batch_size = self.context.worker_count if evaluator.stores_every_solve else BATCH_SIZE
        for start in range(0, len(x), batch_size):
            start_time, batch = time.perf_counter(), x[start : start + batch_size]
            results = evaluator.evaluate_extras_uncached(batch)
            seconds = (time.perf_counter() - start_time) * (
                1 if evaluator.stores_every_solve else 0
            )
            yield from ((i, values, seconds) for i, values in enumerate(results, start))

    def compute_exact(self, x: Floats) -> list[ForecastValues]:
        results: list[Any] = [self._get_cached_extras(row) for row in x]
        if pending := [i for i, values in enumerate(results) if not values]:
            for i, values in zip(pending, super().compute_exact(x[pending]), strict=True):
                results[i] = values
        return results

    @property
    def cached_points(self) -> Floats:
        rows = [solve.x for solve in self.context.full.evaluator.cached_solves if solve.extras]
        return np.reshape(rows, (-1, self.context.prior.dim))

    def is_slow(self, x: Floats) -> bool:
        return self.context.full.evaluator.stores_every_solve and not all(
            map(self._get_cached_extras, x)
        )


def _get_generation(context: InversionContext) -> int:
    """Return how often the stored forecast values have been invalidated."""
    return next(
        n for n in count() if context.checkpoint.set_default_metadata(f"forecasts {n}") is None
    )


def invalidate_stored_forecasts(context: InversionContext) -> None:
    """Invalidate the stored values once a result holds them, as no test detects every change."""
    context.checkpoint.set_default_metadata(f"forecasts {_get_generation(context)}", True)
